"""Two counters, and what the messages that passed both ways between them show.

The bound on one link, from the rule that no message arrives before it leaves.

A message's lag is its receiver's stamp less its sender's. That is its delay, which is not
negative, plus the receiver's offset from the sender. So each lag is a ceiling on the offset.

If the offset bends by at most A, then offset + A t^2 / 2 is convex. A convex curve that is under
some points is also under every chord between them, and so under their lower hull.

The estimate on one link.

It is one smooth curve, with the fastest lags out a constant above it, and those back as far below.
The constant is half the least round trip. So either direction carries the curve while the other is
queued. The fit is by least squares, in rounds that trust a queued message less and less.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded
from scipy.optimize import isotonic_regression

from phcsyncd.align.assumptions import Assumptions
from phcsyncd.align.messages import Floats, Ints, Leg, Rows, Track, spell_ends, spells_of
from phcsyncd.units import NS_PER_S


class Lags(NamedTuple):
    """Of messages in one direction."""

    at_s: Floats
    lag_ns: Floats

    def take(self, indices: Ints) -> "Lags":
        return Lags(self.at_s[indices], self.lag_ns[indices])


def fastest(lags: Lags, bin_s: float) -> Ints:
    """The message with the least lag in each bin, and the first and the last, in order of time."""
    first, last = lags.at_s.argmin(), lags.at_s.argmax()
    bins = ((lags.at_s - lags.at_s[first]) / bin_s).astype(np.int64)
    least_ns = np.full(bins[last] + 1, np.inf)
    np.minimum.at(least_ns, bins, lags.lag_ns)
    ties = np.flatnonzero(lags.lag_ns == least_ns[bins])
    chosen = np.append(ties[np.unique(bins[ties], return_index=True)[1]], [first, last])
    distinct: Ints = chosen[np.unique(lags.at_s[chosen], return_index=True)[1]]
    return distinct


class Ceiling:
    """The most that an offset can be, if it is under these lags, whose times rise."""

    def __init__(self, lags: Lags, drift_limit: float) -> None:
        self._half_drift = drift_limit / 2
        bent_ns = lags.lag_ns + self._half_drift * lags.at_s**2
        steps_s = np.diff(lags.at_s)
        # The lower hull's slopes are the nearest to the points' own that never fall.
        hull = isotonic_regression(np.diff(bent_ns) / steps_s, weights=steps_s)
        #: The indices of the lags that it rests on.
        self.corners: Ints = hull.blocks
        self._at_s, self._bent_ns = lags.at_s[self.corners], bent_ns[self.corners]
        self.since_s, self.until_s = float(lags.at_s[0]), float(lags.at_s[-1])

    def at(self, at_s: Floats) -> Floats:
        """Infinite before the first lag and after the last."""
        chord_ns: Floats = np.interp(at_s, self._at_s, self._bent_ns, left=np.inf, right=np.inf)
        return chord_ns - self._half_drift * at_s**2

    def corners_around(self, at_s: float) -> Ints:
        after = int(np.searchsorted(self._at_s, at_s))
        return self.corners[max(after - 1, 0) : after + 1]


def without_impossible(
    sides: list[Lags], drift_limit: float, most_dropped: int
) -> list[Lags] | None:
    """Drop the lags that put one direction's ceiling under the other's floor, if they are few."""
    for _ in range(most_dropped + 1):
        ceilings, overlaps_ns = _overlaps(sides, drift_limit)
        side = int(overlaps_ns[1].max() > overlaps_ns[0].max())
        worst = int(overlaps_ns[side].argmax())
        if not overlaps_ns[side][worst]:
            return sides
        # The fault is this message's, or that of one which the other direction's ceiling rests on.
        blamed = ceilings[1 - side].corners_around(sides[side].at_s[worst])
        suspects = [(side, worst), *((1 - side, int(corner)) for corner in blamed)]
        trials = [_without(sides, *each) for each in suspects if len(sides[each[0]].at_s) > 2]
        if not trials:
            break
        sides = min(trials, key=lambda trial: sum(map(np.sum, _overlaps(trial, drift_limit)[1])))
    return None


def _overlaps(sides: list[Lags], drift_limit: float) -> tuple[list[Ceiling], list[Floats]]:
    """Each direction's ceiling, and by how much each lag is less than the other's allows."""
    ceilings = [Ceiling(lags, drift_limit) for lags in sides]
    pairs = zip(sides, reversed(ceilings), strict=True)
    return ceilings, [np.maximum(-lags.lag_ns - other.at(lags.at_s), 0) for lags, other in pairs]


def _without(sides: list[Lags], side: int, index: int) -> list[Lags]:
    fewer = Lags(*(np.delete(column, index) for column in sides[side]))
    return [fewer if i == side else lags for i, lags in enumerate(sides)]


#: At the start and in each round, the queueing at which a message is trusted by half.
_START_TOLERANCE_NS, _TOLERANCES_NS = 3200, (800, 400, 200, 100, 50, 50, 50, 50)
#: The weight at first of a message that is on no hull, and the least of any later.
_START_WEIGHT, _LEAST_WEIGHT = 1e-6, 1e-10
#: The round trip is first taken from the narrowest tenth of the gap between the hulls.
_UNQUEUED_SHARE = 0.1
#: A stiffer curve is no straighter, and its equations are ill-conditioned.
_MOST_PENALTY = 1e3
#: A knot is supported by the messages this near.
_SUPPORT_S = 1.0
_LEAST_SUPPORT = 1e-4


class Curve(NamedTuple):
    knots_s: Floats
    offset_ns: Floats
    #: From near 0, where no unqueued message is near a knot, to near 1.
    support: Floats
    half_trip_ns: float

    def at(self, at_s: Floats) -> Floats:
        return np.interp(at_s, self.knots_s, self.offset_ns)

    @property
    def slope_ppb(self) -> float:
        return float(np.diff(self.offset_ns[[0, -1]])[0] / np.ptp(self.knots_s))


def fit(out: Lags, back: Lags, assumed: Assumptions) -> Curve:
    """A stiff start bridges long queues, and a supple one follows a restless oscillator."""
    problem = _Problem(out, back, assumed)
    _, curve = min(map(problem.solve, assumed.start_drifts), key=lambda solved: solved[0])
    return curve


class _Problem:
    def __init__(self, out: Lags, back: Lags, assumed: Assumptions) -> None:
        self._out, self._back = out, back
        self._at_s = np.concatenate([out.at_s, back.at_s])
        self._lag_ns = np.concatenate([out.lag_ns, back.lag_ns])
        self._sides = slice(len(out.at_s)), slice(len(out.at_s), None)
        self._sign = np.repeat([1.0, -1.0], [len(out.at_s), len(back.at_s)])

        since_s, length_s = self._at_s.min(), np.ptp(self._at_s)
        steps = max(math.ceil(length_s / assumed.link_knot_s), 2)
        self._knots_s = np.linspace(since_s, since_s + length_s, steps + 1)
        places = (self._at_s - since_s) * (steps / length_s)
        #: Each message lies this share of the way from one knot to the next.
        self._knot = np.minimum(places.astype(np.int64), steps - 1)
        self._share = places - self._knot

        # The penalty is on squared second differences, which give a matrix of five bands.
        bends = np.full(steps - 1, min(assumed.stiffness * (steps / length_s) ** 3, _MOST_PENALTY))
        self._bands = np.array([np.convolve(bends, b) for b in ([1, 4, 1], [-2, -2, 0], [1, 0, 0])])

    def solve(self, start_drift: float) -> tuple[float, Curve]:
        """Return how far the curve lies from the messages, and the curve."""
        weight, half_trip_ns = self._start(start_drift)
        for tolerance_ns in _TOLERANCES_NS:
            offset_ns = self._smoothed(self._sign * (self._lag_ns - half_trip_ns), weight)
            fitted_ns = offset_ns[self._knot] + self._share * np.diff(offset_ns)[self._knot]
            queueing_ns = self._lag_ns - self._sign * fitted_ns - half_trip_ns
            trust = _trust(queueing_ns, tolerance_ns)
            weight = np.maximum(trust**2, _LEAST_WEIGHT)
            for side in self._sides:
                half_trip_ns += weight[side] @ queueing_ns[side] / weight[side].sum() / 2
        # To count the curvature too would favour a smooth curve that misses the messages.
        miss = float(trust @ queueing_ns**2)
        return miss, Curve(self._knots_s, offset_ns, self._support(weight), half_trip_ns)

    def _start(self, drift: float) -> tuple[Floats, float]:
        ceilings = Ceiling(self._out, drift), Ceiling(self._back, drift)
        gaps_ns = ceilings[0].at(self._at_s) + ceilings[1].at(self._at_s)
        trip_ns = float(np.quantile(gaps_ns[np.isfinite(gaps_ns)], _UNQUEUED_SHARE))
        weight = np.full(len(self._at_s), _START_WEIGHT)
        for side, ceiling in zip(self._sides, ceilings, strict=True):
            weight[side][ceiling.corners[1:-1]] = 1  # a hull's ends are on it however late they are
        # So are the corners near them, if the run begins or ends in a queue.
        weight *= _trust(gaps_ns - trip_ns, _START_TOLERANCE_NS) ** 2
        return np.maximum(weight, _LEAST_WEIGHT), trip_ns / 2

    def _smoothed(self, value_ns: Floats, weight: Floats) -> Floats:
        after = weight * self._share
        before = weight - after
        bands = self._bands.copy()
        bands[0] += self._onto_knots(before * (1 - self._share), after * self._share)
        bands[1] += np.bincount(self._knot, before * self._share, len(self._knots_s))
        sums = self._onto_knots(before * value_ns, after * value_ns)
        offset_ns: Floats = solveh_banded(bands, sums, lower=True, check_finite=False)
        return offset_ns

    def _onto_knots(self, before: Floats, after: Floats) -> Floats:
        sums = np.zeros(len(self._knots_s))
        sums[:-1] = np.bincount(self._knot, before, len(sums) - 1)
        sums[1:] += np.bincount(self._knot, after, len(sums) - 1)
        return sums

    def _support(self, weight: Floats) -> Floats:
        order = np.argsort(self._at_s, kind="stable")
        at_s, total = self._at_s[order], np.cumsum(weight[order])
        near = np.interp(self._knots_s + _SUPPORT_S, at_s, total)
        near -= np.interp(self._knots_s - _SUPPORT_S, at_s, total, left=0)
        return near / (near + 1) + _LEAST_SUPPORT


def _trust(queueing_ns: Floats, tolerance_ns: float) -> Floats:
    return 1 / (1 + (np.maximum(queueing_ns, 0) / tolerance_ns) ** 2)


#: A link may have this many impossible messages in each ten minutes, if they are few of all.
MOST_DROPPED, _DROPPED_PER_S, _MOST_DROPPED_SHARE = 10, 600, 0.1
#: A short link's bins are narrower, so that it has this many.
_LEAST_BINS = 64
#: The rough line is from so many messages each way.
_SAMPLES = 256
#: Where that is off by more than this, it hides which message of a bin was the fastest.
_ROUGH_SLOPE_PPB, _MOST_FITS = 1000, 3
#: Counters whose rates are further apart do not count the same unit.
_MOST_RATIO = 1.25


class Fault(enum.Enum):
    """Why messages are contradictory."""

    IMPOSSIBLE = enum.auto()
    #: The same, but they would fit if each had gone the other way.
    TURNED = enum.auto()
    RATES = enum.auto()
    LOOP = enum.auto()


class Spell(NamedTuple):
    """The messages between two tracks, with no long silence among them."""

    first: Track
    second: Track
    out: Leg
    back: Leg

    def turned(self) -> "Spell":
        return self._replace(out=self.back.turned(), back=self.out.turned())

    @property
    def ends_ns(self) -> tuple[int, int]:
        """By the first's counter."""
        ours = self.out.sent_ns, self.back.received_ns
        return min(int(ns.min()) for ns in ours), max(int(ns.max()) for ns in ours)

    @property
    def shared_s(self) -> float:
        """For how long messages passed both ways."""
        ours = self.out.sent_ns, self.back.received_ns
        return (min(int(ns.max()) for ns in ours) - max(int(ns.min()) for ns in ours)) / NS_PER_S


