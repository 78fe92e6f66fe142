"""Finds the events in one clock's segments.

The segments show steps and slews of the system clock exactly, as well as jumps of the counter, gaps
in sampling and restarts. `detect_in_clock` reads each boot's segments in order, and compares each
with the one before. Most segments follow on without a break, so they are checked in batches.
"""

import contextlib
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

from phcsyncd.history import records
from phcsyncd.history.epochs import StoredStretch, epochs_of
from phcsyncd.history.records import (
    KIND_OFFSET,
    LONG_KIND,
    RECORD_BYTES,
    Description,
    LongSegment,
    unpack_stored,
)
from phcsyncd.history.runs import StoredRun, Warn, open_for_reading
from phcsyncd.model.burst import MAX_RATE_PPB, SERVO_LIMIT_PPB
from phcsyncd.model.model import MAX_GAP_NS
from phcsyncd.model.segment import RATE_BITS, RATE_ONE, Segment
from phcsyncd.reports.detectors import (
    LEAST_GAP_NS,
    ROUNDING_NS,
    DetectorLog,
    EventKind,
    HistoryEvent,
    SegmentSink,
    kind_of_step,
    slew_event,
)
from phcsyncd.reports.slews import ALLOWANCE_PPB, RateInterval, SlewFinder
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.wrap import shortest_step

#: Segments are examined in batches of this many. One irregular segment sends its whole batch down
#: the slow path, so batches are small.
_BATCH_SEGMENTS = 256
#: This many records, about 25 minutes of a clock, are read or skipped together.
_CHUNK_RECORDS = 4096
#: A bound counts as raised if it is over this many times the usual bound.
_RAISED_FACTOR = 2
#: Bounds must stay raised for longer than this to show a gap. With one burst a second, a sharp
#: change of rate raises them for nearly this long.
_LEAST_BRIDGED_GAP_NS = 5 * 10**9


def detect_in_clock(
    runs: Sequence[StoredRun],
    span_ns: range,
    warn: Warn,
    sink: SegmentSink | None = None,
    batch_size: int = _BATCH_SEGMENTS,
) -> list[DetectorLog]:
    """Read one device's runs, and return a log for each of its boots.

    Outside the span, only the segments at the ends of runs and chunks may be read, so the logs are
    incomplete there. A run that has lost its boot ID is taken to belong to the previous boot.
    `batch_size` affects only the speed.
    """
    boots: dict[str, list[StoredStretch]] = {}
    boot_id = ""
    for stretch in (stretch for epoch in epochs_of(runs) for stretch in epoch.stretches):
        boot_id = stretch.runs[0].description.boot_id or boot_id
        boots.setdefault(boot_id, []).append(stretch)
    return [
        _detect_in_boot(boot_id, own, span_ns, warn, sink, batch_size)
        for boot_id, own in boots.items()
    ]


def _detect_in_boot(
    boot_id: str,
    stretches: list[StoredStretch],
    span_ns: range,
    warn: Warn,
    sink: SegmentSink | None,
    batch_size: int,
) -> DetectorLog:
    """Apply a detector to the stretches of one boot, and return its log."""
    # After a step back a later epoch may have the earlier times, but their numbers still rise.
    stretches.sort(key=lambda stretch: stretch.first.epoch)
    detector = _ClockDetector(boot_id, stretches[0].first)
    for before, stretch in pairwise([None, *stretches]):
        assert stretch
        detector.description = stretch.runs[0].description
        if before and _is_restart(before, stretch):
            detector.add_restart()
        for batch in _read_batches(stretch, span_ns, warn, batch_size):
            if batch is None:
                detector.skip()
                continue
            detector.add_batch(batch)
            if sink:
                sink(batch)
    return detector.finish()


