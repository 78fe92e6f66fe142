"""Combines the two stages into a chain of edges, which maps the counter's positions to time.

At any instant of RAW, the counter's offset gives a position and the system clock's offset gives a
time. Together with their error, these make a *vertex*, and RAW drops out of the mapping. An *edge*
joins two consecutive vertices with a straight line.

An ordinary interval between samples is one edge. It is cut where either clock changed its rate, and
a long interval is cut into several edges so that the bound stays tight near its ends.
"""

from dataclasses import dataclass

from phcsyncd.model.bound import (
    Curve,
    ErrorBudget,
    Extrapolation,
    Interpolation,
    both_stages_ns,
    rate_change_ppb,
    rate_ratio,
    sample_error_ns,
)
from phcsyncd.model.burst import Settings
from phcsyncd.model.measurement import EpochOrigin
from phcsyncd.model.sample import Sample
from phcsyncd.status import Status

#: A long interval is cut into edges that double in length from each end, until they are one part in
#: this many of it.
GAP_EDGES = 32
#: The plausible TAI offsets. TAI has been at least 10 s ahead since 1972, so a smaller value is
#: only leap seconds added to an offset that was never set. A segment holds the offset in 16 bits.
TAI_OFFSETS_S = range(10, 2**15)


@dataclass(slots=True)
class Vertex:
    """A position, its time, and that time's error. A checkpoint stores these fields in order."""

    position: int
    #: CLOCK_MONOTONIC is used instead of CLOCK_REALTIME, so that the chain is continuous through a
    #: step.
    monotonic_ns: int
    error_ns: float
    raw_ns: int


@dataclass(slots=True)
class EdgeTags:
    """The properties that edges must have in common to be merged into one segment."""

    status: int
    step_ns: int
    tai_offset_s: int
    synchronised: bool

    @classmethod
    def of(cls, sample: Sample, status: int) -> "EdgeTags":
        """Return the tags for edges that begin at a sample. An implausible TAI offset becomes 0."""
        tai_offset_s = sample.tai_offset_s if sample.tai_offset_s in TAI_OFFSETS_S else 0
        return cls(status, sample.step_ns, tai_offset_s, sample.synchronised)


@dataclass(slots=True)
class Edge:
    """A straight piece of the mapping, between two vertices."""

    start: Vertex
    end: Vertex
    #: What the edge's bound adds to the larger error of its two ends.
    margin_ns: float
    tags: EdgeTags
    #: The counter's frequency offset from nominal.
    counter_ppb: float

    @property
    def bound_ns(self) -> float:
        """The largest error anywhere along the edge."""
        return max(self.start.error_ns, self.end.error_ns) + self.margin_ns


