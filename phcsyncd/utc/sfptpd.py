"""Asks sfptpd how far the clock that it steers by PTP is from UTC.

sfptpd serves a buffer of its latest statistics on `metrics.sock`. This module reads them as JSON
lines, because the OpenMetrics form of the same buffer never names the grandmaster, and names the
clock only for the last entry of any servo. It only peeks, so other readers lose no entry.

Two files in sfptpd's state directory give the rest. `sync-instances` is written each second, and
has the selected instance and the present quality of its grandmaster. `state-INSTANCE` is written
each minute and at each change of state or alarms, and has the UTC offset and the leap flags.

The bound is the sum of the recent offsets, the one-way delay, the stated accuracy, and the drift
since the offset was measured. It applies to the instance's clock, which sfptpd keeps in UTC. If
that is a PHC, `daemon/utc_phc.py` measures its distance from the system clock, so sfptpd's servo
between the two need not be trusted.
"""

import io
import json
import math
import os
import re
import socket
import time
from collections import deque
from typing import NamedTuple

from phcsyncd.errors import printable
from phcsyncd.locations import sysfs_path
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.reading import (
    LOCKED_CLASS,
    WANDER_PPB,
    SteeredClock,
    SyncState,
    SyncStatus,
    UtcReading,
    UtcTerms,
    drift_ns,
    grandmaster_name,
    no_bound,
)
from phcsyncd.utc.source import AddressKey, ClientSettings, NoReply, UtcSource, check_socket_path

_NAME = "sfptpd"
_DEFAULT_PATH, _STATE_DIR = "/run/sfptpd/metrics.sock", "/var/lib/sfptpd"
_REQUEST = b"GET /peek/rt-stats.jsonl HTTP/1.1\r\nHost: localhost\r\n\r\n"
#: The most bytes that are read of a reply, and of a file. By default they have 120 kB and 1 kB.
MAX_REPLY_BYTES, MAX_FILE_BYTES = 4 << 20, 64 << 10
#: The greatest ages of the table of instances and of an instance's state.
_TABLE_AGE_S, _STATE_AGE_S = 5, 130
#: sfptpd reports the offset of the sample with the least delay among its last 8, from at most 10 s
#: before. A sample joins a Sync with a delay request that may be older. So the offset is taken to
#: date from this many updates before it was reported, or from this long before if that is later.
_LAG_UPDATES, _LAG_NS = 16, 12 * NS_PER_S
#: The bound covers the updates of this long, and at most this many.
_WINDOW_NS, _WINDOW_UPDATES = 30 * NS_PER_S, 8192
#: The clock's rate must have been measured over at least this long.
_LEAST_SPAN_NS = 4 * NS_PER_S
#: The instance is in holdover once its offset has not changed for this long.
_HOLDOVER_NS = 30 * NS_PER_S
#: An offset of this size may come from a change of the UTC offset, and gives no bound.
_JUMP_NS = NS_PER_S // 2
#: The alarms which say only that measurements have stopped. Any other gives no bound.
_LOST_MESSAGES = re.compile(r"no-(sync-pkts|follow-ups|p?delay-resp[a-z-]*|[rt]x-timestamps)")
_SEE_LOG = "see sfptpd's log"


class _NoBound(Exception):
    """There is no bound. The text is the reason, with a hint."""

    def __init__(self, reason: str, state: SyncState = SyncState.UNKNOWN) -> None:
        super().__init__(printable(reason))
        self.state = state


class Entry(NamedTuple):
    """The fields that are used from one of a PTP instance's statistics."""

    #: The clock that the instance steers, such as "system" or "phc0(eth0)".
    clock: str
    grandmaster: str
    offset_ns: float
    delay_ns: float
    frequency_ppb: float
    #: The part of the frequency with which the servo removes the offset.
    proportional_ppb: float


class Selected(NamedTuple):
    """The selected instance's row in `sync-instances`."""

    name: str
    state: str
    #: "locked" for a grandmaster of class 6 or 13.
    quality: str
    #: The grandmaster's accuracy and that of this host's stamps, to three digits. It may be inf.
    accuracy_ns: float
    steps_removed: int


class InstanceState(NamedTuple):
    """The fields that are used from the state file of a PTP instance that follows a master."""

    grandmaster: str
    clock_class: int
    is_tai: bool
    #: TAI minus UTC as sfptpd applies it, or 0 if the grandmaster does not announce it as valid.
    utc_offset_s: int
    is_leap_announced: bool
    is_peer_to_peer: bool
    alarms: list[str]


