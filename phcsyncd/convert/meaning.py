"""Converts columns with what their numbers mean: their unit, their resolution and their axis."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import DOTTED, Column, rows_with
from phcsyncd.convert import units
from phcsyncd.convert.axes import Axes
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.groups import MAX_CLOCKS, Labels, TableClocks, TableConverter
from phcsyncd.convert.resolution import ClockFacts, Resolution, Sampled, Stated
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Coded
from phcsyncd.formats.fields import Added
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader import lookup
from phcsyncd.reader.store import Store, coverage_of
from phcsyncd.status import Status

#: So many batches may wait for the rows that show whether their stamps are coarse.
_MOST_WAITING = 8
_HAS_TIME = bytes(0 < status <= Status.STEPPED for status in range(256))

_Batch = TypeVar("_Batch")


class Meaning(NamedTuple):
    stated: Stated
    axes: Axes


class Codes(NamedTuple):
    """A column with few different values, which mostly has only one."""

    values: Sequence[int]
    #: Each row's index into the values.
    places: Integers

    def mapped(self, table: Sequence[int]) -> "Codes":
        return Codes([table[value] for value in self.values], self.places)

    def by_row(self) -> Integers:
        values = array("I", self.values)
        return values * len(self.places) if len(values) == 1 else bulk.take(values, self.places)


def facts_of(store: Store) -> ClockFacts:
    return ClockFacts(
        store.is_phc(), store.tick_ns, partial(coverage_of, store), partial(lookup.convert, store)
    )


def check_unit(stated: Stated, any_counts_time: bool) -> None:
    if stated.unit not in (None, "ns") and (stated.is_packed or not any_counts_time):
        what = "packed stamps" if stated.is_packed else "a counter's cycles"
        raise Error(f"--unit is for times, such as a PHC's, and these are {what}; leave it out")


def tell_of_step(tally: Tally, name: str, clock: str, text: str) -> None:
    tally.warn(f"resolution of {name}", f"the stamps of {name!r:.64}{clock} {text}")


class Part:
    """Those of a batch's stamps that are in one column and on one clock."""

    def __init__(
        self, column: Column, resolution: Resolution | None, stated: Stated, is_read: bool = False
    ) -> None:
        """Read it in its unit, unless `is_read`. Rows with no clock have no resolution."""
        self._resolution, self._sampled = resolution, Sampled(0, is_small=False)
        self._short_ns: Integers | None = None
        self.column, self._has_fractions = column, False
        if not (resolution and resolution.clock.counts_time) or stated.is_packed or is_read:
            return
        whole, places = column.with_short_times()
        if stated.unit == "s" and DOTTED in whole.mask:
            self._has_fractions = True
            places |= dict.fromkeys(rows_with(0, whole.mask), 0)
        if coverage := resolution.clock.coverage:
            self.column = units.as_phc_times(whole, stated.unit, coverage)
        else:
            self.column = units.as_dates(whole, stated.unit)
        if places:
            self._short_ns = resolution.of_short_times(self.column, places)

    def observe(self, statuses: bytes) -> None:
        if self._resolution:
            is_uniform = statuses == statuses[:1] * len(statuses)  # which is quicker to translate
            has_time = (statuses[:1] if is_uniform else statuses).translate(_HAS_TIME)
            has_time *= len(statuses) if is_uniform else 1
            self._sampled = self._resolution.observe(self.column.values, has_time)

    @property
    def is_undecided(self) -> bool:
        return bool(self._resolution and self._resolution.is_undecided(self._sampled))

    def widening_ns(self, is_whole: bool, times: Times) -> "Integers | None":
        """Return what each row's bound gains, or None if none gains. The times are the batch's."""
        if not self._resolution:
            return None
        each_ns = self._resolution.widening_ns(self._sampled, is_whole, self._has_fractions)
        if self._short_ns is not None:
            widening_ns = array("q", (max(each_ns, own_ns) for own_ns in self._short_ns))
        elif each_ns:
            widening_ns = array("q", [each_ns]) * len(self.column.values)
        else:
            return None
        if (timed := bulk.outline(times.time_ns, NO_TIME)).present:
            self._resolution.add_slews(widening_ns, self.column.values, timed.least, timed.most)
        return widening_ns


