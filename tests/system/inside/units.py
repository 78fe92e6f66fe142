"""The installed units, under the systemd that is PID 1 here."""

import re
from pathlib import Path

from tests.support.harness import ROOT, run

assert Path("/job/command").exists(), "only in the lab's guest or container"

CONFIG = Path("/etc/phcsyncd.toml")


def set_up():
    """Run the manual's own steps. The lab has already done the first, `make install`."""
    steps = re.search(r"(?s)```sh\nmake install\n(.*?)```", (ROOT / "docs/install.md").read_text())
    for step in steps[1].splitlines():
        if not (step.startswith("udevadm") and Path("/run/systemd/container").exists()):
            run("sh", "-c", step)


def show(name):
    """Return a property of phcsyncd.service."""
    return run("systemctl", "show", "phcsyncd.service", "-p", name, "--value").stdout.strip()


def journal():
    """Return everything that phcsyncd.service has logged."""
    return run("journalctl", "-u", "phcsyncd.service", "-o", "cat").stdout
