"""The bound on one link, from the rule that no message arrives before it leaves.

A message's lag is its receiver's stamp less its sender's. That is its delay, which is not
negative, plus the receiver's offset from the sender. So each lag is a ceiling on the offset.

If the offset bends by at most A, then offset + A t^2 / 2 is convex. A convex curve that is under
some points is also under every chord between them, and so under their lower hull.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from phcsyncd.analysis.align.messages import Floats, Ints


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
