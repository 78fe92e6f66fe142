"""Finds the clock that a source of UTC steers, or that its bound is on.

ENA names its device. ptp4l's read-only socket does not name its clock, and ptp4l changes that clock
when a bond or a boundary clock fails over. So three kinds of evidence are weighed at every poll:

- Whether ptp4l takes hardware stamps. If it does, it steers a PHC, and otherwise the system clock.
- The arrival time of its last Sync, which is a reading of the steered clock. The time at which that
  reading was taken is known only to between a tenth of a second and a second, so it rules out
  clocks that are far off, and can't tell close ones apart.
- The Ethernet address of its port, which shows whose PHC stamps the packets.

With no [utc] clock, the evidence must leave exactly one clock. A clock that the config names must
fit the evidence, and if other PHCs fit as well, the bound covers them all.
"""

import contextlib
import os
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.files import read_header
from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import AddressLog, parse_ports
from phcsyncd.status import STATUS_WORDS
from phcsyncd.system import read_text
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.ptp_syncs import PROBE_INTERVAL_NS
from phcsyncd.utc.reading import LastSync, SteeredClock
from phcsyncd.utc.source import SYSTEM_CLOCK
from phcsyncd.utc.tracker import UtcPoll

#: How long after a Sync's arrival ptp4l may report it. It waits for the Follow_Up message.
_FOLLOW_UP_NS = NS_PER_S // 10
#: Allowances for ptp4l's `ingressLatency`, and for a clock's rate against CLOCK_MONOTONIC_RAW.
_LATENCY_NS, _RATE_PPB = 1_000_000, 1_000_000
#: How long a clock stays ruled out. Only probes time a Sync closely, so this spans several.
_RULED_OUT_NS = 3 * PROBE_INTERVAL_NS
_SET_THE_KEYS = (
    'in [utc], set source = "ptp4l", and `clock` to the name of its PHC in `phcsyncd status`, or '
    f'to "{SYSTEM_CLOCK}" if it takes software stamps'
)


class PhcNotRead(Error):
    """A PHC that the bound needs has no timeline, or no time yet."""


class ClockAtPoll(NamedTuple):
    """A clock, and its value at a poll."""

    name: str
    #: None for the system clock.
    phc: SharedStore | None
    value_ns: int
    bound_ns: int = 0


class _Mismatch(NamedTuple):
    """How far ahead of some clock a Sync showed the steered one to be, and when it showed that."""

    least_ns: int
    most_ns: int
    raw_ns: int


