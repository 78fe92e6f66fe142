"""The bound to UTC from a real chronyd that steers the clock by NTP servers.

The servers give the time of ionic's PHC, which stands for UTC. So a stamp of that PHC is its own
true time. The config has no source, so `auto` must find chronyd.
"""

import contextlib
import time
from statistics import median

import pytest

from tests.support.harness import clock_config, run, wait_for
from tests.support.ntp import NtpServer
from tests.system.inside.chrony import chronyd, chronys_bound_ns
from tests.system.inside.nics import IONIC, fakephc

PHC = "ionic_0.phc"
CONFIG = clock_config("ionic_0", "ionic_0") + "[utc]\n"


@pytest.fixture(scope="module")
def read_utc_ns():
    """Load an emulated NIC, and yield a function that reads its PHC."""
    run("ip", "link", "set", "lo", "up")
    with fakephc(nics="ionic"), open(IONIC.ptp, "rb") as device:
        IONIC.phc_ctl("set")
        yield lambda: time.clock_gettime_ns(~device.fileno() << 3 | 3)


@contextlib.contextmanager
def following(read_utc_ns, errors_ns):
    """Run chronyd with a server for each pair of an offset and a stated dispersion."""
    with contextlib.ExitStack() as stack:
        lines = []
        for number, error_ns in enumerate(errors_ns, 1):
            server = stack.enter_context(NtpServer(f"127.0.1.{number}", 0, read_utc_ns, *error_ns))
            lines.append(f"server {server.host} port {server.port} minpoll 0 maxpoll 0")
        yield stack.enter_context(chronyd(*lines, "makestep 0.01 3"))


def watch(daemon, read_utc_ns, seconds):
    """Return (error, our bound, chrony's own bound) for fresh stamps, and assert that ours hold."""
    figures, end_s = [], time.monotonic() + seconds
    with daemon.open(PHC) as clock:
        while time.monotonic() < end_s:
            [answer] = clock.convert_many([utc_ns := read_utc_ns()], to="utc")
            if answer.status.has_time:
                figures.append((abs(answer.time_ns - utc_ns), answer.bound_ns, chronys_bound_ns()))
            time.sleep(0.05)
    worst = max(error_ns / bound_ns for error_ns, bound_ns, _ in figures)
    print(len(figures), "answers; medians", [median(each) for each in zip(*figures, strict=True)])
    print(f"the worst error is {worst:.3f} of its bound")
    assert worst <= 1
    return figures


def wait_until_steady(daemon):
    """Wait until no step or slew from chronyd's start counts towards the bound any more."""
    wait_for(lambda: (t := daemon.utc()["terms"]) and not t["unseen_ns"], timeout_s=180)


def test_the_bound_holds_with_four_honest_servers_that_disagree(read_utc_ns, new_daemon):
    daemon = new_daemon(CONFIG).start(PHC)
    with following(read_utc_ns, [(3_600_000, 4_000_000), *[(10_800_000, 11_000_000)] * 3]):
        watch(daemon, read_utc_ns, 20)
        wait_until_steady(daemon)
        figures = watch(daemon, read_utc_ns, 15)
    # chrony's own figure must have been exceeded, or the case was not tested.
    assert sum(error_ns > own_ns for error_ns, _, own_ns in figures) > len(figures) / 2
    assert daemon.wait_utc("unknown")["source"] == "chrony"


def test_with_one_good_server_the_bound_is_little_more_than_chronys_own(read_utc_ns, new_daemon):
    daemon = new_daemon(CONFIG).start(PHC)
    with following(read_utc_ns, [(0, 0)]):
        watch(daemon, read_utc_ns, 20)
        wait_until_steady(daemon)
        figures = watch(daemon, read_utc_ns, 15)
    ratio = median(bound_ns / own_ns for _, bound_ns, own_ns in figures)
    print(f"our bound is {ratio:.2f} times chrony's own")
    assert ratio <= 1.5
