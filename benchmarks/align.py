"""Measures `align` on simulated fleets: the whole command's CPU time and memory, and its errors."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import phcsyncd
from benchmarks.common import HEADINGS, compare, format_duration, head, row, verdict
from benchmarks.files import cost
from tests.support.fleets.generator import SECOND, Settings, simulate
from tests.support.fleets.judging import judge, table_of, traffic_of
from tests.support.harness import COMMAND

SEED, ROUNDS = 1001, 3
MESSAGES = 16_000_000
PYARROW = "import sys, pyarrow.parquet as pq; pq.ParquetFile(sys.argv[1]).read()"
#: The value of `--stamps` for each of the simulated clocks.
STAMPS = {"oscillator": "unsteered", "realtime": "realtime"}
#: The interval at which clock offsets are compared with the truth.
PROBE_NS = SECOND / 10

EIGHT = Settings(hosts=8, most_rate=100)
#: For each row: the fleet's settings, the clock that stamps messages, and the number of seeds.
FLEETS = {
    "2 hosts": (replace(EIGHT, hosts=2), "oscillator", 8),
    "8 hosts": (EIGHT, "oscillator", 3),
    "64 hosts": (replace(EIGHT, hosts=64), "oscillator", 1),
    "8, with no asymmetry": (replace(EIGHT, asymmetry_ns=0), "oscillator", 2),
    "8, at 1 message a second": (replace(EIGHT, least_rate=1, most_rate=1), "oscillator", 2),
    "8, with five times the wander": (replace(EIGHT, thermal=5), "oscillator", 2),
    "8, with queues of up to 120 s": (replace(EIGHT, longest_episode_s=120), "oscillator", 2),
    "8, on NTP's time": (replace(EIGHT, step_ns=0), "realtime", 2),
}


def write_log(path, hosts, rate, count):
    """Write a simulated fleet's first `count` messages as Parquet, in order of sending."""
    fleet = simulate(Settings(hosts, seed=SEED, least_rate=rate, most_rate=rate))
    order = np.argsort(np.concatenate([flow.sent_ns for flow in fleet.flows]), kind="stable")
    assert len(order) >= count
    table = table_of(traffic_of(fleet)).drop_columns("true_delay_ns")
    del fleet
    pq.write_table(table.take(order[:count]), path)


def align(path, *options):
    """Run `align` on a log, and return its cost."""
    output = path.with_suffix(".phca")
    output.unlink(missing_ok=True)  # deleting an old output must not be timed
    stamps = "--sent", "wire", "--stamps", "unsteered"
    return cost([*COMMAND, "align", path, *stamps, "--output", output, *options])


def megabytes(mb):
    return f"{mb:,.0f} MB"


def many_messages(folder):
    """Print the cost of aligning a long log, against that of only reading it."""
    path = folder / "64.parquet"
    write_log(path, 64, 214, MESSAGES)
    rounds = [(align(path), cost([sys.executable, "-c", PYARROW, path])) for _ in range(ROUNDS)]
    pairs = [(ours.cpu_ns, theirs.cpu_ns) for ours, theirs in rounds]
    compare("64 hosts, 16 million messages", "pyarrow reading the file", pairs, 20)
    peak_mb, their_mb = (max(each.peak_mb for each in costs) for costs in zip(*rounds, strict=True))
    target = verdict(peak_mb, 2000, " MB")
    row("its peak memory", megabytes(peak_mb), "pyarrow's", megabytes(their_mb), "", target)
    delays = align(path, "--delays", folder / "delays.parquet")
    compare("the same, with `--delays`", "without", [(delays.cpu_ns, pairs[-1][0])])
    row("its peak memory", megabytes(delays.peak_mb), "without", megabytes(peak_mb), "", "")


