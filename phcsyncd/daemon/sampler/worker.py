"""Carries one clock's bursts through its model to its timeline, and detects hidden clock steps.

`ClockWorker` owns everything that a sampler has for one clock: the source, the model and the
timeline's writer. It saves a checkpoint of the model in the timeline, so that the next sampler can
continue the same epoch.

`StepMonitor` and `StepLog` find steps of the system clock that the bursts on either side do not
show. Each burst reads CLOCK_REALTIME - CLOCK_MONOTONIC, so two bursts show the sum of the steps
between them. If that offset went outside the range between its two readings, as with a step forward
and a step back, the step is hidden: the sum understates how wrong a time from that interval may be.

The kernel's timerfd supplies the missing information. It first fires only when the offset has
changed, and so not for a step of zero or a new TAI offset. From then on it counts every setting of
the clock, until it is armed again. It does not report the sizes of the steps.
"""

import collections
import os
import select
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from phcsyncd import files, locations, system
from phcsyncd.daemon.sampler.messages import AWAITING_BURSTS, SamplerReport
from phcsyncd.daemon.sampler.source_handle import SourceHandle
from phcsyncd.model.burst import LIVE_INTERVALS, Burst, Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.events import Event
from phcsyncd.model.model import Model
from phcsyncd.native import read_system
from phcsyncd.shm.files import claim, lock_path, open_writer, read_header
from phcsyncd.shm.layout import TimelineHeader
from phcsyncd.shm.writer import TimelineWriter, new_header
from phcsyncd.sources.base import Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import SourceOpener, identity_of
from phcsyncd.sources.uverbs import MLX5_PAGE_BITS
from phcsyncd.system import StepAlarm

#: The number of segments in a timeline's ring. At the highest rate at which the model settles
#: segments, the ring holds six hours.
RING_CAPACITY = 2**16
#: The size of the ring for a clock that has a stride, as most of a large card's clocks do.
SMALL_RING_CAPACITY = RING_CAPACITY // 2
#: The fraction by which a nominal rate may differ between two openings of the same counter. Some
#: sources measure their nominal rate, so it is not exactly repeatable.
RATE_TOLERANCE = 0.001
#: The grace period: after this many bursts in a row that were not accepted, the clock reports a
#: reason. A newly opened source is allowed more, since it may have to measure its rate or tick.
GRACE_BURSTS, STARTUP_GRACE_BURSTS = LIVE_INTERVALS, 24
#: A deadline that never arrives.
_NEVER_NS = 2**63
#: Saved in place of a checkpoint, this makes the next sampler begin a new epoch.
_NO_CHECKPOINT = b"null"
#: The `reason` and `wait_reason` of a clock whose latest burst was accepted.
_NO_REASONS = "", ""
_INCONSISTENT_READINGS = (
    "its readings agree neither with the earlier ones nor with each other; run `phcsyncd doctor`"
)


@dataclass(slots=True)
class _Pipeline:
    """A clock's model, and the writer of the timeline to which it publishes."""

    model: Model
    writer: TimelineWriter


