"""Decides whether a burst is accepted, pending or rejected.

1. A burst that fits the track, and lies nearer to it than to the newest pending one, is accepted.
   Any that were pending were bad, and are rejected.
2. A burst that does not fit, or has no track to fit, is pending. One alone proves nothing: it may
   be a bad read, a jump, or a change of rate.
3. Once two are pending, the first row of RULES that is true gives the verdict. Those that it names
   are accepted, and older ones are rejected. If no row is true, they wait.
4. At most three wait. A suspend or a stuck counter rejects them all.
5. One that was neither confirmed nor refuted, in the break between two epochs, gets a short
   epoch of its own.

Measures a burst against where the counter was expected to be.

Tells what a counter did across a break, by how far it moved.

Nothing shows when in a gap a counter jumped. So each epoch's line reaches over the whole gap, and a
value that both lines hold is ambiguous. But a virtual machine that is restored finds that RAW has
leapt while the counter stood still. Lines that reached over such a gap would only hold values that
the counter showed at other, known times, so there neither reaches.
"""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.model.bound import sample_error_ns
from phcsyncd.model.burst import (
    MAX_RATE_PPB,
    SERVO_LIMIT_PPB,
    Counter,
    Reading,
    Settings,
    measured_khz,
)
from phcsyncd.model.events import Health
from phcsyncd.model.filter import Filter
from phcsyncd.model.measurement import Measurement, Origin
from phcsyncd.model.sample import Sample
from phcsyncd.wrap import shortest_step


def median_reading(readings: Sequence[Reading]) -> Reading:
    """No one bad reading can be it."""
    return sorted(readings, key=lambda reading: reading.value)[len(readings) // 2]


def measure_first(
    counter: Counter, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
) -> tuple[Origin, Measurement]:
    """Measure a burst against an origin of its own."""
    reading = median_reading(readings)
    origin = Origin(counter, reading.before_ns, reading.value & counter.wrap_mask)
    return origin, origin.measure(readings, raw_ns, 0.0, rate_ppb)


@dataclass(slots=True)
class Miss:
    """How a burst differs from what its track expected."""

    residual_ns: float = 0.0
    #: The least change of rate that would explain it.
    change_ppb: float = 0.0


@dataclass(slots=True)
class Track:
    """The counter through one epoch."""

    origin: Origin
    filter: Filter

    def measure_at_rate(
        self, readings: Sequence[Reading], raw_ns: int, rate_ppb: float
    ) -> Measurement:
        return self.origin.measure(readings, raw_ns, self.filter.last.predict_ns(raw_ns), rate_ppb)

    def measure(self, readings: Sequence[Reading], raw_ns: int) -> tuple[Measurement, Miss]:
        last = self.filter.last
        expected_ns = last.predict_ns(raw_ns)
        found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb)
        rate_has_changed = last.cannot_carry(
            raw_ns, found.middle_ns, found.half_ns, found.carried_ns
        )
        if rate_has_changed:
            found = self.origin.measure(readings, raw_ns, expected_ns, last.rate_ppb, alone=True)
        miss_ns = abs(found.middle_ns - expected_ns) - found.half_ns - sample_error_ns(last)
        miss_ns, interval_ns = max(miss_ns, 0.0), raw_ns - last.raw_ns
        # The filter's own rate may be off by its skew, with no change at all. The limit keeps a
        # short, noisy chord from explaining away a jump in a long silence. It also keeps a wide
        # half and the skew that it causes from feeding each other.
        skew_ppb = min(last.skew_ppb, abs(last.rate_ppb) + SERVO_LIMIT_PPB)
        change_ppb = max(miss_ns / interval_ns * 1e9 - skew_ppb, 0.0)
        # The miss built up before the readings were taken, which may be well before the sample.
        off_rate_ppb = min(miss_ns / max(interval_ns - found.carried_ns, 1) * 1e9, MAX_RATE_PPB)
        miss = Miss(found.middle_ns - expected_ns, change_ppb)
        return found.carried_within(off_rate_ppb + skew_ppb), miss


#: A counter that moved by under one part in this many of a gap stood still. For a jump back to
#: look the same, it would have to match the gap's length as closely.
STILL_DIVISOR = 32


def counted_ns(counter: Counter, since_stamp: int, readings: Sequence[Reading]) -> int:
    """It is negative if the counter has gone back."""
    counts = shortest_step(median_reading(readings).value - since_stamp, counter.wrap_mask + 1)
    return counts * 10**6 // counter.khz


