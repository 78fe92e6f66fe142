"""The daemon's thread that polls the time daemon and publishes the bound to UTC.

`UtcThread` polls once a second and after each step of the system clock. It passes each poll through
a `UtcTracker`, publishes the result in shared memory, and hands the periods to the recorder and
to the `BreachCounter` that the metrics read.

The work has its own thread so that a time daemon that does not answer delays nothing else.
"""

import logging
import os
import select
import threading
import time

from phcsyncd import system
from phcsyncd.daemon.config.schema import UtcConfig
from phcsyncd.daemon.recorders import UtcRecorder
from phcsyncd.daemon.utc_poller import NOT_ASKED, UtcPoller
from phcsyncd.errors import Error, Unavailable
from phcsyncd.history import day_log
from phcsyncd.history.utc_history import GROWING_FILE_NAME, UtcHistory, part_for_file
from phcsyncd.history.utc_records import SUFFIX
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.shm.utc import UtcFile
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.breaches import RECENT_NS, BreachCounter, BreachCounts
from phcsyncd.utc.period import LONGEST_GAP_NS, PresentBound, UtcPeriod, growth_ns
from phcsyncd.utc.reading import NO_SOURCE, SyncState, SyncStatus
from phcsyncd.utc.tracker import POLL_NS, UtcPoll, UtcTracker

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "utc"})

#: The shortest interval between polls. A step triggers a poll at once, and a rapid series of steps
#: must not flood the time daemon.
LEAST_INTERVAL_S = 0.1
#: While no time daemon is asked, a poll that shows nothing new is published only this often.
_IDLE_PUBLISH_NS = 8 * NS_PER_S
#: How long a new poller may need to watch a healthy source before it has a bound: for ptp4l until a
#: new Sync, for sfptpd a series of offsets, and for a PHC until it is tracked.
_WARM_UP_NS = 30 * NS_PER_S
#: How long `stop` waits for the thread's last poll.
STOP_S = 2
#: The keys of [utc] that polling does not depend on. A change to these keeps the poller, because a
#: new one may have no bound at first.
_NOT_FOR_POLLING = {"limit", "history_days"}
_OVERDUE_REASON = (
    f"phcsyncd has not completed a poll for over {LONGEST_GAP_NS // NS_PER_S} s; "
    "see its log, and restart it if this lasts"
)


