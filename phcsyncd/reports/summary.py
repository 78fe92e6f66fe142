"""Sums up what a history holds of one clock.

Reads a clock's runs from end to end, for `history info` and `history plot`.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from phcsyncd.history.epochs import epochs_of
from phcsyncd.history.records import LongSegment
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.model.segment import Segment
from phcsyncd.status import Status

#: A shorter hole is a damaged record or a rounding, and no gap in the watch.
LEAST_GAP_NS = 2 * 10**9
EMPTY_SPAN = "the history holds nothing in that span of time; see `phcsyncd history info`"


class Seen(NamedTuple):
    segment: Segment
    #: "step", "reboot", "new epoch" or "gap", if one came just before or with this segment.
    event: str


def survey(runs: Sequence[StoredRun], warn: Warn) -> Iterator[Seen]:
    last, last_boot_id = None, ""
    for stretch in (stretch for epoch in epochs_of(runs) for stretch in epoch.stretches):
        boot_id = stretch.runs[0].description.boot_id or last_boot_id
        for segment in stretch.segments(warn):
            yield Seen(segment, _event(last, segment, boot_id != last_boot_id) if last else "")
            last, last_boot_id = segment, boot_id


def _event(last: Segment, segment: Segment, is_new_boot: bool) -> str:
    if is_new_boot:
        return "reboot"
    if segment.epoch != last.epoch:
        return "new epoch"
    if last.status == Status.STEPPED:
        return ""
    if segment.status == Status.STEPPED:
        return "step"
    return "gap" if segment.time_ns - last.end_ns > LEAST_GAP_NS else ""


class Summary(NamedTuple):
    """`history info --json` prints these fields."""

    clock: str
    identity: str
    source: str
    khz: int
    since_ns: int
    until_ns: int
    segments: int
    boot_ids: Sequence[str]
    events: Mapping[str, int]
    median_bound_ns: int
    synchronised_segments: int
    tai_offset_s: int
    #: How many of the segments are the long ones of thinned days.
    thinned_segments: int


def summarise(name: str, runs: Sequence[StoredRun], warn: Warn) -> Summary:
    events: collections.Counter[str] = collections.Counter()
    bounds_ns: collections.Counter[int] = collections.Counter()
    synchronised = thinned = 0
    for segment, event in survey(runs, warn):
        events[event] += 1
        bounds_ns[segment.bound_ns] += 1
        synchronised += segment.synchronised
        thinned += isinstance(segment, LongSegment)
    del events[""]
    newest = max(runs, key=lambda run: (not run.description.is_lost, run.last.time_ns))
    return Summary(
        clock=name,
        identity=newest.description.identity,
        source=newest.description.source,
        khz=newest.description.khz,
        since_ns=min(run.first.time_ns for run in runs),
        until_ns=max(run.last.end_ns for run in runs),
        segments=bounds_ns.total(),
        boot_ids=list(dict.fromkeys(filter(None, (run.description.boot_id for run in runs)))),
        events=events,
        median_bound_ns=_median(bounds_ns),
        synchronised_segments=synchronised,
        tai_offset_s=newest.last.tai_offset_s,
        thinned_segments=thinned,
    )


def _median(counts: collections.Counter[int]) -> int:
    above = total = counts.total()
    for value in sorted(counts):
        above -= counts[value]
        if above <= total // 2:
            break
    return value
