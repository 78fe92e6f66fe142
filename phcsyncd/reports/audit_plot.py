"""Draws one host's bound to UTC against the limit, as an SVG element for the audit's page.

Each column shows the widest bound in its time, so no peak is averaged away. Two strips below mark
the columns with a breach or with unwatched time, however short. The axis of bounds is logarithmic,
since a step can widen a bound a thousandfold. Only positions on the page are floats.
"""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element, SubElement

from phcsyncd.history.day_log import EPOCH_DATE
from phcsyncd.reports.audit_time import TimeCounter, Totals
from phcsyncd.reports.hours import local_time, utc_offset_ns
from phcsyncd.units import NS_PER_DAY, NS_PER_S, format_bound

_WIDTH, _HEIGHT = 800, 246
#: The edges of the area in which bounds are drawn.
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 770, 12, 186
#: The tops of the two strips, and their height.
_BREACH_TOP, _UNWATCHED_TOP, _STRIP_HEIGHT = 193, 208, 11
#: A breach or an unwatched time is drawn at least this wide, so that it can be seen on paper.
_LEAST_MARK_WIDTH = 2.5
_MOST_TICKS = 8
#: The distances between ticks that may be chosen, short of whole months.
_TICK_STEPS_S = (1, 5, 15, 60, 300, 900, 1800, *(h * 3600 for h in (1, 2, 3, 6, 12, 24, 48, 168)))


