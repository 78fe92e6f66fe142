"""Keeps the clocks and their samplers in step with the config and the host's devices.

Whenever the config or the devices change, `Supervisor` has the planner work out which clocks should
exist and which sampler serves each. It stops the samplers whose job has changed, and starts their
replacements as they exit. Other samplers are not disturbed.

A clock is changed or removed only after its sampler has exited, so that its last stamps are settled
and in the history first. Until then it is served as before, and other clocks do not wait for it.

`DeviceMonitor` tells the supervisor when the devices change.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from phcsyncd import locations
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.config.planner import PlannedClock, Planner, encode_config
from phcsyncd.daemon.config.schema import Config
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler.messages import SamplerJob, SamplerReport
from phcsyncd.daemon.sampler_process import TICK_S, SamplerSupervisor
from phcsyncd.errors import NoSuchClock
from phcsyncd.shm import files
from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import AddressLog
from phcsyncd.sources.discovery import (
    ETHTOOL_WAIT,
    BackgroundDiscovery,
    ClockDevice,
    discover_from_sysfs,
    why_not_found,
)
from phcsyncd.sources.kind import ClockPlan

#: How long to wait for discovery when a config is applied. It is usually enough, which avoids first
#: making a plan that lacks the devices.
DISCOVERY_WAIT_S = 0.2
#: At shutdown, the samplers are polled this many times a tick to see whether they have exited.
_STOP_POLLS_PER_TICK = 100


class Supervisor:
    """Owns the daemon's clocks, and a SamplerSupervisor for each group of them."""

    def __init__(self, directory: RuntimeDir, history: HistoryThread) -> None:
        #: The clocks being served, by name.
        self.clocks: dict[str, SupervisedClock] = {}
        #: Callbacks that run when a clock is added or removed, or changes state. They wake the
        #: daemon's main loop, and each of the socket's clients that is watching.
        self.watchers: set[Callable[[], None]] = set()
        #: Whether the latest plan is fully applied, with no old sampler left to exit.
        self.is_reconciled = True
        #: Called once the plan is fully applied. It wakes the daemon's main loop.
        self.on_reconciled: Callable[[], None] = lambda: None
        self._directory, self._history = directory, history
        self._clocks_dir = directory.clocks_dir
        self._config = Config()
        self._planner = Planner()
        self._planned: dict[str, PlannedClock] = {}
        self._addresses = AddressLog(locations.addresses_path(directory.path))
        self._monitor = DeviceMonitor(self._on_devices_changed)
        #: The devices for which the present plan was made.
        self._devices: list[ClockDevice] = []
        #: The samplers that belong to the plan, by the planner's key.
        self._samplers: dict[str, SamplerSupervisor] = {}
        #: The samplers that the plan has dropped or changed, until they exit.
        self._stopping: dict[str, SamplerSupervisor] = {}
        #: The last epoch numbers of removed clocks, by name and by device, so that a clock that
        #: returns does not reuse one.
        self._last_epochs: dict[str, int] = {}
        #: The present name of each renamed clock, by its old name.
        self._links: dict[str, str] = {}
        self._has_report = self._is_shutting_down = False

    def find(self, name: str) -> SupervisedClock:
        """Return the clock with a given name, or raise NoSuchClock.

        A renamed clock is also found by its old name, as it is in shared memory.
        """
        clock = self.clocks.get(name)
        if clock is None and locations.CLOCK_NAME.fullmatch(name):
            clock = self.clocks.get(sysfs.link_name(os.path.join(self._clocks_dir, name)))
        if clock is None:
            raise NoSuchClock(name, self.clocks)
        return clock

    def configure(self, config: Config) -> None:
        """Apply a config, at start-up or on a reload. Failed samplers are retried at once."""
        self._config = config
        # Always publish `host`, even if it is the default, because a command that runs in a
        # container would find another hostname.
        self._directory.publish_config(
            encode_config(config.model_copy(update={"host": config.host}))
        )
        self._monitor.configure(config)
        self._plan(is_reload=True)
        for sampler in self._samplers.values():
            sampler.retry()

    def tick(self) -> None:
        """Do the periodic work: look for devices, check each sampler and refresh the states."""
        self._monitor.tick()
        for sampler in [*self._samplers.values(), *self._stopping.values()]:
            sampler.tick()
        self.refresh()

    def repair(self) -> None:
        """Restore the timelines, lock files and links that were removed from the directory.

        A sampler would go on writing to its removed file, so it is restarted, and the timeline is
        restored between the old process and the new one. Raises OSError on failure.
        """
        for sampler in self._samplers.values():
            clocks = sampler.clocks.values()
            if any(c.has_lost_timeline or (sampler.is_sampling and c.lacks_files) for c in clocks):
                for clock in clocks:
                    clock.prepare_to_restore()
                sampler.restart()
        for clock in self.clocks.values():
            owner = self._samplers.get(clock.planned.sampler or "")
            if self.is_reconciled and (owner is None or owner.is_done):
                clock.restore_timeline()
        for link, name in self._links.items():
            if link not in self.clocks and not os.path.lexists(
                os.path.join(self._clocks_dir, link)
            ):
                os.symlink(name, os.path.join(self._clocks_dir, link))

    def refresh(self) -> None:
        """Derive each clock's state again, and notify the watchers of any change."""
        changes = [clock.refresh() for clock in self.clocks.values()]
        if any(changes):
            self.notify_watchers()

    def take_progress(self) -> bool:
        """Return whether a sampler has reported since the last call, or none should be running."""
        has_report, self._has_report = self._has_report, False
        return has_report or all(sampler.is_done for sampler in self._samplers.values())

    @property
    def is_starting(self) -> bool:
        """Whether discovery has yet to finish, or any clock is `starting`."""
        states = (clock.state for clock in self.clocks.values())
        return self._monitor.is_waiting or ClockState.STARTING in states

    async def stop(self) -> None:
        """Stop every sampler, and wait until each has taken its final burst and exited.

        Lost timelines are then restored, so that the next daemon can continue them.
        """
        self._is_shutting_down = True
        self._monitor.stop()
        samplers = [*self._samplers.values(), *self._stopping.values()]
        for sampler in [*self._samplers.values(), *self._being_replaced(self._jobs()).values()]:
            sampler.stop()
        polls = 0
        while any(sampler.is_running for sampler in samplers):
            await asyncio.sleep(TICK_S / _STOP_POLLS_PER_TICK)
            polls += 1
            for sampler in samplers if polls % _STOP_POLLS_PER_TICK == 0 else ():
                sampler.tick()
        for clock in self.clocks.values():
            if clock.has_lost_timeline:
                try:
                    self._directory.hold()
                    clock.restore_timeline()
                except OSError:
                    # Otherwise its readers would never look for the next daemon's file.
                    clock.retire()

    def _on_devices_changed(self) -> None:
        self._plan(is_reload=False)
        self.refresh()

    def _plan(self, is_reload: bool) -> None:
        """Plan the clocks again, stop the samplers whose jobs have changed, and reconcile.

        A sampler that reported one of its clocks absent is also restarted, to try that clock again,
        on a reload or when the clock's device has changed.
        """
        old_devices, old_jobs, self._devices = self._devices, self._jobs(), self._monitor.devices
        self._planned = self._planner.plan(self._config, self._devices)
        self._publish_addresses()
        changed = {device.identity for device in set(self._devices).difference(old_devices)}
        jobs = self._jobs()
        for key, sampler in self._being_replaced(old_jobs).items():
            if old_jobs[key] != jobs.get(key):
                sampler.stop()
        for key, sampler in list(self._samplers.items()):
            absent = {c.planned.plan.device for c in sampler.clocks.values() if c.report.is_absent}
            if sampler.job != jobs.get(key) or (absent if is_reload else absent & changed):
                self._stopping[key] = self._samplers.pop(key)
                sampler.stop()
        self._reconcile()

    def _publish_addresses(self) -> None:
        """Update the published list of each port's hardware addresses, if they have changed."""
        present = {planned.identity: planned.addresses for planned in self._planned.values()}
        if self._addresses.update(present, time.time_ns()):
            self._directory.publish(self._addresses.path, self._addresses.encode())

    def _being_replaced(self, jobs: dict[str, SamplerJob]) -> dict[str, SamplerSupervisor]:
        """Return the stopping samplers whose replacement, one of `jobs`, has not started.

        The replacement would take the burst that follows the latest stamps. If it is cancelled, the
        old sampler must be stopped again, so that it takes that final burst instead.
        """
        return {key: sampler for key, sampler in self._stopping.items() if key in jobs}

    def _jobs(self) -> dict[str, SamplerJob]:
        """Return the job that the present plan gives to each sampler, by the sampler's key."""
        groups: dict[str, list[ClockPlan]] = {}
        for planned in self._planned.values():
            if planned.sampler is not None:
                groups.setdefault(planned.sampler, []).append(planned.plan)
        path, settings = self._directory.path, self._config.settings
        return {key: SamplerJob(path, settings, tuple(plans)) for key, plans in groups.items()}

    def _reconcile(self) -> None:
        """Apply as much of the plan as is not blocked by samplers that have yet to exit.

        A job is blocked if a stopping sampler has its key or any of its clocks. This runs again
        whenever a sampler exits, until the whole plan is applied.
        """
        self._stopping = {
            key: sampler for key, sampler in self._stopping.items() if sampler.is_running
        }
        self.is_reconciled = not self._stopping
        jobs = self._jobs()
        blocked = {name for sampler in self._stopping.values() for name in sampler.clocks}
        for key, job in list(jobs.items()):
            names = {plan.name for plan in job.plans}
            if key in self._stopping or names & blocked:
                blocked |= names
                del jobs[key]
        names_before = list(self.clocks)
        self._reconcile_clocks(blocked)
        for key, job in jobs.items():
            if key not in self._samplers and not self._is_shutting_down:
                clocks = [self.clocks[plan.name] for plan in job.plans]
                self._samplers[key] = SamplerSupervisor(
                    job, clocks, self._directory, self._on_report, self._on_exit
                )
        if names_before != list(self.clocks):
            self.notify_watchers()
        if self.is_reconciled:
            self.on_reconciled()

    def _reconcile_clocks(self, blocked: set[str]) -> None:
        """Add and remove clocks to match the plan, and delete the files of those removed.

        The clocks named in `blocked` are left as they are.
        """
        old, self.clocks = self.clocks, {}
        for name, planned in self._planned.items():
            if name not in blocked:
                self.clocks[name] = self._clock_for(planned, old.pop(name, None))
            elif name in old:
                self.clocks[name] = old.pop(name)
        # Keep the old clock of a renamed device while the new name is blocked, because the new
        # clock will take over its file.
        devices = {self._planned[name].identity for name in blocked & self._planned.keys()}
        for name, clock in old.items():
            if name in blocked or clock.planned.identity in devices:
                self.clocks[name] = clock
            else:
                self._remove_clock(clock)
        with contextlib.suppress(OSError):
            self._directory.hold()
            for name in old.keys() - self.clocks.keys():
                if not os.path.islink(path := os.path.join(self._clocks_dir, name)):
                    files.retire(path)
            links = self._links | files.sweep(self._clocks_dir, self.clocks.keys() | blocked)
            self._links = {link: name for link, name in links.items() if name in self.clocks}

    def _clock_for(self, planned: PlannedClock, clock: SupervisedClock | None) -> SupervisedClock:
        """Return the clock for a plan's entry, reusing `clock` if it is the same counter.

        A new clock's epoch numbers continue from the highest that its name or its device has used.
        A discovered device that was renamed keeps its timeline file.
        """
        name = planned.plan.name
        interval_ns = planned.plan.settings_from(self._config.settings).interval_ns
        if clock is None or clock.planned.identity != planned.identity:
            if clock:
                self._remove_clock(clock)
            if planned.plan.is_optional and planned.plan.device:
                with contextlib.suppress(OSError):
                    self._directory.hold()
                    files.follow_rename(
                        self._clocks_dir, name, planned.identity, set(self._planned)
                    )
            known = [self._last_epochs.get(key, 0) for key in _epoch_keys(planned)]
            last_epoch = max(self._history.last_epoch(name), *known)
            clock = SupervisedClock(planned, self._directory.path, interval_ns, last_epoch)
        clock.planned, clock.interval_ns = planned, interval_ns
        if planned.sampler is None:
            clock.on_report(SamplerReport(reason=self._monitor.why_missing(planned.label)))
        return clock

    def _remove_clock(self, clock: SupervisedClock) -> None:
        """Retire a clock, after asking the history thread to write its remaining segments."""
        self._history.release(clock.name)
        self._last_epochs |= dict.fromkeys(_epoch_keys(clock.planned), clock.last_epoch)
        clock.retire()

    def _on_report(self, clock: SupervisedClock) -> None:
        """Handle a sampler's report: have new segments written, and refresh the clock's state."""
        self._has_report = True
        self._history.offer(clock)
        if clock.refresh():
            self.notify_watchers()

    def _on_exit(self) -> None:
        """Continue to apply the plan, since a sampler that blocked it may have exited."""
        if not self.is_reconciled:
            self._reconcile()

    def notify_watchers(self) -> None:
        for watcher in list(self.watchers):
            watcher()


