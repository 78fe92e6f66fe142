"""The system's stage: CLOCK_MONOTONIC, which is CLOCK_REALTIME with its steps taken out."""

from math import dist

from phcsyncd.model.burst import NS_PER_S, Burst, Settings
from phcsyncd.model.events import Event, Health, RateWatch
from phcsyncd.model.filter import Estimate, Filter
from phcsyncd.model.sample import Sample
from phcsyncd.model.steering import Steering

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
