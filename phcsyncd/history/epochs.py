"""Groups a clock's runs into epochs, and works out what its counter may have shown unrecorded.

A counter wraps and restarts, so a stamp matches every time at which the counter showed that value.
If the records of one such time are missing, another time must not be accepted as the only match or
the nearest. The lookup therefore needs the unrecorded time as well as the recorded, in two forms:
holes and gaps.

A *loss* is what the files show: corrupt or missing records beside a run, with how far in time they
may have reached (`runs.Loss`). Losses are the evidence, and holes and gaps are worked out from them
and from the runs.

Holes lie within an epoch or adjoin it. They are the positions between its runs, and as many
positions beyond its ends as lost records could have covered. `epochs_of` finds them.

Gaps are the time before, between and after the epochs, any epochs that are known to be lost, and
the epochs that an export left out. `gaps_of` finds them. An export lists the epochs that it leaves
out in its notes, so that a part of a history refuses the same stamps as the whole.
"""

import bisect
import collections
import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from phcsyncd.history.records import LongSegment, cut, time_at
from phcsyncd.history.runs import NO_LOSS, Loss, LossKind, StoredRun, Warn, counts_ahead
from phcsyncd.model import gaps
from phcsyncd.model.gaps import CounterTraits, Gap, RunEnds, counts_between, counts_in
from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY, NS_PER_S

#: An epoch's line overlaps its neighbour's by at most a holdover, which is seldom longer than this.
_OVERLAP_NS = 60 * NS_PER_S


class StoredStretch:
    """An unbroken range of positions, covered by one run or by several that overlap.

    Runs overlap where the same segments are in several exports, or are held both thinned and in
    full.
    """

    def __init__(self, run: StoredRun) -> None:
        self.runs = [run]
        #: The run that ends at the highest position.
        self._furthest = run

    @property
    def first(self) -> Segment:
        return self.parts[0].first

    @property
    def last(self) -> Segment:
        """The last segment, taken from a run at full detail if one reaches the end."""
        if not self._furthest.is_thinned or len(self.runs) == 1:
            return self._furthest.last
        return max((run.last for run in self.parts), key=lambda s: counts_ahead(self.end, s.end))

    @property
    def end(self) -> int:
        return self._furthest.last.end

    @property
    def parts(self) -> list[StoredRun]:
        """The runs to read, in order. A thinned run is cut back where another has full detail."""
        return self.runs if len(self.runs) == 1 else self._parts

    @cached_property
    def _parts(self) -> list[StoredRun]:
        """The value of `parts` for several runs, cached because cutting a run reads its file."""
        detailed = [run for run in self.runs if not run.is_thinned]
        thinned = [p for run in self.runs if run.is_thinned for p in _outside(run, detailed)]
        start = self.runs[0].first.first
        return sorted(detailed + thinned, key=lambda run: counts_ahead(start, run.first.first))

    def try_add(self, run: StoredRun) -> bool:
        """Add a run that begins within this stretch, and return whether it was added.

        The run is refused if it disagrees with the stretch about a position where either one ends.
        """
        ours = self._furthest
        ends = [(ours, run.first), (ours, run.last), (run, ours.last)]
        if not all(agrees_with(holder, segment) for holder, segment in ends):
            return False
        self.runs.append(run)
        self.__dict__.pop("_parts", None)
        if counts_ahead(ours.last.end, run.last.end) > 0:
            self._furthest = run
        return True

    def segments(self, warn: Warn) -> Iterator[Segment]:
        """Yield each segment once, from whichever copy has it intact."""
        if len(self.runs) == 1:
            return self.runs[0].segments(warn)
        return self._merged(warn)

    def _merged(self, warn: Warn) -> Iterator[Segment]:
        """Merge the segments of overlapping runs by position, and drop the duplicates."""
        # The merge needs the first segment of every run. That segment is already in memory, so no
        # file is read until the merge reaches its run.
        copies = [itertools.chain([run.first], run.segments(warn)) for run in self.parts]
        start, end = self.first.first, self.first.first
        for segment in heapq.merge(*copies, key=lambda segment: counts_ahead(start, segment.first)):
            # Copies of a long segment may have been cut at different places.
            if (overlap := counts_ahead(segment.first, end)) < segment.span:
                yield cut(segment, overlap, segment.span) if overlap > 0 else segment
                end = segment.end


class Hole(NamedTuple):
    """Positions that the counter passed, or may have passed, for which there are no records."""

    #: A line that begins at the hole's first position, and gives a rough time.
    line: Segment
    span: int


