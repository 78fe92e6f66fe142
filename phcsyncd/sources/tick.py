"""Measures a PHC's tick: how long it shows one value.

A clock advances by whole ticks. So two advances that differ do so by a tick at least, and the
least difference seen is an upper limit. That holds on a steered clock too, where a tick is no
whole number of nanoseconds, if differences that steering could explain are passed over.

Advances within a burst are short, so steering explains little, and the limit is soon close. A
device that is read once a burst has none. Unless it is steered, its tick is the common divisor of
the advances between bursts. Steered or not, a reading lags by anything up to a tick, so the tick
also shows in how far each lies from the line through its neighbours.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import gcd

from phcsyncd.model.burst import SERVO_LIMIT_PPB, Reading

#: The least that is taken with one read a burst: a 25 MHz oscillator's.
ASSUMED_TICK_NS = 40
#: Each end of an advance is rounded to a nanosecond.
ROUNDING_NS = 2
#: How many advances are kept, and how many give a common divisor that is seldom chance.
KEPT_WITHIN, KEPT_BETWEEN, LEAST_BETWEEN = 48, 6, 3
#: How many bursts' first readings are kept, and how many show their scatter.
KEPT_READINGS, LEAST_READINGS = 32, 8
#: A quarter of the misses are over 0.42 of a tick. This leaves room for a sample that falls short.
TICKS_PER_QUARTILE = 5
#: Readers are told the middle one of this many bursts' limits.
KEPT_LIMITS = 15


class Tick:
    def __init__(self) -> None:
        #: None until it is known.
        self.ns: int | None = None
        self._within: deque[int] = deque(maxlen=KEPT_WITHIN)
        self._between: deque[int] = deque(maxlen=KEPT_BETWEEN)
        self._firsts: deque[Reading] = deque(maxlen=KEPT_READINGS)
        self._limits: deque[int] = deque(maxlen=KEPT_LIMITS)
        self._last: int | None = None
        self._outlasts_a_read = False
        #: Whether the last burst showed only the value that the one before it ended on.
        self.stands_still = False

    def learn(self, readings: Sequence[Reading]) -> None:
        """Take one burst's, in order."""
        values = [reading.value for reading in readings]
        advances = [b - a for a, b in pairwise(values)]
        if 0 in advances and not self._outlasts_a_read:
            self._outlasts_a_read = True
            self._within.clear()  # any earlier ones were of a finer tick
        self._within.extend([advance for advance in advances if advance > 0])
        self._firsts.append(readings[0])
        if self._last is not None and values[0] > self._last:
            self._between.append(values[0] - self._last)
        self.stands_still, self._last = values[0] == values[-1] == self._last, values[-1]

        divisor = gcd(*self._between) if len(self._between) >= LEAST_BETWEEN else 0
        if self._outlasts_a_read:
            limit = _least_difference([*self._within, *self._between])
            self.ns = (divisor if divisor > ASSUMED_TICK_NS else limit) or None
        elif self._within:
            self.ns = max(_least_difference(self._within), divisor)
        elif divisor > ASSUMED_TICK_NS:
            self.ns = divisor
        else:
            scatter = _scatter_ns(self._firsts) if divisor else None
            # A step passes for scatter while there are few, but no tick is longer than an advance.
            self.ns = scatter and min(scatter, *self._between)
        if self.ns:
            self._limits.append(self.ns)

    @property
    def steady_ns(self) -> int:
        """A limit for readers to keep, or 0. One burst's may be far too high, as after a step."""
        if not self._limits:
            return 0
        limit_ns = sorted(self._limits)[len(self._limits) // 2]
        return limit_ns + _explained_ns(limit_ns)


def _scatter_ns(readings: Sequence[Reading]) -> int | None:
    """The tick that would explain it, or None if there are too few to tell."""
    if len(readings) < LEAST_READINGS:
        return None
    # A read that was preempted is off the line by its own width.
    usual_ns = sorted(after - before for before, _, after in readings)[len(readings) // 2]
    points = [(b + a, value) for b, value, a in readings if a - b <= 2 * usual_ns]
    misses = sorted(
        abs(v1 - v0 - (v2 - v0) * (t1 - t0) // (t2 - t0))
        for (t0, v0), (t1, v1), (t2, v2) in zip(points, points[1:], points[2:], strict=False)
    )
    return max(TICKS_PER_QUARTILE * misses[3 * len(misses) // 4], ASSUMED_TICK_NS)


def _explained_ns(advance_ns: int) -> int:
    """How far rounding and steering may take an advance from its whole ticks."""
    return ROUNDING_NS + advance_ns * 2 * SERVO_LIMIT_PPB // 10**9


def _least_difference(advances: Iterable[int]) -> int:
    """With all that rounding and steering may have taken off it; or 0, if they explain all."""
    ordered = sorted({0, *advances})
    limits = []
    for advance in ordered:
        explained = _explained_ns(advance)
        if (i := bisect_right(ordered, advance + explained)) < len(ordered):
            limits.append(ordered[i] - advance + explained)
    return min(limits, default=0)
