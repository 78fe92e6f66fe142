"""Decides which clocks to serve, from the config and the devices seen. It opens none."""

import re
from typing import NamedTuple

from phcsyncd.config.schema import ClockConfig, Config
from phcsyncd.config.sharing import Planned, share
from phcsyncd.places import CLOCK_NAME, PHC_SUFFIX
from phcsyncd.sources.device import Device, find_device, without
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import CYCLES_KIND, PHC_KIND, STANDALONE, phc_beside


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
