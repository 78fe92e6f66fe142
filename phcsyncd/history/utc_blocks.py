"""Finds the periods among the UTC history's bytes, whatever was done to them."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from phcsyncd import native
from phcsyncd.errors import Unavailable
from phcsyncd.history import utc_records
from phcsyncd.history.records import U32
from phcsyncd.history.stored_run import Complain
from phcsyncd.history.utc_records import PERIOD, RECORD_BYTES, Label, expand
from phcsyncd.utc.period import Period
from phcsyncd.utc.reading import Terms

_NAMES = [name for name, _ in utc_records.FIELDS]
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
            utc_records.seal(self.records[at : at + _KEY_PLACE * U32.size] + keys[key])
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
        elif found and found[utc_records.KIND_OFFSET] == utc_records.LABEL_KIND:
            index, total, _, text, key = utc_records.LABEL_PART.unpack_from(found)
            parts[key].add((index, total, text))
        elif found and found[utc_records.KIND_OFFSET] == utc_records.HEADER_KIND:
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
    _, _, version = utc_records.HEADER.unpack_from(header)
    if version > utc_records.VERSION:
        raise Unavailable(f"{path} has UTC format version {version}; upgrade phcsyncd to read it")


def _assemble(key: int, parts: set[tuple[int, int, bytes]]) -> Label | None:
    """Two labels that share a key have too many parts between them, so neither is used."""
    if any(total != len(parts) for _, total, _ in parts):
        return None
    label = utc_records.decode_label(b"".join(text for *_, text in sorted(parts)).rstrip(b"\0"))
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
