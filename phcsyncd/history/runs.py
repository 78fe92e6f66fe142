"""Finds a history's files, and the runs in them."""

import datetime
import os
from pathlib import Path

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.mend import mend_days, mend_exports
from phcsyncd.history.scan import DAY_FILE, NotAHistory, Scan
from phcsyncd.history.stored_run import NS_PER_DAY, Run, opened
from phcsyncd.history.stored_run import Complain as Complain

EPOCH_DATE = datetime.date(1970, 1, 1)


def history_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "history")


def day_files(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if name.endswith(records.SUFFIX))
    return [os.path.join(folder, name) for name in names]


def read_runs(path: str, complain: Complain) -> list[Run]:
    with opened(path) as fd:
        return Scan(path, fd, complain).runs


class History:
    """An export, a state directory, or any folder or file within one. It holds no file open."""

    def __init__(self, path: places.StrPath, complain: Complain) -> None:
        self.path, self._complain = os.fspath(path), complain
        try:
            # Files are opened again later, perhaps from another working directory.
            self._root = self.path and str(Path(path).absolute())
            folders = self._list(self._root)
        except OSError as error:
            raise Unavailable(
                f"can't read the history in {error.filename}: {error.strerror}; "
                "give an export or the daemon's state directory"
            ) from None
        paths = [path for paths in folders.values() for path in paths]
        self._days = {
            name: [(day_ns, path) for path in paths if (day_ns := _day_ns(path)) is not None]
            for name, paths in folders.items()
        }
        self._exports = [path for path in paths if _day_ns(path) is None]
        self._runs_by_folder: dict[str, list[Run]] = {}
        self._export_runs: list[Run] | None = None

    def runs(self, clock: str | None = None) -> list[Run]:
        """Every run, or those recorded under one name. "" is for those whose name is lost."""
        if self._export_runs is None:
            runs = [run for path in self._exports for run in self._read(path) or ()]
            self._export_runs = mend_exports(runs)
        folders = [folder for folder in self._days if clock is None or folder in ("", clock)]
        found = self._export_runs + [run for folder in folders for run in self._day_runs(folder)]
        named = [run for run in found if clock in (None, run.description.clock)]
        if clock and not named:  # the folders may be named after hosts
            return [run for run in self.runs() if run.description.clock == clock]
        return named

    def clock_names(self) -> list[str]:
        return sorted({run.description.clock for run in self.runs()} - {""})

    def _day_runs(self, folder: str) -> list[Run]:
        if folder not in self._runs_by_folder:
            read = [(day_ns, self._read(path)) for day_ns, path in self._days[folder]]
            runs = mend_days([(day_ns, runs) for day_ns, runs in read if runs is not None])
            # An export may be named after its day too.
            self._runs_by_folder[folder] = mend_exports(runs)
        return self._runs_by_folder[folder]

    def _list(self, path: str) -> dict[str, list[str]]:
        """The files of each clock's folder. Those under "" may hold any clock."""
        if not os.path.isdir(path):
            os.stat(path)
            return {"": [path]}
        if os.path.isdir(history_dir(path)):
            path = history_dir(path)
        names = [n for n in places.clock_names(path) if os.path.isdir(os.path.join(path, n))]
        return {"": day_files(path)} | {n: day_files(os.path.join(path, n)) for n in names}

    def _read(self, path: str) -> list[Run] | None:
        try:
            return read_runs(path, self._complain)
        except NotAHistory as error:
            if path == self._root:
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
