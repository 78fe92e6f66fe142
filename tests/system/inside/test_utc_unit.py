"""The hardened unit gets its bound to UTC from a real chronyd and a real ptp4l."""

import json
import re
import shutil
from pathlib import Path

import pytest

import phcsyncd
from tests.support.harness import run, wait_for
from tests.system.inside import ptp
from tests.system.inside.chrony import following_the_phc
from tests.system.inside.nics import IONIC, fakephc
from tests.system.inside.units import CONFIG, journal, set_up, show


@pytest.fixture(scope="module")
def service():
    """Run the service with the config from `make install`, and check that it stays unprivileged."""
    # `auto` would remember a chronyd that an earlier test ran in this boot.
    for folder in ("/run/chrony", "/run/phcsyncd/utc"):
        shutil.rmtree(folder, ignore_errors=True)
    installed = CONFIG.read_text()
    with fakephc(nics="ionic"):
        try:
            set_up()
            run("phcsyncd", "wait", "--clock", "ionic_0.phc", "--timeout", "60")
            yield
            status = Path(f"/proc/{show('MainPID')}/status").read_text()
            assert re.search(r"CapBnd:\s+0+\n", status) and not re.search(r"Uid:\s+0\s", status)
            assert "Traceback" not in journal()
        finally:
            run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
            CONFIG.write_text(installed)
            print(journal())


def wait_utc(field, words):
    """Wait until a field of the UTC status contains `words`, and return the whole status."""
    with phcsyncd.connect() as client:
        wait_for(lambda: words in (client.utc()[field] or ""), f"the {field} to be {words}")
    return json.loads(run("phcsyncd", "status", "--json", status=None).stdout)["utc"]


def convert(stamp):
    with phcsyncd.open("ionic_0.phc") as clock:
        return clock.convert(stamp, to="utc")


def test_auto_finds_a_chronyd_that_starts_later(service):
    IONIC.phc_ctl("set")
    assert wait_utc("source", "none")["bound_ns"] is None
    with following_the_phc():
        utc = wait_utc("state", "synchronised")
        assert (utc["source"], utc["reference"]) == ("chrony", "PHC0")
        answer = convert(utc_ns := IONIC.phc().stamp)
        assert abs(answer.time_ns - utc_ns) <= answer.bound_ns
    wait_utc("reason", "no chronyd listens")
    assert list(Path("/var/lib/phcsyncd").glob("*utc*/*"))

    # A time daemon that has died stays a fault, even with its files gone and phcsyncd restarted.
    shutil.rmtree("/run/chrony")
    for _ in range(2):
        run("systemctl", "restart", "phcsyncd.service")
        assert wait_utc("reason", "no chronyd listens")["source"] == "chrony"


def test_ptp4l_answers_once_it_runs_in_our_group(service):
    CONFIG.write_text(ptp.config("CLOCK_REALTIME"))
    run("systemctl", "reload", "phcsyncd")
    with ptp.wire(), ptp.grandmaster():
        with ptp.follower():
            wait_utc("reason", "may not write")
        with ptp.follower(group="phcsyncd"):
            assert wait_utc("state", "synchronised")["reference"] == ptp.GRANDMASTER
            assert convert(IONIC.phc().stamp).status.has_time
