"""Parses the times that users type on the command line.

A time may be ISO 8601, a count of seconds or nanoseconds since 1970, or a phrase such as `2h ago`
or `yesterday 22:00Z`. These times choose a counter's wrap or a host's boot, so a misread time gives
a wrong answer that looks right. Every form is therefore matched in full by a strict pattern, and
text that could mean two different times is refused. All arithmetic is in integer nanoseconds.

The functions raise ValueError with a message that is meant to follow the quoted text, as in
"'5M ago' is not a time; ...".

The patterns are kept as strings, and `re` compiles each at its first use. Every command imports
this module, and most never parse a time.
"""

import contextlib
import datetime
import re
import time

from phcsyncd.stamps import require_in_range, require_same_in_host_zone
from phcsyncd.units import (
    NS_PER_DAY,
    NS_PER_HOUR,
    NS_PER_MINUTE,
    NS_PER_S,
    parse_duration,
    scale_decimal,
)

# Counts since 1970. The number of digits gives the unit. Milliseconds and microseconds are not
# accepted, because a count of that length could be either.
_NANOSECONDS = r"@? (?P<whole> \d{17,19} )"
_SECONDS = r"@? (?P<whole> \d{9,10} | 0 ) ( [.,] (?P<fraction>\d+) )?"
#: Digits that begin like the output of `date +%Y%m%d%H` in this century, and so may be a date.
_DATE_AND_HOUR = r"20\d\d (0[1-9]|1[0-2]) (0[1-9]|[12]\d|3[01]) ([01]\d|2[0-3]) .*"

#: An optional zone: Z, UTC, or an offset from -12 to +14 hours.
_ZONE = r"""
    ( \ ? (?P<has_zone> Z | UTC | (?P<offset> (-(0\d|1[0-2]) | \+(0\d|1[0-4])) (:?[0-5]\d)? ) ) )?
"""
#: This is stricter than `datetime.fromisoformat`, which accepts any character between the date and
#: the time (even a zone's sign), and reads a fraction of an hour or minute as one of a second.
_ISO_8601 = rf"""
    (?P<date> \d{{4}}-\d\d-\d\d | \d{{8}} | \d{{4}}-?W\d\d(-?\d)? )
    (
        ( [T_ ] | [,/:@]\ ?(?=\d\d:) )
        (?P<time> \d\d:\d\d:\d\d | \d{{6}} | \d\d(:?\d\d)?(?![.,]) )
        ( [.,] (?P<fraction>\d+) )?
        {_ZONE}
    )?
"""

#: The units of a phrase, largest first, each with its spellings and its length. Months and years
#: are left out, because their lengths vary.
_PHRASE_UNITS = {
    "weeks": ("w|wks?|weeks?", 7 * NS_PER_DAY),
    "days": ("d|days?", NS_PER_DAY),
    "hours": ("h|hrs?|hours?", NS_PER_HOUR),
    "minutes": ("m|mins?|minutes?", NS_PER_MINUTE),
    "seconds": ("s|secs?|seconds?", NS_PER_S),
}
#: A length of time such as `1h30m`, `an hour` or `1 day, 2 hrs and 3 secs`. Each unit may appear
#: once, and larger units come first. Each unit's count is captured in a group of the unit's name.
_LENGTH = "".join(
    rf"( (?P<{unit}> \d{{1,10}}(\.\d{{1,6}})? | an?(?=\ [a-z]{{3}}) ) \ ? ({spellings}) (?![a-z]) "
    r"((,|,?\ and)(?=\ ?[\da](?!go)))? \ ? )?"
    for unit, (spellings, _) in _PHRASE_UNITS.items()
)
_LENGTH_AGO = rf"(?=.+ago) {_LENGTH} ago"
_IN_LENGTH = rf"in\ ?(?=.) {_LENGTH}"
_RELATIVE_DURATION = r"in\ ?(?P<ahead>.+) | (?P<ago>.+?)\ ?ago"

_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DAY = r"(?P<day> yesterday | today | tomorrow | (?P<days_ago>\d{1,5})\ days?\ ago )"
_TIME_OF_DAY = rf"""
    (at\ )?
    (
        (?P<noon> noon )
        | (?P<time_12h> (0?[1-9]|1[0-2]) (:[0-5]\d){{0,2}} ) \ ? (?P<am_pm> [ap]m )
        | (?P<time_24h> ([01]?\d|2[0-3]) :[0-5]\d (:[0-5]\d (\.\d{{1,6}})? )? )
    )
    {_ZONE}
"""
_DAY_THEN_TIME = rf"{_DAY} ( (,\ ?|\ )? {_TIME_OF_DAY} )?"
_TIME_THEN_DAY = rf"{_TIME_OF_DAY} ,?\ {_DAY}"

#: `2M`, which some tools read as months and others as minutes.
_CAPITAL_M = r"\d ?M(?![A-Za-z])"
_NOT_A_TIME = (
    "is not a time; write ISO 8601 (2026-01-31T12:00Z), seconds or nanoseconds since 1970, "
    "or a phrase such as now, 2h ago, in 90 seconds or yesterday 22:00Z"
)