def parse_reply(reply: bytes) -> list[bytes]:
    """Return the lines in the body of a whole HTTP reply. Raises ValueError."""
    import http.client  # It is slow to import, and commands import the registry of sources.

    class Received:
        def makefile(self, mode: str) -> io.BytesIO:
            return io.BytesIO(reply)

    try:
        response = http.client.HTTPResponse(Received())  # type: ignore[arg-type]
        response.begin()
        if response.status != http.client.OK:
            raise ValueError(f"its HTTP status is {response.status}")
        return response.read().splitlines()
    except (http.client.HTTPException, OverflowError):
        raise ValueError("it is not a whole HTTP reply") from None


def parse_entry(line: bytes, instance: str) -> Entry | None:
    """Return a line's entry, or None if it is not the named instance's. Raises ValueError."""
    if not line.startswith(b'{"instance":"%s",' % instance.encode()):
        return None
    try:
        fields = json.loads(line)
        stats = fields["stats"]
        figures = [float(stats[key]) for key in ("offset", "one-way-delay", "freq-adj", "p-term")]
        entry = Entry(str(fields["clock-slave"]["name"]), str(stats["gm-id"]), *figures)
    except (LookupError, TypeError, OverflowError, RecursionError):
        raise ValueError("an entry lacks a figure") from None
    if not all(abs(figure) < 2**63 for figure in figures):
        raise ValueError("an entry has an impossible figure")
    return entry


def parse_table(text: str) -> Selected:
    """Return the selected instance from the text of `sync-instances`. Raises ValueError."""
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) == 13 and cells[2].endswith("*"):
            name, state = cells[2].removesuffix("*").strip(), cells[4].partition(" ")[0]
            if "/" not in name and name.isprintable():
                return Selected(name, state, cells[8], float(cells[9]), int(cells[11]))
    raise ValueError("no instance is selected")


def parse_state(text: str) -> InstanceState:
    """Return the fields of a state file. Raises ValueError, or _NoBound unless it follows PTP."""
    fields = dict(re.findall(r"(?m)^([a-z0-9-]+): (.*)$", text))
    try:
        _check_kind(fields["instance"], fields["state"])
        state = InstanceState(
            grandmaster=fields["grandmaster-id"],
            clock_class=int(fields["grandmaster-clock-class"]),
            is_tai=fields["timescale"] == "tai",
            utc_offset_s=int(fields["current-utc-offset"]),
            is_leap_announced=bool(int(fields["leap-59"]) or int(fields["leap-61"])),
            is_peer_to_peer=fields["delay-mechanism"] != "end-to-end",
            alarms=[alarm for alarm in fields["alarms"].split() if alarm != "none"],
        )
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None
    if not re.fullmatch(r"([0-9a-f]{4}:){3}[0-9a-f]{4}", state.grandmaster):
        raise ValueError("its grandmaster-id is not a clock's identity")
    return state


def _check_kind(name: str, state: str) -> None:
    """Raise _NoBound unless a state file's `state` is that of a PTP instance with a master."""
    if state.startswith("ptp-slave"):
        return
    if state.startswith(("freerun", "ptp-master")):
        raise _NoBound(
            f"sfptpd has selected {name}, which follows only this host's own clock; give it a PTP "
            f"grandmaster, or {_SEE_LOG}",
            SyncState.LOCAL,
        )
    if state.startswith("ptp-"):
        raise _NoBound(f"sfptpd's {name} is not locked to a grandmaster; {_SEE_LOG}")
    if state.startswith("ntp-"):
        raise _NoBound(
            f"sfptpd has selected {name}, and reports no error for NTP; with chronyd, set [utc] "
            'source to "auto" or "chrony"'
        )
    raise _NoBound(
        f"sfptpd has selected {name}, in the state {state}, and reports no error for such a "
        "reference; for a bound, have it follow a PTP grandmaster"
    )


class _DatedEntry(NamedTuple):
    """An entry with a new measurement, which sfptpd made between two CLOCK_MONOTONIC_RAW times."""

    entry: Entry
    earliest_ns: int
    latest_ns: int