@dataclass
class StoredEpoch:
    """The stretches that a history holds of one epoch, and what is lost at its two ends."""

    #: The stretches, in order of position.
    stretches: list[StoredStretch]
    #: The records that are missing before the first stretch, and after the last.
    before: Loss = NO_LOSS
    after: Loss = NO_LOSS
    #: How many positions those losses cover.
    lost_head_counts: int = 0
    lost_tail_counts: int = 0

    @property
    def runs(self) -> list[StoredRun]:
        return [run for stretch in self.stretches for run in stretch.runs]

    @property
    def first(self) -> Segment:
        return self.stretches[0].first

    @property
    def last(self) -> Segment:
        return self.stretches[-1].last

    @property
    def wrap_bits(self) -> int:
        return self.stretches[0].runs[0].description.wrap_bits

    def holes(self) -> list[Hole]:
        """Return the holes between the stretches, and those that the losses at the ends make."""
        ends = [stretch.last for stretch in self.stretches]
        spans = [
            counts_ahead(a.end, b.first.first)
            for a, b in zip(ends, self.stretches[1:], strict=False)
        ]
        holes = [
            Hole(_extrapolated(last, last.span), span)
            for last, span in zip(ends, [*spans, self.lost_tail_counts], strict=True)
            if span > 0
        ]
        if self.lost_head_counts > 0:
            holes.append(
                Hole(_extrapolated(self.first, -self.lost_head_counts), self.lost_head_counts)
            )
        return holes

    def lost_epoch_spans(self) -> Iterator[tuple[int, int]]:
        """Yield the spans of time beside this epoch in which whole epochs are lost."""
        if self.before.kind == LossKind.OTHER_EPOCHS:
            yield self.first.time_ns - self.before.reach_ns, self.first.time_ns
        if self.after.kind == LossKind.OTHER_EPOCHS:
            yield self.last.end_ns, self.last.end_ns + self.after.reach_ns

    def try_add(self, run: StoredRun) -> bool:
        """Add a run if it belongs to this epoch, and return whether it was added.

        Runs must be offered in order of their first positions.
        """
        stretch = self.stretches[-1]
        if counts_ahead(stretch.end, run.first.first) < 0:
            return stretch.try_add(run)
        # Each timeline counts its own epochs and wraps. A run from another belongs here only if it
        # continues the same line.
        is_other = stretch.runs[0].description.timeline != run.description.timeline
        if is_other and counts_between(stretch.last, run.first) is None:
            return False
        self.stretches.append(StoredStretch(run))
        return True


def epochs_of(runs: Iterable[StoredRun]) -> list[StoredEpoch]:
    """Group runs into epochs, oldest first, and work out what is lost at each epoch's ends.

    Each run has a `Loss` on either side, for the records that are missing there. Those are combined
    into the epoch's `before` and `after`, and then limited by the neighbouring epochs.
    """
    by_key = collections.defaultdict(list)
    for run in runs:
        by_key[run.description.identity, run.description.boot_id, run.first.epoch].append(run)
    epochs = [epoch for runs in by_key.values() for epoch in _split_into_epochs(runs)]
    epochs.sort(key=lambda epoch: epoch.first.time_ns)
    _share_losses(epochs)
    for epoch in epochs:
        _collect_losses(epoch)
    _limit_losses(epochs)
    return epochs


def _split_into_epochs(runs: Sequence[StoredRun]) -> list[StoredEpoch]:
    """Group runs that have the same identity, boot and epoch number into epochs.

    They form one epoch unless they contradict each other, as those of two daemons would.
    """
    epochs: list[StoredEpoch] = []
    for run in sorted(runs, key=lambda run: counts_ahead(runs[0].first.first, run.first.first)):
        if not any(epoch.try_add(run) for epoch in epochs):
            epochs.append(StoredEpoch([StoredStretch(run)]))
    return epochs


def agrees_with(run: StoredRun, segment: Segment) -> bool:
    """Return whether a segment is consistent with what a run holds at the same position.

    Segments at full detail must be equal. If either is thinned, the times must agree within the sum
    of the bounds. A position that the run does not hold is consistent.
    """
    is_outside = not 0 <= counts_ahead(run.first.first, segment.first) < run.span
    if is_outside or segment in (run.first, run.last):
        return True
    ours = run.segment_at(segment.first)
    if ours and (run.is_thinned or isinstance(segment, LongSegment)):
        apart_ns = time_at(ours, counts_ahead(ours.first, segment.first)) - segment.time_ns
        return abs(apart_ns) <= ours.bound_ns + segment.bound_ns
    return ours in (None, segment)


