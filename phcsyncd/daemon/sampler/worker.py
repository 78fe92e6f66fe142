"""Feeds one clock: carries its bursts through the model to the timeline.

Finds the steps of the system clock that the bursts on either side do not show.

Each burst reads CLOCK_REALTIME - CLOCK_MONOTONIC, so two bursts show the sum of the steps between
them. If the clock went outside the range between those two offsets, the step is hidden: the sum
understates how far off a time from that interval may be.

The kernel's timerfd supplies the rest. It first fires only when that offset has changed, so not
for a step of zero or a new TAI offset. From then on it counts every setting of the clock, until it
is armed again. It does not tell their sizes.
"""

import collections
import os
import select
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from phcsyncd import files, locations, system
from phcsyncd.daemon.sampler.messages import AWAITING_BURSTS, Report
from phcsyncd.daemon.sampler.source_handle import Supply
from phcsyncd.model.burst import LIVE_INTERVALS, Burst, Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.events import Event
from phcsyncd.model.model import Model
from phcsyncd.native import read_system
from phcsyncd.shm.files import claim, lock_path, open_writer, read_header
from phcsyncd.shm.layout import Header
from phcsyncd.shm.writer import Writer, new_header
from phcsyncd.sources.base import Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import Opener, identity_of
from phcsyncd.sources.uverbs import MLX5_PAGE_BITS
from phcsyncd.system import StepAlarm


class Notice(NamedTuple):
    """The kernel's report of one or more steps."""

    #: CLOCK_REALTIME - CLOCK_MONOTONIC after them.
    step_ns: int
    #: There were several, so the clock had an offset that no one read.
    is_hidden: bool


class StepWatch:
    """Takes the kernel's reports. `fd` is readable while there is one."""

    def __init__(self) -> None:
        self._alarm = StepAlarm()
        self.fd = self._alarm.fd
        self._step_ns = read_system().step_ns
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)

    def take(self) -> Notice | None:
        if not self._poller.poll(0):
            return None
        armed_ns, found_ns = self._step_ns, read_system().step_ns
        count = self._alarm.count()
        self._alarm.arm()
        # Arming clears the count, so a step that came since it was read shows only here.
        self._step_ns = read_system().step_ns
        return Notice(self._step_ns, count > 1 or found_ns == armed_ns or found_ns != self._step_ns)


class StepLog:
    """The notices since one clock's last burst."""

    def __init__(self) -> None:
        self._notices: list[Notice] = []
        self._last_step_ns: int | None = None

    def add(self, notice: Notice) -> None:
        self._notices.append(notice)

    def mark(self, burst: Burst, following: Notice | None) -> Burst:
        """Return the burst, marked if a step is hidden in the interval that it ends.

        `following` was taken just after the burst, so its steps may lie on either side of it.
        The caller adds it afterwards, for the next interval.
        """
        last_ns, self._last_step_ns = self._last_step_ns, burst.step_ns
        if not (self._notices or following):
            return burst
        notices, self._notices = self._notices, []
        is_hidden = any(notice and notice.is_hidden for notice in (*notices, following))
        seen_ns = [notice.step_ns for notice in notices]
        return burst._replace(has_hidden_step=is_hidden or burst.understates(last_ns, seen_ns))


#: The model's pace of segments fills this in six hours at the least.
RING_CAPACITY = 2**16
#: For each of a large card's many clocks.
SMALL_RING_CAPACITY = RING_CAPACITY // 2
#: A nominal rate that was itself measured may differ by this much from one opening to the next.
SAME_RATE_RATIO = 0.001
#: After this many bursts in a row that were not believed, the clock must say why. A source that
#: has just been opened may have a rate or a tick to measure first.
PATIENT_BURSTS, FIRST_PATIENT_BURSTS = LIVE_INTERVALS, 24
_NEVER_NS = 2**63
#: Saved in place of a checkpoint, it makes the next sampler begin a new epoch.
_NO_CHECKPOINT = b"null"
#: No reason, and no delay.
_ALL_WELL = "", ""
_UNBELIEVED = "its readings agree neither with the earlier ones nor with each other; see `doctor`"


