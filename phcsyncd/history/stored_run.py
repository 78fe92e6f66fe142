"""A run as it lies in a file, and what was lost beside it."""

import bisect
import contextlib
import enum
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from phcsyncd.history import records
from phcsyncd.history.day_log import NS_PER_DAY as NS_PER_DAY
from phcsyncd.history.long_segment import LongSegment, cut, is_part_of, unpack_stored
from phcsyncd.history.records import RECORD_BYTES, Description, Notes
from phcsyncd.model.segment import U64, Segment, TaiSetting

#: Is told, in a sentence, of each piece of damage that is met.
Complain = Callable[[str], None]

#: Thinning merges no more than this into one record, which limits what a lost one may have covered.
LONGEST_MERGED_NS = 1800 * 10**9
_CHUNK_RECORDS = 4096


class Lost(enum.IntEnum):
    """What the records that are missing beside a run may have held."""

    OWN_SEGMENTS = 0
    MAYBE_OTHER_RUNS = 1
    OTHER_EPOCHS = 2


class Loss(NamedTuple):
    #: How far from the run's end those records can have reached.
    reach_ns: int = 0
    what: Lost = Lost.OWN_SEGMENTS

    def joined(self, other: "Loss") -> "Loss":
        return Loss(max(self.reach_ns, other.reach_ns), max(self.what, other.what))


NO_LOSS = Loss()


class Origin(NamedTuple):
    """A state directory or an export. All that one holds is from one host."""

    path: str
    #: Where it begins, among files that were joined.
    byte: int = 0
    #: Notes.origin
    number: int = 0

    def __str__(self) -> str:
        return f"{self.path} from byte {self.byte}" if self.byte else self.path


