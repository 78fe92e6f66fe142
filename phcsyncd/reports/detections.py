"""Finds slews in the system clock's rate against CLOCK_MONOTONIC_RAW.

The rate is cut into levels, wherever it changes by more than a limit. A slew is the levels from one
steady level to the next that is like it. The limit is the default allowance, as a history does not
hold the config's. Like the model, we raise it on a host whose time daemon often steers harder.

What `history events` lists, and the witnesses that it hears: each clock, and the UTC history.
"""

import enum
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from phcsyncd.model.burst import Settings
from phcsyncd.model.stages import LEAST_APART_NS
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.utc.reading import SyncStatus
from phcsyncd.wrap import shortest_step


class Kind(enum.StrEnum):
    STEP = "step"
    LEAP_SECOND = "leap_second"
    SLEW = "slew"
    RESET = "reset"
    PHC_STEP = "phc_step"
    RESTART = "restart"
    GAP = "gap"
    REBOOT = "reboot"
    STATE = "state"
    REFERENCE = "reference"


class Happening(NamedTuple):
    kind: Kind
    #: As the system clock showed them. A step came between the two, and both are from before it.
    since_ns: int
    until_ns: int
    #: How far a clock moved, or how long nothing was recorded. None if that is not known.
    size_ns: int | None = None
    #: Empty if it befell the host.
    clock: str = ""
    #: A slew's fastest, against the usual rate.
    rate_ppb: int | None = None
    #: The rate was not seen to come back.
    is_lasting: bool = False
    #: It has another explanation, as a step that may have been a brief slew.
    is_doubtful: bool = False
    #: Its size is an estimate, where others of its kind are exact.
    is_rough: bool = False
    before: SyncStatus | None = None
    after: SyncStatus | None = None
    #: The bound to UTC from then on.
    bound_ns: int | None = None

    @property
    def is_step(self) -> bool:
        return self.kind in (Kind.STEP, Kind.LEAP_SECOND)

    @property
    def time_ns(self) -> int:
        """The daemon looks at once after a step, and a restart ends the time that it was down."""
        return self.until_ns if self.is_step or self.kind == Kind.RESTART else self.since_ns


@dataclass
class Account:
    """What one witness saw of one boot."""

    boot_id: str
    first_ns: int
    last_ns: int
    #: Each with its place on a clock of the witness's that is never stepped.
    placed: list[tuple[int, Happening]] = field(default_factory=list)
    #: The times that it saw with no break.
    watched: list[range] = field(default_factory=list)
    #: The sum of the steps that it saw.
    stepped_ns: int = 0

    def in_order(self) -> list[Happening]:
        return [happening for _, happening in sorted(self.placed, key=lambda pair: pair[0])]

    def watch(self, since_ns: int, until_ns: int) -> None:
        if self.watched and abs(since_ns - self.watched[-1].stop) <= ROUNDING_NS:
            since_ns = self.watched.pop().start
        self.watched.append(range(since_ns, until_ns))


#: Where one segment ends and the next begins may differ by this much, with no step.
ROUNDING_NS = 2
#: How closely a leap second's size is measured, and how soon after midnight it is seen.
_LEAP_MISS_NS, _LEAP_LATE_NS = 10**6, 2 * NS_PER_S


def kind_of_step(size_ns: int, time_ns: int, tai_change_s: int = 0) -> Kind:
    """A leap second moves the kernel's TAI offset the other way. If it is unset, go by the hour."""
    from_midnight_ns = abs(shortest_step(time_ns, NS_PER_DAY))
    is_leap = abs(abs(size_ns) - NS_PER_S) <= _LEAP_MISS_NS and (
        tai_change_s == (1 if size_ns < 0 else -1) or from_midnight_ns <= _LEAP_LATE_NS
    )
    return Kind.LEAP_SECOND if is_leap else Kind.STEP


ALLOWANCE_PPB = Settings().allowance_ppb
#: The limit is set anew for each block of this length, from that block and the one before.
BLOCK_NS = 600 * NS_PER_S
#: A change is a habit if this many are as large. The limit is then so many times that change,
HABIT_CHANGES, HEADROOM = 8, 2
#: but however often it comes, a faster slew than this is told of.
MOST_LIMIT_PPB = 100_000
#: A level's rate is the mean over about this long, so that it follows the oscillator's wander.
MEAN_NS = 8 * NS_PER_S
#: A level is steady once it is this long, and may be the new usual rate once it is that long.
STEADY_NS, LASTING_NS = 2 * NS_PER_S, 30 * NS_PER_S
#: A slew has ended at a lasting level that is off by at most one part in this many of its peak.
ENDED_DIVISOR = 4
#: Another begins where it turns back by more than one part in this many of its whole reach.
TURN_DIVISOR = 4


