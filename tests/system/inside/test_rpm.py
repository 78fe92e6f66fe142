"""Installing, upgrading and removing the RPM packages under systemd.

The tree is Debian 12's, whose systemd is 252 as RHEL 9's is. tests/data/el9.spec stands in for
RHEL's own packages. Each test begins and ends with phcsyncd not installed, and with Python 3.11.
"""

import re
import shutil
from pathlib import Path

import pytest

import phcsyncd
from tests.support import hcas
from tests.support.harness import ROOT, run, simulated
from tests.system.inside.installed import (
    OWN_CONFIG,
    STATE,
    check_every_part,
    check_history,
    installed_paths,
    python_reader,
    readers,
    running_version,
)
from tests.system.inside.units import CONFIG, journal, set_up, show

THIS, NEXT = (list((ROOT / folder).glob("*.rpm")) for folder in ("dist", "next"))
NAMES = "phcsyncd", "libphcsync1"
HOME = Path("/usr/lib64/phcsyncd")


def stand_in(name):
    return ROOT / f"el9/noarch/{name}-9-1.noarch.rpm"


def rpm(*arguments, status=0):
    """Run rpm, and return its messages but for the one that announces the new user."""
    done = run("rpm", "--force-debian", *arguments, status=status)
    print(done.stdout, done.stderr)
    return re.sub(r"(?m)^Creating (group|user) .*\n", "", done.stderr)


def install(packages=THIS, *options):
    assert rpm("--upgrade", *options, *packages) == ""


def start():
    """Start the service as the manual says to."""
    manual = (ROOT / "docs/install.md").read_text()
    run(*re.search(r"(?m)^dnf install \./.*\n(.*)", manual)[1].split())


def daemons_python():
    return Path(f"/proc/{show('MainPID')}/cmdline").read_text().split("\0")[0]


@pytest.fixture(scope="module", autouse=True)
def el9():
    run("ln", "-sf", "bash", "/bin/sh")
    install([stand_in("el9"), stand_in("python3.11")])


@pytest.fixture(autouse=True)
def removed():
    """Check that a removal leaves nothing in /usr, and no unit enabled or running."""
    assert installed_paths() == []
    yield
    assert rpm("--erase", *NAMES) == ""
    rpm("--erase", "python3.12", status=None)
    shutil.rmtree("/usr/local/lib/phcsyncd", ignore_errors=True)
    assert installed_paths() == [str(CONFIG), "/run/phcsyncd", str(STATE)]
    assert run("systemctl", "is-active", "phcsyncd", "phcsyncd.socket", status=None).returncode
    assert "Traceback" not in journal(), journal()
    run("rm", "-r", *installed_paths())


@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_first_install_has_every_part(version, tmp_path):
    assert not shutil.which("cc")
    install([*THIS, stand_in("python3.12")] if version == "3.12" else THIS)
    assert (show("ActiveState"), show("UnitFileState")) == ("inactive", "disabled")  # by preset
    start()
    assert daemons_python() == f"/usr/bin/python{version}"
    check_every_part(tmp_path)
    assert "try: /usr/bin/phcsyncd now" in journal()
    assert list(HOME.glob(f"vendor/click/__pycache__/core.cpython-{version.replace('.', '')}.pyc"))
    assert rpm("--verify", *NAMES) == ""


def test_either_python_will_do_and_the_daemon_outlasts_the_removal_of_its_own():
    install()
    start()
    assert "(python3.12 or python3.11) is needed" in rpm("--erase", "python3.11", status=1)
    install([stand_in("python3.12")])
    assert rpm("--erase", "--test", "python3.11") == ""
    CONFIG.write_text(OWN_CONFIG)
    run("systemctl", "restart", "phcsyncd")
    assert daemons_python() == "/usr/bin/python3.12"
    run("phcsyncd", "wait", "--clock", "sim")
    with readers(python_reader("/usr/bin/python3.11"), python_reader("/usr/bin/python3.12")) as ask:
        answer = ask(truth := simulated())
    assert rpm("--erase", "python3.12") == ""
    assert daemons_python() == "/usr/bin/python3.11"
    assert not Path("/usr/lib64/python3.12").exists()
    check_history(truth, answer)


def test_with_pyverbs_only_for_another_python_mlx5_is_served_and_mlx4_says_why_not(
    new_daemon, tmp_path
):
    """The tree's pyverbs is for 3.11, so to 3.12 it is as RHEL's is."""
    install([*THIS, stand_in("python3.12")])
    start()
    with hcas.running(ROOT, tmp_path / "hca") as rig:
        daemon = new_daemon("", env=rig, command=["/usr/bin/phcsyncd"]).start("mlx5_0")
        reason = daemon.wait_state("mlx4_0", "lost")["reason"]
        assert "Python 3.12" in reason and "RHEL 9's is only for 3.9" in reason
        daemon.stop()


def test_an_upgrade_and_a_removal_keep_the_config_the_history_and_open_readers():
    install()
    CONFIG.write_text(OWN_CONFIG)
    start()
    run("phcsyncd", "wait", "--clock", "sim")
    with readers([ROOT / "inline_reader"], [ROOT / "linked_reader"], python_reader()) as ask:
        answer = ask(truth := simulated())
        install(NEXT)
        assert (running_version(), CONFIG.read_text()) == ("9.0.0", OWN_CONFIG)
        assert show("UnitFileState") == "enabled"
        assert ask(truth) == answer and ask(simulated()).epoch == answer.epoch
    check_history(truth, answer)

    assert list(HOME.glob("modules/phcsyncd/later/__pycache__/*"))
    install(THIS, "--oldpackage")
    assert running_version() == phcsyncd.__version__
    assert not (HOME / "modules/phcsyncd/later").exists()

    assert rpm("--erase", *NAMES) == ""
    assert (show("ActiveState"), CONFIG.read_text()) == ("inactive", OWN_CONFIG)
    install()
    check_history(truth, answer)
    assert CONFIG.read_text() == OWN_CONFIG


def test_an_upgrade_spares_a_daemon_whose_config_is_bad_and_starts_none_that_was_stopped():
    install()
    start()
    pid = show("MainPID")
    CONFIG.write_text("holdover_secnds = 3\n")
    output = rpm("--upgrade", *NEXT)
    assert "holdover_secnds" in output and (show("MainPID"), show("ActiveState")) == (pid, "active")
    CONFIG.write_text(OWN_CONFIG)
    run(*re.search("then: (.*)", output)[1].split())
    assert running_version() == "9.0.0"

    run("systemctl", "disable", "--now", "phcsyncd.socket", "phcsyncd.service")
    install(THIS, "--oldpackage")
    assert (show("ActiveState"), show("UnitFileState")) == ("inactive", "disabled")


def test_the_packages_take_over_from_make_install():
    run("cp", "-a", ROOT / "root/etc", ROOT / "root/usr", "/")
    CONFIG.write_text(OWN_CONFIG)
    set_up()
    run("phcsyncd", "wait")
    with readers([ROOT / "inline_reader"]) as ask:
        answer = ask(truth := simulated())
        install()
        assert (daemons_python(), show("UnitFileState")) == ("/usr/bin/python3.11", "enabled")
        assert (shutil.which("phcsyncd"), CONFIG.read_text()) == ("/usr/bin/phcsyncd", OWN_CONFIG)
        assert ask(truth) == answer and ask(simulated()).epoch == answer.epoch
    check_history(truth, answer)
