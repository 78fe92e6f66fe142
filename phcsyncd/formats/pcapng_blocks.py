"""One pcapng block: its options, and which of them a rewriter may copy.

`order` is the section's byte order, as `struct` writes it.
"""

import struct
from collections.abc import Iterator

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