class UtcThread:
    """Keeps the published bound to UTC up to date. Call its public methods from the main thread."""

    def __init__(
        self, runtime_dir: str, state_dir: str, config: UtcConfig, recorder: UtcRecorder
    ) -> None:
        self._runtime_dir, self._recorder = runtime_dir, recorder
        try:
            self._file = UtcFile(runtime_dir)
        except OSError as error:
            raise Error(
                f"can't publish the bound to UTC in {runtime_dir}: {error.strerror}; "
                "fix that, or give another --runtime-dir"
            ) from None
        #: Held while the shared file is written or repaired.
        self._file_lock = threading.Lock()
        self._tracker = UtcTracker(system.boot_id(), self._file.inherited)
        inherited = self._file.inherited
        #: The last status that was published, by this daemon or else by the previous one.
        self._last_status = inherited.sync_status if inherited else NOT_ASKED.sync_status
        self._config = config
        self._poller = UtcPoller(config, runtime_dir, self._last_status.source)
        #: The config that the thread last applied, and its limit.
        self._applied, self._limit_ns = config, config.limit_ns
        self._counter = BreachCounter(self._limit_ns, system.raw_ns(), _recent_periods(state_dir))
        #: Held while the counter is used. Nothing that can block is done under it.
        self._counter_lock = threading.Lock()
        #: When the poller's warm-up ends, by CLOCK_MONOTONIC_RAW. Its first poll sets this.
        self._warm_at_ns: int | None = None
        self._alarm, self._wake_fd = system.StepAlarm(), os.eventfd(0)
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="utc", daemon=True)
        #: The last poll, if it was uneventful and has not been published.
        self._held: UtcPoll | None = None
        self._logged_status: SyncStatus | None = None
        not_polled = SyncStatus(self._poller.name, SyncState.UNKNOWN)
        #: The bound at the last poll. It is replaced whole, so other threads read it with no lock.
        self.present = PresentBound(
            not_polled,
            raw_ns=0,
            realtime_ns=0,
            step_ns=0,
            reason="the time daemon has not answered yet",
        )

    def start(self) -> None:
        system.start_thread(self._thread)

    def configure(self, config: UtcConfig) -> None:
        """Switch to a new config, and wake the thread to poll with it."""
        self._config = config
        os.eventfd_write(self._wake_fd, 1)

    def repair(self) -> None:
        """Create the shared file again if it has been removed or replaced."""
        with self._file_lock:
            if self._file.is_lost:
                self._file.repair()

    def describe(self) -> UtcFields:
        """Return the status for the socket, with the bound grown from the last poll to now.

        As for a reader, there is no bound once the last poll is too old.
        """
        present = self.present
        sync_status, terms, reason = present.sync_status, present.terms, present.reason
        age_ns = system.raw_ns() - present.raw_ns
        if age_ns > LONGEST_GAP_NS and sync_status.state.has_bound:
            sync_status, reason = SyncStatus(sync_status.source, SyncState.UNKNOWN), _OVERDUE_REASON
        grown_ns = growth_ns(present.growth_ppb, age_ns)
        terms = terms._replace(dispersion_ns=terms.dispersion_ns + grown_ns)
        return UtcFields(
            source=sync_status.source,
            state=sync_status.state.name.lower(),
            reference=sync_status.reference or None,
            stratum=sync_status.stratum or None,
            bound_ns=sum(terms) if sync_status.state.has_bound else None,
            terms=terms._asdict() if sync_status.state.has_bound else None,
            reason=reason or None,
            history_fault=self._recorder.fault or self._recorder.thread_fault or None,
            limit_ns=self._limit_ns,
        )

    def breach_counts(self) -> BreachCounts:
        """Return what an audit would find by the limit in force."""
        with self._counter_lock:
            return self._counter.read(system.raw_ns())

    def stop(self) -> None:
        """Stop the thread after one more poll, so that the history covers the last stamps."""
        self._is_stopping = True
        os.eventfd_write(self._wake_fd, 1)
        if self._thread.is_alive():
            self._thread.join(STOP_S)

    def _run(self) -> None:
        """Poll until stopped: once a second, after a step, and whenever the thread is woken."""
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
            # It is safe to continue, because readers let the published bound grow meanwhile.
            except Exception:
                _log.exception("can't keep the bound to UTC")
        self._poller.close()

    def _poll(self) -> None:
        """Apply any new config, poll the time daemon once, and publish the result."""
        if (config := self._config) is not self._applied:
            self._apply(config)
        poll = self._poller.poll()
        if poll and self._is_warming_up(poll):
            sync_status, reason, *_ = poll.reading
            self.present = self.present._replace(sync_status=sync_status, reason=reason)
        elif poll and self._is_uneventful(poll) and not self._is_stopping:
            self._held = poll
        elif poll:
            self._publish_held()
            self._publish(poll)

    def _apply(self, config: UtcConfig) -> None:
        """Switch to a config's limit, and to a new poller if the config needs one."""
        self._publish_held()
        old, new = (c.model_dump(exclude=_NOT_FOR_POLLING) for c in (self._poller.config, config))
        if new != old:
            self._poller.close()
            self._poller = UtcPoller(config, self._runtime_dir, self._last_status.source)
            self._tracker.change_source()
            self._warm_at_ns = None
        with self._counter_lock:
            self._applied, self._limit_ns = config, config.limit_ns
            self._counter.set_limit(self._limit_ns)

    def _is_warming_up(self, poll: UtcPoll) -> bool:
        """Return whether a poll may lack its bound only because the poller is new.

        Such a poll is neither published nor recorded, so that starting phcsyncd on a healthy host
        is not a breach. Readers let any earlier bound grow meanwhile, as in any gap.
        """
        if not poll.reading.is_starting:
            self._warm_at_ns = poll.raw_ns
        elif self._warm_at_ns is None:
            self._warm_at_ns = poll.raw_ns + _WARM_UP_NS
        return poll.raw_ns < self._warm_at_ns

    def _is_uneventful(self, poll: UtcPoll) -> bool:
        """Return whether a poll only repeats, soon after, that no time daemon is asked."""
        present = self.present
        return (
            poll.reading.sync_status == NOT_ASKED.sync_status == self._logged_status
            and poll.step_ns == present.step_ns
            and poll.raw_ns - present.raw_ns < _IDLE_PUBLISH_NS
        )

    def _publish_held(self) -> None:
        """Publish the last uneventful poll, so that what follows it is still dated to a second."""
        held, self._held = self._held, None
        if held:
            self._publish(held)

    def _publish(self, poll: UtcPoll) -> None:
        """Record and publish the bound from a poll, and log any change of status."""
        result = self._tracker.observe(poll)
        self._last_status = result.present.sync_status
        with self._counter_lock:
            for period in filter(None, (result.closed, result.growing)):
                self._counter.add(period)
        try:
            with self._file_lock:
                if result.growing:
                    self._file.table.add(result.growing)
                self._file.publish(result.present)
        finally:
            # This wakes the history thread, so it comes last, or the two would contend for the GIL.
            self._recorder.offer(result.closed, result.growing)
        self.present = present = result.present
        if (sync_status := present.sync_status) != self._logged_status:
            self._logged_status = sync_status
            is_normal = (
                sync_status.state == SyncState.SYNCHRONISED or sync_status.source == NO_SOURCE
            )
            reason = f": {present.reason}" if present.reason else ""
            _log.log(
                logging.INFO if is_normal else logging.WARNING, "UTC: %s%s", sync_status, reason
            )


def _recent_periods(state_dir: str) -> list[UtcPeriod]:
    """Return the periods that earlier daemons of this boot recorded in the last RECENT_NS.

    A history that cannot be read gives none. It is for the audit to report that.
    """
    folder, since_ns = day_log.utc_dir(state_dir), time.time_ns() - RECENT_NS
    try:
        paths = [*day_log.list_days(folder, SUFFIX).values()][-2:]
        paths += filter(os.path.exists, [os.path.join(folder, GROWING_FILE_NAME)])
        parts = [part_for_file(path, _log.debug) for path in paths]
        return list(UtcHistory(parts, _log.debug).periods(since_ns, boots=[system.boot_id()]))
    except (OSError, Unavailable):
        return []
