"""Checked readers poll while the system clock is stepped, slewed and taken over by chronyd."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests.conftest import open_folder
from tests.harness import ROOT, Daemon, settled, simulated, wait_for
from tests.pollers import polling
from tests.system.inside.nics import IONIC, adjtimex, fakephc

SHIFTS_S = (0, 86_400, -3)


@pytest.fixture(scope="module")
def daemon():
    with open_folder() as folder, Daemon(folder) as running:
        yield running.start("sim")
    adjtimex(status=0, freq=0, tick=10_000)


@contextlib.contextmanager
def polled(daemon):
    """No checked answer may miss, though some plain ones must, or nothing was put to the test."""
    with polling(ROOT / "poller", daemon, SHIFTS_S) as results:
        yield
        settled(daemon.open(), simulated())
    print(results)
    for result in results:
        assert result.checked_outside == 0 < result.plain_outside
        # Hard steering widens them, but each begins with 100 answers on a calm clock.
        assert result.narrow > 50


def hold_other_routes(daemon):
    with daemon.open() as clock, daemon.connect() as client:
        for _ in range(20):
            truth = simulated()
            assert truth.admits(clock.convert(truth.stamp, checked=True))
            assert truth.admits(clock.convert_many([truth.stamp], checked=True)[0])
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

    # A new daemon has seen no steering, and so expects none.
    daemon.stop()
    daemon.start("sim")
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
