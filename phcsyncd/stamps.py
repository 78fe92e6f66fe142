"""Reads and validates stamps in the forms that users give them: text, integers and buffers.

A stamp is an unsigned 64-bit reading of a counter. A double holds only 53 bits, so floats are
refused rather than rounded, and no stamp passes through one here. Input of the wrong type raises
InvalidStamp. An integer that is merely out of range becomes 0, which converts to `out_of_range`, so
that one bad value does not fail a whole batch.
"""

import operator
import re
from array import array
from collections.abc import Iterable
from typing import Any, SupportsIndex

from phcsyncd import frames, native
from phcsyncd.errors import InvalidStamp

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


def parse_stamp_or_time(text: str) -> int:
    """Parse a stamp as `parse_stamp` does, or seconds with up to nine decimal places.

    linuxptp and tshark print PHC time in the second form, which is returned as a `DottedTime`.
    """
    if _SECONDS_WITH_FRACTION.fullmatch(text):
        seconds, _, fraction = text.partition(".")
        if (time_ns := DottedTime(seconds + fraction.ljust(9, "0"))) <= MAX_STAMP:
            time_ns.places = len(fraction)
            return time_ns
    return parse_stamp(text)


def explain_time_is_not_count(time_ns: int) -> str:
    """Return the message for a `DottedTime` that was given to a clock that counts cycles."""
    return (
        f"{time_ns // 10**9}.{time_ns % 10**9:09} is a time, and this clock's stamps are counts; "
        "for PHC time give the NIC's .phc clock, and no --packed"
    )


def _explain_bad_text(text: str) -> str:
    """Return why some text is not a stamp, and what to write instead."""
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
        raise InvalidStamp(
            f"{stamp:#x} is not a packed stamp, whose low word is under 10^9; is it in cycles?"
        )
    return seconds * 10**9 + nanoseconds