def spells(first: Track, second: Track, out: Leg, back: Leg) -> Iterator[Spell]:
    starts_ns, _ = spell_ends([out.sent_ns, back.received_ns])
    backs = dict(back.split(spells_of(back.received_ns, starts_ns)))
    for number, part in out.split(spells_of(out.sent_ns, starts_ns)):
        if number in backs and (spell := Spell(first, second, part, backs[number])).shared_s > 0:
            yield spell


class Line(NamedTuple):
    """Roughly the second counter, by the first. Its origins are taken off before any float."""

    first_ns: int
    second_ns: int
    ratio: float

    def lags(self, leg: Leg, is_out: bool) -> Lags:
        """Both directions are timed by the first counter, and measured in the second's ns."""
        ours, theirs = (leg.sent_ns, leg.received_ns)[:: 1 if is_out else -1]
        since_ns = ours - self.first_ns
        ahead_ns = (theirs - self.second_ns) - since_ns * self.ratio
        return Lags(since_ns / NS_PER_S, ahead_ns if is_out else -ahead_ns)


@dataclass(frozen=True, eq=False)
class Link:
    first: Track
    second: Track
    line: Line
    #: On the second's offset from the line, and on the same negated.
    out: Ceiling
    back: Ceiling
    curve: Curve
    #: Its first and last message, by the first's counter.
    ends_ns: tuple[int, int]
    #: The rows that were impossible.
    dropped: Rows
    #: What its estimate counts for, beside other links'.
    weight: float = 1.0

    @property
    def since_s(self) -> float:
        return max(self.out.since_s, self.back.since_s)

    @property
    def until_s(self) -> float:
        return min(self.out.until_s, self.back.until_s)

    @property
    def bounded_ns(self) -> tuple[int, int]:
        """The same, by the first's counter."""
        since_ns, until_ns = math.ceil(self.since_s * NS_PER_S), math.floor(self.until_s * NS_PER_S)
        return self.line.first_ns + since_ns + 1, self.line.first_ns + until_ns - 1

    @property
    def second_bounded_ns(self) -> tuple[int, int]:
        """Roughly the same, by the second's."""
        start_ns, second_ns = self.line.second_ns, self.line.ratio * NS_PER_S
        return start_ns + int(self.since_s * second_ns), start_ns + int(self.until_s * second_ns)

    @property
    def ratio(self) -> float:
        """The second's rate over the first's, or 1 if the link is too short to tell."""
        parting_ns = abs(self.line.ratio - 1) * (self.until_s - self.since_s) * NS_PER_S
        return self.line.ratio if parting_ns > 4 * abs(self.curve.half_trip_ns) else 1.0


