"""Asks chronyd how far the clock is from UTC, on the UDP port that takes no orders.

chronyd's `tracking` request and reply, in version 6 of its command protocol.
"""

import math
import os
import socket
import struct
import time
from typing import NamedTuple

from phcsyncd.errors import printable
from phcsyncd.utc.reading import PATIENCE_UPDATES, Reading, Silence, Standing, State, Terms, replies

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


_LEAP_UNSYNCHRONISED = 3
_STRATA = range(1, 16)
#: The reference ids of the `local` directive and of `chronyc settime`.
_OWN_CLOCK = (b"\x7f\x7f\x01\x01", b"MANU")
#: chronyd backdates its reference time by up to this much.
_BLUR_NS = 10**9
#: Its defaults for `maxclockerror`, `minpoll` and `maxpoll`.
_CLOCK_ERROR_PPB = 1000
_MIN_POLL_NS, _MAX_POLL_NS = 64 * 10**9, 1024 * 10**9
_LARGEST_TERM_NS = 86_400 * 10**9
#: It reports a skew of 100% until it has measured the clock's rate.
_UNKNOWN_RATE_PPB = 10**9
_SEE_SOURCES = "see `chronyc sources`"


class Chrony:
    """A `Source`. The host is a numeric address or "localhost", as a look-up has no deadline."""

    def __init__(self, host: str, port: int) -> None:
        is_ipv6 = ":" in host
        self._family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        self._host, self._port = "127.0.0.1" if host == "localhost" else host, port
        self._name = f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"
        self._command = f"`chronyc -h {self._host} -p {port} tracking`"
        self._updates = Updates()

    def read(self, timeout_s: float) -> Reading:
        try:
            tracking = self._ask(time.monotonic() + timeout_s)
        except ConnectionRefusedError:
            return _unknown(
                f"no chronyd listens at {self._name}; start it, with `cmdport {self._port}`, "
                "in the same network namespace as phcsyncd"
            )
        except OSError as error:
            return _unknown(
                f"can't ask chronyd at {self._name}: {error.strerror or error}; "
                "check `address` in [utc], and that no firewall or sandbox keeps phcsyncd from it"
            )
        except Refusal as refusal:
            return _unknown(
                f"chronyd at {self._name} refuses `tracking`, with status {refusal}; "
                f"make {self._command} work"
            )
        self._updates.observe(tracking)
        return judge(tracking, time.time_ns(), self._updates)

    def close(self) -> None:
        """Nothing stays open between readings."""

    def _ask(self, deadline_s: float) -> Tracking:
        socket.inet_pton(self._family, self._host)  # refuses a name, which connect would look up
        sequence = int.from_bytes(os.urandom(4))
        # A new port each time leaves late replies behind, and only its peer can send to it.
        with socket.socket(self._family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
            link.connect((self._host, self._port))
            link.send(request(sequence))
            for reply in replies(link, deadline_s):
                if tracking := parse(reply, sequence):
                    return tracking
        raise Silence(
            f"chronyd at {self._name} gave no sound answer in time; see if {self._command} does"
        )


class Updates:
    """Counts chronyd's updates, and learns how often to expect them."""

    def __init__(self) -> None:
        self.count = 0
        self.interval_ns = _MIN_POLL_NS
        self._last: Tracking | None = None

    def observe(self, tracking: Tracking) -> None:
        last, self._last = self._last, tracking
        if last and last.update_words == tracking.update_words:
            return
        self.count += 1
        # Polling slows by doubling. An interval that grew by more had an outage in it.
        longest_ns = max(2 * last.interval_ns, _MIN_POLL_NS) if last else _MAX_POLL_NS
        self.interval_ns = min(tracking.interval_ns, longest_ns) or _MIN_POLL_NS


def judge(tracking: Tracking, now_ns: int, updates: Updates) -> Reading:
    """What a report is worth when CLOCK_REALTIME shows `now_ns`."""
    if tracking.reference_id in _OWN_CLOCK:
        reason = f"chronyd follows only this host's own clock; give it a source, or {_SEE_SOURCES}"
        return Reading(Standing("chrony", State.LOCAL), reason)
    if tracking.leap == _LEAP_UNSYNCHRONISED:
        return _unknown(f"chronyd is not synchronised; {_SEE_SOURCES}")
    age_ns = now_ns + tracking.correction_ns - tracking.reference_ns
    terms = Terms(
        offset_ns=abs(tracking.correction_ns),
        dispersion_ns=tracking.root_dispersion_ns,
        delay_ns=-(-tracking.root_delay_ns // 2),
    )
    if not _is_possible(tracking) or age_ns < -_BLUR_NS or max(terms) > _LARGEST_TERM_NS:
        return _unknown("chronyd's figures are impossible, or over a day; see `chronyc tracking`")
    growth_ppb = tracking.skew_ppb + abs(tracking.residual_ppb) + _CLOCK_ERROR_PPB
    if growth_ppb >= _UNKNOWN_RATE_PPB:
        return _unknown("chronyd has yet to measure the clock's rate; wait for its next updates")
    state, reason = State.SYNCHRONISED, ""
    if age_ns > PATIENCE_UPDATES * updates.interval_ns + _BLUR_NS:
        state = State.HOLDOVER
        reason = f"chronyd's updates from {tracking.reference} have stopped; {_SEE_SOURCES}"
    standing = Standing("chrony", state, tracking.reference, tracking.stratum)
    return Reading(standing, reason, terms, growth_ppb, tracking.correction_ns, updates.count)


def _is_possible(tracking: Tracking) -> bool:
    sizes = (
        tracking.root_delay_ns,
        tracking.root_dispersion_ns,
        tracking.skew_ppb,
        tracking.interval_ns,
    )
    return (
        min(sizes) >= 0
        and tracking.leap < _LEAP_UNSYNCHRONISED
        and tracking.stratum in _STRATA
        and tracking.reference_ns > 0
    )


def _unknown(reason: str) -> Reading:
    return Reading(Standing("chrony", State.UNKNOWN), reason)
