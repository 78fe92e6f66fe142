"""Watches for signs that --near led to the wrong wrap or boot. See also `wraps`."""

import time
from itertools import accumulate, pairwise
from operator import sub

from phcsyncd.answers import NO_TIME
from phcsyncd.clock.coverage import Coverage
from phcsyncd.convert.follower import DISORDER_PER_WRAP, LogFollower, after, timed_ns
from phcsyncd.convert.tally import Tally
from phcsyncd.convert.wraps import LEAST_TELLING, Rows, span
from phcsyncd.errors import Error
from phcsyncd.native import bulk
from phcsyncd.status import Cause, Status

#: An answer is far from --near beyond this, or beyond a quarter of a wrap if that is less.
_FAR_NS = 3600 * 10**9
#: A log that is a wrap too late runs a wrap past the end, in steps of under half of one.
_LEAST_OVERRUN = 2
#: An unordered log that is too long to follow falls far in at least one row of this many.
_ROWS_PER_FAR_FALL = 8
_NEAR_THE_FIRST = (
    "--near must be roughly the time of the log's first stamp, and not its last, or now"
)


def _far_ns(coverage: Coverage) -> int:
    return min(_FAR_NS, coverage.wrap_ns // 4)


def _far_from_near(place: str, apart_ns: int) -> str:
    return (
        f"{place}: its time is {span(abs(apart_ns))} {'after' if apart_ns > 0 else 'before'} "
        "--near, so it may be another wrap's or boot's; check --near, and give --within to "
        "say how far is too far; an earlier boot's stamps need its --history"
    )


def warn_of_several(coverage: Coverage, tally: Tally) -> None:
    """Logs may run side by side, or one after another, and only the user knows which."""
    if coverage.has_wrapped():
        tally.warn(
            "several",
            f"each input was taken to begin within half a wrap ({span(coverage.wrap_ns // 2)}) of "
            "--near; if they follow each other, join them in order, or give each its own --near",
        )


def check_list(
    rows: Rows, near_ns: int, has_within: bool, coverage: Coverage, tally: Tally
) -> None:
    """For stamps that were each sought near --near itself, and not followed."""
    farthest_ns = max(timed_ns(rows.plain), key=lambda time_ns: abs(time_ns - near_ns))
    if not has_within and abs(farthest_ns - near_ns) > _far_ns(coverage):
        tally.warn("far", _far_from_near(rows.place_of(farthest_ns), farthest_ns - near_ns))
    if coverage.can_wrap and (row := _first_folded(rows, coverage)):
        text = (
            f"{rows.where(row)}: it follows on from the stamps before, but to over half a wrap "
            f"({span(coverage.wrap_ns // 2)}) from --near; to follow a log, give it as --input"
        )
        if not has_within:
            raise Error(f"{text}, or if all are that near, say so with --within")
        tally.warn("folded", text)


def _first_folded(rows: Rows, coverage: Coverage) -> int | None:
    """If the stamps read as an ordered log, the first whose time is of another wrap than that."""
    valid = [row for row, stamp in enumerate(rows.stamps) if 0 < stamp < 1 << coverage.stamp_bits]
    steps = [coverage.step(rows.stamps[a], rows.stamps[b]) for a, b in pairwise(valid)]
    if min(steps, default=0) < -coverage.wrap // DISORDER_PER_WRAP:
        return None
    starts_ns = {
        row: rows.plain.time_ns[row] - coverage.as_ns(travel)
        for row, travel in zip(valid, accumulate(steps, initial=0), strict=True)
        if rows.plain.time_ns[row] != NO_TIME
    }
    first_ns, half_ns = starts_ns[min(starts_ns)], coverage.wrap_ns // 2
    return next((row for row, ns in starts_ns.items() if first_ns - ns > half_ns), None)


class FollowedCheck:
    """With --near, a log is followed from there, by steps of under half a wrap."""

    def __init__(self, near_ns: int, has_within: bool, tally: Tally) -> None:
        self._near_ns, self._has_within, self._tally = near_ns, has_within, tally
        self._first_stamp = 0
        #: The last two times.
        self._tail_ns: list[int] = []
        self._has_fallen = False
        #: How many stamps since the last time lay past the end of what is kept.
        self._overrun = 0

    def add(self, rows: Rows, coverage: Coverage, follower: LogFollower) -> None:
        times_ns = timed_ns(rows.plain)
        self._first_stamp = self._first_stamp or next(filter(None, rows.stamps), 0)
        if times_ns:
            if not self._has_within:
                self._check_distance(rows, times_ns, coverage)
            self._check_order(rows, after(self._tail_ns, times_ns), coverage, follower.met_strays)
            self._tail_ns = [*self._tail_ns, *times_ns[-2:]][-2:]
        if follower.doubted:
            place = rows.where(rows.stamps.tolist().index(follower.doubted))
            self._tally.warn(
                "strays",
                f"{place}: the few stamps before it go once round the counter; if they are bad, "
                "the times from here on are a wrap off, so remove them, or give the rest its own "
                "--near",
            )
        if self._tail_ns and coverage.has_wrapped():
            if coverage.aligned:
                self._check_aligned_end(rows, coverage, follower.reached_ns)
            else:
                self._check_end(rows, coverage, bool(times_ns))

    def _check_distance(self, rows: Rows, times_ns: memoryview, coverage: Coverage) -> None:
        """A log may run on as far as it likes, but it must begin near."""
        suspect_ns = bulk.outline(times_ns, NO_TIME).least
        apart_ns = self._near_ns - suspect_ns
        if not self._tail_ns and apart_ns <= _far_ns(coverage):
            suspect_ns = times_ns[0]
            stamp = rows.stamps[rows.plain.time_ns.tolist().index(suspect_ns)]
            # It may have begun before what is kept did.
            begin_ns = suspect_ns - coverage.as_ns((stamp - self._first_stamp) % coverage.wrap)
            apart_ns = min(abs(suspect_ns - self._near_ns), abs(begin_ns - self._near_ns))
        if apart_ns > _far_ns(coverage):
            text = _far_from_near(rows.place_of(suspect_ns), suspect_ns - self._near_ns)
            self._tally.warn("far", text)

    def _check_order(
        self, rows: Rows, times_ns: memoryview, coverage: Coverage, met_strays: bool
    ) -> None:
        """A pause of over half a wrap shows as a fall, if a wrap later is a time that has been."""
        wrap_ns, seen = coverage.wrap_ns, len(self._tail_ns)
        least_ns = min(wrap_ns // DISORDER_PER_WRAP, _FAR_NS)
        if bulk.outline(times_ns, NO_TIME).most_fall <= least_ns:
            return
        end_ns = (time.time_ns() if coverage.is_live else coverage.last_ns) + least_ns
        falls = {
            i: fall_ns
            for i, fall_ns in enumerate(map(sub, times_ns, times_ns[1:]), 1)
            if fall_ns > least_ns
            and i >= seen
            and (times_ns[i] + wrap_ns <= end_ns or fall_ns > _far_ns(coverage))
        }
        if not falls:
            return
        far = [i for i in falls if falls[i] > wrap_ns // 4 and times_ns[i] + wrap_ns <= end_ns]
        i = (far or list(falls))[0]
        timed = [row for row, time_ns in enumerate(rows.plain.time_ns) if time_ns != NO_TIME]
        fall = f"{rows.where(timed[i - seen])}: its time goes back by {span(falls[i])}"
        is_alone = len(falls) == 1 and not (self._has_fallen or met_strays)
        is_pause = far and is_alone and _stays_behind(times_ns, i)
        is_scattered = len(far) >= max(LEAST_TELLING, len(times_ns) // _ROWS_PER_FAR_FALL)
        if is_pause or (is_scattered and max(times_ns) - min(times_ns) > wrap_ns // 2):
            raise Error(
                f"{fall}, as it would after a pause of over half a wrap ({span(wrap_ns // 2)}); "
                "put the log in order, or split it at each such pause and give each part its --near"
            )
        self._has_fallen = True
        self._tally.warn(
            "fall",
            f"{fall}; it or the stamp before is bad or out of order, or else the log paused for "
            "over half a wrap and needs a new --near from there; --within limits how far a time "
            "may stray",
        )

    def _check_end(self, rows: Rows, coverage: Coverage, has_times: bool) -> None:
        """A log that is followed from a --near at its end runs on past the present."""
        begin = max(map(rows.plain.status.tobytes().rfind, range(Status.STEPPED + 1))) + 1
        past = Cause.FUTURE if coverage.is_live else Cause.AFTER_END
        self._overrun = rows.causes.count(past, begin) + (0 if has_times else self._overrun)
        if self._overrun < _LEAST_OVERRUN or (row := rows.causes.find(past, begin)) < 0:
            return
        if coverage.is_live:
            raise Error(
                f"{rows.where(row)}: the log runs on into the future, so its times are whole "
                f"wraps of {span(coverage.wrap_ns)} too late; {_NEAR_THE_FIRST}"
            )
        self._warn_of_overrun(rows.where(row), "history")

    def _check_aligned_end(self, rows: Rows, coverage: Coverage, reached_ns: int) -> None:
        """Most logs outlast their alignment a little, as it ends with its last messages."""
        row = rows.plain.status.tobytes().rfind(Status.UNALIGNED)
        if row >= 0 and reached_ns - self._tail_ns[-1] > coverage.wrap_ns // 2:
            self._warn_of_overrun(rows.where(row), "alignment")

    def _warn_of_overrun(self, place: str, kept: str) -> None:
        self._tally.warn(
            "overrun",
            f"{place}: the log outlasts the {kept}, as it also would if its times were "
            f"whole wraps too late; {_NEAR_THE_FIRST}",
        )


def _stays_behind(times_ns: memoryview, i: int) -> bool:
    """Whether a fall is the log's own, and not one stamp's that is too late or too early."""
    if not 2 <= i < len(times_ns) - 1:
        return False
    return times_ns[i] < times_ns[i - 2] and times_ns[i + 1] < times_ns[i - 1]
