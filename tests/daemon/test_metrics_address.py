"""The address of the metrics, on hosts with IPv4, IPv6 or both.

Each daemon has network and mount namespaces of its own. tests/system runs the DaemonSet under a
real kubelet.
"""

import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.harness import COMMAND, ROOT, cli, need, needs_root, run, wait_for

IPV4, IPV6, LINK_LOCAL = "192.0.2.1", "2001:db8::1", "fe80::1%nic-0"
LOOPBACK = {"127.0.0.1", "::1"}
#: Prints those of its arguments at which the metrics are served.
SCRAPER = """
import contextlib, socket, sys
for host in sys.argv[1:]:
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, 19588)) as s:
        s.sendall(b"GET /metrics HTTP/1.0\\r\\n\\r\\n")
        assert b"phcsyncd_build_info" in s.makefile("rb").read()
        print(host)
"""


@pytest.fixture
def served_at(new_daemon):
    """Return a function that runs a daemon on a new host, and returns where it serves metrics."""
    need("unshare", "nsenter", "ip")

    def serve(arguments, *addresses):
        daemon = new_daemon()
        (hosts := daemon.folder / "hosts").write_text("".join(f"{a} node\n" for a in addresses))
        steps = [f"mount --bind {hosts} /etc/hosts", "ip link set lo name nic-0 up"]
        for address in addresses:
            flag = "nodad" if ":" in address else ""
            steps += [f"ip address add {address.split('%')[0]} dev nic-0 {flag}"]
        host = ["unshare", "--net", "--mount", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]
        with daemon.log_path.open("w") as log:
            command = [*host, *COMMAND, *arguments, "--config", daemon.config]
            daemon.process = subprocess.Popen(command, env=daemon.env, stderr=log)
        wait_for(lambda: "metrics are on" in daemon.log or daemon.process.poll() is not None)
        assert daemon.process.poll() is None, daemon.log
        inside = "nsenter", "--net", "--target", daemon.process.pid
        return set(
            run(*inside, sys.executable, "-c", SCRAPER, *addresses, *LOOPBACK).stdout.split()
        )

    return serve


@needs_root
@pytest.mark.parametrize("addresses", [(IPV4,), (IPV6,), (IPV6, IPV4)], ids=",".join)
def test_the_daemonset_serves_on_the_pods_address_alone(served_at, addresses):
    manifest = yaml.safe_load((ROOT / "config/daemonset.yaml").read_text())
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    [name] = [each["name"] for each in container["env"] if "status.podIP" in str(each)]
    arguments = [word.replace(f"$({name})", addresses[0]) for word in container["args"]]
    assert served_at(arguments, *addresses) == {addresses[0]}


@needs_root
def test_the_images_command_serves_on_loopback_alone(served_at):
    command = json.loads(re.search(r"(?m)^CMD (.*)", (ROOT / "Dockerfile").read_text())[1])
    assert served_at(command, IPV4, IPV6) == {"127.0.0.1"}


@needs_root
@pytest.mark.parametrize(
    ("host", "addresses", "expected"),
    [
        ("", (IPV4, IPV6), {IPV4, IPV6, *LOOPBACK}),
        ("[::]", (IPV4, IPV6), {IPV4, IPV6, *LOOPBACK}),
        ("0.0.0.0", (IPV4, IPV6), {IPV4, "127.0.0.1"}),
        ("node", (IPV6,), {IPV6}),
        ("node", (IPV6, IPV4), {IPV4}),
        (f"[{LINK_LOCAL}]", (LINK_LOCAL,), {LINK_LOCAL}),
    ],
)
def test_each_form_of_host_is_served(served_at, host, addresses, expected):
    assert served_at(["run", "--metrics", f"{host}:19588"], *addresses) == expected


@pytest.mark.parametrize("text", [f"{IPV6}:19588", "[]:19588", "[$(POD_IP)]:19588", f"[{IPV6}]"])
def test_a_malformed_address_is_refused_with_an_example_in_brackets(text):
    assert '"[::1]:19588"' in cli("run", "--metrics", text, status=2).stderr
