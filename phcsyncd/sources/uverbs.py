"""Opens a verbs context directly on /dev/infiniband/uverbsN, and maps its clock pages.

The kernel lets a process map a device's clock page or counter register only through a verbs
context. `VerbsContext` creates one with a single write() of the GET_CONTEXT command. That is stable
kernel ABI, works for both mlx5 and ionic, and needs no rdma-core. The layouts are those of
include/uapi/rdma/ib_user_verbs.h, mlx5-abi.h and ionic-abi.h.

`MappedPage` holds a context and its mapped clock page, and `ClockInfo` is one consistent copy of
that page.
"""

import mmap
import os
import struct
from array import array
from contextlib import ExitStack
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.model.burst import LEAST_KHZ, Counter
from phcsyncd.sources.base import NoClock, Unusable, explain_os_error
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.wrap import shortest_step

#: For each driver that has a clock page: the driver's part of the GET_CONTEXT request, and the size
#: of the whole reply in bytes. mlx5's part sets total_num_bfregs, max_cqe_version and lib_caps.
_REQUESTS = {"ionic": (bytes(8), 48), "mlx5_core": (struct.pack("=I12xB7xQ", 16, 1, 3), 80)}
DRIVERS_WITH_PAGE = frozenset(_REQUESTS)

#: The mmap offsets of mlx5's counter register and clock page.
_MLX5_REGISTER_OFFSET, _MLX5_PAGE_OFFSET = 0x500 * mmap.PAGESIZE, 0x700 * mmap.PAGESIZE
#: Bits of comp_mask in mlx5's reply: the register can be mapped, and real-time mode is on.
_MLX5_CORE_CLOCK_OFFSET, _MLX5_REAL_TIME_TS = 1 << 0, 1 << 4
#: An asynchronous event, of which only the type is read.
_EVENT = struct.Struct("=8xI4x")
_DEVICE_FATAL = 8
_EX_QUERY_DEVICE = 1 << 31 | 1
#: The extended QUERY_DEVICE command, which is two headers and an empty request, and its reply as
#: far as timestamp_mask and hca_core_clock.
_QUERY, _QUERY_REPLY = struct.Struct("=IHHQ8x8x"), struct.Struct("=208xQQ")
_CLOCK_INFO = struct.Struct("=I4xQQQIIQQ")


#: The width allowed for mlx5 stamps when only the clock page's mask is known. The stamps are wider
#: than that mask, so their high bits cannot be checked. This width still rejects a packed real-time
#: stamp (seconds << 32 | nanoseconds).
UNCHECKED_STAMP_BITS = 61
#: The width of the mask in mlx5's clock page.
MLX5_PAGE_BITS = 41
#: The bits that an ionic completion holds, however wide the firmware says the counter is.
IONIC_STAMP_BITS = 48
#: The owner of a PHC that several mlx5 functions share, which they do only in real-time mode. Such
#: a PHC has no parent device, so discovery gives the clock's own name as its owner.
_SHARED_MLX5_CLOCK = "mlx5_ptp"


