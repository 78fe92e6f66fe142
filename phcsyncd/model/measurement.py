"""Reduces a burst's readings to one measurement of the counter's offset, and estimates its noise.

`ReadingValidator` first drops the readings of a dead or stuck device.

`EpochOrigin.measure` then combines the rest. The counter was latched somewhere inside each
reading's bracket, so each reading confines the offset to an interval as wide as its delay. The
intervals are projected to one instant at the estimated rate. Each contains the true offset, and so
their intersection does too.

`NoiseModel` gives the filter a variance for the middle of that intersection, so that no hardware
needs tuning. The width of a measurement is the hardware's minimum delay (the *floor*) plus any
queueing in this burst. The model's unit is the *spread*: the lower quartile of recent widths, minus
the floor.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from operator import sub
from typing import NamedTuple

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.model.events import Event, Health
from phcsyncd.wrap import shortest_step

#: A counter that shows one value for longer than this many ticks is stuck.
STUCK_TICKS = 2

#: The floor is the least width in this many bursts, which is about a minute.
FLOOR_BURSTS = 1024
#: With fewer bursts than this, a quartile is unreliable, so the spread is taken from the median.
QUARTILE_BURSTS = 16
#: During those first bursts, the spread is at least the floor divided by this.
EARLY_SPREAD_DIVISOR = 20
#: With fewer bursts than this, the scatter of the midpoints is unreliable. After that, the
#: statistics are recomputed once in this many bursts, from twice as many midpoints.
SCATTER_BURSTS = 64
#: Rounding, at both ends of a bracket, spreads widths by this much on any hardware.
LEAST_SPREAD_NS = 2.0
#: The least standard deviation of an undelayed burst's midpoint, in spreads. The observed scatter
#: of the midpoints may raise it.
SIGMA_SPREADS = 0.4
#: Excess width beyond this many spreads is treated as congestion, which is a bias and does not
#: average out.
KNEE_SPREADS = 3
#: The second difference of independent midpoints has a standard deviation of sqrt(6) sigmas. So the
#: 60th percentile of its magnitude, which is robust against outliers, is 0.84 * sqrt(6) sigmas.
SCATTER_PERCENTILE, SCATTER_SIGMAS = 60, 2.06
#: If this many consecutive widths are beyond the knee, and their median is within this many spreads
#: of their minimum, they become the new floor. Congestion is never so steady.
STEADY_BURSTS, STEADY_SPREADS = 16, 2
#: Noise is assumed to move a midpoint by no more than this many sigmas.
JITTER_SIGMAS = 2.5


class ReadingValidator:
    """Detects the readings of a dead or stuck device, which needs no prediction."""

    def __init__(self, counter: Counter, health: Health) -> None:
        self._mask, self._health = counter.wrap_mask, health
        self._stuck_ns = STUCK_TICKS * counter.resolution_ns
        #: The newest reading, and the first reading that showed the same value.
        self._last = self._first = Reading(before_ns=0, value=-1, after_ns=0)
        self._was_stuck = False

    def is_stuck(self, readings: Sequence[Reading]) -> bool:
        """Return whether the counter has not moved since the last burst, and report it if so.

        This must be called exactly once for each burst, as it records the burst's last reading.
        """
        if not readings:
            return False
        is_stuck = readings[0].value == readings[-1].value == self._last.value
        if is_stuck:
            health = self._health
            health.events[Event.STUCK_COUNTER] += not self._was_stuck
            health.rejected_readings += len(readings)
            health.fault = f"the counter stands still at {self._last.value}; is the device up?"
        self._last, self._was_stuck = readings[-1], is_stuck
        if self._first.value != self._last.value:
            self._first = self._last
            if len(readings) > 1 and readings[-2].value == self._last.value:
                self._first = next(r for r in readings if r.value == self._last.value)
        return is_stuck

    @property
    def stuck_value(self) -> int | None:
        """The newest reading's value if the counter has shown it for too long, or else None."""
        is_too_long = self._last.before_ns - self._first.after_ns > self._stuck_ns
        return self._last.value if is_too_long else None

    def is_possible(self, value: int) -> bool:
        """Return whether a live device can show a value. A dead one reads all zeros or all ones."""
        return 0 < value & self._mask < self._mask

    def usable(self, readings: Sequence[Reading]) -> list[Reading]:
        """Return the valid readings, and count the others as rejected.

        A bracket cannot end before it begins.
        """
        mask = self._mask
        usable = [r for r in readings if 0 < r.value & mask < mask and r.before_ns <= r.after_ns]
        self._health.rejected_readings += len(readings) - len(usable)
        return usable


