"""Reads stamps in their unit, and works out how much their coarseness adds to their bounds.

A stamp in a file may be less precise than the clock that made it. It may have been written in
microseconds, cut to a few decimal places, or passed through a double. The true stamp is then up to
one quantum away from the value. The quantum is the column's quantisation interval: the spacing of
the values that the column can hold. Each bound is widened by that quantum, so that it still holds.

Unless --resolution states the quantum, it is found from a sample of the column. The greatest common
divisor of some values is a multiple of that of all the values, so a sample can only overstate the
quantum. With SAMPLE_SIZE different values it practically never does.

`ScaledStamps` applies all this to one batch, and `Resolution` carries the evidence from one batch
to the next.
"""

import math
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import compress, islice
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import DOTTED, Column, rows_with
from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.locations import RECORDED_SYSTEM_CLOCKS, SystemClock
from phcsyncd.model.bound import ROUNDING_NS
from phcsyncd.model.burst import CARRY_COUNTS, SERVO_LIMIT_PPB
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader import lookup
from phcsyncd.reader.store import Coverage, Store, counts_time, coverage_of, system_clock_of
from phcsyncd.stamps import PLAUSIBLE_DATES_NS, unpack
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY, NS_PER_S, UNIT_DECIMAL_PLACES, UNITS_NS, format_iso
from phcsyncd.wrap import shortest_step

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
#: A value within a day of those that a clock is recorded to have shown may be that clock's.
_MARGIN_NS = 86_400 * 10**9
#: How many different values are enough to show a column's quantum.
SAMPLE_SIZE = 64
#: A quantum is accepted only if there are at least `_MIN_ROWS` rows, and chance would produce it in
#: no more than one column in `_ODDS`.
_MIN_ROWS, _ODDS = 3, 10**6
#: The units, in nanoseconds, in which a time may have been held in a double.
_TIME_UNITS = (1, 10**3, 10**6, 10**9)
_DECIMAL_QUANTA: list[int] = [10**power for power in range(9, -1, -1)]
#: A double of today's date in seconds prints with at most this many decimal places.
_PLACES_OF_A_DOUBLE = 7
#: The kernel lets the system clock be slewed by at most one part in this many.
_FASTEST_SLEW_PARTS = 10
#: A table for `bytes.translate`, which maps a status to 1 if its answer has a time.
_HAS_TIME = bytes(0 < status <= Status.STEPPED for status in range(256))


class StampFormat(NamedTuple):
    """The values of --unit, --resolution and --packed. None is an option that was not given."""

    unit: str | None = None
    resolution_ns: int | None = None
    is_packed: bool = False


class ClockFacts(NamedTuple):
    """What must be known about a clock in order to read its stamps."""

    #: Whether its stamps are nanoseconds, as a PHC's are, and not cycles.
    counts_time: bool
    #: Returns the length of the clock's tick, which its bounds already cover: `Store.tick_ns`.
    tick_ns: Callable[[], int]
    #: Returns what the clock's store holds, usually by `coverage_of`. It is None for a system
    #: clock's readings, which are not converted.
    coverage: Callable[[], Coverage] | None = None
    #: `lookup.convert` on the clock's store, which converts stamps to their candidates nearest to a
    #: time. It is None if there is no store to ask.
    convert: Callable[[memoryview, int], Times] | None = None
    system_clock: SystemClock | None = None


def clock_facts(store: Store) -> ClockFacts:
    """Return the facts about a store's clock."""
    return ClockFacts(
        counts_time(store),
        store.tick_ns,
        partial(coverage_of, store),
        partial(lookup.convert, store),
        system_clock_of(store),
    )


def check_unit(stamp_format: StampFormat, any_counts_time: bool) -> None:
    """Refuse a --unit other than ns, unless some column holds plain times that it can apply to."""
    if stamp_format.unit not in (None, "ns") and (stamp_format.is_packed or not any_counts_time):
        what = "packed stamps" if stamp_format.is_packed else "a counter's cycles"
        raise Error(f"--unit is for times, such as a PHC's, and these are {what}; leave it out")


# Units

