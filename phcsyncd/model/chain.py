"""Joins the two stages into a chain of edges, from the counter's positions to time."""

from dataclasses import dataclass

from phcsyncd.model.bound import (
    Curve,
    Extrapolation,
    Interpolation,
    Terms,
    bend_ppb,
    both_stages_ns,
    rate_ratio,
    sample_error_ns,
)
from phcsyncd.model.burst import Settings
from phcsyncd.model.measurement import Origin
from phcsyncd.model.sample import Sample
from phcsyncd.status import Status

#: A gap is cut into edges that double in length from each end, up to one part in this many.
GAP_EDGES = 32
#: TAI has been at least 10 s ahead since 1972: less is leap seconds added to an unset offset.
#: More than a segment's 16 bits hold is nonsense.
TAI_OFFSETS_S = range(10, 2**15)


@dataclass(slots=True)
class Vertex:
    """A position and its time. A checkpoint holds these fields in this order."""

    position: int
    #: Not CLOCK_REALTIME, so that a chain runs on unbroken through a step.
    monotonic_ns: int
    error_ns: float
    raw_ns: int


@dataclass(slots=True)
class Tags:
    """What edges must share to be merged."""

    status: int
    step_ns: int
    tai_offset_s: int
    synchronised: bool

    @classmethod
    def of(cls, sample: Sample, status: int) -> "Tags":
        tai_offset_s = sample.tai_offset_s if sample.tai_offset_s in TAI_OFFSETS_S else 0
        return cls(status, sample.step_ns, tai_offset_s, sample.synchronised)


@dataclass(slots=True)
class Edge:
    start: Vertex
    end: Vertex
    #: Added to the larger error of the two ends.
    margin_ns: float
    tags: Tags
    #: The counter's rate over nominal.
    counter_ppb: float

    @property
    def bound_ns(self) -> float:
        return max(self.start.error_ns, self.end.error_ns) + self.margin_ns


class Chain:
    """Draws one epoch's vertices and edges."""

    def __init__(self, origin: Origin, settings: Settings) -> None:
        self._origin, self._interval_ns = origin, settings.interval_ns
        self.terms = Terms(origin.counter, settings)

    def vertex(self, raw_ns: int, counter: Curve, system: Curve) -> Vertex:
        counter_ns, counter_error_ns = counter.at(raw_ns)
        system_ns, system_error_ns = system.at(raw_ns)
        ratio = rate_ratio(counter, system)
        return self._join(raw_ns, counter_ns, counter_error_ns, system_ns, system_error_ns, ratio)

    def vertex_at(self, sample: Sample) -> Vertex:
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
        """Return the edges from `a`, where the chain so far ends at `start`, to `b`."""
        system = Interpolation(a.system, b.system, is_steered=True)
        start = start or self.vertex(a.raw_ns, counter, system)
        step_size_ns = b.step_ns - a.step_ns
        if b.has_hidden_step:
            status = Status.OUT_OF_RANGE  # the chain runs on, but these edges become no segment
        elif step_size_ns and status != Status.LIVE:
            status = Status.STEPPED
        tags = Tags.of(a, status)
        edges = []
        for raw_ns in self._cuts(a.raw_ns, b.raw_ns, counter, system):
            end = _rising(start, self.vertex(raw_ns, counter, system))
            margin_ns = self.terms.edge_margin_ns(
                counter, system, start.raw_ns, raw_ns, step_size_ns
            )
            edges.append(Edge(start, end, margin_ns, tags, counter.rate_ppb))
            start = end
        return edges

    def draft(self, start: Vertex, a: Sample, b: Sample) -> Edge:
        """The one edge of an uneventful recent interval, with a margin that is cheap to find.

        That is nearly every burst, and a sampler wakes to cold caches.
        """
        assert a.counter and b.counter
        counter_bend_ppb = bend_ppb(a.counter, b.counter)
        system_bend_ppb = bend_ppb(a.system, b.system)
        margin_ns = self.terms.draft_margin_ns(
            counter_bend_ppb + system_bend_ppb, b.raw_ns - a.raw_ns, rate_ratio(b.counter, b.system)
        )
        return Edge(
            start, self.vertex_at(b), margin_ns, Tags.of(a, Status.LIVE), b.counter.rate_ppb
        )

    def moved_back(self, start: Vertex, by_ns: int, line: Extrapolation, near: Sample) -> Vertex:
        khz = self._origin.counter.khz
        counts = by_ns * khz // 10**6
        return Vertex(
            start.position - counts,
            start.monotonic_ns - round(counts * 1e6 / khz * rate_ratio(line, near.system)),
            start.error_ns + self.terms.overlap_error_ns(line, by_ns),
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
        position, into_count_ns = self._origin.position_at(raw_ns, counter_ns)
        error_ns = both_stages_ns(counter_error_ns, system_error_ns, ratio)
        return Vertex(position, raw_ns + round(system_ns - into_count_ns * ratio), error_ns, raw_ns)

    def _cuts(self, a_ns: int, b_ns: int, counter: Curve, system: Curve) -> list[int]:
        """Where edges end: at each crossing, and through a gap so that its bound can grow."""
        crossings = counter.crossing_raw_ns, system.crossing_raw_ns
        cuts = {raw_ns for raw_ns in crossings if raw_ns is not None and a_ns < raw_ns < b_ns}
        # From both ends inwards, each edge as long as all that are done on its side.
        edge_ns = done_ns = self._interval_ns
        length_ns = b_ns - a_ns
        while 2 * done_ns + edge_ns < length_ns:
            cuts |= {a_ns + done_ns, b_ns - done_ns}
            edge_ns = max(edge_ns, min(done_ns, length_ns // GAP_EDGES))
            done_ns += edge_ns
        return [*sorted(cuts), b_ns]


def _rising(start: Vertex, end: Vertex) -> Vertex:
    """Noise could turn the chain back between two close samples. Move the end, and own up to it."""
    if end.position > start.position and end.monotonic_ns >= start.monotonic_ns:
        return end
    moved_ns = abs(end.monotonic_ns - start.monotonic_ns)
    # If its position moves too, it is a count past the start, and no error is under half a count.
    error_ns = start.error_ns + 2 * end.error_ns + moved_ns
    return Vertex(max(end.position, start.position + 1), start.monotonic_ns, error_ns, end.raw_ns)
