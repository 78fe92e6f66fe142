"""The record format of the UTC history, in its own files and inside an export.

The UTC history is a series of periods, each with the worst bound between the system clock and UTC
during one interval of a boot. A period is a 72-byte record with its own CRC-32. What many periods
share (the boot, the host and the synchronisation status) is stored once as a JSON label, which each
period refers to by a key. `find_blocks` recovers the valid periods from bytes that may be corrupt.

An export consists of the clocks' 56-byte records. There, the same bytes as in a UTC file are the
payload of container records. The containers are grouped into sections, with a marker record at each
end that lets a reader skip the section. docs/history.md specifies both layouts.
"""

import collections
import functools
import itertools
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from phcsyncd import native
from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.records import CONTAINER_KIND, MARKER_KIND, U32, Encoder
from phcsyncd.history.runs import Warn, changed_file_message, corruption_message
from phcsyncd.locations import is_valid_host_name
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import NO_SOURCE, SyncState, SyncStatus, UtcTerms

MAGIC = b"PHCUTC\0"
VERSION = 1
SUFFIX = ".phcu"

RECORD_BYTES = 72
#: The offset of a record's kind. In a period this is the top byte of the length, which is never
#: negative, so the other kinds are 0x80 and above.
KIND_OFFSET = 7
LABEL_KIND, HEADER_KIND = 0x80, 0x81

#: A header: the magic, the kind and the version. Like the next two, it excludes the CRC-32.
HEADER = struct.Struct("<7sBI56x")
#: A piece of a label: its index, the number of pieces, the kind, the text and the key.
LABEL_PART = struct.Struct("<BB5xB56sI")
_PART_TEXT_BYTES = 56
#: A period. `FIELDS` names its members.
PERIOD = struct.Struct("<5q6II")
#: A period's record, for `numpy.dtype`. `expand_term` turns a stored term into nanoseconds.
FIELDS = [
    *((name, "<i8") for name in ("length_ns", "raw_ns", "since_ns", "until_ns", "bound_ns")),
    *((name, "<u4") for name in (*UtcTerms._fields, "key", "checksum")),
]
#: A term is stored as a mantissa of this many bits and a shift, so it is exact up to 67 ms.
_TERM_BITS = 26


class UtcLabel(NamedTuple):
    """What many periods have in common. A period refers to its label by `key`."""

    boot_id: str
    sync_status: SyncStatus
    is_watched: bool
    #: The JSON as it is stored, including any keys that a later release has added.
    text: bytes
    host: str = ""

    @property
    def key(self) -> int:
        return zlib.crc32(self.text)

    def with_host(self, host: str) -> "UtcLabel":
        """Return this label with another host's name, and so with another key."""
        if host == self.host:
            return self
        fields = json.loads(self.text) | {"host": host}
        return self._replace(text=_encode(fields), host=host)

    def pack(self) -> bytes:
        """Return the records that store this label."""
        size = _PART_TEXT_BYTES
        texts = [self.text[at : at + size] for at in range(0, len(self.text), size)]
        return b"".join(
            with_utc_checksum(LABEL_PART.pack(index, len(texts), LABEL_KIND, text, self.key))
            for index, text in enumerate(texts)
        )


def label_of(period: UtcPeriod, host: str = "") -> UtcLabel:
    """Return the label for a period that is recorded on a host."""
    return _label(period.boot_id, period.sync_status, period.is_watched, host)


# The daemon needs the same label every second.
@functools.lru_cache(64)
def _label(boot_id: str, sync_status: SyncStatus, is_watched: bool, host: str) -> UtcLabel:
    fields = {"boot_id": boot_id, **sync_status._asdict(), "watched": is_watched}
    return UtcLabel(boot_id, sync_status, is_watched, _encode(fields)).with_host(host)


