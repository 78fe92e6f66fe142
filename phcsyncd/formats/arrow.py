"""Reads and writes Parquet, and Arrow's IPC files and streams, through pyarrow.

The first half of the module reads. It takes only the columns that are needed, in batches of limited
size, and passes integer stamps on without converting them to text.

The second half writes a table that was read in any format. Columns that came from Arrow or Parquet
keep their types. pyarrow writes into a buffer, which is emptied after each row group, so that the
output can be streamed.

pyarrow is optional and slow to import, so it is reached through `frames.pyarrow` when needed. Its
objects are therefore annotated as Any.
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
from phcsyncd.formats.codec import (
    EncodedLabels,
    OutputChunk,
    RejectCallback,
    TableBatch,
    TableFormat,
    TableRequest,
    TableSchema,
)
from phcsyncd.formats.fields import (
    AXIS_SUFFIX,
    TIME_SUFFIX,
    FieldType,
    OutputBatch,
    OutputField,
    Texts,
    has_blanks,
    unique_names,
    with_inferred_types,
)
from phcsyncd.formats.input_file import CHUNK_BYTES, MAX_LINE_LENGTH, InputFile, open_chunks
from phcsyncd.formats.table import column_index, parse_cells, stamp_indices
from phcsyncd.native import bulk

#: A batch is limited to this many rows and to about this many bytes.
_BATCH_ROWS, _BATCH_BYTES = 1 << 15, 1 << 22
#: This many rows of a row group are read first, to measure a row's size after dictionary decoding.
_PROBED_ROWS = 4
#: The first bytes of an IPC file and of an IPC stream.
_IPC_FILE, _IPC_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class _ColumnSelection(NamedTuple):
    """The indices of the columns to read, and of those that may stay dictionary-encoded."""

    read: list[int]
    coded: list[int]


#: `_ArrowReader._select_columns`, which takes a file's schema and returns the columns to read.
_SelectColumns = Callable[[Any], _ColumnSelection]
#: `_parquet_batches` or `_ipc_batches`. The first batch is empty, and only gives the schema.
_BatchSource = Callable[[InputFile, _SelectColumns], Iterator[Any]]


def _parquet_batches(file: InputFile, select_columns: _SelectColumns) -> Iterator[Any]:
    """Yield an empty record batch, and then the selected columns of each row group in batches."""
    with file.seekable() as stored:
        open_file = partial(
            frames.pyarrow(".parquet").ParquetFile,
            stored,
            buffer_size=CHUNK_BYTES,
            pre_buffer=False,
        )
        parquet = open_file()
        schema = parquet.schema_arrow
        indices, coded = select_columns(schema)
        if texts := [
            schema.names[i] for i in coded if _logical_type_name(schema.types[i]) == "string"
        ]:
            parquet = open_file(metadata=parquet.metadata, read_dictionary=texts)
        # pyarrow selects columns by name, so a file with repeated names is read whole, and the
        # columns are then selected by index.
        reads_all_columns = len(indices) == len(schema) or len(set(schema.names)) < len(schema)
        names = None if reads_all_columns else [schema.names[i] for i in indices]
        yield _empty_batch(schema).select(indices)
        for number in range(parquet.num_row_groups):
            read = partial(
                parquet.iter_batches, row_groups=[number], columns=names, use_threads=False
            )
            group = parquet.metadata.row_group(number)
            row_bytes = _check_row_bytes(file, group.total_byte_size // max(group.num_rows, 1))
            if not all(map(_is_fixed_size, (schema.types[i] for i in indices))):
                probe = next(read(batch_size=_PROBED_ROWS), None)
                row_bytes = max(
                    row_bytes, _check_row_bytes(file, _decoded_row_bytes(probe)) if probe else 0
                )
            for batch in read(batch_size=_rows_per_batch(row_bytes)):
                yield batch.select(indices) if reads_all_columns else batch


def _ipc_batches(file: InputFile, select_columns: _SelectColumns) -> Iterator[Any]:
    """Yield an empty record batch, and then the selected columns of an IPC stream or file."""
    ipc = frames.pyarrow(".ipc")
    options = ipc.IpcReadOptions(use_threads=False)
    if file.head.startswith(_IPC_STREAM):
        reader = ipc.open_stream(open_chunks(file.chunks()), options=options)
        yield from _slice_batches(file, reader.schema, reader, select_columns)
        return
    with file.seekable() as stored:
        reader = ipc.open_file(stored, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _slice_batches(file, reader.schema, batches, select_columns)


def _slice_batches(
    file: InputFile, schema: Any, batches: Iterator[Any], select_columns: _SelectColumns
) -> Iterator[Any]:
    """Yield an empty record batch, and then the selected columns in slices of limited size."""
    indices = select_columns(schema).read
    yield _empty_batch(schema).select(indices)
    for batch in batches:
        rows = _rows_per_batch(_row_bytes(file, batch))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows).select(indices)


def _empty_batch(schema: Any) -> Any:
    """Return a record batch with this schema and no rows."""
    pa = frames.pyarrow()
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def _is_fixed_size(kind: Any) -> bool:
    """Return whether all values of an Arrow type have the same size."""
    return bool(frames.pyarrow().types.is_primitive(kind))


def _row_bytes(file: InputFile, batch: Any) -> int:
    """Return the mean size of a record batch's rows, and refuse rows that are too large."""
    return _check_row_bytes(file, batch.nbytes // max(len(batch), 1))


def _decoded_row_bytes(batch: Any) -> int:
    """Return the mean size of a row after dictionary decoding.

    Each row thus counts its own dictionary entry, and not the whole dictionary.
    """
    return int(
        sum(frames.decode_dictionary(column).nbytes for column in batch.columns) // len(batch)
    )


def _check_row_bytes(file: InputFile, row_bytes: int) -> int:
    """Return `row_bytes`, or raise an Error if rows of that size would use too much memory."""
    if row_bytes > MAX_LINE_LENGTH:
        raise Error(f"{file.name} has rows of over 16 MiB; leave out its largest columns")
    return row_bytes


def _rows_per_batch(row_bytes: int) -> int:
    """Return how many rows of this size belong in a batch, which is at least one."""
    return min(_BATCH_BYTES // (row_bytes + 1) + 1, _BATCH_ROWS)


class _ArrowReader:
    """Turns the record batches of one Arrow or Parquet file into table batches."""

    def __init__(self, file: InputFile, request: TableRequest) -> None:
        self._file, self._request = file, request
        #: The indices of the stamps and of the labels, among the columns that are read.
        self._stamps: list[int] = []
        self._labels: list[int] = []
        self._table_schema: TableSchema | None = None

    def batches(self, source: _BatchSource, name: str) -> Iterator[TableBatch]:
        """Yield an empty batch with the schema, and then the rows. `name` is the format's name."""
        pa, count = frames.pyarrow(), 0
        try:
            batches = source(self._file, self._select_columns)
            yield self._batch(next(batches), 0)._replace(
                is_head=True, table_schema=self._table_schema
            )
            for batch in batches:
                # IPC buffers come straight from the file, so their offsets need the full check.
                batch.validate(full=source is _ipc_batches)
                yield self._batch(batch, count + 1)
                count += len(batch)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise Error(
                f"{self._file.name} can't be read as {name}; if it is damaged or cut short, copy "
                f"it again, and if pyarrow lacks a column's type, cast that: {error!s:.200}"
            ) from None

    def _select_columns(self, schema: Any) -> _ColumnSelection:
        """Find the requested columns in the Arrow schema, and return the columns to read.

        All the columns are read only if this pass writes the table.
        """
        request, names, file_name = self._request, schema.names, self._file.name
        stamps = stamp_indices(request, names, file_name)
        labels = [column_index(name, names, file_name) for name in request.labels]
        is_copied = request.is_written and not request.is_read_again
        read = list(range(len(names))) if is_copied else sorted({*stamps, *labels})
        self._stamps = list(map(read.index, stamps))
        self._labels = list(map(read.index, labels))
        names, types = unique_names(names), tuple(map(_logical_type_name, schema.types))
        self._table_schema = TableSchema(
            tuple(names), tuple(names[i] for i in stamps), "Arrow", types
        )
        return _ColumnSelection(read, [] if is_copied else labels)

    def _batch(self, batch: Any, first: int) -> TableBatch:
        """Return the table batch for a record batch whose first row has the number `first`."""

        def where(row: int) -> str:
            return f"row {first + row}"

        def fields() -> list[OutputField]:
            columns = zip(unique_names(batch.schema.names), batch.columns, strict=True)
            return [
                OutputField(name, _field_type(c.type), partial(_texts, c)) for name, c in columns
            ]

        labels = [_labels(batch.column(i)) for i in self._labels]
        stamps = [self._column(batch, i, where) for i in self._stamps]
        return TableBatch(stamps, labels=labels, fields=fields, record_batch=batch)

    def _column(self, batch: Any, index: int, where: Callable[[int], str]) -> Column:
        """Return a column as stamps.

        Integers, nanosecond timestamps, decimals of up to nine places and text are accepted. Other
        types, such as floats, may have rounded the stamps and are refused.
        """
        pa, column = frames.pyarrow(), frames.decode_dictionary(batch.column(index))
        kind, is_time = column.type, pa.types.is_timestamp(column.type)
        if pa.types.is_integer(kind) or (is_time and kind.unit == "ns"):
            values = frames.integers_in(column.view(pa.int64()) if is_time else column)
            found = Column(values, where, _mask(column, DOTTED * is_time))
            return unsigned(found) if values.format == "q" else found
        is_exact = pa.types.is_decimal(kind) and 0 <= kind.scale <= 9
        if is_exact or _logical_type_name(kind) in ("string", "null"):
            return parse_cells(_cells(column), where)
        raise Error(
            f"{self._file.name}'s column {batch.schema.names[index]!r} is of {kind}, which can't "
            "hold every stamp exactly; write it as uint64, from the original log"
        )


def _mask(column: Any, present: int) -> bytes:
    """Return the `Column.mask` of an Arrow array: BLANK for a null, and otherwise `present`."""
    if not column.null_count:
        return bytes([present]) * len(column) if present else b""
    are_null = column.is_null().cast(frames.pyarrow().uint8()).buffers()[1].to_pybytes()
    return bytes(
        are_null[: len(column)].translate(bytes.maketrans(b"\0\1", bytes([present, BLANK])))
    )


def _value_type(kind: Any) -> Any:
    """Return the type of a dictionary's values, or any other type unchanged."""
    return kind.value_type if frames.pyarrow().types.is_dictionary(kind) else kind


def _logical_type_name(kind: Any) -> str:
    """Return a name for an Arrow type that ignores its layout: dictionary, view or large."""
    return str(frames.without_view_type(_value_type(kind))).replace("large_", "")


def _field_type(kind: Any) -> FieldType:
    """Return the field type that corresponds to an Arrow type."""
    types = frames.pyarrow().types
    tests = {
        FieldType.INT: types.is_integer,
        FieldType.REAL: types.is_floating,
        FieldType.BOOL: types.is_boolean,
        FieldType.JSON: types.is_nested,
    }
    return next((found for found, test in tests.items() if test(_value_type(kind))), FieldType.TEXT)


def _texts(column: Any) -> Texts:
    """Return an Arrow array as text. Nested values become JSON, and binary values become hex."""
    pa, column = frames.pyarrow(), frames.decode_dictionary(column)
    if _field_type(column.type) is FieldType.JSON:
        encode = json.JSONEncoder(default=_value_as_text, separators=(",", ":")).encode
        return [None if value is None else encode(value) for value in column.to_pylist()]
    if "binary" in str(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return [None if value is None else _value_as_text(value) for value in column.to_pylist()]
    texts: Texts = column.cast(pa.large_string()).to_pylist()
    return texts


def _cells(column: Any) -> list[str]:
    """Return an Arrow array as text, with an empty string for each null."""
    return [text or "" for text in _texts(column)]


def _labels(column: Any) -> Sequence[str]:
    """Return a column of labels, dictionary-encoded if its type allows that."""
    pa, kind = frames.pyarrow(), column.type
    is_dictionary = pa.types.is_dictionary(kind)
    if not (
        len(column)
        and (is_dictionary or pa.types.is_integer(kind) or _logical_type_name(kind) == "string")
    ):
        return _cells(column)
    # A dictionary column is encoded again, because these rows may use few of its entries.
    keys = column.indices if is_dictionary else column.cast(frames.without_view_type(kind))
    coded = keys.dictionary_encode(null_encoding="encode")
    used = coded.dictionary
    if is_dictionary:
        used = pa.DictionaryArray.from_arrays(used, column.dictionary)
    indices = memoryview(coded.indices.buffers()[1])[: 4 * len(coded)]
    return EncodedLabels(_cells(used), bulk.view(indices, "I"))


def _value_as_text(value: Any) -> str:
    """Return bytes in hexadecimal, and any other value as str gives it."""
    return value.hex() if isinstance(value, bytes) else str(value)


def _format(
    name: str, source: _BatchSource, recognises: Callable[[InputFile], bool]
) -> TableFormat:
    """Return the table format that reads record batches from `source`."""

    def read(
        file: InputFile, request: TableRequest, reject: RejectCallback
    ) -> Iterator[TableBatch]:
        return _ArrowReader(file, request).batches(source, name.title())

    return TableFormat(name, recognises, read, is_text=False, written_as=f".{name}")


def _is_parquet(file: InputFile) -> bool:
    """Return whether a file begins with Parquet's magic number and a page header.

    The page header's first byte is checked because a CSV file's first heading could be PAR1.
    """
    return file.head.startswith(b"PAR1\x15")


def _is_ipc(file: InputFile) -> bool:
    return file.head.startswith((_IPC_FILE, _IPC_STREAM))


PARQUET = _format("parquet", _parquet_batches, _is_parquet)
ARROW = _format("arrow", _ipc_batches, _is_ipc)


#: A row group is written as soon as it reaches this many rows or this many bytes.
_GROUP_ROWS, _GROUP_BYTES = 1 << 20, 1 << 25
_TYPES = {
    FieldType.BOOL: "bool",
    FieldType.INT: "int64",
    FieldType.UINT: "uint64",
    FieldType.REAL: "float64",
}


class _OutputBuffer(io.RawIOBase):
    """A file object that collects what pyarrow writes, until `take` removes it."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(self._chunks[-1])

    def take(self) -> list[bytes]:
        chunks, self._chunks = self._chunks, []
        return chunks


def write_parquet(batches: Iterator[OutputBatch]) -> Iterator[OutputChunk]:
    """Yield the bytes of a Parquet file that holds the batches."""

    def open_writer(out: _OutputBuffer, schema: Any) -> Any:
        # Times do not repeat, so pyarrow would build a dictionary of them only to abandon it.
        repeating = [name for name in schema.names if not name.endswith(TIME_SUFFIX)]
        return frames.pyarrow(".parquet").ParquetWriter(out, schema, use_dictionary=repeating)

    return _write(batches, open_writer)


def write_ipc_file(batches: Iterator[OutputBatch]) -> Iterator[OutputChunk]:
    """Yield the bytes of an Arrow IPC file, also known as Feather, that holds the batches."""
    return _write(batches, frames.pyarrow(".ipc").new_file, has_fixed_dictionaries=True)


def write_ipc_stream(batches: Iterator[OutputBatch]) -> Iterator[OutputChunk]:
    """Yield the bytes of an Arrow IPC stream that holds the batches."""
    return _write(batches, frames.pyarrow(".ipc").new_stream)


def _write(
    batches: Iterator[OutputBatch],
    open_writer: Callable[[_OutputBuffer, Any], Any],
    has_fixed_dictionaries: bool = False,
) -> Iterator[OutputChunk]:
    """Yield the chunks of `_encode_batches`, and turn pyarrow's exceptions into an Error."""
    pa = frames.pyarrow()
    try:
        yield from _encode_batches(batches, open_writer, has_fixed_dictionaries)
    except pa.ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise Error(
            f"a column can't be written in this format; name the output FILE.arrows: {error!s:.200}"
        ) from None


def _encode_batches(
    batches: Iterator[OutputBatch],
    open_writer: Callable[[_OutputBuffer, Any], Any],
    has_fixed_dictionaries: bool,
) -> Iterator[OutputChunk]:
    """Write the batches in row groups, and yield the output after each group.

    `open_writer` takes a file object and a schema, and returns pyarrow's writer.
    `has_fixed_dictionaries` says that the format cannot change a dictionary between batches.
    """
    pa, out, batches = frames.pyarrow(), _OutputBuffer(), with_inferred_types(batches)
    first = next(batches)
    schema = _schema(first, has_fixed_dictionaries)
    group, rows, size = [_record_batch(first, schema)], 0, 0
    with open_writer(out, schema) as writer:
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


def _schema(first: OutputBatch, has_fixed_dictionaries: bool) -> Any:
    """Return the output's Arrow schema, from the first batch.

    All columns are nullable, and the metadata tells pandas to keep integer columns with nulls as
    integers, because floats would round them.
    """
    pa = frames.pyarrow()
    if first.record_batch is None:
        given = pa.schema([(field.name, _field_array(field).type) for field in first.fields])
        integer_candidates = [field.name for field in first.fields if field.numbers is None]
    else:
        given, integer_candidates = first.record_batch.schema, list(first.stamps)
    fields = [
        field.with_type(_output_type(field.type, has_fixed_dictionaries)).with_nullable(True)
        for field in given
    ]
    added = {name: column.type for name, column in _added_arrays(first).items()}
    for name in (name for name in added if name.endswith(AXIS_SUFFIX)):
        added[name] = _output_type(added[name], has_fixed_dictionaries)
    schema = pa.schema([*fields, *added.items()], given.metadata)
    return frames.with_nullable_integers(schema, {*integer_candidates, *added})


def _output_type(kind: Any, has_fixed_dictionaries: bool) -> Any:
    """Return a type that can also hold later batches, whose dictionaries may differ.

    A dictionary gets 32-bit indices, or is decoded if the format cannot change dictionaries.
    """
    pa = frames.pyarrow()
    if not pa.types.is_dictionary(kind):
        return kind
    values = frames.without_view_type(kind.value_type)
    return values if has_fixed_dictionaries else pa.dictionary(pa.int32(), values, kind.ordered)


def _record_batch(rows: OutputBatch, schema: Any) -> Any:
    """Return the original and added columns as a record batch with the output's schema."""
    given = (
        map(_field_array, rows.fields) if rows.record_batch is None else rows.record_batch.columns
    )
    columns = map(_cast, [*given, *_added_arrays(rows).values()], schema.types)
    return frames.pyarrow().RecordBatch.from_arrays(list(columns), schema=schema)


def _cast(column: Any, kind: Any) -> Any:
    """Return an array as the type `kind`, encoding or decoding a dictionary if necessary."""
    if column.type == kind:
        return column
    is_dictionary = frames.pyarrow().types.is_dictionary
    if is_dictionary(kind) and not is_dictionary(column.type):
        return column.cast(kind.value_type).dictionary_encode().cast(kind)
    return (column if is_dictionary(kind) else frames.decode_dictionary(column)).cast(kind)


def _added_arrays(rows: OutputBatch) -> dict[str, Any]:
    """Return the added columns as Arrow arrays, by name."""
    pa = frames.pyarrow()
    added: dict[str, Any] = {}
    for prefix, (numbers, status, axes, axis_codes) in rows.added.items():
        columns = [_with_nulls(each, numbers[0]) for each in numbers]
        columns.append(frames.arrow_words(status.tobytes(), rows.addition.words))
        if rows.addition.has_axis:
            codes = frames.wrap_buffer(memoryview(axis_codes), pa.int32(), columns[0].buffers()[0])
            columns.append(pa.DictionaryArray.from_arrays(codes, _strings(axes), safe=False))
        added.update(zip(rows.addition.names([prefix]), columns, strict=True))
    return added


def _strings(texts: Sequence[str]) -> Any:
    """Return ASCII texts as an Arrow array, without `pyarrow.array`, which imports pandas."""
    pa, ends = frames.pyarrow(), array("i", accumulate(map(len, texts), initial=0))
    data = pa.py_buffer("".join(texts).encode())
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(ends), data)


def _with_nulls(numbers: memoryview, firsts: memoryview) -> Any:
    """Return int64 numbers as an Arrow array, with a null where they or `firsts` are NO_TIME."""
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


def _field_array(field: OutputField) -> Any:
    """Return an original column that did not come from Arrow as an Arrow array."""
    pa = frames.pyarrow()
    if (numbers := field.numbers) is not None:
        base = (
            "float"
            if field.kind is FieldType.REAL
            else "uint"
            if numbers.typecode.isupper()
            else "int"
        )
        return frames.wrap_buffer(numbers, pa.type_for_alias(f"{base}{8 * numbers.itemsize}"))
    return pa.array(field.texts(), pa.string()).cast(_TYPES.get(field.kind, "string"))
