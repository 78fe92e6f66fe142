"""Reads a memory-mapped counter register, and detects a device that has stopped or gone.

A mapped register is read with no system call, so a dead device returns no error. Failure shows only
in the values: all zeros, all ones, or a count that does not advance. The `register`, `verbs` and
`page` sources all read their register through `DirectCounter`, which checks for those and keeps to
the read budget.
"""

import time
from collections.abc import Callable
from itertools import repeat
from operator import call, itemgetter

from phcsyncd.model.burst import LEAST_KHZ, LIVE_INTERVALS, Reading, as_reading
from phcsyncd.sources.base import Untrusted, Unusable, over_budget_error
from phcsyncd.sources.budget import RateLimit, ReadBudget

#: The kernel maps a page of zeros over a removed device's registers. A dead PCIe device reads as
#: all ones.
_DEAD_VALUES = (0, 2**64 - 1)
#: The time for two counts of the slowest counter that is supported.
_ADVANCE_S = 2e-3 / LEAST_KHZ
_value_of = itemgetter(1)

#: Reads a register once, and returns the fields of a `Reading`, or None for a read to discard.
ReadOne = Callable[[], tuple[int, int, int] | None]


class DirectCounter:
    """Takes bursts from a counter register, and checks that the counter is running."""

    def __init__(self, read_one: ReadOne, label: str, rate_limit: RateLimit) -> None:
        """Read the counter twice, and raise Unusable unless it has advanced.

        `read_one` comes from `register.map_register`, or is `_read_one` in `verbs.py`.
        """
        self._read_one, self._label, self._count = read_one, label, rate_limit.reads_per_burst
        self._budget = ReadBudget(rate_limit.budget_per_second)
        self._last_value: int | None = None
        self._unchanged_bursts = 0
        self._read_register(1)
        time.sleep(_ADVANCE_S)
        self._read_register(1)
        if self._unchanged_bursts:
            raise self._stuck_error()

    def read(self, mask: int) -> list[Reading]:
        """Take as much of a burst as the budget allows, and cut its values to the bits of `mask`.

        Raises OverBudget if it allows none, and Unusable if the device is dead or its counter has
        not advanced for more than LIVE_INTERVALS bursts.
        """
        if not (count := self._budget.allow(self._count)):
            raise over_budget_error(self._label)
        readings = self._read_register(count)
        self._budget.spend(count)
        if self._unchanged_bursts > LIVE_INTERVALS:
            raise self._stuck_error()
        if readings and max(map(_value_of, readings)) > mask:
            return [as_reading((before, value & mask, after)) for before, value, after in readings]
        return readings

    def _read_register(self, count: int) -> list[Reading]:
        """Read the register `count` times, and count the bursts in which it has not changed."""
        # These iterators make the whole burst without running Python code.
        readings = list(map(as_reading, filter(None, map(call, repeat(self._read_one, count)))))
        if readings:
            value = readings[-1].value
            if value in _DEAD_VALUES and all(each.value in _DEAD_VALUES for each in readings):
                raise Unusable(
                    f"{self._label}'s counter register reads as all zeros or all ones, as when it "
                    "is reset or removed; waiting for it to return"
                )
            self._unchanged_bursts = self._unchanged_bursts + 1 if value == self._last_value else 0
            self._last_value = value
        return readings

    def _stuck_error(self) -> Untrusted:
        return Untrusted(f"{self._label}'s counter register stands still; is the device up?")
