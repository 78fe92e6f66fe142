"""examples/dask_convert.py, on two worker processes."""

import re
import runpy
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.alignments import B_FIRST, W_FIRST, W_WRAP, saved, stamp_at
from tests.support.harness import ROOT, cli
from tests.support.histories import NIC, T0, S, seconds, write

pytestmark = pytest.mark.slow

RECIPE = ROOT / "examples/dask_convert.py"
AFTERS_NS = range(4, 96 * S, 10**7 + 4)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Yield a client of a local Dask cluster with two worker processes."""
    from distributed import Client, LocalCluster  # Every test worker would pay for it at the top.

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=str(tmp_path_factory.mktemp("dask")),
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def write_log(folder, first, wrap):
    """Write a log as a partitioned Parquet folder and as one file, and return the file's path.

    Only some partitions have nulls. The column `rough` has a null too, among integers that are too
    large for a double.
    """
    stamps = [stamp_at(first, ns, wrap) for ns in AFTERS_NS]
    stamps[5], stamps[3000], stamps[3001] = None, None, 0
    log = pa.table(
        {
            "row": range(len(stamps)),
            "stamp": pa.array(stamps, pa.uint64()),
            "rough": [None if row == 5 else T0 + ns + 1 for row, ns in enumerate(AFTERS_NS)],
        }
    )
    for part in range(13):  # the last is empty
        (folder / f"part={part:02}").mkdir(parents=True)
        pq.write_table(log.slice(800 * part, 800), folder / f"part={part:02}/0.parquet")
    pq.write_table(log, whole := folder.parent / "whole.parquet")
    return whole


@pytest.mark.parametrize("kind", ["history", "alignment", "wrapping"])
def test_the_dask_example_gives_the_same_times_as_one_convert(client, tmp_path, monkeypatch, kind):
    first, wrap, near, near_column = B_FIRST, 2**64, [], []
    clock = ["--align", saved(tmp_path), "--clock", "b/nic"]
    if kind == "history":
        wide = NIC._replace(stamp_bits=64, wrap_bits=64)
        clock = ["--history", write(tmp_path / "state", wide, seconds(90, first)), "--clock", "nic"]
    elif kind == "wrapping":
        first, wrap, clock[-1] = W_FIRST, W_WRAP, "w/nic"
        near, near_column = (
            ["--near", T0, "--until", T0 + AFTERS_NS[-1] + S],
            ["--near-column", "rough"],
        )
    whole, one = write_log(tmp_path / "log", first, wrap), tmp_path / "one.parquet"
    cli("convert", *clock, *near, "--input", whole, "--output", one, status=3)
    from distributed import get_task_stream

    with get_task_stream(client) as tasks:
        places = client.scheduler.address, tmp_path / "log", tmp_path / "times"
        monkeypatch.setattr(sys, "argv", list(map(str, [RECIPE, *places, *clock, *near_column])))
        runpy.run_path(str(RECIPE))["main"]()  # in this process, which has loaded Dask
    expected = pq.read_table(one).drop_columns("stamp_axis")
    found = pq.read_table(tmp_path / "times", columns=expected.column_names).sort_by("row")
    assert found.to_pydict() == expected.to_pydict()
    assert found["stamp_time_ns"][2500].as_py() == T0 + AFTERS_NS[2500]
    assert len({task["worker"] for task in tasks.data if "add_times" in str(task["key"])}) == 2


def test_the_manual_shows_the_recipe():
    [shown] = re.findall(r"(?s)def convert\(.*?(?=```)", (ROOT / "docs/readers.md").read_text())
    assert shown in RECIPE.read_text()
