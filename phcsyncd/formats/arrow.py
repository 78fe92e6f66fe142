"""Writes a table of any format as Parquet, or as Arrow's IPC file or stream, through pyarrow.

Reads Parquet, and Arrow's IPC files and streams, through pyarrow.
"""

import io
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from phcsyncd import frames
from phcsyncd.answers import NO_TIME
from phcsyncd.columns import BLANK, DOTTED, Column, unsigned
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Coded, Piece, Reject, Shape, TableFormat, Wanted
from phcsyncd.formats.fields import (
    AXIS_SUFFIX,
    TIME_SUFFIX,
    Field,
    Kind,
    Rows,
    Texts,
    distinct,
    has_blanks,
    settled,
)
from phcsyncd.formats.input_file import CHUNK_BYTES, MAX_LINE_LENGTH, InputFile, replayed
from phcsyncd.formats.table import index_of, parse_cells, stamp_indices
from phcsyncd.native import bulk

#: A batch is cut to the less of these.
_BATCH_ROWS, _BATCH_BYTES = 1 << 15, 1 << 22
#: So many of a row group's rows show how far its dictionaries swell.
_PROBED_ROWS = 4
_IPC_FILE, _IPC_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class _Choice(NamedTuple):
    """The indices of the columns to read, and of those that may as well be dictionaries."""

    read: list[int]
    coded: list[int]


#: Takes a schema.
_Choose = Callable[[Any], _Choice]
#: Yields record batches, of which the first is empty.
_Source = Callable[[InputFile, _Choose], Iterator[Any]]


