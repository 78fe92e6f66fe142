"""Reads and validates stamps in the forms that users give them: text, integers and buffers.

A stamp is an unsigned 64-bit reading of a counter. A double holds only 53 bits, so floats are
refused rather than rounded, and no stamp passes through one here. Input of the wrong type raises
InvalidStamp. An integer that is merely out of range becomes 0, which converts to `out_of_range`, so
that one bad value does not fail a whole batch.

A stamp of a clock that counts time may also be written as seconds with a dot, or as a date. The
date is that clock's own reading: it counts 86,400 seconds a day from 1970, whatever timescale the
clock keeps, so no leap seconds are added or removed.
"""

import datetime
import operator
import re
from array import array
from collections.abc import Iterable
from typing import Any, SupportsIndex

from phcsyncd import frames, native
from phcsyncd.errors import InvalidStamp
from phcsyncd.units import NS_PER_S, format_iso

MAX_STAMP = 2**64 - 1
#: A date in 1973, in nanoseconds. A present-day date in seconds, milliseconds or microseconds is a
#: smaller number, so a value below this is probably in the wrong unit.
LEAST_DATE_NS = 10**17
#: The years from 2015 to 2100. A value in this range is more likely a date than a cycle count.
PLAUSIBLE_DATES_NS = range(1_420_070_400 * 10**9, 4_102_444_800 * 10**9)
#: The most stamps that one call on the daemon's socket accepts.
MAX_STAMPS_PER_CALL = 4096

_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,32}")
_FLOAT = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_SECONDS_WITH_FRACTION = re.compile(r"[0-9]{1,11}\.[0-9]{1,9}")
#: ISO 8601 to the second or finer, in its extended or basic form, or FIX's UTCTimestamp. It is a
#: string, which `re` compiles at its first use, because readers import this module.
ISO_TIME = (
    r"(?ai:(?P<date>\d{4}-\d\d-\d\d|\d{8})(?:[T ]|(?P<is_fix>(?<=\d{8})-(?=\d\d:)))"
    r"(?P<time>\d\d:\d\d:\d\d|\d{6})(?:[.,](?P<fraction>\d+))?"
    r"(?: ?(?P<zone>Z|UTC|(?P<offset>(?:-(?:0\d|1[0-2])|\+(?:0\d|1[0-4]))(?::?[0-5]\d)?)))?)"
)
_NO_FLOATS = "a float can't hold every stamp exactly, so keep stamps as integers"


def parse_stamp(text: str) -> int:
    """Return the stamp in decimal or 0x-prefixed hexadecimal text, or raise InvalidStamp."""
    if text.isdigit() and text.isascii() and len(text) <= 40:
        stamp = int(text)
    elif _HEX.fullmatch(text):
        stamp = int(text, 16)
    else:
        raise InvalidStamp(f"{text[:48]!r} is not a stamp: {_explain_bad_text(text[:48])}")
    if stamp > MAX_STAMP:
        raise InvalidStamp(f"{text!r} is not a stamp: it is wider than 64 bits")
    return stamp


class DottedTime(int):
    """A count of nanoseconds that was written as seconds with a decimal point.

    Such a value is a valid stamp only for a clock that counts time, such as a PHC. The type records
    how it was written until the clock is known.
    """

    #: How many digits followed the dot.
    places = 9


class IsoTime(DottedTime):
    """A count of nanoseconds that was written as a date and a time of day."""


def parse_stamp_or_time(text: str) -> int:
    """Parse a stamp as `parse_stamp` does, seconds with up to nine decimal places, or a date.

    linuxptp and tshark print PHC time in the last two forms, which are returned as a `DottedTime`.
    """
    if _SECONDS_WITH_FRACTION.fullmatch(text):
        seconds, _, fraction = text.partition(".")
        if (time_ns := DottedTime(seconds + fraction.ljust(9, "0"))) <= MAX_STAMP:
            time_ns.places = len(fraction)
            return time_ns
    if parts := re.fullmatch(ISO_TIME, text):
        try:
            return _parse_iso_time(parts)
        except ValueError as error:
            raise InvalidStamp(f"{text[:48]!r} {error}") from None
    return parse_stamp(text)


