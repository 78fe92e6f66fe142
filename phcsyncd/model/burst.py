"""What goes into the model."""

from collections.abc import Sequence
from typing import NamedTuple

NS_PER_S = 10**9

#: CLOCK_MONOTONIC_RAW before, the counter, CLOCK_MONOTONIC_RAW after.
Reading = tuple[int, int, int]


def narrowest(readings: Sequence[Reading]) -> Reading:
    return min(readings, key=lambda reading: reading[2] - reading[0])


class Counter(NamedTuple):
    """What is known of a counter before it is read."""

    khz: int
    stamp_bits: int
    wrap_bits: int
    #: PHC nanoseconds, which a servo may step or re-rate; else free-running cycles.
    is_phc: bool = False
    #: How long the value stands still, where that is more than one count.
    tick_ns: int = 0

    @property
    def wrap_mask(self) -> int:
        return (1 << self.wrap_bits) - 1

    @property
    def wrap_ns(self) -> int:
        return (10**6 << self.wrap_bits) // self.khz

    @property
    def resolution_ns(self) -> float:
        return max(self.tick_ns, 1e6 / self.khz)


class Burst(NamedTuple):
    """A few counter reads with the system clocks beside them. A silent device gives no readings."""

    readings: Sequence[Reading]
    #: (CLOCK_MONOTONIC_RAW, CLOCK_REALTIME), each true to within `pair_ns`.
    pairs: Sequence[tuple[int, int]]
    pair_ns: int
    #: CLOCK_REALTIME - CLOCK_MONOTONIC at every pair. Only a step changes it.
    step_ns: int
    #: The kernel's TAI offset, which is 0 until something sets it.
    tai_offset_s: int = 0
    #: CLOCK_BOOTTIME - CLOCK_MONOTONIC.
    suspended_ns: int = 0
    #: Whether the kernel calls the system clock synchronised.
    synchronised: bool = False
    #: The source saw the counter jump, and can't yet tell where to.
    jumped: bool = False


class Settings(NamedTuple):
    """The config's limits, in the model's units."""

    interval_ns: int = NS_PER_S // 16
    holdover_ns: int = 10 * NS_PER_S
    allowance_ppb: int = 5000
