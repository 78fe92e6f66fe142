"""`align` on simulated fleets with no histories: its accuracy, and when it gives no time."""

import os
import pty
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import phcsyncd
from phcsyncd import Status
from tests.support.fleets.generator import SECOND, Settings, simulate
from tests.support.fleets.judging import Traffic, judge, table_of, traffic_of
from tests.support.harness import COMMAND, cli

UNSTEERED = "--sent", "wire", "--stamps", "unsteered"


def fleet_of(hosts, **settings):
    """Simulate a 40 s run with symmetric paths and no silences, unless `settings` say otherwise."""
    usual = {"seconds": 40, "least_rate": 50, "most_rate": 100, "asymmetry_ns": 0, "silences": 0}
    return simulate(Settings(hosts, **usual | settings))


def only(traffic, *directions):
    """Return the traffic in these directions. For example, "01" is from h0 to h1."""
    return [each for each in traffic if each.sender[1] + each.receiver[1] in directions]


def is_right(verdict):
    """Return whether every delay that was given is within its interval, and within 150 ns."""
    return verdict.missed.empty and verdict.timed.error_ns.abs().max() < 150


def clock_in(folder, name):
    """Open a clock of the alignment that `judge` wrote in the folder."""
    return phcsyncd.open_alignment(folder / "fleet.phca").clock(name)


@pytest.mark.parametrize("hosts", [2, 8])
def test_delays_and_times_are_close_and_within_their_bounds(tmp_path, hosts):
    fleet = simulate(Settings(hosts, seed=hosts, most_rate=50, asymmetry_ns=0))
    verdict = judge(tmp_path, traffic_of(fleet), *UNSTEERED)
    assert (verdict.exit_status, verdict.warnings) == (0, "")
    assert verdict.missed.empty and verdict.rms_ns < 25 and verdict.share_timed > 0.99
    assert (verdict.timed.delay_most_ns - verdict.timed.delay_least_ns).median() < 30_000

    true_ns = np.arange(25, 575, 0.37) * SECOND
    for number, host in enumerate(fleet.hosts):
        times = clock_in(tmp_path, f"h{number}").convert_many(host.read("oscillator", true_ns))
        errors_ns = np.array(times.time_ns) - fleet.hosts[0].read("oscillator", true_ns)
        assert (abs(errors_ns) <= times.bound_ns).all() and np.sqrt(np.mean(errors_ns**2)) < 25
    for flow in fleet.flows:
        link = verdict.links[f"h{flow.sender}", f"h{flow.receiver}"]
        assert abs(link["least_round_trip_ns"] - 2 * flow.base_delay_ns) < 100
        tail_ns = np.quantile(flow.received_ns - flow.sent_ns, 0.99) - flow.base_delay_ns
        assert link["queueing_ns"]["p99"] == pytest.approx(tail_ns, rel=0.1)


def test_path_asymmetry_biases_delays_but_stays_within_their_intervals(tmp_path):
    fleet = fleet_of(2)
    [flow] = [flow for flow in fleet.flows if flow.sender == 0]
    flow.received_ns[:] += 30_000
    verdict = judge(tmp_path, traffic_of(fleet), *UNSTEERED)
    assert verdict.missed.empty and verdict.rms_ns == pytest.approx(15_000, abs=100)


def test_a_run_may_begin_and_end_in_a_long_queue(tmp_path):
    fleet, rng = fleet_of(8, episodes=0, least_rate=400, most_rate=400), np.random.default_rng(1)
    for flow in fleet.flows[::2]:
        is_queued = abs(flow.sent_ns - 20e9) > 14e9
        flow.received_ns[is_queued] += rng.uniform(1e6, 3e6, is_queued.sum())
    assert is_right(judge(tmp_path, traffic_of(fleet), *UNSTEERED))


def test_a_run_of_a_few_milliseconds_is_aligned(tmp_path):
    fleet = fleet_of(3, seconds=0.005, least_rate=2e5, most_rate=2e5)
    verdict = judge(tmp_path, traffic_of(fleet), *UNSTEERED)
    assert is_right(verdict) and verdict.share_timed > 0.98


