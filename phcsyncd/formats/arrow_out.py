"""Writes a table of any format as Parquet, or as Arrow's IPC file or stream, through pyarrow."""

import io
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from phcsyncd import frames
from phcsyncd.answers import NO_TIME
from phcsyncd.errors import Error
from phcsyncd.formats.added import AXIS_SUFFIX, TIME_SUFFIX, has_blanks
from phcsyncd.formats.codec import Piece
from phcsyncd.formats.fields import Field, Kind, Rows, settled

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
    return frames.keeping_integers(schema, {*unsure, *added})


def _roomy(kind: Any, has_fixed_dictionaries: bool) -> Any:
    """A type that will also hold the later batches, whose dictionaries may be other and larger."""
    pa = frames.pyarrow()
    if not pa.types.is_dictionary(kind):
        return kind
    values = frames.unviewed(kind.value_type)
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
    return (column if is_dictionary(kind) else frames.decoded(column)).cast(kind)


def _added(rows: Rows) -> dict[str, Any]:
    pa = frames.pyarrow()
    added: dict[str, Any] = {}
    for stem, (numbers, status, axes, axis_codes) in rows.added.items():
        columns = [_with_nulls(each, numbers[0]) for each in numbers]
        columns.append(frames.arrow_words(status.tobytes(), rows.addition.words))
        if rows.addition.has_axis:
            codes = frames.over(memoryview(axis_codes), pa.int32(), columns[0].buffers()[0])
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
        return frames.over(numbers, pa.int64())
    compute, blank = frames.pyarrow(".compute"), frames.over(array("q", [NO_TIME]), pa.int64())[0]
    are_given = (
        compute.not_equal(frames.over(each, pa.int64()), blank) for each in (numbers, firsts)
    )
    return frames.over(numbers, pa.int64(), compute.and_(*are_given).buffers()[1])


def _array(field: Field) -> Any:
    pa = frames.pyarrow()
    if (numbers := field.numbers) is not None:
        base = (
            "float" if field.kind is Kind.REAL else "uint" if numbers.typecode.isupper() else "int"
        )
        return frames.over(numbers, pa.type_for_alias(f"{base}{8 * numbers.itemsize}"))
    return pa.array(field.texts(), pa.string()).cast(_TYPES.get(field.kind, "string"))
