"""Puts the stamps of every message on the axes of two free counters.

`FlowConverter` directs this. System times are run backwards through the host's history, and a PHC's
stamps are converted to a free counter of the same host. Raw counts must be unwrapped, by finding
the wrap and the epoch that each stamp is from.

A raw stamp may fit many wraps and boots, so rows are not unwrapped one at a time. Consecutive rows
between which both counters advanced alike form a *chain*, which is located as a whole. Each wrap of
each period of counting is a *candidate* for one end of the chain. The best pair of candidates is
the one at which both histories cover the whole chain, and both system clocks agree on when it was.
A step may have put a system clock right or wrong, so the clocks are compared in three ways: as they
read, as if none of their steps had happened, and as if all had.

Two counters of one host need no messages between them. `intra_host_flows` turns what the host's
history says about them into synthetic messages, which the solver treats like any others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.clock_map import ClockMap
from phcsyncd.align.clocks import AXIS_END_NS, AxisEpoch, FleetClocks, RecordedClock, StampKind
from phcsyncd.align.messages import (
    STAMP_NOISE_NS,
    CounterFlow,
    Floats,
    Ints,
    Messages,
    Progress,
    RawFlow,
    Stamps,
    Statuses,
    concatenated,
    session_ends,
    stamps_by_clock,
)
from phcsyncd.convert.converter import Findings
from phcsyncd.model.burst import CARRY_COUNTS
from phcsyncd.model.segment import U64
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_MS, NS_PER_S, format_elapsed
from phcsyncd.wrap import shortest_step

#: Two measures of one interval are taken to agree if they differ by less than this time, which
#: allows for queueing, plus this share of the interval, which allows for the clocks' rates.
_TOLERANCE_NS, _TOLERANCE_SHARE = 100e6, 1e-3
#: Neighbouring rows may be out of order by a wrap divided by this, as rows from several queues are.
_DISORDER_PER_WRAP = 64
#: A flow's rows are taken to be in no order if this share of them, or more, go backwards.
_MOST_BACKWARD_SHARE = 1 / 8
#: The system clocks are compared at this many rows of a chain, because some rows were queued.
_SAMPLES = 7
#: Two hosts' system clocks are expected to agree to within this, or a quarter of a wrap if that is
#: less.
_AGREEMENT_NS = NS_PER_S
#: Among candidates that fit alike, one is chosen only if the system clocks agree this many times
#: better there than at any other.
_CLEARLY_BETTER = 16
#: A chain with less than this share of its flow's rows is so short that it may fit a history by
#: chance.
_SHORT_CHAIN_SHARE = 1 / 16
#: How many pairs of candidates are compared at once, and the most that are tried for each row of a
#: flow. These limit memory and time. A flow that needs more is `ambiguous`.
_BLOCK_PAIRS, _MOST_PAIRS_A_ROW = 1 << 18, 256
#: More counts than any history holds. Counts are capped at this so that their sums fit in 64 bits.
_MOST_COUNTS = 2**61
#: The interval between the synthetic messages that link two counters of one host.
_SYNTHETIC_INTERVAL_NS = NS_PER_S // 4


class _UnwrappedStamps(NamedTuple):
    """One flow's stamps on the axes of its two clocks."""

    sent_ns: Ints
    received_ns: Ints
    #: 0 for a row that was unwrapped, and otherwise OUT_OF_RANGE or AMBIGUOUS.
    statuses: Statuses
    #: Whether some chain fitted several wraps or boots, so that the system clocks' agreement
    #: decided.
    is_guessed: bool
    #: The largest disagreement between the two system clocks, at the chosen candidates.
    disagreement_ns: float


