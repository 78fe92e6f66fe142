"""Decides what each burst means, when knots settle, and when an epoch ends.

    a burst fits the line              it joins the epoch
    one does not                       it waits as a stranger; if the next fits, it was bad
    two on a line that meets the old   the rate was changed; they join the epoch
    two at the old rate, off the line  the counter jumped; a new epoch begins
    three on a line of their own       likewise, at a new rate

The live line is withdrawn while two strangers wait, as it has then been wrong for longer than
`live` allows.
"""

from collections import Counter as Tally
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd.model.brackets import Interval
from phcsyncd.model.burst import NS_PER_S, Burst, Counter, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.counter import JUMP_PPB, MAX_RATE_PPB, Fitter, Stranger
from phcsyncd.model.epoch import LIVE_INTERVALS, Epoch
from phcsyncd.model.events import Event, RateWatch
from phcsyncd.model.outline import Edge, merge
from phcsyncd.model.segment import Newest, Segment, Update
from phcsyncd.model.system import Knot, SystemClock
from phcsyncd.model.track import Track

#: A burst settles at the latest when this old. The promise is 1 s; the rest is for scheduling.
DEADLINE_NS = 830_000_000
#: A burst that comes this soon before the deadline does the settling, and saves a wake-up.
EARLY_NS = 50_000_000
#: All that is this old settles with it. What is younger waits for more bursts to smooth it.
RIPE_NS = 170_000_000
#: A line may stray from the estimate by this many sigmas of one burst before it is cut.
TOLERANCE_SIGMAS = 0.5
#: Past this pace, edges are merged and their bounds widened instead: 233,280 segments a day.
SEGMENTS_PER_S = 2.7
SAVED_SEGMENTS = 200
#: A longer silence (or the holdover limit, if that is more) is not bridged.
MAX_GAP_NS = 300 * NS_PER_S


class Figures(NamedTuple):
    """The model's view of the newest burst, for people and metrics."""

    drift_ppb: float
    system_rate_ppb: float
    residual_ns: float
    bracket_ns: float


