"""Judges what the daemon says of UTC."""

from phcsyncd.client.protocol import UtcFields
from phcsyncd.config.utc import UtcConfig
from phcsyncd.doctor.readings import Finding
from phcsyncd.linux.system import read_timex
from phcsyncd.utc.reading import NO_SOURCE, PATIENCE_UPDATES


def examine_utc(utc: UtcFields | None, config: UtcConfig) -> list[Finding]:
    """Having no bound is a problem only to those who have asked for one."""
    findings = []
    if utc and utc["reason"] and config.source != NO_SOURCE:
        is_problem = utc["bound_ns"] is None and config.source != "auto"
        findings.append(Finding("UTC", utc["reason"], is_problem))
    if utc and utc["terms"] and 2 * utc["terms"]["unseen_ns"] > (utc["bound_ns"] or 0):
        text = (
            f"most of the bound is a recent step or slew, which counts until {utc['source']} has "
            f"been updated {PATIENCE_UPDATES} times; if it stays, look for a second time daemon"
        )
        findings.append(Finding("UTC", text, False))
    if utc and utc["history_fault"]:
        findings.append(Finding("UTC", utc["history_fault"]))

    timex = read_timex()
    if timex and not timex.synchronised and not (utc and utc["bound_ns"] is not None):
        text = (
            "the kernel calls the system clock unsynchronised, and bounds are against that clock; "
            "run chrony (with rtcsync), ntpd or phc2sys"
        )
        findings.append(Finding("host", text, False))
    return findings
