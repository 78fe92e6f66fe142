"""A counter that is an exact function of CLOCK_MONOTONIC_RAW, for trying things out."""

from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST

DEFAULT_KHZ = 156_250


class SimulatedSource:
    kind = "simulated"

    def __init__(self, khz: int, drift_ppb: int, bits: int) -> None:
        self.counter = Counter(khz, stamp_bits=bits, wrap_bits=bits)
        self._rate, self._mask = khz * (10**9 + drift_ppb), self.counter.wrap_mask

    def read(self) -> list[Reading]:
        now, raw = clock_gettime_ns, CLOCK_MONOTONIC_RAW
        readings = []
        for _ in range(READINGS_PER_BURST):
            before_ns, at_ns, after_ns = now(raw), now(raw), now(raw)
            readings.append((before_ns, at_ns * self._rate // 10**15 & self._mask, after_ns))
        return readings

    def close(self) -> None:
        pass
