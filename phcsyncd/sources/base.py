"""What every source is."""

import errno
from typing import Protocol

from phcsyncd.errors import Error
from phcsyncd.model.burst import Counter, Reading

#: More would narrow the intersection of their brackets little.
READINGS_PER_BURST = 8


class Source(Protocol):
    """An open counter."""

    counter: Counter

    def read(self) -> list[Reading]:
        """Return a burst's readings, or none if the device is busy. Raises Unusable or Jumped."""

    def close(self) -> None: ...


class Unusable(Error):
    """The source can't be read now. Opening it again may help."""


class NoClock(Unusable):
    """The device does not have this clock. Trying again will not help."""


class Jumped(Exception):
    """The counter has jumped, and the source can't yet tell where to."""


def gone(label: str) -> Unusable:
    return Unusable(f"{label} was reset or removed; waiting for it to return")


def explain(error: OSError, path: str) -> Unusable:
    if error.errno in (errno.EACCES, errno.EPERM):
        cure = (
            "give the daemon's group read access with a udev rule, as `make install` does: "
            'SUBSYSTEM=="ptp", GROUP="phcsyncd", MODE="0640"'
            if "ptp" in path
            else "make it readable and writable by the daemon's user"
        )
        return Unusable(f"no permission to open {path}; {cure}; a sandbox must allow it too")
    if error.errno == errno.ENOENT:
        return Unusable(f"{path} does not exist; in a container, pass the device in")
    if error.errno in (errno.ENODEV, errno.EIO):
        return Unusable(f"{path} was removed or reset; waiting for it to return")
    return Unusable(f"{path}: {error.strerror}")
