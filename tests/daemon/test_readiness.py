"""The DaemonSet's readiness probe and the image's health check, as shipped.

These tests run the probes' commands directly. tests/system runs them under a kubelet.
"""

import json
import re

import pytest
import yaml

from tests.support.harness import ROOT

ALLOW = "PHCSYNCD_ALLOW_NO_NIC"
CONFIG = "holdover_seconds = 1\n"
[CONTAINER] = yaml.safe_load((ROOT / "config/daemonset.yaml").read_text())["spec"]["template"][
    "spec"
]["containers"]


def run_probe(daemon, command, **env):
    """Run a probe's command, and return its standard error.

    The timeout is shortened, because the test has already waited for the clocks' states.
    """
    _, *arguments = command
    arguments[arguments.index("--timeout") + 1] = "0.3"
    done = daemon.cli(*arguments, more_env=env, status=None)
    assert (done.returncode == 0) == (done.stderr == "")
    return done.stderr


def probe(daemon, allow=None):
    """Run the readiness probe. Return "" if the pod would be Ready, or else the reason."""
    env = {each["name"]: each["value"] for each in CONTAINER["env"] if "value" in each}
    env |= {ALLOW: allow} if allow else {}
    return run_probe(daemon, CONTAINER["readinessProbe"]["exec"]["command"], **env)


def health_check(daemon):
    """Run the Dockerfile's health check. Return "" if it passes, or else the reason."""
    command = re.search(r"HEALTHCHECK.* CMD (.*)", (ROOT / "Dockerfile").read_text())[1]
    return run_probe(daemon, json.loads(command))


@pytest.mark.parametrize("count", [1, 2])
def test_a_lost_nic_is_never_ready_even_after_a_restart(host, on_host, count):
    nics = [host.nic(f"eth{i}", f"0000:0{i + 3}:00.0", "igb") for i in range(count)]
    daemon = on_host(CONFIG).start("cpu", *(f"eth{i}.phc" for i in range(count)))
    assert probe(daemon) == probe(daemon, "true") == ""
    nics[0].phc.is_busy = True
    for _ in ("before a restart", "after it"):
        daemon.wait_reason("eth0.phc", "busy")
        daemon.wait_state("eth0.phc", "lost")
        assert "eth0.phc is lost" in probe(daemon) and "eth0.phc is lost" in probe(daemon, "true")
        daemon.stop()
        daemon.start("cpu")
    nics[0].phc.is_busy = False
    daemon.wait_state("eth0.phc", "tracking")
    assert probe(daemon) == ""


def test_allow_no_nic_does_not_excuse_a_nic_that_never_worked(host, on_host):
    host.nic("eth0", "0000:03:00.0", "igb", is_busy=True)
    daemon = on_host(CONFIG).start("cpu")
    daemon.wait_state("eth0.phc", "lost")
    assert "eth0.phc is lost" in probe(daemon, "true")
    assert "eth0.phc is lost" in health_check(daemon)


@pytest.mark.parametrize("has_rdma", [False, True], ids=["no device", "one with no clock"])
def test_a_node_with_no_nic_clock_is_ready_only_with_allow_no_nic(host, on_host, has_rdma):
    if has_rdma:
        folder = host.device("0000:03:00.0", "ionic")  # with firmware that takes no stamps
        host.function("ionic_0", folder, host.phc(host.device("other", "none")), page_at=0)
    daemon = on_host(CONFIG + 'exclude = ["ptp*"]').start("cpu")
    if has_rdma:
        assert daemon.wait_state("ionic_0", "lost")["absent"]
    assert ("ionic_0 is lost" if has_rdma else "no NIC clock was found") in probe(daemon)
    assert probe(daemon, "true") == health_check(daemon) == ""
    daemon.stop()
    assert "gave up" in probe(daemon, "true")
