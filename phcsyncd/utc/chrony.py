"""Asks chronyd how far the system clock is from UTC.

chrony documents a bound: the remaining correction, plus the root dispersion, plus half the root
delay. That holds for one server. With several, chronyd steers the clock to their weighted mean, but
still reports only the selected one's delay and dispersion. So the clock's offset from the selected
source is added, which is nearly zero when that source is alone.

A refclock's error is whatever the operator says it is, and by default chronyd takes it to be
perfect. There is no bound until it is stated.

`Chrony` collects the reports, and `interpret` turns them into a reading.
"""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from phcsyncd.errors import printable
from phcsyncd.locations import Address, split_address
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.utc.chrony_protocol import (
    LAST_SAMPLE,
    NO_SUCH_SOURCE,
    NOT_AUTHORISED,
    SOURCE_COUNT,
    SOURCE_STATS,
    TRACKING,
    LastSample,
    SourceStats,
    Tracking,
)
from phcsyncd.utc.reading import (
    HOLDOVER_INTERVALS,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    drift_ns,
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
)

_NAME = "chrony"
_DEFAULT_ADDRESS, _RUN_DIR = "127.0.0.1:323", "/run/chrony"
_USUAL_SOCKET = f"{_RUN_DIR}/chronyd.sock"
#: The socket in the runtime directory to which chronyd replies, if it is asked on its Unix socket.
_REPLY_SOCKET = "chrony.sock"
#: Only this many of chronyd's sources are searched for its reference.
_MAX_SOURCES = 1024

_LEAP_UNSYNCHRONISED = 3
_STRATA = range(1, 16)
#: The reference ids of the `local` directive and of `chronyc settime`.
_OWN_CLOCK = (b"\x7f\x7f\x01\x01", b"MANU")
#: chronyd backdates its reference time by a random amount of up to this much.
_REFERENCE_FUZZ_NS = NS_PER_S
#: chronyd's defaults for `maxclockerror`, `minpoll` and `maxpoll`.
_CLOCK_ERROR_PPB = 1000
_MIN_POLL_NS, _MAX_POLL_NS = 64 * NS_PER_S, 1024 * NS_PER_S
#: A refclock's `delay` is 1 ns by default, which may be decoded as 2.
_UNSTATED_DELAY_NS = 2
#: Under `local`, a pulse keeps that directive's stratum, which is 10 by default. A refclock that
#: knows the date is at stratum 1, or a little above if its `stratum` option says so.
_HIGHEST_REFCLOCK_STRATUM = 4
#: A report with a term of more than a day gives no bound.
_LARGEST_TERM_NS = NS_PER_DAY
#: chronyd reports a skew of 100% until it has measured the clock's rate.
_UNKNOWN_RATE_PPB = 10**9
_SEE_SOURCES = "see `chronyc sources`"


class Reference(NamedTuple):
    """What chronyd knows of the source that it follows."""

    stats: SourceStats
    sample: LastSample
    #: False if the source may be only a pulse, and no other source confirms which second it is.
    is_second_known: bool = True
    #: Whether chronyd has found it to be wrong, or follows it against most of the servers.
    is_outvoted: bool = False

    @property
    def growth_ppb(self) -> int:
        """How fast the clock may be leaving this source, by the line fitted to its samples."""
        return self.stats.skew_ppb + abs(self.stats.residual_ppb)

    def aged(self, age_ns: int) -> "Reference":
        """Return the figures that hold `age_ns` later, if chronyd has had no update meanwhile."""
        grown_ns = drift_ns(self.growth_ppb, age_ns)
        return self._replace(stats=self.stats._replace(error_ns=self.stats.error_ns + grown_ns))


class Updates:
    """Follows chronyd's updates: their count, their interval, and the growth between them."""

    def __init__(self) -> None:
        self.count = 0
        self.interval_ns = _MIN_POLL_NS
        #: chronyd's `maxclockerror`. No report has it, but the root dispersion grows by it.
        self.clock_error_ppb = _CLOCK_ERROR_PPB
        self._last: Tracking | None = None
        self._last_asked_raw_ns = 0

    def observe(self, tracking: Tracking, asked_raw_ns: int, answered_raw_ns: int) -> None:
        """Take note of a report that chronyd made between two times of CLOCK_MONOTONIC_RAW."""
        last, self._last = self._last, tracking
        longest_apart_ns = answered_raw_ns - self._last_asked_raw_ns
        self._last_asked_raw_ns = asked_raw_ns
        if last and last.update_words == tracking.update_words:
            grown_ns = tracking.root_dispersion_ns - last.root_dispersion_ns - 1
            growth_ppb = grown_ns * NS_PER_S // max(longest_apart_ns, 1)
            known_ppb = tracking.skew_ppb + abs(tracking.residual_ppb)
            self.clock_error_ppb = max(growth_ppb - known_ppb, _CLOCK_ERROR_PPB)
            return
        self.count += 1
        # chronyd lengthens its polling interval by doubling it. An interval that grew by more
        # included an outage, and must not be expected again.
        longest_ns = max(2 * last.interval_ns, _MIN_POLL_NS) if last else _MAX_POLL_NS
        self.interval_ns = min(tracking.interval_ns, longest_ns) or _MIN_POLL_NS


