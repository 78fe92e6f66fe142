"""The model of one clock, which passes each burst through the other modules and manages epochs.

The package's docstring gives the path of a burst. This module also decides whether the live line
may be published, with a small state machine:

1. Only a TRUSTED line is published. In every other state, fresh stamps are `not_ready`.
2. Only an accepted burst makes the line trusted. A checkpoint does not, since it says nothing about
   what the counter has done since it was saved.
3. The line is withdrawn when the counter is suspect: the source saw a jump, the counter is stuck,
   or a step of the system clock was hidden. A pending burst also withdraws it, if the next burst
   does not refute it, or if the line may have been wrong for longer than the `live` status allows.
4. A suspend ends the epoch, whatever the counter shows afterwards. The epoch is kept only until it
   can be closed properly. The same goes for a counter that jumps and then stands still.

Nothing shows when, between two bursts, a counter jumped. So the old epoch's line is extended
forward across the whole break and the new one's backward, and readers call a value on both lines
ambiguous.
"""

import enum
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd.model import acceptance, standstill
from phcsyncd.model.acceptance import (
    FIT_PPB,
    MAX_UNCONFIRMED,
    Evidence,
    PendingBurst,
    PendingQueue,
    Verdict,
    judge,
    most_change_ppb,
)
from phcsyncd.model.burst import Burst, Counter, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.corridor import Corridor
from phcsyncd.model.epoch import (
    EARLY_NS,
    LEAST_AGE_NS,
    LEAST_TOLERANCE_NS,
    Epoch,
    Settler,
    deadline_raw_ns,
)
from phcsyncd.model.events import Event, Health
from phcsyncd.model.gaps import HOLDOVER_WRAP_TENTHS
from phcsyncd.model.measurement import Measurement, ReadingValidator
from phcsyncd.model.sample import Backlog, Sample
from phcsyncd.model.segment import NewestBurst, Update
from phcsyncd.model.stages import CounterEstimator, CounterStage, Innovation, SystemStage
from phcsyncd.units import NS_PER_S

#: An outage longer than this, and longer than the holdover limit, ends the epoch.
MAX_GAP_NS = 300 * NS_PER_S

_NO_BURST, _NO_INNOVATION = NewestBurst(), Innovation()


class _LineState(enum.IntEnum):
    """Whether there is an epoch, and whether its live line may be published."""

    NO_EPOCH = enum.auto()
    WITHDRAWN = enum.auto()
    TRUSTED = enum.auto()
    SUSPENDED = enum.auto()


class _LineEvent(enum.IntEnum):
    """The inputs of the state machine."""

    EPOCH_BEGAN = enum.auto()
    BURST_ACCEPTED = enum.auto()
    COUNTER_SUSPECT = enum.auto()
    SUSPEND = enum.auto()
    EPOCH_ENDED = enum.auto()


#: The next state, by the current state and the event. An event that is not listed changes nothing.
_TRANSITIONS = {
    _LineState.NO_EPOCH: {
        _LineEvent.EPOCH_BEGAN: _LineState.WITHDRAWN,
    },
    _LineState.WITHDRAWN: {
        _LineEvent.BURST_ACCEPTED: _LineState.TRUSTED,
        _LineEvent.SUSPEND: _LineState.SUSPENDED,
        _LineEvent.EPOCH_ENDED: _LineState.NO_EPOCH,
    },
    _LineState.TRUSTED: {
        _LineEvent.COUNTER_SUSPECT: _LineState.WITHDRAWN,
        _LineEvent.SUSPEND: _LineState.SUSPENDED,
        _LineEvent.EPOCH_ENDED: _LineState.NO_EPOCH,
    },
    _LineState.SUSPENDED: {
        _LineEvent.EPOCH_ENDED: _LineState.NO_EPOCH,
    },
}


class TrackingStats(NamedTuple):
    """The model's statistics at the newest burst, for status reports and metrics."""

    #: The frequency offsets of the counter and of the system clock from RAW.
    drift_ppb: float
    system_rate_ppb: float
    #: The counter's measured offset minus the filter's prediction.
    residual_ns: float
    #: The width of the intersection of the burst's brackets.
    bracket_ns: float