def _parse_iso_time(parts: re.Match[str]) -> IsoTime:
    """Return the time in a match of `ISO_TIME`. Digits after the ninth place are dropped."""
    if parts["time"].endswith("60"):
        raise ValueError("is in second 60, which no PHC or system clock shows; give its reading")
    try:
        text = f"{parts['date']}T{parts['time']}{parts['offset'] or 'Z'}"
        seconds = int(datetime.datetime.fromisoformat(text).timestamp())
    except ValueError as error:
        raise ValueError(f"is not a real date and time: {error}") from None
    fraction = (parts["fraction"] or "")[:9]
    time_ns = IsoTime(require_in_range(seconds * NS_PER_S + int(fraction.ljust(9, "0"))))
    time_ns.places = len(fraction)
    if not (parts["zone"] or parts["is_fix"]):
        try:
            require_same_in_host_zone(time_ns, time_ns)
        except ValueError as error:
            raise ValueError(f"{error}; if all such times are UTC, run with TZ=UTC") from None
    return time_ns


def has_lost_zone(text: str, whole: str) -> bool:
    """Return whether an ISO time's zone, if any, is only the start of that of the time `whole`.

    A date that is cut short keeps its size, but may lose its offset, or the minutes of it.
    """
    matches = (re.fullmatch(ISO_TIME, each.strip()) for each in (text, whole))
    zones = [parts["zone"] or "" for parts in matches if parts]
    return len(set(zones)) == 2 and zones[1].startswith(zones[0])


def require_in_range(time_ns: int) -> int:
    """Return a time, or raise ValueError if it is negative or does not fit in an int64."""
    if not 0 <= time_ns < 2**63:
        raise ValueError("is not a time from 1970 to 2262")
    return time_ns


def require_same_in_host_zone(utc_wall_ns: int, local_wall_ns: int) -> None:
    """Refuse a time with no zone unless it is the same instant in UTC and in the host's zone.

    The arguments are the wall times that the text names in each zone, counted from 1970 as if the
    zone were UTC. They differ when a word such as `today` is a different date in the two. The
    ValueError lists each possible meaning in ISO 8601, so that the user can copy the right one.
    """
    in_utc = _format_with_zone(require_in_range(utc_wall_ns), 0)
    wall_s = local_wall_ns // NS_PER_S
    local = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=wall_s)
    # A local time has two possible offsets in the hour in which summer time begins or ends.
    offsets_s = [wall_s - int(local.replace(fold=fold).timestamp()) for fold in (0, 1)]
    in_host_zone = dict.fromkeys(_format_with_zone(local_wall_ns, offset) for offset in offsets_s)
    in_host_zone.pop(in_utc, None)
    if in_host_zone:
        raise ValueError(
            f"has no zone, and this host is not on UTC; write {' or '.join(in_host_zone)} for its "
            f"local time, or {in_utc} for UTC"
        )


