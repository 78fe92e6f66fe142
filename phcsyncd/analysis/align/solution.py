"""Finds the links among some legs, and joins those that reach the reference."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from phcsyncd.analysis.align.assumptions import Assumptions
from phcsyncd.analysis.align.ceiling import Lags
from phcsyncd.analysis.align.legs import Leg, Track, Tracks, joined
from phcsyncd.analysis.align.link import Fault, Link, Spell, link_of, spells
from phcsyncd.analysis.align.network import ContradictoryLoop, Network, Readings
from phcsyncd.analysis.align.progress import Progress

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
