"""The sampler process's entry point and main loop.

The daemon runs this module with its own pid and a job as the arguments. The loop sleeps in epoll
until a burst, a model's deadline or a report is due, or until the system clock is stepped or
SIGTERM arrives. Clocks that have the same burst interval share a `BurstSchedule`, so they are read
together and can share readings of the device. The system clocks are read once for all of them.

On SIGTERM the sampler takes a final burst, so that every stamp so far can be settled, and exits.
"""

import gc
import os
import select
import signal
import sys
import time

from phcsyncd import system
from phcsyncd.daemon.sampler.group import CounterGroup
from phcsyncd.daemon.sampler.messages import (
    NOTHING_TO_SAMPLE,
    REPORT_INTERVAL_NS,
    SIGNALS,
    SamplerJob,
)
from phcsyncd.daemon.sampler.steps import StepMonitor, StepNotice
from phcsyncd.daemon.sampler.worker import ClockWorker, ring_capacity
from phcsyncd.model.burst import LEAST_INTERVAL_NS, as_burst
from phcsyncd.native import read_system_fields
from phcsyncd.sources.card import Card

#: A burst may be taken early by 1/64 of its interval. epoll sleeps by CLOCK_MONOTONIC, which the
#: time daemon slews, so by CLOCK_MONOTONIC_RAW it may wake a little early.
EARLY_WAKE_DIVISOR = 64
#: How often the kernel's synchronisation status is read. It is also read after each step, because a
#: step clears it.
SYNC_INTERVAL_NS = 8 * 10**9
#: After a gap or a change, a burst is accepted only once others agree with it. So a sampler that is
#: stopping takes up to this many bursts, at this interval. It tries more often if a small budget of
#: reads makes it wait.
FINAL_BURSTS, FINAL_BURST_INTERVAL_NS = 4, 10**9 // 16
#: The sampler stops opening sources in one round after this long, so that the bursts of clocks that
#: are already running are not late.
MAX_OPENING_NS = 100_000_000
#: How many paired readings of CLOCK_MONOTONIC_RAW and CLOCK_REALTIME each burst has.
PAIRS_PER_BURST = 4


class BurstSchedule:
    """Decides when a group of clocks with one burst interval take their bursts.

    A clock with a stride of N takes only every Nth burst of the schedule.
    """

    def __init__(self, interval_ns: int, workers: list[ClockWorker]) -> None:
        #: The groups that this schedule's clocks began in, or have moved to since.
        self.groups: list[CounterGroup] = []
        self.workers = workers
        self.regroup(workers)
        # Strided clocks of one PHC take the same bursts, to share readings. Different PHCs take
        # different bursts, to spread the load.
        paths = sorted({worker.plan.phc_path for worker in workers})
        self._phases = {path: phase for phase, path in enumerate(paths)}
        self._has_strides = any(worker.plan.stride > 1 for worker in workers)
        self._interval_ns = interval_ns
        self._early_ns, self._least_ns = interval_ns // EARLY_WAKE_DIVISOR, interval_ns * 3 // 4
        self._count = self._last_raw_ns = self.next_raw_ns = 0
        #: Whether the next burst is for every clock, whatever its stride.
        self._is_for_all = True

    def regroup(self, loose: list[ClockWorker]) -> None:
        """Drop the groups that have become empty, and add one for each clock in `loose`."""
        groups = [group for group in self.groups if group.members] + list(map(CounterGroup, loose))
        # Order the groups by PHC, with cycle counters first. A clock page must be read before its
        # PHC, and a PHC's readings must be used while they are fresh.
        self.groups = sorted(groups, key=lambda group: (group.plan.phc_path, group.plan.is_phc))

    def take_due(self, raw_ns: int) -> list[CounterGroup]:
        """Return the groups that should take a burst now, if any, and schedule the next burst."""
        if raw_ns < self.next_raw_ns - self._early_ns:
            return []
        # After a late start, keep the next interval long enough to measure a rate over.
        self.next_raw_ns = max(self.next_raw_ns + self._interval_ns, raw_ns + self._least_ns)
        is_for_all, self._is_for_all = self._is_for_all, False
        self._count, self._last_raw_ns = self._count + 1, raw_ns
        if is_for_all or not self._has_strides:
            return self.groups
        return [
            group
            for group in self.groups
            if (self._count + self._phases[group.plan.phc_path]) % group.plan.stride == 0
        ]

    def bring_forward(self, raw_ns: int) -> None:
        """Schedule a burst for every clock, as soon as the least interval between bursts allows."""
        soonest_ns = max(raw_ns, self._last_raw_ns + LEAST_INTERVAL_NS)
        self.next_raw_ns, self._is_for_all = min(self.next_raw_ns, soonest_ns), True


