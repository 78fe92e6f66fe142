"""Learns how noisy this hardware's measurements are, so that the filter needs no tuning.

A measurement's width is the hardware's fixed latency (the floor) and what this burst added to it.
The spread of widths, their lower quartile less the floor, is the unit of the noise model.

Reduces a burst's readings to one measurement of the counter's offset.

Each reading says that the offset lay within its bracket. Carried to one instant, the brackets of
a burst all hold the truth, and so does their intersection.

Rejects readings that need no model to see through.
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


@dataclass(slots=True)
class Measurement:
    """Where an offset lay at one instant."""

    middle_ns: float
    width_ns: float
    #: Never under half the narrowest bracket: nothing can see where in it the read happened.
    half_ns: float
    #: How far the furthest reading was carried to that instant, by a rate that may be wrong.
    carried_ns: int
    #: How many readings disagreed with the rest, and the counter in one that did not.
    rejected: int
    stamp: int

    def carried_within(self, off_rate_ppb: float) -> "Measurement":
        """Own up to the rate that carried its readings being that far off."""
        half_ns = self.half_ns + off_rate_ppb * self.carried_ns * 1e-9
        return Measurement(
            self.middle_ns, self.width_ns, half_ns, self.carried_ns, self.rejected, self.stamp
        )


class Origin(NamedTuple):
    """Where one epoch's offsets count from: `position` at `raw_ns`.

    It keeps them small, so that floats hold them to far under a nanosecond.
    """

    counter: Counter
    raw_ns: int
    position: int

    def position_at(self, raw_ns: int, offset_ns: float) -> tuple[int, float]:
        """Return the position at an instant, and how many nanoseconds before then it began."""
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
        """Intersect the brackets, or take the narrowest `alone`, as of `raw_ns`."""
        lows, highs = self._brackets(readings, raw_ns, expected_ns, rate_ppb)
        low, high, rejected = max(lows), min(highs), 0
        if low > high:  # one at least is wrong
            kept = _meeting_median(lows, highs)
            rejected = len(lows) - len(kept)
            lows, highs = [lows[i] for i in kept], [highs[i] for i in kept]
            readings = [readings[i] for i in kept]
            low, high = max(lows), min(highs)
        narrowest_ns = min(map(sub, highs, lows))
        if alone or low > high:
            i = list(map(sub, highs, lows)).index(narrowest_ns)
            low, high, readings = lows[i], highs[i], [readings[i]]
        carried_ns = max(raw_ns - readings[0].before_ns, readings[-1].after_ns - raw_ns)
        stamp = readings[len(readings) // 2].value
        return Measurement(
            (low + high) / 2, high - low, narrowest_ns / 2, carried_ns, rejected, stamp
        )

    def _brackets(
        self, readings: Sequence[Reading], raw_ns: int, expected_ns: float, rate_ppb: float
    ) -> tuple[list[float], list[float]]:
        """The least and the most offset that each reading allows, carried to `raw_ns`.

        Wraps are counted from the expected offset.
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


def _meeting_median(lows: list[float], highs: list[float]) -> list[int]:
    middle = len(lows) // 2
    low, high = sorted(lows)[middle], sorted(highs)[middle]
    return [i for i in range(len(lows)) if lows[i] <= high and highs[i] >= low]


#: A counter that shows one value for this many of its ticks stands still.
STILL_TICKS = 2


class Screen:
    def __init__(self, counter: Counter, health: Health) -> None:
        self._mask, self._health = counter.wrap_mask, health
        self._still_ns = STILL_TICKS * counter.resolution_ns
        #: The newest reading, and the first that showed its value.
        self._last = self._first = Reading(0, -1, 0)
        self._was_stuck = False

    def is_stuck(self, readings: Sequence[Reading]) -> bool:
        """Whether the counter has not moved since the last burst. Call it once for each."""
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
    def still_value(self) -> int | None:
        """The newest reading's value, if the counter has shown it for too long."""
        is_still = self._last.before_ns - self._first.after_ns > self._still_ns
        return self._last.value if is_still else None

    def usable(self, readings: Sequence[Reading]) -> list[Reading]:
        """A dead device reads as all zeros or all ones."""
        mask = self._mask
        usable = [r for r in readings if 0 < r.value & mask < mask and r.before_ns <= r.after_ns]
        self._health.rejected_readings += len(readings) - len(usable)
        return usable


