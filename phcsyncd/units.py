"""Units of time, and how times and durations are written for people.

Every time in the package is an integer number of nanoseconds. This module has the sizes of the
larger units, the functions that turn nanoseconds into text for tables and messages, and the parser
of durations, which options and the config share. `cli/times.py` parses dates and times.
"""

import datetime
import re

NS_PER_US = 10**3
NS_PER_MS = 10**6
NS_PER_S = 10**9
NS_PER_MINUTE = 60 * NS_PER_S
NS_PER_HOUR = 3600 * NS_PER_S
NS_PER_DAY = 86_400 * NS_PER_S

#: The units that a column of times or a short duration may be in, by the names that users type.
UNITS_NS = {"s": NS_PER_S, "ms": NS_PER_MS, "us": NS_PER_US, "ns": 1}
#: A whole number in each unit is as coarse as seconds with this many decimal places.
UNIT_DECIMAL_PLACES = {"s": 0, "ms": 3, "us": 6, "ns": 9}

_DURATION_UNITS_NS = {
    **UNITS_NS,
    "m": NS_PER_MINUTE,
    "min": NS_PER_MINUTE,
    "h": NS_PER_HOUR,
    "d": NS_PER_DAY,
}
_DURATION = r"(?P<number> \d{1,19}(\.\d{1,19})? | \.\d{1,19} ) \ ? (?P<unit>[a-z]+)"
_MICRO_SIGNS = str.maketrans("\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}", "uu")


def parse_duration(text: str) -> int:
    """Return the nanoseconds in a number with one unit, such as `100us` or `1.5h`.

    Raises ValueError with a message that is meant to follow the quoted text.
    """
    parts = re.fullmatch(_DURATION, text.translate(_MICRO_SIGNS), re.ASCII | re.VERBOSE)
    if not parts or parts["unit"] not in _DURATION_UNITS_NS:
        raise ValueError(
            "is not a duration; write a number and ns, us, ms, s, m, h or d, as in 100us or 5m"
        )
    duration_ns = scale_decimal(parts["number"], _DURATION_UNITS_NS[parts["unit"]])
    if duration_ns >= 2**63:
        raise ValueError("is too long; a duration must be under 292 years")
    return duration_ns


def scale_decimal(number: str, unit_ns: int) -> int:
    """Multiply a decimal number by a unit exactly, and round down to a whole nanosecond."""
    whole, _, fraction = number.partition(".")
    divisor: int = 10 ** len(fraction)
    return int(whole + fraction) * unit_ns // divisor


def format_iso(time_ns: int) -> str:
    """Write a time in ISO 8601, to the nanosecond. The caller adds the zone or the timescale."""
    seconds, nanoseconds = divmod(time_ns, NS_PER_S)
    date = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=seconds)
    return f"{date.isoformat()}.{nanoseconds:09d}"


def format_iso_ms(time_ns: int) -> str:
    """Return a time in ISO 8601, truncated to the millisecond."""
    return format_iso(time_ns)[:-6] + "Z"


def format_duration(ns: int, round_up: bool = False) -> str:
    """Write a measured duration to about four figures, such as `512 ns` or `12.34 µs`.

    Pass `round_up` for an error bound, which must never be shown smaller than it is.
    """
    for unit_ns, unit in ((NS_PER_S, "s"), (NS_PER_MS, "ms"), (NS_PER_US, "µs")):
        if abs(ns) >= 10 * unit_ns:
            hundredths = -(-ns * 100 // unit_ns) if round_up else round(ns * 100 / unit_ns)
            return f"{hundredths / 100:.2f} {unit}"
    return f"{ns} ns"


def format_bound(ns: int | None) -> str:
    """Write an error bound, such as `±12.35 µs`, or a dash if there is none."""
    return "-" if ns is None else f"±{format_duration(ns, round_up=True)}"


def format_elapsed(ns: int) -> str:
    """Write a duration that may be long, such as an outage: `4.250 s`, `3 min 20 s` or `2 d 5 h`.

    Below one second, it is the same as `format_duration`.
    """
    if ns < NS_PER_S:
        return format_duration(ns)
    if ns < 120 * NS_PER_S:
        return f"{ns / NS_PER_S:.3f} s"
    minutes, seconds = divmod(round(ns / NS_PER_S), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"
