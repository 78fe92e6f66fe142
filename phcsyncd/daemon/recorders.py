"""The recorders, which move new segments and UTC periods from memory into the history's day logs.

There is a `ClockRecorder` for each clock's timeline, and one `UtcRecorder` for the host. Their base
class has what they share: one attempt to write, and the reporting of faults. The history thread
decides when each is run.

A clock's pending data is whatever its ring in shared memory holds and its files lack. `RingCopier`
finds that by comparing the two, so recording catches up in the same way after a restart, a full
disk, or the removal of a file. Segments that were written under the timeline's earlier names are
not written again.
"""

import bisect
import contextlib
import errno
import logging
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from phcsyncd import native
from phcsyncd.daemon.clock_state import MappedRing
from phcsyncd.errors import Unavailable
from phcsyncd.files import file_version
from phcsyncd.history.catalogue import thinned_files
from phcsyncd.history.day_log import history_dir
from phcsyncd.history.records import Description, SegmentWriter, file_name
from phcsyncd.history.runs import StoredRun, counts_ahead
from phcsyncd.history.scan import read_runs
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.model.segment import SEGMENT, Segment, pack_segment, unpack_segment
from phcsyncd.shm.layout import RingRun, take_snapshot
from phcsyncd.units import NS_PER_DAY
from phcsyncd.utc.period import UtcPeriod

_clock_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "history"})
_utc_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": "utc history"})

#: A recorder that has had no offer, or whose write failed, is run again after this long.
RETRY_S = 2

#: The most periods that wait while the history cannot be written. This is about a week's.
MAX_WAITING_PERIODS = 65_536

#: The most segments that are copied out of shared memory at once. The first batch is small,
#: because usually only one or two are new.
_FIRST_BATCH_SEGMENTS, _BATCH_SEGMENTS = 4, 1024
#: A number that no segment reaches.
_ENDLESS = 2**62
#: The most day files that are watched for changes. A ring holds under a day of segments, unless its
#: clock was lost or stepped meanwhile.
_WATCHED_DAYS = 3
_TIME_FIELD = Segment._fields.index("time_ns")


def cause_of(error: Exception) -> str:
    """Return a short reason for the user, for an error in writing the state directory."""
    if isinstance(error, BlockingIOError):
        return "another phcsyncd holds it"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, MemoryError):
        return os.strerror(errno.ENOMEM)
    return f"an internal error, {error!r:.200}"


def traceback_of(error: Exception) -> Exception | None:
    """Return the `exc_info` to log. A full disk or a lack of memory is no bug, and needs none."""
    return None if isinstance(error, OSError | MemoryError) else error


class Recorder(ABC):
    """Writes one source's pending data to its day log, and reports failure and recovery.

    A failed write loses nothing: the data stays pending, and a later call writes it.
    """

    def __init__(
        self, name: str, faults: dict[str, str], log: "logging.LoggerAdapter[logging.Logger]"
    ) -> None:
        """While writes fail, `faults[name]` says why.

        Recorders that share `faults` log a fault that they have in common only once.
        """
        self.name, self._faults, self._log = name, faults, log
        #: The monotonic time at which the history thread runs this recorder without an offer.
        self.due_s = 0.0
        self.has_failed = False

    def record(self, hold_directory: Callable[[], None]) -> None:
        """Write whatever is pending, after `hold_directory` has locked the state directory.

        The caller passes `HistoryThread._hold_directory`.
        """
        self.due_s = time.monotonic() + RETRY_S
        if not self._should_write():
            return
        try:
            hold_directory()
            count = self._write()
        except Exception as error:
            self.has_failed = True
            fault = self._handle_failure(cause_of(error))
            if fault not in self._faults.values():
                self._log.warning("%s", fault, exc_info=traceback_of(error))
            self._faults[self.name] = fault
        else:
            self.has_failed = False
            if count and self._faults.pop(self.name, ""):
                self._log.info("%s", self._recovery_message())

    @abstractmethod
    def close(self) -> None:
        """Close the files. A later `record` opens them again."""

    @abstractmethod
    def _should_write(self) -> bool:
        """Return whether this history is enabled, and anything may be pending."""

    @abstractmethod
    def _write(self) -> int:
        """Write everything that is pending, and return how many items that was."""

    @abstractmethod
    def _handle_failure(self, cause: str) -> str:
        """Prepare for a retry, and return the message that tells the user of the failure."""

    @abstractmethod
    def _recovery_message(self) -> str:
        """Return the message for the first successful write after a failure."""


@dataclass
class ClockHistories:
    """The setting and the counters that all clocks' recorders share. The keys are clock names."""

    state_dir: str
    is_on: bool = False
    faults: dict[str, str] = field(default_factory=dict)
    #: The numbers of segments written and of failed writes, for the metrics.
    segments: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)


