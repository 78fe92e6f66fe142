"""Finds slews in the system clock's rate against CLOCK_MONOTONIC_RAW ("RAW").

The input is a series of intervals, each with the clock's gain on RAW. The series is divided into
*levels* of about constant rate, wherever the rate changes by more than a threshold. A slew consists
of the levels between one steady level and the next steady level of about the same rate.

The threshold starts at the default allowance. As in the model, it is raised on a host whose time
daemon routinely steers harder than that.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from phcsyncd.model.burst import Settings
from phcsyncd.model.stages import LEAST_APART_NS
from phcsyncd.units import NS_PER_S

#: The default allowance, which is the least threshold. Histories do not record the configured one.
ALLOWANCE_PPB = Settings().allowance_ppb
#: The threshold is recomputed for each block of this length, from that block and the previous one.
THRESHOLD_BLOCK_NS = 600 * NS_PER_S
#: To ignore the time daemon's routine corrections, the threshold is `HEADROOM` times the recent
#: frequency change of this rank: twice the eighth largest.
ROUTINE_RANK, HEADROOM = 8, 2
#: The threshold never exceeds this, so a faster slew is reported however often it occurs.
MOST_THRESHOLD_PPB = 100_000
#: A level's rate is the mean over about this long, so that it follows the oscillator's wander.
MEAN_NS = 8 * NS_PER_S
#: A level of the first length is steady. A level of the second may become the new usual rate.
STEADY_NS, LASTING_NS = 2 * NS_PER_S, 30 * NS_PER_S
#: A slew has ended at a lasting level whose offset is at most the slew's peak divided by this.
ENDED_DIVISOR = 4
#: A slew is split where its gain reverses by more than its whole range divided by this.
REVERSAL_DIVISOR = 4


class RateInterval(NamedTuple):
    """An interval of time, and how much the system clock gained on RAW in it, apart from steps."""

    #: The start, on a timescale that is never stepped.
    steady_ns: int
    #: The start and the end, by the system clock.
    since_ns: int
    until_ns: int
    #: The length by RAW.
    length_ns: int
    gained_ns: float
    #: The largest error of that gain.
    uncertainty_ns: int
    #: Whether the gain may include a step that was too small to recognise.
    may_hold_step: bool = False
    #: Whether it is from a thinned day, which no longer shows the time daemon's routine steering.
    is_thinned: bool = False


class Slew(NamedTuple):
    """A time in which the system clock ran faster or slower than usual."""

    #: The start, on the timescale of `RateInterval.steady_ns`.
    steady_ns: int
    since_ns: int
    until_ns: int
    #: How much the clock gained, and its largest frequency offset, relative to the usual rate.
    size_ns: int
    rate_ppb: int
    #: Whether the rate was not seen to return to the usual one.
    is_lasting: bool
    #: Whether the slew lies within one interval that may have held a step instead.
    may_be_step: bool


@dataclass(slots=True)
class _RateLevel:
    """Consecutive intervals in which the system clock's rate stayed about the same."""

    first: RateInterval
    last: RateInterval
    threshold_ppb: float
    length_ns: int
    gained_ns: float
    least_uncertainty_ns: int
    #: The mean rate over about the first `MEAN_NS` of the level, and over about the last.
    early_ppb: float
    late_ppb: float

    def extend(
        self,
        intervals: Sequence[RateInterval],
        rates_ppb: Sequence[float],
        start: int,
        threshold_ppb: float,
    ) -> int:
        """Add intervals from `start` on while their rates are within the threshold of this level's.

        Return the index of the first interval that was not added. This loop runs for every segment
        of a history, so it works on local variables.
        """
        total_ns, gained_ns, late_ppb = self.length_ns, self.gained_ns, self.late_ppb
        least_ns, stop = self.least_uncertainty_ns, len(intervals)
        for i in range(start, stop):
            change_ppb = rates_ppb[i] - late_ppb
            if not -threshold_ppb <= change_ppb <= threshold_ppb:
                stop = i
                break
            _, _, _, length_ns, gain_ns, uncertainty_ns, _, _ = intervals[i]
            if total_ns < MEAN_NS:
                late_ppb += change_ppb * min(length_ns / min(total_ns + length_ns, MEAN_NS), 1)
                self.early_ppb = late_ppb
            else:
                late_ppb += change_ppb * (length_ns / MEAN_NS if length_ns < MEAN_NS else 1)
            total_ns += length_ns
            gained_ns += gain_ns
            if uncertainty_ns < least_ns:
                least_ns = uncertainty_ns
        if stop > start:
            self.last = intervals[stop - 1]
        self.length_ns, self.gained_ns, self.late_ppb = total_ns, gained_ns, late_ppb
        self.least_uncertainty_ns = least_ns
        return stop

    def gain_over_ns(self, usual_ppb: float) -> float:
        """Return how much more the clock gained in this level than it would at the usual rate."""
        return self.gained_ns - usual_ppb * self.length_ns / 1e9

    def differs_from(self, usual_ppb: float) -> bool:
        """Return whether the rate differs from the usual by over the threshold plus its error."""
        uncertainty_ppb = (
            max(self.first.uncertainty_ns, self.last.uncertainty_ns) * 1e9 / self.length_ns
        )
        return abs(self.early_ppb - usual_ppb) > self.threshold_ppb + uncertainty_ppb


