"""The sentences and figures that an audit's text, JSON and page have in common."""

import collections
from collections.abc import Sequence

from phcsyncd.reports.audit import Audit, Breach, HostAudit
from phcsyncd.units import format_bound, format_elapsed
from phcsyncd.utc.period import UtcPeriod

UNWATCHED_TEXT = {
    "before": "nothing is recorded this early in the span",
    "after": "nothing is recorded this late in the span; see whether phcsyncd was running",
    "no_history": "no bound to UTC is recorded",
    "reboot": "the host was rebooted",
    "hole": "the records are missing or damaged",
    "no_source": "no time daemon was polled; see [utc] in the config",
    "not_running": "phcsyncd was not running, or was held up",
}
SCOPE = (
    "This is evidence of the system clock's bound to UTC, as its time daemon vouched for it. "
    "A stamp adds its own bound to the system clock."
)
_VERDICT_TEXT = {
    "within": "The bound was within the limit for all of {}.",
    "breach": "The bound was over the limit, or there was none, for some of {}.",
    "unwatched": "No breach was seen, but some or all of {} was not watched.",
}


def verdict_text(audit: Audit, has_hours: bool) -> str:
    """Return the sentence that gives one host's verdict."""
    if has_hours and not (audit.length_ns or audit.unwatched):
        return "No time was audited, so the audit does not pass."
    return _VERDICT_TEXT[audit.verdict].format(
        "the time in those hours" if has_hours else "the span"
    )


def verdict_counts(audits: Sequence[HostAudit]) -> str:
    """Return a sentence that says how many hosts got each verdict."""
    counts = collections.Counter(each.audit.verdict for each in audits)
    return (
        f"Of {len(audits):,} hosts, {counts['breach']:,} had a breach, {counts['unwatched']:,} "
        f"had time that was not watched, and {counts['within']:,} stayed within the limit."
    )


def percent(millionths: int) -> str:
    return f"{millionths // 10**4}.{millionths % 10**4:04d}%"


def largest_term(period: UtcPeriod) -> str:
    """Return the name of the term that contributes most to a period's bound."""
    terms = period.terms._asdict()
    return max(terms, key=terms.__getitem__).removesuffix("_ns")


def unbounded_states(breach: Breach) -> list[str]:
    return [state.name.lower() for state in sorted(breach.unbounded)]


def bound_and_term(period: UtcPeriod) -> str:
    return f"{format_bound(period.bound_ns)} (largest term: {largest_term(period)})"


def breach_text(breach: Breach) -> str:
    """Return what was wrong in a breach: the states with no bound, and the widest bound."""
    unbounded = [f"no bound: {' and '.join(unbounded_states(breach))}"] if breach.unbounded else []
    return "; otherwise ".join(unbounded + ([bound_and_term(breach.worst)] if breach.worst else []))


def extra_text(audit: Audit) -> str:
    """Return each value of the `extra` term that was not zero, with how long it applied."""
    return ", ".join(
        f"{format_bound(extra_ns)} for {format_elapsed(length_ns)}"
        for extra_ns, length_ns in audit.extras.most_common()
    )