class _BridgedGapFinder:
    """Finds the short gaps that the model bridged, which leave no hole between segments.

    Across such a gap the bound rises at the rate of the allowance, and then falls again.
    """

    def __init__(self) -> None:
        self._usual_ns = 0
        self._raised: list[Segment] = []

    def skip_if_level(self, segments: Sequence[Segment]) -> bool:
        """Consume some segments and return True, if none of their bounds can count as raised."""
        bounds_ns = [self._usual_ns, *(segment.bound_ns for segment in segments)]
        if self._raised or max(bounds_ns) > _RAISED_FACTOR * min(bounds_ns):
            return False
        self._usual_ns = bounds_ns[-1]
        return True

    def ended_by(self, segment: Segment) -> int | None:
        """Take the next segment. If it is the first after a gap, return when the gap began."""
        raised = self._raised
        is_raised = segment.bound_ns > _RAISED_FACTOR * self._usual_ns > 0
        if is_raised and (not raised or segment.time_ns - raised[0].time_ns < MAX_GAP_NS):
            raised.append(segment)
            return None
        self._usual_ns = segment.bound_ns
        if not raised:
            return None
        self._raised = []
        half_ns = (segment.time_ns - raised[0].time_ns) // 2
        middle = next((s for s in raised if s.end_ns >= raised[0].time_ns + half_ns), segment)
        is_wide = _RAISED_FACTOR * middle.bound_ns > ALLOWANCE_PPB * half_ns // 10**9
        is_gap = is_wide and 2 * half_ns > _LEAST_BRIDGED_GAP_NS
        return raised[0].time_ns if is_gap else None


