"""Works out when each boot ran, and whether two boots can be one machine's.

One machine runs one boot at a time, but its clock may be wrong, so two of its boots can show the
same times. `find_concurrent` tells that from two machines that ran at once. `bounds_of_boots` gives
a time that several boots showed the worst of their bounds to UTC.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Self

from phcsyncd.errors import Unavailable, printable
from phcsyncd.history.runs import StoredRun
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import BoundTable, UtcPeriod


class SeveralHosts(Unavailable):
    """Two boots ran at the same time, so a history that was given as one host's is not."""

    @classmethod
    def of_boots(cls, boot_id: str, other_boot_id: str) -> Self:
        return cls(
            printable(
                f"boots {boot_id:.40} and {other_boot_id:.40} ran at the same time, so these are "
                "several hosts' histories; give one host's at a time with --history, or give "
                "each its own name with HOST=PATH"
            )
        )


class Uptime(NamedTuple):
    """A span of system time in which a boot certainly ran."""

    since_ns: int
    until_ns: int
    boot_id: str
    #: Where it is recorded. One machine wrote all that has an equal value here.
    origin: Hashable
    #: Whether the system clock is known to have been set.
    is_set: bool = False


def uptime_of(run: StoredRun, origin: Hashable) -> Uptime:
    return Uptime(run.first.time_ns, run.last.end_ns, run.description.boot_id, origin)


def origin_in(boot_id: str, is_one_host: bool) -> Hashable:
    """Return an origin that all boots share if `is_one_host`, and that none do otherwise."""
    return None if is_one_host else boot_id


def find_concurrent(
    uptimes: Iterable[Uptime], wanted: Collection[str] | None = None
) -> tuple[str, str] | None:
    """Return the IDs of two boots that ran at once, and so on two machines, or None.

    If two boots share an origin, an overlap more likely means a clock that was never set, so it
    counts only if both clocks were set. With `wanted`, one of the two must be among those boots.
    """
    in_time = sorted((each for each in uptimes if each.boot_id), key=lambda each: each[:2])
    origins = collections.defaultdict(set)
    for each in in_time:
        origins[each.boot_id].add(each.origin)
    running: list[Uptime] = []
    for later in in_time:
        running = [each for each in running if each.until_ns > later.since_ns]
        for earlier in running:
            a, b = earlier.boot_id, later.boot_id
            if (
                a != b
                and earlier.since_ns < later.until_ns
                and (wanted is None or a in wanted or b in wanted)
                and ((earlier.is_set and later.is_set) or origins[a].isdisjoint(origins[b]))
            ):
                return a, b
        running.append(later)
    return None


def check_not_concurrent(uptimes: Iterable[Uptime], wanted: Collection[str] | None = None) -> None:
    """Raise `SeveralHosts` if `find_concurrent` finds two boots."""
    if boot_ids := find_concurrent(uptimes, wanted):
        raise SeveralHosts.of_boots(*boot_ids)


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
        elapsed_ns = later.raw_ns + later.length_ns - first.raw_ns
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

    def uptime(self, origin: Hashable) -> Uptime:
        """Return the time in which the boot certainly ran, allowing for its clock's error."""
        if self.first_set:
            since_ns = self.since_ns + self.first_set.bound_ns
        else:
            since_ns = max(self.since_ns, self._ends[0].since_ns)
        return Uptime(since_ns, self.until_ns, self.boot_id, origin, bool(self.first_set))


def boot_spans_in(history: UtcHistory) -> list[BootSpan]:
    """Return the span of every boot in a history."""
    boot_spans: dict[str, BootSpan] = {}
    for block in history.blocks():
        boot_spans.setdefault(block.boot_id, BootSpan(block.boot_id)).add(block)
    return list(boot_spans.values())


def bounds_of_boots(
    history: UtcHistory, since_ns: int, until_ns: int, boots: Collection[str] | None = None
) -> BoundTable:
    """Return, for each time in a span, the worst bound of the boots whose clocks showed it.

    A boot also showed times that it has no period for, such as those before phcsyncd started. They
    have no bound. They are reckoned from the period beside them, unless its clock was set: the
    times are then the true ones, at which no other boot can have run.
    """
    table = BoundTable()
    for period in history.periods(since_ns, until_ns, boots):
        table.add(period)
    for before, length_ns, after in history.holes:
        if boots is None or after.boot_id in boots:
            if before and before.bound_ns > _SET_BOUND_NS:
                table.cover(before.until_ns, min(before.until_ns + length_ns, until_ns + 1))
            if after.bound_ns > _SET_BOUND_NS:
                table.cover(max(after.since_ns - length_ns, since_ns), after.since_ns)
    return table
