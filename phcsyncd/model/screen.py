"""Rejects readings that need no model to see through."""

from collections.abc import Sequence

from phcsyncd.model.burst import Reading
from phcsyncd.model.events import Event, Health


class Screen:
    def __init__(self, wrap_mask: int, health: Health) -> None:
        self._mask, self._health = wrap_mask, health
        self._last_value: int | None = None
        self._was_stuck = False

    def is_stuck(self, readings: Sequence[Reading]) -> bool:
        """Whether the counter has not moved since the last burst. Call it once for each."""
        if not readings:
            return False
        is_stuck = readings[0].value == readings[-1].value == self._last_value
        if is_stuck:
            health = self._health
            health.events[Event.STUCK_COUNTER] += not self._was_stuck
            health.rejected_readings += len(readings)
            health.fault = f"the counter stands still at {self._last_value}; is the device up?"
        self._last_value, self._was_stuck = readings[-1].value, is_stuck
        return is_stuck

    def usable(self, readings: Sequence[Reading]) -> list[Reading]:
        """A dead device reads as all zeros or all ones."""
        mask = self._mask
        usable = [r for r in readings if 0 < r.value & mask < mask and r.before_ns <= r.after_ns]
        self._health.rejected_readings += len(readings) - len(usable)
        return usable
