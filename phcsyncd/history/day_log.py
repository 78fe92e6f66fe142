"""The append-only day files that hold both the clocks' history and the UTC history.

Each history encodes its own records. The rules for the files are here: how they are named and
opened, what follows a torn tail or a failed write, when one counts as disturbed, and which days are
old enough to be thinned or removed.
"""

import contextlib
import datetime
import errno
import logging
import os
import re
from collections.abc import Collection

from phcsyncd.files import is_at, remove, write_all

EPOCH_DATE = datetime.date(1970, 1, 1)

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FILE_MODE, _FOLDER_MODE = 0o644, 0o755

#: Every thinning and removal is logged, so these lines have no topic that would limit their rate.
log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": None})


def date_of(day: int) -> datetime.date:
    """Days are numbered from 1970-01-01, in UTC."""
    return EPOCH_DATE + datetime.timedelta(day)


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


def days_to_forget(forget_days: int | None, days: Collection[int], today: int) -> list[int]:
    """Return the days that `forget_days` removes, oldest first.

    If yesterday has no file, the date may be wrong and the newest earlier day may really be today.
    That day is then not counted, so that a start with a date in the future removes nothing more.
    """
    if forget_days is None:
        return []
    return older_than(forget_days + (today - 1 not in days), days, today)


def forget(path: str) -> None:
    remove(path)
    log.info("removed %s, which is older than forget_days", path)


def create(path: str, flags: int) -> int:
    """Open a regular file, and make it and its folder readable by all if they are new."""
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


class DayFile:
    """One day's file, open for appending records of a fixed size.

    What an earlier writer left is never cut off. A torn tail is padded to a whole record, so that
    readers still see that something was lost there.
    """

    def __init__(self, path: str, record_bytes: int) -> None:
        self.path, self._record_bytes = path, record_bytes
        self._is_new = not os.path.lexists(path)
        self._fd = create(path, os.O_RDWR | os.O_APPEND)
        #: The file's size and its last record, as this writer left them.
        self._size, self._tail = os.fstat(self._fd).st_size, b""

    @property
    def record_count(self) -> int:
        """A torn tail counts as a record."""
        return -(-self._size // self._record_bytes)

    def is_intact(self) -> bool:
        """Return False if the file was moved, removed, replaced, cut short or written over.

        More records would then go where no reader finds them, or refer to records that are gone.
        The writer must open the day's file again, with a new encoder.
        """
        now = os.fstat(self._fd)
        if not (is_at(self.path, now) and now.st_size == self._size):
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
            # A full disk must not leave a file that looks damaged.
            with contextlib.suppress(OSError):
                if self._is_new and not self._size:
                    os.unlink(self.path)
                else:
                    os.ftruncate(self._fd, self._size)
            raise
        self._size, self._tail = self._size + len(data), data[-self._record_bytes :] or self._tail

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.fdatasync(self._fd)
        os.close(self._fd)
