"""Prints the results of `history info`, `events` and `audit`, as text or as JSON.

Each command has a function that prints text, and one that returns its JSON object. In JSON, times
are strings, because many parsers would round a 64-bit number. Lengths and bounds are numbers.
"""

from collections.abc import Sequence

from phcsyncd import __version__
from phcsyncd.cli import show
from phcsyncd.errors import printable
from phcsyncd.history.resolver import SelectedHost
from phcsyncd.reports import audit_words
from phcsyncd.reports.audit import Audit, AuditReport
from phcsyncd.reports.detectors import EventKind, HistoryEvent
from phcsyncd.reports.events import HostEvents
from phcsyncd.reports.overview import ClockSummary, HistorySummary, ShownClock, UtcSummary
from phcsyncd.reports.selection import RECORDING_LAG_NS
from phcsyncd.units import format_bound, format_elapsed, format_iso_ms
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import SyncStatus

# history info


def print_info(summary: HistorySummary) -> None:
    """Print a table of the clocks, and a line for each host that has a name or a UTC history."""
    has_several_hosts = len(summary.hosts) > 1
    if summary.clocks:
        show.print_table(
            ["CLOCK", "SOURCE", "SINCE", "UNTIL", "SEGMENTS", "BOUND", "EVENTS", "IDENTITY"],
            (_info_row(clock.label(has_several_hosts), own) for clock, own in summary.clocks),
        )
    for clock, own in summary.clocks:
        if own.former_names:
            former = printable(", ".join(own.former_names))
            show.say(f"{clock.label(has_several_hosts)} was once named {former}.")
    for host, utc in summary.hosts:
        title = [f"{host.title}."] * (bool(host.name) or has_several_hosts)
        if sentences := title + ([_utc_line(utc)] if utc else []):
            show.say(" ".join(sentences))


def _info_row(label: str, summary: ClockSummary) -> list[str]:
    """Return one clock's cells in the table of `info`."""
    since, until = (show.iso(ns)[:19] + "Z" for ns in (summary.since_ns, summary.until_ns))
    events = ", ".join(f"{kind} ×{count}" for kind, count in summary.events.items())
    figures = [str(summary.segments), format_bound(summary.median_bound_ns), events or "-"]
    return [label, summary.source, since, until, *figures, summary.identity]


