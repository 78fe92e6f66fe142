"""Samples a counter without a daemon, for `phcsyncd record`.

The bursts are taken and marked for steps of the system clock as a sampler's are. No model runs
here: the caller writes the bursts to a trace, which `phcsyncd replay` can play later.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from phcsyncd.daemon.sampler.steps import StepLog, StepMonitor
from phcsyncd.model.burst import Burst
from phcsyncd.native import read_system
from phcsyncd.sources.base import READINGS_PER_BURST, CounterSource, NoReading, Unusable
from phcsyncd.system import raw_ns


def take_bursts(
    source: CounterSource, interval_ns: int, length_ns: int, warn: Callable[[str], None]
) -> list[Burst]:
    """Take a burst every `interval_ns` for `length_ns`, and return them.

    A burst is skipped if it would be more than half an interval late, or if the source gives no
    reading. If the device fails or the user interrupts, `warn` is called and the bursts so far are
    returned.
    """
    bursts, start_ns = [], raw_ns()
    monitor, steps = StepMonitor(), StepLog()
    try:
        for due_ns in range(start_ns, start_ns + length_ns + 1, interval_ns):
            wait_ns = due_ns - raw_ns()
            if wait_ns > -interval_ns // 2:
                time.sleep(max(wait_ns, 0) / 1e9)
                if notice := monitor.take():
                    steps.add(notice)
                with suppress(NoReading):
                    if readings := source.read():
                        burst, notice = (
                            Burst(readings, *read_system(READINGS_PER_BURST)),
                            monitor.take(),
                        )
                        bursts.append(steps.mark(burst, notice))
                        if notice:
                            steps.add(notice)
    except (Unusable, KeyboardInterrupt) as error:
        warn(f"stopped early: {str(error) or 'interrupted'}")
    return bursts
