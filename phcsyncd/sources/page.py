"""The `page` source, which derives a NIC's cycle count from its PHC and its clock page.

The clock page is the driver's timecounter, mapped read-only. It holds an anchor (one cycle count
and its PHC time) and the rate from there, and never the present count. Since it says how the kernel
turns counts into PHC time, a reading of the same function's PHC can be inverted to the count that
the kernel saw, however a servo has steered the PHC.

The inversion is wrong in mlx5's real-time mode, where the PHC is a different clock from the one
that the page describes, and the device does not always report that mode. So if there is a counter
register, every burst is checked against it. If that register is dead, the page is not used at all:
outside real-time mode the PHC is derived from the same register, so a PHC that still runs must be a
different clock. With no register nothing can show the mode, so mlx5's page is then used only if the
config names this source.

The inversion is also wrong from a restart of the counter until the kernel next refreshes the page,
and the page does not show that. So unless a register checks it, a page is trusted only once it has
been seen to be refreshed: since the source was opened, and since the PHC was last busy, as it is
during a firmware reset. From then on, a restart is detected by comparing each reading with the last
accepted one.
"""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from phcsyncd.model.burst import Reading, as_reading, narrowest
from phcsyncd.sources.base import (
    Busy,
    Jumped,
    NoClock,
    NoReading,
    Unusable,
    extrapolate_reading,
    removed_error,
)
from phcsyncd.sources.card import Card
from phcsyncd.sources.direct import DirectCounter
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.sources.kind import ClockPlan, DeviceSourceKind
from phcsyncd.sources.register import map_register
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, ClockInfo, MappedPage
from phcsyncd.system import raw_ns
from phcsyncd.units import format_duration

#: The counter has jumped if its advance since the last reading differs from nominal by more than
#: this fraction.
_JUMP_RATIO = 0.002
#: How many times a burst is attempted while the kernel keeps updating the page.
_TRIES = 3
#: The longest that a command waits for a refresh, and how often it looks. The limit covers ionic's
#: 10 s and mlx5's 34 s, but not the 18 minutes that mlx5 may take on Linux 6.1.
_MOST_WAIT_S, _POLL_S = 40, 0.02


class PageKind(DeviceSourceKind):
    """The kind of source that inverts PHC readings through the clock page."""

    name, rank = "page", 30
    why = "the counter can't be read, so PHC readings are inverted through the clock page"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._last = _LastAccepted()

    @classmethod
    def suits(cls, device: ClockDevice) -> bool:
        return device.driver in DRIVERS_WITH_PAGE

    def open(self, plan: ClockPlan, device: ClockDevice) -> "PageSource":
        return PageSource(self.card, plan, device, self._last)


@dataclass(slots=True)
class _LastAccepted:
    """The last accepted reading, against which a jump of the counter is detected.

    It outlives the source, because a reset both closes the source and makes the counter jump.
    """

    #: CLOCK_MONOTONIC_RAW of the reading, or 0 if there has been none.
    raw_ns: int = 0
    cycles: int = 0
    #: The cycle count of the page's anchor at that reading.
    anchor: int = 0
    #: The page's anchor when a jump was first seen, or None if no jump is pending.
    jump_anchor: int | None = None


