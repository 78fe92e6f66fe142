"""The kinds of discontinuity that are counted, and the test for a change of rate."""

import enum
from math import sqrt

from phcsyncd.model.track import Point

#: A change of rate is counted only when it clears the allowance by this many sigmas.
SIGMAS = 6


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


class RateWatch:
    """Tells, once each, of changes of rate beyond the allowance. A slew begins and ends: two."""

    def __init__(self, allowance_ppb: int) -> None:
        self._allowance_ppb = allowance_ppb
        self._known: Point | None = None
        self._told = False

    def has_changed(self, point: Point) -> bool:
        known, was_told = self._known, self._told
        sigma_ppb = SIGMAS * sqrt(point.p11)
        if known is not None and point.slope_in_ppb is not None:
            limit_ppb = self._allowance_ppb + SIGMAS * sqrt(known.p11)
            by_filter = abs(point.rate_ppb - known.rate_ppb) - sigma_ppb
            by_chord = abs(point.slope_in_ppb - known.rate_ppb) - 2 * point.doubt_in_ppb
            self._told |= max(by_filter, by_chord) > limit_ppb
        changed = self._told and not was_told
        if sigma_ppb < self._allowance_ppb / 2:
            self._known, self._told = point, False
        return changed