class Chrony:
    """The `UtcClient` for chronyd."""

    def __init__(self, settings: ClientSettings) -> None:
        self._address = parse_address(settings.address or _DEFAULT_ADDRESS)
        self._where = printable(settings.address or _DEFAULT_ADDRESS)
        self._reply_path = os.path.join(settings.runtime_dir, _REPLY_SOCKET)
        self._has_extra = settings.has_extra
        self._updates = Updates()
        #: The reference as last found, with the count of updates and CLOCK_MONOTONIC_RAW then.
        self._last_found: tuple[Reference, int, int] | None = None

    def read(self, timeout_s: float) -> UtcReading:
        """Ask for the reports and return them as a reading. Raises NoReply on a timeout."""
        deadline_s, begun_raw_ns = time.monotonic() + timeout_s, raw_ns()
        try:
            with self._connect() as link:
                before = TRACKING.ask(link, deadline_s)
                if refusal := _refusal_by_tracking(before):
                    return refusal
                reference = _find_reference(link, before, deadline_s)
                asked_raw_ns = raw_ns()
                tracking = TRACKING.ask(link, deadline_s)
        except (TimeoutError, BlockingIOError):
            raise NoReply(self._explain_silence()) from None
        except (OSError, RequestRefused) as error:
            return no_bound(_NAME, self._explain_failure(error))
        self._updates.observe(tracking, asked_raw_ns, raw_ns())
        reference = self._remember(reference, begun_raw_ns)
        # An update may have come at any point in the exchange. The reference's offset goes with one
        # of the two reports, so the worse of the two results holds.
        now_ns = time.time_ns()
        readings = [
            interpret(each, reference, now_ns, self._updates, has_extra=self._has_extra)
            for each in (tracking, before)
        ]
        worse = max(readings, key=lambda each: (each.sync_status.state, sum(each.terms)))
        return worse._replace(correction_ns=tracking.correction_ns)

    def close(self) -> None:
        """Do nothing, since no socket stays open between readings."""

    @contextlib.contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        """Yield a new socket that is connected to chronyd, so that nothing else can send to it."""
        if isinstance(self._address, str):
            with contextlib.closing(ReplySocket(self._reply_path)) as own:
                own.socket.connect(self._address)
                yield own.socket
        else:
            family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as link:
                link.connect(self._address)
                yield link

    def _remember(self, found: Reference | None, asked_raw_ns: int) -> Reference | None:
        """Return the reference that was found, or else the last one if it still applies.

        chronyd replaces a server that has stopped answering, and forgets its samples. The clock
        goes on as that server left it until the next update.
        """
        if found:
            self._last_found = found, self._updates.count, asked_raw_ns
            return found
        if self._last_found:
            last, count, last_raw_ns = self._last_found
            if count == self._updates.count:
                return last.aged(raw_ns() - last_raw_ns)
        return None

    def _explain_silence(self) -> str:
        """Return the message for a chronyd that does not answer."""
        if isinstance(self._address, str):
            hint = f"check that it may write to {printable(self._reply_path)}"
        else:
            host, port = self._address
            hint = f"check that `chronyc -h {host} -p {port} tracking` works"
        return f"chronyd at {self._where} gave no valid answer in time; {hint}"

    def _explain_failure(self, error: OSError | RequestRefused) -> str:
        """Return the cause and the fix of a failure to query chronyd."""
        where = self._where
        if isinstance(error, RequestRefused):
            if error.args == (NOT_AUTHORISED,):
                return (
                    f"chronyd at {where} refuses a monitoring command; list `tracking`, `sources` "
                    "and `sourcestats` in chrony.conf's `opencommands`"
                )
            return (
                f"chronyd at {where} refuses a request, with status {error}; use chrony 4 or later"
            )
        if isinstance(self._address, str):
            return (
                f"can't ask chronyd at {where}: {error.strerror or error}; start it, and run "
                "phcsyncd as a user who may write to that socket"
            )
        if isinstance(error, ConnectionRefusedError):
            return (
                f"no chronyd listens at {where}; start it in the same network namespace as "
                "phcsyncd, and if chrony.conf has `cmdport 0`, remove that or set `address` in "
                "[utc] to its Unix socket"
            )
        return (
            f"can't ask chronyd at {where}: {error.strerror or error}; "
            "check `address` in [utc], and that no firewall or sandbox keeps phcsyncd from it"
        )


