"""The example timer and service that export each day, under the systemd that is PID 1 here."""

import hashlib
import json
import re
import shutil
import socket
import time
from pathlib import Path

import pytest

from phcsyncd.history.day_log import date_of
from tests.support.harness import ROOT, run, wait_for
from tests.support.utc_scenarios import MS, S, UtcHistoryBuilder

assert Path("/job/command").exists(), "only in the lab's guest or container"

DAY = 86_400 * S
STATE, EXPORTS = Path("/var/lib/phcsyncd"), Path("/var/lib/phcsyncd-exports")
SERVICE, TIMER = "phcsyncd-export.service", "phcsyncd-export.timer"
UNITS = Path("/etc/systemd/system")


@pytest.fixture
def today():
    """Install the units beside an empty state directory, and return today's number."""
    wait_for(lambda: time.time_ns() % DAY < DAY - 25 * S, "midnight", 40)
    run("systemd-sysusers")
    run("systemctl", "stop", "phcsyncd.socket", "phcsyncd.service", TIMER, status=None)
    for folder in (STATE, EXPORTS):
        shutil.rmtree(folder, ignore_errors=True)
    for unit in (SERVICE, TIMER):
        shutil.copy(ROOT / "config" / unit, UNITS)
    run("systemctl", "daemon-reload")
    yield time.time_ns() // DAY
    print(journal())


def journal():
    return run("journalctl", "-t", "phcsyncd-export", "-o", "cat").stdout


def exported_days():
    prefix = f"{socket.gethostname()}_"
    return [path.stem.removeprefix(prefix) for path in sorted(EXPORTS.glob("*.phch"))]


def audit(path, *more, status):
    command = "phcsyncd", "history", "audit", "--limit", "100us", "--json", "--history", path
    found = json.loads(run(*command, *more, status=status).stdout)
    return {key: value for key, value in found.items() if key != "inputs"}


def test_the_timer_catches_up_and_its_exports_audit_as_the_state_directory_does(today):
    # The host has a breach on its first day, and is off for all of its third.
    host = UtcHistoryBuilder((today - 5) * DAY + 3600 * S).run(600).run(30, bound_ns=MS)
    host.run(40 * 3600).reboot(36 * 3600)
    host.run((today * DAY - host.time_ns) // S + 20).write(STATE)
    assert run("systemd-analyze", "verify", UNITS / TIMER, UNITS / SERVICE).stderr == ""

    # The timer last fired a week ago, so it fires as soon as it is started.
    stamp = Path("/var/lib/systemd/timers") / f"stamp-{TIMER}"
    stamp.parent.mkdir(exist_ok=True)
    run("touch", "-d", "7 days ago", stamp)
    run("systemctl", "enable", "--now", TIMER)
    wait_for(lambda: str(date_of(today - 1)) in journal(), "yesterday's hash", 120)
    run("systemctl", "start", SERVICE)
    assert exported_days() == [str(date_of(today - ago)) for ago in (5, 4, 2, 1)]
    logged = re.findall(r"(?m)^([0-9a-f]{64})  (.*)$", journal())
    files = sorted(EXPORTS.glob("*.phch"))
    assert logged == [(hashlib.sha256(path.read_bytes()).hexdigest(), str(path)) for path in files]

    found = audit(EXPORTS, status=4)
    assert found == audit(STATE, "--until", today * DAY, status=4)
    assert (found["breach_ns"], found["unwatched_ns"]) == (30 * S, 36 * 3600 * S)

    # Exports that were moved away are not made again.
    for path in files:
        path.unlink()
    run("systemctl", "start", SERVICE)
    assert exported_days() == []


def test_the_service_fails_while_the_daemon_is_dead_and_its_last_export_does_not_pass(today):
    UtcHistoryBuilder((today - 2) * DAY).run(3600).write(STATE)
    run("systemctl", "start", SERVICE, status=1)
    assert exported_days() == [str(date_of(today - 2))]
    assert audit(EXPORTS, status=5)["unwatched_ns"] == 23 * 3600 * S
    wait_for(lambda: f"the exports end at {date_of(today - 1)}" in journal())
