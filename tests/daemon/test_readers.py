"""The Python reader and the socket clients, against a running daemon."""

import asyncio
import json
import pickle
import statistics
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phcsyncd
from phcsyncd import Status
from tests.support.harness import ROOT, Truth, child, compile_c, run, settled, simulated
from tests.support.timelines import new_writer, segment, update


@pytest.fixture(scope="module")
def known(daemon):
    """Return a stamp and its settled answer."""
    truth = simulated()
    with daemon.open() as clock:
        return truth.stamp, settled(clock, truth)


@pytest.fixture
def clock(daemon):
    """Yield the daemon's simulated clock, open in the Python reader."""
    with daemon.open() as opened:
        yield opened


@pytest.mark.alone
def test_real_cpu_counter_stamps_convert_within_their_bounds(daemon, tmp_path, check_every_route):
    lines = run(
        compile_c(tmp_path / "clock_pairs", ROOT / "tests/c/clock_pairs.c")
    ).stdout.splitlines()
    truths = [Truth(*map(int, line.split())) for line in lines]
    bound_ns = statistics.median(check_every_route(daemon, "cpu", truths))
    print(f"median bound {bound_ns} ns")
    assert len(truths) == 10_000 and bound_ns < 1000


def test_a_fresh_stamp_gets_a_valid_answer_of_plain_integers(clock):
    truth = simulated()
    answer = clock.convert(truth.stamp)
    assert truth.admits(answer) and type(answer.time_ns) is type(answer.bound_ns) is int
    assert pickle.loads(pickle.dumps(answer)) == answer


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        lambda s: array("Q", s),
        lambda s: np.array(s, np.uint64),
        lambda s: np.array(s, np.int64),
        lambda s: np.array(s, object),
        lambda s: list(np.array(s, np.uint64)),
        lambda s: np.repeat(np.array(s, np.uint64), 2)[::2],
        lambda s: np.frombuffer(b"x" + array("Q", s).tobytes(), np.uint64, offset=1),
    ],
)
def test_a_batch_of_any_integers_never_raises_for_one_stamp(clock, known, make):
    stamp, answer = known
    times = clock.convert_many(make([stamp, 0, 2**60, stamp]))
    assert list(times.status) == [1, 8, 8, 1] and times[0] == times[-1] == answer
    assert np.isnat(np.asarray(times.time_ns).view("datetime64[ns]")).tolist() == [
        False,
        True,
        True,
        False,
    ]
    assert len(clock.convert_many(make([]))) == 0


def test_integers_that_no_counter_shows_are_out_of_range(clock):
    assert list(clock.convert_many([-1, 2**64, 2**200]).status) == [Status.OUT_OF_RANGE] * 3
    for stamp in (0, -1, 2**64 - 1, 2**64):
        with pytest.raises(phcsyncd.NoTime) as caught:
            clock.convert(stamp)
        assert pickle.loads(pickle.dumps(caught.value)).status == Status.OUT_OF_RANGE


@pytest.mark.parametrize(
    ("stamps", "cause"),
    [
        ([1.7e18], "float"),
        (np.ones(2), "float"),
        (bytes(16), "bytes"),
        (np.ones(2, ">u8"), "big-endian"),
        (["12"], "integer"),
        (12, "iterable"),
    ],
)
def test_what_is_not_a_stamp_is_refused(clock, stamps, cause):
    with pytest.raises(phcsyncd.InvalidStamp, match=cause):
        clock.convert_many(stamps)
    with pytest.raises(TypeError, match="float"):
        clock.convert(1.7e18)


def test_the_wrong_byte_order_is_suggested(tmp_path):
    field = bytes.fromhex("0000012345678900")
    new_writer(tmp_path, 48, 48).publish(update([segment(1250999896000, 10**18, 2**48, 1000)]))
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        assert clock.convert(int.from_bytes(field, "big")).time_ns == 10**18 + 320
        with pytest.raises(phcsyncd.NoTime, match=r"byte order.*1250999896320"):
            clock.convert(int.from_bytes(field, "little"))


