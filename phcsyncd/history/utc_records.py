"""Carries the UTC history's records in an export, inside records that 1.0.0 passes over.

The UTC history's records: 72 bytes each, with a checksum of its own. See docs/history.md.

Finds the periods among the UTC history's bytes, whatever was done to them.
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
from phcsyncd.history.records import CARRIER_KIND, MARK_KIND, U32, Encoder
from phcsyncd.history.stored_run import Complain, changed, damage
from phcsyncd.locations import fits_host
from phcsyncd.utc.period import Period
from phcsyncd.utc.reading import Standing, State, Terms

MAGIC = b"PHCUTC\0"
VERSION = 1
SUFFIX = ".phcu"

RECORD_BYTES = 72
#: The top byte of a period's length, which is never negative.
KIND_OFFSET = 7
LABEL_KIND, HEADER_KIND = 0x80, 0x81

HEADER = struct.Struct("<7sBI56x")
LABEL_PART = struct.Struct("<BB5xB56sI")
_PART_TEXT_BYTES = 56
PERIOD = struct.Struct("<5q6II")
#: A period's record, for numpy.dtype. `expand` gives a term's nanoseconds.
FIELDS = [
    *((name, "<i8") for name in ("length_ns", "raw_ns", "since_ns", "until_ns", "bound_ns")),
    *((name, "<u4") for name in (*Terms._fields, "key", "checksum")),
]
#: A term is a number of this many bits, and above them a shift. So it is exact up to 67 ms.
_TERM_BITS = 26


class Label(NamedTuple):
    """What many periods have in common. Each names its own by `key`."""

    boot_id: str
    standing: Standing
    is_watched: bool
    #: As stored, with any keys that a later release has added.
    text: bytes
    host: str = ""

    @property
    def key(self) -> int:
        return zlib.crc32(self.text)

    def with_host(self, host: str) -> "Label":
        if host == self.host:
            return self
        fields = json.loads(self.text) | {"host": host}
        return self._replace(text=_encode(fields), host=host)

    def pack(self) -> bytes:
        size = _PART_TEXT_BYTES
        texts = [self.text[at : at + size] for at in range(0, len(self.text), size)]
        return b"".join(
            seal(LABEL_PART.pack(index, len(texts), LABEL_KIND, text, self.key))
            for index, text in enumerate(texts)
        )


def label_of(period: Period, host: str = "") -> Label:
    about = period.boot_id, period.standing, period.is_watched
    fields = {"boot_id": period.boot_id, **period.standing._asdict(), "watched": period.is_watched}
    return Label(*about, _encode(fields)).with_host(host)


def _encode(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


@functools.lru_cache(64)
def decode_label(text: bytes) -> Label | None:
    try:
        fields = json.loads(text)
        values = [fields[name] for name in ("boot_id", *Standing._fields, "watched")]
        if list(map(type, values)) != [str, str, int, str, int, bool]:
            return None
        boot_id, source, state, reference, stratum, is_watched = values
        standing, host = Standing(source, State(state), reference, stratum), fields.get("host", "")
        is_fit = isinstance(host, str) and (not host or fits_host(host))
        return Label(boot_id, standing, is_watched, text, host) if is_fit else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def seal(body: bytes) -> bytes:
    return body + U32.pack(zlib.crc32(body))


def header() -> bytes:
    return seal(HEADER.pack(MAGIC, HEADER_KIND, VERSION))


def _compress(term_ns: int) -> int:
    shift = max(term_ns.bit_length() - _TERM_BITS, 0)
    number = -(-term_ns >> shift)
    if number >> _TERM_BITS:  # rounding up carried
        number, shift = number >> 1, shift + 1
    return shift << _TERM_BITS | number


def expand(term: int) -> int:
    return min(term % 2**_TERM_BITS << (term >> _TERM_BITS), NO_BOUND)


def pack_period(period: Period, key: int) -> bytes:
    if min(period.length_ns, period.bound_ns, *period.terms) < 0:
        raise ValueError(f"a length, bound or term is negative in {period}")
    terms = [_compress(min(term_ns, NO_BOUND)) for term_ns in period.terms]
    # The bound rises with its terms, so that it is still no less than their sum.
    rounding_ns = max(sum(map(expand, terms)) - sum(period.terms), 0)
    bound_ns = min(period.bound_ns + rounding_ns, NO_BOUND)
    times = period.length_ns, period.raw_ns, period.since_ns, period.until_ns
    return seal(PERIOD.pack(*times, bound_ns, *terms, key))


_NAMES = [name for name, _ in FIELDS]
#: In 32-bit words.
_KEY_PLACE = PERIOD.size // 4 - 1


class Block(NamedTuple):
    """Sound periods of one boot, each of which begins where the last ends in raw time."""

    boot_id: str
    #: For `numpy.frombuffer(records, utc_records.FIELDS)`. It is never empty.
    records: bytes
    #: Each record's standing, by its key. There may be others too.
    labels: Mapping[int, Label]

    @property
    def length(self) -> int:
        return len(self.records) // RECORD_BYTES

    def column(self, name: str) -> memoryview:
        """One of the times, or the bound."""
        return memoryview(self.records).cast("q")[_NAMES.index(name) :: RECORD_BYTES // 8]

    def label_keys(self) -> memoryview:
        return _keys(self.records)

    def cut(self, start: int, stop: int) -> "Block":
        return self._replace(records=self.records[start * RECORD_BYTES : stop * RECORD_BYTES])

    def with_host(self, host: str) -> "Block":
        """A label's key follows from its text, so each record is sealed anew."""
        labels = {key: self.labels[key].with_host(host) for key in set(self.label_keys())}
        if all(label is self.labels[key] for key, label in labels.items()):
            return self
        keys = {key: U32.pack(label.key) for key, label in labels.items()}
        records = b"".join(
            seal(self.records[at : at + _KEY_PLACE * U32.size] + keys[key])
            for at, key in zip(itertools.count(0, RECORD_BYTES), self.label_keys())
        )
        return Block(self.boot_id, records, {label.key: label for label in labels.values()})

    def period(self, number: int) -> Period:
        fields = PERIOD.unpack_from(self.records, number % self.length * RECORD_BYTES)
        length_ns, raw_ns, since_ns, until_ns, bound_ns, *terms, key = fields
        label, times = self.labels[key], (raw_ns, length_ns, since_ns, until_ns)
        expanded = Terms(*map(expand, terms))
        return Period(self.boot_id, *times, label.standing, bound_ns, expanded, label.is_watched)

    def periods(self) -> Iterator[Period]:
        return map(self.period, range(self.length))


