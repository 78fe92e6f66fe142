"""Gives an overview of a history: as figures for `history info`, and as a plot.

Both read each clock's segments once, through the event detector of `events.py`, which passes the
segments on as it reads them. The events that they count or draw are therefore those that `history
events` lists. Unlike that command, they accept a history that mixes several machines under one
name, and show each device apart, so that a user can find out what the history holds.
"""

import collections
import contextlib
import datetime
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from math import nan
from typing import Any, NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.convert.outputs import Outputs
from phcsyncd.errors import Error, OptionError, printable
from phcsyncd.history.boots import SeveralHosts
from phcsyncd.history.catalogue import History
from phcsyncd.history.hosts import split_by_device
from phcsyncd.history.records import LongSegment
from phcsyncd.history.resolver import (
    SelectedHost,
    device_named,
)
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.segment import Segment
from phcsyncd.reports.detectors import LEAST_GAP_NS, EventKind, HistoryEvent, SegmentSink
from phcsyncd.reports.events import group_by_identity, merge_events, read_device
from phcsyncd.reports.figures import (
    KINDS,
    MOST_NAMED,
    datetime_of,
    kind_of,
    new_figure,
    save,
    show_dates,
    show_legend,
)
from phcsyncd.reports.selection import (
    EMPTY_SPAN,
    UNKNOWN_NAME,
    Selection,
    end_raw_ns,
    is_single_state_dir,
    no_history_message,
    period_ranges,
)
from phcsyncd.utc.period import PERIOD_NS

#: `info` and `plot` group these kinds of event under a shared label. Any other kind's label is its
#: own name.
_SHARED_LABELS = {
    EventKind.LEAP_SECOND: "step",
    EventKind.RESET: "new epoch",
    EventKind.PHC_STEP: "new epoch",
}


def event_label(kind: EventKind) -> str:
    """Return the label under which `info` counts a kind of event, and `plot` draws it."""
    return _SHARED_LABELS.get(kind, kind.value)


class ShownClock(NamedTuple):
    """One device's history: a row of `info`, or a line of the plot."""

    name: str
    runs: list[StoredRun]
    host: SelectedHost
    #: The input that holds the device, if other devices have the same name.
    origin: str = ""

    def label(self, has_other_hosts: bool) -> str:
        """Return the name, with the host and the origin where they tell it from other clocks."""
        name = self.host.hosts[-1].full_name(self.name) if has_other_hosts else self.name
        return printable(f"{name} in {self.origin}" if self.origin else name)


def _shown_clocks(history: History, host: SelectedHost, warn: Warn) -> list[ShownClock]:
    """Return a host's selected clocks. Machines that share a clock name get one each."""
    shown = []
    selected = {name: host.recorded_as(name) for name in host.names} or host.listed_clocks()
    for name, runs in selected.items():
        clock = host.label(name) or UNKNOWN_NAME
        if len(devices := split_by_device(runs)) > 1:
            shown += [ShownClock(clock, own, host, str(own[0].origin)) for own in devices]
        elif host.names:
            shown.append(ShownClock(clock, device_named(history, name, warn).runs, host))
        else:
            shown.append(ShownClock(clock, runs, host))
    return shown


def _read_clocks(
    history: History,
    clocks: Sequence[ShownClock],
    sinks: Sequence[SegmentSink],
    span_ns: range,
    warn: Warn,
) -> list[list[HistoryEvent]]:
    """Pass the segments of one host's clocks to their sinks, and return each clock's events.

    A clock's events are its own and its host's, as `history events` lists them. If the clocks turn
    out to be several machines', each gets only the events that its own segments show.
    """
    if not clocks:
        return []
    host, devices = clocks[0].host, []
    for clock, sink in zip(clocks, sinks, strict=True):
        groups = [clock.runs] if host.names else group_by_identity(clock.runs)
        devices.append([read_device(clock.name, runs, span_ns, warn, sink) for runs in groups])
    if not any(clock.origin for clock in clocks):
        with contextlib.suppress(SeveralHosts):
            every = itertools.chain.from_iterable(devices)
            events = merge_events(every, host.utc, span_ns, is_single_state_dir(host.paths)).events
            return [[e for e in events if e.clock in ("", clock.name)] for clock in clocks]
    no_utc = history.utc.of([])
    return [merge_events(own, no_utc, span_ns, is_one_host=True).events for own in devices]


