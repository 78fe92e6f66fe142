"""The processor's counter: the TSC, or Arm's CNTVCT."""

import os
import time

from phcsyncd.model.burst import LEAST_KHZ, Counter, Reading, as_reading, measured_khz, narrowest
from phcsyncd.native import read_cpu
from phcsyncd.sources.base import READINGS_PER_BURST, NoClock, Untrusted
from phcsyncd.sources.kind import ClockPlan, Standalone
from phcsyncd.system import raw_ns, read_text

_CLOCKSOURCES = "/sys/devices/system/clocksource/clocksource0/available_clocksource"
_MEASURE_S = 0.05
#: The kernel's watchdog may give the TSC up at any time. It looks this often.
_CHECK_INTERVAL_NS = 500_000_000
_UNSTABLE = "the kernel found the TSC unstable, so it may differ between cores; see dmesg"


class Cpu(Standalone):
    name = "cpu"
    is_default = True

    def open(self, plan: ClockPlan) -> "CpuSource":
        return CpuSource()


class CpuSource:
    def __init__(self) -> None:
        if _is_unstable():
            raise NoClock(_UNSTABLE)
        self._next_check_raw_ns = raw_ns() + _CHECK_INTERVAL_NS
        try:
            khz = self._measure_khz()
        except NotImplementedError as error:
            raise NoClock(str(error)) from None
        self.counter = Counter(khz, stamp_bits=64, wrap_bits=64)

    def read(self) -> list[Reading]:
        if (now_ns := raw_ns()) >= self._next_check_raw_ns:
            self._next_check_raw_ns = now_ns + _CHECK_INTERVAL_NS
            if _is_unstable():
                raise Untrusted(_UNSTABLE)
        return [as_reading(read_cpu()) for _ in range(READINGS_PER_BURST)]

    def close(self) -> None:
        pass

    def _measure_khz(self) -> int:
        """No interface tells the TSC's nominal rate to an ordinary user."""
        first = narrowest(self.read())
        time.sleep(_MEASURE_S)
        return max(LEAST_KHZ, round(measured_khz(first, narrowest(self.read()), 2**64 - 1)))


def _is_unstable() -> bool:
    trusted = read_text(_CLOCKSOURCES).split()
    return os.uname().machine == "x86_64" and bool(trusted) and "tsc" not in trusted
