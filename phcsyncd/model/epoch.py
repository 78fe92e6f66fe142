"""One unbroken stretch of counting, and its settled edges, provisional segments and live line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from math import ceil

from phcsyncd.model.bound import (
    Curve,
    Extrapolation,
    Interpolation,
    rate_ratio,
    sample_error_ns,
)
from phcsyncd.model.burst import Settings
from phcsyncd.model.chain import Chain, Edge, Tags, Vertex
from phcsyncd.model.filter import Estimate
from phcsyncd.model.merge import segment_from, segments_along
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import (
    MAX_PROVISIONAL,
    MAX_SPAN,
    RATE_ONE,
    LiveLine,
    Segment,
    SystemLine,
)
from phcsyncd.model.track import Track
from phcsyncd.status import Status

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
