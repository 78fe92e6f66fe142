"""Finds the times that a clock's history does not hold, and what its counter may have shown then.

These are the rivals of any moment that it does hold: the time before, between and after its epochs,
and the epochs that an export left out. An export names those in its notes, so that a part of a
history refuses the same stamps as the whole.

Gathers one clock's runs into epochs, and works out where its counter went unrecorded.

A stamp fits every moment at which the counter showed it. If the records of one such moment are
lost, the others must not pass for the only one, or the nearest. So each epoch has holes: the
positions between its runs, and as many beyond its ends as the lost records could have covered.
Where a whole epoch is known to be lost, the counter may have shown anything: that is a blank.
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
from phcsyncd.history.stored_run import NO_LOSS, Complain, Loss, Lost, Run, ahead
from phcsyncd.model import gaps
from phcsyncd.model.gaps import Ends, Gap, Width, stamps_between, stamps_in
from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY

#: An epoch's line overlaps its neighbour's by at most a holdover, which is seldom longer than this.
_OVERLAP_NS = 60 * 10**9


class Stretch:
    """One run, or several that overlap, as copies in joined exports do."""

    def __init__(self, run: Run) -> None:
        self.runs = [run]
        self._furthest = run

    @property
    def first(self) -> Segment:
        return self.parts[0].first

    @property
    def last(self) -> Segment:
        if not self._furthest.is_thinned or len(self.runs) == 1:
            return self._furthest.last
        return max((run.last for run in self.parts), key=lambda s: ahead(self.end, s.end))

    @property
    def end(self) -> int:
        return self._furthest.last.end

    @property
    def parts(self) -> list[Run]:
        """The runs to read, in order. A thinned run is cut back where another has full detail."""
        return self.runs if len(self.runs) == 1 else self._parts

    @cached_property
    def _parts(self) -> list[Run]:
        detailed = [run for run in self.runs if not run.is_thinned]
        thinned = [p for run in self.runs if run.is_thinned for p in _outside(run, detailed)]
        start = self.runs[0].first.first
        return sorted(detailed + thinned, key=lambda run: ahead(start, run.first.first))

    def take(self, run: Run) -> bool:
        """Add a run that begins within it, unless they have different segments for a position."""
        ours = self._furthest
        ends = [(ours, run.first), (ours, run.last), (run, ours.last)]
        if not all(_admits(holder, segment) for holder, segment in ends):
            return False
        self.runs.append(run)
        self.__dict__.pop("_parts", None)
        if ahead(ours.last.end, run.last.end) > 0:
            self._furthest = run
        return True

    def segments(self, complain: Complain) -> Iterator[Segment]:
        """Each once, from whichever copy has it sound."""
        if len(self.runs) == 1:
            return self.runs[0].segments(complain)
        return self._merged(complain)

    def _merged(self, complain: Complain) -> Iterator[Segment]:
        # Each gives its known first segment first, so that none is read before its turn.
        copies = [itertools.chain([run.first], run.segments(complain)) for run in self.parts]
        start, end = self.first.first, self.first.first
        for segment in heapq.merge(*copies, key=lambda segment: ahead(start, segment.first)):
            # Copies of a long segment may have been cut at different places.
            if (given := ahead(segment.first, end)) < segment.span:
                yield cut(segment, given, segment.span) if given > 0 else segment
                end = segment.end


class Hole(NamedTuple):
    #: It begins at the hole's first position, and gives a rough time.
    line: Segment
    span: int


@dataclass
class Epoch:
    #: In the order of their positions.
    stretches: list[Stretch]
    before: Loss = NO_LOSS
    after: Loss = NO_LOSS
    #: How many positions those losses cover.
    lost_head: int = 0
    lost_tail: int = 0

    @property
    def runs(self) -> list[Run]:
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
        ends = [stretch.last for stretch in self.stretches]
        spans = [
            ahead(a.end, b.first.first) for a, b in zip(ends, self.stretches[1:], strict=False)
        ]
        holes = [
            Hole(_moved(last, last.span), span)
            for last, span in zip(ends, [*spans, self.lost_tail], strict=True)
            if span > 0
        ]
        if self.lost_head > 0:
            holes.append(Hole(_moved(self.first, -self.lost_head), self.lost_head))
        return holes

    def blanks(self) -> Iterator[tuple[int, int]]:
        if self.before.what == Lost.OTHER_EPOCHS:
            yield self.first.time_ns - self.before.reach_ns, self.first.time_ns
        if self.after.what == Lost.OTHER_EPOCHS:
            yield self.last.end_ns, self.last.end_ns + self.after.reach_ns

    def take(self, run: Run) -> bool:
        """Add a run that begins no earlier than those before it, if it belongs here."""
        stretch = self.stretches[-1]
        if ahead(stretch.end, run.first.first) < 0:
            return stretch.take(run)
        # Each name counts its own epochs and wraps, unless one took over the other's timeline.
        is_renamed = stretch.runs[0].description.clock != run.description.clock
        if is_renamed and stamps_between(stretch.last, run.first) is None:
            return False
        self.stretches.append(Stretch(run))
        return True


def epochs_of(runs: Iterable[Run]) -> list[Epoch]:
    """Oldest first, each with its losses."""
    alike = collections.defaultdict(list)
    for run in runs:
        alike[run.description.identity, run.description.boot_id, run.first.epoch].append(run)
    epochs = [epoch for runs in alike.values() for epoch in _gather(runs)]
    epochs.sort(key=lambda epoch: epoch.first.time_ns)
    _share_losses(epochs)
    for epoch in epochs:
        _take_losses(epoch)
    _limit_losses(epochs)
    return epochs


def _gather(runs: Sequence[Run]) -> list[Epoch]:
    """Runs with one epoch's number are of one epoch, unless they contradict each other."""
    epochs: list[Epoch] = []
    for run in sorted(runs, key=lambda run: ahead(runs[0].first.first, run.first.first)):
        if not any(epoch.take(run) for epoch in epochs):
            epochs.append(Epoch([Stretch(run)]))
    return epochs


