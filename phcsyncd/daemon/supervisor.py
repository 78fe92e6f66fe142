"""Keeps the clocks and their samplers in step with the config and the devices."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from phcsyncd import places
from phcsyncd.config.planner import Planned, Planner
from phcsyncd.config.schema import Config
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.process import TICK_S, SamplerProcess
from phcsyncd.errors import NoSuchClock
from phcsyncd.linux import sysfs
from phcsyncd.sampler.messages import Job, Report
from phcsyncd.sources.discovery import Device, discover, labels
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.timeline import files

_STOP_POLLS_PER_TICK = 100


class Supervisor:
    def __init__(self, runtime_dir: str, history: HistoryThread) -> None:
        self.clocks: dict[str, SupervisedClock] = {}
        #: Each is called when a clock changes state, comes or goes.
        self.watchers: set[Callable[[], None]] = set()
        self._runtime_dir, self._history = runtime_dir, history
        self._folder = places.clocks_dir(runtime_dir)
        self._config = Config()
        self._planner = Planner()
        self._samplers: dict[str, SamplerProcess] = {}
        self._leaving: list[SamplerProcess] = []
        self._fingerprint = sysfs.fingerprint()
        self._is_scan_due = False
        self._has_heard = False

    def find(self, name: str) -> SupervisedClock:
        """A renamed clock also answers to its old name, as it does in shared memory."""
        clock = self.clocks.get(name)
        if clock is None and places.CLOCK_NAME.fullmatch(name):
            clock = self.clocks.get(sysfs.link_name(os.path.join(self._folder, name)))
        if clock is None:
            raise NoSuchClock(name, self.clocks)
        return clock

    def configure(self, config: Config) -> None:
        self._config = config
        self._arrange(retry_absent=True)

    def tick(self) -> None:
        # Look once more after a change, as a device's entries do not all appear at once.
        fingerprint, self._fingerprint = self._fingerprint, sysfs.fingerprint()
        if self._is_scan_due or fingerprint != self._fingerprint:
            self._arrange(retry_absent=self._is_scan_due)
        self._is_scan_due = fingerprint != self._fingerprint
        self._leaving = [sampler for sampler in self._leaving if sampler.is_running]
        for sampler in [*self._samplers.values(), *self._leaving]:
            sampler.tick()
        self.refresh()

    def refresh(self) -> None:
        changes = [clock.refresh() for clock in self.clocks.values()]
        if any(changes):
            self._tell_watchers()

    def take_progress(self) -> bool:
        """Whether a sampler has reported since the last call, or none is needed."""
        has_heard, self._has_heard = self._has_heard, False
        return has_heard or all(sampler.is_idle for sampler in self._samplers.values())

    @property
    def is_starting(self) -> bool:
        return any(clock.state == ClockState.STARTING for clock in self.clocks.values())

    async def stop(self) -> None:
        samplers = [*self._samplers.values(), *self._leaving]
        for sampler in samplers:
            sampler.stop()
        polls = 0
        while any(sampler.is_running for sampler in samplers):
            await asyncio.sleep(TICK_S / _STOP_POLLS_PER_TICK)
            polls += 1
            for sampler in samplers if polls % _STOP_POLLS_PER_TICK == 0 else ():
                sampler.tick()

    def _arrange(self, retry_absent: bool) -> None:
        devices = discover()
        planned = self._planner.plan(self._config, devices)
        names = list(self.clocks)
        self._arrange_clocks(planned, devices)

        groups: dict[str, list[ClockPlan]] = {}
        for plan, key, _ in planned.values():
            if key is not None:
                groups.setdefault(key, []).append(plan)
        for key in self._samplers.keys() - groups.keys():
            self._leaving.append(self._samplers.pop(key))
            self._leaving[-1].stop()
        for key, plans in groups.items():
            last_epochs = tuple(self.clocks[plan.name].last_epoch for plan in plans)
            job = Job(self._runtime_dir, self._config.settings, tuple(plans), last_epochs)
            sampler = self._samplers.get(key)
            has_absent = any(self.clocks[plan.name].report.is_absent for plan in plans)
            if sampler is None:
                self._samplers[key] = SamplerProcess(job, self._take_report, self._lose_sampler)
            elif sampler.job != job or (retry_absent and has_absent):
                sampler.restart(job)
        if names != list(self.clocks):
            self._tell_watchers()

    def _arrange_clocks(self, planned: dict[str, Planned], devices: list[Device]) -> None:
        old, self.clocks = self.clocks, {}
        interval_ns = self._config.settings.interval_ns
        for name, entry in planned.items():
            clock = old.get(name)
            if clock is None or clock.planned.identity != entry.identity:
                if entry.plan.is_optional and entry.plan.device:
                    with contextlib.suppress(OSError):
                        files.follow_rename(self._folder, name, entry.identity, set(planned))
                clock = SupervisedClock(
                    entry, self._runtime_dir, interval_ns, self._history.last_epoch(name)
                )
            clock.planned, clock.interval_ns = entry, interval_ns
            if entry.sampler is None:
                found = labels(devices)
                reason = f"no device is called {entry.label} (found: {found}); waiting for it"
                clock.take_report(Report(name, reason=reason))
            self.clocks[name] = clock
        for name in old.keys() - planned.keys():
            if not os.path.islink(path := os.path.join(self._folder, name)):
                files.retire(path)

    def _take_report(self, report: Report) -> None:
        self._has_heard = True
        if clock := self.clocks.get(report.name):
            clock.take_report(report)
            self._history.offer(clock)
            if clock.refresh():
                self._tell_watchers()

    def _lose_sampler(self, job: Job, reason: str) -> None:
        for plan in job.plans:
            if clock := self.clocks.get(plan.name):
                clock.lose_sampler(reason)
                clock.sampler_restarts += bool(reason)

    def _tell_watchers(self) -> None:
        for watcher in list(self.watchers):
            watcher()
