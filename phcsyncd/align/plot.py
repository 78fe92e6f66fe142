"""Draws an alignment: the hosts' offsets over time, and the queueing in each direction."""

from typing import Any, BinaryIO

import numpy as np

from phcsyncd.align.aligner import Aligned, Measured
from phcsyncd.align.assumptions import LONGEST_SILENCE_NS
from phcsyncd.align.clocks import Kind
from phcsyncd.align.counters import Direction
from phcsyncd.align.messages import Floats, Ints
from phcsyncd.align.pieces import Pieces
from phcsyncd.align.report import Report, offsets_of
from phcsyncd.errors import printable
from phcsyncd.reports.figures import new_figure, save, show_dates, show_legend
from phcsyncd.units import NS_PER_S

#: Only the hosts with the widest intervals are drawn, and the most queued directions.
MAX_CURVES = 8
#: About the most points in a curve, and the fewest messages for each point of queueing.
_POINTS, _MESSAGES_A_POINT = 1000, 5
_LINEAR_QUEUEING_US = 1


def plot(aligned: Aligned, report: Report, out: BinaryIO, kind: str) -> None:
    figure = new_figure()
    above, below = figure.subplots(2, sharex=True)
    is_dated = aligned.clocks.kind is not Kind.UNSTEERED
    _draw_offsets(above, aligned, report, is_dated)
    directions = {direction[:2]: direction for direction in aligned.directions}
    reference = aligned.clocks.recorded(report.reference)
    for each in report.most_queued()[:MAX_CURVES] if reference else ():
        at_ns, queueing_ns = _queueing(directions[each[:2]], aligned, reference.realtime)  # type: ignore[union-attr]
        label = f" {printable(each.sender):.30} → {printable(each.receiver):.30}"
        below.plot(*_broken(at_ns, is_dated, queueing_ns), linewidth=1, label=label)
    below.set_yscale("symlog", linthresh=_LINEAR_QUEUEING_US)
    below.yaxis.set_major_formatter("{x:g}")
    below.set(ylabel="median queueing (µs)", xlabel="the reference's counter (s)", ylim=(0, None))
    if is_dated and below.lines:
        show_dates(below)
        below.set_xlabel("the reference's system clock, in the UTC zone")
    for axes in (above, below):
        if axes.lines:
            show_legend(axes)
    save(figure, out, kind)


def _draw_offsets(axes: Any, aligned: Aligned, report: Report, is_dated: bool) -> None:
    """Free counters are far apart and keep parting, so for them a straight line is taken off."""
    others = [clock for clock in report.clocks if clock.clock != report.reference]
    others.sort(key=lambda clock: (clock.least_ns or 0) - (clock.most_ns or 0))
    for name in sorted(clock.clock for clock in others[:MAX_CURVES]):
        if not (offsets := offsets_of(aligned.counter_of(name), aligned)):
            continue
        some = np.argsort(offsets.at_ns)[:: len(offsets.at_ns) // _POINTS + 1]
        at_ns, offset_ns, least_ns, most_ns = (column[some] for column in offsets)
        base_ns = np.zeros_like(offset_ns) if is_dated else _line(at_ns, offset_ns)
        at, *curves = _broken(
            at_ns, is_dated, *(ns - base_ns for ns in (offset_ns, least_ns, most_ns))
        )
        [line] = axes.plot(at, curves[0], linewidth=1, label=f" {printable(name):.40}")
        axes.fill_between(at, *curves[1:], color=line.get_color(), alpha=0.15, linewidth=0)
    what = "offset" if is_dated else "offset less a straight line"
    axes.set_ylabel(f"{what} (µs)")
    title = f"From {printable(report.reference):.60}, with the intervals"
    axes.set_title(title, parse_math=False, fontsize="medium")


def _line(at_ns: Ints, offset_ns: Ints) -> Ints:
    ends = [0, -1]
    rise_ns = np.interp(at_ns - at_ns[0], at_ns[ends] - at_ns[0], offset_ns[ends] - offset_ns[0])
    line_ns: Ints = offset_ns[0] + rise_ns.astype(np.int64)
    return line_ns


def _queueing(direction: Direction, aligned: Aligned, to_time: Pieces) -> tuple[Ints, Floats]:
    pieces = aligned.meter.pieces(direction.leg.sender).then(to_time)
    times_ns, values_ns = [np.empty(0, np.int64)], [np.empty(0)]
    for part in aligned.meter.measure(direction.leg):
        if isinstance(part, Measured):
            at_ns, _, is_known = pieces.at(part.leg.sent_ns)
            times_ns.append(at_ns[is_known])
            values_ns.append(part.queueing_ns[is_known])
    at_ns, queueing_ns = np.concatenate(times_ns), np.concatenate(values_ns)
    size = max(len(at_ns) // _POINTS, min(_MESSAGES_A_POINT, len(at_ns)), 1)
    groups = np.argsort(at_ns)[: len(at_ns) // size * size].reshape(-1, size)
    return at_ns[groups[:, size // 2]], np.maximum(np.median(queueing_ns[groups], axis=1), 0)


def _broken(at_ns: Ints, is_dated: bool, *curves_ns: Ints | Floats) -> list[Any]:
    """The places and the curves in µs, with a break at each long silence."""
    steps_ns = np.diff(at_ns)
    usual_ns = np.median(steps_ns) if len(steps_ns) else 0
    gaps = np.flatnonzero(steps_ns > max(LONGEST_SILENCE_NS, 10 * usual_ns)) + 1
    at_ns = np.insert(at_ns, gaps, at_ns[gaps])
    places = at_ns.astype("datetime64[ns]") if is_dated else at_ns / NS_PER_S
    return [places, *(np.insert(ns / 1000, gaps, np.nan) for ns in curves_ns)]
