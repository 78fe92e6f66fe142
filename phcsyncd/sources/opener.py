"""Opens the source that a clock's plan asks for, or the best that its device offers."""

from phcsyncd.sources.base import NoClock, Source, Unusable
from phcsyncd.sources.discovery import Device, discover, find_device, labels
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.ptp import open_phc
from phcsyncd.sources.registry import PHC_KIND, ROUTES, STANDALONE


class Opener:
    """Opens one clock's source, and again whenever it is lost."""

    def __init__(self, plan: ClockPlan) -> None:
        self._plan = plan
        self._standalone = STANDALONE[plan.kind]() if plan.kind in STANDALONE else None
        self._routes = {name: route() for name, route in ROUTES.items()}
        #: The kind that has worked, or "". It is kept, as another may see another width of counter.
        self.kind = ""

    def open(self) -> Source:
        plan = self._plan
        if self._standalone:
            source, self.kind = self._standalone.open(plan), self._standalone.name
        elif plan.is_phc:
            source, self.kind = open_phc(self._find_device()), PHC_KIND
        else:
            source, self.kind = self._open_cycles(self._find_device())
        if plan.khz:
            source.counter = source.counter._replace(khz=plan.khz)
        return source

    def _find_device(self) -> Device:
        plan, devices = self._plan, discover()
        device = find_device(plan.device, devices)
        if device is None and plan.is_phc and plan.device.startswith("/"):
            device = Device(plan.device, ptp_path=plan.device)
        if device is None:
            raise Unusable(
                f"the device {plan.device} is not present (found: {labels(devices)}); "
                "waiting for it"
            )
        return device._replace(ptp_path=plan.ptp_path or device.ptp_path)

    def _open_cycles(self, device: Device) -> tuple[Source, str]:
        if not device.rdma_name:
            raise Unusable(f"{device.label} has no RDMA function now; waiting for it")
        chosen, failures = self._plan.kind or self.kind, []
        for name, route in self._routes.items():
            if name == chosen or (not chosen and route.suits(device)):
                try:
                    return route.open(self._plan, device), name
                except Unusable as error:
                    failures.append(error)
        raise most_telling(failures)


def most_telling(failures: list[Unusable]) -> Unusable:
    """What can be cured matters more than what the device lacks."""
    return next((error for error in failures if not isinstance(error, NoClock)), failures[-1])
