"""Conversion from a time to a stamp, in Python and C, over the socket and by the `stamp` command.

tests/unit/test_seqlock.py runs some of these tests again under sanitizers, and selects them by
words in their names.
"""

import asyncio
import contextlib
import json
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import Stamp, Status
from phcsyncd.model.segment import SEGMENT, pack_segment
from phcsyncd.native import TimeWindow
from phcsyncd.reader.clock import clock_over
from phcsyncd.reader.lookup import find_candidate, to_stamp
from phcsyncd.shm.files import retire
from tests.support.counter_scenarios import (
    in_history,
    in_shared_memory,
    random_scenario,
    repeatable,
    runtime_dir_of,
)
from tests.support.harness import ROOT, cli, compile_c, run, settled, simulated, wait_for
from tests.support.histories import FIRST, NIC, T0, S, export_of, seconds, write
from tests.support.timelines import HOUR_NS, new_writer, segment, update
from tests.support.world import CYCLES, PHC, World

SEEDS = st.integers(0, 2**32)
STORES = pytest.mark.parametrize("open_store", [in_shared_memory, in_history])


def exact_ns(line, position):
    """Return the exact time at a position on a segment, whose rate has 48 fractional bits."""
    return line.time_ns + ((position - line.first) * line.rate >> 48)


def times_in(scenario, rng, count=150):
    """Return random times within, or just outside, the scenario's segments."""
    lines = rng.choices(scenario.segments, k=count)
    return [rng.randint(line.time_ns - line.bound_ns, line.end_ns + 2) for line in lines]


def refusal(clock, time_ns):
    """Return the `NoTime` error that `to_stamp` must raise for this time."""
    with pytest.raises(phcsyncd.NoTime) as caught:
        clock.to_stamp(time_ns)
    return caught.value


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """Return a function that converts times to stamps with the C reader."""
    program = compile_c(tmp_path_factory.mktemp("c") / "to_stamp", ROOT / "tests/c/to_stamp.c")

    def ask(runtime_dir, name, times_ns):
        lines = run(program, runtime_dir, name, input=" ".join(map(str, times_ns))).stdout
        return [Stamp(*map(int, line.split())) for line in lines.splitlines()]

    return ask


@STORES
@settings(max_examples=60)
@given(seed=SEEDS)
def test_to_stamp_and_convert_undo_each_other_across_wraps_and_steps(open_store, seed):
    rng = random.Random(seed)
    scenario = random_scenario(rng)
    least_rate = min(line.rate for line in scenario.segments)
    # Where a run is stepped by over half a wrap, no near_ns can choose the wrap.
    half_wrap_ns = 2**scenario.wrap_bits * least_rate >> 49
    can_choose = sum(line.bound_ns for line in scenario.segments if line.status == 4) < half_wrap_ns
    with open_store(scenario, rng) as store:
        clock = clock_over(store)
        for time_ns in times_in(scenario, rng):
            found = to_stamp(store, time_ns, checked=False)
            # Stamp 0 is invalid and is replaced by 1, which may lie just past the end of a run.
            if found.status.has_time and can_choose and found.stamp != 1:
                [back] = clock.convert_many([found.stamp], near_ns=time_ns)
                back_ns = back.time_ns
                # A scenario's gaps can be smaller than a segment's bound.
                if back.status == Status.AMBIGUOUS:
                    near = TimeWindow(near_ns=time_ns)
                    back_ns, _ = find_candidate(store, found.stamp, near, recorded_only=True)
                assert abs(back_ns - time_ns) <= found.bound_ns
        stamps = [scenario.stamp(rng.randrange(s.first, s.end)) for s in scenario.segments * 4]
        for stamp, there in zip(stamps, clock.convert_many(stamps), strict=True):
            if there.status.has_time:
                back = to_stamp(store, there.time_ns, checked=False)
                if back.status != Status.AMBIGUOUS:
                    apart_ns = (stamp - back.stamp) % 2**scenario.wrap_bits * least_rate >> 48
                    assert apart_ns <= back.bound_ns and back.epoch == there.epoch
                    # They differ only where a counter has several stamps for a nanosecond.
                    assert back.stamp == stamp or least_rate < 2**49


