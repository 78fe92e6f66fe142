"""Bounds and estimates the offset between two counters, from the messages that went both ways.

A link joins a *first* counter to a *second*. Its *forward* messages go from the first to the
second, and its *reverse* messages go back. A coarse straight line between the counters is
subtracted from all the stamps, so an offset here is the second counter's departure from that line.

The bound rests on the rule that no message arrives before it leaves. A message's apparent delay is
its true delay, which is not negative, plus the receiver's offset from the sender. So each apparent
delay is an upper limit on that offset. If the offset's second derivative is at most A in size, then
offset + A t^2 / 2 is convex. A convex curve that is below some points is also below every chord
between them, and so below their lower convex hull. That gives an `UpperEnvelope` for each
direction. The reverse envelope, negated, is a lower limit on the offset.

The estimate is one smooth curve. The least forward apparent delays lie a constant above it, and the
negated reverse ones lie as far below. The constant is half the least round trip. Either direction
can therefore determine the curve while the other is queued. The fit is by iteratively reweighted
least squares, in rounds that give a queued message less and less weight.

`fit_link` is the entry point. It drops a few impossible messages, and reports a `LinkFault` if no
offset fits the rest.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded
from scipy.optimize import isotonic_regression

from phcsyncd.align.messages import (
    CounterFlow,
    CounterSession,
    Floats,
    Ints,
    Rows,
    session_ends,
    session_numbers,
)
from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.units import NS_PER_S

#: A link may have MOST_DROPPED impossible messages in each ten minutes, if they are no more than a
#: tenth of their direction. With more, the link is contradictory.
MOST_DROPPED, _DROP_PERIOD_S, _MOST_DROPPED_SHARE = 10, 600, 0.1
#: A short link's bins are made narrower, so that it has at least this many.
_LEAST_BINS = 64
#: The coarse line is computed from about this many messages in each direction.
_SAMPLES = 256
#: If the coarse line's slope is wrong by more than this, it hides which message of a bin was the
#: fastest. The slope is then corrected and the link is fitted again, up to _MOST_FITS times in all.
_REFIT_SLOPE_PPB, _MOST_FITS = 1000, 3
#: Two counters whose rates differ by more than this ratio can't both be counting nanoseconds.
_MOST_RATIO = 1.25

#: The queueing delay at which `_unqueued_score` is a half: at the start of a fit, and in each
#: round.
_START_TOLERANCE_NS, _TOLERANCES_NS = 3200, (800, 400, 200, 100, 50, 50, 50, 50)
#: The initial weight of a message that is no vertex of an envelope, and the least weight of any
#: message.
_START_WEIGHT, _LEAST_WEIGHT = 1e-6, 1e-10
#: The first estimate of the round trip is this quantile of the gap between the two envelopes.
_UNQUEUED_SHARE = 0.1
#: The cap on the curvature penalty. A larger one makes the curve no straighter, and makes its
#: equations ill-conditioned.
_MOST_PENALTY = 1e3
#: A knot's support comes from the weights of the messages within this time of it.
_SUPPORT_S = 1.0
#: Every knot has some support, because the network takes a weight of zero to mean that there is no
#: bound.
_LEAST_SUPPORT = 1e-4


class DriftAssumptions(NamedTuple):
    """What is assumed about the clocks' drift, and the tuning of the estimate that suits it."""

    #: The fastest that the frequency difference of two clocks may change, in ppb a second. The
    #: bounds are valid if this holds, whatever the other fields are.
    drift_limit: float
    #: The width of a bin. In each direction, only the fastest message of each bin is used.
    bin_s: float
    #: The time between the knots of a link's curve, and between those of the network's solution.
    link_knot_s: float
    network_knot_s: float
    #: The weight of the penalty on a curve's squared curvature, in s^3.
    stiffness: float
    #: A fit is started from the envelopes for each of these drifts, in ppb a second.
    start_drifts: tuple[float, ...]