def _schedules_for(workers: list[ClockWorker], least_interval_ns: int) -> list[BurstSchedule]:
    """Group the clocks by their burst interval, and return a schedule for each group."""
    by_interval: dict[int, list[ClockWorker]] = {}
    for worker in workers:
        interval_ns = max(worker.plan.rate_limit.interval_ns, least_interval_ns)
        by_interval.setdefault(interval_ns, []).append(worker)
    return [BurstSchedule(interval_ns, group) for interval_ns, group in by_interval.items()]


def _workers_for(job: SamplerJob, card: Card) -> list[ClockWorker]:
    """Return a worker for each of the job's clocks, with those that are read most often first.

    The first clock of a counter to be opened starts its model, and sets how often it is read.
    """
    strided = sum(plan.stride > 1 for plan in job.plans)
    workers = [
        ClockWorker(plan, job.settings, job.runtime_dir, last, ring_capacity(plan, strided), card)
        for plan, last in zip(job.plans, job.last_epochs, strict=True)
    ]
    return sorted(workers, key=lambda worker: worker.plan.stride)


class Sampler:
    """The main loop of a sampler process.

    It writes reports to `reports_fd`, and stops when `stop_fd` becomes readable.
    """

    def __init__(self, job: SamplerJob, reports_fd: int, stop_fd: int) -> None:
        self._card = Card(plan.device for plan in job.plans)
        self._workers = _workers_for(job, self._card)
        #: False only if every source is known to be open.
        self._has_closed_sources = True
        self._is_all_absent = False
        self._schedules = _schedules_for(self._workers, job.settings.interval_ns)
        self._reports_fd, self._stop_fd = reports_fd, stop_fd
        self._steps = StepMonitor()
        self._synchronised, self._next_sync_raw_ns = False, 0
        # Use epoll, because select() would register with each descriptor again at every sleep.
        self._poller = select.epoll()
        for fd in (stop_fd, self._steps.fd):
            self._poller.register(fd, select.EPOLLIN)

    def run(self) -> int:
        """Sample until told to stop, or until every clock proves absent. Return the exit status."""
        wake_raw_ns = 0
        while not self._is_all_absent:
            timeout_s = max(wake_raw_ns - system.raw_ns(), 0) / 1e9
            if ready := self._poller.poll(timeout_s, 2):
                if self._stop_fd in dict(ready):
                    self._finish()
                    return 0
                self._on_step(self._steps.take())
            wake_raw_ns = self._work(system.raw_ns())
        return NOTHING_TO_SAMPLE

    def _finish(self) -> None:
        """Get an accepted burst for each clock after every stamp so far, then settle and report."""
        stop_raw_ns = system.raw_ns()
        slowest_ns = max(worker.plan.rate_limit.interval_ns for worker in self._workers)
        self._on_step(self._steps.take())
        groups = self._groups()
        for _ in range(max(FINAL_BURSTS, slowest_ns // FINAL_BURST_INTERVAL_NS + 1)):
            self._take_bursts(groups, system.raw_ns(), is_final=True)
            groups = [group for group in self._groups() if group.awaits_burst_after(stop_raw_ns)]
            if not groups:
                break
            time.sleep(FINAL_BURST_INTERVAL_NS / 1e9)
        for group in self._groups():
            group.finish()
            self._report(group, stop_raw_ns)

    def _groups(self) -> list[CounterGroup]:
        """Return every group, in the order in which they must be read."""
        return [group for schedule in self._schedules for group in schedule.groups]

    def _work(self, raw_ns: int) -> int:
        """Take the bursts, advance the models and send the reports that are due.

        Returns the time at which the loop must next wake.
        """
        due, wake_raw_ns = [], raw_ns + REPORT_INTERVAL_NS
        for schedule in self._schedules:
            due += schedule.take_due(raw_ns)
            if schedule.next_raw_ns < wake_raw_ns:
                wake_raw_ns = schedule.next_raw_ns
        if due and self._take_bursts(due, raw_ns, is_final=False):
            wake_raw_ns = min(wake_raw_ns, *(each.next_raw_ns for each in self._schedules))
        next_burst_raw_ns = wake_raw_ns
        for schedule in self._schedules:
            for group in schedule.groups:
                if group.deadline_raw_ns <= raw_ns:
                    group.advance(raw_ns)
                # Send a report early if it would fall due before the next burst, to save a wake-up.
                if group.needs_report or group.report_by_raw_ns < next_burst_raw_ns:
                    self._report(group, raw_ns)
                if group.deadline_raw_ns < wake_raw_ns:
                    wake_raw_ns = group.deadline_raw_ns
        return wake_raw_ns

    def _take_bursts(self, groups: list[CounterGroup], raw_ns: int, is_final: bool) -> bool:
        """Take one burst for each of `groups`. Return whether the system clock has been stepped.

        Closed sources that are due for another attempt are opened first.
        """
        if raw_ns >= self._next_sync_raw_ns:
            timex = system.read_timex()
            self._synchronised = bool(timex and timex.synchronised)
            self._next_sync_raw_ns = raw_ns + SYNC_INTERVAL_NS
        if self._has_closed_sources:
            groups = self._open(groups, None if is_final else MAX_OPENING_NS)
        loose, needs_model = [], False
        self._card.round.raw_ns = system.raw_ns()
        # Read every counter before running any model, so that shared readings are still fresh.
        for group in groups:
            group.read()
            needs_model |= group.needs_model
        clocks = read_system_fields(PAIRS_PER_BURST)
        notice = self._steps.take() if self._steps.is_pending() else None
        if needs_model:
            groups = self._find_models(groups)
        for group in groups:
            burst = as_burst((group.readings, *clocks, self._synchronised, group.has_jumped, False))
            if notice or not group.steps.is_idle:
                burst = group.steps.mark(burst, notice)
            loose += group.add(burst, is_final)
            if not group.readings:
                self._has_closed_sources = True
        if loose or needs_model:
            self._regroup(loose)
        if notice:
            self._on_step(notice)
        return notice is not None

    def _open(self, groups: list[CounterGroup], within_ns: int | None) -> list[CounterGroup]:
        """Open the sources that are due, stopping early once `within_ns` has passed, if given.

        Returns the groups that still have members.
        """
        due = [(group, each) for group in groups for each in group.members if each.is_due_to_open]
        start_ns, loose = system.raw_ns(), []
        with self._card.round:
            for group, worker in sorted(due, key=lambda pair: pair[1].plan.stride):
                loose += group.open(worker)
                if within_ns and system.raw_ns() - start_ns > within_ns:
                    break
        if loose:
            self._regroup(loose)
        workers = self._workers
        self._has_closed_sources = not all(w.source.is_open or w.is_absent for w in workers)
        self._is_all_absent = all(worker.is_absent for worker in workers)
        return [group for group in groups if group.members]

    def _find_models(self, groups: list[CounterGroup]) -> list[CounterGroup]:
        """Let each clock that has no model join one or start one. Return the remaining groups."""
        for group in sorted(groups, key=lambda group: group.plan.stride):
            if group.needs_model:
                group.find_model(groups)
        return [group for group in groups if group.members]

    def _regroup(self, loose: list[ClockWorker]) -> None:
        """Drop the empty groups, and give each clock that has left its group a new one."""
        for schedule in self._schedules:
            schedule.regroup([worker for worker in loose if worker in schedule.workers])
        self._has_closed_sources |= bool(loose)

    def _on_step(self, notice: StepNotice | None) -> None:
        """Record a step of the system clock, if there was one, and bring the next burst forward.

        After a step, unchecked answers are wrong until the next burst is published.
        """
        if notice is None:
            return
        self._next_sync_raw_ns = 0
        for group in self._groups():
            group.steps.add(notice)
        for schedule in self._schedules:
            schedule.bring_forward(system.raw_ns())

    def _report(self, group: CounterGroup, raw_ns: int) -> None:
        """Send a group's reports to the daemon. If the pipe is full, they are sent again later."""
        group.report_by_raw_ns = raw_ns + REPORT_INTERVAL_NS
        try:
            for report in group.reports():
                # A line is shorter than PIPE_BUF, so it is written whole or not at all.
                os.write(self._reports_fd, report.encode())
        except (BlockingIOError, BrokenPipeError):
            group.needs_report = True


def main(job: SamplerJob, daemon_pid: int) -> int:
    """Set up the process's descriptors and signals, run the sampler, and return the exit status."""
    system.die_with_parent()
    # The daemon may have died before the line above took effect.
    if os.getppid() != daemon_pid:
        return 1
    # Libraries may print, so move the reports to a descriptor of their own, and send standard
    # output to standard error.
    reports_fd = os.dup(1)
    os.dup2(2, 1)
    for fd in (reports_fd, 2):
        # Sampling must never wait for the daemon to read a pipe.
        os.set_blocking(fd, False)
    stop_fd, wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # SIGTERM's handler does nothing, but Python then writes to this pipe, which wakes the loop.
    signal.set_wakeup_fd(wake_fd)
    signal.signal(signal.SIGTERM, lambda *_: None)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    gc.freeze()
    return Sampler(job, reports_fd, stop_fd).run()


if __name__ == "__main__":
    sys.exit(main(SamplerJob.decode(sys.argv[2:]), int(sys.argv[1])))
