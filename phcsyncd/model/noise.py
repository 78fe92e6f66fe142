"""Learns how noisy this hardware's measurements are, so that the filter needs no tuning.

A measurement's width is the hardware's fixed latency (the floor) and what this burst added to it.
The spread of widths, their lower quartile less the floor, is the unit of the noise model.
"""

from collections import deque
from itertools import islice

from phcsyncd.model.measurement import Measurement

#: The floor is the least width among this many bursts: about a minute's.
FLOOR_BURSTS = 1024
#: With fewer bursts than this a quartile says little, so the spread is taken from the median,
QUARTILE_BURSTS = 16
#: and is at least this share of the floor.
EARLY_SPREAD_DIVISOR = 20
#: With fewer bursts than this the midpoints say little. From then on, it is how often the scales
#: are worked out again, over twice as many midpoints.
SCATTER_BURSTS = 64
#: Rounding, at both ends of a bracket, spreads widths by this much on any hardware.
LEAST_SPREAD_NS = 2.0
#: The least standard deviation of a good burst's midpoint, in spreads. The midpoints' own scatter
#: raises it.
SIGMA_SPREADS = 0.4
#: Excess width past this many spreads is congestion, a bias that does not average out.
KNEE_SPREADS = 3
#: A second difference of independent midpoints has a deviation of sqrt(6) sigmas. So this
#: percentile of their sizes, which outliers can't move, is 0.84 * sqrt(6) sigmas.
SCATTER_PERCENTILE, SCATTER_SIGMAS = 60, 2.06
#: This many widths in a row, all past the knee, are a new floor if the middle one is within this
#: many spreads of the least. Congestion is never so steady.
STEADY_BURSTS, STEADY_SPREADS = 16, 2
#: A midpoint is taken to stray by no more than this many sigmas.
JITTER_SIGMAS = 2.5


class Noise:
    def __init__(self, resolution_ns: float) -> None:
        self._widths_ns: deque[float] = deque(maxlen=FLOOR_BURSTS)
        self._second_differences_ns: deque[float] = deque([0.0], maxlen=2 * SCATTER_BURSTS)
        self._count = self._raised_bursts = 0
        self._floor_ns = float("inf")
        self._spread_ns = self._least_spread_ns = max(LEAST_SPREAD_NS, resolution_ns)
        self.sigma_ns = SIGMA_SPREADS * self._spread_ns

    def learn(self, width_ns: float, second_difference_ns: float | None) -> None:
        """The second difference is how far the midpoint lies off the line through the last two."""
        self._widths_ns.append(width_ns)
        if second_difference_ns is not None:
            self._second_differences_ns.append(abs(second_difference_ns))
        self._count += 1
        self._floor_ns = min(self._floor_ns, width_ns)
        is_due = self._count <= SCATTER_BURSTS or self._count % SCATTER_BURSTS == 0
        if self._follow_floor(width_ns) or is_due:
            self._rescale()

    def variance(self, width_ns: float) -> float:
        """Of a midpoint. Excess width may all be on one side, and past the knee it usually is."""
        excess_ns = max(0.0, width_ns - self._floor_ns - self._spread_ns)
        knees = excess_ns / (KNEE_SPREADS * self._spread_ns)
        return self.sigma_ns**2 + (excess_ns / 2) ** 2 * (1 + knees**2)

    def jitter_ns(self, measurement: Measurement) -> float:
        """How far the midpoint can have moved for reasons other than the clock's own."""
        if self._count < SCATTER_BURSTS:
            return measurement.half_ns
        excess_ns = max(0.0, measurement.width_ns - self._floor_ns)
        return min(measurement.half_ns, excess_ns / 2 + JITTER_SIGMAS * self.sigma_ns)

    def _follow_floor(self, width_ns: float) -> bool:
        """Forget the widths from before a lasting rise, as when the link changes power state."""
        is_raised = width_ns > self._floor_ns + KNEE_SPREADS * self._spread_ns
        self._raised_bursts = self._raised_bursts + 1 if is_raised else 0
        if self._raised_bursts < STEADY_BURSTS:
            return False
        recent_ns = list(islice(reversed(self._widths_ns), STEADY_BURSTS))
        if (
            sorted(recent_ns)[STEADY_BURSTS // 2] - min(recent_ns)
            > STEADY_SPREADS * self._spread_ns
        ):
            return False
        self._widths_ns = deque(recent_ns, maxlen=FLOOR_BURSTS)
        self._raised_bursts = 0
        return True

    def _rescale(self) -> None:
        widths_ns = sorted(self._widths_ns)
        self._floor_ns = floor_ns = widths_ns[0]
        spread_ns = widths_ns[len(widths_ns) // 4] - floor_ns
        if self._count < QUARTILE_BURSTS:
            median_ns = widths_ns[len(widths_ns) // 2]
            spread_ns = max(median_ns - floor_ns, floor_ns / EARLY_SPREAD_DIVISOR)
        self._spread_ns = max(spread_ns, self._least_spread_ns)
        # A read that moves about inside its bracket shows in the midpoints, not the widths.
        differences_ns = sorted(self._second_differences_ns)
        rank = len(differences_ns) * SCATTER_PERCENTILE // 100
        scatter_ns = differences_ns[rank] / SCATTER_SIGMAS
        self.sigma_ns = max(SIGMA_SPREADS * self._spread_ns, min(scatter_ns, floor_ns / 2))
