"""Checked answers hold while the system clock is stepped, slewed and taken over by chronyd."""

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
    """Yield a new daemon, which has seen no steering and no backward step from an earlier test."""
    with open_folder() as folder, Daemon(folder) as running:
        yield running.start("sim")
    adjtimex(status=0, freq=0, tick=10_000)


@contextlib.contextmanager
def polled(daemon):
    """Poll the daemon's clock from C and Python during the block, and then check the answers.

    No checked answer may miss the true time. Some unchecked answers must miss it, or the block has
    tested nothing.
    """
    with polling(ROOT / "poller", daemon, SHIFTS_S) as in_c, polling_in_python(daemon) as in_python:
        yield
        settled(daemon.open(), simulated())
    print(*in_c, in_python, sep="\n")
    assert all(counts["unchecked"].outside > 0 for counts in in_c)
    for counts in (*in_c, in_python):
        for call in DEFAULT_CALLS:
            assert counts[call].outside == 0, call
            # Hard steering widens the bounds, but each reader starts with 100 undisturbed rounds.
            assert counts[call].narrow > 50, call


def check_other_calls(daemon):
    """Assert that the other Python calls and the socket give valid times.

    The pollers accept a refusal, but these calls must be answered.
    """
    with daemon.open() as clock, daemon.connect() as client:
        for _ in range(20):
            truth = simulated()
            assert truth.admits(clock.convert(truth.stamp))
            assert truth.admits(clock.convert(truth.stamp, near_ns=truth.earliest_ns))
            assert truth.admits(clock.convert_many([truth.stamp])[0])
            assert truth.admits(client.convert("sim", [truth.stamp])[0])


def step(by_ns):
    time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + by_ns)


def test_checked_answers_hold_across_steps(daemon):
    with polled(daemon):
        for by_ns in (10**9, -(10**8), 5 * 10**6, -100 * 10**9):
            step(by_ns)
            settled(daemon.open(), simulated())
        # A sampler sees a step at once, unless it is kept waiting.
        [sampler] = daemon.samplers()
        os.kill(sampler, signal.SIGSTOP)
        try:
            step(5 * 10**7)
            check_other_calls(daemon)
        finally:
            os.kill(sampler, signal.SIGCONT)


def test_checked_answers_hold_during_a_slew(daemon):
    with polled(daemon):
        for tick in (11_000, 10_000, 9_990, 10_000):
            adjtimex(tick=tick)
            check_other_calls(daemon)
            settled(daemon.open(), simulated())


def test_checked_answers_hold_while_chronyd_corrects_an_offset(daemon, tmp_path):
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