def stood_still(moved_ns: int, gap_ns: int, settings: Settings) -> bool:
    if moved_ns < 0:
        return False
    # Past a holdover the lines would not cover the gap anyway, so less evidence will do.
    if gap_ns > settings.holdover_ns and moved_ns <= settings.live_ns:
        return True
    return max(moved_ns, settings.interval_ns) * STILL_DIVISOR <= gap_ns


#: A burst fits if a change of rate this large explains its miss.
FIT_PPB = SERVO_LIMIT_PPB
#: If a pending burst shows a change of rate, that may have begun late in its interval. So the
#: live bound grows by this many times the change that it shows.
PENDING_SKEW_FACTOR = 1.5
#: Two measurements of an impossible rate are of the same one if they agree to a part in this many.
SAME_RATE_DIVISOR = 20
#: A new rate is known from one interval only, so its line may miss by a part in this many.
MEETING_DIVISOR = 8
#: Two bursts give a new rate, and a third confirms it.
MAX_PENDING = 3
#: A device that gives more bursts than this that agree with no other is faulty, and not jumping.
MAX_UNCONFIRMED = 4


class PendingBurst(NamedTuple):
    """Readings not yet accepted or rejected."""

    sample: Sample
    readings: Sequence[Reading]


class Verdict(enum.Enum):
    WAIT = enum.auto()
    #: The last two begin a new epoch, at the old rate.
    JUMPED = enum.auto()
    #: The last two join the epoch, at the new rate.
    RATE_CHANGED = enum.auto()
    #: All three begin a new epoch, at the new rate.
    JUMPED_AND_RATE_CHANGED = enum.auto()
    #: They wait, and the user is told that the nominal rate is wrong.
    WRONG_NOMINAL_RATE = enum.auto()


class Evidence(NamedTuple):
    """Two or three pending bursts, oldest first, and what was believed before them."""

    counter: Counter
    bursts: Sequence[PendingBurst]
    track: Track | None
    old_rate_ppb: float

    @property
    def new_khz(self) -> float:
        return self._khz(*self.bursts[-2:])

    @property
    def new_rate_ppb(self) -> float:
        return (self.new_khz / self.counter.khz - 1) * 1e9

    def two_keep_the_old_rate(self) -> bool:
        return self._are_in_line(self.bursts[-2:], self.old_rate_ppb)

    def two_show_an_impossible_rate(self) -> bool:
        return abs(self.new_rate_ppb) > MAX_RATE_PPB

    def three_show_one_impossible_rate(self) -> bool:
        return (
            len(self.bursts) == MAX_PENDING
            and self.two_show_an_impossible_rate()
            and abs(self._khz(*self.bursts[:2]) - self.new_khz) < self.new_khz / SAME_RATE_DIVISOR
        )

    def two_lead_back_to_the_track(self) -> bool:
        """Whether their line meets the track's since its last burst, so that nothing jumped.

        Only a servo changes a rate so far. On a bare counter it is a jump beside a bad burst.
        """
        if self.track is None or not self.counter.is_phc:
            return False
        (sample, readings), last = self.bursts[-2], self.track.filter.last
        found = self.track.measure_at_rate(readings, sample.raw_ns, self.new_rate_ppb)
        miss_ns = found.middle_ns - last.predict_ns(sample.raw_ns)
        # The miss if the rate changed at once; it is nothing if it changed at the last moment.
        whole_ns = (self.new_rate_ppb - last.rate_ppb) * (sample.raw_ns - last.raw_ns) * 1e-9
        room_ns = found.half_ns + last.half_ns + abs(whole_ns) / MEETING_DIVISOR
        return min(whole_ns, 0) - room_ns <= miss_ns <= max(whole_ns, 0) + room_ns

    def three_keep_a_new_rate(self) -> bool:
        return len(self.bursts) == MAX_PENDING and self._are_in_line(self.bursts, self.new_rate_ppb)

    def _khz(self, a: PendingBurst, b: PendingBurst) -> float:
        mask = self.counter.wrap_mask
        return measured_khz(median_reading(a.readings), median_reading(b.readings), mask)

    def _are_in_line(self, bursts: Sequence[PendingBurst], rate_ppb: float) -> bool:
        start_ns = bursts[0].sample.raw_ns
        origin, first = measure_first(self.counter, bursts[0].readings, start_ns, rate_ppb)
        for sample, readings in bursts[1:]:
            dt_s = (sample.raw_ns - start_ns) * 1e-9
            expected_ns = first.middle_ns + rate_ppb * dt_s
            found = origin.measure(readings, sample.raw_ns, expected_ns, rate_ppb)
            if abs(found.middle_ns - expected_ns) > first.half_ns + found.half_ns + FIT_PPB * dt_s:
                return False
        return True


