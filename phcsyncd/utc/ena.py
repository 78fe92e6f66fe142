"""Reads the bound to UTC that Amazon's Elastic Network Adapter gives for its own PHC.

The device keeps that PHC on UTC, and returns an error bound with every reading of it. The driver
caches the latest in the sysfs file `phc_error_bound`, as nanoseconds. phcsyncd's sampler reads the
PHC several times a second, so the figure is fresh, and no time daemon is needed. The bound applies
to the PHC, and `daemon/utc_phc.py` adds the distance from there to the system clock.
"""

import errno
import glob
import os

from phcsyncd.errors import printable
from phcsyncd.locations import sysfs_path
from phcsyncd.utc.reading import (
    WANDER_PPB,
    SteeredClock,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    no_bound,
)
from phcsyncd.utc.source import NoReply, UtcSource

_NAME, _FILE = "ena", "phc_error_bound"
#: The figure has 32 bits. The highest value means that it is not known, and no clock is perfect.
_VALID_NS = range(1, 2**32 - 1)


def _device_folder() -> str | None:
    """Return the sysfs folder of the first device whose PHC has an error bound, or None."""
    phcs = glob.escape(sysfs_path("class", "ptp"))
    paths = glob.glob(os.path.join(phcs, "*", "device", _FILE))
    return min((os.path.realpath(os.path.dirname(path)) for path in paths), default=None)


class Ena:
    """The `UtcClient` for ENA. Each valid figure counts as an update."""

    def __init__(self) -> None:
        self._updates = 0

    def read(self, timeout_s: float) -> UtcReading:
        """Return the PHC's bound. Raises NoReply while the device refuses readings."""
        folder = _device_folder()
        if folder is None:
            return no_bound(
                _NAME,
                f"no PHC has a file {_FILE}; load Amazon's ena driver with phc_enable=1, on an "
                "instance type that has a PHC",
            )
        path, address = os.path.join(folder, _FILE), printable(os.path.basename(folder))
        try:
            with open(path, "rb") as file:
                text = file.read(16).strip()
        except OSError as error:
            reason = f"can't read {printable(path)}: {error.strerror}; see phc_err in `ethtool -S`"
            # After a failed reading of the PHC, the driver has no figure until the next succeeds.
            if error.errno == errno.EBUSY and self._updates:
                raise NoReply(reason) from None
            return no_bound(_NAME, reason, is_starting=error.errno == errno.EBUSY)
        if not text.isdigit() or int(text) not in _VALID_NS:
            reason = f"{address} states no error bound; see {printable(path)}"
            return no_bound(_NAME, reason, is_starting=not self._updates)
        self._updates += 1
        return UtcReading(
            SyncStatus(_NAME, SyncState.SYNCHRONISED, address),
            terms=UtcTerms(dispersion_ns=int(text)),
            growth_ppb=WANDER_PPB,
            update_id=self._updates,
            steered=SteeredClock(device=address),
        )

    def close(self) -> None:
        """Do nothing, since no file stays open between readings."""


SOURCE = UtcSource(
    name=_NAME,
    program=_NAME,
    is_present=lambda: _device_folder() is not None,
    open=lambda settings: Ena(),
    assumptions=(
        f"The PHC is within the error bound that the device states in `{_FILE}`, and that bound "
        "grows by no more than 15 ppm between two polls.",
    ),
    is_refclock=True,
)