class _CountingPeriod(NamedTuple):
    """One or more epochs through which a counter kept counting, with no reset."""

    #: Each epoch, with the count from the start of the period at which it begins.
    epochs: list[tuple[int, AxisEpoch]]
    #: A table for interpolation: increasing counts from the start of the period, the approximate
    #: system time at each, and the sum of the system clock's steps up to each.
    counts: Floats
    times_ns: Floats
    stepped_ns: Floats

    @property
    def span(self) -> int:
        return max(start + epoch.span for start, epoch in self.epochs)


class _CounterHistory:
    """The values that one counter has passed through, grouped into periods of unbroken counting."""

    def __init__(self, clock: RecordedClock) -> None:
        self.stamp_bits, self.wrap_bits = clock.description.stamp_bits, clock.description.wrap_bits
        self.count_ns = clock.count_ns
        self.wrap_ns = self.count_ns * 2**self.wrap_bits
        self.periods: list[_CountingPeriod] = []
        #: The sum of all the steps of the system clock. Small steps can't be told from slewing, and
        #: are ignored.
        self.all_steps_ns = 0.0
        for epoch in clock.epochs:
            ends = np.searchsorted(clock.realtime.start_ns, [epoch.start_ns, epoch.end_ns])
            clock_map = clock.realtime.take(slice(*ends))
            counts = np.append(epoch.counts_of(clock_map.start_ns), epoch.span).astype(float)
            times_ns = np.append(clock_map.first_ns, clock_map.last_ns[-1]).astype(float)
            passed_ns = np.diff(counts) * self.count_ns
            steps_ns = np.diff(times_ns) - passed_ns
            steps_ns[abs(steps_ns) < _TOLERANCE_NS + passed_ns * _TOLERANCE_SHARE] = 0
            stepped_ns = np.cumsum(np.append(self.all_steps_ns, steps_ns))
            self.all_steps_ns = stepped_ns[-1]
            self._add_period(_CountingPeriod([(0, epoch)], counts, times_ns, stepped_ns))

    def advances(self, stamps: Stamps) -> Ints:
        """Return the signed counts from each stamp to the next, the shorter way round the wrap."""
        unused = 64 - self.wrap_bits
        return (np.diff(stamps) << np.uint64(unused)).view(np.int64) >> unused

    def _add_period(self, period: _CountingPeriod) -> None:
        """Append a period of one epoch, or join it to the last if the counter kept counting.

        It kept counting if the epoch starts about where the elapsed time predicts. The tolerance is
        far wider than that of `model.gaps.counts_between`, because the prediction uses the clock's
        median rate, and system times that may contain small steps.
        """
        if self.periods:
            last, [(_, epoch)], wrap = self.periods[-1], period.epochs, 2**self.wrap_bits
            gap_ns = period.times_ns[0] - last.times_ns[-1]
            expected = int(last.counts[-1] + gap_ns / self.count_ns)
            residual = shortest_step(epoch.first - last.epochs[0][1].first - expected, wrap)
            tolerance_ns = 2 * (_TOLERANCE_NS + abs(gap_ns) * _TOLERANCE_SHARE)
            is_near = abs(residual) * self.count_ns < tolerance_ns
            if is_near and (start := expected + residual) > last.epochs[-1][0]:
                kept = last.counts < start
                self.periods[-1] = _CountingPeriod(
                    [*last.epochs, (start, epoch)],
                    np.append(last.counts[kept], period.counts + start),
                    np.append(last.times_ns[kept], period.times_ns),
                    np.append(last.stepped_ns[kept], period.stepped_ns),
                )
                return
        self.periods.append(period)


class _Candidates(NamedTuple):
    """The candidates for one end of some chains. Each array is indexed by chain and candidate."""

    #: The index of the candidate's period of counting.
    period: Ints
    #: The count, from the start of that period, of the chain's first row.
    start: Ints
    #: How much of the chain lies outside the period. It is infinite if all of the chain does.
    uncovered_ns: Floats
    #: The system time at each sampled row, along a third axis: first as the clock read, then with
    #: none of its steps, and then with all of them.
    times_ns: Floats


