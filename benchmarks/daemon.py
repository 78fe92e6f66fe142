"""Measures the CPU and memory that an idle daemon and its samplers use, as clocks are added."""

import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import head, row, verdict
from tests.support.harness import SIM, Daemon, raw_ns

#: The seconds to wait after the daemon starts, and the seconds for which to measure.
WARM_S, MEASURE_S = 5, 20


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
    """The percentage of a core and the memory that a daemon used, and when measuring began."""

    percent: float
    mb: float
    since_raw_ns: int


def idle_cost(daemon):
    """Measure a running daemon and its samplers while they have no clients."""
    time.sleep(WARM_S)
    pids = [daemon.process.pid, *daemon.samplers()]
    since_ns, before_ns = raw_ns(), cpu_ns(pids)
    time.sleep(MEASURE_S)
    percent = (cpu_ns(pids) - before_ns) / MEASURE_S / 1e7
    # The rings are still nearly empty, so count them as full.
    rings_mb = sum(path.stat().st_size for path in daemon.runtime_dir.glob("clocks/v1/*")) / 1e6
    return IdleCost(percent, sum(map(pss_mb, pids)) + rings_mb, since_ns)


def with_clocks(count):
    """Run `count` simulated clocks. Return the percentage of a core for each, and the total MB."""
    names = [f"sim{i}" for i in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(folder, "".join(SIM.replace('"sim"', f'"{name}"') for name in names))
        try:
            idle = idle_cost(daemon.start(*names))
            return idle.percent / count, idle.mb
        finally:
            daemon.stop()


def main():
    head("Clocks", "Of a core, each", "Target", "PSS, with full rings", "Target")
    percent, first_mb = with_clocks(1)
    row(
        1,
        f"{percent:.2f}%",
        verdict(percent, 1, "%"),
        f"{first_mb:.0f} MB",
        verdict(first_mb, 70, " MB"),
    )
    for count in (8, 32):
        percent, total_mb = with_clocks(count)
        each_mb = (total_mb - first_mb) / (count - 1)
        memory = f"{total_mb:.0f} MB: {each_mb:.1f} for each more"
        row(count, f"{percent:.2f}%", verdict(percent, 1, "%"), memory, verdict(each_mb, 15, " MB"))
