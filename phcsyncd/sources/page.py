"""The vendor's clock page, inverted over bracketed reads of the same function's PHC.

The page never tells the present count. But it says how the kernel turns counts into PHC time, so a
PHC reading turns back into the count that the kernel saw, whatever a servo has done to the PHC.

That fails in mlx5's real-time mode, where the PHC is another clock than the page describes, and the
device does not always say that it is in that mode. So where there is a counter register, every
burst is held against it. If that register is dead, the page is not used at all: outside real-time
mode the PHC is made from the same register, so one that still runs is another clock.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

from phcsyncd.model.burst import Reading, narrowest
from phcsyncd.sources.base import Jumped, NoClock, NoReading, Unusable, gone, when_shown
from phcsyncd.sources.card import Card
from phcsyncd.sources.direct import DirectCounter
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.register import map_register
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, ClockInfo, MappedPage
from phcsyncd.system import raw_ns

#: A count this far off nominal since the last reading has jumped.
JUMP_RATIO = 0.002
_TRIES = 3


class Page(Route):
    name, rank = "page", 30
    why = "the counter can't be read, so PHC readings are inverted through the clock page"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._trail = _Trail()

    @classmethod
    def suits(cls, device: Device) -> bool:
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: Device) -> "PageSource":
        return PageSource(self.card, plan, device, self._trail)


@dataclass(slots=True)
class _Trail:
    """The last believed reading. It outlives the source, as resets are when it is needed."""

    raw_ns: int = 0
    cycles: int = 0
    anchor: int = 0
    #: The page's anchor when a jump was first seen.
    jump_anchor: int | None = None


class PageSource:
    def __init__(self, card: Card, plan: ClockPlan, device: Device, trail: _Trail) -> None:
        self._label, self._trail = device.label, trail
        with ExitStack() as stack:
            self._page = page = MappedPage(device)
            stack.callback(page.close)
            read_one = None
            with suppress(Unusable):
                read_one = map_register(page.context, device, stack)
            self._register = DirectCounter(read_one, device.label, plan.pace) if read_one else None
            if page.is_real_time and not self._register:
                raise NoClock(
                    f"{device.label} is in real-time mode, where its page and its PHC can differ, "
                    "and its counter can't be read; cycles need a kernel with 4 KiB pages, or "
                    "Linux 6.18, though the .phc clock works without"
                )
            if not device.has_phc:
                raise Unusable(f"{device.label}'s PHC was not found; set `ptp` to its /dev/ptpN")
            self._phc = card.phc(device.ptp_node(), plan.pace)
            self.counter = page.counter(self._phc.device.frequency_ppb())
            #: The page as it was last seen, and since when it is known to have been so.
            self._info, self._info_raw_ns = page.first, raw_ns()
            self.close = stack.pop_all().close

    def read(self) -> list[Reading]:
        if self._page.context.has_failed():
            raise gone(self._label)
        if self._register is None:
            return self._read_page()
        inverted: list[Reading] = []
        with suppress(NoReading):
            inverted = self._read_page()
        return self._held_against(inverted, self._register.read())

    def _held_against(self, inverted: list[Reading], direct: list[Reading]) -> list[Reading]:
        """The page's readings, widened to hold if only the register is right; else its own."""
        mask, held = self.counter.wrap_mask, []
        for before_ns, cycles, after_ns in inverted if direct else ():
            shown = when_shown(cycles, narrowest(direct), self.counter)
            if shown.before_ns <= after_ns and before_ns <= shown.after_ns:
                held.append(
                    Reading(min(before_ns, shown.before_ns), cycles, max(after_ns, shown.after_ns))
                )
        return held or [Reading(before, value & mask, after) for before, value, after in direct]

    def _read_page(self) -> list[Reading]:
        for _ in range(_TRIES):
            if info := self._page.read():
                if info != self._info:
                    self._info, self._info_raw_ns = info, raw_ns()
                readings = self._phc.read(self._phc.time, self._info_raw_ns)
                if info == self._page.read():
                    return self._invert(info, readings) if readings else []
        raise NoReading(f"{self._label}'s clock page is busy or not valid; waiting")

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
            raise self._jumped(info)
        before_ns, cycles, after_ns = inverted[len(inverted) // 2]
        trail, anchor = self._trail, info.cycles & info.mask
        if trail.raw_ns and not self._can_believe(info, cycles, before_ns, after_ns):
            raise self._jumped(info)
        trail.raw_ns, trail.cycles = before_ns, cycles
        trail.anchor, trail.jump_anchor = anchor, None
        mask = self.counter.wrap_mask
        return [Reading(before, value & mask, after) for before, value, after in inverted]

    def _jumped(self, info: ClockInfo) -> Jumped:
        if self._trail.jump_anchor is None:
            self._trail.jump_anchor = info.cycles & info.mask
        return Jumped(
            f"{self._label}'s PHC does not fit its clock page, as after a reset; waiting for the "
            "page's next refresh"
        )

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
