"""Reads Parquet, and Arrow's IPC files and streams, and has pyarrow print their columns as text.

Only the columns that are needed are read, in batches of limited size, and integer stamps are passed
on without becoming text.

pyarrow is optional and slow to import, so it is reached through `frames.pyarrow` when needed. Its
objects are therefore annotated as Any.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import mul
from typing import Any

from phcsyncd import frames
from phcsyncd.columns import BLANK, DATED, Column, unsigned
from phcsyncd.errors import Error
from phcsyncd.formats.cells import JSON_SYNTAX, Cells, CellType, RowText
from phcsyncd.formats.codec import EncodedLabels, TableBatch, TableFormat, TableRequest, TableSchema
from phcsyncd.formats.fields import unique_names
from phcsyncd.formats.input_file import CHUNK_BYTES, MAX_LINE_LENGTH, InputFile, open_chunks
from phcsyncd.formats.table import column_index, parse_cells, stamp_indices
from phcsyncd.native import bulk
from phcsyncd.units import UNIT_DECIMAL_PLACES

#: A batch is limited to this many rows and to about this many bytes.
_BATCH_ROWS, _BATCH_BYTES = 1 << 15, 1 << 22
#: One read from Parquet may swell to about this many bytes, if every row has its longest values.
_MOST_READ_BYTES = 1 << 25
#: The first bytes of an IPC file and of an IPC stream. A Parquet file's include the first byte of a
#: page header, because a CSV file's first heading could be PAR1.
_IPC_FILE, _IPC_STREAM, _PARQUET = b"ARROW1\0\0", b"\xff\xff\xff\xff", b"PAR1\x15"
#: The metadata of a column of reals that came from text in which whole numbers had no ".0".
BARE_REALS = {b"phcsyncd.whole_numbers": b"bare"}
#: The types that are not strings in JSON, by their names in Arrow without any width.
_CELL_TYPES = {"bool": CellType.BOOL, "int": CellType.INT, "uint": CellType.INT}
_CELL_TYPES |= dict.fromkeys(["halffloat", "float", "double"], CellType.REAL)

#: Takes a file's schema, and returns the indices of the columns to read.
_SelectColumns = Callable[[Any], list[int]]


def _parquet_batches(file: InputFile, select_columns: _SelectColumns) -> Iterator[Any]:
    """Yield the selected columns of each row group in batches, after an empty batch."""
    with file.seekable() as stored:
        size = _size_without_seam(file, stored, b"PAR1" + _PARQUET)
        open_file = partial(
            frames.pyarrow(".parquet").ParquetFile,
            stored,
            buffer_size=CHUNK_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        parquet = open_file()
        schema, metadata = parquet.schema_arrow, parquet.metadata
        indices = select_columns(schema)
        # pyarrow selects columns by name, so a file with repeated names is read whole, and the
        # columns are then selected by index.
        is_whole = len(indices) == len(schema) or len(set(schema.names)) < len(schema)
        names = None if is_whole else [schema.field(i).name for i in indices]
        yield _empty_batch(schema).select(indices)
        for number in range(metadata.num_row_groups):
            row_bytes = _most_row_bytes(partial(open_file, metadata=metadata), metadata, number)
            rows = min(_MOST_READ_BYTES // (row_bytes + 1) + 1, _BATCH_ROWS)
            parts = parquet.iter_batches(rows, [number], names, use_threads=False)
            for batch in _joined(parts):
                file.report_progress(size * len(batch) // max(metadata.num_rows, 1))
                yield batch.select(indices) if is_whole else batch


def _most_row_bytes(open_file: Callable[..., Any], metadata: Any, number: int) -> int:
    """Estimate the largest row of a Parquet row group, without decoding the group.

    A long value is stored once however many rows have it, so a small file can swell enormously.
    Reading its first value gives a column's whole dictionary. Values that share prefixes can't
    be examined so cheaply, and are allowed 32 kB each.
    """
    group, compute = metadata.row_group(number), frames.pyarrow(".compute")
    chunks, size = list(map(group.column, range(group.num_columns))), group.total_byte_size
    coded = [i for i, chunk in enumerate(chunks) if "DELTA_BYTE_ARRAY" not in chunk.encodings]
    reader = open_file(read_dictionary=coded).reader
    for i, chunk in enumerate(chunks):
        longest = max(metadata.schema.column(i).length, 8)
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            longest = min(chunk.total_uncompressed_size, 1 << 15)
        elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            parts = reader.iter_batches(1024, [number], [i], use_threads=False)
            leaves = (frames.leaves_of(part[0])[0] for part in parts)
            found = next(filter(len, (getattr(each, "dictionary", each) for each in leaves)), None)
            longest = (found and compute.max(compute.binary_length(found)).as_py()) or 0
        size += longest * chunk.num_values
    return int(size // max(group.num_rows, 1))


def _joined(parts: Iterator[Any]) -> Iterator[Any]:
    """Yield record batches joined up to the usual size, because each costs time to convert."""
    waiting, rows, size = [], 0, 0
    for part in parts:
        waiting.append(part)
        rows, size = rows + len(part), size + part.get_total_buffer_size()
        if 2 * rows > _BATCH_ROWS or size > _BATCH_BYTES:
            yield frames.pyarrow().concat_batches(waiting) if waiting[1:] else part
            waiting, rows, size = [], 0, 0
    if waiting:
        yield frames.pyarrow().concat_batches(waiting)


def _ipc_batches(file: InputFile, select_columns: _SelectColumns) -> Iterator[Any]:
    """Yield the selected columns of each batch of an IPC stream or file, after an empty batch."""
    ipc = frames.pyarrow(".ipc")
    options, is_stream = ipc.IpcReadOptions(use_threads=False), file.head.startswith(_IPC_STREAM)
    with open_chunks(file.chunks()) if is_stream else file.seekable() as stored:
        if is_stream:
            batch_bytes, batches = 0, (reader := ipc.open_stream(stored, options=options))
        else:
            size = _size_without_seam(file, stored, b"ARROW1" + _IPC_FILE)
            count = (reader := ipc.open_file(stored, options=options)).num_record_batches
            batch_bytes, batches = size // max(count, 1), map(reader.get_batch, range(count))
        indices = select_columns(reader.schema)
        yield _empty_batch(reader.schema).select(indices)
        for batch in batches:
            yield batch.select(indices)
            file.report_progress(batch_bytes)
        if is_stream and stored.read(1):
            raise _joined_files_error(file)


def _size_without_seam(file: InputFile, stored: Any, seam: bytes) -> int:
    """Return a file's size, or refuse it if one file's last bytes are followed by another's first.

    pyarrow would apply the last file's index to the first file's data, and lose the rest.
    """
    tail = b""
    while chunk := stored.read(CHUNK_BYTES):
        if seam in chunk or seam in tail + chunk[: len(seam)]:
            raise _joined_files_error(file)
        tail = chunk[-len(seam) :]
    return int(stored.tell())


def _joined_files_error(file: InputFile) -> Error:
    return Error(f"{file.name} is several files joined, as by `cat`; give each with --input")


def _limited(file: InputFile, batch: Any) -> Iterator[Any]:
    """Yield a record batch in slices that are each of limited size when decoded."""
    leaves = (leaf for column in batch.columns for leaf in frames.leaves_of(column))
    size = 0 if len(batch) > _BATCH_ROWS else sum(map(frames.decoded_bytes, leaves))
    if len(batch) > _BATCH_ROWS or (len(batch) > 1 and size > _BATCH_BYTES):
        yield from _limited(file, batch.slice(0, len(batch) // 2))
        yield from _limited(file, batch.slice(len(batch) // 2))
    elif size > MAX_LINE_LENGTH:
        raise Error(f"{file.name} has rows of over 16 MiB; leave out its largest columns")
    else:
        yield batch


def _empty_batch(schema: Any) -> Any:
    """Return a record batch with this schema and no rows."""
    pa = frames.pyarrow()
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def _read(file: InputFile, request: TableRequest, source: Any, name: str) -> Iterator[TableBatch]:
    """Yield an empty batch with the schema, and then the rows that `source` finds in the file."""
    stamps: list[int] = []
    labels: list[int] = []
    schemas: list[TableSchema] = []

    def select_columns(schema: Any) -> list[int]:
        """Note the file's schema, and where its stamps and labels are among the columns read."""
        names, types = unique_names(schema.names), tuple(map(_logical_type_name, schema.types))
        own = stamp_indices(request, schema.names, file.name)
        others = [column_index(label, schema.names, file.name) for label in request.labels]
        read = list(range(len(names))) if request.needs_fields else sorted({*own, *others})
        stamps[:], labels[:] = map(read.index, own), map(read.index, others)
        schemas.append(TableSchema(tuple(names), tuple(names[i] for i in own), "Arrow", types))
        return read

    count = 0
    try:
        for whole in source(file, select_columns):
            whole.validate(full=True)  # pyarrow trusts an IPC file's offsets, and any file's UTF-8
            for batch in _limited(file, whole):
                schema = schemas.pop() if schemas else None
                columns = [_stamps(file, batch, i, count + 1) for i in stamps]
                texts = [_labels(batch.column(i)) for i in labels]
                yield TableBatch(columns, None, texts, {}, batch, bool(schema), schema)
                count += len(batch)
    except (frames.pyarrow().ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise Error(
            f"{file.name} can't be read as {name}; if it is damaged or cut short, copy it again, "
            f"and if pyarrow lacks a column's type, cast that: {error!s:.200}"
        ) from None


def _stamps(file: InputFile, batch: Any, index: int, first_row: int) -> Column:
    """Return a column as stamps, or refuse it if its type may have rounded them, as floats do."""
    pa, column = frames.pyarrow(), frames.decode_dictionary(batch.column(index))
    kind, is_time = column.type, pa.types.is_timestamp(column.type)

    def where(row: int) -> str:
        return f"row {first_row + row}"

    if pa.types.is_integer(kind) or is_time:
        numbers = column.cast("timestamp[ns]").view("int64") if is_time else column
        values = frames.integers_in(numbers)
        mask_byte = DATED + UNIT_DECIMAL_PLACES[kind.unit] if is_time else 0
        found = Column(values, where, _mask(column, mask_byte))
        return unsigned(found) if values.format == "q" else found
    is_exact = pa.types.is_decimal(kind) and 0 <= kind.scale <= 9
    if is_exact or _logical_type_name(kind) in ("string", "null"):
        return parse_cells(_texts(column), where)
    raise Error(
        f"{file.name}'s column {batch.schema.names[index]!r} is of {kind}, which can't hold every "
        "stamp exactly; write it as uint64, from the original log"
    )


def _mask(column: Any, present: int) -> bytes:
    """Return the `Column.mask` of an Arrow array: BLANK for a null, and otherwise `present`."""
    if not column.null_count:
        return bytes([present]) * len(column) if present else b""
    are_null = bytes(column.is_null().cast("uint8").buffers()[1])[: len(column)]
    return are_null.translate(bytes.maketrans(b"\0\1", bytes([present, BLANK])))


def _logical_type_name(kind: Any) -> str:
    """Return a name for an Arrow type that ignores its layout: dictionary, view or large."""
    kind = kind.value_type if frames.pyarrow().types.is_dictionary(kind) else kind
    return str(frames.without_view_type(kind)).replace("large_", "")


def _texts(column: Any) -> list[str]:
    """Return an Arrow array as text, with an empty string for each null."""
    return _printed(column, "", lambda warning: None).texts()


def _labels(column: Any) -> Sequence[str]:
    """Return a column of labels, dictionary-encoded if it holds text or integers."""
    if not (len(column) and _logical_type_name(column.type).startswith(("string", "int", "uint"))):
        return _texts(column)
    # A dictionary column is encoded again, because these rows may use few of its entries.
    entries = getattr(column, "dictionary", None)
    keys = column.cast(frames.without_view_type(column.type)) if entries is None else column.indices
    used = (coded := keys.dictionary_encode(null_encoding="encode")).dictionary
    used = used if entries is None else type(column).from_arrays(used, entries)
    return EncodedLabels(
        _texts(used), bulk.view(coded.indices.buffers()[1], "B").cast("I")[: len(coded)]
    )


def printed_columns(batch: Any, warn: Callable[[str], None]) -> dict[str, Cells]:
    """Return a record batch's columns by name, as 64-bit integers or as text."""
    columns, names = {}, unique_names(batch.schema.names)
    for name, field, column in zip(names, batch.schema, batch.columns, strict=True):
        try:
            columns[name] = _printed_quickly(column, field, warn)
        except frames.pyarrow().ArrowException as error:
            hint = "name the output FILE.arrows, or cast the column"
            raise Error(
                f"the column {name!r:.64} can't be written as text; {hint}: {error!s:.200}"
            ) from None
    return columns


def _printed_quickly(column: Any, field: Any, warn: Callable[[str], None]) -> Cells:
    """As `_printed`, but leave integers to C, and print each different real only once."""
    if not column.null_count and frames.pyarrow().types.is_integer(column.type):
        numbers = frames.integers_in(column)
        return Cells(len(column), CellType.INT, numbers, number_code=numbers.format)
    if str(column.type) != "double":
        return _printed(column, field.name, warn)
    coded = column.dictionary_encode()
    validity, codes = (bytes(each or b"") for each in coded.indices.buffers())
    _, _, values, offsets, *_ = _printed(coded.dictionary, field.name, warn)
    kind = CellType.BARE_REAL if field.metadata == BARE_REALS else CellType.REAL
    return Cells(len(column), kind, values, offsets, validity, codes[: 4 * len(column)])


def _printed(column: Any, name: str, warn: Callable[[str], None]) -> Cells:
    """Return an array as text. Nested values become JSON, and binary values become hexadecimal."""
    pa, is_uuid = frames.pyarrow(), str(column.type) == "extension<arrow.uuid>"
    column = column if is_uuid else frames.decoded(column)
    kind, types = column.type, pa.types
    if (children := frames.children_of(column)) is not None:
        items = [_as_json(child, name, warn) for child in children]
        if types.is_struct(kind):
            keys = [json.dumps(field.name, ensure_ascii=False) + ":" for field in kind]
            rows = zip(*items, strict=True) if items else [()] * len(column)
            texts = ["{" + ",".join(map(str.__add__, keys, row)) + "}" for row in rows]
        else:
            rest = iter(items[0])
            counts = frames.pyarrow(".compute").list_value_length(frames.as_list(column))
            texts = ["[" + ",".join(islice(rest, n or 0)) + "]" for n in counts.to_pylist()]
        return Cells.of(list(map(mul, texts, column.is_valid().to_pylist())), CellType.JSON)
    if is_uuid or ("binary" in str(kind) and not kind.num_fields):
        values = column.to_pylist()
        texts = ["" if v is None else v.hex() if isinstance(v, bytes) else str(v) for v in values]
        validity = column.is_valid().buffers()[1] if column.null_count else b""
        return Cells.of(texts, CellType.TEXT)._replace(validity=validity)
    cell_type = _CELL_TYPES.get(str(kind).rstrip("0123456789"), CellType.TEXT)
    # The copy of a slice has buffers that begin at its first row.
    text = pa.concat_arrays([column.cast(pa.string())])
    validity, offsets, data = (bytes(each or b"") for each in text.buffers())
    if types.is_temporal(kind) and b"<" in data:
        warn(f"times in {name!r:.64} that are no dates became <value out of range: NUMBER>")
    return Cells(len(text), cell_type, data, offsets[: 4 * len(text) + 4].ljust(4, b"\0"), validity)


def _as_json(column: Any, name: str, warn: Callable[[str], None]) -> list[str]:
    """Return each value of an array as JSON."""
    warn_of_nan(name, cells := _printed(column, name, warn), warn)
    text = RowText.new(cells.length, JSON_SYNTAX).with_cells([("", cells)]).decode()
    return [line.removeprefix('"":') for line in text.split("\n")[:-1]]


def warn_of_nan(name: str, cells: Cells, warn: Callable[[str], None]) -> None:
    """Warn if a printed column has NaN or an infinity, which JSON lacks."""
    if cells.type in (CellType.REAL, CellType.BARE_REAL) and b"n" in cells.values:
        warn(f"JSON has no NaN or infinity, so those in {name!r:.64} became null")


PARQUET = TableFormat(
    "parquet",
    lambda file: file.head.startswith(_PARQUET),
    lambda file, request, _: _read(file, request, _parquet_batches, "Parquet"),
    is_text=False,
    written_as=".parquet",
)
ARROW = TableFormat(
    "arrow",
    lambda file: file.head.startswith((_IPC_FILE, _IPC_STREAM)),
    lambda file, request, _: _read(file, request, _ipc_batches, "Arrow"),
    is_text=False,
    written_as=".arrow",
)
