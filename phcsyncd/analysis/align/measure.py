"""Each message's one-way delay, and its interval."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from phcsyncd.analysis.align.assumptions import LONGEST_SILENCE_NS, RATE_ERROR
from phcsyncd.analysis.align.legs import Leg, Track
from phcsyncd.analysis.align.link import MOST_DROPPED, Fault, Link, longest_delays_ns
from phcsyncd.analysis.align.messages import Floats
from phcsyncd.analysis.align.pieces import NO_PIECES, Pieces
from phcsyncd.analysis.align.solution import Contradiction, Solution


class Measured(NamedTuple):
    """Some messages that have a delay, in the reference's nanoseconds."""

    leg: Leg
    delay_ns: Floats
    least_ns: Floats
    #: Negative for one that is impossible.
    most_ns: Floats
    #: How much longer it took than with no queue.
    queueing_ns: Floats
    #: Where its own link gave the delay.
    round_trip_ns: float | None = None


class Contradicted(NamedTuple):
    leg: Leg
    fault: Fault


class Meter:
    def __init__(self, solution: Solution, scales: Mapping[str, float]) -> None:
        """`scales` has the length of a counter's nanosecond, where a history tells it."""
        self._solution, self._scales = solution, scales
        self._scale = scales.get(solution.reference, 1.0)
        self._between: dict[frozenset[Track], list[Link | Contradiction]] = defaultdict(list)
        between: list[Link | Contradiction] = [*solution.links.by_messages]
        for each in between + solution.links.contradictions:
            self._between[frozenset([each.first, each.second])].append(each)
        self.pieces = cache(self._pieces)

    def measure(self, leg: Leg) -> Iterator[Measured | Contradicted]:
        """A message that is in neither has no delay."""
        for sender, receiver, rest in self._solution.links.tracks.parts(leg):
            if sender == receiver:
                yield from _unless_contradictory(self._on_one_counter(rest))
                continue
            for each in self._between.get(frozenset([sender, receiver]), ()):
                is_out = each.first == sender
                since_ns, until_ns = each.bounded_ns if isinstance(each, Link) else each.ends_ns
                ours_ns = rest.sent_ns if is_out else rest.received_ns
                is_its = (since_ns <= ours_ns) & (ours_ns <= until_ns)
                its, rest = rest.where(is_its), rest.where(~is_its)
                if isinstance(each, Contradiction):
                    yield Contradicted(its, each.fault)
                elif each in self._solution.corrections:
                    yield self._on_link(its, each, is_out)
            if len(rest.rows):
                yield from _unless_contradictory(self._through_others(rest))

    def _pieces(self, clock: str) -> Pieces:
        readings = self._solution.readings.get(clock)
        return readings.pieces() if readings else NO_PIECES

    def _on_link(self, leg: Leg, link: Link, is_out: bool) -> Measured:
        lags, scale = link.line.lags(leg, is_out), self._scale / self._solution.rates[link.second]
        own, other, sign = (link.out, link.back, 1) if is_out else (link.back, link.out, -1)
        offset_ns, half_trip_ns = link.curve.at(lags.at_s), link.curve.half_trip_ns
        queueing_ns = lags.lag_ns - sign * offset_ns - half_trip_ns
        if len((correction := self._solution.corrections[link]).at_s):
            offset_ns += np.interp(lags.at_s, *correction)
        return _measured(
            leg,
            (lags.lag_ns - sign * offset_ns) * scale,
            (lags.lag_ns - leg.slack_ns - own.at(lags.at_s)) * scale,
            longest_delays_ns(lags, leg, other) * scale,
        )._replace(queueing_ns=queueing_ns * scale, round_trip_ns=2 * half_trip_ns * scale)

    def _through_others(self, leg: Leg) -> Measured:
        sent = self.pieces(leg.sender).at(leg.sent_ns)
        received = self.pieces(leg.receiver).at(leg.received_ns)
        apart_ns = received.value_ns - sent.value_ns
        # Further apart, they are on two tracks of the reference.
        is_known = sent.is_known & received.is_known & (abs(apart_ns) < LONGEST_SILENCE_NS)
        delay_ns = apart_ns[is_known] * self._scale
        bound_ns = (sent.bound_ns + received.bound_ns + leg.slack_ns)[is_known] * self._scale
        return _measured(leg.where(is_known), delay_ns, delay_ns - bound_ns, delay_ns + bound_ns)

    def _on_one_counter(self, leg: Leg) -> Measured:
        scale = self._scales.get(leg.sender, 1.0)
        delay_ns, bound_ns = (leg.received_ns - leg.sent_ns) * scale, leg.slack_ns * scale
        return _measured(leg, delay_ns, delay_ns - bound_ns, delay_ns + bound_ns)


def _measured(leg: Leg, delay_ns: Floats, least_ns: Floats, most_ns: Floats) -> Measured:
    least_ns = np.floor(np.maximum(least_ns, 0) * (1 - RATE_ERROR))
    most_ns = np.where(most_ns < 0, -1, np.ceil(most_ns * (1 + RATE_ERROR)))
    delay_ns = np.minimum(np.maximum(np.rint(delay_ns), least_ns), most_ns)
    floor_ns = delay_ns.min(initial=np.inf, where=most_ns >= 0)
    return Measured(leg, delay_ns, least_ns, most_ns, delay_ns - floor_ns)


def _unless_contradictory(found: Measured) -> Iterator[Measured | Contradicted]:
    impossible = np.count_nonzero(found.most_ns < 0)
    if impossible > MOST_DROPPED:
        is_turned = 2 * impossible > len(found.most_ns)
        yield Contradicted(found.leg, Fault.TURNED if is_turned else Fault.IMPOSSIBLE)
    else:
        yield found
