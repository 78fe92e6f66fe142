"""Prints the benchmarks' Markdown tables, and sets up the data and daemon that several use."""

import contextlib
import random
import statistics
import tempfile
import time

from phcsyncd.daemon.sampler.worker import RING_CAPACITY
from phcsyncd.model.burst import Counter
from phcsyncd.model.segment import RATE_BITS, NewestBurst, Update
from phcsyncd.shm import files
from phcsyncd.shm.layout import take_snapshot
from phcsyncd.shm.utc import MAX_ROWS, UtcFile
from phcsyncd.shm.writer import new_header
from phcsyncd.system import boot_id
from phcsyncd.utc.period import PERIOD_NS, BoundTable, UtcPeriod
from phcsyncd.utc.reading import SyncState, SyncStatus
from tests.support.harness import SIM, Daemon, settled, simulated
from tests.support.time_daemons import StandInChronyd, utc_config

HEADINGS = ("What", "Ours", "Baseline", "Its cost", "Ratio", "Target")


def row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*headings):
    """Print the heading of a Markdown table."""
    row(*headings)
    row(*["---"] * len(headings))


def format_duration(ns):
    """Return a duration to three significant digits, in the largest unit that suits it."""
    size, unit = next(
        (s, u) for s, u in ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns")) if ns >= s or s == 1
    )
    return f"{ns / size:.3g} {unit}"


def verdict(value, most, unit="×"):
    """Return the cell that shows the upper limit `most`, and says MISSED if `value` exceeds it."""
    return "" if most is None else f"≤ {most:g}{unit}{'' if value <= most else ', MISSED'}"


def compare(what, baseline, rounds, most=None):
    """Print a row that compares a cost with its baseline. `most` is the limit on their ratio.

    `rounds` holds pairs of our cost and the baseline's, in nanoseconds. The two of a pair ran back
    to back under the same load, so the ratio shown is the median of the pairs' ratios.
    """
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    row(
        what,
        format_duration(ours),
        baseline,
        format_duration(theirs),
        f"{ratio:.2f}×",
        verdict(ratio, most),
    )


def timed(work, count=1):
    """Return the ns that `work` takes, divided by `count`. Freeing its result is not timed."""
    start_ns = time.perf_counter_ns()
    result = work()
    elapsed_ns = time.perf_counter_ns() - start_ns
    del result
    return elapsed_ns / count


def earlier_segments(first, count):
    """Return `count` segments that lead up to `first`, with lengths typical of a steered host."""
    rng, segments = random.Random(1), [first]
    for _ in range(count):
        span = rng.choice((11, 11, 11, 11, 11, 11, 8, 6, 5, 3)) * 9_765_625 + rng.randrange(20_000)
        start_ns = segments[-1].time_ns - (span * first.rate >> RATE_BITS)
        segments.append(
            first._replace(first=segments[-1].first - span, time_ns=start_ns, span=span)
        )
    return segments[:0:-1]


def periods(boot, since_ns, until_ns):
    """Yield UTC periods with random bounds, so that each needs its own row in a table of bounds."""
    rng, sync_status = (
        random.Random(1),
        SyncStatus("chrony", SyncState.SYNCHRONISED, "192.0.2.1", 2),
    )
    for at_ns in range(since_ns, until_ns, PERIOD_NS):
        bound_ns = rng.randrange(10_000, 90_000)
        yield UtcPeriod(
            boot, at_ns - since_ns, PERIOD_NS, at_ns, at_ns + PERIOD_NS, sync_status, bound_ns
        )


def fill_utc_file(runtime_dir):
    """Fill the shared-memory table of bounds to UTC with periods that end just before now."""
    with contextlib.closing(UtcFile(runtime_dir)) as file:
        file.table, now_ns = BoundTable(), time.time_ns()
        for period in periods(boot_id(), now_ns - (MAX_ROWS + 1) * PERIOD_NS, now_ns - PERIOD_NS):
            file.table.add(period)
        file.publish(file.inherited)


@contextlib.contextmanager
def full_daemon():
    """Yield a running daemon whose ring of segments and table of bounds to UTC are both full.

    The daemon runs briefly and is stopped. Its timeline is rewritten with 11 hours of synthetic
    segments before the real ones, and it then restarts from that timeline.
    """
    with tempfile.TemporaryDirectory() as folder, StandInChronyd() as chronyd:
        daemon = Daemon(folder, SIM + utc_config(chronyd.port)).start("sim")
        try:
            settled(daemon.open(), simulated())
            daemon.stop()
            path = str(daemon.runtime_dir / "clocks/v1/sim")
            identity = files.read_header(path).identity.decode()
            header = new_header(Counter(156_250, 48, 48), RING_CAPACITY, boot_id(), identity)
            writer = files.open_writer(path, header)
            real, checkpoint = (
                take_snapshot(writer.timeline, 0, 1000).segments,
                writer.read_checkpoint(),
            )
            files.retire(path)
            update = Update(
                earlier_segments(real[0], RING_CAPACITY) + real, (), None, NewestBurst(), 0
            )
            files.open_writer(path, header).publish(update, checkpoint)
            fill_utc_file(daemon.runtime_dir)
            daemon.start("sim").wait_utc("synchronised")
            settled(daemon.open(), simulated())
            yield daemon
        finally:
            if daemon.process:
                daemon.stop()