class _ClockDetector:
    """Finds steps, slews, resets, restarts and gaps in one clock's segments, within one boot."""

    def __init__(self, boot_id: str, first: Segment) -> None:
        self.description = Description()
        self._log = DetectorLog(boot_id, first_ns=first.time_ns, last_ns=first.time_ns)
        self._slews, self._bridged_gaps = SlewFinder(), _BridgedGapFinder()
        self._last: Segment | None = None
        #: The last segment with a burst at both ends, and the sum of the steps since. Segments in
        #: holdover are extrapolated, so they are no evidence that the clock was read.
        self._sampled: Segment | None = None
        self._unsampled_steps_ns = 0
        #: The start of the current series of `stepped` segments, if the last segment was one.
        self._step_since_ns: int | None = None

    def add_batch(self, segments: list[Segment]) -> None:
        """Examine the next segments, with the same result as `_add_segment` on each.

        Nearly all batches are one unbroken line of settled segments, in which only slews and
        bridged gaps can occur. Such a batch skips the checks for steps and breaks.
        """
        self._add_segment(segments[0])
        rest = segments[1:]
        ends_ns = _ends_if_unbroken_ns(segments) if rest and not self.description.is_lost else None
        if ends_ns is None:
            for segment in rest:
                self._add_segment(segment)
            return
        self._last = self._sampled = rest[-1]
        self._log.last_ns = ends_ns[-1]
        self._log.add_recorded(rest[0].time_ns, ends_ns[-1])
        self._slews.add(self._rate_intervals(rest, ends_ns[1:]))
        if not self._bridged_gaps.skip_if_level(rest):
            for segment in rest:
                self._check_bridged_gap(segment)

    def _add_segment(self, segment: Segment) -> None:
        """Examine the next segment, and log any event that it completes."""
        last, log = self._last, self._log
        if last and last.status == Status.STEPPED:
            self._check_step(last, segment)
        elif last and (last.epoch, last.end) != (segment.epoch, segment.first):
            self._finish_slews()
        if segment.status == Status.STEPPED and self._step_since_ns is None:
            self._step_since_ns = segment.time_ns
        self._last, log.last_ns = segment, segment.end_ns
        if segment.status == Status.HOLDOVER:
            return
        if (sampled := self._sampled) and (sampled.epoch, sampled.end) != (
            segment.epoch,
            segment.first,
        ):
            self._check_break(sampled, segment)
        self._sampled, self._unsampled_steps_ns = segment, 0
        log.add_recorded(segment.time_ns, log.last_ns)
        if segment.status == Status.STEPPED:
            self._bridged_gaps = _BridgedGapFinder()
            return
        if not self.description.is_lost:
            self._slews.add(self._rate_intervals([segment], [log.last_ns]))
        if isinstance(segment, LongSegment):  # a thinned bound does not show missed bursts
            self._bridged_gaps = _BridgedGapFinder()
        else:
            self._check_bridged_gap(segment)

    def _check_bridged_gap(self, segment: Segment) -> None:
        """Log a gap if this segment is the first after one that the model bridged."""
        if since_ns := self._bridged_gaps.ended_by(segment):
            times_ns = since_ns, segment.time_ns, segment.time_ns - since_ns
            self._add_event(
                HistoryEvent(EventKind.GAP, *times_ns, self.description.clock, is_estimate=True)
            )

    def skip(self) -> None:
        """Note that some segments were not read, so that the hole is not taken for a gap."""
        self._finish_slews()
        self._last = self._sampled = self._step_since_ns = None
        self._bridged_gaps = _BridgedGapFinder()

    def add_restart(self) -> None:
        """Log a possible restart of the daemon at the end of the last segment."""
        time_ns = self._log.last_ns
        self._add_event(HistoryEvent(EventKind.RESTART, time_ns, time_ns, is_uncertain=True))

    def finish(self) -> DetectorLog:
        """Log any step or slew that is still in progress, and return the log."""
        if self._last and self._step_since_ns is not None:
            self._add_event(HistoryEvent(EventKind.STEP, self._step_since_ns, self._last.end_ns))
        self.skip()
        return self._log

    def _finish_slews(self) -> None:
        self._log.timed_events += ((s.steady_ns, slew_event(s)) for s in self._slews.finish())

    def _add_event(self, event: HistoryEvent) -> None:
        self._log.timed_events.append((event.time_ns - self._log.stepped_ns, event))

    def _check_step(self, last: Segment, segment: Segment) -> None:
        """Log the step that the `stepped` segment `last` contains, unless the step continues.

        Positions are continuous through a step, so the jump in time after the `stepped` segments is
        the step's size. If the next segment does not follow directly, the size is unknown.
        """
        assert self._step_since_ns is not None
        size_ns, times_ns = segment.time_ns - last.end_ns, (self._step_since_ns, last.end_ns)
        if (last.epoch, last.end) != (segment.epoch, segment.first):
            self._add_event(HistoryEvent(EventKind.STEP, *times_ns))
            self._finish_slews()
        elif segment.status == Status.STEPPED and abs(size_ns) <= ROUNDING_NS:
            return
        else:
            tai_change_s = segment.tai_offset_s - last.tai_offset_s
            kind = kind_of_step(size_ns, last.end_ns, tai_change_s)
            self._add_event(HistoryEvent(kind, *times_ns, size_ns))
            self._log.stepped_ns += size_ns
            self._unsampled_steps_ns += size_ns
        self._step_since_ns = None

    def _check_break(self, a: Segment, b: Segment) -> None:
        """Log what happened between two sampled segments that do not join.

        Within an epoch, that is a gap or a hidden step. Between epochs it may also be a jump of the
        counter, which is measured against the count that the elapsed time predicts.
        """
        self._bridged_gaps = _BridgedGapFinder()
        description, since_ns = self.description, a.end_ns + self._unsampled_steps_ns
        apart_ns = b.time_ns - since_ns
        until_ns = max(since_ns, b.time_ns)
        if a.epoch == b.epoch and self._check_hidden_step(a, b, since_ns):
            return
        if apart_ns > LEAST_GAP_NS:
            self._add_event(
                HistoryEvent(EventKind.GAP, since_ns, until_ns, apart_ns, description.clock)
            )
        if a.epoch == b.epoch or description.is_lost:
            return
        count_ns, wrap = a.rate / RATE_ONE, 2**description.wrap_bits
        expected = round(apart_ns / count_ns) if count_ns else 0
        jump_ns = round(shortest_step(b.first - a.end - expected, wrap) * count_ns)
        # While nothing was recorded, the two clocks may have been steered apart.
        uncertainty_ns = a.bound_ns + b.bound_ns + abs(apart_ns) * SERVO_LIMIT_PPB // 10**9
        if abs(jump_ns) > uncertainty_ns or (description.is_phc and 0 <= apart_ns <= LEAST_GAP_NS):
            kind = EventKind.PHC_STEP if description.is_phc else EventKind.RESET
            is_uncertain = not -LEAST_GAP_NS <= apart_ns <= LEAST_GAP_NS
            self._add_event(
                HistoryEvent(
                    kind, since_ns, until_ns, jump_ns, description.clock, is_uncertain=is_uncertain
                )
            )
        elif apart_ns <= LEAST_GAP_NS:  # the counter continued, so the timeline was lost
            self._add_event(HistoryEvent(EventKind.RESTART, since_ns, until_ns, is_uncertain=True))

    def _check_hidden_step(self, a: Segment, b: Segment, since_ns: int) -> bool:
        """Log a step that lies in a short hole between segments, and return whether there was one.

        Several steps between two bursts leave such a hole. Only their sum can be measured.
        """
        counted_ns = round((b.first - a.end) * a.rate / RATE_ONE)
        size_ns = b.time_ns - since_ns - counted_ns
        uncertainty_ns = a.bound_ns + b.bound_ns + counted_ns * MAX_RATE_PPB // 10**9
        is_short = 0 < counted_ns <= LEAST_GAP_NS and a.status != Status.STEPPED
        if is_step := is_short and abs(size_ns) > uncertainty_ns:
            self._add_event(HistoryEvent(EventKind.STEP, since_ns, since_ns + counted_ns, size_ns))
            self._log.stepped_ns += size_ns
        return is_step

    def _rate_intervals(
        self, segments: Sequence[Segment], ends_ns: Sequence[int]
    ) -> list[RateInterval]:
        """Return the system clock's gain on RAW in each segment. All or none must be thinned.

        A segment has the counter's rate against the system clock and its drift against RAW, which
        together give the system clock's rate against RAW.
        """
        nominal_ns, stepped_ns = 1e6 / self.description.khz, self._log.stepped_ns
        is_thinned, intervals = isinstance(segments[0], LongSegment), []
        for segment, end_ns in zip(segments, ends_ns, strict=True):
            _, time_ns, rate, bound_ns, span, _, _, _, _, drift_ppb = segment
            raw_count_ns = nominal_ns / (1 + drift_ppb / 1e9 if drift_ppb > -NS_PER_S else 1e-9)
            length_ns, gain_ns = round(span * raw_count_ns), span * (rate / RATE_ONE - raw_count_ns)
            fields = (
                time_ns - stepped_ns,  # steady_ns
                time_ns,
                end_ns,
                length_ns,
                gain_ns,
                2 * bound_ns,  # uncertainty_ns
                False,  # may_hold_step
                is_thinned,
            )
            # This runs for every segment, and the class's own constructor takes twice as long.
            intervals.append(tuple.__new__(RateInterval, fields))
        return intervals


