"""chronyd's `tracking` request and reply, in version 6 of its command protocol."""

import math
import socket
import struct
from typing import NamedTuple

from phcsyncd.errors import printable

_VERSION, _REQUEST, _REPLY = 6, 1, 2
_TRACKING_COMMAND, _TRACKING_REPORT = 33, 5
_REQUEST_HEADER = struct.Struct("!BBxxHxxI")
_REPLY_HEADER = struct.Struct("!BBxxHHH6xI8x")
_REPORT = struct.Struct("!4s16sHxxHHIII9I")
_REPLY_BYTES = _REPLY_HEADER.size + _REPORT.size
_INET4, _INET6 = 1, 2
#: Stands for the upper half of the seconds, where time_t has 32 bits.
_NO_HIGH_SECONDS = 0x7FFFFFFF


class Refusal(Exception):
    """chronyd answered our request with an error's number."""


class Tracking(NamedTuple):
    """The report. Its figures are rounded away from zero."""

    reference_id: bytes
    #: The server's address, or else the refclock's name.
    reference: str
    stratum: int
    leap: int
    #: When the last sample was taken, less a random part of a second.
    reference_ns: int
    #: Positive if the system clock is behind.
    correction_ns: int
    residual_ppb: int
    skew_ppb: int
    root_delay_ns: int
    root_dispersion_ns: int
    #: Between the last two updates, or 0 after the first.
    interval_ns: int
    #: The figures that only an update changes. The reference time also moves with a step.
    update_words: tuple[int, ...]


def request(sequence: int) -> bytes:
    header = _REQUEST_HEADER.pack(_VERSION, _REQUEST, _TRACKING_COMMAND, sequence)
    return header.ljust(_REPLY_BYTES, b"\0")  # a request shorter than its reply is refused


def parse(reply: bytes, sequence: int) -> Tracking | None:
    """Return None unless it is a whole answer to that request."""
    if len(reply) < _REPLY_HEADER.size:
        return None
    version, kind, command, report, status, echoed = _REPLY_HEADER.unpack_from(reply)
    if (kind, command, echoed) != (_REPLY, _TRACKING_COMMAND, sequence):
        return None
    if status:
        raise Refusal(status)
    if (version, report) != (_VERSION, _TRACKING_REPORT) or len(reply) < _REPLY_BYTES:
        return None
    identity, address, family, stratum, leap, high_s, low_s, part_ns, *words = _REPORT.unpack_from(
        reply, _REPLY_HEADER.size
    )
    correction, last_offset, rms_offset, _, residual, skew, delay, dispersion, interval = words
    seconds = low_s if high_s == _NO_HIGH_SECONDS else high_s << 32 | low_s
    return Tracking(
        reference_id=identity,
        reference=_name(identity, family, address),
        stratum=stratum,
        leap=leap,
        reference_ns=seconds * 10**9 + part_ns,
        correction_ns=_scaled(correction, 10**9),
        residual_ppb=_scaled(residual, 1000),
        skew_ppb=_scaled(skew, 1000),
        root_delay_ns=_scaled(delay, 10**9),
        root_dispersion_ns=_scaled(dispersion, 10**9),
        interval_ns=_scaled(interval, 10**9),
        update_words=(last_offset, rms_offset, interval),
    )


def _scaled(word: int, scale: int) -> int:
    """A float is a signed exponent of 7 bits above a signed coefficient of 25."""
    exponent = (word >> 25 ^ 0x40) - 0x40
    coefficient = (word & 0x1FFFFFF ^ 0x1000000) - 0x1000000
    # The product has at most 46 significant bits, so a double holds it exactly.
    size = math.ceil(math.ldexp(abs(coefficient) * scale, exponent - 25))
    return -size if coefficient < 0 else size


def _name(identity: bytes, family: int, address: bytes) -> str:
    if family == _INET4:
        return socket.inet_ntop(socket.AF_INET, address[:4])
    if family == _INET6:
        return socket.inet_ntop(socket.AF_INET6, address)
    return printable(identity.rstrip(b"\0").decode("ascii", "backslashreplace"))
