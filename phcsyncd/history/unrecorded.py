"""Finds the times that a clock's history does not hold, and what its counter may have shown then.

These are the rivals of any moment that it does hold: the time before, between and after its epochs,
and the epochs that an export left out. An export names those in its notes, so that a part of a
history refuses the same stamps as the whole.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from phcsyncd.history.epochs import Epoch
from phcsyncd.history.stored_run import NS_PER_DAY, ahead
from phcsyncd.model import gaps
from phcsyncd.model.gaps import Ends, Gap, Width
from phcsyncd.model.segment import U64, Segment
from phcsyncd.status import Status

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
