"""The error bound, derived term by term.

The bound is worst-case, and no standard deviation enters it. As with NTP's root distance, the
reason is asymmetry: no amount of filtering reveals where in its bracket a read was latched.

Each stage's error is bounded separately, and the two are added. The counter's error is in the
counter's own nanoseconds, so it is first multiplied by the ratio of the two rates, if that is over
1.

At a sample:

    half-width   The true offset is within `half_width_ns` of the measured middle.
    residual     The answer is the smoothed estimate, so its distance from that middle is added.

Between two samples that are L apart, at a distance u from the nearer one. If the rate were
constant, the true offset would lie in the band that joins the two measured intervals, and those two
terms would be enough. The others cover what the rate may have done between the samples:

    rate change  One change of rate by r takes the offset at most r L / 4 from the chord, and
                 shows as a difference between this chord's slope and a neighbour's. The term
                 is L times the larger of the two differences, which covers any two changes in
                 the three intervals, and also a small step. Until the next interval is known,
                 the three are this one and the two before it; if this one shows a new rate,
                 their two differences are added. For an epoch's first interval they are this one
                 and the two after it. A short chord beside a long one may be noisy enough to
                 conceal a change, so in that case its jitter is added.
    drift        An oscillator whose rate changes by D a second is D u (L - u) / 2 from its
                 chord. A steered clock has no drift term: the other two cover its changes.
    allowance    A servo can move the rate by A for a time u and then undo the effect before the
                 next sample. That costs A u, and no measurement shows it.
    step         If the system clock was stepped, the stamp may be from either side of the step,
                 so the step's whole size is added.

Past the newest sample, at an age t:

    skew         The filtered rate may be off by its skew, which costs skew * t.
    drift        D t^2 / 2.
    allowance    A t, since a servo may have changed the rate after the sample. Here A is raised
                 to the size of the changes that were seen recently.
    pending      A pending burst may be the first at a new rate, so the change that it suggests
                 is added to the skew.

In the code, the pending term and the increase of the allowance are together `extra_skew_ppb`.

At a break between epochs, each line is extrapolated across the break in the same way. The counter's
rate may have changed on either side of the jump, so the skew of both lines includes the whole
difference between their rates, and the changes that were seen recently.

For a checked answer, the reader takes its own pair of RAW and CLOCK_REALTIME, and compares it with
the published `SystemLine`. phcsync.h then adds:

    deviation    A step or slew that persists had taken the system clock no further from that
                 line at the stamp than it is at the check. The pair's own error is added too.
    return       The clock may have come part of the way back between the stamp and the check,
                 at up to the system stage's skew plus the allowance. So the live bound is grown
                 up to the time of the check, at the faster of that rate and its own.
    reuse        A check that is reused from an earlier call may precede the stamp by as much as
                 the answer's own bound. The system clock can leave its line by at most a
                 quarter of that time.

In every answer:

    half tick    A stamp stands for a whole tick, and is answered with the middle of the tick.
    rounding     The system's clocks and a segment's fields are integers.
    merging      Where edges are merged into one line, each vertex adds its distance from it.

A segment has a single bound, which is the largest anywhere along it. The live line's bound is
linear in t. It replaces the drift's parabola by a chord, which lies above the parabola while the
answer is `live`; in holdover, phcsync.h adds D t^2 / 2 as well.
"""

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.filter import Estimate
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S

#: One nanosecond each for rounding the system's clocks, a segment's start, and the product of its
#: rate and a count.
ROUNDING_NS = 3
#: Jitter in a neighbouring chord's slope counts where it exceeds this many times the interval's
#: own.
GAP_FACTOR = 4
#: The part of an interval in which a crossing is used. Nearer to either end, it would make an edge
#: of no length.
LEAST_CROSSING, MOST_CROSSING = 0.001, 0.999
#: A float cannot hold a step of years to the nanosecond, so a step is rounded up by this factor.
STEP_ROUNDING = 1 + 1e-15
#: A counter is assumed to run at a tenth of its nominal rate or more, which keeps the ratio of
#: rates finite.
LEAST_COUNTED_NS_PER_S = 1e8


