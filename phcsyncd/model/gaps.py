"""Works out which values a counter may have shown during times that were not recorded.

A stamp gets a time only if there is just one moment in the query's window at which the counter can
have shown it, and unrecorded moments count. If unrecorded time could hold any value, nearly every
stamp would be ambiguous. So this module narrows the possibilities by how counters behave: between
two records, a counter either runs on at its rate, jumps once, or restarts from zero.

The result is a list of `Gap`s, each a range of positions and the times at which they may have
occurred. Timelines and histories both pass these to the search in phcsync.h.
"""

import enum
import functools
import struct
from typing import NamedTuple

from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S
from phcsyncd.wrap import shortest_step

EARLIEST_NS, LATEST_NS = -(2**63), 2**63 - 1
#: The packed form of a `Gap`, in shared memory and in the native Archive: struct phcsync_gap_.
GAP = struct.Struct("<QQqqQI?3x")
#: A counter this wide lasts for years, so it never wraps within a boot.
ENDLESS_BITS = 56
#: A PHC that holds the date is within this of the system clock, whatever its timescale or zone.
PHC_OFFSET_NS = 86_400 * NS_PER_S
#: A stamp counts as recent for the holdover limit, or for one part in this many of a wrap if that
#: is longer.
RECENT_PER_WRAP = 32
#: Holdover lasts at most this many tenths of a wrap. Beyond half a wrap, a new stamp could be
#: mistaken for an old one, and the remainder leaves room for the counter to run fast.
HOLDOVER_WRAP_TENTHS = 4

#: A line that is extrapolated across a gap is wrong by less than this time, plus one part in this
#: many of the gap.
_LINE_ERROR_NS, _LINE_ERROR_PARTS = 1_000_000, 1000
#: If there is no fast slew, it is wrong by less than one part in this many.
_DRIFT_PARTS = 100_000
#: If two lines meet to within one part in this many of a wrap, that is not a coincidence.
_COINCIDENCE_PARTS = 100_000
#: The default holdover limit. A line that ends in holdover is assumed to have run this long since
#: its last burst.
_USUAL_HOLDOVER_NS = 10 * NS_PER_S
#: A counter that wraps within a day passes zero so often that a low value is no sign of a restart.
_FREQUENT_WRAP_NS = 86_400 * NS_PER_S


class GapTiming(enum.IntEnum):
    """When, within a gap, each of its positions occurred. The numbers are those in phcsync.h."""

    #: The first came at the gap's start, and the others at the counter's rate after it.
    RAN_ON = 0
    #: The last came at the gap's end, and the others at the counter's rate before it.
    RAN_UP = 1
    #: The first came at any time in the gap, and each other no sooner than the rate allows.
    LOOSE = 2


class Gap(NamedTuple):
    """An unrecorded time, in which the counter may have shown `span` positions from `first`."""

    first: int
    span: int
    since_ns: int
    until_ns: int
    #: Nanoseconds per count, with RATE_BITS fraction bits. In a LOOSE gap, 0 sets no limit.
    rate: int
    timing: GapTiming
    #: Whether the gap is before this boot, or outside everything that was recorded. Such a gap
    #: counts only if the query states a window that includes it.
    is_outside: bool = False


@functools.lru_cache(1024)  # A sampler publishes the same few at every burst.
def pack_gap(gap: Gap) -> bytes:
    """Return a gap's packed form, with its times and span clamped to 64 bits."""
    times_ns = (max(EARLIEST_NS, min(ns, LATEST_NS)) for ns in (gap.since_ns, gap.until_ns))
    return GAP.pack(gap.first & U64, min(gap.span, U64), *times_ns, *gap[4:])


class CounterTraits(NamedTuple):
    """The properties of a counter that determine its gaps."""

    wrap_bits: int
    is_phc: bool

    def is_time_of_day(self, segment: Segment) -> bool:
        """Return whether the counter is a PHC that held the date, roughly, during this segment."""
        return self.is_phc and abs(segment.first - segment.time_ns) <= PHC_OFFSET_NS

    def since_zero_ns(self, segment: Segment) -> int:
        """Return how long before a segment the counter last showed zero, if it ran steadily."""
        return as_ns(segment.first % 2**self.wrap_bits, segment)

    def bridged_ns(self, segment: Segment) -> int:
        """Return how long the counter is assumed to stay on its line beside a record.

        That is one holdover for a counter that wraps often, even if the line passes through zero.
        For any other counter it is nothing, as a low value is then a sign of a restart.
        """
        return _USUAL_HOLDOVER_NS * (as_ns(2**self.wrap_bits, segment) < _FREQUENT_WRAP_NS)


class RunEnds(NamedTuple):
    """The first and the last segment of a period of continuous counting."""

    first: Segment
    last: Segment
    #: How long the period's line was extended back before its first burst.
    lead_ns: int = 0
    boot_id: str = ""


def as_ns(counts: int, segment: Segment) -> int:
    """Convert counts to nanoseconds at a segment's rate."""
    return counts * segment.rate >> RATE_BITS


