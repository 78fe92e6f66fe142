"""Makes the report of `latency`: percentiles, a histogram, groups, the slowest rows and a plot.

`measure_latency` checks the options and reads the inputs, and `delays.py` turns their rows into
batches of delays. Each batch is added to up to three collectors: `DelayGroups` for the statistics,
`SlowestRows` for --worst, and `DelayPeaks` for --plot. The loops over rows are in C. Every delay is
kept, so the percentiles are exact.
"""

import contextlib
import heapq
import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.convert import inputs
from phcsyncd.convert.clocks import (
    REALTIME,
    UTC,
    Axes,
    choose_opener,
    clock_files,
    open_aligned_stores,
)
from phcsyncd.convert.converter import Findings, InputSettings
from phcsyncd.convert.outputs import Outputs
from phcsyncd.convert.resolution import StampFormat
from phcsyncd.convert.tables import InputTable, Labels, TableOptions, as_label
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Error, OptionError, printable
from phcsyncd.formats.codec import CaptureFormat, IntervalFormat
from phcsyncd.formats.input_file import Dialect
from phcsyncd.history.runs import Warn
from phcsyncd.native import bulk
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reports.delays import DelayBatch, DelayEnd, DelayMeter, interval_batches
from phcsyncd.reports.figures import (
    check_plot_path,
    datetime_of,
    kind_of,
    new_figure,
    save,
    show_dates,
    show_legend,
)
from phcsyncd.reports.percentiles import IntegerBuffer, RankFinder

#: The percentiles that are reported, in ten-thousandths.
PERCENTILES = {"min": 0, "p50": 5000, "p90": 9000, "p99": 9900, "p99.9": 9990, "max": 10_000}
#: The most bins of the histogram, apart from the two for its tails.
MAX_BINS = 16
#: The most values that the --by column may have, and the most rows that --worst may ask for.
MAX_GROUPS = 16_384
MAX_WORST = 10_000
#: The most characters in all the different values of the --by column, which are kept in memory.
MAX_LABELS_LENGTH = 1 << 21
#: The name that is shown for the group whose cells are blank.
BLANK_LABEL = "(blank)"


class LatencyRequest(NamedTuple):
    """The options of `latency`. The command's help describes each."""

    paths: Sequence[str]
    start: str
    end: str
    clock: str | None
    start_clock: str | None
    end_clock: str | None
    clock_column: str | None
    start_clock_column: str | None
    end_clock_column: str | None
    to: str
    unit: str | None
    resolution_ns: int | None
    by: str | None
    worst_count: int | None
    plot_path: str | None
    allow_blank: bool
    delimiter: str | None
    header_line: int | None
    layout: str | None
    pattern: str | None
    history_paths: Sequence[str]
    align_path: str | None
    near_ns: int | None
    within_ns: int | None
    since_ns: int | None
    until_ns: int | None
    runtime_dir: str
    #: The file of --align, once `measure_latency` has opened it.
    alignment: AlignedStores | None = None

    @property
    def ends(self) -> list[DelayEnd]:
        """The start and the end, each with its clock or its column of clocks."""
        return [
            self._end(self.start, self.start_clock, self.start_clock_column),
            self._end(self.end, self.end_clock, self.end_clock_column),
        ]

    @property
    def window(self) -> WindowOptions:
        """The options that say when the stamps were taken, which apply only if times are dates."""
        window = WindowOptions(self.near_ns, self.within_ns, self.since_ns, self.until_ns)
        return window if self.has_dates else WindowOptions()

    @property
    def has_dates(self) -> bool:
        """Whether times are dates. They are not on an alignment to a free-running counter."""
        return not self.alignment or self.alignment.has_dates

    def _end(self, column: str, clock: str | None, clock_column: str | None) -> DelayEnd:
        """Return one end. An option for that end takes precedence over an option for both."""
        if clock and clock_column:
            raise OptionError(f"give {column} a clock or a column of clocks, but not both")
        if not (clock or clock_column):
            clock, clock_column = self.clock, None if self.clock else self.clock_column
        return DelayEnd(column, clock, clock_column)


