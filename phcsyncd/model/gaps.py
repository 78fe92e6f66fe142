"""Works out which values a counter may have shown while nobody recorded it.

A stamp gets a time only if one moment in the question's window can have shown it, and unrecorded
time counts. Treating all such time as able to show any value would refuse nearly everything, so
this module narrows it by what counters do: one either runs on at its rate, or jumps once between
two records, or restarts from zero. The result is a list of Gaps, which shared memory and histories
both hand to the search in phcsync.h.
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
#: A gap as shared memory and the native Archive hold it: struct phcsync_gap_.
GAP = struct.Struct("<QQqqQI?3x")
#: A counter this wide lasts for years, so it never wraps within a boot.
ENDLESS_BITS = 56
#: A PHC that keeps the date is this near to the system clock, on any timescale or zone.
PHC_OFFSET_NS = 86_400 * NS_PER_S
#: A stamp is recent for the holdover limit, or for one part in this many of a wrap.
RECENT_PER_WRAP = 32
#: Past half a wrap, a new stamp could pass for an old one. So holdover lasts at most this many
#: tenths of one, which leaves room for the counter to run fast.
HOLDOVER_WRAP_TENTHS = 4

#: One counter's line, carried across a gap, misses by less than this plus a part of the gap.
_LINE_MISS_NS, _LINE_MISS_PARTS = 1_000_000, 1000
#: With no fast slew, it misses by less than this part.
_DRIFT_PARTS = 100_000
#: Two lines that meet to within one part in this many of a wrap did not do so by chance.
_LONG_ODDS = 100_000
#: A line in holdover has usually run on for this long since its last burst.
_USUAL_HOLDOVER_NS = 10 * NS_PER_S
#: A counter that wraps within a day passes zero so often that a low value is no sign of a restart.
_FREQUENT_WRAP_NS = 86_400 * NS_PER_S


class Timing(enum.IntEnum):
    """When in a gap each of its positions came. The numbers are phcsync.h's."""

    #: The first came at the gap's start, and the others at the counter's rate after it.
    RAN_ON = 0
    #: The last came at the gap's end, and the others at the counter's rate before it.
    RAN_UP = 1
    #: The first came at any time in the gap, and each other no sooner than the rate allows.
    LOOSE = 2


class Gap(NamedTuple):
    """An unrecorded time, and the `span` positions from `first` that the counter may have shown."""

    first: int
    span: int
    since_ns: int
    until_ns: int
    #: As a segment's.
    rate: int
    timing: Timing
    #: Only a stated window reaches it: it is before this boot, or outside all that was recorded.
    is_outside: bool = False


@functools.lru_cache(1024)  # A sampler publishes the same few at every burst.
def pack_gap(gap: Gap) -> bytes:
    times_ns = (max(EARLIEST_NS, min(ns, LATEST_NS)) for ns in (gap.since_ns, gap.until_ns))
    return GAP.pack(gap.first & U64, min(gap.span, U64), *times_ns, *gap[4:])


class Width(NamedTuple):
    """What the rules need to know of a counter."""

    wrap_bits: int
    is_phc: bool

    def keeps_date(self, segment: Segment) -> bool:
        return self.is_phc and abs(segment.first - segment.time_ns) <= PHC_OFFSET_NS

    def since_zero_ns(self, segment: Segment) -> int:
        """How long the counter had run since it last showed zero, when the segment began."""
        return as_ns(segment.first % 2**self.wrap_bits, segment)

    def bridged_ns(self, segment: Segment) -> int:
        """How long the counter keeps to its line beside a record, even if that passes zero."""
        return _USUAL_HOLDOVER_NS * (as_ns(2**self.wrap_bits, segment) < _FREQUENT_WRAP_NS)


class Ends(NamedTuple):
    """The first and the last segment of an unbroken stretch of counting."""

    first: Segment
    last: Segment
    #: How long it is in holdover before its first burst.
    lead_ns: int = 0
    boot_id: str = ""


def as_ns(counts: int, segment: Segment) -> int:
    return counts * segment.rate >> RATE_BITS


