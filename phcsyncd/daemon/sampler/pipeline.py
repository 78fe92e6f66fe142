"""Carries one counter's bursts through its model into timelines.

A sampler and `phcsyncd replay` both use `Pipeline`, so a replay answers as the daemon would have.

A burst takes one of two paths. If it only confirms the published line, `renew` moves that line
forward in C and queues the burst (see model/corridor.py). Any other burst goes to `add`, which
gives the model the queue and then that burst, and publishes the result.

A pipeline writes one timeline for each clock that shares the counter. Timelines whose rings are
identical share one `TimelineWriter`, so that each costs only a copy.

Each clock numbers its own epochs with no gap, because a history takes a missing number for a lost
epoch. So each writer has an epoch offset, which is added to the model's numbers.
"""

import mmap

from phcsyncd.model.burst import Burst
from phcsyncd.model.model import Model
from phcsyncd.model.segment import NewestBurst, Update
from phcsyncd.native import LineMonitor
from phcsyncd.shm.writer import TimelineWriter

#: A deadline that never arrives.
NEVER_NS = 2**63
#: The most segments that are copied into a timeline that joins late. That is at least six minutes
#: of them, and takes a few milliseconds. A timeline that lacks more keeps a gap instead.
MAX_COPIED_SEGMENTS = 1024
#: Saved in place of a checkpoint, this makes the next sampler begin a new epoch.
_NO_CHECKPOINT = b"null"


