"""Follows an ordered log across the wraps of its counters, by adding up the steps between stamps.

A stream is the stamps of one clock in one column or interface of a log. A step is the distance from
one of its stamps to the next, taken the shorter way round the wrap; it is not a step of a clock.
`StampStream` keeps the sum of a stream's steps, and `Unwrapper` turns steps into times.

Stamps that follow each other closely form a cluster, and are converted together in a window that is
little wider than the cluster. After a longer step, a stamp takes the earliest candidate time that
the order allows: one that is no earlier than the stream's previous stamp, and as near as possible
to the time of the row before. A mistake can therefore only make times too early. `log.py` then
finds that the log ends too soon, and refuses it.
"""

import bisect
import heapq
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS, RECENT_PER_WRAP
from phcsyncd.native import TimeWindow, bulk
from phcsyncd.native.bulk import Integers, StepSum
from phcsyncd.reader import lookup
from phcsyncd.reader.lookup import find_candidate, window_between
from phcsyncd.reader.store import Store, coverage_of

#: A log counts as ordered if it never goes back by more than this, or a 32nd of a wrap if that is
#: less. Stamps from several queues are interleaved in this way.
_MAX_DISORDER_NS = 60 * 10**9
#: A cluster spans at most this long, or a quarter of a wrap if that is less.
_LONGEST_CLUSTER_NS = 3600 * 10**9
#: The stamps of different streams in neighbouring rows may be out of order by this much, or by a
#: quarter of a wrap if that is less.
_MAX_ROW_DISORDER_NS = 3600 * 10**9
#: The system clock and the counter drift apart by less than one part in this many.
_DRIFT_PARTS = 1000
#: Once a stream has had `_STEADY_STAMPS` stamps with only short steps, up to `_MAX_OUTLIERS`
#: consecutive stamps may be skipped as corrupt, provided that the stream then goes on from where it
#: was.
_STEADY_STAMPS, _MAX_OUTLIERS = 8, 2
#: The largest limit that `bulk.add_steps` accepts.
_NO_LIMIT = 2**63 - 1


class ConvertedCluster(NamedTuple):
    """Consecutive stamps of a `StreamBatch`, with their window and CLOCK_REALTIME answers.

    If the stream is not unwrapped, all its stamps in the batch are one cluster.
    """

    begin: int
    end: int
    #: None is the store's default window.
    window: TimeWindow | None
    times: Times


class TimedStamp(NamedTuple):
    """A stamp, and the time that it was given or was estimated to have."""

    stamp: int
    time_ns: int


