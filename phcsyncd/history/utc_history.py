"""Reads the UTC history: each period once, from whichever files have it."""

import bisect
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.history.stored_run import Complain, changed
from phcsyncd.history.utc_parts import EARLIEST_NS, LATEST_NS, Part
from phcsyncd.history.utc_records import Block
from phcsyncd.utc.period import Period

#: How many parts are kept in memory. Each is about a megabyte.
_CACHED_PARTS = 8


class _Entry(NamedTuple):
    """What is remembered of a block, so that all can be put in order before any is held."""

    boot_id: str
    raw_ns: int
    end_raw_ns: int
    since_ns: int
    until_ns: int
    length: int
    part: Part
    #: Among the part's blocks.
    number: int


class UtcHistory:
    """One host's. It holds no file open, and names each damage once."""

    def __init__(self, parts: Sequence[Part], complain: Complain) -> None:
        self._complain = functools.cache(complain)
        self._parts = [part for part in parts if not part.is_asked]
        self._asked = [part for part in parts if part.is_asked]
        self._entries: dict[Part, list[_Entry]] = {}
        self._read = functools.lru_cache(_CACHED_PARTS)(Part.found)

    @property
    def files(self) -> set[str]:
        return {part.path for part in self._parts}

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self._parts)

    def asked(self) -> tuple[int | None, int | None]:
        """The earliest --since and the latest --until with which its exports were made."""
        since = (part.since_ns for part in self._asked if part.since_ns != EARLIEST_NS)
        until = (part.until_ns for part in self._asked if part.until_ns != LATEST_NS)
        return min(since, default=None), max(until, default=None)

    def boots(self, since_ns: int = EARLIEST_NS, until_ns: int = LATEST_NS) -> set[str]:
        """Without a span, this reads every file."""
        return {entry.boot_id for entry in self._touching(since_ns, until_ns)}

    def span(self) -> tuple[int, int] | None:
        """The earliest and the latest time of any period."""
        since_ns, until_ns = LATEST_NS, EARLIEST_NS
        for part in sorted(self._parts, key=lambda part: part.since_ns):
            if part.since_ns < since_ns:
                since_ns = min([since_ns, *(entry.since_ns for entry in self._index(part))])
        for part in sorted(self._parts, key=lambda part: -part.until_ns):
            if part.until_ns > until_ns:
                until_ns = max([until_ns, *(entry.until_ns for entry in self._index(part))])
        return (since_ns, until_ns) if since_ns <= until_ns else None

    def periods(
        self,
        since_ns: int = EARLIEST_NS,
        until_ns: int = LATEST_NS,
        boots: Collection[str] | None = None,
    ) -> Iterator[Period]:
        """Each period with a span that touches these times, ends included.

        They come boot by boot, the earliest first, and each boot's in raw order.
        """
        for block in self.blocks(since_ns, until_ns, boots):
            yield from block.periods()

    def blocks(
        self,
        since_ns: int = EARLIEST_NS,
        until_ns: int = LATEST_NS,
        boots: Collection[str] | None = None,
    ) -> Iterator[Block]:
        """The same periods, still packed."""
        by_boot: dict[str, list[_Entry]] = {}
        for entry in sorted(self._touching(since_ns, until_ns), key=lambda e: e.since_ns):
            if boots is None or entry.boot_id in boots:
                by_boot.setdefault(entry.boot_id, []).append(entry)
        for entries in by_boot.values():
            entries.sort(key=lambda entry: (entry.raw_ns, -entry.end_raw_ns))
            for block, entry in _without_copies(self._load(entries)):
                if since_ns <= entry.since_ns and entry.until_ns <= until_ns:
                    yield block
                else:
                    yield from _within(block, since_ns, until_ns)

    def _touching(self, since_ns: int, until_ns: int) -> list[_Entry]:
        parts = [p for p in self._parts if p.since_ns <= until_ns and p.until_ns >= since_ns]
        entries = (entry for part in parts for entry in self._index(part))
        return [e for e in entries if e.since_ns <= until_ns and e.until_ns >= since_ns]

    def _index(self, part: Part) -> list[_Entry]:
        if part not in self._entries:
            self._entries[part] = [
                _Entry(block.boot_id, *_raw_ends(block), since_ns, until_ns, block.length, part, i)
                for i, (block, since_ns, until_ns) in enumerate(self._read(part))
            ]
        return self._entries[part]

    def _load(self, entries: list[_Entry]) -> Iterator[tuple[Block, _Entry]]:
        for entry in entries:
            found = self._read(entry.part)[entry.number : entry.number + 1]
            # The day's file may have grown since.
            block = found[0].block.cut(0, entry.length) if found else None
            if block and (block.boot_id, *_raw_ends(block)) == entry[:3]:
                yield block, entry
            else:
                self._complain(changed(entry.part.path))


def _raw_ends(block: Block) -> tuple[int, int]:
    starts = block.column("raw_ns")
    return starts[0], starts[-1] + block.column("length_ns")[-1]


def _without_copies(blocks: Iterator[tuple[Block, _Entry]]) -> Iterator[tuple[Block, _Entry]]:
    """Take one boot's by their starts. Only a block's last period can have grown in another."""
    held = next(blocks, None)
    if held is None:
        return
    for block, entry in blocks:
        last, starts = held[0].period(-1), block.column("raw_ns")
        end_ns, new = last.raw_ns + last.length_ns, bisect.bisect_left(starts, last.raw_ns)
        if new < block.length and _supersedes(block.period(new), last):
            held = held[0].cut(0, held[0].length - 1), held[1]
        elif (entry.end_raw_ns, starts[-1]) > (end_ns, last.raw_ns):
            new = max(bisect.bisect_right(starts, end_ns) - 1, 0)
        else:
            continue
        if held[0].records:
            yield held
        held = block.cut(new, block.length), entry
    yield held


def _supersedes(a: Period, b: Period) -> bool:
    return a.raw_ns == b.raw_ns and (a.length_ns, a.bound_ns) > (b.length_ns, b.bound_ns)


def _within(block: Block, since_ns: int, until_ns: int) -> Iterator[Block]:
    def touches(number: int) -> bool:
        since, until, length = sinces[number], untils[number], lengths[number]
        if min(since, until - length) > until_ns or max(since + length, until) < since_ns:
            return False
        # Only a step back parts a period's spans.
        return until >= since or any(
            first <= until_ns and last >= since_ns for first, last in block.period(number).spans
        )

    sinces, untils, lengths = map(block.column, ("since_ns", "until_ns", "length_ns"))
    for is_within, group in itertools.groupby(range(block.length), touches):
        if is_within:
            numbers = list(group)
            yield block.cut(numbers[0], numbers[-1] + 1)
