"""A two-state Kalman filter and smoother for one clock's offset from CLOCK_MONOTONIC_RAW.

The filter gives only the best estimate. The error bound comes from the measurements, which each
`Estimate` keeps beside the filter's state, so a badly tuned filter widens the bound but cannot
break it.

The state is x = (offset, rate), in ns and ppb, so that one ppb for one second is one nanosecond.
The rate is a random walk whose variance grows by `wander` ppb^2 a second, and the offset is its
integral. Over t seconds, with P the state's covariance:

    predict   x' = F x                 F = | 1  t |      Q = wander * | t^3/3  t^2/2 |
              P' = F P F^T + Q             | 0  1 |                   | t^2/2  t     |

A burst measures only the offset, as z with variance R. So the gain is the first column of P',
scaled:

    update    residual = z - offset'                     S = P'[offset, offset] + R
              K = (P'[offset, offset], P'[offset, rate]) / S
              x = x' + K residual                        P = P' - K S K^T

Smoothing runs backwards. Once a state b is smoothed, the state a before it follows (Rauch, Tung and
Striebel):

    smooth    smoothed a = x_a + P_a F^T (P'_a)^-1 (smoothed b - F x_a)

If the model is right, residual / sqrt(S) is white noise of unit variance, and its exponential
moving average with weight w has variance w / (2 - w). Two things violate the model, and each shows
in such an average:

- A servo changes the frequency abruptly. One residual, or a fast average, is then far from zero.
  The filter restarts with its rate unknown, and nothing is smoothed across the restart.
- An oscillator warms up, and its frequency ramps. A slow average then shows a bias. The wander is
  raised so that the filter follows the ramp, and decays afterwards.
"""

from dataclasses import dataclass
from math import sqrt

#: A residual, or the fast average of residuals, beyond this many sigmas is taken for a change of
#: rate. Noise alone does that about once in two million bursts, which is a day and a half.
RESTART_SIGMAS = 5
#: The newest residual's weight in the fast average and in the slow one.
FAST_WEIGHT, SLOW_WEIGHT = 0.25, 0.1
#: The slow average shows a bias only beyond this many of its own sigmas.
BIAS_SIGMAS = 3
#: The wander for each sigma squared of bias beyond that, in ppb^2/s. A bias of four sigmas then
#: gives a free-running oscillator about the wander of a steered one.
BIAS_WANDER = 200
#: The factor by which a raised wander decays at each burst. It halves in 70 bursts.
WANDER_DECAY = 0.99
#: The standard deviation of an unknown rate. It is so large that the next measurement sets the
#: rate.
UNKNOWN_RATE_PPB = 1e6
#: A change in the last thirtieth of an interval is 30 times what the interval's slope shows. After
#: a restart, the rate's standard deviation allows for that much.
LATE_CHANGE_FACTOR = 30
#: How many estimates are kept for smoothing, at least. Going further back changes nothing.
SMOOTHED_ESTIMATES = 256
#: An error in the rate matters once it moves a reading by this much within its burst.
PROJECTION_TOLERANCE_NS = 2


