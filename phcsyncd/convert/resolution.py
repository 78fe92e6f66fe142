"""Works out how much a column's coarse or rounded stamps add to their bounds.

Finds the step of a column of stamps, which may be coarser than its digits suggest.

A sample is enough. The common divisor of some values is a multiple of that of all, so a sample can
only overstate the step, and with SAMPLE_SIZE different values it practically never does.
"""

import math
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import compress, islice
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.errors import InvalidStamp
from phcsyncd.model.bound import ROUNDING_NS
from phcsyncd.model.burst import SERVO_LIMIT_PPB
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import bulk
from phcsyncd.reader.store import Coverage
from phcsyncd.stamps import unpack
from phcsyncd.units import NS_PER_S, UNITS_NS
from phcsyncd.wrap import shortest_step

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
        if step > 2 * rounding and all(2 * abs(shortest_step(v, step)) <= rounding for v in sample):
            return Step(step, rounding)
    return Step(0, max(rounding, grid))


def _is_double(value: int, unit: int, last_digit: int) -> bool:
    """Whether a double prints as this value: to its last digit, or in its shortest form, as jq."""
    double = value / unit
    numerator, denominator = double.as_integer_ratio()
    miss = abs(numerator * unit - value * denominator)
    if miss < denominator or 2 * miss <= last_digit * denominator:
        return True
    return value % 10 == 0 and Decimal(repr(double)) * unit == value


#: A double of today's date in seconds prints with at most this many decimal places.
_PLACES_OF_A_DOUBLE = 7
#: The kernel lets the system clock be slewed by at most one part in so many.
_FASTEST_SLEW_PARTS = 10


class Stated(NamedTuple):
    """What the options say about the stamps. None is an option that was not given."""

    unit: str | None = None
    resolution_ns: int | None = None
    is_packed: bool = False


class ClockFacts(NamedTuple):
    """What must be known of a clock to read its stamps."""

    counts_time: bool
    #: Returns the tick that the clock's own bound already covers.
    tick_ns: Callable[[], int]
    #: None for readings of a system clock, which are not converted.
    coverage: Callable[[], Coverage] | None = None
    #: Converts stamps near a time, if the clock can be asked for more than the user's stamps.
    convert: Callable[[memoryview, int], Times] | None = None


class Sampled(NamedTuple):
    """What one batch of a column shows by itself."""

    step_ns: int
    #: It has too few values to be judged without its neighbours.
    is_small: bool


