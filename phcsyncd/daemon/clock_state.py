"""One clock as the daemon sees it: its sampler's reports, and its timeline as any reader's.

Its state is read from the table below, whenever it is asked for.

1. The row is what readers are given now, which only the timeline decides.
2. A clock whose sampler gives a reason is never `tracking`, and never `starting`.
3. One that has not yet tracked under this daemon is `starting` until it does, or has a reason.
4. A line that is withdrawn with no reason is on its way back, so that is `starting` too.
"""

import collections
import enum
import logging
from typing import NamedTuple

from phcsyncd.client.protocol import ClockFields
from phcsyncd.clock import lookup
from phcsyncd.clock.reader import Clock, clock_over
from phcsyncd.clock.shared import SharedStore
from phcsyncd.config.planner import Planned
from phcsyncd.errors import Error
from phcsyncd.linux.system import raw_ns
from phcsyncd.model.burst import LIVE_INTERVALS
from phcsyncd.model.segment import Segment
from phcsyncd.sampler.messages import Report
from phcsyncd.timeline.layout import Snapshot

_log = logging.getLogger(__name__)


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
        #: Where its history stood when it was first served.
        self.last_epoch = last_epoch
        self.report = Report(self.name)
        self.store: SharedStore | None = None
        #: Over the same store, for the socket.
        self.reader: Clock | None = None
        self.state = ClockState.STARTING
        self.sampler_restarts = 0
        self._has_tracked = False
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
    def is_expected(self) -> bool:
        """False for what discovery found but has never worked, such as Soft-RoCE."""
        return self._has_tracked or not (self.planned.plan.is_optional and self.report.reason)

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
        self.report = self.report._replace(reason=reason, events=None, rejected_readings=0)

    def open_timeline(self) -> None:
        if self.store and not self.store.header().retired:
            return
        try:
            store = SharedStore(self.name, self._runtime_dir)
        except Error:
            return
        if store.header().identity == self.planned.identity.encode():
            self.store, self.reader = store, clock_over(store)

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
        if report.reason:
            return f"{self.name}: {self.state}: {report.reason}"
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
            "device": self.planned.label or None,
            "reason": report.reason or None,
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
        time = lookup.convert_one(self.store, stamp, state.newest_ns + age_ns)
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
        if not snapshot.state.ready:
            return _NO_LINE
        if age_ns > LIVE_INTERVALS * self.interval_ns:
            return _PAST_LIVE
        return _LIVE if self.report.counter else _INHERITED
