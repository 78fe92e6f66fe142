"""Stored runs of segments, and what can be inferred about the records lost around them.

A run is a series of consecutive segments of one epoch in one file. `StoredRun` keeps only the run's
place in the file and its first and last segment, and reads the other records on demand.

A stamp may belong to a record that is lost, and must then not be given the time of another wrap. So
each run has a `Loss` on either side, which says how far the missing records may have reached. The
scan of a file makes the first estimate. `repair_day_runs`, `repair_export_runs` and
`apply_export_notes` refine it from neighbouring files and from an export's notes, and restore lost
descriptions. They change only the runs in memory, and never a file.
"""

import bisect
import collections
import contextlib
import enum
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.errors import Unavailable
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
from phcsyncd.model.gaps import counts_between
from phcsyncd.model.segment import U64, Segment, TaiSetting
from phcsyncd.units import NS_PER_DAY, NS_PER_S

#: A callback that receives a warning, such as a report of corruption, as one sentence.
Warn = Callable[[str], None]

#: Thinning merges no more than this into one record, which limits what a lost one may have covered.
LONGEST_MERGED_NS = 1800 * NS_PER_S
#: The number of records that are read at once.
_CHUNK_RECORDS = 4096


class LossKind(enum.IntEnum):
    """What the records that are missing beside a run may have held, from least to most severe."""

    #: Only further segments of the run's own epoch.
    OWN_SEGMENTS = 0
    #: Possibly whole other runs. `epochs.py` decides this from the neighbouring epoch numbers.
    MAYBE_OTHER_RUNS = 1
    #: Whole epochs, during which the counter may have shown any value.
    OTHER_EPOCHS = 2


class Loss(NamedTuple):
    """The records that are missing on one side of a run."""

    #: How far from that end of the run the missing records may have reached.
    reach_ns: int = 0
    kind: LossKind = LossKind.OWN_SEGMENTS

    def joined(self, other: "Loss") -> "Loss":
        """Return a loss that covers both this loss and the other."""
        return Loss(max(self.reach_ns, other.reach_ns), max(self.kind, other.kind))


NO_LOSS = Loss()


class RunOrigin(NamedTuple):
    """The state directory or export that a run came from. One origin holds one host's runs."""

    path: str
    #: The byte at which the export begins, if several exports were concatenated.
    byte: int = 0
    #: Which of the export's own sources the run came from: `Notes.origin`.
    number: int = 0

    def __str__(self) -> str:
        return f"{self.path} from byte {self.byte}" if self.byte else self.path


