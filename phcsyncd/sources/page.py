"""The vendor's clock page, inverted over bracketed reads of the same function's PHC.

The page never tells the present count. But it says how the kernel turns counts into PHC time, so a
PHC reading turns back into the count that the kernel saw, whatever a servo has done to the PHC.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from phcsyncd.linux.uverbs import DRIVERS_WITH_PAGE, ClockInfo
from phcsyncd.model.burst import Reading
from phcsyncd.sources.base import Jumped, NoClock, Unusable, gone
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.mapped_page import MappedPage
from phcsyncd.sources.ptp import PtpSource, phc_counter

#: A count this far off nominal since the last reading has jumped.
JUMP_RATIO = 0.002
_TRIES = 3


class Page(Route):
    name, rank = "page", 30
    why = "the counter can't be read, so PHC readings are inverted through the clock page"

    def __init__(self) -> None:
        self._trail = _Trail()

    @classmethod
    def suits(cls, device: Device) -> bool:
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: Device) -> "PageSource":
        return PageSource(device, self._trail)


@dataclass(slots=True)
class _Trail:
    """The last believed reading. It outlives the source, as resets are when it is needed."""

    raw_ns: int = 0
    cycles: int = 0
    anchor: int = 0
    #: The page's anchor when a jump was first seen.
    jump_anchor: int | None = None


class PageSource:
    def __init__(self, device: Device, trail: _Trail) -> None:
        self._device, self._trail = device, trail
        with ExitStack() as stack:
            self._page = MappedPage(device)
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
            raise gone(self._device.label)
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
            Reading(before_ns, info.cycles_at(phc_ns), after_ns)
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
        trail.raw_ns, trail.cycles = before_ns, cycles
        trail.anchor, trail.jump_anchor = anchor, None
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
        reachable = ((trail.cycles - trail.anchor) & mask) + elapsed + room
        return (anchor - trail.anchor) & mask > reachable
