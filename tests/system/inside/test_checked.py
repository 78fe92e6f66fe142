"""Default calls are made while the system clock is stepped, slewed and taken over by chronyd."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests.conftest import open_folder
from tests.support.harness import ROOT, Daemon, settled, simulated, wait_for
from tests.support.pollers import DEFAULT_CALLS, polling, polling_in_python
from tests.system.inside.nics import IONIC, adjtimex, fakephc

SHIFTS_S = (0, 86_400, -3)


@pytest.fixture
def daemon():
    """Each test has a new one, which expects no steering and knows of no time that came twice."""
    with open_folder() as folder, Daemon(folder) as running:
        yield running.start("sim")
    adjtimex(status=0, freq=0, tick=10_000)


@contextlib.contextmanager
def polled(daemon):
    """No default answer may miss, but some unchecked ones must, or nothing was tested."""
    with polling(ROOT / "poller", daemon, SHIFTS_S) as in_c, polling_in_python(daemon) as in_python:
        yield
        settled(daemon.open(), simulated())
    print(*in_c, in_python, sep="\n")
    assert all(counts["unchecked"].outside > 0 for counts in in_c)
    for counts in (*in_c, in_python):
        for call in DEFAULT_CALLS:
            assert counts[call].outside == 0, call
            # Hard steering widens them, but each reader begins with 100 rounds on a calm clock.
            assert counts[call].narrow > 50, call


def hold_other_routes(daemon):
    """The pollers accept a refusal. These must be answered."""
    with daemon.open() as clock, daemon.connect() as client:
        for _ in range(20):
            truth = simulated()
            assert truth.admits(clock.convert(truth.stamp))
            assert truth.admits(clock.convert(truth.stamp, near_ns=truth.earliest_ns))
            assert truth.admits(clock.convert_many([truth.stamp])[0])
            assert truth.admits(client.convert("sim", [truth.stamp])[0])


def step(by_ns):
    time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + by_ns)


def test_steps(daemon):
    with polled(daemon):
        for by_ns in (10**9, -(10**8), 5 * 10**6, -100 * 10**9):
            step(by_ns)
            settled(daemon.open(), simulated())
        # A sampler sees a step at once, unless it is kept waiting.
        [sampler] = daemon.samplers()
        os.kill(sampler, signal.SIGSTOP)
        try:
            step(5 * 10**7)
            hold_other_routes(daemon)
        finally:
            os.kill(sampler, signal.SIGCONT)


def test_a_slew(daemon):
    with polled(daemon):
        for tick in (11_000, 10_000, 9_990, 10_000):
            adjtimex(tick=tick)
            hold_other_routes(daemon)
            settled(daemon.open(), simulated())


def test_chronyd_starts(daemon, tmp_path):
    def offset_ns():
        truth = IONIC.phc()
        return abs(truth.stamp - truth.earliest_ns)

    with fakephc():
        IONIC.phc_ctl("set")
        IONIC.phc_ctl("adj", 0.2)
        config = [f"refclock PHC {IONIC.ptp} poll 0 dpoll -2", "cmdport 0", "bindcmdaddress /"]
        command = ["chronyd", "-d", "-u", "root", *config, f"pidfile {tmp_path}/pid"]
        assert offset_ns() > 10**8
        with polled(daemon), subprocess.Popen(command) as chronyd:
            try:
                wait_for(lambda: offset_ns() < 10**6, "chronyd to slew the offset away")
                settled(daemon.open(), simulated())
            finally:
                chronyd.terminate()
