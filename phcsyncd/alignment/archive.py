"""Lays out an aligned clock's stretches and holes for the native Archive, which finds stamps."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import sub
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.alignment.contents import AlignedClock, Stretch
from phcsyncd.model.segment import RATE_BITS, SEGMENT, U64
from phcsyncd.status import Status

#: A segment up to its status. The rest of a history's record is left zero.
_RECORD = struct.Struct("<QqQqIIB15x")
#: A whole number of nanoseconds this long gives a rate to a part in a million.
_TELLING_NS = 10**6


class Part(NamedTuple):
    """The positions of a stretch or a hole, and the times at its ends."""

    first: int
    end: int
    time_ns: int
    end_ns: int


class AlignedPlan:
    """A hole is what the counter passed, and is not aligned. It competes for a stamp."""

    def __init__(self, clock: AlignedClock) -> None:
        self._masks = 2**clock.stamp_bits - 1, 2**clock.wrap_bits - 1
        self.rate = _mean_rate(clock)
        self.parts: list[Part] = []
        runs, held, kept, known = [], bytearray(), defaultdict(list), defaultdict(list)
        for stretch in clock.stretches:
            end = stretch.first + sum(stretch.spans)
            part = Part(stretch.first, end, stretch.time_ns[0], stretch.end_ns[-1])
            kept[stretch.epoch].append(part)
            records = b"".join(self._records(stretch))
            runs.append(self._run(part, stretch.epoch, records)._replace(offset=len(held)))
            held += records
            self.parts.append(part)
        for epoch, first, span, time_ns in clock.extents:
            known[epoch].append(self._reckoned(first, first + span, first, time_ns))
        for epoch in sorted(kept.keys() | known.keys()):
            holes = [h for h in self._holes(kept[epoch], known[epoch]) if h.first < h.end]
            runs += [self._run(hole, epoch) for hole in holes]
            self.parts += holes
        self._runs, self._held = tuple(runs), bytes(held)

    def new_archive(self) -> native.Archive:
        stamp_mask, wrap_mask = self._masks
        return native.Archive(
            self._runs, b"", wrap_mask, None, self._held, Status.UNALIGNED, stamp_mask
        )

    def _records(self, stretch: Stretch) -> Iterator[bytes]:
        firsts = itertools.accumulate(stretch.spans, initial=stretch.first)
        epoch, pack = stretch.epoch, _RECORD.pack
        for first, span, time_ns, end_ns, bound_ns, status in zip(
            firsts, *stretch[2:], strict=False
        ):
            # The least rate that comes to the end's time exactly.
            rate = -((time_ns - end_ns << RATE_BITS) // span)
            # It also tells how long a wrap is, so where it has leeway it keeps to the clock's own.
            if end_ns - time_ns < _TELLING_NS:
                most = ((end_ns - time_ns + 1 << RATE_BITS) - 1) // span
                rate = max(rate, min(self.rate, most))
            yield pack(first & U64, time_ns, rate, bound_ns, span, epoch, status)

    def _holes(self, kept: Sequence[Part], known: Sequence[Part]) -> Iterator[Part]:
        """One epoch's. Each is timed from a stretch beside it, as an extent's time is rougher."""
        earliest, end = min([*kept, *known]), max(part.end for part in [*kept, *known])
        anchor = kept[0] if kept else earliest
        first_kept = anchor.first if kept else end
        yield self._reckoned(earliest.first, first_kept, anchor.first, anchor.time_ns)
        for part, after in itertools.zip_longest(kept, kept[1:]):
            yield self._reckoned(part.end, after.first if after else end, part.end, part.end_ns)

    def _reckoned(self, first: int, end: int, at: int, at_ns: int) -> Part:
        ends_ns = (at_ns + ((position - at) * self.rate >> RATE_BITS) for position in (first, end))
        return Part(first, end, *(max(-(2**63), min(ns, 2**63 - 1)) for ns in ends_ns))

    def _run(self, part: Part, epoch: int, records: bytes = b"") -> native.ArchiveRun:
        ends = records or _RECORD.pack(part.first & U64, part.time_ns, self.rate, 0, 0, epoch, 0)
        first, last = ends[: SEGMENT.size], ends[-_RECORD.size :][: SEGMENT.size]
        span, count = min(part.end - part.first, U64), len(records) // _RECORD.size
        return native.ArchiveRun(first, last, span, *self._masks, True, epoch, records=count)


def _mean_rate(clock: AlignedClock) -> int:
    """The nominal one, if too little is aligned to tell."""
    total_ns = sum(sum(map(sub, each.end_ns, each.time_ns)) for each in clock.stretches)
    if total_ns < _TELLING_NS:
        return (10**6 << RATE_BITS) // clock.khz
    return (total_ns << RATE_BITS) // sum(sum(each.spans) for each in clock.stretches)
