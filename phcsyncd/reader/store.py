"""The interface to one clock's segments, wherever they are kept.

`Store` is implemented over the daemon's shared memory, over a history and over an alignment, so
that conversion is written once for all three. `Coverage` is a summary of a store: which ranges of
the counter it holds, and how long the counter takes to wrap. Callers use the summary to choose a
search window and to explain why a stamp got no time.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from phcsyncd import native
from phcsyncd.answers import BatchResult
from phcsyncd.history.alignment_file import AlignmentMetadata
from phcsyncd.history.handovers import Handover
from phcsyncd.locations import REALTIME, SystemClock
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


class RunExtent(NamedTuple):
    """The first and last stamps of one run, with their times.

    A run is an unbroken sequence of segments.
    """

    first: int
    first_ns: int
    last: int
    last_ns: int
    epoch: int = 0
    #: True for the daemon's current run, which the live line extends beyond `last`.
    is_open: bool = False


class StoreLimits(NamedTuple):
    """A store's default search window, and its holdover limit."""

    since_ns: int = EARLIEST_NS
    until_ns: int = LATEST_NS
    #: How long after the newest burst a stamp still gets a time. Only shared memory records the
    #: limit, so other stores use the config's default.
    holdover_ns: int = Settings().holdover_ns


class AlignmentInfo(NamedTuple):
    """What an alignment records about a clock, apart from its segments."""

    #: Describes the alignment's reference clock, and so its time axis.
    metadata: AlignmentMetadata
    #: Why the clock could not be aligned, with a hint, or "" if it was aligned.
    reason: str


@runtime_checkable
class FollowsDevice(Protocol):
    """A store whose name may pass to another device while it is open."""

    def why_not_served(self) -> str:
        """Return the cause if that has happened and its own device is not served, or else ""."""


def handovers_of(store: object) -> Sequence[Handover]:
    """Return the spans in which a store's name was another device's, if it keeps track of them."""
    handovers: Sequence[Handover] = getattr(store, "handovers", ())
    return handovers


def system_clock_of(store: object) -> SystemClock | None:
    """Return which of the system's own clocks a store is of, or None for any other counter."""
    clock: SystemClock | None = getattr(store, "system_clock", None)
    return clock


def counts_time(store: "Store") -> bool:
    """Return whether a store's stamps are nanoseconds, and not cycles."""
    return store.is_phc() or bool(system_clock_of(store))


class Store(Protocol):
    """One clock's segments, in shared memory, a history or an alignment.

    The functions in `lookup` convert stamps from any store, and `Clock` wraps one for users.
    """

    name: str

    @property
    def aligned(self) -> AlignmentInfo | None:
        """The alignment's description of the clock, or None if the store is not an alignment's."""

    @property
    def finder(self) -> Finder:
        """The C object that searches the segments. `recover` may replace it.

        It is a `native.Timeline` for shared memory, and otherwise a `native.Archive`.
        """

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Reload the segments if that may help stamps that got no time. Return whether to retry.

        `get_statuses` returns the statuses of the batch that was just converted, a byte each.
        """

    def find_to_utc(self, find: Callable[[Finder], BatchResult]) -> BatchResult:
        """Call `find` to convert a batch, then add the host's bound to UTC to each bound.

        `find` comes from `lookup.convert_in_window`, and calls `answers.convert_with_finder`.
        """

    def phc(self) -> "Store":
        """Return the store of the same NIC's PHC. Raises NoSuchClock if there is none."""

    def is_phc(self) -> bool:
        """Return whether the stamps are PHC nanoseconds, and not cycles."""

    def bits(self) -> tuple[int, int]:
        """Return the width of a stamp and the width at which the counter wraps, in bits."""

    def tick_ns(self) -> int:
        """Return the longest time for which the counter shows one value, or 0 if unknown."""

    def knows_tai(self) -> bool:
        """Return False if the segments show that the kernel's TAI offset was never set."""

    def tai_settings(self) -> list[TaiSetting]:
        """Return the kernel's TAI offsets, each with a time at which it was known to be set.

        They give an offset to stamps from before the time daemon had set one.
        """

    def rate(self) -> int:
        """Return a recent segment's rate, in ns per count << RATE_BITS, or 0 if there is none."""

    def extents(self) -> list[RunExtent]:
        """Return the extent of each run, in any order."""

    def limits(self) -> StoreLimits:
        """Return the default search window and the holdover limit."""


