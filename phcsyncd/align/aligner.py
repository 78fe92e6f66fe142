"""From messages to an alignment: each stage in its turn.

Each message's one-way delay, and its interval.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.assumptions import FREE, LONGEST_SILENCE_NS, RATE_ERROR, STEERED, Progress
from phcsyncd.align.clocks import Clocks, Kind
from phcsyncd.align.counters import Counters, Direction, main_counters, within_hosts
from phcsyncd.align.link import MOST_DROPPED, Fault, Link, longest_delays_ns
from phcsyncd.align.messages import Floats, Leg, Messages, Rows, Track, stamps_by_clock
from phcsyncd.align.network import Contradiction, Links, Solution, find_links, solve
from phcsyncd.align.pieces import NO_PIECES, Pieces
from phcsyncd.convert.converter import Findings
from phcsyncd.errors import Error, format_names
from phcsyncd.stamps import PLAUSIBLE_DATES_NS
from phcsyncd.units import NS_PER_S

#: A message may be on its way for so long before a counter is reset.
_IN_FLIGHT_NS = NS_PER_S


class Measured(NamedTuple):
    """Some messages that have a delay, in the reference's nanoseconds."""

    leg: Leg
    delay_ns: Floats
    least_ns: Floats
    most_ns: Floats
    #: How much longer it took than with no queue.
    queueing_ns: Floats
    #: Where its own link gave the delay.
    round_trip_ns: float | None = None


class Dropped(NamedTuple):
    rows: Rows


class Contradicted(NamedTuple):
    leg: Leg
    fault: Fault


Part: TypeAlias = Measured | Dropped | Contradicted


class Meter:
    def __init__(self, solution: Solution, scales: Mapping[str, float]) -> None:
        """`scales` has the length of a counter's nanosecond, where a history tells it."""
        self._solution, self._scales = solution, scales
        self._scale = scales.get(solution.reference, 1.0)
        self._between: dict[frozenset[Track], list[Link | Contradiction]] = defaultdict(list)
        between: list[Link | Contradiction] = [*solution.links.by_messages]
        for each in between + solution.links.contradictions:
            self._between[frozenset([each.first, each.second])].append(each)
        #: By a track and another clock: when the two were linked, by the track's counter.
        self._linked_ns: dict[tuple[Track, str], list[tuple[int, int]]] = defaultdict(list)
        for link in solution.links.by_messages:
            self._linked_ns[link.first, link.second.clock].append(link.bounded_ns)
            self._linked_ns[link.second, link.first.clock].append(link.second_bounded_ns)
        self.pieces = cache(self._pieces)

    def measure(self, leg: Leg) -> Iterator[Part]:
        """A message that is in none of these is not covered."""
        for sender, receiver, rest in self._solution.links.tracks.parts(leg):
            if sender == receiver:
                yield from self._on_one_counter(rest)
                continue
            between = self._between.get(frozenset([sender, receiver]), ())
            if not between and (is_stray := self._is_stray(rest, sender, receiver)).any():
                yield Dropped(rest.rows[is_stray])
                rest = rest.take(~is_stray)
            for each in between:
                if isinstance(each, Link) and len(each.dropped):
                    is_dropped = np.isin(rest.rows, each.dropped)
                    yield Dropped(rest.rows[is_dropped])
                    rest = rest.take(~is_dropped)
                is_out = each.first == sender
                since_ns, until_ns = each.bounded_ns if isinstance(each, Link) else each.ends_ns
                ours_ns = rest.sent_ns if is_out else rest.received_ns
                is_its = (since_ns <= ours_ns) & (ours_ns <= until_ns)
                its, rest = rest.where(is_its), rest.where(~is_its)
                if isinstance(each, Contradiction):
                    yield Contradicted(its, each.fault)
                elif each in self._solution.corrections:
                    yield from self._on_link(its, each, is_out)
            if len(rest.rows):
                yield from self._through_others(rest)

    def _is_stray(self, leg: Leg, sender: Track, receiver: Track) -> NDArray[np.bool_]:
        """Whether one stamp is well within a link of these clocks, which the other is far from."""
        is_stray = np.zeros(len(leg.rows), bool)
        for ours, theirs, at_ns in (
            (sender, receiver, leg.sent_ns),
            (receiver, sender, leg.received_ns),
        ):
            for since_ns, until_ns in self._linked_ns.get((ours, theirs.clock), ()):
                is_stray |= (since_ns + _IN_FLIGHT_NS < at_ns) & (at_ns < until_ns - _IN_FLIGHT_NS)
        return is_stray

    def _pieces(self, clock: str) -> Pieces:
        readings = self._solution.readings.get(clock)
        return readings.pieces() if readings else NO_PIECES

    def _on_link(self, leg: Leg, link: Link, is_out: bool) -> Iterator[Part]:
        lags, scale = link.line.lags(leg, is_out), self._scale / self._solution.rates[link.second]
        own, other, sign = (link.out, link.back, 1) if is_out else (link.back, link.out, -1)
        offset_ns, half_trip_ns = link.curve.at(lags.at_s), link.curve.half_trip_ns
        queueing_ns = lags.lag_ns - sign * offset_ns - half_trip_ns
        if len((correction := self._solution.corrections[link]).at_s):
            offset_ns += np.interp(lags.at_s, *correction)
        return _checked(
            Measured(
                leg,
                (lags.lag_ns - sign * offset_ns) * scale,
                (lags.lag_ns - leg.slack_ns - own.at(lags.at_s)) * scale,
                longest_delays_ns(lags, leg, other) * scale,
                queueing_ns * scale,
                2 * half_trip_ns * scale,
            )
        )

    def _through_others(self, leg: Leg) -> Iterator[Part]:
        sent = self.pieces(leg.sender).at(leg.sent_ns)
        received = self.pieces(leg.receiver).at(leg.received_ns)
        apart_ns = received.value_ns - sent.value_ns
        # Further apart, they are on two tracks of the reference.
        is_known = sent.is_known & received.is_known & (abs(apart_ns) < LONGEST_SILENCE_NS)
        delay_ns = apart_ns[is_known] * self._scale
        bound_ns = (sent.bound_ns + received.bound_ns + leg.slack_ns)[is_known] * self._scale
        return _within(leg.where(is_known), delay_ns, bound_ns)

    def _on_one_counter(self, leg: Leg) -> Iterator[Part]:
        scale = self._scales.get(leg.sender, 1.0)
        delay_ns = (leg.received_ns - leg.sent_ns).astype(np.float64) * scale
        bound_ns = leg.slack_ns.astype(np.float64) * scale
        return _within(leg, delay_ns, bound_ns)


