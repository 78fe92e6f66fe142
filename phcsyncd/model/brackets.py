"""Reduces a burst to one interval a clock, and learns how noisy such intervals are.

An offset here is a clock's nanoseconds less CLOCK_MONOTONIC_RAW's, counted from an origin. Offsets
stay small, so floats hold them to far under a nanosecond.
"""

from collections import deque
from collections.abc import Sequence
from operator import sub
from typing import NamedTuple

from phcsyncd.model.burst import Counter, Reading

#: The least width among this many bursts is taken as the hardware's fixed latency.
WINDOW = 1024
#: With fewer bursts than the first the widths tell little, and than the second, the midpoints.
ENOUGH_WIDTHS, ENOUGH_KINKS = 16, 64
# The noise model, in units of the spread of widths (their lower quartile less their least):
#: the standard deviation of a good burst's midpoint,
SIGMA_SPREADS = 0.4
#: and the excess width past which it is congestion, a bias that does not average out.
KNEE_SPREADS = 3
#: Three in five second differences of independent midpoints are within this many sigmas.
KINK_SIGMAS = 2.06
#: A midpoint is taken to stray by no more than this many sigmas.
JITTER_SIGMAS = 2.5


class Interval(NamedTuple):
    """Where an offset lay at one instant."""

    middle_ns: float
    width_ns: float
    #: Never under half the narrowest bracket: nothing can see where in it the read happened.
    half_ns: float
    #: How far the furthest reading was carried to that instant, by a rate that may be wrong.
    carried_ns: int
    rejected: int = 0


def _agreeing(lows: list[float], highs: list[float]) -> list[int]:
    """Which brackets meet their median."""
    middle = len(lows) // 2
    low, high = sorted(lows)[middle], sorted(highs)[middle]
    return [i for i in range(len(lows)) if lows[i] <= high and highs[i] >= low]


class Frame(NamedTuple):
    """The origin of one epoch's counter offsets: `position` at `raw_ns`."""

    counter: Counter
    raw_ns: int
    position: int

    def position_at(self, raw_ns: int, offset_ns: float) -> tuple[int, float]:
        """Return the position at an instant, and how many nanoseconds before then it began."""
        khz = self.counter.khz
        whole, rest = divmod((raw_ns - self.raw_ns) * khz, 10**6)
        more, fraction = divmod((rest + offset_ns * khz) / 1e6, 1)
        return self.position + whole + int(more), fraction * 1e6 / khz

    def reduce(
        self,
        readings: Sequence[Reading],
        raw_ns: int,
        expected_ns: float,
        rate_ppb: float,
        alone: bool = False,
    ) -> Interval:
        """Intersect the brackets, or take the narrowest `alone`, as of `raw_ns`.

        Wraps are counted from the expected offset.
        """
        counter = self.counter
        mask, count_ns, pad_ns = counter.wrap_mask, 1e6 / counter.khz, counter.resolution_ns / 2
        expected, late_ns = self.position_at(raw_ns, expected_ns)
        half_wrap, pace = mask >> 1, 1 + rate_ppb * 1e-9
        lows, highs = [], []
        for before_ns, value, after_ns in readings:
            counts = ((value - expected + half_wrap) & mask) - half_wrap
            offset_ns = expected_ns - late_ns + counts * count_ns
            lows.append(offset_ns - pad_ns + (raw_ns - after_ns - 1) * pace)
            highs.append(offset_ns + pad_ns + (raw_ns - before_ns) * pace)

        low, high, rejected = max(lows), min(highs), 0
        if low > high:
            kept = _agreeing(lows, highs)
            rejected = len(lows) - len(kept)
            lows, highs = [lows[i] for i in kept], [highs[i] for i in kept]
            low, high, readings = max(lows), min(highs), [readings[i] for i in kept]
        narrowest_ns, first_ns, last_ns = (
            min(map(sub, highs, lows)),
            readings[0][0],
            readings[-1][2],
        )
        if alone or low > high:
            i = list(map(sub, highs, lows)).index(narrowest_ns)
            low, high, (first_ns, _, last_ns) = lows[i], highs[i], readings[i]
        carried_ns = max(raw_ns - first_ns, last_ns - raw_ns)
        return Interval((low + high) / 2, high - low, narrowest_ns / 2, carried_ns, rejected)


class Noise:
    """Scales the filter's constants from the widths that this hardware shows."""

    def __init__(self, resolution_ns: float) -> None:
        self._widths: deque[float] = deque(maxlen=WINDOW)
        self._least_spread_ns = max(2.0, resolution_ns)
        self._floor_ns = float("inf")
        self._spread_ns = self._least_spread_ns
        self._kinks: deque[float] = deque([0.0], maxlen=2 * ENOUGH_KINKS)
        self._count = 0
        self.sigma_ns = SIGMA_SPREADS * self._spread_ns

    def learn(self, width_ns: float, kink_ns: float | None) -> None:
        """`kink_ns` is how far the midpoint lies off the line through the last two."""
        self._widths.append(width_ns)
        if kink_ns is not None:
            self._kinks.append(abs(kink_ns))
        self._count += 1
        self._floor_ns = min(self._floor_ns, width_ns)
        if self._count <= ENOUGH_KINKS or self._count % ENOUGH_KINKS == 0:
            widths = sorted(self._widths)
            self._floor_ns = widths[0]
            spread_ns = widths[len(widths) // 4] - widths[0]
            if self._count < ENOUGH_WIDTHS:
                spread_ns = max(widths[len(widths) // 2] - widths[0], widths[0] / 20)
            self._spread_ns = max(spread_ns, self._least_spread_ns)
            # A read that moves about inside its bracket shows in the midpoints, not the widths.
            kink_ns = sorted(self._kinks)[len(self._kinks) * 3 // 5]
            scatter_ns = min(kink_ns / KINK_SIGMAS, self._floor_ns / 2)
            self.sigma_ns = max(SIGMA_SPREADS * self._spread_ns, scatter_ns)

    def variance(self, width_ns: float) -> float:
        excess_ns = max(0.0, width_ns - self._floor_ns - self._spread_ns)
        knees = excess_ns / (KNEE_SPREADS * self._spread_ns)
        return self.sigma_ns**2 + (excess_ns / 2) ** 2 * (1 + knees**2)

    def jitter_ns(self, interval: Interval) -> float:
        """How far the midpoint can have moved for reasons other than the clock's own."""
        if self._count < ENOUGH_KINKS:
            return interval.half_ns
        excess_ns = max(0.0, interval.width_ns - self._floor_ns)
        return min(interval.half_ns, excess_ns / 2 + JITTER_SIGMAS * self.sigma_ns)
