"""The process that samples one card. The daemon starts it, with a job as its arguments.

When clocks take their bursts. Those that share a beat can share their reads.
"""

import gc
import os
import select
import signal
import sys
import time
from operator import attrgetter

from phcsyncd import system
from phcsyncd.daemon.sampler.messages import NOTHING_TO_SAMPLE, REPORT_INTERVAL_NS, SIGNALS, Job
from phcsyncd.daemon.sampler.worker import Feed, Notice, StepWatch
from phcsyncd.model.burst import LEAST_INTERVAL_NS
from phcsyncd.sources.card import Card

#: epoll sleeps by the steered clock, so by RAW it may wake this share of an interval early.
EARLY_DIVISOR = 64


class Beat:
    """Clocks with one pace. A clock with a stride takes every so many of their bursts."""

    def __init__(self, interval_ns: int, feeds: list[Feed]) -> None:
        # A clock page must be read before its PHC is, and a PHC's readings used while fresh.
        self._feeds = sorted(feeds, key=lambda feed: (feed.plan.phc_path, feed.plan.is_phc))
        # A PHC's clocks take the same turns, and PHCs take different ones.
        paths = dict.fromkeys(feed.plan.phc_path for feed in self._feeds)
        self._turns = {path: turn for turn, path in enumerate(paths)}
        self._has_strides = any(feed.plan.stride > 1 for feed in feeds)
        self._interval_ns = interval_ns
        self._count = self._last_raw_ns = self.next_raw_ns = 0
        self._is_for_all = True

    def take_due(self, raw_ns: int) -> list[Feed]:
        if raw_ns < self.next_raw_ns - self._interval_ns // EARLY_DIVISOR:
            return []
        # After a late start, keep the next interval long enough to measure a rate over.
        self.next_raw_ns = max(
            self.next_raw_ns + self._interval_ns, raw_ns + self._interval_ns * 3 // 4
        )
        is_for_all, self._is_for_all = self._is_for_all, False
        self._count, self._last_raw_ns = self._count + 1, raw_ns
        if is_for_all or not self._has_strides:
            return self._feeds
        return [
            feed
            for feed in self._feeds
            if (self._count + self._turns[feed.plan.phc_path]) % feed.plan.stride == 0
        ]

    def take_all(self) -> list[Feed]:
        return self._feeds

    def hasten(self, raw_ns: int) -> None:
        """Have all take a burst as soon as they may."""
        soonest_ns = max(raw_ns, self._last_raw_ns + LEAST_INTERVAL_NS)
        self.next_raw_ns, self._is_for_all = min(self.next_raw_ns, soonest_ns), True


def beats_of(feeds: list[Feed], least_interval_ns: int) -> list[Beat]:
    by_interval: dict[int, list[Feed]] = {}
    for feed in feeds:
        interval_ns = max(feed.plan.pace.interval_ns, least_interval_ns)
        by_interval.setdefault(interval_ns, []).append(feed)
    return [Beat(interval_ns, its_feeds) for interval_ns, its_feeds in by_interval.items()]


#: How often the kernel's sync state is read, besides at each step, which clears it.
SYNC_INTERVAL_NS = 8 * 10**9
#: After a gap or a change, a burst is believed only once others agree with it. So a sampler that
#: is stopped takes up to this many, this far apart; more if a small budget makes it wait.
LAST_BURSTS, LAST_BURSTS_APART_NS = 4, 10**9 // 16
#: Opening stops for this round once it has taken this long, so that clocks that run are not late.
OPENING_NS = 100_000_000

_IS_ABSENT = attrgetter("is_absent")