def _outside(run: StoredRun, others: Sequence[StoredRun]) -> Iterator[StoredRun]:
    """Yield the parts of a run that none of `others`, in order of position, covers."""
    start, end = run.first.first, run.last.end
    for other in others:
        if counts_ahead(other.first.first, end) > 0 and counts_ahead(start, other.last.end) > 0:
            if counts_ahead(start, other.first.first) > 0:
                yield from filter(None, [run.between(start, other.first.first)])
            start = other.last.end
    if start == run.first.first:
        yield run
    elif counts_ahead(start, end) > 0:
        yield from filter(None, [run.between(start, end)])


def _share_losses(epochs: Sequence[StoredEpoch]) -> None:
    """Extend each origin's losses to the epochs that begin or end within the lost time.

    An origin is a state directory or an export. If one origin has lost some time, and another holds
    only a part of that time, the rest is still lost.
    """
    origins = collections.defaultdict(list)
    for run in (run for epoch in epochs for run in epoch.runs):
        origins[run.origin].append(run)
    for runs in origins.values() if len(origins) > 1 else ():
        for since_ns, until_ns, kind in _lost_times(runs):
            for epoch in epochs:
                if since_ns < epoch.first.time_ns < until_ns:
                    epoch.before = epoch.before.joined(Loss(epoch.first.time_ns - since_ns, kind))
                if since_ns < epoch.last.end_ns < until_ns:
                    epoch.after = epoch.after.joined(Loss(until_ns - epoch.last.end_ns, kind))


def _lost_times(runs: list[StoredRun]) -> Iterator[tuple[int, int, LossKind]]:
    """Yield the start, end and kind of each loss of one origin, limited by adjacent runs."""
    runs.sort(key=lambda run: run.first.time_ns)
    for earlier, run, later in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        if run.before.reach_ns > 0:
            since_ns = run.first.time_ns - run.before.reach_ns
            since_ns = max(since_ns, earlier.last.end_ns) if earlier else since_ns
            yield since_ns, run.first.time_ns, run.before.kind
        if run.after.reach_ns > 0:
            until_ns = run.last.end_ns + run.after.reach_ns
            until_ns = min(until_ns, later.first.time_ns) if later else until_ns
            yield run.last.end_ns, until_ns, run.after.kind


def _collect_losses(epoch: StoredEpoch) -> None:
    """Set an epoch's losses from those of each origin's first and last run.

    A loss between two runs of the epoch needs no attention, because it is already a hole.
    """
    runs, since_ns, until_ns = epoch.runs, epoch.first.time_ns, epoch.last.end_ns
    # The daemon may have rewritten some lost segments further on in the file. So the first and last
    # runs are taken both by position and by their order in the files.
    orders = runs, sorted(runs, key=lambda run: (run.path, run.offset))
    for run in (run for order in orders for run in _last_of_each_origin(order[::-1])):
        if (reach_ns := run.before.reach_ns - (run.first.time_ns - since_ns)) >= 0:
            epoch.before = epoch.before.joined(Loss(reach_ns, run.before.kind))
    for run in (run for order in orders for run in _last_of_each_origin(order)):
        if (reach_ns := run.after.reach_ns - (until_ns - run.last.end_ns)) >= 0:
            epoch.after = epoch.after.joined(Loss(reach_ns, run.after.kind))
    epoch.lost_head_counts = counts_in(epoch.before.reach_ns, epoch.first)
    epoch.lost_tail_counts = counts_in(epoch.after.reach_ns, epoch.last)


def _last_of_each_origin(runs: Sequence[StoredRun]) -> Iterable[StoredRun]:
    return {run.origin: run for run in runs}.values()


def _limit_losses(epochs: Sequence[StoredEpoch]) -> None:
    """Limit each loss to the time up to the next epoch, and decide each `MAYBE_OTHER_RUNS`.

    Such a loss before an epoch held other epochs only if epoch numbers are missing there. Such a
    loss after an epoch is taken as that epoch's own segments.
    """
    starts_ns = [epoch.first.time_ns for epoch in epochs]
    for i, epoch in enumerate(epochs):
        if epoch.before.kind == LossKind.MAYBE_OTHER_RUNS:
            previous = epochs[i - 1].last.epoch if i else 1
            number = epoch.first.epoch
            has_no_missing_number = number in (1, previous) or (i > 0 and number == previous + 1)
            kind = LossKind.OWN_SEGMENTS if has_no_missing_number else LossKind.OTHER_EPOCHS
            epoch.before = epoch.before._replace(kind=kind)
        if epoch.after.kind == LossKind.MAYBE_OTHER_RUNS:
            epoch.after = epoch.after._replace(kind=LossKind.OWN_SEGMENTS)
        later = bisect.bisect_left(starts_ns, epoch.last.end_ns - _OVERLAP_NS, lo=i + 1)
        if later < len(epochs):
            _limit_between(epoch, epochs[later])


