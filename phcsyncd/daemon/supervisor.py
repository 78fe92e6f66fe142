"""Keeps the clocks and their samplers in step with the config and the devices.

A clock changes or goes only once its sampler has ended, so that its last stamps are settled and
in the history first. Until then it is served as it was, and the others do not wait for it.

Tells the event loop when devices change, and never keeps it waiting for ethtool.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from phcsyncd import locations
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.config.planner import Planned, Planner, encode_config
from phcsyncd.daemon.config.schema import Config
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler.messages import Job, Report
from phcsyncd.daemon.sampler_process import TICK_S, Keeper
from phcsyncd.errors import NoSuchClock
from phcsyncd.shm import files
from phcsyncd.sources import sysfs
from phcsyncd.sources.addresses import AddressLog
from phcsyncd.sources.discovery import ETHTOOL_WAIT, Device, Survey, guess, why_not_found
from phcsyncd.sources.kind import ClockPlan

#: A new config's survey is waited for this long, which spares most a plan without its devices.
FIRST_WAIT_S = 0.2


class Scout:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._survey: Survey | None = None
        self.devices: list[Device] = []
        #: Whether the config's devices have yet to be looked for.
        self.is_waiting = False

    def configure(self, config: Config) -> None:
        scope, loop = config.scope, asyncio.get_running_loop()

        def hand_over() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._take_result)

        if config.clock and not scope.named:
            self._survey = None
        elif self._survey is None or self._survey.scope != scope:
            self._survey = Survey(scope, hand_over)
        if self._survey and (devices := self._survey.current(FIRST_WAIT_S)) is not None:
            self.devices = devices
        self.is_waiting = bool(self._survey and self._survey.latest is None)

    def tick(self) -> None:
        if self._survey:
            self._survey.current()
            if self.is_waiting and not self.devices and (guessed := guess(self._survey.scope)):
                self.devices = guessed
                self._on_change()

    def stop(self) -> None:
        self._survey = None

    def why_missing(self, name: str) -> str:
        if self.is_waiting:
            return ETHTOOL_WAIT
        return why_not_found(name, self.devices, "waiting for it")

    def _take_result(self) -> None:
        devices = self._survey.latest if self._survey else None
        if devices is not None and (devices != self.devices or self.is_waiting):
            self.devices, self.is_waiting = devices, False
            self._on_change()


_STOP_POLLS_PER_TICK = 100


class Supervisor:
    def __init__(self, directory: RuntimeDir, history: HistoryThread) -> None:
        self.clocks: dict[str, SupervisedClock] = {}
        #: Each is called when a clock changes state, comes or goes.
        self.watchers: set[Callable[[], None]] = set()
        #: Whether the clocks are those of the last config.
        self.is_arranged = True
        self.on_arranged: Callable[[], None] = lambda: None
        self._directory, self._history = directory, history
        self._folder = directory.clocks_dir
        self._config = Config()
        self._planner = Planner()
        self._planned: dict[str, Planned] = {}
        self._addresses = AddressLog(locations.addresses_path(directory.path))
        self._scout = Scout(self._take_devices)
        #: Those that the plan was made for.
        self._devices: list[Device] = []
        self._keepers: dict[str, Keeper] = {}
        self._leaving: dict[str, Keeper] = {}
        #: Of clocks that have gone, by name and by device, in case they come back.
        self._last_epochs: dict[str, int] = {}
        #: From the old name of each renamed clock to its new one.
        self._links: dict[str, str] = {}
        self._has_heard = self._is_stopping = False

    def find(self, name: str) -> SupervisedClock:
        """A renamed clock also answers to its old name, as it does in shared memory."""
        clock = self.clocks.get(name)
        if clock is None and locations.CLOCK_NAME.fullmatch(name):
            clock = self.clocks.get(sysfs.link_name(os.path.join(self._folder, name)))
        if clock is None:
            raise NoSuchClock(name, self.clocks)
        return clock

    def configure(self, config: Config) -> None:
        self._config = config
        # A command in a container has another hostname, so ours is always published.
        self._directory.publish_config(
            encode_config(config.model_copy(update={"host": config.host}))
        )
        self._scout.configure(config)
        self._plan(is_reload=True)
        for keeper in self._keepers.values():
            keeper.retry()

    def tick(self) -> None:
        self._scout.tick()
        for keeper in [*self._keepers.values(), *self._leaving.values()]:
            keeper.tick()
        self.refresh()

    def mend(self) -> None:
        """Put back what the clocks' directory has lost. A sampler is restarted to move to it."""
        for keeper in self._keepers.values():
            clocks = keeper.clocks.values()
            if any(c.has_lost_timeline or (keeper.is_sampling and c.lacks_files) for c in clocks):
                for clock in clocks:
                    clock.prepare_to_move()
                keeper.restart()
        for clock in self.clocks.values():
            owner = self._keepers.get(clock.planned.sampler or "")
            if self.is_arranged and (owner is None or owner.is_done):
                clock.put_timeline_back()
        for link, name in self._links.items():
            if link not in self.clocks and not os.path.lexists(os.path.join(self._folder, link)):
                os.symlink(name, os.path.join(self._folder, link))

    def refresh(self) -> None:
        changes = [clock.refresh() for clock in self.clocks.values()]
        if any(changes):
            self.tell_watchers()

    def take_progress(self) -> bool:
        """Whether a sampler has reported since the last call, or none is needed."""
        has_heard, self._has_heard = self._has_heard, False
        return has_heard or all(keeper.is_done for keeper in self._keepers.values())

    @property
    def is_starting(self) -> bool:
        states = (clock.state for clock in self.clocks.values())
        return self._scout.is_waiting or ClockState.STARTING in states

    async def stop(self) -> None:
        self._is_stopping = True
        self._scout.stop()
        keepers = [*self._keepers.values(), *self._leaving.values()]
        for keeper in [*self._keepers.values(), *self._awaited(self._jobs()).values()]:
            keeper.stop()
        polls = 0
        while any(keeper.is_running for keeper in keepers):
            await asyncio.sleep(TICK_S / _STOP_POLLS_PER_TICK)
            polls += 1
            for keeper in keepers if polls % _STOP_POLLS_PER_TICK == 0 else ():
                keeper.tick()
        for clock in self.clocks.values():
            if clock.has_lost_timeline:
                try:
                    self._directory.hold()
                    clock.put_timeline_back()
                except OSError:
                    clock.retire()  # or its readers would never look for the next daemon's

    def _take_devices(self) -> None:
        self._plan(is_reload=False)
        self.refresh()

    def _plan(self, is_reload: bool) -> None:
        """A clock that was absent is tried again at a reload, and when its device changes."""
        old_devices, old_jobs, self._devices = self._devices, self._jobs(), self._scout.devices
        self._planned = self._planner.plan(self._config, self._devices)
        self._publish_addresses()
        changed = {device.identity for device in set(self._devices).difference(old_devices)}
        jobs = self._jobs()
        for key, keeper in self._awaited(old_jobs).items():
            if old_jobs[key] != jobs.get(key):
                keeper.stop()
        for key, keeper in list(self._keepers.items()):
            absent = {c.planned.plan.device for c in keeper.clocks.values() if c.report.is_absent}
            if keeper.job != jobs.get(key) or (absent if is_reload else absent & changed):
                self._leaving[key] = self._keepers.pop(key)
                keeper.stop()
        self._arrange()

    def _publish_addresses(self) -> None:
        present = {entry.identity: entry.addresses for entry in self._planned.values()}
        if self._addresses.update(present, time.time_ns()):
            self._directory.publish(self._addresses.path, self._addresses.encode())

    def _awaited(self, jobs: dict[str, Job]) -> dict[str, Keeper]:
        """Those leaving that a job waits for. If it never starts, they owe its last burst."""
        return {key: keeper for key, keeper in self._leaving.items() if key in jobs}

    def _jobs(self) -> dict[str, Job]:
        groups: dict[str, list[ClockPlan]] = {}
        for entry in self._planned.values():
            if entry.sampler is not None:
                groups.setdefault(entry.sampler, []).append(entry.plan)
        path, settings = self._directory.path, self._config.settings
        return {key: Job(path, settings, tuple(plans)) for key, plans in groups.items()}

    def _arrange(self) -> None:
        """Carry out as much of the plan as the samplers that are leaving allow."""
        self._leaving = {key: keeper for key, keeper in self._leaving.items() if keeper.is_running}
        self.is_arranged = not self._leaving
        jobs = self._jobs()
        waiting = {name for keeper in self._leaving.values() for name in keeper.clocks}
        for key, job in list(jobs.items()):
            names = {plan.name for plan in job.plans}
            if key in self._leaving or names & waiting:
                waiting |= names
                del jobs[key]
        names_before = list(self.clocks)
        self._arrange_clocks(waiting)
        for key, job in jobs.items():
            if key not in self._keepers and not self._is_stopping:
                clocks = [self.clocks[plan.name] for plan in job.plans]
                self._keepers[key] = Keeper(
                    job, clocks, self._directory, self._take_report, self._take_end
                )
        if names_before != list(self.clocks):
            self.tell_watchers()
        if self.is_arranged:
            self.on_arranged()

    def _arrange_clocks(self, waiting: set[str]) -> None:
        old, self.clocks = self.clocks, {}
        for name, entry in self._planned.items():
            if name not in waiting:
                self.clocks[name] = self._serve(entry, old.pop(name, None))
            elif name in old:
                self.clocks[name] = old.pop(name)
        # A device's new name may be waiting for the file of an old one.
        devices = {self._planned[name].identity for name in waiting & self._planned.keys()}
        for name, clock in old.items():
            if name in waiting or clock.planned.identity in devices:
                self.clocks[name] = clock
            else:
                self._dismiss(clock)
        with contextlib.suppress(OSError):
            self._directory.hold()
            for name in old.keys() - self.clocks.keys():
                if not os.path.islink(path := os.path.join(self._folder, name)):
                    files.retire(path)
            links = self._links | files.sweep(self._folder, self.clocks.keys() | waiting)
            self._links = {link: name for link, name in links.items() if name in self.clocks}

    def _serve(self, entry: Planned, clock: SupervisedClock | None) -> SupervisedClock:
        name = entry.plan.name
        interval_ns = entry.plan.settings_from(self._config.settings).interval_ns
        if clock is None or clock.planned.identity != entry.identity:
            if clock:
                self._dismiss(clock)
            if entry.plan.is_optional and entry.plan.device:
                with contextlib.suppress(OSError):
                    self._directory.hold()
                    files.follow_rename(self._folder, name, entry.identity, set(self._planned))
            known = [self._last_epochs.get(key, 0) for key in _epoch_keys(entry)]
            last_epoch = max(self._history.last_epoch(name), *known)
            clock = SupervisedClock(entry, self._directory.path, interval_ns, last_epoch)
        clock.planned, clock.interval_ns = entry, interval_ns
        if entry.sampler is None:
            clock.take_report(Report(name, reason=self._scout.why_missing(entry.label)))
        return clock

    def _dismiss(self, clock: SupervisedClock) -> None:
        self._history.release(clock.name)
        self._last_epochs |= dict.fromkeys(_epoch_keys(clock.planned), clock.last_epoch)
        clock.retire()

    def _take_report(self, clock: SupervisedClock) -> None:
        self._has_heard = True
        self._history.offer(clock)
        if clock.refresh():
            self.tell_watchers()

    def _take_end(self) -> None:
        if not self.is_arranged:
            self._arrange()

    def tell_watchers(self) -> None:
        for watcher in list(self.watchers):
            watcher()


def _epoch_keys(entry: Planned) -> list[str]:
    """Only a device's identity is its own: any two clocks may be `cpu`."""
    return [entry.plan.name, entry.identity] if entry.plan.device else [entry.plan.name]
