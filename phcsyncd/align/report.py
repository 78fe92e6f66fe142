"""Reports what an alignment found: in figures, in warnings and as a plot.

`build_report` measures every message, and summarises the result. Each clock gets its offset from
the reference, or else the reason that it has none and a hint. Each direction gets its least round
trip and its queueing delays. The fields of `ClockReport` and `DirectionReport` are the keys of
`align --json`.

`report_warnings` turns the report's problems into sentences, and `plot` draws the offsets and the
queueing over time. Nothing here prints.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from phcsyncd.align.aligner import FleetAlignment, SendPoint
from phcsyncd.align.clock_map import EMPTY_MAP, ClockMap
from phcsyncd.align.clocks import StampKind
from phcsyncd.align.counters import Direction
from phcsyncd.align.delays import ContradictoryRows, DroppedRows, MeasuredDelays
from phcsyncd.align.link import LinkFault
from phcsyncd.align.messages import (
    LONGEST_SILENCE_NS,
    STAMP_NOISE_NS,
    DelayColumns,
    Floats,
    Ints,
    Progress,
    Statuses,
)
from phcsyncd.answers import NO_TIME
from phcsyncd.columns import ASSUMED, DELAY_WORDS, IMPOSSIBLE
from phcsyncd.errors import format_names, printable
from phcsyncd.reports.figures import new_figure, save, show_dates, show_legend
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S

#: The quantiles of queueing delay that are reported, by name.
QUEUEING = {"p50": 0.5, "p99": 0.99, "max": 1.0}
#: Statuses are counted in blocks of this many, because `bincount` copies its input to 64-bit
#: integers.
_ROWS_AT_ONCE = 1 << 20
#: Only messages that met no queue show the relative rate of two clocks. If they span less than this
#: share of a direction's time, the direction is reported as queued throughout.
_LEAST_UNQUEUED_SHARE = 0.2

#: What each fault means and how to fix it. The hint for REVERSED depends on --sent.
_FAULT_HINTS = {
    LinkFault.IMPOSSIBLE: "too many messages would have arrived before they left; check that each "
    "stamp was taken by the clock that its row names. If a clock was reset or stepped, give raw "
    "ticks and each host's --history",
    LinkFault.RATES: "its two counters run at very different rates, or one went back over the same "
    "values; for raw counts, or across a reset, give --stamps ticks and each host's --history",
    LinkFault.LOOP: "it lies on a loop of links that no offsets fit, so one of them is wrong; "
    "check that each name means one clock throughout",
}
#: The warnings for rows whose stamps could not be put on a counter's axis, by status.
_UNCONVERTED_HINTS = {
    "out_of_range": "a stamp is zero, too wide, or from a time that its history does not hold or "
    "in which the system clock was stepped; check the names, and export the whole run",
    "ambiguous": "the stamps fit several wraps or boots; put the rows in order of time, and say "
    "when the messages were sent with --since and --until",
}
#: The only such cause for unsteered stamps, which need no history.
_UNSTEERED_HINT = "a stamp is zero, or 2^63 - 1 or more"

#: The most curves in each panel of the plot. The clocks with the widest intervals are drawn, and
#: the directions with the most queueing.
_MAX_CURVES = 8
#: Roughly the most points in a curve, and the fewest messages whose median makes a point of
#: queueing.
_POINTS, _MESSAGES_A_POINT = 1000, 5
#: The scale of queueing is linear up to this, and logarithmic above it.
_LINEAR_QUEUEING_US = 1


class _HostOffsets(NamedTuple):
    """A host's system clock minus the reference's at each knot, with the interval that holds it.

    For a clock with no history, the offset is that of the clock that took the stamps.
    """

    #: The reference's time at each knot.
    at_ns: Ints
    offset_ns: Ints
    least_ns: Ints
    most_ns: Ints


def _host_offsets(counter: str, alignment: FleetAlignment) -> _HostOffsets | None:
    """Return the offsets of a counter's host, or None if it was not aligned."""
    solution = alignment.solution
    own_clock, reference_clock = map(alignment.clocks.recorded, (counter, solution.reference))
    if not (own_clock and reference_clock and (readings := solution.readings.get(counter))):
        return None
    own = own_clock.realtime.at(readings.own_ns)
    reference = reference_clock.realtime.at(readings.reference_ns)
    offset_ns = own.value_ns - reference.value_ns
    bound_ns = (own.bound_ns + reference.bound_ns) * (counter != solution.reference)
    least_ns = offset_ns - readings.below_ns - bound_ns
    most_ns = offset_ns + readings.above_ns + bound_ns
    is_known = own.is_known & reference.is_known
    columns = reference.value_ns, offset_ns, least_ns, most_ns
    return _HostOffsets._make(column[is_known] for column in columns) if is_known.any() else None


