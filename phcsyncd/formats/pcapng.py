"""pcapng. Times change, to nanoseconds; all else is kept, unless it is marked not to be copied.

What pcap and pcapng share.

One pcapng block: its options, and which of them a rewriter may copy.

`order` is the section's byte order, as `struct` writes it.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import WORDS, Column, rows_with
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Dates, Interface, Packets, Reject, Remarks
from phcsyncd.native import bulk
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


SECTION, INTERFACE, OLD_PACKET, NAMES, STATISTICS, PACKET, SECRETS = 0x0A0D0D0A, 1, 2, 4, 5, 6, 10
#: A vendor's block, or option, that may depend on the rest of the file, and so is not to be copied
#: once that has changed.
UNCOPYABLE_BLOCK, _UNCOPYABLE_OPTIONS = 0x40000BAD, (19372, 19373)
COMMENT, IF_NAME, IF_TSRESOL, IF_TSOFFSET = 1, 2, 9, 14

#: The type, the length, and the fields that every block of the type has.
_FIXED_BYTES = {
    SECTION: 24,
    INTERFACE: 16,
    OLD_PACKET: 28,
    NAMES: 8,
    STATISTICS: 20,
    PACKET: 28,
    SECRETS: 16,
}
#: Where a block gives the length of the data that follows those fields.
_DATA_LENGTH_OFFSETS = {OLD_PACKET: 20, PACKET: 20, SECRETS: 12}
_END_OF_OPTIONS = bytes(4)

Options = list[tuple[int, bytes]]


class Damaged(Exception):
    pass


def read_options(order: str, block: bytearray) -> Options:
    options = []
    for code, at, length in _walk(order, block, _options_offset(order, block)):
        if at + 8 + length > len(block):
            raise Damaged
        options.append((code, bytes(block[at + 4 : at + 4 + length])))
    return options


def with_options(order: str, block: bytearray, options: Options) -> bytearray:
    """The block, with these in place of its own."""
    body = block[: _options_offset(order, block)]
    for code, value in options:
        body += struct.pack(order + "HH", code, len(value)) + value + bytes(-len(value) % 4)
    return _closed(order, body + _END_OF_OPTIONS)


def with_comment(order: str, block: bytearray, comment: str) -> bytearray:
    """An option holds up to 65,535 bytes, so a comment that is longer is cut."""
    value = comment.encode(errors="replace")[:0xFFFF]
    return with_options(order, block, [*read_options(order, block), (COMMENT, value)])


def new_section(order: str) -> bytearray:
    return _closed(order, bytearray(struct.pack(order + "I4xIHHq", SECTION, 0x1A2B3C4D, 1, 0, -1)))


def new_interface(order: str, link_type: int, snap_length: int, units_per_s: int) -> bytearray:
    """The units are a power of ten."""
    body = bytearray(struct.pack(order + "I4xH2xI", INTERFACE, link_type, snap_length))
    return with_options(order, body, [(IF_TSRESOL, bytes([len(str(units_per_s)) - 1]))])


def new_statistics(order: str) -> bytearray:
    """Of the first interface. It has no figures."""
    return _closed(order, bytearray(struct.pack(order + "I16x", STATISTICS)))


def without_uncopyable(order: str, block: bytearray) -> bytearray:
    """All else stays byte for byte, even if it is damaged, as no time depends on it."""
    start = _options_offset(order, block)
    kept, rest_at = bytearray(), start
    for code, at, length in _walk(order, block, start):
        if code in _UNCOPYABLE_OPTIONS:
            kept += block[rest_at:at]
            rest_at = at + 4 + _padded(length)
    if rest_at == start:
        return block
    kept += block[rest_at:-4]
    return _closed(order, block[:start] + (b"" if kept == _END_OF_OPTIONS else kept))


def _options_offset(order: str, block: bytearray) -> int:
    """The block's end if it has none, or if only its vendor knows where they begin."""
    (kind,) = struct.unpack_from(order + "I", block)
    at = _FIXED_BYTES.get(kind, len(block))
    if kind == NAMES:  # its records are laid out, and ended, as options are
        return at + sum(4 + _padded(length) for _, _, length in _walk(order, block, at)) + 4
    if kind in _DATA_LENGTH_OFFSETS and at < len(block):
        return at + _padded(*struct.unpack_from(order + "I", block, _DATA_LENGTH_OFFSETS[kind]))
    return at