class _FlowEnd:
    """The sender's or the receiver's stamps of a flow, divided into chains."""

    def __init__(
        self, counter: _CounterHistory, stamps: Stamps, advances: Ints, firsts: Ints
    ) -> None:
        """Measure the chains, given the counts between rows and each chain's first row."""
        self._counter, self._stamps = counter, stamps[firsts]
        self._lengths = np.diff(firsts, append=len(stamps))
        total = np.append(0, np.cumsum(advances))
        #: The counts from the first row of its chain to each row.
        self._from_first = total - np.repeat(total[firsts], self._lengths)
        #: The range of those counts in each chain.
        self._least = np.minimum.reduceat(self._from_first, firsts)
        self._most = np.maximum.reduceat(self._from_first, firsts)
        shares = np.linspace(0, 1, min(_SAMPLES, int(self._lengths.max())))
        #: For each chain, the rows at which the system clocks are compared.
        self._samples = firsts[:, None] + np.rint(np.outer(self._lengths - 1, shares)).astype(int)
        longest = int((self._most - self._least).max())
        #: For each period, in how many of its wraps a chain could lie.
        self._wrap_counts = [
            ((period.span + longest) >> counter.wrap_bits) + 1 for period in counter.periods
        ]
        self.candidate_count = sum(self._wrap_counts)

    def candidates(self, chains: slice) -> _Candidates:
        """Return every candidate for a range of chains: one for each wrap of each period."""
        counter, parts = self._counter, []
        least, most = self._least[chains, None], self._most[chains, None]
        mask, wrap = np.uint64(2**counter.wrap_bits - 1), min(2**counter.wrap_bits, _MOST_COUNTS)
        for number, period in enumerate(counter.periods):
            wraps = self._wrap_counts[number]
            first = np.uint64(period.epochs[0][1].first & U64)
            # The first candidate puts the chain's highest count in the period's first wrap.
            top = (self._stamps[chains, None] + most.astype(np.uint64) - first) & mask
            start = np.minimum(top, _MOST_COUNTS).astype(np.int64) + wrap * np.arange(wraps) - most
            uncovered = np.maximum(-start - least, 0) + np.maximum(start + most - period.span, 0)
            uncovered_ns = np.where(
                start + least < period.span, uncovered * counter.count_ns, np.inf
            )
            counts = start[:, :, None] + self._from_first[self._samples[chains]][:, None, :]
            beyond_ns = (counts - np.clip(counts, 0, period.span)) * counter.count_ns
            times_ns = np.interp(counts, period.counts, period.times_ns) + beyond_ns
            unstepped_ns = times_ns - np.interp(counts, period.counts, period.stepped_ns)
            times_ns = np.dstack([times_ns, unstepped_ns, unstepped_ns + counter.all_steps_ns])
            parts.append((np.full_like(start, number), start, uncovered_ns, times_ns))
        return _Candidates._make(np.concatenate(each, axis=1) for each in zip(*parts, strict=True))

    def on_axis(self, periods: Ints, starts: Ints) -> tuple[Ints, NDArray[np.uint8]]:
        """Return each row's stamp on the axis, and how many epochs contain it.

        `periods` and `starts` give the chosen candidate of each chain.
        """
        counts = self._from_first + np.repeat(starts, self._lengths)
        ns, epoch_counts = np.zeros_like(counts), np.zeros(len(counts), np.uint8)
        for number in np.unique(periods):
            is_in_period = np.repeat(periods == number, self._lengths)
            for start, epoch in self._counter.periods[number].epochs:
                is_in_epoch = is_in_period & (start <= counts) & (counts < start + epoch.span)
                ns[is_in_epoch] = epoch.ns_of(counts[is_in_epoch] - start)
                epoch_counts += is_in_epoch
        return ns, epoch_counts


