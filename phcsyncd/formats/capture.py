"""What pcap and pcapng share."""

from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Interface, Reject
from phcsyncd.native.bulk import Integers

MAX_PACKET_BYTES = 1 << 27
#: More than for text, as a chunk holds few packets, and each chunk has a cost of its own.
CAPTURE_CHUNK_BYTES = 1 << 20


class Numbering:
    """Numbers one interface's packets from 1, for messages."""

    def __init__(self, interface: Interface) -> None:
        self.interface, self._count = interface, 0

    def column(self, counts: Integers) -> Column:
        number, first = self.interface.number, self._count + 1
        self._count += len(counts)
        return Column(counts, lambda i: f"interface {number}, packet {first + i}")


def damaged(file_name: str, at_byte: int) -> Error:
    return Error(
        f"{file_name} is damaged at byte {at_byte}, or has a packet of over 128 MiB there; "
        "try pcapfix on it"
    )


def reject_cut_short(reject: Reject, at_byte: int) -> None:
    reject(f"the capture is cut short in the packet at byte {at_byte}, which was left out", 1)
