"""Opens an alignment file, and provides the `Store` through which its clocks' stamps are converted.

An alignment maps the counters of many hosts onto the time axis of one reference clock. `Alignment`
is the public class. Behind it, `AlignedStores` resolves names, and `AlignedStore` unpacks one
clock's segments into records in memory. The same native `Archive` as for a history then finds
stamps in them.
"""

import itertools
import logging
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import sub
from typing import Any, NamedTuple, NoReturn

from phcsyncd import locations, native
from phcsyncd.answers import BatchResult
from phcsyncd.errors import NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.history.alignment_file import (
    AlignedClock,
    AlignedStretch,
    AlignmentFile,
    AlignmentMetadata,
    decode_block,
)
from phcsyncd.history.names import ClockNames
from phcsyncd.model.segment import RATE_BITS, SEGMENT, U64, TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.store import AlignmentInfo, RunExtent, StoreLimits
from phcsyncd.status import Status

_log = logging.getLogger("phcsyncd")


#: A history's record, with the fields of a segment up to its status. The rest is left zero.
_RECORD = struct.Struct("<QqQqIIB15x")
#: Times are whole nanoseconds, so an interval must be this long to give a rate to a part in a
#: million.
_MIN_NS_FOR_RATE = 10**6


def open_alignment(path: locations.StrPath) -> "Alignment":
    """Open the output of `phcsyncd align`.

    If its bounds are only assumed, that is a warning on the "phcsyncd" logger.
    """
    return Alignment(AlignedStores.open(path, _log.warning))


class Alignment:
    """Clocks of many hosts, whose times are all on the reference's axis."""

    def __init__(self, stores: "AlignedStores") -> None:
        self._stores = stores

    @property
    def reference(self) -> str:
        """The name of the clock that the others were aligned to."""
        return self._stores.metadata.reference

    @property
    def clocks(self) -> list[str]:
        """The names of all the clocks, including those that could not be aligned."""
        return list(self._stores.names.names)

    def clock(self, name: str) -> Clock:
        """Open HOST/CLOCK, or a bare CLOCK or HOST that fits only one."""
        return clock_over(self._stores.store(name))

    def __repr__(self) -> str:
        return f"<phcsyncd.Alignment of {len(self.clocks)} clocks to {self.reference!r}>"


class AlignedStores:
    """An open alignment file, from which a store can be made for any of its clocks."""

    def __init__(self, file: AlignmentFile) -> None:
        self._file, self.metadata = file, file.metadata
        self.names = ClockNames.from_full_names(file.names, file.metadata.aliases)

    @classmethod
    def open(cls, path: locations.StrPath, warn: Callable[[str], None]) -> "AlignedStores":
        """Open an alignment file, and warn if its bounds are only assumed."""
        file = AlignmentFile.open(path)
        if file.metadata.is_assumed:
            warn(
                f"the bounds of {file.label} are only assumed, as it was made from a steered "
                "clock's stamps; for bounds that hold, align counters' stamps, or give `align` "
                "each host's --history"
            )
        return cls(file)

    @property
    def has_dates(self) -> bool:
        """Whether the reference's axis is CLOCK_REALTIME, so that times on it are dates."""
        return self.metadata.is_realtime

    def store(self, name: str) -> "AlignedStore":
        """Return the store of the clock that a name means."""
        name, file = self.names.resolve(name), self._file
        return AlignedStore(file.label, self.metadata._replace(aliases={}), name, file.block(name))


class AlignedStore:
    """The `Store` for one clock of an alignment.

    All of the clock is in memory, at 56 bytes a segment. Its pickle holds the clock's own block of
    the file, so the file is not needed where it is unpickled. The methods that have no docstring
    here are described in `Store`.
    """

    def __init__(self, label: str, metadata: AlignmentMetadata, name: str, block: bytes) -> None:
        self._arguments = label, metadata, name, block
        clock = decode_block(label, name, block)
        self.name, self.aligned = name, AlignmentInfo(metadata, printable(clock.reason))
        self._layout, self._clock = _AlignedLayout(clock), clock._replace(stretches=(), extents=())
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @property
    def finder(self) -> native.Archive:
        """This thread's `Archive`. Each thread has its own, as it keeps a cursor without a lock."""
        if not hasattr(self._threads, "archive"):
            self._threads.archive = self._layout.new_archive()
        archive: native.Archive = self._threads.archive
        return archive

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Return False, because the segments are all in memory and a retry can't help."""
        return False

    def find_to_utc(self, find: Callable[[native.Finder], BatchResult]) -> NoReturn:
        """Raise TimescaleUnavailable, without converting, as an alignment has no bound to UTC."""
        raise TimescaleUnavailable("an alignment has no bound to UTC")

    def phc(self) -> NoReturn:
        """Raise NoSuchClock, because an alignment does not link a counter to its NIC's PHC."""
        raise NoSuchClock(self.name + locations.PHC_SUFFIX)

    def is_phc(self) -> bool:
        return self._clock.counts_time

    def bits(self) -> tuple[int, int]:
        return self._clock.stamp_bits, self._clock.wrap_bits

    def tick_ns(self) -> int:
        return self._clock.tick_ns

    def knows_tai(self) -> bool:
        return False

    def tai_settings(self) -> list[TaiSetting]:
        return []

    def rate(self) -> int:
        return self._layout.rate

    def extents(self) -> list[RunExtent]:
        """Return the positions and times of each aligned stretch and each hole."""
        return [RunExtent(p.first, p.time_ns, p.end - 1, p.end_ns) for p in self._layout.parts]

    def limits(self) -> StoreLimits:
        return StoreLimits()


