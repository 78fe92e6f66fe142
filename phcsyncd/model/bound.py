"""One clock's offset between two points or beyond one: an estimate, and how wrong it can be.

No sigma appears here. Between two points the truth lies within their intervals' chord, but for the
bend, the drift and the allowance. Beyond one it lies within that point's interval, carried on.
"""

from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.model.track import Point


class Between:
    """The stretch from `a` to `b`."""

    __slots__ = ("_a", "_b", "_bend_ns", "_drifts", "_length_ns", "kink_raw_ns")

    def __init__(self, a: Point, b: Point, steered: bool) -> None:
        self._a, self._b, self._drifts = a, b, not steered
        self._length_ns = length_ns = b.raw_ns - a.raw_ns
        slope_ppb = (b.middle_ns - a.middle_ns) / length_ns * 1e9

        # The bend: the length times the larger difference from a neighbour's slope. It covers any
        # two changes of rate in three intervals, and a small step. Nothing steers a bare
        # oscillator, so there only what jitter can't explain is taken for a bend.
        before_ppb = 0.0 if a.slope_in_ppb is None else abs(slope_ppb - a.slope_in_ppb)
        after_ppb = 0.0 if b.slope_out_ppb is None else abs(slope_ppb - b.slope_out_ppb)
        if not steered:
            doubt_ppb = (a.jitter_ns + b.jitter_ns) / length_ns * 1e9
            before_ppb -= doubt_ppb + a.doubt_in_ppb
            after_ppb -= doubt_ppb + b.doubt_out_ppb
        self._bend_ns = max(before_ppb, after_ppb, 0.0) * length_ns * 1e-9

        #: Where the lines on either side of a change of rate cross.
        self.kink_raw_ns = None
        if b.restarted and a.best_ppb != b.best_ppb:
            since_ns = length_ns * (slope_ppb - b.best_ppb) / (a.best_ppb - b.best_ppb)
            since_ns += (b.best_ns - b.middle_ns - a.best_ns + a.middle_ns) / (
                (a.best_ppb - b.best_ppb) * 1e-9
            )
            if 0.001 < since_ns / length_ns < 0.999:
                self.kink_raw_ns = a.raw_ns + int(since_ns)

    def at(self, raw_ns: int) -> tuple[float, float]:
        """Return the estimate, and its distance from the farther edge of the chord."""
        a, b = self._a, self._b
        if raw_ns == b.raw_ns:
            return b.best_ns, b.error_ns
        f, length_s = (raw_ns - a.raw_ns) / self._length_ns, self._length_ns * 1e-9
        if self.kink_raw_ns is not None:
            near = a if raw_ns <= self.kink_raw_ns else b
            offset_ns = near.best_ns + near.best_ppb * (raw_ns - near.raw_ns) * 1e-9
        else:
            rise_ns = b.best_ns - a.best_ns
            offset_ns = a.best_ns + f * rise_ns
            if not b.restarted:  # a cubic through both rates, as a wandering oscillator would go
                early_ns, late_ns = a.best_ppb * length_s - rise_ns, b.best_ppb * length_s - rise_ns
                offset_ns += f * (1 - f) * ((1 - f) * early_ns - f * late_ns)
        chord_ns = a.middle_ns + f * (b.middle_ns - a.middle_ns)
        return offset_ns, abs(offset_ns - chord_ns) + a.half_ns + f * (b.half_ns - a.half_ns)

    def slack(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        """For a piece: what the truth may stray by, and its most seconds from a point."""
        length_s = self._length_ns * 1e-9
        unseen_ns = min(to_raw_ns - self._a.raw_ns, self._b.raw_ns - from_raw_ns)
        unseen_s = min(unseen_ns * 1e-9, length_s / 2)
        drift_ns = DRIFT_LIMIT_PPB_PER_S * unseen_s * (length_s - unseen_s) / 2
        return self._bend_ns + drift_ns * self._drifts, unseen_s

    @property
    def rate_ppb(self) -> float:
        return self._b.best_ppb


class Beyond:
    """The line carried on from a point, forwards or backwards."""

    __slots__ = ("_doubt_ppb", "_point", "rate_ppb")
    kink_raw_ns = None

    def __init__(self, point: Point, rate_ppb: float, doubt_ppb: float) -> None:
        self._point, self.rate_ppb, self._doubt_ppb = point, rate_ppb, doubt_ppb

    def at(self, raw_ns: int) -> tuple[float, float]:
        point = self._point
        age_s = (raw_ns - point.raw_ns) * 1e-9
        error_ns = (
            point.error_ns + self._doubt_ppb * abs(age_s) + DRIFT_LIMIT_PPB_PER_S * age_s**2 / 2
        )
        return point.best_ns + self.rate_ppb * age_s, error_ns

    def slack(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        point_ns = self._point.raw_ns
        return 0.0, max(abs(from_raw_ns - point_ns), abs(to_raw_ns - point_ns)) * 1e-9


Stretch = Between | Beyond
