import collections
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import click

from phcsyncd.cli import history_options as shared
from phcsyncd.cli import show
from phcsyncd.cli.history_options import GRACE_NS, moment
from phcsyncd.cli.options import BREACH, UNWATCHED, json_option, limit_option
from phcsyncd.errors import Error, printable
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import SelectedHost, select_hosts
from phcsyncd.history.runs import StoredRun
from phcsyncd.reports.audit import Audit, Breach, audit
from phcsyncd.units import format_bound, format_elapsed
from phcsyncd.utc.period import UtcPeriod

#: The most rows of a list in text. JSON has them all.
_MOST_ROWS = 50
#: The worst first.
_STATUSES = {"breach": BREACH, "unwatched": UNWATCHED, "within": 0}
_VERDICTS = {
    "within": "The bound was within the limit for all of the span.",
    "breach": "The bound was over the limit, or there was none, for some of the span.",
    "unwatched": "No breach was seen, but some or all of the span was not watched.",
}
_REASONS = {
    "before": "nothing is recorded this early in the span",
    "after": "nothing is recorded this late in the span; see whether phcsyncd was running",
    "no_history": "no bound to UTC is recorded",
    "reboot": "the host was rebooted",
    "hole": "the records are missing or damaged",
    "no_source": "no source was asked; see [utc] in the config",
    "not_running": "phcsyncd was not running, or was held up",
}
_SCOPE = (
    "This is evidence of the system clock's bound to UTC, as its time daemon vouched for it. "
    "A stamp adds its own bound to the system clock."
)
_NO_UTC = (
    "this history has no UTC part: it was written by a release that kept none, or with "
    "[utc] history_days = 0, or its utc folder was lost"
)


class _Report(NamedTuple):
    host: SelectedHost
    found: Audit
    notes: list[str]


@click.command("audit")
@limit_option
@shared.when
@shared.which
@json_option
def command(
    as_json: bool,
    limit_ns: int | None,
    since_ns: int | None,
    until_ns: int | None,
    history_paths: Sequence[str],
    state_dir: str,
    names: Sequence[str],
) -> None:
    """Hold the system clock's bound to UTC against a limit.

    Each host is audited apart. It exits with 4 if there was a breach, or else with 5 if any time
    was not watched.
    """
    if limit_ns is None:
        raise click.UsageError("give the widest bound that is allowed, as in --limit 100us")
    history = History(history_paths or [state_dir], lambda _: None)  # runs cost an audit nothing
    damage: dict[str, None] = {}
    try:
        utc = history.open_utc(damage.setdefault)
        hosts = select_hosts(history, utc, names, show.warn)
        audits = [(host, _audit(host, limit_ns, since_ns, until_ns)) for host in hosts]
        reports = [_Report(host, *done) for host, done in audits if done]
        if not reports:
            raise Error(shared.no_history(history.paths))
    finally:  # damage may be why there is nothing to audit
        for text in damage:
            show.warn(text)
    for report in reports:
        _add_notes(report, bool(damage), since_ns, until_ns)
    verdict = min((report.found.verdict for report in reports), key=list(_STATUSES).index)
    if as_json:
        each = [
            _json(found, limit_ns) | {"host": host.name or None, "notes": notes}
            for host, found, notes in reports
        ]
        whole = {"verdict": verdict, "limit_ns": limit_ns, "hosts": each}
        show.print_json((whole if len(each) > 1 else each[0]) | {"damage": list(damage)})
    else:
        for host, found, notes in reports:
            shared.say_title(host, hosts)
            _print(found, limit_ns, notes)
        if len(reports) > 1:
            show.say(f"\n{_tally(reports)}")
        show.say(_SCOPE)
    sys.exit(_STATUSES[verdict])