class Chain:
    """Builds the vertices and edges of one epoch."""

    def __init__(self, origin: EpochOrigin, settings: Settings) -> None:
        self._origin, self._interval_ns = origin, settings.interval_ns
        self.budget = ErrorBudget(origin.counter, settings)

    def vertex(self, raw_ns: int, counter: Curve, system: Curve) -> Vertex:
        """Return the vertex at any instant, from the two stages' curves."""
        counter_ns, counter_error_ns = counter.at(raw_ns)
        system_ns, system_error_ns = system.at(raw_ns)
        ratio = rate_ratio(counter, system)
        return self._join(raw_ns, counter_ns, counter_error_ns, system_ns, system_error_ns, ratio)

    def vertex_at(self, sample: Sample) -> Vertex:
        """Return the vertex at a sample, which must have an estimate of the counter."""
        counter, system = sample.counter, sample.system
        assert counter
        return self._join(
            sample.raw_ns,
            counter.smoothed_ns,
            sample_error_ns(counter),
            system.smoothed_ns,
            sample_error_ns(system),
            rate_ratio(counter, system),
        )

    def edges(
        self, start: Vertex | None, a: Sample, b: Sample, counter: Curve, status: int
    ) -> list[Edge]:
        """Return the edges between two consecutive samples, `a` and `b`.

        `start` is the vertex at which the chain so far ends, or None to begin a chain. `counter` is
        passed in because it may span several silent samples.
        """
        system = Interpolation(a.system, b.system, is_steered=True)
        start = start or self.vertex(a.raw_ns, counter, system)
        step_size_ns = b.step_ns - a.step_ns
        if b.has_hidden_step:
            # The chain continues, but edges with this status never become segments.
            status = Status.OUT_OF_RANGE
        elif step_size_ns and status != Status.LIVE:
            status = Status.STEPPED
        tags = EdgeTags.of(a, status)
        edges = []
        for raw_ns in self._cuts(a.raw_ns, b.raw_ns, counter, system):
            end = _keep_monotonic(start, self.vertex(raw_ns, counter, system))
            margin_ns = self.budget.edge_margin_ns(
                counter, system, start.raw_ns, raw_ns, step_size_ns
            )
            edges.append(Edge(start, end, margin_ns, tags, counter.rate_ppb))
            start = end
        return edges

    def quick_edge(self, start: Vertex, a: Sample, b: Sample) -> Edge:
        """Return the single provisional edge of an uneventful interval, with a cheaper margin.

        This is the fast path of `edges`. It matters when few bursts are quiet, as under a servo,
        because the sampler wakes with cold caches.
        """
        assert a.counter and b.counter
        counter_change_ppb = rate_change_ppb(a.counter, b.counter)
        system_change_ppb = rate_change_ppb(a.system, b.system)
        margin_ns = self.budget.quick_margin_ns(
            counter_change_ppb + system_change_ppb,
            b.raw_ns - a.raw_ns,
            rate_ratio(b.counter, b.system),
        )
        return Edge(
            start, self.vertex_at(b), margin_ns, EdgeTags.of(a, Status.LIVE), b.counter.rate_ppb
        )

    def moved_back(self, start: Vertex, by_ns: int, line: Extrapolation, near: Sample) -> Vertex:
        """Return the vertex `by_ns` before `start` on `line`, at the system rate of `near`."""
        khz = self._origin.counter.khz
        counts = by_ns * khz // 10**6
        return Vertex(
            start.position - counts,
            start.monotonic_ns - round(counts * 1e6 / khz * rate_ratio(line, near.system)),
            start.error_ns + self.budget.overlap_error_ns(line, by_ns),
            start.raw_ns - by_ns,
        )

    def _join(
        self,
        raw_ns: int,
        counter_ns: float,
        counter_error_ns: float,
        system_ns: float,
        system_error_ns: float,
        ratio: float,
    ) -> Vertex:
        """Return the vertex for both stages' offsets and errors at one instant.

        A position is a whole count, so the time is moved back to the start of that count.
        """
        position, into_count_ns = self._origin.position_at(raw_ns, counter_ns)
        error_ns = both_stages_ns(counter_error_ns, system_error_ns, ratio)
        return Vertex(position, raw_ns + round(system_ns - into_count_ns * ratio), error_ns, raw_ns)

    def _cuts(self, a_ns: int, b_ns: int, counter: Curve, system: Curve) -> list[int]:
        """Return the RAW times at which an interval's edges end, the last being `b_ns`.

        There is a cut at each change of rate. A long interval has more, so that its bound can grow
        towards the middle.
        """
        crossings = counter.crossing_raw_ns, system.crossing_raw_ns
        cuts = {raw_ns for raw_ns in crossings if raw_ns is not None and a_ns < raw_ns < b_ns}
        # Work inwards from both ends. Each edge is as long as all the earlier ones on its side.
        edge_ns = done_ns = self._interval_ns
        length_ns = b_ns - a_ns
        while 2 * done_ns + edge_ns < length_ns:
            cuts |= {a_ns + done_ns, b_ns - done_ns}
            edge_ns = max(edge_ns, min(done_ns, length_ns // GAP_EDGES))
            done_ns += edge_ns
        return [*sorted(cuts), b_ns]


def _keep_monotonic(start: Vertex, end: Vertex) -> Vertex:
    """Return `end`, moved if necessary so that the position rises and the time does not fall.

    Noise can reverse the order of two close samples. A vertex that is moved has its error increased
    to cover the move.
    """
    if end.position > start.position and end.monotonic_ns >= start.monotonic_ns:
        return end
    moved_ns = abs(end.monotonic_ns - start.monotonic_ns)
    # If the position moves too, it becomes one count past the start. Doubling the end's error
    # covers that count, since no error is under half a count.
    error_ns = start.error_ns + 2 * end.error_ns + moved_ns
    return Vertex(max(end.position, start.position + 1), start.monotonic_ns, error_ns, end.raw_ns)
