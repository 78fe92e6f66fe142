"""Raw uint64 stamps. They come out as CSV, so that each keeps its bound and status."""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import DEFAULT_HEADINGS, extend_rows


def _read(file: InputFile, wanted: Wanted, reject: Reject, name: str) -> Iterator[Batch]:
    if wanted.columns:
        raise Error(f"{file.name} has no columns to choose from; it is {name}")
    yield Batch([Column.empty()], lambda _: f"{','.join(DEFAULT_HEADINGS)}\n".encode())
    count, rest = 0, b""
    for chunk in file.chunks():
        data = rest + chunk
        whole = len(data) // 8 * 8
        stamps, rest = array("Q", data[:whole]), data[whole:]
        if name == U64BE.name:
            stamps.byteswap()
        yield _batch(stamps, count + 1)
        count += len(stamps)
    if rest:
        reject(f"the last {len(rest)} bytes are not a whole stamp; is the file cut short?", 1)


def _batch(stamps: "array[int]", first: int) -> Batch:
    def render(answers: Sequence[Times]) -> bytes:
        return "\n".join([*extend_rows(list(map(str, stamps)), answers, ","), ""]).encode()

    return Batch([Column(stamps, lambda i: f"stamp number {first + i}")], render)


U64 = TableFormat(
    "u64",
    lambda file: file.suffix in (".u64", ".bin", ".raw"),
    partial(_read, name="u64"),
    is_text=False,
)
#: Nothing in a file tells its byte order.
U64BE = TableFormat("u64be", lambda file: False, partial(_read, name="u64be"), is_text=False)