class Piece(NamedTuple):
    """An interval, and how much the system clock gained on RAW in it, apart from steps."""

    place_ns: int
    since_ns: int
    until_ns: int
    length_ns: int
    gained_ns: float
    #: How wrong that gain may be.
    doubt_ns: int
    #: Whether a step may hide in it.
    may_hold_step: bool = False
    #: Whether it is from a thinned day, which no longer shows the time daemon's routine steering.
    is_thinned: bool = False

    @property
    def rate_ppb(self) -> float:
        return self.gained_ns * 1e9 / self.length_ns


@dataclass(slots=True)
class _Level:
    first: Piece
    last: Piece
    limit_ppb: float
    length_ns: int
    gained_ns: float
    least_doubt_ns: int
    early_ppb: float
    late_ppb: float

    def take(self, piece: Piece, rate_ppb: float) -> None:
        is_early = self.length_ns < MEAN_NS
        self.last = piece
        self.length_ns += piece.length_ns
        self.gained_ns += piece.gained_ns
        self.least_doubt_ns = min(self.least_doubt_ns, piece.doubt_ns)
        weight = min(piece.length_ns / min(self.length_ns, MEAN_NS), 1)
        self.late_ppb += (rate_ppb - self.late_ppb) * weight
        if is_early:
            self.early_ppb = self.late_ppb

    def gain_over_ns(self, usual_ppb: float) -> float:
        return self.gained_ns - usual_ppb * self.length_ns / 1e9

    def is_surely_off(self, usual_ppb: float) -> bool:
        doubt_ppb = max(self.first.doubt_ns, self.last.doubt_ns) * 1e9 / self.length_ns
        return abs(self.early_ppb - usual_ppb) > self.limit_ppb + doubt_ppb


class SlewFinder:
    """Takes pieces that follow each other."""

    def __init__(self) -> None:
        self._block: list[Piece] = []
        self._earlier_changes_ppb: list[float] = []
        self._levels: list[_Level] = []

    def add(self, piece: Piece) -> None:
        if piece.length_ns > 0:
            self._block.append(piece)
            if piece.place_ns - self._block[0].place_ns >= BLOCK_NS:
                self._end_block()

    def finish(self) -> list[tuple[int, Happening]]:
        """Return each slew with its place, and begin afresh."""
        self._end_block()
        levels, self._levels = self._levels, []
        return list(_slews(levels))

    def _end_block(self) -> None:
        block, self._block, levels = self._block, [], self._levels
        rates_ppb = [piece.rate_ppb for piece in block]
        changes_ppb = heapq.nlargest(HABIT_CHANGES, _changes_ppb(block, rates_ppb))
        largest_ppb = sorted(changes_ppb + self._earlier_changes_ppb, reverse=True)
        habit_ppb = sum(largest_ppb[HABIT_CHANGES - 1 : HABIT_CHANGES])
        limit_ppb = min(max(ALLOWANCE_PPB, HEADROOM * habit_ppb), MOST_LIMIT_PPB)
        if any(piece.is_thinned for piece in block):
            # Only a change of this size is sure to have been a slew at full detail too.
            limit_ppb = MOST_LIMIT_PPB
        self._earlier_changes_ppb = changes_ppb
        for piece, rate_ppb in zip(block, rates_ppb, strict=True):
            if levels and abs(rate_ppb - levels[-1].late_ppb) <= limit_ppb:
                levels[-1].take(piece, rate_ppb)
            else:
                totals = piece.length_ns, piece.gained_ns, piece.doubt_ns
                levels.append(_Level(piece, piece, limit_ppb, *totals, rate_ppb, rate_ppb))


