"""Puts the doctor's examinations together.

Keys of the config that may not do here what was meant.

Judges what the daemon says of UTC.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from phcsyncd.daemon.config.planner import Planned, Planner
from phcsyncd.daemon.config.schema import Config, UtcConfig
from phcsyncd.daemon.doctor.answers import ClockReport, check
from phcsyncd.daemon.doctor.devices import REAL_TIME, DeviceReport, Examination, examine_bonds
from phcsyncd.daemon.doctor.findings import Finding
from phcsyncd.errors import Unavailable
from phcsyncd.reader.client import connect
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import Device, discover, find_device, why_not_found
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.system import read_timex
from phcsyncd.utc.reading import NO_SOURCE, PATIENCE_UPDATES


def examine_keys(
    config: Config, devices: list[Device], planned: dict[str, Planned]
) -> Iterator[Finding]:
    for pattern in config.exclude:
        if not any(device.matches([pattern]) for device in devices):
            yield Finding("host", f"`exclude` has {pattern}, which matches no device here", False)
    for clock in config.clock:
        device = find_device(clock.device, devices) if clock.device else None
        if device is None:
            continue
        if clock.ptp and device.phc and os.path.realpath(clock.ptp) != device.ptp_path:
            text = (
                f"`ptp` is {clock.ptp}, but the kernel gives {device.ptp_path} as {device.label}'s "
                "PHC; remove `ptp`, unless the stamps do come from the other"
            )
            yield Finding(clock.name, text, False)
        if clock.cross_timestamps and not planned[clock.name].plan.pace.cross_timestamps:
            text = (
                "`cross_timestamps` has no effect; raise `reads_per_second`, and see that no other "
                "clock of its PHC turns it off"
            )
            yield Finding(clock.name, text, False)


def missing_devices(devices: list[Device], planned: dict[str, Planned]) -> Iterator[Finding]:
    for name, entry in planned.items():
        if entry.sampler is None:
            yield Finding(name, why_not_found(entry.label, devices))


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


class HostReport(NamedTuple):
    devices: list[DeviceReport]
    #: None if the daemon could not be asked.
    clocks: list[ClockReport] | None
    utc: UtcFields | None
    notes: list[Finding]
    problems: list[Finding]


def examine_host(runtime_dir: str, config: Config, needs_daemon: bool) -> HostReport:
    """Devices are read as the config would have them read."""
    scope = config.scope._replace(ask_all_but=tuple(config.exclude))
    devices = discover(scope)
    planned = Planner().plan(config, devices)
    with closing(Card(scope.named)) as card:
        reports, findings = _examine_devices(devices, planned, config, card)
        clocks = utc = None
        try:
            client = connect(runtime_dir=runtime_dir)
        except Unavailable as error:
            text = f"its answers were not checked: {error}"
            findings.append(Finding("daemon", text, needs_daemon))
        else:
            try:
                with client:
                    clocks, more = check(client, runtime_dir, planned, card)
                    utc = client.utc()
            except Unavailable as error:
                more = [Finding("daemon", str(error))]
            findings += more

    lost = {clock.name for clock in clocks or () if clock.state == "lost"}  # reported already
    findings += [found for found in missing_devices(devices, planned) if found.subject not in lost]
    findings += examine_utc(utc, config.utc)

    return HostReport(
        reports,
        clocks,
        utc,
        [finding for finding in findings if not finding.is_problem],
        [finding for finding in findings if finding.is_problem],
    )


def _examine_devices(
    devices: list[Device], planned: dict[str, Planned], config: Config, card: Card
) -> tuple[list[DeviceReport], list[Finding]]:
    # A device that the config does not serve is examined as discovery would serve it.
    discovered = Planner().plan(config.model_copy(update={"clock": []}), devices)
    by_device: dict[str, list[Planned]] = {}
    for entry in (*planned.values(), *discovered.values()):
        if entry.device:
            by_device.setdefault(entry.device.identity, []).append(entry)
    paces = {entry.plan.phc_path: entry.plan.pace for entry in planned.values()}

    reports, findings, in_real_time = [], [], set()
    for entries in by_device.values():
        device = entries[0].device
        assert device is not None
        pace = paces.get(device.ptp_path) if device.phc else None
        plans = [
            entry.plan._replace(ptp_path=entries[0].plan.ptp_path, pace=pace or entry.plan.pace)
            for entry in entries
        ]
        examination = Examination(device, card, config.settings)
        examination.run(phc=_first(plans, is_phc=True), cycles=_first(plans, is_phc=False))
        reports.append(examination.report)
        findings += examination.findings
        if REAL_TIME in examination.report.capabilities:
            in_real_time.add(device.card or device.identity)

    if reports and not any(report.source for report in reports):
        findings = [finding._replace(is_problem=True) for finding in findings]
    findings += examine_keys(config, devices, planned)
    left_out = [d.label for d in devices if d.may_have_clock and d.identity not in by_device]
    if left_out:
        findings.append(Finding("host", f"`exclude` leaves out {', '.join(left_out)}", False))
    elif not reports:
        text = "no RDMA or PTP device was found; if there is a NIC, load its driver and ib_uverbs"
        findings.append(Finding("host", text, False))
    return reports, findings + examine_bonds(devices, in_real_time)


def _first(plans: list[ClockPlan], is_phc: bool) -> ClockPlan | None:
    return next((plan for plan in plans if plan.is_phc == is_phc), None)