def _ends_if_unbroken_ns(segments: Sequence[Segment]) -> list[int] | None:
    """Return each segment's end time, if all are settled, at full detail and joined end to end."""
    firsts, times_ns, rates, _, spans, epochs, statuses, *_ = zip(*segments, strict=True)
    if (
        set(statuses) != {Status.SETTLED}
        or len(set(epochs)) > 1
        or LongSegment in set(map(type, segments))
        or tuple(map(operator.add, firsts, spans))[:-1] != firsts[1:]
    ):
        return None
    lines = zip(times_ns, spans, rates, strict=True)
    ends_ns = [time_ns + (span * rate >> RATE_BITS) for time_ns, span, rate in lines]
    jumps_ns = map(operator.sub, times_ns[1:], ends_ns)
    return ends_ns if max(map(abs, jumps_ns)) <= ROUNDING_NS else None


def _is_restart(before: StoredStretch, stretch: StoredStretch) -> bool:
    """Return whether a new run continues the previous one for no reason but a restart.

    A writer also begins a new run at midnight, after a step on a PHC, where thinning ends, and when
    the description changes. Those cases are excluded.
    """
    a, b = before.runs[-1], stretch.runs[0]
    return (
        (a.last.epoch, a.last.end, a.origin) == (b.first.epoch, b.first.first, b.origin)
        and a.last.time_ns // NS_PER_DAY == b.first.time_ns // NS_PER_DAY
        and not (a.description.is_phc and a.last.status == Status.STEPPED)
        and a.is_thinned == b.is_thinned
        and b.description.tick_ns <= a.description.tick_ns
        and b.description.clock == a.description.clock
        and b.description.addresses == a.description.addresses
        and not (b.notes.epochs and b.length == 1)  # an export's run for an epoch's last segment
    )


