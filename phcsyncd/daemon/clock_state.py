"""The main process's view of one clock: its state, its counters and its timeline file.

`SupervisedClock` combines two inputs: the reports of the clock's sampler, and the timeline in
shared memory, which it reads as any reader does. A report may carry a reason, which says why the
clock cannot be read. The state is not stored by transitions. It is derived afresh from those
inputs, through the table of `_StateRule`s below, by these principles:

1. The timeline alone selects the rule, so the state agrees with the answers that readers get.
2. A clock whose sampler gives a reason is never `tracking`, and never `starting`.
3. A clock that has not yet tracked under this daemon is `starting`, until it tracks or has a
   reason.
4. If the live line is withdrawn with no reason, the model is about to publish a new one, so the
   clock is `starting` again. So is a clock whose file is being restored, because no new reader can
   open it.
5. A clock that is not `tracking` always shows a reason: its sampler's, or else one that the main
   process infers.
"""

import collections
import contextlib
import enum
import logging
import os
from typing import NamedTuple

from phcsyncd import locations, native
from phcsyncd.daemon.config.planner import PlannedClock
from phcsyncd.daemon.sampler.messages import AWAITING_BURSTS, SamplerReport
from phcsyncd.errors import Error
from phcsyncd.model.burst import LIVE_INTERVALS
from phcsyncd.model.segment import Segment
from phcsyncd.reader import lookup
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.protocol import ClockFields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm import files, names
from phcsyncd.shm.layout import Snapshot, take_snapshot, take_state
from phcsyncd.shm.seqlock import RETIRED_OFFSET
from phcsyncd.system import raw_ns

_log = logging.getLogger(__name__)

#: Epoch numbers read from a timeline are reduced modulo this, so that a corrupt file cannot supply
#: a number so high that later ones overflow.
EPOCH_LIMIT = 2**30


class ClockState(enum.StrEnum):
    """A clock's state, as `phcsyncd status`, the socket and the metrics show it."""

    #: The clock is waiting for its first accepted bursts, or for those of a new epoch.
    STARTING = "starting"
    #: Bursts are being accepted on schedule.
    TRACKING = "tracking"
    #: Bursts have stopped, and answers are extrapolated with a growing bound.
    HOLDOVER = "holdover"
    #: New stamps get no time.
    LOST = "lost"


class _StateRule(NamedTuple):
    """The state of a clock, for one condition of its timeline."""

    #: The state if the sampler gives a reason.
    with_reason: ClockState
    #: The state if there is no reason, and the clock has tracked under this daemon.
    has_tracked: ClockState
    #: The state if there is no reason, and the clock has not tracked yet.
    otherwise: ClockState


#: There is no timeline or no live line, or the file is being restored.
_NO_LINE = _StateRule(
    with_reason=ClockState.LOST, has_tracked=ClockState.STARTING, otherwise=ClockState.STARTING
)
#: The newest burst is older than the holdover limit.
_STALE = _StateRule(
    with_reason=ClockState.LOST, has_tracked=ClockState.LOST, otherwise=ClockState.STARTING
)
#: The newest burst is overdue, but within the holdover limit.
_IN_HOLDOVER = _StateRule(
    with_reason=ClockState.HOLDOVER, has_tracked=ClockState.HOLDOVER, otherwise=ClockState.STARTING
)
#: The line is live, but the previous daemon wrote it: this daemon's sampler has not reported.
_INHERITED = _StateRule(
    with_reason=ClockState.HOLDOVER, has_tracked=ClockState.STARTING, otherwise=ClockState.STARTING
)
#: The line is live, and this daemon's sampler has opened the counter.
_LIVE = _StateRule(
    with_reason=ClockState.HOLDOVER, has_tracked=ClockState.TRACKING, otherwise=ClockState.TRACKING
)


class MappedRing(NamedTuple):
    """A mapped timeline file, with what the history needs to follow it through renames."""

    timeline: native.Timeline
    inode: int
    #: The names that the file has had, from its first. It is empty if there has been only one.
    names: tuple[str, ...]


