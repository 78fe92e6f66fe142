"""The codec for pcapng captures.

Packet timestamps are replaced by the converted times, and every interface's unit becomes the
nanosecond. Everything else is copied, except for blocks and options that the format marks as not to
be copied into a changed file.

The module starts with the limits and errors that `pcap` shares. Functions that parse and build a
single block follow, in which `order` is the section's byte order as `struct` spells it, < or >.
Last comes the reader, which passes consecutive packet blocks to C and handles other blocks in
Python.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import WORDS, Column, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.codec import (
    CaptureComments,
    CaptureInterface,
    PacketBatch,
    PacketTimes,
    RejectCallback,
)
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: The type of a section header block, with which every pcapng file begins.
MAGIC = b"\x0a\x0d\x0d\x0a"
#: The most interfaces in one section. The limit bounds the memory that a corrupt file can take.
MAX_INTERFACES = 4096
#: A packet or block that claims to be longer than this is treated as corruption.
MAX_PACKET_BYTES = 1 << 27
#: Captures are read in larger chunks than text, because a chunk holds few packets and each chunk
#: has a fixed cost.
CAPTURE_CHUNK_BYTES = 1 << 20
#: The `is_pcapng` argument of the C loops, which take no keywords.
_IS_PCAPNG = True


class PacketNumbering:
    """Numbers one interface's packets from 1, so that a message can say which packet it means."""

    def __init__(self, interface: CaptureInterface) -> None:
        self.interface, self._count = interface, 0

    def column(self, counts: Integers) -> Column:
        """Return the raw timestamps of the interface's next packets as a column."""
        number, first = self.interface.number, self._count + 1
        self._count += len(counts)
        return Column(counts, lambda i: f"interface {number}, packet {first + i}")


def corruption_error(file_name: str, at_byte: int) -> Error:
    """Return the error for a capture that cannot be parsed beyond this offset."""
    return Error(
        f"{file_name} is damaged at byte {at_byte}, or has a packet of over 128 MiB there; "
        "try pcapfix on it"
    )


def reject_truncated_packet(reject: RejectCallback, at_byte: int) -> None:
    """Report that the capture ends within the packet that starts at this offset."""
    reject(f"the capture is cut short in the packet at byte {at_byte}, which was left out", 1)


#: The block types, as the pcapng specification numbers them.
SECTION, INTERFACE, OLD_PACKET, NAMES, STATISTICS, PACKET, SECRETS = 0x0A0D0D0A, 1, 2, 4, 5, 6, 10
#: The codes of custom blocks and options that may depend on the rest of the file, and so must not
#: be copied once the file has changed.
UNCOPYABLE_BLOCK, _UNCOPYABLE_OPTIONS = 0x40000BAD, (19372, 19373)
#: Option codes.
COMMENT, IF_NAME, IF_TSRESOL, IF_TSOFFSET = 1, 2, 9, 14

#: The size of each block type's fixed part: its type, its length and its mandatory fields.
_FIXED_BYTES = {
    SECTION: 24,
    INTERFACE: 16,
    OLD_PACKET: 28,
    NAMES: 8,
    STATISTICS: 20,
    PACKET: 28,
    SECRETS: 16,
}
#: For blocks with variable-length data after the fixed part, the offset of that data's length.
_DATA_LENGTH_OFFSETS = {OLD_PACKET: 20, PACKET: 20, SECRETS: 12}
_END_OF_OPTIONS = bytes(4)

#: The code and value of each option of a block, in order.
Options = list[tuple[int, bytes]]


class _CorruptBlock(Exception):
    """A block is malformed. The reader turns this into an Error that gives the block's offset."""


def _read_options(order: str, block: bytearray) -> Options:
    """Return a block's options, or raise _CorruptBlock if one overruns the block."""
    options = []
    for code, at, length in _walk_options(order, block, _options_offset(order, block)):
        if at + 8 + length > len(block):
            raise _CorruptBlock
        options.append((code, bytes(block[at + 4 : at + 4 + length])))
    return options


def _with_options(order: str, block: bytearray, options: Options) -> bytearray:
    """Return a copy of the block with its options replaced by `options`."""
    body = block[: _options_offset(order, block)]
    for code, value in options:
        body += struct.pack(order + "HH", code, len(value)) + value + bytes(-len(value) % 4)
    return _with_lengths(order, body + _END_OF_OPTIONS)


