import time
from collections.abc import Iterator, Sequence

import click

from phcsyncd.analysis.events import Events, events
from phcsyncd.analysis.happening import Happening, Kind
from phcsyncd.analysis.survey import EMPTY_SPAN
from phcsyncd.cli import history_options as shared
from phcsyncd.cli import show
from phcsyncd.cli.history_options import GRACE_NS, length, moment
from phcsyncd.cli.options import json_option
from phcsyncd.errors import Error, printable
from phcsyncd.history.identity import device_named
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.utc.reading import Standing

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
    shared.check_order(since_ns, until_ns)
    paths, span_ns = history_paths or [state_dir], shared.span_of(since_ns, until_ns)
    damage: dict[str, None] = {}
    devices = _devices(paths, names, damage.setdefault)
    utc = UtcHistory(paths, damage.setdefault)
    if not (devices or utc.files):
        raise Error(shared.no_history(paths))
    is_one_host = shared.is_one_host(paths)
    found = events(devices, utc, span_ns, is_one_host, damage.setdefault)
    for text in damage:
        show.warn(text)
    held = [_shared_part(times_ns, span_ns) for times_ns in (found.clocks_ns, found.utc_ns)]
    if not (found.happenings or any(held)):
        raise Error(EMPTY_SPAN)
    if is_one_host:
        until_ns = min(until_ns or 2**63, time.time_ns())
    notes = list(_notes(found, held[0], held[1], since_ns, until_ns))
    if as_json:
        listed = list(map(_json, found.happenings))
        show.print_json({"events": listed, "notes": notes, "damage": list(damage)})
        return
    if found.happenings:
        show.print_table(["TIME", "KIND", "CLOCK", "SIZE", "WHAT"], map(_row, found.happenings))
    else:
        show.say("No events in that span.")
    for note in notes:
        show.say(f"Note: {printable(note)}.")


def _devices(paths: Sequence[str], names: Sequence[str], complain: Complain) -> list[list[Run]]:
    history = History(paths, complain)
    if names:
        return [device_named(history, name, complain).runs for name in dict.fromkeys(names)]
    devices: dict[tuple[str, str], list[Run]] = {}
    for run in history.runs():
        devices.setdefault((run.description.clock, run.description.identity), []).append(run)
    return list(devices.values())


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
    if utc_ns and found.standing:
        since, until = moment(utc_ns.start), moment(utc_ns.stop)
        yield f"wherever it is recorded from {since} to {until}, UTC was {found.standing}"


def _row(event: Happening) -> list[str]:
    return [moment(event.time_ns), event.kind, event.clock or "-", _size(event), _words(event)]


def _size(event: Happening) -> str:
    if event.size_ns is None:
        return show.bound(event.bound_ns)
    if event.kind in (Kind.GAP, Kind.RESTART, Kind.REBOOT):
        return length(event.size_ns)
    return "-+"[event.size_ns >= 0] + length(abs(event.size_ns))


def _words(event: Happening) -> str:
    if event.after:
        bound = "no bound" if event.bound_ns is None else f"a bound of {show.bound(event.bound_ns)}"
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
        size="about " * event.is_rough + length(abs(size_ns)),
        lasted=length(lasted_ns),
        rate=f"{(event.rate_ppb or 0) / 1000:+,.1f} ppm",
    )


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


def _standing_json(standing: Standing | None) -> dict[str, object] | None:
    return standing._asdict() | {"state": standing.state.name.lower()} if standing else None
