"""Asks ptp4l how far the clock that it steers is from UTC.

`Ptp4l` collects ptp4l's data sets, and `interpret` builds a reading from them. Its bound is the sum
of the offset from the master, the mean path delay and the grandmaster's stated accuracy.

That bound is on the clock that ptp4l steers, which is usually a PHC, at the arrival of the last
Sync message. The rest needs readings of that clock, so `daemon/utc_phc.py` adds it: the drift since
that Sync, a queue that the path delay does not show yet, and the distance to the system clock.
"""

import math
import os
import time
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from phcsyncd.errors import printable
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.ptp_management import (
    DELAY_UNITS_PER_NS,
    CurrentDataSet,
    DefaultDataSet,
    ManagementSocket,
    OwnSettings,
    ParentDataSet,
    PortDataSet,
    PortDescription,
    TimePropertiesDataSet,
    TimeStatus,
)
from phcsyncd.utc.ptp_syncs import PROBE_NS, SHORTEST_INTERVAL_NS, SyncWatch
from phcsyncd.utc.reading import (
    HOLDOVER_INTERVALS,
    LOCKED_CLASS,
    WANDER_PPB,
    LastSync,
    SteeredClock,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    grandmaster_name,
    no_bound,
)
from phcsyncd.utc.source import (
    AddressKey,
    ClientSettings,
    NoReply,
    RequestRefused,
    UtcSource,
    check_socket_path,
)

