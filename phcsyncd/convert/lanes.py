"""Follows an ordered log from wrap to wrap, by adding up its steps.

Stamps that follow each other closely are converted together, in a window that is little wider than
they are. After a longer step, a stamp takes the earliest moment that the order allows: one that is
no earlier than the lane's last stamp, and as near as can be to the row before it. So a mistake can
only make times too early, and `log.py` then finds that the log ends too soon.

A lane is the stamps of one clock in one column of a log, and how far they have come.

It holds the arithmetic of steps: how far each stamp lies from the one before, the shorter way
round the wrap. `following.py` turns steps into times, and `log.py` decides what they prove.
"""

import bisect
import heapq
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS, RECENT_PER_WRAP
from phcsyncd.native import TimeWindow, bulk
from phcsyncd.native.bulk import Integers, Steps
from phcsyncd.reader import lookup
from phcsyncd.reader.lookup import between, find_moment
from phcsyncd.reader.store import Store, coverage_of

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


#: One piece reaches this far, or a quarter of a wrap.
_LONGEST_PIECE_NS = 3600 * 10**9
#: The stamps of neighbouring rows may be out of order by this much, or by a quarter of a wrap.
_ROWS_APART_NS = 3600 * 10**9
#: The system clock and the counter drift apart by less than one part in this many.
_DRIFT_PARTS = 1000
#: After this many stamps on one line, up to so many that leave it and come back are bad ones.
_STEADY_STAMPS, _MOST_OUTLIERS = 8, 2


