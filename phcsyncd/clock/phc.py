"""Gives a CLOCK_REALTIME answer as PHC time, by running the PHC's own timeline backwards."""

from collections.abc import Callable, Sequence

from phcsyncd.answers import Time, no_time
from phcsyncd.clock.store import Extent
from phcsyncd.status import Status

#: A NIC's two clocks are read this close together, so their runs end this close together.
_EDGE_NS = 1_000_000
#: A step cuts the miss to a third or less, so this many bring any first guess home.
_MAX_STEPS = 24


def to_phc(time: Time, extents: Sequence[Extent], find: Callable[[int, int], Time]) -> Time:
    """`find(stamp, near_ns)` converts on the PHC's clock."""
    if not time.status.has_time:
        return time
    edge_ns = _EDGE_NS + time.bound_ns
    answers = [
        _invert(time, extent, find)
        for extent in extents
        if extent.first_ns - edge_ns <= time.time_ns
        and (extent.is_open or time.time_ns <= extent.last_ns + edge_ns)
    ]
    timed = [answer for answer in answers if answer.status.has_time]
    if not timed:
        return answers[0] if answers else no_time(Status.OUT_OF_RANGE)
    best = min(timed, key=lambda answer: answer.bound_ns)
    if any(abs(other.time_ns - best.time_ns) > best.bound_ns + other.bound_ns for other in timed):
        return no_time(Status.AMBIGUOUS)
    return best


def _invert(time: Time, extent: Extent, find: Callable[[int, int], Time]) -> Time:
    first, first_ns, last, last_ns, is_open = extent
    wanted_ns = time.time_ns
    guess = first + (min(wanted_ns, last_ns) - first_ns) * (last - first) // max(
        last_ns - first_ns, 1
    )
    for _ in range(_MAX_STEPS):
        stamp = max(first, guess if is_open else min(guess, last))
        found = find(stamp, wanted_ns)
        if not found.status.has_time:
            return found
        miss_ns = wanted_ns - found.time_ns
        if abs(miss_ns) <= 1 or stamp + miss_ns == guess:
            break
        guess = stamp + miss_ns
    # A servo may run the PHC a third faster than the system clock, and the bounds with it.
    bound_ns = (time.bound_ns + found.bound_ns) * 4 // 3 + abs(miss_ns) // 3 + 1
    return Time(stamp + miss_ns, bound_ns, max(time.status, found.status), time.epoch)
