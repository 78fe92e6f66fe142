"""Finds out why stamps are `out_of_range` or `unaligned`.

A conversion reports only the status, so that it stays fast. `Diagnosis` works out the cause
afterwards, for the stamps that need one. It tests, in order, whether:

1. the stamp has a time on CLOCK_REALTIME, and only the requested timescale failed;
2. the stamp is malformed: zero, byte-swapped, packed, too wide, or no date;
3. the stamp would have a time if the search window were wider;
4. the stamp lies before, between or after the runs that the store holds.

The last test is a best guess when the counter wraps. Causes only select a message, and never change
an answer.
"""

import bisect
import re
from array import array
from collections.abc import Callable
from functools import cache, partial
from itertools import chain, pairwise, starmap
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.locations import REALTIME
from phcsyncd.model.gaps import LATEST_NS, PHC_OFFSET_NS
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import TimeWindow
from phcsyncd.reader import lookup
from phcsyncd.reader.store import Coverage, RunExtent, Store, coverage_of
from phcsyncd.stamps import PLAUSIBLE_DATES_NS
from phcsyncd.status import ADVICE, CAUSE_ADVICE, Cause, Status

#: A real stamp cannot be from the future. So on a live counter that has wrapped, a stamp is
#: reported as future only if it is this many times nearer to the present than to the start of a
#: run.
_FUTURE_WEIGHT = 4
#: Matches consecutive OUT_OF_RANGE statuses. It is written as `xx*` and not `x+`, because `re`
#: searches quickly only for a pattern that begins with a literal byte.
_OUT_OF_RANGE_ROWS = re.compile(re.escape(bytes([Status.OUT_OF_RANGE])) * 2 + b"*")
#: The smallest 64-bit value whose most significant byte is not zero.
_TOP_BYTE = 1 << 56


class ConversionRequest(NamedTuple):
    """The options with which a batch of stamps was converted."""

    #: The search window, or None for the store's default.
    window: TimeWindow | None = None
    to: str = "realtime"
    #: True if the window was inferred from neighbouring stamps, and not given by the user.
    is_window_inferred: bool = False


class ConversionResult(NamedTuple):
    """The results of converting one batch."""

    #: The times on the requested timescale.
    times: Times
    #: The same stamps' times on CLOCK_REALTIME.
    realtime: Times


def explain_cause(cause: Cause, stamp: int) -> str:
    """Return the message for an out-of-range stamp: its cause, and a hint."""
    swapped = int.from_bytes(stamp.to_bytes(8, "big"), "little")
    return CAUSE_ADVICE[cause].format(swapped=swapped)


