"""Applies the window rule to a log: one input's stamps, batch by batch. See docs/wraps.md.

A log's window runs from its stated start to --until, or else to its last write. Each stamp is first
placed by itself, which needs no order. Where that leaves several moments, the lane is followed by
its steps instead, and those times stand only if the log's two ends prove them. That is known only
when the log has ended, so a refusal can come last, and output is held until then.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.convert import window as when
from phcsyncd.convert.lanes import Follower, Lane, Part, Piece, is_pinned, rank
from phcsyncd.convert.tally import Tally
from phcsyncd.convert.window import When
from phcsyncd.errors import Error
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import TimeWindow, bulk
from phcsyncd.reader import lookup, shared
from phcsyncd.reader.lookup import between, find_moment
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import coverage_of
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S, format_elapsed

#: A log whose newest stamp has been fresh for this long is being written as it is read.
_PACE_NS = 2 * NS_PER_S
#: The wait for a new burst is repeated only after this long with no input, so that it costs little.
_IDLE_NS = NS_PER_S // 4
#: The output of a counter that wraps this quickly is held, as a long log may overrun its window.
_QUICK_WRAP_NS = 86_400 * NS_PER_S
_ANY_WINDOW = "--near or --since, and --until"


class Plan(NamedTuple):
    """What an earlier reading of a log has shown about how to read it."""

    #: The time of its first stamp, reckoned back from its end.
    first_ns: int | None = None
    #: When its file was created, which stands in for --since.
    since_ns: int | None = None
    #: Its order proves nothing, so only the stamps that have a single moment get a time.
    is_unordered: bool = False
    #: How long each lane lasts if it is in order, by the place of its first stamp.
    lengths_ns: Mapping[str, int | None] = {}


class ReadAgain(Error):
    """The times so far do not stand. If the input can't be read again, this is its refusal."""

    def __init__(self, refusal: str, plan: Plan) -> None:
        super().__init__(refusal)
        self.plan = plan


class Dates(NamedTuple):
    """What the file system says of an input. Each is None for a pipe."""

    written_ns: Callable[[], int | None] = lambda: None
    created_ns: Callable[[], int | None] = lambda: None


