"""pcapng. Times change, to nanoseconds; all else is kept, unless it is marked not to be copied."""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import WORDS, Column
from phcsyncd.errors import Error
from phcsyncd.formats.capture import (
    MAX_PACKET_BYTES,
    Numbering,
    cooked_directions,
    damaged,
    reject_cut_short,
)
from phcsyncd.formats.codec import NO_DIRECTION, RECEIVED, SENT, Dates, Interface, Packets, Reject
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.pcapng_blocks import (
    INTERFACE,
    OLD_PACKET,
    PACKET,
    SECTION,
    STATISTICS,
    UNCOPYABLE_BLOCK,
    UNCOPYABLE_BYTE,
    Damaged,
    read_options,
    with_options,
    without_uncopyable,
)

MAGIC = b"\x0a\x0d\x0d\x0a"
MAX_INTERFACES = 4096

_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_LEAST_BYTES = {SECTION: 28, INTERFACE: 20, OLD_PACKET: 32, STATISTICS: 24, PACKET: 32}
_COMMENT, _IF_NAME, _IF_TSRESOL, _IF_TSOFFSET, _ISB_TIMES = 1, 2, 9, 14, (2, 3)
_FLAGS, _DIRECTION_MASK = 2, 0b11
_TIME_OFFSET, _PAYLOAD_OFFSET = 12, 28


class _Found(NamedTuple):
    """One interface's packets in a run of them."""

    places: list[int]
    counts: list[int]
    #: The indices of those that have options.
    optioned: list[int]
    #: The places of those whose options may hold one that is not to be copied.
    maybe_uncopyable: list[int]


def read(file: InputFile, reject: Reject) -> Iterator[Packets]:
    """A packet that gets no time is dated 1970, with a comment that gives its stamp and status."""
    blocks = _Blocks(file.name)
    for chunk in file.chunks():
        yield from blocks.read(chunk)
    if not blocks.done_bytes:
        raise Error(f"{file.name} is cut short in its header")
    if blocks.data:
        reject_cut_short(reject, blocks.done_bytes)


