"""Basic use of `status`, `convert`, `record`, `replay` and `doctor` with a running daemon."""

import datetime
import json
import os
import pty
import re
import subprocess
import termios

import click
import pytest

from phcsyncd.daemon.doctor.devices import sources_agree
from phcsyncd.model.burst import Counter
from phcsyncd.sources.simulated import SimulatedSource
from phcsyncd.units import format_bound
from tests.support.converting import CONVERT
from tests.support.harness import COMMAND, ROOT, cli, compile_c, settled, simulated, wait_for
from tests.support.histories import FIRST


def test_status_lists_the_clocks_as_text_and_as_json(daemon):
    assert re.search(
        r"sim +tracking +simulated +- +156.25 MHz +\+2\d\.\d+ ppm +±\d", daemon.cli("status").stdout
    )
    assert [c["name"] for c in json.loads(daemon.cli("status", "--json").stdout)["clocks"]] == [
        "sim",
        "cpu",
    ]
    assert "sim" in cli("--runtime-dir", daemon.runtime_dir, "status").stdout


def test_status_watch_draws_a_trend(daemon):
    ours, theirs = pty.openpty()
    env = daemon.env | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, "status", "--watch"], stdout=theirs, env=env) as process:
        seen = bytearray()
        wait_for(
            lambda: (
                seen.extend(os.read(ours, 4096))
                or re.search("[▁-█]{3}", seen.decode(errors="ignore"))
            )
        )
        process.terminate()
    assert b"tracking" in seen and b"ppm" in seen


def test_convert_prints_iso_8601_with_nanoseconds(daemon):
    truth = simulated()
    answer = settled(daemon.open(), truth)
    day = datetime.datetime.fromtimestamp(answer.time_ns // 10**9, datetime.UTC)
    assert (
        f"{day:%FT%T}.{answer.time_ns % 10**9:09}Z"
        in daemon.cli("convert", "--clock", "sim", hex(truth.stamp)).stdout
    )
    done = daemon.cli(
        "convert", "--clock", "sim", "--json", "--near", "now", truth.stamp, 0, status=3
    )
    assert [row["time_ns"] for row in json.loads(done.stdout)["times"]] == [
        str(answer.time_ns),
        None,
    ]
    swapped = int.from_bytes(truth.stamp.to_bytes(8, "big"), "little")
    assert "byte order" in daemon.cli("convert", "--clock", "sim", swapped, status=3).stderr


def test_a_bound_is_never_rounded_down():
    assert [format_bound(ns) for ns in (9999, 10_001, 10**10 + 1)] == [
        "±9999 ns",
        "±10.01 µs",
        "±10.01 s",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("convert --clock sim 1.7e18", 2, "float"),
        ("convert --clock sim", 2, "--input"),
        ("convert --clock sim --near 1700000000000 5", 2, "ISO 8601"),
        ("convert --clock sim --column a 5", 2, "only for --input"),
        ("convert --clock sim --within 5m 5", 2, "needs --near"),
        ("convert --clock sim --near now --within 5 5", 2, "a number and ns"),
        ("convert --clock sim --packed 0x6553f100ffffffff", 2, "low word"),
        ("convert --clock sim --packed 0x6553f100075bcd15", 1, "counts cycles"),
        ("convert --clock sim 0x6553f100075bcd15", 3, "out_of_range"),
        ("convert --clock sim --to phc 5", 1, "no PHC"),
        ("convert --clock sim --input /nonexistent", 1, "No such file"),
        ("now --clock mlx5_0", 1, "the clocks are cpu, sim"),
        ("wait --clock mlx5_0 --timeout 0.1", 1, "the clocks are cpu, sim"),
        ("status --runtime-dir /nonexistent", 1, "start `phcsyncd run`"),
        ("run --metrics 80", 2, "HOST:PORT"),
        ("replay /dev/null /dev/null", 1, "the header must be"),
        ("record --clock other --seconds 1 --output /dev/null", 1, "no clock is named"),
    ],
)
def test_bad_input_gets_a_clear_message(daemon, arguments, status, message):
    assert message in daemon.cli(*arguments.split(), status=status).stderr


