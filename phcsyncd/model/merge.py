"""Merges edges into straight lines, and converts those to integer segments.

The method is that of Ramer, Douglas and Peucker. It starts with one line for each sequence of edges
with the same tags, and repeatedly splits the worst line. A line needs splitting if a vertex
deviates from it by more than a tolerance. It also does if its edges' bounds differ widely, because
a segment has one bound, and one bad burst would widen it for all its neighbours.

Merging never invalidates a bound, since each vertex's deviation is added to it.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, copysign
from typing import NamedTuple

from phcsyncd.model.chain import Edge, EdgeTags, Vertex
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS, U64, Segment

#: Edges are merged freely while the widest bound is within this many times the narrowest.
BOUND_SPREAD = 1.5
#: A cut costs a segment, so a cut that is made to narrow the bound must reduce its mean by this
#: factor.
LEAST_SAVING = 1.15
#: Bounds are capped at this, so that readers can add one to a time in 64 bits.
MAX_BOUND_NS = 2**62
#: The counter's frequency offset is capped at this, since a segment holds it in 32 bits.
MAX_COUNTER_PPB = 1e9


class _Cut(NamedTuple):
    """A place to split a line. Cuts compare by how much they are needed."""

    #: The line's deviation or unevenness as a multiple of its limit. The cut is needed if this is
    #: over 1.
    excess: float
    before_edge: int


def merge(edges: Sequence[Edge], tolerance_ns: float, most_cuts: int) -> list[Sequence[Edge]]:
    """Group edges into straight lines, splitting the worst line first, at most `most_cuts` times.

    Edges with different tags are always separated, and that does not count as a cut.
    """
    starts = [i for i in range(len(edges)) if i == 0 or edges[i].tags != edges[i - 1].tags]
    lines = [edges[i:j] for i, j in pairwise([*starts, len(edges)])]
    cuts = [_best_cut(line, tolerance_ns) for line in lines]
    for _ in range(most_cuts):
        cut = max(cuts)
        if cut.excess <= 1:
            break
        i = cuts.index(cut)
        halves = [lines[i][: cut.before_edge], lines[i][cut.before_edge :]]
        lines[i : i + 1] = halves
        cuts[i : i + 1] = [_best_cut(half, tolerance_ns) for half in halves]
    return lines


def segments_along(edges: Sequence[Edge], epoch: int) -> list[Segment]:
    """Return the straight line along edges with the same tags, as segments.

    There is one segment, unless the line has more than MAX_SPAN counts.
    """
    start, end = edges[0].start, edges[-1].end
    span = end.position - start.position
    rate = min(((end.monotonic_ns - start.monotonic_ns) << RATE_BITS) // span, U64)
    bound_ns = _merged_bound_ns(edges) if len(edges) > 1 else edges[0].bound_ns
    whole = segment_from(start, rate, bound_ns, span, epoch, edges[0].tags, edges[-1].counter_ppb)
    if span <= MAX_SPAN:
        return [whole]
    return [
        whole._replace(
            first=whole.first + done,
            time_ns=whole.time_ns + (done * rate >> RATE_BITS),
            span=min(MAX_SPAN, span - done),
        )
        for done in range(0, span, MAX_SPAN)
    ]


def segment_from(
    start: Vertex,
    rate: int,
    bound_ns: float,
    span: int,
    epoch: int,
    tags: EdgeTags,
    counter_ppb: float,
) -> Segment:
    """Return a segment that begins at a vertex, with its time converted to CLOCK_REALTIME."""
    if abs(counter_ppb) > MAX_COUNTER_PPB:
        counter_ppb = copysign(MAX_COUNTER_PPB, counter_ppb)
    return Segment(
        start.position,
        start.monotonic_ns + tags.step_ns,
        rate,
        ceil(bound_ns) if bound_ns < MAX_BOUND_NS else MAX_BOUND_NS,
        span,
        epoch,
        tags.status,
        tags.synchronised,
        tags.tai_offset_s,
        round(counter_ppb),
    )


def _best_cut(edges: Sequence[Edge], tolerance_ns: float) -> _Cut:
    """Return the most needed cut in a line.

    That is either at the vertex that deviates most, or where a cut narrows the bounds most.
    """
    if len(edges) == 1:
        return _Cut(0.0, 0)
    deviations_ns = _deviations_ns(edges)
    deviation_ns = max(deviations_ns)
    straighter = _Cut(deviation_ns / tolerance_ns, deviations_ns.index(deviation_ns))
    bounds_ns = [edge.bound_ns for edge in edges]
    widest_ns = max(bounds_ns)
    unevenness = widest_ns / min(bounds_ns) / BOUND_SPREAD
    if straighter.excess >= unevenness:
        return straighter
    # After a cut, each part has the bound of its widest edge. For each possible cut, sum those
    # bounds over all the edges.
    count = len(edges)
    sums_ns = [max(bounds_ns[:i]) * i + max(bounds_ns[i:]) * (count - i) for i in range(1, count)]
    saving = widest_ns * count / min(sums_ns)
    narrower = _Cut(min(unevenness, saving / LEAST_SAVING), sums_ns.index(min(sums_ns)) + 1)
    return max(straighter, narrower)


def _deviations_ns(edges: Sequence[Edge]) -> list[float]:
    """Return how far in time each vertex lies from the line through the first and the last."""
    position, time_ns = edges[0].start.position, edges[0].start.monotonic_ns
    end = edges[-1].end
    slope = (end.monotonic_ns - time_ns) / (end.position - position)
    inner = [
        abs(edge.end.monotonic_ns - time_ns - (edge.end.position - position) * slope)
        for edge in edges[:-1]
    ]
    return [0.0, *inner, 0.0]


def _merged_bound_ns(edges: Sequence[Edge]) -> float:
    """Return a merged line's bound: the worst of its edges', with each vertex's deviation added."""
    return max(
        max(edge.start.error_ns + start_ns, edge.end.error_ns + end_ns) + edge.margin_ns
        for edge, (start_ns, end_ns) in zip(edges, pairwise(_deviations_ns(edges)), strict=True)
    )
