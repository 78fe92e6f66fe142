"""Computes each message's one-way delay, and an interval that contains the true delay.

There are three cases. A message within the span of its own link gets its interval from that link's
envelopes, which is the narrowest available. Its estimate also includes the network's correction.
Any other message between two aligned counters has both stamps converted to the reference's axis,
and its interval is the sum of their bounds. A message whose stamps are on one counter needs only a
subtraction.

Delays are computed on demand, one flow at a time, so that they are never all in memory unless
--delays asks for them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.clock_map import EMPTY_MAP, ClockMap
from phcsyncd.align.link import MOST_DROPPED, Link, LinkFault, longest_delays_ns
from phcsyncd.align.messages import LONGEST_SILENCE_NS, CounterFlow, CounterSession, Floats, Rows
from phcsyncd.align.network import Contradiction, NetworkSolution
from phcsyncd.units import NS_PER_S

#: The largest frequency error of a crystal. Intervals are widened by this share of the delay,
#: because the reference's own rate is not known.
_RATE_ERROR = 200e-6
#: A message may be in flight for this long when a counter is reset. So within this time of a link's
#: ends, its two stamps may rightly belong to sessions that have no link.
_IN_FLIGHT_NS = NS_PER_S


class MeasuredDelays(NamedTuple):
    """Some messages that have a delay, in the reference's nanoseconds."""

    flow: CounterFlow
    delay_ns: Floats
    least_ns: Floats
    most_ns: Floats
    #: How much longer each message took than one that met no queue.
    queueing_ns: Floats
    #: The link's least round trip, or None if the messages have no link of their own.
    round_trip_ns: float | None = None


class DroppedRows(NamedTuple):
    """Some rows that are impossible: they would have arrived before they left, or minutes after."""

    rows: Rows


class ContradictoryRows(NamedTuple):
    """Some messages that have no delay because their link is contradictory."""

    flow: CounterFlow
    fault: LinkFault


#: What was found for some of the messages of a flow.
DelayResult: TypeAlias = MeasuredDelays | DroppedRows | ContradictoryRows


class DelayEstimator:
    """Gives the delays of messages, from a solved network."""

    def __init__(self, solution: NetworkSolution, scales: Mapping[str, float]) -> None:
        """Index the links. `scales` has each counter's `RecordedClock.scale`."""
        self._solution, self._scales = solution, scales
        self._scale = scales.get(solution.reference, 1.0)
        self._between: dict[frozenset[CounterSession], list[Link | Contradiction]] = defaultdict(
            list
        )
        between: list[Link | Contradiction] = [*solution.links.by_messages]
        for each in between + solution.links.contradictions:
            self._between[frozenset([each.first, each.second])].append(each)
        #: For a session and another clock, the periods in which they were linked, on the session's
        #: axis.
        self._linked_ns: dict[tuple[CounterSession, str], list[tuple[int, int]]] = defaultdict(list)
        for link in solution.links.by_messages:
            self._linked_ns[link.first, link.second.clock].append(link.bounded_ns)
            self._linked_ns[link.second, link.first.clock].append(link.second_bounded_ns)
        #: Returns the map from a counter's axis to the reference's, given the counter's name.
        self.map_to_reference = cache(self._map_to_reference)

    def measure(self, flow: CounterFlow) -> Iterator[DelayResult]:
        """Yield what is found for a flow's messages. A message in no result stays `unaligned`."""
        for sender, receiver, rest in self._solution.links.sessions.split(flow):
            if sender == receiver:
                yield from self._on_one_counter(rest)
                continue
            between = self._between.get(frozenset([sender, receiver]), ())
            if not between and (is_outlier := self._is_outlier(rest, sender, receiver)).any():
                yield DroppedRows(rest.rows[is_outlier])
                rest = rest.take(~is_outlier)
            for link in between:
                if isinstance(link, Link) and len(link.dropped):
                    is_dropped = np.isin(rest.rows, link.dropped)
                    yield DroppedRows(rest.rows[is_dropped])
                    rest = rest.take(~is_dropped)
                is_forward = link.first == sender
                since_ns, until_ns = link.bounded_ns if isinstance(link, Link) else link.ends_ns
                first_ns = rest.sent_ns if is_forward else rest.received_ns
                is_within = (since_ns <= first_ns) & (first_ns <= until_ns)
                within, rest = rest.where(is_within), rest.where(~is_within)
                if isinstance(link, Contradiction):
                    yield ContradictoryRows(within, link.fault)
                elif link in self._solution.corrections:
                    yield from self._on_link(within, link, is_forward)
            if len(rest.rows):
                yield from self._through_network(rest)

    def _is_outlier(
        self, flow: CounterFlow, sender: CounterSession, receiver: CounterSession
    ) -> NDArray[np.bool_]:
        """Return which messages between two unlinked sessions must have a wrong stamp.

        One stamp of such a message lies well within a link between the same two clocks, while the
        other is in a session that is minutes away from that link.
        """
        is_outlier = np.zeros(len(flow.rows), bool)
        for own_session, other_session, at_ns in (
            (sender, receiver, flow.sent_ns),
            (receiver, sender, flow.received_ns),
        ):
            for since_ns, until_ns in self._linked_ns.get((own_session, other_session.clock), ()):
                low_ns, high_ns = since_ns + _IN_FLIGHT_NS, until_ns - _IN_FLIGHT_NS
                is_outlier |= (low_ns < at_ns) & (at_ns < high_ns)
        return is_outlier

    def _map_to_reference(self, clock: str) -> ClockMap:
        """Return the map from a counter's axis to the reference's. It is empty if unaligned."""
        readings = self._solution.readings.get(clock)
        return readings.clock_map() if readings else EMPTY_MAP

    def _on_link(self, flow: CounterFlow, link: Link, is_forward: bool) -> Iterator[DelayResult]:
        """Return the delays of messages that lie within the span of their own link."""
        apparent = link.line.apparent_delays(flow, is_forward)
        scale = self._scale / self._solution.rates[link.second]
        own, other, sign = (
            (link.forward, link.reverse, 1) if is_forward else (link.reverse, link.forward, -1)
        )
        offset_ns, half_trip_ns = link.curve.at(apparent.at_s), link.curve.half_trip_ns
        queueing_ns = apparent.delay_ns - sign * offset_ns - half_trip_ns
        if len((correction := self._solution.corrections[link]).at_s):
            offset_ns += np.interp(apparent.at_s, *correction)
        return _rounded(
            MeasuredDelays(
                flow,
                (apparent.delay_ns - sign * offset_ns) * scale,
                (apparent.delay_ns - flow.slack_ns - own.at(apparent.at_s)) * scale,
                longest_delays_ns(apparent, flow, other) * scale,
                queueing_ns * scale,
                2 * half_trip_ns * scale,
            )
        )

    def _through_network(self, flow: CounterFlow) -> Iterator[DelayResult]:
        """Return the delays of messages whose own link, if any, does not cover them."""
        sent = self.map_to_reference(flow.sender).at(flow.sent_ns)
        received = self.map_to_reference(flow.receiver).at(flow.received_ns)
        apart_ns = received.value_ns - sent.value_ns
        # Stamps that are further apart than this are in different sessions of the reference.
        is_known = sent.is_known & received.is_known & (abs(apart_ns) < LONGEST_SILENCE_NS)
        delay_ns = apart_ns[is_known] * self._scale
        bound_ns = (sent.bound_ns + received.bound_ns + flow.slack_ns)[is_known] * self._scale
        return _from_bounds(flow.where(is_known), delay_ns, bound_ns)

    def _on_one_counter(self, flow: CounterFlow) -> Iterator[DelayResult]:
        """Return the delays of messages whose two stamps are in the same session of one counter."""
        scale = self._scales.get(flow.sender, 1.0)
        delay_ns = (flow.received_ns - flow.sent_ns).astype(np.float64) * scale
        bound_ns = flow.slack_ns.astype(np.float64) * scale
        return _from_bounds(flow, delay_ns, bound_ns)


