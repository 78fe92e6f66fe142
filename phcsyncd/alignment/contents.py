"""What an alignment holds: for each clock, straight lines from its stamps to one axis."""

from collections.abc import Sequence
from typing import NamedTuple


class Stretch(NamedTuple):
    """Segments that adjoin, in one epoch of a counter. Each column has an item a segment."""

    epoch: int
    #: A position: the first stamp, with its wraps counted.
    first: int
    #: Each is from 1 to a segment's MAX_SPAN.
    spans: Sequence[int]
    #: The time at a segment's first position, and at the one after its last.
    time_ns: Sequence[int]
    end_ns: Sequence[int]
    bound_ns: Sequence[int]
    statuses: Sequence[int]


class Extent(NamedTuple):
    """All the positions that a counter is known to have passed in one epoch, aligned or not.

    A stamp from the rest must not pass for the same value in a wrap or boot that was aligned.
    """

    epoch: int
    first: int
    span: int
    #: Roughly when it was at `first`.
    time_ns: int


class AlignedClock(NamedTuple):
    #: HOST/CLOCK, or where there were no histories, as the messages had it.
    name: str
    khz: int
    stamp_bits: int = 64
    wrap_bits: int = 64
    #: Its stamps are times: a PHC's, or a system clock's.
    counts_time: bool = False
    tick_ns: int = 0
    #: By epoch, and then by position. Each lies within an extent.
    stretches: Sequence[Stretch] = ()
    extents: Sequence[Extent] = ()
    #: Why it has no stretches, and the cure.
    reason: str = ""


class Heading(NamedTuple):
    """What holds for all of an alignment."""

    #: The name of the clock that the others were aligned to.
    reference: str
    #: Times are its host's CLOCK_REALTIME, or else its own free counter's nanoseconds.
    is_realtime: bool
    #: A steered clock was used, whose bending has no physical limit, so bounds are assumed.
    is_assumed: bool
    #: Other names for clocks: a host's, where the messages used that.
    aliases: dict[str, str]