class Resolution:
    """Follows one column's stamps on one clock, and says how many nanoseconds each bound gains."""

    def __init__(self, clock: ClockFacts, stated: Stated, say: Callable[[str], None]) -> None:
        self.clock, self._stated, self._say = clock, stated, say
        self._unit_ns = UNITS_NS[stated.unit or "ns"] if clock.counts_time else 1
        #: The latest different values, and how many rows have had a time.
        self._recent: list[int] = []
        self._rows = 0
        #: As a segment's. A counter's is looked up when it is first needed.
        self._rate = 1 << RATE_BITS if clock.counts_time else 0

    def observe(self, values: Sequence[int], has_time: bytes) -> Sampled:
        """Take a batch's stamps. One that got no time may be anything, so it is not evidence."""
        rows = has_time.count(1) if 0 in has_time else len(has_time)
        if self._stated.resolution_ns is not None or not rows:
            return Sampled(0, is_small=False)
        samples = [sample_of(compress(values, has_time))]
        is_small = len(samples[0]) < SAMPLE_SIZE
        if not is_small:  # logs that were joined may differ, so look at both ends
            samples.append(sample_of(compress(reversed(values), reversed(has_time))))
        self._recent, self._rows = sample_of([*samples[-1], *self._recent]), self._rows + rows
        return Sampled(max(self._proven_ns(sample, rows) for sample in samples), is_small)

    def is_undecided(self, sampled: Sampled) -> bool:
        """Whether later rows may yet show a step that these are too few to prove."""
        return self.widening_ns(sampled, is_whole=False) > self.widening_ns(sampled, is_whole=True)

    def widening_ns(self, sampled: Sampled, is_whole: bool, has_fractions: bool = False) -> int:
        """Until the whole column has been seen, a step that is still possible counts too.

        Seconds that have fractions are finer than their unit. `of_short_times` gives their step.
        """
        if (stated_ns := self._stated.resolution_ns) is not None:
            return stated_ns if stated_ns > max(self.clock.tick_ns(), 1) else 0
        found_ns = [sampled.step_ns, self._as_ns(Step(1 if has_fractions else self._unit_ns))]
        if sampled.is_small:
            found_ns.append(self._proven_ns(self._recent, self._rows))
            if not is_whole and self._rows < SAMPLE_SIZE:
                steps = (possible_step(s, self.clock.counts_time) for s in self._readings())
                found_ns += map(self._as_ns, steps)
        return max(found_ns)

    def of_short_times(self, column: Column, places: dict[int, int]) -> "array[int]":
        """Return each row's widening for seconds that were written with under nine places."""
        widening_ns = array("q", bytes(8 * len(column.values)))
        if self._stated.resolution_ns is not None or not self.clock.counts_time:
            return widening_ns
        by_places = {count: self._as_ns(Step(10 ** (9 - count))) for count in set(places.values())}
        if _PLACES_OF_A_DOUBLE in by_places:
            spacing_ns = math.ceil(math.ulp(max(column.values) / NS_PER_S) * NS_PER_S)
            by_places[_PLACES_OF_A_DOUBLE] = self._as_ns(Step(0, max(spacing_ns, 100)))
        for row, count in places.items():
            widening_ns[row] = by_places[count]
        if most_ns := max(by_places.values()):
            self._tell("have under nine decimal places", f"up to {most_ns}")
        return widening_ns

    def add_slews(
        self, widening_ns: "array[int]", values: bulk.Integers, since_ns: int, until_ns: int
    ) -> None:
        """Add what a fast slew or a step of the system clock did within each stamp's own step."""
        if not (self.clock.coverage and (most_ns := bulk.outline(widening_ns, 0).most)):
            return
        # One time can stand for all the stamps' own only if they lie well within a wrap.
        near_ns = (since_ns + until_ns) // 2
        is_long = until_ns - since_ns > self.clock.coverage().wrap_ns // 2
        if self._stated.is_packed or is_long or not self.clock.convert:
            for row, own_ns in enumerate(widening_ns):
                widening_ns[row] += own_ns // _FASTEST_SLEW_PARTS
            return
        counts = min((most_ns << RATE_BITS) // max(self._known_rate(), 1), 2**62)
        later = bulk.view(bulk.add_bounds(values, array("Q", [counts]) * len(values)), "Q")
        ends_ns = (
            self.clock.convert(each, near_ns).time_ns for each in (memoryview(values), later)
        )
        rows, lengths, _ = bulk.subtract_times(next(ends_ns), next(ends_ns), widening_ns)
        lengths_ns, usual_ns = bulk.view(lengths, "q"), most_ns + most_ns // 1000 + ROUNDING_NS
        outline = bulk.outline(lengths_ns, 0)
        if outline.least >= -usual_ns and outline.most <= usual_ns:
            return
        for row, length_ns in zip(bulk.view(rows, "I"), lengths_ns, strict=True):
            if widening_ns[row] and abs(length_ns) > usual_ns:
                widening_ns[row] += min(abs(length_ns), 2**62) - most_ns

    def _known_rate(self) -> int:
        if not self._rate and self.clock.coverage:
            self._rate = self.clock.coverage().rate
        return self._rate

    def _readings(self, sample: list[int] | None = None) -> list[list[int]]:
        """A packed stamp may have been rounded before it was packed, or after."""
        readings = [self._recent if sample is None else sample]
        if self._stated.is_packed:
            with suppress(InvalidStamp):
                readings.append(list(map(unpack, readings[0])))
        return readings

    def _proven_ns(self, sample: list[int], rows: int) -> int:
        steps = [proven_step(s, rows, self.clock.counts_time) for s in self._readings(sample)]
        step = max(steps, key=sum)
        if step_ns := self._as_ns(step):
            unit = "ns" if self.clock.counts_time else "counts"
            why = f"are all multiples of {step.grid} {unit}"
            self._tell("have been rounded to doubles" if step.rounding else why, str(step_ns))
        return step_ns

    def _tell(self, why: str, amount: str) -> None:
        self._say(
            f"{why}, so their bounds are {amount} ns wider; "
            "if you know their resolution, give it with --resolution"
        )

    def _as_ns(self, step: Step) -> int:
        if sum(step) <= 1:
            return 0
        rate = self._known_rate()
        is_own_tick = step.grid * rate >> RATE_BITS <= self.clock.tick_ns()
        counts = step.rounding + (0 if is_own_tick else step.grid)
        if not counts or not self.clock.coverage:
            return counts
        # A stamp is under a step from its value, but the two clocks may be steered apart meanwhile.
        most_rate = rate + rate * 2 * SERVO_LIMIT_PPB // NS_PER_S
        widest = max((counts - 1) * most_rate, counts * rate)
        return min(-(-widest >> RATE_BITS), 2**62)
