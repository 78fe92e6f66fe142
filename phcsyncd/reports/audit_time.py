"""Chooses the time that counts in an audit with hours, and adds it up by day and for a plot.

Hours and days are in UTC or a zone, but the history has only the system clock's times, and those
are in doubt just when the audit fails. So time that is not within the limit is also placed by
CLOCK_MONOTONIC_RAW, from the nearest times before and after it that were. It counts if any of
these readings puts it within the hours. A step of the clock therefore can't move it out of them.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.model.ranges import uncovered
from phcsyncd.reports.hours import Schedule, Slot
from phcsyncd.reports.selection import PAIR_UNCERTAINTY_NS, Splitter, is_step
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import UtcPeriod

#: The possible verdicts, from the worst to the best.
VERDICTS = "breach", "unwatched", "within"
#: A plot has at most this many columns, and at least half as many unless its span is short.
_MOST_COLUMNS = 800


def share_millionths(within_ns: int, length_ns: int, verdict: str) -> int:
    """Return the share of a time that was within the limit, rounded down.

    It is a full million only if the verdict is "within", so a failed audit never shows 100%.
    """
    share = within_ns * 10**6 // max(length_ns, 1)
    return share if verdict == "within" else min(share, 10**6 - 1)


class Stretch(NamedTuple):
    """A continuous time with one verdict, and one synchronisation status if it was watched."""

    #: The system clock's times at the ends, and the length by CLOCK_MONOTONIC_RAW.
    since_ns: int
    until_ns: int
    length_ns: int
    verdict: str
    #: Why it was not watched, or "".
    reason: str = ""
    #: The first of its periods with the widest bound, or None if it was not watched.
    worst: UtcPeriod | None = None

    @property
    def has_bound(self) -> bool:
        return bool(self.worst and self.worst.has_bound)

    @property
    def bound_ns(self) -> int | None:
        return self.worst.bound_ns if self.worst and self.has_bound else None

    @property
    def is_stepped(self) -> bool:
        gain_ns = self.until_ns - self.since_ns - self.length_ns
        return self.until_ns <= self.since_ns or is_step(gain_ns, self.length_ns)


@dataclass(slots=True)
class Totals:
    """What counted on one day, or in one column of a plot."""

    within_ns: int = 0
    breach_ns: int = 0
    unwatched_ns: int = 0
    #: The widest bound, or None if there was no bound.
    bound_ns: int | None = None
    #: Whether there was such a time, however short.
    has_breach: bool = False
    has_unwatched: bool = False
    #: Whether the clock was watched and had no bound at some time.
    has_unbounded: bool = False

    @property
    def verdict(self) -> str:
        return "breach" if self.has_breach else "unwatched" if self.has_unwatched else "within"

    @property
    def length_ns(self) -> int:
        return self.within_ns + self.breach_ns + self.unwatched_ns

    @classmethod
    def of(cls, stretch: Stretch, length_ns: int) -> "Totals":
        """Return the totals of a part of a stretch."""
        bound_ns = stretch.bound_ns
        if stretch.verdict == "within":
            return cls(within_ns=length_ns, bound_ns=bound_ns)
        if stretch.verdict == "unwatched":
            return cls(unwatched_ns=length_ns, has_unwatched=True)
        return cls(0, length_ns, 0, bound_ns, has_breach=True, has_unbounded=bound_ns is None)

    def add(self, other: "Totals") -> None:
        self.within_ns += other.within_ns
        self.breach_ns += other.breach_ns
        self.unwatched_ns += other.unwatched_ns
        if other.bound_ns is not None:
            self.bound_ns = max(self.bound_ns or 0, other.bound_ns)
        self.has_breach |= other.has_breach
        self.has_unwatched |= other.has_unwatched
        self.has_unbounded |= other.has_unbounded


class _Part(NamedTuple):
    """The part of a stretch that lies in one slot. Its ends are RAW times from its start."""

    start_ns: int
    end_ns: int
    slot: Slot


class TimeCounter:
    """Selects one host's stretches by a schedule, and keeps the totals of what it selected."""

    def __init__(self, schedule: Schedule, expected_ns: int) -> None:
        """`expected_ns` is roughly the length of the span. Too low a value only costs time."""
        self.schedule = schedule
        #: The totals by day since 1970 in the schedule's zone. A day with no time has none.
        self.days: dict[int, Totals] = {}
        #: The totals of a plot. Column n begins at n times `column_ns`, which doubles as needed.
        self.columns: dict[int, Totals] = {}
        self.column_ns = max(expected_ns // _MOST_COLUMNS, NS_PER_S // 100)
        #: The earliest and the latest time that counted, or None if none did.
        self.span_ns: tuple[int, int] | None = None

    def splitter(self, limit_ns: int) -> Splitter:
        """Return a function that isolates each period with a step or the edge of a slot or column.

        Every other range then lies in one slot and one column, so its worst bound belongs there.
        """

        def split(block: PeriodBlock, start: int, stop: int) -> Iterator[int]:
            is_over = block.column("bound_ns")[start] > limit_ns
            steps = _stepped_periods(block, start, stop) if is_over else []
            starts_ns, ends_ns = block.column("since_ns"), block.column("until_ns")
            for before, end in itertools.pairwise([start - 1, *steps, stop]):
                yield from (before + 1, end)
                if end - before > 2:
                    for edge_ns in self._edges_ns(starts_ns[before + 1], ends_ns[end - 1]):
                        after = bisect.bisect(starts_ns, edge_ns, before + 2, end)
                        yield from (after - 1, after)

        return split

    def _edges_ns(self, since_ns: int, until_ns: int) -> Iterator[int]:
        """Yield the times in a span at which a slot or a column begins or ends."""
        for slot in self.schedule.slots(since_ns, until_ns):
            yield from (time_ns for time_ns in slot[:2] if since_ns < time_ns < until_ns)
            width_ns = self.column_ns
            while slot.until_ns - slot.since_ns > _MOST_COLUMNS * width_ns:
                width_ns *= 2  # as `_reach` will, when this slot is counted
            yield from range((slot.since_ns // width_ns + 1) * width_ns, slot.until_ns, width_ns)

    def count(self, stretches: Iterable[Stretch]) -> Iterator[Stretch | None]:
        """Yield what counts of one boot's consecutive stretches, with None for time left out."""
        failed: list[Stretch] = []
        trusted_ns = None
        for stretch in stretches:
            if stretch.verdict != "within":
                failed.append(stretch)
                continue
            if failed:
                yield from self._count_failed(failed, trusted_ns, stretch.since_ns)
            yield from self._count(stretch, ())
            failed, trusted_ns = [], stretch.until_ns
        yield from self._count_failed(failed, trusted_ns, None)

    def _count_failed(
        self, stretches: Sequence[Stretch], before_ns: int | None, after_ns: int | None
    ) -> Iterator[Stretch | None]:
        """Count stretches that are not within the limit, and lie between two times that are."""
        total_ns, done_ns = sum(stretch.length_ns for stretch in stretches), 0
        for stretch in stretches:
            starts_ns: list[int | None] = []
            for trusted_ns, apart_ns in ((after_ns, done_ns - total_ns), (before_ns, done_ns)):
                if trusted_ns is None:
                    continue
                error_ns = trusted_ns + apart_ns - stretch.since_ns
                is_moved = stretch.is_stepped or abs(error_ns) > _steering_ns(apart_ns)
                starts_ns.append(trusted_ns + apart_ns if is_moved else None)
            yield from self._count(stretch, starts_ns)
            done_ns += stretch.length_ns
        longest_ns = total_ns + _steering_ns(total_ns) + NS_PER_S
        if before_ns and after_ns and after_ns - before_ns > longest_ns:
            # RAW missed some time, as it does in a suspended host. That has no length in the audit,
            # but the days in it must not pass.
            for slot in self.schedule.slots(before_ns, after_ns):
                self._add(Stretch(*slot[:2], 0, "unwatched"), 0, slot)

    def _count(self, stretch: Stretch, starts_ns: Sequence[int | None]) -> Iterator[Stretch | None]:
        """Count one stretch. `starts_ns` are as for `_parts`."""
        reached_ns = 0
        parts = self._parts(stretch, starts_ns)
        for start_ns, end_ns, slot in parts:
            if start_ns > reached_ns:
                yield None
            self._add(stretch, end_ns - start_ns, slot)
            yield _cut(stretch, start_ns, end_ns, slot)
            reached_ns = end_ns
        if reached_ns < stretch.length_ns or not parts:
            yield None

    def _parts(self, stretch: Stretch, starts_ns: Sequence[int | None]) -> list[_Part]:
        """Return in order the parts of a stretch that any reading of its time puts in a slot.

        `starts_ns` are the times at which RAW says that it began, with None for one that agrees
        with the system clock. Where several readings put a part in a slot, the first gives the day.
        """
        since_ns, until_ns, length_ns = stretch[:3]
        spans_ns = [
            (since_ns, until_ns) if ns is None else (ns, ns + length_ns) for ns in starts_ns
        ]
        if stretch.is_stepped:  # nothing records when in the stretch the step came
            spans_ns += (until_ns - length_ns, until_ns), (since_ns, since_ns + length_ns)
        else:
            spans_ns.append((since_ns, until_ns))
        parts: list[_Part] = []
        for first_ns, last_ns in dict.fromkeys(spans_ns):
            found: list[_Part] = []
            for slot in self.schedule.slots(first_ns, last_ns):
                start_ns, end_ns = (
                    (time_ns - first_ns) * length_ns // (last_ns - first_ns) for time_ns in slot[:2]
                )
                found += _uncovered(_Part(start_ns, end_ns, slot), parts)
            parts = sorted(parts + found)
        if not parts and stretch.is_stepped:
            # A step forward may have jumped over the hours, and a stretch may have no length.
            jumped = self.schedule.slots(since_ns, max(until_ns, since_ns + 1))
            return [_Part(0, length_ns, slot) for slot in itertools.islice(jumped, 1)]
        return parts

    def _add(self, stretch: Stretch, length_ns: int, slot: Slot) -> None:
        """Add a part of a stretch to its day, and to every column that it touches."""
        totals = Totals.of(stretch, length_ns)
        self.days.setdefault(slot.day, Totals()).add(totals)
        self._reach(slot)
        first, last = (ns // self.column_ns for ns in (slot.since_ns, slot.until_ns - 1))
        for column in range(first, last + 1):
            self.columns.setdefault(column, Totals()).add(totals)

    def _reach(self, slot: Slot) -> None:
        """Extend the plot to a slot, joining its columns in pairs while they are too many."""
        since_ns, until_ns = self.span_ns or slot[:2]
        since_ns, until_ns = self.span_ns = min(since_ns, slot[0]), max(until_ns, slot[1])
        while until_ns - since_ns > _MOST_COLUMNS * self.column_ns:
            narrow, self.columns, self.column_ns = self.columns, {}, 2 * self.column_ns
            for column, totals in narrow.items():
                self.columns.setdefault(column // 2, Totals()).add(totals)


def _steering_ns(length_ns: int) -> int:
    """Return how far ordinary steering may move the system clock against RAW in some time."""
    return PAIR_UNCERTAINTY_NS + abs(length_ns) * SERVO_LIMIT_PPB // NS_PER_S


def _stepped_periods(block: PeriodBlock, start: int, stop: int) -> list[int]:
    """Return the indices in a range of those periods in which the clock was certainly stepped."""
    starts_ns, ends_ns, lengths_ns = (
        block.column(name)[start:stop].tolist() for name in ("since_ns", "until_ns", "length_ns")
    )
    gains_ns = list(map(operator.sub, map(operator.sub, ends_ns, starts_ns), lengths_ns))
    if not is_step(max(max(gains_ns), -min(gains_ns)), min(lengths_ns)):
        return []
    return list(itertools.compress(itertools.count(start), map(is_step, gains_ns, lengths_ns)))


def _uncovered(part: _Part, others: Sequence[_Part]) -> Iterator[_Part]:
    """Return what lies outside some other parts, which are in order and do not overlap."""
    first = bisect.bisect(others, part.start_ns, key=lambda other: other.end_ns)
    covered = (other[:2] for other in itertools.islice(others, first, None))
    return (_Part(*ends_ns, part.slot) for ends_ns in uncovered(*part[:2], covered))


def _cut(stretch: Stretch, start_ns: int, end_ns: int, slot: Slot) -> Stretch:
    """Return a part of a stretch, with the times that the system clock showed at its ends."""
    since_ns, until_ns, length_ns = stretch[:3]
    if (start_ns, end_ns) == (0, length_ns):
        return stretch
    first_ns, last_ns = (
        since_ns + at_ns * (until_ns - since_ns) // length_ns for at_ns in (start_ns, end_ns)
    )
    # Rounding must not make a breach seem to begin just before the hours do.
    first_ns, last_ns = (
        edge_ns if abs(time_ns - edge_ns) <= 2 else time_ns
        for time_ns, edge_ns in ((first_ns, slot.since_ns), (last_ns, slot.until_ns))
    )
    return stretch._replace(since_ns=first_ns, until_ns=last_ns, length_ns=end_ns - start_ns)