def _walk(order: str, block: bytearray, at: int) -> Iterator[tuple[int, int, int]]:
    """Yield each option's code, place and stated length. The last may overrun the block."""
    while at + 8 <= len(block):
        code, length = struct.unpack_from(order + "HH", block, at)
        if code == 0:
            return
        yield code, at, length
        at += 4 + _padded(length)


def _closed(order: str, body: bytearray) -> bytearray:
    """Give a block its length, at both ends."""
    body[4:8] = struct.pack(order + "I", len(body) + 4)
    return body + body[4:8]


def _padded(length: int) -> int:
    return length + -length % 4


MAGIC = b"\x0a\x0d\x0d\x0a"
MAX_INTERFACES = 4096

_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_LEAST_BYTES = {SECTION: 28, INTERFACE: 20, OLD_PACKET: 32, STATISTICS: 24, PACKET: 32}
_ISB_TIMES = (2, 3)

#: Each interface's packets in a run of them: their places, and their counts.
_Found = Mapping[Interface, tuple[memoryview, memoryview]]


def read(
    file_name: str, chunks: Iterable[bytes | bytearray], remarks: Remarks, reject: Reject
) -> Iterator[Packets]:
    """A packet that gets no time is dated 1970, with a comment that gives its stamp and status."""
    blocks = _Blocks(file_name, remarks)
    for chunk in chunks:
        yield from blocks.read(chunk)
    if not blocks.done_bytes:
        raise Error(f"{file_name} is cut short in its header")
    if blocks.data:
        reject_cut_short(reject, blocks.done_bytes)
    yield Packets({}, lambda _: blocks.closing())


