"""Writes the history from a thread of its own, so that a slow disk holds up nothing else."""

import logging
import os
import threading
import time

from phcsyncd import native
from phcsyncd.daemon.clock_state import SupervisedClock
from phcsyncd.daemon.copier import Copier
from phcsyncd.errors import Error
from phcsyncd.history.records import Description
from phcsyncd.history.writer import expire, last_epoch
from phcsyncd.linux import files, system

_log = logging.getLogger(__name__)

RETRY_S = 2
#: Seldom, so that a system clock which is briefly years ahead is unlikely to expire everything.
EXPIRY_S = 3600
STOP_S = 3


class HistoryThread:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._boot_id = system.boot_id()
        self._lock_fd: int | None = None
        self._copiers: dict[str, Copier] = {}
        self._retry_s: dict[str, float] = {}
        self._expiry_s = 0.0
        self._wake = threading.Condition()
        self._pending: dict[str, tuple[native.Timeline, Description]] = {}
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self.days = 0
        #: By clock: why its history is not being written, or "".
        self.faults: dict[str, str] = {}
        self.segments: dict[str, int] = {}
        self.errors: dict[str, int] = {}

    def start(self, days: int) -> None:
        """Refuse a directory that another daemon holds, but not one that can't be written."""
        self.days = days
        try:
            if days:
                self._hold_directory()
        except BlockingIOError:
            raise Error(
                f"another phcsyncd is writing its history in {self._state_dir}; "
                "stop it, or give this one its own --state-dir"
            ) from None
        except OSError:
            pass  # reported at the first write
        self._thread.start()

    def configure(self, days: int) -> None:
        self.days, self._expiry_s = days, 0.0
        if not days:
            self.faults = {}

    def last_epoch(self, name: str) -> int:
        return last_epoch(self._state_dir, name) if self.days else 0

    def offer(self, clock: SupervisedClock) -> None:
        """Have whatever is new in the clock's ring written soon."""
        counter = clock.report.counter
        if not (self.days and clock.store and counter):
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
        )
        with self._wake:
            self._pending[clock.name] = clock.store.finder, description
            self._wake.notify()

    def stop(self) -> None:
        with self._wake:
            self._is_stopping = True
            self._wake.notify()
        self._thread.join(STOP_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._wake:
                self._wake.wait_for(lambda: self._pending or self._is_stopping)
                pending, self._pending, is_last = self._pending, {}, self._is_stopping
            self._expire()
            for name, (timeline, description) in pending.items():
                if is_last or time.monotonic() >= self._retry_s.get(name, 0):
                    self._write(name, timeline, description)
        for copier in self._copiers.values():
            copier.close()

    def _write(self, name: str, timeline: native.Timeline, description: Description) -> None:
        try:
            self._hold_directory()
            copier = self._copiers.get(name)
            if copier and (copier.timeline is not timeline or copier.description != description):
                copier.copy()
                self._copiers.pop(name).close()
            if name not in self._copiers:
                self._copiers[name] = Copier(timeline, self._state_dir, description)
            copied = self._copiers[name].copy()
        except OSError as error:
            self._fail(name, error)
            return
        self.segments[name] = self.segments.get(name, 0) + copied
        if copied and self.faults.get(name):
            _log.info("%s: its history is being written again", name, extra={"topic": "history"})
            self.faults[name] = ""

    def _fail(self, name: str, error: OSError) -> None:
        """The ring keeps what was missed, and the next copier starts from the files."""
        if copier := self._copiers.pop(name, None):
            copier.close()
        self._retry_s[name] = time.monotonic() + RETRY_S
        self.errors[name] = self.errors.get(name, 0) + 1
        cause = (
            "another phcsyncd holds it" if isinstance(error, BlockingIOError) else error.strerror
        )
        fault = (
            f"can't write the history in {self._state_dir}: {cause}; live conversion goes on; "
            "mend that, give another --state-dir, or set history_days = 0"
        )
        if fault not in self.faults.values():
            _log.warning("%s", fault, extra={"topic": "history"})
        self.faults[name] = fault

    def _hold_directory(self) -> None:
        if self._lock_fd is None:
            os.makedirs(self._state_dir, exist_ok=True)
            self._lock_fd = files.lock(os.path.join(self._state_dir, ".lock"))

    def _expire(self) -> None:
        if self.days and self._lock_fd is not None and time.monotonic() >= self._expiry_s:
            self._expiry_s = time.monotonic() + EXPIRY_S
            try:
                expire(self._state_dir, self.days, time.time_ns())
            except OSError as error:
                _log.warning("can't expire %s: %s", error.filename, error.strerror)
