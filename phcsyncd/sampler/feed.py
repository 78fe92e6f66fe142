"""Feeds one clock: keeps its source open, and carries bursts through the model to the timeline."""

import os
from collections import Counter as Tally

from phcsyncd import places
from phcsyncd.linux import files, system
from phcsyncd.model.burst import NS_PER_S, Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.events import Event
from phcsyncd.model.model import Model
from phcsyncd.sampler.burst import take_burst
from phcsyncd.sampler.messages import Report
from phcsyncd.sources.base import ClockPlan, NoClock, Source, Unusable
from phcsyncd.sources.choice import open_source
from phcsyncd.sources.page import Trail
from phcsyncd.timeline.files import open_writer
from phcsyncd.timeline.writer import Writer, new_header

#: The model's pace of segments fills this in six hours at the least.
RING_CAPACITY = 2**16
#: Waits between tries to open a source double, up to the second of these.
FIRST_RETRY_NS, LAST_RETRY_NS = NS_PER_S // 16, NS_PER_S
#: A nominal rate that was itself measured may differ by this much from one opening to the next.
SAME_RATE_RATIO = 0.001


class Feed:
    def __init__(
        self, plan: ClockPlan, settings: Settings, runtime_dir: str, last_epoch: int
    ) -> None:
        self._plan, self._settings, self._runtime_dir = plan, settings, runtime_dir
        self._last_epoch = last_epoch
        self._source: Source | None = None
        self._trail = Trail()
        self._lock: int | None = None
        self._output: tuple[Model, Writer] | None = None
        self._kind = self._reason = ""
        self._retry_ns, self._retry_raw_ns = FIRST_RETRY_NS, 0
        self._was_ready = False
        #: What the model does not see, and what earlier models counted.
        self._events: Tally[Event] = Tally()
        self._rejected_samples = 0
        self.is_absent = False
        #: The daemon should hear of it now.
        self.has_news = True

    @property
    def deadline_raw_ns(self) -> int | None:
        return self._output[0].deadline_raw_ns if self._output else None

    def sample(self, synchronised: bool) -> None:
        if self._source is None and not self.is_absent and system.raw_ns() >= self._retry_raw_ns:
            self._open()
        if self._output is None:
            return
        try:
            burst = take_burst(self._source, synchronised)
        except Unusable as error:
            self._events[Event.DEVICE_LOST] += 1
            self._fail(error)
            burst = take_burst(None, synchronised)
        self._output[0].add(burst)
        self._publish()

    def advance(self, raw_ns: int) -> None:
        if self._output:
            self._output[0].advance(raw_ns)
            self._publish()

    def finish(self) -> None:
        if self._output:
            self._output[0].finish()
            self._publish()

    def count_unseen_step(self) -> None:
        """The clock was stepped and brought back, so no burst shows it."""
        self._events[Event.SYSTEM_STEP] += 1

    def report(self) -> Report:
        self.has_news = False
        report = Report(self._plan.name, self._kind, self._reason, self.is_absent)
        if self._output is None:
            return report
        model = self._output[0]
        return report._replace(
            reason=self._reason or model.fault,
            counter=model.counter,
            figures=model.figures(),
            events={str(kind): count for kind, count in (self._events + model.events).items()},
            rejected_samples=self._rejected_samples + model.rejected_samples,
        )

    def _open(self) -> None:
        try:
            # Stay with a route that has worked: another may see a counter of another width.
            plan = self._plan._replace(source=self._plan.source or self._kind or None)
            self._source = source = open_source(plan, self._trail)
            if self._output is None or not self._is_same(self._output[0].counter, source.counter):
                self._begin_output(source.counter)
        except Unusable as error:
            self._fail(error)
        except OSError as error:
            self._fail(
                Unusable(f"can't write the timeline in {self._runtime_dir}: {error.strerror}")
            )
        else:
            self._kind, self._reason, self._retry_ns = source.kind, "", FIRST_RETRY_NS
            self.has_news = True

    def _fail(self, error: Unusable) -> None:
        if self._source:
            self._source.close()
        self.has_news |= str(error) != self._reason
        self._source, self._reason = None, str(error)
        self.is_absent = isinstance(error, NoClock) and self._output is None
        self._retry_raw_ns = system.raw_ns() + self._retry_ns
        self._retry_ns = min(2 * self._retry_ns, LAST_RETRY_NS)

    def _begin_output(self, counter: Counter) -> None:
        folder, name = places.clocks_dir(self._runtime_dir), self._plan.name
        if self._lock is None:
            try:
                self._lock = files.lock(os.path.join(folder, f".{name}.lock"))
            except BlockingIOError:
                raise Unusable("the last sampler has not ended; waiting for it") from None
        if self._output:
            self.finish()
            self._last_epoch = self._output[0].epoch_number
            self._events += self._output[0].events
            self._rejected_samples += self._output[0].rejected_samples
        header = new_header(counter, RING_CAPACITY, system.boot_id(), self._plan.identity)
        writer = open_writer(os.path.join(folder, name), header)
        checkpoint = Checkpoint.decode(writer.read_checkpoint() or b"")
        if checkpoint and self._is_same(checkpoint.frame.counter, counter):
            counter = checkpoint.frame.counter
        else:
            checkpoint = None
        if checkpoint and checkpoint.knot.raw_ns > system.raw_ns():
            checkpoint = None  # RAW never goes back within a boot, whatever the boot id says
        last_epoch = max(self._last_epoch, writer.last_epoch)
        self._output = Model(counter, self._settings, last_epoch, checkpoint), writer

    def _is_same(self, old: Counter, new: Counter) -> bool:
        room_khz = 0 if self._plan.khz else SAME_RATE_RATIO * old.khz
        return old[1:4] == new[1:4] and abs(old.khz - new.khz) <= room_khz

    def _publish(self) -> None:
        assert self._output is not None
        model, writer = self._output
        update = model.update()
        is_ready = update.live is not None
        is_news = bool(update.settled) or is_ready != self._was_ready
        checkpoint = model.checkpoint() if is_news else None
        writer.publish(update, checkpoint.encode() if checkpoint else b"")
        self._was_ready = is_ready
        self.has_news |= is_news
