"""The list of every kind of source, and the code that opens the right one for a clock.

To add a kind, write its file and add its class to `_ALL`. The config's schema, the planner and
`doctor` all take the kinds from here.

`SourceOpener` opens the kind that a clock's plan names. If the plan names none, it tries the kinds
that suit the device in order of rank.
"""

import time

from phcsyncd import locations
from phcsyncd.sources import cpu, page, ptp, register, simulated, verbs
from phcsyncd.sources.base import CounterSource, NoClock, NoReading, NotOffered, Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.sources.kind import (
    AnyKey,
    ClockPlan,
    DeviceSourceKind,
    SourceKind,
    StandaloneSourceKind,
)
from phcsyncd.sources.ptp import PhcSource

_ALL: tuple[type[SourceKind], ...] = (
    register.RegisterKind,
    page.PageKind,
    verbs.VerbsKind,
    ptp.PtpKind,
    ptp.CyclesKind,
    cpu.CpuKind,
    simulated.SimulatedKind,
)

#: Every kind, by the name that the config's `source` gives.
KINDS = {kind.name: kind for kind in _ALL}
#: The kinds whose counter belongs to no device.
STANDALONE = {kind.name: kind for kind in _ALL if issubclass(kind, StandaloneSourceKind)}
#: The kinds that read a device's cycle counter, best first.
DEVICE_KINDS = {
    kind.name: kind
    for kind in sorted((k for k in _ALL if issubclass(k, DeviceSourceKind)), key=lambda k: k.rank)
}
#: The kind that reads PHC time.
PHC_KIND = ptp.PtpKind.name
#: The kind that reads cycles on a device with no RDMA function.
CYCLES_KIND = ptp.CyclesKind.name


#: Another kind may report a different counter width, which would end the clock's timeline. So the
#: kind that has worked is given up only after this many failures in a row on a device that is
#: present.
_FAILURES_BEFORE_NEXT = 4
#: How long `open_with_retries` keeps trying, and the pause between its attempts.
_OPEN_TIMEOUT_S, _RETRY_S = 10, 0.1


def all_keys() -> list[AnyKey]:
    """Return the config keys of all the kinds.

    Raises TypeError if two kinds define one name differently, because a key must have one meaning.
    """
    by_name: dict[str, AnyKey] = {}
    for kind in _ALL:
        for key in kind.keys:
            if by_name.setdefault(key.name, key) != key:
                raise TypeError(f"{kind.name}'s key `{key.name}` is another kind's; rename it")
    return list(by_name.values())


def identity_of(plan: ClockPlan) -> str:
    """Return the identity of a plan's counter, which stays the same if the clock is renamed."""
    if plan.kind in STANDALONE:
        return STANDALONE[plan.kind].identity(plan)
    return locations.DeviceCounter(plan.device, plan.is_phc).identity


def companion_phc(plan: ClockPlan) -> ClockPlan | None:
    """Return the plan of the NAME.phc clock that a standalone clock asks for, or None.

    The PHC of a device is found by the planner instead.
    """
    return STANDALONE[plan.kind].companion_phc(plan) if plan.kind in STANDALONE else None


def plan_of(name: str, identity: str) -> ClockPlan | None:
    """Return a plan that reads the counter with this identity, or None if it is not valid."""
    for kind in STANDALONE.values():
        if plan := kind.plan_of(name, identity):
            return plan
    counter = locations.split_identity(identity)
    return ClockPlan(name, device=counter.device, is_phc=counter.is_phc) if counter else None


class SourceOpener:
    """Opens one clock's source, and opens it again whenever it is lost."""

    def __init__(self, plan: ClockPlan, card: Card, only_kind: str | None = None) -> None:
        """With `only_kind`, try that kind of a device's source whichever one the plan names."""
        self._plan, self._card, self._only_kind = plan, card, only_kind or plan.kind
        self._standalone = STANDALONE[plan.kind]() if plan.kind in STANDALONE else None
        self._device_kinds = {name: kind(card) for name, kind in DEVICE_KINDS.items()}
        self._failures = 0
        #: The name of the kind that was last opened successfully, or "".
        self.kind = ""
        #: Clocks of one card for which this is equal, and not "", should have the same counter.
        self.shared_counter = ""

    def open(self) -> CounterSource:
        """Open the source. Raises Unusable, or NoReading if the next burst should try again."""
        plan = self._plan
        source: CounterSource
        if self._standalone:
            source, self.kind = self._standalone.open(plan), self._standalone.name
        elif plan.is_phc:
            phc = self._card.phc(self._find_device(), plan.rate_limit)
            source, self.kind = PhcSource(phc), PHC_KIND
            self.shared_counter = f"the time of {phc.device.path}"
        else:
            device = self._find_device()
            source, self.kind = self._open_cycles(device)
            self.shared_counter = _shared_cycle_counter(device)
            if device.driver == "mlx4_core":
                source.counter = source.counter._replace(may_lack_carry=True)
        if plan.khz:
            source.counter = source.counter._replace(khz=plan.khz)
        return source

    def open_with_retries(self, waits_for_page: bool = True) -> CounterSource:
        """Open the source, and sleep and retry while that raises NoReading. Raises Unusable.

        This is for commands. A sampler must not sleep, because it serves other clocks too. With
        `waits_for_page`, it also waits for the refresh that a clock page needs before it is read.
        """
        deadline_s = time.monotonic() + _OPEN_TIMEOUT_S
        while True:
            try:
                source = self.open()
            except NoReading as error:
                if time.monotonic() >= deadline_s:
                    raise Unusable(str(error)) from None
                time.sleep(_RETRY_S)
            else:
                if waits_for_page and isinstance(source, page.PageSource):
                    source.wait_for_refresh()
                return source

    def _find_device(self) -> ClockDevice:
        plan = self._plan
        return self._card.find(plan.device, plan.ptp_path, plan.phc_path)

    def _open_cycles(self, device: ClockDevice) -> tuple[CounterSource, str]:
        """Open the device's cycle counter, and return the source and the name of its kind.

        If the plan names a kind, or one has worked recently, only that kind is tried.
        """
        chosen = self._only_kind or (self.kind if self._failures < _FAILURES_BEFORE_NEXT else "")
        if not device.rdma_name and (not chosen or self._device_kinds[chosen].needs_rdma):
            raise Unusable(f"{device.label} has no RDMA function at present; waiting for it")
        failures = []
        for name, kind in self._device_kinds.items():
            if name == chosen or (not chosen and kind.suits(device)):
                try:
                    source = kind.open(self._plan, device)
                except Unusable as error:
                    failures.append(error)
                else:
                    self._failures = 0
                    return source, name
        self._failures += 1
        raise most_informative(failures)


def _shared_cycle_counter(device: ClockDevice) -> str:
    """Return a name for a device's cycle counter that other functions of its card may share.

    An mlx5 card has one counter for all its functions, whether or not they share a PHC. On other
    cards, only functions with the same PHC are known to.
    """
    if device.driver == "mlx5_core":
        return "the card's cycles"
    return f"the cycles of {device.ptp_path}" if device.ptp_path else ""


def most_informative(failures: list[Unusable]) -> Unusable:
    """Return the failure that is most useful to report, when every kind has failed.

    The first choice is a failure that the operator can fix. The next says that the device has no
    clock, and the last says only that one kind does not apply.
    """
    fixable = [error for error in failures if not isinstance(error, NoClock)]
    no_clock = [error for error in failures if not isinstance(error, NotOffered)]
    return fixable[0] if fixable else (no_clock or failures)[-1]
