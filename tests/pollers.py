"""Runs tests/c/poller.c, which holds fresh answers against the system clock."""

import contextlib
import subprocess
from typing import NamedTuple


class Polled(NamedTuple):
    timed: int
    narrow: int
    checked_outside: int
    plain_outside: int


@contextlib.contextmanager
def polling(program, daemon, shifts_s):
    """One poller for each shift of the monotonic clocks. The list is filled when they end."""
    results, pollers = [], []
    with contextlib.ExitStack() as stack:
        for shift_s in shifts_s:
            prefix = ["unshare", "--time", "--fork", f"--monotonic={shift_s}"] if shift_s else []
            command = [*prefix, program, daemon.runtime_dir, str(shift_s)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            pollers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            assert pollers[-1].stdout.readline() == b"polling\n"
        yield results
        results += [Polled(*map(int, poller.communicate()[0].split())) for poller in pollers]
