"""What pcap and pcapng share."""

from array import array
from collections.abc import Iterable, Sequence

from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import NO_DIRECTION, RECEIVED, SENT, Interface, Reject

MAX_PACKET_BYTES = 1 << 27

#: Where Linux's cooked headers, LINUX_SLL and LINUX_SLL2, keep the packet type's low byte.
_PACKET_TYPE_OFFSETS = {113: 1, 276: 10}
#: To this host, broadcast, multicast, to another host, and from this one.
_PACKET_TYPES = {0: RECEIVED, 1: RECEIVED, 2: RECEIVED, 3: RECEIVED, 4: SENT}


class Numbering:
    """Numbers one interface's packets from 1, for messages."""

    def __init__(self, interface: Interface) -> None:
        self.interface, self._count = interface, 0

    def column(self, counts: Sequence[int]) -> Column:
        number, first = self.interface.number, self._count + 1
        self._count += len(counts)
        return Column(array("Q", counts), lambda i: f"interface {number}, packet {first + i}")


def cooked_directions(link_type: int, data: bytearray, spans: Iterable[tuple[int, int]]) -> bytes:
    """Each span is where a packet starts in `data`, and how many of its bytes were captured."""
    if (offset := _PACKET_TYPE_OFFSETS.get(link_type)) is None:
        return b""
    return bytes(
        _PACKET_TYPES.get(data[start + offset], NO_DIRECTION) if offset < size else NO_DIRECTION
        for start, size in spans
    )


def damaged(file_name: str, at_byte: int) -> Error:
    return Error(f"{file_name} is damaged at byte {at_byte}; try pcapfix on it")


def reject_cut_short(reject: Reject, at_byte: int) -> None:
    reject(f"the capture is cut short in the packet at byte {at_byte}, which was left out", 1)
