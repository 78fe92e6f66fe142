"""Finds the step of a column of stamps, which may be coarser than its digits suggest.

A sample is enough. The common divisor of some values is a multiple of that of all, so a sample can
only overstate the step, and with SAMPLE_SIZE different values it practically never does.
"""

import math
from collections.abc import Collection, Iterable
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

SAMPLE_SIZE = 64
#: A step is accepted if there are this many rows, and chance would give it once in so many columns.
_LEAST_ROWS, _ODDS = 3, 10**6
#: A time may have been held in a double as nanoseconds, microseconds, milliseconds or seconds.
_TIME_UNITS = (1, 10**3, 10**6, 10**9)
_DECIMAL_STEPS: list[int] = [10**power for power in range(9, -1, -1)]


class Step(NamedTuple):
    """How far a value may be from the stamp that it stands for, in the clock's counts."""

    #: The values are multiples of this. It may be the clock's own tick.
    grid: int = 0
    #: The spacing of the doubles that they went through.
    rounding: int = 0


def sample_of(values: Iterable[int]) -> list[int]:
    """Return the first SAMPLE_SIZE different values, or all if there are fewer."""
    values, found = iter(values), dict[int, None]()
    while len(found) < SAMPLE_SIZE and (more := dict.fromkeys(islice(values, SAMPLE_SIZE))):
        found |= more
    return list(found)[:SAMPLE_SIZE]


def proven_step(sample: Collection[int], rows: int, counts_time: bool) -> Step:
    """Return the step that the different values of so many rows show beyond chance."""
    if rows < _LEAST_ROWS or not sample:
        return Step()
    divisor = math.gcd(*sample)
    if len(sample) >= _LEAST_ROWS:
        step = _with_rounding(sample, divisor, counts_time)
        if sum(step) ** (len(sample) - 1) >= _ODDS:
            return step
    # Any number divides itself, so a few values can show only a step that is a round number, as
    # when a short log's times all fall in one millisecond. Cycles are not rounded that way.
    decimal = _decimal_part(divisor) if counts_time else 1
    return Step(decimal) if decimal ** len(sample) >= _ODDS else Step()


def possible_step(sample: Collection[int], counts_time: bool) -> Step:
    """Return the coarsest of the usual steps that the values do not rule out."""
    if not sample:
        return Step()
    divisor = math.gcd(*sample)
    return _with_rounding(sample, max(_decimal_part(divisor), divisor & -divisor), counts_time)


def _decimal_part(divisor: int) -> int:
    return next(step for step in _DECIMAL_STEPS if divisor % step == 0)


def _with_rounding(sample: Collection[int], grid: int, counts_time: bool) -> Step:
    most, decimal, rounding = max(sample), _decimal_part(grid), 0
    for unit in _TIME_UNITS if counts_time else (1,):
        spacing = math.ceil(math.ulp(most / unit) * unit)
        # A coarser grid comes back from a double as it went in, so it says nothing about one.
        if spacing > max(rounding, 1) and spacing >= decimal and 2 * spacing > grid:
            rounding = spacing if all(_is_double(v, unit, decimal) for v in sample) else rounding
    if not rounding:
        return Step(grid if grid > 1 else 0)
    # Microseconds that were stored in doubles are no longer exact multiples of a thousand.
    for step in _DECIMAL_STEPS:
        if step > 2 * rounding and all(2 * abs(_remainder(v, step)) <= rounding for v in sample):
            return Step(step, rounding)
    return Step(0, max(rounding, grid))


def _remainder(value: int, step: int) -> int:
    """Return the distance from the nearest multiple of the step."""
    return (value + step // 2) % step - step // 2


def _is_double(value: int, unit: int, last_digit: int) -> bool:
    """Whether a double prints as this value: to its last digit, or in its shortest form, as jq."""
    double = value / unit
    numerator, denominator = double.as_integer_ratio()
    miss = abs(numerator * unit - value * denominator)
    if miss < denominator or 2 * miss <= last_digit * denominator:
        return True
    return value % 10 == 0 and Decimal(repr(double)) * unit == value
