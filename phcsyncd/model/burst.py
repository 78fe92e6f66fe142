"""What goes into the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from phcsyncd.units import NS_PER_S

#: However fast the system clock is stepped, bursts come no closer than this.
LEAST_INTERVAL_NS = 2_000_000
#: The nominal rates that a counter may have.
LEAST_KHZ, MOST_KHZ = 100, 10**7
#: An answer is `live` for this many intervals past the newest burst, then `holdover`.
LIVE_INTERVALS = 4
#: Clocks wander by less than this all the time, so it is no news even past the allowance.
LEAST_NOTABLE_PPB = 1000
#: The most that the kernel lets a servo set as a clock's frequency.
SERVO_LIMIT_PPB = 500_000
#: No servo takes a clock this far from nominal, so the nominal rate is wrong.
MAX_RATE_PPB = 250_000_000


class Reading(NamedTuple):
    """One read of the counter, bracketed by CLOCK_MONOTONIC_RAW."""

    before_ns: int
    value: int
    after_ns: int


class Pair(NamedTuple):
    """CLOCK_MONOTONIC_RAW and CLOCK_REALTIME at one instant."""

    raw_ns: int
    realtime_ns: int


#: As `_make`, but with no Python frame, which is most of the cost of a burst's dozen.
as_reading: Callable[[tuple[int, int, int]], Reading] = partial(tuple.__new__, Reading)
as_pair: Callable[[tuple[int, int]], Pair] = partial(tuple.__new__, Pair)


def narrowest(readings: Sequence[Reading]) -> Reading:
    return min(readings, key=lambda reading: reading.after_ns - reading.before_ns)


def measured_khz(a: Reading, b: Reading, wrap_mask: int) -> float:
    """The counter's rate from the middle of one bracket to the middle of a later one."""
    elapsed_ns = (b.before_ns + b.after_ns - a.before_ns - a.after_ns) / 2
    return ((b.value - a.value) & wrap_mask) / max(elapsed_ns, 1) * 1e6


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
    #: Each is true to within `pair_ns`.
    pairs: Sequence[Pair]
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
    #: Since the last burst the system clock was stepped further than `step_ns` shows.
    has_hidden_step: bool = False

    @property
    def raw_ns(self) -> int:
        """The instant that it stands for."""
        return self.pairs[len(self.pairs) // 2].raw_ns

    def understates(self, last_step_ns: int | None, seen_steps_ns: Sequence[int]) -> bool:
        """Whether a `step_ns` seen since the last burst lies outside that one's and this one's."""
        low, high = sorted((self.step_ns, self.step_ns if last_step_ns is None else last_step_ns))
        return not all(low <= step_ns <= high for step_ns in seen_steps_ns)


class Settings(NamedTuple):
    """The config's limits, in the model's units."""

    interval_ns: int = NS_PER_S // 16
    holdover_ns: int = 10 * NS_PER_S
    allowance_ppb: int = 5000

    @property
    def notable_ppb(self) -> int:
        """The least change of rate that counts as an event."""
        return max(self.allowance_ppb, LEAST_NOTABLE_PPB)

    @property
    def live_ns(self) -> int:
        return LIVE_INTERVALS * self.interval_ns
