"""What a daemon has published of its config, so that commands read devices as it does.

Shares out what clocks have in common: a PHC's budget of reads, and a card's process.

Decides which clocks to serve, from the config and the devices seen. It opens none.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from math import ceil
from typing import NamedTuple

from pydantic import ValidationError

from phcsyncd import locations
from phcsyncd.daemon.config.schema import ClockConfig, Config
from phcsyncd.locations import CLOCK_NAME, PHC_SUFFIX, config_path
from phcsyncd.model.burst import Settings
from phcsyncd.shm.files import read_header
from phcsyncd.sources.budget import Pace, driver_named, pace_of
from phcsyncd.sources.discovery import Device, find_device, without
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import (
    CYCLES_KIND,
    PHC_KIND,
    STANDALONE,
    identity_of,
    phc_beside,
    plan_of,
)
from phcsyncd.system import read_text
from phcsyncd.units import NS_PER_S

#: So many of a card's clocks take every burst: those of four ports, which come first.
FULL_CLOCKS = 8
#: The rest take one burst in two at most, and this many a second between them.
LEAST_STRIDE, OTHERS_BURSTS_PER_S = 2, 1024
#: Drivers whose RDMA functions have a counter that is read apart from the PHC.
_DRIVERS_WITH_COUNTER = ("mlx4_core", "mlx5_core")


class Planned(NamedTuple):
    plan: ClockPlan
    #: Clocks with the same key share a sampler. None waits for its device to be seen.
    sampler: str | None
    #: The device's present name, for people.
    label: str = ""
    device: Device | None = None

    @property
    def identity(self) -> str:
        return identity_of(self.plan)

    @property
    def addresses(self) -> str:
        return self.device.addresses if self.device else ""


class _User(NamedTuple):
    """A clock whose device has been seen."""

    plan: ClockPlan
    device: Device

    @property
    def shared_clock(self) -> Hashable:
        return self.device.phc or self.device.identity

    @property
    def card(self) -> str:
        return self.device.card or self.device.identity

    @property
    def precedence(self) -> tuple[bool, str, bool]:
        """By address, where physical functions come before virtual ones and sub-functions."""
        is_on_card = self.device.identity.startswith(self.device.card)
        return not is_on_card, self.plan.device, self.plan.is_phc

    @property
    def reads_a_counter(self) -> bool:
        may_have_one = bool(self.plan.kind) or self.device.driver in _DRIVERS_WITH_COUNTER
        return may_have_one and not self.plan.is_phc


def share(clocks: list[Planned], config: Config) -> list[Planned]:
    """Give each clock of a device its pace and its sampler."""
    users = [_User(clock.plan, clock.device) for clock in clocks if clock.device]
    by_phc: dict[Hashable, list[_User]] = defaultdict(list)
    for user in users:
        by_phc[user.shared_clock].append(user)
    given = {clock.name: clock for clock in config.clock}
    paces = {key: _pace(group, given, config.settings) for key, group in by_phc.items()}
    samplers = _samplers(by_phc.values())

    by_name = {clock.plan.name: clock for clock in clocks}
    totals = Counter(samplers[user.card] for user in users)
    places: Counter[str] = Counter()
    for user in sorted(users, key=lambda user: user.precedence):
        pace, sampler = paces[user.shared_clock], samplers[user.card]
        places[sampler] += 1
        is_full = places[sampler] <= FULL_CLOCKS
        stride = 1 if is_full else _stride(totals[sampler] - FULL_CLOCKS, pace)
        plan = user.plan._replace(pace=pace, phc_path=user.device.ptp_path, stride=stride)
        by_name[plan.name] = by_name[plan.name]._replace(plan=plan, sampler=sampler)
    return list(by_name.values())


def _pace(users: list[_User], given: dict[str, ClockConfig], settings: Settings) -> Pace:
    """Where names of one PHC differ, the strictest holds for all."""
    device = users[0].device
    keys = [given[user.plan.name] for user in users if user.plan.name in given]
    budgets = [key.reads_per_second for key in keys if key.reads_per_second]
    crosses = [key.cross_timestamps for key in keys if key.cross_timestamps is not None]
    has_two = any(user.plan.is_phc for user in users) and any(u.reads_a_counter for u in users)
    return pace_of(
        driver_named(device.phc.driver or device.driver if device.phc else device.driver),
        min(budgets, default=None),
        min(crosses, default=None),
        settings.interval_ns,
        counters=2 if has_two else 1,
    )


def _samplers(users_of_each_phc: Iterable[list[_User]]) -> dict[str, str]:
    """From each card to its sampler's key. Cards that share a PHC share a sampler."""
    groups: list[set[str]] = []
    for users in users_of_each_phc:
        cards = {user.card for user in users}
        apart = [group for group in groups if group.isdisjoint(cards)]
        groups = [*apart, cards.union(*(group for group in groups if group not in apart))]
    return {card: min(group) for group in groups for card in group}


def _stride(others: int, pace: Pace) -> int:
    bursts_per_s = NS_PER_S / pace.interval_ns
    return max(LEAST_STRIDE, ceil(others * bursts_per_s / OTHERS_BURSTS_PER_S))


class _Match(NamedTuple):
    """What a config's `device` was first found to mean."""

    identity: str
    phc_owner: str


