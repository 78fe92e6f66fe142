"""The model's input: bursts of readings, a description of the counter, and the settings.

Sources and trace files both produce these types. The module also has the limits on counters and
servos that the rest of the package shares.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from phcsyncd.units import NS_PER_S

#: A step of the system clock triggers an extra burst, but bursts never come closer than this.
LEAST_INTERVAL_NS = 2_000_000
#: The range of nominal rates that a counter may have.
LEAST_KHZ, MOST_KHZ = 100, 10**7
#: An answer is `live` for this many intervals past the newest burst, then `holdover`.
LIVE_INTERVALS = 4
#: Clocks routinely wander by up to this much, so a smaller change of rate is never reported as an
#: event, even if it exceeds the allowance.
LEAST_NOTABLE_PPB = 1000
#: The largest frequency offset that the kernel lets a servo set.
SERVO_LIMIT_PPB = 500_000
#: No servo takes a clock this far from nominal, so a larger offset means that the nominal rate is
#: wrong.
MAX_RATE_PPB = 250_000_000
#: What a carry out of a stamp's low 16 bits is worth. See `Counter.may_lack_carry`.
CARRY_COUNTS = 2**16


class Reading(NamedTuple):
    """One read of the counter, bracketed by CLOCK_MONOTONIC_RAW."""

    before_ns: int
    value: int
    after_ns: int


class Pair(NamedTuple):
    """CLOCK_MONOTONIC_RAW and CLOCK_REALTIME at one instant."""

    raw_ns: int
    realtime_ns: int


#: A fast constructor from a tuple. It avoids the Python call in `_make`, which is most of the cost
#: of building a burst's readings.
as_reading: Callable[[tuple[int, int, int]], Reading] = partial(tuple.__new__, Reading)


def narrowest(readings: Sequence[Reading]) -> Reading:
    """Return the reading with the least delay, which is the most precise."""
    return min(readings, key=lambda reading: reading.after_ns - reading.before_ns)


def measured_khz(a: Reading, b: Reading, wrap_mask: int) -> float:
    """Return the counter's rate between two readings, taking each at the middle of its bracket.

    `b` must be later than `a`, by less than one wrap.
    """
    elapsed_ns = (b.before_ns + b.after_ns - a.before_ns - a.after_ns) / 2
    return ((b.value - a.value) & wrap_mask) / max(elapsed_ns, 1) * 1e6


class Counter(NamedTuple):
    """A counter's fixed properties, as its source describes them."""

    #: The nominal rate.
    khz: int
    #: A stamp has at most `stamp_bits` bits, and stamps are compared modulo 2^`wrap_bits`.
    stamp_bits: int
    wrap_bits: int
    #: True for a PHC's nanoseconds, which a servo may step or steer. False for free-running cycles.
    is_phc: bool = False
    #: How long the counter shows each value, if it advances by several counts at a time.
    tick_ns: int = 0
    #: True for mlx4's cycles, where a stamp whose low 16 bits are zero may be CARRY_COUNTS early.
    #: The counter's own readings are not affected.
    may_lack_carry: bool = False

    @property
    def wrap_mask(self) -> int:
        return (1 << self.wrap_bits) - 1

    @property
    def wrap_ns(self) -> int:
        """How long the counter takes to wrap, at its nominal rate."""
        return (10**6 << self.wrap_bits) // self.khz

    @property
    def resolution_ns(self) -> float:
        """The time between two changes of the counter's value."""
        return max(self.tick_ns, 1e6 / self.khz)


class Burst(NamedTuple):
    """A few readings of the counter, and the state of the system clocks at the same time.

    If the device did not answer, there are no readings, but the system clocks are still sampled.
    """

    readings: Sequence[Reading]
    #: Each has the fields of a `Pair`, whose two times are simultaneous to within `pair_ns`.
    pairs: Sequence[tuple[int, int]]
    pair_ns: int
    #: CLOCK_REALTIME - CLOCK_MONOTONIC, which is the same for every pair. Only a step changes it.
    step_ns: int
    #: The kernel's TAI offset, which is 0 until something sets it.
    tai_offset_s: int = 0
    #: CLOCK_BOOTTIME - CLOCK_MONOTONIC: the total time spent in suspend.
    suspended_ns: int = 0
    #: Whether the kernel calls the system clock synchronised.
    synchronised: bool = False
    #: The source saw the counter jump, and cannot yet tell its new value.
    jumped: bool = False
    #: Since the last burst, the system clock was stepped further than the change in `step_ns`
    #: shows, as when one step undoes another.
    has_hidden_step: bool = False

    @property
    def raw_ns(self) -> int:
        """The instant of the burst's sample: the RAW time of its middle pair."""
        return self.pairs[len(self.pairs) // 2][0]

    def hides_step(self, last_step_ns: int | None, seen_steps_ns: Sequence[int]) -> bool:
        """Return whether the clock was stepped further than the net step between bursts shows.

        That is so if any of `seen_steps_ns`, the values of `step_ns` seen in between, lies outside
        the range from the last burst's value to this one's.
        """
        low, high = sorted((self.step_ns, self.step_ns if last_step_ns is None else last_step_ns))
        return not all(low <= step_ns <= high for step_ns in seen_steps_ns)


class Settings(NamedTuple):
    """The configured sampling interval and limits, in the model's units."""

    interval_ns: int = NS_PER_S // 16
    #: How long answers are extrapolated after the newest accepted burst.
    holdover_ns: int = 10 * NS_PER_S
    #: The frequency change that the bound allows for even when none has been observed.
    allowance_ppb: int = 5000

    @property
    def notable_ppb(self) -> int:
        """The smallest change of rate that is reported as an event."""
        return max(self.allowance_ppb, LEAST_NOTABLE_PPB)

    @property
    def live_ns(self) -> int:
        """How long after the newest accepted burst an answer is `live`, before holdover begins."""
        return LIVE_INTERVALS * self.interval_ns


#: A fast constructor from a tuple of every field, like `as_reading`.
as_burst: Callable[[tuple[object, ...]], Burst] = partial(tuple.__new__, Burst)