class _Plot:
    """An SVG element, and the scales that place times and bounds in it."""

    def __init__(self, counter: TimeCounter, limit_ns: int) -> None:
        assert counter.span_ns
        self._counter, (self._since_ns, self._until_ns) = counter, counter.span_ns
        self._columns = sorted(counter.columns.items())
        bounds_ns = [max(limit_ns, 1), *(t.bound_ns for _, t in self._columns if t.bound_ns)]
        #: The powers of ten at the bottom and the top, which leave room around every bound.
        self._lowest = max(math.floor(math.log10(min(bounds_ns) / 1.5)), 0)
        self._highest = math.ceil(math.log10(max(bounds_ns) * 1.3))
        self.svg = Element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")

    def x(self, time_ns: int) -> float:
        share = (time_ns - self._since_ns) / (self._until_ns - self._since_ns)
        return round(_LEFT + (_RIGHT - _LEFT) * min(max(share, 0), 1), 1)

    def y(self, bound_ns: int) -> float:
        share = (math.log10(max(bound_ns, 1)) - self._lowest) / (self._highest - self._lowest)
        return round(_BOTTOM - (_BOTTOM - _TOP) * max(share, 0), 1)

    def path(self, style: str, steps: str) -> None:
        if steps:
            SubElement(self.svg, "path", {"class": style, "d": steps})

    def text(self, style: str, x: float, y: float, text: str) -> None:
        SubElement(self.svg, "text", {"class": style, "x": f"{x:g}", "y": f"{y:g}"}).text = text

    def bars(
        self, style: str, top_of: Callable[[Totals], float | None], bottom: int, least: float = 0
    ) -> None:
        """Draw a bar for each column that has a top, joining neighbours of the same height."""
        steps, width_ns = [], self._counter.column_ns
        keyed = ((top_of(totals), n - at, n) for at, (n, totals) in enumerate(self._columns))
        for (top, _), group in itertools.groupby(keyed, lambda each: each[:2]):
            if top is not None:
                numbers = [number for *_, number in group]
                left, right = self.x(numbers[0] * width_ns), self.x((numbers[-1] + 1) * width_ns)
                spare = max(least - (right - left), 0) / 2
                steps.append(f"M{left - spare:g} {bottom}V{top:g}H{right + spare:g}V{bottom}")
        self.path(style, "".join(steps))

    def strip(self, name: str, top: int, is_marked: Callable[[Totals], bool]) -> None:
        """Draw a labelled strip below the bounds, with a mark in some columns."""
        bottom = top + _STRIP_HEIGHT
        self.path("track", f"M{_LEFT} {bottom}V{top}H{_RIGHT}V{bottom}")
        self.bars(name, lambda t: top if is_marked(t) else None, bottom, _LEAST_MARK_WIDTH)
        self.text("end", _LEFT - 6, bottom - 2, name)

    def axes(self) -> None:
        """Draw the grid, with its bounds and times."""
        every = -(-(self._highest - self._lowest) // _MOST_TICKS)
        for power in range(self._lowest, self._highest + 1, every):
            y, unit = self.y(10**power), min(power // 3, 3)
            self.path("grid", f"M{_LEFT} {y:g}H{_RIGHT}")
            size = f"{10 ** (power - 3 * unit):.6g}"
            self.text("end", _LEFT - 6, y + 3, f"{size} {('ns', 'µs', 'ms', 's')[unit]}")
        for time_ns, label in _ticks(self._counter.schedule.zone, self._since_ns, self._until_ns):
            self.path("grid", f"M{self.x(time_ns):g} {_TOP}V{_HEIGHT - 21}")
            self.text("middle", self.x(time_ns), _HEIGHT - 9, label)


def draw(counter: TimeCounter, limit_ns: int) -> Element:
    """Return the plot of the time that a counter has counted, of which there must be some."""
    plot = _Plot(counter, limit_ns)
    SubElement(plot.svg, "title").text = "The widest bound to UTC over time, against the limit"
    plot.bars("unseen", lambda t: _TOP if t.has_unwatched else None, _BOTTOM, _LEAST_MARK_WIDTH)
    plot.bars("unbounded", lambda t: _TOP if t.has_unbounded else None, _BOTTOM, _LEAST_MARK_WIDTH)
    plot.axes()

    def top(totals: Totals, is_over: bool) -> float | None:
        bound_ns = totals.bound_ns
        return None if bound_ns is None or (bound_ns > limit_ns) != is_over else plot.y(bound_ns)

    plot.bars("bound", lambda totals: top(totals, False), _BOTTOM)
    plot.bars("breach", lambda totals: top(totals, True), _BOTTOM, _LEAST_MARK_WIDTH)
    plot.path("limit", f"M{_LEFT} {plot.y(limit_ns):g}H{_RIGHT + 4}")
    plot.text("limit", _RIGHT + 6, plot.y(limit_ns) + 3, "limit")
    plot.svg.set("aria-label", f"The bound to UTC against the limit of {format_bound(limit_ns)}")
    plot.strip("breach", _BREACH_TOP, lambda totals: totals.has_breach)
    plot.strip("unwatched", _UNWATCHED_TOP, lambda totals: totals.has_unwatched)
    return plot.svg


def _ticks(zone: datetime.tzinfo, since_ns: int, until_ns: int) -> Iterator[tuple[int, str]]:
    """Yield round local times in a span, each with its label."""
    first_ns, last_ns = (ns + utc_offset_ns(zone, ns) for ns in (since_ns, until_ns))
    steps_ns = (step_s * NS_PER_S for step_s in _TICK_STEPS_S)
    if step_ns := next((ns for ns in steps_ns if last_ns - first_ns <= _MOST_TICKS * ns), None):
        local_ns = list(range(first_ns // step_ns * step_ns, last_ns + 1, step_ns))
        form = "%H:%M:%S" if step_ns < 60 * NS_PER_S else "%H:%M"
    else:
        dates = (local_time(zone, ns) for ns in (since_ns, until_ns))
        first, last = (date.year * 12 + date.month - 1 for date in dates)
        months = range(first, last + 1, (last - first) // _MOST_TICKS + 1)
        days = ((datetime.date(n // 12, n % 12 + 1, 1) - EPOCH_DATE).days for n in months)
        local_ns, form = [day * NS_PER_DAY for day in days], "%b %Y"
    for shown_ns in local_ns:
        time_ns = shown_ns - utc_offset_ns(zone, shown_ns - utc_offset_ns(zone, shown_ns))
        if since_ns <= time_ns <= until_ns:
            is_date = step_ns and not shown_ns % NS_PER_DAY
            yield time_ns, local_time(zone, time_ns).strftime("%-d %b" if is_date else form)