def _add_notes(
    report: _Report, has_damage: bool, since_ns: int | None, until_ns: int | None
) -> None:
    host, found, notes = report
    is_end_open = until_ns is None and not shared.is_live(host.paths)
    if has_damage and found.verdict == "within" and (since_ns is None or is_end_open):
        end_ns = (found.until_ns if is_end_open else found.since_ns) or 0
        found.add_unwatched(end_ns, end_ns, "hole")
        notes.append("damage may have cut the span short; give both --since and --until")
    if not host.utc.span():
        notes.append(_NO_UTC)
    if not found.length_ns:
        notes.append("the history holds nothing in that span")


def _tally(reports: Sequence[_Report]) -> str:
    counts = collections.Counter(report.found.verdict for report in reports)
    return (
        f"Of {len(reports):,} hosts, {counts['breach']:,} had a breach, {counts['unwatched']:,} "
        f"had time that was not watched, and {counts['within']:,} stayed within the limit."
    )


def _end_ns(
    paths: Sequence[str], since_ns: int | None, until_ns: int | None, notes: list[str]
) -> int | None:
    """A daemon's own history must reach the present, so that a dead one fails the audit."""
    is_live = shared.is_live(paths)
    now_ns = time.time_ns() - GRACE_NS * is_live
    if until_ns is None and not is_live:
        return None
    if until_ns is not None and until_ns <= now_ns:
        return until_ns
    if since_ns is not None and since_ns >= now_ns:
        raise click.UsageError(f"--since must be earlier than {moment(now_ns)}, the present")
    if until_ns is not None:
        notes.append(f"--until is later than can be recorded yet, so it is cut to {moment(now_ns)}")
    return now_ns


def _clocks_span_ns(runs: Sequence[StoredRun]) -> tuple[int, int] | None:
    if not runs:
        return None
    return min(run.first.time_ns for run in runs), max(run.last.end_ns for run in runs)


def _audit(
    host: SelectedHost, limit_ns: int, since_ns: int | None, until_ns: int | None
) -> tuple[Audit, list[str]] | None:
    """An open end reaches as far as the clocks' history, or as an export was asked to."""
    history, notes = host.utc, list[str]()
    until_ns = _end_ns(host.paths, since_ns, until_ns, notes)
    utc_ns, (asked_since_ns, asked_until_ns) = history.span(), history.requested_span()
    if since_ns is None and asked_since_ns and not (utc_ns and utc_ns[0] <= asked_since_ns):
        since_ns = asked_since_ns
    if until_ns is None and asked_until_ns and not (utc_ns and utc_ns[1] >= asked_until_ns):
        until_ns = asked_until_ns
    is_closed = since_ns is not None and until_ns is not None
    if clocks_ns := None if utc_ns and is_closed else _clocks_span_ns(host.runs):
        if since_ns is None and not (utc_ns and utc_ns[0] - clocks_ns[0] <= GRACE_NS):
            since_ns = clocks_ns[0]
        if until_ns is None and not (utc_ns and clocks_ns[1] - utc_ns[1] <= GRACE_NS):
            until_ns = clocks_ns[1]
    elif not utc_ns:
        return None
    if since_ns is not None and until_ns is not None:  # one may be given, beyond the history
        since_ns = min(since_ns, until_ns)
    return audit(history, limit_ns, since_ns, until_ns, shared.is_one_host(host.paths)), notes


def _millionths(found: Audit) -> int:
    """The share within the limit. It is rounded down, and is whole only if nothing is amiss."""
    share = found.within_ns * 10**6 // max(found.length_ns, 1)
    return share if found.verdict == "within" else min(share, 10**6 - 1)


def _largest_term(period: UtcPeriod) -> str:
    terms = period.terms._asdict()
    return max(terms, key=terms.__getitem__).removesuffix("_ns")


def _states(breach: Breach) -> list[str]:
    return [state.name.lower() for state in sorted(breach.unbounded)]


