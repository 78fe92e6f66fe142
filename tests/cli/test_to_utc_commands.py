"""`to utc` through the socket, `now`, `convert` and `latency`."""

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
from tests.support.captures import directed, pcap
from tests.support.converting import CONVERT
from tests.support.harness import COMMAND, SIM, Daemon, cli, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, S, seconds, time_of, write, write_nic
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.utc_recording import record

#: StandInChronyd's.
HOST_NS = 20_000
#: Stamps from the first period of `history`, and from the second, which has no bound.
BOUNDED, ADRIFT = FIRST + S // 4, FIRST + 15 * S // 4


@pytest.fixture(scope="module")
def chronyd():
    with StandInChronyd() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def watching(chronyd):
    with open_folder() as folder, Daemon(folder, SIM + utc_config(chronyd.port)) as daemon:
        yield daemon.start("sim")


def stand(daemon, chronyd, state):
    """Return a stamp that has that state's answer."""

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
    folder = write_nic(tmp_path_factory.mktemp("state"))
    record(folder, NIC.boot_id, T0, [5000, NO_BOUND])
    return folder


def test_the_socket_and_commands_give_a_bound(watching, chronyd):
    async def ask():
        async with phcsyncd.connect_async(runtime_dir=watching.runtime_dir) as client:
            return (await client.now("sim", to="utc")).time, *await client.convert(
                "sim", [stamp], to="utc"
            )

    stamp = stand(watching, chronyd, "synchronised")
    with watching.connect() as client:
        [plain, _], [final, zero] = (
            client.convert("sim", [stamp, 0], to=to, settle=True) for to in ("realtime", "utc")
        )
        assert (final.time_ns, final.status, zero.status) == (plain.time_ns, 1, Status.OUT_OF_RANGE)
        bounds_ns = [final.bound_ns - plain.bound_ns, client.now("sim", to="utc").time.bound_ns]
        with pytest.raises(phcsyncd.TimescaleUnavailable, match="realtime or utc"):
            client.now("sim", to="phc")
    bounds_ns += [time.bound_ns for time in asyncio.run(ask())]
    options = "--clock", "sim", "--to", "utc"
    bounds_ns.append(json.loads(watching.cli("now", *options, "--json").stdout)["time"]["bound_ns"])
    table = watching.cli("convert", *options, "--input", "-", input=f"{stamp}\n").stdout
    bounds_ns.append(int(table.split(",")[-3]))
    assert all(HOST_NS <= bound_ns < 10**7 for bound_ns in bounds_ns), bounds_ns
    assert f"{plain.time_ns % S:09d}Z" in watching.cli("convert", *options, stamp).stdout


def test_with_no_bound_they_give_no_time(watching, chronyd):
    stamp = stand(watching, chronyd, "unknown")
    reply = watching.call("Convert", clock="sim", stamps=[str(stamp)], to="utc")["parameters"]
    assert reply["times"] == [
        {"time_ns": None, "bound_ns": None, "status": "unsynchronised", "epoch": None}
    ]
    for command in (["now"], ["convert", stamp]):
        done = watching.cli(*command, "--clock", "sim", "--to", "utc", status=3)
        assert "unsynchronised" in done.stdout and done.stderr.count("[utc]") == 1


