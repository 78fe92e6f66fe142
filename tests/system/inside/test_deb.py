"""Installing, upgrading and removing the Debian package under systemd.

Each test begins and ends with the package not installed.
"""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import phcsyncd
from tests.support import hcas
from tests.support.harness import ROOT, clock_config, run, settled, simulated
from tests.system.inside.installed import (
    OWN_CONFIG,
    check_every_part,
    check_history,
    installed_paths,
    python_reader,
    readers,
    running_version,
)
from tests.system.inside.units import CONFIG, journal, set_up, show

[PACKAGE] = (ROOT / "dist").glob(f"*+deb{platform.freedesktop_os_release()['VERSION_ID']}_*.deb")


def install(package=PACKAGE):
    """Install the package with no terminal, so that a prompt fails, and check that it starts."""
    done = run("dpkg", "--install", package, stdin=subprocess.DEVNULL)
    print(done.stdout, done.stderr)
    assert [line for line in done.stderr.splitlines() if not line.startswith("Creat")] == []
    assert show("ActiveState") == "active" and show("UnitFileState") == "enabled"


@pytest.fixture
def purged():
    """Check that the package is absent before the test, and that a purge leaves nothing."""
    assert installed_paths() == []
    yield
    done = run("dpkg", "--purge", "phcsyncd")
    shutil.rmtree("/usr/local/lib/phcsyncd", ignore_errors=True)
    assert (done.stderr, installed_paths(), show("ActiveState")) == ("", [], "inactive")
    assert "Traceback" not in journal(), journal()


def test_lintian_finds_no_error_but_the_missing_licence():
    output = run("lintian", "--allow-root", "--show-overrides", PACKAGE, status=None).stdout
    print(output)
    assert re.findall(r"(?m)^[EO]: .*", output) == ["E: phcsyncd: no-copyright-file"]


def test_a_first_install_starts_the_service_and_has_every_part(purged, new_daemon, tmp_path):
    assert not shutil.which("cc")
    install()
    check_every_part(tmp_path)
    with hcas.running(ROOT, tmp_path / "hca") as rig:  # it sees the distribution's pyverbs
        config = clock_config("hca", "mlx4_0", source="verbs")
        new_daemon(config, env=rig, command=["/usr/bin/phcsyncd"]).start("hca").stop()


def test_an_upgrade_keeps_the_config_the_history_and_open_readers(purged, tmp_path):
    run("dpkg-deb", "--raw-extract", PACKAGE, tmp_path / "next")
    for path in ("DEBIAN/control", "usr/lib/python3/dist-packages/phcsyncd/__init__.py"):
        run("sed", "-i", f"s/{phcsyncd.__version__}/9.0.0/", tmp_path / "next" / path)
    run("dpkg-deb", "-Znone", "--build", tmp_path / "next", tmp_path / "next.deb")
    install()
    CONFIG.write_text(OWN_CONFIG)
    run("systemctl", "reload", "phcsyncd")
    run("phcsyncd", "wait", "--clock", "sim")
    with readers([ROOT / "inline_reader"], [ROOT / "linked_reader"], python_reader()) as ask:
        answer = ask(truth := simulated())
        install(tmp_path / "next.deb")
        assert (running_version(), CONFIG.read_text()) == ("9.0.0", OWN_CONFIG)
        assert ask(truth) == answer and ask(simulated()).epoch == answer.epoch
    check_history(truth, answer)

    run("dpkg", "--remove", "phcsyncd")
    assert (show("ActiveState"), CONFIG.read_text()) == ("inactive", OWN_CONFIG)
    install()
    check_history(truth, answer)


def test_a_bad_config_stops_an_upgrade_and_not_the_daemon_and_a_mask_is_kept(purged):
    install()
    pid = show("MainPID")
    CONFIG.write_text("holdover_secnds = 3\n")
    output = run("dpkg", "--install", PACKAGE, status=1).stderr
    assert "holdover_secnds" in output and (show("MainPID"), show("ActiveState")) == (pid, "active")
    CONFIG.write_text(OWN_CONFIG)
    run(*re.search("then: (.*)", output)[1].split())
    run("phcsyncd", "wait", "--clock", "sim")

    run("systemctl", "mask", "--now", "phcsyncd.socket", "phcsyncd.service")
    assert "overrides" not in run("dpkg", "--install", PACKAGE).stderr
    assert show("ActiveState") == "inactive"
    run("systemctl", "unmask", "phcsyncd.socket", "phcsyncd.service")


def test_the_package_takes_over_from_make_install(purged):
    run("cp", "-a", ROOT / "root/etc", ROOT / "root/usr", "/")
    CONFIG.write_text(OWN_CONFIG)
    set_up()
    run("phcsyncd", "wait")
    old_python = "/usr/local/lib/phcsyncd/bin/python"
    with readers([ROOT / "inline_reader"], python_reader(old_python)) as ask:
        answer = ask(truth := simulated())
        install()
        assert "/usr/bin/phcsyncd" in Path(f"/proc/{show('MainPID')}/cmdline").read_text()
        assert (shutil.which("phcsyncd"), CONFIG.read_text()) == ("/usr/bin/phcsyncd", OWN_CONFIG)
        assert [path for path in installed_paths() if "/local/" in path] == [
            "/usr/local/lib/phcsyncd"
        ]
        assert ask(truth) == answer and ask(simulated()).epoch == answer.epoch
    shutil.rmtree("/usr/local/lib/phcsyncd")
    run("systemctl", "restart", "phcsyncd")
    with phcsyncd.open("sim") as clock:
        assert settled(clock, truth) == answer
    check_history(truth, answer)
    assert os.path.exists("/etc/systemd/system/multi-user.target.wants/phcsyncd.service")
