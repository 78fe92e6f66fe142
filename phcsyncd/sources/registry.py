"""Every kind of source. To add one, write its file and list it here."""

from phcsyncd import places
from phcsyncd.sources import cpu, page, ptp, register, simulated, verbs
from phcsyncd.sources.kind import AnyKey, ClockPlan, Kind, Route, Standalone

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
    return places.DeviceCounter(plan.device, plan.is_phc).identity


def phc_beside(plan: ClockPlan) -> ClockPlan | None:
    """The PHC that a clock with no device asks for. A device's is the planner's to find."""
    return STANDALONE[plan.kind].phc_beside(plan) if plan.kind in STANDALONE else None


def plan_of(name: str, identity: str) -> ClockPlan | None:
    """How to read the counter that has this identity."""
    for kind in STANDALONE.values():
        if plan := kind.plan_of(name, identity):
            return plan
    counter = places.split_identity(identity)
    return ClockPlan(name, device=counter.device, is_phc=counter.is_phc) if counter else None
