"""Reads one counter of a PTP device by the best ioctl that works, and measures the counter's tick.

Drivers differ in which ioctls they support, and some report false system times. `PhcReader`
therefore follows these rules:

1. Bracketed reads use the first that works of PTP_SYS_OFFSET_EXTENDED with CLOCK_MONOTONIC_RAW, the
   same with CLOCK_REALTIME, and the basic PTP_SYS_OFFSET.
2. The system times that a call reports must lie, in order, between our own reads of the same clock
   around the call. A method that fails this check, or is not supported, is dropped.
3. PTP_SYS_OFFSET_PRECISE, where it is allowed, is called between two bracketed reads, and its
   cross-timestamp is used only if it agrees with them. It is dropped by rule 2, or if it keeps
   failing.
4. EBUSY ends the burst, and no other method is tried. Bursts then have one read each until the
   device answers.

A counter may advance by many nanoseconds at once, and a reading then lags by up to one such tick.
No interface reports the tick, so `TickEstimator` derives an upper limit from the readings.
"""

import errno
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from math import gcd
from operator import itemgetter, sub

from phcsyncd.model.burst import SERVO_LIMIT_PPB, Reading, as_reading, narrowest
from phcsyncd.sources.base import (
    Busy,
    NoClock,
    NoReading,
    explain_os_error,
    lies_between,
    over_budget_error,
)
from phcsyncd.sources.budget import CROSS_READS, RateLimit, ReadBudget
from phcsyncd.sources.ptp_ioctls import UNSUPPORTED, IoctlReply, PtpDevice
from phcsyncd.system import measure_offset_during

#: A cross-timestamp has no bracket. If it passes the check, it is assumed accurate to this much.
_PRECISE_NS = 100
#: PRECISE is dropped after this many failures in a row. A single failure may be due to a servo
#: stepping the PHC.
PRECISE_FAILURES = 3
_ALL_BITS = 2**64 - 1

#: A way to make a given number of reads: one of those that `PhcReader._all_methods` returns.
#: `doctor` prints its name: see `_method_name`.
_Method = Callable[[int], list[Reading]]


#: The smallest tick that is assumed when bursts have one read: that of a 25 MHz oscillator.
_ASSUMED_TICK_NS = 40
#: The rounding error of an advance, each end of which is rounded to a nanosecond.
_ROUNDING_NS = 2
#: How many advances are kept from within bursts and from between them, and how many of the latter
#: are needed before their common divisor is unlikely to be chance.
_KEPT_WITHIN, _KEPT_BETWEEN, _LEAST_BETWEEN = 48, 6, 3
#: How many bursts' first readings are kept, and how many are needed to estimate their scatter.
_KEPT_READINGS, _LEAST_READINGS = 32, 8
#: The factor from the upper quartile of the residuals to the tick. A quarter of the residuals
#: exceed 0.42 of a tick, and the rest of the factor allows for a sample that falls short.
_TICKS_PER_QUARTILE = 5
#: The published tick is the median of this many bursts' estimates.
_KEPT_LIMITS = 15
_value_of = itemgetter(1)


class _OutOfOrder(Exception):
    """The system times that an ioctl reported cannot have been taken during the call."""