class ClockReport(NamedTuple):
    """One clock's offset from the reference, or the reason that it has none."""

    clock: str
    host: str
    #: The reference's time at the middle aligned knot, which is when the offset and its interval
    #: apply.
    at_ns: int | None = None
    offset_ns: int | None = None
    least_ns: int | None = None
    most_ns: int | None = None
    #: The total time for which the clock is aligned.
    aligned_ns: int = 0
    reason: str | None = None


class DirectionReport(NamedTuple):
    """The counts and the delays of the messages from one clock to another."""

    sender: str
    receiver: str
    messages: int
    #: How many messages have a delay, and how many were dropped as impossible.
    timed: int
    dropped: int
    least_round_trip_ns: int | None
    queueing_ns: dict[str, int] | None
    #: Whether nearly all the messages met a queue. If so, the queue may really have been in the
    #: other direction.
    queued_throughout: bool
    #: The explanation, if some or all of the messages are contradictory.
    reason: str | None


class AlignmentReport(NamedTuple):
    """The summary of an alignment, by clock, by direction and by the status of the rows."""

    reference: str
    clocks: list[ClockReport]
    directions: list[DirectionReport]
    #: How many rows have each status.
    rows: dict[str, int]

    @property
    def has_failure(self) -> bool:
        """Whether some clock is unaligned, or some direction is contradictory."""
        return any(c.reason for c in self.clocks) or any(d.reason for d in self.directions)

    @property
    def is_complete(self) -> bool:
        """Whether every clock was aligned, some rows got a delay, and no row was faulty.

        The first and last few messages of a link never get a delay, so `unaligned` rows are not a
        fault.
        """
        others = self.rows.keys() - {"unaligned"}
        return not self.has_failure and others in ({"settled"}, {"assumed"})

    def most_queued(self) -> list[DirectionReport]:
        """Return the directions that have delays, by falling 99th percentile of queueing."""
        tails_ns = [(d.queueing_ns["p99"], d) for d in self.directions if d.queueing_ns]
        return [direction for _, direction in sorted(tails_ns, key=lambda pair: -pair[0])]


def empty_delays(statuses: Statuses) -> DelayColumns:
    """Return columns in which no row has a delay yet. They share the array of statuses."""
    delay_ns, least_ns, most_ns = np.full((3, len(statuses)), NO_TIME)
    return DelayColumns(delay_ns, least_ns, most_ns, statuses)


def build_report(
    alignment: FleetAlignment, statuses: Statuses, delays: DelayColumns | None, progress: Progress
) -> AlignmentReport:
    """Measure every message, and return the report.

    Each row's final status is written to `statuses`, and its delay to `delays` if that is given.
    """
    directions = [
        _direction_report(direction, alignment, statuses, delays)
        for direction in progress(alignment.directions, "Measuring delays")
    ]
    directions.sort(key=lambda d: (sorted([d.sender, d.receiver]), d.sender))
    reasons = _UnalignedReasons(alignment)
    clocks = [
        _clock_report(name, alignment, reasons) for name in sorted({*alignment.names.values()})
    ]
    counts: Counter[int] = Counter()
    for start in range(0, len(statuses), _ROWS_AT_ONCE):
        counts.update(dict(enumerate(np.bincount(statuses[start:][:_ROWS_AT_ONCE]).tolist())))
    rows = {DELAY_WORDS[status]: count for status, count in sorted(counts.items()) if count}
    return AlignmentReport(alignment.solution.reference, clocks, directions, rows)


def _explain_fault(fault: LinkFault, sent: SendPoint) -> str:
    """Return what a link's fault means, and how to fix it."""
    return sent.hint if fault is LinkFault.REVERSED else _FAULT_HINTS[fault]


