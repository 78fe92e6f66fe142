"""A real ptp4l on IGB_B that follows a grandmaster on IGB_A, with hardware stamps.

The grandmaster's clock stands for TAI, so the kernel's readings of it give the true UTC.
"""

from pathlib import Path

from tests.support.harness import run, wait_for
from tests.system.inside.drivers import IGB_A

#: TAI minus UTC, as the grandmaster announces it.
UTC_OFFSET_S = 37
#: The types of PTP message that are stamped.
SYNC, DELAY_REQ, PDELAY_REQ, PDELAY_RESP = range(4)
PTP4L = "[global]\nnetwork_transport L2\ntx_timestamp_timeout 200\nlogAnnounceInterval 0\n"
GRANDMASTERS_SOCKET = "/run/grandmaster"


def start_unit(name, *command):
    run("systemd-run", "--collect", "--unit", name, *command)


def start_grandmaster(phc, settings="", transport=0):
    """Start a ptp4l on IGB_A that announces this clock as TAI from a primary reference."""
    config = Path("/run/grandmaster.conf")
    sockets = f"uds_address {GRANDMASTERS_SOCKET}\nuds_ro_address {GRANDMASTERS_SOCKET}-ro\n"
    port = f"[{IGB_A.name}]\nphc_index {phc.index}\n"
    config.write_text(f"{PTP4L}{settings}serverOnly 1\n{sockets}{port}")
    start_unit("grandmaster", "ptp4l", "-f", config)
    command = (
        "SET GRANDMASTER_SETTINGS_NP clockClass 6 clockAccuracy 0x21 offsetScaledLogVariance 0xffff"
        f" currentUtcOffset {UTC_OFFSET_S} leap61 0 leap59 0 currentUtcOffsetValid 1 ptpTimescale 1"
        " timeTraceable 1 frequencyTraceable 1 timeSource 0x20"
    )
    pmc = "pmc", "-u", "-b", 0, "-t", transport, "-s", GRANDMASTERS_SOCKET, command
    wait_for(lambda: "RESPONSE" in run(*pmc, status=None).stdout, "the grandmaster")


def configure_follower(phc, settings):
    """Write the config of Debian's ptp4l@.service, to steer this clock with these settings."""
    cable = "ingressLatency -500\negressLatency -500\n"  # The emulated one takes no time at all.
    config = f"{PTP4L}{settings}clientOnly 1\n{cable}phc_index {phc.index}\n"
    Path("/etc/linuxptp/ptp4l.conf").write_text(config)


def read_against(phc, master):
    """Return a reading of `phc` twice: with its system time, and with its UTC by the `master`."""
    first, truth, last = master.read(), phc.read(), master.read()
    offsets_ns = [
        each.stamp - UTC_OFFSET_S * 10**9 - system_ns
        for each in (first, last)
        for system_ns in (each.earliest_ns, each.latest_ns)
    ]
    return truth, truth._replace(
        earliest_ns=truth.earliest_ns + min(offsets_ns), latest_ns=truth.latest_ns + max(offsets_ns)
    )
