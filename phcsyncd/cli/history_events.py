import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from phcsyncd.cli import history_options as shared
from phcsyncd.cli import show
from phcsyncd.cli.history_options import GRACE_NS, moment
from phcsyncd.cli.options import json_option
from phcsyncd.errors import Error, printable
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import SelectedHost, device_named, select_hosts
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.reports.detections import Happening, Kind
from phcsyncd.reports.events import Events, events
from phcsyncd.reports.summary import EMPTY_SPAN
from phcsyncd.units import format_bound, format_elapsed
from phcsyncd.utc.reading import SyncStatus

_SIZED = {
    Kind.STEP: "the system clock was stepped {way} by {size}",
    Kind.LEAP_SECOND: "a leap second set the system clock {way}",
    Kind.SLEW: "the system clock was slewed {way} for {lasted}, at up to {rate}",
    Kind.RESET: "the counter was reset, or jumped {way}",
    Kind.PHC_STEP: "the PHC was stepped {way} by about {size}",
    Kind.RESTART: "phcsyncd was restarted, and watched nothing for {size}",
    Kind.GAP: "no reading is recorded for {size}",
    Kind.REBOOT: "the host was rebooted, and nothing is recorded for {size}",
}
_UNSIZED = {
    Kind.STEP: "the system clock was stepped; the history does not hold how far",
    Kind.RESTART: "phcsyncd was restarted, or opened a clock's files anew",
    Kind.REBOOT: "the host was rebooted, and came up with its clock behind",
}
_LASTING = "the system clock's rate changed by up to {rate}, and was not back {lasted} later"
_DOUBTS = {
    Kind.STEP: ", or slewed as far within {lasted}",
    Kind.SLEW: "; or it was stepped as far",
    Kind.RESET: ", at some time in the next {lasted}",
    Kind.PHC_STEP: " in the next {lasted}; or the system clock was stepped the other way",
    Kind.RESTART: "; or it was held up for that long",
}
_NO_UTC = (
    "this history has no UTC part{}, so it can't tell the time source's state or reference, and "
    "it may miss a restart"
)
_NO_CLOCKS = (
    "this history has no clock's segments{}, so it can't tell resets, and it gives steps and slews "
    "only roughly"
)


class _Report(NamedTuple):
    host: SelectedHost
    happenings: list[Happening]
    notes: list[str]


@click.command("events")
@shared.when
@shared.which
@json_option
def command(
    as_json: bool,
    since_ns: int | None,
    until_ns: int | None,
    history_paths: Sequence[str],
    state_dir: str,
    names: Sequence[str],
) -> None:
    """List steps, slews, resets, restarts, gaps and changes of the UTC source."""
    span_ns, damage = shared.span_of(since_ns, until_ns), dict[str, None]()
    history = History(history_paths or [state_dir], damage.setdefault)
    hosts = select_hosts(history, history.utc, names, damage.setdefault)
    if not any(host.paths for host in hosts):
        raise Error(shared.no_history(history.paths))
    found = [
        events(
            _devices(history, host, damage.setdefault),
            host.utc,
            span_ns,
            shared.is_one_host(host.paths),
            damage.setdefault,
        )
        for host in hosts
    ]
    for text in damage:
        show.warn(text)
    if not any(each.happenings or any(_held(each, span_ns)) for each in found):
        raise Error(EMPTY_SPAN)
    reports = [_report(*pair, since_ns, until_ns) for pair in zip(hosts, found, strict=True)]
    if as_json:
        show.print_json(_reports_json(reports) | {"damage": list(damage)})
        return
    for report in reports:
        shared.say_title(report.host, hosts)
        if report.happenings:
            show.print_table(
                ["TIME", "KIND", "CLOCK", "SIZE", "WHAT"], map(_row, report.happenings)
            )
        else:
            show.say("No events in that span.")
        for note in report.notes:
            show.say(f"Note: {printable(note)}.")


def _devices(history: History, host: SelectedHost, warn: Warn) -> list[list[StoredRun]]:
    if host.names:
        return [device_named(history, name, warn).runs for name in host.names]
    devices: dict[tuple[str, str], list[StoredRun]] = {}
    for run in host.runs:
        devices.setdefault((run.description.clock, run.description.identity), []).append(run)
    return list(devices.values())


def _report(
    host: SelectedHost, found: Events, since_ns: int | None, until_ns: int | None
) -> _Report:
    clocks_ns, utc_ns = _held(found, shared.span_of(since_ns, until_ns))
    if shared.is_one_host(host.paths):
        until_ns = min(until_ns or 2**63, time.time_ns())
    notes = list(_notes(found, clocks_ns, utc_ns, since_ns, until_ns))
    return _Report(host, found.happenings, notes)