class SlewFinder:
    """Finds the slews in a series of consecutive intervals."""

    def __init__(self) -> None:
        self._block: list[RateInterval] = []
        self._earlier_changes_ppb: list[float] = []
        self._levels: list[_RateLevel] = []

    def add(self, intervals: Iterable[RateInterval]) -> None:
        """Add the next intervals. They are buffered until their block's threshold is known."""
        for interval in intervals:
            if interval.length_ns > 0:
                self._block.append(interval)
                if interval.steady_ns - self._block[0].steady_ns >= THRESHOLD_BLOCK_NS:
                    self._end_block()

    def finish(self) -> list[Slew]:
        """Return the slews in the intervals so far, and begin a new series."""
        self._end_block()
        levels, self._levels = self._levels, []
        return list(_find_slews(levels))

    def _end_block(self) -> None:
        """Choose the threshold for the buffered intervals, and divide them into levels."""
        block, self._block, levels = self._block, [], self._levels
        rates_ppb = [interval.gained_ns * 1e9 / interval.length_ns for interval in block]
        changes_ppb = heapq.nlargest(ROUTINE_RANK, _changes_ppb(block, rates_ppb))
        largest_ppb = sorted(changes_ppb + self._earlier_changes_ppb, reverse=True)
        routine_ppb = sum(largest_ppb[ROUTINE_RANK - 1 : ROUTINE_RANK])
        threshold_ppb = min(max(ALLOWANCE_PPB, HEADROOM * routine_ppb), MOST_THRESHOLD_PPB)
        if any(interval.is_thinned for interval in block):
            # Only a change of this size is sure to have been a slew at full detail too.
            threshold_ppb = MOST_THRESHOLD_PPB
        self._earlier_changes_ppb = changes_ppb
        i = 0
        while i < len(block):
            if levels:
                i = levels[-1].extend(block, rates_ppb, i, threshold_ppb)
            if i < len(block):
                interval, rate_ppb = block[i], rates_ppb[i]
                levels.append(
                    _RateLevel(
                        first=interval,
                        last=interval,
                        threshold_ppb=threshold_ppb,
                        length_ns=interval.length_ns,
                        gained_ns=interval.gained_ns,
                        least_uncertainty_ns=interval.uncertainty_ns,
                        early_ppb=rate_ppb,
                        late_ppb=rate_ppb,
                    )
                )
                i += 1


def _changes_ppb(intervals: Sequence[RateInterval], rates_ppb: Sequence[float]) -> list[float]:
    """Return the sizes of the frequency changes that are large enough to raise the threshold.

    One change may be spread over several short intervals, so changes that are close together count
    once, as the largest of them.
    """
    changes_ppb: list[float] = []
    if (max(rates_ppb, default=0) - min(rates_ppb, default=0)) * HEADROOM <= ALLOWANCE_PPB:
        return changes_ppb
    last_ns = 0
    for interval, (before_ppb, after_ppb) in zip(intervals[1:], pairwise(rates_ppb), strict=True):
        size_ppb = abs(after_ppb - before_ppb)
        if size_ppb * HEADROOM <= ALLOWANCE_PPB:
            continue
        if changes_ppb and interval.steady_ns - last_ns < LEAST_APART_NS:
            changes_ppb[-1] = max(changes_ppb[-1], size_ppb)
        else:
            changes_ppb.append(size_ppb)
            last_ns = interval.steady_ns
    return changes_ppb


