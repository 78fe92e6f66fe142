"""Joins the two stages into a chain of edges, from positions to time, and those into segments."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from phcsyncd.model.bound import Between, Stretch
from phcsyncd.model.brackets import Frame
from phcsyncd.model.burst import Settings
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S, MAX_SPAN, RATE_BITS, Segment
from phcsyncd.model.system import LEAST_TAI_OFFSET_S, Knot
from phcsyncd.model.track import Point
from phcsyncd.status import Status

#: Rounding, in the system's clocks and in a segment's integers.
ROUNDING_NS = 3
#: A gap is cut into pieces that double in length from each end, up to this share of it.
GAP_PIECES = 32
#: Merged edges may have a bound this many times that of the narrowest among them.
BOUND_SPREAD = 1.5
MAX_BOUND_NS = 2**62


class Vertex(NamedTuple):
    position: int
    #: CLOCK_MONOTONIC, so that a chain runs on unbroken through a step.
    steady_ns: int
    error_ns: float
    raw_ns: int


class Kind(NamedTuple):
    """What edges must share to be merged."""

    status: int
    step_ns: int
    tai_offset_s: int
    synchronised: bool


class Edge(NamedTuple):
    start: Vertex
    end: Vertex
    #: Added to the larger error of the two ends.
    slack_ns: float
    kind: Kind
    drift_ppb: float


def kind_of(knot: Knot, status: int) -> Kind:
    is_set = LEAST_TAI_OFFSET_S <= knot.tai_offset_s < 2**15
    return Kind(status, knot.step_ns, knot.tai_offset_s if is_set else 0, knot.synchronised)


class Outliner:
    """Draws one epoch's edges and segments."""

    def __init__(self, frame: Frame, epoch: int, settings: Settings) -> None:
        self._frame, self._epoch, self._settings = frame, epoch, settings
        #: A stamp stands for a whole tick, and is answered with its middle.
        self.pad_ns = frame.counter.resolution_ns / 2 + ROUNDING_NS

    def vertex(self, raw_ns: int, counter: Stretch, system: Stretch) -> Vertex:
        counter_ns, counter_error_ns = counter.at(raw_ns)
        system_ns, system_error_ns = system.at(raw_ns)
        position, late_ns = self._frame.position_at(raw_ns, counter_ns)
        pace = pace_of(counter, system)
        error_ns = counter_error_ns * max(pace, 1.0) + system_error_ns
        return Vertex(position, raw_ns + round(system_ns - late_ns * pace), error_ns, raw_ns)

    def edges(
        self, start: Vertex | None, a: Knot, b: Knot, counter: Stretch, status: int
    ) -> list[Edge]:
        """Return the edges from knot `a`, where the chain so far ends at `start`, to knot `b`."""
        system = Between(a.system, b.system, steered=True)
        start = start or self.vertex(a.raw_ns, counter, system)
        step_ns = abs(b.step_ns - a.step_ns)
        kind = kind_of(a, Status.STEPPED if step_ns and status != Status.LIVE else status)
        pace = max(pace_of(counter, system), 1.0)
        edges = []
        for raw_ns in self._cuts(a.raw_ns, b.raw_ns, counter, system):
            end = _after(start, self.vertex(raw_ns, counter, system))
            counter_ns, counter_unseen_s = counter.slack(start.raw_ns, raw_ns)
            system_ns, system_unseen_s = system.slack(start.raw_ns, raw_ns)
            allowed_ns = self._settings.allowance_ppb * max(counter_unseen_s, system_unseen_s)
            slack_ns = (counter_ns + allowed_ns) * pace + system_ns + self.pad_ns
            # A float can't hold a step of years to the nanosecond, so round it up.
            edges.append(Edge(start, end, slack_ns + step_ns * (1 + 1e-15), kind, counter.rate_ppb))
            start = end
        return edges

    def usual_segment(self, start: Vertex, a: Knot, b: Knot) -> tuple[Vertex, Segment]:
        """The provisional segment of an uneventful interval, and its end.

        `edges` and `segments` would give the same line, with a bound no wider. This is nearly every
        burst, and a sampler wakes to cold caches, so the less code it touches the better.
        """
        counter, system = b.counter, b.system
        assert counter and a.counter
        length_s, pace = (b.raw_ns - a.raw_ns) * 1e-9, pace_of(counter, system)
        position, late_ns = self._frame.position_at(b.raw_ns, counter.offset_ns)
        error_ns = counter.error_ns * max(pace, 1.0) + system.error_ns
        end = Vertex(
            position, b.raw_ns + round(system.offset_ns - late_ns * pace), error_ns, b.raw_ns
        )

        bend_ppb = abs((counter.slope_in_ppb or 0) - (a.counter.slope_in_ppb or 0))
        bend_ppb += abs((system.slope_in_ppb or 0) - (a.system.slope_in_ppb or 0))
        stray_ppb = (
            bend_ppb + self._settings.allowance_ppb / 2 + DRIFT_LIMIT_PPB_PER_S * length_s / 8
        )
        bound_ns = (
            max(start.error_ns, error_ns) + stray_ppb * length_s * max(pace, 1.0) + self.pad_ns
        )
        span = position - start.position
        rate = (end.steady_ns - start.steady_ns << RATE_BITS) // span
        kind = kind_of(a, Status.LIVE)
        return end, self.segment(start, rate, ceil(bound_ns), span, kind, counter.rate_ppb)

    def _cuts(self, a_ns: int, b_ns: int, counter: Stretch, system: Stretch) -> list[int]:
        kinks = counter.kink_raw_ns, system.kink_raw_ns
        cuts = {raw_ns for raw_ns in kinks if raw_ns is not None and a_ns < raw_ns < b_ns}
        piece_ns = done_ns = self._settings.interval_ns
        length_ns = b_ns - a_ns
        while 2 * done_ns + piece_ns < length_ns:
            cuts |= {a_ns + done_ns, b_ns - done_ns}
            piece_ns = max(piece_ns, min(done_ns, length_ns // GAP_PIECES))
            done_ns += piece_ns
        return [*sorted(cuts), b_ns]

    def segments(self, edges: Sequence[Edge]) -> list[Segment]:
        """One straight line along edges of one kind; several segments only if it is very long."""
        start, end = edges[0].start, edges[-1].end
        span, rise_ns = end.position - start.position, end.steady_ns - start.steady_ns
        rate = min((rise_ns << RATE_BITS) // span, 2**64 - 1)
        bound_ns = ceil(max(_bounds_ns(edges, _strays_ns(edges))))
        whole = self.segment(start, rate, bound_ns, span, edges[0].kind, edges[-1].drift_ppb)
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

    def segment(
        self, start: Vertex, rate: int, bound_ns: int, span: int, kind: Kind, drift_ppb: float
    ) -> Segment:
        return Segment(
            start.position,
            start.steady_ns + kind.step_ns,
            rate,
            min(bound_ns, MAX_BOUND_NS),
            span,
            self._epoch,
            kind.status,
            kind.synchronised,
            kind.tai_offset_s,
            round(max(-1e9, min(drift_ppb, 1e9))),
        )


def pace_of(counter: Stretch | Point, system: Stretch | Point) -> float:
    """Nanoseconds of system time to one of the counter's."""
    return (1e9 + system.rate_ppb) / max(1e9 + counter.rate_ppb, 1e8)


def merge(edges: Sequence[Edge], tolerance_ns: float, spare_cuts: int) -> list[Sequence[Edge]]:
    """Group edges into straight lines, cutting the worst first, at most `spare_cuts` times."""
    starts = [i for i in range(len(edges)) if i == 0 or edges[i].kind != edges[i - 1].kind]
    groups = [edges[i:j] for i, j in pairwise([*starts, len(edges)])]
    faults = [_worst_fault(group, tolerance_ns) for group in groups]
    while groups and spare_cuts > 0:
        i = faults.index(max(faults))
        fault, cut = faults[i]
        if fault <= 1:
            break
        halves = [groups[i][:cut], groups[i][cut:]]
        groups[i : i + 1] = halves
        faults[i : i + 1] = [_worst_fault(half, tolerance_ns) for half in halves]
        spare_cuts -= 1
    return groups


def _worst_fault(edges: Sequence[Edge], tolerance_ns: float) -> tuple[float, int]:
    """Return how many times too crooked or too uneven a line is, and where to cut it."""
    if len(edges) == 1:
        return 0.0, 0
    strays_ns = _strays_ns(edges)
    stray_ns = max(strays_ns)
    crooked = stray_ns / tolerance_ns, strays_ns.index(stray_ns)
    bounds_ns = _bounds_ns(edges, [0.0] * len(strays_ns))
    widest_ns = max(bounds_ns)
    uneven = widest_ns / min(bounds_ns) / BOUND_SPREAD
    if crooked[0] >= uneven:
        return crooked
    # Cut where most bound is saved.
    count = len(edges)
    costs = [max(bounds_ns[:i]) * i + max(bounds_ns[i:]) * (count - i) for i in range(1, count)]
    saved = widest_ns * count / min(costs)
    return max(crooked, (min(uneven, saved / 1.15), costs.index(min(costs)) + 1))


def _strays_ns(edges: Sequence[Edge]) -> list[float]:
    """How far each vertex lies from the chord through the first and the last."""
    position, steady_ns, _, _ = edges[0].start
    end = edges[-1].end
    slope = (end.steady_ns - steady_ns) / (end.position - position)
    inner = [
        abs(edge.end.steady_ns - steady_ns - (edge.end.position - position) * slope)
        for edge in edges[:-1]
    ]
    return [0.0, *inner, 0.0]


def _bounds_ns(edges: Sequence[Edge], strays_ns: Sequence[float]) -> list[float]:
    return [
        max(edge.start.error_ns + strays_ns[i], edge.end.error_ns + strays_ns[i + 1])
        + edge.slack_ns
        for i, edge in enumerate(edges)
    ]


def _after(start: Vertex, end: Vertex) -> Vertex:
    """Keep the chain rising, which noise could undo between two close knots."""
    if end.position > start.position and end.steady_ns >= start.steady_ns:
        return end
    error_ns = start.error_ns + 2 * end.error_ns + abs(end.steady_ns - start.steady_ns)
    position = max(end.position, start.position + 1)
    return Vertex(position, start.steady_ns, error_ns, end.raw_ns)