#: For free counters, each of which may drift as fast as the clock model allows.
FREE = DriftAssumptions(
    drift_limit=2 * DRIFT_LIMIT_PPB_PER_S,
    bin_s=0.25,
    link_knot_s=1.0,
    network_knot_s=0.5,
    stiffness=30.0,
    start_drifts=(25, 100, 400),
)
#: For steered clocks. A time daemon may change its clock's frequency as it likes, so this limit is
#: only what NTP usually keeps to.
STEERED = DriftAssumptions(
    drift_limit=20_000,
    bin_s=0.125,
    link_knot_s=0.25,
    network_knot_s=0.25,
    stiffness=0.01,
    start_drifts=(400, 1500, 6000),
)


class ApparentDelays(NamedTuple):
    """The apparent delays of messages in one direction, and their times by the first counter."""

    at_s: Floats
    delay_ns: Floats

    def take(self, indices: Ints) -> "ApparentDelays":
        return ApparentDelays(self.at_s[indices], self.delay_ns[indices])


def fastest_per_bin(apparent: ApparentDelays, bin_s: float) -> Ints:
    """Return the indices of the fastest message of each bin, and of the first and last messages.

    They are in order of time, and no two have the same time.
    """
    first, last = apparent.at_s.argmin(), apparent.at_s.argmax()
    bins = ((apparent.at_s - apparent.at_s[first]) / bin_s).astype(np.int64)
    least_ns = np.full(bins[last] + 1, np.inf)
    np.minimum.at(least_ns, bins, apparent.delay_ns)
    ties = np.flatnonzero(apparent.delay_ns == least_ns[bins])
    chosen = np.append(ties[np.unique(bins[ties], return_index=True)[1]], [first, last])
    distinct: Ints = chosen[np.unique(apparent.at_s[chosen], return_index=True)[1]]
    return distinct


class UpperEnvelope:
    """The largest offset, at each time, that one direction's apparent delays allow."""

    def __init__(self, apparent: ApparentDelays, drift_limit: float) -> None:
        """Build the envelope from apparent delays whose times strictly increase."""
        self._half_drift = drift_limit / 2
        convex_ns = apparent.delay_ns + self._half_drift * apparent.at_s**2
        intervals_s = np.diff(apparent.at_s)
        # The slopes of the lower hull are the isotonic regression of the slopes between the points:
        # the nearest sequence that never decreases.
        hull = isotonic_regression(np.diff(convex_ns) / intervals_s, weights=intervals_s)
        #: The indices of the apparent delays that are vertices of the hull.
        self.vertices: Ints = hull.blocks
        self._at_s, self._convex_ns = apparent.at_s[self.vertices], convex_ns[self.vertices]
        self.since_s, self.until_s = float(apparent.at_s[0]), float(apparent.at_s[-1])

    def at(self, at_s: Floats) -> Floats:
        """Return the envelope at some times. It is infinite outside the messages' span."""
        chord_ns: Floats = np.interp(at_s, self._at_s, self._convex_ns, left=np.inf, right=np.inf)
        return chord_ns - self._half_drift * at_s**2

    def vertices_around(self, at_s: float) -> Ints:
        """Return the indices of the vertices just before and after a time."""
        after = int(np.searchsorted(self._at_s, at_s))
        return self.vertices[max(after - 1, 0) : after + 1]


def _without_impossible(
    directions: list[ApparentDelays], drift_limit: float, most_dropped: int
) -> list[ApparentDelays] | None:
    """Return both directions without the messages that make their envelopes cross.

    The worst crossing is removed in each round, by dropping the message whose removal leaves the
    least overlap. Return None if more than `most_dropped` would have to go.
    """
    for _ in range(most_dropped + 1):
        envelopes, overlaps_ns = _overlaps(directions, drift_limit)
        direction = int(overlaps_ns[1].max() > overlaps_ns[0].max())
        worst = int(overlaps_ns[direction].argmax())
        if not overlaps_ns[direction][worst]:
            return directions
        # Either this message is wrong, or one of the two that define the other direction's envelope
        # at its time.
        neighbours = envelopes[1 - direction].vertices_around(directions[direction].at_s[worst])
        suspects = [(direction, worst), *((1 - direction, int(vertex)) for vertex in neighbours)]
        trials = [
            _without(directions, *each) for each in suspects if len(directions[each[0]].at_s) > 2
        ]
        if not trials:
            break
        directions = min(
            trials, key=lambda trial: sum(map(np.sum, _overlaps(trial, drift_limit)[1]))
        )
    return None