class StoredRun(NamedTuple):
    """Consecutive segments of one epoch, as they lie in a file.

    The first and the last record were valid when the file was scanned. Those between may be
    corrupt.
    """

    path: str
    #: The byte offset of the first segment's record.
    offset: int
    #: The number of records, including any corrupt ones.
    length: int
    first: Segment
    last: Segment
    description: Description
    notes: Notes
    origin: RunOrigin
    before: Loss = NO_LOSS
    after: Loss = NO_LOSS

    @property
    def span(self) -> int:
        """The number of counts from the start of the first segment to the end of the last."""
        return (self.last.end - self.first.first) & U64

    @property
    def is_thinned(self) -> bool:
        return isinstance(self.first, LongSegment)

    @property
    def days(self) -> range:
        """The days on which the run's segments begin, even if the system clock was stepped.

        A day file's run has one day. A thinned run continues only from one day into the next.
        """
        first, last = sorted(end.time_ns // NS_PER_DAY for end in (self.first, self.last))
        return range(first, last + 1)

    def may_touch(self, span_ns: range) -> bool:
        """Return whether any segment may overlap a span of time, judging by whole days."""
        end_ns = max(self.days.stop * NS_PER_DAY, self.last.end_ns)
        return end_ns >= span_ns.start and self.days.start * NS_PER_DAY < span_ns.stop

    def segments(self, warn: Warn) -> Iterator[Segment]:
        """Yield the valid segments in order, and warn of each series of corrupt records."""
        corrupt_count = 0
        for start in range(0, self.length, _CHUNK_RECORDS):
            chunk = self._read(start, min(_CHUNK_RECORDS, self.length - start))
            if chunk is None:
                warn(changed_file_message(self.path))
                return
            for number, at in enumerate(range(0, len(chunk), RECORD_BYTES), start):
                record = chunk[at : at + RECORD_BYTES]
                if not records.is_segment(record):
                    corrupt_count += 1
                    continue
                if corrupt_count:
                    warn(self.corruption_message(number - corrupt_count, corrupt_count))
                    corrupt_count = 0
                yield self._unpack(number, record)
        if corrupt_count:
            warn(self.corruption_message(self.length - corrupt_count, corrupt_count))

    def corruption_message(self, number: int, count: int = 1) -> str:
        """Return the warning for `count` corrupt records, from this run's record `number` on."""
        return corruption_message(self.path, self.offset + number * RECORD_BYTES, count)

    def segment_at(self, position: int) -> Segment | None:
        """Return the valid segment that contains a counter position, or None."""
        _, segment = self._last_where(lambda segment: counts_ahead(segment.first, position) >= 0)
        return (
            segment
            if segment and 0 <= counts_ahead(segment.first, position) < segment.span
            else None
        )

    def until(self, time_ns: int) -> "StoredRun | None":
        """Return the leading part of the run whose segments end by `time_ns`, or None."""
        count, last = self._last_where(lambda segment: segment.end_ns <= time_ns)
        return self._replace(length=count, last=last, after=NO_LOSS) if last else None

    def between(self, start: int, stop: int) -> "StoredRun | None":
        """Return the part from one position up to another, or None if no valid record is in it.

        A segment that crosses either position is cut there.
        """
        skipped, _ = self._last_where(lambda segment: counts_ahead(segment.end, start) >= 0)
        count, last = self._last_where(lambda segment: counts_ahead(segment.first, stop) > 0)
        skipped, first = self._next_valid(skipped)
        if not (first and last and skipped < count):
            return None
        first, last = (
            cut(s, counts_ahead(s.first, start), counts_ahead(s.first, stop)) for s in (first, last)
        )
        offset = self.offset + skipped * RECORD_BYTES
        return self._replace(offset=offset, length=count - skipped, first=first, last=last)

    def first_with_tai(self) -> Segment | None:
        """Return the first segment that has a TAI offset, or None if neither end has one."""
        if self.first.tai_offset_s:
            return self.first
        if not self.last.tai_offset_s:
            return None
        count, _ = self._last_where(lambda segment: not segment.tai_offset_s)
        return self._valid_segment_from(count)

    def _last_where(self, predicate: Callable[[Segment], bool]) -> tuple[int, Segment | None]:
        """Bisect for the last valid segment that satisfies a predicate.

        Return the number of records up to and including that segment, and the segment, or (0,
        None). The predicate must be true for a leading part of the run and false for the rest.
        """

        def is_past(number: int) -> bool:
            segment = self._valid_segment_from(number)
            return not (segment and predicate(segment))

        count = bisect.bisect(range(self.length), x=False, key=is_past)
        return count, self._valid_segment_from(count - 1) if count else None

    def _valid_segment_from(self, start: int) -> Segment | None:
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
        """Return the segment in a record, trimmed if `between` cut the run within that record."""
        segment = unpack_stored(record)
        if 0 < number < self.length - 1:
            return segment
        end = self.last if number else self.first
        return end if is_part_of(end, segment) else segment

    def _read(self, number: int, count: int) -> bytes | None:
        """Return `count` records from `number` on, or None if the file is gone or was replaced.

        The file is taken to be the same if the first of the run's end records that is still valid
        is unchanged. Bytes beyond the end of a truncated file read as zeros, and so as corrupt
        records.
        """
        size = count * RECORD_BYTES
        with contextlib.suppress(FileNotFoundError), open_for_reading(self.path) as fd:
            data = os.pread(fd, size, self.offset + number * RECORD_BYTES)
            for at, end in ((0, self.first), (self.length - 1, self.last)):
                record = os.pread(fd, RECORD_BYTES, self.offset + at * RECORD_BYTES)
                if records.is_valid_record(record):
                    is_ours = records.is_segment(record) and is_part_of(end, unpack_stored(record))
                    return data.ljust(size, b"\0") if is_ours else None
        return None


@contextlib.contextmanager
def open_for_reading(path: str) -> Iterator[int]:
    """Open a path for reading and yield its descriptor. Opening a FIFO does not block."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def skipped_if_gone(path: str) -> Iterator[None]:
    """Ignore a file that is missing, and raise `Unavailable` for any other error in reading it.

    The daemon may thin or remove a file at any time after a reader has listed it.
    """
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        raise Unavailable(f"can't read {path}: {error.strerror}") from None


def tai_settings(runs: Iterable[StoredRun]) -> list[TaiSetting]:
    """Return when each run first knew a TAI offset, and the offset, oldest first.

    The list includes settings that an export noted from outside its span.
    """
    settings = set()
    for run in runs:
        settings.add(TaiSetting(run.notes.tai_since_ns, run.notes.tai_offset_s))
        if first := run.first_with_tai():
            settings.add(TaiSetting(first.time_ns, first.tai_offset_s))
    return sorted(setting for setting in settings if setting.offset_s)


def counts_ahead(position: int, other: int) -> int:
    """Return how many counts `other` lies after `position`, or a negative number if before.

    Positions are modulo 2^64. This is `shortest_step` for that period, written out because it is
    called for each segment.
    """
    return ((other - position + 2**63) & U64) - 2**63


def corruption_message(path: str, offset: int, count: int = 1) -> str:
    """Return the warning for `count` corrupt records that begin at a byte offset."""
    number = offset // RECORD_BYTES
    which = f"record {number} is" if count == 1 else f"records {number} to {number + count - 1} are"
    return f"{path}: {which} damaged, at byte {offset}; the rest is still used"


def changed_file_message(path: str) -> str:
    """Return the warning for a file that has changed since it was scanned."""
    return (
        f"{path} was moved, thinned, emptied or replaced while it was read, or can't be read now; "
        "the rest is still used; open the history again"
    )


#: Consecutive segments meet to within this much time.
JOINT_NS = 1000
#: A counter's rate changes by less than this factor, even under a servo.
_RATE_SPREAD = 1.5


def repair_day_runs(days: Sequence[tuple[int, list[StoredRun]]]) -> list[StoredRun]:
    """Return the runs of one folder's day files, with losses and descriptions filled in.

    `days` has each file's runs in order, with the time at which the file's day begins. A file with
    no runs was emptied, so its whole day counts as lost for the runs on either side. A loss at the
    edge of a file that may have held other runs is extended as far as the next file's run.
    """
    runs: list[StoredRun] = []
    lost_since_ns = None
    for day_ns, found in days:
        if not found:
            lost_since_ns = day_ns if lost_since_ns is None else lost_since_ns
            if runs:
                runs[-1] = _lost_until(runs[-1], day_ns + NS_PER_DAY)
            continue
        first = found[0] if lost_since_ns is None else _lost_since(found[0], lost_since_ns)
        if runs and max(runs[-1].after.kind, first.before.kind) > LossKind.OWN_SEGMENTS:
            runs[-1] = _lost_until(runs[-1], first.first.time_ns)
            first = _lost_since(first, runs[-1].last.end_ns)
        runs += [first, *found[1:]]
        lost_since_ns = None
    if any(run.description.is_lost for run in runs):
        _borrow_descriptions(runs, lambda a, b: counts_between(a.last, b.first) is not None)
        _borrow_from_both_sides(runs)
    return runs


def repair_export_runs(runs: list[StoredRun]) -> list[StoredRun]:
    """Restore lost descriptions among exports' runs, given in order, and return the list."""
    _borrow_descriptions(runs, _abut)
    return runs


def apply_export_notes(runs: list[StoredRun]) -> None:
    """Correct the losses of one host's runs, in place, from the notes of their exports.

    If an intact export covers the whole span of a corrupt one, nothing is really lost, and the
    corrupt export's losses are cleared. Only one host's runs may be passed, because another host's
    export cannot replace what this host's has lost.
    """
    indices_by_clock = collections.defaultdict(list)
    for i, run in enumerate(runs):
        if run.notes.epochs:  # only an export's runs have this note
            indices_by_clock[run.origin, run.description.clock, run.description.identity].append(i)
    for indices in indices_by_clock.values():
        limited = _limited_by_notes([runs[i] for i in indices], runs)
        for i, run in zip(indices, limited, strict=True):
            runs[i] = run
    with_loss = {
        key for key, indices in indices_by_clock.items() if any(_has_loss(runs[i]) for i in indices)
    }
    for key in with_loss:
        intact = [
            runs[indices_by_clock[k][0]]
            for k in indices_by_clock
            if k not in with_loss and k[1:] == key[1:]
        ]
        for i in indices_by_clock[key]:
            is_noted = runs[i].notes.lost_before_ns or runs[i].notes.lost_after_ns
            if not is_noted and any(_covers(copy, runs[i]) for copy in intact):
                runs[i] = runs[i]._replace(before=NO_LOSS, after=NO_LOSS)


def _has_loss(run: StoredRun) -> bool:
    return (run.before, run.after) != (NO_LOSS, NO_LOSS)


def _covers(a: StoredRun, b: StoredRun) -> bool:
    """Return whether the export that holds `a` spans all of the export that holds `b`."""
    return a.notes.since_ns <= b.notes.since_ns and b.notes.until_ns <= a.notes.until_ns


def may_be_one_counter(a: StoredRun, b: StoredRun) -> bool:
    """Return whether two runs' rates are close enough to be those of one counter."""
    return max(a.last.rate, b.last.rate) < _RATE_SPREAD * min(a.last.rate, b.last.rate)


def _lost_until(run: StoredRun, time_ns: int) -> StoredRun:
    """Return the run with its trailing loss extended to a time."""
    loss = Loss(time_ns - run.last.end_ns, LossKind.MAYBE_OTHER_RUNS)
    return run._replace(after=run.after.joined(loss))


def _lost_since(run: StoredRun, time_ns: int) -> StoredRun:
    """Return the run with its leading loss extended back to a time."""
    loss = Loss(run.first.time_ns - time_ns, LossKind.MAYBE_OTHER_RUNS)
    return run._replace(before=run.before.joined(loss))


def _abut(a: StoredRun, b: StoredRun) -> bool:
    """Return whether `b` begins where `a` ends, in both position and time."""
    return a.last.end == b.first.first and abs(b.first.time_ns - a.last.end_ns) < JOINT_NS


def _borrow_descriptions(
    runs: list[StoredRun], is_one_line: Callable[[StoredRun, StoredRun], bool]
) -> None:
    """Give each run that has lost its description that of a neighbour which it continues.

    A run with its neighbour's epoch number, and on the same line, is from the same counter in the
    same boot. The list is swept in both directions, so that a description can pass along several
    runs.
    """
    pairs = list(itertools.pairwise(range(len(runs))))
    for i, j in pairs + pairs[::-1]:
        a, b = runs[i], runs[j]
        is_one_lost = a.description.is_lost != b.description.is_lost
        if is_one_lost and a.last.epoch == b.first.epoch and is_one_line(a, b):
            lost, donor = (i, b) if a.description.is_lost else (j, a)
            runs[lost] = _described_as(runs[lost], donor)


def _borrow_from_both_sides(runs: list[StoredRun]) -> None:
    """Give a description to each run that lies between two runs with the same description.

    A boot never resumes after another, so the runs between two runs of one boot are of that boot
    too.
    """
    described = [i for i, run in enumerate(runs) if not run.description.is_lost]
    for i, j in itertools.pairwise(described):
        a, b = runs[i], runs[j]
        for k in range(i + 1, j) if a.description.is_alike(b.description) else ():
            if a.last.epoch <= runs[k].last.epoch <= b.last.epoch:
                runs[k] = _described_as(runs[k], a)


def _described_as(run: StoredRun, donor: StoredRun) -> StoredRun:
    """Return the run with the donor's description, notes and origin, but an unknown tick."""
    description = donor.description._replace(tick_ns=0)  # the run's own may have been longer
    return run._replace(description=description, notes=donor.notes, origin=donor.origin)


def _limited_by_notes(runs: list[StoredRun], host_runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Return one exported clock's runs, with their losses set from the export's notes.

    The notes give the number of epochs and the span that were exported, so the scan's estimate can
    be replaced: no loss reaches outside that span, and other epochs are lost only if too few are
    found. Losses that the source history already had are added. `host_runs` is all of the host's
    runs.
    """
    notes = runs[0].notes
    has_all_epochs = (
        len(_epoch_keys(runs)) >= notes.epochs
        or len(_surviving_epochs(runs[0], host_runs)) >= notes.epochs
    )
    kind = LossKind.OWN_SEGMENTS if has_all_epochs else LossKind.OTHER_EPOCHS
    since_ns = min(run.first.time_ns for run in runs)
    until_ns = max(run.last.end_ns for run in runs)

    def limited(loss: Loss, room_ns: int, is_outermost: bool, noted: Loss) -> Loss:
        """Return the corrected loss on one side of a run.

        `room_ns` is the time from that end of the run to the end of the exported span.
        `is_outermost` says that no other run was found in that time.
        """
        if loss.kind > LossKind.OWN_SEGMENTS or (is_outermost and room_ns > 0):
            return Loss(room_ns, kind).joined(noted)
        return Loss(min(loss.reach_ns, room_ns)).joined(noted)

    return [
        run._replace(
            before=limited(
                run.before,
                run.first.time_ns - notes.since_ns,
                run.first.time_ns == since_ns,
                _noted_loss(run.notes.lost_before_ns, run.notes.lost_before),
            ),
            after=limited(
                run.after,
                notes.until_ns - run.last.end_ns,
                run.last.end_ns == until_ns,
                _noted_loss(run.notes.lost_after_ns, run.notes.lost_after),
            ),
        )
        for run in runs
    ]


def _noted_loss(reach_ns: int, kind: int) -> Loss:
    """Return the loss that an export's notes record."""
    return Loss(reach_ns, LossKind.OTHER_EPOCHS if kind else LossKind.OWN_SEGMENTS)


def _epoch_keys(runs: Sequence[StoredRun]) -> set[tuple[str, int]]:
    return {(run.description.boot_id, run.first.epoch) for run in runs}


def _surviving_epochs(run: StoredRun, host_runs: Sequence[StoredRun]) -> set[tuple[str, int]]:
    """Return the boots and numbers of the epochs that survive from the span of a run's export.

    An epoch counts if it is in this export or one that covers it, or if it is in this file without
    a description and has a plausible rate.
    """
    description, notes = run.description, run.notes
    concurrent = [
        r for r in host_runs if notes.since_ns < r.last.end_ns and r.first.time_ns < notes.until_ns
    ]
    named = _epoch_keys(
        [
            r
            for r in concurrent
            if r.description.identity == description.identity and _covers(r, run)
        ]
    )
    nameless = [r for r in concurrent if r.description.is_lost and r.path == run.path]
    numbers = {number for _, number in named}
    return named | _epoch_keys(
        [r for r in nameless if may_be_one_counter(r, run) and r.first.epoch not in numbers]
    )
