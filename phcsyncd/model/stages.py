"""The two stages, which follow the counter and the system clock against CLOCK_MONOTONIC_RAW.

`SystemStage` turns each burst's pairs into a sample. It follows CLOCK_MONOTONIC, which is steered
exactly as CLOCK_REALTIME is but never stepped, so its filter runs on through a step.

`CounterStage` adds each accepted burst to the current epoch's `CounterEstimator`, which holds the
filter and predicts the next burst.

Each stage has a `SteeringPredictor`. A servo's next frequency change is likely to resemble its
recent ones, so the live bound allows for those if they exceed the configured allowance.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import dist

from phcsyncd.model.bound import sample_error_ns
from phcsyncd.model.burst import MAX_RATE_PPB, SERVO_LIMIT_PPB, Burst, Counter, Reading, Settings
from phcsyncd.model.corridor import StageCorridor
from phcsyncd.model.events import Event, Health, RateChangeDetector
from phcsyncd.model.filter import Estimate, Filter
from phcsyncd.model.measurement import EpochOrigin, Measurement, NoiseModel
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.units import NS_PER_S

#: The least random walk of the rate, in ppb^2/s, for a free-running oscillator and for a PHC under
#: a servo. In one second, their rates move by about 3 ppb and about 40 ppb.
FREE_WANDER, STEERED_WANDER = 10.0, 1500.0
#: The long chord spans one to two times this. Over a longer time, drift would add more error than
#: the longer baseline removes.
BASELINE_NS = 2 * NS_PER_S
#: If readings were taken this long before their sample's instant, the sampler was preempted.
PREEMPTED_NS = 1_000_000

#: The system clock's random walk, in ppb^2/s. It shares RAW's oscillator, so between a servo's
#: changes its offset is almost a straight line.
SYSTEM_WANDER = 1.0
#: The least increase in suspended time that counts as a suspend. That time is measured only to
#: about a microsecond.
LEAST_SUSPEND_NS = 10**7
#: Both clocks of a pair are rounded down to a multiple of this.
PAIR_ROUNDING_NS = 1
#: A single pair's stated error is taken to be this many standard deviations.
PAIR_SIGMAS = 3
#: Pairs that are read together share some error, so the standard deviation of their mean is at
#: least the stated error divided by this.
MEAN_SIGMAS = 10
#: One burst's weight in the moving average of the mean's variance. It is small because a few pairs
#: give a poor estimate.
VARIANCE_WEIGHT = 0.02

#: How long a change of rate counts as recent, and how long it is remembered at all.
RECENT_NS, MEMORY_NS = 8 * NS_PER_S, 64 * NS_PER_S
#: A size of change is routine if this many remembered changes were at least as large.
ROUTINE_CHANGES = 3
#: The next change may be this many times as large as a remembered one.
HEADROOM = 1.5
#: A change can fall anywhere in an interval, so it takes this many chords to show its full size:
#: one before it, one across it and one after it.
CHORDS_PER_CHANGE = 3
#: Changes closer together than this are recorded as one, which keeps the list short under a fast
#: servo.
LEAST_APART_NS = NS_PER_S // 2


@dataclass(slots=True)
class _RateChange:
    """An observed change of rate, with the estimate from just before it."""

    raw_ns: int
    size_ppb: float
    before: Estimate


class SteeringPredictor:
    """Predicts how large a clock's next frequency change may be, from its recent ones.

    The prediction is HEADROOM times the largest of:

        recent     Any change in the last few seconds.
        routine    The third largest change in the last minute. A single slew makes two
                   changes, and says little about what will follow.
        reversal   How far the rate is from its value before that minute's changes, since a
                   slew in progress will end.
    """

    def __init__(self, settings: Settings) -> None:
        #: Smaller changes are ignored, as the configured allowance covers one in both stages at
        #: once.
        self._least_ppb = settings.allowance_ppb / HEADROOM / 2
        self._apart_ns = max(CHORDS_PER_CHANGE * settings.interval_ns, LEAST_APART_NS)
        self._estimates: deque[Estimate] = deque(maxlen=CHORDS_PER_CHANGE)
        self._changes: deque[_RateChange] = deque()
        #: The prediction: how large a change the live bound must allow for.
        self.expected_ppb = 0.0

    def learn(self, new: Estimate) -> None:
        """Record any change of rate that the next estimate shows, and update the prediction."""
        changes, estimates = self._changes, self._estimates
        # The first estimate of an epoch has no chord.
        if new.slope_in_ppb is None:
            return
        estimates.append(new)
        size_ppb = _chord_change_ppb(estimates[0], new)
        if size_ppb > self._least_ppb:
            if changes and new.raw_ns - changes[-1].raw_ns < self._apart_ns:
                changes[-1].size_ppb = max(changes[-1].size_ppb, size_ppb)
            else:
                changes.append(_RateChange(new.raw_ns, size_ppb, estimates[0]))
        if changes:
            self._predict(new)

    def _predict(self, new: Estimate) -> None:
        """Forget the changes that are too old, and set `expected_ppb` from the rest."""
        changes = self._changes
        while changes and new.raw_ns - changes[0].raw_ns > MEMORY_NS:
            changes.popleft()
        sizes_ppb = sorted((change.size_ppb for change in changes), reverse=True)
        recent_ppb = [c.size_ppb for c in changes if new.raw_ns - c.raw_ns < RECENT_NS]
        routine_ppb = sizes_ppb[ROUTINE_CHANGES - 1 : ROUTINE_CHANGES]
        reversal_ppb = _chord_change_ppb(changes[0].before, new) if changes else 0.0
        self.expected_ppb = HEADROOM * max(*recent_ppb, *routine_ppb, reversal_ppb, 0.0)


def _chord_change_ppb(old: Estimate, new: Estimate) -> float:
    """Return the difference between two estimates' chord slopes, less what jitter can explain."""
    assert old.slope_in_ppb is not None and new.slope_in_ppb is not None
    jitter_ppb = old.slope_in_jitter_ppb + new.slope_in_jitter_ppb
    return abs(new.slope_in_ppb - old.slope_in_ppb) - jitter_ppb


