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
#: Both read the one system clock, so steering it mends no offset. It may do next to none.
FOLLOWER = f"""uds_address {SOCKET}
slaveOnly 1
first_step_threshold 0
max_frequency 10
pi_proportional_const 0.1
pi_integral_const 0.1
"""


def config(clock):
    return f'[utc]\nsource = "ptp4l"\naddress = "{SOCKET}"\ndomain = {DOMAIN}\nclock = "{clock}"\n'


def pmc(socket, *commands):
    return run("pmc", "-u", "-b", 0, "-d", DOMAIN, "-s", socket, *commands).stdout


def announce(clock_class=6):
    """Software stamps are in UTC, so the PTP timescale is announced as 0 s from it."""
    settings = (
        f"clockClass {clock_class} clockAccuracy 0x21 offsetScaledLogVariance 0xffff "
        "currentUtcOffset 0 leap61 0 leap59 0 currentUtcOffsetValid 1 ptpTimescale 1 "
        "timeTraceable 1 frequencyTraceable 1 timeSource 0x20"
    )
    command = f"SET GRANDMASTER_SETTINGS_NP {settings}"
    wait_for(lambda: "RESPONSE" in pmc(GRANDMASTERS_SOCKET, command), "the grandmaster")


def port_state():
    words = pmc(SOCKET, "GET PORT_DATA_SET").split()
    return words[words.index("portState") + 1] if "portState" in words else None


@contextlib.contextmanager
def wire():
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
    settings = f"uds_address {GRANDMASTERS_SOCKET}\nfree_running 1\nannounceReceiptTimeout 2\n"
    with _ptp4l("gm0", settings, GRANDMASTERS_SOCKET, "ip", "netns", "exec", "grandmaster") as gm:
        announce()
        yield gm


def follower(group=None):
    return _ptp4l("ptp0", FOLLOWER, SOCKET, group=group)
