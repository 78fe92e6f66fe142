"""Draws up what an alignment file holds: every clock of each host, on the reference's time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from phcsyncd.align.aligner import Aligned
from phcsyncd.align.assumptions import LONGEST_SILENCE_NS, Progress
from phcsyncd.align.clocks import Epoch, Kind, Recorded, as_given
from phcsyncd.align.pieces import NO_PIECES, Pieces
from phcsyncd.align.report import Report
from phcsyncd.history.alignment_file import AlignedClock, Extent, Heading, Stretch
from phcsyncd.history.names import SYSTEM_CLOCK
from phcsyncd.model.segment import MAX_SPAN, U64

_UNSEEN = "its history holds nothing of the time that was aligned; give one that does"


def heading_of(aligned: Aligned) -> Heading:
    clocks, aliases = aligned.clocks, {}
    for label, name in aligned.names.items():
        # Under its own name a clock takes ticks, but a host's takes what the messages had.
        is_time = clocks.kind is Kind.REALTIME and clocks.of_host(label) not in ([], [label])
        if (meant := f"{label}/{SYSTEM_CLOCK}" if is_time else name) != label:
            aliases[label] = meant
    is_realtime = clocks.kind is not Kind.UNSTEERED
    return Heading(aligned.solution.reference, is_realtime, aligned.is_assumed, aliases)


def aligned_clocks(aligned: Aligned, report: Report, progress: Progress) -> Iterator[AlignedClock]:
    clocks, reference = aligned.clocks, aligned.clocks.recorded(aligned.solution.reference)
    to_time = reference.realtime if reference else NO_PIECES
    hosts = {each.host: each for each in sorted(report.clocks, key=lambda each: each.aligned_ns)}
    for host, best in progress(sorted(hosts.items()), "Writing the alignment"):
        held = {name: clocks.recorded(name) for name in clocks.of_host(host) or [best.clock]}
        if clocks.of_host(host):
            held.setdefault(f"{host}/{SYSTEM_CLOCK}", as_given(counts_time=True))
        counter = aligned.counter_of(best.clock)
        main, to_reference = clocks.recorded(counter), aligned.meter.pieces(counter)
        for name, clock in held.items():
            pieces = aligned.meter.pieces(name)
            if clock and main and pieces.is_empty:
                pieces = clock.realtime.onto(main.realtime).then(to_reference)
            found = _aligned(name, clock or as_given(False), pieces.then(to_time))
            yield found if found.stretches else found._replace(reason=best.reason or _UNSEEN)


def _aligned(name: str, clock: Recorded, pieces: Pieces) -> AlignedClock:
    about, extents = clock.about, []
    stretches: list[Stretch] = []
    for epoch in clock.epochs or _epochs_of(pieces, about.khz):
        its = pieces.take(slice(*np.searchsorted(pieces.start_ns, [epoch.start_ns, epoch.end_ns])))
        stretches += _stretches(epoch, its)
        time_ns = _rough_time_ns(epoch.start_ns, clock, pieces)
        extents.append(Extent(epoch.number, epoch.first, epoch.span, time_ns))
    widths = about.stamp_bits, about.wrap_bits
    return AlignedClock(name, about.khz, *widths, about.is_phc, about.tick_ns, stretches, extents)


def _rough_time_ns(at_ns: int, clock: Recorded, pieces: Pieces) -> int:
    """By its own system clock, and the offset that this had when it was last or first aligned."""
    i = max(int(np.searchsorted(pieces.start_ns, at_ns)) - 1, 0)
    own_ns, *then_ns = clock.realtime.at(np.append(at_ns, pieces.start_ns[i : i + 1])).value_ns
    return int(own_ns + (pieces.first_ns[i] - then_ns[0] if then_ns else 0))


def _epochs_of(pieces: Pieces, khz: int) -> Iterator[Epoch]:
    """For stamps with no history, whose counter may have been reset in any long silence."""
    cuts = np.flatnonzero(pieces.start_ns[1:] - pieces.end_ns[:-1] > LONGEST_SILENCE_NS) + 1
    edges = [] if pieces.is_empty else [0, *cuts, len(pieces.start_ns)]
    for number, (begin, end) in enumerate(pairwise(edges), 1):
        start_ns = int(pieces.start_ns[begin])
        yield Epoch(number, khz, start_ns, start_ns, int(pieces.end_ns[end - 1]) - start_ns)


def _stretches(epoch: Epoch, pieces: Pieces) -> Iterator[Stretch]:
    """A segment starts and ends at a whole count, and its span has 32 bits."""
    pieces = pieces.split(epoch.ns_of(MAX_SPAN) - epoch.start_ns)
    pieces = pieces.take(epoch.counts_of(pieces.end_ns) > epoch.counts_of(pieces.start_ns))
    firsts, ends = epoch.counts_of(pieces.start_ns), epoch.counts_of(pieces.end_ns)
    columns = (
        ends - firsts,
        pieces.first_ns + (epoch.ns_of(firsts) - pieces.start_ns),
        pieces.last_ns + (epoch.ns_of(ends) - pieces.end_ns),
        pieces.bound_ns,
        pieces.statuses.astype(np.int64),
    )
    edges = [0, *np.flatnonzero(firsts[1:] != ends[:-1]) + 1, len(firsts)] if len(firsts) else []
    for begin, end in pairwise(edges):
        parts = (column[begin:end].data for column in columns)
        yield Stretch(epoch.number, (epoch.first + int(firsts[begin])) & U64, *parts)
