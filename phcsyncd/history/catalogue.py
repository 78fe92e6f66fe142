"""Finds the files of a history under the paths that a user gives, and opens them as a `History`.

A path is an export, a state directory, a folder of those, or a part of a state directory, and it
may be written HOST=PATH to say which host it came from. A state directory holds
`history/CLOCK/YYYY-MM-DD.phch` for recent days, `history/CLOCK/YYYY.phct` for thinned years, and
the UTC history in `utc/`.

`Catalogue` lists and scans those files, for the clocks' runs and the UTC periods together.
`History` sorts its results by host, and is what the readers and the commands open.
"""

import contextlib
import logging
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from phcsyncd import locations, system
from phcsyncd.errors import Unavailable, printable
from phcsyncd.files import file_version
from phcsyncd.history import day_log, records, utc_records
from phcsyncd.history.day_log import day_of, first_day_of, history_dir, utc_dir
from phcsyncd.history.hosts import Host, UtcByHost, sort_by_host
from phcsyncd.history.names import ClockNames
from phcsyncd.history.runs import (
    StoredRun,
    Warn,
    open_for_reading,
    repair_day_runs,
    repair_export_runs,
    skipped_if_gone,
)
from phcsyncd.history.scan import FileScan, NotAHistory, read_runs
from phcsyncd.history.utc_history import (
    GROWING_FILE_NAME,
    OnRead,
    UtcPart,
    part_for_file,
    part_for_section,
    use_as_read,
)
from phcsyncd.history.utc_records import UtcSection
from phcsyncd.units import NS_PER_DAY

_HINT = "give an export or the daemon's state directory"

Paths = locations.StrPath | Iterable[locations.StrPath]


class HistoryPath(NamedTuple):
    """A path that a history is opened from."""

    path: str
    #: The HOST of HOST=PATH, which overrides any name that the files record, or "".
    host: str = ""

    def __str__(self) -> str:
        return f"{self.host}={self.path}" if self.host else self.path


_log = logging.getLogger("phcsyncd")

#: The number of unpickled histories that a process caches.
_KEPT_HISTORIES = 4
#: Matches YYYY.phct and YYYY.N.phct. A year has further files only if its first could not be
#: extended.
_THINNED_FILE = re.compile(r"([12][0-9]{3})(\.[0-9]+)?" + re.escape(records.THINNED_SUFFIX))
#: Matches the name of a history's file that has been compressed. The group is its former name.
_COMPRESSED_FILE = re.compile(r"(?is)(.+\.phc[htu])\.(?:gz|gzip|zstd?|xz|bz2|lz4|zip)")

#: The number of a clock's newest day files that are searched for its last epoch.
_SEARCHED_DAYS = 32


def is_state_dir(path: str) -> bool:
    return os.path.isdir(history_dir(path)) or os.path.isdir(utc_dir(path))


def _as_strings(paths: Paths) -> list[str]:
    """Return one path, or several, as a list of distinct strings."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    return list(dict.fromkeys(os.fspath(path) for path in given))


def bare_paths(paths: Paths) -> list[str]:
    """Return the distinct paths as they were typed, without any HOST=."""
    return list(dict.fromkeys(_parse_path(text).path for text in _as_strings(paths)))


def _parse_paths(paths: Paths) -> list[HistoryPath]:
    """Parse each PATH or HOST=PATH, and make the path absolute.

    The files are opened again later, when the working directory may have changed.
    """
    sources = [_parse_path(text) for text in _as_strings(paths)]
    if not sources:
        raise Unavailable(f"the list of histories is empty; {_HINT}")
    return [HistoryPath(path and str(Path(path).absolute()), host) for path, host in sources]


def _parse_path(text: str) -> HistoryPath:
    """Split HOST=PATH, unless the whole text is an existing path or has a slash before the =."""
    host, has_equals, path = text.partition("=")
    if not has_equals or "/" in host or os.path.lexists(text):
        return HistoryPath(text)
    # A shell expands a ~ after the = only if the host's name is a valid variable name.
    path = path if os.path.lexists(path) else os.path.expanduser(path)
    if not os.path.lexists(path):
        raise Unavailable(
            printable(
                f"can't read the history in {text}: neither that nor {path!r} exists; {_HINT}"
            )
        )
    try:
        return HistoryPath(path, locations.normalise_host_name(host))
    except ValueError as error:
        raise Unavailable(f"{host!r:.64} can't be the HOST of HOST=PATH; {error}") from None


def _agreed_host(file: str, a: str, b: str) -> str:
    """Return the HOST= of a file that was found under two paths, which must not disagree."""
    if a and b and a != b:
        raise Unavailable(f"{file} is given both as {a}'s and as {b}'s; give it one HOST=")
    return a or b


@contextlib.contextmanager
def _explained_listing() -> Iterator[None]:
    """Turn an OSError from listing a history into `Unavailable`, with a hint."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"can't read the history in {error.filename}: {error.strerror}; {_HINT}"
        ) from None


