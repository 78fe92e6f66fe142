"""Conversion to UTC through the socket, `now`, `convert` and `latency`."""

import asyncio
import json
import os
import pty
import struct
import subprocess

import pyarrow.parquet
import pytest

import phcsyncd
from phcsyncd import NO_BOUND, Status
from tests.conftest import open_folder
from tests.support.captures import capture_with_directions, pcap
from tests.support.converting import CONVERT
from tests.support.harness import COMMAND, SIM, Daemon, cli, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, S, seconds, time_of, write, write_nic
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.utc_recording import record

#: The least bound to UTC that StandInChronyd's default figures give.
HOST_NS = 20_000
#: Stamps from the first period of `history`, and from the second, which has no bound.
BOUNDED, UNBOUNDED = FIRST + S // 4, FIRST + 15 * S // 4


@pytest.fixture(scope="module")
def chronyd():
    """Yield a stand-in for chronyd, whose replies a test can change."""
    with StandInChronyd() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def utc_daemon(chronyd):
    """Yield a daemon that takes its bound to UTC from the stand-in chronyd."""
    with open_folder() as folder, Daemon(folder, SIM + utc_config(chronyd.port)) as daemon:
        yield daemon.start("sim")


def stamp_in_state(daemon, chronyd, state):
    """Put chronyd in a synchronisation state, and return a stamp whose answer shows that state."""

    def stamp():
        taken = simulated().stamp
        [answer] = daemon.open().convert_many([taken], to="utc")
        return answer.status == wanted and taken

    chronyd.leap, wanted = (
        (0, Status.LIVE) if state == "synchronised" else (3, Status.UNSYNCHRONISED)
    )
    daemon.wait_utc(state)
    return wait_for(stamp, f"a stamp that is {state}")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Return a state directory whose UTC history has a bounded period and then an unbounded one."""
    folder = write_nic(tmp_path_factory.mktemp("state"))
    record(folder, NIC.boot_id, T0, [5000, NO_BOUND])
    return folder


def test_the_socket_and_commands_give_a_bound(utc_daemon, chronyd):
    async def ask():
        async with phcsyncd.connect_async(runtime_dir=utc_daemon.runtime_dir) as client:
            return (await client.now("sim", to="utc")).time, *await client.convert(
                "sim", [stamp], to="utc"
            )

    stamp = stamp_in_state(utc_daemon, chronyd, "synchronised")
    with utc_daemon.connect() as client:
        [plain, _], [final, zero] = (
            client.convert("sim", [stamp, 0], to=to, settle=True) for to in ("realtime", "utc")
        )
        assert (final.time_ns, final.status, zero.status) == (plain.time_ns, 1, Status.OUT_OF_RANGE)
        bounds_ns = [final.bound_ns - plain.bound_ns, client.now("sim", to="utc").time.bound_ns]
        with pytest.raises(phcsyncd.TimescaleUnavailable, match="realtime or utc"):
            client.now("sim", to="phc")
    bounds_ns += [time.bound_ns for time in asyncio.run(ask())]
    options = "--clock", "sim", "--to", "utc"
    bounds_ns.append(
        json.loads(utc_daemon.cli("now", *options, "--json").stdout)["time"]["bound_ns"]
    )
    table = utc_daemon.cli("convert", *options, "--input", "-", input=f"{stamp}\n").stdout
    bounds_ns.append(int(table.split(",")[-3]))
    assert all(HOST_NS <= bound_ns < 10**7 for bound_ns in bounds_ns), bounds_ns
    assert f"{plain.time_ns % S:09d}Z" in utc_daemon.cli("convert", *options, stamp).stdout


def test_with_no_bound_to_utc_the_socket_and_commands_give_no_time(utc_daemon, chronyd):
    stamp = stamp_in_state(utc_daemon, chronyd, "unknown")
    reply = utc_daemon.call("Convert", clock="sim", stamps=[str(stamp)], to="utc")["parameters"]
    assert reply["times"] == [
        {"time_ns": None, "bound_ns": None, "status": "unsynchronised", "epoch": None}
    ]
    for command in (["now"], ["convert", stamp]):
        done = utc_daemon.cli(*command, "--clock", "sim", "--to", "utc", status=3)
        assert "unsynchronised" in done.stdout and done.stderr.count("[utc]") == 1


def at_a_terminal(daemon, *arguments):
    """Run a command with a terminal as its standard error, and return that output, ending in $."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb", buffering=0) as line:
        command = [*COMMAND, *map(str, arguments), "--clock", "sim"]
        done = subprocess.run(
            command, env=daemon.env, stdout=subprocess.PIPE, stderr=line, check=True
        )
        assert b"unsynchronised" not in done.stdout
        line.write(b"$")
        stderr = b""
        while not stderr.endswith(b"$"):
            stderr += os.read(screen.fileno(), 4096)
        return stderr.decode()


def test_plain_commands_warn_once_and_only_at_a_terminal(utc_daemon, chronyd, daemon, tmp_path):
    stamp = stamp_in_state(utc_daemon, chronyd, "unknown")
    (tmp_path / "log").write_text(f"{stamp}\n{stamp}\n")
    for command in (["now"], ["convert", stamp, stamp], ["convert", "--input", tmp_path / "log"]):
        assert at_a_terminal(utc_daemon, *command).count("this host is unsynchronised") == 1
    assert utc_daemon.cli("now", "--clock", "sim").stderr == ""
    assert at_a_terminal(daemon, "now") == "$"  # this daemon has no UTC source
    stamp_in_state(utc_daemon, chronyd, "synchronised")
    assert at_a_terminal(utc_daemon, "now") == "$"


