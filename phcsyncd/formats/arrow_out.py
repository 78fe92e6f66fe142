"""Writes a table that was read in any format as Parquet, or as Arrow's IPC file or stream.

Columns that came from Arrow or Parquet keep their types, and pyarrow parses those that were text.
It writes into a buffer, which is emptied after each row group, so that the output can be streamed.
"""

import io
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from struct import calcsize
from typing import Any

from phcsyncd import frames
from phcsyncd.errors import Error
from phcsyncd.formats.arrow import BARE_REALS
from phcsyncd.formats.cells import Cells, CellType
from phcsyncd.formats.codec import OutputChunk
from phcsyncd.formats.fields import AXIS_SUFFIX, OutputBatch, OutputTable, with_inferred_types

#: A row group is written as soon as it reaches this many rows or this many bytes.
_GROUP_ROWS, _GROUP_BYTES = 1 << 20, 1 << 25
_LARGE_DICTIONARY = 1 << 14
_TYPE_NAMES = {CellType.INT: "int64", CellType.UINT: "uint64", CellType.BOOL: "bool"}
_TYPE_NAMES |= dict.fromkeys([CellType.REAL, CellType.BARE_REAL], "float64")


class _OutputBuffer(io.BytesIO):
    """A file object that collects what pyarrow writes, until `take` removes it."""

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def write_parquet(table: OutputTable) -> Iterator[OutputChunk]:
    """Yield the bytes of a Parquet file that holds the table."""

    def open_writer(out: _OutputBuffer, schema: Any) -> Any:
        # Stamps and times seldom repeat, so their differences are smaller than a dictionary of
        # them, and are several times as fast to write. A dotted name may also mean a nested field.
        others = {f.name for f in schema if str(f.type) not in ("int64", "uint64") or "." in f.name}
        deltas = dict.fromkeys(set(schema.names) - others, "DELTA_BINARY_PACKED")
        return frames.pyarrow(".parquet").ParquetWriter(
            out,
            schema,
            use_dictionary=list(others),
            column_encoding=deltas,
            write_page_checksum=True,
            write_batch_size=1 << 14,
        )

    return _write(table, open_writer)


def write_ipc_file(table: OutputTable) -> Iterator[OutputChunk]:
    """Yield the bytes of an Arrow IPC file, also known as Feather, that holds the table."""
    return _write(table, frames.pyarrow(".ipc").new_file, has_fixed_dictionaries=True)


def write_ipc_stream(table: OutputTable) -> Iterator[OutputChunk]:
    """Yield the bytes of an Arrow IPC stream that holds the table."""
    return _write(table, frames.pyarrow(".ipc").new_stream)


def _write(
    table: OutputTable,
    open_writer: Callable[[_OutputBuffer, Any], Any],
    has_fixed_dictionaries: bool = False,
) -> Iterator[OutputChunk]:
    """Write the table in row groups, and yield the output after each group.

    `open_writer` takes a file object and a schema, and returns pyarrow's writer.
    `has_fixed_dictionaries` says that the format cannot change a dictionary between batches.
    """
    pa, out, batches = frames.pyarrow(), _OutputBuffer(), with_inferred_types(table)
    first, group, rows, size = next(batches), [], 0, 0
    try:
        schema = _schema(table, first, has_fixed_dictionaries)
        with open_writer(out, schema) as writer:
            for batch in filter(lambda each: each.length, chain([first], batches)):
                columns = list(map(_cast, _arrays(batch), schema.types))
                group.append(pa.RecordBatch.from_arrays(columns, schema=schema))
                rows, size = rows + batch.length, size + group[-1].nbytes
                if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, rows, size = [], 0, 0
                    yield out.take()
            if group:
                writer.write_table(pa.Table.from_batches(group))
    except pa.ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise Error(
            f"a column can't be written in this format; name the output FILE.arrows: {error!s:.200}"
        ) from None
    yield out.take()


