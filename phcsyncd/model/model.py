"""One clock's model. It passes each burst through the parts, each of which has one job.

system.py    its pairs become a sample, which joins the backlog (sample.py)
screen.py    plainly bad readings are dropped
track.py     the rest are measured against the counter's track (measurement.py)
pending.py   the burst is accepted, pending or rejected
counter.py   an accepted one joins the track (filter.py, steering.py), or a new one (breaks.py)
states.py    the live line is trusted or withdrawn
epoch.py     samples become edges (chain.py) with their bounds (bound.py)
settle.py    old edges become final segments (merge.py)
"""

from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd.model import acceptance
from phcsyncd.model.acceptance import (
    FIT_PPB,
    Evidence,
    Miss,
    Pending,
    PendingBurst,
    Track,
    Verdict,
    judge,
    most_change_ppb,
)
from phcsyncd.model.burst import Burst, Counter, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.epoch import EARLY_NS, LEAST_AGE_NS, Epoch, Settler, deadline_raw_ns
from phcsyncd.model.events import Event, Health
from phcsyncd.model.gaps import HOLDOVER_WRAP_TENTHS
from phcsyncd.model.measurement import Measurement, Screen
from phcsyncd.model.sample import Backlog, Sample
from phcsyncd.model.segment import TRANSITIONS, Change, LineState, Newest, Update
from phcsyncd.model.stages import CounterTracker, SystemTracker
from phcsyncd.units import NS_PER_S

#: A longer silence (or the holdover limit, if that is more) is not bridged.
MAX_GAP_NS = 300 * NS_PER_S

_NO_BURST, _NO_MISS = Newest(), Miss()


class Figures(NamedTuple):
    """The model's view of the newest burst, for people and metrics."""

    drift_ppb: float
    system_rate_ppb: float
    residual_ns: float
    bracket_ns: float


