"""Decides which clocks to serve, from the config and the devices that discovery found.

Planning opens no device, so `doctor` and `record` can use it too. It has two steps:

1. `Planner` lists the clocks. They are the config's, or with none there, those of every discovered
   device. A NIC that has a PHC also gets the clock NAME.phc. A bond whose ports have different
   PHCs gets a clock for each port instead.
2. `_assign_samplers` divides shared resources. Clocks on one PHC, or on its virtual clocks, share
   its budget of reads, and clocks on one card share a sampler process.

The daemon publishes its config in the runtime directory. The functions at the end of this module
write and read that copy, so that commands read a device in the same way as the daemon.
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
from phcsyncd.sources.budget import RateLimit, driver_limits, plan_rate_limit
from phcsyncd.sources.discovery import ClockDevice, exclude_devices, find_device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.phy import PHY_INTERVAL_NS
from phcsyncd.sources.registry import (
    CYCLES_KIND,
    PHC_KIND,
    STANDALONE,
    companion_phc,
    identity_of,
    plan_of,
)
from phcsyncd.system import read_text
from phcsyncd.units import NS_PER_S

#: This many of a card's clocks take every burst. It covers the counter and the PHC of four physical
#: ports, which have priority.
MAX_FULL_RATE_CLOCKS = 8
#: A card's other clocks take at most every second burst, and at most this many bursts a second
#: between them. That limits the cost of a card with hundreds of virtual functions.
MIN_STRIDE, STRIDED_BURSTS_PER_S = 2, 1024
#: The drivers whose RDMA functions have a cycle counter that is read separately from the PHC.
_DRIVERS_WITH_COUNTER = ("mlx4_core", "mlx5_core")


class PlannedClock(NamedTuple):
    """One clock that should be served, with its device and its sampler."""

    plan: ClockPlan
    #: The sampler's key. Clocks with the same key share a process. It is None while the clock's
    #: device has not been found, or is a bond with no single PHC.
    sampler: str | None
    #: The device's present name, for messages and `phcsyncd status`.
    label: str = ""
    device: ClockDevice | None = None

    @property
    def identity(self) -> str:
        """The text that identifies the counter in a timeline's header and in the history."""
        return identity_of(self.plan)

    @property
    def addresses(self) -> str:
        """The hardware addresses of the device's ports, or "" if there is no device."""
        return self.device.addresses if self.device else ""


class _DeviceMatch(NamedTuple):
    """The device, and the owner of its PHC, that a config's `device` was found to mean."""

    identity: str
    phc_owner: str


