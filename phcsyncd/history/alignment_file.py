"""An alignment file: a header, a block for each clock, and an index. See docs/alignment-file.md.

What an alignment holds: for each clock, straight lines from its stamps to one axis.

One clock of an alignment as a block of a few bytes a segment. See docs/alignment-file.md.

Both ways, what no alignment can hold raises ValueError.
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


class Stretch(NamedTuple):
    """Segments that adjoin, in one epoch of a counter. Each column has an item a segment."""

    epoch: int
    #: A position: the first stamp, with its wraps counted.
    first: int
    #: Each is from 1 to a segment's MAX_SPAN.
    spans: Sequence[int]
    #: The time at a segment's first position, and at the one after its last.
    time_ns: Sequence[int]
    end_ns: Sequence[int]
    bound_ns: Sequence[int]
    statuses: Sequence[int]


class Extent(NamedTuple):
    """All the positions that a counter is known to have passed in one epoch, aligned or not.

    A stamp from the rest must not pass for the same value in a wrap or boot that was aligned.
    """

    epoch: int
    first: int
    span: int
    #: Roughly when it was at `first`.
    time_ns: int


class AlignedClock(NamedTuple):
    #: HOST/CLOCK, or where there were no histories, as the messages had it.
    name: str
    khz: int
    stamp_bits: int = 64
    wrap_bits: int = 64
    #: Its stamps are times: a PHC's, or a system clock's.
    counts_time: bool = False
    tick_ns: int = 0
    #: By epoch, and then by position. Each lies within an extent.
    stretches: Sequence[Stretch] = ()
    extents: Sequence[Extent] = ()
    #: Why it has no stretches, and the cure.
    reason: str = ""


class Heading(NamedTuple):
    """What holds for all of an alignment."""

    #: The name of the clock that the others were aligned to.
    reference: str
    #: Times are its host's CLOCK_REALTIME, or else its own free counter's nanoseconds.
    is_realtime: bool
    #: A steered clock was used, whose bending has no physical limit, so bounds are assumed.
    is_assumed: bool
    #: Other names for clocks: a host's, where the messages used that.
    aliases: dict[str, str]


#: Of one clock: 38 days, at five a second.
MAX_SEGMENTS = 2**24
#: Of a clock's description, and of the file's index.
MAX_TEXT_BYTES = 2**26
#: The slowest counter whose rate a segment can hold, and the fastest that has one to speak of.
KHZ = range((10**6 >> (64 - RATE_BITS)) + 1, 2**40)

_LENGTH = struct.Struct("<I")
_WORD_BYTES = 8
#: Four columns of words, and the statuses.
_SEGMENT_BYTES = 4 * _WORD_BYTES + 1
_WITH_TIME = bytes(status for status in Status if status.has_time)
_TIMES = range(-(2**63) + 1, 2**63)
_EPOCHS = range(2**32)
_POSITIONS = range(-(2**65), 2**65)
#: Higher levels take several times as long, and save a few parts in a hundred.
_LEVEL = 4


def encode(clock: AlignedClock) -> bytes:
    """All of it but the name."""
    stretches = [
        Stretch(int(each.epoch), int(each.first), *map(_integers, each[2:]))
        for each in clock.stretches
    ]
    about: dict[str, Any] = {
        "khz": int(clock.khz),
        "stamp_bits": int(clock.stamp_bits),
        "wrap_bits": int(clock.wrap_bits),
        "counts_time": bool(clock.counts_time),
        "tick_ns": int(clock.tick_ns),
        "reason": clock.reason,
        "extents": [Extent(*map(int, extent)) for extent in clock.extents],
    }
    _check(AlignedClock(clock.name, stretches=stretches, **about))
    about["stretches"] = [[s.epoch, s.first, s.time_ns[0], len(s.spans)] for s in stretches]
    text = as_text(about)
    parts = [_LENGTH.pack(len(text)) + text]
    for column in (_span_changes, _duration_misses, _jumps, _bound_changes):
        parts += _planes(chain.from_iterable(map(column, stretches)))
    parts += [b"".join(bytes(each.statuses) for each in stretches)]
    packer = zlib.compressobj(_LEVEL)
    # Each part gets a Huffman code of its own.
    packed = [packer.compress(part) + packer.flush(zlib.Z_BLOCK) for part in parts]
    return b"".join(packed) + packer.flush()


def decode(name: str, block: bytes) -> AlignedClock:
    try:
        data = inflate(block, MAX_TEXT_BYTES + MAX_SEGMENTS * _SEGMENT_BYTES)
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        about = json.loads(data[_LENGTH.size : end])
        about["extents"] = [Extent(*extent) for extent in about["extents"]]
        about["stretches"] = list(_stretches(about["stretches"], memoryview(data)[end:]))
        clock = AlignedClock(name, *(about[field] for field in AlignedClock._fields[1:]))
        _check(clock)
    except (ArithmeticError, LookupError, RecursionError, TypeError, struct.error) as error:
        raise ValueError("its fields are not a clock's") from error
    return clock


def as_text(fields: dict[str, Any]) -> bytes:
    text = json.dumps(fields, separators=(",", ":"), sort_keys=True).encode()
    _require(len(text) <= MAX_TEXT_BYTES, f"it takes over {MAX_TEXT_BYTES:,} bytes to describe")
    return text


def inflate(block: bytes, most_bytes: int) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(block, most_bytes + 1)
    except zlib.error as error:
        raise ValueError("it can't be decompressed") from error
    _require(unpacker.eof and not unpacker.unused_data, "its size is impossible")
    return data


def _integers(column: Sequence[int]) -> list[int]:
    """Python's own, as NumPy's would overflow."""
    try:
        return memoryview(column).tolist()  # type: ignore[arg-type]
    except TypeError:
        return list(map(int, column))


def _span_changes(stretch: Stretch) -> Iterable[int]:
    return map(sub, stretch.spans, chain([0], stretch.spans))


def _duration_misses(stretch: Stretch) -> Iterable[int]:
    """How much longer each segment lasts than it would at the rate of the one before."""
    spans, durations = stretch.spans, list(map(sub, stretch.end_ns, stretch.time_ns))
    rows = zip(spans, durations, chain([1], spans), chain([0], durations), strict=False)
    return [ns - span * last_ns // last_span for span, ns, last_span, last_ns in rows]


def _jumps(stretch: Stretch) -> Iterable[int]:
    return map(sub, stretch.time_ns, chain(stretch.time_ns[:1], stretch.end_ns))


def _bound_changes(stretch: Stretch) -> Iterable[int]:
    return map(sub, stretch.bound_ns, chain([0], stretch.bound_ns))


def _planes(values: Iterable[int]) -> list[bytes]:
    """Every value's lowest byte, then every second byte, and so on. The high ones are mostly 0."""
    words = array("Q", [2 * value if value >= 0 else ~(2 * value) for value in values]).tobytes()
    return [words[place::_WORD_BYTES] for place in range(_WORD_BYTES)]