class Pipeline:
    """A counter's model, the writers of its timelines, and the quiet bursts that it has not had."""

    def __init__(self, model: Model, writer: TimelineWriter) -> None:
        self.model = model
        #: The writers, each with its epoch offset.
        self._writers = {writer: 0}
        #: One monitor for each writer, or none while the model needs every burst.
        self._monitors: list[LineMonitor] = []
        self._queue: list[Burst] = []
        #: The kernel's state in the last burst that the model had. A quiet burst has the same.
        self._kernel_state: tuple[int, int, bool] | None = None
        #: The last update, without its segments and its live line.
        self._withdrawn = Update((), (), None, NewestBurst(), 0)
        self._was_ready = self._has_new_timeline = False
        #: The tick to publish with the next settled segment, or 0 if it is not known.
        self.tick_ns = writer.tick_ns
        #: When the newest accepted burst was taken.
        self.newest_raw_ns = 0
        #: When `advance` must be called, if `add` is not called first.
        self.deadline_raw_ns = NEVER_NS
        #: Set when a segment settles, or the live line appears or goes. The caller clears it.
        self.has_news = False

    def renew(self, burst: Burst) -> bool:
        """If a burst is quiet, publish the live line from there and return True.

        Otherwise the caller must `add` the burst.
        """
        readings, pairs, pair_ns, step_ns, tai_offset_s, _, synchronised, jumped, is_hidden = burst
        is_routine = (step_ns, tai_offset_s, synchronised) == self._kernel_state
        if jumped or is_hidden or not (is_routine and self._monitors):
            return False
        for monitor in self._monitors:
            if not monitor.renew(readings, pairs, pair_ns):
                return False
        self._queue.append(burst)
        self.newest_raw_ns = pairs[len(pairs) // 2][0]
        return True

    def add(self, burst: Burst, defers_settling: bool = False) -> None:
        """Give a burst to the model, and publish the result.

        With `defers_settling`, samples that are due wait for a later burst, and merge with its own.
        """
        self.flush()
        self.model.add(burst, is_quiet=defers_settling)
        self._kernel_state = burst.step_ns, burst.tai_offset_s, burst.synchronised
        self._publish(may_renew=not defers_settling)

    def advance(self, raw_ns: int) -> None:
        """Tell the model that time has passed without a burst, and publish the result."""
        self.flush()
        self.model.advance(raw_ns)
        self._publish()

    def finish(self, until_raw_ns: int = NEVER_NS) -> None:
        """Settle and publish every accepted burst up to a time, without waiting for more."""
        self.flush()
        self.model.finish(until_raw_ns)
        self._publish()

    def attach(self, memory: mmap.mmap, last_epoch: int) -> bool:
        """Write another timeline of the same counter from now on, if this model can continue it.

        It can if the timeline's segments came from this model, or if it has none. Its epochs are
        then numbered after `last_epoch`. The next burst must go to `add`.
        """
        writer = TimelineWriter(memory)
        if (found := self._missing_from(writer, max(last_epoch, writer.last_epoch))) is None:
            return False
        missing, offset = found
        if missing.settled:
            writer.publish(missing)
        alike = (own for own, own_offset in self._writers.items() if own_offset == offset)
        if not any(own.take_as_mirror(writer) for own in alike):
            self._writers[writer] = offset
        self._monitors, self._has_new_timeline = [], True
        return True

    def detach(self, memory: mmap.mmap) -> int:
        """Stop writing a timeline, and withdraw all of it that has not settled.

        Returns the highest epoch number that it has used.
        """
        [offset] = (offset for own, offset in self._writers.items() if own.writes(memory))
        self._monitors = []
        self._writers = {own: offset for own, offset in self._writers.items() if own.drop(memory)}
        TimelineWriter(memory).publish(self._withdrawn)
        return self.model.epoch_number + offset

    def _missing_from(self, writer: TimelineWriter, last_epoch: int) -> tuple[Update, int] | None:
        """Return the segments to copy into a timeline, and its epoch offset.

        The result is None if another model wrote the timeline. The segments are taken from a ring
        of the same size if possible, so that it can be mirrored.
        """
        last = writer.last_segment
        for own in sorted(self._writers, key=lambda own: own.capacity != writer.capacity):
            found, own_offset = last and own.find(last), self._writers[own]
            if last and not found:
                continue
            begin = found[0] + 1 if found else 0
            missing = own.segments_from(begin) if own.count - begin <= MAX_COPIED_SEGMENTS else []
            if last and found:
                ahead = last.epoch - found[1].epoch
            else:
                first = missing[0].epoch if missing else self.model.unsettled_epoch + own_offset
                ahead = last_epoch + 1 - first
            return self._withdrawn._replace(settled=missing).renumbered(ahead), own_offset + ahead
        return None

    def flush(self) -> None:
        """Give the model the quiet bursts that it has not had."""
        for burst in self._queue:
            self.model.add(burst, is_quiet=True)
        self._queue.clear()

    def _publish(self, may_renew: bool = True) -> None:
        """Write the model's update to the timelines, and watch its live line if it is steady.

        A checkpoint is saved only when a segment has settled, the live line has appeared or gone,
        or the saved checkpoints have become invalid.
        """
        model = self.model
        update = model.update()
        is_ready = update.live is not None
        is_outdated = model.take_outdated_checkpoints() or self._has_new_timeline
        has_news = bool(update.settled) or is_ready != self._was_ready or is_outdated
        checkpoint = model.checkpoint() if has_news else None
        for writer, offset in self._writers.items():
            own, saved = update.renumbered(offset), _NO_CHECKPOINT if is_outdated else b""
            if checkpoint:
                saved = checkpoint._replace(epoch=checkpoint.epoch + offset).encode()
            if has_news:
                writer.set_tick(self.tick_ns)
            writer.publish(own, saved)
            # A timeline keeps two checkpoints, and the next sampler might resume from either.
            # Publish again to overwrite both.
            if is_outdated:
                writer.publish(own._replace(settled=()), saved)
        corridor = model.corridor() if is_ready and may_renew else None
        self._monitors = [writer.monitor(corridor) for writer in self._writers] if corridor else []
        self._withdrawn = Update((), (), None, update.newest, update.holdover_ns)
        self._was_ready, self._has_new_timeline = is_ready, False
        self.newest_raw_ns = update.newest.raw_ns
        self.deadline_raw_ns = model.deadline_raw_ns or NEVER_NS
        self.has_news |= has_news
