"""The vendor's clock page, inverted over bracketed reads of the same function's PHC.

The page never tells the present count. But it says how the kernel turns counts into PHC time, so a
PHC reading turns back into the count that the kernel saw, whatever a servo has done to the PHC.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from phcsyncd.linux import uverbs
from phcsyncd.linux.uverbs import ClockInfo
from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import Jumped, NoClock, Unusable, explain
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.ptp import PtpSource, phc_counter

#: mlx5's stamps are wider than its page, so their high bits can't be checked. This many still
#: refuse a packed real-time stamp.
UNCHECKED_STAMP_BITS = 61
#: A count this far off nominal since the last reading has jumped.
JUMP_RATIO = 0.002
_TRIES = 3


class Page:
    """An open context with its page mapped."""

    def __init__(self, device: Device) -> None:
        if device.driver not in uverbs.DRIVERS_WITH_PAGE:
            raise NoClock(f"the {device.driver or 'unknown'} driver has no clock page")
        if not device.uverbs_path:
            raise Unusable(f"{device.label} has no verbs node; wait out a reset, or load ib_uverbs")
        self._device = device
        with ExitStack() as stack:
            try:
                self.context = uverbs.Context(device.uverbs_path, device.driver)
                stack.callback(self.context.close)
                memory = self.context.map_page()
            except OSError as error:
                raise explain(error, device.uverbs_path) from None
            if memory is None:
                raise NoClock(_why_no_page(device))
            self._memory = stack.enter_context(memory)
            info = self.read()
            if info is None:
                raise Unusable(f"{device.label}'s clock page is busy or not yet valid; waiting")
            self.first = info
            self.close = stack.pop_all().close

    def read(self) -> ClockInfo | None:
        info = uverbs.read_clock_info(self._memory)
        return info if info and info.is_valid else None

    def counter(self, steered_ppb: float) -> Counter:
        info, bits = self.first, self.first.mask.bit_length()
        khz = round((10**6 << info.shift) / info.mult * (1 + steered_ppb * 1e-9))
        is_mlx5 = self._device.driver == "mlx5_core"
        return Counter(max(khz, 100), max(bits, UNCHECKED_STAMP_BITS) if is_mlx5 else bits, bits)

    def refresh_ns(self, info: ClockInfo) -> int:
        if self._device.driver == "ionic":
            return info.overflow_period
        # mlx5 gives its period in jiffies, so work it out as the driver does.
        return min(2**63 // info.mult, info.mask // 3) * info.mult >> info.shift


def _why_no_page(device: Device) -> str:
    if not device.ptp_path:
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


@dataclass(slots=True)
class Trail:
    """The last believed reading. It outlives the source, as resets are when it is needed."""

    raw_ns: int = 0
    cycles: int = 0
    anchor: int = 0
    #: The page's anchor when a jump was first seen.
    jump_anchor: int | None = None


class PageSource:
    kind = "page"

    def __init__(self, device: Device, trail: Trail) -> None:
        self._device, self._trail = device, trail
        with ExitStack() as stack:
            self._page = Page(device)
            stack.callback(self._page.close)
            if self._page.context.is_real_time:
                raise NoClock(
                    f"{device.label} is in real-time mode, where its page and its PHC can differ; "
                    'use source = "verbs" for cycles'
                )
            if not device.ptp_path:
                raise Unusable(f"{device.label}'s PHC was not found; set `ptp` to its /dev/ptpN")
            self._phc = PtpSource(device.ptp_path, phc_counter())
            stack.callback(self._phc.close)
            self.counter = self._page.counter(self._phc.device.frequency_ppb())
            self._resources = stack.pop_all()

    def read(self) -> list[Reading]:
        if self._page.context.has_failed():
            raise Unusable(f"{self._device.label} was reset or removed; waiting for it to return")
        for _ in range(_TRIES):
            info = self._page.read()
            readings = self._phc.read() if info else []
            if info and readings and info == self._page.read():
                return self._invert(info, readings)
        return []

    def close(self) -> None:
        self._resources.close()

    def _invert(self, info: ClockInfo, readings: list[Reading]) -> list[Reading]:
        # The kernel's own product overflows this far from the anchor, and the PHC is then wrong.
        # A refresh is due long before.
        latest_ns = info.nsec + min(4 * self._page.refresh_ns(info) + 10**9, 1 << (64 - info.shift))
        inverted = [
            (before_ns, info.cycles_at(phc_ns), after_ns)
            for before_ns, phc_ns, after_ns in readings
            if info.nsec <= phc_ns <= latest_ns
        ]
        if not inverted:
            self._note_jump(info)
            raise Jumped
        before_ns, cycles, after_ns = inverted[len(inverted) // 2]
        trail, anchor = self._trail, info.cycles & info.mask
        if trail.raw_ns and not self._can_believe(info, cycles, before_ns, after_ns):
            self._note_jump(info)
            raise Jumped
        trail.raw_ns, trail.cycles, trail.anchor, trail.jump_anchor = (
            before_ns,
            cycles,
            anchor,
            None,
        )
        return inverted

    def _note_jump(self, info: ClockInfo) -> None:
        if self._trail.jump_anchor is None:
            self._trail.jump_anchor = info.cycles & info.mask

    def _can_believe(self, info: ClockInfo, cycles: int, before_ns: int, after_ns: int) -> bool:
        """After a jump, readings invert to plausible nonsense until the page is next refreshed."""
        trail, mask, per_ns = self._trail, info.mask, self.counter.khz / 1e6
        elapsed = (before_ns - trail.raw_ns) * per_ns
        room = elapsed * JUMP_RATIO + (after_ns - before_ns + 1_000_000) * per_ns
        if abs(((cycles - trail.cycles) & mask) - elapsed) <= room:
            return True
        anchor = info.cycles & mask
        if trail.jump_anchor not in (None, anchor):
            return True
        # An anchor that the old count could not have reached was set after the jump.
        return (anchor - trail.anchor) & mask > (
            (trail.cycles - trail.anchor) & mask
        ) + elapsed + room
