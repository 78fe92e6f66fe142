"""Decides whether a burst is accepted, rejected, or held until later bursts explain it.

A burst that is far from the prediction may be an outlier, a jump of the counter, or a change of
rate. One burst cannot tell these apart, so it is held as *pending*:

1. A burst is accepted if it fits the prediction, and lies nearer to the prediction than to the
   newest pending burst. Any pending bursts were then outliers, and are rejected.
2. A burst that does not fit, or that has no epoch to fit, becomes pending.
3. Once two are pending, the first row of RULES that is true gives the verdict. The bursts that the
   verdict names are accepted, and older ones are rejected. If no row is true, they stay pending.
4. At most three are pending. A suspend or a stuck counter rejects them all.
5. A burst in the break between two epochs that was neither confirmed nor refuted gets a short epoch
   of its own.

The module also recognises a counter that stood still during a break. A virtual machine that is
restored finds that RAW has leapt while the counter has not. The epochs' lines are not extended
across such a break, since they would only cover values that the counter showed at other, known
times.
"""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.model.burst import (
    LEAST_KHZ,
    MAX_RATE_PPB,
    MOST_KHZ,
    SERVO_LIMIT_PPB,
    Counter,
    Reading,
    Settings,
    measured_khz,
)
from phcsyncd.model.events import Health
from phcsyncd.model.sample import Sample
from phcsyncd.model.stages import CounterEstimator, Innovation, measure_first, median_reading
from phcsyncd.wrap import shortest_step

#: A burst fits the prediction if a change of rate no larger than this explains its residual.
FIT_PPB = SERVO_LIMIT_PPB
#: The change of rate that a pending burst suggests may have begun late in its interval, and so be
#: larger than it looks. The live bound grows by this many times the apparent change.
PENDING_SKEW_FACTOR = 1.5
#: Two measurements of an impossible rate agree if they differ by less than one part in this many.
SAME_RATE_DIVISOR = 20
#: A new rate is known from only one interval, so its line may miss the old one by one part in this
#: many of the distance that they diverge in an interval.
MEETING_DIVISOR = 8
#: Two bursts give a new rate, and a third confirms it.
MAX_PENDING = 3
#: The most unconfirmed bursts that get epochs of their own. A device that gives more is faulty, and
#: not jumping.
MAX_UNCONFIRMED = 4
#: A counter stood still if it moved by less than one part in this many of a break. To look the
#: same, a backward jump would have to match the break's length just as closely.
STILL_DIVISOR = 32


class PendingBurst(NamedTuple):
    """A burst that is not yet accepted or rejected: its sample and its usable readings."""

    sample: Sample
    readings: Sequence[Reading]


class Verdict(enum.Enum):
    """What the pending bursts show, and so what to do with them."""

    #: There is not enough evidence yet.
    WAIT = enum.auto()
    #: The last two begin a new epoch, at the old rate.
    JUMPED = enum.auto()
    #: The last two join the epoch, at the new rate.
    RATE_CHANGED = enum.auto()
    #: All three begin a new epoch, at the new rate.
    JUMPED_AND_RATE_CHANGED = enum.auto()
    #: If the counter has been tracked, its rate has changed for good, as a TSC's can in a live
    #: migration, and all three begin an epoch with a new nominal rate. Otherwise they stay pending,
    #: and the user is told that the nominal rate is wrong.
    WRONG_NOMINAL_RATE = enum.auto()


