"""Publishes a model's updates in a timeline. There is one writer at a time."""

import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile

from phcsyncd import native
from phcsyncd.model import gaps
from phcsyncd.model.burst import Counter
from phcsyncd.model.gaps import Ends, Gap, Timing, Width
from phcsyncd.model.segment import (
    DRIFT_LIMIT_PPB_PER_S,
    NO_SYSTEM_LINE,
    SEGMENT,
    U64,
    Newest,
    Segment,
    Update,
    continues,
    pack_segment,
    pack_segments,
    unpack_segment,
)
from phcsyncd.shm import layout
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The ring's oldest slots that no state refers to. Only those are ever overwritten, so this is
#: also the most that one publication may append.
GUARD = 64
#: The ring's count that a checkpoint goes with, its length and its CRC-32.
_CHECKPOINT = struct.Struct("<QII")
_NO_LINE = bytes(SEGMENT.size)
#: After a reset, a recent stamp is still ambiguous if the counter also showed it this lately.
#: On a quick counter that is a little over half a wrap, so that with a holdover it is under one.
_RIVAL_NS = 120 * NS_PER_S
#: The oldest run inherits the gaps of those that left the ring, merged into at most this many.
_MOST_GAPS = 8


class DamagedTimeline(Exception):
    """The state and the ring do not agree."""


def file_bytes(header: layout.Header) -> int:
    return header.hint_offset + header.hint_count * 2


def new_header(counter: Counter, capacity: int, boot_id: str, identity: str) -> layout.Header:
    return layout.Header(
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
        # Each hint is for 1/4 to 1/2 s, so that they outlast the ring.
        hint_count=4 * capacity,
        hint_shift=(counter.khz * 250).bit_length(),
        tick_ns=0,
        boot_id=boot_id.encode()[:63],
        identity=identity.encode()[:191],
    )


@dataclass(slots=True)
class _Run:
    first: int
    span: int
    begin: int
    end: int
    #: What the counter may have shown, unrecorded, between the run before and this one. The
    #: newest is first. It is None until it has been worked out.
    gaps: list[Gap] | None = None