def _overlaps(
    directions: list[ApparentDelays], drift_limit: float
) -> tuple[list[UpperEnvelope], list[Floats]]:
    """Return each direction's envelope, and how far each message is below what the other allows."""
    envelopes = [UpperEnvelope(apparent, drift_limit) for apparent in directions]
    pairs = zip(directions, reversed(envelopes), strict=True)
    return envelopes, [
        np.maximum(-apparent.delay_ns - other.at(apparent.at_s), 0) for apparent, other in pairs
    ]


def _without(directions: list[ApparentDelays], direction: int, index: int) -> list[ApparentDelays]:
    """Return both directions, with one message of one of them removed."""
    fewer = ApparentDelays(*(np.delete(column, index) for column in directions[direction]))
    return [fewer if i == direction else apparent for i, apparent in enumerate(directions)]


class OffsetCurve(NamedTuple):
    """The estimated offset of a link, which is linear between evenly spaced knots."""

    knots_s: Floats
    offset_ns: Floats
    #: How well the messages determine each knot: near 0 if no unqueued message is close, and up to
    #: about 1.
    support: Floats
    #: Half the least round trip, which is taken as the delay of an unqueued message in either
    #: direction.
    half_trip_ns: float

    def at(self, at_s: Floats) -> Floats:
        return np.interp(at_s, self.knots_s, self.offset_ns)

    @property
    def slope_ppb(self) -> float:
        """The mean slope, from the first knot to the last."""
        return float(np.diff(self.offset_ns[[0, -1]])[0] / np.ptp(self.knots_s))


def _fit_curve(
    forward: ApparentDelays, reverse: ApparentDelays, assumptions: DriftAssumptions
) -> OffsetCurve:
    """Fit the curve from several starting points, and return the best fit.

    Starting from a low drift bridges long periods of queueing. Starting from a high drift follows
    an oscillator whose frequency wanders.
    """
    problem = _CurveFit(forward, reverse, assumptions)
    _, curve = min(map(problem.solve, assumptions.start_drifts), key=lambda solved: solved[0])
    return curve


