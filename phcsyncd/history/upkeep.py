"""Thins the days that are older than `history_days`, and removes those older than `forget_days`.

The work is done by generators that yield between steps of a few milliseconds, so that the history's
thread can go on copying meanwhile. A generator may be closed at any step without loss.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence

from phcsyncd import locations
from phcsyncd.errors import Unavailable
from phcsyncd.files import fingerprint, remove
from phcsyncd.history import day_log, records
from phcsyncd.history.day_log import date_of, log
from phcsyncd.history.paths import history_dir
from phcsyncd.history.records import RECORD_BYTES, Encoder
from phcsyncd.history.runs import first_day_of, read_runs, thinned_files, year_of
from phcsyncd.history.scan import has_true_trailer
from phcsyncd.history.stored_run import Run, opened
from phcsyncd.history.thinning import DRAFT_SUFFIX, Draft, file_for, holds, thin_runs
from phcsyncd.model.segment import Segment
from phcsyncd.units import NS_PER_DAY

#: A year's file is copied once for at most this many days that are added to it.
_DAYS_A_BATCH = 32

#: One day file's runs, each with the long segments that replace it.
_ThinnedDay = list[tuple[Run, list[Segment]]]


class _Unfit(Exception):
    """The file has something in it that rewriting it would lose."""


class Upkeep:
    def __init__(self, state_dir: str, on_removed: Callable[[str], None] = lambda _: None) -> None:
        """`on_removed` is given the path of each day file that is thinned or removed."""
        self._history_dir, self._on_removed = history_dir(state_dir), on_removed
        #: The fingerprints of the files that can't be rewritten, so that each is read only once.
        self._unfit: dict[str, tuple[int, ...]] = {}

    def steps(
        self, history_days: int, forget_days: int | None, now_ns: int
    ) -> Generator[None, None, None]:
        """Go through every clock's folder. If one fails, its error is raised after the others."""
        paths = (
            os.path.join(self._history_dir, n) for n in locations.clock_names(self._history_dir)
        )
        folders = list(filter(os.path.isdir, paths))
        errors: list[Exception] = []
        # All clocks' days count together, so those of a clock that has gone grow old too.
        days: set[int] = set()
        for folder in folders:
            with _collected_in(errors):
                days.update(day_log.list_days(folder, records.SUFFIX))
                for path in thinned_files(folder):
                    days.update(day for run in _runs_if_readable(path) for day in run.days)
                    yield
        today = now_ns // NS_PER_DAY
        forgotten = day_log.days_to_forget(forget_days, days, today)
        old = set(day_log.older_than(history_days, days, today))
        for folder in folders:
            with _collected_in(errors):
                _remove_drafts(folder)
                if forgotten:
                    yield from self._forget(folder, forgotten[-1])
                yield from self._thin(folder, old)
        if errors:
            raise errors[0]

    def _thin(self, folder: str, old: set[int]) -> Iterator[None]:
        paths = day_log.list_days(folder, records.SUFFIX)
        due = [day for day, path in paths.items() if day in old and not self._is_unfit(path)]
        for year, group in itertools.groupby(due, lambda day: date_of(day).year):
            days = list(group)
            for start in range(0, len(days), _DAYS_A_BATCH):
                batch = {day: paths[day] for day in days[start : start + _DAYS_A_BATCH]}
                yield from self._thin_batch(folder, year, batch)

    def _thin_batch(self, folder: str, year: int, paths: dict[int, str]) -> Iterator[None]:
        target, existing = file_for(folder, year)
        # The fingerprint of each day file that is in the draft.
        done: dict[str, tuple[int, ...]] = {}
        with contextlib.ExitStack() as stack:
            draft = None
            for day, path in paths.items():
                with self._left_if_unfit(path, "is kept at full detail"):
                    before = fingerprint(path)
                    thinned = yield from _thin_day(path, day)
                    if draft is None:
                        draft = stack.enter_context(contextlib.closing(Draft(target)))
                        if existing is not None:
                            yield from draft.copy_existing(existing)
                    for run, segments in thinned:
                        if not holds(existing or (), run):
                            yield from draft.add_run(run.description, segments)
                    done[path] = before
                yield
            # If the system clock was stepped back to one of these days, its file may have grown.
            if draft is None or any(fingerprint(path) != before for path, before in done.items()):
                return
            draft.commit()
        for path in done:
            remove(path)
            self._on_removed(path)
            log.info("thinned %s into %s", path, os.path.basename(target))

    def _forget(self, folder: str, last_day: int) -> Iterator[None]:
        for day, path in day_log.list_days(folder, records.SUFFIX).items():
            if day <= last_day:
                day_log.forget(path)
                self._on_removed(path)
                yield
        for path in thinned_files(folder):
            year = year_of(path)
            assert year
            if first_day_of(year + 1) - 1 <= last_day:
                day_log.forget(path)
            elif first_day_of(year) <= last_day and not self._is_unfit(path):
                with self._left_if_unfit(path, "is kept until its whole year is past forget_days"):
                    yield from _forget_within(path, last_day)

    def _is_unfit(self, path: str) -> bool:
        return path in self._unfit and self._unfit[path] == fingerprint(path)

    @contextlib.contextmanager
    def _left_if_unfit(self, path: str, outcome: str) -> Iterator[None]:
        try:
            yield
        except _Unfit as cause:
            self._unfit[path] = fingerprint(path)
            log.warning("%s %s, because %s", path, outcome, cause)


