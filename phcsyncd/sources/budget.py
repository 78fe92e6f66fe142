"""Limits how often a device is read, so that the host's time daemon is not disturbed.

A PHC is shared with chrony, ptp4l or phc2sys, and on some drivers our reads delay theirs or make
them fail. Each driver therefore has a budget of reads per second. The budgets come from the
drivers' source code, and docs/hardware.md names the function behind each one.

`plan_rate_limit` divides a budget into bursts when a clock is planned. `ReadBudget` enforces the
budget while the device is being read.
"""

from collections import deque
from math import ceil
from typing import NamedTuple

from phcsyncd.sources.base import READINGS_PER_BURST
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S


class DriverLimits(NamedTuple):
    """How a driver's clock may be read without harming its other users or giving false times."""

    reads_per_second: int
    most_per_burst: int = READINGS_PER_BURST
    #: Whether PTP_SYS_OFFSET_PRECISE is known to fail or delay no other caller.
    is_precise_safe: bool = False
    #: Whether the device is really read within the bracket that PTP_SYS_OFFSET_EXTENDED reports.
    is_extended_valid: bool = True


#: For drivers whose read is a few register accesses, and delays other callers for no longer than
#: that. The budget allows full bursts of both of a device's counters.
FAST = DriverLimits(reads_per_second=300)
#: For drivers whose read goes through firmware, a mailbox or a slow bus, and for unknown drivers.
#: The budget allows one read in each burst.
SLOW = DriverLimits(reads_per_second=20)

#: The limits by the name of the driver, or by the name of the clock if it belongs to no device.
_DRIVERS = {
    **dict.fromkeys(["mlx5_core", "mlx5_ptp", "mlx4_core", "mlx4 ptp", "ionic", "bnxt_en"], FAST),
    **dict.fromkeys(["igc", "igb", "ixgbe", "i40e", "ice", "e1000e", "tsnep", "hyperv"], FAST),
    **dict.fromkeys(["KVM virtual PTP", "vmclock"], FAST._replace(is_precise_safe=True)),
    # ptp_ocp moves the end of the bracket back by a delay that it has measured.
    "ptp_ocp": FAST._replace(is_extended_valid=False),
    # idpf brackets the posted writes that latch the time, and those may land after the bracket.
    "idpf": SLOW._replace(is_extended_valid=False),
    # All of iavf's callers share one mailbox reply, so each of our reads puts another's at risk.
    "iavf": DriverLimits(reads_per_second=8, most_per_burst=1),
    # ena allows 125 reads a second over all callers, and a read past that blocks every caller.
    "ena": SLOW._replace(most_per_burst=1),
}


def driver_limits(name: str) -> DriverLimits:
    """Return the limits for a driver. An unknown driver is assumed to be slow."""
    return _DRIVERS.get(name, SLOW)


#: The share of the budget that scheduled bursts use. The rest is for the extra bursts at a step of
#: the system clock, and for measuring the tick.
REGULAR_SHARE = 7 / 8
#: The reads that a cross-timestamp costs: itself, and a bracketed read on each side to check it.
CROSS_READS = 3
#: Measuring a PHC's tick needs consecutive reads. If bursts have fewer reads than this, one burst a
#: second is lengthened to as many as this.
TICK_READS = 4


class RateLimit(NamedTuple):
    """How often a device is read, and by which ioctls. The default is safe on any device."""

    budget_per_second: int = SLOW.reads_per_second
    reads_per_burst: int = 1
    #: The reads in the one burst a second that measures the tick.
    tick_reads: int = 1
    #: The least time between bursts.
    interval_ns: int = 0
    #: Whether PTP_SYS_OFFSET_PRECISE may be called.
    cross_timestamps: bool = False
    #: Whether PTP_SYS_OFFSET_EXTENDED's brackets can be trusted.
    may_use_extended: bool = True
    #: How many PHCs share the budget. It is more than 1 if the device has virtual clocks.
    phcs: int = 1


def plan_rate_limit(
    driver: DriverLimits,
    budget: int | None,
    cross: bool | None,
    interval_ns: int,
    counters: int,
    phcs: int = 1,
) -> RateLimit:
    """Divide a budget of reads per second among the bursts of a device's counters.

    `budget` and `cross` are the config's `reads_per_second` and `cross_timestamps`, or None for the
    driver's defaults. Bursts are shortened to fit the budget. If even the shortest burst does not
    fit, they come less often than `interval_ns`. `phcs` is how many of the counters are PHCs, each
    of which has a tick to measure. There are several if the device has virtual clocks.
    """
    budget = budget or driver.reads_per_second
    is_wanted = driver.is_precise_safe if cross is None else cross
    cross = is_wanted and budget >= CROSS_READS * counters
    least_reads, each_per_s = CROSS_READS if cross else 1, budget * REGULAR_SHARE / counters
    interval_ns = max(interval_ns, ceil(NS_PER_S * least_reads / each_per_s))
    most_reads = min(int(each_per_s * interval_ns / NS_PER_S), driver.most_per_burst)
    reads = max(most_reads, least_reads)
    # A window of one second may include a burst at each of its ends, hence the + 1.
    spare = max(budget - reads * counters * (NS_PER_S // interval_ns + 1), 0) // phcs
    tick_reads = max(reads, min(reads + spare, TICK_READS, driver.most_per_burst))
    return RateLimit(budget, reads, tick_reads, interval_ns, cross, driver.is_extended_valid, phcs)


class ReadBudget:
    """Enforces a limit on the number of reads in any window of one second."""

    def __init__(self, per_second: int) -> None:
        #: The time of each batch of reads, and their number.
        self._spent: deque[tuple[int, int]] = deque()
        #: The budget less all of `_spent`, some of which may be over a second old.
        self._left = per_second

    def allow(self, wanted: int) -> int:
        """Return how many of the `wanted` reads may be made now."""
        if wanted <= self._left:
            return wanted
        spent, since_ns = self._spent, raw_ns() - NS_PER_S
        while spent and spent[0][0] < since_ns:
            self._left += spent.popleft()[1]
        return max(min(wanted, self._left), 0)

    def spend(self, reads: int) -> None:
        """Record reads that have been made.

        Call this after the reads. If they were recorded first, a delay could move them into a later
        second whose budget is already used up.
        """
        if reads:
            self._spent.append((raw_ns(), reads))
            self._left -= reads
