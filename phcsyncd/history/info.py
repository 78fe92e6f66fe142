"""Sums up what a history holds of one clock."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from phcsyncd.history.runs import Complain, Run
from phcsyncd.history.survey import survey


def summarise(name: str, runs: Sequence[Run], complain: Complain) -> dict[str, Any]:
    """Times are strings, as in all our JSON."""
    events: Counter[str] = Counter()
    bounds_ns: Counter[int] = Counter()
    synchronised = 0
    for segment, event in survey(runs, complain):
        events[event] += 1
        bounds_ns[segment.bound_ns] += 1
        synchronised += segment.synchronised
    del events[""]
    count = below = bounds_ns.total()
    newest = runs[-1]
    return {
        "clock": name,
        "identity": newest.context.identity,
        "source": newest.context.source,
        "khz": newest.context.khz,
        "since_ns": str(min(run.first.time_ns for run in runs)),
        "until_ns": str(max(run.last.end_ns for run in runs)),
        "segments": count,
        "boot_ids": list(dict.fromkeys(run.context.boot_id for run in runs if run.context.boot_id)),
        "events": dict(events),
        "median_bound_ns": next(
            b for b in sorted(bounds_ns) if (below := below - bounds_ns[b]) <= count // 2
        ),
        "synchronised_segments": synchronised,
        "tai_offset_s": newest.last.tai_offset_s,
    }
