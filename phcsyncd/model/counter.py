"""The counter's stage: adds each accepted burst to the track, and learns from it."""

from collections import deque
from collections.abc import Sequence

from phcsyncd.model.burst import NS_PER_S, SERVO_LIMIT_PPB, Counter, Reading, Settings
from phcsyncd.model.events import Event, Health, RateWatch
from phcsyncd.model.filter import Estimate, Filter
from phcsyncd.model.measurement import Measurement, Origin
from phcsyncd.model.noise import Noise
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.model.steering import Steering
from phcsyncd.model.track import Track, measure_first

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
