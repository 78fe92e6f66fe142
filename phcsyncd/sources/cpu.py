"""The processor's counter: the TSC, or Arm's CNTVCT."""

import os
import time

from phcsyncd.linux.system import read_text
from phcsyncd.model.burst import LEAST_KHZ, Counter, Reading, measured_khz, narrowest
from phcsyncd.native import read_cpu
from phcsyncd.sources.base import READINGS_PER_BURST, NoClock
from phcsyncd.sources.kind import ClockPlan, Standalone

_CLOCKSOURCES = "/sys/devices/system/clocksource/clocksource0/available_clocksource"
_MEASURE_S = 0.05


class Cpu(Standalone):
    name = "cpu"
    is_default = True

    def open(self, plan: ClockPlan) -> "CpuSource":
        return CpuSource()


class CpuSource:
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
        return [Reading._make(read_cpu()) for _ in range(READINGS_PER_BURST)]

    def close(self) -> None:
        pass

    def _measure_khz(self) -> int:
        """No interface tells the TSC's nominal rate to an ordinary user."""
        first = narrowest(self.read())
        time.sleep(_MEASURE_S)
        return max(LEAST_KHZ, round(measured_khz(first, narrowest(self.read()), 2**64 - 1)))
