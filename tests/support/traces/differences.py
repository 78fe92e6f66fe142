"""Replays random hosts, and holds the bound on the time between two stamps to the truth.

`python -m tests.support.traces.differences FIRST LAST` does so for those seeds.
"""

import io
import math
import sys
import tempfile
from array import array
from typing import NamedTuple

import numpy as np

from phcsyncd.answers import concatenate_times
from phcsyncd.convert.clocks import store_opener
from phcsyncd.daemon.replay import TracePlayer
from phcsyncd.formats.trace import read_trace
from phcsyncd.history.records import Description
from phcsyncd.model.burst import Settings
from phcsyncd.native import bulk
from phcsyncd.reader import lookup
from phcsyncd.reports.delays import counted_rate
from phcsyncd.shm.layout import take_snapshot
from tests.support import histories
from tests.support.traces.hosts import RAW_ORIGIN, Dice, Host, World, count, within
from tests.support.traces.promises import trace_of

PAIRS, PAIRS_AN_UPSET = 3000, 60


class Verdict(NamedTuple):
    #: These two count delays that came from counts, and are outside their bounds.
    broken: int
    #: The counter jumped between the two, by too little to begin an epoch.
    excused: int
    #: Of the bound to the sum of the ends'.
    median_share: float


def history_of(world, folder):
    trace = read_trace(io.StringIO(trace_of(world)), "trace")
    player = TracePlayer(trace.counter, Settings(interval_ns=trace.interval_ns), trace.bursts)
    player.ask(int(world.end) + RAW_ORIGIN, 1)
    khz, stamp_bits, wrap_bits, is_phc, _ = trace.counter
    tick_ns = math.ceil(trace.counter.resolution_ns)
    about = Description("nic", "nic", "page", "boot", khz, stamp_bits, wrap_bits, is_phc, tick_ns)
    histories.write(folder, about, take_snapshot(player.writer.timeline, 0, 2**16).segments)
    return store_opener([folder], "", print)("nic")


def pairs_of(world):
    """Starts and ends, anywhere, and on both sides of each upset."""
    dice = Dice(world.host.seed, "pairs of stamps")
    upsets = np.repeat(world.moments + [when for when, _ in world.steps], PAIRS_AN_UPSET)
    middles = np.concatenate((dice.uniform(0, world.end, PAIRS), upsets))
    lengths = 10 ** dice.uniform(2, 6.5, middles.size)
    starts = middles - dice.uniform(0, 1, middles.size) * lengths
    ends = starts + lengths
    is_seen = (starts > world.done[0]) & (ends < world.begun[-1])
    is_seen &= ~within(world.stuck, starts) & ~within(world.stuck, ends)
    return starts[is_seen], ends[is_seen]


def convert(store, stamp, near_ns):
    return lookup.convert(store, memoryview(array("Q", [stamp])), near_ns)


def judge(host):
    world = World(host)
    moments = pairs_of(world)
    stamps = [array("Q", world.stamp(at).tolist()) for at in moments]
    truths = [world.realtime(at) for at in moments]
    with tempfile.TemporaryDirectory() as folder:
        store = history_of(world, folder)
        answers = [
            concatenate_times([convert(store, *pair) for pair in zip(*end, strict=True)])
            for end in zip(stamps, truths, strict=True)
        ]
        epochs = range(max(max(times.epoch) for times in answers) + 1)
        rates = array("Q", [n for epoch in epochs for n in counted_rate(store, epoch)])
    starts_ns, ends_ns = (np.asarray(times.time_ns) for times in answers)
    kept = (starts_ns > 0) & (ends_ns > 0)
    sums = np.asarray(answers[0].bound_ns) + np.asarray(answers[1].bound_ns)
    narrowed = sums.copy()
    ends = [(own, times.time_ns, times.epoch) for own, times in zip(stamps, answers, strict=True)]
    counted_ns = np.frombuffer(bulk.count_delays(narrowed, *ends, b"", rates), np.int64)
    # The truth is the time that passed, whatever the system clock did meanwhile.
    misses = abs(counted_ns - starts_ns - (moments[1] - moments[0]))
    outside = np.flatnonzero(kept & (narrowed != sums) & (misses > narrowed))
    excused = sum(count(world.jumps, moments[0][i], moments[1][i]) > 0 for i in outside)
    return Verdict(
        int(outside.size - excused), int(excused), float(np.median(narrowed[kept] / sums[kept]))
    )


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    verdicts = {seed: judge(Host.draw(seed)) for seed in range(first, last + 1)}
    for seed, verdict in verdicts.items():
        if verdict.broken or verdict.excused:
            print(f"seed {seed}: {verdict}")
    print(f"median share of the sum: {np.median([v.median_share for v in verdicts.values()]):.2f}")
    sys.exit(any(verdict.broken for verdict in verdicts.values()))
