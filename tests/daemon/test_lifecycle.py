"""Starting, stopping, killing and reloading the daemon, under open readers."""

import os
import random
import signal
import socket
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import phcsyncd
from phcsyncd import Status
from tests.support.harness import (
    CPU,
    ROOT,
    SIM,
    cli,
    need,
    needs_root,
    run,
    settled,
    simulated,
    wait_for,
)

TIMELINE = "clocks/v1/sim"


def status_now(clock):
    """Return the status of a stamp that is taken now."""
    return clock.convert_many([simulated().stamp])[0].status


@pytest.mark.alone
@pytest.mark.slow
def test_answers_hold_and_stay_final_through_a_hundred_kills_and_restarts(new_daemon):
    daemon, rng = new_daemon().start("sim"), random.Random(1)
    inode = (daemon.runtime_dir / TIMELINE).stat().st_ino
    taken, finals, waits_s, done = [], {}, [], threading.Event()

    def read(clock):
        while not done.wait(0.005):
            taken.append(truth := simulated())
            assert truth.admits(clock.convert(truth.stamp))
            for old in rng.choices(taken, k=5):
                answer = clock.convert(old.stamp)
                assert old.admits(answer), (old, answer)
                if answer.status == Status.SETTLED or old.stamp in finals:
                    assert finals.setdefault(old.stamp, answer) == answer

    with daemon.open() as clock, ThreadPoolExecutor(1) as pool:
        settled(clock, simulated())
        reading = pool.submit(read, clock)
        try:
            for round_ in range(100):
                daemon.stop(signal.SIGTERM if round_ % 5 == 0 else signal.SIGKILL)
                start_s = time.monotonic()
                daemon.start("sim")
                wait_for(lambda: status_now(clock) == Status.LIVE, "a fresh answer")
                waits_s.append(time.monotonic() - start_s)
                time.sleep(rng.choice((0, 0.05, 0.1, 1)))
        finally:
            done.set()
        reading.result()
        settled(clock, taken[-1])
        answers = clock.convert_many([truth.stamp for truth in taken])
    print(f"{len(taken)} stamps; fresh answers after at most {max(waits_s):.2f} s")
    assert all(map(type(taken[0]).admits, taken, answers)) and len(finals) > 100
    assert set(answers.status) == {Status.SETTLED} and set(answers.epoch) == {1}
    assert (daemon.runtime_dir / TIMELINE).stat().st_ino == inode
    daemon.stop()
    with phcsyncd.open_history(daemon.state_dir, "sim") as history:
        assert history.convert_many([truth.stamp for truth in taken]) == answers


def test_with_the_daemon_stopped_the_reader_goes_to_holdover_and_then_stale(new_daemon):
    daemon = new_daemon("holdover_seconds = 3\n" + SIM).start("sim")
    with daemon.open() as clock:
        early = simulated()
        answer = settled(clock, early)
        assert daemon.stop() == 0 and not (daemon.runtime_dir / "phcsyncd.sock").exists()
        seen = {}

        def is_stale():
            truth = simulated()
            [now] = clock.convert_many([truth.stamp])
            assert truth.admits(now) or now.status == Status.STALE
            seen[now.status] = None
            return now.status == Status.STALE

        wait_for(is_stale)
        assert list(seen)[-2:] == [Status.HOLDOVER, Status.STALE]
        assert clock.convert_many([early.stamp])[0].status == Status.STALE
        assert clock.convert(early.stamp, near_ns=early.earliest_ns) == answer


def test_a_reader_that_starts_first_or_loses_the_directory_recovers(new_daemon):
    daemon = new_daemon("holdover_seconds = 1\n" + SIM)
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(phcsyncd.open, "sim", runtime_dir=daemon.runtime_dir, wait=60)
        daemon.start()
        clock, client = opening.result(), daemon.connect()
    assert status_now(clock).has_time
    daemon.stop()
    run("rm", "-r", daemon.runtime_dir)
    daemon.start("sim")
    truth = simulated()
    assert (
        truth.admits(settled(clock, truth))
        and client.convert("sim", [truth.stamp])[0].status == Status.SETTLED
    )