class Planner:
    """Plans the clocks for a config and a set of devices.

    It remembers every device that it has seen, so that a clock stays with its device when that is
    renamed or disappears for a while. A virtual clock never returns, so it is forgotten once it has
    gone, unless the config names it.
    """

    def __init__(self) -> None:
        #: Every device seen so far, by its identity.
        self._seen: dict[str, ClockDevice] = {}
        #: What each `device` in the config has been matched to.
        self._matches: dict[str, _DeviceMatch] = {}

    def plan(self, config: Config, present: list[ClockDevice]) -> dict[str, PlannedClock]:
        """Return the clocks to serve, by name, given the devices that are present.

        If two clocks would have the same name, the first is kept.
        """
        for device in present:
            self._remember(device)
        # Put present devices first, so that they win a name over devices that have gone.
        here = {device.identity for device in present}
        named = {clock.device for clock in config.clock}
        wanted_back = here | {m.identity for name, m in self._matches.items() if name in named}
        self._seen = {
            identity: device
            for identity, device in self._seen.items()
            if identity in wanted_back or not device.is_virtual_clock
        }
        devices = sorted(self._seen.values(), key=lambda device: device.identity not in here)
        if config.clock:
            wanted = [self._configured(clock, devices) for clock in config.clock]
            wanted += [phc for planned in wanted for phc in _phcs_beside(planned, devices)]
        else:
            kept = exclude_devices(config.exclude, devices)
            wanted = [planned for device in kept for planned in _discovered(device)]
            wanted += [
                PlannedClock(
                    ClockConfig(name=name, source=name).plan._replace(is_optional=True), name
                )
                for name, kind in STANDALONE.items()
                if kind.is_default
            ]
        plans: dict[str, PlannedClock] = {}
        for planned in wanted:
            if CLOCK_NAME.fullmatch(planned.plan.name):
                plans.setdefault(planned.plan.name, planned)
        assigned = _assign_samplers(list(plans.values()), config)
        return {planned.plan.name: planned for planned in assigned}

    def _remember(self, device: ClockDevice) -> None:
        """Record a device, keeping what was known of any parts that it lacks at present.

        During a reset, a device's RDMA function, PHC or netdevs may vanish while the rest remains.
        That must not change the plan.
        """
        known = self._seen.get(device.identity, device)
        if known.rdma_name and not device.rdma_name:
            return
        if known.phc and not device.phc and (device.rdma_name or not device.mixed_ports):
            device = device._replace(phc=known.phc, possible_phcs=())
        self._seen[device.identity] = device._replace(
            has_cycles=device.has_cycles or known.has_cycles,
            addresses=device.addresses if device.netdevs else known.addresses,
        )

    def _configured(self, clock: ClockConfig, devices: list[ClockDevice]) -> PlannedClock:
        """Plan one [[clock]] of the config. It has no sampler if its device is not found."""
        plan = clock.plan
        if not clock.device:
            return PlannedClock(plan, f"{clock.source} {clock.name}")

        device, is_node = self._find(clock.device, devices), clock.device.startswith("/")
        is_phc = clock.name.endswith(PHC_SUFFIX) or (clock.source == PHC_KIND and is_node)
        if device is None:
            plan = plan._replace(device=clock.device, is_phc=is_phc)
            if not (is_node and is_phc):
                return PlannedClock(plan, sampler=None, label=clock.device)
            # A container may have the /dev/ptpN node but no sysfs entry for it, so use it as given.
            node = ClockDevice(clock.device).with_ptp(clock.ptp or clock.device, devices)
            return PlannedClock(plan, sampler=clock.device, label=clock.device, device=node)
        is_phc |= clock.source in (None, PHC_KIND) and not device.rdma_name
        plan = plan._replace(device=_hardware_identity(device, devices), is_phc=is_phc)
        device = device.with_ptp(clock.ptp, devices)
        # A bond's RDMA device may also be named by its port or address, which means that port.
        if is_phc and device.mixed_ports and clock.device == device.label:
            return PlannedClock(plan, sampler=None, label=device.label)
        return PlannedClock(plan, device.identity, device.label, device)

    def _find(self, name: str, devices: list[ClockDevice]) -> ClockDevice | None:
        """Return the device that a config calls `name`, preferring the one matched earlier."""
        match = self._matches.get(name)
        device = self._seen.get(match.identity) if match else None
        # Look a /dev/ptpN up again if its device's PHC has changed, as when a netdev switches to
        # its PHY's clock. The node must keep meaning its own clock.
        if device is None or (name.startswith("/") and _match_of(device) != match):
            device = find_device(name, devices)
        # Do not remember a netdev that has no clock yet, because it may be about to be renamed.
        if device and device.may_have_clock:
            self._matches[name] = _match_of(device)
        return device


def _hardware_identity(device: ClockDevice, devices: list[ClockDevice]) -> str:
    """Return a device's identity, or for a VLAN or a bond that of the port whose PHC it has.

    Those have only a name, which one on another NIC may take.
    """
    if device.phc and device.identity in device.netdevs:
        ports = [d for d in devices if d.phc == device.phc and d.identity not in d.netdevs]
        return min((port.identity for port in ports), default=device.identity)
    return device.identity


