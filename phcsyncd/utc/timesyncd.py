"""Bounds the system clock's distance from UTC by the NTP exchanges of systemd-timesyncd.

timesyncd has no figure for its error. It publishes only its last exchange, and hands that offset to
the kernel, which slews it away over minutes and changes the clock's frequency as it does so. It may
also step the clock, or ignore the exchange as a spike. This module models none of that. An exchange
bounds UTC at one reading of CLOCK_MONOTONIC_RAW, which nothing steers, and two exchanges bound the
rate of UTC against it. That gives a range for UTC now, and the system clock's distance from that
range is measured at each poll, whoever has moved the clock.

`SystemBus` asks over D-Bus, and `parse` checks the answer. `place_seen` and `place_earlier` turn an
exchange into a `Fix` on CLOCK_MONOTONIC_RAW. `UtcRange` combines the fixes, and `Estimator` makes a
reading from them with no I/O.
"""

import math
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from phcsyncd import native
from phcsyncd.errors import printable
from phcsyncd.system import Timex, read_timex
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.reading import (
    HOLDOVER_INTERVALS,
    WANDER_PPB,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    no_bound,
)
from phcsyncd.utc.source import AddressKey, NoReply, RequestRefused, UtcSource, check_socket_path

_NAME = "timesyncd"
_BUS_NAME, _OBJECT = "org.freedesktop.timesync1", "/org/freedesktop/timesync1"
_DEFAULT_PATH, _RUN_DIR = "/run/dbus/system_bus_socket", "/run/systemd/timesync"
#: The most bytes that are read for one answer. A real one has about 1 kB.
MAX_REPLY_BYTES = 64 << 10
#: The properties that are used, and their D-Bus types.
_SIGNATURES = {
    "NTPMessage": "(uuuuittayttttbtt)",
    "ServerAddress": "(iay)",
    "PollIntervalUSec": "t",
    "PollIntervalMinUSec": "t",
}
_ADDRESS_BYTES = {socket.AF_INET.value: 4, socket.AF_INET6.value: 16}
_LEAP_UNSYNCHRONISED, _STRATA = 3, range(1, 16)
#: timesyncd steps the clock by an offset of this size or more, and slews a smaller one.
_STEP_NS = 400_000_000
#: How far its step can be from the offset of the stamps that it reports, which are rounded.
_STEP_ERROR_NS = 3000
#: The kernel slews an offset away with a time constant of this share of the polling interval.
_TIME_CONSTANTS_PER_POLL = 4
#: The largest frequency error of an oscillator that is assumed before exchanges have measured it.
#: It is the most that the kernel can correct.
TOLERANCE_PPB = 500_000
#: How many exchanges are kept. At timesyncd's longest interval they span nine hours.
_KEPT_FIXES = 16
#: The longest round trip, and the longest gap between polls, at which an exchange counts as seen.
_RECENT_NS = 5 * NS_PER_S
#: A smaller change in the time that the host has spent suspended is an error of measurement.
_LEAST_SUSPENSION_NS = 10**7
#: A term of more than a day gives no bound.
_LARGEST_TERM_NS = 86_400 * NS_PER_S
_SEE_STATUS = "see `timedatectl timesync-status`"


