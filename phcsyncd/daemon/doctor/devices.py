"""What each device offers, and what stands in the way.

A bond's packets are stamped by whichever port carried them.

Measures how far mlx5's clock page is from its PHC. They part only in real-time mode.
"""

import time
from collections.abc import Container
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from phcsyncd.daemon.doctor.findings import Finding, patiently, read, read_now, witness
from phcsyncd.model.burst import MAX_RATE_PPB, Settings, measured_khz, narrowest
from phcsyncd.sources import sysfs
from phcsyncd.sources.base import NoClock, NoReading, Source, Unusable, lies_between, when_shown
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import Device, find_device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.phc_reader import PRECISE_FAILURES
from phcsyncd.sources.ptp import PhcSource
from phcsyncd.sources.registry import CYCLES_KIND, PHC_KIND, ROUTES, Opener, most_telling
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage
from phcsyncd.system import read_timex


def examine_bonds(devices: list[Device], in_real_time: Container[str]) -> list[Finding]:
    """`in_real_time` are the cards whose ports all show one hardware clock."""
    findings = []
    for bond, names in sysfs.bonds().items():
        ports = {name: port for name in names if (port := find_device(name, devices)) and port.phc}
        cards = {port.card or port.identity for port in ports.values()}
        is_one_clock = len(cards) == 1 and cards.pop() in in_real_time
        if len({port.phc for port in ports.values()}) > 1 and not is_one_clock:
            clocks = ", ".join(
                f"{name} has {port.ptp_path} ({port.label}.phc)" for name, port in ports.items()
            )
            text = (
                f"its ports' clocks differ: {clocks}; convert each packet's stamp on the clock of "
                "the port that carried it, or keep the PHCs together with phc2sys"
            )
            findings.append(Finding(bond, text, False))
    return findings


class PageFinding(NamedTuple):
    page_less_phc_ns: int | None
    #: By more than the brackets can explain.
    differs: bool
    note: str


def examine_page(device: Device, direct: Source | None, phc: Source) -> PageFinding:
    """`direct` reads the counter by any route but the page."""
    if direct is None:
        note = (
            "its counter can't be read, so nothing shows whether it is in real-time mode, where "
            "cycles by `page` are wrong; see that REAL_TIME_CLOCK_ENABLE is off in its firmware"
        )
        return PageFinding(None, False, note)
    with closing(MappedPage(device)) as page:
        offset_ns, error_ns = patiently(lambda: _measure(page, direct, phc))
        differs = abs(offset_ns) > error_ns
        if not (differs or page.is_real_time):
            return PageFinding(offset_ns, False, "")
    note = (
        f"its clock page is {offset_ns:+} ns from its PHC, and they can part in real-time mode; "
        f"values from mlx5dv_ts_to_ns are not {device.label}.phc stamps, so convert raw cycles"
    )
    return PageFinding(offset_ns, differs, note)


