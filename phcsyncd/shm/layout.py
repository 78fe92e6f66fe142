"""The layout of a timeline file, and consistent snapshots of one.

The file holds, in order: a header; two checkpoint slots, which only the writer uses; two copies of
the state, under the seqlock; a ring of settled segments; and an index of hints into the ring. Each
copy of the state is a fixed part (`TimelineState`), a table of runs and gaps, and the provisional
segments.

The structures here mirror those in phcsync.h. docs/shared-memory.md gives every field's offset.
"""

import struct
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.model.gaps import GAP, Gap
from phcsyncd.model.segment import MAX_PROVISIONAL, SEGMENT, Segment, unpack_segment
from phcsyncd.shm.seqlock import SeqlockFormat

MAGIC = b"PHCSYNC\0"
VERSION = 1
#: The number of rows in the state's table. The runs come first, and their gaps follow.
MAX_RUNS = 128

HEADER = struct.Struct("<8s15Q64s192sQ")
RUN = struct.Struct("<6Q")
STATE = struct.Struct(f"<q3Q{SEGMENT.size}s9Q2q3Q")

TICK_OFFSET = 120
CARRY_OFFSET = 384
PROVISIONAL_OFFSET = STATE.size + MAX_RUNS * RUN.size
STATE_BYTES = PROVISIONAL_OFFSET + MAX_PROVISIONAL * SEGMENT.size

# Where this version of the writer puts each part. Readers take the offsets from the header.
CHECKPOINT_OFFSET = 4096
CHECKPOINT_BYTES = 4096
STATE_OFFSET = CHECKPOINT_OFFSET + 2 * CHECKPOINT_BYTES
RING_OFFSET = -(-(STATE_OFFSET + 2 * STATE_BYTES) // 4096) * 4096


class TimelineHeader(NamedTuple):
    """The start of a timeline file: where its parts lie, and which counter it describes."""

    magic: bytes
    version: int
    segment_bytes: int
    state_offset: int
    state_bytes: int
    ring_offset: int
    #: The number of slots in the ring.
    capacity: int
    stamp_bits: int
    #: The seqlock's count of updates.
    sequence: int
    #: Nonzero once readers should stop using this file and open the path again.
    retired: int
    wrap_bits: int
    is_phc: int
    #: Hint number `(position >> hint_shift) % hint_count` is the likely ring slot of a position.
    hint_offset: int
    hint_count: int
    hint_shift: int
    #: The longest that the counter shows one value, or 0 if unknown. It may change at any time.
    tick_ns: int
    boot_id: bytes
    #: Text that identifies the counter, whatever its device is named.
    identity: bytes
    #: 1 if a stamp whose low 16 bits are zero has two readings, as on mlx4.
    may_lack_carry: int


class RingRun(NamedTuple):
    """Consecutive segments of one epoch, which cover `span` positions from `first`.

    Segments are numbered in the order in which they settled. This run's are `begin` to `end - 1`.
    """

    first: int
    span: int
    begin: int
    end: int
    #: The rows of the table that hold the gaps before this run, newest first.
    gaps_begin: int
    gaps_end: int


class TimelineState(NamedTuple):
    """The fixed part of the state. Spans are in counts, and rates have RATE_BITS fraction bits."""

    #: CLOCK_REALTIME at the newest accepted burst, or 0 before the first.
    newest_ns: int
    holdover_ns: int
    #: How many stamps from the live line's start are live and have no other possible time.
    unique_span: int
    #: This field and the next three are those of a `LiveLine`, with its first segment packed.
    growth: int
    live: bytes
    live_span: int
    reach: int
    #: The limit on the oscillator's wander that readers assume in holdover, in ppb a second.
    drift_limit: int
    #: 0 if there is no live line.
    ready: int
    #: How many segments have ever been appended to the ring.
    count: int  # type: ignore[assignment]  # hides tuple.count
    run_count: int
    provisional_count: int
    newest_stamp: int
    newest_raw_ns: int
    #: This field and the next two are those of a `SystemLine`.
    system_ns: int
    system_rate: int
    system_growth: int
    #: A stamp up to `recent_span` counts old is ambiguous only if the counter may also have shown
    #: its value within the last `rival_span` counts.
    recent_span: int
    rival_span: int


class Snapshot(NamedTuple):
    """One consistent view of a timeline."""

    state: TimelineState
    runs: list[RingRun]
    #: The ring's segments from the number requested, or none if that one has been overwritten.
    segments: list[Segment]
    #: The runs and their gaps, packed.
    table: bytes

    def gaps_before(self, run: RingRun) -> list[Gap]:
        """Return the unrecorded times between a run and the run before it, newest first."""
        rows = self.table[run.gaps_begin * GAP.size : run.gaps_end * GAP.size]
        return list(map(Gap._make, GAP.iter_unpack(rows)))

    @property
    def oldest(self) -> int:
        """The number of the oldest segment that is still in the ring."""
        return self.runs[-1].begin if self.runs else self.state.count

    @property
    def live(self) -> Segment:
        """The live line's start, unpacked. It is all zeros if there is no live line."""
        return unpack_segment(self.state.live)


TIMELINE_FORMAT = SeqlockFormat(
    TimelineHeader,
    HEADER,
    STATE_OFFSET,
    STATE_BYTES,
    text_fields=("boot_id", "identity"),
    variable_fields=("sequence", "hint_shift", "tick_ns", "may_lack_carry"),
)
unpack_header = TIMELINE_FORMAT.unpack_header


def take_state(timeline: native.Timeline) -> TimelineState:
    """Return only the fixed part of the state, which costs far less than a whole snapshot."""
    head, _ = timeline.snapshot()
    return TimelineState._make(STATE.unpack_from(head))


def take_snapshot(timeline: native.Timeline, begin: int = 0, most: int = 0) -> Snapshot:
    """Atomically read the state, and up to `most` settled segments from number `begin`."""
    head, slots = timeline.snapshot(begin, most)
    state, table = TimelineState._make(STATE.unpack_from(head)), head[STATE.size :]
    runs = list(map(RingRun._make, RUN.iter_unpack(table[: state.run_count * RUN.size])))
    snapshot = Snapshot(state, runs, [], table)
    if snapshot.oldest <= begin < state.count:
        kept = slots[: (state.count - begin) * SEGMENT.size]
        snapshot.segments.extend(map(Segment._make, SEGMENT.iter_unpack(kept)))
    return snapshot
