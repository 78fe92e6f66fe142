"""The doctor's own readings, and its findings."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from phcsyncd.model.burst import Reading, narrowest
from phcsyncd.sources.base import NoReading, OverBudget, Source, Unusable
from phcsyncd.system import Offset, watch_offset

_T = TypeVar("_T")

#: Long enough to measure a tick on the smallest budget, where it keeps saying that it is spent.
PATIENCE_S, BUSY_S = 12, 2
RETRY_S = 0.07


class Finding(NamedTuple):
    subject: str
    #: The cause, and then the cure.
    text: str
    is_problem: bool = True


class Witnessed(NamedTuple):
    """A stamp, and the CLOCK_REALTIME between which the counter showed it.

    It owes nothing to the model: only brackets, and the system clocks on both sides.
    """

    stamp: int
    earliest_ns: int
    latest_ns: int

    @classmethod
    def of(cls, readings: list[Reading], offset: Offset) -> "Witnessed":
        before_ns, stamp, after_ns = narrowest(readings)
        return cls(stamp, before_ns + offset.least_ns, after_ns + offset.most_ns)


class Patience:
    """Tells when to give up on a source that gives no reading."""

    def __init__(self) -> None:
        self._since_s = time.monotonic()
        self._is_rationed = False

    def bear(self, error: NoReading) -> None:
        """Raises Unusable once it has gone on too long."""
        self._is_rationed |= isinstance(error, OverBudget)
        if time.monotonic() - self._since_s > (PATIENCE_S if self._is_rationed else BUSY_S):
            raise Unusable(str(error))


def patiently(attempt: Callable[[], _T]) -> _T:
    patience = Patience()
    while True:
        try:
            return attempt()
        except NoReading as error:
            patience.bear(error)
        time.sleep(RETRY_S)


def read_now(source: Source) -> list[Reading]:
    if readings := source.read():
        return readings
    raise NoReading("the device gives no readings; try again once it is back")


def read(source: Source) -> Reading:
    return narrowest(patiently(lambda: read_now(source)))


def witness(source: Source) -> Witnessed:
    def attempt() -> Witnessed:
        readings, offset = watch_offset(lambda: read_now(source))
        if offset is None:
            raise NoReading("the system clock keeps being stepped; try again")
        return Witnessed.of(readings, offset)

    return patiently(attempt)
