"""The events and faults that the model reports, for metrics and status.

No answer depends on anything here. In particular, `RateChangeDetector` is deliberately slow to
report a change, while the bound allows for any change that the measurements could conceal.
"""

import collections
import enum
from dataclasses import dataclass, field
from math import sqrt

from phcsyncd.model.burst import Settings
from phcsyncd.model.filter import Estimate

#: A change in the filtered rate counts if it exceeds the allowance by this many standard
#: deviations.
CHANGE_SIGMAS = 6
#: A change in one chord's slope counts if it exceeds the allowance by this many times its jitter.
CHANGE_JITTERS = 2
#: A rate can serve as the reference once its noise is under the allowance divided by this.
KNOWN_DIVISOR = 2


class Event(enum.StrEnum):
    """The kinds of event that are counted. The values are exported as metric labels."""

    SYSTEM_STEP = "system_step"
    LEAP_SECOND = "leap_second"
    SYSTEM_SLEW = "system_slew"
    SUSPEND = "suspend"
    PHC_STEP = "phc_step"
    PHC_STEERING = "phc_steering"
    COUNTER_RESET = "counter_reset"
    COUNTER_RATE = "counter_rate"
    STUCK_COUNTER = "stuck_counter"
    WRAP = "wrap"
    LONG_GAP = "long_gap"
    DEVICE_LOST = "device_lost"


@dataclass(slots=True)
class Health:
    """One model's counts of events, and its current fault. All the model's parts share one."""

    events: collections.Counter[Event] = field(default_factory=collections.Counter)
    #: How many readings were discarded as invalid or as outliers.
    rejected_readings: int = 0
    #: Why the readings that arrive cannot be used, or "" if they can.
    fault: str = ""
    #: Whether the counter has been seen to run far from its nominal rate.
    has_wrong_rate: bool = False


class RateChangeDetector:
    """Reports each change of a clock's rate beyond the allowance once.

    A slew counts as two changes: its start and its end.
    """

    def __init__(self, settings: Settings) -> None:
        self._allowance_ppb = settings.notable_ppb
        #: The reference: the last estimate whose rate was precise enough to compare with.
        self._known: Estimate | None = None
        self._is_reported = False

    def has_changed(self, new: Estimate) -> bool:
        """Take the next estimate, and return whether it shows a change that is not yet reported."""
        noise_ppb = CHANGE_SIGMAS * sqrt(new.rate_variance)
        has_changed = not self._is_reported and self._is_beyond_allowance(new, noise_ppb)
        self._is_reported |= has_changed
        if noise_ppb < self._allowance_ppb / KNOWN_DIVISOR:
            self._known, self._is_reported = new, False
        return has_changed

    def _is_beyond_allowance(self, new: Estimate, noise_ppb: float) -> bool:
        """Return whether the filtered rate or the last chord is too far from the reference."""
        known = self._known
        if known is None or new.slope_in_ppb is None:
            return False
        limit_ppb = self._allowance_ppb + CHANGE_SIGMAS * sqrt(known.rate_variance)
        by_filter = abs(new.rate_ppb - known.rate_ppb) - noise_ppb
        by_chord = abs(new.slope_in_ppb - known.rate_ppb) - CHANGE_JITTERS * new.slope_in_jitter_ppb
        return by_filter > limit_ppb or by_chord > limit_ppb
