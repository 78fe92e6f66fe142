"""Asks ptp4l how far the clock that it steers is from UTC.

ptp4l answers PTP management messages on a Unix datagram socket. The module has three layers.
`request` and `parse` encode a GET and decode the data set that answers it. `ManagementSocket`
exchanges those messages. `Ptp4l` collects the data sets, and `interpret` builds a reading from
them.

The bound is the sum of the offset from the master, the mean path delay, the grandmaster's stated
accuracy, and the drift since the last Sync message. It applies to the clock that ptp4l steers,
which is usually a PHC. `daemon/utc_phc.py` adds the distance from that PHC to the system clock.
"""

import fcntl
import math
import os
import struct
import termios
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from phcsyncd.errors import printable
from phcsyncd.utc.reading import (
    HOLDOVER_INTERVALS,
    WANDER_PPB,
    SteeredClock,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    no_bound,
)
from phcsyncd.utc.reply_socket import ReplySocket
from phcsyncd.utc.source import (
    AddressKey,
    ClientSettings,
    NoReply,
    RequestRefused,
    UtcSource,
    check_socket_path,
    replies,
)

# The numbers and layouts of a management message, from IEEE 1588.
_MANAGEMENT, _VERSION, _CONTROL, _NO_INTERVAL = 0x0D, 2, 4, 0x7F
_GET, _RESPONSE = 0, 2
_TLV_DATA, _TLV_ERROR = 1, 2
_EVERY_PORT = b"\xff" * 10
#: The bytes left at zero include the boundary hops, so the request is not forwarded off this host.
_REQUEST = struct.Struct("!BBHB25xHBB10sxxBxHHH")
_REPLY = struct.Struct("!BBHB25xH14xBxHHH")
_ID_BYTES = 2
#: PTP gives path delays in units of 2**-16 ns.
DELAY_UNITS_PER_NS = 2**16
#: What TIOCOUTQ returns once ptp4l has read everything that was sent to it.
_NOTHING_QUEUED = bytes(4)