class _UnalignedReasons:
    """Explains why a clock could not be aligned, from the traffic and the links of its host."""

    def __init__(self, alignment: FleetAlignment) -> None:
        self._alignment, host_of = alignment, alignment.clocks.host_of
        #: For each host, the other hosts that it sent to and received from. Only rows whose stamps
        #: could be converted are counted.
        self._sent_to: dict[str, set[str]] = defaultdict(set)
        self._received_from: dict[str, set[str]] = defaultdict(set)
        self._converted: set[str] = set()
        for sender, receiver, _, flow in alignment.directions:
            if len(flow.rows):
                self._converted |= {sender, receiver}
                ends = host_of(sender), host_of(receiver)
                from_host, to_host = ends[::-1] if alignment.sent is SendPoint.ACKED else ends
                self._sent_to[from_host] |= {to_host} - {from_host}
                self._received_from[to_host] |= {from_host} - {to_host}
        links = alignment.solution.links
        self._groups = {name: group for group in links.groups() for name in group}
        self._contradicted = {
            session.clock for each in links.contradictions for session in (each.first, each.second)
        }

    def explain(self, name: str) -> str:
        """Return the first reason that applies to an unaligned clock, with any hint."""
        clocks, reference = self._alignment.clocks, self._alignment.solution.reference
        counter, host = self._alignment.aligned_counter(name), clocks.host_of(name)
        sent_to, received_from = self._sent_to[host], self._received_from[host]
        group = self._groups.get(counter)
        reasons = {
            "its history holds nothing from --since to --until": clocks.has_history(name)
            and not clocks.recorded(name),
            "no history has it; give its host's --history": not clocks.recorded(name),
            "none of its messages has two stamps that the histories can date; check the names, "
            "and give histories of that time": name not in self._converted,
            "it exchanged no message with another host": not (sent_to or received_from),
            "it only sends, and an offset needs messages both ways": not received_from,
            "it only receives, and an offset needs messages both ways": not sent_to,
            "no host both sends to it and receives from it": not sent_to & received_from,
            "its links are contradictory": counter in self._contradicted and not group,
            "its messages never pass both ways at one time": not group,
            f"it is on an island: no chain of valid two-way links leads to {reference}; to align "
            "the island by itself, give --reference": reference not in (group or ()),
        }
        otherwise = f"its links and those that lead to {reference} never hold at one time"
        return next((reason for reason, holds in reasons.items() if holds), otherwise)


