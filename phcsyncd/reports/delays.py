"""Measures the delay between two columns of a table, batch by batch, with its bound.

`DelayMeter` first turns each end into times. An end may be raw stamps, which are converted as
`convert` would; readings of a system clock; or a column that `convert` has already written. The
times are subtracted only if they are on the same *axis*: the same timescale and, where it matters,
the same host and boot. A delay's bound is the sum of its ends' bounds.

Two stamps from one epoch of a free-running counter are a special case. Their delay can be taken
from the difference of the counts and `counted_rate`, so steps and slews of the system clock do not
enter it.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from math import ceil
from statistics import median_low
from typing import NamedTuple, NoReturn

from phcsyncd import locations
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
from phcsyncd.reader.store import Store, counts_time, system_clock_of
from phcsyncd.shm.layout import take_snapshot
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The true rate is within this of the rate measured by the system clock, or of that measured by
#: RAW. Ethernet allows an oscillator 100 ppm, and there are two: the host's and the counter's.
OSCILLATOR_LIMIT_PPB = 200_000
#: An epoch's rate is the median over about this many of its segments.
_RATE_SAMPLES = 15


def counted_rate(store: Store | None, epoch: int) -> CountedRate:
    """Return the rate that turns a difference of counts in one epoch into a delay, with its error.

    The result is empty for a PHC and `realtime`, which may be stepped, for a clock of an alignment,
    and where the epoch's segments are unavailable. docs/latency.md derives the error.
    """
    if system_clock_of(store) == locations.REALTIME:
        return CountedRate()
    if isinstance(store, HistoryStore) and not store.is_phc():
        segments, nominal, wrap_bits = _recorded_segments(store, epoch)
    elif isinstance(store, SharedStore) and not store.is_phc():
        segments, nominal, wrap_bits = _live_segments(store, epoch)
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
    # Both rates were measured from the same bursts. In a young epoch those are close together, so
    # the error of the times adds a noticeable error to the rate.
    counts = max((segment.end - segments[0].first) & U64 for segment in segments)
    bound_ns = median_low(segment.bound_ns for segment in segments)
    error += Fraction(2 * bound_ns << RATE_BITS, max(counts, 1))
    tick_ns = max(store.tick_ns(), ceil(Fraction(rate, 1 << RATE_BITS)))
    rates = min(rate, U64), min(ceil(error), U64)
    return CountedRate(2**wrap_bits - 1, *rates, tick_ns, store.finder.may_lack_carry())


def _recorded_segments(store: HistoryStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """Return sample segments of an epoch, oldest first, its nominal rate and its wrap in bits."""
    runs = runs_of(store, epoch)
    # Joined histories may have two epochs with one number, which an answer does not tell apart.
    kinds = {(run.description.boot_id, run.description.khz) for run in runs}
    if len(kinds) != 1 or (description := runs[0].description).is_lost:
        return [], Fraction(0), 0
    runs = runs[:: -(-len(runs) // _RATE_SAMPLES)]
    count, segments = _RATE_SAMPLES // len(runs), list[Segment]()
    for run in runs:
        positions = (
            (run.first.first + run.span * (2 * i + 1) // (2 * count)) for i in range(count)
        )
        segments += filter(None, (run.segment_at(position & U64) for position in positions))
    return segments, Fraction(10**6 << RATE_BITS, description.khz), description.wrap_bits


def _live_segments(store: SharedStore, epoch: int) -> tuple[list[Segment], Fraction, int]:
    """Return the same as `_recorded_segments`, from shared memory.

    The nominal rate is computed from the live line's rate and drift.
    """
    snapshot = store.snapshot()
    live, state = snapshot.live, snapshot.state
    if not (state.ready and state.system_rate):
        return [], Fraction(0), 0
    by_raw = Fraction(live.rate << RATE_BITS, state.system_rate)
    segments = []
    for run in reversed(snapshot.runs):
        for number in range(run.begin, run.end, (run.end - run.begin) // _RATE_SAMPLES + 1):
            segments += take_snapshot(store.finder, number, 1).segments[:1]
    # The newest run's start stands in for the segments that have yet to settle.
    start = [live._replace(first=run.first) for run in snapshot.runs[:1] if run.begin == run.end]
    segments = [segment for segment in (*segments, *start, live) if segment.epoch == epoch]
    _, wrap_bits = store.bits()
    return segments, by_raw * (NS_PER_S + live.drift_ppb) / NS_PER_S, wrap_bits


# Ends that are times already

#: Turns a column's mask into statuses. A valid cell, whose mask is 0, becomes `settled`.
_MASK_AS_STATUS = bytes.maketrans(b"\0", bytes([Status.SETTLED]))


class SystemTimes:
    """Reads a column of a system clock's readings, whose only error is their resolution."""

    def __init__(self, name: str, stamp_format: StampFormat, findings: Findings) -> None:
        self._stamp_format, self._findings = stamp_format, findings
        self._resolution = Resolution(
            ClockFacts(counts_time=True, tick_ns=lambda: 1), stamp_format, name
        )

    def read(self, column: Column) -> ConvertedColumn:
        """Return one batch of the column as times with bounds of zero.

        `with_final_bounds` adds the resolution to the bounds later.
        """
        scaled = ScaledStamps(column, self._resolution, self._stamp_format)
        return _as_converted(scaled, bulk.view(bytes(8 * len(column.values)), "Q"), self._findings)


