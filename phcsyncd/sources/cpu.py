"""The `cpu` source, which reads the processor's counter: the TSC, or Arm's CNTVCT.

The counter's rate is measured when the source is opened. On x86 the source works only while the
kernel offers the TSC as a clock source, because an unstable TSC may differ between cores.
"""

import os
import time

from phcsyncd.model.burst import LEAST_KHZ, Counter, Reading, as_reading, measured_khz, narrowest
from phcsyncd.native import read_cpu
from phcsyncd.sources.base import LOCAL_READINGS_PER_BURST, NoClock, Untrusted
from phcsyncd.sources.kind import ClockPlan, StandaloneSourceKind
from phcsyncd.system import raw_ns

_CLOCKSOURCES = "/sys/devices/system/clocksource/clocksource0/available_clocksource"
#: How long the counter is timed for, to find its rate.
_MEASURE_S = 0.05
#: How often to check that the TSC is still stable. The kernel's watchdog may reject it at any time,
#: and runs at this interval.
_CHECK_INTERVAL_NS = 500_000_000
_UNSTABLE = "the kernel found the TSC unstable, so it may differ between cores; see dmesg"


class CpuKind(StandaloneSourceKind):
    """The kind of source that reads the processor's counter."""

    name = "cpu"
    is_default = True

    def open(self, plan: ClockPlan) -> "CpuSource":
        return CpuSource()


class CpuSource:
    """The processor's counter. Opening raises NoClock if it is unstable or cannot be read."""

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
        """Take a burst. Raises Untrusted if the kernel has marked the TSC unstable."""
        if (now_ns := raw_ns()) >= self._next_check_raw_ns:
            self._next_check_raw_ns = now_ns + _CHECK_INTERVAL_NS
            if _is_unstable():
                raise Untrusted(_UNSTABLE)
        return [as_reading(read_cpu()) for _ in range(LOCAL_READINGS_PER_BURST)]

    def close(self) -> None:
        pass

    def _measure_khz(self) -> int:
        """Measure the counter's rate, as no interface gives the TSC's to an ordinary user."""
        first = narrowest(self.read())
        time.sleep(_MEASURE_S)
        return max(LEAST_KHZ, round(measured_khz(first, narrowest(self.read()), 2**64 - 1)))


def _is_unstable() -> bool:
    """Return whether the kernel has withdrawn the TSC from its available clock sources."""
    # `read_text` would cost more than all the bursts between two checks, as it builds a text file.
    try:
        fd = os.open(_CLOCKSOURCES, os.O_RDONLY)
        try:
            trusted = os.read(fd, 4096).split()
        finally:
            os.close(fd)
    except OSError:
        return False
    return bool(trusted) and b"tsc" not in trusted and os.uname().machine == "x86_64"
