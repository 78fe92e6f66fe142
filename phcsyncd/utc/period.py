"""The bound to UTC by CLOCK_REALTIME, laid out for a binary search.

What the UTC history keeps, and what shared memory says of the present.
"""

from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.reading import Standing, Terms

#: How long a period usually is.
PERIOD_NS = 10 * 10**9
#: Nothing is claimed between two polls that are farther apart. phcsync.h has it too.
LONGEST_GAP_NS = 10 * 10**9
#: A bound grows at its source's rate until the next poll is overdue, and then at least as fast as
#: NTP allows any oscillator to stray. phcsync.h has the same rule.
OVERDUE_NS, LEAST_OVERDUE_PPB = 2 * 10**9, 15_000


def growth_ns(growth_ppb: int, age_ns: int) -> int:
    overdue_ns = max(age_ns - OVERDUE_NS, 0)
    grown = growth_ppb * (age_ns - overdue_ns) + max(growth_ppb, LEAST_OVERDUE_PPB) * overdue_ns
    return -(-grown // 10**9)


class Period(NamedTuple):
    """An interval of one boot, through which the host had one standing.

    The next one begins at `raw_ns + length_ns`, unless nothing was recorded in between.
    """

    boot_id: str
    #: CLOCK_MONOTONIC_RAW at its start, and how far that went on.
    raw_ns: int
    length_ns: int
    #: CLOCK_REALTIME at its start and at its end. After a step back, the end may be the earlier.
    since_ns: int
    until_ns: int
    standing: Standing
    #: The worst at any moment of it, which is at least the sum of the terms; or NO_BOUND.
    bound_ns: int = NO_BOUND
    #: As they were when the bound was at its worst.
    terms: Terms = Terms()
    #: False for the time between two runs of the daemon, and while no source was asked.
    is_watched: bool = True

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The times that CLOCK_REALTIME showed in it: one span, or two about a long step back."""
        before = self.since_ns, self.since_ns + self.length_ns
        after = self.until_ns - self.length_ns, self.until_ns
        if after[1] < before[0]:
            return [after, before]
        return [(min(before[0], after[0]), max(before[1], after[1]))]


class Present(NamedTuple):
    """The bound at the last poll, and what a reader needs to carry it on."""

    standing: Standing
    #: The two clocks at that poll.
    raw_ns: int
    realtime_ns: int
    #: CLOCK_REALTIME less CLOCK_MONOTONIC, which only a step changes.
    step_ns: int
    #: How much faster than CLOCK_MONOTONIC_RAW the system clock steadily runs.
    rate_ppb: int = 0
    #: The sum of the terms, or NO_BOUND.
    bound_ns: int = NO_BOUND
    growth_ppb: int = 0
    terms: Terms = Terms()
    reason: str = ""


#: Marks the time that nothing has covered. It too gives no bound, but it yields to any period.
UNCOVERED = -1


class BoundTable:
    """Row i holds from `since_ns[i]` until the next row. The last is always UNCOVERED.

    A stamp's time is all that places it, so a time that the clock showed twice has the worse bound.
    """

    def __init__(self) -> None:
        self.since_ns, self.bound_ns = array("q"), array("q")

    def __len__(self) -> int:
        return len(self.since_ns)

    def add(self, period: Period) -> None:
        """A period may be added again as it grows."""
        for since_ns, until_ns in period.spans:
            self.cover(since_ns, until_ns, period.bound_ns)

    def cover(self, since_ns: int, until_ns: int, bound_ns: int = NO_BOUND) -> None:
        if since_ns >= until_ns:
            return
        times, bounds = self.since_ns, self.bound_ns
        low, high = bisect_left(times, since_ns), bisect_right(times, until_ns)
        rows = {since_ns: bounds[low - 1] if low else UNCOVERED}
        rows.update(zip(times[low:high], bounds[low:high], strict=True))
        rows[until_ns] = bounds[high - 1] if high else UNCOVERED
        new_times, new_bounds = array("q"), array("q")
        last_ns = bounds[low - 1] if low else UNCOVERED
        for time_ns, old_ns in rows.items():
            new_ns = max(old_ns, bound_ns) if time_ns < until_ns else old_ns
            if new_ns != last_ns:
                new_times.append(time_ns)
                new_bounds.append(last_ns := new_ns)
        times[low:high], bounds[low:high] = new_times, new_bounds

    def trim(self, rows: int) -> None:
        """Keep only the latest rows."""
        del self.since_ns[:-rows], self.bound_ns[:-rows]
