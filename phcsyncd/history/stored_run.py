"""Tells runs what their neighbours show: a lost description, and how far a loss reaches.

A run as it lies in a file, and what was lost beside it.
"""

import bisect
import collections
import contextlib
import enum
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.history import records
from phcsyncd.history.records import (
    RECORD_BYTES,
    Description,
    LongSegment,
    Notes,
    cut,
    is_part_of,
    unpack_stored,
)
from phcsyncd.model.gaps import stamps_between
from phcsyncd.model.segment import U64, Segment, TaiSetting
from phcsyncd.units import NS_PER_DAY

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


#: A segment ends this close to where the next begins.
JOINT_NS = 1000
#: A counter's rate changes by less than this factor, even under a servo.
_RATE_SPREAD = 1.5


def mend_days(days: Sequence[tuple[int, list[Run]]]) -> list[Run]:
    """Take a folder's day files in order, each with the time at which its day begins."""
    runs: list[Run] = []
    lost_since_ns = None
    for day_ns, found in days:
        if not found:
            lost_since_ns = day_ns if lost_since_ns is None else lost_since_ns
            if runs:
                runs[-1] = _lost_until(runs[-1], day_ns + NS_PER_DAY)
            continue
        first = found[0] if lost_since_ns is None else _lost_since(found[0], lost_since_ns)
        if runs and (runs[-1].after.what or first.before.what):
            runs[-1] = _lost_until(runs[-1], first.first.time_ns)
            first = _lost_since(first, runs[-1].last.end_ns)
        runs += [first, *found[1:]]
        lost_since_ns = None
    if any(run.description.is_lost for run in runs):
        _borrow(runs, lambda a, b: stamps_between(a.last, b.first) is not None)
        _borrow_from_both_sides(runs)
    return runs


def mend_exports(runs: list[Run]) -> list[Run]:
    """Take every export's runs in order."""
    _borrow(runs, _abut)
    return runs


def hold_to_notes(runs: list[Run]) -> None:
    """Take one host's runs, as another's export makes up for nothing that this one's lost."""
    clocks = collections.defaultdict(list)
    for i, run in enumerate(runs):
        if run.notes.epochs:
            clocks[run.origin, run.description.clock, run.description.identity].append(i)
    for numbers in clocks.values():
        held = _held_to_notes([runs[i] for i in numbers], runs)
        for i, run in zip(numbers, held, strict=True):
            runs[i] = run
    harmed = {key for key, numbers in clocks.items() if any(_has_loss(runs[i]) for i in numbers)}
    for key in harmed:
        whole = [runs[clocks[k][0]] for k in clocks if k not in harmed and k[1:] == key[1:]]
        for i in clocks[key]:
            is_noted = runs[i].notes.lost_before_ns or runs[i].notes.lost_after_ns
            if not is_noted and any(_covers(copy, runs[i]) for copy in whole):
                runs[i] = runs[i]._replace(before=NO_LOSS, after=NO_LOSS)


def _has_loss(run: Run) -> bool:
    return (run.before, run.after) != (NO_LOSS, NO_LOSS)


def _covers(a: Run, b: Run) -> bool:
    """Whether one's export spans all of the other's."""
    return a.notes.since_ns <= b.notes.since_ns and b.notes.until_ns <= a.notes.until_ns


def may_be_one_counter(a: Run, b: Run) -> bool:
    return max(a.last.rate, b.last.rate) < _RATE_SPREAD * min(a.last.rate, b.last.rate)


def _lost_until(run: Run, time_ns: int) -> Run:
    loss = Loss(time_ns - run.last.end_ns, Lost.MAYBE_OTHER_RUNS)
    return run._replace(after=run.after.joined(loss))


def _lost_since(run: Run, time_ns: int) -> Run:
    loss = Loss(run.first.time_ns - time_ns, Lost.MAYBE_OTHER_RUNS)
    return run._replace(before=run.before.joined(loss))


def _abut(a: Run, b: Run) -> bool:
    return a.last.end == b.first.first and abs(b.first.time_ns - a.last.end_ns) < JOINT_NS


def _borrow(runs: list[Run], is_one_line: Callable[[Run, Run], bool]) -> None:
    """A run in its neighbour's epoch, and on its line, is the same counter's in the same boot."""
    pairs = list(itertools.pairwise(range(len(runs))))
    for i, j in pairs + pairs[::-1]:
        a, b = runs[i], runs[j]
        is_one_lost = a.description.is_lost != b.description.is_lost
        if is_one_lost and a.last.epoch == b.first.epoch and is_one_line(a, b):
            lost, lender = (i, b) if a.description.is_lost else (j, a)
            runs[lost] = _described_as(runs[lost], lender)


def _borrow_from_both_sides(runs: list[Run]) -> None:
    """No boot comes back, so what lies between two runs of one is of it too."""
    described = [i for i, run in enumerate(runs) if not run.description.is_lost]
    for i, j in itertools.pairwise(described):
        a, b = runs[i], runs[j]
        for k in range(i + 1, j) if a.description.is_alike(b.description) else ():
            if a.last.epoch <= runs[k].last.epoch <= b.last.epoch:
                runs[k] = _described_as(runs[k], a)


def _described_as(run: Run, lender: Run) -> Run:
    description = lender.description._replace(tick_ns=0)  # its own may have been longer
    return run._replace(description=description, notes=lender.notes, origin=lender.origin)


def _held_to_notes(runs: list[Run], every: Sequence[Run]) -> list[Run]:
    """An export says what it holds of each clock, so what is missing need not be guessed."""
    notes = runs[0].notes
    is_whole = len(_epochs(runs)) >= notes.epochs or len(_found(runs[0], every)) >= notes.epochs
    what = Lost.OWN_SEGMENTS if is_whole else Lost.OTHER_EPOCHS
    since_ns = min(run.first.time_ns for run in runs)
    until_ns = max(run.last.end_ns for run in runs)

    def held(loss: Loss, room_ns: int, is_outermost: bool, noted: Loss) -> Loss:
        if loss.what or (is_outermost and room_ns > 0):
            return Loss(room_ns, what).joined(noted)
        return Loss(min(loss.reach_ns, room_ns)).joined(noted)

    return [
        run._replace(
            before=held(
                run.before,
                run.first.time_ns - notes.since_ns,
                run.first.time_ns == since_ns,
                _noted(run.notes.lost_before_ns, run.notes.lost_before),
            ),
            after=held(
                run.after,
                notes.until_ns - run.last.end_ns,
                run.last.end_ns == until_ns,
                _noted(run.notes.lost_after_ns, run.notes.lost_after),
            ),
        )
        for run in runs
    ]


def _noted(reach_ns: int, what: int) -> Loss:
    return Loss(reach_ns, Lost.OTHER_EPOCHS if what else Lost.OWN_SEGMENTS)


def _epochs(runs: Sequence[Run]) -> set[tuple[str, int]]:
    return {(run.description.boot_id, run.first.epoch) for run in runs}


def _found(run: Run, every: Sequence[Run]) -> set[tuple[str, int]]:
    """The epochs from an export's time that are left in it nameless, or in a copy of it."""
    about, notes = run.description, run.notes
    then = [r for r in every if notes.since_ns < r.last.end_ns and r.first.time_ns < notes.until_ns]
    named = _epochs(
        [r for r in then if r.description.identity == about.identity and _covers(r, run)]
    )
    nameless = [r for r in then if r.description.is_lost and r.path == run.path]
    numbers = {number for _, number in named}
    return named | _epochs(
        [r for r in nameless if may_be_one_counter(r, run) and r.first.epoch not in numbers]
    )
