"""Thins a clock's days that are older than `history_days`, and removes those past `forget_days`.

Thinning merges a day's segments into a few long ones. Each long segment is the chord from the start
of one segment to the end of a later one. So the chords join as the segments did, and a step of the
system clock keeps its exact size. The distance between a chord and a segment is greatest at one of
the segment's ends. The chord's bound is the largest sum of that distance and the segment's own
bound, so it holds wherever the old bounds did.

A year of thinned days is one file, and a run in it continues from day to day, so that years of
history open as quickly as days do. The file is never changed in place: its next version is written
beside it, flushed, and renamed over it. Adding days leaves every earlier record where it was, so
open readers lose nothing.

`Retention` applies all this to a state directory. The work is done by generators that yield every
few milliseconds, so that the history thread can keep recording meanwhile. A generator may be closed
at any yield without loss.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from math import inf

from phcsyncd import locations
from phcsyncd.errors import Unavailable
from phcsyncd.files import file_version, remove, write_all
from phcsyncd.history import day_log, records
from phcsyncd.history.catalogue import thinned_files, year_of
from phcsyncd.history.day_log import date_of, first_day_of, history_dir, log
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
from phcsyncd.history.runs import LONGEST_MERGED_NS, StoredRun, Warn, counts_ahead, open_for_reading
from phcsyncd.history.scan import has_true_trailer, read_runs
from phcsyncd.model.segment import RATE_BITS, U64, Segment, continues
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY

#: A thinned day of one clock takes at most this much, with its descriptions.
MAX_DAY_BYTES = 200_000
#: No bound of a day is widened by more than a tolerance. The first of these with which the day
#: fits is used. If none does, the last is doubled until it does.
_TOLERANCES_NS = 1000, 3000, 6000, 9000, 12_000
#: Clock steps and new epochs always end a chord, and are kept even if they alone fill the day. The
#: tolerance may then still end this many more chords. Otherwise the bounds would be widened without
#: limit, and the day would still not fit.
_MIN_OPTIONAL_CUTS = 200
#: The allowance for rounding: the old time and the new are both rounded down, and a reader rounds
#: once more within a chord.
_ROUNDING_NS = 3
#: The caller gets control back after about this many segments, which take a few milliseconds.
_SEGMENTS_PER_YIELD = 1024
#: The most segments in one chord. This limits its memory, and the time between two yields.
_MAX_MERGED = 2048


def _thin_runs(runs: Sequence[StoredRun], warn: Warn) -> Generator[None, None, list[list[Segment]]]:
    """Return the long segments for each of one day's runs, at the least tolerance that fits."""
    described_bytes = sum(len(Encoder().begin_run(run.description)) for run in runs)
    max_records = (MAX_DAY_BYTES - described_bytes) // RECORD_BYTES - 1  # one is the file's trailer
    tolerance_ns, *wider_ns = _TOLERANCES_NS
    while (
        thinned := (yield from _thin_with_tolerance(runs, tolerance_ns, max_records, warn))
    ) is None:
        tolerance_ns = wider_ns.pop(0) if wider_ns else 2 * tolerance_ns
    return thinned


def _thin_with_tolerance(
    runs: Sequence[StoredRun], tolerance_ns: int, max_records: int, warn: Warn
) -> Generator[None, None, list[list[Segment]] | None]:
    """Return the runs' long segments at one tolerance, or None if they need too many records."""
    thinned: list[list[Segment]] = []
    count = optional_cuts = unyielded = 0
    for run in runs:
        thinned.append([])
        for group, is_cut_optional in _groups(run.segments(warn), tolerance_ns):
            thinned[-1].append(_chord(group))
            count, optional_cuts = count + 1, optional_cuts + is_cut_optional
            if count > max_records and optional_cuts > _MIN_OPTIONAL_CUTS:
                return None
            if (unyielded := unyielded + len(group)) >= _SEGMENTS_PER_YIELD:
                unyielded = 0
                yield
    return thinned


