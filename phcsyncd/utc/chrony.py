"""Asks chronyd how far the system clock is from UTC.

`Chrony` sends the `tracking` request, in version 6 of chronyd's command protocol, to the UDP
command port. That port accepts only monitoring commands, so it needs no privilege. `request` and
`parse` handle the packets, and `interpret` turns the report into a reading. The bound is the one
that chrony documents: the remaining correction, plus the root dispersion, plus half the root delay.
"""

import ipaddress
import math
import os
import socket
import struct
import time
from typing import NamedTuple

from phcsyncd.errors import printable
from phcsyncd.locations import Address, split_address
from phcsyncd.utc.reading import (
    HOLDOVER_INTERVALS,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    no_bound,
)
from phcsyncd.utc.source import (
    AddressKey,
    NoReply,
    RequestRefused,
    UtcSource,
    replies,
)

# The numbers and layouts of the command protocol, from chrony's candm.h.
_VERSION, _REQUEST, _REPLY = 6, 1, 2
_TRACKING_COMMAND, _TRACKING_REPORT = 33, 5
_REQUEST_HEADER = struct.Struct("!BBxxHxxI")
_REPLY_HEADER = struct.Struct("!BBxxHHH6xI8x")
_REPORT = struct.Struct("!4s16sHxxHHIII9I")
_REPLY_BYTES = _REPLY_HEADER.size + _REPORT.size
_INET4, _INET6 = 1, 2
#: The value sent for the upper half of the seconds by a chronyd whose time_t has 32 bits.
_NO_HIGH_SECONDS = 0x7FFFFFFF
_LEAP_UNSYNCHRONISED = 3
_STRATA = range(1, 16)
#: The reference ids of the `local` directive and of `chronyc settime`.
_OWN_CLOCK = (b"\x7f\x7f\x01\x01", b"MANU")
#: chronyd backdates its reference time by a random amount of up to this much.
_REFERENCE_FUZZ_NS = 10**9
#: chronyd's defaults for `maxclockerror`, `minpoll` and `maxpoll`.
_CLOCK_ERROR_PPB = 1000
_MIN_POLL_NS, _MAX_POLL_NS = 64 * 10**9, 1024 * 10**9
#: A report with a term of more than a day gives no bound.
_LARGEST_TERM_NS = 86_400 * 10**9
#: chronyd reports a skew of 100% until it has measured the clock's rate.
_UNKNOWN_RATE_PPB = 10**9
_SEE_SOURCES = "see `chronyc sources`"
_DEFAULT_ADDRESS, _RUN_DIR = "127.0.0.1:323", "/run/chrony"


class TrackingReport(NamedTuple):
    """chronyd's `tracking` report. Its figures are rounded away from zero, so no bound shrinks."""

    reference_id: bytes
    #: The server's address, or else the refclock's name.
    reference: str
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


def request(sequence: int) -> bytes:
    """Return a `tracking` request with the given sequence number."""
    header = _REQUEST_HEADER.pack(_VERSION, _REQUEST, _TRACKING_COMMAND, sequence)
    # chronyd refuses a request that is shorter than its reply.
    return header.ljust(_REPLY_BYTES, b"\0")


def parse(reply: bytes, sequence: int) -> TrackingReport | None:
    """Return the report in a reply, or None unless it is a complete answer to request `sequence`.

    Raises RequestRefused if chronyd answered that request with an error.
    """
    if len(reply) < _REPLY_HEADER.size:
        return None
    version, kind, command, report, status, echoed = _REPLY_HEADER.unpack_from(reply)
    if (kind, command, echoed) != (_REPLY, _TRACKING_COMMAND, sequence):
        return None
    if status:
        raise RequestRefused(status)
    if (version, report) != (_VERSION, _TRACKING_REPORT) or len(reply) < _REPLY_BYTES:
        return None
    reference_id, address, family, stratum, leap, high_s, low_s, part_ns, *words = (
        _REPORT.unpack_from(reply, _REPLY_HEADER.size)
    )
    correction, last_offset, rms_offset, _, residual, skew, delay, dispersion, interval = words
    seconds = low_s if high_s == _NO_HIGH_SECONDS else high_s << 32 | low_s
    return TrackingReport(
        reference_id=reference_id,
        reference=_reference_name(reference_id, family, address),
        stratum=stratum,
        leap=leap,
        reference_ns=seconds * 10**9 + part_ns,
        correction_ns=_decode_float(correction, 10**9),
        residual_ppb=_decode_float(residual, 1000),
        skew_ppb=_decode_float(skew, 1000),
        root_delay_ns=_decode_float(delay, 10**9),
        root_dispersion_ns=_decode_float(dispersion, 10**9),
        interval_ns=_decode_float(interval, 10**9),
        update_words=(last_offset, rms_offset, interval),
    )