class HistogramBin(NamedTuple):
    """The number of delays from `from_ns` up to, but not including, `to_ns`."""

    from_ns: int
    to_ns: int
    rows: int


class DelayStatistics(NamedTuple):
    """The statistics of some delays. `latency --json` prints these fields.

    The fields about bounds are None if the delays have no bounds.
    """

    rows: int
    skipped: int
    #: The delay at each of `PERCENTILES`. It is empty if there are no rows.
    delay_ns: Mapping[str, int]
    bound_ns: Mapping[str, int] | None
    negative: int
    negative_beyond_bound: int | None
    histogram: Sequence[HistogramBin]


class SlowRow(NamedTuple):
    """One of the rows with the longest delays. A longer delay compares as greater."""

    delay_ns: int
    #: The row's number among all delays, negated, so that the earlier row wins a tie.
    precedence: int
    bound_ns: int | None
    start_ns: int | None
    place: str
    group: str | None


class LatencyReport(NamedTuple):
    """The result of `latency`."""

    #: The statistics of all rows. They count no rows if the stamps of every row failed to convert.
    whole: DelayStatistics
    #: A function for each value of the --by column, which returns that group. Handle one group at a
    #: time, because the histograms of all may take more memory than their delays.
    by_name: Mapping[str, Callable[[], "DelayGroup"]]
    #: The rows that --worst asked for, the longest delay first.
    worst: Sequence[SlowRow]
    #: Whether the rows' start times are dates.
    has_dates: bool
    #: How many stamps should have got a time, but did not.
    untimed: int


def measure_latency(
    request: LatencyRequest, warn: Warn, progress: inputs.ReadProgress | None = None
) -> LatencyReport:
    """Measure the delays in the requested files, draw any plot, and return the statistics."""
    paths, history_paths = inputs.split_histories(request.paths, request.history_paths)
    request = request._replace(paths=paths, history_paths=history_paths)
    _check_request(request, warn)
    request = _with_alignment(request, warn)
    dialect = Dialect(request.delimiter, request.header_line, request.layout, request.pattern)
    settings = InputSettings(request.window, request.to)
    files = inputs.InputFiles(request.paths, dialect, settings, progress=progress)
    try:
        return inputs.read_in_passes(files, partial(_measure_pass, request, warn))
    except _NothingConverted as failure:
        return LatencyReport(
            statistics_of(DelayGroup()),
            by_name={},
            worst=[],
            has_dates=request.has_dates,
            untimed=failure.untimed,
        )


class _NothingConverted(Exception):
    """No row has a delay, as stamps got no time. Raising this discards the plot's output file."""

    def __init__(self, untimed: int) -> None:
        self.untimed = untimed


def _check_request(request: LatencyRequest, warn: Warn) -> None:
    """Refuse options that conflict, and inputs that are missing, before any file is read."""
    if not request.paths:
        raise OptionError("give a FILE of stamps, beside the histories")
    if request.clock_column not in {None, "", *(end.clock_column for end in request.ends)}:
        raise OptionError("both columns have a clock, so --clock-column is for neither")
    if request.plot_path is not None:
        check_plot_path(request.plot_path)
    inputs.check_paths(request.paths, warn)


def _with_alignment(request: LatencyRequest, warn: Warn) -> LatencyRequest:
    """Return the request with the file of --align opened, if there is one."""
    if request.align_path is None:
        return request
    stores = open_aligned_stores(request.align_path, request.to, request.window, warn)
    if stores.has_dates:
        return request._replace(alignment=stores)
    for end in (end for end in request.ends if end.is_realtime):
        raise Error(
            f"{end.column} is {REALTIME}, but the alignment knows no system clock; "
            "align with the hosts' --history"
        )
    return request._replace(alignment=stores)


