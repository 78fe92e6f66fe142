"""Finds the links among some legs, and joins those that reach the reference.

Joins links into one network, and finds what every counter showed at the same instants.

At each instant, or knot, the estimate is by least squares over all the links, which averages
their errors round each loop. Ceilings add along a path, so the bounds are shortest paths.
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

from phcsyncd.align.assumptions import Assumptions, Progress
from phcsyncd.align.link import Fault, Lags, Link, Spell, link_of, spells
from phcsyncd.align.messages import Floats, Ints, Leg, Track, Tracks, joined
from phcsyncd.align.pieces import Pieces
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: A short run's knots are closer, so that it has this many.
_LEAST_KNOTS = 64
#: Knots are taken in chunks of so many links' values, and solved in blocks of so many unknowns.
_CHUNK_CELLS, _LEAST_CHUNK_KNOTS, _BLOCK_CELLS = 1 << 21, 128, 1 << 14
#: After a larger correction, the links are read again at the corrected instants.
_LINEAR_NS, _MOST_ROUNDS = 1e6, 6
#: A path's sum is in nanoseconds of several counters, whose rates are known to this.
_RATE_MARGIN = 1.001
#: So many of a chunk's worst knots are searched for a loop that can't be closed.
_LOOP_SEARCHES = 8


class Readings(NamedTuple):
    """What a counter and the reference showed at some knots."""

    own_ns: Ints
    reference_ns: Ints
    #: How much less its own reading may truly have been, and how much more.
    below_ns: Ints
    above_ns: Ints
    #: Whether the knot before each is here too, with the same track of the reference.
    is_joined: NDArray[np.bool_]

    @classmethod
    def joined(cls, parts: Sequence["Readings"]) -> "Readings":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def pieces(self) -> Pieces:
        """From its own counter to the reference's."""
        bound_ns = np.maximum(self.below_ns, self.above_ns)
        ends = np.flatnonzero(self.is_joined)
        pieces = Pieces(
            self.own_ns[ends - 1],
            self.own_ns[ends],
            self.reference_ns[ends - 1],
            self.reference_ns[ends],
            np.maximum(bound_ns[ends - 1], bound_ns[ends]),
            np.full(len(ends), Status.SETTLED, np.uint8),
        )
        pieces = Pieces.joined([pieces.take(pieces.end_ns > pieces.start_ns)])
        reached_ns = np.maximum.accumulate(np.append(0, pieces.end_ns[:-1]))
        return pieces.take(pieces.start_ns >= reached_ns[: len(pieces.start_ns)])


class ContradictoryLoop(Exception):
    """No offsets fit all these links, though some fit each."""

    def __init__(self, links: list[Link]) -> None:
        self.links = links


class _Seen(NamedTuple):
    """By link and knot: how far the second counter is ahead of its reading so far."""

    ahead_ns: Floats
    #: 0 where the link has no bound.
    weight: Floats
    most_ahead_ns: Floats
    most_behind_ns: Floats