def _values(planes: memoryview) -> list[int]:
    words, count = bytearray(len(planes)), len(planes) // _WORD_BYTES
    for place in range(_WORD_BYTES):
        words[place::_WORD_BYTES] = planes[place * count : (place + 1) * count]
    return [~(word >> 1) if word & 1 else word >> 1 for word in memoryview(words).cast("Q")]


def _stretches(heads: list[list[int]], data: memoryview) -> Iterator[Stretch]:
    counts = [head[-1] for head in heads]
    is_whole = min(counts, default=1) > 0 and sum(counts) * _SEGMENT_BYTES == len(data)
    _require(is_whole, "its count of segments is wrong")
    size = sum(counts) * _WORD_BYTES
    columns = [_values(data[i * size : (i + 1) * size]) for i in range(4)]
    statuses, begin = data[4 * size :], 0
    for epoch, first, first_ns, count in heads:
        rows = slice(begin, begin := begin + count)
        span_changes, misses, jumps, bound_changes = (column[rows] for column in columns)
        spans = array("q", accumulate(span_changes))
        durations = array("q", _durations(spans, misses))
        time_ns = array("q", accumulate(map(add, jumps, chain([first_ns], durations))))
        end_ns = array("q", map(add, time_ns, durations))
        bound_ns = array("q", accumulate(bound_changes))
        yield Stretch(epoch, first, spans, time_ns, end_ns, bound_ns, bytes(statuses[rows]))


