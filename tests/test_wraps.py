"""A stamp's wrap and boot are known, or said to be assumed, or it is refused."""

import json
import os
import random
import re
import select
import subprocess
import time
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd import NO_TIME
from phcsyncd.clock.shared import SharedStore
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import store_opener
from phcsyncd.convert.converter import Conversion, Converter
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from tests.harness import COMMAND, cli, simulated
from tests.histories import FIRST, NIC, T0, S, seconds, write
from tests.timelines import new_writer, update

NARROW = NIC._replace(stamp_bits=32, wrap_bits=32)
WRAP_NS = 4 << 32
KEPT_NS = 200 * S
MS = 10**6


class Nic:
    """A counter that ticks every 4 ns, and showed FIRST at `start_ns`."""

    def __init__(self, store, start_ns, *options, bits=32):
        self.store, self.start_ns, self.bits = store, start_ns, bits
        self.options = ["--clock", "nic", *options]

    def stamps(self, times_ns):
        return [(FIRST + (time_ns - self.start_ns) // 4) % 2**self.bits for time_ns in times_ns]

    def text(self, times_ns):
        return "".join(f"{stamp}\n" for stamp in self.stamps(times_ns))

    def convert(self, stamps, near_ns=None, batch=10**6, **how):
        """Return the times and the warnings."""
        tally, times_ns = Tally(), []
        converter = Converter(self.store, Conversion(near_ns, **how), tally)
        for at in range(0, len(stamps), batch):
            column = Column(array("Q", stamps[at : at + batch]), lambda row, at=at: f"#{at + row}")
            times_ns += converter.convert(column).time_ns
        return times_ns, " ".join(tally.warnings)


def live(folder, kept_s=200, bits=32):
    """Return shared memory that ends at the present, and that time."""
    now_ns = time.time_ns() // 4 * 4
    start_ns = now_ns - kept_s * S
    new_writer(folder, bits, bits, name="nic").publish(update(seconds(kept_s, time_ns=start_ns)))
    store = SharedStore("nic", str(folder))
    return Nic(store, start_ns, "--runtime-dir", folder, bits=bits), now_ns


def in_history(folder, bits=32):
    return Nic(store_opener([folder], "", print)("nic"), T0, "--history", folder, bits=bits)


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    return in_history(write(tmp_path_factory.mktemp("past"), NARROW, seconds(200)))


def log(start_ns, end_ns, step_ns):
    return list(range(start_ns, end_ns, step_ns // 4 * 4))


def shuffled(values):
    return random.Random(1).sample(values, len(values))


@pytest.mark.parametrize("kept_s", [3, 200])
@pytest.mark.parametrize("batch", [1, 7, 1000])
@pytest.mark.parametrize("order", [list, shuffled, lambda values: values[::-1]])
def test_a_live_log_longer_than_a_wrap_is_refused(tmp_path, kept_s, batch, order):
    nic, now_ns = live(tmp_path, kept_s)
    with pytest.raises(Error, match="give --near"):
        nic.convert(nic.stamps(order(log(now_ns - 20 * S, now_ns, S // 4))), batch=batch)


@pytest.mark.parametrize("percent", [30, 45, 60, 80, 90])
def test_so_is_a_sparse_one(tmp_path, percent):
    nic, now_ns = live(tmp_path)
    times_ns = [now_ns - S - i * WRAP_NS * percent // 100 for i in range(5)][::-1]
    with pytest.raises(Error, match="give --near"):
        nic.convert(nic.stamps(times_ns))


@pytest.mark.parametrize(("length_s", "order"), [(16, list), (8, shuffled)])
def test_a_shorter_one_converts_and_the_assumption_is_told(tmp_path, length_s, order):
    nic, now_ns = live(tmp_path)
    times_ns = order(log(now_ns - length_s * S, now_ns, 10 * MS))
    got, warnings = nic.convert(nic.stamps(times_ns), batch=500)
    assert got == times_ns and re.search(r"wraps every 17.2 s.*--near", warnings)


def test_nothing_is_assumed_of_a_counter_that_cannot_have_wrapped(tmp_path):
    nic, now_ns = live(tmp_path, bits=64)
    times_ns = shuffled(log(nic.start_ns, now_ns, S))
    assert nic.convert(nic.stamps(times_ns)) == (times_ns, "")


def test_no_row_goes_down_a_pipe_before_the_refusal(tmp_path):
    """The first batches lie in order within one wrap, but it is the one before the latest."""
    nic, now_ns = live(tmp_path)
    times_ns = log(now_ns - 30 * S, now_ns, S // 3000)
    convert, text = ["convert", *nic.options, "--input", "-"], nic.text(times_ns)
    done = cli(*convert, input=text, status=1)
    assert "settled" not in done.stdout and "--near" in done.stderr
    done = cli(*convert, "--near", times_ns[0], input=text)
    assert [int(row.split(",")[1]) for row in done.stdout.split()[1:]] == times_ns
    assert "--near" not in done.stderr


def test_latency_refuses_it_too(tmp_path):
    nic, now_ns = live(tmp_path)
    stamps = nic.stamps(log(now_ns - 30 * S, now_ns - S, S))
    text = "a,b\n" + "".join(f"{stamp},{stamp + 25}\n" for stamp in stamps)
    latency = ["latency", "-", "--start", "a", "--end", "b", "--json", *nic.options]
    assert "--near" in cli(*latency, input=text, status=1).stderr
    done = cli(*latency, "--near", now_ns - 30 * S, "--within", "9.5s", input=text, status=3)
    figures = json.loads(done.stdout)
    assert (figures["rows"], figures["delay_ns"]["max"]) == (10, 100)
    assert re.search(r"38 out_of_range, first at line 12: .*--within", done.stderr)


@pytest.mark.parametrize(("bits", "age_s"), [(32, 20), (64, 1000)])
def test_a_file_older_than_its_times_is_of_an_earlier_wrap_or_boot(tmp_path, bits, age_s):
    nic, now_ns = live(tmp_path, bits=bits)
    path = tmp_path / "log"
    path.write_text(nic.text([now_ns - 2 * S, now_ns - S]))
    os.utime(path, ns=(now_ns - age_s * S,) * 2)
    done = cli("convert", *nic.options, "--input", path, status=1)
    assert "settled" not in done.stdout and re.search("last written.*--near", done.stderr)


def test_a_near_at_the_end_of_a_live_log_is_refused(tmp_path):
    nic, now_ns = live(tmp_path)
    with pytest.raises(Error, match=r"--near must be .* first stamp"):
        nic.convert(nic.stamps(log(now_ns - 40 * S, now_ns, S)), now_ns, batch=3)


def test_a_near_at_the_end_of_a_history_is_doubted(past):
    stamps = past.stamps(log(T0 + 150 * S, T0 + 190 * S, S))
    assert "first stamp" in past.convert(stamps, T0 + 190 * S)[1]


def test_a_log_of_several_wraps_is_doubted_by_a_history_of_less_than_one(tmp_path):
    nic = in_history(write(tmp_path, NARROW, seconds(5)))
    assert "--near" in nic.convert(nic.stamps(log(T0, T0 + 20 * S, S)), batch=6)[1]
    assert nic.convert(nic.stamps(log(T0, T0 + 15 * S, S)))[1] == ""


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, WRAP_NS // 8 - 1) | st.integers(0, 10**7), max_size=40),
    st.integers(1, 50),
)
def test_any_ordered_log_is_followed(past, steps, batch):
    times_ns = [T0 + 4 * sum(steps[:i]) for i in range(len(steps) + 1)]
    times_ns = [time_ns for time_ns in times_ns if time_ns < T0 + KEPT_NS]
    got, warnings = past.convert(past.stamps(times_ns), T0, batch)
    assert got == times_ns and "--within" not in warnings


@settings(max_examples=60)
@given(st.lists(st.integers(0, 2**33), min_size=1, max_size=3), st.sampled_from([23, 41, 1000]))
def test_bad_stamps_cost_only_themselves(past, bad, batch):
    times_ns = log(T0 + 50 * S, T0 + 50 * S + 8 * MS, MS // 10)
    stamps = past.stamps(times_ns)
    got, _ = past.convert(stamps[:30] + bad + stamps[30:], times_ns[0], batch)
    assert got[:30] + got[30 + len(bad) :] == times_ns


@settings(max_examples=60)
@given(st.lists(st.integers(1, 2**32 - 1), min_size=1, max_size=5))
def test_in_a_slower_log_several_may_cost_a_warning(past, bad):
    times_ns = log(T0 + 80 * S, T0 + 84 * S, 50 * MS)
    stamps = past.stamps(times_ns)
    got, warnings = past.convert(stamps[:30] + bad + stamps[30:], times_ns[0])
    is_right = got[:30] + got[30 + len(bad) :] == times_ns
    assert is_right or (len(bad) > 1 and "once round the counter" in warnings)


def test_strays_that_may_be_a_sparse_turn_of_the_counter_are_doubted(past):
    first = log(T0 + 50 * S, T0 + 51 * S, 50 * MS)
    times_ns = [*first, T0 + 57 * S, T0 + 63 * S, first[-1] + WRAP_NS + 100 * MS]
    got, warnings = past.convert(past.stamps(times_ns), first[0])
    assert got == times_ns and warnings.startswith("#22: the few stamps before it go once round")


@pytest.mark.parametrize("seed", range(10))
def test_a_log_of_bursts_and_lulls_is_followed(past, seed):
    chance, times_ns = random.Random(seed), [T0]
    while times_ns[-1] < T0 + 140 * S:
        most = chance.choice([10**6, 5 * 10**7, 10**9])
        for _ in range(chance.randrange(1, 15)):
            times_ns.append(times_ns[-1] + 4 * chance.randrange(most))
    assert past.convert(past.stamps(times_ns), T0, batch=37)[0] == times_ns


def test_nor_does_one_lead_a_sparse_log_astray(past):
    times_ns = log(T0 + 50 * S, T0 + 90 * S, 2 * S)
    with_bad = [*times_ns[:5], times_ns[4] - 8 * S, *times_ns[5:]]
    got, warnings = past.convert(past.stamps(with_bad), times_ns[0])
    assert got == with_bad and warnings.startswith("#5: its time goes back by 8 s")


def test_nor_to_another_boot(tmp_path):
    write(tmp_path, NIC, seconds(10))
    write(tmp_path, NIC._replace(boot_id="boot-b"), seconds(20, time_ns=T0 + 86_400 * S))
    nic = in_history(tmp_path, bits=48)
    got, warnings = nic.convert(nic.stamps([T0, T0 + S, T0 + 15 * S, T0 + 2 * S]), T0)
    assert got[3] == T0 + 2 * S and "--within" in warnings


def test_a_pause_of_over_half_a_wrap_is_refused_or_doubted(past):
    def after_pause(pause_s):
        first = log(T0 + 50 * S, T0 + 52 * S, 100 * MS)
        return past.convert(past.stamps(first + [t + (2 + pause_s) * S for t in first]), first[0])

    with pytest.raises(Error, match=r"#20: .* half a wrap .*--near"):
        after_pause(10)
    assert re.search("#20: .* half a wrap .*--near", after_pause(15)[1])


def test_a_log_out_of_order_is_followed_only_if_it_is_short(past):
    short, long = (shuffled(log(T0 + 50 * S, T0 + end * S, 10 * MS)) for end in (58, 90))
    assert past.convert(past.stamps(short), T0 + 54 * S)[0] == short
    with pytest.raises(Error, match="put the log in order"):
        past.convert(past.stamps(long), T0 + 70 * S)


def test_within_is_measured_from_near_and_takes_no_later_wrap_for_it(past):
    times_ns = log(T0, T0 + 60 * S, S)
    got, _ = past.convert(past.stamps(times_ns), T0 + S, within_ns=2 * S)
    assert got == times_ns[:4] + [NO_TIME] * 56


def test_an_answer_far_from_near_gets_a_warning_unless_within_settles_it(tmp_path):
    nic = in_history(write(tmp_path, NIC._replace(stamp_bits=63, wrap_bits=63), seconds(2)), 63)
    week_before_ns, convert = T0 - 7 * 86_400 * S, ["convert", *nic.options, FIRST, "--near"]
    assert re.search("7.0 days after --near.*--within", cli(*convert, week_before_ns).stderr)
    assert cli(*convert, week_before_ns, "--within", "7d").stderr == ""
    assert "--within" in cli(*convert, week_before_ns, "--within", "5m", status=3).stderr
    assert "7.0 days after --near" in nic.convert([FIRST], week_before_ns)[1]
    assert nic.convert([FIRST], T0 - 3000 * S)[1] == ""


def test_a_list_of_stamps_is_not_folded_round_near(past):
    convert = ["convert", *past.options, "--near", T0 + 50 * S]
    done = cli(*convert, *past.stamps(log(T0 + 50 * S, T0 + 70 * S, 4 * S)), status=1)
    assert done.stdout == "" and re.search("half a wrap .*--near.*--input", done.stderr)
    assert cli(*convert, *past.stamps([T0 + s * S for s in (53, 47, 50)])).stderr == ""


def test_a_log_that_begins_near_but_before_the_history_is_not_far(past):
    times_ns = log(T0 - 7 * S, T0 + 30 * S, S)
    assert past.convert(past.stamps(times_ns), times_ns[0]) == ([NO_TIME] * 7 + times_ns[7:], "")


@pytest.mark.slow
def test_a_real_daemon_refuses_a_long_list_and_streams_a_log_that_keeps_pace(new_daemon):
    narrow = '[[clock]]\nname = "sim"\nsource = "simulated"\nkhz = 1000000\nbits = 32\n'
    daemon, stamps = new_daemon(narrow).start("sim"), []
    command = [*COMMAND, "convert", "--clock", "sim", "--input", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=daemon.env, **pipes) as process:
        os.set_blocking(process.stdin.fileno(), False)
        end_s, seen = time.monotonic() + 5, b""
        while b"," not in seen or time.monotonic() < end_s:
            stamps.append(simulated(10**6, 0, 32).stamp)
            _, room, _ = select.select([], [process.stdin], [], 0)
            if room:
                os.write(process.stdin.fileno(), f"{stamps[-1]:>99}\n".encode() * 40)
            if select.select([process.stdout], [], [], 0.002)[0]:
                seen = os.read(process.stdout.fileno(), 1 << 20)
                assert seen, "the command ended"
        process.communicate()
    assert process.returncode == 0
    done = daemon.cli("convert", "--clock", "sim", *stamps[::20], status=1)
    assert done.stdout == "" and "--near" in done.stderr


@pytest.mark.parametrize("missing", ["", "0"])
def test_a_sparse_column_follows_the_dense_one_beside_it(past, missing):
    times_ns = log(T0 + S, T0 + 190 * S, S)
    stamps = past.stamps(times_ns)
    rows = [f"{s},{missing if i % 20 != 19 else s + 25}\n" for i, s in enumerate(stamps)]
    given = {"input": "".join(["dense,sparse\n", *rows]), "status": 3}
    options = [*past.options, "--near", times_ns[0]]
    columns = "--column", "sparse", "--column", "dense"
    lines = cli("convert", *options, "--input", "-", *columns, **given).stdout.splitlines()[1:]
    assert [line.split(",")[2] for line in lines] == [
        str(time_ns + 100) if i % 20 == 19 else "" for i, time_ns in enumerate(times_ns)
    ]
    assert lines[0].split(",")[4] == ("out_of_range" if missing else "blank")
    done = cli("latency", "-", *options, "--start", "dense", "--end", "sparse", "--json", **given)
    assert set(json.loads(done.stdout)["delay_ns"].values()) == {100}