class Sampler:
    def __init__(self, job: Job, reports_fd: int, stop_fd: int) -> None:
        self._card = card = Card(plan.device for plan in job.plans)
        self._feeds = [
            Feed(plan, job.settings, job.runtime_dir, last_epoch, card)
            for plan, last_epoch in zip(job.plans, job.last_epochs, strict=True)
        ]
        self._beats = beats_of(self._feeds, job.settings.interval_ns)
        self._reports_fd, self._stop_fd = reports_fd, stop_fd
        self._steps = StepWatch()
        self._synchronised, self._next_sync_raw_ns = False, 0
        # select() would join each descriptor's queue anew at every sleep.
        self._poller = select.epoll()
        for fd in (stop_fd, self._steps.fd):
            self._poller.register(fd, select.EPOLLIN)

    def run(self) -> int:
        wake_raw_ns = 0
        while not all(map(_IS_ABSENT, self._feeds)):
            timeout_s = max(wake_raw_ns - system.raw_ns(), 0) / 1e9
            if ready := self._poller.poll(timeout_s, 2):
                if self._stop_fd in dict(ready):
                    self._finish()
                    return 0
                self._on_step(self._steps.take())
            wake_raw_ns = self._work(system.raw_ns())
        return NOTHING_TO_SAMPLE

    def _finish(self) -> None:
        """Put a believed burst after every stamp so far, and settle them."""
        stop_raw_ns, feeds = system.raw_ns(), [f for beat in self._beats for f in beat.take_all()]
        slowest_ns = max(feed.plan.pace.interval_ns for feed in feeds)
        self._on_step(self._steps.take())
        for _ in range(max(LAST_BURSTS, slowest_ns // LAST_BURSTS_APART_NS + 1)):
            self._burst(feeds, system.raw_ns(), opening_ns=None)
            if not (feeds := [feed for feed in feeds if feed.awaits_burst_after(stop_raw_ns)]):
                break
            time.sleep(LAST_BURSTS_APART_NS / 1e9)
        for feed in self._feeds:
            feed.finish()
            self._report(feed, stop_raw_ns)

    def _work(self, raw_ns: int) -> int:
        """Do all that is due, and return when more will be."""
        due, wake_raw_ns = [], raw_ns + REPORT_INTERVAL_NS
        for beat in self._beats:
            due += beat.take_due(raw_ns)
        if due:
            self._burst(due, raw_ns, OPENING_NS)
        for beat in self._beats:
            wake_raw_ns = min(wake_raw_ns, beat.next_raw_ns)
        next_burst_raw_ns = wake_raw_ns
        for feed in self._feeds:
            if feed.deadline_raw_ns <= raw_ns:
                feed.advance(raw_ns)
            # A report that would fall due before the next burst goes now, and costs no waking.
            if feed.has_news or feed.report_by_raw_ns < next_burst_raw_ns:
                self._report(feed, raw_ns)
            if feed.deadline_raw_ns < wake_raw_ns:
                wake_raw_ns = feed.deadline_raw_ns
        return wake_raw_ns

    def _burst(self, feeds: list[Feed], raw_ns: int, opening_ns: int | None) -> None:
        if raw_ns >= self._next_sync_raw_ns:
            timex = system.read_timex()
            self._synchronised = bool(timex and timex.synchronised)
            self._next_sync_raw_ns = raw_ns + SYNC_INTERVAL_NS
        if closed := [feed for feed in feeds if not feed.supply.is_open]:
            self._open([feed for feed in closed if feed.is_due_to_open], opening_ns)
        # All are read before any model works, so that readings which they share stay fresh.
        with self._card.round:
            taken = [(feed, feed.supply.take_burst(self._synchronised)) for feed in feeds]
        notice = self._steps.take()
        for feed, burst in taken:
            feed.add(feed.steps.mark(burst, notice))
        self._on_step(notice)

    def _open(self, feeds: list[Feed], within_ns: int | None) -> None:
        start_ns = system.raw_ns()
        with self._card.round:
            for feed in feeds:
                feed.open()
                if within_ns and system.raw_ns() - start_ns > within_ns:
                    break

    def _on_step(self, notice: Notice | None) -> None:
        """After a step, unchecked answers are wrong until the next burst, so take it now."""
        if notice is None:
            return
        self._next_sync_raw_ns = 0
        for feed in self._feeds:
            feed.steps.add(notice)
        for beat in self._beats:
            beat.hasten(system.raw_ns())

    def _report(self, feed: Feed, raw_ns: int) -> None:
        feed.report_by_raw_ns = raw_ns + REPORT_INTERVAL_NS
        try:
            # A line is under PIPE_BUF, so it goes whole or not at all.
            os.write(self._reports_fd, feed.report().encode())
        except (BlockingIOError, BrokenPipeError):
            feed.has_news = True


def main(job: Job, daemon_pid: int) -> int:
    system.die_with_parent()
    if os.getppid() != daemon_pid:
        return 1
    # Libraries may print, so the reports get a descriptor of their own.
    reports_fd = os.dup(1)
    os.dup2(2, 1)
    for fd in (reports_fd, 2):
        os.set_blocking(fd, False)  # sampling never waits for the daemon
    stop_fd, wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_fd)
    signal.signal(signal.SIGTERM, lambda *_: None)
    for meant_for_the_daemon in (signal.SIGINT, signal.SIGHUP):
        signal.signal(meant_for_the_daemon, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    gc.freeze()
    return Sampler(job, reports_fd, stop_fd).run()


if __name__ == "__main__":
    sys.exit(main(Job.decode(sys.argv[2:]), int(sys.argv[1])))
