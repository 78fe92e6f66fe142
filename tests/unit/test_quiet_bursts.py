"""Bursts that only confirm the published line, which C takes without waking the model."""

import random

import pytest

from phcsyncd import Status
from tests.support.world import CYCLES, PHC, S, World


def test_most_bursts_of_a_steady_clock_are_quiet():
    world = World(ppm=12).run(10)
    before = world.quiet_bursts
    assert world.run(20).quiet_bursts - before > 0.8 * 20 * 16
    assert world.wrong() == []


@pytest.mark.parametrize("counter", [CYCLES, PHC])
@pytest.mark.parametrize("read_at", [0, 0.5, 1])
def test_live_answers_hold_and_the_same_segments_settle_as_with_no_quiet_bursts(counter, read_at):
    quiet, woken = (World(counter, ppm=-30, read_at=read_at) for _ in range(2))
    woken.pipeline.renew = lambda burst: False
    rng = random.Random(1)
    for _ in range(600):
        ppm, system_ppm = (rng.uniform(-size, size) * (rng.random() < 0.1) for size in (0.01, 2))
        for world in (quiet, woken):
            world.ppm, world.system_ppm = world.ppm + ppm, world.system_ppm + system_ppm
            world.run(bursts=1)
        for event in [*quiet.events[-14:], quiet.event()] if len(quiet.events) > 16 else []:
            assert event.admits(quiet.ask(event.stamp))
            assert event.admits(quiet.ask_checked(event.stamp))
    assert quiet.quiet_bursts > 200 and woken.quiet_bursts == 0
    assert quiet.segments == woken.segments


def test_live_times_rise_across_the_bursts():
    world = World(ppm=7).run(10)
    for _ in range(40):
        stamp = world.event().stamp
        world.run(bursts=2)
        times_ns = [world.ask(stamp + counts).time_ns for counts in range(-400, 400)]
        assert times_ns == sorted(times_ns)


@pytest.mark.parametrize(
    ("field", "change"),
    [("count", 200), ("step_ns", 1), ("monotonic_ns", 500), ("tai_offset_s", 37), ("is_silent", 1)],
)
def test_any_upset_wakes_the_model_at_once(field, change):
    world = World().run(10)
    while world.pipeline.deadline_raw_ns - world.raw_ns < S // 2:
        world.run(bursts=1)
    before = world.quiet_bursts
    assert world.run(bursts=1).quiet_bursts == before + 1
    setattr(world, field, getattr(world, field) + change)
    assert world.run(bursts=1).quiet_bursts == before + 1


def test_a_quiet_burst_keeps_the_line_live_and_its_bound_narrow():
    world = World().run(10)
    for _ in range(32):
        answer = world.run(bursts=1).ask(world.event().stamp)
        assert answer.status == Status.LIVE and answer.bound_ns < 200
