"""The clocks that share one counter, and so one model.

A card's functions each have a name, a source and a timeline, but often one counter between them.
A `CounterGroup` reads that counter through one member, its leader, and publishes the same segments
in every member's timeline. Every clock is in exactly one group. It begins alone, and gets a model
of its own only if there is no group for it to join.

1. Clocks may share a model only if the hardware is known to give them one counter (see
   `SourceOpener.shared_counter`), and if their readings agree.
2. The other members are checked against the leader: a few at each burst, in turn, and all of them
   before the model can settle anything. So no timeline has a settled segment from after its
   clock's last check.
3. A member that fails a check leaves. Its timeline is settled up to its last check, as if its
   sampler had died then. It joins again when it agrees again, or else resumes from its checkpoint.
4. If no member can be read, as when the card is reset, all stay, and the model goes into holdover.
"""

import collections
from collections.abc import Iterable, Sequence

from phcsyncd.daemon.sampler.messages import AWAITING_BURSTS, NAMES_PER_REPORT, SamplerReport
from phcsyncd.daemon.sampler.pipeline import NEVER_NS, Pipeline
from phcsyncd.daemon.sampler.steps import StepLog
from phcsyncd.daemon.sampler.worker import ClockWorker
from phcsyncd.model.burst import LIVE_INTERVALS, Burst, Reading
from phcsyncd.model.events import Event, Health
from phcsyncd.sources.base import are_of_one_counter

#: How many members are checked against the leader at a quiet burst.
CHECKS_PER_BURST = 4
#: A clock is compared with a group in this many bursts before it gets a model of its own, because
#: one disagreement may be a bad read.
JOIN_ATTEMPTS = 2
#: The grace period: after this many bursts in a row that were not accepted, the clock reports a
#: reason. A newly opened source is allowed more, since it may have to measure its rate or tick.
GRACE_BURSTS, STARTUP_GRACE_BURSTS = LIVE_INTERVALS, 24
_INCONSISTENT_READINGS = (
    "its readings agree neither with the earlier ones nor with each other; run `phcsyncd doctor`"
)


