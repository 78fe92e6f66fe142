"""Works out why stamps are `out_of_range` or `unaligned`. A conversion only says that they are."""

import re
from array import array
from collections.abc import Callable
from functools import cache, partial
from itertools import chain, starmap
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.clock import lookup
from phcsyncd.clock.coverage import Coverage, coverage_of
from phcsyncd.clock.store import Store
from phcsyncd.clock.zones import Zones
from phcsyncd.model.gaps import LATEST_NS, PHC_OFFSET_NS
from phcsyncd.native import TimeWindow
from phcsyncd.status import ADVICE, CAUSE_ADVICE, Cause, Status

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