class Measurements:
    """The recent measurements of one instance, dated by the polls between which each appeared.

    An entry's own time is no use, since it is in an unnamed zone and on a clock that is stepped.
    """

    def __init__(self) -> None:
        self.recent: deque[_DatedEntry] = deque(maxlen=_WINDOW_UPDATES)
        #: How many polls have found a new measurement.
        self.count = 0
        self._instance = ""
        self._last: Entry | None = None
        self._lines: set[bytes] = set()
        self._asked_ns: int | None = None

    def observe(self, instance: str, lines: list[bytes], asked_ns: int, now_ns: int) -> bool:
        """Take in a reply's new entries, and return whether any has an offset that is a jump."""
        known, self._lines = self._lines, set(lines)
        earliest_ns, self._asked_ns = self._asked_ns, asked_ns
        if instance != self._instance:
            self._instance, self._last = instance, None
            self.recent.clear()
        entries = [e for line in lines if line not in known and (e := parse_entry(line, instance))]
        is_updated = False
        for entry in entries:
            last, self._last = self._last, entry
            is_same = last and (last.clock, last.grandmaster) == (entry.clock, entry.grandmaster)
            # A delay of 0 shows that the servo was reset, and has yet to measure anything.
            if not is_same or entry.delay_ns == 0 or abs(entry.offset_ns) >= _JUMP_NS:
                self.recent.clear()
            # An entry is also made when an alarm changes, and then repeats the offset.
            elif last and entry.offset_ns != last.offset_ns and earliest_ns is not None:
                self.recent.append(_DatedEntry(entry, earliest_ns, now_ns))
                is_updated = True
        self.count += is_updated
        recent = self.recent
        while len(recent) > 2 and recent[-1].latest_ns - recent[1].latest_ns > _WINDOW_NS:
            recent.popleft()
        return any(abs(entry.offset_ns) >= _JUMP_NS for entry in entries)

    @property
    def measured_ns(self) -> int:
        """The earliest that the latest offset can have been measured."""
        measured_ns = self.recent[-1].earliest_ns - _LAG_NS
        if len(self.recent) < _LAG_UPDATES:
            return measured_ns
        return max(measured_ns, self.recent[-_LAG_UPDATES].earliest_ns)


def interpret(
    selected: Selected, state: InstanceState, updates: Measurements, now_ns: int, *, has_extra: bool
) -> UtcReading:
    """Return the reading at the CLOCK_MONOTONIC_RAW time `now_ns`. Raises _NoBound."""
    name = grandmaster_name(state.grandmaster.replace(":", ""))
    _check_grandmaster(selected, state, name, has_extra)
    recent = updates.recent
    span_ns = updates.measured_ns - recent[0].latest_ns if recent else 0
    if span_ns < _LEAST_SPAN_NS:
        reason = (
            f"sfptpd's {selected.name} has yet to give offsets below 0.5 s for long enough; if "
            f"that lasts a minute, {_SEE_LOG}"
        )
        return no_bound(_NAME, reason, is_starting=True)
    clocks, grandmasters, offsets_ns, delays_ns, frequencies_ppb, pulls_ppb = zip(
        *(update.entry for update in recent), strict=True
    )
    if grandmasters[-1] != state.grandmaster:
        raise _NoBound("sfptpd has changed its grandmaster; wait a minute for its state file")
    if max(delays_ns) <= 0:
        raise _NoBound("sfptpd's one-way delay is not above 0; check its ptp_rx and tx_latency")
    # The offsets show the clock's mean rate, and the servo has varied the rate around that.
    drift_ppb = (max(offsets_ns) - min(offsets_ns)) * NS_PER_S / span_ns
    steering_ppb = max(frequencies_ppb) - min(frequencies_ppb) + abs(pulls_ppb[-1])
    growth_ppb = WANDER_PPB + math.ceil(drift_ppb + steering_ppb)
    if growth_ppb >= NS_PER_S or max(delays_ns) > NS_PER_S:
        raise _NoBound(f"sfptpd's figures are impossible, or over a second; {_SEE_LOG}")
    grown_ns = drift_ns(growth_ppb, now_ns - updates.measured_ns)
    terms = UtcTerms(
        offset_ns=math.ceil(max(map(abs, offsets_ns))),
        dispersion_ns=math.ceil(selected.accuracy_ns * 1.005) + grown_ns,
        delay_ns=math.ceil(max(delays_ns)),
    )
    sync_state, reason = SyncState.SYNCHRONISED, ""
    if state.alarms or now_ns - recent[-1].latest_ns > _HOLDOVER_NS:
        sync_state = SyncState.HOLDOVER
        reason = f"sfptpd's measurements of {name} have stopped; {_SEE_LOG}"
    return UtcReading(
        SyncStatus(_NAME, sync_state, name, state.clock_class),
        reason,
        terms,
        growth_ppb,
        update_id=updates.count,
        steered=_steered(clocks[-1]),
        announced_offset_s=state.utc_offset_s,
        is_leap_announced=state.is_leap_announced,
    )


