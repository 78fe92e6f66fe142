"""Feeds one clock: keeps its source open, and carries bursts through the model to the timeline."""

import collections
import os
from typing import BinaryIO, NamedTuple

from phcsyncd import places
from phcsyncd.linux import files, system
from phcsyncd.model.burst import NS_PER_S, Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.events import Event
from phcsyncd.model.model import Model
from phcsyncd.sampler.burst import take_burst
from phcsyncd.sampler.messages import Report
from phcsyncd.sources.base import NoClock, Source, Unusable
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.opener import Opener
from phcsyncd.sources.registry import identity_of
from phcsyncd.timeline.files import claim, lock_path, open_writer
from phcsyncd.timeline.writer import Writer, new_header

#: The model's pace of segments fills this in six hours at the least.
RING_CAPACITY = 2**16
#: Waits between tries to open a source double, up to the second of these.
FIRST_RETRY_NS, LAST_RETRY_NS = NS_PER_S // 16, NS_PER_S
#: A nominal rate that was itself measured may differ by this much from one opening to the next.
SAME_RATE_RATIO = 0.001


class _Output(NamedTuple):
    model: Model
    writer: Writer


class Feed:
    def __init__(
        self, plan: ClockPlan, settings: Settings, runtime_dir: str, last_epoch: int
    ) -> None:
        self._plan, self._settings, self._runtime_dir = plan, settings, runtime_dir
        self._last_epoch = last_epoch
        self._source: Source | None = None
        self._opener = Opener(plan)
        self._lock: int | None = None
        self._claim: BinaryIO | None = None
        self._output: _Output | None = None
        self._newest_raw_ns = 0
        self._reason = ""
        self._retry_ns, self._retry_raw_ns = FIRST_RETRY_NS, 0
        self._was_ready = False
        #: What the model does not see, and what earlier models counted.
        self._events: collections.Counter[Event] = collections.Counter()
        self._rejected_readings = 0
        self.is_absent = False
        #: The daemon should hear of it now.
        self.has_news = True

    @property
    def deadline_raw_ns(self) -> int | None:
        return self._output.model.deadline_raw_ns if self._output else None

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
        self._output.model.add(burst)
        self._publish()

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
        return self._source is not None and self._newest_raw_ns < raw_ns

    def count_unseen_step(self) -> None:
        """The clock was stepped and brought back, so no burst shows it."""
        self._events[Event.SYSTEM_STEP] += 1

    def report(self) -> Report:
        self.has_news = False
        report = Report(self._plan.name, self._opener.kind, self._reason, self.is_absent)
        if self._output is None:
            return report
        model = self._output.model
        return report._replace(
            reason=self._reason or model.health.fault,
            counter=model.counter,
            figures=model.figures(),
            events={
                str(kind): count for kind, count in (self._events + model.health.events).items()
            },
            rejected_readings=self._rejected_readings + model.health.rejected_readings,
        )

    def _open(self) -> None:
        try:
            self._source = source = self._opener.open()
            if self._output is None or not self._is_same(
                self._output.model.counter, source.counter
            ):
                self._begin_output(source.counter)
        except Unusable as error:
            self._fail(error)
        except OSError as error:
            self._fail(
                Unusable(f"can't write the timeline in {self._runtime_dir}: {error.strerror}")
            )
        else:
            self._reason, self._retry_ns = "", FIRST_RETRY_NS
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
        path = os.path.join(places.clocks_dir(self._runtime_dir), self._plan.name)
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
        header = new_header(counter, RING_CAPACITY, system.boot_id(), identity_of(self._plan))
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
        self._claim_file(path)  # again, as it was closed meanwhile, or is another file

    def _claim_file(self, path: str) -> None:
        if self._claim:
            self._claim.close()
        self._claim = claim(path)

    def _is_same(self, old: Counter, new: Counter) -> bool:
        room_khz = 0 if self._plan.khz else SAME_RATE_RATIO * old.khz
        is_alike = old == new._replace(khz=old.khz, tick_ns=old.tick_ns)
        return is_alike and abs(old.khz - new.khz) <= room_khz

    def _publish(self) -> None:
        assert self._output is not None
        model, writer = self._output
        update = model.update()
        is_ready = update.live is not None
        is_news = bool(update.settled) or is_ready != self._was_ready
        checkpoint = model.checkpoint() if is_news else None
        writer.publish(update, checkpoint.encode() if checkpoint else b"")
        self._was_ready, self._newest_raw_ns = is_ready, update.newest.raw_ns
        self.has_news |= is_news
