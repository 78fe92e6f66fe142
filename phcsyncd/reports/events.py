"""Makes the one list of a host's events, which `history events`, `info` and `plot` all use.

`read_device` runs `clock_detector.py` over one device's segments. `merge_events` adds the
UTC history's detector, and merges all the logs boot by boot. An event that several detectors found
is listed once, as the most precise of them reported it.

`list_events` does both for each selected host, and adds notes on the times for which the history
lacks a source, so that an empty list is not taken for a quiet host.
"""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.history.boots import Uptime, check_not_concurrent, origin_in
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import SelectedHost, device_named
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.reports.clock_detector import detect_in_clock
from phcsyncd.reports.detectors import (
    LEAST_GAP_NS,
    DetectorLog,
    EventKind,
    HistoryEvent,
    SegmentSink,
)
from phcsyncd.reports.selection import (
    EMPTY_SPAN,
    RECORDING_LAG_NS,
    Selection,
    is_single_state_dir,
    no_history_message,
)
from phcsyncd.reports.slews import THRESHOLD_BLOCK_NS
from phcsyncd.reports.utc_detector import UtcDetector, detect_in_utc, status_change
from phcsyncd.units import NS_PER_S, format_iso_ms
from phcsyncd.utc.reading import SyncStatus

_NO_UTC = (
    "this history has no UTC part{}, so it can't tell the time source's state or reference, and "
    "it may miss a restart"
)
#: The UTC part may end this long before the clocks' segments do, because the daemon writes it only
#: every 8 s while no time daemon is asked.
_UTC_LAG_NS = 10 * NS_PER_S
_NO_CLOCKS = (
    "this history has no clock's segments{}, so it can't tell resets, and it gives steps and slews "
    "only roughly"
)


#: Two detectors' times for one step may differ by this much, beyond the ranges that they give.
_STEP_SLACK_NS = 10**8


class EventList(NamedTuple):
    """One host's events in order, with what is needed to say how complete the list is."""

    events: list[HistoryEvent]
    #: The times that the clocks' history and the UTC history cover, in or near the span.
    clocks_span_ns: range | None
    utc_span_ns: range | None
    #: The synchronisation status, if it never changed in the span.
    sync_status: SyncStatus | None


class HostEvents(NamedTuple):
    """One host's events, with notes for the user on what the list can't show."""

    host: SelectedHost
    events: list[HistoryEvent]
    notes: list[str]
    #: Whether the host has neither an event nor a record in the span.
    is_empty: bool


def list_events(selection: Selection, warn: Warn) -> list[HostEvents]:
    """Return the events of each selected host, for `history events`."""
    history, hosts = selection.open(warn)
    if not any(host.paths for host in hosts):
        raise Error(no_history_message(history.paths))
    return [_host_events(history, host, selection, warn) for host in hosts]


def check_not_empty(hosts: Iterable[HostEvents]) -> None:
    """Raise `Error` if nothing is recorded in the span, where "no events" would be misleading."""
    if all(host.is_empty for host in hosts):
        raise Error(EMPTY_SPAN)


def _host_events(
    history: History, host: SelectedHost, selection: Selection, warn: Warn
) -> HostEvents:
    """Find one host's events, and write the notes that go with them."""
    if host.names:
        devices = [
            (host.label(name), device_named(history, name, warn).runs) for name in host.names
        ]
    else:
        named = host.listed_clocks().items()
        devices = [(name, runs) for name, own in named for runs in group_by_identity(own)]
    span_ns, until_ns = selection.span_ns, selection.until_ns
    is_state_dir = is_single_state_dir(host.paths)
    clocks = [read_device(name, runs, span_ns, warn) for name, runs in devices]
    event_list = merge_events(clocks, host.utc, span_ns, is_state_dir)
    clocks_span_ns, utc_span_ns = (
        _intersection(each, span_ns) for each in (event_list.clocks_span_ns, event_list.utc_span_ns)
    )
    if is_state_dir:  # a running daemon's history should reach the present
        until_ns = min(until_ns or 2**63, time.time_ns())
    notes = list(_notes(event_list, clocks_span_ns, utc_span_ns, selection.since_ns, until_ns))
    return HostEvents(
        host,
        event_list.events,
        notes,
        is_empty=not (event_list.events or clocks_span_ns or utc_span_ns),
    )