class ConvertedTimes:
    """Reads the times and bounds that `convert` wrote.

    Another tool may have rounded the times since, so their resolution is inferred again.
    """

    def __init__(self, stem: str, stamp_format: StampFormat, findings: Findings) -> None:
        self._stamp_format, self._findings, self._covered_tick_ns = (
            stamp_format._replace(unit=None),
            findings,
            1,
        )
        clock = ClockFacts(counts_time=True, tick_ns=lambda: self._covered_tick_ns)
        self._resolution = Resolution(clock, self._stamp_format, stem + TIME_SUFFIX)

    def read(self, times: Column, bounds: Column, axes: Sequence[Axis]) -> ConvertedColumn:
        """Return one batch of times with their bounds.

        A row is invalid if it has no bound, or if its time is implausible on the `axes` that the
        batch names. Whole columns are checked first, so a valid batch needs no loop over its rows.
        """
        least_ns = LEAST_DATE_NS if all(axis.has_dates for axis in axes) else 1
        times, bounds = times.for_clock(counts_time=True), bounds.for_clock(counts_time=False)
        mask, bounds_mask = (each.mask or bytes(len(times.values)) for each in (times, bounds))
        time_statistics, bound_statistics = (
            bulk.column_statistics(times.values, 0),
            bulk.column_statistics(bounds.values, 0),
        )
        if not (
            time_statistics.present == mask.count(0)
            and least_ns <= time_statistics.least <= time_statistics.most < 2**63
            and bounds_mask == mask
            and bound_statistics.most < 2**63
        ):
            cells = zip(mask, times.values, bounds_mask, bounds.values, strict=True)
            invalid = [
                row
                for row, (masked, time_ns, lacks_bound, bound_ns) in enumerate(cells)
                if not masked
                and (lacks_bound or bound_ns >= 2**63 or not least_ns <= time_ns < 2**63)
            ]
            times = times.with_invalid_rows(
                invalid, "{} is not a time in nanoseconds, or has no bound".format
            )
        # Only PHC times keep the resolution of their stamps, and their bounds already cover it.
        is_phc_time = any(axis.timescale == PHC for axis in axes)
        self._covered_tick_ns = 2 * bound_statistics.least if is_phc_time else 1
        self._findings.note(*bounds.reasons)
        scaled = ScaledStamps(times, self._resolution, self._stamp_format, is_in_ns=True)
        return _as_converted(scaled, bounds.values, self._findings)


