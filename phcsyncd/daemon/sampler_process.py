"""Starts sampler processes, watches them, and restarts those that fail.

`SamplerProcess` is one process, from its start to its exit. It decodes the reports, kills a process
that goes silent, and works out why the process exited. `SamplerSupervisor` keeps one such process
running for a card's clocks, by three rules:

1. A sampler that dies is replaced at once. After each further death, the wait doubles.
2. The wait returns to zero once a sampler has run well for HEALTHY_TICKS.
3. A stamp can be settled only by a burst that follows it. So if the supervisor is stopped and no
   running sampler takes a final burst, one more sampler is run just for that.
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
from phcsyncd.daemon.sampler.messages import NOTHING_TO_SAMPLE, SIGNALS, SamplerJob, SamplerReport
from phcsyncd.system import signals_blocked

_log = logging.getLogger(__name__)

#: The period of the daemon's tick. Timeouts are counted in ticks and not read from a clock, so that
#: a stall of the main process is not blamed on a sampler.
TICK_S = 1
#: A sampler is killed if it takes this long to send its first report, to send each later report, or
#: to exit when told to stop. The first tick may come at once, and the last may come early.
START_TICKS, SILENT_TICKS, STOP_TICKS = 30, 5, 4
#: The time to exit for a sampler that is stopped before its first report. It is longer, because the
#: sampler has yet to open its device.
EARLY_STOP_TICKS = 7
#: The longest wait before a restart. It must be less than the systemd unit's watchdog timeout,
#: because the watchdog is pinged only while samplers report.
MAX_BACKOFF_TICKS = 8
#: A sampler that has reported for this long resets the wait before the next restart.
HEALTHY_TICKS = 10
_EXIT_POLL_S = 0.005
_PIPE_BYTES = 65536
_MAX_LINE_CHARACTERS = 300
#: Matches every line of a Python traceback except the one that names the exception.
_TRACEBACK = re.compile(r"\s|$|Traceback \(|During handling of|The above exception")
#: Matches the line of a traceback that gives a frame's file and line number.
_FRAME = re.compile(r'\s+File "(?:.*/)?(?P<file>.+)", line (?P<line>\d+)')


class SamplerSupervisor:
    """Keeps one sampler process running for a job, and passes its reports to the clocks."""

    def __init__(
        self,
        job: SamplerJob,
        clocks: list[SupervisedClock],
        directory: RuntimeDir,
        on_report: Callable[[list[SupervisedClock]], None],
        on_exit: Callable[[], None],
    ) -> None:
        """Start the first sampler.

        `on_report` is called after each report, with the clocks that it is about. `on_exit` is
        called whenever a sampler has exited. They are `Supervisor._on_report` and
        `Supervisor._on_exit`.
        """
        self.job, self.clocks = job, {clock.name: clock for clock in clocks}
        self._directory, self._on_report, self._on_exit = directory, on_report, on_exit
        self._process: SamplerProcess | None = None
        self._wait_ticks = self._backoff_ticks = self._healthy_ticks = 0
        self._is_final_run = False
        #: True if the process was already exiting when `stop` was called. Its final burst may then
        #: have come before stamps that still need one.
        self._was_already_stopping = False
        #: True once no more samplers are wanted: `stop` was called, or the device has no clock.
        self.is_done = False
        self._start()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_sampling(self) -> bool:
        """Whether the clocks' latest reports come from a process that is still running."""
        return self._process is not None and self._process.has_reported

    def retry(self) -> None:
        """Start the next sampler at once, if the supervisor is waiting to start one."""
        if not (self._process or self.is_done):
            self._start()

    def restart(self) -> None:
        """Stop the running sampler cleanly, if there is one, and start another."""
        if self._process:
            self._process.stop()
        self.retry()

    def stop(self) -> None:
        """Stop sampling, after one more burst that begins later than this call."""
        was_done, self.is_done, self._is_final_run = self.is_done, True, False
        if self._process:
            self._was_already_stopping = self._process.is_stopping
            self._process.stop()
        elif not was_done:
            self._run_for_final_burst()

    def tick(self) -> None:
        """Count one tick towards the running sampler's timeout, or towards the next restart."""
        if self._process:
            self._healthy_ticks += self._process.has_reported
            self._process.tick()
        else:
            self._wait_ticks -= 1
            if self._wait_ticks <= 0:
                self.retry()

    def _start(self) -> None:
        """Restore any lost timelines, and start a sampler. A failure counts as a death."""
        self._healthy_ticks, self._was_already_stopping = 0, False
        try:
            self._directory.hold()
            for clock in self.clocks.values():
                clock.restore_timeline()
            job = self.job._replace(last_epochs=tuple(c.last_epoch for c in self.clocks.values()))
            self._process = SamplerProcess(job, self._handle_report, self._handle_exit)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            self._fail(f"can't be started: {place}{error.strerror}")

    def _run_for_final_burst(self) -> None:
        """Start a sampler and stop it at once, so that it takes only the final burst.

        This is tried once for each `stop`, and only if some clock has a timeline to settle.
        """
        if not self._is_final_run and any(clock.store for clock in self.clocks.values()):
            self._is_final_run = True
            self._start()
            if self._process:
                self._process.stop()

    def _handle_report(self, report: SamplerReport) -> None:
        clocks = [self.clocks[name] for name in report.names]
        for clock in clocks:
            clock.on_report(report)
        self._on_report(clocks)

    def _handle_exit(self, fault: str) -> None:
        """Decide what follows a sampler's exit. `fault` says what went wrong, or is ""."""
        process, self._process = self._process, None
        assert process is not None
        if fault:
            self._fail(fault)
        elif process.has_nothing_to_sample:
            self.is_done = True
        else:
            for clock in self.clocks.values():
                clock.on_sampler_exit("")
            if self._was_already_stopping:
                self._run_for_final_burst()
            self.retry()
        self._on_exit()

    def _fail(self, fault: str) -> None:
        """Log a sampler's failure, record it in the clocks, and schedule the next attempt."""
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
            clock.on_sampler_exit(reason)
        if self.is_done:
            self._run_for_final_burst()
        elif not wait_ticks:
            self._start()


