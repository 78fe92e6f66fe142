"""What `align` found, for people and in JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from phcsyncd.align.aligner import Aligned, Sent
from phcsyncd.align.clocks import Kind
from phcsyncd.align.report import QUEUEING, ClockReport, DirectionReport, Report
from phcsyncd.cli import show
from phcsyncd.errors import format_names, printable
from phcsyncd.units import format_duration, format_elapsed

#: Of more directions than this, only the most queued are shown to people.
MAX_DIRECTIONS = 48

_UNPLACED = {
    "out_of_range": "a stamp is zero, too wide, or from a time that its history does not hold or "
    "in which the system clock was stepped; check the names, and export the whole run",
    "ambiguous": "the stamps fit several wraps or boots; put the rows in order of time, and say "
    "when the messages were with --since and --until",
}
_UNFIT = "a stamp is zero, or 2^63 or more"


def as_json(report: Report, aligned: Aligned, warnings: Sequence[str]) -> dict[str, Any]:
    def link(direction: DirectionReport) -> dict[str, Any]:
        fields = direction._asdict()
        return {"from": fields.pop("sender"), "to": fields.pop("receiver"), **fields}

    return {
        "reference": report.reference,
        "sent": aligned.sent,
        "stamps": aligned.clocks.kind,
        "assumed": aligned.is_assumed,
        "clocks": [c._asdict() | {"at_ns": c.at_ns and str(c.at_ns)} for c in report.clocks],
        "links": list(map(link, report.directions)),
        "rows": report.rows,
        "warnings": warnings,
    }


def print_report(report: Report, aligned: Aligned) -> None:
    is_free = aligned.clocks.kind is Kind.UNSTEERED
    whose = "counter" if is_free else "system clock"
    reference = printable(report.reference if is_free else aligned.clocks.host_of(report.reference))
    show.say(f"Each {whose} less {reference}'s, in the middle of its aligned time:")
    show.print_table(
        ["CLOCK", "OFFSET", "LEAST", "MOST", "ALIGNED FOR"], map(_clock_row, report.clocks)
    )
    worst = report.most_queued()
    is_cut = len(report.directions) > MAX_DIRECTIONS
    show.say("")
    show.say(
        "The acknowledgements, and their time in queues:"
        if aligned.sent is Sent.ACKED
        else "The messages, and their time in queues:"
    )
    show.print_table(
        ["FROM", "TO", "MESSAGES", "DROPPED", "LEAST ROUND TRIP", *map(str.upper, QUEUEING)],
        map(_direction_row, worst[:MAX_DIRECTIONS] if is_cut else report.directions),
    )
    if is_cut:
        show.say(f"These are the most queued of {len(report.directions)}; --json has them all.")
    show.say("")
    if worst and (queueing_ns := worst[0].queueing_ns):
        show.say(f"Most queued: {_way(worst[0])}, by {format_duration(queueing_ns['p99'])} at p99.")
    counts = ", ".join(f"{count} {word}" for word, count in report.rows.items())
    total = sum(report.rows.values())
    show.say(f"{total} message{'s' * (total != 1)}: {counts}.")


def warnings(report: Report, kind: Kind) -> Iterator[str]:
    yield from _by_reason([(c.clock, c.reason) for c in report.clocks], "no time for")
    yield from _by_reason([(_way(d), d.reason) for d in report.directions], "contradictory:")
    if any(direction.reason for direction in report.directions):
        yield (
            "where one link breaks the assumptions openly, others may break them unseen; "
            "find the cause before you rely on the rest"
        )
    if ways := [_way(d) for d in report.directions if d.queued_throughout]:
        yield (
            f"{format_names(ways)}: queued for nearly all of the run. A queue that grows steadily looks "
            "like a faster clock, so it may be in the other direction; log some quiet time too"
        )
    if not (report.has_reason or any(direction.timed for direction in report.directions)):
        yield "no message has others both ways before and after it; log more messages"
    if dropped := report.rows.get("impossible"):
        yield f"dropped {dropped} that would have arrived before they left, or minutes after"
    for word, advice in _UNPLACED.items():
        if count := report.rows.get(word):
            yield f"{count} {word}: {_UNFIT if kind is Kind.UNSTEERED else advice}"


def _by_reason(named: Sequence[tuple[str, str | None]], what: str) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for name, reason in named:
        if reason:
            names.setdefault(reason, []).append(name)
    return (f"{what} {format_names(its)}: {reason}" for reason, its in names.items())


def _way(direction: DirectionReport) -> str:
    return printable(f"{direction.sender} to {direction.receiver}")


def _clock_row(clock: ClockReport) -> list[str]:
    if clock.offset_ns is None or clock.least_ns is None or clock.most_ns is None:
        return [clock.clock, "-", "-", "-", "unaligned"]
    offsets_ns = clock.offset_ns, clock.least_ns, clock.most_ns
    is_large = max(map(abs, offsets_ns)) >= 10**9
    return [
        clock.clock,
        *(_exact(ns, is_large) for ns in offsets_ns),
        format_elapsed(clock.aligned_ns),
    ]


def _exact(ns: int, in_seconds: bool) -> str:
    """An offset may be days, and its interval microseconds."""
    digits, unit = (9, "s") if in_seconds else (3, "µs")
    whole, part = divmod(abs(ns), 10**digits)
    return f"{'-' if ns < 0 else '+'}{whole}.{part:0{digits}} {unit}"


def _direction_row(direction: DirectionReport) -> list[str]:
    trip_ns, queueing_ns = direction.least_round_trip_ns, direction.queueing_ns
    trip = "-" if trip_ns is None else format_duration(trip_ns)
    return [
        direction.sender,
        direction.receiver,
        str(direction.messages),
        str(direction.dropped),
        "contradictory" if direction.reason and trip_ns is None else trip,
        *(map(format_duration, queueing_ns.values()) if queueing_ns else "-" * len(QUEUEING)),
    ]