def _held(found: Events, span_ns: range) -> list[range | None]:
    return [_shared_part(times_ns, span_ns) for times_ns in (found.clocks_ns, found.utc_ns)]


def _shared_part(times_ns: range | None, span_ns: range) -> range | None:
    if times_ns is None:
        return None
    start_ns, stop_ns = max(times_ns.start, span_ns.start), min(times_ns.stop, span_ns.stop)
    return range(start_ns, stop_ns) if start_ns < stop_ns else None


def _notes(
    found: Events,
    clocks_ns: range | None,
    utc_ns: range | None,
    since_ns: int | None,
    until_ns: int | None,
) -> Iterator[str]:
    """What the list can't show."""
    held = [times_ns for times_ns in (clocks_ns, utc_ns) if times_ns]
    if not held:
        yield from ["nothing is recorded in that span"] * (not found.happenings)
        return
    first_ns, last_ns = min(times.start for times in held), max(times.stop for times in held)
    if since_ns is not None and first_ns - since_ns > GRACE_NS:
        yield f"nothing is recorded before {moment(first_ns)}"
    if until_ns is not None and until_ns - last_ns > GRACE_NS:
        yield f"nothing is recorded after {moment(last_ns)}; see whether phcsyncd was running"
    for times_ns, text in ((utc_ns, _NO_UTC), (clocks_ns, _NO_CLOCKS)):
        if not times_ns:
            yield text.format(" for that span")
            continue
        if times_ns.start - first_ns > GRACE_NS:
            yield text.format(f" before {moment(times_ns.start)}")
        if last_ns - times_ns.stop > GRACE_NS:
            yield text.format(f" after {moment(times_ns.stop)}")
    if utc_ns and found.sync_status:
        since, until = moment(utc_ns.start), moment(utc_ns.stop)
        yield f"wherever it is recorded from {since} to {until}, UTC was {found.sync_status}"


def _row(event: Happening) -> list[str]:
    return [moment(event.time_ns), event.kind, event.clock or "-", _size(event), _words(event)]


def _size(event: Happening) -> str:
    if event.size_ns is None:
        return format_bound(event.bound_ns)
    if event.kind in (Kind.GAP, Kind.RESTART, Kind.REBOOT):
        return format_elapsed(event.size_ns)
    return "-+"[event.size_ns >= 0] + format_elapsed(abs(event.size_ns))


def _words(event: Happening) -> str:
    if event.after:
        bound = (
            "no bound" if event.bound_ns is None else f"a bound of {format_bound(event.bound_ns)}"
        )
        return f"UTC: was {event.before}; now {event.after}, with {bound}"
    size_ns, lasted_ns = event.size_ns, abs(event.until_ns - event.since_ns)
    if size_ns is None:
        return _UNSIZED[event.kind]
    text = _LASTING if event.is_lasting else _SIZED[event.kind]
    if event.is_doubtful:
        text += _DOUBTS.get(event.kind, "")
    if event.is_step and lasted_ns > GRACE_NS:
        text += ", at some time in the {lasted} before"
    return text.format(
        way="back" if size_ns < 0 else "forward",
        size="about " * event.is_rough + format_elapsed(abs(size_ns)),
        lasted=format_elapsed(lasted_ns),
        rate=f"{(event.rate_ppb or 0) / 1000:+,.1f} ppm",
    )


def _reports_json(reports: Sequence[_Report]) -> dict[str, object]:
    listed: list[dict[str, object]] = []
    notes: list[str] = []
    for host, happenings, own_notes in reports:
        listed += (_json(event) | {"host": host.name or None} for event in happenings)
        notes += (f"{host.title}: " * (len(reports) > 1) + note for note in own_notes)
    return {"events": listed, "notes": notes}


def _json(event: Happening) -> dict[str, object]:
    """Times are strings, as in all our JSON."""
    return {
        "time_ns": str(event.time_ns),
        "kind": event.kind,
        "clock": event.clock or None,
        "size_ns": event.size_ns,
        "since_ns": str(event.since_ns),
        "until_ns": str(event.until_ns),
        "rate_ppb": event.rate_ppb,
        "from": _standing_json(event.before),
        "to": _standing_json(event.after),
        "bound_ns": event.bound_ns,
        "text": _words(event),
    }


def _standing_json(sync_status: SyncStatus | None) -> dict[str, object] | None:
    return (
        sync_status._asdict() | {"state": sync_status.state.name.lower()} if sync_status else None
    )
