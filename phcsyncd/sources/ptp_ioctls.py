"""The read-only calls on /dev/ptpN, from include/uapi/linux/ptp_clock.h."""

import errno
import fcntl
import os
import struct
import time
from typing import NamedTuple

from phcsyncd.system import read_timex

_GETCAPS = 0x80503D01
_SYS_OFFSET = 0x43403D05
_PRECISE, _PRECISE_CYCLES = 0xC0403D08, 0xC0403D15
_EXTENDED, _EXTENDED_CYCLES = 0xC4C03D09, 0xC4C03D16
_TIME = struct.Struct("=qI4x")
#: The kernel lacks the call, the driver does, or either lacks the clock that was asked for.
UNSUPPORTED = (errno.ENOTTY, errno.EOPNOTSUPP, errno.EINVAL)

#: A system clock before, the device, the same system clock after.
Triple = tuple[int, int, int]


class Reply(NamedTuple):
    """A call's samples, between our own closest reads of the same system clock."""

    start_ns: int
    triples: list[Triple]
    end_ns: int


class PtpDevice:
    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._fd)

    def check(self) -> None:
        """Raise ENODEV if the device is gone, or ENOTTY if it is no PTP clock."""
        self._call(_GETCAPS, b"", 0, 0, time.CLOCK_REALTIME)

    def has_cycles(self) -> bool:
        """Whether the kernel can read a free-running counter. Asking for no sample reads none."""
        try:
            self.extended(0, cycles=True)
        except OSError as error:
            if error.errno in UNSUPPORTED:
                return False
            raise
        return True

    def frequency_ppb(self) -> float:
        """How far a servo has steered it."""
        timex = read_timex(~self._fd << 3 | 3)
        return timex.frequency_ppb if timex else 0.0

    def precise(self, cycles: bool) -> Reply:
        """The device's value and CLOCK_MONOTONIC_RAW, latched together: a bracket of no width."""
        number = _PRECISE_CYCLES if cycles else _PRECISE
        start_ns, times, end_ns = self._call(number, b"", 0, 3, time.CLOCK_MONOTONIC_RAW)
        value, _, raw_ns = times
        return Reply(start_ns, [(raw_ns, value, raw_ns)], end_ns)

    def extended(self, count: int, cycles: bool, clock_id: int = time.CLOCK_REALTIME) -> Reply:
        """Linux 6.1 answers EINVAL to any clock but CLOCK_REALTIME."""
        number = _EXTENDED_CYCLES if cycles else _EXTENDED
        request = struct.pack("=Ii", count, clock_id)
        start_ns, times, end_ns = self._call(number, request, 16, 3 * count, clock_id)
        return Reply(start_ns, list(zip(times[::3], times[1::3], times[2::3], strict=True)), end_ns)

    def basic(self, count: int) -> Reply:
        """Bracketed by CLOCK_REALTIME."""
        request, clock_id = struct.pack("=I", count), time.CLOCK_REALTIME
        start_ns, times, end_ns = self._call(_SYS_OFFSET, request, 16, 2 * count + 1, clock_id)
        triples = list(zip(times[:-1:2], times[1::2], times[2::2], strict=True))
        return Reply(start_ns, triples, end_ns)

    def _call(
        self, number: int, request: bytes, offset: int, count: int, clock_id: int
    ) -> tuple[int, list[int], int]:
        """Return the reply's times, between two reads of that clock."""
        buffer, now_ns = (
            bytearray(request.ljust(number >> 16 & 0x3FFF, b"\0")),
            time.clock_gettime_ns,
        )
        start_ns = now_ns(clock_id)
        fcntl.ioctl(self._fd, number, buffer)
        end_ns = now_ns(clock_id)
        times = _TIME.iter_unpack(buffer[offset : offset + count * _TIME.size])
        return start_ns, [seconds * 10**9 + nanoseconds for seconds, nanoseconds in times], end_ns
