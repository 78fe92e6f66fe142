"""Finds a history's files, and the runs in them."""

import datetime
import logging
import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records, utc_records
from phcsyncd.history.fleet import Host, sort_by_host
from phcsyncd.history.mend import mend_days, mend_exports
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
from phcsyncd.history.scan import DAY_FILE, NotAHistory, Scan
from phcsyncd.history.stored_run import EPOCH_DATE, NS_PER_DAY, Run, opened
from phcsyncd.history.stored_run import Complain as Complain
from phcsyncd.history.utc_hosts import UtcByHost
from phcsyncd.history.utc_parts import list_files
from phcsyncd.linux.files import fingerprint

_log = logging.getLogger("phcsyncd")

#: So many of those that were unpickled last are kept.
_KEPT_HISTORIES = 4


def day_files(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if name.endswith(records.SUFFIX))
    return [os.path.join(folder, name) for name in names]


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
        return [(day_ns, path) for path in self._paths() if (day_ns := _day_ns(path)) is not None]

    def exports(self) -> list[str]:
        return [path for path in self._paths() if _day_ns(path) is None]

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
        read = [(day_ns, self._read(path)) for day_ns, path in folder.days()]
        runs = mend_days([(day_ns, runs) for day_ns, runs in read if runs is not None])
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
        inner = [os.path.join(path, name) for name in places.clock_names(path)]
        for each in [path, *filter(os.path.isdir, inner)]:
            self._add(each, day_files(each), host)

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
            pass  # expired since it was listed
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


def _day_ns(path: str) -> int | None:
    """When a day file's day begins, or None for any other file."""
    named = DAY_FILE.fullmatch(os.path.basename(path))
    try:
        day = named and datetime.date.fromisoformat(named[1])
    except ValueError:
        return None
    return (day - EPOCH_DATE).days * NS_PER_DAY if day else None
