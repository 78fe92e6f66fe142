"""Puts every message on the free counters of its two hosts.

Finds which wrap and which epoch each stamp of a flow is from.

Rows that follow each other on both counters form a chain, which is placed as a whole. The best
place is where both histories hold all of it, and where both system clocks agree on when it was.
A step may have put a system clock right or wrong, so they are also compared as if all their steps
had come before, and as if none had.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.assumptions import STAMP_NOISE_NS, Progress
from phcsyncd.align.clocks import MOST_NS, Clocks, Epoch, Kind, Recorded
from phcsyncd.align.messages import (
    Floats,
    Flow,
    Ints,
    Leg,
    Messages,
    Stamps,
    Statuses,
    joined,
    spell_ends,
    stamps_by_clock,
)
from phcsyncd.align.pieces import Pieces
from phcsyncd.convert.converter import Findings
from phcsyncd.model.segment import U64
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S, format_elapsed
from phcsyncd.wrap import shortest_step

#: From one row to the next the two counters move alike, but for queueing and a part of the step.
_JOINT_NS, _JOINT_SHARE = 100e6, 1e-3
#: Neighbouring rows may be out of order by this share of a wrap, as several queues' are.
_DISORDER_PER_WRAP = 64
#: A flow has no order if more of its rows than this go back.
_MOST_FALLS = 1 / 8
#: The system clocks are compared at so many rows of a chain, as some rows are queued.
_SAMPLES = 7
#: System clocks are taken to agree to this, or to a quarter of a wrap.
AGREEMENT_NS = NS_PER_S
#: Of places that fit alike, one is chosen only if the clocks agree so many times better there.
_CLEARLY_BETTER = 16
#: A chain with under this share of its flow's rows is a scrap, which fits a history by chance.
_SCRAP_SHARE = 1 / 16
#: The pairs of places that are weighed at once, and the most for each row of a flow.
_BLOCK_PAIRS, _MOST_PAIRS_A_ROW = 1 << 18, 256
#: No history holds so many counts.
_FAR = 2**61


class Placed(NamedTuple):
    sent_ns: Ints
    received_ns: Ints
    #: 0, or why a row has no place.
    statuses: Statuses
    #: Only how well the system clocks agreed told one wrap or boot from another.
    is_guessed: bool
    #: The furthest apart that they were.
    apart_ns: float


class _Line(NamedTuple):
    """Epochs through which a counter ran on, each with how many counts it starts in."""

    epochs: list[tuple[int, Epoch]]
    #: Rough times, at rising counts; and how far the system clock had been stepped by each.
    counts: Floats
    times_ns: Floats
    stepped_ns: Floats

    @property
    def span(self) -> int:
        return max(start + epoch.span for start, epoch in self.epochs)


class Locator:
    """Knows where one clock's counter has been."""

    def __init__(self, clock: Recorded) -> None:
        self.stamp_bits, self.wrap_bits = clock.about.stamp_bits, clock.about.wrap_bits
        self.count_ns = clock.count_ns
        self.wrap_ns = self.count_ns * 2**self.wrap_bits
        self.lines: list[_Line] = []
        self.all_steps_ns = 0.0
        for epoch in clock.epochs:
            ends = np.searchsorted(clock.realtime.start_ns, [epoch.start_ns, epoch.end_ns])
            pieces = clock.realtime.take(slice(*ends))
            counts = np.append(epoch.counts_of(pieces.start_ns), epoch.span).astype(float)
            times_ns = np.append(pieces.first_ns, pieces.last_ns[-1]).astype(float)
            passed_ns = np.diff(counts) * self.count_ns
            steps_ns = np.diff(times_ns) - passed_ns
            steps_ns[abs(steps_ns) < _JOINT_NS + passed_ns * _JOINT_SHARE] = 0
            stepped_ns = np.cumsum(np.append(self.all_steps_ns, steps_ns))
            self.all_steps_ns = stepped_ns[-1]
            self._add(_Line([(0, epoch)], counts, times_ns, stepped_ns))

    def steps(self, stamps: Stamps) -> Ints:
        """From each stamp to the next, the shorter way round."""
        unused = 64 - self.wrap_bits
        return (np.diff(stamps) << np.uint64(unused)).view(np.int64) >> unused

    def _add(self, line: _Line) -> None:
        if self.lines:
            last, [(_, epoch)], wrap = self.lines[-1], line.epochs, 2**self.wrap_bits
            gap_ns = line.times_ns[0] - last.times_ns[-1]
            expected = int(last.counts[-1] + gap_ns / self.count_ns)
            miss = shortest_step(epoch.first - last.epochs[0][1].first - expected, wrap)
            is_near = abs(miss) * self.count_ns < 2 * (_JOINT_NS + abs(gap_ns) * _JOINT_SHARE)
            if is_near and (start := expected + miss) > last.epochs[-1][0]:
                kept = last.counts < start
                self.lines[-1] = _Line(
                    [*last.epochs, (start, epoch)],
                    np.append(last.counts[kept], line.counts + start),
                    np.append(last.times_ns[kept], line.times_ns),
                    np.append(last.stepped_ns[kept], line.stepped_ns),
                )
                return
        self.lines.append(line)


