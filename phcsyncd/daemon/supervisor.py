"""Keeps the clocks and their samplers in step with the config and the host's devices.

Whenever the config or the devices change, `Supervisor` has the planner work out which clocks should
exist and which sampler serves each. It stops the samplers whose job has changed, and starts their
replacements as they exit. Other samplers are not disturbed.

A clock is changed or removed only after its sampler has exited, so that its last stamps are settled
and in the history first. Until then it is served as before, and other clocks do not wait for it.

A clock is its device. When names change, each timeline is moved to its device's new name (see
shm/names.py), and the clocks that exchange names or timelines wait for each other.

`DeviceMonitor` tells the supervisor when the devices change.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable

from phcsyncd import locations
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.config.planner import PlannedClock, Planner, encode_config
from phcsyncd.daemon.config.schema import Config
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler.messages import SamplerJob, SamplerReport
from phcsyncd.daemon.sampler_process import TICK_S, SamplerSupervisor
from phcsyncd.errors import NoSuchClock
from phcsyncd.files import file_version
from phcsyncd.shm import files, names
from phcsyncd.sources.addresses import AddressLog
from phcsyncd.sources.discovery import (
    ETHTOOL_WAIT,
    BackgroundDiscovery,
    ClockDevice,
    discover_from_sysfs,
    find_device,
    why_not_found,
)
from phcsyncd.sources.kind import ClockPlan

_log = logging.getLogger(__name__)

#: How long to wait for discovery when a config is applied. It is usually enough, which avoids first
#: making a plan that lacks the devices.
DISCOVERY_WAIT_S = 0.2
#: At shutdown, the samplers are polled this many times a tick to see whether they have exited.
_STOP_POLLS_PER_TICK = 100
#: The clocks' files are examined this often even if their directory shows no change.
_FULL_CHECK_TICKS = 60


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
        #: Called after each report from a sampler.
        self.on_report: Callable[[], None] = lambda: None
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
        #: The last epoch numbers of removed clocks, by `_counter_key`, so that a clock that
        #: returns does not reuse one.
        self._last_epochs: dict[str, int] = {}
        #: The present name of each renamed clock, by its old name.
        self._links: dict[str, str] = {}
        #: The version of the timelines' directory at the last tick, and for how long it has had it.
        self._clocks_version: tuple[int, ...] = ()
        self._quiet_ticks = 0
        self._has_report = self._is_shutting_down = False

    def find(self, name: str) -> SupervisedClock:
        """Return the clock with a given name or identity, or raise NoSuchClock.

        A renamed clock is also found by its old name, as it is in shared memory.
        """
        clock = self.clocks.get(name) or self.clocks.get(self._links.get(name, ""))
        if clock is None and locations.split_identity(name):
            clock = next((c for c in self.clocks.values() if c.planned.identity == name), None)
        if clock is None:
            raise NoSuchClock(name, self.clocks)
        return clock

    def find_current(self, name: str) -> SupervisedClock | None:
        """As `find`, but return None if a device's name has passed to another since the plan.

        A discovery is then started at once. This never blocks.
        """
        clock = self.find(name)
        if not clock.store or "/" in name or not clock.store.has_name_passed(name):
            return clock
        self._monitor.look()
        return None

    def configure(self, config: Config) -> None:
        """Apply a config, at start-up or on a reload. Failed samplers are retried at once."""
        self._config = config
        # Always publish `host`, even if it is the default, because a command that runs in a
        # container would find another hostname.
        self._directory.publish_config(
            encode_config(config.model_copy(update={"host": config.host}))
        )
        runtime, sysfs_path = self._directory.path, os.environ.get("SYSFS_PATH", "")
        self._directory.publish(names.chosen_names_path(runtime), _chosen_names(config))
        self._directory.publish(names.sysfs_note_path(runtime), sysfs_path)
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

        No file is examined while the directory is as it was when nothing was missing.
        """
        version = file_version(self._clocks_dir)
        self._quiet_ticks = self._quiet_ticks + 1 if version == self._clocks_version else 0
        self._clocks_version = version
        # A change is examined twice, because a second one may have left the same modification time.
        if self._quiet_ticks % _FULL_CHECK_TICKS > 1:
            return
        lost = {c for c in self.clocks.values() if c.has_lost_timeline}
        lacking = {c for c in self.clocks.values() if c.lacks_files}
        lacks_links = not all(
            os.path.lexists(os.path.join(self._clocks_dir, link)) for link in self._links
        )
        if lost or lacking or lacks_links:
            self._clocks_version = ()
        for sampler in self._samplers.values():
            clocks = sampler.clocks.values()
            if any(c in lost or (sampler.is_sampling and c in lacking) for c in clocks):
                for clock in clocks:
                    clock.prepare_to_restore()
                sampler.restart()
        for clock in lost:
            owner = self._samplers.get(clock.planned.sampler or "")
            if self.is_reconciled and (owner is None or owner.is_done):
                clock.restore_timeline()
        if lacks_links:
            names.write_links(self._clocks_dir, self._links)

    def refresh(self) -> None:
        """Derive each clock's state again, and notify the watchers of any change."""
        self._refresh(self.clocks.values())

    def _refresh(self, clocks: Iterable[SupervisedClock]) -> None:
        changes = [clock.refresh() for clock in clocks]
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
            self._restore_or_retire(clock)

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

        This runs again whenever a sampler exits, until the whole plan is applied.
        """
        self._stopping = {
            key: sampler for key, sampler in self._stopping.items() if sampler.is_running
        }
        self.is_reconciled = not self._stopping
        blocked = self._blocked_names()
        before = list(self.clocks.values())
        self._reconcile_clocks(blocked)
        for key, job in self._jobs().items():
            if job.plans[0].name in blocked:
                continue
            if key not in self._samplers and not self._is_shutting_down:
                clocks = [self.clocks[plan.name] for plan in job.plans]
                self._samplers[key] = SamplerSupervisor(
                    job, clocks, self._directory, self._on_report, self._on_exit
                )
        if before != list(self.clocks.values()):
            self.notify_watchers()
        if self.is_reconciled:
            self.on_reconciled()

    def _blocked_names(self) -> set[str]:
        """Return the names of the clocks, old and planned, that must wait for a sampler to exit.

        The clocks of a stopping sampler wait, and so does the job that replaces it. A clock also
        waits if it has the name, the device or the job of another that does.
        """
        old = [(name, {name, _counter_key(clock.planned)}) for name, clock in self.clocks.items()]
        new = [
            (name, {name, _counter_key(planned), f"sampler {planned.sampler or name}"})
            for name, planned in self._planned.items()
        ]
        waiting = {f"sampler {key}" for key in self._stopping}
        waiting.update(name for sampler in self._stopping.values() for name in sampler.clocks)
        while more := [keys for _, keys in old + new if keys & waiting and keys - waiting]:
            waiting.update(*more)
        return {name for name, _ in old + new if name in waiting}

    def _reconcile_clocks(self, blocked: set[str]) -> None:
        """Add and remove clocks to match the plan, and move or delete their files.

        The clocks named in `blocked` are left as they are.
        """
        old, plan = self.clocks, self._planned
        kept = {
            name: clock
            for name, clock in old.items()
            if name in blocked or (name in plan and plan[name].identity == clock.planned.identity)
        }
        leaving = [clock for name, clock in old.items() if name not in kept]
        arriving = [each for name, each in plan.items() if name not in kept and name not in blocked]
        for clock in leaving:
            self._release(clock)
        with contextlib.suppress(OSError):
            self._directory.hold()
            self._move_files(arriving, kept, blocked)
        for clock in leaving:
            clock.leave()
            self._log_leaving(clock, arriving)
        clocks = kept | {planned.plan.name: self._new_clock(planned) for planned in arriving}
        self.clocks = {name: clocks[name] for name in (*plan, *kept) if name in clocks}
        for name in plan.keys() - blocked:
            clock, planned = clocks[name], plan[name]
            clock.planned, clock.interval_ns = planned, self._interval_ns(planned)
            if planned.sampler is None:
                clock.on_report(SamplerReport(reason=self._monitor.why_missing(planned.label)))

    def _log_leaving(self, clock: SupervisedClock, arriving: Iterable[PlannedClock]) -> None:
        """Log that a clock was renamed or removed, unless its device had never been found."""
        key, topic = _counter_key(clock.planned), {"topic": f"{clock.name} name"}
        about = f"{clock.name} ({clock.planned.identity})"
        heirs = (each.plan.name for each in arriving if _counter_key(each) == key)
        if new_name := next((name for name in heirs if name != clock.name), ""):
            _log.info("%s is renamed to %s", about, new_name, extra=topic)
        elif clock.planned.sampler or clock.name not in self._planned:
            _log.info("%s is removed", about, extra=topic)

    def _release(self, clock: SupervisedClock) -> None:
        """Have a leaving clock's last segments written, and its timeline ready to be moved."""
        self._history.release(clock.name)
        key = _counter_key(clock.planned)
        self._last_epochs[key] = max(self._last_epochs.get(key, 0), clock.last_epoch)
        self._restore_or_retire(clock)

    def _restore_or_retire(self, clock: SupervisedClock) -> None:
        """Put back the timeline of a clock that has no sampler, if it was lost."""
        if clock.has_lost_timeline:
            try:
                self._directory.hold()
                clock.restore_timeline()
            except OSError:
                # Otherwise its readers would never look for another file.
                clock.retire()

    def _move_files(
        self, arriving: Iterable[PlannedClock], kept: Iterable[str], blocked: set[str]
    ) -> None:
        """Give the arriving clocks their devices' timelines, and remove the files of those gone.

        A discovered device's old names become links, for as long as no other device has them.
        """
        folder, in_use = self._clocks_dir, self._planned.keys() | blocked
        links = self._links | names.read_links(folder)
        wanted = {planned.plan.name: planned.identity for planned in arriving if planned.sampler}
        moves = names.assign(folder, wanted, blocked.union(kept)) if wanted else {}
        for name in self.clocks.keys() - in_use:
            files.retire(os.path.join(folder, name))
        links = {link: moves.get(name, name) for link, name in links.items()}
        links |= {} if self._config.clock else moves
        self._links = {
            link: name
            for link, name in links.items()
            if link not in in_use and self._may_link(link, name, in_use)
        }
        names.write_links(folder, self._links)
        files.sweep(folder, in_use)

    def _may_link(self, link: str, name: str, in_use: set[str]) -> bool:
        """Return whether an old name may still lead to the timeline `name`."""
        identity = names.identity_at(os.path.join(self._clocks_dir, name))
        counter = locations.split_identity(identity)
        owner = find_device(link.removesuffix(locations.PHC_SUFFIX), self._devices)
        is_taken = bool(owner and counter and owner.identity != counter.device)
        return not is_taken and bool(identity or name in in_use)

    def _new_clock(self, planned: PlannedClock) -> SupervisedClock:
        """Return a clock whose epoch numbers continue from the highest that its counter has used.

        They never continue from another device's, because a history takes missing numbers for lost
        epochs.
        """
        key = _counter_key(planned)
        last_epoch = max(self._history.last_epoch(key), self._last_epochs.get(key, 0))
        return SupervisedClock(
            planned, self._directory.path, self._interval_ns(planned), last_epoch
        )

    def _interval_ns(self, planned: PlannedClock) -> int:
        return planned.plan.settings_from(self._config.settings).interval_ns

    def _on_report(self, clocks: list[SupervisedClock]) -> None:
        """Handle a sampler's report: refresh the clocks' states, and have new segments written."""
        self._has_report = True
        self._refresh(clocks)
        self._history.offer(clocks)
        self.on_report()

    def _on_exit(self) -> None:
        """Continue to apply the plan, since a sampler that blocked it may have exited."""
        if not self.is_reconciled:
            self._reconcile()

    def notify_watchers(self) -> None:
        for watcher in list(self.watchers):
            watcher()


def _chosen_names(config: Config) -> str:
    """Return a line for each configured name that is not simply the name of its device."""
    labels = ((clock.name.removesuffix(locations.PHC_SUFFIX), clock) for clock in config.clock)
    return "".join(f"{label}\n" for label, clock in labels if clock.ptp or clock.device != label)


def _counter_key(planned: PlannedClock) -> str:
    """Return what a clock's counter is known by: a device's identity, or else the clock's name.

    Any number of clocks may share an identity such as `cpu`.
    """
    return planned.identity if planned.plan.device else planned.plan.name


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

    def look(self) -> None:
        """Start a discovery if sysfs has changed, without waiting for the next tick."""
        if self._discovery:
            self._discovery.current()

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
