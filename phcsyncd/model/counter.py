"""The first stage: fits readings to a counter's track, and makes sense of those that don't fit."""

from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from phcsyncd.model.brackets import Frame, Interval, Noise
from phcsyncd.model.burst import NS_PER_S, Counter, Reading
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.model.system import Knot, is_smeared
from phcsyncd.model.track import Point, Track

# The rate's least random walk, in ppb^2/s: a bare oscillator's, and a PHC's under a servo.
FREE_WANDER = 10.0
STEERED_WANDER = 1500.0
#: A burst that misses the line by more than this rate explains is a stranger.
JUMP_PPB = 500_000
#: No servo takes a clock this far from nominal, so the nominal rate is wrong.
MAX_RATE_PPB = 250_000_000
#: The long chord reaches back one to two of these.
BASELINE_NS = 2 * NS_PER_S

_VALUE = itemgetter(1)


class Stranger(NamedTuple):
    """A burst that fits no line yet: a bad one, or the first of a new epoch or a new rate."""

    knot: Knot
    readings: Sequence[Reading]

    @property
    def typical(self) -> Reading:
        return sorted(self.readings, key=_VALUE)[len(self.readings) // 2]


class Fitter:
    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self.wander = STEERED_WANDER if counter.is_phc else FREE_WANDER
        self.noise = Noise(counter.resolution_ns)
        self.bracket_ns = 0.0
        self._baselines: deque[Point] = deque(maxlen=2)

    def measure(
        self, frame: Frame, track: Track, raw_ns: int, readings: Sequence[Reading]
    ) -> tuple[Interval, float]:
        """Return a burst's interval, and the change of rate that would explain its miss."""
        last = track.last
        expected_ns = last.predict_ns(raw_ns)
        interval = frame.reduce(readings, raw_ns, expected_ns, last.rate_ppb)
        smeared = is_smeared(
            track, raw_ns, interval.middle_ns, interval.half_ns, interval.carried_ns
        )
        if smeared:
            interval = frame.reduce(readings, raw_ns, expected_ns, last.rate_ppb, alone=True)
        miss_ns = abs(interval.middle_ns - expected_ns) - interval.half_ns - last.half_ns
        miss_ppb = max(miss_ns, 0.0) / (raw_ns - last.raw_ns) * 1e9
        if smeared:
            half_ns = interval.half_ns + miss_ppb * interval.carried_ns * 1e-9
            interval = interval._replace(half_ns=half_ns)
        return interval, miss_ppb

    def accept(self, track: Track, knot: Knot, interval: Interval) -> None:
        last, kink_ns = track.last, None
        if last.slope_in_ppb is not None:
            rise_ns = last.slope_in_ppb * (knot.raw_ns - last.raw_ns) * 1e-9
            kink_ns = interval.middle_ns - last.middle_ns - rise_ns
        track.add(*self._attach(knot, interval, kink_ns))
        if not self._counter.is_phc:
            self._narrow_rate(track.last)

    def _narrow_rate(self, point: Point) -> None:
        """Nothing steers a bare oscillator, so a long chord and the drift limit bound its rate."""
        baselines = self._baselines
        if point.restarted:
            baselines.clear()
        if not baselines or point.raw_ns - baselines[-1].raw_ns >= BASELINE_NS:
            baselines.append(point)
        old = baselines[0]
        if old is not point:
            dt_s = (point.raw_ns - old.raw_ns) * 1e-9
            stray_ns = abs(point.middle_ns - old.middle_ns - point.rate_ppb * dt_s)
            doubt_ppb = (stray_ns + point.half_ns + old.half_ns) / dt_s
            doubt_ppb += DRIFT_LIMIT_PPB_PER_S * dt_s / 2
            point.rate_doubt_ppb = min(point.rate_doubt_ppb, doubt_ppb)

    def begin(self, first: Stranger, rate_ppb: float) -> tuple[Frame, Track]:
        self._baselines.clear()
        frame, interval = self._framed(first, rate_ppb)
        return frame, Track.begin(self.wander, *self._attach(first.knot, interval), rate_ppb)

    def agree(self, strangers: Sequence[Stranger], rate_ppb: float) -> bool:
        """Whether they all lie on one line of about this rate."""
        frame, first = self._framed(strangers[0], rate_ppb)
        for knot, readings in strangers[1:]:
            dt_s = (knot.raw_ns - strangers[0].knot.raw_ns) * 1e-9
            expected_ns = first.middle_ns + rate_ppb * dt_s
            interval = frame.reduce(readings, knot.raw_ns, expected_ns, rate_ppb)
            room_ns = first.half_ns + interval.half_ns + JUMP_PPB * dt_s
            if abs(interval.middle_ns - expected_ns) > room_ns:
                return False
        return True

    def measured_khz(self, a: Stranger, b: Stranger) -> float:
        (a_before, a_value, a_after), (b_before, b_value, b_after) = a.typical, b.typical
        elapsed_ns = (b_before + b_after - a_before - a_after) / 2
        return ((b_value - a_value) & self._counter.wrap_mask) / max(elapsed_ns, 1) * 1e6

    def bends_to(self, frame: Frame, track: Track, first: Stranger, rate_ppb: float) -> bool:
        """Whether a line of this rate through `first` meets the track's, with no jump between."""
        last, raw_ns = track.last, first.knot.raw_ns
        expected_ns = last.predict_ns(raw_ns)
        interval = frame.reduce(first.readings, raw_ns, expected_ns, rate_ppb)
        miss_ns = interval.middle_ns - expected_ns
        whole_ns = (rate_ppb - last.rate_ppb) * (raw_ns - last.raw_ns) * 1e-9
        room_ns = interval.half_ns + last.half_ns + abs(whole_ns) / 8
        return min(whole_ns, 0) - room_ns <= miss_ns <= max(whole_ns, 0) + room_ns

    def _framed(self, first: Stranger, rate_ppb: float) -> tuple[Frame, Interval]:
        before_ns, value, _ = first.typical
        frame = Frame(self._counter, before_ns, value & self._counter.wrap_mask)
        return frame, frame.reduce(first.readings, first.knot.raw_ns, 0.0, rate_ppb)

    def _attach(
        self, knot: Knot, interval: Interval, kink_ns: float | None = None
    ) -> tuple[Point, float]:
        noise = self.noise
        noise.learn(interval.width_ns, kink_ns)
        self.bracket_ns = interval.width_ns
        jitter_ns = noise.jitter_ns(interval)
        knot.counter = Point(knot.raw_ns, interval.middle_ns, interval.half_ns, jitter_ns)
        knot.lead_ns = interval.carried_ns
        return knot.counter, noise.variance(interval.width_ns)