def _groups(segments: Iterable[Segment], tolerance_ns: int) -> Iterator[tuple[list[Segment], bool]]:
    """Yield the segments of each chord, and whether a larger tolerance might have extended it.

    The chord's bound may be at most the tolerance above the narrowest bound among its segments.
    That allows each end of each segment some distance from the chord, and so a range of slopes. A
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
                _may_merge(group[-1], segment)
                and len(group) < _MAX_MERGED
                and span <= MAX_LONG_SPAN
                and 0 < until_ns <= LONGEST_MERGED_NS
            )
            if may_join and segment.bound_ns >= floor_ns:
                slack_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
                least_slope = max(least_slope, (since_ns - slack_ns) / offset)
                most_slope = min(most_slope, (since_ns + slack_ns) / offset)
                if least_slope <= until_ns / span <= most_slope:
                    least_slope = max(least_slope, (until_ns - slack_ns) / span)
                    most_slope = min(most_slope, (until_ns + slack_ns) / span)
                    group.append(segment)
                    continue
            yield group, may_join
        group, span, start_ns = [segment], segment.span, segment.time_ns
        # No later segment with a narrower bound than this may join.
        floor_ns = max(segment.bound_ns - tolerance_ns // 2, 0)
        slack_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
        until_ns = segment.end_ns - start_ns
        least_slope, most_slope = ((until_ns + ns) / max(span, 1) for ns in (-slack_ns, slack_ns))
    if group:
        yield group, False


def _may_merge(before: Segment, segment: Segment) -> bool:
    """Return whether two segments adjoin, and differ only in their lines and bounds."""
    return (
        before.status == segment.status != Status.STEPPED
        and before.epoch == segment.epoch
        and before.span > 0
        and (before.end - segment.first) & U64 == 0
        and before.tai_offset_s == segment.tai_offset_s
        and before.synchronised == segment.synchronised
    )


def _chord(group: Sequence[Segment]) -> LongSegment:
    """Return the long segment that replaces a group, with a bound that covers the whole group."""
    first = LongSegment(*group[0])
    if len(group) == 1:
        return first._replace(bound_ns=first.bound_ns + 1)  # for the reader's rounding
    span = sum(segment.span for segment in group)
    # Rounding the rate up makes the chord end exactly where the last segment did.
    rate = min(-((first.time_ns - group[-1].end_ns << RATE_BITS) // span), U64)
    offset = bound_ns = drift_sum = 0
    chord_ns = first.time_ns
    for segment in group:
        start_deviation_ns = abs(segment.time_ns - chord_ns)
        offset += segment.span
        chord_ns = first.time_ns + (offset * rate >> RATE_BITS)
        deviation_ns = max(start_deviation_ns, abs(segment.end_ns - chord_ns))
        bound_ns = max(bound_ns, segment.bound_ns + deviation_ns + _ROUNDING_NS)
        drift_sum += segment.drift_ppb * segment.span
    return first._replace(rate=rate, bound_ns=bound_ns, span=span, drift_ppb=drift_sum // span)


#: The next version of a file has this suffix until it is complete. Readers ignore such files.
_DRAFT_SUFFIX = ".new"
#: A draft is flushed whenever it has grown by this much, so that no one flush takes long.
_FLUSH_BYTES = 1 << 20


class ThinnedFileDraft:
    """The next version of a thinned file, which replaces the file only on `commit`.

    The caller must always close the draft.
    """

    def __init__(self, path: str) -> None:
        self.path, self._draft_path = path, path + _DRAFT_SUFFIX
        remove(self._draft_path)
        self._fd = day_log.open_or_create(self._draft_path, os.O_WRONLY | os.O_EXCL)
        self._encoder = Encoder(has_thinned=True)
        #: The description and the last segment of the run that is being written.
        self._open_run: tuple[Description, Segment] | None = None
        self._unflushed_bytes = 0

    def copy_existing(self, runs: Sequence[StoredRun]) -> Iterator[None]:
        """Copy the current file, which has these runs, up to its trailer, corruption included."""
        with open_for_reading(self.path) as fd:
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
        """Add a run, or continue the last one if only midnight came between the two.

        Two runs that meet within a day stay separate, because that is the evidence of a restart.
        """
        pending: list[bytes] = []
        for number, segment in enumerate(segments):
            is_first = number == 0
            if not self._continues_open_run(description, segment, needs_new_day=is_first):
                pending.append(self._encoder.begin_run(description))
            pending.append(self._encoder.segment(segment))
            self._open_run = description, segment
            if len(pending) >= _SEGMENTS_PER_YIELD:
                self._write(b"".join(pending))
                pending.clear()
                yield
        self._write(b"".join(pending))

    def commit(self) -> None:
        """Replace the file with the draft, so that the result survives a crash or loss of power."""
        write_all(self._fd, self._encoder.trailer())
        os.fsync(self._fd)
        os.rename(self._draft_path, self.path)
        with open_for_reading(os.path.dirname(self.path)) as folder_fd:
            os.fsync(folder_fd)

    def close(self) -> None:
        """Close the draft, and remove it if it was not committed."""
        os.close(self._fd)
        remove(self._draft_path)

    def _continues_open_run(
        self, description: Description, segment: Segment, needs_new_day: bool
    ) -> bool:
        """Return whether a segment continues the open run, on the same day or on the next.

        With `needs_new_day`, only the next day will do. That is for the first segment of an added
        run, which may join the open run only across midnight.
        """
        if not self._open_run:
            return False
        last_description, last = self._open_run
        days_later = segment.time_ns // NS_PER_DAY - last.time_ns // NS_PER_DAY
        return (
            last_description == description
            and continues(last, segment, description.is_phc)
            and (days_later == 1 or (days_later == 0 and not needs_new_day))
        )

    def _write(self, data: bytes) -> None:
        """Append bytes to the draft, and flush it at intervals."""
        write_all(self._fd, data)
        self._unflushed_bytes += len(data)
        if self._unflushed_bytes >= _FLUSH_BYTES:
            os.fdatasync(self._fd)
            self._unflushed_bytes = 0


def _year_file_for(folder: str, year: int) -> tuple[str, list[StoredRun] | None]:
    """Return the file to add a year's days to, and its runs, which are None if it is new.

    A file that is truncated, or that a newer version wrote, is left alone, and the next free name
    of the form `YYYY.N.phct` is used.
    """
    for number in itertools.count():
        path = os.path.join(folder, f"{year}{f'.{number}' if number else ''}{THINNED_SUFFIX}")
        if not os.path.lexists(path):
            break
        if os.path.isfile(path) and not os.path.islink(path):
            with open_for_reading(path) as fd, contextlib.suppress(Unavailable):
                if has_true_trailer(fd):
                    return path, read_runs(path, lambda _: None)
    return path, None


def _is_already_thinned(thinned: Iterable[StoredRun], run: StoredRun) -> bool:
    """Return whether the thinned runs already cover a run.

    That happens if the daemon crashed after committing a year's file and before removing the day's.
    """
    start, stop = run.first.first, run.last.end
    for other in thinned:
        if (
            (other.description, other.first.epoch) == (run.description, run.first.epoch)
            and counts_ahead(other.first.first, start) >= 0
            and (part := other.between(start, stop))
            and sum(segment.span for segment in part.segments(lambda _: None)) == run.span
        ):
            return True
    return False


#: A year's file is copied once for at most this many days that are added to it.
_DAYS_PER_BATCH = 32

#: One day file's runs, each with the long segments that replace it.
_ThinnedDay = list[tuple[StoredRun, list[Segment]]]


class _NotRewritable(Exception):
    """Rewriting the file would lose some of its contents. The argument gives the reason."""


class Retention:
    """Applies `history_days` and `forget_days` to every clock's folder in a state directory."""

    def __init__(self, state_dir: str, on_removed: Callable[[str], None] = lambda _: None) -> None:
        """`on_removed` is called with the path of each day file that is thinned or removed.

        The daemon passes `HistoryThread._stop_watching`.
        """
        self._history_dir, self._on_removed = history_dir(state_dir), on_removed
        #: The fingerprints of the files that can't be rewritten, so that each is read only once.
        self._not_rewritable: dict[str, tuple[int, ...]] = {}

    def steps(
        self, history_days: int, forget_days: int | None, now_ns: int
    ) -> Generator[None, None, None]:
        """Thin and remove every clock's old days, yielding every few milliseconds.

        A failure in one clock's folder does not stop the others. The first error is raised at the
        end.
        """
        paths = (
            os.path.join(self._history_dir, n) for n in locations.clock_names(self._history_dir)
        )
        folders = list(filter(os.path.isdir, paths))
        errors: list[Exception] = []
        # The days of all clocks are counted together, so that a removed clock's days also age.
        days: set[int] = set()
        for folder in folders:
            with _collected_in(errors):
                days.update(day_log.list_days(folder, records.SUFFIX))
                for path in thinned_files(folder):
                    days.update(day for run in _runs_if_readable(path) for day in run.days)
                    yield
        today = now_ns // NS_PER_DAY
        last_forgotten = day_log.last_day_to_forget(forget_days, days, today)
        old = set(day_log.older_than(history_days, days, today))
        for folder in folders:
            with _collected_in(errors):
                _remove_drafts(folder)
                if last_forgotten is not None:
                    yield from self._forget(folder, last_forgotten)
                yield from self._thin(folder, old)
        if errors:
            raise errors[0]

    def _thin(self, folder: str, old: set[int]) -> Iterator[None]:
        """Thin a folder's day files for the days in `old`, in batches within each year."""
        paths = day_log.list_days(folder, records.SUFFIX)
        due = [
            day
            for day, path in paths.items()
            if day in old and not self._is_known_unrewritable(path)
        ]
        for year, group in itertools.groupby(due, lambda day: date_of(day).year):
            days = list(group)
            for start in range(0, len(days), _DAYS_PER_BATCH):
                batch = {day: paths[day] for day in days[start : start + _DAYS_PER_BATCH]}
                yield from self._thin_batch(folder, year, batch)

    def _thin_batch(self, folder: str, year: int, paths: dict[int, str]) -> Iterator[None]:
        """Add some days to their year's file, and remove the day files once that is committed."""
        target, existing = _year_file_for(folder, year)
        # The fingerprint of each day file that is in the draft.
        done: dict[str, tuple[int, ...]] = {}
        with contextlib.ExitStack() as stack:
            draft = None
            for day, path in paths.items():
                with self._kept_if_unrewritable(path, "is kept at full detail"):
                    old_fingerprint = file_version(path)
                    thinned = yield from _thin_day(path, day)
                    if draft is None:
                        draft = stack.enter_context(contextlib.closing(ThinnedFileDraft(target)))
                        if existing is not None:
                            yield from draft.copy_existing(existing)
                    for run, segments in thinned:
                        if not _is_already_thinned(existing or (), run):
                            yield from draft.add_run(run.description, segments)
                    done[path] = old_fingerprint
                yield
            # If the system clock was stepped back to one of these days, its file may have grown.
            if draft is None or any(
                file_version(path) != old_fingerprint for path, old_fingerprint in done.items()
            ):
                return
            draft.commit()
        for path in done:
            remove(path)
            self._on_removed(path)
            log.info("thinned %s into %s", path, os.path.basename(target))

    def _forget(self, folder: str, last_day: int) -> Iterator[None]:
        """Remove a folder's days up to `last_day`, from both day files and thinned files."""
        for path in day_log.forget_through(last_day, day_log.list_days(folder, records.SUFFIX)):
            self._on_removed(path)
            yield
        for path in thinned_files(folder):
            year = year_of(path)
            assert year
            if first_day_of(year + 1) - 1 <= last_day:
                day_log.forget(path)
            elif first_day_of(year) <= last_day and not self._is_known_unrewritable(path):
                with self._kept_if_unrewritable(
                    path, "is kept until its whole year is past forget_days"
                ):
                    yield from _forget_within(path, last_day)

    def _is_known_unrewritable(self, path: str) -> bool:
        return path in self._not_rewritable and self._not_rewritable[path] == file_version(path)

    @contextlib.contextmanager
    def _kept_if_unrewritable(self, path: str, outcome: str) -> Iterator[None]:
        """Catch `_NotRewritable`, log it with the outcome, and skip the file until it changes."""
        try:
            yield
        except _NotRewritable as cause:
            self._not_rewritable[path] = file_version(path)
            log.warning("%s %s, because %s", path, outcome, cause)


