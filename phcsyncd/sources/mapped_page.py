"""A device's clock page, mapped through a verbs context of our own."""

from contextlib import ExitStack

from phcsyncd.linux import uverbs
from phcsyncd.linux.uverbs import ClockInfo
from phcsyncd.model.burst import LEAST_KHZ, Counter
from phcsyncd.sources.base import NoClock, Unusable, explain
from phcsyncd.sources.device import Device

#: mlx5's stamps are wider than its page, so their high bits can't be checked. This many still
#: refuse a packed real-time stamp.
UNCHECKED_STAMP_BITS = 61
MLX5_PAGE_BITS = 41
#: What an ionic completion holds, however wide the firmware says that the counter is.
IONIC_STAMP_BITS = 48
#: Only in real-time mode do functions share a PHC, which then has no owner but its own name.
_SHARED_MLX5_CLOCK = "mlx5_ptp"


def open_context(device: Device) -> uverbs.Context:
    node = device.verbs_node()
    try:
        return uverbs.Context(node, device.driver)
    except OSError as error:
        raise explain(error, node) from None


class MappedPage:
    def __init__(self, device: Device) -> None:
        if device.driver not in uverbs.DRIVERS_WITH_PAGE:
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
        info = uverbs.read_clock_info(self._memory)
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
