"""Keeps reads of a PHY's clock away from its whole second, when a pulse may arrive on its pin.

Broadcom's PHYs have one register for both a read of the clock and the stamp of a pulse. A read
turns the pin off while it lasts (`bcm_ptp_framesync_ts`), and overwrites a stamp that the driver
has yet to collect, which it does every 250 ms (`bcm_ptp_extts_work`). Either way ts2phc loses that
pulse. ts2phc keeps the clock's whole second on the pulse, so the clock is left alone for a quiet
period round that second. Every PHY is treated alike.
"""

import time

from phcsyncd.model.burst import Reading
from phcsyncd.sources.base import NoReading
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S

#: The quiet period begins this long before the second, which allows for a slow or preempted burst,
#: and ends this long after it.
_BEFORE_NS, _AFTER_NS = 40_000_000, 280_000_000
#: The least interval between a PHY's bursts. At most two of them then fall in a quiet period, and
#: answers stay `live` across it.
PHY_INTERVAL_NS = NS_PER_S // 6
_MOST_SKIPPED = 2
#: The clock's phase is predicted from its last reading, to within the time since over this divisor.
#: The error is capped, and the cap also applies when the system clock stands in for a reading.
_DRIFT_DIVISOR, _MOST_ERROR_NS = 128, 200_000_000


class QuietPeriod:
    """Predicts the whole seconds of one PHY's clock, and holds back the reads that are near one."""

    def __init__(self, interval_ns: int) -> None:
        """`interval_ns` is the time between bursts."""
        # Slow bursts may all fall in a quiet period, so they are delayed and never skipped.
        self._most_skipped = _MOST_SKIPPED if interval_ns < _BEFORE_NS + _AFTER_NS else 0
        self._skipped = 0
        #: The latest reading of the PHY's own clock, which the caller keeps up to date.
        self.last: Reading | None = None

    def keep(self, path: str) -> None:
        """Return when the clock may be read, or raise NoReading to skip this burst.

        Only so many bursts in a row are skipped. The next sleeps until the period is over, so a
        command, or a sampler that is stopping, still gets its reading.
        """
        if self._skipped < self._most_skipped and self._remaining_ns():
            self._skipped += 1
            raise NoReading(f"{path} is a PHY's clock, and is not read near its whole second")
        while remaining_ns := self._remaining_ns():
            time.sleep(remaining_ns / 1e9)
        self._skipped = 0

    def _remaining_ns(self) -> int:
        """Return how much is left of the present quiet period, or 0 outside one."""
        if self.last:
            elapsed_ns = raw_ns() - self.last.before_ns
            now_ns = self.last.value + elapsed_ns
            error_ns = min(elapsed_ns // _DRIFT_DIVISOR, _MOST_ERROR_NS)
        else:
            # UTC and TAI have their whole seconds together.
            now_ns, error_ns = time.time_ns(), _MOST_ERROR_NS
        into_ns = (now_ns + _BEFORE_NS + error_ns) % NS_PER_S
        return max(_BEFORE_NS + _AFTER_NS + 2 * error_ns - into_ns, 0)