def _measure_pass(
    request: LatencyRequest, warn: Warn, input_pass: inputs.InputPass
) -> LatencyReport:
    """Read all inputs once and return the report. `read_in_passes` may call this again.

    It does so if the first pass turns out to have misjudged a wrap.
    """
    findings, groups = Findings(request.allow_blank), DelayGroups()
    worst, peaks = SlowestRows(request.worst_count or 0), DelayPeaks(request.has_dates)
    with contextlib.ExitStack() as stack:
        if request.plot_path:
            clock_paths = clock_files(request.history_paths, request.align_path, warn)
            outputs = Outputs(request.paths, clock_paths)
            outputs.reserve("-", "standard output")
            outputs.reserve(request.plot_path, "--plot")
            out = stack.enter_context(outputs.open(request.plot_path, "--plot", is_binary=True))
        batches = _read_delays(request, input_pass, findings, warn)
        with inputs.naming_the_file(findings), contextlib.closing(batches):
            for delays in batches:
                groups.add(delays)
                if request.worst_count:
                    worst.add(delays, findings.prefix)
                if request.plot_path:
                    peaks.add(delays)
        for line in findings.summary() if findings.untimed else findings.warnings:
            warn(line)
        every, named = groups.finish()
        whole = statistics_of(every)
        if not whole.rows:
            if findings.untimed:
                raise _NothingConverted(findings.untimed)
            raise Error(f"{', '.join(request.paths):.200} has no rows of data with both stamps")
        if request.plot_path:
            _plot(peaks, every, named, out, kind_of(request.plot_path))
    if pair := groups.lookalikes():
        warn(
            "{!r:.64} and {!r:.64} are two groups; if they are one, spell them alike".format(*pair)
        )
    return LatencyReport(whole, named, worst.rows, request.has_dates, findings.untimed)


def _read_delays(
    request: LatencyRequest, input_pass: inputs.InputPass, findings: Findings, warn: Warn
) -> Generator[DelayBatch, None, None]:
    """Yield the delays of each input in turn, and refuse options that its format can't use."""
    meter = None
    stamp_format = StampFormat(request.unit, request.resolution_ns)
    table_options = TableOptions(
        stamp_format, Axes(request.to, request.runtime_dir, request.alignment)
    )
    is_clocked = (
        any(end.is_raw for end in request.ends) or request.history_paths or request.alignment
    )
    for file, codec, settings in input_pass.open_each(findings):
        if isinstance(codec, CaptureFormat):
            raise Error(f"{file.name} has no columns to choose from; it is {codec.name}")
        if not isinstance(codec, IntervalFormat):
            if meter is None:
                opener = choose_opener(
                    request.alignment, request.history_paths, request.runtime_dir, warn
                )
                meter = DelayMeter(request.ends, opener, request.by, table_options, findings)
            yield from meter.measure(InputTable(file, codec, settings))
        elif is_clocked or request.window.is_stated or request.to == UTC:
            raise Error(codec.no_wall_time)
        elif stamp_format != StampFormat():
            raise Error(f"{file.name} is a {codec.name}, so --unit and --resolution are not for it")
        elif request.by:
            raise Error(f"{file.name} is a {codec.name}, which has no column for --by")
        else:
            yield from interval_batches(
                codec.read(file, request.start, request.end, findings.reject)
            )


# Collecting delays


#: Rows that have groups are sorted into blocks of about this many.
_BLOCK_ROWS = 1 << 18


class DelayGroup(NamedTuple):
    """The delays and bounds of some rows, in chunks of int64, and their counts."""

    delays_ns: Sequence[memoryview] = ()
    bounds_ns: Sequence[memoryview] = ()
    #: The number of rows, including those that have no delay.
    length: int = 0
    negative: int = 0
    negative_beyond_bound: int = 0


class _GroupedBlock(NamedTuple):
    """The delays and bounds of some rows, sorted by their groups' codes."""

    delays_ns: memoryview
    bounds_ns: memoryview
    #: The index at which each group's rows end. Groups that first appeared later are missing.
    ends: memoryview


