"""Keeps one sampler running for a device's clocks.

1. A sampler that dies is replaced at once. With each further death the wait doubles.
2. A healthy spell forgives the deaths before it.
3. Stamps need a burst after them. So if the keeper is stopped and no sampler then takes one, one
   more is run just for that.

One sampler process, from its start to its end: its reports, and why it ended.
"""

import asyncio
import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

from phcsyncd.daemon.clock_state import SupervisedClock
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler.messages import NOTHING_TO_SAMPLE, SIGNALS, Job, Report

_log = logging.getLogger(__name__)

#: Waits are counted in the supervisor's ticks, so that a stall of our own blames no sampler.
TICK_S = 1
START_TICKS, SILENT_TICKS, STOP_TICKS = 30, 4, 3
#: For one that is stopped before its first report, and so has yet to open its device.
EARLY_STOP_TICKS = 6
_EXIT_POLL_S = 0.005
_PIPE_BYTES = 65536
_MAX_LINE_CHARACTERS = 300
#: All of a traceback but the exception itself.
_TRACEBACK = re.compile(r"\s|$|Traceback \(|During handling of|The above exception")
_FRAME = re.compile(r'\s+File "(?:.*/)?(?P<file>.+)", line (?P<line>\d+)')


class SamplerProcess:
    def __init__(
        self, job: Job, on_report: Callable[[Report], None], on_end: Callable[[str], None]
    ) -> None:
        """`on_end` is told what went wrong, or "". Raises OSError if it can't be started."""
        self._on_report, self._on_end = on_report, on_end
        self._loop = asyncio.get_running_loop()
        self._process = process = _spawn(job)
        assert process.stdout and process.stderr
        self._pipes = [_Pipe(process.stdout, self._hear, self._await_exit)]
        self._pipes.append(_Pipe(process.stderr, self._overhear, lambda: None))
        self._label = job.label
        self._ticks_left = START_TICKS
        self._frame = self._last_words = ""
        self._is_killed = self._has_ended = False
        self.has_reported = self.is_stopping = False

    def stop(self) -> None:
        """Ask it to take a last burst, settle what it has and end."""
        if not (self.is_stopping or self._is_killed):
            self.is_stopping = True
            self._ticks_left = STOP_TICKS if self.has_reported else EARLY_STOP_TICKS
            self._process.terminate()

    def tick(self) -> None:
        self._ticks_left -= 1
        if self._ticks_left > 0:
            return
        if self._is_killed:
            self._end()  # stuck in a driver; its locks keep the next one off its files
            self._await_exit()
        elif self._process.poll() is not None:
            self._end()
        else:
            self._is_killed = True
            self._process.kill()

    @property
    def has_nothing_to_sample(self) -> bool:
        return self._process.returncode == NOTHING_TO_SAMPLE

    def _hear(self, line: bytes) -> None:
        try:
            report = Report.decode(line)
        except (ValueError, TypeError):
            self._overhear(line)  # printed as Python started, by a sitecustomize or the like
            return
        self.has_reported = True
        if not (self.is_stopping or self._is_killed):
            self._ticks_left = SILENT_TICKS
        self._on_report(report)

    def _overhear(self, line: bytes) -> None:
        """Log what it prints. An exception is kept to be given as the cause of death."""
        text = line.decode(errors="replace")
        if frame := _FRAME.match(text):
            self._frame = f" ({frame['file']}, line {frame['line']})"
        elif not _TRACEBACK.match(text):
            self._last_words = text[:_MAX_LINE_CHARACTERS] + self._frame
            if not self._frame:
                topic = {"topic": f"{self._label} output"}
                _log.warning("%s: its sampler says: %s", self._label, self._last_words, extra=topic)
            self._frame = ""

    def _await_exit(self) -> None:
        """Its pipes close a moment before it has a status."""
        if self._process.poll() is None:
            self._loop.call_later(TICK_S if self._has_ended else _EXIT_POLL_S, self._await_exit)
        else:
            self._end()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            for pipe in self._pipes:
                pipe.drain()
            self._on_end(self._fault())

    def _fault(self) -> str:
        status = self._process.returncode
        if self._is_killed:
            return "hung, and was killed"
        if status < 0:
            return f"died of {_signal_name(-status)}"
        if status == 0:
            return "" if self.is_stopping else "was ended by a SIGTERM from elsewhere"
        if self.has_nothing_to_sample:
            return ""
        return f"died with exit status {status}{self._last_words and ': '}{self._last_words}"


