"""Writes the file that holds one clock's thinned days of one year.

A year is one file, and a run in it goes on from day to day, so that years of history open as
quickly as days do. The file is never changed in place: its next version is written beside it,
flushed, and renamed over it. Adding days leaves every earlier record where it was, so open readers
lose nothing.

The generators here yield between steps of a few milliseconds.

Merges a day's segments into few long ones, and widens their bounds by what that moved.

Each long segment is the chord from the start of one segment to the end of a later one. So the
chords join as the segments did, and a step of the system clock keeps its exact size. The distance
between a chord and a segment is greatest at one of the segment's ends. The chord's bound is the
largest sum of that distance and the segment's own bound, so it holds wherever the old bounds did.
"""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from math import inf

from phcsyncd.errors import Unavailable
from phcsyncd.files import remove, write_all
from phcsyncd.history import day_log
from phcsyncd.history.records import (
    MAX_LONG_SPAN,
    RECORD_BYTES,
    THINNED_SUFFIX,
    Description,
    Encoder,
    LongSegment,
    is_segment,
    run_start_of,
)
from phcsyncd.history.runs import read_runs
from phcsyncd.history.scan import has_true_trailer
from phcsyncd.history.stored_run import LONGEST_MERGED_NS, Complain, Run, ahead, opened
from phcsyncd.model.segment import RATE_BITS, U64, Segment, continues
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY

#: A thinned day of one clock takes at most this much, with its descriptions.
MAX_DAY_BYTES = 200_000
#: No bound of a day is widened by more than a tolerance. The first of these with which the day
#: fits is used. If none does, the last is doubled until it does.
_TOLERANCES_NS = 1000, 3000, 6000, 9000, 12_000
#: Steps and epochs are kept even if they alone fill the day. The rest may then still have this
#: many records, or its bounds would be widened without limit and to no purpose.
_LEAST_OPTIONAL_CUTS = 200
#: Both the old time and the new are rounded down, and a reader rounds once more within a chord.
_ROUNDING_NS = 3
#: The caller gets control back after about this many segments, which take a few milliseconds.
_SEGMENTS_A_STEP = 1024
#: This limits the memory that a chord takes, and the time for which it keeps the caller waiting.
_MOST_MERGED = 2048


def thin_runs(
    runs: Sequence[Run], complain: Complain
) -> Generator[None, None, list[list[Segment]]]:
    """Return the long segments for each of one day's runs. It yields between short steps."""
    described_bytes = sum(len(Encoder().begin_run(run.description)) for run in runs)
    room = (MAX_DAY_BYTES - described_bytes) // RECORD_BYTES - 1  # one is the file's trailer
    tolerance_ns, *wider_ns = _TOLERANCES_NS
    while (thinned := (yield from _try(runs, tolerance_ns, room, complain))) is None:
        tolerance_ns = wider_ns.pop(0) if wider_ns else 2 * tolerance_ns
    return thinned


def _try(
    runs: Sequence[Run], tolerance_ns: int, room: int, complain: Complain
) -> Generator[None, None, list[list[Segment]] | None]:
    """Return None as soon as this tolerance is seen to need more than `room` records."""
    thinned: list[list[Segment]] = []
    count = optional_cuts = unyielded = 0
    for run in runs:
        thinned.append([])
        for group, is_cut_optional in _groups(run.segments(complain), tolerance_ns):
            thinned[-1].append(_chord(group))
            count, optional_cuts = count + 1, optional_cuts + is_cut_optional
            if count > room and optional_cuts > _LEAST_OPTIONAL_CUTS:
                return None
            if (unyielded := unyielded + len(group)) >= _SEGMENTS_A_STEP:
                unyielded = 0
                yield
    return thinned