class _Places(NamedTuple):
    """By chain, and then by each place at which one end may have it."""

    line: Ints
    #: How many counts into the line the chain's first row is.
    start: Ints
    #: How much of the chain the history lacks. It is infinite where this is no place.
    lacking_ns: Floats
    #: And then by sampled row: as shown, with no step, and with all of them.
    times_ns: Floats


class _End:
    """The sender's or the receiver's stamps of some chains."""

    def __init__(self, locator: Locator, stamps: Stamps, steps: Ints, firsts: Ints) -> None:
        self._locator, self._stamps = locator, stamps[firsts]
        self._lengths = np.diff(firsts, append=len(stamps))
        total = np.append(0, np.cumsum(steps))
        #: How far each row is from its chain's first.
        self._travel = total - np.repeat(total[firsts], self._lengths)
        self._least = np.minimum.reduceat(self._travel, firsts)
        self._most = np.maximum.reduceat(self._travel, firsts)
        shares = np.linspace(0, 1, min(_SAMPLES, int(self._lengths.max())))
        self._samples = firsts[:, None] + np.rint(np.outer(self._lengths - 1, shares)).astype(int)
        longest = int((self._most - self._least).max())
        self._turns = [((line.span + longest) >> locator.wrap_bits) + 1 for line in locator.lines]
        self.place_count = sum(self._turns)

    def places(self, chains: slice) -> _Places:
        locator, parts = self._locator, []
        least, most = self._least[chains, None], self._most[chains, None]
        mask, wrap = np.uint64(2**locator.wrap_bits - 1), min(2**locator.wrap_bits, _FAR)
        for number, (line, turns) in enumerate(zip(locator.lines, self._turns, strict=True)):
            first = np.uint64(line.epochs[0][1].first & U64)
            top = (self._stamps[chains, None] + most.astype(np.uint64) - first) & mask
            start = np.minimum(top, _FAR).astype(np.int64) + wrap * np.arange(turns) - most
            lacking = np.maximum(-start - least, 0) + np.maximum(start + most - line.span, 0)
            lacking_ns = np.where(start + least < line.span, lacking * locator.count_ns, np.inf)
            counts = start[:, :, None] + self._travel[self._samples[chains]][:, None, :]
            beyond_ns = (counts - np.clip(counts, 0, line.span)) * locator.count_ns
            times_ns = np.interp(counts, line.counts, line.times_ns) + beyond_ns
            unstepped_ns = times_ns - np.interp(counts, line.counts, line.stepped_ns)
            times_ns = np.dstack([times_ns, unstepped_ns, unstepped_ns + locator.all_steps_ns])
            parts.append((np.full_like(start, number), start, lacking_ns, times_ns))
        return _Places._make(np.concatenate(each, axis=1) for each in zip(*parts, strict=True))

    def on_axis(self, lines: Ints, starts: Ints) -> tuple[Ints, NDArray[np.uint8]]:
        """Takes each chain's place. Also returns how many epochs hold each row."""
        counts = self._travel + np.repeat(starts, self._lengths)
        ns, holders = np.zeros_like(counts), np.zeros(len(counts), np.uint8)
        for number in np.unique(lines):
            is_on_line = np.repeat(lines == number, self._lengths)
            for start, epoch in self._locator.lines[number].epochs:
                is_held = is_on_line & (start <= counts) & (counts < start + epoch.span)
                ns[is_held] = epoch.ns_of(counts[is_held] - start)
                holders += is_held
        return ns, holders


def place(locators: Sequence[Locator], stamps: Sequence[Stamps]) -> Placed:
    """Takes the sender's and the receiver's. There must be a row, and no stamp may be too wide."""
    steps = [locator.steps(its) for locator, its in zip(locators, stamps, strict=True)]
    is_joined = _joints(locators, steps)
    firsts = np.flatnonzero(np.append(True, ~is_joined))
    ends = [_End(*each, firsts) for each in zip(locators, stamps, steps, strict=True)]
    count, pairs = len(stamps[0]), ends[0].place_count * ends[1].place_count
    if pairs * len(firsts) > max(_BLOCK_PAIRS, _MOST_PAIRS_A_ROW * count) or pairs > _BLOCK_PAIRS:
        nowhere = np.zeros(count, np.int64)
        return Placed(nowhere, nowhere, np.full(count, Status.AMBIGUOUS, np.uint8), False, 0)
    size, wrap_ns = _BLOCK_PAIRS // pairs, min(locator.wrap_ns for locator in locators)
    blocks = (slice(start, start + size) for start in range(0, len(firsts), size))
    chosen = [_choose(ends[0].places(block), ends[1].places(block), wrap_ns) for block in blocks]
    choice = _Choice._make(np.concatenate(each, axis=-1) for each in zip(*chosen, strict=True))

    (sent_ns, ours), (received_ns, theirs) = map(_End.on_axis, ends, choice.lines, choice.starts)
    lengths = np.diff(firsts, append=count)
    # Only the clocks vouch for a scrap. Its true wrap may be one that a history lacks.
    is_far = choice.apart_ns > max(_agreement_ns(wrap_ns), wrap_ns / _CLEARLY_BETTER)
    is_doubted = (choice.statuses == 0) & is_far & (lengths < count * _SCRAP_SHARE)
    choice.statuses[is_doubted] = Status.AMBIGUOUS
    statuses = np.repeat(choice.statuses, lengths)
    statuses[(statuses == 0) & (np.maximum(ours, theirs) > 1)] = Status.AMBIGUOUS
    statuses[(statuses == 0) & (np.minimum(ours, theirs) == 0)] = Status.OUT_OF_RANGE
    # A lone row may be a bad one, and says nothing of the clocks.
    is_telling = (choice.statuses == 0) & ((lengths > 1) | (count == 1))
    apart_ns = choice.apart_ns.max(initial=0, where=is_telling)
    return Placed(sent_ns, received_ns, statuses, bool(choice.is_guessed.any()), float(apart_ns))


