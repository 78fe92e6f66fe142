"""Prints the results of `history info`, `events` and `audit`, as text or as JSON.

Each command has a function that prints text, and one that returns its JSON object. In JSON, times
are strings, because many parsers would round a 64-bit number. Lengths and bounds are numbers.
"""

import collections
from collections.abc import Sequence

from phcsyncd.cli import show
from phcsyncd.errors import printable
from phcsyncd.history.resolver import SelectedHost
from phcsyncd.reports.audit import Audit, AuditReport, Breach, HostAudit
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
_VERDICT_TEXT = {
    "within": "The bound was within the limit for all of the span.",
    "breach": "The bound was over the limit, or there was none, for some of the span.",
    "unwatched": "No breach was seen, but some or all of the span was not watched.",
}
_UNWATCHED_TEXT = {
    "before": "nothing is recorded this early in the span",
    "after": "nothing is recorded this late in the span; see whether phcsyncd was running",
    "no_history": "no bound to UTC is recorded",
    "reboot": "the host was rebooted",
    "hole": "the records are missing or damaged",
    "no_source": "no time daemon was polled; see [utc] in the config",
    "not_running": "phcsyncd was not running, or was held up",
}
_SCOPE = (
    "This is evidence of the system clock's bound to UTC, as its time daemon vouched for it. "
    "A stamp adds its own bound to the system clock."
)


def print_audits(report: AuditReport, limit_ns: int) -> None:
    """Print each host's audit, a count of the verdicts if there are several, and the scope."""
    for host, audit, notes in report.audits:
        _say_title(host, report.hosts)
        _print_audit(audit, limit_ns, notes)
    if len(report.audits) > 1:
        show.say(f"\n{_verdict_counts(report.audits)}")
    show.say(_SCOPE)


def _verdict_counts(reports: Sequence[HostAudit]) -> str:
    """Return a sentence that says how many hosts got each verdict."""
    counts = collections.Counter(report.audit.verdict for report in reports)
    return (
        f"Of {len(reports):,} hosts, {counts['breach']:,} had a breach, {counts['unwatched']:,} "
        f"had time that was not watched, and {counts['within']:,} stayed within the limit."
    )


def _largest_term(period: UtcPeriod) -> str:
    """Return the name of the term that contributes most to a period's bound."""
    terms = period.terms._asdict()
    return max(terms, key=terms.__getitem__).removesuffix("_ns")


def _unbounded_states(breach: Breach) -> list[str]:
    return [state.name.lower() for state in sorted(breach.unbounded)]


def _print_audit(audit: Audit, limit_ns: int, notes: Sequence[str]) -> None:
    """Print one host's totals, breaches, unwatched times, references, notes and verdict."""
    worst, (percent, fraction) = audit.worst, divmod(audit.within_millionths, 10**4)
    since, until = (
        "-" if ns is None else format_iso_ms(ns) for ns in (audit.since_ns, audit.until_ns)
    )
    widest = "none is known"
    if worst:
        widest = f"{_bound_and_term(worst)}, at {format_iso_ms(worst.since_ns)}"
    lines = {
        "Span": f"{since} to {until} ({format_elapsed(audit.length_ns)})",
        "Limit": format_bound(limit_ns),
        "Worst bound": widest,
        "Within": f"{percent}.{fraction:04d}% ({format_elapsed(audit.within_ns)})",
        "Breaches": f"{len(audit.breaches)} ({format_elapsed(audit.breach_ns)})",
        "Unwatched": f"{len(audit.unwatched)} ({format_elapsed(audit.unwatched_ns)})",
    }
    for name, text in lines.items():
        show.say(f"{name:<12} {text}")
    breaches = [[*_time_cells(b[:3]), _breach_text(b)] for b in audit.breaches[:_MOST_ROWS]]
    _print_list(["BREACH FROM", "UNTIL", "LENGTH", "WORST"], breaches, len(audit.breaches))
    unwatched = [
        [*_time_cells(u[:3]), _UNWATCHED_TEXT[u.reason]] for u in audit.unwatched[:_MOST_ROWS]
    ]
    _print_list(["UNWATCHED FROM", "UNTIL", "LENGTH", "WHY"], unwatched, len(audit.unwatched))
    followed = audit.references.most_common(_MOST_ROWS)
    references = [[name or "-", source, format_elapsed(ns)] for (source, name), ns in followed]
    _print_list(["REFERENCE", "SOURCE", "FOLLOWED FOR"], references, len(audit.references))
    show.say("")
    for note in notes:
        show.say(f"Note: {printable(note)}.")
    show.say(_VERDICT_TEXT[audit.verdict])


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


def _bound_and_term(period: UtcPeriod) -> str:
    return f"{format_bound(period.bound_ns)} (largest term: {_largest_term(period)})"


def _breach_text(breach: Breach) -> str:
    """Return what was wrong in a breach: the states with no bound, and the widest bound."""
    unbounded = [f"no bound: {' and '.join(_unbounded_states(breach))}"] if breach.unbounded else []
    return "; otherwise ".join(
        unbounded + ([_bound_and_term(breach.worst)] if breach.worst else [])
    )


def audits_json(report: AuditReport, limit_ns: int) -> dict[str, object]:
    """Return the JSON of `history audit`. A single host's audit is not nested under `hosts`."""
    each = [
        _audit_json(audit, limit_ns) | {"host": host.name or None, "notes": notes}
        for host, audit, notes in report.audits
    ]
    if len(each) == 1:
        return each[0]
    return {"verdict": report.verdict, "limit_ns": limit_ns, "hosts": each}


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
            | {"worst": _worst_json(breach.worst), "unbounded_states": _unbounded_states(breach)}
            for breach in audit.breaches
        ],
        "unwatched": [_times_json(u[:3]) | {"reason": u.reason} for u in audit.unwatched],
        "references": [
            {"source": source, "reference": name, "length_ns": length_ns}
            for (source, name), length_ns in audit.references.most_common()
        ],
        "scope": _SCOPE,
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
        "largest_term": _largest_term(period),
        "terms": period.terms._asdict(),
    }


def _say_title(host: SelectedHost, hosts: Sequence[SelectedHost]) -> None:
    """Print a host's heading, if the command reports on more than one host."""
    if len(hosts) > 1:
        show.say("\n" * (host is not hosts[0]) + f"{host.title}:")
