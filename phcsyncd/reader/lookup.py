"""Conversion from stamps to times, and from times to stamps, on any store.

A counter wraps and may be reset, so it can show one value at several times. Each such time is a
candidate. A stamp gets a time only if exactly one candidate lies in the search window. The search
in phcsync.h applies that rule, and docs/wraps.md explains it.

This module has four parts, in this order:

- building a window from the caller's `near_ns` and `within_ns`;
- converting stamps onto a timescale;
- listing a stamp's candidates, to help a user whose stamp is ambiguous;
- the inverse lookup, from a time to the counter's value at that time.

A stamp or a time with no answer raises nothing here. Its status says why, and `Clock` turns that
status into an exception.
"""

import operator
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, SupportsIndex

from phcsyncd.answers import NO_BOUND, BatchResult, Time, Times, convert_with_finder
from phcsyncd.errors import Error, InvalidTime, NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.history.alignment_file import AlignmentMetadata
from phcsyncd.history.handovers import Handover, check_times
from phcsyncd.locations import PHC_SUFFIX, REALTIME
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.native import BatchOptions, TimeWindow
from phcsyncd.reader.store import RunExtent, Store, handovers_of, system_clock_of
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import ADVICE, Status

TIMESCALES = ("realtime", "tai", "phc", "utc")
#: The timescales whose times are CLOCK_REALTIME. They differ only in whether the bound is to the
#: system clock or to UTC.
SYSTEM_TIMESCALES = ("realtime", "utc")
#: The message for an ambiguous stamp lists this many of its newest and oldest candidates.
_NEWEST_LISTED, _OLDEST_LISTED = 4, 2
_TIMED = frozenset(status for status in Status if status.has_time)
#: Why a stamp that has one time on CLOCK_REALTIME may be ambiguous on its PHC.
AMBIGUOUS_ON_PHC = (
    "the PHC may have had two values at that time, because it or the system clock was stepped; "
    "convert to realtime"
)
#: The hint for each status when a time, and not a stamp, was looked up.
_INVERSE_ADVICE: dict[int, str] = ADVICE | {
    Status.AMBIGUOUS: "the system clock showed that time twice, as after a step back, or the "
    "counter was reset then; use a time from before or after that",
    Status.STALE: "the daemon or the device has stopped; see `phcsyncd status`",
    Status.OUT_OF_RANGE: "it is older than what is kept, in a gap, stepped over, or too far ahead; "
    "for an old one, give a --history (open_history)",
}


class CandidateTime(NamedTuple):
    """A time at which the counter showed a stamp, or may have shown it."""

    time_ns: int
    #: False if the time lies in a gap between segments, and so is only a possibility.
    is_recorded: bool


class Stamp(NamedTuple):
    """The counter value for a time, as `to_stamp` returns it.

    Attributes:
        stamp: The first counter value at or after the time, or 0 if there is no answer.
        bound_ns: The counter showed `stamp`, or will show it, within this distance of the time. It
            is NO_BOUND if there is no answer.
        status: How far the answer can be trusted. `status.has_time` is False if there is none.
        epoch: A number that changes at each discontinuity, such as a reset of the counter.
    """

    stamp: int
    bound_ns: int
    status: Status
    epoch: int


def as_instant(name: str, value: int) -> int:
    """Return the argument called `name` as an int. Raises Error unless it fits in 64 bits."""
    if not EARLIEST_NS <= operator.index(value) <= LATEST_NS:
        raise Error(f"{name} must be nanoseconds since 1970, within 64 bits")
    return operator.index(value)


def window_between(since_ns: int, until_ns: int, near_ns: int | None = None) -> TimeWindow:
    """Return a search window with the given times, each clamped to 64 bits."""

    def clamp(time_ns: int) -> int:
        return max(EARLIEST_NS, min(time_ns, LATEST_NS))

    return TimeWindow(clamp(since_ns), clamp(until_ns), None if near_ns is None else clamp(near_ns))


def window_around(near_ns: int | None, within_ns: int | None) -> TimeWindow | None:
    """Return the window that `near_ns` and `within_ns` describe, or None if both are None.

    Raises Error if `within_ns` is negative or is given without `near_ns`.
    """
    if within_ns is None:
        return None if near_ns is None else TimeWindow(near_ns=as_instant("near_ns", near_ns))
    if near_ns is None or (within_ns := operator.index(within_ns)) < 0:
        raise Error("within_ns is a distance from near_ns: give both, and make it 0 or more")
    near_ns = as_instant("near_ns", near_ns)
    return window_between(near_ns - within_ns, near_ns + within_ns)


