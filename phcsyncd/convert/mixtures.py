"""Refuses a capture whose stamps do not come from the clocks that they are taken for.

Packets are captured in order. So where one is stamped by the system clock and the next by a PHC,
their stamps differ by about the PHC's offset, and where both have one clock they do not.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.errors import Error
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import MAX_STAMP

#: A smaller PHC offset can't be told from the reordering that several queues cause.
_LEAST_TELLING_OFFSET_NS = 10**7
#: A reply is taken to come within this time. A pause so near to the offset is seldom chance.
_REPLY_NS = 10**9


class Packet(NamedTuple):
    stamp: int
    time_ns: int

    @property
    def offset_ns(self) -> int:
        return abs(self.stamp - self.time_ns)


class HardwareCheck:
    """Looks for software stamps among those that are taken for a PHC's."""

    def __init__(self) -> None:
        self._last: Packet | None = None
        self._has_paused = False

    @property
    def is_offset_telling(self) -> bool:
        last = self._last
        return bool(last and last.time_ns != NO_TIME and last.offset_ns > _LEAST_TELLING_OFFSET_NS)

    def add(
        self,
        stamps: Integers,
        times_ns: Sequence[int],
        where: Callable[[int], str],
        may_be_sent: bool,
    ) -> None:
        last = self._last or Packet(stamps[0], times_ns[0])
        self._last = Packet(stamps[-1], times_ns[-1])
        may_pause = may_be_sent and not self._has_paused and stamps[-1] - last.stamp > _REPLY_NS
        outline, first_jump_ns = bulk.outline(stamps, MAX_STAMP), stamps[0] - last.stamp
        goes_back = 2 * max(outline.most_fall, -first_jump_ns) > _LEAST_TELLING_OFFSET_NS
        if not (goes_back or (may_pause and max(outline.most_rise, first_jump_ns) > _REPLY_NS)):
            return
        for row, packet in enumerate(map(Packet, stamps, times_ns)):
            jump_ns = packet.stamp - last.stamp
            if jump_ns < 0 and _goes_back_by_offset(last, packet):
                raise _mixed(f"{where(row)}: it goes back by {-jump_ns / 1e9:.3f} s")
            if may_pause and jump_ns > _REPLY_NS and self._first_pauses_by_offset(last, packet):
                raise _mixed(f"{where(row)}: it leaps ahead by {jump_ns / 1e9:.3f} s")
            last = packet

    def _first_pauses_by_offset(self, last: Packet, packet: Packet) -> bool:
        """If all the software stamps come first, or all last, none need go back."""
        pause_ns = packet.stamp - last.stamp
        if self._has_paused or NO_TIME in (last.time_ns, packet.time_ns):
            return False
        self._has_paused = 2 * pause_ns > last.offset_ns > _REPLY_NS
        is_phc_step = 2 * (packet.time_ns - last.time_ns) < pause_ns
        return self._has_paused and not is_phc_step and abs(pause_ns - last.offset_ns) < _REPLY_NS


class SoftwareCheck:
    """Looks for hardware stamps among the sent packets, which are taken to have software ones."""

    def __init__(self) -> None:
        self._last: Packet | None = None
        self._was_sent = False
        #: A sent packet and a received one were much closer by their times than by their stamps.
        self._is_borne_out = False
        #: Where the opposite was first seen, which may also be a pause.
        self.suspect = ""

    def add(
        self,
        stamps: Sequence[int],
        times_ns: Sequence[int],
        where: Callable[[int], str],
        are_sent: Sequence[bool],
    ) -> None:
        last, was_sent = self._last, self._was_sent
        for row, (stamp, time_ns, is_sent) in enumerate(
            zip(stamps, times_ns, are_sent, strict=True)
        ):
            if time_ns == NO_TIME:
                continue
            packet = Packet(stamp, time_ns)
            if last and is_sent != was_sent:
                apart_ns, stamps_apart = time_ns - last.time_ns, abs(stamp - last.stamp)
                # Out of order by their times, and less so if one clock gave both.
                if -apart_ns > max(stamps_apart, _LEAST_TELLING_OFFSET_NS):
                    raise _sent_by_hardware(where(row))
                self._is_borne_out |= stamps_apart > abs(apart_ns) + _REPLY_NS
                if not self.suspect and stamps_apart < _REPLY_NS < apart_ns // 2:
                    self.suspect = where(row)
            last, was_sent = packet, is_sent
        self._last, self._was_sent = last, was_sent

    def finish(self) -> None:
        if self.suspect and not self._is_borne_out:
            raise _sent_by_hardware(self.suspect)


def _goes_back_by_offset(last: Packet, packet: Packet) -> bool:
    known = last if packet.time_ns == NO_TIME else packet
    offset_ns, back_ns = known.offset_ns, last.stamp - packet.stamp
    is_phc_step = NO_TIME != last.time_ns <= packet.time_ns
    return not is_phc_step and _LEAST_TELLING_OFFSET_NS < offset_ns < 2 * back_ns < 4 * offset_ns


def _mixed(what: str) -> Error:
    return Error(
        f"{what}, about the PHC's offset, so hardware and software stamps seem mixed, and nothing "
        "tells which is which; split the capture by direction, or give --all-hardware"
    )


def _sent_by_hardware(where: str) -> Error:
    return Error(
        f"{where}: sent and received packets seem stamped by one clock, though Linux stamps sent "
        "ones in software; if the NIC stamped them all, give --all-hardware (if the system did, "
        "they need no converting; if the capture was sorted or merged, convert the original)"
    )
