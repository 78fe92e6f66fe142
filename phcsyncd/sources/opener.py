"""Opens the source that a clock's plan asks for, or the best that its device offers."""

import time

from phcsyncd.sources.base import NoClock, NoReading, NotOffered, Source, Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.device import Device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.ptp import PhcSource
from phcsyncd.sources.registry import PHC_KIND, ROUTES, STANDALONE

#: Another route may see another width of counter, and so end the timeline. So the one that has
#: worked is left only once it has failed this many times in a row, on a device that is there.
FAILURES_BEFORE_NEXT = 4
#: For a command, which has nothing else to do meanwhile.
PATIENCE_S, RETRY_S = 10, 0.1


class Opener:
    """Opens one clock's source, and again whenever it is lost."""

    def __init__(self, plan: ClockPlan, card: Card) -> None:
        self._plan, self._card = plan, card
        self._standalone = STANDALONE[plan.kind]() if plan.kind in STANDALONE else None
        self._routes = {name: route(card) for name, route in ROUTES.items()}
        self._failures = 0
        #: The kind that has worked, or "".
        self.kind = ""

    def open(self) -> Source:
        """Raises Unusable, or NoReading if it is worth trying again at the next burst."""
        plan = self._plan
        source: Source
        if self._standalone:
            source, self.kind = self._standalone.open(plan), self._standalone.name
        elif plan.is_phc:
            phc = self._card.phc(self._find_device().ptp_node(), plan.pace)
            source, self.kind = PhcSource(phc), PHC_KIND
        else:
            source, self.kind = self._open_cycles(self._find_device())
        if plan.khz:
            source.counter = source.counter._replace(khz=plan.khz)
        return source

    def open_patiently(self) -> Source:
        deadline_s = time.monotonic() + PATIENCE_S
        while True:
            try:
                return self.open()
            except NoReading as error:
                if time.monotonic() >= deadline_s:
                    raise Unusable(str(error)) from None
                time.sleep(RETRY_S)

    def _find_device(self) -> Device:
        plan = self._plan
        return self._card.find(plan.device, plan.ptp_path, plan.phc_path)

    def _open_cycles(self, device: Device) -> tuple[Source, str]:
        chosen = self._plan.kind or (self.kind if self._failures < FAILURES_BEFORE_NEXT else "")
        if not device.rdma_name and (not chosen or self._routes[chosen].needs_rdma):
            raise Unusable(f"{device.label} has no RDMA function now; waiting for it")
        failures = []
        for name, route in self._routes.items():
            if name == chosen or (not chosen and route.suits(device)):
                try:
                    source = route.open(self._plan, device)
                except Unusable as error:
                    failures.append(error)
                else:
                    self._failures = 0
                    return source, name
        self._failures += 1
        raise most_telling(failures)


def most_telling(failures: list[Unusable]) -> Unusable:
    """First what can be cured, then what the device lacks, and last what only one route does."""
    curable = [error for error in failures if not isinstance(error, NoClock)]
    lacking = [error for error in failures if not isinstance(error, NotOffered)]
    return curable[0] if curable else (lacking or failures)[-1]