def _within(leg: Leg, delay_ns: Floats, bound_ns: Floats) -> Iterator[Part]:
    """With no link of their own, the fastest of these messages is taken to have met no queue."""
    most_ns = delay_ns + bound_ns
    impossible = np.count_nonzero(most_ns < 0)
    if impossible > MOST_DROPPED:
        yield Contradicted(leg, Fault.TURNED if 2 * impossible > len(most_ns) else Fault.IMPOSSIBLE)
        return
    queueing_ns = delay_ns - delay_ns.min(initial=np.inf, where=most_ns >= 0)
    yield from _checked(Measured(leg, delay_ns, delay_ns - bound_ns, most_ns, queueing_ns))


def _checked(found: Measured) -> Iterator[Part]:
    """No delay is negative, and each is in whole nanoseconds within its interval."""
    leg, delay_ns, least_ns, most_ns, queueing_ns, round_trip_ns = found
    if (is_impossible := most_ns < 0).any():
        yield Dropped(leg.rows[is_impossible])
        leg, columns = leg.take(~is_impossible), (delay_ns, least_ns, most_ns, queueing_ns)
        delay_ns, least_ns, most_ns, queueing_ns = (column[~is_impossible] for column in columns)
    least_ns = np.floor(np.maximum(least_ns, 0) * (1 - RATE_ERROR))
    most_ns = np.ceil(most_ns * (1 + RATE_ERROR))
    delay_ns = np.clip(np.rint(delay_ns), least_ns, most_ns)
    if len(leg.rows):
        yield Measured(leg, delay_ns, least_ns, most_ns, queueing_ns, round_trip_ns)


class Sent(enum.StrEnum):
    """When the sender took its stamp."""

    POSTED = "posted"
    WIRE = "wire"
    ACKED = "acked"

    @property
    def hint(self) -> str:
        """For messages that would fit if each had gone the other way."""
        if self is Sent.ACKED:
            return (
                "the senders' stamps come before the receivers', so they were not taken at the "
                "acknowledgement; the likely choice is --sent wire, or posted"
            )
        return (
            "the senders' stamps come after the receivers', as a reliable send's completion "
            "does; the likely choice is --sent acked"
        )