class SupervisedClock:
    """One clock that the daemon serves.

    It outlives the clock's samplers, so it carries the counts of events and the last epoch number
    from each sampler to the next. It also keeps the timeline file open, so that the file can be
    restored if it is removed.
    """

    def __init__(
        self, planned: PlannedClock, runtime_dir: str, interval_ns: int, last_epoch: int
    ) -> None:
        self.name = planned.plan.name
        self.planned, self.interval_ns, self._runtime_dir = planned, interval_ns, runtime_dir
        self._path = os.path.join(locations.clocks_dir(runtime_dir), self.name)
        #: The highest epoch number in the clock's history when it was first served, or in any
        #: timeline file that it has had before the present one.
        self._earlier_epoch = last_epoch
        self._held: files.SharedFile | None = None
        #: The mapping of the held file. It may differ from `store.finder`, because a store switches
        #: to a newer file by itself.
        self.ring: MappedRing | None = None
        #: The sampler's latest report.
        self.report = SamplerReport()
        self.store: SharedStore | None = None
        #: A Clock over `store`, with which the socket converts stamps.
        self.reader: Clock | None = None
        self.state = ClockState.STARTING
        self.sampler_restarts = 0
        self._has_tracked = self._is_restoring = False
        self._earlier_events: collections.Counter[str] = collections.Counter()
        self._earlier_rejected_readings = 0
        #: The state and the reason that were last logged.
        self._logged = self.state, ""
        # The previous daemon's file gives answers until the sampler takes it over.
        self.open_timeline()

    @property
    def events(self) -> collections.Counter[str]:
        """The number of discontinuities of each kind, summed over all the clock's samplers."""
        return self._earlier_events + collections.Counter(self.report.events)

    @property
    def rejected_readings(self) -> int:
        """The number of rejected readings, summed over all the clock's samplers."""
        return self._earlier_rejected_readings + self.report.rejected_readings

    @property
    def last_epoch(self) -> int:
        """The highest epoch number that the clock is known to have used."""
        return max(self._earlier_epoch, _last_epoch(self.ring.timeline) if self.ring else 0)

    @property
    def has_lost_timeline(self) -> bool:
        """Whether the timeline file was removed or moved by anything but the clock's sampler."""
        return bool(self._held and not self._held.is_in_place and not self._held.is_retired)

    @property
    def lacks_files(self) -> bool:
        """Whether the sampler has opened the clock, yet its lock file or timeline is missing.

        A timeline that is already mapped is covered by `has_lost_timeline` instead.
        """
        lock_path = files.lock_path(self._path)
        paths = [lock_path] if self.ring else [lock_path, self._path]
        return bool(self.report.counter) and not all(map(os.path.lexists, paths))

    @property
    def is_expected(self) -> bool:
        """Whether the clock should be working, so that its failure is a fault.

        This is False only for a discovered clock that has never worked, such as Soft-RoCE's.
        """
        if self._has_tracked or not (self.planned.plan.is_optional and self.report.reason):
            return True
        # Segments in the ring show that the clock worked under the previous daemon. A restart must
        # not hide its failure.
        snapshot = self.snapshot()
        return bool(snapshot and snapshot.state.count)

    @property
    def reason(self) -> str:
        """Why the clock is not tracking, or "" if it is."""
        if self.report.reason or self.state == ClockState.TRACKING:
            return self.report.reason
        if self.report.wait_reason or self.state == ClockState.STARTING:
            return self.report.wait_reason or AWAITING_BURSTS
        return "its sampler is late with its bursts; check that it gets enough CPU time"

    @property
    def is_absent(self) -> bool:
        """Whether discovery found the device, but it turned out not to have this clock."""
        return self.report.is_absent and not self.is_expected

    def on_report(self, report: SamplerReport) -> None:
        """Store a report from the sampler, log its new events, and open the timeline."""
        if report.events and report.events != self.report.events:
            new = collections.Counter(report.events) - collections.Counter(self.report.events)
            _log.info("%s: %s", self.name, ", ".join(new), extra={"topic": f"{self.name} events"})
        self.report = report
        if report.counter:
            self.open_timeline()

    def on_sampler_exit(self, reason: str) -> None:
        """Record that the sampler has exited. `reason` says what went wrong, or is "".

        The sampler's counts are added to the totals, because the next sampler counts from zero.
        """
        self._earlier_events, self._earlier_rejected_readings = self.events, self.rejected_readings
        self.report = self.report._replace(
            reason=reason, wait_reason="its sampler is starting", events=None, rejected_readings=0
        )
        if reason:
            self.sampler_restarts += 1
            # The SamplerSupervisor has already logged this reason.
            self._logged = self.state, reason

    def open_timeline(self) -> None:
        """Open the clock's timeline file, unless the one that is open is still current.

        Nothing is opened if there is no usable file, or if the file belongs to another counter.
        """
        if self.ring and not self.ring.timeline.header()[RETIRED_OFFSET]:
            return
        self._close_timeline()
        with contextlib.suppress(Error, OSError), contextlib.ExitStack() as on_failure:
            held = files.SharedFile(self._path)
            on_failure.callback(held.close)
            store = SharedStore(self.name, self._runtime_dir, as_filed=True)
            if held.is_in_place and store.header().identity == self.planned.identity.encode():
                self._held, fd = held, held.fileno()
                self.ring = MappedRing(store.finder, os.fstat(fd).st_ino, names.names_of(fd))
                self.store, self.reader = store, clock_over(store)
                on_failure.pop_all()

    def prepare_to_restore(self) -> None:
        """If the timeline is lost, mark it as being restored.

        Raises OSError if there is no room for the copy, so that the caller does not stop a working
        sampler in vain.
        """
        if self._held and self.has_lost_timeline:
            self._held.check_room()
            self._is_restoring = True

    def restore_timeline(self) -> None:
        """If the timeline was lost, put a copy in its place, which keeps its ring and epoch.

        The clock's sampler must not be running.
        """
        self._is_restoring = False
        if self._held and self.has_lost_timeline:
            # A sampler may have started another file meanwhile. Its epochs must not be reused.
            with contextlib.suppress(Error):
                other = SharedStore(self.name, self._runtime_dir, as_filed=True).finder
                self._earlier_epoch = max(self._earlier_epoch, _last_epoch(other))
            self._held.restore()
            self.open_timeline()
            topic = {"topic": f"{self.name} timeline"}
            _log.warning("%s was removed, and has been put back", self._path, extra=topic)

    def retire(self) -> None:
        """Tell readers that the clock has gone, and close its timeline."""
        if self._held:
            with contextlib.suppress(OSError):
                self._held.retire()
        self._close_timeline()

    def leave(self) -> None:
        """Close the timeline, and retire it unless it has been moved to follow its device."""
        if self._held and self._held.is_in_place:
            self.retire()
        self._close_timeline()

    def _close_timeline(self) -> None:
        """Close the held file, remembering its last epoch number."""
        if self._held:
            self._held.close()
        self._earlier_epoch, self._held, self.ring = self.last_epoch, None, None

    def snapshot(self) -> Snapshot | None:
        """Return the timeline's present state, or None if no burst has been published in it."""
        snapshot = self.store.snapshot() if self.store else None
        return snapshot if snapshot and snapshot.state.newest_raw_ns else None

    def refresh(self) -> bool:
        """Derive the state again, log any change, and return whether the state changed."""
        before, self.state = self.state, self._current_state()
        self._has_tracked |= self.state == ClockState.TRACKING
        reason = self.report.reason
        if (self.state, reason) != self._logged:
            self._logged = self.state, reason
            is_fault = bool(reason or self.state == ClockState.LOST) and not self.is_absent
            level = logging.WARNING if is_fault else logging.INFO
            _log.log(level, "%s", self.summary(), extra={"topic": self.name})
        return self.state != before

    def summary(self) -> str:
        """Return the log line for the clock's present state."""
        report = self.report
        if report.reason or self.state in (ClockState.HOLDOVER, ClockState.LOST):
            return f"{self.name}: {self.state}: {self.reason}"
        details = f" ({report.kind}, {report.counter.khz / 1000:g} MHz)" if report.counter else ""
        return f"{self.name}: {self.state}{details}"

    def describe(self, history_fault: str) -> ClockFields:
        """Return the clock's entry for the socket's List and Watch methods."""
        report, live = self.report, self._live_line()
        counter, figures = report.counter, report.figures
        return {
            "name": self.name,
            "source": report.kind or self.planned.plan.kind or "none",
            "state": self.state,
            "expected": self.is_expected,
            "absent": self.is_absent,
            "identity": self.planned.identity if self.planned.sampler else None,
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
        """Return the age of the newest accepted burst, or None if there is none."""
        snapshot = self.snapshot()
        return raw_ns() - snapshot.state.newest_raw_ns if snapshot else None

    def bound_ns(self) -> int | None:
        """Return the error bound of a stamp taken now, or None if it would get no time."""
        snapshot = self.snapshot()
        if not (self.store and snapshot and snapshot.state.ready and self.report.counter):
            return None
        counter, state = self.report.counter, snapshot.state
        age_ns = max(raw_ns() - state.newest_raw_ns, 0)
        stamp = (state.newest_stamp + age_ns * counter.khz // 10**6) & counter.wrap_mask
        # Convert unchecked: the stamp is estimated at the nominal rate, so the check might find it
        # to be in the future.
        time = lookup.convert_one(self.store, stamp, state.newest_ns + age_ns, checked=False)
        return time.bound_ns if time.status.has_time else None

    def phc_offset_ns(self) -> int | None:
        """Return PHC time minus CLOCK_REALTIME, or None unless this is a PHC with a live line."""
        live = self._live_line() if self.planned.plan.is_phc else None
        return live.first - live.time_ns if live else None

    def _live_line(self) -> Segment | None:
        snapshot = None if self.state == ClockState.LOST else self.snapshot()
        return snapshot.live if snapshot and snapshot.state.ready else None

    def _current_state(self) -> ClockState:
        """Return the state that follows from the timeline and the latest report."""
        rule = self._state_rule()
        if self.report.reason:
            return rule.with_reason
        return rule.has_tracked if self._has_tracked else rule.otherwise

    def _state_rule(self) -> _StateRule:
        """Return the rule for the present condition of the timeline."""
        if self.store is None:
            return _NO_LINE
        state = take_state(self.store.finder)
        if not state.newest_raw_ns:
            return _NO_LINE
        age_ns = raw_ns() - state.newest_raw_ns
        if age_ns > state.holdover_ns:
            return _STALE
        if not state.ready or self._is_restoring:
            return _NO_LINE
        if age_ns > LIVE_INTERVALS * self.interval_ns:
            return _IN_HOLDOVER
        return _LIVE if self.report.counter else _INHERITED


def _last_epoch(timeline: native.Timeline) -> int:
    """Return the higher of the epoch numbers of a timeline's live line and newest segment."""
    count = take_state(timeline).count
    snapshot = take_snapshot(timeline, max(count - 1, 0), 1)
    return max(segment.epoch for segment in [snapshot.live, *snapshot.segments]) % EPOCH_LIMIT