# fmt: off
RULES: Sequence[tuple[Callable[[Evidence], bool], Verdict]] = (
    (Evidence.two_keep_the_old_rate,           Verdict.JUMPED),
    (Evidence.three_show_one_impossible_rate,  Verdict.WRONG_NOMINAL_RATE),
    (Evidence.two_show_an_impossible_rate,     Verdict.WAIT),
    (Evidence.two_lead_back_to_the_track,      Verdict.RATE_CHANGED),
    (Evidence.three_keep_a_new_rate,           Verdict.JUMPED_AND_RATE_CHANGED),
)
# fmt: on


def most_change_ppb(counter: Counter, bursts: Sequence[PendingBurst], rate_ppb: float) -> float:
    """How far from a rate the counter may have run between any two neighbours of these bursts."""
    changes_ppb = []
    for a, b in pairwise(median_reading(burst.readings) for burst in bursts):
        chord_ppb = (measured_khz(a, b, counter.wrap_mask) / counter.khz - 1) * 1e9
        halves_ns = (a.after_ns - a.before_ns + b.after_ns - b.before_ns) / 2
        error_ppb = (halves_ns + counter.resolution_ns) / max(b.before_ns - a.before_ns, 1) * 1e9
        changes_ppb.append(abs(chord_ppb - rate_ppb) + error_ppb)
    return max(changes_ppb)


def judge(evidence: Evidence) -> Verdict:
    return next((verdict for is_true, verdict in RULES if is_true(evidence)), Verdict.WAIT)


class Pending:
    """The bursts that wait, oldest first."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self.bursts: list[PendingBurst] = []
        #: The newest that were set aside, oldest first. Another jump may have followed each.
        self.unconfirmed: deque[PendingBurst] = deque(maxlen=MAX_UNCONFIRMED)
        self._residual_ns = 0.0
        #: What the live bound grows by while they wait.
        self.skew_ppb = 0.0

    def fits(self, raw_ns: int, silent_ns: int, miss: Miss) -> bool:
        """Rule 1, for a burst that comes `silent_ns` after the track's last."""
        if not self.bursts:
            return miss.change_ppb <= FIT_PPB
        if abs(miss.residual_ns - self._residual_ns) < abs(miss.residual_ns):
            return False
        # One jump must not pass for a change of rate by being spread over two intervals.
        return miss.change_ppb * silent_ns <= FIT_PPB * (raw_ns - self.bursts[-1].sample.raw_ns)

    def add(self, burst: PendingBurst, miss: Miss, oldest_raw_ns: int) -> None:
        """Those from before the backlog's oldest sample can begin no epoch, and are rejected."""
        in_backlog = [other for other in self.bursts if other.sample.raw_ns >= oldest_raw_ns]
        self.set_aside(keep=min(len(in_backlog), MAX_PENDING - 1))
        self.bursts.append(burst)
        self._residual_ns, change_ppb = miss.residual_ns, miss.change_ppb
        # A miss that no servo could cause is no change of rate.
        self.skew_ppb = PENDING_SKEW_FACTOR * change_ppb if change_ppb < MAX_RATE_PPB else 0.0

    def take(self, count: int) -> list[PendingBurst]:
        """Return the newest, to be accepted, and reject the rest."""
        self.set_aside(keep=count)
        taken, self.bursts = self.bursts, []
        return taken

    def set_aside(self, keep: int) -> None:
        """Reject all but the newest `keep`, though nothing has shown them to be bad."""
        self.unconfirmed.extend(self.bursts[: max(len(self.bursts) - keep, 0)])
        self.reject(keep)

    def reject(self, keep: int = 0) -> None:
        """All but the newest `keep`."""
        self.skew_ppb = 0.0
        while len(self.bursts) > keep:
            self._health.rejected_readings += len(self.bursts.pop(0).readings)
