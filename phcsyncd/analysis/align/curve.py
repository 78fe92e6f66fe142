"""The estimate on one link.

It is one smooth curve, with the fastest lags out a constant above it, and those back as far below.
The constant is half the least round trip. So either direction carries the curve while the other is
queued. The fit is by least squares, in rounds that trust a queued message less and less.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded

from phcsyncd.analysis.align.assumptions import Assumptions
from phcsyncd.analysis.align.ceiling import Ceiling, Lags
from phcsyncd.analysis.align.messages import Floats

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