class DelayGroups:
    """Keeps every delay and bound, at 16 bytes a row, so that percentiles are exact.

    With --by, all groups share blocks, in each of which the rows are sorted by group. A growing
    buffer for each of thousands of groups would waste a tenth of the memory, and be slow to fill.
    """

    def __init__(self) -> None:
        self._labels, self._labels_length = Labels("--by", MAX_GROUPS), 0
        self._length = self._negative = self._negative_beyond_bound = 0
        #: The rows that are in no block. Without --by, that is all of them.
        self._delays_ns, self._bounds_ns = IntegerBuffer(), IntegerBuffer()
        #: The groups' codes of those rows, and the same with the rows that have no delay.
        self._codes, self._all_codes = array("I"), array("I")
        self._blocks: list[_GroupedBlock] = []
        self._lengths = Counter[int]()

    def add(self, delays: DelayBatch) -> None:
        """Add the delays of a batch."""
        self._delays_ns.add(delays.delay_ns)
        self._bounds_ns.add(delays.bound_ns)
        negative, beyond_bound = bulk.count_negative(delays.delay_ns, delays.bound_ns)
        self._length += delays.length
        self._negative += negative
        self._negative_beyond_bound += beyond_bound
        if not delays.labels:
            return
        known = len(self._labels.names)
        codes = self._labels.codes(delays.labels)
        self._labels_length += sum(map(len, self._labels.names[known:]))
        if self._labels_length > MAX_LABELS_LENGTH:
            raise Error(
                f"the different values in the column of --by have over {MAX_LABELS_LENGTH:,} "
                "characters in all; is it the right one?"
            )
        self._all_codes.frombytes(memoryview(codes).cast("B"))
        self._codes.frombytes(bulk.take(codes, delays.rows).cast("B"))
        if len(self._all_codes) >= _BLOCK_ROWS:
            self._make_block()

    def _make_block(self) -> None:
        """Move the rows that are in no block to a new one."""
        count = len(self._labels.names)
        spans = pairwise([0, *bulk.sort_rows(self._all_codes, count)[2]])
        self._lengths.update({code: end - start for code, (start, end) in enumerate(spans)})
        order, _, ends = bulk.sort_rows(self._codes, count)
        delays_ns, bounds_ns = (
            bulk.take(bulk.view(b"".join(buffer.chunks), "q"), order)
            for buffer in (self._delays_ns, self._bounds_ns)
        )
        self._blocks.append(_GroupedBlock(delays_ns, bounds_ns, ends))
        self._delays_ns, self._bounds_ns = IntegerBuffer(), IntegerBuffer()
        self._codes, self._all_codes = array("I"), array("I")

    def finish(self) -> tuple[DelayGroup, dict[str, Callable[[], DelayGroup]]]:
        """Return all rows as one group, and `LatencyReport.by_name`, in which 9 is before 10."""
        if self._all_codes:
            self._make_block()
        every = DelayGroup(
            [*self._delays_ns.chunks, *(block.delays_ns for block in self._blocks)],
            [*self._bounds_ns.chunks, *(block.bounds_ns for block in self._blocks)],
            self._length,
            self._negative,
            self._negative_beyond_bound,
        )
        names = sorted(self._labels.names, key=_natural_key)
        return every, {name: partial(self._group, self._labels[name]) for name in names}

    def _group(self, code: int) -> DelayGroup:
        """Return the rows of one group, without copying them."""
        delays_ns, bounds_ns = [], []
        for block in (block for block in self._blocks if code < len(block.ends)):
            rows = slice(block.ends[code - 1] if code else 0, block.ends[code])
            delays_ns.append(block.delays_ns[rows])
            bounds_ns.append(block.bounds_ns[rows])
        counts = zip(*map(bulk.count_negative, delays_ns, bounds_ns), strict=True)
        return DelayGroup(delays_ns, bounds_ns, self._lengths[code], *map(sum, counts))

    def lookalikes(self) -> tuple[str, str] | None:
        """Return two groups' names that may be spellings of one value, if there are any."""
        return self._labels.lookalikes()


