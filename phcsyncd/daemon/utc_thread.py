"""Keeps the bound to UTC from a thread of its own, so a silent source holds up nothing else."""

import logging
import os
import select
import threading
import time

from phcsyncd.client.protocol import UtcFields
from phcsyncd.config.utc import UtcConfig
from phcsyncd.daemon.threads import start_thread
from phcsyncd.daemon.utc_asker import UtcAsker
from phcsyncd.daemon.utc_recorder import UtcRecorder
from phcsyncd.errors import Error
from phcsyncd.linux import system
from phcsyncd.timeline.utc_file import UtcFile
from phcsyncd.utc.moves import Poll
from phcsyncd.utc.period import Present, growth_ns
from phcsyncd.utc.reading import NO_SOURCE, Standing, State
from phcsyncd.utc.tracker import POLL_NS, Tracker

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "utc"})

#: A step brings the next poll forward, but a storm of them must not pester the source.
LEAST_INTERVAL_S = 0.1
STOP_S = 2


class UtcThread:
    """Its public methods are for the daemon's thread."""

    def __init__(self, runtime_dir: str, config: UtcConfig, recorder: UtcRecorder) -> None:
        self._runtime_dir, self._recorder = runtime_dir, recorder
        try:
            self._file = UtcFile(runtime_dir)
        except OSError as error:
            raise Error(
                f"can't publish the bound to UTC in {runtime_dir}: {error.strerror}; "
                "mend that, or give another --runtime-dir"
            ) from None
        #: Held to write the file, or to mend it.
        self._file_lock = threading.Lock()
        self._tracker = Tracker(system.boot_id(), self._file.left)
        self._config, self._asker = config, UtcAsker(config, runtime_dir)
        self._alarm, self._wake_fd = system.StepAlarm(), os.eventfd(0)
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="utc", daemon=True)
        self._told: Standing | None = None
        unasked = Standing(self._asker.name, State.UNKNOWN)
        self.present = Present(unasked, 0, 0, 0, reason="it has yet to answer")

    def start(self) -> None:
        start_thread(self._thread)

    def configure(self, config: UtcConfig) -> None:
        self._config = config
        os.eventfd_write(self._wake_fd, 1)

    def mend(self) -> None:
        with self._file_lock:
            if self._file.is_lost:
                self._file.mend()

    def describe(self) -> UtcFields:
        """The bound and its terms are as they have grown since the last poll."""
        present = self.present
        standing, terms = present.standing, present.terms
        grown_ns = growth_ns(present.growth_ppb, system.raw_ns() - present.raw_ns)
        terms = terms._replace(dispersion_ns=terms.dispersion_ns + grown_ns)
        return UtcFields(
            source=standing.source,
            state=standing.state.name.lower(),
            reference=standing.reference or None,
            stratum=standing.stratum or None,
            bound_ns=sum(terms) if standing.state.has_bound else None,
            terms=terms._asdict() if standing.state.has_bound else None,
            reason=present.reason or None,
            history_fault=self._recorder.fault or self._recorder.thread_fault or None,
        )

    def stop(self) -> None:
        """A last poll takes the history up to the clocks' last stamps."""
        self._is_stopping = True
        os.eventfd_write(self._wake_fd, 1)
        if self._thread.is_alive():
            self._thread.join(STOP_S)

    def _run(self) -> None:
        waiter = select.poll()
        for fd in (self._alarm.fd, self._wake_fd):
            waiter.register(fd, select.POLLIN)
        polled_s, is_last = time.monotonic() - POLL_NS / 1e9, False
        while not is_last:
            wait_ms = max(POLL_NS / 1e6 - (time.monotonic() - polled_s) * 1000, 0)
            for fd, _ in waiter.poll(wait_ms):
                if fd == self._wake_fd:
                    os.eventfd_read(fd)
                else:
                    time.sleep(max(polled_s + LEAST_INTERVAL_S - time.monotonic(), 0))
                    self._alarm.arm()
            polled_s, is_last = time.monotonic(), self._is_stopping
            try:
                self._poll()
            except Exception:  # the published bound grows meanwhile, so it is safe to go on
                _log.exception("can't keep the bound to UTC")
        self._asker.close()

    def _poll(self) -> None:
        if (config := self._config) != self._asker.config:
            self._asker.close()
            self._asker = UtcAsker(config, self._runtime_dir)
            self._tracker.change_source()
        if poll := self._asker.poll():
            self._take(poll)

    def _take(self, poll: Poll) -> None:
        news = self._tracker.observe(poll)
        self._recorder.offer(news.closed, news.growing)
        with self._file_lock:
            if news.growing:
                self._file.table.add(news.growing)
            self._file.publish(news.present)
        self.present = present = news.present
        if (standing := present.standing) != self._told:
            self._told = standing
            is_well = standing.state == State.SYNCHRONISED or standing.source == NO_SOURCE
            reason = f": {present.reason}" if present.reason else ""
            _log.log(logging.INFO if is_well else logging.WARNING, "UTC: %s%s", standing, reason)