def with_comment(order: str, block: bytearray, comment: str) -> bytearray:
    """Return a copy of the block with a comment added, truncated to the limit of 65,535 bytes."""
    value = comment.encode(errors="replace")[:0xFFFF]
    return _with_options(order, block, [*_read_options(order, block), (COMMENT, value)])


def new_section(order: str) -> bytearray:
    """Return a section header block for version 1.0, with an unspecified section length."""
    return _with_lengths(
        order, bytearray(struct.pack(order + "I4xIHHq", SECTION, 0x1A2B3C4D, 1, 0, -1))
    )


def new_interface(order: str, link_type: int, snap_length: int, units_per_s: int) -> bytearray:
    """Return an interface description block. `units_per_s` must be a power of ten."""
    body = bytearray(struct.pack(order + "I4xH2xI", INTERFACE, link_type, snap_length))
    return _with_options(order, body, [(IF_TSRESOL, bytes([len(str(units_per_s)) - 1]))])


def _new_statistics(order: str) -> bytearray:
    """Return an interface statistics block for interface 0, with no counters in it."""
    return _with_lengths(order, bytearray(struct.pack(order + "I16x", STATISTICS)))


def _without_uncopyable(order: str, block: bytearray) -> bytearray:
    """Return the block without the options that must not be copied.

    Everything else is kept byte for byte, even if it is corrupt, because no time depends on it.
    """
    start = _options_offset(order, block)
    kept, rest_at = bytearray(), start
    for code, at, length in _walk_options(order, block, start):
        if code in _UNCOPYABLE_OPTIONS:
            kept += block[rest_at:at]
            rest_at = at + 4 + _padded(length)
    if rest_at == start:
        return block
    kept += block[rest_at:-4]
    return _with_lengths(order, block[:start] + (b"" if kept == _END_OF_OPTIONS else kept))


def _options_offset(order: str, block: bytearray) -> int:
    """Return the offset at which a block's options begin.

    For a block type whose layout is unknown, the result is the block's end.
    """
    (kind,) = struct.unpack_from(order + "I", block)
    at = _FIXED_BYTES.get(kind, len(block))
    if kind == NAMES:  # Name records have the same layout and terminator as options.
        return at + sum(4 + _padded(length) for _, _, length in _walk_options(order, block, at)) + 4
    if kind in _DATA_LENGTH_OFFSETS and at < len(block):
        return at + _padded(*struct.unpack_from(order + "I", block, _DATA_LENGTH_OFFSETS[kind]))
    return at


def _walk_options(order: str, block: bytearray, at: int) -> Iterator[tuple[int, int, int]]:
    """Yield each option's code, offset and stated length. The last may overrun the block."""
    while at + 8 <= len(block):
        code, length = struct.unpack_from(order + "HH", block, at)
        if code == 0:
            return
        yield code, at, length
        at += 4 + _padded(length)


def _with_lengths(order: str, body: bytearray) -> bytearray:
    """Complete a block by writing its total length in its header and at its end."""
    body[4:8] = struct.pack(order + "I", len(body) + 4)
    return body + body[4:8]


def _padded(length: int) -> int:
    """Return a length rounded up to a multiple of four bytes."""
    return length + -length % 4


_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
#: The smallest valid length of each block type. For other types it is 12.
_MIN_BLOCK_BYTES = {SECTION: 28, INTERFACE: 20, OLD_PACKET: 32, STATISTICS: 24, PACKET: 32}
#: The options of a statistics block that hold times: isb_starttime and isb_endtime.
_ISB_TIMES = (2, 3)

#: The offsets and the raw timestamps of each interface's packets, among consecutive packet blocks.
_PacketsByInterface = Mapping[CaptureInterface, tuple[memoryview, memoryview]]


def read(
    file_name: str,
    chunks: Iterable[bytes | bytearray],
    capture_comments: CaptureComments,
    reject: RejectCallback,
) -> Iterator[PacketBatch]:
    """Yield the batches of a pcapng file, and a last batch for the closing comment.

    A packet that gets no time is dated 1970, with a comment that gives its stamp and status.
    """
    reader = _PcapngReader(file_name, capture_comments)
    for chunk in chunks:
        yield from reader.read(chunk)
    if not reader.done_bytes:
        raise Error(f"{file_name} is cut short in its header")
    if reader.data:
        reject_truncated_packet(reject, reader.done_bytes)
    yield PacketBatch({}, lambda _: reader.closing())