def test_stamps_convert_to_tai_and_phc_time_where_those_are_available(tmp_path):
    start_ns = time.time_ns() - 10**10
    new_writer(tmp_path).publish(update([segment(1000, start_ns, 4 << 48, 10**9, tai_offset_s=37)]))
    new_writer(tmp_path, name="unset").publish(update([segment(1000, start_ns, 4 << 48, 10**9)]))
    phc = [
        segment(5 * 10**17, start_ns, 2**48, 2 * 10**9),
        segment(10**17, start_ns + 2 * 10**9, 2**48, 2 * 10**9, epoch=2),
    ]
    new_writer(tmp_path, name="t.phc", is_phc=True).publish(update(phc))
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        assert clock.convert(1010, to="tai").time_ns == start_ns + 40 + 37 * 10**9
        assert clock.convert(1010, to="phc").time_ns == 5 * 10**17 + 40
        assert clock.convert(1000 + 75 * 10**7, to="phc").time_ns == 10**17 + 10**9
        assert clock.convert_many([1000 + 5 * 10**8], to="phc")[0].status == Status.AMBIGUOUS
    with phcsyncd.open("unset", runtime_dir=tmp_path) as clock:
        assert clock.convert(1010).time_ns == start_ns + 40
        for to, cause in (("tai", "unset"), ("phc", "no PHC"), ("gps", "unknown")):
            with pytest.raises(phcsyncd.TimescaleUnavailable, match=cause):
                clock.convert(1010, to=to)


def test_errors_name_the_cause(daemon, tmp_path):
    for name in ("mlx5_0", "../v1/sim", "a\0b"):
        with pytest.raises(phcsyncd.NoSuchClock, match="cpu, sim"):
            daemon.open(name)
    with pytest.raises(phcsyncd.Unavailable, match="phcsyncd run"):
        phcsyncd.open("sim", runtime_dir=tmp_path, wait=0.05)
    with pytest.raises(phcsyncd.Unavailable, match="phcsyncd run"):
        phcsyncd.connect(runtime_dir=tmp_path)
    with daemon.connect() as client, pytest.raises(phcsyncd.NoSuchClock, match="cpu, sim"):
        client.now("mlx5_0")


def test_readers_are_safe_across_threads_forks_and_closing_during_a_batch(daemon, clock, known):
    stamp, answer = known
    with daemon.connect() as client:

        def work(_=None):
            for _ in range(200):
                assert clock.convert(stamp) == client.convert("sim", [stamp])[0] == answer

        with child(work), ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))

    stamps, begun = np.full(5_000_000, stamp, np.uint64), threading.Event()

    def until_closed():
        with pytest.raises(phcsyncd.Unavailable, match="closed"):
            while clock.convert_many(stamps)[-1] == answer:
                begun.set()

    with ThreadPoolExecutor(1) as pool:
        converting = pool.submit(until_closed)
        begun.wait()
        clock.close()
        converting.result()


def test_a_batch_releases_the_gil(clock, known):
    """With forced switches off, another thread runs only while the batch has released the GIL."""
    stamps, ticks, done = np.full(50_000, known[0], np.uint64), [], threading.Event()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other = threading.Thread(
            target=lambda: [ticks.append(1) for _ in iter(lambda: done.wait(0.0001), True)]
        )
        other.start()
        before = len(ticks)
        assert any(clock.convert_many(stamps) and len(ticks) > before for _ in range(5000))
    finally:
        done.set()
        sys.setswitchinterval(interval)


def test_a_reader_imports_no_third_party_package(daemon):
    code = """
import json, sys
before = set(sys.modules)
import phcsyncd
phcsyncd.open("sim").convert_many([1]), phcsyncd.connect().list(), phcsyncd.open_history
new = {name.split(".")[0] for name in set(sys.modules) - before}
print(json.dumps(list(new - sys.stdlib_module_names)))
"""
    assert json.loads(run(sys.executable, "-c", code, env=daemon.env).stdout) == ["phcsyncd"]


def test_the_client_splits_batches_and_can_wait_for_final_answers(daemon):
    truth = simulated()
    with daemon.connect() as client:
        times = client.convert("sim", range(truth.stamp, truth.stamp + 10_000), settle=True)
        assert (
            len(times) == 10_000
            and set(times.status) == {Status.SETTLED}
            and truth.admits(times[0])
        )
        before = simulated()
        stamp, now = client.now("sim")
        after = simulated()
    assert before.stamp < stamp < after.stamp and before.earliest_ns < now.time_ns < after.latest_ns


def test_the_async_client_handles_cancellation_batches_and_watching(daemon, known):
    stamp, answer = known

    async def use():
        async with phcsyncd.connect_async(runtime_dir=daemon.runtime_dir) as client:
            cancelled = asyncio.create_task(client.now("sim"))
            await asyncio.sleep(0)
            cancelled.cancel()
            batches = await asyncio.gather(*(client.convert("sim", [stamp] * n) for n in (1, 5000)))
            assert [set(batch) for batch in batches] == [{answer}] * 2
            assert (await client.now("cpu")).time.status.has_time
            assert [clock["name"] for clock in await anext(client.watch())] == ["sim", "cpu"]
        other = await phcsyncd.connect_async(runtime_dir=daemon.runtime_dir)
        assert len(await other.list()) == 2
        await other.close()

    asyncio.run(use())