@dataclass(slots=True)
class Measurement:
    """The counter's offset at one instant, as one burst measured it."""

    #: The middle and the width of the intersection of the brackets.
    middle_ns: float
    width_ns: float
    #: The error bound on the middle. It is at least half the narrowest bracket, even if the
    #: intersection is narrower, because nothing shows where in a bracket the counter was latched.
    half_width_ns: float
    #: How far in time the furthest reading was projected, at a rate that may be wrong.
    projected_ns: int
    #: How many readings were outliers, and the counter's value in a reading that was not.
    rejected: int
    stamp: int

    def widened(self, off_rate_ppb: float) -> "Measurement":
        """Return a copy whose error allows for a projection rate that is off by `off_rate_ppb`."""
        half_width_ns = self.half_width_ns + off_rate_ppb * self.projected_ns * 1e-9
        return Measurement(
            self.middle_ns,
            self.width_ns,
            half_width_ns,
            self.projected_ns,
            self.rejected,
            self.stamp,
        )


class EpochOrigin(NamedTuple):
    """The zero of an epoch's offsets: the counter showed `position` at about `raw_ns`.

    This keeps the offsets small, so that floats hold them to far under a nanosecond.
    """

    counter: Counter
    raw_ns: int
    position: int

    def position_at(self, raw_ns: int, offset_ns: float) -> tuple[int, float]:
        """Convert an offset at `raw_ns` to a position, and the nanoseconds into that count."""
        counter, origin_ns, position = self
        khz = counter.khz
        whole, rest = divmod((raw_ns - origin_ns) * khz, 10**6)
        more, fraction = divmod((rest + offset_ns * khz) / 1e6, 1)
        return position + whole + int(more), fraction * 1e6 / khz

    def measure(
        self,
        readings: Sequence[Reading],
        raw_ns: int,
        expected_ns: float,
        rate_ppb: float,
        alone: bool = False,
    ) -> Measurement:
        """Return the offset at `raw_ns`, from the intersection of the readings' brackets.

        `rate_ppb` projects the readings to that instant, and `expected_ns` resolves wraps. If the
        brackets have no common point, those that miss the median bracket are dropped as outliers.
        If the rest still have none, or `alone` is set, only the narrowest is used.
        """
        lows, highs = self._brackets(readings, raw_ns, expected_ns, rate_ppb)
        low, high, rejected = max(lows), min(highs), 0
        # If the intersection is empty, at least one reading is wrong.
        if low > high:
            kept = _overlapping_median(lows, highs)
            rejected = len(lows) - len(kept)
            lows, highs = [lows[i] for i in kept], [highs[i] for i in kept]
            readings = [readings[i] for i in kept]
            low, high = max(lows), min(highs)
        narrowest_ns = min(map(sub, highs, lows))
        if alone or low > high:
            i = list(map(sub, highs, lows)).index(narrowest_ns)
            low, high, readings = lows[i], highs[i], [readings[i]]
        projected_ns = max(raw_ns - readings[0].before_ns, readings[-1].after_ns - raw_ns)
        stamp = readings[len(readings) // 2].value
        return Measurement(
            (low + high) / 2, high - low, narrowest_ns / 2, projected_ns, rejected, stamp
        )

    def _brackets(
        self, readings: Sequence[Reading], raw_ns: int, expected_ns: float, rate_ppb: float
    ) -> tuple[list[float], list[float]]:
        """Return the least and the greatest offset that each reading allows, projected to `raw_ns`.

        Each stamp is taken to be in the wrap that puts it nearest to the expected offset.
        """
        counter = self.counter
        mask, count_ns, pad_ns = counter.wrap_mask, 1e6 / counter.khz, counter.resolution_ns / 2
        expected, into_count_ns = self.position_at(raw_ns, expected_ns)
        wrap, per_raw_ns = mask + 1, 1 + rate_ppb * 1e-9
        lows, highs = [], []
        expected_from_ns = expected_ns - into_count_ns
        for before_ns, value, after_ns in readings:
            counts = shortest_step(value - expected, wrap)
            offset_ns = expected_from_ns + counts * count_ns
            # RAW rounds down, so the bracket may end a nanosecond later than it says.
            lows.append(offset_ns - pad_ns + (raw_ns - after_ns - 1) * per_raw_ns)
            highs.append(offset_ns + pad_ns + (raw_ns - before_ns) * per_raw_ns)
        return lows, highs


def _overlapping_median(lows: list[float], highs: list[float]) -> list[int]:
    """Return the indexes of the brackets that overlap the median low-to-high range."""
    middle = len(lows) // 2
    low, high = sorted(lows)[middle], sorted(highs)[middle]
    return [i for i in range(len(lows)) if lows[i] <= high and highs[i] >= low]


class NoiseModel:
    """Estimates measurement noise from recent widths and from the scatter of the midpoints."""

    def __init__(self, resolution_ns: float) -> None:
        self._widths_ns: deque[float] = deque(maxlen=FLOOR_BURSTS)
        self._second_differences_ns: deque[float] = deque([0.0], maxlen=2 * SCATTER_BURSTS)
        self._count = self._raised_bursts = 0
        self.floor_ns = float("inf")
        self.spread_ns = self._least_spread_ns = max(LEAST_SPREAD_NS, resolution_ns)
        #: The standard deviation of the midpoint of a burst that had no extra delay.
        self.sigma_ns = SIGMA_SPREADS * self.spread_ns

    @property
    def is_learnt(self) -> bool:
        """Whether there have been enough bursts for `sigma_ns` to be reliable."""
        return self._count >= SCATTER_BURSTS

    def learn(self, width_ns: float, second_difference_ns: float | None) -> None:
        """Add one measurement to the statistics.

        `second_difference_ns` is how far its midpoint lies from the line through the previous two.
        """
        self._widths_ns.append(width_ns)
        if second_difference_ns is not None:
            self._second_differences_ns.append(abs(second_difference_ns))
        self._count += 1
        self.floor_ns = min(self.floor_ns, width_ns)
        is_due = self._count <= SCATTER_BURSTS or self._count % SCATTER_BURSTS == 0
        if self._follow_floor(width_ns) or is_due:
            self._rescale()

    def variance(self, width_ns: float) -> float:
        """Return the variance of the midpoint of a measurement of this width.

        Extra delay may be all on one side of the read, which moves the midpoint by half of it.
        Beyond the knee it usually is, and the variance rises faster so that the filter all but
        ignores the burst.
        """
        excess_ns = max(0.0, width_ns - self.floor_ns - self.spread_ns)
        knees = excess_ns / (KNEE_SPREADS * self.spread_ns)
        return self.sigma_ns**2 + (excess_ns / 2) ** 2 * (1 + knees**2)

    def jitter_ns(self, measurement: Measurement) -> float:
        """Return how far noise alone may have moved this measurement's midpoint.

        A constant asymmetry in the delay cancels out of a slope, so this can be far less than the
        half-width.
        """
        if not self.is_learnt:
            return measurement.half_width_ns
        excess_ns = max(0.0, measurement.width_ns - self.floor_ns)
        return min(measurement.half_width_ns, excess_ns / 2 + JITTER_SIGMAS * self.sigma_ns)

    def _follow_floor(self, width_ns: float) -> bool:
        """Adopt a new floor if the delay has risen and stayed steady, and return whether it has.

        That happens when a link changes its power state, for example.
        """
        is_raised = width_ns > self.floor_ns + KNEE_SPREADS * self.spread_ns
        self._raised_bursts = self._raised_bursts + 1 if is_raised else 0
        if self._raised_bursts < STEADY_BURSTS:
            return False
        recent_ns = list(islice(reversed(self._widths_ns), STEADY_BURSTS))
        if sorted(recent_ns)[STEADY_BURSTS // 2] - min(recent_ns) > STEADY_SPREADS * self.spread_ns:
            return False
        self._widths_ns = deque(recent_ns, maxlen=FLOOR_BURSTS)
        self._raised_bursts = 0
        return True

    def _rescale(self) -> None:
        """Recompute the floor, the spread and sigma from the recent measurements."""
        widths_ns = sorted(self._widths_ns)
        self.floor_ns = floor_ns = widths_ns[0]
        spread_ns = widths_ns[len(widths_ns) // 4] - floor_ns
        if self._count < QUARTILE_BURSTS:
            median_ns = widths_ns[len(widths_ns) // 2]
            spread_ns = max(median_ns - floor_ns, floor_ns / EARLY_SPREAD_DIVISOR)
        self.spread_ns = max(spread_ns, self._least_spread_ns)
        # If the latching moves about inside its bracket, that shows in the midpoints but not the
        # widths.
        differences_ns = sorted(self._second_differences_ns)
        rank = len(differences_ns) * SCATTER_PERCENTILE // 100
        scatter_ns = differences_ns[rank] / SCATTER_SIGMAS
        self.sigma_ns = max(SIGMA_SPREADS * self.spread_ns, min(scatter_ns, floor_ns / 2))