def _admits(run: Run, segment: Segment) -> bool:
    is_outside = not 0 <= ahead(run.first.first, segment.first) < run.span
    if is_outside or segment in (run.first, run.last):
        return True
    ours = run.segment_at(segment.first)
    if ours and (run.is_thinned or isinstance(segment, LongSegment)):
        apart_ns = time_at(ours, ahead(ours.first, segment.first)) - segment.time_ns
        return abs(apart_ns) <= ours.bound_ns + segment.bound_ns
    return ours in (None, segment)


def _outside(run: Run, others: Sequence[Run]) -> Iterator[Run]:
    """Yield the parts of a run that none of the others covers. They are in order of position."""
    start, end = run.first.first, run.last.end
    for other in others:
        if ahead(other.first.first, end) > 0 and ahead(start, other.last.end) > 0:
            if ahead(start, other.first.first) > 0:
                yield from filter(None, [run.between(start, other.first.first)])
            start = other.last.end
    if start == run.first.first:
        yield run
    elif ahead(start, end) > 0:
        yield from filter(None, [run.between(start, end)])


def _share_losses(epochs: Sequence[Epoch]) -> None:
    """Where one export lost a time, what another holds of it may be only a part."""
    origins = collections.defaultdict(list)
    for run in (run for epoch in epochs for run in epoch.runs):
        origins[run.origin].append(run)
    for runs in origins.values() if len(origins) > 1 else ():
        for since_ns, until_ns, what in _lost_times(runs):
            for epoch in epochs:
                if since_ns < epoch.first.time_ns < until_ns:
                    epoch.before = epoch.before.joined(Loss(epoch.first.time_ns - since_ns, what))
                if since_ns < epoch.last.end_ns < until_ns:
                    epoch.after = epoch.after.joined(Loss(until_ns - epoch.last.end_ns, what))


def _lost_times(runs: list[Run]) -> Iterator[tuple[int, int, Lost]]:
    runs.sort(key=lambda run: run.first.time_ns)
    for earlier, run, later in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        if run.before.reach_ns > 0:
            since_ns = run.first.time_ns - run.before.reach_ns
            since_ns = max(since_ns, earlier.last.end_ns) if earlier else since_ns
            yield since_ns, run.first.time_ns, run.before.what
        if run.after.reach_ns > 0:
            until_ns = run.last.end_ns + run.after.reach_ns
            until_ns = min(until_ns, later.first.time_ns) if later else until_ns
            yield run.last.end_ns, until_ns, run.after.what


