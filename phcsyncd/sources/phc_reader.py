"""Reads one counter of a PTP device by the best ioctl that proves true.

1. Brackets come from EXTENDED by RAW, else EXTENDED by REALTIME, else the basic call.
2. At every call, the system times that it gives must lie in order between our own reads around
   it. A method that fails this, or is not supported, is dropped.
3. PRECISE, where it is allowed, is taken between two brackets, and is used only if it lies where
   they put it. It is dropped by rule 2, or if it keeps failing.
4. EBUSY ends the burst, with no other call. Bursts are then one read long until one is answered.

Measures a PHC's tick: how long it shows one value.

A clock advances by whole ticks. So two advances that differ do so by a tick at least, and the
least difference seen is an upper limit. That holds on a steered clock too, where a tick is no
whole number of nanoseconds, if differences that steering could explain are passed over.

Advances within a burst are short, so steering explains little, and the limit is soon close. A
device that is read once a burst has none. Unless it is steered, its tick is the common divisor of
the advances between bursts. Steered or not, a reading lags by anything up to a tick, so the tick
also shows in how far each lies from the line through its neighbours.
"""

import errno
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from math import gcd

from phcsyncd.model.burst import SERVO_LIMIT_PPB, Reading, as_reading, narrowest
from phcsyncd.sources.base import Busy, NoClock, NoReading, explain, lies_between, over_budget
from phcsyncd.sources.budget import CROSS_READS, Budget, Pace
from phcsyncd.sources.ptp_ioctls import UNSUPPORTED, PtpDevice, Reply, Triple
from phcsyncd.system import watch_offset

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


#: A cross-timestamp has no bracket. One that passes is taken to be true to within this.
PRECISE_NS = 100
#: A servo's step can fail one. This many in a row are the method's own fault.
PRECISE_FAILURES = 3
_ALL_BITS = 2**64 - 1

_Method = Callable[[int], list[Reading]]


class _OutOfOrder(Exception):
    """The system times that a call gave were not taken during it."""


class Ladder:
    def __init__(self, device: PtpDevice, budget: Budget, pace: Pace, cycles: bool) -> None:
        self._may_use_extended = pace.may_use_extended
        self._device, self._budget, self._cycles = device, budget, cycles
        self._methods = self._all_methods()
        self._precise_failures = 0 if pace.cross_timestamps else PRECISE_FAILURES
        self._is_precise = self._was_busy = False
        #: Why a method last failed, until one works.
        self._fault = ""
        #: Each method that was dropped for giving false times, and how.
        self.distrusted: dict[str, str] = {}
        self.tick = Tick()

    @property
    def method(self) -> str:
        """The one that gave the last readings."""
        return "precise" if self._is_precise else _name(self._methods[0])

    def read(self, count: int) -> list[Reading]:
        """Make up to that many reads. Raises NoReading or Unusable."""
        count = self._budget.allow(1 if self._was_busy else count)
        self._is_precise = False
        if count < CROSS_READS or self._precise_failures >= PRECISE_FAILURES:
            return self._brackets(count)
        before = self._brackets((count - 1) // 2)
        try:
            crossed = self._precise() if before and self._budget.allow(2) == 2 else None
            after = self._brackets((count - 1) // 2) if crossed else []
        except NoReading:
            return before
        if not (crossed and after):
            return before
        slack = self.tick.ns or ASSUMED_TICK_NS
        if lies_between(narrowest(before), crossed, narrowest(after), _ALL_BITS, slack):
            self._precise_failures, self._is_precise = 0, True
            return [crossed]
        self._precise_failures += 1
        if self._precise_failures >= PRECISE_FAILURES:
            self.distrusted["precise"] = "it disagrees with bracketed reads"
        return before + after

    def _brackets(self, wanted: int) -> list[Reading]:
        for method in self._methods.copy():
            if not (count := self._budget.allow(wanted)):
                raise NoReading(self._fault) if self._fault else over_budget(self._device.path)
            try:
                readings = self._call(method, count)
            except _OutOfOrder:
                self._methods.remove(method)
                self._distrust(_name(method))
            except OSError as error:
                self._fault = f"{self._device.path} can't be read: {error.strerror}; see dmesg"
                if error.errno in UNSUPPORTED:
                    self._methods.remove(method)
            else:
                if readings:
                    self.tick.learn(readings)
                self._fault = ""
                return readings
        self._methods = self._methods or self._all_methods()
        raise NoReading(self._fault)

    def _precise(self) -> Reading | None:
        self._precise_failures += 1
        try:
            [reading] = self._call(self._cross, 1)
        except _OutOfOrder:
            self._precise_failures = PRECISE_FAILURES
            self._distrust("precise")
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                self._precise_failures = PRECISE_FAILURES
        else:
            self._precise_failures -= 1
            return reading
        return None

    def _distrust(self, name: str) -> None:
        self.distrusted[name] = why = "its system times are not those of the call"
        self._fault = f"{self._device.path} can't be trusted, as {why}; update its driver"

    def _call(self, method: _Method, count: int) -> list[Reading]:
        try:
            readings, self._was_busy = method(count), False
        except OSError as error:
            if error.errno == errno.EBUSY:
                self._was_busy = True
                raise Busy(
                    f"{self._device.path} is busy, as in a firmware reset or when its ration of "
                    "reads is spent; waiting for it"
                ) from None
            if error.errno in UNSUPPORTED:
                count = 0  # it never reached the device
            check_present(self._device)
            raise
        finally:
            self._budget.spend(count)
        return readings

    def _all_methods(self) -> list[_Method]:
        extended: list[_Method] = [self._extended, self._extended_by_realtime]
        if self._cycles:
            return extended
        return [*extended, self._basic] if self._may_use_extended else [self._basic]

    def _cross(self, _count: int) -> list[Reading]:
        [(at_ns, value, _)] = _in_order(self._device.precise(self._cycles))
        return [Reading(at_ns - PRECISE_NS, value, at_ns + PRECISE_NS)]

    def _extended(self, count: int) -> list[Reading]:
        reply = self._device.extended(count, self._cycles, time.CLOCK_MONOTONIC_RAW)
        return list(map(as_reading, _in_order(reply)))

    def _extended_by_realtime(self, count: int) -> list[Reading]:
        return _onto_raw(lambda: self._device.extended(count, self._cycles))

    def _basic(self, count: int) -> list[Reading]:
        return _onto_raw(lambda: self._device.basic(count))


def check_present(device: PtpDevice) -> None:
    """PRECISE also answers ENODEV when the system's clocksource does not suit it."""
    try:
        device.check()
    except OSError as error:
        if error.errno == errno.ENOTTY:
            raise NoClock(f"{device.path} is not a PTP clock; see /sys/class/ptp") from None
        raise explain(error, device.path) from None


def _name(method: _Method) -> str:
    return method.__name__.strip("_").replace("_", " ")


def _in_order(reply: Reply) -> list[Triple]:
    start_ns, triples, end_ns = reply
    times_ns = [start_ns, *chain.from_iterable(triple[::2] for triple in triples), end_ns]
    if times_ns != sorted(times_ns):
        raise _OutOfOrder
    return triples


def _onto_raw(read: Callable[[], Reply]) -> list[Reading]:
    """Move CLOCK_REALTIME brackets onto RAW, widened by all that the offset did meanwhile."""
    reply, offset = watch_offset(read)
    if offset is None:
        return []
    return [
        Reading(before_ns - offset.most_ns, value, after_ns - offset.least_ns)
        for before_ns, value, after_ns in _in_order(reply)
    ]
