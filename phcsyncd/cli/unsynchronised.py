"""Tells a person, and no script, that the system clock may be far from UTC."""

import sys
import time

from phcsyncd.cli import show
from phcsyncd.timeline.utc_file import read_present

#: An older poll is a stopped daemon's, and tells nothing of the present.
_RECENT_NS = 10 * 10**9


def warn_if_unsynchronised(runtime_dir: str) -> None:
    present = read_present(runtime_dir) if sys.stderr and sys.stderr.isatty() else None
    if present is None or abs(time.time_ns() - present.realtime_ns) > _RECENT_NS:
        return
    source, state = present.standing.source, present.standing.state
    if source != "none" and not state.has_bound:
        show.warn(
            f"this host is unsynchronised, as {source} gives no bound to UTC; these bounds are "
            "only to the system clock; see `phcsyncd status`"
        )
