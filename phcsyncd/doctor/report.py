"""Puts the doctor's examinations together."""

from typing import NamedTuple

from phcsyncd.client.blocking import connect
from phcsyncd.doctor.answers import ClockReport, check
from phcsyncd.doctor.devices import DeviceReport, examine
from phcsyncd.doctor.readings import Finding
from phcsyncd.errors import Unavailable
from phcsyncd.linux.system import read_timex
from phcsyncd.sources.discovery import discover


class HostReport(NamedTuple):
    devices: list[DeviceReport]
    #: None if the daemon could not be asked.
    clocks: list[ClockReport] | None
    notes: list[Finding]
    problems: list[Finding]


def examine_host(runtime_dir: str) -> HostReport:
    examined = [examine(device) for device in discover()]
    findings = [finding for _, found in examined for finding in found]
    if not examined:
        text = "no RDMA or PTP device was found; if there is a NIC, load its driver and ib_uverbs"
        findings.append(Finding("host", text, False))
    elif not any(report.source for report, _ in examined):
        findings = [finding._replace(is_problem=True) for finding in findings]

    clocks = None
    try:
        client = connect(runtime_dir=runtime_dir)
    except Unavailable as error:
        findings.append(Finding("daemon", f"its answers were not checked: {error}", False))
    else:
        try:
            with client:
                clocks, more = check(client, runtime_dir)
        except Unavailable as error:
            more = [Finding("daemon", str(error))]
        findings += more

    timex = read_timex()
    if timex and not timex.synchronised:
        text = (
            "the kernel calls the system clock unsynchronised, and bounds are against that clock; "
            "run chrony (with rtcsync), ntpd or phc2sys"
        )
        findings.append(Finding("host", text, False))

    return HostReport(
        [report for report, _ in examined],
        clocks,
        [finding for finding in findings if not finding.is_problem],
        [finding for finding in findings if finding.is_problem],
    )
