"""Measures the system's own clocks against a NIC's, in the Python reader of one running daemon."""

import tempfile
import time
from functools import partial

import numpy as np

import phcsyncd
from benchmarks.common import HEADINGS, compare, head
from tests.support.harness import Daemon, simulated

IDS = {
    "realtime": time.CLOCK_REALTIME,
    "monotonic": time.CLOCK_MONOTONIC,
    "monotonic_raw": time.CLOCK_MONOTONIC_RAW,
}
#: The seconds for which the daemon runs first, and the stamps in a batch.
RUN_S, BATCH = 30, 2_000_000
ROUNDS, CALLS = 15, 20_000


def cost_ns(work, count):
    start_ns = time.perf_counter_ns()
    work()
    return (time.perf_counter_ns() - start_ns) / count


def single_ns(clock, stamp):
    """Return the cost of converting a stamp, which `stamp` takes, again and again."""
    convert, stamps = clock.convert, [stamp()] * CALLS
    return cost_ns(lambda: [convert(each) for each in stamps], CALLS)


def cases(daemon, name, read, ends):
    """Return a function for each case of a clock, which measures its cost for a stamp."""
    ordered = np.linspace(0, ends[1] - ends[0], BATCH).astype(np.uint64) + np.uint64(ends[0])
    shuffled = np.random.default_rng(1).permutation(ordered)
    live, stored = daemon.open(name), phcsyncd.open_history(daemon.state_dir, name)
    return {
        "a fresh stamp": partial(single_ns, live, read),
        "an ordered batch": partial(cost_ns, partial(live.convert_many, ordered), BATCH),
        "a shuffled batch": partial(cost_ns, partial(live.convert_many, shuffled), BATCH),
        "a stamp from a history": partial(single_ns, stored, lambda: ends[0]),
        "a shuffled batch from a history": partial(
            cost_ns, partial(stored.convert_many, shuffled), BATCH
        ),
    }


def main():
    head(*HEADINGS)
    reads = {name: partial(time.clock_gettime_ns, number) for name, number in IDS.items()}
    reads["sim"] = lambda: simulated().stamp
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        daemon.start("sim")
        firsts = {name: read() for name, read in reads.items()}
        time.sleep(RUN_S)
        ends = {name: (firsts[name], read()) for name, read in reads.items()}
        time.sleep(6)  # until all those stamps are in the history
        by_clock = {name: cases(daemon, name, read, ends[name]) for name, read in reads.items()}
        for name in IDS:
            for what, ours in by_clock[name].items():
                rounds = [(ours(), by_clock["sim"][what]()) for _ in range(ROUNDS)]
                compare(f"`{name}`, {what}", "a `simulated` clock", rounds, 1.1)
