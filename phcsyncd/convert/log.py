"""Chooses the window for each stamp of a log, and checks at the end that the choice was right.

A log is all the stamps of one input, which arrive a batch at a time. It has a stream of stamps for
each clock in each column. With a stated start, its window runs from there to --until, or else to
the file's last write. With no window options, the window is at first all that the host has
recorded, and the times are compared with the file's date afterwards. docs/wraps.md has the rules as
users see them.

Each stamp is first converted independently, which works in any order. If a stamp then has several
candidate times, because the counter wrapped or was reset in the window, its stream is unwrapped
instead: `unwrap.py` places each stamp by its step from the one before. A step here is the
difference of two stamps, and not a jump of a clock. A stream with a stated start is unwrapped at
once if its window is longer than a wrap. Unwrapped times are valid only if the steps fit both ends
of the log, and that is known only when the input has ended. So the times are provisional until
then, and `StampLog.finish` may still refuse them, or ask for the input to be read again with what
the first pass has shown.

A pipe that is fed in real time may never end. Once its newest stamps have matched the present for
two seconds, its times so far are final, and its next rows are treated as a new log.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.convert.unwrap import (
    ConvertedCluster,
    StampStream,
    StreamBatch,
    Unwrapper,
    certainty_rank,
    is_confirmed_by,
)
from phcsyncd.convert.window import (
    WindowOptions,
    date_slack_ns,
    options_for_log,
    recent_window,
    recorded_window,
)
from phcsyncd.errors import Error
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import TimeWindow, bulk
from phcsyncd.reader import lookup, shared
from phcsyncd.reader.lookup import find_candidate, window_between
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import coverage_of
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S, format_elapsed

#: A log whose newest stamp has stayed fresh for this long is being written as it is read.
_REAL_TIME_NS = 2 * NS_PER_S
#: The wait for the daemon's next burst is repeated only after this long with no input, so that it
#: does not slow a busy pipe.
_IDLE_NS = NS_PER_S // 4
#: The times of a counter that wraps within this time are always provisional, because a long log may
#: run past its window and into the next wrap.
_QUICK_WRAP_NS = 86_400 * NS_PER_S
#: What a refusal suggests when it has no particular times to offer.
_WINDOW_OPTIONS = "--near or --since, and --until"


class RereadPlan(NamedTuple):
    """What an earlier pass over a log has shown about how to read it. The default is nothing."""

    #: The time of the first stamp, calculated back from the end of the log.
    first_ns: int | None = None
    #: A start taken from the file's creation time, which is used like --since.
    since_ns: int | None = None
    #: Unwrapping failed, so only the stamps that have a single candidate get a time.
    is_unordered: bool = False
    #: How long each stream lasts if it is in order, keyed by the place of its first stamp in the
    #: file.
    lengths_ns: Mapping[str, int | None] = {}


class ReadAgain(Error):
    """The times given so far are invalid, but another pass that follows `plan` may succeed.

    If the input can't be read again, this is the error that the user sees.
    """

    def __init__(self, refusal: str, plan: RereadPlan) -> None:
        super().__init__(refusal)
        self.plan = plan


class FileDates(NamedTuple):
    """Functions that return an input's modification and creation times, or None for a pipe.

    They are `_written_ns` and `_created_ns` in inputs.py, bound to the input's path.
    """

    written_ns: Callable[[], int | None] = lambda: None
    created_ns: Callable[[], int | None] = lambda: None


class StampLog:
    """Converts the stamps of one input. Call `convert` for each batch, and then `finish`."""

    def __init__(self, stated: WindowOptions, dates: FileDates, plan: RereadPlan) -> None:
        self._dates, self._plan = dates, plan
        self._stated = stated if plan.since_ns is None else WindowOptions(since_ns=plan.since_ns)
        self._is_stated_by_user = stated.is_stated
        self._has_start = self._stated.near_ns is not None or self._stated.earliest_ns is not None
        self._streams: dict[StampStream, None] = {}
        self._unwrapper = Unwrapper(self._place_first)
        #: The latest known time of the input's last write; for a pipe, that is the present.
        #: `_first_written_ns` is the same for a file, but for a pipe it is when the first rows
        #: came.
        self._written_ns = self._first_written_ns = 0
        #: When the last batch was finished, and since when a pipe's newest stamps have been fresh.
        self._converted_ns = 0
        self._fresh_since_ns: int | None = None
        #: Whether `finish` may still find that the times given so far are in the wrong wrap or
        #: boot. Piped output is buffered while this is true, because rows can't be recalled.
        self.is_provisional = True

    def convert(self, batches: Sequence[StreamBatch]) -> list[list[ConvertedCluster]]:
        """Convert one batch of rows. Return each stream's stamps and answers, in clusters."""
        now_ns, written_ns = time.time_ns(), self._dates.written_ns()
        if self._is_real_time(now_ns):
            self._restart(now_ns)
        self._written_ns = now_ns if written_ns is None else written_ns
        if written_ns is not None or not self._streams:
            self._first_written_ns = self._written_ns
        self._wait_for_bursts(batches, now_ns)
        independent = {
            i: cluster
            for i, batch in enumerate(batches)
            if (cluster := self._convert_independently(batch))
        }
        streams, is_final = list(self._streams), bool(self._streams)
        if any(map(self._may_be_refused, streams)):
            self._unwrapper.since_ns = self._stated.earliest_ns or EARLIEST_NS
            self._unwrapper.end_ns = max(map(self._end_ns, streams))
            clusters = self._unwrapper.convert(batches, independent)
            self._unwrapper.record_next_rows(streams)
            self._track_freshness(now_ns)
            is_final = self._is_real_time(now_ns)
        else:
            clusters = [[cluster] for cluster in independent.values()]
        self.is_provisional = not is_final
        self._converted_ns = time.time_ns()
        return clusters

    def finish(self) -> str | None:
        """Check the times against the ends of the log, once the input has ended.

        `InputPass.open_each` calls this. Raise `ReadAgain` or another `Error` if the times that
        unwrapping gave are not confirmed. If some stamps were left ambiguous, return a warning with
        the options that would place them.
        """
        if refusal := self._refusal():
            raise refusal
        for stream in (stream for stream in self._streams if stream.has_ambiguous):
            if choices := self._choices(stream):
                offer = lookup.explain_ambiguous(choices) + self._caveats(stream)
                return f"{stream.first_place}: {offer}"
        return None

    # Converting each stamp independently

    def _convert_independently(self, batch: StreamBatch) -> ConvertedCluster | None:
        """Convert all of a stream's stamps in the log's window, with no regard to their order.

        Return None if the stream must be unwrapped instead, because a stated window is longer than
        a wrap or because a stamp is ambiguous. It then stays unwrapped for the rest of the log.
        """
        stream, stamps = batch.stream, batch.stamps
        if stream.coverage.is_live:
            stream.coverage = coverage_of(stream.store)
        present = stream.add_steps(stamps, batch.where).present
        if not present:
            return stream.convert(stamps, 0, len(stamps), None)
        self._streams[stream] = None
        window = None if stream.is_unwrapped else self._window(stream, stamps)
        if stream.is_unwrapped or (self._has_start and self._exceeds_wrap(stream, window)):
            stream.is_unwrapped = True
            return None
        cluster = stream.convert(stamps, 0, len(stamps), window)
        statuses = cluster.times.status.tobytes()
        if Status.AMBIGUOUS in statuses:
            if self._can_unwrap(stream):
                stream.is_unwrapped = True
                return None
            stream.has_ambiguous = True
        timed = bulk.column_statistics(cluster.times.time_ns, NO_TIME)
        stream.has_unrecorded |= timed.present < present and Status.AMBIGUOUS not in statuses
        self._check_length(stream, window)
        if timed.present and self._stated.latest_ns is None:
            self._check_date(batch, cluster, timed.most)
        return cluster

    def _window(self, stream: StampStream, stamps: memoryview) -> TimeWindow | None:
        """Return the window for converting a stream's stamps independently.

        None is the store's default window.
        """
        stated, coverage = self._stated, stream.coverage
        if stated.earliest_ns is None and (stated.near_ns is None or coverage.is_time_of_day):
            # No start applies, so the window begins with the oldest time that is recorded.
            if stated.latest_ns is None:
                return recorded_window(coverage, stream.store)
            if stated.near_ns is None:
                return WindowOptions(until_ns=stated.latest_ns).window(
                    lambda: coverage, stream.store
                )
        if stream.start_ns is None:
            stream.start_ns = self._start_ns(stream, stamps[stream.next_stamp(stamps, 0)])
        since_ns, end_ns = stream.start_ns, self._end_ns(stream)
        if stated.earliest_ns is None:
            # A log that is out of order may have stamps from before its first one. The window can
            # be extended back, without adding candidates, as far as the counter has neither wrapped
            # nor been reset.
            begun_ns = [e.first_ns for e in coverage.extents if e.first_ns <= end_ns][-1:]
            since_ns = min(
                [since_ns, *(max(ns, end_ns - self._shortest_wrap_ns(stream)) for ns in begun_ns)]
            )
        return window_between(since_ns, end_ns)

    def _start_ns(self, stream: StampStream, first_stamp: int) -> int:
        """Return the start of a stream's window.

        That is the stated start. With only --near, it is just before that time or the first stamp's
        nearest candidate, whichever is earlier.
        """
        near_ns, earliest_ns = self._stated.near_ns, self._stated.earliest_ns
        if earliest_ns is not None or near_ns is None:
            return earliest_ns or 0
        nearest_ns = self._nearest_ns(stream, first_stamp, near_ns)
        return min(near_ns, nearest_ns or near_ns) - date_slack_ns(stream.coverage)

    def _nearest_ns(self, stream: StampStream, stamp: int, near_ns: int) -> int | None:
        """Return the candidate of a stamp that is within half a wrap of a time, if there is one."""
        half_ns = stream.coverage.wrap_ns // 2
        since_ns = max(near_ns - half_ns, self._stated.earliest_ns or EARLIEST_NS)
        candidate = find_candidate(
            stream.store, stamp, window_between(since_ns, near_ns + half_ns, near_ns)
        )
        return candidate and candidate.time_ns

    def _end_ns(self, stream: StampStream) -> int:
        """Return the end of a stream's window: the stated end, or else the input's last write.

        A PHC that keeps the date needs no such limit, because its values identify their own time.
        """
        if (latest_ns := self._stated.latest_ns) is not None:
            return latest_ns
        if stream.coverage.is_time_of_day:
            return stream.coverage.until_ns
        return self._written_ns + date_slack_ns(stream.coverage)

    def _shortest_wrap_ns(self, stream: StampStream) -> int:
        """Return a length of time in which the counter can't wrap, whatever its drift."""
        return stream.coverage.wrap_ns * 99 // 100

    def _exceeds_wrap(self, stream: StampStream, window: TimeWindow | None) -> bool:
        """Return whether a window is long enough for the counter to wrap in it."""
        length_ns = window.until_ns - window.since_ns if window else 0
        return stream.coverage.can_wrap and length_ns > self._shortest_wrap_ns(stream) > 0

    def _can_unwrap(self, stream: StampStream) -> bool:
        """Return whether there is a time to anchor a stream's steps to.

        The anchor is a stated start, or, if no option was given, the input's last write.
        """
        coverage = stream.coverage
        if self._plan.is_unordered or not coverage.has_dates:
            return False
        return self._has_start or not (self._stated.is_stated or coverage.is_time_of_day)

    def _check_length(self, stream: StampStream, window: TimeWindow | None) -> None:
        """Refuse a log that runs so far past its window that its values repeat those inside.

        The window is shorter than a wrap, so such stamps would each have one candidate, and it
        would be the wrong one.
        """
        coverage, steps = stream.coverage, stream.steps
        since_ns, until_ns, _ = window or TimeWindow(coverage.first_ns, coverage.last_ns)
        window_ns, log_ns = until_ns - since_ns, coverage.as_ns(steps.most - steps.least)
        # Steps of over a quarter of a wrap suggest a log in no order, whose sum of steps means
        # nothing.
        is_ordered = coverage.can_wrap and steps.longest <= coverage.wrap // 4
        overhangs = log_ns > window_ns or (stream.has_unrecorded and not window)
        if is_ordered and overhangs and window_ns < coverage.wrap_ns <= window_ns + log_ns:
            what = "its window" if window else "what is recorded"
            raise self._error(
                stream,
                f"the log runs on for {format_elapsed(log_ns)}, beyond {what}, and the counter "
                f"wraps every {format_elapsed(coverage.wrap_ns)}",
            )

    def _check_date(self, batch: StreamBatch, cluster: ConvertedCluster, latest_ns: int) -> None:
        """Refuse a file that was last written before one of the times given to its stamps.

        That stamp must really be from an earlier wrap or boot, which the store does not hold.
        """
        coverage, late_ns = batch.stream.coverage, latest_ns - self._written_ns
        has_other = coverage.has_wrapped() or self._written_ns < coverage.first_ns
        is_dated = coverage.has_dates and self._dates.written_ns() is not None
        if (
            is_dated
            and has_other
            and late_ns > date_slack_ns(coverage)
            and not coverage.is_time_of_day
        ):
            place = batch.where(cluster.times.time_ns.tolist().index(latest_ns))
            raise Error(
                f"{place}: its time would be {format_elapsed(late_ns)} after the file was last "
                "written, so the log is from an earlier wrap or boot; give a --history that holds "
                "that time, or if the file's date is wrong, say when the log ended with --until"
            )

    # Unwrapping, and the checks at the end of the log

    def _place_first(self, stream: StampStream, stamp: int) -> int | None:
        """Return the time of the stamp from which unwrapping starts, or None if it has none."""
        if (near_ns := self._plan.first_ns or self._stated.near_ns) is not None:
            return self._nearest_ns(stream, stamp, near_ns)
        if (since_ns := self._stated.earliest_ns) is not None:
            window = window_between(since_ns, LATEST_NS)
        else:  # Guess the latest candidate. The end of the log will test the guess.
            window = window_between(EARLIEST_NS, end_ns := self._end_ns(stream), end_ns)
        candidate = find_candidate(stream.store, stamp, window)
        return candidate and candidate.time_ns

    def _refusal(self) -> Error | None:
        """Return the error that the log would get if it ended here, or None if its times hold."""
        placed = [stream for stream in self._streams if stream.newest]
        unwrapped = [stream for stream in placed if stream.is_unwrapped]
        if not unwrapped:
            unplaced = [stream for stream in self._streams if stream.is_unwrapped]
            return (
                self._placement_error(unplaced[0], "no stamp fits the window") if unplaced else None
            )
        if not self._has_start and (refusal := self._refusal_without_start(placed, unwrapped[0])):
            return refusal
        # The end of the log must confirm the stream that has the last time. Each other stream must
        # be confirmed by a later row.
        placed.sort(key=lambda stream: (-stream.timed_row, certainty_rank(stream)))
        if placed[0].is_unwrapped and (why := self._end_mismatch(placed[0])):
            return self._placement_error(placed[0], why)
        for later, stream in pairwise(placed):
            later_ns = stream.next_row_ns or (later.newest_timed and later.newest_timed.time_ns)
            if stream.is_unwrapped and later_ns and not is_confirmed_by(stream, later_ns):
                return self._placement_error(stream, "they do not fit the times of the other rows")
        if jump := self._unwrapper.first_unproved_jump:
            why = f"the counter was reset, or nothing has a time for a whole wrap, before {jump}"
            return self._placement_error(unwrapped[0], f"{why}; split the log there")
        return None

    def _refusal_without_start(
        self, placed: list[StampStream], unwrapped: StampStream
    ) -> Error | None:
        """Return the error for an unwrapped log with no stated start, or None if it passes.

        Such a log is anchored only at its end. So its newest stamp must be from just before the
        last write, and it must have no pause in which a whole wrap could be hidden. Where possible,
        the error carries a plan for a second pass.
        """
        last = min(placed, key=lambda stream: (-stream.newest_row, certainty_rank(stream)))
        recent_ns = {stream: ns for stream in placed if (ns := self._recent_ns(stream)) is not None}
        is_fresh = not last.is_unwrapped or any(
            stream.newest and abs(time_ns - stream.newest.time_ns) <= stream.disorder_ns
            for stream, time_ns in recent_ns.items()
            if stream.newest_row == last.newest_row
        )
        if is_fresh and not self._unwrapper.first_pause and not self._began_earlier(placed):
            return None
        if not recent_ns:
            return self._placement_error(
                unwrapped, "the log's newest stamp is not from just before its end"
            )
        if not is_fresh and self._plan.first_ns is None:
            # The first stamp was put in the wrong wrap. Its time is calculated back from the end,
            # along the stream that has the most stamps.
            stream = max(recent_ns, key=lambda stream: stream.steps.present)
            first_ns = recent_ns[stream] - stream.coverage.as_ns(stream.steps.travel)
            return self._placement_error(
                unwrapped, "the log is longer than a wrap", RereadPlan(first_ns)
            )
        why = f"the log pauses or goes back before {self._unwrapper.first_pause or 'its end'}"
        created_ns, holdover_ns = self._dates.created_ns(), last.coverage.holdover_ns
        if created_ns is None or created_ns > self._written_ns - holdover_ns:
            return self._placement_error(unwrapped, why)
        return self._placement_error(unwrapped, why, RereadPlan(since_ns=created_ns - holdover_ns))

    def _began_earlier(self, placed: list[StampStream]) -> bool:
        """Return whether the first stamp has an earlier candidate at the file's creation time.

        If so, the log has paused for whole wraps, although all its steps are short. A creation at
        any other time says nothing, since a file may be opened long before it is used, or be
        reused.
        """
        firsts = [(stream.first, stream) for stream in placed if stream.first]
        if not firsts or (created_ns := self._dates.created_ns()) is None:
            return False
        first, stream = min(firsts, key=lambda pair: pair[0].time_ns)
        until_ns = min(created_ns + stream.coverage.holdover_ns, first.time_ns - stream.disorder_ns)
        window = window_between(created_ns - date_slack_ns(stream.coverage), until_ns)
        return bool(find_candidate(stream.store, first.stamp, window, recorded_only=True))

    def _recent_ns(self, stream: StampStream) -> int | None:
        """Return the candidate of a stream's newest stamp just before the log's end, if any."""
        assert stream.newest
        window = recent_window(stream.coverage, self._first_written_ns, self._written_ns)
        candidate = find_candidate(stream.store, stream.newest.stamp, window, recorded_only=True)
        return candidate and candidate.time_ns

    def _end_mismatch(self, stream: StampStream) -> str:
        """Return why the end of the log does not confirm a stream's times, or "" if it does."""
        assert stream.newest
        coverage, room_ns = stream.coverage, self._end_ns(stream) - stream.newest.time_ns
        wrap = format_elapsed(coverage.wrap_ns)
        if room_ns < -date_slack_ns(coverage):
            return (
                f"its steps add up to {format_elapsed(-room_ns)} past its end, so it is out of "
                f"order, or began before the start that was given; the counter wraps every {wrap}"
            )
        if coverage.can_wrap and room_ns >= self._shortest_wrap_ns(stream):
            return (
                f"its steps add up to {format_elapsed(room_ns)} short of its end, so it may have "
                f"paused for a whole wrap of {wrap}"
            )
        if not (timed := stream.newest_timed):
            return ""
        later = window_between(timed.time_ns + stream.disorder_ns, timed.time_ns + room_ns)
        if self._stated == WindowOptions(self._stated.near_ns) and not self._unwrapper.first_pause:
            # --near chose the boot, and a log that never paused has not left that boot. The
            # exception is a last stamp that was also fresh in a later boot when the log ended.
            fresh = recent_window(coverage, self._first_written_ns, self._written_ns)
            later = later._replace(since_ns=max(later.since_ns, fresh.since_ns))
            is_repeated = find_candidate(stream.store, timed.stamp, later, recorded_only=True)
        else:
            is_repeated = find_candidate(stream.store, timed.stamp, later)
        return "the counter may have been reset, and shown its values again" if is_repeated else ""

    def _placement_error(
        self, stream: StampStream, why: str, plan: RereadPlan | None = None
    ) -> Error:
        """Return the error for a stream whose unwrapping failed.

        It is a `ReadAgain` with `plan`, or by default with a plan to convert each stamp
        independently. It is a final error if that has been tried, or if the user stated a window of
        over a wrap, in which every stamp would be ambiguous.
        """
        error = self._error(stream, why)
        is_stated_long = self._stated.is_stated and self._plan.since_ns is None
        is_stated_long &= self._exceeds_wrap(
            stream, window_between(stream.start_ns or 0, self._end_ns(stream))
        )
        if is_stated_long or self._plan.is_unordered:
            return error
        lengths_ns = {stream.first_place: self._length_ns(stream) for stream in self._streams}
        return ReadAgain(str(error), plan or RereadPlan(is_unordered=True, lengths_ns=lengths_ns))

    def _error(self, stream: StampStream, why: str) -> Error:
        """Return an error that says why a stream can't be placed, and which options would help."""
        choices = " or ".join(self._choices(stream))
        instead = " in place of the window that was given" * self._is_stated_by_user
        return Error(
            f"the stamps of {stream.store.name} from {stream.first_place} on can't be placed: "
            f"{why}; to say when the log began and ended, give {choices or _WINDOW_OPTIONS}"
            f"{instead}{self._caveats(stream)}"
        )

    def _caveats(self, stream: StampStream) -> str:
        """Return the text of what a user must know before trusting any of `_choices`."""
        coverage, text = stream.coverage, ""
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

    def _choices(self, stream: StampStream) -> list[str]:
        """Return the options that would select each placement of the whole log that fits."""
        if (length_ns := self._length_ns(stream)) is None or not stream.coverage.has_dates:
            return []
        # If no placement fits after the stated start, offer those before it.
        for since_ns in (stream.start_ns or EARLIEST_NS, EARLIEST_NS):
            window = window_between(since_ns, self._end_ns(stream) - length_ns)
            if choices := options_for_log(stream.store, stream.first_stamp, window, length_ns):
                return choices
        return []

    def _length_ns(self, stream: StampStream) -> int | None:
        """Return how long a stream lasts, or None if its steps don't show that.

        A step of over a quarter of a wrap may have gone either way round.
        """
        coverage = stream.coverage
        length_ns = coverage.as_ns(stream.steps.most)
        if stream.first and stream.newest:
            return max(length_ns, stream.newest.time_ns - stream.first.time_ns)
        is_known = not coverage.can_wrap or stream.steps.longest <= coverage.wrap // 4
        return self._plan.lengths_ns.get(stream.first_place, length_ns if is_known else None)

    # Input that is still being written

    def _may_be_refused(self, stream: StampStream) -> bool:
        """Return whether later stamps could show that a stream's times so far are wrong."""
        coverage = stream.coverage
        if stream.is_unwrapped or coverage.has_wrapped() or 0 < coverage.wrap_ns < _QUICK_WRAP_NS:
            return True
        has_other_epochs = any(extent.epoch > 1 for extent in coverage.extents)
        return has_other_epochs and self._can_unwrap(stream)

    def _track_freshness(self, now_ns: int) -> None:
        """Record since when a pipe's newest stamps have been close to the present."""
        is_fresh = any(
            stream.newest and abs(now_ns - stream.newest.time_ns) <= stream.coverage.holdover_ns
            for stream in self._streams
        )
        if not is_fresh or self._dates.written_ns() is not None:
            self._fresh_since_ns = None
        elif self._fresh_since_ns is None:
            self._fresh_since_ns = now_ns

    def _is_real_time(self, now_ns: int) -> bool:
        """Return whether the rows so far are confirmed by having come down a pipe in real time."""
        since_ns = self._fresh_since_ns
        return since_ns is not None and now_ns - since_ns >= _REAL_TIME_NS and not self._refusal()

    def _restart(self, now_ns: int) -> None:
        """Treat the next rows as a new log, which starts at the time that this one has reached.

        A log with a stated end is not restarted, because that end still applies to its next rows.
        """
        if self._stated.latest_ns is not None:
            return
        reached_ns = max(stream.newest.time_ns for stream in self._streams if stream.newest)
        # After a pipe has been idle for a quarter of a wrap, only the present time can place its
        # next rows.
        is_near = all(
            now_ns - reached_ns < stream.coverage.wrap_ns // 4 for stream in self._streams
        )
        self._stated, self._has_start = WindowOptions(reached_ns if is_near else None), is_near
        self._unwrapper = Unwrapper(self._place_first)
        for stream in self._streams:
            stream.reset()
        self._streams = {}

    def _wait_for_bursts(self, batches: Sequence[StreamBatch], now_ns: int) -> None:
        """Wait for the daemon's next burst of readings, if these stamps may be newer than its last.

        The daemon has then seen any jump of a counter that came before the stamps.
        """
        is_after_idling = now_ns - self._converted_ns > _IDLE_NS
        streams = [
            batch.stream
            for batch in batches
            if batch.stamps and (is_after_idling or not batch.stream.has_waited)
        ]
        for stream in streams:
            stream.has_waited = True
        # An older input needs no wait: the daemon has read the counter many times since it was
        # written.
        if now_ns - self._written_ns < _REAL_TIME_NS:
            stores = dict.fromkeys(stream.store for stream in streams)
            shared.wait_for_new_bursts([s for s in stores if isinstance(s, SharedStore)])
