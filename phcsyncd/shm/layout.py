"""The timeline file's parts, as phcsync.h declares them. See docs/shared-memory.md."""

import struct
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.model.gaps import GAP, Gap
from phcsyncd.model.segment import MAX_PROVISIONAL, SEGMENT, Segment, unpack_segment

MAGIC = b"PHCSYNC\0"
VERSION = 1
#: The runs and then their gaps share a table of this many rows.
MAX_RUNS = 128

HEADER = struct.Struct("<8s15Q64s192s")
RUN = struct.Struct("<6Q")
STATE = struct.Struct(f"<q3Q{SEGMENT.size}s9Q2q3Q")
WORD = struct.Struct("<Q")

SEQUENCE_OFFSET = 64
RETIRED_OFFSET = 72
TICK_OFFSET = 120
PROVISIONAL_OFFSET = STATE.size + MAX_RUNS * RUN.size
STATE_BYTES = PROVISIONAL_OFFSET + MAX_PROVISIONAL * SEGMENT.size

# Where this writer puts things. Readers take the offsets from the header.
CHECKPOINT_OFFSET = 4096
CHECKPOINT_BYTES = 4096
STATE_OFFSET = CHECKPOINT_OFFSET + 2 * CHECKPOINT_BYTES
RING_OFFSET = -(-(STATE_OFFSET + 2 * STATE_BYTES) // 4096) * 4096


class Header(NamedTuple):
    magic: bytes
    version: int
    segment_bytes: int
    state_offset: int
    state_bytes: int
    ring_offset: int
    capacity: int
    stamp_bits: int
    sequence: int
    retired: int
    wrap_bits: int
    is_phc: int
    hint_offset: int
    hint_count: int
    hint_shift: int
    #: The longest that the counter shows one value, or 0 if unknown. It may change at any time.
    tick_ns: int
    boot_id: bytes
    identity: bytes


class RingRun(NamedTuple):
    """Consecutive segments of one epoch: the ring's numbers `begin` to `end` - 1."""

    first: int
    span: int
    begin: int
    end: int
    #: The rows of the table that hold the gaps before it, newest first.
    gaps_begin: int
    gaps_end: int


class TimelineState(NamedTuple):
    newest_ns: int
    holdover_ns: int
    unique_span: int
    growth: int
    live: bytes
    live_span: int
    reach: int
    drift_limit: int
    ready: int
    count: int  # type: ignore[assignment]  # hides tuple.count
    run_count: int
    provisional_count: int
    newest_stamp: int
    newest_raw_ns: int
    system_ns: int
    system_rate: int
    system_growth: int
    recent_span: int
    rival_span: int


class Snapshot(NamedTuple):
    """One consistent view of a timeline."""

    state: TimelineState
    runs: list[RingRun]
    #: The ring's segments from the number asked for, or none if that one is no longer kept.
    segments: list[Segment]
    #: The runs and their gaps, packed.
    table: bytes

    def gaps_before(self, run: RingRun) -> list[Gap]:
        rows = self.table[run.gaps_begin * GAP.size : run.gaps_end * GAP.size]
        return list(map(Gap._make, GAP.iter_unpack(rows)))

    @property
    def oldest(self) -> int:
        return self.runs[-1].begin if self.runs else self.state.count

    @property
    def live(self) -> Segment:
        return unpack_segment(self.state.live)


def unpack_header(data: bytes) -> Header:
    header = Header._make(HEADER.unpack_from(data))
    return header._replace(
        boot_id=header.boot_id.rstrip(b"\0"), identity=header.identity.rstrip(b"\0")
    )


def take_snapshot(timeline: native.Timeline, begin: int = 0, most: int = 0) -> Snapshot:
    head, slots = timeline.snapshot(begin, most)
    state, table = TimelineState._make(STATE.unpack_from(head)), head[STATE.size :]
    runs = list(map(RingRun._make, RUN.iter_unpack(table[: state.run_count * RUN.size])))
    snapshot = Snapshot(state, runs, [], table)
    if snapshot.oldest <= begin < state.count:
        kept = slots[: (state.count - begin) * SEGMENT.size]
        snapshot.segments.extend(map(Segment._make, SEGMENT.iter_unpack(kept)))
    return snapshot