class Log:
    def __init__(self, asked: When, dates: Dates, plan: Plan, tally: Tally) -> None:
        self._dates, self._plan, self._tally = dates, plan, tally
        self._asked = asked if plan.since_ns is None else When(since_ns=plan.since_ns)
        self._is_stated_by_user = asked.is_stated
        self._has_start = self._asked.near_ns is not None or self._asked.earliest_ns is not None
        self._lanes: dict[Lane, None] = {}
        self._follower = Follower(self._place_first)
        #: The last write, as far as is known; and for a pipe, when the first rows came.
        self._written_ns = self._first_written_ns = 0
        self._converted_ns = 0
        self._fresh_since_ns: int | None = None
        tally.doubters.add(self)

    def convert(self, parts: Sequence[Part]) -> list[list[Piece]]:
        """Return the pieces of each part, which cover all its stamps."""
        now_ns, written_ns = time.time_ns(), self._dates.written_ns()
        if self._is_keeping_pace(now_ns):
            self._begin_afresh(now_ns)
        self._written_ns = now_ns if written_ns is None else written_ns
        if written_ns is not None or not self._lanes:
            self._first_written_ns = self._written_ns
        self._wait_for_bursts(parts, now_ns)
        alone = {i: piece for i, part in enumerate(parts) if (piece := self._convert_alone(part))}
        lanes, is_settled = list(self._lanes), bool(self._lanes)
        if any(map(self._may_be_refused, lanes)):
            self._follower.since_ns = self._asked.earliest_ns or EARLIEST_NS
            self._follower.end_ns = max(map(self._end_ns, lanes))
            pieces = self._follower.convert(parts, alone)
            self._follower.note_next_rows(lanes)
            self._note_pace(now_ns)
            is_settled = self._is_keeping_pace(now_ns)
        else:
            pieces = [[piece] for piece in alone.values()]
        (self._tally.doubters.discard if is_settled else self._tally.doubters.add)(self)
        self._converted_ns = time.time_ns()
        return pieces

    def finish(self) -> None:
        """Raise an Error unless the log's ends prove the times that its order gave."""
        if refusal := self._refusal():
            raise refusal
        for lane in (lane for lane in self._lanes if lane.has_ambiguous):
            if choices := self._choices(lane):
                offer = lookup.offer(choices) + self._conditions(lane)
                self._tally.warn("moments", f"{lane.first_place}: {offer}")

    # Each stamp by itself

    def _convert_alone(self, part: Part) -> Piece | None:
        """Return None if the lane must be followed."""
        lane, stamps = part.lane, part.stamps
        if lane.coverage.is_live:
            lane.coverage = coverage_of(lane.store)
        present = lane.add_steps(stamps, part.where).present
        if not present:
            return lane.convert(stamps, 0, len(stamps), None)
        self._lanes[lane] = None
        window = None if lane.is_followed else self._window(lane, stamps)
        if lane.is_followed or (self._has_start and self._is_long(lane, window)):
            lane.is_followed = True
            return None
        piece = lane.convert(stamps, 0, len(stamps), window)
        statuses = piece.times.status.tobytes()
        if Status.AMBIGUOUS in statuses:
            if self._can_follow(lane):
                lane.is_followed = True
                return None
            lane.has_ambiguous = True
        timed = bulk.outline(piece.times.time_ns, NO_TIME)
        lane.has_unrecorded |= timed.present < present and Status.AMBIGUOUS not in statuses
        self._check_length(lane, window)
        if timed.present and self._asked.latest_ns is None:
            self._check_date(part, piece, timed.most)
        return piece

    def _window(self, lane: Lane, stamps: memoryview) -> TimeWindow | None:
        asked, coverage = self._asked, lane.coverage
        if asked.earliest_ns is None and (asked.near_ns is None or coverage.keeps_date):
            if asked.latest_ns is None:
                return when.all_recorded(coverage, lane.store)
            if asked.near_ns is None:
                return When(until_ns=asked.latest_ns).window(lambda: coverage, lane.store)
        if lane.start_ns is None:
            lane.start_ns = self._start_ns(lane, stamps[lane.next_stamp(stamps, 0)])
        since_ns, end_ns = lane.start_ns, self._end_ns(lane)
        if asked.earliest_ns is None:
            # A log that is out of order may have stamps from before its first. They have no
            # rivals for as far back as the counter has neither wrapped nor been reset.
            begun_ns = [e.first_ns for e in coverage.extents if e.first_ns <= end_ns][-1:]
            since_ns = min([since_ns, *(max(ns, end_ns - self._wrap_ns(lane)) for ns in begun_ns)])
        return between(since_ns, end_ns)

    def _start_ns(self, lane: Lane, first_stamp: int) -> int:
        near_ns, earliest_ns = self._asked.near_ns, self._asked.earliest_ns
        if earliest_ns is not None or near_ns is None:
            return earliest_ns or 0
        nearest_ns = self._nearest_ns(lane, first_stamp, near_ns)
        return min(near_ns, nearest_ns or near_ns) - when.slack_ns(lane.coverage)

    def _nearest_ns(self, lane: Lane, stamp: int, near_ns: int) -> int | None:
        half_ns = lane.coverage.wrap_ns // 2
        since_ns = max(near_ns - half_ns, self._asked.earliest_ns or EARLIEST_NS)
        moment = find_moment(lane.store, stamp, between(since_ns, near_ns + half_ns, near_ns))
        return moment and moment.time_ns

    def _end_ns(self, lane: Lane) -> int:
        if (latest_ns := self._asked.latest_ns) is not None:
            return latest_ns
        if lane.coverage.keeps_date:
            return lane.coverage.until_ns
        return self._written_ns + when.slack_ns(lane.coverage)

    def _wrap_ns(self, lane: Lane) -> int:
        """Return a length of time in which the counter can't wrap, whatever its drift."""
        return lane.coverage.wrap_ns * 99 // 100

    def _is_long(self, lane: Lane, window: TimeWindow | None) -> bool:
        length_ns = window.until_ns - window.since_ns if window else 0
        return lane.coverage.can_wrap and length_ns > self._wrap_ns(lane) > 0

    def _can_follow(self, lane: Lane) -> bool:
        coverage = lane.coverage
        if self._plan.is_unordered or not coverage.has_dates:
            return False
        return self._has_start or not (self._asked.is_stated or coverage.keeps_date)

    def _check_length(self, lane: Lane, window: TimeWindow | None) -> None:
        """Refuse a log that outlasts a window of under a wrap by enough to come round into it."""
        coverage, steps = lane.coverage, lane.steps
        since_ns, until_ns, _ = window or TimeWindow(coverage.first_ns, coverage.last_ns)
        window_ns, log_ns = until_ns - since_ns, coverage.as_ns(steps.most - steps.least)
        # Longer steps are those of a log in no order, and their sum means nothing.
        is_ordered = coverage.can_wrap and steps.longest <= coverage.wrap // 4
        overhangs = log_ns > window_ns or (lane.has_unrecorded and not window)
        if is_ordered and overhangs and window_ns < coverage.wrap_ns <= window_ns + log_ns:
            what = "its window" if window else "what is recorded"
            raise self._error(
                lane,
                f"the log runs on for {format_elapsed(log_ns)}, beyond {what}, and the counter "
                f"wraps every {format_elapsed(coverage.wrap_ns)}",
            )

    def _check_date(self, part: Part, piece: Piece, latest_ns: int) -> None:
        """Refuse a file that is older than one of its times, which is then another boot's."""
        coverage, late_ns = part.lane.coverage, latest_ns - self._written_ns
        has_other = coverage.has_wrapped() or self._written_ns < coverage.first_ns
        is_dated = coverage.has_dates and self._dates.written_ns() is not None
        if is_dated and has_other and late_ns > when.slack_ns(coverage) and not coverage.keeps_date:
            place = part.where(piece.times.time_ns.tolist().index(latest_ns))
            raise Error(
                f"{place}: its time would be {format_elapsed(late_ns)} after the file was last "
                "written, so the log is from an earlier wrap or boot; give a --history that holds "
                "that time, or if the file's date is wrong, say when the log ended with --until"
            )

    # Stamps in their order

    def _place_first(self, lane: Lane, stamp: int) -> int | None:
        if (near_ns := self._plan.first_ns or self._asked.near_ns) is not None:
            return self._nearest_ns(lane, stamp, near_ns)
        if (since_ns := self._asked.earliest_ns) is not None:
            window = between(since_ns, LATEST_NS)
        else:  # The latest moment is a guess, which the log's end will test.
            window = between(EARLIEST_NS, end_ns := self._end_ns(lane), end_ns)
        moment = find_moment(lane.store, stamp, window)
        return moment and moment.time_ns

    def _refusal(self) -> Error | None:
        placed = [lane for lane in self._lanes if lane.newest]
        followed = [lane for lane in placed if lane.is_followed]
        if not followed:
            unplaced = [lane for lane in self._lanes if lane.is_followed]
            return self._give_up(unplaced[0], "no stamp fits the window") if unplaced else None
        if not self._has_start and (refusal := self._check_fresh(placed, followed[0])):
            return refusal
        # The lane with the last time is proved by the log's end, and each other by a later row.
        placed.sort(key=lambda lane: (-lane.timed_row, rank(lane)))
        if placed[0].is_followed and (why := self._misfit(placed[0])):
            return self._give_up(placed[0], why)
        for later, lane in pairwise(placed):
            later_ns = lane.next_row_ns or (later.newest_timed and later.newest_timed.time_ns)
            if lane.is_followed and later_ns and not is_pinned(lane, later_ns):
                return self._give_up(lane, "they do not fit the times of the other rows")
        if leap := self._follower.leap:
            why = f"the counter was reset, or nothing has a time for a whole wrap, before {leap}"
            return self._give_up(followed[0], f"{why}; split the log there")
        return None

    def _check_fresh(self, placed: list[Lane], followed: Lane) -> Error | None:
        """With no start, the newest stamp must be recent, and each other soon before the next."""
        last = min(placed, key=lambda lane: (-lane.newest_row, rank(lane)))
        recent_ns = {lane: ns for lane in placed if (ns := self._recent_ns(lane)) is not None}
        is_fresh = not last.is_followed or any(
            lane.newest and abs(time_ns - lane.newest.time_ns) <= lane.disorder_ns
            for lane, time_ns in recent_ns.items()
            if lane.newest_row == last.newest_row
        )
        if is_fresh and not self._follower.pause and not self._began_earlier(placed):
            return None
        if not recent_ns:
            return self._give_up(followed, "the log's newest stamp is not from just before its end")
        if not is_fresh and self._plan.first_ns is None:
            # The guess was wrong, so the start is reckoned back along the lane with most stamps.
            lane = max(recent_ns, key=lambda lane: lane.steps.present)
            first_ns = recent_ns[lane] - lane.coverage.as_ns(lane.steps.travel)
            return self._give_up(followed, "the log is longer than a wrap", Plan(first_ns))
        why = f"the log pauses or goes back before {self._follower.pause or 'its end'}"
        created_ns, holdover_ns = self._dates.created_ns(), last.coverage.holdover_ns
        if created_ns is None or created_ns > self._written_ns - holdover_ns:
            return self._give_up(followed, why)
        return self._give_up(followed, why, Plan(since_ns=created_ns - holdover_ns))

    def _began_earlier(self, placed: list[Lane]) -> bool:
        """Whether the first stamp was also fresh when the file was created, before its own time.

        The log has then paused for whole wraps, though its steps are all short. A creation at any
        other time says nothing, since a file may be opened long before it is used, or be reused.
        """
        firsts = [(lane.first, lane) for lane in placed if lane.first]
        if not firsts or (created_ns := self._dates.created_ns()) is None:
            return False
        first, lane = min(firsts, key=lambda pair: pair[0].time_ns)
        until_ns = min(created_ns + lane.coverage.holdover_ns, first.time_ns - lane.disorder_ns)
        window = between(created_ns - when.slack_ns(lane.coverage), until_ns)
        return bool(find_moment(lane.store, first.stamp, window, recorded_only=True))

    def _recent_ns(self, lane: Lane) -> int | None:
        """Return when a lane's newest stamp was, if that can be just before the log's end."""
        assert lane.newest
        window = when.recent(lane.coverage, self._first_written_ns, self._written_ns)
        moment = find_moment(lane.store, lane.newest.stamp, window, recorded_only=True)
        return moment and moment.time_ns

    def _misfit(self, lane: Lane) -> str:
        """Say why the end of the log does not prove a lane's times, if it does not."""
        assert lane.newest
        coverage, room_ns = lane.coverage, self._end_ns(lane) - lane.newest.time_ns
        wrap = format_elapsed(coverage.wrap_ns)
        if room_ns < -when.slack_ns(coverage):
            return (
                f"its steps add up to {format_elapsed(-room_ns)} past its end, so it is out of "
                f"order, or began before the start that was given; the counter wraps every {wrap}"
            )
        if coverage.can_wrap and room_ns >= self._wrap_ns(lane):
            return (
                f"its steps add up to {format_elapsed(room_ns)} short of its end, so it may have "
                f"paused for a whole wrap of {wrap}"
            )
        if not (timed := lane.newest_timed):
            return ""
        later = between(timed.time_ns + lane.disorder_ns, timed.time_ns + room_ns)
        if self._asked == When(self._asked.near_ns) and not self._follower.pause:
            # --near chose the boot, and a log that never paused has not left it, unless its last
            # stamp was fresh in another when it ended.
            fresh = when.recent(coverage, self._first_written_ns, self._written_ns)
            later = later._replace(since_ns=max(later.since_ns, fresh.since_ns))
            is_repeated = find_moment(lane.store, timed.stamp, later, recorded_only=True)
        else:
            is_repeated = find_moment(lane.store, timed.stamp, later)
        return "the counter may have been reset, and shown its values again" if is_repeated else ""

    def _give_up(self, lane: Lane, why: str, plan: Plan | None = None) -> Error:
        error = self._error(lane, why)
        is_stated_long = self._asked.is_stated and self._plan.since_ns is None
        is_stated_long &= self._is_long(lane, between(lane.start_ns or 0, self._end_ns(lane)))
        if is_stated_long or self._plan.is_unordered:
            return error
        lengths_ns = {lane.first_place: self._length_ns(lane) for lane in self._lanes}
        return ReadAgain(str(error), plan or Plan(is_unordered=True, lengths_ns=lengths_ns))

    def _error(self, lane: Lane, why: str) -> Error:
        choices = " or ".join(self._choices(lane))
        instead = " in place of the window that was given" * self._is_stated_by_user
        return Error(
            f"the stamps of {lane.store.name} from {lane.first_place} on can't be placed: {why}; "
            f"to say when the log began and ended, give {choices or _ANY_WINDOW}{instead}"
            f"{self._conditions(lane)}"
        )

    def _conditions(self, lane: Lane) -> str:
        """Return what a user must know before trusting any of the choices."""
        coverage, text = lane.coverage, ""
        if coverage.has_wrapped():
            text += (
                f"; but if it is out of order, or ever paused for a whole wrap of "
                f"{format_elapsed(coverage.wrap_ns)}, split it into parts of under a wrap"
            )
        late_ns = (self._dates.written_ns() or 0) - coverage.last_ns
        if not coverage.is_live and coverage.has_dates and late_ns > coverage.holdover_ns:
            text += (
                f"; the file was last written {format_elapsed(late_ns)} after the history ends, so "
                "unless it is a copy, it needs a later --history"
            )
        return text

    def _choices(self, lane: Lane) -> list[str]:
        """Return the options that select each placement of the whole log that fits."""
        if (length_ns := self._length_ns(lane)) is None or not lane.coverage.has_dates:
            return []
        # If nothing fits after the stated start, the refusal offers the places before it.
        for since_ns in (lane.start_ns or EARLIEST_NS, EARLIEST_NS):
            window = between(since_ns, self._end_ns(lane) - length_ns)
            if choices := when.options_for_log(lane.store, lane.first_stamp, window, length_ns):
                return choices
        return []

    def _length_ns(self, lane: Lane) -> int | None:
        """Return how long a lane lasts, if its steps tell. A long one may have gone either way."""
        coverage = lane.coverage
        length_ns = coverage.as_ns(lane.steps.most)
        if lane.first and lane.newest:
            return max(length_ns, lane.newest.time_ns - lane.first.time_ns)
        is_known = not coverage.can_wrap or lane.steps.longest <= coverage.wrap // 4
        return self._plan.lengths_ns.get(lane.first_place, length_ns if is_known else None)

    # Input that is still being written

    def _may_be_refused(self, lane: Lane) -> bool:
        coverage = lane.coverage
        if lane.is_followed or coverage.has_wrapped() or 0 < coverage.wrap_ns < _QUICK_WRAP_NS:
            return True
        has_other_epochs = any(extent.epoch > 1 for extent in coverage.extents)
        return has_other_epochs and self._can_follow(lane)

    def _note_pace(self, now_ns: int) -> None:
        is_fresh = any(
            lane.newest and abs(now_ns - lane.newest.time_ns) <= lane.coverage.holdover_ns
            for lane in self._lanes
        )
        if not is_fresh or self._dates.written_ns() is not None:
            self._fresh_since_ns = None
        elif self._fresh_since_ns is None:
            self._fresh_since_ns = now_ns

    def _is_keeping_pace(self, now_ns: int) -> bool:
        """Whether the rows so far are proved right by having come down a pipe as they happened."""
        since_ns = self._fresh_since_ns
        return since_ns is not None and now_ns - since_ns >= _PACE_NS and not self._refusal()

    def _begin_afresh(self, now_ns: int) -> None:
        """Judge the next rows as a new log, which begins where this one has come to."""
        if self._asked.latest_ns is not None:
            return
        reached_ns = max(lane.newest.time_ns for lane in self._lanes if lane.newest)
        # After a pipe has been idle for long, only the present can place its next rows.
        is_near = all(now_ns - reached_ns < lane.coverage.wrap_ns // 4 for lane in self._lanes)
        self._asked, self._has_start = When(reached_ns if is_near else None), is_near
        self._follower = Follower(self._place_first)
        for lane in self._lanes:
            lane.forget()
        self._lanes = {}

    def _wait_for_bursts(self, parts: Sequence[Part], now_ns: int) -> None:
        """Let the daemon see any jump of a counter that came before these stamps."""
        is_after_idling = now_ns - self._converted_ns > _IDLE_NS
        lanes = [p.lane for p in parts if p.stamps and (is_after_idling or not p.lane.has_waited)]
        for lane in lanes:
            lane.has_waited = True
        # The daemon has looked at the counter many times since a file that is not fresh ended.
        if now_ns - self._written_ns < _PACE_NS:
            stores = dict.fromkeys(lane.store for lane in lanes)
            shared.wait_for_new_bursts([s for s in stores if isinstance(s, SharedStore)])