def _from_bounds(flow: CounterFlow, delay_ns: Floats, bound_ns: Floats) -> Iterator[DelayResult]:
    """Yield the results for messages with no link of their own, from their delays and bounds.

    There is no round trip to compare with, so the fastest message is taken to have met no queue.
    """
    most_ns = delay_ns + bound_ns
    impossible = np.count_nonzero(most_ns < 0)
    if impossible > MOST_DROPPED:
        fault = LinkFault.REVERSED if 2 * impossible > len(most_ns) else LinkFault.IMPOSSIBLE
        yield ContradictoryRows(flow, fault)
        return
    # A rough message may only seem to be the fastest, so it counts with its longest delay.
    fastest_ns = np.where(flow.is_rough, most_ns, delay_ns).min(initial=np.inf, where=most_ns >= 0)
    queueing_ns = delay_ns - fastest_ns
    yield from _rounded(MeasuredDelays(flow, delay_ns, delay_ns - bound_ns, most_ns, queueing_ns))


def _rounded(measured: MeasuredDelays) -> Iterator[DelayResult]:
    """Drop the impossible messages, and yield the rest in whole nanoseconds.

    Intervals are cut off at zero, widened by _RATE_ERROR and rounded outwards. Each estimate is
    then moved into its interval.
    """
    flow, delay_ns, least_ns, most_ns, queueing_ns, round_trip_ns = measured
    if (is_impossible := most_ns < 0).any():
        yield DroppedRows(flow.rows[is_impossible])
        flow, columns = flow.take(~is_impossible), (delay_ns, least_ns, most_ns, queueing_ns)
        delay_ns, least_ns, most_ns, queueing_ns = (column[~is_impossible] for column in columns)
    least_ns = np.floor(np.maximum(least_ns, 0) * (1 - _RATE_ERROR))
    most_ns = np.ceil(most_ns * (1 + _RATE_ERROR))
    delay_ns = np.clip(np.rint(delay_ns), least_ns, most_ns)
    if len(flow.rows):
        yield MeasuredDelays(flow, delay_ns, least_ns, most_ns, queueing_ns, round_trip_ns)
