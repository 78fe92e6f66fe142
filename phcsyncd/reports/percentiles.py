"""Finds exact percentiles of many integers, which are kept in eight bytes each and never sorted.

An `IntegerBuffer` holds the values, and a `RankFinder` finds the value of a given rank among any
chunks of them.
"""

import bisect
import mmap
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from phcsyncd.answers import NO_TIME
from phcsyncd.native import bulk

#: Data of this size is moved to pages of its own. On the heap, fragmentation would add an eighth.
_CHUNK_BYTES = 1 << 16
#: The limits on the base-2 logarithm of the number of bins in one pass over the values.
_LEAST_BIN_BITS, _MOST_BIN_BITS = 4, 16


class IntegerBuffer:
    """A growing store of 64-bit integers, which needs little more than eight bytes for each."""

    def __init__(self) -> None:
        self._full: list[mmap.mmap] = []
        self._open = bytearray()

    def add(self, values: memoryview) -> None:
        """Append values. Once enough have gathered, whole pages of them move to a new mapping."""
        self._open += values
        if len(self._open) >= _CHUNK_BYTES:
            size = len(self._open) // mmap.PAGESIZE * mmap.PAGESIZE
            self._full.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            self._full[-1][:] = memoryview(self._open)[:size]
            self._open = self._open[size:]

    @property
    def chunks(self) -> list[memoryview]:
        return [*(memoryview(chunk) for chunk in self._full), memoryview(self._open)]


class RankFinder:
    """Finds exact percentiles of many integers, without sorting or copying them.

    It counts the values into bins, and then counts the bin that holds the rank into finer bins,
    until a bin holds a single value.
    """

    def __init__(self, chunks: Sequence[memoryview]) -> None:
        self._chunks = [chunk.cast("B") for chunk in chunks if chunk]
        statistics = [
            bulk.column_statistics(bulk.view(chunk, "q"), NO_TIME) for chunk in self._chunks
        ]
        self.count = sum(each.present for each in statistics)
        self.least = min((each.least for each in statistics), default=0)
        self.most = max((each.most for each in statistics), default=0)
        self._bits = min(max(self.count.bit_length() - 4, _LEAST_BIN_BITS), _MOST_BIN_BITS)
        # Most ranks lie in the same few bins, so the counts are cached.
        self._below = cache(self.below)

    def percentile(self, ten_thousandths: float) -> int:
        """Return a percentile by the nearest-rank method, so that it is one of the values."""
        rank = max(int(-(-self.count * ten_thousandths // 10_000)), 1)
        if rank in (1, self.count):
            return self.least if rank == 1 else self.most
        low, span = self.least, self.most - self.least
        lowest = self._below(low, 1, min(span + 1, 1 << self._bits))
        if rank <= lowest[-1]:  # this pass is exact, and often covers the rank
            return low + bisect.bisect_left(lowest, rank) - 1
        while span:
            shift = (span.bit_length() - 1) // self._bits * self._bits
            below = self._below(low, 1 << shift, (span >> shift) + 1)
            low += bisect.bisect_left(below, rank) - 1 << shift
            span = (1 << shift) - 1
        return low

    def below(self, low: int, width: int, bins: int) -> Sequence[int]:
        """Return how many values are less than each edge of some equal bins that begin at `low`."""
        counts = array("Q", bytes(8 * bins))
        under = sum(bulk.count_bins(chunk, low, width, counts) for chunk in self._chunks)
        return array("Q", accumulate(counts, initial=under))
