"""Measures the CPU and memory that an idle daemon and its samplers use, with one clock.

If $PHCSYNCD_BASELINE names the `phcsyncd` command of another release, that is measured in turn.
"""

import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import HEADINGS, compare, head, row, verdict
from tests.support.harness import COMMAND, Daemon, check_answers, raw_ns, simulated

#: The seconds to wait after the daemon starts, and the seconds for which to measure.
WARM_S, MEASURE_S = 5, 15
#: A daemon's median bound differs by a tenth from one start to the next, so there are several.
ROUNDS = 7


def cpu_ns(pids):
    """Return the CPU time that all the threads of these processes have used."""
    tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)


def pss_mb(pid):
    """Return a process's proportional set size, which divides shared pages among their users."""
    return (
        int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])
        * 1024
        / 1e6
    )


class IdleCost(NamedTuple):
    """The CPU time a second and the memory that a daemon used, and when measuring began."""

    cpu_ns_per_s: float
    #: The main process's part of that CPU time.
    main_ns_per_s: float
    mb: float
    since_raw_ns: int


def percent(ns_per_s):
    """Return a CPU time for each second as a percentage of a core."""
    return f"{ns_per_s / 1e7:.2f}%"


def idle_cost(daemon):
    """Measure a running daemon and its samplers while they have no clients."""
    time.sleep(WARM_S)
    pids = [daemon.process.pid, *daemon.samplers()]
    since_ns, before_ns, main_before_ns = raw_ns(), cpu_ns(pids), cpu_ns(pids[:1])
    time.sleep(MEASURE_S)
    used_ns, main_ns = cpu_ns(pids) - before_ns, cpu_ns(pids[:1]) - main_before_ns
    # The rings are still nearly empty, so count them as full.
    rings_mb = sum(path.stat().st_size for path in daemon.runtime_dir.glob("clocks/v1/*")) / 1e6
    mb = sum(map(pss_mb, pids)) + rings_mb
    return IdleCost(used_ns / MEASURE_S, main_ns / MEASURE_S, mb, since_ns)


def fresh_bound_ns(daemon):
    """Return the median bound of stamps that are converted as soon as they are taken."""
    rng, bounds_ns = random.Random(1), []
    with daemon.open() as clock:
        for _ in range(400):
            time.sleep(rng.uniform(0, 0.02))
            truth = simulated()
            answer = clock.convert(truth.stamp)
            assert truth.admits(answer)
            bounds_ns.append(answer.bound_ns)
    return statistics.median(bounds_ns)


def one_clock(command):
    """Return a daemon's idle cost with one clock, and its median fresh and settled bounds."""
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(folder, command=command)
        try:
            idle = idle_cost(daemon.start("sim"))
            return (
                idle,
                fresh_bound_ns(daemon),
                check_answers(daemon, {"sim": simulated}, 400)["sim"],
            )
        finally:
            daemon.stop()


def main():
    baseline = os.environ.get("PHCSYNCD_BASELINE")
    rounds = [(one_clock(COMMAND), baseline and one_clock([baseline])) for _ in range(ROUNDS)]
    cpu, main_cpu, mb, _ = map(
        statistics.median, zip(*(ours[0] for ours, _ in rounds), strict=True)
    )
    head("Clocks", "Of a core", "Target", "The main process", "PSS, with a full ring", "Target")
    row(
        1,
        percent(cpu),
        verdict(cpu / 1e7, 1, "%"),
        percent(main_cpu),
        f"{mb:.0f} MB",
        verdict(mb, 70, " MB"),
    )
    if baseline:
        print()
        head(*HEADINGS)
        figures = [[(idle.cpu_ns_per_s, *bounds) for idle, *bounds in pair] for pair in rounds]
        rows = (
            ("CPU time a second", 0.6),
            ("median fresh bound", 1.1),
            ("median settled bound", 1.1),
        )
        for i, (what, most) in enumerate(rows):
            compare(what, "the other release", [(a[i], b[i]) for a, b in figures], most)