class _PcapngReader:
    """Parses a pcapng stream chunk by chunk, and tracks the current section's interfaces."""

    def __init__(self, file_name: str, capture_comments: CaptureComments) -> None:
        self._file_name, self._capture_comments, self._order = file_name, capture_comments, "<"
        self._interfaces: list[PacketNumbering] = []
        self._link_types = array("I")
        #: The bytes that have not been yielded yet, and the number of bytes before them.
        self.data, self.done_bytes = bytearray(), 0

    def closing(self) -> list[bytearray]:
        """Return a block that carries the closing comment, if there is such a comment.

        It is a statistics block, with which captures usually end. That type needs an interface, so
        a section without interfaces is followed by an empty section instead.
        """
        block = (_new_statistics if self._interfaces else new_section)(self._order)
        comment = self._capture_comments.closing()
        return [with_comment(self._order, block, comment)] if comment else []

    def read(self, chunk: bytes | bytearray) -> Iterator[PacketBatch]:
        """Add a chunk, yield batches for the blocks that are complete, and keep the remainder."""
        self.data += chunk
        at = 0
        try:
            while True:
                packets, at = self._packets(at)
                if packets.columns:
                    yield packets
                block = self._other_block(at)
                if block is None:
                    break
                yield self._non_packet_batch(block, is_first=not self.done_bytes + at)
                at += len(block)
        except (_CorruptBlock, struct.error):
            raise corruption_error(self._file_name, self.done_bytes + at) from None
        del self.data[:at]
        self.done_bytes += at

    def _other_block(self, at: int) -> bytearray | None:
        """Return the non-packet block at this offset, or None if it is not complete yet.

        A section header also sets the byte order for the blocks that follow.
        """
        data = self.data
        if at + 12 > len(data):
            return None
        (kind,) = self._unpack("I", data, at)
        if kind == SECTION:
            if (order := _BYTE_ORDERS.get(bytes(data[at + 8 : at + 12]))) is None:
                raise _CorruptBlock
            self._order = order
        (length,) = self._unpack("I", data, at + 4)
        if length % 4 or not _MIN_BLOCK_BYTES.get(kind, 12) <= length <= MAX_PACKET_BYTES:
            raise _CorruptBlock
        if at + length > len(data):
            return None
        block = data[at : at + length]
        if kind in (PACKET, OLD_PACKET) or block[-4:] != block[4:8]:
            raise _CorruptBlock  # `_packets` would have consumed a valid packet block.
        return block

    def _packets(self, start: int) -> tuple[PacketBatch, int]:
        """Return the batch for the packet blocks from `start` on, and the offset of their end."""
        index = bulk.walk_pcapng(self.data, start, self._order == ">", self._link_types)
        found, columns, directions, matchers, rows_by_interface = {}, {}, {}, {}, {}
        match = partial(bulk.match_addresses, self.data, self._order == ">", _IS_PCAPNG)
        for number, rows in bulk.group_rows(index.interfaces, len(self._interfaces)).rows.items():
            numbering, counts = self._interfaces[number], bulk.take(index.counts, rows)
            offsets = bulk.take(index.offsets, rows)
            found[numbering.interface], rows_by_interface[numbering.interface] = (
                (offsets, counts),
                rows,
            )
            matchers[numbering.interface] = partial(match, offsets)
            columns[numbering.interface] = numbering.column(counts)
            directions[numbering.interface] = bulk.take(index.directions, rows).tobytes()
        render = partial(self._render, found, start, index)
        return PacketBatch(columns, render, directions, matchers, rows_by_interface), index.end

    def _render(
        self,
        found: _PacketsByInterface,
        start: int,
        index: bulk.PacketIndex,
        answers: Mapping[CaptureInterface, PacketTimes],
    ) -> Iterator[bytearray]:
        """Write the new times into consecutive packet blocks, and yield their bytes.

        Times are overwritten in place. A block is rebuilt only if it needs a comment, because it
        has no time, or if it has an option that must not be copied.
        """
        data = self.data
        comments: dict[int, str] = {}
        for interface, (offsets, counts) in found.items():
            packet_times = answers.get(interface)
            times_ns = packet_times.times_ns if packet_times else interface.all_as_ns(counts)
            bulk.set_packet_times(data, self._order == ">", _IS_PCAPNG, offsets, times_ns)
            if packet_times and bulk.column_statistics(times_ns, NO_TIME).present < len(times_ns):
                comments |= {
                    offset: f"phcsyncd: no time ({WORDS[status]}); the stamp was {count}"
                    for offset, count, time_ns, status in zip(
                        offsets, counts, *packet_times, strict=True
                    )
                    if time_ns == NO_TIME
                }
        for offset in sorted(
            {*comments, *(index.offsets[i] for i in rows_with(1, index.uncopyable))}
        ):
            yield data[start:offset]
            (length,) = self._unpack("I", data, offset + 4)
            yield self._rebuilt(data[offset : offset + length], comments.get(offset, ""), offset)
            start = offset + length
        yield data[start : index.end]

    def _rebuilt(self, block: bytearray, comment: str, offset: int = 0) -> bytearray:
        """Return a block without its uncopyable options, and with the comment if there is one."""
        block = _without_uncopyable(self._order, block)
        try:
            return with_comment(self._order, block, comment) if comment else block
        except _CorruptBlock:
            raise corruption_error(self._file_name, self.done_bytes + offset) from None

    def _non_packet_batch(self, block: bytearray, is_first: bool) -> PacketBatch:
        """Return the batch for a non-packet block. `is_first` marks the first in the file."""
        (kind,) = self._unpack("I", block)
        if kind == UNCOPYABLE_BLOCK:
            return PacketBatch({}, lambda _: [])
        if kind == INTERFACE:
            block, interface = self._add_interface(block), self._interfaces[-1].interface
            get_comment = partial(self._capture_comments.on_interface, interface)
            return PacketBatch(
                {interface: Column.empty()}, lambda _: [self._rebuilt(block, get_comment())]
            )
        if kind == SECTION:
            self._interfaces, self._link_types = [], array("I")
            block[16:24] = b"\xff" * 8  # Comments change the section's length, so unset it.
        elif kind == STATISTICS:
            block = self._rescale_statistics(block)
        return PacketBatch(
            {}, lambda _: [self._rebuilt(block, self._capture_comments.opening * is_first)]
        )

    def _add_interface(self, block: bytearray) -> bytearray:
        """Register the interface that a block declares, and return the block for the output.

        The returned block declares nanosecond timestamps with no offset.
        """
        options = _read_options(self._order, block)
        values = dict(options)
        (resolution,) = self._unpack("B", values.get(IF_TSRESOL, b"\x06"))
        units_per_s = 2 ** (resolution - 128) if resolution >= 128 else 10**resolution
        (offset_s,) = self._unpack("q", values.get(IF_TSOFFSET, bytes(8)))
        name = values.get(IF_NAME, b"").rstrip(b"\0").decode(errors="replace")
        number = len(self._interfaces)
        if number >= MAX_INTERFACES:
            raise Error(f"a section has over {MAX_INTERFACES} interfaces; split the capture")
        (link_type,) = self._unpack("H", block, 8)
        comments = [value.decode(errors="replace") for code, value in options if code == COMMENT]
        interface = CaptureInterface(
            number, name, link_type, units_per_s, offset_s, comments=comments
        )
        self._interfaces.append(PacketNumbering(interface))
        self._link_types.append(link_type)
        kept = [(code, value) for code, value in options if code not in (IF_TSRESOL, IF_TSOFFSET)]
        return _with_options(self._order, block, [*kept, (IF_TSRESOL, b"\x09")])

    def _rescale_statistics(self, block: bytearray) -> bytearray:
        """Return a statistics block with its times in nanoseconds.

        The capturing program took these times from the system clock, so only their unit changes.
        """
        (number,) = self._unpack("I", block, 8)
        if number >= len(self._interfaces):
            raise _CorruptBlock
        interface = self._interfaces[number].interface
        options = [
            (code, self._rescale(value, interface) if code in _ISB_TIMES else value)
            for code, value in _read_options(self._order, block)
        ]
        block[12:20] = self._rescale(bytes(block[12:20]), interface)
        return _with_options(self._order, block, options)

    def _rescale(self, value: bytes, interface: CaptureInterface) -> bytes:
        """Convert a timestamp, stored as two 32-bit halves, from the interface's unit to ns."""
        high, low = self._unpack("II", value)
        return struct.pack(self._order + "II", *divmod(interface.as_ns(high << 32 | low), 2**32))

    def _unpack(self, layout: str, data: bytes | bytearray, at: int = 0) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, data, at)
