"""The doctor's own readings, and its findings."""

import time
from typing import NamedTuple

from phcsyncd.linux.system import watch_offset
from phcsyncd.model.burst import Reading, narrowest
from phcsyncd.sources.base import Jumped, Source, Unusable

_TRIES = 20
_RETRY_S = 0.1


class Finding(NamedTuple):
    subject: str
    #: The cause, and then the cure.
    text: str
    is_problem: bool = True


class Witnessed(NamedTuple):
    """A stamp, and the CLOCK_REALTIME between which the counter showed it."""

    stamp: int
    earliest_ns: int
    latest_ns: int


def read(source: Source) -> list[Reading]:
    for _ in range(_TRIES):
        try:
            if readings := source.read():
                return readings
        except Jumped:
            pass
        time.sleep(_RETRY_S)
    raise Unusable("the device stays busy, as in a firmware reset; try again once it is back")


def witness(source: Source) -> Witnessed:
    """It owes nothing to the model: only brackets, and the system clocks on both sides."""
    while True:
        readings, offset = watch_offset(lambda: read(source))
        if offset:
            before_ns, stamp, after_ns = narrowest(readings)
            return Witnessed(stamp, before_ns + offset.least_ns, after_ns + offset.most_ns)