class _PositionRange(NamedTuple):
    """The positions of a stretch or a hole, and the times at its ends."""

    first: int
    end: int
    time_ns: int
    end_ns: int


class _AlignedLayout:
    """One aligned clock's stretches and holes, in the form that the native `Archive` takes.

    A hole is a range of positions that the counter passed but that is not aligned. It gives no
    time, but it keeps a stamp that lies in it from being taken for one of another wrap.
    """

    def __init__(self, clock: AlignedClock) -> None:
        self._masks = 2**clock.stamp_bits - 1, 2**clock.wrap_bits - 1
        self._may_lack_carry, self.rate = clock.may_lack_carry, _mean_rate(clock)
        self.parts: list[_PositionRange] = []
        runs, packed, aligned, known = [], bytearray(), defaultdict(list), defaultdict(list)
        for stretch in clock.stretches:
            end = stretch.first + sum(stretch.spans)
            part = _PositionRange(stretch.first, end, stretch.time_ns[0], stretch.end_ns[-1])
            aligned[stretch.epoch].append(part)
            records = b"".join(self._records(stretch))
            runs.append(
                self._archive_run(part, stretch.epoch, records)._replace(offset=len(packed))
            )
            packed += records
            self.parts.append(part)
        for epoch, first, span, time_ns in clock.extents:
            known[epoch].append(self._extrapolated(first, first + span, first, time_ns))
        for epoch in sorted(aligned.keys() | known.keys()):
            holes = [h for h in self._holes(aligned[epoch], known[epoch]) if h.first < h.end]
            runs += [self._archive_run(hole, epoch) for hole in holes]
            self.parts += holes
        self._runs, self._packed = tuple(runs), bytes(packed)

    def new_archive(self) -> native.Archive:
        """Return a new `Archive` over the records, in which a hole answers `UNALIGNED`."""
        stamp_mask, wrap_mask = self._masks
        gaps, owner = b"", None  # An alignment records no gaps, and holds no file open.
        return native.Archive(
            self._runs, gaps, wrap_mask, owner, self._packed, Status.UNALIGNED, stamp_mask
        )

    def _records(self, stretch: AlignedStretch) -> Iterator[bytes]:
        """Yield a record for each segment of a stretch."""
        firsts = itertools.accumulate(stretch.spans, initial=stretch.first)
        epoch, pack = stretch.epoch, _RECORD.pack
        for first, span, time_ns, end_ns, bound_ns, status in zip(
            firsts, *stretch[2:], strict=False
        ):
            # This is the least rate that reaches the segment's end time exactly.
            rate = -((time_ns - end_ns << RATE_BITS) // span)
            # The lookup also derives the duration of a wrap from the rate. A short segment allows a
            # range of rates, so it takes the one nearest to the clock's mean.
            if end_ns - time_ns < _MIN_NS_FOR_RATE:
                max_rate = ((end_ns - time_ns + 1 << RATE_BITS) - 1) // span
                rate = max(rate, min(self.rate, max_rate))
            yield pack(first & U64, time_ns, rate, bound_ns, span, epoch, status)

    def _holes(
        self, aligned: Sequence[_PositionRange], known: Sequence[_PositionRange]
    ) -> Iterator[_PositionRange]:
        """Yield the holes of one epoch, some of which may be empty.

        `known` has the ranges that the counter is known to have passed. A hole's times are
        extrapolated from an adjacent aligned stretch if there is one, because the times in `known`
        are rougher.
        """
        earliest, end = min([*aligned, *known]), max(part.end for part in [*aligned, *known])
        anchor = aligned[0] if aligned else earliest
        first_aligned = anchor.first if aligned else end
        yield self._extrapolated(earliest.first, first_aligned, anchor.first, anchor.time_ns)
        for part, after in itertools.zip_longest(aligned, aligned[1:]):
            yield self._extrapolated(part.end, after.first if after else end, part.end, part.end_ns)

    def _extrapolated(self, first: int, end: int, at: int, at_ns: int) -> _PositionRange:
        """Return a range of positions, timed at the mean rate from `at_ns` at position `at`."""
        ends_ns = (at_ns + ((position - at) * self.rate >> RATE_BITS) for position in (first, end))
        return _PositionRange(first, end, *(max(-(2**63), min(ns, 2**63 - 1)) for ns in ends_ns))

    def _archive_run(
        self, part: _PositionRange, epoch: int, records: bytes = b""
    ) -> native.ArchiveRun:
        """Return the `Archive`'s entry for a stretch with its records, or for a hole with none."""
        # A hole gets one placeholder record, whose bound, span and status are 0.
        ends = records or _RECORD.pack(part.first & U64, part.time_ns, self.rate, 0, 0, epoch, 0)
        first, last = ends[: SEGMENT.size], ends[-_RECORD.size :][: SEGMENT.size]
        span, count = min(part.end - part.first, U64), len(records) // _RECORD.size
        return native.ArchiveRun(
            first,
            last,
            span,
            *self._masks,
            is_width_known=True,
            epoch_id=epoch,
            records=count,
            may_lack_carry=self._may_lack_carry,
        )


def _mean_rate(clock: AlignedClock) -> int:
    """Return a clock's mean rate over its stretches, or its nominal rate if they are too short."""
    total_ns = sum(sum(map(sub, each.end_ns, each.time_ns)) for each in clock.stretches)
    if total_ns < _MIN_NS_FOR_RATE:
        return (10**6 << RATE_BITS) // clock.khz
    return (total_ns << RATE_BITS) // sum(sum(each.spans) for each in clock.stretches)
