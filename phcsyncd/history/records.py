"""The record format of the clocks' history, and the writer of a clock's day files.

Day files, thinned files and exports all consist of 56-byte records. Each record has a 48-byte body,
the number of the first segment record of its run, and a CRC-32, so corruption costs only the
records that it touches. A run is a JSON description of the clock, followed by consecutive segments
of one epoch. A thinned day has long segments, which have a wider span field than ordinary ones.
docs/history.md specifies the format.
"""

import functools
import json
import os
import struct
import zlib
from typing import NamedTuple

from phcsyncd.history.day_log import DayLog, day_file_name, history_dir
from phcsyncd.locations import is_valid_host_name
from phcsyncd.model.segment import (
    RATE_BITS,
    SEGMENT,
    U64,
    Segment,
    continues,
    pack_segment,
    unpack_segment,
)
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY

MAGIC = b"PHCHIST\0"
VERSION = 1
#: A file with long segments has this version, so that a reader which would miss them refuses it.
THINNED_VERSION = 2
#: Day files and exports have the first suffix, and a year's thinned days the second.
SUFFIXES = SUFFIX, THINNED_SUFFIX = ".phch", ".phct"

RECORD_BYTES = 56
DESCRIPTION_KIND, HEADER_KIND, TRAILER_KIND = 0x80, 0x81, 0x82
#: The kinds that hold UTC periods in an export: section markers and container records.
MARKER_KIND, CONTAINER_KIND = 0x83, 0x84

#: The offset of a record's kind. In a segment this byte is the status, so the other kinds are
#: numbers that no status has.
KIND_OFFSET = 40
#: A long segment's kind is its status plus this.
LONG_KIND = 0x90

#: A file's first record: the magic, the version and the kind.
HEADER = struct.Struct("<8sI28xB7x")
#: The last record of an export or a thinned file: its own number, and the kind.
TRAILER = struct.Struct("<Q32xB7x")
#: A piece of a description: 40 bytes of text, the kind, its index and the number of pieces.
DESCRIPTION_PART = struct.Struct("<40sBBB5x")
U32 = struct.Struct("<I")
#: A description is written twice, so that a run is still usable after any one record is lost.
DESCRIPTION_COPIES = 2
#: The most counts in a long segment. Over this many, the rounding of the rate adds up to less than
#: a nanosecond.
MAX_LONG_SPAN = 2**RATE_BITS - 1

#: A long segment has an ordinary one's layout, but the top 16 bits of the bound's word extend the
#: span.
_LONG = struct.Struct("<QqQQIIB?hi")
#: The other 48 bits hold the bound as a mantissa and a shift, so a bound is exact up to 73 minutes.
_MANTISSA_BITS, _BOUND_BITS = 42, 48


class LongSegment(Segment):
    """A line that replaces one or more segments of a thinned day. Its span may exceed 32 bits."""

    __slots__ = ()


def pack_stored(segment: Segment) -> bytes:
    """Return the record body of an ordinary or a long segment. A huge bound is rounded up."""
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
    """Return the ordinary or long segment in a record, without checking its checksum."""
    if record[KIND_OFFSET] < LONG_KIND:
        return unpack_segment(record)
    first, time_ns, rate, word, span, epoch, kind, *tags = _LONG.unpack_from(record)
    shift, mantissa = divmod(word % 2**_BOUND_BITS, 2**_MANTISSA_BITS)
    span |= word >> _BOUND_BITS << 32
    bound_ns = min(mantissa << shift, 2**63 - 1)
    return LongSegment(first, time_ns, rate, bound_ns, span, epoch, kind - LONG_KIND, *tags)


def time_at(segment: Segment, offset: int) -> int:
    """Return the time on a segment's line, `offset` counts after the segment begins."""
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


