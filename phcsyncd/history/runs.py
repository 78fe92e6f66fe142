"""Finds a history's files, and the runs in them."""

import contextlib
import datetime
import logging
import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from phcsyncd import locations
from phcsyncd.errors import Unavailable
from phcsyncd.files import fingerprint
from phcsyncd.history import records, utc_records
from phcsyncd.history.day_log import EPOCH_DATE, day_of
from phcsyncd.history.fleet import Host, sort_by_host
from phcsyncd.history.paths import (
    Paths,
    Source,
    as_texts,
    bare_paths,
    explained_listing,
    history_dir,
    is_state_dir,
    one_host,
    sources_of,
    with_state_dirs,
)
from phcsyncd.history.scan import NotAHistory, Scan
from phcsyncd.history.stored_run import Complain as Complain
from phcsyncd.history.stored_run import Run, mend_days, mend_exports, opened
from phcsyncd.history.utc_hosts import UtcByHost
from phcsyncd.history.utc_parts import list_files
from phcsyncd.units import NS_PER_DAY

_log = logging.getLogger("phcsyncd")

#: So many of those that were unpickled last are kept.
_KEPT_HISTORIES = 4
#: A year has further files only if its first was found damaged.
_THINNED_FILE = re.compile(r"([12][0-9]{3})(\.[0-9]+)?" + re.escape(records.THINNED_SUFFIX))


def history_files(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if name.endswith(records.SUFFIXES))
    return [os.path.join(folder, name) for name in names]


def year_of(path: str) -> int | None:
    """Return the year whose thinned days a file holds, or None for any other file."""
    named = _THINNED_FILE.fullmatch(os.path.basename(path))
    return int(named[1]) if named else None


def thinned_files(folder: str) -> list[str]:
    return [path for path in history_files(folder) if year_of(path)]


def first_day_of(year: int) -> int:
    return (datetime.date(year, 1, 1) - EPOCH_DATE).days


def read_runs(path: str, complain: Complain) -> list[Run]:
    with opened(path) as fd:
        return Scan(path, fd, complain).runs


@dataclass(eq=False)
class _Folder:
    """The files to read in one folder. Its day files go together, and never with another's."""

    path: str
    #: Each file's name, and the HOST= that it was given.
    names: dict[str, str] = field(default_factory=dict)

    def days(self) -> list[tuple[int, str]]:
        days = ((day_of(path, records.SUFFIX), path) for path in self._paths())
        return [(day, path) for day, path in days if day is not None]

    def years(self) -> list[tuple[int, str]]:
        return [(year, path) for path in self._paths() if (year := year_of(path))]

    def exports(self) -> list[str]:
        return [p for p in self._paths() if day_of(p, records.SUFFIX) is None and not year_of(p)]

    def _paths(self) -> list[str]:
        return [os.path.join(self.path, name) for name in sorted(self.names)]