def _intersection(recorded_ns: range | None, span_ns: range) -> range | None:
    """Return the part of a recorded range that lies in a span, or None if there is none."""
    if recorded_ns is None:
        return None
    start_ns, stop_ns = max(recorded_ns.start, span_ns.start), min(recorded_ns.stop, span_ns.stop)
    return range(start_ns, stop_ns) if start_ns < stop_ns else None


def _notes(
    event_list: EventList,
    clocks_span_ns: range | None,
    utc_span_ns: range | None,
    since_ns: int | None,
    until_ns: int | None,
) -> Iterator[str]:
    """Yield a note for each part of the span in which a source of events is missing.

    `clocks_span_ns` and `utc_span_ns` are the parts of the span that the two sources cover. The
    last note gives the synchronisation status if that never changed, since no event then shows it.
    """
    recorded_spans_ns = [
        source_span_ns for source_span_ns in (clocks_span_ns, utc_span_ns) if source_span_ns
    ]
    if not recorded_spans_ns:
        yield from ["nothing is recorded in that span"] * (not event_list.events)
        return
    first_ns, last_ns = (
        min(times.start for times in recorded_spans_ns),
        max(times.stop for times in recorded_spans_ns),
    )
    if since_ns is not None and first_ns - since_ns > RECORDING_LAG_NS:
        yield f"nothing is recorded before {format_iso_ms(first_ns)}"
    if until_ns is not None and until_ns - last_ns > RECORDING_LAG_NS:
        last = format_iso_ms(last_ns)
        yield f"nothing is recorded after {last}; see whether phcsyncd was running"
    sources = (utc_span_ns, _NO_UTC, _UTC_LAG_NS), (clocks_span_ns, _NO_CLOCKS, RECORDING_LAG_NS)
    for source_span_ns, text, lag_ns in sources:
        if not source_span_ns:
            yield text.format(" for that span")
            continue
        if source_span_ns.start - first_ns > RECORDING_LAG_NS:
            yield text.format(f" before {format_iso_ms(source_span_ns.start)}")
        if last_ns - source_span_ns.stop > lag_ns:
            yield text.format(f" after {format_iso_ms(source_span_ns.stop)}")
    if utc_span_ns and event_list.sync_status:
        since, until = format_iso_ms(utc_span_ns.start), format_iso_ms(utc_span_ns.stop)
        yield f"wherever it is recorded from {since} to {until}, UTC was {event_list.sync_status}"


# Reading and merging


class DeviceLogs(NamedTuple):
    """What the detector found in one device's segments, with a log for each boot."""

    logs: list[DetectorLog]
    is_phc: bool


