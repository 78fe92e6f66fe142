"""`realtime`, `monotonic` and `monotonic_raw`, with real readings and a real daemon."""

import csv
import errno
import io
import json
import mmap
import os
import random
import shutil
import signal
import struct
import sys
import time
from functools import partial

import pytest

import phcsyncd
from phcsyncd import Status, Time
from phcsyncd.history.catalogue import History
from tests.conftest import open_folder
from tests.support.captures import pcap, tshark
from tests.support.harness import (
    COMMAND,
    ROOT,
    SIM,
    Daemon,
    Truth,
    bracket,
    cli,
    compile_c,
    need,
    needs_root,
    run,
    simulated,
    wait_for,
)
from tests.support.histories import NIC, S, seconds, write
from tests.support.time_daemons import StandInChronyd, utc_config

IDS = {
    "realtime": time.CLOCK_REALTIME,
    "monotonic": time.CLOCK_MONOTONIC,
    "monotonic_raw": time.CLOCK_MONOTONIC_RAW,
}
each_clock = pytest.mark.parametrize("name", IDS)
each_monotonic_clock = pytest.mark.parametrize("name", ["monotonic", "monotonic_raw"])


def take(name):
    return bracket(partial(time.clock_gettime_ns, IDS[name]))


def take_some(name, count=12):
    return [time.sleep(0.003) or take(name) for _ in range(count)]


def started(daemon):
    daemon.start().cli("wait", *(word for name in IDS for word in ("--clock", name)))
    return daemon


def settle(daemon, name, truths, **options):
    """Return the final answers for some stamps, from the socket."""

    def attempt():
        times = list(client.convert(name, [t.stamp for t in truths], settle=True, **options))
        return all(t.status not in (Status.LIVE, Status.HOLDOVER) for t in times) and times

    with daemon.connect() as client:
        return wait_for(attempt, "final answers")


def typed(run_command, *arguments, status=0):
    """Return the answers of `convert --json`, with None for a stamp that has no time."""
    rows = json.loads(run_command("convert", "--json", *arguments, status=status).stdout)["times"]
    return [r["time_ns"] and Time(int(r["time_ns"]), r["bound_ns"], Status.LIVE, 0) for r in rows]


def in_table(text, stem="stamp"):
    rows = csv.DictReader(io.StringIO(text))
    return [
        Time(int(r[f"{stem}_time_ns"]), int(r[f"{stem}_bound_ns"]), Status.LIVE, 0) for r in rows
    ]


def all_hold(truths, answers):
    return all(t.admits(a) for t, a in zip(truths, answers, strict=True))


@pytest.fixture(scope="module")
def synchronised():
    """A daemon whose config names only `sim`, and which has had a bound to UTC for a while."""
    with (
        StandInChronyd() as chronyd,
        open_folder() as folder,
        Daemon(folder, 'host = "node1"\n' + SIM + utc_config(chronyd.port)) as daemon,
    ):
        started(daemon).wait_state("sim", "tracking")
        daemon.wait_utc("synchronised")
        with daemon.open("realtime") as clock:
            wait_for(lambda: clock.convert_many([time.time_ns() - S], to="utc")[0].status.has_time)
        yield daemon


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_c(tmp_path_factory.mktemp("c") / "clocks", ROOT / "tests/c/system_clocks.c")


def check_in_c(daemon, program, spelling, name, prefix=()):
    lines = run(*prefix, program, daemon.runtime_dir, spelling, IDS[name]).stdout.splitlines()
    true_ns, *answers = ([*map(int, line.split())] for line in lines)
    assert all(Truth(0, *true_ns).admits(Time(*a, Status.LIVE, 0)) for a in answers)
    assert answers[-1][1] > answers[0][1] + 10_000, "the bound to UTC includes the host's"


