"""Decides when samples settle, and how many segments they may become.

One unbroken stretch of counting, and its settled edges, provisional segments and live line.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, starmap
from math import ceil, sqrt

from phcsyncd.model.acceptance import Track
from phcsyncd.model.bound import (
    Curve,
    Extrapolation,
    Interpolation,
    rate_ratio,
    sample_error_ns,
)
from phcsyncd.model.burst import Settings
from phcsyncd.model.chain import Chain, Edge, Tags, Vertex
from phcsyncd.model.events import Event, Health
from phcsyncd.model.filter import Estimate
from phcsyncd.model.measurement import Noise
from phcsyncd.model.merge import merge, segment_from, segments_along
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import (
    MAX_PROVISIONAL,
    MAX_SPAN,
    RATE_BITS,
    RATE_ONE,
    LiveLine,
    Segment,
    SystemLine,
)
from phcsyncd.model.stages import SystemTracker
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The live line reaches this far past the holdover limit, as readers judge that by a coarse clock.
REACH_MARGIN_NS = 150_000_000
#: The least that a new epoch's line reaches back past the old one's last burst.
OVERLAP_NS = 1_000_000
#: An interval this many times its ends' errors can't be turned back by them.
RISING_FACTOR = 8
#: The live bound's growth must fit a signed word.
MAX_GROWTH = 2**63


@dataclass(slots=True)
class _Drawn:
    """How far the provisional chain had come at one sample."""

    end: Vertex
    segment_count: int


class Epoch:
    def __init__(
        self,
        number: int,
        track: Track,
        samples: list[Sample],
        settings: Settings,
        frontier: Vertex | None = None,
    ) -> None:
        self.number, self.track, self._settings = number, track, settings
        #: The last settled sample, which has the counter's estimate, and all since.
        self.samples = samples
        self._chain = Chain(track.origin, settings)
        #: Half the time that a segment's 32-bit span can cover.
        self._longest_ns = MAX_SPAN * 10**6 // track.origin.counter.khz // 2
        self._settled_to(frontier or self._chain.vertex_at(samples[0]))

    @property
    def newest_raw_ns(self) -> int:
        """When the last accepted burst was."""
        return self.track.filter.last.raw_ns

    def settle(self, through: int) -> list[Edge]:
        """Return the final edges up to samples[through], which has the counter's estimate."""
        self.track.filter.smooth(self.samples[0].raw_ns)
        edges = self.edges(self.frontier, 0, through, Status.SETTLED)
        self._settled_to(edges[-1].end)
        del self.samples[:through]
        return edges

    def reach_forward(self, doubt_ppb: float) -> list[Edge]:
        """Carry the line on through the samples that are left, all silent, for one holdover."""
        edges = self.edges(self.frontier, 0, len(self.samples) - 1, Status.HOLDOVER, doubt_ppb)
        limit_ns = self.frontier.raw_ns + self._settings.holdover_ns
        return [edge for edge in edges if edge.start.raw_ns < limit_ns]

    def reach_back(
        self, earlier: Sequence[Sample], old_rate_ppb: float, doubt_ppb: float
    ) -> list[Edge]:
        """Carry the line back over earlier samples, for one holdover. It needs two bursts."""
        first = self.samples[0]
        line = Extrapolation.backward(_counter(first), old_rate_ppb, doubt_ppb)
        edges: list[Edge] = []
        for a, b in pairwise([*earlier, first]):
            edges += self._chain.edges(
                edges[-1].end if edges else None, a, b, line, Status.HOLDOVER
            )
        edges = [e for e in edges if e.end.raw_ns > first.raw_ns - self._settings.holdover_ns]
        if edges:
            # The break may have come between the old epoch's last reading and its sample.
            # The line may be off by its error there, and must still hold every value since.
            error_ns = min(int(edges[0].start.error_ns), self._settings.holdover_ns)
            overlap_ns = OVERLAP_NS + earlier[0].lead_ns + error_ns
            start = self._chain.moved_back(edges[0].start, overlap_ns, line, earlier[0])
            edges[0] = replace(edges[0], start=start)
            self._settled_to(edges[-1].end)
        return edges

    def forget_provisional(self) -> None:
        """Call it when pending bursts join, as the chain was drawn past them by a guess."""
        self._settled_to(self.frontier)

    def provisional(self, doubt_ppb: float) -> list[Segment] | None:
        """Return None if there are more than a timeline holds."""
        samples = self.samples
        if len(samples) > MAX_PROVISIONAL:
            return None
        # A sharp turn is also the bend of the interval before, which was drawn without it.
        changed = samples[-3 if self._turns_sharply(samples[-1]) else -2 :]
        if len(self._drawn) == len(samples) - 1 and all(
            starmap(self._is_uneventful, pairwise(changed))
        ):
            self._keep_drawn_through(len(samples) - len(changed))
            for a, b in pairwise(changed):
                self._add_provisional([self._chain.draft(self._drawn[-1].end, a, b)])
        else:
            self._redraw(doubt_ppb)
        return self._provisional[:] if len(self._provisional) <= MAX_PROVISIONAL else None

    def live_line(self, doubt_ppb: float) -> LiveLine:
        """The line on from the last sample. Call `provisional` first."""
        settings, terms = self._settings, self._chain.terms
        sample, counter, start = self.samples[-1], self.track.filter.last, self._drawn[-1].end
        silent_ns, count_ns = sample.raw_ns - counter.raw_ns, 1e6 / self.track.origin.counter.khz
        bound_ns = terms.live_start_ns(start.error_ns, silent_ns)
        growth_ppb = terms.live_growth_ppb(counter, sample.system, silent_ns, doubt_ppb)
        rate_ns = rate_ratio(counter, sample.system) * count_ns
        rate, tags = round(rate_ns * RATE_ONE), Tags.of(sample, Status.LIVE)
        live_span = int(max(settings.live_ns - silent_ns, 0) / count_ns)
        reach = int((settings.holdover_ns + REACH_MARGIN_NS) / rate_ns)
        return LiveLine(
            segment_from(start, rate, bound_ns, 0, self.number, tags, counter.rate_ppb),
            min(ceil(growth_ppb * 1e-9 * count_ns * RATE_ONE), MAX_GROWTH),
            min(live_span, reach),
            reach,
            self._system_line(sample, silent_ns, doubt_ppb),
        )

    def _system_line(self, sample: Sample, silent_ns: int, doubt_ppb: float) -> SystemLine:
        system = sample.system
        offset_ns = system.smoothed_ns - system.rate_ppb * silent_ns * 1e-9
        return SystemLine(
            sample.raw_ns - silent_ns + round(offset_ns) + sample.step_ns,
            _per_ns(1e9 + system.rate_ppb),
            _per_ns(self._chain.terms.check_growth_ppb(system, doubt_ppb)),
        )

    def edges(
        self, start: Vertex, begin: int, end: int, status: int, doubt_ppb: float = 0.0
    ) -> list[Edge]:
        """The chain from samples[begin], where it stands at `start`, to samples[end]."""
        samples, counter = self.samples, None
        edges: list[Edge] = []
        for i in range(begin, end):
            if counter is None or samples[i].counter:
                counter = self._counter_from(i, doubt_ppb)
            edges += self._chain.edges(start, samples[i], samples[i + 1], counter, status)
            start = edges[-1].end
        return edges

    def _counter_from(self, i: int, doubt_ppb: float) -> Curve:
        """The counter's curve over the interval that begins at samples[i]."""
        samples, before, after = self.samples, i, i + 1
        while not samples[before].counter:
            before -= 1
        while after < len(samples) and not samples[after].counter:
            after += 1
        if after == len(samples):
            return Extrapolation.onward(_counter(samples[before]), doubt_ppb)
        is_steered = self.track.origin.counter.is_phc
        return Interpolation(_counter(samples[before]), _counter(samples[after]), is_steered)

    def _turns_sharply(self, sample: Sample) -> bool:
        """Whether by more than the allowance's own term covers."""
        turn_ppb = sample.system.turn_ppb + (sample.counter.turn_ppb if sample.counter else 0.0)
        return turn_ppb > self._settings.allowance_ppb / 2

    def _is_uneventful(self, a: Sample, b: Sample) -> bool:
        """Whether the interval is one edge: no step, change of rate, gap, or turning back."""
        if not (a.counter and b.counter) or a.step_ns != b.step_ns:
            return False
        error_ns = 0.0
        for estimate in (a.counter, b.counter, a.system, b.system):
            if estimate.restarted:
                return False
            error_ns += sample_error_ns(estimate)
        interval_ns, length_ns = self._settings.interval_ns, b.raw_ns - a.raw_ns
        least_ns = max(interval_ns // 2, RISING_FACTOR * error_ns)
        return least_ns < length_ns < min(2 * interval_ns, self._longest_ns)

    def _redraw(self, doubt_ppb: float) -> None:
        """Draw the new intervals, and again those that the newest burst has changed."""
        samples = self.samples
        # The newest accepted burst gives the interval before its own a second neighbour. So the
        # last two intervals change, and they begin at the third newest.
        accepted = [i for i, sample in enumerate(samples) if sample.counter]
        self._keep_drawn_through(min(accepted[-3:]))
        live_until_ns = self.newest_raw_ns + self._settings.live_ns
        for i in range(len(self._drawn) - 1, len(samples) - 1):
            edges = self.edges(self._drawn[-1].end, i, i + 1, Status.LIVE, doubt_ppb)
            if samples[i + 1].raw_ns > live_until_ns:
                edges = [replace(e, tags=replace(e.tags, status=Status.HOLDOVER)) for e in edges]
            self._add_provisional(edges)

    def _keep_drawn_through(self, sample_index: int) -> None:
        del self._drawn[sample_index + 1 :]
        del self._provisional[self._drawn[-1].segment_count :]

    def _add_provisional(self, edges: Sequence[Edge]) -> None:
        for edge in edges:
            self._provisional += segments_along([edge], self.number)
        self._drawn.append(_Drawn(edges[-1].end, len(self._provisional)))

    def _settled_to(self, frontier: Vertex) -> None:
        #: Where the settled chain ends.
        self.frontier = frontier
        self._provisional: list[Segment] = []
        self._drawn = [_Drawn(frontier, 0)]


def _per_ns(ppb: float) -> int:
    return max(0, min(ceil(ppb * 1e-9 * RATE_ONE), MAX_GROWTH - 1))


def _counter(sample: Sample) -> Estimate:
    assert sample.counter is not None
    return sample.counter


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