def _groups(segments: Iterable[Segment], tolerance_ns: int) -> Iterator[tuple[list[Segment], bool]]:
    """Yield the segments of each chord, and whether a larger tolerance might have let it go on.

    The chord's bound may be at most the tolerance above the narrowest among its segments. That
    leaves each end of each segment some distance from the chord, and so a range of slopes. A
    segment is added while the chord to its end has a slope within all of those ranges.
    """
    group: list[Segment] = []
    span = start_ns = floor_ns = 0
    least_slope, most_slope = 0.0, inf
    for segment in segments:
        if group:
            offset, span = span, span + segment.span
            since_ns, until_ns = segment.time_ns - start_ns, segment.end_ns - start_ns
            may_join = (
                _is_alike(group[-1], segment)
                and len(group) < _MOST_MERGED
                and span <= MAX_LONG_SPAN
                and 0 < until_ns <= LONGEST_MERGED_NS
            )
            if may_join and segment.bound_ns >= floor_ns:
                spare_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
                least_slope = max(least_slope, (since_ns - spare_ns) / offset)
                most_slope = min(most_slope, (since_ns + spare_ns) / offset)
                if least_slope <= until_ns / span <= most_slope:
                    least_slope = max(least_slope, (until_ns - spare_ns) / span)
                    most_slope = min(most_slope, (until_ns + spare_ns) / span)
                    group.append(segment)
                    continue
            yield group, may_join
        group, span, start_ns = [segment], segment.span, segment.time_ns
        # No later segment with a narrower bound than this may join.
        floor_ns = max(segment.bound_ns - tolerance_ns // 2, 0)
        spare_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
        until_ns = segment.end_ns - start_ns
        least_slope, most_slope = ((until_ns + ns) / max(span, 1) for ns in (-spare_ns, spare_ns))
    if group:
        yield group, False


def _is_alike(before: Segment, segment: Segment) -> bool:
    """Return whether two segments follow each other and say the same apart from their lines."""
    return (
        before.status == segment.status != Status.STEPPED
        and before.epoch == segment.epoch
        and before.span > 0
        and (before.end - segment.first) & U64 == 0
        and before.tai_offset_s == segment.tai_offset_s
        and before.synchronised == segment.synchronised
    )


def _chord(group: Sequence[Segment]) -> LongSegment:
    first = LongSegment(*group[0])
    if len(group) == 1:
        return first._replace(bound_ns=first.bound_ns + 1)  # for the reader's rounding
    span = sum(segment.span for segment in group)
    # Rounding the rate up makes the chord end exactly where the last segment did.
    rate = min(-((first.time_ns - group[-1].end_ns << RATE_BITS) // span), U64)
    offset = bound_ns = drift_sum = 0
    chord_ns = first.time_ns
    for segment in group:
        start_miss_ns = abs(segment.time_ns - chord_ns)
        offset += segment.span
        chord_ns = first.time_ns + (offset * rate >> RATE_BITS)
        miss_ns = max(start_miss_ns, abs(segment.end_ns - chord_ns))
        bound_ns = max(bound_ns, segment.bound_ns + miss_ns + _ROUNDING_NS)
        drift_sum += segment.drift_ppb * segment.span
    return first._replace(rate=rate, bound_ns=bound_ns, span=span, drift_ppb=drift_sum // span)


#: The next version of a file has this after its name until it is whole. Readers pass over it.
DRAFT_SUFFIX = ".new"
#: A draft is flushed whenever it has grown by this much, so that no one flush takes long.
_FLUSH_BYTES = 1 << 20


class Draft:
    """The next version of a thinned file. Close it in any case; only `commit` changes the file."""

    def __init__(self, path: str) -> None:
        self.path, self._draft_path = path, path + DRAFT_SUFFIX
        remove(self._draft_path)
        self._fd = day_log.create(self._draft_path, os.O_WRONLY | os.O_EXCL)
        self._encoder = Encoder(has_thinned=True)
        #: The description and the last segment of the run that is being written.
        self._open_run: tuple[Description, Segment] | None = None
        self._unflushed_bytes = 0

    def copy_existing(self, runs: Sequence[Run]) -> Iterator[None]:
        """Begin with all that the file has but its trailer. Any damage is copied as it is."""
        with opened(self.path) as fd:
            end = os.fstat(fd).st_size - RECORD_BYTES
            for offset in range(0, end, _FLUSH_BYTES):
                size = min(_FLUSH_BYTES, end - offset)
                if len(data := os.pread(fd, size, offset)) != size:
                    raise OSError(f"{self.path} was cut short while it was copied")
                self._write(data)
                yield
            last_record = os.pread(fd, RECORD_BYTES, max(end - RECORD_BYTES, 0))
        self._encoder = Encoder(end // RECORD_BYTES, run_start_of(last_record), has_thinned=True)
        if runs and is_segment(last_record):
            self._open_run = runs[-1].description, runs[-1].last

    def add_run(self, description: Description, segments: Iterable[Segment]) -> Iterator[None]:
        """Add a run, or go on with the last one if only midnight came between the two.

        Two runs that meet within a day stay two, because that is the trace of a restart.
        """
        pending: list[bytes] = []
        for number, segment in enumerate(segments):
            if not self._goes_on(description, segment, days_later=(0, 1) if number else (1,)):
                pending.append(self._encoder.begin_run(description))
            pending.append(self._encoder.segment(segment))
            self._open_run = description, segment
            if len(pending) >= _SEGMENTS_A_STEP:
                self._write(b"".join(pending))
                pending.clear()
                yield
        self._write(b"".join(pending))

    def commit(self) -> None:
        """When this returns, the new version survives a crash or a loss of power."""
        write_all(self._fd, self._encoder.trailer())
        os.fsync(self._fd)
        os.rename(self._draft_path, self.path)
        with opened(os.path.dirname(self.path)) as folder_fd:
            os.fsync(folder_fd)

    def close(self) -> None:
        os.close(self._fd)
        remove(self._draft_path)

    def _goes_on(
        self, description: Description, segment: Segment, days_later: Sequence[int]
    ) -> bool:
        if not self._open_run:
            return False
        last_description, last = self._open_run
        return (
            last_description == description
            and continues(last, segment, description.is_phc)
            and segment.time_ns // NS_PER_DAY - last.time_ns // NS_PER_DAY in days_later
        )

    def _write(self, data: bytes) -> None:
        write_all(self._fd, data)
        self._unflushed_bytes += len(data)
        if self._unflushed_bytes >= _FLUSH_BYTES:
            os.fdatasync(self._fd)
            self._unflushed_bytes = 0


def file_for(folder: str, year: int) -> tuple[str, list[Run] | None]:
    """Return the file that takes a year's days, and its runs, or None if it does not exist yet.

    A file that was cut short, or that a newer version wrote, is left as it is for the next name.
    """
    for number in itertools.count():
        path = os.path.join(folder, f"{year}{f'.{number}' if number else ''}{THINNED_SUFFIX}")
        if not os.path.lexists(path):
            break
        if os.path.isfile(path) and not os.path.islink(path):
            with opened(path) as fd, contextlib.suppress(Unavailable):
                if has_true_trailer(fd):
                    return path, read_runs(path, lambda _: None)
    return path, None


def holds(thinned: Iterable[Run], run: Run) -> bool:
    """Return whether a run was thinned before, as when a crash kept its file from being removed."""
    start, stop = run.first.first, run.last.end
    for other in thinned:
        if (
            (other.description, other.first.epoch) == (run.description, run.first.epoch)
            and ahead(other.first.first, start) >= 0
            and (part := other.between(start, stop))
            and sum(segment.span for segment in part.segments(lambda _: None)) == run.span
        ):
            return True
    return False
