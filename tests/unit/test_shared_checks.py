"""When checked conversions share a check, what it adds to a bound, and which stamps it refuses.

A check is the reader's own reading of the system clocks, which detects a step or slew that the
daemon has not yet seen. The tests drive tests/c/scripted.c, a reader whose system clocks they set.
"""

import random
import subprocess
from typing import NamedTuple

import pytest

from phcsyncd import Status
from phcsyncd.model.segment import NewestBurst, SystemLine
from tests.support.harness import ROOT, compile_c
from tests.support.timelines import new_writer, segment, update

US, MS, S, ONE = 10**3, 10**6, 10**9, 2**48
#: CLOCK_REALTIME and CLOCK_MONOTONIC_RAW at the start. The counter counts nanoseconds from then.
T0, RAW0 = 1_700_000_000 * S, 1000 * S
#: The elapsed time at the daemon's newest burst, and at the start of each test.
BURST, NOW = 10 * S, 10 * S + 20 * MS
#: The published bound, and the error of the reader's own pair of clock readings.
BOUND_NS, PAIR_NS = 1000, 2


class Answer(NamedTuple):
    """A time or a stamp from the scripted reader, with the number of checks that the call made."""

    value: int
    bound_ns: int
    status: int
    checks: int

    def covers(self, truth):
        """Return whether the answer has a value, and `truth` is within its bound."""
        return Status(self.status).has_time and abs(self.value - truth) <= self.bound_ns


class Reader:
    """Sends commands to the scripted C reader, and publishes the timelines that it reads."""

    def __init__(self, process, folder):
        self._process, self._folder, self._writers = process, folder, {}

    def burst(self, name="t", at=BURST, step_ns=0, bound_ns=BOUND_NS, bits=64, live_ns=S):
        """Publish the line of a daemon that has seen the system clock `step_ns` ahead."""
        is_new = name not in self._writers
        if is_new:
            self._writers[name] = new_writer(self._folder, bits, bits, name=name)
        settled = [segment(i * S, T0 + i * S, ONE, S, bound_ns) for i in range(9)]
        provisional = segment(9 * S, T0 + 9 * S, ONE, at - 9 * S, bound_ns, status=Status.LIVE)
        published = update(settled, live_ns, 2 * S, provisional=[provisional])
        live = published.live._replace(
            start=published.live.start._replace(time_ns=T0 + at + step_ns),
            system=SystemLine(T0 + at + step_ns, ONE, 0),
        )
        newest = NewestBurst(T0 + at + step_ns, RAW0 + at, at)
        self._writers[name].publish(
            published._replace(settled=settled * is_new, live=live, newest=newest)
        )

    def send(self, *words):
        """Send one command to the reader."""
        print(*words, file=self._process.stdin, flush=True)

    def at(self, elapsed_ns, step_ns=0, slewed_ns=0):
        """Set the reader's system clocks to a time `elapsed_ns` after the start.

        The coarse clock ticks every 4 ms. It follows a step at once, but not a slew.
        """
        coarse_ns = T0 + elapsed_ns // (4 * MS) * 4 * MS + step_ns
        self.send("at", RAW0 + elapsed_ns, T0 + elapsed_ns + step_ns + slewed_ns, coarse_ns)

    def read(self):
        return Answer(*map(int, self._process.stdout.readline().split()))

    def ask(self, *words):
        """Send a command, and return its answer."""
        self.send(*words)
        return self.read()

    def convert(self, stamp):
        return self.ask("convert", stamp)

    def near(self, stamp):
        return self.ask("near", stamp, T0 + stamp)

    def many(self, stamps):
        """Convert the stamps in one batch, and return their answers."""
        self.send("many", len(stamps), *stamps)
        return [self.read() for _ in stamps]

    def in_a_batch(self, stamp):
        return self.many([stamp])[0]


