"""A counter that is an exact function of CLOCK_MONOTONIC_RAW, for trying things out."""

from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST

DEFAULT_KHZ = 156_250


class SimulatedSource:
    kind = "simulated"

    def __init__(self, khz: int, drift_ppb: int, bits: int) -> None:
        self.counter = Counter(khz, stamp_bits=bits, wrap_bits=bits)
        self._rate = khz * (10**9 + drift_ppb)

    def read(self) -> list[Reading]:
        now, raw = clock_gettime_ns, CLOCK_MONOTONIC_RAW
        instants = [(now(raw), now(raw), now(raw)) for _ in range(READINGS_PER_BURST)]
        rate, mask = self._rate, self.counter.wrap_mask
        return [(before, at * rate // 10**15 & mask, after) for before, at, after in instants]

    def close(self) -> None:
        pass
