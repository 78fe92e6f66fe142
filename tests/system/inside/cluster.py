"""A one-node Kubernetes: etcd, the API server, the controllers, the scheduler and kubelet."""

import contextlib
import json
import secrets
import shutil
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

from tests.support.harness import ROOT, run, wait_for
from tests.system.inside import nics  # noqa: F401  It refuses to load anywhere but in the guest.

HOME = Path("/run/kube")
IPV4, IPV6 = "192.0.2.1", "2001:db8::1"
#: The node has these from its start, as a GPU node has.
TAINTS = [
    {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"},
    {"key": "amd.com/gpu", "effect": "NoExecute"},
]
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:lab"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "address": "127.0.0.1",
    "registerWithTaints": TAINTS,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "10Mi"},
    "imageGCHighThresholdPercent": 100,
    "runtimeRequestTimeout": "10m",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}
SERVERS = {
    "etcd": f"--data-dir {HOME}/etcd",
    "kube-apiserver": f"""--etcd-servers http://127.0.0.1:2379 --cert-dir {HOME}/certs
        --bind-address 127.0.0.1 --allow-privileged --token-auth-file {HOME}/tokens
        --service-cluster-ip-range 198.51.100.0/24 --service-account-issuer lab
        --service-account-key-file {HOME}/key --service-account-signing-key-file {HOME}/key""",
}
CLIENTS = {
    "kube-controller-manager": """--leader-elect=false --secure-port 0
        --controllers daemonset,serviceaccount,nodelifecycle,garbagecollector""",
    "kube-scheduler": "--leader-elect=false --secure-port 0",
}


def kubectl(*arguments, **options):
    """Run kubectl against the guest's cluster."""
    return run(HOME / "bin/kubectl", "--kubeconfig", HOME / "config", *arguments, **options)


def kubelet_metrics(name):
    """Return a page of the guest's kubelet's metrics. Its certificate is self-signed."""
    context = ssl.create_default_context(cafile="/var/lib/kubelet/pki/kubelet.crt")
    with urllib.request.urlopen(f"https://lab-guest:10250/metrics/{name}", context=context) as page:
        return page.read().decode()


def eventually(condition, what):
    """Wait for a condition, with a pause between attempts.

    Under emulation, each kubectl call takes seconds of a core that the cluster needs.
    """
    return wait_for(lambda: condition() or time.sleep(3), what, timeout_s=400)


def _configure():
    """Set up the guest's network, and write the cluster's config files and keys."""
    run("modprobe", "-a", "dummy", "overlay")
    for words in (
        "link set lo up",
        "link add lab0 up type dummy",
        f"address add {IPV4}/24 dev lab0",
        "route add default dev lab0",
    ):
        run("ip", *words.split())
    shutil.copytree(ROOT / "bin", HOME / "bin")  # /src is too slow to run them from
    token = secrets.token_hex(16)
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    access = {
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }
    # Pods use the host's network, but a node with no network config is never Ready.
    network = {"cniVersion": "0.4.0", "name": "none", "type": "loopback"}
    for path, text in {
        Path("/etc/containerd/config.toml"): CONTAINERD,
        Path("/etc/cni/net.d/99.conf"): json.dumps(network),
        Path("/etc/hosts"): "127.0.0.1 localhost lab-guest\n",  # to reach kubelet for logs
        HOME / "config": json.dumps(access),
        HOME / "kubelet.json": json.dumps(KUBELET),
        HOME / "tokens": f"{token},admin,admin,system:masters\n",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", HOME / "key")
    run("systemctl", "restart", "containerd")


@contextlib.contextmanager
def cluster():
    """Start the cluster, wait until its node is Ready, and kill its processes afterwards.

    The node has only IPv4. Yield a function that gives it other addresses in place of that one.
    """

    def start(name, flags):
        log = stack.enter_context((HOME / f"{name}.log").open("a"))
        process = subprocess.Popen([HOME / "bin" / name, *flags.split()], stdout=log, stderr=log)
        stack.callback(process.kill)
        return process

    def start_kubelet(*addresses):
        files = f"--kubeconfig {HOME}/config --config {HOME}/kubelet.json"
        return start("kubelet", f"{files} --node-ip {','.join(addresses)}")

    def readdress(*addresses):
        nonlocal kubelet
        kubelet.kill()
        kubelet.wait()
        run("ip", "address", "flush", "dev", "lab0")
        for address in addresses:
            run("ip", "address", "add", address, "dev", "lab0")
        kubelet = start_kubelet(*addresses)
        query = 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'
        eventually(
            lambda: (
                tuple(kubectl("get", "node/lab-guest", "-o", query).stdout.split()) == addresses
            ),
            "the node's new addresses",
        )

    def succeeds(*arguments):
        return lambda: kubectl(*arguments, status=None).returncode == 0

    _configure()
    with contextlib.ExitStack() as stack:
        for name, flags in SERVERS.items():
            start(name, flags)
        for image in ROOT.glob("*.tar"):
            run("ctr", "--namespace", "k8s.io", "images", "import", image)
        eventually(succeeds("get", "--raw", "/readyz"), "the API server")
        for name, flags in CLIENTS.items():
            start(name, f"--kubeconfig {HOME}/config {flags}")
        kubelet = start_kubelet(IPV4)
        eventually(succeeds("wait", "--for=condition=Ready", "node/lab-guest"), "the node")
        yield readdress