class Model:
    """`add` each burst, `advance` at the deadline, and publish each `update`."""

    def __init__(
        self,
        counter: Counter,
        settings: Settings,
        last_epoch: int = 0,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        holdover_ns = min(settings.holdover_ns, counter.wrap_ns * HOLDOVER_WRAP_TENTHS // 10)
        self.counter, self._settings = counter, settings._replace(holdover_ns=holdover_ns)
        self.epoch_number = last_epoch
        self.health = health = Health()
        last = checkpoint.sample if checkpoint else None
        self._system = SystemTracker(settings, health, last)
        self._backlog = Backlog(self._settings)
        self._screen = Screen(counter, health)
        self._tracker = CounterTracker(counter, settings, health)
        self._pending = Pending(health)
        self._settler = Settler(self._tracker.noise, self._system, health)
        self._state = LineState.NO_EPOCH
        self._epoch: Epoch | None = None
        #: The newest accepted burst's sample, and a value that the counter showed in it.
        self._newest: Sample | None = None
        self._newest_stamp = 0
        #: Some positions that have yet to settle must get no time. There is no line until they do.
        self._has_open_hole = False
        self._are_checkpoints_outdated = False
        if checkpoint:
            self._resume(checkpoint)

    # Input

    def add(self, burst: Burst) -> None:
        if self._system.last and burst.raw_ns <= self._system.last.raw_ns:
            self.health.rejected_readings += len(burst.readings)
            return
        sample, kind_of_step = self._system.observe(burst)
        readings = self._screen_burst(burst, kind_of_step)
        self._backlog.add(sample, is_silent=not readings)
        if self._epoch is None:
            self._backlog.trim()
        elif sample.raw_ns - self._epoch.newest_raw_ns > max(
            MAX_GAP_NS, self._settings.holdover_ns
        ):
            self.health.events[Event.LONG_GAP] += 1
            self._end_epoch(self._epoch, self._stood_still(sample, readings), 0.0)
        if readings:
            self._consider(sample, readings)
        if sample.counter and (kind_of_step or self._has_open_hole):
            self.finish()  # `stepped` must be final when given, and only settling leaves holes
            self._close_hole()
        self.advance(sample.raw_ns, EARLY_NS)

    def advance(self, raw_ns: int, early_ns: int = 0) -> None:
        epoch, now_ns = self._epoch, raw_ns + early_ns
        if epoch and self._is_due(now_ns):
            self._settler.settle(epoch, min(raw_ns - LEAST_AGE_NS, epoch.newest_raw_ns - 1))
            if self._is_due(now_ns):  # the newest too, though no burst has followed it
                self.finish()

    def finish(self) -> None:
        """Settle all that has a burst on both sides."""
        if self._epoch:
            self._settler.settle(self._epoch, self._epoch.newest_raw_ns)

    # Output

    @property
    def deadline_raw_ns(self) -> int | None:
        return deadline_raw_ns(self._epoch, self._settings) if self._epoch else None

    @property
    def has_wrong_rate(self) -> bool:
        """Whether the counter has never run at anything like its nominal rate."""
        return self.health.has_wrong_rate and self._newest is None

    def update(self) -> Update:
        """Take what has settled since the last call, with all that is still changing."""
        epoch, last, holdover_ns = self._epoch, self._system.last, self._settings.holdover_ns
        provisional, live, newest = None, None, _NO_BURST
        if last and (sample := self._newest):
            # Readers hold it against CLOCK_REALTIME as that now stands, so it follows each step.
            time_ns = sample.raw_ns + round(sample.system.offset_ns) + last.step_ns
            newest = Newest(time_ns, sample.raw_ns, self._newest_stamp)
            # Readers call it stale after one holdover. After two, drawing it is wasted work.
            is_wanted = last.raw_ns - sample.raw_ns < 2 * holdover_ns
            if epoch and self._state is LineState.TRUSTED and is_wanted:
                doubt_ppb = self._doubt_ppb()
                provisional = epoch.provisional(doubt_ppb)
                if provisional is None:
                    self.finish()
                    provisional = epoch.provisional(doubt_ppb)
                if provisional is not None:
                    live = epoch.live_line(doubt_ppb)
        return Update(self._settler.take(), provisional or [], live, newest, holdover_ns)

    def checkpoint(self) -> Checkpoint | None:
        epoch = self._open_epoch()
        if epoch is None or self._has_open_hole:
            return None
        return Checkpoint(epoch.number, epoch.track.origin, epoch.samples[0], epoch.frontier)

    def take_outdated_checkpoints(self) -> bool:
        """Whether those saved so far must go, as a model that resumed one would bridge a hole."""
        are_outdated, self._are_checkpoints_outdated = self._are_checkpoints_outdated, False
        return are_outdated

    def figures(self) -> Figures | None:
        if not (self._epoch and self._system.filter):
            return None
        counter_filter = self._epoch.track.filter
        return Figures(
            drift_ppb=counter_filter.last.rate_ppb,
            system_rate_ppb=self._system.filter.last.rate_ppb,
            residual_ns=counter_filter.residual_ns,
            bracket_ns=self._tracker.width_ns,
        )

    def _is_due(self, raw_ns: int) -> bool:
        deadline_ns = self.deadline_raw_ns
        return deadline_ns is not None and raw_ns >= deadline_ns

    def _doubt_ppb(self) -> float:
        """What the allowance is raised by, past the newest accepted burst."""
        steering_ppb = self._system.steering.expected_ppb + self._tracker.steering.expected_ppb
        return max(steering_ppb - self._settings.allowance_ppb, 0.0) + self._pending.skew_ppb

    # Holes: positions that get no time

    def _leave_out_still_value(self) -> None:
        value, values = self._screen.still_value, self._settler.still_values
        if value is not None and value not in values:
            values.append(value)
            self._open_hole()

    def _open_hole(self) -> None:
        self._has_open_hole = self._are_checkpoints_outdated = True
        self._change(Change.DOUBT)

    def _close_hole(self) -> None:
        self._are_checkpoints_outdated |= self._has_open_hole
        self._has_open_hole = False
        self._settler.still_values.clear()

    # Bursts: see pending.py for the rules

    def _screen_burst(self, burst: Burst, kind_of_step: Event | None) -> list[Reading]:
        """Act on what a burst shows with no track to compare, and return its usable readings."""
        is_stuck = self._screen.is_stuck(burst.readings)
        readings = [] if is_stuck else self._screen.usable(burst.readings)
        if kind_of_step == Event.SUSPEND:
            self._change(Change.SUSPEND)
            self._pending.reject()
        if burst.jumped or (self._pending.bursts and not readings):
            self._change(Change.DOUBT)
        if is_stuck:
            self._change(Change.DOUBT)
            self._pending.set_aside(keep=1)  # the newest showed the value at which it stopped
            self._pending.reject()
            self._leave_out_still_value()
        if burst.has_hidden_step:
            self._open_hole()
        return readings

    def _consider(self, sample: Sample, readings: Sequence[Reading]) -> None:
        epoch, pending, miss = self._open_epoch(), self._pending, _NO_MISS
        if epoch:
            measurement, miss = epoch.track.measure(readings, sample.raw_ns)
            silent_ns = sample.raw_ns - epoch.newest_raw_ns
            if pending.fits(sample.raw_ns, silent_ns, miss):
                if pending.bursts:
                    pending.reject()
                self._accept(epoch.track, sample, measurement)
                return
            self._leave_out_still_value()
            if pending.bursts or silent_ns >= self._settings.live_ns:
                self._change(Change.DOUBT)
        pending.add(PendingBurst(sample, readings), miss, self._backlog.samples[0].raw_ns)
        if len(pending.bursts) > 1:
            self._judge_pending(epoch)

    def _judge_pending(self, epoch: Epoch | None) -> None:
        track = epoch.track if epoch else None
        newest = self._newest.counter if self._newest else None
        old_ppb = newest.rate_ppb if newest else 0.0
        evidence = Evidence(self.counter, self._pending.bursts, track, old_ppb)
        verdict, new_ppb = judge(evidence), evidence.new_rate_ppb
        if verdict is Verdict.JUMPED:
            self._begin_epoch(self._pending.take(2), old_ppb, old_ppb)
        elif verdict is Verdict.JUMPED_AND_RATE_CHANGED:
            self._begin_epoch(self._pending.take(3), new_ppb, old_ppb)
        elif verdict is Verdict.RATE_CHANGED and epoch:
            self._accept_pending(epoch.track, self._pending.take(2), new_ppb)
            epoch.forget_provisional()
        elif verdict is Verdict.WRONG_NOMINAL_RATE:
            self.health.has_wrong_rate = True
            self.health.fault = (
                f"the counter runs at {evidence.new_khz:.0f} kHz, but its nominal rate is given "
                f"as {self.counter.khz} kHz; correct that rate, which is in kilohertz"
            )

    def _accept_pending(self, track: Track, bursts: list[PendingBurst], rate_ppb: float) -> None:
        for sample, readings in bursts:
            measurement = track.measure_at_rate(readings, sample.raw_ns, rate_ppb)
            self._accept(track, sample, measurement.carried_within(FIT_PPB))

    def _accept(self, track: Track, sample: Sample, measurement: Measurement) -> None:
        self._tracker.accept(track, sample, measurement)
        self._newest, self._newest_stamp = sample, measurement.stamp
        self.health.fault = ""
        self._change(Change.BURST_ACCEPTED)

    def _stood_still(self, sample: Sample, readings: Sequence[Reading]) -> bool:
        if not (self._newest and readings):
            return False
        moved_ns = acceptance.counted_ns(self.counter, self._newest_stamp, readings)
        return acceptance.stood_still(moved_ns, sample.raw_ns - self._newest.raw_ns, self._settings)

    # Epochs: see states.py for the rules

    def _change(self, change: Change) -> None:
        self._state = TRANSITIONS[self._state].get(change, self._state)

    def _open_epoch(self) -> Epoch | None:
        """The epoch, if bursts may still join it."""
        return None if self._state is LineState.SUSPENDED else self._epoch

    def _resume(self, checkpoint: Checkpoint) -> None:
        number, origin, sample, frontier = checkpoint
        assert sample.counter is not None
        track = self._tracker.resume(origin, sample.counter)
        self._backlog.samples = [sample]
        self._epoch = Epoch(number, track, self._backlog.samples, self._settings, frontier)
        self.epoch_number = max(self.epoch_number, number)
        self._newest, self._newest_stamp = sample, frontier.position & self.counter.wrap_mask
        self._change(Change.EPOCH_BEGAN)

    def _begin_epoch(self, bursts: list[PendingBurst], rate_ppb: float, old_ppb: float) -> None:
        """The old epoch ends at the first of these bursts, and each reaches over the break."""
        first, backlog = bursts[0], self._backlog
        stood_still = self._stood_still(*first)
        change_ppb = most_change_ppb(self.counter, bursts, old_ppb)
        later = backlog.take_after(first.sample)
        if self._open_epoch():
            self.health.events[Event.PHC_STEP if self.counter.is_phc else Event.COUNTER_RESET] += 1
        if self._epoch:
            self._end_epoch(self._epoch, stood_still, change_ppb)
        earlier, backlog.samples = backlog.samples[:-1], [first.sample, *later]
        if not stood_still:
            self._add_lone_epochs([*earlier, first.sample], old_ppb, change_ppb)

        self._epoch = epoch = self._new_epoch(first, backlog.samples, rate_ppb)
        self._change(Change.EPOCH_BEGAN)
        self._accept_pending(epoch.track, bursts[1:], rate_ppb)
        if not stood_still:
            steering_ppb = self._tracker.steering.expected_ppb
            self._settler.add(epoch, epoch.reach_back(earlier, old_ppb, steering_ppb))

    def _add_lone_epochs(self, samples: list[Sample], rate_ppb: float, change_ppb: float) -> None:
        """Give an epoch of its own to each burst in a break that no other burst confirmed.

        It may have been bad, or the counter may have jumped twice. Its line reaches over the whole
        break too, so that a stamp from then is not taken for one on either neighbour's line.
        """
        index_of = {sample.raw_ns: i for i, sample in enumerate(samples)}
        doubt_ppb = change_ppb + FIT_PPB  # one burst shows no rate
        for burst in self._pending.unconfirmed:
            if (own := index_of.get(burst.sample.raw_ns)) is not None:
                epoch = self._new_epoch(burst, samples[own:], rate_ppb)
                edges = epoch.reach_back(samples[:own], rate_ppb, doubt_ppb)
                self._settler.add(epoch, edges + epoch.reach_forward(doubt_ppb))

    def _new_epoch(self, first: PendingBurst, samples: list[Sample], rate_ppb: float) -> Epoch:
        self.epoch_number += 1
        track = self._tracker.begin(first.sample, first.readings, rate_ppb)
        return Epoch(self.epoch_number, track, samples, self._settings)

    def _end_epoch(self, epoch: Epoch, stood_still: bool, change_ppb: float) -> None:
        """`change_ppb` is how far the next epoch's rate may be from this one's."""
        if (last := epoch.track.filter.last).restarted:
            # No interval has confirmed its new rate, so the next epoch's stands in as a neighbour.
            last.turn_ppb = max(last.turn_ppb, change_ppb)
        self.finish()
        if not stood_still:
            doubt_ppb = change_ppb + self._tracker.steering.expected_ppb
            self._settler.add(epoch, epoch.reach_forward(doubt_ppb))
        self._epoch = None
        self._change(Change.EPOCH_ENDED)
