"""The second stage: CLOCK_MONOTONIC_RAW to CLOCK_REALTIME, with its steps taken out."""

from dataclasses import dataclass
from math import dist

from phcsyncd.model.burst import NS_PER_S, Burst
from phcsyncd.model.events import Event, RateWatch
from phcsyncd.model.track import Point, Track

#: Between changes of rate the system clock is all but a straight line, in ppb^2/s.
WANDER = 1.0
#: Time in suspend is measured to about a microsecond; less than this is not one.
LEAST_SUSPEND_NS = 10**7
#: A wrong rate matters once it moves a reading by this much within its burst.
SMEAR_NS = 2
#: TAI has been at least 10 s ahead since 1972. Less is leap seconds added to an unset offset.
LEAST_TAI_OFFSET_S = 10


@dataclass(slots=True)
class Knot:
    """One burst, as both clocks stood at one instant."""

    raw_ns: int
    system: Point
    step_ns: int
    tai_offset_s: int
    suspended_ns: int
    synchronised: bool
    #: None if the device was silent or not believed.
    counter: Point | None = None
    #: How long before `raw_ns` the counter was first read.
    lead_ns: int = 0


def is_smeared(
    track: Track, raw_ns: int, middle_ns: float, half_ns: float, carried_ns: int
) -> bool:
    """Whether the rate changed so much that the burst's readings can't be merged by the old one."""
    miss_ns = abs(middle_ns - track.last.predict_ns(raw_ns)) - half_ns
    return miss_ns * carried_ns > SMEAR_NS * (raw_ns - track.last.raw_ns)


class SystemClock:
    """Turns each burst's pairs into a knot. Its offsets are CLOCK_MONOTONIC's."""

    def __init__(self, allowance_ppb: int, last: Knot | None = None) -> None:
        self._watch = RateWatch(allowance_ppb)
        self._pair_variance: float | None = None
        self.last = last
        self.track = Track(WANDER, last.system) if last else None

    @property
    def sigma_ns(self) -> float:
        return float((self._pair_variance or 0) ** 0.5)

    def observe(self, burst: Burst, events: list[Event]) -> Knot:
        pairs, track = burst.pairs, self.track
        middle = len(pairs) // 2
        raw_ns = pairs[middle][0]
        rate = track.last.rate_ppb * 1e-9 if track else 0.0
        offsets = [real - burst.step_ns - raw + (raw_ns - raw) * rate for raw, real in pairs]
        pair_ns, mean_ns = burst.pair_ns, sum(offsets) / len(offsets)
        low_ns, high_ns = max(offsets) - pair_ns, min(offsets) + pair_ns
        carried_ns = pairs[-1][0] - pairs[0][0]
        if (
            track is None
            or low_ns > high_ns
            or is_smeared(track, raw_ns, mean_ns, pair_ns, carried_ns)
        ):
            point = Point(raw_ns, offsets[middle], pair_ns + 1, pair_ns + 1)
            variance = (pair_ns / 3) ** 2 + 1
        else:
            half_ns = max(mean_ns - low_ns, high_ns - mean_ns) + 1
            point = Point(raw_ns, mean_ns, half_ns, half_ns)
            variance = self._variance(offsets, mean_ns, pair_ns)

        if track is None:
            self.track = Track.begin(WANDER, point, variance, 0.0)
        else:
            track.add(point, variance)
        if self._watch.has_changed(point):
            events.append(Event.SYSTEM_SLEW)
        knot = Knot(
            raw_ns, point, burst.step_ns, burst.tai_offset_s, burst.suspended_ns, burst.synchronised
        )
        if self.last and self.last.step_ns != knot.step_ns:
            events.append(_kind_of_step(self.last, knot))
        self.last = knot
        return knot

    def _variance(self, offsets: list[float], mean_ns: float, pair_ns: int) -> float:
        """Of the mean. Pairs read together share some error, so the scatter alone is too kind."""
        count = len(offsets)
        if count == 1:
            return (pair_ns / 3) ** 2 + 1
        seen = dist(offsets, [mean_ns] * count) ** 2 / (count - 1) / count
        usual = seen if self._pair_variance is None else self._pair_variance
        self._pair_variance = usual + 0.02 * (seen - usual)
        return max(self._pair_variance, (pair_ns / 10) ** 2, 1.0)


def _kind_of_step(before: Knot, after: Knot) -> Event:
    if after.suspended_ns - before.suspended_ns > LEAST_SUSPEND_NS:
        return Event.SUSPEND
    # A leap second moves the TAI offset as far as it moves the clock, the other way.
    leap_ns = (before.tai_offset_s - after.tai_offset_s) * NS_PER_S
    is_leap = abs(leap_ns) == NS_PER_S and after.step_ns - before.step_ns == leap_ns
    return Event.LEAP_SECOND if is_leap else Event.SYSTEM_STEP
