"""Checks that the system clock's bound to UTC stayed within a limit, for `history audit`.

An audit divides a span into three kinds of time: within the limit, in breach, and unwatched. Time
with no bound is a breach, and time with no record is unwatched, so missing data can never make an
audit pass. `audit_hosts` chooses each host's span and gives the overall verdict, and `audit`
classifies one host's periods.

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
from phcsyncd.errors import Error, OptionError
from phcsyncd.history.catalogue import History
from phcsyncd.history.resolver import SelectedHost, select_hosts
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.reports.selection import (
    RECORDING_LAG_NS,
    PeriodRange,
    Selection,
    SeveralHosts,
    blocks_by_boot,
    end_raw_ns,
    is_certainly_stepped,
    is_live,
    is_single_state_dir,
    no_history_message,
    period_ranges,
)
from phcsyncd.units import NS_PER_S, format_iso_ms
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncState

#: The possible verdicts, from the worst to the best.
VERDICTS = "breach", "unwatched", "within"
_NO_UTC = (
    "this history has no UTC part: it was written by a release that kept none, or with "
    "[utc] history_days = 0, or its utc folder was lost"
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
        """The share of the span that was within the limit, rounded down.

        It is a full million only if the verdict is "within", so a failed audit never shows 100%.
        """
        share = self.within_ns * 10**6 // max(self.length_ns, 1)
        return share if self.verdict == "within" else min(share, 10**6 - 1)

    def add_unwatched(self, since_ns: int, until_ns: int, reason: str) -> None:
        """Add an unwatched time outside any boot, whose length comes from the system clock."""
        self.unwatched.append(
            UnwatchedTime(since_ns, until_ns, max(until_ns - since_ns, 0), reason)
        )


class HostAudit(NamedTuple):
    """One host's audit, with notes for the user on what limited the audit."""

    host: SelectedHost
    audit: Audit
    notes: list[str]


class AuditReport(NamedTuple):
    """The audits of all selected hosts."""

    hosts: list[SelectedHost]
    #: A host that has neither a UTC history nor any clock's history has no audit.
    audits: list[HostAudit]

    @property
    def verdict(self) -> str:
        """The worst of the hosts' verdicts."""
        return min((each.audit.verdict for each in self.audits), key=VERDICTS.index)


def audit_hosts(
    selection: Selection, limit_ns: int, on_corruption: Warn, warn: Warn
) -> AuditReport:
    """Audit each selected host by itself.

    `on_corruption` receives the reports of corruption in the UTC history, and `warn` receives other
    warnings. Corruption in the clocks' histories does not affect an audit, and is not reported.
    """
    has_corruption = False

    def note_corruption(text: str) -> None:
        nonlocal has_corruption
        has_corruption = True
        on_corruption(text)

    since_ns, until_ns = selection.since_ns, selection.until_ns
    history = History(selection.paths, lambda _: None)
    hosts = select_hosts(history, history.open_utc(note_corruption), selection.names, warn)
    audits = [each for host in hosts if (each := _audit_host(host, limit_ns, since_ns, until_ns))]
    if not audits:
        raise Error(no_history_message(history.paths))
    for host_audit in audits:
        _note_missing_data(host_audit, has_corruption, since_ns, until_ns)
    return AuditReport(hosts, audits)