class ClockInfo(NamedTuple):
    """struct ib_uverbs_clock_info: the kernel's timecounter, as the clock page publishes it.

    The anchor is the count `cycles`, at which PHC time was `nsec` plus `frac` / 2**`shift`
    nanoseconds. Each count after it adds `mult` / 2**`shift` nanoseconds. `sign` is the page's
    sequence number.
    """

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
        """Whether the page has a rate, a mask of the form 2**n - 1, and a possible shift."""
        return bool(self.mult and self.mask and not self.mask & (self.mask + 1) and self.shift < 64)

    def time_at(self, cycles: int) -> int:
        """Return the PHC time of a count, which must be within half a wrap of the anchor."""
        counts = shortest_step(cycles - self.cycles, self.mask + 1)
        return self.nsec + (counts * self.mult + self.frac >> self.shift)

    def cycles_at(self, phc_ns: int) -> int:
        """Return the first count at which the kernel's timecounter shows the time `phc_ns`."""
        scaled = ((phc_ns - self.nsec) << self.shift) - self.frac
        return (self.cycles - (-scaled // self.mult)) & self.mask


def read_clock_info(page: mmap.mmap) -> ClockInfo | None:
    """Return a consistent copy of the clock page, or None if the kernel is updating it."""
    data = native.read_clock_page(page)
    return ClockInfo._make(_CLOCK_INFO.unpack(data)) if data else None


class VerbsContext:
    """A verbs context on an mlx5 or ionic device. Its methods raise OSError."""

    def __init__(self, node: str, driver: str) -> None:
        request, reply_bytes = _REQUESTS[driver]
        reply = array("B", bytes(reply_bytes))
        words = 4 + len(request) // 4, reply_bytes // 4
        self._fd = os.open(node, os.O_RDWR)
        try:
            os.write(self._fd, struct.pack("=IHHQ", 0, *words, native.address(reply)) + request)
        except OSError:
            # A failed call may still write a number to the reply's async_fd. That descriptor is not
            # open, so it must not be closed.
            os.close(self._fd)
            raise
        (self._events_fd,) = struct.unpack_from("=I", reply)
        os.set_blocking(self._events_fd, False)

        self.has_counter_register = self.is_real_time = False
        #: The byte offset of the counter register within its page.
        self.register_offset = 0
        if driver == "ionic":
            # The reply's phc_offset, which is 0 if there is no clock page.
            (self._page_offset,) = struct.unpack_from("=Q", reply, 40)
        else:
            # comp_mask is at byte 44, clock_info_versions at 55, and hca_core_clock_offset at 56.
            (comp_mask,) = struct.unpack_from("=I", reply, 44)
            self.has_counter_register = bool(comp_mask & _MLX5_CORE_CLOCK_OFFSET)
            self.register_offset = struct.unpack_from("=Q", reply, 56)[0] % mmap.PAGESIZE
            self.is_real_time = bool(comp_mask & _MLX5_REAL_TIME_TS)
            self._page_offset = _MLX5_PAGE_OFFSET if reply[55] & 1 else 0

    def map_page(self) -> mmap.mmap | None:
        """Map the clock page, or return None if the device offers none."""
        # An offset of 0 means no page. Mapping it would succeed, but would give the doorbell.
        return self._map(self._page_offset) if self._page_offset else None

    def map_register(self) -> mmap.mmap | None:
        """Map the page of the counter register, or return None if the device offers none."""
        return self._map(_MLX5_REGISTER_OFFSET) if self.has_counter_register else None

    def query_clock(self) -> tuple[int, int]:
        """Return the counter's nominal kHz and the stamps' mask. Either is 0 if not reported."""
        reply = array("B", bytes(_QUERY_REPLY.size))
        os.write(self._fd, _QUERY.pack(_EX_QUERY_DEVICE, 1, len(reply) // 8, native.address(reply)))
        mask, khz = _QUERY_REPLY.unpack(reply)
        return khz, mask

    def has_failed(self) -> bool:
        """Return whether the device has been reset or removed since the last call.

        The kernel sends the DEVICE_FATAL event only once, so the caller must act on the first True.
        """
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


def open_context(device: ClockDevice) -> VerbsContext:
    """Open a verbs context on the device, or raise Unusable with the cause and the fix."""
    node = device.verbs_node()
    try:
        return VerbsContext(node, device.driver)
    except OSError as error:
        raise explain_os_error(error, node) from None


class MappedPage:
    """A device's clock page, mapped through a verbs context of our own."""

    def __init__(self, device: ClockDevice) -> None:
        """Map and read the page. Raises NoClock if the device has none, or else Unusable."""
        if device.driver not in DRIVERS_WITH_PAGE:
            raise NoClock(f"the {device.driver or 'unknown'} driver has no clock page")
        self._device = device
        with ExitStack() as stack:
            self.context = open_context(device)
            stack.callback(self.context.close)
            try:
                memory = self.context.map_page()
            except OSError as error:
                raise explain_os_error(error, device.verbs_node()) from None
            if memory is None:
                raise NoClock(_why_no_page(device))
            self._memory = stack.enter_context(memory)
            info = self.read()
            if info is None:
                raise Unusable(f"{device.label}'s clock page is busy or not yet valid; waiting")
            #: The page's contents when it was mapped.
            self.first = info
            self.close = stack.pop_all().close

    @property
    def is_real_time(self) -> bool:
        """Whether the device shows any sign of real-time mode. The mode may be on without one."""
        phc = self._device.phc
        return self.context.is_real_time or bool(phc and phc.owner == _SHARED_MLX5_CLOCK)

    def read(self) -> ClockInfo | None:
        """Return the page's contents, or None if they are being updated or are not valid."""
        info = read_clock_info(self._memory)
        return info if info and info.is_valid else None

    def counter(self, steered_ppb: float) -> Counter:
        """Return the counter's nominal rate and its widths.

        The page's `mult` includes the servo's frequency adjustment, so `steered_ppb` is used to
        take that out.
        """
        info, bits = self.first, self.first.mask.bit_length()
        khz = round((10**6 << info.shift) / info.mult * (1 + steered_ppb * 1e-9))
        if self._device.driver == "ionic":
            stamp_bits = bits = min(bits, IONIC_STAMP_BITS)
        else:
            stamp_bits = max(bits, UNCHECKED_STAMP_BITS)
        return Counter(max(khz, LEAST_KHZ), stamp_bits, bits)

    def refresh_ns(self, info: ClockInfo) -> int:
        """Return the longest interval at which the driver refreshes the page."""
        if self._device.driver == "ionic":
            return info.overflow_period
        # mlx5 gives overflow_period in jiffies, of unknown length, so compute the interval as the
        # driver does.
        return min(2**63 // info.mult, info.mask // 3) * info.mult >> info.shift


def _why_no_page(device: ClockDevice) -> str:
    """Return the message for a device whose driver could offer a clock page but does not."""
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
