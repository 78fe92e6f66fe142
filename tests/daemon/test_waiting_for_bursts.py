"""Waiting for a new burst, which protects a fresh stamp from a counter that has just jumped."""

import time

import pytest

from phcsyncd import Status
from phcsyncd.reader.shared import BurstWait, BurstWaitOutcome, SharedStore, wait_for_new_bursts
from tests.support.harness import SIM, raw_ns, settled, simulated
from tests.support.world import S, World

NAME = "eth0.phc"


@pytest.mark.parametrize("route", ["settle", "socket", "shared memory"])
def test_a_stamp_just_after_a_step_back_is_not_taken_for_an_old_one(host, on_host, route):
    phc = host.nic("eth0", "0000:03:00.0", "ice").phc
    daemon = on_host().start(NAME)
    with daemon.connect() as client, daemon.open(NAME) as clock:
        old = phc.truth()
        assert old.admits(settled(clock, old))
        client.now(NAME)  # so the next burst is as far off as it can be
        phc.start_ns -= phc.truth().stamp - old.stamp
        new = phc.truth()
        if route == "socket":
            assert len(client.convert(NAME, [], settle=True)) == 0
        elif route == "shared memory":
            assert wait_for_new_bursts([SharedStore(NAME, str(daemon.runtime_dir))]) == [
                BurstWaitOutcome.CONFIRMED
            ]
        [answer] = client.convert(NAME, [new.stamp], settle=route == "settle")
        assert new.admits(answer) or answer.status == Status.AMBIGUOUS
        assert new.admits(client.convert(NAME, [new.stamp], near_ns=time.time_ns())[0])


def test_the_wait_still_works_after_the_device_was_lost(host, on_host):
    phc = host.nic("eth0", "0000:03:00.0", "ice").phc
    daemon = on_host().start(NAME)
    phc.is_removed = True
    daemon.wait_state(NAME, "holdover")
    phc.is_removed = False
    daemon.wait_state(NAME, "tracking")
    assert wait_for_new_bursts([SharedStore(NAME, str(daemon.runtime_dir))]) == [
        BurstWaitOutcome.CONFIRMED
    ]


def test_every_part_of_a_large_batch_settles(daemon):
    old = simulated()
    settled(daemon.open(), old)
    with daemon.connect() as client:
        times = client.convert("sim", [old.stamp] * 10_000 + [simulated().stamp], settle=True)
    assert set(times.status) == {Status.SETTLED}


def test_the_wait_ends_at_once_if_the_daemon_has_stopped(new_daemon):
    daemon = new_daemon(SIM).start("sim")
    truth = simulated()
    daemon.stop()
    assert wait_for_new_bursts([SharedStore("sim", str(daemon.runtime_dir))]) == [
        BurstWaitOutcome.NOT_SAMPLED
    ]
    assert truth.admits(daemon.open().convert(truth.stamp))


def present_world():
    """Return a simulated host that has run for a second, and whose clocks match this machine's."""
    world = World()
    world.raw_ns = world.monotonic_ns = raw_ns() - 11 * S // 10
    world.step_ns = time.time_ns() - raw_ns()
    return world.run(1)


def test_a_burst_that_read_the_counter_before_the_wait_began_does_not_count():
    world = present_world()
    wait = BurstWait(world.writer.timeline)
    world.preempted_ns = raw_ns() - world.raw_ns + S // 100
    world.burst()
    assert world.model.update().newest.raw_ns == world.raw_ns and wait.outcome() is None
    world.preempted_ns = 0
    world.run(bursts=1)
    assert wait.outcome() is BurstWaitOutcome.CONFIRMED


@pytest.mark.parametrize("jumped", [False, True])
def test_the_wait_ends_when_the_device_gives_no_readings(jumped):
    world = present_world()
    wait = BurstWait(world.writer.timeline)
    world.is_silent, world.has_jumped = True, jumped
    world.run(bursts=8)
    assert wait.outcome() is (BurstWaitOutcome.SUSPECT if jumped else BurstWaitOutcome.NOT_SAMPLED)