@dataclass(slots=True)
class _Output:
    model: Model
    writer: Writer


def _is_cut_by_page(header: Header, counter: Counter) -> bool:
    """Only mlx5's page shows fewer bits of a counter than its stamps have."""
    return MLX5_PAGE_BITS == header.wrap_bits < header.stamp_bits <= counter.wrap_bits


class Feed:
    def __init__(
        self, plan: ClockPlan, settings: Settings, runtime_dir: str, last_epoch: int, card: Card
    ) -> None:
        self.plan, self._runtime_dir = plan, runtime_dir
        self._settings, self._last_epoch = plan.settings_from(settings), last_epoch
        self._path = os.path.join(locations.clocks_dir(runtime_dir), plan.name)
        self.supply = Supply(Opener(plan, card))
        self.steps = StepLog()
        self._lock: int | None = None
        self._claim: BinaryIO | None = None
        self._output: _Output | None = None
        self._newest_raw_ns = 0
        self._patient_bursts = FIRST_PATIENT_BURSTS
        self._was_believed = False
        #: Those since the last believed one that had readings.
        self._doubted_bursts = 0
        self._was_ready, self._told = False, _ALL_WELL
        #: What earlier models counted.
        self._events: collections.Counter[Event] = collections.Counter()
        self._rejected_readings = 0
        #: The daemon should hear of it now.
        self.has_news = True
        #: When it should, news or none.
        self.report_by_raw_ns = 0
        #: When to `advance` it, if no burst comes first.
        self.deadline_raw_ns = _NEVER_NS
        #: The device does not have this clock.
        self.is_absent = False

    @property
    def is_due_to_open(self) -> bool:
        return self.supply.is_due_to_open and not self.is_absent

    def open(self) -> None:
        counter = self.supply.open()
        if counter is not None:
            self._take_counter(self._as_narrow_as_timeline(counter))
        self.is_absent = self.supply.has_no_clock and self._output is None

    def _take_counter(self, counter: Counter) -> None:
        try:
            if self._output is None or not self._is_same(self._output.model.counter, counter):
                self._begin_output(counter)
            else:  # reading the header ended the claim, by which readers know that we run
                self._claim_file(self._path)
        except Unusable as error:
            self.supply.fail(error)
        except OSError as error:
            why = f"can't write the timeline in {self._runtime_dir}: {error.strerror}"
            self.supply.fail(Unusable(why))
        else:
            self.supply.confirm(counter)
            self._patient_bursts, self.has_news = FIRST_PATIENT_BURSTS, True

    def add(self, burst: Burst) -> None:
        if self._output or self.supply.silence:  # else it has yet to be tried
            self._patient_bursts -= 1
        if self._output:
            self._output.model.add(burst)
            self._publish()
        self._was_believed = self._newest_raw_ns == burst.raw_ns
        if self._was_believed:
            self._patient_bursts, self._doubted_bursts = PATIENT_BURSTS, 0
        elif burst.readings:
            self._doubted_bursts += 1
        # A burst is believed only if nothing is at fault.
        self.has_news |= self._told != (
            _ALL_WELL if self._was_believed else (self._reason(), self._delay())
        )

    def advance(self, raw_ns: int) -> None:
        if self._output:
            self._output.model.advance(raw_ns)
            self._publish()

    def finish(self) -> None:
        if self._output:
            self._output.model.finish()
            self._publish()

    def awaits_burst_after(self, raw_ns: int) -> bool:
        """Whether its source is open, but no burst since then has been believed."""
        return self.supply.is_open and self._newest_raw_ns < raw_ns

    def report(self) -> Report:
        supply, reason, delay = self.supply, self._reason(), self._delay()
        self.has_news, self._told = False, (reason, delay)
        report = Report(self.plan.name, supply.opener.kind, reason, self.is_absent, delay)
        if self._output is None:
            return report
        model, losses = self._output.model, collections.Counter({Event.DEVICE_LOST: supply.losses})
        events = self._events + model.health.events + losses
        return report._replace(
            counter=model.counter,
            figures=model.figures(),
            events={str(kind): count for kind, count in events.items()},
            rejected_readings=self._rejected_readings + model.health.rejected_readings,
            tick_ns=self._output.writer.tick_ns,
        )

    def _reason(self) -> str:
        fault = self.supply.fault or (self._output.model.health.fault if self._output else "")
        return fault if fault or self._patient_bursts > 0 else self._delay()

    def _delay(self) -> str:
        if self._was_believed:
            return ""
        is_hopeless = self._doubted_bursts >= FIRST_PATIENT_BURSTS
        return self.supply.silence or (_UNBELIEVED if is_hopeless else AWAITING_BURSTS)

    def _as_narrow_as_timeline(self, counter: Counter) -> Counter:
        """A better route sees more of the counter, but a wider file would lose its readers."""
        found = read_header(self._path)
        if self.plan.kind or not found or not _is_cut_by_page(found, counter):
            return counter
        is_ours = found.identity == identity_of(self.plan).encode() and not found.retired
        if not is_ours or found.boot_id != system.boot_id().encode():
            return counter
        return counter._replace(stamp_bits=found.stamp_bits, wrap_bits=found.wrap_bits)

    def _begin_output(self, counter: Counter) -> None:
        path = self._path
        try:
            if self._lock is None:
                self._lock = files.lock(lock_path(path))
            self._claim_file(path)
        except BlockingIOError:
            raise Unusable("the last sampler has not ended; waiting for it") from None
        if self._output:
            self.finish()
            self._last_epoch = self._output.model.epoch_number
            self._events += self._output.model.health.events
            self._rejected_readings += self._output.model.health.rejected_readings
        header = new_header(counter, self._capacity(path), system.boot_id(), identity_of(self.plan))
        writer = open_writer(path, header)
        checkpoint = Checkpoint.decode(writer.read_checkpoint() or b"")
        if checkpoint and self._is_same(checkpoint.origin.counter, counter):
            counter = checkpoint.origin.counter
        else:
            checkpoint = None
        if checkpoint and checkpoint.sample.raw_ns > system.raw_ns():
            checkpoint = None  # RAW never goes back within a boot, whatever the boot id says
        last_epoch = max(self._last_epoch, writer.last_epoch)
        self._output = _Output(Model(counter, self._settings, last_epoch, checkpoint), writer)
        self.deadline_raw_ns = _NEVER_NS
        self._claim_file(path)  # again, as it was closed meanwhile, or is another file

    def _capacity(self, path: str) -> int:
        """A ring keeps its size, as a new one would lose its segments and its readers."""
        found = read_header(path)
        if found and found.capacity in (RING_CAPACITY, SMALL_RING_CAPACITY):
            return found.capacity
        return RING_CAPACITY if self.plan.stride == 1 else SMALL_RING_CAPACITY

    def _claim_file(self, path: str) -> None:
        if self._claim:
            self._claim.close()
        self._claim = claim(path)

    def _is_same(self, old: Counter, new: Counter) -> bool:
        room_khz = 0 if self.plan.khz else SAME_RATE_RATIO * old.khz
        is_alike = old == new._replace(khz=old.khz, tick_ns=old.tick_ns)
        return is_alike and abs(old.khz - new.khz) <= room_khz

    def _publish(self) -> None:
        assert self._output is not None
        model, writer = self._output.model, self._output.writer
        update = model.update()
        is_ready = update.live is not None
        is_outdated = model.take_outdated_checkpoints()
        is_news = bool(update.settled) or is_ready != self._was_ready or is_outdated
        checkpoint = None
        if is_news:
            checkpoint = model.checkpoint()
            writer.set_tick(self.supply.tick_ns or writer.tick_ns)
        saved = checkpoint.encode() if checkpoint else _NO_CHECKPOINT if is_outdated else b""
        writer.publish(update, saved)
        if is_outdated:  # a timeline keeps two, and the ring may not have moved on from either
            writer.publish(update._replace(settled=()), saved)
        self._was_ready, self._newest_raw_ns = is_ready, update.newest.raw_ns
        self.deadline_raw_ns = model.deadline_raw_ns or _NEVER_NS
        self.has_news |= is_news
