"""Readers in C and Python that keep comparing default answers with the system clock."""

import contextlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import phcsyncd
from tests.support.harness import simulated

DEFAULT_CALLS = ("single", "near", "many", "to_stamp")
#: A count lasts 6.4 ns by RAW, and a tenth less by a system clock under the hardest slew.
SHORTEST_COUNT_PS = 5760


@dataclass
class Polled:
    answered: int = 0
    #: How many had a bound under a millisecond.
    narrow: int = 0
    outside: int = 0

    def count(self, bound_ns, is_true):
        self.answered += 1
        self.narrow += bound_ns < 10**6
        self.outside += not is_true


@contextlib.contextmanager
def polling(program, daemon, shifts_s):
    """Run tests/c/poller.c once for each shift of the monotonic clocks.

    When they end, the list gets each one's counts, by the name of the call.
    """
    results, pollers = [], []
    with contextlib.ExitStack() as stack:
        for shift_s in shifts_s:
            prefix = ["unshare", "--time", "--fork", f"--monotonic={shift_s}"] if shift_s else []
            command = [*prefix, program, daemon.runtime_dir, str(shift_s)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            pollers.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            assert pollers[-1].stdout.readline() == "polling\n"
        yield results
        for poller in pollers:
            rows = map(str.split, poller.communicate()[0].splitlines())
            results.append({call: Polled(*map(int, counts)) for call, *counts in rows})


@contextlib.contextmanager
def polling_in_python(daemon):
    """Likewise, in a thread. Its first 100 rounds are made before this yields."""
    counts, is_done = {call: Polled() for call in DEFAULT_CALLS}, threading.Event()

    def keep_polling():
        while not is_done.wait(0.005):
            _poll(clock, counts)

    with daemon.open() as clock, ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            _poll(clock, counts)
        thread = pool.submit(keep_polling)
        try:
            yield counts
        finally:
            is_done.set()
        thread.result()


def _poll(clock, counts):
    calls = {
        "single": lambda truth: clock.convert(truth.stamp),
        "near": lambda truth: clock.convert(truth.stamp, near_ns=truth.earliest_ns),
        "many": lambda truth: clock.convert_many([truth.stamp])[0],
    }
    for call, convert in calls.items():
        for truth in [simulated(), simulated()]:  # the second may share the first one's check
            with contextlib.suppress(phcsyncd.NoTime):
                answer = convert(truth)
                # A bracket with a step back in it says nothing.
                if answer.status.has_time and truth.earliest_ns <= truth.latest_ns:
                    counts[call].count(answer.bound_ns, truth.admits(answer))
    before, time_ns, after = simulated().stamp, time.time_ns(), simulated().stamp
    with contextlib.suppress(phcsyncd.NoTime):
        found = clock.to_stamp(time_ns)
        error_ps = max(before - found.stamp, found.stamp - after - 1) * SHORTEST_COUNT_PS
        counts["to_stamp"].count(found.bound_ns, error_ps <= found.bound_ns * 1000)
