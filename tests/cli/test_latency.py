"""`latency`: its delays, bounds, percentiles, groups and plots."""

import json
import math
from array import array

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd import Status
from phcsyncd.reports.latency import histogram
from phcsyncd.reports.percentiles import IntegerBuffer, RankFinder
from tests.support.converting import HISTORY
from tests.support.harness import cli, settled, simulated
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, time_of, write

POST_TO_CQE = ["latency", "-", "--start", "post", "--end", "cqe"]


def figures(text, *options, **keywords):
    """Run `latency` from the column post to the column cqe, and return its JSON report."""
    return json.loads(cli(*POST_TO_CQE, "--json", *options, input=text, **keywords).stdout)


def test_raw_and_converted_columns_give_the_same_percentiles():
    text = "post,cqe\n" + "".join(f"{FIRST + 1 + i},{FIRST + 1 + 26 * i}\n" for i in range(1, 1001))
    got = figures(text, "--clock", "nic", "--history", HISTORY)
    assert got["delay_ns"] == {
        "min": 100,
        "p50": 50_000,
        "p90": 90_000,
        "p99": 99_000,
        "p99.9": 99_900,
        "max": 100_000,
    }
    # A tick of 4 ns; 200 ppm of the delay; and the rounding.
    assert got["bound_ns"] == {"p50": 4 + 10 + 1, "max": 4 + 20 + 1}
    columns = ["--column", "post", "--column", "cqe"]
    converted = cli(
        "convert", "--clock", "nic", "--history", HISTORY, "--input", "-", *columns, input=text
    ).stdout
    assert figures(converted) == got | {"bound_ns": {"p50": 200, "max": 200}}
    assert figures(converted) == json.loads(
        cli(
            "latency", "-", "--start", "post_time_ns", "--end", "cqe", "--json", input=converted
        ).stdout
    )
    assert "--clock" in cli(*POST_TO_CQE, input=text, status=1).stderr


def test_negative_delays_between_two_clocks_are_flagged_and_not_clamped():
    text = (
        "".join(f'{{"post": {FIRST}, "cqe": {T0 + 37 * S + delay}}}\n' for delay in (900, 1000))
        + '{"post": 1}\n'
    )
    text += "".join(
        f'{{"post": {FIRST + 1000}, "cqe": {T0 + 37 * S + 4000 + delay}}}\n'
        for delay in (-50, -900)
    )
    options = ["--start-clock", "nic", "--end-clock", "nic.phc", "--history", HISTORY]
    got = figures(text, *options, status=3)
    assert [got[key] for key in ("rows", "skipped", "negative", "negative_beyond_bound")] == [
        4,
        1,
        2,
        1,
    ]
    assert got["delay_ns"]["min"] == -900
    assert (
        "2 delays are negative, 1 by more"
        in cli(*POST_TO_CQE, *options, input=text, status=3).stdout
    )


def test_a_gap_of_five_microseconds_from_nic_to_application_is_recovered(daemon):
    truths = [simulated() for _ in range(200)]
    settled(daemon.open(), truths[-1])
    text = "post,cqe\n" + "".join(f"{t.stamp},{t.earliest_ns + 5000}\n" for t in truths)
    got = figures(text, "--start-clock", "sim", "--end-clock", "realtime", env=daemon.env)
    width_ns = sorted(t.latest_ns - t.earliest_ns for t in truths)[150]
    assert abs(got["delay_ns"]["p50"] - 5000) <= got["bound_ns"]["max"] + width_ns


