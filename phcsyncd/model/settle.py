"""Decides when samples settle, and how many segments they may become."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from math import sqrt

from phcsyncd.model.burst import NS_PER_S, Settings
from phcsyncd.model.chain import Edge
from phcsyncd.model.epoch import Epoch
from phcsyncd.model.events import Event, Health
from phcsyncd.model.merge import merge, segments_along
from phcsyncd.model.noise import Noise
from phcsyncd.model.segment import RATE_BITS, Segment
from phcsyncd.model.system import SystemTracker
from phcsyncd.status import Status

#: A burst settles at the latest when this old. The promise is 1 s; the rest is for scheduling.
DEADLINE_NS = 830_000_000
#: A burst that comes this soon before the deadline does the settling, and saves a wake-up.
EARLY_NS = 50_000_000
#: All that is this old settles with it. What is younger waits for more bursts to smooth it.
LEAST_AGE_NS = 170_000_000
#: The newest interval waits for the next, which its bend needs. Where bursts are far apart the
#: promise is this many intervals, less the same time for scheduling.
WAITING_INTERVALS = 2.5
#: A line may stray from the estimate by this many sigmas of one burst before it is cut,
TOLERANCE_SIGMAS = 0.5
#: and always by what rounding its vertices can cause.
LEAST_TOLERANCE_NS = 2.0
#: Past this pace, edges are merged and their bounds widened instead: 233,280 segments a day.
SEGMENTS_PER_S = 2.7
#: How many may be saved up in quiet times, or owed after an upset.
SAVED_SEGMENTS = 200
#: A counter that stops at this many values, with no burst accepted, has outlasted its lines.
MOST_STILL_VALUES = 256


def deadline_raw_ns(epoch: Epoch, settings: Settings) -> int | None:
    """When the oldest accepted burst that has not settled must."""
    for sample in islice(epoch.samples, 1, None):
        if sample.counter and sample.raw_ns < epoch.newest_raw_ns:
            return sample.raw_ns + DEADLINE_NS
        if sample.counter:
            longer_ns = int(WAITING_INTERVALS * settings.interval_ns) - NS_PER_S
            return sample.raw_ns + DEADLINE_NS + max(longer_ns, 0)
    return None


class Settler:
    """Gathers final segments until they are taken."""

    def __init__(self, noise: Noise, system: SystemTracker, health: Health) -> None:
        self._noise, self._system, self._health = noise, system, health
        self._segments: list[Segment] = []
        self._saved = float(SAVED_SEGMENTS)
        #: Values at which the counter has stood still. They are cut out of the segments.
        self.still_values: deque[int] = deque(maxlen=MOST_STILL_VALUES)

    def settle(self, epoch: Epoch, until_raw_ns: int) -> None:
        due = [i for i, s in enumerate(epoch.samples) if s.counter and s.raw_ns <= until_raw_ns]
        through = max(due, default=0)
        if not through:  # the first has settled already
            return
        assert self._system.filter is not None
        self._system.filter.smooth(epoch.samples[0].raw_ns)
        bits, start = epoch.track.origin.counter.wrap_bits, epoch.frontier.position
        self.add(epoch, epoch.settle(through))
        if wraps := (epoch.frontier.position >> bits) - (max(start, 0) >> bits):
            self._health.events[Event.WRAP] += wraps

    def add(self, epoch: Epoch, edges: list[Edge]) -> None:
        if not edges:
            return
        earned = SEGMENTS_PER_S * (edges[-1].end.raw_ns - edges[0].start.raw_ns) * 1e-9
        saved = min(self._saved + earned, SAVED_SEGMENTS)
        sigma_ns = sqrt(self._noise.sigma_ns**2 + self._system.sigma_ns**2)
        lines = merge(edges, max(TOLERANCE_SIGMAS * sigma_ns, LEAST_TOLERANCE_NS), int(saved) - 1)
        timed = (line for line in lines if Status(line[0].tags.status).has_time)
        segments = [segment for line in timed for segment in segments_along(line, epoch.number)]
        for value in self.still_values:
            segments = list(_without(segments, value, epoch.track.origin.counter.wrap_mask))
        self._saved = max(saved - len(segments), -SAVED_SEGMENTS)
        self._segments += segments

    def take(self) -> list[Segment]:
        taken, self._segments = self._segments, []
        return taken


def _without(segments: Iterable[Segment], value: int, wrap_mask: int) -> Iterator[Segment]:
    """Cut one of the counter's values out of the segments, wherever they hold it."""
    for rest in segments:
        while (offset := (value - rest.first) & wrap_mask) < rest.span:
            if offset:
                yield rest._replace(span=offset)
            rest = rest._replace(
                first=rest.first + offset + 1,
                time_ns=rest.time_ns + ((offset + 1) * rest.rate >> RATE_BITS),
                bound_ns=rest.bound_ns + 1,  # for rounding that time
                span=rest.span - offset - 1,
            )
        if rest.span:
            yield rest
