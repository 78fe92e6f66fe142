"""The model's answers in one scenario for each thing that a host or a counter can do.

Each test drives the real model, timeline and reader from a simulated `World`. A world takes 16
bursts a second and stamps one event between each two, so event 48 is the first after 3 s.
`World.wrong` lists the events that do not get their true time.
"""

import math
from array import array
from fractions import Fraction
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd import Status
from phcsyncd.answers import convert_with_finder
from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.native import BatchOptions, TimeWindow
from tests.support.world import CYCLES, PHC, T0, S, World


def event_counts(world):
    """Return how many events of each kind the model has counted, omitting kinds with none."""
    return {str(kind): count for kind, count in world.model.health.events.items() if count}


@pytest.mark.parametrize("khz", [78_125, 156_250, 1_000_000, 9_000_000])
def test_a_seconds_worth_of_ticks_is_a_second(khz):
    world = World(Counter(khz, 48, 48)).run(4)
    stamp = world.events[20].stamp
    assert abs(world.ask(stamp + khz * 1000).time_ns - world.ask(stamp).time_ns - S) < 20
    assert world.wrong() == [] and event_counts(world) == {}


def test_a_stamp_older_than_the_newest_burst_comes_earlier():
    world = World().run(2)
    now = world.event()
    assert abs(world.ask(now.stamp - 1000).time_ns - (now.earliest_ns - 6400)) < 20