class _Blocks:
    def __init__(self, file_name: str, remarks: Remarks) -> None:
        self._file_name, self._remarks, self._order = file_name, remarks, "<"
        self._interfaces: list[Numbering] = []
        self._link_types = array("I")
        #: What has not been passed on, and how much has.
        self.data, self.done_bytes = bytearray(), 0

    def closing(self) -> list[bytearray]:
        """Statistics are what a capture usually ends with, but they need an interface."""
        block = (new_statistics if self._interfaces else new_section)(self._order)
        comment = self._remarks.closing()
        return [with_comment(self._order, block, comment)] if comment else []

    def read(self, chunk: bytes | bytearray) -> Iterator[Packets]:
        """Yield each block that is now whole, and keep the rest."""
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
                yield self._rewrite(block, is_first=not self.done_bytes + at)
                at += len(block)
        except (Damaged, struct.error):
            raise damaged(self._file_name, self.done_bytes + at) from None
        del self.data[:at]
        self.done_bytes += at

    def _other_block(self, at: int) -> bytearray | None:
        """Return None if it is not whole yet."""
        data = self.data
        if at + 12 > len(data):
            return None
        (kind,) = self._unpack("I", data, at)
        if kind == SECTION:
            if (order := _BYTE_ORDERS.get(bytes(data[at + 8 : at + 12]))) is None:
                raise Damaged
            self._order = order
        (length,) = self._unpack("I", data, at + 4)
        if length % 4 or not _LEAST_BYTES.get(kind, 12) <= length <= MAX_PACKET_BYTES:
            raise Damaged
        if at + length > len(data):
            return None
        block = data[at : at + length]
        if kind in (PACKET, OLD_PACKET) or block[-4:] != block[4:8]:
            raise Damaged  # a sound packet would have been taken with its neighbours
        return block

    def _packets(self, start: int) -> tuple[Packets, int]:
        """Return the run of packets that begins here, and where it ends."""
        walk = bulk.walk_pcapng(self.data, start, self._order == ">", self._link_types)
        found, columns, directions, matchers, order = {}, {}, {}, {}, {}
        match = partial(bulk.match_addresses, self.data, self._order == ">", True)
        for number, rows in bulk.group_rows(walk.interfaces, len(self._interfaces)).rows.items():
            numbering, counts = self._interfaces[number], bulk.take(walk.counts, rows)
            places = bulk.take(walk.places, rows)
            found[numbering.interface], order[numbering.interface] = (places, counts), rows
            matchers[numbering.interface] = partial(match, places)
            columns[numbering.interface] = numbering.column(counts)
            directions[numbering.interface] = bulk.take(walk.directions, rows).tobytes()
        render = partial(self._render, found, start, walk)
        return Packets(columns, render, directions, matchers, order), walk.end

    def _render(
        self, found: _Found, start: int, walk: bulk.PacketIndex, answers: Mapping[Interface, Dates]
    ) -> Iterator[bytearray]:
        data = self.data
        comments: dict[int, str] = {}
        for interface, (places, counts) in found.items():
            dates = answers.get(interface)
            times_ns = dates.times_ns if dates else interface.all_as_ns(counts)
            bulk.set_packet_times(data, self._order == ">", True, places, times_ns)
            if dates and bulk.column_statistics(times_ns, NO_TIME).present < len(times_ns):
                comments |= {
                    place: f"phcsyncd: no time ({WORDS[status]}); the stamp was {count}"
                    for place, count, time_ns, status in zip(places, counts, *dates, strict=True)
                    if time_ns == NO_TIME
                }
        for place in sorted({*comments, *(walk.places[i] for i in rows_with(1, walk.uncopyable))}):
            yield data[start:place]
            (length,) = self._unpack("I", data, place + 4)
            yield self._rebuilt(data[place : place + length], comments.get(place, ""), place)
            start = place + length
        yield data[start : walk.end]

    def _rebuilt(self, block: bytearray, comment: str, place: int = 0) -> bytearray:
        block = without_uncopyable(self._order, block)
        try:
            return with_comment(self._order, block, comment) if comment else block
        except Damaged:
            raise damaged(self._file_name, self.done_bytes + place) from None

    def _rewrite(self, block: bytearray, is_first: bool) -> Packets:
        (kind,) = self._unpack("I", block)
        if kind == UNCOPYABLE_BLOCK:
            return Packets({}, lambda _: [])
        if kind == INTERFACE:
            block, interface = self._add_interface(block), self._interfaces[-1].interface
            remark = partial(self._remarks.on_interface, interface)
            return Packets({interface: Column.empty()}, lambda _: [self._rebuilt(block, remark())])
        if kind == SECTION:
            self._interfaces, self._link_types = [], array("I")
            block[16:24] = b"\xff" * 8  # its length is no longer known
        elif kind == STATISTICS:
            block = self._rescale_statistics(block)
        return Packets({}, lambda _: [self._rebuilt(block, self._remarks.opening * is_first)])

    def _add_interface(self, block: bytearray) -> bytearray:
        options = read_options(self._order, block)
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
        interface = Interface(number, name, link_type, units_per_s, offset_s, comments=comments)
        self._interfaces.append(Numbering(interface))
        self._link_types.append(link_type)
        kept = [(code, value) for code, value in options if code not in (IF_TSRESOL, IF_TSOFFSET)]
        return with_options(self._order, block, [*kept, (IF_TSRESOL, b"\x09")])

    def _rescale_statistics(self, block: bytearray) -> bytearray:
        """The capturing program wrote these from the system clock: only their unit changes."""
        (number,) = self._unpack("I", block, 8)
        if number >= len(self._interfaces):
            raise Damaged
        interface = self._interfaces[number].interface
        options = [
            (code, self._rescale(value, interface) if code in _ISB_TIMES else value)
            for code, value in read_options(self._order, block)
        ]
        block[12:20] = self._rescale(bytes(block[12:20]), interface)
        return with_options(self._order, block, options)

    def _rescale(self, value: bytes, interface: Interface) -> bytes:
        high, low = self._unpack("II", value)
        return struct.pack(self._order + "II", *divmod(interface.as_ns(high << 32 | low), 2**32))

    def _unpack(self, layout: str, data: bytes | bytearray, at: int = 0) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, data, at)
