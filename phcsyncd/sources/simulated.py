"""A counter that is an exact function of CLOCK_MONOTONIC_RAW, for trying things out."""

from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST
from phcsyncd.sources.kind import ClockPlan, Key, Standalone

_DEFAULT_KHZ = 156_250
_DRIFT_PPB = Key("drift_ppb", default=0, least=-(10**8), most=10**8)
_BITS = Key("bits", default=48, least=16, most=64)


class Simulated(Standalone):
    name = "simulated"
    keys = (_DRIFT_PPB, _BITS)
    default_khz = _DEFAULT_KHZ
    is_nic = True  # it stands in for one

    def open(self, plan: ClockPlan) -> "SimulatedSource":
        return SimulatedSource(self.planned_counter(plan), _DRIFT_PPB.value_in(plan))

    @classmethod
    def planned_counter(cls, plan: ClockPlan) -> Counter:
        bits = _BITS.value_in(plan)
        return Counter(plan.khz or _DEFAULT_KHZ, stamp_bits=bits, wrap_bits=bits)


class SimulatedSource:
    def __init__(self, counter: Counter, drift_ppb: int) -> None:
        self.counter = counter
        self._rate, self._mask = counter.khz * (10**9 + drift_ppb), counter.wrap_mask

    def read(self) -> list[Reading]:
        now, raw = clock_gettime_ns, CLOCK_MONOTONIC_RAW
        readings = []
        for _ in range(READINGS_PER_BURST):
            before_ns, at_ns, after_ns = now(raw), now(raw), now(raw)
            readings.append(Reading(before_ns, at_ns * self._rate // 10**15 & self._mask, after_ns))
        return readings

    def close(self) -> None:
        pass