class _Blocks:
    def __init__(self, file_name: str) -> None:
        self._file_name, self._order = file_name, "<"
        self._interfaces: list[Numbering] = []
        #: What has not been passed on, and how much has.
        self.data, self.done_bytes = bytearray(), 0

    def read(self, chunk: bytes) -> Iterator[Packets]:
        """Yield each block that is now whole, and keep the rest."""
        self.data += chunk
        at = 0
        try:
            while True:
                packets, at = self._packets(at)
                yield packets
                block = self._other_block(at)
                if block is None:
                    break
                yield self._rewrite(block)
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
        read_header, data = struct.Struct(self._order + "6I").unpack_from, self.data
        by_number: dict[int, _Found] = {}
        at, size, known = start, len(data), len(self._interfaces)
        while at + 32 <= size:
            kind, length, number, high, low, captured = read_header(data, at)
            if kind == OLD_PACKET:
                (number,) = self._unpack("H", data, at + 8)
            elif kind != PACKET:
                break
            if at + length > size or captured + 32 > length or length & 3 or number >= known:
                break
            its = by_number.get(number) or by_number.setdefault(number, _Found([], [], [], []))
            if length > captured + 35:  # more than the fixed fields and the payload's padding
                its.optioned.append(len(its.places))
                if data.find(UNCOPYABLE_BYTE, at + _PAYLOAD_OFFSET + captured, at + length) >= 0:
                    its.maybe_uncopyable.append(at)
            its.places.append(at)
            its.counts.append(high << 32 | low)
            at += length
        found, columns = {}, {}
        for number, its in by_number.items():
            numbering = self._interfaces[number]
            found[numbering.interface] = its
            columns[numbering.interface] = numbering.column(its.counts)
        render = partial(self._render, found, start, at)
        return Packets(columns, render, partial(self._directions, found)), at

    def _directions(self, found: Mapping[Interface, _Found], interface: Interface) -> bytes:
        """By the flags, or else by the payload's cooked header."""
        places, _, optioned, _ = found[interface]
        read_header, data = struct.Struct(self._order + "4xI12xI").unpack_from, self.data
        spans = ((at + _PAYLOAD_OFFSET, read_header(data, at)[1]) for at in places)
        directions = bytearray(cooked_directions(interface.link_type, data, spans) or len(places))
        for i in optioned:
            length, captured = read_header(data, at := places[i])
            options_at = at + _PAYLOAD_OFFSET + captured + -captured % 4
            directions[i] = self._flagged(options_at, at + length - 4) or directions[i]
        return bytes(directions)

    def _flagged(self, at: int, end: int) -> int:
        """The direction among a packet's options. Damage to them does not cost it its time."""
        while at + 8 <= end:
            code, length, flags = self._unpack("HHI", self.data, at)
            if (code, length) == (_FLAGS, 4) and flags & _DIRECTION_MASK in (RECEIVED, SENT):
                return flags & _DIRECTION_MASK
            at += 4 + length + -length % 4
        return NO_DIRECTION

    def _render(
        self,
        found: Mapping[Interface, _Found],
        start: int,
        end: int,
        answers: Mapping[Interface, Dates],
    ) -> Iterator[bytearray]:
        write_time, data = struct.Struct(self._order + "II").pack_into, self.data
        comments = {}
        for interface, (places, counts, _, _) in found.items():
            dates = answers.get(interface)
            times_ns = dates.times_ns if dates else map(interface.as_ns, counts)
            for i, time_ns in enumerate(times_ns):
                if time_ns == NO_TIME and dates:
                    time_ns, word = 0, WORDS[dates.statuses[i]]
                    comments[places[i]] = f"phcsyncd: no time ({word}); the stamp was {counts[i]}"
                high, low = time_ns >> 32 & 0xFFFFFFFF, time_ns & 0xFFFFFFFF
                write_time(data, places[i] + _TIME_OFFSET, high, low)
        to_rebuild = set(comments).union(*(its.maybe_uncopyable for its in found.values()))
        for place in sorted(to_rebuild):
            yield data[start:place]
            (length,) = self._unpack("I", data, place + 4)
            yield self._rebuild_packet(place, length, comments.get(place))
            start = place + length
        yield data[start:end]

    def _rebuild_packet(self, place: int, length: int, comment: str | None) -> bytearray:
        block = without_uncopyable(self._order, self.data[place : place + length])
        if comment is None:
            return block
        try:
            options = read_options(self._order, block)
        except Damaged:
            raise damaged(self._file_name, self.done_bytes + place) from None
        return with_options(self._order, block, [*options, (_COMMENT, comment.encode())])

    def _rewrite(self, block: bytearray) -> Packets:
        (kind,) = self._unpack("I", block)
        if kind == UNCOPYABLE_BLOCK:
            return Packets({}, lambda _: [])
        declared = {}
        if kind == SECTION:
            self._interfaces = []
            block[16:24] = b"\xff" * 8  # its length is no longer known
        elif kind == INTERFACE:
            block = self._add_interface(block)
            declared = {self._interfaces[-1].interface: Column.empty()}
        elif kind == STATISTICS:
            block = self._rescale_statistics(block)
        return Packets(declared, lambda _: [without_uncopyable(self._order, block)])

    def _add_interface(self, block: bytearray) -> bytearray:
        options = read_options(self._order, block)
        values = dict(options)
        (resolution,) = self._unpack("B", values.get(_IF_TSRESOL, b"\x06"))
        units_per_s = 2 ** (resolution - 128) if resolution >= 128 else 10**resolution
        (offset_s,) = self._unpack("q", values.get(_IF_TSOFFSET, bytes(8)))
        name = values.get(_IF_NAME, b"").rstrip(b"\0").decode(errors="replace")
        number = len(self._interfaces)
        if number >= MAX_INTERFACES:
            raise Error(f"a section has over {MAX_INTERFACES} interfaces; split the capture")
        (link_type,) = self._unpack("H", block, 8)
        interface = Interface(number, name, link_type, units_per_s, offset_s)
        self._interfaces.append(Numbering(interface))
        kept = [(code, value) for code, value in options if code not in (_IF_TSRESOL, _IF_TSOFFSET)]
        return with_options(self._order, block, [*kept, (_IF_TSRESOL, b"\x09")])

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
