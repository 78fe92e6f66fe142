"""Conversion on random hosts with wraps, reboots, resets, gaps, and thinned and lost days.

Each host's stamps are converted in Python, in C and by the commands. Every answer must be right or
refused, and a stamp from a recorded time must be answered when its window is narrow and true. The
one exception is an old stamp whose value recurs in the recent window, which cannot be distinguished
from a recent stamp. PHCSYNCD_HOST_SEEDS sets the number of hosts.
"""

import bisect
import os
import random
import time
from itertools import pairwise
from typing import NamedTuple

import pytest

import phcsyncd
from phcsyncd.model.segment import NewestBurst
from tests.support.counter_scenarios import MIDNIGHT_NS
from tests.support.harness import ROOT, compile_c, run
from tests.support.histories import NIC, S, export_of, thin_history, write
from tests.support.logs import as_text, convert_log, convert_stamps, save
from tests.support.timelines import new_writer, segment, update

DAY, HOLDOVER = 86_400 * S, 10 * S
SEEDS = range(int(os.environ.get("PHCSYNCD_HOST_SEEDS", "40")))


class CounterStart(NamedTuple):
    """A time at which the counter restarted from `value`. It counts once a nanosecond."""

    since_ns: int
    value: int


class Session(NamedTuple):
    """A span of time that the daemon recorded."""

    since_ns: int
    until_ns: int
    epoch: int
    boot: int


