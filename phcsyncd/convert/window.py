"""Turns --near, --within, --since and --until into the window in which a stamp is sought.

A counter shows each value again after a wrap, a reset or a reboot. A window is the span of time in
which a stamp may have been taken, and each time in it at which the counter showed the stamp's value
is a candidate. A stamp gets a time only if it has exactly one candidate. When it has several, this
module also writes the options that would select each of them, for the error message. docs/wraps.md
has the rules as users see them.

With none of those options, a command considers all that the host has ever recorded. Shared memory
holds only the present boot, so for a live clock the state directory is read to learn whether there
were earlier boots.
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

#: A file's modification time may be this much earlier than its last write, because FAT stores dates
#: in steps of 2 s.
_FILE_DATE_SLACK_NS = 2 * NS_PER_S


class WindowOptions(NamedTuple):
    """The values of --near, --within, --since and --until. None is an option that was not given."""

    near_ns: int | None = None
    within_ns: int | None = None
    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def is_stated(self) -> bool:
        """Return whether any of the options was given."""
        return self != WindowOptions()

    @property
    def earliest_ns(self) -> int | None:
        """Return the start of the window, from --since or --near and --within, if there is one."""
        return max(self._limits(self.since_ns, -1), default=None)

    @property
    def latest_ns(self) -> int | None:
        """Return the end of the window, from --until or --near and --within, if there is one."""
        return min(self._limits(self.until_ns, 1), default=None)

    def _limits(self, limit_ns: int | None, sign: int) -> list[int]:
        """Return the limits that were given for the start (`sign` -1) or the end (`sign` 1)."""
        limits_ns = [] if limit_ns is None else [limit_ns]
        if self.near_ns is not None and self.within_ns is not None:
            limits_ns.append(self.near_ns + sign * self.within_ns)
        return limits_ns

    def window(self, coverage: Callable[[], Coverage], store: Store | None) -> TimeWindow:
        """Return the window that the options state.

        An end that is left open is that of all that is recorded. With --near and no --within, the
        window prefers the candidate nearest to that time. `coverage` is a function because it may
        be slow, and is not always needed.
        """
        since_ns, until_ns = self.earliest_ns, self.latest_ns
        if self.near_ns is not None and self.within_ns is None:
            limits_ns = since_ns or EARLIEST_NS, LATEST_NS if until_ns is None else until_ns
            return lookup.window_between(*limits_ns, self.near_ns)
        if since_ns is None:
            whole = recorded_window(coverage(), store)
            since_ns = whole.since_ns if whole else coverage().since_ns
        return lookup.window_between(
            since_ns, coverage().until_ns if until_ns is None else until_ns
        )


def date_slack_ns(coverage: Coverage) -> int:
    """Return how much later than a file's modification time a stamp in the file may be.

    It is limited to an eighth of a wrap, so that it adds few candidates on a quickly wrapping
    counter.
    """
    return min(_FILE_DATE_SLACK_NS, coverage.wrap_ns // 8)


def recent_window(coverage: Coverage, since_ns: int, until_ns: int) -> TimeWindow:
    """Return the window of the stamps that were fresh at some time between the two given.

    A stamp is fresh if it is no older than the holdover limit.
    """
    return lookup.window_between(
        since_ns - coverage.holdover_ns, until_ns + date_slack_ns(coverage)
    )


def recorded_window(coverage: Coverage, store: Store | None) -> TimeWindow | None:
    """Return the window that covers all that the host has recorded.

    None means that the store's default window already does so. If a live clock may have had earlier
    boots, the window is unlimited, so that the values of those boots count as candidates.
    """
    if not coverage.is_live or coverage.is_time_of_day:
        return None
    if coverage.extents and coverage.extents[0].epoch > 1:
        earlier = _own_history(store) if isinstance(store, SharedStore) else None
        if not earlier or not earlier.is_of_one_boot():
            return TimeWindow()
    # With its default window, a live store would choose a stamp's recent candidate over its older
    # ones for longer than a command may.
    return TimeWindow(coverage.since_ns) if coverage.has_wrapped() else None


def options_for_stamp(store: Store, stamp: int, window: TimeWindow | None) -> list[str]:
    """Return, for each recorded candidate of a stamp, the options that would select it."""
    return [
        f"{history_option}--near {_format_time(ns)}"
        for history_option, ns in _candidates(store, stamp, window)
    ]


def options_for_log(store: Store, stamp: int, window: TimeWindow, length_ns: int) -> list[str]:
    """Return the options that would select each possible placement of a log.

    The log begins with `stamp` and lasts `length_ns`. Each --until allows for a coarse file date
    and for 100 ppm of drift.
    """
    coverage = coverage_of(store)
    length_ns += min(date_slack_ns(coverage) + length_ns // 10_000, coverage.wrap_ns // 4)
    return [
        f"{history_option}--near {_format_time(ns)} --until {_format_time(ns + length_ns)}"
        for history_option, ns in _candidates(store, stamp, window)
    ]


def _candidates(store: Store, stamp: int, window: TimeWindow | None) -> list[tuple[str, int]]:
    """Return the recorded times at which the counter showed a stamp.

    For a live clock these include earlier times that only the state directory holds. Each time
    comes with the --history option that is needed to reach it, or with "".
    """
    found = [("", time_ns) for time_ns in lookup.recorded_candidates(store, stamp, window)]
    if isinstance(store, SharedStore) and (earlier := _own_history(store)):
        since_ns, until_ns, _ = window or TimeWindow()
        before = lookup.window_between(since_ns, min(until_ns, coverage_of(store).first_ns - 1))
        history_option = f"--history {shlex.quote(locations.state_dir(None))} "
        found[:0] = [
            (history_option, ns) for ns in lookup.recorded_candidates(earlier, stamp, before)
        ]
    return found


@cache
def _own_history(store: SharedStore) -> HistoryStore | None:
    """Return a live clock's history, if the state directory is readable and holds this boot."""
    with contextlib.suppress(Error, OSError):
        recorded = History(locations.state_dir(None), _ignore)
        identity = store.header().identity.decode(errors="replace")
        name = identity if store.system_clock else store.name
        history = HistoryStore(recorded, name, _ignore, identity=identity)
        if history.has_boot(store.header().boot_id.decode(errors="replace")):
            return history
    return None


def _ignore(warning: str) -> None:
    """Drop a warning about corruption in a history that the user did not ask to read."""


def _format_time(time_ns: int) -> str:
    return format_iso(time_ns) + "Z"
