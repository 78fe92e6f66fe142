"""Draws a history: drift, bounds and events over time.

Draws the system clock's bound to UTC, under a history's other plots.
"""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from math import nan
from typing import Any, BinaryIO, NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import Error
from phcsyncd.history.records import LongSegment
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.segment import Segment
from phcsyncd.reports.figures import (
    MOST_NAMED,
    moment_of,
    new_figure,
    save,
    show_dates,
    show_legend,
)
from phcsyncd.reports.summary import EMPTY_SPAN, survey
from phcsyncd.reports.utc_span import end_raw_ns, stretches_of
from phcsyncd.utc.period import PERIOD_NS

_COLOURS = {"no bound": "tab:red", "not watched": "tab:gray"}


class UtcSeries(NamedTuple):
    moments: list[datetime.datetime]
    bounds_ns: list[float]
    #: Where each stretch begins and ends, by the keys of _COLOURS.
    stretches_ns: dict[str, list[tuple[int, int]]]

    @property
    def was_watched(self) -> bool:
        return bool(self.moments or self.stretches_ns["no bound"])

    def mark(self, label: str, a_ns: int, b_ns: int) -> None:
        stretches_ns = self.stretches_ns[label]
        if stretches_ns and stretches_ns[-1][1] == a_ns:
            a_ns = stretches_ns.pop()[0]
        stretches_ns.append((a_ns, b_ns))