def test_a_host_with_traffic_one_way_and_an_island_get_no_time(tmp_path):
    fleet = fleet_of(8, degree=7)
    directions = "01", "10", "12", "21", "02", "30", "31", "04", "56", "65", "50", "17", "72"
    verdict = judge(tmp_path, only(traffic_of(fleet), *directions), *UNSTEERED)
    assert verdict.exit_status == 3 and is_right(verdict)
    assert len(verdict.timed) == verdict.between("h0", "h1", "h2").delay_ns.count()
    assert verdict.links["h0", "h2"]["timed"] > 0.95 * verdict.links["h0", "h2"]["messages"]
    reasons = {"h3": "only sends", "h4": "only receives", "h5": "island", "h7": "both sends"}
    for name, words in reasons.items():
        assert words in verdict.clocks[name]["reason"] and words in verdict.warnings
        assert verdict.clocks[name]["offset_ns"] is None
        [stamp] = fleet.hosts[int(name[1])].read("oscillator", np.array([20e9]))
        with pytest.raises(phcsyncd.NoTime, match=f"unaligned.*{words}"):
            clock_in(tmp_path, name).convert(stamp)

    verdict = judge(tmp_path, only(traffic_of(fleet), *directions), *UNSTEERED, "--reference", "h6")
    assert is_right(verdict) and set(verdict.timed["from"]) == {"h5", "h6"}


def test_stamps_from_times_with_no_messages_are_unaligned(tmp_path):
    fleet = fleet_of(2, seconds=400, least_rate=20, most_rate=20, episodes=0)
    traffic = [
        each.take((abs(flow.sent_ns / SECOND - 200) > 100) & (flow.sent_ns > 20e9 * flow.sender))
        for each, flow in zip(traffic_of(fleet), fleet.flows, strict=True)
    ]
    verdict = judge(tmp_path, traffic, *UNSTEERED)
    assert verdict.exit_status == 0 and is_right(verdict)
    assert 0.93 < verdict.share_timed < 0.97
    stamps = fleet.hosts[1].read("oscillator", np.array([10, 50, 200, 350, 400.9]) * SECOND)
    statuses = [time.status for time in clock_in(tmp_path, "h1").convert_many(stamps)]
    assert statuses == [Status.UNALIGNED, Status.SETTLED] * 2 + [Status.UNALIGNED]


@pytest.mark.parametrize("early_ns", [10**5, 10**6, 50 * SECOND])
def test_a_few_impossible_rows_are_dropped_and_counted(tmp_path, early_ns):
    fleet = fleet_of(2, episodes=0)
    out, back = traffic = traffic_of(fleet)
    rng = np.random.default_rng(early_ns)
    for each in traffic:
        unqueued = np.flatnonzero(each.true_delay_ns < 20_000)[5:-5]
        rows = rng.choice(unqueued, 4, replace=False)
        each.received[rows] -= early_ns
        each.true_delay_ns[rows] = -1
    verdict = judge(tmp_path, [out, back], *UNSTEERED)
    bad = verdict.rows[verdict.rows.true_delay_ns < 0]
    assert is_right(verdict) and verdict.share_timed > 0.99 and bad.delay_ns.isna().all()
    assert set(bad.delay_status) == {"impossible"} and "dropped 8" in verdict.warnings
    assert [link["dropped"] for link in verdict.links.values()] == [4, 4]


@pytest.mark.parametrize("column", ["sent", "received"])
@pytest.mark.parametrize("off_ns", [-3600 * SECOND, 3600 * SECOND])
def test_stamps_that_are_hours_off_are_dropped_and_counted(tmp_path, column, off_ns):
    traffic = traffic_of(fleet_of(2, episodes=0))
    for each in traffic:
        getattr(each, column)[[500, 900]] += off_ns
    verdict = judge(tmp_path, traffic, *UNSTEERED)
    assert verdict.exit_status == 3 and is_right(verdict) and verdict.share_timed > 0.99
    assert [link["dropped"] for link in verdict.links.values()] == [2, 2]


@pytest.mark.parametrize("sender", [0, 1])
def test_a_queue_that_grows_all_through_a_run_may_be_in_either_direction(tmp_path, sender):
    fleet = fleet_of(2, seconds=10, episodes=0)
    flow = fleet.flows[sender]
    flow.received_ns[:] += flow.sent_ns * 1e-5
    verdict = judge(tmp_path, traffic_of(fleet), *UNSTEERED)
    assert verdict.missed.empty and "in the other direction" in verdict.warnings
    assert any(link["queued_throughout"] for link in verdict.links.values())


def test_realtime_stamps_declared_as_unsteered_are_warned_of(tmp_path):
    verdict = judge(tmp_path, traffic_of(fleet_of(2), "realtime"), *UNSTEERED)
    assert "give --stamps realtime" in verdict.warnings


