"""Times in words, such as `2 hours ago` and `yesterday 22:00`.

dateparser reads them, but it passes over what it does not understand: it takes `today 25:00` for
the present, and `1 hour 2 hours ago` for one of the two. So it is given only whole phrases of the
shapes below.
"""

import datetime
import re

#: Months and years are left out, as they have no one length.
_UNITS = {
    "weeks": "w|wks?|weeks?",
    "days": "d|days?",
    "hours": "h|hrs?|hours?",
    "minutes": "m|mins?|minutes?",
    "seconds": "s|secs?|seconds?",
}
#: Each unit at most once, and the larger first.
_LENGTH = "".join(
    rf"( (?P<{unit}> \d{{1,10}}(\.\d{{1,6}})? | an?(?=\ [a-z]{{3}}) ) \ ? ({words}) (?![a-z]) "
    r"((,|,?\ and)(?=\ ?[\da](?!go)))? \ ? )?"
    for unit, words in _UNITS.items()
)
_DAY = r"(?P<day> yesterday | today | tomorrow | \d{1,5}\ days?\ ago )"
_TIME_OF_DAY = r"""
    (at\ )?
    (?P<time>
        noon
        | (0?[1-9]|1[0-2]) (:[0-5]\d){0,2} \ ?[ap]m
        | ([01]?\d|2[0-3]) :[0-5]\d (:[0-5]\d (\.\d{1,6})? )?
    )
    ( \ ? (?P<has_zone> z | utc | (?P<zone> (-(0\d|1[0-2]) | \+(0\d|1[0-4])) (:?[0-5]\d)? ) ) )?
"""
_FLAGS = re.ASCII | re.VERBOSE
_AGO = re.compile(rf"(?=.+ago) {_LENGTH} ago", _FLAGS)
_HENCE = re.compile(rf"in\ ?(?=.) {_LENGTH}", _FLAGS)
_DAY_FIRST = re.compile(rf"{_DAY} ( (,\ ?|\ )? {_TIME_OF_DAY} )?", _FLAGS)
_DAY_LAST = re.compile(rf"{_TIME_OF_DAY} ,?\ {_DAY}", _FLAGS)

_1970 = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def read_phrase(words: str, now_ns: int) -> int | None:
    """Take lower case with single spaces. Return None if it is no such phrase.

    A phrase that `lacks_zone` is read as UTC.
    """
    if parts := _AGO.fullmatch(words):
        return _from_now(f"{_spelt_length(parts)} ago", now_ns)
    if parts := _HENCE.fullmatch(words):
        return _from_now(f"in {_spelt_length(parts)}", now_ns)
    if parts := _DAY_FIRST.fullmatch(words) or _DAY_LAST.fullmatch(words):
        # The day is that of the zone too. Without a time it means its first moment, as a date does.
        zone_ns = _zone_ns(parts["zone"] or "Z")
        local_ns = _ask_library(f"{parts['day']} {parts['time'] or '00:00'}", now_ns + zone_ns)
        return None if local_ns is None else local_ns - zone_ns
    return None


def lacks_zone(words: str) -> bool:
    """Return whether a phrase names a day but no zone. `2 days ago` alone is a length of time."""
    parts = _DAY_FIRST.fullmatch(words) or _DAY_LAST.fullmatch(words)
    return bool(parts and not parts["has_zone"] and not _AGO.fullmatch(words))


def _spelt_length(parts: re.Match[str]) -> str:
    return " ".join(f"{parts[unit]} {unit}" for unit in _UNITS if parts[unit])


def _from_now(phrase: str, now_ns: int) -> int | None:
    time_ns = _ask_library(phrase, now_ns)
    return None if time_ns is None else time_ns + now_ns % 1000  # it keeps only microseconds


def _zone_ns(zone: str) -> int:
    offset = datetime.time.fromisoformat(f"00{zone}").utcoffset()
    assert offset is not None
    return offset // _MICROSECOND * 1000


def _ask_library(phrase: str, now_ns: int) -> int | None:
    # Only now, as it takes longer to load than most commands take to run.
    import dateparser  # type: ignore[import-untyped]

    found: datetime.datetime | None = dateparser.parse(
        phrase,
        languages=["en"],
        settings={
            "PARSERS": ["relative-time"],
            "RELATIVE_BASE": _1970 + now_ns // 1000 * _MICROSECOND,
            "TIMEZONE": "UTC",
            "RETURN_AS_TIMEZONE_AWARE": False,
        },
    )
    return None if found is None else (found - _1970) // _MICROSECOND * 1000
