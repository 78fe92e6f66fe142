"""One clock as the daemon sees it: its sampler's reports, and its timeline as any reader's."""

import enum
import logging
from collections import Counter as Tally
from typing import Any

from phcsyncd.clock.shared import SharedClock
from phcsyncd.daemon.planner import Planned
from phcsyncd.errors import Error
from phcsyncd.linux.system import raw_ns
from phcsyncd.model.epoch import LIVE_INTERVALS
from phcsyncd.model.segment import Segment
from phcsyncd.sampler.messages import Report
from phcsyncd.timeline.layout import Snapshot

_log = logging.getLogger(__name__)


class State(enum.StrEnum):
    STARTING = "starting"
    TRACKING = "tracking"
    HOLDOVER = "holdover"
    LOST = "lost"


class Served:
    def __init__(
        self, planned: Planned, runtime_dir: str, interval_ns: int, last_epoch: int
    ) -> None:
        self.name = planned.plan.name
        self.planned, self.interval_ns, self._runtime_dir = planned, interval_ns, runtime_dir
        #: Where its history stood when it was first served.
        self.last_epoch = last_epoch
        self.report = Report(self.name)
        self.reader: SharedClock | None = None
        self.state = State.STARTING
        self.sampler_restarts = 0
        self._has_tracked = False
        self._earlier_events: Tally[str] = Tally()
        self._earlier_rejected_samples = 0
        self._told = self.state, ""
        self.open_timeline()  # the last daemon's file answers until the sampler takes it over

    @property
    def events(self) -> Tally[str]:
        return self._earlier_events + Tally(self.report.events)

    @property
    def rejected_samples(self) -> int:
        return self._earlier_rejected_samples + self.report.rejected_samples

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
            new = Tally(report.events) - Tally(self.report.events)
            _log.info("%s: %s", self.name, ", ".join(new), extra={"topic": f"{self.name} events"})
        self.report = report
        if report.counter:
            self.open_timeline()

    def lose_sampler(self, reason: str) -> None:
        """Counts go on from here, as the next sampler's begin at zero."""
        self._earlier_events, self._earlier_rejected_samples = self.events, self.rejected_samples
        self.report = self.report._replace(reason=reason, events=None, rejected_samples=0)

    def open_timeline(self) -> None:
        if self.reader and not self.reader._header().retired:
            return
        try:
            reader = SharedClock(self.name, self._runtime_dir)
        except Error:
            return
        if reader._header().identity == self.planned.plan.identity.encode():
            self.reader = reader

    def snapshot(self) -> Snapshot | None:
        snapshot = self.reader._snapshot() if self.reader else None
        return snapshot if snapshot and snapshot.state.newest_raw_ns else None

    def refresh(self) -> bool:
        """Judge the state again, and return whether it has changed."""
        before, self.state = self.state, self._judge()
        self._has_tracked |= self.state == State.TRACKING
        reason = self.report.reason
        if (self.state, reason) != self._told:
            self._told = self.state, reason
            is_fault = bool(reason or self.state == State.LOST) and not self.is_no_clock
            level = logging.WARNING if is_fault else logging.INFO
            _log.log(level, "%s", self.summary(), extra={"topic": self.name})
        return self.state != before

    def summary(self) -> str:
        report = self.report
        if report.reason:
            return f"{self.name}: {self.state}: {report.reason}"
        how = f" ({report.source}, {report.counter.khz / 1000:g} MHz)" if report.counter else ""
        return f"{self.name}: {self.state}{how}"

    def describe(self) -> dict[str, Any]:
        """The socket's Clock type."""
        report, live = self.report, self._live_line()
        counter, figures = report.counter, report.figures
        return {
            "name": self.name,
            "source": report.source or self.planned.plan.source or "none",
            "state": self.state,
            "expected": self.is_expected,
            "device": self.planned.label or None,
            "reason": report.reason or None,
            "is_phc": self.planned.plan.is_phc,
            "khz": counter and counter.khz,
            "stamp_bits": counter and counter.stamp_bits,
            "wrap_bits": counter and counter.wrap_bits,
            "epoch": live and live.epoch,
            "drift_ppb": figures and round(figures.drift_ppb, 1),
            "bound_ns": self.bound_ns(),
            "sample_age_ns": self.sample_age_ns(),
        }

    def sample_age_ns(self) -> int | None:
        snapshot = self.snapshot()
        return raw_ns() - snapshot.state.newest_raw_ns if snapshot else None

    def bound_ns(self) -> int | None:
        """The bound of a stamp taken now."""
        snapshot = self.snapshot()
        if not (self.reader and snapshot and snapshot.state.ready and self.report.counter):
            return None
        counter, state = self.report.counter, snapshot.state
        age_ns = max(raw_ns() - state.newest_raw_ns, 0)
        stamp = (state.newest_stamp + age_ns * counter.khz // 10**6) & counter.wrap_mask
        time = self.reader._find(stamp, state.newest_ns + age_ns)
        return time.bound_ns if time.status.has_time else None

    def phc_offset_ns(self) -> int | None:
        live = self._live_line() if self.planned.plan.is_phc else None
        return live.first - live.time_ns if live else None

    def _live_line(self) -> Segment | None:
        snapshot = None if self.state == State.LOST else self.snapshot()
        return snapshot.live if snapshot and snapshot.state.ready else None

    def _judge(self) -> State:
        snapshot, reason = self.snapshot(), self.report.reason
        if snapshot is None:
            return State.LOST if reason else State.STARTING
        age_ns = raw_ns() - snapshot.state.newest_raw_ns
        if age_ns > snapshot.state.holdover_ns:
            return State.LOST if reason or self._has_tracked else State.STARTING
        if not snapshot.state.ready:
            return State.LOST if reason else State.STARTING
        if reason or age_ns > LIVE_INTERVALS * self.interval_ns:
            return State.HOLDOVER if reason or self._has_tracked else State.STARTING
        return State.TRACKING if self.report.counter else State.STARTING