def _format_with_zone(wall_ns: int, offset_s: int) -> str:
    """Return ISO 8601 for a wall time in a zone that is `offset_s` ahead of UTC."""
    hours, minutes = divmod(abs(offset_s) // 60, 60)
    zone = f"{'-' if offset_s < 0 else '+'}{hours:02}:{minutes:02}" if offset_s else "Z"
    return format_iso(wall_ns).rstrip("0").rstrip(".") + zone


def explain_time_is_not_count(time_ns: int) -> str:
    """Return the message for a `DottedTime` that was given to a clock that counts cycles."""
    seconds = f"{time_ns // 10**9}.{time_ns % 10**9:09}"
    text = _format_with_zone(time_ns, 0) if isinstance(time_ns, IsoTime) else seconds
    return (
        f"{text} is a time, and this clock's stamps are counts; "
        "for PHC time give the NIC's .phc clock, and no --packed"
    )


def _explain_bad_text(text: str) -> str:
    """Return why some text is not a stamp, and what to write instead."""
    if re.search(r"[0-9]:[0-9]{2}|[0-9][-/.][0-9A-Za-z]{1,3}[-/.][0-9]", text):
        return "write a time in one cell as ISO 8601, with its seconds: 2026-01-31T12:00:37.25Z"
    if re.search(r"\w[=:] ?[0-9]{9}", text):
        return "to take a stamp out of other text, give --pattern"
    if not _FLOAT.fullmatch(text) or text.lstrip("+").isdigit():
        return "write a whole number, in decimal or with 0x"
    if text.startswith("-"):
        return "it is negative; print stamps as unsigned"
    return (
        "it is a float, and may have been rounded, as spreadsheets do; "
        "take the whole number from the original log, or PHC time as seconds with a dot"
    )


def as_stamp(value: Any) -> int:
    """Return an integer as a stamp. A value outside uint64 becomes 0, which gets no time."""
    stamp = _as_integer(value)
    return stamp if 0 <= stamp <= MAX_STAMP else 0


def _as_integer(value: Any) -> int:
    """Return any integer type, such as NumPy's, as an int. Raise InvalidStamp for other types."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        hint = "pass an integer" if isinstance(value, str | bytes) else _NO_FLOATS
        raise InvalidStamp(f"a {type(value).__name__} is not a stamp: {hint}")
    return operator.index(value)


def as_buffer(stamps: Any) -> memoryview:
    """Return a buffer, column or iterable of stamps as an aligned, contiguous buffer of uint64.

    The caller's memory is shared if it already holds native 64-bit integers in that layout.
    """
    if hasattr(stamps, "filled"):  # a NumPy masked array's buffer includes the masked values
        stamps = stamps.filled(0)
    try:
        view = memoryview(stamps)
    except (TypeError, ValueError):
        column = frames.extract_stamps(stamps)
        return _from_iterable(stamps) if column is None else as_buffer(column)
    code = view.format.lstrip("@=<")
    if code[:1] in (">", "!"):
        raise InvalidStamp("the buffer is big-endian; swap it to the host's byte order")
    if code in ("e", "f", "d", "g"):
        raise InvalidStamp(f"the buffer holds floats: {_NO_FLOATS}")
    if view.itemsize == 1:
        raise InvalidStamp(
            "a buffer of bytes has no byte order; if it holds native uint64, "
            'pass memoryview(data).cast("Q")'
        )
    if code not in ("Q", "L", "N", "q", "l", "n") or view.itemsize != 8 or not view.nbytes:
        return _from_iterable(stamps)
    if not view.c_contiguous or not _is_aligned(view):
        view = memoryview(view.tobytes())
    return view.cast("B").cast("Q")


def _is_aligned(view: memoryview) -> bool:
    return native.address(view) % 8 == 0


def _from_iterable(stamps: Any) -> memoryview:
    """Copy integers into a uint64 buffer, with 0 for None and for values that are out of range."""
    if isinstance(stamps, str) or not isinstance(stamps, Iterable):
        raise InvalidStamp("give the stamps as a uint64 buffer or an iterable of integers")
    values = list(stamps)
    try:
        return memoryview(array("Q", values))
    except (OverflowError, TypeError):
        return memoryview(array("Q", (0 if v is None else as_stamp(v) for v in values)))


def unpack(stamp: int) -> int:
    """Convert a packed mlx5 real-time stamp to PHC time in nanoseconds.

    In real-time mode, an mlx5 NIC writes each stamp as `seconds << 32 | nanoseconds`. Convert the
    result with the NIC's `.phc` clock. This raises InvalidStamp if the low 32 bits are 10^9 or
    more, which usually means that the stamp is a cycle count.
    """
    stamp = _as_integer(stamp)
    seconds, nanoseconds = divmod(stamp, 2**32)
    if not 0 <= stamp <= MAX_STAMP or nanoseconds >= 10**9:
        raise InvalidStamp(explain_not_packed(stamp))
    return seconds * 10**9 + nanoseconds


def explain_not_packed(stamp: int) -> str:
    """Return the message for a value that can't be unpacked."""
    return f"{stamp:#x} is not a packed stamp, whose low word is under 10^9; is it in cycles?"
