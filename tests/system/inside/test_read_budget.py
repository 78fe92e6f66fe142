"""A real chronyd and a real phc2sys share ena's 125 reads a second with the daemon."""

import contextlib
import json
import subprocess
import time

import pytest

from tests.support.harness import run, settled, wait_for
from tests.system.inside.nics import Nic, adjtimex, fakephc

ENA = Nic("ena.0")
BUDGET_PER_S, DEVICE_LIMIT_PER_S = 20, 125


def config():
    return f'[[clock]]\nname = "ena.phc"\ndevice = "{ENA.ptp}"'


class TimeDaemons:
    """A chronyd and a phc2sys that each read the PHC once a second, as they do by default.

    Only phc2sys steers the system clock.
    """

    def __init__(self, folder):
        self._samples, self._output = folder / "refclocks.log", folder / "phc2sys.log"
        chrony = [f"refclock PHC {ENA.ptp} poll 0", "cmdport 0", "bindcmdaddress /"]
        chrony += [f"pidfile {folder}/pid", f"logdir {folder}", "log refclocks"]
        phc2sys = ["phc2sys", "-q", "-m", "-s", ENA.ptp, "-c", "CLOCK_REALTIME", "-O", "0"]
        self._samples.touch()
        with self._output.open("w") as output:
            self._processes = [
                subprocess.Popen(["chronyd", "-d", "-x", "-u", "root", *chrony]),
                subprocess.Popen(phc2sys, stdout=output, stderr=output),
            ]

    def wait_for_readings(self):
        """Wait until each time daemon has logged a new reading."""
        before = self._readings()
        wait_for(
            lambda: all(now > then for now, then in zip(self._readings(), before, strict=True)),
            "a reading by each time daemon",
        )
        assert [process.poll() for process in self._processes] == [None, None]

    def _readings(self):
        return self._samples.read_text().count("PHC0"), self._output.read_text().count(" s2 ")

    def close(self):
        for process in self._processes:
            process.terminate()
            process.wait()
        print(self._output.read_text())
        adjtimex(status=0, freq=0, tick=10_000)


def starves_chronyd():
    """Read the PHC far above its limit, and return whether the driver refused chronyd a read.

    chronyd's previous read leaves the limit's window just before its next, so there can be no
    pause.
    """
    for _ in range(4 * DEVICE_LIMIT_PER_S):
        with contextlib.suppress(OSError):
            ENA.phc()
        time.sleep(0.001)  # or our own refusals would push chronyd's out of the log
    return "refused a read to chronyd" in run("dmesg").stdout


@pytest.fixture
def ena():
    """Load an emulated ena NIC, and clear the kernel's log."""
    with fakephc(nics="ena"):
        run("dmesg", "--clear")
        yield


@pytest.fixture
def time_daemons(ena, tmp_path):
    """Yield a running chronyd and phc2sys, once both have read the PHC."""
    with contextlib.closing(TimeDaemons(tmp_path)) as running:
        running.wait_for_readings()
        yield running


def test_the_daemon_alone_keeps_to_its_budget_from_the_first_read(ena, new_daemon):
    with new_daemon(config()) as daemon:
        daemon.start("ena.phc")
        wait_for(lambda: ENA.reads().asked > 2 * BUDGET_PER_S)
    assert ENA.reads().most_in_a_second <= BUDGET_PER_S


def test_no_read_fails_while_the_daemon_starts_reloads_and_is_examined(time_daemons, new_daemon):
    with new_daemon("") as daemon:
        name = f"{ENA.ptp.removeprefix('/dev/')}.phc"
        daemon.start(name)
        time_daemons.wait_for_readings()

        daemon.reload(config())
        daemon.wait_state("ena.phc", "tracking")
        with daemon.open("ena.phc") as clock:
            truth = ENA.phc()
            assert truth.admits(settled(clock, truth))

        report = json.loads(daemon.cli("doctor", "--json").stdout)
        [device] = [device for device in report["devices"] if device["driver"] == "ena"]
        assert 0 < device["reads_per_second"] <= device["budget_per_second"] == BUDGET_PER_S
        time_daemons.wait_for_readings()
        print(ENA.reads())
        assert ENA.reads().refused == 0, run("dmesg").stdout

    # The control: a reader with no budget does starve them, and this test would see it.
    wait_for(starves_chronyd, "chronyd to starve")
    assert ENA.reads().refused > 0
