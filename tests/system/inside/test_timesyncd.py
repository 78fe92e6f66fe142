"""Bounds to UTC from a real systemd-timesyncd, under the hardened unit and the default config.

timesyncd follows an NTP server that serves ionic's PHC, which stands for UTC and runs 80 ppm fast.
So a stamp of that PHC is its own true time.
"""

import json
import os
import shutil
import time
from pathlib import Path
from statistics import median

import pytest

import phcsyncd
from tests.support.harness import ROOT, run, wait_for
from tests.support.ntp import NtpServer
from tests.system.inside.nics import IONIC, adjtimex, fakephc, step_by
from tests.system.inside.units import journal, set_up

PHC, UNIT = "ionic_0.phc", "systemd-timesyncd"
MS = 10**6
#: An empty FallbackNTP would leave the distribution's servers in the list.
SETTINGS = """[Time]
NTP=127.0.0.1
FallbackNTP=127.0.0.1
PollIntervalMinSec=16
PollIntervalMaxSec=32
"""


def install_timesyncd():
    """Copy timesyncd into the guest, so that the bus could start it, and name the test's server."""
    files = ROOT / "timesyncd"
    shutil.copytree(files / "lib", "/usr/lib", dirs_exist_ok=True)
    for folder in ("usr/lib/sysusers.d", "usr/share/dbus-1"):
        shutil.copytree(files / folder, f"/{folder}", dirs_exist_ok=True)
    [library] = files.glob("usr/lib/*/systemd/libsystemd-shared-*.so")
    own = Path("/usr/lib/timesyncd")
    own.mkdir()
    shutil.copy(library, own)
    drop_in = Path(f"/etc/systemd/system/{UNIT}.service.d")
    drop_in.mkdir()
    (drop_in / "library.conf").write_text(f"[Service]\nEnvironment=LD_LIBRARY_PATH={own}\n")
    Path("/etc/systemd/timesyncd.conf").write_text(SETTINGS)
    run("systemd-sysusers")
    run("systemctl", "enable", UNIT)
    run("systemctl", "reload", "dbus")


def utc_status():
    with phcsyncd.connect() as client:
        return client.utc()


def restart_phcsyncd():
    run("systemctl", "restart", "phcsyncd")
    run("phcsyncd", "wait", "--clock", PHC, "--timeout", "60")


class Run:
    """Converts fresh stamps through each phase, and keeps each with its answer."""

    def __init__(self, server, read_ns):
        self.server, self._read_ns, self.phases, self.statuses = server, read_ns, {}, {}

    def watch(self, phase, seconds, exchanges=0):
        """Convert stamps until there have been that many exchanges, and for `seconds` more."""
        taken, replies = self.phases.setdefault(phase, []), self.server.replies + exchanges
        with phcsyncd.open(PHC) as clock:

            def take():
                time.sleep(0.02)
                utc_ns = self._read_ns()
                taken.append((utc_ns, clock.convert_many([utc_ns], to="utc")[0]))

            wait_for(lambda: take() or self.server.replies >= replies, phase, timeout_s=120)
            until_s = time.monotonic() + seconds
            while time.monotonic() < until_s:
                take()
        self.statuses[phase] = utc_status()
        bus = "org.freedesktop.timesync1", "/org/freedesktop/timesync1"
        call = "org.freedesktop.DBus.Properties", "GetAll", "s", f"{bus[0]}.Manager"
        said = run("busctl", "--auto-start=no", "--json=short", "call", *bus, *call, status=None)
        assert "pool.ntp.org" not in said.stdout
        print(phase, json.dumps(self.statuses[phase]), said.stdout, sep="\n")

    def timed(self, phase):
        return [(utc_ns, answer) for utc_ns, answer in self.phases[phase] if answer.status.has_time]

    def worst_error_ns(self, phase):
        return max(abs(answer.time_ns - utc_ns) for utc_ns, answer in self.timed(phase))