#: The portState of a port that is synchronised to a master.
_SLAVE = 9
#: Flags of the time properties: leap61 and leap59 together, and ptpTimescale.
_LEAP_FLAGS, _PTP_TIMESCALE = 0x03, 0x08
#: The flags that a grandmaster must announce for its time to give UTC.
_FLAGS = {0x04: "currentUtcOffsetValid", _PTP_TIMESCALE: "ptpTimescale", 0x10: "timeTraceable"}
#: The accuracy that each clockAccuracy code stands for, rounded up. The values go 1, 2.5, 10, 25
#: and so on, from 1 ps to 1 s, and the last is 10 s.
_ACCURACY_NS = {
    0x17 + index: -(-(25 if index % 2 else 10) * 10 ** (index // 2) // 10_000)
    for index in range(25)
} | {0x30: 10**10}
#: An interval between delay requests above 2**this s, or an offset or delay over a second, gives no
#: bound.
_LARGEST_LOG_DELAY_INTERVAL = 10
_LARGEST_TERM_NS = NS_PER_S
#: How many mean intervals between delay requests ptp4l's filter is allowed for catching up. It
#: holds ten samples by default, and each interval is random, from nothing to twice the mean.
_DELAY_INTERVALS_TO_CATCH_UP = 16
#: A probe leaves this much of a poll's time for its last answer.
_PROBE_MARGIN_S = 0.1
_SEE_LOG = "see ptp4l's log"
#: The read-only socket's default paths: after linuxptp 4.4, and from 4.0 to 4.4.
_DEFAULT_PATHS = "/var/run/ptp/ptp4lro", "/var/run/ptp4lro"
#: The socket in the runtime directory to which ptp4l sends its replies.
_REPLY_SOCKET = "ptp4l.sock"


class DataSets(NamedTuple):
    """The answers to one poll of ptp4l."""

    parent: ParentDataSet
    #: The port that is in the SLAVE state, or None.
    port: PortDataSet | None
    current: CurrentDataSet
    properties: TimePropertiesDataSet
    status: TimeStatus
    #: Evidence of which clock ptp4l steers. Each is None if ptp4l did not give it.
    description: PortDescription | None = None
    own_settings: OwnSettings | None = None
    is_gptp: bool = False

    @property
    def is_peer_to_peer(self) -> bool:
        """Whether the delay is measured only over the link to the port's neighbour."""
        return bool(self.port and self.port.peer_delay)


class Ptp4l:
    """The `UtcClient` for ptp4l."""

    def __init__(
        self, paths: Sequence[str], domain: int, reply_path: str, *, has_extra: bool
    ) -> None:
        """ptp4l's socket is at one of `paths`. It answers to `reply_path`, which it must see too.

        `has_extra` says that the config's `extra_ns` allows for the path beyond the last hop.
        """
        self._paths, self._domain, self._reply_path = paths, domain, reply_path
        self._has_extra = has_extra
        self._socket: ManagementSocket | None = None
        #: The path that was tried last.
        self._path = paths[0]
        self._syncs = SyncWatch()

    def read(self, timeout_s: float) -> UtcReading:
        """Ask for the data sets and return them as a reading. Raises NoReply on a timeout."""
        deadline_s = time.monotonic() + timeout_s
        try:
            management = self._open_socket()
        except OSError as error:
            return _unknown(
                f"can't make {printable(self._reply_path)} for ptp4l's replies: "
                f"{error.strerror or error}; let phcsyncd write to that directory"
            )
        try:
            self._connect(management)
            sets = self._query_data_sets(management, deadline_s)
        except (TimeoutError, BlockingIOError):
            raise NoReply(
                f"ptp4l at {printable(self._path)} gave no valid answer in time; unless its "
                f'domainNumber is {self._domain}, set source = "ptp4l" and `domain` in [utc]; '
                "check that its `spp` is set for each port and not in [global], and that it sees "
                f"{printable(self._reply_path)}"
            ) from None
        except (FileNotFoundError, ConnectionRefusedError):
            return _unknown(
                f"no ptp4l listens at {printable(' or '.join(self._paths))}; start it, or set "
                'source = "ptp4l" and `address` in [utc] to its socket'
            )
        except (OSError, RequestRefused) as error:
            return _unknown(_explain_failure(error, printable(self._path)))
        return interpret(sets, self._syncs, has_extra=self._has_extra)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _open_socket(self) -> ManagementSocket:
        """Return our socket, and create it first if it does not exist or its file is lost."""
        if self._socket is None or self._socket.is_lost:
            self.close()
            self._socket = ManagementSocket(self._reply_path, self._domain)
        return self._socket

    def _connect(self, management: ManagementSocket) -> None:
        """Connect to the first path at which a ptp4l listens. Raises OSError if there is none."""
        for path in self._paths:
            self._path = path
            try:
                return management.connect(path)
            except (FileNotFoundError, ConnectionRefusedError):
                continue
        raise FileNotFoundError

    def _query_data_sets(self, management: ManagementSocket, deadline_s: float) -> DataSets:
        """Request each data set in turn.

        The first and the last both name the grandmaster, so a change of grandmaster during the poll
        can be detected.
        """
        parent = next(management.ask(ParentDataSet, deadline_s))
        count = next(management.ask(DefaultDataSet, deadline_s)).ports
        ports = islice(management.ask(PortDataSet, deadline_s), count)
        port = next((port for port in ports if port.state == _SLAVE), None)
        description = own_settings = None
        if port:
            description = management.ask_optional(PortDescription, port.identity, deadline_s)
            own_settings = management.ask_optional(OwnSettings, port.identity, deadline_s)
        self._syncs.follow(parent.grandmaster + port.identity if port else None)
        current = next(management.ask(CurrentDataSet, deadline_s))
        properties = next(management.ask(TimePropertiesDataSet, deadline_s))
        status = self._ask_status(management, deadline_s)
        if port and self._syncs.is_probe_due:
            status = self._probe(management, status, deadline_s)
        return DataSets(
            parent, port, current, properties, status, description, own_settings, management.is_gptp
        )

    def _ask_status(
        self, management: ManagementSocket, deadline_s: float, *, is_probe: bool = False
    ) -> TimeStatus:
        """Request the time status, and show its Sync to the watch."""
        asked_ns = raw_ns()
        status = next(management.ask(TimeStatus, deadline_s))
        self._syncs.observe(status.ingress_ns, asked_ns, raw_ns(), is_probe=is_probe)
        return status

    def _probe(
        self, management: ManagementSocket, first: TimeStatus, deadline_s: float
    ) -> TimeStatus:
        """Ask for the time status until it shows the next Sync, and return the last answer.

        Each wait is as long as all those before it, in which no Sync came. So it is shorter than
        the interval between Syncs, and none is missed.
        """
        status, began_s = first, time.monotonic()
        until_s = min(began_s + PROBE_NS / NS_PER_S, deadline_s - _PROBE_MARGIN_S)
        while status.ingress_ns == first.ingress_ns and (now_s := time.monotonic()) < until_s:
            time.sleep(min(max(now_s - began_s, SHORTEST_INTERVAL_NS / NS_PER_S), until_s - now_s))
            status = self._ask_status(management, deadline_s, is_probe=True)
        return status


def _explain_failure(error: OSError | RequestRefused, path: str) -> str:
    """Return the cause and the fix of a failure to query the ptp4l at `path`."""
    if isinstance(error, RequestRefused):
        return f"ptp4l at {path} refuses a data set, with error {error}; use linuxptp 3 or later"
    if isinstance(error, PermissionError):
        return (
            f"phcsyncd may not write to {path}; set `address` in [utc] to ptp4l's read-only "
            "socket, or with linuxptp older than 4, let phcsyncd's group write to this socket"
        )
    return f"can't ask ptp4l at {path}: {error.strerror or error}; check `address` in [utc]"


def interpret(sets: DataSets, syncs: SyncWatch, *, has_extra: bool) -> UtcReading:
    """Convert ptp4l's data sets into a reading.

    There is a bound only while a port is in SLAVE, the interval between its Syncs has been
    measured, and the grandmaster is traceable to UTC. The state is HOLDOVER if Syncs are overdue.
    """
    parent, port, status = sets.parent, sets.port, sets.status
    if not status.has_grandmaster:
        return _without_grandmaster(sets)
    if port is None or status.ingress_ns == 0:
        return _unknown(f"ptp4l is not locked to a grandmaster; {_SEE_LOG}")
    name = grandmaster_name(parent.grandmaster.hex())
    if reason := _why_untraceable(sets, name, has_extra):
        return UtcReading(SyncStatus("ptp4l", SyncState.UNKNOWN, name, parent.clock_class), reason)
    # One of the two delays is 0, depending on whether delay is measured end to end or peer to peer.
    delays = sets.current.path_delay, port.peer_delay
    offset_ns, delay_ns = abs(status.offset_ns), -(-max(delays) // DELAY_UNITS_PER_NS)
    if min(delays) < 0 or delay_ns == 0:
        return _unknown("ptp4l's path delay is not above 0; check its ingress and egress latencies")
    log_interval = port.log_peer_delay_interval if sets.is_peer_to_peer else port.log_delay_interval
    if (
        max(offset_ns, delay_ns) > _LARGEST_TERM_NS
        or status.ingress_ns < 0
        or log_interval > _LARGEST_LOG_DELAY_INTERVAL
    ):
        return _unknown(f"ptp4l's figures are impossible, or over a second; {_SEE_LOG}")
    if (interval := syncs.interval) is None:
        reason = f"ptp4l has had no Sync since polling began; if that lasts, {_SEE_LOG}"
        return no_bound("ptp4l", reason, is_starting=True)
    # The servo may set a frequency that removes the whole offset in one interval, and the clock
    # keeps that frequency if no Sync follows.
    growth_ppb = WANDER_PPB - (-offset_ns * NS_PER_S // interval.least_ns)
    if growth_ppb >= NS_PER_S:
        return _unknown(f"ptp4l's offset is too large to slew away; {_SEE_LOG}")
    state = SyncState.SYNCHRONISED
    if syncs.unchanged_ns > HOLDOVER_INTERVALS * interval.most_ns:
        state, reason = SyncState.HOLDOVER, f"Syncs from {name} have stopped; {_SEE_LOG}"
    filter_ns = math.ceil(math.ldexp(_DELAY_INTERVALS_TO_CATCH_UP * NS_PER_S, log_interval))
    sync = LastSync(
        status.ingress_ns,
        *syncs.shown_between_ns,
        status.offset_ns,
        delay_lag_ns=filter_ns + interval.most_ns,
        port_address=sets.description.ethernet_address if sets.description else b"",
        # ptp4l starts with this flag set exactly if it takes hardware stamps.
        is_hardware=bool(sets.own_settings.flags & _PTP_TIMESCALE) if sets.own_settings else None,
    )
    return UtcReading(
        SyncStatus("ptp4l", state, name, parent.clock_class),
        reason,
        UtcTerms(offset_ns, _ACCURACY_NS[parent.accuracy], delay_ns),
        growth_ppb,
        update_id=syncs.count,
        steered=SteeredClock(sets.properties.utc_offset_s, sync=sync),
        announced_offset_s=sets.properties.utc_offset_s,
        is_leap_announced=bool(sets.properties.flags & _LEAP_FLAGS),
    )


def _without_grandmaster(sets: DataSets) -> UtcReading:
    """Return the reading of a ptp4l that names itself as the grandmaster. It never has a bound.

    A grandmaster's class and accuracy are whatever its config or `pmc` last said. They stay the
    same if ts2phc dies, loses its signal or was never started.
    """
    if sets.port:
        return _unknown(
            "ptp4l's master sends no Announce messages, as in the automotive profile, so nothing "
            "says that its time is traceable to UTC; use a profile that has them"
        )
    if sets.parent.clock_class == LOCKED_CLASS:
        return _unknown(
            "this host is the grandmaster, and ptp4l only repeats the class 6 that it was given, "
            "whether or not ts2phc or another program holds its clock to UTC; let chronyd measure "
            'the receiver or other servers, and set source = "chrony" in [utc]'
        )
    reason = f"ptp4l is its own grandmaster; check its link to a better one, and {_SEE_LOG}"
    return UtcReading(SyncStatus("ptp4l", SyncState.LOCAL), reason)


def _why_untraceable(sets: DataSets, name: str, has_extra: bool) -> str:
    """Return why the grandmaster's time gives no bound to UTC, or "" if it gives one."""
    parent, steps = sets.parent, sets.current.steps_removed
    if parent.grandmaster != sets.status.grandmaster or steps == 0:
        return f"ptp4l is changing its grandmaster; if that lasts, {_SEE_LOG}"
    if parent.clock_class != LOCKED_CLASS:
        return f"grandmaster {name} has class {parent.clock_class}, not 6; check its reference"
    if parent.accuracy not in _ACCURACY_NS:
        return f"grandmaster {name} states no accuracy; set its clockAccuracy"
    if missing := [flag for bit, flag in _FLAGS.items() if not sets.properties.flags & bit]:
        return f"grandmaster {name} does not announce {' or '.join(missing)}; check its settings"
    if steps > 1 and not has_extra:
        return (
            f"grandmaster {name} is {steps} steps away; set `extra_ns` in [utc] to the most error "
            "that the boundary clocks may add"
        )
    # IEEE 802.1AS has no transparent clocks. Each of its bridges counts as a step.
    if sets.is_peer_to_peer and not sets.is_gptp and not has_extra:
        return (
            "ptp4l measures only the delay to its peer, which may be a transparent clock; set "
            f"`extra_ns` in [utc] to the most error that the path from grandmaster {name} to that "
            "peer may add, or to 1 if they are the same"
        )
    return ""


def _unknown(reason: str) -> UtcReading:
    """Return a reading with no bound, for the given reason."""
    return no_bound("ptp4l", reason)


def _open(settings: ClientSettings) -> Ptp4l:
    reply_path = os.path.join(settings.runtime_dir, _REPLY_SOCKET)
    paths = [settings.address] if settings.address else _DEFAULT_PATHS
    return Ptp4l(paths, settings.domain, reply_path, has_extra=settings.has_extra)


SOURCE = UtcSource(
    name="ptp4l",
    program="ptp4l",
    is_present=lambda: any(map(os.path.exists, _DEFAULT_PATHS)),
    open=_open,
    assumptions=(
        "The grandmaster is within the accuracy that it announces.",
        "The latencies and the asymmetry in ptp4l's config, and the corrections that transparent "
        "clocks make, are right to within the path delay.",
        "Behind a boundary clock or a peer-to-peer transparent clock, extra_ns covers the error of "
        "the path before the last hop. Under gPTP, every bridge counts itself as a step.",
        "ptp4l's delay requests are answered, and its delay filter holds no more than the default "
        "of ten samples.",
        "Between two Sync messages the clock drifts by at most 15 ppm, apart from the slew that "
        "removes the last offset in one interval.",
        "If [utc] clock is set, ptp4l does not steer a PHC that phcsyncd does not read and that is "
        "within about a second of that clock.",
    ),
    address=AddressKey(
        "For ptp4l it is the path of the management socket, by default the read-only one at "
        f"{' or '.join(_DEFAULT_PATHS)}.",
        lambda path: check_socket_path(path, "ptp4l", _DEFAULT_PATHS[-1]),
    ),
    more_keys=("domain", "clock"),
)
