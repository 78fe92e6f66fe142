"""One clock of an alignment as a block of a few bytes a segment. See docs/alignment-file.md.

Both ways, what no alignment can hold raises ValueError.
"""

import json
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import add, sub
from typing import Any

from phcsyncd.alignment.contents import AlignedClock, Extent, Stretch
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS
from phcsyncd.status import Status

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
