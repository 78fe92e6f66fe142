"""The append-only day log, in which both the clocks' history and the UTC history are written.

A log is a folder with a file for each UTC day, named `YYYY-MM-DD` plus a suffix. `DayLog` is the
writer, and each format subclasses it with an encoder. The rules that both formats share are here:
how files are named and opened, what follows a torn tail or a failed write, how a change by another
process is detected, and which days are old enough to be thinned or removed.
"""

import contextlib
import datetime
import errno
import itertools
import logging
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Generic, TypeVar

from phcsyncd.files import remove, write_all

EPOCH_DATE = datetime.date(1970, 1, 1)

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FILE_MODE, _FOLDER_MODE = 0o644, 0o755

#: Every thinning and removal is logged, so these lines have no topic that would limit their rate.
log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": None})


_Item = TypeVar("_Item")


def history_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "history")


def utc_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "utc")


def date_of(day: int) -> datetime.date:
    """Return the date of a day number. Days are numbered from 1970-01-01, in UTC."""
    return EPOCH_DATE + datetime.timedelta(day)


def first_day_of(year: int) -> int:
    return (datetime.date(year, 1, 1) - EPOCH_DATE).days


def day_file_name(day: int, suffix: str) -> str:
    return f"{date_of(day)}{suffix}"


def day_of(path: str, suffix: str) -> int | None:
    """Return the day that a file is named after, or None if it has any other name."""
    name = os.path.basename(path)
    if name.endswith(suffix) and _DATE.fullmatch(date := name.removesuffix(suffix)):
        with contextlib.suppress(ValueError):
            return (datetime.date.fromisoformat(date) - EPOCH_DATE).days
    return None


def list_days(folder: str, suffix: str) -> dict[int, str]:
    """Return the paths of a folder's day files by their days, oldest first."""
    try:
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except FileNotFoundError:
        return {}
    return {day: path for path in paths if (day := day_of(path, suffix)) is not None}


def older_than(count: int, days: Collection[int], today: int) -> list[int]:
    """Return the days that precede the last `count` before today, oldest first.

    Only the given days count, which are those that have files. So neither a wrong date nor a long
    time with the host switched off makes the whole history old.
    """
    past = sorted(day for day in days if day < today)
    return past[: max(len(past) - count, 0)]


def last_day_to_forget(forget_days: int | None, days: Collection[int], today: int) -> int | None:
    """Return the newest of the days that `forget_days` removes, or None if it removes none.

    If yesterday has no file, the date may be wrong and the newest earlier day may really be today.
    That day is then not counted, so that a start with a date in the future removes nothing more.
    """
    if forget_days is None:
        return None
    return max(older_than(forget_days + (today - 1 not in days), days, today), default=None)


def forget_through(last_day: int, paths: dict[int, str]) -> Iterator[str]:
    """Remove the files of the days up to and including `last_day`, yielding each removed path."""
    for day, path in paths.items():
        if day <= last_day:
            forget(path)
            yield path


def forget(path: str) -> None:
    """Remove a file that is older than `forget_days`, and log the removal."""
    remove(path)
    log.info("removed %s, which is older than forget_days", path)


def open_or_create(path: str, flags: int) -> int:
    """Open or create a regular file, and return its descriptor.

    A new file or folder is made readable by all users, whatever the umask. A symbolic link is
    refused.
    """
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            return os.open(path, flags | os.O_NOFOLLOW)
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


class _DayFile:
    """One day's file, open for appending records of a fixed size.

    Bytes that an earlier writer left are never cut off. A torn tail, which is a partly written last
    record, is padded to a whole record. Readers then still see that something was lost there.
    """

    def __init__(self, path: str, record_bytes: int) -> None:
        self.path, self._record_bytes = path, record_bytes
        self._is_new = not os.path.lexists(path)
        self._fd = open_or_create(path, os.O_RDWR | os.O_APPEND)
        self._opened = os.fstat(self._fd)
        #: The file's size and its last record, as this writer left them.
        self._size, self._tail = self._opened.st_size, b""

    @property
    def record_count(self) -> int:
        """The number of records in the file, counting a torn tail as one."""
        return -(-self._size // self._record_bytes)

    def is_intact(self) -> bool:
        """Return False if the file was moved, removed, replaced, cut short or written over.

        More records would then go where no reader finds them, or refer to records that are gone.
        The writer must open the day's file again, with a new encoder.
        """
        try:
            now = os.lstat(self.path)
        except OSError:
            return False
        if not (os.path.samestat(now, self._opened) and now.st_size == self._size):
            return False
        return os.pread(self._fd, len(self._tail), self._size - len(self._tail)) == self._tail

    def append(self, records: bytes) -> None:
        """Write all of the records, or raise OSError and leave none of them."""
        if not self.is_intact():
            raise OSError(errno.ESTALE, "the day's file was moved, removed or written over")
        data = bytes(-self._size % self._record_bytes) + records
        try:
            write_all(self._fd, data)
        except OSError:
            # Take back a partial write, so that a full disk leaves no corrupt file.
            with contextlib.suppress(OSError):
                if self._is_new and not self._size:
                    os.unlink(self.path)
                else:
                    os.ftruncate(self._fd, self._size)
            raise
        self._size, self._tail = self._size + len(data), data[-self._record_bytes :] or self._tail

    def close(self) -> None:
        """Flush the file to the disk if possible, and close it."""
        with contextlib.suppress(OSError):
            os.fdatasync(self._fd)
        os.close(self._fd)


class DayLog(ABC, Generic[_Item]):
    """Appends items to the day files of one folder, with one file open at a time.

    A subclass supplies the format: which file an item belongs in, and the item's bytes. Its encoder
    may refer to earlier records of the open file. The encoder is therefore restarted whenever a
    file is opened, and the file is closed after a failed write, whose records the encoder has
    already counted.
    """

    def __init__(self, folder: str, record_bytes: int) -> None:
        self.folder, self._record_bytes = folder, record_bytes
        self._file: _DayFile | None = None
        #: The day and the suffix of the open file.
        self._file_key: tuple[int, str] | None = None

    @abstractmethod
    def _file_for(self, item: _Item) -> tuple[int, str]:
        """Return the day and the suffix of the file that an item belongs in."""

    @abstractmethod
    def _restart_encoder(self, record_count: int) -> None:
        """Prepare to encode for a newly opened file, which already has this many records."""

    @abstractmethod
    def _encode(self, item: _Item) -> bytes:
        """Return the records that add an item to the open file."""

    def _append_items(self, items: Iterable[_Item]) -> None:
        """Append the items in order, with one write for each series that shares a file."""
        for key, group in itertools.groupby(items, self._file_for):
            if self._file is None or key != self._file_key:
                self._close_file()
                path = os.path.join(self.folder, day_file_name(*key))
                self._file, self._file_key = _DayFile(path, self._record_bytes), key
                self._restart_encoder(self._file.record_count)
            try:
                self._file.append(b"".join(map(self._encode, group)))
            except Exception:
                self._close_file()
                raise

    def _close_file_if_modified(self) -> None:
        """Close the open file if another process has changed it, so that an append reopens it.

        Without this call, an append to such a file raises OSError.
        """
        if self._file and not self._file.is_intact():
            self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
