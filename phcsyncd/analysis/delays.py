"""The time between two columns of a table, batch by batch, with its bound."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from phcsyncd.analysis.shared_error import narrow, shared_error
from phcsyncd.answers import Times
from phcsyncd.clock.history import HistoryStore
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import OpenStore
from phcsyncd.convert.groups import ClockColumn, TableClocks, TableConverter, picked
from phcsyncd.convert.tables import Table
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.formats.added import BOUND_SUFFIX, TIME_SUFFIX
from phcsyncd.formats.codec import Batch, Wanted
from phcsyncd.formats.table import NoSuchColumn
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers, SharedError
from phcsyncd.stamps import LEAST_DATE_NS

#: The name that stands for a column of CLOCK_REALTIME nanoseconds.
REALTIME = "realtime"
#: With bounds to UTC, it stands for a column of times that are taken as exact, if no clock has it.
UTC = "utc"
_INTERVALS_AT_ONCE = 4096
_CONVERTED = (
    "{} is taken to be a bound to UTC; a table does not say, so check that it is from "
    "`convert --to utc`"
)
_TWO_HOSTS = (
    "the ends are on two hosts, and the bounds leave out how far apart their system clocks were; "
    "give --to utc, or --align"
)


class End(NamedTuple):
    column: str
    clock: str | None
    #: In place of a clock: the column that names each row's own.
    clock_column: str | None = None

    @property
    def is_raw(self) -> bool:
        """Or else it must have been converted already."""
        return bool(self.clock or self.clock_column)


class Delays(NamedTuple):
    """Of a batch's rows that have both times."""

    delay_ns: memoryview
    #: Empty, as are the start's times, for a log of intervals.
    bound_ns: memoryview
    #: Which of the batch's rows they are. The fields below are of all its rows.
    rows: Integers
    length: int
    start_ns: Integers
    where: Callable[[int], str]
    labels: Sequence[str] = ()


def of_intervals(intervals_ns: Iterator[int]) -> Iterator[Delays]:
    none, count = memoryview(array("q")), 0
    while some_ns := array("q", islice(intervals_ns, _INTERVALS_AT_ONCE)):
        rows, numbers = array("I", range(len(some_ns))), range(count + 1, 2**63)
        yield Delays(memoryview(some_ns), none, rows, len(rows), none, _entry(numbers))
        count += len(rows)


def _entry(numbers: range) -> Callable[[int], str]:
    return lambda row: f"entry {numbers[row]}"


def _exists(open_store: OpenStore, name: str) -> bool:
    try:
        open_store(name)
    except (NoSuchClock, Unavailable):
        return False
    return True


def _minding_hosts(open_store: OpenStore, tally: Tally) -> OpenStore:
    hosts = set()

    def open_and_mind(name: str) -> Store:
        if isinstance(store := open_store(name), HistoryStore):
            hosts.add(store.host)
        if len(hosts) > 1:
            tally.warn("two hosts", _TWO_HOSTS)
        return store

    return open_and_mind


