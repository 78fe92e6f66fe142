"""Puts every message on the free counters of its two hosts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from phcsyncd.analysis.align.assumptions import STAMP_NOISE_NS
from phcsyncd.analysis.align.clocks import Clocks, Kind
from phcsyncd.analysis.align.legs import Leg, joined, spell_ends, stamps_by_clock
from phcsyncd.analysis.align.messages import Flow, Ints, Messages, Stamps
from phcsyncd.analysis.align.pieces import Pieces
from phcsyncd.analysis.align.placing import AGREEMENT_NS, Locator, place
from phcsyncd.analysis.align.progress import Progress
from phcsyncd.analysis.align.recorded import MOST_NS, Recorded
from phcsyncd.convert.tally import Tally
from phcsyncd.convert.when import rough_length
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.status import Status

#: Two clocks of one host are compared this often.
_COMPARED_NS = NS_PER_S // 4


class Direction(NamedTuple):
    """The messages from one clock to another. Their leg may be on other clocks of those hosts."""

    sender: str
    receiver: str
    messages: int
    leg: Leg


class Counters:
    """It gives each row that it can't place its status, and every other `unaligned`."""

    def __init__(self, clocks: Clocks, messages: Messages, tally: Tally) -> None:
        self._clocks, self._messages, self._tally = clocks, messages, tally
        self._locator = cache(lambda name: Locator(self._held(name)))
        self._from_realtime = cache(lambda name: self._held(name).realtime.inverse())

    def directions(self, progress: Progress) -> list[Direction]:
        flows: dict[tuple[str, str], list[Flow]] = defaultdict(list)
        for flow in self._messages.flows:
            flows[self._clocks.named(flow.sender), self._clocks.named(flow.receiver)].append(flow)
        directions = []
        for names, its in progress(sorted(flows.items()), "Placing stamps"):
            leg = joined([self._leg(flow, *names) for flow in its])
            leg = self._carried(leg, *map(self._clocks.counter_for, names))
            directions.append(Direction(*names, sum(len(flow.rows) for flow in its), leg))
        return self._paired(directions)

    def _held(self, name: str) -> Recorded:
        clock = self._clocks.recorded(name)
        assert clock
        return clock

    def _leg(self, flow: Flow, sender: str, receiver: str) -> Leg:
        statuses, ends = self._messages.statuses, [*map(self._clocks.recorded, (sender, receiver))]
        statuses[flow.rows] = Status.UNALIGNED
        slack_ns = STAMP_NOISE_NS + sum(clock.about.tick_ns for clock in ends if clock)
        stamps_ns = flow.sent.view(np.int64), flow.received.view(np.int64)
        leg = Leg(
            sender, receiver, flow.rows, *stamps_ns, np.broadcast_to(slack_ns, len(flow.rows))
        )
        if not all(ends):
            return leg.take(np.arange(0))
        is_fit = self._can_be(flow.sent, sender) & self._can_be(flow.received, receiver)
        statuses[flow.rows[~is_fit]] = Status.OUT_OF_RANGE
        leg = leg.where(is_fit)
        if self._clocks.kind is Kind.TICKS:
            return self._placed(leg) if len(leg.rows) else leg
        maps = [self._from_realtime(n) if self._clocks.has_history(n) else None for n in leg[:2]]
        return self._mapped(leg, *maps)

    def _can_be(self, stamps: Stamps, name: str) -> np.typing.NDArray[np.bool_]:
        is_ticks = self._clocks.kind is Kind.TICKS
        most = 2 ** self._held(name).about.stamp_bits - 1 if is_ticks else MOST_NS - 1
        return (stamps > 0) & (stamps <= np.uint64(most))

    def _placed(self, leg: Leg) -> Leg:
        stamps = leg.sent_ns.view(np.uint64), leg.received_ns.view(np.uint64)
        placed = place([self._locator(leg.sender), self._locator(leg.receiver)], stamps)
        between = f"{leg.sender} and {leg.receiver}"
        if placed.is_guessed:
            self._tally.warn(
                "guessed",
                f"the stamps of {between} fit several wraps or boots, and were put where the "
                "system clocks agree best; to be sure, give --since and --until",
            )
        if placed.apart_ns > AGREEMENT_NS:
            apart = rough_length(int(placed.apart_ns))
            self._tally.warn(
                "apart",
                f"the system clocks of {between} would be {apart} apart; if "
                "they were not, these histories are not of the time of the messages",
            )
        is_placed = placed.statuses == 0
        self._messages.statuses[leg.rows[~is_placed]] = placed.statuses[~is_placed]
        return leg._replace(sent_ns=placed.sent_ns, received_ns=placed.received_ns).where(is_placed)

    def _carried(self, leg: Leg, sender: str, receiver: str) -> Leg:
        """Onto other clocks of the same hosts."""
        pairs = (leg.sender, sender), (leg.receiver, receiver)
        maps = [self._clocks.onto(a, b) if a != b and len(leg.rows) else None for a, b in pairs]
        return self._mapped(leg, *maps)._replace(sender=sender, receiver=receiver)

    def _mapped(self, leg: Leg, *maps: Pieces | None) -> Leg:
        """Takes a map for each end. None leaves it as it is."""
        for field, pieces in zip(("sent_ns", "received_ns"), maps, strict=True):
            if pieces:
                value_ns, bound_ns, is_known = pieces.at(getattr(leg, field))
                self._messages.statuses[leg.rows[~is_known]] = Status.OUT_OF_RANGE
                changes = {field: value_ns, "slack_ns": leg.slack_ns + bound_ns}
                leg = leg._replace(**changes).where(is_known)  # type: ignore[arg-type]
        return leg

    def _paired(self, directions: list[Direction]) -> list[Direction]:
        """Hosts that send by one clock and receive by another are each put on their main one."""
        host_of, legs = self._clocks.host_of, [d.leg for d in directions if len(d.leg.rows)]
        ways, mains = {leg[:2] for leg in legs}, main_counters(legs, self._clocks)
        host_ways = {(host_of(a), host_of(b)) for a, b in ways}
        linked = {(host_of(a), host_of(b)) for a, b in ways if (b, a) in ways}

        def paired(leg: Leg) -> Leg:
            ours, theirs = host_of(leg.sender), host_of(leg.receiver)
            if not len(leg.rows) or (leg.receiver, leg.sender) in ways:
                return leg
            if ours == theirs:
                return self._carried(leg, leg.sender, leg.sender)
            if (theirs, ours) in host_ways and (ours, theirs) not in linked:
                return self._carried(leg, mains[ours], mains[theirs])
            return leg

        return [direction._replace(leg=paired(direction.leg)) for direction in directions]


