"""A lane is the stamps of one clock in one column of a log, and how far they have come.

It holds the arithmetic of steps: how far each stamp lies from the one before, the shorter way
round the wrap. `following.py` turns steps into times, and `log.py` decides what they prove.
"""

from collections.abc import Callable
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.clock import lookup
from phcsyncd.clock.coverage import coverage_of
from phcsyncd.clock.store import Store
from phcsyncd.model.gaps import RECENT_PER_WRAP
from phcsyncd.native import TimeWindow, bulk
from phcsyncd.native.bulk import Integers, Steps

#: An ordered log may go back by this much, or a 32nd of a wrap, as several queues' stamps do.
_MOST_DISORDER_NS = 60 * 10**9
_NO_LIMIT = 2**63 - 1


class Piece(NamedTuple):
    """Consecutive stamps of a lane's batch, with their window and their CLOCK_REALTIME."""

    begin: int
    end: int
    #: None is the store's own.
    window: TimeWindow | None
    times: Times


class Point(NamedTuple):
    """A stamp, and the time that it was given or was reckoned to have."""

    stamp: int
    time_ns: int


class Lane:
    def __init__(self, store: Store) -> None:
        self.store, self.coverage = store, coverage_of(store)
        #: Whether the daemon has taken a burst since its first stamps were read.
        self.has_waited = False
        self.forget()

    def forget(self) -> None:
        """Begin again, as if no stamp had come yet."""
        #: The first stamp, and where it is in the file.
        self.first_stamp, self.first_place = 0, ""
        #: The sum of all the steps so far, in counts from the first stamp.
        self.steps = Steps(0, 0, 0, 0, 0, 0, 0)
        #: Where its window begins, once that is known.
        self.start_ns: int | None = None
        #: Whether its stamps are placed by their order, and not each by itself.
        self.is_followed = False
        #: Whether any stamp has fallen outside what is recorded, or had several moments.
        self.has_unrecorded = self.has_ambiguous = False
        #: The first and the newest stamp that were followed, and the newest that got a time.
        self.first: Point | None = None
        self.newest: Point | None = None
        self.newest_timed: Point | None = None
        #: The rows of those last two, counted through the whole log.
        self.newest_row = self.timed_row = -1
        #: The time of the first row after `timed_row` that has one, once that is known.
        self.next_row_ns: int | None = None
        #: How many stamps in a row were last passed over as bad, and were last on one line.
        self.outliers = self.on_line = 0

    @property
    def disorder_ns(self) -> int:
        return min(self.coverage.wrap_ns // RECENT_PER_WRAP, _MOST_DISORDER_NS)

    @property
    def short_step_ns(self) -> int:
        """Neighbours that are this near, either way, are on one line."""
        return min(self.disorder_ns, self.coverage.holdover_ns)

    def step_ns(self, before: int, after: int) -> int:
        return self.coverage.as_ns(self.coverage.step(before, after))

    def add_steps(self, stamps: memoryview, where: Callable[[int], str]) -> Steps:
        """Add a batch to the sum of steps, and return the batch's own."""
        so_far, more = self.steps, self._add(stamps, self.steps.last, _NO_LIMIT, _NO_LIMIT)
        if more.present and not self.first_stamp:
            row = self.next_stamp(stamps, 0)
            self.first_stamp, self.first_place = stamps[row], where(row)
        self.steps = more._replace(
            present=so_far.present + more.present,
            travel=so_far.travel + more.travel,
            least=min(so_far.least, so_far.travel + more.least),
            most=max(so_far.most, so_far.travel + more.most),
            longest=max(so_far.longest, more.longest),
        )
        return more

    def short_steps(self, stamps: Integers, reach_ns: int) -> Steps:
        """Add up steps from the first stamp, until one is long or they have gone so far."""
        return self._add(stamps, 0, *map(self.coverage.as_counts, (self.short_step_ns, reach_ns)))

    def next_stamp(self, stamps: memoryview, begin: int) -> int:
        """Return the index of the next value that can be a stamp, or else the length."""
        return begin + self._add(stamps[begin:], 0, -1, -1).end

    def convert(self, stamps: memoryview, begin: int, end: int, window: TimeWindow | None) -> Piece:
        return Piece(begin, end, window, lookup.convert_in(self.store, stamps[begin:end], window))

    def _add(self, stamps: Integers, previous: int, step: int, reach: int) -> Steps:
        bits = self.coverage.stamp_bits, self.coverage.wrap_bits
        return bulk.add_steps(stamps, previous, *bits, min(step, _NO_LIMIT), min(reach, _NO_LIMIT))


class Part(NamedTuple):
    """One lane's stamps in a batch."""

    lane: Lane
    stamps: memoryview
    #: Says where the stamp at an index is in the file.
    where: Callable[[int], str]
    #: The batch's row of each stamp, rising. None if every row has one.
    rows: "Integers | None" = None

    def row(self, index: int) -> int:
        return index if self.rows is None else self.rows[index]