def _limit_between(a: StoredEpoch, b: StoredEpoch) -> None:
    """Limit the losses between two consecutive epochs to the time and counts between them."""
    apart_ns = max(b.first.time_ns - a.last.end_ns, 0)
    a.after = a.after._replace(reach_ns=min(a.after.reach_ns, apart_ns))
    b.before = b.before._replace(reach_ns=min(b.before.reach_ns, apart_ns))
    # If the counter kept running, a longer hole would only make the other epoch's stamps ambiguous.
    most = counts_between(a.last, b.first, min(a.wrap_bits, b.wrap_bits))
    if most is None:
        most = counts_in(apart_ns + _OVERLAP_NS, a.last)
    a.lost_tail_counts = min(a.lost_tail_counts, most)
    b.lost_head_counts = min(b.lost_head_counts, most)


def _extrapolated(segment: Segment, counts: int) -> Segment:
    """Return an empty segment on the same line, `counts` after the segment begins."""
    time_ns = segment.time_ns + (counts * segment.rate >> RATE_BITS)
    return segment._replace(first=(segment.first + counts) & U64, time_ns=time_ns, span=0)


#: A history that begins this soon after midnight presumably continues a day whose file is gone.
_AFTER_MIDNIGHT_NS = 5 * NS_PER_S
#: An epoch holds a large step of the system clock if the time between its ends differs from its
#: counts by more than this, plus a tenth of its length for slewing.
_LARGE_STEP_NS, _SLEW_PARTS = 60 * NS_PER_S, 10
#: An export lists at most this many epochs on each side of its span, and the newest. The numbers of
#: any others are then missing, so a reader assumes that they may have shown any stamp.
_MAX_NOTED_EPOCHS = 24

#: An epoch's boot ID and number.
_Key = tuple[str, int]


def gaps_of(epochs: Sequence[StoredEpoch], traits: CounterTraits) -> list[Gap]:
    """Return all the gaps in one device's history, other than the holes of its epochs."""
    found = [gaps.any_value(*span_ns) for epoch in epochs for span_ns in epoch.lost_epoch_spans()]
    periods: list[RunEnds] = []
    for held, ends in _held_and_known_ends(epochs):
        periods += _split_at_large_step(ends)
        found += _unexported_gaps(held, ends)
    periods.sort(key=lambda ends: ends.first.time_ns)
    numbers, before = {ends.first.epoch for ends in periods}, periods[0]
    is_cut = before.first.time_ns % NS_PER_DAY < _AFTER_MIDNIGHT_NS
    found += gaps.gaps_before_history(
        before.first, traits, is_cut, has_lost_epochs=1 not in numbers
    )
    for after in periods[1:]:
        has_lost_epochs = after.first.epoch > 1 and after.first.epoch - 1 not in numbers
        found += gaps.gaps_between(before, after, traits, has_lost_epochs)
        before = max(after, before, key=lambda ends: ends.last.end_ns)
    return found + gaps.gaps_after_history(before.last, traits)


def _split_at_large_step(ends: RunEnds) -> list[RunEnds]:
    """Return where an epoch lies in time: in two places if it holds a large step.

    One place is dated by the system clock before the step, and the other by the clock after it.
    """
    first, last = ends.first, ends.last
    length_ns = gaps.as_ns(counts_ahead(first.first, last.end), last)
    step_ns = last.end_ns - first.time_ns - length_ns
    if abs(step_ns) <= _LARGE_STEP_NS + length_ns // _SLEW_PARTS:
        return [ends]
    return [
        ends._replace(last=last._replace(time_ns=last.time_ns - step_ns)),
        ends._replace(first=first._replace(time_ns=first.time_ns + step_ns)),
    ]


