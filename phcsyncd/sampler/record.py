"""Samples a clock from outside the daemon, for `record` and `doctor`."""

import os
import time
from collections.abc import Callable

from phcsyncd import places
from phcsyncd.linux.system import raw_ns
from phcsyncd.model.burst import Burst
from phcsyncd.sampler.burst import take_burst
from phcsyncd.sources.base import READINGS_PER_BURST, ClockPlan, Source, Unusable
from phcsyncd.timeline.files import read_header


def plan_of_served(name: str, runtime_dir: str) -> ClockPlan | None:
    """Return how to read the counter that a daemon serves under this name."""
    path = os.path.realpath(os.path.join(places.clocks_dir(runtime_dir), name))
    header = read_header(path) if places.CLOCK_NAME.fullmatch(name) else None
    return ClockPlan.of_identity(name, header.identity.decode(errors="replace")) if header else None


def record(
    source: Source, interval_ns: int, length_ns: int, warn: Callable[[str], None]
) -> list[Burst]:
    """If the device goes or the user interrupts, what was taken so far is kept."""
    bursts, start_ns = [], raw_ns()
    try:
        for due_ns in range(start_ns, start_ns + length_ns + 1, interval_ns):
            wait_ns = due_ns - raw_ns()
            if wait_ns > -interval_ns // 2:
                time.sleep(max(wait_ns, 0) / 1e9)
                bursts.append(take_burst(source, pairs=READINGS_PER_BURST))
    except (Unusable, KeyboardInterrupt) as error:
        warn(f"stopped early: {str(error) or 'interrupted'}")
    return [burst for burst in bursts if burst.readings]
