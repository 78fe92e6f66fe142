"""The installed unit and udev rule, on a host that has rules of its own for PTP clocks."""

import grp
import os
import re
from pathlib import Path

import pytest

import phcsyncd
from tests.support.harness import NOBODY, ROOT, run, scrape, settled, wait_for
from tests.support.prometheus import dashboard_queries, prometheus
from tests.system.inside.chrony import following_the_phc
from tests.system.inside.nics import IONIC, MLX5, READERS, fakephc
from tests.system.inside.units import journal, set_up, show

RULES = Path("/etc/udev/rules.d")
#: mlx5's clock gets systemd 258's rule. ionic's loses its group's access again at each udev event.
HOSTS_RULES = """
ACTION=="add", ATTR{clock_name}=="mlx5_ptp", GROUP="clock", MODE="0660"
ATTR{clock_name}=="ionic_ptp", GROUP="clock", MODE="0600"
"""
RULE_OF_1_0_0 = 'SUBSYSTEM=="ptp", GROUP="phcsyncd", MODE="0640"\n'
IMAGE_GID = 19588


@pytest.fixture(scope="module")
def service():
    """Install the service as the manual says, over device nodes that 1.0.0's udev rule has set."""
    run("systemd-sysusers")
    run("groupadd", "--system", "clock")
    (RULES / "50-host.rules").write_text(HOSTS_RULES)
    (RULES / "70-phcsyncd.rules").write_text(RULE_OF_1_0_0)
    run("udevadm", "control", "--reload")
    with fakephc("counter_register=1"):
        assert Path(MLX5.ptp).group() == "phcsyncd"
        (RULES / "70-phcsyncd.rules").unlink()
        try:
            set_up()
            run("phcsyncd", "wait", "--timeout", "60")
            yield
        finally:
            run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
            print(journal())


def access(group, path):
    """Return "r", "rw" or "" for how a member of only this group can open the device node."""
    gid = group if isinstance(group, int) else grp.getgrnam(group).gr_gid
    member = {"user": NOBODY, "group": gid, "extra_groups": [], "status": None}
    opens = {"r": f": < {path}", "w": f": > {path}"}
    return "".join(
        way for way, how in opens.items() if not run("sh", "-c", how, **member).returncode
    )


def check_access():
    """Assert that phcsyncd's group can read both PHCs, and that the host's rules still apply."""
    groups = ("phcsyncd", "clock", "root", NOBODY)
    assert [access(group, MLX5.ptp) for group in groups] == ["r", "rw", "", ""]
    assert [access(group, IONIC.ptp) for group in groups] == ["r", "", "", ""]
    assert (Path(MLX5.ptp).group(), os.stat(MLX5.ptp).st_mode & 0o777) == ("clock", 0o660)


def check_answers():
    """Assert that each NIC clock gives a valid settled answer."""
    for name, read in READERS.items():
        with phcsyncd.open(name, wait=60) as clock:
            truth = read()
            assert truth.admits(settled(clock, truth))


def trigger(action):
    """Replay a udev event for every PHC."""
    run("udevadm", "trigger", f"--action={action}", "--subsystem-match=ptp", "--settle")


def test_the_hardened_unit_tracks_the_nics(service, tmp_path):
    check_answers()
    assert show("User") == "phcsyncd" and show("NRestarts") == "0"
    with phcsyncd.connect() as client:
        assert {clock["name"]: clock["source"] for clock in client.list()}["mlx5_0"] == "register"
    assert ("kernel_synchronised",) in scrape(19588)  # so adjtimex got through
    run("phcsyncd", "doctor", user="phcsyncd", group="phcsyncd", extra_groups=[])
    # Some panels are empty until there is a bound to UTC.
    with following_the_phc(), prometheus(ROOT / "prometheus", [19588], tmp_path) as query:
        for expression in dashboard_queries():
            wait_for(lambda e=expression: query(e), expression, timeout_s=120)


def test_an_upgrade_gives_the_clocks_back_to_their_group(service):
    assert access("clock", MLX5.ptp) == "rw" and access("phcsyncd", MLX5.ptp) == "r"


def test_new_nodes_get_the_acl_and_keep_it(service):
    for nic in (IONIC, MLX5):
        nic.unbind()
        nic.bind()
    run("udevadm", "settle")
    check_access()
    for action in ("change", "add"):
        trigger(action)
        check_access()
    run("systemctl", "restart", "phcsyncd")
    check_answers()


def test_the_manuals_rule_for_the_image_lets_its_gid_read(service):
    [command] = re.findall(r"(?m)^sed .*", (ROOT / "docs/containers.md").read_text())
    run("sh", "-c", command.replace("systemd/", "/usr/local/lib/udev/rules.d/"))
    run("udevadm", "control", "--reload")
    trigger("add")
    assert [access(IMAGE_GID, nic.ptp) for nic in (IONIC, MLX5)] == ["r", "r"]
    check_access()