# The summary


class ClockSummary(NamedTuple):
    """What a history holds of one clock. `history info --json` prints these fields."""

    clock: str
    identity: str
    source: str
    khz: int
    since_ns: int
    until_ns: int
    segments: int
    boot_ids: Sequence[str]
    #: How many events there were, by `event_label`.
    events: Mapping[str, int]
    median_bound_ns: int
    synchronised_segments: int
    tai_offset_s: int
    #: How many of the segments are the long ones of thinned days.
    thinned_segments: int
    #: The other names that the device was recorded under, oldest first.
    former_names: Sequence[str]


class UtcSummary(NamedTuple):
    """The span and the size of a UTC history. `history info --json` prints these fields."""

    since_ns: int
    until_ns: int
    periods: int
    boots: int
    size_bytes: int
    #: How many of the periods have a bound.
    bounded_periods: int


class HistorySummary(NamedTuple):
    """What a history holds, by clock and by host."""

    clocks: list[tuple[ShownClock, ClockSummary]]
    #: Each host, with None if it has no UTC periods.
    hosts: list[tuple[SelectedHost, UtcSummary | None]]

    @property
    def utc(self) -> UtcSummary | None:
        """The UTC histories of all hosts together, or None if there are none."""
        summaries = [utc for _, utc in self.hosts if utc]
        if not summaries:
            return None
        since_ns, until_ns, *counts = zip(*summaries, strict=True)
        return UtcSummary(min(since_ns), max(until_ns), *map(sum, counts))


def summarise(selection: Selection, warn: Warn) -> HistorySummary:
    """Summarise the selected clocks and hosts. Every record is read, so all corruption is found."""
    history, hosts = selection.open(warn)
    summary = HistorySummary(clocks=[], hosts=[(host, _summarise_utc(host.utc)) for host in hosts])
    by_host = [_shown_clocks(history, host, warn) for host in hosts]
    if not (any(by_host) or any(host.utc.size_bytes for host in hosts)):
        raise Error(no_history_message(history.paths))
    for run in (run for host in hosts if not host.names for run in host.hosts[-1].system_runs):
        collections.deque(run.segments(warn), maxlen=0)  # they are checked even if not listed
    for clocks in by_host:
        counts = [_SegmentCounts() for _ in clocks]
        events = _read_clocks(history, clocks, [each.add for each in counts], range(2**63), warn)
        summary.clocks.extend(
            zip(clocks, map(_summarise_clock, clocks, counts, events), strict=True)
        )
    return summary


class _SegmentCounts:
    """Counts one clock's segments: by bound, and how many are synchronised or thinned."""

    def __init__(self) -> None:
        self.bounds_ns: collections.Counter[int] = collections.Counter()
        self.synchronised = self.thinned = 0

    def add(self, segments: list[Segment]) -> None:
        self.bounds_ns.update(map(operator.attrgetter("bound_ns"), segments))
        self.synchronised += sum(map(operator.attrgetter("synchronised"), segments))
        self.thinned += list(map(type, segments)).count(LongSegment)


def _summarise_clock(
    clock: ShownClock, counts: _SegmentCounts, events: Iterable[HistoryEvent]
) -> ClockSummary:
    """Return a clock's summary. Its description is that of the newest run that still has one."""
    runs = clock.runs
    newest = max(runs, key=lambda run: (not run.description.is_lost, run.last.time_ns))
    in_time = sorted(runs, key=lambda run: run.first.time_ns)
    names = (
        r.description.clock
        for r in in_time
        if r.description.identity == newest.description.identity
    )
    return ClockSummary(
        clock=clock.name,
        identity=newest.description.identity,
        source=newest.description.source,
        khz=newest.description.khz,
        since_ns=min(run.first.time_ns for run in runs),
        until_ns=max(run.last.end_ns for run in runs),
        segments=counts.bounds_ns.total(),
        boot_ids=list(dict.fromkeys(filter(None, (run.description.boot_id for run in runs)))),
        events=collections.Counter(event_label(event.kind) for event in events),
        median_bound_ns=_median(counts.bounds_ns),
        synchronised_segments=counts.synchronised,
        tai_offset_s=newest.last.tai_offset_s,
        thinned_segments=counts.thinned,
        former_names=[
            name
            for name in dict.fromkeys(names)
            if name not in (clock.name, newest.description.clock)
        ],
    )


