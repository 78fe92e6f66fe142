"""The axis, resolution and unit of the numbers that `convert` and `latency` read and write.

An axis says which timescale and host a converted time is on. The step of a column is its
resolution, which is coarser than 1 ns if a tool has rounded the stamps.
"""

import csv
import io
import json
import random
import subprocess
from decimal import Decimal

import polars as pl
import pytest

from phcsyncd.convert.clocks import Axis
from phcsyncd.convert.resolution import Quantum, proven_quantum
from tests.support.alignments import B_FIRST, saved
from tests.support.converting import HISTORY, convert, convert_in_process
from tests.support.harness import COMMAND, cli, settled, simulated
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, time_of, write, write_nic

TAI_NS = 37 * S
MESSAGES = "--start", "a", "--end", "b", "--json"


def arrivals(count, seed=1):
    """Return sorted random PHC times within the history in tests/data."""
    rng = random.Random(seed)
    return sorted(T0 + TAI_NS + S + rng.randrange(2 * S) for _ in range(count))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def converted(text, *options, history=HISTORY, status=0):
    """Run `convert` with `text` on standard input."""
    return cli("convert", "--history", history, "--input", "-", *options, input=text, status=status)


def column(cells):
    """Return a table that has the cells in one column, named stamp."""
    return "stamp\n" + "".join(f"{cell}\n" for cell in cells)


def widest_bound(rows, truths):
    """Check that each row's bound covers its true PHC time, and return the widest bound."""
    for row, truth in zip(rows, truths, strict=True):
        assert abs(int(row["stamp_time_ns"]) - (truth - TAI_NS)) <= int(row["stamp_bound_ns"])
    return max(int(row["stamp_bound_ns"]) for row in rows)


