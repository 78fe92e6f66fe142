"""Appends a clock's segments to its day files, and expires old ones."""

import contextlib
import datetime
import errno
import os

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.paths import history_dir
from phcsyncd.history.records import RECORD_BYTES, Description, Encoder
from phcsyncd.history.runs import day_files, read_runs
from phcsyncd.history.stored_run import EPOCH_DATE, NS_PER_DAY
from phcsyncd.linux.files import write_all
from phcsyncd.model.segment import Segment, continues


def file_name(day: int) -> str:
    return f"{EPOCH_DATE + datetime.timedelta(day)}{records.SUFFIX}"


class DayFiles:
    """Appends one clock's segments. After an OSError, close it and make another."""

    def __init__(self, state_dir: str, description: Description) -> None:
        self.folder = os.path.join(history_dir(state_dir), description.clock)
        os.makedirs(self.folder, exist_ok=True)
        self._description = description
        self._fd: int | None = None
        self._day: int | None = None
        self._encoder = Encoder()
        self._last: Segment | None = None
        #: What the open run's description says.
        self._run_tick_ns = 0
        #: The open file, as we left it.
        self._path, self._size, self._tail = "", 0, b""

    def set_tick(self, tick_ns: int) -> None:
        """The open run goes on, unless it would then understate its segments' tick."""
        self._description = self._description._replace(tick_ns=tick_ns)
        if tick_ns > self._run_tick_ns:
            self._last = None

    def append(self, segments: list[Segment]) -> None:
        pending: list[bytes] = []
        for segment in segments:
            day = segment.time_ns // NS_PER_DAY
            if day != self._day:
                self._write(pending)
                pending.append(self._open(day))
            if not (self._last and continues(self._last, segment, self._description.is_phc)):
                pending.append(self._encoder.begin_run(self._description))
                self._run_tick_ns = self._description.tick_ns
            pending.append(self._encoder.segment(segment))
            self._last = segment
        self._write(pending)

    def close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.fdatasync(self._fd)
            os.close(self._fd)
        self._fd = self._day = self._last = None

    def _open(self, day: int) -> bytes:
        """Return what pads a torn tail to a whole record. Truncating could crash an old reader."""
        self.close()
        self._path = os.path.join(self.folder, file_name(day))
        self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        self._size, self._tail = os.fstat(self._fd).st_size, b""
        self._day, self._encoder = day, Encoder(-(-self._size // RECORD_BYTES))
        return bytes(-self._size % RECORD_BYTES)

    def _write(self, pending: list[bytes]) -> None:
        if self._fd is None:
            return
        self._check(self._fd)
        data = b"".join(pending)
        write_all(self._fd, data)
        self._size += len(data)
        self._tail = data[-RECORD_BYTES:] or self._tail
        pending.clear()

    def _check(self, fd: int) -> None:
        """More records would go to a file that no reader finds, or with the wrong numbers."""
        ours = os.fstat(fd)
        if not (os.path.lexists(self._path) and os.path.samestat(ours, os.lstat(self._path))):
            raise OSError(errno.ESTALE, "the day's file was moved, removed or replaced")
        tail = os.pread(fd, len(self._tail), self._size - len(self._tail))
        if (ours.st_size, tail) != (self._size, self._tail):
            raise OSError(errno.ESTALE, "the day's file was cut short or written over")


def last_epoch(state_dir: str, name: str) -> int:
    """The epoch that a clock's newest day ends in, or 0."""
    with contextlib.suppress(OSError, Unavailable):
        for path in reversed(day_files(os.path.join(history_dir(state_dir), name))):
            if runs := read_runs(path, lambda _: None):
                return runs[-1].last.epoch % 2**30
    return 0


def expire(state_dir: str, days: int, now_ns: int) -> None:
    """Remove each file whose whole day is more than `days` ago."""
    oldest = file_name(max(now_ns // NS_PER_DAY - days, 0))
    for name in places.clock_names(history_dir(state_dir)):
        folder = os.path.join(history_dir(state_dir), name)
        for path in day_files(folder) if os.path.isdir(folder) else ():
            day = os.path.basename(path)
            if len(day) == len(oldest) and day[:4].isdigit() and day < oldest:
                os.unlink(path)