def test_a_wr_log_gives_intervals_and_no_wall_time():
    def line(post, cqe, poll):
        deltas = [(poll - ticks) % 2**64 * 4000 % 2**64 // 1000 for ticks in (post, cqe)]
        return (
            f"0001: nsec 0 qid 7 opcode 0 wrid 0x1 host_wr_delta nsec 9000 "
            f"post_sge_ts {post:#x} cqe_sge_ts {cqe:#x} poll_sge_ts {poll:#x} "
            f"post_poll_delta_ns {deltas[0]} cqe_poll_delta_ns {deltas[1]}\n"
        )

    text = line(1000, 1500, 3000) + line(5000, 7010, 7000)
    got = figures(text)
    assert (got["delay_ns"]["min"], got["delay_ns"]["max"], got["bound_ns"]) == (2000, 8040, None)
    for command in (
        [*POST_TO_CQE, "--clock", "nic"],
        ["convert", "--clock", "nic", "--input", "-"],
    ):
        assert "intervals only" in cli(*command, input=text, status=1).stderr


def delays_and_bounds(history, pairs, clock="nic"):
    """Return the delay and the bound that `latency` gives each pair of stamps, in order."""
    text = "post,cqe\n" + "".join(f"{a},{b}\n" for a, b in pairs)
    options = "--clock", clock, "--history", history, "--resolution", "0ns", "--worst", 99
    worst = sorted(figures(text, *options)["worst"], key=lambda row: row["place"])
    return [(row["delay_ns"], row["bound_ns"]) for row in worst]


def test_a_delay_on_a_free_counter_comes_from_its_counts(tmp_path):
    second = S // 4
    lines = seconds(9, bound_ns=900)
    lines[2] = lines[2]._replace(rate=lines[2].rate * 11 // 10)  # the system clock is slewed by 10%
    lines[3:] = [line._replace(time_ns=line.time_ns + S // 10) for line in lines[3:]]
    lines[5] = lines[5]._replace(status=Status.STEPPED, bound_ns=5 * S)
    lines[6:] = [line._replace(time_ns=line.time_ns + 5 * S) for line in lines[6:]]
    lines[8] = lines[8]._replace(epoch=2)
    write(tmp_path, NIC._replace(tick_ns=20), lines)
    expected = {
        (100, 2600): (10_000, 20 + 2 + 1),  # a tick, 200 ppm and the rounding
        (2600, 100): (-10_000, 23),
        (2 * second + 100, 2 * second + 2600): (10_000, 23),  # in the slew
        (6 * second - 100, 6 * second + 2400): (10_000, 23),  # across the step
        (100, second): (S - 400, 1800),  # the sum of the ends' bounds is smaller
        (8 * second - 100, 8 * second + 100): (800, 1800),  # the counter may have jumped
    }
    pairs = [(FIRST + a, FIRST + b) for a, b in [*expected, (4 * second, 7 * second)]]
    *found, (long_ns, bound_ns) = delays_and_bounds(tmp_path, pairs)
    assert found == list(expected.values())
    assert long_ns == 3 * S and 600_000 <= bound_ns < 602_000  # the system clock says 8 s


def test_a_delay_from_counts_is_right_across_a_wrap(tmp_path):
    wrap, first = 2**32, 2**32 - S // 4
    write(tmp_path, NIC._replace(stamp_bits=32, wrap_bits=32), seconds(3, first))
    assert delays_and_bounds(tmp_path, [(wrap - 10, 15)]) == [(100, 5)]


def test_a_delay_on_a_phc_has_the_sum_of_its_ends_bounds(tmp_path):
    """A PHC may have been stepped between the two stamps, so their difference is not enough."""
    write(tmp_path, PHC._replace(tick_ns=1), seconds(3, T0 + 37 * S, count_ns=1))
    assert delays_and_bounds(tmp_path, [(T0 + 38 * S, T0 + 38 * S + 9)], "nic.phc") == [(9, 200)]


def test_a_real_daemons_fresh_delays_are_within_bounds_of_nanoseconds(daemon):
    pairs = [(simulated(), simulated()) for _ in range(200)]
    text = "post,cqe\n" + "".join(f"{a.stamp},{b.stamp}\n" for a, b in pairs)
    got = figures(text, "--clock", "sim", "--worst", 200, env=daemon.env)
    for row in got["worst"]:
        a, b = pairs[int(row["place"].removeprefix("line ")) - 2]
        least_ns, most_ns = b.earliest_ns - a.latest_ns, b.latest_ns - a.earliest_ns
        assert least_ns - row["bound_ns"] <= row["delay_ns"] <= most_ns + row["bound_ns"]
    assert len(got["worst"]) == 200 and got["bound_ns"]["p50"] < 50


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_groups_and_worst_rows_over_several_files_agree_with_polars(tmp_path, suffix):
    rng, count = np.random.default_rng(1), 30_000
    post, ticks = FIRST + 1000 * np.arange(count), rng.lognormal(6, 2, count).astype(int) - 9
    frame = pl.DataFrame({"qp": rng.choice([9, 10, 2], count), "post": post, "cqe": post + ticks})
    frame = frame.with_columns(cqe=pl.when(pl.int_range(count) % 97 > 0).then("cqe"))
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path, half in zip(paths, (frame[:20_000], frame[20_000:]), strict=True):
        getattr(half, f"write_{suffix.replace('jsonl', 'ndjson')}")(path)
    options = ["--clock", "nic", "--history", HISTORY, "--by", "QP", "--worst", 3, "--allow-blank"]
    got = json.loads(cli("latency", *paths, *POST_TO_CQE[2:], *options, "--json").stdout)

    def expected(rows):
        delays = sorted(4 * (rows["cqe"] - rows["post"]).drop_nulls())
        ranks = [max(math.ceil(len(delays) * n / 1000), 1) for n in (0, 500, 900, 990, 999, 1000)]
        return rows["cqe"].null_count(), sum(d < 0 for d in delays), [delays[r - 1] for r in ranks]

    def found(group):
        return group["skipped"], group["negative"], list(group["delay_ns"].values())

    assert list(got["groups"]) == ["2", "9", "10"] and found(got) == expected(frame)
    for name, group in got["groups"].items():
        assert found(group) == expected(frame.filter(pl.col("qp") == int(name)))
    worst = frame.with_row_index().drop_nulls().top_k(3, by=pl.col("cqe") - pl.col("post"))
    for row, (index, qp, post, cqe) in zip(got["worst"], worst.rows(), strict=True):
        number = index % 20_000 + (2 if suffix == "csv" else 1)
        assert row["place"].startswith(f"{paths[index // 20_000]}: ")
        assert row["place"].endswith(f" {number}") and row["group"] == str(qp)
        assert (row["delay_ns"], row["start_ns"]) == (4 * (cqe - post), str(time_of(post)))


def test_parquet_columns_that_share_a_name_are_told_apart_by_number(tmp_path):
    pq.write_table(pa.table([[T0], [T0 + 1], [T0 + 10]], names=["a", "a", "b"]), tmp_path / "a")
    done = cli(
        "latency", tmp_path / "a", "--start", 2, "--end", "b", "--clock", "realtime", "--json"
    )
    assert json.loads(done.stdout)["delay_ns"]["max"] == 9


def test_equivalent_group_names_are_merged_and_similar_ones_get_a_warning():
    rows = (f"{name},{T0},{T0 + 5}\n" for name in ("\xe9", " e\u0301", "\xc9"))
    options = "--clock", "realtime", "--by", "who", "--json"
    done = cli(*POST_TO_CQE, *options, input="who,post,cqe\n" + "".join(rows))
    assert {n: g["rows"] for n, g in json.loads(done.stdout)["groups"].items()} == {"é": 2, "É": 1}
    assert "'é' and 'É' are two groups" in done.stderr


def test_each_row_may_name_its_clock():
    text = f"port,post,cqe\nnic,{FIRST},{FIRST + 100}\nnic.phc,{T0 + 38 * S},{T0 + 38 * S + 100}\n"
    got = figures(text, "--clock-column", "port", "--by", "port", "--history", HISTORY)["groups"]
    found = {name: (g["delay_ns"]["max"], g["bound_ns"]["max"]) for name, g in got.items()}
    assert found == {"nic": (400, 4 + 1), "nic.phc": (100, 200)}


def test_plots_and_tables_do_not_interpret_markup_or_escapes_in_group_names(tmp_path):
    names = ["$x^$", "_hidden", "\x1b[31m", "", "名"]
    rows = (f"{names[i % 5]},{T0 + 1000 * i},{T0 + 1000 * i + i % 977}\n" for i in range(9000))
    options = ["--clock", "realtime", "--by", "who", "--worst", 2, "--plot", tmp_path / "a.SVG"]
    done = cli(*POST_TO_CQE, *options, input="who,post,cqe\n" + "".join(rows))
    assert done.stderr == "" and "\x1b" not in done.stdout and "(blank)" in done.stdout
    assert "976 ns" in done.stdout.splitlines()[-1] and "line 1955" in done.stdout
    drawing = (tmp_path / "a.SVG").read_text()
    assert all(text in drawing for text in ("$x^$", "_hidden", "longest of each 4 rows"))
    assert ".png or .svg" in cli(*POST_TO_CQE, "--plot", "a.txt", input="", status=2).stderr


def ranks_of(values):
    """Return a `RankFinder` for a list of integers."""
    buffer = IntegerBuffer()
    buffer.add(memoryview(array("q", values)))
    return RankFinder(buffer.chunks)


DELAYS = st.lists(st.integers(1 - 2**63, 2**63 - 1) | st.integers(-300, 300), min_size=1).map(
    sorted
)


@given(DELAYS, st.integers(0, 10_000))
def test_a_percentile_is_that_of_the_sorted_values(delays, rank):
    assert (
        ranks_of(delays[::-1]).percentile(rank)
        == delays[max(-(-len(delays) * rank // 10_000), 1) - 1]
    )


@given(DELAYS)
def test_a_histogram_holds_every_delay_once(delays):
    bins = histogram(ranks_of(delays))
    assert [sum(a <= d < b for d in delays) for a, b, _ in bins] == [rows for _, _, rows in bins]
    assert sum(rows for _, _, rows in bins) == len(delays) and len(bins) <= 19