def _take_losses(epoch: Epoch) -> None:
    """A loss between two of its runs is a hole already. What counts is at each origin's ends."""
    runs, since_ns, until_ns = epoch.runs, epoch.first.time_ns, epoch.last.end_ns
    # The daemon may have written again, further on in a file, a part of what that lost.
    orders = runs, sorted(runs, key=lambda run: (run.path, run.offset))
    for run in (run for order in orders for run in _last_of_each_origin(order[::-1])):
        if (reach_ns := run.before.reach_ns - (run.first.time_ns - since_ns)) >= 0:
            epoch.before = epoch.before.joined(Loss(reach_ns, run.before.what))
    for run in (run for order in orders for run in _last_of_each_origin(order)):
        if (reach_ns := run.after.reach_ns - (until_ns - run.last.end_ns)) >= 0:
            epoch.after = epoch.after.joined(Loss(reach_ns, run.after.what))
    epoch.lost_head = stamps_in(epoch.before.reach_ns, epoch.first)
    epoch.lost_tail = stamps_in(epoch.after.reach_ns, epoch.last)


def _last_of_each_origin(runs: Sequence[Run]) -> Iterable[Run]:
    return {run.origin: run for run in runs}.values()


def _limit_losses(epochs: Sequence[Epoch]) -> None:
    """A loss ends at the neighbouring epoch, and held others only if their numbers are missing."""
    starts_ns = [epoch.first.time_ns for epoch in epochs]
    for i, epoch in enumerate(epochs):
        if epoch.before.what == Lost.MAYBE_OTHER_RUNS:
            last = epochs[i - 1].last.epoch if i else 1
            is_next = epoch.first.epoch in (1, last) or (i and epoch.first.epoch == last + 1)
            what = Lost.OWN_SEGMENTS if is_next else Lost.OTHER_EPOCHS
            epoch.before = epoch.before._replace(what=what)
        if epoch.after.what == Lost.MAYBE_OTHER_RUNS:
            epoch.after = epoch.after._replace(what=Lost.OWN_SEGMENTS)
        later = bisect.bisect_left(starts_ns, epoch.last.end_ns - _OVERLAP_NS, lo=i + 1)
        if later < len(epochs):
            _limit_between(epoch, epochs[later])


def _limit_between(a: Epoch, b: Epoch) -> None:
    apart_ns = max(b.first.time_ns - a.last.end_ns, 0)
    a.after = a.after._replace(reach_ns=min(a.after.reach_ns, apart_ns))
    b.before = b.before._replace(reach_ns=min(b.before.reach_ns, apart_ns))
    # If the counter ran on, a hole that reached further would only dispute the other's stamps.
    most = stamps_between(a.last, b.first, min(a.wrap_bits, b.wrap_bits))
    if most is None:
        most = stamps_in(apart_ns + _OVERLAP_NS, a.last)
    a.lost_tail, b.lost_head = min(a.lost_tail, most), min(b.lost_head, most)


def _moved(segment: Segment, stamps: int) -> Segment:
    time_ns = segment.time_ns + (stamps * segment.rate >> RATE_BITS)
    return segment._replace(first=(segment.first + stamps) & U64, time_ns=time_ns, span=0)


#: A day's file that begins this soon after midnight carries on from the day before.
_AFTER_MIDNIGHT_NS = 5 * 10**9
#: An epoch whose ends disagree with its counts by more than this, and a part of its length, holds
#: a step of the system clock.
_LARGE_STEP_NS, _SLEW_PARTS = 60 * 10**9, 10
#: An export names at most this many epochs on each side, and the newest. The numbers of any others
#: are then missing, which makes them rivals of every stamp.
_MOST_NAMED = 24

_Key = tuple[str, int]


def gaps_of(epochs: Sequence[Epoch], width: Width) -> list[Gap]:
    """Return all the gaps of one device, but for the holes within its epochs."""
    found = [gaps.any_value(*blank) for epoch in epochs for blank in epoch.blanks()]
    spans: list[Ends] = []
    for held, ends in _with_named(epochs):
        spans += _by_date(ends)
        found += _left_out(held, ends)
    spans.sort(key=lambda ends: ends.first.time_ns)
    numbers, before = {ends.first.epoch for ends in spans}, spans[0]
    is_cut = before.first.time_ns % NS_PER_DAY < _AFTER_MIDNIGHT_NS
    found += gaps.gaps_before_history(before.first, width, is_cut, 1 not in numbers)
    for after in spans[1:]:
        is_lost = after.first.epoch > 1 and after.first.epoch - 1 not in numbers
        found += gaps.gaps_between(before, after, width, is_lost)
        before = max(after, before, key=lambda ends: ends.last.end_ns)
    return found + gaps.gaps_after_history(before.last, width)