class PhcReader:
    """Reads a PTP device's time, or its free-running counter, by the module's four rules."""

    def __init__(
        self, device: PtpDevice, budget: ReadBudget, rate_limit: RateLimit, cycles: bool
    ) -> None:
        """With `cycles`, read the free-running counter by the _CYCLES ioctls, and not PHC time."""
        self._may_use_extended = rate_limit.may_use_extended
        self._device, self._budget, self._cycles = device, budget, cycles
        self._methods = self._all_methods()
        self._precise_failures = 0 if rate_limit.cross_timestamps else PRECISE_FAILURES
        self._is_precise = self._was_busy = False
        #: Why a method last failed. It is cleared when any method works.
        self._fault = ""
        #: The reason, by name, for each method that was dropped for giving false times.
        self.distrusted: dict[str, str] = {}
        self.tick = TickEstimator()

    @property
    def method(self) -> str:
        """The name of the method that gave the last readings."""
        return "precise" if self._is_precise else _method_name(self._methods[0])

    def read(self, count: int) -> list[Reading]:
        """Take a burst of up to `count` reads. Raises NoReading or Unusable.

        The result is a single cross-timestamp if one passed its check, and otherwise the bracketed
        readings. It is empty if the system clock was stepped during reads that were bracketed by
        CLOCK_REALTIME.
        """
        count, self._is_precise = 1 if self._was_busy else count, False
        if (
            self._precise_failures >= PRECISE_FAILURES
            or (count := self._budget.allow(count)) < CROSS_READS
        ):
            return self._read_bracketed(count)
        before = self._read_bracketed((count - 1) // 2)
        try:
            cross = self._try_precise() if before and self._budget.allow(2) == 2 else None
            after = self._read_bracketed((count - 1) // 2) if cross else []
        except NoReading:
            return before
        if not (cross and after):
            return before
        slack = self.tick.ns or _ASSUMED_TICK_NS
        if lies_between(narrowest(before), cross, narrowest(after), _ALL_BITS, slack):
            self._precise_failures, self._is_precise = 0, True
            return [cross]
        self._precise_failures += 1
        if self._precise_failures >= PRECISE_FAILURES:
            self.distrusted["precise"] = "it disagrees with bracketed reads"
        return before + after

    def _read_bracketed(self, wanted: int) -> list[Reading]:
        """Make up to `wanted` bracketed reads, by the first method that works.

        If every method has been dropped, all are restored for the next burst.
        """
        for method in self._methods.copy():
            if not (count := self._budget.allow(wanted)):
                raise (
                    NoReading(self._fault) if self._fault else over_budget_error(self._device.path)
                )
            try:
                readings = self._call(method, count)
            except _OutOfOrder:
                self._methods.remove(method)
                self._distrust(_method_name(method))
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

    def _try_precise(self) -> Reading | None:
        """Return a cross-timestamp, or None if the call failed.

        The failure is counted in advance and taken back on success, so that a call that raises Busy
        counts too.
        """
        self._precise_failures += 1
        try:
            [reading] = self._call(self._cross_timestamp, 1)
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
        """Record that a method reported false system times."""
        self.distrusted[name] = why = "it reports system times from outside the call"
        self._fault = f"{self._device.path} can't be trusted, as {why}; update its driver"

    def _call(self, method: _Method, count: int) -> list[Reading]:
        """Call a method and charge its reads to the budget.

        Raises Busy for EBUSY, and Unusable if the device has gone. Any other OSError is passed on.
        """
        try:
            readings, self._was_busy = method(count), False
        except OSError as error:
            if error.errno == errno.EBUSY:
                self._was_busy = True
                raise Busy(
                    f"{self._device.path} is busy, as during a firmware reset or when the device's "
                    "own limit on reads is reached; waiting for it"
                ) from None
            if error.errno in UNSUPPORTED:
                # The call never reached the device, so it costs no budget.
                count = 0
            check_present(self._device)
            raise
        finally:
            self._budget.spend(count)
        return readings

    def _all_methods(self) -> list[_Method]:
        """Return the bracketing methods, best first. The basic ioctl cannot read cycles."""
        extended: list[_Method] = [self._extended, self._extended_by_realtime]
        if self._cycles:
            return extended
        return [*extended, self._basic] if self._may_use_extended else [self._basic]

    def _cross_timestamp(self, _count: int) -> list[Reading]:
        [(at_ns, value, _)] = _validated_readings(self._device.precise(self._cycles))
        return [Reading(at_ns - _PRECISE_NS, value, at_ns + _PRECISE_NS)]

    def _extended(self, count: int) -> list[Reading]:
        reply = self._device.extended(count, self._cycles, time.CLOCK_MONOTONIC_RAW)
        return _validated_readings(reply)

    def _extended_by_realtime(self, count: int) -> list[Reading]:
        return _read_onto_raw(lambda: self._device.extended(count, self._cycles))

    def _basic(self, count: int) -> list[Reading]:
        return _read_onto_raw(lambda: self._device.basic(count))


def check_present(device: PtpDevice) -> None:
    """Raise Unusable if the device has been removed, or NoClock if it is not a PTP clock.

    The errno of a failed read does not settle this, because PRECISE also answers ENODEV when the
    system's clocksource does not support cross-timestamps.
    """
    try:
        device.check()
    except OSError as error:
        if error.errno == errno.ENOTTY:
            raise NoClock(f"{device.path} is not a PTP clock; see /sys/class/ptp") from None
        raise explain_os_error(error, device.path) from None


def _method_name(method: _Method) -> str:
    """Return a method's name as `doctor` prints it, such as "extended by realtime"."""
    return method.__name__.strip("_").replace("_", " ")


def _validated_readings(reply: IoctlReply) -> list[Reading]:
    """Return a reply's samples, or raise _OutOfOrder if their system times are impossible."""
    start_ns, befores_ns, values, afters_ns, end_ns = reply
    times_ns = [start_ns, *befores_ns, *afters_ns, end_ns]
    times_ns[1:-1:2], times_ns[2:-1:2] = befores_ns, afters_ns
    if times_ns != sorted(times_ns):
        raise _OutOfOrder
    return list(map(as_reading, zip(befores_ns, values, afters_ns, strict=True)))


def _read_onto_raw(read: Callable[[], IoctlReply]) -> list[Reading]:
    """Call `read`, and convert its CLOCK_REALTIME brackets to CLOCK_MONOTONIC_RAW.

    Each bracket is widened by the range of the offset between the two clocks during the call. If
    the system clock was stepped meanwhile, no readings are returned.
    """
    reply, offset = measure_offset_during(read)
    if offset is None:
        return []
    return [
        as_reading((before_ns - offset.most_ns, value, after_ns - offset.least_ns))
        for before_ns, value, after_ns in _validated_readings(reply)
    ]


class TickEstimator:
    """Estimates an upper limit on a PHC's tick, which is how long it shows one value.

    An advance is the difference between two consecutive readings. A clock advances by whole ticks,
    so two unequal advances differ by at least one tick, and the smallest difference seen is an
    upper limit. That also holds on a steered clock, whose tick is not a whole number of
    nanoseconds, provided that differences which steering could explain are ignored.

    Advances within a burst are short, so steering explains little of them and the limit soon
    becomes tight. A device that is read once a burst has no such advances. If it is not steered,
    its tick is the greatest common divisor of the advances between bursts. Steered or not, each
    reading lags by up to a tick, so the tick also shows in how far a reading lies from the line
    through its neighbours.

    The search for the smallest difference is the costly part. Its result stays an upper limit while
    the two advances that gave it are recent, so it is repeated only when one of them is dropped.
    """

    def __init__(self) -> None:
        #: The latest estimate, or None if there is none yet.
        self.ns: int | None = None
        self._advances_within: deque[int] = deque(maxlen=_KEPT_WITHIN)
        self._advances_between: deque[int] = deque(maxlen=_KEPT_BETWEEN)
        self._first_readings: deque[Reading] = deque(maxlen=_KEPT_READINGS)
        self._limits: deque[int] = deque(maxlen=_KEPT_LIMITS)
        self._last: int | None = None
        #: The limit from the advances within bursts, and how many more of those it will outlast.
        #: The count is negative when the limit must be found again.
        self._limit_within, self._limit_outlasts = 0, -1
        #: Whether two reads in a burst have shown the same value, so the tick is longer than a
        #: read.
        self._is_longer_than_a_read = False
        #: Whether the last burst showed only the value on which the burst before it ended.
        self.stands_still = False

    def learn(self, readings: Sequence[Reading]) -> None:
        """Update the estimate from one burst's readings, which must be in order."""
        values = list(map(_value_of, readings))
        advances = list(map(sub, values[1:], values))
        if advances and min(advances) <= 0:
            if 0 in advances and not self._is_longer_than_a_read:
                self._is_longer_than_a_read = True
                # Any earlier advances were made with a finer tick.
                self._advances_within.clear()
            advances = [advance for advance in advances if advance > 0]
        self._advances_within.extend(advances)
        self._limit_outlasts -= len(advances)
        self._first_readings.append(readings[0])
        if self._last is not None and values[0] > self._last:
            self._advances_between.append(values[0] - self._last)
        self.stands_still, self._last = values[0] == values[-1] == self._last, values[-1]

        divisor = (
            gcd(*self._advances_between) if len(self._advances_between) >= _LEAST_BETWEEN else 0
        )
        if self._is_longer_than_a_read:
            limit, _ = _least_difference([*self._advances_within, *self._advances_between])
            self.ns = (divisor if divisor > _ASSUMED_TICK_NS else limit) or None
        elif self._advances_within:
            if self._limit_outlasts < 0:
                self._limit_within, position = _least_difference(self._advances_within)
                # Until the advances are many, each new one may well tighten the limit.
                self._limit_outlasts = position if len(self._advances_within) == _KEPT_WITHIN else 0
            self.ns = max(self._limit_within, divisor)
        elif divisor > _ASSUMED_TICK_NS:
            self.ns = divisor
        else:
            scatter = _scatter_ns(self._first_readings) if divisor else None
            # With few readings, a step of the clock looks like scatter. But the tick cannot be
            # longer than an advance.
            self.ns = scatter and min(scatter, *self._advances_between)
        if self.ns:
            self._limits.append(self.ns)

    @property
    def steady_ns(self) -> int:
        """The limit to publish to readers, in nanoseconds, or 0 if there is none yet.

        It is the median of recent estimates, because a single one may be far too high, as after a
        step.
        """
        if not self._limits:
            return 0
        limit_ns = sorted(self._limits)[len(self._limits) // 2]
        return limit_ns + _advance_error_ns(limit_ns)


def _scatter_ns(readings: Sequence[Reading]) -> int | None:
    """Return the tick that would explain the readings' scatter, or None if there are too few.

    The scatter is taken from the residual of each reading against the line through its two
    neighbours.
    """
    if len(readings) < _LEAST_READINGS:
        return None
    # Leave out reads that were preempted, which are off the line by up to their bracket's width.
    median_width_ns = sorted(after - before for before, _, after in readings)[len(readings) // 2]
    points = [(b + a, value) for b, value, a in readings if a - b <= 2 * median_width_ns]
    residuals = sorted(
        abs(v1 - v0 - (v2 - v0) * (t1 - t0) // (t2 - t0))
        for (t0, v0), (t1, v1), (t2, v2) in zip(points, points[1:], points[2:], strict=False)
    )
    return max(_TICKS_PER_QUARTILE * residuals[3 * len(residuals) // 4], _ASSUMED_TICK_NS)


def _advance_error_ns(advance_ns: int) -> int:
    """Return how far rounding and steering may move an advance from a whole number of ticks."""
    return _ROUNDING_NS + advance_ns * 2 * SERVO_LIMIT_PPB // 10**9


def _least_difference(advances: Sequence[int]) -> tuple[int, int]:
    """Return an upper limit on the tick, from the smallest real difference between advances.

    Differences that rounding and steering could explain are skipped, and the amount that they could
    have removed is added back. The limit is 0 if they explain every difference. The second result
    is the position of the older advance in the most recent pair that gives the limit.
    """
    positions = {advance: position for position, advance in enumerate(advances)}
    positions[0] = len(advances)
    ordered, least, latest = sorted(positions), 0, 0
    for advance in ordered:
        error_ns = _advance_error_ns(advance)
        if (i := bisect_right(ordered, advance + error_ns)) == len(ordered):
            break
        limit = ordered[i] - advance + error_ns
        if limit <= least or not least:
            position = min(positions[advance], positions[ordered[i]])
            least, latest = limit, max(position, latest) if limit == least else position
    return least, latest