class NtpExchange(NamedTuple):
    """The last NTP exchange. All its stamps are 0 if there has been none."""

    leap: int
    stratum: int
    root_delay_ns: int
    #: The server's root dispersion and precision, and the rounding of each figure to 1 µs.
    dispersion_ns: int
    #: The request's departure and the reply's arrival by CLOCK_REALTIME, before any step that the
    #: exchange caused, and between them the server's two stamps.
    origin_ns: int
    receive_ns: int
    transmit_ns: int
    destination_ns: int
    #: Whether timesyncd left the clock alone, because it took the exchange for an outlier.
    is_spike: bool
    #: The number of exchanges since timesyncd started.
    number: int
    jitter_ns: int

    @property
    def offset_ns(self) -> int:
        """How far the server was ahead of the system clock, if the path is symmetric."""
        return (self.receive_ns - self.origin_ns + self.transmit_ns - self.destination_ns) // 2

    @property
    def delay_ns(self) -> int:
        """Half of the round trip to the server's own reference."""
        trip_ns = self.destination_ns - self.origin_ns - (self.transmit_ns - self.receive_ns)
        return -(-(trip_ns + self.root_delay_ns) // 2)

    @property
    def step_ns(self) -> int:
        """The step by which timesyncd corrected the clock, or 0."""
        return self.offset_ns if abs(self.offset_ns) >= _STEP_NS and not self.is_spike else 0


class Report(NamedTuple):
    """The properties of timesyncd that are used."""

    exchange: NtpExchange
    #: The address of the server that it is asking, or "" if there is none.
    server: str
    poll_ns: int
    least_poll_ns: int


def parse(properties: dict[str, tuple[str, Any]]) -> Report:
    """Return the report in timesyncd's properties, each of which is a D-Bus type and a value.

    Raises ValueError if one is missing or has another type.
    """
    for name, signature in _SIGNATURES.items():
        if properties.get(name, ("",))[0] != signature:
            raise ValueError(f"it has no {name} of type {signature}")
    message, (family, address), poll_us, least_poll_us = (properties[n][1] for n in _SIGNATURES)
    leap, _, _, stratum, precision, delay_us, dispersion_us, _, *rest = message
    *stamps_us, is_spike, number, jitter_us = rest
    origin_ns, receive_ns, transmit_ns, destination_ns = (1000 * each for each in stamps_us)
    precision_ns = math.ceil(math.ldexp(NS_PER_S, min(precision, 127)))
    exchange = NtpExchange(
        leap=leap,
        stratum=stratum,
        root_delay_ns=1000 * delay_us,
        dispersion_ns=1000 * (dispersion_us + 3) + precision_ns,
        origin_ns=origin_ns,
        receive_ns=receive_ns,
        transmit_ns=transmit_ns,
        destination_ns=destination_ns,
        is_spike=bool(is_spike),
        number=number,
        jitter_ns=1000 * (jitter_us + 1),
    )
    has_address = _ADDRESS_BYTES.get(family) == len(address)
    server = socket.inet_ntop(family, address) if has_address else ""
    return Report(exchange, server, 1000 * poll_us, 1000 * least_poll_us)


class Clocks(NamedTuple):
    """One reading of the system's clocks."""

    raw_ns: int
    monotonic_ns: int
    #: CLOCK_REALTIME minus CLOCK_MONOTONIC.
    step_ns: int
    error_ns: int = 0
    suspended_ns: int = 0

    @classmethod
    def now(cls) -> "Clocks":
        clocks = native.read_system()
        [(raw_ns, realtime_ns)] = clocks.pairs
        monotonic_ns = realtime_ns - clocks.step_ns
        return cls(raw_ns, monotonic_ns, clocks.step_ns, clocks.pair_ns, clocks.suspended_ns)

    @property
    def realtime_ns(self) -> int:
        return self.monotonic_ns + self.step_ns

    @property
    def slewed_ns(self) -> int:
        """How far slews and the frequency have moved the system clock since the boot."""
        return self.monotonic_ns - self.raw_ns


class Range(NamedTuple):
    """The least and the most that a quantity can be. It is empty if the least is more."""

    least: int
    most: int


_ANY_OSCILLATOR_PPB = Range(-TOLERANCE_PPB, TOLERANCE_PPB)


def _intersection(ranges: Sequence[Range]) -> Range:
    return Range(max(each.least for each in ranges), min(each.most for each in ranges))


def _hull(ranges: Sequence[Range]) -> Range:
    return Range(min(each.least for each in ranges), max(each.most for each in ranges))


class Fix(NamedTuple):
    """What one exchange proves about UTC, at two readings of CLOCK_MONOTONIC_RAW."""

    #: A time before the request left, and the most that UTC can have been then.
    before_raw_ns: int
    most_ns: int
    #: A time after the reply arrived, and the least that UTC can have been then.
    after_raw_ns: int
    least_ns: int
    #: What else is known of how much faster UTC runs than CLOCK_MONOTONIC_RAW.
    rates_ppb: Range | None = None

    @classmethod
    def of(cls, exchange: NtpExchange, before_raw_ns: int, after_raw_ns: int) -> "Fix":
        distance_ns = exchange.dispersion_ns + exchange.root_delay_ns // 2
        most_ns, least_ns = exchange.receive_ns + distance_ns, exchange.transmit_ns - distance_ns
        return cls(before_raw_ns, most_ns, after_raw_ns, least_ns)

    def utc_at(self, raw_ns: int, rates_ppb: Range) -> Range:
        """Return the range of UTC at a later time."""
        shortest_ns, longest_ns = raw_ns - self.after_raw_ns, raw_ns - self.before_raw_ns
        return Range(
            self.least_ns + shortest_ns + shortest_ns * rates_ppb.least // NS_PER_S,
            self.most_ns + longest_ns - (-longest_ns * rates_ppb.most // NS_PER_S),
        )

    def rates_since(self, earlier: "Fix") -> Range | None:
        """Return the range of UTC's mean rate since an earlier fix, or None if they overlap."""
        shortest_ns = self.before_raw_ns - earlier.after_raw_ns
        longest_ns = self.after_raw_ns - earlier.before_raw_ns
        if min(shortest_ns, longest_ns) <= 0:
            return None
        return Range(
            (self.least_ns - earlier.most_ns) * NS_PER_S // longest_ns - NS_PER_S,
            -((earlier.least_ns - self.most_ns) * NS_PER_S // shortest_ns) - NS_PER_S,
        )


def place_seen(
    exchange: NtpExchange, recent: Sequence[Clocks], steps_ns: Sequence[int]
) -> Fix | None:
    """Return the fix of an exchange that took place among recent readings of the clocks, or None.

    `steps_ns` has each `step_ns` that was read since timesyncd last gave another exchange. The
    exchange may have come before or after any step, so the fix allows for each order that fits.
    """
    first_ns, last_ns = steps_ns[0], steps_ns[-1]
    candidates_ns = {first_ns, *(each for each in steps_ns if each != last_ns)}
    error_ns = _STEP_ERROR_NS if exchange.step_ns else 0
    candidates_ns |= {last_ns - exchange.step_ns + each for each in (-error_ns, error_ns)}
    # timesyncd changes the clock's rate at an exchange, so the slew may turn round between two
    # readings. Before that it ran at much the same rate as in the intervals before.
    pairs = [(a, b) for a, b in pairwise(recent) if b.raw_ns > a.raw_ns]
    rates = [abs(b.slewed_ns - a.slewed_ns) / (b.raw_ns - a.raw_ns) for a, b in pairs[:-1]]
    rate = max(rates, default=TOLERANCE_PPB / 1e9)

    def raw_times(realtime_ns: int) -> list[int]:
        times_ns: list[int] = []
        for monotonic_ns in (realtime_ns - step_ns for step_ns in candidates_ns):
            for a, b in pairs:
                if a.monotonic_ns <= monotonic_ns <= b.monotonic_ns:
                    turn_ns = math.ceil(rate * (b.raw_ns - a.raw_ns)) + a.error_ns + b.error_ns
                    least_ns, most_ns = sorted((a.slewed_ns, b.slewed_ns))
                    times_ns += monotonic_ns - most_ns - turn_ns, monotonic_ns - least_ns + turn_ns
        return times_ns

    before_ns, after_ns = raw_times(exchange.origin_ns), raw_times(exchange.destination_ns)
    if not (before_ns and after_ns):
        return None
    return Fix.of(exchange, min(before_ns), min(max(after_ns), recent[-1].raw_ns))


def place_earlier(report: Report, now: Clocks, timex: Timex | None) -> Fix | None:
    """Return the fix of an exchange that nobody watched, or None if the clock was stepped since.

    The kernel has kept the frequency that it was given then, and has slewed the clock by some part
    of the offset. So the time since the exchange can be converted to CLOCK_MONOTONIC_RAW.
    """
    exchange = report.exchange
    # timesyncd chooses nanoseconds and marks the clock synchronised, and a step clears that mark.
    if timex is None or (timex.is_nano and not timex.synchronised):
        return None
    step_ns = exchange.step_ns
    if (step_ns and not timex.is_nano) or exchange.destination_ns + step_ns > now.realtime_ns:
        return None
    frequency_ppb = round(timex.frequency_ppb) + timex.tick_ppb
    # The jitter is the root of a seventh of the summed squares of the last eight offsets' distances
    # from one of them. So no two of them differ by more than the root of 14 times the jitter.
    offset_ns = exchange.offset_ns
    previous_ns = abs(offset_ns) + 4 * exchange.jitter_ns
    slews_ns = sorted((0, offset_ns))
    if exchange.is_spike:  # The kernel goes on slewing what is left of an earlier offset.
        slews_ns = [-previous_ns, previous_ns]
    elif step_ns:
        slews_ns = [step_ns - _STEP_ERROR_NS, step_ns + _STEP_ERROR_NS]

    def raw_time(realtime_ns: int, slew_ns: int) -> int:
        passed_ns = max(now.realtime_ns - realtime_ns - slew_ns, 0)
        return now.raw_ns - passed_ns * NS_PER_S // (NS_PER_S + frequency_ppb)

    before_ns = raw_time(exchange.origin_ns, slews_ns[0]) - now.error_ns
    fix = Fix.of(exchange, before_ns, raw_time(exchange.destination_ns, slews_ns[1]))
    # The jitter leaves out the first exchange. The previous one was at least half an interval
    # before this one, unless a step has reset the interval, or changes of the network brought on
    # a series of exchanges just after the boot.
    is_spaced = report.least_poll_ns < report.poll_ns <= 2 * before_ns
    if exchange.number < 3 or not is_spaced:
        return fix
    # The kernel leaves under a 32nd of an offset after one interval. A spike's is left whole, but
    # is less than its round trip.
    distance_ns = exchange.delay_ns + exchange.dispersion_ns
    left_ns = max(previous_ns // 32, min(previous_ns, 4 * distance_ns))
    # The old frequency's error gave the rest of this offset, but for the errors of both exchanges.
    # The kernel then changed the frequency by less than the offset for each interval.
    drift_ns = 2 * (abs(offset_ns) + left_ns + 3 * distance_ns) + abs(offset_ns)
    error_ppb = -(-drift_ns * NS_PER_S // report.poll_ns)
    return fix._replace(rates_ppb=Range(frequency_ppb - error_ppb, frequency_ppb + error_ppb))


class UtcRange:
    """The range of UTC at any reading of CLOCK_MONOTONIC_RAW, from the latest fixes.

    It assumes that the oscillator's frequency stays within WANDER_PPB of its mean between any two.
    """

    def __init__(self) -> None:
        self.fixes: deque[Fix] = deque(maxlen=_KEPT_FIXES)
        #: How much faster than CLOCK_MONOTONIC_RAW UTC may run.
        self.rates_ppb = self._possible_ppb = _ANY_OSCILLATOR_PPB

    def at(self, raw_ns: int) -> Range:
        return _intersection([fix.utc_at(raw_ns, self.rates_ppb) for fix in self.fixes])

    def add(self, fix: Fix, raw_ns: int) -> None:
        """Add a fix that was seen at `raw_ns`. If it contradicts the others, it replaces them."""
        self.fixes.append(fix)
        measured = [rates for each in self.fixes if (rates := fix.rates_since(each))]
        known = [each.rates_ppb for each in self.fixes if each.rates_ppb]
        wandering = [
            Range(least - WANDER_PPB, most + WANDER_PPB) for least, most in measured + known
        ]
        self.rates_ppb = _intersection([self._possible_ppb, *wandering])
        if all(least <= most for least, most in (self.rates_ppb, self.at(raw_ns))):
            return
        # Either a server's time has jumped, or the oscillator is worse than was assumed. Allow for
        # the second, until the next exchange tells.
        latest = wandering[len(measured) - 1 : len(measured)]
        self.rates_ppb = self._possible_ppb = _hull([_ANY_OSCILLATOR_PPB, *latest])
        self.fixes = deque([fix._replace(rates_ppb=None)], _KEPT_FIXES)


class Estimator:
    """Makes a reading from each report of timesyncd, and the clocks that were read around it."""

    def __init__(self) -> None:
        self._utc = UtcRange()
        self._recent: deque[Clocks] = deque(maxlen=64)
        #: When the previous report came, and each `step_ns` since it was asked for.
        self._reported_ns = 0
        self._steps_ns: list[int] = []
        self._last: NtpExchange | None = None
        #: The report in which the latest fix first appeared.
        self._followed: Report | None = None
        self._polls = 0

    def note(self, now: Clocks) -> None:
        """Keep a reading of the clocks. Call this at each poll that gets no report."""
        recent = self._recent
        if recent and abs(now.suspended_ns - recent[-1].suspended_ns) > _LEAST_SUSPENSION_NS:
            # CLOCK_MONOTONIC_RAW stood still, so only a later exchange is of any use.
            self._utc, self._followed = UtcRange(), None
            recent.clear()
        if recent and now.raw_ns - recent[-1].raw_ns > _RECENT_NS:
            recent.clear()
        recent.append(now)
        if now.step_ns not in self._steps_ns[-1:]:
            self._steps_ns.append(now.step_ns)

    def observe(
        self, report: Report, asked: Clocks, now: Clocks, timex: Timex | None
    ) -> UtcReading:
        """Return the reading at `now`, given a report that was asked for at `asked`."""
        self._steps_ns.append(asked.step_ns)
        self.note(now)
        exchange, steps_ns = report.exchange, self._steps_ns
        recent = [each for each in self._recent if each.raw_ns >= self._reported_ns - _RECENT_NS]
        self._steps_ns, self._reported_ns = [asked.step_ns, now.step_ns], now.raw_ns
        is_new, self._last = exchange != self._last and exchange.number > 0, exchange
        if exchange.number and not _is_possible(report):
            return _unknown(f"timesyncd's figures are impossible; {_SEE_STATUS}")
        if is_new:
            fix = place_seen(exchange, recent, steps_ns) or place_earlier(report, now, timex)
            if fix:
                self._utc.add(fix, now.raw_ns)
                self._followed = report
        if self._followed:
            return self._reading(self._followed, self._clock_rates(report, timex, is_new))
        if not exchange.number:
            return _unknown(f"timesyncd has had no answer from a server; {_SEE_STATUS}")
        return _unknown(
            "the clock may have been stepped since timesyncd's last exchange; wait for its next, "
            f"which is due within {report.poll_ns // NS_PER_S} s, or restart it"
        )

    def _clock_rates(self, report: Report, timex: Timex | None, is_new: bool) -> Range:
        """Return how much faster than CLOCK_MONOTONIC_RAW the system clock may run from now on."""
        rates_ppb = [round(timex.frequency_ppb) + timex.tick_ppb] if timex else []
        a, b = self._recent[-min(len(self._recent), 2)], self._recent[-1]
        if b.raw_ns > a.raw_ns:
            rates_ppb.append((b.slewed_ns - a.slewed_ns) * NS_PER_S // (b.raw_ns - a.raw_ns))
        # The slew of a new offset has yet to show.
        exchange, slew_ppb = report.exchange, 0
        if is_new and not (exchange.is_spike or exchange.step_ns):
            slew_ppb = exchange.offset_ns * _TIME_CONSTANTS_PER_POLL * NS_PER_S // report.poll_ns
        return Range(
            min(rates_ppb, default=0) + min(slew_ppb, 0),
            max(rates_ppb, default=0) + max(slew_ppb, 0),
        )

    def _reading(self, followed: Report, clock_ppb: Range) -> UtcReading:
        """Return the reading at the latest clocks."""
        now, exchange, utc_ppb = self._recent[-1], followed.exchange, self._utc.rates_ppb
        least_ns, most_ns = self._utc.at(now.raw_ns)
        correction_ns = (least_ns + most_ns) // 2 - now.realtime_ns
        radius_ns = -(-(most_ns - least_ns) // 2)
        delay_ns = min(max(exchange.delay_ns, 0), radius_ns)
        terms = UtcTerms(abs(correction_ns), radius_ns - delay_ns + now.error_ns, delay_ns)
        growth_ppb = max(clock_ppb.most - utc_ppb.least, utc_ppb.most - clock_ppb.least, WANDER_PPB)
        if min(terms) < 0 or max(terms) > _LARGEST_TERM_NS or growth_ppb >= NS_PER_S:
            return _unknown(
                f"the clock is over a day from timesyncd's server, or that server's time has "
                f"jumped; wait for the next exchange, or {_SEE_STATUS}"
            )
        state, reason = SyncState.SYNCHRONISED, ""
        if now.raw_ns - self._utc.fixes[-1].after_raw_ns > HOLDOVER_INTERVALS * followed.poll_ns:
            state, reason = SyncState.HOLDOVER, f"timesyncd's server does not answer; {_SEE_STATUS}"
        # Each poll measures the clock anew, so each is an update: no move stays unseen until the
        # next exchange.
        self._polls += 1
        return UtcReading(
            SyncStatus(_NAME, state, followed.server, exchange.stratum + 1),
            reason,
            terms,
            growth_ppb,
            correction_ns,
            update_id=self._polls,
            is_leap_announced=exchange.leap != 0,
        )


def _is_possible(report: Report) -> bool:
    """Return whether the report's figures are those of an exchange that timesyncd accepts."""
    exchange = report.exchange
    return (
        exchange.leap < _LEAP_UNSYNCHRONISED
        and exchange.stratum in _STRATA
        and exchange.delay_ns + exchange.dispersion_ns >= 0
        and report.poll_ns > 0
    )


class SystemBus:
    """A connection to D-Bus, on which every wait has a deadline.

    jeepney's own connection waits without limit for the bus's first answer, so this uses the parts
    that it is made of. jeepney is imported late, because commands import the registry of sources.
    """

    def __init__(self, path: str | None, deadline_s: float) -> None:
        """Connect to the socket at `path`, or else to the one that the environment names."""
        import jeepney.bus
        import jeepney.io.blocking

        address = path or jeepney.bus.find_system_bus()
        timeout_s = deadline_s - time.monotonic()
        self.socket: socket.socket = jeepney.io.blocking.prep_socket(address, timeout=timeout_s)
        self._parser, self._serial, self._has_name = jeepney.Parser(), 0, False

    def properties(self, deadline_s: float) -> dict[str, tuple[str, Any]]:
        """Return all of timesyncd's properties. The bus is told not to start it."""
        import jeepney

        if not self._has_name:
            self._has_name = bool(self._call(jeepney.message_bus.Hello(), "s", deadline_s))
        manager = jeepney.DBusAddress(_OBJECT, _BUS_NAME, f"{_BUS_NAME}.Manager")
        message = jeepney.Properties(manager).get_all()
        message.header.flags |= jeepney.MessageFlag.no_auto_start
        return dict(self._call(message, "a{sv}", deadline_s))

    def _call(self, message: Any, signature: str, deadline_s: float) -> Any:
        """Return the value that answers a message. Raises RequestRefused with an error's name."""
        from jeepney import HeaderFields

        self._serial += 1
        self._set_timeout(deadline_s)
        self.socket.sendall(message.serialise(serial=self._serial))
        left_bytes = MAX_REPLY_BYTES
        while left_bytes:
            self._set_timeout(deadline_s)
            if not (data := self.socket.recv(left_bytes)):
                raise ConnectionResetError("the bus closed the connection")
            left_bytes -= len(data)
            for reply in decode(self._parser, data):
                fields = reply.header.fields
                if fields.get(HeaderFields.reply_serial) != self._serial:
                    continue
                if HeaderFields.error_name in fields:
                    raise RequestRefused(fields[HeaderFields.error_name])
                if fields.get(HeaderFields.signature) != signature:
                    raise ValueError(f"its type is not {signature}")
                return reply.body[0]
        raise ValueError(f"it has over {MAX_REPLY_BYTES} bytes")

    def _set_timeout(self, deadline_s: float) -> None:
        if (left_s := deadline_s - time.monotonic()) <= 0:
            raise TimeoutError
        self.socket.settimeout(left_s)


def decode(parser: Any, data: bytes) -> list[Any]:
    """Feed bytes to jeepney's parser, and return the messages that they end. Raises ValueError."""
    try:
        return list(parser.feed(data))
    except (ValueError, LookupError, TypeError, AssertionError, RuntimeError, struct.error):
        raise ValueError("it is not a D-Bus message") from None


class Timesyncd:
    """The `UtcClient` for systemd-timesyncd.

    It keeps its connection, because the bus tells systemd and others of each new one.
    """

    def __init__(self, path: str | None) -> None:
        """`path` is the bus's socket. By default that is the system bus."""
        self._path, self._estimator = path, Estimator()
        self._bus: SystemBus | None = None

    def read(self, timeout_s: float) -> UtcReading:
        """Ask for the last exchange, and return the reading. Raises NoReply on a timeout."""
        deadline_s, asked = time.monotonic() + timeout_s, Clocks.now()
        try:
            self._bus = self._bus or SystemBus(self._path, deadline_s)
            report = parse(self._bus.properties(deadline_s))
        except RequestRefused as refusal:
            self._estimator.note(asked)
            return _unknown(_explain_refusal(printable(str(refusal))))
        except (TimeoutError, BlockingIOError):
            self._estimator.note(asked)
            self.close()
            raise NoReply(f"timesyncd gave no valid answer in time; {_SEE_STATUS}") from None
        # jeepney raises RuntimeError for an address that is not a Unix socket's.
        except (OSError, ValueError, RuntimeError) as error:
            self.close()
            bus = self._path or os.environ.get("DBUS_SYSTEM_BUS_ADDRESS") or _DEFAULT_PATH
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            return _unknown(
                printable(f"can't ask timesyncd by the D-Bus at {bus}: {cause}; ")
                + "start dbus.service, or set `address` in [utc] to the system bus's socket"
            )
        return self._estimator.observe(report, asked, Clocks.now(), read_timex())

    def close(self) -> None:
        if self._bus:
            self._bus.socket.close()
            self._bus = None


def _explain_refusal(name: str) -> str:
    """Return the cause and the fix of an error that the bus gave, from the error's name."""
    if name.endswith((".NameHasNoOwner", ".ServiceUnknown", ".NoReply")):
        return "systemd-timesyncd is not running; start it with `timedatectl set-ntp true`"
    return (
        f"the D-Bus refuses to ask timesyncd, with {name}; make `timedatectl show-timesync` work "
        "for phcsyncd's user"
    )


def _unknown(reason: str) -> UtcReading:
    """Return a reading with no bound, for the given reason."""
    return no_bound(_NAME, reason)


SOURCE = UtcSource(
    name=_NAME,
    program="systemd-timesyncd",
    is_present=lambda: os.path.isdir(_RUN_DIR),
    open=lambda settings: Timesyncd(settings.address),
    assumptions=(
        "The one NTP server that timesyncd follows is within its root distance of UTC. No second "
        "server checks it.",
        f"The oscillator is within {TOLERANCE_PPB // 1000} ppm of its nominal frequency, and its "
        f"frequency varies by at most {WANDER_PPB // 1000} ppm over {_KEPT_FIXES} exchanges.",
        "From the last exchange before phcsyncd started until that start, only timesyncd slewed "
        "the clock. That exchange was on schedule, and the one before had at most twice its root "
        "distance.",
    ),
    address=AddressKey(
        "For timesyncd it is the path of the system bus's socket, by default the one in "
        f"DBUS_SYSTEM_BUS_ADDRESS, or else {_DEFAULT_PATH}.",
        lambda path: check_socket_path(path, "the system bus", _DEFAULT_PATH),
    ),
)
