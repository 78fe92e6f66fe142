"""Works out why stamps are `out_of_range` or `unaligned`. A conversion only says that they are.

Where a stamp that got no time lies, against what is kept: before, between or after.
"""

import bisect
import re
from array import array
from collections.abc import Callable
from functools import cache, partial
from itertools import chain, pairwise, starmap
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.model.gaps import LATEST_NS, PHC_OFFSET_NS
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import TimeWindow
from phcsyncd.reader import lookup
from phcsyncd.reader.store import Coverage, Extent, Store, coverage_of
from phcsyncd.status import ADVICE, CAUSE_ADVICE, Cause, Status

#: No stamp is from the future. So on a live counter that has wrapped, one is called that only if
#: it is this many times nearer to the present than to what is kept.
_FUTURE_ODDS = 4


class Zones:
    """Stamps that lie together share a cause, so it is worked out once for each zone of them."""

    #: No zone is more than this share of a wrap, so that two wraps of a value are told apart.
    _PER_WRAP = 64

    def __init__(self, coverage: Coverage) -> None:
        self.coverage, self.wrap, self.can_wrap = coverage, coverage.wrap, coverage.can_wrap
        ends = sorted(n % self.wrap for e in coverage.extents for n in (e.first, e.last + 1))
        middles = [(a + b) // 2 for a, b in pairwise(ends)]
        self._cuts = sorted([*ends, *middles, *range(0, self.wrap, self.wrap // self._PER_WRAP)])
        self._starts_ns = [extent.first_ns for extent in coverage.extents]
        self._zone_ns = coverage.wrap_ns // self._PER_WRAP + 1
        self._causes: dict[tuple[int, ...], Cause] = {}
        self._holders: dict[int, list[Extent]] = {}

    def is_held(self, stamp: int) -> bool:
        return bool(self._holders_of(stamp))

    def cause(self, stamp: int, near_ns: int | None, is_trusted: bool) -> Cause:
        """A trusted `near_ns` is a neighbour's time, and not the user's guess."""
        key: tuple[int, ...] = (bisect.bisect(self._cuts, stamp % self.wrap),)
        if near_ns is not None:
            key += (near_ns // self._zone_ns, bisect.bisect(self._starts_ns, near_ns), is_trusted)
        if key not in self._causes:
            if not self.coverage.extents:
                self._causes[key] = Cause.UNWATCHED
            elif near_ns is None:
                self._causes[key] = _by_value(self.coverage, stamp, self._holders_of(stamp))
            else:
                holders = self._holders_of(stamp)
                self._causes[key] = _by_time(self.coverage, stamp, holders, near_ns, is_trusted)
        return self._causes[key]

    def _holders_of(self, stamp: int) -> list[Extent]:
        zone, coverage = bisect.bisect(self._cuts, stamp % self.wrap), self.coverage
        if zone not in self._holders:
            self._holders[zone] = [e for e in coverage.extents if coverage.holds(e, stamp)]
        return self._holders[zone]


def _past_the_end(coverage: Coverage) -> Cause:
    return Cause.FUTURE if coverage.is_live else Cause.AFTER_END


def _held_without_time(coverage: Coverage) -> Cause:
    """A history that was opened with a window also holds stamps that it must not answer."""
    is_whole = coverage.since_ns <= coverage.first_ns and coverage.last_ns <= coverage.until_ns
    return Cause.DAMAGED if is_whole else Cause.BEYOND_WITHIN


def _by_value(coverage: Coverage, stamp: int, holders: list[Extent]) -> Cause:
    """With no time to go by, the nearest end of what is kept tells the most."""
    extents = coverage.extents
    if holders and not coverage.is_live:
        return _held_without_time(coverage)
    if holders:
        return Cause.FUTURE if holders[-1].is_open else Cause.UNWATCHED
    turn = coverage.wrap if coverage.can_wrap else 2 * coverage.wrap
    past, left = min(((stamp - e.last) % turn, -i) for i, e in enumerate(extents))
    short, right = min(((e.first - stamp) % turn, i) for i, e in enumerate(extents))
    is_last = -left == len(extents) - 1
    if is_last and coverage.is_live and coverage.has_wrapped():
        past *= _FUTURE_ODDS
    if past <= short:
        return _past_the_end(coverage) if is_last else Cause.UNWATCHED
    return Cause.UNWATCHED if right else Cause.TOO_OLD


def _by_time(
    coverage: Coverage, stamp: int, holders: list[Extent], near_ns: int, is_trusted: bool
) -> Cause:
    """Reckon the stamp's time from what is kept nearest to `near_ns`."""
    if holders and not coverage.can_wrap:
        return _by_value(coverage, stamp, holders)
    nearest = min(coverage.extents, key=lambda e: max(e.first_ns - near_ns, near_ns - e.last_ns))
    position = nearest.first + ((near_ns - nearest.first_ns) << RATE_BITS) // (coverage.rate or 1)
    position += coverage.step(position, stamp)
    if position > nearest.last:
        time_ns = nearest.last_ns + coverage.as_ns(position - nearest.last) + 1
    else:
        time_ns = min(nearest.first_ns + coverage.as_ns(position - nearest.first), nearest.last_ns)
    if any(e.first_ns <= time_ns <= e.last_ns for e in holders) and not coverage.is_live:
        return _held_without_time(coverage)
    if coverage.first_ns <= time_ns <= coverage.last_ns:
        return Cause.UNWATCHED
    if holders and not is_trusted:
        return Cause.HALF_WRAP
    if coverage.is_live and not is_trusted and near_ns < coverage.first_ns:
        return Cause.TOO_OLD  # in an earlier boot, the counter may have been further on than now
    return Cause.TOO_OLD if time_ns < coverage.first_ns else _past_the_end(coverage)


#: Not written with +, as `re` is quick only to find a pattern that begins with a plain byte.
_OUT_OF_RANGE_ROWS = re.compile(re.escape(bytes([Status.OUT_OF_RANGE])) * 2 + b"*")
_TOP_BYTE = 1 << 56


class Question(NamedTuple):
    """What was asked, beside the stamps."""

    #: None is the store's own.
    window: TimeWindow | None = None
    to: str = "realtime"
    #: The window was worked out from the stamps around these, and not stated.
    is_followed: bool = False


class Answers(NamedTuple):
    #: As they were asked for.
    times: Times
    #: On CLOCK_REALTIME.
    plain: Times


def explain(cause: Cause, stamp: int) -> str:
    """The cause and its cure."""
    swapped = int.from_bytes(stamp.to_bytes(8, "big"), "little")
    return CAUSE_ADVICE[cause].format(swapped=swapped)


class Diagnosis:
    """Gives the causes for one clock's stamps."""

    def __init__(
        self,
        get_coverage: Callable[[], Coverage],
        convert: Callable[[memoryview, TimeWindow | None], Times],
    ) -> None:
        self._get_coverage, self._convert = get_coverage, convert
        self._zones: Zones | None = None

    @classmethod
    def over(cls, store: Store, get_coverage: Callable[[], Coverage] | None = None) -> "Diagnosis":
        return cls(get_coverage or partial(coverage_of, store), partial(lookup.convert_in, store))

    def causes(self, stamps: memoryview, answers: Answers, question: Question) -> bytearray:
        """Return a Cause for each stamp that is out of range, and 0 for any other."""
        causes, plain_ns = bytearray(len(stamps)), answers.plain.time_ns
        runs = [run.span() for run in _OUT_OF_RANGE_ROWS.finditer(answers.times.status.tobytes())]
        if not runs:
            return causes
        coverage = self._get_coverage()
        if not self._zones or self._zones.coverage is not coverage:
            self._zones = Zones(coverage)
        near_ns = _middle_ns(question.window, coverage)
        nearest = None if near_ns is None else TimeWindow(near_ns=near_ns)
        elsewhere = cache(lambda: self._convert(stamps, nearest).status)
        misread = self._misread(stamps, nearest)
        # With nothing else to blame, a live counter came to the stamp just after we asked.
        withheld = {"tai": Cause.NO_TAI, "phc": Cause.NO_PHC}.get(question.to, Cause.FUTURE)
        outside = Cause.OUTLIER if question.is_followed else Cause.BEYOND_WITHIN
        for row in chain.from_iterable(starmap(range, runs)):
            if plain_ns[row] != NO_TIME:
                causes[row] = withheld
            elif cause := misread(coverage, row):
                causes[row] = cause
            elif question.window != nearest and nearest and elsewhere()[row] <= Status.AMBIGUOUS:
                causes[row] = outside
            else:
                cause = self._zones.cause(stamps[row], near_ns, question.is_followed)
                is_near_given = question.window and question.window.near_ns is not None
                causes[row] = outside if cause == Cause.HALF_WRAP and not is_near_given else cause
        return causes

    def why_unaligned(self, stamp: int) -> str:
        """The cause and its cure."""
        coverage = self._get_coverage()
        if coverage.aligned and coverage.aligned.reason:
            return coverage.aligned.reason
        cause = self._misread(memoryview(array("Q", [stamp])), None)(coverage, 0)
        return explain(cause, stamp) if cause else ADVICE[Status.UNALIGNED]

    def _misread(
        self, stamps: memoryview, window: TimeWindow | None
    ) -> Callable[[Coverage, int], Cause | None]:
        """Return a test of whether a row holds what the counter can't have shown."""
        swapped = array("Q", stamps.tobytes())
        swapped.byteswap()
        statuses = cache(lambda: self._convert(memoryview(swapped), window).status)

        def test(coverage: Coverage, row: int) -> Cause | None:
            stamp = stamps[row]
            if not stamp:
                return Cause.ZERO
            is_too_wide = stamp >> coverage.stamp_bits
            # Where high bits are ignored, any value may have a time, so it must also look swapped.
            if (
                is_too_wide or swapped[row] < _TOP_BYTE <= stamp or not coverage.can_wrap
            ) and statuses()[row] <= Status.AMBIGUOUS:
                return Cause.SWAPPED
            if stamp >= _TOP_BYTE and _is_packed(coverage, stamp):
                return Cause.PACKED
            return Cause.TOO_WIDE if is_too_wide else None

        return test


def _middle_ns(window: TimeWindow | None, coverage: Coverage) -> int | None:
    """Return the time that a window is about, unless it takes in all that is kept."""
    if window is None or window.near_ns is not None:
        return window and window.near_ns
    if window.since_ns <= coverage.since_ns and window.until_ns == LATEST_NS:
        return None
    since_ns = max(window.since_ns, min(coverage.first_ns, window.until_ns))
    return (since_ns + min(window.until_ns, max(coverage.last_ns, since_ns))) // 2


def _is_packed(coverage: Coverage, stamp: int) -> bool:
    seconds, nanoseconds = divmod(stamp, 2**32)
    since_ns, until_ns = coverage.first_ns - PHC_OFFSET_NS, coverage.last_ns + PHC_OFFSET_NS
    return nanoseconds < 10**9 and since_ns <= seconds * 10**9 <= until_ns
