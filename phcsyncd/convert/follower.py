"""Follows a log from wrap to wrap, so that a bad stamp costs only itself."""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import sub

from phcsyncd.answers import NO_TIME, Times, joined
from phcsyncd.clock.causes import Answers, Question
from phcsyncd.clock.coverage import Coverage
from phcsyncd.clock.lookup import Follower
from phcsyncd.clock.store import Store
from phcsyncd.native import Cursor, bulk
from phcsyncd.status import Status

#: Neighbours in a log may be out of order by this share of a wrap, as several queues' are.
DISORDER_PER_WRAP = 64
#: A longer step may have led to another boot, however wide the counter.
_LONGEST_STEP_NS = 60 * 10**9
#: After more stamps than this have strayed, the log has moved on.
_MOST_STRAYS = 8
#: A sparse log comes round to where it left off by chance. So a stamp must fit on to within this
#: share of a wrap, unless the strays were so few, and went back, that they made no turn.
_FITS_PER_WRAP, _STRAYS_SHORT_OF_A_TURN = 10_000, 2
#: So many steps give a log's pace.
_TRAIL_STEPS = 8
#: With more falls than this, and one in every few rows, a batch has no order to keep to.
_MOST_FALLS, _ROWS_PER_FALL = 16, 4
_WITH_TIME = bytes(range(Status.STEPPED + 1))


def timed_ns(times: Times) -> memoryview:
    """The times, less those that are NO_TIME."""
    if not times.status.tobytes().translate(None, _WITH_TIME):
        return times.time_ns
    return bulk.take(times.time_ns, bulk.rows_above(times.time_ns, NO_TIME))


def after(earlier_ns: Sequence[int], times_ns: memoryview) -> memoryview:
    return bulk.view(b"".join([array("q", earlier_ns), times_ns]), "q")


