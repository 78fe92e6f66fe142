"""`convert_many` with Arrow, pandas and Polars columns as input, and their tables as output."""

import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import phcsyncd
from tests.support.converting import HISTORY
from tests.support.harness import run
from tests.support.histories import FIRST, T0

STAMPS = [FIRST, None, FIRST + 1, 5]
ROWS = [
    (T0, 100, "settled", 1),
    (None, None, "out_of_range", None),
    (T0 + 4, 100, "settled", 1),
    (None, None, "out_of_range", None),
]
NAMES = ["time_ns", "bound_ns", "status", "epoch"]
COLUMNS = {
    "arrow": pa.array(STAMPS, pa.uint64()),
    "arrow, signed": pa.array([FIRST, -1, FIRST + 1, None]),
    "arrow, sliced": pa.array([7, None, 9, *STAMPS, 8]).slice(3, 4),
    "arrow, chunked": pa.chunked_array([STAMPS[:1], [], STAMPS[1:]], pa.int64()),
    "arrow, dictionary": pa.array(STAMPS).dictionary_encode(),
    "pandas": pd.Series(STAMPS, dtype="UInt64"),
    "pandas, plain": pd.Series([FIRST, -1, FIRST + 1, 5]),
    "pandas, on arrow": pd.Series(STAMPS, dtype="uint64[pyarrow]"),
    "pandas, objects": pd.Series([FIRST, pd.NA, FIRST + 1, 2**64 - 1], dtype=object),
    "pandas, index": pd.Index(STAMPS, dtype="Int64"),
    "polars": pl.Series(STAMPS, dtype=pl.UInt64),
    "polars, chunked": pl.concat([pl.Series(STAMPS[:2]), pl.Series(STAMPS[2:])], rechunk=False),
    "numpy, masked": np.ma.array([FIRST, FIRST, FIRST + 1, 5], mask=[0, 1, 0, 0]),
    "list": STAMPS,
}


@pytest.fixture(scope="module")
def clock():
    """Open the NIC's clock in the sample history, whose counter ticks every 4 ns."""
    return phcsyncd.open_history(HISTORY, "nic")


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_null_gets_no_time(clock, column):
    assert clock.convert_many(column) == clock.convert_many([FIRST, 0, FIRST + 1, 5])


def test_a_value_under_a_null_is_not_converted(clock):
    values = pa.array([FIRST, FIRST]).buffers()[1]
    column = pa.Array.from_buffers(pa.int64(), 2, [pa.py_buffer(b"\x02"), values])
    assert list(clock.convert_many(column).time_ns) == [phcsyncd.NO_TIME, T0]


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pd.Series(STAMPS), "UInt64"),
        (pl.Series([1.0]), "floats"),
        (pa.array(["5"]), "cast it"),
        (pl.Series([5], dtype=pl.Int128), "cast it"),
        (pd.Series(pd.to_datetime([T0])), "cast it"),
        (pl.DataFrame({"stamp": STAMPS}), "whole table"),
        (pd.DataFrame({1: STAMPS}), "whole table"),
    ],
)
def test_a_column_of_an_unsupported_type_or_a_whole_table_is_refused(clock, column, words):
    with pytest.raises(phcsyncd.InvalidStamp, match=words):
        clock.convert_many(column)


def test_answers_convert_to_arrow_polars_duckdb_and_pandas_tables(clock):
    times = clock.convert_many(STAMPS)
    table, frame = pa.table(times), pl.DataFrame(times)
    assert table.column_names == frame.columns == NAMES
    assert [tuple(row.values()) for row in table.to_pylist()] == frame.rows() == ROWS
    assert duckdb.sql("select * from times").fetchall() == ROWS
    for found in (times.to_pandas(), table.to_pandas()):
        assert list(found) == NAMES and found["time_ns"].dtype == "Int64"
        assert [tuple(None if v is pd.NA else v for v in row) for row in found.values] == ROWS


def test_the_answers_behave_as_a_sequence(clock):
    times = clock.convert_many(STAMPS)
    first, refused, third, _ = answers = list(times)
    assert times == answers == times[:] and times != answers[1:]
    assert list(reversed(times)) == answers[::-1]
    assert first in times and (times.index(third), times.count(refused)) == (2, 2)


def test_polars_reads_the_answers_through_arrow_alone(clock, monkeypatch):
    times = clock.convert_many(STAMPS)
    for method in ("__iter__", "__getitem__"):
        monkeypatch.setattr(phcsyncd.Times, method, None)
    assert pl.DataFrame(times).rows() == ROWS


def test_pandas_joins_each_answer_to_its_own_row(clock):
    log = pd.DataFrame({"stamp": FIRST + np.arange(5)}).iloc[[4, 0, 2]]
    joined = log.join(clock.convert_many(log["stamp"]).to_pandas())
    assert list(joined["time_ns"]) == [T0 + 16, T0, T0 + 8]


def test_tables_share_memory_with_the_answers_and_keep_it_alive(clock):
    times = clock.convert_many(np.arange(FIRST, FIRST + 1000))
    ours = np.asarray(times.time_ns)
    for column in (
        pa.table(times)["time_ns"],
        pl.DataFrame(times)["time_ns"],
        times.to_pandas()["time_ns"],
    ):
        assert np.shares_memory(ours, column.to_numpy())
    table = pa.table(times)
    del times, ours
    assert table["time_ns"][999].as_py() == T0 + 3996


def test_an_empty_column_gives_an_empty_table(clock):
    for column in (
        pa.array([], pa.uint64()),
        pl.Series([], dtype=pl.Int64),
        pd.Series([], dtype="Int64"),
    ):
        times = clock.convert_many(column)
        assert pa.table(times).shape == pl.DataFrame(times).shape == (0, 4)
        assert times.to_pandas().shape == (0, 4)


def test_a_reader_imports_no_data_frame_library_and_reads_columns_without_pyarrow():
    code = f"""
import sys, phcsyncd
clock = phcsyncd.open_history({str(HISTORY)!r}, "nic")
list(clock.convert_many([{FIRST}]))
assert not {{"numpy", "pandas", "polars", "pyarrow"}} & set(sys.modules)
sys.modules["pyarrow"] = None
import polars
times = clock.convert_many(polars.Series([{FIRST}, None]))
print(times.time_ns[0])
polars.DataFrame(times)
"""
    done = run(sys.executable, "-c", code, status=1)
    assert done.stdout == f"{T0}\n" and 'pip install ".[arrow]"' in done.stderr
