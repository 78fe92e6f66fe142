"""Merges edges into straight lines, and makes those into segments."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, copysign
from typing import NamedTuple

from phcsyncd.model.chain import Edge, Tags, Vertex
from phcsyncd.model.segment import MAX_SPAN, RATE_BITS, U64, Segment

#: Merged edges may have a bound this many times that of the narrowest among them.
BOUND_SPREAD = 1.5
#: A cut costs a segment, so one made for the bound's sake must narrow its mean by this factor.
LEAST_SAVING = 1.15
#: Readers add a bound to a time, in 64 bits.
MAX_BOUND_NS = 2**62
#: A segment holds the counter's rate in 32 bits.
MAX_COUNTER_PPB = 1e9


class _Cut(NamedTuple):
    #: How many times too crooked or too uneven the line is without it.
    excess: float
    before_edge: int


def merge(edges: Sequence[Edge], tolerance_ns: float, most_cuts: int) -> list[Sequence[Edge]]:
    """Group edges into straight lines, cutting the worst first, at most `most_cuts` times."""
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
    """One straight line along edges with the same tags; several segments only if it is long."""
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
    start: Vertex, rate: int, bound_ns: float, span: int, epoch: int, tags: Tags, counter_ppb: float
) -> Segment:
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
    """At the vertex that strays most, or where that narrows the bounds most, if that is worse."""
    if len(edges) == 1:
        return _Cut(0.0, 0)
    strays_ns = _strays_ns(edges)
    stray_ns = max(strays_ns)
    straighter = _Cut(stray_ns / tolerance_ns, strays_ns.index(stray_ns))
    bounds_ns = [edge.bound_ns for edge in edges]
    widest_ns = max(bounds_ns)
    unevenness = widest_ns / min(bounds_ns) / BOUND_SPREAD
    if straighter.excess >= unevenness:
        return straighter
    # Each half would have its widest edge's bound. Sum those over the edges, for each cut.
    count = len(edges)
    sums_ns = [max(bounds_ns[:i]) * i + max(bounds_ns[i:]) * (count - i) for i in range(1, count)]
    saving = widest_ns * count / min(sums_ns)
    narrower = _Cut(min(unevenness, saving / LEAST_SAVING), sums_ns.index(min(sums_ns)) + 1)
    return max(straighter, narrower)


def _strays_ns(edges: Sequence[Edge]) -> list[float]:
    """How far each vertex lies from the chord through the first and the last."""
    position, time_ns = edges[0].start.position, edges[0].start.monotonic_ns
    end = edges[-1].end
    slope = (end.monotonic_ns - time_ns) / (end.position - position)
    inner = [
        abs(edge.end.monotonic_ns - time_ns - (edge.end.position - position) * slope)
        for edge in edges[:-1]
    ]
    return [0.0, *inner, 0.0]


def _merged_bound_ns(edges: Sequence[Edge]) -> float:
    return max(
        max(edge.start.error_ns + start_ns, edge.end.error_ns + end_ns) + edge.margin_ns
        for edge, (start_ns, end_ns) in zip(edges, pairwise(_strays_ns(edges)), strict=True)
    )
