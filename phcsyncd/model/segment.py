"""What comes out of the model. Integers only."""

from collections.abc import Sequence
from typing import NamedTuple

#: Rates are nanoseconds a stamp, with this many fraction bits.
RATE_BITS = 48
#: A 32-bit span lets vector units convert exactly.
MAX_SPAN = 2**32 - 1
MAX_PROVISIONAL = 256
#: The fastest that an oscillator's rate is taken to wander, in ppb a second.
DRIFT_LIMIT_PPB_PER_S = 200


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


class LiveLine(NamedTuple):
    """The line past the newest burst."""

    #: Its span is unused: it is `live` for `live_span` stamps, and in holdover up to `reach`.
    start: Segment
    #: The bound's growth, in the rate's units.
    growth: int
    live_span: int
    reach: int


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
