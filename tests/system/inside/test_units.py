"""The installed systemd units: activation, hardening, reloads and the watchdog."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import phcsyncd
from tests.support.harness import CPU, ROOT, SIM, run, settled, simulated, wait_for
from tests.system.inside.units import CONFIG, journal, set_up, show

SOCKET = "/run/phcsyncd/phcsyncd.sock"


@pytest.fixture(scope="module")
def clock():
    """Start the service by connecting to its socket, and yield a reader that stays open."""
    CONFIG.write_text(SIM)
    set_up()
    run("systemctl", "stop", "phcsyncd.service")
    assert show("ActiveState") == "inactive"
    run("phcsyncd", "wait")
    wait_for(lambda: show("ActiveState") == "active")
    with phcsyncd.open("sim") as reader:
        yield reader
    print(journal())
    assert "Traceback" not in journal()


def check(clock):
    """Check a fresh stamp's settled answer, and return the stamp's truth and that answer."""
    truth = simulated()
    answer = settled(clock, truth)
    assert truth.admits(answer)
    return truth, answer


def test_the_service_is_ready_and_unprivileged(clock):
    check(clock)
    assert show("StatusText") == "Tracking 1 of 1 clocks"
    status = Path(f"/proc/{show('MainPID')}/status").read_text()
    assert re.search(r"CapBnd:\s+0+\n", status) and not re.search(r"Uid:\s+0\s", status)
    assert "sim: tracking" in journal() and "<6>" not in journal()
    wait_for(lambda: list(Path("/var/lib/phcsyncd/history/sim").glob("*")), "the history")


def test_reload_takes_a_good_config_and_refuses_a_bad_one(clock):
    pid = show("MainPID")
    CONFIG.write_text("holdover = 3")
    run("systemctl", "reload", "phcsyncd", status=1)
    CONFIG.write_text(SIM + CPU)
    run("systemctl", "reload", "phcsyncd")
    wait_for(lambda: show("StatusText") == "Tracking 2 of 2 clocks")
    assert (show("MainPID"), show("ActiveState")) == (pid, "active")
    check(clock)


def test_the_watchdog_restarts_a_hung_daemon(clock):
    truth, answer = check(clock)
    os.kill(int(show("MainPID")), signal.SIGSTOP)
    wait_for(lambda: show("NRestarts") == "1" and show("ActiveState") == "active", "the restart")
    assert "Watchdog timeout" in journal()
    assert check(clock)[1].epoch == answer.epoch and clock.convert(truth.stamp) == answer


def test_the_directory_and_the_timeline_outlive_a_stop(clock):
    paths = ["/run/phcsyncd", "/run/phcsyncd/clocks/v1/sim"]
    inodes = [os.stat(path).st_ino for path in paths]
    run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
    assert show("Result") == "success"
    run("systemctl", "start", "phcsyncd.service")
    assert [os.stat(path).st_ino for path in paths] == inodes
    check(clock)


def test_systemd_finds_no_fault_and_little_exposure(clock):
    done = run("systemd-analyze", "verify", "phcsyncd.service", "phcsyncd.socket")
    assert done.stdout + done.stderr == ""
    for unit in (["phcsyncd.service"], ["--offline=true", show("FragmentPath")]):
        summary = run("systemd-analyze", "security", *unit).stdout.splitlines()[-1]
        assert float(re.search(r"\d+\.\d", summary)[0]) <= 2.0, summary
        print(summary)


def test_the_manuals_drop_in_keeps_every_thread_off_other_cores(clock):
    manual = (ROOT / "docs/deployment.md").read_text()
    drop_in = Path("/etc/systemd/system/phcsyncd.service.d/cores.conf")
    drop_in.parent.mkdir()
    core = min(os.sched_getaffinity(0))
    text = re.search(r"(?s)```ini\n(\[Service\]\nCPUAffinity=.*?)```", manual)[1]
    drop_in.write_text(re.sub("=.*", f"={core}", text))
    run("systemctl", "daemon-reload")
    run("systemctl", "restart", "phcsyncd")
    check(clock)
    pid = show("MainPID")
    samplers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    threads = [int(task) for each in (pid, *samplers) for task in os.listdir(f"/proc/{each}/task")]
    assert samplers and all(os.sched_getaffinity(thread) == {core} for thread in threads)


if shutil.which("varlinkctl"):  # systemd 252 has none

    def test_varlinkctl_introspects_and_converts(clock):
        assert (
            "method Convert" in run("varlinkctl", "introspect", SOCKET, "io.phcsyncd.Clocks").stdout
        )
        assert "phcsyncd" in run("varlinkctl", "info", SOCKET).stdout
        truth, answer = check(clock)
        request = json.dumps({"clock": "sim", "stamps": [str(truth.stamp)]})
        reply = run("varlinkctl", "call", SOCKET, "io.phcsyncd.Clocks.Convert", request).stdout
        assert json.loads(reply)["times"][0]["time_ns"] == str(answer.time_ns)
