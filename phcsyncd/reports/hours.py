"""Parses `--hours`, and finds which times lie within those hours and on which day.

A moment is within the hours if a clock in their zone shows a time in one of the sessions. So when
summer time ends, a session has both passes of the repeated hour, and when it begins, a session
lacks the hour that is skipped. No local time is ever turned into UTC, which would be ambiguous.
Instead each UTC day is divided where the zone's offset changes, and each piece is shifted.
"""

import bisect
import datetime
import functools
import re
import zoneinfo
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from phcsyncd.errors import format_names
from phcsyncd.units import NS_PER_DAY, NS_PER_HOUR, NS_PER_S

EXAMPLE = "Mon-Fri 08:00-16:30 Europe/London"
_DAY_NAMES = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_DAY_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
#: 1 January 1970, which is day 0, was a Thursday.
_WEEKDAY_OF_DAY_0 = 3
#: Matches a hyphen, a dash, a minus sign or the word "to", with any spaces around it.
_DASH = re.compile(r"\s*[-\u2010-\u2015\u2212]\s*|\s+to\s+")
_SEPARATOR = re.compile(r"[\s,]+")
_TIME = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?")
_FIXED_OFFSET = re.compile(r"[-+\u2212][0-9]")
#: Names in the zone database that do not mean what people expect, and why each is refused.
_MISLEADING_ZONES = {
    "est": "EST has no summer time; give a place, such as America/New_York",
    "mst": "MST has no summer time; give a place, such as America/Denver",
    "localtime": "localtime differs between machines; give a place, such as Europe/London",
}


class Hours(NamedTuple):
    """One value of `--hours`."""

    #: The days on which the sessions begin, with Monday as 0.
    weekdays: frozenset[int]
    #: Each session's start and end after midnight. An end may lie in the next day.
    sessions_ns: tuple[tuple[int, int], ...]
    zone: datetime.tzinfo

    def __str__(self) -> str:
        """Return the hours in the usual spelling, which `parse_hours` reads back."""
        runs: list[list[str]] = []
        for day in sorted(self.weekdays):
            if day - 1 not in self.weekdays:
                runs.append([])
            runs[-1][1:] = [_DAY_NAMES[day][:3].title()]
        sessions = ("-".join(map(_format_time, session)) for session in self.sessions_ns)
        return f"{','.join(map('-'.join, runs))} {','.join(sessions)} {self.zone}"


def _format_time(time_ns: int) -> str:
    minutes, seconds = divmod((time_ns - NS_PER_DAY * (time_ns > NS_PER_DAY)) // NS_PER_S, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + f":{seconds:02}" * bool(seconds)


def parse_hours(text: str) -> Hours:
    """Parse days, sessions and a zone. Raise ValueError with the cause and the fix."""
    *words, zone_name = text.split() or [""]
    if not zone_name[:1].isalpha() or not words:
        raise ValueError(f'give the times and then a time zone, as in "{EXAMPLE}"')
    zone = _parse_zone(zone_name)
    items = list(filter(None, _SEPARATOR.split(_DASH.sub("-", " ".join(words).lower()))))
    count = next((n for n, item in enumerate(items) if item[0].isdigit()), len(items))
    if count == len(items):
        raise ValueError(f'give the times of day, as in "{EXAMPLE}"')
    weekdays = frozenset(day for item in items[:count] or ["daily"] for day in _parse_days(item))
    return Hours(weekdays, tuple(map(_parse_session, items[count:])), zone)


def _parse_zone(name: str) -> datetime.tzinfo:
    """Return the zone with this name, in any letter case."""
    if name.lower() in ("utc", "z"):
        return datetime.UTC
    if reason := _MISLEADING_ZONES.get(name.lower()):
        raise ValueError(reason)
    # The database's Etc/GMT-5 is five hours ahead of UTC, which is the reverse of what people mean.
    if _FIXED_OFFSET.search(name):
        raise ValueError(
            f"{name!r:.64} has no summer time, and its sign may be read either way; give a place, "
            "such as America/New_York, or the hours in UTC"
        )
    names = {each.lower(): each for each in zoneinfo.available_timezones()}
    if found := names.get(name.lower()):
        return zoneinfo.ZoneInfo(found)
    if not names:
        raise ValueError("this machine knows no time zone but UTC; install the package tzdata")
    place = name.lower().rpartition("/")[2]
    alike = sorted(each for lower, each in names.items() if lower.rpartition("/")[2] == place)
    hint = format_names(alike) or "a name such as Europe/London, America/New_York or UTC"
    raise ValueError(f"{name!r:.64} is not a known time zone; end the hours with {hint}")


def _parse_days(item: str) -> list[int]:
    """Return the days of one name or range. A range may run over the end of the week."""
    ends = [
        [day for day, name in enumerate(_DAY_NAMES) if len(word) > 1 and name.startswith(word)]
        for word in _DAY_GROUPS.get(item, item).split("-")
    ]
    if len(ends) > 2 or not all(ends):
        raise ValueError(f"{item!r:.64} is not a day or a range of days; write Mon-Fri or Sat,Sun")
    first, last = ends[0][0], ends[-1][0]
    return [(first + later) % 7 for later in range((last - first) % 7 + 1)]


def _parse_session(item: str) -> tuple[int, int]:
    """Return the start and the end of a session. An end before the start is on the next day."""
    if item[0].isalpha():
        raise ValueError(
            f"{item!r:.64} is not a session such as 08:00-16:30; use the 24-hour clock, and "
            "repeat --hours for other days or zones"
        )
    times = [found for word in item.split("-") if (found := _TIME.fullmatch(word))]
    if len(times) != 2 or item.count("-") != 1:
        raise ValueError(f"{item!r:.64} is not a session on the 24-hour clock; write 08:00-16:30")
    start_ns, end_ns = (
        (int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3] or 0)) * NS_PER_S
        for found in times
    )
    if start_ns >= NS_PER_DAY or end_ns > NS_PER_DAY:
        raise ValueError(
            f"{item!r} has a time beyond the day; write a session over midnight as 22:00-06:00"
        )
    if start_ns == end_ns:
        raise ValueError(f"{item!r} ends when it begins; write a whole day as 00:00-24:00")
    is_unpadded = len(times[1][1]) == 1 and end_ns >= NS_PER_HOUR
    if is_unpadded and end_ns < start_ns < end_ns + 12 * NS_PER_HOUR:
        raise ValueError(
            f"{item!r} may end in the afternoon or in the next night; use the 24-hour clock with "
            "two digits, as in 09:30-16:00 or 09:30-04:00"
        )
    return start_ns, end_ns + NS_PER_DAY * (end_ns < start_ns)


