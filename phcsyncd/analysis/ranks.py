"""Exact percentiles of many integers, in eight bytes each and with no sorting."""

import bisect
import mmap
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from phcsyncd.answers import NO_TIME
from phcsyncd.native import bulk

#: So much gets pages of its own. On the heap, the holes beside it would add an eighth.
_PIECE_BYTES = 1 << 16
#: A pass over the values counts them into up to 2 to this many bins.
_LEAST_BIN_BITS, _MOST_BIN_BITS = 4, 16


class Pile:
    """Keeps int64s."""

    def __init__(self) -> None:
        self._full: list[mmap.mmap] = []
        self._open = bytearray()

    def add(self, values: memoryview) -> None:
        self._open += values
        if len(self._open) >= _PIECE_BYTES:
            size = len(self._open) // mmap.PAGESIZE * mmap.PAGESIZE
            self._full.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            self._full[-1][:] = memoryview(self._open)[:size]
            self._open = self._open[size:]

    @property
    def pieces(self) -> list[memoryview]:
        return [*(memoryview(piece) for piece in self._full), memoryview(self._open)]


class Ranks:
    """Finds a rank by counting the values into bins, and then those of its bin into finer ones."""

    def __init__(self, piles: Sequence[Pile]) -> None:
        self._pieces = [piece for pile in piles for piece in pile.pieces if piece]
        outlines = [bulk.outline(bulk.view(piece, "q"), NO_TIME) for piece in self._pieces]
        self.count = sum(outline.present for outline in outlines)
        self.least = min((outline.least for outline in outlines), default=0)
        self.most = max((outline.most for outline in outlines), default=0)
        self._bits = min(max(self.count.bit_length() - 4, _LEAST_BIN_BITS), _MOST_BIN_BITS)
        # Most ranks lie in the same few bins.
        self._below = cache(self.below)

    def percentile(self, ten_thousandths: float) -> int:
        """By nearest rank, so that it is a value that was seen."""
        rank = max(int(-(-self.count * ten_thousandths // 10_000)), 1)
        if rank in (1, self.count):
            return self.least if rank == 1 else self.most
        low, span = self.least, self.most - self.least
        lowest = self._below(low, 1, min(span + 1, 1 << self._bits))
        if rank <= lowest[-1]:  # as all but a few outliers usually are
            return low + bisect.bisect_left(lowest, rank) - 1
        while span:
            shift = (span.bit_length() - 1) // self._bits * self._bits
            below = self._below(low, 1 << shift, (span >> shift) + 1)
            low += bisect.bisect_left(below, rank) - 1 << shift
            span = (1 << shift) - 1
        return low

    def below(self, low: int, width: int, bins: int) -> Sequence[int]:
        """How many values are less than each of the bins' edges."""
        counts = array("Q", bytes(8 * bins))
        under = sum(bulk.count_bins(piece, low, width, counts) for piece in self._pieces)
        return array("Q", accumulate(counts, initial=under))
