"""Holds a reading against others of the same counter.

What every source is.
"""

import errno
from typing import Protocol, runtime_checkable

from phcsyncd.errors import Error
from phcsyncd.model.burst import SERVO_LIMIT_PPB, Counter, Reading
from phcsyncd.wrap import shortest_step

#: More would narrow the intersection of their brackets little.
READINGS_PER_BURST = 8


class Source(Protocol):
    """An open counter."""

    counter: Counter

    def read(self) -> list[Reading]:
        """Return a burst's readings. Raises NoReading or Unusable."""

    def close(self) -> None: ...


@runtime_checkable
class MeasuresTick(Protocol):
    """A source whose counter may advance by several counts at once."""

    def tick_counts(self) -> int:
        """The most that it does, or 0 until that is known."""


class Unusable(Error):
    """The source can't be read now. Opening it again may help."""


class NoClock(Unusable):
    """The device does not have this clock. Trying again will not help."""


class NotOffered(NoClock):
    """The device has no such route to its counter, though it may have another."""


class Untrusted(Unusable):
    """The counter is not what it was, so answers must not be carried on from earlier bursts."""


class NoReading(Error):
    """There is none for now. The source stays open, and the next burst tries again."""


class Busy(NoReading):
    """The device refused a read."""


class Jumped(NoReading):
    """The counter has jumped, and the source can't yet tell where to."""


class OverBudget(NoReading):
    """We have read the device as often as we may."""


def over_budget(label: str) -> OverBudget:
    return OverBudget(
        f"{label}'s budget of reads is spent; if that lasts, raise `reads_per_second`"
    )


def gone(label: str) -> Unusable:
    return Unusable(f"{label} was reset or removed; waiting for it to return")


def explain(error: OSError, path: str) -> Unusable:
    if error.errno in (errno.EACCES, errno.EPERM):
        cure = (
            "give the daemon's group read access by an ACL, as the udev rule of `make install` does"
            if "ptp" in path
            else "make it readable and writable by the daemon's user"
        )
        return Unusable(f"no permission to open {path}; {cure}; a sandbox must allow it too")
    if error.errno == errno.ENOENT:
        return Unusable(f"{path} does not exist; in a container, pass the device in")
    if error.errno in (errno.ENODEV, errno.EIO):
        return Unusable(f"{path} was removed or reset; waiting for it to return")
    return Unusable(f"{path}: {error.strerror}")


def lies_between(first: Reading, other: Reading, last: Reading, mask: int, slack: int) -> bool:
    """Whether `other` is where the readings on either side put it, within `slack` counts."""
    counts = (last.value - first.value) & mask
    least = counts * (other.before_ns - first.after_ns) / max(last.after_ns - first.after_ns, 1)
    most = counts * (other.after_ns - first.before_ns) / max(last.before_ns - first.before_ns, 1)
    return least - slack <= (other.value - first.value) & mask <= most + slack


def when_shown(value: int, near: Reading, counter: Counter) -> Reading:
    """When the counter showed a value, by a reading taken close to it."""
    counts = shortest_step(value - near.value, counter.wrap_mask + 1)
    later_ns = counts * 10**6 // counter.khz
    room_ns = abs(later_ns) * SERVO_LIMIT_PPB // 10**9 + int(counter.resolution_ns) + 2
    return Reading(near.before_ns + later_ns - room_ns, value, near.after_ns + later_ns + room_ns)
