"""Bounds to UTC, as C and Python compute them from timelines, the UTC file and histories."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import time
from array import array
from fractions import Fraction
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import NO_BOUND, NO_TIME, Status, Time
from phcsyncd.answers import convert_with_finder
from phcsyncd.model.segment import NewestBurst, SystemLine
from phcsyncd.native import BatchOptions
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm import utc
from phcsyncd.shm.utc import UtcFile, read_present
from phcsyncd.utc.period import BoundTable, PresentBound
from tests.support.copies import SANITIZE
from tests.support.harness import ROOT, compile_c, raw_ns, run
from tests.support.histories import FIRST, NIC, T0, S, seconds, write
from tests.support.timelines import new_writer, segment, update
from tests.support.utc_recording import RAW_NS, SYNCHRONISED_STATUS, UNKNOWN_STATUS, record

ONE, DAY = 2**48, 86_400 * S
UNSYNCHRONISED = Time(NO_TIME, NO_BOUND, Status.UNSYNCHRONISED, 0)
#: What a check adds to a live answer in tests/c/utc.c.
CHECK_NS = 2


class UtcHost:
    """Publishes a timeline and a UTC file, as a daemon would.

    The clock "t" counts nanoseconds from `zero_ns`, and its live line begins at the stamp `newest`.
    The methods take times relative to `zero_ns`. The published CLOCK_MONOTONIC_RAW is not this
    machine's, so the tests in Python ask for unchecked answers.
    """

    def __init__(self, folder, newest=4000):
        self.folder, self.newest, self.zero_ns = folder, newest, time.time_ns() - newest
        self.utc, self.writer = UtcFile(folder), new_writer(folder)
        self.raw_ns = RAW_NS

    def burst(self, link_ns=10, step_ns=0, rate=ONE, has_line=True):
        """Publish a burst that found the system clock `step_ns` off its earlier line.

        `link_ns` is the bound between the counter and the system clock.
        """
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
        """Add a past span and its bound to the table that the next poll publishes."""
        self.utc.table.cover(self.zero_ns + since, self.zero_ns + until, bound_ns)

    def poll(self, at, bound_ns, step_ns=0, **fields):
        """Publish the result of polling the time daemon at the time `at`."""
        sync_status = UNKNOWN_STATUS if bound_ns == NO_BOUND else SYNCHRONISED_STATUS
        realtime_ns = self.zero_ns + at + step_ns
        self.utc.publish(
            PresentBound(sync_status, self.raw_ns + at, realtime_ns, 0, 0, bound_ns)._replace(
                **fields
            )
        )

    def open(self):
        return phcsyncd.open("t", runtime_dir=self.folder)

    def bound(self, stamp, **options):
        """Return a stamp's bound to UTC, which is NO_BOUND if the answer is `unsynchronised`."""
        with self.open() as clock:
            [answer] = clock.convert_many([stamp], to="utc", checked=False, **options)
        assert answer.status.has_time or answer == UNSYNCHRONISED
        return answer.bound_ns


@pytest.fixture
def host(tmp_path):
    """Yield a host whose bound to UTC is 500 ns before the stamp 3000, and 700 ns from then on.

    Its counter is within 10 ns of its system clock.
    """
    host = UtcHost(tmp_path)
    host.burst()
    host.cover(-100, 3000, 500)
    host.poll(3000, 700)
    yield host
    host.utc.close()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Compile the C reader of UTC bounds, with sanitizers."""
    return compile_c(tmp_path_factory.mktemp("c") / "utc", ROOT / "tests/c/utc.c", *SANITIZE)


@contextlib.contextmanager
def c_reader(program, folder):
    """Start the C reader, and yield a function that converts one stamp to UTC with it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "convert", folder], text=True, **pipes) as process:

        def convert(stamp):
            print(stamp, file=process.stdin, flush=True)
            return Time(*map(int, process.stdout.readline().split()))

        yield convert
    assert process.returncode == 0


def singly(clock, stamp, checked=False, **options):
    """Convert one stamp to UTC, and return a refusal in the form that a batch gives it."""
    try:
        return clock.convert(stamp, to="utc", checked=checked, **options)
    except phcsyncd.NoTime as error:
        return Time(NO_TIME, NO_BOUND, error.status, 0)


