"""Decides which clocks to serve, from the config and the devices seen. It does no I/O."""

import re
from typing import NamedTuple

from phcsyncd.config.schema import ClockConfig, Config
from phcsyncd.places import CLOCK_NAME, PHC_SUFFIX
from phcsyncd.sources.discovery import Device, find_device
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import PHC_KIND, STANDALONE, identity_of


class Planned(NamedTuple):
    plan: ClockPlan
    #: Clocks with the same key share a sampler. None waits for its device to be seen.
    sampler: str | None
    #: The device's present name, for people.
    label: str = ""

    @property
    def identity(self) -> str:
        return identity_of(self.plan)


class Planner:
    """It remembers devices, so that a clock follows its own through a rename or an absence."""

    def __init__(self) -> None:
        self._seen: dict[str, Device] = {}
        self._identities: dict[str, str] = {}

    def plan(self, config: Config, present: list[Device]) -> dict[str, Planned]:
        for device in present:
            # In a firmware reset the RDMA function is gone while the PHC lives on.
            known = self._seen.get(device.identity)
            if device.rdma_name or not (known and known.rdma_name):
                self._seen[device.identity] = device
        # A name goes to a device that is here before one that has left.
        here = {device.identity for device in present}
        devices = sorted(self._seen.values(), key=lambda device: device.identity not in here)
        if config.clock:
            wanted = [self._configured(clock, devices) for clock in config.clock]
            wanted += [
                _phc_of(planned)
                for planned in wanted
                if not planned.plan.is_phc and (planned.plan.ptp_path or self._has_phc(planned))
            ]
        else:
            wanted = [planned for device in devices for planned in _discovered(device)]
            wanted += [
                Planned(ClockConfig(name=name, source=name).plan._replace(is_optional=True), name)
                for name, kind in STANDALONE.items()
                if kind.is_default
            ]
        plans: dict[str, Planned] = {}
        for planned in wanted:
            if CLOCK_NAME.fullmatch(planned.plan.name):
                plans.setdefault(planned.plan.name, planned)
        return plans

    def _has_phc(self, planned: Planned) -> bool:
        device = self._seen.get(planned.plan.device)
        return bool(device and device.ptp_path)

    def _configured(self, clock: ClockConfig, devices: list[Device]) -> Planned:
        plan = clock.plan
        if not clock.device:
            return Planned(plan, f"{clock.source} {clock.name}")

        device = self._seen.get(self._identities.get(clock.device, ""))
        device = device or find_device(clock.device, devices)
        is_node = clock.device.startswith("/")
        is_phc = clock.name.endswith(PHC_SUFFIX) or (clock.source == PHC_KIND and is_node)
        if device is None:
            # A container may have the node and no sysfs entry for it.
            plan = plan._replace(device=clock.device, is_phc=is_phc)
            return Planned(plan, clock.device if is_node and is_phc else None, clock.device)
        self._identities[clock.device] = device.identity
        is_phc |= clock.source in (None, PHC_KIND) and not device.rdma_name
        return Planned(
            plan._replace(device=device.identity, is_phc=is_phc), device.identity, device.label
        )


def _discovered(device: Device) -> list[Planned]:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", device.label).lstrip("_.-")[: 63 - len(PHC_SUFFIX)]
    plan = ClockPlan(name, device=device.identity, is_optional=True)
    cycles = Planned(plan, device.identity, device.label)
    return [cycles] * bool(device.rdma_name) + [_phc_of(cycles)] * bool(device.ptp_path)


def _phc_of(cycles: Planned) -> Planned:
    plan = cycles.plan
    name = plan.name + PHC_SUFFIX
    return cycles._replace(
        plan=ClockPlan(name, PHC_KIND, plan.device, True, plan.ptp_path, is_optional=True)
    )
