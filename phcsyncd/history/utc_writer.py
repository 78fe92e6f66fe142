"""Appends periods to the UTC history's day files, keeps the growing one, and removes old days."""

import collections
import contextlib
import os

from phcsyncd.errors import Unavailable
from phcsyncd.files import remove, write_all
from phcsyncd.history import day_log, utc_files
from phcsyncd.history.day_log import DayFile
from phcsyncd.history.paths import utc_dir
from phcsyncd.history.utc_files import OPEN_NAME, SLOT_BYTES
from phcsyncd.history.utc_records import RECORD_BYTES, SUFFIX, header, label_of, pack_period
from phcsyncd.units import NS_PER_DAY
from phcsyncd.utc.period import Period

#: A label is written on both sides of its first period. It comes again after this many, which is
#: in another block of the disk, and then at intervals.
_LABEL_AGAIN, _LABEL_INTERVAL = 64, 2048


class UtcWriter:
    """For one thread. Any call may raise OSError, and may then be made again."""

    def __init__(self, state_dir: str) -> None:
        self.folder = utc_dir(state_dir)
        #: For the labels of the periods to come.
        self.host = ""
        self._open_path = os.path.join(self.folder, OPEN_NAME)
        self._day: DayFile | None = None
        #: How many periods this writer has put in that file under each label.
        self._uses = collections.Counter[bytes]()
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
        fd = day_log.create(self._open_path, os.O_WRONLY)
        try:
            os.lseek(fd, self._slot * SLOT_BYTES, os.SEEK_SET)
            write_all(fd, slot)
        finally:
            os.close(fd)
        self._slot, self._growing = 1 - self._slot, period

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
        if not (self._day and self._day.path == path and self._day.is_intact()):
            self._close_day()
            self._day = DayFile(path, RECORD_BYTES)
            self._uses.clear()
        label = label_of(period, self.host)
        uses, data = self._uses[label.text], pack_period(period, label.key)
        if uses == _LABEL_AGAIN or uses % _LABEL_INTERVAL == 0:
            data = label.pack() + data + (b"" if uses else label.pack())
        self._day.append(data if self._uses else header() + data)
        self._uses[label.text] += 1

    def _close_day(self) -> None:
        day, self._day = self._day, None
        if day:
            day.close()


def forget_utc_days(state_dir: str, forget_days: int | None, now_ns: int) -> None:
    """Remove the days past `forget_days`, and the long periods that ended in them."""
    folder, today = utc_dir(state_dir), now_ns // NS_PER_DAY
    paths = day_log.list_days(folder, SUFFIX)
    if old := day_log.days_to_forget(forget_days, paths, today):
        oldest_kept = min(day for day in (*paths, today) if day > old[-1])
        for path in day_log.list_days(folder, utc_files.LONG_SUFFIX).values():
            if _ends_before(path, oldest_kept * NS_PER_DAY):
                day_log.forget(path)
        for day in old:
            day_log.forget(paths[day])


def _is_within(growing: Period, closed: Period) -> bool:
    end_ns = closed.raw_ns + closed.length_ns
    return growing.boot_id == closed.boot_id and growing.raw_ns + growing.length_ns <= end_ns


def _ends_before(path: str, time_ns: int) -> bool:
    try:
        found = utc_files.read_closed(path, lambda _: None)
    except (OSError, Unavailable):
        return False
    return bool(found) and all(each.until_ns < time_ns for each in found)
