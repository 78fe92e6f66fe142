"""What every source is."""

import errno
from typing import Protocol, runtime_checkable

from phcsyncd.errors import Error
from phcsyncd.model.burst import Counter, Reading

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
