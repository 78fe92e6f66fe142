"""Writes the history from a thread of its own, so that a slow disk holds up nothing else.

Copies one timeline's settled segments to its history.
"""

import bisect
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from functools import partial

from phcsyncd import files, native, system
from phcsyncd.daemon.clock_state import SupervisedClock
from phcsyncd.daemon.config.schema import Config
from phcsyncd.daemon.threads import cause_of, start_thread, traceback_of
from phcsyncd.daemon.utc_recorder import UtcRecorder
from phcsyncd.errors import Error, Unavailable
from phcsyncd.files import fingerprint
from phcsyncd.history.records import Description
from phcsyncd.history.runs import read_runs, thinned_files
from phcsyncd.history.stored_run import Run, ahead
from phcsyncd.history.upkeep import Upkeep
from phcsyncd.history.utc_writer import forget_utc_days
from phcsyncd.history.writer import DayFiles, file_name, last_epoch
from phcsyncd.model.segment import SEGMENT, Segment, pack_segment, unpack_segment
from phcsyncd.shm.layout import RingRun, take_snapshot
from phcsyncd.units import NS_PER_DAY

_BATCH = 1024
#: A ring holds under a day of segments, unless its clock was lost or stepped meanwhile.
_WATCHED_DAYS = 3
_TIME_FIELD = Segment._fields.index("time_ns")


class Copier:
    """Writes all that a ring holds and the history lacks, and then follows the ring.

    After an OSError, or once it `is_disturbed`, close it and make another.
    """

    def __init__(self, timeline: native.Timeline, state_dir: str, description: Description) -> None:
        self._timeline, self._boot_id = timeline, description.boot_id
        self._files = DayFiles(state_dir, description)
        #: The files that hold the ring's segments, as we left them. The last was written last.
        self._watched: dict[str, tuple[int, ...]] = {}
        #: The ring's numbers that the files lack: these, and all from `_next` on.
        self._holes: list[range] = []
        self._next = 0
        for written in sorted(self._find_written(), key=lambda numbers: numbers.start):
            self._holes.append(range(self._next, written.start))
            self._next = max(self._next, written.stop)
        self.close, self.set_tick = self._files.close, self._files.set_tick

    def copy(self) -> int:
        """Write all that is lacking, and return how many segments that was."""
        snapshot = take_snapshot(self._timeline)
        lacking, self._holes = [*self._holes, range(self._next, snapshot.state.count)], []
        self._next = snapshot.state.count
        return sum(self._copy(numbers, snapshot.oldest) for numbers in lacking)

    def is_disturbed(self) -> bool:
        """Whether a file has been removed, replaced or written by anyone else."""
        try:
            return any(fingerprint(path) != ours for path, ours in self._watched.items())
        except OSError:
            return True

    def stop_watching(self, path: str) -> None:
        """The daemon itself has thinned or removed this file, which is no disturbance."""
        self._watched.pop(path, None)

    def _copy(self, numbers: range, oldest: int) -> int:
        number, copied = numbers.start, 0
        while (number := max(number, oldest)) < numbers.stop:
            batch = take_snapshot(self._timeline, number, min(numbers.stop - number, _BATCH))
            if not batch.segments and batch.oldest <= number:
                break  # the timeline is damaged
            number, oldest = number + len(batch.segments), batch.oldest
            self._files.append(batch.segments)
            for day in dict.fromkeys(segment.time_ns // NS_PER_DAY for segment in batch.segments):
                self._watch(day)
            copied += len(batch.segments)
        return copied

    def _watch(self, day: int) -> str:
        path = os.path.join(self._files.folder, file_name(day))
        self._watched.pop(path, None)
        self._watched[path] = fingerprint(path)
        if len(self._watched) > _WATCHED_DAYS:
            del self._watched[next(iter(self._watched))]
        return path

    def _find_written(self) -> list[range]:
        """A run in a file is consecutive in the ring too, so its ends tell what it covers."""
        snapshot = take_snapshot(self._timeline)
        oldest, count = snapshot.oldest, snapshot.state.count
        _, slots = self._timeline.snapshot(oldest, count - oldest)

        def number_of(segment: Segment) -> int | None:
            at = slots.rfind(pack_segment(segment))
            return oldest + at // SEGMENT.size if at >= 0 else None

        written = []
        days = dict.fromkeys(s[_TIME_FIELD] // NS_PER_DAY for s in SEGMENT.iter_unpack(slots))
        for day in days:
            with contextlib.suppress(FileNotFoundError, Unavailable):
                for run in read_runs(self._watch(day), lambda _: None):
                    first, last = number_of(run.first), number_of(run.last)
                    # It may begin before the ring, or end after it in a copy of the timeline.
                    if first is not None or last is not None:
                        written.append(range(first or 0, count if last is None else last + 1))
        for run in self._thinned_runs(days):
            written += (_numbers_within(run, ring_run, slots, oldest) for ring_run in snapshot.runs)
        return [numbers for numbers in written if numbers]

    def _thinned_runs(self, days: Collection[int]) -> Iterator[Run]:
        """Yield this boot's thinned runs that touch any of the days."""
        for path in thinned_files(self._files.folder):
            with contextlib.suppress(OSError, Unavailable):  # the upkeep reports it
                for run in read_runs(path, lambda _: None):
                    if run.description.boot_id == self._boot_id and any(
                        d in run.days for d in days
                    ):
                        yield run


def _numbers_within(thinned: Run, ring_run: RingRun, slots: bytes, oldest: int) -> range:
    """Return the numbers of a ring's run that a thinned run covers. `slots` begins at `oldest`."""
    numbers = range(ring_run.begin, ring_run.end)

    def segment(number: int) -> Segment:
        at = (number - oldest) * SEGMENT.size
        return unpack_segment(slots[at : at + SEGMENT.size])

    def count_before(position: int) -> int:
        return bisect.bisect_left(numbers, 0, key=lambda n: ahead(position, segment(n).first))

    if not numbers or segment(numbers.start).epoch != thinned.first.epoch:
        return range(0)
    return numbers[count_before(thinned.first.first) : count_before(thinned.last.end)]


_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "history"})

