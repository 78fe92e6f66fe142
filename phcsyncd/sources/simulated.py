"""The `simulated` source, which imitates a NIC's two clocks for trials and tests.

The counter is an exact function of CLOCK_MONOTONIC_RAW, so the true time of any stamp is known. The
optional PHC is CLOCK_REALTIME plus a fixed offset, as if a perfect servo held it there.
"""

import re
from time import time_ns

from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.model.burst import Counter, Reading, as_reading
from phcsyncd.native import bracket
from phcsyncd.sources.base import LOCAL_READINGS_PER_BURST, CounterSource
from phcsyncd.sources.kind import ClockPlan, ConfigKey, StandaloneSourceKind
from phcsyncd.sources.ptp import PHC_COUNTER
from phcsyncd.system import raw_ns

#: The rate of a ConnectX-5's counter.
_DEFAULT_KHZ = 156_250
_DRIFT_PPB = ConfigKey(
    "drift_ppb",
    default=0,
    least=-(10**8),
    most=10**8,
    description="A simulated counter's error of rate.",
)
_BITS = ConfigKey("bits", default=48, least=16, most=64, description="A simulated counter's width.")
#: The limits are about 31 years either way, which keeps PHC time after 1970.
_PHC_OFFSET_NS = ConfigKey(
    "phc_offset_ns",
    default=None,
    least=-(10**18),
    most=10**18,
    description="Gives a simulated clock a PHC, NAME.phc, which is CLOCK_REALTIME plus this.",
)
#: The prefix of a simulated PHC's identity, which the offset follows. The identity does not end in
#: /phc as a device's does, because a simulated PHC is not tied to one counter: any two with the
#: same offset are alike.
_PHC_IDENTITY = "simulated.phc/"


class SimulatedKind(StandaloneSourceKind):
    """The kind of source that computes a counter, and optionally a PHC, from system time."""

    name = "simulated"
    keys = (_DRIFT_PPB, _BITS, _PHC_OFFSET_NS)
    default_khz = _DEFAULT_KHZ
    # A simulated clock stands in for a NIC.
    is_nic = True

    def open(self, plan: ClockPlan) -> CounterSource:
        if plan.is_phc:
            return SimulatedPhc(plan.options[_PHC_OFFSET_NS.name])
        return SimulatedSource(self.planned_counter(plan), _DRIFT_PPB.value_in(plan))

    @classmethod
    def planned_counter(cls, plan: ClockPlan) -> Counter:
        bits = _BITS.value_in(plan)
        return Counter(plan.khz or _DEFAULT_KHZ, stamp_bits=bits, wrap_bits=bits)

    @classmethod
    def companion_phc(cls, plan: ClockPlan) -> ClockPlan | None:
        offset_ns = _PHC_OFFSET_NS.value_in(plan)
        return None if offset_ns is None else cls._phc_plan(plan.name + PHC_SUFFIX, offset_ns)

    @classmethod
    def identity(cls, plan: ClockPlan) -> str:
        if plan.is_phc:
            return f"{_PHC_IDENTITY}{_PHC_OFFSET_NS.value_in(plan)}"
        return super().identity(plan)

    @classmethod
    def plan_of(cls, name: str, identity: str) -> ClockPlan | None:
        match = re.fullmatch(re.escape(_PHC_IDENTITY) + "(-?[0-9]+)", identity)
        if match and _PHC_OFFSET_NS.least <= int(match[1]) <= _PHC_OFFSET_NS.most:
            return cls._phc_plan(name, int(match[1]))
        return super().plan_of(name, identity)

    @classmethod
    def _phc_plan(cls, name: str, offset_ns: int) -> ClockPlan:
        return ClockPlan(name, cls.name, is_phc=True, options={_PHC_OFFSET_NS.name: offset_ns})


class SimulatedSource:
    """A counter that runs `drift_ppb` faster than nominal against CLOCK_MONOTONIC_RAW."""

    def __init__(self, counter: Counter, drift_ppb: int) -> None:
        self.counter = counter
        self._rate, self._mask = counter.khz * (10**9 + drift_ppb), counter.wrap_mask

    def read(self) -> list[Reading]:
        return [
            as_reading((before_ns, at_ns * self._rate // 10**15 & self._mask, after_ns))
            for before_ns, at_ns, after_ns in map(bracket, [raw_ns] * LOCAL_READINGS_PER_BURST)
        ]

    def close(self) -> None:
        pass


class SimulatedPhc:
    """A PHC that shows CLOCK_REALTIME plus a fixed offset."""

    def __init__(self, offset_ns: int) -> None:
        self.counter, self._offset_ns = PHC_COUNTER, offset_ns

    def read(self) -> list[Reading]:
        offset_ns, mask = self._offset_ns, PHC_COUNTER.wrap_mask
        return [
            as_reading((before_ns, (at_ns + offset_ns) & mask, after_ns))
            for before_ns, at_ns, after_ns in map(bracket, [time_ns] * LOCAL_READINGS_PER_BURST)
        ]

    def close(self) -> None:
        pass
