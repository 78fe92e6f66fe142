"""Reads a column of times in its unit, and refuses those that are dates only in another unit."""

from array import array
from collections.abc import Callable

from phcsyncd.columns import DOTTED, Column, rows_with
from phcsyncd.native import bulk
from phcsyncd.reader.store import Coverage
from phcsyncd.stamps import MAX_STAMP, PLAUSIBLE_DATES_NS
from phcsyncd.units import UNITS_NS

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
#: A value this close to those that a clock is known to have shown may be one of that clock's.
_MARGIN_NS = 86_400 * 10**9


def fitting_unit(value: int) -> str | None:
    """Return the unit in which a number is a plausible date. There is at most one."""
    return next((unit for unit, ns in UNITS_NS.items() if value * ns in PLAUSIBLE_DATES_NS), None)


def as_dates(column: Column, unit: str | None) -> Column:
    """Return a system clock's readings in nanoseconds. One that is no plausible date is invalid."""
    unit = unit or "ns"
    column = _in_ns(column, unit).for_clock(counts_time=True)
    if _are_all_dates(column):
        return column
    mask = column.mask or bytes(len(column.values))
    rows = [row for row in rows_with(0, mask) if column.values[row] not in PLAUSIBLE_DATES_NS]
    return column.without(rows, lambda time_ns: _not_a_date(time_ns // UNITS_NS[unit], unit))


def as_phc_times(column: Column, unit: str | None, coverage: Callable[[], Coverage]) -> Column:
    """Return a PHC's stamps in nanoseconds.

    A PHC need not keep the date, so a stamp need not be one. But a stamp that is a date in another
    unit is invalid unless the clock's own values show that it is in the right one. If the clock
    has shown both readings, only an explicit unit settles it.
    """
    is_stated, unit = unit is not None, unit or "ns"
    column, unit_ns = _in_ns(column, unit), UNITS_NS[unit]
    outline = bulk.outline(column.values, 0)
    least, most = outline.least // unit_ns, outline.most // unit_ns
    rivals_ns = [
        ns
        for ns in UNITS_NS.values()
        if ns != unit_ns
        and least * ns < PLAUSIBLE_DATES_NS.stop
        and most * ns >= PLAUSIBLE_DATES_NS.start
    ]
    if not rivals_ns:
        return column
    shown = [range(e.first - _MARGIN_NS, e.last + _MARGIN_NS) for e in coverage().extents]
    is_all_shown = any(outline.least in span and outline.most in span for span in shown)
    may_be_rival = not is_stated and any(
        least * ns < span.stop and most * ns >= span.start for ns in rivals_ns for span in shown
    )
    if is_all_shown and not may_be_rival:
        return column

    def was_shown(time_ns: int) -> bool:
        return any(time_ns in span for span in shown)

    def is_in_another_unit(time_ns: int) -> bool:
        other = fitting_unit(value := time_ns // unit_ns)
        if other is None or other == unit:
            return False
        return not was_shown(time_ns) or (not is_stated and was_shown(value * UNITS_NS[other]))

    def why(time_ns: int) -> str:
        also = f", or --unit {unit} if it is from before the PHC was set" * was_shown(time_ns)
        return _not_a_date(time_ns // unit_ns, unit) + also

    integers = rows_with(0, column.mask or bytes(len(column.values)))
    return column.without([row for row in integers if is_in_another_unit(column.values[row])], why)


def _in_ns(column: Column, unit: str) -> Column:
    """Multiply the integers by their unit. A number with a dot is always in seconds."""
    if unit == "ns":
        return column
    unit_ns, dotted = UNITS_NS[unit], list(rows_with(DOTTED, column.mask))
    if dotted and unit != "s":
        why = f"a number with a dot is read as seconds, but --unit is {unit}; write whole numbers"
        column, dotted = column.without(dotted, lambda _: why), []
    limit, factors = MAX_STAMP // unit_ns, [unit_ns] * len(column.values)
    for row in dotted:
        factors[row] = 1
    if bulk.outline(column.values, 0).most > limit:
        rows = [row for row, value in enumerate(column.values) if value * factors[row] > MAX_STAMP]
        column = column.without(rows, lambda value: _not_a_date(value, unit))
    return column._replace(values=array("Q", map(int.__mul__, column.values, factors)))


def _are_all_dates(column: Column) -> bool:
    outline = bulk.outline(column.values, 0)
    return (
        outline.present == (column.mask.count(0) if column.mask else len(column.values))
        and outline.least in PLAUSIBLE_DATES_NS
        and outline.most in PLAUSIBLE_DATES_NS
    )


def _not_a_date(value: int, unit: str) -> str:
    text = f"{value} is not a plausible date in {_UNIT_NAMES[unit]} since 1970"
    if (other := fitting_unit(value)) and other != unit:
        return f"{text}, but it is one in {_UNIT_NAMES[other]}; give --unit {other}"
    return f"{text}, and no other unit fits it; check the column and its clock"