@each_clock
def test_every_route_gives_the_same_final_answers(synchronised, convert_in_c, name):
    truths = take_some(name)
    stamps = [truth.stamp for truth in truths]
    with synchronised.open(name) as clock:
        assert all_hold(truths, clock.convert_many(stamps))
        answers = settle(synchronised, name, truths)
        assert answers == [*map(clock.convert, stamps)] == list(clock.convert_many(stamps))
        found = clock.to_stamp(answers[0].time_ns)
        assert abs(found.stamp - stamps[0]) <= found.bound_ns
    assert answers == convert_in_c(synchronised, name, stamps)
    assert all_hold(truths, answers)
    assert name == "monotonic_raw" or {answer.bound_ns for answer in answers} == {0}
    assert name != "realtime" or [answer.time_ns for answer in answers] == stamps

    def recorded():
        with phcsyncd.open_history(synchronised.state_dir, f"node1/{name}") as clock:
            return list(clock.convert_many(stamps)) == answers

    wait_for(recorded, "the history")


@each_clock
def test_the_c_reader_converts_its_own_reading(synchronised, program, name):
    for spelling in (name, f"CLOCK_{name.upper()}", name.title().replace("_", "-")):
        check_in_c(synchronised, program, spelling, name)
        synchronised.open(spelling).close()


@each_clock
def test_commands_give_a_bound_to_utc_live_and_from_an_export(synchronised, tmp_path, name):
    daemon, truth = synchronised, take(name)
    arguments = "--clock", f"CLOCK_{name.upper()}", "--to", "utc", truth.stamp
    [live] = typed(daemon.cli, *arguments)
    assert truth.admits(live)
    assert live.bound_ns >= daemon.utc()["terms"]["delay_ns"] > 0
    now = json.loads(daemon.cli("now", "--clock", name, "--to", "utc", "--json").stdout)
    assert truth.stamp < int(now["stamp"]) < take(name).stamp
    assert now["time"]["bound_ns"] > 0

    def exported():
        span = "--since", f"@{truth.earliest_ns // S}", "--clock", "sim"
        daemon.cli("history", "export", "--output", tmp_path / "e.phch", *span, status=None)
        done = cli("convert", "--history", tmp_path / "e.phch", *arguments, status=None)
        return done.returncode == 0

    wait_for(exported, "an export that has the stamp")
    [stored] = typed(cli, "--history", tmp_path / "e.phch", *arguments)
    assert truth.admits(stored)
    assert stored.bound_ns >= daemon.utc()["terms"]["delay_ns"]
    back = daemon.cli(
        "stamp", "--clock", name, "--json", f"@{live.time_ns // S}.{live.time_ns % S:09}"
    )
    [row] = json.loads(back.stdout)["stamps"]
    assert abs(int(row["stamp"]) - truth.stamp) <= row["bound_ns"] + live.bound_ns


@each_clock
def test_logs_in_microseconds_and_in_seconds_convert_and_a_wrong_unit_does_not(
    synchronised, tmp_path, name
):
    truths, log = take_some(name), tmp_path / "app.log"
    convert = partial(synchronised.cli, "convert", "--clock", name, "--input", log)
    log.write_text("stamp\n" + "".join(f"{t.stamp // 1000}\n" for t in truths))
    assert all_hold(truths, in_table(convert("--unit", "us").stdout))
    assert "give --unit us" in convert(status=None).stderr
    assert ",settled" not in convert(status=None).stdout
    log.write_text("".join(f"[{t.stamp // S}.{t.stamp % S // 1000:06}] sent\n" for t in truths))
    pattern = "--pattern", r"\[(?P<stamp>[0-9.]+)\]", "--output-format", "csv"
    assert all_hold(truths, in_table(convert(*pattern, "--to", "utc").stdout))