class Diagnosis:
    """Finds the causes for one clock's stamps that got no time.

    It is given two functions in place of a store, so that it also works through the socket.
    `get_coverage` returns what the clock's store holds, and `convert` converts stamps to
    CLOCK_REALTIME within a window. `Diagnosis.over` binds `coverage_of` and
    `lookup.convert_in_window` to a store, and `convert.stamp_list` supplies functions that may use
    the socket.
    """

    def __init__(
        self,
        get_coverage: Callable[[], Coverage],
        convert: Callable[[memoryview, TimeWindow | None], Times],
    ) -> None:
        self._get_coverage, self._convert = get_coverage, convert
        self._cache: _CauseCache | None = None

    @classmethod
    def over(cls, store: Store, get_coverage: Callable[[], Coverage] | None = None) -> "Diagnosis":
        """Return a Diagnosis for a store. Pass `get_coverage` to reuse a cached Coverage."""
        return cls(
            get_coverage or partial(coverage_of, store), partial(lookup.convert_in_window, store)
        )

    def causes(
        self, stamps: memoryview, result: ConversionResult, request: ConversionRequest
    ) -> bytearray:
        """Return a byte for each stamp: its Cause if it is out of range, and otherwise 0."""
        causes, realtime_ns = bytearray(len(stamps)), result.realtime.time_ns
        row_spans = [
            match.span() for match in _OUT_OF_RANGE_ROWS.finditer(result.times.status.tobytes())
        ]
        if not row_spans:
            return causes
        coverage = self._get_coverage()
        if not self._cache or self._cache.coverage is not coverage:
            self._cache = _CauseCache(coverage)
        near_ns = _middle_ns(request.window, coverage)
        nearest = None if near_ns is None else TimeWindow(near_ns=near_ns)
        unlimited_statuses = cache(lambda: self._convert(stamps, nearest).status)
        malformed_cause = self._malformed_test(stamps, nearest)
        # This is the cause for a stamp that has a time on CLOCK_REALTIME but not on the requested
        # timescale. If the timescale is not at fault, a live counter reached the stamp between the
        # two conversions.
        timescale_cause = {"tai": Cause.NO_TAI, "phc": Cause.NO_PHC}.get(request.to, Cause.FUTURE)
        window_cause = Cause.OUTLIER if request.is_window_inferred else Cause.BEYOND_WITHIN
        for row in chain.from_iterable(starmap(range, row_spans)):
            if realtime_ns[row] != NO_TIME:
                causes[row] = timescale_cause
            elif cause := malformed_cause(coverage, row):
                causes[row] = cause
            elif (
                request.window != nearest
                and nearest
                and unlimited_statuses()[row] <= Status.AMBIGUOUS
            ):
                causes[row] = window_cause
            else:
                cause = self._cache.cause(stamps[row], near_ns, request.is_window_inferred)
                is_near_given = request.window and request.window.near_ns is not None
                causes[row] = (
                    window_cause if cause == Cause.HALF_WRAP and not is_near_given else cause
                )
        return causes

    def why_unaligned(self, stamp: int) -> str:
        """Return why an alignment has no time for a stamp, with a hint."""
        coverage = self._get_coverage()
        if coverage.aligned and coverage.aligned.reason:
            return coverage.aligned.reason
        cause = self._malformed_test(memoryview(array("Q", [stamp])), None)(coverage, 0)
        return explain_cause(cause, stamp) if cause else ADVICE[Status.UNALIGNED]

    def _malformed_test(
        self, stamps: memoryview, window: TimeWindow | None
    ) -> Callable[[Coverage, int], Cause | None]:
        """Return a function that gives the Cause if the stamp at an index is malformed, or None.

        A stamp is taken to be byte-swapped if swapping it back gives it a time. That needs a second
        conversion of the batch, which is done at most once, and only when needed.
        """
        swapped = array("Q", stamps.tobytes())
        swapped.byteswap()
        statuses = cache(lambda: self._convert(memoryview(swapped), window).status)

        def test(coverage: Coverage, row: int) -> Cause | None:
            """Return how the stamp at `row` is malformed, or None if it is well formed."""
            stamp = stamps[row]
            if not stamp:
                return Cause.ZERO
            if coverage.system_clock == REALTIME:
                return None if stamp in PLAUSIBLE_DATES_NS else Cause.NOT_A_DATE
            is_too_wide = stamp >> coverage.stamp_bits
            # If the counter wraps, high bits are ignored and any value may happen to have a time.
            # So the stamp must also look swapped: it is too wide, or has a top byte that is zero
            # only after swapping.
            if (
                is_too_wide or swapped[row] < _TOP_BYTE <= stamp or not coverage.can_wrap
            ) and statuses()[row] <= Status.AMBIGUOUS:
                return Cause.SWAPPED
            if stamp >= _TOP_BYTE and _is_packed(coverage, stamp):
                return Cause.PACKED
            return Cause.TOO_WIDE if is_too_wide else None

        return test


def _middle_ns(window: TimeWindow | None, coverage: Coverage) -> int | None:
    """Return the time on which a window is centred, or None if it spans the whole store.

    A window with no `near_ns` is first clipped to the times that the store holds.
    """
    if window is None or window.near_ns is not None:
        return window and window.near_ns
    if window.since_ns <= coverage.since_ns and window.until_ns == LATEST_NS:
        return None
    since_ns = max(window.since_ns, min(coverage.first_ns, window.until_ns))
    return (since_ns + min(window.until_ns, max(coverage.last_ns, since_ns))) // 2


def _is_packed(coverage: Coverage, stamp: int) -> bool:
    """Return whether a stamp looks like mlx5's `seconds << 32 | ns`, at a time near the store's."""
    seconds, nanoseconds = divmod(stamp, 2**32)
    since_ns, until_ns = coverage.first_ns - PHC_OFFSET_NS, coverage.last_ns + PHC_OFFSET_NS
    return nanoseconds < 10**9 and since_ns <= seconds * 10**9 <= until_ns