def median_reading(readings: Sequence[Reading]) -> Reading:
    """Return the reading with the median value, which a single outlier cannot be."""
    return sorted(readings, key=lambda reading: reading.value)[len(readings) // 2]


def measure_first(
    counter: Counter, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
) -> tuple[EpochOrigin, Measurement]:
    """Choose an origin at a burst, and return it with the burst's measurement from there."""
    reading = median_reading(readings)
    origin = EpochOrigin(counter, reading.before_ns, reading.value & counter.wrap_mask)
    return origin, origin.measure(readings, raw_ns, 0.0, rate_ppb)


@dataclass(slots=True)
class Innovation:
    """How a burst differs from the filter's prediction."""

    #: The measured offset minus the predicted one.
    residual_ns: float = 0.0
    #: The least change of rate that would explain the residual, after measurement error and skew.
    change_ppb: float = 0.0


@dataclass(slots=True)
class CounterEstimator:
    """The counter's origin and filter for one epoch, against which new bursts are measured."""

    origin: EpochOrigin
    filter: Filter

    def measure_at_rate(
        self, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
    ) -> Measurement:
        """Measure a burst, projecting its readings at `rate_ppb` instead of the filter's rate."""
        return self.origin.measure(readings, raw_ns, self.filter.last.predict_ns(raw_ns), rate_ppb)

    def measure(self, readings: Sequence[Reading], raw_ns: int) -> tuple[Measurement, Innovation]:
        """Measure a burst, and return the measurement with its difference from the prediction.

        The filter is not changed. If the rate has changed too much for the readings to be combined,
        only the narrowest is used. The measurement's error includes the effect of projecting at a
        wrong rate.
        """
        last = self.filter.last
        expected_ns = last.predict_ns(raw_ns)
        found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb)
        rate_has_changed = last.cannot_project(
            raw_ns, found.middle_ns, found.half_width_ns, found.projected_ns
        )
        if rate_has_changed:
            found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb, alone=True)
        unexplained_ns = (
            abs(found.middle_ns - expected_ns) - found.half_width_ns - sample_error_ns(last)
        )
        unexplained_ns, interval_ns = max(unexplained_ns, 0.0), raw_ns - last.raw_ns
        # The filter's rate may be off by its skew even if nothing has changed. The skew is capped,
        # so that a short, noisy chord cannot explain away a jump during a long outage. The cap also
        # stops a wide measurement and the skew that it causes from inflating each other.
        skew_ppb = min(last.skew_ppb, abs(last.rate_ppb) + SERVO_LIMIT_PPB)
        change_ppb = max(unexplained_ns / interval_ns * 1e9 - skew_ppb, 0.0)
        # The residual built up before the readings were taken, which may be well before the sample.
        off_rate_ppb = min(
            unexplained_ns / max(interval_ns - found.projected_ns, 1) * 1e9, MAX_RATE_PPB
        )
        innovation = Innovation(found.middle_ns - expected_ns, change_ppb)
        return found.widened(off_rate_ppb + skew_ppb), innovation


