"""What an alignment found, for each clock and each direction.

How far each host's clock was from the reference's.

Why a clock or a link has no time, and the cure.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phcsyncd.align.aligner import Aligned, Contradicted, Dropped, Measured, Sent
from phcsyncd.align.assumptions import STAMP_NOISE_NS, Progress
from phcsyncd.align.counters import Direction
from phcsyncd.align.link import Fault
from phcsyncd.align.messages import Delays, Ints, Statuses
from phcsyncd.answers import NO_TIME
from phcsyncd.columns import ASSUMED, DELAY_WORDS, IMPOSSIBLE
from phcsyncd.status import Status


class Offsets(NamedTuple):
    """Its system clock less the reference's. With no history, it is the stamps' own clock."""

    #: By the reference.
    at_ns: Ints
    offset_ns: Ints
    least_ns: Ints
    most_ns: Ints


def offsets_of(counter: str, aligned: Aligned) -> Offsets | None:
    solution = aligned.solution
    ours, theirs = map(aligned.clocks.recorded, (counter, solution.reference))
    if not (ours and theirs and (readings := solution.readings.get(counter))):
        return None
    own, reference = ours.realtime.at(readings.own_ns), theirs.realtime.at(readings.reference_ns)
    offset_ns = own.value_ns - reference.value_ns
    bound_ns = (own.bound_ns + reference.bound_ns) * (counter != solution.reference)
    least_ns = offset_ns - readings.below_ns - bound_ns
    most_ns = offset_ns + readings.above_ns + bound_ns
    is_known = own.is_known & reference.is_known
    columns = reference.value_ns, offset_ns, least_ns, most_ns
    return Offsets._make(column[is_known] for column in columns) if is_known.any() else None


_FAULTS = {
    Fault.IMPOSSIBLE: "too many messages would have arrived before they left; check that each "
    "stamp is its own clock's, and after a reset or a step give ticks with their --history",
    Fault.RATES: "its two counters run at very different rates, or one went back over the same "
    "values; for raw counts, or across a reset, give --stamps ticks and each host's --history",
    Fault.LOOP: "it lies on a loop of links that no offsets fit, so one of them is wrong; check "
    "that each name means one clock throughout",
}


def explain(fault: Fault, sent: Sent) -> str:
    return sent.hint if fault is Fault.TURNED else _FAULTS[fault]


class Reasons:
    def __init__(self, aligned: Aligned) -> None:
        self._aligned, host_of = aligned, aligned.clocks.host_of
        #: By host: whom it sent to and received from, in rows that have a place.
        self._sent_to: dict[str, set[str]] = defaultdict(set)
        self._heard: dict[str, set[str]] = defaultdict(set)
        self._placed: set[str] = set()
        for sender, receiver, _, leg in aligned.directions:
            if len(leg.rows):
                self._placed |= {sender, receiver}
                ends = host_of(sender), host_of(receiver)
                ours, theirs = ends[::-1] if aligned.sent is Sent.ACKED else ends
                self._sent_to[ours] |= {theirs} - {ours}
                self._heard[theirs] |= {ours} - {theirs}
        links = aligned.solution.links
        self._groups = {name: group for group in links.groups() for name in group}
        self._contradicted = {t.clock for c in links.contradictions for t in (c.first, c.second)}

    def of(self, name: str) -> str:
        """For a clock that has no time."""
        clocks, reference = self._aligned.clocks, self._aligned.solution.reference
        counter, host = self._aligned.counter_of(name), clocks.host_of(name)
        sent_to, heard, group = self._sent_to[host], self._heard[host], self._groups.get(counter)
        reasons = {
            "its history holds nothing from --since to --until": clocks.has_history(name)
            and not clocks.recorded(name),
            "no history has it; give its host's --history": not clocks.recorded(name),
            "none of its messages has two stamps that the histories can date; check the names, "
            "and give histories of that time": name not in self._placed,
            "it exchanged no message with another host": not (sent_to or heard),
            "it only sends, and an offset needs messages both ways": not heard,
            "it only receives, and an offset needs messages both ways": not sent_to,
            "no host both sends to it and receives from it": not sent_to & heard,
            "its links are contradictory": counter in self._contradicted and not group,
            "its messages never pass both ways at one time": not group,
            f"it is on an island: no chain of sound two-way links leads to {reference}; to align "
            "the island by itself, give --reference": reference not in (group or ()),
        }
        otherwise = f"its links and those that lead to {reference} never hold at one time"
        return next((reason for reason, holds in reasons.items() if holds), otherwise)


QUEUEING = {"p50": 0.5, "p99": 0.99, "max": 1.0}
_ROWS_AT_ONCE = 1 << 20
#: Only messages that met no queue show two clocks' rates. They should span this share of a run.
_LEAST_CLEAR_SHARE = 0.2


class ClockReport(NamedTuple):
    clock: str
    host: str
    #: The offset is at this time, the middle of those that were aligned.
    at_ns: int | None = None
    offset_ns: int | None = None
    least_ns: int | None = None
    most_ns: int | None = None
    aligned_ns: int = 0
    reason: str | None = None


class DirectionReport(NamedTuple):
    sender: str
    receiver: str
    messages: int
    #: How many have a delay, and how many were impossible.
    timed: int
    dropped: int
    least_round_trip_ns: int | None
    queueing_ns: dict[str, int] | None
    #: If so, the queue may have been in the other direction.
    queued_throughout: bool
    #: What is wrong, where some or all of it is contradictory.
    reason: str | None


class Report(NamedTuple):
    reference: str
    clocks: list[ClockReport]
    directions: list[DirectionReport]
    #: How many rows have each status.
    rows: dict[str, int]

    @property
    def has_reason(self) -> bool:
        return any(c.reason for c in self.clocks) or any(d.reason for d in self.directions)

    @property
    def is_whole(self) -> bool:
        """The first and the last few messages never have a delay, so they are no fault."""
        others = self.rows.keys() - {"unaligned"}
        return not self.has_reason and others in ({"settled"}, {"assumed"})

    def most_queued(self) -> list[DirectionReport]:
        tails_ns = [(d.queueing_ns["p99"], d) for d in self.directions if d.queueing_ns]
        return [direction for _, direction in sorted(tails_ns, key=lambda pair: -pair[0])]


def no_delays(statuses: Statuses) -> Delays:
    delay_ns, least_ns, most_ns = np.full((3, len(statuses)), NO_TIME)
    return Delays(delay_ns, least_ns, most_ns, statuses)


def survey(
    aligned: Aligned, statuses: Statuses, delays: Delays | None, progress: Progress
) -> Report:
    """It also fills in each row's status and its delay."""
    directions = [
        _direction_report(direction, aligned, statuses, delays)
        for direction in progress(aligned.directions, "Measuring delays")
    ]
    directions.sort(key=lambda d: (sorted([d.sender, d.receiver]), d.sender))
    reasons = Reasons(aligned)
    clocks = [_clock_report(name, aligned, reasons) for name in sorted({*aligned.names.values()})]
    counts: Counter[int] = Counter()
    for start in range(0, len(statuses), _ROWS_AT_ONCE):
        counts.update(dict(enumerate(np.bincount(statuses[start:][:_ROWS_AT_ONCE]).tolist())))
    rows = {DELAY_WORDS[status]: count for status, count in sorted(counts.items()) if count}
    return Report(aligned.solution.reference, clocks, directions, rows)


