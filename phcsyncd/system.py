"""Whether this process may still take the memory that a large library needs.

The system clock's state and steps, and the process calls that Python 3.11 lacks.
"""

import ctypes
import mmap
import os
import re
import signal
import struct
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

from phcsyncd.native import read_system

_T = TypeVar("_T")

_libc = ctypes.CDLL(None, use_errno=True)

_TIMEX = struct.Struct("=16xqq8xi116xi44x")  # freq, maxerror, status, tai
_STA_UNSYNC = 0x40
_TFD_ABSTIME_CANCEL_ON_SET = 3
_FAR_FUTURE = struct.pack("=4q", 0, 0, 2**33, 0)
_PR_SET_PDEATHSIG = 1


class Timex(NamedTuple):
    frequency_ppb: float
    max_error_us: int
    synchronised: bool
    tai_offset_s: int


class Offset(NamedTuple):
    """The range of CLOCK_REALTIME - CLOCK_MONOTONIC_RAW over a moment."""

    least_ns: int
    most_ns: int


def watch_offset(read: Callable[[], _T]) -> tuple[_T, Offset | None]:
    """Call `read`, and tell what the offset did meanwhile, or None if the clock was stepped."""
    before, result, after = read_system(), read(), read_system()
    if before.step_ns != after.step_ns:
        return result, None
    limits_ns = [
        realtime_ns - at_ns + error_ns
        for clocks in (before, after)
        for at_ns, realtime_ns in clocks.pairs
        for error_ns in (-clocks.pair_ns, clocks.pair_ns)
    ]
    return result, Offset(min(limits_ns), max(limits_ns))


raw_ns: Callable[[], int] = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)


def read_timex(clock_id: int = time.CLOCK_REALTIME) -> Timex | None:
    """Ask with modes = 0, which changes nothing. A sandbox may refuse even that."""
    buffer = ctypes.create_string_buffer(_TIMEX.size)
    if _libc.clock_adjtime(clock_id, buffer) < 0:
        return None
    frequency, max_error_us, status, tai_offset_s = _TIMEX.unpack(buffer)
    return Timex(frequency / 65.536, max_error_us, not status & _STA_UNSYNC, tai_offset_s)


class StepAlarm:
    """A descriptor that turns readable when CLOCK_REALTIME is stepped."""

    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_REALTIME, os.O_CLOEXEC | os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self.arm()

    def arm(self) -> None:
        # This also clears the alarm. It may report ECANCELED, and has armed it even so.
        _libc.timerfd_settime(self.fd, _TFD_ABSTIME_CANCEL_ON_SET, _FAR_FUTURE, None)

    def count(self) -> int:
        """How often the clock has been set, from the step that fired it on, or 0 if unknown."""
        # read() would fail with ECANCELED and discard the count.
        found = re.search(r"^ticks:\s*(\d+)", read_text(f"/proc/self/fdinfo/{self.fd}"), re.M)
        return int(found[1]) if found else 0


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def read_text(path: str) -> str:
    """Return a /proc or /sys file's text, or "" if it is gone."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id")


def host_raw_ns() -> int:
    """Read CLOCK_MONOTONIC_RAW as the daemon sees it, outside any time namespace."""
    return raw_ns() - _raw_shift_ns()


@cache
def _raw_shift_ns() -> int:
    # The first line is "monotonic SECONDS NANOSECONDS", and applies to RAW too.
    words = read_text("/proc/self/timens_offsets").split()
    return int(words[1]) * 10**9 + int(words[2]) if words else 0


def is_time_shifted() -> bool:
    """Whether this process's time namespace moves the monotonic clocks."""
    lines = read_text("/proc/self/timens_offsets").splitlines()
    return any(line.split()[1:] != ["0", "0"] for line in lines)


#: More than the largest library that we load, which is NumPy's OpenBLAS.
_AMPLE_BYTES = 64 << 20


def check_room() -> None:
    """Raise OSError if not. Ask before importing NumPy, which may crash if it runs short."""
    mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
