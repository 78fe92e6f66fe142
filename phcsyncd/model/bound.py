"""The bound, term by term. No sigma enters it: no filter can see where in a bracket a read lay.

Each stage's error is bounded on its own, and the two are added. The counter's is in the counter's
nanoseconds, so it is first scaled by the rate ratio, where that is over 1.

At a sample:

    half        The truth is within `half_ns` of the measured middle.
    off middle  The answer is the filter's estimate, so its distance from that middle counts too.

Between two samples L apart, u from the nearer. If the rate were constant, the truth would lie in
the band that joins the two measurements, and those two terms would do. The rest cover what the
rate may have done unseen:

    bend        One change of rate, by r, takes the truth at most r L / 4 from the chord. It shows
                as a difference between this chord's slope and a neighbour's. L times the larger
                difference covers any two changes in three intervals, and a small step. Until
                there is a neighbour after, the three intervals are this and the two before,
                and if this one shows a new rate, their two differences are added.
                A short chord beside a gap may be so noisy as to hide a change, so there its jitter
                is added.
    drift       An oscillator whose rate changes by D a second is D u (L - u) / 2 from its chord.
    allowance   A rate that is off by A, for u, and then brought back, costs A u and shows nowhere.
    step        If the system clock was stepped, the stamp may be from either side of the step.

Past a sample, by an age of t:

    skew        The filtered rate may be off by its skew, which costs skew * t.
    drift       D t^2 / 2.
    allowance   A t, as a servo may have changed the rate since. Here A is raised to match the
                changes lately seen.
    pending     A pending burst may be the first of a new rate, so what it shows joins the skew.

The pending term and the raise of the allowance are together the doubt.

At the edge of an epoch, each line is carried over the break in the same way. The counter's rate may
have changed on either side of the jump, so the skew of both lines takes in the whole difference
between their rates, and the changes lately seen.

A checked answer, for which the reader holds its own pair against the system's line:

    miss        A lasting step or slew has taken the system clock no further from that line at the
                stamp than it is now. The pair's own error counts too.
    return      Except that it may have come back a little, by the system's skew and the allowance,
                in the time from the stamp to the pair. The live bound is therefore grown up to
                the pair, at the faster of its own rate and that one.
    reuse       A check that an earlier call made may precede the event by the answer's own bound.
                The system clock can leave its line by at most a quarter of that time.

Always:

    half tick   A stamp stands for a whole tick, and is answered with its middle.
    rounding    In the system's clocks, and in a segment's integers.
    stray       Where edges are merged into one line, how far each vertex lies off it.

A segment has one bound: the largest anywhere along it. The live line's is a straight line in t.
That takes the drift by its chord, which is above it while the answer is `live`; in holdover,
phcsync.h adds D t^2 / 2 again.
"""

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.filter import Estimate
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S

#: A nanosecond each for the system's clocks, a segment's start, and the product along it.
ROUNDING_NS = 3
#: Jitter in a neighbour's slope counts once it is this many times that in the interval's own.
GAP_FACTOR = 4
#: A crossing this near either end of an interval would make an edge of no length.
LEAST_CROSSING, MOST_CROSSING = 0.001, 0.999
#: A float can't hold a step of years to the nanosecond, so it is rounded up by this factor.
STEP_ROUNDING = 1 + 1e-15
#: A counter is taken to run at a tenth of its nominal rate or more, so that the ratio is finite.
LEAST_COUNTED_NS_PER_S = 1e8


def sample_error_ns(estimate: Estimate) -> float:
    """Off middle, and half."""
    return abs(estimate.smoothed_ns - estimate.middle_ns) + estimate.half_ns


def bend_ppb(a: Estimate, b: Estimate) -> float:
    """The most that the chord from `a` to `b` differs from a neighbour."""
    if b.slope_in_ppb is None:
        return 0.0
    usual_ppb = GAP_FACTOR * b.slope_in_jitter_ppb
    before_ppb = b.turn_ppb + max(a.slope_in_jitter_ppb - usual_ppb, 0.0)
    if b.slope_out_ppb is None:
        # Two jumps in a row look like a new rate, so then the two turns may add up.
        return before_ppb + a.turn_ppb if b.restarted else max(before_ppb, a.turn_ppb)
    after_ppb = abs(b.slope_out_ppb - b.slope_in_ppb) + max(b.slope_out_jitter_ppb - usual_ppb, 0.0)
    return max(before_ppb, after_ppb)


