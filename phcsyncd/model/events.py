"""What the model counts and reports. No answer depends on any of it."""

import collections
import enum
from dataclasses import dataclass, field
from math import sqrt

from phcsyncd.model.burst import Settings
from phcsyncd.model.filter import Estimate

#: A change of rate is counted only when it clears the allowance by this many sigmas.
CHANGE_SIGMAS = 6
#: Or, by one chord alone, when it clears it by this many times that chord's jitter.
CHANGE_JITTERS = 2
#: A rate is known well enough to compare with once its noise is under this share of the allowance.
KNOWN_DIVISOR = 2


class Event(enum.StrEnum):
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
    events: collections.Counter[Event] = field(default_factory=collections.Counter)
    #: Readings that were not believed.
    rejected_readings: int = 0
    #: Why readings that do arrive can't be used, or "".
    fault: str = ""
    #: The counter has been seen to run at nothing like its nominal rate.
    has_wrong_rate: bool = False


class RateWatch:
    """Tells, once each, of changes of rate beyond the allowance. A slew begins and ends: two."""

    def __init__(self, settings: Settings) -> None:
        self._allowance_ppb = settings.notable_ppb
        #: The last estimate whose rate was known well enough to compare with.
        self._known: Estimate | None = None
        self._told = False

    def has_changed(self, new: Estimate) -> bool:
        noise_ppb = CHANGE_SIGMAS * sqrt(new.rate_variance)
        has_changed = not self._told and self._is_beyond_allowance(new, noise_ppb)
        self._told |= has_changed
        if noise_ppb < self._allowance_ppb / KNOWN_DIVISOR:
            self._known, self._told = new, False
        return has_changed

    def _is_beyond_allowance(self, new: Estimate, noise_ppb: float) -> bool:
        known = self._known
        if known is None or new.slope_in_ppb is None:
            return False
        limit_ppb = self._allowance_ppb + CHANGE_SIGMAS * sqrt(known.rate_variance)
        by_filter = abs(new.rate_ppb - known.rate_ppb) - noise_ppb
        by_chord = abs(new.slope_in_ppb - known.rate_ppb) - CHANGE_JITTERS * new.slope_in_jitter_ppb
        return by_filter > limit_ppb or by_chord > limit_ppb