def _encode(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


@functools.lru_cache(64)
def decode_label(text: bytes) -> UtcLabel | None:
    """Return the label in a JSON text, or None if the text is invalid."""
    try:
        fields = json.loads(text)
        values = [fields[name] for name in ("boot_id", *SyncStatus._fields, "watched")]
        if list(map(type, values)) != [str, str, int, str, int, bool]:
            return None
        boot_id, source, state, reference, stratum, is_watched = values
        sync_status, host = (
            SyncStatus(source, SyncState(state), reference, stratum),
            fields.get("host", ""),
        )
        is_valid_host = isinstance(host, str) and (not host or is_valid_host_name(host))
        return UtcLabel(boot_id, sync_status, is_watched, text, host) if is_valid_host else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def with_utc_checksum(body: bytes) -> bytes:
    """Return a whole record: the body and its CRC-32."""
    return body + U32.pack(zlib.crc32(body))


def header() -> bytes:
    return with_utc_checksum(HEADER.pack(MAGIC, HEADER_KIND, VERSION))


def _compress_term(term_ns: int) -> int:
    """Return a term as a mantissa and a shift in 32 bits, rounded up."""
    shift = max(term_ns.bit_length() - _TERM_BITS, 0)
    number = -(-term_ns >> shift)
    if number >> _TERM_BITS:  # rounding up carried
        number, shift = number >> 1, shift + 1
    return shift << _TERM_BITS | number


def expand_term(term: int) -> int:
    """Return the nanoseconds of a stored term."""
    return min(term % 2**_TERM_BITS << (term >> _TERM_BITS), NO_BOUND)


def pack_period(period: UtcPeriod, key: int) -> bytes:
    """Return the record of a period whose label has this key."""
    if min(period.length_ns, period.bound_ns, *period.terms) < 0:
        raise ValueError(f"a length, bound or term is negative in {period}")
    terms = [_compress_term(min(term_ns, NO_BOUND)) for term_ns in period.terms]
    # Rounding raises the terms, so the bound is raised too and stays no less than their sum.
    rounding_ns = max(sum(map(expand_term, terms)) - sum(period.terms), 0)
    bound_ns = min(period.bound_ns + rounding_ns, NO_BOUND)
    times = period.length_ns, period.raw_ns, period.since_ns, period.until_ns
    return with_utc_checksum(PERIOD.pack(*times, bound_ns, *terms, key))


_FIELD_NAMES = [name for name, _ in FIELDS]
#: The position of the label's key in a period's record, in 32-bit words.
_KEY_WORD = PERIOD.size // 4 - 1


class PeriodBlock(NamedTuple):
    """Valid periods of one boot, each beginning where the last ends in CLOCK_MONOTONIC_RAW.

    The periods stay packed, because a day has thousands of them and most callers need only a
    column.
    """

    boot_id: str
    #: The periods' records, of which there is at least one. They suit `numpy.frombuffer(records,
    #: FIELDS)`.
    records: bytes
    #: The labels by their keys. There may be more than these periods use.
    labels: Mapping[int, UtcLabel]

    @property
    def length(self) -> int:
        return len(self.records) // RECORD_BYTES

    def column(self, name: str) -> memoryview:
        """Return a view of one 64-bit field of every period: a time, the length or the bound."""
        return memoryview(self.records).cast("q")[_FIELD_NAMES.index(name) :: RECORD_BYTES // 8]

    def extra_terms(self) -> memoryview:
        """Return a view of every period's `extra` term, as it is stored."""
        return memoryview(self.records).cast("I")[_KEY_WORD - 1 :: RECORD_BYTES // 4]

    def raw_ends_ns(self) -> tuple[int, int]:
        """Return CLOCK_MONOTONIC_RAW at the start of the first period and the end of the last."""
        starts_ns = self.column("raw_ns")
        return starts_ns[0], starts_ns[-1] + self.column("length_ns")[-1]

    def label_keys(self) -> memoryview:
        return _keys(self.records)

    def cut(self, start: int, stop: int) -> "PeriodBlock":
        return self._replace(records=self.records[start * RECORD_BYTES : stop * RECORD_BYTES])

    def with_host(self, host: str) -> "PeriodBlock":
        """Return these periods under another host's name.

        A label's key depends on its text, so each record gets a new key and a new checksum.
        """
        labels = {key: self.labels[key].with_host(host) for key in set(self.label_keys())}
        if all(label is self.labels[key] for key, label in labels.items()):
            return self
        keys = {key: U32.pack(label.key) for key, label in labels.items()}
        records = b"".join(
            with_utc_checksum(self.records[at : at + _KEY_WORD * U32.size] + keys[key])
            for at, key in zip(itertools.count(0, RECORD_BYTES), self.label_keys())
        )
        return PeriodBlock(self.boot_id, records, {label.key: label for label in labels.values()})

    def period(self, number: int) -> UtcPeriod:
        """Return the period at an index, which may be negative."""
        fields = PERIOD.unpack_from(self.records, number % self.length * RECORD_BYTES)
        length_ns, raw_ns, since_ns, until_ns, bound_ns, *terms, key = fields
        label, times = self.labels[key], (raw_ns, length_ns, since_ns, until_ns)
        expanded = UtcTerms(*map(expand_term, terms))
        return UtcPeriod(
            self.boot_id, *times, label.sync_status, bound_ns, expanded, label.is_watched
        )

    def periods(self) -> Iterator[UtcPeriod]:
        return map(self.period, range(self.length))


class TimedBlock(NamedTuple):
    """A block, with the times that it covers."""

    block: PeriodBlock
    #: The earliest and the latest CLOCK_REALTIME in the spans of its periods.
    since_ns: int
    until_ns: int


def _time_span(records: bytes) -> tuple[int, int]:
    """Return the earliest and the latest CLOCK_REALTIME in the spans of a block's records."""
    return native.find_periods(records, 0)[2:]


def find_blocks(
    data: bytes, path: str, warn: Warn, on_corruption: Callable[[int, int], None]
) -> list[TimedBlock]:
    """Return the blocks of valid periods in a UTC file's bytes, or in a section's payload.

    `on_corruption` is called with the start and end of each range of corrupt bytes. A period whose
    label has no valid copy is left out, with a warning.
    """
    series, parts, offset = [], collections.defaultdict(set), 0
    while offset < len(data):
        at, count, since_ns, until_ns = native.find_periods(data, offset)
        if at > offset:
            on_corruption(offset, at)
        offset = at + max(count, 1) * RECORD_BYTES
        found = data[at:offset]
        if count:
            series.append((found, since_ns, until_ns))
        elif found and found[KIND_OFFSET] == LABEL_KIND:
            index, total, _, text, key = LABEL_PART.unpack_from(found)
            parts[key].add((index, total, text))
        elif found and found[KIND_OFFSET] == HEADER_KIND:
            _check_version(found, path)
    labels = {key: label for key in parts if (label := _assemble_label(key, parts[key]))}
    blocks = [each for found_series in series for each in _split_by_boot(*found_series, labels)]
    if lost := sum(len(packed) for packed, *_ in series) - sum(
        len(f.block.records) for f in blocks
    ):
        warn(
            f"{path}: {lost // RECORD_BYTES} UTC periods have lost the record of their boot and "
            "synchronisation status; the rest is still used"
        )
    return list(_join_adjacent(blocks))


def _check_version(header: bytes, path: str) -> None:
    """Raise `Unavailable` if a header has a newer format version than this code reads."""
    _, _, version = HEADER.unpack_from(header)
    if version > VERSION:
        raise Unavailable(f"{path} has UTC format version {version}; upgrade phcsyncd to read it")


def _assemble_label(key: int, parts: set[tuple[int, int, bytes]]) -> UtcLabel | None:
    """Return the label that some pieces make up, or None if they are incomplete or invalid.

    If two labels have the same key, there are too many pieces, and neither label is used.
    """
    if any(total != len(parts) for _, total, _ in parts):
        return None
    label = decode_label(b"".join(text for *_, text in sorted(parts)).rstrip(b"\0"))
    return label if label and label.key == key else None


def _keys(records: bytes) -> memoryview:
    return memoryview(records).cast("I")[_KEY_WORD :: RECORD_BYTES // 4]


def _split_by_boot(
    records: bytes, since_ns: int, until_ns: int, labels: Mapping[int, UtcLabel]
) -> Iterator[TimedBlock]:
    """Split consecutive records into a block for each boot, dropping those with no label."""
    boots = {key: labels[key].boot_id if key in labels else None for key in set(_keys(records))}
    boot_id, *others = set(boots.values())
    if boot_id is not None and not others:
        yield TimedBlock(PeriodBlock(boot_id, records, labels), since_ns, until_ns)
        return
    end = 0
    for boot_id, keys in itertools.groupby(_keys(records), boots.get):
        start, end = end, end + len(list(keys)) * RECORD_BYTES
        if boot_id is not None:
            yield TimedBlock(
                PeriodBlock(boot_id, records[start:end], labels), *_time_span(records[start:end])
            )


def _join_adjacent(found: list[TimedBlock]) -> Iterator[TimedBlock]:
    """Join consecutive blocks that adjoin, such as those with only a label between them."""
    groups: list[list[TimedBlock]] = []
    for each in found:
        if groups and _adjoin(groups[-1][-1].block, each.block):
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        block = group[0].block._replace(records=b"".join(f.block.records for f in group))
        yield TimedBlock(block, min(f.since_ns for f in group), max(f.until_ns for f in group))


def _adjoin(a: PeriodBlock, b: PeriodBlock) -> bool:
    """Return whether `b` begins where `a` ends, in the same boot."""
    apart_ns = b.column("raw_ns")[0] - a.column("raw_ns")[-1]
    return a.boot_id == b.boot_id and 0 < apart_ns == a.column("length_ns")[-1]


#: A section marker: the earliest and the latest time in the section, the number of containers
#: between its two markers, and the number of its host within the export.
MARKER = struct.Struct("<qqII16xB7x")
#: A container's body, whose payload lies on both sides of the kind; and the same two parts within a
#: whole record.
_CONTAINER, _CONTAINER_PAYLOAD = struct.Struct("<40sB7s"), struct.Struct("<40sx7s8x")
_PAYLOAD_BYTES = 47
#: A section is closed once it has this many periods.
_SECTION_PERIODS = 4096


class UtcSection(NamedTuple):
    """The position of consecutive container records in an export. Any of them may be corrupt."""

    #: The byte at which the containers begin, and their number.
    offset: int
    length: int
    #: The earliest and the latest time, or None unless both markers are valid.
    span_ns: tuple[int, int] | None = None
    #: The byte at which the section's export begins and its host's number there, or likewise None.
    owner: tuple[int, int] | None = None


def write_requested_span(
    ends_ns: tuple[int, int], host_number: int, out: BinaryIO, encoder: Encoder
) -> None:
    """Write an empty section, whose times are the span that the export covers for one host.

    An audit needs that span to see time at either end for which there are no periods.
    """
    out.write(encoder.numbered([MARKER.pack(*ends_ns, 0, host_number, MARKER_KIND)] * 2))


def write_sections(
    blocks: Iterable[PeriodBlock], host_number: int, out: BinaryIO, encoder: Encoder
) -> int:
    """Write one host's periods as sections of an export, and return how many were written."""
    count = 0
    for group, labels in _group_into_sections(blocks):
        out.write(encoder.numbered(_section_bodies(group, labels.values(), host_number)))
        count += sum(block.length for block in group)
    return count


def write_host_name(host: str, host_number: int, out: BinaryIO, encoder: Encoder) -> None:
    """Write a section with a label and no periods, to name a host that has none in an export."""
    label = _label("", SyncStatus(NO_SOURCE, SyncState.UNKNOWN), False, host)
    out.write(encoder.numbered(_section_bodies([], [label], host_number)))


def _section_bodies(
    blocks: list[PeriodBlock], labels: Iterable[UtcLabel], host_number: int
) -> list[bytes]:
    """Return the bodies of one section's records: its containers, between two markers."""
    # The labels are at both ends, so that corruption in one place leaves a copy.
    packed = b"".join(label.pack() for label in labels)
    payload = b"".join([header(), packed, *(b.records for b in blocks), packed])
    payload += bytes(-len(payload) % _PAYLOAD_BYTES)
    times = [time_ns for block in blocks for time_ns in _time_span(block.records)] or [0]
    marker = MARKER.pack(
        min(times), max(times), len(payload) // _PAYLOAD_BYTES, host_number, MARKER_KIND
    )
    bodies = [
        _CONTAINER.pack(a, CONTAINER_KIND, b) for a, b in struct.iter_unpack("40s7s", payload)
    ]
    return [marker, *bodies, marker]


def _group_into_sections(
    blocks: Iterable[PeriodBlock],
) -> Iterator[tuple[list[PeriodBlock], dict[int, UtcLabel]]]:
    """Yield the blocks and the labels of each section.

    A section ends when it is full, or when a label would have the same key as another in it.
    """
    group: list[PeriodBlock] = []
    labels: dict[int, UtcLabel] = {}
    count = 0
    for block in blocks:
        own = {key: block.labels[key] for key in sorted(set(block.label_keys()))}
        if count >= _SECTION_PERIODS or any(labels.get(key, own[key]) != own[key] for key in own):
            yield group, labels
            group, labels, count = [], {}, 0
        group.append(block)
        labels |= own
        count += block.length
    if group:
        yield group, labels


def find_in_section(data: bytes, path: str, section: UtcSection, warn: Warn) -> list[TimedBlock]:
    """Return the blocks of valid periods in a section's bytes.

    The payload of a corrupt container is still searched, because each period has its own checksum.
    """
    if len(data) < section.length * records.RECORD_BYTES:
        warn(changed_file_message(path))
        data = data[: len(data) - len(data) % records.RECORD_BYTES]
    corrupt = list(_corrupt_containers(data))
    for at, count in corrupt:
        warn(corruption_message(path, section.offset + at, count))
    payload = _payload(data)

    def on_corruption(start: int, end: int) -> None:
        if not corrupt and any(payload[start:end]):
            at = section.offset + start // _PAYLOAD_BYTES * records.RECORD_BYTES
            warn(f"{path}: a UTC period is damaged, at byte {at}; the rest is still used")

    return find_blocks(payload, path, warn, on_corruption)


def host_named_in(data: bytes) -> str | None:
    """Return the host in the label of a section that has no periods, or None if that is lost."""
    payload, parts = _payload(data[: len(data) - len(data) % records.RECORD_BYTES]), set()
    key = 0
    for at in range(0, len(payload) - RECORD_BYTES + 1, RECORD_BYTES):
        found = payload[at : at + RECORD_BYTES]
        if found[KIND_OFFSET] == LABEL_KIND and found == with_utc_checksum(found[: -U32.size]):
            index, total, _, text, key = LABEL_PART.unpack_from(found)
            parts.add((index, total, text))
    label = _assemble_label(key, parts)
    return label.host if label else None


def _payload(containers: bytes) -> bytes:
    return b"".join(itertools.chain.from_iterable(_CONTAINER_PAYLOAD.iter_unpack(containers)))


def _corrupt_containers(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offset and the length, in records, of each series of corrupt containers."""
    # A series of records that each end with their own CRC-32 has the same CRC-32 as a whole,
    # whatever the records hold. So one comparison with valid blank records checks them all.
    blanks = records.with_checksum(bytes(_CONTAINER.size), 0) * (len(data) // records.RECORD_BYTES)
    if zlib.crc32(data) == zlib.crc32(blanks):
        return
    for is_valid_record, group in itertools.groupby(
        range(0, len(data), records.RECORD_BYTES),
        lambda at: records.is_valid_record(data[at : at + records.RECORD_BYTES]),
    ):
        if not is_valid_record:
            offsets = list(group)
            yield offsets[0], len(offsets)
