"""Remembers how hard a clock has lately been steered, as the next change is likely to be alike.

It expects the largest of three:

    recent    Any change in the last few seconds.
    habit     The third largest in the last minute. One slew is two changes, and says little.
    undoing   How far the rate is from where it was before that minute's changes. A slew will end.

Follows one clock's offset from CLOCK_MONOTONIC_RAW with a two-state Kalman filter.

The filter gives the estimate and nothing else. Bounds come from the measurements kept beside it.

The state is x = (offset, rate), in ns and ppb, so that a ppb for a second is a nanosecond. The
rate is a random walk that gains `wander` ppb^2 of variance a second, and the offset is its
integral. Over t seconds, then, with P the state's covariance:

    predict   x' = F x                 F = | 1  t |      Q = wander * | t^3/3  t^2/2 |
              P' = F P F^T + Q             | 0  1 |                   | t^2/2  t     |

A burst measures the offset alone, as z with variance R. So the gain is P's first column, scaled:

    update    residual = z - offset'                     S = P'[offset, offset] + R
              K = (P'[offset, offset], P'[offset, rate]) / S
              x = x' + K residual                        P = P' - K S K^T

Once the next state b is smoothed, the one before it, a, follows (Rauch, Tung and Striebel):

    smooth    smoothed a = x_a + P_a F^T (P'_a)^-1 (smoothed b - F x_a)

If the model is right, residual / sqrt(S) is white with unit variance, and its running mean of
weight w has variance w / (2 - w). Two things break the model, and each shows there:

  - A servo changes the rate at once. One residual, or a quick mean, is then far out. The filter
    restarts with its rate unknown, and is never smoothed across that place.
  - An oscillator warms up, and its rate ramps. A slow mean then shows a bias. The wander is raised
    to follow it, and decays afterwards.
"""

from collections import deque
from dataclasses import dataclass
from math import sqrt

from phcsyncd.model.burst import Settings
from phcsyncd.units import NS_PER_S

#: A residual, or their quick mean, past this many sigmas is a change of rate. Noise alone does
#: that about once in two million bursts, which is a day and a half.
RESTART_SIGMAS = 5
#: The newest residual's weight in the quick mean and in the slow one.
QUICK_WEIGHT, SLOW_WEIGHT = 0.25, 0.1
#: A slow mean within this many of its own sigmas is no bias.
BIAS_SIGMAS = 3
#: The wander for each sigma squared of bias beyond that, in ppb^2/s. A bias of four sigmas then
#: gives a bare oscillator about the wander of a steered one.
BIAS_WANDER = 200
#: What is left of a raised wander one burst later: it halves in 70.
WANDER_DECAY = 0.99
#: The rate's standard deviation when it is not known. The next measurement then sets it.
UNKNOWN_RATE_PPB = 1e6
#: A change in the last thirtieth of an interval is this many times what the interval's slope
#: shows, so the new rate's deviation allows for that much.
LATE_CHANGE_FACTOR = 30
#: Smoothing further back than this changes nothing.
SMOOTHED_ESTIMATES = 256
#: A wrong rate matters once it moves a reading by this much within its burst.
CARRY_TOLERANCE_NS = 2


@dataclass(slots=True)
class Estimate:
    """One clock's offset at one burst. A checkpoint holds these fields in this order."""

    raw_ns: int
    # Measured: the truth is within half_ns of middle_ns, whose own noise is within jitter_ns.
    middle_ns: float
    half_ns: float
    jitter_ns: float
    # Filtered: x and P.
    offset_ns: float = 0.0
    rate_ppb: float = 0.0
    offset_variance: float = 0.0
    covariance: float = 0.0
    rate_variance: float = 0.0
    #: The rate's random walk on from here, in ppb^2/s.
    wander: float = 0.0
    #: The rate changed since the estimate before, so the filter began again here.
    restarted: bool = False
    # Smoothed, once later bursts are known. Until then, as filtered.
    smoothed_ns: float = 0.0
    smoothed_ppb: float = 0.0
    # The slopes of the chords to the neighbours' middles, and how much of each may be jitter.
    slope_in_ppb: float | None = None
    slope_in_jitter_ppb: float = 0.0
    slope_out_ppb: float | None = None
    slope_out_jitter_ppb: float = 0.0
    #: How far the filtered rate can be from the true one, if that has not just changed.
    skew_ppb: float = UNKNOWN_RATE_PPB
    #: How far the slope in differs from the one before it.
    turn_ppb: float = 0.0

    def predict_ns(self, raw_ns: int) -> float:
        return self.offset_ns + self.rate_ppb * (raw_ns - self.raw_ns) * 1e-9

    def cannot_carry(self, raw_ns: int, middle_ns: float, half_ns: float, carried_ns: int) -> bool:
        """Whether the rate has changed so much that a burst's reads can't be merged by this one."""
        miss_ns = abs(middle_ns - self.predict_ns(raw_ns)) - half_ns
        return miss_ns * carried_ns > CARRY_TOLERANCE_NS * (raw_ns - self.raw_ns)


