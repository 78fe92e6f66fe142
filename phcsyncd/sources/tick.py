"""Measures a PHC's tick: how long it shows one value.

A clock advances by whole ticks. So two advances that differ do so by a tick at least, and the
least difference seen is an upper limit. That holds on a steered clock too, where a tick is no
whole number of nanoseconds, if differences that steering could explain are passed over.

Advances within a burst are short, so steering explains little, and the limit is soon close. A
device that is read once a burst has none. Its tick is the common divisor of the advances between
bursts, which is right unless it is steered.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import gcd

from phcsyncd.model.burst import SERVO_LIMIT_PPB

#: The least that is taken where only the common divisor is known: a 25 MHz oscillator's.
ASSUMED_TICK_NS = 40
#: Each end of an advance is rounded to a nanosecond.
ROUNDING_NS = 2
#: How many advances are kept, and how many give a common divisor that is seldom chance.
KEPT_WITHIN, KEPT_BETWEEN, LEAST_BETWEEN = 48, 6, 3


class Tick:
    def __init__(self) -> None:
        #: None until it is known.
        self.ns: int | None = None
        self._within: deque[int] = deque(maxlen=KEPT_WITHIN)
        self._between: deque[int] = deque(maxlen=KEPT_BETWEEN)
        self._last: int | None = None
        self._outlasts_a_read = False
        #: Whether the last burst showed only the value that the one before it ended on.
        self.stands_still = False

    def learn(self, values: Sequence[int]) -> None:
        """Take one burst's values, in order."""
        advances = [b - a for a, b in pairwise(values)]
        if 0 in advances and not self._outlasts_a_read:
            self._outlasts_a_read = True
            self._within.clear()  # any earlier ones were of a finer tick
        self._within.extend([advance for advance in advances if advance > 0])
        if self._last is not None and values[0] > self._last:
            self._between.append(values[0] - self._last)
        self.stands_still, self._last = values[0] == values[-1] == self._last, values[-1]

        divisor = gcd(*self._between) if len(self._between) >= LEAST_BETWEEN else 0
        if self._outlasts_a_read:
            limit = _least_difference([*self._within, *self._between])
            self.ns = (divisor if divisor > ASSUMED_TICK_NS else limit) or None
        elif self._within:
            self.ns = max(_least_difference(self._within), divisor)
        else:
            self.ns = max(divisor, ASSUMED_TICK_NS) if divisor else None


def _least_difference(advances: Iterable[int]) -> int:
    """With all that rounding and steering may have taken off it; or 0, if they explain all."""
    ordered = sorted({0, *advances})
    limits = []
    for advance in ordered:
        explained = ROUNDING_NS + advance * 2 * SERVO_LIMIT_PPB // 10**9
        if (i := bisect_right(ordered, advance + explained)) < len(ordered):
            limits.append(ordered[i] - advance + explained)
    return min(limits, default=0)
