"""A real ptp4l that follows another over veth pairs, with software stamps."""

import contextlib
import select
import subprocess
import threading
from pathlib import Path
from socket import AF_PACKET, SOCK_RAW, socket

from tests.support.harness import run, wait_for
from tests.system.inside.drivers import PTP_ETHERTYPE
from tests.system.inside.nics import adjtimex

SOCKET, GRANDMASTERS_SOCKET = "/run/ptp4l", "/run/ptp4l-grandmaster"
GRANDMASTER = "020000.fffe.000001"
DOMAIN, UTC_OFFSET_S = 7, 37
#: The types of the messages that carry the grandmaster's times.
FOLLOW_UP, DELAY_RESP = 8, 9
COMMON = f"""[global]
time_stamping software
network_transport L2
domainNumber {DOMAIN}
logSyncInterval -2
logMinDelayReqInterval -2
logAnnounceInterval 0
announceReceiptTimeout 6
tx_timestamp_timeout 1000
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


def config(clock=None):
    """Return a [utc] table that names the follower, and perhaps the clock that it steers."""
    table = f'[utc]\nsource = "ptp4l"\naddress = "{SOCKET}"\ndomain = {DOMAIN}\n'
    return f'{table}clock = "{clock}"\n' if clock else table


def pmc(path, *commands):
    """Send management commands to a ptp4l, and return its replies."""
    return run("pmc", "-u", "-b", 0, "-d", DOMAIN, "-s", path, *commands).stdout


def announce(clock_class=6):
    """Make the grandmaster announce a clock class, and its time as TAI."""
    settings = (
        f"clockClass {clock_class} clockAccuracy 0x21 offsetScaledLogVariance 0xffff "
        f"currentUtcOffset {UTC_OFFSET_S} leap61 0 leap59 0 currentUtcOffsetValid 1 ptpTimescale 1 "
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
    """Connect the follower to the grandmaster's namespace, through two veth pairs and a relay.

    Afterwards remove them, and undo any steering.
    """
    run("ip", "netns", "add", "grandmaster")
    peer = ["name", "gm0", "address", "02:00:00:00:00:01", "netns", "grandmaster"]
    run("ip", "link", "add", "relay0", "type", "veth", "peer", *peer)
    run("ip", "link", "add", "relay1", "type", "veth", "peer", "name", "ptp0")
    for name in ("relay0", "relay1", "ptp0"):
        run("ip", "link", "set", name, "up")
    run("ip", "-n", "grandmaster", "link", "set", "gm0", "up")
    is_done = threading.Event()
    relay = threading.Thread(target=_relay_as_tai, args=[is_done])
    relay.start()
    try:
        yield
    finally:
        is_done.set()
        relay.join()
        for name in ("relay0", "relay1"):
            run("ip", "link", "delete", name)
        run("ip", "netns", "delete", "grandmaster")
        adjtimex(status=0, freq=0, tick=10_000)


def _relay_as_tai(is_done):
    """Pass PTP frames both ways, and add the UTC offset to the grandmaster's times.

    Its software stamps are in UTC, and ptp4l sends them as they are, whatever it announces.
    """
    with socket(AF_PACKET, SOCK_RAW) as master, socket(AF_PACKET, SOCK_RAW) as follower:
        master.bind(("relay0", PTP_ETHERTYPE))
        follower.bind(("relay1", PTP_ETHERTYPE))
        while not is_done.is_set():
            for link in select.select([master, follower], [], [], 0.1)[0]:
                frame = bytearray(link.recv(1500))
                if frame[14] & 0xF in (FOLLOW_UP, DELAY_RESP):
                    frame[48:54] = (int.from_bytes(frame[48:54]) + UTC_OFFSET_S).to_bytes(6)
                (follower if link is master else master).send(frame)


@contextlib.contextmanager
def _ptp4l(interface, settings, path, *prefix, group=None):
    """Run ptp4l on an interface, and yield its process once it replies."""
    config = Path(f"/run/ptp4l-{interface}.conf")
    config.write_text(COMMON + settings)
    command = [*prefix, "ptp4l", "-q", "-f", config, "-i", interface]
    with subprocess.Popen(command, group=group) as process:
        try:
            wait_for(lambda: "RESPONSE" in pmc(path, "GET DOMAIN"), "ptp4l")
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
