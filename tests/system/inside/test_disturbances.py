"""Answers hold through steps, slews, leap seconds, resets and the loss of a NIC."""

import contextlib
import datetime
import subprocess
import time

import pytest

import phcsyncd
from phcsyncd import Status
from tests.conftest import open_folder
from tests.support.harness import Daemon, run, wait_for
from tests.system.inside.checker import AnswerChecker
from tests.system.inside.nics import IONIC, MLX5, READERS, adjtimex, fakephc

OF_IONIC = ("ionic_0", "ionic_0.phc")
STA_INS = 0x10


@pytest.fixture(scope="module")
def checker():
    """Yield an `AnswerChecker` on a daemon that discovers both NICs.

    The tests share it, in order.
    """
    with fakephc(), open_folder() as folder, Daemon(folder, "") as daemon:
        daemon.start(*READERS)
        # The clocks that the checker does not read also count steps, so they must have started.
        wait_for(lambda: all(clock["state"] != "starting" for clock in daemon.clocks().values()))
        with contextlib.closing(AnswerChecker(daemon, READERS)) as running:
            yield running
        adjtimex(status=0, freq=0, tick=10_000, constant=0)


def everywhere(checker, kind, count=1):
    """Return the expected counts for an event that every working clock sees."""
    clocks = [name for name, clock in checker.daemon.clocks().items() if clock["khz"]]
    return {(name, kind): count for name in clocks}


def set_date(seconds):
    run("date", "-s", f"@{seconds:.6f}")


@pytest.mark.parametrize("step_s", [+100, -40])
def test_answers_hold_when_the_system_clock_is_stepped(checker, step_s):
    with checker.disturbance(READERS, everywhere(checker, "system_step")):
        set_date(time.time() + step_s)


def test_answers_hold_when_a_leap_second_is_inserted(checker):
    midnight = datetime.datetime(2030, 7, 1, tzinfo=datetime.UTC).timestamp()
    with checker.disturbance(
        READERS, everywhere(checker, "system_step") | everywhere(checker, "leap_second")
    ):
        # Just after a step, the kernel would report a new TAI offset as a second step.
        adjtimex(constant=37)
        set_date(midnight - 4)
        adjtimex(status=STA_INS, maxerror=0)
        wait_for(lambda: time.time() > midnight + 0.5)
        adjtimex(status=0)


def test_answers_hold_when_the_system_clock_is_slewed_by_a_tenth(checker):
    with checker.disturbance(READERS, at_least=[(name, "system_slew") for name in READERS]):
        adjtimex(tick=11_000)
        wait_for(lambda: abs(checker.daemon.metrics()["system_rate_ratio", "ionic_0"] - 0.1) < 1e-3)
        checker.wait_until_settled()
        adjtimex(tick=10_000)


@pytest.mark.parametrize("step_s", [1040, -2])
def test_answers_hold_when_the_phc_is_stepped(checker, step_s):
    with checker.disturbance(["ionic_0.phc"], {("ionic_0.phc", "phc_step"): 1}):
        IONIC.phc_ctl("adj", step_s)


@pytest.mark.parametrize("ppb", [200_000, -30_000_000, 0])
def test_answers_hold_when_the_phc_is_steered(checker, ppb):
    with checker.disturbance(["ionic_0.phc"], at_least=[("ionic_0.phc", "phc_steering")]):
        IONIC.phc_ctl("freq", ppb)


@contextlib.contextmanager
def phc2sys(source, sink):
    """Run phc2sys, and yield a function that waits for 24 updates in the locked state."""
    command = ["phc2sys", "-q", "-m", "-s", source, "-c", sink, "-O", "0", "-R", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield lambda: [wait_for(lambda: " s2 " in process.stdout.readline()) for _ in range(24)]
        finally:
            process.terminate()


def test_answers_hold_when_phc2sys_steers_the_phc(checker):
    with (
        checker.disturbance(["ionic_0.phc"], {("ionic_0.phc", "phc_step"): 1}),
        phc2sys("CLOCK_REALTIME", IONIC.ptp) as lock,
    ):
        lock()


def test_answers_hold_when_phc2sys_steers_the_system_clock(checker):
    with checker.disturbance(["ionic_0.phc"], {("ionic_0.phc", "phc_step"): 1}):
        IONIC.phc_ctl("adj", 5)
    with (
        checker.disturbance(READERS, everywhere(checker, "system_step")),
        phc2sys(IONIC.ptp, "CLOCK_REALTIME") as lock,
    ):
        lock()


def test_answers_hold_when_the_counter_is_reset_and_then_wraps(checker):
    with checker.disturbance(
        OF_IONIC,
        at_least=[("ionic_0", "counter_reset"), ("ionic_0", "wrap")],
        any_discontinuities=True,
    ):
        IONIC.set("counter", -8 * 156_250_000)
        wait_for(lambda: IONIC.cycles().stamp < 2**47, "the wrap")
    counts = checker.counts()
    assert (counts["ionic_0", "counter_reset"], counts["ionic_0", "wrap"]) == (1, 1)


def test_answers_hold_when_the_firmware_is_reset(checker):
    expected = [("ionic_0", "device_lost"), ("ionic_0", "counter_reset")]
    with checker.disturbance(OF_IONIC, at_least=expected, any_discontinuities=True):
        IONIC.set("fw_reset", 1)
        checker.daemon.wait_state("ionic_0", "holdover")
        checker.daemon.wait_state("ionic_0.phc", "holdover")
        IONIC.set("counter", 2**45)
        IONIC.set("fw_reset", 0)


def test_answers_hold_when_the_nic_is_unbound_and_returns_with_another_ptp_number(checker):
    expected = [(name, "device_lost") for name in OF_IONIC] + [("ionic_0", "counter_reset")]
    with checker.disturbance(OF_IONIC, at_least=expected, any_discontinuities=True):
        old_path = IONIC.ptp
        IONIC.unbind()
        checker.daemon.wait_state("ionic_0", "lost")
        assert checker.clocks["ionic_0"].convert_many([12345])[0].status == Status.STALE
        (MLX5.folder / "ptp" / MLX5.ptp[5:] / "n_vclocks").write_text("1")  # takes the old number
        checker.daemon.wait_state(f"{old_path[5:]}.phc", "tracking")
        IONIC.bind()
        assert old_path != IONIC.ptp


def test_every_final_answer_is_the_same_from_the_socket_and_the_history(checker):
    finals, daemon = checker.finals[::7], checker.daemon
    assert len({answer.epoch for name, _, answer in finals if name == "ionic_0"}) >= 3
    with daemon.connect() as client:
        for name, truth, answer in finals:
            assert client.convert(name, [truth.stamp], near_ns=truth.earliest_ns)[0] == answer
    daemon.stop()
    daemon.cli("history", "export", "--output", daemon.folder / "export")
    for path in (daemon.state_dir, daemon.folder / "export"):
        clocks = {name: phcsyncd.open_history(path, name) for name in READERS}
        for name, truth, answer in finals:
            assert clocks[name].convert(truth.stamp, near_ns=truth.earliest_ns) == answer