def _schema(table: OutputTable, first: OutputBatch, is_fixed: bool) -> Any:
    """Return the output's Arrow schema, from the first batch.

    All columns are nullable, and the metadata tells pandas to keep integer columns with nulls as
    integers, because floats would round them. A dictionary of the input or of axes may grow in
    later batches, so it gets 32-bit indices, or is decoded if it `is_fixed` in the format.
    """
    pa = frames.pyarrow()

    def new_field(name: str, cells: Cells) -> Any:
        metadata = BARE_REALS if cells.type is CellType.BARE_REAL else None
        return pa.field(name, _array(cells).type, metadata=metadata)

    def widened(field: Any) -> Any:
        kind = frames.without_view_type(field.type)  # a slice of views has all the batch's text
        is_status = field.name in first.added and not field.name.endswith(AXIS_SUFFIX)
        if pa.types.is_dictionary(kind) and not is_status:
            values = frames.without_view_type(kind.value_type)
            kind = values if is_fixed else pa.dictionary("int32", values, kind.ordered)
        return field.with_type(kind).with_nullable(True)

    given = pa.schema([]) if first.record_batch is None else first.record_batch.schema
    new = (new_field(*each) for each in chain(first.fields.items(), first.added.items()))
    schema = pa.schema(map(widened, chain(given, new)), given.metadata)
    parsed = (name for name, cells in first.fields.items() if not cells.number_code)
    return frames.with_nullable_integers(schema, {*parsed, *table.stamps, *first.added})


def _arrays(batch: OutputBatch) -> list[Any]:
    """Return the original and the added columns as Arrow arrays."""
    given = [] if batch.record_batch is None else batch.record_batch.columns
    return [*given, *map(_array, chain(batch.fields.values(), batch.added.values()))]


def _array(cells: Cells) -> Any:
    """Return a column as an Arrow array, without `pyarrow.array`, which imports pandas."""
    pa, code = frames.pyarrow(), cells.number_code
    values, validity = pa.py_buffer(cells.values), pa.py_buffer(cells.validity) or None
    if code:
        base = "float" if code in "fd" else "uint" if code.isupper() else "int"
        kind = pa.type_for_alias(f"{base}{8 * calcsize(code)}")
        return pa.Array.from_buffers(kind, cells.length, [validity, values])
    count, offsets = len(cells.offsets) // 4 - 1, pa.py_buffer(cells.offsets)
    if count == cells.length and not cells.codes:
        texts = pa.StringArray.from_buffers(count, offsets, values, validity)
        name = _TYPE_NAMES.get(cells.type)
        return texts if not name else texts.cast(name) if cells.values else _nulls(count, name)
    kind = pa.int8() if len(cells.codes) == cells.length else pa.int32()
    codes = pa.Array.from_buffers(kind, cells.length, [validity, pa.py_buffer(cells.codes)])
    words = pa.StringArray.from_buffers(count, offsets, values)
    return pa.DictionaryArray.from_arrays(codes, words, safe=False)


@lru_cache(len(_TYPE_NAMES))
def _nulls(length: int, kind: str) -> Any:
    """Return an array of nulls. It is shared, as a batch may lack thousands of JSON keys."""
    return frames.pyarrow().nulls(length, kind)


def _cast(column: Any, kind: Any) -> Any:
    """Return an array as the type `kind`, encoding or decoding a dictionary if necessary."""
    if not frames.pyarrow().types.is_dictionary(kind):
        return frames.decode_dictionary(column).cast(kind) if column.type != kind else column
    # Each row group would repeat the whole of a large dictionary, so it gets only its own entries.
    entries = getattr(column, "dictionary", None)
    if entries is None or (len(entries) > _LARGE_DICTIONARY and not kind.ordered):
        column = frames.decode_dictionary(column).cast(kind.value_type).dictionary_encode()
    return column if column.type == kind else column.cast(kind)
