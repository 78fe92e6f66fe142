"""Runs readers in C and Python that keep comparing fresh answers with the system clock.

A test disturbs the clock or the daemon while the readers poll the clock `sim`, and then checks that
no answer was outside its bound. The readers use each call's default options.
"""

import contextlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import phcsyncd
from tests.support.harness import simulated

DEFAULT_CALLS = ("single", "near", "many", "to_stamp")
#: The shortest that one count can last by the system clock. A count is 6.4 ns of
#: CLOCK_MONOTONIC_RAW, and the fastest slew takes a tenth off that.
SHORTEST_COUNT_PS = 5760


@dataclass
class PollCounts:
    """Counts of the answers that one conversion call gave."""

    answered: int = 0
    #: The answers whose bound was under a millisecond.
    narrow: int = 0
    #: The answers whose interval did not contain the true value.
    outside: int = 0

    def count(self, bound_ns, is_true):
        self.answered += 1
        self.narrow += bound_ns < 10**6
        self.outside += not is_true


@contextlib.contextmanager
def polling(program, daemon, shifts_s):
    """Run `program`, built from tests/c/poller.c, once for each shift of the monotonic clocks.

    A poller with a shift runs in its own time namespace. This yields an empty list. When the block
    ends, the list gains a dict for each poller, from the name of a call to its counts.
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
            results.append({call: PollCounts(*map(int, counts)) for call, *counts in rows})


@contextlib.contextmanager
def polling_in_python(daemon):
    """Poll with the Python reader in a thread, and yield the counts by the name of the call.

    The first 100 rounds are made before this yields, so that the counts are never empty.
    """
    counts, is_done = {call: PollCounts() for call in DEFAULT_CALLS}, threading.Event()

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
    """Try each of DEFAULT_CALLS on the current stamp or time, and add the results to `counts`."""
    calls = {
        "single": lambda truth: clock.convert(truth.stamp),
        "near": lambda truth: clock.convert(truth.stamp, near_ns=truth.earliest_ns),
        "many": lambda truth: clock.convert_many([truth.stamp])[0],
    }
    for call, convert in calls.items():
        for truth in [simulated(), simulated()]:  # the second may share the first one's check
            with contextlib.suppress(phcsyncd.NoTime):
                answer = convert(truth)
                # If the clock was stepped back within the bracket, the true time is unknown.
                if answer.status.has_time and truth.earliest_ns <= truth.latest_ns:
                    counts[call].count(answer.bound_ns, truth.admits(answer))
    before, time_ns, after = simulated().stamp, time.time_ns(), simulated().stamp
    with contextlib.suppress(phcsyncd.NoTime):
        found = clock.to_stamp(time_ns)
        error_ps = max(before - found.stamp, found.stamp - after - 1) * SHORTEST_COUNT_PS
        counts["to_stamp"].count(found.bound_ns, error_ps <= found.bound_ns * 1000)
