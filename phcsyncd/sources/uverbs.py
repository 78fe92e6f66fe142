"""A device's clock page, mapped through a verbs context of our own.

A verbs context of our own, made by one write(), and the pages that it may map.
"""

import mmap
import os
import struct
from array import array
from contextlib import ExitStack
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.model.burst import LEAST_KHZ, Counter
from phcsyncd.sources.base import NoClock, Unusable, explain
from phcsyncd.sources.discovery import Device
from phcsyncd.wrap import shortest_step

#: For each driver with a clock page: its part of GET_CONTEXT, and the whole reply's size.
_REQUESTS = {"ionic": (bytes(8), 48), "mlx5_core": (struct.pack("=I12xB7xQ", 16, 1, 3), 80)}
DRIVERS_WITH_PAGE = frozenset(_REQUESTS)

_MLX5_REGISTER_OFFSET, _MLX5_PAGE_OFFSET = 0x500 * mmap.PAGESIZE, 0x700 * mmap.PAGESIZE
_MLX5_CORE_CLOCK_OFFSET, _MLX5_REAL_TIME_TS = 1 << 0, 1 << 4
_EVENT = struct.Struct("=8xI4x")
_DEVICE_FATAL = 8
_EX_QUERY_DEVICE = 1 << 31 | 1
#: Both headers, and an empty request; the reply as far as timestamp_mask and hca_core_clock.
_QUERY, _QUERY_REPLY = struct.Struct("=IHHQ8x8x"), struct.Struct("=208xQQ")
_CLOCK_INFO = struct.Struct("=I4xQQQIIQQ")