def stamps_in(duration_ns: int, segment: Segment) -> int:
    return (duration_ns << RATE_BITS) // max(segment.rate, 1)


def stamps_between(
    a: Segment, b: Segment, wrap_bits: int = 64, parts: int = _LINE_MISS_PARTS
) -> int | None:
    """Count from the end of one segment to the start of another, if they are on one line."""
    apart_ns, wrap = b.time_ns - a.end_ns, 2**wrap_bits
    expected = stamps_in(apart_ns, a)
    miss = shortest_step(b.first - a.end - expected, wrap)
    return expected + miss if abs(miss) <= stamps_in(_miss_ns(apart_ns, parts), a) else None


def any_value(since_ns: int, until_ns: int, is_outside: bool = False) -> Gap:
    return Gap(0, U64, since_ns, until_ns, 0, Timing.LOOSE, is_outside)


def ran_on(last: Segment, span: int) -> Gap:
    """The counter went on from the end of a segment."""
    end_ns = last.end_ns
    return Gap(last.end, span, end_ns, end_ns + as_ns(span, last), last.rate, Timing.RAN_ON)


def ran_up(first: Segment, span: int) -> Gap:
    """The counter came up to the start of a segment."""
    span, until_ns = min(span, U64), first.time_ns - 1
    since_ns = until_ns - as_ns(span, first)
    return Gap(first.first - span, span, since_ns, until_ns, first.rate, Timing.RAN_UP)


