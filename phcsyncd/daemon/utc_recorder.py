"""Carries periods from the UTC thread to the history's thread, which writes them."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable

from phcsyncd.daemon.threads import cause_of, traceback_of
from phcsyncd.history.utc_writer import UtcWriter
from phcsyncd.utc.period import Period

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "utc history"})

#: While the history can't be written, about a week of periods is kept for it.
MAX_WAITING_PERIODS = 65_536


class UtcRecorder:
    def __init__(self, state_dir: str, wake: Callable[[], None]) -> None:
        """`wake` has the history's thread call `write` soon."""
        self._state_dir, self._wake = state_dir, wake
        #: So that a stuck disk can't make its queue grow.
        self._is_awaited = False
        self._writer: UtcWriter | None = None
        self._closed: deque[Period] = deque()
        self._growing: Period | None = None
        self._written: Period | None = None
        self._host = ""
        self.is_on = False
        #: Why it is not being written, or "".
        self.fault = ""
        #: A fault of the history's thread, when no clock's history is written to show it.
        self.thread_fault = ""

    def configure(self, is_on: bool, host: str) -> None:
        self.is_on, self._host = is_on, host

    def offer(self, closed: Period | None, growing: Period | None) -> None:
        if closed and self.is_on and len(self._closed) < MAX_WAITING_PERIODS:
            self._closed.append(closed)
        self._growing = growing if self.is_on else None
        if not self._is_awaited:
            self._is_awaited = True
            self._wake()

    def write(self, hold_directory: Callable[[], None]) -> None:
        """Write what has been offered. A failure is reported, and tried again at the next call."""
        self._is_awaited = False
        growing = self._growing  # first, as each period before it has been offered by then
        if not self.is_on:
            self.close()
            self.fault = ""
        elif self._closed or growing is not self._written:
            try:
                hold_directory()
                self._write(growing)
            except Exception as error:
                self._fail(error)
            else:
                if self.fault:
                    _log.info("the UTC history is being written again")
                self.fault = ""

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):  # the next writer takes up the growing period
                writer.close()

    def _write(self, growing: Period | None) -> None:
        writer = self._writer = self._writer or UtcWriter(self._state_dir)
        writer.host = self._host
        while self._closed:
            if growing and self._closed[0].raw_ns == growing.raw_ns:
                growing = None  # it has ended meanwhile
            writer.append(self._closed[0])
            self._closed.popleft()
        if growing:
            writer.keep_open(growing)
        self._written = growing

    def _fail(self, error: Exception) -> None:
        cause = cause_of(error)
        fault = (
            f"can't write the UTC history in {self._state_dir}: {cause}; the live bound goes on; "
            "repair that, give another --state-dir, or set [utc] history_days = 0"
        )
        if fault != self.fault:
            _log.warning("%s", fault, exc_info=traceback_of(error))
        self.fault = fault
