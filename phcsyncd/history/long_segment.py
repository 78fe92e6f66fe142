"""The long segments that a thinned day consists of, and how any stored segment is packed."""

import struct

from phcsyncd.model.segment import RATE_BITS, U64, Segment, pack_segment, unpack_segment

#: A segment's status lies here; other kinds of record have a number that no status takes.
KIND_OFFSET = 40
#: A long segment's kind is its status plus this. 1.1.0 takes no such kind for a segment.
LONG_KIND = 0x90
#: Over this many counts, the rounding of a rate adds up to less than a nanosecond.
MAX_LONG_SPAN = 2**RATE_BITS - 1

#: The layout is a segment's, but the top 16 bits of the bound's word extend the span.
_LONG = struct.Struct("<QqQQIIB?hi")
#: The other 48 are a mantissa of this many bits and a shift, so a bound is exact up to 73 minutes.
_MANTISSA_BITS, _BOUND_BITS = 42, 48


class LongSegment(Segment):
    """A line that replaces one or more segments of a thinned day. Its span may exceed 32 bits."""

    __slots__ = ()


def pack_stored(segment: Segment) -> bytes:
    """Pack a segment of either type as the body of its record. A huge bound is rounded up."""
    if not isinstance(segment, LongSegment):
        return pack_segment(segment)
    first, time_ns, rate, bound_ns, span, epoch, status, *tags = segment
    shift = 0
    while (mantissa := -(-bound_ns >> shift)) >> _MANTISSA_BITS:
        shift += 1
    word = mantissa | shift << _MANTISSA_BITS | span >> 32 << _BOUND_BITS
    kind = LONG_KIND + status
    return _LONG.pack(first & U64, time_ns, rate, word, span % 2**32, epoch, kind, *tags)


def unpack_stored(record: bytes | memoryview) -> Segment:
    if record[KIND_OFFSET] < LONG_KIND:
        return unpack_segment(record)
    first, time_ns, rate, word, span, epoch, kind, *tags = _LONG.unpack_from(record)
    shift, mantissa = divmod(word % 2**_BOUND_BITS, 2**_MANTISSA_BITS)
    span |= word >> _BOUND_BITS << 32
    bound_ns = min(mantissa << shift, 2**63 - 1)
    return LongSegment(first, time_ns, rate, bound_ns, span, epoch, kind - LONG_KIND, *tags)


def time_at(segment: Segment, offset: int) -> int:
    """Return the time on a segment's line, `offset` counts after its first."""
    return segment.time_ns + (offset * segment.rate >> RATE_BITS)


def cut(segment: Segment, start: int, stop: int) -> Segment:
    """Return the part of a segment between two offsets, either of which may lie outside it."""
    start, stop = max(start, 0), min(stop, segment.span)
    return segment._replace(
        first=(segment.first + start) & U64,
        time_ns=time_at(segment, start),
        bound_ns=segment.bound_ns + (start > 0),  # the new start's time was rounded down
        span=stop - start,
    )


def is_part_of(part: Segment, whole: Segment) -> bool:
    """Return whether `part` is `whole`, or was cut from it."""
    offset = (part.first - whole.first) & U64
    return (
        offset + part.span <= whole.span
        and (part.epoch, part.rate) == (whole.epoch, whole.rate)
        and part.time_ns == time_at(whole, offset)
    )