class Writer:
    """Takes over a mapped timeline, new or not, wherever the last writer stopped."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.timeline = native.Timeline(memory)
        self._header = layout.unpack_header(self.timeline.header())
        self._hints = memoryview(memory)[self._header.hint_offset :].cast("H")
        self._sequence = self._header.sequence
        snapshot = layout.take_snapshot(self.timeline)
        self._count = snapshot.state.count
        self._check(snapshot)
        #: Newest first, settled segments only.
        self._runs = [
            self._settled_run(run.begin, run.end, snapshot.gaps_before(run) or None)
            for run in snapshot.runs
            if run.begin < run.end
        ]
        self._width = Width(self._header.wrap_bits, bool(self._header.is_phc))
        self._last = self._slot(self._count - 1) if self._runs else None
        self.last_epoch = max(snapshot.live.epoch, self._last.epoch if self._last else 0)
        #: Whether the newest run was all in holdover when its gaps were worked out.
        self._is_lead_open = False
        self._find_gaps(Newest(snapshot.state.newest_ns, snapshot.state.newest_raw_ns))
        self._checkpoint_slot = 0
        #: The provisional segments that were published last, and their bytes.
        self._provisional: list[Segment] = []
        self._packed = b""
        self.tick_ns = self._header.tick_ns

    @property
    def count(self) -> int:
        """How many segments have ever settled."""
        return self._count

    def read_checkpoint(self) -> bytes | None:
        """The one that was saved with the ring as it now stands."""
        for slot in (0, 1):
            offset = layout.CHECKPOINT_OFFSET + slot * layout.CHECKPOINT_BYTES
            count, length, checksum = _CHECKPOINT.unpack_from(self._memory, offset)
            end = offset + min(_CHECKPOINT.size + length, layout.CHECKPOINT_BYTES)
            data = self._memory[offset + _CHECKPOINT.size : end]
            if length and count == self._count and zlib.crc32(data) == checksum:
                self._checkpoint_slot = slot
                return data
        return None

    def set_tick(self, tick_ns: int) -> None:
        if tick_ns != self.tick_ns:
            native.store_words(self._memory, layout.TICK_OFFSET, layout.WORD.pack(tick_ns))
            self.tick_ns = tick_ns

    def publish(self, update: Update, checkpoint: bytes = b"") -> None:
        settled, newest = update.settled, update.newest
        while len(settled) > GUARD:
            self._append(settled[:GUARD], newest)
            self._flip(update._replace(provisional=(), live=None))
            settled = settled[GUARD:]
        if settled:
            self._append(settled, newest)
        if checkpoint:
            self._checkpoint_slot ^= 1
            offset = layout.CHECKPOINT_OFFSET + self._checkpoint_slot * layout.CHECKPOINT_BYTES
            data = (
                _CHECKPOINT.pack(self._count, len(checkpoint), zlib.crc32(checkpoint)) + checkpoint
            )
            self._memory[offset : offset + len(data)] = data
        self._flip(update)

    def _check(self, snapshot: layout.Snapshot) -> None:
        end = self._count
        for i, run in enumerate(snapshot.runs):
            if run.end != end or not end - self._header.capacity < run.begin <= end:
                raise DamagedTimeline
            if run.begin < end:
                settled = self._settled_run(run.begin, end)
                if settled.first != run.first or not 0 < settled.span <= run.span:
                    raise DamagedTimeline
            elif i:
                raise DamagedTimeline
            end = run.begin
        if self._count >= 2**62 or snapshot.live.epoch >= 2**31:
            raise DamagedTimeline

    def _append(self, segments: Sequence[Segment], newest: Newest) -> None:
        runs = self._runs
        for segment in segments:
            native.store_words(self._memory, self._slot_offset(self._count), pack_segment(segment))
            self._add_hints(segment)
            if not self._continues(segment):
                runs.insert(0, _Run(segment.first, 0, self._count, self._count))
            self._count += 1
            self._last = segment
            runs[0].span += segment.span
            runs[0].end = self._count
        self._find_gaps(newest)
        oldest = self._count - self._header.capacity + GUARD
        while runs[-1].end <= oldest or self._is_table_full():
            dropped = runs.pop()
            inherited = self._forget(dropped, dropped.end)
            runs[-1].gaps = self._capped((runs[-1].gaps or []) + inherited)
        if runs[-1].begin < oldest:
            runs[-1] = self._settled_run(oldest, runs[-1].end, self._forget(runs[-1], oldest))

    def _is_table_full(self) -> bool:
        """Room is kept for a run that has no settled segment yet, and for the oldest one's gaps."""
        rows = sum(1 + len(run.gaps or ()) for run in self._runs)
        return rows + 1 + _MOST_GAPS > layout.MAX_RUNS

    def _forget(self, run: _Run, end: int) -> list[Gap]:
        """Return a run's gaps, once its segments up to number `end` have left the ring."""
        last, earlier = self._slot(end - 1), run.gaps or []
        after = last._replace(first=last.end, time_ns=last.end_ns)
        span = (last.end - run.first) & U64
        line = earlier[0] if earlier and earlier[0].timing == Timing.RAN_UP else None
        if line and (line.first + line.span) & U64 == run.first & U64:
            span, earlier = span + line.span, earlier[1:]
        return self._capped([gaps.ran_up(after, span), *earlier])

    def _capped(self, found: list[Gap]) -> list[Gap]:
        inside = [gap for gap in found if not gap.is_outside]
        while len(inside) >= _MOST_GAPS - 1:
            inside[-2:] = [gaps.merged(inside[-2], inside[-1], self._width)]
        return [*inside, *(gap for gap in found if gap.is_outside)]

    def _find_gaps(self, newest: Newest) -> None:
        """Work out the gaps before each run that lacks them, or whose first burst is now known."""
        for i, run in enumerate(self._runs):
            if run.gaps is None or (i == 0 and len(self._runs) > 1 and self._is_lead_open):
                segments = map(self._slot, range(run.begin, run.end))
                run.gaps = self._gaps_before(segments, self._runs[i + 1 :], newest)
                if i == 0:
                    self._is_lead_open = self._slot(run.end - 1).status == Status.HOLDOVER

    def _gaps_before(
        self, segments: Iterator[Segment], older: Sequence[_Run], newest: Newest
    ) -> list[Gap]:
        first = next(segments)
        if not older:
            # The first segment comes before the newest burst by less than the ring lasts.
            since_ns = max(newest.time_ns - first.time_ns, 0)
            return gaps.gaps_since_boot(first, max(newest.raw_ns - since_ns, 0), self._width)
        lead = takewhile(lambda each: each.status == Status.HOLDOVER, chain([first], segments))
        lead_ns = sum(each.end_ns - each.time_ns for each in lead)
        last = self._slot(older[0].end - 1)
        return gaps.gaps_between(Ends(last, last), Ends(first, first, lead_ns), self._width)

    def _add_hints(self, segment: Segment) -> None:
        """Readers check a hint before they believe it, so these need no ordering."""
        shift, count = self._header.hint_shift, self._header.hint_count
        for index in range(-(-segment.first >> shift), -(-segment.end >> shift))[-count:]:
            self._hints[index % count] = self._count % self._header.capacity % 2**16

    def _flip(self, update: Update) -> None:
        """Write the copy that readers are not using, then send them to it."""
        _, provisional, live, (newest_ns, newest_raw_ns, newest_stamp), holdover_ns = update
        if live:
            start, growth, live_span, reach, system = live
            runs = self._runs_up_to(start, reach, provisional, update.newest)
            recent_span, rival_span = self._recent_spans(runs, start, holdover_ns)
            unique_span = self._unique_span(runs, start.first, live_span, rival_span)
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
        self._sequence = sequence = (self._sequence + 1) & U64
        offset = layout.STATE_OFFSET + sequence % 2 * layout.STATE_BYTES
        packed = self._pack_provisional(list(provisional))
        native.store_words(self._memory, offset, state + _pack_table(runs))
        native.store_words(self._memory, offset + layout.PROVISIONAL_OFFSET, packed)
        native.store_words(self._memory, layout.SEQUENCE_OFFSET, layout.WORD.pack(sequence))

    def _pack_provisional(self, segments: list[Segment]) -> bytes:
        """Most bursts only add one."""
        kept = len(self._provisional)
        if segments[:kept] != self._provisional:
            kept, self._packed = 0, b""
        self._provisional = segments
        self._packed += pack_segments(segments[kept:])
        return self._packed

    def _runs_up_to(
        self, live: Segment, reach: int, provisional: Sequence[Segment], newest: Newest
    ) -> list[_Run]:
        """Return the runs, with the newest carried on to the live line's reach."""
        start = provisional[0] if provisional else live
        if self._continues(start):
            current, *older = self._runs
        else:
            before = self._gaps_before(iter([start]), older := self._runs, newest)
            current = _Run(start.first, 0, self._count, self._count, before)
        span = current.span + live.first - start.first + reach
        return [_Run(current.first, span, current.begin, current.end, current.gaps), *older]

    def _recent_spans(
        self, runs: Sequence[_Run], live: Segment, holdover_ns: int
    ) -> tuple[int, int]:
        """Return for how many counts a stamp is recent, and for how many it has rivals then."""
        wrap, holdover = 2**self._width.wrap_bits, gaps.stamps_in(holdover_ns, live)
        part = wrap // gaps.RECENT_PER_WRAP
        recent = max(holdover, part if self._width.wrap_bits < gaps.ENDLESS_BITS else 0)
        rival = max(holdover, part, min(gaps.stamps_in(_RIVAL_NS, live), wrap * 9 // 16))
        return min(recent, wrap - 1), min(rival + self._overlap(runs, live, rival), wrap - 1)

    def _overlap(self, runs: Sequence[_Run], live: Segment, rival_span: int) -> int:
        """Return how many recent counts are in two runs, since both lines reach over a break.

        A reader adds up the runs to find a stamp's age, and so counts those twice.
        """
        age, overlap, epoch = (live.first - runs[0].first) & U64, 0, live.epoch
        for newer, older in pairwise(runs):
            last = self._slot(older.end - 1)
            if (newer.gaps and last.epoch != epoch) or age - overlap > rival_span:
                break
            age += sum(hole.span for hole in newer.gaps or ())
            overlap = max(overlap, age - gaps.stamps_in(live.time_ns - last.end_ns, live))
            age, epoch = age + older.span, last.epoch
        return overlap

    def _unique_span(self, runs: Sequence[_Run], first: int, span: int, rival_span: int) -> int:
        """Return how many of the live stamps from `first` on have no rival."""
        if len(runs) == 1 or (first - runs[0].first) & U64 > rival_span:
            return span
        others: list[_Run | Gap] = [gap for run in runs[:-1] for gap in run.gaps or ()]
        return min(span, *(self._room(first, other) for other in [*others, *runs[1:]]))

    def _continues(self, segment: Segment) -> bool:
        return self._last is not None and continues(self._last, segment, bool(self._header.is_phc))

    def _room(self, position: int, run: _Run | Gap) -> int:
        """How many stamps from a position on are not also in a run or a gap."""
        mask = (1 << self._header.wrap_bits) - 1
        return 0 if (position - run.first) & mask < run.span else (run.first - position) & mask

    def _settled_run(self, begin: int, end: int, before: list[Gap] | None = None) -> _Run:
        first = self._slot(begin).first
        return _Run(first, (self._slot(end - 1).end - first) & U64, begin, end, before)

    def _slot(self, number: int) -> Segment:
        offset = self._slot_offset(number)
        return unpack_segment(self._memory[offset : offset + SEGMENT.size])

    def _slot_offset(self, number: int) -> int:
        return layout.RING_OFFSET + number % self._header.capacity * SEGMENT.size


def _pack_table(runs: Sequence[_Run]) -> bytes:
    """The runs come first, and each names the rows after them that hold its gaps."""
    rows: list[bytes] = []
    gap_rows: list[bytes] = []
    for run in runs:
        gaps_begin = len(runs) + len(gap_rows)
        gap_rows += map(gaps.pack_gap, run.gaps or ())
        fields = run.begin, run.end, gaps_begin, len(runs) + len(gap_rows)
        rows.append(layout.RUN.pack(run.first & U64, run.span & U64, *fields))
    return b"".join([*rows, *gap_rows])


def in_memory(counter: Counter, capacity: int = 2**16) -> Writer:
    """A timeline that no other process sees."""
    header = new_header(counter, capacity, "", "")
    memory = mmap.mmap(-1, file_bytes(header))
    layout.HEADER.pack_into(memory, 0, *header)
    return Writer(memory)