@dataclass(slots=True)
class Estimate:
    """One clock's offset at one burst: as measured, as filtered and as smoothed.

    A checkpoint stores these fields in this order.
    """

    raw_ns: int
    # Measured. The true offset is within half_width_ns of middle_ns. At most jitter_ns of that
    # error varies from one burst to the next.
    middle_ns: float
    half_width_ns: float
    jitter_ns: float
    # Filtered: the state x and its covariance P.
    offset_ns: float = 0.0
    rate_ppb: float = 0.0
    offset_variance: float = 0.0
    covariance: float = 0.0
    rate_variance: float = 0.0
    #: The rate's random walk over the next interval, in ppb^2/s.
    wander: float = 0.0
    #: Whether the filter began again here, because the rate changed since the previous estimate.
    restarted: bool = False
    # Smoothed, once later bursts are known. Until then, these equal the filtered values.
    smoothed_ns: float = 0.0
    smoothed_ppb: float = 0.0
    # The slopes of the chords from the previous measurement and to the next, and how much of each
    # slope may be jitter.
    slope_in_ppb: float | None = None
    slope_in_jitter_ppb: float = 0.0
    slope_out_ppb: float | None = None
    slope_out_jitter_ppb: float = 0.0
    #: How far the filtered rate can be from the true rate, unless that has only just changed.
    skew_ppb: float = UNKNOWN_RATE_PPB
    #: How far `slope_in_ppb` differs from the previous estimate's.
    slope_change_ppb: float = 0.0

    def predict_ns(self, raw_ns: int) -> float:
        """Return the offset at another instant, extrapolated at the filtered rate."""
        return self.offset_ns + self.rate_ppb * (raw_ns - self.raw_ns) * 1e-9

    def cannot_project(
        self, raw_ns: int, middle_ns: float, half_width_ns: float, projected_ns: int
    ) -> bool:
        """Return whether this estimate's rate is too wrong to combine a later burst's readings.

        The burst measured `middle_ns` at `raw_ns`. Its residual, divided by the interval, is the
        error in the rate, and the readings are projected at that rate for up to `projected_ns`.
        """
        residual_ns = abs(middle_ns - self.predict_ns(raw_ns)) - half_width_ns
        return residual_ns * projected_ns > PROJECTION_TOLERANCE_NS * (raw_ns - self.raw_ns)


class Filter:
    """One clock's Kalman filter, with the recent estimates that may still be smoothed."""

    def __init__(self, least_wander: float, first: Estimate) -> None:
        """Continue from an estimate that has already been filtered, such as a checkpoint's."""
        self._least_wander = least_wander
        first.wander = max(first.wander, least_wander)
        self._estimates = [first]
        self._fast_mean = self._slow_mean = 0.0
        self.last = first
        self.residual_ns = 0.0

    @classmethod
    def begin(
        cls, least_wander: float, first: Estimate, variance: float, rate_ppb: float
    ) -> "Filter":
        """Start a filter from its first measurement, with `rate_ppb` as a guess at the rate."""
        _restart(first, variance, rate_ppb, UNKNOWN_RATE_PPB)
        return cls(least_wander, first)

    def add(self, new: Estimate, variance: float) -> None:
        """Run one predict and update step, or restart if the rate has changed.

        `new` has only its measured fields set, and `variance` is their R. This fills in its other
        fields, and the previous estimate's outgoing slope.
        """
        last = self.last
        dt_s = (new.raw_ns - last.raw_ns) * 1e-9
        new.slope_in_ppb = last.slope_out_ppb = (new.middle_ns - last.middle_ns) / dt_s
        if last.slope_in_ppb is not None:
            new.slope_change_ppb = abs(new.slope_in_ppb - last.slope_in_ppb)
        if len(self._estimates) == 3 and self._estimates[0].slope_in_ppb is None:
            # The first chord has no earlier neighbour, so the two after it stand in.
            self._estimates[1].slope_change_ppb = new.slope_change_ppb

        offset_variance, covariance, rate_variance = _predicted_covariance(last, dt_s)
        expected_ns = last.offset_ns + last.rate_ppb * dt_s
        self.residual_ns = residual_ns = new.middle_ns - expected_ns
        residual_variance = offset_variance + variance
        sigmas = residual_ns / sqrt(residual_variance)
        self._fast_mean += FAST_WEIGHT * (sigmas - self._fast_mean)
        fast_sigmas = self._fast_mean * sqrt(2 / FAST_WEIGHT - 1)
        if max(abs(sigmas), abs(fast_sigmas)) > RESTART_SIGMAS:
            change_ppb = residual_ns / dt_s
            unknown_ppb = UNKNOWN_RATE_PPB + LATE_CHANGE_FACTOR * abs(change_ppb)
            _restart(new, variance, last.rate_ppb + change_ppb, unknown_ppb)
            self._fast_mean = self._slow_mean = 0.0
        else:
            self._slow_mean += SLOW_WEIGHT * (sigmas - self._slow_mean)
            offset_gain = offset_variance / residual_variance
            rate_gain = covariance / residual_variance
            new.smoothed_ns = new.offset_ns = expected_ns + offset_gain * residual_ns
            new.smoothed_ppb = new.rate_ppb = last.rate_ppb + rate_gain * residual_ns
            new.offset_variance = offset_variance * variance / residual_variance
            new.covariance = covariance * variance / residual_variance
            # Even exact measurements leave a quarter of Q's rate variance. Rounding in the
            # subtraction can give less, so that is the lower limit.
            rate_variance -= covariance * covariance / residual_variance
            new.rate_variance = max(rate_variance, last.wander * dt_s / 4)
        jitter_ppb = _chord_jitter_ns(last, new) / dt_s
        new.slope_in_jitter_ppb = last.slope_out_jitter_ppb = jitter_ppb
        # The chord's slope is the true mean rate over the interval, apart from jitter.
        new.skew_ppb = abs(new.rate_ppb - new.slope_in_ppb) + jitter_ppb
        bias = self._slow_mean**2 * (2 / SLOW_WEIGHT - 1) - BIAS_SIGMAS**2
        new.wander = max(self._least_wander, WANDER_DECAY * last.wander, BIAS_WANDER * bias)
        self.last = new
        self._estimates.append(new)
        if len(self._estimates) > 2 * SMOOTHED_ESTIMATES:
            del self._estimates[:SMOOTHED_ESTIMATES]

    def smooth(self, since_raw_ns: int) -> None:
        """Smooth the estimates from `since_raw_ns` onwards, and forget the earlier ones."""
        kept = self._estimates = [e for e in self._estimates if e.raw_ns >= since_raw_ns]
        for i in range(len(kept) - 1, 0, -1):
            _smooth(kept[i - 1], kept[i])