class _CurveFit:
    """The penalised least-squares problem whose solution is a link's curve.

    The unknowns are the offsets at the knots. Each message touches two neighbouring knots, so the
    normal equations are banded, and are solved in linear time.
    """

    def __init__(
        self, forward: ApparentDelays, reverse: ApparentDelays, assumptions: DriftAssumptions
    ) -> None:
        self._forward, self._reverse = forward, reverse
        self._at_s = np.concatenate([forward.at_s, reverse.at_s])
        self._apparent_ns = np.concatenate([forward.delay_ns, reverse.delay_ns])
        self._directions = slice(len(forward.at_s)), slice(len(forward.at_s), None)
        self._sign = np.repeat([1.0, -1.0], [len(forward.at_s), len(reverse.at_s)])

        since_s, length_s = self._at_s.min(), np.ptp(self._at_s)
        intervals = max(math.ceil(length_s / assumptions.link_knot_s), 2)
        self._knots_s = np.linspace(since_s, since_s + length_s, intervals + 1)
        positions = (self._at_s - since_s) * (intervals / length_s)
        #: For each message, the knot before it, and its share of the way from there to the next.
        self._knot = np.minimum(positions.astype(np.int64), intervals - 1)
        self._share = positions - self._knot

        # The penalty is on squared second differences, which give a symmetric matrix of five bands.
        # The diagonal and the two bands below it are stored.
        penalties = np.full(
            intervals - 1, min(assumptions.stiffness * (intervals / length_s) ** 3, _MOST_PENALTY)
        )
        self._bands = np.array(
            [np.convolve(penalties, b) for b in ([1, 4, 1], [-2, -2, 0], [1, 0, 0])]
        )

    def solve(self, start_drift: float) -> tuple[float, OffsetCurve]:
        """Fit from one starting point. Return the weighted squared residual and the curve."""
        weight, half_trip_ns = self._start(start_drift)
        for tolerance_ns in _TOLERANCES_NS:
            offset_ns = self._smoothed(self._sign * (self._apparent_ns - half_trip_ns), weight)
            fitted_ns = offset_ns[self._knot] + self._share * np.diff(offset_ns)[self._knot]
            queueing_ns = self._apparent_ns - self._sign * fitted_ns - half_trip_ns
            score = _unqueued_score(queueing_ns, tolerance_ns)
            weight = np.maximum(score**2, _LEAST_WEIGHT)
            for direction in self._directions:
                half_trip_ns += (
                    weight[direction] @ queueing_ns[direction] / weight[direction].sum() / 2
                )
        # The curvature penalty is left out, because it would favour a smooth curve that misses the
        # messages.
        misfit = float(score @ queueing_ns**2)
        return misfit, OffsetCurve(self._knots_s, offset_ns, self._support(weight), half_trip_ns)

    def _start(self, drift: float) -> tuple[Floats, float]:
        """Return the initial weights and half round trip, from the envelopes for a given drift."""
        envelopes = UpperEnvelope(self._forward, drift), UpperEnvelope(self._reverse, drift)
        gaps_ns = envelopes[0].at(self._at_s) + envelopes[1].at(self._at_s)
        trip_ns = float(np.quantile(gaps_ns[np.isfinite(gaps_ns)], _UNQUEUED_SHARE))
        weight = np.full(len(self._at_s), _START_WEIGHT)
        for direction, envelope in zip(self._directions, envelopes, strict=True):
            # The first and last messages are always vertices, however long they queued.
            weight[direction][envelope.vertices[1:-1]] = 1
        # If the link begins or ends during queueing, the vertices near that end were queued too.
        # The gap between the envelopes is wide there, so it is used to reduce their weight.
        weight *= _unqueued_score(gaps_ns - trip_ns, _START_TOLERANCE_NS) ** 2
        return np.maximum(weight, _LEAST_WEIGHT), trip_ns / 2

    def _smoothed(self, value_ns: Floats, weight: Floats) -> Floats:
        """Return the offsets at the knots that best fit a weighted value for each message."""
        after = weight * self._share
        before = weight - after
        bands = self._bands.copy()
        bands[0] += self._onto_knots(before * (1 - self._share), after * self._share)
        bands[1] += np.bincount(self._knot, before * self._share, len(self._knots_s))
        sums = self._onto_knots(before * value_ns, after * value_ns)
        offset_ns: Floats = solveh_banded(bands, sums, lower=True, check_finite=False)
        return offset_ns

    def _onto_knots(self, before: Floats, after: Floats) -> Floats:
        """Sum, for each knot, what the messages contribute to the knots before and after them."""
        sums = np.zeros(len(self._knots_s))
        sums[:-1] = np.bincount(self._knot, before, len(sums) - 1)
        sums[1:] += np.bincount(self._knot, after, len(sums) - 1)
        return sums

    def _support(self, weight: Floats) -> Floats:
        """Return each knot's support, from the total weight of the messages near it."""
        order = np.argsort(self._at_s, kind="stable")
        at_s, total = self._at_s[order], np.cumsum(weight[order])
        near = np.interp(self._knots_s + _SUPPORT_S, at_s, total)
        near -= np.interp(self._knots_s - _SUPPORT_S, at_s, total, left=0)
        return near / (near + 1) + _LEAST_SUPPORT


def _unqueued_score(queueing_ns: Floats, tolerance_ns: float) -> Floats:
    """Return a score that is 1 for a message with no queueing, and falls towards 0 with more."""
    return 1 / (1 + (np.maximum(queueing_ns, 0) / tolerance_ns) ** 2)


class LinkFault(enum.Enum):
    """The reason that no offset fits the messages of a link."""

    #: Too many messages would have arrived before they left.
    IMPOSSIBLE = enum.auto()
    #: As IMPOSSIBLE, but the messages would fit if each had gone the other way.
    REVERSED = enum.auto()
    #: The two counters run at very different rates.
    RATES = enum.auto()
    #: The link fits by itself, but lies on a loop of links that no offsets fit.
    LOOP = enum.auto()