def _clock_report(name: str, alignment: FleetAlignment, reasons: _UnalignedReasons) -> ClockReport:
    """Return a clock's offset at its middle knot, or the reason that it has none."""
    host, counter = alignment.clocks.host_of(name), alignment.aligned_counter(name)
    if not (offsets := _host_offsets(counter, alignment)):
        return ClockReport(name, host, reason=reasons.explain(name))
    clock_map = alignment.estimator.map_to_reference(counter)
    at_ns, offset_ns, least_ns, most_ns = (int(ns[len(ns) // 2]) for ns in offsets)
    aligned_ns = int((clock_map.end_ns - clock_map.start_ns).sum())
    return ClockReport(name, host, at_ns, offset_ns, least_ns, most_ns, aligned_ns)


def _direction_report(
    direction: Direction, alignment: FleetAlignment, statuses: Statuses, delays: DelayColumns | None
) -> DirectionReport:
    """Measure one direction, write its rows' statuses and delays, and return its summary."""
    parts = list(alignment.estimator.measure(direction.flow))
    measured = [part for part in parts if isinstance(part, MeasuredDelays)]
    faults = [
        part.fault for part in parts if isinstance(part, ContradictoryRows) and len(part.flow.rows)
    ]
    dropped = [part.rows for part in parts if isinstance(part, DroppedRows)]
    for rows in dropped:
        statuses[rows] = IMPOSSIBLE
    # An interval on a steered clock assumes that the clock was not stepped or sharply steered.
    status = ASSUMED if alignment.has_steered_counter else Status.SETTLED
    for flow, delay_ns, least_ns, most_ns, *_ in measured:
        statuses[flow.rows] = status
        if delays:
            delays.delay_ns[flow.rows] = delay_ns
            delays.least_ns[flow.rows], delays.most_ns[flow.rows] = least_ns, most_ns
    trips_ns = [round(part.round_trip_ns) for part in measured if part.round_trip_ns is not None]
    return DirectionReport(
        sender=direction.sender,
        receiver=direction.receiver,
        messages=direction.messages,
        timed=sum(len(part.flow.rows) for part in measured),
        dropped=sum(map(len, dropped)),
        least_round_trip_ns=min(trips_ns, default=None),
        queueing_ns=_queueing_quantiles(measured),
        queued_throughout=any(map(_is_queued_throughout, measured)),
        reason=_explain_fault(faults[0], alignment.sent) if faults else None,
    )


def _is_queued_throughout(part: MeasuredDelays) -> bool:
    """Return whether the messages that queued for under a round trip span too little time."""
    if part.round_trip_ns is None:
        return False
    unqueued_ns = part.flow.sent_ns[part.queueing_ns < max(part.round_trip_ns, STAMP_NOISE_NS)]
    unqueued_span_ns = np.ptp(unqueued_ns) if len(unqueued_ns) else 0
    return bool(unqueued_span_ns < _LEAST_UNQUEUED_SHARE * np.ptp(part.flow.sent_ns))


def _queueing_quantiles(parts: Sequence[MeasuredDelays]) -> dict[str, int] | None:
    """Return the quantiles of queueing delay, or None if no message has a delay."""
    queueing_ns = np.concatenate([[], *(part.queueing_ns for part in parts)])
    if not len(queueing_ns):
        return None
    ranks = [int(share * (len(queueing_ns) - 1)) for share in QUEUEING.values()]
    queueing_ns.partition(ranks)
    return {name: max(round(queueing_ns[at]), 0) for name, at in zip(QUEUEING, ranks, strict=True)}


def report_warnings(report: AlignmentReport, kind: StampKind) -> Iterator[str]:
    """Yield a warning for each kind of problem in a report."""
    yield from _by_reason([(c.clock, c.reason) for c in report.clocks], "no time for")
    yield from _by_reason(
        [(direction_name(d), d.reason) for d in report.directions], "contradictory:"
    )
    if any(direction.reason for direction in report.directions):
        yield (
            "whatever made a link contradictory may also have put unseen errors in other "
            "links; find the cause before you rely on the rest"
        )
    if queued := [direction_name(d) for d in report.directions if d.queued_throughout]:
        yield (
            f"{format_names(queued)}: queued for nearly all of the run. A queue that grows "
            "steadily looks like a faster clock, so it may be in the other direction; log some "
            "quiet time too"
        )
    if not (report.has_failure or any(direction.timed for direction in report.directions)):
        yield (
            "no message got a delay, because that needs messages in both directions before and "
            "after it; log more messages"
        )
    if dropped := report.rows.get("impossible"):
        yield (
            f"dropped {dropped} of the messages, whose stamps say that they arrived before they "
            "left, or minutes after"
        )
    for word, advice in _UNCONVERTED_HINTS.items():
        if count := report.rows.get(word):
            yield f"{count} {word}: {_UNSTEERED_HINT if kind is StampKind.UNSTEERED else advice}"


def _by_reason(reasons: Sequence[tuple[str, str | None]], prefix: str) -> Iterator[str]:
    """Yield one warning for each distinct reason, which lists the names that share it."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons:
        if reason:
            names.setdefault(reason, []).append(name)
    return (f"{prefix} {format_names(group)}: {reason}" for reason, group in names.items())


def direction_name(direction: DirectionReport) -> str:
    """Return a direction's name for messages."""
    return printable(f"{direction.sender} to {direction.receiver}")


def plot(
    alignment: FleetAlignment, report: AlignmentReport, out: BinaryIO, image_format: str
) -> None:
    """Write an image with the hosts' offsets over time, above each direction's queueing delay."""
    figure = new_figure()
    offset_axes, queueing_axes = figure.subplots(2, sharex=True)
    is_dated = alignment.clocks.kind is not StampKind.UNSTEERED
    _draw_offsets(offset_axes, alignment, report, is_dated)
    directions = {direction[:2]: direction for direction in alignment.directions}
    reference = alignment.clocks.recorded(report.reference)
    to_time = reference.realtime if reference else EMPTY_MAP
    for each in report.most_queued()[:_MAX_CURVES] if reference else ():
        at_ns, queueing_ns = _queueing_over_time(directions[each[:2]], alignment, to_time)
        label = f" {printable(each.sender):.30} → {printable(each.receiver):.30}"
        queueing_axes.plot(*_with_breaks(at_ns, is_dated, queueing_ns), linewidth=1, label=label)
    queueing_axes.set_yscale("symlog", linthresh=_LINEAR_QUEUEING_US)
    queueing_axes.yaxis.set_major_formatter("{x:g}")
    queueing_axes.set(
        ylabel="median queueing (µs)", xlabel="the reference's counter (s)", ylim=(0, None)
    )
    if is_dated and queueing_axes.lines:
        show_dates(queueing_axes)
        queueing_axes.set_xlabel("the reference's system clock, in the UTC zone")
    for axes in (offset_axes, queueing_axes):
        if axes.lines:
            show_legend(axes)
    save(figure, out, image_format)


def _draw_offsets(
    axes: Any, alignment: FleetAlignment, report: AlignmentReport, is_dated: bool
) -> None:
    """Draw the offsets of the clocks with the widest intervals, each with its interval shaded.

    Free counters are far apart and keep diverging, so a straight line is subtracted from their
    offsets.
    """
    others = [clock for clock in report.clocks if clock.clock != report.reference]
    others.sort(key=lambda clock: (clock.least_ns or 0) - (clock.most_ns or 0))
    for name in sorted(clock.clock for clock in others[:_MAX_CURVES]):
        if not (offsets := _host_offsets(alignment.aligned_counter(name), alignment)):
            continue
        sampled = np.argsort(offsets.at_ns)[:: len(offsets.at_ns) // _POINTS + 1]
        at_ns, offset_ns, least_ns, most_ns = (column[sampled] for column in offsets)
        base_ns = np.zeros_like(offset_ns) if is_dated else _chord(at_ns, offset_ns)
        at, *curves = _with_breaks(
            at_ns, is_dated, *(ns - base_ns for ns in (offset_ns, least_ns, most_ns))
        )
        [line] = axes.plot(at, curves[0], linewidth=1, label=f" {printable(name):.40}")
        axes.fill_between(at, *curves[1:], color=line.get_color(), alpha=0.15, linewidth=0)
    what = "offset" if is_dated else "offset less a straight line"
    axes.set_ylabel(f"{what} (µs)")
    title = f"From {printable(report.reference):.60}, with the intervals"
    axes.set_title(title, parse_math=False, fontsize="medium")


def _chord(at_ns: Ints, offset_ns: Ints) -> Ints:
    """Return the straight line from the first offset to the last, at each of the times."""
    ends = [0, -1]
    rise_ns = np.interp(at_ns - at_ns[0], at_ns[ends] - at_ns[0], offset_ns[ends] - offset_ns[0])
    line_ns: Ints = offset_ns[0] + rise_ns.astype(np.int64)
    return line_ns


def _queueing_over_time(
    direction: Direction, alignment: FleetAlignment, to_time: ClockMap
) -> tuple[Ints, Floats]:
    """Return times, and the median queueing delay of a group of messages around each.

    `to_time` maps the reference's axis to the time that is plotted.
    """
    clock_map = alignment.estimator.map_to_reference(direction.flow.sender).then(to_time)
    times_ns, values_ns = [np.empty(0, np.int64)], [np.empty(0)]
    for part in alignment.estimator.measure(direction.flow):
        if isinstance(part, MeasuredDelays):
            at_ns, _, is_known = clock_map.at(part.flow.sent_ns)
            times_ns.append(at_ns[is_known])
            values_ns.append(part.queueing_ns[is_known])
    at_ns, queueing_ns = np.concatenate(times_ns), np.concatenate(values_ns)
    size = max(len(at_ns) // _POINTS, min(_MESSAGES_A_POINT, len(at_ns)), 1)
    groups = np.argsort(at_ns)[: len(at_ns) // size * size].reshape(-1, size)
    return at_ns[groups[:, size // 2]], np.maximum(np.median(queueing_ns[groups], axis=1), 0)


def _with_breaks(at_ns: Ints, is_dated: bool, *curves_ns: Ints | Floats) -> list[Any]:
    """Return the x values and then the curves in µs, with a NaN to break them at long silences."""
    intervals_ns = np.diff(at_ns)
    usual_ns = np.median(intervals_ns) if len(intervals_ns) else 0
    gaps = np.flatnonzero(intervals_ns > max(LONGEST_SILENCE_NS, 10 * usual_ns)) + 1
    at_ns = np.insert(at_ns, gaps, at_ns[gaps])
    x_values = at_ns.astype("datetime64[ns]") if is_dated else at_ns / NS_PER_S
    return [x_values, *(np.insert(ns / 1000, gaps, np.nan) for ns in curves_ns)]
