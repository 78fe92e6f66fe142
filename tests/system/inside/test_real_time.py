"""mlx5 in real-time mode, where the PHC is a hardware clock that the page knows nothing of."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from tests.conftest import open_folder
from tests.support.harness import Daemon, run, wait_for
from tests.system.inside.nics import Nic, fakephc
from tests.system.inside.scene import Scene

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
    hidden = PYVERBS.rename(PYVERBS.with_suffix(".hidden"))
    try:
        assert "No module named" in run(sys.executable, "-c", "import pyverbs", status=1).stderr
        yield
    finally:
        hidden.rename(PYVERBS)


@pytest.fixture(scope="module", params=[0, 1], ids=["announced", "hidden"])
def scene(request, no_pyverbs):
    mode = ("real_time=1", f"hide_real_time={request.param}")
    with (
        fakephc(*mode, "counter_register=1", "precise=1", f"start={FIRST_COUNT}", nics="mlx5"),
        open_folder() as folder,
        Daemon(folder, CONFIG) as daemon,
        contextlib.closing(Scene(daemon.start(*READERS), READERS)) as running,
    ):
        # The first upset judges these answers, and none counts the wrap as its own doing.
        wait_for(lambda: NIC.cycles().stamp > WRAP_COUNT, "the page's bits to wrap")
        running.calm()
        yield running


def test_the_register_is_chosen(scene):
    clock = scene.daemon.clocks()["nic"]
    assert (clock["source"], clock["khz"]) == ("register", 156_250)


def test_the_hardware_clock_is_stepped_and_doctor_tells_how_far(scene):
    steps_ns = (1_000, 300_000, 37 * 10**9)
    for step_ns in steps_ns:
        with scene.upset(PHCS, any_breaks=True):
            NIC.set("hardware_step_ns", step_ns)
    report = json.loads(scene.daemon.cli("doctor", "--json").stdout)
    [device] = [device for device in report["devices"] if device["name"] == "mlx5_0"]
    assert int(device["page_less_phc_ns"]) == pytest.approx(-sum(steps_ns), abs=100_000)


def test_the_hardware_clock_is_steered(scene):
    with scene.upset(PHCS, at_least=[("nic.phc", "phc_steering")], any_breaks=True):
        NIC.set("hardware_ppb", 200_000)


def test_the_nic_is_unbound_and_comes_back(scene):
    """Meanwhile its register reads as zeros."""
    lost = [(name, "device_lost") for name in READERS]
    with scene.upset([*READERS, *PHCS], at_least=lost, any_breaks=True):
        NIC.unbind()
        assert scene.daemon.wait_state("nic", "lost")["reason"]
        NIC.bind()
    assert scene.daemon.clocks()["nic"]["source"] == "register"
