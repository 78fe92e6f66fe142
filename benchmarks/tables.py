"""Measures `convert` on tables of each format, against a short Polars script around our reader.

Each figure is the CPU time of a whole command, including its start-up. Arguments choose the paths
whose names contain them, as in `python -m benchmarks.tables JSON`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import HEADINGS, compare, head
from benchmarks.files import cost, stamps, write_history
from tests.support.harness import COMMAND

SIZES, ROUNDS = (10_000, 2_000_000), 3
PATTERN = r"order=(?P<order>\d+) venue=(?P<venue>\w+) tsc=(?P<stamp>\d+)"
POLARS = f"""
import sys, polars as pl, phcsyncd
history, source, target = sys.argv[1:]
def read_log(path):
    lines = pl.read_csv(path, has_header=False, separator="\\t", quote_char=None).to_series()
    return lines.str.extract_groups({PATTERN!r}).struct.unnest().cast({{"stamp": pl.UInt64}})
read = dict(csv=pl.read_csv, jsonl=pl.read_ndjson, parquet=pl.read_parquet, log=read_log,
            txt=lambda path: pl.read_csv(path, separator=" "))[source.rpartition(".")[2]]
table = read(source)
times = phcsyncd.open_history(history, "nic").convert_many(table["stamp"])
table = table.hstack(pl.DataFrame(times).drop("epoch"))
write = dict(jsonl=table.write_ndjson, parquet=table.write_parquet)
write.get(target.rpartition(".")[2], table.write_csv)(target)
"""
#: Each path's name, its input, and its output's suffix.
PATHS = (
    ("CSV", "orders.csv", ".csv"),
    ("CSV, shuffled", "shuffled.csv", ".csv"),
    ("CSV, 30% zeros", "zeros.csv", ".csv"),
    ("CSV to Parquet", "orders.csv", ".parquet"),
    ("CSV to JSON Lines", "orders.csv", ".jsonl"),
    ("Parquet to CSV", "orders.parquet", ".csv"),
    ("Parquet to JSON Lines", "orders.parquet", ".jsonl"),
    ("JSON Lines", "orders.jsonl", ".jsonl"),
    ("JSON Lines to Parquet", "orders.jsonl", ".parquet"),
    ("JSON Lines to CSV", "orders.jsonl", ".csv"),
    ("parted by spaces", "orders.txt", ".txt"),
    ("`--pattern`", "orders.log", ".log"),
    ("`--pattern` to Parquet", "orders.log", ".parquet"),
)
OPTIONS = {".txt": ["--delimiter", "space"], ".log": ["--pattern", PATTERN]}


def write_inputs(folder, count):
    """Write a log of orders in each format, with text, nulls, prices and reals of 17 digits."""
    rng, notes = np.random.default_rng(3), pl.Series([None, "ok", 'late, "twice"'])
    table = pl.DataFrame({
        "order": rng.permutation(count) + 10**7,
        "venue": rng.choice(["XNAS", "XLON", "BATS", "XCME"], count),
        "stamp": stamps(count),
        "price": rng.integers(9000, 12_000, count) / 100,
        "score": rng.random(count) + 0.5,
        "note": notes.gather(rng.choice(3, count, p=[0.7, 0.29, 0.01])),
    })  # fmt: skip
    table.write_csv(folder / "orders.csv")
    table.write_ndjson(folder / "orders.jsonl")
    table.write_parquet(folder / "orders.parquet")
    table.drop("note").write_csv(folder / "orders.txt", separator=" ")
    table[rng.permutation(count)].write_csv(folder / "shuffled.csv")
    table.with_columns(table["stamp"] * (rng.random(count) > 0.3)).write_csv(folder / "zeros.csv")
    lines = table.select(pl.format("INFO order={} venue={} tsc={} px={}", *table.columns[:4]))
    lines.write_csv(folder / "orders.log", include_header=False)


def main(words=("",)):
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        history = write_history(folder / "history", 1)
        convert = [*COMMAND, "convert", "--clock", "nic", "--history", history]
        for count in SIZES:
            write_inputs(folder, count)
            for what, source, suffix in PATHS:
                if not any(word in what for word in words):
                    continue
                path, out, rounds = folder / source, folder / f"out{suffix}", []
                ours = [*convert, "--input", path, "--output", out, *OPTIONS.get(path.suffix, ())]
                for _ in range(ROUNDS):
                    rounds.append([])
                    for command in (ours, [sys.executable, "-c", POLARS, history, path, out]):
                        rounds[-1].append(cost(command).cpu_ns)
                        out.unlink()  # deleting an old output must not be timed
                compare(f"{what}, {count:,} rows", "Polars", rounds, 1)


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