def year_of(path: str) -> int | None:
    """Return the year whose thinned days a file holds, or None for any other file."""
    named = _THINNED_FILE.fullmatch(os.path.basename(path))
    return int(named[1]) if named else None


def thinned_files(folder: str) -> list[str]:
    """Return the paths of the thinned files in a clock's folder."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if year_of(name)]


def last_epochs(state_dir: str) -> dict[str, int]:
    """Return the highest epoch number in the recent and thinned days, by name and by identity.

    Several files are searched, because after a start with a wrong date the file with the latest
    name is not the one that was written last.
    """
    epochs: dict[str, int] = {}
    for name in locations.clock_names(history_dir(state_dir)):
        folder, paths, runs = os.path.join(history_dir(state_dir), name), [], []
        with contextlib.suppress(OSError):
            paths = list(day_log.list_days(folder, records.SUFFIX).values())[-_SEARCHED_DAYS:]
            paths += thinned_files(folder)
        for path in paths:
            with contextlib.suppress(OSError, Unavailable):
                runs += read_runs(path, lambda _: None)
        # A run that has lost its description may be that of any device which has had the name.
        devices = set(filter(locations.split_identity, {run.description.identity for run in runs}))
        for run in runs:
            identity = run.description.identity
            for key in (name, *(devices & {identity} if identity else devices)):
                # The modulus leaves room in the 32-bit field for the epochs that follow.
                epochs[key] = max(epochs.get(key, 0), run.last.epoch % 2**30)
    return epochs


def has_earlier_boot(state_dir: str) -> bool:
    """Return whether any clock's history, or the UTC history, holds a boot other than this one."""
    ours = {"", system.boot_id()}
    try:
        catalogue = Catalogue([HistoryPath(state_dir)], _ignore)
        # The oldest file of each folder comes first, and usually settles it.
        for path in catalogue.given_hosts():
            with contextlib.suppress(OSError, Unavailable):
                if {run.description.boot_id for run in read_runs(path, _ignore)} - ours:
                    return True
        parts = catalogue.utc_parts(_ignore)
        return any(each.block.boot_id not in ours for part in parts for each in part.blocks())
    except (OSError, Unavailable):
        return False


def _ignore(_: str) -> None:
    """Discard a warning of corruption, which concerns only those who read the history."""


@dataclass(eq=False)
class _Folder:
    """The files of runs in one folder. Its day files are repaired together, as one sequence."""

    path: str
    #: Each file's name, and the HOST that it was given with HOST=PATH, or "".
    names: dict[str, str] = field(default_factory=dict)

    def days(self) -> list[tuple[int, str]]:
        """Return the day and the path of each day file."""
        days = ((day_of(path, records.SUFFIX), path) for path in self._paths())
        return [(day, path) for day, path in days if day is not None]

    def years(self) -> list[tuple[int, str]]:
        """Return the year and the path of each thinned file."""
        return [(year, path) for path in self._paths() if (year := year_of(path))]

    def exports(self) -> list[str]:
        """Return the paths of the files that are named after neither a day nor a year."""
        return [p for p in self._paths() if day_of(p, records.SUFFIX) is None and not year_of(p)]

    def _paths(self) -> list[str]:
        return [os.path.join(self.path, name) for name in sorted(self.names)]


