"""Makes a question's window from what was asked, and lists the moments that fit a stamp.

A stamp gets a time only if exactly one moment in its window can have shown it. The search in
phcsync.h applies that rule. See docs/wraps.md.
"""

import datetime
import operator
from typing import NamedTuple

from phcsyncd.clock.store import Store
from phcsyncd.errors import Error
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import TimeWindow

#: A refusal lists this many of the newest moments that fit, and this many of the oldest.
_NEWEST_LISTED, _OLDEST_LISTED = 4, 2


class Moment(NamedTuple):
    """A time at which the counter showed a stamp, or, if that was not recorded, may have."""

    time_ns: int
    is_recorded: bool


def as_instant(name: str, value: int) -> int:
    if not EARLIEST_NS <= operator.index(value) <= LATEST_NS:
        raise Error(f"{name} must be nanoseconds since 1970, within 64 bits")
    return operator.index(value)


def between(since_ns: int, until_ns: int, near_ns: int | None = None) -> TimeWindow:
    """Return a window whose times are cut to what 64 bits can hold."""

    def cut(time_ns: int) -> int:
        return max(EARLIEST_NS, min(time_ns, LATEST_NS))

    return TimeWindow(cut(since_ns), cut(until_ns), None if near_ns is None else cut(near_ns))


def around(near_ns: int | None, within_ns: int | None) -> TimeWindow | None:
    """Return the window that `near_ns` and `within_ns` state, or None if neither is given."""
    if within_ns is None:
        return None if near_ns is None else TimeWindow(near_ns=as_instant("near_ns", near_ns))
    if near_ns is None or (within_ns := operator.index(within_ns)) < 0:
        raise Error("within_ns is a distance from near_ns: give both, and make it 0 or more")
    near_ns = as_instant("near_ns", near_ns)
    return between(near_ns - within_ns, near_ns + within_ns)


def find_moment(
    store: Store, stamp: int, window: TimeWindow, recorded_only: bool = False
) -> Moment | None:
    """Return the moment in a window that is nearest to its `near_ns`, or else the earliest."""
    found = store.finder.find_moment(stamp, window, recorded_only)
    return found and Moment(*found)


def recorded_moments(store: Store, stamp: int, window: TimeWindow | None) -> list[int]:
    """Return the newest few and the oldest few times at which a stamp was recorded, in order."""
    since_ns, until_ns, _ = window or TimeWindow()
    found: list[int] = []
    while len(found) < _NEWEST_LISTED + _OLDEST_LISTED and since_ns <= until_ns:
        is_newest = len(found) < _NEWEST_LISTED
        rest = TimeWindow(since_ns, until_ns, until_ns if is_newest else since_ns)
        if not (moment := find_moment(store, stamp, rest, recorded_only=True)):
            break
        found.append(moment.time_ns)
        if is_newest:
            until_ns = moment.time_ns - 1
        else:
            since_ns = moment.time_ns + 1
    return sorted(found)


def offer(choices: list[str]) -> str:
    """Say why a stamp is ambiguous, given the option that selects each of its recorded moments."""
    if len(choices) == 1:
        return (
            "the counter may also have shown it at a time that is not recorded here; "
            f"if it is from the one time that is, give {choices[0]}"
        )
    more = ", among others" * (len(choices) >= _NEWEST_LISTED + _OLDEST_LISTED)
    return f"the counter showed it more than once{more}; give {' or '.join(choices)}"


def iso(time_ns: int) -> str:
    """Spell a time in ISO 8601, to the nanosecond and with no zone."""
    seconds, nanoseconds = divmod(time_ns, 10**9)
    moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=seconds)
    return f"{moment.isoformat()}.{nanoseconds:09d}"
