"""Times and durations as users type them. Text that has two readings is refused."""

import contextlib
import datetime
import re
import time
from fractions import Fraction

from phcsyncd.units import NS_PER_DAY, NS_PER_S, UNITS_NS

_UNITS_NS = {
    **UNITS_NS,
    "m": 60 * NS_PER_S,
    "min": 60 * NS_PER_S,
    "h": 3600 * NS_PER_S,
    "d": NS_PER_DAY,
}
_DURATION = re.compile(r"(?P<number>\d{1,19}(\.\d{1,19})?|\.\d{1,19}) ?(?P<unit>[a-z]+)", re.ASCII)
_MICRO_SIGNS = str.maketrans("\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}", "uu")

_NANOSECONDS = re.compile(r"@?(?P<whole>\d{17,19})", re.ASCII)
_SECONDS = re.compile(r"@?(?P<whole>\d{9,10}|0)([.,](?P<fraction>\d+))?", re.ASCII)
#: As `date +%Y%m%d%H` begins, in this century.
_DATE_AND_HOUR = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
#: datetime alone takes any character to begin the time of day, even a zone's sign, and any
#: fraction for one of a second.
_ISO_8601 = re.compile(
    r"""
    (?P<date> \d{4}-\d\d-\d\d | \d{8} | \d{4}-?W\d\d(-?\d)? )
    (
        ( [T_ ] | [,/:@]\ ?(?=\d\d:) )
        (?P<time> \d\d:\d\d:\d\d | \d{6} | \d\d(:?\d\d)?(?![.,]) )
        ( [.,] (?P<fraction>\d+) )?
        ( \ ? (?P<has_zone> Z | UTC | (?P<zone> (-(0\d|1[0-2]) | \+(0\d|1[0-4])) (:?[0-5]\d)? ) ) )?
    )?
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_DURATION_FROM_NOW = re.compile(r"in ?(?P<hence>.+)|(?P<ago>.+?) ?ago")
_CAPITAL_M = re.compile(r"\d ?M(?![A-Za-z])")
_NOT_A_TIME = (
    "is not a time; write ISO 8601 (2026-01-31T12:00Z), seconds or nanoseconds since 1970, "
    "or such as now, 2h ago, in 90 seconds or yesterday 22:00Z"
)


def parse_instant(text: str, now_ns: int | None = None) -> int:
    """ISO 8601, seconds or nanoseconds since 1970, or words.

    A time with no zone is accepted only if the host's zone agrees with UTC on what it means.
    A ValueError says what the text is instead.
    """
    text = " ".join(text.split())
    if _DATE_AND_HOUR.match(text):
        raise ValueError(
            "may be a date or a count since 1970; write ISO 8601 (2026-01-31T12:00Z), "
            "or put @ before a count"
        )
    # Milliseconds and microseconds are not among these, as we can't tell which it is.
    if parts := _NANOSECONDS.fullmatch(text):
        time_ns = int(parts["whole"])
    elif parts := _SECONDS.fullmatch(text):
        time_ns = int(parts["whole"]) * NS_PER_S + _fraction_ns(parts)
    elif parts := _ISO_8601.fullmatch(text):
        time_ns = _whole_seconds(parts) * NS_PER_S + _fraction_ns(parts)
        if not parts["has_zone"]:
            _refuse_two_readings(time_ns, time_ns)
    else:
        time_ns = _from_words(text, time.time_ns() if now_ns is None else now_ns)
    return _in_range(time_ns)


def _in_range(time_ns: int) -> int:
    if not 0 <= time_ns < 2**63:
        raise ValueError("is not a time from 1970 to 2262")
    return time_ns


def _refuse_two_readings(utc_ns: int, local_ns: int) -> None:
    """Raise ValueError unless a time with no zone is the same moment in UTC and on this host.

    Both arguments count a date and a time of day as if they were UTC's. They differ when a word
    such as `today` names another day in the host's zone.
    """
    in_utc = _as_typed(_in_range(utc_ns), 0)
    local = _wall_clock(local_ns)
    # A local time has two offsets in the hour in which daylight saving time begins or ends.
    offsets_s = [local_ns // NS_PER_S - int(local.replace(fold=f).timestamp()) for f in (0, 1)]
    others = dict.fromkeys(_as_typed(local_ns, offset_s) for offset_s in offsets_s)
    others.pop(in_utc, None)
    if others:
        raise ValueError(
            f"has no zone, and this host is not on UTC; write {' or '.join(others)} for its local "
            f"time, or {in_utc} for UTC"
        )


def _wall_clock(wall_ns: int) -> datetime.datetime:
    return datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=wall_ns // NS_PER_S)


def _as_typed(wall_ns: int, offset_s: int) -> str:
    """Return ISO 8601 for a date and time of day, in a zone that is `offset_s` ahead of UTC."""
    fraction = f".{wall_ns % NS_PER_S:09}".rstrip("0").rstrip(".")
    hours, minutes = divmod(abs(offset_s) // 60, 60)
    zone = f"{'-' if offset_s < 0 else '+'}{hours:02}:{minutes:02}" if offset_s else "Z"
    return _wall_clock(wall_ns).isoformat() + fraction + zone


def _from_words(text: str, now_ns: int) -> int:
    words = text.lower()
    if words == "now":
        return now_ns
    time_ns = _by_duration(words, now_ns)
    if time_ns is None:
        from phcsyncd.cli.phrases import lacks_zone, read_phrase

        time_ns = read_phrase(words, now_ns)
        if time_ns is not None and lacks_zone(words):
            local_now_ns = now_ns + time.localtime(now_ns // NS_PER_S).tm_gmtoff * NS_PER_S
            _refuse_two_readings(time_ns, read_phrase(words, local_now_ns) or time_ns)
    if time_ns is None:
        raise ValueError(_NOT_A_TIME)
    if _CAPITAL_M.search(text):
        raise ValueError("may mean minutes or months; write min, or ISO 8601 (2026-01-31T12:00Z)")
    return time_ns


def _by_duration(words: str, now_ns: int) -> int | None:
    """`2h ago` and `in 500us` are exact, and wait for no library to load."""
    if parts := _DURATION_FROM_NOW.fullmatch(words):
        with contextlib.suppress(ValueError):
            duration_ns = parse_duration(parts["hence"] or parts["ago"])
            return now_ns + duration_ns if parts["hence"] else now_ns - duration_ns
    return None


def _whole_seconds(parts: re.Match[str]) -> int:
    try:
        day = datetime.date.fromisoformat(parts["date"])
        of_day = datetime.time.fromisoformat((parts["time"] or "00") + (parts["zone"] or "Z"))
    except ValueError:
        raise ValueError(_NOT_A_TIME) from None
    return int(datetime.datetime.combine(day, of_day).timestamp())


def _fraction_ns(parts: re.Match[str]) -> int:
    return int((parts["fraction"] or "")[:9].ljust(9, "0"))


def parse_duration(text: str) -> int:
    """A number and a unit, in nanoseconds. A ValueError says what the text is instead."""
    parts = _DURATION.fullmatch(text.translate(_MICRO_SIGNS))
    if not parts or parts["unit"] not in _UNITS_NS:
        raise ValueError(
            "is not a duration; write a number and ns, us, ms, s, m, h or d, as in 100us or 5m"
        )
    duration_ns = int(Fraction(parts["number"]) * _UNITS_NS[parts["unit"]])
    if duration_ns >= 2**63:
        raise ValueError("is too long; a duration must be under 292 years")
    return duration_ns
