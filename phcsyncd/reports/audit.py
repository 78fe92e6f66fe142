"""Checks that the system clock's bound to UTC stayed within a limit, for `history audit`.

An audit divides a span into three kinds of time: within the limit, in breach, and unwatched. Time
with no bound is a breach, and time with no record is unwatched, so missing data can never make an
audit pass. `audit_hosts` chooses each host's span and gives the overall verdict, and `audit`
classifies one host's periods. `audit_time` chooses the time that counts, and adds it up by day.

Lengths are measured by CLOCK_MONOTONIC_RAW, so steps of the system clock do not distort them. The
exception is the time before, between and after boots, for which only system times exist.
"""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import Error, OptionError, format_names
from phcsyncd.history.boots import BootSpan, boot_spans_in, check_not_concurrent, origin_in
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import SelectedHost, select_hosts
from phcsyncd.history.runs import Warn
from phcsyncd.history.utc_history import OnRead, UtcHistory, use_as_read
from phcsyncd.history.utc_records import RECORD_BYTES, PeriodBlock
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.reports.audit_time import VERDICTS, Stretch, TimeCounter, share_millionths
from phcsyncd.reports.hours import Schedule
from phcsyncd.reports.selection import (
    RECORDING_LAG_NS,
    CorruptionWatch,
    PeriodRange,
    Selection,
    Splitter,
    blocks_by_boot,
    end_raw_ns,
    is_certainly_stepped,
    is_live,
    is_single_state_dir,
    no_history_message,
    own_span,
    period_ranges,
)
from phcsyncd.units import NS_PER_DAY, format_iso_ms
from phcsyncd.utc.period import PERIOD_NS, UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncState

_NO_UTC = (
    "this history has no UTC part: it was written by a release that kept none, or with "
    "[utc] history_days = 0, or its utc folder was lost"
)
_NO_END = (
    "this history does not say when it was exported, as exports of 1.1.0 with no span do not; the "
    "span ends with its records, so it is not known whether phcsyncd stopped then; give --until"
)


class Breach(NamedTuple):
    """A continuous time in which the bound to UTC was over the limit, or there was no bound."""

    since_ns: int
    until_ns: int
    length_ns: int
    #: The first period with the breach's widest bound, or None if no period had a bound.
    worst: UtcPeriod | None
    #: The synchronisation states in which there was no bound.
    unbounded: frozenset[SyncState]


class UnwatchedTime(NamedTuple):
    """A continuous time for which the history can't say what the bound to UTC was."""

    since_ns: int
    until_ns: int
    length_ns: int
    #: "before", "after", "no_history", "reboot", "hole", "no_source" or "not_running".
    reason: str


@dataclass
class Audit:
    """The division of a span into time within the limit, breaches and unwatched time."""

    within_ns: int = 0
    worst: UtcPeriod | None = None
    breaches: list[Breach] = field(default_factory=list)
    unwatched: list[UnwatchedTime] = field(default_factory=list)
    #: How long each reference was followed, by source and reference.
    references: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    #: How long each value of the `extra` term was a part of the bound, except for 0.
    extras: collections.Counter[int] = field(default_factory=collections.Counter)
    #: The ends of the span: as requested, or else the ends of the history.
    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def breach_ns(self) -> int:
        return sum(breach.length_ns for breach in self.breaches)

    @property
    def unwatched_ns(self) -> int:
        return sum(unwatched.length_ns for unwatched in self.unwatched)

    @property
    def length_ns(self) -> int:
        return self.within_ns + self.breach_ns + self.unwatched_ns

    @property
    def verdict(self) -> str:
        """One of `VERDICTS`. An empty span is "unwatched", because it proves nothing."""
        if self.breaches:
            return "breach"
        return "unwatched" if self.unwatched or not self.within_ns else "within"

    @property
    def within_millionths(self) -> int:
        """The share of the span that was within the limit, rounded down."""
        return share_millionths(self.within_ns, self.length_ns, self.verdict)

    def add(self, stretches: Iterable[Stretch | None]) -> None:
        """Add stretches in order, joining adjacent ones of a kind. None is time left out."""
        last = None
        for stretch in stretches:
            if stretch:
                is_joined = last and (last.verdict, last.reason) == (
                    stretch.verdict,
                    stretch.reason,
                )
                self._add(stretch, bool(is_joined))
            last = stretch

    def _add(self, stretch: Stretch, is_joined: bool) -> None:
        since_ns, until_ns, length_ns, verdict, reason, period = stretch
        if period is None:
            if is_joined:
                since_ns, _, earlier_ns, _ = self.unwatched.pop()
                length_ns += earlier_ns
            self.unwatched.append(UnwatchedTime(since_ns, until_ns, length_ns, reason))
            return
        sync_status, worst = period.sync_status, period if stretch.has_bound else None
        if worst:
            self.worst = _worse(self.worst, worst)
            self.references[sync_status.source, sync_status.reference] += length_ns
            if worst.terms.extra_ns:
                self.extras[worst.terms.extra_ns] += length_ns
        if verdict == "within":
            self.within_ns += length_ns
        else:
            unbounded = frozenset(() if worst else [sync_status.state])
            breach = Breach(since_ns, until_ns, length_ns, worst, unbounded)
            self.breaches.append(
                _join_breaches(self.breaches.pop(), breach) if is_joined else breach
            )


