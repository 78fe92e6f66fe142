"""The four monitoring requests that phcsyncd sends to chronyd, and the reports that answer them.

They are what `chronyc tracking`, `sources` and `sourcestats` use, in version 6 of the command
protocol, which chrony 4.0 and later speak. The numbers and layouts are from chrony's candm.h. Every
figure is rounded away from zero as it is decoded, so that no bound shrinks.
"""

import math
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from phcsyncd.errors import printable
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.source import RequestRefused, replies

_VERSION, _REQUEST, _REPLY = 6, 1, 2
#: A request's header, and the index of a source, which `tracking` and the count ignore.
_REQUEST_HEADER = struct.Struct("!BBxxHxxI8xI")
_REPLY_HEADER = struct.Struct("!BBxxHHH6xI8x")
_INET4, _INET6 = 1, 2
#: The value sent for the upper half of the seconds by a chronyd whose time_t has 32 bits.
_NO_HIGH_SECONDS = 0x7FFFFFFF
_FALSETICKER = 2
#: The statuses of a request that `opencommands` does not list, and of an index past the last.
NOT_AUTHORISED, NO_SUCH_SOURCE = 2, 4


class Tracking(NamedTuple):
    """The state of the clock that chronyd steers, as `chronyc tracking` shows it."""

    reference_id: bytes
    #: The server's address, or else the refclock's name.
    reference: str
    is_refclock: bool
    stratum: int
    leap: int
    #: When chronyd took its last sample, less a random fraction of a second.
    reference_ns: int
    #: The correction that is still to be slewed. It is positive if the system clock is behind.
    correction_ns: int
    residual_ppb: int
    skew_ppb: int
    root_delay_ns: int
    root_dispersion_ns: int
    #: The interval between the last two updates, or 0 after the first update.
    interval_ns: int
    #: The raw fields that only an update changes. The reference time cannot serve to detect an
    #: update, because a step moves it too.
    update_words: tuple[int, ...]


class SourceStats(NamedTuple):
    """The line that chronyd has fitted to one source's samples, as `chronyc sourcestats` shows."""

    reference: str
    is_refclock: bool
    samples: int
    residual_ppb: int
    skew_ppb: int
    #: How far the clock, with its pending correction, is now ahead of the source.
    offset_ns: int
    #: The source's root distance now: how far that offset may be from the true one.
    error_ns: int


class LastSample(NamedTuple):
    """One source's latest measurement and its standing, as `chronyc sources` shows them."""

    #: Whether chronyd has found that the source disagrees with the others.
    is_falseticker: bool
    #: The measured offset, adjusted for all corrections of the clock since.
    offset_ns: int
    error_ns: int


Report = TypeVar("Report")


class Command(NamedTuple, Generic[Report]):
    """One kind of request, and how its report is decoded."""

    number: int
    report_number: int
    layout: struct.Struct
    decode: Callable[..., Report]

    def request(self, sequence: int, index: int = 0) -> bytes:
        """Return a request. It is padded, because chronyd refuses one shorter than its reply."""
        header = _REQUEST_HEADER.pack(_VERSION, _REQUEST, self.number, sequence, index)
        return header.ljust(_REPLY_HEADER.size + self.layout.size, b"\0")

    def parse(self, reply: bytes, sequence: int) -> Report | None:
        """Return the report in a reply, or None unless it is a whole answer to request `sequence`.

        Raises RequestRefused if chronyd answered that request with an error.
        """
        if len(reply) < _REPLY_HEADER.size:
            return None
        version, kind, number, report_number, status, echoed = _REPLY_HEADER.unpack_from(reply)
        if (kind, number, echoed) != (_REPLY, self.number, sequence):
            return None
        if status:
            raise RequestRefused(status)
        is_whole = len(reply) >= _REPLY_HEADER.size + self.layout.size
        if not is_whole or (version, report_number) != (_VERSION, self.report_number):
            return None
        return self.decode(*self.layout.unpack_from(reply, _REPLY_HEADER.size))

    def ask(self, link: socket.socket, deadline_s: float, index: int = 0) -> Report:
        """Send the request on a connected socket, and return its report.

        Raises TimeoutError at the deadline, RequestRefused, or another OSError.
        """
        sequence = int.from_bytes(os.urandom(4))
        link.setblocking(False)
        link.send(self.request(sequence, index))
        for reply in replies(link, deadline_s):
            if (report := self.parse(reply, sequence)) is not None:
                return report
        raise TimeoutError


def decode_float(word: int, scale: int) -> int:
    """Decode one of chrony's 32-bit floats, multiply it by `scale`, and round away from zero.

    The format is a signed exponent of 7 bits above a signed coefficient of 25 bits.
    """
    exponent = (word >> 25 ^ 0x40) - 0x40
    coefficient = (word & 0x1FFFFFF ^ 0x1000000) - 0x1000000
    # The product has at most 46 significant bits, so a double holds it exactly.
    size = math.ceil(math.ldexp(abs(coefficient) * scale, exponent - 25))
    return -size if coefficient < 0 else size


def _reference_name(reference_id: bytes, address: bytes, family: int) -> str:
    """Return a server's IP address, or for a refclock its reference id as printable text."""
    if family == _INET4:
        return socket.inet_ntop(socket.AF_INET, address[:4])
    if family == _INET6:
        return socket.inet_ntop(socket.AF_INET6, address)
    return printable(reference_id.rstrip(b"\0").decode("ascii", "backslashreplace"))


def _decode_tracking(reference_id: bytes, address: bytes, family: int, *fields: int) -> Tracking:
    stratum, leap, high_s, low_s, part_ns, *words = fields
    correction, last_offset, rms_offset, _, residual, skew, delay, dispersion, interval = words
    seconds = low_s if high_s == _NO_HIGH_SECONDS else high_s << 32 | low_s
    return Tracking(
        reference_id=reference_id,
        reference=_reference_name(reference_id, address, family),
        is_refclock=family not in (_INET4, _INET6),
        stratum=stratum,
        leap=leap,
        reference_ns=seconds * NS_PER_S + part_ns,
        correction_ns=decode_float(correction, NS_PER_S),
        residual_ppb=decode_float(residual, 1000),
        skew_ppb=decode_float(skew, 1000),
        root_delay_ns=decode_float(delay, NS_PER_S),
        root_dispersion_ns=decode_float(dispersion, NS_PER_S),
        interval_ns=decode_float(interval, NS_PER_S),
        update_words=(last_offset, rms_offset, interval),
    )


def _decode_stats(*fields: Any) -> SourceStats:
    reference_id, address, family, samples, residual, skew, offset, error = fields
    return SourceStats(
        _reference_name(reference_id, address, family),
        family not in (_INET4, _INET6),
        samples,
        decode_float(residual, 1000),
        decode_float(skew, 1000),
        decode_float(offset, NS_PER_S),
        decode_float(error, NS_PER_S),
    )


def _decode_sample(state: int, offset: int, error: int) -> LastSample:
    return LastSample(
        state == _FALSETICKER, decode_float(offset, NS_PER_S), decode_float(error, NS_PER_S)
    )


TRACKING = Command(33, 5, struct.Struct("!4s16sHxxHHIII9I"), _decode_tracking)
SOURCE_COUNT: Command[int] = Command(14, 2, struct.Struct("!I"), int)
SOURCE_STATS = Command(34, 6, struct.Struct("!4s16sHxxI12x4I"), _decode_stats)
LAST_SAMPLE = Command(15, 3, struct.Struct("!24xH14xII"), _decode_sample)