def _check_grandmaster(
    selected: Selected, state: InstanceState, name: str, has_extra: bool
) -> None:
    """Raise _NoBound unless the instance follows a grandmaster whose time gives a bound to UTC."""
    if selected.state != "slave":
        raise _NoBound(f"sfptpd's {selected.name} is not locked to a grandmaster; {_SEE_LOG}")
    if faults := [alarm for alarm in state.alarms if not _LOST_MESSAGES.fullmatch(alarm)]:
        raise _NoBound(f"sfptpd's {selected.name} has the alarm {faults[0]}; {_SEE_LOG}")
    if selected.quality != "locked" or state.clock_class != LOCKED_CLASS:
        quality = state.clock_class if selected.quality == "locked" else selected.quality
        raise _NoBound(f"grandmaster {name} has class {quality}, not 6; check its reference")
    if not 0 <= selected.accuracy_ns <= 20 * NS_PER_S:
        raise _NoBound(f"grandmaster {name} states no accuracy; set its clockAccuracy")
    if not state.is_tai:
        raise _NoBound(f"grandmaster {name} does not announce ptpTimescale; check its settings")
    if state.utc_offset_s == 0:
        raise _NoBound(f"grandmaster {name} announces no valid UTC offset; check its settings")
    if (selected.steps_removed > 1 or state.is_peer_to_peer) and not has_extra:
        raise _NoBound(
            f"sfptpd measures only the last link of the path from grandmaster {name}; set "
            "`extra_ns` in [utc] to the most error that the switches before it may add"
        )


def _steered(clock: str) -> SteeredClock | None:
    """Return the PHC that sfptpd calls `clock`, or None for the system clock. Raises _NoBound."""
    if clock == "system":
        return None
    if not (found := re.match(r"phc([0-9]{1,9})\b", clock)):
        raise _NoBound(
            f"sfptpd's name for its clock, {clock}, has no PHC's number; let the long name in its "
            "clock_display_fmts begin with phc%P"
        )
    folder = sysfs_path("class", "ptp", f"ptp{found[1]}")
    device = os.path.realpath(os.path.join(folder, "device"))
    try:
        is_only = len(os.listdir(os.path.join(device, "ptp"))) == 1
    except OSError:
        is_only = False
    if not is_only:
        raise _NoBound(
            f"sfptpd steers {clock}, which is missing or is not its device's only PHC; "
            f"check that phcsyncd can see {folder}"
        )
    return SteeredClock(device=os.path.basename(device))


