"""Serves the system's own clocks: `realtime`, `monotonic` and `monotonic_raw`.

They need no config, and no device that could hang, so they have no sampler. The main process reads
them in one burst each second, and at once after a step. Each has an ordinary timeline, in
a folder apart from those of the clocks that `status` lists. The two monotonic clocks are recorded
in the history. `realtime` has nothing to record, because it maps to itself.

To keep an idle daemon cheap, segments settle only every few seconds. A client that waits for a
burst or for final answers calls `hurry`, which brings both forward.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from phcsyncd import locations, system
from phcsyncd.daemon.clock_state import EPOCH_LIMIT, ClockState, MappedRing
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.sampler.pipeline import Pipeline
from phcsyncd.daemon.sampler.steps import StepLog, StepMonitor
from phcsyncd.errors import Error
from phcsyncd.history.records import Description
from phcsyncd.locations import MONOTONIC, MONOTONIC_RAW, REALTIME, SystemClock
from phcsyncd.model.burst import LEAST_INTERVAL_NS, LIVE_INTERVALS, Settings, as_burst
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.segment import NO_SYSTEM_LINE, SystemLine
from phcsyncd.model.system_clocks import (
    NANOSECONDS,
    MonotonicModel,
    raw_burst,
    raw_model,
    realtime_update,
)
from phcsyncd.native import read_system_fields
from phcsyncd.reader.clock import clock_over
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm import files
from phcsyncd.shm.layout import Snapshot, take_state
from phcsyncd.shm.writer import RealtimeWriter, new_header
from phcsyncd.units import NS_PER_S

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "system clocks"})

#: The usual interval between bursts, and the interval in a hurry.
INTERVAL_NS, _HURRIED_INTERVAL_NS = NS_PER_S, NS_PER_S // 8
#: Segments settle at the first burst this long after the last ones did. Four intervals nearly
#: fill a segment, which holds 4.29 s.
_SETTLE_NS, _HURRIED_SETTLE_NS = NS_PER_S * 13 // 4, NS_PER_S * 3 // 4
#: Each ring holds over six hours. A steered system clock may give RAW a segment for each burst.
_CAPACITIES = {REALTIME: 2**7, MONOTONIC: 2**13, MONOTONIC_RAW: 2**15}
#: A hint covers a second, so that the hints last as long as a ring of full segments.
_HINT_SHIFT = 30
_PAIRS_PER_BURST = 4


class ServedSystemClock:
    """One system clock's timeline file, and what the socket needs to answer from it."""

    state, interval_ns = ClockState.TRACKING, INTERVAL_NS

    def __init__(self, clock: SystemClock, runtime_dir: str, hurry: Callable[[], None]) -> None:
        """Adopt this boot's file, or create one. `hurry` is `SystemClockServer.hurry`."""
        self.hurry = hurry
        path = os.path.join(locations.system_clocks_dir(runtime_dir), clock.name)
        header = new_header(NANOSECONDS, _CAPACITIES[clock], system.boot_id(), clock.identity)
        self.writer = files.open_writer(path, header._replace(hint_shift=_HINT_SHIFT))
        self.store = SharedStore(clock.identity, runtime_dir, as_filed=True)
        if self.store.system_clock != clock:
            raise Error(f"a [[clock]] is named {clock.identity}; give it another name")
        self.reader = clock_over(self.store)
        self.file = files.SharedFile(path)
        self.ring = MappedRing(self.store.finder, os.fstat(self.file.fileno()).st_ino, names=())
        self.description = Description(
            clock.recorded_name, clock.identity, "system", khz=NANOSECONDS.khz, tick_ns=1
        )

    def snapshot(self) -> Snapshot | None:
        """Return the timeline's present state, or None if no burst has been published in it."""
        snapshot = self.store.snapshot()
        return snapshot if snapshot.state.newest_raw_ns else None