def many_hosts(folder):
    """Print the cost of aligning 1,000 hosts, against that of 100."""
    paths = {hosts: folder / f"{hosts}.parquet" for hosts in (1000, 100)}
    for hosts, path in paths.items():
        write_log(path, hosts, 10.3, 12_000 * hosts)
    large, small = map(align, paths.values())
    compare("1,000 hosts, 12,000 messages each", "100 hosts", [(large.cpu_ns, small.cpu_ns)], 15)
    large_mb, small_mb = (path.with_suffix(".phca").stat().st_size / 1e6 for path in paths.values())
    for what, ours, theirs, most in (
        ("its peak memory", large.peak_mb, small.peak_mb, 15),
        ("its alignment file", large_mb, small_mb, None),
    ):
        ratio = f"{ours / theirs:.2f}×", verdict(ours / theirs, most)
        row(what, f"{ours:.3g} MB", "100 hosts", f"{theirs:.3g} MB", *ratio)


class Errors(NamedTuple):
    """The errors of a set of answers. Each array has NaN where no answer was given."""

    error_ns: np.ndarray
    #: The ends of each answer's interval, minus the true value.
    least_ns: np.ndarray
    most_ns: np.ndarray

    def cells(self):
        """Return the table cells: RMS error, two interval widths, misses and the share answered."""
        error_ns, least_ns, most_ns = np.array(self)[:, np.isfinite(self.error_ns)]
        missed = np.count_nonzero((least_ns > 0) | (most_ns < 0))
        return (
            f"{np.sqrt(np.mean(error_ns**2)):,.0f} ns",
            *map(format_duration, np.quantile(most_ns - least_ns, [0.5, 0.99])),
            f"{missed:,} of {len(error_ns):,}",
            f"{len(error_ns) / len(self.error_ns):.1%}",
        )


def delay_errors(rows):
    """Return the rows of `Errors` for the one-way delays in a table of `align`'s results."""
    columns = rows.delay_ns, rows.delay_least_ns, rows.delay_most_ns
    return np.array([column - rows.true_delay_ns for column in columns], float)


def offset_errors(path, fleet, axis, seconds):
    """Return the rows of `Errors` for the clock offsets in the alignment file at `path`.

    Every host's clock is read at the same true times as the reference clock. Each reading is
    converted, and compared with the reference's reading.
    """
    true_ns, alignment = np.arange(0, seconds * SECOND, PROBE_NS), phcsyncd.open_alignment(path)
    wanted_ns, *readings = (host.read(axis, true_ns) for host in fleet.hosts)
    parts = []
    for number, stamps in enumerate(readings, 1):
        times = alignment.clock(f"h{number}").convert_many(stamps.astype(np.uint64))
        time_ns, bound_ns = np.asarray(times.time_ns), np.asarray(times.bound_ns)
        error_ns = np.where(time_ns == phcsyncd.NO_TIME, np.nan, time_ns - wanted_ns)
        parts.append([error_ns, error_ns - bound_ns, error_ns + bound_ns])
    return np.hstack(parts)


def errors(folder, settings, axis, seeds):
    """Align a fleet for each seed, and return the `Errors` of all delays and of all offsets."""
    delays, offsets = [], []
    for seed in range(SEED, SEED + seeds):
        fleet = simulate(replace(settings, seed=seed))
        options = "--sent", "wire", "--stamps", STAMPS[axis], "--reference", "h0"
        delays.append(delay_errors(judge(folder, traffic_of(fleet, axis), *options).rows))
        offsets.append(offset_errors(folder / "fleet.phca", fleet, axis, settings.seconds))
    return Errors(*np.hstack(delays)), Errors(*np.hstack(offsets))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        head(*HEADINGS)
        many_messages(folder)
        many_hosts(folder)
        cells = [[each.cells() for each in errors(folder, *fleet)] for fleet in FLEETS.values()]
    for what, rows in zip(("One-way delays", "Offsets"), zip(*cells, strict=True), strict=True):
        print()
        head(what, "RMS error", "Median width", "99% width", "Intervals missed", "Answered")
        for fleet, fleet_cells in zip(FLEETS, rows, strict=True):
            row(fleet, *fleet_cells)
