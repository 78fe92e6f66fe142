"""What an alignment found, for each clock and each direction."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phcsyncd.analysis.align.aligner import Aligned
from phcsyncd.analysis.align.assumptions import STAMP_NOISE_NS
from phcsyncd.analysis.align.counters import Direction
from phcsyncd.analysis.align.measure import Contradicted, Dropped, Measured
from phcsyncd.analysis.align.messages import Delays, Statuses
from phcsyncd.analysis.align.offsets import offsets_of
from phcsyncd.analysis.align.progress import Progress
from phcsyncd.analysis.align.reasons import Reasons, explain
from phcsyncd.answers import NO_TIME
from phcsyncd.columns import ASSUMED, DELAY_WORDS, IMPOSSIBLE
from phcsyncd.status import Status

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
