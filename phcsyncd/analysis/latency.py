"""The time between two columns of a table, and its statistics."""

import bisect
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import INVALID, Column
from phcsyncd.convert.clocks import OpenStore
from phcsyncd.convert.converter import Conversion, Converter
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import CaptureFormat, TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.table import BOUND_SUFFIX, TIME_SUFFIX, NoSuchColumn

#: In ten-thousandths.
PERCENTILES = {"min": 0, "p50": 5000, "p90": 9000, "p99": 9900, "p99.9": 9990, "max": 10_000}
MAX_BINS = 16
#: The name that stands for a column of CLOCK_REALTIME nanoseconds.
REALTIME = "realtime"
#: Anything smaller is from before 1973, so it is more likely to be in another unit.
_LEAST_REALTIME_NS = 10**17

#: Gives one end's times and bounds from a batch's columns, with NO_TIME where there is none.
_ReadEnd = Callable[[Sequence[Column]], tuple[Sequence[int], Sequence[int]]]


class End(NamedTuple):
    column: str
    #: With none, the column must have been converted already.
    clock: str | None


class Delays:
    """Every delay is kept, so that percentiles are exact: about 80 bytes a row at the peak."""

    def __init__(self) -> None:
        self.delays_ns, self.bounds_ns = array("q"), array("Q")
        self.skipped = 0


class Bin(NamedTuple):
    from_ns: int
    to_ns: int
    rows: int


class Statistics(NamedTuple):
    """`latency --json` prints these fields. Those about bounds are None if there are none."""

    rows: int
    skipped: int
    #: By the names of PERCENTILES.
    delay_ns: Mapping[str, int]
    bound_ns: Mapping[str, int] | None
    negative: int
    negative_beyond_bound: int | None
    histogram: Sequence[Bin]


def measure(
    file: InputFile,
    codec: TableFormat | CaptureFormat,
    ends: Sequence[End],
    open_store: OpenStore,
    how: Conversion,
    tally: Tally,
) -> Delays:
    names: list[str] = []
    readers: list[_ReadEnd] = []
    for column, clock in ends:
        first = len(names)
        names += [column] if clock else [column + TIME_SUFFIX, column + BOUND_SUFFIX]
        if clock in (None, REALTIME):
            readers.append(_as_written(first, None if clock else first + 1, tally))
        else:
            converter = Converter(open_store(clock), how, tally)
            readers.append(_by_clock(first, converter, ends[0].clock == ends[1].clock))
    if isinstance(codec, CaptureFormat):
        raise Error(f"{file.name} has no columns to choose from; it is {codec.name}")
    found = Delays()
    try:
        for batch in codec.read(file, Wanted(names, is_rendered=False), tally.reject):
            if len(batch.columns) != len(names):
                raise Error("--start and --end are the same column; give two")
            _add_rows(found, batch.columns, *readers)
    except NoSuchColumn as error:
        if all(end.clock for end in ends):
            raise
        raise Error(
            f"say whose stamps these are, with --clock, or --start-clock and --end-clock "
            f"({REALTIME} for nanoseconds), or convert the file first: {error}"
        ) from None
    return found


def _add_rows(found: Delays, columns: Sequence[Column], start: _ReadEnd, end: _ReadEnd) -> None:
    rows = zip(*start(columns), *end(columns), strict=True)
    for start_ns, start_bound_ns, end_ns, end_bound_ns in rows:
        if start_ns < 0 or end_ns < 0:
            found.skipped += 1
        else:
            found.delays_ns.append(end_ns - start_ns)
            found.bounds_ns.append(start_bound_ns + end_bound_ns)


def _by_clock(index: int, converter: Converter, is_shared: bool) -> _ReadEnd:
    def read(columns: Sequence[Column]) -> tuple[Sequence[int], Sequence[int]]:
        times = converter.convert(columns[index], columns if is_shared else ())
        return times.time_ns, times.bound_ns

    return read


def _as_written(index: int, bound_index: int | None, tally: Tally) -> _ReadEnd:
    """For a column of CLOCK_REALTIME nanoseconds, with or without one of bounds."""

    def read(columns: Sequence[Column]) -> tuple[Sequence[int], Sequence[int]]:
        times = columns[index]
        no_bounds = Column(array("Q", bytes(8 * len(times.values))), times.where)
        bounds = no_bounds if bound_index is None else columns[bound_index]
        tally.note(*times.reasons, *bounds.reasons)
        masked = bounds.masked() | times.masked()
        for row, (time_ns, bound_ns) in enumerate(zip(times.values, bounds.values, strict=True)):
            is_time = _LEAST_REALTIME_NS <= time_ns < 2**63 and bound_ns < 2**63
            if not is_time and row not in masked:
                masked[row] = INVALID
                tally.note(f"{times.where(row)}: {time_ns} is not CLOCK_REALTIME in nanoseconds")
        tally.add(bytes(masked.values()))
        return [NO_TIME if i in masked else ns for i, ns in enumerate(times.values)], bounds.values

    return read


def statistics(found: Delays) -> Statistics:
    delays_ns, bounds_ns = sorted(found.delays_ns), sorted(found.bounds_ns)
    pairs = zip(found.delays_ns, found.bounds_ns, strict=False)
    bound_ns = {n: percentile(bounds_ns, PERCENTILES[n]) for n in ("p50", "max") if bounds_ns}
    return Statistics(
        rows=len(delays_ns),
        skipped=found.skipped,
        delay_ns={name: percentile(delays_ns, rank) for name, rank in PERCENTILES.items()},
        bound_ns=bound_ns or None,
        negative=bisect.bisect_left(delays_ns, 0),
        negative_beyond_bound=sum(delay < -bound for delay, bound in pairs) if bounds_ns else None,
        histogram=histogram(delays_ns),
    )


def percentile(ordered: Sequence[int], ten_thousandths: int) -> int:
    """By nearest rank, so that it is a value that was seen."""
    return ordered[max(-(-len(ordered) * ten_thousandths // 10_000), 1) - 1]


def histogram(ordered: Sequence[int]) -> list[Bin]:
    """Even bins of a round width over the middle 98%, and one more for each tail."""
    low, high = percentile(ordered, 100), percentile(ordered, 9900)
    widths = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    width = next(w for w in widths if high // w - low // w < MAX_BINS)
    edges = list(range(low // width * width, high + width + 1, width))
    if ordered[0] < edges[0]:
        edges.insert(0, ordered[0])
    if ordered[-1] >= edges[-1]:
        edges.append(ordered[-1] + 1)
    return [
        Bin(a, b, bisect.bisect_left(ordered, b) - bisect.bisect_left(ordered, a))
        for a, b in pairwise(edges)
    ]
