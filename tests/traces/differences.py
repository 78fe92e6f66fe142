"""Replays random hosts, and holds the bound on the time between two stamps to the truth.

`python -m tests.traces.differences FIRST LAST` does so for those seeds.
"""

import io
import math
import sys
import tempfile
from array import array
from typing import NamedTuple

import numpy as np

from phcsyncd.analysis.shared_error import narrow, shared_error
from phcsyncd.answers import joined
from phcsyncd.clock import lookup
from phcsyncd.convert.clocks import store_opener
from phcsyncd.formats.trace import read_trace
from phcsyncd.history.records import Description
from phcsyncd.model.burst import Settings
from phcsyncd.replay.player import Player
from phcsyncd.timeline.layout import take_snapshot
from tests import histories
from tests.traces.hosts import RAW_ORIGIN, Dice, Host, World, count, within
from tests.traces.promises import trace_of

PAIRS, PAIRS_AN_UPSET = 3000, 60


class Verdict(NamedTuple):
    #: These two count pairs whose ends are within their own bounds, but whose difference is not.
    broken: int
    #: The counter jumped between the two, and no burst showed it.
    excused: int
    #: Of the bound to the sum of the ends'.
    median_share: float


def history_of(world, folder):
    trace = read_trace(io.StringIO(trace_of(world)), "trace")
    player = Player(trace.counter, Settings(interval_ns=trace.interval_ns), trace.bursts)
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
            joined([convert(store, *pair) for pair in zip(*end, strict=True)])
            for end in zip(stamps, truths, strict=True)
        ]
        shared = shared_error(store)
    errors = [
        np.asarray(times.time_ns) - truth for times, truth in zip(answers, truths, strict=True)
    ]
    bounds = [np.asarray(times.bound_ns) for times in answers]
    hold = [
        (np.asarray(t.status) <= 4) & (abs(e) <= b)
        for t, e, b in zip(answers, errors, bounds, strict=True)
    ]
    kept, sums = hold[0] & hold[1], bounds[0] + bounds[1]
    narrowed = sums.copy()
    narrow(memoryview(narrowed), stamps, answers, shared)
    misses = abs(errors[1] - errors[0])
    outside = np.flatnonzero(kept & (misses > narrowed))
    excused = sum(count(world.jumps, moments[0][i], moments[1][i]) > 0 for i in outside)
    return Verdict(outside.size - excused, excused, float(np.median(narrowed[kept] / sums[kept])))


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    verdicts = {seed: judge(Host.draw(seed)) for seed in range(first, last + 1)}
    for seed, verdict in verdicts.items():
        if verdict.broken or verdict.excused:
            print(f"seed {seed}: {verdict}")
    print(f"median share of the sum: {np.median([v.median_share for v in verdicts.values()]):.2f}")
    sys.exit(any(verdict.broken for verdict in verdicts.values()))