def _as_converted(scaled: ScaledStamps, bounds_ns: Integers, findings: Findings) -> ConvertedColumn:
    """Wrap a column of times as the result of a conversion. A row with no time has a time of 0."""
    column = scaled.column
    times = Times(len(column.values))
    times.time_ns.cast("B")[:] = memoryview(column.values).cast("B")
    times.bound_ns.cast("B")[:] = memoryview(bounds_ns).cast("B")
    times.status[:] = (column.mask or bytes(len(times))).translate(_MASK_AS_STATUS)
    findings.note(*column.reasons)
    findings.count(column.mask.translate(None, bytes(1)))
    return ConvertedColumn(column, times, [(None, scaled)])


# Measuring delays

_INTERVALS_AT_ONCE = 4096
#: The most distinct axes in a table. Each boot of each host has an axis of its own.
_MAX_AXES = 1 << 16
_RAW_STAMPS_HINT = (
    f"give the raw stamps and their clock, with --clock, or --start-clock and --end-clock "
    f"({REALTIME} for a system clock's readings)"
)


class DelayEnd(NamedTuple):
    """The start or the end of a delay: a column, and the clock that its stamps are from."""

    column: str
    clock: str | None
    #: The column that names each row's clock, if the end has no single clock.
    clock_column: str | None = None

    @property
    def is_raw(self) -> bool:
        """Whether the column holds raw stamps. Otherwise it must be an output of `convert`."""
        return bool(self.clock or self.clock_column)

    @property
    def is_realtime(self) -> bool:
        """Whether the column holds readings of CLOCK_REALTIME, of a host that is not named."""
        return locations.system_clock_named(self.clock or "") == locations.REALTIME

    @property
    def stem(self) -> str:
        """The name of the column of stamps, to which `convert` adds its suffixes."""
        return self.column.removesuffix(TIME_SUFFIX)


class DelayBatch(NamedTuple):
    """The delays of those rows of one batch that have a time at both ends."""

    delay_ns: memoryview
    #: The sum of both ends' bounds. For a log of intervals, this and `start_ns` are empty.
    bound_ns: memoryview
    #: The row of the batch that each delay came from. The fields below cover all of the batch's
    #: rows.
    rows: Integers
    length: int
    start_ns: Integers
    #: Returns a row's place in its file, for messages: `Column.where`, or an `_entry_namer`.
    where: Callable[[int], str]
    #: The cells of the --by column, if there is one.
    labels: Sequence[str] = ()


def interval_batches(intervals_ns: Iterator[int]) -> Iterator[DelayBatch]:
    """Yield batches of the delays in a log of intervals, which has no times and no bounds."""
    empty, count = memoryview(array("q")), 0
    while some_ns := array("q", islice(intervals_ns, _INTERVALS_AT_ONCE)):
        rows, numbers = array("I", range(len(some_ns))), range(count + 1, 2**63)
        yield DelayBatch(
            memoryview(some_ns),
            bound_ns=empty,
            rows=rows,
            length=len(rows),
            start_ns=empty,
            where=_entry_namer(numbers),
        )
        count += len(rows)


def _entry_namer(numbers: range) -> Callable[[int], str]:
    """Return a function that names a batch's row by its number in the whole log."""
    return lambda row: f"entry {numbers[row]}"


def _open_clock_of(end: DelayEnd, open_store: OpenStore) -> Store | None:
    """Return the store of an end's one clock, if it has one."""
    if not end.is_realtime:
        return open_store(end.clock) if end.clock else None
    try:
        return open_store(locations.REALTIME.identity)
    except (NoSuchClock, Unavailable) as error:
        raise Unavailable(
            f"{end.column} is {REALTIME}, so its bound to UTC must come from its host's daemon or "
            f"--history, unless it is exact and is given the clock {UTC}: {error}"
        ) from None