def main_counters(legs: Sequence[Leg], clocks: Clocks) -> dict[str, str]:
    """For each host, the counter that took the most stamps."""
    counts = Counter({name: sum(map(len, ns)) for name, ns in stamps_by_clock(legs).items()})
    return {clocks.host_of(name): name for name, _ in reversed(counts.most_common())}


def within_hosts(legs: Sequence[Leg], clocks: Clocks) -> Iterator[Leg]:
    """What the histories say of a host's counters, as if messages had passed between them."""
    stamps_ns, mains = stamps_by_clock(legs), main_counters(legs, clocks)
    ways = {leg[:2] for leg in legs}
    for name in stamps_ns:
        main = mains[clocks.host_of(name)]
        if name != main and not {(name, main), (main, name)} <= ways:
            yield from _compared(name, main, stamps_ns[name], clocks)
            yield from _compared(main, name, stamps_ns[main], clocks)


def _compared(name: str, other: str, stamps_ns: Sequence[Ints], clocks: Clocks) -> Iterator[Leg]:
    spells_ns = zip(*spell_ends(stamps_ns), strict=True)
    ours_ns = np.concatenate([np.arange(a, b + _COMPARED_NS, _COMPARED_NS) for a, b in spells_ns])
    theirs_ns, bound_ns, is_known = clocks.onto(name, other).at(ours_ns)
    rows, slack_ns = np.zeros(len(ours_ns), np.uint32), np.full(len(ours_ns), STAMP_NOISE_NS)
    if is_known.any():
        yield Leg(name, other, rows, ours_ns, theirs_ns + bound_ns, slack_ns).where(is_known)
        yield Leg(other, name, rows, theirs_ns - bound_ns, ours_ns, slack_ns).where(is_known)
