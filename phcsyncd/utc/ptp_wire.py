"""PTP's management messages: a GET, and the data sets that answer it."""

import struct
from typing import NamedTuple, TypeVar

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
