"""The codec for classic pcap, and the entry point for both capture formats.

A classic pcap file is written back in the same byte order, with nanosecond timestamps that are
overwritten in place. If the output is named .pcapng, the packets are then wrapped in pcapng blocks.
The loops over packets are in C.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from phcsyncd.errors import Error
from phcsyncd.formats import pcapng
from phcsyncd.formats.codec import (
    CaptureComments,
    CaptureFormat,
    CaptureInterface,
    PacketBatch,
    Packets,
    PacketTimes,
    RejectCallback,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.native import bulk

#: The byte order, and the timestamps' units in a second, that each magic number indicates.
_MAGICS = {
    b"\xd4\xc3\xb2\xa1": ("<", 10**6),
    b"\xa1\xb2\xc3\xd4": (">", 10**6),
    b"\x4d\x3c\xb2\xa1": ("<", 10**9),
    b"\xa1\xb2\x3c\x4d": (">", 10**9),
}
_FILE_HEADER_BYTES, _SIGFIGS_OFFSET = 24, 12
_PACKET_HEADER_BYTES, _CAPTURED_OFFSET = 16, 8
_NANOSECOND_MAGIC, _UNIT_NAMES = 0xA1B23C4D, ("microseconds", "nanoseconds")
#: The fields of the header's last word. Its top four bits are the length of each frame's check
#: sequence, in units of 16 bits, if the flag `_HAS_FCS` is set.
_LINK_TYPE_MASK, _RESERVED_MASK, _HAS_FCS, _FCS_SHIFT = 0xFFFF, 0x03FF0000, 0x04000000, 28


class _PcapReader:
    """Reads one classic pcap file, and renders it as pcap or as pcapng."""

    def __init__(self, file: InputFile, comments: CaptureComments, is_to_pcapng: bool) -> None:
        file.read_head(_FILE_HEADER_BYTES)
        self._header = header = file.head[:_FILE_HEADER_BYTES]
        if header[:4] not in _MAGICS or len(header) < _FILE_HEADER_BYTES:
            raise Error(f"{file.name} is not a pcap or pcapng file, or is cut short in its header")
        self._file, self._comments, self._is_to_pcapng = file, comments, is_to_pcapng
        self._order, self._units_per_s = _MAGICS[header[:4]]
        major, minor, sigfigs, self._snap_length, self._link = struct.unpack(
            self._order + "4xHH4xIII", header
        )
        if (major, minor) != (2, 4):  # Earlier versions order a record's two lengths differently.
            raise Error(
                f"{file.name} is pcap of version {major}.{minor}, and only 2.4 is known; "
                "try rewriting it with `editcap -F nsecpcap`"
            )
        if self._link & _RESERVED_MASK:
            raise pcapng.corruption_error(file.name, _FILE_HEADER_BYTES - 4)
        link_type, earlier = self._link & _LINK_TYPE_MASK, comments.comments_of_marker(sigfigs)
        self._interface = CaptureInterface(
            0, "", link_type, self._units_per_s, is_only_interface=True, comments=earlier
        )

    def batches(self, reject: RejectCallback) -> Iterator[PacketBatch]:
        """Yield a batch for the file header, batches of packets, and any closing comment.

        One fraction of a second or more discredits the whole file, because the fractions that do
        fit were misread too. So do nanoseconds that just fill the range of microseconds, over
        several seconds. Packets are provisional while either may show, unless a live pipe pauses.
        If the seconds are always 0, the fraction is a whole count of ticks.
        """
        yield PacketBatch({self._interface: None}, lambda _: self._render_header())
        first_s, most_s, fraction, units = None, 0, 0, self._units_per_s
        for data, index in self._packet_buffers(reject):
            first_s = index.counts[0] // units if first_s is None else first_s
            most_s, fraction = max(most_s, index.most_seconds), max(fraction, index.most_fraction)
            if (misfit := self._explain_misfit(fraction) * (fraction >= units)) and most_s:
                raise Error(misfit)
            places = bulk.PacketPlaces(data, self._order == ">", False, index.offsets)
            packets = Packets(self._interface.column(index.counts), index.directions, places)
            is_provisional = (
                most_s == first_s or fraction < 10**6 < units
            ) and not self._file.is_idle()
            render = partial(self._render, packets)
            yield PacketBatch({self._interface: packets}, render, is_provisional, misfit)
        if most_s != first_s and 10**6 // 2 < fraction < 10**6 < units:
            raise Error(self._explain_misfit(fraction))
        if self._is_to_pcapng:
            closing = pcapng.closing_blocks(self._order, self._comments.closing())
            yield PacketBatch({}, lambda _: closing)

    def _explain_misfit(self, fraction: int) -> str:
        """Return the refusal of a file whose largest fraction of a second belies its unit."""
        unit, other = _UNIT_NAMES[:: 1 if self._units_per_s < 10**9 else -1]
        magic = next(
            m for m, (o, n) in _MAGICS.items() if o == self._order and n != self._units_per_s
        )
        fix = f"if they are {other}, change its first four bytes to {magic.hex(' ')}"
        if fraction >= 10**9:
            fix = "if it is damaged, try pcapfix; if it has 64-bit stamps, write them as pcapng"
        fix += "; if not, make it pcapng with `editcap`" * (fraction < 10**6)
        cause = f"declares {unit}, but its stamps' fractions of a second reach {fraction}"
        return f"{self._file.name} {cause}, so none of its stamps can be trusted; {fix}"

    def _packet_buffers(
        self, reject: RejectCallback
    ) -> Iterator[tuple[bytearray, bulk.PacketIndex]]:
        """Yield buffers of whole packets, each with its index. Skip repeats of the file header."""
        data, done_bytes = bytearray(), 0
        layout = self._order == ">", self._units_per_s, self._interface.link_type
        for chunk in self._file.chunks(size=pcapng.CAPTURE_CHUNK_BYTES):
            data += chunk
            while True:
                if (index := bulk.walk_pcap(data, *layout)).end:
                    whole, data = data, data[index.end :]
                    del whole[index.end :]
                    yield whole, index
                    done_bytes += index.end
                if not index.is_at_header or len(data) < _FILE_HEADER_BYTES:
                    break
                if not data.startswith(self._header):
                    raise Error(
                        f"{self._file.name} has a second capture at byte {done_bytes}, with a "
                        "different header; convert each by itself, or join them with `mergecap -a`"
                    )
                del data[:_FILE_HEADER_BYTES]
                done_bytes += _FILE_HEADER_BYTES
            stated = 0
            if len(data) >= _PACKET_HEADER_BYTES and not index.is_at_header:
                (stated,) = struct.unpack_from(self._order + "I", data, _CAPTURED_OFFSET)
            if stated > pcapng.MAX_PACKET_BYTES:
                raise pcapng.corruption_error(self._file.name, done_bytes)
        if data:
            pcapng.reject_tail(reject, self._file.name, done_bytes, len(data), stated)

    def _render_header(self) -> list[bytearray]:
        """Return pcap's file header, or the blocks that stand for it in pcapng."""
        order, interface, comments = self._order, self._interface, self._comments
        if not self._is_to_pcapng:
            header = bytearray(struct.pack(order + "I", _NANOSECOND_MAGIC) + self._header[4:])
            struct.pack_into(order + "I", header, _SIGFIGS_OFFSET, comments.marker)
            return [header]
        fcs_bits = bytes([16 * (self._link >> _FCS_SHIFT)])
        options = [(pcapng.IF_FCSLEN, fcs_bits)] if self._link & _HAS_FCS else []
        block = pcapng.new_interface(order, interface.link_type, self._snap_length, options)
        for comment in (*interface.comments, comments.on_interface(interface)):
            block = pcapng.with_comment(order, block, comment)
        return [pcapng.with_comment(order, pcapng.new_section(order), comments.opening), block]

    def _render(
        self, packets: Packets, answers: Mapping[CaptureInterface, PacketTimes]
    ) -> Iterable[bytearray]:
        """Return the packets with their new times. In pcapng, one with no time gains a comment."""
        (data, is_big_endian, _, _), times = packets.places, answers[self._interface]
        self._interface.set_times(packets, times.times_ns)
        if not self._is_to_pcapng:
            if bulk.rows_above(times.times_ns, 2**32 * 10**9 - 1):
                raise Error("pcap can't hold a time after 2106; give an output named .pcapng")
            return [data]
        blocks = bulk.as_packet_blocks(data, is_big_endian, times.times_ns)
        if not (by_row := dict(pcapng.untimed_comments(packets, times))):
            return [blocks]
        offsets = bulk.walk_pcapng(blocks, 0, is_big_endian, array("I", [0])).offsets
        comments = {offsets[row]: comment for row, comment in by_row.items()}
        return pcapng.rebuilt_packets(self._order, blocks, 0, len(blocks), comments)


def _read(
    file: InputFile, suffix: str, capture_comments: CaptureComments, reject: RejectCallback
) -> Iterator[PacketBatch]:
    """Return the batches of a pcap or pcapng file, for an output with this suffix.

    A pcapng input always stays pcapng, because pcap could not hold its interfaces and comments.
    """
    if file.head[:4] == pcapng.MAGIC:
        return pcapng.PcapngReader(file.name, capture_comments, reject).batches(file)
    return _PcapReader(file, capture_comments, suffix == ".pcapng").batches(reject)


#: One format covers pcap and pcapng, because users call both "pcap" and the first bytes tell them
#: apart.
PCAP = CaptureFormat("pcap", lambda file: file.head[:4] in (*_MAGICS, pcapng.MAGIC), _read)