class LogFollower:
    """Seeks each stamp near the one before, as `Follower` does, but is wary of a jump.

    A few stamps that jump away are strays if the next fits on where the log left off. And one
    stamp that falls back does not take a rising log with it.
    """

    def __init__(self, store: Store, question: Question, coverage: Coverage) -> None:
        near_ns, within_ns, to = question
        self._plain = Follower(store, near_ns, "realtime")
        self._asked = None if question.is_plain else Follower(store, near_ns, to, within_ns)
        self._coverage = coverage
        self._step_ns = min(coverage.wrap_ns // DISORDER_PER_WRAP, _LONGEST_STEP_NS)
        self._wraps_slowly = self._step_ns <= coverage.wrap_ns // _FITS_PER_WRAP
        self._last_ns: int | None = None
        self._is_rising = True
        #: The times of the log's last short steps, and how many stamps have strayed since.
        self._trail_ns: deque[int] = deque(maxlen=_TRAIL_STEPS + 1)
        self._strays, self._went_back = 0, False
        #: A stamp of the newest batch that fits on, but was taken for another wrap's; or 0.
        self.doubted = 0
        #: Whether the newest batch came back to its trail.
        self.met_strays = False

    @property
    def reached_ns(self) -> int:
        """How far the log has come, as reckoned on across stamps that got no time."""
        return self._plain.cursor.near_ns if self._plain.cursor else NO_TIME

    def convert(self, stamps: memoryview) -> Answers:
        if self._plain.cursor is None:
            return self._answers(stamps, None, self._plain.convert(stamps))
        self.met_strays, self.doubted = False, 0
        bits = self._coverage.stamp_bits
        if bulk.outline(stamps, 0).most >> bits:  # these must not be reckoned from
            narrow = (0 if stamp >> bits else stamp for stamp in stamps)
            stamps = memoryview(array("Q", narrow))
        parts = self._follow(stamps)
        if len(parts) == 1:
            return parts[0]
        plain = joined([part.plain for part in parts])
        return Answers(joined([part.times for part in parts]) if self._asked else plain, plain)

    def _follow(self, stamps: memoryview) -> list[Answers]:
        """Halve a batch until each part either has no jump, or is one stamp."""
        if not (self._strays and any(stamps)):
            start = self._plain.cursor
            plain = self._plain.convert(stamps)
            if not self._has_jump(times_ns := timed_ns(plain)):
                self._walk(times_ns)
                if self._plain.cursor and self._plain.cursor.near_ns != self._last_ns:
                    self._trail_ns.clear()  # it has gone on, where there are no times
                return [self._answers(stamps, start, plain)]
            self._plain.cursor = start
        if len(stamps) == 1:
            return [self._rejoin(stamps) or self._jump(stamps)]
        half = len(stamps) // 2
        return self._follow(stamps[:half]) + self._follow(stamps[half:])

    def _has_jump(self, times_ns: memoryview) -> bool:
        if self._last_ns is not None:
            times_ns = after([self._last_ns], times_ns)
        outline = bulk.outline(times_ns, NO_TIME)
        if max(outline.most_rise, outline.most_fall) <= self._step_ns:
            return False
        steps_ns = list(map(sub, times_ns[1:], times_ns))
        falls = sum(step_ns < -self._step_ns for step_ns in steps_ns)
        return falls <= max(_MOST_FALLS, len(steps_ns) // _ROWS_PER_FALL)

    def _walk(self, times_ns: Sequence[int]) -> None:
        if times_ns:
            self._trail_ns.extend(times_ns[-_TRAIL_STEPS - 1 :])
            self._last_ns, self._is_rising = times_ns[-1], times_ns[-1] >= self._trail_ns[0]

    def _rejoin(self, stamp: memoryview) -> Answers | None:
        """The stamp's answers, if it fits on where the log left off."""
        if not (self._strays and (start := self._plain.cursor)):
            return None
        self._note_step(start, stamp[0])
        left_ns, wrap_ns = self._trail_ns[-1], self._coverage.wrap_ns
        self._plain.cursor = left = start._replace(near_ns=left_ns)
        plain = self._plain.convert(stamp)
        [time_ns], reach_ns = plain.time_ns, self._reach_ns()
        if abs(time_ns - left_ns) <= reach_ns:
            is_no_turn = abs(time_ns - start.near_ns) < wrap_ns // 2 or (
                self._went_back and self._strays <= _STRAYS_SHORT_OF_A_TURN
            )
            if is_no_turn or reach_ns <= wrap_ns // _FITS_PER_WRAP:
                self.met_strays |= self._went_back or time_ns < start.near_ns
                self._strays, self._went_back = 0, False
                self._walk([time_ns])
                return self._answers(stamp, left, plain)
            self.doubted = self.doubted or stamp[0]
        self._plain.cursor = start
        return None

    def _reach_ns(self) -> int:
        """How far the log would have come, had no stamp strayed."""
        if self._wraps_slowly:
            return self._step_ns
        pace_ns = max(abs(b - a) for a, b in pairwise(self._trail_ns))
        return (self._strays + 1) * min(2 * pace_ns, self._step_ns)

    def _note_step(self, start: Cursor, stamp: int) -> None:
        step = self._coverage.step(start.stamp, stamp)
        self._went_back |= self._coverage.as_ns(step) < -self._step_ns

    def _jump(self, stamp: memoryview) -> Answers:
        start = self._plain.cursor
        plain = self._plain.convert(stamp)
        [time_ns] = plain.time_ns
        if time_ns != NO_TIME and self._last_ns is not None:
            if time_ns < self._last_ns - self._step_ns and self._is_rising:
                self._plain.cursor = start
            self._last_ns, self._is_rising = time_ns, time_ns > self._last_ns
        if start:
            self._note_step(start, stamp[0])
        self._strays += 1
        has_trail = len(self._trail_ns) > (0 if self._wraps_slowly else _TRAIL_STEPS)
        if not has_trail or self._strays > _MOST_STRAYS:
            self._strays, self._went_back = 0, False
            self._trail_ns.clear()
        return self._answers(stamp, start, plain)

    def _answers(self, stamps: memoryview, start: Cursor | None, plain: Times) -> Answers:
        if self._asked is None:
            return Answers(plain, plain)
        self._asked.cursor = start
        return Answers(self._asked.convert(stamps), plain)