def go_through_phases(finished):
    server = finished.server
    finished.watch("before", 1)
    run("systemctl", "start", UNIT)
    finished.watch("first step", 3, exchanges=1)
    finished.watch("following", 1, exchanges=2)
    restart_phcsyncd()
    finished.watch("phcsyncd restarted", 8)
    # timesyncd steps the first of these back at once, and has the kernel slew the second away.
    step_by(700 * MS)
    finished.watch("large step", 10)
    step_by(-150 * MS)
    finished.watch("small step", 12)
    server.is_answering = False
    finished.watch("lost server", 20)
    step_by(100 * MS)
    adjtimex(offset=5000)
    finished.watch("moved while lost", 12)
    restart_phcsyncd()
    finished.watch("restarted while lost", 2)
    server.is_answering = True
    run("systemctl", "restart", UNIT)
    finished.watch("timesyncd restarted", 5, exchanges=1)
    run("systemctl", "stop", UNIT)
    wait_for(lambda: "not running" in (utc_status()["reason"] or ""))
    finished.watch("after", 3)


@pytest.fixture(scope="module")
def finished():
    """Yield a finished run."""
    shutil.rmtree("/run/chrony", ignore_errors=True)
    install_timesyncd()
    with fakephc(nics="ionic"):
        IONIC.phc_ctl("set", "adj", 2, "freq", 80_000)
        fd = os.open(IONIC.ptp, os.O_RDONLY)

        def read_ns():
            return time.clock_gettime_ns(~fd << 3 | 3)

        try:
            with NtpServer("127.0.0.1", 123, read_ns) as server:
                set_up()
                run("phcsyncd", "wait", "--clock", PHC, "--timeout", "60")
                go_through_phases(finished := Run(server, read_ns))
        finally:
            run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
            os.close(fd)
            print(*(line for line in journal().splitlines() if "UTC" in line), sep="\n")
    return finished


def test_every_live_answer_holds(finished):
    outside = []
    for phase, taken in finished.phases.items():
        timed = finished.timed(phase)
        outside += [(phase, t, a) for t, a in timed if abs(a.time_ns - t) > a.bound_ns]
        if timed:
            share = max(abs(a.time_ns - utc_ns) / a.bound_ns for utc_ns, a in timed)
            print(
                f"{phase}: {len(timed)} times of {len(taken)}, off by up to "
                f"{finished.worst_error_ns(phase)} ns, {share:.3f} of a bound, "
                f"median bound {median(a.bound_ns for _, a in timed):.0f} ns"
            )
    assert outside == []
    # The disturbances must have caused real errors, or the bounds were not tested.
    assert finished.worst_error_ns("small step") > 75 * MS
    assert finished.worst_error_ns("moved while lost") > 50 * MS


def test_every_answer_from_the_history_holds(finished):
    stamps = [utc_ns for taken in finished.phases.values() for utc_ns, _ in taken]
    with phcsyncd.open_history("/var/lib/phcsyncd", PHC) as clock:
        answers = clock.convert_many(stamps, to="utc")
    timed = [(t, a) for t, a in zip(stamps, answers, strict=True) if a.status.has_time]
    share = max(abs(a.time_ns - utc_ns) / a.bound_ns for utc_ns, a in timed)
    print(f"{len(timed)} times of {len(stamps)}, {share:.3f} of a bound")
    assert share <= 1 and len(timed) > len(stamps) / 2


def test_auto_finds_it_and_the_bound_is_of_use(finished):
    for phase in ("following", "phcsyncd restarted", "large step", "lost server"):
        utc = finished.statuses[phase]
        assert (utc["source"], utc["reference"], utc["stratum"]) == ("timesyncd", "127.0.0.1", 2)
        assert len(finished.timed(phase)) > len(finished.phases[phase]) / 2
    # A busy host can make the round trip to the server take tens of milliseconds.
    for phase in ("following", "phcsyncd restarted"):
        assert min(answer.bound_ns for _, answer in finished.timed(phase)) < 100 * MS


def test_a_step_that_nobody_measured_gives_no_bound(finished):
    assert "stepped" in finished.statuses["restarted while lost"]["reason"]
    assert finished.statuses["timesyncd restarted"]["state"] == "synchronised"


def test_asking_does_not_start_it(finished):
    assert finished.timed("before") == finished.timed("after") == []
    assert run("systemctl", "is-active", UNIT, status=None).stdout == "inactive\n"
    assert "Traceback" not in journal()
