"""Keys of the config that may not do here what was meant."""

import os
from collections.abc import Iterator

from phcsyncd.config.schema import Config
from phcsyncd.config.sharing import Planned
from phcsyncd.doctor.readings import Finding
from phcsyncd.sources.device import Device, find_device, why_not_found


def examine_keys(
    config: Config, devices: list[Device], planned: dict[str, Planned]
) -> Iterator[Finding]:
    for pattern in config.exclude:
        if not any(device.matches([pattern]) for device in devices):
            yield Finding("host", f"`exclude` has {pattern}, which matches no device here", False)
    for clock in config.clock:
        device = find_device(clock.device, devices) if clock.device else None
        if device is None:
            continue
        if clock.ptp and device.phc and os.path.realpath(clock.ptp) != device.ptp_path:
            text = (
                f"`ptp` is {clock.ptp}, but the kernel gives {device.ptp_path} as {device.label}'s "
                "PHC; remove `ptp`, unless the stamps do come from the other"
            )
            yield Finding(clock.name, text, False)
        if clock.cross_timestamps and not planned[clock.name].plan.pace.cross_timestamps:
            text = (
                "`cross_timestamps` has no effect; raise `reads_per_second`, and see that no other "
                "clock of its PHC turns it off"
            )
            yield Finding(clock.name, text, False)


def missing_devices(devices: list[Device], planned: dict[str, Planned]) -> Iterator[Finding]:
    for name, entry in planned.items():
        if entry.sampler is None:
            yield Finding(name, why_not_found(entry.label, devices))
