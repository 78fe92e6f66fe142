"""Merges a day's segments into few long ones, and widens their bounds by what that moved.

Each long segment is the chord from the start of one segment to the end of a later one. So the
chords join as the segments did, and a step of the system clock keeps its exact size. The distance
between a chord and a segment is greatest at one of the segment's ends. The chord's bound is the
largest sum of that distance and the segment's own bound, so it holds wherever the old bounds did.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from math import inf

from phcsyncd.history.long_segment import MAX_LONG_SPAN, LongSegment
from phcsyncd.history.records import RECORD_BYTES, Encoder
from phcsyncd.history.stored_run import LONGEST_MERGED_NS, Complain, Run
from phcsyncd.model.segment import RATE_BITS, U64, Segment
from phcsyncd.status import Status

#: A thinned day of one clock takes at most this much, with its descriptions.
MAX_DAY_BYTES = 200_000
#: No bound of a day is widened by more than a tolerance. The first of these with which the day
#: fits is used. If none does, the last is doubled until it does.
_TOLERANCES_NS = 1000, 3000, 6000, 9000, 12_000
#: Steps and epochs are kept even if they alone fill the day. The rest may then still have this
#: many records, or its bounds would be widened without limit and to no purpose.
_LEAST_OPTIONAL_CUTS = 200
#: Both the old time and the new are rounded down, and a reader rounds once more within a chord.
_ROUNDING_NS = 3
#: The caller gets control back after about this many segments, which take a few milliseconds.
_SEGMENTS_A_STEP = 1024
#: This limits the memory that a chord takes, and the time for which it keeps the caller waiting.
_MOST_MERGED = 2048


def thin_runs(
    runs: Sequence[Run], complain: Complain
) -> Generator[None, None, list[list[Segment]]]:
    """Return the long segments for each of one day's runs. It yields between short steps."""
    described_bytes = sum(len(Encoder().begin_run(run.description)) for run in runs)
    room = (MAX_DAY_BYTES - described_bytes) // RECORD_BYTES - 1  # one is the file's trailer
    tolerance_ns, *wider_ns = _TOLERANCES_NS
    while (thinned := (yield from _try(runs, tolerance_ns, room, complain))) is None:
        tolerance_ns = wider_ns.pop(0) if wider_ns else 2 * tolerance_ns
    return thinned


def _try(
    runs: Sequence[Run], tolerance_ns: int, room: int, complain: Complain
) -> Generator[None, None, list[list[Segment]] | None]:
    """Return None as soon as this tolerance is seen to need more than `room` records."""
    thinned: list[list[Segment]] = []
    count = optional_cuts = unyielded = 0
    for run in runs:
        thinned.append([])
        for group, is_cut_optional in _groups(run.segments(complain), tolerance_ns):
            thinned[-1].append(_chord(group))
            count, optional_cuts = count + 1, optional_cuts + is_cut_optional
            if count > room and optional_cuts > _LEAST_OPTIONAL_CUTS:
                return None
            if (unyielded := unyielded + len(group)) >= _SEGMENTS_A_STEP:
                unyielded = 0
                yield
    return thinned


def _groups(segments: Iterable[Segment], tolerance_ns: int) -> Iterator[tuple[list[Segment], bool]]:
    """Yield the segments of each chord, and whether a larger tolerance might have let it go on.

    The chord's bound may be at most the tolerance above the narrowest among its segments. That
    leaves each end of each segment some distance from the chord, and so a range of slopes. A
    segment is added while the chord to its end has a slope within all of those ranges.
    """
    group: list[Segment] = []
    span = start_ns = floor_ns = 0
    least_slope, most_slope = 0.0, inf
    for segment in segments:
        if group:
            offset, span = span, span + segment.span
            since_ns, until_ns = segment.time_ns - start_ns, segment.end_ns - start_ns
            may_join = (
                _is_alike(group[-1], segment)
                and len(group) < _MOST_MERGED
                and span <= MAX_LONG_SPAN
                and 0 < until_ns <= LONGEST_MERGED_NS
            )
            if may_join and segment.bound_ns >= floor_ns:
                spare_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
                least_slope = max(least_slope, (since_ns - spare_ns) / offset)
                most_slope = min(most_slope, (since_ns + spare_ns) / offset)
                if least_slope <= until_ns / span <= most_slope:
                    least_slope = max(least_slope, (until_ns - spare_ns) / span)
                    most_slope = min(most_slope, (until_ns + spare_ns) / span)
                    group.append(segment)
                    continue
            yield group, may_join
        group, span, start_ns = [segment], segment.span, segment.time_ns
        # No later segment with a narrower bound than this may join.
        floor_ns = max(segment.bound_ns - tolerance_ns // 2, 0)
        spare_ns = floor_ns + tolerance_ns - segment.bound_ns - 2 * _ROUNDING_NS
        until_ns = segment.end_ns - start_ns
        least_slope, most_slope = ((until_ns + ns) / max(span, 1) for ns in (-spare_ns, spare_ns))
    if group:
        yield group, False


def _is_alike(before: Segment, segment: Segment) -> bool:
    """Return whether two segments follow each other and say the same apart from their lines."""
    return (
        before.status == segment.status != Status.STEPPED
        and before.epoch == segment.epoch
        and before.span > 0
        and (before.end - segment.first) & U64 == 0
        and before.tai_offset_s == segment.tai_offset_s
        and before.synchronised == segment.synchronised
    )


def _chord(group: Sequence[Segment]) -> LongSegment:
    first = LongSegment(*group[0])
    if len(group) == 1:
        return first._replace(bound_ns=first.bound_ns + 1)  # for the reader's rounding
    span = sum(segment.span for segment in group)
    # Rounding the rate up makes the chord end exactly where the last segment did.
    rate = min(-((first.time_ns - group[-1].end_ns << RATE_BITS) // span), U64)
    offset = bound_ns = drift_sum = 0
    chord_ns = first.time_ns
    for segment in group:
        start_miss_ns = abs(segment.time_ns - chord_ns)
        offset += segment.span
        chord_ns = first.time_ns + (offset * rate >> RATE_BITS)
        miss_ns = max(start_miss_ns, abs(segment.end_ns - chord_ns))
        bound_ns = max(bound_ns, segment.bound_ns + miss_ns + _ROUNDING_NS)
        drift_sum += segment.drift_ppb * segment.span
    return first._replace(rate=rate, bound_ns=bound_ns, span=span, drift_ppb=drift_sum // span)
