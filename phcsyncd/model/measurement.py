"""Reduces a burst's readings to one measurement of the counter's offset.

Each reading says that the offset lay within its bracket. Carried to one instant, the brackets of
a burst all hold the truth, and so does their intersection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

from phcsyncd.model.burst import Counter, Reading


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
        half_wrap, per_raw_ns = mask >> 1, 1 + rate_ppb * 1e-9
        lows, highs = [], []
        expected_from_ns, shift = expected_ns - into_count_ns, half_wrap - expected
        for before_ns, value, after_ns in readings:
            counts = ((value + shift) & mask) - half_wrap
            offset_ns = expected_from_ns + counts * count_ns
            # RAW rounds down, so the bracket may end a nanosecond later than it says.
            lows.append(offset_ns - pad_ns + (raw_ns - after_ns - 1) * per_raw_ns)
            highs.append(offset_ns + pad_ns + (raw_ns - before_ns) * per_raw_ns)
        return lows, highs


def _meeting_median(lows: list[float], highs: list[float]) -> list[int]:
    middle = len(lows) // 2
    low, high = sorted(lows)[middle], sorted(highs)[middle]
    return [i for i in range(len(lows)) if lows[i] <= high and highs[i] >= low]
