"""Which stretches of a counter a store holds, and how long that counter takes to wrap.

Where one clock's segments are kept: shared memory, a history or an alignment.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from phcsyncd import native
from phcsyncd.answers import Found
from phcsyncd.history.alignment_file import Heading
from phcsyncd.model.burst import Settings
from phcsyncd.model.gaps import (
    EARLIEST_NS,
    ENDLESS_BITS,
    HOLDOVER_WRAP_TENTHS,
    LATEST_NS,
    PHC_OFFSET_NS,
)
from phcsyncd.model.segment import RATE_BITS, TaiSetting
from phcsyncd.native import Finder
from phcsyncd.wrap import shortest_step


class Extent(NamedTuple):
    """The ends of one run of a timeline."""

    first: int
    first_ns: int
    last: int
    last_ns: int
    epoch: int = 0
    #: The live line goes on from its end.
    is_open: bool = False


class Limits(NamedTuple):
    """How far in time a store's own window reaches, and for how long a stamp is fresh."""

    since_ns: int = EARLIEST_NS
    until_ns: int = LATEST_NS
    #: Only shared memory records it, so for any other store it is the default.
    holdover_ns: int = Settings().holdover_ns


class Aligned(NamedTuple):
    """What is known of an alignment's clock, beside its segments."""

    heading: Heading
    #: Why it has none, and the cure.
    reason: str


class Store(Protocol):
    """`lookup` converts stamps from any store, and `reader.Clock` is its public face."""

    name: str

    @property
    def aligned(self) -> Aligned | None:
        """None if its times are its own host's."""

    @property
    def finder(self) -> Finder:
        """Finds stamps in it. `recover` may replace it."""

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Called when some answers are refusals. Return whether to try again."""

    def find_to_utc(self, find: Callable[[Finder], Found]) -> Found:
        """Have `find` convert a batch, and widen its bounds to UTC."""

    def phc(self) -> "Store":
        """The store of the same NIC's PHC. Raises NoSuchClock."""

    def is_phc(self) -> bool: ...

    def bits(self) -> tuple[int, int]:
        """How wide a stamp is, and how much of it counts before it wraps."""

    def tick_ns(self) -> int:
        """The longest that the counter shows one value, or 0 if that was not recorded."""

    def knows_tai(self) -> bool: ...

    def tai_settings(self) -> list[TaiSetting]: ...

    def rate(self) -> int:
        """A recent segment's rate, or 0."""

    def extents(self) -> list[Extent]: ...

    def limits(self) -> Limits: ...


class Coverage(NamedTuple):
    stamp_bits: int
    wrap_bits: int
    #: As a segment's, or 0 while there is none.
    rate: int
    #: Oldest first.
    extents: Sequence[Extent]
    #: It is a daemon's, so it ends at the present.
    is_live: bool
    is_phc: bool
    limits: Limits = Limits()
    aligned: Aligned | None = None

    @property
    def since_ns(self) -> int:
        return self.limits.since_ns

    @property
    def until_ns(self) -> int:
        return self.limits.until_ns

    @property
    def holdover_ns(self) -> int:
        return min(self.limits.holdover_ns, self.wrap_ns * HOLDOVER_WRAP_TENTHS // 10)

    @property
    def keeps_date(self) -> bool:
        """Whether it is a PHC whose own values say roughly when they were shown."""
        newest = self.extents[-1] if self.is_phc and self.extents else None
        return newest is not None and abs(newest.last - newest.last_ns) <= PHC_OFFSET_NS

    @property
    def wrap(self) -> int:
        return 1 << self.wrap_bits

    @property
    def wrap_ns(self) -> int:
        return self.as_ns(self.wrap)

    @property
    def can_wrap(self) -> bool:
        return self.wrap_bits < ENDLESS_BITS

    @property
    def has_dates(self) -> bool:
        """An alignment's times may be only a counter's nanoseconds."""
        return not self.aligned or self.aligned.heading.is_realtime

    @property
    def first_ns(self) -> int:
        return self.extents[0].first_ns if self.extents else 0

    @property
    def last_ns(self) -> int:
        return self.extents[-1].last_ns if self.extents else 0

    def has_wrapped(self) -> bool:
        """Whether a value may have come twice. A live counter ran before the daemon did."""
        boot_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) if self.is_live else 0
        return 0 < self.wrap_ns < max(boot_ns, self.last_ns - self.first_ns)

    def as_ns(self, stamps: int) -> int:
        return stamps * self.rate >> RATE_BITS

    def as_counts(self, duration_ns: int) -> int:
        return (duration_ns << RATE_BITS) // (self.rate or 1)

    def step(self, before: int, after: int) -> int:
        """How far one stamp lies past another, the shorter way round."""
        if not self.can_wrap:
            return after - before
        return shortest_step(after - before, self.wrap)

    def holds(self, extent: Extent, stamp: int) -> bool:
        """Whether the counter showed the stamp there, in any wrap."""
        return (stamp - extent.first) % self.wrap <= (extent.last - extent.first) % 2**64


def coverage_of(store: Store) -> Coverage:
    extents = sorted(store.extents(), key=lambda extent: (extent.is_open, extent.first_ns))
    is_live = isinstance(store.finder, native.Timeline)
    return Coverage(
        *store.bits(), store.rate(), extents, is_live, store.is_phc(), store.limits(), store.aligned
    )
