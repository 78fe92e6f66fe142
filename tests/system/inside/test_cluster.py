"""The shipped manifests, under a real kubelet. The tests run in order, on one node."""

import json
import re
import time
import urllib.request
from pathlib import Path

import pytest

from tests.support.harness import ROOT, bracket, raw_ns, run
from tests.system.inside.cluster import (
    IPV4,
    IPV6,
    TAINTS,
    cluster,
    eventually,
    kubectl,
    kubelet_metrics,
)
from tests.system.inside.nics import IONIC, MLX5, TICK_NS

DAEMON = "--selector=app.kubernetes.io/name=phcsyncd"
READER = "phcsyncd-reader"


@pytest.fixture(scope="module", autouse=True)
def readdress():
    """Install the manual's udev rule, start the cluster, and apply the DaemonSet.

    Yield the function that changes the node's addresses.
    """
    run("rmmod", "e1000e")  # its PHC never ticks, but is a NIC's clock all the same
    [rule] = re.findall(r"(?m)^sed .*", (ROOT / "docs/containers.md").read_text())
    run("sh", "-c", rule.replace("systemd/", "/usr/local/lib/udev/rules.d/"))
    Path("/usr/local/lib/udev/rules.d/70-phcsyncd.rules").unlink()  # a node has no such group
    run("udevadm", "control", "--reload")
    with cluster() as change_addresses:
        kubectl("apply", "-f", ROOT / "config/daemonset.yaml")
        yield change_addresses
        print(kubectl("get", "events").stdout, kubectl("logs", "--tail=-1", DAEMON).stdout)


def daemon_pod():
    """Return the daemon's pod, or False unless there is exactly one and it is not being deleted."""
    pods = json.loads(kubectl("get", "pods", DAEMON, "-o", "json").stdout)["items"]
    return len(pods) == 1 and "deletionTimestamp" not in pods[0]["metadata"] and pods[0]


def number_ready():
    return int(kubectl("get", "ds/phcsyncd", "-o", "jsonpath={.status.numberReady}").stdout)


def wait_ready():
    """Wait until the daemon's pod and the DaemonSet are both Ready."""

    def is_ready():
        statuses = pod["status"].get("containerStatuses", []) if (pod := daemon_pod()) else []
        return any(status["ready"] for status in statuses) and number_ready() == 1

    eventually(is_ready, "the DaemonSet to be Ready")


def wait_not_ready(cause):
    """Wait until the probe fails with this cause, and not just because the pod is slow or new."""

    def is_refused():
        if not (pod := daemon_pod()):
            return False
        about = f"--field-selector=involvedObject.uid={pod['metadata']['uid']},reason=Unhealthy"
        return cause in kubectl("get", "events", about).stdout and number_ready() == 0

    eventually(is_refused, f"the probe to say {cause!r}")


def test_a_node_with_no_nic_is_ready_only_with_allow_no_nic():
    wait_not_ready("no NIC clock was found")
    [command] = re.findall(r"(?m)^kubectl (set env .*)", (ROOT / "docs/containers.md").read_text())
    kubectl(*command.split())
    wait_ready()


def test_the_daemonset_runs_on_a_gpu_node_but_not_on_a_control_plane():
    def number_wanted():
        query = "jsonpath={.status.desiredNumberScheduled}"
        return int(kubectl("get", "ds/phcsyncd", "-o", query).stdout)

    taints = json.loads(kubectl("get", "node/lab-guest", "-o", "json").stdout)["spec"]["taints"]
    assert all(taint in taints for taint in TAINTS) and number_wanted() == 1
    taint = "node-role.kubernetes.io/control-plane:NoSchedule"
    kubectl("taint", "node", "lab-guest", taint)
    try:
        kubectl("delete", "pod", DAEMON)  # the taint affects only new pods
        eventually(lambda: number_wanted() == 0, "the DaemonSet to leave the node out")
        assert not daemon_pod()
    finally:
        kubectl("taint", "node", "lab-guest", f"{taint}-")
    wait_ready()