def _read_batches(
    stretch: StoredStretch, span_ns: range, warn: Warn, batch_size: int
) -> Iterator[list[Segment] | None]:
    """Yield batches with a stretch's two ends and all of its segments that touch the span.

    None is yielded in place of segments that are left out.
    """
    is_touched = False
    for run in stretch.runs:
        for part, is_wanted in _split_run(run, span_ns):
            if len(stretch.runs) > 1:
                is_touched |= is_wanted
            else:
                yield from (
                    _batches(part.segments(warn), batch_size)
                    if is_wanted
                    else _end_batches(part.first, part.last)
                )
    if len(stretch.runs) > 1:
        yield from (
            _batches(stretch.segments(warn), batch_size)
            if is_touched
            else _end_batches(stretch.first, stretch.last)
        )


def _batches(segments: Iterator[Segment], size: int) -> Iterator[list[Segment]]:
    while batch := list(itertools.islice(segments, size)):
        yield batch


def _end_batches(first: Segment, last: Segment) -> list[list[Segment] | None]:
    """Return the batches for a part that is not read: its two ends, with None between them."""
    return [[first]] if first == last else [[first], None, [last]]


def _split_run(run: StoredRun, span_ns: range) -> Iterator[tuple[StoredRun, bool]]:
    """Yield a run in chunks, each with whether it may touch the span.

    A chunk is judged by its first and last record. A chunk with a step is always wanted, because
    its ends do not limit the times between them.
    """
    if not run.may_touch(span_ns):
        yield run, False
        return
    for start in range(0, run.length, _CHUNK_RECORDS):
        offset, length = run.offset + start * RECORD_BYTES, min(_CHUNK_RECORDS, run.length - start)
        data = b""
        with contextlib.suppress(FileNotFoundError), open_for_reading(run.path) as fd:
            data = os.pread(fd, length * RECORD_BYTES, offset)
        ends = data[:RECORD_BYTES], data[(length - 1) * RECORD_BYTES :]
        first = unpack_stored(ends[0]) if start and records.is_segment(ends[0]) else run.first
        if not all(map(records.is_segment, ends)):  # `segments` will report the corruption
            yield run._replace(offset=offset, length=run.length - start, first=first), True
            return
        last = unpack_stored(ends[1])
        stepped_kind = Status.STEPPED + (LONG_KIND if run.is_thinned else 0)
        has_step = stepped_kind in data[KIND_OFFSET::RECORD_BYTES]
        is_wanted = has_step or (last.end_ns >= span_ns.start and first.time_ns < span_ns.stop)
        yield run._replace(offset=offset, length=length, first=first, last=last), is_wanted