class SamplerProcess:
    """One sampler process, with its pipes and its timeouts."""

    def __init__(
        self,
        job: SamplerJob,
        on_report: Callable[[SamplerReport], None],
        on_exit: Callable[[str], None],
    ) -> None:
        """Start the process. Raises OSError if it cannot be started.

        `on_report` is called with each report. `on_exit` is called once, with a phrase that says
        what went wrong, or with "" after a clean exit. They are `SamplerSupervisor._handle_report`
        and `SamplerSupervisor._handle_exit`.
        """
        self._on_report, self._on_exit = on_report, on_exit
        self._loop = asyncio.get_running_loop()
        self._process = process = _spawn(job)
        assert process.stdout and process.stderr
        self._pipes = [_Pipe(process.stdout, self._on_stdout_line, self._await_exit)]
        self._pipes.append(_Pipe(process.stderr, self._on_stderr_line, lambda: None))
        self._label = job.label
        self._ticks_left = START_TICKS
        self._frame = self._last_message = ""
        self._is_killed = self._is_finished = False
        self.has_reported = self.is_stopping = False

    def stop(self) -> None:
        """Ask the sampler to take a final burst, settle its segments and exit."""
        if not (self.is_stopping or self._is_killed):
            self.is_stopping = True
            self._ticks_left = STOP_TICKS if self.has_reported else EARLY_STOP_TICKS
            self._process.terminate()

    def tick(self) -> None:
        """Count one tick, and kill the process if it has run out of time."""
        self._ticks_left -= 1
        if self._ticks_left > 0:
            return
        if self._is_killed:
            # The process has survived SIGKILL, so it is stuck in a driver. Treat it as gone. Its
            # locks keep the next sampler away from its files until it does exit.
            self._finish()
            self._await_exit()
        elif self._process.poll() is not None:
            self._finish()
        else:
            self._is_killed = True
            self._process.kill()

    @property
    def has_nothing_to_sample(self) -> bool:
        """Whether the process exited because the device has none of the job's clocks."""
        return self._process.returncode == NOTHING_TO_SAMPLE

    def _on_stdout_line(self, line: bytes) -> None:
        """Decode a report and pass it on. Each report restarts the timeout for silence."""
        try:
            report = SamplerReport.decode(line)
        except (ValueError, TypeError):
            # This is not a report. A sitecustomize module or the like may print as Python starts.
            self._on_stderr_line(line)
            return
        self.has_reported = True
        if not (self.is_stopping or self._is_killed):
            self._ticks_left = SILENT_TICKS
        self._on_report(report)

    def _on_stderr_line(self, line: bytes) -> None:
        """Log a line that the sampler printed.

        A traceback is not logged. Its exception and innermost frame are kept instead, for `_fault`
        to give as the cause of the exit.
        """
        text = line.decode(errors="replace")
        if frame := _FRAME.match(text):
            self._frame = f" ({frame['file']}, line {frame['line']})"
        elif not _TRACEBACK.match(text):
            self._last_message = text[:_MAX_LINE_CHARACTERS] + self._frame
            if not self._frame:
                topic = {"topic": f"{self._label} output"}
                _log.warning(
                    "%s: its sampler printed: %s", self._label, self._last_message, extra=topic
                )
            self._frame = ""

    def _await_exit(self) -> None:
        """Poll until the process has an exit status, which comes just after its pipes close."""
        if self._process.poll() is None:
            self._loop.call_later(TICK_S if self._is_finished else _EXIT_POLL_S, self._await_exit)
        else:
            self._finish()

    def _finish(self) -> None:
        """Deliver the process's remaining output and call `on_exit`, the first time only."""
        if not self._is_finished:
            self._is_finished = True
            for pipe in self._pipes:
                pipe.drain()
            self._on_exit(self._fault())

    def _fault(self) -> str:
        """Return why the process ended, to follow the words "its sampler", or "" if all is well."""
        status = self._process.returncode
        if self._is_killed:
            return "hung, and was killed"
        if status < 0:
            return f"died of {_signal_name(-status)}"
        if status == 0:
            return "" if self.is_stopping else "was ended by a SIGTERM from another process"
        if self.has_nothing_to_sample:
            return ""
        return f"died with exit status {status}{self._last_message and ': '}{self._last_message}"


