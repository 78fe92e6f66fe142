"""The writer of a timeline, which publishes a model's updates in shared memory.

Settled segments are appended to a ring, and never change. Everything else is in the state, which
each update rewrites under the seqlock: the provisional segments, the live line, and a table that
groups the ring's segments into *runs*. A run is a sequence of consecutive segments of one epoch.
Before each run, the table lists the *gaps*: values that the counter may have shown while nothing
was recorded (see `model/gaps.py`). Readers use the runs to find a stamp, and the gaps to tell
whether it is ambiguous.

The ring is outside the seqlock's two copies. That is safe because its oldest slots belong to no
run, and only those slots are overwritten.

The writer also stores the model's checkpoint, so that a restarted sampler can continue the epoch.

Clocks that share a counter have a file each. A file whose ring is the same as the writer's can be
made a *mirror*, which gets a copy of every store.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

from phcsyncd import native
from phcsyncd.model import gaps
from phcsyncd.model.burst import Counter
from phcsyncd.model.corridor import Corridor
from phcsyncd.model.gaps import CounterTraits, Gap, GapTiming, RunEnds
from phcsyncd.model.segment import (
    DRIFT_LIMIT_PPB_PER_S,
    NO_SYSTEM_LINE,
    SEGMENT,
    U64,
    NewestBurst,
    Segment,
    Update,
    continues,
    pack_segment,
    pack_segments,
    unpack_segment,
)
from phcsyncd.shm import layout
from phcsyncd.shm.seqlock import WORD
from phcsyncd.stamps import PLAUSIBLE_DATES_NS
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: How many of the ring's oldest slots no state refers to. Only those slots are overwritten, so this
#: is also the most segments that can be appended between two publications.
_GUARD_SLOTS = 64
#: The start of a checkpoint slot: the ring's count when it was saved, its length and its CRC-32.
_CHECKPOINT = struct.Struct("<QII")
_HINT = struct.Struct("<H")
_NO_LINE = bytes(SEGMENT.size)
#: After a reset, a recent stamp is ambiguous if the counter also showed its value within this time.
#: On a counter that wraps quickly, the limit is 9/16 of a wrap instead, so that the limit plus a
#: holdover is under one wrap.
_RIVAL_NS = 120 * NS_PER_S
#: The oldest run inherits the gaps of runs that left the ring, merged into at most this many.
_MAX_INHERITED_GAPS = 8


class CorruptTimeline(ValueError):
    """A timeline's state and its ring disagree, so the file cannot be adopted."""


def file_bytes(header: layout.TimelineHeader) -> int:
    """Return the size of a timeline file, which ends with its 16-bit hints."""
    return header.hint_offset + header.hint_count * _HINT.size


def new_header(
    counter: Counter, capacity: int, boot_id: str, identity: str
) -> layout.TimelineHeader:
    """Return the header for a new timeline of `counter`, whose ring holds `capacity` segments."""
    return layout.TimelineHeader(
        magic=layout.MAGIC,
        version=layout.VERSION,
        segment_bytes=SEGMENT.size,
        state_offset=layout.STATE_OFFSET,
        state_bytes=layout.STATE_BYTES,
        ring_offset=layout.RING_OFFSET,
        capacity=capacity,
        stamp_bits=counter.stamp_bits,
        sequence=0,
        retired=0,
        wrap_bits=counter.wrap_bits,
        is_phc=counter.is_phc,
        hint_offset=layout.RING_OFFSET + capacity * SEGMENT.size,
        # Each hint covers 1/4 to 1/2 s of counts, so the hints cover at least a second for each
        # slot, which is longer than the ring lasts.
        hint_count=4 * capacity,
        hint_shift=(counter.khz * 250).bit_length(),
        tick_ns=0,
        boot_id=boot_id.encode()[:63],
        identity=identity.encode()[:191],
        may_lack_carry=counter.may_lack_carry,
    )