def _unwrap(counters: Sequence[_CounterHistory], stamps: Sequence[Stamps]) -> _UnwrappedStamps:
    """Find the wrap and the epoch of every stamp of a flow.

    Both arguments have the sender's item and then the receiver's. There must be at least one row,
    and no stamp may be wider than its counter. If there are too many candidates to compare, every
    row is ambiguous.
    """
    advances = [counter.advances(column) for counter, column in zip(counters, stamps, strict=True)]
    is_chained = _chain_continues(counters, advances)
    firsts = np.flatnonzero(np.append(True, ~is_chained))
    ends = [_FlowEnd(*each, firsts) for each in zip(counters, stamps, advances, strict=True)]
    count, pairs = len(stamps[0]), ends[0].candidate_count * ends[1].candidate_count
    if pairs * len(firsts) > max(_BLOCK_PAIRS, _MOST_PAIRS_A_ROW * count) or pairs > _BLOCK_PAIRS:
        zeros = np.zeros(count, np.int64)
        return _UnwrappedStamps(
            sent_ns=zeros,
            received_ns=zeros,
            statuses=np.full(count, Status.AMBIGUOUS, np.uint8),
            is_guessed=False,
            disagreement_ns=0,
        )
    size, wrap_ns = _BLOCK_PAIRS // pairs, min(counter.wrap_ns for counter in counters)
    blocks = (slice(start, start + size) for start in range(0, len(firsts), size))
    chosen = [
        _choose_candidates(ends[0].candidates(block), ends[1].candidates(block), wrap_ns)
        for block in blocks
    ]
    choice = _ChosenCandidates._make(
        np.concatenate(each, axis=-1) for each in zip(*chosen, strict=True)
    )

    (sent_ns, sender_epochs), (received_ns, receiver_epochs) = map(
        _FlowEnd.on_axis, ends, choice.periods, choice.starts
    )
    lengths = np.diff(firsts, append=count)
    # A short chain fits some wrap by chance, even if its true wrap is missing from a history. So it
    # is accepted only if the system clocks agree on it.
    is_far = choice.disagreement_ns > max(_agreement_ns(wrap_ns), wrap_ns / _CLEARLY_BETTER)
    is_suspect = (choice.statuses == 0) & is_far & (lengths < count * _SHORT_CHAIN_SHARE)
    choice.statuses[is_suspect] = Status.AMBIGUOUS
    statuses = np.repeat(choice.statuses, lengths)
    is_in_several_epochs = np.maximum(sender_epochs, receiver_epochs) > 1
    is_in_no_epoch = np.minimum(sender_epochs, receiver_epochs) == 0
    statuses[(statuses == 0) & is_in_several_epochs] = Status.AMBIGUOUS
    statuses[(statuses == 0) & is_in_no_epoch] = Status.OUT_OF_RANGE
    # A chain of one row may be a corrupt row, so it is no evidence that the system clocks disagree.
    is_informative = (choice.statuses == 0) & ((lengths > 1) | (count == 1))
    disagreement_ns = choice.disagreement_ns.max(initial=0, where=is_informative)
    return _UnwrappedStamps(
        sent_ns, received_ns, statuses, bool(choice.is_guessed.any()), float(disagreement_ns)
    )


def _agreement_ns(wrap_ns: float) -> float:
    """Return how closely the system clocks must agree, for a counter with this wrap period."""
    return min(_AGREEMENT_NS, wrap_ns / 4)


def _chain_continues(
    counters: Sequence[_CounterHistory], advances: Sequence[Ints]
) -> NDArray[np.bool_]:
    """Return, for each row but the first, whether it continues the chain of the row before."""
    advances_ns = [
        counts * counter.count_ns for counter, counts in zip(counters, advances, strict=True)
    ]
    is_chained: NDArray[np.bool_] = (
        abs(advances_ns[0] - advances_ns[1])
        < _TOLERANCE_NS + abs(advances_ns[0]) * _TOLERANCE_SHARE
    )
    for counter, own_advances_ns in zip(counters, advances_ns, strict=True):
        # Rows that span less than half a wrap may come in any order. In a longer flow, a large
        # move backwards may really be a move forwards, so it breaks the chain.
        if np.ptp(np.append(0, np.cumsum(own_advances_ns * is_chained))) >= counter.wrap_ns / 2:
            is_backward = own_advances_ns < -counter.wrap_ns / _DISORDER_PER_WRAP
            is_chained &= ~is_backward & (is_backward.mean() < _MOST_BACKWARD_SHARE)
    return is_chained