def _measure(page: MappedPage, direct: Source, phc: Source) -> tuple[int, int]:
    """Return the offset, and how far out that may be."""
    info = page.read()
    time, cycles = narrowest(read_now(phc)), narrowest(read_now(direct))
    if info is None or info != page.read():
        raise NoReading("its clock page is busy or not valid; try again")
    # Carry the count back to the PHC's reading, so that the PHC's steering does not come in.
    counter = direct.counter
    apart_ns = (cycles.before_ns + cycles.after_ns - time.before_ns - time.after_ns) // 2
    then = when_shown(cycles.value - apart_ns * counter.khz // 10**6, cycles, counter)
    error_ns = (then.after_ns - then.before_ns + time.after_ns - time.before_ns) // 2
    return info.time_at(then.value) - time.value, error_ns + int(counter.resolution_ns) + 2


#: TAI - UTC since 2017, for when the kernel has not been told.
USUAL_TAI_OFFSET_S = 37
REAL_TIME = "real-time mode"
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
    #: The ioctl that reads its PHC, or its source if it has none.
    method: str | None = None
    tick_ns: int | None = None
    #: What the daemon's regular bursts come to, and the most that they may.
    reads_per_second: float | None = None
    budget_per_second: int | None = None
    page_less_phc_ns: int | None = None


class Examination:
    """Of one device, as the plans of its clocks would read it."""

    def __init__(self, device: Device, card: Card, settings: Settings) -> None:
        self._device, self._card, self._settings = device, card, settings
        self.report = DeviceReport(
            device.label, device.identity, device.driver or None, phc=device.ptp_path or None
        )
        self.findings: list[Finding] = []
        self._phc: PhcSource | None = None

    def run(self, phc: ClockPlan | None, cycles: ClockPlan | None) -> None:
        for plan, part in ((phc, self._examine_phc), (cycles, self._examine_cycles)):
            try:
                if plan:
                    part(plan)
            except Unusable as error:
                # Many devices have no clock. Only from these drivers is one to be expected.
                is_expected = self._device.driver in DRIVERS_WITH_PAGE
                self._find(str(error), is_expected or not isinstance(error, NoClock))

    def _examine_phc(self, plan: ClockPlan) -> None:
        report, source = self.report, Opener(plan, self._card).open_patiently()
        assert isinstance(source, PhcSource)
        ladder, path = source.phc.time, source.phc.device.path
        _check_rate(source, f"{path}'s time", plan)
        for _ in range(PRECISE_FAILURES if plan.pace.cross_timestamps else 0):
            read(source)
        seen, self._phc = witness(source), source
        report.capabilities.append(f"PHC ({ladder.method})")
        report.method, report.tick_ns = ladder.method, ladder.tick.ns
        report.timescale = _timescale((seen.stamp - seen.earliest_ns) / 1e9)
        self._count_reads(plan)
        for method, why in ladder.distrusted.items():
            self._find(f"{path}'s {method} method is not used, as {why}", False)
        if not self._device.rdma_name:
            report.source, report.why = PHC_KIND, "it has a PHC and no RDMA function"
            report.stamp_format, report.stamp_bits = "PHC nanoseconds", source.counter.stamp_bits

    def _examine_cycles(self, plan: ClockPlan) -> None:
        report = self.report
        self._note_page()
        with ExitStack() as stack:
            sources = self._open_routes(plan, stack)
            kind = plan.kind or next(iter(sources))
            best = sources[kind]
            _check_rate(best, "its counter", plan)
            report.source, report.why = kind, ROUTES[kind].why
            if kind != next(iter(sources)):
                report.why = "the config names it"
            report.method, report.khz = report.method or kind, best.counter.khz
            report.stamp_bits, report.wrap_bits = best.counter.stamp_bits, best.counter.wrap_bits
            report.capabilities += [f"cycles by {kind}" for kind in sources]
            if kind != "page" or not self._phc:  # else it shares the PHC's reads
                self._count_reads(plan)
            self._compare_routes(sources, plan)
            if "clock page" in report.capabilities:
                self._compare_page(sources)
        packed = "; packed PHC time from CQs that ask only for wallclock"
        report.stamp_format = "cycles" + packed * (REAL_TIME in report.capabilities)

    def _open_routes(self, plan: ClockPlan, stack: ExitStack) -> dict[str, Source]:
        """Return each that works, best first. Raises if the plan's does not, or none does."""
        sources: dict[str, Source] = {}
        failures, device = [], self._device
        for kind, route in ROUTES.items():
            is_possible = bool(device.rdma_name or not route.needs_rdma) and route.suits(device)
            is_last_resort = kind == CYCLES_KIND and bool(sources)
            if kind != plan.kind and (is_last_resort or not is_possible):
                continue
            try:
                source = Opener(plan._replace(kind=kind), self._card).open_patiently()
                sources[kind] = stack.enter_context(closing(source))
            except Unusable as error:
                if kind == plan.kind:
                    raise
                if not (sources or plan.kind):  # it would have been the better one
                    failures.append(error)
        if not sources:
            raise most_telling(failures)
        for failure in failures:
            if not isinstance(failure, NoClock):
                self._find(str(failure), False)
        return sources

    def _compare_routes(self, sources: dict[str, Source], plan: ClockPlan) -> None:
        report = self.report
        for a, b in combinations(sources, 2):
            agree = routes_agree(sources[a], sources[b])
            report.routes_agree = agree and report.routes_agree is not False
            if not agree:
                text = (
                    f"{a} and {b} show different counts, so one is wrong; check that "
                    f'{self._device.ptp_path} is this function\'s own PHC, and set source = "{a}"'
                )
                self._find(text, plan.kind is None or plan.kind == b)

    def _compare_page(self, sources: dict[str, Source]) -> None:
        direct = next((source for kind, source in sources.items() if kind != "page"), None)
        if self._phc and self._device.driver == "mlx5_core":
            found = examine_page(self._device, direct, self._phc)
            self.report.page_less_phc_ns = found.page_less_phc_ns
            if found.note:
                self._find(found.note, False)
            if found.differs and REAL_TIME not in self.report.capabilities:
                self.report.capabilities.append(f"{REAL_TIME} (unannounced)")
                self.report.routes_agree = False

    def _note_page(self) -> None:
        try:
            with closing(MappedPage(self._device)) as page:
                has = {
                    "clock page": True,
                    REAL_TIME: page.is_real_time,
                    "counter register": page.context.has_counter_register,
                }
        except Unusable:
            return
        self.report.capabilities += [name for name, is_there in has.items() if is_there]

    def _count_reads(self, plan: ClockPlan) -> None:
        pace, interval_ns = plan.pace, plan.settings_from(self._settings).interval_ns
        reads = pace.reads_per_burst * 1e9 / interval_ns
        reads += pace.tick_reads - pace.reads_per_burst if plan.is_phc else 0
        self.report.reads_per_second = round((self.report.reads_per_second or 0) + reads, 1)
        self.report.budget_per_second = pace.budget_per_second

    def _find(self, text: str, is_problem: bool) -> None:
        if (finding := Finding(self._device.label, text, is_problem)) not in self.findings:
            self.findings.append(finding)


def routes_agree(a: Source, b: Source) -> bool:
    """Whether b's count lies between a's just before and just after, by their brackets."""
    first, other, last = read(a), read(b), read(a)
    mask = min(a.counter.wrap_mask, b.counter.wrap_mask)
    return lies_between(first, other, last, mask, _ROUNDING_COUNTS)


def _timescale(offset_s: float) -> str:
    timex = read_timex()
    tai_offset_s = (timex.tai_offset_s if timex else 0) or USUAL_TAI_OFFSET_S
    name = (
        "UTC" if abs(offset_s) < 0.5 else "TAI" if abs(offset_s - tai_offset_s) < 0.5 else "its own"
    )
    return f"{name} ({offset_s:+.6f} s from CLOCK_REALTIME)"


def _check_rate(source: Source, what: str, plan: ClockPlan) -> None:
    first, counter = read(source), source.counter
    time.sleep(_RATE_S)
    khz = measured_khz(first, read(source), counter.wrap_mask)
    if not khz:
        raise NoClock(f"{what} stands still; bring the interface up, or enable timestamping on it")
    if abs(khz / counter.khz - 1) * 1e9 > MAX_RATE_PPB:
        raise Unusable(
            f"{what} runs at {khz:.0f} kHz, not the nominal {counter.khz}; "
            f"set `khz` in a [[clock]] named {plan.name}"
        )
