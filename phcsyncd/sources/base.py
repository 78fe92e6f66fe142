"""The interface of a source, the errors that it raises, and two checks on readings.

The errors tell the caller what to do next. After `Unusable` the source must be closed and opened
again. After `NoReading` the source stays open, and the next burst tries again. The text of either
is shown to the operator as the clock's reason, so it names the cause and the fix.

The functions at the end compare readings of one counter that were taken in different ways.
"""

import errno
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from phcsyncd.errors import Error
from phcsyncd.model.burst import SERVO_LIMIT_PPB, Counter, Reading, narrowest
from phcsyncd.wrap import shortest_step

#: The most readings in a burst. More would hardly narrow the intersection of their brackets.
READINGS_PER_BURST = 8
#: The number for a counter that is not read over a bus, whose brackets hardly vary.
LOCAL_READINGS_PER_BURST = 4


class CounterSource(Protocol):
    """An open counter, which can be read against CLOCK_MONOTONIC_RAW."""

    counter: Counter

    def read(self) -> list[Reading]:
        """Take one burst and return its readings. Raises NoReading or Unusable."""

    def close(self) -> None:
        """Release the descriptors and mappings that belong to this source alone."""


@runtime_checkable
class MeasuresTick(Protocol):
    """A source whose counter may advance by several counts at once. That advance is its tick."""

    def tick_counts(self) -> int:
        """Return an upper limit on the tick, in counts, or 0 until it has been measured."""


class Unusable(Error):
    """The source cannot be read at present. Opening it again may help."""


class NoClock(Unusable):
    """The device does not have this clock. Trying again will not help."""


class NotOffered(NoClock):
    """This kind of source cannot read the device's counter, though another kind may."""


class Untrusted(Unusable):
    """The counter has become unreliable, so earlier bursts must not be extrapolated."""


class NoReading(Error):
    """The source has no reading at present. It stays open, and the next burst tries again."""


class Busy(NoReading):
    """The device refused a read with EBUSY."""


class Jumped(NoReading):
    """The counter has jumped, and the source cannot yet tell its new value."""


class OverBudget(NoReading):
    """The device has been read as often in the last second as its budget allows."""


def over_budget_error(label: str) -> OverBudget:
    """Return the error for a device whose read budget is used up."""
    return OverBudget(
        f"{label} has reached phcsyncd's limit on reads per second; if this persists, raise "
        "`reads_per_second`"
    )


def removed_error(label: str) -> Unusable:
    """Return the error for a device that has been reset or removed."""
    return Unusable(f"{label} was reset or removed; waiting for it to return")


def explain_os_error(error: OSError, path: str) -> Unusable:
    """Return an error that gives the likely cause and fix of a failed call on a device node."""
    if error.errno in (errno.EACCES, errno.EPERM):
        hint = (
            "give the daemon's group read access by an ACL, as the udev rule of `make install` does"
            if "ptp" in path
            else "make it readable and writable by the daemon's user"
        )
        return Unusable(f"no permission to open {path}; {hint}; a sandbox must allow it too")
    if error.errno == errno.ENOENT:
        return Unusable(f"{path} does not exist; in a container, pass the device in")
    if error.errno in (errno.ENODEV, errno.EIO):
        return Unusable(f"{path} was removed or reset; waiting for it to return")
    return Unusable(f"{path}: {error.strerror}")


def lies_between(
    first: Reading, other: Reading, last: Reading, mask: int, slack_counts: int
) -> bool:
    """Return whether `other` agrees with two readings of the same counter, before and after it.

    The counter is interpolated linearly between `first` and `last`. Each reading was taken at some
    time from its `before_ns` to its `after_ns`. Those ranges give the lowest and highest value that
    `other` could have, and `slack_counts` more counts are allowed on each side. `mask` is the
    counter's wrap mask.
    """
    counts = (last.value - first.value) & mask
    least = counts * (other.before_ns - first.after_ns) / max(last.after_ns - first.after_ns, 1)
    most = counts * (other.after_ns - first.before_ns) / max(last.before_ns - first.before_ns, 1)
    return least - slack_counts <= (other.value - first.value) & mask <= most + slack_counts


def extrapolate_reading(value: int, near: Reading, counter: Counter) -> Reading:
    """Return a reading that brackets the time at which the counter showed `value`.

    The time is extrapolated from the nearby reading `near` at the nominal rate. The bracket is
    widened by the largest frequency error that a servo can set, by the counter's resolution, and by
    2 ns for rounding.
    """
    counts = shortest_step(value - near.value, counter.wrap_mask + 1)
    later_ns = counts * 10**6 // counter.khz
    margin_ns = abs(later_ns) * SERVO_LIMIT_PPB // 10**9 + int(counter.resolution_ns) + 2
    return Reading(
        near.before_ns + later_ns - margin_ns, value, near.after_ns + later_ns + margin_ns
    )


def are_of_one_counter(
    some: Sequence[Reading], others: Sequence[Reading], counter: Counter
) -> bool:
    """Return whether two bursts, taken one just after the other, show the same counter.

    The result is False if either has no readings.
    """
    if not (some and others):
        return False
    if some == others:
        return True
    other = narrowest(others)
    expected = extrapolate_reading(other.value, narrowest(some), counter)
    return expected.before_ns <= other.after_ns and other.before_ns <= expected.after_ns