def test_another_clocks_or_units_number_is_not_taken_for_realtime(synchronised):
    with synchronised.open("realtime") as clock:
        # The first of these is a date if its bytes are swapped.
        for stamp in (24 + (1 << 40), time.monotonic_ns(), time.time_ns() // 10**6):
            with pytest.raises(phcsyncd.NoTime, match="not a date in nanoseconds"):
                clock.convert(stamp)


def test_columns_in_two_units_are_told_to_be_converted_apart(synchronised, tmp_path):
    (log := tmp_path / "java.csv").write_text(f"ms,ns\n{time.time_ns() // 10**6},{10**15}\n")
    ends = "--start", "ms", "--start-clock", "realtime", "--end", "ns", "--end-clock", "monotonic"
    done = synchronised.cli("latency", log, *ends, "--unit", "ms", status=None)
    assert "convert a column in another unit by itself" in done.stderr


@each_clock
def test_a_stamp_in_the_future_is_refused(synchronised, name):
    for ahead_ns in (2 * S, 3600 * S):
        with synchronised.open(name) as clock, pytest.raises(phcsyncd.NoTime) as caught:
            clock.convert(take(name).stamp + ahead_ns)
        assert caught.value.status == Status.OUT_OF_RANGE


def test_realtime_from_before_the_daemon_is_itself_and_has_no_bound_to_utc(
    synchronised, convert_in_c
):
    rng, now_ns = random.Random(1), time.time_ns()
    stamps = [now_ns - rng.randrange(3600 * S, 3000 * 86_400 * S) for _ in range(3000)]
    expected = [Time(stamp, 0, Status.SETTLED, 1) for stamp in stamps]
    assert convert_in_c(synchronised, "realtime", stamps) == expected
    for clock in (
        synchronised.open("realtime"),
        phcsyncd.open_history(synchronised.state_dir, "realtime"),
    ):
        assert list(clock.convert_many(stamps)) == expected
        assert set(clock.convert_many(stamps, to="utc").status) == {Status.UNSYNCHRONISED}
        assert clock.to_stamp(stamps[0]).stamp == stamps[0]
        assert clock.convert_many([now_ns // 1000])[0].status == Status.OUT_OF_RANGE
        with pytest.raises(phcsyncd.TimescaleUnavailable, match="leap"):
            clock.convert(stamps[0], to="tai")


@pytest.mark.parametrize("to", ["realtime", "utc"])
@each_clock
def test_latency_from_a_system_clock_to_a_nics(synchronised, tmp_path, name, to):
    rows = [(take(name), time.sleep(0.002) or simulated()) for _ in range(8)]
    log = tmp_path / "log.csv"
    log.write_text("a,b\n" + "".join(f"{a.stamp},{b.stamp}\n" for a, b in rows))
    ends = "--start", "a", "--start-clock", name, "--end", "b", "--end-clock", "sim"
    found = json.loads(synchronised.cli("latency", log, *ends, "--to", to, "--json").stdout)
    bound_ns = found["bound_ns"]["max"]
    assert found["rows"] == len(rows)
    assert found["delay_ns"]["min"] >= min(b.earliest_ns - a.latest_ns for a, b in rows) - bound_ns
    assert found["delay_ns"]["max"] <= max(b.latest_ns - a.earliest_ns for a, b in rows) + bound_ns


def test_a_capture_with_software_stamps_keeps_its_times_and_gains_a_bound(synchronised, tmp_path):
    stamps = [truth.stamp for truth in take_some("realtime")]
    (tmp_path / "in.pcap").write_bytes(pcap(stamps))
    files = "--input", tmp_path / "in.pcap", "--output", tmp_path / "out.pcapng"
    synchronised.cli("convert", "--clock", "realtime", "--to", "utc", *files)
    assert tshark(output := (tmp_path / "out.pcapng").read_bytes()) == stamps
    assert b"from the clock realtime to utc; worst bound" in output


def test_the_socket_alone_is_enough(synchronised, tmp_path):
    with open_folder() as folder:
        (folder / "phcsyncd.sock").symlink_to(synchronised.runtime_dir / "phcsyncd.sock")
        for name in IDS:
            truth = take(name)
            assert truth.admits(*typed(cli, "--runtime-dir", folder, "--clock", name, truth.stamp))


def test_they_are_not_listed_and_a_near_miss_names_them(synchronised):
    assert list(synchronised.clocks()) == ["sim"]
    assert len(synchronised.samplers()) == 1
    assert not any("monotonic" in str(key) for key in synchronised.metrics())
    wait_for(lambda: History(synchronised.state_dir, print).runs())
    info = partial(synchronised.cli, "history", "info", "--json")
    assert [c["clock"] for c in json.loads(info().stdout)["clocks"]] == ["sim"]
    [asked] = json.loads(info("--clock", "monotonic").stdout)["clocks"]
    assert asked["identity"] == "CLOCK_MONOTONIC"
    assert "monotonic_raw" in synchronised.cli("now", "--clock", "CLOCK_BOOTTIME", status=1).stderr


@needs_root
@each_monotonic_clock
def test_a_reader_in_a_time_namespace_converts_its_own_readings_and_a_command_refuses(
    synchronised, program, name
):
    need("unshare")
    for shift_s in (86_400, -1):
        shifted = ["unshare", "--time", f"--monotonic={shift_s}", "--fork"]
        check_in_c(synchronised, program, name, name, shifted)
        code = f"""if True:
            import phcsyncd, time
            clock = phcsyncd.open("{name}")
            a, stamp, b = time.time_ns(), time.clock_gettime_ns({IDS[name]}), time.time_ns()
            for t in clock.convert(stamp), clock.convert_many([stamp])[0]:
                assert a - t.bound_ns <= t.time_ns <= b + t.bound_ns
            assert abs(clock.to_stamp(a).stamp - stamp) < 10**8"""
        run(*shifted, sys.executable, "-c", code, env=synchronised.env)
    done = run(
        *shifted, *COMMAND, "convert", "--clock", name, 12345, env=synchronised.env, status=1
    )
    assert "-1000000000 ns" in done.stderr
    hidden = ["--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    run(*shifted, *hidden, program, synchronised.runtime_dir, name, IDS[name], status=errno.ENODATA)


def test_a_configured_clock_keeps_its_name_even_while_its_device_is_missing(new_daemon):
    own = SIM.replace('"sim"', '"monotonic"') + '[[clock]]\nname = "realtime"\ndevice = "absent0"\n'
    daemon = new_daemon(own).start("monotonic")
    counter, system = simulated(), take("monotonic")
    assert counter.admits(daemon.open("monotonic").convert(counter.stamp))
    assert counter.admits(*settle(daemon, "monotonic", [counter]))
    assert system.admits(*settle(daemon, "CLOCK_MONOTONIC", [system]))
    with pytest.raises(phcsyncd.NoSuchClock):
        daemon.open("realtime")
    daemon.stop()
    for name, truth in {"monotonic": counter, "CLOCK_MONOTONIC": system}.items():
        assert truth.admits(phcsyncd.open_history(daemon.state_dir, name).convert(truth.stamp))


def test_they_outlast_a_kill_a_reload_and_lost_files_on_a_host_with_no_other_clock(new_daemon):
    config = '[[clock]]\nname = "nic"\ndevice = "absent0"\n'
    daemon = started(new_daemon(config))
    clocks, truths = {name: daemon.open(name) for name in IDS}, {name: [] for name in IDS}

    def take_all():
        for name, taken in truths.items():
            taken.append(take(name))

    take_all()
    settle(daemon, "monotonic_raw", truths["monotonic_raw"])
    daemon.stop(signal.SIGKILL)
    take_all()
    started(daemon).reload("holdover_seconds = 20\n" + config)
    take_all()
    shutil.rmtree(daemon.runtime_dir / "system")
    wait_for(lambda: len(list(daemon.runtime_dir.glob("system/v1/[a-z]*"))) == len(IDS))
    take_all()
    for name, taken in truths.items():
        answers = settle(daemon, name, taken)
        assert all_hold(taken, answers)
        assert {answer.epoch for answer in answers} == {1}
        assert list(clocks[name].convert_many([t.stamp for t in taken])) == answers
    take_all()
    daemon.stop()
    for name, taken in truths.items():
        with phcsyncd.open_history(daemon.state_dir, name) as clock:
            assert all_hold(taken, clock.convert_many([t.stamp for t in taken]))


@pytest.mark.parametrize("has_recorded_them", [True, False], ids=["this release", "1.1.0"])
def test_after_a_reboot_an_old_stamp_needs_a_window_and_a_fresh_one_does_not(
    new_daemon, tmp_path, has_recorded_them
):
    """The earlier boot was a day ago, and lasted longer than this one has."""
    daemon, names = new_daemon("holdover_seconds = 4\n" + SIM), ["monotonic", "monotonic_raw"]
    day_ns, near = 86_400 * S + time.monotonic_ns(), {}
    for name in names if has_recorded_them else ():
        about = NIC._replace(clock=f"system.{name}", identity=f"CLOCK_{name.upper()}", khz=10**6)
        about, now = about._replace(source="system", stamp_bits=64, wrap_bits=64), take(name)
        write(daemon.state_dir, about, seconds(600, now.stamp, now.earliest_ns - day_ns, 1))
        near[name] = now.earliest_ns - day_ns - now.stamp
    write(daemon.state_dir, NIC, seconds(10, time_ns=time.time_ns() - day_ns))
    started(daemon)
    old = {name: take(name) for name in names}
    for name, truth in old.items():
        (log := tmp_path / f"{name}.csv").write_text(f"stamp\n{truth.stamp}\n")
        assert truth.admits(*typed(daemon.cli, "--clock", name, truth.stamp))
    time.sleep(4.5)
    for name, truth in old.items():
        log, history = tmp_path / f"{name}.csv", ("--history", daemon.state_dir)
        settle(daemon, name, [truth])
        for where in ((), history):
            convert = partial(typed, daemon.cli, "--clock", name, *where, truth.stamp)
            assert convert(status=3) == [None]
            assert truth.admits(*convert("--near", f"@{truth.earliest_ns // S}"))
            done = daemon.cli("convert", "--clock", name, *where, "--input", log)
            assert truth.admits(*in_table(done.stdout))
        os.utime(log, ns=(truth.earliest_ns - day_ns,) * 2)
        done = daemon.cli("convert", "--clock", name, *history, "--input", log, status=None)
        if has_recorded_them:
            assert in_table(done.stdout)[0].time_ns == truth.stamp + near[name]
        else:
            assert done.returncode and "settled" not in done.stdout


@pytest.mark.parametrize("step_ns", [3 * S, -3 * S])
def test_answers_hold_through_a_step_before_and_after_the_daemon_sees_it(
    new_daemon, tmp_path, step_ns
):
    library = compile_c(tmp_path / "step.so", ROOT / "tests/c/stepped_clock.c", "-shared", "-fPIC")
    (tmp_path / "step").write_bytes(bytes(8))
    env = {"LD_PRELOAD": library, "STEP_FILE": tmp_path / "step"}

    def stepped(name):
        truth = take(name)
        stamp = truth.stamp + step_ns * (name == "realtime")
        return Truth(stamp, truth.earliest_ns + step_ns, truth.latest_ns + step_ns)

    def in_reader(name, truth):
        code = f"import phcsyncd; t = phcsyncd.open('{name}').convert({truth.stamp})"
        code += "; print(t.time_ns, t.bound_ns)"
        return Time(
            *map(int, run(sys.executable, "-c", code, env=daemon.env).stdout.split()),
            Status.LIVE,
            0,
        )

    with StandInChronyd() as chronyd, (tmp_path / "step").open("r+b") as file:
        config = "holdover_seconds = 60\n" + SIM + utc_config(chronyd.port)
        daemon = started(new_daemon(config, env=env))
        daemon.wait_utc("synchronised")
        time.sleep(3.5)  # so that the times which a step back repeats were recorded
        truths = {name: [take(name)] for name in IDS}
        settle(daemon, "monotonic_raw", truths["monotonic_raw"])
        daemon.process.send_signal(signal.SIGSTOP)
        for name in IDS:
            truths[name].append(take(name))
        struct.pack_into("q", mmap.mmap(file.fileno(), 8), 0, step_ns)
        for name in IDS:
            truths[name].append(truth := stepped(name))
            answer = in_reader(name, truth)
            assert truth.admits(answer)
            assert answer.bound_ns > abs(step_ns) * 0.99, "the bound to UTC is built on this"
        daemon.process.send_signal(signal.SIGCONT)
        settle(daemon, "monotonic", [take("monotonic")])
        for name in IDS:
            truths[name].append(stepped(name))
        time.sleep(3.5)
        live = {name: settle(daemon, name, taken) for name, taken in truths.items()}
        daemon.stop()
    for name, taken in truths.items():
        stamps = [truth.stamp for truth in taken]
        with phcsyncd.open_history(daemon.state_dir, name) as clock:
            assert list(clock.convert_many(stamps)) == live[name]
            assert clock.convert_many(stamps, to="utc")[2].bound_ns >= abs(step_ns)
        assert all_hold(taken, live[name])
    assert [t.bound_ns for t in live["monotonic"]] == [0, abs(step_ns), abs(step_ns), 0]
    assert [t.time_ns for t in live["realtime"]] == [t.stamp for t in truths["realtime"]]
