"""One clock as the daemon sees it: its sampler's reports, and its timeline as any reader's.

Its state is read from the table below, whenever it is asked for.

1. The row is what readers are given now, which only the timeline decides.
2. A clock whose sampler gives a reason is never `tracking`, and never `starting`.
3. One that has not yet tracked under this daemon is `starting` until it does, or has a reason.
4. A line that is withdrawn with no reason is on its way back, so that is `starting` too. So is
   one whose file is being put back, as no new reader can open it.
5. One that is not `tracking` always has a reason: its sampler's, or else what we can tell.
"""

import collections
import contextlib
import enum
import logging
import os
from typing import NamedTuple

from phcsyncd import locations, native
from phcsyncd.daemon.config.planner import Planned
from phcsyncd.daemon.sampler.messages import AWAITING_BURSTS, Report
from phcsyncd.errors import Error
from phcsyncd.model.burst import LIVE_INTERVALS
from phcsyncd.model.segment import Segment
from phcsyncd.reader import lookup
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.protocol import ClockFields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm import files
from phcsyncd.shm.layout import Snapshot, take_snapshot
from phcsyncd.system import raw_ns

_log = logging.getLogger(__name__)

#: A damaged file must not hand on a number so high that the next ones would not fit.
EPOCH_LIMIT = 2**30


class ClockState(enum.StrEnum):
    STARTING = "starting"
    TRACKING = "tracking"
    HOLDOVER = "holdover"
    LOST = "lost"


class _Row(NamedTuple):
    with_reason: ClockState
    has_tracked: ClockState
    otherwise: ClockState


# fmt: off
_NO_LINE =   _Row(ClockState.LOST,     ClockState.STARTING, ClockState.STARTING)
_STALE =     _Row(ClockState.LOST,     ClockState.LOST,     ClockState.STARTING)
_PAST_LIVE = _Row(ClockState.HOLDOVER, ClockState.HOLDOVER, ClockState.STARTING)
#: Live, but the last daemon's: our own sampler has yet to report.
_INHERITED = _Row(ClockState.HOLDOVER, ClockState.STARTING, ClockState.STARTING)
_LIVE =      _Row(ClockState.HOLDOVER, ClockState.TRACKING, ClockState.TRACKING)
# fmt: on