def _match_of(device: ClockDevice) -> _DeviceMatch:
    return _DeviceMatch(device.identity, device.phc.owner if device.phc else "")


def _discovered(device: ClockDevice) -> list[PlannedClock]:
    """Plan the clocks of a discovered device: its cycle counter and its PHC, if it has them."""
    kind = None if device.rdma_name else CYCLES_KIND
    plan = ClockPlan(_clock_name(device.label), kind, device.identity, is_optional=True)
    cycles = PlannedClock(plan, device.identity, device.label, device)
    has_cycles = bool(device.rdma_name) or device.has_cycles
    return [cycles] * has_cycles + [_phc_clock(device)] * device.has_phc


def _clock_name(label: str) -> str:
    """Return the clock's name for a device's. Characters that it may not contain become `_`."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", label).lstrip("_.-")[: 63 - len(PHC_SUFFIX)]


def _phc_clock(device: ClockDevice, name: str = "", ptp_path: str | None = None) -> PlannedClock:
    """Plan the clock `name`.phc on a device's PHC. By default it is named after the device."""
    name = (name or _clock_name(device.phc_label)) + PHC_SUFFIX
    plan = ClockPlan(
        name, PHC_KIND, device.identity, is_phc=True, ptp_path=ptp_path, is_optional=True
    )
    return PlannedClock(plan, device.identity, device.phc_label, device)


def _phcs_beside(cycles: PlannedClock, devices: list[ClockDevice]) -> list[PlannedClock]:
    """Plan the PHC clocks that go with the config's clock NAME.

    That is NAME.phc if it has a PHC, or for a bond whose ports' PHCs differ, each port's clock.
    """
    plan, device = cycles.plan, cycles.device
    if beside := companion_phc(plan):
        return [cycles._replace(plan=beside)]
    if plan.is_phc or not (device and device.has_phc):
        return []
    if not device.mixed_ports:
        return [_phc_clock(device, plan.name, plan.ptp_path)]
    ports = (find_device(port, devices) for port in device.mixed_ports)
    return [_phc_clock(port) for port in ports if port and port.has_phc]


class _DeviceClock(NamedTuple):
    """A planned clock whose device has been found."""

    plan: ClockPlan
    device: ClockDevice

    @property
    def phc_key(self) -> Hashable:
        """A key that is equal for the clocks that read one physical PHC, and so share a budget."""
        return self.device.phc.physical if self.device.phc else self.device.identity

    @property
    def card(self) -> str:
        """A key that is equal for the clocks on one card."""
        return self.device.card or self.device.identity

    @property
    def priority(self) -> tuple[bool, bool, str, bool]:
        """A sort key by address, which puts physical functions first and virtual clocks last."""
        is_on_card = self.device.identity.startswith(self.device.card)
        return self.device.is_virtual_clock, not is_on_card, self.plan.device, self.plan.is_phc

    @property
    def reads_a_counter(self) -> bool:
        """Whether the clock may read a cycle counter that is separate from the PHC."""
        may_have_one = bool(self.plan.kind) or self.device.driver in _DRIVERS_WITH_COUNTER
        return may_have_one and not self.plan.is_phc


def _assign_samplers(clocks: list[PlannedClock], config: Config) -> list[PlannedClock]:
    """Return the clocks, with a rate limit, a stride and a sampler for each that has a device.

    A clock with a stride of N takes every Nth burst.
    """
    members = [_DeviceClock(clock.plan, clock.device) for clock in clocks if clock.device]
    by_phc: dict[Hashable, list[_DeviceClock]] = defaultdict(list)
    for member in members:
        by_phc[member.phc_key].append(member)
    configured = {clock.name: clock for clock in config.clock}
    rate_limits = {
        key: _rate_limit(group, configured, config.settings) for key, group in by_phc.items()
    }
    samplers = _sampler_keys(by_phc.values())

    by_name = {clock.plan.name: clock for clock in clocks}
    totals = Counter(samplers[member.card] for member in members)
    counts: Counter[str] = Counter()
    for member in sorted(members, key=lambda member: member.priority):
        rate_limit, sampler = rate_limits[member.phc_key], samplers[member.card]
        counts[sampler] += 1
        is_full_rate = counts[sampler] <= MAX_FULL_RATE_CLOCKS
        stride = 1 if is_full_rate else _stride(totals[sampler] - MAX_FULL_RATE_CLOCKS, rate_limit)
        plan = member.plan._replace(
            rate_limit=rate_limit, phc_path=member.device.ptp_path, stride=stride
        )
        by_name[plan.name] = by_name[plan.name]._replace(plan=plan, sampler=sampler)
    return list(by_name.values())