class _ChosenCandidates(NamedTuple):
    """The candidates chosen for each chain. `periods` and `starts` have a row for each end."""

    periods: Ints
    starts: Ints
    statuses: Statuses
    is_guessed: NDArray[np.bool_]
    disagreement_ns: Floats


def _choose_candidates(
    sender: _Candidates, receiver: _Candidates, wrap_ns: float
) -> _ChosenCandidates:
    """Choose a pair of candidates for each chain, or mark it out of range or ambiguous.

    A pair's cost is the length of the chain that the histories lack, plus twice the disagreement of
    the system clocks. The pairs that cost about as little as the cheapest are *rivals*, and the
    rival at which the clocks agree best is chosen. `wrap_ns` is the shorter of the two counters'
    wrap periods.
    """
    chains = np.arange(len(sender.period))

    def by_pair(values: NDArray[Any]) -> Floats:
        return values.reshape(len(chains), -1)

    disagreement_ns = by_pair(
        abs(sender.times_ns[:, :, None] - receiver.times_ns[:, None]).min(axis=3)
    )
    # Moving one end by a wrap may gain as much coverage as it loses agreement, so disagreement is
    # counted twice.
    uncovered_ns = by_pair(sender.uncovered_ns[:, :, None] + receiver.uncovered_ns[:, None])
    cost_ns = uncovered_ns + 2 * np.minimum(disagreement_ns, wrap_ns)
    best = cost_ns.argmin(axis=1)
    best_cost_ns = cost_ns[chains, best, None]
    best_disagreement_ns = disagreement_ns[chains, best, None]

    agreement_ns = _agreement_ns(wrap_ns)
    is_rival = cost_ns < best_cost_ns + agreement_ns + np.minimum(best_disagreement_ns, wrap_ns / 4)
    # If the clocks disagree even at the cheapest pair, they may be any distance apart. Every pair
    # that the histories cover as well is then a rival.
    is_covered_alike = uncovered_ns < uncovered_ns[chains, best, None] + agreement_ns
    is_rival |= is_covered_alike & (best_disagreement_ns > agreement_ns)
    rival_disagreement_ns = np.where(is_rival, disagreement_ns, math.inf)
    best = rival_disagreement_ns.argmin(axis=1)
    least_ns = rival_disagreement_ns[chains, best, None]
    is_ambiguous = (is_rival & (disagreement_ns <= least_ns * _CLEARLY_BETTER)).sum(axis=1) > 1
    # A pair that the histories cover less of may be the true one, if the clocks agree much better
    # there.
    agrees_better = disagreement_ns * _CLEARLY_BETTER < least_ns
    is_better = (cost_ns < best_cost_ns + 2 * wrap_ns) & agrees_better
    is_ambiguous |= is_better.any(axis=1)

    statuses = np.select(
        [np.isinf(best_cost_ns[:, 0]), is_ambiguous], [Status.OUT_OF_RANGE, Status.AMBIGUOUS], 0
    ).astype(np.uint8)
    i, j = np.divmod(best, receiver.period.shape[1])
    return _ChosenCandidates(
        np.array([sender.period[chains, i], receiver.period[chains, j]]),
        np.array([sender.start[chains, i], receiver.start[chains, j]]),
        statuses,
        (statuses == 0) & (is_rival.sum(axis=1) > 1),
        least_ns[:, 0],
    )