def _natural_key(name: str) -> tuple[str, str]:
    """Return a sort key in which each series of digits compares as a number.

    Only the start of a long name is treated so, because the key is longer than the name.
    """
    return re.sub("0*([0-9]+)", lambda found: f"{len(found[1]):03}{found[1]}", name[:256]), name


class SlowestRows:
    """Keeps the `count` rows with the longest delays, in a heap."""

    def __init__(self, count: int) -> None:
        self._count, self._row_count = count, 0
        self._heap: list[SlowRow] = []

    def add(self, delays: DelayBatch, prefix: str) -> None:
        """Keep a batch's rows that are among the slowest. `prefix` names the file, if needed."""
        heap, delays_ns = self._heap, delays.delay_ns
        threshold_ns = heap[0].delay_ns if len(heap) == self._count else NO_TIME
        for i in heapq.nlargest(
            self._count, bulk.rows_above(delays_ns, threshold_ns), delays_ns.__getitem__
        ):
            row = delays.rows[i]
            slow = SlowRow(
                delays_ns[i],
                -self._row_count - i,
                delays.bound_ns[i] if delays.bound_ns else None,
                delays.start_ns[row] if delays.start_ns else None,
                prefix + delays.where(row),
                sys.intern(as_label(delays.labels[row])) if delays.labels else None,
            )
            (heapq.heappush if len(heap) < self._count else heapq.heappushpop)(heap, slow)
        self._row_count += len(delays_ns)

    @property
    def rows(self) -> list[SlowRow]:
        return sorted(self._heap, reverse=True)


def statistics_of(group: DelayGroup) -> DelayStatistics:
    """Return the statistics of a group of rows."""
    delays, bounds = RankFinder(group.delays_ns), RankFinder(group.bounds_ns)
    bound_ns = {n: bounds.percentile(PERCENTILES[n]) for n in ("p50", "max") if bounds.count}
    return DelayStatistics(
        rows=delays.count,
        skipped=group.length - delays.count,
        delay_ns={
            name: delays.percentile(rank) for name, rank in PERCENTILES.items() if delays.count
        },
        bound_ns=bound_ns or None,
        negative=group.negative,
        negative_beyond_bound=group.negative_beyond_bound if bound_ns else None,
        histogram=histogram(delays) if delays.count else [],
    )


