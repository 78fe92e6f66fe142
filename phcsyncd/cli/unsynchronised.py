"""Tells a person, and no script, that the system clock may be far from UTC."""

import sys
import time

from phcsyncd.cli import show
from phcsyncd.shm.utc import read_present
from phcsyncd.utc.period import LONGEST_GAP_NS
from phcsyncd.utc.reading import NO_SOURCE


def warn_if_unsynchronised(runtime_dir: str) -> None:
    present = read_present(runtime_dir) if sys.stderr and sys.stderr.isatty() else None
    if present is None or abs(time.time_ns() - present.realtime_ns) > LONGEST_GAP_NS:
        return
    source, state = present.standing.source, present.standing.state
    if source != NO_SOURCE and not state.has_bound:
        show.warn(
            f"this host is unsynchronised, as {source} gives no bound to UTC; these bounds are "
            "only to the system clock; see `phcsyncd status`"
        )