def _durations(spans: Sequence[int], misses: Sequence[int]) -> Iterator[int]:
    last_span, duration_ns = 1, 0
    for span, miss in zip(spans, misses, strict=True):
        yield (duration_ns := span * duration_ns // last_span + miss)
        last_span = span


def _check(clock: AlignedClock) -> None:
    is_counter = (
        _is_in(clock.khz, KHZ)
        and _is_in(clock.stamp_bits, range(1, 65))
        and _is_in(clock.wrap_bits, range(1, clock.stamp_bits + 1))
        and _is_in(clock.tick_ns, range(2**63))
        and isinstance(clock.counts_time, bool)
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


def _check_stretch(stretch: Stretch) -> None:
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
    return type(value) is int and value in limits


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


MAGIC = b"PHCALIGN"
VERSION = 1

_HEADER = struct.Struct("<8sI")
#: The index's length and checksum, and the magic again.
_TRAILER = struct.Struct("<II8s")
#: A pipe is read whole.
_MAX_PIPED_BYTES = 2**30
_CURE = "use another copy, or run `phcsyncd align` again"

#: Takes a length and an offset.
_Read = Callable[[int, int], bytes]


class _Entry(NamedTuple):
    offset: int
    length: int
    checksum: int


def write(out: BinaryIO, heading: Heading, clocks: Iterable[AlignedClock]) -> None:
    """It never seeks, and holds one clock at a time."""
    out.write(_HEADER.pack(MAGIC, VERSION))
    entries = []
    for clock in clocks:
        try:
            block = encode(clock)
        except ValueError as error:
            raise Error(
                f"the alignment of {printable(clock.name)} can't be written, as {error}; "
                "align a shorter run, or leave that clock's messages out"
            ) from error
        out.write(block)
        entries.append([clock.name, len(block), zlib.crc32(block)])
    flags = {"is_realtime": bool(heading.is_realtime), "is_assumed": bool(heading.is_assumed)}
    index = zlib.compress(as_text(heading._asdict() | flags | {"clocks": entries}))
    out.write(index + _TRAILER.pack(len(index), zlib.crc32(index), MAGIC))


class AlignmentFile:
    """Opening one reads only its index. Its pickle holds all of its bytes."""

    def __init__(self, label: str, read: _Read, size: int) -> None:
        #: What messages call it.
        self.label, self._read, self._size = label, read, size
        _check_header(label, read(_HEADER.size, 0))
        try:
            self.heading, self._entries = self._index()
        except ValueError as error:
            raise Unavailable(f"{label} is damaged, as {error}; {_CURE}") from None

    @classmethod
    def open(cls, path: locations.StrPath) -> Self:
        """The file is held open, so it may then be moved, replaced or removed."""
        label = printable(os.fsdecode(path))
        try:
            with open(os.fspath(path), "rb") as file:
                about = os.fstat(file.fileno())
                if not stat.S_ISREG(about.st_mode):
                    return cls.of_bytes(label, _piped(label, file))
                read = partial(os.pread, fd := os.dup(file.fileno()))
            weakref.finalize(read, os.close, fd)
            return cls(label, read, about.st_size)
        except OSError as error:
            raise Unavailable(
                f"can't read {label}: {error.strerror}; give the --output of `phcsyncd align`"
            ) from None

    @classmethod
    def of_bytes(cls, label: str, data: bytes) -> Self:
        return cls(label, lambda length, offset: data[offset : offset + length], len(data))

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def block(self, name: str) -> bytes:
        """What `clock_in` takes."""
        entry = self._entries[name]
        block = self._read(entry.length, entry.offset)
        if zlib.crc32(block) != entry.checksum:
            raise _damaged(self.label, name, "its checksum is wrong")
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        # One read gives no more than 2 GB.
        parts = (self._read(2**30, offset) for offset in range(0, self._size, 2**30))
        return type(self).of_bytes, (self.label, b"".join(parts))

    def _index(self) -> tuple[Heading, dict[str, _Entry]]:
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
            return _parse_index(inflate(index, MAX_TEXT_BYTES), end - length)
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError("its index is not one") from error


def clock_in(label: str, name: str, block: bytes) -> AlignedClock:
    try:
        return decode(name, block)
    except ValueError as error:
        raise _damaged(label, name, str(error)) from None


def _damaged(label: str, name: str, why: str) -> Unavailable:
    return Unavailable(f"{label} is damaged at the clock {printable(name)}, as {why}; {_CURE}")


def _piped(label: str, file: BinaryIO) -> bytes:
    data = bytearray(file.read(_HEADER.size))
    _check_header(label, bytes(data))
    while part := file.read(2**20):
        data += part
        if len(data) > _MAX_PIPED_BYTES:
            raise Unavailable(f"{label} is a pipe of over 1 GiB; save it, and give the file")
    return bytes(data)


def _check_header(label: str, header: bytes) -> None:
    if not header:
        raise Unavailable(f"{label} is empty; {_CURE}")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        is_history = header.startswith(b"PHCHIST")
        what = "a history, for --history (open_history), and " if is_history else ""
        raise Unavailable(
            f"{label} is {what}not an alignment; give the --output of `phcsyncd align`, "
            "as it was written"
        )
    if len(header) < _HEADER.size:
        raise Unavailable(f"{label} is damaged, as it is cut short; {_CURE}")
    _, version = _HEADER.unpack(header)
    if version != VERSION:
        raise Unavailable(
            f"{label} is an alignment of version {version}, and this phcsyncd reads version "
            f"{VERSION}; upgrade phcsyncd, or run this one's `phcsyncd align` again"
        )


def _parse_index(text: bytes, index_offset: int) -> tuple[Heading, dict[str, _Entry]]:
    fields = json.loads(text)
    heading = Heading(*(fields[name] for name in Heading._fields))
    entries, offset = {}, _HEADER.size
    for name, length, checksum in fields["clocks"]:
        if type(length) is not int or length <= 0 or name in entries:
            raise TypeError
        entries[name] = _Entry(offset, length, checksum)
        offset += length
    names = [heading.reference, *entries, *heading.aliases.values()]
    flags = heading.is_realtime, heading.is_assumed
    if {*map(type, names)} != {str} or {*map(type, flags)} != {bool}:
        raise TypeError
    if offset != index_offset:
        raise ValueError("its size is not what its index says")
    return heading, entries
