"""A history's records: 56 bytes each, with a checksum of its own. See docs/history.md.

The long segments that a thinned day consists of, and how any stored segment is packed.
"""

import functools
import json
import struct
import zlib
from typing import NamedTuple

from phcsyncd.locations import fits_host
from phcsyncd.model.segment import RATE_BITS, SEGMENT, U64, Segment, pack_segment, unpack_segment
from phcsyncd.status import Status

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


MAGIC = b"PHCHIST\0"
VERSION = 1
#: A file with long segments has this version, so that a reader which would miss them refuses it.
THINNED_VERSION = 2
#: Day files and exports have the first suffix, and a year's thinned days the second.
SUFFIXES = SUFFIX, THINNED_SUFFIX = ".phch", ".phct"

RECORD_BYTES = 56
DESCRIPTION_KIND, HEADER_KIND, TRAILER_KIND = 0x80, 0x81, 0x82
#: These bring the UTC history along in an export.
MARK_KIND, CARRIER_KIND = 0x83, 0x84

HEADER = struct.Struct("<8sI28xB7x")
TRAILER = struct.Struct("<Q32xB7x")
DESCRIPTION_PART = struct.Struct("<40sBBB5x")
U32 = struct.Struct("<I")
#: The description is written twice, so that no one record's loss costs the run.
DESCRIPTION_COPIES = 2


class Description(NamedTuple):
    """Whose segments a run holds. A run that has lost it has the defaults, and perhaps a name."""

    clock: str = ""
    identity: str = ""
    source: str = ""
    boot_id: str = ""
    khz: int = 0
    stamp_bits: int = 64
    wrap_bits: int = 64
    is_phc: bool = False
    #: The longest that the counter showed one value, or 0 if unknown. It is measured, so it tells
    #: nothing of whose the run is.
    tick_ns: int = 0
    #: "" in all that 1.0.0 wrote. A History puts in the name that the host has now.
    host: str = ""
    #: The Ethernet addresses of the clock's ports, as `sources/addresses.py` writes them, or "" if
    #: they are unknown. They can be changed, so they too tell nothing of whose the run is.
    addresses: str = ""

    def is_alike(self, other: "Description") -> bool:
        return self._replace(tick_ns=other.tick_ns, addresses=other.addresses) == other

    @property
    def is_lost(self) -> bool:
        return not self.khz


class Notes(NamedTuple):
    """What an export adds to a description, so that a part says no less than the whole did."""

    #: Tells apart the sources of an export that was made from several.
    origin: int = 0
    #: What the export holds of this clock, by which a damaged one knows what it lacks.
    epochs: int = 0
    since_ns: int = 0
    until_ns: int = 0
    #: The fields of the run's two Losses.
    lost_before_ns: int = 0
    lost_before: int = 0
    lost_after_ns: int = 0
    lost_after: int = 0
    #: The clock's next TaiSetting, or else its last, which may lie outside the export's span.
    tai_since_ns: int = 0
    tai_offset_s: int = 0
    #: What the host was called when the run was recorded, if it has been renamed since.
    former_host: str = ""
    #: The ends of the clock's epochs that lie outside the export, in whole or in part.
    other_epochs: str = ""


NO_NOTES = Notes()
#: The keys that are left out when they are 0 or "".
_OPTIONAL = {"tick_ns": 0, "host": "", "addresses": "", **NO_NOTES._asdict()}


def encode_description(description: Description, notes: Notes) -> bytes:
    fields = description._asdict() | notes._asdict()
    written = {key: value for key, value in fields.items() if value or key not in _OPTIONAL}
    return json.dumps(written, separators=(",", ":")).encode()


# Most runs of a history have the same one.
@functools.lru_cache(64)
def decode_description(text: bytes) -> tuple[Description, Notes] | None:
    try:
        fields = _OPTIONAL | json.loads(text)
        description = Description(*(fields[name] for name in Description._fields))
        notes = Notes(*(fields[name] for name in Notes._fields))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    values, defaults = (*description, *notes), (*Description(), *NO_NOTES)
    is_valid = (
        all(type(a) is type(b) for a, b in zip(values, defaults, strict=True))
        and 0 < description.wrap_bits <= description.stamp_bits <= 64
        and 0 <= description.tick_ns < 2**63
        and all(abs(number) < 2**63 for number in notes if isinstance(number, int))
        and all(map(fits_host, filter(None, (description.host, notes.former_host))))
    )
    if not is_valid:
        return None
    # An export of several hosts may have HOST/CLOCK, to keep their clocks apart for 1.0.0.
    return description._replace(clock=description.clock.removeprefix(f"{description.host}/")), notes


def seal(body: bytes | memoryview, run_start: int) -> bytes:
    data = bytes(body) + U32.pack(run_start)
    return data + U32.pack(zlib.crc32(data))


def is_sound(record: bytes | memoryview) -> bool:
    return len(record) == RECORD_BYTES and U32.pack(zlib.crc32(record[:-4])) == record[-4:]


def is_segment_kind(kind: int) -> bool:
    return kind < DESCRIPTION_KIND or LONG_KIND < kind <= LONG_KIND + Status.STEPPED


def is_segment(record: bytes | memoryview) -> bool:
    return is_sound(record) and is_segment_kind(record[KIND_OFFSET])


def run_start_of(record: bytes | memoryview) -> int:
    return int.from_bytes(record[SEGMENT.size : SEGMENT.size + U32.size], "little")


def trailer(number: int) -> bytes:
    """An export's last record. Its number is its place, unless something was joined on before."""
    return seal(TRAILER.pack(number, TRAILER_KIND), 0)


class Encoder:
    """Turns runs into the bytes that follow a file's first `count` records."""

    def __init__(self, count: int = 0, run_start: int = 0, has_thinned: bool = False) -> None:
        """Give `run_start` to go on with the run that those records end in."""
        self.count, self._run_start = count, run_start
        self._version = THINNED_VERSION if has_thinned else VERSION

    def begin_run(self, description: Description, notes: Notes = NO_NOTES) -> bytes:
        header = self._header()
        text = encode_description(description, notes)
        pieces = [text[at : at + 40] for at in range(0, len(text), 40)]
        parts = [
            DESCRIPTION_PART.pack(p, DESCRIPTION_KIND, i, len(pieces)) for i, p in enumerate(pieces)
        ]
        self._run_start = self.count = self.count + len(header) + DESCRIPTION_COPIES * len(parts)
        return b"".join(
            header + DESCRIPTION_COPIES * [seal(part, self._run_start) for part in parts]
        )

    def segment(self, segment: Segment) -> bytes:
        self.count += 1
        return seal(pack_stored(segment), self._run_start)

    def trailer(self) -> bytes:
        return trailer(self.count)

    def numbered(self, bodies: list[bytes]) -> bytes:
        """Records that are in no run have their own number in its place."""
        header = self._header()
        first = self.count + len(header)
        self.count = first + len(bodies)
        return b"".join([*header, *map(seal, bodies, range(first, self.count))])

    def _header(self) -> list[bytes]:
        return [] if self.count else [seal(HEADER.pack(MAGIC, self._version, HEADER_KIND), 0)]
