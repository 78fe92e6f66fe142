"""Writes runs into one portable file, in the history's own format."""

from collections.abc import Iterable
from typing import BinaryIO

from phcsyncd.history.records import Encoder
from phcsyncd.history.runs import Complain, Run


def export(runs: Iterable[Run], out: BinaryIO, span_ns: range, complain: Complain) -> int:
    """Write the sound segments that touch the span of time, and return how many."""
    encoder, count = Encoder(), 0
    for run in runs:
        is_begun = False
        for segment in run.segments(complain):
            if segment.end_ns >= span_ns.start and segment.time_ns < span_ns.stop:
                if not is_begun:
                    out.write(encoder.begin_run(run.description))
                    is_begun = True
                out.write(encoder.segment(segment))
                count += 1
    return count