class Model:
    """Maps one counter to CLOCK_REALTIME.

    Call `add` with each burst, and `advance` if `deadline_raw_ns` comes before the next one. After
    either, publish the result of `update`. Bursts that are inside the `corridor` may be added
    later, in order.
    """

    def __init__(
        self,
        counter: Counter,
        settings: Settings,
        last_epoch: int = 0,
        checkpoint: Checkpoint | None = None,
        was_tracked: bool = False,
        least_tolerance_ns: float = LEAST_TOLERANCE_NS,
    ) -> None:
        """Start a model whose new epochs are numbered after `last_epoch`.

        With a checkpoint, the model continues that epoch if the next bursts fit it. `was_tracked`
        says that an earlier model has accepted this counter, so its nominal rate was once right.
        Merging may always move a settled time by `least_tolerance_ns`, which its bound covers.
        """
        #: The counter as its source describes it, and with the nominal rate that is now in use.
        self.counter = self._rated = counter
        self._settings, self._was_tracked = _limited_by_wrap(settings, counter), was_tracked
        self.epoch_number = last_epoch
        self.health = health = Health()
        last = checkpoint.sample if checkpoint else None
        self._system_stage = SystemStage(settings, health, last)
        self._backlog = Backlog(self._settings)
        self._validator = ReadingValidator(counter, health)
        self._counter_stage = CounterStage(counter, settings, health)
        self._pending = PendingQueue(health)
        self._settler = Settler(
            self._counter_stage.noise, self._system_stage, health, least_tolerance_ns
        )
        self._state = _LineState.NO_EPOCH
        self._epoch: Epoch | None = None
        #: The newest accepted burst's sample, and a value that the counter showed in that burst.
        self._newest: Sample | None = None
        self._newest_stamp = 0
        #: Whether some unsettled positions must be given no time, because the counter was stuck
        #: there or a step was hidden. No checkpoint is saved until they have settled.
        self._has_open_hole = False
        self._are_checkpoints_outdated = False
        #: The values to which the counter has jumped in this break, and at which it stood still.
        self._standstills: deque[int] = deque(maxlen=MAX_UNCONFIRMED)
        if checkpoint:
            self._resume(checkpoint)

    # Input

    def add(self, burst: Burst, is_quiet: bool = False) -> None:
        """Process one burst, and settle whatever is due. An out-of-order burst is rejected.

        `is_quiet` says that the burst was inside the corridor, which ends before anything is due.
        """
        if self._system_stage.last and burst.raw_ns <= self._system_stage.last.raw_ns:
            self.health.rejected_readings += len(burst.readings)
            return
        sample, kind_of_step = self._system_stage.observe(burst)
        readings = self._validate_burst(burst, kind_of_step)
        self._backlog.add(sample, is_silent=not readings)
        if self._epoch is None:
            self._backlog.trim()
        elif sample.raw_ns - self._epoch.newest_raw_ns > max(
            MAX_GAP_NS, self._settings.holdover_ns
        ):
            self.health.events[Event.LONG_GAP] += 1
            self._end_epoch(self._epoch, self._stood_still(sample, readings), 0.0)
        if readings:
            self._classify_burst(sample, readings)
        if sample.counter and (kind_of_step or self._has_open_hole):
            # Settle at once. The status `stepped` must be final when a reader first sees it, and
            # holes are only cut out of settled segments.
            self.finish()
            self._close_hole()
        if not is_quiet:
            self.advance(sample.raw_ns, EARLY_NS)

    def advance(self, raw_ns: int, early_ns: int = 0) -> None:
        """Settle the old samples, if the deadline is no more than `early_ns` after `raw_ns`."""
        epoch, now_ns = self._epoch, raw_ns + early_ns
        if epoch and self._is_settling_due(now_ns):
            self._settler.settle(epoch, min(raw_ns - LEAST_AGE_NS, epoch.newest_raw_ns - 1))
            # If that was not enough, the newest sample is due too, though no burst has followed it.
            if self._is_settling_due(now_ns):
                self.finish()

    def finish(self, until_raw_ns: int = 2**63) -> None:
        """Settle the accepted bursts, or those up to a time, without waiting for more smoothing."""
        if self._epoch:
            self._settler.settle(self._epoch, min(until_raw_ns, self._epoch.newest_raw_ns))

    # Output

    @property
    def deadline_raw_ns(self) -> int | None:
        """When `advance` must next be called, or None if nothing is waiting to settle."""
        return deadline_raw_ns(self._epoch, self._settings) if self._epoch else None

    @property
    def unsettled_epoch(self) -> int:
        """The number of the epoch that the next settled segment will be in."""
        return self._epoch.number if self._epoch else self.epoch_number + 1

    @property
    def has_wrong_rate(self) -> bool:
        """Whether the counter runs far from its nominal rate, and no burst was ever accepted."""
        return self.health.has_wrong_rate and self._newest is None

    def update(self) -> Update:
        """Return the newly settled segments, the provisional ones and the live line."""
        epoch, last, holdover_ns = self._epoch, self._system_stage.last, self._settings.holdover_ns
        provisional, live, newest = None, None, _NO_BURST
        if last and (sample := self._newest):
            # Readers compare this time with the current CLOCK_REALTIME to detect staleness, so it
            # must include every step since the burst.
            time_ns = sample.raw_ns + round(sample.system.offset_ns) + last.step_ns
            newest = NewestBurst(time_ns, sample.raw_ns, self._newest_stamp)
            # Readers call the line stale after one holdover. After two, building it is wasted work.
            is_wanted = last.raw_ns - sample.raw_ns < 2 * holdover_ns
            if epoch and self._state is _LineState.TRUSTED and is_wanted:
                extra_skew_ppb = self._extra_skew_ppb()
                provisional = epoch.provisional(extra_skew_ppb)
                if provisional is None:
                    self.finish()
                    provisional = epoch.provisional(extra_skew_ppb)
                if provisional is not None:
                    live = epoch.live_line(extra_skew_ppb)
        return Update(self._settler.take(), provisional or [], live, newest, holdover_ns)

    def corridor(self) -> Corridor | None:
        """Return the corridor round the live line, or None if the model needs the next burst."""
        epoch, counter, system = self._epoch, self._counter_stage, self._system_stage
        if not (epoch and self._state is _LineState.TRUSTED and counter.noise.is_learnt):
            return None
        if self._has_open_hole or epoch.samples[-1] is not system.last or not epoch.is_steady:
            return None
        before, newest = epoch.samples[-2:]
        return epoch.corridor(
            counter.corridor(epoch.estimator.filter.last),
            system.corridor(before.system, newest.system),
        )

    def checkpoint(self) -> Checkpoint | None:
        """Return what a successor needs to continue this epoch, or None if it must not."""
        epoch = self._joinable_epoch()
        if epoch is None or self._has_open_hole:
            return None
        return Checkpoint(epoch.number, epoch.estimator.origin, epoch.samples[0], epoch.frontier)

    def take_outdated_checkpoints(self) -> bool:
        """Return whether the checkpoints saved so far must be erased, and clear that flag.

        A model that resumed from before a hole would interpolate across it.
        """
        are_outdated, self._are_checkpoints_outdated = self._are_checkpoints_outdated, False
        return are_outdated

    def figures(self) -> TrackingStats | None:
        """Return the statistics at the newest burst, or None if there is no epoch."""
        if not (self._epoch and self._system_stage.filter):
            return None
        counter_filter = self._epoch.estimator.filter
        return TrackingStats(
            drift_ppb=counter_filter.last.rate_ppb,
            system_rate_ppb=self._system_stage.filter.last.rate_ppb,
            residual_ns=counter_filter.residual_ns,
            bracket_ns=self._counter_stage.width_ns,
        )

    def _is_settling_due(self, raw_ns: int) -> bool:
        deadline_ns = self.deadline_raw_ns
        return deadline_ns is not None and raw_ns >= deadline_ns

    def _extra_skew_ppb(self) -> float:
        """Return the rate uncertainty to add past the newest accepted burst.

        It is the expected steering in excess of the allowance, plus what a pending burst suggests.
        """
        steering_ppb = (
            self._system_stage.steering.expected_ppb + self._counter_stage.steering.expected_ppb
        )
        return max(steering_ppb - self._settings.allowance_ppb, 0.0) + self._pending.skew_ppb

    # Holes: positions that get no time

    def _exclude_stuck_value(self) -> None:
        """If the counter is stuck, leave its value out of the segments: it has no single time."""
        if (value := self._validator.stuck_value) is not None:
            self._exclude_value(value)

    def _exclude_value(self, value: int) -> None:
        if value not in self._settler.stuck_values:
            self._settler.stuck_values.append(value)
            self._open_hole()

    def _suspect_unconfirmed_bursts(self) -> None:
        """Treat as stuck each unconfirmed burst in this break in which the counter did not move.

        A burst can be shorter than two ticks, so only the next could have shown that it was moving.
        """
        for sample, readings in self._pending.unconfirmed:
            is_in_break = self._newest and sample.raw_ns > self._newest.raw_ns
            if is_in_break and readings[0].value == readings[-1].value:
                self._exclude_value(readings[-1].value)
                self._note_standstill(readings, sample.raw_ns)

    def _note_standstill(self, readings: Sequence[Reading], raw_ns: int) -> None:
        """Remember a stuck value that is off the line. It ends the epoch: see standstill.py."""
        value = readings[-1].value
        if self._newest and self._validator.is_possible(value) and value not in self._standstills:
            moved_ns = acceptance.counted_ns(self._rated, self._newest_stamp, readings)
            if standstill.is_off_the_line(moved_ns, raw_ns - self._newest.raw_ns, self._settings):
                self._standstills.append(value)

    def _open_hole(self) -> None:
        """Withdraw the live line and the checkpoints, because some positions must get no time."""
        self._has_open_hole = self._are_checkpoints_outdated = True
        self._transition(_LineEvent.COUNTER_SUSPECT)

    def _close_hole(self) -> None:
        """Forget the hole, once the segments around it have settled."""
        self._are_checkpoints_outdated |= self._has_open_hole
        self._has_open_hole = False
        self._settler.stuck_values.clear()

    # Bursts: acceptance.py has the rules

    def _validate_burst(self, burst: Burst, kind_of_step: Event | None) -> list[Reading]:
        """Return a burst's usable readings, and react to faults that need no prediction.

        Those are a stuck counter, a suspend, a jump that the source reported, and a hidden step.
        """
        is_stuck = self._validator.is_stuck(burst.readings)
        readings = [] if is_stuck else self._validator.usable(burst.readings)
        if kind_of_step == Event.SUSPEND:
            self._transition(_LineEvent.SUSPEND)
            self._pending.reject()
        if burst.jumped or (self._pending.bursts and not readings):
            self._transition(_LineEvent.COUNTER_SUSPECT)
        if is_stuck:
            self._transition(_LineEvent.COUNTER_SUSPECT)
            # The newest pending burst only showed the value at which the counter stopped, so it
            # gets no epoch of its own.
            self._pending.set_aside(keep=1)
            self._pending.reject()
            self._exclude_stuck_value()
            self._note_standstill(burst.readings, burst.raw_ns)
        if burst.has_hidden_step:
            self._open_hole()
        return readings

    def _classify_burst(self, sample: Sample, readings: Sequence[Reading]) -> None:
        """Accept a burst if it fits the epoch's prediction, or else make it pending."""
        epoch, pending, innovation = self._joinable_epoch(), self._pending, _NO_INNOVATION
        if epoch:
            measurement, innovation = epoch.estimator.measure(readings, sample.raw_ns)
            silent_ns = sample.raw_ns - epoch.newest_raw_ns
            if pending.fits(sample.raw_ns, silent_ns, innovation):
                if pending.bursts:
                    pending.reject()
                self._accept(epoch.estimator, sample, measurement)
                return
            if pending.bursts or silent_ns >= self._settings.live_ns:
                self._transition(_LineEvent.COUNTER_SUSPECT)
        if self._epoch:
            self._exclude_stuck_value()
        pending.add(PendingBurst(sample, readings), innovation, self._backlog.samples[0].raw_ns)
        if len(pending.bursts) > 1:
            self._judge_pending(epoch)

    def _judge_pending(self, epoch: Epoch | None) -> None:
        """Apply the rules in acceptance.py to the pending bursts, and act on the verdict."""
        estimator = epoch.estimator if epoch else None
        newest = self._newest.counter if self._newest else None
        old_ppb = newest.rate_ppb if newest else 0.0
        evidence = Evidence(self._rated, self._pending.bursts, estimator, old_ppb)
        verdict, new_ppb = judge(evidence), evidence.new_rate_ppb
        if verdict is Verdict.JUMPED:
            self._begin_epoch(self._pending.take(2), old_ppb, old_ppb)
        elif verdict is Verdict.JUMPED_AND_RATE_CHANGED:
            self._begin_epoch(self._pending.take(3), new_ppb, old_ppb)
        elif verdict is Verdict.RATE_CHANGED and epoch:
            self._accept_pending(epoch.estimator, self._pending.take(2), new_ppb)
            epoch.forget_provisional()
        elif verdict is Verdict.WRONG_NOMINAL_RATE and (self._newest or self._was_tracked):
            if rated := evidence.counter_at_new_rate(self._settings):
                self._begin_epoch(self._pending.take(3), 0.0, old_ppb, rated)
        elif verdict is Verdict.WRONG_NOMINAL_RATE:
            self.health.has_wrong_rate = True
            self.health.fault = (
                f"the counter runs at {evidence.new_khz:.0f} kHz, but its nominal rate is given "
                f"as {self.counter.khz} kHz; correct that rate, which is in kilohertz"
            )

    def _accept_pending(
        self, estimator: CounterEstimator, bursts: list[PendingBurst], rate_ppb: float
    ) -> None:
        """Accept bursts that were pending, measuring them again at the rate that they confirmed."""
        for sample, readings in bursts:
            measurement = estimator.measure_at_rate(readings, sample.raw_ns, rate_ppb)
            self._accept(estimator, sample, measurement.widened(FIT_PPB))

    def _accept(
        self, estimator: CounterEstimator, sample: Sample, measurement: Measurement
    ) -> None:
        """Add a measurement to the counter's filter, and trust the live line again."""
        self._counter_stage.accept(estimator, sample, measurement)
        self._newest, self._newest_stamp = sample, measurement.stamp
        self.health.fault = ""
        self._transition(_LineEvent.BURST_ACCEPTED)

    def _stood_still(self, sample: Sample, readings: Sequence[Reading]) -> bool:
        """Return whether the counter has barely moved since the newest accepted burst."""
        if not (self._newest and readings):
            return False
        moved_ns = acceptance.counted_ns(self._rated, self._newest_stamp, readings)
        return acceptance.stood_still(moved_ns, sample.raw_ns - self._newest.raw_ns, self._settings)

    # Epochs

    def _transition(self, event: _LineEvent) -> None:
        """Apply an event to the live line's state machine."""
        self._state = _TRANSITIONS[self._state].get(event, self._state)

    def _joinable_epoch(self) -> Epoch | None:
        """Return the current epoch, unless a suspend or a standstill has closed it to bursts."""
        return None if self._state is _LineState.SUSPENDED or self._standstills else self._epoch

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Reopen a checkpoint's epoch. Its live line stays withdrawn until a burst is accepted."""
        number, origin, sample, frontier = checkpoint
        assert sample.counter is not None
        estimator = self._counter_stage.resume(origin, sample.counter)
        self._backlog.samples = [sample]
        self._epoch = Epoch(number, estimator, self._backlog.samples, self._settings, frontier)
        self.epoch_number = max(self.epoch_number, number)
        self._newest, self._newest_stamp = sample, frontier.position & self.counter.wrap_mask
        self._transition(_LineEvent.EPOCH_BEGAN)

    def _begin_epoch(
        self,
        bursts: list[PendingBurst],
        rate_ppb: float,
        old_ppb: float,
        rated: Counter | None = None,
    ) -> None:
        """End the current epoch, if any, and begin a new one with these bursts.

        Both epochs' lines are extended across the break, unless the counter stood still in it.
        `rate_ppb` is the counter's rate in the new epoch, and `old_ppb` is its rate before. If
        the nominal rate has changed, `rated` has the new one, from which `rate_ppb` is measured.
        """
        first, backlog = bursts[0], self._backlog
        stood_still = self._stood_still(*first)
        change_ppb = most_change_ppb(self._rated, bursts, old_ppb)
        later = backlog.take_after(first.sample)
        self._suspect_unconfirmed_bursts()
        if self._epoch and self._state is not _LineState.SUSPENDED:
            self.health.events[Event.PHC_STEP if self.counter.is_phc else Event.COUNTER_RESET] += 1
        if self._epoch:
            self._end_epoch(self._epoch, stood_still, change_ppb)
        earlier, backlog.samples = backlog.samples[:-1], [first.sample, *later]
        self._add_standstill_epochs([*earlier, first.sample])
        if not stood_still:
            self._add_single_burst_epochs([*earlier, first.sample], old_ppb, change_ppb)
        if rated:
            old_ppb = (1e9 + old_ppb) * self._rated.khz / rated.khz - 1e9
            self._change_nominal_rate(rated)

        self._epoch = epoch = self._new_epoch(first, backlog.samples, rate_ppb)
        self._transition(_LineEvent.EPOCH_BEGAN)
        self._accept_pending(epoch.estimator, bursts[1:], rate_ppb)
        if not stood_still:
            steering_ppb = self._counter_stage.steering.expected_ppb
            self._settler.add(epoch, epoch.extend_back(earlier, old_ppb, steering_ppb))

    def _change_nominal_rate(self, rated: Counter) -> None:
        """Start the counter's stage afresh, between two epochs, with another nominal rate."""
        self._rated, self._settings = rated, _limited_by_wrap(self._settings, rated)
        self._validator = ReadingValidator(rated, self.health)
        self._counter_stage = CounterStage(rated, self._settings, self.health)
        self._settler.noise = self._counter_stage.noise

    def _add_standstill_epochs(self, samples: list[Sample]) -> None:
        """Record each value at which the counter stood after a jump, in the break of `samples`."""
        while self._newest and self._standstills:
            value, in_break = self._standstills.popleft(), [self._newest, *samples]
            segments = standstill.segments_for(
                value, in_break, self.epoch_number, self._rated, self._settings
            )
            self._settler.add_segments(segments)
            self.epoch_number = segments[-1].epoch

    def _add_single_burst_epochs(
        self, samples: list[Sample], rate_ppb: float, change_ppb: float
    ) -> None:
        """Give a short epoch of its own to each burst in a break that no other burst confirmed.

        Such a burst may have been an outlier, or the counter may have jumped twice. Its line is
        extended across the whole break too, so that a stamp from then is not mistaken for one on a
        neighbouring epoch's line.
        """
        index_of = {sample.raw_ns: i for i, sample in enumerate(samples)}
        # A single burst gives no rate, so allow for any that a servo could set.
        extra_skew_ppb = change_ppb + FIT_PPB
        for burst in self._pending.unconfirmed:
            if (own := index_of.get(burst.sample.raw_ns)) is not None:
                epoch = self._new_epoch(burst, samples[own:], rate_ppb)
                edges = epoch.extend_back(samples[:own], rate_ppb, extra_skew_ppb)
                self._settler.add(epoch, edges + epoch.extend_forward(extra_skew_ppb))

    def _new_epoch(self, first: PendingBurst, samples: list[Sample], rate_ppb: float) -> Epoch:
        """Return the next epoch, with its filter initialised from the burst `first`."""
        self.epoch_number += 1
        estimator = self._counter_stage.begin(first.sample, first.readings, rate_ppb)
        return Epoch(self.epoch_number, estimator, samples, self._settings)

    def _end_epoch(self, epoch: Epoch, stood_still: bool, change_ppb: float) -> None:
        """Settle the rest of an epoch and, unless the counter stood still, extend its line.

        `change_ppb` is how far the next epoch's rate may be from this one's.
        """
        if (last := epoch.estimator.filter.last).restarted:
            # The rate changed in the last interval, and no later interval has confirmed it. Use the
            # next epoch's rate as that neighbour in the bound's rate-change term.
            last.slope_change_ppb = max(last.slope_change_ppb, change_ppb)
        self.finish()
        if not stood_still:
            extra_skew_ppb = change_ppb + self._counter_stage.steering.expected_ppb
            self._settler.add(epoch, epoch.extend_forward(extra_skew_ppb))
        self._epoch = None
        self._transition(_LineEvent.EPOCH_ENDED)


def _limited_by_wrap(settings: Settings, counter: Counter) -> Settings:
    """Return the settings with a holdover that ends well within one wrap of the counter."""
    longest_ns = counter.wrap_ns * HOLDOVER_WRAP_TENTHS // 10
    return settings._replace(holdover_ns=min(settings.holdover_ns, longest_ns))