class Filter:
    """The filter, and the estimates that it may still smooth."""

    def __init__(self, least_wander: float, first: Estimate) -> None:
        self._least_wander = least_wander
        first.wander = max(first.wander, least_wander)
        self._estimates = [first]
        self._quick_mean = self._slow_mean = 0.0
        self.last = first
        self.residual_ns = 0.0

    @classmethod
    def begin(
        cls, least_wander: float, first: Estimate, variance: float, rate_ppb: float
    ) -> "Filter":
        _restart(first, variance, rate_ppb, UNKNOWN_RATE_PPB)
        return cls(least_wander, first)

    def add(self, new: Estimate, variance: float) -> None:
        """Take an estimate that is only measured, with its R, and fill in the rest."""
        last = self.last
        dt_s = (new.raw_ns - last.raw_ns) * 1e-9
        new.slope_in_ppb = last.slope_out_ppb = (new.middle_ns - last.middle_ns) / dt_s
        if last.slope_in_ppb is not None:
            new.turn_ppb = abs(new.slope_in_ppb - last.slope_in_ppb)

        offset_variance, covariance, rate_variance = _predicted_covariance(last, dt_s)
        expected_ns = last.offset_ns + last.rate_ppb * dt_s
        self.residual_ns = residual_ns = new.middle_ns - expected_ns
        residual_variance = offset_variance + variance
        sigmas = residual_ns / sqrt(residual_variance)
        self._quick_mean += QUICK_WEIGHT * (sigmas - self._quick_mean)
        quick_sigmas = self._quick_mean * sqrt(2 / QUICK_WEIGHT - 1)
        if max(abs(sigmas), abs(quick_sigmas)) > RESTART_SIGMAS:
            change_ppb = residual_ns / dt_s
            unknown_ppb = UNKNOWN_RATE_PPB + LATE_CHANGE_FACTOR * abs(change_ppb)
            _restart(new, variance, last.rate_ppb + change_ppb, unknown_ppb)
            self._quick_mean = self._slow_mean = 0.0
        else:
            self._slow_mean += SLOW_WEIGHT * (sigmas - self._slow_mean)
            offset_gain = offset_variance / residual_variance
            rate_gain = covariance / residual_variance
            new.smoothed_ns = new.offset_ns = expected_ns + offset_gain * residual_ns
            new.smoothed_ppb = new.rate_ppb = last.rate_ppb + rate_gain * residual_ns
            new.offset_variance = offset_variance * variance / residual_variance
            new.covariance = covariance * variance / residual_variance
            # Even exact offsets leave a quarter of Q's. The subtraction can round to less.
            rate_variance -= covariance * covariance / residual_variance
            new.rate_variance = max(rate_variance, last.wander * dt_s / 4)
        jitter_ppb = _chord_jitter_ns(last, new) / dt_s
        new.slope_in_jitter_ppb = last.slope_out_jitter_ppb = jitter_ppb
        # The true mean rate over the interval is the chord's slope, but for jitter.
        new.skew_ppb = abs(new.rate_ppb - new.slope_in_ppb) + jitter_ppb
        bias = self._slow_mean**2 * (2 / SLOW_WEIGHT - 1) - BIAS_SIGMAS**2
        new.wander = max(self._least_wander, WANDER_DECAY * last.wander, BIAS_WANDER * bias)
        self.last = new
        self._estimates.append(new)
        if len(self._estimates) > 2 * SMOOTHED_ESTIMATES:
            del self._estimates[:SMOOTHED_ESTIMATES]

    def smooth(self, since_raw_ns: int) -> None:
        kept = self._estimates = [e for e in self._estimates if e.raw_ns >= since_raw_ns]
        for i in range(len(kept) - 1, 0, -1):
            _smooth(kept[i - 1], kept[i])


def _chord_jitter_ns(a: Estimate, b: Estimate) -> float:
    """A restart may be a read that moved within its bracket, and not a new rate at all.

    Nor can the filter tell if it moves again in the next interval, where any rate would fit.
    """
    if a.restarted or b.restarted:
        return a.half_ns + b.half_ns
    return a.jitter_ns + b.jitter_ns


