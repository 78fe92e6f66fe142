"""What a command knows of when its stamps were taken, and the options that would say more.

A command with no window considers all that the host has ever recorded. Shared memory holds only
this boot, so for a live clock the state directory is asked whether there were others.
"""

import contextlib
import shlex
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import Error
from phcsyncd.history.catalogue import History
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import TimeWindow
from phcsyncd.reader import lookup
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Coverage, Store, coverage_of
from phcsyncd.units import NS_PER_S, format_iso

#: How far a file's date may trail its last write. FAT's is in steps of 2 s.
_FILE_DATE_NS = 2 * NS_PER_S


class When(NamedTuple):
    """The values of --near, --within, --since and --until."""

    near_ns: int | None = None
    within_ns: int | None = None
    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def is_stated(self) -> bool:
        return self != When()

    @property
    def earliest_ns(self) -> int | None:
        return max(self._limits(self.since_ns, -1), default=None)

    @property
    def latest_ns(self) -> int | None:
        return min(self._limits(self.until_ns, 1), default=None)

    def _limits(self, limit_ns: int | None, sign: int) -> list[int]:
        limits_ns = [] if limit_ns is None else [limit_ns]
        if self.near_ns is not None and self.within_ns is not None:
            limits_ns.append(self.near_ns + sign * self.within_ns)
        return limits_ns

    def window(self, coverage: Callable[[], Coverage], store: Store | None) -> TimeWindow:
        """Return the window as stated. An end that is left open is that of all that is recorded."""
        since_ns, until_ns = self.earliest_ns, self.latest_ns
        if self.near_ns is not None and self.within_ns is None:
            limits_ns = since_ns or EARLIEST_NS, LATEST_NS if until_ns is None else until_ns
            return lookup.between(*limits_ns, self.near_ns)
        if since_ns is None:
            whole = all_recorded(coverage(), store)
            since_ns = whole.since_ns if whole else coverage().since_ns
        return lookup.between(since_ns, coverage().until_ns if until_ns is None else until_ns)


def slack_ns(coverage: Coverage) -> int:
    """Return how much later than the end of a log, as its date gives that, a stamp may be."""
    return min(_FILE_DATE_NS, coverage.wrap_ns // 8)


def recent(coverage: Coverage, since_ns: int, until_ns: int) -> TimeWindow:
    """Return the window of stamps that were fresh at some moment from one time to another."""
    return lookup.between(since_ns - coverage.holdover_ns, until_ns + slack_ns(coverage))


def all_recorded(coverage: Coverage, store: Store | None) -> TimeWindow | None:
    """Return the window of all that the host has recorded, or None if that is the store's own."""
    if not coverage.is_live or coverage.keeps_date:
        return None
    if coverage.extents and coverage.extents[0].epoch > 1:
        earlier = _own_history(store) if isinstance(store, SharedStore) else None
        if not earlier or not earlier.is_of_one_boot():
            return TimeWindow()
    # A reader would prefer a stamp's recent moment for longer than a command does.
    return TimeWindow(coverage.since_ns) if coverage.has_wrapped() else None


def options_for_stamp(store: Store, stamp: int, window: TimeWindow | None) -> list[str]:
    """Return the options that select each of the moments at which a stamp was recorded."""
    return [f"{more}--near {_spell(ns)}" for more, ns in _moments(store, stamp, window)]


def options_for_log(store: Store, stamp: int, window: TimeWindow, length_ns: int) -> list[str]:
    """Likewise for a log that begins with the stamp, and lasts so long."""
    coverage = coverage_of(store)
    length_ns += min(slack_ns(coverage) + length_ns // 10_000, coverage.wrap_ns // 4)
    return [
        f"{more}--near {_spell(ns)} --until {_spell(ns + length_ns)}"
        for more, ns in _moments(store, stamp, window)
    ]


def _moments(store: Store, stamp: int, window: TimeWindow | None) -> list[tuple[str, int]]:
    """Each comes with any option that it needs beside its time."""
    found = [("", time_ns) for time_ns in lookup.recorded_moments(store, stamp, window)]
    if isinstance(store, SharedStore) and (earlier := _own_history(store)):
        since_ns, until_ns, _ = window or TimeWindow()
        before = lookup.between(since_ns, min(until_ns, coverage_of(store).first_ns - 1))
        more = f"--history {shlex.quote(locations.state_dir(None))} "
        found[:0] = [(more, ns) for ns in lookup.recorded_moments(earlier, stamp, before)]
    return found


@cache
def _own_history(store: SharedStore) -> HistoryStore | None:
    """Return the history of a live clock, if the state directory can be read and is its own."""
    with contextlib.suppress(Error, OSError):
        history = HistoryStore(History(locations.state_dir(None), _ignore), store.name, _ignore)
        if history.has_boot(store.header().boot_id.decode(errors="replace")):
            return history
    return None


def _ignore(warning: str) -> None:
    """Damage in a history that the user did not ask for is not this command's to report."""


def _spell(time_ns: int) -> str:
    return format_iso(time_ns) + "Z"