@pytest.mark.parametrize(
    "open_store", [in_shared_memory, in_history, partial(in_history, damaged=2)]
)
@settings(max_examples=60)
@given(seed=SEEDS)
def test_a_stamp_is_the_first_at_or_after_its_time(open_store, seed):
    """With no steps, resets or gaps, every time has a stamp unless its record is corrupt."""
    rng = random.Random(seed)
    scenario = random_scenario(rng, disturbances=())
    places = [(exact_ns(s, p), p, s) for s in scenario.segments for p in range(s.first, s.end)]
    with open_store(scenario, rng) as store:
        for time_ns in times_in(scenario, rng):
            found = to_stamp(store, time_ns, checked=False)
            if time_ns < places[0][0]:
                assert found == (0, phcsyncd.NO_BOUND, Status.OUT_OF_RANGE, 0)
            elif time_ns <= places[-1][0]:
                at_ns, position, line = next(place for place in places if place[0] >= time_ns)
                if isinstance(open_store, partial) and not found.status.has_time:
                    continue
                if isinstance(open_store, partial) and found.stamp != scenario.stamp(position):
                    # The first stamp's record was lost, but another stamp has the same nanosecond.
                    assert at_ns == time_ns or not scenario.stamp(position)
                elif scenario.stamp(position):
                    assert found[:2] == (scenario.stamp(position), line.bound_ns + at_ns - time_ns)
                else:
                    assert found.stamp == 1 and found.bound_ns > line.bound_ns + at_ns - time_ns


@STORES
@settings(max_examples=60)
@given(seed=SEEDS)
def test_a_time_in_two_segments_is_ambiguous_and_a_time_in_none_has_no_stamp(open_store, seed):
    rng = random.Random(seed)
    scenario = random_scenario(rng)
    last_ns = scenario.segments[-1].end_ns
    with open_store(scenario, rng) as store:
        for time_ns in times_in(scenario, rng):
            status = to_stamp(store, time_ns).status
            covering_segments = sum(
                s.time_ns < time_ns < exact_ns(s, s.end - 1) for s in scenario.segments
            )
            assert covering_segments < 2 or status == Status.AMBIGUOUS
            assert not covering_segments or status <= Status.AMBIGUOUS
            is_near = any(
                s.time_ns - 2 * s.bound_ns - (s.rate >> 47) <= time_ns <= s.end_ns
                for s in scenario.segments
            )
            assert is_near or time_ns >= last_ns or not status.has_time


def test_the_c_fast_path_gives_the_same_stamps_as_python(in_c):
    for seed in range(30):
        rng = random.Random(seed)
        scenario = random_scenario(rng)
        last = scenario.segments[-1]
        times_ns = times_in(scenario, rng) + [
            last.end_ns + (i * last.rate >> 49) for i in range(50)
        ]
        with in_shared_memory(scenario, rng) as store:
            expected = [to_stamp(store, time_ns) for time_ns in times_ns]
            assert repeatable(in_c(runtime_dir_of(store), "t", times_ns)) == repeatable(expected)


def stepped_after(count, step_ns, more=60):
    """Return `count` one-second segments, one in which the system clock is stepped, and `more`."""
    *before, during = seconds(count + 1)
    during = during._replace(status=Status.STEPPED, bound_ns=100 + abs(step_ns))
    return [*before, during, *seconds(more, during.end, during.end_ns + step_ns)]