class HostAudit(NamedTuple):
    """One host's audit, with notes for the user on what limited the audit."""

    host: SelectedHost
    audit: Audit
    notes: list[str]
    #: The audit by day and for a plot, if it was made with a schedule.
    counter: TimeCounter | None


class AuditReport(NamedTuple):
    """The audits of all selected hosts."""

    selection: Selection
    limit_ns: int
    #: Which hours count, and in which zone the days are. With None, all time counts.
    schedule: Schedule | None
    #: The system clock's time when the audit began.
    made_ns: int
    hosts: list[SelectedHost]
    #: A host that has neither a UTC history nor any clock's history has no audit.
    audits: list[HostAudit]

    @property
    def verdict(self) -> str:
        """The worst of the hosts' verdicts."""
        return min((each.audit.verdict for each in self.audits), key=VERDICTS.index)


def audit_hosts(
    selection: Selection,
    limit_ns: int,
    schedule: Schedule | None,
    on_corruption: Warn,
    warn: Warn,
    history: History | None = None,
    on_read: OnRead = use_as_read,
) -> AuditReport:
    """Audit each selected host by itself.

    `on_corruption` receives the reports of corruption in the UTC history, and `warn` receives other
    warnings. Corruption in the clocks' histories does not affect an audit, and is not reported.
    `history` is the selection's, if the caller has listed its files but not yet read them.
    """
    # The time is taken first, since what a daemon records while the files are read may be missed.
    now_ns, corruption = time.time_ns(), CorruptionWatch(on_corruption)
    history = history or History(selection.paths, lambda _: None)
    utc_by_host = history.open_utc(corruption, on_read)
    # Such a file may be all that there is of a host, and no verdict would then show its absence.
    if unread := history.catalogue.unread_files:
        raise Error(
            f"nothing can be read from {format_names(sorted(unread))}, so a host may be missing "
            "from the audit; uncompress it or copy it again, or move it away"
        )
    hosts = select_hosts(history, utc_by_host, selection.names, warn)
    audits = []
    for host in hosts:
        if host_audit := _audit_host(host, selection, limit_ns, schedule, now_ns):
            audits.append(host_audit)
        host.utc.drop_cache()
    if not audits:
        raise Error(no_history_message(history.paths))
    latest_ns = max(each.audit.until_ns or 0 for each in audits)
    for host_audit in audits:
        _note_missing_data(host_audit, corruption.has_seen, selection)
        if latest_ns - (host_audit.audit.until_ns or latest_ns) >= NS_PER_DAY // 2:
            host_audit.notes.append(
                f"other hosts are audited until {format_iso_ms(latest_ns)}, but nothing is known "
                "of this one after its span; give --until to hold them all to one end"
            )
    return AuditReport(selection, limit_ns, schedule, now_ns, hosts, audits)


def _audit_host(
    host: SelectedHost, selection: Selection, limit_ns: int, schedule: Schedule | None, now_ns: int
) -> HostAudit | None:
    """Choose the ends of one host's span and audit it. Return None if the host has no history."""
    history, notes, since_ns = host.utc, list[str](), selection.since_ns
    until_ns = _end_of_span(host.paths, since_ns, selection.until_ns, now_ns, notes)
    own_since_ns, own_until_ns = own_span(host)
    if not (history.span() or host.all_runs or history.files_with_span):
        return None
    if until_ns is None and history.span() and history.requested_span()[1] is None:
        notes.append(_NO_END)
    if until_ns and own_until_ns and own_until_ns < until_ns and not is_live(host.paths):
        notes.append(f"the exports say nothing of the time after {format_iso_ms(own_until_ns)}")
    since_ns = own_since_ns if since_ns is None else since_ns
    until_ns = own_until_ns if until_ns is None else until_ns
    if since_ns is not None and until_ns is not None:  # the given end may be outside the history
        since_ns = min(since_ns, until_ns)
    counter = None
    if schedule:
        held_ns = history.size_bytes // RECORD_BYTES * PERIOD_NS // 2
        first_ns, last_ns = history.span() or (0, 0)
        counter = TimeCounter(
            schedule, min(held_ns, (until_ns or last_ns) - (since_ns or first_ns))
        )
    result = audit(history, limit_ns, since_ns, until_ns, is_single_state_dir(host.paths), counter)
    return HostAudit(host, result, notes, counter)


