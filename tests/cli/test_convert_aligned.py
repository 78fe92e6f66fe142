"""`convert --align` and `latency --align`, on synthetic alignment files."""

import csv
import json
import os

import pytest

from tests.support.alignments import (
    B_AHEAD_NS,
    B_FIRST,
    PHC_FIRST,
    UNALIGNED_REASON,
    W_FIRST,
    W_WRAP,
    counters,
    saved,
    stamp_at,
)
from tests.support.captures import Pcapng, pcap, tshark
from tests.support.converting import HISTORY
from tests.support.harness import cli
from tests.support.histories import FIRST, T0, S

AT_NS = 20 * S
A, B = stamp_at(FIRST, AT_NS), stamp_at(B_FIRST, AT_NS)
ENDS = ("--start", "sent", "--end", "received")
INBOUND = (2, (1).to_bytes(4, "little"))
BY_ROW = ("--start-clock-column", "from", "--end-clock-column", "to")
#: Three messages: 8 us from a to b, 12 us back, and a third that b's alignment does not cover.
MESSAGES = f"from,to,sent,received\na,b,{A},{B + 2000}\nb/nic,a,{B},{A + 3000}\na,b,{A},{B_FIRST}\n"


@pytest.fixture
def path(tmp_path):
    """Return the path of an alignment file in which b is an alias of b/nic."""
    return saved(tmp_path, aliases={"b": "b/nic"})


def table(path, text, *options, status=0):
    """Convert a table through the alignment, and return its rows and standard error."""
    done = cli("convert", "--align", path, "--input", "-", *options, input=text, status=status)
    return list(csv.DictReader(done.stdout.splitlines())), done.stderr


def latency(path, text, *options, status=0):
    """Run `latency` through the alignment. Return the report with --json, or else the process."""
    done = cli("latency", "-", "--align", path, *ENDS, *options, input=text, status=status)
    return json.loads(done.stdout) if "--json" in options else done


def test_stamps_convert_through_an_alignment_and_a_history_changes_nothing(path):
    given = ["convert", "--align", path, "--clock", "b", "--json", B, 5, 0]
    done = cli(*given, status=3)
    first, second, third = json.loads(done.stdout)["times"]
    assert (first["time_ns"], first["bound_ns"]) == (str(T0 + AT_NS), 5000)
    assert (second["status"], second["time_ns"], third["cause"]) == ("unaligned", None, "zero")
    assert "5 is unaligned: the alignment does not cover it" in done.stderr
    assert cli(*given, "--history", HISTORY, status=3).stdout == done.stdout
    assert UNALIGNED_REASON in cli("convert", "--align", path, "--clock", "c", 5, status=3).stderr


def test_a_packed_stamp_uses_the_phc_of_an_aliased_clock(path):
    seconds, nanoseconds = divmod(PHC_FIRST + AT_NS, S)
    rows, _ = table(path, f"stamp\n{seconds << 32 | nanoseconds}\n", "--clock", "b", "--packed")
    assert rows[0]["stamp_time_ns"] == str(T0 + AT_NS)


def test_each_row_and_column_can_name_its_own_clock(path):
    text = f"host,stamp,mine\na,{A},{A}\nb,{B},{A}\nb,5,{A}\nc,5,{A}\nd,5,{A}\n"
    clocks = "--clock-column", "host", "--clock", "mine=a/nic", "--history", "b=left/behind"
    rows, message = table(path, text, *clocks, status=3)
    assert [row["stamp_status"] for row in rows] == [
        *["settled"] * 2,
        *["unaligned"] * 2,
        "invalid",
    ]
    assert [row["stamp_time_ns"] for row in rows] == [str(T0 + AT_NS)] * 2 + [""] * 3
    assert {row["mine_time_ns"] for row in rows} == {str(T0 + AT_NS)}
    assert "unaligned, first at line 4, on b/nic: the alignment does not cover it" in message
    assert f"unaligned, first at line 5, on c/tsc: {UNALIGNED_REASON}" in message


