"""Reads the ends of a delay that are times already: a system clock's, or converted ones."""

from collections.abc import Sequence
from functools import partial

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.convert.axes import PHC, Axis
from phcsyncd.convert.meaning import Converted, Part, tell_of_step
from phcsyncd.convert.resolution import ClockFacts, Resolution, Stated
from phcsyncd.convert.tally import Tally
from phcsyncd.formats.added import TIME_SUFFIX
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import Status

_MASK_AS_STATUS = bytes.maketrans(b"\0", bytes([Status.SETTLED]))


class SystemTimes:
    """A column of a system clock's readings. Their only error is their step."""

    def __init__(self, name: str, stated: Stated, tally: Tally) -> None:
        self._stated, self._tally = stated, tally
        say = partial(tell_of_step, tally, name, "")
        self._resolution = Resolution(ClockFacts(True, lambda: 1), stated, say)

    def read(self, column: Column) -> Converted:
        part = Part(column, self._resolution, self._stated)
        return _as_converted(part, bulk.view(bytes(8 * len(column.values)), "Q"), self._tally)


class ConvertedTimes:
    """The times and bounds that `convert` wrote. Another tool may have rounded the times since."""

    def __init__(self, stem: str, stated: Stated, tally: Tally) -> None:
        self._stated, self._tally, self._covered_ns = stated._replace(unit=None), tally, 1
        say = partial(tell_of_step, tally, stem + TIME_SUFFIX, "")
        clock = ClockFacts(True, lambda: self._covered_ns)
        self._resolution = Resolution(clock, self._stated, say)

    def read(self, times: Column, bounds: Column, axes: Sequence[Axis]) -> Converted:
        least_ns = LEAST_DATE_NS if all(axis.has_dates for axis in axes) else 1
        times, bounds = times.for_clock(counts_time=True), bounds.for_clock(counts_time=False)
        mask, bounds_mask = (each.mask or bytes(len(times.values)) for each in (times, bounds))
        outline, of_bounds = bulk.outline(times.values, 0), bulk.outline(bounds.values, 0)
        if not (
            outline.present == mask.count(0)
            and least_ns <= outline.least <= outline.most < 2**63
            and bounds_mask == mask
            and of_bounds.most < 2**63
        ):
            cells = zip(mask, times.values, bounds_mask, bounds.values, strict=True)
            unfit = [
                row
                for row, (masked, time_ns, lacks_bound, bound_ns) in enumerate(cells)
                if not masked
                and (lacks_bound or bound_ns >= 2**63 or not least_ns <= time_ns < 2**63)
            ]
            times = times.without(unfit, "{} is not a time in nanoseconds, or has no bound".format)
        # Only PHC time keeps the step of its stamps, which its bounds cover already.
        is_phc_time = any(axis.timescale == PHC for axis in axes)
        self._covered_ns = 2 * of_bounds.least if is_phc_time else 1
        self._tally.note(*bounds.reasons)
        part = Part(times, self._resolution, self._stated, is_read=True)
        return _as_converted(part, bounds.values, self._tally)


def _as_converted(part: Part, bounds_ns: Integers, tally: Tally) -> Converted:
    """A row with no time has a time of 0."""
    column = part.column
    times = Times(len(column.values))
    times.time_ns.cast("B")[:] = memoryview(column.values).cast("B")
    times.bound_ns.cast("B")[:] = memoryview(bounds_ns).cast("B")
    times.status[:] = (column.mask or bytes(len(times))).translate(_MASK_AS_STATUS)
    tally.note(*column.reasons)
    tally.add(column.mask.translate(None, bytes(1)))
    return Converted(column, times, [(None, part)])
