"""Stamps as users give them: text, integers and buffers. None passes through a float."""

import operator
import re
from array import array
from collections.abc import Iterable
from typing import Any, SupportsIndex

from phcsyncd import frames, native
from phcsyncd.errors import InvalidStamp

MAX_STAMP = 2**64 - 1
#: 1973 in nanoseconds. Any date in seconds, milliseconds or microseconds is less.
LEAST_DATE_NS = 10**17
#: From 2015 to 2100. A count in this range is more likely a system clock's time.
PLAUSIBLE_DATES_NS = range(1_420_070_400 * 10**9, 4_102_444_800 * 10**9)
#: The most that one call on the socket takes.
MAX_STAMPS_PER_CALL = 4096

_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,32}")
_FLOAT = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_DOTTED = re.compile(r"[0-9]{1,11}\.[0-9]{1,9}")
_NO_FLOATS = "a float can't hold every stamp exactly, so keep stamps as integers"


def parse_stamp(text: str) -> int:
    """Read a decimal or 0x stamp."""
    if text.isdigit() and text.isascii() and len(text) <= 40:
        stamp = int(text)
    elif _HEX.fullmatch(text):
        stamp = int(text, 16)
    else:
        raise InvalidStamp(f"{text[:48]!r} is not a stamp: {_why_not(text[:48])}")
    if stamp > MAX_STAMP:
        raise InvalidStamp(f"{text!r} is not a stamp: it is wider than 64 bits")
    return stamp


class Dotted(int):
    """Nanoseconds that were written as a time, and so are a stamp only on a PHC."""

    #: How many digits followed the dot.
    places = 9


def parse_stamp_or_time(text: str) -> int:
    """Also read seconds, a dot and up to nine digits, as linuxptp and tshark print PHC time."""
    if _DOTTED.fullmatch(text):
        seconds, _, fraction = text.partition(".")
        if (time_ns := Dotted(seconds + fraction.ljust(9, "0"))) <= MAX_STAMP:
            time_ns.places = len(fraction)
            return time_ns
    return parse_stamp(text)


def not_a_count(time_ns: int) -> str:
    """Why a Dotted is no stamp of the clock that it was given to."""
    return (
        f"{time_ns // 10**9}.{time_ns % 10**9:09} is a time, and this clock's stamps are counts; "
        "for PHC time give the NIC's .phc clock, and no --packed"
    )


def _why_not(text: str) -> str:
    if not _FLOAT.fullmatch(text) or text.lstrip("+").isdigit():
        return "write a whole number, in decimal or with 0x"
    if text.startswith("-"):
        return "it is negative; print stamps as unsigned"
    return (
        "it is a float, and may have been rounded, as spreadsheets do; "
        "take the whole number from the original log, or PHC time as seconds with a dot"
    )


def as_stamp(value: Any) -> int:
    """Return an integer as a stamp. One that no counter can show becomes 0, which gets no time."""
    stamp = _as_integer(value)
    return stamp if 0 <= stamp <= MAX_STAMP else 0


def _as_integer(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        cure = "pass an integer" if isinstance(value, str | bytes) else _NO_FLOATS
        raise InvalidStamp(f"a {type(value).__name__} is not a stamp: {cure}")
    return operator.index(value)


def as_buffer(stamps: Any) -> memoryview:
    """Return native uint64 stamps, sharing the caller's memory where that is what it holds."""
    if hasattr(stamps, "filled"):  # a masked array's buffer shows what lies under its mask
        stamps = stamps.filled(0)
    try:
        view = memoryview(stamps)
    except (TypeError, ValueError):
        column = frames.stamps_in(stamps)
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
    if isinstance(stamps, str) or not isinstance(stamps, Iterable):
        raise InvalidStamp("give the stamps as a uint64 buffer or an iterable of integers")
    values = list(stamps)
    try:
        return memoryview(array("Q", values))
    except (OverflowError, TypeError):
        return memoryview(array("Q", (0 if v is None else as_stamp(v) for v in values)))


def unpack(stamp: int) -> int:
    """Return mlx5's real-time stamp, seconds << 32 | nanoseconds, as PHC nanoseconds."""
    stamp = _as_integer(stamp)
    seconds, nanoseconds = divmod(stamp, 2**32)
    if not 0 <= stamp <= MAX_STAMP or nanoseconds >= 10**9:
        raise InvalidStamp(
            f"{stamp:#x} is not a packed stamp, whose low word is under 10^9; is it in cycles?"
        )
    return seconds * 10**9 + nanoseconds