class ClockWorker:
    """One clock in a sampler: its source, its model and its timeline.

    The model and the timeline are created when the source is first opened, because they need the
    counter's rate and width. They outlast a failure of the source, so the clock goes into holdover.
    """

    def __init__(
        self, plan: ClockPlan, settings: Settings, runtime_dir: str, last_epoch: int, card: Card
    ) -> None:
        self.plan, self._runtime_dir = plan, runtime_dir
        self._settings, self._last_epoch = plan.settings_from(settings), last_epoch
        self._path = os.path.join(locations.clocks_dir(runtime_dir), plan.name)
        self.source = SourceHandle(SourceOpener(plan, card))
        self.steps = StepLog()
        #: The descriptor of the clock's lock file, which excludes other samplers.
        self._lock: int | None = None
        #: A lock on the timeline itself. It excludes other samplers even if the lock file is
        #: deleted, and shows readers that a sampler is running.
        self._claim: BinaryIO | None = None
        self._pipeline: _Pipeline | None = None
        #: When the newest accepted burst was taken.
        self._newest_raw_ns = 0
        #: How many more bursts may go unaccepted before the clock reports a reason.
        self._grace_bursts = STARTUP_GRACE_BURSTS
        self._was_accepted = False
        #: The number of bursts that had readings, since the last accepted one.
        self._rejected_bursts = 0
        self._was_ready, self._reported = False, _NO_REASONS
        #: The counts of this worker's earlier models, from before the counter changed.
        self._events: collections.Counter[Event] = collections.Counter()
        self._rejected_readings = 0
        #: Whether something has changed that the daemon should be told at once.
        self.needs_report = True
        #: When the next report is due, even if nothing changes.
        self.report_by_raw_ns = 0
        #: When `advance` must be called, if no burst comes first.
        self.deadline_raw_ns = _NEVER_NS
        #: True if the device turned out not to have this clock.
        self.is_absent = False

    @property
    def is_due_to_open(self) -> bool:
        return self.source.is_due_to_open and not self.is_absent

    def open(self) -> None:
        """Try to open the source and, if that works, the timeline.

        A clock that has ever worked in this sampler is never marked absent, so it is retried.
        """
        counter = self.source.open()
        if counter is not None:
            self._use_counter(self._match_timeline_width(counter))
        self.is_absent = self.source.has_no_clock and self._pipeline is None

    def _use_counter(self, counter: Counter) -> None:
        """Prepare the model and the timeline for a newly opened source.

        They are kept if the counter is unchanged. If they cannot be prepared, the source is closed
        and tried again later.
        """
        pipeline = self._pipeline
        try:
            if pipeline is None or not self._is_same_counter(pipeline.model.counter, counter):
                self._start_pipeline(counter)
            else:
                # Reading the header closed a descriptor of the file, which released the claim.
                self._claim_file(self._path)
        except Unusable as error:
            self.source.fail(error)
        except OSError as error:
            why = f"can't write the timeline in {self._runtime_dir}: {error.strerror}"
            self.source.fail(Unusable(why))
        else:
            self.source.confirm(counter)
            self._grace_bursts, self.needs_report = STARTUP_GRACE_BURSTS, True

    def add(self, burst: Burst) -> None:
        """Give a burst to the model, publish the result, and note whether it was accepted."""
        # A source that has not been tried yet uses up none of its grace period.
        if self._pipeline or self.source.no_reading_reason:
            self._grace_bursts -= 1
        if self._pipeline:
            self._pipeline.model.add(burst)
            self._publish()
        self._was_accepted = self._newest_raw_ns == burst.raw_ns
        if self._was_accepted:
            self._grace_bursts, self._rejected_bursts = GRACE_BURSTS, 0
        elif burst.readings:
            self._rejected_bursts += 1
        # An accepted burst implies that there is no fault, so the reasons need not be computed.
        self.needs_report |= self._reported != (
            _NO_REASONS if self._was_accepted else (self._reason(), self._wait_reason())
        )

    def advance(self, raw_ns: int) -> None:
        """Tell the model that time has passed without a burst, and publish the result."""
        if self._pipeline:
            self._pipeline.model.advance(raw_ns)
            self._publish()

    def finish(self) -> None:
        """Settle and publish all that the model has, because it will get no more bursts."""
        if self._pipeline:
            self._pipeline.model.finish()
            self._publish()

    def awaits_burst_after(self, raw_ns: int) -> bool:
        """Return whether the source is open, but no burst since `raw_ns` has been accepted."""
        return self.source.is_open and self._newest_raw_ns < raw_ns

    def report(self) -> SamplerReport:
        """Return the clock's report for the daemon, and clear `needs_report`."""
        source, reason, wait_reason = self.source, self._reason(), self._wait_reason()
        self.needs_report, self._reported = False, (reason, wait_reason)
        report = SamplerReport(
            self.plan.name, source.opener.kind, reason, self.is_absent, wait_reason
        )
        if self._pipeline is None:
            return report
        model = self._pipeline.model
        losses = collections.Counter({Event.DEVICE_LOST: source.losses})
        events = self._events + model.health.events + losses
        return report._replace(
            counter=model.counter,
            figures=model.figures(),
            events={str(kind): count for kind, count in events.items()},
            rejected_readings=self._rejected_readings + model.health.rejected_readings,
            tick_ns=self._pipeline.writer.tick_ns,
        )

    def _reason(self) -> str:
        """Return the clock's fault, or else its `_wait_reason` once the grace period is over."""
        fault = self.source.fault or (self._pipeline.model.health.fault if self._pipeline else "")
        return fault if fault or self._grace_bursts > 0 else self._wait_reason()

    def _wait_reason(self) -> str:
        """Return why the latest burst was not accepted, or "" if it was."""
        if self._was_accepted:
            return ""
        is_persistent = self._rejected_bursts >= STARTUP_GRACE_BURSTS
        return self.source.no_reading_reason or (
            _INCONSISTENT_READINGS if is_persistent else AWAITING_BURSTS
        )

    def _match_timeline_width(self, counter: Counter) -> Counter:
        """Return the counter, narrowed to the width of its existing timeline if necessary.

        An earlier sampler in this boot may have read the counter through mlx5's clock page, which
        shows fewer bits than the source that is now open. A wider counter would need a new file,
        and would lose the segments and the readers of the old one. A source that the config names
        is never narrowed.
        """
        found = read_header(self._path)
        if self.plan.kind or not found or not _is_limited_by_mlx5_page(found, counter):
            return counter
        is_ours = found.identity == identity_of(self.plan).encode() and not found.retired
        if not is_ours or found.boot_id != system.boot_id().encode():
            return counter
        return counter._replace(stamp_bits=found.stamp_bits, wrap_bits=found.wrap_bits)

    def _start_pipeline(self, counter: Counter) -> None:
        """Lock and open the timeline, and create a model for `counter`.

        The model resumes from the timeline's checkpoint if that is for the same counter. Any
        earlier model is finished first. Raises Unusable if another sampler still holds the
        timeline, and OSError if the file cannot be written.
        """
        path = self._path
        try:
            if self._lock is None:
                self._lock = files.lock(lock_path(path))
            self._claim_file(path)
        except BlockingIOError:
            raise Unusable("the last sampler has not ended; waiting for it") from None
        if self._pipeline:
            self.finish()
            self._last_epoch = self._pipeline.model.epoch_number
            self._events += self._pipeline.model.health.events
            self._rejected_readings += self._pipeline.model.health.rejected_readings
        header = new_header(counter, self._capacity(path), system.boot_id(), identity_of(self.plan))
        writer = open_writer(path, header)
        checkpoint = Checkpoint.decode(writer.read_checkpoint() or b"")
        if checkpoint and self._is_same_counter(checkpoint.origin.counter, counter):
            counter = checkpoint.origin.counter
        else:
            checkpoint = None
        if checkpoint and checkpoint.sample.raw_ns > system.raw_ns():
            # CLOCK_MONOTONIC_RAW never goes back within a boot, so this checkpoint is from another
            # boot, whatever the boot ID says.
            checkpoint = None
        last_epoch = max(self._last_epoch, writer.last_epoch)
        self._pipeline = _Pipeline(Model(counter, self._settings, last_epoch, checkpoint), writer)
        self.deadline_raw_ns = _NEVER_NS
        # Claim the file again: opening the writer released the claim, or replaced the file.
        self._claim_file(path)

    def _capacity(self, path: str) -> int:
        """Return the size for the clock's ring.

        An existing ring keeps its size, because a new file would lose its segments and its readers.
        """
        found = read_header(path)
        if found and found.capacity in (RING_CAPACITY, SMALL_RING_CAPACITY):
            return found.capacity
        return RING_CAPACITY if self.plan.stride == 1 else SMALL_RING_CAPACITY

    def _claim_file(self, path: str) -> None:
        """Lock the timeline file afresh. Raises BlockingIOError if another process has it."""
        if self._claim:
            self._claim.close()
        self._claim = claim(path)

    def _is_same_counter(self, old: Counter, new: Counter) -> bool:
        """Return whether two descriptions are of one counter, so that its model can continue.

        The tick is ignored. The rates may differ by RATE_TOLERANCE, unless the config sets the
        rate.
        """
        tolerance_khz = 0 if self.plan.khz else RATE_TOLERANCE * old.khz
        is_alike = old == new._replace(khz=old.khz, tick_ns=old.tick_ns)
        return is_alike and abs(old.khz - new.khz) <= tolerance_khz

    def _publish(self) -> None:
        """Write the model's update to the timeline.

        A checkpoint is saved, and the daemon is told, only when a segment has been settled, the
        live line has appeared or gone, or the saved checkpoints have become invalid.
        """
        assert self._pipeline is not None
        model, writer = self._pipeline.model, self._pipeline.writer
        update = model.update()
        is_ready = update.live is not None
        is_outdated = model.take_outdated_checkpoints()
        has_changed = bool(update.settled) or is_ready != self._was_ready or is_outdated
        checkpoint = None
        if has_changed:
            checkpoint = model.checkpoint()
            writer.set_tick(self.source.tick_ns or writer.tick_ns)
        saved = checkpoint.encode() if checkpoint else _NO_CHECKPOINT if is_outdated else b""
        writer.publish(update, saved)
        # A timeline keeps two checkpoints, and the next sampler might resume from either. Publish
        # again to overwrite both.
        if is_outdated:
            writer.publish(update._replace(settled=()), saved)
        self._was_ready, self._newest_raw_ns = is_ready, update.newest.raw_ns
        self.deadline_raw_ns = model.deadline_raw_ns or _NEVER_NS
        self.needs_report |= has_changed


