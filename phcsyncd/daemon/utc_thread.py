"""The daemon's thread that polls the time daemon and publishes the bound to UTC.

`UtcPoller` queries the time daemon that the config names. It adds the config's allowances to the
answer, and for ptp4l the distance from the steered PHC to the system clock. `UtcThread` polls once
a second and after each step of the system clock. It passes each poll through a `UtcTracker`,
publishes the result in shared memory, and hands the periods to the recorder.

The work has its own thread so that a time daemon that does not answer delays nothing else.
"""

import logging
import os
import select
import threading
import time

from phcsyncd import native, system
from phcsyncd.daemon.config.schema import SYSTEM_CLOCK, UtcConfig
from phcsyncd.daemon.recorders import UtcRecorder
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.utc import UtcFile
from phcsyncd.status import STATUS_WORDS
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.period import PresentBound, growth_ns
from phcsyncd.utc.phc_distance import Lead, peak_distance_ns
from phcsyncd.utc.ptp4l import Ptp4l
from phcsyncd.utc.reading import (
    NO_SOURCE,
    NoReply,
    SyncState,
    SyncStatus,
    TimeDaemonClient,
    UtcReading,
)
from phcsyncd.utc.tracker import POLL_NS, UtcPoll, UtcTracker

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "utc"})

#: How long one poll waits for the time daemon's answer.
TIMEOUT_S = 0.5
#: The shortest interval between polls. A step triggers a poll at once, and a rapid series of steps
#: must not flood the time daemon.
LEAST_INTERVAL_S = 0.1
#: While no time daemon is asked, a poll that shows nothing new is published only this often.
_IDLE_PUBLISH_NS = 8 * NS_PER_S
#: How long `stop` waits for the thread's last poll.
STOP_S = 2
#: The last bound stays in force, and grows, while the time daemon is silent for up to this long. A
#: busy host may lose a reply.
_MAX_SILENCE_NS = 3 * NS_PER_S
#: The farthest that any kind of leap smear is from UTC.
SMEAR_NS = NS_PER_S
#: With `source = "auto"`, chronyd is asked if this directory exists.
CHRONY_DIR = "/run/chrony"
PHCS_DIR = "/sys/class/ptp"
#: The socket in the runtime directory to which ptp4l sends its replies.
REPLY_SOCKET = "ptp4l.sock"

_NOT_ASKED = UtcReading(
    SyncStatus(NO_SOURCE, SyncState.UNKNOWN),
    'no time daemon is asked; for a bound to UTC, set [utc] source to "chrony" or "ptp4l"',
)


