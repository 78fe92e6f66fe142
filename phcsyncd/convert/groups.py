"""Sorts a batch's rows into groups by a column of text, such as one that names their clocks."""

import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND, NO_TIME, Times, joined
from phcsyncd.columns import INVALID, Column
from phcsyncd.convert.converter import Conversion, Converter, OpenStore, Stamps, convert_batch
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.formats.codec import Coded
from phcsyncd.native import bulk
from phcsyncd.reader.store import Store

#: Each name is sought in the history, so a column of other text must soon be seen for what it is.
#: An alignment may have this many.
MAX_CLOCKS = 4096

_UNNAMED = "it names no clock; fill in its cell of --clock-column"


def as_label(cell: str) -> str:
    """Neither the spaces around it count, nor how its accents are stored."""
    return unicodedata.normalize("NFC", cell.strip())


class Labels(dict[str, int]):
    """Numbers the different cells of a column, from 0."""

    def __init__(self, option: str, most: int) -> None:
        self._option, self._most = option, most
        self.names: list[str] = []

    def __missing__(self, cell: str) -> int:
        if (label := as_label(cell)) != cell:
            return self[label]
        if len(self.names) == self._most:
            raise Error(
                f"the column of {self._option} has over {self._most} different values; "
                "is it the right one?"
            )
        self[cell] = len(self.names)
        self.names.append(cell)
        return self[cell]

    def codes(self, cells: Sequence[str]) -> bulk.Integers:
        if isinstance(cells, Coded):
            return bulk.take(self.codes(cells.texts), cells.indices)
        return array("I", map(self.__getitem__, cells))

    def group(self, codes: bulk.Integers) -> bulk.Groups:
        return bulk.group_rows(codes, len(self.names))

    def lookalikes(self) -> tuple[str, str] | None:
        """Two names that differ only in letter case or width, and so may be meant as one."""
        seen: dict[str, str] = {}
        for name in self.names:
            first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
            if first != name:
                return first, name
        return None


class OneClock:
    """The converters of the columns that share a clock, by the columns' numbers."""

    def __init__(self, store: Store, how: Conversion, tally: Tally) -> None:
        self.store = store
        self.converters: dict[int, Converter] = defaultdict(lambda: Converter(store, how, tally))


class RowClocks:
    """Finds the clock that each row names."""

    def __init__(self, open_store: OpenStore, how: Conversion, tally: Tally) -> None:
        self._open_store, self._how, self._tally = open_store, how, tally
        self._labels = Labels("--clock-column", MAX_CLOCKS)
        #: By the labels' numbers; or why there is none.
        self._clocks: dict[int, OneClock | str] = {}

    def split(self, cells: Sequence[str]) -> bulk.Groups:
        return self._labels.group(self._labels.codes(cells))

    def store(self, code: int) -> Store | None:
        clock = self._clock(code)
        return None if isinstance(clock, str) else clock.store

    def share(self, code: int, number: int, column: Column, rows: bulk.Integers) -> Stamps | Times:
        """Return a group's stamps of a column, or their refusals if it names no clock."""
        if isinstance(clock := self._clock(code), str):
            return self._refuse(column.take(rows), clock)
        return Stamps(clock.converters[number], column.take(rows), rows)

    def _clock(self, code: int) -> OneClock | str:
        if code not in self._clocks:
            name = self._labels.names[code]
            try:
                self._clocks[code] = OneClock(self._open_store(name), self._how, self._tally)
            except NoSuchClock as error:
                self._clocks[code] = str(error) if name else _UNNAMED
        return self._clocks[code]

    def _refuse(self, column: Column, why: str) -> Times:
        """A blank stamp needs no clock."""
        count, column = len(column.values), column.for_clock(counts_time=True)
        times = Times(count)
        times.time_ns[:], times.bound_ns[:] = (array("q", [n]) * count for n in (NO_TIME, NO_BOUND))
        times.status[:] = bytes([INVALID]) * count
        bulk.overlay(times.status, column.mask)
        if (row := (column.mask or bytes(1)).find(0)) >= 0:
            self._tally.warn("row's clock", f"{column.where(row)}: {why}")
        self._tally.note(*column.reasons)
        self._tally.add(times.status.tobytes())
        return times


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


class TableConverter:
    """Converts one table's columns, each on its clock."""

    def __init__(self, clocks: TableClocks, how: Conversion, tally: Tally) -> None:
        self._stores, self._log = clocks.stores, how.new_log(tally)
        self._clocks = {store: OneClock(store, how, tally) for store in clocks.stores if store}
        self.by_row = clocks.by_row and RowClocks(clocks.by_row.open_store, how, tally)

    def convert(self, columns: Sequence[Column], labels: Sequence[Sequence[str]]) -> list[Times]:
        """The first of the labels are the rows' clocks, if they have their own."""
        stores = self._stores
        if 0 < len(columns) < len(stores) and len(set(stores)) > 1:
            raise Error("a column is asked for twice, and so may have two clocks; give it once")
        groups = self.by_row.split(labels[0] if labels else ()) if self.by_row else None
        shares: list[list[Stamps | Times]] = []
        for number, (column, store) in enumerate(zip(columns, stores, strict=False)):
            if store:
                shares.append([Stamps(self._clocks[store].converters[number], column)])
            else:
                assert self.by_row and groups
                share = self.by_row.share
                shares.append([share(c, number, column, rows) for c, rows in groups.rows.items()])
        stamps = [share for its in shares for share in its if isinstance(share, Stamps)]
        converted = iter(convert_batch(self._log, stamps))
        answers = []
        for store, its in zip(stores, shares, strict=False):
            parts = [next(converted) if isinstance(share, Stamps) else share for share in its]
            answers.append(
                picked(joined(parts), groups.places) if groups and not store else parts[0]
            )
        return answers


def picked(times: Times, rows: bulk.Integers) -> Times:
    picked = Times(len(rows))
    for field in ("time_ns", "bound_ns", "status", "epoch"):
        getattr(picked, field)[:] = bulk.take(getattr(times, field), rows)
    return picked
