"""A clock that reads a history."""

import logging

from phcsyncd import _native, places
from phcsyncd.answers import Times
from phcsyncd.clock.base import Clock
from phcsyncd.clock.phc import Extent
from phcsyncd.errors import NoSuchClock
from phcsyncd.history.runs import Complain, History, Run, damage

_log = logging.getLogger("phcsyncd")


def open_history(path: places.StrPath, name: str) -> Clock:
    """Open a clock in an export or a state directory, as it stands now.

    Damage is named as a warning on the "phcsyncd" logger.
    """
    return HistoryClock(History(path, _log.warning), name, _log.warning)


def runs_of(history: History, name: str, complain: Complain) -> list[Run]:
    """The runs of the device that last had this name, under whichever name each was recorded."""
    named = history.runs(name) if places.CLOCK_NAME.fullmatch(name) else []
    if not named:
        raise NoSuchClock(name, history.clock_names())
    newest = max(named, key=lambda run: (bool(run.context.identity), run.last.time_ns))
    identity = newest.context.identity
    if newest.context.source in ("simulated", "cpu") or not identity:
        return named
    own = [run for run in named if run.context.identity in (identity, "")]
    if len(own) < len(named):
        complain(f"another device was once named {name}; only {identity}'s history is used")
    runs = list(own)
    for run in history.runs():
        if run.context.identity == identity and run.context.clock != name:
            # Where both names were recorded at once, keep ours.
            ours = [
                other.first.time_ns
                for other in runs
                if other.context.clock != run.context.clock
                and other.context.boot_id == run.context.boot_id
                and other.first.time_ns < run.last.end_ns
                and other.last.end_ns > run.first.time_ns + 1
            ]
            if part := run.before(min(ours)) if ours else run:
                runs.append(part)
    return sorted(runs, key=lambda run: run.first.time_ns)


class HistoryClock(Clock):
    def __init__(self, history: History, name: str, complain: Complain) -> None:
        super().__init__(name)
        self._history, self._complain = history, complain
        self._runs = runs_of(history, name, complain)
        self._named: set[str] = set()
        self._store = _native.Archive(
            [
                (run.memory, 2**run.context.stamp_bits - 1, 2**run.context.wrap_bits - 1)
                for run in self._runs
            ]
        )

    def _recover(self, times: Times) -> bool:
        archive = self._open_store()
        assert isinstance(archive, _native.Archive)
        for i, run in enumerate(self._runs):
            number = archive.damaged(i)
            if (
                number is not None
                and (text := damage(run.path, run.start + number)) not in self._named
            ):
                self._named.add(text)
                self._complain(text)
        return False

    def _open_other(self, name: str) -> Clock:
        return HistoryClock(self._history, name, self._complain)

    def _is_phc(self) -> bool:
        return any(run.context.is_phc for run in self._runs)

    def _knows_tai(self) -> bool:
        return any(run.last.tai_offset_s for run in self._runs)

    def _rate(self) -> int:
        return self._runs[-1].last.rate

    def _extents(self) -> list[Extent]:
        ends = [(run.first, run.last) for run in self._runs]
        return [Extent(a.first, a.time_ns, b.end - 1, b.end_ns) for a, b in ends]
