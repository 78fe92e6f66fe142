"""Appends a clock's segments to its day files, and expires old ones."""

import contextlib
import datetime
import os

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.records import RECORD_BYTES, Description, Encoder
from phcsyncd.history.runs import day_files, history_dir, read_runs
from phcsyncd.linux.files import write_all
from phcsyncd.model.segment import Segment, continues

NS_PER_DAY = 86_400 * 10**9


def file_name(day: int) -> str:
    return f"{datetime.date(1970, 1, 1) + datetime.timedelta(day)}{records.SUFFIX}"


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

    def append(self, segments: list[Segment]) -> None:
        pending: list[bytes] = []
        for segment in segments:
            day = segment.time_ns // NS_PER_DAY
            if day != self._day:
                self._write(pending)
                pending.append(self._open(day))
            if not (self._last and continues(self._last, segment, self._description.is_phc)):
                pending.append(self._encoder.begin_run(self._description))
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
        """Return what pads a torn tail to a whole record. Truncating could crash a reader."""
        self.close()
        path = os.path.join(self.folder, file_name(day))
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        size = os.fstat(self._fd).st_size
        self._day, self._encoder = day, Encoder(-(-size // RECORD_BYTES))
        return bytes(-size % RECORD_BYTES)

    def _write(self, pending: list[bytes]) -> None:
        if self._fd is None:
            return
        if not os.fstat(self._fd).st_nlink:
            raise FileNotFoundError(2, "the day's file was removed")
        write_all(self._fd, b"".join(pending))
        pending.clear()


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
