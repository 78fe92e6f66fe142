"""Finds the runs and the UTC sections in one history file, and estimates what is missing.

The file may be corrupt, truncated, or several files concatenated. The scan goes forward from one
valid record to the next, at any byte offset, and notes what lay between two segments.
From that it decides whether a segment continues the last run, and how far the lost records
on each side of a run may have reached.

Every record names the first segment of its run, so the ends of the runs can be found by walking
back from the end of the file. The scan uses those ends to jump over the inside of long runs, and an
intact file therefore opens in a few reads. Corruption inside a skipped run is found when the run is
read.
"""

import itertools
import os
from dataclasses import dataclass, field

from phcsyncd import native
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.day_log import day_of
from phcsyncd.history.records import (
    DESCRIPTION_COPIES,
    RECORD_BYTES,
    Description,
    LongSegment,
    Notes,
    unpack_stored,
)
from phcsyncd.history.runs import (
    LONGEST_MERGED_NS,
    NO_LOSS,
    Loss,
    LossKind,
    RunOrigin,
    StoredRun,
    Warn,
    corruption_message,
    counts_ahead,
    open_for_reading,
)
from phcsyncd.history.utc_records import MARKER, UtcSection
from phcsyncd.model.gaps import counts_between, counts_in
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS, Segment
from phcsyncd.units import NS_PER_DAY

#: The first read has room for a description. Later reads grow until they find what they seek.
_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 32 * RECORD_BYTES, 4096 * RECORD_BYTES
#: A file without a history's suffix is rejected if this many of its nonzero bytes hold no valid
#: record.
_PROBED_BYTES = 1 << 20
#: The shortest description has three parts.
_LEAST_DESCRIPTION_RECORDS = 3 * DESCRIPTION_COPIES
#: The scan jumps over runs of at least this many records. A shorter run is as quick to read whole.
_LEAST_JUMP_RECORDS = 1024
#: Before a jump in a day file, the counter must be seen to rise at this many places. Otherwise the
#: file may be several that were concatenated.
_JUMP_PROBES = 12
#: Stands for a number of lost records that cannot be determined.
_UNCOUNTED = 2**32
#: A thinned file holds at most this many days.
_DAYS_A_YEAR = 366


class NotAHistory(Unavailable):
    """The file has no valid record, and is not named like one of the daemon's files."""


@dataclass
class _DescriptionParts:
    """The valid pieces of one description, each from whichever copy has it intact."""

    #: The record number of the run's first segment, and the number of pieces in one copy.
    run_start: int
    total: int
    #: The text of each piece, by its index.
    texts: dict[int, bytes] = field(default_factory=dict)
    #: The number of valid records that were seen, in both copies together.
    records: int = 0
    #: The byte at which the run's segments begin, assuming that the last piece seen was of the
    #: second copy.
    run_offset: int = 0

    def decode(self) -> tuple[Description, Notes] | None:
        """Return the description and its notes, or None if a piece is missing or invalid."""
        text = b"".join(self.texts[index] for index in sorted(self.texts))
        return records.decode_description(text) if len(self.texts) == self.total else None

    def differs_from(self, other: "_DescriptionParts") -> bool:
        """Return whether two descriptions certainly differ, judging by the pieces that remain."""
        ours, theirs = self.decode(), other.decode()
        if ours and theirs:
            return not ours[0].is_alike(theirs[0]) or ours[1] != theirs[1]
        return any(other.texts.get(index, text) != text for index, text in self.texts.items())