def histogram(delays: RankFinder) -> list[HistogramBin]:
    """Return equal bins of a round width over the middle 98%, and one more bin for each tail."""
    low, high = delays.percentile(100), delays.percentile(9900)  # 1% and 99%
    widths = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    width = next(w for w in widths if high // w - low // w < MAX_BINS)
    edges = list(range(low // width * width, high + width + 1, width))
    # The first edge may be too low for 64 bits to hold. Counting then starts at the second.
    below = [0] if edges[0] <= NO_TIME else []
    below += delays.below(edges[len(below)], width, len(edges) - len(below) - 1)
    if delays.least < edges[0]:
        edges, below = [delays.least, *edges], [0, *below]
    if delays.most >= edges[-1]:
        edges, below = [*edges, delays.most + 1], [*below, delays.count]
    return [
        HistogramBin(a, b, m - n)
        for (a, b), (n, m) in zip(pairwise(edges), pairwise(below), strict=True)
    ]


# The plot

#: Between this many points and twice as many are drawn, however long the log.
POINTS = 2000
#: Only the groups with the longest tails are drawn.
MAX_CURVES = 9
_POINTS_A_DECADE = 8
#: If the delays' range exceeds this many times their median, the axes are logarithmic.
_MOST_LINEAR = 20


class _DelayPeak(NamedTuple):
    delay_ns: int
    #: The row's start time, or its number if the log has no times.
    position: int


class DelayPeaks:
    """Keeps the longest delay of every `stride` rows, for the plot.

    The stride doubles whenever there are twice `POINTS` points, so memory stays bounded.
    """

    def __init__(self, has_dates: bool = True) -> None:
        self.has_dates = has_dates
        self.points: list[_DelayPeak] = []
        self.stride, self.has_times, self._row_count = 1, True, 0

    def add(self, delays: DelayBatch) -> None:
        """Add a batch, whose first rows may complete the last point."""
        done = 0
        while done < len(delays.delay_ns):
            if len(self.points) == 2 * POINTS and not self._row_count % self.stride:
                self.points = list(map(max, self.points[::2], self.points[1::2]))
                self.stride *= 2
            filled = self._row_count % self.stride
            some_ns = delays.delay_ns[done : done + self.stride - filled]
            most_ns = bulk.column_statistics(some_ns, NO_TIME).most
            i = bulk.rows_above(some_ns, most_ns - 1)[0]
            self.has_times = bool(delays.start_ns)
            position = (
                delays.start_ns[delays.rows[done + i]]
                if self.has_times
                else self._row_count + i + 1
            )
            peak = _DelayPeak(most_ns, position)
            self.points.append(max(peak, self.points.pop()) if filled else peak)
            done, self._row_count = done + len(some_ns), self._row_count + len(some_ns)


def _plot(
    peaks: DelayPeaks,
    every: DelayGroup,
    by_name: Mapping[str, Callable[[], DelayGroup]],
    out: BinaryIO,
    kind: str,
) -> None:
    """Draw the longest delays over time, and below them the percentiles out to the tail."""
    figure = new_figure()
    over_time, tail = figure.subplots(2)
    as_place = (datetime_of if peaks.has_dates else _seconds) if peaks.has_times else int
    places = [as_place(position) for _, position in peaks.points]
    over_time.plot(places, [delay_ns / 1000 for delay_ns, _ in peaks.points], ".", markersize=3)
    longest = f"longest of each {peaks.stride} rows" if peaks.stride > 1 else "delay"
    over_time.set(ylabel=f"{longest} (µs)", xlabel="entry")
    if peaks.has_times and peaks.has_dates:
        show_dates(over_time)
    elif peaks.has_times:
        over_time.set(xlabel="the reference's counter (s)")

    whole = RankFinder(every.delays_ns)
    tail.plot(*_tail_curve(whole), color="black", label="all")

    def delays_of(name: str) -> RankFinder:
        return RankFinder(by_name[name]().delays_ns)

    for name in heapq.nlargest(MAX_CURVES, by_name, lambda name: delays_of(name).percentile(9900)):
        # The leading space is needed because matplotlib omits a label that begins with _.
        tail.plot(
            *_tail_curve(delays_of(name)),
            linewidth=1,
            label=f" {printable(name[:40]) or BLANK_LABEL:.40}",
        )
    nines = range(1, len(str(whole.count)))
    tail.set(xscale="log", xlabel="percentile", ylabel="delay (µs)")
    labels = [f"{100 - 10 ** (2 - n):.{max(n - 2, 0)}f}" for n in nines]
    tail.set_xticks([1, 2, *(10**n for n in nines)], ["0", "50", *labels])
    tail.minorticks_off()
    median_ns = max(abs(whole.percentile(5000)), 1)
    for axes in (over_time, tail) if whole.most - whole.least > _MOST_LINEAR * median_ns else ():
        if whole.least > 0:
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=median_ns / 1000)
    if by_name:
        show_legend(tail)
    save(figure, out, kind)


def _seconds(time_ns: int) -> float:
    return time_ns / 1e9


def _tail_curve(delays: RankFinder) -> tuple[list[float], list[float]]:
    """Return values of N on a logarithmic scale, and the delay in µs that one row in N exceeds."""
    steps = math.ceil(math.log10(delays.count) * _POINTS_A_DECADE) + 1 if delays.count else 0
    one_in = [10 ** (step / _POINTS_A_DECADE) for step in range(steps)]
    return one_in, [delays.percentile(10_000 - 10_000 / n) / 1000 for n in one_in]
