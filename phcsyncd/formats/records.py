"""Binary records of one size, and raw uint64 stamps, which are records of one field."""

import re
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from phcsyncd.columns import Column, unsigned
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, Shape, TableFormat, Wanted
from phcsyncd.formats.fields import Field, Kind
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile
from phcsyncd.formats.table import DEFAULT_COLUMN, index_of, parse_cells, stamp_indices

RAW_SUFFIXES = (".u64", ".bin", ".raw")
MAX_RECORD_BYTES = 1 << 20
#: More would take much memory as text.
_BATCH_FIELDS = 1 << 15

#: NumPy's names for a type, and `array`'s.
_TYPE_CODES = {
    name: code
    for code, *names in map(
        str.split,
        (
            "B u1 uint8 b1 bool ?",
            "H u2 uint16",
            "I u4 uint32",
            "Q u8 uint64",
            "b i1 int8",
            "h i2 int16",
            "i i4 int32",
            "q i8 int64",
            "f f4 float32",
            "d f8 float64",
        ),
    )
    for name in names
}
_TEXT, _RAW = "S", "V"
_FIELD = re.compile(r"\s*(?P<name>[^:]*?)\s*:\s*(?P<order>[<>=|]?)(?P<type>[\w?]+)\s*")
_SIZED = re.compile(f"[{_TEXT}{_RAW}][1-9][0-9]{{0,8}}")
_HOW = (
    "write NAME:TYPE for each field, with NumPy's types, whose sizes are in bytes: u1 to u8, i1 to "
    "i8, f4, f8, S8 for text, V4 for padding, and > before one that is big-endian"
)


class _Member(NamedTuple):
    name: str
    #: `array`'s, or _TEXT or _RAW.
    code: str
    offset: int
    size: int
    is_big_endian: bool

    def numbers(self, data: bytes, record_bytes: int) -> "array[Any]":
        packed = bytearray(len(data) // record_bytes * self.size)
        for i in range(self.size):
            packed[i :: self.size] = data[self.offset + i :: record_bytes]
        numbers = array(self.code, packed)
        if self.is_big_endian:
            numbers.byteswap()
        return numbers

    def texts(self, data: bytes, record_bytes: int) -> list[str]:
        if self.code not in (_TEXT, _RAW):
            return list(map(str, self.numbers(data, record_bytes)))
        cells = (data[at : at + self.size] for at in range(self.offset, len(data), record_bytes))
        if self.code == _RAW:
            return [cell.hex() for cell in cells]
        return [cell.partition(b"\0")[0].decode(errors="backslashreplace") for cell in cells]

    def field(self, data: bytes, record_bytes: int) -> Field:
        texts = partial(self.texts, data, record_bytes)
        if self.code in (_TEXT, _RAW):
            return Field(self.name, Kind.TEXT, texts)
        kind = Kind.REAL if self.code in "fd" else Kind.INT
        return Field(self.name, kind, texts, self.numbers(data, record_bytes))

    def column(self, data: bytes, record_bytes: int, where: Callable[[int], str]) -> Column:
        if self.code == _TEXT:
            return parse_cells(self.texts(data, record_bytes), where)
        if self.code in (_RAW, "f", "d"):
            raise Error(f"{self.name} is no integer, so it can't hold stamps; check --layout")
        numbers = self.numbers(data, record_bytes)
        if self.code.isupper():
            return Column(array("Q", numbers), where)
        return unsigned(Column(array("q", numbers), where))


def read_layout(text: str) -> tuple[list[_Member], int]:
    """Return the fields that have names, and a record's size. There is no gap between fields."""
    members, offset = [], 0
    for part in text.strip().removesuffix(",").split(","):
        spelt = _FIELD.fullmatch(part)
        if spelt and _SIZED.fullmatch(spelt["type"]):
            code, size = spelt["type"][0], int(spelt["type"][1:])
        elif spelt and spelt["type"] in _TYPE_CODES:
            size = struct.calcsize(code := _TYPE_CODES[spelt["type"]])
        else:
            raise Error(f"{part!r:.64} is no field of a --layout; {_HOW}")
        if spelt["name"] not in ("", "_"):
            members.append(_Member(spelt["name"], code, offset, size, spelt["order"] == ">"))
        offset += size
    if len({member.name for member in members}) < max(len(members), 1):
        raise Error("give each field of --layout a name of its own, or _ to leave it out")
    if offset > MAX_RECORD_BYTES:
        raise Error(f"a record may have up to 1 MiB, and --layout gives {offset} bytes")
    return members, offset


def _read(
    file: InputFile, wanted: Wanted, reject: Reject, layout: str, noun: str
) -> Iterator[Batch]:
    members, size = read_layout(layout)
    names = [member.name for member in members]
    stamps = [members[i] for i in stamp_indices(wanted, names, file.name)]
    labels = [members[index_of(name, names, file.name)] for name in wanted.labels]

    def batch(data: bytes, first: int) -> Batch:
        def where(row: int) -> str:
            return f"{noun} number {first + row}"

        return Batch(
            [member.column(data, size, where) for member in stamps],
            labels=[member.texts(data, size) for member in labels],
            fields=lambda: [member.field(data, size) for member in members],
        )

    shape = Shape(tuple(names), tuple(member.name for member in stamps), "binary records")
    yield batch(b"", 0)._replace(is_head=True, shape=shape)
    count, rest = 0, b""
    for chunk in file.chunks(size=max(CHUNK_BYTES, size)):
        data = rest + chunk
        whole, step = len(data) // size * size, max(_BATCH_FIELDS // len(members), 1) * size
        for at in range(0, whole, step):
            yield batch(data[at : min(at + step, whole)], count + at // size + 1)
        count, rest = count + whole // size, data[whole:]
    if rest:
        padding = f", or has a record more than --layout's {size} bytes" * bool(file.dialect.layout)
        reason = f"the last {len(rest)} bytes are not a whole {noun}"
        reject(f"{reason}; is the file cut short{padding}?", 1)


def _read_records(file: InputFile, wanted: Wanted, reject: Reject) -> Iterator[Batch]:
    if file.dialect.layout is None:
        raise Error(f"binary records need a --layout; {_HOW}")
    return _read(file, wanted, reject, file.dialect.layout, "record")


def _raw(name: str, order: str, suffixes: Sequence[str]) -> TableFormat:
    read = partial(_read, layout=f"{DEFAULT_COLUMN}:{order}u8", noun="stamp")
    return TableFormat(name, lambda file: file.suffix in suffixes, read, False, written_as=".csv")


RECORDS = TableFormat("records", lambda file: False, _read_records, False, written_as=".csv")
U64 = _raw("u64", "<", RAW_SUFFIXES)
#: Nothing in a file tells its byte order.
U64BE = _raw("u64be", ">", ())