def convert(
    store: Store,
    stamps: memoryview,
    near_ns: int | None = None,
    to: str = "realtime",
    *,
    within_ns: int | None = None,
    checked: bool = True,
) -> Times:
    """Convert a batch of stamps, in the window that `near_ns` and `within_ns` describe."""
    return convert_in_window(store, stamps, window_around(near_ns, within_ns), to, checked)


def convert_one(
    store: Store, stamp: int, near_ns: int | None, to: str = "realtime", *, checked: bool = True
) -> Time:
    """Convert one stamp. If it gets no time, the result's status says why."""
    return convert(store, memoryview(array("Q", [stamp])), near_ns, to, checked=checked)[0]


def convert_in_window(
    store: Store,
    stamps: memoryview,
    window: TimeWindow | None,
    to: str = "realtime",
    checked: bool = True,
) -> Times:
    """Convert a batch of stamps to the timescale `to`, searching within `window`.

    A window of None means the store's default. If some stamps get no time, the stores may reload
    their segments, and the batch is then converted again. Raises TimescaleUnavailable if the store
    cannot give times on that timescale at all.
    """
    if to not in TIMESCALES:
        raise TimescaleUnavailable(f"unknown timescale {to!r}; choose realtime, tai, phc or utc")
    if store.aligned:
        check_timescale(store.aligned.metadata, to)
    if to == "tai" and system_clock_of(store) == REALTIME:
        raise TimescaleUnavailable(
            "CLOCK_REALTIME repeats a second at a leap, so its readings can't be given as TAI; "
            "convert to utc, or take the stamps from CLOCK_MONOTONIC"
        )
    phc = phc_of(store) if to == "phc" else None

    def find(tai_settings: bytes = b"") -> BatchResult:
        """Convert the whole batch once, in C, with the store's current finder."""
        options = BatchOptions(to == "tai", checked, tai_settings, phc.finder if phc else None)
        if to == "utc":
            return store.find_to_utc(
                lambda finder: convert_with_finder(finder, stamps, window, options)
            )
        return convert_with_finder(store.finder, stamps, window, options)

    found = find()
    if found.refused:
        times = found.times
        recovered = [each.recover(lambda: times.status.tobytes()) for each in {store, phc or store}]
        found = find() if any(recovered) else found
    if to == "tai" and found.refused:
        found = find(_packed_tai_settings(store))
    return found.times


def check_name(handovers: Sequence[Handover], times: Times, realtime: Times) -> None:
    """Raise Unavailable if an answer is from a time when the clock's name was another device's.

    `realtime` has the same stamps' answers on CLOCK_REALTIME. Pass only final answers, since a
    trial conversion may land anywhere.
    """
    if handovers:
        rows = zip(realtime.time_ns, realtime.status, times.status, strict=True)
        check_times(handovers, (ns for ns, a, b in rows if a in _TIMED and b in _TIMED))


def convert_as_named(
    store: Store, stamps: memoryview, window: TimeWindow | None, to: str, checked: bool
) -> Times:
    """Convert like `convert_in_window`, and apply `check_name` to the answers."""
    realtime = times = convert_in_window(store, stamps, window, to, checked)
    if handovers := handovers_of(store):
        if to not in SYSTEM_TIMESCALES:
            realtime = convert_in_window(store, stamps, window, checked=checked)
        check_name(handovers, times, realtime)
    return times


def _packed_tai_settings(store: Store) -> bytes:
    """Return the store's TAI offsets as C takes them, for stamps whose segments have none.

    Collecting the offsets is slow, so this is called only after a stamp has got no time. Raises
    TimescaleUnavailable if the kernel's offset was never set.
    """
    if not store.knows_tai():
        raise TimescaleUnavailable(
            "the kernel's TAI offset is unset, so TAI would really be UTC; have the time "
            "daemon set it (chrony: leapsectz; phc2sys: -a -r), or convert to realtime"
        )
    return array("q", chain.from_iterable(sorted(store.tai_settings()))).tobytes()