def _parquet_batches(file: InputFile, choose: _Choose) -> Iterator[Any]:
    with file.seekable() as stored:
        open_file = partial(
            frames.pyarrow(".parquet").ParquetFile,
            stored,
            buffer_size=CHUNK_BYTES,
            pre_buffer=False,
        )
        parquet = open_file()
        schema = parquet.schema_arrow
        indices, coded = choose(schema)
        if texts := [schema.names[i] for i in coded if _family(schema.types[i]) == "string"]:
            parquet = open_file(metadata=parquet.metadata, read_dictionary=texts)
        # pyarrow chooses columns by name, which would take both of two that share one.
        is_whole = len(indices) == len(schema) or len(set(schema.names)) < len(schema)
        names = None if is_whole else [schema.names[i] for i in indices]
        yield _empty(schema).select(indices)
        for number in range(parquet.num_row_groups):
            read = partial(
                parquet.iter_batches, row_groups=[number], columns=names, use_threads=False
            )
            group = parquet.metadata.row_group(number)
            row_bytes = _checked(file, group.total_byte_size // max(group.num_rows, 1))
            if not all(map(_is_fixed, (schema.types[i] for i in indices))):
                probe = next(read(batch_size=_PROBED_ROWS), None)
                row_bytes = max(row_bytes, _checked(file, _swollen_bytes(probe)) if probe else 0)
            for batch in read(batch_size=_rows_at_once(row_bytes)):
                yield batch.select(indices) if is_whole else batch


def _ipc_batches(file: InputFile, choose: _Choose) -> Iterator[Any]:
    ipc = frames.pyarrow(".ipc")
    options = ipc.IpcReadOptions(use_threads=False)
    if file.head.startswith(_IPC_STREAM):
        reader = ipc.open_stream(replayed(file.chunks()), options=options)
        yield from _cut(file, reader.schema, reader, choose)
        return
    with file.seekable() as stored:
        reader = ipc.open_file(stored, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _cut(file, reader.schema, batches, choose)


def _cut(file: InputFile, schema: Any, batches: Iterator[Any], choose: _Choose) -> Iterator[Any]:
    indices = choose(schema).read
    yield _empty(schema).select(indices)
    for batch in batches:
        rows = _rows_at_once(_row_bytes(file, batch))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows).select(indices)


def _empty(schema: Any) -> Any:
    pa = frames.pyarrow()
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def _is_fixed(kind: Any) -> bool:
    return bool(frames.pyarrow().types.is_primitive(kind))


def _row_bytes(file: InputFile, batch: Any) -> int:
    return _checked(file, batch.nbytes // max(len(batch), 1))


def _swollen_bytes(batch: Any) -> int:
    """Of a row, which is charged for its own entry of a dictionary and not for the rest."""
    return int(
        sum(frames.decode_dictionary(column).nbytes for column in batch.columns) // len(batch)
    )


def _checked(file: InputFile, row_bytes: int) -> int:
    if row_bytes > MAX_LINE_LENGTH:
        raise Error(f"{file.name} has rows of over 16 MiB; leave out its largest columns")
    return row_bytes


def _rows_at_once(row_bytes: int) -> int:
    return min(_BATCH_BYTES // (row_bytes + 1) + 1, _BATCH_ROWS)


class _Table:
    def __init__(self, file: InputFile, wanted: Wanted) -> None:
        self._file, self._wanted = file, wanted
        #: Among the columns that are read.
        self._stamps: list[int] = []
        self._labels: list[int] = []
        self._shape: Shape | None = None

    def batches(self, source: _Source, name: str) -> Iterator[Batch]:
        pa, count = frames.pyarrow(), 0
        try:
            batches = source(self._file, self._choose)
            yield self._batch(next(batches), 0)._replace(is_head=True, shape=self._shape)
            for batch in batches:
                batch.validate(full=source is _ipc_batches)  # its offsets are as the file has them
                yield self._batch(batch, count + 1)
                count += len(batch)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise Error(
                f"{self._file.name} can't be read as {name}; if it is damaged or cut short, copy "
                f"it again, and if pyarrow lacks a column's type, cast that: {error!s:.200}"
            ) from None

    def _choose(self, schema: Any) -> _Choice:
        wanted, names, file_name = self._wanted, schema.names, self._file.name
        stamps = stamp_indices(wanted, names, file_name)
        labels = [index_of(name, names, file_name) for name in wanted.labels]
        is_copied = wanted.is_written and not wanted.is_read_again
        read = list(range(len(names))) if is_copied else sorted({*stamps, *labels})
        self._stamps = list(map(read.index, stamps))
        self._labels = list(map(read.index, labels))
        names, types = distinct(names), tuple(map(_family, schema.types))
        self._shape = Shape(tuple(names), tuple(names[i] for i in stamps), "Arrow", types)
        return _Choice(read, [] if is_copied else labels)

    def _batch(self, batch: Any, first: int) -> Batch:
        def where(row: int) -> str:
            return f"row {first + row}"

        def fields() -> list[Field]:
            columns = zip(distinct(batch.schema.names), batch.columns, strict=True)
            return [Field(name, _kind(c.type), partial(_texts, c)) for name, c in columns]

        labels = [_labels(batch.column(i)) for i in self._labels]
        stamps = [self._column(batch, i, where) for i in self._stamps]
        return Batch(stamps, labels=labels, fields=fields, record_batch=batch)

    def _column(self, batch: Any, index: int, where: Callable[[int], str]) -> Column:
        pa, column = frames.pyarrow(), frames.decode_dictionary(batch.column(index))
        kind, is_time = column.type, pa.types.is_timestamp(column.type)
        if pa.types.is_integer(kind) or (is_time and kind.unit == "ns"):
            values = frames.integers_in(column.view(pa.int64()) if is_time else column)
            found = Column(values, where, _mask(column, DOTTED * is_time))
            return unsigned(found) if values.format == "q" else found
        is_exact = pa.types.is_decimal(kind) and 0 <= kind.scale <= 9
        if is_exact or _family(kind) in ("string", "null"):
            return parse_cells(_cells(column), where)
        raise Error(
            f"{self._file.name}'s column {batch.schema.names[index]!r} is of {kind}, which can't "
            "hold every stamp exactly; write it as uint64, from the original log"
        )


def _mask(column: Any, present: int) -> bytes:
    if not column.null_count:
        return bytes([present]) * len(column) if present else b""
    are_null = column.is_null().cast(frames.pyarrow().uint8()).buffers()[1].to_pybytes()
    return bytes(
        are_null[: len(column)].translate(bytes.maketrans(b"\0\1", bytes([present, BLANK])))
    )


def _of_values(kind: Any) -> Any:
    return kind.value_type if frames.pyarrow().types.is_dictionary(kind) else kind


def _family(kind: Any) -> str:
    """The same for types that differ only in how they are laid out."""
    return str(frames.without_view_type(_of_values(kind))).replace("large_", "")


def _kind(kind: Any) -> Kind:
    types = frames.pyarrow().types
    tests = {
        Kind.INT: types.is_integer,
        Kind.REAL: types.is_floating,
        Kind.BOOL: types.is_boolean,
        Kind.JSON: types.is_nested,
    }
    return next((found for found, test in tests.items() if test(_of_values(kind))), Kind.TEXT)


def _texts(column: Any) -> Texts:
    pa, column = frames.pyarrow(), frames.decode_dictionary(column)
    if _kind(column.type) is Kind.JSON:
        encode = json.JSONEncoder(default=_spelt, separators=(",", ":")).encode
        return [None if value is None else encode(value) for value in column.to_pylist()]
    if "binary" in str(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return [None if value is None else _spelt(value) for value in column.to_pylist()]
    texts: Texts = column.cast(pa.large_string()).to_pylist()
    return texts


def _cells(column: Any) -> list[str]:
    return [text or "" for text in _texts(column)]


def _labels(column: Any) -> Sequence[str]:
    pa, kind = frames.pyarrow(), column.type
    is_dictionary = pa.types.is_dictionary(kind)
    if not (
        len(column) and (is_dictionary or pa.types.is_integer(kind) or _family(kind) == "string")
    ):
        return _cells(column)
    # A dictionary is coded afresh, as it may have many entries that these rows do not use.
    keys = column.indices if is_dictionary else column.cast(frames.without_view_type(kind))
    coded = keys.dictionary_encode(null_encoding="encode")
    used = coded.dictionary
    if is_dictionary:
        used = pa.DictionaryArray.from_arrays(used, column.dictionary)
    indices = memoryview(coded.indices.buffers()[1])[: 4 * len(coded)]
    return Coded(_cells(used), bulk.view(indices, "I"))


def _spelt(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _format(name: str, source: _Source, recognises: Callable[[InputFile], bool]) -> TableFormat:
    def read(file: InputFile, wanted: Wanted, reject: Reject) -> Iterator[Batch]:
        return _Table(file, wanted).batches(source, name.title())

    return TableFormat(name, recognises, read, is_text=False, written_as=f".{name}")


def _is_parquet(file: InputFile) -> bool:
    """A table's first heading may be PAR1 too, but no page header is text."""
    return file.head.startswith(b"PAR1\x15")


def _is_ipc(file: InputFile) -> bool:
    return file.head.startswith((_IPC_FILE, _IPC_STREAM))


PARQUET = _format("parquet", _parquet_batches, _is_parquet)
ARROW = _format("arrow", _ipc_batches, _is_ipc)


#: A row group ends at the first of these.
_GROUP_ROWS, _GROUP_BYTES = 1 << 20, 1 << 25
_TYPES = {Kind.BOOL: "bool", Kind.INT: "int64", Kind.UINT: "uint64", Kind.REAL: "float64"}


class _Outbox(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def take(self) -> list[bytes]:
        pieces, self._pieces = self._pieces, []
        return pieces


def write_parquet(batches: Iterator[Rows]) -> Iterator[Piece]:
    def begin(out: _Outbox, schema: Any) -> Any:
        # Times never repeat, so a dictionary of them would only be built and given up.
        repeating = [name for name in schema.names if not name.endswith(TIME_SUFFIX)]
        return frames.pyarrow(".parquet").ParquetWriter(out, schema, use_dictionary=repeating)

    return _write(batches, begin)


def write_ipc_file(batches: Iterator[Rows]) -> Iterator[Piece]:
    return _write(batches, frames.pyarrow(".ipc").new_file, has_fixed_dictionaries=True)


def write_ipc_stream(batches: Iterator[Rows]) -> Iterator[Piece]:
    return _write(batches, frames.pyarrow(".ipc").new_stream)


def _write(
    batches: Iterator[Rows],
    begin: Callable[[_Outbox, Any], Any],
    has_fixed_dictionaries: bool = False,
) -> Iterator[Piece]:
    pa = frames.pyarrow()
    try:
        yield from _pieces(batches, begin, has_fixed_dictionaries)
    except pa.ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise Error(
            f"a column can't be written in this format; name the output FILE.arrows: {error!s:.200}"
        ) from None


def _pieces(
    batches: Iterator[Rows], begin: Callable[[_Outbox, Any], Any], has_fixed_dictionaries: bool
) -> Iterator[Piece]:
    pa, out, batches = frames.pyarrow(), _Outbox(), settled(batches)
    first = next(batches)
    schema = _schema(first, has_fixed_dictionaries)
    group, rows, size = [_record_batch(first, schema)], 0, 0
    with begin(out, schema) as writer:
        for batch in (_record_batch(each, schema) for each in batches):
            group.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group, rows, size = [], 0, 0
                yield from out.take()
        if any(map(len, group)):
            writer.write_table(pa.Table.from_batches(group, schema))
    yield from out.take()


def _schema(first: Rows, has_fixed_dictionaries: bool) -> Any:
    pa = frames.pyarrow()
    if first.record_batch is None:
        given = pa.schema([(field.name, _array(field).type) for field in first.fields])
        unsure = [field.name for field in first.fields if field.numbers is None]
    else:
        given, unsure = first.record_batch.schema, list(first.stamps)
    fields = [
        field.with_type(_roomy(field.type, has_fixed_dictionaries)).with_nullable(True)
        for field in given
    ]
    added = {name: column.type for name, column in _added(first).items()}
    for name in (name for name in added if name.endswith(AXIS_SUFFIX)):
        added[name] = _roomy(added[name], has_fixed_dictionaries)
    schema = pa.schema([*fields, *added.items()], given.metadata)
    return frames.with_nullable_integers(schema, {*unsure, *added})


def _roomy(kind: Any, has_fixed_dictionaries: bool) -> Any:
    """A type that will also hold the later batches, whose dictionaries may be other and larger."""
    pa = frames.pyarrow()
    if not pa.types.is_dictionary(kind):
        return kind
    values = frames.without_view_type(kind.value_type)
    return values if has_fixed_dictionaries else pa.dictionary(pa.int32(), values, kind.ordered)


def _record_batch(rows: Rows, schema: Any) -> Any:
    given = map(_array, rows.fields) if rows.record_batch is None else rows.record_batch.columns
    columns = map(_cast, [*given, *_added(rows).values()], schema.types)
    return frames.pyarrow().RecordBatch.from_arrays(list(columns), schema=schema)


def _cast(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    is_dictionary = frames.pyarrow().types.is_dictionary
    if is_dictionary(kind) and not is_dictionary(column.type):
        return column.cast(kind.value_type).dictionary_encode().cast(kind)
    return (column if is_dictionary(kind) else frames.decode_dictionary(column)).cast(kind)


def _added(rows: Rows) -> dict[str, Any]:
    pa = frames.pyarrow()
    added: dict[str, Any] = {}
    for stem, (numbers, status, axes, axis_codes) in rows.added.items():
        columns = [_with_nulls(each, numbers[0]) for each in numbers]
        columns.append(frames.arrow_words(status.tobytes(), rows.addition.words))
        if rows.addition.has_axis:
            codes = frames.wrap_buffer(memoryview(axis_codes), pa.int32(), columns[0].buffers()[0])
            columns.append(pa.DictionaryArray.from_arrays(codes, _strings(axes), safe=False))
        added.update(zip(rows.addition.names([stem]), columns, strict=True))
    return added


def _strings(texts: Sequence[str]) -> Any:
    """Return ASCII texts as an array. `pyarrow.array` would import pandas."""
    pa, ends = frames.pyarrow(), array("i", accumulate(map(len, texts), initial=0))
    data = pa.py_buffer("".join(texts).encode())
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(ends), data)


def _with_nulls(numbers: memoryview, firsts: memoryview) -> Any:
    pa = frames.pyarrow()
    if not (has_blanks(numbers) or has_blanks(firsts)):
        return frames.wrap_buffer(numbers, pa.int64())
    compute, blank = (
        frames.pyarrow(".compute"),
        frames.wrap_buffer(array("q", [NO_TIME]), pa.int64())[0],
    )
    are_given = (
        compute.not_equal(frames.wrap_buffer(each, pa.int64()), blank) for each in (numbers, firsts)
    )
    return frames.wrap_buffer(numbers, pa.int64(), compute.and_(*are_given).buffers()[1])


def _array(field: Field) -> Any:
    pa = frames.pyarrow()
    if (numbers := field.numbers) is not None:
        base = (
            "float" if field.kind is Kind.REAL else "uint" if numbers.typecode.isupper() else "int"
        )
        return frames.wrap_buffer(numbers, pa.type_for_alias(f"{base}{8 * numbers.itemsize}"))
    return pa.array(field.texts(), pa.string()).cast(_TYPES.get(field.kind, "string"))
