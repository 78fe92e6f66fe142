"""Finds a history's files, and the runs in them."""

import datetime
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.mend import mend_days, mend_exports
from phcsyncd.history.scan import DAY_FILE, NotAHistory, Scan
from phcsyncd.history.stored_run import NS_PER_DAY, Run, opened
from phcsyncd.history.stored_run import Complain as Complain

EPOCH_DATE = datetime.date(1970, 1, 1)
CURE = "give an export or the daemon's state directory"


def history_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "history")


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
    names: set[str] = field(default_factory=set)
    day_runs: list[Run] | None = None

    def days(self) -> list[tuple[int, str]]:
        return [(day_ns, path) for path in self._paths() if (day_ns := _day_ns(path)) is not None]

    def exports(self) -> list[str]:
        return [path for path in self._paths() if _day_ns(path) is None]

    def _paths(self) -> list[str]:
        return [os.path.join(self.path, name) for name in sorted(self.names)]


#: One path's folders, by the clock that each is named after. The one under "" may hold any.
_Listing = dict[str, _Folder]


def distinct_paths(paths: places.StrPath | Iterable[places.StrPath]) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if distinct := list(dict.fromkeys(os.fspath(path) for path in given)):
        return distinct
    raise Unavailable(f"the list of histories is empty; {CURE}")


class History:
    """Exports, state directories, or any folders or files within them. It holds no file open."""

    def __init__(
        self, paths: places.StrPath | Iterable[places.StrPath], complain: Complain
    ) -> None:
        self.paths = distinct_paths(paths)
        self._complain = complain
        #: Each folder that has files, by its real path, so that none is read twice.
        self._folders: dict[str, _Folder] = {}
        #: Files that were given by name, and so must be histories.
        self._named_files: set[str] = set()
        try:
            # Files are opened again later, perhaps from another working directory.
            self._listings = [self._list(p and str(Path(p).absolute())) for p in self.paths]
        except OSError as error:
            raise Unavailable(
                f"can't read the history in {error.filename}: {error.strerror}; {CURE}"
            ) from None
        self._export_runs: list[Run] | None = None

    def runs(self, clock: str | None = None) -> list[Run]:
        """Every run, or those recorded under one name. "" is for those whose name is lost."""
        if self._export_runs is None:
            paths = [path for folder in self._folders.values() for path in folder.exports()]
            self._export_runs = mend_exports([r for path in paths for r in self._read(path) or ()])
        folders = [f for listing in self._listings for f in self._to_search(listing, clock)]
        found = [run for folder in dict.fromkeys(folders) for run in self._day_runs(folder)]
        return [run for run in self._export_runs + found if clock in (None, run.description.clock)]

    def clock_names(self) -> list[str]:
        return sorted({run.description.clock for run in self.runs()} - {""})

    def _to_search(self, listing: _Listing, clock: str | None) -> Iterable[_Folder]:
        likely = [folder for name, folder in listing.items() if name in ("", clock)]
        is_there = (r.description.clock == clock for f in likely for r in self._day_runs(f))
        # Where it is not under its own name, the folders may be named after hosts.
        return likely if clock == "" or (clock and any(is_there)) else listing.values()

    def _day_runs(self, folder: _Folder) -> list[Run]:
        if folder.day_runs is None:
            read = [(day_ns, self._read(path)) for day_ns, path in folder.days()]
            runs = mend_days([(day_ns, runs) for day_ns, runs in read if runs is not None])
            # An export may be named after its day too.
            folder.day_runs = mend_exports(runs)
        return folder.day_runs

    def _list(self, path: str) -> _Listing:
        if not os.path.isdir(path):
            os.stat(path)
            folder = self._add(os.path.dirname(path), [path])
            self._named_files.add(os.path.join(folder.path, os.path.basename(path)))
            return {"": folder}
        if os.path.isdir(history_dir(path)):
            path = history_dir(path)
        inner = {name: os.path.join(path, name) for name in places.clock_names(path)}
        paths = {"": path} | {name: p for name, p in inner.items() if os.path.isdir(p)}
        return {name: self._add(p, day_files(p)) for name, p in paths.items()}

    def _add(self, path: str, files: list[str]) -> _Folder:
        folder = self._folders.setdefault(os.path.realpath(path), _Folder(path))
        folder.names.update(map(os.path.basename, files))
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


def _day_ns(path: str) -> int | None:
    """When a day file's day begins, or None for any other file."""
    named = DAY_FILE.fullmatch(os.path.basename(path))
    try:
        day = named and datetime.date.fromisoformat(named[1])
    except ValueError:
        return None
    return (day - EPOCH_DATE).days * NS_PER_DAY if day else None
