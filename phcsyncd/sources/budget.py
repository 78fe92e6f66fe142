"""How much a device may be read, and how that is spread over bursts."""

from collections import deque
from math import ceil
from typing import NamedTuple

from phcsyncd.linux.system import raw_ns
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.sources.drivers import SLOW, Driver

#: Regular bursts spend this share. The rest is for those at a step, and for measuring the tick.
REGULAR_SHARE = 7 / 8
#: A cross-timestamp, and a bracket on each side to hold it against.
CROSS_READS = 3
#: Where a burst has fewer reads than this, one a second gets up to this many, to show the tick.
TICK_READS = 4


class Pace(NamedTuple):
    """The default is safe on any device."""

    budget_per_second: int = SLOW.reads_per_second
    reads_per_burst: int = 1
    #: What one burst a second may have in place of that.
    tick_reads: int = 1
    #: The least time between bursts.
    interval_ns: int = 0
    cross_timestamps: bool = False
    may_use_extended: bool = True


def pace_of(
    driver: Driver, budget: int | None, cross: bool | None, interval_ns: int, counters: int
) -> Pace:
    """Spread a budget over a device's counters. `budget` and `cross` are the config's, if given."""
    budget = budget or driver.reads_per_second
    is_wanted = driver.is_precise_safe if cross is None else cross
    cross = is_wanted and budget >= CROSS_READS * counters
    least_reads, each_per_s = CROSS_READS if cross else 1, budget * REGULAR_SHARE / counters
    interval_ns = max(interval_ns, ceil(NS_PER_S * least_reads / each_per_s))
    most_reads = min(int(each_per_s * interval_ns / NS_PER_S), driver.most_per_burst)
    reads = max(most_reads, least_reads)
    # A second may hold a burst at each of its ends.
    spare = max(budget - reads * counters * (NS_PER_S // interval_ns + 1), 0)
    tick_reads = max(reads, min(reads + spare, TICK_READS, driver.most_per_burst))
    return Pace(budget, reads, tick_reads, interval_ns, cross, driver.is_extended_true)


class Budget:
    """Holds reads to a number in any one second."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._spent_raw_ns: deque[int] = deque()

    def allow(self, wanted: int) -> int:
        """Return how many of that many may be made now."""
        spent, since_ns = self._spent_raw_ns, raw_ns() - NS_PER_S
        while spent and spent[0] < since_ns:
            spent.popleft()
        return max(min(wanted, self._per_second - len(spent)), 0)

    def spend(self, reads: int) -> None:
        """Call it after them, so that a delay can't move them into a second that is full."""
        self._spent_raw_ns.extend([raw_ns()] * reads)