def at_a_terminal(daemon, *arguments):
    """What a command that succeeds says on a standard error that is a terminal."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb", buffering=0) as line:
        command = [*COMMAND, *map(str, arguments), "--clock", "sim"]
        done = subprocess.run(
            command, env=daemon.env, stdout=subprocess.PIPE, stderr=line, check=True
        )
        assert b"unsynchronised" not in done.stdout
        line.write(b"$")
        said = b""
        while not said.endswith(b"$"):
            said += os.read(screen.fileno(), 4096)
        return said.decode()


def test_plain_commands_warn_once_and_only_at_a_terminal(watching, chronyd, daemon, tmp_path):
    stamp = stand(watching, chronyd, "unknown")
    (tmp_path / "log").write_text(f"{stamp}\n{stamp}\n")
    for command in (["now"], ["convert", stamp, stamp], ["convert", "--input", tmp_path / "log"]):
        assert at_a_terminal(watching, *command).count("this host is unsynchronised") == 1
    assert watching.cli("now", "--clock", "sim").stderr == ""
    assert at_a_terminal(daemon, "now") == "$"  # it asks no source
    stand(watching, chronyd, "synchronised")
    assert at_a_terminal(watching, "now") == "$"


def convert(history, *arguments, clock="nic", **options):
    return cli(
        "convert", "--clock", clock, "--history", history, "--to", "utc", *arguments, **options
    )


@pytest.mark.parametrize("near", [[], ["--near", T0, "--within", "1m"]])
def test_a_table(history, near):
    done = convert(history, "--input", "-", *near, input=f"{BOUNDED}\n{ADRIFT}\n0\n", status=3)
    assert done.stdout.splitlines()[1:] == [
        f"{BOUNDED},{time_of(BOUNDED)},5100,settled,utc",
        f"{ADRIFT},,,unsynchronised,",
        "0,,,out_of_range,",
    ]
    assert "1 unsynchronised" in done.stderr and "history events" in done.stderr


def test_records_as_parquet(history, tmp_path):
    (tmp_path / "log.u64").write_bytes(struct.pack("<2Q", BOUNDED, ADRIFT))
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
    (tmp_path / "in.pcap").write_bytes(pcap([BOUNDED, ADRIFT]))
    convert(history, *files, status=3)
    data = (tmp_path / "out.pcapng").read_bytes()
    assert b"from the clock nic to utc; worst bound 5100 ns" in data
    assert b"no time (unsynchronised)" in data
    (tmp_path / "in.pcap").write_bytes(directed("rs", [T0 + 38 * S, T0 + S + 1000]))
    assert "can't be given as utc" in convert(history, *files, clock="nic.phc", status=1).stderr


def latency(history, text, *options, status=0):
    columns = "--start", "a", "--end", "b", "--history", history, "--json"
    done = cli("latency", "-", *columns, *options, input=text, status=status)
    return done.stdout and json.loads(done.stdout), done.stderr


def test_a_delay_to_utc_has_both_ends_whole_bounds(history):
    text = f"a,b\n{BOUNDED},{time_of(BOUNDED) + 37 * S + 4000}\n{ADRIFT},{T0 + 38 * S}\n"
    clocks = "--start-clock", "nic", "--end-clock", "nic.phc"
    assert latency(history, text, *clocks)[0]["bound_ns"]["max"] == 200
    to_utc, said = latency(history, text, *clocks, "--to", "utc", status=3)
    assert (to_utc["delay_ns"]["max"], to_utc["bound_ns"]["max"], to_utc["skipped"]) == (
        4000,
        10_200,
        1,
    )
    assert "unsynchronised" in said


def test_a_delay_to_utc_from_times_taken_elsewhere(history, tmp_path):
    options, sent_ns = ("--end-clock", "nic", "--to", "utc"), time_of(BOUNDED) - 9000
    text = f"a_time_ns,a_bound_ns,a_axis,b\n{sent_ns},70,utc,{BOUNDED}\n"
    figures, said = latency(history, text, *options)
    assert (figures["delay_ns"]["max"], figures["bound_ns"]["max"], said) == (9000, 5170, "")
    _, said = latency(history, text.replace("utc", "realtime:a"), *options, status=1)
    assert "convert the raw stamps with --to utc" in said
    text = f"a,b\n{sent_ns},{BOUNDED}\n"
    assert latency(history, text, "--start-clock", "utc", *options)[0]["bound_ns"]["max"] == 5100
    _, said = latency(history, text, "--start-clock", "realtime", *options, status=2)
    assert "nothing says how far it is from UTC" in said
    # A clock of that name is a clock.
    write(tmp_path, NIC._replace(clock="utc"), seconds(5))
    record(tmp_path, NIC.boot_id, T0, [300])
    text = f"a,b\n{BOUNDED},{BOUNDED + 1}\n"
    assert latency(tmp_path, text, "--clock", "utc", "--to", "utc")[0]["delay_ns"]["max"] == 4