@dataclass
class _Interruption:
    """What the scan has passed since the last valid segment."""

    corrupt_bytes: int = 0
    #: Whether a file was truncated here, so that any number of records may be missing.
    is_truncated: bool = False
    #: Whether one of several concatenated files ended here.
    has_file_end: bool = False
    #: The kind of the last section marker or container record, or 0 if there was none.
    utc_kind: int = 0
    descriptions: list[_DescriptionParts] = field(default_factory=list)

    @property
    def corrupt_records(self) -> int:
        return -(-self.corrupt_bytes // RECORD_BYTES)


class FileScan:
    """Scans an open file on construction. The results are `runs` and `sections`.

    In the methods, `at` and `offset` are byte offsets in the file. `run_start` and `number` are
    record numbers, which count from the start of the file, or of each of several concatenated
    files.
    """

    def __init__(self, path: str, fd: int, warn: Warn) -> None:
        self.runs: list[StoredRun] = []
        self.sections: list[UtcSection] = []
        self._path, self._fd, self._warn = path, fd, warn
        self._size = os.fstat(fd).st_size
        has_trailer = has_true_trailer(fd)
        self._is_day_file = not has_trailer and day_of(path, records.SUFFIX) is not None
        self._is_thinned_file = path.endswith(records.THINNED_SUFFIX)
        #: Whether the file is named as the daemon names the files in a clock's folder.
        self._has_daemon_name = self._is_day_file or self._is_thinned_file
        #: Whether a lost record may have been a long segment.
        self._has_thinned = self._is_thinned_file
        #: Whether the file is presumably not a concatenation, so that record numbers can be
        #: trusted.
        self._is_one_file = self._is_day_file or has_trailer
        self._run_ends = self._find_run_ends() if self._is_one_file else {}
        #: The offset that record numbers count from, and the offsets at which concatenated files
        #: begin.
        self._base_offset = 0
        self._joins: set[int] = set()
        self._interruption = _Interruption()
        #: The number of the last run's first record, and that run's description.
        self._run_start, self._parts = 0, _DescriptionParts(run_start=0, total=0)
        #: The bytes that `_next_record` read last, and their offset.
        self._window_offset, self._window = 0, b""
        self._scan()

    def _scan(self) -> None:
        """Pass each valid record to its handler. A trailer or an unknown kind ends a file."""
        offset = 0
        while found := self._next_record(offset):
            at, record = found
            self._note_corruption(offset, at)
            offset = at + RECORD_BYTES
            kind = record[records.KIND_OFFSET]
            if records.is_segment_kind(kind):
                offset = self._handle_segments(at, record)
            elif kind == records.DESCRIPTION_KIND:
                self._handle_description_part(at, record)
            elif kind == records.HEADER_KIND:
                self._handle_header(at, record)
            elif kind in (records.MARKER_KIND, records.CONTAINER_KIND):
                offset = self._handle_utc_record(at, record)
            else:
                self._end_file(offset, has_trailer=True)
        self._handle_tail(offset)

    def _handle_tail(self, offset: int) -> None:
        """Account for the bytes after the last valid record, and close the last run."""
        if not self._size and self._path.endswith(records.SUFFIXES):
            self._warn(f"{self._path} is empty; any other files are still used")
        elif not offset and not self._has_daemon_name:
            raise NotAHistory(
                f"{self._path} is not a phcsyncd history, or must first be uncompressed; "
                "give a state directory or an export, as a file and not a pipe"
            )
        torn = (self._size - offset) % RECORD_BYTES
        self._note_corruption(offset, self._size - torn)
        if torn:
            self._interruption.is_truncated = True
            self._warn(
                f"{self._path}: its tail is torn, at byte {self._size - torn}; "
                "the rest is still used"
            )
        self._end_file(self._size, has_trailer=False)

    def _note_corruption(self, start: int, end: int) -> None:
        """Count and report the bytes between two valid records, if there are any."""
        if end > start:
            self._interruption.corrupt_bytes += end - start
            self._interruption.is_truncated |= (end - start) % RECORD_BYTES != 0
            self._warn(corruption_message(self._path, start, -((start - end) // RECORD_BYTES)))

    def _handle_header(self, at: int, record: bytes) -> None:
        """Check a header's version. A header after byte 0 begins a concatenated file."""
        _, version, _ = records.HEADER.unpack_from(record)
        if version > records.THINNED_VERSION:
            raise Unavailable(
                f"{self._path} has format version {version}; upgrade phcsyncd to read it"
            )
        if at:
            self._end_file(at, has_trailer=False)
        self._has_thinned |= version == records.THINNED_VERSION

    def _handle_utc_record(self, at: int, record: bytes) -> int:
        """Record the UTC section that a marker or container belongs to; return the next offset.

        A section with both of its markers intact is skipped whole. Otherwise each series of
        container records becomes a section with no known span. Sections come before an export's
        runs, so corruption among them is not counted as lost segments.
        """
        number, kind = records.run_start_of(record), record[records.KIND_OFFSET]
        base = at - number * RECORD_BYTES
        is_same_file = base == self._base_offset and self._interruption.utc_kind
        if not is_same_file:
            self._end_file(at, has_trailer=False)
        extends_section = is_same_file and self._interruption.utc_kind == records.CONTAINER_KIND
        self._base_offset = base
        self._interruption = _Interruption(has_file_end=True, utc_kind=kind)
        if kind == records.CONTAINER_KIND:
            start = self.sections.pop().offset if extends_section else at
            self.sections.append(UtcSection(start, (at - start) // RECORD_BYTES + 1))
            return at + RECORD_BYTES
        since_ns, until_ns, length, host_number, _ = MARKER.unpack_from(record)
        end: int = at + (length + 1) * RECORD_BYTES
        closing_marker = records.with_checksum(record[: MARKER.size], (number + length + 1) % 2**32)
        if os.pread(self._fd, RECORD_BYTES, end) != closing_marker:
            return at + RECORD_BYTES
        span_ns, owner = (since_ns, until_ns), (base, host_number)
        self.sections.append(UtcSection(at + RECORD_BYTES, length, span_ns, owner))
        return end + RECORD_BYTES

    def _handle_description_part(self, at: int, record: bytes) -> None:
        """Add a piece to the description that is being collected, or begin another description."""
        padded, _, index, total = records.DESCRIPTION_PART.unpack_from(record)
        text, run_start = padded.rstrip(b"\0"), records.run_start_of(record)
        seen = self._interruption.descriptions
        parts = seen[-1] if seen else None
        if not (
            parts
            and (parts.run_start, parts.total) == (run_start, total)
            and parts.texts.get(index, text) == text
        ):
            seen.append(parts := _DescriptionParts(run_start, total))
        parts.texts[index] = text
        parts.records += 1
        parts.run_offset = at + (total - index) * RECORD_BYTES

    def _end_file(self, offset: int, has_trailer: bool) -> None:
        """Close the last run at the end of the file, or of one of several concatenated files.

        Exports and thinned files should end with a trailer, so a missing trailer is reported as
        truncation.
        """
        interruption = self._interruption
        has_run = self.runs and not interruption.has_file_end
        is_export = self.runs[-1].notes.epochs if has_run else interruption.utc_kind
        if is_export and not (
            has_trailer or interruption.is_truncated or interruption.corrupt_bytes
        ):
            self._warn(f"{self._path}: an export is cut short, at byte {offset}")
        if has_run and self._is_thinned_file and not has_trailer:
            if not (interruption.is_truncated or interruption.corrupt_bytes):
                self._warn(f"{self._path} is cut short, at byte {offset}")
            interruption.is_truncated = True
        if has_run:
            # A description is written together with its first segment, so one that ends a file
            # shows that the file was truncated.
            interruption.is_truncated |= bool(
                interruption.descriptions and not interruption.corrupt_bytes
            )
            self._close_run(
                _UNCOUNTED if interruption.is_truncated else interruption.corrupt_records,
                [self._parts],
            )
        self._base_offset, self._interruption = offset, _Interruption(has_file_end=True)
        self._joins.add(offset)

    def _handle_segments(self, at: int, record: bytes) -> int:
        """Add the unbroken series of segments that begins at `at`, and return its end offset.

        A series that continues the last run is merged into it, corrupt records and all. If the
        series is misaligned or goes backwards, it becomes a separate run with the same description.
        """
        first, run_start = unpack_stored(record), records.run_start_of(record)
        length, last = self._measure_series(at, record)
        self._has_thinned |= isinstance(first, LongSegment)
        if not self._continues_last_run(first, run_start):
            self._begin_run(at, first, run_start)
        else:
            run = self.runs[-1]
            if (at - run.offset) % RECORD_BYTES or counts_ahead(run.last.end, first.first) < 0:
                self.runs.append(run._replace(offset=at, first=first, before=NO_LOSS))
        run, end = self.runs[-1], at + length * RECORD_BYTES
        self.runs[-1] = run._replace(length=(end - run.offset) // RECORD_BYTES, last=last)
        self._interruption = _Interruption()
        return end

    def _continues_last_run(self, segment: Segment, run_start: int) -> bool:
        """Return whether a segment belongs to the last run, despite corruption before it."""
        interruption = self._interruption
        if not self.runs or interruption.has_file_end or interruption.descriptions:
            return False
        last = self.runs[-1].last
        if (run_start, segment.epoch, type(segment)) != (self._run_start, last.epoch, type(last)):
            return False
        if self._is_one_file or interruption.corrupt_records <= _LEAST_DESCRIPTION_RECORDS:
            return True
        # The corruption may hide the start of another host's export with the same record numbers.
        # So the counter must have advanced no further than the lost records could cover.
        between = counts_between(last, segment)
        longest_counts = counts_in(LONGEST_MERGED_NS, last) if isinstance(last, LongSegment) else 0
        most_counts = interruption.corrupt_records * max(longest_counts, MAX_SPAN)
        return between is not None and 0 <= between <= most_counts

    def _begin_run(self, at: int, first: Segment, run_start: int) -> None:
        """Close the last run, and begin a new one with its description, origin and leading loss."""
        interruption, parts = self._interruption, _DescriptionParts(run_start, total=0)
        if interruption.descriptions and interruption.descriptions[-1].run_start == run_start:
            parts = interruption.descriptions.pop()
        own, others = self._count_lost(at, parts)
        if self.runs and not interruption.has_file_end:
            self._close_run(others, [self._parts, parts])

        folder = os.path.dirname(self._path)
        described = parts.decode()
        if described is None:
            self._warn(
                f"{self._path}: the run at record {at // RECORD_BYTES} has lost its description"
            )
            clock = os.path.basename(folder) if self._has_daemon_name else ""
            described = Description(clock), Notes()
        description, notes = described
        origin = RunOrigin(self._path, self._base_offset, notes.origin)
        if self._has_daemon_name and not notes.epochs and self._base_offset not in self._joins:
            is_in_place = os.path.basename(folder) == description.clock
            origin = RunOrigin(os.path.dirname(folder) if is_in_place else folder)

        kind = self._loss_kind(others, [parts])
        lost_records = own if kind == LossKind.OWN_SEGMENTS else own + others
        reach_ns = self._reach_ns(lost_records, first)
        if self._is_day_file:
            reach_ns = min(reach_ns, first.time_ns % NS_PER_DAY)
        self.runs.append(
            StoredRun(
                self._path,
                offset=at,
                length=1,
                first=first,
                last=first,
                description=description,
                notes=notes,
                origin=origin,
                before=Loss(reach_ns, kind),
            )
        )
        self._run_start, self._parts = run_start, parts

    def _count_lost(self, at: int, parts: _DescriptionParts) -> tuple[int, int]:
        """Return how many of a new run's first segments are lost, and how many earlier records.

        The run's records state the number of its first segment, so the distance from there to `at`
        is the first count. The second is the rest of the corruption, less the lost pieces of the
        description. Either is `_UNCOUNTED` if bytes were removed or inserted.
        """
        interruption = self._interruption
        start_offset = self._base_offset + parts.run_start * RECORD_BYTES
        if parts.records and start_offset - parts.run_offset not in (0, parts.total * RECORD_BYTES):
            start_offset = parts.run_offset
            self._base_offset = start_offset - parts.run_start * RECORD_BYTES
            if not interruption.corrupt_bytes or interruption.is_truncated:
                return max(at - start_offset, 0) // RECORD_BYTES, _UNCOUNTED
        own, is_misplaced = divmod(at - start_offset, RECORD_BYTES)
        if is_misplaced or not 0 <= own <= interruption.corrupt_records:
            return _UNCOUNTED, _UNCOUNTED
        described = parts.total * DESCRIPTION_COPIES or _LEAST_DESCRIPTION_RECORDS
        others = interruption.corrupt_records - own - (described - parts.records)
        return own, _UNCOUNTED if interruption.is_truncated else max(others, 0)

    def _close_run(self, lost_records: int, neighbours: list[_DescriptionParts]) -> None:
        """Set the trailing loss of the last run, given how many records are lost after it."""
        run = self.runs[-1]
        reach_ns = self._reach_ns(lost_records, run.last)
        if self._is_day_file:
            # The day's last segment may end in the next.
            reach_ns = min(reach_ns, -run.last.time_ns % NS_PER_DAY + self._reach_ns(1, run.last))
        loss = Loss(reach_ns, self._loss_kind(lost_records, neighbours))
        self.runs[-1] = run._replace(after=loss)

    def _loss_kind(self, lost_records: int, neighbours: list[_DescriptionParts]) -> LossKind:
        """Return what the lost records may have held.

        A description whose segments are all lost shows that another epoch or boot is missing, if it
        is for the same clock and differs from the descriptions on either side.
        """
        for parts in self._interruption.descriptions:
            # A description's first piece begins with the clock's name.
            has_same_name = parts.texts.get(0) == neighbours[0].texts.get(0)
            is_same_clock = self._has_daemon_name or has_same_name
            if is_same_clock and all(parts.differs_from(other) for other in neighbours):
                return LossKind.OTHER_EPOCHS
        has_room = lost_records > _LEAST_DESCRIPTION_RECORDS or self._interruption.descriptions
        return LossKind.MAYBE_OTHER_RUNS if has_room else LossKind.OWN_SEGMENTS

    def _reach_ns(self, lost_records: int, beside: Segment) -> int:
        """Return the longest time that this many lost segments may have covered.

        `beside` is the adjacent segment, which gives the rate. If the number is unknown, the result
        is all that a file can hold: a day, or a year if thinned.
        """
        if lost_records >= _UNCOUNTED:
            return NS_PER_DAY * (_DAYS_A_YEAR if self._has_thinned else 1)
        reach_ns = lost_records * MAX_SPAN * beside.rate >> RATE_BITS
        return max(reach_ns, lost_records * LONGEST_MERGED_NS * self._has_thinned)

    def _record(self, number: int) -> bytes:
        return os.pread(self._fd, RECORD_BYTES, number * RECORD_BYTES) if number >= 0 else b""

    def _next_record(self, offset: int) -> tuple[int, bytes] | None:
        """Return the offset and bytes of the first valid record at or after `offset`, or None."""
        at = offset - self._window_offset
        if at >= 0 and records.is_valid_record(record := self._window[at : at + RECORD_BYTES]):
            return offset, record
        may_be_foreign = not offset and not self._path.endswith(records.SUFFIXES)
        size, probed = _FIRST_READ_BYTES, 0
        while self._size - offset >= RECORD_BYTES and probed < _PROBED_BYTES:
            data = os.pread(self._fd, min(size, self._size - offset), offset)
            self._window_offset, self._window = offset, data
            if (at := native.find_record(data)) >= 0:
                return offset + at, data[at : at + RECORD_BYTES]
            if len(data) < RECORD_BYTES:
                break
            probed += len(data) - data.count(0) if may_be_foreign else 0
            offset, size = offset + len(data) - RECORD_BYTES + 1, _LARGEST_READ_BYTES
        return None

    def _measure_series(self, offset: int, record: bytes) -> tuple[int, Segment]:
        """Return the length and the last segment of the series of valid records that starts here.

        `record` is the segment record at the byte `offset`, and the series is those that follow it
        in the same run. If it is the first of a long run, `_jump` tries to get the answer from a
        few probes, and any corrupt records inside the run are then counted too. Otherwise the
        records are read in growing chunks, up to the first that is corrupt or belongs to another
        run.
        """
        run_start = records.run_start_of(record)  # a record number, and not a byte offset
        if offset == run_start * RECORD_BYTES and (jump := self._jump(run_start, record)):
            return jump
        length, size_bytes = 1, _FIRST_READ_BYTES
        while True:
            data = os.pread(self._fd, min(size_bytes, self._size - offset), offset)
            count = native.count_following(data) if data.startswith(record) else 0
            if count:
                record = data[count * RECORD_BYTES : (count + 1) * RECORD_BYTES]
            length, offset = length + count, offset + count * RECORD_BYTES
            if (count + 1) * RECORD_BYTES < size_bytes:
                return length, unpack_stored(record)
            size_bytes = min(size_bytes * 8, _LARGEST_READ_BYTES)

    def _jump(self, run_start: int, first_record: bytes) -> tuple[int, Segment] | None:
        """Return a long run's length and last segment without reading all of it.

        Return None if the run is short, its end is unknown, or a probed record does not fit.
        """
        length = self._run_ends.get(run_start, run_start) - run_start
        if length < _LEAST_JUMP_RECORDS:
            return None
        probes = _JUMP_PROBES if self._is_day_file else 1
        found = [self._record(run_start + (length - 1) * (i + 1) // probes) for i in range(probes)]
        if not all(records.is_segment(r) and records.run_start_of(r) == run_start for r in found):
            return None
        segments = [unpack_stored(record) for record in (first_record, *found)]
        rises = all(
            a.epoch == b.epoch and counts_ahead(a.first, b.first) > 0
            for a, b in itertools.pairwise(segments)
        )
        return (length, segments[-1]) if rises else None

    def _find_run_ends(self) -> dict[int, int]:
        """Return the record number at which each run ends, by the number at which it starts.

        Each record names the first segment of its run, and the description before that segment
        gives its own length. The walk goes from the end of the file to the first corrupt record
        that it meets.
        """
        ends: dict[int, int] = {}
        trailer_records = 0 if self._is_day_file else 1
        end = self._size // RECORD_BYTES - trailer_records
        while end > _LEAST_JUMP_RECORDS and records.is_segment(last := self._record(end - 1)):
            start = records.run_start_of(last)
            if start >= end or not records.is_valid_record(part := self._record(start - 1)):
                break
            ends[start] = end
            end = start - DESCRIPTION_COPIES * records.DESCRIPTION_PART.unpack_from(part)[-1]
        return ends


def has_true_trailer(fd: int) -> bool:
    """Return whether a file ends with a trailer whose number is its position.

    That is so for an export or a thinned file that is neither truncated nor concatenated.
    """
    count, torn = divmod(os.fstat(fd).st_size, RECORD_BYTES)
    if torn or not count:
        return False
    return os.pread(fd, RECORD_BYTES, (count - 1) * RECORD_BYTES) == records.trailer(count - 1)


def read_runs(path: str, warn: Warn) -> list[StoredRun]:
    """Scan the file at a path, and return its runs."""
    with open_for_reading(path) as fd:
        return FileScan(path, fd, warn).runs
