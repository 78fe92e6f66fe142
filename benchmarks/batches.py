"""Measures `convert_many` on each timescale and in each order, for small and large batches.

Costs are CPU time. The stamps of a batch are spread over the whole of a short, a medium or a long
history, because the cost depends on how many stamps share a segment.
"""

import contextlib
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import phcsyncd
from benchmarks.common import compare, earlier_segments, periods
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.model.segment import RATE_ONE
from phcsyncd.utc.period import PERIOD_NS
from tests.support.histories import NIC, PHC, T0, S, write
from tests.support.timelines import segment

#: The number of segments that a steered host makes in a day.
DAY_SEGMENTS = 160_000
NUMPY = "NumPy's float subtract, multiply, add"
LARGE, SMALL = 2_000_000, 1000
#: The paths that have a target: an order, a timescale, and the most that the ratio may be.
TARGETS = (("shuffled", "realtime", 8), ("ordered", "phc", 3), ("shuffled", "utc", 10))
OTHERS = (
    ("ordered", "realtime"),
    ("ordered", "utc"),
    ("shuffled", "tai"),
    ("shuffled", "phc"),
    ("from 8 queues", "realtime"),
    ("with 30% zeros", "realtime"),
    ("with 30% zeros", "utc"),
)


def compare_batches():
    """Print the rows, which are part of the readers' table."""
    with history_of(30) as (clock, lines):
        compare_paths(clock, "2 million stamps from 30 s", lines, LARGE, TARGETS + OTHERS)
        compare_paths(clock, "1,000 stamps from 3 s", lines[: len(lines) // 10], SMALL, TARGETS)
    with history_of(86_400) as (clock, lines):
        hour, untargeted = lines[: len(lines) // 24], [path[:2] for path in TARGETS]
        compare_paths(clock, "2 million stamps from an hour", hour, LARGE, TARGETS)
        compare_paths(clock, "2 million stamps from a day", lines, LARGE, untargeted)
        compare_paths(clock, "1,000 stamps from a day", lines, SMALL, untargeted)


@contextlib.contextmanager
def history_of(length_s):
    """Yield a clock and its segments, in a history that also has its PHC and the bounds to UTC."""
    last = segment(2**46, T0, (32 << 48) // 5, 1, tai_offset_s=37)
    lines, rng = earlier_segments(last, DAY_SEGMENTS * length_s // 86_400), random.Random(1)
    since_ns = lines[0].time_ns - PERIOD_NS
    phc = [segment(since_ns, since_ns, int(RATE_ONE), S)]
    while phc[-1].time_ns < T0:  # a servo gives each PHC segment a different rate
        rate = int(RATE_ONE * rng.uniform(0.99999, 1.00001))
        phc.append(segment(phc[-1].end, phc[-1].end_ns, rate, rng.randrange(S // 4, 3 * S // 4)))
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(UtcWriter(folder)) as writer:
            for period in periods(NIC.boot_id, since_ns, T0 + PERIOD_NS):
                writer.append(period)
        write(write(Path(folder), NIC, lines), PHC, phc)
        with phcsyncd.open_history(folder, "nic") as clock:
            yield clock, lines


def compare_paths(clock, what, lines, count, paths):
    """Print a row for each path, on `count` stamps that are evenly spread over the segments."""
    first, index, rng = lines[0].first, np.arange(count), np.random.default_rng(1)
    ordered = (first + index * ((lines[-1].end - first) // count)).astype(np.uint64)
    orders = {
        "ordered": ordered,
        "shuffled": rng.permutation(ordered),
        "from 8 queues": ordered[np.argsort(index + rng.integers(8, size=count) * count // 200)],
        "with 30% zeros": ordered * (rng.random(count) > 0.3),
    }

    def cost_ns(work):
        repeats = max(100_000 // count, 1)
        start_ns = time.process_time_ns()
        for _ in range(repeats):
            work()
        return (time.process_time_ns() - start_ns) / repeats / count

    def floats():
        return (ordered - first) * 1.000031 + T0

    for order, to, *most in paths:
        convert = partial(clock.convert_many, orders[order], to=to)
        assert np.array_equal(np.asarray(convert().status) == 1, orders[order] != 0)
        rounds = [(cost_ns(convert), cost_ns(floats)) for _ in range(7)]
        compare(f'{what}, {order}, `to="{to}"`, a stamp', NUMPY, rounds, *most)
