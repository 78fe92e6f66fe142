"""The store in a history."""

import logging

from phcsyncd import native, places
from phcsyncd.answers import Times
from phcsyncd.clock.reader import Clock, clock_over
from phcsyncd.clock.store import Extent
from phcsyncd.history.identity import runs_of
from phcsyncd.history.runs import Complain, History, Run, damage

_log = logging.getLogger("phcsyncd")


def open_history(path: places.StrPath, name: str) -> Clock:
    """Open a clock in an export or a state directory, as it stands now.

    Damage is named as a warning on the "phcsyncd" logger.
    """
    return clock_over(HistoryStore(History(path, _log.warning), name, _log.warning))


class HistoryStore:
    def __init__(self, history: History, name: str, complain: Complain) -> None:
        self.name, self._history, self._complain = name, history, complain
        self._runs = runs_of(history, name, complain)
        self._told: set[str] = set()
        self._phc: HistoryStore | None = None
        self.finder = native.Archive([_for_archive(run) for run in self._runs])

    def recover(self, times: Times) -> bool:
        """Nothing can be mended, but damage that a stamp met is named, once."""
        for i, run in enumerate(self._runs):
            number = self.finder.damaged(i)
            text = "" if number is None else damage(run.path, run.start + number)
            if text and text not in self._told:
                self._told.add(text)
                self._complain(text)
        return False

    def phc(self) -> "HistoryStore":
        name = self.name + places.PHC_SUFFIX
        self._phc = self._phc or HistoryStore(self._history, name, self._complain)
        return self._phc

    def is_phc(self) -> bool:
        return any(run.description.is_phc for run in self._runs)

    def bits(self) -> tuple[int, int]:
        about = self._runs[-1].description
        return about.stamp_bits, about.wrap_bits

    def knows_tai(self) -> bool:
        return any(run.last.tai_offset_s for run in self._runs)

    def rate(self) -> int:
        return self._runs[-1].last.rate

    def extents(self) -> list[Extent]:
        ends = [(run.first, run.last) for run in self._runs]
        return [Extent(a.first, a.time_ns, b.end - 1, b.end_ns) for a, b in ends]


def _for_archive(run: Run) -> native.ArchiveRun:
    about = run.description
    return native.ArchiveRun(run.memory, 2**about.stamp_bits - 1, 2**about.wrap_bits - 1)
