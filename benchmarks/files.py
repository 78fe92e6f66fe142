"""Measures `convert` and `latency` on large files, against other tools that do similar work.

Unless a row says otherwise, its figure is the CPU time of a whole command, including its start-up.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import phcsyncd
from benchmarks.common import HEADINGS, compare, earlier_segments, head, row, timed, verdict
from phcsyncd.history.records import Description
from phcsyncd.model.segment import Segment
from phcsyncd.units import NS_PER_DAY
from tests.support import histories
from tests.support.harness import COMMAND, Daemon, run, settled, simulated

ROWS, ROUNDS = 10_000_000, 3
SEGMENTS_A_DAY = 150_000
#: The segment that follows the last one of each synthetic history.
END = Segment(2**47 + 2**46, 20_000 * NS_PER_DAY, int(6.4 * 2**48), 640, 1, 1, 1, True, 37, 25_000)

#: The baseline for CSV: the same conversion, with Polars reading and writing the file.
POLARS_CSV = """
import sys, numpy as np, phcsyncd, polars as pl
history, source, target = sys.argv[1:]
frame = pl.read_csv(source)
times = phcsyncd.open_history(history, "nic").convert_many(frame["stamp"].to_numpy())
names = "time_ns", "bound_ns", "status"
added = {f"stamp_{name}": np.asarray(getattr(times, name)) for name in names}
frame.hstack(pl.DataFrame(added)).write_csv(target)
"""
#: The baseline for Parquet, which writes a table of the output's shape without converting. The
#: stamps stand in for the times, and another column for the bounds and the statuses.
PYARROW = """
import sys, pyarrow.parquet as pq
table = pq.ParquetFile(sys.argv[1]).read()
for name, like in (("time_ns", "stamp"), ("bound_ns", "bytes"), ("status", "bytes")):
    table = table.append_column(name, table[like])
