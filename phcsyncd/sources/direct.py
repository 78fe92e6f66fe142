"""A counter that is read with no system call, and so fails with no error."""

import time
from collections.abc import Callable

from phcsyncd.model.burst import LEAST_KHZ, LIVE_INTERVALS, Reading
from phcsyncd.sources.base import Untrusted, Unusable, over_budget
from phcsyncd.sources.budget import Budget, Pace

#: A removed device reads as zeros, and a dead one as ones.
_DEAD_VALUES = (0, 2**64 - 1)
#: Two counts of the slowest counter.
_ADVANCE_S = 2e-3 / LEAST_KHZ


class DirectCounter:
    def __init__(self, read_one: Callable[[], Reading | None], label: str, pace: Pace) -> None:
        """Raises Unusable unless it is seen to count."""
        self._read_one, self._label, self._count = read_one, label, pace.reads_per_burst
        self._budget = Budget(pace.budget_per_second)
        self._last_value: int | None = None
        self._still_bursts = 0
        self._take(1)
        time.sleep(_ADVANCE_S)
        self._take(1)
        if self._still_bursts:
            raise self._stuck()

    def read(self) -> list[Reading]:
        if not (count := self._budget.allow(self._count)):
            raise over_budget(self._label)
        readings = self._take(count)
        self._budget.spend(count)
        if self._still_bursts > LIVE_INTERVALS:
            raise self._stuck()
        return readings

    def _take(self, count: int) -> list[Reading]:
        readings = [reading for _ in range(count) if (reading := self._read_one())]
        if readings:
            if all(reading.value in _DEAD_VALUES for reading in readings):
                raise Unusable(
                    f"{self._label}'s counter register reads as all zeros or all ones, as when it "
                    "is reset or removed; waiting for it to return"
                )
            is_still = readings[-1].value == self._last_value
            self._still_bursts = self._still_bursts + 1 if is_still else 0
            self._last_value = readings[-1].value
        return readings

    def _stuck(self) -> Untrusted:
        return Untrusted(f"{self._label}'s counter register stands still; is the device up?")
