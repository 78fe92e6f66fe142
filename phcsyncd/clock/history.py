"""The store in a history."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from phcsyncd import native, places
from phcsyncd.answers import Found
from phcsyncd.clock.reader import Clock, clock_over
from phcsyncd.clock.recorded_utc import RecordedUtc
from phcsyncd.clock.store import Extent
from phcsyncd.history.archive import ArchivePlan
from phcsyncd.history.identity import Device, device_named
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, changed, tai_settings
from phcsyncd.model.segment import TaiSetting

_log = logging.getLogger("phcsyncd")


def open_history(path: places.StrPath | Iterable[places.StrPath], name: str) -> Clock:
    """Open a clock in an export or a state directory, or in several, as it stands now.

    A path may be HOST=PATH, and the name HOST/CLOCK.
    Damage is named as a warning on the "phcsyncd" logger.
    """
    return clock_over(HistoryStore(History(path, _log.warning), name, _log.warning))


def _reopen(history: History, name: str) -> "HistoryStore":
    return HistoryStore(history, name, _log.warning)


class HistoryStore:
    aligned = None

    def __init__(
        self, history: History, name: str, complain: Complain, beside: Device | None = None
    ) -> None:
        self.name, self._history, self._complain = name, history, complain
        self._device = device = device_named(history, name, complain, beside)
        self._runs, self._plan = device.runs, ArchivePlan(device)
        self._told: set[str] = set()
        self._phc: HistoryStore | None = None
        self._tai_settings: list[TaiSetting] | None = None
        self._utc: RecordedUtc | None = None
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is opened again where it is unpickled, as the history stands there and then."""
        return _reopen, (self._history, self.name)

    @property
    def host(self) -> str:
        """Its present name, or "" if that is not known."""
        return self._device.hosts[-1].name

    @property
    def finder(self) -> native.Archive:
        """Each thread has its own, as it caches records without a lock."""
        archive: native.Archive | None = getattr(self._threads, "archive", None)
        if archive is None:
            archive = self._threads.archive = self._plan.new_archive()
        return archive

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Nothing can be mended, but damage that a stamp met is named, once."""
        while met := self.finder.take_damage():
            run, record = self._plan.runs[met[0]], met[1]
            self._tell(changed(run.path) if record is None else run.damage(record))
        return False

    def find_to_utc(self, find: Callable[[native.Finder], Found]) -> Found:
        if self._utc is None:
            utc = self._history.utc.of(host.name for host in self._device.hosts)
            self._utc = RecordedUtc(utc, self._plan.boot_ids)
        found = find(self.finder)
        self._utc.widen(found.times)
        return found

    def phc(self) -> "HistoryStore":
        name = self.name + places.PHC_SUFFIX
        self._phc = self._phc or HistoryStore(self._history, name, self._complain, self._device)
        return self._phc

    def is_phc(self) -> bool:
        return any(run.description.is_phc for run in self._runs)

    def bits(self) -> tuple[int, int]:
        return self._plan.newest.stamp_bits, self._plan.newest.wrap_bits

    def tick_ns(self) -> int:
        return max(run.description.tick_ns for run in self._runs)

    def knows_tai(self) -> bool:
        return bool(self.tai_settings())

    def tai_settings(self) -> list[TaiSetting]:
        if self._tai_settings is None:
            self._tai_settings = tai_settings(self._runs)
        return self._tai_settings

    def rate(self) -> int:
        return self._runs[-1].last.rate

    def extents(self) -> list[Extent]:
        ends = [(stretch.first, stretch.last) for stretch in self._plan.stretches]
        return [Extent(a.first, a.time_ns, b.end - 1, b.end_ns) for a, b in ends]

    def _tell(self, damage: str) -> None:
        if damage not in self._told:
            self._told.add(damage)
            self._complain(damage)