class Catalogue:
    """The files of a history, for both the clocks and UTC. No file is scanned twice.

    The folders are listed on construction, and the files are scanned by `read_runs`. The same scan
    finds an export's UTC sections, which are kept for `utc_parts`. The daemon's UTC files are
    listed only when they are needed, because there is one for each day and most readers never ask.
    """

    def __init__(self, sources: Iterable[HistoryPath], warn: Warn) -> None:
        self._warn = warn
        #: Each folder by its real path, so that a folder that is given twice is read once.
        self._folders: dict[str, _Folder] = {}
        #: Files that were given by name, and so must be histories.
        self._named_files: set[str] = set()
        self._state_dirs: set[str] = set()
        #: The folders that are listed for UTC files on demand.
        self._utc_folders: list[HistoryPath] = []
        #: The other files that may hold UTC periods: exports, and UTC files given by name.
        self._other_utc_files: list[HistoryPath] = []
        #: The UTC sections and the warnings that the scan of each file found, by its path.
        self._scanned: dict[str, tuple[list[UtcSection], list[str]]] = {}
        #: Files in the folders that are named as histories, but of which nothing could be read.
        self.unread_files: set[str] = set()
        with _explained_listing():
            for path, host in sources:
                if os.path.isdir(path):
                    self._list_tree(path, host)
                else:
                    self._add_named_file(path, host)

    def read_runs(self) -> list[StoredRun]:
        """Scan every file, and return the runs with their losses and descriptions repaired."""
        folders = self._folders.values()
        exports = [run for f in folders for path in f.exports() for run in self._read(path) or ()]
        return repair_export_runs(exports) + [run for f in folders for run in self._day_runs(f)]

    def given_hosts(self) -> dict[str, str]:
        """Return the HOST that each file of runs was given with HOST=PATH, or "", by its path."""
        folders = self._folders.values()
        return {os.path.join(f.path, name): h for f in folders for name, h in f.names.items()}

    def utc_parts(self, warn: Warn, on_read: OnRead = use_as_read) -> list[UtcPart]:
        """Return the UTC files and the exports' sections, and report what their scans found."""
        parts: list[UtcPart] = []
        # The growing period is read before the folders are listed. If the daemon finishes it
        # meanwhile, it is then found in a day's file, even in a new one.
        for is_growing in (True, False):
            for path, host in self._utc_files(only_growing=is_growing):
                if (os.path.basename(path) == GROWING_FILE_NAME) == is_growing:
                    with skipped_if_gone(path):
                        found = self._utc_parts_in(path, warn, on_read)
                        parts += (part._replace(host=host) for part in found)
        return parts

    def files(self) -> list[str]:
        """Return the path of every file that may be read, for the clocks or for UTC."""
        return sorted({*self.given_hosts(), *(file.path for file in self._utc_files())})

    def home_of(self, file: str) -> str:
        """Return the state directory that a file was found in, or else the file's own path."""
        folders = (os.path.realpath(folder) for folder in Path(file).parents[1:3])
        return next(filter(self._state_dirs.__contains__, folders), file)

    def _add_named_file(self, path: str, host: str) -> None:
        """Add a file that the user named. It may have any suffix, and it must exist."""
        os.stat(path)
        if not path.endswith(utc_records.SUFFIX):
            folder, name = os.path.split(path)
            path = os.path.join(self._add(folder, [name], host).path, name)
            self._named_files.add(path)
        self._other_utc_files.append(HistoryPath(path, host))

    def _list_tree(self, path: str, host: str) -> None:
        """Add a state directory, or a folder of exports, clocks' folders and state directories."""
        has_clocks = os.path.isdir(history_dir(path))
        is_state = has_clocks or is_state_dir(path)
        if is_state:
            self._state_dirs.add(os.path.realpath(path))
        if has_clocks:
            self._utc_folders.append(HistoryPath(utc_dir(path), host))
            path = history_dir(path)
        names = self._list_folder(path, host, may_hold_utc=True)
        for name in filter(locations.CLOCK_NAME.fullmatch, names):
            if os.path.isdir(inner := os.path.join(path, name)):
                self._list_folder(inner, host, may_hold_utc=not has_clocks)
        for name in () if is_state else names:
            if not name.startswith(".") and is_state_dir(inner := os.path.join(path, name)):
                self._list_tree(inner, host)

    def _list_folder(self, path: str, host: str, may_hold_utc: bool) -> list[str]:
        """Add the history files that are directly in a folder, and return all the names in it."""
        names = sorted(os.listdir(path))
        folder = self._add(path, [name for name in names if name.endswith(records.SUFFIXES)], host)
        for found in filter(None, map(_COMPRESSED_FILE.fullmatch, names)):
            if found[1] not in names:
                self.unread_files.add(file := os.path.join(path, found[0]))
                self._warn(f"{printable(file)} is left out, as it must first be uncompressed")
        if may_hold_utc:
            exports = (os.path.join(folder.path, n) for n in names if n.endswith(records.SUFFIX))
            self._other_utc_files += (HistoryPath(export, host) for export in exports)
            if any(name.endswith(utc_records.SUFFIX) for name in names):
                self._utc_folders.append(HistoryPath(folder.path, host))
        return names

    def _add(self, path: str, names: Iterable[str], host: str) -> _Folder:
        """Add files of runs to a folder's entry, and return the entry."""
        folder = self._folders.setdefault(os.path.realpath(path), _Folder(path))
        for name in names:
            earlier = folder.names.get(name)
            folder.names[name] = (
                _agreed_host(os.path.join(path, name), earlier, host) if earlier else host
            )
        return folder

    def _day_runs(self, folder: _Folder) -> list[StoredRun]:
        """Return the runs of a folder's day files and thinned files, in order and repaired."""
        # The daemon removes a day's file only after the year's file has the day. So if the day
        # files are read first, a day that is thinned meanwhile is found in one or the other.
        read = [(day, path, self._read(path)) for day, path in folder.days()]
        days = [(day, runs) for day, _, runs in read if runs is not None]
        if gone := [path for _, path, runs in read if runs is None]:
            with contextlib.suppress(FileNotFoundError):
                host = folder.names[os.path.basename(gone[0])]
                self._add(folder.path, map(os.path.basename, thinned_files(folder.path)), host)
        for year, path in folder.years():
            if (thinned := self._read(path)) is not None:
                # Each run is sorted by its own day, as days that were not thinned may lie between.
                days += [(run.days.start, [run]) for run in thinned] or [(first_day_of(year), [])]
        days.sort(key=lambda pair: pair[0])
        runs = repair_day_runs([(day * NS_PER_DAY, runs) for day, runs in days])
        # A file that is named after a day may still be an export.
        return repair_export_runs(runs)

    def _read(self, path: str) -> list[StoredRun] | None:
        """Return a file's runs, or None if the file is gone or is not a history."""
        with skipped_if_gone(path):
            return self._scan(path, self._warn)
        return None

    def _scan(self, path: str, warn: Warn) -> list[StoredRun] | None:
        """Scan a file, keep its UTC sections and its warnings, and return its runs.

        A file that is not a history is an error if the user named it. Otherwise it gets a warning,
        and the result is None.
        """
        warnings: list[str] = []
        try:
            with open_for_reading(path) as fd:
                scan = FileScan(path, fd, warnings.append)
            runs, sections = scan.runs, scan.sections
        except NotAHistory as error:
            if path in self._named_files:
                raise
            warnings.append(str(error))
            runs, sections = None, []
        finally:
            for warning in warnings:
                warn(warning)
        self._scanned[path] = sections, warnings
        if not (runs or sections or year_of(path)) and day_of(path, records.SUFFIX) is None:
            self.unread_files.add(path)
        return runs

    def _utc_files(self, only_growing: bool = False) -> Iterable[HistoryPath]:
        """Return each file that may hold UTC periods, once.

        With `only_growing`, the UTC folders are not listed, but only checked for the file of the
        growing period.
        """
        found = []
        for folder, host in self._utc_folders:
            if only_growing:
                if os.path.lexists(growing := os.path.join(folder, GROWING_FILE_NAME)):
                    found.append(HistoryPath(growing, host))
            elif os.path.isdir(folder):
                with _explained_listing():
                    names = sorted(os.listdir(folder))
                wanted = (n for n in names if n.endswith((utc_records.SUFFIX, records.SUFFIX)))
                found += [HistoryPath(os.path.join(folder, name), host) for name in wanted]
        real_path = cache(os.path.realpath)
        files: dict[tuple[str, str], HistoryPath] = {}
        for path, host in found + self._other_utc_files:
            key = real_path(os.path.dirname(path)), os.path.basename(path)
            earlier_host = files[key].host if key in files else ""
            files[key] = HistoryPath(path, _agreed_host(path, earlier_host, host))
        return files.values()

    def _utc_parts_in(self, path: str, warn: Warn, on_read: OnRead) -> list[UtcPart]:
        """Return the parts of one file, and pass on the warnings from an export's scan."""
        if path.endswith(utc_records.SUFFIX):
            return [part_for_file(path, warn, on_read)]
        if path not in self._scanned:
            self._scan(path, lambda _: None)
        sections, warnings = self._scanned[path]
        for warning in warnings:
            warn(warning)
        return [part_for_section(path, section, warn) for section in sections]


