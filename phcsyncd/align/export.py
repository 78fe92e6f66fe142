"""Builds the contents of an alignment file, which map every clock to the reference's time.

The solver aligns only the counters that stamped messages, and works on their axes. The file must
serve for any stamp of an aligned host, with no history beside it. So each of a host's other clocks,
and its system clock, is mapped through the host's history to an aligned counter. The maps are then
extended to the reference's system clock, and converted from axes back to the counters' own
positions.

`history/alignment_file.py` encodes the result.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from phcsyncd.align.aligner import FleetAlignment
from phcsyncd.align.clock_map import EMPTY_MAP, ClockMap
from phcsyncd.align.clocks import AxisEpoch, RecordedClock, StampKind, clock_without_history
from phcsyncd.align.messages import LONGEST_SILENCE_NS, Progress
from phcsyncd.align.report import AlignmentReport
from phcsyncd.history.alignment_file import (
    AlignedClock,
    AlignedStretch,
    AlignmentMetadata,
    EpochExtent,
)
from phcsyncd.history.names import SYSTEM_CLOCK
from phcsyncd.model.segment import MAX_SPAN, U64

#: The reason that is stored for a clock with no segments, on a host that was aligned.
_NO_HISTORY_THEN = "its history holds nothing of the time that was aligned; give one that does"


def metadata_of(alignment: FleetAlignment) -> AlignmentMetadata:
    """Return the file's metadata, with an alias for each label that is not a clock's full name."""
    clocks, aliases = alignment.clocks, {}
    for label, name in alignment.names.items():
        # In the file, a clock's own name always takes its raw stamps. A host's name takes the kind
        # of stamps that the table had, which may be system times.
        is_host = clocks.clocks_of(label) not in ([], [label])
        is_system_time = is_host and clocks.kind is StampKind.REALTIME
        if (target := f"{label}/{SYSTEM_CLOCK}" if is_system_time else name) != label:
            aliases[label] = target
    is_realtime = clocks.kind is not StampKind.UNSTEERED
    return AlignmentMetadata(
        alignment.solution.reference, is_realtime, alignment.has_steered_counter, aliases
    )


def aligned_clocks(
    alignment: FleetAlignment, report: AlignmentReport, progress: Progress
) -> Iterator[AlignedClock]:
    """Yield every clock of every host in the messages, one at a time to limit memory.

    A clock that was not aligned itself is mapped through the longest-aligned clock of its host.
    """
    clocks, reference = alignment.clocks, alignment.clocks.recorded(alignment.solution.reference)
    to_time = reference.realtime if reference else EMPTY_MAP
    hosts = {each.host: each for each in sorted(report.clocks, key=lambda each: each.aligned_ns)}
    for host, best in progress(sorted(hosts.items()), "Writing the alignment"):
        host_clocks = {
            name: clocks.recorded(name) for name in clocks.clocks_of(host) or [best.clock]
        }
        if clocks.clocks_of(host):
            host_clocks.setdefault(
                f"{host}/{SYSTEM_CLOCK}", clock_without_history(counts_time=True)
            )
        counter = alignment.aligned_counter(best.clock)
        main, to_reference = clocks.recorded(counter), alignment.estimator.map_to_reference(counter)
        for name, clock in host_clocks.items():
            clock_map = alignment.estimator.map_to_reference(name)
            if clock and main and clock_map.is_empty:
                clock_map = clock.realtime.onto(main.realtime).then(to_reference)
            stored = _stored_clock(
                name, clock or clock_without_history(counts_time=False), clock_map.then(to_time)
            )
            reason = "" if stored.stretches else best.reason or _NO_HISTORY_THEN
            yield stored._replace(reason=reason)


def _stored_clock(name: str, clock: RecordedClock, clock_map: ClockMap) -> AlignedClock:
    """Return a clock as the file stores it, given the map from its axis to the reference's time."""
    description, extents = clock.description, []
    stretches: list[AlignedStretch] = []
    for epoch in clock.epochs or _presumed_epochs(clock_map, description.khz):
        in_epoch = clock_map.take(
            slice(*np.searchsorted(clock_map.start_ns, [epoch.start_ns, epoch.end_ns]))
        )
        stretches += _stretches(epoch, in_epoch)
        time_ns = _rough_time_ns(epoch.start_ns, clock, clock_map)
        extents.append(EpochExtent(epoch.number, epoch.first, epoch.span, time_ns))
    widths = description.stamp_bits, description.wrap_bits
    return AlignedClock(
        name,
        description.khz,
        *widths,
        description.is_phc,
        description.tick_ns,
        stretches,
        extents,
        may_lack_carry=description.may_lack_carry,
    )


def _rough_time_ns(at_ns: int, clock: RecordedClock, clock_map: ClockMap) -> int:
    """Return the reference's approximate time at a point of a clock's axis, aligned or not.

    It is the clock's own system time, corrected by the offset at the last aligned segment before
    the point, or else at the first segment.
    """
    i = max(int(np.searchsorted(clock_map.start_ns, at_ns)) - 1, 0)
    own_ns, *then_ns = clock.realtime.at(np.append(at_ns, clock_map.start_ns[i : i + 1])).value_ns
    return int(own_ns + (clock_map.first_ns[i] - then_ns[0] if then_ns else 0))


def _presumed_epochs(clock_map: ClockMap, khz: int) -> Iterator[AxisEpoch]:
    """Yield epochs for a clock with no history, which may have been reset in any long silence."""
    cuts = np.flatnonzero(clock_map.start_ns[1:] - clock_map.end_ns[:-1] > LONGEST_SILENCE_NS) + 1
    edges = [] if clock_map.is_empty else [0, *cuts, len(clock_map.start_ns)]
    for number, (begin, end) in enumerate(pairwise(edges), 1):
        start_ns = int(clock_map.start_ns[begin])
        length_ns = int(clock_map.end_ns[end - 1]) - start_ns
        # One count of such a clock is 1 ns, so its positions are the points on its axis.
        yield AxisEpoch(number, khz, first=start_ns, start_ns=start_ns, span=length_ns)


def _stretches(epoch: AxisEpoch, clock_map: ClockMap) -> Iterator[AlignedStretch]:
    """Convert one epoch's map from the axis to positions, and yield it as adjoining segments.

    A stored segment starts and ends at a whole count, and its span must fit in 32 bits.
    """
    clock_map = clock_map.split(epoch.ns_of(MAX_SPAN) - epoch.start_ns)
    clock_map = clock_map.take(
        epoch.counts_of(clock_map.end_ns) > epoch.counts_of(clock_map.start_ns)
    )
    firsts, ends = epoch.counts_of(clock_map.start_ns), epoch.counts_of(clock_map.end_ns)
    columns = (
        ends - firsts,
        clock_map.first_ns + (epoch.ns_of(firsts) - clock_map.start_ns),
        clock_map.last_ns + (epoch.ns_of(ends) - clock_map.end_ns),
        clock_map.bound_ns,
        clock_map.statuses.astype(np.int64),
    )
    edges = [0, *np.flatnonzero(firsts[1:] != ends[:-1]) + 1, len(firsts)] if len(firsts) else []
    for begin, end in pairwise(edges):
        parts = (column[begin:end].data for column in columns)
        yield AlignedStretch(epoch.number, (epoch.first + int(firsts[begin])) & U64, *parts)
