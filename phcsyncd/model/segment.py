"""The model's output: segments, the live line, and the `Update` that carries them.

Everything here is an integer, so that the C and Python readers, shared memory and histories all
give exactly the same answers. For a position that is `d` counts into a segment:

    time = time_ns + (d * rate >> RATE_BITS)
"""

import struct
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from phcsyncd.status import Status

#: Rates are in nanoseconds per count, in fixed point with this many fraction bits.
RATE_BITS = 48
RATE_ONE = float(2**RATE_BITS)
#: The most counts in one segment. With 32 bits, SIMD code can convert stamps exactly.
MAX_SPAN = 2**32 - 1
#: The most provisional segments that a timeline holds.
MAX_PROVISIONAL = 256
#: The fastest that an oscillator's rate is taken to wander, in ppb a second.
DRIFT_LIMIT_PPB_PER_S = 200
#: Positions are stored modulo 2^64.
U64 = 2**64 - 1
#: The packed form of a `Segment`, in both shared memory and histories.
SEGMENT = struct.Struct("<QqQqIIB?hi")


class Segment(NamedTuple):
    """A straight line from `span` consecutive positions to CLOCK_REALTIME."""

    #: The first position, whose time is `time_ns`.
    first: int
    time_ns: int
    rate: int
    #: The largest error anywhere on the segment.
    bound_ns: int
    span: int
    epoch: int
    status: int
    #: Whether the kernel called the system clock synchronised.
    synchronised: bool
    #: The kernel's TAI offset, or 0 if it was not set.
    tai_offset_s: int
    #: The counter's frequency offset from nominal, measured against RAW. No answer depends on it.
    drift_ppb: int

    @property
    def end(self) -> int:
        """The position just past the segment."""
        return self.first + self.span

    @property
    def end_ns(self) -> int:
        """The time of the position just past the segment."""
        return self.time_ns + (self.span * self.rate >> RATE_BITS)


class TaiSetting(NamedTuple):
    """The kernel's TAI offset, and the earliest time at which a run of segments recorded it."""

    since_ns: int
    offset_s: int


def pack_segment(segment: Segment) -> bytes:
    return pack_segments([segment])


def pack_segments(rising: Sequence[Segment]) -> bytes:
    """Pack segments whose positions rise, reducing the positions modulo 2^64 if necessary."""
    if rising and not 0 <= rising[0].first <= rising[-1].first <= U64:
        rising = [segment._replace(first=segment.first & U64) for segment in rising]
    return b"".join(starmap(SEGMENT.pack, rising))


def unpack_segment(data: bytes | memoryview) -> Segment:
    return Segment._make(SEGMENT.unpack_from(data))


def continues(before: Segment, segment: Segment, is_phc: bool) -> bool:
    """Return whether `segment` directly follows `before`, in the same run of the same epoch.

    A PHC's run also ends after a step of the system clock. Time then rises throughout each run, so
    that the mapping can be inverted.
    """
    return (
        before.epoch == segment.epoch
        and (segment.first - before.end) & U64 == 0
        and not (is_phc and before.status == Status.STEPPED and segment.status != Status.STEPPED)
    )


class SystemLine(NamedTuple):
    """The live line's prediction of CLOCK_REALTIME as a function of RAW.

    For a checked answer, a reader compares the real clocks with this line, which reveals any step
    or slew since the newest burst.
    """

    #: CLOCK_REALTIME at the newest accepted burst.
    time_ns: int
    #: The line's slope, and how fast the system clock could return to the line after leaving it.
    #: Both are per nanosecond of RAW, with RATE_BITS fraction bits.
    rate: int
    growth: int


NO_SYSTEM_LINE = SystemLine(time_ns=0, rate=0, growth=0)


class LiveLine(NamedTuple):
    """The extrapolation past the newest sample, from which fresh stamps are answered."""

    #: The line and its initial bound. Its span is unused: the status is `live` for `live_span`
    #: counts, and then `holdover` up to `reach`.
    start: Segment
    #: How much the bound grows with each count, in the same units as the rate.
    growth: int
    live_span: int
    reach: int
    system: SystemLine = NO_SYSTEM_LINE


class NewestBurst(NamedTuple):
    """The newest accepted burst: its CLOCK_REALTIME, its RAW time, and one of its stamps."""

    time_ns: int = 0
    raw_ns: int = 0
    stamp: int = 0


class Update(NamedTuple):
    """What the model publishes after a burst.

    `settled` is appended to the timeline, and the other fields replace their previous values. If
    `live` is None, fresh stamps are `not_ready`.
    """

    settled: Sequence[Segment]
    provisional: Sequence[Segment]
    live: LiveLine | None
    newest: NewestBurst
    holdover_ns: int

    def renumbered(self, offset: int) -> "Update":
        """Return the update with `offset` added to the number of each epoch."""
        if not offset:
            return self

        def moved(segment: Segment) -> Segment:
            return segment._replace(epoch=segment.epoch + offset)

        return self._replace(
            settled=list(map(moved, self.settled)),
            provisional=list(map(moved, self.provisional)),
            live=self.live and self.live._replace(start=moved(self.live.start)),
        )
