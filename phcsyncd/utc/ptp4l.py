"""Builds a bound from ptp4l's data sets. It is a bound on the clock that ptp4l steers.

PTP's management messages: a GET, and the data sets that answer it.

Our end of ptp4l's management socket.

ptp4l blocks if its replies pile up unread. So there is never more than one question in its queue.
"""

import contextlib
import fcntl
import math
import os
import socket
import struct
import termios
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from phcsyncd.errors import printable
from phcsyncd.files import is_at, remove
from phcsyncd.locations import MAX_SOCKET_PATH_BYTES
from phcsyncd.utc.reading import PATIENCE_UPDATES, Reading, Silence, Standing, State, Terms, replies

_MANAGEMENT, _VERSION, _CONTROL, _NO_INTERVAL = 0x0D, 2, 4, 0x7F
_GET, _RESPONSE = 0, 2
_TLV_DATA, _TLV_ERROR = 1, 2
_EVERY_PORT = b"\xff" * 10
#: The bytes left at zero include the boundary hops, so that the question stays on this host.
_REQUEST = struct.Struct("!BBHB25xHBB10sxxBxHHH")
_REPLY = struct.Struct("!BBHB25xH14xBxHHH")
_ID_BYTES = 2
#: Path delays are in this fraction of a nanosecond.
DELAY_UNITS_PER_NS = 2**16


class Refusal(Exception):
    """ptp4l answered our request with an error's number."""


class Default(NamedTuple):
    ports: int


class Current(NamedTuple):
    steps_removed: int
    path_delay: int


class Parent(NamedTuple):
    clock_class: int
    accuracy: int
    grandmaster: bytes


class TimeProperties(NamedTuple):
    utc_offset_s: int
    flags: int


class Port(NamedTuple):
    state: int
    peer_delay: int
    log_sync_interval: int


class TimeStatus(NamedTuple):
    offset_ns: int
    #: When the last Sync came, by the clock that ptp4l steers; or 0.
    ingress_ns: int
    #: 0 if it is its own grandmaster.
    has_grandmaster: int
    grandmaster: bytes


DataSet = TypeVar("DataSet", Default, Current, Parent, TimeProperties, Port, TimeStatus)

_IDS_AND_LAYOUTS: dict[type, tuple[int, struct.Struct]] = {
    Default: (0x2000, struct.Struct("!2xH16x")),
    Current: (0x2001, struct.Struct("!H8xq")),
    Parent: (0x2002, struct.Struct("!19xBB3x8s")),
    TimeProperties: (0x2003, struct.Struct("!hBx")),
    Port: (0x2004, struct.Struct("!10xBxq2xb3x")),
    TimeStatus: (0xC000, struct.Struct("!qq22xi8s")),
}


def request(kind: type[DataSet], domain: int, sequence: int) -> bytes:
    header = _MANAGEMENT, _VERSION, _REQUEST.size, domain, sequence, _CONTROL, _NO_INTERVAL
    identifier, _ = _IDS_AND_LAYOUTS[kind]
    return _REQUEST.pack(*header, _EVERY_PORT, _GET, _TLV_DATA, _ID_BYTES, identifier)


def parse(reply: bytes, kind: type[DataSet], domain: int, sequence: int) -> DataSet | None:
    """Return None unless it is a whole answer to that request."""
    if len(reply) < _REPLY.size:
        return None
    message, version, length, *echoed, action, tlv, tlv_length, code = _REPLY.unpack_from(reply)
    if (message & 0xF, version & 0xF, action & 0xF) != (_MANAGEMENT, _VERSION, _RESPONSE):
        return None
    if echoed != [domain, sequence]:
        return None
    if tlv == _TLV_ERROR:
        raise Refusal(code)
    identifier, layout = _IDS_AND_LAYOUTS[kind]
    if (tlv, tlv_length, code) != (_TLV_DATA, _ID_BYTES + layout.size, identifier):
        return None
    if not _REPLY.size + layout.size <= length <= len(reply):
        return None
    return kind(*layout.unpack_from(reply, _REPLY.size))


_NOTHING_QUEUED = bytes(4)