class ClockRecorder(Recorder):
    """Records the settled segments of one timeline, whose ring in shared memory is the backlog."""

    def __init__(
        self, histories: ClockHistories, ring: MappedRing, description: Description
    ) -> None:
        super().__init__(description.clock, histories.faults, _clock_log)
        self._histories, self.ring, self.description = histories, ring, description
        self.copier: RingCopier | None = None

    def close(self) -> None:
        if self.copier:
            self.copier.close()
        self.copier = None

    def _should_write(self) -> bool:
        return self._histories.is_on

    def _write(self) -> int:
        """Copy what the files lack. If another process has changed them, compare them afresh."""
        if self.copier and self.copier.was_modified():
            self.close()
        if self.copier is None:
            self.copier = RingCopier(
                self.ring.timeline, self._histories.state_dir, self.description, self.ring.names
            )
        self.copier.set_tick(self.description.tick_ns)
        copied, segments = self.copier.copy(), self._histories.segments
        segments[self.name] = segments.get(self.name, 0) + copied
        return copied

    def _handle_failure(self, cause: str) -> str:
        """Drop the copier. The next one finds out from the files what is still missing."""
        self.close()
        self._histories.errors[self.name] = self._histories.errors.get(self.name, 0) + 1
        return (
            f"can't write the history in {self._histories.state_dir}: {cause}; "
            "live conversion goes on; repair that, give another --state-dir, "
            "or set history_days = 0"
        )

    def _recovery_message(self) -> str:
        return f"{self.name}: its history is being written again"


class UtcRecorder(Recorder):
    """Records the periods of the bound to UTC.

    The UTC thread calls `offer`, and the history thread writes. They need no lock, because they
    share only a deque and single attributes.
    """

    def __init__(self, state_dir: str, wake: Callable[[], None]) -> None:
        """`wake` is `HistoryThread._offer_utc`, which has that thread call `record` soon."""
        super().__init__("utc", {}, _utc_log)
        self._state_dir, self._wake = state_dir, wake
        self._writer: UtcWriter | None = None
        #: The finished periods that are not yet written, oldest first.
        self._finished: deque[UtcPeriod] = deque()
        #: The growing period as it was last offered, and as it was last written.
        self._growing: UtcPeriod | None = None
        self._written: UtcPeriod | None = None
        self._host = ""
        self.is_on = False
        #: A fault of the history thread itself, if no clock's history is enabled to show it.
        self.thread_fault = ""

    @property
    def fault(self) -> str:
        """Why the UTC history is not being written, or ""."""
        return self._faults.get(self.name, "")

    def configure(self, is_on: bool, host: str) -> None:
        self.is_on, self._host = is_on, host

    def offer(self, closed: UtcPeriod | None, growing: UtcPeriod | None) -> None:
        """Queue a period that has just ended, if any, and replace the growing period."""
        if closed and self.is_on and len(self._finished) < MAX_WAITING_PERIODS:
            self._finished.append(closed)
        self._growing = growing if self.is_on else None
        self._wake()

    def record(self, hold_directory: Callable[[], None]) -> None:
        """Write whatever is pending, or close the files if the UTC history is disabled."""
        super().record(hold_directory)
        if not self.is_on:
            self.close()
            self._faults.clear()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):  # the next writer recovers the growing period
                writer.close()

    def _should_write(self) -> bool:
        return self.is_on and bool(self._finished or self._growing is not self._written)

    def _write(self) -> int:
        """Append the finished periods, and then publish the growing one."""
        # This is read first, so that every period before it is already in the queue.
        growing, count = self._growing, 0
        writer = self._writer = self._writer or UtcWriter(self._state_dir)
        writer.host = self._host
        while self._finished:
            if growing and self._finished[0].raw_ns == growing.raw_ns:
                growing = None  # the period has ended since it was read
            writer.append(self._finished[0])
            self._finished.popleft()
            count += 1
        if growing:
            writer.publish_growing(growing)
            count += 1
        self._written = growing
        return count

    def _handle_failure(self, cause: str) -> str:
        return (
            f"can't write the UTC history in {self._state_dir}: {cause}; the live bound goes on; "
            "repair that, give another --state-dir, or set [utc] history_days = 0"
        )

    def _recovery_message(self) -> str:
        return "the UTC history is being written again"