def _clock_exists(open_store: OpenStore, name: str) -> bool:
    try:
        open_store(name)
    except (NoSuchClock, Unavailable):
        return False
    return True


class DelayMeter:
    """Measures the delays in tables. An end is raw stamps, system times, or converted times."""

    def __init__(
        self,
        ends: Sequence[DelayEnd],
        open_store: OpenStore,
        by: str | None,
        table_options: TableOptions,
        findings: Findings,
    ) -> None:
        """Open the ends' clocks, and work out which columns to read. `by` is the column of --by."""
        self._ends, self._by, self._table_options, self._findings = (
            ends,
            by,
            table_options,
            findings,
        )
        self._axes = axes = table_options.axes
        #: The columns of numbers to read: one for a raw end, and times and bounds for any other.
        self._names: list[str] = []
        #: For each end, the index of its first column in `_names`.
        self._first_columns: list[int] = []
        #: The indices of the ends whose stamps need converting, and the axis of each end that holds
        #: readings of a system clock or of UTC.
        self._ends_to_convert: list[int] = []
        self._given_axes: dict[int, Axis] = {}
        stores = []
        for i, end in enumerate(ends):
            self._first_columns.append(len(self._names))
            suffixes = TIME_SUFFIX, BOUND_SUFFIX
            self._names += [end.column] if end.is_raw else [end.stem + s for s in suffixes]
            if end.is_realtime and axes.to != UTC:
                self._given_axes[i] = SYSTEM_CLOCK
            elif axes.to == end.clock == UTC and not _clock_exists(open_store, UTC):
                self._given_axes[i] = Axis(UTC)
            elif end.is_raw:
                self._ends_to_convert.append(i)
                stores.append(_open_clock_of(end, open_store))
        if table_options.stamp_format.unit and not any(end.is_raw for end in ends):
            raise Error("--unit is for raw times, and converted ones are nanoseconds; leave it out")
        has_times = self._given_axes or any(not store or counts_time(store) for store in stores)
        check_unit(table_options.stamp_format, bool(has_times))
        clock_columns = dict.fromkeys(end.clock_column for end in ends if end.clock_column)
        by_row = [ClockColumn(name, open_store) for name in clock_columns]
        #: The clocks: one entry for both ends, or one for each if each has its own column of
        #: clocks.
        self._clocks = [TableClocks((), [None], each) for each in by_row]
        if len(by_row) < len(ends):
            self._clocks = [TableClocks((), stores, *by_row)]
        #: The columns of text to read: those of clock names, then the converted ends' axes, then
        #: --by.
        self._labels = [name for each in self._clocks for name in each.labels]
        self._axis_labels: dict[int, int] = {}
        for i, end in enumerate(ends):
            if not end.is_raw:
                self._axis_labels[i] = len(self._labels)
                self._labels.append(end.stem + AXIS_SUFFIX)
        self._labels += filter(None, [by])
        self._axis_names = Labels("axes", _MAX_AXES)
        self._axis_of_cell = array("I")
        #: The fields of a `CountedRate` for each epoch in `_axes.epochs` so far.
        self._rates = array("Q")

    def measure(self, table: InputTable) -> Iterator[DelayBatch]:
        """Yield the delays of one table, batch by batch.

        If a column that `convert` would have written is missing, the error says how to give raw
        stamps.
        """
        try:
            for (batch, axes), ends in with_final_bounds(
                self._read_ends(table), table.file.is_idle
            ):
                self._findings.merge(resolution_warnings(ends))
                yield self._subtract(batch, ends, axes)
        except NoSuchColumn as error:
            if not self._axis_labels:
                raise
            found = set(map(normalise_column_name, error.found))
            stems = [self._ends[i].stem for i in self._axis_labels]
            if all(normalise_column_name(stem + TIME_SUFFIX) in found for stem in stems):
                for stem in (
                    s for s in stems if normalise_column_name(s + AXIS_SUFFIX) not in found
                ):
                    raise _no_axis_error(table.file.name, stem) from None
            raise Error(f"{_RAW_STAMPS_HINT}, or convert the file first: {error}") from None

    def _read_ends(
        self, table: InputTable
    ) -> Iterator[tuple[tuple[TableBatch, dict[int, DictionaryColumn]], list[ConvertedColumn]]]:
        """Yield each batch with the axes that its cells name, and the times of both ends."""
        stamp_format, findings = self._table_options.stamp_format, self._findings
        converters = [
            StampColumns(each, table.settings, self._table_options) for each in self._clocks
        ]
        ends_by_converter = (
            [self._ends_to_convert]
            if len(converters) == 1
            else [[i] for i in self._ends_to_convert]
        )
        for converter, own_ends in zip(converters, ends_by_converter, strict=True):
            converter.names = [self._ends[i].column for i in own_ends]
        system = {
            i: SystemTimes(self._ends[i].column, stamp_format, findings) for i in self._given_axes
        }
        written = {
            i: ConvertedTimes(self._ends[i].stem, stamp_format, findings) for i in self._axis_labels
        }
        request = TableRequest(self._names, is_written=False, labels=self._labels)
        for batch in table.codec.read(table.file, request, findings.reject):
            if 0 < len(batch.columns) < len(self._names):
                raise Error("--start and --end are the same column; give two")
            if batch.table_schema:
                self._check_not_converted(batch.table_schema.columns)
            if batch.is_head:
                continue
            ends: dict[int, ConvertedColumn] = {}
            for n, (converter, own_ends) in enumerate(
                zip(converters, ends_by_converter, strict=True)
            ):
                stamps = [batch.columns[self._first_columns[i]] for i in own_ends]
                columns, found = converter.convert(stamps, batch.labels[n:])
                findings.merge(found)
                ends.update(zip(own_ends, columns, strict=True))
            for i, readings in system.items():
                ends[i] = readings.read(batch.columns[self._first_columns[i]])
            axes = {i: self._named_axes(batch.labels[n]) for i, n in self._axis_labels.items()}
            for i, converted in written.items():
                times, bounds = batch.columns[self._first_columns[i] :][:2]
                named = [self._axes.axes[code] for code in axes[i].values]
                ends[i] = converted.read(times, bounds, named)
            yield (batch, axes), [ends[0], ends[1]]

    def _check_not_converted(self, columns: Sequence[str]) -> None:
        """Refuse a converted column that was given as system times, as its bounds would be lost."""
        for end in (self._ends[i] for i in self._given_axes):
            if end.stem != end.column and end.stem + AXIS_SUFFIX in columns:
                raise Error(
                    f"{end.column} was converted, and has its own bounds and axis; give it no clock"
                )

    def _named_axes(self, cells: Sequence[str]) -> DictionaryColumn:
        """Return the axis codes for a column of axis names. Usually all its cells are the same."""
        if isinstance(cells, list) and cells and cells.count(cells[0]) == len(cells):
            found = DictionaryColumn(
                [self._axis_names[cells[0]]], bulk.view(bytes(4 * len(cells)), "I")
            )
        else:
            found = DictionaryColumn(*bulk.number_values(self._axis_names.codes(cells)))
        for text in self._axis_names.names[len(self._axis_of_cell) :]:
            self._axis_of_cell.append(self._axes.axis_code(Axis.parse(text)))
        return found.mapped(self._axis_of_cell)

    def _subtract(
        self, batch: TableBatch, ends: list[ConvertedColumn], named: dict[int, DictionaryColumn]
    ) -> DelayBatch:
        """Return a batch's delays and bounds, after checking that both ends are on one axis.

        If both ends are raw stamps, `_use_counts` replaces the delays that are better taken from
        counts. `named` has the axes that the cells of each converted end name.
        """
        start, end = (each.times for each in ends)
        bound_ns = bulk.view(bulk.add_bounds(start.bound_ns, end.bound_ns), "q")
        epochs = {i: ends[i].epoch_codes(self._axes) for i in self._ends_to_convert}
        end_ns = self._use_counts(bound_ns, ends, epochs) if len(epochs) == 2 else end.time_ns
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
        self._check_axes(axes_of(0), axes_of(1), rows=kept[2], where=where)
        labels = batch.labels[-1] if self._by else ()
        return DelayBatch(*kept, len(start), start.time_ns, where, labels)

    def _use_counts(
        self, bound_ns: memoryview, ends: list[ConvertedColumn], epochs: dict[int, DictionaryColumn]
    ) -> memoryview:
        """Return the end times, adjusted in the rows whose delay is better taken from counts.

        Those rows have both stamps in one epoch of a free-running counter. Their end becomes the
        start plus the counted delay, and their entry in `bound_ns` is replaced.
        """
        known = len(self._rates) // len(bulk.CountedRate._fields)
        for store, epoch in self._axes.epochs[known:]:
            self._rates.extend(counted_rate(store, epoch))
        widenings = [each.widening_ns for each in ends if each.widening_ns is not None]
        widening_ns = bulk.add_bounds(*widenings) if len(widenings) == 2 else b"".join(widenings)
        start, end = (
            (e.column.values, e.times.time_ns, epochs[i].by_row()) for i, e in enumerate(ends)
        )
        return bulk.view(bulk.count_delays(bound_ns, start, end, widening_ns, self._rates), "q")

    def _check_axes(
        self,
        start: DictionaryColumn,
        end: DictionaryColumn,
        rows: Integers,
        where: Callable[[int], str],
    ) -> None:
        """Raise `Error` at the first of these rows whose ends can't be subtracted."""
        is_uniform = len(start.values) == len(end.values) == 1
        if is_uniform and self._can_subtract(start.values[0], end.values[0]):
            return
        starts, ends = (bulk.take(codes.by_row(), rows) for codes in (start, end))
        if starts.tobytes() == ends.tobytes():
            pairs = {(code, code) for code in bulk.number_values(starts)[0]}
        else:
            pairs = set(zip(starts, ends, strict=True))
        if invalid := {pair for pair in pairs if not self._can_subtract(*pair)}:
            n = next(n for n, pair in enumerate(zip(starts, ends, strict=True)) if pair in invalid)
            self._refuse([self._axes.axes[codes[n]] for codes in (starts, ends)], where(rows[n]))

    def _refuse(self, axes: Sequence[Axis], place: str) -> NoReturn:
        """Raise the error for a row whose ends are on the given, incompatible axes."""
        for end, axis in zip(self._ends, axes, strict=True):
            if not axis.timescale:
                raise _no_axis_error(place, end.stem)
        places = (
            f"{end.column} is " + ("a system clock's time" if a == SYSTEM_CLOCK else f"on {a}")
            for end, a in zip(self._ends, axes, strict=True)
        )
        raise Error(printable(f"{place}: {' and '.join(places)}, {self._hint(*axes)}"))

    def _can_subtract(self, start_code: int, end_code: int) -> bool:
        """Return whether two axes are known and the same, and are UTC if --to asked for that."""
        start, end = self._axes.axes[start_code], self._axes.axes[end_code]
        is_as_asked = self._axes.to != UTC or start.timescale == UTC
        return bool(start.timescale) and start.is_same(end) and is_as_asked

    def _hint(self, start: Axis, end: Axis) -> str:
        """Return why two axes can't be subtracted and what to do, to end an error message."""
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


def _no_axis_error(place: str, stem: str) -> Error:
    """Return the error for a converted column that has no column of axes beside it."""
    return Error(
        f"{place} has no {stem + AXIS_SUFFIX}, as in a table that 1.1.0 converted, so its "
        f"timescale and host are not known; {_RAW_STAMPS_HINT}"
    )