def pool_utc(history: UtcHistory, span_ns: range, points: int) -> UtcSeries:
    """Each point has the widest bound of its periods."""
    series = UtcSeries([], [], {label: [] for label in _COLOURS})
    first_ns, last_ns = history.span() or (0, 0)
    first_ns, last_ns = max(first_ns, span_ns.start), min(last_ns, span_ns.stop - 1)
    size, last = max((last_ns - first_ns) // points // PERIOD_NS, 1), None
    blocks = history.blocks(span_ns.start, span_ns.stop - 1)
    pools = (b.cut(start, start + size) for b in blocks for start in range(0, b.length, size))
    for whole, worst in (stretch for pool in pools for stretch in stretches_of(pool, NO_BOUND)):
        ends_ns = [min(max(ns, first_ns), last_ns) for ns in (whole.since_ns, whole.until_ns)]
        is_joined = last and (last.boot_id, end_raw_ns(last)) == (whole.boot_id, whole.raw_ns)
        if last and not is_joined and last.until_ns < ends_ns[0]:
            series.mark("not watched", max(last.until_ns, first_ns), ends_ns[0])
        has_bound = whole.is_watched and worst.bound_ns != NO_BOUND
        if series.moments and not (is_joined and has_bound):
            series.moments.append(series.moments[-1])
            series.bounds_ns.append(nan)  # no line is drawn across it
        if has_bound:
            series.moments.extend(map(moment_of, ends_ns))
            series.bounds_ns.extend(2 * [max(worst.bound_ns, 1)])
        else:
            series.mark("no bound" if whole.is_watched else "not watched", *ends_ns)
        last = whole
    return series


def draw_utc(axes: Any, hosts: Sequence[tuple[str, UtcSeries]]) -> None:
    """Each host has a line, and a band of the height for its shading, the first at the top."""
    labelled: set[str] = set()
    for number, (host, series) in enumerate(hosts):
        line = {"label": host if len(hosts) <= MOST_NAMED else None}
        line = line if len(hosts) > 1 else {"color": "black"}
        axes.plot(series.moments, series.bounds_ns, linewidth=1, **line)
        band = 1 - (number + 1) / len(hosts), 1 / len(hosts)
        for label, stretches_ns in series.stretches_ns.items():
            if stretches_ns:
                _shade(axes, stretches_ns, band, _COLOURS[label], label * (label not in labelled))
                labelled.add(label)
    axes.set(ylabel="bound to UTC (ns)", yscale="log")
    if not any(series.moments for _, series in hosts):
        axes.set_ylim(1e3, 1e9)
    if labelled or 1 < len(hosts) <= MOST_NAMED:
        show_legend(axes)


def _shade(
    axes: Any,
    stretches_ns: Sequence[tuple[int, int]],
    band: tuple[float, float],
    colour: str,
    label: str,
) -> None:
    starts = [moment_of(min(ends_ns)) for ends_ns in stretches_ns]
    ends = [moment_of(max(ends_ns)) for ends_ns in stretches_ns]
    bars = [(start, end - start) for start, end in zip(starts, ends, strict=True)]
    # They have edges, so that a second still shows among years.
    style = {"color": colour, "alpha": 0.35, "linewidth": 1, "label": label}
    axes.broken_barh(bars, band, transform=axes.get_xaxis_transform(), **style)


#: Segments are pooled into about this many points, so that two weeks draw as fast as an hour.
POINTS = 2000
_EVENT_ROWS = ("step", "new epoch", "gap", "reboot")


class _Series(NamedTuple):
    moments: list[datetime.datetime]
    drifts_ppm: list[float]
    bounds_ns: list[float]
    #: When each kind of event came, in the order of _EVENT_ROWS.
    marks: list[list[datetime.datetime]]


def plot(
    clocks: Iterable[tuple[str, Sequence[StoredRun]]],
    utc_by_host: Iterable[tuple[str, UtcHistory]],
    out: BinaryIO,
    kind: str,
    span_ns: range,
    warn: Warn,
) -> None:
    figure = new_figure()
    pooled = [(name, _pool(runs, span_ns, warn)) for name, runs in clocks]
    pooled = [(name, series) for name, series in pooled if series.moments]
    utcs = [(host, pool_utc(history, span_ns, POINTS)) for host, history in utc_by_host]
    was_watched = any(series.was_watched for _, series in utcs)
    rows = [
        *["drift", "bound"] * bool(pooled),
        *["utc"] * was_watched,
        *["events"] * bool(pooled),
    ]
    if not rows:
        raise Error(EMPTY_SPAN)
    heights = [1.3 if row == "events" else 3 for row in rows]
    axes = figure.subplot_mosaic([[row] for row in rows], sharex=True, height_ratios=heights)
    if pooled:
        _draw_clocks(axes["drift"], axes["bound"], axes["events"], pooled)
    if was_watched:
        draw_utc(axes["utc"], utcs)
    if pooled and was_watched:
        figure.set_figheight(8.5)
    show_dates(axes[rows[-1]])
    save(figure, out, kind)


def _draw_clocks(drift: Any, bound: Any, events: Any, pooled: list[tuple[str, _Series]]) -> None:
    for name, (moments, drifts_ppm, bounds_ns, marks) in pooled:
        (line,) = drift.plot(moments, drifts_ppm, linewidth=1, label=name)
        bound.plot(moments, bounds_ns, linewidth=1, color=line.get_color())
        for row, when in enumerate(marks):
            events.plot(when, [row] * len(when), "|", markersize=12, color=line.get_color())
    drift.set_ylabel("drift (ppm)")
    drift.ticklabel_format(axis="y", useOffset=False)
    if len(pooled) <= MOST_NAMED:
        show_legend(drift)
    bound.set(ylabel="widest bound (ns)", yscale="log")
    events.set(ylim=(-0.7, len(_EVENT_ROWS) - 0.3))
    events.set_yticks(range(len(_EVENT_ROWS)), _EVENT_ROWS)


def _points(
    runs: Sequence[StoredRun], span_ns: range, warn: Warn
) -> Iterator[tuple[int, Segment, str]]:
    """Yield the start of each segment. A long one may fill the span, so it is drawn to its end."""
    for segment, event in survey(runs, warn):
        if segment.time_ns in span_ns:
            yield segment.time_ns, segment, event
        if isinstance(segment, LongSegment):
            if segment.time_ns < span_ns.start < segment.end_ns:
                yield span_ns.start, segment, ""
            if segment.time_ns < span_ns.stop and segment.end_ns > span_ns.start:
                yield min(segment.end_ns, span_ns.stop) - 1, segment, ""


def _pool(runs: Sequence[StoredRun], span_ns: range, warn: Warn) -> _Series:
    since_ns = max(span_ns.start, min(run.first.time_ns for run in runs))
    width_ns = (min(span_ns.stop, max(run.last.end_ns for run in runs)) - since_ns) // POINTS + 1
    moments: list[datetime.datetime] = []
    drifts_ppm: list[float] = []
    bounds_ns: list[float] = []
    marks: list[list[datetime.datetime]] = [[] for _ in _EVENT_ROWS]
    pool = None
    for time_ns, segment, event in _points(runs, span_ns, warn):
        if not event and time_ns // width_ns == pool:
            bounds_ns[-1] = max(bounds_ns[-1], segment.bound_ns)
            continue
        pool = time_ns // width_ns
        moment = moment_of(time_ns)
        points = [(segment.drift_ppb / 1000, float(segment.bound_ns))]
        if event:
            marks[_EVENT_ROWS.index(event)].append(moment)
            points.insert(0, (nan, nan))  # no line is drawn across it
        for drift_ppm, bound_ns in points:
            moments.append(moment)
            drifts_ppm.append(drift_ppm)
            bounds_ns.append(bound_ns)
    return _Series(moments, drifts_ppm, bounds_ns, marks)