class Description(NamedTuple):
    """Identifies the clock that a run's segments belong to.

    A run whose description is lost has the defaults, and perhaps a clock name taken from its
    folder.
    """

    clock: str = ""
    identity: str = ""
    source: str = ""
    boot_id: str = ""
    khz: int = 0
    stamp_bits: int = 64
    wrap_bits: int = 64
    is_phc: bool = False
    #: The longest that the counter showed one value, or 0 if unknown. It is measured and so may
    #: vary, and it plays no part in identifying the clock.
    tick_ns: int = 0
    #: The host's name, which is "" in files from 1.0.0. A History replaces it with the host's
    #: current name.
    host: str = ""
    #: The Ethernet addresses of the clock's ports, in the form that `sources/addresses.py` writes,
    #: or "" if unknown. They can be changed, so they too play no part in identifying the clock.
    addresses: str = ""
    #: The name under which the clock's timeline began, if it has moved to `clock` since.
    first_clock: str = ""
    #: Whether a stamp whose low 16 bits are zero may be 65,536 counts early, as on mlx4.
    may_lack_carry: bool = False

    @property
    def timeline(self) -> str:
        """A name that is the same for all runs from one timeline, however often it was renamed."""
        return self.first_clock or self.clock

    def is_alike(self, other: "Description") -> bool:
        """Return whether the descriptions are equal apart from the tick and the addresses."""
        return self._replace(tick_ns=other.tick_ns, addresses=other.addresses) == other

    @property
    def is_lost(self) -> bool:
        """Whether this is the placeholder for a description that could not be read."""
        return not self.khz


class Notes(NamedTuple):
    """The keys that an export adds to a description.

    They record what the whole history showed about the time around the exported span, so that the
    export refuses the same stamps as the history would.
    """

    #: Numbers the sources of an export that was made from several.
    origin: int = 0
    #: How many epochs of this clock the export holds, and their first and last time. A reader of a
    #: corrupt export works out from these what is missing.
    epochs: int = 0
    since_ns: int = 0
    until_ns: int = 0
    #: The reach and the kind of the `Loss` before the run, and of the one after it.
    lost_before_ns: int = 0
    lost_before: int = 0
    lost_after_ns: int = 0
    lost_after: int = 0
    #: The clock's next TAI setting, or else its last. It may lie outside the export's span.
    tai_since_ns: int = 0
    tai_offset_s: int = 0
    #: What the host was called when the run was recorded, if it has been renamed since.
    former_host: str = ""
    #: The ends of the clock's epochs that lie outside the export, in whole or in part.
    other_epochs: str = ""


NO_NOTES = Notes()
#: The keys that are left out when they are 0 or "".
_OPTIONAL = {
    "tick_ns": 0,
    "host": "",
    "addresses": "",
    "first_clock": "",
    "may_lack_carry": False,
    **NO_NOTES._asdict(),
}


def implies_mlx4(source: str, stamp_bits: int) -> bool:
    """Return whether a clock's source and width show that it is an mlx4's cycle counter.

    This serves where the driver is not on record, as in a history from 1.1.0. The `verbs` source
    can read only mlx4, whose stamps have 48 bits, and mlx5, whose stamps are wider.
    """
    return (source, stamp_bits) == ("verbs", 48)


def encode_description(description: Description, notes: Notes) -> bytes:
    """Return the JSON text of a description and its notes, without unset optional keys."""
    fields = description._asdict() | notes._asdict()
    # Thinning requires that a description from an earlier release encodes to the same text.
    fields["may_lack_carry"] &= not implies_mlx4(description.source, description.stamp_bits)
    written = {key: value for key, value in fields.items() if value or key not in _OPTIONAL}
    return json.dumps(written, separators=(",", ":")).encode()


# Most runs of a history have the same description, so decoding is cached.
@functools.lru_cache(64)
def decode_description(text: bytes) -> tuple[Description, Notes] | None:
    """Return the description and notes in a JSON text, or None if the text is invalid."""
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
        and all(map(is_valid_host_name, filter(None, (description.host, notes.former_host))))
    )
    if not is_valid:
        return None
    if implies_mlx4(description.source, description.stamp_bits):
        description = description._replace(may_lack_carry=True)
    # Where several hosts had a clock of one name, an export from 1.1.0 has HOST/CLOCK here.
    return description._replace(clock=description.clock.removeprefix(f"{description.host}/")), notes


def with_checksum(body: bytes | memoryview, run_start: int) -> bytes:
    """Return a whole record: the body, the number of its run's first segment, and the CRC-32."""
    data = bytes(body) + U32.pack(run_start)
    return data + U32.pack(zlib.crc32(data))


def is_valid_record(record: bytes | memoryview) -> bool:
    """Return whether a record is complete and its checksum is right."""
    return len(record) == RECORD_BYTES and U32.pack(zlib.crc32(record[:-4])) == record[-4:]


def is_segment_kind(kind: int) -> bool:
    return kind < DESCRIPTION_KIND or LONG_KIND < kind <= LONG_KIND + Status.STEPPED


