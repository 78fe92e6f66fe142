"""Holds the system clock's bound to UTC against a limit, over a span.

Every length is of CLOCK_MONOTONIC_RAW, but where nothing was recorded before, between or after
boots.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.reports.utc_span import (
    Extent,
    Stretch,
    check_apart,
    end_raw_ns,
    extents_of,
    is_surely_stepped,
    stretches_of,
    walk,
)
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncState


class Breach(NamedTuple):
    since_ns: int
    until_ns: int
    length_ns: int
    #: The first period with its widest bound, if it had any bound.
    worst: UtcPeriod | None
    #: Those in which it had none.
    unbounded: frozenset[SyncState]


class Unwatched(NamedTuple):
    since_ns: int
    until_ns: int
    length_ns: int
    #: "before", "after", "no_history", "reboot", "hole", "no_source" or "not_running".
    reason: str


@dataclass
class Audit:
    within_ns: int = 0
    worst: UtcPeriod | None = None
    breaches: list[Breach] = field(default_factory=list)
    unwatched: list[Unwatched] = field(default_factory=list)
    #: The time on each source's each reference.
    references: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    #: As asked, or else as the history has them.
    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def breach_ns(self) -> int:
        return sum(breach.length_ns for breach in self.breaches)

    @property
    def unwatched_ns(self) -> int:
        return sum(stretch.length_ns for stretch in self.unwatched)

    @property
    def length_ns(self) -> int:
        return self.within_ns + self.breach_ns + self.unwatched_ns

    @property
    def verdict(self) -> str:
        if self.breaches:
            return "breach"
        return "unwatched" if self.unwatched or not self.within_ns else "within"

    def add_unwatched(self, since_ns: int, until_ns: int, reason: str) -> None:
        """Where no raw time is known."""
        self.unwatched.append(Unwatched(since_ns, until_ns, max(until_ns - since_ns, 0), reason))


def audit(
    history: UtcHistory,
    limit_ns: int,
    since_ns: int | None,
    until_ns: int | None,
    is_one_host: bool,
) -> Audit:
    """An end that is None is the history's own."""
    ends_ns = EARLIEST_NS if since_ns is None else since_ns, until_ns or LATEST_NS
    limit_ns, boots = min(limit_ns, NO_BOUND - 1), []
    for boot_id, blocks in walk(history, *ends_ns):
        extent = Extent(boot_id)
        own = _audit_boot(_stretches(map(extent.see, blocks), limit_ns, *ends_ns), limit_ns)
        if own.length_ns:
            boots.append((extent, own))
    boots.sort(key=lambda boot: boot[0].until_ns)
    extents = [extent for extent, _ in boots]
    # A host whose history stops short of the span must not pass for one that goes on.
    is_all_seen = is_one_host or (since_ns, until_ns) == (None, None)
    check_apart(extents if is_all_seen else extents_of(history), extents, is_one_host)

    total = Audit(since_ns=since_ns, until_ns=until_ns)
    reached_ns = since_ns
    for number, (extent, own) in enumerate(boots):
        assert own.since_ns is not None
        if reached_ns is None:
            total.since_ns = own.since_ns
        elif number:
            total.add_unwatched(reached_ns, min(extent.since_ns, ends_ns[1]), "reboot")
        elif reached_ns < (began_ns := min(own.since_ns, extent.since_ns)):
            total.add_unwatched(reached_ns, began_ns, "before")
        _add(total, own)
        reached_ns = extent.left_at_ns(ends_ns[0])
    if until_ns is None:
        total.until_ns = reached_ns
    elif reached_ns is not None and reached_ns < until_ns:
        total.add_unwatched(reached_ns, until_ns, "after" if boots else "no_history")
    return total


def _add(total: Audit, own: Audit) -> None:
    total.within_ns += own.within_ns
    total.worst = _worse(total.worst, own.worst)
    total.breaches += own.breaches
    total.unwatched += own.unwatched
    total.references += own.references