def _thin_day(path: str, day: int) -> Generator[None, None, _ThinnedDay]:
    """Return a day file's runs, each with its long segments, or raise `_NotRewritable`."""
    runs = _rewritable_runs(path, is_thinned=False)
    if any(run.days != range(day, day + 1) for run in runs):
        raise _NotRewritable("it holds another day than its name says")
    thinned = yield from _thin_runs(runs, _refuse_corruption)
    return list(zip(runs, thinned, strict=True))


def _forget_within(path: str, last_day: int) -> Iterator[None]:
    """Rewrite a thinned file without the days up to `last_day`."""
    if all(run.days.start > last_day for run in _runs_if_readable(path)):
        return
    runs = _rewritable_runs(path, is_thinned=True)
    if not (kept := [run for run in runs if run.days[-1] > last_day]):
        day_log.forget(path)
        return
    with contextlib.closing(ThinnedFileDraft(path)) as draft:
        for run in kept:
            segments = run.segments(_refuse_corruption)
            later = (segment for segment in segments if segment.time_ns // NS_PER_DAY > last_day)
            yield from draft.add_run(run.description, later)
        draft.commit()
    log.info("removed the days up to %s from %s, for forget_days", date_of(last_day), path)


def _rewritable_runs(path: str, is_thinned: bool) -> Sequence[StoredRun]:
    """Return a file's runs, or raise `_NotRewritable` if the file holds anything else.

    The bytes before each run must be exactly what this version would write there. So a description
    with an unknown key, a record of an unknown kind, or an export under a day's name is never lost.
    The segments themselves are checked later, when they are read.
    """
    if os.path.islink(path) or not os.path.isfile(path):
        raise _NotRewritable("it is not a regular file")
    try:
        runs = read_runs(path, _refuse_corruption)
    except Unavailable:
        raise _NotRewritable("a newer version of phcsyncd wrote it") from None
    count, is_rewritable = 0, bool(runs)
    with open_for_reading(path) as fd:
        for run in runs:
            head = Encoder(count, has_thinned=is_thinned).begin_run(run.description)
            is_rewritable &= os.pread(fd, len(head), count * RECORD_BYTES) == head
            is_rewritable &= run.is_thinned == is_thinned
            count += len(head) // RECORD_BYTES + run.length
        count += is_thinned and has_true_trailer(fd)
        if not (is_rewritable and os.fstat(fd).st_size == count * RECORD_BYTES):
            raise _NotRewritable(
                "it holds something that this version of phcsyncd does not write there"
            )
    return runs


def _refuse_corruption(_: str) -> None:
    """Serve as the `Warn` of a read, so that any corruption stops the file being rewritten."""
    raise _NotRewritable("it is damaged; `phcsyncd history info` says where")


def _runs_if_readable(path: str) -> list[StoredRun]:
    """Return a file's runs without warnings, or none if its format is unknown."""
    with contextlib.suppress(Unavailable):
        return read_runs(path, lambda _: None)
    return []


def _remove_drafts(folder: str) -> None:
    """Remove drafts that a crash left behind. Their days are still in the original files."""
    for name in os.listdir(folder):
        if name.endswith(records.THINNED_SUFFIX + _DRAFT_SUFFIX):
            remove(os.path.join(folder, name))


@contextlib.contextmanager
def _collected_in(errors: list[Exception]) -> Iterator[None]:
    """Catch any exception, and append it to `errors`."""
    try:
        yield
    except Exception as error:
        errors.append(error)