class Found(NamedTuple):
    block: Block
    #: The earliest and the latest of its periods' spans.
    since_ns: int
    until_ns: int


def extent(records: bytes) -> tuple[int, int]:
    """The earliest and the latest of a block's spans."""
    return native.find_periods(records, 0)[2:]


def find_blocks(
    data: bytes, path: str, complain: Complain, on_damage: Callable[[int, int], None]
) -> list[Found]:
    """`on_damage` is told where each stretch of damaged bytes starts and ends."""
    runs, parts, offset = [], collections.defaultdict(set), 0
    while offset < len(data):
        at, count, since_ns, until_ns = native.find_periods(data, offset)
        if at > offset:
            on_damage(offset, at)
        offset = at + max(count, 1) * RECORD_BYTES
        found = data[at:offset]
        if count:
            runs.append((found, since_ns, until_ns))
        elif found and found[KIND_OFFSET] == LABEL_KIND:
            index, total, _, text, key = LABEL_PART.unpack_from(found)
            parts[key].add((index, total, text))
        elif found and found[KIND_OFFSET] == HEADER_KIND:
            _check_version(found, path)
    labels = {key: label for key in parts if (label := _assemble(key, parts[key]))}
    blocks = [each for run in runs for each in _by_boot(*run, labels)]
    if lost := sum(len(run[0]) for run in runs) - sum(len(f.block.records) for f in blocks):
        complain(
            f"{path}: {lost // RECORD_BYTES} UTC periods have lost their boot and standing; "
            "the rest is still used"
        )
    return list(_joined(blocks))


def _check_version(header: bytes, path: str) -> None:
    _, _, version = HEADER.unpack_from(header)
    if version > VERSION:
        raise Unavailable(f"{path} has UTC format version {version}; upgrade phcsyncd to read it")


def _assemble(key: int, parts: set[tuple[int, int, bytes]]) -> Label | None:
    """Two labels that share a key have too many parts between them, so neither is used."""
    if any(total != len(parts) for _, total, _ in parts):
        return None
    label = decode_label(b"".join(text for *_, text in sorted(parts)).rstrip(b"\0"))
    return label if label and label.key == key else None