def _thin_day(path: str, day: int) -> Generator[None, None, _ThinnedDay]:
    runs = _plain_runs(path, is_thinned=False)
    if any(run.days != range(day, day + 1) for run in runs):
        raise _Unfit("it holds another day than its name says")
    thinned = yield from thin_runs(runs, _refuse_damage)
    return list(zip(runs, thinned, strict=True))


def _forget_within(path: str, last_day: int) -> Iterator[None]:
    """Rewrite a thinned file without the days up to `last_day`."""
    if all(run.days.start > last_day for run in _runs_if_readable(path)):
        return
    runs = _plain_runs(path, is_thinned=True)
    if not (kept := [run for run in runs if run.days[-1] > last_day]):
        day_log.forget(path)
        return
    with contextlib.closing(Draft(path)) as draft:
        for run in kept:
            segments = run.segments(_refuse_damage)
            later = (segment for segment in segments if segment.time_ns // NS_PER_DAY > last_day)
            yield from draft.add_run(run.description, later)
        draft.commit()
    log.info("removed the days up to %s from %s, for forget_days", date_of(last_day), path)


def _plain_runs(path: str, is_thinned: bool) -> Sequence[Run]:
    """Return a file's runs, if they are all that it holds. Their segments are not yet checked.

    The bytes before each run must be just what this version would write there. So a description
    with an unknown key, a record of an unknown kind, or an export under a day's name is never lost.
    """
    if os.path.islink(path) or not os.path.isfile(path):
        raise _Unfit("it is not a regular file")
    try:
        runs = read_runs(path, _refuse_damage)
    except Unavailable:
        raise _Unfit("a newer version of phcsyncd wrote it") from None
    count, is_plain = 0, bool(runs)
    with opened(path) as fd:
        for run in runs:
            head = Encoder(count, has_thinned=is_thinned).begin_run(run.description)
            is_plain &= os.pread(fd, len(head), count * RECORD_BYTES) == head
            is_plain &= run.is_thinned == is_thinned
            count += len(head) // RECORD_BYTES + run.length
        count += is_thinned and has_true_trailer(fd)
        if not (is_plain and os.fstat(fd).st_size == count * RECORD_BYTES):
            raise _Unfit("it holds something that this version of phcsyncd does not write there")
    return runs


def _refuse_damage(_: str) -> None:
    raise _Unfit("it is damaged; `phcsyncd history info` says where")


def _runs_if_readable(path: str) -> list[Run]:
    with contextlib.suppress(Unavailable):
        return read_runs(path, lambda _: None)
    return []


def _remove_drafts(folder: str) -> None:
    """A crash may have left one. Its days are still in their own files."""
    for name in os.listdir(folder):
        if name.endswith(records.THINNED_SUFFIX + DRAFT_SUFFIX):
            remove(os.path.join(folder, name))


@contextlib.contextmanager
def _collected_in(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
