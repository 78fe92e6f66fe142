"""What the doctor's checks share: the form of a finding, and ways to take a reading.

A source may have no reading for a while, because its budget is used up, the device is busy, or its
tick is still being measured. The daemon just waits for the next burst. The doctor needs each
reading, so the functions here retry until a timeout.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from phcsyncd.model.burst import Reading, narrowest
from phcsyncd.sources.base import CounterSource, NoReading, OverBudget, Unusable
from phcsyncd.system import RealtimeOffsetRange, measure_offset_during

_T = TypeVar("_T")

#: How long to retry a source. The first limit applies once the source has run out of budget, and is
#: long enough to measure a tick on the smallest budget. The second applies otherwise.
_OVER_BUDGET_TIMEOUT_S, _TIMEOUT_S = 12, 2
_RETRY_S = 0.07


class Finding(NamedTuple):
    """A problem, or with `is_problem` false a note, about a device, a clock or the host."""

    subject: str
    #: The cause, followed by the fix.
    text: str
    is_problem: bool = True


class ReferenceReading(NamedTuple):
    """A counter value, and the range of CLOCK_REALTIME within which the counter showed it.

    It comes only from a bracket and from reads of the system's clocks on both sides, so it is
    independent of the model that it is used to check.
    """

    stamp: int
    earliest_ns: int
    latest_ns: int

    @classmethod
    def of(cls, readings: list[Reading], offset: RealtimeOffsetRange) -> "ReferenceReading":
        """Convert a burst's narrowest reading to CLOCK_REALTIME, given its offset from RAW."""
        before_ns, stamp, after_ns = narrowest(readings)
        return cls(stamp, before_ns + offset.least_ns, after_ns + offset.most_ns)


class RetryTimer:
    """Decides when to give up on a source that keeps raising NoReading."""

    def __init__(self) -> None:
        self._since_s = time.monotonic()
        self._was_over_budget = False

    def record_failure(self, error: NoReading) -> None:
        """Record a failed attempt, and raise Unusable if the timeout has passed."""
        self._was_over_budget |= isinstance(error, OverBudget)
        if time.monotonic() - self._since_s > (
            _OVER_BUDGET_TIMEOUT_S if self._was_over_budget else _TIMEOUT_S
        ):
            raise Unusable(str(error))


def with_retries(attempt: Callable[[], _T]) -> _T:
    """Call `attempt` until it stops raising NoReading. Raises Unusable after the timeout."""
    retry_timer = RetryTimer()
    while True:
        try:
            return attempt()
        except NoReading as error:
            retry_timer.record_failure(error)
        time.sleep(_RETRY_S)


def read_burst(source: CounterSource) -> list[Reading]:
    """Take one burst, and raise NoReading if it is empty."""
    if readings := source.read():
        return readings
    raise NoReading("the device gives no readings; try again once it is back")


def read_narrowest(source: CounterSource) -> Reading:
    """Return the narrowest reading of a burst, and retry if there is none."""
    return narrowest(with_retries(lambda: read_burst(source)))


def read_reference(source: CounterSource) -> ReferenceReading:
    """Return a reference reading, and retry if the system clock is stepped while it is taken."""

    def attempt() -> ReferenceReading:
        readings, offset = measure_offset_during(lambda: read_burst(source))
        if offset is None:
            raise NoReading("the system clock keeps being stepped; try again")
        return ReferenceReading.of(readings, offset)

    return with_retries(attempt)