class Planner:
    """It remembers devices, so that a clock follows its own through a rename or an absence."""

    def __init__(self) -> None:
        self._seen: dict[str, Device] = {}
        self._matches: dict[str, _Match] = {}

    def plan(self, config: Config, present: list[Device]) -> dict[str, Planned]:
        for device in present:
            self._remember(device)
        # A name goes to a device that is here before one that has left.
        here = {device.identity for device in present}
        devices = sorted(self._seen.values(), key=lambda device: device.identity not in here)
        if config.clock:
            wanted = [self._configured(clock, devices) for clock in config.clock]
            wanted += [phc for planned in wanted if (phc := _phc_of(planned))]
        else:
            kept = without(config.exclude, devices)
            wanted = [planned for device in kept for planned in _discovered(device)]
            wanted += [
                Planned(ClockConfig(name=name, source=name).plan._replace(is_optional=True), name)
                for name, kind in STANDALONE.items()
                if kind.is_default
            ]
        plans: dict[str, Planned] = {}
        for planned in wanted:
            if CLOCK_NAME.fullmatch(planned.plan.name):
                plans.setdefault(planned.plan.name, planned)
        return {planned.plan.name: planned for planned in share(list(plans.values()), config)}

    def _remember(self, device: Device) -> None:
        """In a reset, a device's RDMA function or its PHC may be gone while the rest lives on."""
        known = self._seen.get(device.identity, device)
        if known.rdma_name and not device.rdma_name:
            return
        if known.phc and not device.phc:
            device = device._replace(phc=known.phc, possible_phcs=())
        self._seen[device.identity] = device._replace(
            has_cycles=device.has_cycles or known.has_cycles,
            addresses=device.addresses if device.netdevs else known.addresses,
        )

    def _configured(self, clock: ClockConfig, devices: list[Device]) -> Planned:
        plan = clock.plan
        if not clock.device:
            return Planned(plan, f"{clock.source} {clock.name}")

        device, is_node = self._find(clock.device, devices), clock.device.startswith("/")
        is_phc = clock.name.endswith(PHC_SUFFIX) or (clock.source == PHC_KIND and is_node)
        if device is None:
            plan = plan._replace(device=clock.device, is_phc=is_phc)
            if not (is_node and is_phc):
                return Planned(plan, None, clock.device)
            # A container may have the node and no sysfs entry for it.
            node = Device(clock.device).with_ptp(clock.ptp or clock.device, devices)
            return Planned(plan, clock.device, clock.device, node)
        is_phc |= clock.source in (None, PHC_KIND) and not device.rdma_name
        plan = plan._replace(device=device.identity, is_phc=is_phc)
        return Planned(plan, device.identity, device.label, device.with_ptp(clock.ptp, devices))

    def _find(self, name: str, devices: list[Device]) -> Device | None:
        match = self._matches.get(name)
        device = self._seen[match.identity] if match else None
        # A node stays with its own clock when its netdev goes over to a PHY's.
        if device is None or (name.startswith("/") and _match_of(device) != match):
            device = find_device(name, devices)
        # A netdev with no clock is not yet worth following, and may be about to be renamed.
        if device and device.may_have_clock:
            self._matches[name] = _match_of(device)
        return device


def _match_of(device: Device) -> _Match:
    return _Match(device.identity, device.phc.owner if device.phc else "")


def _discovered(device: Device) -> list[Planned]:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", device.label).lstrip("_.-")[: 63 - len(PHC_SUFFIX)]
    kind = None if device.rdma_name else CYCLES_KIND
    plan = ClockPlan(name, kind, device.identity, is_optional=True)
    cycles = Planned(plan, device.identity, device.label, device)
    has_cycles = bool(device.rdma_name) or device.has_cycles
    phc = _phc_of(cycles)
    return [cycles] * has_cycles + ([phc] if phc else [])


def _phc_of(cycles: Planned) -> Planned | None:
    """The clock NAME.phc, which shares the sampler of NAME."""
    plan = cycles.plan
    if beside := phc_beside(plan):
        return cycles._replace(plan=beside)
    if plan.is_phc or not (cycles.device and cycles.device.has_phc):
        return None
    name = plan.name + PHC_SUFFIX
    return cycles._replace(
        plan=ClockPlan(name, PHC_KIND, plan.device, True, plan.ptp_path, is_optional=True)
    )


def encode_config(config: Config) -> str:
    return config.model_dump_json(exclude_unset=True)


def published_config(runtime_dir: str) -> Config:
    """The last daemon's, or the defaults."""
    try:
        return Config.model_validate_json(read_text(config_path(runtime_dir)))
    except ValidationError:
        return Config()


def published_plan(name: str, runtime_dir: str, planned: dict[str, Planned]) -> ClockPlan | None:
    """How to read the counter that a timeline names: as planned, if any plan is for that one."""
    path = os.path.realpath(os.path.join(locations.clocks_dir(runtime_dir), name))
    header = read_header(path) if locations.CLOCK_NAME.fullmatch(name) else None
    if header is None:
        return None
    identity = header.identity.decode(errors="replace")
    for entry in (planned.get(name), *planned.values()):
        if entry and entry.identity == identity:
            return entry.plan._replace(name=name)
    return plan_of(name, identity)
