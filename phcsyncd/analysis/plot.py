"""Draws a history: drift, bounds and events over time."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from math import nan
from typing import Any, BinaryIO, NamedTuple

from phcsyncd.analysis.figures import (
    MOST_NAMED,
    moment_of,
    new_figure,
    save,
    show_dates,
    show_legend,
)
from phcsyncd.analysis.survey import EMPTY_SPAN, survey
from phcsyncd.analysis.utc_plot import draw_utc, pool_utc
from phcsyncd.errors import Error
from phcsyncd.history.long_segment import LongSegment
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.segment import Segment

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
    clocks: Iterable[tuple[str, Sequence[Run]]],
    utc_by_host: Iterable[tuple[str, UtcHistory]],
    out: BinaryIO,
    kind: str,
    span_ns: range,
    complain: Complain,
) -> None:
    figure = new_figure()
    pooled = [(name, _pool(runs, span_ns, complain)) for name, runs in clocks]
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
    runs: Sequence[Run], span_ns: range, complain: Complain
) -> Iterator[tuple[int, Segment, str]]:
    """Yield the start of each segment. A long one may fill the span, so it is drawn to its end."""
    for segment, event in survey(runs, complain):
        if segment.time_ns in span_ns:
            yield segment.time_ns, segment, event
        if isinstance(segment, LongSegment):
            if segment.time_ns < span_ns.start < segment.end_ns:
                yield span_ns.start, segment, ""
            if segment.time_ns < span_ns.stop and segment.end_ns > span_ns.start:
                yield min(segment.end_ns, span_ns.stop) - 1, segment, ""


def _pool(runs: Sequence[Run], span_ns: range, complain: Complain) -> _Series:
    since_ns = max(span_ns.start, min(run.first.time_ns for run in runs))
    width_ns = (min(span_ns.stop, max(run.last.end_ns for run in runs)) - since_ns) // POINTS + 1
    moments: list[datetime.datetime] = []
    drifts_ppm: list[float] = []
    bounds_ns: list[float] = []
    marks: list[list[datetime.datetime]] = [[] for _ in _EVENT_ROWS]
    pool = None
    for time_ns, segment, event in _points(runs, span_ns, complain):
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