class StampStream:
    """The stamps of one clock in one column or interface, and how far they have been followed."""

    def __init__(self, store: Store) -> None:
        self.store, self.coverage = store, coverage_of(store)
        #: Whether the daemon has taken a burst of readings since the first stamps were read.
        self.has_waited = False
        self.reset()

    def reset(self) -> None:
        """Forget all the stamps so far, so that the next one is treated as the first."""
        #: The first stamp, and where it is in the file.
        self.first_stamp, self.first_place = 0, ""
        #: The sum of all the steps so far, in counts from the first stamp.
        self.steps = StepSum()
        #: The start of the stream's window, once that is known.
        self.start_ns: int | None = None
        #: Whether the stamps are placed by their order. If not, each is converted independently.
        self.is_unwrapped = False
        #: Whether any stamp was outside what is recorded, and whether any had several candidates.
        self.has_unrecorded = self.has_ambiguous = False
        #: The first and the newest stamp that were placed, and the newest that got a time. A stamp
        #: in a gap of the history is placed by estimate, but gets no time.
        self.first: TimedStamp | None = None
        self.newest: TimedStamp | None = None
        self.newest_timed: TimedStamp | None = None
        #: The rows of `newest` and `newest_timed`, counted from the start of the log.
        self.newest_row = self.timed_row = -1
        #: The time of the first row after `timed_row` that has a time, once that is known.
        self.next_row_ns: int | None = None
        #: How many consecutive stamps have just been skipped as outliers, and how many have come
        #: since the last long step.
        self.skipped_outliers = self.steady_stamps = 0

    @property
    def disorder_ns(self) -> int:
        """Return how far the stream may go back in time and still count as ordered."""
        return min(self.coverage.wrap_ns // RECENT_PER_WRAP, _MAX_DISORDER_NS)

    @property
    def short_step_ns(self) -> int:
        """Return the longest step, forwards or backwards, that continues a cluster."""
        return min(self.disorder_ns, self.coverage.holdover_ns)

    def distance_ns(self, before: int, after: int) -> int:
        """Return the time from one stamp to another, the shorter way round the wrap."""
        return self.coverage.as_ns(self.coverage.step(before, after))

    def add_steps(self, stamps: memoryview, where: Callable[[int], str]) -> StepSum:
        """Add a batch's steps to the stream's sum, and return the sum for the batch alone."""
        so_far, added = self.steps, self._sum_steps(stamps, self.steps.last, _NO_LIMIT, _NO_LIMIT)
        if added.present and not self.first_stamp:
            row = self.next_stamp(stamps, 0)
            self.first_stamp, self.first_place = stamps[row], where(row)
        self.steps = added._replace(
            present=so_far.present + added.present,
            travel=so_far.travel + added.travel,
            least=min(so_far.least, so_far.travel + added.least),
            most=max(so_far.most, so_far.travel + added.most),
            longest=max(so_far.longest, added.longest),
        )
        return added

    def short_steps(self, stamps: Integers, reach_ns: int) -> StepSum:
        """Sum the steps from the first stamp, until a step is long or they span `reach_ns`."""
        return self._sum_steps(
            stamps, 0, *map(self.coverage.as_counts, (self.short_step_ns, reach_ns))
        )

    def next_stamp(self, stamps: memoryview, begin: int) -> int:
        """Return the index of the first value from `begin` on that can be a stamp.

        If there is none, return the length of `stamps`.
        """
        # Every step exceeds a limit of -1, so the sum stops at the first value that is a stamp.
        return begin + self._sum_steps(stamps[begin:], 0, -1, -1).end

    def convert(
        self, stamps: memoryview, begin: int, end: int, window: TimeWindow | None
    ) -> ConvertedCluster:
        """Look up `stamps[begin:end]` in the store. Here a file's stamps become times."""
        return ConvertedCluster(
            begin, end, window, lookup.convert_in_window(self.store, stamps[begin:end], window)
        )

    def _sum_steps(self, stamps: Integers, previous: int, max_step: int, reach: int) -> StepSum:
        """Sum steps until one exceeds `max_step` counts, or their total exceeds `reach` counts."""
        bits = self.coverage.stamp_bits, self.coverage.wrap_bits
        return bulk.add_steps(
            stamps, previous, *bits, min(max_step, _NO_LIMIT), min(reach, _NO_LIMIT)
        )


class StreamBatch(NamedTuple):
    """One stream's stamps in one batch of rows."""

    stream: StampStream
    stamps: memoryview
    #: Takes a stamp's index, and says where the stamp is in the file, such as "line 7".
    where: Callable[[int], str]
    #: The row of each stamp in the batch, in rising order, or None if every row has a stamp.
    rows: "Integers | None" = None

    def row(self, index: int) -> int:
        """Return the row in the batch of the stamp at an index."""
        return index if self.rows is None else self.rows[index]


def is_confirmed_by(stream: StampStream, later_ns: int) -> bool:
    """Return whether a later row's time confirms the newest time of a stream.

    It does if it is less than a wrap later, and the counter did not show that stamp again before
    it.
    """
    if not (timed := stream.newest_timed):
        return True
    margin_ns = min(stream.coverage.wrap_ns // 4, _MAX_ROW_DISORDER_NS)
    later = window_between(timed.time_ns + stream.disorder_ns, later_ns + stream.disorder_ns)
    is_in_reach = -margin_ns <= later_ns - timed.time_ns < stream.coverage.wrap_ns - margin_ns
    return is_in_reach and not find_candidate(stream.store, timed.stamp, later)


def certainty_rank(stream: StampStream) -> tuple[bool, int]:
    """Return a key that sorts streams so that those with the most certain times come first.

    A stream that needed no unwrapping is the most certain, and after that a longer wrap is better.
    """
    return stream.is_unwrapped, -stream.coverage.wrap_ns


class Unwrapper:
    """Places the stamps of all the streams of one log, in the order of its rows.

    The streams help each other. Where one starts late or pauses, the times of the rows around its
    next stamp show which wrap that stamp is in.
    """

    def __init__(self, place_first: Callable[[StampStream, int], int | None]) -> None:
        #: `StampLog._place_first`, which times a stamp that has no earlier row to go by.
        self._place_first = place_first
        #: The log's window. `StampLog` updates it before each batch.
        self.since_ns, self.end_ns = EARLIEST_NS, LATEST_NS
        #: Where in the file the first step longer than the holdover limit is, or "".
        self.first_pause = ""
        #: Where a stream first jumped, by a reset or by whole wraps, while the time of a stamp
        #: before the jump was still unconfirmed; or "".
        self.first_unproved_jump = ""
        #: How many rows the earlier batches had.
        self._rows_before = 0
        #: `_row` is the row of this batch that has been reached, and `_reached_ns` is the time of
        #: the last row up to it that has a time. `_row_times_ns` has the batch's times so far, by
        #: row.
        self._reached_ns: int | None = None
        self._row, self._row_times_ns = 0, memoryview(b"")

    def convert(
        self, batches: Sequence[StreamBatch], independent: Mapping[int, ConvertedCluster]
    ) -> list[list[ConvertedCluster]]:
        """Convert one batch of rows, and return the clusters of each stream.

        `independent` has, by index into `batches`, the answers of the streams that needed no
        unwrapping. The other streams take turns, a cluster at a time, in the order of the rows at
        which their clusters begin.
        """
        clusters: list[list[ConvertedCluster]] = [
            [independent[i]] if i in independent else [] for i in range(len(batches))
        ]
        row_count = max(
            (batch.row(len(batch.stamps) - 1) + 1 for batch in batches if batch.stamps), default=0
        )
        self._row, self._row_times_ns = 0, memoryview(array("q", [NO_TIME]) * row_count)
        for i, cluster in independent.items():
            self._record_times(batches[i], cluster)
        waiting = [
            self._queue_entry(batches, i, 0) for i in range(len(batches)) if i not in independent
        ]
        heapq.heapify(waiting)
        while waiting:
            row, _, i, begin, head = heapq.heappop(waiting)
            self._advance_to(row)
            clusters[i].append(cluster := self._convert_next_cluster(batches[i], begin, head))
            self._record_times(batches[i], cluster)
            if cluster.end < len(batches[i].stamps):
                heapq.heappush(waiting, self._queue_entry(batches, i, cluster.end))
        self._advance_to(row_count)
        self._rows_before += row_count
        return clusters

    def record_next_rows(self, streams: Sequence[StampStream]) -> None:
        """Set each stream's `next_row_ns`, if the last batch had a later row with a time."""
        first_row = self._rows_before - len(self._row_times_ns)
        waiting = [stream for stream in streams if stream.next_row_ns is None]
        timed = bulk.rows_above(self._row_times_ns, NO_TIME) if len(streams) > 1 else ()
        for stream in waiting:
            if (at := bisect.bisect(timed, stream.timed_row - first_row)) < len(timed):
                stream.next_row_ns = self._row_times_ns[timed[at]]

    def _queue_entry(
        self, batches: Sequence[StreamBatch], i: int, begin: int
    ) -> tuple[int, tuple[bool, int], int, int, int]:
        """Return the heap entry for the cluster of `batches[i]` that starts at `begin`.

        Entries sort by the row of the cluster's first stamp, and then by the stream's certainty.
        The last item is the index of that stamp.
        """
        batch = batches[i]
        head = batch.stream.next_stamp(batch.stamps, begin)
        row = batch.row(head) if head < len(batch.stamps) else self._row
        return row, certainty_rank(batch.stream), i, begin, head

    def _advance_to(self, row: int) -> None:
        """Move on to a row, and remember the last time that is known up to that row."""
        times = bulk.column_statistics(self._row_times_ns[self._row : row + 1], NO_TIME)
        self._row = max(self._row, row)
        if times.present:
            self._reached_ns = times.last

    def _record_times(self, batch: StreamBatch, cluster: ConvertedCluster) -> None:
        """Enter a cluster's times under their rows, and update its stream's newest timed stamp."""
        stream, times_ns = batch.stream, cluster.times.time_ns
        rows = None if batch.rows is None else batch.rows[cluster.begin : cluster.end]
        last = bulk.place_times(self._row_times_ns, cluster.begin, rows, times_ns)
        if last >= 0:
            stream.newest_timed = TimedStamp(batch.stamps[cluster.begin + last], times_ns[last])
            stream.timed_row = self._rows_before + batch.row(cluster.begin + last)
            stream.next_row_ns = None
            if not stream.is_unwrapped:
                stream.newest, stream.newest_row = stream.newest_timed, stream.timed_row

    def _convert_next_cluster(self, batch: StreamBatch, begin: int, head: int) -> ConvertedCluster:
        """Convert the cluster that starts at `begin`, and whose first stamp is at `head`.

        The values before `head` can't be stamps; blank cells are an example. The window is the span
        that the cluster's steps cover from the first stamp's estimated time, with a margin for
        disorder and drift.
        """
        stream, stamps = batch.stream, batch.stamps
        time_ns = self._estimate_time(batch, head) if head < len(stamps) else None
        if time_ns is None:
            # The stamp is skipped. It is looked up near the newest time only to give it a status.
            at_ns, margin_ns = stream.newest.time_ns if stream.newest else 0, stream.disorder_ns
            window = window_between(at_ns - margin_ns, at_ns + margin_ns)
            return stream.convert(stamps, begin, min(head + 1, len(stamps)), window)
        stream.first = stream.first or TimedStamp(stamps[head], time_ns)
        coverage = stream.coverage
        steps = stream.short_steps(stamps[head:], min(coverage.wrap_ns // 4, _LONGEST_CLUSTER_NS))
        since_ns, until_ns, last_ns = (
            time_ns + coverage.as_ns(counts) for counts in (steps.least, steps.most, steps.travel)
        )
        margin_ns = stream.short_step_ns + (until_ns - since_ns) // _DRIFT_PARTS
        window = window_between(since_ns - margin_ns, until_ns + margin_ns)
        inside = window_between(
            max(window.since_ns, self.since_ns), min(window.until_ns, self.end_ns)
        )
        cluster = stream.convert(stamps, begin, head + steps.end, inside)
        candidate = find_candidate(stream.store, steps.last, window._replace(near_ns=last_ns))
        if candidate is None:
            # The last stamp is not where the steps lead. Either the system clock was stepped, or
            # the counter jumped.
            cluster, last_ns = self._search_wider(batch, cluster, TimedStamp(steps.last, last_ns))
        elif candidate.is_recorded:
            last_ns = candidate.time_ns
        stream.newest = TimedStamp(steps.last, last_ns)
        stream.newest_row = self._rows_before + batch.row(cluster.end - 1)
        stream.skipped_outliers, stream.steady_stamps = 0, stream.steady_stamps + steps.present
        return cluster

    def _search_wider(
        self, batch: StreamBatch, cluster: ConvertedCluster, last: TimedStamp
    ) -> tuple[ConvertedCluster, int]:
        """Convert a cluster again in a window of almost a wrap, centred on where its steps lead.

        Return the cluster, and the time of its last stamp. If that stamp is not recorded in the
        wider window either, return the cluster and the estimate unchanged.
        """
        stream, half_ns = batch.stream, batch.stream.coverage.wrap_ns * 45 // 100
        window = window_between(last.time_ns - half_ns, last.time_ns + half_ns, last.time_ns)
        if not (candidate := find_candidate(stream.store, last.stamp, window, recorded_only=True)):
            return cluster, last.time_ns
        wide = stream.convert(
            batch.stamps, cluster.begin, cluster.end, window._replace(near_ns=None)
        )
        if len(set(wide.times.epoch) - {0}) > 1:
            self.first_unproved_jump = self.first_unproved_jump or batch.where(cluster.end - 1)
        self._check_jump(stream, candidate.time_ns, batch.where(cluster.end - 1))
        return wide, candidate.time_ns

    def _estimate_time(self, batch: StreamBatch, head: int) -> int | None:
        """Return roughly when a cluster's first stamp was taken, or None to skip the stamp.

        After a short step, the estimate is the previous stamp's time plus the step. Otherwise it is
        the candidate nearest to the time that the log has reached. Any pause or jump is recorded,
        for `StampLog` to judge at the end.
        """
        stream, stamp, newest = batch.stream, batch.stamps[head], batch.stream.newest
        if not newest:
            if self._reached_ns is None:
                return self._place_first(stream, stamp)
            since_ns, near_ns = stream.start_ns or EARLIEST_NS, self._reached_ns
        else:
            step_ns = stream.distance_ns(newest.stamp, stamp)
            since_ns = newest.time_ns - stream.disorder_ns
            near_ns = max(newest.time_ns, self._reached_ns or EARLIEST_NS)
            is_up_to_date = near_ns - newest.time_ns < stream.coverage.wrap_ns // 2
            if is_up_to_date and abs(step_ns) <= stream.short_step_ns:
                return newest.time_ns + step_ns
        candidate = find_candidate(
            stream.store, stamp, window_between(since_ns, LATEST_NS, near_ns)
        )
        time_ns = candidate and candidate.time_ns
        if newest:
            if stream.skipped_outliers < _MAX_OUTLIERS and self._is_outlier(
                batch, head, newest, time_ns
            ):
                stream.skipped_outliers += 1
                return None
            coverage = stream.coverage
            # No stamp gets a time after the end of a history, so the estimate assumes that the
            # counter ran on at its rate.
            is_past_end = not coverage.is_live and newest.time_ns > coverage.last_ns
            if time_ns is None or is_past_end:
                time_ns = (
                    newest.time_ns + step_ns + coverage.wrap_ns * (step_ns < 0 < coverage.can_wrap)
                )
            expected_stamp = newest.stamp + coverage.as_counts(time_ns - newest.time_ns)
            if abs(stream.distance_ns(expected_stamp, stamp)) > stream.disorder_ns:
                self._check_jump(stream, time_ns, batch.where(head))
            elif time_ns - newest.time_ns > coverage.wrap_ns:
                self._check_skipped_wraps(stream, batch.where(head))
        if time_ns is not None and abs(time_ns - near_ns) > stream.coverage.holdover_ns:
            self.first_pause = self.first_pause or batch.where(head)
        stream.steady_stamps = 0
        return time_ns

    def _is_outlier(
        self, batch: StreamBatch, head: int, newest: TimedStamp, time_ns: int | None
    ) -> bool:
        """Return whether the stamp at `head` is corrupt, and is not a real jump.

        It is if the stream was steady, and a stamp soon after it continues from the stamp before
        it. At the end of a batch, it is if it has no candidate in the log's window.
        """
        stream, stamps = batch.stream, batch.stamps
        if stream.steady_stamps < _STEADY_STAMPS:
            return False
        for _ in range(_MAX_OUTLIERS - stream.skipped_outliers):
            if (head := stream.next_stamp(stamps, head + 1)) == len(stamps):
                # A log that is still being written may end in part of a number.
                return time_ns is None or time_ns > self.end_ns
            if abs(stream.distance_ns(newest.stamp, stamps[head])) <= stream.short_step_ns:
                return True
        return False

    def _check_jump(self, stream: StampStream, until_ns: int, place: str) -> None:
        """Record a jump of the counter, if it leaves the stream's last time unconfirmed.

        Stamps after a reset say nothing about those before it. So the last stamp before the reset
        must have no later candidate up to `until_ns`.
        """
        if timed := stream.newest_timed:
            later = window_between(timed.time_ns + stream.disorder_ns, until_ns)
            if find_candidate(stream.store, timed.stamp, later):
                self.first_unproved_jump = self.first_unproved_jump or place

    def _check_skipped_wraps(self, stream: StampStream, place: str) -> None:
        """Record a jump if a stream was silent for over a wrap, with its last time unconfirmed.

        Other streams carried the time across the silence, so their rows must also confirm where
        this stream stopped.
        """
        begin = max(stream.timed_row + 1 - self._rows_before, 0)
        since = bulk.column_statistics(self._row_times_ns[begin : self._row + 1], NO_TIME)
        if not is_confirmed_by(
            stream, since.first if stream.next_row_ns is None else stream.next_row_ns
        ):
            self.first_unproved_jump = self.first_unproved_jump or place
