"""Bounds to UTC in C and Python, from real timelines, UTC files and histories."""

import contextlib
import os
import random
import signal
import subprocess
import time
from fractions import Fraction
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import NO_BOUND, NO_TIME, Status, Time
from phcsyncd.model.segment import NewestBurst, SystemLine
from phcsyncd.shm import utc
from phcsyncd.shm.utc import UtcFile, read_present
from phcsyncd.utc.period import BoundTable, PresentBound
from tests.support.copies import SANITIZE
from tests.support.harness import ROOT, compile_c, raw_ns, run
from tests.support.histories import FIRST, NIC, T0, S, seconds, write
from tests.support.timelines import new_writer, segment, update
from tests.support.utc_recording import ADRIFT, LOCKED, RAW_NS, record

ONE, DAY = 2**48, 86_400 * S
UNSYNCHRONISED = Time(NO_TIME, NO_BOUND, Status.UNSYNCHRONISED, 0)
#: What a check adds to a live answer in tests/c/utc.c.
CHECK_NS = 2


class Scene:
    """The clock "t" counts nanoseconds from `zero_ns`. Its live line begins at `newest`.

    Its RAW is not this machine's, so Python asks it for unchecked answers.
    """

    def __init__(self, folder, newest=4000):
        self.folder, self.newest, self.zero_ns = folder, newest, time.time_ns() - newest
        self.utc, self.writer = UtcFile(folder), new_writer(folder)
        self.raw_ns = RAW_NS

    def burst(self, link_ns=10, step_ns=0, rate=ONE, has_line=True):
        """The sampler has seen the system clock `step_ns` off the line that it had."""
        settled = segment(1, self.zero_ns + 1, ONE, self.newest - 1, link_ns)
        now_ns, published = self.zero_ns + self.newest + step_ns, update([settled], S, 60 * S)
        live = published.live._replace(
            start=published.live.start._replace(time_ns=now_ns), system=SystemLine(now_ns, rate, 0)
        )
        self.writer.publish(
            published._replace(
                settled=[] if self.writer.count else [settled],
                live=live if has_line else None,
                newest=NewestBurst(now_ns, self.raw_ns + self.newest, self.newest),
            )
        )

    def cover(self, since, until, bound_ns):
        self.utc.table.cover(self.zero_ns + since, self.zero_ns + until, bound_ns)

    def poll(self, at, bound_ns, step_ns=0, **fields):
        standing = ADRIFT if bound_ns == NO_BOUND else LOCKED
        realtime_ns = self.zero_ns + at + step_ns
        self.utc.publish(
            PresentBound(standing, self.raw_ns + at, realtime_ns, 0, 0, bound_ns)._replace(**fields)
        )

    def open(self):
        return phcsyncd.open("t", runtime_dir=self.folder)

    def bound(self, stamp, **options):
        with self.open() as clock:
            [answer] = clock.convert_many([stamp], to="utc", checked=False, **options)
        assert answer.status.has_time or answer == UNSYNCHRONISED
        return answer.bound_ns


@pytest.fixture
def scene(tmp_path):
    scene = Scene(tmp_path)
    scene.burst()
    scene.cover(-100, 3000, 500)
    scene.poll(3000, 700)
    yield scene
    scene.utc.close()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_c(tmp_path_factory.mktemp("c") / "utc", ROOT / "tests/c/utc.c", *SANITIZE)


@contextlib.contextmanager
def c_reader(program, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "convert", folder], text=True, **pipes) as process:

        def convert(stamp):
            print(stamp, file=process.stdin, flush=True)
            return Time(*map(int, process.stdout.readline().split()))

        yield convert
    assert process.returncode == 0


def singly(clock, stamp, checked=False, **options):
    try:
        return clock.convert(stamp, to="utc", checked=checked, **options)
    except phcsyncd.NoTime as error:
        return Time(NO_TIME, NO_BOUND, error.status, 0)