def _rate_limit(
    members: list[_DeviceClock], configured: dict[str, ClockConfig], settings: Settings
) -> RateLimit:
    """Return the rate limit for the clocks that share one PHC.

    If the config gives them different limits, the strictest applies to all. The budget is split
    evenly among all that is read: the cycle counter, the PHC, and each of its virtual clocks.
    """
    device = members[0].device
    configs = [configured[member.plan.name] for member in members if member.plan.name in configured]
    budgets = [each.reads_per_second for each in configs if each.reads_per_second]
    cross_choices = [each.cross_timestamps for each in configs if each.cross_timestamps is not None]
    phcs = len({member.device.phc for member in members if member.plan.is_phc})
    reads_counter = any(member.reads_a_counter for member in members)
    return plan_rate_limit(
        driver_limits(device.phc.driver or device.driver if device.phc else device.driver),
        min(budgets, default=None),
        min(cross_choices, default=None),
        max(settings.interval_ns, PHY_INTERVAL_NS if device.phc and device.phc.is_phy else 0),
        counters=max(phcs + reads_counter, 1),
        phcs=max(phcs, 1),
    )


def _sampler_keys(clocks_by_phc: Iterable[list[_DeviceClock]]) -> dict[str, str]:
    """Return the key of each card's sampler. Cards that share a PHC share a sampler."""
    groups: list[set[str]] = []
    for members in clocks_by_phc:
        cards = {member.card for member in members}
        disjoint = [group for group in groups if group.isdisjoint(cards)]
        groups = [*disjoint, cards.union(*(group for group in groups if group not in disjoint))]
    return {card: min(group) for group in groups for card in group}


def _stride(strided_clocks: int, rate_limit: RateLimit) -> int:
    """Return the stride that keeps a card's lower-priority clocks within their total rate."""
    bursts_per_s = NS_PER_S / rate_limit.interval_ns
    return max(MIN_STRIDE, ceil(strided_clocks * bursts_per_s / STRIDED_BURSTS_PER_S))


def encode_config(config: Config) -> str:
    """Return a config as JSON for publishing, with only the keys that were set."""
    return config.model_dump_json(exclude_unset=True)


def published_config(runtime_dir: str) -> Config:
    """Return the config that the latest daemon published, or the defaults if there is none."""
    try:
        return Config.model_validate_json(read_text(config_path(runtime_dir)))
    except ValidationError:
        return Config()


def published_plan(
    name: str, runtime_dir: str, planned: dict[str, PlannedClock]
) -> ClockPlan | None:
    """Return how to read the counter behind the timeline `name`, or None if that is unknown.

    The timeline's header identifies the counter. An entry of `planned` for the same counter is
    preferred, because it has the config's options. Otherwise a plan is derived from the identity.
    """
    path = os.path.realpath(os.path.join(locations.clocks_dir(runtime_dir), name))
    header = read_header(path) if locations.CLOCK_NAME.fullmatch(name) else None
    if header is None:
        return None
    identity = header.identity.decode(errors="replace")
    for entry in (planned.get(name), *planned.values()):
        if entry and entry.identity == identity:
            return entry.plan._replace(name=name)
    return plan_of(name, identity)