def exact_bound(time_ns, link_ns, covers, present, line):
    """Return the bound to UTC by the rule of docs/shared-memory.md.

    The rule is evaluated exactly, at every nanosecond within `link_ns` of the time.
    """
    rate = 1 + Fraction(present.rate_ppb, S)
    deviation_ns = line.time_ns - (present.realtime_ns + (line.raw_ns - present.raw_ns) * rate)
    since_ns, parts = present.realtime_ns + min(deviation_ns, 0), []
    for at_ns in range(time_ns - link_ns, time_ns + link_ns + 1):
        rows = [bound_ns for since, until, bound_ns in covers if since <= at_ns < until]
        parts += rows or [NO_BOUND] * (at_ns < since_ns)
        if (age_ns := at_ns - since_ns) >= 0:
            grown = min(age_ns, 2 * S) * present.growth_ppb
            grown += max(age_ns - 2 * S, 0) * max(present.growth_ppb, 15_000)
            slewed_ns = max(at_ns - line.time_ns, 0) * abs(line.rate - rate)
            parts.append(present.bound_ns + abs(deviation_ns) + Fraction(grown, S) + slewed_ns)
    return min(link_ns + max(parts), NO_BOUND)


class Line(NamedTuple):
    """The published line of CLOCK_REALTIME against CLOCK_MONOTONIC_RAW."""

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
def test_c_and_python_follow_the_documented_rule_for_the_bound(
    program, tmp_path_factory, covers, at, bound_ns, growth_ppb, link_ns, steps_ns, rates_ppb
):
    host, rate = UtcHost(tmp_path_factory.mktemp("run"), 120), 1 + Fraction(rates_ppb[0], S)
    host.burst(link_ns, steps_ns[0], int(rate * ONE))
    for since, length, row_ns in covers:
        host.cover(since, since + length, row_ns)
    host.poll(at, bound_ns, steps_ns[1], growth_ppb=growth_ppb, rate_ppb=rates_ppb[1])
    host.utc.close()
    covers = [(host.zero_ns + at, host.zero_ns + at + n, row_ns) for at, n, row_ns in covers]
    line = Line(host.zero_ns + 120 + steps_ns[0], RAW_NS + 120, rate)
    stamps = [*range(1, 240, 3), *random.Random(at).sample(range(1, 240), 40)]
    with host.open() as clock:
        plain = clock.convert_many(stamps, checked=False)
        answers = clock.convert_many(stamps, to="utc", checked=False)
        assert answers == [singly(clock, stamp) for stamp in stamps]
    printed = run(program, "convert", host.folder, input="\n".join(map(str, stamps))).stdout
    in_c = [Time(*map(int, text.split())) for text in printed.splitlines()]
    present = read_present(host.folder)
    for route, check_ns in ((answers, 0), (in_c, CHECK_NS)):
        for own, answer in zip(plain, route, strict=True):
            own_ns = own.bound_ns + check_ns * (own.status == Status.LIVE)
            exact_ns = exact_bound(own.time_ns, own_ns, covers, present, line)
            assert exact_ns <= answer.bound_ns <= exact_ns + 3
            timed = Time(own.time_ns, answer.bound_ns, own.status, own.epoch)
            assert answer == (UNSYNCHRONISED if answer.bound_ns == NO_BOUND else timed)


def test_bounds_to_utc_match_figures_worked_by_hand(host):
    host.poll(3000, 700, growth_ppb=1000)
    assert [host.bound(stamp) for stamp in (100, 2989, 2990, 4000)] == [510, 510, 710, 711]
    host.poll(4000 - 10 * S, 700, growth_ppb=1000)
    assert host.bound(3990) == pytest.approx(10 + 700 + 2000 + 8 * 15_000, abs=2)
    host.poll(3999 - 10 * S, 700, growth_ppb=1000)  # polls have stalled, but bursts have not
    assert host.bound(3990) == NO_BOUND


