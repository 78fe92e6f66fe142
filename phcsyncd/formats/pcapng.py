"""pcapng. Only times change, to nanoseconds; every other block and option is kept."""

import struct
from collections.abc import Iterator

from phcsyncd.answers import NO_TIME
from phcsyncd.errors import Error
from phcsyncd.formats.converter import WORDS, Tally
from phcsyncd.formats.packets import (
    MAX_PACKET_BYTES,
    CaptureClocks,
    Interface,
    damaged,
    note_cut_short,
)
from phcsyncd.formats.source import Source

MAX_INTERFACES = 4096

_SECTION, _INTERFACE, _OLD_PACKET, _STATISTICS, _PACKET = 0x0A0D0D0A, 1, 2, 5, 6
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_LEAST_BYTES = {_SECTION: 28, _INTERFACE: 20, _OLD_PACKET: 32, _STATISTICS: 24, _PACKET: 32}
_COMMENT, _IF_NAME, _IF_TSRESOL, _IF_TSOFFSET, _ISB_TIMES = 1, 2, 9, 14, (2, 3)
_TIME_OFFSET = 12

_Options = list[tuple[int, bytes]]


class _Damaged(Exception):
    pass


def convert_pcapng(
    source: Source, clocks: CaptureClocks, tally: Tally
) -> Iterator[bytes | bytearray]:
    """A packet that gets no time is dated 1970, with a comment that gives its stamp and status."""
    rewriter, data, done_bytes = _Rewriter(clocks), bytearray(), 0
    for chunk in source.chunks():
        data += chunk
        try:
            yield from rewriter.rewrite(data)
        except (_Damaged, struct.error):
            raise damaged(source.name, done_bytes + rewriter.at) from None
        del data[: rewriter.at]
        done_bytes += rewriter.at
    if not done_bytes:
        raise Error(f"{source.name} is cut short in its header")
    if data:
        note_cut_short(tally, done_bytes)


