"""The daemon's recovery from lost files, badly timed reloads, dying samplers and a broken log."""

import contextlib
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.daemon.recorders import RingCopier
from phcsyncd.history import records
from phcsyncd.model.burst import Counter
from phcsyncd.model.segment import NewestBurst, Update
from phcsyncd.shm.writer import in_memory
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import COMMAND, CPU, SIM, Daemon, settled, simulated, wait_for
from tests.support.histories import NIC, T0, seconds

SOCKET, TIMELINE, SAMPLER_LOCK = "phcsyncd.sock", "clocks/v1/sim", "clocks/v1/.sim.lock"
#: A sitecustomize module that makes each new sampler run the code in a file named `orders`.
SITECUSTOMIZE = """
import pathlib, sys
orders = pathlib.Path(__file__).with_name("orders")
if "phcsyncd.daemon.sampler" in sys.orig_argv and orders.exists():
    exec(orders.read_text())
"""
#: Code that raises in the sampler's own loop, so that the exception is handled like any other.
RAISE = "import select\ndef fail(*_): raise {}\nselect.epoll = fail"


def slow(*values):
    """Return a parameter set that is marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def named(name):
    """Return the config of a simulated clock with this name."""
    return SIM.replace('"sim"', f'"{name}"')


def daemon_with_injection(new_daemon, *config):
    """Return a daemon, and the path of a file whose code each new sampler runs as it starts."""
    daemon = new_daemon(*config)
    (daemon.folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    daemon.env["PYTHONPATH"] = str(daemon.folder)
    return daemon, daemon.folder / "orders"


def request_reload(daemon, config):
    """Replace the config and send SIGHUP, without waiting for the reload."""
    (daemon.folder / "next").write_text(config)
    (daemon.folder / "next").rename(daemon.config)
    daemon.process.send_signal(signal.SIGHUP)


def written(folder):
    """Return each segment's record in a clock's day files, without its last eight bytes.

    Those bytes depend on the record's place in its file.
    """
    files = [path.read_bytes() for path in sorted(folder.glob("*.phch"))]
    found = [data[at : at + 56] for data in files for at in range(0, len(data), 56)]
    return [record[:48] for record in found if records.is_segment(record)]


def check_history(daemon, truths, name="sim"):
    """Assert that the history gives each stamp a valid time, and holds no segment twice."""
    with phcsyncd.open_history(daemon.state_dir, name) as history:
        for truth in truths:
            assert truth.admits(history.convert(truth.stamp, near_ns=truth.earliest_ns))
    segments = written(daemon.state_dir / "history" / name)
    assert len(segments) == len(set(segments))


def lose(path, how):
    """Delete a path, move it away, or replace it by an empty folder or by a copy."""
    if how == "deleted":
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return
    aside = path.rename(path.with_name(f"{path.name}~"))
    if how == "emptied":
        path.mkdir(exist_ok=True)
    elif how == "copied":
        shutil.copytree(aside, path, ignore=shutil.ignore_patterns(SOCKET), dirs_exist_ok=True)


def test_deleted_runtime_and_state_directories_are_recreated(new_daemon):
    daemon = new_daemon().start("sim")
    truth = simulated()
    shutil.rmtree(daemon.runtime_dir)
    shutil.rmtree(daemon.state_dir)
    daemon.wait_state("sim", "tracking")
    assert truth.admits(daemon.open().convert(truth.stamp)) and daemon.stop() == 0
    check_history(daemon, [truth])


# The runtime directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "how"),
    [
        *(("", how) for how in ("deleted", "moved", "emptied", "copied")),
        *((part, "deleted") for part in (SOCKET, ".lock", "clocks", TIMELINE, SAMPLER_LOCK)),
    ],
)
def test_lost_parts_of_the_runtime_directory_are_restored(new_daemon, part, how):
    daemon = new_daemon().start("sim")
    folder, truths = daemon.runtime_dir, [simulated()]
    with daemon.open() as clock, daemon.connect() as client, open(folder / TIMELINE, "rb") as old:
        answer = settled(clock, truths[0])
        lose(folder / part, how)

        def is_whole():
            truths.append(truth := simulated())
            assert truth.admits(clock.convert(truth.stamp))
            return all((folder / p).exists() for p in (SOCKET, ".lock", TIMELINE, SAMPLER_LOCK))

        wait_for(is_whole)
        daemon.wait_state("sim", "tracking")
        is_moved = part in ("", "clocks", TIMELINE)
        assert os.pread(old.fileno(), 1, 72) == bytes([is_moved])  # the retired flag for C readers
        truths.append(simulated())
        assert daemon.open().convert(truths[0].stamp) == answer
        assert client.convert("sim", [truths[0].stamp])[0] == answer
        assert clock.convert(truths[-1].stamp).epoch == answer.epoch
    assert "already running" in daemon.cli("run", status=1).stderr
    assert daemon.metrics()["sampler_restarts_total", "sim"] == 0
    assert daemon.stop() == 0
    check_history(daemon, truths)


@pytest.mark.slow
def test_a_timeline_lost_with_its_sampler_or_at_the_end_keeps_its_epoch(new_daemon):
    daemon = new_daemon("history_days = 0\n" + SIM).start("sim")
    truth = simulated()
    answer = settled(daemon.open(), truth)
    shutil.rmtree(daemon.runtime_dir)
    os.kill(*daemon.samplers(), signal.SIGKILL)
    wait_for((daemon.runtime_dir / SAMPLER_LOCK).exists)
    daemon.wait_state("sim", "tracking")
    shutil.rmtree(daemon.runtime_dir)
    assert daemon.stop() == 0
    assert daemon.open().convert(truth.stamp, near_ns=truth.earliest_ns) == answer


@pytest.mark.slow
def test_a_directory_that_cannot_be_made_is_named_once_and_readers_are_served(new_daemon):
    daemon = new_daemon().start("sim")
    with daemon.open() as clock:
        lose(daemon.runtime_dir, "moved")
        daemon.runtime_dir.touch()
        wait_for(lambda: "can't make" in daemon.log)
        for _ in range(4):
            truth = simulated()
            assert truth.admits(answer := settled(clock, truth))
    assert daemon.log.count("can't make") == 1
    daemon.runtime_dir.unlink()
    daemon.wait_state("sim", "tracking")
    assert daemon.open().convert(truth.stamp) == answer


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["*", "*lock"])
def test_the_daemon_stops_if_a_second_daemon_takes_over_its_runtime_directory(
    new_daemon, tmp_path, lost
):
    first = new_daemon().start("sim")
    with first.open() as clock, Daemon(tmp_path) as second:
        first.process.send_signal(signal.SIGSTOP)
        for path in list(first.runtime_dir.rglob(lost)):
            path.is_dir() or path.unlink()
        second.runtime_dir = first.runtime_dir
        second.env["PHCSYNCD_RUNTIME_DIR"] = str(first.runtime_dir)
        (first.runtime_dir / SOCKET).unlink(missing_ok=True)
        second.start()
        if lost == "*lock":  # the first daemon's sampler still writes the timeline
            wait_for(lambda: "has not ended" in (second.clocks()["sim"]["reason"] or ""))
        first.process.send_signal(signal.SIGCONT)
        assert first.process.wait(60) == 1 and "this daemon is stopping" in first.log
        second.wait_state("sim", "tracking")
        truth = simulated()
        assert truth.admits(settled(clock, truth))


@pytest.mark.slow
def test_a_socket_from_systemd_is_made_again_with_its_mode(new_daemon):
    daemon = new_daemon(env={"LISTEN_FDS": 1})
    path = daemon.runtime_dir / SOCKET
    daemon.runtime_dir.mkdir()
    with socket.socket(socket.AF_UNIX) as passed:
        passed.bind(str(path))
        passed.listen()
        path.chmod(0o660)
        script = 'LISTEN_PID=$$ exec "$@" 3<&0 </dev/null'
        command = ["sh", "-c", script, "sh", *COMMAND, "run", "--config", daemon.config]
        for is_first in (True, False):  # the second is passed a socket that has no name
            daemon.process = subprocess.Popen(
                [*command, "--metrics", "off"], env=daemon.env, stdin=passed
            )
            daemon.wait_state("sim", "tracking")
            if is_first:
                path.unlink()
                daemon.wait_state("sim", "tracking")
            assert stat.S_IMODE(path.stat().st_mode) == 0o660 and daemon.stop() == 0


# The state directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "how"),
    [("", "deleted"), ("", "moved"), ("history", "deleted"), (".lock", "deleted")],
)
def test_lost_parts_of_the_state_directory_are_restored(new_daemon, tmp_path, part, how):
    daemon = new_daemon().start("sim")
    truths, folder = [simulated()], daemon.state_dir / "history/sim"
    wait_for(lambda: written(folder))
    lose(daemon.state_dir / part, how)
    wait_for(lambda: written(folder) and (daemon.state_dir / ".lock").exists())
    other = ["run", "--runtime-dir", tmp_path, "--metrics", "off"]
    assert "writing its history" in daemon.cli(*other, status=1).stderr
    truths.append(simulated())
    lose(daemon.state_dir / part, "deleted")
    assert daemon.stop() == 0
    check_history(daemon, truths)


CORRUPTIONS = {
    "removed": Path.unlink,
    "moved": lambda path: path.rename(path.with_suffix(".old")),
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 300),
    "zeroed": lambda path: path.write_bytes(bytes(2 * path.stat().st_size)),
}


@pytest.mark.parametrize("day", [0, 1], ids=["yesterday", "today"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_copier_writes_just_what_the_files_lack(tmp_path, corruption, day):
    first_day = T0 // NS_PER_DAY
    segments = seconds(100, time_ns=(first_day + 1) * NS_PER_DAY - 50 * 10**9)
    ring, folder = in_memory(Counter(NIC.khz, 48, 48)), tmp_path / "history/nic"
    ring.publish(Update(segments, [], None, NewestBurst(), 0))
    copier = RingCopier(ring.timeline, str(tmp_path), NIC)
    assert copier.copy() == 100 and not copier.was_modified()
    whole = written(folder)

    CORRUPTIONS[corruption](sorted(folder.iterdir())[day])
    assert copier.was_modified()
    copier.close()
    for lacking in (100 - len(written(folder)), 0):
        copier = RingCopier(ring.timeline, str(tmp_path), NIC)
        assert copier.copy() == lacking
        copier.close()
    assert sorted(written(folder)) == sorted(whole)
    answers = phcsyncd.open_history(tmp_path, "nic").convert_many([s.first for s in segments])
    assert list(answers.time_ns) == [segment.time_ns for segment in segments]


# Reloads


@pytest.mark.parametrize(
    "config", [named("other"), slow(SIM.replace("156250", "78125"))], ids=["renamed", "changed"]
)
def test_a_reload_keeps_the_last_stamps(new_daemon, config):
    daemon = new_daemon().start("sim")
    truth = simulated()
    daemon.reload(config)
    assert daemon.stop() == 0
    check_history(daemon, [truth])


@pytest.mark.slow
@pytest.mark.parametrize("end", ["reload", "stop", "both"])
@pytest.mark.parametrize("sampler_state", ["starting", "backing off", "hung", "stopping"])
def test_the_last_stamps_are_kept_whatever_the_sampler_is_doing(new_daemon, sampler_state, end):
    daemon, injection = daemon_with_injection(new_daemon)
    [sampler] = daemon.start("sim").samplers()
    if sampler_state == "hung":
        os.kill(sampler, signal.SIGSTOP)
    elif sampler_state == "stopping":
        request_reload(daemon, "holdover_seconds = 9\n" + SIM)
    else:
        injection.write_text("import os; os._exit(7)" if sampler_state == "backing off" else "")
        os.kill(sampler, signal.SIGKILL)
        wait_for(
            lambda: ("within 2 s" if sampler_state == "backing off" else "SIGKILL") in daemon.log
        )
        injection.unlink()
    truth = simulated()
    if end != "stop":
        request_reload(daemon, CPU)
    if end == "reload":
        wait_for(lambda: "sim" not in daemon.clocks())
    assert daemon.stop() == 0
    check_history(daemon, [truth])
    assert end == "stop" or not list(daemon.runtime_dir.glob("clocks/v1/*sim*"))


@pytest.mark.slow
def test_clocks_that_come_and_go_leave_nothing_behind(new_daemon):
    daemon = new_daemon().start("sim")

    def resources():
        process = Path(f"/proc/{daemon.process.pid}")
        return (
            [len(os.listdir(process / kind)) for kind in ("fd", "task")],
            (process / "maps").read_text().count("/clocks/v1/"),
            len(daemon.samplers()),
            sorted(os.listdir(daemon.runtime_dir / "clocks/v1")),
            set(daemon.metrics()),
        )

    for name in ("sim", "system.monotonic_raw"):
        wait_for(lambda name=name: written(daemon.state_dir / "history" / name))
    before = resources()
    for i, pause_s in enumerate((0, 0.001, 0.01, 0.05, 0.1, 0.2, 0.4, 0.8) * 2):
        request_reload(daemon, SIM + named(f"n{i % 3}"))
        time.sleep(pause_s)
    daemon.wait_state("n0", "tracking")
    daemon.reload(SIM)
    wait_for(lambda: resources()[1:] == before[1:] and resources()[0] <= before[0])


@pytest.mark.slow
def test_a_clock_that_comes_back_never_repeats_an_epoch(new_daemon):
    daemon = new_daemon("history_days = 0\n" + SIM).start("sim")
    for epoch in (2, 3):
        daemon.reload("history_days = 0\n" + CPU)
        daemon.reload("history_days = 0\n" + SIM)
        assert daemon.wait_state("sim", "tracking")["epoch"] == epoch


def test_only_the_main_thread_takes_signals(new_daemon):
    """If another thread took them, a SIGHUP during shutdown could kill the daemon."""
    pid = new_daemon(SIM).start("sim").process.pid
    takers, threads = [], os.listdir(f"/proc/{pid}/task")
    for thread in threads:
        with contextlib.suppress(OSError):  # a discovery thread may have ended since
            status = Path(f"/proc/{pid}/task/{thread}/status").read_text()
            blocked = int(re.search(r"SigBlk:\s*(\w+)", status)[1], 16)
            if any(not blocked >> number - 1 & 1 for number in (signal.SIGHUP, signal.SIGTERM)):
                takers.append(int(thread))
    assert len(threads) >= 3
    assert set(takers) <= {pid}


def test_a_reload_during_start_up_or_shutdown_is_harmless(new_daemon):
    daemon = new_daemon()
    os.mkfifo(daemon.folder / "pipe")
    (daemon.folder / "pipe").rename(daemon.config)
    command = [*COMMAND, "run", "--config", daemon.config, "--metrics", "off"]
    daemon.process = process = subprocess.Popen(command, env=daemon.env)
    with daemon.config.open("w") as pipe:  # the daemon is now reading its config
        pipe.write(CPU)
        request_reload(daemon, SIM)
    daemon.wait_state("sim", "tracking")
    process.terminate()
    wait_for(lambda: process.send_signal(signal.SIGHUP) or process.poll() is not None)
    assert process.returncode == 0
    assert sorted(os.listdir(daemon.runtime_dir / "clocks/v1")) == [".sim.lock", "sim"]


@pytest.mark.slow
def test_a_daemon_that_is_stopped_as_it_starts_still_takes_a_last_burst(new_daemon):
    daemon = new_daemon().start("sim")
    daemon.stop()
    truth = simulated()  # in holdover
    daemon.config.unlink()
    os.mkfifo(daemon.config)
    command = [*COMMAND, "run", "--config", daemon.config, "--metrics", "off"]
    daemon.process = subprocess.Popen(command, env=daemon.env)
    with daemon.config.open("wb", buffering=0) as pipe:
        pipe.write(SIM.encode())
        daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    check_history(daemon, [truth])


# Samplers


@pytest.mark.parametrize(
    ("injected_code", "cause"),
    [
        (RAISE.format("MemoryError"), "died with exit status 1: MemoryError (<string>, line 2)"),
        slow("import os; os._exit(7)", "died with exit status 7;"),
        slow("import os; os.kill(os.getpid(), 9)", "died of SIGKILL;"),
    ],
)
def test_a_samplers_death_is_logged_and_shown_with_its_cause(new_daemon, injected_code, cause):
    daemon, injection = daemon_with_injection(new_daemon)
    injection.write_text(injected_code)
    daemon.start()
    wait_for(lambda: f"sim: its sampler {cause}" in daemon.cli("status").stdout)
    assert f"sim: its sampler {cause}" in daemon.log


@pytest.mark.slow
def test_sampler_restarts_back_off_until_a_reload_or_a_healthy_period(new_daemon):
    daemon, injection = daemon_with_injection(new_daemon)
    # The sampler reports before it dies, but does not live long enough to count as healthy.
    injection.write_text("import os, threading; threading.Timer(0.5, os._exit, [1]).start()")

    def waits():
        return re.findall(r"warning: sim: its sampler .*another (now|within \d s)", daemon.log)

    daemon.start()
    wait_for(lambda: len(waits()) == 5)
    assert waits() == ["now", *(f"within {wait_s} s" for wait_s in (1, 2, 4, 8))]
    injection.unlink()
    daemon.reload(SIM)
    [sampler] = daemon.samplers()
    daemon.wait_state("sim", "tracking")
    with daemon.open() as clock:
        first = simulated()
        while settled(clock, simulated()).time_ns < first.latest_ns + 13 * 10**9:
            pass  # let the sampler run long enough to reset the back-off
    os.kill(sampler, signal.SIGSTOP)
    wait_for(lambda: len(waits()) == 6)
    assert "its sampler hung, and was killed; starting another now" in daemon.log


# The log


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", slow("2>/dev/full"), slow("")])
def test_a_log_that_is_closed_full_or_hung_up_stops_nothing(new_daemon, streams):
    daemon = new_daemon()
    command = ["sh", "-c", f'exec "$@" {streams}', "sh", sys.executable, "-m", "phcsyncd", "run"]
    command += ["--config", daemon.config, "--metrics", "off"]
    daemon.process = subprocess.Popen(command, env=daemon.env, stderr=subprocess.PIPE)
    daemon.process.stderr.close()
    daemon.wait_state("sim", "tracking")
    assert daemon.open().convert(simulated().stamp).status in (Status.LIVE, Status.HOLDOVER)
    assert daemon.stop() == 0 and (daemon.runtime_dir / ".lock").read_bytes() == b""


def test_each_line_of_the_log_has_the_date_in_utc(new_daemon):
    since_s = int(time.time())
    lines = new_daemon(env={"TZ": "XXX-13:45"}).start("sim").log.splitlines()
    logged_s = [datetime.fromisoformat(line.split()[0]).timestamp() for line in lines]
    assert lines and all(since_s <= at_s <= time.time() for at_s in logged_s)