class CounterStage:
    """Adds accepted bursts to the counter's filter.

    It lasts across epochs, so that what it has learnt about the hardware's noise and steering is
    kept.
    """

    def __init__(self, counter: Counter, settings: Settings, health: Health) -> None:
        self._counter, self._health = counter, health
        self._wander = STEERED_WANDER if counter.is_phc else FREE_WANDER
        self._detector = RateChangeDetector(settings)
        self.steering = SteeringPredictor(settings)
        #: The estimates from which the long chord starts, now and next.
        self._baselines: deque[Estimate] = deque(maxlen=2)
        self.noise = NoiseModel(counter.resolution_ns)
        #: The width of the newest accepted measurement.
        self.width_ns = 0.0
        self._lead_ns = 0

    def begin(
        self, sample: Sample, readings: Sequence[Reading], rate_ppb: float
    ) -> CounterEstimator:
        """Return the estimator for a new epoch, and give `sample` the epoch's first estimate.

        `rate_ppb` is only a guess, so the measurement allows for any rate that a servo could set.
        """
        self._baselines.clear()
        origin, measurement = measure_first(self._counter, readings, sample.raw_ns, rate_ppb)
        first, variance = self._attach(sample, measurement.widened(SERVO_LIMIT_PPB), None)
        return CounterEstimator(origin, Filter.begin(self._wander, first, variance, rate_ppb))

    def resume(self, origin: EpochOrigin, last: Estimate) -> CounterEstimator:
        """Return the estimator for an epoch that is continued from a checkpoint."""
        return CounterEstimator(origin._replace(counter=self._counter), Filter(self._wander, last))

    def accept(self, estimator: CounterEstimator, sample: Sample, measurement: Measurement) -> None:
        """Filter an accepted measurement into `sample`, and update its skew and the statistics."""
        last, second_difference_ns = estimator.filter.last, None
        if last.slope_in_ppb is not None:
            rise_ns = last.slope_in_ppb * (sample.raw_ns - last.raw_ns) * 1e-9
            second_difference_ns = measurement.middle_ns - last.middle_ns - rise_ns
        was_preempted = self._lead_ns > PREEMPTED_NS
        new, variance = self._attach(sample, measurement, second_difference_ns)
        estimator.filter.add(new, variance)
        if was_preempted and new.restarted:
            # The apparent change of rate may be a small jump that came between the previous burst's
            # readings and its sample, so widen that sample's error to cover it.
            last.half_width_ns += new.slope_change_ppb * (new.raw_ns - last.raw_ns) * 1e-9
        self._health.rejected_readings += measurement.rejected
        # This applies to a free-running counter too, since a small jump looks like a new rate.
        self.steering.learn(new)
        self._compare_with_long_chord(new)
        if self._detector.has_changed(new):
            kind = Event.PHC_STEERING if self._counter.is_phc else Event.COUNTER_RATE
            self._health.events[kind] += 1

    def corridor(self, newest: Estimate) -> StageCorridor:
        """Return the counter's side of the corridor, from its newest estimate."""
        noise = self.noise
        return StageCorridor.around(
            newest, noise.sigma_ns, noise.floor_ns / 2, self.width_ns / 2, noise.spread_ns / 2
        )

    def _attach(
        self, sample: Sample, measurement: Measurement, second_difference_ns: float | None
    ) -> tuple[Estimate, float]:
        """Give a sample its unfiltered estimate, and return the estimate and its variance."""
        self.noise.learn(measurement.width_ns, second_difference_ns)
        self.width_ns, self._lead_ns = measurement.width_ns, measurement.projected_ns
        jitter_ns = self.noise.jitter_ns(measurement)
        new = Estimate(sample.raw_ns, measurement.middle_ns, measurement.half_width_ns, jitter_ns)
        sample.counter, sample.lead_ns = new, measurement.projected_ns
        return new, self.noise.variance(measurement.width_ns)

    def _compare_with_long_chord(self, new: Estimate) -> None:
        """Raise an estimate's skew to what a chord over the last few seconds allows."""
        baselines = self._baselines
        if new.restarted:
            baselines.clear()
        if not baselines or new.raw_ns - baselines[-1].raw_ns >= BASELINE_NS:
            baselines.append(new)
        if baselines[0] is not new:
            # The long chord's limit holds wherever in their brackets the reads were latched, which
            # the short chord's does not. But only the short chord shows a change that was too small
            # to restart the filter. So the larger of the two is used.
            new.skew_ppb = max(new.skew_ppb, long_chord_skew_ppb(baselines[0], new))


