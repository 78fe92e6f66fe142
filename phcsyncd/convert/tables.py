"""Converts tables, as a stream, and has them written as they came or in another format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import OpenStore
from phcsyncd.convert.converter import Conversion, OneClock
from phcsyncd.convert.groups import RowClocks
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Piece, TableFormat, Wanted
from phcsyncd.formats.fields import Rows
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import WRITERS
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


def writer_for(table: Table, suffix: str) -> str:
    """The one of WRITERS that an output with this suffix needs, or "" for the table's own way."""
    file, codec, _ = table
    if suffix not in WRITERS:
        return codec.written_as
    is_own = not codec.written_as and (suffix == file.suffix or codec.renders_as(file, suffix))
    return "" if is_own else suffix


def convert_tables(
    tables: Iterable[Table], clocks: TableClocks, writer: str, tally: Tally
) -> Iterator[Piece]:
    """Tables of one shape, one after another, under the first one's head."""
    wanted = Wanted(clocks.columns, True, not writer, clocks.labels)
    answered = _in_turn(tables, wanted, clocks, tally)
    return WRITERS[writer](_as_rows(answered)) if writer else _as_they_came(answered)


class _Answered(NamedTuple):
    table: Table
    batch: Batch
    answers: Sequence[Times]


def _in_turn(
    tables: Iterable[Table], wanted: Wanted, clocks: TableClocks, tally: Tally
) -> Iterator[_Answered]:
    shapes = OneShape("give a folder as --output")
    for number, table in enumerate(tables):
        converter = TableConverter(clocks, table.how, tally)
        for batch in table.codec.read(table.file, wanted, tally.reject):
            shapes.check(table.file.name, batch.shape)
            if not (number and batch.is_head):
                yield _Answered(table, batch, converter.convert(batch.columns, batch.labels))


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


def _as_they_came(answered: Iterator[_Answered]) -> Iterator[Piece]:
    file, is_ended = None, True
    for table, batch, answers in answered:
        assert batch.render, "only a format that renders has the shape of one"
        piece = batch.render(answers)
        if file is None and table.codec.is_text:
            yield table.file.encoding.bom
        elif file is not table.file and not is_ended:
            is_ended = True
            yield table.file.encode("\n")
        file = table.file
        if piece:
            is_ended = piece.endswith(tuple(map(file.encode, "\r\n")))
            yield piece


def _as_rows(answered: Iterator[_Answered]) -> Iterator[Rows]:
    head = next((each for each in answered if each.batch.shape), None)
    if not (head and head.batch.shape):
        raise Error("this format can't be written as another; give --output no other's extension")
    for _, batch, answers in chain([head], answered):
        fields = batch.fields() if batch.fields else []
        yield Rows(
            fields, dict(zip(head.batch.shape.stamps, answers, strict=True)), batch.record_batch
        )