def gaps_between(a: Ends, b: Ends, width: Width, has_lost_epochs: bool = False) -> list[Gap]:
    """Return the gaps between two stretches that follow each other, the newest first."""
    first, last, wrap = b.first, a.last, 2**width.wrap_bits
    is_one_boot = a.boot_id == b.boot_id
    if is_one_boot and last.epoch == first.epoch:
        return on_one_line(last, first, ((first.first - last.end + 2**63) & U64) - 2**63)
    length_ns = first.time_ns + b.lead_ns - last.end_ns
    zero_ns = width.since_zero_ns(first)
    # For this long before its first record, the later counter is known to have been running.
    known_ns = max(
        zero_ns if zero_ns <= length_ns else length_ns // 2,
        min(width.bridged_ns(first), length_ns // 2),
    )
    unknown_ns = length_ns - b.lead_ns - known_ns
    restarts = [_restarted(last.end_ns, unknown_ns, last)]
    keeps_date, may_have_restarted = width.keeps_date(first), zero_ns <= length_ns
    if has_lost_epochs and not keeps_date:
        restarts = [any_value(last.end_ns, last.end_ns + unknown_ns)]
    if keeps_date:  # Over a long time its offset from the date says more than its rate does.
        last = last._replace(first=last.end, time_ns=last.end_ns, span=0, rate=1 << RATE_BITS)
        first = first._replace(rate=last.rate)

    # A counter that restarted may lie near the old line by chance, so then it must lie nearer.
    parts = _DRIFT_PARTS if may_have_restarted else _LINE_MISS_PARTS
    if (span := stamps_between(last, first, width.wrap_bits, parts)) is not None:
        miss = abs(span - stamps_in(first.time_ns - last.end_ns, last))
        may_be_chance = may_have_restarted and miss * _LONG_ODDS > wrap
        return on_one_line(last, first, span) + _kept(restarts * may_be_chance)
    if length_ns <= _LINE_MISS_NS:
        return []  # Each line reaches over the whole break already.
    moved = (first.first - last.end) % wrap
    is_reaching = b.lead_ns or last.status == Status.HOLDOVER
    is_still = as_ns(moved, last) < min(length_ns // 4, NS_PER_S)
    may_be_chance = may_have_restarted and moved * _LONG_ODDS > min(
        wrap, stamps_in(length_ns, last)
    )
    if is_one_boot and is_still and not (is_reaching or may_be_chance):
        # The counter stood still, as in a virtual machine that was restored. See breaks.py.
        return _kept([Gap(last.end, moved, last.end_ns, first.time_ns - 1, 0, Timing.LOOSE)])

    # Within a boot it may have jumped at any moment between the two lines' nearest bursts.
    held_over_ns = max(b.lead_ns, _USUAL_HOLDOVER_NS) if last.status == Status.HOLDOVER else 0
    up_ns = length_ns - b.lead_ns + held_over_ns
    on_ns = length_ns if is_one_boot or keeps_date else unknown_ns
    count = stamps_in if keeps_date else _most_in
    up = ran_up(first, count(up_ns, first))._replace(since_ns=first.time_ns - up_ns)
    on = ran_on(last, count(on_ns, last))._replace(until_ns=last.end_ns + on_ns)
    return _kept([up, on, *restarts])


def gaps_before_history(
    first: Segment, width: Width, is_cut: bool, has_lost_epochs: bool
) -> list[Gap]:
    """Return the gaps before a history's oldest segment, the newest first.

    `is_cut` says that the segment's own epoch was recorded from earlier on, in days that are gone.
    """
    # An epoch's positions begin within its first wrap, so any wraps beyond that were recorded.
    wraps = first.first >> width.wrap_bits if first.first < 2**63 else 0
    known_ns = max(width.since_zero_ns(first), width.bridged_ns(first))
    span = max(stamps_in(known_ns, first), first.first if wraps else 0)
    line = ran_up(first, span)._replace(is_outside=not (is_cut or wraps or has_lost_epochs))
    if width.keeps_date(first):
        return _kept([line])
    return _kept([line, any_value(EARLIEST_NS, line.since_ns, not has_lost_epochs)])


def gaps_after_history(last: Segment, width: Width) -> list[Gap]:
    """Return the gaps after a history's newest segment, which only a stated window reaches."""
    length_ns = LATEST_NS - last.end_ns
    gaps = [
        _restarted(last.end_ns + width.bridged_ns(last), length_ns, last),
        ran_on(last, stamps_in(length_ns, last)),
    ]
    return [gap._replace(is_outside=True) for gap in _kept(gaps)]


def gaps_since_boot(first: Segment, uptime_ns: int, width: Width) -> list[Gap]:
    """Return the gaps before the first segment in shared memory, the newest first."""
    zero_ns = width.since_zero_ns(first)
    if width.keeps_date(first):
        return _kept([ran_up(first, first.first)])
    boot_ns = first.time_ns - uptime_ns
    gaps = [ran_up(first, stamps_in(uptime_ns, first))]
    if first.epoch > 1:  # The earlier epochs may have been in this boot.
        gaps.append(_restarted(boot_ns, uptime_ns - max(zero_ns, width.bridged_ns(first)), first))
    return _kept([*gaps, any_value(EARLIEST_NS, boot_ns - 1, is_outside=True)])


def merged(a: Gap, b: Gap, width: Width) -> Gap:
    """Return one gap that covers the values and the times of two."""
    wrap = 2**width.wrap_bits
    span, first = min(
        (max(one.span, (other.first - one.first) % wrap + other.span), one.first)
        for one, other in ((a, b), (b, a))
    )
    since_ns, until_ns = min(a.since_ns, b.since_ns), max(a.until_ns, b.until_ns)
    return Gap(first, span, since_ns, until_ns, 0, Timing.LOOSE)


def on_one_line(last: Segment, first: Segment, span: int) -> list[Gap]:
    """Each half is timed from the record beside it, since a line grows less sure with distance."""
    return _kept([ran_up(first, span // 2), ran_on(last, span - span // 2)])


def _restarted(since_ns: int, length_ns: int, like: Segment) -> Gap:
    """The counter may have begun again from zero, any number of times."""
    return Gap(
        0, _most_in(length_ns, like), since_ns, since_ns + length_ns, like.rate, Timing.LOOSE
    )


def _miss_ns(duration_ns: int, parts: int = _LINE_MISS_PARTS) -> int:
    return _LINE_MISS_NS + abs(duration_ns) // parts


def _most_in(duration_ns: int, segment: Segment) -> int:
    return stamps_in(duration_ns + _miss_ns(duration_ns), segment) if duration_ns > 0 else 0


def _kept(gaps: list[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.span > 0 and gap.since_ns < gap.until_ns]