def _agreement_ns(wrap_ns: float) -> float:
    return min(AGREEMENT_NS, wrap_ns / 4)


def _joints(locators: Sequence[Locator], steps: Sequence[Ints]) -> NDArray[np.bool_]:
    """Whether each row follows on from the one before."""
    steps_ns = [its * locator.count_ns for locator, its in zip(locators, steps, strict=True)]
    is_joined: NDArray[np.bool_] = (
        abs(steps_ns[0] - steps_ns[1]) < _JOINT_NS + abs(steps_ns[0]) * _JOINT_SHARE
    )
    for locator, its_ns in zip(locators, steps_ns, strict=True):
        # Within half a wrap, rows may come in any order.
        if np.ptp(np.append(0, np.cumsum(its_ns * is_joined))) >= locator.wrap_ns / 2:
            is_fall = its_ns < -locator.wrap_ns / _DISORDER_PER_WRAP
            is_joined &= ~is_fall & (is_fall.mean() < _MOST_FALLS)
    return is_joined


class _Choice(NamedTuple):
    """By chain. The first two are by end before that."""

    lines: Ints
    starts: Ints
    statuses: Statuses
    is_guessed: NDArray[np.bool_]
    apart_ns: Floats


def _choose(ours: _Places, theirs: _Places, wrap_ns: float) -> _Choice:
    chains = np.arange(len(ours.line))

    def by_pair(values: NDArray[Any]) -> Floats:
        return values.reshape(len(chains), -1)

    apart_ns = by_pair(abs(ours.times_ns[:, :, None] - theirs.times_ns[:, None]).min(axis=3))
    # To move one end by a wrap may gain as much of the history, so agreement counts double.
    lacking_ns = by_pair(ours.lacking_ns[:, :, None] + theirs.lacking_ns[:, None])
    cost_ns = lacking_ns + 2 * np.minimum(apart_ns, wrap_ns)
    best = cost_ns.argmin(axis=1)
    best_cost_ns, best_apart_ns = cost_ns[chains, best, None], apart_ns[chains, best, None]

    agreement_ns = _agreement_ns(wrap_ns)
    is_rival = cost_ns < best_cost_ns + agreement_ns + np.minimum(best_apart_ns, wrap_ns / 4)
    # Clocks that do not agree may be any way apart.
    is_held_alike = lacking_ns < lacking_ns[chains, best, None] + agreement_ns
    is_rival |= is_held_alike & (best_apart_ns > agreement_ns)
    rivals_apart_ns = np.where(is_rival, apart_ns, math.inf)
    best = rivals_apart_ns.argmin(axis=1)
    least_ns = rivals_apart_ns[chains, best, None]
    is_doubted = (is_rival & (apart_ns <= least_ns * _CLEARLY_BETTER)).sum(axis=1) > 1
    # A place that the history holds less of may be the true one, if the clocks agree better there.
    is_better = (cost_ns < best_cost_ns + 2 * wrap_ns) & (apart_ns * _CLEARLY_BETTER < least_ns)
    is_doubted |= is_better.any(axis=1)

    statuses = np.select(
        [np.isinf(best_cost_ns[:, 0]), is_doubted], [Status.OUT_OF_RANGE, Status.AMBIGUOUS], 0
    ).astype(np.uint8)
    i, j = np.divmod(best, theirs.line.shape[1])
    return _Choice(
        np.array([ours.line[chains, i], theirs.line[chains, j]]),
        np.array([ours.start[chains, i], theirs.start[chains, j]]),
        statuses,
        (statuses == 0) & (is_rival.sum(axis=1) > 1),
        least_ns[:, 0],
    )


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

    def __init__(self, clocks: Clocks, messages: Messages, tally: Findings) -> None:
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
            apart = format_elapsed(int(placed.apart_ns))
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
