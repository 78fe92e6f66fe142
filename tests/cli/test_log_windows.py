"""Placing a log's stamps in the right counter wrap and boot.

A narrow counter shows each value many times. A stamp gets a time only if the log's window and the
order of its rows leave one candidate. The window comes from --since, --until and --near, or else
from the file's own dates.
"""

import json
import os
import random
import select
import subprocess
import time
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd import NO_TIME
from phcsyncd.columns import Column
from phcsyncd.convert.clocks import store_opener
from phcsyncd.convert.converter import BatchColumn, Converter, InputSettings, convert_columns
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Error
from phcsyncd.files import birth_ns
from phcsyncd.native import bulk
from tests.support.harness import COMMAND, cli, simulated
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, write
from tests.support.logs import as_text, convert_log, convert_stamps, save
from tests.support.timelines import new_writer, update

NARROW = NIC._replace(stamp_bits=32, wrap_bits=32)
WIDE = NIC._replace(stamp_bits=64, wrap_bits=64)
WRAP_NS = 4 << 32
KEPT_NS = 200 * S
MS, DAY = 10**6, 86_400 * S


class Nic:
    """A counter that ticks every 4 ns, and showed `first` at `start_ns`."""

    def __init__(self, folder, start_ns, *options, bits=32, first=FIRST):
        self.folder, self.start_ns, self.bits, self.first = folder, start_ns, bits, first
        self.options = ["--clock", "nic", *options]

    def stamps(self, times_ns):
        """Return the counter's value at each time."""
        return [(self.first + (ns - self.start_ns) // 4) % 2**self.bits for ns in times_ns]

    def convert(self, times_ns, *options, written_ns=None):
        """Save the stamps of these times as a log, and convert it.

        The file's modification time is `written_ns`, or by default the time of its latest stamp.
        """
        text = as_text(self.stamps(times_ns))
        path = save(self.folder / "log.csv", text, written_ns or max(times_ns))
        return convert_log(path, *self.options, *options)

    def in_batches(self, stamps, window_options, batch):
        """Convert the stamps in this process, `batch` at a time, and return their times."""
        store = store_opener([self.folder], "", print)("nic")
        how, times_ns = InputSettings(window_options), []
        converter, log = Converter(store, how), how.new_log()
        for at in range(0, len(stamps), batch):
            column = Column(array("Q", stamps[at : at + batch]), str)
            times_ns += convert_columns(log, [BatchColumn(converter, column)])[0][0].time_ns
        log.finish()
        return times_ns


def live(folder, kept_s=200, bits=32, epoch=1):
    """Publish a timeline that ends at the present, and return its `Nic` and that time."""
    now_ns = time.time_ns() // 4 * 4
    start_ns = now_ns - kept_s * S
    segments = seconds(kept_s, time_ns=start_ns, epoch=epoch)
    new_writer(folder, bits, bits, name="nic").publish(update(segments)._replace(holdover_ns=5 * S))
    return Nic(folder, start_ns, "--runtime-dir", folder, bits=bits), now_ns


def in_history(folder, bits=32, **more):
    """Return a `Nic` that started at T0, and is read from the history in `folder`."""
    return Nic(folder, T0, "--history", folder, bits=bits, **more)


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Return a `Nic` in a 200 s history of a PHC and two counters that wrap every 17 s."""
    folder = write(tmp_path_factory.mktemp("past"), NARROW, seconds(200))
    write(folder, NARROW._replace(clock="other", identity="other"), seconds(200, 77))
    return in_history(write(folder, PHC, seconds(200, T0 + 37 * S, count_ns=1)))


@pytest.fixture
def rebooted(tmp_path):
    """Return a `Nic` for each of two boots, a day apart, that showed the same 64-bit values."""
    write(tmp_path, WIDE, seconds(200))
    write(tmp_path, WIDE._replace(boot_id="boot-b"), seconds(200, time_ns=T0 + DAY, epoch=2))
    later = in_history(tmp_path, 64)
    later.start_ns += DAY
    return in_history(tmp_path, 64), later


def log(start_ns, end_ns, step_ns=100 * MS):
    """Return evenly spaced times, a whole number of ticks apart."""
    return list(range(start_ns, end_ns, step_ns // 4 * 4))


def shuffled(values):
    return random.Random(1).sample(values, len(values))


def assert_a_choice_selects(nic, times_ns, refusal, **how):
    """Assert that no row got a time, and that a suggested option gives the right times."""
    assert not any(refusal.answers)
    assert times_ns in [nic.convert(times_ns, *o, **how).times_ns for o in refusal.choices]


# With no window


@pytest.mark.parametrize("length_s", [1, 15, 60])
@pytest.mark.parametrize("epoch", [1, 7])
def test_a_log_that_was_just_written_needs_no_option(tmp_path, length_s, epoch):
    nic, now_ns = live(tmp_path, epoch=epoch)
    times_ns = log(now_ns - length_s * S, now_ns - MS)
    done = nic.convert(times_ns)
    assert done.times_ns == times_ns and "--near" not in done.said


@pytest.mark.parametrize("length_s", [1, 60])
def test_an_old_log_that_kept_its_modification_time_needs_no_option(past, length_s):
    times_ns = log(T0 + 50 * S, T0 + (50 + length_s) * S)
    assert past.convert(times_ns).times_ns == times_ns


def test_the_modification_time_selects_either_of_two_boots(rebooted):
    for nic in rebooted:
        times_ns = log(nic.start_ns + 20 * S, nic.start_ns + 90 * S)
        assert nic.convert(times_ns).times_ns == times_ns


def test_a_copy_is_refused_with_the_options_that_select_each_boot(rebooted):
    copied = {"written_ns": T0 + DAY + 190 * S}
    for nic in rebooted:
        times_ns = log(nic.start_ns + 20 * S, nic.start_ns + 90 * S)
        refusal = nic.convert(times_ns, **copied)
        assert len(refusal.choices) == 2
        assert_a_choice_selects(nic, times_ns, refusal, **copied)


def test_a_copy_is_refused_with_the_options_that_select_each_wrap(past):
    times_ns, copied = log(T0 + 150 * S, T0 + 180 * S), {"written_ns": T0 + DAY}
    assert_a_choice_selects(past, times_ns, past.convert(times_ns, **copied), **copied)


@pytest.mark.parametrize("then_s", [25, 60], ids=["goes back", "goes on"])
def test_a_log_that_was_appended_to_after_a_reboot_gets_no_times(rebooted, then_s):
    first, second = rebooted
    before, after = log(T0 + 20 * S, T0 + 40 * S), log(T0 + then_s * S, T0 + (then_s + 9) * S)
    path = save(first.folder / "log", as_text(first.stamps(before + after)), after[-1] + DAY)
    assert not any(convert_log(path, *second.options).answers)


def test_a_pause_may_hide_a_wrap_unless_the_file_is_as_old_as_the_log(tmp_path):
    path = tmp_path / "log.csv"
    path.touch()
    created_ns = birth_ns(str(path))
    assert abs(created_ns - time.time_ns()) < 60 * S
    start_ns = created_ns // 4 * 4 - 100 * S
    write(tmp_path, NARROW, seconds(200, time_ns=start_ns))
    nic = Nic(tmp_path, start_ns, "--history", tmp_path)
    as_it_went = [start_ns + s * S for s in (101, 102, 112, 113, 124, 125)]
    assert nic.convert(as_it_went).times_ns == as_it_went
    from_before = [start_ns + s * S for s in (70, 71, 98, 99)]
    assert not any(nic.convert(from_before).answers)


@pytest.mark.parametrize("wraps", [1, 3])
def test_a_files_creation_reveals_a_pause_that_looks_like_a_short_step(tmp_path, wraps):
    (path := tmp_path / "log.csv").touch()
    created_ns = birth_ns(str(path)) // 4 * 4
    write(tmp_path, NARROW, seconds(200, time_ns=created_ns - 100 * S))
    nic = Nic(tmp_path, created_ns - 100 * S, "--history", tmp_path)
    before = [created_ns + i * 100 * MS for i in range(1, 6)]
    after = [ns + wraps * WRAP_NS + S for ns in before]
    done = nic.convert(before + after)
    assert not any(done.answers) and "paused for a whole wrap" in done.said
    # An overwritten file keeps its creation time, which is then no evidence about its rows.
    reused = [ns + WRAP_NS // 2 for ns in after]
    assert nic.convert(reused).times_ns == reused


@pytest.mark.parametrize("pause_wraps", [0.3, 0.65, 0.9])
def test_no_offered_window_is_shorter_than_the_log(past, pause_wraps):
    before = [T0 + 20 * S + i * 100 * MS for i in range(5)]
    times_ns = before + [ns + int(pause_wraps * WRAP_NS) // 4 * 4 for ns in before]
    done = past.convert(times_ns, written_ns=T0 + 400 * S)
    assert not any(done.answers) and done.choices
    for choice in done.choices:
        placed_ns = past.convert(times_ns, *choice, written_ns=T0 + 400 * S).times_ns
        assert len({a - b for a, b in zip(placed_ns, times_ns, strict=True) if a}) == 1


def test_a_refusal_says_that_the_file_is_newer_than_the_history(past):
    assert "needs a later --history" in past.convert([T0 + 20 * S], written_ns=T0 + 400 * S).said


def test_stamps_of_a_phc_that_keeps_the_date_need_no_window_or_order(past):
    times_ns = shuffled(log(T0, T0 + KEPT_NS, S))
    path = save(past.folder / "phc.csv", as_text(ns + 37 * S for ns in times_ns), T0 + 99 * DAY)
    for near in ([], ["--near", T0 - 9 * DAY]):
        assert (
            convert_log(path, "--clock", "nic.phc", *past.options[2:], *near).times_ns == times_ns
        )


def test_a_counter_that_has_not_repeated_needs_no_order(tmp_path):
    nic, now_ns = live(tmp_path, bits=64)
    times_ns = shuffled(log(nic.start_ns, now_ns - 60 * S, S))
    assert nic.convert(times_ns, written_ns=now_ns).times_ns == times_ns


def test_a_counter_that_has_not_repeated_is_ambiguous_after_an_earlier_boot(tmp_path):
    nic, now_ns = live(tmp_path, bits=64, epoch=2)
    times_ns = log(now_ns - 100 * S, now_ns - 60 * S, S)
    assert_a_choice_selects(nic, times_ns, nic.convert(times_ns, written_ns=now_ns))


def test_a_file_last_written_before_its_stamps_times_is_refused(tmp_path):
    nic, now_ns = live(tmp_path, bits=64)
    done = nic.convert([now_ns - 2 * S, now_ns - S], written_ns=now_ns - 1000 * S)
    assert not done.answers and "after the file was last written" in done.said


def test_a_log_that_wraps_back_into_a_short_history_is_refused(tmp_path):
    nic = in_history(write(tmp_path, NARROW, seconds(5, 9)), first=9)
    assert nic.convert(log(T0, T0 + 5 * S)).times_ns == log(T0, T0 + 5 * S)
    done = nic.convert(log(T0, T0 + 20 * S))
    assert not done.answers and "beyond what is recorded" in done.said


def test_no_row_goes_down_a_pipe_before_the_refusal(tmp_path):
    """The first batches fit the latest wrap, but they belong to the wrap before it."""
    nic, now_ns = live(tmp_path)
    times_ns = log(now_ns - 30 * S, now_ns - 10 * S, S // 5000)
    convert, text = ["convert", *nic.options, "--input", "-"], as_text(nic.stamps(times_ns))
    done = cli(*convert, input=text, status=1)
    assert done.stdout == "" and "--near" in done.stderr
    done = cli(*convert, "--since", times_ns[0], "--until", times_ns[-1], input=text)
    assert [int(row.split(",")[1]) for row in done.stdout.split()[1:]] == times_ns


def test_latency_places_stamps_by_the_same_window_as_convert(past):
    stamps = past.stamps(log(T0 + 50 * S, T0 + 90 * S, S))
    text = "a,b\n" + "".join(f"{stamp},{stamp + 25}\n" for stamp in stamps)
    latency = ["latency", "--start", "a", "--end", "b", "--json", *past.options]
    assert "--until" in cli(*latency, "-", input=text, status=1).stderr
    for more in (
        ["-", "--since", T0 + 49 * S, "--until", T0 + 91 * S],
        [save(past.folder / "pairs.csv", text, T0 + 90 * S)],
    ):
        figures = json.loads(cli(*latency, *more, input=text).stdout)
        assert (figures["rows"], figures["delay_ns"]["max"]) == (40, 100)


def test_rotated_files_are_each_placed_by_their_own_date(past):
    parts = [log(T0 + s * S, T0 + (s + 30) * S) for s in (10, 40, 70)]
    first, *rest = (
        save(past.folder / f"{i}.csv", as_text(past.stamps(part)), part[-1])
        for i, part in enumerate(parts)
    )
    assert convert_log(first, *past.options, *rest).times_ns == sum(parts, [])  # noqa: RUF017


# With a window


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 2**32 * 9 // 10) | st.integers(0, 10**7), max_size=40),
    st.integers(1, 50),
)
def test_any_ordered_log_is_followed(past, steps, batch):
    times_ns = [T0 + 4 * sum(steps[:i]) for i in range(len(steps) + 1)]
    times_ns = [time_ns for time_ns in times_ns if time_ns < T0 + KEPT_NS]
    window_options = WindowOptions(since_ns=T0, until_ns=times_ns[-1])
    try:
        assert past.in_batches(past.stamps(times_ns), window_options, batch) == times_ns
    except Error:
        # In a steady log, two steps that add up to a whole wrap look like an outlier.
        assert len(times_ns) > 10


@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_a_log_is_followed_across_a_gap_longer_than_a_wrap(tmp_path, batch):
    nic = in_history(write(tmp_path, NARROW, seconds(100)[:40] + seconds(100)[65:]))
    times_ns = log(T0, T0 + 110 * S, 250 * MS)
    expected = [
        ns if ns < T0 + 40 * S or 65 * S <= ns - T0 < 100 * S else NO_TIME for ns in times_ns
    ]
    assert (
        nic.in_batches(nic.stamps(times_ns), WindowOptions(T0, until_ns=T0 + 110 * S), batch)
        == expected
    )


@pytest.mark.parametrize("step_s", [-5, 5])
def test_a_log_is_followed_across_a_step_of_the_system_clock(tmp_path, step_s):
    after = seconds(50, FIRST + 50 * S // 4, T0 + (50 + step_s) * S)
    nic, times_ns = in_history(write(tmp_path, NARROW, seconds(50) + after)), log(T0, T0 + 99 * S)
    expected = [ns + step_s * S * (ns >= T0 + 50 * S) for ns in times_ns]
    assert nic.convert(times_ns, "--near", T0, written_ns=expected[-1]).times_ns == expected


def test_order_does_not_matter_in_a_window_of_less_than_a_wrap(past):
    times_ns = shuffled(log(T0 + 50 * S, T0 + 64 * S, 10 * MS))
    for window in (
        ["--since", T0 + 49 * S, "--until", T0 + 65 * S],
        ["--near", T0 + 57 * S, "--within", "8s"],
        ["--since", T0 + 50 * S],
        ["--near", times_ns[0]],
    ):
        assert past.convert(times_ns, *window).times_ns == times_ns


def test_rows_out_of_order_are_refused_in_a_window_longer_than_a_wrap(past):
    times_ns = log(T0 + 50 * S, T0 + 90 * S, 10 * MS)
    done = past.convert(shuffled(times_ns), "--since", T0 + 50 * S)
    assert not done.answers and "out of order" in done.said


@pytest.mark.parametrize("pause_ns", [WRAP_NS, WRAP_NS + 3 * S, 3 * WRAP_NS + 12 * S])
def test_a_log_is_refused_if_its_window_has_room_for_a_pause_of_a_whole_wrap(past, pause_ns):
    first = log(T0 + 50 * S, T0 + 52 * S)
    done = past.convert(first + [ns + 2 * S + pause_ns for ns in first], "--near", first[0])
    assert not done.answers and "may have paused for a whole wrap" in done.said


def test_a_copy_is_refused_until_its_end_is_stated(past):
    times_ns, copied = log(T0 + 50 * S, T0 + 90 * S), {"written_ns": T0 + KEPT_NS}
    refusal = past.convert(times_ns, "--near", times_ns[0], **copied)
    assert_a_choice_selects(past, times_ns, refusal, **copied)


def test_near_alone_selects_the_boot_of_a_copy(rebooted):
    nic, times_ns = rebooted[0], log(T0 + 20 * S, T0 + 90 * S)
    assert nic.convert(times_ns, "--near", T0, written_ns=T0 + 9 * DAY).times_ns == times_ns
    assert not any(nic.convert(times_ns, "--near", T0, written_ns=times_ns[-1] + DAY).answers)


def test_near_is_refused_if_it_makes_the_log_end_after_its_last_write(past):
    times_ns = log(T0 + 50 * S, T0 + 90 * S)
    for near_ns in (times_ns[-1], times_ns[-1] - 20 * S):
        assert_a_choice_selects(past, times_ns, past.convert(times_ns, "--near", near_ns))


def test_a_window_is_not_filled_with_a_longer_logs_other_wraps(past):
    done = past.convert(log(T0, T0 + 60 * S), "--since", T0 + 20 * S, "--until", T0 + 25 * S)
    assert not done.answers and "beyond its window" in done.said


@settings(max_examples=60)
@given(st.lists(st.integers(2**28, 2**32 - 2**28), min_size=1, max_size=2), st.integers(9, 70))
def test_one_or_two_outliers_cost_no_other_row_its_time(past, jumps, at):
    times_ns = log(T0 + 50 * S, T0 + 71 * S)
    stamps = past.stamps(times_ns)
    stamps[at:at] = [(stamps[at] + jump) % 2**32 for jump in jumps]
    times_ns[at:at] = [NO_TIME] * len(jumps)
    assert (
        past.in_batches(stamps, WindowOptions(T0 + 50 * S, until_ns=T0 + 71 * S), 1000) == times_ns
    )


def test_a_half_written_last_number_costs_no_other_row_its_time(past):
    times_ns = log(T0 + 50 * S, T0 + 90 * S)
    stamps = past.stamps([*times_ns, times_ns[-1] + 9 * S])
    path = save(past.folder / "torn.csv", as_text(stamps), times_ns[-1])
    assert convert_log(path, *past.options, "--near", times_ns[0]).times_ns == [*times_ns, None]


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (["--since", T0 + S, "--until", T0], "--until must be later"),
        (["--near", T0, "--since", T0 + S], "--near must not be before"),
        (["--within", "1s"], "needs --near"),
    ],
)
def test_contradictory_window_options_are_refused(past, window, message):
    for command in (["convert", 5], ["latency", "-", "--start", "a", "--end", "b"]):
        assert message in cli(*command, *past.options, *window, status=2).stderr


# Several clocks


@pytest.mark.parametrize("silent_s", [range(40), range(5, 45), range(30, 60)], ids=str)
@pytest.mark.parametrize("has_near", [False, True])
def test_a_clock_that_is_silent_for_wraps_is_placed_by_the_other_rows(past, silent_s, has_near):
    other, rows = in_history(past.folder, first=77), []
    for time_ns in log(T0 + 50 * S, T0 + 110 * S):
        rows.append(("nic", *past.stamps([time_ns]), time_ns))
        if (time_ns - T0) // S - 50 not in silent_s:
            rows.append(("other", *other.stamps([time_ns]), time_ns))
    text = "name,stamp\n" + "".join(f"{name},{stamp}\n" for name, stamp, _ in rows)
    path, near = save(past.folder / "rows.csv", text, rows[-1][2]), ["--near", rows[0][2]]
    done = convert_log(path, *past.options[2:], "--clock-column", "name", *near * has_near)
    assert done.times_ns == [time_ns for _, _, time_ns in rows]


@pytest.mark.parametrize("missing", ["", "0"])
@pytest.mark.parametrize("beside", ["nic", "nic.phc"])
def test_a_sparse_column_is_placed_by_the_column_beside_it(past, missing, beside):
    times_ns = log(T0 + S, T0 + 190 * S, S)
    dense = past.stamps(times_ns) if beside == "nic" else [ns + 37 * S for ns in times_ns]
    sparse = [stamp if i % 40 == 39 else missing for i, stamp in enumerate(past.stamps(times_ns))]
    text = "".join(f"{a},{b}\n" for a, b in zip(["a", *sparse], ["b", *dense], strict=True))
    # A PHC's times place the other column even in a copy.
    path = save(past.folder / "two.csv", text, times_ns[-1] + DAY * (beside != "nic"))
    clocks = "--clock", "a=nic", "--clock", f"b={beside}"
    done = convert_log(path, *past.options[2:], *clocks, column="a")
    assert done.times_ns == [ns if i % 40 == 39 else None for i, ns in enumerate(times_ns)]


@pytest.mark.parametrize("lost_s", range(41, 80, 3))
def test_a_sparse_column_is_never_misplaced_by_rows_that_have_no_time(tmp_path, lost_s):
    nic = in_history(write(tmp_path, NARROW, seconds(120)[:40] + seconds(120)[80:]))
    times_ns = log(T0, T0 + 119 * S, S // 4)
    sparse_ns = [T0 + s * S for s in (3, lost_s, 110)]
    rows = zip(times_ns, nic.stamps(times_ns), strict=True)
    text = "".join(f"{stamp if ns in sparse_ns else ''},{stamp}\n" for ns, stamp in rows)
    path = save(tmp_path / "two.csv", "a,b\n" + text, times_ns[-1])
    done = convert_log(
        path, *nic.options, "--column", "a", "--column", "b", "--near", T0, column="a"
    )
    assert all(got in (None, ns) for got, ns in zip(done.times_ns, times_ns, strict=False))
    assert done.answers or "split the log" in done.said


# Stamps on the command line


def test_an_ambiguous_stamp_argument_is_refused_with_an_option_for_each_candidate(past):
    true_ns = T0 + 190 * S
    [stamp] = past.stamps([true_ns])
    refusal = convert_stamps([stamp], *past.options)
    found = [convert_stamps([stamp], *past.options, *o).times_ns[0] for o in refusal.choices]
    assert refusal.answers == [None] and found[-1] == true_ns and len(set(found)) == 6
    for since_s, expected in ((180, true_ns), (170, None)):
        assert convert_stamps([stamp], *past.options, "--since", T0 + since_s * S).times_ns == [
            expected
        ]


@given(
    st.lists(st.integers(0, 300), max_size=20),
    st.integers(0, 255),
    st.integers(0, 130),
    st.integers(0, 400),
)
def test_add_steps_sums_the_shortest_step_between_stamps(stamps, previous, step, reach):
    sums, last, end = [0], previous, len(stamps)
    for row, stamp in ((row, stamp) for row, stamp in enumerate(stamps) if 0 < stamp < 256):
        size = min((stamp - last + wrap for wrap in (-256, 0, 256)), key=abs) if last else 0
        if abs(size) > step or abs(sums[-1] + size) > reach:
            end = row
            break
        sums, last = [*sums, sums[-1] + size], stamp
    found = bulk.add_steps(array("Q", stamps), previous, 8, 8, step, reach)
    assert found[:6] == (end, len(sums) - 1, last, sums[-1], min(sums), max(sums))


@pytest.mark.slow
def test_a_log_that_keeps_pace_streams_through_wraps_and_idle_times(new_daemon):
    narrow = '[[clock]]\nname = "sim"\nsource = "simulated"\nkhz = 1000000\nbits = 32\n'
    daemon, truths, printed = new_daemon(narrow).start("sim"), [], b""
    command = [*COMMAND, "convert", "--clock", "sim", "--input", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=daemon.env, bufsize=0, **pipes) as process:

        def write_row():
            truths.append(simulated(10**6, 0, 32))
            process.stdin.write(f"{truths[-1].stamp:>99}\n".encode() * 40)

        while b"," not in printed:
            write_row()
            while select.select([process.stdout], [], [], 0.02)[0] and b"," not in printed:
                printed += (more := os.read(process.stdout.fileno(), 1 << 24))
                assert more, "the command ended"
        os.set_blocking(process.stdout.fileno(), False)
        for _ in range(100):  # over a wrap, with no input
            time.sleep(0.05)
            printed += process.stdout.read() or b""
        write_row()
        printed += process.communicate()[0]
    rows = [row.split(",") for row in printed.decode().splitlines()[1::40]]
    assert process.returncode == 0
    for truth, (_, time_ns, bound_ns, *_) in zip(truths, rows, strict=True):
        assert truth.earliest_ns - int(bound_ns) <= int(time_ns) <= truth.latest_ns + int(bound_ns)