def _epoch_keys(planned: PlannedClock) -> list[str]:
    """Return the keys under which a removed clock's last epoch number is remembered.

    The identity is a key only for a device, because any number of clocks may share an identity such
    as `cpu`.
    """
    return [planned.plan.name, planned.identity] if planned.plan.device else [planned.plan.name]


class DeviceMonitor:
    """Keeps the list of the host's devices, and calls `on_change` when it changes.

    Discovery asks ethtool, which can block for as long as another process holds the kernel's RTNL
    lock. So discovery runs in a thread, and its result is passed to the event loop.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is `Supervisor._on_devices_changed`."""
        self._on_change = on_change
        self._discovery: BackgroundDiscovery | None = None
        self.devices: list[ClockDevice] = []
        #: Whether the first discovery for the present config has yet to finish.
        self.is_waiting = False

    def configure(self, config: Config) -> None:
        """Start looking for the devices that a config needs, and wait briefly for the result.

        No discovery runs if the config lists clocks and none of them names a device.
        """
        scope, loop = config.scope, asyncio.get_running_loop()

        def on_thread_result() -> None:
            # The event loop may have closed while the thread ran.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._on_result)

        if config.clock and not scope.named:
            self._discovery = None
        elif self._discovery is None or self._discovery.scope != scope:
            self._discovery = BackgroundDiscovery(scope, on_thread_result)
        if self._discovery and (devices := self._discovery.current(DISCOVERY_WAIT_S)) is not None:
            self.devices = devices
        self.is_waiting = bool(self._discovery and self._discovery.latest is None)

    def tick(self) -> None:
        """Start another discovery if one is due.

        While the first discovery is stuck, the devices are guessed from sysfs alone, so that their
        clocks can start.
        """
        if self._discovery:
            self._discovery.current()
            if (
                self.is_waiting
                and not self.devices
                and (guessed := discover_from_sysfs(self._discovery.scope))
            ):
                self.devices = guessed
                self._on_change()

    def stop(self) -> None:
        self._discovery = None

    def why_missing(self, name: str) -> str:
        """Return the reason to show for a clock whose device, `name`, has not been found."""
        if self.is_waiting:
            return ETHTOOL_WAIT
        return why_not_found(name, self.devices, "waiting for it")

    def _on_result(self) -> None:
        """Take a finished discovery's devices, and report them if they are new."""
        devices = self._discovery.latest if self._discovery else None
        if devices is not None and (devices != self.devices or self.is_waiting):
            self.devices, self.is_waiting = devices, False
            self._on_change()
