"""Draws the system clock's bound to UTC, under a history's other plots."""

import datetime
from collections.abc import Sequence
from math import nan
from typing import Any, NamedTuple

from phcsyncd.analysis.figures import MOST_NAMED, moment_of, show_legend
from phcsyncd.analysis.utc_walk import end_raw_ns, stretches_of
from phcsyncd.answers import NO_BOUND
from phcsyncd.history.utc_history import UtcHistory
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
