"""mlx5 in real-time mode, where the PHC is a hardware clock that the clock page does not track."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from tests.conftest import open_folder
from tests.support.harness import Daemon, run, wait_for
from tests.system.inside.checker import AnswerChecker
from tests.system.inside.nics import Nic, fakephc

NIC = Nic("mlx5_core.0")
PYVERBS = Path("/usr/lib/python3/dist-packages/pyverbs")
CONFIG = """
[[clock]]
name = "nic"
device = "mlx5_0"

[[clock]]
name = "paged"
device = "mlx5_0"
source = "page"
"""
READERS = {"nic": NIC.exact_cycles, "paged": NIC.exact_cycles, "nic.phc": NIC.exact_phc}
PHCS = ("nic.phc", "paged.phc")
#: Wider than the page's 41 bits, which wrap 12 s later, as does the register's low word.
WRAP_COUNT = 5 << 41
FIRST_COUNT = WRAP_COUNT - 12 * 156_250_000


@pytest.fixture(scope="module")
def no_pyverbs():
    """Hide pyverbs for the tests of this module."""
    hidden = PYVERBS.rename(PYVERBS.with_suffix(".hidden"))
    try:
        assert "No module named" in run(sys.executable, "-c", "import pyverbs", status=1).stderr
        yield
    finally:
        hidden.rename(PYVERBS)


@pytest.fixture(scope="module", params=[0, 1], ids=["announced", "hidden"])
def checker(request, no_pyverbs):
    """Yield an `AnswerChecker` on an mlx5 in real-time mode, once the page's count has wrapped."""
    mode = ("real_time=1", f"hide_real_time={request.param}")
    with (
        fakephc(*mode, "counter_register=1", "precise=1", f"start={FIRST_COUNT}", nics="mlx5"),
        open_folder() as folder,
        Daemon(folder, CONFIG) as daemon,
        contextlib.closing(AnswerChecker(daemon.start(*READERS), READERS)) as running,
    ):
        # Wait here, so that no test counts the wrap as its own. The first test checks the answers.
        wait_for(lambda: NIC.cycles().stamp > WRAP_COUNT, "the page's bits to wrap")
        running.wait_until_settled()
        yield running


def test_the_register_is_chosen(checker):
    clock = checker.daemon.clocks()["nic"]
    assert (clock["source"], clock["khz"]) == ("register", 156_250)


def test_answers_hold_when_the_hardware_clock_is_stepped_and_doctor_reports_the_offset(checker):
    steps_ns = (1_000, 300_000, 37 * 10**9)
    for step_ns in steps_ns:
        with checker.disturbance(PHCS, any_discontinuities=True):
            NIC.set("hardware_step_ns", step_ns)
    report = json.loads(checker.daemon.cli("doctor", "--json").stdout)
    [device] = [device for device in report["devices"] if device["name"] == "mlx5_0"]
    assert int(device["page_less_phc_ns"]) == pytest.approx(-sum(steps_ns), abs=100_000)


def test_answers_hold_when_the_hardware_clock_is_steered(checker):
    with checker.disturbance(
        PHCS, at_least=[("nic.phc", "phc_steering")], any_discontinuities=True
    ):
        NIC.set("hardware_ppb", 200_000)


def test_answers_hold_when_the_nic_is_unbound_and_bound_again(checker):
    """While the NIC is unbound, its register reads as zeros."""
    lost = [(name, "device_lost") for name in READERS]
    with checker.disturbance([*READERS, *PHCS], at_least=lost, any_discontinuities=True):
        NIC.unbind()
        assert checker.daemon.wait_state("nic", "lost")["reason"]
        NIC.bind()
    assert checker.daemon.clocks()["nic"]["source"] == "register"
