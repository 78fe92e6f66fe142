"""Opens the source that a clock's plan asks for, or the best that its device offers.

Every kind of source. To add one, write its file and list it here.
"""

import time

from phcsyncd import locations
from phcsyncd.sources import cpu, page, ptp, register, simulated, verbs
from phcsyncd.sources.base import NoClock, NoReading, NotOffered, Source, Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import AnyKey, ClockPlan, Kind, Route, Standalone
from phcsyncd.sources.ptp import PhcSource

_ALL: tuple[type[Kind], ...] = (
    register.Register,
    page.Page,
    verbs.Verbs,
    ptp.Ptp,
    ptp.Cycles,
    cpu.Cpu,
    simulated.Simulated,
)

#: By the name that the config's `source` gives.
KINDS = {kind.name: kind for kind in _ALL}
STANDALONE = {kind.name: kind for kind in _ALL if issubclass(kind, Standalone)}
#: Best first.
ROUTES = {
    route.name: route
    for route in sorted((kind for kind in _ALL if issubclass(kind, Route)), key=lambda r: r.rank)
}
#: The kind that reads PHC time.
PHC_KIND = ptp.Ptp.name
#: The kind that gives cycles with no RDMA function.
CYCLES_KIND = ptp.Cycles.name


def all_keys() -> list[AnyKey]:
    """All that the kinds bring. A key has one meaning, whichever kind takes it."""
    by_name: dict[str, AnyKey] = {}
    for kind in _ALL:
        for key in kind.keys:
            if by_name.setdefault(key.name, key) != key:
                raise TypeError(f"{kind.name}'s key `{key.name}` is another kind's; rename it")
    return list(by_name.values())


def identity_of(plan: ClockPlan) -> str:
    """The same for as long as the counter is, whatever it is called."""
    if plan.kind in STANDALONE:
        return STANDALONE[plan.kind].identity(plan)
    return locations.DeviceCounter(plan.device, plan.is_phc).identity


def phc_beside(plan: ClockPlan) -> ClockPlan | None:
    """The PHC that a clock with no device asks for. A device's is the planner's to find."""
    return STANDALONE[plan.kind].phc_beside(plan) if plan.kind in STANDALONE else None


def plan_of(name: str, identity: str) -> ClockPlan | None:
    """How to read the counter that has this identity."""
    for kind in STANDALONE.values():
        if plan := kind.plan_of(name, identity):
            return plan
    counter = locations.split_identity(identity)
    return ClockPlan(name, device=counter.device, is_phc=counter.is_phc) if counter else None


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
