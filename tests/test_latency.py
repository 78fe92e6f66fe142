import json
from array import array

from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.analysis.latency import histogram
from phcsyncd.analysis.ranks import Pile, Ranks
from tests.converting import HISTORY
from tests.harness import cli, settled, simulated
from tests.histories import FIRST, T0, S

POST_TO_CQE = ["latency", "-", "--start", "post", "--end", "cqe"]


def figures(text, *options, **keywords):
    return json.loads(cli(*POST_TO_CQE, "--json", *options, input=text, **keywords).stdout)


def test_percentiles_of_two_columns_raw_or_converted():
    text = "post,cqe\n" + "".join(f"{FIRST + i},{FIRST + i + 25 * i}\n" for i in range(1, 1001))
    got = figures(text, "--clock", "nic", "--history", HISTORY)
    assert got["delay_ns"] == {
        "min": 100,
        "p50": 50_000,
        "p90": 90_000,
        "p99": 99_000,
        "p99.9": 99_900,
        "max": 100_000,
    }
    # 2 * 100 ns * delay / 2 ms and 1 for rounding that up; a tick of 4 ns; 6 for rounding.
    assert got["bound_ns"] == {"p50": 5 + 1 + 4 + 6, "max": 10 + 1 + 4 + 6}
    columns = ["--column", "post", "--column", "cqe"]
    converted = cli(
        "convert", "--clock", "nic", "--history", HISTORY, "--input", "-", *columns, input=text
    ).stdout
    assert figures(converted) == got | {"bound_ns": {"p50": 200, "max": 200}}
    assert "--clock" in cli(*POST_TO_CQE, input=text, status=1).stderr


def test_two_clocks_and_negative_delays_that_are_flagged_not_clamped():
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


def ranks_of(values):
    pile = Pile()
    pile.add(memoryview(array("q", values)))
    return Ranks([pile])


@given(st.lists(st.integers(-(2**62), 2**62), min_size=1).map(sorted))
def test_a_histogram_holds_every_delay_once(delays):
    bins = histogram(ranks_of(delays))
    assert [sum(a <= d < b for d in delays) for a, b, _ in bins] == [rows for _, _, rows in bins]
    assert sum(rows for _, _, rows in bins) == len(delays) and len(bins) <= 19
