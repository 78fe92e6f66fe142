"""An epoch's settled edges, provisional segments and live line, and the schedule for settling.

An `Epoch` holds the samples that have not settled. After each burst it extends its provisional
segments, one for each edge, and extrapolates the live line from the newest sample.

Samples settle in batches, four times in three seconds. Waiting lets later bursts smooth
them, and lets several edges merge into one segment. The `Settler` does that merging, and limits the
rate of segments so that the ring and the history last for a predictable time.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, starmap
from math import ceil, sqrt

from phcsyncd.model.bound import (
    Curve,
    Extrapolation,
    Interpolation,
    rate_ratio,
    sample_error_ns,
)
from phcsyncd.model.burst import Settings
from phcsyncd.model.chain import Chain, Edge, EdgeTags, Vertex
from phcsyncd.model.corridor import Corridor, StageCorridor
from phcsyncd.model.events import Event, Health
from phcsyncd.model.filter import Estimate
from phcsyncd.model.measurement import NoiseModel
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
from phcsyncd.model.stages import CounterEstimator, SystemStage
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The live line extends this far past the holdover limit, since readers judge that limit by a
#: coarse clock.
REACH_MARGIN_NS = 150_000_000
#: A new epoch's line extends at least this far back past the old epoch's last burst.
OVERLAP_NS = 1_000_000
#: If an interval is this many times the errors of its ends, noise cannot reverse their order.
RISING_FACTOR = 8
#: The limit on the live bound's growth, which is stored in a 64-bit word.
MAX_GROWTH = 2**63

#: The age by which a sample must settle. Users are promised 1 s; the rest is for scheduling delays.
DEADLINE_NS = 830_000_000
#: A burst that comes within this time of the deadline does the settling, which saves a wake-up.
EARLY_NS = 50_000_000
#: At a deadline, every sample of at least this age settles. Younger ones wait for more bursts to
#: smooth them.
LEAST_AGE_NS = 110_000_000
#: The newest interval waits for the next one, which its rate-change term needs. So if bursts are
#: far apart, users are promised this many intervals instead of 1 s.
WAITING_INTERVALS = 2.5
#: A merged line is split if it deviates from a vertex by more than this many sigmas of one burst.
TOLERANCE_SIGMAS = 0.5
#: The tolerance is never less than the deviation that rounding the vertices can cause.
LEAST_TOLERANCE_NS = 2.0
#: The long-term limit on settled segments, which is 233,280 a day. Beyond it, edges are merged
#: regardless of the tolerance, and their bounds widen instead.
SEGMENTS_PER_S = 2.7
#: The limit is a token bucket. This many segments can be saved up in quiet times, or borrowed
#: during a disturbance.
MAX_TOKENS = 200
#: The most stuck values that are remembered. By the time that a counter has stuck at so many with
#: no burst accepted, it is past the end of its lines.
MAX_STUCK_VALUES = 256


@dataclass(slots=True)
class _ProvisionalEnd:
    """The provisional chain's vertex at one sample, and the number of segments before it."""

    end: Vertex
    segment_count: int