def _audit_host(
    host: SelectedHost, limit_ns: int, since_ns: int | None, until_ns: int | None
) -> HostAudit | None:
    """Choose the ends of one host's span and audit it. Return None if the host has no history.

    An end that the user left open is extended to the span that an export was requested for, or else
    to the end of the clocks' history, if the UTC history stops short of that. Lost UTC records at
    either end then count as unwatched time.
    """
    history, notes = host.utc, list[str]()
    until_ns = _end_of_span(host.paths, since_ns, until_ns, notes)
    utc_span_ns, (requested_since_ns, requested_until_ns) = history.span(), history.requested_span()
    if (
        since_ns is None
        and requested_since_ns
        and not (utc_span_ns and utc_span_ns[0] <= requested_since_ns)
    ):
        since_ns = requested_since_ns
    if (
        until_ns is None
        and requested_until_ns
        and not (utc_span_ns and utc_span_ns[1] >= requested_until_ns)
    ):
        until_ns = requested_until_ns
    has_both_ends = since_ns is not None and until_ns is not None
    clocks_span_ns = None if utc_span_ns and has_both_ends else _clocks_span_ns(host.runs)
    if clocks_span_ns:
        if since_ns is None and not (
            utc_span_ns and utc_span_ns[0] - clocks_span_ns[0] <= RECORDING_LAG_NS
        ):
            since_ns = clocks_span_ns[0]
        if until_ns is None and not (
            utc_span_ns and clocks_span_ns[1] - utc_span_ns[1] <= RECORDING_LAG_NS
        ):
            until_ns = clocks_span_ns[1]
    elif not utc_span_ns:
        return None
    if since_ns is not None and until_ns is not None:  # the given end may be outside the history
        since_ns = min(since_ns, until_ns)
    result = audit(history, limit_ns, since_ns, until_ns, is_single_state_dir(host.paths))
    return HostAudit(host, result, notes)


def _end_of_span(
    paths: Sequence[str], since_ns: int | None, until_ns: int | None, notes: list[str]
) -> int | None:
    """Return the end of the span to audit, or None if the history's own end is to be used.

    A state directory is audited up to the present, so that a dead daemon fails the audit. An
    --until in the future is cut to the present, and a note of that is added to `notes`.
    """
    may_be_running = is_live(paths)
    now_ns = time.time_ns() - RECORDING_LAG_NS * may_be_running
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


def _clocks_span_ns(runs: Sequence[StoredRun]) -> tuple[int, int] | None:
    """Return the first and the last time that some runs cover, or None if there are no runs."""
    if not runs:
        return None
    return min(run.first.time_ns for run in runs), max(run.last.end_ns for run in runs)


def _note_missing_data(
    host_audit: HostAudit, has_corruption: bool, since_ns: int | None, until_ns: int | None
) -> None:
    """Add notes on missing data to an audit, and fail it if corruption may have shortened it.

    If an end of the span was taken from a corrupt history, the lost records may have lain beyond
    that end. An unwatched time of no length is then added, so that the verdict is not "within".
    """
    host, result, notes = host_audit
    is_end_open = until_ns is None and not is_live(host.paths)
    if has_corruption and result.verdict == "within" and (since_ns is None or is_end_open):
        end_ns = (result.until_ns if is_end_open else result.since_ns) or 0
        result.add_unwatched(end_ns, end_ns, "hole")
        notes.append("damage may have cut the span short; give both --since and --until")
    if not host.utc.span():
        notes.append(_NO_UTC)
    if not result.length_ns:
        notes.append("the history holds nothing in that span")


def audit(
    history: UtcHistory,
    limit_ns: int,
    since_ns: int | None,
    until_ns: int | None,
    is_one_host: bool,
) -> Audit:
    """Compare one host's bound to UTC with a limit, over a span.

    An end that is None is the history's own. Each boot is audited by itself, and the time before,
    between and after the boots is unwatched. Raises `SeveralHosts` if boots overlap; `is_one_host`
    says that the history is a single state directory, for which that check is more lenient.
    """
    ends_ns = EARLIEST_NS if since_ns is None else since_ns, until_ns or LATEST_NS
    limit_ns, boots = min(limit_ns, NO_BOUND - 1), []
    for boot_id, blocks in blocks_by_boot(history, *ends_ns):
        boot_span = BootSpan(boot_id)
        boot_audit = _audit_boot(
            _ranges_in_span(map(boot_span.add, blocks), limit_ns, *ends_ns), limit_ns
        )
        if boot_audit.length_ns:
            boots.append((boot_span, boot_audit))
    boots.sort(key=lambda boot: boot[0].until_ns)
    boot_spans = [boot_span for boot_span, _ in boots]
    # Boots outside the span are checked too. Otherwise a host whose history ends before the span
    # could be mistaken for another host, whose history covers it.
    has_all_boots = is_one_host or (since_ns, until_ns) == (None, None)
    _check_no_overlap(
        boot_spans if has_all_boots else _boot_spans(history), boot_spans, is_one_host
    )

    total = Audit(since_ns=since_ns, until_ns=until_ns)
    reached_ns = since_ns
    for number, (boot_span, boot_audit) in enumerate(boots):
        assert boot_audit.since_ns is not None
        if reached_ns is None:
            total.since_ns = boot_audit.since_ns
        elif number:
            total.add_unwatched(reached_ns, min(boot_span.since_ns, ends_ns[1]), "reboot")
        elif reached_ns < (began_ns := min(boot_audit.since_ns, boot_span.since_ns)):
            total.add_unwatched(reached_ns, began_ns, "before")
        _accumulate(total, boot_audit)
        reached_ns = boot_span.end_in_span_ns(ends_ns[0])
    if until_ns is None:
        total.until_ns = reached_ns
    elif reached_ns is not None and reached_ns < until_ns:
        total.add_unwatched(reached_ns, until_ns, "after" if boots else "no_history")
    return total