@pytest.mark.parametrize("step_ns", [5_000_000, -5_000_000])
def test_a_step_widens_the_bound_until_both_the_sampler_and_the_poll_have_seen_it(host, step_ns):
    host.cover(-S, 3000, 500)
    host.burst(step_ns=step_ns)
    assert host.bound(4100) == 10 + 700 + 5_000_000
    host.burst()
    host.poll(4050, 700, step_ns)
    assert host.bound(4100) == 10 + 700 + 5_000_000
    host.burst(step_ns=step_ns)
    assert host.bound(4100) == 10 + 700


@pytest.mark.parametrize("steps_ns", [(0, -900), (-900, 0), (0, 900), (900, 0)])
def test_a_batch_during_which_the_system_line_changes_gets_the_wider_bounds(host, steps_ns):
    """The first few hundred stamps are from before either line matters, and the last after both."""
    stamps, store, bounds_ns = range(1, 3900, 3), SharedStore("t", str(host.folder)), []
    for step_ns in reversed(steps_ns):
        host.burst(step_ns=step_ns)
        bounds_ns.append(host.open().convert_many(stamps, to="utc", checked=False).bound_ns)

    def find(finder):
        host.burst(step_ns=steps_ns[1])
        batch = memoryview(array("Q", stamps))
        return convert_with_finder(finder, batch, None, BatchOptions(checked=False))

    assert bounds_ns[0] != bounds_ns[1]
    assert list(store.find_to_utc(find).times.bound_ns) == list(map(max, *bounds_ns))


def test_a_slew_widens_the_bound_past_the_newest_burst(host):
    host.burst(rate=ONE + ONE // 1024)
    assert host.bound(4000 + 1024_000 - 10) == 10 + 700 + 1000


def test_with_no_live_line_a_step_is_measured_from_the_newest_burst(host):
    host.burst(step_ns=-900, has_line=False)
    near_ns = host.zero_ns
    assert [host.bound(stamp, near_ns=near_ns) for stamp in (100, 2500)] == [510, 10 + 700 + 900]
    with host.open() as clock:
        assert singly(clock, 100).status == Status.NOT_READY


def test_near_within_and_refusals_apply_to_utc_answers_too(host):
    with host.open() as clock:
        near = {"near_ns": host.zero_ns + 100, "within_ns": 5}
        assert singly(clock, 100, **near).bound_ns == 510
        assert singly(clock, 200, **near).status == singly(clock, 0).status == Status.OUT_OF_RANGE
        host.poll(3000, NO_BOUND)
        assert clock.convert_many([0, 4100, 100], to="utc", checked=False).status.tolist() == [
            8,
            10,
            1,
        ]
        with pytest.raises(phcsyncd.NoTime, match=r"unsynchronised: .*\[utc\].*phcsyncd status"):
            clock.convert(4100, to="utc", checked=False)
        frame = clock.convert_many([4100, 100], to="utc", checked=False).to_pandas()
        assert list(frame["status"]) == ["unsynchronised", "settled"]


def test_the_bound_to_utc_builds_on_the_checked_bound(host):
    """The published line is a minute behind this machine's clock, so a check widens the bound."""
    host.raw_ns = raw_ns() + 60 * S
    host.burst()
    host.cover(-(2**60), 3000, 500)
    host.poll(3000, 700)
    with host.open() as clock:
        before, answer = clock.convert(4100, checked=True), singly(clock, 4100, checked=True)
    assert before.bound_ns > 10**6
    assert answer.bound_ns == pytest.approx(before.bound_ns * (1 + 15e-6), abs=10**6)


def test_python_reopens_a_replaced_utc_file_and_c_reports_it_retired(host, program):
    path = host.folder / "utc/v1"
    path.unlink()
    with host.open() as clock, c_reader(program, host.folder) as early:
        assert singly(clock, 100) == early(100) == UNSYNCHRONISED
        host.utc.repair()
        assert (singly(clock, 100).bound_ns, early(100)) == (510, UNSYNCHRONISED)
        with c_reader(program, host.folder) as late:
            host.utc.close()
            host.utc = UtcFile(host.folder)
            host.poll(3000, 800)
            assert singly(clock, 4100).bound_ns == late(4100).bound_ns - CHECK_NS == 810
            path.unlink()
            host.utc.repair()
            host.poll(3000 - 10 * S, 900)
            assert (late(4100).status, late(0).status) == (Status.RETIRED, Status.OUT_OF_RANGE)
            assert singly(clock, 4100).bound_ns > 900
        # With no daemon to retire it, the old file just stops being updated.
        path.unlink()
        host.utc.close()
        host.utc = UtcFile(host.folder)
        host.poll(3000, 50)
        assert singly(clock, 4100).bound_ns == 60


@pytest.mark.parametrize("offset", [0, 8, 23, 31, 128])
def test_a_corrupt_utc_file_or_one_from_another_boot_gives_no_bound(host, offset):
    with open(host.folder / "utc/v1", "r+b") as file:
        os.pwrite(file.fileno(), b"\x7f", offset)
    assert host.bound(100) == NO_BOUND
    assert host.open().convert(100, checked=False).bound_ns == 10


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.write_bytes(b"PHCSUTC\0")])
def test_a_folder_a_pipe_or_a_truncated_utc_file_gives_no_bound(host, make):
    (host.folder / "utc/v1").unlink()
    make(host.folder / "utc/v1")
    assert (host.bound(100), read_present(host.folder)) == (NO_BOUND, None)