class Exchange(NamedTuple):
    """The messages in both directions between two counters' sessions, with no long silence."""

    first: CounterSession
    second: CounterSession
    forward: CounterFlow
    reverse: CounterFlow

    def reversed(self) -> "Exchange":
        """Return the exchange as it would be if every message had gone the other way."""
        return self._replace(forward=self.reverse.reversed(), reverse=self.forward.reversed())

    @property
    def ends_ns(self) -> tuple[int, int]:
        """The times of the first and the last message, on the first counter's axis."""
        stamps_ns = self.forward.sent_ns, self.reverse.received_ns
        return min(int(ns.min()) for ns in stamps_ns), max(int(ns.max()) for ns in stamps_ns)

    @property
    def overlap_s(self) -> float:
        """How long the two directions overlap in time. It is negative if they do not."""
        stamps_ns = self.forward.sent_ns, self.reverse.received_ns
        since_ns = max(int(ns.min()) for ns in stamps_ns)
        until_ns = min(int(ns.max()) for ns in stamps_ns)
        return (until_ns - since_ns) / NS_PER_S


def exchanges_between(
    first: CounterSession, second: CounterSession, forward: CounterFlow, reverse: CounterFlow
) -> Iterator[Exchange]:
    """Split the messages between two sessions at long silences, and yield the two-way parts.

    The counters' sessions may continue through such a silence, on their messages with other hosts.
    """
    starts_ns, _ = session_ends([forward.sent_ns, reverse.received_ns])
    reverse_parts = dict(reverse.split(session_numbers(reverse.received_ns, starts_ns)))
    for number, part in forward.split(session_numbers(forward.sent_ns, starts_ns)):
        if (
            number in reverse_parts
            and (exchange := Exchange(first, second, part, reverse_parts[number])).overlap_s > 0
        ):
            yield exchange


class CoarseLine(NamedTuple):
    """A straight line that gives the second counter roughly, from the first.

    It passes through (first_ns, second_ns) with the slope `ratio`. That point is subtracted in
    integers, so that what remains is small enough for floats. It is also the link's time 0.
    """

    first_ns: int
    second_ns: int
    ratio: float

    def apparent_delays(self, flow: CounterFlow, is_forward: bool) -> ApparentDelays:
        """Return a flow's apparent delays, with this line subtracted.

        In both directions the times are the first counter's, and the delays are in the second's
        nanoseconds.
        """
        stamps_ns = flow.sent_ns, flow.received_ns
        first_stamps_ns, second_stamps_ns = stamps_ns if is_forward else stamps_ns[::-1]
        since_ns = first_stamps_ns - self.first_ns
        ahead_ns = (second_stamps_ns - self.second_ns) - since_ns * self.ratio
        return ApparentDelays(since_ns / NS_PER_S, ahead_ns if is_forward else -ahead_ns)


@dataclass(frozen=True, eq=False)
class Link:
    """The bounds and the estimate of the offset between two counters, over one exchange."""

    first: CounterSession
    second: CounterSession
    line: CoarseLine
    #: The upper envelopes of the second counter's offset from the line, and of that offset negated.
    forward: UpperEnvelope
    reverse: UpperEnvelope
    curve: OffsetCurve
    #: The times of the first and the last message, on the first counter's axis.
    ends_ns: tuple[int, int]
    #: The rows that were dropped as impossible.
    dropped: Rows
    #: The weight of this link's estimate in the network, relative to other links'.
    weight: float = 1.0

    @property
    def since_s(self) -> float:
        """The link's time from which both directions bound the offset."""
        return max(self.forward.since_s, self.reverse.since_s)

    @property
    def until_s(self) -> float:
        """The link's time up to which both directions bound the offset."""
        return min(self.forward.until_s, self.reverse.until_s)

    @property
    def bounded_ns(self) -> tuple[int, int]:
        """`since_s` and `until_s` on the first counter's axis, rounded inwards."""
        since_ns, until_ns = math.ceil(self.since_s * NS_PER_S), math.floor(self.until_s * NS_PER_S)
        return self.line.first_ns + since_ns + 1, self.line.first_ns + until_ns - 1

    @property
    def second_bounded_ns(self) -> tuple[int, int]:
        """`since_s` and `until_s` on the second counter's axis, approximately."""
        start_ns, ns_per_s = self.line.second_ns, self.line.ratio * NS_PER_S
        return start_ns + int(self.since_s * ns_per_s), start_ns + int(self.until_s * ns_per_s)

    @property
    def ratio(self) -> float:
        """The second counter's rate over the first's, or 1 if the link is too short to tell.

        The rate is accepted if it moves the offset by more than two round trips over the link's
        length.
        """
        divergence_ns = abs(self.line.ratio - 1) * (self.until_s - self.since_s) * NS_PER_S
        return self.line.ratio if divergence_ns > 4 * abs(self.curve.half_trip_ns) else 1.0


