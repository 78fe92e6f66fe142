"""The system's stage: CLOCK_MONOTONIC, which is CLOCK_REALTIME with its steps taken out.

The counter's stage: adds each accepted burst to the track, and learns from it.
"""

from collections import deque
from collections.abc import Sequence
from math import dist

from phcsyncd.model.acceptance import Track, measure_first
from phcsyncd.model.burst import SERVO_LIMIT_PPB, Burst, Counter, Reading, Settings
from phcsyncd.model.events import Event, Health, RateWatch
from phcsyncd.model.filter import Estimate, Filter, Steering
from phcsyncd.model.measurement import Measurement, Noise, Origin
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.units import NS_PER_S

#: The rate's least random walk, in ppb^2/s: a bare oscillator's, and a PHC's under a servo.
#: In a second, the one's rate moves by about 3 ppb and the other's by about 40.
FREE_WANDER, STEERED_WANDER = 10.0, 1500.0
#: The long chord reaches back one to two of these. Further, drift costs more than length saves.
BASELINE_NS = 2 * NS_PER_S
#: A sampler whose readings came this long before their sample was preempted between them.
PREEMPTED_NS = 1_000_000


class CounterTracker:
    """It outlives epochs, as what it learns of the hardware does."""

    def __init__(self, counter: Counter, settings: Settings, health: Health) -> None:
        self._counter, self._health = counter, health
        self._wander = STEERED_WANDER if counter.is_phc else FREE_WANDER
        self._watch = RateWatch(settings)
        self.steering = Steering(settings)
        self._baselines: deque[Estimate] = deque(maxlen=2)
        self.noise = Noise(counter.resolution_ns)
        #: The newest accepted measurement's.
        self.width_ns = 0.0
        self._lead_ns = 0

    def begin(self, sample: Sample, readings: Sequence[Reading], rate_ppb: float) -> Track:
        self._baselines.clear()
        origin, measurement = measure_first(self._counter, readings, sample.raw_ns, rate_ppb)
        first, variance = self._attach(sample, measurement.carried_within(SERVO_LIMIT_PPB), None)
        return Track(origin, Filter.begin(self._wander, first, variance, rate_ppb))

    def resume(self, origin: Origin, last: Estimate) -> Track:
        return Track(origin._replace(counter=self._counter), Filter(self._wander, last))

    def accept(self, track: Track, sample: Sample, measurement: Measurement) -> None:
        last, second_difference_ns = track.filter.last, None
        if last.slope_in_ppb is not None:
            rise_ns = last.slope_in_ppb * (sample.raw_ns - last.raw_ns) * 1e-9
            second_difference_ns = measurement.middle_ns - last.middle_ns - rise_ns
        was_preempted = self._lead_ns > PREEMPTED_NS
        new, variance = self._attach(sample, measurement, second_difference_ns)
        track.filter.add(new, variance)
        if was_preempted and new.restarted:
            # This may be a small jump that came between the last readings and their own sample.
            last.half_ns += new.turn_ppb * (new.raw_ns - last.raw_ns) * 1e-9
        self._health.rejected_readings += measurement.rejected
        self.steering.learn(new)  # a bare counter's too, as a small jump passes for a new rate
        self._compare_with_long_chord(new)
        if self._watch.has_changed(new):
            kind = Event.PHC_STEERING if self._counter.is_phc else Event.COUNTER_RATE
            self._health.events[kind] += 1

    def _attach(
        self, sample: Sample, measurement: Measurement, second_difference_ns: float | None
    ) -> tuple[Estimate, float]:
        self.noise.learn(measurement.width_ns, second_difference_ns)
        self.width_ns, self._lead_ns = measurement.width_ns, measurement.carried_ns
        jitter_ns = self.noise.jitter_ns(measurement)
        new = Estimate(sample.raw_ns, measurement.middle_ns, measurement.half_ns, jitter_ns)
        sample.counter, sample.lead_ns = new, measurement.carried_ns
        return new, self.noise.variance(measurement.width_ns)

    def _compare_with_long_chord(self, new: Estimate) -> None:
        baselines = self._baselines
        if new.restarted:
            baselines.clear()
        if not baselines or new.raw_ns - baselines[-1].raw_ns >= BASELINE_NS:
            baselines.append(new)
        if baselines[0] is not new:
            # Unlike the short chord, it holds wherever in their brackets the reads lay. But only
            # the short one shows a change too small to have restarted the filter.
            new.skew_ppb = max(new.skew_ppb, long_chord_skew_ppb(baselines[0], new))