def test_a_corrupt_utc_file_crashes_no_reader(host, program):
    for i in range(30):
        host.cover(100 * i, 100 * i + 50, 600 + i)
    host.poll(3000, 700)
    assert int(run(program, "damaged", host.folder, 100_000).stdout) > 100_000
    rng, path = random.Random(1), host.folder / "utc/v1"
    good, state = path.read_bytes(), utc.STATE_OFFSET + utc.STATE_BYTES
    places = [*range(0, 192, 8), *range(state, state + 1600, 8), *range(state, state + 56, 8)]
    with open(path, "r+b", buffering=0) as file:
        for _ in range(300):
            for at in (hits := rng.sample(places, 12)):
                os.pwrite(file.fileno(), rng.choice([rng.randbytes(8), b"\xff" * 8, bytes(8)]), at)
            answers = host.open().convert_many(range(1, 5000, 7), to="utc", checked=False)
            assert min(answers.bound_ns) >= 10
            assert (present := read_present(host.folder)) is None or present.reason.isprintable()
            for at in hits:
                os.pwrite(file.fileno(), good[at : at + 8], at)


@pytest.mark.alone
def test_no_answer_is_torn_while_writers_race_and_are_killed(host, program):
    def publish(number):
        """Publish a state whose spans vary with `number`, so a torn read leaves time uncovered."""
        at, host.utc.table = 500 * (1 + number % 7), BoundTable()
        for i in range(number % 5):
            host.cover(-1000 - 10 * i, -995 - 10 * i, 1)
        host.cover(-100, at, 990)
        host.poll(at, 990)

    publish(0)
    stamps, wrong = range(1, 4000, 3), 0
    command = [program, "torn", host.folder, "5000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader, host.open() as clock:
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
    assert utc.unpack_header((host.folder / "utc/v1").read_bytes()).sequence > 100


def test_c_and_python_agree_on_the_field_offsets_of_the_utc_file(program):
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
    """The history spans midnight, so its periods are in two day files."""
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
def test_a_history_follows_the_documented_rule_for_stamps_in_any_order(
    tmp_path_factory, bounds_ns, before_ns, rng
):
    folder, midnight_ns = tmp_path_factory.mktemp("state"), (T0 // DAY + 1) * DAY
    write(folder, NIC, seconds(1, time_ns=midnight_ns - 4000, bound_ns=20))
    record(folder, "boot-a", since_ns := midnight_ns + before_ns, bounds_ns, 400)
    covers = [(since_ns + 400 * i, since_ns + 400 * (i + 1), b) for i, b in enumerate(bounds_ns)]
    clock, stamps = phcsyncd.open_history(folder, "nic"), list(range(FIRST, FIRST + 2300, 5))
    never, line = PresentBound(UNKNOWN_STATUS, 0, 2**62, 0), Line(2**62, 0, Fraction(1))
    exact_ns = {
        stamp: exact_bound(own.time_ns, own.bound_ns, covers, never, line)
        for stamp, own in zip(stamps, clock.convert_many(stamps), strict=True)
    }
    for order in (stamps, stamps[::-1], rng.sample(stamps, 50)):
        assert list(clock.convert_many(order, to="utc").bound_ns) == [exact_ns[s] for s in order]


def in_any_order(rng, stamps):
    """Yield the stamps in order, shuffled, and each of those with zeros among them."""
    for order in (sorted(stamps), rng.sample(stamps, len(stamps))):
        yield order
        yield [stamp * (rng.random() < 0.7) for stamp in order]


@pytest.mark.parametrize("length_ns", [S, 10 * S, 2**33, DAY // 50])
def test_a_batch_finds_each_stamps_period_among_those_of_several_days(tmp_path, length_ns):
    rng, since_ns = random.Random(length_ns), (T0 // DAY + 1) * DAY - 60 * length_ns
    bounds_ns = [rng.choice([rng.randrange(999)] * 9 + [NO_BOUND]) for _ in range(150)]
    rate, span = 8192 << 48, length_ns // 8192
    lines = [
        segment(FIRST + i * span, since_ns + i * span * 8192, rate, span, 9000) for i in range(151)
    ]
    write(tmp_path, NIC, lines)
    record(tmp_path, "boot-a", since_ns, bounds_ns, length_ns)
    clock = phcsyncd.open_history(tmp_path, "nic")
    stamps = [FIRST + i * length_ns // 8192 + by for i in range(151) for by in range(-2, 4)]
    stamps += [rng.randrange(FIRST, lines[-1].end) for _ in range(2000)]

    def exact_ns(stamp):
        elapsed_ns = (stamp - FIRST) * 8192
        first, last = (elapsed_ns - 9000) // length_ns, (elapsed_ns + 9000) // length_ns
        is_covered = first >= 0 and last < len(bounds_ns)
        return min(9000 + max(bounds_ns[first : last + 1]), NO_BOUND) if is_covered else NO_BOUND

    for order in in_any_order(rng, stamps):
        times = clock.convert_many(order, to="utc")
        assert list(times.bound_ns) == list(map(exact_ns, order))
        assert [t.status.has_time for t in times] == [ns != NO_BOUND for ns in times.bound_ns]


def test_a_live_batch_finds_each_stamps_row_in_a_long_table(tmp_path):
    rng, since_ns, file = random.Random(1), time.time_ns() - 2004 * S, UtcFile(tmp_path)
    lines = seconds(2004, 1, since_ns, count_ns=1)
    new_writer(tmp_path, capacity=4096).publish(published := update(lines, S, S))
    file.table, edges = BoundTable(), sorted(rng.sample(range(2002 * S), 300))
    for since, until in itertools.pairwise(edges):
        file.table.cover(since_ns + since, since_ns + until, rng.choice([*range(9), NO_BOUND]))
    poll_raw_ns = lines[-1].time_ns - published.live.system.time_ns + 1
    file.publish(PresentBound(SYNCHRONISED_STATUS, poll_raw_ns, lines[-1].time_ns, 0, 0, 700))
    file.close()
    stamps = [edge + by for edge in edges for by in (-101, -100, -99, 100, 101, 102)]
    stamps += rng.sample(range(1, 2004 * S), 2000)
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        for order in in_any_order(rng, stamps):
            times = clock.convert_many(order, to="utc", checked=False)
            assert times == [singly(clock, stamp) for stamp in order]
            assert set(times.bound_ns) >= {*range(100, 109), NO_BOUND}


def test_a_stamp_whose_bound_spans_many_days_costs_no_other_its_bound_to_utc(tmp_path):
    write(tmp_path, NIC, seconds(1, bound_ns=5 * DAY) + seconds(1, FIRST + S // 4, T0 + S))
    record(tmp_path, "boot-a", T0, [7000])
    clock = phcsyncd.open_history(tmp_path, "nic")
    times = clock.convert_many([FIRST, FIRST + S // 3], to="utc")
    assert list(times.bound_ns) == [NO_BOUND, 7100]


def test_each_boot_uses_only_its_own_bounds_to_utc(tmp_path):
    """A host with no RTC battery begins each boot at the same date, and in the same epoch."""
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
