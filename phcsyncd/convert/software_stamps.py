"""Refuses a capture whose received packets turn out to have the system clock's stamps.

That is what tcpdump and dumpcap write unless they are asked for hardware stamps, and neither pcap
nor pcapng records which kind it holds.
"""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.clock import lookup
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert.directions import CAPTURE_HINT
from phcsyncd.errors import Error
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: A file's date can be this much earlier than its last write, as it comes from a coarse clock.
#: The second value is for file systems and archives that keep only whole or even seconds.
_DATE_TICK_NS, _WHOLE_DATE_TICK_NS = 20 * 10**6, 2 * 10**9
#: libpcap holds packets back for up to a second, so a file is written this soon after its last.
_WRITE_DELAY_NS = 2 * 10**9
#: Where the PHC's offset is shorter than that delay, the file's date says less. The converted
#: times must then end this long before it, plus this many times as long as the raw times do.
_LEAST_MISS_NS, _MISS_FACTOR = 250 * 10**6, 15
#: A NIC's queues may hand packets to a capture out of order by this much.
_REORDERING_NS = 10 * 10**6


def check_last_write(file_name: str, store: Store, stamp: int, written_ns: int) -> None:
    """Raise Error if the last received stamp fits the file's date as it is, and not converted.

    With hardware stamps that happens only by chance, when the file was written as long after its
    last packet as the PHC is ahead. To keep that chance small for small offsets, the raw stamp
    must fit many times better.
    """
    tick_ns = _DATE_TICK_NS if written_ns % 10**9 else _WHOLE_DATE_TICK_NS
    if not -tick_ns <= written_ns - stamp <= _WRITE_DELAY_NS:
        return
    time = lookup.convert_one(store, stamp, written_ns)
    if not time.status.has_time:
        return
    raw_delay_ns, delay_ns = max(written_ns - stamp, 0), written_ns - time.time_ns
    longest_ns = min(_LEAST_MISS_NS + _MISS_FACTOR * raw_delay_ns, raw_delay_ns + _WRITE_DELAY_NS)
    slack_ns = tick_ns + time.bound_ns
    if not -slack_ns <= delay_ns <= longest_ns + slack_ns:
        raise Error(
            f"the times in {file_name} end when it was last written, and converted they would end "
            f"{abs(delay_ns) / 1e9:.3f} s {'earlier' if delay_ns > 0 else 'later'}, so they are "
            f"the system clock's already; for the NIC's stamps, {CAPTURE_HINT}; if the NIC did "
            "stamp them and the file's date fits by chance, `touch` the file or pipe it in"
        )


class _Packet(NamedTuple):
    stamp: int
    time_ns: int
    is_sent: int


class OrderCheck:
    """Refuses a conversion that would put a sent packet and a received one out of order.

    Packets are captured in order. If their stamps show that order and their new times do not, one
    clock stamped both directions, and only one direction has been moved.
    """

    def __init__(self) -> None:
        self._last = _Packet(0, NO_TIME, 0)

    def add(self, column: Column, times_ns: Integers, are_sent: bytes) -> None:
        stamps = column.values
        packets: Iterable[_Packet] = [_Packet(stamps[0], times_ns[0], are_sent[0])]
        if 1 in are_sent and bulk.outline(times_ns, NO_TIME).most_fall > _REORDERING_NS:
            packets = map(_Packet, stamps, times_ns, are_sent)
        for row, (a, b) in enumerate(pairwise(chain([self._last], packets))):
            if a.is_sent == b.is_sent or NO_TIME in (a.time_ns, b.time_ns):
                continue
            if a.time_ns - b.time_ns > max(abs(a.stamp - b.stamp), _REORDERING_NS):
                raise Error(
                    f"{column.where(row)}: converted, it would come before the packet ahead of it, "
                    "so one clock stamped both the sent and the received packets; if that was the "
                    "system clock, they need no converting; if it was the NIC, give "
                    "--all-hardware; if the capture was sorted or merged, convert the original"
                )
        self._last = _Packet(stamps[-1], times_ns[-1], are_sent[-1])