class Evidence(NamedTuple):
    """Two or three pending bursts, oldest first, and the estimate from before them.

    The predicates are the conditions in RULES. "Two" always means the newest two.
    """

    counter: Counter
    bursts: Sequence[PendingBurst]
    estimator: CounterEstimator | None
    old_rate_ppb: float

    @property
    def new_khz(self) -> float:
        """The counter's rate between the newest two bursts."""
        return self._khz(*self.bursts[-2:])

    @property
    def new_rate_ppb(self) -> float:
        """The same rate, as an offset from nominal."""
        return (self.new_khz / self.counter.khz - 1) * 1e9

    def two_keep_the_old_rate(self) -> bool:
        """Return whether the two agree with each other at the old rate, as they do after a jump."""
        return self._are_in_line(self.bursts[-2:], self.old_rate_ppb)

    def two_show_an_impossible_rate(self) -> bool:
        """Return whether the rate between the two is beyond what any servo could set."""
        return abs(self.new_rate_ppb) > MAX_RATE_PPB

    def three_show_one_impossible_rate(self) -> bool:
        """Return whether both intervals show the same impossible rate, as no outlier would."""
        return (
            len(self.bursts) == MAX_PENDING
            and self.two_show_an_impossible_rate()
            and abs(self._khz(*self.bursts[:2]) - self.new_khz) < self.new_khz / SAME_RATE_DIVISOR
        )

    def two_meet_the_old_line(self) -> bool:
        """Return whether their line crosses the old one after the last accepted burst.

        If so, the rate changed there and nothing jumped. Only a servo changes a rate by so much, so
        on a free-running counter the same pattern is taken for a jump beside an outlier.
        """
        if self.estimator is None or not self.counter.is_phc:
            return False
        (sample, readings), last = self.bursts[-2], self.estimator.filter.last
        found = self.estimator.measure_at_rate(readings, sample.raw_ns, self.new_rate_ppb)
        residual_ns = found.middle_ns - last.predict_ns(sample.raw_ns)
        # The residual if the rate changed just after the last accepted burst. If it changed just
        # before this burst, the residual is zero.
        full_residual_ns = (
            (self.new_rate_ppb - last.rate_ppb) * (sample.raw_ns - last.raw_ns) * 1e-9
        )
        tolerance_ns = (
            found.half_width_ns + last.half_width_ns + abs(full_residual_ns) / MEETING_DIVISOR
        )
        return (
            min(full_residual_ns, 0) - tolerance_ns
            <= residual_ns
            <= max(full_residual_ns, 0) + tolerance_ns
        )

    def three_keep_a_new_rate(self) -> bool:
        """Return whether all three lie on one line, at the rate between the newest two."""
        return len(self.bursts) == MAX_PENDING and self._are_in_line(self.bursts, self.new_rate_ppb)

    def counter_at_new_rate(self, settings: Settings) -> Counter | None:
        """Return the counter with the measured rate as its nominal one, if that can be trusted.

        All three bursts must lie on one line, and be too close together to hide a wrap.
        """
        if not LEAST_KHZ <= self.new_khz <= MOST_KHZ:
            return None
        rated = self.counter._replace(khz=round(self.new_khz))
        is_in_line = self._replace(counter=rated).three_keep_a_new_rate()
        return rated if is_in_line and rated.wrap_ns > 2 * settings.live_ns else None

    def _khz(self, a: PendingBurst, b: PendingBurst) -> float:
        """Return the counter's rate between the median readings of two bursts."""
        mask = self.counter.wrap_mask
        return measured_khz(median_reading(a.readings), median_reading(b.readings), mask)

    def _are_in_line(self, bursts: Sequence[PendingBurst], rate_ppb: float) -> bool:
        """Return whether the later bursts fit the line through the first one at `rate_ppb`."""
        start_ns = bursts[0].sample.raw_ns
        origin, first = measure_first(self.counter, bursts[0].readings, start_ns, rate_ppb)
        for sample, readings in bursts[1:]:
            dt_s = (sample.raw_ns - start_ns) * 1e-9
            expected_ns = first.middle_ns + rate_ppb * dt_s
            found = origin.measure(readings, sample.raw_ns, expected_ns, rate_ppb)
            if (
                abs(found.middle_ns - expected_ns)
                > first.half_width_ns + found.half_width_ns + FIT_PPB * dt_s
            ):
                return False
        return True


# fmt: off
#: Each condition and its verdict, in the order in which they are tried.
RULES: Sequence[tuple[Callable[[Evidence], bool], Verdict]] = (
    (Evidence.two_keep_the_old_rate,           Verdict.JUMPED),
    (Evidence.three_show_one_impossible_rate,  Verdict.WRONG_NOMINAL_RATE),
    (Evidence.two_show_an_impossible_rate,     Verdict.WAIT),
    (Evidence.two_meet_the_old_line,      Verdict.RATE_CHANGED),
    (Evidence.three_keep_a_new_rate,           Verdict.JUMPED_AND_RATE_CHANGED),
)
# fmt: on