def exact_bound(time_ns, link_ns, covers, present, line):
    """The rule of docs/shared-memory.md, nanosecond by nanosecond."""
    rate = 1 + Fraction(present.rate_ppb, S)
    miss_ns = line.time_ns - (present.realtime_ns + (line.raw_ns - present.raw_ns) * rate)
    since_ns, parts = present.realtime_ns + min(miss_ns, 0), []
    for at_ns in range(time_ns - link_ns, time_ns + link_ns + 1):
        rows = [bound_ns for since, until, bound_ns in covers if since <= at_ns < until]
        parts += rows or [NO_BOUND] * (at_ns < since_ns)
        if (age_ns := at_ns - since_ns) >= 0:
            grown = min(age_ns, 2 * S) * present.growth_ppb
            grown += max(age_ns - 2 * S, 0) * max(present.growth_ppb, 15_000)
            slewed_ns = max(at_ns - line.time_ns, 0) * abs(line.rate - rate)
            parts.append(present.bound_ns + abs(miss_ns) + Fraction(grown, S) + slewed_ns)
    return min(link_ns + max(parts), NO_BOUND)


class Line(NamedTuple):
    time_ns: int
    raw_ns: int
    rate: Fraction


BOUNDS = st.one_of(
    st.integers(0, 999), st.integers(0, 999), st.sampled_from([NO_BOUND, NO_BOUND - 40])
)
STEPS = st.one_of(st.just(0), st.integers(-80, 80))
RATES = st.sampled_from([0, 0, S // 4, -S // 2])


@settings(max_examples=100)
@given(
    covers=st.lists(st.tuples(st.integers(-20, 200), st.integers(1, 120), BOUNDS), max_size=8),
    at=st.one_of(st.integers(0, 50).map(lambda n: 4 * n), st.just(-5 * S)),
    bound_ns=BOUNDS,
    growth_ppb=st.sampled_from([0, 1000, S // 3]),
    link_ns=st.integers(0, 9),
    steps_ns=st.tuples(STEPS, STEPS),
    rates_ppb=st.tuples(RATES, RATES),
)
def test_every_route_gives_the_rule(
    program, tmp_path_factory, covers, at, bound_ns, growth_ppb, link_ns, steps_ns, rates_ppb
):
    scene, rate = Scene(tmp_path_factory.mktemp("run"), 120), 1 + Fraction(rates_ppb[0], S)
    scene.burst(link_ns, steps_ns[0], int(rate * ONE))
    for since, length, row_ns in covers:
        scene.cover(since, since + length, row_ns)
    scene.poll(at, bound_ns, steps_ns[1], growth_ppb=growth_ppb, rate_ppb=rates_ppb[1])
    scene.utc.close()
    covers = [(scene.zero_ns + at, scene.zero_ns + at + n, row_ns) for at, n, row_ns in covers]
    line = Line(scene.zero_ns + 120 + steps_ns[0], RAW_NS + 120, rate)
    stamps = [*range(1, 240, 3), *random.Random(at).sample(range(1, 240), 40)]
    with scene.open() as clock:
        plain = clock.convert_many(stamps, checked=False)
        answers = clock.convert_many(stamps, to="utc", checked=False)
        assert answers == [singly(clock, stamp) for stamp in stamps]
    printed = run(program, "convert", scene.folder, input="\n".join(map(str, stamps))).stdout
    in_c = [Time(*map(int, text.split())) for text in printed.splitlines()]
    present = read_present(scene.folder)
    for route, check_ns in ((answers, 0), (in_c, CHECK_NS)):
        for own, answer in zip(plain, route, strict=True):
            own_ns = own.bound_ns + check_ns * (own.status == Status.LIVE)
            exact_ns = exact_bound(own.time_ns, own_ns, covers, present, line)
            assert exact_ns <= answer.bound_ns <= exact_ns + 3
            timed = Time(own.time_ns, answer.bound_ns, own.status, own.epoch)
            assert answer == (UNSYNCHRONISED if answer.bound_ns == NO_BOUND else timed)


def test_figures_worked_by_hand(scene):
    scene.poll(3000, 700, growth_ppb=1000)
    assert [scene.bound(stamp) for stamp in (100, 2989, 2990, 4000)] == [510, 510, 710, 711]
    scene.poll(4000 - 10 * S, 700, growth_ppb=1000)
    assert scene.bound(3990) == pytest.approx(10 + 700 + 2000 + 8 * 15_000, abs=2)
    scene.poll(3999 - 10 * S, 700, growth_ppb=1000)  # the daemon is held up, but not its sampler
    assert scene.bound(3990) == NO_BOUND


@pytest.mark.parametrize("step_ns", [5_000_000, -5_000_000])
def test_a_step_counts_whoever_sees_it_first(scene, step_ns):
    scene.cover(-S, 3000, 500)
    scene.burst(step_ns=step_ns)
    assert scene.bound(4100) == 10 + 700 + 5_000_000
    scene.burst()
    scene.poll(4050, 700, step_ns)
    assert scene.bound(4100) == 10 + 700 + 5_000_000
    scene.burst(step_ns=step_ns)
    assert scene.bound(4100) == 10 + 700


def test_a_slew_counts_past_the_newest_burst(scene):
    scene.burst(rate=ONE + ONE // 1024)
    assert scene.bound(4000 + 1024_000 - 10) == 10 + 700 + 1000


def test_with_no_live_line_the_newest_burst_stands_in(scene):
    scene.burst(step_ns=-900, has_line=False)
    near_ns = scene.zero_ns
    assert [scene.bound(stamp, near_ns=near_ns) for stamp in (100, 2500)] == [510, 10 + 700 + 900]
    with scene.open() as clock:
        assert singly(clock, 100).status == Status.NOT_READY


def test_the_other_keywords_and_refusals_stand(scene):
    with scene.open() as clock:
        near = {"near_ns": scene.zero_ns + 100, "within_ns": 5}
        assert singly(clock, 100, **near).bound_ns == 510
        assert singly(clock, 200, **near).status == singly(clock, 0).status == Status.OUT_OF_RANGE
        scene.poll(3000, NO_BOUND)
        assert clock.convert_many([0, 4100, 100], to="utc", checked=False).status.tolist() == [
            8,
            10,
            1,
        ]
        with pytest.raises(phcsyncd.NoTime, match=r"unsynchronised: .*\[utc\].*phcsyncd status"):
            clock.convert(4100, to="utc", checked=False)
        frame = clock.convert_many([4100, 100], to="utc", checked=False).to_pandas()
        assert list(frame["status"]) == ["unsynchronised", "settled"]


def test_a_checked_link_is_what_is_widened(scene):
    """The scene's line is a minute behind this machine's clock, so a check finds a large miss."""
    scene.raw_ns = raw_ns() + 60 * S
    scene.burst()
    scene.cover(-(2**60), 3000, 500)
    scene.poll(3000, 700)
    with scene.open() as clock:
        before, answer = clock.convert(4100, checked=True), singly(clock, 4100, checked=True)
    assert before.bound_ns > 10**6
    assert answer.bound_ns == pytest.approx(before.bound_ns * (1 + 15e-6), abs=10**6)


def test_python_follows_the_file_and_c_is_told_to(scene, program):
    path = scene.folder / "utc/v1"
    path.unlink()
    with scene.open() as clock, c_reader(program, scene.folder) as early:
        assert singly(clock, 100) == early(100) == UNSYNCHRONISED
        scene.utc.repair()
        assert (singly(clock, 100).bound_ns, early(100)) == (510, UNSYNCHRONISED)
        with c_reader(program, scene.folder) as late:
            scene.utc.close()
            scene.utc = UtcFile(scene.folder)
            scene.poll(3000, 800)
            assert singly(clock, 4100).bound_ns == late(4100).bound_ns - CHECK_NS == 810
            path.unlink()
            scene.utc.repair()
            scene.poll(3000 - 10 * S, 900)
            assert (late(4100).status, late(0).status) == (Status.RETIRED, Status.OUT_OF_RANGE)
            assert singly(clock, 4100).bound_ns > 900
        # With no daemon to retire it, the old file only falls silent.
        path.unlink()
        scene.utc.close()
        scene.utc = UtcFile(scene.folder)
        scene.poll(3000, 50)
        assert singly(clock, 4100).bound_ns == 60


@pytest.mark.parametrize("offset", [0, 8, 23, 31, 128])
def test_an_unsound_file_or_another_boots_gives_no_bound(scene, offset):
    with open(scene.folder / "utc/v1", "r+b") as file:
        os.pwrite(file.fileno(), b"\x7f", offset)
    assert scene.bound(100) == NO_BOUND
    assert scene.open().convert(100, checked=False).bound_ns == 10


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.write_bytes(b"PHCSUTC\0")])
def test_nor_does_what_is_no_such_file(scene, make):
    (scene.folder / "utc/v1").unlink()
    make(scene.folder / "utc/v1")
    assert (scene.bound(100), read_present(scene.folder)) == (NO_BOUND, None)


def test_damage_crashes_no_reader(scene, program):
    for i in range(30):
        scene.cover(100 * i, 100 * i + 50, 600 + i)
    scene.poll(3000, 700)
    assert int(run(program, "damaged", scene.folder, 100_000).stdout) > 100_000
    rng, path = random.Random(1), scene.folder / "utc/v1"
    good, state = path.read_bytes(), utc.STATE_OFFSET + utc.STATE_BYTES
    places = [*range(0, 192, 8), *range(state, state + 1600, 8), *range(state, state + 56, 8)]
    with open(path, "r+b", buffering=0) as file:
        for _ in range(300):
            for at in (hits := rng.sample(places, 12)):
                os.pwrite(file.fileno(), rng.choice([rng.randbytes(8), b"\xff" * 8, bytes(8)]), at)
            answers = scene.open().convert_many(range(1, 5000, 7), to="utc", checked=False)
            assert min(answers.bound_ns) >= 10
            assert (present := read_present(scene.folder)) is None or present.reason.isprintable()
            for at in hits:
                os.pwrite(file.fileno(), good[at : at + 8], at)


@pytest.mark.alone
def test_no_answer_is_torn_while_writers_race_and_are_killed(scene, program):
    def publish(number):
        """Each has rows and a poll in other places, and any mixture leaves some time uncovered."""
        at, scene.utc.table = 500 * (1 + number % 7), BoundTable()
        for i in range(number % 5):
            scene.cover(-1000 - 10 * i, -995 - 10 * i, 1)
        scene.cover(-100, at, 990)
        scene.poll(at, 990)

    publish(0)
    stamps, wrong = range(1, 4000, 3), 0
    command = [program, "torn", scene.folder, "5000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader, scene.open() as clock:
        while reader.poll() is None:
            if (pid := os.fork()) == 0:
                try:
                    for number in range(2**62):
                        publish(number)
                finally:
                    os._exit(1)
            for _ in range(300):
                wrong += set(clock.convert_many(stamps, to="utc", checked=False).bound_ns) != {1000}
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        assert (wrong, int(reader.stdout.read())) == (0, 0)
    assert utc.unpack_header((scene.folder / "utc/v1").read_bytes()).sequence > 100


def test_c_and_python_agree_on_the_offsets(program):
    ours = {
        ("state", "rows_since_ns"): utc.SINCE_OFFSET,
        ("state", "rows_bound_ns"): utc.BOUND_OFFSET,
    }
    for part, layout, fields in (
        ("header", utc.HEADER, utc.UtcHeader()),
        ("state", utc.STATE, utc.UtcState()),
    ):
        blank = fields._make(type(value)() for value in fields)
        for name, value in blank._asdict().items():
            marked = blank._replace(**{name: b"\1" if value == b"" else 1})
            ours[part, name] = layout.pack(*marked).index(1)
    lines = map(str.split, run(program, "offsets").stdout.splitlines())
    assert {(part, name): int(at) for part, name, at in lines} == ours


def test_a_history_gives_each_periods_bound(tmp_path):
    """It runs over a midnight."""
    since_ns = (T0 // DAY + 1) * DAY - 20 * S
    write(tmp_path, NIC, seconds(60, time_ns=since_ns))
    stamps = [FIRST + s * S // 4 for s in (1, 10, 15, 20, 25, 30, 35, 45, 55, 70)]
    assert list(phcsyncd.open_history(tmp_path, "nic").convert_many(stamps[:-1], to="utc")) == (
        [UNSYNCHRONISED] * 9
    )
    record(tmp_path, "boot-a", since_ns, [3000, 2000, 5000, NO_BOUND, 1000])
    clock = phcsyncd.open_history(tmp_path, "nic")
    answers = clock.convert_many(stamps, to="utc")
    assert list(answers.bound_ns) == [
        3100,
        3100,
        2100,
        5100,
        5100,
        *[NO_BOUND] * 2,
        1100,
        *[NO_BOUND] * 2,
    ]
    assert list(answers.status) == [1] * 5 + [10, 10, 1, 10, 8]
    assert answers[:5] == [
        Time(own.time_ns, answer.bound_ns, own.status, own.epoch)
        for own, answer in zip(clock.convert_many(stamps[:5]), answers[:5], strict=True)
    ]
    assert answers[::-1] == list(clock.convert_many(stamps[::-1], to="utc", near_ns=since_ns))
    assert answers == [singly(clock, stamp, checked=True) for stamp in stamps]


@settings(max_examples=30)
@given(st.lists(BOUNDS, min_size=1, max_size=12), st.integers(-3000, 0), st.randoms())
def test_a_history_gives_the_rule_in_any_order(tmp_path_factory, bounds_ns, before_ns, rng):
    folder, midnight_ns = tmp_path_factory.mktemp("state"), (T0 // DAY + 1) * DAY
    write(folder, NIC, seconds(1, time_ns=midnight_ns - 4000, bound_ns=20))
    record(folder, "boot-a", since_ns := midnight_ns + before_ns, bounds_ns, 400)
    covers = [(since_ns + 400 * i, since_ns + 400 * (i + 1), b) for i, b in enumerate(bounds_ns)]
    clock, stamps = phcsyncd.open_history(folder, "nic"), list(range(FIRST, FIRST + 2300, 5))
    never, line = PresentBound(ADRIFT, 0, 2**62, 0), Line(2**62, 0, Fraction(1))
    exact_ns = {
        stamp: exact_bound(own.time_ns, own.bound_ns, covers, never, line)
        for stamp, own in zip(stamps, clock.convert_many(stamps), strict=True)
    }
    for order in (stamps, stamps[::-1], rng.sample(stamps, 50)):
        assert list(clock.convert_many(order, to="utc").bound_ns) == [exact_ns[s] for s in order]


def test_no_boot_borrows_anothers_bound(tmp_path):
    """A host with no battery begins each boot at the same date, and in the same epoch."""
    firsts = {"boot-a": FIRST, "boot-b": 2 * FIRST, "boot-c": 3 * FIRST}
    for boot_id, first in firsts.items():
        write(tmp_path, NIC._replace(boot_id=boot_id), seconds(10, first))
    record(tmp_path, "boot-a", T0, [7000])
    record(tmp_path, "boot-b", T0, [20])
    clock = phcsyncd.open_history(tmp_path, "nic")
    stamps = [first + S for first in firsts.values()] * 2
    for near_ns in (None, T0):
        answers = clock.convert_many(stamps, to="utc", near_ns=near_ns)
        assert list(answers.bound_ns) == [7100, 120, NO_BOUND] * 2