def test_a_file_from_another_boot_is_retired_and_never_used(new_daemon):
    daemon = new_daemon().start("sim")
    with daemon.open() as clock, open(daemon.runtime_dir / TIMELINE, "r+b") as old:
        early = simulated()
        settled(clock, early)
        daemon.stop()
        os.pwrite(old.fileno(), b"00000000-0000-0000-0000-000000000000", 128)
        daemon.start("sim")
        assert os.pread(old.fileno(), 1, 72) == b"\1"
        assert clock.convert(simulated().stamp).epoch == 2  # the history had the first
        assert clock.convert_many([early.stamp])[0].status == Status.OUT_OF_RANGE

        daemon.stop()
        with open(daemon.runtime_dir / TIMELINE, "r+b") as file:
            os.pwrite(file.fileno(), b"00000000", 128)
            for copy in (0, 1):  # the newest burst, from before this boot
                os.pwrite(file.fileno(), (10**18).to_bytes(8, "little"), 12288 + copy * 18624)
        with pytest.raises(phcsyncd.Unavailable, match="earlier boot"):
            daemon.open()


@pytest.mark.parametrize(
    "place", [0, 12288 + 112, 12288 + 192 + 16], ids=["header", "count", "run"]
)
def test_a_corrupt_timeline_is_replaced(new_daemon, place):
    daemon = new_daemon().start("sim")
    settled(daemon.open(), simulated())
    daemon.stop()
    with open(daemon.runtime_dir / TIMELINE, "r+b") as file:
        for copy in (0, 1):
            os.pwrite(file.fileno(), b"\x77" * 8, place + copy * 18624)
    truth = daemon.start("sim") and simulated()
    assert truth.admits(settled(daemon.open(), truth))