def counts_in(duration_ns: int, segment: Segment) -> int:
    """Convert nanoseconds to counts at a segment's rate."""
    return (duration_ns << RATE_BITS) // max(segment.rate, 1)


def counts_between(
    a: Segment, b: Segment, wrap_bits: int = 64, parts: int = _LINE_ERROR_PARTS
) -> int | None:
    """Return the counts from the end of `a` to the start of `b`, if they are on one line.

    The elapsed time gives the number of wraps. The two are on one line if `b` starts where `a`
    predicts, to within a millisecond plus one part in `parts` of the time between them.
    """
    apart_ns, wrap = b.time_ns - a.end_ns, 2**wrap_bits
    expected = counts_in(apart_ns, a)
    residual = shortest_step(b.first - a.end - expected, wrap)
    return (
        expected + residual
        if abs(residual) <= counts_in(_line_error_ns(apart_ns, parts), a)
        else None
    )


def any_value(since_ns: int, until_ns: int, is_outside: bool = False) -> Gap:
    """Return a gap in which the counter may have shown any value at any time."""
    return Gap(
        first=0,
        span=U64,
        since_ns=since_ns,
        until_ns=until_ns,
        rate=0,
        timing=GapTiming.LOOSE,
        is_outside=is_outside,
    )


def ran_on(last: Segment, span: int) -> Gap:
    """Return the gap in which the counter ran on for `span` counts after the end of a segment."""
    end_ns = last.end_ns
    return Gap(last.end, span, end_ns, end_ns + as_ns(span, last), last.rate, GapTiming.RAN_ON)


def ran_up(first: Segment, span: int) -> Gap:
    """Return the gap in which the counter ran for `span` counts up to the start of a segment."""
    span, until_ns = min(span, U64), first.time_ns - 1
    since_ns = until_ns - as_ns(span, first)
    return Gap(first.first - span, span, since_ns, until_ns, first.rate, GapTiming.RAN_UP)