class History:
    """The runs and UTC periods under some paths, sorted by host.

    A path may be an export, a state directory, a folder of those, or any folder or file within a
    state directory. The files are scanned on first use, and none is held open. Each warning is
    passed on only once.
    """

    def __init__(self, paths: Paths, warn: Warn) -> None:
        paths = _as_strings(paths)
        self._sources = _parse_paths(paths)
        #: The paths as they were typed, without any HOST=.
        self.paths = bare_paths(paths)
        self._warn = cache(warn)
        self.catalogue = Catalogue(self._sources, self._warn)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the paths. Clocks that are pickled together share one reopened history."""
        return _reopen, tuple(map(str, self._sources))

    @cached_property
    def hosts(self) -> dict[str, Host]:
        """The hosts that have runs, keyed and ordered by name."""
        runs = self.catalogue.read_runs()
        return sort_by_host(runs, self.catalogue.given_hosts().__getitem__)

    @cached_property
    def clock_names(self) -> ClockNames:
        """The index of the clocks' names. Runs whose clock's name is lost have the clock ""."""
        return ClockNames((name, c) for name, host in self.hosts.items() for c in host.clocks)

    @cached_property
    def utc(self) -> UtcByHost:
        return self.open_utc(self._warn)

    def open_utc(self, warn: Warn, on_read: OnRead = use_as_read) -> UtcByHost:
        """Return the UTC history by host, with a separate callback for its files' corruption."""
        hosts, warn = self.hosts, cache(warn)
        return UtcByHost(self.catalogue.utc_parts(warn, on_read), hosts, warn)

    def files(self) -> list[str]:
        """Return the path of every file that may be read, for the clocks or for UTC."""
        return self.catalogue.files()

    def all_runs(self) -> list[StoredRun]:
        """Return the runs of every clock, the system's too."""
        return [run for host in self.hosts.values() for run in host.all_runs]

    def runs(self) -> list[StoredRun]:
        return [run for host in self.hosts.values() for run in host.runs]

    def clocks_by_host(self) -> dict[str, list[str]]:
        """Return the bare names of each host's clocks. Those of an unknown host are under ""."""
        clocks = {name: sorted(filter(None, host.clocks)) for name, host in self.hosts.items()}
        return {name: own for name, own in clocks.items() if own}

    def hosts_once_named(self, name: str) -> list[Host]:
        """Return the hosts that had this name before they were renamed."""
        return self._by_former_name.get(name, [])

    @cached_property
    def _by_former_name(self) -> dict[str, list[Host]]:
        """The hosts by each of their former names."""
        index: dict[str, list[Host]] = {}
        for host in self.hosts.values():
            for name in host.former_names:
                index.setdefault(name, []).append(host)
        return index


def _reopen(*paths: str) -> History:
    """Return the history for a pickle's paths, from a cache if none of its files has changed.

    A worker process unpickles the same history for each of its tasks, and should scan it only once.
    """
    files = History(paths, _log.warning).files()
    return _cached_history(paths, tuple(zip(files, map(_fingerprint_or_none, files), strict=True)))


@lru_cache(_KEPT_HISTORIES)
def _cached_history(paths: tuple[str, ...], _fingerprints: Hashable) -> History:
    """Open a history. The fingerprints of its files serve only as a part of the cache's key."""
    return History(paths, _log.warning)


def _fingerprint_or_none(path: str) -> tuple[int, ...] | None:
    """Return a file's fingerprint, or None if the file cannot be examined."""
    try:
        return file_version(path)
    except OSError:
        return None
