"""Writes the file that holds one clock's thinned days of one year.

A year is one file, and a run in it goes on from day to day, so that years of history open as
quickly as days do. The file is never changed in place: its next version is written beside it,
flushed, and renamed over it. Adding days leaves every earlier record where it was, so open readers
lose nothing.

The generators here yield between steps of a few milliseconds.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from phcsyncd.errors import Unavailable
from phcsyncd.history import day_log
from phcsyncd.history.day_log import NS_PER_DAY
from phcsyncd.history.records import (
    RECORD_BYTES,
    THINNED_SUFFIX,
    Description,
    Encoder,
    is_segment,
    run_start_of,
)
from phcsyncd.history.runs import read_runs
from phcsyncd.history.scan import has_true_trailer
from phcsyncd.history.stored_run import Run, ahead, opened
from phcsyncd.linux.files import remove, write_all
from phcsyncd.model.segment import Segment, continues

#: The next version of a file has this after its name until it is whole. Readers pass over it.
DRAFT_SUFFIX = ".new"
#: A draft is flushed whenever it has grown by this much, so that no one flush takes long.
_FLUSH_BYTES = 1 << 20
_SEGMENTS_A_STEP = 1024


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