def test_a_log_is_followed_through_its_wraps_into_the_alignment(path):
    afters_ns = range(S // 2, 62 * S, S)
    text = "".join(f"{stamp_at(W_FIRST, ns, W_WRAP)}\n" for ns in afters_ns)
    rows, message = table(
        path, text, "--clock", "w", "--near", T0, "--until", T0 + 62 * S, status=3
    )
    expected = [str(T0 + ns) if 20 * S <= ns < 60 * S else "" for ns in afters_ns]
    assert [row["stamp_time_ns"] for row in rows] == expected
    late = "--near", T0 + 17 * S, "--until", T0 + 62 * S
    rows, message = table(path, text, "--clock", "w", *late, status=1)
    assert not rows and "past its end" in message


def test_a_converted_capture_names_the_reference_clock(path):
    def convert(capture, clock, status=0):
        options = ["--align", path, "--clock", clock, "--input", "-"]
        return cli("convert", *options, input=capture.data, text=False, status=status)

    def both_ways(received):
        capture = Pcapng().interface((9, b"\x09")).packet(received, options=[(2, b"\1\0\0\0")])
        return capture.packet(T0 + B_AHEAD_NS + AT_NS + 9, options=[(2, b"\2\0\0\0")])

    on_phc = Pcapng().interface((9, b"\x09")).packet(PHC_FIRST + AT_NS, options=[INBOUND])
    data = convert(on_phc, "b/nic.phc").stdout
    assert tshark(data) == [T0 + AT_NS]
    assert b"from the clock b/nic.phc (aligned to a/nic) to realtime" in data
    assert b"not the reference's" in convert(both_ways(PHC_FIRST + AT_NS), "b/nic.phc", 1).stderr
    data = convert(both_ways(T0 + B_AHEAD_NS + AT_NS), "b/realtime").stdout
    assert tshark(data) == [T0 + AT_NS, T0 + AT_NS + 9]


def test_latency_takes_a_clock_column_for_each_end(path):
    found = latency(path, MESSAGES, *BY_ROW, "--by", "from", "--json", status=3)
    assert (found["rows"], found["skipped"], found["bound_ns"]["max"]) == (2, 1, 5600)
    delays_ns = {name: group["delay_ns"]["max"] for name, group in found["groups"].items()}
    assert delays_ns == {"a": 8000, "b/nic": 12_000}
    options = "--clock-column", "from", "--end-clock-column", "to", "--by", "from", "--json"
    assert latency(path, MESSAGES, *options, status=3) == found
    assert "not both" in latency(path, MESSAGES, *BY_ROW, "--end-clock", "b", status=2).stderr


@pytest.mark.parametrize(
    ("row", "options", "bound_ns"),
    [
        (f"{A},{B + 25}", ("--start-clock", "a/nic", "--end-clock", "b/nic"), 5600),
        (f"{B},{B + 25}", ("--clock", "b"), 10_000),
        (f"{B},{B + 25}", ("--clock-column", "host"), 10_000),
        (
            f"{T0 + AT_NS},{B + 25}",
            ("--start-clock", "realtime", "--end-clock-column", "host"),
            5000,
        ),
    ],
)
def test_a_delay_has_the_sum_of_its_ends_bounds(path, row, options, bound_ns):
    found = latency(path, f"host,sent,received\nb,{row}\n", *options, "--json")
    assert (found["delay_ns"]["max"], found["bound_ns"]["max"]) == (100, bound_ns)


def test_a_counters_nanoseconds_are_not_taken_for_dates(tmp_path):
    path, log = counters(tmp_path, is_assumed=True), tmp_path / "log.csv"
    done = cli("convert", "--align", path, "--clock", "right one", "--near", "now", 6 * S)
    assert f" {S} ns " in done.stdout and "1970" not in done.stdout
    assumed, axis = done.stderr.splitlines()
    assert "only assumed" in assumed and "left's own counter, and not dates" in axis

    log.write_text(f"from,to,sent,received\nleft,right one,{9 * S},{14 * S + 70}\n")
    os.utime(log, ns=(5, 5))
    clocks = "--clock", "sent=left", "--clock", "received=right one"
    done = cli("convert", "--align", path, "--input", log, *clocks)
    assert done.stderr.splitlines()[2:] == ["phcsyncd: 2 stamps: 2 settled"]
    assert latency(path, done.stdout, "--json")["delay_ns"]["max"] == 70
    plot = tmp_path / "delays.svg"
    shown = latency(path, log.read_text(), *BY_ROW, "--worst", 1, "--plot", plot).stdout
    assert f" {9 * S} ns " in shown and "counter (s)" in plot.read_text()
    assert "no system clock" in latency(path, "", "--clock", "realtime", status=1).stderr
    options = ["--align", path, "--clock", "left", "--input", "-"]
    assert b"holds dates" in cli("convert", *options, input=pcap([S]), text=False, status=1).stderr


def test_refusals_leave_the_alignment_as_it_was(path, tmp_path):
    data, log, plot = path.read_bytes(), tmp_path / "log.csv", tmp_path / "link.svg"
    log.write_text(MESSAGES)
    plot.symlink_to(path)
    (history := tmp_path / "a.phch").write_bytes(HISTORY.read_bytes())
    convert = "convert", "--clock", "sent=a", "--input", log, "--align"
    measure = "latency", log, *ENDS, *BY_ROW, "--align"
    for command, message in [
        ((*convert, path, "--output", path), "would overwrite"),
        ((*convert, path, "--history", f"a={history}", "--output", history), "would overwrite"),
        ((*measure, path, "--plot", plot), "would overwrite"),
        ((*convert, path, "--to", "tai"), "can't be given as tai"),
        ((*measure, path, "--to", "utc"), "can't be given as utc"),
        ((*convert, log), "is not an alignment"),
    ]:
        assert message in cli(*command, status=1).stderr
    assert path.read_bytes() == data