def _utc_line(utc: UtcSummary) -> str:
    """Return the sentence that gives the span and the size of a UTC history."""
    since, until = (show.iso(ns)[:19] + "Z" for ns in (utc.since_ns, utc.until_ns))
    periods = f"{utc.periods} period{'s' * (utc.periods != 1)}"
    size_kb = -(-utc.size_bytes // 1000)
    if not utc.bounded_periods:
        return f"No bound to UTC was recorded from {since} to {until}: {periods} in {size_kb:,} kB."
    return f"The bound to UTC is kept from {since} to {until}: {periods} in {size_kb:,} kB."


def info_json(summary: HistorySummary) -> dict[str, object]:
    """Return the JSON of `history info`."""
    return {
        "clocks": [_clock_json(*clock) for clock in summary.clocks],
        "utc": _utc_json(summary.utc),
        "hosts": [_host_json(*host) for host in summary.hosts],
    }


def _clock_json(shown: ShownClock, summary: ClockSummary) -> dict[str, object]:
    return summary._asdict() | {
        "host": shown.host.name or None,
        "since_ns": str(summary.since_ns),
        "until_ns": str(summary.until_ns),
        **({"origin": shown.origin} if shown.origin else {}),
    }


def _host_json(host: SelectedHost, utc: UtcSummary | None) -> dict[str, object]:
    former_names = sorted(host.hosts[-1].former_names)
    return {"host": host.name or None, "former_names": former_names, "utc": _utc_json(utc)}


def _utc_json(utc: UtcSummary | None) -> dict[str, object] | None:
    if utc is None:
        return None
    return utc._asdict() | {"since_ns": str(utc.since_ns), "until_ns": str(utc.until_ns)}


# history events

#: The sentence for an event whose size is known, and for one whose size is not.
_TEXT_WITH_SIZE = {
    EventKind.STEP: "the system clock was stepped {way} by {size}",
    EventKind.LEAP_SECOND: "a leap second set the system clock {way}",
    EventKind.SLEW: "the system clock was slewed {way} for {lasted}, at up to {rate}",
    EventKind.RESET: "the counter was reset, or jumped {way}",
    EventKind.PHC_STEP: "the PHC was stepped {way} by about {size}",
    EventKind.RESTART: "phcsyncd was restarted, and watched nothing for {size}",
    EventKind.GAP: "no reading is recorded for {size}",
    EventKind.REBOOT: "the host was rebooted, and nothing is recorded for {size}",
}
_TEXT_WITHOUT_SIZE = {
    EventKind.STEP: "the system clock was stepped; the history does not hold how far",
    EventKind.RESTART: "phcsyncd was restarted, or opened a clock's files anew",
    EventKind.REBOOT: "the host was rebooted, and came up with its clock behind",
}
_LASTING_SLEW_TEXT = (
    "the system clock's rate changed by up to {rate}, and was not back {lasted} later"
)
#: What is added for an event that has another explanation.
_ALTERNATIVES = {
    EventKind.STEP: ", or slewed as far within {lasted}",
    EventKind.SLEW: "; or it was stepped as far",
    EventKind.RESET: ", at some time in the next {lasted}",
    EventKind.PHC_STEP: " in the next {lasted}; or the system clock was stepped the other way",
    EventKind.RESTART: "; or it was held up for that long",
}


def print_events(reports: Sequence[HostEvents]) -> None:
    """Print each host's table of events, and its notes."""
    hosts = [report.host for report in reports]
    for report in reports:
        _say_title(report.host, hosts)
        if report.events:
            show.print_table(
                ["TIME", "KIND", "CLOCK", "SIZE", "WHAT"], map(_event_row, report.events)
            )
        else:
            show.say("No events in that span.")
        for note in report.notes:
            show.say(f"Note: {printable(note)}.")


def _event_row(event: HistoryEvent) -> list[str]:
    return [
        format_iso_ms(event.time_ns),
        event.kind,
        event.clock or "-",
        _event_size(event),
        _event_text(event),
    ]


def _event_size(event: HistoryEvent) -> str:
    """Return an event's SIZE cell: a length of time, a signed jump, or a new bound to UTC."""
    if event.size_ns is None:
        return format_bound(event.bound_ns)
    if event.kind in (EventKind.GAP, EventKind.RESTART, EventKind.REBOOT):
        return format_elapsed(event.size_ns)
    return "-+"[event.size_ns >= 0] + format_elapsed(abs(event.size_ns))


def _event_text(event: HistoryEvent) -> str:
    """Return the sentence that describes an event."""
    if event.after:
        bound = (
            "no bound" if event.bound_ns is None else f"a bound of {format_bound(event.bound_ns)}"
        )
        return f"UTC: was {event.before}; now {event.after}, with {bound}"
    size_ns, lasted_ns = event.size_ns, abs(event.until_ns - event.since_ns)
    if size_ns is None:
        return _TEXT_WITHOUT_SIZE[event.kind]
    text = _LASTING_SLEW_TEXT if event.is_lasting else _TEXT_WITH_SIZE[event.kind]
    if event.is_uncertain:
        text += _ALTERNATIVES.get(event.kind, "")
    if event.is_step and lasted_ns > RECORDING_LAG_NS:
        text += ", at some time in the {lasted} before"
    return text.format(
        way="back" if size_ns < 0 else "forward",
        size="about " * event.is_estimate + format_elapsed(abs(size_ns)),
        lasted=format_elapsed(lasted_ns),
        rate=f"{(event.rate_ppb or 0) / 1000:+,.1f} ppm",
    )


def events_json(reports: Sequence[HostEvents]) -> dict[str, object]:
    """Return the JSON of `history events`, with all hosts' events in one list."""
    listed: list[dict[str, object]] = []
    notes: list[str] = []
    for host, events, own_notes, _ in reports:
        listed += (_event_json(event) | {"host": host.name or None} for event in events)
        notes += (f"{host.title}: " * (len(reports) > 1) + note for note in own_notes)
    return {"events": listed, "notes": notes}


def _event_json(event: HistoryEvent) -> dict[str, object]:
    """Return an event as `history events --json` prints it, with its dates as strings."""
    return {
        "time_ns": str(event.time_ns),
        "kind": event.kind,
        "clock": event.clock or None,
        "size_ns": event.size_ns,
        "since_ns": str(event.since_ns),
        "until_ns": str(event.until_ns),
        "rate_ppb": event.rate_ppb,
        "from": _status_json(event.before),
        "to": _status_json(event.after),
        "bound_ns": event.bound_ns,
        "text": _event_text(event),
    }


def _status_json(sync_status: SyncStatus | None) -> dict[str, object] | None:
    return (
        sync_status._asdict() | {"state": sync_status.state.name.lower()} if sync_status else None
    )


# history audit

#: The most rows of a list in text. JSON has them all.
_MOST_ROWS = 50


def print_audits(report: AuditReport) -> None:
    """Print each host's audit, a count of the verdicts if there are several, and the inputs."""
    for host, audit, notes, _ in report.audits:
        if len(report.hosts) > 1:
            _say_title(host, report.hosts)
        else:
            _say_fields({"Host": host.title.removeprefix("Host ") if host.name else "not named"})
        _print_audit(report, audit, notes)
    if len(report.audits) > 1:
        show.say(f"\n{audit_words.verdict_counts(report.audits)}")
    show.say(audit_words.SCOPE)
    show.say(printable(f"Made by phcsyncd {__version__} from {', '.join(report.selection.paths)}"))


def _say_fields(fields: dict[str, str]) -> None:
    """Print a line for each field that is not empty."""
    for name, text in fields.items():
        if text:
            show.say(f"{name:<12} {text}")


def _hours(report: AuditReport) -> list[str]:
    return [str(hours) for hours in report.schedule.hours] if report.schedule else []


def _print_audit(report: AuditReport, audit: Audit, notes: Sequence[str]) -> None:
    """Print one host's totals, breaches, unwatched times, references, notes and verdict."""
    since, until = (
        "-" if ns is None else format_iso_ms(ns) for ns in (audit.since_ns, audit.until_ns)
    )
    hours, widest = _hours(report), "none is known"
    if worst := audit.worst:
        widest = f"{audit_words.bound_and_term(worst)}, at {format_iso_ms(worst.since_ns)}"
    length = format_elapsed(audit.length_ns) + " within the hours" * bool(hours)
    share = audit_words.percent(audit.within_millionths)
    _say_fields(
        {
            "Span": f"{since} to {until} ({length})",
            "Hours": "; ".join(hours),
            "Limit": format_bound(report.limit_ns),
            "Worst bound": widest,
            "Extra term": audit_words.extra_text(audit),
            "Within": f"{share} ({format_elapsed(audit.within_ns)})",
            "Breaches": f"{len(audit.breaches)} ({format_elapsed(audit.breach_ns)})",
            "Unwatched": f"{len(audit.unwatched)} ({format_elapsed(audit.unwatched_ns)})",
        }
    )
    breaches = [
        [*_time_cells(b[:3]), audit_words.breach_text(b)] for b in audit.breaches[:_MOST_ROWS]
    ]
    _print_list(["BREACH FROM", "UNTIL", "LENGTH", "WORST"], breaches, len(audit.breaches))
    unwatched = [
        [*_time_cells(u[:3]), audit_words.UNWATCHED_TEXT[u.reason]]
        for u in audit.unwatched[:_MOST_ROWS]
    ]
    _print_list(["UNWATCHED FROM", "UNTIL", "LENGTH", "WHY"], unwatched, len(audit.unwatched))
    followed = audit.references.most_common(_MOST_ROWS)
    references = [[name or "-", source, format_elapsed(ns)] for (source, name), ns in followed]
    _print_list(["REFERENCE", "SOURCE", "FOLLOWED FOR"], references, len(audit.references))
    show.say("")
    for note in notes:
        show.say(f"Note: {printable(note)}.")
    show.say(audit_words.verdict_text(audit, bool(hours)))


def _print_list(headings: Sequence[str], rows: Sequence[Sequence[str]], count: int) -> None:
    """Print the first rows of a list of `count` entries, and say how many are left out."""
    if rows:
        show.say("")
        show.print_table(headings, rows)
    if count > len(rows):
        show.say(f"and {count - len(rows):,} more, which --json lists")


def _time_cells(times_ns: tuple[int, int, int]) -> list[str]:
    """Return the cells for a start, an end and a length."""
    return [format_iso_ms(times_ns[0]), format_iso_ms(times_ns[1]), format_elapsed(times_ns[2])]


def audits_json(report: AuditReport) -> dict[str, object]:
    """Return the JSON of `history audit`. A single host's audit is not nested under `hosts`."""
    hours, limit_ns = _hours(report), report.limit_ns
    each = [
        _audit_json(audit, limit_ns) | {"host": host.name or None, "hours": hours, "notes": notes}
        for host, audit, notes, _ in report.audits
    ]
    fleet = {"verdict": report.verdict, "limit_ns": limit_ns, "hours": hours, "hosts": each}
    about = {"version": __version__, "inputs": list(report.selection.paths)}
    return {**(each[0] if len(each) == 1 else fleet), **about}


def _audit_json(audit: Audit, limit_ns: int) -> dict[str, object]:
    """Return the fields of one host's audit that `history audit --json` prints."""
    return {
        "verdict": audit.verdict,
        "limit_ns": limit_ns,
        **_times_json((audit.since_ns, audit.until_ns, audit.length_ns)),
        "within_ns": audit.within_ns,
        "breach_ns": audit.breach_ns,
        "unwatched_ns": audit.unwatched_ns,
        "share_within": audit.within_millionths / 10**6,
        "worst": _worst_json(audit.worst),
        "breaches": [
            _times_json(breach[:3])
            | {
                "worst": _worst_json(breach.worst),
                "unbounded_states": audit_words.unbounded_states(breach),
            }
            for breach in audit.breaches
        ],
        "unwatched": [_times_json(u[:3]) | {"reason": u.reason} for u in audit.unwatched],
        "references": [
            {"source": source, "reference": name, "length_ns": length_ns}
            for (source, name), length_ns in audit.references.most_common()
        ],
        "extras": [
            {"extra_ns": extra_ns, "length_ns": length_ns}
            for extra_ns, length_ns in audit.extras.most_common()
        ],
        "scope": audit_words.SCOPE,
    }


def _times_json(times_ns: tuple[int | None, int | None, int]) -> dict[str, object]:
    """Return the JSON fields for a start, an end and a length."""
    since, until = (None if ns is None else str(ns) for ns in times_ns[:2])
    return {"since_ns": since, "until_ns": until, "length_ns": times_ns[2]}


def _worst_json(period: UtcPeriod | None) -> dict[str, object] | None:
    """Return the JSON for the period with the widest bound, with the terms of that bound."""
    if period is None:
        return None
    return {
        "bound_ns": period.bound_ns,
        "time_ns": str(period.since_ns),
        "largest_term": audit_words.largest_term(period),
        "terms": period.terms._asdict(),
    }


def _say_title(host: SelectedHost, hosts: Sequence[SelectedHost]) -> None:
    """Print a host's heading, if the command reports on more than one host."""
    if len(hosts) > 1:
        show.say("\n" * (host is not hosts[0]) + f"{host.title}:")
