"""Where a stamp that got no time lies, against what is kept: before, between or after."""

import bisect
from itertools import pairwise

from phcsyncd.clock.coverage import Coverage
from phcsyncd.clock.store import Extent
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.status import Cause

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