class Run(NamedTuple):
    """Consecutive segments of one epoch. The first and the last were sound when it was found."""

    path: str
    offset: int
    length: int
    first: Segment
    last: Segment
    description: Description
    notes: Notes
    origin: Origin
    before: Loss = NO_LOSS
    after: Loss = NO_LOSS

    @property
    def span(self) -> int:
        return (self.last.end - self.first.first) & U64

    @property
    def is_thinned(self) -> bool:
        return isinstance(self.first, LongSegment)

    @property
    def days(self) -> range:
        """The days on which its segments begin, whatever steps it holds.

        A day file's run has one. A thinned run goes on only from one day into the next.
        """
        first, last = sorted(end.time_ns // NS_PER_DAY for end in (self.first, self.last))
        return range(first, last + 1)

    def may_touch(self, span_ns: range) -> bool:
        end_ns = max(self.days.stop * NS_PER_DAY, self.last.end_ns)
        return end_ns >= span_ns.start and self.days.start * NS_PER_DAY < span_ns.stop

    def segments(self, complain: Complain) -> Iterator[Segment]:
        damaged = 0
        for start in range(0, self.length, _CHUNK_RECORDS):
            chunk = self._read(start, min(_CHUNK_RECORDS, self.length - start))
            if chunk is None:
                complain(changed(self.path))
                return
            for number, at in enumerate(range(0, len(chunk), RECORD_BYTES), start):
                record = chunk[at : at + RECORD_BYTES]
                if not records.is_segment(record):
                    damaged += 1
                    continue
                if damaged:
                    complain(self.damage(number - damaged, damaged))
                    damaged = 0
                yield self._unpack(number, record)
        if damaged:
            complain(self.damage(self.length - damaged, damaged))

    def damage(self, number: int, count: int = 1) -> str:
        return damage(self.path, self.offset + number * RECORD_BYTES, count)

    def segment_at(self, position: int) -> Segment | None:
        """The sound segment that holds a position."""
        _, segment = self._last_where(lambda segment: ahead(segment.first, position) >= 0)
        return segment if segment and 0 <= ahead(segment.first, position) < segment.span else None

    def until(self, time_ns: int) -> "Run | None":
        """The leading segments that end by then."""
        count, last = self._last_where(lambda segment: segment.end_ns <= time_ns)
        return self._replace(length=count, last=last, after=NO_LOSS) if last else None

    def between(self, start: int, stop: int) -> "Run | None":
        """Return the part from one position up to another, or None if no valid record is in it.

        A segment that crosses either position is cut there.
        """
        skipped, _ = self._last_where(lambda segment: ahead(segment.end, start) >= 0)
        count, last = self._last_where(lambda segment: ahead(segment.first, stop) > 0)
        skipped, first = self._next_valid(skipped)
        if not (first and last and skipped < count):
            return None
        first, last = (cut(s, ahead(s.first, start), ahead(s.first, stop)) for s in (first, last))
        offset = self.offset + skipped * RECORD_BYTES
        return self._replace(offset=offset, length=count - skipped, first=first, last=last)

    def first_with_tai(self) -> Segment | None:
        if self.first.tai_offset_s:
            return self.first
        if not self.last.tai_offset_s:
            return None
        count, _ = self._last_where(lambda segment: not segment.tai_offset_s)
        return self._sound_from(count)

    def _last_where(self, holds: Callable[[Segment], bool]) -> tuple[int, Segment | None]:
        """How many records lead up to the last sound segment of which it holds, and that."""

        def is_past(number: int) -> bool:
            segment = self._sound_from(number)
            return not (segment and holds(segment))

        count = bisect.bisect(range(self.length), False, key=is_past)
        return count, self._sound_from(count - 1) if count else None

    def _sound_from(self, start: int) -> Segment | None:
        return self._next_valid(start)[1]

    def _next_valid(self, start: int) -> tuple[int, Segment | None]:
        """Return the first valid segment from a record's number on, and its own number."""
        count = 1
        while start < self.length and (chunk := self._read(start, min(count, self.length - start))):
            for number, at in enumerate(range(0, len(chunk), RECORD_BYTES), start):
                if records.is_segment(record := chunk[at : at + RECORD_BYTES]):
                    return number, self._unpack(number, record)
            start, count = start + count, _CHUNK_RECORDS
        return self.length, None

    def _unpack(self, number: int, record: bytes) -> Segment:
        """The run may have only a part of its first record, and of its last."""
        segment = unpack_stored(record)
        if 0 < number < self.length - 1:
            return segment
        end = self.last if number else self.first
        return end if is_part_of(end, segment) else segment

    def _read(self, number: int, count: int) -> bytes | None:
        """None if the file is gone or another. What was cut off reads as zeros."""
        size = count * RECORD_BYTES
        with contextlib.suppress(FileNotFoundError), opened(self.path) as fd:
            data = os.pread(fd, size, self.offset + number * RECORD_BYTES)
            for at, end in ((0, self.first), (self.length - 1, self.last)):
                record = os.pread(fd, RECORD_BYTES, self.offset + at * RECORD_BYTES)
                if records.is_sound(record):
                    is_ours = records.is_segment(record) and is_part_of(end, unpack_stored(record))
                    return data.ljust(size, b"\0") if is_ours else None
        return None


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def tai_settings(runs: Iterable[Run]) -> list[TaiSetting]:
    """Oldest first, with those that an export noted from outside its span."""
    settings = set()
    for run in runs:
        settings.add(TaiSetting(run.notes.tai_since_ns, run.notes.tai_offset_s))
        if first := run.first_with_tai():
            settings.add(TaiSetting(first.time_ns, first.tai_offset_s))
    return sorted(setting for setting in settings if setting.offset_s)


def ahead(position: int, other: int) -> int:
    """How far the other lies after it. Positions are modulo 2^64."""
    return ((other - position + 2**63) & U64) - 2**63


def damage(path: str, offset: int, count: int = 1) -> str:
    number = offset // RECORD_BYTES
    which = f"record {number} is" if count == 1 else f"records {number} to {number + count - 1} are"
    return f"{path}: {which} damaged, at byte {offset}; the rest is still used"


def changed(path: str) -> str:
    return (
        f"{path} was moved, thinned, emptied or replaced while it was read, or can't be read now; "
        "the rest is still used; open the history again"
    )