class ClockInfo(NamedTuple):
    """struct ib_uverbs_clock_info: PHC time at one count, and the rate from there."""

    sign: int
    nsec: int
    cycles: int
    frac: int
    mult: int
    shift: int
    mask: int
    overflow_period: int

    @property
    def is_valid(self) -> bool:
        return bool(self.mult and self.mask and not self.mask & (self.mask + 1) and self.shift < 64)

    def time_at(self, cycles: int) -> int:
        """The kernel's timecounter, for a count within half a wrap of the anchor."""
        counts = shortest_step(cycles - self.cycles, self.mask + 1)
        return self.nsec + (counts * self.mult + self.frac >> self.shift)

    def cycles_at(self, phc_ns: int) -> int:
        """Invert the kernel's timecounter: the first count at which it shows this time."""
        scaled = ((phc_ns - self.nsec) << self.shift) - self.frac
        return (self.cycles - (-scaled // self.mult)) & self.mask


def read_clock_info(page: mmap.mmap) -> ClockInfo | None:
    """Return None if the kernel is in the middle of an update."""
    data = native.read_clock_page(page)
    return ClockInfo._make(_CLOCK_INFO.unpack(data)) if data else None


class Context:
    def __init__(self, node: str, driver: str) -> None:
        request, reply_bytes = _REQUESTS[driver]
        reply = array("B", bytes(reply_bytes))
        words = 4 + len(request) // 4, reply_bytes // 4
        self._fd = os.open(node, os.O_RDWR)
        try:
            os.write(self._fd, struct.pack("=IHHQ", 0, *words, native.address(reply)) + request)
        except OSError:
            os.close(self._fd)  # a number in the reply's async_fd is not ours to close
            raise
        (self._events_fd,) = struct.unpack_from("=I", reply)
        os.set_blocking(self._events_fd, False)

        self.has_counter_register = self.is_real_time = False
        #: Where the register lies in its page.
        self.register_offset = 0
        if driver == "ionic":
            (self._page_offset,) = struct.unpack_from("=Q", reply, 40)
        else:
            (comp_mask,) = struct.unpack_from("=I", reply, 44)
            self.has_counter_register = bool(comp_mask & _MLX5_CORE_CLOCK_OFFSET)
            self.register_offset = struct.unpack_from("=Q", reply, 56)[0] % mmap.PAGESIZE
            self.is_real_time = bool(comp_mask & _MLX5_REAL_TIME_TS)
            self._page_offset = _MLX5_PAGE_OFFSET if reply[55] & 1 else 0

    def map_page(self) -> mmap.mmap | None:
        # Mapping offset 0 would succeed, and be the doorbell.
        return self._map(self._page_offset) if self._page_offset else None

    def map_register(self) -> mmap.mmap | None:
        return self._map(_MLX5_REGISTER_OFFSET) if self.has_counter_register else None

    def query_clock(self) -> tuple[int, int]:
        """Return the counter's nominal kHz and the stamps' mask. Either is 0 if it is not told."""
        reply = array("B", bytes(_QUERY_REPLY.size))
        os.write(self._fd, _QUERY.pack(_EX_QUERY_DEVICE, 1, len(reply) // 8, native.address(reply)))
        mask, khz = _QUERY_REPLY.unpack(reply)
        return khz, mask

    def has_failed(self) -> bool:
        """Whether the device was reset or removed. The kernel says so once."""
        try:
            while len(event := os.read(self._events_fd, _EVENT.size)) == _EVENT.size:
                (kind,) = _EVENT.unpack(event)
                if kind == _DEVICE_FATAL:
                    return True
        except BlockingIOError:
            pass
        return False

    def close(self) -> None:
        os.close(self._events_fd)
        os.close(self._fd)

    def _map(self, offset: int) -> mmap.mmap:
        return mmap.mmap(self._fd, mmap.PAGESIZE, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset)


#: mlx5's stamps are wider than its page, so their high bits can't be checked. This many still
#: refuse a packed real-time stamp.
UNCHECKED_STAMP_BITS = 61
MLX5_PAGE_BITS = 41
#: What an ionic completion holds, however wide the firmware says that the counter is.
IONIC_STAMP_BITS = 48
#: Only in real-time mode do functions share a PHC, which then has no owner but its own name.
_SHARED_MLX5_CLOCK = "mlx5_ptp"


def open_context(device: Device) -> Context:
    node = device.verbs_node()
    try:
        return Context(node, device.driver)
    except OSError as error:
        raise explain(error, node) from None


class MappedPage:
    def __init__(self, device: Device) -> None:
        if device.driver not in DRIVERS_WITH_PAGE:
            raise NoClock(f"the {device.driver or 'unknown'} driver has no clock page")
        self._device = device
        with ExitStack() as stack:
            self.context = open_context(device)
            stack.callback(self.context.close)
            try:
                memory = self.context.map_page()
            except OSError as error:
                raise explain(error, device.verbs_node()) from None
            if memory is None:
                raise NoClock(_why_no_page(device))
            self._memory = stack.enter_context(memory)
            info = self.read()
            if info is None:
                raise Unusable(f"{device.label}'s clock page is busy or not yet valid; waiting")
            self.first = info
            self.close = stack.pop_all().close

    @property
    def is_real_time(self) -> bool:
        """Whether anything shows it. The mode can be on even so."""
        phc = self._device.phc
        return self.context.is_real_time or bool(phc and phc.owner == _SHARED_MLX5_CLOCK)

    def read(self) -> ClockInfo | None:
        info = read_clock_info(self._memory)
        return info if info and info.is_valid else None

    def counter(self, steered_ppb: float) -> Counter:
        info, bits = self.first, self.first.mask.bit_length()
        khz = round((10**6 << info.shift) / info.mult * (1 + steered_ppb * 1e-9))
        if self._device.driver == "ionic":
            stamp_bits = bits = min(bits, IONIC_STAMP_BITS)
        else:
            stamp_bits = max(bits, UNCHECKED_STAMP_BITS)
        return Counter(max(khz, LEAST_KHZ), stamp_bits, bits)

    def refresh_ns(self, info: ClockInfo) -> int:
        if self._device.driver == "ionic":
            return info.overflow_period
        # mlx5 gives its period in jiffies, so work it out as the driver does.
        return min(2**63 // info.mult, info.mask // 3) * info.mult >> info.shift


def _why_no_page(device: Device) -> str:
    if not device.has_phc:
        return (
            f"{device.label} has no clock: its firmware offers no timestamps; "
            "update the firmware, or enable hardware timestamping in it"
        )
    if device.driver == "ionic":
        return (
            f"this kernel's ionic driver offers no clock page for {device.label}; cycles need "
            "Linux 7.3 or later, though the .phc clock works without"
        )
    return f"{device.label} offers no clock page; that needs Linux 4.16 or later"