def long_chord_skew_ppb(old: Estimate, new: Estimate) -> float:
    """Return how far the filtered rate at `new` can be from the true rate, by the chord from `old`.

    The filter must not have restarted between them. The true rate is then the chord's slope, apart
    from the errors of its two ends and the oscillator's drift.
    """
    dt_s = (new.raw_ns - old.raw_ns) * 1e-9
    off_chord_ns = abs(new.middle_ns - old.middle_ns - new.rate_ppb * dt_s)
    chord_ppb = (off_chord_ns + new.half_width_ns + old.half_width_ns) / dt_s
    drift_ppb = DRIFT_LIMIT_PPB_PER_S * dt_s / 2
    return chord_ppb + drift_ppb


class SystemStage:
    """Follows the system clock against RAW, and turns each burst's pairs into a sample."""

    def __init__(self, settings: Settings, health: Health, last: Sample | None) -> None:
        """Start afresh, or continue from the sample `last` of a checkpoint."""
        self._detector, self._health = RateChangeDetector(settings), health
        self.steering = SteeringPredictor(settings)
        self._mean_variance: float | None = None
        self.last = last
        self.filter = Filter(SYSTEM_WANDER, last.system) if last else None

    @property
    def sigma_ns(self) -> float:
        """The standard deviation of one burst's measurement of the system clock."""
        return float((self._mean_variance or 0) ** 0.5)

    def observe(self, burst: Burst) -> tuple[Sample, Event | None]:
        """Return a burst's sample, and the kind of step since the previous burst, if there was one.

        The sample has no estimate of the counter yet.
        """
        estimate, variance = self._measure(burst)
        if self.filter:
            self.filter.add(estimate, variance)
        else:
            self.filter = Filter.begin(SYSTEM_WANDER, estimate, variance, 0.0)
        self.steering.learn(estimate)
        if self._detector.has_changed(estimate):
            self._health.events[Event.SYSTEM_SLEW] += 1
        before = self.last
        self.last = sample = Sample(
            estimate.raw_ns,
            estimate,
            burst.step_ns,
            burst.tai_offset_s,
            burst.suspended_ns,
            burst.synchronised,
            has_hidden_step=burst.has_hidden_step,
        )
        if before is None or (before.step_ns == sample.step_ns and not sample.has_hidden_step):
            return sample, None
        kind = _kind_of_step(before, sample)
        # A hidden step that was reported just after a burst marks the intervals on both sides of
        # that burst. Count it only once.
        if before.step_ns != sample.step_ns or not before.has_hidden_step:
            self._health.events[kind] += 1
        return sample, kind

    def corridor(self, before: Estimate, newest: Estimate) -> StageCorridor:
        """Return the system clock's side of the corridor, from its last two estimates."""
        usual_ns = min(before.half_width_ns, newest.half_width_ns)
        return StageCorridor.around(newest, self.sigma_ns, usual_ns, newest.half_width_ns)

    def _measure(self, burst: Burst) -> tuple[Estimate, float]:
        """Return the system clock's measured offset at a burst, and its variance.

        It is the mean of the pairs, each projected to the middle one. If the rate is unknown or has
        just changed, or the pairs disagree, only the middle pair is used.
        """
        pairs, pair_ns, step_ns, raw_ns = burst.pairs, burst.pair_ns, burst.step_ns, burst.raw_ns
        last = self.filter.last if self.filter else None
        slope = last.rate_ppb * 1e-9 if last else 0.0
        offsets = [
            realtime_ns - step_ns - at_ns + (raw_ns - at_ns) * slope for at_ns, realtime_ns in pairs
        ]
        mean_ns = sum(offsets) / len(offsets)
        low_ns, high_ns = max(offsets) - pair_ns, min(offsets) + pair_ns
        projected_ns = pairs[-1][0] - pairs[0][0]
        if (
            last is None
            or low_ns > high_ns
            or last.cannot_project(raw_ns, mean_ns, pair_ns, projected_ns)
        ):
            half_width_ns: float = pair_ns + PAIR_ROUNDING_NS
            middle_ns, variance = offsets[len(pairs) // 2], _single_pair_variance(pair_ns)
        else:
            half_width_ns = max(mean_ns - low_ns, high_ns - mean_ns) + PAIR_ROUNDING_NS
            middle_ns, variance = mean_ns, self._learn_variance(offsets, mean_ns, pair_ns)
        return Estimate(raw_ns, middle_ns, half_width_ns, half_width_ns), variance

    def _learn_variance(self, offsets: list[float], mean_ns: float, pair_ns: int) -> float:
        """Update the moving average of the mean's variance, and return the variance to use."""
        count = len(offsets)
        if count == 1:
            return _single_pair_variance(pair_ns)
        seen = dist(offsets, [mean_ns] * count) ** 2 / (count - 1) / count
        usual = seen if self._mean_variance is None else self._mean_variance
        self._mean_variance = usual + VARIANCE_WEIGHT * (seen - usual)
        return max(self._mean_variance, (pair_ns / MEAN_SIGMAS) ** 2, PAIR_ROUNDING_NS**2)


def _single_pair_variance(pair_ns: int) -> float:
    """Return the variance of an offset that was measured by one pair."""
    return (pair_ns / PAIR_SIGMAS) ** 2 + PAIR_ROUNDING_NS**2


def _kind_of_step(before: Sample, after: Sample) -> Event:
    """Classify a step of CLOCK_REALTIME as a suspend, a leap second or an ordinary step."""
    if after.suspended_ns - before.suspended_ns > LEAST_SUSPEND_NS:
        return Event.SUSPEND
    # A leap second moves the TAI offset as far as it moves the clock, the other way.
    leap_ns = (before.tai_offset_s - after.tai_offset_s) * NS_PER_S
    is_leap = abs(leap_ns) == NS_PER_S and after.step_ns - before.step_ns == leap_ns
    return Event.LEAP_SECOND if is_leap else Event.SYSTEM_STEP