def _accumulate(total: Audit, boot_audit: Audit) -> None:
    """Add one boot's audit to the total."""
    total.within_ns += boot_audit.within_ns
    total.worst = _worse(total.worst, boot_audit.worst)
    total.breaches += boot_audit.breaches
    total.unwatched += boot_audit.unwatched
    total.references += boot_audit.references


def _worse(a: UtcPeriod | None, b: UtcPeriod | None) -> UtcPeriod | None:
    """Return the period with the wider bound, or `a` in a tie. None loses to any period."""
    return b if a is None or (b and b.bound_ns > a.bound_ns) else a


def _audit_boot(ranges: Iterable[PeriodRange], limit_ns: int) -> Audit:
    """Classify one boot's periods, given in RAW order, and join adjacent ones of the same class."""
    boot_audit = Audit()
    last, is_in_breach, last_reason = None, False, ""
    for whole, worst in ranges:
        sync_status, length_ns = whole.sync_status, whole.length_ns
        hole_ns = whole.raw_ns - end_raw_ns(last) if last else 0
        if last is None:
            boot_audit.since_ns = whole.since_ns
        elif hole_ns > 0:
            boot_audit.unwatched.append(
                UnwatchedTime(last.until_ns, whole.since_ns, hole_ns, "hole")
            )
            is_in_breach, last_reason = False, ""
        elif (length_ns := length_ns + hole_ns) <= 0:  # overlapping time is counted once
            continue
        last, times_ns = whole, (whole.since_ns, whole.until_ns, length_ns)
        if not length_ns:
            continue

        if not whole.is_watched:
            reason = "no_source" if sync_status.source == NO_SOURCE else "not_running"
            unwatched = UnwatchedTime(*times_ns, reason)
            if reason == last_reason:
                since_ns, _, earlier_ns, _ = boot_audit.unwatched.pop()
                unwatched = unwatched._replace(since_ns=since_ns, length_ns=earlier_ns + length_ns)
            boot_audit.unwatched.append(unwatched)
            is_in_breach, last_reason = False, reason
            continue
        has_bound = sync_status.state.has_bound and worst.bound_ns != NO_BOUND
        if has_bound:
            boot_audit.worst = _worse(boot_audit.worst, worst)
            boot_audit.references[sync_status.source, sync_status.reference] += length_ns
        if is_within := has_bound and worst.bound_ns <= limit_ns:
            boot_audit.within_ns += length_ns
        else:
            unbounded = frozenset(() if has_bound else [sync_status.state])
            breach = Breach(*times_ns, worst if has_bound else None, unbounded)
            boot_audit.breaches.append(
                _join_breaches(boot_audit.breaches.pop(), breach) if is_in_breach else breach
            )
        is_in_breach, last_reason = not is_within, ""
    return boot_audit