def link_of(spell: Spell, assumed: Assumptions) -> Link | Fault:
    line = _rough_line(spell)
    if not 1 / _MOST_RATIO < line.ratio < _MOST_RATIO:
        return Fault.RATES
    link = _fitted(spell, line, assumed)
    return link or (Fault.TURNED if _fitted(spell.turned(), line, assumed) else Fault.IMPOSSIBLE)


def _rough_line(spell: Spell) -> Line:
    """By medians, as some stamps are late, and a few may be wrong."""
    out, back = _sampled(spell.out), _sampled(spell.back)
    slopes = np.append(
        _slopes(out.sent_ns, out.received_ns), _slopes(back.received_ns, back.sent_ns)
    )
    ratio = float(np.median(slopes))
    # A link of a few milliseconds shows more of its queues than of its rates.
    if abs(ratio - 1) <= np.median(np.abs(slopes - ratio)):
        ratio = 1.0
    middle = len(out.rows) // 2
    line = Line(int(out.sent_ns[middle]), int(out.received_ns[middle]), ratio)
    return line._replace(second_ns=line.second_ns + int(np.median(line.lags(out, True).lag_ns)))


def _sampled(leg: Leg) -> Leg:
    ends = [end(ns) for ns in (leg.sent_ns, leg.received_ns) for end in (np.argmin, np.argmax)]
    return leg.take(np.union1d(np.linspace(0, len(leg.rows) - 1, _SAMPLES).astype(np.int64), ends))


