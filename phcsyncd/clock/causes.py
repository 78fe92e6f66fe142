"""Works out why stamps are `out_of_range` or `unaligned`. A conversion only says that they are."""

import re
from array import array
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.clock import lookup
from phcsyncd.clock.coverage import Coverage, coverage_of
from phcsyncd.clock.store import Store
from phcsyncd.clock.zones import Zones
from phcsyncd.status import ADVICE, CAUSE_ADVICE, Cause, Status

#: Not written with +, as `re` is quick only to find a pattern that begins with a plain byte.
_OUT_OF_RANGE_ROWS = re.compile(re.escape(bytes([Status.OUT_OF_RANGE])) * 2 + b"*")
#: A PHC that keeps the date is this near to the system clock, on any timescale or zone.
_PHC_OFFSET_S = 86_400
_TOP_BYTE = 1 << 56
_PAST_AN_END = (Cause.UNWATCHED, Cause.AFTER_END, Cause.FUTURE)


class Question(NamedTuple):
    """What was asked, beside the stamps."""

    near_ns: int | None = None
    within_ns: int | None = None
    to: str = "realtime"

    @property
    def is_plain(self) -> bool:
        return self.within_ns is None and self.to == "realtime"


class Answers(NamedTuple):
    #: As they were asked for.
    times: Times
    #: On CLOCK_REALTIME, and at any distance from `near_ns`.
    plain: Times


def explain(cause: Cause, stamp: int) -> str:
    """The cause and its cure."""
    swapped = int.from_bytes(stamp.to_bytes(8, "big"), "little")
    return CAUSE_ADVICE[cause].format(swapped=swapped)


class Diagnosis:
    """Takes one list or log of stamps, in batches. With `follows`, `near_ns` moved with them."""

    def __init__(
        self,
        question: Question,
        get_coverage: Callable[[], Coverage],
        convert_plain: Callable[[memoryview], Times],
        follows: bool = False,
    ) -> None:
        self._question, self._get_coverage = question, get_coverage
        self._convert_plain = convert_plain
        self._follows = follows and question.near_ns is not None
        #: When following: the last time given, and the last stamp that got none since.
        self._last_ns: int | None = None
        self._refused: tuple[int, Cause] | None = None

    @classmethod
    def over(cls, store: Store, question: Question, follows: bool = False) -> "Diagnosis":
        plain = partial(lookup.convert, store, near_ns=question.near_ns)
        return cls(question, partial(coverage_of, store), plain, follows)

    def causes(self, stamps: memoryview, answers: Answers) -> bytearray:
        """A Cause for each stamp that is out of range, and 0 for any other."""
        causes, plain_ns = bytearray(len(stamps)), answers.plain.time_ns
        runs = [run.span() for run in _OUT_OF_RANGE_ROWS.finditer(answers.times.status.tobytes())]
        if runs:
            zones, misread = Zones(self._get_coverage()), self._misread(stamps)
        done = 0
        for begin, end in runs:
            self._pass(plain_ns[done:begin])
            for row in range(begin, end):
                if plain_ns[row] == NO_TIME:
                    stamp = stamps[row]
                    causes[row] = misread(zones.coverage, row) or self._unplaced(zones, stamp)
                else:
                    self._last_ns, self._refused = plain_ns[row], None
                    causes[row] = self._withheld(plain_ns[row])
            done = end
        self._pass(plain_ns[done:])
        return causes

    def why_unaligned(self, stamp: int) -> str:
        """The cause and its cure."""
        coverage = self._get_coverage()
        if coverage.aligned and coverage.aligned.reason:
            return coverage.aligned.reason
        cause = self._misread(memoryview(array("Q", [stamp])))(coverage, 0)
        return explain(cause, stamp) if cause else ADVICE[Status.UNALIGNED]

    def _pass(self, times_ns: memoryview) -> None:
        if times_ns and times_ns[-1] != NO_TIME:
            self._last_ns, self._refused = times_ns[-1], None

    def _withheld(self, time_ns: int) -> Cause:
        """For a stamp that has a time, though not such as was asked for."""
        near_ns, within_ns, to = self._question
        if near_ns is not None and within_ns is not None and abs(time_ns - near_ns) > within_ns:
            return Cause.BEYOND_WITHIN
        # With nothing else to blame, a live counter came to the stamp just after we asked.
        return {"tai": Cause.NO_TAI, "phc": Cause.NO_PHC}.get(to, Cause.FUTURE)

    def _misread(self, stamps: memoryview) -> Callable[[Coverage, int], Cause | None]:
        """Return a test of whether a row holds what the counter can't have shown."""
        swapped = array("Q", stamps.tobytes())
        swapped.byteswap()
        statuses = cache(lambda: self._convert_plain(memoryview(swapped)).status)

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

    def _unplaced(self, zones: Zones, stamp: int) -> Cause:
        """For a stamp that the counter may have shown, but at no time that we know."""
        if not self._follows or self._last_ns is None:
            return zones.cause(stamp, self._question.near_ns, is_trusted=False)
        # A log that has left what is kept meets the values of other wraps, which tell nothing.
        before, cause = self._refused or (0, Cause.ZERO)
        wrap = zones.wrap
        if not (cause in _PAST_AN_END and zones.can_wrap and (stamp - before) % wrap <= wrap // 4):
            cause = zones.cause(stamp, self._last_ns, is_trusted=True)
        elif cause == Cause.UNWATCHED and not zones.is_held(stamp):  # it may be past the end now
            ahead = zones.cause(stamp, self._last_ns, is_trusted=True)
            cause = ahead if ahead in _PAST_AN_END else cause
        self._refused = stamp, cause
        return cause


def _is_packed(coverage: Coverage, stamp: int) -> bool:
    seconds, nanoseconds = divmod(stamp, 2**32)
    first_s, last_s = coverage.first_ns // 10**9, coverage.last_ns // 10**9
    return nanoseconds < 10**9 and first_s - _PHC_OFFSET_S <= seconds <= last_s + _PHC_OFFSET_S
