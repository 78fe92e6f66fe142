"""Requests data sets from ptp4l, in PTP management messages on its Unix datagram socket.

`request` and `parse` encode a GET and decode the data set that answers it. `ManagementSocket`
exchanges those messages. Every data set here is one that the read-only socket gives.
"""

import contextlib
import fcntl
import os
import struct
import termios
import time
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from phcsyncd.utc.reply_socket import ReplySocket
from phcsyncd.utc.source import RequestRefused, replies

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
#: How often to look whether ptp4l has read a request that it does not answer.
_READ_POLL_S = 0.005
#: The values of transportSpecific in plain PTP and in IEEE 802.1AS. ptp4l ignores a request that
#: has another value than its own.
_PLAIN_PTP, _GPTP = 0, 1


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
    """The fields that are used from PORT_DATA_SET, which each port sends for itself.

    Its logSyncInterval is left out. That is the port's own setting, and not its master's.
    """

    identity: bytes
    state: int
    log_delay_interval: int
    peer_delay: int
    log_peer_delay_interval: int


class TimeStatus(NamedTuple):
    """The fields that are used from linuxptp's own TIME_STATUS_NP."""

    offset_ns: int
    #: When the last Sync arrived, by the clock that ptp4l steers, or 0 if there has been none.
    ingress_ns: int
    #: 0 if ptp4l is its own grandmaster.
    has_grandmaster: int
    grandmaster: bytes


class PortDescription(NamedTuple):
    """The start of CLOCK_DESCRIPTION, as it is laid out for an Ethernet port."""

    protocol: bytes
    address_bytes: int
    address: bytes

    @property
    def ethernet_address(self) -> bytes:
        """The address of the port's network interface, or b"" if it is not an Ethernet one."""
        is_ethernet = (self.protocol, self.address_bytes) == (b"IEEE 802.3", len(self.address))
        return self.address if is_ethernet else b""


class OwnSettings(NamedTuple):
    """The flags that ptp4l would announce as a grandmaster, from GRANDMASTER_SETTINGS_NP."""

    flags: int


DataSet = TypeVar(
    "DataSet",
    DefaultDataSet,
    CurrentDataSet,
    ParentDataSet,
    TimePropertiesDataSet,
    PortDataSet,
    TimeStatus,
    PortDescription,
    OwnSettings,
)

#: Each data set's management id, and a layout that picks out the fields that are used.
_IDS_AND_LAYOUTS: dict[type, tuple[int, struct.Struct]] = {
    PortDescription: (0x0001, struct.Struct("!2x11pH6s")),
    DefaultDataSet: (0x2000, struct.Struct("!2xH16x")),
    CurrentDataSet: (0x2001, struct.Struct("!H8xq")),
    ParentDataSet: (0x2002, struct.Struct("!19xBB3x8s")),
    TimePropertiesDataSet: (0x2003, struct.Struct("!hBx")),
    PortDataSet: (0x2004, struct.Struct("!10sBbq4xbx")),
    TimeStatus: (0xC000, struct.Struct("!qq22xi8s")),
    OwnSettings: (0xC001, struct.Struct("!6xBx")),
}


def request(kind: type[DataSet], transport: int, domain: int, sequence: int, port: bytes) -> bytes:
    """Return a GET message for the data set `kind`, addressed to the port with this identity."""
    message = transport << 4 | _MANAGEMENT
    header = message, _VERSION, _REQUEST.size, domain, sequence, _CONTROL, _NO_INTERVAL
    identifier, _ = _IDS_AND_LAYOUTS[kind]
    return _REQUEST.pack(*header, port, _GET, _TLV_DATA, _ID_BYTES, identifier)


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
    # A description goes on with texts of any length.
    data_bytes = tlv_length - _ID_BYTES
    is_whole = data_bytes >= layout.size if kind is PortDescription else data_bytes == layout.size
    if (tlv, code) != (_TLV_DATA, identifier) or not is_whole:
        return None
    if not _REPLY.size + layout.size <= length <= len(reply):
        return None
    return kind(*layout.unpack_from(reply, _REPLY.size))


class ManagementSocket(ReplySocket):
    """Our end of ptp4l's management socket.

    ptp4l blocks if its replies pile up unread. So at most two requests are sent before ptp4l has
    read them, and a stalled ptp4l never has a backlog to answer.
    """

    def __init__(self, reply_path: str, domain: int) -> None:
        """Bind a socket at `reply_path`, where ptp4l will send its replies. Raises OSError."""
        super().__init__(reply_path)
        self._domain, self._sequence = domain, int.from_bytes(os.urandom(2))
        #: ptp4l's transportSpecific, or None unless it answered the last request.
        self._transport: int | None = None

    @property
    def is_gptp(self) -> bool:
        """Whether ptp4l's last answer had the transportSpecific of IEEE 802.1AS."""
        return self._transport == _GPTP

    def connect(self, path: str) -> None:
        """Connect to the ptp4l that listens at `path`, which may have restarted since last time."""
        self.socket.connect(path)

    def ask(self, kind: type[DataSet], deadline_s: float) -> Iterator[DataSet]:
        """Request a data set and yield each answer, of which every port may send one.

        Raises TimeoutError at the deadline, so the caller must stop once it has the answers that it
        expects. While ptp4l's transportSpecific is not known, the request is sent with both.
        """
        self._wait_until_read(deadline_s)
        transports = (_PLAIN_PTP, _GPTP) if self._transport is None else (self._transport,)
        self._transport, sequence = None, self._send(kind, transports)
        for reply in replies(self.socket, deadline_s):
            if answer := parse(reply, kind, self._domain, sequence):
                self._transport = reply[0] >> 4
                yield answer
        raise TimeoutError

    def ask_optional(self, kind: type[DataSet], port: bytes, deadline_s: float) -> DataSet | None:
        """Return one port's data set, or None if it is refused or ignored. Call `ask` first.

        Requests are answered in order. So one that is always answered follows this one, and its
        answer shows that there is nothing more to wait for.
        """
        self._wait_until_read(deadline_s)
        transports = (self._transport or _PLAIN_PTP,)
        wanted, last = self._send(kind, transports, port), self._send(DefaultDataSet, transports)
        answer = None
        for reply in replies(self.socket, deadline_s):
            with contextlib.suppress(RequestRefused):
                answer = answer or parse(reply, kind, self._domain, wanted)
            if parse(reply, DefaultDataSet, self._domain, last):
                return answer
        raise TimeoutError

    def _send(
        self, kind: type[DataSet], transports: tuple[int, ...], port: bytes = _EVERY_PORT
    ) -> int:
        """Send a request with each transportSpecific, and return the sequence number they share."""
        self._sequence = (self._sequence + 1) % 2**16
        self.socket.setblocking(False)
        for transport in transports:
            self.socket.send(request(kind, transport, self._domain, self._sequence, port))
        return self._sequence

    def _wait_until_read(self, deadline_s: float) -> None:
        """Wait until ptp4l has read the previous requests, and discard late replies meanwhile."""
        while fcntl.ioctl(self.socket, termios.TIOCOUTQ, _NOTHING_QUEUED) != _NOTHING_QUEUED:
            if (now_s := time.monotonic()) >= deadline_s:
                raise TimeoutError
            next(replies(self.socket, min(now_s + _READ_POLL_S, deadline_s)), None)