class CounterGroup:
    """One or more clocks, and the pipeline that writes their timelines, once there is one.

    In each round, call `read`, then `find_model` if `needs_model`, and then `add`. The pipeline
    outlasts a failure of the sources, so that the clocks go into holdover.
    """

    def __init__(self, worker: ClockWorker) -> None:
        #: The leader comes first. The list is empty once its clocks have all gone to other groups.
        self.members = [worker]
        #: The first member's plan, which decides how often the counter is read.
        self.plan, self._interval_ns = worker.plan, worker.settings.interval_ns
        self.steps = StepLog()
        self._pipeline: Pipeline | None = None
        #: The leader's readings in this round, and whether its counter may have jumped.
        self.readings: Sequence[Reading] = ()
        self.has_jumped = False
        self._unchecked: list[ClockWorker] = []
        self._join_attempts = JOIN_ATTEMPTS
        #: How many more bursts may go unaccepted before the clocks report a reason.
        self._grace_bursts = STARTUP_GRACE_BURSTS
        self._was_accepted = self._must_check_all = False
        #: The number of bursts that had readings, since the last accepted one.
        self._rejected_bursts = 0
        self._reported_reasons: list[tuple[str, str]] = []
        #: Whether the clock has a timeline and no model.
        self.needs_model = worker.memory is not None
        #: Whether something has changed that the daemon should be told at once.
        self.needs_report = True
        #: When the next report is due, even if nothing changes.
        self.report_by_raw_ns = 0
        #: When `advance` must be called, if no burst comes first.
        self.deadline_raw_ns = NEVER_NS

    def open(self, worker: ClockWorker) -> list[ClockWorker]:
        """Try to open a member's source and its timeline. Return the members that have left.

        A member leaves if it comes back with another rate or width.
        """
        if (counter := worker.open_source()) is None:
            return []
        is_other = self._pipeline and not worker.is_same_counter(
            self._pipeline.model.counter, counter
        )
        leavers = self._release([worker]) if is_other else []
        worker.open_timeline(counter)
        if worker.source.is_open:
            self._grace_bursts, self.needs_report = STARTUP_GRACE_BURSTS, True
        self.needs_model = self._pipeline is None and worker.memory is not None
        self._must_check_all = True
        return leavers

    def read(self) -> None:
        """Read the counter. If the leader gives no readings, the first member that does leads."""
        members = self.members
        self.readings, self.has_jumped = members[0].source.read()
        if self.readings or len(members) == 1:
            return
        for member in members[1:]:
            self.readings, has_jumped = member.source.read()
            if self.readings:
                members.insert(0, members.pop(members.index(member)))
                self.has_jumped, self._must_check_all, self._unchecked = False, True, []
                return
            self.has_jumped |= has_jumped

    def find_model(self, groups: Iterable["CounterGroup"]) -> None:
        """Move this group's only clock into one of `groups`, or start a model for it, or wait.

        All the groups must have been read in this round.
        """
        [worker] = self.members
        if not worker.source.is_open:
            return
        candidates = [group for group in groups if group.may_admit(worker)]
        if any(group.admit(worker, self.readings) for group in candidates):
            self.members, self.needs_model = [], False
            return
        self._join_attempts -= bool(self.readings)
        if not (candidates and self._join_attempts > 0):
            self._pipeline, self.needs_model = worker.start_pipeline(), False

    def add(self, burst: Burst, is_final: bool) -> list[ClockWorker]:
        """Publish what a burst shows, and return the members that it makes leave.

        `is_final` says that the sampler is stopping, so everything is about to be settled.
        """
        pipeline, members = self._pipeline, self.members
        if pipeline is None:
            # A source that has not been tried yet uses up none of its grace period.
            self._grace_bursts -= bool(members[0].source.no_reading_reason)
            self._note_rejected(burst)
            return []
        has_followers = len(members) > 1
        failed = self._check_in_turn(burst, is_final) if has_followers else []
        if not failed and pipeline.renew(burst):
            members[0].checked_raw_ns = pipeline.newest_raw_ns
            return []
        if has_followers and burst.readings:
            failed += self._check([each for each in members[1:] if each not in failed], burst)
        leavers = self._release(failed) if failed else []
        members = self.members
        pipeline.tick_ns = members[0].source.tick_ns or pipeline.tick_ns
        pipeline.add(burst)
        self._after_update(pipeline)
        if burst.readings:
            members[0].checked_raw_ns = burst.raw_ns
        if pipeline.newest_raw_ns == burst.raw_ns:
            self._was_accepted, self._grace_bursts, self._rejected_bursts = True, GRACE_BURSTS, 0
            self.needs_report |= bool(self._reported_reasons)
        else:
            self._grace_bursts -= 1
            self._note_rejected(burst)
        return leavers

    def advance(self, raw_ns: int) -> None:
        """Tell the model that time has passed without a burst, and publish the result."""
        if self._pipeline:
            self._pipeline.advance(raw_ns)
            self._after_update(self._pipeline)

    def finish(self) -> None:
        """Settle and publish all that the model has, because it will get no more bursts."""
        if self._pipeline:
            self._pipeline.finish()

    def awaits_burst_after(self, raw_ns: int) -> bool:
        """Return whether a source is open, but no burst since `raw_ns` has been accepted."""
        newest_raw_ns = self._pipeline.newest_raw_ns if self._pipeline else 0
        return newest_raw_ns < raw_ns and any(member.source.is_open for member in self.members)

    def reports(self) -> list[SamplerReport]:
        """Return the members' reports, and clear `needs_report`.

        Members that have the same things to report share one.
        """
        self.needs_report, self._reported_reasons = False, self._reasons()
        names = collections.defaultdict(list)
        for member in self.members:
            names[member.own_status()].append(member.plan.name)
        model = self._pipeline.model if self._pipeline else None
        health, reports = model.health if model else Health(), []
        for own, alike in names.items():
            events = collections.Counter({Event.DEVICE_LOST: own.losses})
            events.update(dict(own.events))
            reason, wait_reason = self._reasons_for(own.fault, own.no_reading_reason)
            report = SamplerReport(
                kind=own.kind,
                reason=reason,
                is_absent=own.is_absent,
                wait_reason=wait_reason,
                counter=model.counter if model else own.counter,
                figures=model.figures() if model else None,
                events={str(kind): count for kind, count in (events + health.events).items()},
                rejected_readings=own.rejected_readings + health.rejected_readings,
                tick_ns=self._pipeline.tick_ns if self._pipeline else 0,
            )
            for i in range(0, len(alike), NAMES_PER_REPORT):
                reports.append(report._replace(names=alike[i : i + NAMES_PER_REPORT]))
        return reports

    # Joining, checking and leaving

    def may_admit(self, worker: ClockWorker) -> bool:
        """Return whether a clock should have this group's counter, and be read often enough."""
        if not (self._pipeline and self.members and worker.counter):
            return False
        shared = worker.source.opener.shared_counter
        return (
            bool(shared)
            and shared == self.members[0].source.opener.shared_counter
            and worker.is_same_counter(self._pipeline.model.counter, worker.counter)
            and self._interval_ns <= worker.settings.interval_ns
        )

    def admit(self, worker: ClockWorker, readings: Sequence[Reading]) -> bool:
        """Make a clock a member, if its readings agree and its timeline can be continued."""
        pipeline = self._pipeline
        assert pipeline is not None and worker.memory is not None
        if not (
            are_of_one_counter(self.readings, readings, pipeline.model.counter)
            and pipeline.attach(worker.memory, worker.last_epoch)
        ):
            return False
        worker.add_counts(pipeline.model.health, sign=-1)
        self.members.append(worker)
        self.needs_report = True
        return True

    def _check_in_turn(self, burst: Burst, is_final: bool) -> list[ClockWorker]:
        """Check the next few members, and return those that fail.

        All are checked if the model's deadline may come before the next burst does.
        """
        if not burst.readings:
            return []
        is_near = self.deadline_raw_ns - burst.raw_ns < self._interval_ns * 9 // 8
        if is_final or is_near or self._must_check_all:
            self._must_check_all = False
            return self._check(self.members[1:], burst)
        unchecked = self._unchecked or self.members[1:]
        self._unchecked = unchecked[CHECKS_PER_BURST:]
        return self._check(unchecked[:CHECKS_PER_BURST], burst)

    def _check(self, members: list[ClockWorker], burst: Burst) -> list[ClockWorker]:
        """Read the members that have not been checked in this burst. Return those that fail."""
        assert self._pipeline is not None
        counter, raw_ns, failed = self._pipeline.model.counter, burst.raw_ns, []
        for member in members:
            if member.checked_raw_ns == raw_ns:
                continue
            if are_of_one_counter(burst.readings, member.source.read()[0], counter):
                member.checked_raw_ns = raw_ns
            else:
                failed.append(member)
        return failed

    def _release(self, leavers: list[ClockWorker]) -> list[ClockWorker]:
        """Settle as far as every member has been checked, and remove `leavers`. Return them."""
        pipeline = self._pipeline
        assert pipeline is not None
        pipeline.finish(min(member.checked_raw_ns for member in self.members))
        for member in leavers:
            assert member.memory is not None
            member.last_epoch = pipeline.detach(member.memory)
            member.add_counts(pipeline.model.health, sign=1)
            self.members.remove(member)
        self._after_update(pipeline)
        self._unchecked = []
        if not self.members:
            self._pipeline = None
        return leavers

    # Reports

    def _after_update(self, pipeline: Pipeline) -> None:
        """Take over the pipeline's deadline, and its news for the daemon."""
        self.deadline_raw_ns = pipeline.deadline_raw_ns
        self.needs_report |= pipeline.has_news
        pipeline.has_news = False

    def _note_rejected(self, burst: Burst) -> None:
        """Record that a burst was not accepted, and ask for a report if the reasons are new."""
        self._was_accepted = False
        self._rejected_bursts += bool(burst.readings)
        self.needs_report |= self._reported_reasons != self._reasons()

    def _reasons(self) -> list[tuple[str, str]]:
        """Return each member's reasons. The list is empty if the latest burst was accepted."""
        if self._was_accepted:
            return []
        sources = (member.source for member in self.members)
        return [self._reasons_for(source.fault, source.no_reading_reason) for source in sources]

    def _reasons_for(self, fault: str, no_reading_reason: str) -> tuple[str, str]:
        """Return a report's `reason` and `wait_reason`, from those of the member's source.

        The wait reason says why the latest burst was not accepted. It becomes the reason once the
        grace period is over, unless there is a fault.
        """
        is_persistent = self._rejected_bursts >= STARTUP_GRACE_BURSTS
        wait_reason = no_reading_reason or (
            _INCONSISTENT_READINGS if is_persistent else AWAITING_BURSTS
        )
        if self._was_accepted:
            wait_reason = ""
        fault = fault or (self._pipeline.model.health.fault if self._pipeline else "")
        return (fault if fault or self._grace_bursts > 0 else wait_reason), wait_reason
