"""Measures the C and Python readers and the socket, on a full timeline and on a history."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import phcsyncd
from benchmarks.batches import DAY_SEGMENTS, NUMPY, compare_batches
from benchmarks.common import HEADINGS, compare, earlier_segments, full_daemon, head, periods, timed
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.utc.period import PERIOD_NS
from tests.support.harness import compile_c, run, simulated, wait_for
from tests.support.histories import NIC, T0, write
from tests.support.timelines import new_writer, segment, update

#: The number of stamps in a batch, and the number of counts in an hour.
BATCH, HOUR = 10_000_000, 3600 * 156_250_000
CALLS = 20_000
#: The number of segments that a ring holds.
RING_SEGMENTS = 2**16
#: The baseline for the socket: a server that only echoes each request.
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
    with tempfile.TemporaryDirectory() as folder:
        from_a_history(Path(folder))
        onto_other_timescales(Path(folder))
    compare_batches()


def in_c(daemon):
    """Print the rows for the C header, which readers.c measures."""
    program = compile_c(daemon.folder / "readers", Path(__file__).with_name("readers.c"))

    def rounds(case):
        lines = run(program, daemon.runtime_dir, case).stdout.splitlines()
        return [tuple(map(float, line.split())) for line in lines]

    gettime, vendor = "`clock_gettime`", "`mlx5dv_ts_to_ns` in a loop"
    compare("`phcsync_convert`, a stamp in polls of 16", gettime, rounds("polls"), 0.6)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(rounds, ["polls"] * 2)
    compare("the same, two readers at once", gettime, first + second)
    compare("the same, alone: each stamp needs a new check", gettime, rounds("alone"), 4)
    compare("the same, anywhere in the ring", gettime, rounds("anywhere"), 4)
    compare("`phcsync_convert_unchecked`, fresh stamp", gettime, rounds("unchecked"), 0.5)
    compare("`phcsync_convert_utc`, a stamp in polls of 16", gettime, rounds("utc"), 1.5)
    compare("the same, anywhere in the ring", gettime, rounds("utc anywhere"))
    compare("`phcsync_convert_many`, ordered, a stamp", vendor, rounds("ordered"), 1)
    compare("the same, shuffled", vendor, rounds("shuffled"), 6)
    compare("`phcsync_to_stamp`, in the next second", gettime, rounds("soon"), 4)
    compare("the same, anywhere in the ring", gettime, rounds("past"))


def compare_single(what, call, clock, new_stamps, most=None, **names):
    """Print the cost of the expression `call` for a stamp `s`, against `time.time_ns()`.

    Each round takes its stamps from `new_stamps`, so that the reader's caches are no warmer than in
    a long run. `names` are further variables for `call`.
    """

    def one_round():
        known = {"clock": clock, "time": time, "stamps": new_stamps(), **names}
        return [
            timeit.timeit(f"for s in stamps: {each}", number=1, globals=known) * 1e9 / CALLS
            for each in (call, "time.time_ns()")
        ]

    compare(what or f"`{call}`", "`time.time_ns()`", [one_round() for _ in range(101)], most)


def compare_unshared_check(clock):
    """Print the cost of a conversion that cannot share an earlier check of the system clock.

    Each stamp is taken after the previous check, and the cost of taking it is subtracted.
    """
    take = f"s = time.clock_gettime_ns({time.CLOCK_MONOTONIC_RAW}) * 40_001 // 256_000 % 2**48"

    def cost_ns(call):
        known = {"clock": clock, "time": time}
        return timeit.timeit(f"{take}; {call}", number=1000, globals=known) * 1e6

    def one_round():
        taking_ns = cost_ns("pass")
        return [
            cost_ns(call) - taking_ns for call in ("clock.convert(s).time_ns", "time.time_ns()")
        ]

    compare("the same, alone", "`time.time_ns()`", [one_round() for _ in range(301)], 5)


def compare_batch(what, convert, stamps, most=None):
    """Print the cost per stamp of converting a batch, against a linear map in NumPy."""
    ours, floats = partial(convert, stamps), lambda: (stamps - float(stamps[0])) * 6.4 + 1.8e18
    compare(what, NUMPY, [(timed(ours, BATCH), timed(floats, BATCH)) for _ in range(7)], most)


def an_hour_from(first):
    """Return a batch of 48-bit stamps that are evenly spread over the hour from `first`."""
    return (first + np.arange(BATCH) * (HOUR // BATCH)).astype(np.uint64) & np.uint64(2**48 - 1)


def in_python(clock):
    """Print the rows for the Python reader on a running daemon's clock."""

    def fresh():
        return [simulated().stamp] * CALLS

    compare_single(
        "`clock.convert(s).time_ns`, sharing a check", "clock.convert(s).time_ns", clock, fresh, 2
    )
    compare_unshared_check(clock)
    compare_single("", "clock.convert(s, checked=False).time_ns", clock, fresh, 2)
    compare_single("", "clock.convert(s, near_ns=n).time_ns", clock, fresh, n=time.time_ns())
    compare_single("", 'clock.convert(s, to="utc").time_ns', clock, fresh)

    ordered = an_hour_from(simulated().stamp - HOUR - HOUR // 100)
    shuffled = np.random.default_rng(1).permutation(ordered)
    assert set(clock.convert_many(ordered[::1000]).status) == {1}

    def with_bounds(stamps):
        times = clock.convert_many(stamps)
        return times, times.bound_ns, times.status

    compare_batch("`clock.convert_many`, ordered, a stamp", clock.convert_many, ordered, 1)
    compare_batch("the same, with `bound_ns` and `status` read", with_bounds, ordered)
    compare_batch("the same, shuffled, times only", clock.convert_many, shuffled)
    # An earlier hour, as the daemon's restart left a gap in the bound to UTC.
    ordered, to_utc = (
        an_hour_from(simulated().stamp - 2 * HOUR),
        partial(clock.convert_many, to="utc"),
    )
    shuffled = np.random.default_rng(1).permutation(ordered)
    assert set(to_utc(ordered[::1000]).status) == {1}
    compare_batch('`clock.convert_many` with `to="utc"`, ordered, a stamp', to_utc, ordered)
    compare_batch("the same, shuffled", to_utc, shuffled, 10)


def from_a_history(folder):
    """Print the rows for the Python reader on a day of history."""
    day = earlier_segments(segment(2**46, T0, (32 << 48) // 5, 1), DAY_SEGMENTS)
    with contextlib.closing(UtcWriter(str(folder))) as writer:
        for period in periods(NIC.boot_id, day[0].time_ns - PERIOD_NS, T0):
            writer.append(period)
    clock = phcsyncd.open_history(write(folder, NIC, day), "nic")

    def anywhere():
        return [random.randrange(day[0].first, day[-1].end) for _ in range(CALLS)]

    def neighbours():
        first = random.choice(day[:-1]).first
        return list(range(first, first + 1000 * CALLS, 1000))

    call = "clock.convert(s).time_ns"
    compare_single("from a history, one stamp after its neighbour", call, clock, neighbours, 5)
    compare_single("the same, anywhere in a day", call, clock, anywhere, 5)

    ordered, rng = an_hour_from(day[0].first), np.random.default_rng(1)
    near = partial(clock.convert_many, near_ns=day[0].time_ns)
    assert set(near(ordered[::1000]).status) == {1}
    nearly = ordered[np.argsort(np.arange(BATCH) + rng.uniform(0, 50, BATCH))]
    compare_batch("from a history, an ordered batch, a stamp", clock.convert_many, ordered, 1)
    compare_batch("the same, with `near_ns`", near, ordered, 1)
    to_utc = partial(clock.convert_many, to="utc")
    assert set(to_utc(ordered[::1000]).status) == {1}
    compare_batch('the same, with `to="utc"` instead', to_utc, ordered)
    compare_batch("the same, plain, each up to 50 places out of order", clock.convert_many, nearly)
    half_zeros = ordered * rng.integers(0, 2, BATCH, np.uint64)
    compare_batch("the same, half of them zeros", clock.convert_many, half_zeros)
    compare_batch("the same, shuffled", clock.convert_many, rng.permutation(ordered), 8)


def onto_other_timescales(folder):
    """Print the rows for conversion to TAI and to PHC time.

    They use two full timelines that end now, and that are written here without a daemon.
    """
    now_ns = time.time_ns()
    cycles = segment(2**46, now_ns, (32 << 48) // 5, 1, tai_offset_s=37)
    lines = earlier_segments(cycles, RING_SEGMENTS)
    phc_lines, phc_ns = [], now_ns
    for line in lines:  # a servo gives each PHC segment a different rate
        length_ns = line.end_ns - line.time_ns
        span = length_ns + random.randrange(-1000, 1000)
        phc_lines.append(segment(phc_ns, line.time_ns, (length_ns << 48) // span, span))
        phc_ns += span
    for name, segments, bits in (("nic", lines, 48), ("nic.phc", phc_lines, 63)):
        writer = new_writer(folder, bits, bits, RING_SEGMENTS, name, is_phc=segments is phc_lines)
        writer.publish(update(segments, 10**9, 10**10, 2**30))
    with phcsyncd.open("nic", runtime_dir=folder) as clock:

        def fresh():
            return [cycles.first + 10**5] * CALLS

        def older():
            return [cycles.first - random.randrange(HOUR) for _ in range(CALLS)]

        compare_single("", 'clock.convert(s, to="tai").time_ns', clock, fresh)
        compare_single("", 'clock.convert(s, to="phc").time_ns', clock, fresh, 4)
        compare_single(
            "the same, anywhere in an hour", 'clock.convert(s, to="phc").time_ns', clock, older, 4
        )
        for to in ("tai", "phc"):
            convert, ordered = partial(clock.convert_many, to=to), an_hour_from(cycles.first - HOUR)
            assert set(convert(ordered[::1000]).status) == {1}
            compare_batch(f'an ordered batch with `to="{to}"`, a stamp', convert, ordered, 3)


def over_the_socket(daemon):
    """Print the cost of a round trip on the daemon's socket, against an echo server."""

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
