"""The time between two columns of a table, and its statistics."""

import bisect
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.errors import Error
from phcsyncd.formats.converter import INVALID, Converter, Tally, parse_cells
from phcsyncd.formats.table import Batch, Table

PERCENTILES = {"min": 0, "p50": 5000, "p90": 9000, "p99": 9900, "p99.9": 9990, "max": 10_000}
MAX_BINS = 16

#: Gives a batch's times and bounds for one end, with NO_TIME where there is none.
End = Callable[[Batch], tuple[Sequence[int], Sequence[int]]]


class Delays:
    """Every delay is kept, so that percentiles are exact: about 80 bytes a row at the peak."""

    def __init__(self) -> None:
        self.delays_ns, self.bounds_ns = array("q"), array("Q")
        self.skipped = 0


class Bin(NamedTuple):
    from_ns: int
    to_ns: int
    rows: int


def by_clock(column: int, converter: Converter) -> End:
    def end(batch: Batch) -> tuple[Sequence[int], Sequence[int]]:
        times = converter.convert_cells(batch.cells[column], batch.where)
        return times.time_ns, times.bound_ns

    return end


def as_written(column: int, bound_column: int | None, tally: Tally) -> End:
    """For a column of CLOCK_REALTIME nanoseconds, with or without one of bounds."""

    def end(batch: Batch) -> tuple[Sequence[int], Sequence[int]]:
        values, faults = parse_cells(batch.cells[column], tally, batch.where)
        bounds: Sequence[int] = [0] * len(values)
        if bound_column is not None:
            bounds, bound_faults = parse_cells(batch.cells[bound_column], tally, batch.where)
            faults = bound_faults | faults
        for i, value in enumerate(values):
            if i not in faults and not (10**17 <= value < 2**63 and bounds[i] < 2**63):
                faults[i] = INVALID
                tally.note(f"{batch.where(i)}: {value} is not CLOCK_REALTIME in nanoseconds")
        tally.add(bytes(faults.values()))
        return [NO_TIME if i in faults else value for i, value in enumerate(values)], bounds

    return end


def measure(table: Table, columns: int, start: End, end: End) -> Delays:
    found = Delays()
    for batch in table.batches():
        if len(batch.cells) != columns:
            raise Error("--start and --end are the same column; give two")
        for start_ns, start_bound_ns, end_ns, end_bound_ns in zip(
            *start(batch), *end(batch), strict=True
        ):
            if start_ns < 0 or end_ns < 0:
                found.skipped += 1
            else:
                found.delays_ns.append(end_ns - start_ns)
                found.bounds_ns.append(start_bound_ns + end_bound_ns)
    return found


def percentile(ordered: Sequence[int], ten_thousandths: int) -> int:
    """By nearest rank, so that it is a value that was seen."""
    return ordered[max(-(-len(ordered) * ten_thousandths // 10_000), 1) - 1]


def histogram(ordered: Sequence[int]) -> list[Bin]:
    """Even bins of a round width over the middle 98%, and one more for each tail."""
    low, high = percentile(ordered, 100), percentile(ordered, 9900)
    widths = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    width = next(w for w in widths if high // w - low // w < MAX_BINS)
    edges = list(range(low // width * width, high + width + 1, width))
    edges = (
        [ordered[0]] * (ordered[0] < edges[0])
        + edges
        + [ordered[-1] + 1] * (ordered[-1] >= edges[-1])
    )
    return [
        Bin(a, b, bisect.bisect_left(ordered, b) - bisect.bisect_left(ordered, a))
        for a, b in pairwise(edges)
    ]
