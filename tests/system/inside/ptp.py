"""A real ptp4l that follows another over a veth pair, with software stamps."""

import contextlib
import subprocess
from pathlib import Path

from tests.support.harness import run, wait_for
from tests.system.inside.nics import adjtimex

SOCKET, GRANDMASTERS_SOCKET = "/run/ptp4l", "/run/ptp4l-grandmaster"
GRANDMASTER = "020000.fffe.000001"
DOMAIN = 7
COMMON = f"""[global]
time_stamping software
network_transport L2
domainNumber {DOMAIN}
logSyncInterval -2
logMinDelayReqInterval -2
logAnnounceInterval 0
announceReceiptTimeout 6
tx_timestamp_timeout 1000
utc_offset 0
"""
#: Both ptp4l processes read the same system clock, so steering it cannot correct their offset.
#: The follower is therefore allowed almost no steering.
FOLLOWER = f"""uds_address {SOCKET}
slaveOnly 1
first_step_threshold 0
max_frequency 10
pi_proportional_const 0.1
pi_integral_const 0.1
"""


def config(clock):
    """Return a [utc] table that names the follower, and the clock that it steers."""
    return f'[utc]\nsource = "ptp4l"\naddress = "{SOCKET}"\ndomain = {DOMAIN}\nclock = "{clock}"\n'


def pmc(socket, *commands):
    """Send management commands to a ptp4l, and return its replies."""
    return run("pmc", "-u", "-b", 0, "-d", DOMAIN, "-s", socket, *commands).stdout


def announce(clock_class=6):
    """Make the grandmaster announce a clock class.

    Software stamps are in UTC, so the PTP timescale is announced with a UTC offset of 0 s.
    """
    settings = (
        f"clockClass {clock_class} clockAccuracy 0x21 offsetScaledLogVariance 0xffff "
        "currentUtcOffset 0 leap61 0 leap59 0 currentUtcOffsetValid 1 ptpTimescale 1 "
        "timeTraceable 1 frequencyTraceable 1 timeSource 0x20"
    )
    command = f"SET GRANDMASTER_SETTINGS_NP {settings}"
    wait_for(lambda: "RESPONSE" in pmc(GRANDMASTERS_SOCKET, command), "the grandmaster")


def port_state():
    """Return the follower's port state, or None if it does not reply."""
    words = pmc(SOCKET, "GET PORT_DATA_SET").split()
    return words[words.index("portState") + 1] if "portState" in words else None


@contextlib.contextmanager
def wire():
    """Make a veth pair to the grandmaster's namespace.

    Afterwards remove it, and undo any steering.
    """
    run("ip", "netns", "add", "grandmaster")
    peer = ["name", "gm0", "address", "02:00:00:00:00:01", "netns", "grandmaster"]
    run("ip", "link", "add", "ptp0", "type", "veth", "peer", *peer)
    run("ip", "link", "set", "ptp0", "up")
    run("ip", "-n", "grandmaster", "link", "set", "gm0", "up")
    try:
        yield
    finally:
        run("ip", "link", "delete", "ptp0")
        run("ip", "netns", "delete", "grandmaster")
        adjtimex(status=0, freq=0, tick=10_000)


@contextlib.contextmanager
def _ptp4l(interface, settings, socket, *prefix, group=None):
    """Run ptp4l on an interface, and yield its process once it replies."""
    config = Path(f"/run/ptp4l-{interface}.conf")
    config.write_text(COMMON + settings)
    command = [*prefix, "ptp4l", "-q", "-f", config, "-i", interface]
    with subprocess.Popen(command, group=group) as process:
        try:
            wait_for(lambda: "RESPONSE" in pmc(socket, "GET DOMAIN"), "ptp4l")
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def grandmaster():
    """Run the grandmaster, in its own network namespace."""
    settings = f"uds_address {GRANDMASTERS_SOCKET}\nfree_running 1\nannounceReceiptTimeout 2\n"
    with _ptp4l("gm0", settings, GRANDMASTERS_SOCKET, "ip", "netns", "exec", "grandmaster") as gm:
        announce()
        yield gm


def follower(group=None):
    """Return a context that runs the follower, optionally in another group."""
    return _ptp4l("ptp0", FOLLOWER, SOCKET, group=group)
