"""The installed units, under the systemd that is PID 1 here."""

from pathlib import Path

from tests.harness import run

assert Path("/job/command").exists(), "only in the lab's guest or container"

CONFIG = Path("/etc/phcsyncd.toml")


def set_up():
    """The steps that docs/deployment.md gives after `make install`."""
    run("systemd-sysusers")
    run("systemd-tmpfiles", "--create", "phcsyncd.conf")
    run("systemctl", "daemon-reload")


def show(name):
    return run("systemctl", "show", "phcsyncd.service", "-p", name, "--value").stdout.strip()


def journal():
    return run("journalctl", "-u", "phcsyncd.service", "-o", "cat").stdout
