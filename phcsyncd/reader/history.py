"""The store in a history.

Bounds to UTC from a history, which is read only for the boots and days that stamps lie in.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from phcsyncd import locations, native
from phcsyncd.answers import Found, Times, boots_of, columns_of
from phcsyncd.errors import Error
from phcsyncd.history.archive import ArchivePlan
from phcsyncd.history.identity import Device, device_named
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, changed, tai_settings
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.segment import TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.lookup import as_instant
from phcsyncd.reader.store import Extent, Limits
from phcsyncd.units import NS_PER_DAY
from phcsyncd.utc.period import BoundTable

#: A day's table takes about 140 kB.
KEPT_TABLES = 256
#: A stamp whose own bound spans more days, as a step of years gives it, gets no bound to UTC.
MOST_DAYS = 3
_BEFORE_ANY = native.Window(-1, 0, 0)


class RecordedUtc:
    def __init__(self, history: UtcHistory, boot_ids: Sequence[str]) -> None:
        """`boot_ids` are numbered as in the Archive."""
        self._table = lru_cache(KEPT_TABLES)(partial(_read_table, history, boot_ids))

    def widen(self, times: Times) -> None:
        columns, boots = columns_of(times), boots_of(times)
        fields = native.widen_by_rows(columns, boots, _BEFORE_ANY, b"", b"")
        while fields:
            table = self._table(window := native.Window(*fields))
            fields = native.widen_by_rows(columns, boots, window, table.since_ns, table.bound_ns)


def _read_table(history: UtcHistory, boot_ids: Sequence[str], window: native.Window) -> BoundTable:
    table, boot_id = BoundTable(), boot_ids[window.boot]
    if boot_id and window.last_day - window.first_day < MOST_DAYS:
        since_ns, until_ns = window.first_day * NS_PER_DAY, (window.last_day + 1) * NS_PER_DAY
        for period in history.periods(since_ns=since_ns, until_ns=until_ns, boots={boot_id}):
            table.add(period)
    return table


_log = logging.getLogger("phcsyncd")


def open_history(
    path: locations.StrPath | Iterable[locations.StrPath],
    name: str,
    *,
    since_ns: int | None = None,
    until_ns: int | None = None,
) -> Clock:
    """Open a clock in an export or a state directory, or in several, as it stands now.

    A path may be HOST=PATH, and the name HOST/CLOCK. `since_ns` and `until_ns` say when the stamps
    were taken; with neither, that may be at any time that the host has recorded.
    Damage is named as a warning on the "phcsyncd" logger.
    """
    since_ns = None if since_ns is None else as_instant("since_ns", since_ns)
    until_ns = None if until_ns is None else as_instant("until_ns", until_ns)
    if since_ns is not None and until_ns is not None and until_ns < since_ns:
        raise Error("until_ns is earlier than since_ns; swap them")
    return clock_over(_open(History(path, _log.warning), name, since_ns, until_ns))


def _open(
    history: History, name: str, since_ns: int | None, until_ns: int | None
) -> "HistoryStore":
    return HistoryStore(history, name, _log.warning, window_ns=(since_ns, until_ns))


class HistoryStore:
    aligned = None

    def __init__(
        self,
        history: History,
        name: str,
        complain: Complain,
        beside: Device | None = None,
        window_ns: tuple[int | None, int | None] = (None, None),
    ) -> None:
        self.name, self._history, self._complain = name, history, complain
        self._device = device = device_named(history, name, complain, beside)
        self.runs, self._plan = device.runs, ArchivePlan(device)
        self._window_ns = window_ns
        self._told: set[str] = set()
        self._phc: HistoryStore | None = None
        self._tai_settings: list[TaiSetting] | None = None
        self._utc: RecordedUtc | None = None
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is opened again where it is unpickled, as the history stands there and then."""
        return _open, (self._history, self.name, *self._window_ns)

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
            if self._window_ns != (None, None):
                archive.limit(*self.limits()[:2])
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
        name = self.name + locations.PHC_SUFFIX
        self._phc = self._phc or HistoryStore(self._history, name, self._complain, self._device)
        return self._phc

    def is_phc(self) -> bool:
        return any(run.description.is_phc for run in self.runs)

    def bits(self) -> tuple[int, int]:
        return self._plan.newest.stamp_bits, self._plan.newest.wrap_bits

    def tick_ns(self) -> int:
        return max(run.description.tick_ns for run in self.runs)

    def knows_tai(self) -> bool:
        return bool(self.tai_settings())

    def tai_settings(self) -> list[TaiSetting]:
        if self._tai_settings is None:
            self._tai_settings = tai_settings(self.runs)
        return self._tai_settings

    def rate(self) -> int:
        return self.runs[-1].last.rate

    def extents(self) -> list[Extent]:
        ends = [(stretch.first, stretch.last) for stretch in self._plan.stretches]
        return [Extent(a.first, a.time_ns, b.end - 1, b.end_ns, b.epoch) for a, b in ends]

    def limits(self) -> Limits:
        since_ns, until_ns = self._window_ns
        return Limits(
            self._plan.since_ns if since_ns is None else since_ns,
            self._plan.until_ns if until_ns is None else until_ns,
        )

    def has_boot(self, boot_id: str) -> bool:
        return boot_id in self._plan.boot_ids

    def is_of_one_boot(self) -> bool:
        """Whether it goes back to the clock's first epoch, with no other boot since."""
        boot_ids = {run.description.boot_id for run in self.runs}
        return len(boot_ids) == 1 and min(run.first.epoch for run in self.runs) == 1

    def _tell(self, damage: str) -> None:
        if damage not in self._told:
            self._told.add(damage)
            self._complain(damage)
