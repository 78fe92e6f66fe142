"""Measures the daemon's cost on a card with many functions, and its load on their shared PHC."""

import tempfile

from benchmarks.common import head, row, verdict
from benchmarks.daemon import idle_cost
from tests.support.harness import Daemon, check_answers
from tests.support.nics import READS, Host

FUNCTIONS = 64


def measure(count):
    """Return the daemon's idle cost with `count` emulated functions, and its PHC reads a second."""
    with tempfile.TemporaryDirectory() as folder:
        host = Host(f"{folder}/host")
        first, *_ = host.shared_card(count)
        truths = {f"mlx5_{i}": first.counter.truth for i in range(count)}
        truths |= {f"mlx5_{i}.phc": first.phc.truth for i in range(count)}
        daemon = Daemon(folder, "", env=host.env)
        try:
            idle = idle_cost(daemon.start(*truths))
            calls = first.phc.calls(*READS, since_ns=idle.since_raw_ns)
            check_answers(daemon, truths, count=3)
        finally:
            daemon.stop()
    reads_per_s = sum(call.reads for call in calls[1:]) * 1e9 / (calls[-1].raw_ns - calls[0].raw_ns)
    return idle, round(reads_per_s)


def main():
    head("Functions", "Of a core", "PSS, with full rings", "Target", "PHC reads a second", "Target")
    one, one_reads = measure(1)
    row(1, f"{one.percent:.1f}%", f"{one.mb:.0f} MB", "", one_reads, "")
    many, reads = measure(FUNCTIONS)
    memory = f"{many.mb:.0f} MB", verdict(many.mb, 350, " MB")
    row(FUNCTIONS, f"{many.percent:.1f}%", *memory, reads, verdict(reads, one_reads, ""))