def _end_of_span(
    paths: Sequence[str], since_ns: int | None, until_ns: int | None, now_ns: int, notes: list[str]
) -> int | None:
    """Return the end of the span to audit, or None if the history's own end is to be used.

    A state directory is audited up to the present, so that a dead daemon fails the audit. An
    --until in the future is cut to the present, and a note of that is added to `notes`.
    """
    may_be_running = is_live(paths)
    now_ns -= RECORDING_LAG_NS * may_be_running
    if until_ns is None and not may_be_running:
        return None
    if until_ns is not None and until_ns <= now_ns:
        return until_ns
    if since_ns is not None and since_ns >= now_ns:
        raise OptionError(f"--since must be earlier than {format_iso_ms(now_ns)}, the present")
    if until_ns is not None:
        notes.append(
            f"--until is later than can be recorded yet, so it is cut to {format_iso_ms(now_ns)}"
        )
    return now_ns


def _note_missing_data(host_audit: HostAudit, has_corruption: bool, selection: Selection) -> None:
    """Add notes on missing data to an audit, and fail it if corruption may have shortened it.

    If an end of the span was taken from a corrupt history, the lost records may have lain beyond
    that end. An unwatched time of no length is then added, so that the verdict is not "within".
    """
    host, result, notes, counter = host_audit
    is_end_open = selection.until_ns is None and not is_live(host.paths)
    if (
        has_corruption
        and result.verdict == "within"
        and (selection.since_ns is None or is_end_open)
    ):
        end_ns = (result.until_ns if is_end_open else result.since_ns) or 0
        result.unwatched.append(UnwatchedTime(end_ns, end_ns, 0, "hole"))
        notes.append("damage may have cut the span short; give both --since and --until")
    if not (host.utc.span() or host.utc.files_with_span):
        notes.append(_NO_UTC)
    if not result.length_ns:
        has_hours = counter and counter.schedule.hours and result.since_ns != result.until_ns
        notes.append(
            "none of that span is within the hours"
            if has_hours
            else "the history holds nothing in that span"
        )


def audit(
    history: UtcHistory,
    limit_ns: int,
    since_ns: int | None,
    until_ns: int | None,
    is_one_host: bool,
    counter: TimeCounter | None = None,
) -> Audit:
    """Compare one host's bound to UTC with a limit, over a span.

    An end that is None is the history's own. Each boot is audited by itself, and the time before,
    between and after the boots is unwatched. Raises `SeveralHosts` if boots overlap; `is_one_host`
    says that the history is a single state directory, for which that check is more lenient. With a
    `counter`, only the time in its schedule counts.
    """
    ends_ns = EARLIEST_NS if since_ns is None else since_ns, until_ns or LATEST_NS
    limit_ns, boots = min(limit_ns, NO_BOUND - 1), []
    split = counter.splitter(limit_ns) if counter else None
    for boot_id, blocks in blocks_by_boot(history, *ends_ns):
        boot_span, boot_audit = BootSpan(boot_id), Audit()
        ranges = _ranges_in_span(map(boot_span.add, blocks), limit_ns, *ends_ns, split)
        first_range = next(ranges, None)
        stretches = _classify(itertools.chain(filter(None, [first_range]), ranges), limit_ns)
        if first_range and (first := next(stretches, None)):
            stretches = itertools.chain([first], stretches)
            boot_audit.add(counter.count(stretches) if counter else stretches)
            boot_audit.since_ns = first_range.whole.since_ns
            boots.append((boot_span, boot_audit))
    boots.sort(key=lambda boot: boot[0].until_ns)
    boot_spans = [boot_span for boot_span, _ in boots]
    # Boots outside the span are checked too. Otherwise a host whose history ends before the span
    # could be mistaken for another host, whose history covers it.
    has_all_boots = is_one_host or len(history.boots()) == len(boots)
    every = boot_spans if has_all_boots else boot_spans_in(history)
    check_not_concurrent(
        (each.uptime(origin_in(each.boot_id, is_one_host)) for each in every),
        wanted={each.boot_id for each in boot_spans},
    )

    total = Audit(since_ns=since_ns, until_ns=until_ns)

    def add_unwatched(start_ns: int, end_ns: int, reason: str) -> None:
        """Add an unwatched time outside any boot, whose length comes from the system clock."""
        stretch = Stretch(start_ns, end_ns, max(end_ns - start_ns, 0), "unwatched", reason)
        total.add(counter.count([stretch]) if counter else [stretch])

    reached_ns = since_ns
    for number, (boot_span, boot_audit) in enumerate(boots):
        assert boot_audit.since_ns is not None
        if reached_ns is None:
            total.since_ns = boot_audit.since_ns
        elif number:
            add_unwatched(reached_ns, min(boot_span.since_ns, ends_ns[1]), "reboot")
        elif reached_ns < (began_ns := min(boot_audit.since_ns, boot_span.since_ns)):
            add_unwatched(reached_ns, began_ns, "before")
        _accumulate(total, boot_audit)
        reached_ns = boot_span.end_in_span_ns(ends_ns[0])
    if until_ns is None:
        total.until_ns = reached_ns
    elif reached_ns is not None and reached_ns < until_ns:
        add_unwatched(reached_ns, until_ns, "after" if boots else "no_history")
    return total


