"""What every source is."""

import errno
import re
from typing import NamedTuple, Protocol

from phcsyncd.errors import Error
from phcsyncd.model.burst import Counter, Reading

READINGS_PER_BURST = 8


class ClockPlan(NamedTuple):
    """One clock to serve, as the config or discovery describes it."""

    name: str
    #: None is the best that the device offers.
    source: str | None = None
    #: The device's identity, or what the config called it if it has not been seen.
    device: str = ""
    is_phc: bool = False
    ptp_path: str | None = None
    khz: int | None = None
    drift_ppb: int = 0
    bits: int = 48
    #: Nobody asked for it by name, so it is no fault if the device can't give it.
    is_optional: bool = False

    @property
    def identity(self) -> str:
        """The same for as long as the counter is, whatever it is called."""
        if self.source == "simulated":
            return f"simulated/{self.khz}/{self.drift_ppb}/{self.bits}"
        return (
            "cpu" if self.source == "cpu" else f"{self.device}/{'phc' if self.is_phc else 'cycles'}"
        )

    @classmethod
    def of_identity(cls, name: str, identity: str) -> "ClockPlan | None":
        if identity == "cpu":
            return cls(name, "cpu")
        if match := re.fullmatch(r"simulated/([1-9][0-9]*)/(-?[0-9]+)/([0-9]{1,2})", identity):
            khz, drift_ppb, bits = map(int, match.groups())
            return cls(name, "simulated", khz=khz, drift_ppb=drift_ppb, bits=bits)
        device, _, kind = identity.rpartition("/")
        return cls(name, device=device, is_phc=kind == "phc") if device else None


class Source(Protocol):
    kind: str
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