def _print(found: Audit, limit_ns: int, notes: Sequence[str]) -> None:
    worst, (percent, fraction) = found.worst, divmod(_millionths(found), 10**4)
    since, until = ("-" if ns is None else moment(ns) for ns in (found.since_ns, found.until_ns))
    widest = f"{_bound_and_term(worst)}, at {moment(worst.since_ns)}" if worst else "none is known"
    lines = {
        "Span": f"{since} to {until} ({format_elapsed(found.length_ns)})",
        "Limit": format_bound(limit_ns),
        "Worst bound": widest,
        "Within": f"{percent}.{fraction:04d}% ({format_elapsed(found.within_ns)})",
        "Breaches": f"{len(found.breaches)} ({format_elapsed(found.breach_ns)})",
        "Unwatched": f"{len(found.unwatched)} ({format_elapsed(found.unwatched_ns)})",
    }
    for name, text in lines.items():
        show.say(f"{name:<12} {text}")
    breaches = [[*_times(b[:3]), _why(b)] for b in found.breaches[:_MOST_ROWS]]
    _print_list(["BREACH FROM", "UNTIL", "LENGTH", "WORST"], breaches, len(found.breaches))
    unwatched = [[*_times(u[:3]), _REASONS[u.reason]] for u in found.unwatched[:_MOST_ROWS]]
    _print_list(["UNWATCHED FROM", "UNTIL", "LENGTH", "WHY"], unwatched, len(found.unwatched))
    followed = found.references.most_common(_MOST_ROWS)
    references = [[name or "-", source, format_elapsed(ns)] for (source, name), ns in followed]
    _print_list(["REFERENCE", "SOURCE", "FOLLOWED FOR"], references, len(found.references))
    show.say("")
    for note in notes:
        show.say(f"Note: {printable(note)}.")
    show.say(_VERDICTS[found.verdict])


def _print_list(headings: Sequence[str], rows: Sequence[Sequence[str]], count: int) -> None:
    if rows:
        show.say("")
        show.print_table(headings, rows)
    if count > len(rows):
        show.say(f"and {count - len(rows):,} more, which --json lists")


def _times(times_ns: tuple[int, int, int]) -> list[str]:
    return [moment(times_ns[0]), moment(times_ns[1]), format_elapsed(times_ns[2])]


def _bound_and_term(period: UtcPeriod) -> str:
    return f"{format_bound(period.bound_ns)} (largest term: {_largest_term(period)})"


def _why(breach: Breach) -> str:
    unbounded = [f"no bound: {' and '.join(_states(breach))}"] if breach.unbounded else []
    return "; otherwise ".join(
        unbounded + ([_bound_and_term(breach.worst)] if breach.worst else [])
    )


def _json(found: Audit, limit_ns: int) -> dict[str, object]:
    """Times are strings, as in all our JSON."""
    return {
        "verdict": found.verdict,
        "limit_ns": limit_ns,
        **_times_json((found.since_ns, found.until_ns, found.length_ns)),
        "within_ns": found.within_ns,
        "breach_ns": found.breach_ns,
        "unwatched_ns": found.unwatched_ns,
        "share_within": _millionths(found) / 10**6,
        "worst": _worst_json(found.worst),
        "breaches": [
            _times_json(breach[:3])
            | {"worst": _worst_json(breach.worst), "unbounded_states": _states(breach)}
            for breach in found.breaches
        ],
        "unwatched": [_times_json(u[:3]) | {"reason": u.reason} for u in found.unwatched],
        "references": [
            {"source": source, "reference": name, "length_ns": length_ns}
            for (source, name), length_ns in found.references.most_common()
        ],
        "scope": _SCOPE,
    }


def _times_json(times_ns: tuple[int | None, int | None, int]) -> dict[str, object]:
    since, until = (None if ns is None else str(ns) for ns in times_ns[:2])
    return {"since_ns": since, "until_ns": until, "length_ns": times_ns[2]}


def _worst_json(period: UtcPeriod | None) -> dict[str, object] | None:
    if period is None:
        return None
    return {
        "bound_ns": period.bound_ns,
        "time_ns": str(period.since_ns),
        "largest_term": _largest_term(period),
        "terms": period.terms._asdict(),
    }
