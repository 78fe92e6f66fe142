"""From a time to the counter's value then. A time that gets no stamp raises nothing.

Makes a question's window from what was asked, and lists the moments that fit a stamp.

A stamp gets a time only if exactly one moment in its window can have shown it. The search in
phcsync.h applies that rule. See docs/wraps.md.

Converts stamps from a store, onto any timescale. A stamp that gets no time raises nothing.
"""

import operator
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, SupportsIndex

from phcsyncd.answers import NO_BOUND, Found, Time, Times, find_all
from phcsyncd.errors import Error, InvalidTime, NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.history.alignment_file import Heading
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import Search, TimeWindow
from phcsyncd.reader.store import Extent, Store
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import ADVICE, Status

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


TIMESCALES = ("realtime", "tai", "phc", "utc")
#: These give the system clock's time, and differ only in what the bound is to.
SYSTEM_TIMESCALES = ("realtime", "utc")


def convert(
    store: Store,
    stamps: memoryview,
    near_ns: int | None = None,
    to: str = "realtime",
    *,
    within_ns: int | None = None,
    checked: bool = True,
) -> Times:
    return convert_in(store, stamps, around(near_ns, within_ns), to, checked)


def convert_one(
    store: Store, stamp: int, near_ns: int | None, to: str = "realtime", *, checked: bool = True
) -> Time:
    return convert(store, memoryview(array("Q", [stamp])), near_ns, to, checked=checked)[0]


def convert_in(
    store: Store,
    stamps: memoryview,
    window: TimeWindow | None,
    to: str = "realtime",
    checked: bool = True,
) -> Times:
    """Convert stamps whose moments lie in a window. None is the store's own."""
    search = Search(checked=checked)
    if to not in TIMESCALES:
        raise TimescaleUnavailable(f"unknown timescale {to!r}; choose realtime, tai, phc or utc")
    if store.aligned:
        check_timescale(store.aligned.heading, to)
    phc = phc_of(store) if to == "phc" else None

    def find(search: Search) -> Found:
        search = search._replace(tai=to == "tai", phc=phc.finder if phc else None)
        if to == "utc":
            return store.find_to_utc(lambda finder: find_all(finder, stamps, window, search))
        return find_all(store.finder, stamps, window, search)

    found = find(search)
    if found.refused:
        times = found.times
        moved = [each.recover(lambda: times.status.tobytes()) for each in {store, phc or store}]
        found = find(search) if any(moved) else found
    if to == "tai" and found.refused:
        found = find(_with_tai_settings(store, search))
    return found.times


def check_timescale(heading: Heading, to: str) -> None:
    """An alignment has only its own axis, which goes by the default's name."""
    if to != "realtime":
        raise TimescaleUnavailable(
            f"an alignment's times are {axis_of(heading)}, and can't be given as {to}; "
            "leave out --to (to=), or convert through the clock's own history instead"
        )


def axis_of(heading: Heading) -> str:
    reference = printable(heading.reference)
    if heading.is_realtime:
        return f"CLOCK_REALTIME on the host of {reference}"
    return f"nanoseconds of {reference}'s own counter"


def _with_tai_settings(store: Store, search: Search) -> Search:
    """They take some finding, so they are left until a stamp has been refused."""
    if not store.knows_tai():
        raise TimescaleUnavailable(
            "the kernel's TAI offset is unset, so TAI would really be UTC; have the time "
            "daemon set it (chrony: leapsectz; phc2sys: -a -r), or convert to realtime"
        )
    fields = array("q", chain.from_iterable(sorted(store.tai_settings())))
    return search._replace(tai_settings=fields.tobytes())


def phc_of(store: Store) -> Store:
    """The store whose stamps are this one's PHC time."""
    try:
        return store if store.is_phc() else store.phc()
    except NoSuchClock:
        raise TimescaleUnavailable(
            f"{store.name} has no PHC, which would be the clock {store.name}{PHC_SUFFIX}; "
            "convert to realtime"
        ) from None


_ADVICE: dict[int, str] = ADVICE | {
    Status.AMBIGUOUS: "the system clock came to it twice, as after a step back, or the counter "
    "was reset then; use a time from before or after that",
    Status.STALE: "the daemon or the device has stopped; see `phcsyncd status`",
    Status.OUT_OF_RANGE: "it is older than what is kept, in a gap, stepped over, or too far ahead; "
    "for an old one, give a --history (open_history)",
}


class Stamp(NamedTuple):
    """The answer for one time. The counter showed `stamp`, or will, within `bound_ns` of it."""

    stamp: int
    bound_ns: int
    status: Status
    epoch: int


def no_stamp(status: int) -> Stamp:
    return Stamp(0, NO_BOUND, Status(status), 0)


def as_time(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        why = ", as a float can't hold them exactly" if isinstance(value, float) else ""
        raise InvalidTime(
            f"a {type(value).__name__} is not a time: give nanoseconds since 1970 as an integer, "
            f"like time.time_ns(){why}"
        )
    time_ns = operator.index(value)
    if not -(2**63) <= time_ns < 2**63:
        raise InvalidTime("a time must be nanoseconds since 1970, within 64 bits")
    return time_ns


def to_stamp(store: Store, time_ns: int, checked: bool = True) -> Stamp:
    def find() -> Stamp:
        stamp, bound_ns, status, epoch = store.finder.to_stamp(time_ns, checked)
        return Stamp(stamp, bound_ns, Status(status), epoch)

    found = find()
    is_worth_retrying = not found.status.has_time and store.recover(lambda: bytes([found.status]))
    return find() if is_worth_retrying else found


def explain(status: Status, time_ns: int, extents: Sequence[Extent]) -> str:
    """Why a time has no stamp, and the cure. It is vaguer with no extents."""
    if status != Status.OUT_OF_RANGE or not extents:
        return _ADVICE[status]
    if time_ns < min(extent.first_ns for extent in extents):
        if time_ns < LEAST_DATE_NS:
            return "it is from before 1974; give it in nanoseconds since 1970"
        return "it is older than what is kept; give a --history (open_history) that has it"
    if time_ns < max(extent.last_ns for extent in extents):
        return (
            "the system clock was stepped over it, or it is from a gap in what is kept; "
            "use a time from before or after that"
        )
    if any(extent.is_open for extent in extents):
        return "it is farther ahead than the holdover limit; ask again nearer to that time"
    return "it is after the history's end; export the history again, or ask the daemon"