SINGLY = pytest.mark.parametrize("call", [Reader.convert, Reader.near])
EVERY_WAY = pytest.mark.parametrize("call", [Reader.convert, Reader.near, Reader.in_a_batch])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Compile the scripted reader."""
    return compile_c(tmp_path_factory.mktemp("c") / "scripted", ROOT / "tests/c/scripted.c")


@pytest.fixture
def reader(program, tmp_path):
    """Start the scripted reader with the clock "t" open, 20 ms after that clock's newest burst."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, tmp_path], text=True, **pipes) as process:
        reader = Reader(process, tmp_path)
        reader.burst()
        reader.at(NOW)
        reader.send("open", "t")
        yield reader
    assert process.returncode == 0


@SINGLY
def test_the_stamps_of_a_poll_share_one_check(reader, call):
    stamps = range(NOW - 15 * 100, NOW + 1, 100)
    answers = [call(reader, stamp) for stamp in stamps]
    assert [answer.checks for answer in answers] == [1] + [0] * 15
    assert [answer.value for answer in answers] == [T0 + stamp for stamp in stamps]
    # Only stamps that may be later than the check get a wider bound, by a quarter at most.
    assert {answer.bound_ns for answer in answers[:5]} == {BOUND_NS + PAIR_NS}
    assert answers[-1].bound_ns == BOUND_NS + PAIR_NS + 251
    reader.at(NOW + 10)
    assert call(reader, NOW + 1)[1:] == (BOUND_NS + PAIR_NS, Status.LIVE, 1)