class Epoch:
    """A period in which the counter ran without a break, and its samples that have not settled."""

    def __init__(
        self,
        number: int,
        estimator: CounterEstimator,
        samples: list[Sample],
        settings: Settings,
        frontier: Vertex | None = None,
    ) -> None:
        self.number, self.estimator, self._settings = number, estimator, settings
        #: The last settled sample, which always has an estimate of the counter, and all later ones.
        #: The `Backlog` appends to this same list.
        self.samples = samples
        self._chain = Chain(estimator.origin, settings)
        #: Half the time that a segment's 32-bit span can cover.
        self._longest_ns = MAX_SPAN * 10**6 // estimator.origin.counter.khz // 2
        self._set_frontier(frontier or self._chain.vertex_at(samples[0]))

    @property
    def newest_raw_ns(self) -> int:
        """The RAW time of the newest accepted burst."""
        return self.estimator.filter.last.raw_ns

    def settle(self, through: int) -> list[Edge]:
        """Smooth the counter, and return the final edges up to `samples[through]`.

        That sample must have an estimate of the counter. The samples before it are removed.
        """
        self.estimator.filter.smooth(self.samples[0].raw_ns)
        edges = self.edges(self.frontier, 0, through, Status.SETTLED)
        self._set_frontier(edges[-1].end)
        del self.samples[:through]
        return edges

    def extend_forward(self, extra_skew_ppb: float) -> list[Edge]:
        """Return edges that extend the line past the epoch's last burst, for up to one holdover.

        They run through the remaining samples, which must all be silent.
        """
        edges = self.edges(self.frontier, 0, len(self.samples) - 1, Status.HOLDOVER, extra_skew_ppb)
        limit_ns = self.frontier.raw_ns + self._settings.holdover_ns
        return [edge for edge in edges if edge.start.raw_ns < limit_ns]

    def extend_back(
        self, earlier: Sequence[Sample], old_rate_ppb: float, extra_skew_ppb: float
    ) -> list[Edge]:
        """Return edges that extend the line back over `earlier` samples, for up to one holdover.

        The line follows the epoch's first chord, so it needs two bursts to have a rate of its own.
        `old_rate_ppb` is the counter's rate before the break.
        """
        first = self.samples[0]
        line = Extrapolation.backward(_counter_estimate(first), old_rate_ppb, extra_skew_ppb)
        edges: list[Edge] = []
        for a, b in pairwise([*earlier, first]):
            edges += self._chain.edges(
                edges[-1].end if edges else None, a, b, line, Status.HOLDOVER
            )
        edges = [e for e in edges if e.end.raw_ns > first.raw_ns - self._settings.holdover_ns]
        if edges:
            # Start a little earlier still. The jump may have come between the old epoch's last
            # reading and its sample. The line may also be off by its error there, and must cover
            # every value that the counter has shown since.
            error_ns = min(int(edges[0].start.error_ns), self._settings.holdover_ns)
            overlap_ns = OVERLAP_NS + earlier[0].lead_ns + error_ns
            start = self._chain.moved_back(edges[0].start, overlap_ns, line, earlier[0])
            edges[0] = replace(edges[0], start=start)
            self._set_frontier(edges[-1].end)
        return edges

    def forget_provisional(self) -> None:
        """Discard the provisional segments, so that they are all rebuilt.

        This is needed when pending bursts are accepted, as the segments were extrapolated past
        them.
        """
        self._set_frontier(self.frontier)

    def provisional(self, extra_skew_ppb: float) -> list[Segment] | None:
        """Update and return the provisional segments, or None if a timeline cannot hold them.

        Usually one uneventful interval has been added, and only its edge is built.
        """
        samples = self.samples
        if len(samples) > MAX_PROVISIONAL:
            return None
        # A sharp change of slope also enters the previous interval's rate-change term, so that
        # interval must be rebuilt too.
        changed = samples[-3 if self._has_sharp_slope_change(samples[-1]) else -2 :]
        if len(self._provisional_ends) == len(samples) - 1 and all(
            starmap(self._is_uneventful, pairwise(changed))
        ):
            self._truncate_provisional(len(samples) - len(changed))
            for a, b in pairwise(changed):
                self._add_provisional(
                    [self._chain.quick_edge(self._provisional_ends[-1].end, a, b)]
                )
        else:
            self._rebuild_provisional(extra_skew_ppb)
        return self._provisional[:] if len(self._provisional) <= MAX_PROVISIONAL else None

    def live_line(self, extra_skew_ppb: float) -> LiveLine:
        """Return the extrapolation from the newest sample. `provisional` must be called first."""
        settings, budget = self._settings, self._chain.budget
        sample, counter, start = (
            self.samples[-1],
            self.estimator.filter.last,
            self._provisional_ends[-1].end,
        )
        silent_ns, count_ns = (
            sample.raw_ns - counter.raw_ns,
            1e6 / self.estimator.origin.counter.khz,
        )
        bound_ns = budget.live_start_ns(start.error_ns, silent_ns)
        growth_ppb = budget.live_growth_ppb(counter, sample.system, silent_ns, extra_skew_ppb)
        rate_ns = rate_ratio(counter, sample.system) * count_ns
        rate, tags = round(rate_ns * RATE_ONE), EdgeTags.of(sample, Status.LIVE)
        live_span = int(max(settings.live_ns - silent_ns, 0) / count_ns)
        reach = int((settings.holdover_ns + REACH_MARGIN_NS) / rate_ns)
        return LiveLine(
            segment_from(start, rate, bound_ns, 0, self.number, tags, counter.rate_ppb),
            min(ceil(growth_ppb * 1e-9 * count_ns * RATE_ONE), MAX_GROWTH),
            min(live_span, reach),
            reach,
            self._system_line(sample, silent_ns, extra_skew_ppb),
        )

    @property
    def is_steady(self) -> bool:
        """Whether the last two intervals are unsettled, and were uneventful."""
        recent = self.samples[-3:]
        return len(recent) == 3 and all(starmap(self._is_uneventful, pairwise(recent)))

    def corridor(self, counter: StageCorridor, system: StageCorridor) -> Corridor:
        """Return the corridor round the live line, which lasts until a burst must settle samples.

        The epoch must be steady.
        """
        budget, interval_ns = self._chain.budget, self._settings.interval_ns
        scale = max(rate_ratio(self.estimator.filter.last, self.samples[-1].system), 1.0)
        return Corridor(
            counter,
            system,
            until_raw_ns=self.samples[1].raw_ns + DEADLINE_NS - EARLY_NS,
            least_interval_ns=interval_ns // 2,
            most_interval_ns=2 * interval_ns,
            half_tick_ns=self.estimator.origin.counter.resolution_ns / 2 * scale,
            fixed_ns=budget.fixed_ns,
            margin_ppb=budget.unobserved_ppb(2 * interval_ns) * scale,
        )

    def _system_line(self, sample: Sample, silent_ns: int, extra_skew_ppb: float) -> SystemLine:
        """Return the system clock's line, anchored at the newest accepted burst."""
        system = sample.system
        offset_ns = system.smoothed_ns - system.rate_ppb * silent_ns * 1e-9
        return SystemLine(
            sample.raw_ns - silent_ns + round(offset_ns) + sample.step_ns,
            _fixed_point_rate(1e9 + system.rate_ppb),
            _fixed_point_rate(self._chain.budget.check_growth_ppb(system, extra_skew_ppb)),
        )

    def edges(
        self, start: Vertex, begin: int, end: int, status: int, extra_skew_ppb: float = 0.0
    ) -> list[Edge]:
        """Return the edges from `samples[begin]`, whose vertex is `start`, to `samples[end]`."""
        samples, counter = self.samples, None
        edges: list[Edge] = []
        for i in range(begin, end):
            if counter is None or samples[i].counter:
                counter = self._counter_curve(i, extra_skew_ppb)
            edges += self._chain.edges(start, samples[i], samples[i + 1], counter, status)
            start = edges[-1].end
        return edges

    def _counter_curve(self, i: int, extra_skew_ppb: float) -> Curve:
        """Return the counter's curve over the interval that begins at `samples[i]`.

        It interpolates between the nearest accepted bursts on either side, or extrapolates if there
        is no later one.
        """
        samples, before, after = self.samples, i, i + 1
        while not samples[before].counter:
            before -= 1
        while after < len(samples) and not samples[after].counter:
            after += 1
        if after == len(samples):
            return Extrapolation.onward(_counter_estimate(samples[before]), extra_skew_ppb)
        is_steered = self.estimator.origin.counter.is_phc
        return Interpolation(
            _counter_estimate(samples[before]), _counter_estimate(samples[after]), is_steered
        )

    def _has_sharp_slope_change(self, sample: Sample) -> bool:
        """Return whether the slopes changed at a sample by more than the allowance term covers."""
        slope_change_ppb = sample.system.slope_change_ppb + (
            sample.counter.slope_change_ppb if sample.counter else 0.0
        )
        return slope_change_ppb > self._settings.allowance_ppb / 2

    def _is_uneventful(self, a: Sample, b: Sample) -> bool:
        """Return whether an interval can take the fast path, as a single edge.

        It must have no step and no change of rate, be of about the usual length, and be too long
        for noise to reverse its ends.
        """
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

    def _rebuild_provisional(self, extra_skew_ppb: float) -> None:
        """Build the new intervals in full, and rebuild those that the newest burst affects."""
        samples = self.samples
        # The newest accepted burst gives the interval before its own a second neighbour. So the
        # last two intervals change, and they begin at the third newest.
        accepted = [i for i, sample in enumerate(samples) if sample.counter]
        self._truncate_provisional(min(accepted[-3:]))
        live_until_ns = self.newest_raw_ns + self._settings.live_ns
        for i in range(len(self._provisional_ends) - 1, len(samples) - 1):
            edges = self.edges(
                self._provisional_ends[-1].end, i, i + 1, Status.LIVE, extra_skew_ppb
            )
            if samples[i + 1].raw_ns > live_until_ns:
                edges = [replace(e, tags=replace(e.tags, status=Status.HOLDOVER)) for e in edges]
            self._add_provisional(edges)

    def _truncate_provisional(self, sample_index: int) -> None:
        """Discard the provisional segments after a sample."""
        del self._provisional_ends[sample_index + 1 :]
        del self._provisional[self._provisional_ends[-1].segment_count :]

    def _add_provisional(self, edges: Sequence[Edge]) -> None:
        """Append one interval's edges as provisional segments, without merging them."""
        for edge in edges:
            self._provisional += segments_along([edge], self.number)
        self._provisional_ends.append(_ProvisionalEnd(edges[-1].end, len(self._provisional)))

    def _set_frontier(self, frontier: Vertex) -> None:
        """Record where the settled chain ends, and restart the provisional chain from there."""
        #: The vertex at which the settled chain ends.
        self.frontier = frontier
        self._provisional: list[Segment] = []
        self._provisional_ends = [_ProvisionalEnd(frontier, 0)]


