"""Writes and reads the alignment file, which is the output of `phcsyncd align`.

For each clock, an alignment holds straight segments from the counter's positions to the reference's
time. The file has a header, a compressed block for each clock, an index and a trailer. The index
comes last so that the file can be written to a pipe. Each block has its own checksum, so that one
clock can be read without the others, and corruption costs only that clock. docs/alignment-file.md
specifies the layout.

Within a block, segments are stored by column. Each value is the difference from what the previous
segment predicts, so most are small and compress to a few bytes a segment. The encoder and the
decoder apply the same checks, and raise ValueError for anything that no valid alignment holds.
`write`, `AlignmentFile` and `decode_block` turn that into a message for the user.

This module must not import NumPy, because readers open alignments without it.
"""

import json
import os
import stat
import struct
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from operator import add, sub
from typing import Any, BinaryIO, NamedTuple, Self

from phcsyncd import locations
from phcsyncd.errors import Error, Unavailable, printable
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS
from phcsyncd.status import Status


class AlignedStretch(NamedTuple):
    """Adjoining segments in one epoch of a counter. Each column has an item for each segment."""

    epoch: int
    #: The position at which the first segment starts. A position is a stamp with its wraps counted.
    first: int
    #: The number of positions in each segment, from 1 to MAX_SPAN.
    spans: Sequence[int]
    #: The time at each segment's first position, and at the position after its last.
    time_ns: Sequence[int]
    end_ns: Sequence[int]
    bound_ns: Sequence[int]
    statuses: Sequence[int]


class EpochExtent(NamedTuple):
    """All the positions that a counter is known to have passed in one epoch, aligned or not.

    Without this, a stamp from an unaligned period could be mistaken for the same value in a wrap or
    a boot that was aligned.
    """

    epoch: int
    first: int
    span: int
    #: The approximate time at the position `first`.
    time_ns: int


class AlignedClock(NamedTuple):
    """One clock of an alignment: its counter's properties, and its segments.

    The fields after `name` are also the keys of the JSON description in the clock's block.
    """

    #: HOST/CLOCK, or the name in the table of messages if the clock had no history.
    name: str
    khz: int
    stamp_bits: int = 64
    wrap_bits: int = 64
    #: Whether the stamps are times, as a PHC's or a system clock's are.
    counts_time: bool = False
    tick_ns: int = 0
    #: In order of epoch, and then of position. Each lies within one of the extents.
    stretches: Sequence[AlignedStretch] = ()
    extents: Sequence[EpochExtent] = ()
    #: If the clock has no stretches, the reason and a hint.
    reason: str = ""
    #: Whether a stamp whose low 16 bits are zero may be 65,536 counts early, as on mlx4. The key is
    #: left out if this is False.
    may_lack_carry: bool = False


class AlignmentMetadata(NamedTuple):
    """What applies to all the clocks of an alignment. The fields are keys of the file's index."""

    #: The name of the clock that the others were aligned to.
    reference: str
    #: Whether times are the CLOCK_REALTIME of the reference's host. Otherwise they are nanoseconds
    #: of the reference's own free counter.
    is_realtime: bool
    #: Whether a steered clock was used. Its frequency changes have no physical limit, so the bounds
    #: hold only on the assumption that it was never stepped and was steered gently.
    is_assumed: bool
    #: Maps other names that the table of messages used, such as a host's, to clocks' full names.
    aliases: dict[str, str]


#: The most segments of one clock, which is 38 days at five a second.
MAX_SEGMENTS = 2**24
#: The most bytes of JSON in a clock's description, or in the file's index.
MAX_TEXT_BYTES = 2**26
#: The valid nominal frequencies. A slower counter's nanoseconds per count would overflow a
#: segment's rate, and a faster one's would round to almost nothing.
KHZ = range((10**6 >> (64 - RATE_BITS)) + 1, 2**40)

_LENGTH = struct.Struct("<I")
_WORD_BYTES = 8
#: A segment before compression: a word in each of four columns, and a byte of status.
_SEGMENT_BYTES = 4 * _WORD_BYTES + 1
#: The valid statuses, times, epoch numbers and positions.
_WITH_TIME = bytes(status for status in Status if status.has_time)
_TIMES = range(-(2**63) + 1, 2**63)
_EPOCHS = range(2**32)
_POSITIONS = range(-(2**65), 2**65)
#: The level of zlib compression. Higher levels take several times as long, and save only a few
#: percent.
_LEVEL = 4