@dataclass(slots=True)
class _WriterRun:
    """The writer's own record of a run. The first four fields are those of `layout.RingRun`."""

    first: int
    span: int
    begin: int
    end: int
    #: What the counter may have shown, unrecorded, between the previous run and this one, newest
    #: first. It is None until it has been computed.
    gaps: list[Gap] | None = None


class TimelineWriter:
    """The only writer of one mapped timeline, and of its mirrors."""

    def __init__(self, memory: mmap.mmap) -> None:
        """Continue from the last published state. Raises CorruptTimeline if it is invalid."""
        #: The timeline, followed by its mirrors.
        self._memories = [memory]
        self.timeline = native.Timeline(memory)
        self._header = layout.unpack_header(self.timeline.header())
        snapshot = layout.take_snapshot(self.timeline)
        self._count = snapshot.state.count
        self._validate(snapshot)
        #: The runs of settled segments, newest first.
        self._runs = [
            self._settled_run(run.begin, run.end, snapshot.gaps_before(run) or None)
            for run in snapshot.runs
            if run.begin < run.end
        ]
        self._traits = CounterTraits(self._header.wrap_bits, bool(self._header.is_phc))
        self.last_segment = self._slot(self._count - 1) if self._runs else None
        self.last_epoch = max(
            snapshot.live.epoch, self.last_segment.epoch if self.last_segment else 0
        )
        #: Whether the newest run held only holdover segments when its gaps were computed. The time
        #: of its first burst was then unknown, so they must be computed again.
        self._awaits_first_burst = False
        self._fill_in_gaps(NewestBurst(snapshot.state.newest_ns, snapshot.state.newest_raw_ns))
        self._checkpoint_slot = 0
        #: The provisional segments that were published last, and their packed form.
        self._provisional: list[Segment] = []
        self._packed_provisional = b""
        self.tick_ns = self._header.tick_ns
        #: How many stamps from the start of the last live line have no other possible time.
        self._unique_counts = 0

    @property
    def memory(self) -> mmap.mmap:
        return self._memories[0]

    @property
    def capacity(self) -> int:
        return self._header.capacity

    @property
    def count(self) -> int:
        """How many segments have ever settled."""
        return self._count

    def find(self, segment: Segment) -> tuple[int, Segment] | None:
        """Return the number and the value of a segment that differs from this one only in epoch."""
        start = pack_segment(segment)[: 2 * WORD.size]  # its position and its time
        offset = self.memory.find(start, layout.RING_OFFSET) - layout.RING_OFFSET
        if offset < 0 or offset % SEGMENT.size or not self._runs:
            return None
        number = self._count - 1 - (self._count - 1 - offset // SEGMENT.size) % self.capacity
        found = self._slot(number)
        is_alike = pack_segment(found._replace(epoch=segment.epoch)) == pack_segment(segment)
        return (number, found) if is_alike and number >= self._runs[-1].begin else None

    def segments_from(self, begin: int) -> list[Segment]:
        """Return the settled segments from number `begin`, or from the oldest that is kept."""
        oldest = self._runs[-1].begin if self._runs else self._count
        return list(map(self._slot, range(max(begin, oldest), self._count)))

    def take_as_mirror(self, other: "TimelineWriter") -> bool:
        """Take over another writer's timeline, if it has the same ring. Return whether it has."""
        if other.ring_summary() != self.ring_summary():
            return False
        other.set_tick(self.tick_ns)
        self._memories = [*self._memories, other.memory]
        return True

    def writes(self, memory: mmap.mmap) -> bool:
        """Return whether a timeline is one of this writer's."""
        return any(own is memory for own in self._memories)

    def drop(self, memory: mmap.mmap) -> bool:
        """Stop writing a timeline, if it is one of this writer's. Return whether any is left."""
        self._memories = [own for own in self._memories if own is not memory]
        if self._memories:
            self.timeline = native.Timeline(self.memory)
        return bool(self._memories)

    def monitor(self, corridor: Corridor) -> native.LineMonitor:
        """Return a monitor of the live line that was published last."""
        return native.LineMonitor(self._memories, corridor, self._unique_counts)

    def ring_summary(self) -> tuple[object, ...]:
        """Return values that are equal only for rings with the same segments in the same slots."""
        runs = [(run.first & U64, run.span, run.begin, run.end) for run in self._runs]
        last = self.last_segment and pack_segment(self.last_segment)
        return self.capacity, self._header.hint_shift, self._count, runs, last

    def read_checkpoint(self) -> bytes | None:
        """Return the checkpoint that matches the ring's current count, or None if there is none.

        There are two slots, which are written alternately. If a writer dies after saving a
        checkpoint but before publishing its segments, the other slot still matches.
        """
        for slot in (0, 1):
            offset = layout.CHECKPOINT_OFFSET + slot * layout.CHECKPOINT_BYTES
            count, length, checksum = _CHECKPOINT.unpack_from(self.memory, offset)
            end = offset + min(_CHECKPOINT.size + length, layout.CHECKPOINT_BYTES)
            data = self.memory[offset + _CHECKPOINT.size : end]
            if length and count == self._count and zlib.crc32(data) == checksum:
                self._checkpoint_slot = slot
                return data
        return None

    def set_tick(self, tick_ns: int) -> None:
        """Publish the longest time for which the counter shows one value."""
        if tick_ns != self.tick_ns:
            native.store_words(self._memories, layout.TICK_OFFSET, WORD.pack(tick_ns))
            self.tick_ns = tick_ns

    def publish(self, update: Update, checkpoint: bytes = b"") -> None:
        """Append an update's settled segments, save the checkpoint if given, and publish the state.

        If there are more segments than guard slots, they are published in batches. The states
        between the batches have no live line.
        """
        settled, newest = update.settled, update.newest
        while len(settled) > _GUARD_SLOTS:
            self._append(settled[:_GUARD_SLOTS], newest)
            self._publish_state(update._replace(provisional=(), live=None))
            settled = settled[_GUARD_SLOTS:]
        if settled:
            self._append(settled, newest)
        if checkpoint:
            self._checkpoint_slot ^= 1
            offset = layout.CHECKPOINT_OFFSET + self._checkpoint_slot * layout.CHECKPOINT_BYTES
            data = (
                _CHECKPOINT.pack(self._count, len(checkpoint), zlib.crc32(checkpoint)) + checkpoint
            )
            native.store_words(self._memories, offset, data + bytes(-len(data) % WORD.size))
        self._publish_state(update)

    def _validate(self, snapshot: layout.Snapshot) -> None:
        """Raise CorruptTimeline unless the runs are contiguous and agree with the ring's segments.

        Only the newest run may have no settled segments. The count and the epoch number must also
        be far from overflowing their fields.
        """
        end = self._count
        for i, run in enumerate(snapshot.runs):
            if run.end != end or not end - self._header.capacity < run.begin <= end:
                raise CorruptTimeline
            if run.begin < end:
                settled = self._settled_run(run.begin, end)
                if settled.first != run.first or not 0 < settled.span <= run.span:
                    raise CorruptTimeline
            elif i:
                raise CorruptTimeline
            end = run.begin
        if self._count >= 2**62 or snapshot.live.epoch >= 2**31:
            raise CorruptTimeline

    def _append(self, segments: Sequence[Segment], newest: NewestBurst) -> None:
        """Write segments to the ring, extend the runs, and evict whatever no longer fits.

        Readers see none of this until the next state is published.
        """
        runs = self._runs
        for segment in segments:
            native.store_words(
                self._memories, self._slot_offset(self._count), pack_segment(segment)
            )
            self._add_hints(segment)
            if not self._continues(segment):
                runs.insert(
                    0, _WriterRun(segment.first, span=0, begin=self._count, end=self._count)
                )
            self._count += 1
            self.last_segment = segment
            runs[0].span += segment.span
            runs[0].end = self._count
        self._fill_in_gaps(newest)
        oldest = self._count - self._header.capacity + _GUARD_SLOTS
        while runs[-1].end <= oldest or self._is_table_full():
            dropped = runs.pop()
            inherited = self._gaps_after_eviction(dropped, dropped.end)
            runs[-1].gaps = self._merge_oldest_gaps((runs[-1].gaps or []) + inherited)
        if runs[-1].begin < oldest:
            runs[-1] = self._settled_run(
                oldest, runs[-1].end, self._gaps_after_eviction(runs[-1], oldest)
            )

    def _is_table_full(self) -> bool:
        """Return whether the oldest run must be evicted to keep enough of the table free.

        One row is reserved for a run that has no settled segment yet, and more for the gaps that
        the oldest run inherits.
        """
        rows = sum(1 + len(run.gaps or ()) for run in self._runs)
        return rows + 1 + _MAX_INHERITED_GAPS > layout.MAX_RUNS

    def _gaps_after_eviction(self, run: _WriterRun, end: int) -> list[Gap]:
        """Return the gaps that replace a run's own once its segments before `end` are evicted.

        The evicted positions become a gap, so that a stamp from then is not mistaken for a later
        one with the same value. If the run's newest gap led directly up to them, the two are
        joined.
        """
        last, earlier = self._slot(end - 1), run.gaps or []
        after = last._replace(first=last.end, time_ns=last.end_ns)
        span = (last.end - run.first) & U64
        line = earlier[0] if earlier and earlier[0].timing == GapTiming.RAN_UP else None
        if line and (line.first + line.span) & U64 == run.first & U64:
            span, earlier = span + line.span, earlier[1:]
        return self._merge_oldest_gaps([gaps.ran_up(after, span), *earlier])

    def _merge_oldest_gaps(self, found: list[Gap]) -> list[Gap]:
        """Merge the oldest gaps of this boot until the list fits in its reserved rows."""
        inside = [gap for gap in found if not gap.is_outside]
        while len(inside) >= _MAX_INHERITED_GAPS - 1:
            inside[-2:] = [gaps.merged(inside[-2], inside[-1], self._traits)]
        return [*inside, *(gap for gap in found if gap.is_outside)]

    def _fill_in_gaps(self, newest: NewestBurst) -> None:
        """Compute the gaps before each run that has none, or whose first burst was unknown."""
        for i, run in enumerate(self._runs):
            if run.gaps is None or (i == 0 and len(self._runs) > 1 and self._awaits_first_burst):
                segments = map(self._slot, range(run.begin, run.end))
                run.gaps = self._gaps_before(segments, self._runs[i + 1 :], newest)
                if i == 0:
                    self._awaits_first_burst = self._slot(run.end - 1).status == Status.HOLDOVER

    def _gaps_before(
        self, segments: Iterator[Segment], older: Sequence[_WriterRun], newest: NewestBurst
    ) -> list[Gap]:
        """Return the gaps between the `older` runs and the run that begins with `segments`."""
        first = next(segments)
        if not older:
            # Estimate the uptime at the first segment from RAW at the newest burst. The two are
            # closer together than the ring lasts.
            since_ns = max(newest.time_ns - first.time_ns, 0)
            return gaps.gaps_since_boot(first, max(newest.raw_ns - since_ns, 0), self._traits)
        lead = takewhile(lambda each: each.status == Status.HOLDOVER, chain([first], segments))
        lead_ns = sum(each.end_ns - each.time_ns for each in lead)
        last = self._slot(older[0].end - 1)
        return gaps.gaps_between(RunEnds(last, last), RunEnds(first, first, lead_ns), self._traits)

    def _add_hints(self, segment: Segment) -> None:
        """Point the hints for a segment's positions at the slot to which it is being appended.

        Readers verify a hint before they use it, so these stores need no ordering.
        """
        shift, count = self._header.hint_shift, self._header.hint_count
        hint = _HINT.pack(self._count % self._header.capacity % 2**16)
        for index in range(-(-segment.first >> shift), -(-segment.end >> shift))[-count:]:
            begin = self._header.hint_offset + index % count * _HINT.size
            where = slice(begin, begin + _HINT.size)
            for memory in self._memories:
                memory[where] = hint

    def _publish_state(self, update: Update) -> None:
        """Build the state from an update and the runs, and publish it under the seqlock."""
        _, provisional, live, (newest_ns, newest_raw_ns, newest_stamp), holdover_ns = update
        if live:
            start, growth, live_span, reach, system = live
            runs = self._runs_up_to(start, reach, provisional, update.newest)
            recent_span, rival_span = self._recent_spans(runs, start, holdover_ns)
            self._unique_counts = self._unique_span(runs, start.first, reach, rival_span)
            unique_span = min(live_span, self._unique_counts)
            line = pack_segment(start)
        else:
            runs, line, system = self._runs, _NO_LINE, NO_SYSTEM_LINE
            unique_span = growth = live_span = reach = recent_span = rival_span = 0
        state = layout.STATE.pack(
            newest_ns,
            holdover_ns,
            unique_span,
            growth,
            line,
            live_span,
            reach,
            DRIFT_LIMIT_PPB_PER_S,
            live is not None,
            self._count,
            len(runs),
            len(provisional),
            newest_stamp,
            newest_raw_ns,
            *system,
            recent_span,
            rival_span,
        )
        packed = self._pack_provisional(list(provisional))
        parts = (0, state + _pack_table(runs)), (layout.PROVISIONAL_OFFSET, packed)
        layout.TIMELINE_FORMAT.publish(self._memories, parts)

    def _pack_provisional(self, segments: list[Segment]) -> bytes:
        """Pack the provisional segments, reusing the last result, as most bursts only add one."""
        kept = len(self._provisional)
        if segments[:kept] != self._provisional:
            kept, self._packed_provisional = 0, b""
        self._provisional = segments
        self._packed_provisional += pack_segments(segments[kept:])
        return self._packed_provisional

    def _runs_up_to(
        self, live: Segment, reach: int, provisional: Sequence[Segment], newest: NewestBurst
    ) -> list[_WriterRun]:
        """Return the runs to publish, with the newest extended to the end of the live line.

        If the provisional segments do not continue the settled ones, they form a new run.
        """
        start = provisional[0] if provisional else live
        if self._continues(start):
            current, *older = self._runs
        else:
            before = self._gaps_before(iter([start]), older := self._runs, newest)
            current = _WriterRun(
                start.first, span=0, begin=self._count, end=self._count, gaps=before
            )
        span = current.span + live.first - start.first + reach
        return [_WriterRun(current.first, span, current.begin, current.end, current.gaps), *older]

    def _recent_spans(
        self, runs: Sequence[_WriterRun], live: Segment, holdover_ns: int
    ) -> tuple[int, int]:
        """Return the state's `recent_span` and `rival_span`, both in counts.

        A stamp no older than the first is assumed to be the recent one, unless the counter may also
        have shown its value within the second. Neither reaches a whole wrap.
        """
        wrap, holdover = 2**self._traits.wrap_bits, gaps.counts_in(holdover_ns, live)
        part = wrap // gaps.RECENT_PER_WRAP
        recent = max(holdover, part if self._traits.wrap_bits < gaps.ENDLESS_BITS else 0)
        rival = max(holdover, part, min(gaps.counts_in(_RIVAL_NS, live), wrap * 9 // 16))
        return min(recent, wrap - 1), min(rival + self._overlap(runs, live, rival), wrap - 1)

    def _overlap(self, runs: Sequence[_WriterRun], live: Segment, rival_span: int) -> int:
        """Return how many recent counts lie in two runs because both were extended across a break.

        A reader finds a stamp's age by adding up the runs, and so counts that time twice.
        `rival_span` is lengthened to compensate.
        """
        age, overlap = (live.first - runs[0].first) & U64, 0
        for older in runs[1:]:
            end_ns = self._slot(older.end - 1).end_ns
            overlap = max(overlap, age - gaps.counts_in(live.time_ns - end_ns, live))
            age += older.span
            if age - overlap > rival_span:
                break
        return overlap

    def _unique_span(
        self, runs: Sequence[_WriterRun], first: int, span: int, rival_span: int
    ) -> int:
        """Return how many of the `span` stamps from `first` have no other possible time.

        Readers answer those stamps from the live line without searching the table.
        """
        if len(runs) == 1 or (first - runs[0].first) & U64 > rival_span:
            return span
        others: list[_WriterRun | Gap] = [gap for run in runs[:-1] for gap in run.gaps or ()]
        return min(span, *(self._distance_to(first, other) for other in [*others, *runs[1:]]))

    def _continues(self, segment: Segment) -> bool:
        """Return whether a segment belongs to the same run as the last settled one."""
        return self.last_segment is not None and continues(
            self.last_segment, segment, bool(self._header.is_phc)
        )

    def _distance_to(self, position: int, run: _WriterRun | Gap) -> int:
        """Return the counts from `position` to a run's or a gap's next value: 0 if inside it."""
        mask = (1 << self._header.wrap_bits) - 1
        return 0 if (position - run.first) & mask < run.span else (run.first - position) & mask

    def _settled_run(self, begin: int, end: int, before: list[Gap] | None = None) -> _WriterRun:
        """Return the run that consists of the ring's segments `begin` to `end - 1`."""
        first = self._slot(begin).first
        return _WriterRun(first, (self._slot(end - 1).end - first) & U64, begin, end, before)

    def _slot(self, number: int) -> Segment:
        """Read the segment with this number from the ring."""
        offset = self._slot_offset(number)
        return unpack_segment(self.memory[offset : offset + SEGMENT.size])

    def _slot_offset(self, number: int) -> int:
        return layout.RING_OFFSET + number % self._header.capacity * SEGMENT.size


class RealtimeWriter(TimelineWriter):
    """The writer of CLOCK_REALTIME's timeline, which has no segments.

    Its one run has every plausible date up to the live line's reach, and readers know that each
    position before that line is its own time. So a value that the clock shows twice is in one run.
    """

    def _runs_up_to(
        self, live: Segment, reach: int, provisional: Sequence[Segment], newest: NewestBurst
    ) -> list[_WriterRun]:
        # A clock that has not been set yet shows earlier dates.
        first = min(PLAUSIBLE_DATES_NS.start, max(live.first - newest.raw_ns, 1))
        return [_WriterRun(first, live.first - first + reach, begin=0, end=0, gaps=[])]


def _pack_table(runs: Sequence[_WriterRun]) -> bytes:
    """Pack the state's table: the runs, and then their gaps, to which each run points by row."""
    rows: list[bytes] = []
    gap_rows: list[bytes] = []
    for run in runs:
        gaps_begin = len(runs) + len(gap_rows)
        gap_rows += map(gaps.pack_gap, run.gaps or ())
        fields = run.begin, run.end, gaps_begin, len(runs) + len(gap_rows)
        rows.append(layout.RUN.pack(run.first & U64, run.span & U64, *fields))
    return b"".join([*rows, *gap_rows])


def in_memory(counter: Counter, capacity: int = 2**16) -> TimelineWriter:
    """Return a writer for a timeline in anonymous memory, for replays and simulations."""
    header = new_header(counter, capacity, "", "")
    memory = mmap.mmap(-1, file_bytes(header))
    layout.HEADER.pack_into(memory, 0, *header)
    return TimelineWriter(memory)