class Network:
    """The tracks that have a chain of links to one track of the reference."""

    def __init__(self, root: Track, links_at: dict[Track, list[Link]]) -> None:
        #: Each track's rate over the root's, and its reading when the root's is 0.
        self.rates, self._starts_ns = _rough_lines(root, links_at)
        # The reference's come first, so that they are the ones held still.
        self.tracks = sorted(self.rates, key=lambda track: (track.clock != root.clock, track))
        self._reference_count = sum(track.clock == root.clock for track in self.tracks)
        self.links = [link for t in self.tracks for link in links_at[t] if link.first == t]
        numbers = {track: number for number, track in enumerate(self.tracks)}
        self._firsts = np.array([numbers[link.first] for link in self.links])
        self._seconds = np.array([numbers[link.second] for link in self.links])
        self._rates = np.array([self.rates[track] for track in self.tracks])[:, None]
        self._readings: dict[Track, list[Readings]] = {track: [] for track in self.tracks}
        self._corrections: list[list[Lags]] = [[] for _ in self.links]

    def solve(self, assumed: Assumptions, progress: Progress) -> None:
        step_ns, knots = self._knots(assumed)
        between_knots_ns = assumed.drift_limit * (step_ns / NS_PER_S) ** 2 / 8
        size = max(_CHUNK_CELLS // len(self.links), _LEAST_CHUNK_KNOTS)
        starts_ns = np.array([self._starts_ns[track] for track in self.tracks])[:, None]
        for start in progress(range(0, len(knots) - 1, size), "Closing loops"):
            chunk = knots[start : start + size + 1]  # its last knot is the next chunk's first
            readings_ns, seen = self._estimate(starts_ns + self._rates * (chunk * step_ns))
            self._check_loops(seen)
            self._keep_corrections(readings_ns, seen)
            self._keep_readings(chunk, readings_ns, seen, between_knots_ns)

    def readings(self) -> dict[Track, Readings]:
        return {track: Readings.joined(parts) for track, parts in self._readings.items()}

    def corrections(self) -> Iterator[tuple[Link, Lags]]:
        """What the other links add to each one's own estimate."""
        for link, parts in zip(self.links, self._corrections, strict=True):
            at_s, by_ns = map(np.concatenate, zip(*parts, strict=True))
            at_s, indices = np.unique(at_s, return_index=True)
            yield link, Lags(at_s, by_ns[indices])

    def _knots(self, assumed: Assumptions) -> tuple[float, Ints]:
        """The time between knots, and the numbers of those at which some link may have a bound."""
        ends_ns = np.array([self._ends_ns(link) for link in self.links])
        longest_ns = float(np.ptp(ends_ns, axis=1).max())
        step_ns = min(assumed.network_knot_s * NS_PER_S, longest_ns / _LEAST_KNOTS)
        spans, reached = [], -math.inf
        for since, until in sorted(np.floor(ends_ns / step_ns).astype(np.int64).tolist()):
            spans.append(np.arange(max(since - 1, reached), until + 3, dtype=np.int64))
            reached = max(reached, until + 3)
        return step_ns, np.concatenate(spans)

    def _ends_ns(self, link: Link) -> Floats:
        own_ns: Floats = _zero_ns(link) + np.array([link.since_s, link.until_s]) * NS_PER_S
        return (own_ns - self._starts_ns[link.first]) / self.rates[link.first]

    def _estimate(self, readings_ns: Floats) -> tuple[Floats, _Seen]:
        seen = self._look(readings_ns)
        for _ in range(_MOST_ROUNDS):
            was_bounded = seen.weight > 0
            moves_ns = np.hstack([self._least_squares(part) for part in self._blocks(seen)])
            readings_ns = readings_ns + moves_ns * self._rates
            seen = self._look(readings_ns)
            if abs(moves_ns).max() < _LINEAR_NS:
                break
        return readings_ns, seen._replace(weight=seen.weight * was_bounded)

    def _look(self, readings_ns: Floats) -> _Seen:
        seen = _Seen(*np.empty((4, len(self.links), readings_ns.shape[1])))
        for i, link in enumerate(self.links):
            since_ns = readings_ns[self._firsts[i]] - _zero_ns(link)
            at_s, rate = since_ns / NS_PER_S, self.rates[link.second]
            line_ns = link.line.second_ns - link.second.origin_ns + since_ns * link.line.ratio
            offset_ns = readings_ns[self._seconds[i]] - line_ns
            most_ns, least_ns = link.out.at(at_s), -link.back.at(at_s)
            support = np.interp(at_s, link.curve.knots_s, link.curve.support)
            estimate_ns = np.minimum(np.maximum(link.curve.at(at_s), least_ns), most_ns)
            seen.ahead_ns[i] = (estimate_ns - offset_ns) / rate
            seen.weight[i] = np.isfinite(most_ns - least_ns) * support * link.weight
            seen.most_ahead_ns[i] = (most_ns - offset_ns) / rate
            seen.most_behind_ns[i] = (offset_ns - least_ns) / rate
        return seen

    def _blocks(self, seen: _Seen) -> Iterator[_Seen]:
        size = max(_BLOCK_CELLS // len(self.tracks), 1)
        for start in range(0, seen.weight.shape[1], size):
            yield _Seen(*(cells[:, start : start + size] for cells in seen))

    def _edges(self, seen: _Seen) -> tuple[NDArray[np.bool_], Ints, Ints, int]:
        """One graph for a block of knots, with a node for each track at each knot."""
        is_bounded = seen.weight > 0
        links, knots = np.nonzero(is_bounded)
        count = len(self.tracks)
        firsts, seconds = knots * count + self._firsts[links], knots * count + self._seconds[links]
        return is_bounded, firsts, seconds, count * is_bounded.shape[1]

    def _least_squares(self, seen: _Seen) -> Floats:
        is_bounded, firsts, seconds, size = self._edges(seen)
        weight = seen.weight[is_bounded]
        graph = sparse.csr_array((weight, (firsts, seconds)), (size, size))
        # Only differences are known, so one node of each group is held where it is.
        _, groups = csgraph.connected_components(graph, directed=False)
        held = np.zeros(size)
        held[np.unique(groups, return_index=True)[1]] = 1
        matrix = csgraph.laplacian(graph + graph.T) + sparse.diags_array(held)
        pulls = weight * seen.ahead_ns[is_bounded]
        sums = np.bincount(seconds, pulls, size) - np.bincount(firsts, pulls, size)
        factors = splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        return self._by_track(factors.solve(sums.astype(np.float64)))

    def _ceilings(self, seen: _Seen, least_ns: float) -> Any:
        is_bounded, firsts, seconds, size = self._edges(seen)
        costs_ns = np.append(seen.most_ahead_ns[is_bounded], seen.most_behind_ns[is_bounded])
        ends = np.append(firsts, seconds), np.append(seconds, firsts)
        return sparse.csr_array((np.maximum(costs_ns, least_ns), ends), (size, size))

    def _check_loops(self, seen: _Seen) -> None:
        """A loop of ceilings whose sum is negative does not say which of its links is wrong."""
        room_ns = np.where(seen.weight > 0, np.minimum(seen.most_ahead_ns, seen.most_behind_ns), 0)
        strained = np.flatnonzero(room_ns.min(axis=1) < 0)
        worst = np.unique(room_ns[strained].argmin(axis=1))
        for knot in worst[np.argsort(room_ns[:, worst].min(axis=0))][:_LOOP_SEARCHES]:
            ceilings = self._ceilings(_Seen(*(cells[:, [knot]] for cells in seen)), -np.inf)
            try:
                csgraph.johnson(ceilings, indices=0)
            except csgraph.NegativeCycleError:
                blamed = np.flatnonzero(room_ns[:, knot] < 0)
                raise ContradictoryLoop([self.links[i] for i in blamed]) from None

    def _paths(self, seen: _Seen) -> Floats:
        """How far each track may be behind and ahead, and from which of the reference's."""
        # To raise a ceiling is safe, and keeps the estimate within its interval.
        ceilings, count = self._ceilings(seen, least_ns=1), len(self.tracks)
        linked = np.flatnonzero(np.diff(ceilings.indptr))
        sources = linked[linked % count < self._reference_count]
        sources = sources[np.unique(sources // count, return_index=True)[1]]
        behind_ns, ahead_ns = (
            csgraph.dijkstra(graph, indices=sources, min_only=True)
            for graph in (ceilings.T, ceilings)
        )
        source = np.zeros_like(ahead_ns).reshape(-1, count)
        source[sources // count] = (sources % count)[:, None]
        return np.stack([self._by_track(each) for each in (behind_ns, ahead_ns, source)])

    def _by_track(self, nodes: Floats) -> Floats:
        return nodes.reshape(-1, len(self.tracks)).T

    def _keep_corrections(self, readings_ns: Floats, seen: _Seen) -> None:
        for i, link in enumerate(self.links):
            is_bounded = seen.weight[i] > 0
            at_s = (readings_ns[self._firsts[i], is_bounded] - _zero_ns(link)) / NS_PER_S
            by_ns = -seen.ahead_ns[i, is_bounded] * self.rates[link.second]
            self._corrections[i].append(Lags(at_s, by_ns))

    def _keep_readings(
        self, knots: Ints, readings_ns: Floats, seen: _Seen, between_knots_ns: float
    ) -> None:
        behind_ns, ahead_ns, sources = np.dstack([self._paths(p) for p in self._blocks(seen)])
        source = sources[0].astype(np.int64)
        origins_ns = np.array([track.origin_ns for track in self.tracks])[:, None]
        own_ns = origins_ns + np.rint(readings_ns).astype(np.int64)
        reference_ns = own_ns[source, np.arange(len(knots))]
        # In the reference's nanoseconds
        scale = self._rates[source, 0] * _RATE_MARGIN
        for i, track in enumerate(self.tracks):
            at = np.flatnonzero(np.isfinite(behind_ns[i] + ahead_ns[i]))
            margin_ns = between_knots_ns + 1 if i >= self._reference_count else 0
            below_ns, above_ns = (
                np.ceil(ns[i, at] * scale[at] + margin_ns).astype(np.int64)
                for ns in (behind_ns, ahead_ns)
            )
            is_joined = np.zeros(len(at), bool)
            is_joined[1:] = (np.diff(knots[at]) == 1) & (np.diff(source[at]) == 0)
            self._readings[track].append(
                Readings(own_ns[i, at], reference_ns[at], below_ns, above_ns, is_joined)
            )


def _zero_ns(link: Link) -> int:
    """The first track's reading at the link's time 0."""
    return link.line.first_ns - link.first.origin_ns


def _rough_lines(
    root: Track, links_at: dict[Track, list[Link]]
) -> tuple[dict[Track, float], dict[Track, float]]:
    """Walk a tree of the longest links, whose lines can be carried furthest."""
    rates: dict[Track, float] = {}
    starts_ns: dict[Track, float] = {}
    waiting = [(0.0, root, 1.0, 0.0)]
    while waiting:
        _, track, rate, start_ns = heapq.heappop(waiting)
        if track in rates:
            continue
        rates[track], starts_ns[track] = rate, start_ns
        for link in links_at[track]:
            # Two readings of one instant
            ours_ns, theirs_ns = _zero_ns(link), link.line.second_ns - link.second.origin_ns
            other, ratio = link.second, link.ratio
            if track == other:
                ours_ns, theirs_ns, other, ratio = theirs_ns, ours_ns, link.first, 1 / ratio
            line = rate * ratio, theirs_ns + (start_ns - ours_ns) * ratio
            heapq.heappush(waiting, (link.since_s - link.until_s, other, *line))
    return rates, starts_ns


#: A history's error is some ten times a link's asymmetry, and weights go by the square.
_HISTORY_WEIGHT = 0.01


class Contradiction(NamedTuple):
    first: Track
    second: Track
    #: By the first's counter.
    ends_ns: tuple[int, int]
    fault: Fault


class Links(NamedTuple):
    tracks: Tracks
    by_messages: list[Link]
    #: Between two clocks of one host.
    by_histories: list[Link]
    contradictions: list[Contradiction]

    def groups(self) -> list[set[str]]:
        """The clocks that chains of links join."""
        group_of: dict[str, set[str]] = {}
        for link in [*self.by_messages, *self.by_histories]:
            ends = (group_of.setdefault(t.clock, {t.clock}) for t in (link.first, link.second))
            smaller, larger = sorted(ends, key=len)
            if smaller is not larger:
                larger |= smaller
                group_of.update(dict.fromkeys(smaller, larger))
        return list({id(group): group for group in group_of.values()}.values())


def find_links(
    legs: Sequence[Leg], within_hosts: Sequence[Leg], assumed: Assumptions, progress: Progress
) -> Links:
    links = Links(Tracks([*legs, *within_hosts]), [], [], [])
    for its, found, weight in (
        (within_hosts, links.by_histories, _HISTORY_WEIGHT),
        (legs, links.by_messages, 1.0),
    ):
        by_clocks: dict[frozenset[str], list[Leg]] = defaultdict(list)
        for leg in its:
            by_clocks[frozenset([leg.sender, leg.receiver])].append(leg)
        for between in progress(list(by_clocks.values()), "Fitting links"):
            for spell in _spells(between, links.tracks):
                link = link_of(spell, assumed)
                if isinstance(link, Link):
                    found.append(replace(link, weight=weight))
                else:
                    fault = Contradiction(spell.first, spell.second, spell.ends_ns, link)
                    links.contradictions.append(fault)
    return links


def _spells(legs: Iterable[Leg], tracks: Tracks) -> Iterator[Spell]:
    parts: dict[tuple[Track, Track], list[Leg]] = defaultdict(list)
    for leg in legs:
        for sender, receiver, part in tracks.parts(leg):
            parts[sender, receiver].append(part)
    for (first, second), out in parts.items():
        if first.clock < second.clock and (back := parts.get((second, first))):
            yield from spells(first, second, joined(out), joined(back))


class Solution(NamedTuple):
    #: Less those in contradictory loops.
    links: Links
    reference: str
    #: These are of the clocks and links that reach it.
    readings: dict[str, Readings]
    rates: dict[Track, float]
    corrections: dict[Link, Lags]


def solve(links: Links, reference: str, assumed: Assumptions, progress: Progress) -> Solution:
    while True:
        try:
            return _solved(links, reference, assumed, progress)
        except ContradictoryLoop as loop:
            links = _without(links, loop.links)


def _solved(links: Links, reference: str, assumed: Assumptions, progress: Progress) -> Solution:
    links_at: dict[Track, list[Link]] = defaultdict(list)
    for link in [*links.by_messages, *links.by_histories]:
        links_at[link.first].append(link)
        links_at[link.second].append(link)
    solution = Solution(links, reference, {}, {}, {})
    readings: dict[str, list[Readings]] = defaultdict(list)
    # If every host was rebooted at once, or fell silent, there is a network for each side of that.
    for root in sorted(track for track in links_at if track.clock == reference):
        if root not in solution.rates:
            network = Network(root, links_at)
            network.solve(assumed, progress)
            solution.rates.update(network.rates)
            solution.corrections.update(network.corrections())
            for track, its in network.readings().items():
                readings[track.clock] += [its] * bool(its.is_joined.any())
    solution.readings.update((name, Readings.joined(its)) for name, its in readings.items() if its)
    return solution


def _without(links: Links, blamed: Sequence[Link]) -> Links:
    faults = [Contradiction(link.first, link.second, link.ends_ns, Fault.LOOP) for link in blamed]
    gone = set(blamed)
    return links._replace(
        by_messages=[link for link in links.by_messages if link not in gone],
        by_histories=[link for link in links.by_histories if link not in gone],
        contradictions=links.contradictions + faults,
    )
