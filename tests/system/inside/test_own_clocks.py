"""The system's own clocks keep their bounds while the kernel really steps and slews them."""

import time

import phcsyncd
from phcsyncd import Status
from tests.conftest import open_folder
from tests.support.harness import Daemon, Truth
from tests.system.inside.nics import adjtimex

IDS = {"monotonic": time.CLOCK_MONOTONIC, "monotonic_raw": time.CLOCK_MONOTONIC_RAW}


def step(by_ns):
    time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + by_ns)


def take(name):
    before_ns, stamp = time.time_ns(), time.clock_gettime_ns(IDS[name])
    return Truth(stamp, before_ns, time.time_ns())


def test_fresh_and_recorded_answers_hold_through_steps_and_slews():
    disturbances = [
        lambda: step(10**9),
        lambda: step(-100 * 10**9),
        lambda: adjtimex(tick=11_000),
        lambda: step(5 * 10**6),
        lambda: adjtimex(tick=10_000),
        lambda: adjtimex(freq=400 << 16),
        lambda: adjtimex(freq=0),
    ]
    truths = {name: [] for name in IDS}
    with open_folder() as folder, Daemon(folder) as daemon:
        daemon.start("sim")
        clocks = {
            name: phcsyncd.open(name, runtime_dir=daemon.runtime_dir, wait=30)
            for name in ("realtime", *IDS)
        }
        try:
            for disturb in disturbances:
                disturb()
                for _ in range(100):
                    for name, taken in truths.items():
                        taken.append(truth := take(name))
                        [fresh] = clocks[name].convert_many([truth.stamp])
                        assert truth.admits(fresh) or not fresh.status.has_time, (name, fresh)
                    [fresh] = clocks["realtime"].convert_many([now_ns := time.time_ns()])
                    assert fresh.time_ns == now_ns or not fresh.status.has_time
                    time.sleep(0.025)
        finally:
            adjtimex(status=0, freq=0, tick=10_000)
        daemon.stop()
        for name, taken in truths.items():
            with phcsyncd.open_history(daemon.state_dir, name) as clock:
                answers = list(clock.convert_many([truth.stamp for truth in taken]))
            assert [(t, a) for t, a in zip(taken, answers, strict=True) if not t.admits(a)] == []
            bounds_ns = sorted(a.bound_ns for a in answers if a.status == Status.SETTLED)
            print(
                name,
                len(bounds_ns),
                "settled, with a median bound of",
                bounds_ns[len(bounds_ns) // 2],
            )
            assert len(bounds_ns) > len(taken) // 2
            assert name != "monotonic" or bounds_ns[-1] == 0