def shifted(traffic, name, by_ns, after_ns):
    """Return the traffic as if one clock had jumped by `by_ns` at its stamp `after_ns`."""

    def moved(whose, stamps):
        return stamps + by_ns * ((stamps > after_ns) & (whose == name))

    return [
        t._replace(sent=moved(t.sender, t.sent), received=moved(t.receiver, t.received))
        for t in traffic
    ]


def test_a_contradictory_link_gives_no_time_and_the_rest_a_warning(tmp_path):
    fleet = fleet_of(4)
    traffic = traffic_of(fleet)
    [at_ns] = fleet.hosts[3].read("oscillator", np.array([20e9]))
    verdict = judge(tmp_path, shifted(traffic, "h3", 10**6, at_ns), *UNSTEERED)
    assert verdict.exit_status == 3 and is_right(verdict) and "unseen" in verdict.warnings
    assert set(verdict.timed["from"]) == set(verdict.timed["to"]) == {"h0", "h1", "h2"}
    assert "contradictory" in verdict.clocks["h3"]["reason"]

    # Here both ends of the contradictory link are aligned through other links.
    only(traffic, "12")[0].received[::20] -= 10**6
    verdict = judge(tmp_path, traffic, *UNSTEERED)
    assert is_right(verdict) and verdict.between("h1", "h2").delay_ns.isna().all()
    assert "before they left" in verdict.links["h2", "h1"]["reason"]
    assert not any(clock["reason"] for clock in verdict.clocks.values())


def test_a_loop_that_does_not_close_is_contradictory(tmp_path):
    traffic = traffic_of(fleet_of(4))
    consistent = only(traffic, "01", "10", "12", "21", "03", "30")
    verdict = judge(
        tmp_path, consistent + shifted(only(traffic, "02", "20"), "h2", 10**6, 0), *UNSTEERED
    )
    assert is_right(verdict) and set(verdict.timed["from"]) == {"h0", "h3"}
    assert "loop" in verdict.links["h0", "h2"]["reason"]


@pytest.mark.parametrize("name", ["h0", "h1"])
def test_a_reset_shows_in_unsteered_stamps_as_a_long_silence(tmp_path, name):
    fleet = fleet_of(3, episodes=0)
    [at_ns] = fleet.hosts[int(name[1])].read("oscillator", np.array([20e9]))
    verdict = judge(tmp_path, shifted(traffic_of(fleet), name, -at_ns, at_ns), *UNSTEERED)
    assert verdict.exit_status == 0 and is_right(verdict) and verdict.share_timed > 0.99