class SupervisedClock:
    def __init__(
        self, planned: Planned, runtime_dir: str, interval_ns: int, last_epoch: int
    ) -> None:
        self.name = planned.plan.name
        self.planned, self.interval_ns, self._runtime_dir = planned, interval_ns, runtime_dir
        self._path = os.path.join(locations.clocks_dir(runtime_dir), self.name)
        #: The highest in its history when it was first served, and in files that it has left.
        self._earlier_epoch = last_epoch
        self._held: files.HeldTimeline | None = None
        #: The held file's mapping. The store's may move on by itself, as any reader's does.
        self.ring: native.Timeline | None = None
        self.report = Report(self.name)
        self.store: SharedStore | None = None
        #: Over the same store, for the socket.
        self.reader: Clock | None = None
        self.state = ClockState.STARTING
        self.sampler_restarts = 0
        self._has_tracked = self._is_moving = False
        self._earlier_events: collections.Counter[str] = collections.Counter()
        self._earlier_rejected_readings = 0
        self._told = self.state, ""
        self.open_timeline()  # the last daemon's file answers until the sampler takes it over

    @property
    def events(self) -> collections.Counter[str]:
        return self._earlier_events + collections.Counter(self.report.events)

    @property
    def rejected_readings(self) -> int:
        return self._earlier_rejected_readings + self.report.rejected_readings

    @property
    def last_epoch(self) -> int:
        return max(self._earlier_epoch, _last_epoch(self.ring) if self.ring else 0)

    @property
    def has_lost_timeline(self) -> bool:
        """Whether its file was removed or moved, other than by its sampler."""
        return bool(self._held and not self._held.is_in_place and not self._held.is_retired)

    @property
    def lacks_files(self) -> bool:
        """Whether the lock or the timeline that its sampler reports having is not there."""
        lock_path = files.lock_path(self._path)
        paths = [lock_path] if self.ring else [lock_path, self._path]
        return bool(self.report.counter) and not all(map(os.path.lexists, paths))

    @property
    def is_expected(self) -> bool:
        """False for what discovery found but has never worked, such as Soft-RoCE."""
        if self._has_tracked or not (self.planned.plan.is_optional and self.report.reason):
            return True
        # It may have worked under the last daemon, and a restart must not excuse its loss.
        snapshot = self.snapshot()
        return bool(snapshot and snapshot.state.count)

    @property
    def reason(self) -> str:
        """Why it is not tracking, or ""."""
        if self.report.reason or self.state == ClockState.TRACKING:
            return self.report.reason
        if self.report.delay or self.state == ClockState.STARTING:
            return self.report.delay or AWAITING_BURSTS
        return "its sampler is late with its bursts; see that it is not short of CPU time"

    @property
    def is_no_clock(self) -> bool:
        """Discovery found a device, but it has no such clock to be lost."""
        return self.report.is_absent and not self.is_expected

    def take_report(self, report: Report) -> None:
        if report.events and report.events != self.report.events:
            new = collections.Counter(report.events) - collections.Counter(self.report.events)
            _log.info("%s: %s", self.name, ", ".join(new), extra={"topic": f"{self.name} events"})
        self.report = report
        if report.counter:
            self.open_timeline()

    def lose_sampler(self, reason: str) -> None:
        """Counts go on from here, as the next sampler's begin at zero."""
        self._earlier_events, self._earlier_rejected_readings = self.events, self.rejected_readings
        self.report = self.report._replace(
            reason=reason, delay="its sampler is starting", events=None, rejected_readings=0
        )
        if reason:
            self.sampler_restarts += 1
            self._told = self.state, reason  # its keeper has logged that

    def open_timeline(self) -> None:
        if self._held and not self._held.is_retired:
            return
        self._let_go()
        with contextlib.suppress(Error, OSError), contextlib.ExitStack() as unless_ours:
            held = files.HeldTimeline(self._path)
            unless_ours.callback(held.close)
            store = SharedStore(self.name, self._runtime_dir)
            if held.is_in_place and store.header().identity == self.planned.identity.encode():
                self._held, self.ring = held, store.finder
                self.store, self.reader = store, clock_over(store)
                unless_ours.pop_all()

    def prepare_to_move(self) -> None:
        """Raise OSError if a lost timeline could not be put back."""
        if self._held and self.has_lost_timeline:
            self._held.check_room()
            self._is_moving = True

    def put_timeline_back(self) -> None:
        """If it was lost, with its ring and its epoch. No sampler may be running."""
        self._is_moving = False
        if self._held and self.has_lost_timeline:
            with contextlib.suppress(Error):  # a sampler may have begun another file meanwhile
                other = SharedStore(self.name, self._runtime_dir).finder
                self._earlier_epoch = max(self._earlier_epoch, _last_epoch(other))
            self._held.put_back()
            self.open_timeline()
            topic = {"topic": f"{self.name} timeline"}
            _log.warning("%s was removed, and has been put back", self._path, extra=topic)

    def retire(self) -> None:
        """Tell its readers that it has gone, unless its file lives on under a new name."""
        if self._held and not os.path.islink(self._path):
            with contextlib.suppress(OSError):
                self._held.retire()
        self._let_go()

    def _let_go(self) -> None:
        if self._held:
            self._held.close()
        self._earlier_epoch, self._held, self.ring = self.last_epoch, None, None

    def snapshot(self) -> Snapshot | None:
        snapshot = self.store.snapshot() if self.store else None
        return snapshot if snapshot and snapshot.state.newest_raw_ns else None

    def refresh(self) -> bool:
        """Judge the state again, and return whether it has changed."""
        before, self.state = self.state, self._judge()
        self._has_tracked |= self.state == ClockState.TRACKING
        reason = self.report.reason
        if (self.state, reason) != self._told:
            self._told = self.state, reason
            is_fault = bool(reason or self.state == ClockState.LOST) and not self.is_no_clock
            level = logging.WARNING if is_fault else logging.INFO
            _log.log(level, "%s", self.summary(), extra={"topic": self.name})
        return self.state != before

    def summary(self) -> str:
        report = self.report
        if report.reason or self.state in (ClockState.HOLDOVER, ClockState.LOST):
            return f"{self.name}: {self.state}: {self.reason}"
        how = f" ({report.kind}, {report.counter.khz / 1000:g} MHz)" if report.counter else ""
        return f"{self.name}: {self.state}{how}"

    def describe(self, history_fault: str) -> ClockFields:
        report, live = self.report, self._live_line()
        counter, figures = report.counter, report.figures
        return {
            "name": self.name,
            "source": report.kind or self.planned.plan.kind or "none",
            "state": self.state,
            "expected": self.is_expected,
            "absent": self.is_no_clock,
            "device": self.planned.label or None,
            "reason": self.reason or None,
            "is_phc": self.planned.plan.is_phc,
            "khz": counter.khz if counter else None,
            "stamp_bits": counter.stamp_bits if counter else None,
            "wrap_bits": counter.wrap_bits if counter else None,
            "epoch": live.epoch if live else None,
            "drift_ppb": round(figures.drift_ppb, 1) if figures else None,
            "bound_ns": self.bound_ns(),
            "sample_age_ns": self.sample_age_ns(),
            "history_fault": history_fault or None,
        }

    def sample_age_ns(self) -> int | None:
        snapshot = self.snapshot()
        return raw_ns() - snapshot.state.newest_raw_ns if snapshot else None

    def bound_ns(self) -> int | None:
        """The bound of a stamp taken now."""
        snapshot = self.snapshot()
        if not (self.store and snapshot and snapshot.state.ready and self.report.counter):
            return None
        counter, state = self.report.counter, snapshot.state
        age_ns = max(raw_ns() - state.newest_raw_ns, 0)
        stamp = (state.newest_stamp + age_ns * counter.khz // 10**6) & counter.wrap_mask
        # The stamp is estimated at the nominal rate, so a check could find it in the future.
        time = lookup.convert_one(self.store, stamp, state.newest_ns + age_ns, checked=False)
        return time.bound_ns if time.status.has_time else None

    def phc_offset_ns(self) -> int | None:
        live = self._live_line() if self.planned.plan.is_phc else None
        return live.first - live.time_ns if live else None

    def _live_line(self) -> Segment | None:
        snapshot = None if self.state == ClockState.LOST else self.snapshot()
        return snapshot.live if snapshot and snapshot.state.ready else None

    def _judge(self) -> ClockState:
        row = self._row()
        if self.report.reason:
            return row.with_reason
        return row.has_tracked if self._has_tracked else row.otherwise

    def _row(self) -> _Row:
        snapshot = self.snapshot()
        if snapshot is None:
            return _NO_LINE
        age_ns = raw_ns() - snapshot.state.newest_raw_ns
        if age_ns > snapshot.state.holdover_ns:
            return _STALE
        if not snapshot.state.ready or self._is_moving:
            return _NO_LINE
        if age_ns > LIVE_INTERVALS * self.interval_ns:
            return _PAST_LIVE
        return _LIVE if self.report.counter else _INHERITED


def _last_epoch(timeline: native.Timeline) -> int:
    count = take_snapshot(timeline).state.count
    snapshot = take_snapshot(timeline, max(count - 1, 0), 1)
    return max(segment.epoch for segment in [snapshot.live, *snapshot.segments]) % EPOCH_LIMIT
