"""The codec for classic pcap, and the entry point for both capture formats.

A classic pcap file is written back in the same byte order, with nanosecond timestamps that are
overwritten in place. If the output is named .pcapng, the packets are first wrapped in pcapng blocks
and then handled by `pcapng`, as a pcapng input is. The loops over packets are in C.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats import pcapng
from phcsyncd.formats.codec import (
    CaptureComments,
    CaptureFormat,
    CaptureInterface,
    PacketBatch,
    PacketTimes,
    RejectCallback,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.pcapng import (
    CAPTURE_CHUNK_BYTES,
    MAX_PACKET_BYTES,
    PacketNumbering,
    corruption_error,
    new_interface,
    new_section,
    reject_truncated_packet,
    with_comment,
)
from phcsyncd.native import bulk


class _PcapVariant(NamedTuple):
    """The byte order and timestamp unit that a pcap file's magic number indicates."""

    byte_order: str
    units_per_s: int


_MAGICS = {
    b"\xd4\xc3\xb2\xa1": _PcapVariant("<", 10**6),
    b"\xa1\xb2\xc3\xd4": _PcapVariant(">", 10**6),
    b"\x4d\x3c\xb2\xa1": _PcapVariant("<", 10**9),
    b"\xa1\xb2\x3c\x4d": _PcapVariant(">", 10**9),
}
_FILE_HEADER_BYTES, _PACKET_HEADER_BYTES, _CAPTURED_OFFSET = 24, 16, 8
_SIGFIGS_OFFSET, _LINK_TYPE_MASK = 12, 0xFFFF
_NANOSECOND_MAGIC = 0xA1B23C4D
#: The `is_pcapng` argument of the C loops, which take no keywords.
_IS_PCAPNG = False


class _PcapReader:
    """Reads one classic pcap file, starting with its file header."""

    def __init__(
        self, file: InputFile, capture_comments: CaptureComments, reject: RejectCallback
    ) -> None:
        file.read_head(_FILE_HEADER_BYTES)
        if file.head[:4] not in _MAGICS or len(file.head) < _FILE_HEADER_BYTES:
            raise Error(f"{file.name} is not a pcap or pcapng file, or is cut short in its header")
        self._file, self._reject = file, reject
        self._order, self._units_per_s = _MAGICS[file.head[:4]]
        self._is_big_endian = self._order == ">"
        sigfigs, self._snap_length, link = struct.unpack_from(
            self._order + "III", file.head, _SIGFIGS_OFFSET
        )
        self._sigfigs_marker, self._comments = (
            capture_comments.marker,
            capture_comments.comments_of_marker(sigfigs),
        )
        self._link_type = link & _LINK_TYPE_MASK

    def packets(self) -> Iterator[PacketBatch]:
        """Yield a batch for the file header, and then batches of packets.

        A packet that gets no time is dated 1970, because the format has no place for a status.
        """
        interface = CaptureInterface(
            number=0,
            name="",
            link_type=self._link_type,
            units_per_s=self._units_per_s,
            is_only_interface=True,
            comments=self._comments,
        )
        numbering, header = (
            PacketNumbering(interface),
            bytearray(self._file.head[:_FILE_HEADER_BYTES]),
        )
        struct.pack_into(self._order + "I", header, 0, _NANOSECOND_MAGIC)
        struct.pack_into(self._order + "I", header, _SIGFIGS_OFFSET, self._sigfigs_marker)
        yield PacketBatch({interface: Column.empty()}, lambda _: [header])
        for data, index in self._packet_buffers():
            match = partial(
                bulk.match_addresses, data, self._is_big_endian, _IS_PCAPNG, index.offsets
            )
            yield PacketBatch(
                {interface: numbering.column(index.counts)},
                partial(self._render, data, index.offsets),
                {interface: bytes(index.directions)},
                {interface: match},
            )

    def as_pcapng(self) -> Iterator[bytes | bytearray]:
        """Yield the same capture as pcapng blocks, with its timestamps unchanged."""
        yield new_section(self._order)
        block = new_interface(self._order, self._link_type, self._snap_length, self._units_per_s)
        for comment in self._comments:
            block = with_comment(self._order, block, comment)
        yield block
        for data, index in self._packet_buffers():
            yield bulk.as_packet_blocks(data, self._is_big_endian, index.counts)

    def _packet_buffers(self) -> Iterator[tuple[bytearray, bulk.PacketIndex]]:
        """Yield buffers of whole packets, each with the offsets and timestamps that C found."""
        data, done_bytes = bytearray(), _FILE_HEADER_BYTES
        for chunk in self._file.chunks(_FILE_HEADER_BYTES, CAPTURE_CHUNK_BYTES):
            data += chunk
            index = bulk.walk_pcap(data, self._is_big_endian, self._units_per_s, self._link_type)
            if index.end:
                whole, data = data, data[index.end :]
                del whole[index.end :]
                yield whole, index
                done_bytes += index.end
            if len(data) >= _PACKET_HEADER_BYTES:
                (captured,) = struct.unpack_from(self._order + "I", data, _CAPTURED_OFFSET)
                if captured > MAX_PACKET_BYTES:
                    raise corruption_error(self._file.name, done_bytes)
        if data:
            reject_truncated_packet(self._reject, done_bytes)

    def _render(
        self, data: bytearray, offsets: memoryview, answers: Mapping[CaptureInterface, PacketTimes]
    ) -> list[bytearray]:
        """Overwrite the timestamps of the packets at `offsets`, and return `data`."""
        for packet_times in answers.values():
            bulk.set_packet_times(
                data, self._is_big_endian, _IS_PCAPNG, offsets, packet_times.times_ns
            )
        return [data]


def _read(
    file: InputFile, suffix: str, capture_comments: CaptureComments, reject: RejectCallback
) -> Iterator[PacketBatch]:
    """Return the batches of a pcap or pcapng file, for an output with this suffix.

    A pcapng input always stays pcapng, because pcap could not hold its interfaces and comments.
    """
    if file.head[:4] == pcapng.MAGIC:
        return pcapng.read(
            file.name, file.chunks(size=CAPTURE_CHUNK_BYTES), capture_comments, reject
        )
    if suffix == ".pcapng":
        return pcapng.read(
            file.name,
            _PcapReader(file, capture_comments, reject).as_pcapng(),
            capture_comments,
            reject,
        )
    return _PcapReader(file, capture_comments, reject).packets()


#: One format covers pcap and pcapng, because users call both "pcap" and the first bytes tell them
#: apart.
PCAP = CaptureFormat("pcap", lambda file: file.head[:4] in (*_MAGICS, pcapng.MAGIC), _read)
