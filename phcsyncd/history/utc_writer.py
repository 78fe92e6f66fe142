"""Appends periods to the UTC history's day files, keeps the growing one, and expires old days."""

import collections
import contextlib
import errno
import os
import time

from phcsyncd.errors import Unavailable
from phcsyncd.history import utc_files
from phcsyncd.history.paths import utc_dir
from phcsyncd.history.stored_run import NS_PER_DAY
from phcsyncd.history.utc_files import OPEN_NAME, SLOT_BYTES
from phcsyncd.history.utc_records import RECORD_BYTES, Label, header, label_of, pack_period
from phcsyncd.linux.files import is_at, remove, write_all
from phcsyncd.utc.period import Period

#: A label is written on both sides of its first period. It comes again after this many, which is
#: in another block of the disk, and then at intervals.
_LABEL_AGAIN, _LABEL_INTERVAL = 64, 2048
_FILE_MODE, _FOLDER_MODE = 0o644, 0o755


class UtcWriter:
    """For one thread. Any call may raise OSError, and may then be made again."""

    def __init__(self, state_dir: str) -> None:
        self.folder = utc_dir(state_dir)
        #: For the labels of the periods to come.
        self.host = ""
        self._open_path = os.path.join(self.folder, OPEN_NAME)
        self._day: _DayFile | None = None
        self._has_adopted = False
        self._slot = 0
        #: What the newer slot holds, until a day's file has it.
        self._growing: Period | None = None

    def append(self, period: Period) -> None:
        self._adopt()
        self._append(period)
        if self._growing and _is_within(self._growing, period):
            self._growing = None

    def keep_open(self, period: Period) -> None:
        """Show readers a period that will be given again, from the same start and no shorter."""
        self._adopt()
        label = label_of(period, self.host)
        slot = (header() + label.pack() + pack_period(period, label.key)).ljust(SLOT_BYTES, b"\0")
        fd = _create(self._open_path, os.O_WRONLY)
        try:
            os.lseek(fd, self._slot * SLOT_BYTES, os.SEEK_SET)
            write_all(fd, slot)
        finally:
            os.close(fd)
        self._slot, self._growing = 1 - self._slot, period

    def prune(self, days: int, now_ns: int | None = None) -> None:
        """Keep today, and the last `days` days before it that have a file.

        Files are counted, and not dates, so a clock that is years ahead costs only one day.
        """
        today = (time.time_ns() if now_ns is None else now_ns) // NS_PER_DAY
        try:
            paths = {name: os.path.join(self.folder, name) for name in os.listdir(self.folder)}
        except FileNotFoundError:
            return
        dated = {day: p for name, p in paths.items() if (day := utc_files.day_of(name)) is not None}
        past = sorted(day for day in dated if day < today)
        if len(past) < days:
            return
        oldest = past[-days] if days else today
        for day in past[: len(past) - days]:
            remove(dated[day])
        for name, path in paths.items():
            if name.endswith(utc_files.LONG_SUFFIX) and _ends_before(path, oldest * NS_PER_DAY):
                remove(path)

    def close(self) -> None:
        """A period that is still growing stays where it is, for readers and the next writer."""
        self._close_day()
        if self._has_adopted and not self._growing:
            with contextlib.suppress(OSError):
                os.unlink(self._open_path)

    def _adopt(self) -> None:
        """Keep for good what the last writer left growing."""
        if self._has_adopted:
            return
        with contextlib.suppress(FileNotFoundError, Unavailable):
            found = utc_files.read_open(self._open_path, lambda _: None)
            left = sorted(period for each in found for period in each.block.periods())
            for period in {(p.boot_id, p.raw_ns): p for p in left}.values():
                self._append(period)
        self._close_day()
        remove(self._open_path)
        self._has_adopted = True

    def _append(self, period: Period) -> None:
        path = os.path.join(self.folder, utc_files.name_for(period))
        if not (self._day and self._day.is_intact_at(path)):
            self._close_day()
            self._day = _DayFile(path)
        self._day.append(period, label_of(period, self.host))

    def _close_day(self) -> None:
        day, self._day = self._day, None
        if day:
            day.close()


class _DayFile:
    def __init__(self, path: str) -> None:
        self._path, self._fd = path, _create(path, os.O_RDWR | os.O_APPEND)
        # A torn tail is left as it is. Readers find the next record at any byte.
        self._size, self._tail = os.fstat(self._fd).st_size, b""
        #: How many periods we have written under each label.
        self._uses = collections.Counter[bytes]()

    def is_intact_at(self, path: str) -> bool:
        """Otherwise the labels that we wrote may be gone."""
        now = os.fstat(self._fd)
        if not (is_at(path, now) and now.st_size == self._size):
            return False
        return os.pread(self._fd, len(self._tail), self._size - len(self._tail)) == self._tail

    def append(self, period: Period, label: Label) -> None:
        uses = self._uses[label.text]
        data = pack_period(period, label.key)
        if uses == _LABEL_AGAIN or uses % _LABEL_INTERVAL == 0:
            data = label.pack() + data + (b"" if uses else label.pack())
        if not self._tail:
            data = header() + data
        try:
            write_all(self._fd, data)
        except OSError:
            # A full disk is no damage, so leave no part of a record.
            with contextlib.suppress(OSError):
                if self._size:
                    os.ftruncate(self._fd, self._size)
                else:
                    os.unlink(self._path)
            raise
        self._size, self._tail = self._size + len(data), data[-RECORD_BYTES:]
        self._uses[label.text] += 1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.fdatasync(self._fd)
        os.close(self._fd)


def _create(path: str, flags: int) -> int:
    """Open a file, and make it and its folder readable by all if they are new."""
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        os.makedirs(folder)
        os.chmod(folder, _FOLDER_MODE)
    is_new = not os.path.lexists(path)
    if not (is_new or os.path.isfile(path)):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, _FILE_MODE)
    if is_new:
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(fd, _FILE_MODE)
    return fd


def _is_within(growing: Period, closed: Period) -> bool:
    end_ns = closed.raw_ns + closed.length_ns
    return growing.boot_id == closed.boot_id and growing.raw_ns + growing.length_ns <= end_ns


def _ends_before(path: str, time_ns: int) -> bool:
    try:
        found = utc_files.read_closed(path, lambda _: None)
    except (OSError, Unavailable):
        return False
    return bool(found) and all(each.until_ns < time_ns for each in found)
