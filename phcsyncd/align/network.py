"""Joins the links into a network, and finds what every counter read at the same instants.

`find_links` fits a link for each two-way exchange. `solve_network` then takes the counters'
sessions as the nodes of a graph and the links as its edges, and solves the part that is connected
to the reference. It does so at evenly spaced instants, called *knots*.

At each knot, the estimate is the weighted least-squares solution over all the links, which averages
their errors round each loop. The links' upper envelopes add along a path, so a counter's bounds are
its shortest paths to and from the reference. A loop whose envelopes have a negative sum is a
contradiction. Its suspect links are removed, and the network is solved again.

For speed, many knots are solved at once, as one sparse graph with a separate copy of the network
for each knot.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from phcsyncd.align.clock_map import ClockMap
from phcsyncd.align.link import (
    DriftAssumptions,
    Exchange,
    Link,
    LinkFault,
    exchanges_between,
    fit_link,
)
from phcsyncd.align.messages import (
    CounterFlow,
    CounterSession,
    CounterSessions,
    Floats,
    Ints,
    Progress,
    concatenated,
)
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: If even the longest link is short, the knots are put closer, so that it spans this many.
_LEAST_KNOTS = 64
#: To limit memory, knots are evaluated in chunks of about _CHUNK_CELLS links times knots, but of at
#: least _LEAST_CHUNK_KNOTS. A chunk is solved in blocks of about _BLOCK_CELLS unknowns.
_CHUNK_CELLS, _LEAST_CHUNK_KNOTS, _BLOCK_CELLS = 1 << 21, 128, 1 << 14
#: A correction larger than _LINEAR_NS moves the instants at which the links must be evaluated, so
#: the solution is repeated, up to _MOST_ROUNDS times.
_LINEAR_NS, _MOST_ROUNDS = 1e6, 6
#: Bounds are widened by this factor. A path adds nanoseconds of several counters, whose relative
#: rates are known only to this precision.
_RATE_MARGIN = 1.001
#: How many of a chunk's least consistent knots are searched for a contradictory loop.
_LOOP_SEARCHES = 8
#: The weight of a link that comes from a host's history. Its error is about ten times the asymmetry
#: of a real link, and a weight is the inverse square of an error.
_HISTORY_WEIGHT = 0.01


class KnotReadings(NamedTuple):
    """What one counter and the reference's counter read at some knots, each on its own axis."""

    own_ns: Ints
    reference_ns: Ints
    #: How far below and above `own_ns` the true reading may be.
    below_ns: Ints
    above_ns: Ints
    #: Whether each knot directly follows the previous item, in the same session of the reference.
    #: Only then may the two be interpolated.
    is_joined: NDArray[np.bool_]

    @classmethod
    def concatenated(cls, parts: Sequence["KnotReadings"]) -> "KnotReadings":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def clock_map(self) -> ClockMap:
        """Return the map from this counter's axis to the reference's.

        A segment that overlaps an earlier one is left out.
        """
        bound_ns = np.maximum(self.below_ns, self.above_ns)
        ends = np.flatnonzero(self.is_joined)
        clock_map = ClockMap(
            self.own_ns[ends - 1],
            self.own_ns[ends],
            self.reference_ns[ends - 1],
            self.reference_ns[ends],
            np.maximum(bound_ns[ends - 1], bound_ns[ends]),
            np.full(len(ends), Status.SETTLED, np.uint8),
        )
        clock_map = ClockMap.concatenated([clock_map.take(clock_map.end_ns > clock_map.start_ns)])
        reached_ns = np.maximum.accumulate(np.append(0, clock_map.end_ns[:-1]))
        return clock_map.take(clock_map.start_ns >= reached_ns[: len(clock_map.start_ns)])


class OffsetCorrection(NamedTuple):
    """What the network adds to one link's own estimate of the offset, at the link's times."""

    at_s: Floats
    by_ns: Floats


class ContradictoryLoop(Exception):
    """No offsets fit all the links of a loop, though each fits alone. `links` has the suspects."""

    def __init__(self, links: list[Link]) -> None:
        self.links = links


