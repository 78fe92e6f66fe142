"""Sums up what a history holds of one clock."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from phcsyncd.analysis.survey import survey
from phcsyncd.history.long_segment import LongSegment
from phcsyncd.history.stored_run import Complain, Run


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


def summarise(name: str, runs: Sequence[Run], complain: Complain) -> Summary:
    events: collections.Counter[str] = collections.Counter()
    bounds_ns: collections.Counter[int] = collections.Counter()
    synchronised = thinned = 0
    for segment, event in survey(runs, complain):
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
