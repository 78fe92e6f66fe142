"""Examines each device: which clocks it offers, how they are read, and what is wrong with them.

`DeviceExaminer` opens a device's PHC and every kind of source that can read its cycle counter. It
checks that each clock runs at its nominal rate and that the sources agree, and fills in a
`DeviceReport`.

On mlx5 it also measures the clock page against the PHC. The two differ only in real-time mode,
which the device does not always report. `examine_bonds` warns of bonds whose ports have different
clocks.
"""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from phcsyncd.daemon.doctor.findings import (
    Finding,
    read_burst,
    read_narrowest,
    read_reference,
    with_retries,
)
from phcsyncd.model.burst import MAX_RATE_PPB, Settings, measured_khz, narrowest
from phcsyncd.sources import sysfs
from phcsyncd.sources.base import (
    CounterSource,
    NoClock,
    NoReading,
    Unusable,
    extrapolate_reading,
    lies_between,
)
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import ClockDevice, find_device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.page import PageSource
from phcsyncd.sources.phc_reader import PRECISE_FAILURES
from phcsyncd.sources.ptp import PhcSource
from phcsyncd.sources.registry import (
    CYCLES_KIND,
    DEVICE_KINDS,
    PHC_KIND,
    SourceOpener,
    most_informative,
)
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage
from phcsyncd.system import read_timex
from phcsyncd.utc.leaps import LAST_KNOWN_OFFSET_S

#: The entry in a report's `capabilities` for mlx5's real-time mode.
REAL_TIME = "real-time mode"
#: How long a clock is timed for, to check its rate.
_RATE_S = 0.1
#: The tolerance when two sources are compared. A count from the `page` source may be off by one.
_ROUNDING_COUNTS = 2


@dataclass(slots=True)
class DeviceReport:
    """What the doctor found out about one device. `doctor --json` prints these fields."""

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
    #: The kind of source that the daemon would use, and why.
    source: str | None = None
    why: str | None = None
    #: Whether all the kinds of source that work show the same count, or None if not compared.
    routes_agree: bool | None = None
    #: The ioctl that reads the PHC, or the kind of source if the device has no PHC.
    method: str | None = None
    tick_ns: int | None = None
    #: The reads that the daemon's scheduled bursts add up to, and the limit on them.
    reads_per_second: float | None = None
    budget_per_second: int | None = None
    page_less_phc_ns: int | None = None