def test_from_the_first_burst_on_an_answer_is_true_or_not_ready():
    world, statuses = World(ppm=50, read_at=0.98), set()
    for _ in range(40):
        world.run(bursts=1).wait(S // 20)
        answer = world.ask(world.event().stamp)
        assert answer.status == Status.NOT_READY or world.event().admits(answer)
        statuses.add(answer.status)
    assert statuses == {Status.NOT_READY, Status.LIVE}


def test_averaging_never_shrinks_the_bound_below_half_the_bracket():
    world = World(bracket_ns=1000, read_at=0.9).run(30)
    assert world.wrong() == []
    assert min(segment.bound_ns for segment in world.segments) >= 500


def test_a_stamp_is_live_and_then_settled_within_a_second():
    world = World().run(2)
    for _ in range(40):
        world.run(bursts=1)
        assert world.ask(world.events[-1].stamp).status == Status.LIVE
        assert world.ask(world.events[-16].stamp).status == Status.SETTLED


def test_silence_is_holdover_with_a_growing_bound_and_then_stale():
    world, seen = World(ppm=20).run(3), []
    world.is_silent = True
    for _ in range(22):
        world.run(0.5)
        seen.append(world.ask(world.event().stamp))
        assert seen[-1].status == Status.STALE or world.event().admits(seen[-1])
    assert [answer.status for answer in seen] == [Status.HOLDOVER] * 19 + [Status.STALE] * 3
    assert all(a.bound_ns < b.bound_ns for a, b in pairwise(seen[:19]))
    world.is_silent = False
    world.run(2)
    assert world.wrong() == [] and {segment.epoch for segment in world.segments} == {1}


def test_the_system_clock_is_still_watched_while_the_device_is_silent():
    world = World().run(3)
    world.is_silent = True
    world.run(1).step_ns += 3600 * S
    world.run(1).system_ppm = 80_000
    world.run(1)
    assert world.event().admits(world.ask(world.event().stamp)) and world.wrong() == []
    world.is_silent = False
    assert world.run(2).wrong() == []


def test_too_many_steps_in_a_silence_give_not_ready_until_the_device_returns():
    world = World(settings=Settings(holdover_ns=60 * S)).run(2)
    world.is_silent = True
    for i in range(300):
        world.step_ns += 1000 + i
        world.run(bursts=1)
    assert world.ask(world.event().stamp).status == Status.NOT_READY
    world.is_silent = False
    world.run(bursts=1)
    assert all(event.admits(world.ask(event.stamp)) for event in world.events[1:])


def test_a_long_silence_is_not_bridged():
    world = World().run(3)
    world.wait(200 * S)
    unwatched = world.event()
    world.wait(200 * S)
    world.run(2)
    assert world.ask(unwatched.stamp).status == Status.OUT_OF_RANGE
    assert world.wrong(unanswered=[48]) == []  # it came before the first burst after the gap
    assert event_counts(world) == {"long_gap": 1}


def test_a_stamp_from_the_future_or_too_wide_gets_no_time():
    world = World().run(2)
    now = world.event().stamp
    for stamp in (0, now + 156_250_000, now + 2**48, 5):
        assert world.ask(stamp).status == Status.OUT_OF_RANGE


def test_system_steps_are_flagged_and_move_neither_the_rate_nor_earlier_answers():
    world = World(ppm=25).run(3)
    early = world.events[10].stamp
    before = world.ask(early)
    for step_ns in (2 * S, -S):
        world.step_ns += step_ns
        world.run(bursts=1)
        inside = world.ask(world.events[-1].stamp)
        assert inside.status == Status.STEPPED and inside.bound_ns >= abs(step_ns)
        assert world.ask(world.event().stamp).bound_ns < 1000
        assert abs(world.model.figures().drift_ppb - 25_000) < 1000
        assert world.run(2).ask(world.events[-33].stamp) == inside
    assert world.ask(early) == before and world.wrong() == []
    assert event_counts(world) == {"system_step": 2}


def test_a_leap_second_is_distinguished_from_a_step():
    world = World()
    world.tai_offset_s = 37
    world.run(2).step_ns -= S
    world.tai_offset_s = 38
    assert world.run(2).wrong() == [] and event_counts(world) == {"leap_second": 1}
    assert [s.tai_offset_s for s in (world.segments[0], world.segments[-1])] == [37, 38]


def test_a_fast_slew_is_not_counted_as_a_step():
    world = World().run(2)
    world.system_ppm = 100_000
    world.run(2).system_ppm = 0
    assert world.run(2).wrong() == [] and event_counts(world) == {"system_slew": 2}


def test_suspend_begins_an_epoch_even_if_the_counter_seems_unbroken():
    world = World().run(2)
    world.step_ns += 60 * S
    world.suspended_ns += 60 * S
    world.run(2)
    assert world.wrong(unanswered=[32]) == []  # both epochs reach over the suspend
    assert event_counts(world) == {"suspend": 1} and world.ask(world.event().stamp).epoch == 2


def test_a_suspend_before_the_first_epoch_does_not_begin_a_second():
    world = World().run(bursts=1)
    world.step_ns += 60 * S
    world.suspended_ns += 60 * S
    assert world.run(2).wrong() == [] and world.ask(world.event().stamp).epoch == 1


def test_a_jump_that_the_source_saw_withdraws_the_line_until_a_burst_fits():
    world = World().run(2)
    world.is_silent = world.has_jumped = True
    assert world.run(bursts=1).ask(world.event().stamp).status == Status.NOT_READY
    assert world.model.checkpoint().epoch == 1
    world.is_silent = world.has_jumped = False
    assert world.run(bursts=1).wrong() == [] and world.ask(world.event().stamp).epoch == 1


def test_a_burst_from_before_the_last_is_rejected():
    world = World().run(2)
    world.wait(-S // 32)
    world.burst()
    world.wait(S // 32)
    assert world.model.health.rejected_readings == 4
    assert world.run(2).wrong() == [] and event_counts(world) == {}


def test_a_nominal_rate_in_the_wrong_unit_is_named_and_gives_no_time():
    world = World(ppm=999 * 10**6).run(1)
    assert world.model.has_wrong_rate and "runs at 156250" in world.model.health.fault
    assert {world.ask(event.stamp).status for event in world.events} == {Status.NOT_READY}
    assert world.model.figures() is world.model.checkpoint() is None


@pytest.mark.parametrize("factor", [0.025, 0.7, 0.9, 1.3, 40])
@pytest.mark.parametrize("jump", [0, -(10**11)])
def test_a_counter_whose_rate_changes_for_good_is_tracked_in_a_new_epoch(factor, jump):
    world = World(Counter(100_000, 64, 64)).run(8)
    world.wait(S // 100)
    world.ppm, world.count = (factor - 1) * 10**6, world.count + jump
    world.run(8)
    # Both lines are extended across the break, so the faster covers many of the other's values.
    near = math.ceil(2 * max(factor, 1 / factor))
    assert world.wrong(unanswered=range(128 - near, 130 + near)) == []
    fresh = world.event()
    answer = world.ask(fresh.stamp)
    assert fresh.admits(answer) and answer.status == Status.LIVE
    assert answer.epoch > 1 and answer.bound_ns < 2000


def test_a_device_that_is_silent_at_first_gets_a_line_that_reaches_back_one_holdover():
    world = World(settings=Settings(holdover_ns=S))
    world.is_silent = True
    for _ in range(48):
        world.step_ns += 1  # a step makes the model keep each burst
        world.run(bursts=1)
    world.is_silent = False
    world.run(2)
    assert world.wrong(unanswered=range(36)) == []
    assert world.ask(world.events[30].stamp).status == Status.OUT_OF_RANGE


@pytest.mark.parametrize("corrupt", [lambda d: d[:-9], lambda d: d.replace(b"[1,", b"[2,", 1)])
def test_a_checkpoint_that_is_torn_or_of_another_version_is_not_used(corrupt):
    data = World().run(2).model.checkpoint().encode()
    assert Checkpoint.decode(data).encode() == data and Checkpoint.decode(corrupt(data)) is None


@pytest.mark.parametrize("ppm", [20, 400, 700, 5000, -100_000])
@pytest.mark.parametrize("after_ms", [0, 30, 62])
def test_steering_a_phc_keeps_its_epoch(ppm, after_ms):
    world = World(PHC, start=T0).run(3)
    world.wait(after_ms * 10**6)
    world.ppm = ppm
    world.wait((63 - after_ms) * 10**6)
    world.burst()
    world.run(bursts=1).wait(S // 20)  # the change now lies before the last burst but one
    assert world.event().admits(world.ask(world.event().stamp))
    assert world.run(3).wrong() == [] and event_counts(world) == {"phc_steering": 1}


def test_an_unsteered_phc_far_ahead_still_gives_system_time():
    world = World(PHC, start=T0 + 160 * S, ppm=20).run(3)
    assert world.wrong() == [] and world.ask(world.events[10].stamp).status == Status.SETTLED


def test_a_phc_stepped_back_is_ambiguous_where_it_repeats():
    world = World(PHC, start=T0).run(5)
    world.count -= 2 * S
    world.run(5)
    statuses = [world.ask(event.stamp).status for event in world.events]
    assert statuses[20] == statuses[135] == Status.SETTLED
    assert statuses[60] == statuses[100] == Status.AMBIGUOUS
    # Two seconds on each side of the step, and an interval more where each line reaches the other.
    assert world.wrong(unanswered=range(80 - 33, 80 + 33)) == []
    assert event_counts(world) == {"phc_step": 1}


def test_a_phc_step_too_small_to_detect_widens_the_bound():
    world = World(PHC, start=T0).run(3)
    world.count += 10_000
    world.run(3)
    assert world.wrong() == [] and world.ask(world.events[48].stamp).bound_ns > 5000
    assert "phc_step" not in event_counts(world)


def test_a_phc_step_just_over_the_limit_begins_an_epoch():
    world = World(PHC, start=T0).run(3)
    world.count += 45_000
    world.run(bursts=2).wait(S // 20)
    assert world.event().admits(world.ask(world.event().stamp))
    assert event_counts(world) == {"phc_step": 1}


def test_a_simultaneous_phc_step_and_rate_change_are_both_detected():
    world = World(PHC, start=T0).run(3)
    world.count, world.ppm = world.count + 1040 * S, 20_000
    world.run(3)
    assert world.wrong() == [] and event_counts(world) == {"phc_step": 1, "phc_steering": 1}


def test_after_a_reset_old_stamps_keep_the_old_line():
    world = World().run(3)
    old = world.ask(world.events[10].stamp)
    world.count = 5
    world.run(bursts=2)
    assert world.event().admits(world.ask(world.event().stamp))
    assert world.run(2).ask(world.events[10].stamp) == old and world.wrong() == []
    assert event_counts(world) == {"counter_reset": 1}


def test_a_counter_that_has_wrapped_answers_only_recent_stamps():
    """The counter wraps in 4.3 s, so its holdover limit is 1.7 s."""
    world = World(Counter(10**6, 32, 32), start=5).run(14)
    now_ns = world.event().earliest_ns
    older = [e for e in world.events if 1.9 * S < now_ns - e.earliest_ns < 4 * S]
    assert older and {world.ask(event.stamp).status for event in older} == {Status.AMBIGUOUS}
    world.events[:] = [e for e in world.events if now_ns - e.earliest_ns < 1.6 * S]
    assert world.wrong() == [] and event_counts(world) == {"wrap": 3}
    assert len(world.events) > 20
    world.wait(2 * S)  # nearly half a wrap: a fresh stamp could pass for an old one
    assert world.ask(world.event().stamp).status == Status.STALE


@pytest.mark.parametrize("outage_s", [1, 2.5, 3.2, 4.2, 6])
def test_a_stamp_from_an_outage_with_a_reset_is_not_put_on_the_new_line(outage_s):
    world = World(Counter(750_000, 32, 32), start=3 * 10**9).run(7)
    events = []
    for number in range(64):
        world.wait(int(outage_s * S / 64))
        world.count = 1 if number == 32 else world.count
        events.append(world.event())
    world.run(bursts=1)
    for _ in range(48):
        now_ns = world.run(bursts=1).event().earliest_ns
        young = [e for e in events if now_ns - e.earliest_ns < world.counter.wrap_ns // 2]
        answers = [(event, world.ask(event.stamp)) for event in young]
        assert [(e, a) for e, a in answers if a.status.has_time and not e.admits(a)] == []
    assert world.run(2).event().admits(world.ask(world.event().stamp))


def test_a_stuck_counter_gives_no_time():
    world = World().run(3)
    world.ppm = -(10**6)
    world.run(1)
    assert world.ask(world.event().stamp).status == Status.NOT_READY
    assert "stands still" in world.model.health.fault
    world.ppm = 0
    # The new line extends back over the second of the stall, so it overlaps earlier values.
    assert world.run(3).wrong(unanswered=range(48 - 17, 64 + 17)) == []
    assert event_counts(world) == {"stuck_counter": 1, "counter_reset": 1}


@pytest.mark.parametrize("bursts", [1, 2, 16])
@pytest.mark.parametrize("catches_up", [False, True])
@pytest.mark.parametrize("after_ns", [0, S // 40], ids=["at a burst", "between two"])
def test_the_value_at_which_a_counter_stood_still_gets_no_time(after_ns, catches_up, bursts):
    world = World().run(3)
    world.wait(after_ns)
    still, world.ppm, since_ns = world.event().stamp, -(10**6), world.raw_ns
    world.run(bursts=bursts).ppm = 0
    world.count += catches_up * Fraction((world.raw_ns - since_ns) * CYCLES.khz, 10**6)
    for _ in range(32):
        assert not world.run(bursts=1).ask(still).status.has_time
    assert not any(segment.first <= still < segment.end for segment in world.segments)
    near_it = range(0) if catches_up else range(47 - bursts, 49 + 2 * bursts)
    assert world.wrong(unanswered=[*range(48, 48 + bursts), *near_it]) == []


@pytest.mark.parametrize("counter", [CYCLES, PHC], ids=["cycles", "phc"])
@pytest.mark.parametrize("bursts", [2, 5, 200])
@pytest.mark.parametrize("jump_ms", [-1400, -100, 1400])
@pytest.mark.parametrize("off_line_ms", [0, 11, -2000])
def test_a_value_that_was_jumped_to_and_stood_at_gets_no_other_time(
    counter, bursts, jump_ms, off_line_ms
):
    world = World(counter).run(3)
    count, since_ns = world.count, world.raw_ns
    world.count, world.ppm = count + jump_ms * counter.khz, -(10**6)
    still = world.run(bursts=bursts).events[-bursts:]
    passed_ms = Fraction(world.raw_ns - since_ns, 10**6)
    world.count, world.ppm = count + (passed_ms + off_line_ms) * counter.khz, 0
    world.run(bursts=2)
    for _ in range(64):
        assert not world.run(bursts=1).ask(still[0].stamp).status.has_time
    for event in world.events[1:-16]:  # those that follow a burst, and have settled
        stamps, window = memoryview(array("Q", [event.stamp])), TimeWindow(near_ns=event.latest_ns)
        [answer] = convert_with_finder(world.writer.timeline, stamps, window, BatchOptions()).times
        assert event.admits(answer) or (event in still and not answer.status.has_time)


@pytest.mark.parametrize("jump_ms", [-30_000, -1400, 1400])
@pytest.mark.parametrize("reads", [1, 4])
def test_a_standstill_that_only_one_burst_sees_gets_no_other_time(reads, jump_ms):
    world = World(PHC).run(3)
    world.spoil = lambda readings: readings[:reads]
    count, world.ppm = world.count, -(10**6)
    world.count += jump_ms * PHC.khz
    still = world.run(bursts=1).events[-1]
    world.count, world.ppm = count + 20 * S, 0
    answer = world.run(3).ask(still.stamp)
    assert not answer.status.has_time


def test_a_coarse_tick_is_not_mistaken_for_a_stuck_counter():
    world = World(PHC._replace(tick_ns=4_000_000), start=T0)
    world.spoil = lambda rs: [r._replace(value=r.value - r.value % 4_000_000) for r in rs]
    world.run(3).burst()  # at once, as after a step
    world.run(2)
    assert all(a.end == b.first for a, b in pairwise(world.segments))


@pytest.mark.parametrize("net_ns", [0, 2 * S])
@pytest.mark.parametrize("silent_bursts", [0, 3])
def test_the_interval_of_a_hidden_step_gets_no_time(net_ns, silent_bursts):
    world = World(ppm=25).run(3)
    world.step_ns += 5 * S
    world.wait(S // 32)
    inside = world.event()
    world.step_ns += net_ns - 5 * S
    world.wait(S // 32)
    world.is_silent = bool(silent_bursts)
    world.burst(has_hidden_step=True)
    for _ in range(silent_bursts):
        assert not world.run(bursts=1).ask(inside.stamp).status.has_time
        assert world.model.checkpoint() is None
    world.is_silent = False
    for _ in range(32):
        assert not world.ask(inside.stamp).status.has_time
        assert world.run(bursts=1).event().admits(world.ask(world.event().stamp))
    assert not any(segment.first <= inside.stamp < segment.end for segment in world.segments)
    assert world.wrong() == [] and event_counts(world) == {"system_step": 1}
    assert {segment.epoch for segment in world.segments} == {1}


@pytest.mark.parametrize("ppm", [100, -400, 20_000])
@pytest.mark.parametrize("clock", ["ppm", "system_ppm"])
@pytest.mark.parametrize("order", ["change, jump", "jump, change"])
def test_both_lines_hold_over_a_break_in_which_a_rate_changed(order, clock, ppm):
    world = World(PHC, start=T0).run(3)
    for what in order.split(", "):
        world.wait(S // 10)
        world.count += 100 * S * (what == "jump")
        setattr(world, clock, ppm if what == "change" else getattr(world, clock))
        for _ in range(4):
            world.events.append(world.event())
            world.wait(S // 4)
    assert world.run(2).wrong() == []


@pytest.mark.parametrize("second_ns", [S // 50, -S // 50, 50 * S])
def test_a_stamp_between_two_jumps_in_a_row_is_not_put_on_another_line(second_ns):
    world = World(PHC, start=T0).run(3)
    world.count += 100 * S
    world.run(bursts=1).wait(S // 100)
    world.events.append(world.event())
    world.count += second_ns
    assert world.run(2).wrong(unanswered=range(0) if second_ns > S else [48, 49, 50]) == []


def test_a_suspected_jump_withdraws_the_line_if_the_device_then_falls_silent():
    world = World(PHC, start=T0).run(3)
    world.count -= S
    world.run(bursts=1).is_silent = True
    assert world.run(bursts=1).ask(world.event().stamp).status == Status.NOT_READY


@pytest.mark.parametrize("bad_readings", [1, 4], ids=["one reading", "a whole burst"])
@pytest.mark.parametrize("wrong", [lambda v: v + 2**32, lambda v: 0, lambda v: 2**63 - 1])
def test_one_bad_sample_is_rejected_and_counted(bad_readings, wrong):
    world = World(PHC, start=T0).run(3)
    world.spoil = lambda rs: [
        r._replace(value=wrong(r.value)) if i < bad_readings else r for i, r in enumerate(rs)
    ]
    world.run(bursts=1).spoil = list
    assert world.ask(world.model.update().newest.stamp).status.has_time
    assert world.run(3).wrong() == []
    assert world.model.health.rejected_readings == bad_readings and event_counts(world) == {}


def test_a_counter_that_keeps_jumping_is_withdrawn():
    world = World().run(3)
    for _ in range(3):
        world.count += world.rng.randrange(10**9, 10**10)
        world.run(bursts=1)
    assert world.ask(world.events[10].stamp).status == Status.NOT_READY


@pytest.mark.parametrize("reset", [False, True])
def test_a_restart_goes_on_with_the_epoch_if_the_counter_did(reset):
    world = World(ppm=25).run(3)
    world.wait(S)
    world.events.append(world.event())
    world.step_ns += 5 * S
    world.count += reset * 10**11
    world.wait(S)
    world.restart()
    assert world.run(2).wrong() == []
    assert world.ask(world.event().stamp).epoch == 1 + reset


def test_a_restart_does_not_bring_back_a_withdrawn_line():
    world = World().run(3)
    world.ppm = -(10**6)
    world.run(1).restart()
    world.is_silent = True
    assert world.run(bursts=1).ask(world.event().stamp).status == Status.NOT_READY


def test_random_steering_does_not_exceed_the_segment_rate_limit():
    world = World()
    for _ in range(16 * 300):
        world.system_ppm = world.rng.uniform(-50, 50)
        world.run(bursts=1)
    assert len(world.segments) <= 200 + 300 * 2.7


@pytest.mark.parametrize("rate", [1, 128])
def test_answers_hold_at_the_slowest_and_the_fastest_burst_rate(rate):
    world = World(ppm=25, settings=Settings(interval_ns=S // rate)).run(6)
    world.system_ppm = 3
    assert world.run(4).wrong() == []
    assert world.ask(world.events[5 * rate].stamp).status == Status.SETTLED


def test_an_epochs_first_interval_covers_a_rate_change_that_the_second_conceals():
    world = World(PHC, settings=Settings(interval_ns=S))
    world.burst()
    # The first two intervals have the same mean rate, and only the third differs.
    for ppm in (100, 0, 0, 100, 100, 100, 100, 100, 100, 100, 100, 100):
        world.ppm = ppm
        world.wait(S // 2)
        world.events.append(world.event())
        if len(world.events) % 2 == 0:
            world.burst()
    assert world.ask(world.events[0].stamp).status == Status.SETTLED
    assert world.wrong() == []


def test_at_a_slow_burst_rate_an_interval_settles_by_its_deadline():
    world = World(settings=Settings(interval_ns=S)).run(6)
    stamp, newest_ns = world.events[-1].stamp, world.raw_ns
    world.model.advance(newest_ns + S)
    world.writer.publish(world.model.update())
    assert world.ask(stamp).status == Status.LIVE
    assert world.model.deadline_raw_ns < newest_ns + 2.4 * S
    world.model.advance(world.model.deadline_raw_ns)
    world.writer.publish(world.model.update())
    assert world.ask(stamp).status == Status.SETTLED


@pytest.mark.parametrize("pause_s", [3, 20, 60, 600, 86_400])
@pytest.mark.parametrize("counter", [CYCLES, PHC], ids=["cycles", "phc"])
def test_a_restored_virtual_machine_costs_only_the_stamps_of_one_interval(counter, pause_s):
    world = World(counter, ppm=25).run(12)
    before = [world.ask(event.stamp) for event in world.events[:160]]
    world.raw_ns += pause_s * S
    world.monotonic_ns += pause_s * S
    world.run(bursts=2)
    for _ in range(32):
        world.run(bursts=1).wait(1000)
        assert world.event().admits(world.ask(world.event().stamp))
    assert world.wrong(unanswered=[192]) == []
    assert [world.ask(event.stamp) for event in world.events[:160]] == before


def test_a_counter_that_goes_back_in_a_gap_is_not_taken_for_one_that_stood_still():
    world = World().run(6)
    world.count -= 3 * 156_250_000
    world.wait(S)
    repeated_events = world.event()
    world.wait(4 * S)
    assert world.run(2).ask(repeated_events.stamp).status == Status.AMBIGUOUS


def test_a_lasting_rise_in_read_latency_is_not_treated_as_congestion():
    world = World(bracket_ns=2400).run(10)
    world.bracket_ns = 2900
    world.run(2).ppm = Fraction(1, 10)
    event = world.run(4).events[-20]
    assert abs(world.ask(event.stamp).time_ns - event.earliest_ns) < 20


@pytest.mark.parametrize("allowance_ppb", [0, 1, 5000])
def test_whatever_the_allowance_only_a_real_slew_counts_as_one(allowance_ppb):
    world = World(settings=Settings(holdover_ns=60 * S, allowance_ppb=allowance_ppb)).run(4)
    world.is_silent = True
    world.run(20)  # a false slew at each burst would overflow the provisional segments
    assert world.event().admits(world.ask(world.event().stamp)) and event_counts(world) == {}
    world.system_ppm = 50
    assert event_counts(world.run(1)) == {"system_slew": 1}


@settings(max_examples=60)
@given(
    st.integers(-(10**9), 10**9),
    st.integers(0, 100_000),
    st.lists(st.integers(1, 2 * S // 16), min_size=2, max_size=2),
)
def test_no_lasting_step_or_slew_puts_a_checked_answer_outside_its_bound(step_ns, ppm, lengths_ns):
    """After a wait, the system clock is stepped and then slewed in the same direction.

    The slew may begin and end at any point between two bursts.
    """
    world, events = World(ppm=25, read_at=0.05).run(1), []
    begin_ns, end_ns = accumulate([world.raw_ns + lengths_ns[0], lengths_ns[1]])
    for tick in range(1, 48):
        was_begun = world.raw_ns >= begin_ns
        world.wait(S // 128)
        world.step_ns += step_ns * (world.raw_ns >= begin_ns and not was_begun)
        world.system_ppm = (ppm if step_ns > 0 else -ppm) * (begin_ns <= world.raw_ns < end_ns)
        if tick % 8 == 0:
            world.burst()
        events.append(world.event())
        assert all(event.admits(world.ask_checked(event.stamp)) for event in events)


DISTURBANCES = st.one_of(
    st.tuples(st.just("step_ns"), st.integers(-(10**15), 10**15)),
    st.tuples(st.just("system_ppm"), st.integers(-100_000, 100_000)),
    st.tuples(st.just("count"), st.integers(-(10**10), 10**10)),
    st.tuples(st.just("is_silent"), st.booleans()),
    st.tuples(st.just("restart"), st.integers(0, 5 * S)),
)


def repeated_events(world, jumps):
    """Return the numbers of the events whose stamps also occur, or nearly so, across a jump."""
    stamps = [event.stamp for event in world.events]
    reach = 2 * world.settings.interval_ns * world.counter.khz // 10**6
    return {
        number
        for begin, end in pairwise([0, *jumps, len(stamps)])
        for number, stamp in enumerate(stamps)
        if not begin <= number < end and stamps[begin] - reach < stamp < stamps[end - 1] + reach
    }


@settings(max_examples=120)
@given(
    st.sampled_from([CYCLES, PHC]),
    st.lists(st.tuples(DISTURBANCES, st.integers(4, 30)), max_size=6),
)
def test_no_sequence_of_disturbances_gives_a_wrong_time_or_turns_time_back(counter, disturbances):
    world = World(counter, start=10**13, ppm=25, read_at=0.05).run(2)
    # This event precedes the first burst, so the model cannot know if a later epoch repeats it.
    del world.events[0]
    jumps = []
    for (what, value), bursts in disturbances:
        if what == "restart":
            world.run(1).wait(value)
            world.restart()
        elif what == "step_ns":
            world.step_ns += value
        elif what != "count":
            setattr(world, what, value)
        elif not world.is_silent:
            world.count += value
            jumps.append(len(world.events))
        world.run(bursts=bursts)
    world.is_silent = False
    assert world.run(2).wrong(unanswered=repeated_events(world, jumps)) == []
    for a, b in pairwise(world.segments):
        if a.epoch == b.epoch:
            assert a.end == b.first
            assert a.end_ns <= b.time_ns or a.status == Status.STEPPED