class History:
    """Exports, state directories, or any folders or files within them. It holds no file open."""

    def __init__(self, paths: Paths, complain: Complain) -> None:
        paths = as_texts(paths)
        self.sources = sources_of(paths)
        #: As they were typed, but for any HOST=.
        self.paths = bare_paths(paths)
        self._complain = cache(complain)
        #: Each folder that has files, by its real path, so that none is read twice.
        self._folders: dict[str, _Folder] = {}
        #: Files that were given by name, and so must be histories.
        self._named_files: set[str] = set()
        self._state_dirs: set[str] = set()
        with explained_listing():
            for source in with_state_dirs(self.sources):
                self._list(source)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of many clocks has their history once, so its files are looked over once."""
        return _reopen, tuple(map(str, self.sources))

    @cached_property
    def hosts(self) -> dict[str, Host]:
        """Those that have runs, in the order of their names."""
        folders = self._folders.values()
        exports = [run for f in folders for path in f.exports() for run in self._read(path) or ()]
        runs = mend_exports(exports) + [run for folder in folders for run in self._day_runs(folder)]
        given = {os.path.join(f.path, name): h for f in folders for name, h in f.names.items()}
        return sort_by_host(runs, given.__getitem__)

    @cached_property
    def utc(self) -> UtcByHost:
        return UtcByHost(self.sources, self.hosts, self._complain)

    def files(self) -> list[str]:
        """All that it may read, for the clocks or for UTC."""
        ours = (os.path.join(f.path, name) for f in self._folders.values() for name in f.names)
        return sorted({*ours, *(file.path for file in list_files(self.sources))})

    def home_of(self, file: str) -> str:
        """The state directory that a file was found in, or else the file."""
        folders = (os.path.realpath(folder) for folder in Path(file).parents[1:3])
        return next(filter(self._state_dirs.__contains__, folders), file)

    def hosts_once_named(self, name: str) -> list[Host]:
        return self._by_former_name.get(name, [])

    def hosts_with(self, clock: str) -> list[Host]:
        return self._by_clock.get(clock, [])

    def runs(self) -> list[Run]:
        return [run for host in self.hosts.values() for run in host.runs]

    def clocks_by_host(self) -> dict[str, list[str]]:
        """Those whose host is not known are under an empty name."""
        clocks = {name: sorted(filter(None, host.clocks)) for name, host in self.hosts.items()}
        return {name: own for name, own in clocks.items() if own}

    @cached_property
    def _by_former_name(self) -> dict[str, list[Host]]:
        return _index((name, h) for h in self.hosts.values() for name in h.former_names)

    @cached_property
    def _by_clock(self) -> dict[str, list[Host]]:
        return _index((clock, h) for h in self.hosts.values() for clock in h.clocks)

    def _day_runs(self, folder: _Folder) -> list[Run]:
        # The daemon removes a day's file only after its year's has the day. So if the day files
        # are read first, a day that is thinned meanwhile is found in one or the other.
        read = [(day, path, self._read(path)) for day, path in folder.days()]
        days = [(day, runs) for day, _, runs in read if runs is not None]
        if gone := [path for _, path, runs in read if runs is None]:
            with contextlib.suppress(FileNotFoundError):
                host = folder.names[os.path.basename(gone[0])]
                self._add(folder.path, thinned_files(folder.path), host)
        for year, path in folder.years():
            if (thinned := self._read(path)) is not None:
                # Each run takes its own place, as days that were not thinned may lie between.
                days += [(run.days.start, [run]) for run in thinned] or [(first_day_of(year), [])]
        days.sort(key=lambda pair: pair[0])
        runs = mend_days([(day * NS_PER_DAY, runs) for day, runs in days])
        # An export may be named after its day too.
        return mend_exports(runs)

    def _list(self, source: Source) -> None:
        path, host = source
        if not os.path.isdir(path):
            os.stat(path)
            if path.endswith(utc_records.SUFFIX):
                return
            folder = self._add(os.path.dirname(path), [path], host)
            self._named_files.add(os.path.join(folder.path, os.path.basename(path)))
            return
        if is_state_dir(path):
            self._state_dirs.add(os.path.realpath(path))
        if os.path.isdir(history_dir(path)):
            path = history_dir(path)
        inner = [os.path.join(path, name) for name in locations.clock_names(path)]
        for each in [path, *filter(os.path.isdir, inner)]:
            self._add(each, history_files(each), host)

    def _add(self, path: str, files: list[str], host: str) -> _Folder:
        folder = self._folders.setdefault(os.path.realpath(path), _Folder(path))
        for file in files:
            name = os.path.basename(file)
            folder.names[name] = one_host(file, folder.names.get(name, ""), host)
        return folder

    def _read(self, path: str) -> list[Run] | None:
        try:
            return read_runs(path, self._complain)
        except NotAHistory as error:
            if path in self._named_files:
                raise
            self._complain(str(error))
        except FileNotFoundError:
            pass  # thinned or removed since it was listed
        except OSError as error:
            raise Unavailable(f"can't read {path}: {error.strerror}") from None
        return None


def _reopen(*paths: str) -> History:
    """A worker unpickles the same for each task, so one whose files are unchanged is not read."""
    files = History(paths, _log.warning).files()
    return _unchanged(paths, tuple(zip(files, map(_state_of, files), strict=True)))


@lru_cache(_KEPT_HISTORIES)
def _unchanged(paths: tuple[str, ...], _states: Hashable) -> History:
    return History(paths, _log.warning)


def _state_of(path: str) -> tuple[int, ...] | None:
    try:
        return fingerprint(path)
    except OSError:
        return None


def _index(pairs: Iterable[tuple[str, Host]]) -> dict[str, list[Host]]:
    index: dict[str, list[Host]] = {}
    for key, host in pairs:
        index.setdefault(key, []).append(host)
    return index