class Sfptpd:
    """The `UtcClient` for sfptpd."""

    def __init__(self, path: str, *, has_extra: bool) -> None:
        """`has_extra` says that the config's `extra_ns` covers the path before the last link."""
        self._path, self._has_extra = path, has_extra
        self._updates = Measurements()
        #: The connection of a request whose reply has not been read to its end.
        self._link: socket.socket | None = None
        #: When the state file that was there at the last jump of the offset had been written.
        self._outdated_ns: int | None = None

    def read(self, timeout_s: float) -> UtcReading:
        """Ask for the statistics, and return the reading. Raises NoReply on a timeout."""
        try:
            return self._read(time.monotonic() + timeout_s)
        except _NoBound as cause:
            return UtcReading(SyncStatus(_NAME, cause.state), str(cause))
        except ValueError as error:
            cause_text = printable(f"{self._path} or its state files: {error}")
            return no_bound(_NAME, f"can't read sfptpd's {cause_text}; use sfptpd 3.9 or later")

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _read(self, deadline_s: float) -> UtcReading:
        asked_ns = raw_ns()
        lines = parse_reply(self._ask(deadline_s))
        beside = os.path.dirname(self._path)
        folder = beside if os.path.exists(f"{beside}/sync-instances") else _STATE_DIR
        selected = parse_table(_read_file(f"{folder}/sync-instances", _TABLE_AGE_S)[0])
        text, written_ns = _read_file(f"{folder}/state-{selected.name}", _STATE_AGE_S)
        state = parse_state(text)
        now_ns = raw_ns()
        if self._updates.observe(selected.name, lines, asked_ns, now_ns):
            self._outdated_ns = written_ns
        reading = interpret(selected, state, self._updates, now_ns, has_extra=self._has_extra)
        if reading.sync_status.state.has_bound and written_ns == self._outdated_ns:
            raise _NoBound(
                "sfptpd's offset has jumped, perhaps with the UTC offset; wait a minute for its "
                "state file"
            )
        return reading

    def _ask(self, deadline_s: float) -> bytes:
        """Return the whole reply to a new request. Raises NoReply, ValueError or _NoBound.

        sfptpd does not ignore SIGPIPE, and serves only two connections. So a connection whose reply
        is late stays open, and the next is made only once that reply has ended.
        """
        try:
            if self._link:
                self._receive(self._link, deadline_s)
            self._link = link = socket.socket(socket.AF_UNIX)
            link.setblocking(False)
            link.connect(self._path)
            link.sendall(_REQUEST)
            link.shutdown(socket.SHUT_WR)
            return self._receive(link, deadline_s)
        except (TimeoutError, BlockingIOError) as error:
            if isinstance(error, BlockingIOError):
                self.close()
            raise NoReply(
                f"sfptpd at {printable(self._path)} gave no valid answer in time; check that it "
                "runs, and that other programs do not hold both of its connections"
            ) from None
        except OSError as error:
            self.close()
            raise _NoBound(_explain_failure(error, self._path)) from None

    def _receive(self, link: socket.socket, deadline_s: float) -> bytes:
        """Read a connection to its end, and close it. Raises TimeoutError at the deadline."""
        reply = bytearray()
        while (left_s := deadline_s - time.monotonic()) > 0:
            link.settimeout(left_s)
            reply += (data := link.recv(1 << 18))
            if len(reply) > MAX_REPLY_BYTES:
                raise _NoBound(
                    f"sfptpd's reply has over {MAX_REPLY_BYTES} bytes; lower its "
                    "openmetrics_rt_stats_buf"
                )
            if not data:
                self.close()
                return bytes(reply)
        raise TimeoutError


def _read_file(path: str, age_s: int) -> tuple[str, int]:
    """Return a file's text and when it was written. Raises _NoBound if it is older than `age_s`."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1) or b""
            written_ns = os.fstat(file.fileno()).st_mtime_ns
    except OSError as error:
        raise _NoBound(
            f"can't read {path}: {error.strerror}; let phcsyncd read it, and make sfptpd's "
            f"state_path {_STATE_DIR} or the directory of its socket"
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has over {MAX_FILE_BYTES} bytes")
    if abs(time.time_ns() - written_ns) > age_s * NS_PER_S:
        raise _NoBound(
            f"sfptpd has not written {path} within {age_s} s; if that lasts, leave its "
            "reporting_intervals at their defaults, and check its state_path"
        )
    return data.decode(errors="replace"), written_ns


def _explain_failure(error: OSError, path: str) -> str:
    """Return the cause and the fix of a failure to ask the sfptpd at `path`."""
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return (
            f"no sfptpd listens at {path}; start version 3.9 or later with `openmetrics_unix on`, "
            "or set `address` in [utc] to its socket"
        )
    if isinstance(error, PermissionError):
        return (
            f"phcsyncd may not write to {path}; add `ExecStartPost=chgrp phcsyncd {path}` and "
            f"`ExecStartPost=chmod g+w {path}` to sfptpd's unit"
        )
    return f"can't ask sfptpd at {path}: {error.strerror or error}; check `address` in [utc]"


def _open(settings: ClientSettings) -> Sfptpd:
    return Sfptpd(settings.address or _DEFAULT_PATH, has_extra=settings.has_extra)


SOURCE = UtcSource(
    name=_NAME,
    program="sfptpd",
    is_present=lambda: os.path.isdir(os.path.dirname(_DEFAULT_PATH)),
    open=_open,
    assumptions=(
        "The grandmaster is within the accuracy that it announces. Its class 6 is taken to mean "
        "that its time is traceable, because sfptpd does not report that flag.",
        "sfptpd's `mpd_filter_size` and the `fir_filter_size` of its PTP instance are at most "
        "their defaults, 8 and 1, and it measures the delay at least every 2 s.",
        f"The oscillator's frequency stays within {WANDER_PPB // 1000} ppm of its mean over the "
        f"last {_WINDOW_NS // NS_PER_S} s of measurements.",
    ),
    address=AddressKey(
        f"For sfptpd it is the path of the metrics socket, by default {_DEFAULT_PATH}.",
        lambda path: check_socket_path(path, "sfptpd", _DEFAULT_PATH),
    ),
)
