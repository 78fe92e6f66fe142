"""The read-only ioctls of /dev/ptpN, from the kernel's include/uapi/linux/ptp_clock.h.

The device is opened read-only, so the kernel would refuse any attempt to set or steer it. Each read
returns the kernel's samples together with our own reads of the same system clock around the call,
which `phc_reader` uses to check them. Errors are raised as plain OSError.
"""

import errno
import fcntl
import os
import struct
import time

from phcsyncd.system import read_timex

# The numbers of PTP_CLOCK_GETCAPS, PTP_SYS_OFFSET, and its PRECISE and EXTENDED variants.
_GETCAPS = 0x80503D01
_SYS_OFFSET = 0x43403D05
_PRECISE, _PRECISE_CYCLES = 0xC0403D08, 0xC0403D15
_EXTENDED, _EXTENDED_CYCLES = 0xC4C03D09, 0xC4C03D16
#: struct ptp_clock_time: seconds and nanoseconds.
_TIME = struct.Struct("=qI4x")
#: The errnos that mean, in order: the kernel lacks the ioctl, the driver lacks it, or one of them
#: does not support the requested system clock.
UNSUPPORTED = (errno.ENOTTY, errno.EOPNOTSUPP, errno.EINVAL)

#: An ioctl's samples, as three lists: the system times before each, the device's values, and the
#: system times after. They come between our own reads of that clock just before and after the call.
IoctlReply = tuple[int, list[int], list[int], list[int], int]


class PtpDevice:
    """An open /dev/ptpN. The argument `cycles` selects its free-running counter over PHC time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._fd)

    def check(self) -> None:
        """Raise OSError with ENODEV if the device is gone, or ENOTTY if it is not a PTP clock."""
        self._call(_GETCAPS, b"", 0, 0, time.CLOCK_REALTIME)

    def has_cycles(self) -> bool:
        """Return whether the kernel can read a free-running counter of this device.

        The probe asks for zero samples, so it does not read the hardware.
        """
        try:
            self.extended(0, cycles=True)
        except OSError as error:
            if error.errno in UNSUPPORTED:
                return False
            raise
        return True

    def frequency_ppb(self) -> float:
        """Return the frequency adjustment that a servo has set, or 0 if it cannot be read."""
        # This is the kernel's FD_TO_CLOCKID.
        timex = read_timex(~self._fd << 3 | 3)
        return timex.frequency_ppb if timex else 0.0

    def precise(self, cycles: bool) -> IoctlReply:
        """Take a cross-timestamp by PTP_SYS_OFFSET_PRECISE.

        The device's value and CLOCK_MONOTONIC_RAW are latched together, so the bracket has zero
        width.
        """
        number = _PRECISE_CYCLES if cycles else _PRECISE
        start_ns, times, end_ns = self._call(number, b"", 0, 3, time.CLOCK_MONOTONIC_RAW)
        value, _, raw_ns = times
        return start_ns, [raw_ns], [value], [raw_ns], end_ns

    def extended(self, count: int, cycles: bool, clock_id: int = time.CLOCK_REALTIME) -> IoctlReply:
        """Take `count` samples by PTP_SYS_OFFSET_EXTENDED, each bracketed by the clock `clock_id`.

        Linux 6.1 answers EINVAL for any clock but CLOCK_REALTIME.
        """
        number = _EXTENDED_CYCLES if cycles else _EXTENDED
        request = struct.pack("=Ii", count, clock_id)
        start_ns, times, end_ns = self._call(number, request, 16, 3 * count, clock_id)
        return start_ns, times[::3], times[1::3], times[2::3], end_ns

    def basic(self, count: int) -> IoctlReply:
        """Take `count` samples by PTP_SYS_OFFSET, each bracketed by CLOCK_REALTIME."""
        request, clock_id = struct.pack("=I", count), time.CLOCK_REALTIME
        start_ns, times, end_ns = self._call(_SYS_OFFSET, request, 16, 2 * count + 1, clock_id)
        return start_ns, times[:-1:2], times[1::2], times[2::2], end_ns

    def _call(
        self, number: int, request: bytes, offset: int, count: int, clock_id: int
    ) -> tuple[int, list[int], int]:
        """Make an ioctl, and return the reply's times between two reads of the clock `clock_id`.

        The reply holds `count` times from the byte `offset` on. The size of the buffer is encoded
        in the ioctl's number.
        """
        buffer, now_ns = (
            bytearray(request.ljust(number >> 16 & 0x3FFF, b"\0")),
            time.clock_gettime_ns,
        )
        start_ns = now_ns(clock_id)
        fcntl.ioctl(self._fd, number, buffer)
        end_ns = now_ns(clock_id)
        times = _TIME.iter_unpack(buffer[offset : offset + count * _TIME.size])
        return start_ns, [seconds * 10**9 + nanoseconds for seconds, nanoseconds in times], end_ns