class Direction(NamedTuple):
    """All the messages from one clock to another.

    `sender` and `receiver` are the clocks that took the stamps, and `messages` counts all their
    rows. `flow` has the rows that could be converted, perhaps on other counters of the same two
    hosts.
    """

    sender: str
    receiver: str
    messages: int
    flow: CounterFlow


class FlowConverter:
    """Converts raw flows to flows on free counters.

    It records in `messages.statuses` why a row could not be converted. Every other row is marked
    `unaligned`, and stays so unless it later gets a delay or is dropped.
    """

    def __init__(self, clocks: FleetClocks, messages: Messages, findings: Findings) -> None:
        self._clocks, self._messages, self._findings = clocks, messages, findings
        self._counter_history = cache(lambda name: _CounterHistory(self._recorded(name)))
        self._handovers = cache(clocks.handovers)
        self._from_realtime = cache(lambda name: self._recorded(name).realtime.inverse())

    def directions(self, progress: Progress) -> list[Direction]:
        """Return a direction for each ordered pair of clocks that has messages, sorted by name."""
        by_clocks: dict[tuple[str, str], list[RawFlow]] = defaultdict(list)
        for raw in self._messages.flows:
            names = self._clocks.resolve(raw.sender), self._clocks.resolve(raw.receiver)
            by_clocks[names].append(raw)
        directions = []
        for names, raw_flows in progress(sorted(by_clocks.items()), "Converting stamps"):
            flow = concatenated([self._on_own_axes(raw, *names) for raw in raw_flows])
            flow = self._on_counters(flow, *map(self._clocks.counter_for, names))
            directions.append(Direction(*names, sum(len(raw.rows) for raw in raw_flows), flow))
        return self._pair_one_way_flows(directions)

    def _recorded(self, name: str) -> RecordedClock:
        """Return the axis of a clock that is known to have one."""
        clock = self._clocks.recorded(name)
        assert clock
        return clock

    def _on_own_axes(self, raw: RawFlow, sender: str, receiver: str) -> CounterFlow:
        """Return a raw flow on the axes of the clocks that took its stamps.

        Ticks are unwrapped. Nanoseconds are run backwards through the clock's history if it has
        one, and are otherwise already on the axis. The result is empty if a clock needs a history
        and has none.
        """
        statuses, ends = self._messages.statuses, [*map(self._clocks.recorded, (sender, receiver))]
        statuses[raw.rows] = Status.UNALIGNED
        slack_ns = STAMP_NOISE_NS + sum(clock.description.tick_ns for clock in ends if clock)
        stamps_ns = raw.sent.view(np.int64), raw.received.view(np.int64)
        slacks_ns, is_rough = (np.broadcast_to(each, len(raw.rows)) for each in (slack_ns, False))
        flow = CounterFlow(sender, receiver, raw.rows, *stamps_ns, slacks_ns, is_rough)
        if not all(ends):
            return flow.take(np.arange(0))
        is_valid = self._is_valid(raw.sent, sender) & self._is_valid(raw.received, receiver)
        statuses[raw.rows[~is_valid]] = Status.OUT_OF_RANGE
        flow = flow.where(is_valid)
        if self._clocks.kind is StampKind.TICKS:
            flow = self._unwrapped(flow) if len(flow.rows) else flow
            self._check_name(raw.sender, sender, flow.sent_ns)
            self._check_name(raw.receiver, receiver, flow.received_ns)
            return flow
        maps = [self._from_realtime(n) if self._clocks.has_history(n) else None for n in flow[:2]]
        return self._mapped(flow, *maps)

    def _check_name(self, label: str, name: str, axis_ns: Ints) -> None:
        """Raise `Unavailable` if a stamp is from a time when its label meant another device."""
        for handover in self._handovers(label):
            times_ns, _, is_known = self._recorded(name).realtime.at(axis_ns)
            if (is_known & (times_ns >= handover.since_ns) & (times_ns < handover.until_ns)).any():
                raise handover.error()

    def _is_valid(self, stamps: Stamps, name: str) -> NDArray[np.bool_]:
        """Return whether each stamp is one that a clock could give: not zero, and not too wide."""
        if self._clocks.kind is StampKind.TICKS:
            most = 2 ** self._recorded(name).description.stamp_bits - 1
        else:
            # Nanoseconds must lie on an axis, whose last value is one less than its end.
            most = AXIS_END_NS - 1
        return (stamps > 0) & (stamps <= np.uint64(most))

    def _unwrapped(self, flow: CounterFlow) -> CounterFlow:
        """Return a flow of raw counts on its clocks' axes, and warn of uncertain wraps."""
        stamps = flow.sent_ns.view(np.uint64), flow.received_ns.view(np.uint64)
        unwrapped = _unwrap(
            [self._counter_history(flow.sender), self._counter_history(flow.receiver)], stamps
        )
        between = f"{flow.sender} and {flow.receiver}"
        if unwrapped.is_guessed:
            self._findings.warn(
                "guessed",
                f"the stamps of {between} fit several wraps or boots, and were put where the "
                "system clocks agree best; to be sure, give --since and --until",
            )
        if unwrapped.disagreement_ns > _AGREEMENT_NS:
            apart = format_elapsed(int(unwrapped.disagreement_ns))
            self._findings.warn(
                "apart",
                f"by these histories, the system clocks of {between} were {apart} apart; if that "
                "is wrong, give histories that cover the time of the messages",
            )
        is_unwrapped = unwrapped.statuses == 0
        self._messages.statuses[flow.rows[~is_unwrapped]] = unwrapped.statuses[~is_unwrapped]
        flow = flow._replace(sent_ns=unwrapped.sent_ns, received_ns=unwrapped.received_ns)
        return self._spanning_carries(flow, *stamps).where(is_unwrapped)

    def _spanning_carries(self, flow: CounterFlow, *stamps: Stamps) -> CounterFlow:
        """Return a flow in which each stamp that may lack its carry lies between its two readings.

        `stamps` are the sender's and the receiver's raw counts. Half a carry is added to each such
        stamp, and to its message's slack.
        """
        for field, name, counts in zip(("sent_ns", "received_ns"), flow[:2], stamps, strict=True):
            description = self._recorded(name).description
            if description.may_lack_carry and (is_rough := counts % CARRY_COUNTS == 0).any():
                half_ns = is_rough * round(CARRY_COUNTS / 2 * NS_PER_MS / description.khz)
                flow = flow._replace(
                    **{field: getattr(flow, field) + half_ns},
                    slack_ns=flow.slack_ns + half_ns + is_rough,  # 1 ns is for the rounding
                    is_rough=flow.is_rough | is_rough,
                )
        return flow

    def _on_counters(self, flow: CounterFlow, sender: str, receiver: str) -> CounterFlow:
        """Return a flow converted to the axes of other clocks of the same two hosts."""
        pairs = (flow.sender, sender), (flow.receiver, receiver)
        maps = [
            self._clocks.map_between(a, b) if a != b and len(flow.rows) else None for a, b in pairs
        ]
        return self._mapped(flow, *maps)._replace(sender=sender, receiver=receiver)

    def _mapped(self, flow: CounterFlow, *maps: ClockMap | None) -> CounterFlow:
        """Return a flow with a map applied to each end. A map of None leaves that end unchanged.

        The maps' bounds are added to the slack, and rows that a map does not cover are
        `out_of_range`.
        """
        for field, clock_map in zip(("sent_ns", "received_ns"), maps, strict=True):
            if clock_map:
                value_ns, bound_ns, is_known = clock_map.at(getattr(flow, field))
                self._messages.statuses[flow.rows[~is_known]] = Status.OUT_OF_RANGE
                changes = {field: value_ns, "slack_ns": flow.slack_ns + bound_ns}
                flow = flow._replace(**changes).where(is_known)  # type: ignore[arg-type]
        return flow

    def _pair_one_way_flows(self, directions: list[Direction]) -> list[Direction]:
        """Return the directions, with one-way flows moved to where they have a reverse flow.

        A link needs messages both ways between the same two counters. If two hosts exchange
        messages but no pair of their counters does, as when a host sends by one clock and receives
        by another, their flows are moved to each host's main counter. A one-way flow within a host
        is put on the sender's counter.
        """
        host_of, flows = self._clocks.host_of, [d.flow for d in directions if len(d.flow.rows)]
        pairs, main_by_host = {flow[:2] for flow in flows}, main_counters(flows, self._clocks)
        host_pairs = {(host_of(a), host_of(b)) for a, b in pairs}
        linked = {(host_of(a), host_of(b)) for a, b in pairs if (b, a) in pairs}

        def with_reverse(flow: CounterFlow) -> CounterFlow:
            """Return a flow on the counters that give it a reverse flow, or else unchanged."""
            sender_host, receiver_host = host_of(flow.sender), host_of(flow.receiver)
            if not len(flow.rows) or (flow.receiver, flow.sender) in pairs:
                return flow
            if sender_host == receiver_host:
                return self._on_counters(flow, flow.sender, flow.sender)
            hosts = sender_host, receiver_host
            if hosts[::-1] in host_pairs and hosts not in linked:
                return self._on_counters(flow, *(main_by_host[host] for host in hosts))
            return flow

        return [direction._replace(flow=with_reverse(direction.flow)) for direction in directions]