def _chord_jitter_ns(a: Estimate, b: Estimate) -> float:
    """Return how much of the difference between two consecutive measurements may be noise.

    Beside a restart, that is their whole error. The restart may have been caused by the latching
    moving within its bracket, and not by a new rate. Nor could the filter tell if it moved again in
    the next interval, where any rate would fit.
    """
    if a.restarted or b.restarted:
        return a.half_width_ns + b.half_width_ns
    return a.jitter_ns + b.jitter_ns


def _predicted_covariance(last: Estimate, dt_s: float) -> tuple[float, float, float]:
    """Return P' after `dt_s`: the offset's variance, the covariance and the rate's variance."""
    walk = last.wander * dt_s
    return (
        last.offset_variance
        + dt_s * (2 * last.covariance + dt_s * (last.rate_variance + walk / 3)),
        last.covariance + dt_s * (last.rate_variance + walk / 2),
        last.rate_variance + walk,
    )


def _smooth(a: Estimate, b: Estimate) -> None:
    """Set the smoothed state of `a` from that of its successor `b`, unless `b` is a restart."""
    dt_s = (b.raw_ns - a.raw_ns) * 1e-9
    offset_variance, covariance, rate_variance = _predicted_covariance(a, dt_s)
    determinant = offset_variance * rate_variance - covariance * covariance
    if b.restarted or determinant <= 0:
        return
    if a.restarted:
        # With the rate unknown, the general form loses its precision. This is its limit.
        a.smoothed_ns, a.smoothed_ppb = b.smoothed_ns - b.smoothed_ppb * dt_s, b.smoothed_ppb
        return
    residual_ns = b.smoothed_ns - a.offset_ns - a.rate_ppb * dt_s
    residual_ppb = b.smoothed_ppb - a.rate_ppb
    # The weights are F^T (P')^-1 times the residual. P_a turns them into the correction.
    offset_weight = (rate_variance * residual_ns - covariance * residual_ppb) / determinant
    rate_weight = (offset_variance * residual_ppb - covariance * residual_ns) / determinant
    rate_weight += dt_s * offset_weight
    a.smoothed_ns = a.offset_ns + a.offset_variance * offset_weight + a.covariance * rate_weight
    a.smoothed_ppb = a.rate_ppb + a.covariance * offset_weight + a.rate_variance * rate_weight


def _restart(new: Estimate, variance: float, rate_ppb: float, rate_sigma_ppb: float) -> None:
    """Set an estimate's state from its own measurement alone, with a guess at the rate."""
    new.smoothed_ns = new.offset_ns = new.middle_ns
    new.smoothed_ppb = new.rate_ppb = rate_ppb
    new.offset_variance, new.covariance, new.rate_variance = variance, 0.0, rate_sigma_ppb**2
    new.restarted = True
