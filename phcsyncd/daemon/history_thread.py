"""The thread that writes the history, so that a slow disk delays nothing else in the daemon.

Other threads offer work through a queue: some clocks have new segments, or there is a new UTC
period. One loop serves both kinds. Between offers it polls the recorders that are due, which
retries failed writes, and it checks that the state directory is still locked. When the queue is
empty it advances the retention pass, which thins and removes old days, by one short step.

No error ends the thread. A fault is logged, and shown in `status` and the metrics while it lasts.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import cached_property, partial

from phcsyncd import files, system
from phcsyncd.daemon.clock_state import MappedRing, SupervisedClock
from phcsyncd.daemon.config.schema import Config
from phcsyncd.daemon.recorders import (
    RETRY_S,
    ClockHistories,
    ClockRecorder,
    Recorder,
    UtcRecorder,
    cause_of,
    traceback_of,
)
from phcsyncd.errors import Error
from phcsyncd.history.catalogue import has_earlier_boot, last_epochs
from phcsyncd.history.records import Description
from phcsyncd.history.thinning import Retention
from phcsyncd.history.utc_history import forget_utc_days

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "history"})

#: The least time between polls, which run the recorders that are due and check the lock.
POLL_S = 0.9
#: How long the daemon waits at exit for this thread to finish writing.
STOP_S = 3
#: Old days are thinned and removed at the start, at each reload, and then at this interval.
RETENTION_INTERVAL_S = 3600
#: A failed retention pass is repeated after this long. An unexpected error is shown for as long.
FAULT_S = 60
#: The pause between two steps of the retention pass, in which the other threads have the GIL.
STEP_PAUSE_S = 0.002
#: The most ended timelines that are kept mapped while the history cannot be written.
MAX_WAITING_RINGS = 64


class HistoryThread:
    """Owns the recorders and the retention pass, and the thread that runs them.

    Other threads call the public methods, `_offer_utc`, and the methods that these call. The rest
    run in this one.
    """

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._boot_id = system.boot_id()
        self._lock = files.DirectoryLock(state_dir)
        self._histories = ClockHistories(state_dir)
        #: The recorder of each clock's current timeline, by the clock's name.
        self._recorders: dict[str, ClockRecorder] = {}
        #: The recorders of timelines that have ended, oldest first. Each stays until its ring is
        #: written.
        self._draining: list[ClockRecorder] = []
        self._retention = Retention(state_dir, self._stop_watching)
        #: The remaining steps of the current retention pass, if any, and when the next pass is due.
        self._retention_work: Generator[None, None, None] | None = None
        self._retention_due_s = 0.0
        self._forget_days: int | None = None
        #: Work for this thread. None ends the thread.
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        #: The keys of the offers in the queue. Repeats are dropped, so that a stuck disk cannot
        #: make the queue grow.
        self._queued_keys: set[Hashable] = set()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._host = ""
        self._last_epochs: dict[str, int] | None = None
        #: The config's `history_days`. If it is 0, the clocks have no history.
        self.days = 0
        self.utc = UtcRecorder(state_dir, self._offer_utc)
        #: Faults of the whole thread. The first lasts until a retention pass succeeds, and the
        #: second, an unexpected error, for `FAULT_S`.
        self._retention_fault = self._other_fault = ""
        self._other_fault_until_s = 0.0
        #: The clocks that have been offered and not released.
        self._names: set[str] = set()
        #: What each clock's latest description was made from.
        self._described: dict[str, object] = {}
        #: Whether the lock has been checked since this thread last woke.
        self._has_checked_lock = False
        self.segments, self.errors = self._histories.segments, self._histories.errors

    @property
    def faults(self) -> dict[str, str]:
        """Each clock's fault, by name. A fault of the whole thread is shown for every clock."""
        shared = self._other_fault or self._retention_fault
        return (
            dict.fromkeys(self._names if shared and self.days else (), shared)
            | self._histories.faults
        )

    def start(self, config: Config) -> None:
        """Lock the state directory and start the thread.

        It is an error if another daemon holds the directory. A directory that cannot be written is
        not, because live conversion works without it.
        """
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
        system.start_thread(self._thread)

    def configure(self, config: Config) -> None:
        """Apply a new config, and begin a retention pass under it."""
        self._host, self.days = config.host, config.history_days
        self._forget_days, self._histories.is_on = config.forget_days, bool(self.days)
        self.utc.configure(config.writes_utc_history, config.host)
        self._described.clear()
        self._work.put(self._restart_retention)
        if not self.days:
            self._work.put(self._close_clocks)

    def last_epoch(self, key: str) -> int:
        """Return the highest epoch number that earlier daemons recorded for a name or identity."""
        if not self.days:
            return 0
        if self._last_epochs is None:
            self._last_epochs = last_epochs(self._state_dir)
        return self._last_epochs.get(key, 0)

    def last_system_epoch(self, name: str) -> int:
        """As `last_epoch`, for one of the system's clocks.

        If it has no record, but any other part of the history has an earlier boot, that boot counts
        as its first epoch. Readers then know that its values have been shown before.
        """
        return self.last_epoch(name) or int(self._has_earlier_boot)

    @cached_property
    def _has_earlier_boot(self) -> bool:
        return bool(self.days or self.utc.is_on) and has_earlier_boot(self._state_dir)

    def offer(self, clocks: Sequence[SupervisedClock]) -> None:
        """Ask for the new segments in some clocks' rings to be written soon."""
        if self.days:
            for clock in clocks:
                report = clock.report
                basis = clock.ring, clock.planned, report.counter, report.kind, report.tick_ns
                if self._is_new_basis(clock.name, basis):
                    self._describe(clock)
            self._queue_offer(tuple(clock.name for clock in clocks))

    def offer_rings(self, rings: Sequence[tuple[MappedRing, Description]]) -> None:
        """As `offer`, for the system's own clocks. The descriptions lack only the boot and host."""
        if self.days:
            for ring, description in rings:
                if self._is_new_basis(description.clock, ring):
                    self._queue_description(ring, description)
            self._queue_offer(tuple(description.clock for _, description in rings))

    def _is_new_basis(self, name: str, basis: object) -> bool:
        """Note what a clock's description is made from, and return whether that has changed."""
        earlier, self._described[name] = self._described.get(name), basis
        return basis != earlier

    def _queue_description(self, ring: MappedRing, description: Description) -> None:
        """Pass a description to the thread, with this boot and host filled in."""
        whole = description._replace(boot_id=self._boot_id, host=self._host)
        self._work.put(partial(self._handle_description, ring, whole))

    def _queue_offer(self, names: tuple[str, ...]) -> None:
        self._queue_once(names, partial(self._handle_offer, names))

    def _describe(self, clock: SupervisedClock) -> None:
        """Tell the thread which ring a clock has, and how to describe its segments."""
        counter = clock.report.counter
        if not (clock.ring and counter):
            return
        description = Description(
            clock.name,
            clock.planned.identity,
            clock.report.kind,
            khz=counter.khz,
            stamp_bits=counter.stamp_bits,
            wrap_bits=counter.wrap_bits,
            is_phc=counter.is_phc,
            tick_ns=clock.report.tick_ns,
            addresses=clock.planned.addresses,
            first_clock=next((first for first in clock.ring.names[:1] if first != clock.name), ""),
            may_lack_carry=counter.may_lack_carry,
        )
        self._names.add(clock.name)
        self._queue_description(clock.ring, description)

    def release(self, name: str) -> None:
        """Ask for the rest of a removed clock's ring to be written, and its counters dropped."""
        self._names.discard(name)
        self._described.pop(name, None)
        self._work.put(partial(self._handle_release, name))

    def stop(self) -> None:
        """Ask the thread to write what is pending and end, and wait up to `STOP_S` for that."""
        self._work.put(None)
        self._thread.join(STOP_S)

    def _offer_utc(self) -> None:
        self._queue_once(self.utc, partial(self._write, self.utc))

    def _queue_once(self, key: Hashable, work: Callable[[], None]) -> None:
        """Queue work for this thread, unless work with the same key is still waiting."""

        def run() -> None:
            self._queued_keys.discard(key)
            work()

        if key not in self._queued_keys:
            self._queued_keys.add(key)
            self._work.put(run)

    def _run(self) -> None:
        """Serve offers, polls and retention steps until stopped, and then write what is pending."""
        next_poll_s = time.monotonic() + POLL_S
        while True:
            self._has_checked_lock = False
            # Polls have no timer of their own: they follow an offer or the timeout. So they add no
            # wake-ups while offers arrive.
            try:
                work = self._work.get(timeout=STEP_PAUSE_S if self._retention_work else RETRY_S)
            except queue.Empty:
                pass
            else:
                if work is None:
                    break
                self._attempt(work)
            if (now_s := time.monotonic()) >= next_poll_s:
                next_poll_s = now_s + POLL_S
                self._attempt(self._poll)
            if self._retention_work and self._work.empty():
                self._attempt(partial(self._advance_retention, self._retention_work))
            self.utc.thread_fault = "" if self.days else self._other_fault or self._retention_fault
        write_utc = partial(self._write, self.utc)
        for last_work in (self._restart_retention, self._write_all, write_utc, self.utc.close):
            self._attempt(last_work)
        self._close_clocks()
        self._lock.release()

    def _attempt(self, work: Callable[[], None]) -> None:
        """Do some work, and report an unexpected exception, so that the thread keeps running."""
        try:
            work()
        except Exception as error:
            self._described.clear()  # the work may have been a description
            with contextlib.suppress(MemoryError):
                fault = f"the history's thread met an error, and goes on: {cause_of(error)}"
                if fault != self._other_fault:
                    _log.warning("%s", fault, exc_info=traceback_of(error))
                self._other_fault, self._other_fault_until_s = fault, time.monotonic() + FAULT_S

    def _write_all(self) -> None:
        """Write what is pending for every clock, the ended timelines first."""
        for recorder in list(self._draining):
            self._drain(recorder)
        for recorder in self._recorders.values():
            self._write(recorder)

    def _handle_offer(self, names: Sequence[str]) -> None:
        """Write some clocks' new segments.

        After a failure the write is left to a poll, so that a full disk is not retried at every
        offer.
        """
        for name in names:
            if (recorder := self._recorders.get(name)) and not recorder.has_failed:
                self._write(recorder)

    def _handle_description(self, ring: MappedRing, description: Description) -> None:
        """Update a clock's recorder, or give it a new one if its timeline or counter changed."""
        recorder = self._recorders.get(description.clock)
        if (
            recorder is None
            or recorder.ring != ring
            or not recorder.description.is_alike(description)
        ):
            self._retire(description.clock)
            # If the timeline has only been renamed, the new recorder writes what is pending.
            for ended in [each for each in self._draining if each.ring.inode == ring.inode]:
                self._draining.remove(ended)
                if ended.name != description.clock:
                    self._drop_counters(ended.name)
            recorder = self._recorders[description.clock] = ClockRecorder(
                self._histories, ring, description
            )
        if recorder.description.addresses != description.addresses:
            recorder.close()  # the next copier begins a new run, with the new addresses
        recorder.description = description

    def _handle_release(self, name: str) -> None:
        """Write the rest of a removed clock's ring, and drop its counters if that succeeds."""
        self._retire(name)
        self._drop_counters(name)

    def _drop_counters(self, name: str) -> None:
        """Remove a clock's fault and counters, if none of its recorders is left."""
        if name not in self._recorders and all(r.name != name for r in self._draining):
            for counters in (self._histories.faults, self.segments, self.errors):
                counters.pop(name, None)

    def _retire(self, name: str) -> None:
        """Move a clock's recorder to the ended ones, and try to write the rest of its ring."""
        if recorder := self._recorders.pop(name, None):
            self._draining = [*self._draining, recorder][-MAX_WAITING_RINGS:]
            self._drain(recorder)

    def _drain(self, recorder: ClockRecorder) -> None:
        """Write the rest of an ended timeline, and drop its recorder if that succeeds."""
        # Only one copier may have a clock's files open. The successor's is closed, and its next one
        # will compare the ring with the files again.
        if successor := self._recorders.get(recorder.name):
            successor.close()
        self._write(recorder)
        recorder.close()
        if not recorder.has_failed:
            self._draining.remove(recorder)

    def _close_clocks(self) -> None:
        """Drop every clock's recorder, and unlock the directory unless the UTC history needs it."""
        for recorder in self._recorders.values():
            recorder.close()
        self._recorders, self._draining = {}, []
        self._histories.faults.clear()
        if not self.utc.is_on:
            self._lock.release()

    def _poll(self) -> None:
        """Run the recorders that are due, check the lock, and begin a retention pass if due."""
        now_s = time.monotonic()
        if now_s >= self._other_fault_until_s:
            self._other_fault = ""
        if not (self.days or self.utc.is_on):
            self._retention_fault = ""
            return
        for recorder in [recorder for recorder in self._draining if now_s >= recorder.due_s]:
            self._drain(recorder)
            self._drop_counters(recorder.name)
        for each in (*self._recorders.values(), self.utc):
            if now_s >= each.due_s:
                self._write(each)
        with contextlib.suppress(OSError):  # reported at the next write
            self._hold_directory()
            if now_s >= self._retention_due_s and not self._retention_work:
                self._retention_work = self._retention_pass()

    def _write(self, recorder: Recorder) -> None:
        recorder.record(self._hold_directory)

    def _hold_directory(self) -> None:
        """Make sure that the state directory exists and is locked, or raise OSError."""
        if not self._has_checked_lock and self._lock.hold():
            _log.warning("%s or its lock was removed, and has been made again", self._state_dir)
        self._has_checked_lock = True

    def _retention_pass(self) -> Generator[None, None, None]:
        """Remove old UTC days, and thin and remove old days of the clocks, in short steps."""
        now_ns = time.time_ns()
        if self.utc.is_on:
            forget_utc_days(self._state_dir, self._forget_days, now_ns)
        if self.days:
            yield from self._retention.steps(self.days, self._forget_days, now_ns)

    def _advance_retention(self, steps: Generator[None, None, None]) -> None:
        """Run one step of the retention pass. If the pass ends or fails, schedule the next."""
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
            if fault != self._retention_fault:
                _log.warning("%s", fault, exc_info=traceback_of(error))
        self._retention_work, self._retention_fault = None, fault
        self._retention_due_s = time.monotonic() + (FAULT_S if fault else RETENTION_INTERVAL_S)

    def _restart_retention(self) -> None:
        """Abandon the current retention pass, if any, and have the next poll begin a new one."""
        steps, self._retention_work, self._retention_due_s = self._retention_work, None, 0.0
        if steps:
            steps.close()

    def _stop_watching(self, path: str) -> None:
        """Tell the copiers that the retention pass, and no other process, removed a file."""
        for recorder in self._recorders.values():
            if recorder.copier:
                recorder.copier.stop_watching(path)
