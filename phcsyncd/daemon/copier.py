"""Copies one timeline's settled segments to its history."""

import bisect
import contextlib
import os
from collections.abc import Collection, Iterator

from phcsyncd import native
from phcsyncd.errors import Unavailable
from phcsyncd.history.records import Description
from phcsyncd.history.runs import read_runs, thinned_files
from phcsyncd.history.stored_run import NS_PER_DAY, Run, ahead
from phcsyncd.history.writer import DayFiles, file_name
from phcsyncd.linux.files import fingerprint
from phcsyncd.model.segment import SEGMENT, Segment, pack_segment, unpack_segment
from phcsyncd.timeline.layout import RingRun, take_snapshot

_BATCH = 1024
#: A ring holds under a day of segments, unless its clock was lost or stepped meanwhile.
_WATCHED_DAYS = 3
_TIME_FIELD = Segment._fields.index("time_ns")


class Copier:
    """Writes all that a ring holds and the history lacks, and then follows the ring.

    After an OSError, or once it `is_disturbed`, close it and make another.
    """

    def __init__(self, timeline: native.Timeline, state_dir: str, description: Description) -> None:
        self._timeline, self._boot_id = timeline, description.boot_id
        self._files = DayFiles(state_dir, description)
        #: The files that hold the ring's segments, as we left them. The last was written last.
        self._watched: dict[str, tuple[int, ...]] = {}
        #: The ring's numbers that the files lack: these, and all from `_next` on.
        self._holes: list[range] = []
        self._next = 0
        for written in sorted(self._find_written(), key=lambda numbers: numbers.start):
            self._holes.append(range(self._next, written.start))
            self._next = max(self._next, written.stop)
        self.close, self.set_tick = self._files.close, self._files.set_tick

    def copy(self) -> int:
        """Write all that is lacking, and return how many segments that was."""
        snapshot = take_snapshot(self._timeline)
        lacking, self._holes = [*self._holes, range(self._next, snapshot.state.count)], []
        self._next = snapshot.state.count
        return sum(self._copy(numbers, snapshot.oldest) for numbers in lacking)

    def is_disturbed(self) -> bool:
        """Whether a file has been removed, replaced or written by anyone else."""
        try:
            return any(fingerprint(path) != ours for path, ours in self._watched.items())
        except OSError:
            return True

    def stop_watching(self, path: str) -> None:
        """The daemon itself has thinned or removed this file, which is no disturbance."""
        self._watched.pop(path, None)

    def _copy(self, numbers: range, oldest: int) -> int:
        number, copied = numbers.start, 0
        while (number := max(number, oldest)) < numbers.stop:
            batch = take_snapshot(self._timeline, number, min(numbers.stop - number, _BATCH))
            if not batch.segments and batch.oldest <= number:
                break  # the timeline is damaged
            number, oldest = number + len(batch.segments), batch.oldest
            self._files.append(batch.segments)
            for day in dict.fromkeys(segment.time_ns // NS_PER_DAY for segment in batch.segments):
                self._watch(day)
            copied += len(batch.segments)
        return copied

    def _watch(self, day: int) -> str:
        path = os.path.join(self._files.folder, file_name(day))
        self._watched.pop(path, None)
        self._watched[path] = fingerprint(path)
        if len(self._watched) > _WATCHED_DAYS:
            del self._watched[next(iter(self._watched))]
        return path

    def _find_written(self) -> list[range]:
        """A run in a file is consecutive in the ring too, so its ends tell what it covers."""
        snapshot = take_snapshot(self._timeline)
        oldest, count = snapshot.oldest, snapshot.state.count
        _, slots = self._timeline.snapshot(oldest, count - oldest)

        def number_of(segment: Segment) -> int | None:
            at = slots.rfind(pack_segment(segment))
            return oldest + at // SEGMENT.size if at >= 0 else None

        written = []
        days = dict.fromkeys(s[_TIME_FIELD] // NS_PER_DAY for s in SEGMENT.iter_unpack(slots))
        for day in days:
            with contextlib.suppress(FileNotFoundError, Unavailable):
                for run in read_runs(self._watch(day), lambda _: None):
                    first, last = number_of(run.first), number_of(run.last)
                    # It may begin before the ring, or end after it in a copy of the timeline.
                    if first is not None or last is not None:
                        written.append(range(first or 0, count if last is None else last + 1))
        for run in self._thinned_runs(days):
            written += (_numbers_within(run, ring_run, slots, oldest) for ring_run in snapshot.runs)
        return [numbers for numbers in written if numbers]

    def _thinned_runs(self, days: Collection[int]) -> Iterator[Run]:
        """Yield this boot's thinned runs that touch any of the days."""
        for path in thinned_files(self._files.folder):
            with contextlib.suppress(OSError, Unavailable):  # the upkeep reports it
                for run in read_runs(path, lambda _: None):
                    if run.description.boot_id == self._boot_id and any(
                        d in run.days for d in days
                    ):
                        yield run


def _numbers_within(thinned: Run, ring_run: RingRun, slots: bytes, oldest: int) -> range:
    """Return the numbers of a ring's run that a thinned run covers. `slots` begins at `oldest`."""
    numbers = range(ring_run.begin, ring_run.end)

    def segment(number: int) -> Segment:
        at = (number - oldest) * SEGMENT.size
        return unpack_segment(slots[at : at + SEGMENT.size])

    def count_before(position: int) -> int:
        return bisect.bisect_left(numbers, 0, key=lambda n: ahead(position, segment(n).first))

    if not numbers or segment(numbers.start).epoch != thinned.first.epoch:
        return range(0)
    return numbers[count_before(thinned.first.first) : count_before(thinned.last.end)]
