"""Gathers delays, and gives their statistics: of all, by group, and of the worst rows.

Exact percentiles of many integers, in eight bytes each and with no sorting.
"""

import bisect
import heapq
import mmap
import re
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.convert.tables import Labels, as_label
from phcsyncd.native import bulk
from phcsyncd.reports.delays import Delays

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
        outlines = [
            bulk.column_statistics(bulk.view(piece, "q"), NO_TIME) for piece in self._pieces
        ]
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


#: In ten-thousandths.
PERCENTILES = {"min": 0, "p50": 5000, "p90": 9000, "p99": 9900, "p99.9": 9990, "max": 10_000}
MAX_BINS = 16
MAX_GROUPS = 16_384
MAX_WORST = 10_000
#: How people are shown the group whose cells are blank.
BLANK_LABEL = "(blank)"


class Bin(NamedTuple):
    from_ns: int
    to_ns: int
    rows: int


class Statistics(NamedTuple):
    """`latency --json` prints these fields. Those about bounds are None if there are none."""

    rows: int
    skipped: int
    #: By the names of PERCENTILES; empty if there are no rows.
    delay_ns: Mapping[str, int]
    bound_ns: Mapping[str, int] | None
    negative: int
    negative_beyond_bound: int | None
    histogram: Sequence[Bin]


class Group:
    """Every delay and bound is kept, so that percentiles are exact: 16 bytes a row."""

    def __init__(self) -> None:
        self.delays_ns, self.bounds_ns = Pile(), Pile()
        self.length = self.negative = self.negative_beyond_bound = 0

    def add(self, delays_ns: memoryview, bounds_ns: memoryview) -> None:
        self.delays_ns.add(delays_ns)
        self.bounds_ns.add(bounds_ns)
        negative, beyond_bound = bulk.count_negative(delays_ns, bounds_ns)
        self.negative += negative
        self.negative_beyond_bound += beyond_bound


class Groups:
    """By the delays' labels. With none, there is one group."""

    def __init__(self) -> None:
        self._labels = Labels("--by", MAX_GROUPS)
        self._groups: dict[int, Group] = defaultdict(Group)

    def add(self, delays: Delays) -> None:
        if not delays.labels:
            self._groups[-1].length += delays.length
            self._groups[-1].add(delays.delay_ns, delays.bound_ns)
            return
        codes = self._labels.codes(delays.labels)
        every = kept = self._labels.group(codes).rows
        if len(delays.rows) < delays.length:
            kept = self._labels.group(bulk.take(codes, delays.rows)).rows
        for code, rows in every.items():
            self._groups[code].length += len(rows)
        for code, rows in kept.items():
            self._groups[code].add(
                bulk.take(delays.delay_ns, rows), bulk.take(delays.bound_ns, rows)
            )

    @property
    def every(self) -> list[Group]:
        return list(self._groups.values())

    def by_name(self) -> dict[str, Group]:
        """In order, with 9 before 10."""
        named = {name: self._groups[code] for code, name in enumerate(self._labels.names)}
        return {name: named[name] for name in sorted(named, key=_natural)}

    def lookalikes(self) -> tuple[str, str] | None:
        return self._labels.lookalikes()


def _natural(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


class Slow(NamedTuple):
    """One of the worst rows. The greater is the worse, or in a tie the earlier."""

    delay_ns: int
    precedence: int
    bound_ns: int | None
    start_ns: int | None
    place: str
    group: str | None


class Worst:
    def __init__(self, count: int) -> None:
        self._count, self._seen = count, 0
        self._heap: list[Slow] = []

    def add(self, delays: Delays, prefix: str) -> None:
        """`prefix` names the file, if there are several."""
        heap, delays_ns = self._heap, delays.delay_ns
        beaten_ns = heap[0].delay_ns if len(heap) == self._count else NO_TIME
        for i in heapq.nlargest(
            self._count, bulk.rows_above(delays_ns, beaten_ns), delays_ns.__getitem__
        ):
            row = delays.rows[i]
            slow = Slow(
                delays_ns[i],
                -self._seen - i,
                delays.bound_ns[i] if delays.bound_ns else None,
                delays.start_ns[row] if delays.start_ns else None,
                prefix + delays.where(row),
                as_label(delays.labels[row]) if delays.labels else None,
            )
            (heapq.heappush if len(heap) < self._count else heapq.heappushpop)(heap, slow)
        self._seen += len(delays_ns)

    @property
    def rows(self) -> list[Slow]:
        return sorted(self._heap, reverse=True)


def statistics(groups: Sequence[Group]) -> Statistics:
    """Of them all together."""
    delays, bounds = Ranks([g.delays_ns for g in groups]), Ranks([g.bounds_ns for g in groups])
    bound_ns = {n: bounds.percentile(PERCENTILES[n]) for n in ("p50", "max") if bounds.count}
    return Statistics(
        rows=delays.count,
        skipped=sum(group.length for group in groups) - delays.count,
        delay_ns={
            name: delays.percentile(rank) for name, rank in PERCENTILES.items() if delays.count
        },
        bound_ns=bound_ns or None,
        negative=sum(group.negative for group in groups),
        negative_beyond_bound=sum(g.negative_beyond_bound for g in groups) if bound_ns else None,
        histogram=histogram(delays) if delays.count else [],
    )


def histogram(delays: Ranks) -> list[Bin]:
    """Even bins of a round width over the middle 98%, and one more for each tail."""
    low, high = delays.percentile(100), delays.percentile(9900)
    widths = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    width = next(w for w in widths if high // w - low // w < MAX_BINS)
    edges = list(range(low // width * width, high + width + 1, width))
    # The first edge may lie below what 64 bits hold, so it is counted from the second.
    below = [0] if edges[0] <= NO_TIME else []
    below += delays.below(edges[len(below)], width, len(edges) - len(below) - 1)
    if delays.least < edges[0]:
        edges, below = [delays.least, *edges], [0, *below]
    if delays.most >= edges[-1]:
        edges, below = [*edges, delays.most + 1], [*below, delays.count]
    return [
        Bin(a, b, m - n) for (a, b), (n, m) in zip(pairwise(edges), pairwise(below), strict=True)
    ]
