"""Runs all of the doctor's checks on a host, and collects their results.

`examine_host` discovers the devices and plans their clocks as the daemon would. It examines each
device, checks the daemon's answers if the daemon is running, and looks at the config and the bound
to UTC. Each finding is either a problem, which makes `doctor` fail, or a note.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from phcsyncd.daemon.config.planner import PlannedClock, Planner
from phcsyncd.daemon.config.schema import Config, UtcConfig
from phcsyncd.daemon.doctor.answers import ClockCheck, check_answers
from phcsyncd.daemon.doctor.devices import DeviceExaminer, DeviceReport, examine_bonds
from phcsyncd.daemon.doctor.findings import Finding
from phcsyncd.errors import Unavailable
from phcsyncd.reader.client import connect
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import ClockDevice, discover, find_device, why_not_found
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.system import read_timex
from phcsyncd.utc.leaps import LeapTable, table_path
from phcsyncd.utc.reading import NO_SOURCE, UPDATES_TO_NOTICE
from phcsyncd.utc.registry import AUTO, assumptions


class HostReport(NamedTuple):
    """Everything that the doctor found on a host."""

    devices: list[DeviceReport]
    #: The checks of the daemon's clocks, or None if the daemon could not be asked.
    clocks: list[ClockCheck] | None
    utc: UtcFields | None
    notes: list[Finding]
    problems: list[Finding]


def examine_host(runtime_dir: str, config: Config, needs_daemon: bool) -> HostReport:
    """Run every check, and read the devices in the way that the config specifies.

    With `needs_daemon`, a daemon that cannot be reached is a problem and not just a note.
    """
    scope = config.scope._replace(probe_cycles_except=tuple(config.exclude))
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
                    clocks, more = check_answers(client, runtime_dir, planned, card)
                    utc = client.utc()
            except Unavailable as error:
                more = [Finding("daemon", str(error))]
            findings += more

    # The daemon has already reported its lost clocks, so leave those out.
    lost = {clock.name for clock in clocks or () if clock.state == "lost"}
    findings += [found for found in _missing_devices(devices, planned) if found.subject not in lost]
    findings += _examine_utc(utc, config.utc)

    return HostReport(
        reports,
        clocks,
        utc,
        [finding for finding in findings if not finding.is_problem],
        [finding for finding in findings if finding.is_problem],
    )


def _examine_devices(
    devices: list[ClockDevice], planned: dict[str, PlannedClock], config: Config, card: Card
) -> tuple[list[DeviceReport], list[Finding]]:
    """Examine each device that is not excluded, and return the reports and the findings.

    If there are devices but none has a working clock, every note about them becomes a problem.
    """
    # A device that the config does not serve is examined as discovery would serve it.
    discovered = Planner().plan(config.model_copy(update={"clock": []}), devices)
    by_device: dict[str, list[PlannedClock]] = {}
    for entry in (*planned.values(), *discovered.values()):
        if entry.device:
            by_device.setdefault(entry.device.identity, []).append(entry)
    rate_limits = {entry.plan.phc_path: entry.plan.rate_limit for entry in planned.values()}

    reports, findings = [], []
    for entries in by_device.values():
        device = entries[0].device
        assert device is not None
        rate_limit = rate_limits.get(device.ptp_path) if device.phc else None
        plans = [
            entry.plan._replace(
                ptp_path=entries[0].plan.ptp_path, rate_limit=rate_limit or entry.plan.rate_limit
            )
            for entry in entries
        ]
        examiner = DeviceExaminer(device, card, config.settings)
        examiner.run(phc=_first_plan(plans, is_phc=True), cycles=_first_plan(plans, is_phc=False))
        reports.append(examiner.report)
        findings += examiner.findings

    if reports and not any(report.source for report in reports):
        findings = [finding._replace(is_problem=True) for finding in findings]
    findings += _examine_config(config, devices, planned)
    left_out = [d.label for d in devices if d.may_have_clock and d.identity not in by_device]
    if left_out:
        findings.append(
            Finding("host", f"`exclude` leaves out {', '.join(left_out)}", is_problem=False)
        )
    elif not reports:
        text = "no RDMA or PTP device was found; if there is a NIC, load its driver and ib_uverbs"
        findings.append(Finding("host", text, is_problem=False))
    return reports, findings + examine_bonds(devices)


def _first_plan(plans: list[ClockPlan], is_phc: bool) -> ClockPlan | None:
    """Return the first plan of a PHC, or of a cycle counter, or None if there is none."""
    return next((plan for plan in plans if plan.is_phc == is_phc), None)


def _examine_config(
    config: Config, devices: list[ClockDevice], planned: dict[str, PlannedClock]
) -> Iterator[Finding]:
    """Yield a note for each config key that may not have its intended effect on this host."""
    for pattern in config.exclude:
        if not any(device.matches([pattern]) for device in devices):
            yield Finding(
                "host", f"`exclude` has {pattern}, which matches no device here", is_problem=False
            )
    for clock in config.clock:
        device = find_device(clock.device, devices) if clock.device else None
        if device is None:
            continue
        if clock.ptp and device.phc and os.path.realpath(clock.ptp) != device.ptp_path:
            text = (
                f"`ptp` is {clock.ptp}, but the kernel gives {device.ptp_path} as {device.label}'s "
                f"PHC; remove `ptp`, unless the stamps really come from {clock.ptp}"
            )
            yield Finding(clock.name, text, is_problem=False)
        if clock.cross_timestamps and not planned[clock.name].plan.rate_limit.cross_timestamps:
            text = (
                "`cross_timestamps` has no effect; raise `reads_per_second`, and check that no "
                "other clock with the same PHC turns it off"
            )
            yield Finding(clock.name, text, is_problem=False)


def _missing_devices(
    devices: list[ClockDevice], planned: dict[str, PlannedClock]
) -> Iterator[Finding]:
    """Yield a problem for each configured clock whose device is not present."""
    for name, entry in planned.items():
        if entry.sampler is None:
            yield Finding(name, why_not_found(entry.label, devices))


def _examine_utc(utc: UtcFields | None, config: UtcConfig) -> list[Finding]:
    """Return the findings about the bound to UTC. `utc` is None if the daemon was not reached.

    Having no bound is a problem if the config names a time daemon or a limit, and otherwise a note.
    """
    findings, limit_ns = [], config.limit_ns
    if utc and utc["reason"] and (limit_ns or config.source != NO_SOURCE):
        is_problem = utc["bound_ns"] is None and bool(limit_ns or config.source != AUTO)
        findings.append(Finding("UTC", utc["reason"], is_problem))
    if utc and utc["terms"] and limit_ns and (utc["bound_ns"] or 0) > limit_ns:
        largest = max(utc["terms"], key=utc["terms"].__getitem__).removesuffix("_ns")
        text = f"the bound is over the limit of {config.limit}; its largest term is `{largest}`"
        findings.append(Finding("UTC", text))
    if utc and utc["terms"] and 2 * utc["terms"]["unseen_ns"] > (utc["bound_ns"] or 0):
        text = (
            f"most of the bound is a recent step or slew, which counts until {utc['source']} has "
            f"been updated {UPDATES_TO_NOTICE} times; if it stays, look for a second time daemon"
        )
        findings.append(Finding("UTC", text, is_problem=False))
    if utc and utc["bound_ns"] is not None:
        findings += [Finding("UTC", text, is_problem=False) for text in _assumed(utc, config)]
    if utc and utc["history_fault"]:
        findings.append(Finding("UTC", utc["history_fault"]))

    timex = read_timex()
    if timex and not timex.synchronised and not (utc and utc["bound_ns"] is not None):
        text = (
            "the kernel reports that the system clock is unsynchronised, and bounds are relative "
            "to that clock; run chrony (with rtcsync), ntpd or phc2sys"
        )
        findings.append(Finding("host", text, is_problem=False))
    return findings


def _assumed(utc: UtcFields, config: UtcConfig) -> Iterator[str]:
    """Yield what the present bound to UTC rests on, and what it allows for leap seconds."""
    for sentence in assumptions(utc["source"]):
        yield f"the bound assumes: {sentence}"
    if config.smeared is False:
        yield "[utc] has smeared = false, so the bound allows nothing for a smeared leap second"
    if config.smeared is not None:
        return
    if utc["terms"] and utc["terms"]["extra_ns"] > config.extra_ns:
        yield (
            "a leap second is within a day, so the bound is a second wider; set smeared = false in "
            "[utc] if the reference and the time daemon both apply it at once"
        )
    if LeapTable.read().expires_ns < time.time_ns():
        yield (
            f"{table_path()} is missing or has expired, so a new leap second is known only if the "
            "source announces it; update tzdata, or set `smeared` in [utc]"
        )