def fit_link(exchange: Exchange, assumptions: DriftAssumptions) -> Link | LinkFault:
    """Return the link that an exchange gives, or the reason that its messages are contradictory."""
    line = _coarse_line(exchange)
    if not 1 / _MOST_RATIO < line.ratio < _MOST_RATIO:
        return LinkFault.RATES
    if link := _fit_with_refinement(exchange, line, assumptions):
        return link
    if _fit_with_refinement(exchange.reversed(), line, assumptions):
        return LinkFault.REVERSED
    return LinkFault.IMPOSSIBLE


def _coarse_line(exchange: Exchange) -> CoarseLine:
    """Return the coarse line. It uses medians, because some stamps are late and a few are wrong."""
    forward, reverse = _sampled(exchange.forward), _sampled(exchange.reverse)
    slopes = np.append(
        _slopes(forward.sent_ns, forward.received_ns), _slopes(reverse.received_ns, reverse.sent_ns)
    )
    ratio = float(np.median(slopes))
    # Over a few milliseconds, queueing affects the slopes more than the rates do. So a ratio that
    # is within the slopes' own scatter of 1 is taken as 1.
    if abs(ratio - 1) <= np.median(np.abs(slopes - ratio)):
        ratio = 1.0
    middle = len(forward.rows) // 2
    line = CoarseLine(int(forward.sent_ns[middle]), int(forward.received_ns[middle]), ratio)
    return line._replace(
        second_ns=line.second_ns
        + int(np.median(line.apparent_delays(forward, is_forward=True).delay_ns))
    )


def _sampled(flow: CounterFlow) -> CounterFlow:
    """Return evenly spaced rows of a flow, with those that have the earliest and latest stamps."""
    ends = [end(ns) for ns in (flow.sent_ns, flow.received_ns) for end in (np.argmin, np.argmax)]
    return flow.take(
        np.union1d(np.linspace(0, len(flow.rows) - 1, _SAMPLES).astype(np.int64), ends)
    )