#: The floor is the least width among this many bursts: about a minute's.
FLOOR_BURSTS = 1024
#: With fewer bursts than this a quartile says little, so the spread is taken from the median,
QUARTILE_BURSTS = 16
#: and is at least this share of the floor.
EARLY_SPREAD_DIVISOR = 20
#: With fewer bursts than this the midpoints say little. From then on, it is how often the scales
#: are worked out again, over twice as many midpoints.
SCATTER_BURSTS = 64
#: Rounding, at both ends of a bracket, spreads widths by this much on any hardware.
LEAST_SPREAD_NS = 2.0
#: The least standard deviation of a good burst's midpoint, in spreads. The midpoints' own scatter
#: raises it.
SIGMA_SPREADS = 0.4
#: Excess width past this many spreads is congestion, a bias that does not average out.
KNEE_SPREADS = 3
#: A second difference of independent midpoints has a deviation of sqrt(6) sigmas. So this
#: percentile of their sizes, which outliers can't move, is 0.84 * sqrt(6) sigmas.
SCATTER_PERCENTILE, SCATTER_SIGMAS = 60, 2.06
#: This many widths in a row, all past the knee, are a new floor if the middle one is within this
#: many spreads of the least. Congestion is never so steady.
STEADY_BURSTS, STEADY_SPREADS = 16, 2
#: A midpoint is taken to stray by no more than this many sigmas.
JITTER_SIGMAS = 2.5


class Noise:
    def __init__(self, resolution_ns: float) -> None:
        self._widths_ns: deque[float] = deque(maxlen=FLOOR_BURSTS)
        self._second_differences_ns: deque[float] = deque([0.0], maxlen=2 * SCATTER_BURSTS)
        self._count = self._raised_bursts = 0
        self._floor_ns = float("inf")
        self._spread_ns = self._least_spread_ns = max(LEAST_SPREAD_NS, resolution_ns)
        self.sigma_ns = SIGMA_SPREADS * self._spread_ns

    def learn(self, width_ns: float, second_difference_ns: float | None) -> None:
        """The second difference is how far the midpoint lies off the line through the last two."""
        self._widths_ns.append(width_ns)
        if second_difference_ns is not None:
            self._second_differences_ns.append(abs(second_difference_ns))
        self._count += 1
        self._floor_ns = min(self._floor_ns, width_ns)
        is_due = self._count <= SCATTER_BURSTS or self._count % SCATTER_BURSTS == 0
        if self._follow_floor(width_ns) or is_due:
            self._rescale()

    def variance(self, width_ns: float) -> float:
        """Of a midpoint. Excess width may all be on one side, and past the knee it usually is."""
        excess_ns = max(0.0, width_ns - self._floor_ns - self._spread_ns)
        knees = excess_ns / (KNEE_SPREADS * self._spread_ns)
        return self.sigma_ns**2 + (excess_ns / 2) ** 2 * (1 + knees**2)

    def jitter_ns(self, measurement: Measurement) -> float:
        """How far the midpoint can have moved for reasons other than the clock's own."""
        if self._count < SCATTER_BURSTS:
            return measurement.half_ns
        excess_ns = max(0.0, measurement.width_ns - self._floor_ns)
        return min(measurement.half_ns, excess_ns / 2 + JITTER_SIGMAS * self.sigma_ns)

    def _follow_floor(self, width_ns: float) -> bool:
        """Forget the widths from before a lasting rise, as when the link changes power state."""
        is_raised = width_ns > self._floor_ns + KNEE_SPREADS * self._spread_ns
        self._raised_bursts = self._raised_bursts + 1 if is_raised else 0
        if self._raised_bursts < STEADY_BURSTS:
            return False
        recent_ns = list(islice(reversed(self._widths_ns), STEADY_BURSTS))
        if (
            sorted(recent_ns)[STEADY_BURSTS // 2] - min(recent_ns)
            > STEADY_SPREADS * self._spread_ns
        ):
            return False
        self._widths_ns = deque(recent_ns, maxlen=FLOOR_BURSTS)
        self._raised_bursts = 0
        return True

    def _rescale(self) -> None:
        widths_ns = sorted(self._widths_ns)
        self._floor_ns = floor_ns = widths_ns[0]
        spread_ns = widths_ns[len(widths_ns) // 4] - floor_ns
        if self._count < QUARTILE_BURSTS:
            median_ns = widths_ns[len(widths_ns) // 2]
            spread_ns = max(median_ns - floor_ns, floor_ns / EARLY_SPREAD_DIVISOR)
        self._spread_ns = max(spread_ns, self._least_spread_ns)
        # A read that moves about inside its bracket shows in the midpoints, not the widths.
        differences_ns = sorted(self._second_differences_ns)
        rank = len(differences_ns) * SCATTER_PERCENTILE // 100
        scatter_ns = differences_ns[rank] / SCATTER_SIGMAS
        self.sigma_ns = max(SIGMA_SPREADS * self._spread_ns, min(scatter_ns, floor_ns / 2))
