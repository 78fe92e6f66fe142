"""Reads a clock's runs from end to end, for `history info` and `history plot`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from phcsyncd.history.epochs import epochs_of
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.model.segment import Segment
from phcsyncd.status import Status

#: A shorter hole is a damaged record or a rounding, and no gap in the watch.
LEAST_GAP_NS = 2 * 10**9
EMPTY_SPAN = "the history holds nothing in that span of time; see `phcsyncd history info`"


class Seen(NamedTuple):
    segment: Segment
    #: "step", "reboot", "new epoch" or "gap", if one came just before or with this segment.
    event: str


def survey(runs: Sequence[Run], complain: Complain) -> Iterator[Seen]:
    last, last_boot_id = None, ""
    for stretch in (stretch for epoch in epochs_of(runs) for stretch in epoch.stretches):
        boot_id = stretch.runs[0].description.boot_id or last_boot_id
        for segment in stretch.segments(complain):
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