def _find_slews(levels: Sequence[_RateLevel]) -> Iterator[Slew]:
    """Yield the slews that follow the first steady level, which gives the initial usual rate."""
    usual = next((i for i, level in enumerate(levels) if level.length_ns >= STEADY_NS), len(levels))
    while usual + 1 < len(levels):
        end, has_ended = _end_of_slew(levels, usual)
        usual_ppb = levels[end].early_ppb if has_ended else levels[usual].late_ppb
        slewed = levels[usual + 1 : end if has_ended else end + 1]
        for part in _split_at_reversals(slewed, usual_ppb):
            if slew := _measure_slew(levels[usual], part, levels[end], usual_ppb):
                yield slew
        usual = end


def _split_at_reversals(
    slewed: Sequence[_RateLevel], usual_ppb: float
) -> list[Sequence[_RateLevel]]:
    """Split a slew's levels into parts that each move the clock in one direction.

    A time daemon undoes another program's slew at once, and may overshoot. If those were reported
    as one event, their sizes would cancel.
    """
    gains_ns = (level.gain_over_ns(usual_ppb) for level in slewed)
    reached_ns = list(accumulate(gains_ns, initial=0.0))
    least_reversal_ns = (max(reached_ns) - min(reached_ns)) / REVERSAL_DIVISOR
    starts, farthest, direction = [0], 0, 0
    for i, here_ns in enumerate(reached_ns):
        beyond_ns = here_ns - reached_ns[farthest]
        if beyond_ns * direction > 0:
            farthest = i
        elif abs(beyond_ns) > least_reversal_ns:
            if direction:
                starts.append(farthest)
            farthest, direction = i, 1 if beyond_ns > 0 else -1
    return [slewed[start:end] for start, end in pairwise([*starts, len(slewed)]) if start < end]


def _end_of_slew(levels: Sequence[_RateLevel], usual: int) -> tuple[int, bool]:
    """Return the index of the next usual level, and whether the rate has returned there.

    If the rate has not returned, that level is a lasting change of rate, or the last level.
    """
    usual_ppb, peak_ppb, last = levels[usual].late_ppb, 0.0, len(levels) - 1
    for i in range(usual + 1, last):
        level = levels[i]
        off_ppb = abs(level.early_ppb - usual_ppb)
        peak_ppb = max(peak_ppb, off_ppb)
        if level.length_ns >= STEADY_NS and off_ppb <= level.threshold_ppb:
            return i, True
        if level.length_ns >= LASTING_NS:
            if off_ppb * ENDED_DIVISOR <= peak_ppb:
                return i, True
            if not _comes_nearer(levels, i, usual_ppb):
                return i, False
    off_ppb = abs(levels[last].early_ppb - usual_ppb)
    return last, off_ppb <= max(levels[last].threshold_ppb, peak_ppb / ENDED_DIVISOR)


def _comes_nearer(levels: Sequence[_RateLevel], i: int, usual_ppb: float) -> bool:
    """Return whether the next lasting level is nearer to the usual rate than level `i` is."""
    later = (levels[j] for j in range(i + 1, len(levels)) if levels[j].length_ns >= LASTING_NS)
    level = next(later, levels[-1])
    return abs(level.early_ppb - usual_ppb) + level.threshold_ppb < abs(
        levels[i].late_ppb - usual_ppb
    )


def _measure_slew(
    before: _RateLevel, slewed: Sequence[_RateLevel], after: _RateLevel, usual_ppb: float
) -> Slew | None:
    """Return the slew that some levels make up, or None if it is within the measurement's error.

    `before` and `after` are the usual levels on either side.
    """
    first, last = slewed[0].first, slewed[-1].last
    size_ns = sum(level.gain_over_ns(usual_ppb) for level in slewed)
    differing = [level for level in slewed if level.differs_from(usual_ppb)]
    if not differing:
        # A brief slew widens its own segments' bounds, but still shows between its neighbours.
        allowed_ns = sum(level.threshold_ppb * level.length_ns / 1e9 for level in slewed)
        if abs(size_ns) <= allowed_ns + before.least_uncertainty_ns + after.least_uncertainty_ns:
            return None
    rates_ppb = [round(level.early_ppb - usual_ppb) for level in differing or slewed]
    return Slew(
        first.steady_ns,
        first.since_ns,
        last.until_ns,
        round(size_ns),
        rate_ppb=max(rates_ppb, key=abs),
        is_lasting=after is slewed[-1],
        may_be_step=first is last and first.may_hold_step,
    )