class RingCopier:
    """Writes the segments that a ring holds and the history lacks, and then each new one.

    After an OSError, or once another process has changed the files, the caller closes this copier
    and makes another.
    """

    def __init__(
        self,
        timeline: native.Timeline,
        state_dir: str,
        description: Description,
        names: Collection[str] = (),
    ) -> None:
        """`names` are the names that the timeline has had, whose files may hold its segments."""
        self._timeline, self._description = timeline, description
        self._files = SegmentWriter(state_dir, description)
        self._folders = {
            self._files.folder,
            *(os.path.join(history_dir(state_dir), name) for name in names),
        }
        #: The fingerprints of the files that hold the ring's segments, as this copier left them.
        #: The file that was written last comes last.
        self._watched: dict[str, tuple[int, ...]] = {}
        #: The segments that the files lack, by their numbers in the ring: these ranges, and all
        #: from `_next` on.
        self._missing: list[range] = []
        self._next = 0
        for written in sorted(self._find_written(), key=lambda numbers: numbers.start):
            self._missing.append(range(self._next, written.start))
            self._next = max(self._next, written.stop)
        self.close, self.set_tick = self._files.close, self._files.set_tick

    def copy(self) -> int:
        """Write every segment that the files lack, and return how many that was."""
        copied = 0
        while self._missing:
            copied += self._copy(self._missing.pop(0))[0]
        count, self._next = self._copy(range(self._next, _ENDLESS))
        return copied + count

    def was_modified(self) -> bool:
        """Return whether another process has removed, replaced or written to a watched file."""
        try:
            return any(file_version(path) != ours for path, ours in self._watched.items())
        except OSError:
            return True

    def stop_watching(self, path: str) -> None:
        """Stop watching a file that the daemon itself has thinned or removed."""
        self._watched.pop(path, None)

    def _copy(self, numbers: range) -> tuple[int, int]:
        """Write a range of the ring's segments. Return how many that was, and the next number.

        Segments that have been overwritten in the ring are skipped.
        """
        number, copied, most = numbers.start, 0, _FIRST_BATCH_SEGMENTS
        while number < numbers.stop:
            batch = take_snapshot(self._timeline, number, min(numbers.stop - number, most))
            if segments := batch.segments:
                self._files.append(segments)
                for day in dict.fromkeys([segment.time_ns // NS_PER_DAY for segment in segments]):
                    self._watch(day)
                number, copied = number + len(segments), copied + len(segments)
            elif number < batch.oldest:
                number = batch.oldest
            else:
                break
            if number >= batch.state.count:
                break
            most = _BATCH_SEGMENTS
        return copied, number

    def _watch(self, day: int) -> None:
        """Record the current fingerprint of a day's file."""
        path = f"{self._files.folder}/{file_name(day)}"
        self._watched.pop(path, None)
        self._watched[path] = file_version(path)
        if len(self._watched) > _WATCHED_DAYS:
            del self._watched[next(iter(self._watched))]

    def _find_written(self) -> list[range]:
        """Return the ranges of the ring's segment numbers that the files already hold.

        A run in a file is consecutive in the ring too, so only its first and last segment are
        looked up.
        """
        snapshot = take_snapshot(self._timeline)
        oldest, count = snapshot.oldest, snapshot.state.count
        _, slots = self._timeline.snapshot(oldest, count - oldest)

        def number_of(segment: Segment) -> int | None:
            at = slots.rfind(pack_segment(segment))
            return oldest + at // SEGMENT.size if at >= 0 else None

        written = []
        days = dict.fromkeys(s[_TIME_FIELD] // NS_PER_DAY for s in SEGMENT.iter_unpack(slots))
        for run in self._day_runs(days):
            first, last = number_of(run.first), number_of(run.last)
            # The run may begin before the ring's oldest segment. It may also end after the newest,
            # if the timeline was restored from a copy.
            if first is not None or last is not None:
                written.append(range(first or 0, count if last is None else last + 1))
        for run in self._thinned_runs(days):
            written += (_numbers_within(run, ring_run, slots, oldest) for ring_run in snapshot.runs)
        return [numbers for numbers in written if numbers]

    def _day_runs(self, days: Collection[int]) -> Iterator[StoredRun]:
        """Yield the counter's runs in the files of some days, and watch this name's files."""
        for day in days:
            with contextlib.suppress(FileNotFoundError):
                self._watch(day)
            for folder in self._folders:
                with contextlib.suppress(FileNotFoundError, Unavailable):
                    yield from self._runs_in(os.path.join(folder, file_name(day)))

    def _thinned_runs(self, days: Collection[int]) -> Iterator[StoredRun]:
        """Yield this boot's thinned runs that touch any of the days."""
        boot_id = self._description.boot_id
        for path in (
            p for each in filter(os.path.isdir, self._folders) for p in thinned_files(each)
        ):
            with contextlib.suppress(OSError, Unavailable):  # the retention pass reports the error
                for run in self._runs_in(path):
                    if run.description.boot_id == boot_id and any(d in run.days for d in days):
                        yield run

    def _runs_in(self, path: str) -> list[StoredRun]:
        """Return a file's runs, except those of other devices that have had its name.

        Another function of the same card may have recorded the very same segments.
        """
        ours = self._description.identity, ""
        return [run for run in read_runs(path, lambda _: None) if run.description.identity in ours]


def _numbers_within(thinned: StoredRun, ring_run: RingRun, slots: bytes, oldest: int) -> range:
    """Return the numbers of the segments in a ring's run that a thinned run covers.

    `slots` holds the ring's packed segments, starting with number `oldest`.
    """
    numbers = range(ring_run.begin, ring_run.end)

    def segment(number: int) -> Segment:
        at = (number - oldest) * SEGMENT.size
        return unpack_segment(slots[at : at + SEGMENT.size])

    def count_before(position: int) -> int:
        return bisect.bisect_left(
            numbers, 0, key=lambda n: counts_ahead(position, segment(n).first)
        )

    if not numbers or segment(numbers.start).epoch != thinned.first.epoch:
        return range(0)
    return numbers[count_before(thinned.first.first) : count_before(thinned.last.end)]
