"""Knows when leap seconds fall, and what TAI minus UTC must be.

Around a leap second a clock may be a second from UTC while its time daemon reports nothing unusual:
public servers smear the leap over a day without announcing it, and a daemon can be told to ignore
it. `LeapWatch` says when that is possible. It goes by tzdata's table, and by what the source
announces.
"""

import contextlib
import os
import re
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.system import read_text
from phcsyncd.units import NS_PER_DAY, NS_PER_S

#: The table counts seconds from 1900, as NTP does.
_SECONDS_FROM_1900_TO_1970 = 2_208_988_800
_ENTRY = re.compile(r"^([0-9]{10})\s+([0-9]{2,3})\b", re.MULTILINE)
_EXPIRY = re.compile(r"^#@\s+([0-9]{10})\b", re.MULTILINE)
#: The latest leap when this was written, at the start of 2017, and TAI minus UTC after it.
_LAST_KNOWN_NS, LAST_KNOWN_OFFSET_S = 1_483_228_800 * NS_PER_S, 37
#: No smear begins earlier than this before its leap, or ends later than this after it.
_SMEAR_REACH_NS = NS_PER_DAY


def table_path() -> str:
    """Return the path of the system's table. $TZDIR moves it, as it moves the C library's zones."""
    return os.path.join(os.environ.get("TZDIR") or "/usr/share/zoneinfo", "leap-seconds.list")


class LeapTable(NamedTuple):
    """The leap seconds that the system lists, and always the latest that this release knows."""

    #: TAI minus UTC, by the midnight from which it applies.
    offsets_s: dict[int, int]
    #: The table lists every leap before this time. It is 0 if there is no table.
    expires_ns: int

    @classmethod
    def read(cls) -> "LeapTable":
        """Read the system's table. One that is missing or malformed lists nothing."""
        text = read_text(table_path())
        offsets_s = {_unix_ns(since): int(offset) for since, offset in _ENTRY.findall(text)}
        expires_ns = max(map(_unix_ns, _EXPIRY.findall(text)), default=0)
        return cls({_LAST_KNOWN_NS: LAST_KNOWN_OFFSET_S} | offsets_s, expires_ns)

    def check_offset(self, offset_s: int, now_ns: int) -> None:
        """Raise Error if an announced TAI minus UTC cannot be right.

        Once the table has expired, a higher offset may come from a leap that it does not list.
        """
        since_ns = max(each for each in self.offsets_s if each <= max(now_ns, _LAST_KNOWN_NS))
        known_s = self.offsets_s[since_ns]
        # Leap seconds are scheduled for two dates in a year.
        unlisted = max(now_ns - max(self.expires_ns, since_ns), 0) // (182 * NS_PER_DAY)
        if not known_s <= offset_s <= known_s + unlisted + (now_ns > self.expires_ns):
            raise Error(
                f"the grandmaster announces a UTC offset of {offset_s} s, but TAI minus UTC is "
                f"{known_s} s; correct its currentUtcOffset"
            )


def _unix_ns(ntp_seconds: str) -> int:
    return (int(ntp_seconds) - _SECONDS_FROM_1900_TO_1970) * NS_PER_S


class LeapWatch:
    """Tells whether a leap second is near, by the current table and by past announcements."""

    def __init__(self, note_path: str) -> None:
        """The last announced leap is kept at `note_path`, so that a restart does not forget it."""
        self._note_path = note_path
        note = read_text(note_path)
        self._announced_ns = int(note) if re.fullmatch("[0-9]{1,19}", note) else None
        self._table_id: tuple[int, int] | None = None
        self._table = LeapTable.read()

    @property
    def table(self) -> LeapTable:
        """The system's table, which is read again whenever its file has changed."""
        with contextlib.suppress(OSError):
            file = os.stat(table_path())
            if (table_id := (file.st_ino, file.st_ctime_ns)) != self._table_id:
                self._table_id, self._table = table_id, LeapTable.read()
        return self._table

    def announce(self, now_ns: int) -> None:
        """Record that the source announces a leap, which Linux would apply at the next midnight."""
        midnight_ns = now_ns - now_ns % NS_PER_DAY + NS_PER_DAY
        if midnight_ns != self._announced_ns:
            self._announced_ns = midnight_ns
            with contextlib.suppress(OSError), open(self._note_path, "w") as note:
                note.write(f"{midnight_ns}\n")

    def is_near(self, now_ns: int) -> bool:
        """Return whether a listed or an announced leap is within a day of `now_ns`."""
        leaps_ns = [*self.table.offsets_s, self._announced_ns]
        return any(abs(now_ns - leap_ns) <= _SMEAR_REACH_NS for leap_ns in leaps_ns if leap_ns)