class PageSource:
    """A device's cycle counter, read through its PHC and its clock page."""

    def __init__(
        self, card: Card, plan: ClockPlan, device: ClockDevice, last: _LastAccepted
    ) -> None:
        self._label, self._last = device.label, last
        with ExitStack() as stack:
            self._page = page = MappedPage(device)
            stack.callback(page.close)
            read_one = None
            with suppress(Unusable):
                read_one = map_register(page.context, device, stack)
            self._register = (
                DirectCounter(read_one, device.label, plan.rate_limit) if read_one else None
            )
            if page.is_real_time and not self._register:
                raise NoClock(
                    f"{device.label} is in real-time mode, where its page and its PHC can differ, "
                    "and its counter can't be read; cycles need a kernel with 4 KiB pages, or "
                    "Linux 6.18, though the .phc clock works without"
                )
            if device.driver == "mlx5_core" and not (self._register or plan.kind == PageKind.name):
                raise NoClock(
                    f"{device.label} offers no counter register, so nothing shows whether it is in "
                    "real-time mode, where its clock page gives wrong cycles; use a kernel with "
                    "4 KiB pages, or Linux 6.18; or check with mlxconfig that "
                    'REAL_TIME_CLOCK_ENABLE is off, and set source = "page" in a [[clock]] for it; '
                    "the .phc clock works without"
                )
            if not device.has_phc:
                raise Unusable(f"{device.label}'s PHC was not found; set `ptp` to its /dev/ptpN")
            self._phc = card.phc(device, plan.rate_limit)
            self.counter = page.counter(self._phc.device.frequency_ppb())
            #: The page's contents when last read, and the RAW time since which they are known to
            #: have been unchanged.
            self._info, self._info_raw_ns = page.first, raw_ns()
            #: The count of an anchor that may be from before a restart of the counter, or None once
            #: a refresh has replaced it. A step of the PHC rewrites the page but keeps that count.
            self._suspect_anchor = None if self._register else page.first.cycles
            self.close = stack.pop_all().close

    def wait_for_refresh(self) -> None:
        """Sleep until the page is refreshed, if `read` needs that, or until that is overdue.

        This is for commands. A sampler must not sleep, because it serves other clocks too.
        """
        longest_s = min(self._page.refresh_ns(self._info) / 1e9 + 1, _MOST_WAIT_S)
        deadline_s = time.monotonic() + longest_s
        while time.monotonic() < deadline_s:
            if (info := self._page.read()) and info.cycles != self._suspect_anchor:
                return
            time.sleep(_POLL_S)

    def skip_refresh(self) -> None:
        """Accept the page as it is. The counts then have the right rate, but may all be offset."""
        self._suspect_anchor = None

    def read(self) -> list[Reading]:
        """Take a burst through the page, and check it against the register if there is one."""
        if self._page.context.has_failed():
            raise removed_error(self._label)
        if self._register is None:
            return self._read_page()
        inverted: list[Reading] = []
        with suppress(NoReading):
            inverted = self._read_page()
        return self._cross_check(inverted, self._register.read(self.counter.wrap_mask))

    def _cross_check(self, inverted: list[Reading], direct: list[Reading]) -> list[Reading]:
        """Return the inverted readings that agree with the register, or else the register's own.

        Each bracket is widened to include the time at which the register puts that count, so the
        reading is valid even if only the register is right.
        """
        agreeing = []
        for before_ns, cycles, after_ns in inverted if direct else ():
            by_register = extrapolate_reading(cycles, narrowest(direct), self.counter)
            if by_register.before_ns <= after_ns and before_ns <= by_register.after_ns:
                agreeing.append(
                    Reading(
                        min(before_ns, by_register.before_ns),
                        cycles,
                        max(after_ns, by_register.after_ns),
                    )
                )
        return agreeing or direct

    def _read_page(self) -> list[Reading]:
        """Read the PHC while the page stays unchanged, and return the readings as cycle counts.

        The round's shared PHC readings are reused only if they were taken after the page was last
        seen to change.
        """
        for _ in range(_TRIES):
            if info := self._page.read():
                if info != self._info:
                    self._info, self._info_raw_ns = info, raw_ns()
                try:
                    readings = self._phc.read(self._phc.time, self._info_raw_ns)
                except Busy:
                    self._suspect_anchor = None if self._register else info.cycles
                    raise
                if info == self._page.read():
                    return self._invert(info, readings) if readings else []
        raise NoReading(f"{self._label}'s clock page is busy or not valid; waiting")

    def _invert(self, info: ClockInfo, readings: list[Reading]) -> list[Reading]:
        """Convert PHC readings to cycle counts.

        Raises Jumped if they do not fit the page, and NoReading if the page is not yet trusted.
        """
        # The kernel's 64-bit product of cycles and mult overflows 2**(64 - shift) ns after the
        # anchor, and the PHC is then wrong. A refresh is due long before that, so a reading that is
        # several refresh intervals past the anchor is rejected too.
        latest_ns = info.nsec + min(4 * self._page.refresh_ns(info) + 10**9, 1 << (64 - info.shift))
        inverted = [
            as_reading((before_ns, info.cycles_at(phc_ns), after_ns))
            for before_ns, phc_ns, after_ns in readings
            if info.nsec <= phc_ns <= latest_ns
        ]
        if not inverted:
            raise self._note_jump(info)
        before_ns, cycles, after_ns = inverted[len(inverted) // 2]
        last, anchor = self._last, info.cycles & info.mask
        if last.raw_ns and not self._is_acceptable(info, cycles, before_ns, after_ns):
            raise self._note_jump(info)
        if info.cycles == self._suspect_anchor:
            raise NoReading(
                f"{self._label}'s clock page may be from before a reset; waiting for the driver to "
                f"refresh it, which takes up to {format_duration(self._page.refresh_ns(info))}"
            )
        self._suspect_anchor = None
        last.raw_ns, last.cycles = before_ns, cycles
        last.anchor, last.jump_anchor = anchor, None
        mask = self.counter.wrap_mask
        if mask >= info.mask:
            return inverted
        return [as_reading((before, value & mask, after)) for before, value, after in inverted]

    def _note_jump(self, info: ClockInfo) -> Jumped:
        """Note the page's anchor at the first sign of a jump, and return the error to raise."""
        if self._last.jump_anchor is None:
            self._last.jump_anchor = info.cycles & info.mask
        return Jumped(
            f"{self._label}'s PHC disagrees with its clock page, as it does after a reset; waiting "
            "for the driver to refresh the page"
        )

    def _is_acceptable(self, info: ClockInfo, cycles: int, before_ns: int, after_ns: int) -> bool:
        """Return whether an inverted count can be accepted.

        After a jump, readings invert to plausible but wrong counts until the page is refreshed. So
        a count is accepted only if it continues from the last accepted reading, or if the page's
        anchor was set after the jump.
        """
        last, mask, counts_per_ns = self._last, info.mask, self.counter.khz / 1e6
        elapsed = (before_ns - last.raw_ns) * counts_per_ns
        tolerance = elapsed * _JUMP_RATIO + (after_ns - before_ns + 1_000_000) * counts_per_ns
        if abs(((cycles - last.cycles) & mask) - elapsed) <= tolerance:
            return True
        anchor = info.cycles & mask
        if last.jump_anchor not in (None, anchor):
            return True
        # An anchor that the old count could not have reached was set after the jump.
        reachable = ((last.cycles - last.anchor) & mask) + elapsed + tolerance
        return (anchor - last.anchor) & mask > reachable
