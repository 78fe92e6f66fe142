"""Converts a column of a partitioned Parquet data set, on Dask's distributed scheduler.

    python dask_convert.py tcp://scheduler:8786 logs/ times/ --align run.phca --clock b/nic

It adds the same time, bound and status as `phcsyncd convert`, but no axis, so give `latency` the
raw stamps and their clock. Each worker needs phcsyncd and pyarrow.
"""

import argparse

import dask
import dask.dataframe as dd
import pandas as pd
from distributed import Client

import phcsyncd


def convert(clock, source, target, column, near_column=None):
    # Without this backend, one null would turn a column of integers into rounded floats.
    log = dd.read_parquet(source, dtype_backend="numpy_nullable")
    shape = add_times(log.head(0), clock, column, near_column)
    # As a delayed object, the clock is stored once in the task graph, and not in every task.
    sent_once = dask.delayed(clock, traverse=False)
    times = log.map_partitions(add_times, sent_once, column, near_column, meta=shape)
    times.to_parquet(target, write_index=False)


def add_times(part, clock, column, near_column):
    """Return one partition with columns added for each stamp's time, bound and status.

    `near_column` has each row's rough time, which tells the wraps of the counter apart. A batch
    takes only one such time, so the rows are converted in groups of one second.
    """
    part = part.reset_index(drop=True)
    if near_column and len(part):
        seconds = part[column].groupby(part[near_column] // 10**9, dropna=False)
        times = pd.concat(
            clock.convert_many(stamps, near_ns=None if pd.isna(s) else int(s) * 10**9).to_pandas()
            for s, stamps in seconds
        )
    else:
        times = clock.convert_many(part[column]).to_pandas()
    times["status"] = times["status"].astype("string").mask(part[column].isna(), "blank")
    return part.join(times.drop(columns="epoch").add_prefix(f"{column}_"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("scheduler", "source", "target"):
        parser.add_argument(name)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--align", metavar="FILE")
    either.add_argument("--history", metavar="PATH", action="append")
    parser.add_argument("--clock", required=True)
    parser.add_argument("--column", default="stamp")
    parser.add_argument("--near-column", help="each row's rough time, in nanoseconds since 1970")
    given = parser.parse_args()
    if given.align:
        clock = phcsyncd.open_alignment(given.align).clock(given.clock)
    else:
        clock = phcsyncd.open_history(given.history, given.clock)
    with Client(given.scheduler):
        convert(clock, given.source, given.target, given.column, given.near_column)


if __name__ == "__main__":
    main()
