"""Keeps one sampler running for a device's clocks.

1. A sampler that dies is replaced at once. With each further death the wait doubles.
2. A healthy spell forgives the deaths before it.
3. Stamps need a burst after them. So if the keeper is stopped and no sampler then takes one, one
   more is run just for that.
"""

import logging
from collections.abc import Callable

from phcsyncd.daemon.clock_state import SupervisedClock
from phcsyncd.daemon.process import TICK_S, SamplerProcess
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.sampler.messages import Job, Report

_log = logging.getLogger(__name__)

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