class Meter:
    def __init__(
        self,
        ends: Sequence[End],
        open_store: OpenStore,
        by: str | None,
        to: str,
        tally: Tally,
        has_dates: bool = True,
    ) -> None:
        self._ends, self._by, self._tally = ends, by, tally
        self._least_ns = LEAST_DATE_NS if has_dates else 1
        # What the host's clock is off by may change by any part of its bound between two stamps.
        self._may_share_error = to != UTC
        self._names: list[str] = []
        #: For each end, its columns' places among the names; and for those with stamps, the one.
        self._places: list[range] = []
        self._stamped: list[int] = []
        stores = []
        if to != UTC and len({(end.clock, end.clock_column) for end in ends}) > 1:
            open_store = _minding_hosts(open_store, tally)
        for end in ends:
            column, clock, first, is_raw = end.column, end.clock, len(self._names), end.is_raw
            stem = column.removesuffix(TIME_SUFFIX)
            self._names += [column] if is_raw else [stem + TIME_SUFFIX, stem + BOUND_SUFFIX]
            self._places.append(range(first, len(self._names)))
            if to == UTC and not is_raw:
                tally.warn(column, _CONVERTED.format(stem + BOUND_SUFFIX))
            is_time = clock == REALTIME or (to == clock == UTC and not _exists(open_store, UTC))
            if is_raw and not is_time:
                self._stamped.append(first)
                stores.append(open_store(clock) if clock else None)
        clock_columns = dict.fromkeys(end.clock_column for end in ends if end.clock_column)
        by_row = [ClockColumn(name, open_store) for name in clock_columns]
        #: For both ends; or for each, where each has its own column of clocks.
        self._clocks = [TableClocks((), [None], each) for each in by_row]
        if len(by_row) < len(ends):
            self._clocks = [TableClocks((), stores, *by_row)]
        self._shared_errors: dict[Store, SharedError] = {}

    def measure(self, table: Table) -> Iterator[Delays]:
        converters = [TableConverter(each, table.how, self._tally) for each in self._clocks]
        labels = [name for each in self._clocks for name in each.labels]
        labels += filter(None, [self._by])
        try:
            for batch in table.codec.read(
                table.file, Wanted(self._names, False, labels=labels), self._tally.reject
            ):
                if 0 < len(batch.columns) < len(self._names):
                    raise Error("--start and --end are the same column; give two")
                if not batch.is_head:
                    yield self._delays(batch, converters)
        except NoSuchColumn as error:
            if len(self._names) == len(self._ends):
                raise
            raise Error(
                f"say whose stamps these are, with --clock, or --start-clock and --end-clock "
                f"({REALTIME} for nanoseconds), or convert the file first: {error}"
            ) from None

    def _delays(self, batch: Batch, converters: Sequence[TableConverter]) -> Delays:
        stamped, (converter, *other) = [batch.columns[i] for i in self._stamped], converters
        if other:
            found = converter.convert(stamped[:1], batch.labels)
            found += other[0].convert(stamped[1:], batch.labels[1:])
        else:
            found = converter.convert(stamped, batch.labels)
        answers = dict(zip(self._stamped, found, strict=True))
        (start_ns, start_bound_ns), (end_ns, end_bound_ns) = (
            (times.time_ns, times.bound_ns)
            if (times := answers.get(places[0])) is not None
            else self._as_written(*(batch.columns[i] for i in places))
            for places in self._places
        )
        bound_ns = bulk.view(bulk.add_bounds(start_bound_ns, end_bound_ns), "q")
        if len(stamped) == 2 and self._may_share_error and not other:
            stamps = [column.values for column in stamped]
            bound_ns = self._narrowed(bound_ns, stamps, found, batch, converter)
        rows, delays, bounds = bulk.subtract_times(start_ns, end_ns, bound_ns)
        kept = bulk.view(delays, "q"), bulk.view(bounds, "q"), bulk.view(rows, "I")
        labels = batch.labels[-1] if self._by else ()
        return Delays(*kept, len(start_ns), start_ns, batch.columns[0].where, labels)

    def _narrowed(
        self,
        bound_ns: memoryview,
        stamps: list[Integers],
        answers: list[Times],
        batch: Batch,
        converter: TableConverter,
    ) -> memoryview:
        """An alignment's error is not made of bursts' errors, so none of it is taken as shared."""
        start, end = self._clocks[0].stores
        if start and start is end and not start.aligned:
            narrow(bound_ns, stamps, answers, self._shared_error(start))
        if start or end or not converter.by_row:
            return bound_ns
        groups, parts = converter.by_row.split(batch.labels[0]), []
        for code, rows in groups.rows.items():
            parts.append(bulk.take(bound_ns, rows))
            if (store := converter.by_row.store(code)) and not store.aligned:
                its = [bulk.take(s, rows) for s in stamps], [picked(t, rows) for t in answers]
                narrow(parts[-1], *its, self._shared_error(store))
        return bulk.take(bulk.view(b"".join(parts), "q"), groups.places)

    def _shared_error(self, store: Store) -> SharedError:
        if store not in self._shared_errors:
            self._shared_errors[store] = shared_error(store)
        return self._shared_errors[store]

    def _as_written(self, times: Column, bounds: Column | None = None) -> tuple[Integers, Integers]:
        """For a column of CLOCK_REALTIME nanoseconds, with or without one of bounds."""
        times, count = times.for_clock(counts_time=True), len(times.values)
        mask = times.mask or bytes(count)
        bounds = bounds or Column(bulk.view(bytes(8 * count), "Q"), times.where, mask)
        bounds = bounds.for_clock(counts_time=False)
        bounds_mask, outline = bounds.mask or bytes(count), bulk.outline(times.values, 0)
        if not (
            outline.present == mask.count(0)
            and self._least_ns <= outline.least <= outline.most < 2**63
            and bounds_mask == mask
            and bulk.outline(bounds.values, 0).most < 2**63
        ):
            cells = zip(mask, times.values, bounds_mask, bounds.values, strict=True)
            unfit = [
                row
                for row, (masked, time_ns, lacks_bound, bound_ns) in enumerate(cells)
                if not masked
                and (lacks_bound or bound_ns >= 2**63 or not self._least_ns <= time_ns < 2**63)
            ]
            why = "{} is not CLOCK_REALTIME in nanoseconds, or lacks its bound"
            times = times.without(unfit, why.format)
        self._tally.note(*times.reasons, *bounds.reasons)
        self._tally.add(times.mask.translate(None, bytes(1)))
        return times.values, bounds.values
