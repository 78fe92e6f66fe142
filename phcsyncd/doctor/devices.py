"""What each device offers, and what stands in the way."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import combinations

from phcsyncd.doctor.readings import Finding, read, witness
from phcsyncd.linux.system import read_timex
from phcsyncd.linux.uverbs import DRIVERS_WITH_PAGE
from phcsyncd.model.burst import MAX_RATE_PPB, measured_khz
from phcsyncd.sources.base import NoClock, Source, Unusable
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.mapped_page import MappedPage
from phcsyncd.sources.opener import most_telling
from phcsyncd.sources.ptp import open_phc
from phcsyncd.sources.registry import PHC_KIND, ROUTES

#: TAI - UTC since 2017, for when the kernel has not been told.
USUAL_TAI_OFFSET_S = 37
_RATE_S = 0.1
#: Inverting the page may be a count out.
_ROUNDING_COUNTS = 2


@dataclass(slots=True)
class DeviceReport:
    """`doctor --json` prints these fields."""

    name: str
    identity: str
    driver: str | None
    capabilities: list[str] = field(default_factory=list)
    phc: str | None = None
    timescale: str | None = None
    khz: int | None = None
    stamp_bits: int | None = None
    wrap_bits: int | None = None
    stamp_format: str | None = None
    source: str | None = None
    why: str | None = None
    routes_agree: bool | None = None


def examine(device: Device) -> tuple[DeviceReport, list[Finding]]:
    report = DeviceReport(
        device.label, device.identity, device.driver or None, phc=device.ptp_path or None
    )
    findings: list[Finding] = []
    for is_there, part in ((device.ptp_path, _examine_phc), (device.rdma_name, _examine_cycles)):
        try:
            findings += part(device, report) if is_there else []
        except Unusable as error:
            # Many devices have no clock. Only from these drivers is one to be expected.
            is_problem = device.driver in DRIVERS_WITH_PAGE or not isinstance(error, NoClock)
            findings.append(Finding(device.label, str(error), is_problem))
    return report, list(dict.fromkeys(findings))


def _examine_phc(device: Device, report: DeviceReport) -> list[Finding]:
    with closing(open_phc(device)) as phc:
        report.capabilities.append(f"PHC ({phc.method})")
        _check_rate(phc, f"{device.ptp_path}'s time")
        seen = witness(phc)
    report.timescale = _timescale((seen.stamp - seen.earliest_ns) / 1e9)
    if not device.rdma_name:
        report.source, report.why = PHC_KIND, "it has a PHC and no RDMA function"
        report.stamp_format, report.stamp_bits = "PHC nanoseconds", phc.counter.stamp_bits
    return []


def _timescale(offset_s: float) -> str:
    timex = read_timex()
    tai_offset_s = (timex.tai_offset_s if timex else 0) or USUAL_TAI_OFFSET_S
    name = (
        "UTC" if abs(offset_s) < 0.5 else "TAI" if abs(offset_s - tai_offset_s) < 0.5 else "its own"
    )
    return f"{name} ({offset_s:+.6f} s from CLOCK_REALTIME)"


def _examine_cycles(device: Device, report: DeviceReport) -> list[Finding]:
    is_real_time = _note_page(device, report.capabilities)
    with ExitStack() as stack:
        sources, failures = _open_routes(device, stack)
        kind, best = next(iter(sources.items()))
        packed = "; packed PHC time from CQs that ask only for wallclock" if is_real_time else ""
        report.source, report.why, report.stamp_format = kind, ROUTES[kind].why, f"cycles{packed}"
        report.khz = best.counter.khz
        report.stamp_bits, report.wrap_bits = best.counter.stamp_bits, best.counter.wrap_bits
        report.capabilities += [f"cycles by {kind}" for kind in sources]
        _check_rate(best, "its counter")

        findings = [
            Finding(device.label, str(e), False) for e in failures if not isinstance(e, NoClock)
        ]
        for a, b in combinations(sources, 2):
            agree = routes_agree(sources[a], sources[b])
            report.routes_agree = agree and report.routes_agree is not False
            if not agree:
                text = (
                    f"{a} and {b} show different counts, so one is wrong; check that "
                    f'{device.ptp_path} is this function\'s own PHC, and set source = "{a}"'
                )
                findings.append(Finding(device.label, text))
    return findings


def _open_routes(device: Device, stack: ExitStack) -> tuple[dict[str, Source], list[Unusable]]:
    """Return each that works, best first, and why the others do not. Raises if none works."""
    sources, failures = {}, []
    for kind, route in ROUTES.items():
        if route.suits(device):
            try:
                source = route().open(ClockPlan(device.label, kind, device.identity), device)
                sources[kind] = stack.enter_context(closing(source))
            except Unusable as error:
                failures.append(error)
    if not sources:
        raise most_telling(failures)
    return sources, failures


def routes_agree(a: Source, b: Source) -> bool:
    """Whether b's count lies between a's just before and just after, by their brackets."""
    mask = min(a.counter.wrap_mask, b.counter.wrap_mask)
    first, other, last = read(a)[-1], read(b)[-1], read(a)[0]
    counts = (last.value - first.value) & mask
    least = counts * (other.before_ns - first.after_ns) / (last.after_ns - first.after_ns)
    most = counts * (other.after_ns - first.before_ns) / (last.before_ns - first.before_ns)
    return least - _ROUNDING_COUNTS <= (other.value - first.value) & mask <= most + _ROUNDING_COUNTS


def _note_page(device: Device, capabilities: list[str]) -> bool:
    """Return whether the device is in real-time mode."""
    try:
        with closing(MappedPage(device)) as page:
            context = page.context
    except Unusable:
        return False
    capabilities += ["clock page"] + ["real-time mode"] * context.is_real_time
    capabilities += ["counter register"] * context.has_counter_register
    return context.is_real_time


def _check_rate(source: Source, what: str) -> None:
    first, counter = read(source)[-1], source.counter
    time.sleep(_RATE_S)
    khz = measured_khz(first, read(source)[-1], counter.wrap_mask)
    if not khz:
        raise NoClock(f"{what} stands still; bring the interface up, or enable timestamping on it")
    if abs(khz / counter.khz - 1) * 1e9 > MAX_RATE_PPB:
        raise Unusable(f"{what} runs at {khz:.0f} kHz, not the nominal {counter.khz}; set `khz`")