class _Pipe:
    """Reads a pipe on the event loop, and calls `on_line` with each line.

    For a sampler, `on_line` is `SamplerProcess._on_stdout_line` or `_on_stderr_line`.
    """

    def __init__(
        self, file: IO[bytes], on_line: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> None:
        self._file, self._on_line, self._on_close = file, on_line, on_close
        self._unread = b""
        os.set_blocking(file.fileno(), False)
        asyncio.get_running_loop().add_reader(file, self._on_readable)

    def drain(self) -> None:
        """Deliver what the pipe holds, without waiting for more, and close it."""
        if not self._file.closed:
            with contextlib.suppress(BlockingIOError):
                self._read()
            self._close()

    def _on_readable(self) -> None:
        if not self._read():
            self._close()
            self._on_close()

    def _read(self) -> bool:
        """Read once and deliver the complete lines. Return False at the end of the file.

        An unfinished line is cut to _PIPE_BYTES, so output with no newline cannot use up memory.
        """
        data = os.read(self._file.fileno(), _PIPE_BYTES)
        *lines, self._unread = (self._unread[:_PIPE_BYTES] + data).split(b"\n")
        for line in lines:
            self._on_line(line)
        return bool(data)

    def _close(self) -> None:
        """Close the pipe, and deliver any last line that had no newline."""
        asyncio.get_running_loop().remove_reader(self._file)
        self._file.close()
        if self._unread:
            self._on_line(self._unread)


def _spawn(job: SamplerJob) -> subprocess.Popen[bytes]:
    """Start `python -m phcsyncd.daemon.sampler` for a job, with pipes for its output."""
    # -P keeps the working directory off sys.path. It is left out if this package was itself
    # imported from there, as in a source tree.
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
    # The child inherits the signal mask, so a signal that arrives while Python is starting stays
    # pending until the sampler has installed its handlers.
    with signals_blocked(SIGNALS):
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )


def _signal_name(number: int) -> str:
    """Return a name such as SIGKILL, or the number for a signal that has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