class _LinkResiduals(NamedTuple):
    """What the links say about the current estimate. Each array is indexed by link and knot.

    Times are in the root's nanoseconds.
    """

    #: How far the link's own estimate of its second counter is ahead of the current one.
    ahead_ns: Floats
    #: The link's weight, which is 0 at a knot where it has no bound.
    weight: Floats
    #: How far ahead of and behind the current estimate the link's envelopes allow that counter to
    #: be. A negative value means that the estimate is outside the envelopes.
    most_ahead_ns: Floats
    most_behind_ns: Floats


class LinkNetwork:
    """The counters' sessions that are connected by links to the *root*, a session of the reference.

    Within this class, a reading is a float that counts from the origin of its session.
    """

    def __init__(self, root: CounterSession, links_at: dict[CounterSession, list[Link]]) -> None:
        #: Each session's rate over the root's, and its approximate reading when the root's is 0.
        self.rates, self._starts_ns = _coarse_lines(root, links_at)
        # The reference's sessions come first, so that they are the nodes that least squares holds
        # fixed.
        self.sessions = sorted(
            self.rates, key=lambda session: (session.clock != root.clock, session)
        )
        self._reference_count = sum(session.clock == root.clock for session in self.sessions)
        self.links = [
            link for session in self.sessions for link in links_at[session] if link.first == session
        ]
        numbers = {session: number for number, session in enumerate(self.sessions)}
        #: For each link, the indices in `sessions` of its first and its second counter.
        self._firsts = np.array([numbers[link.first] for link in self.links])
        self._seconds = np.array([numbers[link.second] for link in self.links])
        self._rates = np.array([self.rates[session] for session in self.sessions])[:, None]
        self._readings: dict[CounterSession, list[KnotReadings]] = {
            session: [] for session in self.sessions
        }
        self._corrections: list[list[OffsetCorrection]] = [[] for _ in self.links]

    def solve(self, assumptions: DriftAssumptions, progress: Progress) -> None:
        """Solve every knot. The results are then given by `readings` and `corrections`."""
        knot_interval_ns, knots = self._knots(assumptions)
        # Drift can take an offset this far from the straight line between two knots.
        between_knots_ns = assumptions.drift_limit * (knot_interval_ns / NS_PER_S) ** 2 / 8
        size = max(_CHUNK_CELLS // len(self.links), _LEAST_CHUNK_KNOTS)
        starts_ns = np.array([self._starts_ns[session] for session in self.sessions])[:, None]
        for start in progress(range(0, len(knots) - 1, size), "Solving the network"):
            # Chunks overlap by one knot, so that the segment between them is not lost.
            chunk = knots[start : start + size + 1]
            readings_ns, residuals = self._estimate(
                starts_ns + self._rates * (chunk * knot_interval_ns)
            )
            self._check_loops(residuals)
            self._store_corrections(readings_ns, residuals)
            self._store_readings(chunk, readings_ns, residuals, between_knots_ns)

    def readings(self) -> dict[CounterSession, KnotReadings]:
        """Return each session's readings, at the knots where it has a path to the reference."""
        return {
            session: KnotReadings.concatenated(parts) for session, parts in self._readings.items()
        }

    def corrections(self) -> Iterator[tuple[Link, OffsetCorrection]]:
        """Yield each link, with what the network's solution adds to the link's own estimate."""
        for link, parts in zip(self.links, self._corrections, strict=True):
            at_s, by_ns = map(np.concatenate, zip(*parts, strict=True))
            at_s, indices = np.unique(at_s, return_index=True)
            yield link, OffsetCorrection(at_s, by_ns[indices])

    def _knots(self, assumptions: DriftAssumptions) -> tuple[float, Ints]:
        """Return the time between knots, and the numbers of the knots that a link may cover."""
        ends_ns = np.array([self._ends_ns(link) for link in self.links])
        longest_ns = float(np.ptp(ends_ns, axis=1).max())
        knot_interval_ns = min(assumptions.network_knot_s * NS_PER_S, longest_ns / _LEAST_KNOTS)
        spans, reached = [], -math.inf
        for since, until in sorted(np.floor(ends_ns / knot_interval_ns).astype(np.int64).tolist()):
            spans.append(np.arange(max(since - 1, reached), until + 3, dtype=np.int64))
            reached = max(reached, until + 3)
        return knot_interval_ns, np.concatenate(spans)

    def _ends_ns(self, link: Link) -> Floats:
        """Return roughly when a link's bounds begin and end, as readings of the root."""
        own_ns: Floats = _zero_ns(link) + np.array([link.since_s, link.until_s]) * NS_PER_S
        return (own_ns - self._starts_ns[link.first]) / self.rates[link.first]

    def _estimate(self, readings_ns: Floats) -> tuple[Floats, _LinkResiduals]:
        """Refine approximate readings, by session and knot. Return them with their residuals.

        A link counts as bounded at a knot only if it was so both before and after the last
        correction.
        """
        residuals = self._residuals(readings_ns)
        for _ in range(_MOST_ROUNDS):
            was_bounded = residuals.weight > 0
            moves_ns = np.hstack([self._least_squares(part) for part in self._blocks(residuals)])
            readings_ns = readings_ns + moves_ns * self._rates
            residuals = self._residuals(readings_ns)
            if abs(moves_ns).max() < _LINEAR_NS:
                break
        return readings_ns, residuals._replace(weight=residuals.weight * was_bounded)

    def _residuals(self, readings_ns: Floats) -> _LinkResiduals:
        """Evaluate every link at the given readings."""
        residuals = _LinkResiduals(*np.empty((4, len(self.links), readings_ns.shape[1])))
        for i, link in enumerate(self.links):
            since_ns = readings_ns[self._firsts[i]] - _zero_ns(link)
            at_s, rate = since_ns / NS_PER_S, self.rates[link.second]
            line_ns = link.line.second_ns - link.second.origin_ns + since_ns * link.line.ratio
            offset_ns = readings_ns[self._seconds[i]] - line_ns
            most_ns, least_ns = link.forward.at(at_s), -link.reverse.at(at_s)
            support = np.interp(at_s, link.curve.knots_s, link.curve.support)
            estimate_ns = np.minimum(np.maximum(link.curve.at(at_s), least_ns), most_ns)
            residuals.ahead_ns[i] = (estimate_ns - offset_ns) / rate
            residuals.weight[i] = np.isfinite(most_ns - least_ns) * support * link.weight
            residuals.most_ahead_ns[i] = (most_ns - offset_ns) / rate
            residuals.most_behind_ns[i] = (offset_ns - least_ns) / rate
        return residuals

    def _blocks(self, residuals: _LinkResiduals) -> Iterator[_LinkResiduals]:
        """Split the residuals by knot into blocks that are small enough to solve as one graph."""
        size = max(_BLOCK_CELLS // len(self.sessions), 1)
        for start in range(0, residuals.weight.shape[1], size):
            yield _LinkResiduals(*(cells[:, start : start + size] for cells in residuals))

    def _edges(self, residuals: _LinkResiduals) -> tuple[NDArray[np.bool_], Ints, Ints, int]:
        """Return the edges of a block's graph, which has a node for each session at each knot.

        The result is a mask of the links and knots that have an edge, each edge's first and second
        node, and the number of nodes.
        """
        is_bounded = residuals.weight > 0
        links, knots = np.nonzero(is_bounded)
        count = len(self.sessions)
        firsts, seconds = knots * count + self._firsts[links], knots * count + self._seconds[links]
        return is_bounded, firsts, seconds, count * is_bounded.shape[1]

    def _least_squares(self, residuals: _LinkResiduals) -> Floats:
        """Return the weighted least-squares corrections, by session and knot."""
        is_bounded, firsts, seconds, size = self._edges(residuals)
        weight = residuals.weight[is_bounded]
        graph = sparse.csr_array((weight, (firsts, seconds)), (size, size))
        # Only differences are known, so the first node of each connected component is held fixed.
        _, groups = csgraph.connected_components(graph, directed=False)
        fixed = np.zeros(size)
        fixed[np.unique(groups, return_index=True)[1]] = 1
        matrix = csgraph.laplacian(graph + graph.T) + sparse.diags_array(fixed)
        weighted_ns = weight * residuals.ahead_ns[is_bounded]
        sums = np.bincount(seconds, weighted_ns, size) - np.bincount(firsts, weighted_ns, size)
        factors = splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        return self._by_session(factors.solve(sums.astype(np.float64)))

    def _envelope_graph(self, residuals: _LinkResiduals, least_ns: float) -> Any:
        """Return a directed graph whose edges say how far each node may be ahead of a neighbour.

        No edge is given a length below `least_ns`.
        """
        is_bounded, firsts, seconds, size = self._edges(residuals)
        costs_ns = np.append(
            residuals.most_ahead_ns[is_bounded], residuals.most_behind_ns[is_bounded]
        )
        # The shortest paths of SciPy 1.12 take only 32-bit indices.
        ends = np.array([np.append(firsts, seconds), np.append(seconds, firsts)], np.int32)
        return sparse.csr_array((np.maximum(costs_ns, least_ns), ends), (size, size))

    def _check_loops(self, residuals: _LinkResiduals) -> None:
        """Raise `ContradictoryLoop` if the envelopes round some loop have a negative sum.

        Such a loop does not show which of its links is wrong. So every link whose envelopes exclude
        the estimate at that knot is a suspect.
        """
        margin_ns = np.where(
            residuals.weight > 0, np.minimum(residuals.most_ahead_ns, residuals.most_behind_ns), 0
        )
        violated = np.flatnonzero(margin_ns.min(axis=1) < 0)
        worst = np.unique(margin_ns[violated].argmin(axis=1))
        for knot in worst[np.argsort(margin_ns[:, worst].min(axis=0))][:_LOOP_SEARCHES]:
            graph = self._envelope_graph(
                _LinkResiduals(*(cells[:, [knot]] for cells in residuals)), -np.inf
            )
            try:
                csgraph.johnson(graph, indices=0)
            except csgraph.NegativeCycleError:
                suspects = np.flatnonzero(margin_ns[:, knot] < 0)
                raise ContradictoryLoop([self.links[i] for i in suspects]) from None

    def _shortest_paths(self, residuals: _LinkResiduals) -> Floats:
        """Return how far each session may be behind and ahead of its estimate, by session and knot.

        A third array has the index of the reference's session from which those shortest paths were
        measured.
        """
        # Raising an envelope only loosens a bound. It makes every edge positive, as Dijkstra's
        # algorithm needs, and keeps the estimate within its interval.
        limits, count = self._envelope_graph(residuals, least_ns=1), len(self.sessions)
        linked = np.flatnonzero(np.diff(limits.indptr))
        sources = linked[linked % count < self._reference_count]
        sources = sources[np.unique(sources // count, return_index=True)[1]]
        behind_ns, ahead_ns = (
            csgraph.dijkstra(graph, indices=sources, min_only=True) for graph in (limits.T, limits)
        )
        source = np.zeros_like(ahead_ns).reshape(-1, count)
        source[sources // count] = (sources % count)[:, None]
        return np.stack([self._by_session(each) for each in (behind_ns, ahead_ns, source)])

    def _by_session(self, nodes: Floats) -> Floats:
        """Rearrange a value for each node of a block's graph into an array by session and knot."""
        return nodes.reshape(-1, len(self.sessions)).T

    def _store_corrections(self, readings_ns: Floats, residuals: _LinkResiduals) -> None:
        """Store, for one chunk, how far the solution is from each link's own estimate."""
        for i, link in enumerate(self.links):
            is_bounded = residuals.weight[i] > 0
            at_s = (readings_ns[self._firsts[i], is_bounded] - _zero_ns(link)) / NS_PER_S
            by_ns = -residuals.ahead_ns[i, is_bounded] * self.rates[link.second]
            self._corrections[i].append(OffsetCorrection(at_s, by_ns))

    def _store_readings(
        self, knots: Ints, readings_ns: Floats, residuals: _LinkResiduals, between_knots_ns: float
    ) -> None:
        """Store one chunk's readings and their bounds, as integers on the counters' axes."""
        behind_ns, ahead_ns, sources = np.dstack(
            [self._shortest_paths(block) for block in self._blocks(residuals)]
        )
        source = sources[0].astype(np.int64)
        origins_ns = np.array([session.origin_ns for session in self.sessions])[:, None]
        own_ns = origins_ns + np.rint(readings_ns).astype(np.int64)
        reference_ns = own_ns[source, np.arange(len(knots))]
        # This factor turns the root's nanoseconds into those of the reference's session at each
        # knot.
        scale = self._rates[source, 0] * _RATE_MARGIN
        for i, session in enumerate(self.sessions):
            at = np.flatnonzero(np.isfinite(behind_ns[i] + ahead_ns[i]))
            margin_ns = between_knots_ns + 1 if i >= self._reference_count else 0
            below_ns, above_ns = (
                np.ceil(ns[i, at] * scale[at] + margin_ns).astype(np.int64)
                for ns in (behind_ns, ahead_ns)
            )
            is_joined = np.zeros(len(at), bool)
            is_joined[1:] = (np.diff(knots[at]) == 1) & (np.diff(source[at]) == 0)
            self._readings[session].append(
                KnotReadings(own_ns[i, at], reference_ns[at], below_ns, above_ns, is_joined)
            )


def _zero_ns(link: Link) -> int:
    """Return the reading of a link's first session at the link's time 0."""
    return link.line.first_ns - link.first.origin_ns


def _coarse_lines(
    root: CounterSession, links_at: dict[CounterSession, list[Link]]
) -> tuple[dict[CounterSession, float], dict[CounterSession, float]]:
    """Return each connected session's rate over the root's, and its reading when the root's is 0.

    They are found along a spanning tree of the longest links, whose lines extrapolate best.
    """
    rates: dict[CounterSession, float] = {}
    starts_ns: dict[CounterSession, float] = {}
    heap = [(0.0, root, 1.0, 0.0)]
    while heap:
        _, session, rate, start_ns = heapq.heappop(heap)
        if session in rates:
            continue
        rates[session], starts_ns[session] = rate, start_ns
        for link in links_at[session]:
            # These are the two counters' readings at one instant.
            own_ns, other_ns = _zero_ns(link), link.line.second_ns - link.second.origin_ns
            other, ratio = link.second, link.ratio
            if session == other:
                own_ns, other_ns, other, ratio = other_ns, own_ns, link.first, 1 / ratio
            line = rate * ratio, other_ns + (start_ns - own_ns) * ratio
            heapq.heappush(heap, (link.since_s - link.until_s, other, *line))
    return rates, starts_ns


class Contradiction(NamedTuple):
    """An exchange between two counters' sessions that gives no link, and the reason."""

    first: CounterSession
    second: CounterSession
    #: The times of the first and the last message, on the first counter's axis.
    ends_ns: tuple[int, int]
    fault: LinkFault


class FittedLinks(NamedTuple):
    """All the links that were fitted, and the exchanges that were contradictory."""

    sessions: CounterSessions
    by_messages: list[Link]
    #: The links between two counters of one host, which come from that host's history.
    by_histories: list[Link]
    contradictions: list[Contradiction]

    def groups(self) -> list[set[str]]:
        """Return the sets of clocks that are connected by links, at any time."""
        group_of: dict[str, set[str]] = {}
        for link in [*self.by_messages, *self.by_histories]:
            ends = (
                group_of.setdefault(session.clock, {session.clock})
                for session in (link.first, link.second)
            )
            smaller, larger = sorted(ends, key=len)
            if smaller is not larger:
                larger |= smaller
                group_of.update(dict.fromkeys(smaller, larger))
        return list({id(group): group for group in group_of.values()}.values())


def find_links(
    flows: Sequence[CounterFlow],
    synthetic: Sequence[CounterFlow],
    assumptions: DriftAssumptions,
    progress: Progress,
) -> FittedLinks:
    """Fit a link for every two-way exchange, in the real flows and in the synthetic ones."""
    links = FittedLinks(
        CounterSessions([*flows, *synthetic]), by_messages=[], by_histories=[], contradictions=[]
    )
    for source, found, weight in (
        (synthetic, links.by_histories, _HISTORY_WEIGHT),
        (flows, links.by_messages, 1.0),
    ):
        by_clocks: dict[frozenset[str], list[CounterFlow]] = defaultdict(list)
        for flow in source:
            by_clocks[frozenset([flow.sender, flow.receiver])].append(flow)
        for between in progress(list(by_clocks.values()), "Fitting links"):
            for exchange in _exchanges(between, links.sessions):
                link = fit_link(exchange, assumptions)
                if isinstance(link, Link):
                    found.append(replace(link, weight=weight))
                else:
                    links.contradictions.append(
                        Contradiction(exchange.first, exchange.second, exchange.ends_ns, link)
                    )
    return links


def _exchanges(flows: Iterable[CounterFlow], sessions: CounterSessions) -> Iterator[Exchange]:
    """Yield the exchanges in the flows between two clocks. The first clock is first by name."""
    parts: dict[tuple[CounterSession, CounterSession], list[CounterFlow]] = defaultdict(list)
    for flow in flows:
        for sender, receiver, part in sessions.split(flow):
            parts[sender, receiver].append(part)
    for (first, second), forward in parts.items():
        if first.clock < second.clock and (reverse := parts.get((second, first))):
            yield from exchanges_between(
                first, second, concatenated(forward), concatenated(reverse)
            )


class NetworkSolution(NamedTuple):
    """The solved network, for the clocks and links that are connected to the reference."""

    #: All the links, with the suspects of contradictory loops moved to the contradictions.
    links: FittedLinks
    reference: str
    #: The readings of each connected counter, by name.
    readings: dict[str, KnotReadings]
    #: Each connected session's rate over the reference's.
    rates: dict[CounterSession, float]
    corrections: dict[Link, OffsetCorrection]


def solve_network(
    links: FittedLinks, reference: str, assumptions: DriftAssumptions, progress: Progress
) -> NetworkSolution:
    """Solve the network, removing the suspect links of contradictory loops until none is left."""
    while True:
        try:
            return _solve_once(links, reference, assumptions, progress)
        except ContradictoryLoop as loop:
            links = _without_suspects(links, loop.links)


def _solve_once(
    links: FittedLinks, reference: str, assumptions: DriftAssumptions, progress: Progress
) -> NetworkSolution:
    """Solve the network with these links, or raise `ContradictoryLoop`."""
    links_at: dict[CounterSession, list[Link]] = defaultdict(list)
    for link in [*links.by_messages, *links.by_histories]:
        links_at[link.first].append(link)
        links_at[link.second].append(link)
    solution = NetworkSolution(links, reference, readings={}, rates={}, corrections={})
    readings: dict[str, list[KnotReadings]] = defaultdict(list)
    # If all the hosts rebooted or fell silent at once, there is a separate network before and
    # after.
    for root in sorted(session for session in links_at if session.clock == reference):
        if root not in solution.rates:
            network = LinkNetwork(root, links_at)
            network.solve(assumptions, progress)
            solution.rates.update(network.rates)
            solution.corrections.update(network.corrections())
            for session, part in network.readings().items():
                readings[session.clock] += [part] * bool(part.is_joined.any())
    solution.readings.update(
        (name, KnotReadings.concatenated(parts)) for name, parts in readings.items() if parts
    )
    return solution


def _without_suspects(links: FittedLinks, suspects: Sequence[Link]) -> FittedLinks:
    """Return the links, with the suspects of a loop moved to the contradictions."""
    contradictions = [
        Contradiction(link.first, link.second, link.ends_ns, LinkFault.LOOP) for link in suspects
    ]
    removed = set(suspects)
    return links._replace(
        by_messages=[link for link in links.by_messages if link not in removed],
        by_histories=[link for link in links.by_histories if link not in removed],
        contradictions=links.contradictions + contradictions,
    )
