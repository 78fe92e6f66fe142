"""From a time to the counter's value then. A time that gets no stamp raises nothing."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

from phcsyncd.answers import NO_BOUND
from phcsyncd.clock.store import Extent, Store
from phcsyncd.errors import InvalidTime
from phcsyncd.stamps import LEAST_DATE_NS
from phcsyncd.status import ADVICE, Status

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