def main_counters(flows: Sequence[CounterFlow], clocks: FleetClocks) -> dict[str, str]:
    """Return each host's main counter, which is the one that took the most stamps."""
    counts = Counter({name: sum(map(len, ns)) for name, ns in stamps_by_clock(flows).items()})
    return {clocks.host_of(name): name for name, _ in reversed(counts.most_common())}


def intra_host_flows(flows: Sequence[CounterFlow], clocks: FleetClocks) -> Iterator[CounterFlow]:
    """Yield synthetic flows that link each of a host's counters to its main counter.

    Two counters that have real messages both ways need none.
    """
    stamps_ns, main_by_host = stamps_by_clock(flows), main_counters(flows, clocks)
    pairs = {flow[:2] for flow in flows}
    for name in stamps_ns:
        main = main_by_host[clocks.host_of(name)]
        if name != main and not {(name, main), (main, name)} <= pairs:
            yield from _synthetic_flows(name, main, stamps_ns[name], clocks)
            yield from _synthetic_flows(main, name, stamps_ns[main], clocks)


def _synthetic_flows(
    name: str, other: str, stamps_ns: Sequence[Ints], clocks: FleetClocks
) -> Iterator[CounterFlow]:
    """Yield a synthetic flow each way between two counters, in the sessions of `stamps_ns`.

    The history gives the other counter's value at each instant, with a bound. A message that
    arrives at the top of that interval, and a reply that leaves at its bottom, impose exactly the
    same limits.
    """
    sessions_ns = zip(*session_ends(stamps_ns), strict=True)
    own_ns = np.concatenate(
        [np.arange(a, b + _SYNTHETIC_INTERVAL_NS, _SYNTHETIC_INTERVAL_NS) for a, b in sessions_ns]
    )
    other_ns, bound_ns, is_known = clocks.map_between(name, other).at(own_ns)
    # These messages are in no table, so their row numbers mean nothing.
    rows, slack_ns = np.zeros(len(own_ns), np.uint32), np.full(len(own_ns), STAMP_NOISE_NS)
    errors = slack_ns, np.zeros(len(own_ns), bool)
    if is_known.any():
        yield CounterFlow(name, other, rows, own_ns, other_ns + bound_ns, *errors).where(is_known)
        yield CounterFlow(other, name, rows, other_ns - bound_ns, own_ns, *errors).where(is_known)