def _encode(clock: AlignedClock) -> bytes:
    """Return a clock's compressed block, which holds everything but its name."""
    stretches = [
        AlignedStretch(int(each.epoch), int(each.first), *map(_integers, each[2:]))
        for each in clock.stretches
    ]
    description: dict[str, Any] = {
        "khz": int(clock.khz),
        "stamp_bits": int(clock.stamp_bits),
        "wrap_bits": int(clock.wrap_bits),
        "counts_time": bool(clock.counts_time),
        "tick_ns": int(clock.tick_ns),
        "reason": clock.reason,
        "extents": [EpochExtent(*map(int, extent)) for extent in clock.extents],
    }
    if clock.may_lack_carry:
        description["may_lack_carry"] = True
    _check_clock(AlignedClock(clock.name, stretches=stretches, **description))
    description["stretches"] = [[s.epoch, s.first, s.time_ns[0], len(s.spans)] for s in stretches]
    text = _to_json(description)
    parts = [_LENGTH.pack(len(text)) + text]
    for column in (_span_changes, _duration_residuals, _time_jumps, _bound_changes):
        parts += _to_planes(chain.from_iterable(map(column, stretches)))
    parts += [b"".join(bytes(each.statuses) for each in stretches)]
    packer = zlib.compressobj(_LEVEL)
    # Flushing after each part gives it a Huffman code of its own.
    packed = [packer.compress(part) + packer.flush(zlib.Z_BLOCK) for part in parts]
    return b"".join(packed) + packer.flush()


def _decode(name: str, block: bytes) -> AlignedClock:
    """Return the clock in a block, or raise ValueError if the block is not valid."""
    try:
        data = _inflate(block, MAX_TEXT_BYTES + MAX_SEGMENTS * _SEGMENT_BYTES)
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        description = {"may_lack_carry": False} | json.loads(data[_LENGTH.size : end])
        description["extents"] = [EpochExtent(*extent) for extent in description["extents"]]
        description["stretches"] = list(
            _decode_stretches(description["stretches"], memoryview(data)[end:])
        )
        clock = AlignedClock(name, *(description[field] for field in AlignedClock._fields[1:]))
        _check_clock(clock)
    except (ArithmeticError, LookupError, RecursionError, TypeError, struct.error) as error:
        raise ValueError("its fields are not a clock's") from error
    return clock


def _to_json(fields: dict[str, Any]) -> bytes:
    """Return compact JSON with sorted keys, so that the same fields always give the same bytes."""
    text = json.dumps(fields, separators=(",", ":"), sort_keys=True).encode()
    _require(len(text) <= MAX_TEXT_BYTES, f"it takes over {MAX_TEXT_BYTES:,} bytes to describe")
    return text


def _inflate(block: bytes, most_bytes: int) -> bytes:
    """Decompress exactly one zlib stream, and refuse one that would grow beyond the limit."""
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(block, most_bytes + 1)
    except zlib.error as error:
        raise ValueError("it can't be decompressed") from error
    _require(unpacker.eof and not unpacker.unused_data, "its size is impossible")
    return data


def _integers(column: Sequence[int]) -> list[int]:
    """Return a column as Python's integers, because arithmetic on NumPy's would overflow."""
    try:
        return memoryview(column).tolist()  # type: ignore[arg-type]
    except TypeError:
        return list(map(int, column))


def _span_changes(stretch: AlignedStretch) -> Iterable[int]:
    """Return each segment's span minus the previous segment's."""
    return map(sub, stretch.spans, chain([0], stretch.spans))