class Interpolation:
    """One clock's offset from sample `a` to sample `b`."""

    __slots__ = ("_a", "_b", "_bend_ns", "_is_steered", "_length_ns", "crossing_raw_ns", "rate_ppb")

    def __init__(self, a: Estimate, b: Estimate, is_steered: bool) -> None:
        self._a, self._b, self._is_steered, self.rate_ppb = a, b, is_steered, b.smoothed_ppb
        self._length_ns = length_ns = b.raw_ns - a.raw_ns
        slope_ppb = (b.middle_ns - a.middle_ns) / length_ns * 1e9
        self._bend_ns = bend_ppb(a, b) * length_ns * 1e-9
        #: Where the lines on either side of a change of rate cross.
        self.crossing_raw_ns = _crossing_raw_ns(a, b, slope_ppb) if b.restarted else None

    def at(self, raw_ns: int) -> tuple[float, float]:
        """Return the estimate, and its distance from the farther edge of the band."""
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
            if not b.restarted:  # a cubic through both rates, as a wandering oscillator would go
                a_excess_ns = a.smoothed_ppb * length_s - rise_ns
                b_excess_ns = b.smoothed_ppb * length_s - rise_ns
                offset_ns += share * (1 - share) * ((1 - share) * a_excess_ns - share * b_excess_ns)
        off_middle_ns = abs(offset_ns - (a.middle_ns + share * (b.middle_ns - a.middle_ns)))
        half_ns = a.half_ns + share * (b.half_ns - a.half_ns)
        return offset_ns, off_middle_ns + half_ns

    def margin(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        """For a piece of it: the bend plus the drift in ns, and the largest u in seconds."""
        length_s = self._length_ns * 1e-9
        unseen_ns = min(to_raw_ns - self._a.raw_ns, self._b.raw_ns - from_raw_ns)
        unseen_s = min(unseen_ns * 1e-9, length_s / 2)
        drift_ns = DRIFT_LIMIT_PPB_PER_S * unseen_s * (length_s - unseen_s) / 2
        return self._bend_ns + (0.0 if self._is_steered else drift_ns), unseen_s


def _crossing_raw_ns(a: Estimate, b: Estimate, slope_ppb: float) -> int | None:
    change_ppb, length_ns = a.smoothed_ppb - b.smoothed_ppb, b.raw_ns - a.raw_ns
    if not change_ppb:
        return None
    since_ns = length_ns * (slope_ppb - b.smoothed_ppb) / change_ppb
    since_ns += (b.smoothed_ns - b.middle_ns - a.smoothed_ns + a.middle_ns) / (change_ppb * 1e-9)
    is_inside = LEAST_CROSSING < since_ns / length_ns < MOST_CROSSING
    return a.raw_ns + int(since_ns) if is_inside else None


class Extrapolation:
    """One clock's offset, carried forwards or backwards from a sample."""

    __slots__ = ("_from", "rate_ppb", "skew_ppb")
    crossing_raw_ns = None

    def __init__(self, estimate: Estimate, rate_ppb: float, skew_ppb: float) -> None:
        self._from, self.rate_ppb, self.skew_ppb = estimate, rate_ppb, skew_ppb

    @classmethod
    def onward(cls, estimate: Estimate, doubt_ppb: float) -> "Extrapolation":
        return cls(estimate, estimate.rate_ppb, estimate.skew_ppb + doubt_ppb)

    @classmethod
    def backward(cls, first: Estimate, old_rate_ppb: float, doubt_ppb: float) -> "Extrapolation":
        """From an epoch's first sample, along its first chord."""
        slope_ppb = first.slope_out_ppb or 0.0
        jitter_ppb = first.slope_out_jitter_ppb
        # Whether the rate changed before the break or just after it, no one saw.
        change_ppb = abs(slope_ppb - old_rate_ppb)
        return cls(first, slope_ppb, jitter_ppb + change_ppb + doubt_ppb)

    def at(self, raw_ns: int) -> tuple[float, float]:
        age_s = (raw_ns - self._from.raw_ns) * 1e-9
        skew_ns = self.skew_ppb * abs(age_s)
        drift_ns = DRIFT_LIMIT_PPB_PER_S * age_s**2 / 2
        error_ns = sample_error_ns(self._from) + skew_ns + drift_ns
        return self._from.smoothed_ns + self.rate_ppb * age_s, error_ns

    def margin(self, from_raw_ns: int, to_raw_ns: int) -> tuple[float, float]:
        sample_ns = self._from.raw_ns
        return 0.0, max(abs(from_raw_ns - sample_ns), abs(to_raw_ns - sample_ns)) * 1e-9


Curve = Interpolation | Extrapolation


def rate_ratio(counter: Curve | Estimate, system: Curve | Estimate) -> float:
    """Nanoseconds of system time to one of the counter's."""
    counted_ns_per_s = 1e9 + counter.rate_ppb
    if counted_ns_per_s < LEAST_COUNTED_NS_PER_S:
        counted_ns_per_s = LEAST_COUNTED_NS_PER_S
    return (1e9 + system.rate_ppb) / counted_ns_per_s


def both_stages_ns(counter_ns: float, system_ns: float, ratio: float) -> float:
    scale = ratio if ratio > 1 else 1.0
    return counter_ns * scale + system_ns


class Terms:
    """Adds up the terms that depend on the counter and the settings."""

    def __init__(self, counter: Counter, settings: Settings) -> None:
        self._allowance_ppb, self._live_ns = settings.allowance_ppb, settings.live_ns
        half_tick_ns = counter.resolution_ns / 2
        self._always_ns = half_tick_ns + ROUNDING_NS

    def edge_margin_ns(
        self, counter: Curve, system: Curve, from_raw_ns: int, to_raw_ns: int, step_size_ns: int
    ) -> float:
        """What an edge adds to the larger error of its two ends."""
        counter_ns, counter_unseen_s = counter.margin(from_raw_ns, to_raw_ns)
        system_ns, system_unseen_s = system.margin(from_raw_ns, to_raw_ns)
        allowance_ns = self._allowance_ppb * max(counter_unseen_s, system_unseen_s)
        stepped_ns = abs(step_size_ns) * STEP_ROUNDING
        stages_ns = both_stages_ns(
            counter_ns + allowance_ns, system_ns, rate_ratio(counter, system)
        )
        return stages_ns + self._always_ns + stepped_ns

    def draft_margin_ns(self, bend_ppb: float, length_ns: int, ratio: float) -> float:
        """As `edge_margin_ns` for a whole interval, where u is L / 2, and never less.

        It gives a steered clock the drift too.
        """
        length_s = length_ns * 1e-9
        allowance_ppb = self._allowance_ppb / 2
        drift_ppb = DRIFT_LIMIT_PPB_PER_S * length_s / 8
        unseen_ns = (bend_ppb + allowance_ppb + drift_ppb) * length_s
        return both_stages_ns(unseen_ns, 0.0, ratio) + self._always_ns

    def overlap_error_ns(self, line: Extrapolation, overlap_ns: int) -> float:
        """What carrying a line back a little further adds. The nanosecond is for rounding."""
        unseen_ppb = line.skew_ppb + self._allowance_ppb
        return unseen_ppb * overlap_ns * 1e-9 + 1

    def live_start_ns(self, error_ns: float, silent_ns: int) -> float:
        """The live bound at the newest sample, `silent_ns` after the counter's newest."""
        silence_ns = self._allowance_ppb * silent_ns * 1e-9
        return error_ns + self._always_ns + silence_ns

    def live_growth_ppb(
        self, counter: Estimate, system: Estimate, silent_ns: int, doubt_ppb: float
    ) -> float:
        """How fast the live bound grows from there, by the counter's nanoseconds."""
        off_rate_ppb = self._allowance_ppb + counter.skew_ppb + system.skew_ppb + doubt_ppb
        drift_ppb = DRIFT_LIMIT_PPB_PER_S * (silent_ns + self._live_ns / 2) * 1e-9
        # Once as the age is in the counter's nanoseconds, and once as its error is.
        scale = max(rate_ratio(counter, system), 1.0) ** 2
        return (off_rate_ppb + drift_ppb) * scale

    def check_growth_ppb(self, system: Estimate, doubt_ppb: float) -> float:
        """How fast the system clock may come back to its line, from a stamp to its check."""
        return self._allowance_ppb + doubt_ppb + system.skew_ppb