@pytest.mark.parametrize("is_phc", [False, True], ids=["within a run", "between two runs"])
def test_every_time_that_may_have_occurred_twice_is_ambiguous(storage, is_phc):
    """The clock is stepped back by 10 s between 20 s and 21 s, so 10 s to 21 s may be repeated."""
    storage.put(NIC._replace(is_phc=is_phc), stepped_after(20, -10 * S))
    clock = clock_over(storage.store())
    assert clock.to_stamp(T0 + 10 * S - 400) == (FIRST + 10 * S // 4 - 100, 100, Status.SETTLED, 1)
    for elapsed_ns in (10 * S + 400, 11 * S, 15 * S, 21 * S - 400):
        assert "showed that time twice" in str(refusal(clock, T0 + elapsed_ns))
    assert clock.to_stamp(T0 + 21 * S).stamp == FIRST + 31 * S // 4


def test_a_small_step_back_widens_its_interval_and_makes_only_the_ends_ambiguous(storage):
    storage.put(NIC, stepped_after(20, -4000))
    clock = clock_over(storage.store())
    assert clock.to_stamp(T0 + 20 * S + S // 2)[1:3] == (4100, Status.STEPPED)
    for elapsed_ns in (20 * S - 2000, 21 * S - 2000):
        assert refusal(clock, T0 + elapsed_ns).status == Status.AMBIGUOUS


def test_a_time_that_was_stepped_over_has_no_stamp(storage):
    storage.put(NIC, stepped_after(20, HOUR_NS))
    clock = clock_over(storage.store())
    assert clock.to_stamp(T0 + 19 * S)[1:3] == (100, Status.SETTLED)
    assert clock.to_stamp(T0 + 20 * S + 4)[1:3] == (100 + HOUR_NS, Status.STEPPED)
    assert "stepped over" in str(refusal(clock, T0 + HOUR_NS // 2))
    assert clock.to_stamp(T0 + HOUR_NS + 21 * S).stamp == FIRST + 21 * S // 4


@pytest.mark.parametrize("counter", [CYCLES, PHC], ids=["cycles", "phc"])
@pytest.mark.parametrize("step_ns", [0, 700, -700, S // 50, -S // 50, S, -S])
@pytest.mark.parametrize("share", [0.1, 0.9], ids=["early", "late"])
def test_the_models_own_segments_give_true_stamps_around_a_step(counter, step_ns, share):
    """The step comes early or late in an interval. Each event's true time is converted."""
    world = World(counter, ppm=30).run(3)
    interval_ns, events = world.settings.interval_ns, world.events[2:]
    for part in range(50):
        if part == round(share * 50):
            repeated_ns = range(world.event().earliest_ns + step_ns, world.event().earliest_ns)
            world.step_ns += step_ns
        world.wait(interval_ns // 50)
        events.append(world.event())
    world.burst()
    world.system_ppm = 100
    events += world.run(4).events[-64:-20]
    for stamp, time_ns, _ in events:
        found = Stamp(*world.writer.timeline.to_stamp(time_ns, False))
        if Status(found.status).has_time:
            assert abs(found.stamp - stamp) * 10**12 // (counter.khz * 1_000_030) <= found.bound_ns
            assert time_ns not in repeated_ns or found.bound_ns >= -step_ns
        else:
            after_ns = time_ns - repeated_ns.stop
            assert step_ns and min(step_ns, 0) - interval_ns < after_ns < abs(step_ns) + interval_ns


def test_an_open_clock_tracks_a_step_back_until_it_leaves_a_long_ring(tmp_path):
    lines = stepped_after(5000, -10 * S, more=9000)
    writer = new_writer(tmp_path, 48, 48, capacity=8192)
    writer.publish(update(lines[:5000]))
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        repeated_ns = T0 + 4995 * S
        assert clock.to_stamp(repeated_ns).stamp == FIRST + 4995 * S // 4
        provisional = [line._replace(status=Status.LIVE) for line in lines[5000:5002]]
        writer.publish(update([], provisional=provisional))
        assert refusal(clock, T0 + 4991 * S + 4).status == Status.AMBIGUOUS
        assert refusal(clock, T0 + 4990 * S + S // 2).status == Status.AMBIGUOUS
        writer.publish(update(lines[5000:8000]))
        assert refusal(clock, repeated_ns).status == Status.AMBIGUOUS
        assert clock.to_stamp(T0 + 9 * S).stamp == FIRST + 9 * S // 4
        writer.publish(update(lines[8000 : 5001 + 8192 - 64]))
        assert clock.to_stamp(repeated_ns).stamp == FIRST + 5005 * S // 4


def test_a_step_back_that_was_lost_with_its_records_still_makes_times_ambiguous(tmp_path):
    lines = stepped_after(20, -10 * S)
    [path] = (write(tmp_path, NIC, lines) / "history/nic").iterdir()
    path.write_bytes(path.read_bytes().replace(pack_segment(lines[20]), bytes(SEGMENT.size)))
    clock = phcsyncd.open_history(tmp_path, "nic")
    for elapsed_ns in (10 * S + S // 2, 15 * S, 20 * S + S // 2):
        assert refusal(clock, T0 + elapsed_ns).status == Status.AMBIGUOUS
    assert clock.to_stamp(T0 + 9 * S).stamp == FIRST + 9 * S // 4


def test_exports_that_overlap_give_one_stamp_and_an_emptied_one_none(tmp_path, caplog):
    write(tmp_path, NIC, seconds(100))
    parts = [export_of(tmp_path, range(T0 + a * S, T0 + b * S)) for a, b in ((0, 60), (30, 100))]
    (joined := tmp_path / "joined").write_bytes(b"".join(parts))
    clock, later = (phcsyncd.open_history(joined, "nic") for _ in range(2))
    for elapsed_ns in range(0, 100 * S, S // 2):
        assert clock.to_stamp(T0 + elapsed_ns + 1).stamp == FIRST + elapsed_ns // 4 + 1
    joined.write_bytes(b"")
    assert refusal(later, T0 + S).status == Status.OUT_OF_RANGE and "emptied" in caplog.text


def test_future_times_have_stamps_up_to_the_holdover_limit(tmp_path):
    now_ns = time.time_ns()
    growth = 2**48 // 2**16
    new_writer(tmp_path).publish(update([segment(0, now_ns - 1, 2**48, 1)], S, 10 * S, growth))
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        assert clock.to_stamp(now_ns + 2**20, checked=False) == (
            1 + 2**20,
            100 + 16,
            Status.LIVE,
            1,
        )
        found = clock.to_stamp(now_ns + 5 * S, checked=False)
        assert (found.stamp, found.status) == (1 + 5 * S, Status.HOLDOVER)
        # 200 ppb/s * (5 s)^2 / 2 is 2500 ns.
        assert found.bound_ns - 100 - 5 * S // 2**16 in range(2500, 2510)
        assert "holdover limit" in str(refusal(clock, now_ns + 10 * S))


def test_only_final_stamps_outlive_the_daemon_and_a_new_file_is_followed(tmp_path):
    published = update(seconds(2), S, S)
    old = published.newest._replace(time_ns=published.newest.time_ns - 2 * HOUR_NS)
    new_writer(tmp_path).publish(published._replace(newest=old))
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        assert clock.to_stamp(T0 + 4).stamp == FIRST + 1
        assert refusal(clock, T0 + 2 * S + 4).status == Status.STALE
        retire(str(tmp_path / "clocks/v1/t"))
        new_writer(tmp_path).publish(update(seconds(3, epoch=2)))
        assert clock.to_stamp(T0 + 2 * S + 4).epoch == 2


def test_to_stamp_errors_name_the_time_and_the_cause(tmp_path):
    clock = phcsyncd.open_history(write(tmp_path, NIC, seconds(3)), "nic")
    for time_ns, words in (
        (T0 - S, "older than what is kept"),
        (T0 // 10**6, "in nanoseconds"),
        (T0 + 4 * S, "after the history's end"),
    ):
        error = pickle.loads(pickle.dumps(refusal(clock, time_ns)))
        assert str(error).startswith(f"time {time_ns} is out_of_range") and words in str(error)
    assert clock.to_stamp(np.int64(T0)).stamp == FIRST
    for bad, words in ((1.7e18, "float"), (True, "bool"), ("now", "str"), (2**63, "64 bits")):
        with pytest.raises(phcsyncd.InvalidStamp, match=words):
            clock.to_stamp(bad)
    clock.close()
    with pytest.raises(phcsyncd.Unavailable, match="closed"):
        clock.to_stamp(T0)


def test_threads_share_a_history_while_batches_release_the_gil(tmp_path):
    clock = phcsyncd.open_history(write(tmp_path, NIC, seconds(5000)), "nic")

    def work(seed):
        stamps = np.random.default_rng(seed).integers(0, 5000 * S // 4, 3000) + FIRST
        expected_ns = (T0 + 4 * (stamps - FIRST)).tolist()
        for _ in range(10):
            assert list(clock.convert_many(stamps).time_ns) == expected_ns
            assert [clock.convert(stamp).time_ns for stamp in stamps.tolist()] == expected_ns
            assert clock.to_stamp(expected_ns[0]).stamp == stamps[0]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def is_true(found, time_ns, before, after):
    """Return whether the counter can have shown the stamp within its bound of `time_ns`.

    The stamp's true time is interpolated between the readings `before` and `after`.
    """
    share = (found.stamp - before.stamp) / (after.stamp - before.stamp)
    earliest_ns = before.earliest_ns + int(share * (after.earliest_ns - before.earliest_ns))
    latest_ns = before.latest_ns + int(share * (after.latest_ns - before.latest_ns))
    # A stamp lasts for 6.4 ns, and its reading may be from either end of that.
    slack_ns = found.bound_ns + 7
    return 0 <= share <= 1 and earliest_ns - slack_ns <= time_ns <= latest_ns + slack_ns


def test_a_real_daemon_predicts_stamps_within_their_bounds_by_every_route(daemon, in_c):
    async def ask(times_ns):
        async with phcsyncd.connect_async(runtime_dir=daemon.runtime_dir) as client:
            return await client.to_stamp("sim", times_ns)

    with daemon.open() as clock, daemon.connect() as client:
        before = simulated()
        times_ns = [before.latest_ns + ahead_ms * 10**6 for ahead_ms in (1, 100, 400)]
        routes = [
            [clock.to_stamp(time_ns) for time_ns in times_ns],
            [clock.to_stamp(time_ns, checked=False) for time_ns in times_ns],
            client.to_stamp("sim", times_ns),
            asyncio.run(ask(times_ns)),
            in_c(daemon.runtime_dir, "sim", times_ns),
        ]
        wait_for(lambda: time.time_ns() > times_ns[-1] + 10**6, "those times")
        after = simulated()
        settled(clock, after)
        final = [clock.to_stamp(time_ns) for time_ns in times_ns]
        assert final == client.to_stamp("sim", times_ns * 2000)[-3:]
        assert {found.status for found in final} == {Status.SETTLED}
        assert client.to_stamp("sim", [5]) == [(0, phcsyncd.NO_BOUND, Status.OUT_OF_RANGE, 0)]
        for bad in (5, [1.5]):
            with pytest.raises(phcsyncd.InvalidStamp):
                client.to_stamp("sim", bad)
    for stamps in (*routes, final):
        for found, time_ns in zip(stamps, times_ns, strict=True):
            assert is_true(found, time_ns, before, after) and found.bound_ns < 10**7

    def from_history():
        with contextlib.suppress(phcsyncd.Error):
            clock = phcsyncd.open_history(daemon.state_dir, "sim")
            return [clock.to_stamp(time_ns) for time_ns in times_ns]

    assert wait_for(from_history, "the history") == final


def test_the_stamp_command_converts_times_with_a_running_daemon(daemon):
    before = simulated()
    done = daemon.cli("stamp", "--clock", "sim", "--json", "now", "2001-01-01", status=3)
    now, old = json.loads(done.stdout)["stamps"]
    assert before.stamp < int(now["stamp"]) < simulated().stamp
    assert (old["stamp"], old["status"]) == (None, "out_of_range")
    assert "2001-01-01T00:00:00.000000000Z is out_of_range: it is older" in done.stderr
    assert "not a time" in daemon.cli("stamp", "--clock", "sim", "soon", status=2).stderr


def test_the_stamp_command_reads_a_history_to_the_nanosecond(tmp_path):
    command = "stamp", "--clock", "nic", "--history", write(tmp_path, NIC, seconds(3))
    iso = "2023-11-14T22:13:20.123456794Z"
    rows = cli(*command, iso, T0 + 9 * S, status=3).stdout.splitlines()
    assert rows[1].split() == [iso, str(FIRST + 2), "±103", "ns", "settled", "1"]
    assert rows[2].split()[1:] == ["-", "-", "out_of_range", "-"]
