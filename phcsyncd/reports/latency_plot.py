"""Draws delays: the longest over time, and the percentiles out to the tail."""

import datetime
import math
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.errors import printable
from phcsyncd.native import bulk
from phcsyncd.reports.delays import Delays
from phcsyncd.reports.figures import new_figure, save, show_dates, show_legend
from phcsyncd.reports.latency import BLANK_LABEL, Group, Ranks

#: Between this many points and twice as many are drawn, however long the log.
POINTS = 2000
#: Only the groups with the longest tails are drawn.
MAX_CURVES = 9
_POINTS_A_DECADE = 8
#: Delays that spread over more medians than this would lie flat on a linear axis.
_MOST_LINEAR = 20


class _Peak(NamedTuple):
    delay_ns: int
    #: Its start's time, or with none its row's number.
    at: int


class Peaks:
    """The longest delay of each stretch of rows. The stretches double as the log grows."""

    def __init__(self, has_dates: bool = True) -> None:
        self.has_dates = has_dates
        self.points: list[_Peak] = []
        self.stride, self.has_times, self._seen = 1, True, 0

    def add(self, delays: Delays) -> None:
        done = 0
        while done < len(delays.delay_ns):
            if len(self.points) == 2 * POINTS and not self._seen % self.stride:
                self.points = list(map(max, self.points[::2], self.points[1::2]))
                self.stride *= 2
            filled = self._seen % self.stride
            some_ns = delays.delay_ns[done : done + self.stride - filled]
            most_ns = bulk.column_statistics(some_ns, NO_TIME).most
            i = bulk.rows_above(some_ns, most_ns - 1)[0]
            self.has_times = bool(delays.start_ns)
            at = delays.start_ns[delays.rows[done + i]] if self.has_times else self._seen + i + 1
            peak = _Peak(most_ns, at)
            self.points.append(max(peak, self.points.pop()) if filled else peak)
            done, self._seen = done + len(some_ns), self._seen + len(some_ns)


def plot(
    peaks: Peaks, every: Sequence[Group], by_name: Mapping[str, Group], out: BinaryIO, kind: str
) -> None:
    figure = new_figure()
    over_time, tail = figure.subplots(2)
    as_place = (_moment if peaks.has_dates else _seconds) if peaks.has_times else int
    places = [as_place(at) for _, at in peaks.points]
    over_time.plot(places, [delay_ns / 1000 for delay_ns, _ in peaks.points], ".", markersize=3)
    longest = f"longest of each {peaks.stride} rows" if peaks.stride > 1 else "delay"
    over_time.set(ylabel=f"{longest} (µs)", xlabel="entry")
    if peaks.has_times and peaks.has_dates:
        show_dates(over_time)
    elif peaks.has_times:
        over_time.set(xlabel="the reference's counter (s)")

    whole = Ranks([group.delays_ns for group in every])
    tail.plot(*_curve(whole), color="black", label="all")
    groups = [(name, group.delays_ns) for name, group in by_name.items()]
    groups.sort(key=lambda pair: -Ranks([pair[1]]).percentile(9900))
    for name, pile in groups[:MAX_CURVES]:
        # A label that begins with _ would be left out.
        tail.plot(
            *_curve(Ranks([pile])), linewidth=1, label=f" {printable(name) or BLANK_LABEL:.40}"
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
    if groups:
        show_legend(tail)
    save(figure, out, kind)


def _moment(time_ns: int) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(time_ns / 1e9, datetime.UTC)


def _seconds(time_ns: int) -> float:
    return time_ns / 1e9


def _curve(delays: Ranks) -> tuple[list[float], list[float]]:
    """Each point is the delay that one row in so many exceeds."""
    steps = math.ceil(math.log10(delays.count) * _POINTS_A_DECADE) + 1 if delays.count else 0
    one_in = [10 ** (step / _POINTS_A_DECADE) for step in range(steps)]
    return one_in, [delays.percentile(10_000 - 10_000 / n) / 1000 for n in one_in]