class Aligned(NamedTuple):
    clocks: Clocks
    sent: Sent
    #: With `acked`, these are the acknowledgements'.
    directions: list[Direction]
    solution: Solution
    meter: Meter
    #: The clock that each name in the messages means.
    names: dict[str, str]
    #: A steered clock had to serve as a counter.
    is_assumed: bool
    #: For each host, the counter that took the most stamps.
    mains: dict[str, str]

    def counter_of(self, name: str) -> str:
        """The one that was aligned in a clock's place."""
        counter = self.clocks.counter_for(name)
        if counter in self.solution.readings or not self.clocks.recorded(name):
            return counter
        return self.mains.get(self.clocks.host_of(name), counter)


def align(
    messages: Messages,
    clocks: Clocks,
    sent: Sent,
    reference: str | None,
    tally: Findings,
    progress: Progress,
) -> Aligned:
    """Every row of `messages.statuses` then says why it has no delay, should it get none."""
    labels = {label for flow in messages.flows for label in (flow.sender, flow.receiver)}
    names = {label: clocks.named(label) for label in sorted(labels)}
    _check_names(names, clocks, reference)
    directions = Counters(clocks, messages, tally).directions(progress)
    if sent is Sent.ACKED:
        directions = [Direction(b, a, count, leg.turned()) for a, b, count, leg in directions]
    legs = [direction.leg for direction in directions if len(direction.leg.rows)]
    counters = {name: its for name in stamps_by_clock(legs) if (its := clocks.recorded(name))}
    if steered := [name for name, counter in counters.items() if counter.about.is_phc]:
        tally.warn(
            "assumed",
            f"{steered[0]:.80} is steered, and no history gives a free counter of its host. So "
            "every interval is only assumed: a step or a hard slew can break it unseen; give "
            "each host's --history",
        )
    has_dates = any(int(leg.sent_ns[0]) in PLAUSIBLE_DATES_NS for leg in legs)
    if has_dates and clocks.kind is Kind.UNSTEERED:
        tally.warn(
            "dates",
            "these stamps look like dates; if they are a system clock's or a steered PHC's, give "
            "--stamps realtime, as these intervals hold only for free counters",
        )
    assumed = STEERED if steered else FREE
    links = find_links(legs, list(within_hosts(legs, clocks)), assumed, progress)
    _check_sent(links, sent)
    mains = main_counters(legs, clocks)
    chosen = _reference(reference, links, clocks, mains) or min(names.values())
    solution = solve(links, chosen, assumed, progress)
    meter = Meter(solution, {name: counter.scale for name, counter in counters.items()})
    return Aligned(clocks, sent, directions, solution, meter, names, bool(steered), mains)


def _check_names(names: dict[str, str], clocks: Clocks, reference: str | None) -> None:
    if clocks.kind is Kind.TICKS and not any(map(clocks.has_history, names.values())):
        raise Error(
            f"the messages name {min(names)!r:.80} and others that no history has; the histories' "
            f"clocks are {clocks.known()}; one that names no host needs --history HOST=PATH"
        )
    hosts = set(map(clocks.host_of, names.values()))
    if reference is not None and _host_meant(reference, clocks) not in hosts:
        raise Error(
            f"--reference {reference!r:.80} is in no message; choose from {format_names(sorted(hosts))}"
        )


def _host_meant(label: str, clocks: Clocks) -> str:
    return label if clocks.of_host(label) else clocks.host_of(clocks.named(label))


def _check_sent(links: Links, sent: Sent) -> None:
    count = len(links.by_messages) + len(links.contradictions)
    turned = sum(each.fault is Fault.TURNED for each in links.contradictions)
    if 2 * turned > count:
        raise Error(f"{turned} of {count} links contradict --sent {sent}: {sent.hint}")


def _reference(
    label: str | None, links: Links, clocks: Clocks, mains: dict[str, str]
) -> str | None:
    """A counter. By default it is of the first host, by name, in the largest group."""
    groups = sorted(
        links.groups(), key=lambda group: (-len({*map(clocks.host_of, group)}), min(group))
    )
    if label is None:
        return (
            mains[min(map(clocks.host_of, groups[0]))]
            if groups
            else min(mains.values(), default=None)
        )
    if clocks.of_host(label):
        return mains.get(label, clocks.of_host(label)[0])
    counter = clocks.counter_for(clocks.named(label))
    is_linked = any(counter in group for group in groups)
    return counter if is_linked else mains.get(clocks.host_of(counter), counter)
