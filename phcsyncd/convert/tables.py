"""Converts tables, as a stream, and has them written as they came or in another format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import OpenStore
from phcsyncd.convert.converter import Conversion, OneClock
from phcsyncd.convert.groups import RowClocks
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.added import Added
from phcsyncd.formats.codec import Piece, TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.rewriting import Extended, rewrite
from phcsyncd.formats.shapes import OneShape


class ClockColumn(NamedTuple):
    """A column that names each row's clock."""

    name: str
    open_store: OpenStore


class TableClocks(NamedTuple):
    #: With none, the format's default.
    columns: Sequence[str]
    #: One for each of those, and at least one. None is the row's own.
    stores: Sequence[Store | None]
    by_row: ClockColumn | None = None

    @property
    def labels(self) -> list[str]:
        return [self.by_row.name] if self.by_row else []


class Table(NamedTuple):
    """One input. It is read to its end before the next is asked for."""

    file: InputFile
    codec: TableFormat
    how: Conversion


def convert_tables(
    tables: Iterable[Table], clocks: TableClocks, writer: str, tally: Tally
) -> Iterator[Piece]:
    """`writer` is from `writer_for`."""
    wanted = Wanted(clocks.columns, True, not writer, clocks.labels)
    return rewrite(_converted(tables, wanted, clocks, tally), wanted.addition, writer)


def _converted(
    tables: Iterable[Table], wanted: Wanted, clocks: TableClocks, tally: Tally
) -> Iterator[Extended]:
    shapes = OneShape("give a folder as --output")
    for file, codec, how in tables:
        converter = TableConverter(clocks, how, tally)
        for batch in codec.read(file, wanted, tally.reject):
            shapes.check(file.name, batch.shape)
            answers = converter.convert(batch.columns, batch.labels)
            yield Extended(file, codec, batch, list(map(Added.of, answers)))


class TableConverter:
    """Converts one table's columns, each on its clock."""

    def __init__(self, clocks: TableClocks, how: Conversion, tally: Tally) -> None:
        self._stores = clocks.stores
        self._clocks = {store: OneClock(store, how, tally) for store in clocks.stores if store}
        self.by_row = clocks.by_row and RowClocks(clocks.by_row.open_store, how, tally)

    def convert(self, columns: Sequence[Column], labels: Sequence[Sequence[str]]) -> list[Times]:
        """The first of the labels are the rows' clocks, if they have their own."""
        stores = self._stores
        if 0 < len(columns) < len(stores) and len(set(stores)) > 1:
            raise Error("a column is asked for twice, and so may have two clocks; give it once")
        answers: dict[int, Times] = {}
        for store in dict.fromkeys(stores):
            indices = [i for i in range(len(columns)) if stores[i] is store]
            its = [columns[i] for i in indices]
            if store:
                answers.update(zip(indices, self._clocks[store].convert(its), strict=True))
            elif self.by_row:
                found = self.by_row.convert(self.by_row.split(labels[0] if labels else ()), its)
                answers.update(zip(indices, found, strict=True))
        return [answers[i] for i in range(len(columns))]
