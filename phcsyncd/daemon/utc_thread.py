"""Keeps the bound to UTC from a thread of its own, so a silent source holds up nothing else.

Asks the time daemon that the config names, and adds what the config and our own clocks know.
"""

import logging
import os
import select
import threading
import time

from phcsyncd import native, system
from phcsyncd.daemon.config.schema import SYSTEM_CLOCK, UtcConfig
from phcsyncd.daemon.history_thread import start_thread
from phcsyncd.daemon.recorders import UtcRecorder
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader import lookup as inverse
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store
from phcsyncd.shm.utc import UtcFile
from phcsyncd.status import STATUS_WORDS
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.period import Present, growth_ns
from phcsyncd.utc.ptp4l import Ptp4l
from phcsyncd.utc.reading import NO_SOURCE, Reading, Silence, Source, Standing, State
from phcsyncd.utc.tracker import POLL_NS, Poll, Tracker

TIMEOUT_S = 0.5
#: A bound is left to grow through this much silence, as a busy host may lose a reply.
PATIENCE_NS = 3 * NS_PER_S
#: The farthest that any kind of leap smear is from UTC.
SMEAR_NS = NS_PER_S
CHRONY_DIR = "/run/chrony"
PHCS_DIR = "/sys/class/ptp"
REPLY_SOCKET = "ptp4l.sock"

_NOT_ASKED = Reading(
    Standing(NO_SOURCE, State.UNKNOWN),
    'no time daemon is asked; for a bound to UTC, set [utc] source to "chrony" or "ptp4l"',
)


class UtcAsker:
    def __init__(self, config: UtcConfig, runtime_dir: str) -> None:
        self.config, self._runtime_dir = config, runtime_dir
        self._source: Source | None = None
        self._phc: Store | None = None
        self._heard_ns: int | None = None

    @property
    def name(self) -> str:
        """Under `auto` chrony stays the source once seen, as its directory may end with it."""
        if self.config.source != "auto":
            return self.config.source
        is_chrony = self._source or self.config.address or os.path.isdir(CHRONY_DIR)
        return "chrony" if is_chrony else NO_SOURCE

    def poll(self) -> Poll | None:
        """Return None if the last poll should stand for now."""
        if (name := self.name) == NO_SOURCE:
            return _poll_now(_NOT_ASKED)
        self._source = self._source or self._open(name)
        asked_ns = raw_ns()
        try:
            reading = self._source.read(TIMEOUT_S)
        except Silence as silence:
            if self._heard_ns is not None and raw_ns() - self._heard_ns < PATIENCE_NS:
                return None
            return _poll_now(Reading(Standing(name, State.UNKNOWN), str(silence)))
        poll = _poll_now(reading)
        self._heard_ns = poll.raw_ns
        if not reading.standing.state.has_bound:
            return poll
        aged_ns = -(-reading.growth_ppb * (poll.raw_ns - asked_ns) // NS_PER_S)
        terms = reading.terms._replace(
            dispersion_ns=reading.terms.dispersion_ns + aged_ns,
            extra_ns=self.config.extra_ns + SMEAR_NS * self.config.smeared,
        )
        poll = poll._replace(reading=reading._replace(terms=terms))
        try:
            return self._via_phc(poll, self._source) if isinstance(self._source, Ptp4l) else poll
        except Error as error:
            self._phc = None
            unknown = reading.standing._replace(state=State.UNKNOWN)
            return poll._replace(reading=Reading(unknown, str(error)))

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _open(self, name: str) -> Source:
        config = self.config
        if name == "chrony":
            return Chrony(*config.chrony_address)
        reply_path = os.path.join(self._runtime_dir, REPLY_SOCKET)
        return Ptp4l(config.ptp4l_path, config.domain, reply_path, has_extra=config.extra_ns > 0)

    def _via_phc(self, poll: Poll, ptp4l: Ptp4l) -> Poll:
        """With hardware stamps ptp4l vouches for a PHC. We measure the rest ourselves."""
        name = self.config.clock
        if name == SYSTEM_CLOCK or (name is None and not _has_phc()):
            return poll
        if name is None:
            raise Error(
                "ptp4l does not tell which clock it steers; set [utc] clock to that PHC's name "
                f'in `phcsyncd status`, or to "{SYSTEM_CLOCK}" if it takes software stamps'
            )
        try:
            self._phc = self._phc or lookup.phc_of(SharedStore(name, self._runtime_dir))
        except Error:
            raise Error(
                f"[utc] clock is {name}, which is not a PHC that is being read; "
                "see `phcsyncd status` for the names"
            ) from None
        found = inverse.to_stamp(self._phc, poll.realtime_ns)
        if not found.status.has_time:
            status = STATUS_WORDS[found.status]
            raise Error(f"{name}, which ptp4l steers, is {status}; see `phcsyncd status`")
        lead_ns = found.stamp - ptp4l.utc_offset_s * NS_PER_S - poll.realtime_ns
        terms = poll.reading.terms._replace(phc_ns=abs(lead_ns) + found.bound_ns)
        return poll._replace(
            reading=poll.reading._replace(terms=terms),
            lead_ns=lead_ns,
            error_ns=poll.error_ns + found.bound_ns,
        )


def _poll_now(reading: Reading) -> Poll:
    clocks = native.read_system()
    [(at_ns, realtime_ns)] = clocks.pairs
    return Poll(reading, at_ns, realtime_ns, clocks.step_ns, clocks.pair_ns)


def _has_phc() -> bool:
    """With no sysfs to ask, there may be one."""
    try:
        return bool(os.listdir(PHCS_DIR))
    except OSError:
        return not os.path.isdir(os.path.dirname(PHCS_DIR))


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
