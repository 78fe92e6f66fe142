"""Publishes a model's updates in a timeline. There is one writer at a time."""

import mmap
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from phcsyncd import native
from phcsyncd.model.burst import Counter
from phcsyncd.model.segment import (
    DRIFT_LIMIT_PPB_PER_S,
    NO_SYSTEM_LINE,
    SEGMENT,
    U64,
    Segment,
    Update,
    continues,
    pack_segment,
    pack_segments,
    unpack_segment,
)
from phcsyncd.timeline import layout

#: The ring's oldest slots that no state refers to. Only those are ever overwritten, so this is
#: also the most that one publication may append.
GUARD = 64
#: The ring's count that a checkpoint goes with, its length and its CRC-32.
_CHECKPOINT = struct.Struct("<QII")
_NO_LINE = bytes(SEGMENT.size)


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

    def pack(self, more_span: int = 0) -> bytes:
        span = (self.span + more_span) & U64
        return layout.RUN.pack(self.first & U64, span, self.begin, self.end)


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
        self._runs = [self._settled_run(r.begin, r.end) for r in snapshot.runs if r.begin < r.end]
        self._last = self._slot(self._count - 1) if self._runs else None
        self.last_epoch = max(snapshot.live.epoch, self._last.epoch if self._last else 0)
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
        settled = update.settled
        while len(settled) > GUARD:
            self._append(settled[:GUARD])
            self._flip(update._replace(provisional=(), live=None))
            settled = settled[GUARD:]
        if settled:
            self._append(settled)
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

    def _append(self, segments: Sequence[Segment]) -> None:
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
        oldest = self._count - self._header.capacity + GUARD
        # One place is kept for a run that has no settled segment yet.
        while runs[-1].end <= oldest or len(runs) >= layout.MAX_RUNS:
            runs.pop()
        if runs[-1].begin < oldest:
            runs[-1] = self._settled_run(oldest, runs[-1].end)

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
            runs, unique_span = self._runs_up_to(start, live_span, reach, provisional)
            line = pack_segment(start)
        else:
            runs, line, system = [run.pack() for run in self._runs], _NO_LINE, NO_SYSTEM_LINE
            unique_span = growth = live_span = reach = 0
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
        )
        self._sequence = sequence = (self._sequence + 1) & U64
        offset = layout.STATE_OFFSET + sequence % 2 * layout.STATE_BYTES
        packed = self._pack_provisional(list(provisional))
        native.store_words(self._memory, offset, b"".join([state, *runs]))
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
        self, live: Segment, live_span: int, reach: int, provisional: Sequence[Segment]
    ) -> tuple[list[bytes], int]:
        """Return the runs up to the reach, and how many live stamps are in no older one."""
        start = provisional[0] if provisional else live
        if self._continues(start):
            current, *older = self._runs
        else:
            current, older = _Run(start.first, 0, self._count, self._count), self._runs
        runs, unique_span = [current.pack(live.first - start.first + reach)], live_span
        for run in older:
            runs.append(run.pack())
            unique_span = min(unique_span, self._room(live.first, run))
        return runs, unique_span

    def _continues(self, segment: Segment) -> bool:
        return self._last is not None and continues(self._last, segment, bool(self._header.is_phc))

    def _room(self, position: int, run: _Run) -> int:
        """How many stamps from a position on are not also in `run`."""
        mask = (1 << self._header.wrap_bits) - 1
        return 0 if (position - run.first) & mask < run.span else (run.first - position) & mask

    def _settled_run(self, begin: int, end: int) -> _Run:
        first = self._slot(begin).first
        return _Run(first, (self._slot(end - 1).end - first) & U64, begin, end)

    def _slot(self, number: int) -> Segment:
        offset = self._slot_offset(number)
        return unpack_segment(self._memory[offset : offset + SEGMENT.size])

    def _slot_offset(self, number: int) -> int:
        return layout.RING_OFFSET + number % self._header.capacity * SEGMENT.size


def in_memory(counter: Counter, capacity: int = 2**16) -> Writer:
    """A timeline that no other process sees."""
    header = new_header(counter, capacity, "", "")
    memory = mmap.mmap(-1, file_bytes(header))
    layout.HEADER.pack_into(memory, 0, *header)
    return Writer(memory)
