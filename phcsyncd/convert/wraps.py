"""Watches a log's times for signs that they are of the wrong wrap or boot.

A stamp does not say which wrap it is from, so only its neighbours and its file's date can.
What they show to be wrong raises an Error. What they leave open gets a warning.
"""

import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import sub
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.clock.coverage import Coverage
from phcsyncd.convert.follower import DISORDER_PER_WRAP
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.native import bulk
from phcsyncd.status import Cause

#: How far a file's date may trail its last write. FAT's is in steps of 2 s.
_FILE_DATE_NS = 2 * NS_PER_S
#: A log is being made as we read it if it stays within _LAG_NS of the present for _PACE_NS.
_LAG_NS, _PACE_NS = NS_PER_S // 4, 2 * NS_PER_S
#: Fewer stamps than this that do not fit are bad stamps, and say nothing of the log.
LEAST_TELLING = 3
_UNSEEN = (Cause.TOO_OLD, Cause.FUTURE, Cause.UNWATCHED)
_GIVE_NEAR = "give --near, with roughly the time of the first stamp"


class Rows(NamedTuple):
    """A batch, with its answers on CLOCK_REALTIME."""

    stamps: memoryview
    plain: Times
    #: A Cause for each that is out of range.
    causes: bytearray
    where: Callable[[int], str]

    def place_of(self, time_ns: int) -> str:
        return self.where(self.plain.time_ns.tolist().index(time_ns))


def span(ns: int) -> str:
    """A rough length of time, for a message."""
    for unit_s, name in ((86_400, "days"), (3600, "h"), (60, "min")):
        if ns >= 2 * unit_s * NS_PER_S:
            return f"{ns / NS_PER_S / unit_s:.1f} {name}"
    return f"{ns / NS_PER_S:.3g} s"


def check_file_date(rows: Rows, latest_ns: int, written_ns: int, coverage: Coverage) -> str:
    """Return a complaint if a stamp's time is later than the file that holds it."""
    late_ns = latest_ns - written_ns
    is_possible = coverage.has_wrapped() or written_ns < coverage.first_ns
    if late_ns <= min(_FILE_DATE_NS, coverage.wrap_ns // 2) or not is_possible:
        return ""
    return (
        f"{rows.place_of(latest_ns)}: its time would be {span(late_ns)} after the file was last "
        f"written, so the log is from an earlier wrap or boot; {_GIVE_NEAR}, and for an earlier "
        "boot its --history; or if the file's date is wrong, pipe it in"
    )


class Pace:
    """Tells a log that is being made as we read it, whose stamps must be of the latest wrap."""

    def __init__(self) -> None:
        self._looked_ns = time.time_ns()
        self._kept_since_ns: int | None = None

    def is_kept(self, latest_ns: int) -> bool:
        now_ns = time.time_ns()
        if latest_ns < self._looked_ns - _LAG_NS:
            self._kept_since_ns = None
        elif self._kept_since_ns is None:
            self._kept_since_ns = now_ns
        self._looked_ns = now_ns
        return now_ns - (self._kept_since_ns or now_ns) >= _PACE_NS


class LatestWrapCheck:
    """With no --near, a live counter's stamps are all taken to be from its latest wrap.

    A longer log is folded into that wrap, so it spreads over most of it and falls back.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._ends_ns: list[int] = []
        self._fall, self._unseen = "", 0

    def forget(self) -> None:
        self._ends_ns, self._fall = [], ""

    def add(self, rows: Rows, coverage: Coverage, has_times: bool) -> None:
        times_ns = rows.plain.time_ns
        self._unseen += (unseen := sum(map(rows.causes.count, _UNSEEN)))
        if unseen and self._unseen >= LEAST_TELLING and coverage.extents:
            times_ns = _with_unseen_reckoned(rows, coverage)
        known = bulk.outline(times_ns, NO_TIME)
        if not known.present:
            return
        is_ordered = not known.most_fall and self._ends_ns[-1:] <= [known.first]
        ends_ns = [*self._ends_ns, known.least, known.most]
        may_fall = max(ends_ns) - known.least > coverage.wrap_ns // DISORDER_PER_WRAP
        if may_fall and not (is_ordered or self._fall):
            self._fall = self._find_fall(times_ns.tolist(), rows, coverage)
        self._ends_ns = [min(ends_ns), max(ends_ns)]
        if not has_times:
            return
        wrap = span(coverage.wrap_ns)
        if self._fall and max(ends_ns) - min(ends_ns) > coverage.wrap_ns // 2:
            raise Error(
                f"{self._fall}, so these stamps seem not to be all from the counter's latest wrap, "
                f"which lasts {wrap}; put them in order, and {_GIVE_NEAR}; for a log from "
                "hours ago give --history too"
            )
        self._tally.warn(
            "latest wrap",
            f"the counter wraps every {wrap}, and stamps were taken to be from the last {wrap}; "
            "if any is older, give --near, and for one from hours ago --history",
        )

    def _find_fall(self, times_ns: list[int], rows: Rows, coverage: Coverage) -> str:
        known_ns = [time_ns for time_ns in times_ns if time_ns != NO_TIME]
        peaks_ns = accumulate(known_ns, max, initial=max(self._ends_ns, default=0))
        falls_ns = list(map(sub, peaks_ns, known_ns))
        if (fall_ns := max(falls_ns)) <= coverage.wrap_ns // DISORDER_PER_WRAP:
            return ""
        row = times_ns.index(known_ns[falls_ns.index(fall_ns)])
        return f"{rows.where(row)}: its time would go back by {span(fall_ns)}"


def _with_unseen_reckoned(rows: Rows, coverage: Coverage) -> memoryview:
    """Fill in the latest wrap's times where the daemon was not there to see them."""
    newest, wrap = coverage.extents[-1], coverage.wrap
    times_ns = bulk.view(bytearray(rows.plain.time_ns), "q")
    for row, cause in enumerate(rows.causes):
        if cause in _UNSEEN:
            times_ns[row] = newest.last_ns - coverage.as_ns((newest.last - rows.stamps[row]) % wrap)
    return times_ns


class TurnsCheck:
    """With no --near, a history of less than a wrap takes another wrap's stamps for its own."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._stamp: int | None = None
        #: How far the log has come from its first stamp: now, at the least and at the most.
        self._travel = self._least = self._most = 0

    def add(self, rows: Rows, coverage: Coverage, has_times: bool) -> None:
        outline, limit = bulk.outline(rows.stamps, 0), 1 << coverage.stamp_bits
        if outline.least and outline.most < min(limit, outline.least + coverage.wrap // 2):
            stamps = [outline.first, outline.last]
        else:
            stamps = [stamp for stamp in rows.stamps if 0 < stamp < limit]
        if not stamps:
            return
        for before, after in pairwise([self._stamp or stamps[0], *stamps]):
            self._travel += coverage.step(before, after)
            self._least, self._most = min(self._least, self._travel), max(self._most, self._travel)
        self._stamp = stamps[-1]
        if has_times and self._most - self._least >= coverage.wrap:
            self._tally.warn(
                "turns",
                f"the log is longer than the counter's wrap of {span(coverage.wrap_ns)}, so some "
                f"of its times may be another wrap's; {_GIVE_NEAR}",
            )
