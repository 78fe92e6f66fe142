"""One unbroken stretch of counting: its unsettled knots, and the three tiers drawn from them."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

from phcsyncd.model.bound import Between, Beyond, Stretch
from phcsyncd.model.brackets import Frame
from phcsyncd.model.burst import Settings
from phcsyncd.model.outline import Edge, Outliner, Vertex, kind_of, pace_of
from phcsyncd.model.segment import (
    DRIFT_LIMIT_PPB_PER_S,
    MAX_PROVISIONAL,
    MAX_SPAN,
    RATE_BITS,
    LiveLine,
    Segment,
)
from phcsyncd.model.system import Knot
from phcsyncd.model.track import Point, Track
from phcsyncd.status import Status

#: An answer is `live` for this many intervals past the newest burst, then `holdover`.
LIVE_INTERVALS = 4
#: The live line reaches this far past the holdover limit, as readers judge that by a coarse clock.
REACH_MARGIN_NS = 150_000_000
#: The least that a new epoch's line reaches past the old one's last burst.
OVERLAP_NS = 1_000_000


class Epoch:
    def __init__(
        self,
        number: int,
        frame: Frame,
        track: Track,
        first: Knot,
        settings: Settings,
        frontier: Vertex | None = None,
    ) -> None:
        self.number, self.frame, self.track = number, frame, track
        self._settings = settings
        self._outliner = Outliner(frame, number, settings)
        #: The last settled knot, which has a counter point, and all since.
        self.knots = [first]
        #: What surely fits in one segment.
        self._longest_ns = MAX_SPAN * 10**6 // frame.counter.khz // 2
        lines = self._lines(first, _point(first))
        self._settled_to(frontier or self._outliner.vertex(first.raw_ns, *lines))

    def settle(self, through: int) -> list[Edge]:
        """Return the final edges up to knots[through], which has a counter point."""
        self.track.smooth(self.knots[0].raw_ns)
        edges = self._chain(self.frontier, self.knots, 0, through, Status.SETTLED)
        self._settled_to(edges[-1].end)
        del self.knots[:through]
        return edges

    def reach_forward(self) -> list[Edge]:
        """Carry the line on through the knots that are left, all silent, for one holdover."""
        edges = self._chain(self.frontier, self.knots, 0, len(self.knots) - 1, Status.HOLDOVER)
        limit_ns = self.frontier.raw_ns + self._settings.holdover_ns
        return [edge for edge in edges if edge.start.raw_ns < limit_ns]

    def reach_back(self, earlier: Sequence[Knot], old_rate_ppb: float) -> list[Edge]:
        """Carry the line back over earlier knots, for one holdover. It needs two points."""
        first = self.knots[0]
        point = _point(first)
        slope_ppb = point.slope_out_ppb or 0.0
        # Whether the rate changed before the break or just after it, no one saw.
        doubt_ppb = point.doubt_out_ppb + abs(slope_ppb - old_rate_ppb)
        line = Beyond(point, slope_ppb, doubt_ppb)
        edges: list[Edge] = []
        for a, b in pairwise([*earlier, first]):
            edges += self._outliner.edges(
                edges[-1].end if edges else None, a, b, line, Status.HOLDOVER
            )
        limit_ns = first.raw_ns - self._settings.holdover_ns
        edges = [edge for edge in edges if edge.end.raw_ns > limit_ns]
        if edges:
            # The break may have come between the old epoch's last reading and its knot.
            overlap_ns = OVERLAP_NS + earlier[0].lead_ns
            start = edges[0].start
            _, system = self._lines(earlier[0], point)
            stamps = overlap_ns * self.frame.counter.khz // 10**6
            early_ns = round(stamps * 1e6 / self.frame.counter.khz * pace_of(line, system))
            grown_ns = (doubt_ppb + self._settings.allowance_ppb) * overlap_ns * 1e-9
            start = Vertex(
                start.position - stamps,
                start.steady_ns - early_ns,
                start.error_ns + grown_ns + 1,
                start.raw_ns - overlap_ns,
            )
            edges[0] = edges[0]._replace(start=start)
            self._settled_to(edges[-1].end)
        return edges

    def segments(self, edges: Sequence[Edge]) -> list[Segment]:
        return self._outliner.segments(edges)

    def provisional(self) -> list[Segment] | None:
        """Return None if there are more than a timeline holds."""
        if len(self.knots) > MAX_PROVISIONAL:
            return None
        self._draw()
        return self._drafts[:] if len(self._drafts) <= MAX_PROVISIONAL else None

    def _draw(self) -> None:
        """Draw the new intervals, and again those that the newest burst has changed."""
        knots, ends, segments = self.knots, self._draft_ends, self._drafts
        if len(ends) == len(knots) - 1 and self._is_usual(knots[-2], knots[-1]):
            end, segment = self._outliner.usual_segment(ends[-1][0], knots[-2], knots[-1])
            segments.append(segment)
            ends.append((end, len(segments)))
            return

        # The newest counter point gives the interval before its own a second neighbour.
        counted = [i for i, knot in enumerate(knots) if knot.counter]
        del ends[1 + (counted[-3] if len(counted) > 2 else 0) :]
        del segments[ends[-1][1] :]
        live_until_ns = self.track.last.raw_ns + LIVE_INTERVALS * self._settings.interval_ns
        for i in range(len(ends) - 1, len(knots) - 1):
            edges = self._chain(ends[-1][0], knots, i, i + 1, Status.LIVE)
            status = Status.HOLDOVER if knots[i + 1].raw_ns > live_until_ns else Status.LIVE
            segments += [s._replace(status=status) for edge in edges for s in self.segments([edge])]
            ends.append((edges[-1].end, len(segments)))

    def live_line(self, extra_doubt_ppb: float) -> LiveLine:
        """The line on from the last knot. Call `provisional` first."""
        settings, knot, point = self._settings, self.knots[-1], self.track.last
        start = self._draft_ends[-1][0]
        silent_ns = knot.raw_ns - point.raw_ns
        live_ns = LIVE_INTERVALS * settings.interval_ns
        pace, count_ns = pace_of(point, knot.system), 1e6 / self.frame.counter.khz

        growth_ppb = (
            settings.allowance_ppb
            + point.rate_doubt_ppb
            + knot.system.rate_doubt_ppb
            + extra_doubt_ppb
            + DRIFT_LIMIT_PPB_PER_S * (silent_ns + live_ns / 2) * 1e-9
        ) * max(pace, 1.0) ** 2
        silence_ppb = settings.allowance_ppb + extra_doubt_ppb
        bound_ns = start.error_ns + self._outliner.pad_ns + silence_ppb * silent_ns * 1e-9
        rate = round(pace * count_ns * 2**RATE_BITS)
        kind = kind_of(knot, Status.LIVE)
        live_span = int(max(live_ns - silent_ns, 0) / count_ns)
        reach = int((settings.holdover_ns + REACH_MARGIN_NS) / (count_ns * pace))
        return LiveLine(
            self._outliner.segment(start, rate, ceil(bound_ns), 0, kind, point.rate_ppb),
            min(ceil(growth_ppb * 1e-9 * count_ns * 2**RATE_BITS), 2**63),
            min(live_span, reach),
            reach,
        )

    def _is_usual(self, a: Knot, b: Knot) -> bool:
        """Whether nothing happened between two bursts, neither far apart nor close together."""
        if not (a.counter and b.counter) or b.counter.restarted or b.system.restarted:
            return False
        interval_ns, length_ns = self._settings.interval_ns, b.raw_ns - a.raw_ns
        return (
            a.step_ns == b.step_ns
            and not (a.counter.restarted or a.system.restarted)
            and interval_ns // 2 < length_ns < min(2 * interval_ns, self._longest_ns)
            and 8
            * (a.counter.error_ns + b.counter.error_ns + a.system.error_ns + b.system.error_ns)
            < length_ns
        )

    def _settled_to(self, frontier: Vertex) -> None:
        #: Where the settled chain ends.
        self.frontier = frontier
        #: The provisional segments; and for each knot drawn so far, its vertex and their count.
        self._drafts: list[Segment] = []
        self._draft_ends = [(frontier, 0)]

    def _lines(self, knot: Knot, point: Point) -> tuple[Beyond, Beyond]:
        system = knot.system
        return (
            Beyond(point, point.rate_ppb, point.rate_doubt_ppb),
            Beyond(system, system.rate_ppb, system.rate_doubt_ppb),
        )

    def _chain(
        self, start: Vertex, knots: Sequence[Knot], begin: int, end: int, status: int
    ) -> list[Edge]:
        edges: list[Edge] = []
        counter = None
        for i in range(begin, end):
            if counter is None or knots[i].counter:
                counter = self._counter_from(knots, i)
            edges += self._outliner.edges(start, knots[i], knots[i + 1], counter, status)
            start = edges[-1].end
        return edges

    def _counter_from(self, knots: Sequence[Knot], i: int) -> Stretch:
        """The counter's stretch over the interval that begins at knots[i]."""
        before, after = i, i + 1
        while not knots[before].counter:
            before -= 1
        while after < len(knots) and not knots[after].counter:
            after += 1
        point = _point(knots[before])
        if after == len(knots):
            return self._lines(knots[before], point)[0]
        return Between(point, _point(knots[after]), steered=self.frame.counter.is_phc)


def _point(knot: Knot) -> Point:
    assert knot.counter is not None
    return knot.counter
