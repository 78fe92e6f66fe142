"""Measures the daemon's cost with many functions and many cards, and its load on their PHCs."""

import statistics
import tempfile

from benchmarks.common import head, row, verdict
from benchmarks.daemon import idle_cost, percent
from tests.support.harness import Daemon, check_answers
from tests.support.nics import READS, Host

#: The numbers of cards and of functions on each, with the limits on the CPU time, as a multiple of
#: the first host's, and on the memory.
HOSTS = [(1, 1, None, None), (1, 64, 3, 150), (8, 1, 7, None)]
ROUNDS = 3


def measure(cards, functions):
    """Return the daemon's CPU time a second, its MB, and its reads a second of one card's PHC."""
    with tempfile.TemporaryDirectory() as folder:
        host, truths = Host(f"{folder}/host"), {}
        for card in range(cards):
            first, *_ = host.shared_card(functions, bus=3 + card, first_number=card * functions)
            for i in range(card * functions, (card + 1) * functions):
                truths |= {f"mlx5_{i}": first.counter.truth, f"mlx5_{i}.phc": first.phc.truth}
        daemon = Daemon(folder, "", env=host.env)
        try:
            idle = idle_cost(daemon.start(*truths))
            calls = first.phc.calls(*READS, since_ns=idle.since_raw_ns)
            check_answers(daemon, truths, count=3)
        finally:
            daemon.stop()
    reads_per_s = sum(call.reads for call in calls[1:]) * 1e9 / (calls[-1].raw_ns - calls[0].raw_ns)
    return idle.cpu_ns_per_s, idle.main_ns_per_s, idle.mb, reads_per_s


def main():
    rounds = [[measure(cards, functions) for cards, functions, *_ in HOSTS] for _ in range(ROUNDS)]
    cpu_headings = "Of a core", "The main process", "Ratio", "Target"
    head(
        "Cards", "Functions", *cpu_headings, "PSS, with full rings", "Target", "PHC reads a second"
    )
    for i, (cards, functions, most_ratio, most_mb) in enumerate(HOSTS):
        cpu, main_cpu, mb, reads = map(
            statistics.median, zip(*(each[i] for each in rounds), strict=True)
        )
        ratio = statistics.median(each[i][0] / each[0][0] for each in rounds)
        cpu_cells = percent(cpu), percent(main_cpu), f"{ratio:.2f}×", verdict(ratio, most_ratio)
        row(cards, functions, *cpu_cells, f"{mb:.0f} MB", verdict(mb, most_mb, " MB"), round(reads))