def sample_error_ns(estimate: Estimate) -> float:
    """Return the error bound at a sample: the residual term plus the half-width term."""
    return abs(estimate.smoothed_ns - estimate.middle_ns) + estimate.half_width_ns


def rate_change_ppb(a: Estimate, b: Estimate) -> float:
    """Return the largest difference in slope between the chord from `a` to `b` and its neighbours.

    Multiplied by the interval's length, this is the rate-change term.
    """
    if b.slope_in_ppb is None:
        return 0.0
    usual_ppb = GAP_FACTOR * b.slope_in_jitter_ppb
    before_ppb = b.slope_change_ppb + max(a.slope_in_jitter_ppb - usual_ppb, 0.0)
    if b.slope_out_ppb is None:
        # There is no next interval yet, so use the two before. Two jumps in a row look like a new
        # rate, so after a restart the two changes of slope may add up.
        return (
            before_ppb + a.slope_change_ppb if b.restarted else max(before_ppb, a.slope_change_ppb)
        )
    after_ppb = abs(b.slope_out_ppb - b.slope_in_ppb) + max(b.slope_out_jitter_ppb - usual_ppb, 0.0)
    return max(before_ppb, after_ppb)


class Interpolation:
    """One clock's offset and its error between two consecutive estimates, `a` and `b`.

    The curve is normally a cubic that matches the smoothed offset and rate at both ends. If the
    rate changed in the interval, it is the two ends' straight lines, joined where they cross, or
    the chord if they do not cross inside the interval.
    """

    __slots__ = (
        "_a",
        "_b",
        "_is_steered",
        "_length_ns",
        "_rate_change_ns",
        "crossing_raw_ns",
        "rate_ppb",
    )

    def __init__(self, a: Estimate, b: Estimate, is_steered: bool) -> None:
        self._a, self._b, self._is_steered, self.rate_ppb = a, b, is_steered, b.smoothed_ppb
        self._length_ns = length_ns = b.raw_ns - a.raw_ns
        slope_ppb = (b.middle_ns - a.middle_ns) / length_ns * 1e9
        self._rate_change_ns = rate_change_ppb(a, b) * length_ns * 1e-9
        #: Where the lines on either side of a change of rate cross, or None.
        self.crossing_raw_ns = _crossing_raw_ns(a, b, slope_ppb) if b.restarted else None

    def at(self, raw_ns: int) -> tuple[float, float]:
        """Return the offset at an instant, and its distance from the band's farther side."""
        a, b = self._a, self._b
        if raw_ns == b.raw_ns:
            return b.smoothed_ns, sample_error_ns(b)
        share = (raw_ns - a.raw_ns) / self._length_ns
        if self.crossing_raw_ns is not None:
            near = a if raw_ns <= self.crossing_raw_ns else b
            offset_ns = near.smoothed_ns + near.smoothed_ppb * (raw_ns - near.raw_ns) * 1e-9
        else:
            rise_ns, length_s = b.smoothed_ns - a.smoothed_ns, self._length_ns * 1e-9
            offset_ns = a.smoothed_ns + share * rise_ns
            # Add the cubic (Hermite) part, which is the likeliest path of a wandering oscillator.
            if not b.restarted:
                a_excess_ns = a.smoothed_ppb * length_s - rise_ns
                b_excess_ns = b.smoothed_ppb * length_s - rise_ns
                offset_ns += share * (1 - share) * ((1 - share) * a_excess_ns - share * b_excess_ns)
        residual_ns = abs(offset_ns - (a.middle_ns + share * (b.middle_ns - a.middle_ns)))
        half_width_ns = a.half_width_ns + share * (b.half_width_ns - a.half_width_ns)
        return offset_ns, residual_ns + half_width_ns

    def margin(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        """Return two figures for part of the interval, from which its margin is computed.

        The first is the rate-change term plus the drift term, in nanoseconds. The second is the
        largest u in that part, in seconds.
        """
        length_s = self._length_ns * 1e-9
        unobserved_ns = min(to_raw_ns - self._a.raw_ns, self._b.raw_ns - from_raw_ns)
        unobserved_s = min(unobserved_ns * 1e-9, length_s / 2)
        drift_ns = DRIFT_LIMIT_PPB_PER_S * unobserved_s * (length_s - unobserved_s) / 2
        return self._rate_change_ns + (0.0 if self._is_steered else drift_ns), unobserved_s


def _crossing_raw_ns(a: Estimate, b: Estimate, slope_ppb: float) -> int | None:
    """Return when the smoothed lines through `a` and `b` cross, if that is well between them."""
    change_ppb, length_ns = a.smoothed_ppb - b.smoothed_ppb, b.raw_ns - a.raw_ns
    if not change_ppb:
        return None
    since_ns = length_ns * (slope_ppb - b.smoothed_ppb) / change_ppb
    since_ns += (b.smoothed_ns - b.middle_ns - a.smoothed_ns + a.middle_ns) / (change_ppb * 1e-9)
    is_inside = LEAST_CROSSING < since_ns / length_ns < MOST_CROSSING
    return a.raw_ns + int(since_ns) if is_inside else None


class Extrapolation:
    """One clock's offset and its error on a straight line, forward or back from one estimate.

    It has the same interface as `Interpolation`.
    """

    __slots__ = ("_from", "rate_ppb", "skew_ppb")
    crossing_raw_ns = None

    def __init__(self, estimate: Estimate, rate_ppb: float, skew_ppb: float) -> None:
        self._from, self.rate_ppb, self.skew_ppb = estimate, rate_ppb, skew_ppb

    @classmethod
    def onward(cls, estimate: Estimate, extra_skew_ppb: float) -> "Extrapolation":
        """Return the line forward from an estimate, at its filtered rate."""
        return cls(estimate, estimate.rate_ppb, estimate.skew_ppb + extra_skew_ppb)

    @classmethod
    def backward(
        cls, first: Estimate, old_rate_ppb: float, extra_skew_ppb: float
    ) -> "Extrapolation":
        """Return the line backward from an epoch's first estimate, along its first chord."""
        slope_ppb = first.slope_out_ppb or 0.0
        jitter_ppb = first.slope_out_jitter_ppb
        # The rate may have changed before the jump or just after it, so the skew covers both rates.
        change_ppb = abs(slope_ppb - old_rate_ppb)
        return cls(first, slope_ppb, jitter_ppb + change_ppb + extra_skew_ppb)

    def at(self, raw_ns: int) -> tuple[float, float]:
        """Return the offset at an instant, and its error, with the skew and drift terms."""
        age_s = (raw_ns - self._from.raw_ns) * 1e-9
        skew_ns = self.skew_ppb * abs(age_s)
        drift_ns = DRIFT_LIMIT_PPB_PER_S * age_s**2 / 2
        error_ns = sample_error_ns(self._from) + skew_ns + drift_ns
        return self._from.smoothed_ns + self.rate_ppb * age_s, error_ns

    def margin(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        """Return 0, as `at` includes the drift, and the span's greatest age in seconds."""
        sample_ns = self._from.raw_ns
        return 0.0, max(abs(from_raw_ns - sample_ns), abs(to_raw_ns - sample_ns)) * 1e-9


#: One stage's offset as a function of RAW.
Curve = Interpolation | Extrapolation


def rate_ratio(counter: Curve | Estimate, system: Curve | Estimate) -> float:
    """Return how many nanoseconds of system time pass in one nominal nanosecond of the counter."""
    counted_ns_per_s = 1e9 + counter.rate_ppb
    if counted_ns_per_s < LEAST_COUNTED_NS_PER_S:
        counted_ns_per_s = LEAST_COUNTED_NS_PER_S
    return (1e9 + system.rate_ppb) / counted_ns_per_s


def both_stages_ns(counter_ns: float, system_ns: float, ratio: float) -> float:
    """Return the sum of both errors in system time. The counter's is never scaled down."""
    scale = ratio if ratio > 1 else 1.0
    return counter_ns * scale + system_ns


class ErrorBudget:
    """Adds up the terms of the bound, for one counter and its settings."""

    def __init__(self, counter: Counter, settings: Settings) -> None:
        self._allowance_ppb, self._live_ns = settings.allowance_ppb, settings.live_ns
        half_tick_ns = counter.resolution_ns / 2
        #: The terms that every answer has.
        self.fixed_ns = half_tick_ns + ROUNDING_NS

    def edge_margin_ns(
        self, counter: Curve, system: Curve, from_raw_ns: int, to_raw_ns: int, step_size_ns: int
    ) -> float:
        """Return what an edge's bound adds to the larger error of its two ends.

        That is the rate-change, drift, allowance, step, half-tick and rounding terms.
        """
        counter_ns, counter_unobserved_s = counter.margin(from_raw_ns, to_raw_ns)
        system_ns, system_unobserved_s = system.margin(from_raw_ns, to_raw_ns)
        allowance_ns = self._allowance_ppb * max(counter_unobserved_s, system_unobserved_s)
        stepped_ns = abs(step_size_ns) * STEP_ROUNDING
        stages_ns = both_stages_ns(
            counter_ns + allowance_ns, system_ns, rate_ratio(counter, system)
        )
        return stages_ns + self.fixed_ns + stepped_ns

    def quick_margin_ns(self, change_ppb: float, length_ns: int, ratio: float) -> float:
        """Return a cheap upper limit on `edge_margin_ns` for a whole interval with no step.

        The largest u is then L / 2. `change_ppb` is the sum of both stages' `rate_change_ppb`. The
        drift term is included even for a steered clock.
        """
        unobserved_ns = (change_ppb + self.unobserved_ppb(length_ns)) * (length_ns * 1e-9)
        return both_stages_ns(unobserved_ns, 0.0, ratio) + self.fixed_ns

    def unobserved_ppb(self, length_ns: int) -> float:
        """Return the allowance and drift terms at an interval's middle, divided by its length."""
        return self._allowance_ppb / 2 + DRIFT_LIMIT_PPB_PER_S * (length_ns * 1e-9) / 8

    def overlap_error_ns(self, line: Extrapolation, overlap_ns: int) -> float:
        """Return the error of extending a line `overlap_ns` further, with 1 ns for rounding."""
        unobserved_ppb = line.skew_ppb + self._allowance_ppb
        return unobserved_ppb * overlap_ns * 1e-9 + 1

    def live_start_ns(self, error_ns: float, silent_ns: int) -> float:
        """Return the live bound at the newest sample, `silent_ns` after the last accepted one."""
        silence_ns = self._allowance_ppb * silent_ns * 1e-9
        return error_ns + self.fixed_ns + silence_ns

    def live_growth_ppb(
        self, counter: Estimate, system: Estimate, silent_ns: int, extra_skew_ppb: float
    ) -> float:
        """Return how fast the live bound grows after the newest sample, in the counter's time."""
        off_rate_ppb = self._allowance_ppb + counter.skew_ppb + system.skew_ppb + extra_skew_ppb
        drift_ppb = DRIFT_LIMIT_PPB_PER_S * (silent_ns + self._live_ns / 2) * 1e-9
        # The ratio applies twice, because both the age and the error are in the counter's
        # nanoseconds.
        scale = max(rate_ratio(counter, system), 1.0) ** 2
        return (off_rate_ppb + drift_ppb) * scale

    def check_growth_ppb(self, system: Estimate, extra_skew_ppb: float) -> float:
        """Return how fast the system clock may return to its line between a stamp and its check."""
        return self._allowance_ppb + extra_skew_ppb + system.skew_ppb