def _median(counts: collections.Counter[int]) -> int:
    """Return the lower median of some values, given how often each occurs."""
    above = total = counts.total()
    for value in sorted(counts):
        above -= counts[value]
        if above <= total // 2:
            break
    return value


def _summarise_utc(history: UtcHistory) -> UtcSummary | None:
    """Check every record of a UTC history and summarise it. Return None if it has no periods."""
    periods = bounded = 0
    for block in history.blocks():
        periods += block.length
        bounded += block.length - block.column("bound_ns").tolist().count(NO_BOUND)
    span = history.span()
    return span and UtcSummary(*span, periods, len(history.boots()), history.size_bytes, bounded)


# The plot

#: Segments are pooled into about this many points, so that two weeks draw as fast as an hour.
POINTS = 2000
#: The rows that the panel of events always has. Other labels get a row if they occur.
_EVENT_ROWS = ("step", "new epoch", "gap", "reboot")
#: The colours that shade the times with no bound to UTC.
_COLOURS = {"no bound": "tab:red", "not watched": "tab:gray"}


def plot_history(selection: Selection, output_path: str, warn: Warn) -> None:
    """Draw each selected clock's drift, bound and events, and each host's bound to UTC."""
    if (kind := kind_of(output_path)) not in KINDS:
        raise OptionError("--output must end in .png or .svg")
    history, hosts = selection.open(warn)
    by_host, span_ns = [_shown_clocks(history, host, warn) for host in hosts], selection.span_ns
    if not (any(by_host) or any(host.utc.files for host in hosts)):
        raise Error(no_history_message(history.paths))
    outputs = Outputs(history.files())
    outputs.reserve(output_path)
    with outputs.open(output_path, is_binary=True) as out:
        figure = new_figure()
        lines = []
        for clocks in by_host:
            own = [_ClockSeries(c.label(len(hosts) > 1), c.runs, span_ns) for c in clocks]
            events = _read_clocks(history, clocks, [series.add for series in own], span_ns, warn)
            for series, found in zip(own, events, strict=True):
                series.add_events(found)
            lines += [series for series in own if series.dates]
        utcs = [(host.name or UNKNOWN_NAME, _pool_utc(host.utc, span_ns, POINTS)) for host in hosts]
        _draw_panels(figure, lines, utcs)
        save(figure, out, kind)