def _is_limited_by_mlx5_page(header: TimelineHeader, counter: Counter) -> bool:
    """Return whether a timeline was written through mlx5's clock page, and `counter` is wider.

    That page is the only source that shows fewer bits of a counter than its stamps have.
    """
    return MLX5_PAGE_BITS == header.wrap_bits < header.stamp_bits <= counter.wrap_bits


class StepNotice(NamedTuple):
    """The kernel's notification of one or more steps of the system clock."""

    #: CLOCK_REALTIME - CLOCK_MONOTONIC after the steps.
    step_ns: int
    #: True if there were several steps, so that the clock had an offset that was never read.
    is_hidden: bool


class StepMonitor:
    """Receives the kernel's notifications of steps. `fd` is readable while one is pending."""

    def __init__(self) -> None:
        self._alarm = StepAlarm()
        self.fd = self._alarm.fd
        self._step_ns = read_system().step_ns
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)

    def take(self) -> StepNotice | None:
        """Return the pending notice and arm the timer again, or return None if there is none.

        There were several steps if the kernel counted more than one, if the offset is back where it
        was, or if it changed again during this call.
        """
        if not self._poller.poll(0):
            return None
        armed_ns, found_ns = self._step_ns, read_system().step_ns
        count = self._alarm.count()
        self._alarm.arm()
        # Arming clears the count, so a step since the count was read shows only in this offset.
        self._step_ns = read_system().step_ns
        return StepNotice(
            self._step_ns, count > 1 or found_ns == armed_ns or found_ns != self._step_ns
        )


class StepLog:
    """The steps of the system clock since one clock's last burst."""

    def __init__(self) -> None:
        self._notices: list[StepNotice] = []
        self._last_step_ns: int | None = None

    def add(self, notice: StepNotice) -> None:
        self._notices.append(notice)

    def mark(self, burst: Burst, following: StepNotice | None) -> Burst:
        """Return the burst, marked if a step is hidden in the interval that the burst ends.

        `following` is a notice taken just after the burst, so its steps may lie on either side of
        the burst. The caller must also `add` it afterwards, for the next interval.
        """
        last_ns, self._last_step_ns = self._last_step_ns, burst.step_ns
        if not (self._notices or following):
            return burst
        notices, self._notices = self._notices, []
        is_hidden = any(notice and notice.is_hidden for notice in (*notices, following))
        seen_ns = [notice.step_ns for notice in notices]
        return burst._replace(has_hidden_step=is_hidden or burst.hides_step(last_ns, seen_ns))
