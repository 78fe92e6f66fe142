"""Follows one clock's offset from CLOCK_MONOTONIC_RAW with a two-state Kalman filter.

The filter gives the estimate and nothing else. Bounds come from the intervals kept beside it.
"""

from dataclasses import dataclass
from math import sqrt

#: An innovation, or their running mean, past this many sigmas is a change of rate.
SURPRISE_SIGMAS = 5
MEAN_WEIGHT = 0.25
# Innovations that lean one way for longer, as when a NIC warms up, raise the assumed wander:
#: their weight in a slower mean, and how many of that mean's sigmas are no lean;
LEAN_WEIGHT, LEAN_SIGMAS = 0.1, 3
#: the wander for each further sigma squared, in ppb^2/s, and what is left of it a burst later.
LEAN_WANDER, WANDER_DECAY = 200, 0.99
#: The rate's standard deviation when it is not known. The next point then sets it.
UNKNOWN_RATE_PPB = 1e6
#: Smoothing further back than this changes nothing.
SMOOTHED_POINTS = 256


@dataclass(slots=True)
class Point:
    """One burst's view of one clock."""

    raw_ns: int
    # Measured: the truth is within half_ns of middle_ns, whose own noise is within jitter_ns.
    middle_ns: float
    half_ns: float
    jitter_ns: float
    # Filtered, with the covariance of offset and rate.
    offset_ns: float = 0.0
    rate_ppb: float = 0.0
    p00: float = 0.0
    p01: float = 0.0
    p11: float = 0.0
    #: The rate's random walk on from here, in ppb^2/s.
    wander: float = 0.0
    #: The rate changed since the point before, so the filter began again here.
    restarted: bool = False
    # Smoothed, once later points are known.
    best_ns: float = 0.0
    best_ppb: float = 0.0
    # The chords to the neighbours' middles, and how much of each slope may be jitter.
    slope_in_ppb: float | None = None
    doubt_in_ppb: float = 0.0
    slope_out_ppb: float | None = None
    doubt_out_ppb: float = 0.0
    #: How far the filtered rate can be from the true one, if that has not just changed.
    rate_doubt_ppb: float = UNKNOWN_RATE_PPB

    @property
    def error_ns(self) -> float:
        """From the best estimate to the interval's farther edge."""
        return abs(self.best_ns - self.middle_ns) + self.half_ns

    def predict_ns(self, raw_ns: int) -> float:
        return self.offset_ns + self.rate_ppb * (raw_ns - self.raw_ns) * 1e-9


class Track:
    """The filter, and the points that it may still smooth."""

    def __init__(self, wander: float, first: Point) -> None:
        """`wander` is the least that the rate's random walk is taken to be, in ppb^2/s."""
        self._least_wander = wander
        first.wander = max(first.wander, wander)
        self._points = [first]
        self._mean_sigmas = self._lean_sigmas = 0.0
        self.last = first
        self.residual_ns = 0.0

    @classmethod
    def begin(cls, wander: float, point: Point, variance: float, rate_ppb: float) -> "Track":
        _restart(point, variance, rate_ppb, UNKNOWN_RATE_PPB)
        return cls(wander, point)

    def add(self, point: Point, variance: float) -> None:
        last = self.last
        dt_s = (point.raw_ns - last.raw_ns) * 1e-9
        point.slope_in_ppb = last.slope_out_ppb = (point.middle_ns - last.middle_ns) / dt_s
        point.doubt_in_ppb = last.doubt_out_ppb = (point.jitter_ns + last.jitter_ns) / dt_s

        p00, p01, p11 = _predicted_covariance(last, dt_s)
        expected_ns = last.offset_ns + last.rate_ppb * dt_s
        self.residual_ns = residual_ns = point.middle_ns - expected_ns
        total = p00 + variance
        sigmas = residual_ns / sqrt(total)
        self._mean_sigmas += MEAN_WEIGHT * (sigmas - self._mean_sigmas)
        mean_sigmas = self._mean_sigmas * sqrt(2 / MEAN_WEIGHT - 1)
        if max(abs(sigmas), abs(mean_sigmas)) > SURPRISE_SIGMAS:
            # The change may have come late in the interval, so the rate can be far off the chord.
            change_ppb = residual_ns / dt_s
            unknown_ppb = UNKNOWN_RATE_PPB + 30 * abs(change_ppb)
            _restart(point, variance, last.rate_ppb + change_ppb, unknown_ppb)
            self._mean_sigmas = self._lean_sigmas = 0.0
        else:
            self._lean_sigmas += LEAN_WEIGHT * (sigmas - self._lean_sigmas)
            point.best_ns = point.offset_ns = expected_ns + p00 / total * residual_ns
            point.best_ppb = point.rate_ppb = last.rate_ppb + p01 / total * residual_ns
            point.p00, point.p01 = p00 * variance / total, p01 * variance / total
            point.p11 = max(p11 - p01 * p01 / total, last.wander * dt_s / 4)
        point.rate_doubt_ppb = abs(point.rate_ppb - point.slope_in_ppb) + point.doubt_in_ppb
        lean = self._lean_sigmas**2 * (2 / LEAN_WEIGHT - 1) - LEAN_SIGMAS**2
        point.wander = max(self._least_wander, WANDER_DECAY * last.wander, LEAN_WANDER * lean)
        self.last = point
        self._points.append(point)
        if len(self._points) > 2 * SMOOTHED_POINTS:
            del self._points[:SMOOTHED_POINTS]

    def smooth(self, since_raw_ns: int) -> None:
        """A Rauch-Tung-Striebel pass back to `since_raw_ns`, never across a change of rate."""
        points = self._points = [point for point in self._points if point.raw_ns >= since_raw_ns]
        for i in range(len(points) - 1, 0, -1):
            a, b = points[i - 1], points[i]
            dt_s = (b.raw_ns - a.raw_ns) * 1e-9
            p00, p01, p11 = _predicted_covariance(a, dt_s)
            determinant = p00 * p11 - p01 * p01
            if b.restarted or determinant <= 0:
                continue
            miss_ns = b.best_ns - a.offset_ns - a.rate_ppb * dt_s
            miss_ppb = b.best_ppb - a.rate_ppb
            if a.restarted:
                # With the rate unknown the general form loses its digits, and this is its limit.
                a.best_ns, a.best_ppb = b.best_ns - b.best_ppb * dt_s, b.best_ppb
                continue
            u = (p11 * miss_ns - p01 * miss_ppb) / determinant
            v = (p00 * miss_ppb - p01 * miss_ns) / determinant + dt_s * u
            a.best_ns = a.offset_ns + a.p00 * u + a.p01 * v
            a.best_ppb = a.rate_ppb + a.p01 * u + a.p11 * v


def _predicted_covariance(point: Point, dt_s: float) -> tuple[float, float, float]:
    q = point.wander * dt_s
    return (
        point.p00 + dt_s * (2 * point.p01 + dt_s * (point.p11 + q / 3)),
        point.p01 + dt_s * (point.p11 + q / 2),
        point.p11 + q,
    )


def _restart(point: Point, variance: float, rate_ppb: float, rate_sigma_ppb: float) -> None:
    point.best_ns = point.offset_ns = point.middle_ns
    point.best_ppb = point.rate_ppb = rate_ppb
    point.p00, point.p01, point.p11 = variance, 0.0, rate_sigma_ppb**2
    point.restarted = True
