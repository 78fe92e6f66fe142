"""The time between two columns of a table, batch by batch, with its bound.

The rate by which a free counter's counts become a delay. docs/latency.md derives its error.

Reads the ends of a delay that are times already: a system clock's, or converted ones.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from math import ceil
from statistics import median_low
from typing import NamedTuple, NoReturn

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import (
    ALIGNED,
    COUNTER,
    PHC,
    REALTIME,
    SYSTEM_CLOCK,
    UTC,
    Axis,
    OpenStore,
    runs_of,
)
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.resolution import (
    ClockFacts,
    Resolution,
    ScaledStamps,
    StampFormat,
    check_unit,
)
from phcsyncd.convert.tables import (
    ClockColumn,
    ConvertedColumn,
    DictionaryColumn,
    InputTable,
    Labels,
    StampColumns,
    TableClocks,
    TableOptions,
    resolution_warnings,
    with_final_bounds,
)
from phcsyncd.errors import Error, NoSuchClock, Unavailable, printable
from phcsyncd.formats.codec import TableBatch, TableRequest
from phcsyncd.formats.fields import AXIS_SUFFIX, BOUND_SUFFIX, TIME_SUFFIX
from phcsyncd.formats.table import NoSuchColumn, normalise_column_name
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.native import bulk
from phcsyncd.native.bulk import CountedRate, Integers
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store
from phcsyncd.shm.layout import take_snapshot
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The true rate is within this of the one by the system clock or of the one by the host's crystal.
#: Ethernet allows an oscillator 100 ppm, and there are two: the host's and the counter's.
OSCILLATOR_LIMIT_PPB = 200_000
#: An epoch's rate is the median of about so many of its segments.
_SAMPLES = 15


def counted_rate(store: Store | None, epoch: int) -> CountedRate:
    """Return no rate for a PHC, which may be stepped, nor for a clock of an alignment."""
    if isinstance(store, HistoryStore) and not store.is_phc():
        segments, nominal, wrap_bits = _recorded(store, epoch)
    elif isinstance(store, SharedStore) and not store.is_phc():
        segments, nominal, wrap_bits = _live(store, epoch)
    else:
        return CountedRate()
    if not (segments and nominal):
        return CountedRate()
    # A time daemon corrects the system clock's rate, but may also slew it. Nothing slews RAW.
    by_system = median_low(segment.rate for segment in segments)
    by_raw = [nominal * NS_PER_S / max(NS_PER_S + segment.drift_ppb, 1) for segment in segments]
    usual_by_raw = median_low(by_raw)
    is_slewed = abs(by_system - usual_by_raw) * NS_PER_S > usual_by_raw * SERVO_LIMIT_PPB
    rate = round(usual_by_raw) if is_slewed else by_system
    error = max(abs(other - rate) for other in [Fraction(by_system), *by_raw])
    error += Fraction(rate * OSCILLATOR_LIMIT_PPB, NS_PER_S)
    # Both were measured from the same bursts. In a young epoch those are close together.
    counts = max((segment.end - segments[0].first) & U64 for segment in segments)
    bound_ns = median_low(segment.bound_ns for segment in segments)
    error += Fraction(2 * bound_ns << RATE_BITS, max(counts, 1))
    tick_ns = max(store.tick_ns(), ceil(Fraction(rate, 1 << RATE_BITS)))
    return CountedRate(2**wrap_bits - 1, min(rate, U64), min(ceil(error), U64), tick_ns)


def _recorded(store: HistoryStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """Return some segments of the epoch, oldest first, its nominal rate and its wrap's bits."""
    runs = runs_of(store, epoch)
    # Histories that were joined may have two epochs of one number, which the answers don't part.
    kinds = {(run.description.boot_id, run.description.khz) for run in runs}
    if len(kinds) != 1 or (about := runs[0].description).is_lost:
        return [], Fraction(0), 0
    runs = runs[:: -(-len(runs) // _SAMPLES)]
    count, segments = _SAMPLES // len(runs), list[Segment]()
    for run in runs:
        positions = (
            (run.first.first + run.span * (2 * i + 1) // (2 * count)) for i in range(count)
        )
        segments += filter(None, (run.segment_at(position & U64) for position in positions))
    return segments, Fraction(10**6 << RATE_BITS, about.khz), about.wrap_bits


def _live(store: SharedStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """The same from shared memory, where the nominal rate follows from the live line's."""
    snapshot = store.snapshot()
    live, state = snapshot.live, snapshot.state
    if not (state.ready and state.system_rate):
        return [], Fraction(0), 0
    by_raw = Fraction(live.rate << RATE_BITS, state.system_rate)
    segments = []
    for run in reversed(snapshot.runs):
        for number in range(run.begin, run.end, (run.end - run.begin) // _SAMPLES + 1):
            segments += take_snapshot(store.finder, number, 1).segments[:1]
    # The newest run's start stands in for the segments that have yet to settle.
    start = [live._replace(first=run.first) for run in snapshot.runs[:1] if run.begin == run.end]
    segments = [segment for segment in (*segments, *start, live) if segment.epoch == epoch]
    return segments, by_raw * (NS_PER_S + live.drift_ppb) / NS_PER_S, store.bits()[1]


_MASK_AS_STATUS = bytes.maketrans(b"\0", bytes([Status.SETTLED]))


class SystemTimes:
    """A column of a system clock's readings. Their only error is their step."""

    def __init__(self, name: str, stated: StampFormat, tally: Findings) -> None:
        self._stated, self._tally = stated, tally
        self._resolution = Resolution(ClockFacts(True, lambda: 1), stated, name)

    def read(self, column: Column) -> ConvertedColumn:
        part = ScaledStamps(column, self._resolution, self._stated)
        return _as_converted(part, bulk.view(bytes(8 * len(column.values)), "Q"), self._tally)


class ConvertedTimes:
    """The times and bounds that `convert` wrote. Another tool may have rounded the times since."""

    def __init__(self, stem: str, stated: StampFormat, tally: Findings) -> None:
        self._stated, self._tally, self._covered_ns = stated._replace(unit=None), tally, 1
        clock = ClockFacts(True, lambda: self._covered_ns)
        self._resolution = Resolution(clock, self._stated, stem + TIME_SUFFIX)

    def read(self, times: Column, bounds: Column, axes: Sequence[Axis]) -> ConvertedColumn:
        least_ns = LEAST_DATE_NS if all(axis.has_dates for axis in axes) else 1
        times, bounds = times.for_clock(counts_time=True), bounds.for_clock(counts_time=False)
        mask, bounds_mask = (each.mask or bytes(len(times.values)) for each in (times, bounds))
        outline, of_bounds = (
            bulk.column_statistics(times.values, 0),
            bulk.column_statistics(bounds.values, 0),
        )
        if not (
            outline.present == mask.count(0)
            and least_ns <= outline.least <= outline.most < 2**63
            and bounds_mask == mask
            and of_bounds.most < 2**63
        ):
            cells = zip(mask, times.values, bounds_mask, bounds.values, strict=True)
            unfit = [
                row
                for row, (masked, time_ns, lacks_bound, bound_ns) in enumerate(cells)
                if not masked
                and (lacks_bound or bound_ns >= 2**63 or not least_ns <= time_ns < 2**63)
            ]
            times = times.with_invalid_rows(
                unfit, "{} is not a time in nanoseconds, or has no bound".format
            )
        # Only PHC time keeps the step of its stamps, which its bounds cover already.
        is_phc_time = any(axis.timescale == PHC for axis in axes)
        self._covered_ns = 2 * of_bounds.least if is_phc_time else 1
        self._tally.note(*bounds.reasons)
        part = ScaledStamps(times, self._resolution, self._stated, is_in_ns=True)
        return _as_converted(part, bounds.values, self._tally)


def _as_converted(part: ScaledStamps, bounds_ns: Integers, tally: Findings) -> ConvertedColumn:
    """A row with no time has a time of 0."""
    column = part.column
    times = Times(len(column.values))
    times.time_ns.cast("B")[:] = memoryview(column.values).cast("B")
    times.bound_ns.cast("B")[:] = memoryview(bounds_ns).cast("B")
    times.status[:] = (column.mask or bytes(len(times))).translate(_MASK_AS_STATUS)
    tally.note(*column.reasons)
    tally.count(column.mask.translate(None, bytes(1)))
    return ConvertedColumn(column, times, [(None, part)])


_INTERVALS_AT_ONCE = 4096
#: Each boot of each host has an axis of its own.
_MAX_AXES = 1 << 16
_RAW_STAMPS = (
    f"give the raw stamps and their clock, with --clock, or --start-clock and --end-clock "
    f"({REALTIME} for a system clock's readings)"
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

    @property
    def stem(self) -> str:
        return self.column.removesuffix(TIME_SUFFIX)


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


class Meter:
    """Measures the delays in tables. An end is raw stamps, system time, or a converted column."""

    def __init__(
        self,
        ends: Sequence[End],
        open_store: OpenStore,
        by: str | None,
        meaning: TableOptions,
        tally: Findings,
    ) -> None:
        self._ends, self._by, self._meaning, self._tally = ends, by, meaning, tally
        self._axes = axes = meaning.axes
        self._names: list[str] = []
        #: For each end, the place of its first column among the names.
        self._places: list[int] = []
        #: The ends that have stamps to convert, and the axis of each that is read from a clock.
        self._stamped: list[int] = []
        self._given_axes: dict[int, Axis] = {}
        stores = []
        for i, end in enumerate(ends):
            self._places.append(len(self._names))
            suffixes = TIME_SUFFIX, BOUND_SUFFIX
            self._names += [end.column] if end.is_raw else [end.stem + s for s in suffixes]
            if end.clock == REALTIME:
                self._given_axes[i] = SYSTEM_CLOCK
            elif axes.to == end.clock == UTC and not _exists(open_store, UTC):
                self._given_axes[i] = Axis(UTC)
            elif end.is_raw:
                self._stamped.append(i)
                stores.append(open_store(end.clock) if end.clock else None)
        if meaning.stamp_format.unit and not any(end.is_raw for end in ends):
            raise Error("--unit is for raw times, and converted ones are nanoseconds; leave it out")
        has_times = self._given_axes or any(not store or store.is_phc() for store in stores)
        check_unit(meaning.stamp_format, bool(has_times))
        clock_columns = dict.fromkeys(end.clock_column for end in ends if end.clock_column)
        by_row = [ClockColumn(name, open_store) for name in clock_columns]
        #: For both ends; or for each, where each has its own column of clocks.
        self._clocks = [TableClocks((), [None], each) for each in by_row]
        if len(by_row) < len(ends):
            self._clocks = [TableClocks((), stores, *by_row)]
        #: The clocks' columns come first, then the converted ends' axes, and last that of --by.
        self._labels = [name for each in self._clocks for name in each.labels]
        self._axis_labels: dict[int, int] = {}
        for i, end in enumerate(ends):
            if not end.is_raw:
                self._axis_labels[i] = len(self._labels)
                self._labels.append(end.stem + AXIS_SUFFIX)
        self._labels += filter(None, [by])
        self._axis_cells = Labels("axes", _MAX_AXES)
        self._axis_of_cell = array("I")
        #: A CountedRate for each of the axes' epochs so far.
        self._rates = array("Q")

    def measure(self, table: InputTable) -> Iterator[Delays]:
        try:
            for (batch, axes), ends in with_final_bounds(self._read(table), table.file.is_idle):
                self._tally.merge(resolution_warnings(ends))
                yield self._delays(batch, ends, axes)
        except NoSuchColumn as error:
            if not self._axis_labels:
                raise
            found = set(map(normalise_column_name, error.found))
            stems = [self._ends[i].stem for i in self._axis_labels]
            if all(normalise_column_name(stem + TIME_SUFFIX) in found for stem in stems):
                for stem in (
                    s for s in stems if normalise_column_name(s + AXIS_SUFFIX) not in found
                ):
                    raise _no_axis(table.file.name, stem) from None
            raise Error(f"{_RAW_STAMPS}, or convert the file first: {error}") from None

    def _read(
        self, table: InputTable
    ) -> Iterator[tuple[tuple[TableBatch, dict[int, DictionaryColumn]], list[ConvertedColumn]]]:
        """Yield each batch with the axes that its cells name, and both ends' times."""
        stated, tally = self._meaning.stamp_format, self._tally
        converters = [StampColumns(each, table.settings, self._meaning) for each in self._clocks]
        shares = [self._stamped] if len(converters) == 1 else [[i] for i in self._stamped]
        for converter, share in zip(converters, shares, strict=True):
            converter.names = [self._ends[i].column for i in share]
        system = {i: SystemTimes(self._ends[i].column, stated, tally) for i in self._given_axes}
        written = {i: ConvertedTimes(self._ends[i].stem, stated, tally) for i in self._axis_labels}
        wanted = TableRequest(self._names, False, labels=self._labels)
        for batch in table.codec.read(table.file, wanted, tally.reject):
            if 0 < len(batch.columns) < len(self._names):
                raise Error("--start and --end are the same column; give two")
            if batch.table_schema:
                self._check_not_converted(batch.table_schema.columns)
            if batch.is_head:
                continue
            ends: dict[int, ConvertedColumn] = {}
            for n, (converter, share) in enumerate(zip(converters, shares, strict=True)):
                stamps = [batch.columns[self._places[i]] for i in share]
                columns, found = converter.convert(stamps, batch.labels[n:])
                tally.merge(found)
                ends.update(zip(share, columns, strict=True))
            for i, readings in system.items():
                ends[i] = readings.read(batch.columns[self._places[i]])
            axes = {i: self._named_axes(batch.labels[n]) for i, n in self._axis_labels.items()}
            for i, converted in written.items():
                times, bounds = batch.columns[self._places[i] :][:2]
                named = [self._axes.axes[code] for code in axes[i].values]
                ends[i] = converted.read(times, bounds, named)
            yield (batch, axes), [ends[0], ends[1]]

    def _check_not_converted(self, columns: Sequence[str]) -> None:
        for end in (self._ends[i] for i in self._given_axes):
            if end.stem != end.column and end.stem + AXIS_SUFFIX in columns:
                raise Error(
                    f"{end.column} was converted, and has its own bounds and axis; give it no clock"
                )

    def _named_axes(self, cells: Sequence[str]) -> DictionaryColumn:
        if isinstance(cells, list) and cells and cells.count(cells[0]) == len(cells):
            found = DictionaryColumn(
                [self._axis_cells[cells[0]]], bulk.view(bytes(4 * len(cells)), "I")
            )
        else:
            found = DictionaryColumn(*bulk.number_values(self._axis_cells.codes(cells)))
        for text in self._axis_cells.names[len(self._axis_of_cell) :]:
            self._axis_of_cell.append(self._axes.axis_code(Axis.parse(text)))
        return found.mapped(self._axis_of_cell)

    def _delays(
        self, batch: TableBatch, ends: list[ConvertedColumn], named: dict[int, DictionaryColumn]
    ) -> Delays:
        start, end = (each.times for each in ends)
        bound_ns = bulk.view(bulk.add_bounds(start.bound_ns, end.bound_ns), "q")
        epochs = {i: ends[i].epoch_codes(self._axes) for i in self._stamped}
        end_ns = self._by_counts(bound_ns, ends, epochs) if len(epochs) == 2 else end.time_ns
        rows, delays, bounds = bulk.subtract_times(start.time_ns, end_ns, bound_ns)
        kept = bulk.view(delays, "q"), bulk.view(bounds, "q"), bulk.view(rows, "I")

        def axes_of(i: int) -> DictionaryColumn:
            if i in epochs:
                return epochs[i].mapped(self._axes.axis_of_epoch)
            if i in named:
                return named[i]
            code = self._axes.axis_code(self._given_axes[i])
            return DictionaryColumn([code], bulk.view(bytes(4 * len(start)), "I"))

        where = batch.columns[0].where
        self._check_axes(axes_of(0), axes_of(1), kept[2], where)
        labels = batch.labels[-1] if self._by else ()
        return Delays(*kept, len(start), start.time_ns, where, labels)

    def _by_counts(
        self, bound_ns: memoryview, ends: list[ConvertedColumn], epochs: dict[int, DictionaryColumn]
    ) -> memoryview:
        """Return the ends' times. Where a delay comes from counts, its end and bound change."""
        known = len(self._rates) // len(bulk.CountedRate._fields)
        for store, epoch in self._axes.epochs[known:]:
            self._rates.extend(counted_rate(store, epoch))
        steps = [each.widening_ns for each in ends if each.widening_ns is not None]
        steps_ns = bulk.add_bounds(*steps) if len(steps) == 2 else b"".join(steps)
        start, end = (
            (e.column.values, e.times.time_ns, epochs[i].by_row()) for i, e in enumerate(ends)
        )
        return bulk.view(bulk.count_delays(bound_ns, start, end, steps_ns, self._rates), "q")

    def _check_axes(
        self,
        start: DictionaryColumn,
        end: DictionaryColumn,
        rows: Integers,
        where: Callable[[int], str],
    ) -> None:
        """Raise an Error at the first of these rows whose ends can't be subtracted."""
        is_uniform = len(start.values) == len(end.values) == 1
        if is_uniform and self._can_subtract(start.values[0], end.values[0]):
            return
        starts, ends = (bulk.take(codes.by_row(), rows) for codes in (start, end))
        if starts.tobytes() == ends.tobytes():
            pairs = {(code, code) for code in bulk.number_values(starts)[0]}
        else:
            pairs = set(zip(starts, ends, strict=True))
        if unfit := {pair for pair in pairs if not self._can_subtract(*pair)}:
            n = next(n for n, pair in enumerate(zip(starts, ends, strict=True)) if pair in unfit)
            self._refuse([self._axes.axes[codes[n]] for codes in (starts, ends)], where(rows[n]))

    def _refuse(self, axes: Sequence[Axis], place: str) -> NoReturn:
        for end, axis in zip(self._ends, axes, strict=True):
            if not axis.timescale:
                raise _no_axis(place, end.stem)
        places = (
            f"{end.column} is " + ("a system clock's time" if a == SYSTEM_CLOCK else f"on {a}")
            for end, a in zip(self._ends, axes, strict=True)
        )
        raise Error(printable(f"{place}: {' and '.join(places)}, {self._cure(*axes)}"))

    def _can_subtract(self, start_code: int, end_code: int) -> bool:
        start, end = self._axes.axes[start_code], self._axes.axes[end_code]
        is_as_asked = self._axes.to != UTC or start.timescale == UTC
        return bool(start.timescale) and start.is_same(end) and is_as_asked

    def _cure(self, start: Axis, end: Axis) -> str:
        timescales = {start.timescale, end.timescale}
        if self._axes.to == UTC:
            return "but --to utc needs bounds to UTC; convert the raw stamps with --to utc"
        if timescales & {ALIGNED, COUNTER}:
            return "which are different axes; give both ends' raw stamps, and one --align FILE"
        if len(timescales) > 1:
            return (
                "which are different timescales; convert both ends with the same --to, or give "
                "their raw stamps and clocks"
            )
        return (
            "which are different hosts' clocks, or different boots', and nothing says how far "
            "apart those were; put both on one axis with --to utc or --align FILE"
        )


def _no_axis(place: str, stem: str) -> Error:
    return Error(
        f"{place} has no {stem + AXIS_SUFFIX}, as in a table that 1.1.0 converted, so its "
        f"timescale and host are not known; {_RAW_STAMPS}"
    )
