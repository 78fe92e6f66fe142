"""Checked answers and `within_ns`, in the Python reader, the C header and the socket.

A checked answer compares the daemon's model with the system clock at the time of the call. The
tests that really step the clock are in tests/system/inside/test_checked.py.
"""

import time

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.model.segment import NO_SYSTEM_LINE, RATE_ONE, NewestBurst, SystemLine
from tests.support.harness import (
    ROOT,
    compile_c,
    need,
    needs_root,
    raw_ns,
    settled,
    simulated,
    wait_for,
)
from tests.support.pollers import DEFAULT_CALLS, polling, polling_in_python
from tests.support.timelines import new_writer, segment, update

S = 10**9


def test_a_fresh_answer_holds_and_a_final_one_is_not_widened(daemon):
    with daemon.open() as clock:
        truth = simulated()
        assert truth.admits(clock.convert(truth.stamp))
        final = settled(clock, truth)
        assert final == clock.convert(truth.stamp)
        assert final == clock.convert_many([truth.stamp])[0]


@pytest.mark.parametrize(
    "options", [{}, {"near_ns": time.time_ns()}, {"to": "tai"}], ids=["plain", "near", "tai"]
)
def test_a_fresh_bound_is_widened_by_a_step_that_the_daemon_has_not_seen(tmp_path, options):
    """The published line is five seconds behind the system clock, as after an unseen step."""
    now_ns, now_raw_ns = time.time_ns() - 5 * S, raw_ns()
    published = update([segment(1000, now_ns, 2**48, 1000, tai_offset_s=37)], S, S)
    system = SystemLine(now_ns, int(RATE_ONE), 0)
    new_writer(tmp_path).publish(
        published._replace(
            live=published.live._replace(system=system), newest=NewestBurst(now_ns, now_raw_ns, 1)
        )
    )
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        final, *fresh = clock.convert_many([1500, *range(2500, 2510)], **options)
        fresh.append(clock.convert(2500, **options))
        assert clock.convert(2500, checked=False, **options).bound_ns == final.bound_ns == 100
    assert all(4.5 * S < answer.bound_ns < 5.5 * S for answer in fresh)


@pytest.mark.parametrize("to", ["realtime", "tai", "phc"])
@pytest.mark.parametrize("is_near", [False, True])
def test_a_stamp_from_the_future_is_refused(tmp_path, to, is_near):
    """After a PHC is stepped forward, all its stamps look like this until the next burst."""
    now_ns = time.time_ns()
    line = segment(now_ns - 1000, now_ns - 1000, 2**48, 1000, tai_offset_s=37)
    new_writer(tmp_path, is_phc=True).publish(update([line], 100 * S, 100 * S))
    options = {"to": to, "near_ns": now_ns if is_near else None}
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        stamps = [now_ns, now_ns + 50 * S, now_ns + 1]
        assert list(clock.convert_many(stamps, **options).status) == [2, Status.OUT_OF_RANGE, 2]
        with pytest.raises(phcsyncd.NoTime, match="in the future"):
            clock.convert(stamps[1], **options)
        assert clock.convert(stamps[1], checked=False, **options).status == Status.LIVE
        assert clock.to_stamp(stamps[1]).stamp == stamps[1]


def test_a_daemon_that_gives_no_line_to_check_gives_only_final_answers(tmp_path):
    published = update([segment(1000, time.time_ns(), 2**48, 1000)], S, S)
    new_writer(tmp_path).publish(
        published._replace(live=published.live._replace(system=NO_SYSTEM_LINE))
    )
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        times = clock.convert_many([1500, 2500])
    assert list(times.status) == [Status.SETTLED, Status.NOT_READY]


@needs_root
def test_every_default_call_holds_also_in_a_time_namespace(daemon, tmp_path):
    need("unshare")
    program = compile_c(tmp_path / "poller", ROOT / "tests/c/poller.c")
    with polling(program, daemon, [0, 86_400]) as in_c, polling_in_python(daemon) as in_python:
        pass
    for counts in (*in_c, in_python):
        for polled in map(counts.get, DEFAULT_CALLS):
            assert polled.outside == 0 and polled.narrow > max(polled.answered // 2, 50), counts


def test_within_ns_limits_the_search_in_shared_memory_history_and_socket(daemon):
    truth = simulated()
    answer = settled(daemon.open(), truth)

    def history():
        clock = phcsyncd.open_history(daemon.state_dir, "sim")
        return clock.convert_many([truth.stamp])[0] == answer and clock

    wait_for(lambda: any(daemon.state_dir.glob("history/sim/*")) and history())
    with daemon.connect() as client:
        routes = daemon.open().convert_many, history().convert_many
        for convert in (*routes, lambda *a, **k: client.convert("sim", *a, **k)):
            for near_ns in (answer.time_ns - S, answer.time_ns + S):
                assert convert([truth.stamp], near_ns=near_ns, within_ns=S)[0] == answer
                [beyond] = convert([truth.stamp], near_ns=near_ns, within_ns=S - 1)
                assert beyond.status == Status.OUT_OF_RANGE
            for invalid in ({"within_ns": S}, {"near_ns": 1, "within_ns": -1}):
                with pytest.raises(phcsyncd.Error, match="within_ns"):
                    convert([truth.stamp], **invalid)
