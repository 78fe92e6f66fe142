"""The codec for fixed-size binary records, and for files of raw uint64 stamps.

The user describes a record with --layout, in NumPy's type names, although NumPy is not needed. A
file of raw stamps is read as records with one field. Records have no room for added columns, so the
output is always in another format, which is CSV by default.
"""

import re
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from phcsyncd.columns import Column, unsigned
from phcsyncd.errors import Error
from phcsyncd.formats.cells import Cells, CellType
from phcsyncd.formats.codec import (
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile
from phcsyncd.formats.table import DEFAULT_COLUMN, column_index, parse_cells, stamp_indices

RAW_SUFFIXES = (".u64", ".bin", ".raw")
MAX_RECORD_BYTES = 1 << 20

#: The `array` module's type code for each of NumPy's type names.
_TYPE_CODES = dict.fromkeys(["b1", "bool", "?"], "B") | {
    name: code
    for kind, codes in (("uint", "BHIQ"), ("int", "bhiq"), ("float", "fd"))
    for code in codes
    for name in (f"{kind[0]}{struct.calcsize(code)}", f"{kind}{8 * struct.calcsize(code)}")
}
#: NumPy's codes for fixed-size text and for opaque bytes. A size follows each, as in S8.
_TEXT, _RAW = "S", "V"
_FIELD = re.compile(r"\s*(?P<name>[^:]*?)\s*:\s*(?P<order>[<>=|]?)(?P<type>[\w?]+)\s*")
_SIZED = re.compile(f"[{_TEXT}{_RAW}][1-9][0-9]{{0,8}}")
_LAYOUT_HINT = (
    "write NAME:TYPE for each field, with NumPy's types, whose sizes are in bytes: u1 to u8, i1 to "
    "i8, f4, f8, S8 for text, V4 for padding, and > before one that is big-endian"
)


class _RecordField(NamedTuple):
    """One named field of a record. Its methods extract that field from consecutive records."""

    name: str
    #: A type code of the `array` module, or _TEXT or _RAW.
    code: str
    offset: int
    size: int
    is_big_endian: bool

    def numbers(self, data: bytes, record_bytes: int) -> "array[Any]":
        """Return the field's values, gathered with one strided copy for each of its bytes."""
        packed = bytearray(len(data) // record_bytes * self.size)
        for i in range(self.size):
            packed[i :: self.size] = data[self.offset + i :: record_bytes]
        numbers = array(self.code, packed)
        if self.is_big_endian:
            numbers.byteswap()
        return numbers

    def texts(self, data: bytes, record_bytes: int) -> list[str]:
        """Return the field's values as text. Text ends at a NUL, and raw bytes become hex."""
        if self.code not in (_TEXT, _RAW):
            return list(map(str, self.numbers(data, record_bytes)))
        cells = (data[at : at + self.size] for at in range(self.offset, len(data), record_bytes))
        if self.code == _RAW:
            return [cell.hex() for cell in cells]
        return [cell.partition(b"\0")[0].decode(errors="backslashreplace") for cell in cells]

    def cells(self, data: bytes, record_bytes: int) -> Cells:
        """Return the field as a column for the output."""
        if self.code in (_TEXT, _RAW):
            return Cells.of(self.texts(data, record_bytes), CellType.BYTES)._replace(validity=b"")
        numbers = self.numbers(data, record_bytes)
        kind = CellType.REAL if self.code in "fd" else CellType.INT
        return Cells(len(numbers), kind, numbers, number_code=self.code)

    def column(self, data: bytes, record_bytes: int, where: Callable[[int], str]) -> Column:
        """Return the field as a column of stamps. It must hold integers or text."""
        if self.code == _TEXT:
            return parse_cells(self.texts(data, record_bytes), where)
        if self.code in (_RAW, "f", "d"):
            raise Error(f"{self.name} is no integer, so it can't hold stamps; check --layout")
        numbers = self.numbers(data, record_bytes)
        if self.code.isupper():
            return Column(array("Q", numbers), where)
        return unsigned(Column(array("q", numbers), where))


def _parse_layout(text: str) -> tuple[list[_RecordField], int]:
    """Parse the text of --layout, and return the named fields and the record's size in bytes.

    Fields are packed, with no alignment. A field named _, or with no name, is skipped as padding.
    """
    record_fields, offset = [], 0
    for part in text.strip().removesuffix(",").split(","):
        match = _FIELD.fullmatch(part)
        if match and _SIZED.fullmatch(match["type"]):
            code, size = match["type"][0], int(match["type"][1:])
        elif match and match["type"] in _TYPE_CODES:
            size = struct.calcsize(code := _TYPE_CODES[match["type"]])
        else:
            raise Error(f"{part!r:.64} is not a valid field of --layout; {_LAYOUT_HINT}")
        if match["name"] not in ("", "_"):
            is_big_endian = match["order"] == ">"
            record_fields.append(_RecordField(match["name"], code, offset, size, is_big_endian))
        offset += size
    if len({field.name for field in record_fields}) < max(len(record_fields), 1):
        raise Error("give each field of --layout a name of its own, or _ to leave it out")
    if offset > MAX_RECORD_BYTES:
        raise Error(f"a record may have up to 1 MiB, and --layout gives {offset} bytes")
    return record_fields, offset


def _read(
    file: InputFile, request: TableRequest, reject: RejectCallback, layout: str, noun: str
) -> Iterator[TableBatch]:
    """Yield an empty batch with the schema, and then batches of whole records.

    `noun` is what messages call a record. A partial record at the end is reported as rejected.
    """
    record_fields, size = _parse_layout(layout)
    names = [field.name for field in record_fields]
    stamps = [record_fields[i] for i in stamp_indices(request, names, file.name)]
    labels = [record_fields[column_index(name, names, file.name)] for name in request.labels]

    def batch(data: bytes, first: int) -> TableBatch:
        """Return the batch for whole records, the first of which has the number `first`."""

        def where(row: int) -> str:
            return f"{noun} number {first + row}"

        return TableBatch(
            [field.column(data, size, where) for field in stamps],
            labels=[field.texts(data, size) for field in labels],
            fields={f.name: f.cells(data, size) for f in record_fields if request.needs_fields},
        )

    types = tuple(field.code for field in record_fields)
    schema = TableSchema(tuple(names), tuple(f.name for f in stamps), "binary records", types)
    yield batch(b"", 0)._replace(is_head=True, table_schema=schema)
    count, rest = 0, b""
    for chunk in file.chunks(size=max(CHUNK_BYTES, size)):
        data = rest + chunk
        whole_bytes = len(data) // size * size
        yield batch(data[:whole_bytes], count + 1)
        count, rest = count + whole_bytes // size, data[whole_bytes:]
    if rest:
        padding = f", or is a record longer than --layout's {size} bytes" * (noun == "record")
        reason = f"the last {len(rest)} bytes are not a whole {noun}"
        reject(f"{reason}; is the file cut short{padding}?", 1)


def _read_records(
    file: InputFile, request: TableRequest, reject: RejectCallback
) -> Iterator[TableBatch]:
    """Read records with the user's --layout."""
    if file.dialect.layout is None:
        raise Error(f"binary records need a --layout; {_LAYOUT_HINT}")
    return _read(file, request, reject, file.dialect.layout, "record")


def _raw_stamp_format(name: str, order: str, suffixes: Sequence[str]) -> TableFormat:
    """Return a format of bare uint64 stamps, in the byte order `order`, which is < or >."""
    read = partial(_read, layout=f"{DEFAULT_COLUMN}:{order}u8", noun="stamp")
    return TableFormat(
        name, lambda file: file.suffix in suffixes, read, is_text=False, written_as=".csv"
    )


RECORDS = TableFormat(
    "records", lambda file: False, _read_records, is_text=False, written_as=".csv"
)
U64 = _raw_stamp_format("u64", "<", RAW_SUFFIXES)
#: This format has no suffixes and must be asked for, because a file does not show its byte order.
U64BE = _raw_stamp_format("u64be", ">", ())