def convert(history, *arguments, clock="nic", **options):
    """Run `convert --to utc` on a history."""
    return cli(
        "convert", "--clock", clock, "--history", history, "--to", "utc", *arguments, **options
    )


@pytest.mark.parametrize("near", [[], ["--near", T0, "--within", "1m"]])
def test_a_table_gets_a_time_only_where_there_is_a_bound_to_utc(history, near):
    done = convert(history, "--input", "-", *near, input=f"{BOUNDED}\n{UNBOUNDED}\n0\n", status=3)
    assert done.stdout.splitlines()[1:] == [
        f"{BOUNDED},{time_of(BOUNDED)},5100,settled,utc",
        f"{UNBOUNDED},,,unsynchronised,",
        "0,,,out_of_range,",
    ]
    assert "1 unsynchronised" in done.stderr and "history events" in done.stderr


def test_parquet_output_has_a_null_bound_for_an_unsynchronised_stamp(history, tmp_path):
    (tmp_path / "log.u64").write_bytes(struct.pack("<2Q", BOUNDED, UNBOUNDED))
    convert(history, "--input", tmp_path / "log.u64", "--output", tmp_path / "a.parquet", status=3)
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    assert table["stamp_bound_ns"] == [5100, None]
    assert table["stamp_status"] == ["settled", "unsynchronised"]


def test_a_phc_has_the_hosts_bound_and_a_history_of_1_0_0_has_none(history):
    [answer] = json.loads(convert(history, "--json", T0 + 38 * S, clock="nic.phc").stdout)["times"]
    assert (int(answer["time_ns"]), answer["bound_ns"]) == (T0 + S, 5100)
    assert "unsynchronised" in cli(*CONVERT, "--to", "utc", BOUNDED, status=3).stdout


def test_a_capture_names_its_timescale_and_sent_packets_are_refused(history, tmp_path):
    files = "--input", tmp_path / "in.pcap", "--output", tmp_path / "out.pcapng"
    (tmp_path / "in.pcap").write_bytes(pcap([BOUNDED, UNBOUNDED]))
    convert(history, *files, status=3)
    data = (tmp_path / "out.pcapng").read_bytes()
    assert b"from the clock nic to utc; worst bound 5100 ns" in data
    assert b"no time (unsynchronised)" in data
    (tmp_path / "in.pcap").write_bytes(capture_with_directions("rs", [T0 + 38 * S, T0 + S + 1000]))
    assert "can't be given as utc" in convert(history, *files, clock="nic.phc", status=1).stderr


def latency(history, text, *options, status=0):
    """Run `latency` from column a to column b, and return its report and standard error."""
    columns = "--start", "a", "--end", "b", "--history", history, "--json"
    done = cli("latency", "-", *columns, *options, input=text, status=status)
    return done.stdout and json.loads(done.stdout), done.stderr


def test_a_delay_to_utc_has_both_ends_whole_bounds(history):
    text = f"a,b\n{BOUNDED},{time_of(BOUNDED) + 37 * S + 4000}\n{UNBOUNDED},{T0 + 38 * S}\n"
    clocks = "--start-clock", "nic", "--end-clock", "nic.phc"
    assert latency(history, text, *clocks)[0]["bound_ns"]["max"] == 200
    to_utc, stderr = latency(history, text, *clocks, "--to", "utc", status=3)
    assert (to_utc["delay_ns"]["max"], to_utc["bound_ns"]["max"], to_utc["skipped"]) == (
        4000,
        10_200,
        1,
    )
    assert "unsynchronised" in stderr


def test_a_delay_to_utc_accepts_another_hosts_times_only_if_they_are_on_utc(history, tmp_path):
    options, sent_ns = ("--end-clock", "nic", "--to", "utc"), time_of(BOUNDED) - 9000
    text = f"a_time_ns,a_bound_ns,a_axis,b\n{sent_ns},70,utc,{BOUNDED}\n"
    figures, stderr = latency(history, text, *options)
    assert (figures["delay_ns"]["max"], figures["bound_ns"]["max"], stderr) == (9000, 5170, "")
    _, stderr = latency(history, text.replace("utc", "realtime:a"), *options, status=1)
    assert "convert the raw stamps with --to utc" in stderr
    text = f"a,b\n{sent_ns},{BOUNDED}\n"
    assert latency(history, text, "--start-clock", "utc", *options)[0]["bound_ns"]["max"] == 5100
    figures, _ = latency(history, text, "--start-clock", "realtime", *options)
    assert figures["bound_ns"]["max"] == 5000 + 5100
    # A real clock that is named utc takes precedence over the timescale.
    write(tmp_path, NIC._replace(clock="utc"), seconds(5))
    record(tmp_path, NIC.boot_id, T0, [300])
    text = f"a,b\n{BOUNDED},{BOUNDED + 1}\n"
    assert latency(tmp_path, text, "--clock", "utc", "--to", "utc")[0]["delay_ns"]["max"] == 4