def _slopes(ours_ns: Ints, theirs_ns: Ints) -> Floats:
    """From each message of the first half to its like in the second."""
    order = np.unique(ours_ns, return_index=True)[1]
    early, late = order[: len(order) // 2], order[-(len(order) // 2) :]
    return (theirs_ns[late] - theirs_ns[early]) / (ours_ns[late] - ours_ns[early])


def _fitted(spell: Spell, line: Line, assumed: Assumptions) -> Link | None:
    for _ in range(_MOST_FITS):
        link = _fitted_on(spell, line, assumed)
        if not link or abs(link.curve.slope_ppb) < _ROUGH_SLOPE_PPB:
            break
        line = line._replace(ratio=line.ratio + link.curve.slope_ppb / NS_PER_S)
    return link


def _fitted_on(spell: Spell, line: Line, assumed: Assumptions) -> Link | None:
    every = line.lags(spell.out, True), line.lags(spell.back, False)
    bin_s = min(assumed.bin_s, max(float(np.ptp(lags.at_s)) for lags in every) / _LEAST_BINS)
    out, back = _Side(spell.out, every[0], bin_s), _Side(spell.back, every[1], bin_s)
    most_dropped = MOST_DROPPED * math.ceil(spell.shared_s / _DROPPED_PER_S)
    kept = without_impossible([out.loosened(), back.loosened()], assumed.drift_limit, most_dropped)
    if not kept:
        return None
    ceilings = [Ceiling(lags, assumed.drift_limit) for lags in kept]
    dropped = out.drop(kept[0], ceilings[1]), back.drop(kept[1], ceilings[0])
    if sum(map(len, dropped)) > most_dropped or not (out.is_mostly_sound and back.is_mostly_sound):
        return None
    if max(each.since_s for each in ceilings) >= min(each.until_s for each in ceilings):
        return None
    fitted = fit(out.fastest(), back.fastest(), assumed)
    # Sparse messages leave the ceilings room even for a round trip that is negative.
    if fitted.half_trip_ns < -max(spell.out.slack_ns.max(), spell.back.slack_ns.max()):
        return None
    ends = spell.first, spell.second
    return Link(*ends, line, ceilings[0], ceilings[1], fitted, spell.ends_ns, np.append(*dropped))


class _Side:
    """One direction's messages, and which of them are used."""

    def __init__(self, leg: Leg, lags: Lags, bin_s: float) -> None:
        self._leg, self._lags, self._used = leg, lags, fastest(lags, bin_s)
        self.is_mostly_sound = True

    def fastest(self) -> Lags:
        return self._lags.take(self._used)

    def loosened(self) -> Lags:
        at_s, lag_ns = self.fastest()
        return Lags(at_s, lag_ns + self._leg.slack_ns[self._used])

    def drop(self, kept: Lags, other: Ceiling) -> Rows:
        """Use only those that were kept. Return the impossible rows, used or not."""
        if len(kept.at_s) == len(self._used):
            return self._leg.rows[:0]
        is_kept = np.isin(self._lags.at_s[self._used], kept.at_s, assume_unique=True)
        is_impossible = longest_delays_ns(self._lags, self._leg, other) < 0
        is_impossible[self._used[~is_kept]] = True
        self._used = self._used[is_kept]
        self.is_mostly_sound = bool(is_impossible.mean() <= _MOST_DROPPED_SHARE)
        return self._leg.rows[is_impossible]


def longest_delays_ns(lags: Lags, leg: Leg, other: Ceiling) -> Floats:
    """By the ceiling from the other direction."""
    return lags.lag_ns + leg.slack_ns + other.at(lags.at_s)
