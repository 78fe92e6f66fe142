"""Read-only access to the system's clocks, and Linux process calls that Python 3.11 lacks.

The clock functions read the kernel's discipline state, detect steps of CLOCK_REALTIME, and correct
for a time namespace. None of them adjusts a clock. Calls that the standard library does not wrap go
to libc through ctypes.
"""

import contextlib
import ctypes
import mmap
import os
import re
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar

from phcsyncd.errors import Error, Unavailable
from phcsyncd.locations import REALTIME, SystemClock
from phcsyncd.native import read_system

_T = TypeVar("_T")

_libc = ctypes.CDLL(None, use_errno=True)

_TIMEX = struct.Struct("=16xqq8xi44xq64xi44x")  # struct timex: freq, maxerror, status, tick, tai
_STA_UNSYNC, _STA_NANO = 0x40, 0x2000
#: The length of a tick that leaves the clock's rate alone, and the effect of each further µs.
_NOMINAL_TICK_US, _PPB_PER_TICK_US = 10_000, 100_000
_TFD_ABSTIME_CANCEL_ON_SET = 3  # TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET
#: A struct itimerspec that does not expire until the year 2242.
_FAR_FUTURE = struct.pack("=4q", 0, 0, 2**33, 0)
_PR_SET_PDEATHSIG = 1
#: More memory than it takes to load the largest library in use, which is NumPy's OpenBLAS.
_AMPLE_BYTES = 64 << 20


class Timex(NamedTuple):
    """The kernel's discipline state for a clock, from clock_adjtime(2)."""

    frequency_ppb: float
    max_error_us: int
    synchronised: bool
    tai_offset_s: int
    #: The change of the system clock's rate by the length of a tick, which adds to the frequency.
    tick_ppb: int
    #: Whether a time daemon has chosen nanoseconds as the unit of its adjustments.
    is_nano: bool


class RealtimeOffsetRange(NamedTuple):
    """The range in which CLOCK_REALTIME - CLOCK_MONOTONIC_RAW lay during a short interval."""

    least_ns: int
    most_ns: int


def measure_offset_during(read: Callable[[], _T]) -> tuple[_T, RealtimeOffsetRange | None]:
    """Call `read`, and return its result with the system clock's offset range during the call.

    The range is None if the system clock was stepped during the call.
    """
    before, result, after = read_system(), read(), read_system()
    if before.step_ns != after.step_ns:
        return result, None
    limits_ns = [
        realtime_ns - at_ns + error_ns
        for clocks in (before, after)
        for at_ns, realtime_ns in clocks.pairs
        for error_ns in (-clocks.pair_ns, clocks.pair_ns)
    ]
    return result, RealtimeOffsetRange(min(limits_ns), max(limits_ns))


#: Reads CLOCK_MONOTONIC_RAW, which the time daemon neither steps nor slews.
raw_ns: Callable[[], int] = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)


def read_timex(clock_id: int = time.CLOCK_REALTIME) -> Timex | None:
    """Return a clock's discipline state, or None if the kernel or a sandbox refuses the call.

    The call is made with modes = 0, which changes nothing.
    """
    buffer = ctypes.create_string_buffer(_TIMEX.size)
    if _libc.clock_adjtime(clock_id, buffer) < 0:
        return None
    frequency, max_error_us, status, tick_us, tai_offset_s = _TIMEX.unpack(buffer)
    return Timex(
        # The kernel gives the frequency in units of 2^-16 ppm.
        frequency_ppb=frequency / 65.536,
        max_error_us=max_error_us,
        synchronised=not status & _STA_UNSYNC,
        tai_offset_s=tai_offset_s,
        tick_ppb=(tick_us - _NOMINAL_TICK_US) * _PPB_PER_TICK_US,
        is_nano=bool(status & _STA_NANO),
    )


class StepAlarm:
    """A descriptor that becomes readable when CLOCK_REALTIME is stepped.

    It is a timerfd that never expires, and that the kernel cancels whenever the clock is set.
    """

    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_REALTIME, os.O_CLOEXEC | os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self.arm()

    def arm(self) -> None:
        """Clear the alarm, and make it ready for the next step."""
        # The call may fail with ECANCELED, but it arms the timer even then.
        _libc.timerfd_settime(self.fd, _TFD_ABSTIME_CANCEL_ON_SET, _FAR_FUTURE, None)

    def count(self) -> int:
        """Return how many times the clock was set since the alarm was armed, or 0 if unknown."""
        # read() would fail with ECANCELED and discard the count.
        found = re.search(r"^ticks:\s*(\d+)", read_text(f"/proc/self/fdinfo/{self.fd}"), re.M)
        return int(found[1]) if found else 0


def die_with_parent() -> None:
    """Ask the kernel to kill this process when its parent exits."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


@contextlib.contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Block these signals in the calling thread. What it starts meanwhile inherits the mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_thread(thread: threading.Thread) -> None:
    """Start a thread that takes no signals, or raise an `Error` that names the likely limit.

    The kernel gives a process's signal to any thread that has not blocked it, even one that Python
    has joined and that has yet to exit. So the main thread can hold signals back only if all the
    others block them. A thread inherits its mask, which leaves no moment without it.
    """
    try:
        with signals_blocked(signal.valid_signals()):
            thread.start()
    except RuntimeError:
        raise Error("can't start a thread; raise the limit on memory or on tasks") from None


def read_text(path: str) -> str:
    """Return the stripped text of a /proc or /sys file, or "" if it can't be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def boot_id() -> str:
    """Return the kernel's random identifier for this boot, or "" if it can't be read."""
    return read_text("/proc/sys/kernel/random/boot_id")


def host_raw_ns() -> int:
    """Read CLOCK_MONOTONIC_RAW as the daemon sees it, outside any time namespace."""
    return raw_ns() - monotonic_shift_ns()


@cache
def monotonic_shift_ns() -> int:
    """Return the offset that this process's time namespace adds to the monotonic clocks."""
    # The first line is "monotonic SECONDS NANOSECONDS", which also applies to CLOCK_MONOTONIC_RAW.
    words = read_text("/proc/self/timens_offsets").split()
    return int(words[1]) * 10**9 + int(words[2]) if words else 0


def refuse_if_shifted(clock: SystemClock | None) -> None:
    """Raise Unavailable for a monotonic clock if this process's time namespace shifts it.

    A stamp does not say in which namespace it was taken, and a command's or a client's may be from
    either side.
    """
    if clock and clock != REALTIME and (shift_ns := monotonic_shift_ns()):
        raise Unavailable(
            f"this time namespace shifts {clock.identity} by {shift_ns:+} ns, and a stamp does not "
            "say whether it includes that; convert it here with phcsyncd.open or phcsync_open, or "
            "take the shift off and convert it in the host's time namespace"
        )


def is_time_shifted() -> bool:
    """Return whether this process's time namespace offsets any of the monotonic clocks."""
    lines = read_text("/proc/self/timens_offsets").splitlines()
    return any(line.split()[1:] != ["0", "0"] for line in lines)


def check_free_memory() -> None:
    """Raise OSError unless this process can still map enough memory to load a large library.

    Call this before importing NumPy, which may crash instead of raising an error if memory is
    short.
    """
    mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