class Model:
    """One clock's model. `add` each burst, `advance` at the deadline, and publish each `update`."""

    def __init__(
        self,
        counter: Counter,
        settings: Settings,
        last_epoch: int = 0,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        # Past half a wrap, a new stamp could pass for an old one.
        holdover_ns = min(settings.holdover_ns, counter.wrap_ns * 2 // 5)
        self.counter, self._settings = counter, settings._replace(holdover_ns=holdover_ns)
        self._fitter = Fitter(counter)
        self._watch = RateWatch(settings.allowance_ppb)
        self._system = SystemClock(settings.allowance_ppb, checkpoint.knot if checkpoint else None)
        self._epoch: Epoch | None = None
        self.epoch_number = last_epoch
        self._rate_ppb = 0.0
        #: With no epoch, the recent knots; a new epoch's line reaches back over them.
        self._loose: list[Knot] = []
        #: The latest silent knot that told nothing new, and so was left out.
        self._skipped: Knot | None = None
        self._strangers: list[Stranger] = []
        self._stranger_ppb = 0.0
        #: Set by each burst that fits. A checkpoint alone says nothing of the counter since.
        self._trusted = False
        #: What has already ended the epoch, whatever the counter shows next.
        self._ended_by: Event | None = None
        self._last_value: int | None = None
        self._stuck = self._wrong_rate = False
        self._newest = Newest()
        self._newest_step_ns = 0
        self._settled: list[Segment] = []
        self._spare_segments = float(SAVED_SEGMENTS)

        self.events: Tally[Event] = Tally()
        self.rejected_samples = 0
        #: Why readings that do arrive can't be used, or "".
        self.fault = ""
        if checkpoint and checkpoint.knot.counter:
            number, frame, knot, frontier = checkpoint
            track = Track(self._fitter.wander, checkpoint.knot.counter)
            self._epoch = Epoch(
                number, frame._replace(counter=counter), track, knot, self._settings, frontier
            )
            self.epoch_number = max(last_epoch, number)
            self._note_newest(knot, frontier.position & counter.wrap_mask)

    # Input

    def add(self, burst: Burst) -> None:
        last = self._system.last
        if last and burst.pairs[len(burst.pairs) // 2][0] <= last.raw_ns:
            self.rejected_samples += len(burst.readings)
            return
        events: list[Event] = []
        knot = self._system.observe(burst, events)
        for event in events:
            self.events[event] += 1
            if event == Event.SUSPEND:
                self._ended_by, self._trusted = event, False
                self._drop_strangers()
        self._trusted &= not burst.jumped
        readings = self._usable(burst.readings)
        self._keep(knot, bool(readings))
        epoch = self._epoch
        max_gap_ns = max(MAX_GAP_NS, self._settings.holdover_ns)
        if epoch and knot.raw_ns - epoch.track.last.raw_ns > max_gap_ns:
            self.events[Event.LONG_GAP] += 1
            self._end_epoch()
        if readings:
            self._observe(knot, readings)
        if last and knot.counter and last.step_ns != knot.step_ns:
            self.finish()  # so that `stepped` is final as soon as it is given
        self.advance(knot.raw_ns, EARLY_NS)

    def advance(self, raw_ns: int, early_ns: int = 0) -> None:
        deadline_ns = self.deadline_raw_ns
        if deadline_ns is not None and raw_ns + early_ns >= deadline_ns:
            self._settle(raw_ns - RIPE_NS)

    def finish(self) -> None:
        """Settle all that has a burst on both sides."""
        if self._epoch:
            self._settle(self._epoch.track.last.raw_ns)

    # Output

    @property
    def deadline_raw_ns(self) -> int | None:
        for knot in self._epoch.knots[1:] if self._epoch else ():
            if knot.counter:
                return knot.raw_ns + DEADLINE_NS
        return None

    @property
    def has_wrong_rate(self) -> bool:
        """Whether the counter has never run at anything like its nominal rate."""
        return self._wrong_rate and not self._newest.raw_ns

    def update(self) -> Update:
        """Take what has settled since the last call, with all that is still changing."""
        epoch, last, holdover_ns = self._epoch, self._system.last, self._settings.holdover_ns
        provisional = live = None
        if (
            epoch
            and last
            and self._trusted
            and last.raw_ns - epoch.track.last.raw_ns < 2 * holdover_ns
        ):
            provisional = epoch.provisional()
            if provisional is None:
                self.finish()
                provisional = epoch.provisional()
            if provisional is not None:
                live = epoch.live_line(self._stranger_ppb)
        newest = self._newest
        if last and newest.time_ns and last.step_ns != self._newest_step_ns:
            newest = newest._replace(time_ns=newest.time_ns + last.step_ns - self._newest_step_ns)
        settled, self._settled = self._settled, []
        return Update(settled, provisional or [], live, newest, holdover_ns)

    def checkpoint(self) -> Checkpoint | None:
        epoch = self._epoch
        if epoch is None or self._ended_by:
            return None
        return Checkpoint(epoch.number, epoch.frame, epoch.knots[0], epoch.frontier)

    def figures(self) -> Figures | None:
        if not (self._epoch and self._system.track):
            return None
        track, system_ppb = self._epoch.track, self._system.track.last.rate_ppb
        return Figures(track.last.rate_ppb, system_ppb, track.residual_ns, self._fitter.bracket_ns)

    # Readings

    def _usable(self, readings: Sequence[Reading]) -> list[Reading]:
        """Drop what a dead device reads as, and all of a burst in which the counter stood still."""
        mask = self.counter.wrap_mask
        usable = [r for r in readings if 0 < r[1] & mask < mask and r[0] <= r[2]]
        if readings and readings[0][1] == readings[-1][1] == self._last_value:
            self.events[Event.STUCK_COUNTER] += not self._stuck
            self._stuck, self._trusted, usable = True, False, []
            self.fault = f"the counter stands still at {self._last_value}; is the device up?"
            self._drop_strangers()
        elif readings:
            self._last_value, self._stuck = readings[-1][1], False
        self.rejected_samples += len(readings) - len(usable)
        return usable

    def _keep(self, knot: Knot, has_readings: bool) -> None:
        """Keep a knot, unless the device is silent and the system clock is on its old line."""
        knots = self._epoch.knots if self._epoch else self._loose
        if knots and not has_readings and not self._is_news(knots[-1], knot):
            self._skipped = knot
            return
        knots += [self._skipped, knot] if self._skipped else [knot]
        self._skipped = None
        if not self._epoch:
            keep_ns = max(self._settings.holdover_ns, LIVE_INTERVALS * self._settings.interval_ns)
            while knots[0].raw_ns < knot.raw_ns - keep_ns:
                del knots[0]

    def _is_news(self, kept: Knot, knot: Knot) -> bool:
        return (
            kept.system.restarted
            or knot.system.restarted
            or abs(knot.system.rate_ppb - kept.system.rate_ppb) > self._settings.allowance_ppb / 10
            or (knot.step_ns, knot.tai_offset_s) != (kept.step_ns, kept.tai_offset_s)
        )

    def _observe(self, knot: Knot, readings: list[Reading]) -> None:
        epoch = self._epoch
        if epoch and not self._ended_by:
            interval, miss_ppb = self._fitter.measure(
                epoch.frame, epoch.track, knot.raw_ns, readings
            )
            silent_ns = knot.raw_ns - epoch.track.last.raw_ns
            # The same jump must not pass for a change of rate by being spread over two intervals.
            since_ns = (
                knot.raw_ns - self._strangers[-1].knot.raw_ns if self._strangers else silent_ns
            )
            if miss_ppb * silent_ns <= JUMP_PPB * since_ns:
                self._drop_strangers()
                self._accept(epoch, Stranger(knot, readings), interval)
                return
            lone = not self._strangers and silent_ns < LIVE_INTERVALS * self._settings.interval_ns
            self._trusted &= lone
            # If it was a change of rate, that may have begun before the last burst.
            self._stranger_ppb = 1.5 * miss_ppb if miss_ppb < MAX_RATE_PPB else 0.0
        knots = epoch.knots if epoch else self._loose
        self._drop_strangers(
            keep=sum(s.knot.raw_ns >= knots[0].raw_ns for s in self._strangers[-2:])
        )
        self._strangers.append(Stranger(knot, readings))
        if len(self._strangers) > 1:
            self._explain_strangers()

    def _explain_strangers(self) -> None:
        strangers, fitter, epoch = self._strangers, self._fitter, self._epoch
        pair = strangers[-2:]
        khz = fitter.measured_khz(*pair)
        rate_ppb = (khz / self.counter.khz - 1) * 1e9
        if fitter.agree(pair, self._rate_ppb):
            self._begin_epoch(pair, self._rate_ppb)
        elif abs(rate_ppb) > MAX_RATE_PPB:
            if len(strangers) == 3 and abs(fitter.measured_khz(*strangers[:2]) - khz) < khz / 20:
                self._wrong_rate = True
                self.fault = (
                    f"the counter runs at {khz:.0f} kHz, but its nominal rate is given as "
                    f"{self.counter.khz} kHz; correct that rate, which is in kilohertz"
                )
        elif (
            epoch
            and not self._ended_by
            and fitter.bends_to(epoch.frame, epoch.track, pair[0], rate_ppb)
        ):
            self._drop_strangers(keep=2)
            self._accept_strangers(epoch, pair, rate_ppb)
        elif len(strangers) == 3 and fitter.agree(strangers, rate_ppb):
            self._begin_epoch(strangers, rate_ppb)

    def _accept_strangers(self, epoch: Epoch, strangers: list[Stranger], rate_ppb: float) -> None:
        self._strangers = []
        for stranger in strangers:
            raw_ns = stranger.knot.raw_ns
            expected_ns = epoch.track.last.predict_ns(raw_ns)
            interval = epoch.frame.reduce(stranger.readings, raw_ns, expected_ns, rate_ppb)
            self._accept(epoch, stranger, interval)

    def _accept(self, epoch: Epoch, burst: Stranger, interval: Interval) -> None:
        knot, track = burst.knot, epoch.track
        self._fitter.accept(track, knot, interval)
        self.rejected_samples += interval.rejected
        self._trusted, self._stranger_ppb, self.fault = True, 0.0, ""
        self._note_newest(knot, burst.typical[1])
        if self._watch.has_changed(track.last):
            self.events[Event.PHC_STEERING if self.counter.is_phc else Event.COUNTER_RATE] += 1

    def _note_newest(self, knot: Knot, stamp: int) -> None:
        time_ns = knot.raw_ns + round(knot.system.offset_ns) + knot.step_ns
        self._newest, self._newest_step_ns = Newest(time_ns, knot.raw_ns, stamp), knot.step_ns
        self._rate_ppb = knot.counter.rate_ppb if knot.counter else 0.0

    def _drop_strangers(self, keep: int = 0) -> None:
        while len(self._strangers) > keep:
            self.rejected_samples += len(self._strangers.pop(0).readings)

    # Epochs

    def _begin_epoch(self, strangers: list[Stranger], rate_ppb: float) -> None:
        self._drop_strangers(keep=len(strangers))
        first, old_rate_ppb = strangers[0].knot, self._rate_ppb
        knots = self._epoch.knots if self._epoch else self._loose
        later = [knot for knot in knots if knot.raw_ns > first.raw_ns]
        del knots[len(knots) - len(later) :]
        if self._epoch:
            if not self._ended_by:
                self.events[Event.PHC_STEP if self.counter.is_phc else Event.COUNTER_RESET] += 1
            self._end_epoch()
        earlier, self._loose = self._loose[:-1], []

        self.epoch_number += 1
        frame, track = self._fitter.begin(strangers[0], rate_ppb)
        self._epoch = epoch = Epoch(self.epoch_number, frame, track, first, self._settings)
        epoch.knots += later
        self._accept_strangers(epoch, strangers[1:], rate_ppb)
        if earlier:
            self._emit(epoch, epoch.reach_back(earlier, old_rate_ppb))

    def _end_epoch(self) -> None:
        assert self._epoch is not None
        self.finish()
        self._emit(self._epoch, self._epoch.reach_forward())
        self._loose, self._epoch, self._ended_by = self._epoch.knots, None, None

    def _settle(self, until_raw_ns: int) -> None:
        epoch, system = self._epoch, self._system.track
        assert epoch is not None and system is not None
        ripe = [i for i, k in enumerate(epoch.knots) if k.counter and k.raw_ns <= until_raw_ns]
        if ripe and ripe[-1]:
            system.smooth(epoch.knots[0].raw_ns)
            bits, start = self.counter.wrap_bits, epoch.frontier.position
            self._emit(epoch, epoch.settle(ripe[-1]))
            if wraps := (epoch.frontier.position >> bits) - (max(start, 0) >> bits):
                self.events[Event.WRAP] += wraps

    def _emit(self, epoch: Epoch, edges: list[Edge]) -> None:
        if not edges:
            return
        earned = SEGMENTS_PER_S * (edges[-1].end.raw_ns - edges[0].start.raw_ns) * 1e-9
        spare = min(self._spare_segments + earned, SAVED_SEGMENTS)
        sigma_ns = (self._fitter.noise.sigma_ns**2 + self._system.sigma_ns**2) ** 0.5
        groups = merge(edges, max(TOLERANCE_SIGMAS * sigma_ns, 2.0), int(spare) - 1)
        segments = [segment for group in groups for segment in epoch.segments(group)]
        self._spare_segments = max(spare - len(segments), -SAVED_SEGMENTS)
        self._settled += segments