def _duration_residuals(stretch: AlignedStretch) -> Iterable[int]:
    """Return how much longer each segment lasts than it would at the previous segment's rate."""
    spans, durations = stretch.spans, list(map(sub, stretch.end_ns, stretch.time_ns))
    rows = zip(spans, durations, chain([1], spans), chain([0], durations), strict=False)
    return [ns - span * last_ns // last_span for span, ns, last_span, last_ns in rows]


def _time_jumps(stretch: AlignedStretch) -> Iterable[int]:
    """Return each segment's first time minus the previous segment's end."""
    return map(sub, stretch.time_ns, chain(stretch.time_ns[:1], stretch.end_ns))


def _bound_changes(stretch: AlignedStretch) -> Iterable[int]:
    """Return each segment's bound minus the previous segment's."""
    return map(sub, stretch.bound_ns, chain([0], stretch.bound_ns))


def _to_planes(values: Iterable[int]) -> list[bytes]:
    """Encode signed values as eight byte planes: all the lowest bytes, then the next, and so on.

    The values are zigzag-coded first, so the high planes of small values are all zero whatever
    their signs.
    """
    words = array("Q", [2 * value if value >= 0 else ~(2 * value) for value in values]).tobytes()
    return [words[place::_WORD_BYTES] for place in range(_WORD_BYTES)]


def _from_planes(planes: memoryview) -> list[int]:
    """Return the signed values in eight byte planes. This is the inverse of `_to_planes`."""
    words, count = bytearray(len(planes)), len(planes) // _WORD_BYTES
    for place in range(_WORD_BYTES):
        words[place::_WORD_BYTES] = planes[place * count : (place + 1) * count]
    return [~(word >> 1) if word & 1 else word >> 1 for word in memoryview(words).cast("Q")]


def _decode_stretches(heads: list[list[int]], data: memoryview) -> Iterator[AlignedStretch]:
    """Decode a block's columns. `heads` has each stretch's epoch, position, time and length."""
    counts = [head[-1] for head in heads]
    is_complete = min(counts, default=1) > 0 and sum(counts) * _SEGMENT_BYTES == len(data)
    _require(is_complete, "its count of segments is wrong")
    size = sum(counts) * _WORD_BYTES
    columns = [_from_planes(data[i * size : (i + 1) * size]) for i in range(4)]
    statuses, begin = data[4 * size :], 0
    for epoch, first, first_ns, count in heads:
        rows = slice(begin, begin := begin + count)
        span_changes, residuals, jumps, bound_changes = (column[rows] for column in columns)
        spans = array("q", accumulate(span_changes))
        durations = array("q", _decode_durations(spans, residuals))
        time_ns = array("q", accumulate(map(add, jumps, chain([first_ns], durations))))
        end_ns = array("q", map(add, time_ns, durations))
        bound_ns = array("q", accumulate(bound_changes))
        yield AlignedStretch(epoch, first, spans, time_ns, end_ns, bound_ns, bytes(statuses[rows]))


def _decode_durations(spans: Sequence[int], residuals: Sequence[int]) -> Iterator[int]:
    """Yield the segments' durations. This is the inverse of `_duration_residuals`."""
    last_span, duration_ns = 1, 0
    for span, residual in zip(spans, residuals, strict=True):
        yield (duration_ns := span * duration_ns // last_span + residual)
        last_span = span


def _check_clock(clock: AlignedClock) -> None:
    """Raise ValueError unless a clock's fields are all within what the readers can handle."""
    is_counter = (
        _is_in(clock.khz, KHZ)
        and _is_in(clock.stamp_bits, range(1, 65))
        and _is_in(clock.wrap_bits, range(1, clock.stamp_bits + 1))
        and _is_in(clock.tick_ns, range(2**63))
        and isinstance(clock.counts_time, bool)
        and isinstance(clock.may_lack_carry, bool)
        and isinstance(clock.reason, str)
    )
    _require(is_counter, "its rate or its width is impossible")
    for extent in clock.extents:
        limits = _EPOCHS, _POSITIONS, range(_POSITIONS.stop), _TIMES
        _require(all(map(_is_in, extent, limits)), "an extent is impossible")
    count = sum(len(stretch.spans) for stretch in clock.stretches)
    _require(count <= MAX_SEGMENTS, f"it has over {MAX_SEGMENTS:,} segments")
    for stretch in clock.stretches:
        _check_stretch(stretch)
    for a, b in pairwise(clock.stretches):
        is_after = (a.epoch, a.first + sum(a.spans)) <= (b.epoch, b.first)
        _require(is_after, "its stretches overlap, or are out of order")


def _check_stretch(stretch: AlignedStretch) -> None:
    """Raise ValueError unless every segment of a stretch could be a history's segment."""
    epoch, first, spans, time_ns, end_ns, bound_ns, statuses = stretch
    _require(_is_in(epoch, _EPOCHS) and _is_in(first, _POSITIONS), "a stretch is impossible")
    _require({*map(len, stretch[2:])} == {len(spans)} - {0}, "a stretch is empty or ragged")
    _require(min(spans) > 0 and max(spans) <= MAX_SPAN, "a span is impossible")
    _require(min(time_ns) in _TIMES and max(end_ns) in _TIMES, "a time is impossible")
    has_rates = all(
        0 <= until_ns - since_ns < span << (64 - RATE_BITS)
        for span, since_ns, until_ns in zip(spans, time_ns, end_ns, strict=True)
    )
    _require(has_rates, "a segment's rate is impossible")
    _require(min(bound_ns) >= 0, "a bound is negative")
    _require(not bytes(statuses).translate(None, _WITH_TIME), "a segment's status has no time")


def _is_in(value: object, limits: range) -> bool:
    """Return whether a value is an int within a range. JSON's floats and booleans are refused."""
    return type(value) is int and value in limits


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


MAGIC = b"PHCALIGN"
VERSION = 1

#: The magic and the version.
_HEADER = struct.Struct("<8sI")
#: The index's length and checksum, and the magic again.
_TRAILER = struct.Struct("<II8s")
#: A pipe can't be read at an offset, so it is read into memory, up to this size.
_MAX_PIPED_BYTES = 2**30
_HINT = "use another copy, or run `phcsyncd align` again"

#: Reads bytes of the file, given a length and an offset, as `os.pread` does. It is
#: `os.pread` on the open file, or a slice of the bytes that a pipe or a pickle gave.
_Read = Callable[[int, int], bytes]


class _BlockLocation(NamedTuple):
    """Where one clock's block is in the file, and the block's CRC-32."""

    offset: int
    length: int
    checksum: int


def write(out: BinaryIO, metadata: AlignmentMetadata, clocks: Iterable[AlignedClock]) -> None:
    """Write an alignment file. It never seeks, and holds only one clock in memory at a time."""
    out.write(_HEADER.pack(MAGIC, VERSION))
    entries = []
    for clock in clocks:
        try:
            block = _encode(clock)
        except ValueError as error:
            raise Error(
                f"the alignment of {printable(clock.name)} can't be written, as {error}; "
                "align a shorter run, or leave that clock's messages out"
            ) from error
        out.write(block)
        entries.append([clock.name, len(block), zlib.crc32(block)])
    flags = {"is_realtime": bool(metadata.is_realtime), "is_assumed": bool(metadata.is_assumed)}
    index = zlib.compress(_to_json(metadata._asdict() | flags | {"clocks": entries}))
    out.write(index + _TRAILER.pack(len(index), zlib.crc32(index), MAGIC))


class AlignmentFile:
    """An open alignment file, from which each clock's block can be read.

    Opening it reads only the index. Its pickle holds all the file's bytes, so the file is not
    needed where it is unpickled.
    """

    def __init__(self, label: str, read: _Read, size: int) -> None:
        #: The file's name in messages.
        self.label, self._read, self._size = label, read, size
        _check_header(label, read(_HEADER.size, 0))
        try:
            self.metadata, self._entries = self._read_index()
        except ValueError as error:
            raise Unavailable(f"{label} is corrupt, as {error}; {_HINT}") from None

    @classmethod
    def open(cls, path: locations.StrPath) -> Self:
        """Open a file or a pipe, or raise `Unavailable`.

        The file is held open, so it may afterwards be moved, replaced or removed.
        """
        label = printable(os.fsdecode(path))
        try:
            with open(os.fspath(path), "rb") as file:
                info = os.fstat(file.fileno())
                if not stat.S_ISREG(info.st_mode):
                    return cls.from_bytes(label, _read_pipe(label, file))
                read = partial(os.pread, fd := os.dup(file.fileno()))
            weakref.finalize(read, os.close, fd)
            return cls(label, read, info.st_size)
        except OSError as error:
            raise Unavailable(
                f"can't read {label}: {error.strerror}; give the --output of `phcsyncd align`"
            ) from None

    @classmethod
    def from_bytes(cls, label: str, data: bytes) -> Self:
        """Open an alignment that is in memory."""
        return cls(label, lambda length, offset: data[offset : offset + length], len(data))

    @property
    def names(self) -> list[str]:
        """The full names of the clocks, in the order of their blocks."""
        return list(self._entries)

    def block(self, name: str) -> bytes:
        """Return a clock's compressed block for `decode_block`, after verifying its checksum."""
        entry = self._entries[name]
        block = self._read(entry.length, entry.offset)
        if zlib.crc32(block) != entry.checksum:
            raise _corrupt_block_error(self.label, name, "its checksum is wrong")
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        # One read gives no more than 2 GB.
        parts = (self._read(2**30, offset) for offset in range(0, self._size, 2**30))
        return type(self).from_bytes, (self.label, b"".join(parts))

    def _read_index(self) -> tuple[AlignmentMetadata, dict[str, _BlockLocation]]:
        """Return the metadata and each block's location, or raise ValueError with the reason."""
        end = self._size - _TRAILER.size
        trailer = self._read(_TRAILER.size, end) if end >= _HEADER.size else b""
        if len(trailer) < _TRAILER.size or not trailer.endswith(MAGIC):
            raise ValueError("it is cut short, or has something after its end")
        length, checksum, _ = _TRAILER.unpack(trailer)
        if length > min(end - _HEADER.size, MAX_TEXT_BYTES):
            raise ValueError("its index's size is impossible")
        index = self._read(length, end - length)
        if zlib.crc32(index) != checksum:
            raise ValueError("its index's checksum is wrong")
        try:
            return _parse_index(_inflate(index, MAX_TEXT_BYTES), end - length)
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError("its index is malformed") from error


def decode_block(label: str, name: str, block: bytes) -> AlignedClock:
    """Return the clock in a block, or raise `Unavailable`. `label` names the file in messages."""
    try:
        return _decode(name, block)
    except ValueError as error:
        raise _corrupt_block_error(label, name, str(error)) from None


def _corrupt_block_error(label: str, name: str, why: str) -> Unavailable:
    """Return the error for one clock's corrupt block."""
    return Unavailable(f"{label} is corrupt at the clock {printable(name)}, as {why}; {_HINT}")


def _read_pipe(label: str, file: BinaryIO) -> bytes:
    """Read all of a pipe. The header is checked first, so that the wrong input fails at once."""
    data = bytearray(file.read(_HEADER.size))
    _check_header(label, bytes(data))
    while part := file.read(2**20):
        data += part
        if len(data) > _MAX_PIPED_BYTES:
            raise Unavailable(f"{label} is a pipe of over 1 GiB; save it, and give the file")
    return bytes(data)


def _check_header(label: str, header: bytes) -> None:
    """Raise `Unavailable` unless a file starts as an alignment of this version does."""
    if not header:
        raise Unavailable(f"{label} is empty; {_HINT}")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        is_history = header.startswith(b"PHCHIST")
        what = "a history, for --history (open_history), and " if is_history else ""
        raise Unavailable(
            f"{label} is {what}not an alignment; give the --output of `phcsyncd align`, "
            "as it was written"
        )
    if len(header) < _HEADER.size:
        raise Unavailable(f"{label} is corrupt, as it is cut short; {_HINT}")
    _, version = _HEADER.unpack(header)
    if version != VERSION:
        raise Unavailable(
            f"{label} is an alignment of version {version}, and this phcsyncd reads version "
            f"{VERSION}; upgrade phcsyncd, or run this one's `phcsyncd align` again"
        )


def _parse_index(
    text: bytes, index_offset: int
) -> tuple[AlignmentMetadata, dict[str, _BlockLocation]]:
    """Return the metadata and each block's location from the index's JSON.

    The blocks must exactly fill the file from the header to `index_offset`.
    """
    fields = json.loads(text)
    metadata = AlignmentMetadata(*(fields[name] for name in AlignmentMetadata._fields))
    entries, offset = {}, _HEADER.size
    for name, length, checksum in fields["clocks"]:
        if type(length) is not int or length <= 0 or name in entries:
            raise TypeError
        entries[name] = _BlockLocation(offset, length, checksum)
        offset += length
    names = [metadata.reference, *entries, *metadata.aliases.values()]
    flags = metadata.is_realtime, metadata.is_assumed
    if {*map(type, names)} != {str} or {*map(type, flags)} != {bool}:
        raise TypeError
    if offset != index_offset:
        raise ValueError("its size is not what its index says")
    return metadata, entries
