"""Finds the runs in one file, whatever was done to it, and measures what is missing.

The scan goes forward from one sound record to the next. It jumps over the inside of a long run
where the file's end says how far to go, so that an unharmed history opens at once.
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
from phcsyncd.history.stored_run import (
    LONGEST_MERGED_NS,
    NO_LOSS,
    Complain,
    Loss,
    Lost,
    Origin,
    Run,
    ahead,
    damage,
)
from phcsyncd.history.utc_records import MARK, Section
from phcsyncd.model.gaps import stamps_between, stamps_in
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS, Segment
from phcsyncd.units import NS_PER_DAY

#: Reads begin with room for a description, and grow for as long as they find no end.
_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 32 * RECORD_BYTES, 4096 * RECORD_BYTES
#: A file of another name is no history if this much of it, zeros aside, has no sound record.
_PROBED_BYTES = 1 << 20
#: The shortest description has three parts.
_LEAST_DESCRIPTION_RECORDS = 3 * DESCRIPTION_COPIES
#: A shorter run is as quick to read whole as to jump over.
_LEAST_JUMP_RECORDS = 1024
#: A day file's run must rise at this many places, or the file may be several that were joined.
_JUMP_PROBES = 12
#: Stands for a number of lost records that nothing tells.
_UNCOUNTED = 2**32
#: A thinned file holds at most this many days.
_DAYS_A_YEAR = 366


class NotAHistory(Unavailable):
    pass


@dataclass
class _Parts:
    """The sound records of one description, from whichever copy has each."""

    run_start: int
    total: int
    texts: dict[int, bytes] = field(default_factory=dict)
    records: int = 0
    #: Where the run begins, if the part seen last is of the second copy.
    run_offset: int = 0

    def decode(self) -> tuple[Description, Notes] | None:
        text = b"".join(self.texts[index] for index in sorted(self.texts))
        return records.decode_description(text) if len(self.texts) == self.total else None

    def differs_from(self, other: "_Parts") -> bool:
        ours, theirs = self.decode(), other.decode()
        if ours and theirs:
            return not ours[0].is_alike(theirs[0]) or ours[1] != theirs[1]
        return any(other.texts.get(index, text) != text for index, text in self.texts.items())


@dataclass
class _Break:
    """What lies between two segments."""

    damaged_bytes: int = 0
    #: The file before it was cut, so any amount may be missing.
    is_cut: bool = False
    has_file_end: bool = False
    #: The kind of the last record that was a mark or a carrier.
    utc_kind: int = 0
    descriptions: list[_Parts] = field(default_factory=list)

    @property
    def damaged_records(self) -> int:
        return -(-self.damaged_bytes // RECORD_BYTES)


class Scan:
    """`runs` is the result, with the `sections` that carry UTC periods."""

    def __init__(self, path: str, fd: int, complain: Complain) -> None:
        self.runs: list[Run] = []
        self.sections: list[Section] = []
        self._path, self._fd, self._complain = path, fd, complain
        self._size = os.fstat(fd).st_size
        has_trailer = has_true_trailer(fd)
        self._is_day_file = not has_trailer and day_of(path, records.SUFFIX) is not None
        self._is_thinned_file = path.endswith(records.THINNED_SUFFIX)
        #: Whether it is named as the daemon names the files in a clock's folder.
        self._is_daemons = self._is_day_file or self._is_thinned_file
        #: Whether a lost record may have been a long segment.
        self._has_thinned = self._is_thinned_file
        self._is_one_file = self._is_day_file or has_trailer
        self._run_ends = self._walk_back() if self._is_one_file else {}
        #: The offset that record numbers count from, and those at which joined files begin.
        self._base = 0
        self._joins: set[int] = set()
        self._break = _Break()
        #: Of the last run.
        self._run_start, self._parts = 0, _Parts(0, 0)
        self._window_offset, self._window = 0, b""
        self._scan()

    def _scan(self) -> None:
        offset = 0
        while found := self._next_record(offset):
            at, record = found
            self._note_damage(offset, at)
            offset = at + RECORD_BYTES
            kind = record[records.KIND_OFFSET]
            if records.is_segment_kind(kind):
                offset = self._take_segments(at, record)
            elif kind == records.DESCRIPTION_KIND:
                self._take_part(at, record)
            elif kind == records.HEADER_KIND:
                self._take_header(at, record)
            elif kind in (records.MARK_KIND, records.CARRIER_KIND):
                offset = self._take_utc(at, record)
            else:
                self._end_file(offset, is_whole=True)
        self._take_tail(offset)

    def _take_tail(self, offset: int) -> None:
        if not self._size and self._path.endswith(records.SUFFIXES):
            self._complain(f"{self._path} is empty; any other files are still used")
        elif not offset and not self._is_daemons:
            raise NotAHistory(
                f"{self._path} is not a phcsyncd history, or must first be uncompressed; "
                "give a state directory or an export, as a file and not a pipe"
            )
        torn = (self._size - offset) % RECORD_BYTES
        self._note_damage(offset, self._size - torn)
        if torn:
            self._break.is_cut = True
            self._complain(
                f"{self._path}: its tail is torn, at byte {self._size - torn}; "
                "the rest is still used"
            )
        self._end_file(self._size, is_whole=False)

    def _note_damage(self, start: int, end: int) -> None:
        if end > start:
            self._break.damaged_bytes += end - start
            self._break.is_cut |= (end - start) % RECORD_BYTES != 0
            self._complain(damage(self._path, start, -((start - end) // RECORD_BYTES)))

    def _take_header(self, at: int, record: bytes) -> None:
        _, version, _ = records.HEADER.unpack_from(record)
        if version > records.THINNED_VERSION:
            raise Unavailable(
                f"{self._path} has format version {version}; upgrade phcsyncd to read it"
            )
        if at:
            self._end_file(at, is_whole=False)
        self._has_thinned |= version == records.THINNED_VERSION

    def _take_utc(self, at: int, record: bytes) -> int:
        """Return where to go on. These come before an export's runs, so no run was lost in them."""
        number, kind = records.run_start_of(record), record[records.KIND_OFFSET]
        base = at - number * RECORD_BYTES
        is_same_file = base == self._base and self._break.utc_kind
        if not is_same_file:
            self._end_file(at, is_whole=False)
        goes_on = is_same_file and self._break.utc_kind == records.CARRIER_KIND
        self._base, self._break = base, _Break(has_file_end=True, utc_kind=kind)
        if kind == records.CARRIER_KIND:
            start = self.sections.pop().offset if goes_on else at
            self.sections.append(Section(start, (at - start) // RECORD_BYTES + 1))
            return at + RECORD_BYTES
        since_ns, until_ns, length, host_number, _ = MARK.unpack_from(record)
        end: int = at + (length + 1) * RECORD_BYTES
        twin = records.seal(record[: MARK.size], (number + length + 1) % 2**32)
        if os.pread(self._fd, RECORD_BYTES, end) != twin:
            return at + RECORD_BYTES
        reach, whose = (since_ns, until_ns), (base, host_number)
        self.sections.append(Section(at + RECORD_BYTES, length, reach, whose))
        return end + RECORD_BYTES

    def _take_part(self, at: int, record: bytes) -> None:
        padded, _, index, total = records.DESCRIPTION_PART.unpack_from(record)
        text, run_start = padded.rstrip(b"\0"), records.run_start_of(record)
        seen = self._break.descriptions
        parts = seen[-1] if seen else None
        if not (
            parts
            and (parts.run_start, parts.total) == (run_start, total)
            and parts.texts.get(index, text) == text
        ):
            seen.append(parts := _Parts(run_start, total))
        parts.texts[index] = text
        parts.records += 1
        parts.run_offset = at + (total - index) * RECORD_BYTES

    def _end_file(self, offset: int, is_whole: bool) -> None:
        """One of several joined files ends here, or the only one. A trailer shows it whole."""
        gap = self._break
        has_run = self.runs and not gap.has_file_end
        is_export = self.runs[-1].notes.epochs if has_run else gap.utc_kind
        if is_export and not (is_whole or gap.is_cut or gap.damaged_bytes):
            self._complain(f"{self._path}: an export is cut short, at byte {offset}")
        if has_run and self._is_thinned_file and not is_whole:
            if not (gap.is_cut or gap.damaged_bytes):
                self._complain(f"{self._path} is cut short, at byte {offset}")
            gap.is_cut = True
        if has_run:
            # A description is written with its first segment.
            gap.is_cut |= bool(gap.descriptions and not gap.damaged_bytes)
            self._close_run(_UNCOUNTED if gap.is_cut else gap.damaged_records, [self._parts])
        self._base, self._break = offset, _Break(has_file_end=True)
        self._joins.add(offset)

    def _take_segments(self, at: int, record: bytes) -> int:
        """Return where they end."""
        first, run_start = unpack_stored(record), records.run_start_of(record)
        length, last = self._follow(at, record)
        self._has_thinned |= isinstance(first, LongSegment)
        if not self._carries_on(first, run_start):
            self._begin_run(at, first, run_start)
        else:
            run = self.runs[-1]
            if (at - run.offset) % RECORD_BYTES or ahead(run.last.end, first.first) < 0:
                self.runs.append(run._replace(offset=at, first=first, before=NO_LOSS))
        run, end = self.runs[-1], at + length * RECORD_BYTES
        self.runs[-1] = run._replace(length=(end - run.offset) // RECORD_BYTES, last=last)
        self._break = _Break()
        return end

    def _carries_on(self, segment: Segment, run_start: int) -> bool:
        gap = self._break
        if not self.runs or gap.has_file_end or gap.descriptions:
            return False
        last = self.runs[-1].last
        if (run_start, segment.epoch, type(segment)) != (self._run_start, last.epoch, type(last)):
            return False
        if self._is_one_file or gap.damaged_records <= _LEAST_DESCRIPTION_RECORDS:
            return True
        # The damage may hide the start of another host's export, numbered like this one.
        between = stamps_between(last, segment)
        most = stamps_in(LONGEST_MERGED_NS, last) if isinstance(last, LongSegment) else 0
        return between is not None and 0 <= between <= gap.damaged_records * max(most, MAX_SPAN)

    def _begin_run(self, at: int, first: Segment, run_start: int) -> None:
        gap, parts = self._break, _Parts(run_start, 0)
        if gap.descriptions and gap.descriptions[-1].run_start == run_start:
            parts = gap.descriptions.pop()
        own, others = self._count_lost(at, parts)
        if self.runs and not gap.has_file_end:
            self._close_run(others, [self._parts, parts])

        folder = os.path.dirname(self._path)
        described = parts.decode()
        if described is None:
            self._complain(
                f"{self._path}: the run at record {at // RECORD_BYTES} has lost its description"
            )
            described = Description(os.path.basename(folder) * self._is_daemons), Notes()
        description, notes = described
        origin = Origin(self._path, self._base, notes.origin)
        if self._is_daemons and not notes.epochs and self._base not in self._joins:
            is_in_place = os.path.basename(folder) == description.clock
            origin = Origin(os.path.dirname(folder) if is_in_place else folder)

        what = self._what_was_in(others, [parts])
        reach_ns = self._reach_ns(own + others * (what > Lost.OWN_SEGMENTS), first)
        if self._is_day_file:
            reach_ns = min(reach_ns, first.time_ns % NS_PER_DAY)
        self.runs.append(
            Run(self._path, at, 1, first, first, description, notes, origin, Loss(reach_ns, what))
        )
        self._run_start, self._parts = run_start, parts

    def _count_lost(self, at: int, parts: _Parts) -> tuple[int, int]:
        """How many of a run's first segments are lost, and how many records before the run."""
        gap = self._break
        start = self._base + parts.run_start * RECORD_BYTES
        if parts.records and start - parts.run_offset not in (0, parts.total * RECORD_BYTES):
            start = parts.run_offset
            self._base = start - parts.run_start * RECORD_BYTES
            if not gap.damaged_bytes or gap.is_cut:
                return max(at - start, 0) // RECORD_BYTES, _UNCOUNTED
        own, is_misplaced = divmod(at - start, RECORD_BYTES)
        if is_misplaced or not 0 <= own <= gap.damaged_records:
            return _UNCOUNTED, _UNCOUNTED
        described = parts.total * DESCRIPTION_COPIES or _LEAST_DESCRIPTION_RECORDS
        others = gap.damaged_records - own - (described - parts.records)
        return own, _UNCOUNTED if gap.is_cut else max(others, 0)

    def _close_run(self, lost_records: int, neighbours: list[_Parts]) -> None:
        run = self.runs[-1]
        reach_ns = self._reach_ns(lost_records, run.last)
        if self._is_day_file:
            # The day's last segment may end in the next.
            reach_ns = min(reach_ns, -run.last.time_ns % NS_PER_DAY + self._reach_ns(1, run.last))
        loss = Loss(reach_ns, self._what_was_in(lost_records, neighbours))
        self.runs[-1] = run._replace(after=loss)

    def _what_was_in(self, lost_records: int, neighbours: list[_Parts]) -> Lost:
        """A description with no segments left may show that they were another boot's."""
        for parts in self._break.descriptions:
            is_same_clock = self._is_daemons or parts.texts.get(0) == neighbours[0].texts.get(0)
            if is_same_clock and all(parts.differs_from(other) for other in neighbours):
                return Lost.OTHER_EPOCHS
        has_room = lost_records > _LEAST_DESCRIPTION_RECORDS or self._break.descriptions
        return Lost.MAYBE_OTHER_RUNS if has_room else Lost.OWN_SEGMENTS

    def _reach_ns(self, lost_records: int, beside: Segment) -> int:
        """Return the longest that so many segments can last. If uncounted, a file's whole run."""
        if lost_records >= _UNCOUNTED:
            return NS_PER_DAY * (_DAYS_A_YEAR if self._has_thinned else 1)
        reach_ns = lost_records * MAX_SPAN * beside.rate >> RATE_BITS
        return max(reach_ns, lost_records * LONGEST_MERGED_NS * self._has_thinned)

    # ---- Reading ----

    def _record(self, number: int) -> bytes:
        return os.pread(self._fd, RECORD_BYTES, number * RECORD_BYTES) if number >= 0 else b""

    def _next_record(self, offset: int) -> tuple[int, bytes] | None:
        at = offset - self._window_offset
        if at >= 0 and records.is_sound(record := self._window[at : at + RECORD_BYTES]):
            return offset, record
        is_unproven = not offset and not self._path.endswith(records.SUFFIXES)
        size, probed = _FIRST_READ_BYTES, 0
        while self._size - offset >= RECORD_BYTES and probed < _PROBED_BYTES:
            data = os.pread(self._fd, min(size, self._size - offset), offset)
            self._window_offset, self._window = offset, data
            if (at := native.find_record(data)) >= 0:
                return offset + at, data[at : at + RECORD_BYTES]
            if len(data) < RECORD_BYTES:
                break
            probed += len(data) - data.count(0) if is_unproven else 0
            offset, size = offset + len(data) - RECORD_BYTES + 1, _LARGEST_READ_BYTES
        return None

    def _follow(self, at: int, record: bytes) -> tuple[int, Segment]:
        """How many records from this one on are its run's, and the last of them."""
        start = records.run_start_of(record)
        if at == start * RECORD_BYTES and (jump := self._jump(start, record)):
            return jump
        length, size = 1, _FIRST_READ_BYTES
        while True:
            data = os.pread(self._fd, min(size, self._size - at), at)
            count = native.count_following(data) if data.startswith(record) else 0
            if count:
                record = data[count * RECORD_BYTES : (count + 1) * RECORD_BYTES]
            length, at = length + count, at + count * RECORD_BYTES
            if (count + 1) * RECORD_BYTES < size:
                return length, unpack_stored(record)
            size = min(size * 8, _LARGEST_READ_BYTES)

    def _jump(self, start: int, first: bytes) -> tuple[int, Segment] | None:
        length = self._run_ends.get(start, start) - start
        if length < _LEAST_JUMP_RECORDS:
            return None
        probes = _JUMP_PROBES if self._is_day_file else 1
        found = [self._record(start + (length - 1) * (i + 1) // probes) for i in range(probes)]
        if not all(records.is_segment(r) and records.run_start_of(r) == start for r in found):
            return None
        segments = [unpack_stored(record) for record in (first, *found)]
        rises = all(
            a.epoch == b.epoch and ahead(a.first, b.first) > 0
            for a, b in itertools.pairwise(segments)
        )
        return (length, segments[-1]) if rises else None

    def _walk_back(self) -> dict[int, int]:
        """Where runs end, by where they start: each record names the first of its run."""
        ends: dict[int, int] = {}
        end = self._size // RECORD_BYTES - (not self._is_day_file)
        while end > _LEAST_JUMP_RECORDS and records.is_segment(last := self._record(end - 1)):
            start = records.run_start_of(last)
            if start >= end or not records.is_sound(part := self._record(start - 1)):
                break
            ends[start] = end
            end = start - DESCRIPTION_COPIES * records.DESCRIPTION_PART.unpack_from(part)[-1]
        return ends


def has_true_trailer(fd: int) -> bool:
    """Return whether a file ends as an export or a thinned file that is whole and not joined."""
    count, torn = divmod(os.fstat(fd).st_size, RECORD_BYTES)
    if torn or not count:
        return False
    return os.pread(fd, RECORD_BYTES, (count - 1) * RECORD_BYTES) == records.trailer(count - 1)
