"""Each message's one-way delay, and its interval."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phcsyncd.analysis.align.assumptions import LONGEST_SILENCE_NS, RATE_ERROR
from phcsyncd.analysis.align.legs import Leg, Track
from phcsyncd.analysis.align.link import MOST_DROPPED, Fault, Link, longest_delays_ns
from phcsyncd.analysis.align.messages import Floats, Rows
from phcsyncd.analysis.align.pieces import NO_PIECES, Pieces
from phcsyncd.analysis.align.solution import Contradiction, Solution
from phcsyncd.model.burst import NS_PER_S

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
