"""Converts tables, as a stream, and has them written as they came or in another format."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.groups import TableClocks
from phcsyncd.convert.meaning import (
    Converted,
    Meaning,
    StampColumns,
    added_cells,
    with_final_bounds,
)
from phcsyncd.convert.tally import Tally
from phcsyncd.formats.codec import Batch, Piece, TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.rewriting import Extended, OneShape, rewrite


class Table(NamedTuple):
    """One input. It is read to its end before the next is asked for."""

    file: InputFile
    codec: TableFormat
    how: Conversion


def convert_tables(
    tables: Iterable[Table], clocks: TableClocks, writer: str, tally: Tally, meaning: Meaning
) -> Iterator[Piece]:
    """`writer` is from `writer_for`."""
    wanted = Wanted(clocks.columns, True, not writer, clocks.labels)
    shapes = OneShape("give a folder as --output")

    def converted(table: Table) -> Iterator[tuple[Batch, list[Converted]]]:
        columns = StampColumns(clocks, table.how, tally, meaning)
        for batch in table.codec.read(table.file, wanted, tally.reject):
            shapes.check(table.file.name, batch.shape)
            if batch.shape:
                columns.names = batch.shape.stamps
            yield batch, columns.convert(batch.columns, batch.labels)

    extended = (
        Extended(table.file, table.codec, batch, added_cells(columns, meaning.axes))
        for table in tables
        for batch, columns in with_final_bounds(converted(table), table.file.is_idle)
    )
    return rewrite(extended, wanted.addition, writer)