def is_segment(record: bytes | memoryview) -> bool:
    """Return whether a record is valid and holds a segment."""
    return is_valid_record(record) and is_segment_kind(record[KIND_OFFSET])


def run_start_of(record: bytes | memoryview) -> int:
    """Return the record number, within its file, of the first segment of a record's run."""
    return int.from_bytes(record[SEGMENT.size : SEGMENT.size + U32.size], "little")


def trailer(number: int) -> bytes:
    """Return the last record of an export or a thinned file.

    `number` is the record's position in the file. If a reader finds it at another position, several
    files were concatenated.
    """
    return with_checksum(TRAILER.pack(number, TRAILER_KIND), 0)


class Encoder:
    """Encodes runs as the bytes that follow a file's first `count` records."""

    def __init__(self, count: int = 0, run_start: int = 0, has_thinned: bool = False) -> None:
        """Pass `run_start` to continue the run that the existing records end in."""
        self.count, self._run_start = count, run_start
        self._version = THINNED_VERSION if has_thinned else VERSION

    def begin_run(self, description: Description, notes: Notes = NO_NOTES) -> bytes:
        """Return both copies of a new run's description, after the header if the file is empty."""
        header = self._header()
        text = encode_description(description, notes)
        pieces = [text[at : at + 40] for at in range(0, len(text), 40)]
        parts = [
            DESCRIPTION_PART.pack(p, DESCRIPTION_KIND, i, len(pieces)) for i, p in enumerate(pieces)
        ]
        self._run_start = self.count = self.count + len(header) + DESCRIPTION_COPIES * len(parts)
        return b"".join(
            header + DESCRIPTION_COPIES * [with_checksum(part, self._run_start) for part in parts]
        )

    def segment(self, segment: Segment) -> bytes:
        """Return the record of the current run's next segment."""
        self.count += 1
        return with_checksum(pack_stored(segment), self._run_start)

    def trailer(self) -> bytes:
        return trailer(self.count)

    def numbered(self, bodies: list[bytes]) -> bytes:
        """Return records that belong to no run. Each has its own number in place of a run's."""
        header = self._header()
        first = self.count + len(header)
        self.count = first + len(bodies)
        return b"".join([*header, *map(with_checksum, bodies, range(first, self.count))])

    def _header(self) -> list[bytes]:
        return (
            [] if self.count else [with_checksum(HEADER.pack(MAGIC, self._version, HEADER_KIND), 0)]
        )


@functools.lru_cache(8)
def file_name(day: int) -> str:
    return day_file_name(day, SUFFIX)


class SegmentWriter(DayLog[Segment]):
    """Appends one clock's segments to its day log.

    An append raises OSError if another process has changed the open file. The segments that the
    file has lost must then be written again, so after any OSError the caller closes this writer
    and makes another.
    """

    def __init__(self, state_dir: str, description: Description) -> None:
        super().__init__(os.path.join(history_dir(state_dir), description.clock), RECORD_BYTES)
        os.makedirs(self.folder, exist_ok=True)
        self._description = description
        self._encoder = Encoder()
        #: The last segment of the open run, or None if the next segment must begin a run.
        self._last: Segment | None = None
        #: The tick in the open run's description.
        self._run_tick_ns = 0

    def set_tick(self, tick_ns: int) -> None:
        """Set the tick of later segments. A longer tick than the open run states ends that run."""
        if tick_ns != self._description.tick_ns:
            self._description = self._description._replace(tick_ns=tick_ns)
        if tick_ns > self._run_tick_ns:
            self._last = None

    def append(self, segments: list[Segment]) -> None:
        """Append each segment to the file of the day on which it begins."""
        self._append_items(segments)

    def close(self) -> None:
        self._close_file()

    def _file_for(self, item: Segment) -> tuple[int, str]:
        return item.time_ns // NS_PER_DAY, SUFFIX

    def _restart_encoder(self, record_count: int) -> None:
        self._encoder, self._last = Encoder(record_count), None

    def _encode(self, item: Segment) -> bytes:
        """Return a segment's record, after a description if the segment begins a new run."""
        last, self._last = self._last, item
        if last and continues(last, item, self._description.is_phc):
            return self._encoder.segment(item)
        self._run_tick_ns = self._description.tick_ns
        return self._encoder.begin_run(self._description) + self._encoder.segment(item)