def _by_date(ends: Ends) -> list[Ends]:
    """Return where an epoch lies in time: in two places if the system clock was set during it."""
    first, last = ends.first, ends.last
    length_ns = gaps.as_ns(ahead(first.first, last.end), last)
    step_ns = last.end_ns - first.time_ns - length_ns
    if abs(step_ns) <= _LARGE_STEP_NS + length_ns // _SLEW_PARTS:
        return [ends]
    return [
        ends._replace(last=last._replace(time_ns=last.time_ns - step_ns)),
        ends._replace(first=first._replace(time_ns=first.time_ns + step_ns)),
    ]


def name_epochs(epochs: Sequence[Epoch], exported: Iterable[tuple[Segment, Segment]]) -> str:
    """Return the note that names the epochs which an export does not hold from end to end.

    `exported` has the first and the last segment of each piece that it does hold.
    """
    firsts, lasts = map(set, zip(*exported, strict=True))
    since_ns = min(first.time_ns for first in firsts)
    lacking = [e for _, e in _with_named(epochs) if e.first not in firsts or e.last not in lasts]
    lacking.sort(key=lambda ends: ends.last.end_ns)
    earlier = [ends for ends in lacking if ends.first.time_ns < since_ns]
    later = [ends for ends in lacking if ends.first.time_ns >= since_ns]
    named = [*earlier[-_MOST_NAMED:], *later[:_MOST_NAMED], *later[_MOST_NAMED:][-1:]]
    return ";".join(map(_as_text, named))


def _with_named(epochs: Sequence[Epoch]) -> Iterator[tuple[Ends | None, Ends]]:
    """For each epoch, yield the ends of what is held of it, if any, and of all that is known."""
    named: dict[_Key, Ends] = {}
    for text in {run.notes.other_epochs for epoch in epochs for run in epoch.runs}:
        for ends in _parse(text):
            named[_key(ends)] = _joined(ends, named.get(_key(ends), ends))
    boots = [epoch.stretches[0].runs[0].description.boot_id for epoch in epochs]
    for i, epoch in enumerate(epochs):
        # Only a break within a boot can come at any moment, and so needs its first burst's time.
        lead_ns = _lead_ns(epoch) if i and boots[i - 1] == boots[i] else 0
        held = Ends(epoch.first, epoch.last, lead_ns, boots[i])
        yield held, _joined(held, named.pop(_key(held), held))
    yield from ((None, ends) for ends in named.values())


def _lead_ns(epoch: Epoch) -> int:
    if epoch.first.status != Status.HOLDOVER:
        return 0
    segments = epoch.stretches[0].segments(lambda _: None)
    lead = takewhile(lambda segment: segment.status == Status.HOLDOVER, segments)
    return sum(segment.end_ns - segment.time_ns for segment in lead)


def _key(ends: Ends) -> _Key:
    return ends.boot_id, ends.first.epoch


def _joined(a: Ends, b: Ends) -> Ends:
    head = b if ahead(b.first.first, a.first.first) > 0 else a
    last = b.last if ahead(a.last.end, b.last.end) > 0 else a.last
    return head._replace(last=last, lead_ns=max(a.lead_ns, b.lead_ns))


def _left_out(held: Ends | None, whole: Ends) -> list[Gap]:
    if held is None:
        end = whole.last._replace(first=whole.last.end, time_ns=whole.last.end_ns)
        return gaps.on_one_line(whole.first, end, (end.first - whole.first.first) & U64)
    head = gaps.ran_up(held.first, ahead(whole.first.first, held.first.first))
    tail = gaps.ran_on(held.last, ahead(held.last.end, whole.last.end))
    return [gap for gap in (head, tail) if gap.span > 0]


def _as_text(ends: Ends) -> str:
    first, last = ends.first, ends.last
    numbers = first.epoch, first.first & U64, first.time_ns, last.end & U64, last.end_ns
    return ",".join(map(str, (*numbers, last.rate, last.status, ends.lead_ns, ends.boot_id)))


def _parse(text: str) -> Iterator[Ends]:
    for item in filter(None, text.split(";")):
        with contextlib.suppress(ValueError):
            *fields, boot_id = item.split(",", 8)
            epoch, first, first_ns, end, end_ns, rate, status, lead_ns = numbers = [
                *map(int, fields)
            ]
            if rate > 0 and lead_ns >= 0 and all(abs(number) <= U64 for number in numbers):
                line = Segment(first, first_ns, rate, 0, 0, epoch, status, False, 0, 0)
                yield Ends(line, line._replace(first=end, time_ns=end_ns), lead_ns, boot_id)