class Coverage(NamedTuple):
    """A snapshot of what a store holds, with arithmetic on its counter."""

    stamp_bits: int
    wrap_bits: int
    #: Nanoseconds per count << RATE_BITS, or 0 if the store has no segment yet.
    rate: int
    #: Oldest first.
    extents: Sequence[RunExtent]
    #: True for shared memory, whose newest run ends at the present.
    is_live: bool
    is_phc: bool
    limits: StoreLimits = StoreLimits()
    aligned: AlignmentInfo | None = None
    #: Whether a stamp whose low 16 bits are zero has two readings, as on mlx4.
    may_lack_carry: bool = False
    system_clock: SystemClock | None = None

    @property
    def since_ns(self) -> int:
        return self.limits.since_ns

    @property
    def until_ns(self) -> int:
        return self.limits.until_ns

    @property
    def holdover_ns(self) -> int:
        """The holdover limit, reduced if necessary to a safe fraction of a wrap."""
        return min(self.limits.holdover_ns, self.wrap_ns * HOLDOVER_WRAP_TENTHS // 10)

    @property
    def is_time_of_day(self) -> bool:
        """Whether a stamp dates itself, as on a PHC that is set to about the real time."""
        if self.system_clock == REALTIME:
            return True
        newest = self.extents[-1] if self.is_phc and self.extents else None
        return newest is not None and abs(newest.last - newest.last_ns) <= PHC_OFFSET_NS

    @property
    def wrap(self) -> int:
        """The number of counts in one wrap."""
        return 1 << self.wrap_bits

    @property
    def wrap_ns(self) -> int:
        return self.as_ns(self.wrap)

    @property
    def can_wrap(self) -> bool:
        """Whether the counter is narrow enough to wrap within one boot."""
        return self.wrap_bits < ENDLESS_BITS

    @property
    def has_dates(self) -> bool:
        """Whether times count from 1970. An alignment's may be a free counter's nanoseconds."""
        return not self.aligned or self.aligned.metadata.is_realtime

    @property
    def first_ns(self) -> int:
        return self.extents[0].first_ns if self.extents else 0

    @property
    def last_ns(self) -> int:
        return self.extents[-1].last_ns if self.extents else 0

    def has_wrapped(self) -> bool:
        """Return whether the counter has run long enough to have repeated a value.

        For shared memory the time since boot counts, because the counter ran before the daemon.
        """
        boot_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) if self.is_live else 0
        return 0 < self.wrap_ns < max(boot_ns, self.last_ns - self.first_ns)

    def as_ns(self, counts: int) -> int:
        """Convert a number of counts to a duration."""
        return counts * self.rate >> RATE_BITS

    def as_counts(self, duration_ns: int) -> int:
        """Convert a duration to a number of counts."""
        return (duration_ns << RATE_BITS) // (self.rate or 1)

    def step(self, before: int, after: int) -> int:
        """Return the signed distance from `before` to `after`, the shorter way round the wrap."""
        if not self.can_wrap:
            return after - before
        return shortest_step(after - before, self.wrap)

    def holds(self, extent: RunExtent, stamp: int) -> bool:
        """Return whether the counter showed `stamp` during `extent`, in any wrap."""
        return (stamp - extent.first) % self.wrap <= (extent.last - extent.first) % 2**64


def coverage_of(store: Store) -> Coverage:
    """Summarise what a store holds at present."""
    extents = sorted(store.extents(), key=lambda extent: (extent.is_open, extent.first_ns))
    is_live = isinstance(store.finder, native.Timeline)
    return Coverage(
        *store.bits(),
        store.rate(),
        extents,
        is_live,
        store.is_phc(),
        store.limits(),
        store.aligned,
        store.finder.may_lack_carry(),
        system_clock_of(store),
    )
