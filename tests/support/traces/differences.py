"""Replays random hosts, and checks the bound on the time between two stamps of one counter.

Such a delay can be computed from the difference of the counts, which gives a narrower bound than
the sum of the two stamps' bounds. This module compares those delays with the true elapsed time.

`python -m tests.support.traces.differences FIRST LAST` checks that range of seeds.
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
from tests.support.traces.hosts import RAW_ORIGIN, Host, RandomStream, World, count, within
from tests.support.traces.promises import trace_of

#: The number of pairs of stamps taken at random times, and the number around each disturbance.
PAIRS, PAIRS_PER_DISTURBANCE = 3000, 60


class Verdict(NamedTuple):
    """The results for one host."""

    #: The number of delays that were computed from counts and lie outside their bounds, other than
    #: the excused ones.
    broken: int
    #: The number that lie outside their bounds because the counter jumped between the two stamps,
    #: by too little to begin a new epoch.
    excused: int
    #: The median ratio of a delay's bound to the sum of its two stamps' bounds.
    median_share: float


def history_of(world, folder):
    """Replay a world's trace, write the segments as a history, and return a store that reads it."""
    trace = read_trace(io.StringIO(trace_of(world)), "trace")
    player = TracePlayer(trace.counter, Settings(interval_ns=trace.interval_ns), trace.bursts)
    player.ask(int(world.end) + RAW_ORIGIN, 1)
    khz, stamp_bits, wrap_bits, is_phc, *_ = trace.counter
    tick_ns = math.ceil(trace.counter.resolution_ns)
    description = Description(
        "nic", "nic", "page", "boot", khz, stamp_bits, wrap_bits, is_phc, tick_ns
    )
    histories.write(folder, description, take_snapshot(player.writer.timeline, 0, 2**16).segments)
    return store_opener([folder], "", print)("nic")


def pairs_of(world):
    """Return the start and end times of short intervals, at random and around each disturbance.

    The intervals last 100 ns to 3 ms. Those outside the sampled time, or with an end at which the
    counter is stuck, are left out.
    """
    rng = RandomStream(world.host.seed, "pairs of stamps")
    disturbances = np.repeat(
        world.disturbance_times + [when for when, _ in world.steps], PAIRS_PER_DISTURBANCE
    )
    middles = np.concatenate((rng.uniform(0, world.end, PAIRS), disturbances))
    lengths = 10 ** rng.uniform(2, 6.5, middles.size)
    starts = middles - rng.uniform(0, 1, middles.size) * lengths
    ends = starts + lengths
    is_seen = (starts > world.done[0]) & (ends < world.begun[-1])
    is_seen &= ~within(world.stuck, starts) & ~within(world.stuck, ends)
    return starts[is_seen], ends[is_seen]


def convert(store, stamp, near_ns):
    """Convert one stamp, as a batch of one."""
    return lookup.convert(store, memoryview(array("Q", [stamp])), near_ns)


def judge(host):
    """Replay a host, and return how the bounds on its delays compare with the truth."""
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