def most_change_ppb(counter: Counter, bursts: Sequence[PendingBurst], rate_ppb: float) -> float:
    """Return how far the rate between any two consecutive bursts can be from `rate_ppb`."""
    changes_ppb = []
    for a, b in pairwise(median_reading(burst.readings) for burst in bursts):
        chord_ppb = (measured_khz(a, b, counter.wrap_mask) / counter.khz - 1) * 1e9
        half_widths_ns = (a.after_ns - a.before_ns + b.after_ns - b.before_ns) / 2
        error_ppb = (
            (half_widths_ns + counter.resolution_ns) / max(b.before_ns - a.before_ns, 1) * 1e9
        )
        changes_ppb.append(abs(chord_ppb - rate_ppb) + error_ppb)
    return max(changes_ppb)


def judge(evidence: Evidence) -> Verdict:
    """Return the verdict of the first rule that is true, or WAIT if none is."""
    return next((verdict for is_true, verdict in RULES if is_true(evidence)), Verdict.WAIT)


class PendingQueue:
    """The pending bursts, oldest first."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self.bursts: list[PendingBurst] = []
        #: The latest bursts that were rejected without being refuted, oldest first. Each may have
        #: been right, and followed by another jump.
        self.unconfirmed: deque[PendingBurst] = deque(maxlen=MAX_UNCONFIRMED)
        self._residual_ns = 0.0
        #: How much faster the live bound grows while bursts are pending.
        self.skew_ppb = 0.0

    def fits(self, raw_ns: int, silent_ns: int, innovation: Innovation) -> bool:
        """Return whether to accept the burst at `raw_ns`, by rule 1.

        `silent_ns` is the time since the last accepted burst.
        """
        if not self.bursts:
            return innovation.change_ppb <= FIT_PPB
        if abs(innovation.residual_ns - self._residual_ns) < abs(innovation.residual_ns):
            return False
        # One jump must not pass for a change of rate by being spread over two intervals.
        return innovation.change_ppb * silent_ns <= FIT_PPB * (
            raw_ns - self.bursts[-1].sample.raw_ns
        )

    def add(self, burst: PendingBurst, innovation: Innovation, oldest_raw_ns: int) -> None:
        """Make a burst pending, and set aside older ones to make room for it.

        Bursts from before `oldest_raw_ns` are set aside too. Their samples have left the backlog,
        so they cannot begin an epoch.
        """
        in_backlog = [other for other in self.bursts if other.sample.raw_ns >= oldest_raw_ns]
        self.set_aside(keep=min(len(in_backlog), MAX_PENDING - 1))
        self.bursts.append(burst)
        self._residual_ns, change_ppb = innovation.residual_ns, innovation.change_ppb
        # A residual that no servo could cause is not a change of rate, so it adds no skew.
        self.skew_ppb = PENDING_SKEW_FACTOR * change_ppb if change_ppb < MAX_RATE_PPB else 0.0

    def take(self, count: int) -> list[PendingBurst]:
        """Remove and return the newest `count` bursts, to be accepted, and set aside the rest."""
        self.set_aside(keep=count)
        taken, self.bursts = self.bursts, []
        return taken

    def set_aside(self, keep: int) -> None:
        """Reject all but the newest `keep` bursts, but remember them as unconfirmed."""
        self.unconfirmed.extend(self.bursts[: max(len(self.bursts) - keep, 0)])
        self.reject(keep)

    def reject(self, keep: int = 0) -> None:
        """Discard all but the newest `keep` bursts, and count their readings as rejected."""
        self.skew_ppb = 0.0
        while len(self.bursts) > keep:
            self._health.rejected_readings += len(self.bursts.pop(0).readings)


def counted_ns(counter: Counter, since_stamp: int, readings: Sequence[Reading]) -> int:
    """Return how far the counter has moved since a stamp, in nominal nanoseconds.

    The result is negative if the shorter way round the wrap is backwards.
    """
    counts = shortest_step(median_reading(readings).value - since_stamp, counter.wrap_mask + 1)
    return counts * 10**6 // counter.khz


def stood_still(moved_ns: int, gap_ns: int, settings: Settings) -> bool:
    """Return whether a counter that moved by `moved_ns` during `gap_ns` of RAW was stopped."""
    if moved_ns < 0:
        return False
    # The lines would not span a break longer than the holdover anyway, so weaker evidence will do.
    if gap_ns > settings.holdover_ns and moved_ns <= settings.live_ns:
        return True
    return max(moved_ns, settings.interval_ns) * STILL_DIVISOR <= gap_ns
