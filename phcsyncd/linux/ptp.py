"""The read-only calls on /dev/ptpN, from include/uapi/linux/ptp_clock.h."""

import errno
import fcntl
import os
import struct
import time

from phcsyncd.linux.system import read_timex

_GETCAPS = 0x80503D01
_SYS_OFFSET = 0x43403D05
_PRECISE, _PRECISE_CYCLES = 0xC0403D08, 0xC0403D15
_EXTENDED, _EXTENDED_CYCLES = 0xC4C03D09, 0xC4C03D16
_TIME = struct.Struct("=qI4x")
#: The kernel lacks the call, the driver does, or either lacks the clock that was asked for.
UNSUPPORTED = (errno.ENOTTY, errno.EOPNOTSUPP, errno.EINVAL)

#: A system clock before, the device, the same system clock after.
Triple = tuple[int, int, int]


class PtpDevice:
    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._fd)

    def check(self) -> None:
        """Raise ENODEV if the device is gone, or ENOTTY if it is no PTP clock."""
        self._call(_GETCAPS, b"", 0, 0)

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

    def precise(self, cycles: bool) -> tuple[int, int]:
        """Return the device's value and CLOCK_MONOTONIC_RAW, latched together."""
        value, _, raw_ns = self._call(_PRECISE_CYCLES if cycles else _PRECISE, b"", 0, 3)
        return value, raw_ns

    def extended(
        self, count: int, cycles: bool, clock_id: int = time.CLOCK_REALTIME
    ) -> list[Triple]:
        """Linux 6.1 answers EINVAL to any clock but CLOCK_REALTIME."""
        request = struct.pack("=Ii", count, clock_id)
        times = self._call(_EXTENDED_CYCLES if cycles else _EXTENDED, request, 16, 3 * count)
        return list(zip(times[::3], times[1::3], times[2::3], strict=True))

    def basic(self, count: int) -> list[Triple]:
        """Bracketed by CLOCK_REALTIME."""
        times = self._call(_SYS_OFFSET, struct.pack("=I", count), 16, 2 * count + 1)
        return list(zip(times[:-1:2], times[1::2], times[2::2], strict=True))

    def _call(self, number: int, request: bytes, offset: int, count: int) -> list[int]:
        buffer = bytearray(request.ljust(number >> 16 & 0x3FFF, b"\0"))
        fcntl.ioctl(self._fd, number, buffer)
        times = _TIME.iter_unpack(buffer[offset : offset + count * _TIME.size])
        return [seconds * 10**9 + nanoseconds for seconds, nanoseconds in times]