def _predicted_covariance(last: Estimate, dt_s: float) -> tuple[float, float, float]:
    """P': the offset's variance, the covariance, and the rate's variance."""
    walk = last.wander * dt_s
    return (
        last.offset_variance
        + dt_s * (2 * last.covariance + dt_s * (last.rate_variance + walk / 3)),
        last.covariance + dt_s * (last.rate_variance + walk / 2),
        last.rate_variance + walk,
    )


def _smooth(a: Estimate, b: Estimate) -> None:
    dt_s = (b.raw_ns - a.raw_ns) * 1e-9
    offset_variance, covariance, rate_variance = _predicted_covariance(a, dt_s)
    determinant = offset_variance * rate_variance - covariance * covariance
    if b.restarted or determinant <= 0:
        return
    if a.restarted:
        # With the rate unknown the general form loses its digits, and this is its limit.
        a.smoothed_ns, a.smoothed_ppb = b.smoothed_ns - b.smoothed_ppb * dt_s, b.smoothed_ppb
        return
    miss_ns = b.smoothed_ns - a.offset_ns - a.rate_ppb * dt_s
    miss_ppb = b.smoothed_ppb - a.rate_ppb
    # F^T (P')^-1 times the miss: how hard it pulls on each of a's two states.
    offset_pull = (rate_variance * miss_ns - covariance * miss_ppb) / determinant
    rate_pull = (offset_variance * miss_ppb - covariance * miss_ns) / determinant
    rate_pull += dt_s * offset_pull
    a.smoothed_ns = a.offset_ns + a.offset_variance * offset_pull + a.covariance * rate_pull
    a.smoothed_ppb = a.rate_ppb + a.covariance * offset_pull + a.rate_variance * rate_pull


def _restart(new: Estimate, variance: float, rate_ppb: float, rate_sigma_ppb: float) -> None:
    new.smoothed_ns = new.offset_ns = new.middle_ns
    new.smoothed_ppb = new.rate_ppb = rate_ppb
    new.offset_variance, new.covariance, new.rate_variance = variance, 0.0, rate_sigma_ppb**2
    new.restarted = True


RECENT_NS, MEMORY_NS = 8 * NS_PER_S, 64 * NS_PER_S
HABIT_CHANGES = 3
#: The next change may be this many times one that is remembered.
HEADROOM = 1.5
#: One change shows in this many chords, as it may come anywhere in an interval.
CHORDS_PER_CHANGE = 3
#: Changes this close are kept as one, so that a fast servo leaves no long list.
LEAST_APART_NS = NS_PER_S // 2


@dataclass(slots=True)
class _Change:
    raw_ns: int
    size_ppb: float
    before: Estimate


class Steering:
    def __init__(self, settings: Settings) -> None:
        #: The configured allowance covers changes this small in both stages at once.
        self._least_ppb = settings.allowance_ppb / HEADROOM / 2
        self._apart_ns = max(CHORDS_PER_CHANGE * settings.interval_ns, LEAST_APART_NS)
        self._estimates: deque[Estimate] = deque(maxlen=CHORDS_PER_CHANGE)
        self._changes: deque[_Change] = deque()
        #: How large a change to allow for.
        self.expected_ppb = 0.0

    def learn(self, new: Estimate) -> None:
        changes, estimates = self._changes, self._estimates
        if new.slope_in_ppb is None:  # an epoch's first
            return
        estimates.append(new)
        size_ppb = _change_ppb(estimates[0], new)
        if size_ppb > self._least_ppb:
            if changes and new.raw_ns - changes[-1].raw_ns < self._apart_ns:
                changes[-1].size_ppb = max(changes[-1].size_ppb, size_ppb)
            else:
                changes.append(_Change(new.raw_ns, size_ppb, estimates[0]))
        if changes:
            self._recall(new)

    def _recall(self, new: Estimate) -> None:
        changes = self._changes
        while changes and new.raw_ns - changes[0].raw_ns > MEMORY_NS:
            changes.popleft()
        sizes_ppb = sorted((change.size_ppb for change in changes), reverse=True)
        recent_ppb = [c.size_ppb for c in changes if new.raw_ns - c.raw_ns < RECENT_NS]
        habit_ppb = sizes_ppb[HABIT_CHANGES - 1 : HABIT_CHANGES]
        undoing_ppb = _change_ppb(changes[0].before, new) if changes else 0.0
        self.expected_ppb = HEADROOM * max(*recent_ppb, *habit_ppb, undoing_ppb, 0.0)


def _change_ppb(old: Estimate, new: Estimate) -> float:
    """Between two chords, less what jitter can explain."""
    assert old.slope_in_ppb is not None and new.slope_in_ppb is not None
    jitter_ppb = old.slope_in_jitter_ppb + new.slope_in_jitter_ppb
    return abs(new.slope_in_ppb - old.slope_in_ppb) - jitter_ppb
