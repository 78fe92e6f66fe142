"""Rejects readings that need no model to see through."""

from collections.abc import Sequence

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.model.events import Event, Health

#: A counter that shows one value for this many of its ticks stands still.
STILL_TICKS = 2


class Screen:
    def __init__(self, counter: Counter, health: Health) -> None:
        self._mask, self._health = counter.wrap_mask, health
        self._still_ns = STILL_TICKS * counter.resolution_ns
        #: The newest reading, and the first that showed its value.
        self._last = self._first = Reading(0, -1, 0)
        self._was_stuck = False

    def is_stuck(self, readings: Sequence[Reading]) -> bool:
        """Whether the counter has not moved since the last burst. Call it once for each."""
        if not readings:
            return False
        is_stuck = readings[0].value == readings[-1].value == self._last.value
        if is_stuck:
            health = self._health
            health.events[Event.STUCK_COUNTER] += not self._was_stuck
            health.rejected_readings += len(readings)
            health.fault = f"the counter stands still at {self._last.value}; is the device up?"
        self._last, self._was_stuck = readings[-1], is_stuck
        if self._first.value != self._last.value:
            self._first = self._last
            if len(readings) > 1 and readings[-2].value == self._last.value:
                self._first = next(r for r in readings if r.value == self._last.value)
        return is_stuck

    @property
    def still_value(self) -> int | None:
        """The newest reading's value, if the counter has shown it for too long."""
        is_still = self._last.before_ns - self._first.after_ns > self._still_ns
        return self._last.value if is_still else None

    def usable(self, readings: Sequence[Reading]) -> list[Reading]:
        """A dead device reads as all zeros or all ones."""
        mask = self._mask
        usable = [r for r in readings if 0 < r.value & mask < mask and r.before_ns <= r.after_ns]
        self._health.rejected_readings += len(readings) - len(usable)
        return usable
