"""Opens the source that a clock's plan asks for, or the best that its device offers."""

from contextlib import closing
from math import ceil

from phcsyncd.linux.uverbs import DRIVERS_WITH_PAGE
from phcsyncd.model.burst import Counter
from phcsyncd.sources.base import ClockPlan, NoClock, Source, Unusable
from phcsyncd.sources.cpu import CpuSource
from phcsyncd.sources.discovery import Device, discover, find_device
from phcsyncd.sources.page import Page, PageSource, Trail
from phcsyncd.sources.ptp import PtpSource, phc_counter
from phcsyncd.sources.simulated import DEFAULT_KHZ, SimulatedSource
from phcsyncd.sources.verbs import VerbsSource

#: Why each route to a NIC's cycles is preferred to those after it.
ROUTES = {
    "verbs": "it reads the whole counter, with no system call",
    "ptp": "the kernel reads the counter itself",
    "page": "the counter can't be read, so PHC readings are inverted through the clock page",
}


def open_source(plan: ClockPlan, trail: Trail) -> Source:
    if plan.source == "simulated":
        return SimulatedSource(plan.khz or DEFAULT_KHZ, plan.drift_ppb, plan.bits)
    source = CpuSource() if plan.source == "cpu" else _open_on_device(plan, trail)
    if plan.khz:
        source.counter = source.counter._replace(khz=plan.khz)
    return source


def routes_to_cycles(device: Device) -> list[str]:
    """The routes worth trying, best first."""
    if device.driver not in DRIVERS_WITH_PAGE:
        return ["verbs"]
    try:
        with closing(Page(device)) as page:
            has_register = page.context.has_counter_register
    except Unusable:
        has_register = False  # the page's route will say why
    return list(ROUTES) if has_register else ["ptp", "page"]


def open_cycles(route: str, device: Device, trail: Trail) -> Source:
    if not device.rdma_name:
        raise Unusable(f"{device.label} has no RDMA function now; waiting for it")
    if route == "verbs":
        return VerbsSource(device)
    if route == "page":
        return PageSource(device, trail)
    counter = _counter_on_page(device)
    return PtpSource(_ptp_path(device), counter)


def open_phc(device: Device) -> PtpSource:
    path = _ptp_path(device)
    try:
        counter = phc_counter(tick_ns=ceil(_counter_on_page(device).resolution_ns))
    except Unusable:
        counter = phc_counter()
    return PtpSource(path, counter)


def most_telling(failures: list[Unusable]) -> Unusable:
    """What can be cured matters more than what the device lacks."""
    return next((error for error in failures if not isinstance(error, NoClock)), failures[-1])


def _open_on_device(plan: ClockPlan, trail: Trail) -> Source:
    devices = discover()
    device = find_device(plan.device, devices)
    if device is None and plan.is_phc and plan.device.startswith("/"):
        device = Device(plan.device, ptp_path=plan.device)
    if device is None:
        present = ", ".join(device.label for device in devices) or "none"
        raise Unusable(
            f"the device {plan.device} is not present (found: {present}); waiting for it"
        )
    if plan.ptp_path:
        device = device._replace(ptp_path=plan.ptp_path)
    if plan.is_phc:
        return open_phc(device)
    failures = []
    for route in [plan.source] if plan.source else routes_to_cycles(device):
        try:
            return open_cycles(route, device, trail)
        except Unusable as error:
            failures.append(error)
    raise most_telling(failures)


def _ptp_path(device: Device) -> str:
    if not device.ptp_path:
        raise NoClock(f"{device.label} has no PHC; if it should, set `ptp` to its /dev/ptpN")
    return device.ptp_path


def _counter_on_page(device: Device) -> Counter:
    with closing(Page(device)) as page, closing(PtpSource(_ptp_path(device), phc_counter())) as phc:
        return page.counter(phc.device.frequency_ppb())