def test_a_trace_cut_inside_its_last_number_gets_a_message(tmp_path):
    stored = ROOT / "tests/compatibility/stored/1.1.0"
    lines = (stored / "trace.csv").read_text().splitlines()
    first_of_second_burst = next(n for n, line in enumerate(lines) if line.startswith("1,"))
    (tmp_path / "cut").write_text("\n".join(lines[: first_of_second_burst + 2])[:-10])
    done = cli("replay", tmp_path / "cut", stored / "queries.csv", status=1)
    assert "remove its last line" in done.stderr


@pytest.mark.parametrize("columns", [30, 40, 120])
def test_the_progress_bar_fits_the_terminal(tmp_path, columns):
    (tmp_path / "log.csv").write_text("stamp\n" + f"{FIRST}\n" * 50_000)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, columns))
    files = "--input", tmp_path / "log.csv", "--output", tmp_path / "out.csv"
    env = os.environ | {"TERM": "xterm"}
    subprocess.run([*COMMAND, *CONVERT, *files], stderr=theirs, env=env, check=True)
    lines = click.unstyle(os.read(ours, 65536).decode()).splitlines()
    os.close(ours)
    os.close(theirs)
    bars = [line for line in lines if "%" in line]
    assert bars and max(map(len, bars)) < columns


def test_a_recorded_trace_replays_to_the_times_in_it(daemon, tmp_path):
    daemon.cli("record", "--clock", "sim", "--seconds", 3, "--output", tmp_path / "trace")
    text = (tmp_path / "trace").read_text()
    rows = [list(map(int, line.split(","))) for line in text.splitlines() if line[0].isdigit()]
    _, before_ns, stamp, after_ns, realtime_ns, raw_ns, _ = rows[len(rows) // 3]
    (tmp_path / "queries").write_text(f"asked_raw_ns,stamp\n{rows[-1][5]},{stamp}\n")
    *_, time_ns, bound_ns, status = (
        cli("replay", tmp_path / "trace", tmp_path / "queries").stdout.split()[1].split(",")
    )
    assert status == "settled"
    assert (
        before_ns - int(bound_ns)
        <= int(time_ns) - (realtime_ns - raw_ns)
        <= after_ns + int(bound_ns)
    )

    (tmp_path / "trace").write_text(text.replace("nominal_khz=156250", "nominal_khz=156"))
    message = cli("replay", tmp_path / "trace", tmp_path / "queries", status=1).stderr
    assert re.search(r"runs at 1562\d\d kHz.* 156 kHz", message)


def test_doctor_passes_a_good_daemon(daemon):
    report = json.loads(daemon.cli("doctor", "--json").stdout)
    assert [(clock["checked"], clock["wrong"]) for clock in report["clocks"]] == [(32, 0)] * 2


def test_doctor_detects_whether_two_sources_read_the_same_counter():
    """No rig has a NIC with two sources for one counter, so simulated sources stand in."""
    counter = SimulatedSource(Counter(156_250, 48, 48), 0)
    assert sources_agree(counter, SimulatedSource(Counter(156_250, 41, 41), 0))
    assert not sources_agree(counter, SimulatedSource(Counter(156_250, 48, 48), 100_000))


def test_doctor_fails_a_daemon_whose_answers_are_wrong(new_daemon, tmp_path):
    preload = compile_c(tmp_path / "behind.so", ROOT / "tests/c/behind.c", "-shared", "-fPIC")
    daemon = new_daemon(prefix=["env", f"LD_PRELOAD={preload}"])
    text = daemon.start("sim").cli("doctor", status=1).stdout
    assert re.search(
        r"problem: sim: 32 of 32 answers are wrong: one is off by (19|20)\d{5} ns.*restart it", text
    )
