"""A real chronyd that steers the guest's clock."""

import contextlib
import subprocess
from pathlib import Path

from tests.support.harness import run
from tests.support.time_daemons import parse_tracking
from tests.system.inside.nics import IONIC, adjtimex


@contextlib.contextmanager
def chronyd(*directives):
    """Run chronyd at its default port and directory, and undo its steering afterwards."""
    run("ip", "link", "set", "lo", "up")
    Path("/run/chrony/chronyd.pid").unlink(missing_ok=True)
    with subprocess.Popen(["chronyd", "-d", *directives]) as process:
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            adjtimex(status=0, freq=0, tick=10_000)


def following_the_phc():
    """Return a context that runs chronyd with ionic's PHC as its reference clock."""
    return chronyd(f"refclock PHC {IONIC.ptp} poll 0 dpoll -2 delay 0.00002", "makestep 0.001 1")


def chronys_bound_ns():
    """Return the error bound that `chronyc tracking` implies."""
    return parse_tracking(run("chronyc", "-c", "tracking").stdout)["bound"] * 1e9
