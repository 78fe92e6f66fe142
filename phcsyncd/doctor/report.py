"""Puts the doctor's examinations together."""

from typing import Any

from phcsyncd.client.blocking import connect
from phcsyncd.doctor import answers, devices
from phcsyncd.doctor.readings import Finding
from phcsyncd.errors import Unavailable
from phcsyncd.linux.system import read_timex
from phcsyncd.sources.discovery import discover


def examine_host(runtime_dir: str) -> dict[str, Any]:
    examined = [devices.examine(device) for device in discover()]
    findings = [finding for _, found in examined for finding in found]
    if not examined:
        text = "no RDMA or PTP device was found; if there is a NIC, load its driver and ib_uverbs"
        findings.append(Finding("host", text, False))
    elif not any(facts["source"] for facts, _ in examined):
        findings = [finding._replace(is_problem=True) for finding in findings]

    clocks = None
    try:
        client = connect(runtime_dir=runtime_dir)
    except Unavailable as error:
        findings.append(Finding("daemon", f"its answers were not checked: {error}", False))
    else:
        try:
            with client:
                clocks, more = answers.check(client, runtime_dir)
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

    def listed(is_problem: bool) -> list[dict[str, str]]:
        return [
            {"subject": f.subject, "text": f.text} for f in findings if f.is_problem == is_problem
        ]

    return {
        "devices": [facts for facts, _ in examined],
        "clocks": clocks,
        "notes": listed(False),
        "problems": listed(True),
    }
