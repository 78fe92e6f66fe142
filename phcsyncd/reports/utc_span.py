"""When each boot of a UTC history ran, and whether they can all be one host's.

Reads a span of the UTC history in raw order, for `history events`, `audit` and `plot`.
"""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import UtcPeriod

#: The kernel slews by a tenth at most, so a gain of one part in this many is a step.
_STEP_DIVISOR = 8
#: The two clocks are read at most about this far apart.
PAIR_DOUBT_NS = 5000
SEVERAL_HOSTS = (
    "boots {:.40} and {:.40} ran at the same time, so these are several hosts' histories; "
    "give one host's at a time with --history, or give each its own name with HOST=PATH"
)


class Stretch(NamedTuple):
    """Adjoining periods of one standing, on one side of the limit."""

    whole: UtcPeriod
    worst: UtcPeriod


def walk(
    history: UtcHistory, since_ns: int, until_ns: int
) -> Iterator[tuple[str, Iterator[PeriodBlock]]]:
    """Each boot, from its first period in the span to its last, whatever it showed between."""
    by_boot = itertools.groupby(history.blocks(since_ns, until_ns), lambda block: block.boot_id)
    for boot_id, blocks in by_boot:
        yield boot_id, _with_excursions(history, blocks, range(since_ns, until_ns))


def end_raw_ns(period: UtcPeriod) -> int:
    return period.raw_ns + period.length_ns


def gained_ns(period: UtcPeriod) -> int:
    """How far the system clock moved against RAW."""
    return period.until_ns - period.since_ns - period.length_ns


def is_surely_stepped(period: UtcPeriod) -> bool:
    return abs(gained_ns(period)) > period.length_ns // _STEP_DIVISOR + PAIR_DOUBT_NS


def joined(first: UtcPeriod, last: UtcPeriod) -> UtcPeriod:
    """The first, stretched to the end of the last."""
    return first._replace(length_ns=end_raw_ns(last) - first.raw_ns, until_ns=last.until_ns)


def stretches_of(block: PeriodBlock, limit_ns: int) -> Iterator[Stretch]:
    """It works on whole columns, so that years take seconds with no NumPy."""
    bounds_ns, keys = block.column("bound_ns").tolist(), block.label_keys().tolist()
    starts = {0, block.length}
    if keys.count(keys[0]) < len(keys):
        starts.update(_changes(keys))
    if max(bounds_ns) > limit_ns:
        starts.update(_changes(list(map(limit_ns.__lt__, bounds_ns))))
    for start, stop in itertools.pairwise(sorted(starts)):
        first = block.period(start)
        if stop - start == 1:
            yield Stretch(first, first)
        else:
            worst = block.period(bounds_ns.index(max(bounds_ns[start:stop]), start))
            yield Stretch(joined(first, block.period(stop - 1)), worst)


def _changes(values: list[int] | list[bool]) -> Iterator[int]:
    return itertools.compress(itertools.count(1), map(operator.ne, values, values[1:]))


def _with_excursions(
    history: UtcHistory, blocks: Iterator[PeriodBlock], span_ns: range
) -> Iterator[PeriodBlock]:
    """A clock that is stepped out of the span and back must not hide the time between."""
    last = None
    for block in blocks:
        first = block.period(0)
        while last and end_raw_ns(last) < first.raw_ns and last.until_ns not in span_ns:
            found = None
            for found in _between(history, last, first):
                yield found
            last = found.period(-1) if found else None
        yield block
        last = block.period(-1)


def _between(history: UtcHistory, a: UtcPeriod, b: UtcPeriod) -> Iterator[PeriodBlock]:
    """Those that go on from the first, up to the next step."""
    reach_ns = min(a.until_ns + b.raw_ns - end_raw_ns(a), 2**63 - 1)
    next_raw_ns = end_raw_ns(a)
    for block in history.blocks(a.until_ns, reach_ns, {a.boot_id}):
        starts = block.column("raw_ns")
        start, stop = (bisect.bisect_left(starts, ns) for ns in (next_raw_ns, b.raw_ns))
        if start < stop:
            if starts[start] > next_raw_ns > end_raw_ns(a):
                return
            yield block.cut(start, stop)
            next_raw_ns = max(end_raw_ns(block.period(stop - 1)), starts[stop - 1] + 1)


#: A clock with no wider a bound than this has been set.
_SET_NS = NS_PER_S


class Extent:
    """It must see a block before it is asked."""

    def __init__(self, boot_id: str) -> None:
        self.boot_id = boot_id
        self._ends: list[UtcPeriod] = []
        self.first_set: UtcPeriod | None = None

    def see(self, block: PeriodBlock) -> PeriodBlock:
        self._ends = [self._ends[0] if self._ends else block.period(0), block.period(-1)]
        if not self.first_set:
            are_set = map(_SET_NS.__ge__, block.column("bound_ns"))
            number = next(itertools.compress(itertools.count(), are_set), None)
            self.first_set = None if number is None else block.period(number)
        return block

    @property
    def since_ns(self) -> int:
        """A host may start with its clock wrong, so this goes by the clock once it was set."""
        first, later = self._ends[0], self.first_set or self._ends[1]
        elapsed_ns = end_raw_ns(later) - first.raw_ns
        since_ns = later.until_ns - elapsed_ns
        steered_ns = _SET_NS + elapsed_ns * SERVO_LIMIT_PPB // NS_PER_S
        return since_ns if abs(since_ns - first.since_ns) > steered_ns else first.since_ns

    @property
    def until_ns(self) -> int:
        return self._ends[1].until_ns

    def left_at_ns(self, since_ns: int) -> int:
        """Its end, or else when its clock was stepped back to before a span."""
        last = self._ends[1]
        is_within = last.until_ns >= since_ns
        return last.until_ns if is_within else max(last.since_ns + last.length_ns, since_ns)

    def began_before_end_of(self, other: "Extent") -> bool:
        if self.first_set:
            return self.since_ns + self.first_set.bound_ns < other.until_ns
        return max(self.since_ns, self._ends[0].since_ns) < other.until_ns


def extents_of(history: UtcHistory) -> list[Extent]:
    extents: dict[str, Extent] = {}
    for block in history.blocks():
        extents.setdefault(block.boot_id, Extent(block.boot_id)).see(block)
    return list(extents.values())


def check_apart(extents: Sequence[Extent], wanted: Sequence[Extent], is_one_host: bool) -> None:
    """Refuse if a wanted boot ran beside another.

    In one state directory that is rather a clock that was never set, unless both were.
    """
    boot_ids = {extent.boot_id for extent in wanted}
    extents = [extent for extent in extents if extent.first_set or not is_one_host]
    for a in (extent for extent in extents if extent.boot_id in boot_ids):
        for b in extents:
            if a is not b and a.began_before_end_of(b) and b.began_before_end_of(a):
                raise Error(SEVERAL_HOSTS.format(a.boot_id, b.boot_id))