def _find_reference(link: socket.socket, tracking: Tracking, deadline_s: float) -> Reference | None:
    """Return the source that `tracking` names, or None if chronyd has no samples of it."""
    try:
        count = min(SOURCE_COUNT.ask(link, deadline_s), _MAX_SOURCES)
        listed = ((index, SOURCE_STATS.ask(link, deadline_s, index)) for index in range(count))
        others = {index: stats for index, stats in listed if stats.samples}
        index = next((i for i in others if others[i].reference == tracking.reference), None)
        if index is None:
            return None
        stats, sample = others.pop(index), LAST_SAMPLE.ask(link, deadline_s, index)
        # With `trust`, chronyd calls the majority false instead. A refclock has no vote, because
        # its error is often not stated.
        servers = [i for i, other in others.items() if not other.is_refclock]
        against = sum(
            LAST_SAMPLE.ask(link, deadline_s, i).is_falseticker
            for i in servers
            if abs(others[i].offset_ns - stats.offset_ns) > others[i].error_ns + stats.error_ns
        )
    except RequestRefused as refusal:
        if refusal.args != (NO_SUCH_SOURCE,):
            raise
        return None  # A pool's servers are added and removed at any time.
    is_second_known = not _may_be_pulse(tracking) or any(map(_confirms_second, others.values()))
    is_outvoted = sample.is_falseticker or 2 * against > len(servers) + 1
    return Reference(stats, sample, is_second_known, is_outvoted)


def _may_be_pulse(tracking: Tracking) -> bool:
    """Return whether the reference may be a pulse per second, which does not know the date."""
    is_high = tracking.stratum > _HIGHEST_REFCLOCK_STRATUM
    return tracking.is_refclock and (is_high or _is_named_as_pulse(tracking.reference))


def _is_named_as_pulse(reference: str) -> bool:
    return "PPS" in reference.upper()


def _confirms_second(other: SourceStats) -> bool:
    """Return whether another source shows that chronyd has numbered a pulse's seconds rightly."""
    return not _is_named_as_pulse(other.reference) and abs(other.offset_ns) < NS_PER_S // 2


def _refusal_by_tracking(tracking: Tracking) -> UtcReading | None:
    """Return a reading with no bound if the report alone rules one out, and otherwise None."""
    if tracking.reference_id in _OWN_CLOCK:
        reason = f"chronyd follows only this host's own clock; give it a source, or {_SEE_SOURCES}"
        return UtcReading(SyncStatus(_NAME, SyncState.LOCAL), reason)
    if tracking.leap == _LEAP_UNSYNCHRONISED:
        reason = "chronyd is not synchronised, as its sources are silent or disagree"
        return no_bound(_NAME, f"{reason}; {_SEE_SOURCES}")
    return None


def interpret(
    tracking: Tracking,
    reference: Reference | None,
    now_ns: int,
    updates: Updates,
    *,
    has_extra: bool,
) -> UtcReading:
    """Convert chronyd's reports into a reading, given that CLOCK_REALTIME shows `now_ns`.

    The state is HOLDOVER if the last update is overdue. `has_extra` says that the config's
    `extra_ns` allows for a refclock's error.
    """
    if refusal := _refusal_by_tracking(tracking):
        return refusal
    name = tracking.reference

    def reading(state: SyncState, reason: str) -> UtcReading:
        return UtcReading(
            SyncStatus(_NAME, state, name, tracking.stratum),
            reason,
            is_leap_announced=tracking.leap != 0,
            follows_refclock=tracking.is_refclock,
        )

    if reference is None:
        return reading(SyncState.UNKNOWN, f"chronyd has no samples from {name}; {_SEE_SOURCES}")
    if reason := _why_reference_is_unfit(tracking, reference, has_extra):
        return reading(SyncState.UNKNOWN if reference.is_second_known else SyncState.LOCAL, reason)
    age_ns = now_ns + tracking.correction_ns - tracking.reference_ns
    terms = _terms(tracking, reference)
    is_possible = _is_possible(tracking, reference) and age_ns >= -_REFERENCE_FUZZ_NS
    if not is_possible or max(terms) > _LARGEST_TERM_NS:
        reason = "chronyd's figures are impossible, or over a day; see `chronyc tracking`"
        return no_bound(_NAME, reason)
    growth_ppb = max(tracking.skew_ppb + abs(tracking.residual_ppb), reference.growth_ppb)
    growth_ppb += updates.clock_error_ppb
    if growth_ppb >= _UNKNOWN_RATE_PPB:
        reason = "chronyd has yet to measure the clock's rate; wait for its next updates"
        return no_bound(_NAME, reason)
    state, reason = SyncState.SYNCHRONISED, ""
    if age_ns > HOLDOVER_INTERVALS * updates.interval_ns + _REFERENCE_FUZZ_NS:
        state = SyncState.HOLDOVER
        reason = f"chronyd's updates from {name} have stopped; {_SEE_SOURCES}"
    return reading(state, reason)._replace(
        terms=terms,
        growth_ppb=growth_ppb,
        correction_ns=tracking.correction_ns,
        update_id=updates.count,
    )