class _CauseCache:
    """Finds where stamps lie relative to a store's runs, and caches the resulting causes.

    Stamps that are close together have the same cause, so it is computed once for each bucket of
    counter values and of times. Buckets are divided at each end of a run, and halfway between
    neighbouring ends, which is where the cause can change.
    """

    #: A bucket spans at most this fraction of a wrap, so that the same value in two different wraps
    #: falls in different buckets of time.
    _BUCKETS_PER_WRAP = 64

    def __init__(self, coverage: Coverage) -> None:
        self.coverage, self.wrap = coverage, coverage.wrap
        ends = sorted(n % self.wrap for e in coverage.extents for n in (e.first, e.last + 1))
        middles = [(a + b) // 2 for a, b in pairwise(ends)]
        self._boundaries = sorted(
            [*ends, *middles, *range(0, self.wrap, self.wrap // self._BUCKETS_PER_WRAP)]
        )
        self._starts_ns = [extent.first_ns for extent in coverage.extents]
        self._bucket_ns = coverage.wrap_ns // self._BUCKETS_PER_WRAP + 1
        self._causes: dict[tuple[int, ...], Cause] = {}
        self._containing: dict[int, list[RunExtent]] = {}

    def cause(self, stamp: int, near_ns: int | None, is_inferred: bool) -> Cause:
        """Return the cause for a well-formed stamp that is out of range.

        `near_ns` is the stamp's approximate time, if that is known. `is_inferred` says that it
        comes from a neighbouring stamp, and so is more reliable than a user's guess.
        """
        key: tuple[int, ...] = (bisect.bisect(self._boundaries, stamp % self.wrap),)
        if near_ns is not None:
            run_index = bisect.bisect(self._starts_ns, near_ns)
            key += (near_ns // self._bucket_ns, run_index, is_inferred)
        if key not in self._causes:
            if not self.coverage.extents:
                self._causes[key] = Cause.UNWATCHED
            elif near_ns is None:
                self._causes[key] = _cause_by_value(
                    self.coverage, stamp, self._extents_containing(stamp)
                )
            else:
                containing = self._extents_containing(stamp)
                self._causes[key] = _cause_by_time(
                    self.coverage, stamp, containing, near_ns, is_inferred
                )
        return self._causes[key]

    def _extents_containing(self, stamp: int) -> list[RunExtent]:
        """Return the runs during which the counter showed `stamp`, in any wrap."""
        bucket, coverage = bisect.bisect(self._boundaries, stamp % self.wrap), self.coverage
        if bucket not in self._containing:
            self._containing[bucket] = [e for e in coverage.extents if coverage.holds(e, stamp)]
        return self._containing[bucket]


def _cause_after_end(coverage: Coverage) -> Cause:
    """Return the cause for a stamp that lies after the store's last run."""
    return Cause.FUTURE if coverage.is_live else Cause.AFTER_END


def _cause_inside_extent(coverage: Coverage) -> Cause:
    """Return the cause for a stamp that lies within a history's run, yet got no time.

    Either its record is corrupt, or the history was opened with a window that excludes it.
    """
    is_unrestricted = (
        coverage.since_ns <= coverage.first_ns and coverage.last_ns <= coverage.until_ns
    )
    return Cause.DAMAGED if is_unrestricted else Cause.BEYOND_WITHIN


def _cause_by_value(coverage: Coverage, stamp: int, containing: list[RunExtent]) -> Cause:
    """Return the cause for a stamp whose approximate time is unknown.

    `containing` lists the runs that include the stamp's value. If there are none, the stamp is
    taken to belong beside whichever end of a run is nearest to it in counts.
    """
    extents = coverage.extents
    if containing and not coverage.is_live:
        return _cause_inside_extent(coverage)
    if containing:
        return Cause.FUTURE if containing[-1].is_open else Cause.UNWATCHED
    # For a counter that can't wrap, the doubled period keeps a distance from going round the end.
    period = coverage.wrap if coverage.can_wrap else 2 * coverage.wrap
    # The index is negated so that, of two runs that end equally near, the later is chosen.
    after_end, minus_left = min(((stamp - e.last) % period, -i) for i, e in enumerate(extents))
    before_start, right = min(((e.first - stamp) % period, i) for i, e in enumerate(extents))
    is_last = -minus_left == len(extents) - 1
    if is_last and coverage.is_live and coverage.has_wrapped():
        after_end *= _FUTURE_WEIGHT
    if after_end <= before_start:
        return _cause_after_end(coverage) if is_last else Cause.UNWATCHED
    return Cause.UNWATCHED if right else Cause.TOO_OLD


def _cause_by_time(
    coverage: Coverage, stamp: int, containing: list[RunExtent], near_ns: int, is_inferred: bool
) -> Cause:
    """Return the cause for a stamp whose event happened at about `near_ns`.

    The stamp's time is estimated by extrapolating from the run that is nearest to `near_ns`, and
    the estimate is then compared with the times that the store holds.
    """
    if containing and not coverage.can_wrap:
        return _cause_by_value(coverage, stamp, containing)
    nearest = min(coverage.extents, key=lambda e: max(e.first_ns - near_ns, near_ns - e.last_ns))
    position = nearest.first + ((near_ns - nearest.first_ns) << RATE_BITS) // (coverage.rate or 1)
    position += coverage.step(position, stamp)
    if position > nearest.last:
        time_ns = nearest.last_ns + coverage.as_ns(position - nearest.last) + 1
    else:
        time_ns = min(nearest.first_ns + coverage.as_ns(position - nearest.first), nearest.last_ns)
    if any(e.first_ns <= time_ns <= e.last_ns for e in containing) and not coverage.is_live:
        return _cause_inside_extent(coverage)
    if coverage.first_ns <= time_ns <= coverage.last_ns:
        return Cause.UNWATCHED
    if containing and not is_inferred:
        return Cause.HALF_WRAP
    if coverage.is_live and not is_inferred and near_ns < coverage.first_ns:
        # In an earlier boot the counter may have reached higher values than it has in this one.
        return Cause.TOO_OLD
    return Cause.TOO_OLD if time_ns < coverage.first_ns else _cause_after_end(coverage)