def _join_breaches(a: Breach, b: Breach) -> Breach:
    """Return one breach that covers `a` and the breach `b` that directly follows it."""
    worst, unbounded = _worse(a.worst, b.worst), a.unbounded | b.unbounded
    return Breach(a.since_ns, b.until_ns, a.length_ns + b.length_ns, worst, unbounded)


def _ranges_in_span(
    blocks: Iterator[PeriodBlock], limit_ns: int, since_ns: int, until_ns: int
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
            yield from period_ranges(block.cut(start, stop), limit_ns)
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


# When each boot ran

#: A system clock whose bound to UTC is no wider than this is taken to have been set.
_SET_BOUND_NS = NS_PER_S


class BootSpan:
    """The system times at which one boot began and ended, as its UTC periods show them.

    At least one block must be added before any time is read.
    """

    def __init__(self, boot_id: str) -> None:
        self.boot_id = boot_id
        #: The first and the last period so far.
        self._ends: list[UtcPeriod] = []
        #: The first period in which the system clock is known to have been set.
        self.first_set: UtcPeriod | None = None

    def add(self, block: PeriodBlock) -> PeriodBlock:
        """Extend the boot by its next block. Return the block, for use in `map`."""
        self._ends = [self._ends[0] if self._ends else block.period(0), block.period(-1)]
        if not self.first_set:
            are_set = map(_SET_BOUND_NS.__ge__, block.column("bound_ns"))
            number = next(itertools.compress(itertools.count(), are_set), None)
            self.first_set = None if number is None else block.period(number)
        return block

    @property
    def since_ns(self) -> int:
        """The time at which the boot's first period began.

        A host may start with a wrong clock. So the time is also computed backwards, by RAW, from
        the first period in which the clock was set, or else from the last period. That result is
        used if it differs from the recorded time by more than steering could explain.
        """
        first, later = self._ends[0], self.first_set or self._ends[1]
        elapsed_ns = end_raw_ns(later) - first.raw_ns
        since_ns = later.until_ns - elapsed_ns
        steered_ns = _SET_BOUND_NS + elapsed_ns * SERVO_LIMIT_PPB // NS_PER_S
        return since_ns if abs(since_ns - first.since_ns) > steered_ns else first.since_ns

    @property
    def until_ns(self) -> int:
        return self._ends[1].until_ns

    def end_in_span_ns(self, since_ns: int) -> int:
        """Return the boot's end, or when its clock was stepped back to before `since_ns`."""
        last = self._ends[1]
        is_within = last.until_ns >= since_ns
        return last.until_ns if is_within else max(last.since_ns + last.length_ns, since_ns)

    def began_before_end_of(self, other: "BootSpan") -> bool:
        """Return whether this boot began before another ended, allowing for its clock's error."""
        if self.first_set:
            return self.since_ns + self.first_set.bound_ns < other.until_ns
        return max(self.since_ns, self._ends[0].since_ns) < other.until_ns


def _boot_spans(history: UtcHistory) -> list[BootSpan]:
    """Return the span of every boot in a history."""
    boot_spans: dict[str, BootSpan] = {}
    for block in history.blocks():
        boot_spans.setdefault(block.boot_id, BootSpan(block.boot_id)).add(block)
    return list(boot_spans.values())


def _check_no_overlap(
    boot_spans: Sequence[BootSpan], wanted: Sequence[BootSpan], is_one_host: bool
) -> None:
    """Raise `SeveralHosts` if any of the `wanted` boots ran at the same time as another boot.

    In a single state directory, an overlap more likely means a clock that was never set. There,
    only boots whose clocks were set are compared.
    """
    boot_ids = {boot_span.boot_id for boot_span in wanted}
    boot_spans = [boot_span for boot_span in boot_spans if boot_span.first_set or not is_one_host]
    for a in (boot_span for boot_span in boot_spans if boot_span.boot_id in boot_ids):
        for b in boot_spans:
            if a is not b and a.began_before_end_of(b) and b.began_before_end_of(a):
                raise SeveralHosts.of_boots(a.boot_id, b.boot_id)
