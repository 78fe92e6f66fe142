"""Carries the UTC history's records in an export, inside records that 1.0.0 passes over."""

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from phcsyncd.history import records, utc_records
from phcsyncd.history.records import CARRIER_KIND, MARK_KIND, RECORD_BYTES, Encoder
from phcsyncd.history.stored_run import Complain, changed, damage
from phcsyncd.history.utc_blocks import Block, Found, extent, find_blocks
from phcsyncd.history.utc_records import Label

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
        cargo = b"".join([utc_records.header(), packed, *(b.records for b in group), packed])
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
    if len(data) < section.length * RECORD_BYTES:
        complain(changed(path))
        data = data[: len(data) - len(data) % RECORD_BYTES]
    harmed = list(_damaged(data))
    for at, count in harmed:
        complain(damage(path, section.offset + at, count))
    cargo = b"".join(itertools.chain.from_iterable(_CARGO.iter_unpack(data)))

    def on_damage(start: int, end: int) -> None:
        if not harmed and any(cargo[start:end]):
            at = section.offset + start // _CARGO_BYTES * RECORD_BYTES
            complain(f"{path}: a UTC period is damaged, at byte {at}; the rest is still used")

    return find_blocks(cargo, path, complain, on_damage)


def _damaged(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each stretch of damaged carriers starts, and how many it has."""
    # Records that end with their own CRC have the same CRC in all, whatever they hold.
    blanks = records.seal(bytes(_CARRIER.size), 0) * (len(data) // RECORD_BYTES)
    if zlib.crc32(data) == zlib.crc32(blanks):
        return
    for is_sound, group in itertools.groupby(
        range(0, len(data), RECORD_BYTES), lambda at: records.is_sound(data[at : at + RECORD_BYTES])
    ):
        if not is_sound:
            offsets = list(group)
            yield offsets[0], len(offsets)