def _changes_ppb(pieces: Sequence[Piece], rates_ppb: Sequence[float]) -> list[float]:
    """One change may show in several short pieces, and counts once."""
    changes_ppb: list[float] = []
    last_ns = 0
    for piece, (before_ppb, after_ppb) in zip(pieces[1:], pairwise(rates_ppb), strict=True):
        size_ppb = abs(after_ppb - before_ppb)
        if size_ppb * HEADROOM <= ALLOWANCE_PPB:
            continue
        if changes_ppb and piece.place_ns - last_ns < LEAST_APART_NS:
            changes_ppb[-1] = max(changes_ppb[-1], size_ppb)
        else:
            changes_ppb.append(size_ppb)
            last_ns = piece.place_ns
    return changes_ppb


def _slews(levels: Sequence[_Level]) -> Iterator[tuple[int, Happening]]:
    usual = next((i for i, level in enumerate(levels) if level.length_ns >= STEADY_NS), len(levels))
    while usual + 1 < len(levels):
        end, has_ended = _end_of_slew(levels, usual)
        usual_ppb = levels[end].early_ppb if has_ended else levels[usual].late_ppb
        moved = levels[usual + 1 : end if has_ended else end + 1]
        for part in _one_way_parts(moved, usual_ppb):
            if slew := _slew(levels[usual], part, levels[end], usual_ppb):
                yield part[0].first.place_ns, slew
        usual = end


def _one_way_parts(moved: Sequence[_Level], usual_ppb: float) -> list[Sequence[_Level]]:
    """A time daemon undoes another's slew at once, and may overshoot. As one event, they cancel."""
    gains_ns = (level.gain_over_ns(usual_ppb) for level in moved)
    reached_ns = list(accumulate(gains_ns, initial=0.0))
    least_turn_ns = (max(reached_ns) - min(reached_ns)) / TURN_DIVISOR
    starts, farthest, way = [0], 0, 0
    for i, here_ns in enumerate(reached_ns):
        beyond_ns = here_ns - reached_ns[farthest]
        if beyond_ns * way > 0:
            farthest = i
        elif abs(beyond_ns) > least_turn_ns:
            if way:
                starts.append(farthest)
            farthest, way = i, 1 if beyond_ns > 0 else -1
    return [moved[start:end] for start, end in pairwise([*starts, len(moved)]) if start < end]


def _end_of_slew(levels: Sequence[_Level], usual: int) -> tuple[int, bool]:
    """The next level of the usual rate, and whether the rate has come back there."""
    usual_ppb, peak_ppb, last = levels[usual].late_ppb, 0.0, len(levels) - 1
    for i in range(usual + 1, last):
        level = levels[i]
        off_ppb = abs(level.early_ppb - usual_ppb)
        peak_ppb = max(peak_ppb, off_ppb)
        if level.length_ns >= STEADY_NS and off_ppb <= level.limit_ppb:
            return i, True
        if level.length_ns >= LASTING_NS:
            if off_ppb * ENDED_DIVISOR <= peak_ppb:
                return i, True
            if not _comes_nearer(levels, i, usual_ppb):
                return i, False
    off_ppb = abs(levels[last].early_ppb - usual_ppb)
    return last, off_ppb <= max(levels[last].limit_ppb, peak_ppb / ENDED_DIVISOR)


def _comes_nearer(levels: Sequence[_Level], i: int, usual_ppb: float) -> bool:
    """Whether the next lasting level is nearer to the usual rate than this one."""
    later = (levels[j] for j in range(i + 1, len(levels)) if levels[j].length_ns >= LASTING_NS)
    level = next(later, levels[-1])
    return abs(level.early_ppb - usual_ppb) + level.limit_ppb < abs(levels[i].late_ppb - usual_ppb)


def _slew(
    before: _Level, moved: Sequence[_Level], after: _Level, usual_ppb: float
) -> Happening | None:
    first, last = moved[0].first, moved[-1].last
    size_ns = sum(level.gain_over_ns(usual_ppb) for level in moved)
    off = [level for level in moved if level.is_surely_off(usual_ppb)]
    if not off:
        # A brief slew widens its own segments' bounds, but still shows between its neighbours.
        allowed_ns = sum(level.limit_ppb * level.length_ns / 1e9 for level in moved)
        if abs(size_ns) <= allowed_ns + before.least_doubt_ns + after.least_doubt_ns:
            return None
    rates_ppb = [round(level.early_ppb - usual_ppb) for level in off or moved]
    return Happening(
        Kind.SLEW,
        first.since_ns,
        last.until_ns,
        round(size_ns),
        rate_ppb=max(rates_ppb, key=abs),
        is_lasting=after is moved[-1],
        is_doubtful=first is last and first.may_hold_step,
    )