class SteeredClockFinder:
    """Finds the steered clock of one source, among the system clock and the PHCs being read."""

    def __init__(self, runtime_dir: str, name: str | None) -> None:
        """`name` is the config's [utc] clock, which is used if the source names no device."""
        self._runtime_dir, self._name = runtime_dir, name
        self._named: SharedStore | None = None
        #: The timeline of each PHC, by its name and its identity.
        self._phcs: dict[tuple[str, str], SharedStore] = {}
        #: The clocks that are ruled out by the arrival time of a Sync, by name.
        self._mismatches: dict[str, _Mismatch] = {}

    def find(self, poll: UtcPoll, steered: SteeredClock) -> list[ClockAtPoll]:
        """Return the clocks that the bound must cover, the likeliest first. Raises Error."""
        self._list_phcs()
        if steered.sync is None:
            return [_read(self._phc_of(steered.device), poll)]
        sync, clocks = steered.sync, [ClockAtPoll(SYSTEM_CLOCK, None, poll.realtime_ns)]
        for phc in self._phcs.values():
            with contextlib.suppress(Error):
                clocks.append(_read(phc, poll))
        fitting = [clock for clock in clocks if self._fits(clock, poll, sync)]
        owners = self._phcs_of_port(sync.port_address)
        likely = [c for c in fitting if not owners or c.phc is None or c.name in owners]
        if self._name is None:
            may_be_unread = (
                not owners and sync.is_hardware is not False and _has_more_phcs(len(clocks) - 1)
            )
            return [_only_one(likely, may_be_unread)]
        named = clocks[0] if self._name == SYSTEM_CLOCK else self._read_named(self._name, poll)
        rivals = [clock for clock in likely if clock.phc] if named.phc else [named]
        if not rivals or all(clock.name != named.name for clock in fitting):
            hint = f"set it to {_names(likely)}, or " if likely else ""
            raise Error(
                f"[utc] clock is {self._name}, but that clock did not stamp ptp4l's last Sync, or "
                f"has been stepped since; {hint}remove the key so that ptp4l's clock is found"
            )
        # The named clock comes first, unless the port's address speaks for another.
        rivals.sort(key=lambda clock: clock.name != named.name)
        return rivals if rivals[0].name == named.name else [*rivals, named]

    def _list_phcs(self) -> None:
        """Open the timeline of each PHC that has appeared, and drop those that have gone."""
        folder = locations.clocks_dir(self._runtime_dir)
        known, self._phcs = self._phcs, {}
        for name in locations.clock_names(folder):
            if (header := read_header(os.path.join(folder, name))) and header.is_phc:
                key = name, header.identity.decode(errors="replace")
                with contextlib.suppress(Error):
                    phc = known.get(key) or SharedStore(name, self._runtime_dir, as_filed=True)
                    self._phcs[key] = phc

    def _phc_of(self, device: str) -> SharedStore:
        """Return the timeline of a device's PHC, whatever its name."""
        wanted = locations.DeviceCounter(device, is_phc=True).identity
        for (_, identity), phc in self._phcs.items():
            if identity == wanted:
                return phc
        raise PhcNotRead(
            f"the PHC of {device} is not being read; if that lasts, see `phcsyncd doctor`, and "
            "check that `exclude` and [[clock]] do not leave it out"
        )

    def _read_named(self, name: str, poll: UtcPoll) -> ClockAtPoll:
        """Read the PHC that the config names, under the name that it has now.

        The key stays with its device through a rename, until that device has gone.
        """
        if not (self._named and self._named.present_name()):
            try:
                store = SharedStore(name, self._runtime_dir, as_filed=True)
                self._named = store if store.is_phc() else store.phc()
            except Error:
                raise PhcNotRead(
                    f"[utc] clock is {name}, which is not a PHC that is being read; "
                    "see `phcsyncd status` for the names"
                ) from None
        path = os.path.join(
            locations.clocks_dir(self._runtime_dir), self._named.present_name() or name
        )
        return _read(self._named, poll)._replace(name=os.path.basename(os.path.realpath(path)))

    def _fits(self, clock: ClockAtPoll, poll: UtcPoll, sync: LastSync) -> bool:
        """Return whether a clock can have stamped the last Sync.

        A clock that an earlier Sync ruled out stays so, unless this one shows that it has moved.
        """
        if sync.is_hardware not in (None, clock.phc is not None):
            return False
        oldest_ns = poll.raw_ns - sync.absent_raw_ns + _FOLLOW_UP_NS
        drift_ns = oldest_ns * (poll.reading.growth_ppb + _RATE_PPB) // NS_PER_S
        slack_ns = clock.bound_ns + drift_ns + _LATENCY_NS
        age_ns = clock.value_ns - sync.ingress_ns
        least_ns = poll.raw_ns - sync.present_raw_ns - age_ns - slack_ns
        most_ns = oldest_ns - age_ns + slack_ns
        if not least_ns <= 0 <= most_ns:
            self._mismatches[clock.name] = _Mismatch(least_ns, most_ns, poll.raw_ns)
        elif (last := self._mismatches.get(clock.name)) and (
            max(least_ns, last.least_ns) > min(most_ns, last.most_ns)
            or poll.raw_ns - last.raw_ns > _RULED_OUT_NS
        ):
            del self._mismatches[clock.name]
        return clock.name not in self._mismatches

    def _phcs_of_port(self, address: bytes) -> set[str]:
        """Return the names of the PHCs, with their virtual clocks, that stamp for this address.

        The ports of a bond share its address, and ptp4l uses the one that is active.
        """
        changes = AddressLog(locations.addresses_path(self._runtime_dir)).changes
        devices = [
            counter.device
            for identity, texts in changes.items()
            if texts and (counter := locations.split_identity(identity))
            for port in parse_ports(texts[-1][1])
            if address in port.addresses
            and read_text(sysfs.class_path("net", port.name, "bonding_slave/state")) != "backup"
        ]
        prefixes = tuple(f"{device}{tail}" for device in devices for tail in ("/", "-virtual-"))
        return {name for name, identity in self._phcs if identity.startswith(prefixes)}


def _read(phc: SharedStore, poll: UtcPoll) -> ClockAtPoll:
    """Return a PHC's value at a poll. Raises Error if its timeline has none."""
    found = lookup.to_stamp(phc, poll.realtime_ns)
    if not found.status.has_time:
        raise PhcNotRead(
            f"{phc.name}, the PHC of {poll.reading.sync_status.source}, is "
            f"{STATUS_WORDS[found.status]}; see `phcsyncd status`"
        )
    return ClockAtPoll(phc.name, phc, found.stamp, found.bound_ns)


def _only_one(likely: list[ClockAtPoll], may_be_unread: bool) -> ClockAtPoll:
    """Return the one clock that fits the evidence. Raises Error unless there is exactly one."""
    if len(likely) > 1:
        raise Error(f"ptp4l may be steering {_names(likely)}; {_SET_THE_KEYS}")
    if not likely or may_be_unread:
        raise PhcNotRead(
            "ptp4l may be steering a PHC that is not being read; if that lasts, check `exclude` "
            f"and [[clock]], and {_SET_THE_KEYS}"
        )
    return likely[0]


def _names(clocks: list[ClockAtPoll]) -> str:
    return " or ".join(clock.name for clock in clocks)


def _has_more_phcs(count: int) -> bool:
    """Return whether the host may have more PHCs than this. Without sysfs, assume that it does."""
    return len(sysfs.entries(sysfs.class_path("ptp"))) > count or not os.path.isdir(
        sysfs.class_path()
    )