def test_ticks_are_not_taken_for_nanoseconds(tmp_path):
    out, back = traffic_of(fleet_of(2))
    traffic = [out._replace(received=out.received // 4), back._replace(sent=back.sent // 4)]
    verdict = judge(tmp_path, traffic, *UNSTEERED)
    assert verdict.timed.empty and "--stamps ticks" in verdict.warnings


def test_a_wrong_sent_option_is_refused_with_the_likely_choice(tmp_path):
    traffic = traffic_of(fleet_of(3))
    acked = [Traffic(t.receiver, t.sender, t.received, t.sent, t.true_delay_ns) for t in traffic]
    verdict = judge(tmp_path, acked, "--sent", "acked", "--stamps", "unsteered")
    assert is_right(verdict) and verdict.share_timed > 0.99
    for messages, sent, likely in (
        (acked, "wire", "acked"),
        (acked, "posted", "acked"),
        (traffic, "acked", "wire"),
    ):
        pq.write_table(table_of(messages), path := tmp_path / "wrong.parquet")
        options = "--sent", sent, "--stamps", "unsteered", "--output", tmp_path / "wrong.phca"
        done = cli("align", path, *options, status=1)
        assert f"likely choice is --sent {likely}" in done.stderr
        assert not done.stdout and not (tmp_path / "wrong.phca").exists()


def test_system_clocks_with_no_history_have_assumed_intervals(tmp_path):
    traffic = traffic_of(fleet_of(4, seconds=100), "realtime")
    verdict = judge(tmp_path, traffic, "--sent", "wire", "--stamps", "realtime")
    assert verdict.report["assumed"] and "only assumed" in verdict.warnings
    assert set(verdict.timed.delay_status) == {"assumed"}
    assert verdict.missed.empty and verdict.rms_ns < 300
    assert "contradictory" in verdict.clocks["h3"]["reason"]  # its clock was stepped


def test_the_report_and_the_plot_show_the_queued_direction(tmp_path):
    fleet = fleet_of(3, episodes=0)
    [flow] = [flow for flow in fleet.flows if (flow.sender, flow.receiver) == (2, 1)]
    flow.received_ns[abs(flow.sent_ns - 20e9) < 3e9] += 900_000
    unusual_names = {"h0": "$\\x{\x1b[2J$", "h1": "h1", "h2": "h2"}
    traffic = [
        t._replace(sender=unusual_names[t.sender], receiver=unusual_names[t.receiver])
        for t in traffic_of(fleet)
    ]
    pq.write_table(table_of(traffic), path := tmp_path / "messages.parquet")
    report = cli("align", path, *UNSTEERED, "--plot", tmp_path / "plot.svg").stdout
    assert "Most queued: h2 to h1, by 9" in report and "\x1b" not in report
    assert "h2 → h1" in (tmp_path / "plot.svg").read_text()

    ours, theirs = pty.openpty()
    command = [*COMMAND, "align", path, *UNSTEERED]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert b"Fitting links" in shown


@pytest.mark.parametrize(
    "rows",
    ["a,b,5,6", "a,a,5,6", "a,b,5,6\nb,a,7,8", "a,b,0,6\nb,a,,8", "a,b,5,6\nb,a,6,5\n" * 3],
)
def test_too_few_messages_give_exit_status_3_and_no_crash(tmp_path, rows):
    (tmp_path / "few.csv").write_text(f"from,to,sent,received\n{rows}\n")
    outputs = "--output", tmp_path / "few.phca", "--plot", tmp_path / "few.png"
    done = cli("align", tmp_path / "few.csv", *UNSTEERED, *outputs, status=3)
    assert "no time for a" in done.stderr and "Warning" not in done.stderr


def test_a_run_in_which_no_message_gets_a_delay_gives_exit_status_3(tmp_path):
    (tmp_path / "few.csv").write_text(
        "from,to,sent,received\nb,a,766288550,171475236\na,b,775355045,1370208674\n"
        "a,b,898213025,1493074297\nb,a,1579429192,984571069\n"
    )
    assert "log more" in cli("align", tmp_path / "few.csv", *UNSTEERED, status=3).stderr


@pytest.mark.parametrize("row", ["a,b,5,", ",b,5,6", "a,b,548.0,549.0", "a,b,2026-01-31,noon"])
def test_a_table_with_no_whole_row_is_refused_with_its_first_fault(tmp_path, row):
    (tmp_path / "few.csv").write_text(f"from,to,sent,received\n{row}\n")
    assert "line 2" in cli("align", tmp_path / "few.csv", *UNSTEERED, status=1).stderr


#: Wrong options, keyed by words that the error must contain.
MISUSES = {
    "names a folder": [*UNSTEERED, "--delays", "out/"],
    "add the header": [*UNSTEERED, "--header-line", "0"],
    "--sent posted": ["--stamps", "unsteered"],
    "ticks need each host's --history": ["--sent", "wire"],
    "leave out --history": [*UNSTEERED, "--history", "."],
    "choose from the histories": [*UNSTEERED, "--since", "now"],
    "a file of their own": [*UNSTEERED, "--output", "x", "--delays", "./x"],
    "overwrite the input": [*UNSTEERED, "--delays", "few.csv"],
    ".png or .svg": [*UNSTEERED, "--plot", "x.pdf"],
    "choose from a, b": [*UNSTEERED, "--reference", "c"],
}


@pytest.mark.parametrize("words", MISUSES)
def test_wrong_options_are_explained_and_nothing_is_written(tmp_path, words):
    (tmp_path / "few.csv").write_text("from,to,sent,received\na,b,5,6\n")
    done = cli("align", "few.csv", *MISUSES[words], cwd=tmp_path, status=None)
    assert done.returncode in (1, 2) and words in " ".join(done.stderr.split())
    assert os.listdir(tmp_path) == ["few.csv"]


def test_debian_12s_scipy_is_refused_with_a_hint_to_upgrade(tmp_path):
    about = tmp_path / "scipy-1.10.1.dist-info/METADATA"
    about.parent.mkdir()
    about.write_text("Name: scipy\nVersion: 1.10.1\n")
    (tmp_path / "log.csv").write_text("from,to,sent,received\n")
    arguments = tmp_path / "log.csv", "--sent", "wire", "--stamps", "realtime"
    done = cli("align", *arguments, env=os.environ | {"PYTHONPATH": tmp_path}, status=1)
    assert "1.12 or later, and found 1.10.1; `pip install --upgrade scipy`" in done.stderr
