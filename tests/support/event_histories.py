"""Writes the history of a simulated host with known steps and slews, and lists its events.

The host is a `tests.support.world.World`, so the segments come from the real model.
"""

from tests.support import histories
from tests.support.utc_scenarios import history_report

NIC = histories.NIC._replace(khz=156_250)


def save_history(folder, world, about=NIC):
    """End the world's model, write its segments as a history in `folder`, and return `folder`."""
    world.pipeline.finish()
    histories.write(folder, about, world.segments)
    world.forget_segments()
    return folder


def list_events(path, *arguments):
    """Return the events that `history events --json` finds in a history."""
    return history_report("events", path, *arguments)["events"]


def run_with_steps(world, *sizes_ns):
    """Step the world's system clock by each size, with 4 s of sampling around each step."""
    for size_ns in sizes_ns:
        world.run(4).step_ns += size_ns
    return world.run(4)