def check_metrics(*addresses):
    """Check that the pod passes its liveness probe, and serves only on the first address."""

    def has_passed():
        labels = pod["metadata"]["uid"], 'probe_type="Liveness"', 'result="successful"'
        lines = kubelet_metrics("probes").splitlines()
        return any(all(label in line for label in labels) for line in lines)

    pod = eventually(daemon_pod, "the daemon's pod")
    assert tuple(each["ip"] for each in pod["status"]["podIPs"]) == addresses
    eventually(has_passed, "the liveness probe to pass")
    host = f"[{addresses[0]}]" if ":" in addresses[0] else addresses[0]
    place = f"{host}:{pod['metadata']['annotations']['prometheus.io/port']}"
    assert run("ss", "--no-header", "-ltn", "sport = :19588").stdout.split()[3::5] == [place]
    with urllib.request.urlopen(f"http://{place}/metrics", timeout=60) as page:
        assert b"phcsyncd_clock_state" in page.read()


def test_metrics_and_the_liveness_probe_work_on_an_ipv4_only_node():
    check_metrics(IPV4)


def test_the_pod_is_not_ready_while_a_nic_is_lost_even_after_it_is_replaced():
    run("modprobe", "fakephc", "nics=ionic,mlx5", "drift_ppb=25000", "counter_register=1")
    run("udevadm", "settle")
    run("phcsyncd", "wait", "--clock", "ionic_0", "--clock", "mlx5_0", "--timeout", "200")
    wait_ready()
    IONIC.set("busy", 1)
    wait_not_ready("ionic_0 is lost")
    kubectl("delete", "pod", DAEMON)
    wait_not_ready("ionic_0 is lost")
    run("phcsyncd", "wait", "--clock", "mlx5_0", "--timeout", "200")  # this NIC still works
    assert number_ready() == 0
    IONIC.set("busy", 0)
    wait_ready()


def answers():
    """Return the stamp, time and bound of each answer in the reader pod's log."""
    log = kubectl("logs", READER, status=None).stdout
    return [tuple(map(int, row)) for row in re.findall(r"(?m)^(\d+) (\d+) (\d+) [A-Z]+$", log)]


def test_the_reader_pod_is_right_across_a_restart_of_the_daemons_pod():
    before = bracket(raw_ns)
    # The lab has no network but the host's. The reader uses none.
    manifest = (ROOT / "config/reader-pod.yaml").read_text()
    kubectl("apply", "-f", "-", input=manifest.replace("\nspec:", "\nspec:\n  hostNetwork: true"))
    eventually(lambda: len(answers()) >= 10, "the reader's first answers")
    old = daemon_pod()["metadata"]["uid"]
    kubectl("delete", "pod", DAEMON)
    deleted_ns = time.time_ns()
    wait_ready()
    assert daemon_pod()["metadata"]["uid"] != old
    eventually(lambda: sum(row[1] > deleted_ns for row in answers()) >= 10, "later answers")

    # Nothing steers this guest's clock, so it keeps one offset from the raw one.
    origin_ns, origin, nanohertz, mask = map(int, (MLX5.folder / "oscillator").read_text().split())
    ends, found = (before, bracket(raw_ns)), answers()
    least_ns = min(end.earliest_ns - end.stamp for end in ends)
    most_ns = max(end.latest_ns - end.stamp for end in ends)
    for stamp, time_ns, bound_ns in found:
        at_raw_ns = origin_ns + ((stamp - origin) & mask) * 10**18 // nanohertz
        assert least_ns - bound_ns <= time_ns - at_raw_ns <= most_ns + TICK_NS + bound_ns
    assert "stamp 0 " not in kubectl("logs", READER).stdout
    restarts = "jsonpath={.status.containerStatuses[0].restartCount}"
    assert kubectl("get", "pod", READER, "-o", restarts).stdout == "0"
    print(
        kubectl("logs", READER).stdout,
        f"{len(found)} answers, by a truth of {most_ns - least_ns} ns",
    )


@pytest.mark.parametrize("addresses", [(IPV4, IPV6), (IPV6, IPV4), (IPV6,)], ids=",".join)
def test_metrics_and_both_probes_work_on_dual_stack_and_ipv6_only_nodes(readdress, addresses):
    kubectl("delete", "--ignore-not-found", "--grace-period=1", "pod", READER)
    readdress(*addresses)
    kubectl("delete", "pod", DAEMON)
    wait_ready()
    check_metrics(*addresses)