def is_pinned(lane: Lane, later_ns: int) -> bool:
    """Whether the time of a later row leaves the lane's newest time no other moment."""
    if not (timed := lane.newest_timed):
        return True
    margin_ns = min(lane.coverage.wrap_ns // 4, _ROWS_APART_NS)
    later = between(timed.time_ns + lane.disorder_ns, later_ns + lane.disorder_ns)
    is_in_reach = -margin_ns <= later_ns - timed.time_ns < lane.coverage.wrap_ns - margin_ns
    return is_in_reach and not find_moment(lane.store, timed.stamp, later)


def rank(lane: Lane) -> tuple[bool, int]:
    """Return a key that sorts lanes from the one whose times are the surest."""
    return lane.is_followed, -lane.coverage.wrap_ns


class Follower:
    """Follows all the lanes of one log, in the order of its rows."""

    def __init__(self, place_first: Callable[[Lane, int], int | None]) -> None:
        #: Gives the time of a stamp that no row with a time comes before.
        self._place_first = place_first
        #: The log's window, as it stands.
        self.since_ns, self.end_ns = EARLIEST_NS, LATEST_NS
        #: Where the first step longer than the holdover limit is.
        self.pause = ""
        #: Where a lane first leapt, by a reset or by whole wraps, with an earlier stamp unproved.
        self.leap = ""
        self._rows_before = 0
        #: The time of the latest row before `_row`, and those of the batch's rows so far.
        self._reached_ns: int | None = None
        self._row, self._row_times_ns = 0, memoryview(b"")

    def convert(self, parts: Sequence[Part], alone: Mapping[int, Piece]) -> list[list[Piece]]:
        """`alone` has the answers of the parts whose stamps were each placed by themselves."""
        pieces: list[list[Piece]] = [[alone[i]] if i in alone else [] for i in range(len(parts))]
        row_count = max((p.row(len(p.stamps) - 1) + 1 for p in parts if p.stamps), default=0)
        self._row, self._row_times_ns = 0, memoryview(array("q", [NO_TIME]) * row_count)
        for i, piece in alone.items():
            self._note_times(parts[i], piece)
        waiting = [self._turn(parts, i, 0) for i in range(len(parts)) if i not in alone]
        heapq.heapify(waiting)
        while waiting:
            row, _, i, begin, head = heapq.heappop(waiting)
            self._reach(row)
            pieces[i].append(piece := self._next_piece(parts[i], begin, head))
            self._note_times(parts[i], piece)
            if piece.end < len(parts[i].stamps):
                heapq.heappush(waiting, self._turn(parts, i, piece.end))
        self._reach(row_count)
        self._rows_before += row_count
        return pieces

    def note_next_rows(self, lanes: Sequence[Lane]) -> None:
        """Give each lane the time of the first row after its newest time, if the batch had one."""
        first_row = self._rows_before - len(self._row_times_ns)
        waiting = [lane for lane in lanes if lane.next_row_ns is None]
        timed = bulk.rows_above(self._row_times_ns, NO_TIME) if len(lanes) > 1 else ()
        for lane in waiting:
            if (at := bisect.bisect(timed, lane.timed_row - first_row)) < len(timed):
                lane.next_row_ns = self._row_times_ns[timed[at]]

    def _turn(
        self, parts: Sequence[Part], i: int, begin: int
    ) -> tuple[int, tuple[bool, int], int, int, int]:
        part = parts[i]
        head = part.lane.next_stamp(part.stamps, begin)
        row = part.row(head) if head < len(part.stamps) else self._row
        return row, rank(part.lane), i, begin, head

    def _reach(self, row: int) -> None:
        """Move on to a row, and keep the latest time that is known up to it."""
        times = bulk.outline(self._row_times_ns[self._row : row + 1], NO_TIME)
        self._row = max(self._row, row)
        if times.present:
            self._reached_ns = times.last

    def _note_times(self, part: Part, piece: Piece) -> None:
        lane, times_ns = part.lane, piece.times.time_ns
        rows = None if part.rows is None else part.rows[piece.begin : piece.end]
        last = bulk.place_times(self._row_times_ns, piece.begin, rows, times_ns)
        if last >= 0:
            lane.newest_timed = Point(part.stamps[piece.begin + last], times_ns[last])
            lane.timed_row = self._rows_before + part.row(piece.begin + last)
            lane.next_row_ns = None
            if not lane.is_followed:
                lane.newest, lane.newest_row = lane.newest_timed, lane.timed_row

    def _next_piece(self, part: Part, begin: int, head: int) -> Piece:
        """Convert from `begin`, where the first value that can be a stamp is at `head`."""
        lane, stamps = part.lane, part.stamps
        time_ns = self._place(part, head) if head < len(stamps) else None
        if time_ns is None:
            at_ns, margin_ns = lane.newest.time_ns if lane.newest else 0, lane.disorder_ns
            window = between(at_ns - margin_ns, at_ns + margin_ns)
            return lane.convert(stamps, begin, min(head + 1, len(stamps)), window)
        lane.first = lane.first or Point(stamps[head], time_ns)
        coverage = lane.coverage
        steps = lane.short_steps(stamps[head:], min(coverage.wrap_ns // 4, _LONGEST_PIECE_NS))
        since_ns, until_ns, last_ns = (
            time_ns + coverage.as_ns(counts) for counts in (steps.least, steps.most, steps.travel)
        )
        margin_ns = lane.short_step_ns + (until_ns - since_ns) // _DRIFT_PARTS
        window = between(since_ns - margin_ns, until_ns + margin_ns)
        inside = between(max(window.since_ns, self.since_ns), min(window.until_ns, self.end_ns))
        piece = lane.convert(stamps, begin, head + steps.end, inside)
        moment = find_moment(lane.store, steps.last, window._replace(near_ns=last_ns))
        if moment is None:
            # The system clock was stepped, or the counter has left its line.
            piece, last_ns = self._recover(part, piece, Point(steps.last, last_ns))
        elif moment.is_recorded:
            last_ns = moment.time_ns
        lane.newest = Point(steps.last, last_ns)
        lane.newest_row = self._rows_before + part.row(piece.end - 1)
        lane.outliers, lane.on_line = 0, lane.on_line + steps.present
        return piece

    def _recover(self, part: Part, piece: Piece, last: Point) -> tuple[Piece, int]:
        """Seek a piece within half a wrap, if its last stamp is not where its steps lead."""
        lane, half_ns = part.lane, part.lane.coverage.wrap_ns * 45 // 100
        window = between(last.time_ns - half_ns, last.time_ns + half_ns, last.time_ns)
        if not (moment := find_moment(lane.store, last.stamp, window, recorded_only=True)):
            return piece, last.time_ns
        wide = lane.convert(part.stamps, piece.begin, piece.end, window._replace(near_ns=None))
        if len(set(wide.times.epoch) - {0}) > 1:
            self.leap = self.leap or part.where(piece.end - 1)
        self._check_jump(lane, moment.time_ns, part.where(piece.end - 1))
        return wide, moment.time_ns

    def _place(self, part: Part, head: int) -> int | None:
        """Return roughly when a piece's first stamp was, or None to pass it over as a bad one."""
        lane, stamp, newest = part.lane, part.stamps[head], part.lane.newest
        if not newest:
            if self._reached_ns is None:
                return self._place_first(lane, stamp)
            since_ns, near_ns = lane.start_ns or EARLIEST_NS, self._reached_ns
        else:
            step_ns = lane.step_ns(newest.stamp, stamp)
            since_ns = newest.time_ns - lane.disorder_ns
            near_ns = max(newest.time_ns, self._reached_ns or EARLIEST_NS)
            is_level = near_ns - newest.time_ns < lane.coverage.wrap_ns // 2
            if is_level and abs(step_ns) <= lane.short_step_ns:
                return newest.time_ns + step_ns
        moment = find_moment(lane.store, stamp, between(since_ns, LATEST_NS, near_ns))
        time_ns = moment and moment.time_ns
        if newest:
            if lane.outliers < _MOST_OUTLIERS and self._is_outlier(part, head, newest, time_ns):
                lane.outliers += 1
                return None
            coverage = lane.coverage
            # Past the end of the record no stamp gets a time, and the counter is reckoned on.
            is_past_end = not coverage.is_live and newest.time_ns > coverage.last_ns
            if time_ns is None or is_past_end:
                time_ns = (
                    newest.time_ns + step_ns + coverage.wrap_ns * (step_ns < 0 < coverage.can_wrap)
                )
            on_line = newest.stamp + coverage.as_counts(time_ns - newest.time_ns)
            if abs(lane.step_ns(on_line, stamp)) > lane.disorder_ns:
                self._check_jump(lane, time_ns, part.where(head))
            elif time_ns - newest.time_ns > coverage.wrap_ns:
                self._check_silence(lane, part.where(head))
        if time_ns is not None and abs(time_ns - near_ns) > lane.coverage.holdover_ns:
            self.pause = self.pause or part.where(head)
        lane.on_line = 0
        return time_ns

    def _is_outlier(self, part: Part, head: int, newest: Point, time_ns: int | None) -> bool:
        """Whether a stamp lies past the end of the window, or the lane soon goes on without it."""
        lane, stamps = part.lane, part.stamps
        if lane.on_line < _STEADY_STAMPS:
            return False
        for _ in range(_MOST_OUTLIERS - lane.outliers):
            if (head := lane.next_stamp(stamps, head + 1)) == len(stamps):
                # A log that is still being written may end in part of a number.
                return time_ns is None or time_ns > self.end_ns
            if abs(lane.step_ns(newest.stamp, stamps[head])) <= lane.short_step_ns:
                return True
        return False

    def _check_jump(self, lane: Lane, until_ns: int, place: str) -> None:
        """Later stamps say nothing of those before a reset, which must have no later moment."""
        if timed := lane.newest_timed:
            later = between(timed.time_ns + lane.disorder_ns, until_ns)
            if find_moment(lane.store, timed.stamp, later):
                self.leap = self.leap or place

    def _check_silence(self, lane: Lane, place: str) -> None:
        """Other lanes have led this one past whole wraps, so they must prove where it left off."""
        begin = max(lane.timed_row + 1 - self._rows_before, 0)
        since = bulk.outline(self._row_times_ns[begin : self._row + 1], NO_TIME)
        if not is_pinned(lane, since.first if lane.next_row_ns is None else lane.next_row_ns):
            self.leap = self.leap or place