def _why_reference_is_unfit(tracking: Tracking, reference: Reference, has_extra: bool) -> str:
    """Return why chronyd's reference gives no bound to UTC, or "" if it gives one."""
    name = tracking.reference
    if not reference.is_second_known:
        return (
            f"chronyd follows {name}, whose name or stratum is that of a pulse, and no other "
            "source confirms which second it is; give chronyd a source that knows the date"
        )
    if tracking.is_refclock and tracking.root_delay_ns <= _UNSTATED_DELAY_NS and not has_extra:
        return (
            f"chronyd follows the refclock {name}, and takes it to be perfect; state how far it "
            "may be from UTC, as `extra_ns` in [utc], or doubled as `delay` on its line in "
            "chrony.conf"
        )
    if reference.is_outvoted:
        return f"{name}, which chronyd follows, disagrees with other sources; {_SEE_SOURCES}"
    return ""


def _terms(tracking: Tracking, reference: Reference) -> UtcTerms:
    """Return the terms of the bound: the clock's offset from the reference, and its root distance.

    The offset comes from the line that chronyd has fitted to the reference's samples. The last
    sample replaces it where it shows more than its extra delay can explain, since the line is slow
    to follow a change.
    """
    stats, sample = reference.stats, reference.sample
    delay_ns = -(-tracking.root_delay_ns // 2)
    distance_ns = max(delay_ns + tracking.root_dispersion_ns, stats.error_ns)
    noise_ns = max(sample.error_ns - distance_ns, 0)
    offset_ns = max(abs(stats.offset_ns), abs(sample.offset_ns) - noise_ns)
    return UtcTerms(abs(tracking.correction_ns) + offset_ns, distance_ns - delay_ns, delay_ns)


def _is_possible(tracking: Tracking, reference: Reference) -> bool:
    """Return whether the figures are in the ranges that a synchronised chronyd gives."""
    sizes = (
        tracking.root_delay_ns,
        tracking.root_dispersion_ns,
        tracking.skew_ppb,
        tracking.interval_ns,
        reference.stats.skew_ppb,
        reference.stats.error_ns,
        reference.sample.error_ns,
    )
    return (
        min(sizes) >= 0
        and tracking.leap < _LEAP_UNSYNCHRONISED
        and tracking.stratum in _STRATA
        and tracking.reference_ns > 0
    )


def parse_address(text: str) -> Address | str:
    """Return the address of chronyd's command port, or the path of its Unix socket.

    Raises ValueError unless the port is on a numeric loopback address. Another host's chronyd would
    report the error of another system clock, and a name lookup has no deadline.
    """
    if text.startswith("/"):
        check_socket_path(text, "chronyd", _USUAL_SOCKET)
        return text
    address = split_address(text)
    if address and address.host.lower() == "localhost":
        address = address._replace(host="127.0.0.1")
    with contextlib.suppress(ValueError):
        if address and address.port and ipaddress.ip_address(address.host).is_loopback:
            return address
    raise ValueError(
        "`address` must be this host's chronyd, as a loopback address and its cmdport, "
        f'such as "{_DEFAULT_ADDRESS}", or as the whole path of its Unix socket'
    )


SOURCE = UtcSource(
    name=_NAME,
    program="chronyd",
    is_present=lambda: os.path.isdir(_RUN_DIR),
    open=Chrony,
    assumptions=(
        "Between updates, the oscillator's frequency changes by no more than `maxclockerror` in "
        "chrony.conf. Its default of 1 ppm suits only a steady temperature.",
        "A server is within the root delay and dispersion that it states. A refclock is within "
        "half the `delay` on its line in chrony.conf, plus `extra_ns`.",
    ),
    address=AddressKey(
        f"For chrony it is the command port on a loopback address, by default {_DEFAULT_ADDRESS}, "
        f"or the path of its Unix socket, such as {_USUAL_SOCKET}.",
        parse_address,
    ),
)