class Host:
    """A random sequence of daemon sessions, with reboots and counter resets between them.

    The last session ends at `end_ns`. Without `end_ns`, the times are shifted so that midnight
    falls in or just after one of the sessions.
    """

    def __init__(self, rng, end_ns=None):
        self.rng, self.bits = rng, rng.choice([36, 36, 41, 41, 48, 64, 64])
        self.wrap = 2**self.bits
        counts, sessions, now_ns, boot, boot_ns = [CounterStart(0, 0)], [], 20 * S, 0, 0
        for epoch in range(1, rng.randint(2, 7)):
            now_ns += self.some_time()
            for _ in range(rng.choice([0, 1, 1, 2]) * (epoch > 1)):
                if (what := rng.choice(["reboot", "reboot", "reset"])) == "reboot":
                    boot, boot_ns = boot + 1, now_ns
                counts.append(CounterStart(now_ns, 0))
                now_ns += self.some_time() + 20 * S * (what == "reboot")
            sessions.append(
                Session(now_ns, now_ns := now_ns + rng.randint(20, 200) * S, epoch, boot)
            )
        at_midnight_ns = rng.choice(sessions).since_ns + rng.randrange(300 * S)
        shift_ns = end_ns - now_ns if end_ns else MIDNIGHT_NS - at_midnight_ns
        self.now_ns = now_ns + shift_ns
        self.boot_ns = boot_ns + shift_ns
        self.counts = [CounterStart(ns + shift_ns, value) for ns, value in counts]
        self.sessions = [Session(a + shift_ns, b + shift_ns, *rest) for a, b, *rest in sessions]

    def some_time(self):
        """Return a random duration, from a few seconds to two days."""
        return int(self.rng.choice([30, 30, 300, 3000, 2 * 86_400]) * S * self.rng.uniform(0.1, 1))

    def stamp(self, time_ns):
        """Return the counter's true value at a time."""
        count = self.counts[bisect.bisect(self.counts, (time_ns, 1)) - 1]
        return (count.value + time_ns - count.since_ns) % self.wrap

    def apart(self, a_ns, b_ns):
        """Return the shortest distance around the wrap between the stamps of two times."""
        counts = (self.stamp(b_ns) - self.stamp(a_ns)) % self.wrap
        return min(counts, self.wrap - counts)

    def segments(self, session):
        """Return exact one-second segments that cover a session."""
        first = self.stamp(session.since_ns)
        return [
            segment(first + ns, session.since_ns + ns, 1 << 48, S, epoch=session.epoch)
            for ns in range(0, session.until_ns - session.since_ns, S)
        ]

    def write_history(self, folder):
        """Write a history, delete and thin some of its days, and return the remaining segments."""
        description = NIC._replace(khz=10**6, stamp_bits=self.bits, wrap_bits=self.bits)
        for session in self.sessions:
            write(
                folder, description._replace(boot_id=f"boot-{session.boot}"), self.segments(session)
            )
        days = sorted((folder / "history/nic").iterdir())
        lost = [day for day in days[:-1] if self.rng.random() < 0.25]
        for day in lost:
            day.unlink()
        thin_history(str(folder), self.rng.choice([1, 2, 99]), self.now_ns)
        return [
            each
            for session in self.sessions
            for each in self.segments(session)
            if time.strftime("%F", time.gmtime(each.time_ns // S)) not in {d.stem for d in lost}
        ]

    def write_timeline(self, folder):
        """Publish the last boot's segments, and return those that the small ring surely holds."""
        writer = new_writer(folder, self.bits, self.bits, capacity=256, name="nic")
        held = []
        for session in (each for each in self.sessions if each.since_ns > self.boot_ns):
            for each in self.segments(session):
                newest = NewestBurst(each.end_ns, each.end_ns - self.boot_ns, 1)
                published = update([each])._replace(newest=newest, holdover_ns=HOLDOVER)
                system = published.live.system._replace(time_ns=each.end_ns)
                writer.publish(published._replace(live=published.live._replace(system=system)))
                held.append(each)
        return held[-190:]

    def watched(self, held):
        """Return a random time well inside one of the segments in `held`."""
        return self.rng.choice(held).time_ns + self.rng.randrange(S // 10, S - S // 10)

    def events(self, since_ns, count):
        """Return `count` random times from `since_ns` on, chosen to be hard to convert.

        Most have the same stamp as a recorded time in another wrap or boot, or lie near a session.
        """
        rng, found = self.rng, []
        while len(found) < count:
            session, restart = rng.choice(self.sessions), rng.choice(self.counts)
            time_ns = rng.randrange(session.since_ns, session.until_ns)
            alias_ns = restart.since_ns + self.stamp(time_ns) + rng.choice([0, 0, 1, 2]) * self.wrap
            beside_ns = time_ns + rng.choice([-1, 1]) * rng.choice([self.wrap, self.some_time()])
            time_ns = rng.choice([time_ns, alias_ns, alias_ns, beside_ns])
            if since_ns <= time_ns < self.now_ns - S and self.stamp(time_ns):
                found.append(time_ns)
        return found


def check(true_ns, answer, is_excused=lambda time_ns: False):
    """Assert that an answer is a refusal, is within its bound, or is excused.

    An answer is None, or a time and a bound.
    """
    assert not answer or abs(answer[0] - true_ns) <= answer[1] or is_excused(answer[0])


def ask(clock, stamp, **window):
    """Return a stamp's time and bound, or None. A single call and a batch must agree."""
    [answer] = clock.convert_many([stamp], **window)
    try:
        assert clock.convert(stamp, **window) == answer
    except phcsyncd.NoTime as refusal:
        assert refusal.status == answer.status
    return (answer.time_ns, answer.bound_ns) if answer.status.has_time else None


def window_around(rng, time_ns):
    """Return the start and end of a random window that contains the time."""
    reach_ns = rng.choice([S, 100 * S, 10_000 * S, 9 * DAY])
    return time_ns - rng.randrange(reach_ns), time_ns + rng.randrange(1, reach_ns)


def check_reader(host, clock, held):
    """Check a Python clock's answers when it is given `near_ns` and `within_ns`."""
    for true_ns in host.events(host.counts[0].since_ns, 40):
        stamp, (since_ns, until_ns) = host.stamp(true_ns), window_around(host.rng, true_ns)
        check(true_ns, ask(clock, stamp, near_ns=true_ns))
        within_ns = max(true_ns - since_ns, until_ns - since_ns)
        check(true_ns, ask(clock, stamp, near_ns=since_ns, within_ns=within_ns))
    for true_ns in (host.watched(held) for _ in range(20)):
        for window in ({}, {"within_ns": S // 20}):
            answer = ask(clock, host.stamp(true_ns), near_ns=true_ns, **window)
            assert answer
            check(true_ns, answer)


def check_commands(host, folder, options, held, since_ns, recent_ns):
    """Check the answers of `convert` for single stamps and for logs, with each kind of window.

    Events are drawn from `since_ns` on. A single stamp's wrong answer is excused if it is later
    than `recent_ns`.
    """
    rng, path = host.rng, folder / "log.csv"
    events = host.events(since_ns, 12)
    done = convert_stamps(map(host.stamp, events), *options)
    for true_ns, answer in zip(events, done.answers, strict=True):
        check(true_ns, answer, lambda ns: ns > recent_ns)
    for start_ns in events[:6]:
        steps_ns = rng.choice([[S], [S] * 9 + [40 * S], [S] * 9 + [host.some_time(), host.wrap]])
        times_ns = [start_ns]
        for _ in range(rng.choice([0, 5, 150])):
            times_ns.append(times_ns[-1] + int(rng.choice(steps_ns) * rng.uniform(0.5, 1)))
        times_ns = [ns for ns in times_ns if ns < host.now_ns - S]
        written_ns = rng.choice([times_ns[-1], host.now_ns])
        save(path, as_text(map(host.stamp, times_ns)), written_ns)
        since, until = window_around(rng, start_ns)[0], window_around(rng, times_ns[-1])[1]
        for window in (
            [],
            ["--near", start_ns],
            ["--since", since],
            ["--since", since, "--until", until],
        ):
            done = convert_log(path, *options, *window)
            last = done.answers[-1] if done.answers and not window else None
            has_alias = bool(last and written_ns - HOLDOVER < last[0] != times_ns[-1])
            # With no start, the recent window of a row is the time just before the next one.
            pairs_ns = list(pairwise(times_ns)) * (not window)
            has_alias |= any(b - a > HOLDOVER >= host.apart(a, b) for a, b in pairs_ns)
            for true_ns, answer in zip(times_ns, done.answers, strict=False):
                check(true_ns, answer, lambda _, has_alias=has_alias: has_alias)
    last_ns = host.watched(held)
    since_ns = max(e.since_ns for e in host.sessions if e.since_ns < last_ns)
    times_ns = [e.time_ns + S // 2 for e in held if since_ns <= e.time_ns < last_ns - S] + [last_ns]
    save(path, as_text(map(host.stamp, times_ns)), host.now_ns)
    window = "--since", times_ns[0] - S // 20, "--until", last_ns + S // 20
    for done in (
        convert_log(path, *options, *window),
        convert_stamps([host.stamp(times_ns[0])], *options, *window[:3], times_ns[0] + S // 20),
    ):
        assert done.answers and all(done.answers), done.said
        for true_ns, answer in zip(times_ns, done.answers, strict=False):
            check(true_ns, answer)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_export", [False, True], ids=["state directory", "export"])
def test_answers_from_a_history_are_right_or_refused(tmp_path, seed, is_export):
    host = Host(rng := random.Random(seed))
    held, path = host.write_history(tmp_path), tmp_path
    if is_export:
        begin, end = sorted(rng.sample(range(len(held)), 2))
        held, path = held[begin : end + 1], tmp_path / "part.phch"
        path.write_bytes(export_of(tmp_path, range(held[0].time_ns + 1, held[-1].time_ns + 1)))
    clock, recorded_ns = phcsyncd.open_history(path, "nic"), host.sessions[0].since_ns
    check_reader(host, clock, held)
    for true_ns in host.events(recorded_ns, 40):
        check(true_ns, ask(clock, host.stamp(true_ns)))
    for true_ns in host.events(recorded_ns, 4):
        since_ns, until_ns = window_around(rng, true_ns)
        window = rng.choice([{"since_ns": since_ns}, {}]) | {"until_ns": until_ns}
        check(true_ns, ask(phcsyncd.open_history(path, "nic", **window), host.stamp(true_ns)))
    true_ns = host.watched(held)
    limited = phcsyncd.open_history(
        path, "nic", since_ns=true_ns - S // 20, until_ns=true_ns + S // 20
    )
    assert ask(limited, host.stamp(true_ns))
    check_commands(host, tmp_path, ["--clock", "nic", "--history", path], held, recorded_ns, 2**63)


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """Compile the C program that converts stamps from shared memory."""
    return compile_c(tmp_path_factory.mktemp("c") / "convert", ROOT / "tests/c/convert.c")


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_from_shared_memory_are_right_or_refused(tmp_path, in_c, seed):
    host = Host(random.Random(seed), time.time_ns())
    held = host.write_timeline(tmp_path)
    recent_ns = host.now_ns - max(HOLDOVER, host.wrap // 32 * (host.bits < 64))
    with phcsyncd.open("nic", runtime_dir=tmp_path) as clock:
        since_ns = max(host.boot_ns, host.sessions[0].since_ns)
        events = host.events(since_ns, 40)
        stamps = list(map(host.stamp, events))
        printed = run(in_c, tmp_path, "nic", input=" ".join(map(str, stamps))).stdout
        for true_ns, stamp, line in zip(events, stamps, printed.splitlines(), strict=True):
            time_ns, bound_ns, status, _ = map(int, line.split())
            for answer in (ask(clock, stamp), status == 1 and (time_ns, bound_ns)):
                check(true_ns, answer, lambda ns: ns >= recent_ns)
        check_reader(host, clock, held)