pq.write_table(table, sys.argv[2])
"""
#: The baseline for `latency`. It leaves the delays in counts, so it does no conversion and computes
#: no bounds.
POLARS_LATENCY = """
import sys, polars as pl
delays = pl.read_csv(sys.argv[1], columns=["post", "cqe"]).select(pl.col("cqe") - pl.col("post"))
print([delays["cqe"].quantile(q, "nearest") for q in (0, 0.5, 0.9, 0.99, 0.999, 1)])
"""
#: Runs a command and prints its CPU time and peak memory. The command needs a small, new parent,
#: because a child's peak memory starts from its parent's.
MEASURE = """
import os, sys
_, status, used = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status) not in (0, 3))  # 3 says that some stamp got no time
"""


class Cost(NamedTuple):
    cpu_ns: float
    peak_mb: float


def cost(command, **options):
    """Run a command, and return its CPU time and peak memory."""
    done = run(sys.executable, "-S", "-c", MEASURE, *command, **options)
    cpu_s, peak_kib = done.stdout.split()[-2:]
    return Cost(float(cpu_s) * 1e9, int(peak_kib) * 1024 / 1e6)


def write_history(folder, days):
    """Write `days` of history for the clock `nic`, ending at END, and return `folder`."""
    description = Description("nic", "0000:03:00.0/cycles", "page", "boot", 156_250, 48, 48)
    return histories.write(folder, description, earlier_segments(END, days * SEGMENTS_A_DAY))


def stamps(count):
    """Return `count` increasing stamps that end shortly before END."""
    gaps = np.random.default_rng(1).integers(1, 100_000, count)
    return END.first - 10**9 - np.cumsum(gaps)[::-1]


def log(count):
    """Return a data frame like a log of RDMA completions, with `count` rows."""
    numbers = np.arange(count)
    columns = {"wr_id": numbers, "stamp": stamps(count), "qp": numbers % 64}
    return pl.DataFrame(columns).with_columns(bytes=4096)


def write_csv(path, count):
    log(count).write_csv(path)


def write_parquet(path, count):
    pq.write_table(log(count).to_arrow(), path)


def write_pairs(path, count):
    """Write a CSV log with a start stamp and an end stamp in each row."""
    ticks = np.random.default_rng(2).lognormal(6.5, 0.7, count).astype(int)
    log(count).rename({"stamp": "post"}).with_columns(cqe=pl.col("post") + ticks).write_csv(path)


class Bench:
    """Runs the file benchmarks in a folder, against one day of history."""

    def __init__(self, folder):
        self.folder, self.day = folder, write_history(folder / "1", 1)
        self.clock = ["--clock", "nic", "--history", self.day]

    def case(self, what, write, suffix, baseline, theirs, most, most_mb, ours=None):
        """Print the rows for one format: CPU time against a baseline, scaling, and peak memory.

        `write` creates an input with a given number of rows. `theirs` and `ours` take an input path
        and an output path, and return a command. `most` limits the ratio to the baseline, and
        `most_mb` limits the peak memory.
        """
        large, small, out, copy = (self.folder / f"{name}{suffix}" for name in "abcd")
        write(large, ROWS)
        write(small, ROWS // 10)
        ours, rounds = ours or self.convert, []
        for _ in range(ROUNDS):
            commands = ours(small, copy), ours(large, out), theirs(large, copy)
            for path in (out, copy):
                path.unlink(missing_ok=True)  # deleting an old output must not be timed
            rounds.append(list(map(cost, commands)))
        tenth, whole, other = zip(*rounds, strict=True)
        for name, against, costs, limit in (
            (what, baseline, other, most),
            ("the same", "a tenth of it", tenth, 11),
        ):
            pairs = [(a.cpu_ns, b.cpu_ns) for a, b in zip(whole, costs, strict=True)]
            compare(name, against, pairs, limit)
        peak_mb, tenth_mb = (max(each.peak_mb for each in costs) for costs in (whole, tenth))
        target = verdict(peak_mb, most_mb, " MB")
        row(
            "its peak memory",
            f"{peak_mb:.0f} MB",
            "a tenth of it",
            f"{tenth_mb:.0f} MB",
            "",
            target,
        )
        for path in (large, small, out, copy):
            path.unlink(missing_ok=True)

    def convert(self, path, out):
        return [*COMMAND, "convert", *self.clock, "--input", path, "--output", out]

    def latency(self, path, out):
        return [*COMMAND, "latency", path, "--start", "post", "--end", "cqe", *self.clock]

    def files(self):
        """Print the rows for each file format, and for `latency`."""
        python = sys.executable, "-c"
        self.case(
            *("CSV", write_csv, ".csv", "Polars `read_csv`, `convert_many`, `write_csv`"),
            *(lambda path, copy: [*python, POLARS_CSV, self.day, path, copy], 1, 100),
        )
        self.case(
            *(
                "Parquet",
                write_parquet,
                ".parquet",
                "pyarrow reading, and writing the result's shape",
            ),
            *(lambda path, copy: [*python, PYARROW, path, copy], 1.5, 400),
        )
        self.case(
            *("`latency` on CSV", write_pairs, ".csv", "the same percentiles in Polars"),
            *(lambda path, _: [*python, POLARS_LATENCY, path], 1, 100 + 16 * ROWS // 10**6),
            self.latency,
        )

    def histories(self):
        """Print the cost of converting one stamp from 14 days of history, against one day."""
        fortnight, stamp = write_history(self.folder / "14", 14), END.first - 10**9
        one = [*COMMAND, "convert", "--clock", "nic", stamp, "--history"]
        rounds = [[cost([*one, path]).cpu_ns for path in (fortnight, self.day)] for _ in range(15)]
        compare("one stamp from 14 days of history", "from one day", rounds, 2)

        def in_process(path):
            return timed(lambda: phcsyncd.open_history(path, "nic").convert(stamp))

        pairs = [(in_process(fortnight), in_process(self.day)) for _ in range(51)]
        compare("the same, `open_history` and `convert` alone", "from one day", pairs)

    def starts(self):
        """Print the cost of two commands that ask a daemon, against that of an empty command."""
        (self.folder / "daemon").mkdir()
        daemon, empty = (
            Daemon(self.folder / "daemon").start("sim"),
            [sys.executable, "-c", "import click"],
        )
        try:
            settled(daemon.open(), truth := simulated())
            for what, arguments, most in (
                ("`status`", ["status"], 3),
                ("`convert STAMP`", ["convert", "--clock", "sim", truth.stamp], 4),
            ):
                commands = [*COMMAND, *arguments], empty
                rounds = [[cost(c, env=daemon.env).cpu_ns for c in commands] for _ in range(15)]
                compare(f"{what}, from a daemon", "Python's `import click`", rounds, most)
        finally:
            daemon.stop()


def main():
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        bench.files()
        bench.histories()
        bench.starts()