def _keys(records: bytes) -> memoryview:
    return memoryview(records).cast("I")[_KEY_PLACE :: RECORD_BYTES // 4]


def _by_boot(
    records: bytes, since_ns: int, until_ns: int, labels: Mapping[int, Label]
) -> Iterator[Found]:
    """Leave out those whose label is lost."""
    boots = {key: labels[key].boot_id if key in labels else None for key in set(_keys(records))}
    boot_id, *others = set(boots.values())
    if boot_id is not None and not others:
        yield Found(Block(boot_id, records, labels), since_ns, until_ns)
        return
    end = 0
    for boot_id, keys in itertools.groupby(_keys(records), boots.get):
        start, end = end, end + len(list(keys)) * RECORD_BYTES
        if boot_id is not None:
            yield Found(Block(boot_id, records[start:end], labels), *extent(records[start:end]))


def _joined(found: list[Found]) -> Iterator[Found]:
    """Join the blocks that only a label came between."""
    groups: list[list[Found]] = []
    for each in found:
        if groups and _adjoin(groups[-1][-1].block, each.block):
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        block = group[0].block._replace(records=b"".join(f.block.records for f in group))
        yield Found(block, min(f.since_ns for f in group), max(f.until_ns for f in group))


def _adjoin(a: Block, b: Block) -> bool:
    step_ns = b.column("raw_ns")[0] - a.column("raw_ns")[-1]
    return a.boot_id == b.boot_id and 0 < step_ns == a.column("length_ns")[-1]


#: The earliest and the latest time in a section, how many carriers lie between its two marks, and
#: the number of its host among the export's.
MARK = struct.Struct("<qqII16xB7x")
_CARRIER, _CARGO = struct.Struct("<40sB7s"), struct.Struct("<40sx7s8x")
_CARGO_BYTES = 47
#: A section is closed once it has this many periods.
_SECTION_PERIODS = 4096


class Section(NamedTuple):
    """Carriers that lie together, of which any may be damaged."""

    offset: int
    length: int
    #: As its marks have it, if both are sound.
    reach: tuple[int, int] | None = None
    #: Likewise: the byte at which its export begins, and its host's number there.
    whose: tuple[int, int] | None = None


def write_asked(ends_ns: tuple[int, int], out: BinaryIO, encoder: Encoder) -> None:
    """An empty section tells the span that was asked for, so that an audit sees what it lacks."""
    out.write(encoder.numbered([MARK.pack(*ends_ns, 0, 0, MARK_KIND)] * 2))


def write_sections(
    blocks: Iterable[Block], host_number: int, out: BinaryIO, encoder: Encoder
) -> int:
    """Return how many periods were written."""
    count = 0
    for group, labels in _groups(blocks):
        # The labels are at both ends, so that damage in one place spares a copy.
        packed = b"".join(label.pack() for label in labels.values())
        cargo = b"".join([header(), packed, *(b.records for b in group), packed])
        cargo += bytes(-len(cargo) % _CARGO_BYTES)
        times = [time_ns for block in group for time_ns in extent(block.records)]
        mark = MARK.pack(min(times), max(times), len(cargo) // _CARGO_BYTES, host_number, MARK_KIND)
        bodies = [_CARRIER.pack(a, CARRIER_KIND, b) for a, b in struct.iter_unpack("40s7s", cargo)]
        out.write(encoder.numbered([mark, *bodies, mark]))
        count += sum(block.length for block in group)
    return count


def _groups(blocks: Iterable[Block]) -> Iterator[tuple[list[Block], dict[int, Label]]]:
    group: list[Block] = []
    labels: dict[int, Label] = {}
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


def find_in_section(data: bytes, path: str, section: Section, complain: Complain) -> list[Found]:
    """Take the section's bytes. What a damaged carrier holds has checksums of its own."""
    if len(data) < section.length * records.RECORD_BYTES:
        complain(changed(path))
        data = data[: len(data) - len(data) % records.RECORD_BYTES]
    harmed = list(_damaged(data))
    for at, count in harmed:
        complain(damage(path, section.offset + at, count))
    cargo = b"".join(itertools.chain.from_iterable(_CARGO.iter_unpack(data)))

    def on_damage(start: int, end: int) -> None:
        if not harmed and any(cargo[start:end]):
            at = section.offset + start // _CARGO_BYTES * records.RECORD_BYTES
            complain(f"{path}: a UTC period is damaged, at byte {at}; the rest is still used")

    return find_blocks(cargo, path, complain, on_damage)


def _damaged(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each stretch of damaged carriers starts, and how many it has."""
    # Records that end with their own CRC have the same CRC in all, whatever they hold.
    blanks = records.seal(bytes(_CARRIER.size), 0) * (len(data) // records.RECORD_BYTES)
    if zlib.crc32(data) == zlib.crc32(blanks):
        return
    for is_sound, group in itertools.groupby(
        range(0, len(data), records.RECORD_BYTES),
        lambda at: records.is_sound(data[at : at + records.RECORD_BYTES]),
    ):
        if not is_sound:
            offsets = list(group)
            yield offsets[0], len(offsets)
