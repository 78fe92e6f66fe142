"""How much a device may be read, and how that is spread over bursts.

What reading a clock costs its other users, by driver. docs/hardware.md gives each source.
"""

from collections import deque
from math import ceil
from typing import NamedTuple

from phcsyncd.sources.base import READINGS_PER_BURST
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S


class Driver(NamedTuple):
    reads_per_second: int
    most_per_burst: int = READINGS_PER_BURST
    #: Whether PTP_SYS_OFFSET_PRECISE is known to fail or delay no other caller.
    is_precise_safe: bool = False
    #: Whether the read lies within PTP_SYS_OFFSET_EXTENDED's bracket.
    is_extended_true: bool = True


#: A read is a few registers, and keeps nobody waiting for longer. It allows whole bursts of a
#: device's two counters.
FAST = Driver(300)
#: A read goes through firmware, a mailbox or a slow bus, or we don't know. It allows one a burst.
SLOW = Driver(20)

#: By the name of the driver, or of the clock if it belongs to no device.
_DRIVERS = {
    **dict.fromkeys(["mlx5_core", "mlx5_ptp", "mlx4_core", "mlx4 ptp", "ionic", "bnxt_en"], FAST),
    **dict.fromkeys(["igc", "igb", "ixgbe", "i40e", "ice", "e1000e", "tsnep", "hyperv"], FAST),
    **dict.fromkeys(["KVM virtual PTP", "vmclock"], FAST._replace(is_precise_safe=True)),
    # It moves the bracket's end back by a delay that it has measured.
    "ptp_ocp": FAST._replace(is_extended_true=False),
    # It brackets the posted writes that latch the time, which may land later.
    "idpf": SLOW._replace(is_extended_true=False),
    # Its callers share one mailbox reply, so each read risks another's.
    "iavf": Driver(8, most_per_burst=1),
    # It allows 125 a second in all, and a read past that blocks every caller.
    "ena": SLOW._replace(most_per_burst=1),
}


def driver_named(name: str) -> Driver:
    return _DRIVERS.get(name, SLOW)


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