#: The portState of a port that is synchronised to a master.
_SLAVE = 9
#: The class of a grandmaster that is locked to a primary reference.
_LOCKED_CLASS = 6
#: The flags of the time properties that a grandmaster must announce for its time to give UTC.
_FLAGS = {0x04: "currentUtcOffsetValid", 0x08: "ptpTimescale", 0x10: "timeTraceable"}
#: The accuracy that each clockAccuracy code stands for, rounded up. The values go 1, 2.5, 10, 25
#: and so on, from 1 ps to 1 s, and the last is 10 s.
_ACCURACY_NS = {
    0x17 + index: -(-(25 if index % 2 else 10) * 10 ** (index // 2) // 10_000)
    for index in range(25)
} | {0x30: 10**10}
#: A logSyncInterval outside this range, or an offset or delay over a second, gives no bound.
_LOG_SYNC_INTERVALS = range(-10, 11)
_LARGEST_TERM_NS = 10**9
_SEE_LOG = "see ptp4l's log"
_DEFAULT_PATH = "/var/run/ptp4lro"
#: The socket in the runtime directory to which ptp4l sends its replies.
_REPLY_SOCKET = "ptp4l.sock"


class DefaultDataSet(NamedTuple):
    """The field that is used from DEFAULT_DATA_SET: the number of ports."""

    ports: int


class CurrentDataSet(NamedTuple):
    """The fields that are used from CURRENT_DATA_SET. The delay is the end-to-end one."""

    steps_removed: int
    path_delay: int


class ParentDataSet(NamedTuple):
    """The grandmaster's clockClass, clockAccuracy and identity, from PARENT_DATA_SET."""

    clock_class: int
    accuracy: int
    grandmaster: bytes


class TimePropertiesDataSet(NamedTuple):
    """TAI minus UTC, and the flags that qualify it, from TIME_PROPERTIES_DATA_SET."""

    utc_offset_s: int
    flags: int


class PortDataSet(NamedTuple):
    """The fields that are used from PORT_DATA_SET, which each port sends for itself."""

    state: int
    peer_delay: int
    log_sync_interval: int


class TimeStatus(NamedTuple):
    """The fields that are used from linuxptp's own TIME_STATUS_NP."""

    offset_ns: int
    #: When the last Sync arrived, by the clock that ptp4l steers, or 0 if there has been none.
    ingress_ns: int
    #: 0 if ptp4l is its own grandmaster.
    has_grandmaster: int
    grandmaster: bytes


DataSet = TypeVar(
    "DataSet",
    DefaultDataSet,
    CurrentDataSet,
    ParentDataSet,
    TimePropertiesDataSet,
    PortDataSet,
    TimeStatus,
)

#: Each data set's management id, and a layout that picks out the fields that are used.
_IDS_AND_LAYOUTS: dict[type, tuple[int, struct.Struct]] = {
    DefaultDataSet: (0x2000, struct.Struct("!2xH16x")),
    CurrentDataSet: (0x2001, struct.Struct("!H8xq")),
    ParentDataSet: (0x2002, struct.Struct("!19xBB3x8s")),
    TimePropertiesDataSet: (0x2003, struct.Struct("!hBx")),
    PortDataSet: (0x2004, struct.Struct("!10xBxq2xb3x")),
    TimeStatus: (0xC000, struct.Struct("!qq22xi8s")),
}


class DataSets(NamedTuple):
    """The answers to one poll of ptp4l."""

    parent: ParentDataSet
    #: The port that is in the SLAVE state, or None.
    port: PortDataSet | None
    current: CurrentDataSet
    properties: TimePropertiesDataSet
    status: TimeStatus


def request(kind: type[DataSet], domain: int, sequence: int) -> bytes:
    """Return a GET message for the data set `kind`, addressed to every port."""
    header = _MANAGEMENT, _VERSION, _REQUEST.size, domain, sequence, _CONTROL, _NO_INTERVAL
    identifier, _ = _IDS_AND_LAYOUTS[kind]
    return _REQUEST.pack(*header, _EVERY_PORT, _GET, _TLV_DATA, _ID_BYTES, identifier)


def parse(reply: bytes, kind: type[DataSet], domain: int, sequence: int) -> DataSet | None:
    """Return the data set in a reply, or None unless it is a complete answer to that request.

    Raises RequestRefused if ptp4l answered that request with an error.
    """
    if len(reply) < _REPLY.size:
        return None
    message, version, length, *echoed, action, tlv, tlv_length, code = _REPLY.unpack_from(reply)
    if (message & 0xF, version & 0xF, action & 0xF) != (_MANAGEMENT, _VERSION, _RESPONSE):
        return None
    if echoed != [domain, sequence]:
        return None
    if tlv == _TLV_ERROR:
        raise RequestRefused(code)
    identifier, layout = _IDS_AND_LAYOUTS[kind]
    if (tlv, tlv_length, code) != (_TLV_DATA, _ID_BYTES + layout.size, identifier):
        return None
    if not _REPLY.size + layout.size <= length <= len(reply):
        return None
    return kind(*layout.unpack_from(reply, _REPLY.size))


class ManagementSocket(ReplySocket):
    """Our end of ptp4l's management socket.

    ptp4l blocks if its replies pile up unread. So a request is sent only once ptp4l has read the
    one before, and a stalled ptp4l never has a backlog to answer.
    """

    def __init__(self, reply_path: str, domain: int) -> None:
        """Bind a socket at `reply_path`, where ptp4l will send its replies. Raises OSError."""
        super().__init__(reply_path)
        self._domain, self._sequence = domain, int.from_bytes(os.urandom(2))

    def connect(self, path: str) -> None:
        """Connect to the ptp4l that listens at `path`, which may have restarted since last time."""
        self.socket.connect(path)

    def ask(self, kind: type[DataSet], deadline_s: float) -> Iterator[DataSet]:
        """Request a data set and yield each answer, of which every port may send one.

        Raises TimeoutError at the deadline, so the caller must stop once it has the answers that it
        expects.
        """
        self._wait_until_read(deadline_s)
        self._sequence = (self._sequence + 1) % 2**16
        self.socket.setblocking(False)
        self.socket.send(request(kind, self._domain, self._sequence))
        for reply in replies(self.socket, deadline_s):
            if answer := parse(reply, kind, self._domain, self._sequence):
                yield answer
        raise TimeoutError

    def _wait_until_read(self, deadline_s: float) -> None:
        """Wait until ptp4l has read the previous request, and discard late replies meanwhile."""
        while fcntl.ioctl(self.socket, termios.TIOCOUTQ, _NOTHING_QUEUED) != _NOTHING_QUEUED:
            if time.monotonic() >= deadline_s:
                raise TimeoutError
            next(replies(self.socket, deadline_s), None)


class Ptp4l:
    """The `UtcClient` for ptp4l."""

    def __init__(self, path: str, domain: int, reply_path: str, *, has_extra: bool) -> None:
        """`path` is ptp4l's socket. ptp4l answers to `reply_path`, so it must see that same path.

        `has_extra` says that the config's `extra_ns` allows for the error of boundary clocks.
        """
        self._path, self._domain, self._reply_path = path, domain, reply_path
        self._has_extra = has_extra
        self._socket: ManagementSocket | None = None
        self._syncs = SyncAge()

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
            management.connect(self._path)
            sets = _query_data_sets(management, deadline_s)
        except (TimeoutError, BlockingIOError):
            raise NoReply(
                f"ptp4l at {printable(self._path)} gave no valid answer in time; check that its "
                f"domainNumber is {self._domain}, and that it sees {printable(self._reply_path)}"
            ) from None
        except (OSError, RequestRefused) as error:
            return _unknown(_explain_failure(error, printable(self._path)))
        self._syncs.observe(sets.status.ingress_ns, time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW))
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


def _query_data_sets(management: ManagementSocket, deadline_s: float) -> DataSets:
    """Request each data set in turn.

    The first and the last both name the grandmaster, so a change of grandmaster during the poll can
    be detected.
    """
    parent = next(management.ask(ParentDataSet, deadline_s))
    count = next(management.ask(DefaultDataSet, deadline_s)).ports
    ports = islice(management.ask(PortDataSet, deadline_s), count)
    return DataSets(
        parent,
        next((port for port in ports if port.state == _SLAVE), None),
        next(management.ask(CurrentDataSet, deadline_s)),
        next(management.ask(TimePropertiesDataSet, deadline_s)),
        next(management.ask(TimeStatus, deadline_s)),
    )


def _explain_failure(error: OSError | RequestRefused, path: str) -> str:
    """Return the cause and the fix of a failure to query the ptp4l at `path`."""
    if isinstance(error, RequestRefused):
        return f"ptp4l at {path} refuses a data set, with error {error}; use linuxptp 3 or later"
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return f"no ptp4l listens at {path}; start it, or set `address` in [utc] to its socket"
    if isinstance(error, PermissionError):
        return (
            f"phcsyncd may not write to {path}; set `address` in [utc] to ptp4l's read-only "
            "socket, or with linuxptp older than 4, let phcsyncd's group write to this socket"
        )
    return f"can't ask ptp4l at {path}: {error.strerror or error}; check `address` in [utc]"


class SyncAge:
    """Estimates the age of ptp4l's last Sync message, from successive polls.

    ptp4l gives the Sync's arrival time on the clock that it steers, which this process may be
    unable to read. So the age is measured on CLOCK_MONOTONIC_RAW, from when that arrival time is
    seen to change.
    """

    def __init__(self) -> None:
        #: How many times the arrival time has changed. While this is 0, the Sync may be of any age.
        self.count = 0
        #: How long the arrival time has been seen unchanged.
        self.unchanged_ns = 0
        #: How much older the latest Sync was when first seen than the previous Sync was when last
        #: seen on time. It is added to the assumed age of one Sync interval.
        self.extra_age_ns = 0
        self._last: tuple[int, int] | None = None

    def observe(self, ingress_ns: int, raw_ns: int) -> None:
        """Record the arrival time `ingress_ns` that a poll found at the RAW time `raw_ns`."""
        last_ingress_ns, last_raw_ns = self._last or (ingress_ns, raw_ns)
        self._last = ingress_ns, raw_ns
        passed_ns = raw_ns - last_raw_ns
        if ingress_ns == last_ingress_ns:
            self.unchanged_ns += passed_ns
            return
        # The new Sync arrived after the last poll, so it is at most `passed_ns` old. Nothing more
        # is known if the previous Sync was overdue.
        behind_ns = self.unchanged_ns + passed_ns - (ingress_ns - last_ingress_ns)
        self.extra_age_ns = min(max(behind_ns, 0), passed_ns) if last_ingress_ns else passed_ns
        self.count += 1
        self.unchanged_ns = 0


def interpret(sets: DataSets, syncs: SyncAge, *, has_extra: bool) -> UtcReading:
    """Convert ptp4l's data sets into a reading.

    There is a bound only while a port is in SLAVE, a new Sync has been seen, and the grandmaster is
    traceable to UTC. The state is HOLDOVER if Syncs are overdue.
    """
    parent, port, current, _, status = sets
    if not status.has_grandmaster:
        reason = f"ptp4l is its own grandmaster; check its link to a better one, and {_SEE_LOG}"
        return UtcReading(SyncStatus("ptp4l", SyncState.LOCAL), reason)
    if port is None or status.ingress_ns == 0:
        return _unknown(f"ptp4l is not locked to a grandmaster; {_SEE_LOG}")
    digits = parent.grandmaster.hex()
    name = f"{digits[:6]}.{digits[6:10]}.{digits[10:]}"
    if reason := _why_untraceable(sets, name, has_extra):
        return UtcReading(SyncStatus("ptp4l", SyncState.UNKNOWN, name, parent.clock_class), reason)
    # One of the two delays is 0, depending on whether delay is measured end to end or peer to peer.
    delays = current.path_delay, port.peer_delay
    offset_ns, delay_ns = abs(status.offset_ns), -(-max(delays) // DELAY_UNITS_PER_NS)
    if min(delays) < 0 or delay_ns == 0:
        return _unknown("ptp4l's path delay is not above 0; check its ingress and egress latencies")
    if (
        max(offset_ns, delay_ns) > _LARGEST_TERM_NS
        or status.ingress_ns < 0
        or port.log_sync_interval not in _LOG_SYNC_INTERVALS
    ):
        return _unknown(f"ptp4l's figures are impossible, or over a second; {_SEE_LOG}")
    if syncs.count == 0:
        return _unknown(f"ptp4l has had no Sync since polling began; if that lasts, {_SEE_LOG}")
    interval_ns = math.ceil(math.ldexp(10**9, port.log_sync_interval))
    # The servo may set a frequency that removes the whole offset in one interval, and the clock
    # keeps that frequency if no Sync follows.
    growth_ppb = WANDER_PPB - (-offset_ns * 10**9 // interval_ns)
    age_ns = interval_ns + syncs.extra_age_ns + syncs.unchanged_ns
    dispersion_ns = _ACCURACY_NS[parent.accuracy] - (-age_ns * growth_ppb // 10**9)
    if growth_ppb >= 10**9:
        return _unknown(f"ptp4l's offset is too large to slew away; {_SEE_LOG}")
    state = SyncState.SYNCHRONISED
    if syncs.unchanged_ns > HOLDOVER_INTERVALS * interval_ns:
        state, reason = SyncState.HOLDOVER, f"Syncs from {name} have stopped; {_SEE_LOG}"
    sync_status = SyncStatus("ptp4l", state, name, parent.clock_class)
    terms = UtcTerms(offset_ns, dispersion_ns, delay_ns)
    steered = SteeredClock(sets.properties.utc_offset_s)
    return UtcReading(
        sync_status, reason, terms, growth_ppb, update_id=syncs.count, steered=steered
    )


def _why_untraceable(sets: DataSets, name: str, has_extra: bool) -> str:
    """Return why the grandmaster's time gives no bound to UTC, or "" if it gives one."""
    parent, steps = sets.parent, sets.current.steps_removed
    if parent.grandmaster != sets.status.grandmaster or steps == 0:
        return f"ptp4l is changing its grandmaster; if that lasts, {_SEE_LOG}"
    if parent.clock_class != _LOCKED_CLASS:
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
    return ""


def _unknown(reason: str) -> UtcReading:
    """Return a reading with no bound, for the given reason."""
    return no_bound("ptp4l", reason)


def _open(settings: ClientSettings) -> Ptp4l:
    reply_path = os.path.join(settings.runtime_dir, _REPLY_SOCKET)
    path = settings.address or _DEFAULT_PATH
    return Ptp4l(path, settings.domain, reply_path, has_extra=settings.has_extra)


SOURCE = UtcSource(
    name="ptp4l",
    program="ptp4l",
    is_present=lambda: os.path.exists(_DEFAULT_PATH),
    open=_open,
    assumptions=("The grandmaster is within the accuracy that it announces.",),
    address=AddressKey(
        f"For ptp4l it is the path of the management socket, by default {_DEFAULT_PATH}.",
        lambda path: check_socket_path(path, "ptp4l", _DEFAULT_PATH),
    ),
    more_keys=("domain", "clock"),
)