def parse_instant(text: str, now_ns: int | None = None) -> int:
    """Return the nanoseconds since 1970 of a time in ISO 8601, as a count, or as a phrase.

    Phrases are relative to `now_ns`, which defaults to the system clock. A date or time of day with
    no zone is accepted only if it means the same instant in UTC and in the host's zone.
    """
    text = " ".join(text.split())
    if _match(_DATE_AND_HOUR, text):
        raise ValueError(
            "may be a date or a count since 1970; write ISO 8601 (2026-01-31T12:00Z), "
            "or put @ before a count"
        )
    if parts := _match(_NANOSECONDS, text):
        time_ns = int(parts["whole"])
    elif parts := _match(_SECONDS, text):
        time_ns = int(parts["whole"]) * NS_PER_S + _fraction_ns(parts)
    elif parts := _match(_ISO_8601, text):
        time_ns = _iso_whole_seconds(parts) * NS_PER_S + _fraction_ns(parts)
        if not parts["has_zone"]:
            require_same_in_host_zone(time_ns, time_ns)
    else:
        time_ns = _parse_phrase(text.lower(), time.time_ns() if now_ns is None else now_ns)
        if re.search(_CAPITAL_M, text):
            raise ValueError(
                "may mean minutes or months; write min, or ISO 8601 (2026-01-31T12:00Z)"
            )
    return require_in_range(time_ns)


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE | re.VERBOSE)


def _fraction_ns(parts: re.Match[str]) -> int:
    """Return the matched fraction of a second. Digits after the ninth are dropped."""
    return int((parts["fraction"] or "")[:9].ljust(9, "0"))


def _iso_whole_seconds(parts: re.Match[str]) -> int:
    """Return the seconds since 1970 of a match of `_ISO_8601`, taking no zone to mean UTC."""
    try:
        day = datetime.date.fromisoformat(parts["date"])
        of_day = datetime.time.fromisoformat((parts["time"] or "00") + (parts["offset"] or "Z"))
    except ValueError:
        raise ValueError(_NOT_A_TIME) from None
    return int(datetime.datetime.combine(day, of_day).timestamp())


def _parse_phrase(phrase: str, now_ns: int) -> int:
    """Return the time that a phrase names. The phrase is in lower case, with single spaces.

    Lengths are tried before days, so `2 days ago` alone is exactly 48 hours before the present,
    whereas `2 days ago 08:00` names a calendar day.
    """
    if phrase == "now":
        return now_ns
    if parts := _match(_RELATIVE_DURATION, phrase):
        # A single duration may use units below a second, as in `in 500us`.
        with contextlib.suppress(ValueError):
            duration_ns = parse_duration(parts["ahead"] or parts["ago"])
            return now_ns + duration_ns if parts["ahead"] else now_ns - duration_ns
    if parts := _match(_LENGTH_AGO, phrase):
        return now_ns - _length_ns(parts)
    if parts := _match(_IN_LENGTH, phrase):
        return now_ns + _length_ns(parts)
    parts = _match(_DAY_THEN_TIME, phrase) or _match(_TIME_THEN_DAY, phrase)
    if not parts:
        raise ValueError(_NOT_A_TIME)
    # The zone also decides which day `today` is.
    offset_ns = _offset_ns(parts["offset"] or "Z")
    time_ns = _day_and_time_ns(parts, now_ns + offset_ns) - offset_ns
    if not parts["has_zone"]:
        local_now_ns = now_ns + time.localtime(now_ns // NS_PER_S).tm_gmtoff * NS_PER_S
        require_same_in_host_zone(time_ns, _day_and_time_ns(parts, local_now_ns))
    return time_ns


def _length_ns(parts: re.Match[str]) -> int:
    """Add up the units in a match of `_LENGTH`."""
    return sum(
        unit_ns if count in ("a", "an") else scale_decimal(count, unit_ns)
        for unit, (_, unit_ns) in _PHRASE_UNITS.items()
        if (count := parts[unit])
    )


def _offset_ns(zone: str) -> int:
    """Return how far a zone such as `+05:30` or `Z` is ahead of UTC."""
    offset = datetime.time.fromisoformat(f"00{zone}").utcoffset()
    assert offset is not None
    return int(offset.total_seconds()) * NS_PER_S


def _day_and_time_ns(parts: re.Match[str], wall_now_ns: int) -> int:
    """Return the wall time that a matched day and time of day name, given the present wall time.

    A wall time is a date and time of day in some zone, counted from 1970 as if the zone were UTC.
    """
    days = -int(parts["days_ago"]) if parts["days_ago"] else _DAYS_FROM_TODAY[parts["day"]]
    return (wall_now_ns // NS_PER_DAY + days) * NS_PER_DAY + _time_of_day_ns(parts)


def _time_of_day_ns(parts: re.Match[str]) -> int:
    """Return the time since midnight in a match of `_TIME_OF_DAY`, or 0 if no time was given."""
    if parts["noon"]:
        return 12 * NS_PER_HOUR
    fields = (parts["time_12h"] or parts["time_24h"] or "0").split(":")
    time_ns = sum(map(scale_decimal, fields, (NS_PER_HOUR, NS_PER_MINUTE, NS_PER_S)))
    if parts["am_pm"]:
        half_day_ns = 12 * NS_PER_HOUR  # 12 am is midnight, and 12 pm is noon
        return time_ns % half_day_ns + (half_day_ns if parts["am_pm"] == "pm" else 0)
    return time_ns
