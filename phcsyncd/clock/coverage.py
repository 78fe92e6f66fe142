"""Which stretches of a counter a store holds, and how long that counter takes to wrap."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.clock.store import Aligned, Extent, Limits, Store
from phcsyncd.model.gaps import ENDLESS_BITS, HOLDOVER_WRAP_TENTHS, PHC_OFFSET_NS
from phcsyncd.model.segment import RATE_BITS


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
        return (after - before + self.wrap // 2) % self.wrap - self.wrap // 2

    def holds(self, extent: Extent, stamp: int) -> bool:
        """Whether the counter showed the stamp there, in any wrap."""
        return (stamp - extent.first) % self.wrap <= (extent.last - extent.first) % 2**64


def coverage_of(store: Store) -> Coverage:
    extents = sorted(store.extents(), key=lambda extent: (extent.is_open, extent.first_ns))
    is_live = isinstance(store.finder, native.Timeline)
    return Coverage(
        *store.bits(), store.rate(), extents, is_live, store.is_phc(), store.limits(), store.aligned
    )