def _accumulate(total: Audit, boot_audit: Audit) -> None:
    """Add one boot's audit to the total."""
    total.within_ns += boot_audit.within_ns
    total.worst = _worse(total.worst, boot_audit.worst)
    total.breaches += boot_audit.breaches
    total.unwatched += boot_audit.unwatched
    total.references += boot_audit.references
    total.extras += boot_audit.extras


def _worse(a: UtcPeriod | None, b: UtcPeriod | None) -> UtcPeriod | None:
    """Return the period with the wider bound, or `a` in a tie. None loses to any period."""
    return b if a is None or (b and b.bound_ns > a.bound_ns) else a


def _classify(ranges: Iterable[PeriodRange], limit_ns: int) -> Iterator[Stretch]:
    """Yield a stretch for each of one boot's ranges, given in RAW order, and for each hole."""
    last = None
    for whole, worst in ranges:
        length_ns = whole.length_ns
        hole_ns = whole.raw_ns - end_raw_ns(last) if last else 0
        if last and hole_ns > 0:
            yield Stretch(last.until_ns, whole.since_ns, hole_ns, "unwatched", "hole")
        elif last and (length_ns := length_ns + hole_ns) <= 0:  # overlapping time is counted once
            continue
        last, times_ns = whole, (whole.since_ns, whole.until_ns, length_ns)
        if not length_ns:
            continue
        if whole.is_watched:
            is_within = whole.sync_status.state.has_bound and worst.bound_ns <= limit_ns
            yield Stretch(*times_ns, "within" if is_within else "breach", worst=worst)
        else:
            reason = "no_source" if whole.sync_status.source == NO_SOURCE else "not_running"
            yield Stretch(*times_ns, "unwatched", reason)


def _join_breaches(a: Breach, b: Breach) -> Breach:
    """Return one breach that covers `a` and the breach `b` that directly follows it."""
    worst, unbounded = _worse(a.worst, b.worst), a.unbounded | b.unbounded
    return Breach(a.since_ns, b.until_ns, a.length_ns + b.length_ns, worst, unbounded)


def _ranges_in_span(
    blocks: Iterator[PeriodBlock],
    limit_ns: int,
    since_ns: int,
    until_ns: int,
    split: Splitter | None,
) -> Iterator[PeriodRange]:
    """Yield the ranges of one boot's blocks, with the first and last period cut to the span."""
    for number, (block, later) in enumerate(itertools.pairwise(itertools.chain(blocks, [None]))):
        assert block
        # The periods from `start` to `stop` need no cutting: all but the boot's first and last.
        start = 1 if number == 0 else 0
        stop = block.length if later else block.length - 1
        if start:
            is_only_period = not later and block.length == 1
            yield from _cut_to_span(
                block.period(0), since_ns, until_ns if is_only_period else LATEST_NS
            )
        if start < stop:
            yield from period_ranges(block.cut(start, stop), limit_ns, split)
        if start <= stop < block.length:
            yield from _cut_to_span(block.period(-1), EARLIEST_NS, until_ns)


def _cut_to_span(period: UtcPeriod, since_ns: int, until_ns: int) -> Iterator[PeriodRange]:
    """Yield the part of a period that lies in a span, if there is any.

    A period with a large step is kept whole, because nothing records when in it the step came. A
    period that only touches an end of the span is yielded with no length, because it marks the edge
    of a hole inside the span.
    """
    realtime_length_ns = period.until_ns - period.since_ns
    if realtime_length_ns > 0 and not is_certainly_stepped(period):
        since_ns, until_ns = max(since_ns, period.since_ns), min(until_ns, period.until_ns)
        head_ns, end_ns = (
            (time_ns - period.since_ns) * period.length_ns // realtime_length_ns
            for time_ns in (since_ns, until_ns)
        )
        period = period._replace(
            raw_ns=period.raw_ns + head_ns,
            length_ns=end_ns - head_ns,
            since_ns=since_ns,
            until_ns=until_ns,
        )
    if period.length_ns >= 0:
        yield PeriodRange(whole=period, worst=period)