def group_by_identity(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    """Group one clock's runs by their device's identity, for `read_device`."""
    devices: dict[str, list[StoredRun]] = {}
    for run in runs:
        devices.setdefault(run.description.identity, []).append(run)
    return list(devices.values())


def read_device(
    name: str,
    runs: Sequence[StoredRun],
    span_ns: range,
    warn: Warn,
    sink: SegmentSink | None = None,
) -> DeviceLogs:
    """Run the detector over one device's runs. `sink` also gets every segment that is read.

    The device's own events are given `name`, whatever it was called when they happened.
    """
    logs = detect_in_clock(runs, _with_margin(span_ns), warn, sink)
    for log in logs:
        log.timed_events = [
            (time_ns, event._replace(clock=name) if event.clock else event)
            for time_ns, event in log.timed_events
        ]
    return DeviceLogs(logs, runs[-1].description.is_phc)


def _with_margin(span_ns: range) -> range:
    """Return the span to read. A slew is judged by the rate and the steering on either side."""
    return range(span_ns.start - THRESHOLD_BLOCK_NS, min(span_ns.stop + THRESHOLD_BLOCK_NS, 2**63))


@dataclass
class _BootLogs:
    """The logs of all detectors for one boot."""

    #: The clocks' logs. The one that shows the system clock's rate best comes first.
    clocks: list[DetectorLog] = field(default_factory=list)
    utc: UtcDetector | None = None

    @property
    def logs(self) -> list[DetectorLog]:
        return self.clocks + ([self.utc.log] if self.utc else [])

    @property
    def first_ns(self) -> int:
        return min(log.first_ns for log in self.logs)

    @property
    def corrected_first_ns(self) -> int:
        """The boot's first time, corrected by later steps, as its clock may have begun wrong."""
        return min(log.first_ns + log.stepped_ns for log in self.logs)

    @property
    def last_ns(self) -> int:
        return max(log.last_ns for log in self.logs)


def merge_events(
    devices: Iterable[DeviceLogs], utc: UtcHistory, span_ns: range, is_one_host: bool
) -> EventList:
    """Return a host's events in a span, each once, from its devices' logs and its UTC history.

    Reboots, and changes of status across them, are found here. Boots that overlap raise
    `SeveralHosts`, unless `is_one_host` says that all the data is known to be one host's.
    """
    by_id: dict[str, _BootLogs] = collections.defaultdict(_BootLogs)
    # A PHC is itself steered, which blurs what its segments show of the system clock's rate.
    for device in sorted(devices, key=lambda device: device.is_phc):
        for log in device.logs:
            by_id[log.boot_id].clocks.append(log)
    for detector in detect_in_utc(utc, _with_margin(span_ns)):
        by_id[detector.log.boot_id].utc = detector
    boots = sorted(by_id.values(), key=lambda boot: boot.last_ns)

    found: list[HistoryEvent] = []
    earlier, sync_status = None, None
    for boot in boots:
        has_id = bool(boot.logs[0].boot_id)
        if earlier and has_id:
            found.append(_reboot_event(earlier, boot, is_one_host))
        streams = _event_streams(boot)
        if boot.utc and boot.utc.first_status_period:
            # A change of status since the previous boot goes first in the UTC detector's stream.
            streams[-1][:0] = filter(
                None, [status_change(sync_status, boot.utc.first_status_period)]
            )
            sync_status = boot.utc.sync_status
        found += _in_span(list(_merge_streams(streams)), span_ns)
        earlier = boot if has_id else earlier
    found = [event for event in found if event.kind != EventKind.REBOOT or _touches(event, span_ns)]
    clocks = [log for boot in boots for log in boot.clocks]
    detectors = [boot.utc for boot in boots if boot.utc]
    # Only a change of state or reference has an `after`.
    is_steady = not any(event.after for each in detectors for _, event in each.log.timed_events)
    return EventList(
        found,
        _recorded_span(clocks),
        _recorded_span([detector.log for detector in detectors]),
        sync_status if is_steady and len({each.sync_status for each in detectors}) == 1 else None,
    )


def _recorded_span(logs: Sequence[DetectorLog]) -> range | None:
    """Return the range from the earliest to the latest time in some logs, or None for no logs."""
    ends_ns = [
        time_ns
        for log in logs
        for times_ns in (*log.recorded, range(log.first_ns, log.last_ns))
        for time_ns in (times_ns.start, times_ns.stop)
    ]
    return range(min(ends_ns), max(ends_ns) + 1) if ends_ns else None


def _uptime(boot: _BootLogs, is_one_host: bool) -> Uptime:
    """Return the time in which a boot ran by both readings of its start."""
    boot_id, since_ns = boot.logs[0].boot_id, max(boot.first_ns, boot.corrected_first_ns)
    return Uptime(since_ns, boot.last_ns, boot_id, origin_in(boot_id, is_one_host))


def _reboot_event(earlier: _BootLogs, boot: _BootLogs, is_one_host: bool) -> HistoryEvent:
    """Return the reboot between two boots. Its size is None if the boots seem to overlap."""
    down_ns = boot.corrected_first_ns - earlier.last_ns
    check_not_concurrent(_uptime(each, is_one_host) for each in (earlier, boot))
    until_ns = earlier.last_ns + max(down_ns, 0)
    return HistoryEvent(
        EventKind.REBOOT, earlier.last_ns, until_ns, down_ns if down_ns >= 0 else None
    )


def _touches(event: HistoryEvent, span_ns: range) -> bool:
    """Return whether an event overlaps a span, or is a step into the span."""
    is_stepped_in = event.is_step and event.until_ns + (event.size_ns or 0) in span_ns
    ends_ns = event.since_ns, event.until_ns
    return is_stepped_in or (min(ends_ns) < span_ns.stop and max(ends_ns) >= span_ns.start)


def _in_span(events: list[HistoryEvent], span_ns: range) -> list[HistoryEvent]:
    """Return the events in a span, and those while the clock was stepped out of it and back."""
    steps = [i for i, event in enumerate(events) if event.is_step and _touches(event, span_ns)]
    between = range(steps[0], steps[-1]) if steps else ()
    return [event for i, event in enumerate(events) if i in between or _touches(event, span_ns)]


def _event_streams(boot: _BootLogs) -> list[list[HistoryEvent]]:
    """Return each detector's events in order, without those that a better source can judge.

    A slew or an uncertain step is left to the best clock that was recorded at the time. A clock's
    guess at a restart is left to the UTC history, and so is a clock's gap that the whole host had.
    Certain steps remain in every stream, for `_merge_streams` to match.
    """
    utc = boot.utc.log.in_order() if boot.utc else []
    restarts = [event for event in utc if event.kind == EventKind.RESTART]
    gaps = [event for event in utc if event.kind == EventKind.GAP]
    polled = [boot.utc.polled] if boot.utc else []

    def is_needed(event: HistoryEvent, better: Sequence[DetectorLog]) -> bool:
        if event.kind == EventKind.SLEW or (event.is_step and event.is_uncertain):
            return not _was_recorded(event, better)
        if event.kind == EventKind.RESTART and event.size_ns is None:
            is_duplicate = any(_overlap(event, other, LEAST_GAP_NS) for other in restarts)
            return not (is_duplicate or _was_recorded(event, polled))
        is_clocks_gap = event.kind == EventKind.GAP and event.clock
        return not (is_clocks_gap and any(_is_same_gap(event, gap) for gap in gaps))

    streams = []
    for number, log in enumerate(boot.logs):
        streams.append(
            [event for event in log.in_order() if is_needed(event, boot.clocks[:number])]
        )
        restarts += [event for event in streams[-1] if event.kind == EventKind.RESTART]
    return streams


def _was_recorded(event: HistoryEvent, logs: Sequence[DetectorLog]) -> bool:
    """Return whether any of the logs has data at either end of an event.

    One end is enough, because a step may put the other at a time that the clock never showed.
    """
    ends_ns = event.since_ns, event.until_ns
    return any(ns in times for log in logs for times in log.recorded for ns in ends_ns)


def _overlap(a: HistoryEvent, b: HistoryEvent, slack_ns: int) -> bool:
    """Return whether two events overlap, or are at most `slack_ns` apart."""
    return max(a.since_ns, b.since_ns) - min(a.until_ns, b.until_ns) <= slack_ns


def _is_same_gap(gap: HistoryEvent, host_gap: HistoryEvent) -> bool:
    """Return whether a clock's gap is explained by a gap of the host.

    The clock's gap may be a little longer, as sampling resumes shortly after the daemon starts.
    """
    assert gap.size_ns and host_gap.size_ns
    return _overlap(gap, host_gap, 0) and gap.size_ns <= host_gap.size_ns + 2 * LEAST_GAP_NS


def _merge_streams(streams: Sequence[list[HistoryEvent]]) -> Iterator[HistoryEvent]:
    """Merge the streams in order of time, and yield only the most precise report of each step.

    Times rise only between steps. So when one stream reaches a step, every other stream that has
    the same step is first advanced to it, and all pass it together.
    """
    queues = [collections.deque(stream) for stream in streams]
    while queues := [queue for queue in queues if queue]:
        earliest = min(queues, key=lambda queue: queue[0].time_ns)
        event = earliest.popleft()
        duplicates = [event]
        for queue in queues if event.is_step else ():
            leading = list(itertools.takewhile(lambda event: not event.is_step, queue))
            if queue is earliest or len(leading) == len(queue):
                continue
            if _overlap(event, queue[len(leading)], _STEP_SLACK_NS):
                yield from (queue.popleft() for _ in leading)
                duplicates.append(queue.popleft())
        yield min(duplicates, key=_imprecision)


def _imprecision(step: HistoryEvent) -> tuple[bool, bool, int]:
    """Return a sort key that puts the most precise report of a step first."""
    return step.size_ns is None, step.is_estimate, step.until_ns - step.since_ns