class _Pipe:
    """Passes on a pipe's lines as they come."""

    def __init__(
        self, file: IO[bytes], on_line: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> None:
        self._file, self._on_line, self._on_close = file, on_line, on_close
        self._unread = b""
        os.set_blocking(file.fileno(), False)
        asyncio.get_running_loop().add_reader(file, self._on_readable)

    def drain(self) -> None:
        """Pass on what is left, and close it."""
        if not self._file.closed:
            with contextlib.suppress(BlockingIOError):
                self._read()
            self._close()

    def _on_readable(self) -> None:
        if not self._read():
            self._close()
            self._on_close()

    def _read(self) -> bool:
        data = os.read(self._file.fileno(), _PIPE_BYTES)
        *lines, self._unread = (self._unread[:_PIPE_BYTES] + data).split(b"\n")
        for line in lines:
            self._on_line(line)
        return bool(data)

    def _close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._file)
        self._file.close()
        if self._unread:
            self._on_line(self._unread)


def _spawn(job: Job) -> subprocess.Popen[bytes]:
    # -P keeps the working directory off the path, unless that is where this package came from.
    is_from_here = not sys.flags.safe_path and Path(sys.path[0]) == Path(__file__).parents[2]
    safe_path = [] if is_from_here else ["-P"]
    command = [
        sys.executable,
        *safe_path,
        "-m",
        "phcsyncd.daemon.sampler",
        str(os.getpid()),
        *job.encode(),
    ]
    # It inherits the mask, so a signal that comes while Python starts waits for its handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


#: It is under the unit's watchdog, which is fed only while samplers report.
MAX_BACKOFF_TICKS = 8
HEALTHY_TICKS = 10


class Keeper:
    def __init__(
        self,
        job: Job,
        clocks: list[SupervisedClock],
        directory: RuntimeDir,
        on_report: Callable[[SupervisedClock], None],
        on_end: Callable[[], None],
    ) -> None:
        """`on_end` is called whenever a sampler has ended."""
        self.job, self.clocks = job, {clock.name: clock for clock in clocks}
        self._directory, self._on_report, self._on_end = directory, on_report, on_end
        self._process: SamplerProcess | None = None
        self._wait_ticks = self._backoff_ticks = self._healthy_ticks = 0
        self._is_last_run = False
        #: The process was already ending when we were stopped, so its last burst may be too soon.
        self._is_ending_early = False
        #: It has been stopped, or its device has no clock.
        self.is_done = False
        self._start()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_sampling(self) -> bool:
        """Whether the clocks' reports are from a process that still runs."""
        return self._process is not None and self._process.has_reported

    def retry(self) -> None:
        """Cut short any wait for the next sampler."""
        if not (self._process or self.is_done):
            self._start()

    def restart(self) -> None:
        if self._process:
            self._process.stop()
        self.retry()

    def stop(self) -> None:
        """End, with a burst after this moment."""
        was_done, self.is_done, self._is_last_run = self.is_done, True, False
        if self._process:
            self._is_ending_early = self._process.is_stopping
            self._process.stop()
        elif not was_done:
            self._run_once_more()

    def tick(self) -> None:
        if self._process:
            self._healthy_ticks += self._process.has_reported
            self._process.tick()
        else:
            self._wait_ticks -= 1
            if self._wait_ticks <= 0:
                self.retry()

    def _start(self) -> None:
        self._healthy_ticks, self._is_ending_early = 0, False
        try:
            self._directory.hold()
            for clock in self.clocks.values():
                clock.put_timeline_back()
            job = self.job._replace(last_epochs=tuple(c.last_epoch for c in self.clocks.values()))
            self._process = SamplerProcess(job, self._take_report, self._take_end)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            self._fail(f"can't be started: {place}{error.strerror}")

    def _run_once_more(self) -> None:
        if not self._is_last_run and any(clock.store for clock in self.clocks.values()):
            self._is_last_run = True
            self._start()
            if self._process:
                self._process.stop()

    def _take_report(self, report: Report) -> None:
        clock = self.clocks[report.name]
        clock.take_report(report)
        self._on_report(clock)

    def _take_end(self, fault: str) -> None:
        process, self._process = self._process, None
        assert process is not None
        if fault:
            self._fail(fault)
        elif process.has_nothing_to_sample:
            self.is_done = True
        else:
            for clock in self.clocks.values():
                clock.lose_sampler("")
            if self._is_ending_early:
                self._run_once_more()
            self.retry()
        self._on_end()

    def _fail(self, fault: str) -> None:
        if self._healthy_ticks >= HEALTHY_TICKS:
            self._backoff_ticks = 0
        self._wait_ticks = wait_ticks = self._backoff_ticks
        self._backoff_ticks = min(max(2 * wait_ticks, 1), MAX_BACKOFF_TICKS)
        reason = f"its sampler {fault}"
        if not self.is_done:
            when = f"within {wait_ticks * TICK_S} s" if wait_ticks else "now"
            reason += f"; starting another {when}"
        _log.warning("%s: %s", self.job.label, reason, extra={"topic": f"{self.job.label} sampler"})
        for clock in self.clocks.values():
            clock.lose_sampler(reason)
        if self.is_done:
            self._run_once_more()
        elif not wait_ticks:
            self._start()