class _Timelines:
    """The three timelines and their models, for as long as their files and settings last."""

    def __init__(
        self,
        clocks: dict[SystemClock, ServedSystemClock],
        settings: Settings,
        last_epochs: dict[SystemClock, int],
    ) -> None:
        self.clocks, self.settings = clocks, settings
        self.realtime = RealtimeWriter(clocks[REALTIME].writer.memory)
        self.monotonic = MonotonicModel(
            settings, last_epochs[MONOTONIC], clocks[MONOTONIC].writer.last_segment
        )
        writer = clocks[MONOTONIC_RAW].writer
        checkpoint = Checkpoint.resumable(writer.read_checkpoint(), system.raw_ns())
        last_epoch = max(last_epochs[MONOTONIC_RAW], writer.last_epoch)
        self.raw = Pipeline(raw_model(settings, last_epoch, checkpoint), writer)

    def system_line(self, raw_ns: int) -> SystemLine:
        """Return RAW's prediction of the system clock, if it is from the burst at `raw_ns`."""
        state = take_state(self.clocks[MONOTONIC_RAW].writer.timeline)
        line = SystemLine(state.system_ns, state.system_rate, state.system_growth)
        return line if state.newest_raw_ns == raw_ns else NO_SYSTEM_LINE


class SystemClockServer:
    """Takes the bursts of the system's clocks and publishes them. It runs on the event loop."""

    def __init__(self, runtime_dir: str, history: HistoryThread) -> None:
        self._runtime_dir, self._history = runtime_dir, history
        self._settings = Settings()
        self._timelines: _Timelines | None = None
        self._last_epochs = dict.fromkeys(locations.RECORDED_SYSTEM_CLOCKS, 0)
        self._monitor, self._steps = StepMonitor(), StepLog()
        #: The timer of the next burst, and how long after the last one that is.
        self._timer: asyncio.TimerHandle | None = None
        self._interval_ns = INTERVAL_NS
        self._burst_raw_ns = self._settled_raw_ns = 0
        #: When the first and the last of the clients that still want final answers asked, or 0.
        self._first_wanted_raw_ns = self._wanted_raw_ns = 0

    def find(self, clock: SystemClock) -> ServedSystemClock | None:
        """Return a clock, or None if its timeline could not be made."""
        return self._timelines.clocks[clock] if self._timelines else None

    def configure(self, settings: Settings) -> None:
        """Apply a config's settings, and start serving. A failure is left to the next `repair`."""
        holdover_ns = max(settings.holdover_ns, LIVE_INTERVALS * INTERVAL_NS)
        self._settings = settings._replace(interval_ns=INTERVAL_NS, holdover_ns=holdover_ns)
        asyncio.get_running_loop().add_reader(self._monitor.fd, self._on_step)
        with contextlib.suppress(OSError):
            self.repair()
        if self._timelines:  # later segments must be recorded under any new name of the host
            self._offer(self._timelines)

    def repair(self) -> None:
        """Open the timelines, or do so again if a file is lost or the settings have changed.

        A lost file is put back, with its segments. Raises OSError on failure.
        """
        old, folder = self._timelines, locations.system_clocks_dir(self._runtime_dir)
        lost = [c.file for c in old.clocks.values() if not c.file.is_in_place] if old else []
        if old and old.settings == self._settings and not lost:
            return
        os.makedirs(folder, exist_ok=True)
        for file in lost:
            file.check_room()
        self._finish()
        for file in lost:
            file.restore()
        self._close()
        for clock, epoch in self._last_epochs.items():
            recorded = self._history.last_system_epoch(clock.recorded_name)
            self._last_epochs[clock] = max(epoch, recorded)
        try:
            clocks = {c: ServedSystemClock(c, self._runtime_dir, self.hurry) for c in _CAPACITIES}
        except Error as error:
            raise OSError(str(error)) from None
        self._timelines = _Timelines(clocks, self._settings, self._last_epochs)
        self._sample()
        self.hurry()

    def hurry(self) -> None:
        """Take frequent bursts until every stamp so far has settled."""
        self._wanted_raw_ns = system.raw_ns()
        self._first_wanted_raw_ns = self._first_wanted_raw_ns or self._wanted_raw_ns
        self._schedule(_HURRIED_INTERVAL_NS)

    def stop(self) -> None:
        """Take a last burst, and settle everything, so that the history has the last stamps."""
        asyncio.get_running_loop().remove_reader(self._monitor.fd)
        self._finish()
        self._close()

    def _finish(self) -> None:
        self._sample(is_final=True)
        self._cancel_timer()

    def _close(self) -> None:
        """Drop the models and close the files, remembering the epochs that they have used."""
        old, self._timelines = self._timelines, None
        for clock, served in old.clocks.items() if old else ():
            served.file.close()
            if clock.is_recorded and (last := served.writer.last_segment):
                self._last_epochs[clock] = last.epoch % EPOCH_LIMIT

    def _on_step(self) -> None:
        if notice := self._monitor.take():
            self._steps.add(notice)
            self._schedule(LEAST_INTERVAL_NS)

    def _schedule(self, interval_ns: int) -> None:
        """Have the next burst taken no later than an interval after the last."""
        if self._timer and self._interval_ns <= interval_ns:
            return
        self._cancel_timer()
        self._interval_ns = interval_ns
        wait_ns = min(self._burst_raw_ns - system.raw_ns(), 0) + interval_ns
        self._timer = asyncio.get_running_loop().call_later(wait_ns / NS_PER_S, self._sample)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _sample(self, is_final: bool = False) -> None:
        """Take a burst. After an unexpected error, the next `repair` starts the models again."""
        self._cancel_timer()
        try:
            if self._timelines:
                self._publish_burst(self._timelines, is_final)
        except Exception:
            _log.exception("can't follow the system's clocks")
            self._close()

    def _offer(self, timelines: _Timelines) -> None:
        """Have the history take the monotonic clocks' new segments."""
        recorded = map(timelines.clocks.__getitem__, locations.RECORDED_SYSTEM_CLOCKS)
        self._history.offer_rings([(clock.ring, clock.description) for clock in recorded])

    def _publish_burst(self, timelines: _Timelines, is_final: bool) -> None:
        """Read the clocks, publish all three timelines, and schedule the next burst."""
        timex = system.read_timex()
        fields = read_system_fields(_PAIRS_PER_BURST)
        notice = self._monitor.take()
        burst = as_burst(((), *fields, bool(timex and timex.synchronised), False, False))
        burst = self._steps.mark(burst, notice)
        # RAW's newest interval waits for the next, so only the burst before this one can settle.
        through_raw_ns, self._burst_raw_ns = self._burst_raw_ns, burst.raw_ns
        is_wanted = 0 < self._first_wanted_raw_ns < through_raw_ns
        waited_ns = burst.raw_ns - self._settled_raw_ns
        settles = is_final or waited_ns >= (_HURRIED_SETTLE_NS if is_wanted else _SETTLE_NS)

        timelines.raw.add(raw_burst(burst), defers_settling=not settles)
        line = timelines.system_line(burst.raw_ns)
        timelines.monotonic.add(burst)
        if is_final:
            timelines.raw.finish()
        if settles:
            timelines.monotonic.settle()
            self._settled_raw_ns = burst.raw_ns
            self._wanted_raw_ns *= self._wanted_raw_ns >= through_raw_ns
            self._first_wanted_raw_ns = self._wanted_raw_ns
        update = timelines.monotonic.update(line)
        timelines.clocks[MONOTONIC].writer.publish(update)
        timelines.realtime.publish(realtime_update(burst, line, self._settings))

        if update.settled or timelines.raw.has_news:
            timelines.raw.has_news = False
            self._offer(timelines)
        if notice:
            self._steps.add(notice)
            self._schedule(LEAST_INTERVAL_NS)
        is_hurried = self._wanted_raw_ns or line == NO_SYSTEM_LINE
        self._schedule(_HURRIED_INTERVAL_NS if is_hurried else INTERVAL_NS)
