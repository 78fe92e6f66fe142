"""The C and Python readers, and the socket, against a running daemon with a full ring."""

import json
import socket
import subprocess
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import HEADINGS, compare, full_daemon, head, timed
from tests.harness import compile_c, run, simulated, wait_for

BATCH, HOUR = 10_000_000, 3600 * 156_250_000
ECHO = """
import asyncio, sys
async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
async def main():
    await (await asyncio.start_unix_server(echo, sys.argv[1])).serve_forever()
asyncio.run(main())
"""


def main():
    head(*HEADINGS)
    with full_daemon() as daemon:
        in_c(daemon)
        with daemon.open() as clock:
            in_python(clock)
        over_the_socket(daemon)


def in_c(daemon):
    program = compile_c(daemon.folder / "readers", Path(__file__).with_name("readers.c"))

    def rounds(case):
        lines = run(program, daemon.runtime_dir, case).stdout.splitlines()
        return [tuple(map(float, line.split())) for line in lines]

    gettime, vendor = "`clock_gettime`", "`mlx5dv_ts_to_ns` in a loop"
    compare("`phcsync_convert`, fresh stamp", gettime, rounds("fresh"), 0.5)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(rounds, ["fresh"] * 2)
    compare("the same, two readers at once", gettime, first + second)
    compare("the same, anywhere in the ring", gettime, rounds("anywhere"), 4)
    compare("`phcsync_convert_checked`, fresh stamp", gettime, rounds("checked"), 5)
    compare("`phcsync_convert_many`, ordered, a stamp", vendor, rounds("ordered"), 1)
    compare("the same, shuffled", vendor, rounds("shuffled"))


def in_python(clock):
    def one_round(call):
        names = {"clock": clock, "time": time, "s": simulated().stamp}
        ours = timeit.timeit(call, number=20_000, globals=names)
        return ours / 20e-6, timeit.timeit("time.time_ns()", number=20_000, globals=names) / 20e-6

    for call, most in (
        ("clock.convert(s).time_ns", 2),
        ("clock.convert(s, checked=True).time_ns", 5),
    ):
        compare(f"`{call}`", "`time.time_ns()`", [one_round(call) for _ in range(201)], most)

    first = simulated().stamp - HOUR - HOUR // 100
    ordered = (first + np.arange(BATCH) * (HOUR // BATCH)).astype(np.uint64) & np.uint64(2**48 - 1)
    shuffled = np.random.default_rng(1).permutation(ordered)
    assert set(clock.convert_many(ordered[::1000]).status) == {1}

    def with_bounds(stamps):
        times = clock.convert_many(stamps)
        return times, times.bound_ns, times.status

    for what, convert, stamps, most in (
        ("`clock.convert_many`, ordered, a stamp", clock.convert_many, ordered, 1),
        ("the same, with `bound_ns` and `status` read", with_bounds, ordered, None),
        ("the same, shuffled, times only", clock.convert_many, shuffled, None),
    ):
        ours, floats = partial(convert, stamps), lambda s=stamps: (s - float(first)) * 6.4 + 1.8e18
        rounds = [(timed(ours, BATCH), timed(floats, BATCH)) for _ in range(11)]
        compare(what, "NumPy's float subtract, multiply, add", rounds, most)


def over_the_socket(daemon):
    def round_trips(connection):
        parameters = {"clock": "sim", "stamps": [str(simulated().stamp)]}
        call = {"method": "io.phcsyncd.Clocks.Convert", "parameters": parameters}
        request = json.dumps(call).encode() + b"\0"

        def work():
            for _ in range(500):
                connection.sendall(request)
                assert b"error" not in connection.recv(4096)

        return timed(work, 500)

    path = daemon.folder / "echo"
    with subprocess.Popen([sys.executable, "-c", ECHO, path]) as server:
        with socket.socket(socket.AF_UNIX) as echo, daemon.socket() as ours:
            wait_for(lambda: echo.connect_ex(str(path)) == 0)
            ours.settimeout(None)
            rounds = [(round_trips(ours), round_trips(echo)) for _ in range(101)]
        server.terminate()
    compare("socket round trip, one stamp", "an asyncio echo", rounds, 1.5)