class DeviceExaminer:
    """Examines one device, reading it as the plans of its clocks say that the daemon would.

    The results are left in `report` and `findings`.
    """

    def __init__(self, device: ClockDevice, card: Card, settings: Settings) -> None:
        self._device, self._card, self._settings = device, card, settings
        self.report = DeviceReport(
            device.label, device.identity, device.driver or None, phc=device.ptp_path or None
        )
        self.findings: list[Finding] = []
        self._phc: PhcSource | None = None

    def run(self, phc: ClockPlan | None, cycles: ClockPlan | None) -> None:
        """Examine the PHC and the cycle counter, each of which is skipped if its plan is None."""
        for plan, part in ((phc, self._examine_phc), (cycles, self._examine_cycles)):
            try:
                if plan:
                    part(plan)
            except Unusable as error:
                # Many devices have no clock, so that is a problem only with a driver that should
                # provide one.
                is_expected = self._device.driver in DRIVERS_WITH_PAGE
                self._add_finding(str(error), is_expected or not isinstance(error, NoClock))

    def _examine_phc(self, plan: ClockPlan) -> None:
        """Check that the PHC runs, and report its method, its tick and its timescale."""
        report, source = self.report, SourceOpener(plan, self._card).open_with_retries()
        assert isinstance(source, PhcSource)
        reader, path = source.phc.time, source.phc.device.path
        _check_rate(source, f"{path}'s time", plan)
        # Read often enough for a faulty PRECISE to be dropped, so that the report shows it.
        for _ in range(PRECISE_FAILURES if plan.rate_limit.cross_timestamps else 0):
            read_narrowest(source)
        seen, self._phc = read_reference(source), source
        report.capabilities.append(f"PHC ({reader.method})")
        report.method, report.tick_ns = reader.method, reader.tick.ns
        report.timescale = _timescale((seen.stamp - seen.earliest_ns) / 1e9)
        self._count_reads(plan)
        for method, why in reader.distrusted.items():
            self._add_finding(f"{path}'s {method} method is not used, as {why}", is_problem=False)
        if not self._device.rdma_name:
            report.source, report.why = PHC_KIND, "it has a PHC and no RDMA function"
            report.stamp_format, report.stamp_bits = "PHC nanoseconds", source.counter.stamp_bits

    def _examine_cycles(self, plan: ClockPlan) -> None:
        """Open every source of the cycle counter, report the one in use, and compare them all."""
        report = self.report
        self._add_capabilities()
        with ExitStack() as stack:
            sources = self._open_sources(plan, stack)
            kind = plan.kind or next(iter(sources))
            best = sources[kind]
            _check_rate(best, "its counter", plan)
            report.source, report.why = kind, DEVICE_KINDS[kind].why
            if kind != next(iter(sources)):
                report.why = "the config names it"
            report.method, report.khz = report.method or kind, best.counter.khz
            report.stamp_bits, report.wrap_bits = best.counter.stamp_bits, best.counter.wrap_bits
            report.capabilities += [f"cycles by {kind}" for kind in sources]
            # The `page` source shares the PHC's reads, which have been counted already.
            if kind != "page" or not self._phc:
                self._count_reads(plan)
            self._compare_sources(sources, plan)
            if "clock page" in report.capabilities:
                self._compare_page(sources)
        packed = "; packed PHC time from CQs that ask only for wallclock"
        report.stamp_format = "cycles" + packed * (REAL_TIME in report.capabilities)

    def _open_sources(self, plan: ClockPlan, stack: ExitStack) -> dict[str, CounterSource]:
        """Open each kind of source that works on the device, and return them by name, best first.

        Raises Unusable if the kind that the plan names fails, or if every kind does. `cycles` is
        tried only if the plan names it or nothing better works.
        """
        sources: dict[str, CounterSource] = {}
        failures, device = [], self._device
        for kind, source_kind in DEVICE_KINDS.items():
            is_possible = bool(
                device.rdma_name or not source_kind.needs_rdma
            ) and source_kind.suits(device)
            is_last_resort = kind == CYCLES_KIND and bool(sources)
            if kind != plan.kind and (is_last_resort or not is_possible):
                continue
            try:
                opener = SourceOpener(plan, self._card, only_kind=kind)
                source = opener.open_with_retries(waits_for_page=False)
                # The rate needs no refresh, and waiting would add up to 10 s for each device.
                if isinstance(source, PageSource):
                    source.skip_refresh()
                sources[kind] = stack.enter_context(closing(source))
            except Unusable as error:
                if kind == plan.kind:
                    raise
                # This kind would have been preferred, so its failure is worth reporting.
                if not (sources or plan.kind):
                    failures.append(error)
        if not sources:
            raise most_informative(failures)
        for failure in failures:
            if not isinstance(failure, NoClock):
                self._add_finding(str(failure), is_problem=False)
        return sources

    def _compare_sources(self, sources: dict[str, CounterSource], plan: ClockPlan) -> None:
        """Check that each pair of sources shows the same count.

        A mismatch is a problem unless the config already names a source other than the lower-ranked
        one.
        """
        report = self.report
        for a, b in combinations(sources, 2):
            agree = sources_agree(sources[a], sources[b])
            report.routes_agree = agree and report.routes_agree is not False
            if not agree:
                text = (
                    f"{a} and {b} show different counts, so one is wrong; check that "
                    f'{self._device.ptp_path} is this function\'s own PHC, and set source = "{a}"'
                )
                self._add_finding(text, plan.kind is None or plan.kind == b)

    def _compare_page(self, sources: dict[str, CounterSource]) -> None:
        """On mlx5, compare the clock page with the PHC, to detect an unannounced real-time mode."""
        direct = next((source for kind, source in sources.items() if kind != "page"), None)
        if self._phc and self._device.driver == "mlx5_core":
            found = _examine_page(self._device, direct, self._phc)
            self.report.page_less_phc_ns = found.page_less_phc_ns
            if found.note:
                self._add_finding(found.note, is_problem=False)
            if found.differs and REAL_TIME not in self.report.capabilities:
                self.report.capabilities.append(f"{REAL_TIME} (unannounced)")
                self.report.routes_agree = False

    def _add_capabilities(self) -> None:
        """Add the capabilities that the device's verbs context shows, if it has a clock page."""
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
        """Add the reads per second that the daemon makes for one clock to the report."""
        rate_limit, interval_ns = plan.rate_limit, plan.settings_from(self._settings).interval_ns
        reads = rate_limit.reads_per_burst * 1e9 / interval_ns
        reads += rate_limit.tick_reads - rate_limit.reads_per_burst if plan.is_phc else 0
        self.report.reads_per_second = round((self.report.reads_per_second or 0) + reads, 1)
        self.report.budget_per_second = rate_limit.budget_per_second

    def _add_finding(self, text: str, is_problem: bool) -> None:
        """Add a finding about this device, unless the same one has been added already."""
        if (finding := Finding(self._device.label, text, is_problem)) not in self.findings:
            self.findings.append(finding)


def sources_agree(a: CounterSource, b: CounterSource) -> bool:
    """Return whether a count from `b` agrees with counts from `a` just before and after it."""
    first, other, last = read_narrowest(a), read_narrowest(b), read_narrowest(a)
    mask = min(a.counter.wrap_mask, b.counter.wrap_mask)
    return lies_between(first, other, last, mask, _ROUNDING_COUNTS)


