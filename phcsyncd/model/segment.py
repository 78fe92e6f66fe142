"""Whether there is a live line.

1. Only a TRUSTED line is published. In every other state, fresh stamps are `not_ready`.
2. Only an accepted burst earns trust. A checkpoint says nothing of the counter since.
3. Doubt withdraws the line: the source saw a jump, the counter is stuck, or a step is hidden. So
   does a pending burst, if the next does not refute it, or if the line may have been wrong for
   longer than `live` allows.
4. After a suspend the epoch is over, whatever the counter shows. It is kept only to be ended.
5. A change that a state's row does not list leaves the state as it is.

What comes out of the model. Integers only.
"""

import enum
import struct
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from phcsyncd.status import Status

#: Rates are nanoseconds a stamp, with this many fraction bits.
RATE_BITS = 48
RATE_ONE = float(2**RATE_BITS)
#: A 32-bit span lets vector units convert exactly.
MAX_SPAN = 2**32 - 1
#: The most provisional segments that a timeline holds.
MAX_PROVISIONAL = 256
#: The fastest that an oscillator's rate is taken to wander, in ppb a second.
DRIFT_LIMIT_PPB_PER_S = 200
#: Positions are stored modulo 2^64.
U64 = 2**64 - 1
#: A segment, as both shared memory and a history hold it.
SEGMENT = struct.Struct("<QqQqIIB?hi")


class Segment(NamedTuple):
    """A straight line from `span` stamps to CLOCK_REALTIME."""

    #: A position: the first stamp, with its wraps counted.
    first: int
    time_ns: int
    rate: int
    bound_ns: int
    span: int
    epoch: int
    status: int
    synchronised: bool
    tai_offset_s: int
    #: The counter's rate over nominal by CLOCK_MONOTONIC_RAW. No answer depends on it.
    drift_ppb: int

    @property
    def end(self) -> int:
        return self.first + self.span

    @property
    def end_ns(self) -> int:
        return self.time_ns + (self.span * self.rate >> RATE_BITS)


class TaiSetting(NamedTuple):
    """The first that a run knew of the kernel's TAI offset."""

    since_ns: int
    offset_s: int


def pack_segment(segment: Segment) -> bytes:
    return pack_segments([segment])


def pack_segments(rising: Sequence[Segment]) -> bytes:
    if rising and not 0 <= rising[0].first <= rising[-1].first <= U64:
        rising = [segment._replace(first=segment.first & U64) for segment in rising]
    return b"".join(starmap(SEGMENT.pack, rising))


def unpack_segment(data: bytes | memoryview) -> Segment:
    return Segment._make(SEGMENT.unpack_from(data))


def continues(before: Segment, segment: Segment, is_phc: bool) -> bool:
    """Whether two segments belong to one run.

    A PHC's run also ends at a system step. Time then rises within each, so it can be inverted.
    """
    return (
        before.epoch == segment.epoch
        and (segment.first - before.end) & U64 == 0
        and not (is_phc and before.status == Status.STEPPED and segment.status != Status.STEPPED)
    )


class SystemLine(NamedTuple):
    """Where the live line takes CLOCK_REALTIME to be, by RAW. Readers check it."""

    #: At the newest burst that was believed.
    time_ns: int
    #: Both for each nanosecond of RAW, with RATE_BITS fraction bits.
    rate: int
    growth: int


NO_SYSTEM_LINE = SystemLine(0, 0, 0)


class LiveLine(NamedTuple):
    """The line past the newest burst."""

    #: Its span is unused: it is `live` for `live_span` stamps, and in holdover up to `reach`.
    start: Segment
    #: The bound's growth, in the rate's units.
    growth: int
    live_span: int
    reach: int
    system: SystemLine = NO_SYSTEM_LINE


class Newest(NamedTuple):
    """The newest burst that was believed."""

    time_ns: int = 0
    raw_ns: int = 0
    stamp: int = 0


class Update(NamedTuple):
    """Segments to append, and all that may still change. No live line means not ready."""

    settled: Sequence[Segment]
    provisional: Sequence[Segment]
    live: LiveLine | None
    newest: Newest
    holdover_ns: int


class LineState(enum.IntEnum):
    NO_EPOCH = enum.auto()
    WITHDRAWN = enum.auto()
    TRUSTED = enum.auto()
    SUSPENDED = enum.auto()


class Change(enum.IntEnum):
    EPOCH_BEGAN = enum.auto()
    BURST_ACCEPTED = enum.auto()
    DOUBT = enum.auto()
    SUSPEND = enum.auto()
    EPOCH_ENDED = enum.auto()


TRANSITIONS = {
    LineState.NO_EPOCH: {
        Change.EPOCH_BEGAN: LineState.WITHDRAWN,
    },
    LineState.WITHDRAWN: {
        Change.BURST_ACCEPTED: LineState.TRUSTED,
        Change.SUSPEND: LineState.SUSPENDED,
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
    LineState.TRUSTED: {
        Change.DOUBT: LineState.WITHDRAWN,
        Change.SUSPEND: LineState.SUSPENDED,
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
    LineState.SUSPENDED: {
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
}