class PtpLink:
    """Raises OSError if it can't be made."""

    def __init__(self, reply_path: str, domain: int) -> None:
        self._path, self._domain = os.path.abspath(reply_path), domain
        self._sequence = int.from_bytes(os.urandom(2))
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            address = self._path
            if len(os.fsencode(address)) > MAX_SOCKET_PATH_BYTES:
                # ptp4l looks the name up for each reply, so /proc/self would not do.
                folder = os.open(os.path.dirname(address), os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                address = f"/proc/{os.getpid()}/fd/{folder}/{os.path.basename(address)}"
            remove(self._path)
            self._socket.bind(address)
            self._file = os.stat(self._path)
            # ptp4l may be any user. Once we are connected, the kernel lets no other socket send.
            os.chmod(self._path, 0o666)
            self._held = stack.pop_all()

    @property
    def is_lost(self) -> bool:
        """Whether the path has ceased to name our socket."""
        return not is_at(self._path, self._file)

    def connect(self, path: str) -> None:
        """Turn to whichever ptp4l has that path now."""
        self._socket.connect(path)

    def ask(self, kind: type[DataSet], deadline_s: float) -> Iterator[DataSet]:
        """Yield the answers, of which each port may give one. Raise TimeoutError after them."""
        self._wait_until_heard(deadline_s)
        self._sequence = (self._sequence + 1) % 2**16
        self._socket.setblocking(False)
        self._socket.send(request(kind, self._domain, self._sequence))
        for reply in replies(self._socket, deadline_s):
            if answer := parse(reply, kind, self._domain, self._sequence):
                yield answer
        raise TimeoutError

    def close(self) -> None:
        if not self.is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._held.close()

    def _wait_until_heard(self, deadline_s: float) -> None:
        while fcntl.ioctl(self._socket, termios.TIOCOUTQ, _NOTHING_QUEUED) != _NOTHING_QUEUED:
            if time.monotonic() >= deadline_s:
                raise TimeoutError
            next(replies(self._socket, deadline_s), None)


_SLAVE = 9
#: The class of a grandmaster that is locked to a primary reference.
_LOCKED_CLASS = 6
_FLAGS = {0x04: "currentUtcOffsetValid", 0x08: "ptpTimescale", 0x10: "timeTraceable"}
#: The codes of clockAccuracy go 1, 2.5, 10, 25 and so on, from 1 ps to 1 s. The last is 10 s.
_ACCURACY_NS = {
    0x17 + index: -(-(25 if index % 2 else 10) * 10 ** (index // 2) // 10_000)
    for index in range(25)
} | {0x30: 10**10}
#: What NTP allows an oscillator.
_WANDER_PPB = 15_000
_LOG_SYNC_INTERVALS = range(-10, 11)
_LARGEST_TERM_NS = 10**9
_SEE_LOG = "see ptp4l's log"


class DataSets(NamedTuple):
    parent: Parent
    #: The one in SLAVE, if any is.
    port: Port | None
    current: Current
    properties: TimeProperties
    status: TimeStatus


class Ptp4l:
    """A `Source`. ptp4l sends its answers to `reply_path`, so it must see that same path."""

    def __init__(self, path: str, domain: int, reply_path: str, *, has_extra: bool) -> None:
        self._path, self._domain, self._reply_path = path, domain, reply_path
        self._has_extra = has_extra
        self._link: PtpLink | None = None
        self._syncs = Syncs()
        #: TAI less UTC, by the last reading.
        self.utc_offset_s = 0

    def read(self, timeout_s: float) -> Reading:
        deadline_s = time.monotonic() + timeout_s
        try:
            link = self._bound_link()
        except OSError as error:
            return _unknown(
                f"can't make {printable(self._reply_path)} for ptp4l's replies: "
                f"{error.strerror or error}; let phcsyncd write to that directory"
            )
        try:
            link.connect(self._path)
            sets = _ask(link, deadline_s)
        except (TimeoutError, BlockingIOError):
            raise Silence(
                f"ptp4l at {printable(self._path)} gave no sound answer in time; check that its "
                f"domainNumber is {self._domain}, and that it sees {printable(self._reply_path)}"
            ) from None
        except (OSError, Refusal) as error:
            return _unknown(_explain(error, printable(self._path)))
        self.utc_offset_s = sets.properties.utc_offset_s
        self._syncs.observe(sets.status.ingress_ns, time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW))
        return judge(sets, self._syncs, has_extra=self._has_extra)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _bound_link(self) -> PtpLink:
        if self._link is None or self._link.is_lost:
            self.close()
            self._link = PtpLink(self._reply_path, self._domain)
        return self._link


def _ask(link: PtpLink, deadline_s: float) -> DataSets:
    """The first and the last both name the grandmaster, so a change in between shows."""
    parent = next(link.ask(Parent, deadline_s))
    count = next(link.ask(Default, deadline_s)).ports
    ports = islice(link.ask(Port, deadline_s), count)
    return DataSets(
        parent,
        next((port for port in ports if port.state == _SLAVE), None),
        next(link.ask(Current, deadline_s)),
        next(link.ask(TimeProperties, deadline_s)),
        next(link.ask(TimeStatus, deadline_s)),
    )


def _explain(error: OSError | Refusal, path: str) -> str:
    if isinstance(error, Refusal):
        return f"ptp4l at {path} refuses a data set, with error {error}; use linuxptp 3 or later"
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return f"no ptp4l listens at {path}; start it, or set `address` in [utc] to its socket"
    if isinstance(error, PermissionError):
        return (
            f"phcsyncd may not write to {path}; set `address` in [utc] to ptp4l's read-only "
            "socket, or before linuxptp 4, give this one to phcsyncd's group"
        )
    return f"can't ask ptp4l at {path}: {error.strerror or error}; check `address` in [utc]"


class Syncs:
    """Ages the last Sync by CLOCK_MONOTONIC_RAW, as we may not have the clock that stamped it."""

    def __init__(self) -> None:
        #: How often it was seen to change. Until it has, it may be of any age.
        self.count = 0
        #: How long it has stood unchanged.
        self.still_ns = 0
        #: How much older it was, when first seen, than the one before was when last seen.
        self.lag_ns = 0
        self._last: tuple[int, int] | None = None

    def observe(self, ingress_ns: int, raw_ns: int) -> None:
        last_ingress_ns, last_raw_ns = self._last or (ingress_ns, raw_ns)
        self._last = ingress_ns, raw_ns
        passed_ns = raw_ns - last_raw_ns
        if ingress_ns == last_ingress_ns:
            self.still_ns += passed_ns
            return
        # It came after the last poll, which is all that is known if the one before was overdue.
        behind_ns = self.still_ns + passed_ns - (ingress_ns - last_ingress_ns)
        self.lag_ns = min(max(behind_ns, 0), passed_ns) if last_ingress_ns else passed_ns
        self.count += 1
        self.still_ns = 0


def judge(sets: DataSets, syncs: Syncs, *, has_extra: bool) -> Reading:
    parent, port, current, _, status = sets
    if not status.has_grandmaster:
        reason = f"ptp4l is its own grandmaster; check its link to a better one, and {_SEE_LOG}"
        return Reading(Standing("ptp4l", State.LOCAL), reason)
    if port is None or status.ingress_ns == 0:
        return _unknown(f"ptp4l is not locked to a grandmaster; {_SEE_LOG}")
    digits = parent.grandmaster.hex()
    name = f"{digits[:6]}.{digits[6:10]}.{digits[10:]}"
    if reason := _distrust(sets, name, has_extra):
        return Reading(Standing("ptp4l", State.UNKNOWN, name, parent.clock_class), reason)
    # One of the two is 0, by whether delay is measured end to end or peer to peer.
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
        return _unknown(f"ptp4l has had no Sync since we began to ask; if that lasts, {_SEE_LOG}")
    interval_ns = math.ceil(math.ldexp(10**9, port.log_sync_interval))
    # The servo may slew the whole offset away in one interval, and goes on if no Sync follows.
    growth_ppb = _WANDER_PPB - (-offset_ns * 10**9 // interval_ns)
    age_ns = interval_ns + syncs.lag_ns + syncs.still_ns
    dispersion_ns = _ACCURACY_NS[parent.accuracy] - (-age_ns * growth_ppb // 10**9)
    if growth_ppb >= 10**9:
        return _unknown(f"ptp4l's offset is too large to slew away; {_SEE_LOG}")
    state = State.SYNCHRONISED
    if syncs.still_ns > PATIENCE_UPDATES * interval_ns:
        state, reason = State.HOLDOVER, f"Syncs from {name} have stopped; {_SEE_LOG}"
    standing = Standing("ptp4l", state, name, parent.clock_class)
    terms = Terms(offset_ns, dispersion_ns, delay_ns)
    return Reading(standing, reason, terms, growth_ppb, update_id=syncs.count)


def _distrust(sets: DataSets, name: str, has_extra: bool) -> str:
    """Why this grandmaster vouches for nothing, or "" if it does."""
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


def _unknown(reason: str) -> Reading:
    return Reading(Standing("ptp4l", State.UNKNOWN), reason)