#: For each way in which tools write a time: a function that does so, and its rough error in ns.
ROUNDINGS = {
    "exact": (lambda t: t, 0),
    "padded microseconds": (lambda t: t // 1000 * 1000, 1000),
    "nearest millisecond": (lambda t: round(t, -6), 10**6),
    "a spreadsheet's 15 digits": (lambda t: t // 10**4 * 10**4, 10**4),
    "a double": (lambda t: int(float(t)), 256),
    "jq": (lambda t: int(Decimal(repr(float(t)))), 256),
    "17 digits of a double": (lambda t: int(Decimal(f"{float(t):.17g}")), 256),
    "microseconds in a double": (lambda t: int(float(t // 1000 * 1000)), 1256),
    "a double of seconds, to nine places": (lambda t: f"{t / S:.9f}", 239),
    "a double of seconds, in short": (lambda t: repr(t / S), 10**4),
    "six places": (lambda t: f"{t // S}.{t % S // 1000:06}", 1000),
}


@pytest.mark.parametrize("count", [5, 300])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_the_bound_covers_the_rounding_of_the_stamps(name, count):
    (written, lost_ns), truths = ROUNDINGS[name], arrivals(count)
    got = convert(column(map(written, truths)).encode(), clock="nic.phc").decode()
    assert widest_bound(rows_of(got), truths) <= 100 + lost_ns * 1.01


def test_exact_stamps_show_no_step():
    for seed in range(3000):
        sample = arrivals(3 + seed % 5, seed)
        assert proven_quantum(sample, len(sample), counts_time=True) == Quantum()


def test_a_step_needs_enough_values_unless_it_is_written_or_stated():
    def bound(cell, *options):
        done = cli("convert", "--history", HISTORY, "--clock", "nic.phc", "--json", *options, *cell)
        return json.loads(done.stdout)["times"][0]["bound_ns"], done.stderr

    round_ns = [t // 1000 * 1000 for t in arrivals(5)]
    assert bound(round_ns[:1]) == (100, "")
    assert bound(round_ns)[0] == 1100 and "multiples of 1000 ns" in bound(round_ns)[1]
    assert bound(round_ns, "--resolution", "1ns") == (100, "")
    assert bound(round_ns[:1], "--resolution", "5us") == (5100, "")
    assert (
        bound(["1700000038.123456"])[0] == bound([round_ns[0] // 1000], "--unit", "us")[0] == 1100
    )


def test_a_short_log_within_one_millisecond_shows_its_step():
    truths = [T0 + TAI_NS + S + 1000 * i for i in range(9)]
    got = convert(column(t // 10**6 * 10**6 for t in truths).encode(), clock="nic.phc")
    assert widest_bound(rows_of(got.decode()), truths) < 1_002_000


def test_a_coarse_stamps_bound_covers_a_slew_or_step_within_its_resolution(tmp_path):
    first, ms = T0 + TAI_NS, 10**6
    slewed, plain, stepped = seconds(3, first, count_ns=1)
    slewed = slewed._replace(rate=slewed.rate * 13 // 12, time_ns=T0 - S // 12)
    write(tmp_path, PHC, [slewed, plain, stepped._replace(time_ns=stepped.time_ns + 5 * S)])
    truths = {
        (slow := (first + S // 2) // ms * ms + ms - 1): slewed.time_ns + (slow - first) * 13 // 12,
        first + 3 * S // 2: T0 + 3 * S // 2,
        first + 2 * S + 5: T0 + 7 * S + 5,
    }
    text = column(stamp // ms * ms for stamp in truths)
    rows = rows_of(converted(text, "--clock", "nic.phc", history=tmp_path).stdout)
    widest_bound(rows, [time_ns + TAI_NS for time_ns in truths.values()])
    assert int(rows[1]["stamp_bound_ns"]) < 1.002 * ms


def test_a_tick_that_the_bound_covers_is_not_counted_twice(tmp_path):
    write(tmp_path, PHC._replace(tick_ns=8), seconds(5, T0 + TAI_NS, count_ns=1))
    for step, bound_ns in ((8, 100), (1000, 1100)):
        text = column(t // step * step for t in arrivals(99))
        rows = rows_of(converted(text, "--clock", "nic.phc", history=tmp_path).stdout)
        assert {int(row["stamp_bound_ns"]) for row in rows} == {bound_ns}


def test_each_rows_clock_has_its_own_step_and_a_stamp_with_no_time_is_no_evidence():
    truths = arrivals(50)
    text = "port,stamp\nnic.phc,7\n" + "".join(
        f"nic.phc,{t // 1000 * 1000}\nnic,{FIRST + t % S}\n" for t in truths
    )
    done = converted(text, "--clock-column", "port", status=3)
    rows = rows_of(done.stdout)[1:]
    assert widest_bound(rows[::2], truths) == 1100 and "'stamp' on nic.phc" in done.stderr
    assert {row["stamp_bound_ns"] for row in rows[1::2]} == {"100"}


@pytest.mark.parametrize(("step", "bound_ns"), [(1000, 1100), (1, 100)])
def test_the_resolution_is_not_decided_from_a_small_first_batch(tmp_path, step, bound_ns):
    first, *rest = arrivals(99)
    stamps = [first // 1000 * 1000, *(t // step * step for t in rest)]
    pl.DataFrame({"stamp": stamps}).write_parquet(tmp_path / "a.parquet", row_group_size=1)
    convert_in_process(
        "--clock", "nic.phc", "--input", tmp_path / "a.parquet", "--output", tmp_path / "b.csv"
    )
    assert set(pl.read_csv(tmp_path / "b.csv")["stamp_bound_ns"]) == {bound_ns}


def test_the_first_rows_of_a_slow_pipe_have_bounds_that_cover_their_rounding():
    command = [*COMMAND, "convert", "--history", HISTORY, "--clock", "nic.phc", "--input", "-"]
    truths = arrivals(5)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        run.stdin.write("id,stamp\n")
        lines = []
        for truth in truths:
            run.stdin.write(f"1,{truth // 1000 * 1000}\n")
            run.stdin.flush()
            lines += [run.stdout.readline() for _ in range(1 if lines else 2)]
    assert widest_bound(rows_of("".join(lines)), truths) >= 1100


@pytest.mark.parametrize("clock", ["realtime", "nic.phc", "nic"])
def test_a_delay_between_coarse_stamps_is_within_its_bound(clock):
    def coarse(time_ns):
        return (
            FIRST + (time_ns - T0 - TAI_NS) // 1000 * 250 if clock == "nic" else round(time_ns, -3)
        )

    text = "a,b\n" + "".join(f"{coarse(t)},{coarse(t + 300)}\n" for t in arrivals(99))
    done = cli("latency", "-", *MESSAGES, "--clock", clock, "--history", HISTORY, input=text)
    got = json.loads(done.stdout)
    assert 700 == got["delay_ns"]["max"] - 300 <= got["bound_ns"]["p50"] <= 2200
    assert "'a' are all multiples" in done.stderr


def test_latency_widens_the_bounds_of_converted_times_that_were_later_rounded():
    cells = (f"{int(float(t))},5,utc,{int(float(t + 300))},5,utc\n" for t in arrivals(99))
    text = "a_time_ns,a_bound_ns,a_axis,b_time_ns,b_bound_ns,b_axis\n" + "".join(cells)
    got = json.loads(cli("latency", "-", *MESSAGES, input=text).stdout)
    assert got["bound_ns"]["max"] == 2 * (5 + 256)


@pytest.mark.parametrize(("unit", "unit_ns"), [("s", S), ("ms", 10**6), ("us", 1000)])
def test_times_in_another_unit_are_refused_until_it_is_named(unit, unit_ns):
    truths = arrivals(9)
    text = column(t // unit_ns for t in truths)
    refused = converted(text, "--clock", "nic.phc", status=3)
    assert f"give --unit {unit}" in refused.stderr and "settled" not in refused.stdout
    done = converted(text, "--clock", "nic.phc", "--unit", unit)
    assert widest_bound(rows_of(done.stdout), truths) <= 100 + unit_ns * 1.001
    assert (
        "give --unit ns"
        in converted(column(truths), "--clock", "nic.phc", "--unit", unit, status=3).stderr
    )
    text = f"a,b\n{truths[0] // unit_ns},{truths[0] // unit_ns + 2}\n"
    options = "latency", "-", *MESSAGES, "--clock", "realtime"
    assert f"give --unit {unit}" in cli(*options, input=text, status=3).stderr
    got = json.loads(cli(*options, "--unit", unit, input=text).stdout)
    assert (got["delay_ns"]["max"], got["bound_ns"]["max"]) == (2 * unit_ns, 2 * unit_ns)


def test_seconds_with_fractions_are_finer_than_their_unit():
    text = column(["1700000038.123456", "1700000039", "1700000039.123456789"])
    rows = rows_of(converted(text, "--clock", "nic.phc", "--unit", "s").stdout)
    bounds_ns = [int(row["stamp_bound_ns"]) for row in rows]
    assert bounds_ns == [1100, pytest.approx(S, rel=0.002), 100]


def test_a_small_phc_value_needs_a_unit_only_if_ambiguous_and_a_counter_takes_none(tmp_path):
    stamp = (T0 + 10 * S + TAI_NS) // 10**6  # half an hour from 0, or a date in milliseconds
    write(tmp_path, PHC, seconds(5, stamp - S, count_ns=1))
    options = "convert", "--history", tmp_path, "--clock", "nic.phc", "--json", stamp
    assert str(T0 + S) in cli(*options).stdout
    write(tmp_path, PHC, seconds(5, T0 + 9 * S + TAI_NS, T0 + 9 * S, count_ns=1, epoch=2))
    assert "give --unit ms, or --unit ns" in cli(*options, status=2).stderr
    assert str(T0 + S) in cli(*options, "--unit", "ns").stdout
    assert "cycles" in converted(column([FIRST]), "--clock", "nic", "--unit", "us", status=1).stderr


def in_two_passes(text, first, second):
    """Convert column a with the options `first`, then column b with the options `second`."""
    half = cli("convert", "--input", "-", "--column", "a", *first, input=text).stdout
    return cli("convert", "--input", "-", "--column", "b", *second, input=half).stdout


def refusal(text, *options):
    """Return the error message of a `latency` run that must fail with no output."""
    done = cli("latency", "-", *MESSAGES, *options, input=text, status=1)
    assert done.stdout == ""
    return done.stderr


def delay(text, *options):
    """Return the largest delay that `latency` finds from column a to column b."""
    return json.loads(cli("latency", "-", *MESSAGES, *options, input=text).stdout)["delay_ns"][
        "max"
    ]


PAIR = f"a,b\n{FIRST + 1},{FIRST + 101}\n"


@pytest.mark.parametrize("to", ["tai", "phc"])
def test_ends_on_two_timescales_are_refused(tmp_path, to):
    nic = "--clock", "nic", "--history", write_nic(tmp_path)
    assert delay(in_two_passes(PAIR, [*nic, "--to", to], [*nic, "--to", to])) == 400
    mixed = in_two_passes(PAIR, [*nic, "--to", to], nic)
    assert f"a is on {to}:" in refusal(mixed)
    assert "different timescales" in refusal(mixed, "--end-clock", "nic", "--history", tmp_path)
    text = mixed.replace(str(FIRST + 101), str(T0))
    assert "different timescales" in refusal(text, "--end-clock", "realtime")
    ends = "--start", "a_time_ns", "--end", "b_time_ns", "--clock", "realtime"
    assert "give it no clock" in cli("latency", "-", *ends, input=mixed, status=1).stderr


@pytest.mark.parametrize(
    ("names", "boots", "is_one_host"),
    [
        (("a", "b"), "12", False),
        (("a", "b"), "11", False),
        (("localhost", "localhost"), "12", False),
        (("node", "node"), "12", False),
        (("", ""), "12", False),
        (("", "a"), "12", False),
        (("", "a"), "11", True),
        (("localhost", "localhost"), "11", True),
    ],
)
def test_hosts_are_told_apart_by_name_and_boot(tmp_path, names, boots, is_one_host):
    options = []
    for clock, host, boot in zip("xy", names, boots, strict=True):
        about = NIC._replace(clock=clock, identity=clock, host=host, boot_id=boot)
        options.append(["--clock", clock, "--history", write(tmp_path / clock, about, seconds(2))])
    raw = "--start-clock", "x", "--end-clock", "y", *options[0][2:], *options[1][2:]
    for case in ([in_two_passes(PAIR, *options)], [PAIR, *raw]):
        if is_one_host:
            assert delay(*case) == 400
        else:
            assert any(hint in refusal(*case) for hint in ("--to utc or --align", "HOST=PATH"))


def test_each_row_may_be_on_another_host_if_both_its_ends_are(tmp_path):
    for host in "pq":
        write(tmp_path / host, NIC._replace(host=host, boot_id=host), seconds(2))
    pair, history = PAIR.split()[1], ("--history", tmp_path)
    text = f"from,to,a,b\np/nic,p/nic,{pair}\nq/nic,q/nic,{pair}\n"
    by_row = "--start-clock-column", "from", "--end-clock-column", "to", *history
    assert delay(text, *by_row) == 400
    assert "line 4: a is on realtime:p:" in refusal(f"{text}p/nic,q/nic,{pair}\n", *by_row)
    assert "line 3" in refusal(text, "--start-clock", "p/nic", "--end-clock-column", "to", *history)
    (tmp_path / "log.csv").write_text(text)
    for suffix in ("csv", "jsonl", "parquet", "arrow", "arrows"):
        files = "--input", tmp_path / "log.csv", "--output", (out := tmp_path / f"out.{suffix}")
        cli("convert", *history, *files, "--column", "a", "--column", "b", "--clock-column", "to")
        assert json.loads(cli("latency", out, *MESSAGES).stdout)["rows"] == 2
    axes = pl.read_ipc(tmp_path / "out.arrow")["b_axis"]
    assert [Axis.parse(axis).owner for axis in axes] == ["p", "q"]


def test_a_daemon_and_its_history_have_one_axis(new_daemon):
    daemon = new_daemon().start("sim")
    settled(daemon.open(), truth := simulated())
    options = "--clock", "sim", "--input", "-", "--column"
    half = daemon.cli("convert", *options, "a", input=f"a,b\n{truth.stamp},{truth.stamp}\n").stdout
    daemon.stop()
    whole = daemon.cli("convert", *options, "b", "--history", daemon.state_dir, input=half).stdout
    [row] = rows_of(whole)
    assert row["a_axis"] == row["b_axis"] and delay(whole) == 0


def test_an_alignment_is_an_axis_of_its_own(tmp_path):
    aligned = "--align", saved(tmp_path), "--clock", "b/nic"
    stamp = B_FIRST + 20 * S // 4
    assert delay(in_two_passes(f"a,b\n{stamp},{stamp}\n", aligned, aligned)) == 0
    own = "--history", HISTORY, "--clock", "nic"
    assert "one --align" in refusal(in_two_passes(f"a,b\n{stamp},{FIRST}\n", aligned, own))


def test_a_table_with_no_axis_needs_its_raw_stamps():
    a, b = FIRST + 1, FIRST + 101
    text = f"a,b,a_time_ns,a_bound_ns,b_time_ns,b_bound_ns\n{a},{b},{time_of(a)},9,{time_of(b)},9\n"
    assert "1.1.0" in refusal(text) and "--clock" in refusal(text)
    assert delay(text, "--clock", "nic", "--history", HISTORY) == 400
    line = json.dumps(dict(rows_of(text)[0]))
    assert "1.1.0" in refusal(f"{line}\n")


def test_an_axis_with_any_host_name_round_trips_through_ascii_text():
    axis = Axis("phc", 'é:",;%/eth0.phc', "0123abcd")
    assert Axis.parse(str(axis)) == axis and str(axis).isascii() and '"' not in str(axis)
