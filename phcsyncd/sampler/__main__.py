"""The process that samples one device. The daemon starts it, with a job as its argument."""

import contextlib
import gc
import os
import select
import signal
import sys
import time
from operator import attrgetter

from phcsyncd.linux import system
from phcsyncd.native import read_system
from phcsyncd.sampler.feed import Feed
from phcsyncd.sampler.messages import NOTHING_TO_SAMPLE, REPORT_INTERVAL_NS, SIGNALS, Job

#: However fast the clock is stepped, bursts come no closer than this.
LEAST_INTERVAL_NS = 2_000_000
#: How often the kernel's sync state is read, besides at each step, which clears it.
SYNC_INTERVAL_NS = 8 * 10**9
#: After a gap or a change, a burst is believed only once others agree with it. So a sampler that
#: is stopped takes up to this many, this far apart.
LAST_BURSTS, LAST_BURSTS_APART_S = 4, 1 / 16

_HAS_NEWS, _IS_ABSENT = attrgetter("has_news"), attrgetter("is_absent")


class Sampler:
    def __init__(self, job: Job, reports_fd: int, stop_fd: int) -> None:
        self._feeds = [
            Feed(plan, job.settings, job.runtime_dir, last_epoch)
            for plan, last_epoch in zip(job.plans, job.last_epochs, strict=True)
        ]
        self._interval_ns = job.settings.interval_ns
        self._reports_fd, self._stop_fd = reports_fd, stop_fd
        self._alarm = system.StepAlarm()
        self._step_ns = read_system().step_ns
        self._synchronised, self._next_sync_raw_ns = False, 0
        self._burst_raw_ns = self._next_burst_raw_ns = self._next_report_raw_ns = 0

    def run(self) -> int:
        while not all(map(_IS_ABSENT, self._feeds)):
            wake_ns = min(self._next_burst_raw_ns, self._next_report_raw_ns)
            for feed in self._feeds:
                wake_ns = min(wake_ns, feed.deadline_raw_ns or wake_ns)
            timeout_s = max(wake_ns - system.raw_ns(), 0) / 1e9
            ready, _, _ = select.select([self._stop_fd, self._alarm.fd], [], [], timeout_s)
            if self._stop_fd in ready:
                self._finish()
                return 0
            if ready:
                self._on_step()
            self._work(system.raw_ns())
        return NOTHING_TO_SAMPLE

    def _finish(self) -> None:
        """Put a believed burst after every stamp so far, and settle them."""
        stop_raw_ns = system.raw_ns()
        for _ in range(LAST_BURSTS):
            self._burst(system.raw_ns())
            if not any(feed.awaits_burst_after(stop_raw_ns) for feed in self._feeds):
                break
            time.sleep(LAST_BURSTS_APART_S)
        for feed in self._feeds:
            feed.finish()
        self._report()

    def _work(self, raw_ns: int) -> None:
        # select() sleeps by the steered clock, so it may wake a little early by RAW.
        if raw_ns >= self._next_burst_raw_ns - self._interval_ns // 64:
            self._burst(raw_ns)
        else:
            for feed in self._feeds:
                if raw_ns >= (feed.deadline_raw_ns or raw_ns + 1):
                    feed.advance(raw_ns)
        if raw_ns >= self._next_report_raw_ns or any(map(_HAS_NEWS, self._feeds)):
            self._report()
            self._next_report_raw_ns = raw_ns + REPORT_INTERVAL_NS

    def _burst(self, raw_ns: int) -> None:
        if raw_ns >= self._next_sync_raw_ns:
            timex = system.read_timex()
            self._synchronised = bool(timex and timex.synchronised)
            self._next_sync_raw_ns = raw_ns + SYNC_INTERVAL_NS
        for feed in self._feeds:
            feed.sample(self._synchronised)
        self._burst_raw_ns = raw_ns
        # After a late start, keep the next interval long enough to measure a rate over.
        self._next_burst_raw_ns = max(
            self._next_burst_raw_ns + self._interval_ns, raw_ns + self._interval_ns * 3 // 4
        )

    def _on_step(self) -> None:
        """Live answers are wrong until the next burst, so take it now."""
        self._alarm.arm()
        self._next_sync_raw_ns = 0
        step_ns, self._step_ns = self._step_ns, read_system().step_ns
        if step_ns == self._step_ns:
            for feed in self._feeds:
                feed.count_unseen_step()
        soonest_ns = max(system.raw_ns(), self._burst_raw_ns + LEAST_INTERVAL_NS)
        self._next_burst_raw_ns = min(self._next_burst_raw_ns, soonest_ns)

    def _report(self) -> None:
        for feed in self._feeds:
            # A line is under PIPE_BUF, so it goes whole or not at all.
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                os.write(self._reports_fd, feed.report().encode())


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
    sys.exit(main(Job.decode(sys.argv[1]), int(sys.argv[2])))
