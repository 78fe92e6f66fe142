"""A counter that is an exact function of CLOCK_MONOTONIC_RAW, for trying things out."""

import re
from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST
from phcsyncd.sources.kind import ClockPlan, Key, Standalone

_DEFAULT_KHZ = 156_250
_IDENTITY = re.compile(r"simulated/([1-9][0-9]*)/(-?[0-9]+)/([0-9]{1,2})")


class Simulated(Standalone):
    name = "simulated"
    default_khz = _DEFAULT_KHZ
    keys = (
        Key("drift_ppb", default=0, least=-(10**8), most=10**8),
        Key("bits", default=48, least=16, most=64),
    )

    def open(self, plan: ClockPlan) -> "SimulatedSource":
        return SimulatedSource(self.planned_counter(plan), plan.options["drift_ppb"])

    @classmethod
    def identity(cls, plan: ClockPlan) -> str:
        return f"simulated/{plan.khz}/{plan.options['drift_ppb']}/{plan.options['bits']}"

    @classmethod
    def plan_of(cls, name: str, identity: str) -> ClockPlan | None:
        match = _IDENTITY.fullmatch(identity)
        if match is None:
            return None
        khz, drift_ppb, bits = map(int, match.groups())
        return ClockPlan(name, cls.name, khz=khz, options={"drift_ppb": drift_ppb, "bits": bits})

    @classmethod
    def planned_counter(cls, plan: ClockPlan) -> Counter:
        bits = plan.options["bits"]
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