def _worse(a: UtcPeriod | None, b: UtcPeriod | None) -> UtcPeriod | None:
    return b if a is None or (b and b.bound_ns > a.bound_ns) else a


def _audit_boot(stretches: Iterable[Stretch], limit_ns: int) -> Audit:
    own = Audit()
    last, is_in_breach, last_reason = None, False, ""
    for whole, worst in stretches:
        standing, length_ns = whole.sync_status, whole.length_ns
        hole_ns = whole.raw_ns - end_raw_ns(last) if last else 0
        if last is None:
            own.since_ns = whole.since_ns
        elif hole_ns > 0:
            own.unwatched.append(Unwatched(last.until_ns, whole.since_ns, hole_ns, "hole"))
            is_in_breach, last_reason = False, ""
        elif (length_ns := length_ns + hole_ns) <= 0:  # what two records hold counts once
            continue
        last, times_ns = whole, (whole.since_ns, whole.until_ns, length_ns)

        if not whole.is_watched:
            reason = "no_source" if standing.source == NO_SOURCE else "not_running"
            stretch = Unwatched(*times_ns, reason)
            if reason == last_reason:
                since_ns, _, earlier_ns, _ = own.unwatched.pop()
                stretch = stretch._replace(since_ns=since_ns, length_ns=earlier_ns + length_ns)
            own.unwatched.append(stretch)
            is_in_breach, last_reason = False, reason
            continue
        has_bound = standing.state.has_bound and worst.bound_ns != NO_BOUND
        if has_bound:
            own.worst = _worse(own.worst, worst)
            own.references[standing.source, standing.reference] += length_ns
        if is_within := has_bound and worst.bound_ns <= limit_ns:
            own.within_ns += length_ns
        else:
            unbounded = frozenset(() if has_bound else [standing.state])
            breach = Breach(*times_ns, worst if has_bound else None, unbounded)
            own.breaches.append(_merged(own.breaches.pop(), breach) if is_in_breach else breach)
        is_in_breach, last_reason = not is_within, ""
    return own


def _merged(a: Breach, b: Breach) -> Breach:
    worst, unbounded = _worse(a.worst, b.worst), a.unbounded | b.unbounded
    return Breach(a.since_ns, b.until_ns, a.length_ns + b.length_ns, worst, unbounded)


def _stretches(
    blocks: Iterator[PeriodBlock], limit_ns: int, since_ns: int, until_ns: int
) -> Iterator[Stretch]:
    """One boot's, with its first and last periods cut to the span."""
    for number, (block, later) in enumerate(itertools.pairwise(itertools.chain(blocks, [None]))):
        assert block
        start, stop = int(not number), block.length - (not later)
        if start:
            only = not later and block.length == 1
            yield from _cut(block.period(0), since_ns, until_ns if only else LATEST_NS)
        if start < stop:
            yield from stretches_of(block.cut(start, stop), limit_ns)
        if start <= stop < block.length:
            yield from _cut(block.period(-1), EARLIEST_NS, until_ns)


def _cut(period: UtcPeriod, since_ns: int, until_ns: int) -> Iterator[Stretch]:
    """Nothing tells when in a period its step came, so one with a large step stays whole."""
    shown_ns = period.until_ns - period.since_ns
    if shown_ns > 0 and not is_surely_stepped(period):
        since_ns, until_ns = max(since_ns, period.since_ns), min(until_ns, period.until_ns)
        head_ns, end_ns = (
            (time_ns - period.since_ns) * period.length_ns // shown_ns
            for time_ns in (since_ns, until_ns)
        )
        period = period._replace(
            raw_ns=period.raw_ns + head_ns,
            length_ns=end_ns - head_ns,
            since_ns=since_ns,
            until_ns=until_ns,
        )
    if period.length_ns > 0:
        yield Stretch(period, period)
