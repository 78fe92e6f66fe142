"""The processor's counter: the TSC, or Arm's CNTVCT."""

import os
import time

from phcsyncd._native import read_cpu
from phcsyncd.linux.system import read_text
from phcsyncd.model.burst import Counter, Reading, narrowest
from phcsyncd.sources.base import READINGS_PER_BURST, NoClock

_CLOCKSOURCES = "/sys/devices/system/clocksource/clocksource0/available_clocksource"
_MEASURE_S = 0.05


class CpuSource:
    kind = "cpu"

    def __init__(self) -> None:
        trusted = read_text(_CLOCKSOURCES).split()
        if os.uname().machine == "x86_64" and trusted and "tsc" not in trusted:
            raise NoClock(
                "the kernel found the TSC unstable, so it may differ between cores; see dmesg"
            )
        try:
            khz = self._measure_khz()
        except NotImplementedError as error:
            raise NoClock(str(error)) from None
        self.counter = Counter(khz, stamp_bits=64, wrap_bits=64)

    def read(self) -> list[Reading]:
        return [read_cpu() for _ in range(READINGS_PER_BURST)]

    def close(self) -> None:
        pass

    def _measure_khz(self) -> int:
        """No interface tells the TSC's nominal rate to an ordinary user."""
        a_before, a_value, a_after = narrowest(self.read())
        time.sleep(_MEASURE_S)
        b_before, b_value, b_after = narrowest(self.read())
        return max(
            100, round((b_value - a_value) * 2e6 / (b_before + b_after - a_before - a_after))
        )
