"""Keeps one sampler process running, and passes on its reports."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from phcsyncd.sampler.messages import NOTHING_TO_SAMPLE, Job, Report

#: Waits are counted in the supervisor's ticks, so that a stall of our own blames no sampler.
TICK_S = 1
START_TICKS, SILENT_TICKS, STOP_TICKS = 30, 4, 3
#: It is replaced at once, but after each further death in a row the wait doubles, up to this.
MAX_BACKOFF_TICKS = 8
_EXIT_S = 0.25


class SamplerProcess:
    def __init__(
        self, job: Job, on_report: Callable[[Report], None], on_exit: Callable[[Job, str], None]
    ) -> None:
        """`on_exit` is given the job that ended, and why if it should not have."""
        self.job, self._on_report, self._on_exit = job, on_report, on_exit
        self._running_job = job
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._ticks_left = self._backoff_ticks = 0
        self._is_stopping = False
        #: It is not to be started again.
        self._is_done = False
        self._start()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_idle(self) -> bool:
        return self._is_done and self._process is None

    def restart(self, job: Job) -> None:
        self.stop()
        self.job, self._is_done = job, False
        if self._process is None:
            self._start()

    def stop(self) -> None:
        """Ask it to settle what it has and end."""
        self._is_done = True
        if self._process and not self._is_stopping:
            self._is_stopping, self._ticks_left = True, STOP_TICKS
            self._process.terminate()

    def tick(self) -> None:
        self._ticks_left -= 1
        if self._ticks_left > 0:
            return
        if self._process:
            self._process.kill()
            self._end("its sampler hung, and is being replaced")
        elif not self._is_done:
            self._start()

    def _start(self) -> None:
        # -P keeps the working directory off the path, unless that is where this package came from.
        is_from_here = not sys.flags.safe_path and Path(sys.path[0]) == Path(__file__).parents[2]
        safe_path = [] if is_from_here else ["-P"]
        command = [sys.executable, *safe_path, "-m", "phcsyncd.sampler"]
        self._running_job, self._unread, self._is_stopping = self.job, b"", False
        try:
            self._process = process = subprocess.Popen(
                [*command, self.job.encode(), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
            )
        except OSError as error:
            self._fail(f"its sampler can't be started: {error.strerror}")
            return
        self._ticks_left = START_TICKS
        assert process.stdout is not None
        asyncio.get_running_loop().add_reader(process.stdout, self._read, process.stdout.fileno())

    def _read(self, fd: int) -> None:
        data = os.read(fd, 65536)
        if not data:
            self._end("its sampler died, and is being replaced")
            return
        *lines, self._unread = (self._unread + data).split(b"\n")
        if not self._is_stopping:
            self._ticks_left, self._backoff_ticks = SILENT_TICKS, self._backoff_ticks // 2
        for line in lines:
            self._on_report(Report.decode(line))

    def _end(self, reason: str) -> None:
        process, self._process = self._process, None
        assert process is not None and process.stdout is not None
        asyncio.get_running_loop().remove_reader(process.stdout)
        process.stdout.close()
        try:
            status = process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            status = None  # stuck in a driver; its locks keep the next one off its files
        if self._is_stopping:
            self._on_exit(self._running_job, "")
            if not self._is_done:
                self._start()
        elif status == NOTHING_TO_SAMPLE:
            self._is_done = True
        else:
            self._fail(reason)

    def _fail(self, reason: str) -> None:
        self._on_exit(self._running_job, reason)
        self._ticks_left = self._backoff_ticks
        self._backoff_ticks = min(2 * self._backoff_ticks + 1, MAX_BACKOFF_TICKS)
        if not self._ticks_left:
            self._start()