def long_chord_skew_ppb(old: Estimate, new: Estimate) -> float:
    """Since the filter last restarted, the rate is a long chord's, but for drift."""
    dt_s = (new.raw_ns - old.raw_ns) * 1e-9
    off_chord_ns = abs(new.middle_ns - old.middle_ns - new.rate_ppb * dt_s)
    chord_ppb = (off_chord_ns + new.half_ns + old.half_ns) / dt_s
    drift_ppb = DRIFT_LIMIT_PPB_PER_S * dt_s / 2
    return chord_ppb + drift_ppb


#: Between changes of rate the system clock is all but a straight line, in ppb^2/s.
WANDER = 1.0
#: Time in suspend is measured to about a microsecond; less than this is not one.
LEAST_SUSPEND_NS = 10**7
#: Both clocks of a pair round down to this.
PAIR_ROUNDING_NS = 1
#: A lone pair's stated error is taken to be this many of its sigmas.
PAIR_SIGMAS = 3
#: Pairs read together share some error, so it is at most this many of their mean's sigmas.
MEAN_SIGMAS = 10
#: One burst's weight in the running variance of the mean, as a few pairs tell little.
VARIANCE_WEIGHT = 0.02


class SystemTracker:
    """Turns each burst's pairs into a sample."""

    def __init__(self, settings: Settings, health: Health, last: Sample | None) -> None:
        self._watch, self._health = RateWatch(settings), health
        self.steering = Steering(settings)
        self._mean_variance: float | None = None
        self.last = last
        self.filter = Filter(WANDER, last.system) if last else None

    @property
    def sigma_ns(self) -> float:
        return float((self._mean_variance or 0) ** 0.5)

    def observe(self, burst: Burst) -> tuple[Sample, Event | None]:
        """Return the sample, and the kind of step if one came before it."""
        estimate, variance = self._measure(burst)
        if self.filter:
            self.filter.add(estimate, variance)
        else:
            self.filter = Filter.begin(WANDER, estimate, variance, 0.0)
        self.steering.learn(estimate)
        if self._watch.has_changed(estimate):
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
        # A hidden step that was reported just after a burst marks the intervals on both its sides.
        if before.step_ns != sample.step_ns or not before.has_hidden_step:
            self._health.events[kind] += 1
        return sample, kind

    def _measure(self, burst: Burst) -> tuple[Estimate, float]:
        """The mean of the pairs, carried to the middle one; or that alone, if they can't be."""
        pairs, pair_ns, step_ns, raw_ns = burst.pairs, burst.pair_ns, burst.step_ns, burst.raw_ns
        last = self.filter.last if self.filter else None
        slope = last.rate_ppb * 1e-9 if last else 0.0
        offsets = [
            realtime_ns - step_ns - at_ns + (raw_ns - at_ns) * slope for at_ns, realtime_ns in pairs
        ]
        mean_ns = sum(offsets) / len(offsets)
        low_ns, high_ns = max(offsets) - pair_ns, min(offsets) + pair_ns
        carried_ns = pairs[-1].raw_ns - pairs[0].raw_ns
        if (
            last is None
            or low_ns > high_ns
            or last.cannot_carry(raw_ns, mean_ns, pair_ns, carried_ns)
        ):
            half_ns: float = pair_ns + PAIR_ROUNDING_NS
            middle_ns, variance = offsets[len(pairs) // 2], _lone_variance(pair_ns)
        else:
            half_ns = max(mean_ns - low_ns, high_ns - mean_ns) + PAIR_ROUNDING_NS
            middle_ns, variance = mean_ns, self._learn_variance(offsets, mean_ns, pair_ns)
        return Estimate(raw_ns, middle_ns, half_ns, half_ns), variance

    def _learn_variance(self, offsets: list[float], mean_ns: float, pair_ns: int) -> float:
        count = len(offsets)
        if count == 1:
            return _lone_variance(pair_ns)
        seen = dist(offsets, [mean_ns] * count) ** 2 / (count - 1) / count
        usual = seen if self._mean_variance is None else self._mean_variance
        self._mean_variance = usual + VARIANCE_WEIGHT * (seen - usual)
        return max(self._mean_variance, (pair_ns / MEAN_SIGMAS) ** 2, PAIR_ROUNDING_NS**2)


def _lone_variance(pair_ns: int) -> float:
    return (pair_ns / PAIR_SIGMAS) ** 2 + PAIR_ROUNDING_NS**2


def _kind_of_step(before: Sample, after: Sample) -> Event:
    if after.suspended_ns - before.suspended_ns > LEAST_SUSPEND_NS:
        return Event.SUSPEND
    # A leap second moves the TAI offset as far as it moves the clock, the other way.
    leap_ns = (before.tai_offset_s - after.tai_offset_s) * NS_PER_S
    is_leap = abs(leap_ns) == NS_PER_S and after.step_ns - before.step_ns == leap_ns
    return Event.LEAP_SECOND if is_leap else Event.SYSTEM_STEP