class _Rewriter:
    def __init__(self, clocks: CaptureClocks) -> None:
        self._clocks = clocks
        self._order = "<"
        self._interfaces: list[Interface] = []
        #: Where the next block begins.
        self.at = 0

    def rewrite(self, data: bytearray) -> Iterator[bytes | bytearray]:
        """Yield the new form of each whole block, and leave `at` after the last."""
        self.at = 0
        while True:
            yield from self._rewrite_packets(data)
            at = self.at
            if at + 12 > len(data):
                return
            kind = self._unpack("I", data, at)[0]
            if kind == _SECTION:
                if (order := _BYTE_ORDERS.get(bytes(data[at + 8 : at + 12]))) is None:
                    raise _Damaged
                self._order = order
            length = self._unpack("I", data, at + 4)[0]
            if length % 4 or not _LEAST_BYTES.get(kind, 12) <= length <= MAX_PACKET_BYTES:
                raise _Damaged
            if at + length > len(data):
                return
            block = data[at : at + length]
            if kind in (_PACKET, _OLD_PACKET) or block[-4:] != block[4:8]:
                raise _Damaged  # a sound packet would have been taken above
            yield self._rewrite_block(kind, block)
            self.at += length

    def _rewrite_packets(self, data: bytearray) -> Iterator[bytes | bytearray]:
        """Convert the run of packets that begins here, a batch an interface."""
        read_header = struct.Struct(self._order + "6I").unpack_from
        write_time = struct.Struct(self._order + "II").pack_into
        batches: dict[int, tuple[list[int], list[int]]] = {}
        start = at = self.at
        size, known = len(data), len(self._interfaces)
        while at + 32 <= size:
            kind, length, number, high, low, captured = read_header(data, at)
            if kind == _OLD_PACKET:
                number = self._unpack("H", data, at + 8)[0]
            elif kind != _PACKET:
                break
            if at + length > size or captured + 32 > length or length & 3 or number >= known:
                break
            places, counts = batches.get(number) or batches.setdefault(number, ([], []))
            places.append(at)
            counts.append(high << 32 | low)
            at += length

        comments = {}
        for number, (places, counts) in batches.items():
            interface = self._interfaces[number]
            times = interface.convert(counts) if interface.converter else None
            times_ns = times.time_ns.tolist() if times else list(map(interface.as_ns, counts))
            for i, time_ns in enumerate(times_ns):
                if times and time_ns == NO_TIME:
                    time_ns = 0
                    text = (
                        f"phcsyncd: no time ({WORDS[times.status[i]]}); the stamp was {counts[i]}"
                    )
                    comments[places[i]] = text.encode()
                write_time(
                    data, places[i] + _TIME_OFFSET, time_ns >> 32 & 0xFFFFFFFF, time_ns & 0xFFFFFFFF
                )
        for place in sorted(comments):
            self.at = place
            yield data[start:place]
            _, length, _, _, _, captured = read_header(data, place)
            block, fixed = data[place : place + length], 28 + captured + -captured % 4
            yield self._block(
                block[:fixed], [*self._options(block, fixed), (_COMMENT, comments[place])]
            )
            start = place + length
        yield data[start:at]
        self.at = at

    def _rewrite_block(self, kind: int, block: bytearray) -> bytearray:
        if kind == _SECTION:
            self._interfaces = []
            block[16:24] = b"\xff" * 8  # its length is no longer known
        elif kind == _INTERFACE:
            return self._add_interface(block)
        elif kind == _STATISTICS:
            number = self._unpack("I", block, 8)[0]
            if number >= len(self._interfaces):
                raise _Damaged
            # The capturing program wrote these from the system clock: only their unit changes.
            interface = self._interfaces[number]
            options = [
                (code, self._rescale(value, interface) if code in _ISB_TIMES else value)
                for code, value in self._options(block, 20)
            ]
            return self._block(block[:12] + self._rescale(bytes(block[12:20]), interface), options)
        return block

    def _add_interface(self, block: bytearray) -> bytearray:
        options = self._options(block, 16)
        values = dict(options)
        (resolution,) = self._unpack("B", values.get(_IF_TSRESOL, b"\x06"))
        units_per_s = 2 ** (resolution - 128) if resolution >= 128 else 10**resolution
        (offset_s,) = self._unpack("q", values.get(_IF_TSOFFSET, bytes(8)))
        name = values.get(_IF_NAME, b"").rstrip(b"\0").decode(errors="replace")
        number = len(self._interfaces)
        if number >= MAX_INTERFACES:
            raise Error(f"a section has over {MAX_INTERFACES} interfaces; split the capture")
        self._interfaces.append(Interface(self._clocks, number, name, units_per_s, offset_s))
        kept = [option for option in options if option[0] not in (_IF_TSRESOL, _IF_TSOFFSET)]
        return self._block(block[:16], [*kept, (_IF_TSRESOL, b"\x09")])

    def _rescale(self, value: bytes, interface: Interface) -> bytes:
        high, low = self._unpack("II", value)
        return struct.pack(self._order + "II", *divmod(interface.as_ns(high << 32 | low), 2**32))

    def _options(self, block: bytearray, at: int) -> _Options:
        options = []
        while at + 8 <= len(block):
            code, length = self._unpack("HH", block, at)
            if code == 0:
                break
            if at + 8 + length > len(block):
                raise _Damaged
            options.append((code, bytes(block[at + 4 : at + 4 + length])))
            at += 4 + length + -length % 4
        return options

    def _block(self, fixed: bytearray, options: _Options) -> bytearray:
        for code, value in [*options, (0, b"")]:
            fixed += (
                struct.pack(self._order + "HH", code, len(value)) + value + bytes(-len(value) % 4)
            )
        fixed[4:8] = struct.pack(self._order + "I", len(fixed) + 4)
        return fixed + fixed[4:8]

    def _unpack(self, layout: str, data: bytes | bytearray, at: int = 0) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, data, at)