#: A ring that is not offered, or could not be written, is visited again after this long.
RETRY_S = 2
#: The least time between rounds, which look for such rings and check the directory.
ROUND_S = 0.5
STOP_S = 3
#: Old days are thinned and removed at the start, at each reload, and then at this interval.
UPKEEP_S = 3600
#: A failed upkeep is tried again after this long, and any other error is shown for as long.
FAULT_S = 60
#: The pause between two steps of the upkeep, in which the daemon's other threads have the GIL.
STEP_PAUSE_S = 0.002
#: While the history can't be written, this many rings of clocks that have gone are kept for it.
MAX_WAITING_RINGS = 64


@dataclass(eq=False)
class _Ring:
    timeline: native.Timeline
    description: Description
    copier: Copier | None = None
    #: When it is visited even if it is not offered; after a failure, the soonest too.
    due_s: float = 0
    has_failed: bool = False

    def close(self) -> None:
        if self.copier:
            self.copier.close()
        self.copier = None


class HistoryThread:
    """Its public methods are for the daemon's thread, and the rest are run by its own."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._boot_id = system.boot_id()
        self._lock = files.DirectoryLock(state_dir)
        self._rings: dict[str, _Ring] = {}
        #: Those that will grow no more, until they are written. Oldest first.
        self._ended: list[_Ring] = []
        self._upkeep = Upkeep(state_dir, self._stop_watching)
        #: What is left of the upkeep that is under way, and when the next is due.
        self._upkeep_steps: Generator[None, None, None] | None = None
        self._upkeep_s = 0.0
        self._forget_days: int | None = None
        #: None ends the thread.
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        #: The offers that are in the queue, so that a stuck disk can't make it grow.
        self._offered: set[tuple[native.Timeline, Description]] = set()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._host = ""
        self.days = 0
        self.utc = UtcRecorder(state_dir, lambda: self._work.put(self._write_utc))
        #: By clock: why its history is not being written, or "".
        self._write_faults: dict[str, str] = {}
        #: These are no one clock's. The first lasts until an upkeep succeeds.
        self._upkeep_fault = self._other_fault = ""
        self._other_fault_s = 0.0
        #: The clocks that have been offered and not released.
        self._names: set[str] = set()
        self.segments: dict[str, int] = {}
        self.errors: dict[str, int] = {}

    @property
    def faults(self) -> dict[str, str]:
        """What is wrong with each clock's history. A fault of the whole thread is every clock's."""
        shared = self._other_fault or self._upkeep_fault
        return (
            dict.fromkeys(self._names if shared and self.days else (), shared) | self._write_faults
        )

    def start(self, config: Config) -> None:
        """Refuse a directory that another daemon holds, but not one that can't be written."""
        self.configure(config)
        try:
            if self.days or self.utc.is_on:
                self._lock.hold()
        except BlockingIOError:
            raise Error(
                f"another phcsyncd is writing its history in {self._state_dir}; "
                "stop it, or give this one its own --state-dir"
            ) from None
        except OSError:
            pass  # reported at the first write
        start_thread(self._thread)

    def configure(self, config: Config) -> None:
        self._host, self.days = config.host, config.history_days
        self._forget_days = config.forget_days
        self.utc.configure(config.writes_utc_history, config.host)
        self._work.put(self._restart_upkeep)
        if not self.days:
            self._work.put(self._let_go)

    def last_epoch(self, name: str) -> int:
        return last_epoch(self._state_dir, name) if self.days else 0

    def offer(self, clock: SupervisedClock) -> None:
        """Have whatever is new in the clock's ring written soon."""
        counter = clock.report.counter
        if not (self.days and clock.ring and counter):
            return
        description = Description(
            clock.name,
            clock.planned.identity,
            clock.report.kind,
            self._boot_id,
            counter.khz,
            counter.stamp_bits,
            counter.wrap_bits,
            counter.is_phc,
            clock.report.tick_ns,
            self._host,
            clock.planned.addresses,
        )
        self._names.add(clock.name)
        if (offer := (clock.ring, description)) not in self._offered:
            self._offered.add(offer)
            self._work.put(partial(self._follow, *offer))

    def release(self, name: str) -> None:
        """Have the rest of a clock's ring written, and the clock forgotten."""
        self._names.discard(name)
        self._work.put(partial(self._forget, name))

    def stop(self) -> None:
        self._work.put(None)
        self._thread.join(STOP_S)

    def _run(self) -> None:
        round_s = time.monotonic() + ROUND_S
        while True:
            # While there are offers they wake us, and the rounds cost no waking of their own.
            with self._errors_shown(), contextlib.suppress(queue.Empty):
                wait_s = STEP_PAUSE_S if self._upkeep_steps else RETRY_S
                if (work := self._work.get(timeout=wait_s)) is None:
                    break
                work()
            if time.monotonic() >= round_s:
                round_s = time.monotonic() + ROUND_S
                with self._errors_shown():
                    self._go_round()
            if self._upkeep_steps and self._work.empty():
                with self._errors_shown():
                    self._step_upkeep(self._upkeep_steps)
            self.utc.thread_fault = "" if self.days else self._other_fault or self._upkeep_fault
        for last_work in (self._restart_upkeep, self._write_all, self._write_utc, self.utc.close):
            with self._errors_shown():
                last_work()
        self._let_go()
        self._lock.release()

    @contextlib.contextmanager
    def _errors_shown(self) -> Iterator[None]:
        """Report an exception that nothing else has handled, so that the thread can go on."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(MemoryError):
                fault = f"the history's thread met an error, and goes on: {cause_of(error)}"
                if fault != self._other_fault:
                    _log.warning("%s", fault, exc_info=traceback_of(error))
                self._other_fault, self._other_fault_s = fault, time.monotonic() + FAULT_S

    def _write_all(self) -> None:
        for ring in list(self._ended):
            self._finish(ring)
        for ring in self._rings.values():
            self._write(ring)

    def _follow(self, timeline: native.Timeline, description: Description) -> None:
        self._offered.discard((timeline, description))
        ring = self._rings.get(description.clock)
        if (
            ring is None
            or ring.timeline is not timeline
            or not ring.description.is_alike(description)
        ):
            self._end(description.clock)
            ring = self._rings[description.clock] = _Ring(timeline, description)
        if ring.description.addresses != description.addresses:
            ring.close()  # the next copier begins a new run, which has the new addresses
        ring.description = description
        if not ring.has_failed:
            self._write(ring)

    def _forget(self, name: str) -> None:
        self._end(name)
        self._drop_figures(name)

    def _drop_figures(self, name: str) -> None:
        if name not in self._rings and all(r.description.clock != name for r in self._ended):
            for figures in (self._write_faults, self.segments, self.errors):
                figures.pop(name, None)

    def _end(self, name: str) -> None:
        if ring := self._rings.pop(name, None):
            self._ended = [*self._ended, ring][-MAX_WAITING_RINGS:]
            self._finish(ring)

    def _finish(self, ring: _Ring) -> None:
        # One copier at a time has a clock's files, so the next will find its place afresh.
        if successor := self._rings.get(ring.description.clock):
            successor.close()
        self._write(ring)
        ring.close()
        if not ring.has_failed:
            self._ended.remove(ring)

    def _let_go(self) -> None:
        for ring in self._rings.values():
            ring.close()
        self._rings, self._ended, self._write_faults = {}, [], {}
        if not self.utc.is_on:
            self._lock.release()

    def _write_utc(self) -> None:
        self.utc.write(self._hold_directory)

    def _go_round(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._other_fault_s:
            self._other_fault = ""
        if not (self.days or self.utc.is_on):
            self._upkeep_fault = ""
            return
        for ring in [ring for ring in self._ended if now_s >= ring.due_s]:
            self._finish(ring)
            self._drop_figures(ring.description.clock)
        for ring in self._rings.values():
            if now_s >= ring.due_s:
                self._write(ring)
        with contextlib.suppress(OSError):  # reported at the next write
            self._hold_directory()
            if now_s >= self._upkeep_s and not self._upkeep_steps:
                self._upkeep_steps = self._keep_up()

    def _write(self, ring: _Ring) -> None:
        if not self.days:
            return
        name, ring.due_s = ring.description.clock, time.monotonic() + RETRY_S
        try:
            self._hold_directory()
            if ring.copier and ring.copier.is_disturbed():
                ring.close()
            if ring.copier is None:
                ring.copier = Copier(ring.timeline, self._state_dir, ring.description)
            ring.copier.set_tick(ring.description.tick_ns)
            copied = ring.copier.copy()
        except Exception as error:
            self._fail(ring, error)
        else:
            ring.has_failed = False
            self.segments[name] = self.segments.get(name, 0) + copied
            if copied and self._write_faults.pop(name, ""):
                _log.info("%s: its history is being written again", name)

    def _fail(self, ring: _Ring, error: Exception) -> None:
        """The ring keeps what was missed, and the next copier starts from the files."""
        ring.close()
        name, ring.has_failed = ring.description.clock, True
        self.errors[name] = self.errors.get(name, 0) + 1
        fault = (
            f"can't write the history in {self._state_dir}: {cause_of(error)}; "
            "live conversion goes on; repair that, give another --state-dir, "
            "or set history_days = 0"
        )
        if fault not in self._write_faults.values():
            _log.warning("%s", fault, exc_info=traceback_of(error))
        self._write_faults[name] = fault

    def _hold_directory(self) -> None:
        if self._lock.hold():
            _log.warning("%s or its lock was removed, and has been made again", self._state_dir)

    def _keep_up(self) -> Generator[None, None, None]:
        now_ns = time.time_ns()
        if self.utc.is_on:
            forget_utc_days(self._state_dir, self._forget_days, now_ns)
        if self.days:
            yield from self._upkeep.steps(self.days, self._forget_days, now_ns)

    def _step_upkeep(self, steps: Generator[None, None, None]) -> None:
        try:
            next(steps)
            return
        except StopIteration:
            fault = ""
        except Exception as error:
            place = getattr(error, "filename", None) or self._state_dir
            fault = (
                f"can't thin or remove old days in {place}: {cause_of(error)}; "
                "they are kept, and it is tried again each minute"
            )
            if fault != self._upkeep_fault:
                _log.warning("%s", fault, exc_info=traceback_of(error))
        self._upkeep_steps, self._upkeep_fault = None, fault
        self._upkeep_s = time.monotonic() + (FAULT_S if fault else UPKEEP_S)

    def _restart_upkeep(self) -> None:
        """Abandon an upkeep that began under another config, and have the next round begin one."""
        steps, self._upkeep_steps, self._upkeep_s = self._upkeep_steps, None, 0.0
        if steps:
            steps.close()

    def _stop_watching(self, path: str) -> None:
        for ring in self._rings.values():
            if ring.copier:
                ring.copier.stop_watching(path)