def _clock_report(name: str, aligned: Aligned, reasons: Reasons) -> ClockReport:
    host, counter = aligned.clocks.host_of(name), aligned.counter_of(name)
    if not (offsets := offsets_of(counter, aligned)):
        return ClockReport(name, host, reason=reasons.of(name))
    pieces = aligned.meter.pieces(counter)
    at_ns, offset_ns, least_ns, most_ns = (int(ns[len(ns) // 2]) for ns in offsets)
    aligned_ns = int((pieces.end_ns - pieces.start_ns).sum())
    return ClockReport(name, host, at_ns, offset_ns, least_ns, most_ns, aligned_ns)


def _direction_report(
    direction: Direction, aligned: Aligned, statuses: Statuses, delays: Delays | None
) -> DirectionReport:
    parts = list(aligned.meter.measure(direction.leg))
    measured = [part for part in parts if isinstance(part, Measured)]
    faults = [part.fault for part in parts if isinstance(part, Contradicted) and len(part.leg.rows)]
    dropped = [part.rows for part in parts if isinstance(part, Dropped)]
    for rows in dropped:
        statuses[rows] = IMPOSSIBLE
    for leg, delay_ns, least_ns, most_ns, *_ in measured:
        statuses[leg.rows] = ASSUMED if aligned.is_assumed else Status.SETTLED
        if delays:
            delays.delay_ns[leg.rows] = delay_ns
            delays.least_ns[leg.rows], delays.most_ns[leg.rows] = least_ns, most_ns
    trips_ns = [round(part.round_trip_ns) for part in measured if part.round_trip_ns is not None]
    return DirectionReport(
        direction.sender,
        direction.receiver,
        direction.messages,
        sum(len(part.leg.rows) for part in measured),
        sum(map(len, dropped)),
        min(trips_ns, default=None),
        _queueing(measured),
        any(map(_is_queued_throughout, measured)),
        explain(faults[0], aligned.sent) if faults else None,
    )


def _is_queued_throughout(part: Measured) -> bool:
    if part.round_trip_ns is None:
        return False
    clear_ns = part.leg.sent_ns[part.queueing_ns < max(part.round_trip_ns, STAMP_NOISE_NS)]
    clear_for_ns = np.ptp(clear_ns) if len(clear_ns) else 0
    return bool(clear_for_ns < _LEAST_CLEAR_SHARE * np.ptp(part.leg.sent_ns))


def _queueing(parts: Sequence[Measured]) -> dict[str, int] | None:
    queueing_ns = np.concatenate([[], *(part.queueing_ns for part in parts)])
    if not len(queueing_ns):
        return None
    ranks = [int(share * (len(queueing_ns) - 1)) for share in QUEUEING.values()]
    queueing_ns.partition(ranks)
    return {name: max(round(queueing_ns[at]), 0) for name, at in zip(QUEUEING, ranks, strict=True)}