def _decode_float(word: int, scale: int) -> int:
    """Decode one of chrony's 32-bit floats, multiply it by `scale`, and round away from zero.

    The format is a signed exponent of 7 bits above a signed coefficient of 25 bits.
    """
    exponent = (word >> 25 ^ 0x40) - 0x40
    coefficient = (word & 0x1FFFFFF ^ 0x1000000) - 0x1000000
    # The product has at most 46 significant bits, so a double holds it exactly.
    size = math.ceil(math.ldexp(abs(coefficient) * scale, exponent - 25))
    return -size if coefficient < 0 else size


def _reference_name(reference_id: bytes, family: int, address: bytes) -> str:
    """Return the reference's IP address, or for a refclock its reference id as printable text."""
    if family == _INET4:
        return socket.inet_ntop(socket.AF_INET, address[:4])
    if family == _INET6:
        return socket.inet_ntop(socket.AF_INET6, address)
    return printable(reference_id.rstrip(b"\0").decode("ascii", "backslashreplace"))


class Chrony:
    """The `UtcClient` for chronyd.

    The host must be a numeric address or "localhost", because a name lookup has no deadline.
    """

    def __init__(self, host: str, port: int) -> None:
        is_ipv6 = ":" in host
        self._family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        self._host, self._port = "127.0.0.1" if host == "localhost" else host, port
        self._address_text = f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"
        self._command = f"`chronyc -h {self._host} -p {port} tracking`"
        self._updates = UpdateCounter()

    def read(self, timeout_s: float) -> UtcReading:
        """Ask for a tracking report and return it as a reading. Raises NoReply on a timeout."""
        try:
            tracking = self._query(time.monotonic() + timeout_s)
        except ConnectionRefusedError:
            return _unknown(
                f"no chronyd listens at {self._address_text}; start it, with "
                f"`cmdport {self._port}`, in the same network namespace as phcsyncd"
            )
        except OSError as error:
            return _unknown(
                f"can't ask chronyd at {self._address_text}: {error.strerror or error}; "
                "check `address` in [utc], and that no firewall or sandbox keeps phcsyncd from it"
            )
        except RequestRefused as refusal:
            return _unknown(
                f"chronyd at {self._address_text} refuses `tracking`, with status {refusal}; "
                f"make {self._command} work"
            )
        self._updates.observe(tracking)
        return interpret(tracking, time.time_ns(), self._updates)

    def close(self) -> None:
        """Do nothing, since no socket stays open between readings."""

    def _query(self, deadline_s: float) -> TrackingReport:
        """Send one request and return its report. Raises NoReply, RequestRefused or OSError."""
        # Reject a host name here, since connect() would look it up.
        socket.inet_pton(self._family, self._host)
        sequence = int.from_bytes(os.urandom(4))
        # Each request uses a new port, so late replies to earlier requests are not received. The
        # socket is connected, so only chronyd's address can send to it.
        with socket.socket(self._family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
            sock.connect((self._host, self._port))
            sock.send(request(sequence))
            for reply in replies(sock, deadline_s):
                if tracking := parse(reply, sequence):
                    return tracking
        raise NoReply(
            f"chronyd at {self._address_text} gave no valid answer in time; "
            f"check that {self._command} works"
        )


class UpdateCounter:
    """Counts chronyd's updates, and estimates the interval at which they are due."""

    def __init__(self) -> None:
        self.count = 0
        self.interval_ns = _MIN_POLL_NS
        self._last: TrackingReport | None = None

    def observe(self, tracking: TrackingReport) -> None:
        """Count an update if the report shows a new one, and revise the expected interval."""
        last, self._last = self._last, tracking
        if last and last.update_words == tracking.update_words:
            return
        self.count += 1
        # chronyd lengthens its polling interval by doubling it. An interval that grew by more
        # included an outage, and must not be expected again.
        longest_ns = max(2 * last.interval_ns, _MIN_POLL_NS) if last else _MAX_POLL_NS
        self.interval_ns = min(tracking.interval_ns, longest_ns) or _MIN_POLL_NS


def interpret(tracking: TrackingReport, now_ns: int, updates: UpdateCounter) -> UtcReading:
    """Convert a report into a reading, given that CLOCK_REALTIME shows `now_ns`.

    There is no bound if chronyd follows only the local clock, is not synchronised, or reports
    impossible figures. The state is HOLDOVER if its last update is overdue.
    """
    if tracking.reference_id in _OWN_CLOCK:
        reason = f"chronyd follows only this host's own clock; give it a source, or {_SEE_SOURCES}"
        return UtcReading(SyncStatus("chrony", SyncState.LOCAL), reason)
    if tracking.leap == _LEAP_UNSYNCHRONISED:
        return _unknown(f"chronyd is not synchronised; {_SEE_SOURCES}")
    age_ns = now_ns + tracking.correction_ns - tracking.reference_ns
    terms = UtcTerms(
        offset_ns=abs(tracking.correction_ns),
        dispersion_ns=tracking.root_dispersion_ns,
        delay_ns=-(-tracking.root_delay_ns // 2),
    )
    if not _is_possible(tracking) or age_ns < -_REFERENCE_FUZZ_NS or max(terms) > _LARGEST_TERM_NS:
        return _unknown("chronyd's figures are impossible, or over a day; see `chronyc tracking`")
    growth_ppb = tracking.skew_ppb + abs(tracking.residual_ppb) + _CLOCK_ERROR_PPB
    if growth_ppb >= _UNKNOWN_RATE_PPB:
        return _unknown("chronyd has yet to measure the clock's rate; wait for its next updates")
    state, reason = SyncState.SYNCHRONISED, ""
    if age_ns > HOLDOVER_INTERVALS * updates.interval_ns + _REFERENCE_FUZZ_NS:
        state = SyncState.HOLDOVER
        reason = f"chronyd's updates from {tracking.reference} have stopped; {_SEE_SOURCES}"
    sync_status = SyncStatus("chrony", state, tracking.reference, tracking.stratum)
    return UtcReading(sync_status, reason, terms, growth_ppb, tracking.correction_ns, updates.count)


def _is_possible(tracking: TrackingReport) -> bool:
    """Return whether the report's figures are in the ranges that a synchronised chronyd gives."""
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


def _unknown(reason: str) -> UtcReading:
    """Return a reading with no bound, for the given reason."""
    return no_bound("chrony", reason)


def parse_address(text: str) -> Address:
    """Return the address of chronyd's command port. Raises ValueError unless it is a loopback one.

    Another host's chronyd would report the error of another system clock.
    """
    address = split_address(text)
    if address and address.host.lower() == "localhost":
        address = address._replace(host="127.0.0.1")
    if not (address and address.port and _is_loopback(address.host)):
        raise ValueError(
            "`address` must be this host's chronyd, as a loopback address and its cmdport, "
            f'such as "{_DEFAULT_ADDRESS}"; for a socket of ptp4l, set source = "ptp4l"'
        )
    return address


def _is_loopback(host: str) -> bool:
    """Return whether `host` is a numeric loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


SOURCE = UtcSource(
    name="chrony",
    program="chronyd",
    is_present=lambda: os.path.isdir(_RUN_DIR),
    open=lambda settings: Chrony(*parse_address(settings.address or _DEFAULT_ADDRESS)),
    assumptions=(
        "Between updates, the oscillator's frequency changes by no more than `maxclockerror` in "
        "chrony.conf, which is 1 ppm by default.",
    ),
    address=AddressKey(
        f"For chrony it is the command port on a loopback address, by default {_DEFAULT_ADDRESS}.",
        parse_address,
    ),
)