@SINGLY
@pytest.mark.parametrize("step_ns", [5 * MS, -5 * MS, 3 * US, -3 * US, -100 * S])
@pytest.mark.parametrize("later_ns", [BOUND_NS // 2, 50 * US])
def test_the_bound_covers_a_step_just_after_a_check(reader, call, step_ns, later_ns):
    """The counter is behind its line, so an event soon after the check seems to precede it."""
    call(reader, NOW - US)
    reader.at(NOW + later_ns, step_ns)
    assert call(reader, NOW + later_ns - BOUND_NS).covers(T0 + NOW + later_ns + step_ns)


@SINGLY
@pytest.mark.parametrize("later_ns", [BOUND_NS // 2, BOUND_NS, BOUND_NS + 1, 50 * US])
def test_the_bound_covers_the_fastest_slew_just_after_a_check(reader, call, later_ns):
    call(reader, NOW - US)
    reader.at(NOW + later_ns, slewed_ns=later_ns // 5)
    assert call(reader, NOW + later_ns - BOUND_NS).covers(T0 + NOW + later_ns + later_ns // 5)


@SINGLY
def test_a_check_after_a_step_forward_is_not_reused_for_later_stamps(reader, call):
    reader.at(NOW, S)
    call(reader, NOW)
    reader.at(NOW + MS, S, slewed_ns=100 * US)
    assert call(reader, NOW + MS).covers(T0 + NOW + MS + S + 100 * US)


@SINGLY
@pytest.mark.parametrize("seen_at", [NOW - MS, NOW + MS], ids=["before", "after"])
def test_a_bound_is_narrow_again_once_the_daemon_has_seen_a_step(reader, call, seen_at):
    reader.at(NOW, S)
    assert call(reader, NOW).bound_ns > S
    reader.burst(at=seen_at, step_ns=S)
    reader.at(NOW + 2 * MS, S)
    answer = call(reader, seen_at + 10 * US)
    assert answer[:2] == (T0 + S + seen_at + 10 * US, BOUND_NS + PAIR_NS)


@pytest.mark.parametrize("change", ["use", "open"])
def test_a_shared_check_is_compared_with_each_clocks_own_line(reader, change):
    """Both timelines have the same sequence number, and a reopened clock has the same address."""
    reader.burst("behind", step_ns=-S)
    now_ns = NOW
    assert reader.convert(NOW - MS).bound_ns == BOUND_NS + PAIR_NS
    for name, bound_ns in [("behind", S + BOUND_NS + PAIR_NS), ("t", BOUND_NS + PAIR_NS)] * 2:
        reader.at(now_ns := now_ns + 1)
        reader.send(change, name)
        answer = reader.convert(NOW - MS)
        assert answer.covers(T0 + NOW - MS) and (answer.bound_ns, answer.checks) == (bound_ns, 0)


def test_each_thread_has_its_own_check(reader):
    checks = [reader.ask(call, NOW - MS).checks for call in ("convert", "thread", "convert")]
    assert checks == [1, 1, 0]


def test_a_signal_handler_does_not_use_a_check_that_is_half_made(reader):
    reader.convert(NOW)
    reader.at(NOW + US, S)
    in_handler, interrupted = reader.ask("interrupted", NOW + US, NOW), reader.read()
    assert in_handler.covers(T0 + NOW + S) and interrupted.covers(T0 + NOW + US + S)
    assert reader.convert(NOW).checks == 0


@EVERY_WAY
def test_a_stamp_from_the_future_is_refused(reader, call):
    assert call(reader, NOW + BOUND_NS + PAIR_NS).status == Status.LIVE
    for ahead_ns in (BOUND_NS + PAIR_NS + 1, 50 * MS, S + 50 * MS):
        assert call(reader, NOW + ahead_ns).status == Status.OUT_OF_RANGE


@EVERY_WAY
@pytest.mark.parametrize("live_ns", [S, MS], ids=["live", "holdover"])
def test_a_stamp_from_before_a_step_back_is_not_from_the_future_or_an_earlier_wrap(
    reader, call, live_ns
):
    reader.burst("wraps", bits=32, live_ns=live_ns)
    reader.send("open", "wraps")
    reader.at(NOW + US, -S)
    stamp = NOW % 2**32
    answer = reader.ask("near", stamp, T0 + NOW) if call is Reader.near else call(reader, stamp)
    assert answer.value == T0 + NOW and answer.covers(T0 + NOW - S)


@EVERY_WAY
def test_a_stamp_from_before_a_step_back_keeps_its_time_once_the_daemon_sees_the_step(reader, call):
    reader.burst(step_ns=-S)
    reader.at(NOW, -S)
    assert call(reader, BURST - MS).covers(T0 + BURST - MS)


def test_a_batch_has_one_check_and_the_same_answers_in_any_order(reader):
    reader.at(NOW, slewed_ns=700)
    stamps = [*range(8 * S, NOW, 7 * MS), *range(NOW - 3000, NOW + 3000, 13)]
    ordered = reader.many(stamps)
    assert sum(answer.checks for answer in ordered) == 1
    assert {a.status for a in ordered} == {Status.SETTLED, Status.LIVE, Status.OUT_OF_RANGE}
    expected = {stamp: answer[:3] for stamp, answer in zip(stamps, ordered, strict=True)}
    for order in (stamps[::-1], random.Random(1).sample(stamps, len(stamps))):
        assert [answer[:3] for answer in reader.many(order)] == [expected[s] for s in order]


def test_a_future_time_has_a_stamp_and_is_always_checked(reader):
    for _ in range(2):
        assert reader.ask("to_stamp", T0 + NOW + MS) == (NOW + MS, BOUND_NS + PAIR_NS, 2, 1)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bound_of_a_future_stamp_covers_a_slew_that_continues(reader, sign):
    reader.at(NOW, slewed_ns=sign * MS)  # by a tenth, for the last 10 ms
    answer = reader.ask("to_stamp", T0 + NOW + sign * MS + (10 + sign) * 10 * MS)
    assert answer.covers(NOW + 100 * MS)


def test_the_bound_of_a_future_stamp_covers_further_gain_by_a_clock_that_is_ahead(reader):
    reader.at(NOW, slewed_ns=MS)
    answer = reader.ask("to_stamp", T0 + NOW + MS)
    assert answer.value == NOW + MS and answer.bound_ns >= MS + MS // 10


def test_a_time_that_an_unseen_step_back_repeats_has_no_stamp(reader):
    reader.at(NOW, -5 * S)
    assert reader.ask("to_stamp", T0 + NOW - 5 * S + MS).status == Status.AMBIGUOUS
    assert reader.ask("to_stamp", T0 + 4 * S)[:3] == (4 * S, BOUND_NS, Status.SETTLED)
