"""Every file format. To add one, write its file and list it here."""

from collections.abc import Callable, Iterator
from functools import partial

from phcsyncd.errors import Error
from phcsyncd.formats import arrow, delimited, jsonl, pcap, records, text_out, wr_log
from phcsyncd.formats.codec import Format, IntervalFormat, Piece
from phcsyncd.formats.fields import Rows
from phcsyncd.formats.input_file import GUESSED, InputFile, compression_of

#: Binary formats are asked before text ones, and the later before the earlier. CSV takes any text.
_ALL: tuple[Format, ...] = (
    delimited.CSV,
    jsonl.JSONL,
    wr_log.WR_LOG,
    arrow.ARROW,
    records.RECORDS,
    records.U64,
    records.U64BE,
    arrow.PARQUET,
    pcap.PCAP,
)

#: What writes a table of another format, by the output's suffix.
WRITERS: dict[str, Callable[[Iterator[Rows]], Iterator[Piece]]] = {
    ".csv": partial(text_out.write_delimited, delimiter=","),
    ".tsv": partial(text_out.write_delimited, delimiter="\t"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], text_out.write_jsonl),
    **dict.fromkeys([".parquet", ".pq"], arrow.write_parquet),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], arrow.write_ipc_file),
    ".arrows": arrow.write_ipc_stream,
}
#: Of formats that users may expect, and that are not written.
FOREIGN_SUFFIXES = (".xlsx", ".xls", ".zip", ".7z", ".tar", ".lz4", ".orc", ".avro", ".npy", ".bin")
CAPTURE_SUFFIXES = (".pcap", ".pcapng")

#: Those that hold stamps, by the name that `--format` gives.
FORMATS = {each.name: each for each in _ALL if not isinstance(each, IntervalFormat)}

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def recognise(file: InputFile, name: str | None = None) -> Format:
    """`name` is one of FORMATS, and overrules the guess."""
    if file.dialect.layout is not None and name not in (None, records.RECORDS.name):
        raise Error(f"--layout is only for binary records; leave out it or --format {name}")
    name = name if file.dialect.layout is None else records.RECORDS.name
    codec = FORMATS[name] if name else _guess(file)
    if file.dialect._replace(layout=None) != GUESSED and codec is not delimited.CSV:
        raise Error(
            f"--delimiter and --header-line are only for CSV and the like, and {file.name} is "
            f"read as {codec.name}; leave them out, or convert with --format csv"
        )
    return codec


def _guess(file: InputFile) -> Format:
    for each in _ALL[::-1]:
        if not each.is_text and each.recognises(file):
            return each
    file.read_first_line()
    _refuse_binary(file)
    return next(each for each in _ALL[::-1] if each.is_text and each.recognises(file))


def _refuse_binary(file: InputFile) -> None:
    if inner := compression_of(file.head):
        raise Error(f"{file.name} is compressed twice; undo one, as with `{inner.program} -d`")
    if file.head.startswith(_WORKBOOKS):
        raise Error(
            f"{file.name} is a zip archive, which must be unpacked, or a workbook, which rounds "
            "stamps; use the original log"
        )
    start = file.head[:4096]
    if 16 * start.count(0) > len(start) and not file.encoding.is_wide:
        raise Error(
            f"{file.name} is not text or a capture; for raw stamps give --format u64, and for "
            "binary records --layout; if it is UTF-16 or UTF-32 with no BOM, save it as UTF-8"
        )
