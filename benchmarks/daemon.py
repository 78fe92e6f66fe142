"""What the daemon costs at rest, with all its processes, as clocks are added."""

import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import head, row, verdict
from tests.support.harness import SIM, Daemon, raw_ns

WARM_S, REST_S = 5, 20


def cpu_ns(pids):
    tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)


def pss_mb(pid):
    return (
        int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])
        * 1024
        / 1e6
    )


class Rest(NamedTuple):
    percent: float
    mb: float
    since_raw_ns: int


def at_rest(daemon):
    time.sleep(WARM_S)
    pids = [daemon.process.pid, *daemon.samplers()]
    since_ns, before_ns = raw_ns(), cpu_ns(pids)
    time.sleep(REST_S)
    percent = (cpu_ns(pids) - before_ns) / REST_S / 1e7
    # The rings are still nearly empty, so count them as full.
    rings_mb = sum(path.stat().st_size for path in daemon.runtime_dir.glob("clocks/v1/*")) / 1e6
    return Rest(percent, sum(map(pss_mb, pids)) + rings_mb, since_ns)


def with_clocks(count):
    """Return the share of a core for each, and the memory of all."""
    names = [f"sim{i}" for i in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(folder, "".join(SIM.replace('"sim"', f'"{name}"') for name in names))
        try:
            rest = at_rest(daemon.start(*names))
            return rest.percent / count, rest.mb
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
