"""The bound to UTC as it is stored: at the last poll, over past periods, and in a lookup table.

`PresentBound` is the result of the last poll, which the daemon publishes in shared memory. Readers
extrapolate it with `growth_ns`. `UtcPeriod` is the worst bound over a past interval, and is the
record that the UTC history keeps. `BoundTable` arranges periods by CLOCK_REALTIME, so that a binary
search finds the bound for a converted stamp.
"""

from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.reading import WANDER_PPB, SyncStatus, UtcTerms

#: The usual length of a period.
PERIOD_NS = 10 * 10**9
#: There is no bound between two polls that are farther apart than this. The C header has the same
#: limit.
LONGEST_GAP_NS = 10 * 10**9
#: A bound grows at the time daemon's rate until the next poll is overdue. After that it grows by at
#: least 15 ppm, NTP's tolerance for any oscillator. The C header has the same rule.
OVERDUE_NS, LEAST_OVERDUE_PPB = 2 * 10**9, WANDER_PPB


def growth_ns(growth_ppb: int, age_ns: int) -> int:
    """Return how much a bound has grown `age_ns` after its poll, rounded up."""
    overdue_ns = max(age_ns - OVERDUE_NS, 0)
    grown = growth_ppb * (age_ns - overdue_ns) + max(growth_ppb, LEAST_OVERDUE_PPB) * overdue_ns
    return -(-grown // 10**9)


class UtcPeriod(NamedTuple):
    """An interval of one boot during which the host's synchronisation status did not change.

    The next period begins at `raw_ns + length_ns`, unless there is a gap in the recording.
    """

    boot_id: str
    #: CLOCK_MONOTONIC_RAW at the start, and the length on that clock.
    raw_ns: int
    length_ns: int
    #: CLOCK_REALTIME at the start and at the end. After a backward step, the end may be earlier.
    since_ns: int
    until_ns: int
    sync_status: SyncStatus
    #: The worst bound at any moment of the period, or NO_BOUND. It is at least the sum of `terms`.
    bound_ns: int = NO_BOUND
    #: The terms at the moment when the bound was worst.
    terms: UtcTerms = UtcTerms()
    #: False for the time between two runs of the daemon, and while no time daemon was asked.
    is_watched: bool = True

    @property
    def has_bound(self) -> bool:
        return self.sync_status.state.has_bound and self.bound_ns != NO_BOUND

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The ranges of CLOCK_REALTIME that the period may have covered, as (since, until) pairs.

        There is one range, or two if a backward step was so large that the times before and after
        it do not meet.
        """
        before = self.since_ns, self.since_ns + self.length_ns
        after = self.until_ns - self.length_ns, self.until_ns
        if after[1] < before[0]:
            return [after, before]
        return [(min(before[0], after[0]), max(before[1], after[1]))]


class PresentBound(NamedTuple):
    """The bound at the last poll, and what a reader needs to extrapolate it."""

    sync_status: SyncStatus
    #: CLOCK_MONOTONIC_RAW and CLOCK_REALTIME at the poll.
    raw_ns: int
    realtime_ns: int
    #: CLOCK_REALTIME minus CLOCK_MONOTONIC, which only a step changes.
    step_ns: int
    #: The system clock's steady frequency offset from CLOCK_MONOTONIC_RAW.
    rate_ppb: int = 0
    #: The sum of the terms, or NO_BOUND.
    bound_ns: int = NO_BOUND
    #: How fast the bound grows after the poll.
    growth_ppb: int = 0
    terms: UtcTerms = UtcTerms()
    #: Why there is no bound, or why it is growing.
    reason: str = ""


#: The bound of a row that no period covers. Like NO_BOUND it gives no bound, but being the lowest
#: value, it is replaced by any period that is added.
UNCOVERED = -1


class BoundTable:
    """The bound to UTC as a step function of CLOCK_REALTIME, in two parallel arrays.

    Row i applies from `since_ns[i]` until the next row. The last row is always UNCOVERED.

    A stamp is looked up by its time alone. So if the clock was stepped back and showed a time
    twice, that time has the worse of the two bounds.
    """

    def __init__(self) -> None:
        self.since_ns, self.bound_ns = array("q"), array("q")

    def __len__(self) -> int:
        return len(self.since_ns)

    def add(self, period: UtcPeriod) -> None:
        """Enter a period's bound. A period that is still growing may be added repeatedly."""
        for since_ns, until_ns in period.spans:
            self.cover(since_ns, until_ns, period.bound_ns)

    def cover(self, since_ns: int, until_ns: int, bound_ns: int = NO_BOUND) -> None:
        """Raise the bound to at least `bound_ns` from `since_ns` up to `until_ns`.

        Adjacent rows that end up with the same bound are merged.
        """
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
        """Discard all but the latest `rows` rows."""
        del self.since_ns[:-rows], self.bound_ns[:-rows]