def phc_of(store: Store) -> Store:
    """Return the store of the clock's PHC, which is `store` itself if that counts PHC time.

    Raises TimescaleUnavailable if the clock has no PHC.
    """
    if system_clock_of(store):
        raise TimescaleUnavailable(
            f"{store.name} belongs to no NIC, so it has no PHC; convert to realtime"
        )
    try:
        return store if store.is_phc() else store.phc()
    except NoSuchClock:
        raise TimescaleUnavailable(
            f"{store.name} has no PHC, which would be the clock {store.name}{PHC_SUFFIX}; "
            "convert to realtime"
        ) from None


def check_timescale(metadata: AlignmentMetadata, to: str) -> None:
    """Raise TimescaleUnavailable unless an alignment can give times on the timescale `to`.

    An alignment has only its reference's axis, which is selected by the default, "realtime".
    """
    if to != "realtime":
        raise TimescaleUnavailable(
            f"an alignment's times are {axis_of(metadata)}, and can't be given as {to}; "
            "leave out --to (to=), or convert through the clock's own history instead"
        )


def axis_of(metadata: AlignmentMetadata) -> str:
    """Describe an alignment's time axis, for a message."""
    reference = printable(metadata.reference)
    if metadata.is_realtime:
        return f"CLOCK_REALTIME on the host of {reference}"
    return f"nanoseconds of {reference}'s own counter"


def find_candidate(
    store: Store, stamp: int, window: TimeWindow, recorded_only: bool = False
) -> CandidateTime | None:
    """Return the stamp's candidate nearest to the window's `near_ns`, or None if it has none.

    If the window has no `near_ns`, the earliest candidate is returned. With `recorded_only`,
    candidates in the gaps between segments are ignored.
    """
    found = store.finder.find_candidate(stamp, window, recorded_only)
    return found and CandidateTime(*found)


def recorded_candidates(store: Store, stamp: int, window: TimeWindow | None) -> list[int]:
    """Return the times of a stamp's newest few and oldest few recorded candidates, in order."""
    since_ns, until_ns, _ = window or TimeWindow()
    found: list[int] = []
    while len(found) < _NEWEST_LISTED + _OLDEST_LISTED and since_ns <= until_ns:
        is_newest = len(found) < _NEWEST_LISTED
        rest = TimeWindow(since_ns, until_ns, until_ns if is_newest else since_ns)
        if not (candidate := find_candidate(store, stamp, rest, recorded_only=True)):
            break
        found.append(candidate.time_ns)
        if is_newest:
            until_ns = candidate.time_ns - 1
        else:
            since_ns = candidate.time_ns + 1
    return sorted(found)


def explain_ambiguous(choices: list[str]) -> str:
    """Return the explanation for an ambiguous stamp.

    `choices` has, for each recorded candidate, the option that the user would give to select it.
    """
    if len(choices) == 1:
        return (
            "the counter may also have shown it at a time that is not recorded here; "
            f"if it is from the one time that is, give {choices[0]}"
        )
    more = ", among others" * (len(choices) >= _NEWEST_LISTED + _OLDEST_LISTED)
    return f"the counter showed it more than once{more}; give {' or '.join(choices)}"


def no_stamp(status: int) -> Stamp:
    """Return the Stamp for a time that has no answer."""
    return Stamp(0, NO_BOUND, Status(status), 0)  # The stamp and the epoch are both 0.


def as_time(value: Any) -> int:
    """Return a user's time as an int. Raises InvalidTime unless it is a 64-bit integer."""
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
    """Return the first counter value at or after a CLOCK_REALTIME.

    If there is no answer, the store may reload its segments, and the lookup is then repeated.
    """

    def find() -> Stamp:
        stamp, bound_ns, status, epoch = store.finder.to_stamp(time_ns, checked)
        return Stamp(stamp, bound_ns, Status(status), epoch)

    check_times(handovers_of(store), [time_ns])
    found = find()
    is_worth_retrying = not found.status.has_time and store.recover(lambda: bytes([found.status]))
    return find() if is_worth_retrying else found


def explain_no_stamp(status: Status, time_ns: int, extents: Sequence[RunExtent]) -> str:
    """Return why a time has no stamp, with a hint.

    `extents` places an out-of-range time before, between or after the runs. If it is empty, the
    explanation lists all the possible causes.
    """
    if status != Status.OUT_OF_RANGE or not extents:
        return _INVERSE_ADVICE[status]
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