def _timescale(offset_s: float) -> str:
    """Describe a PHC's timescale as UTC, TAI or its own, from its offset to CLOCK_REALTIME."""
    timex = read_timex()
    tai_offset_s = (timex.tai_offset_s if timex else 0) or LAST_KNOWN_OFFSET_S
    name = (
        "UTC" if abs(offset_s) < 0.5 else "TAI" if abs(offset_s - tai_offset_s) < 0.5 else "its own"
    )
    return f"{name} ({offset_s:+.6f} s from CLOCK_REALTIME)"


def _check_rate(source: CounterSource, what: str, plan: ClockPlan) -> None:
    """Time a counter briefly, and raise Unusable if it has stopped or is far from its nominal rate.

    `what` names the counter in the message.
    """
    first, counter = read_narrowest(source), source.counter
    time.sleep(_RATE_S)
    khz = measured_khz(first, read_narrowest(source), counter.wrap_mask)
    if not khz:
        raise NoClock(f"{what} stands still; bring the interface up, or enable timestamping on it")
    if abs(khz / counter.khz - 1) * 1e9 > MAX_RATE_PPB:
        raise Unusable(
            f"{what} runs at {khz:.0f} kHz, not the nominal {counter.khz}; "
            f"set `khz` in a [[clock]] named {plan.name}"
        )


class _PageComparison(NamedTuple):
    """The result of comparing mlx5's clock page with its PHC."""

    #: The page's time minus the PHC's, or None if it could not be measured.
    page_less_phc_ns: int | None
    #: Whether the two differ by more than the measurement's error.
    differs: bool
    #: The text for the operator, or "" if there is nothing to report.
    note: str


def _examine_page(
    device: ClockDevice, direct: CounterSource | None, phc: CounterSource
) -> _PageComparison:
    """Compare the time that the clock page gives for a count with the PHC's time.

    `direct` is a source that reads the counter without using the page, or None if the device has
    none.
    """
    if direct is None:
        note = (
            "its counter can't be read, so nothing shows whether it is in real-time mode, where "
            "the `page` source is wrong; check that REAL_TIME_CLOCK_ENABLE is off in its firmware"
        )
        return _PageComparison(page_less_phc_ns=None, differs=False, note=note)
    with closing(MappedPage(device)) as page:
        offset_ns, error_ns = with_retries(lambda: _measure_page_offset(page, direct, phc))
        differs = abs(offset_ns) > error_ns
        if not (differs or page.is_real_time):
            return _PageComparison(offset_ns, differs=False, note="")
    note = (
        f"its clock page is {offset_ns:+} ns from its PHC, and they can diverge in real-time mode; "
        f"values from mlx5dv_ts_to_ns are not stamps of {device.ptp_path}, so convert raw cycles"
    )
    return _PageComparison(offset_ns, differs, note)


def _measure_page_offset(
    page: MappedPage, direct: CounterSource, phc: CounterSource
) -> tuple[int, int]:
    """Return the page's time minus the PHC's, and the error of that measurement, in nanoseconds."""
    info = page.read()
    phc_reading, cycles = narrowest(read_burst(phc)), narrowest(read_burst(direct))
    if info is None or info != page.read():
        raise NoReading("its clock page is busy or not valid; try again")
    # Extrapolate the count back to the moment of the PHC's reading. Extrapolating the PHC instead
    # would bring in the error of its steering.
    counter = direct.counter
    apart_ns = (
        cycles.before_ns + cycles.after_ns - phc_reading.before_ns - phc_reading.after_ns
    ) // 2
    then = extrapolate_reading(cycles.value - apart_ns * counter.khz // 10**6, cycles, counter)
    error_ns = (then.after_ns - then.before_ns + phc_reading.after_ns - phc_reading.before_ns) // 2
    return info.time_at(then.value) - phc_reading.value, error_ns + int(counter.resolution_ns) + 2


def examine_bonds(devices: list[ClockDevice]) -> list[Finding]:
    """Return a note for each bond whose ports have different PHCs, with their clocks' names."""
    findings = []
    for bond in sysfs.bonds():
        names = sysfs.ports_of(bond)
        ports = {name: port for name in names if (port := find_device(name, devices)) and port.phc}
        if len({port.phc for port in ports.values()}) > 1:
            clocks = ", ".join(
                f"{name} has {port.ptp_path} ({port.phc_label}.phc)" for name, port in ports.items()
            )
            text = (
                f"its ports' clocks differ, so it has no .phc clock of its own: {clocks}; convert "
                "each packet's stamp on the clock of the port that carried it"
            )
            findings.append(Finding(bond, text, is_problem=False))
    return findings