def test_a_second_daemon_is_refused_and_harms_nothing(new_daemon, tmp_path):
    daemon = new_daemon().start("sim")
    before = (daemon.runtime_dir / "phcsyncd.sock").stat().st_ino
    assert "already running" in daemon.cli("run", status=1).stderr
    other = ["run", "--runtime-dir", tmp_path]
    assert "writing its history" in daemon.cli(*other, "--metrics", "off", status=1).stderr
    taken = ["--metrics", f"127.0.0.1:{daemon.port}", "--state-dir", tmp_path / "state"]
    assert "the port is in use" in daemon.cli(*other, *taken, status=1).stderr
    assert (daemon.runtime_dir / "phcsyncd.sock").stat().st_ino == before
    assert daemon.wait_state("sim", "tracking")
    assert stat.S_IMODE((daemon.runtime_dir / ".lock").stat().st_mode) == 0o600


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_dead_or_hung_sampler_is_replaced_and_the_other_carries_on(new_daemon, number):
    daemon = new_daemon(SIM + CPU).start("sim", "cpu")
    with daemon.open() as clock:
        first = settled(clock, simulated())
        [victim] = [
            pid
            for pid in daemon.samplers()
            if "simulated" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        os.kill(victim, number)
        meanwhile = simulated()
        wait_for(lambda: daemon.metrics()["sampler_restarts_total", "sim"] == 1)
        answer = settled(clock, meanwhile)
    assert meanwhile.admits(answer) and answer.epoch == first.epoch
    assert (
        daemon.metrics()["sampler_restarts_total", "cpu"] == 0 and victim not in daemon.samplers()
    )


def test_samplers_end_with_a_killed_daemon(new_daemon):
    daemon = new_daemon().start("sim")
    [pid] = daemon.samplers()
    daemon.stop(signal.SIGKILL)
    wait_for(
        lambda: run("grep", "-q", "State:.[^Z]", f"/proc/{pid}/status", status=None).returncode
    )


def test_a_reload_adds_retires_and_changes_clocks_and_rejects_a_bad_config(new_daemon):
    daemon = new_daemon().start("sim")
    [sampler] = daemon.samplers()
    with daemon.connect() as client:
        changes = client.watch()
        assert [clock["name"] for clock in next(changes)] == ["sim"]
        daemon.reload('socket_mode = "0660"\n' + SIM + CPU)
        wait_for(lambda: {c["name"]: c["state"] for c in next(changes)}.get("cpu") == "tracking")
    assert stat.S_IMODE((daemon.runtime_dir / "phcsyncd.sock").stat().st_mode) == 0o660

    daemon.reload("holdover = 1")
    assert "did you mean `holdover_seconds`" in daemon.log and set(daemon.clocks()) == {
        "sim",
        "cpu",
    }

    with daemon.open("cpu") as cpu, daemon.open() as clock:
        daemon.reload(SIM)
        assert cpu.convert_many([1])[0].status == Status.RETIRED
        assert sampler in daemon.samplers()

        daemon.reload(SIM.replace("156250", "78125"))
        daemon.wait_state("sim", "tracking")
        truth = simulated(khz=78_125)
        assert truth.admits(settled(clock, truth))
        assert daemon.clocks()["sim"]["khz"] == 78_125


def test_a_device_that_is_absent_is_listed_and_the_rest_carry_on(new_daemon):
    daemon = new_daemon(SIM + '[[clock]]\nname = "nic"\ndevice = "nosuch_0"').start("sim")
    assert "no device is called nosuch_0" in daemon.wait_state("nic", "lost")["reason"]
    assert "nic is lost: no device" in daemon.cli("wait", "--timeout", "0", status=1).stderr
    assert (
        daemon.call("Convert", clock="nic", stamps=["1"])["parameters"]["times"][0]["status"]
        == "not_ready"
    )


def test_the_daemon_loads_no_heavy_package(new_daemon):
    daemon = new_daemon(command=[sys.executable, "-X", "importtime", "-m", "phcsyncd"]).start("sim")
    daemon.metrics()
    modules = {line.split("|")[-1].strip() for line in daemon.log.splitlines()}
    assert "pydantic" in modules and not modules & {"rich", "numpy", "matplotlib"}


def test_a_sampler_runs_its_daemons_code_whatever_the_working_directory_holds(new_daemon, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    daemon = new_daemon(prefix=["env", f"--chdir={tmp_path}", f"PYTHONPATH={ROOT}"])
    assert "the wrong json" not in daemon.start("sim").log


def test_systemd_is_notified_and_a_long_runtime_path_works(new_daemon, tmp_path):
    deep = tmp_path / ("d" * 120)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        daemon = new_daemon(env={"WATCHDOG_USEC": 10**7, "PHCSYNCD_RUNTIME_DIR": deep})
        daemon.runtime_dir, daemon.env["NOTIFY_SOCKET"] = deep, str(daemon.folder / "notify")
        manager.bind(daemon.env["NOTIFY_SOCKET"])
        daemon.start("sim")
        received = set()
        wait_for(
            lambda: received.add(manager.recv(4096)) or {b"READY=1", b"WATCHDOG=1"} <= received
        )
        assert b"STATUS=Tracking 1 of 1 clocks" in received


@needs_root
def test_a_shifted_time_namespace_refuses_the_daemon_but_not_a_reader(daemon, tmp_path):
    need("unshare")
    shifted = ["unshare", "--time", "--monotonic", "86400", "--fork", sys.executable]
    places = ["--runtime-dir", tmp_path, "--state-dir", tmp_path]
    assert "time namespace" in run(*shifted, "-m", "phcsyncd", "run", *places, status=1).stderr
    truth = simulated()
    answer = settled(daemon.open(), truth)
    code = f"import phcsyncd; print(phcsyncd.open('sim').convert({truth.stamp}).time_ns)"
    assert int(run(*shifted, "-c", code, env=daemon.env).stdout) == answer.time_ns


def test_a_runtime_directory_that_cannot_be_made_gets_a_hint(tmp_path):
    (tmp_path / "file").touch()
    assert "--runtime-dir" in cli("run", "--runtime-dir", tmp_path / "file/run", status=1).stderr
