"""Appends a clock's segments to its day files."""

import contextlib
import os

from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.day_log import DayFile, date_of, list_days
from phcsyncd.history.paths import history_dir
from phcsyncd.history.records import RECORD_BYTES, Description, Encoder
from phcsyncd.history.runs import read_runs, thinned_files
from phcsyncd.model.segment import Segment, continues
from phcsyncd.units import NS_PER_DAY

#: So many of a clock's newest day files are searched for its last epoch.
_SEARCHED_DAYS = 32


def file_name(day: int) -> str:
    return f"{date_of(day)}{records.SUFFIX}"


class DayFiles:
    """Appends one clock's segments. After an OSError, close it and make another."""

    def __init__(self, state_dir: str, description: Description) -> None:
        self.folder = os.path.join(history_dir(state_dir), description.clock)
        os.makedirs(self.folder, exist_ok=True)
        self._description = description
        self._file: DayFile | None = None
        self._day: int | None = None
        self._encoder = Encoder()
        self._last: Segment | None = None
        #: What the open run's description says.
        self._run_tick_ns = 0

    def set_tick(self, tick_ns: int) -> None:
        """The open run goes on, unless it would then understate its segments' tick."""
        self._description = self._description._replace(tick_ns=tick_ns)
        if tick_ns > self._run_tick_ns:
            self._last = None

    def append(self, segments: list[Segment]) -> None:
        pending: list[bytes] = []
        for segment in segments:
            day = segment.time_ns // NS_PER_DAY
            if day != self._day:
                self._write(pending)
                self._open(day)
            if not (self._last and continues(self._last, segment, self._description.is_phc)):
                pending.append(self._encoder.begin_run(self._description))
                self._run_tick_ns = self._description.tick_ns
            pending.append(self._encoder.segment(segment))
            self._last = segment
        self._write(pending)

    def close(self) -> None:
        file, self._file, self._day, self._last = self._file, None, None, None
        if file:
            file.close()

    def _open(self, day: int) -> None:
        self.close()
        self._file = DayFile(os.path.join(self.folder, file_name(day)), RECORD_BYTES)
        self._day, self._encoder = day, Encoder(self._file.record_count)

    def _write(self, pending: list[bytes]) -> None:
        if self._file and pending:
            self._file.append(b"".join(pending))
        pending.clear()


def last_epoch(state_dir: str, name: str) -> int:
    """Return the highest epoch number in a clock's recent and thinned days, or 0.

    After a start with a wrong date, the file with the latest name is not the one written last.
    """
    folder, paths, epochs = os.path.join(history_dir(state_dir), name), [], [0]
    with contextlib.suppress(OSError):
        paths = list(list_days(folder, records.SUFFIX).values())[-_SEARCHED_DAYS:]
        paths += thinned_files(folder)
    for path in paths:
        with contextlib.suppress(OSError, Unavailable):
            epochs += (run.last.epoch % 2**30 for run in read_runs(path, lambda _: None))
    return max(epochs)
