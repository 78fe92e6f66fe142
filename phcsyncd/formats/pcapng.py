"""The codec for pcapng captures.

A converted interface gets new packet timestamps, and its unit becomes the nanosecond. Everything
else is copied, except for what the format marks as not to be copied into a changed file.

The limits and errors that `pcap` shares come first, and then functions that parse and build blocks,
in which `order` is the byte order as `struct` spells it. The reader leaves packet blocks to C.
"""

import struct
from array import array
from collections.abc import Iterator, Mapping
from functools import partial

from phcsyncd.columns import WORDS, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.codec import (
    CaptureComments,
    CaptureInterface,
    PacketBatch,
    Packets,
    PacketTimes,
    RejectCallback,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.native import bulk

#: The type of a section header block, with which every pcapng file begins.
MAGIC = b"\x0a\x0d\x0d\x0a"
#: The most interfaces in one section. The limit bounds the memory that a corrupt file can take.
MAX_INTERFACES = 4096
#: A packet or block that claims to be longer than this is treated as corruption.
MAX_PACKET_BYTES = 1 << 27
#: Captures are read in larger chunks than text, because a chunk holds few packets and each chunk
#: has a fixed cost.
CAPTURE_CHUNK_BYTES = 1 << 20


def corruption_error(file_name: str, at_byte: int) -> Error:
    """Return the error for a capture that cannot be parsed beyond this offset."""
    return Error(
        f"{file_name} is damaged at byte {at_byte}, or has a packet of over 128 MiB there; "
        "try pcapfix on it, or if captures were joined with `cat`, join them with `mergecap -a`"
    )


def reject_tail(reject: RejectCallback, file_name: str, at: int, found: int, stated: int) -> None:
    """Report that a capture ends `found` bytes into a packet whose length is stated as more.

    No NIC's frame has a mebibyte, so such a length is corrupt, and would hide the packets after it.
    """
    if stated > 1 << 20:
        raise corruption_error(file_name, at)
    reject(f"the capture is cut short in the packet at byte {at}; {found} bytes were left out", 1)


#: The block types, as the pcapng specification numbers them.
SECTION, INTERFACE, OLD_PACKET, SIMPLE_PACKET = 0x0A0D0D0A, 1, 2, 3
NAMES, STATISTICS, PACKET, SECRETS = 4, 5, 6, 10
#: The codes of custom blocks and options that may depend on the rest of the file, and so must not
#: be copied once the file has changed.
UNCOPYABLE_BLOCK, _UNCOPYABLE_OPTIONS = 0x40000BAD, (19372, 19373)
#: Option codes.
COMMENT, IF_NAME, IF_TSRESOL, IF_FCSLEN, IF_TSOFFSET = 1, 2, 9, 13, 14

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
    packed = b"".join(_option(order, *option) for option in options)
    return _with_lengths(order, block[: _options_offset(order, block)] + packed + _END_OF_OPTIONS)


def _option(order: str, code: int, value: bytes) -> bytes:
    return struct.pack(order + "HH", code, len(value)) + value + bytes(-len(value) % 4)


def with_comment(order: str, block: bytearray, comment: str) -> bytearray:
    """Return the block with any comment added, truncated to the limit of 65,535 bytes.

    The comment follows the last whole option, so a corrupt option after it is kept but hides none.
    """
    if not (value := comment.encode(errors="replace")[:0xFFFF]):
        return block
    end = _options_offset(order, block)
    for _, at, length in _walk_options(order, block, end):
        end = at + 4 + _padded(length) if at + 8 + length <= len(block) else at
    rest = block[end:-4] or _END_OF_OPTIONS
    return _with_lengths(order, block[:end] + _option(order, COMMENT, value) + rest)


def new_section(order: str) -> bytearray:
    """Return a section header block for version 1.0, with an unspecified section length."""
    return _with_lengths(
        order, bytearray(struct.pack(order + "I4xIHHq", SECTION, 0x1A2B3C4D, 1, 0, -1))
    )


def new_interface(order: str, link_type: int, snap_length: int, options: Options) -> bytearray:
    """Return an interface description block for nanosecond timestamps."""
    body = bytearray(struct.pack(order + "I4xH2xI", INTERFACE, link_type, snap_length))
    return _with_options(order, body, [(IF_TSRESOL, b"\x09"), *options])


def closing_blocks(order: str, comment: str, has_interface: bool = True) -> list[bytearray]:
    """Return a block that carries the closing comment, if there is such a comment.

    It is a statistics block, with which captures usually end. That type needs an interface, so a
    section without interfaces is followed by an empty section instead.
    """
    statistics = _with_lengths(order, bytearray(struct.pack(order + "I16x", STATISTICS)))
    block = statistics if has_interface else new_section(order)
    return [with_comment(order, block, comment)] if comment else []


def untimed_comments(packets: Packets, times: PacketTimes) -> Iterator[tuple[int, str]]:
    """Yield the row of each packet that got no time, and a comment with its status and stamp."""
    counts = packets.column.values
    for row, status in times.untimed:
        yield row, f"phcsyncd: no time ({WORDS[status]}); the stamp was {counts[row]}"


def rebuilt_packets(
    order: str, data: bytearray, start: int, end: int, comments: Mapping[int, str]
) -> Iterator[bytearray]:
    """Yield a span of blocks, in which those at the offsets of `comments` are rebuilt.

    Such a block gains its comment, which may be empty, and loses its uncopyable options.
    """
    for offset, comment in sorted(comments.items()):
        yield data[start:offset]
        start = offset + struct.unpack_from(order + "I", data, offset + 4)[0]
        yield with_comment(order, _without_uncopyable(order, data[offset:start]), comment)
    yield data[start:end]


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
#: Early writers marked the format of version 1.0 as 1.2.
_VERSIONS = ((1, 0), (1, 2))
_UNCOPYABLE_WARNING = "custom blocks or options were left out, as their vendor forbids copying them"
_SIMPLE_PACKET_NOTE = "a simple packet block has no stamp, so it was copied with no time"


class PcapngReader:
    """Parses a pcapng stream chunk by chunk, and tracks the current section's interfaces."""

    def __init__(self, file_name: str, comments: CaptureComments, reject: RejectCallback) -> None:
        self._file_name, self._comments, self._reject = file_name, comments, reject
        self._order, self._interfaces, self._link_types = "<", list[CaptureInterface](), array("I")
        #: The bytes that have not been yielded yet, and the number of bytes before them.
        self._data, self._done_bytes = bytearray(), 0

    def batches(self, file: InputFile) -> Iterator[PacketBatch]:
        """Yield the batches of the file, and a last batch for the closing comment."""
        for chunk in file.chunks(size=CAPTURE_CHUNK_BYTES):
            yield from self._read(chunk)
        if not self._done_bytes:
            raise Error(f"{self._file_name} is cut short in its header")
        if tail := self._data:
            (length,) = self._unpack("I", tail.ljust(8, b"\0"), 4)
            reject_tail(self._reject, self._file_name, self._done_bytes, len(tail), length)
        closing = closing_blocks(self._order, self._comments.closing(), bool(self._interfaces))
        yield PacketBatch({}, lambda _: closing)

    def _read(self, chunk: bytes) -> Iterator[PacketBatch]:
        """Add a chunk, yield batches for the blocks that are complete, and keep the remainder."""
        self._data += chunk
        at = 0
        try:
            while True:
                index = bulk.walk_pcapng(self._data, at, self._order == ">", self._link_types)
                if index.offsets:
                    yield self._packet_batch(index)
                if (block := self._other_block(at := index.end)) is None:
                    break
                yield from self._non_packet_batches(block, is_first=not self._done_bytes + at)
                at += len(block)
        except (_CorruptBlock, struct.error):
            raise corruption_error(self._file_name, self._done_bytes + at) from None
        del self._data[:at]
        self._done_bytes += at

    def _other_block(self, at: int) -> bytearray | None:
        """Return the non-packet block at this offset, or None if it is not complete yet.

        A section header also sets the byte order for the blocks that follow.
        """
        data = self._data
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
            raise _CorruptBlock  # C would have consumed a valid packet block.
        return block

    def _packet_batch(self, index: bulk.PacketIndex) -> PacketBatch:
        """Return the batch for consecutive packet blocks."""
        place = partial(bulk.PacketPlaces, self._data, self._order == ">", True)
        found = {}
        for number, rows in bulk.group_rows(index.interfaces, len(self._interfaces)).rows.items():
            interface = self._interfaces[number]
            counts, directions, offsets = (
                bulk.take(each, rows) for each in (index.counts, index.directions, index.offsets)
            )
            column = interface.column(counts)
            found[interface] = Packets(column, directions.tobytes(), place(offsets), rows)
        return PacketBatch(found, partial(self._render, found, index))

    def _render(
        self,
        found: Mapping[CaptureInterface, Packets],
        index: bulk.PacketIndex,
        answers: Mapping[CaptureInterface, PacketTimes],
    ) -> Iterator[bytearray]:
        """Write the new times into consecutive packet blocks, and return their bytes."""
        comments = {index.offsets[row]: "" for row in rows_with(1, index.uncopyable)}
        if comments:
            self._comments.warn(_UNCOPYABLE_WARNING)
        for interface, times in answers.items():
            interface.set_times(packets := found[interface], times.times_ns)
            for row, comment in untimed_comments(packets, times):
                comments[packets.places.offsets[row]] = comment
        return rebuilt_packets(self._order, self._data, index.offsets[0], index.end, comments)

    def _non_packet_batches(self, block: bytearray, is_first: bool) -> Iterator[PacketBatch]:
        """Yield the batches for a block with no packet's stamp. `is_first` marks a file's first."""
        (kind,), comment = self._unpack("I", block), self._comments.opening * is_first
        kept = bytearray() if kind == UNCOPYABLE_BLOCK else _without_uncopyable(self._order, block)
        if kept is not block:
            self._comments.warn(_UNCOPYABLE_WARNING)
        if kind == SECTION:
            if (version := self._unpack("HH", kept, 12)) not in _VERSIONS:
                raise Error(
                    f"{self._file_name} is pcapng of version {version[0]}.{version[1]}, and only "
                    "1.0 is known; have the program that wrote it save version 1.0, or pcap"
                )
            self._interfaces, self._link_types = [], array("I")
            kept[16:24] = b"\xff" * 8  # Comments change the section's length, so unset it.
        elif kind == INTERFACE:
            options = _read_options(self._order, kept)
            yield PacketBatch({self._add_interface(kept, options): None}, lambda _: [])
            if comment := self._comments.on_interface(self._interfaces[-1]):
                options = [each for each in options if each[0] not in (IF_TSRESOL, IF_TSOFFSET)]
                kept = _with_options(self._order, kept, [*options, (IF_TSRESOL, b"\x09")])
        elif kind == STATISTICS:
            kept = self._rescale_statistics(kept)
        elif kind == SIMPLE_PACKET and any(map(self._comments.on_interface, self._interfaces[:1])):
            self._comments.warn(_SIMPLE_PACKET_NOTE)
        kept = with_comment(self._order, kept, comment)
        yield PacketBatch({}, lambda _: [kept])

    def _add_interface(self, block: bytearray, options: Options) -> CaptureInterface:
        """Register and return the interface that a block declares."""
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
        self._interfaces.append(
            CaptureInterface(number, name, link_type, units_per_s, offset_s, comments=comments)
        )
        self._link_types.append(link_type)
        return self._interfaces[-1]

    def _rescale_statistics(self, block: bytearray) -> bytearray:
        """Return a statistics block with its times in the unit that its interface now has.

        The capturing program took these times from the system clock, so only their unit changes.
        """
        (number,) = self._unpack("I", block, 8)
        if number >= len(self._interfaces):
            raise _CorruptBlock
        if not self._comments.on_interface(interface := self._interfaces[number]):
            return block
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
