"""What each device offers, and what stands in the way."""

import time
from contextlib import ExitStack, closing
from itertools import combinations
from typing import Any

from phcsyncd.doctor.readings import Finding, read, witness
from phcsyncd.linux.system import read_timex
from phcsyncd.linux.uverbs import DRIVERS_WITH_PAGE
from phcsyncd.model.counter import MAX_RATE_PPB
from phcsyncd.sources import choice
from phcsyncd.sources.base import NoClock, Source, Unusable
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.page import Page, Trail

#: TAI - UTC since 2017, for when the kernel has not been told.
USUAL_TAI_OFFSET_S = 37
_RATE_S = 0.1
#: Inverting the page may be a count out.
_ROUNDING_COUNTS = 2


def examine(device: Device) -> tuple[dict[str, Any], list[Finding]]:
    facts: dict[str, Any] = {
        "name": device.label,
        "identity": device.identity,
        "driver": device.driver or None,
        "capabilities": [],
        "phc": device.ptp_path or None,
        **dict.fromkeys(("timescale", "khz", "stamp_bits", "wrap_bits", "stamp_format")),
        **dict.fromkeys(("source", "why", "routes_agree")),
    }
    findings: list[Finding] = []
    for is_there, part in ((device.ptp_path, _examine_phc), (device.rdma_name, _examine_cycles)):
        try:
            findings += part(device, facts) if is_there else []
        except Unusable as error:
            # Many devices have no clock. Only from these drivers is one to be expected.
            is_problem = device.driver in DRIVERS_WITH_PAGE or not isinstance(error, NoClock)
            findings.append(Finding(device.label, str(error), is_problem))
    return facts, list(dict.fromkeys(findings))


def _examine_phc(device: Device, facts: dict[str, Any]) -> list[Finding]:
    with closing(choice.open_phc(device)) as phc:
        facts["capabilities"].append(f"PHC ({phc.method})")
        _check_rate(phc, f"{device.ptp_path}'s time")
        stamp, earliest_ns, _ = witness(phc)
    facts["timescale"] = _timescale((stamp - earliest_ns) / 1e9)
    if not device.rdma_name:
        facts |= {"source": "ptp", "why": "it has a PHC and no RDMA function"}
        facts |= {"stamp_format": "PHC nanoseconds", "stamp_bits": phc.counter.stamp_bits}
    return []


def _timescale(offset_s: float) -> str:
    timex = read_timex()
    tai_offset_s = (timex.tai_offset_s if timex else 0) or USUAL_TAI_OFFSET_S
    name = (
        "UTC" if abs(offset_s) < 0.5 else "TAI" if abs(offset_s - tai_offset_s) < 0.5 else "its own"
    )
    return f"{name} ({offset_s:+.6f} s from CLOCK_REALTIME)"


def _examine_cycles(device: Device, facts: dict[str, Any]) -> list[Finding]:
    is_real_time = _note_page(device, facts["capabilities"])
    sources: list[Source] = []
    failures: list[Unusable] = []
    with ExitStack() as stack:
        for route in choice.routes_to_cycles(device):
            try:
                sources.append(
                    stack.enter_context(closing(choice.open_cycles(route, device, Trail())))
                )
            except Unusable as error:
                failures.append(error)
        if not sources:
            raise choice.most_telling(failures)
        best = sources[0]
        packed = "; packed PHC time from CQs that ask only for wallclock" if is_real_time else ""
        facts |= {
            "source": best.kind,
            "why": choice.ROUTES[best.kind],
            "stamp_format": f"cycles{packed}",
        }
        facts |= {key: getattr(best.counter, key) for key in ("khz", "stamp_bits", "wrap_bits")}
        facts["capabilities"] += [f"cycles by {source.kind}" for source in sources]
        _check_rate(best, "its counter")

        findings = [
            Finding(device.label, str(e), False) for e in failures if not isinstance(e, NoClock)
        ]
        for a, b in combinations(sources, 2):
            agree = routes_agree(a, b)
            facts["routes_agree"] = agree and facts["routes_agree"] is not False
            if not agree:
                text = (
                    f"{a.kind} and {b.kind} show different counts, so one is wrong; check that "
                    f'{device.ptp_path} is this function\'s own PHC, and set source = "{a.kind}"'
                )
                findings.append(Finding(device.label, text))
    return findings


def routes_agree(a: Source, b: Source) -> bool:
    """Whether b's count lies between a's just before and just after, by their brackets."""
    mask = min(a.counter.wrap_mask, b.counter.wrap_mask)
    first, (before_ns, value, after_ns), last = read(a)[-1], read(b)[-1], read(a)[0]
    counts = (last[1] - first[1]) & mask
    least = counts * (before_ns - first[2]) / (last[2] - first[2])
    most = counts * (after_ns - first[0]) / (last[0] - first[0])
    return least - _ROUNDING_COUNTS <= (value - first[1]) & mask <= most + _ROUNDING_COUNTS


def _note_page(device: Device, capabilities: list[str]) -> bool:
    """Return whether the device is in real-time mode."""
    try:
        with closing(Page(device)) as page:
            context = page.context
    except Unusable:
        return False
    capabilities += ["clock page"] + ["real-time mode"] * context.is_real_time
    capabilities += ["counter register"] * context.has_counter_register
    return context.is_real_time


def _check_rate(source: Source, what: str) -> None:
    first_ns, first, _ = read(source)[-1]
    time.sleep(_RATE_S)
    last_ns, last, _ = read(source)[-1]
    counter = source.counter
    khz = ((last - first) & counter.wrap_mask) * 1e6 / (last_ns - first_ns)
    if not khz:
        raise NoClock(f"{what} stands still; bring the interface up, or enable timestamping on it")
    if abs(khz / counter.khz - 1) * 1e9 > MAX_RATE_PPB:
        raise Unusable(f"{what} runs at {khz:.0f} kHz, not the nominal {counter.khz}; set `khz`")