def other_epochs_note(
    epochs: Sequence[StoredEpoch], exported: Iterable[tuple[Segment, Segment]]
) -> str:
    """Return the note that lists the epochs which an export does not hold from end to end.

    `exported` has the first and the last segment of each part that the export does hold.
    """
    firsts, lasts = map(set, zip(*exported, strict=True))
    since_ns = min(first.time_ns for first in firsts)
    lacking = [
        e for _, e in _held_and_known_ends(epochs) if e.first not in firsts or e.last not in lasts
    ]
    lacking.sort(key=lambda ends: ends.last.end_ns)
    earlier = [ends for ends in lacking if ends.first.time_ns < since_ns]
    later = [ends for ends in lacking if ends.first.time_ns >= since_ns]
    noted = [
        *earlier[-_MAX_NOTED_EPOCHS:],
        *later[:_MAX_NOTED_EPOCHS],
        *later[_MAX_NOTED_EPOCHS:][-1:],
    ]
    return ";".join(map(_format_note, noted))


def _held_and_known_ends(epochs: Sequence[StoredEpoch]) -> Iterator[tuple[RunEnds | None, RunEnds]]:
    """Yield, for each epoch, the ends of the part that is held and of all that is known of it.

    Exports' notes may extend an epoch, or list an epoch of which nothing is held. In that case the
    ends of the held part are None.
    """
    noted: dict[_Key, RunEnds] = {}
    for text in {run.notes.other_epochs for epoch in epochs for run in epoch.runs}:
        for ends in _parse_note(text):
            noted[_key(ends)] = _joined(ends, noted.get(_key(ends), ends))
    boots = [epoch.stretches[0].runs[0].description.boot_id for epoch in epochs]
    for i, epoch in enumerate(epochs):
        # Only a break within a boot can come at any time, and so needs the time of its first burst.
        lead_ns = _lead_ns(epoch) if i and boots[i - 1] == boots[i] else 0
        held = RunEnds(epoch.first, epoch.last, lead_ns, boots[i])
        yield held, _joined(held, noted.pop(_key(held), held))
    yield from ((None, ends) for ends in noted.values())


def _lead_ns(epoch: StoredEpoch) -> int:
    """Return how long an epoch was in holdover at its start, before its first burst."""
    if epoch.first.status != Status.HOLDOVER:
        return 0
    segments = epoch.stretches[0].segments(lambda _: None)
    lead = takewhile(lambda segment: segment.status == Status.HOLDOVER, segments)
    return sum(segment.end_ns - segment.time_ns for segment in lead)


def _key(ends: RunEnds) -> _Key:
    return ends.boot_id, ends.first.epoch


def _joined(a: RunEnds, b: RunEnds) -> RunEnds:
    """Return the ends that cover two known parts of one epoch."""
    head = b if counts_ahead(b.first.first, a.first.first) > 0 else a
    last = b.last if counts_ahead(a.last.end, b.last.end) > 0 else a.last
    return head._replace(last=last, lead_ns=max(a.lead_ns, b.lead_ns))


def _unexported_gaps(held: RunEnds | None, whole: RunEnds) -> list[Gap]:
    """Return gaps for the parts of an epoch that are known from a note but are not held."""
    if held is None:
        end = whole.last._replace(first=whole.last.end, time_ns=whole.last.end_ns)
        return gaps.on_one_line(whole.first, end, (end.first - whole.first.first) & U64)
    head = gaps.ran_up(held.first, counts_ahead(whole.first.first, held.first.first))
    tail = gaps.ran_on(held.last, counts_ahead(held.last.end, whole.last.end))
    return [gap for gap in (head, tail) if gap.span > 0]


def _format_note(ends: RunEnds) -> str:
    """Return one epoch's entry in the `other_epochs` note."""
    first, last = ends.first, ends.last
    numbers = first.epoch, first.first & U64, first.time_ns, last.end & U64, last.end_ns
    return ",".join(map(str, (*numbers, last.rate, last.status, ends.lead_ns, ends.boot_id)))


def _parse_note(text: str) -> Iterator[RunEnds]:
    """Yield the epochs in an `other_epochs` note, and skip any entry that is malformed."""
    for item in filter(None, text.split(";")):
        with contextlib.suppress(ValueError):
            *fields, boot_id = item.split(",", 8)
            epoch, first, first_ns, end, end_ns, rate, status, lead_ns = numbers = [
                *map(int, fields)
            ]
            if rate > 0 and lead_ns >= 0 and all(abs(number) <= U64 for number in numbers):
                line = Segment(
                    first,
                    first_ns,
                    rate,
                    bound_ns=0,
                    span=0,
                    epoch=epoch,
                    status=status,
                    synchronised=False,
                    tai_offset_s=0,
                    drift_ppb=0,
                )
                yield RunEnds(line, line._replace(first=end, time_ns=end_ns), lead_ns, boot_id)