class _ClockSeries:
    """One clock's points in the plot. A point has the widest bound of the segments it pools."""

    def __init__(self, label: str, runs: Sequence[StoredRun], span_ns: range) -> None:
        self.label, self._span_ns = label, span_ns
        self.dates: list[datetime.datetime] = []
        self.drifts_ppm: list[float] = []
        self.bounds_ns: list[float] = []
        #: When the events happened, by their labels.
        self.event_dates: dict[str, list[datetime.datetime]] = {}
        since_ns = max(span_ns.start, min(run.first.time_ns for run in runs))
        until_ns = min(span_ns.stop, max(run.last.end_ns for run in runs))
        self._pool_ns = max((until_ns - since_ns) // POINTS + 1, 1)
        self._pool_number: int | None = None
        self._last: Segment | None = None

    def add(self, segments: list[Segment]) -> None:
        """Add a point at the start of each segment that is in the span.

        A thinned segment may fill the whole span, so it is also drawn at its end, and at the span's
        start if it begins earlier.
        """
        span_ns = self._span_ns
        for segment in segments:
            if segment.time_ns in span_ns:
                self._add_point(segment.time_ns, segment)
            if isinstance(segment, LongSegment):
                if segment.time_ns < span_ns.start < segment.end_ns:
                    self._add_point(span_ns.start, segment)
                if segment.time_ns < span_ns.stop and segment.end_ns > span_ns.start:
                    self._add_point(min(segment.end_ns, span_ns.stop) - 1, segment)

    def add_events(self, events: Iterable[HistoryEvent]) -> None:
        """Add a mark for each event. An event that overlaps an end of the span is marked there."""
        for event in events:
            time_ns = min(max(event.time_ns, self._span_ns.start), self._span_ns.stop - 1)
            self.event_dates.setdefault(event_label(event.kind), []).append(datetime_of(time_ns))

    def _add_point(self, time_ns: int, segment: Segment) -> None:
        """Add a point or pool it with the last. The line is broken where segments do not meet."""
        last, self._last = self._last or segment, segment
        is_break = last is not segment and (
            last.epoch != segment.epoch or abs(segment.time_ns - last.end_ns) > LEAST_GAP_NS
        )
        if not is_break and time_ns // self._pool_ns == self._pool_number:
            self.bounds_ns[-1] = max(self.bounds_ns[-1], segment.bound_ns)
            return
        self._pool_number = time_ns // self._pool_ns
        point = segment.drift_ppb / 1000, float(segment.bound_ns)
        for drift_ppm, bound_ns in [(nan, nan), point] if is_break else [point]:
            self.dates.append(datetime_of(time_ns))
            self.drifts_ppm.append(drift_ppm)
            self.bounds_ns.append(bound_ns)


class _UtcSeries(NamedTuple):
    """One host's line in the panel of the bound to UTC, and the times that are shaded."""

    dates: list[datetime.datetime]
    bounds_ns: list[float]
    #: The start and end of each shaded time, by the keys of `_COLOURS`.
    shaded_ns: dict[str, list[tuple[int, int]]]

    @property
    def was_watched(self) -> bool:
        return bool(self.dates or self.shaded_ns["no bound"])

    def shade(self, label: str, a_ns: int, b_ns: int) -> None:
        """Add a shaded time, and join it to the previous one with that label if the two meet."""
        shaded_ns = self.shaded_ns[label]
        if shaded_ns and shaded_ns[-1][1] == a_ns:
            a_ns = shaded_ns.pop()[0]
        shaded_ns.append((a_ns, b_ns))


def _pool_utc(history: UtcHistory, span_ns: range, points: int) -> _UtcSeries:
    """Pool a span's periods into about `points` points, each with its periods' widest bound."""
    series = _UtcSeries(dates=[], bounds_ns=[], shaded_ns={label: [] for label in _COLOURS})
    first_ns, last_ns = history.span() or (0, 0)
    first_ns, last_ns = max(first_ns, span_ns.start), min(last_ns, span_ns.stop - 1)
    size, last = max((last_ns - first_ns) // points // PERIOD_NS, 1), None
    blocks = history.blocks(span_ns.start, span_ns.stop - 1)
    pools = (b.cut(start, start + size) for b in blocks for start in range(0, b.length, size))
    for whole, worst in (
        period_range for pool in pools for period_range in period_ranges(pool, NO_BOUND)
    ):
        ends_ns = [min(max(ns, first_ns), last_ns) for ns in (whole.since_ns, whole.until_ns)]
        is_joined = last and (last.boot_id, end_raw_ns(last)) == (whole.boot_id, whole.raw_ns)
        if last and not is_joined and last.until_ns < ends_ns[0]:
            series.shade("not watched", max(last.until_ns, first_ns), ends_ns[0])
        has_bound = whole.is_watched and worst.bound_ns != NO_BOUND
        if series.dates and not (is_joined and has_bound):
            series.dates.append(series.dates[-1])
            series.bounds_ns.append(nan)  # NaN breaks the line
        if has_bound:
            series.dates.extend(map(datetime_of, ends_ns))
            series.bounds_ns.extend(2 * [max(worst.bound_ns, 1)])
        else:
            series.shade("no bound" if whole.is_watched else "not watched", *ends_ns)
        last = whole
    return series


def _draw_panels(
    figure: Any, clocks: Sequence[_ClockSeries], utcs: Sequence[tuple[str, _UtcSeries]]
) -> None:
    """Draw the panels that have data, on one time axis. Raise `Error` if there are none."""
    was_watched = any(series.was_watched for _, series in utcs)
    rows = [
        *["drift", "bound"] * bool(clocks),
        *["utc"] * was_watched,
        *["events"] * bool(clocks),
    ]
    if not rows:
        raise Error(EMPTY_SPAN)
    labels = [*_EVENT_ROWS, *(label for series in clocks for label in series.event_dates)]
    event_rows = list(dict.fromkeys(labels))
    heights = [len(event_rows) / 3 if row == "events" else 3 for row in rows]
    axes = figure.subplot_mosaic([[row] for row in rows], sharex=True, height_ratios=heights)
    if clocks:
        _draw_clocks(axes["drift"], axes["bound"], axes["events"], clocks, event_rows)
    if was_watched:
        _draw_utc(axes["utc"], utcs)
    if clocks and was_watched:
        figure.set_figheight(8.5)
    show_dates(axes[rows[-1]])


def _draw_clocks(
    drift: Any, bound: Any, events: Any, clocks: Sequence[_ClockSeries], rows: list[str]
) -> None:
    """Draw drift, bound and events, in one colour for each clock. `rows` has the events' labels."""
    for series in clocks:
        (line,) = drift.plot(series.dates, series.drifts_ppm, linewidth=1, label=series.label)
        bound.plot(series.dates, series.bounds_ns, linewidth=1, color=line.get_color())
        for label, dates in series.event_dates.items():
            heights = [rows.index(label)] * len(dates)
            events.plot(dates, heights, "|", markersize=12, color=line.get_color())
    drift.set_ylabel("drift (ppm)")
    drift.ticklabel_format(axis="y", useOffset=False)
    if len(clocks) <= MOST_NAMED:
        show_legend(drift)
    bound.set(ylabel="widest bound (ns)", yscale="log")
    events.set(ylim=(-0.7, len(rows) - 0.3))
    events.set_yticks(range(len(rows)), rows)


def _draw_utc(axes: Any, hosts: Sequence[tuple[str, _UtcSeries]]) -> None:
    """Draw each host's bound to UTC. Each host's shading has its own band, the first at the top."""
    labelled: set[str] = set()
    for number, (host, series) in enumerate(hosts):
        line = {"label": host if len(hosts) <= MOST_NAMED else None}
        line = line if len(hosts) > 1 else {"color": "black"}
        axes.plot(series.dates, series.bounds_ns, linewidth=1, **line)
        band = 1 - (number + 1) / len(hosts), 1 / len(hosts)
        for label, shaded_ns in series.shaded_ns.items():
            if shaded_ns:
                _shade(axes, shaded_ns, band, _COLOURS[label], label * (label not in labelled))
                labelled.add(label)
    axes.set(ylabel="bound to UTC (ns)", yscale="log")
    if not any(series.dates for _, series in hosts):
        axes.set_ylim(1e3, 1e9)
    if labelled or 1 < len(hosts) <= MOST_NAMED:
        show_legend(axes)


def _shade(
    axes: Any,
    shaded_ns: Sequence[tuple[int, int]],
    band: tuple[float, float],
    colour: str,
    label: str,
) -> None:
    """Shade some times, within a band that is given as a bottom and a height from 0 to 1."""
    starts = [datetime_of(min(ends_ns)) for ends_ns in shaded_ns]
    ends = [datetime_of(max(ends_ns)) for ends_ns in shaded_ns]
    bars = [(start, end - start) for start, end in zip(starts, ends, strict=True)]
    # The bars have edges, so that one second is still visible in a plot of years.
    style = {"color": colour, "alpha": 0.35, "linewidth": 1, "label": label}
    axes.broken_barh(bars, band, transform=axes.get_xaxis_transform(), **style)