def _slopes(first_ns: Ints, second_ns: Ints) -> Floats:
    """Return the slope from each message in the earlier half to its counterpart in the later."""
    order = np.unique(first_ns, return_index=True)[1]
    early, late = order[: len(order) // 2], order[-(len(order) // 2) :]
    return (second_ns[late] - second_ns[early]) / (first_ns[late] - first_ns[early])


def _fit_with_refinement(
    exchange: Exchange, line: CoarseLine, assumptions: DriftAssumptions
) -> Link | None:
    """Fit a link, and refit it while the curve shows that the coarse line's slope is far off."""
    for _ in range(_MOST_FITS):
        link = _fit_on_line(exchange, line, assumptions)
        if not link or abs(link.curve.slope_ppb) < _REFIT_SLOPE_PPB:
            break
        line = line._replace(ratio=line.ratio + link.curve.slope_ppb / NS_PER_S)
    return link


def _fit_on_line(
    exchange: Exchange, line: CoarseLine, assumptions: DriftAssumptions
) -> Link | None:
    """Fit a link relative to one coarse line, or return None if the messages are contradictory."""
    forward_delays = line.apparent_delays(exchange.forward, is_forward=True)
    reverse_delays = line.apparent_delays(exchange.reverse, is_forward=False)
    length_s = max(float(np.ptp(each.at_s)) for each in (forward_delays, reverse_delays))
    bin_s = min(assumptions.bin_s, length_s / _LEAST_BINS)
    forward = _DirectionSample(exchange.forward, forward_delays, bin_s)
    reverse = _DirectionSample(exchange.reverse, reverse_delays, bin_s)
    most_dropped = MOST_DROPPED * math.ceil(exchange.overlap_s / _DROP_PERIOD_S)
    kept = _without_impossible(
        [forward.with_slack(), reverse.with_slack()], assumptions.drift_limit, most_dropped
    )
    if not kept:
        return None
    envelopes = [UpperEnvelope(apparent, assumptions.drift_limit) for apparent in kept]
    dropped = forward.drop(kept[0], envelopes[1]), reverse.drop(kept[1], envelopes[0])
    is_mostly_valid = forward.is_mostly_valid and reverse.is_mostly_valid
    if sum(map(len, dropped)) > most_dropped or not is_mostly_valid:
        return None
    if max(each.since_s for each in envelopes) >= min(each.until_s for each in envelopes):
        return None
    curve = _fit_curve(forward.fastest(), reverse.fastest(), assumptions)
    # Between sparse messages the envelopes are so loose that even a negative round trip does not
    # make them cross, so the fitted round trip is checked too.
    if curve.half_trip_ns < -max(forward.most_slack_ns(), reverse.most_slack_ns()):
        return None
    ends = exchange.first, exchange.second
    return Link(
        *ends, line, envelopes[0], envelopes[1], curve, exchange.ends_ns, np.append(*dropped)
    )


class _DirectionSample:
    """One direction's messages during a fit, and the subset of them that the fit uses."""

    def __init__(self, flow: CounterFlow, apparent: ApparentDelays, bin_s: float) -> None:
        self._flow, self._apparent = flow, apparent
        if flow.is_rough.any():
            # A rough message only seems fast, so it competes with the longest delay that it allows.
            apparent = apparent._replace(delay_ns=apparent.delay_ns + flow.slack_ns * flow.is_rough)
        self._used = fastest_per_bin(apparent, bin_s)
        #: Whether at most _MOST_DROPPED_SHARE of the messages are impossible. `drop` sets it.
        self.is_mostly_valid = True

    def fastest(self) -> ApparentDelays:
        """Return the apparent delays for the estimate, with no rough ones unless all are."""
        is_rough = self._flow.is_rough[self._used]
        return self._apparent.take(self._used if is_rough.all() else self._used[~is_rough])

    def most_slack_ns(self) -> int:
        """Return the largest slack of the kind of message that `fastest` returns."""
        is_counted = ~self._flow.is_rough | self._flow.is_rough[self._used].all()
        return int(self._flow.slack_ns.max(initial=0, where=is_counted))

    def with_slack(self) -> ApparentDelays:
        """Return the apparent delays that are used with their slack added, for the bound."""
        at_s, delay_ns = self._apparent.take(self._used)
        return ApparentDelays(at_s, delay_ns + self._flow.slack_ns[self._used])

    def drop(self, kept: ApparentDelays, other: UpperEnvelope) -> Rows:
        """Stop using the messages that are not in `kept`, and return all the impossible rows.

        If any was dropped, every message is checked against `other`, the opposite direction's
        envelope, because a bin may hold several impossible messages.
        """
        if len(kept.at_s) == len(self._used):
            return self._flow.rows[:0]
        is_kept = np.isin(self._apparent.at_s[self._used], kept.at_s, assume_unique=True)
        is_impossible = longest_delays_ns(self._apparent, self._flow, other) < 0
        is_impossible[self._used[~is_kept]] = True
        self._used = self._used[is_kept]
        self.is_mostly_valid = bool(is_impossible.mean() <= _MOST_DROPPED_SHARE)
        return self._flow.rows[is_impossible]


def longest_delays_ns(apparent: ApparentDelays, flow: CounterFlow, other: UpperEnvelope) -> Floats:
    """Return the longest that each message's delay can be, given the opposite envelope."""
    return apparent.delay_ns + flow.slack_ns + other.at(apparent.at_s)
