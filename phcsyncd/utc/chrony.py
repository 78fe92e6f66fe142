"""Asks chronyd how far the clock is from UTC, on the UDP port that takes no orders."""

import os
import socket
import time

from phcsyncd.utc import chrony_wire
from phcsyncd.utc.chrony_wire import Tracking
from phcsyncd.utc.datagrams import replies
from phcsyncd.utc.reading import PATIENCE_UPDATES, Reading, Silence, Standing, State, Terms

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
        except chrony_wire.Refusal as refusal:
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
            link.send(chrony_wire.request(sequence))
            for reply in replies(link, deadline_s):
                if tracking := chrony_wire.parse(reply, sequence):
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