def gaps_between(
    a: RunEnds, b: RunEnds, traits: CounterTraits, has_lost_epochs: bool = False
) -> list[Gap]:
    """Return the gaps between a period of counting, `a`, and the next, `b`, newest first.

    The cases are tried in this order:

    1. The two are in one epoch, or lie on one line, so the counter ran steadily between them.
    2. The break is so short that the two lines already cover it.
    3. The counter stood still.
    4. The counter jumped at an unknown moment. It may have followed either line for the whole
       break, or restarted from zero.

    `has_lost_epochs` means that whole epochs are missing between the two, in which the counter may
    have shown anything.
    """
    first, last, wrap = b.first, a.last, 2**traits.wrap_bits
    is_one_boot = a.boot_id == b.boot_id
    if is_one_boot and last.epoch == first.epoch:
        return on_one_line(last, first, ((first.first - last.end + 2**63) & U64) - 2**63)
    length_ns = first.time_ns + b.lead_ns - last.end_ns
    zero_ns = traits.since_zero_ns(first)
    # For this long before its first record, the later counter is known to have been running.
    known_ns = max(
        zero_ns if zero_ns <= length_ns else length_ns // 2,
        min(traits.bridged_ns(first), length_ns // 2),
    )
    unknown_ns = length_ns - b.lead_ns - known_ns
    restarts = [_restarted(last.end_ns, unknown_ns, last)]
    keeps_date, may_have_restarted = traits.is_time_of_day(first), zero_ns <= length_ns
    if has_lost_epochs and not keeps_date:
        restarts = [any_value(last.end_ns, last.end_ns + unknown_ns)]
    # Over a long time, such a PHC's offset from the date predicts it better than its last rate
    # does.
    if keeps_date:
        last = last._replace(first=last.end, time_ns=last.end_ns, span=0, rate=1 << RATE_BITS)
        first = first._replace(rate=last.rate)

    # A counter that restarted may lie near the old line by chance, so the test is then stricter.
    parts = _DRIFT_PARTS if may_have_restarted else _LINE_ERROR_PARTS
    if (span := counts_between(last, first, traits.wrap_bits, parts)) is not None:
        residual = abs(span - counts_in(first.time_ns - last.end_ns, last))
        may_be_chance = may_have_restarted and residual * _COINCIDENCE_PARTS > wrap
        return on_one_line(last, first, span) + _non_empty(restarts * may_be_chance)
    if length_ns <= _LINE_ERROR_NS:
        return []  # Each line reaches over the whole break already.
    moved = (first.first - last.end) % wrap
    is_extended = b.lead_ns or last.status == Status.HOLDOVER
    is_still = as_ns(moved, last) < min(length_ns // 4, NS_PER_S)
    may_be_chance = may_have_restarted and moved * _COINCIDENCE_PARTS > min(
        wrap, counts_in(length_ns, last)
    )
    if is_one_boot and is_still and not (is_extended or may_be_chance):
        # The counter stood still, as in a virtual machine that was restored. See acceptance.py.
        return _non_empty(
            [Gap(last.end, moved, last.end_ns, first.time_ns - 1, rate=0, timing=GapTiming.LOOSE)]
        )

    # Within a boot it may have jumped at any moment between the two lines' nearest bursts.
    held_over_ns = max(b.lead_ns, _USUAL_HOLDOVER_NS) if last.status == Status.HOLDOVER else 0
    up_ns = length_ns - b.lead_ns + held_over_ns
    on_ns = length_ns if is_one_boot or keeps_date else unknown_ns
    to_counts = counts_in if keeps_date else _most_counts_in
    up = ran_up(first, to_counts(up_ns, first))._replace(since_ns=first.time_ns - up_ns)
    on = ran_on(last, to_counts(on_ns, last))._replace(until_ns=last.end_ns + on_ns)
    return _non_empty([up, on, *restarts])


def gaps_before_history(
    first: Segment, traits: CounterTraits, is_cut: bool, has_lost_epochs: bool
) -> list[Gap]:
    """Return the gaps before a history's oldest segment, newest first.

    `is_cut` means that the segment's epoch was recorded from earlier on, in days that have been
    deleted. `has_lost_epochs` means that earlier epochs were recorded too, and are missing.
    """
    # An epoch's positions begin within its first wrap, so any wraps beyond that were recorded.
    wraps = first.first >> traits.wrap_bits if first.first < 2**63 else 0
    known_ns = max(traits.since_zero_ns(first), traits.bridged_ns(first))
    span = max(counts_in(known_ns, first), first.first if wraps else 0)
    line = ran_up(first, span)._replace(is_outside=not (is_cut or wraps or has_lost_epochs))
    if traits.is_time_of_day(first):
        return _non_empty([line])
    return _non_empty([line, any_value(EARLIEST_NS, line.since_ns, is_outside=not has_lost_epochs)])


def gaps_after_history(last: Segment, traits: CounterTraits) -> list[Gap]:
    """Return the gaps after a history's newest segment: the counter restarted, or it ran on.

    They count only if a query states a window that includes them.
    """
    length_ns = LATEST_NS - last.end_ns
    gaps = [
        _restarted(last.end_ns + traits.bridged_ns(last), length_ns, last),
        ran_on(last, counts_in(length_ns, last)),
    ]
    return [gap._replace(is_outside=True) for gap in _non_empty(gaps)]


def gaps_since_boot(first: Segment, uptime_ns: int, traits: CounterTraits) -> list[Gap]:
    """Return the gaps before a timeline's first segment, which began `uptime_ns` after the boot.

    The newest is first.
    """
    zero_ns = traits.since_zero_ns(first)
    if traits.is_time_of_day(first):
        return _non_empty([ran_up(first, first.first)])
    boot_ns = first.time_ns - uptime_ns
    gaps = [ran_up(first, counts_in(uptime_ns, first))]
    if first.epoch > 1:  # The earlier epochs may have been in this boot.
        gaps.append(_restarted(boot_ns, uptime_ns - max(zero_ns, traits.bridged_ns(first)), first))
    return _non_empty([*gaps, any_value(EARLIEST_NS, boot_ns - 1, is_outside=True)])


def merged(a: Gap, b: Gap, traits: CounterTraits) -> Gap:
    """Return one gap that covers the values and the times of two, with the least span."""
    wrap = 2**traits.wrap_bits
    span, first = min(
        (max(one.span, (other.first - one.first) % wrap + other.span), one.first)
        for one, other in ((a, b), (b, a))
    )
    since_ns, until_ns = min(a.since_ns, b.since_ns), max(a.until_ns, b.until_ns)
    return Gap(first, span, since_ns, until_ns, rate=0, timing=GapTiming.LOOSE)


def on_one_line(last: Segment, first: Segment, span: int) -> list[Gap]:
    """Return the gaps for `span` counts of steady running between two segments, newest first.

    Each half is timed from the segment beside it, since an extrapolation's error grows with
    distance.
    """
    return _non_empty([ran_up(first, span // 2), ran_on(last, span - span // 2)])


def _restarted(since_ns: int, length_ns: int, like: Segment) -> Gap:
    """Return a gap in which the counter may have restarted from zero, any number of times."""
    return Gap(
        first=0,
        span=_most_counts_in(length_ns, like),
        since_ns=since_ns,
        until_ns=since_ns + length_ns,
        rate=like.rate,
        timing=GapTiming.LOOSE,
    )


def _line_error_ns(duration_ns: int, parts: int = _LINE_ERROR_PARTS) -> int:
    """Return how wrong a line can be after it is extrapolated for `duration_ns`."""
    return _LINE_ERROR_NS + abs(duration_ns) // parts


def _most_counts_in(duration_ns: int, segment: Segment) -> int:
    """Return the most counts that can pass in a duration, allowing for an error in the rate."""
    return counts_in(duration_ns + _line_error_ns(duration_ns), segment) if duration_ns > 0 else 0


def _non_empty(gaps: list[Gap]) -> list[Gap]:
    """Return the gaps that have both some positions and some time."""
    return [gap for gap in gaps if gap.span > 0 and gap.since_ns < gap.until_ns]