class UtcPoller:
    """Polls the time daemon for one [utc] config. A changed config needs a new instance."""

    def __init__(self, config: UtcConfig, runtime_dir: str) -> None:
        self.config, self._runtime_dir = config, runtime_dir
        self._source: TimeDaemonClient | None = None
        self._phc: SharedStore | None = None
        #: CLOCK_MONOTONIC_RAW of the time daemon's last answer.
        self._answered_raw_ns: int | None = None
        #: The last poll at which the PHC's distance from the system clock was measured.
        self._last_measured: UtcPoll | None = None

    @property
    def name(self) -> str:
        """The name of the time daemon to ask, or NO_SOURCE.

        Under `auto`, chrony remains the source once it has been seen, because its directory may be
        removed when it stops.
        """
        if self.config.source != "auto":
            return self.config.source
        is_chrony = self._source or self.config.address or os.path.isdir(CHRONY_DIR)
        return "chrony" if is_chrony else NO_SOURCE

    def poll(self) -> UtcPoll | None:
        """Query the time daemon, and return its reading with the system's clocks.

        Return None if there was no answer but the previous poll is recent enough to stay in force.
        """
        if (name := self.name) == NO_SOURCE:
            return _poll_now(_NOT_ASKED)
        self._source = self._source or self._open(name)
        asked_ns = raw_ns()
        try:
            reading = self._source.read(TIMEOUT_S)
        except NoReply as no_reply:
            if (
                self._answered_raw_ns is not None
                and raw_ns() - self._answered_raw_ns < _MAX_SILENCE_NS
            ):
                return None
            return _poll_now(UtcReading(SyncStatus(name, SyncState.UNKNOWN), str(no_reply)))
        poll = _poll_now(reading)
        self._answered_raw_ns = poll.raw_ns
        if not reading.sync_status.state.has_bound:
            return poll
        # The answer may date from the moment of asking, so add the growth since then.
        aging_ns = -(-reading.growth_ppb * (poll.raw_ns - asked_ns) // NS_PER_S)
        terms = reading.terms._replace(
            dispersion_ns=reading.terms.dispersion_ns + aging_ns,
            extra_ns=self.config.extra_ns + SMEAR_NS * self.config.smeared,
        )
        poll = poll._replace(reading=reading._replace(terms=terms))
        try:
            return (
                self._add_phc_distance(poll, self._source)
                if isinstance(self._source, Ptp4l)
                else poll
            )
        except Error as error:
            # ptp4l stays with its device through a rename. The name is looked up again only once
            # that device has gone.
            if self._phc and not self._phc.present_name():
                self._phc = None
            unknown = reading.sync_status._replace(state=SyncState.UNKNOWN)
            return poll._replace(reading=UtcReading(unknown, str(error)))

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _open(self, name: str) -> TimeDaemonClient:
        """Create the client for the time daemon called `name`."""
        config = self.config
        if name == "chrony":
            return Chrony(*config.chrony_address)
        reply_path = os.path.join(self._runtime_dir, REPLY_SOCKET)
        return Ptp4l(config.ptp4l_path, config.domain, reply_path, has_extra=config.extra_ns > 0)

    def _add_phc_distance(self, poll: UtcPoll, ptp4l: Ptp4l) -> UtcPoll:
        """Extend ptp4l's bound from the PHC that it steers to the system clock.

        With hardware timestamps, ptp4l's bound applies only to a PHC. The distance from that PHC to
        CLOCK_REALTIME comes from phcsyncd's own model of the PHC, so phc2sys need not be trusted.
        Raises Error if the PHC is not named or has no time.
        """
        name = self.config.clock
        if name == SYSTEM_CLOCK or (name is None and not _has_phc()):
            return poll
        if name is None:
            raise Error(
                "ptp4l does not report which clock it steers; set [utc] clock to that PHC's name "
                f'in `phcsyncd status`, or to "{SYSTEM_CLOCK}" if it takes software stamps'
            )
        try:
            if self._phc is None:
                store = SharedStore(name, self._runtime_dir, as_filed=True)
                self._phc = store if store.is_phc() else store.phc()
        except Error:
            raise Error(
                f"[utc] clock is {name}, which is not a PHC that is being read; "
                "see `phcsyncd status` for the names"
            ) from None
        phc = self._phc
        found = lookup.to_stamp(phc, poll.realtime_ns)
        if not found.status.has_time:
            status = STATUS_WORDS[found.status]
            raise Error(f"{name}, which ptp4l steers, is {status}; see `phcsyncd status`")

        def lead_of(stamp: lookup.Stamp, time_ns: int) -> Lead:
            return Lead(stamp.stamp - ptp4l.utc_offset_s * NS_PER_S - time_ns, stamp.bound_ns)

        def lead_at(time_ns: int) -> Lead | None:
            stamp = lookup.to_stamp(phc, time_ns)
            return lead_of(stamp, time_ns) if stamp.status.has_time else None

        lead = lead_of(found, poll.realtime_ns)
        last, self._last_measured = self._last_measured, poll
        terms = poll.reading.terms._replace(phc_ns=lead.distance_ns)
        return poll._replace(
            reading=poll.reading._replace(terms=terms),
            lead_ns=lead.lead_ns,
            peak_phc_ns=peak_distance_ns(last, poll, lead_at) if last else 0,
            error_ns=poll.error_ns + found.bound_ns,
        )


def _poll_now(reading: UtcReading) -> UtcPoll:
    """Pair a reading with the system's clocks as they are now."""
    clocks = native.read_system()
    [(at_ns, realtime_ns)] = clocks.pairs
    return UtcPoll(reading, at_ns, realtime_ns, clocks.step_ns, clocks.pair_ns)


def _has_phc() -> bool:
    """Return whether the host may have a PHC. If sysfs is not mounted, assume that it does."""
    try:
        return bool(os.listdir(PHCS_DIR))
    except OSError:
        return not os.path.isdir(os.path.dirname(PHCS_DIR))


class UtcThread:
    """Keeps the published bound to UTC up to date. Call its public methods from the main thread."""

    def __init__(self, runtime_dir: str, config: UtcConfig, recorder: UtcRecorder) -> None:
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
        self._config, self._poller = config, UtcPoller(config, runtime_dir)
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
        """Return the status for the socket, with the bound grown from the last poll to now."""
        present = self.present
        sync_status, terms = present.sync_status, present.terms
        grown_ns = growth_ns(present.growth_ppb, system.raw_ns() - present.raw_ns)
        terms = terms._replace(dispersion_ns=terms.dispersion_ns + grown_ns)
        return UtcFields(
            source=sync_status.source,
            state=sync_status.state.name.lower(),
            reference=sync_status.reference or None,
            stratum=sync_status.stratum or None,
            bound_ns=sum(terms) if sync_status.state.has_bound else None,
            terms=terms._asdict() if sync_status.state.has_bound else None,
            reason=present.reason or None,
            history_fault=self._recorder.fault or self._recorder.thread_fault or None,
        )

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
        if (config := self._config) != self._poller.config:
            self._publish_held()
            self._poller.close()
            self._poller = UtcPoller(config, self._runtime_dir)
            self._tracker.change_source()
        poll = self._poller.poll()
        if poll and self._is_uneventful(poll) and not self._is_stopping:
            self._held = poll
        elif poll:
            self._publish_held()
            self._publish(poll)

    def _is_uneventful(self, poll: UtcPoll) -> bool:
        """Return whether a poll only repeats, soon after, that no time daemon is asked."""
        present = self.present
        return (
            poll.reading.sync_status == _NOT_ASKED.sync_status == self._logged_status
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