#: A number of nanoseconds below this may be a time since the boot.
_LONGEST_UPTIME_NS = 3650 * NS_PER_DAY


def _fitting_unit(value: int) -> str | None:
    """Return the unit in which a number is a plausible date, if any. At most one unit fits."""
    return next((unit for unit, ns in UNITS_NS.items() if value * ns in PLAUSIBLE_DATES_NS), None)


def _as_dates(column: Column, unit: str) -> Column:
    """Return a system clock's readings, in nanoseconds, with implausible dates made invalid."""
    plain = column.for_clock(counts_time=True)
    if _are_all_dates(plain):
        return plain
    mask = column.mask or bytes(len(column.values))
    whole, dotted = (
        [row for row in rows_with(byte, mask) if column.values[row] not in PLAUSIBLE_DATES_NS]
        for byte in (0, DOTTED)
    )
    plain = plain.with_invalid_rows(whole, lambda ns: _not_a_date(ns // UNITS_NS[unit], unit))
    why = "is not a plausible date, from 2015 to 2099; check the column and its clock"
    return plain.with_invalid_rows(dotted, lambda ns: f"{format_iso(ns)}Z {why}")


def _as_phc_times(column: Column, unit: str | None, coverage: Callable[[], Coverage]) -> Column:
    """Return a PHC's stamps, in nanoseconds, with those that had the wrong unit made invalid.

    A PHC need not keep the date, so its stamps need not be plausible dates. But a value that would
    be a date in another unit is suspect, and is accepted only if the PHC is recorded to have shown
    about that value. If the PHC has shown the value as read in either unit, only an explicit --unit
    decides.
    """
    is_stated, unit = unit is not None, unit or "ns"
    unit_ns = UNITS_NS[unit]
    stats = bulk.column_statistics(column.values, 0)
    least, most = stats.least // unit_ns, stats.most // unit_ns
    other_units_ns = [
        ns
        for ns in UNITS_NS.values()
        if ns != unit_ns
        and least * ns < PLAUSIBLE_DATES_NS.stop
        and most * ns >= PLAUSIBLE_DATES_NS.start
    ]
    if not other_units_ns:
        return column
    recorded = [range(e.first - _MARGIN_NS, e.last + _MARGIN_NS) for e in coverage().extents]
    is_all_recorded = any(stats.least in span and stats.most in span for span in recorded)
    may_be_other_unit = not is_stated and any(
        least * ns < span.stop and most * ns >= span.start
        for ns in other_units_ns
        for span in recorded
    )
    if is_all_recorded and not may_be_other_unit:
        return column

    def was_recorded(time_ns: int) -> bool:
        return any(time_ns in span for span in recorded)

    def is_in_another_unit(time_ns: int) -> bool:
        other = _fitting_unit(value := time_ns // unit_ns)
        if other is None or other == unit:
            return False
        return not was_recorded(time_ns) or (
            not is_stated and was_recorded(value * UNITS_NS[other])
        )

    def why(time_ns: int) -> str:
        also = f", or --unit {unit} if it is from before the PHC was set" * was_recorded(time_ns)
        return _not_a_date(time_ns // unit_ns, unit) + also

    integers = rows_with(0, column.mask or bytes(len(column.values)))
    return column.with_invalid_rows(
        [row for row in integers if is_in_another_unit(column.values[row])], why
    )


def _as_uptimes(column: Column, unit: str | None, coverage: Callable[[], Coverage]) -> Column:
    """Return a monotonic clock's stamps, with those that may not be nanoseconds made invalid.

    Such a stamp is no date, so its size does not show its unit: microseconds, read as nanoseconds,
    look like a stamp from just after the boot. So if the clock is recorded to have shown a whole
    number in another unit, only an explicit --unit decides.
    """
    stats = bulk.column_statistics(column.values, 0)
    if unit or not stats.present:
        return column
    recorded = coverage()
    ahead_ns = recorded.holdover_ns * recorded.is_live
    suspects = [
        (range(max(extent.first // ns, 1), (extent.last + ahead_ns) // ns + 1), other)
        for other, ns in UNITS_NS.items()
        for extent in recorded.extents
        if ns > 1 and stats.least * ns <= extent.last + ahead_ns
    ]

    def other_unit(value: int) -> str:
        return next((other for values, other in suspects if value in values), "")

    def why(value: int) -> str:
        other = other_unit(value)
        return (
            f"{value} is a time that the clock showed in {_UNIT_NAMES[other]}; "
            f"give --unit {other}, or --unit ns if it is from just after the boot"
        )

    integers = rows_with(0, column.mask or bytes(len(column.values))) if suspects else ()
    rows = [row for row in integers if other_unit(column.values[row])]
    return column.with_invalid_rows(rows, why) if rows else column


def _in_ns(column: Column, unit: str) -> Column:
    """Multiply a column's whole numbers by their unit, and make invalid any that would overflow.

    A date, or a number with a dot, which is always in seconds, became nanoseconds when it was
    parsed.
    """
    if unit == "ns":
        return column
    if unit != "s":
        column = column.without_seconds(
            f"a number with a dot is read as seconds, but --unit is {unit}; write whole numbers"
        )

    def why_too_large(value: int) -> str:
        if _fitting_unit(value):
            return _not_a_date(value, unit)
        return (
            f"{value} is too large to be {_UNIT_NAMES[unit]}; --unit applies to every column of "
            "times, so convert a column in another unit by itself first"
        )

    return column.in_ns(UNITS_NS[unit], is_packed=False, why=why_too_large)


def _are_all_dates(column: Column) -> bool:
    """Return whether every valid cell of a column is a plausible date in nanoseconds."""
    stats = bulk.column_statistics(column.values, 0)
    return (
        stats.present == (column.mask.count(0) if column.mask else len(column.values))
        and stats.least in PLAUSIBLE_DATES_NS
        and stats.most in PLAUSIBLE_DATES_NS
    )


def _not_a_date(value: int, unit: str) -> str:
    """Return the message for a value that is no date in its unit, naming any unit that fits."""
    text = f"{value} is not a plausible date in {_UNIT_NAMES[unit]} since 1970"
    if (other := _fitting_unit(value)) and other != unit:
        return f"{text}, but it is one in {_UNIT_NAMES[other]}; give --unit {other}"
    hint = ", which may be monotonic" * (0 < value * UNITS_NS[unit] < _LONGEST_UPTIME_NS)
    return f"{text}, and no other unit fits it; check the column and its clock{hint}"


# Finding the quantum of a sample


class Quantum(NamedTuple):
    """How far a value may be from the stamp that it stands for, in the clock's counts.

    The distance is at most the sum of the two fields. A field is 0 if it does not apply.
    """

    #: All the values are multiples of this. It may be just the clock's own tick.
    grid: int = 0
    #: The spacing of doubles at this magnitude, if the values have been through doubles.
    rounding: int = 0


def _sample_of(values: Iterable[int]) -> list[int]:
    """Return the first SAMPLE_SIZE different values, or all if there are fewer."""
    values, found = iter(values), dict[int, None]()
    while len(found) < SAMPLE_SIZE and (more := dict.fromkeys(islice(values, SAMPLE_SIZE))):
        found |= more
    return list(found)[:SAMPLE_SIZE]


def proven_quantum(sample: Collection[int], rows: int, counts_time: bool) -> Quantum:
    """Return the quantum that a sample shows beyond reasonable chance.

    `sample` has the different values among `rows` rows. The chance that n arbitrary values fit some
    quantum q is taken as 1 in q to the power of n - 1.
    """
    if rows < _MIN_ROWS or not sample:
        return Quantum()
    divisor = math.gcd(*sample)
    if len(sample) >= _MIN_ROWS:
        quantum = _with_rounding(sample, divisor, counts_time)
        if sum(quantum) ** (len(sample) - 1) >= _ODDS:
            return quantum
    # Any number divides itself, so a few values can show only a quantum that is a power of ten, as
    # when all the times of a short log fall in one millisecond. Cycle counts are not rounded in
    # that way.
    decimal = _decimal_part(divisor) if counts_time else 1
    return Quantum(decimal) if decimal ** len(sample) >= _ODDS else Quantum()


def _possible_quantum(sample: Collection[int], counts_time: bool) -> Quantum:
    """Return the coarsest quantum, a power of ten or of two, that the values do not rule out."""
    if not sample:
        return Quantum()
    divisor = math.gcd(*sample)
    return _with_rounding(sample, max(_decimal_part(divisor), divisor & -divisor), counts_time)


def _decimal_part(divisor: int) -> int:
    """Return the largest power of ten, up to a second's nanoseconds, that divides a number."""
    return next(quantum for quantum in _DECIMAL_QUANTA if divisor % quantum == 0)


def _with_rounding(sample: Collection[int], grid: int, counts_time: bool) -> Quantum:
    """Return the quantum of values that are multiples of `grid`, allowing for rounding to doubles.

    The values count as rounded if every one of them is a double in some unit of time, and doubles
    of that size are more than one count apart.
    """
    most, decimal, rounding = max(sample), _decimal_part(grid), 0
    for unit in _TIME_UNITS if counts_time else (1,):
        spacing = math.ceil(math.ulp(most / unit) * unit)
        # Values on a grid much coarser than the doubles' spacing survive a double unchanged, so
        # they are no evidence of rounding.
        if spacing > max(rounding, 1) and spacing >= decimal and 2 * spacing > grid:
            rounding = spacing if all(_is_double(v, unit, decimal) for v in sample) else rounding
    if not rounding:
        return Quantum(grid if grid > 1 else 0)
    # Whole microseconds that went through doubles are only close to multiples of 1000, so look for
    # a decimal grid within the rounding.
    for quantum in _DECIMAL_QUANTA:
        if quantum > 2 * rounding and all(
            2 * abs(shortest_step(v, quantum)) <= rounding for v in sample
        ):
            return Quantum(quantum, rounding)
    return Quantum(rounding=max(rounding, grid))


def _is_double(value: int, unit: int, last_digit: int) -> bool:
    """Return whether `value` could be the printed form of a double that counts in `unit`.

    The double may have been printed to the place value `last_digit`, or in its shortest form, as jq
    does.
    """
    double = value / unit
    numerator, denominator = double.as_integer_ratio()
    miss = abs(numerator * unit - value * denominator)
    if miss < denominator or 2 * miss <= last_digit * denominator:
        return True
    return value % 10 == 0 and Decimal(repr(double)) * unit == value


# Widening the bounds


class BatchEvidence(NamedTuple):
    """What one batch of a column shows about the column's quantum."""

    #: The widening that the batch proves to be needed, or 0.
    quantum_ns: int
    #: Whether the batch has too few different values to be judged without other batches.
    is_small: bool


class Resolution:
    """Tracks the quantum of one column's stamps on one clock, and how it widens their bounds."""

    def __init__(
        self,
        clock: ClockFacts,
        stamp_format: StampFormat,
        column_name: str | None = None,
        clock_name: str = "",
    ) -> None:
        """Start with no evidence. The names, if given, are used only in the warning."""
        self.clock, self._format = clock, stamp_format
        self.column_name, self._clock_name = column_name, clock_name
        #: Tells the user that the bounds were widened, and why. Only the first reason is kept.
        self.warning = ""
        self._unit_ns = UNITS_NS[stamp_format.unit or "ns"] if clock.counts_time else 1
        #: The latest different values, and how many rows have got a time so far.
        self._recent: list[int] = []
        self._rows = 0
        #: Nanoseconds per count, shifted left by RATE_BITS. For a cycle counter it is 0 until it is
        #: first needed.
        self._rate = 1 << RATE_BITS if clock.counts_time else 0
        #: Whether the clock's stamps may lack their carry, or None until that has been looked up.
        self._may_lack_carry: bool | None = None

    def observe(self, values: Sequence[int], has_time: bytes) -> BatchEvidence:
        """Sample a batch's values, and return what they show.

        `has_time` is 1 for each value that got a time. The other values may be garbage, so they are
        ignored.
        """
        rows = has_time.count(1) if 0 in has_time else len(has_time)
        if self._format.resolution_ns is not None or not rows:
            return BatchEvidence(quantum_ns=0, is_small=False)
        samples = [_sample_of(compress(values, has_time))]
        is_small = len(samples[0]) < SAMPLE_SIZE
        if not is_small:  # concatenated logs may differ in quantum, so sample both ends
            samples.append(_sample_of(compress(reversed(values), reversed(has_time))))
        self._recent, self._rows = _sample_of([*samples[-1], *self._recent]), self._rows + rows
        return BatchEvidence(
            max(self._proven_widening_ns(sample, rows) for sample in samples), is_small
        )

    def is_undecided(self, evidence: BatchEvidence) -> bool:
        """Return whether later rows could still change how much this batch is widened."""
        return self.widening_ns(evidence, has_table_ended=False) > self.widening_ns(
            evidence, has_table_ended=True
        )

    def widening_ns(
        self, evidence: BatchEvidence, has_table_ended: bool, has_fractions: bool = False
    ) -> int:
        """Return how much to add to each bound of a batch.

        `has_table_ended` says that no more rows will come. Until then, a small batch is also
        widened by any quantum that is still possible.

        `has_fractions` says that the values are times with decimal places, and so are finer than
        their unit. `widening_for_decimals_ns` gives the quantum of those.
        """
        if (stated_ns := self._format.resolution_ns) is not None:
            is_coarse = stated_ns > max(self.clock.tick_ns(), 1)
            return stated_ns + self._as_ns(Quantum(self._carry_counts() or 1)) if is_coarse else 0
        found_ns = [
            evidence.quantum_ns,
            self._as_ns(Quantum(1 if has_fractions else self._unit_ns)),
        ]
        if evidence.is_small:
            found_ns.append(self._proven_widening_ns(self._recent, self._rows))
            if not has_table_ended and self._rows < SAMPLE_SIZE:
                quanta = (
                    _possible_quantum(s, self.clock.counts_time) for s in self._interpretations()
                )
                found_ns += map(self._as_ns, quanta)
        return max(found_ns)

    def widening_for_decimals_ns(self, column: Column, places: dict[int, int]) -> dict[int, int]:
        """Return the widening for each mask, for times written with under nine decimal places.

        `places` has the number of decimal places that each mask stands for. Seven places may be a
        printed double, whose spacing is coarser than its last digit.
        """
        if self._format.resolution_ns is not None:
            return {}
        widening_ns = {}
        for byte, count in places.items():
            quantum = Quantum(10 ** (9 - count))
            if count == _PLACES_OF_A_DOUBLE:
                most_s = bulk.column_statistics(column.values, 0).most / NS_PER_S
                quantum = Quantum(rounding=max(math.ceil(math.ulp(most_s) * NS_PER_S), 100))
            if own_ns := self._as_ns(quantum):
                widening_ns[byte] = own_ns
        if widening_ns:
            most_ns = max(widening_ns.values())
            self._set_warning("have under nine decimal places", f"up to {most_ns}")
        return widening_ns

    def must_assume_fastest_slew(self, span_ns: int) -> bool:
        """Return whether the clock may be slewed, but `add_slews` can't check a batch this long.

        The middle time selects the right wrap for every stamp only if the batch spans under half a
        wrap.
        """
        if not self.clock.coverage:
            return False
        is_long = span_ns > self.clock.coverage().wrap_ns // 2
        return self._format.is_packed or is_long or not self.clock.convert

    def add_slews(self, widening_ns: Integers, values: Integers, near_ns: int) -> None:
        """Widen further where the system clock was slewed fast or stepped within a quantum.

        The usual widening assumes that a quantum of the stamp is about as long on the system clock.
        To check that, each stamp is converted again one quantum later, and any excess is added to
        `widening_ns` in place. `near_ns` is the middle of the batch's times.
        """
        if not (self.clock.convert and (most_ns := bulk.column_statistics(widening_ns, 0).most)):
            return
        counts = min((most_ns << RATE_BITS) // max(self._known_rate(), 1), 2**62)
        later = bulk.view(bulk.add_bounds(values, array("Q", [counts]) * len(values)), "Q")
        ends_ns = (
            self.clock.convert(each, near_ns).time_ns for each in (memoryview(values), later)
        )
        rows, lengths, _ = bulk.subtract_times(next(ends_ns), next(ends_ns), widening_ns)
        lengths_ns, usual_ns = bulk.view(lengths, "q"), most_ns + most_ns // 1000 + ROUNDING_NS
        stats = bulk.column_statistics(lengths_ns, 0)
        if stats.least >= -usual_ns and stats.most <= usual_ns:
            return
        for row, length_ns in zip(bulk.view(rows, "I"), lengths_ns, strict=True):
            if widening_ns[row] and abs(length_ns) > usual_ns:
                widening_ns[row] += min(abs(length_ns), 2**62) - most_ns

    def _known_rate(self) -> int:
        """Return the clock's rate, and look it up if this is the first use."""
        if not self._rate and self.clock.coverage:
            self._rate = self.clock.coverage().rate
        return self._rate

    def _carry_counts(self) -> int:
        """Return the most by which one of the clock's stamps may be early for lack of its carry.

        Only low bits of zero mark such a stamp. Rounding can hide them, and any stamp may then be
        one.
        """
        if self._may_lack_carry is None:
            coverage = None if self.clock.counts_time else self.clock.coverage
            self._may_lack_carry = bool(coverage and coverage().may_lack_carry)
        return CARRY_COUNTS * self._may_lack_carry

    def _interpretations(self, sample: list[int] | None = None) -> list[list[int]]:
        """Return a sample, by default the latest, both as written and unpacked if it is packed.

        A packed stamp may have been rounded before it was packed, or after.
        """
        interpretations = [self._recent if sample is None else sample]
        if self._format.is_packed:
            with suppress(InvalidStamp):
                interpretations.append(list(map(unpack, interpretations[0])))
        return interpretations

    def _proven_widening_ns(self, sample: list[int], rows: int) -> int:
        """Return the widening that a sample proves to be needed, and set the warning if any is."""
        quanta = [
            proven_quantum(s, rows, self.clock.counts_time) for s in self._interpretations(sample)
        ]
        quantum = max(quanta, key=sum)
        if quantum_ns := self._as_ns(quantum):
            unit = "ns" if self.clock.counts_time else "counts"
            why = f"are all multiples of {quantum.grid} {unit}"
            self._set_warning(
                "have been rounded to doubles" if quantum.rounding else why, str(quantum_ns)
            )
        return quantum_ns

    def _set_warning(self, why: str, amount: str) -> None:
        """Set the warning that the bounds were widened, unless there is one already."""
        column = "" if self.column_name is None else f" of {self.column_name!r:.64}"
        clock = self._clock_name and f" on {self._clock_name}"
        self.warning = self.warning or (
            f"the stamps{column}{clock} {why}, so their bounds are {amount} ns wider; "
            "if you know their resolution, give it with --resolution"
        )

    def _as_ns(self, quantum: Quantum) -> int:
        """Return the most nanoseconds of system time that a quantum can amount to.

        A grid that is no coarser than the clock's tick adds nothing, since the bounds already cover
        the tick.
        """
        if sum(quantum) <= 1:
            return 0
        rate = self._known_rate()
        is_own_tick = quantum.grid * rate >> RATE_BITS <= self.clock.tick_ns()
        counts = quantum.rounding + (0 if is_own_tick else quantum.grid)
        if not counts or not self.clock.coverage:
            return counts
        if quantum.grid.bit_count() > 1:  # Rounding to a power of two keeps low bits of zero.
            counts += self._carry_counts()
        # A stamp is less than one quantum from its value, but the two clocks may be steered in
        # opposite directions during that quantum.
        most_rate = rate + rate * 2 * SERVO_LIMIT_PPB // NS_PER_S
        widest = max((counts - 1) * most_rate, counts * rate)
        return min(-(-widest >> RATE_BITS), 2**62)


class ScaledStamps:
    """A batch's stamps in one column and on one clock, scaled to nanoseconds if they are times.

    Convert `column`, pass the answers' statuses to `observe`, and then ask for `widening_ns`.
    """

    def __init__(
        self,
        column: Column,
        resolution: Resolution | None,
        stamp_format: StampFormat,
        is_in_ns: bool = False,
    ) -> None:
        """Scale the column by --unit, and mark as invalid the values that are not in that unit.

        The column is left as it is in four cases: the rows have no clock (`resolution` is None),
        the clock counts cycles, the stamps are packed, or `is_in_ns` says that they are nanoseconds
        already.
        """
        self.resolution, self._evidence = resolution, BatchEvidence(quantum_ns=0, is_small=False)
        #: The widening for having under nine decimal places, by a row's byte in `_written_mask`.
        self._decimals_widening_ns: dict[int, int] = {}
        self.column, self._written_mask = column, b""
        if not (resolution and resolution.clock.counts_time) or stamp_format.is_packed or is_in_ns:
            return
        unit = stamp_format.unit or "ns"
        column = _in_ns(column, unit)
        if coverage := resolution.clock.coverage:
            is_uptime = resolution.clock.system_clock in RECORDED_SYSTEM_CLOCKS
            in_unit = _as_uptimes if is_uptime else _as_phc_times
            self.column = in_unit(column.with_short_times(), stamp_format.unit, coverage)
        else:  # Only the system clock has no coverage, because its readings are not converted.
            self.column = _as_dates(column.with_short_times(), unit)
        if places := column.places():
            self._written_mask = column.mask
            if 0 in column.mask:
                places[0] = UNIT_DECIMAL_PLACES[unit]
            self._decimals_widening_ns = resolution.widening_for_decimals_ns(self.column, places)

    def observe(self, statuses: bytes) -> None:
        """Gather evidence of the column's quantum from the stamps that got a time."""
        if self.resolution:
            is_uniform = statuses == statuses[:1] * len(statuses)  # which is quicker to translate
            has_time = (statuses[:1] if is_uniform else statuses).translate(_HAS_TIME)
            has_time *= len(statuses) if is_uniform else 1
            self._evidence = self.resolution.observe(self.column.values, has_time)

    @property
    def quantum_ns(self) -> int:
        """Return the widening that the stamps so far have proven to be needed, apart from slews."""
        resolution = self.resolution
        return resolution.widening_ns(self._evidence, has_table_ended=True) if resolution else 0

    @property
    def is_undecided(self) -> bool:
        """Return whether later rows could still change the widening of these stamps."""
        return bool(self.resolution and self.resolution.is_undecided(self._evidence))

    def widening_ns(self, has_table_ended: bool, times: Times) -> "Integers | None":
        """Return how much to add to each stamp's bound, or None if that is nothing for all.

        `times` has the answers for the whole column of the batch, including the rows on other
        clocks.
        """
        if not self.resolution:
            return None
        has_fractions = bool(self._written_mask)
        common_ns = self.resolution.widening_ns(self._evidence, has_table_ended, has_fractions)
        if not (common_ns or self._decimals_widening_ns):
            return None
        timed = bulk.column_statistics(times.time_ns, NO_TIME)
        is_assumed = self.resolution.must_assume_fastest_slew(timed.most - timed.least)

        def total_ns(own_ns: int) -> int:
            most_ns = max(common_ns, own_ns)
            return most_ns + most_ns // _FASTEST_SLEW_PARTS * is_assumed

        widening_ns: Integers = array("q", [total_ns(0)]) * len(self.column.values)
        if self._decimals_widening_ns:
            by_mask_ns = array("q", [total_ns(0)]) * 256
            for byte, own_ns in self._decimals_widening_ns.items():
                by_mask_ns[byte] = total_ns(own_ns)
            # Encoding as UTF-32 widens each byte to a uint32, with no loop in Python.
            indices = self._written_mask.decode("latin-1").encode("utf-32-le")
            widening_ns = bulk.take(by_mask_ns, bulk.view(indices, "I"))
        if timed.present and not is_assumed:
            near_ns = (timed.least + timed.most) // 2
            self.resolution.add_slews(widening_ns, self.column.values, near_ns)
        return widening_ns
