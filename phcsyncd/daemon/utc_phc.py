"""Extends a bound to UTC from the PHC that it applies to, to the system clock.

With hardware timestamps ptp4l steers only a PHC, and ENA's error bound is its PHC's too. The
distance from that PHC to CLOCK_REALTIME comes from phcsyncd's own model of the PHC, so the program
that copies its time to the system clock need not be trusted.
"""

import os

from phcsyncd import locations
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.names import identity_at
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.phc_distance import Lead, peak_distance_ns
from phcsyncd.utc.reading import SteeredClock
from phcsyncd.utc.source import SYSTEM_CLOCK
from phcsyncd.utc.tracker import UtcPoll

PHCS_DIR = "/sys/class/ptp"


class PhcDistance:
    """Measures the system clock against the PHC of one source."""

    def __init__(self, runtime_dir: str, name: str | None) -> None:
        """`name` is the config's [utc] clock, which is used if the source names no device."""
        self._runtime_dir, self._name = runtime_dir, name
        self._phc: SharedStore | None = None
        #: The last poll at which the distance was measured.
        self._last_measured: UtcPoll | None = None

    def add_to(self, poll: UtcPoll, steered: SteeredClock) -> UtcPoll:
        """Return the poll with its `phc` term. Raises Error if the PHC gives no time."""
        phc = self._phc = self._phc or self._open(steered)
        if phc is None:
            return poll
        found = lookup.to_stamp(phc, poll.realtime_ns)
        if not found.status.has_time:
            # A source stays with its device through a rename. The name is looked up again only once
            # that device has gone.
            if not phc.present_name():
                self._phc = None
            raise Error(
                f"{phc.name}, the PHC of {poll.reading.sync_status.source}, is "
                f"{STATUS_WORDS[found.status]}; see `phcsyncd status`"
            )

        def lead_of(stamp: lookup.Stamp, time_ns: int) -> Lead:
            return Lead(stamp.stamp - steered.utc_offset_s * NS_PER_S - time_ns, stamp.bound_ns)

        def lead_at(time_ns: int) -> Lead | None:
            stamp = lookup.to_stamp(phc, time_ns)
            return lead_of(stamp, time_ns) if stamp.status.has_time else None

        lead = lead_of(found, poll.realtime_ns)
        last, self._last_measured = self._last_measured, poll
        terms = poll.reading.terms._replace(phc_ns=lead.distance_ns)
        return poll._replace(
            reading=poll.reading._replace(terms=terms),
            lead_ns=lead.lead_ns,
            peak_phc_ns=peak_distance_ns(last, poll, lead_at) if last else 0,
            error_ns=poll.error_ns + found.bound_ns,
        )

    def _open(self, steered: SteeredClock) -> SharedStore | None:
        """Open the timeline of the steered PHC, or return None if the system clock is steered."""
        if steered.device:
            return self._open_device(steered.device)
        name = self._name
        if name == SYSTEM_CLOCK or (name is None and not _has_phc()):
            return None
        if name is None:
            raise Error(
                "ptp4l does not report which clock it steers; set [utc] clock to that PHC's name "
                f'in `phcsyncd status`, or to "{SYSTEM_CLOCK}" if it takes software stamps'
            )
        try:
            store = SharedStore(name, self._runtime_dir, as_filed=True)
            return store if store.is_phc() else store.phc()
        except Error:
            raise Error(
                f"[utc] clock is {name}, which is not a PHC that is being read; "
                "see `phcsyncd status` for the names"
            ) from None

    def _open_device(self, device: str) -> SharedStore:
        """Open the timeline of a device's PHC, whatever its name."""
        folder = locations.clocks_dir(self._runtime_dir)
        identity = locations.DeviceCounter(device, is_phc=True).identity
        for name in locations.clock_names(folder):
            if identity_at(os.path.join(folder, name)) == identity:
                return SharedStore(name, self._runtime_dir, as_filed=True)
        raise Error(
            f"the PHC of {device} is not being read; if that lasts, see `phcsyncd doctor`, and "
            "check that `exclude` and [[clock]] do not leave it out"
        )


def _has_phc() -> bool:
    """Return whether the host may have a PHC. If sysfs is not mounted, assume that it does."""
    try:
        return bool(os.listdir(PHCS_DIR))
    except OSError:
        return not os.path.isdir(os.path.dirname(PHCS_DIR))