def _fixed_point_rate(ppb: float) -> int:
    """Convert ppb to a ratio with RATE_BITS fraction bits, rounded up and clamped to 63 bits."""
    return max(0, min(ceil(ppb * 1e-9 * RATE_ONE), MAX_GROWTH - 1))


def _counter_estimate(sample: Sample) -> Estimate:
    """Return the counter's estimate from a sample that is known to have one."""
    assert sample.counter is not None
    return sample.counter


def deadline_raw_ns(epoch: Epoch, settings: Settings) -> int | None:
    """Return when the oldest unsettled, accepted burst must settle, or None if there is none.

    If bursts are far apart, it gets longer to wait for those that its rate-change term needs: the
    next one, or in an epoch's first interval the next two.
    """
    needed = 3 if _counter_estimate(epoch.samples[0]).slope_in_ppb is None else 2
    accepted = (sample for sample in islice(epoch.samples, 1, None) if sample.counter)
    if not (oldest := list(islice(accepted, needed))):
        return None
    longer_ns = max(int(WAITING_INTERVALS * settings.interval_ns) - NS_PER_S, 0)
    return oldest[0].raw_ns + DEADLINE_NS + (longer_ns if len(oldest) < needed else 0)


class Settler:
    """Turns final edges into settled segments, and holds those until they are published."""

    def __init__(
        self, noise: NoiseModel, system: SystemStage, health: Health, least_tolerance_ns: float
    ) -> None:
        self._least_tolerance_ns = least_tolerance_ns
        self.noise, self._system, self._health = noise, system, health
        self._segments: list[Segment] = []
        self._tokens = float(MAX_TOKENS)
        #: Values at which the counter was stuck. They are cut out of the segments.
        self.stuck_values: deque[int] = deque(maxlen=MAX_STUCK_VALUES)

    def settle(self, epoch: Epoch, until_raw_ns: int) -> None:
        """Settle an epoch through its last accepted burst up to `until_raw_ns`, and count wraps."""
        due = [i for i, s in enumerate(epoch.samples) if s.counter and s.raw_ns <= until_raw_ns]
        through = max(due, default=0)
        # The sample at index 0 has already settled.
        if not through:
            return
        assert self._system.filter is not None
        self._system.filter.smooth(epoch.samples[0].raw_ns)
        bits, start = epoch.estimator.origin.counter.wrap_bits, epoch.frontier.position
        self.add(epoch, epoch.settle(through))
        if wraps := (epoch.frontier.position >> bits) - (max(start, 0) >> bits):
            self._health.events[Event.WRAP] += wraps

    def add(self, epoch: Epoch, edges: list[Edge]) -> None:
        """Merge final edges into segments, within the rate limit, and queue the segments.

        Edges whose status gives no time are dropped, as are the values at which the counter was
        stuck.
        """
        if not edges:
            return
        earned = SEGMENTS_PER_S * (edges[-1].end.raw_ns - edges[0].start.raw_ns) * 1e-9
        tokens = min(self._tokens + earned, MAX_TOKENS)
        sigma_ns = sqrt(self.noise.sigma_ns**2 + self._system.sigma_ns**2)
        tolerance_ns = max(TOLERANCE_SIGMAS * sigma_ns, self._least_tolerance_ns)
        lines = merge(edges, tolerance_ns, int(tokens) - 1)
        timed = (line for line in lines if Status(line[0].tags.status).has_time)
        segments = [segment for line in timed for segment in segments_along(line, epoch.number)]
        for value in self.stuck_values:
            segments = list(
                _exclude_value(segments, value, epoch.estimator.origin.counter.wrap_mask)
            )
        self._tokens = max(tokens - len(segments), -MAX_TOKENS)
        self._segments += segments

    def add_segments(self, segments: Sequence[Segment]) -> None:
        """Queue final segments as they are."""
        self._segments += segments

    def take(self) -> list[Segment]:
        """Remove and return the queued segments."""
        taken, self._segments = self._segments, []
        return taken


def _exclude_value(segments: Iterable[Segment], value: int, wrap_mask: int) -> Iterator[Segment]:
    """Yield the segments with one of the counter's values cut out, wherever it occurs."""
    for rest in segments:
        while (offset := (value - rest.first) & wrap_mask) < rest.span:
            if offset:
                yield rest._replace(span=offset)
            rest = rest._replace(
                first=rest.first + offset + 1,
                time_ns=rest.time_ns + ((offset + 1) * rest.rate >> RATE_BITS),
                # The extra nanosecond covers the rounding of the new start time.
                bound_ns=rest.bound_ns + 1,
                span=rest.span - offset - 1,
            )
        if rest.span:
            yield rest
