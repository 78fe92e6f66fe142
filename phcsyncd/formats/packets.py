"""What pcap and pcapng share: which clock stamped an interface, and its packets' new times."""

import operator
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.errors import Error
from phcsyncd.formats.converter import Converter, Tally

MAX_PACKET_BYTES = 1 << 27
#: Counts that, read as time, fall in 2015 to 2100 are unlikely to be ticks.
_PLAUSIBLE_DATES_NS = range(1_420_070_400 * 10**9, 4_102_444_800 * 10**9)
#: A smaller PHC offset can't be told from the reordering that several queues cause.
_LEAST_TELLING_OFFSET_NS = 10**7


class CaptureClocks(NamedTuple):
    #: Takes an interface's number and name. None means that its stamps are system time already.
    converter_for: Callable[[int, str], Converter | None]
    #: "time" or "ticks"; None is time for a PHC and ticks for any other clock.
    stamps: str | None = None
    #: The user vouches that no software stamps are mixed in.
    all_hardware: bool = False


def damaged(file_name: str, at_byte: int) -> Error:
    return Error(f"{file_name} is damaged at byte {at_byte}; try pcapfix on it")


def note_cut_short(tally: Tally, at_byte: int) -> None:
    tally.reject(f"the capture is cut short in the packet at byte {at_byte}, which was left out")


class Interface:
    def __init__(
        self, clocks: CaptureClocks, number: int, name: str, units_per_s: int, offset_s: int = 0
    ) -> None:
        self._clocks, self._number = clocks, number
        self._units_per_s, self._offset_ns = units_per_s, offset_s * 10**9
        self.converter = clocks.converter_for(number, name)
        self._is_phc = bool(self.converter and self.converter.clock._is_phc())
        self._count = 0
        self._last: tuple[int, int] | None = None

    def as_ns(self, count: int) -> int:
        """The file's own reading of a count; 0 if that is not a time."""
        time_ns = count * 10**9 // self._units_per_s + self._offset_ns
        return time_ns if 0 <= time_ns < 2**64 else 0

    def convert(self, counts: Sequence[int]) -> Times:
        assert self.converter is not None
        mode = self._clocks.stamps or ("time" if self._is_phc else "ticks")
        is_guess = not (self._clocks.stamps or self._is_phc or self._count)
        if is_guess and counts and self.as_ns(counts[0]) in _PLAUSIBLE_DATES_NS:
            name = self.converter.clock.name
            raise Error(
                f"interface {self._number}'s stamps look like dates, but {name} counts cycles; for "
                f"PHC time give --clock {name}.phc, and if they really are ticks, --stamps ticks"
            )
        is_scaled = mode == "time" and (self._units_per_s, self._offset_ns) != (10**9, 0)
        stamps = array("Q", map(self.as_ns, counts) if is_scaled else counts)
        before, self._count = self._count, self._count + len(stamps)
        times = self.converter.convert(
            stamps, lambda i: f"interface {self._number}, packet {before + i + 1}"
        )
        if self._is_phc and not self._clocks.all_hardware and stamps:
            self._refuse_mixture(stamps, times, before)
        return times

    def _refuse_mixture(self, stamps: "array[int]", times: Times, before: int) -> None:
        """Among PHC stamps, a software one shows as a jump back by about the PHC's offset."""
        last, self._last = self._last, (stamps[-1], times.time_ns[-1])
        if (last is None or last[0] <= stamps[0]) and all(map(operator.le, stamps, stamps[1:])):
            return
        for i, (stamp, time_ns) in enumerate(zip(stamps, times.time_ns, strict=True)):
            if last and stamp < last[0]:
                known = (stamp, time_ns) if time_ns != NO_TIME else last
                offset_ns, back_ns = abs(known[0] - known[1]), last[0] - stamp
                is_phc_step = NO_TIME != last[1] <= time_ns
                if (
                    not is_phc_step
                    and _LEAST_TELLING_OFFSET_NS < offset_ns < 2 * back_ns < 4 * offset_ns
                ):
                    raise Error(
                        f"interface {self._number}, packet {before + i + 1}: it goes back by "
                        f"{back_ns / 1e9:.3f} s, about the PHC's offset, so hardware and software "
                        "stamps seem mixed, and nothing tells which is which; split the capture "
                        "by direction, or give --all-hardware"
                    )
            last = stamp, time_ns
