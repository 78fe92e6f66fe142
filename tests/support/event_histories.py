"""Writes the histories of hosts whose steps and slews are known, and lists their events."""

from tests.support import histories
from tests.support.utc_scenarios import ask

NIC = histories.NIC._replace(khz=156_250)


def keep(folder, world, about=NIC):
    world.model.finish()
    histories.write(folder, about, world.segments + list(world.model.update().settled))
    world.segments = []
    return folder


def listed(path, *arguments):
    return ask("events", path, *arguments)["events"]


def stepped(world, *sizes_ns):
    for size_ns in sizes_ns:
        world.run(4).step_ns += size_ns
    return world.run(4)