class Slot(NamedTuple):
    """A continuous time that is within the hours and on one day."""

    since_ns: int
    until_ns: int
    #: The date in the schedule's zone, in days since 1970.
    day: int


class Schedule:
    """The times that are within any of some hours. With no hours, that is all time."""

    def __init__(self, hours: Sequence[Hours] = ()) -> None:
        self.hours = tuple(hours)
        #: The zone that days are in: that of the first hours, or else UTC.
        self.zone = hours[0].zone if hours else datetime.UTC
        self._slots_of = functools.cache(self._find_slots)

    def slots(self, since_ns: int, until_ns: int) -> Iterator[Slot]:
        """Yield the slots within a span in order, cut to its ends."""
        for utc_day in range(since_ns // NS_PER_DAY, (until_ns - 1) // NS_PER_DAY + 1):
            for start_ns, end_ns, day in self._slots_of(utc_day):
                if (start_ns := max(start_ns, since_ns)) < (end_ns := min(end_ns, until_ns)):
                    yield Slot(start_ns, end_ns, day)

    def _find_slots(self, utc_day: int) -> list[Slot]:
        """Return the slots of one UTC day. Sessions that overlap are joined."""
        whole_days = Hours(frozenset(range(7)), ((0, NS_PER_DAY),), self.zone)
        days = list(_sessions(whole_days, utc_day))
        joined: list[list[int]] = []
        found = (session for hours in self.hours for session in _sessions(hours, utc_day))
        for since_ns, until_ns, _ in sorted(found) if self.hours else days:
            if joined and since_ns <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], until_ns)
            else:
                joined.append([since_ns, until_ns])
        slots = (
            Slot(max(since_ns, day.since_ns), min(until_ns, day.until_ns), day.day)
            for since_ns, until_ns in joined
            for day in days
        )
        return [slot for slot in slots if slot.since_ns < slot.until_ns]


def _sessions(hours: Hours, utc_day: int) -> Iterator[Slot]:
    """Yield the parts of sessions that lie in a UTC day, each with the day on which it began."""
    for since_ns, until_ns, offset_ns in _steady_offsets(hours.zone, utc_day):
        for day in range(utc_day - 2, utc_day + 2):
            if (day + _WEEKDAY_OF_DAY_0) % 7 in hours.weekdays:
                midnight_ns = day * NS_PER_DAY - offset_ns
                for start_ns, end_ns in hours.sessions_ns:
                    first_ns = max(midnight_ns + start_ns, since_ns)
                    if first_ns < (last_ns := min(midnight_ns + end_ns, until_ns)):
                        yield Slot(first_ns, last_ns, day)


def _steady_offsets(zone: datetime.tzinfo, utc_day: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the end and the offset of each part of a UTC day with one offset."""
    since_ns, end_ns = utc_day * NS_PER_DAY, (utc_day + 1) * NS_PER_DAY
    before_ns, after_ns = utc_offset_ns(zone, since_ns), utc_offset_ns(zone, end_ns - 1)
    if before_ns != after_ns:
        seconds = range(since_ns, end_ns, NS_PER_S)
        change = bisect.bisect(seconds, False, key=lambda ns: utc_offset_ns(zone, ns) != before_ns)
        yield since_ns, seconds[change], before_ns
        since_ns = seconds[change]
    yield since_ns, end_ns, after_ns


def local_time(zone: datetime.tzinfo, time_ns: int) -> datetime.datetime:
    """Return a time in a zone, truncated to the microsecond."""
    epoch = datetime.datetime.fromtimestamp(0, datetime.UTC)
    return (epoch + datetime.timedelta(microseconds=time_ns // 1000)).astimezone(zone)


def utc_offset_ns(zone: datetime.tzinfo, time_ns: int) -> int:
    """Return how far a zone's clocks are ahead of UTC at a time."""
    offset = local_time(zone, time_ns).utcoffset() or datetime.timedelta()
    return offset // datetime.timedelta(seconds=1) * NS_PER_S
