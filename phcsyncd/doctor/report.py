"""Puts the doctor's examinations together."""

from contextlib import closing
from typing import NamedTuple

from phcsyncd.client.blocking import connect
from phcsyncd.client.protocol import UtcFields
from phcsyncd.config.planner import Planner
from phcsyncd.config.schema import Config
from phcsyncd.config.sharing import Planned
from phcsyncd.doctor.answers import ClockReport, check
from phcsyncd.doctor.bonds import examine_bonds
from phcsyncd.doctor.devices import REAL_TIME, DeviceReport, Examination
from phcsyncd.doctor.keys import examine_keys, missing_devices
from phcsyncd.doctor.readings import Finding
from phcsyncd.doctor.utc import examine_utc
from phcsyncd.errors import Unavailable
from phcsyncd.sources.card import Card
from phcsyncd.sources.device import Device
from phcsyncd.sources.discovery import discover
from phcsyncd.sources.kind import ClockPlan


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