class Converted:
    """One column of a batch, with its answers."""

    def __init__(
        self,
        column: Column,
        times: Times,
        parts: Sequence[tuple[Store | None, Part]],
        groups: bulk.Groups | None = None,
    ) -> None:
        """With a clock for each row, there is a part for each of the groups."""
        self.column, self.times, self.parts, self.groups = column, times, parts, groups
        #: What `widen` added to each bound, if anything.
        self.widening_ns: Integers | None = None
        for (_, part), statuses in zip(parts, self._split(times.status), strict=True):
            part.observe(statuses.tobytes())

    def _split(self, field: memoryview) -> list[memoryview]:
        if not self.groups:
            return [field]
        return [bulk.take(field, rows) for rows in self.groups.rows.values()]

    def epoch_codes(self, axes: Axes) -> Codes:
        """Return each row's index into `axes.epochs`."""
        found = []
        for (store, _), epochs in zip(self.parts, self._split(self.times.epoch), strict=True):
            distinct, places = bulk.number_values(epochs)
            found.append(Codes([axes.epoch_code(store, epoch) for epoch in distinct], places))
        if not self.groups:
            return found[0]
        rows = bulk.view(b"".join(each.by_row() for each in found), "I")
        distinct, places = bulk.number_values(bulk.take(rows, self.groups.places))
        return Codes(list(distinct), places)

    def widen(self, is_whole: bool) -> None:
        found = [part.widening_ns(is_whole, self.times) for _, part in self.parts]
        if all(each is None for each in found):
            return
        joined = b"".join(
            bytes(8 * len(part.column.values)) if each is None else each
            for (_, part), each in zip(self.parts, found, strict=True)
        )
        added_ns = bulk.view(joined, "q")
        self.widening_ns = bulk.take(added_ns, self.groups.places) if self.groups else added_ns
        sums_ns = bulk.add_bounds(self.times.bound_ns, self.widening_ns)
        self.times.bound_ns[:] = bulk.view(sums_ns, "q")


def added_cells(columns: Sequence[Converted], axes: Axes) -> list[Added]:
    """Return the cells that a batch's columns gain in a table."""
    epoch_codes = [column.epoch_codes(axes) for column in columns]
    # The first axis is that of rows with no time. Their cells are blank whatever their code.
    texts, codes = axes.texts[1:] or [""], [max(n - 1, 0) for n in axes.axis_of_epoch]
    return [
        Added((c.times.time_ns, c.times.bound_ns), c.times.status, texts, own)
        for c, own in zip(columns, (e.mapped(codes).by_row() for e in epoch_codes), strict=True)
    ]


def with_final_bounds(
    batches: Iterable[tuple[_Batch, list[Converted]]], is_idle: Callable[[], bool]
) -> Iterator[tuple[_Batch, list[Converted]]]:
    """Widen each batch's bounds by its columns' steps.

    A batch with too few values to show its step waits for the next ones. If those are slow to
    come, it is not held up, but gets the coarsest step that its values allow.
    """
    waiting: list[tuple[_Batch, list[Converted]]] = []

    def release(is_whole: bool) -> Iterator[tuple[_Batch, list[Converted]]]:
        while waiting:
            for column in waiting[0][1]:
                column.widen(is_whole)
            yield waiting.pop(0)

    for batch in batches:
        waiting.append(batch)
        parts = (part for _, columns in waiting for each in columns for _, part in each.parts)
        if len(waiting) == _MOST_WAITING or not any(p.is_undecided for p in parts) or is_idle():
            yield from release(is_whole=False)
    yield from release(is_whole=True)


class StampColumns:
    """Converts one table's columns of stamps. Pass its batches through `with_final_bounds`."""

    def __init__(
        self, clocks: TableClocks, how: Conversion, tally: Tally, meaning: Meaning
    ) -> None:
        self._converter, self._stores = TableConverter(clocks, how, tally), clocks.stores
        self._tally, self._stated = tally, meaning.stated
        self._labels = Labels("--clock-column", MAX_CLOCKS)
        self._resolutions: dict[tuple[int, Store], Resolution] = {}
        #: What messages call the columns.
        self.names: Sequence[str] = ()

    def convert(
        self, columns: Sequence[Column], labels: Sequence[Sequence[str]]
    ) -> list[Converted]:
        """The first of the labels are the rows' clocks, if they have their own."""
        by_row, groups = self._converter.by_row, None
        if by_row and labels and len(labels[0]):
            # The cells are looked up once here, so that splitting them again costs little.
            codes = self._labels.codes(labels[0])
            labels = [Coded(list(self._labels.names), codes)]
            groups = by_row.split(labels[0])
        prepared: list[tuple[Column, list[tuple[Store | None, Part]], bulk.Groups | None]] = []
        for i, (column, store) in enumerate(zip(columns, self._stores, strict=False)):
            if store or not (by_row and groups):
                part = self._part(i, column, store)
                prepared.append((part.column, [(store, part)], None))
                continue
            taken = {by_code: column.take(rows) for by_code, rows in groups.rows.items()}
            stores = map(by_row.store, taken)
            parts = [(s, self._part(i, c, s)) for s, c in zip(stores, taken.values(), strict=True)]
            read = [part.column for _, part in parts]
            if any(a is not b for a, b in zip(read, taken.values(), strict=True)):
                column = column.rejoined(read, groups.places)
            prepared.append((column, parts, groups))
        answers = self._converter.convert([column for column, _, _ in prepared], labels)
        return [
            Converted(column, times, parts, its_groups)
            for (column, parts, its_groups), times in zip(prepared, answers, strict=True)
        ]

    def _part(self, index: int, column: Column, store: Store | None) -> Part:
        if store is None:
            return Part(column, None, self._stated)
        if (index, store) not in self._resolutions:
            clock = "" if self._stores[index] else f" on {store.name}"
            say = partial(tell_of_step, self._tally, self.names[index] if self.names else "", clock)
            self._resolutions[index, store] = Resolution(facts_of(store), self._stated, say)
        return Part(column, self._resolutions[index, store], self._stated)
