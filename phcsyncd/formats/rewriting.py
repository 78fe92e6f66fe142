"""Writes tables with their added columns, in their own format or in another.

Several inputs can be concatenated in one output, under the header of the first. `SchemaChecker`
refuses inputs whose columns would not line up.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.formats.codec import OutputChunk, TableBatch, TableSchema
from phcsyncd.formats.fields import AddedCells, AddedColumns, OutputBatch, OutputTable
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import WRITERS


class SchemaChecker:
    """Checks that every table of one output has the same schema as the first.

    `hint` ends the error message, and tells the user what to do instead.
    """

    def __init__(self, hint: str) -> None:
        self._hint = hint
        self._first: tuple[str, TableSchema] | None = None

    def check(self, name: str, table_schema: TableSchema | None) -> None:
        """Raise an Error that names the first difference, if the file `name` has another schema.

        The schema may be None, as it is in most batches, and is then ignored.
        """
        if table_schema is None:
            return
        first_name, first = self._first = self._first or (name, table_schema)
        if table_schema != first:
            properties = zip(_describe_schema(table_schema), _describe_schema(first), strict=False)
            this_has, first_has = next((a, b) for a, b in properties if a != b)
            raise Error(
                f"{name} {this_has:.100}, but {first_name} {first_has:.100}; "
                f"only tables of one shape can share an output, so {self._hint}"
            )


def _describe_schema(table_schema: TableSchema) -> Iterator[str]:
    """Yield a phrase for each property of a schema, so that a message can quote a difference."""
    yield f"is {table_schema.format_description}"
    yield f"has {len(table_schema.columns)} columns"
    yield from (f"has {name!r} as column {n}" for n, name in enumerate(table_schema.columns, 1))
    yield from (
        f"has {name!r} as {kind}"
        for name, kind in zip(table_schema.columns, table_schema.types, strict=False)
    )
    yield f"has stamps in {', '.join(table_schema.stamps)}"


class ExtendedBatch(NamedTuple):
    """A batch with its added cells, one set for each prefix, and the input that it came from."""

    file: InputFile
    batch: TableBatch
    added: Sequence[AddedCells]


def rewrite(
    batches: Iterator[ExtendedBatch],
    addition: AddedColumns,
    writer: str,
    warn: Callable[[str], None],
) -> Iterator[OutputChunk]:
    """Yield the chunks of an output that holds all the batches, under the first table's header.

    `writer` is a key of WRITERS, or "" for their own format.
    """
    batches = _without_later_headers(batches)
    if writer:
        yield from WRITERS[writer](_as_output_table(batches, addition, cache(warn)))
    else:
        yield from _in_own_format(batches, addition)


def _without_later_headers(batches: Iterator[ExtendedBatch]) -> Iterator[ExtendedBatch]:
    """Yield the batches, except for the titles and headers of every file after the first."""
    first = None
    for each in batches:
        first = first or each.file
        if each.file is first or not each.batch.is_head:
            yield each


def _in_own_format(
    batches: Iterator[ExtendedBatch], addition: AddedColumns
) -> Iterator[OutputChunk]:
    """Yield each batch's original lines with the added cells in them, in the file's encoding.

    The first file's BOM is kept, and a newline is added between files where the earlier lacks one.
    """
    last, is_ended, stamps = None, True, tuple[str, ...]()
    for file, batch, added in batches:
        assert batch.rows, "the schema check admits only formats that have lines"
        stamps = batch.table_schema.stamps if batch.table_schema else stamps
        chunk = batch.rows.with_cells(addition.columns(stamps, added).items())
        if last is None:
            yield file.encoding.bom
        elif last is not file and not is_ended:
            is_ended = True
            yield file.encode("\n")
        last = file
        if chunk:
            is_ended = chunk.endswith((b"\r", b"\n"))
            yield file.encode(file.decode(chunk)) if file.encoding.is_wide else chunk


def _as_output_table(
    batches: Iterator[ExtendedBatch], addition: AddedColumns, warn: Callable[[str], None]
) -> OutputTable:
    """Return the batches in the form that the writers take, starting at the one with the schema."""
    head = next(each for each in batches if each.batch.table_schema)
    assert head.batch.table_schema
    names, stamps, _, types = head.batch.table_schema
    output_batches = (
        OutputBatch(batch.fields, addition.columns(stamps, added), batch.record_batch)
        for _, batch, added in chain([head], batches)
    )
    return OutputTable(output_batches, stamps, bool(names), bool(types), warn)
