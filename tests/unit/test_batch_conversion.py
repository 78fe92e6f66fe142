"""A batch must give each stamp the answer that the stamp would get alone.

A batch reuses one segment lookup for many stamps. These tests compare the two ways on random
counters with wraps, steps, resets and gaps.
"""

import random
import tempfile
from array import array
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import native
from phcsyncd.answers import convert_with_finder
from phcsyncd.model.gaps import Gap, GapTiming, pack_gap
from phcsyncd.model.segment import RATE_ONE, pack_segment
from phcsyncd.reader import lookup
from phcsyncd.reader.clock import clock_over
from tests.support.counter_scenarios import (
    MIDNIGHT_NS,
    in_history,
    in_shared_memory,
    random_scenario,
    repeatable,
    runtime_dir_of,
)
from tests.support.harness import ROOT, compile_c, run
from tests.support.histories import NIC, PHC
from tests.support.stores import InHistory, InSharedMemory
from tests.support.timelines import new_writer, segment, update

SEEDS = st.integers(0, 2**32)
#: How far beyond the end of a PHC's run a time still gets PHC time: PHC_EDGE_NS in timescales.c.
PHC_EDGE_NS = 10**6
STORES = pytest.mark.parametrize(
    "open_store",
    [in_shared_memory, in_history, partial(in_history, damaged=3)],
    ids=["shared memory", "history", "damaged history"],
)


def draw_scenario(rng):
    """Return a random scenario, dated in the future one time in three.

    In a future scenario, a stamp's holdover candidate is refused for being later than the present,
    which can leave an earlier wrap as the only candidate.
    """
    return random_scenario(rng, midnight_ns=rng.choice([1, 1, 4]) * MIDNIGHT_NS)


def reordered(rng, stamps):
    """Return the stamps in order, nearly in order, reversed or shuffled, and perhaps with zeros."""
    jitter, sign = rng.choice([0, 0, 5, 10**6]), rng.choice([1, 1, -1])
    order = sorted(range(len(stamps)), key=lambda i: sign * i + rng.uniform(0, jitter))
    zeros = rng.choice([0, 0, 0.3])
    return memoryview(array("Q", [0 if rng.random() < zeros else stamps[i] for i in order]))


def draw_stamps(scenario, rng):
    """Return stamps for every position in and just around the segments, some of them repeated."""
    positions = [p for line in scenario.segments for p in range(line.first - 2, line.end + 2)]
    positions += range(positions[-1], positions[-1] + 25)
    positions = [p for p in positions for _ in range(rng.choice([1, 1, 1, 2]))]
    bits = rng.choice([scenario.stamp_bits] * 3 + [64])  # with 64, some stamps are too wide
    return reordered(rng, [p % 2**bits for p in positions])


def draw_time(scenario, rng):
    """Return a random time within, or just outside, one of the scenario's segments."""
    line = rng.choice(scenario.segments)
    return rng.randint(line.time_ns - 2, line.end_ns + 2)


def draw_gap(scenario, rng):
    """Return a random gap that begins near one of the scenario's segments."""
    line, times_ns = rng.choice(scenario.segments), sorted(draw_time(scenario, rng) for _ in "ab")
    first, span = line.first + rng.randint(-50, 50), rng.choice([9, 300, 2**64 - 1])
    return Gap(first, span, *times_ns, line.rate, rng.choice([*GapTiming]), rng.random() < 0.3)


def singly(convert, stamps):
    """Return the answers from converting each stamp in a batch of its own."""
    return [convert(stamps[i : i + 1])[0] for i in range(len(stamps))]


@STORES
@settings(max_examples=60)
@given(seed=SEEDS)
def test_a_batch_answers_as_its_stamps_do_alone(open_store, seed):
    rng = random.Random(seed)
    scenario = draw_scenario(rng)
    stamps, near_ns = draw_stamps(scenario, rng), rng.choice([None, draw_time(scenario, rng)])
    within_ns = near_ns and rng.choice([None, abs(near_ns - draw_time(scenario, rng))])
    with open_store(scenario, rng) as store:
        to = rng.choice(["realtime", "tai"]) if store.knows_tai() else "realtime"
        checked = rng.random() < 0.5
        options = {"near_ns": near_ns, "to": to, "within_ns": within_ns, "checked": checked}
        convert, comparable = (
            partial(lookup.convert, store, **options),
            repeatable if checked else list,
        )
        alone = singly(convert, stamps)
        assert comparable(convert(stamps)) == comparable(alone)
        # `Clock.convert` takes a separate path through the C code, so check it too.
        clock = clock_over(store)
        for stamp, expected in rng.sample(list(zip(stamps, alone, strict=True)), 20):
            try:
                assert comparable([clock.convert(stamp, **options)]) == comparable([expected])
            except phcsyncd.NoTime as refusal:
                assert refusal.status == expected.status


@settings(max_examples=100)
@given(seed=SEEDS)
def test_a_batch_matches_single_stamps_with_gaps_holes_copies_and_unknown_widths(seed):
    rng = random.Random(seed)
    scenario = draw_scenario(rng)
    stamps, masks = (
        draw_stamps(scenario, rng),
        (2**scenario.stamp_bits - 1, 2**scenario.wrap_bits - 1),
    )
    with in_history(scenario, rng) as store:
        runs = list(store._layout._runs_and_holes)  # noqa: SLF001
        runs += rng.sample(runs, rng.randint(0, 1))
        runs = [run._replace(is_width_known=rng.random() < 0.8) for run in runs]
        line = rng.choice(scenario.segments)
        lost = pack_segment(segment(line.first + 7, draw_time(scenario, rng), line.rate, 0))
        runs.append(native.ArchiveRun(lost, lost, rng.randint(1, 99), *masks, True, len(runs)))
        gaps = b"".join(pack_gap(draw_gap(scenario, rng)) for _ in range(rng.randint(0, 3)))
        archive = native.Archive(tuple(runs), gaps, masks[1], store)
        since_ns, near_ns, until_ns = sorted(draw_time(scenario, rng) for _ in range(3))
        stated = native.TimeWindow(since_ns, until_ns, rng.choice([None, near_ns]))
        window = rng.choice([None, native.TimeWindow(near_ns=near_ns), stated])

        def convert(stamps):
            return convert_with_finder(archive, stamps, window, native.BatchOptions()).times

        assert list(convert(stamps)) == singly(convert, stamps)


def crowded(rng, stamps):
    """Return a few thousand of the stamps, so that most lines have enough to be put in a table.

    They are in order, shuffled, or in several queues that lag one another, and perhaps with zeros.
    """
    drawn = sorted(rng.choices(range(len(stamps)), k=rng.choice([70, 520, 3000, 5000])))
    lag, queues = rng.choice([(0, 1), (20, 2), (300, 4), (10**5, 10**4)])
    order = sorted(range(len(drawn)), key=lambda i: i + lag * rng.randrange(queues))
    zeros = rng.choice([0, 0, 0.02, 0.3, 0.95])
    return memoryview(array("Q", [0 if rng.random() < zeros else stamps[drawn[i]] for i in order]))


def check_against_single_stamps(store, stamps, comparable=list, **options):
    """Assert that a batch gives the answers that its stamps get alone, and return them."""
    alone = cache(
        lambda stamp: lookup.convert(store, memoryview(array("Q", [stamp])), **options)[0]
    )
    answers = lookup.convert(store, stamps, **options)
    assert comparable(answers) == comparable(map(alone, stamps))
    return answers


@STORES
@settings(max_examples=60)
@given(seed=SEEDS)
def test_a_crowded_batch_in_any_order_answers_as_its_stamps_do_alone(open_store, seed):
    rng = random.Random(seed)
    scenario = draw_scenario(rng)
    stamps = crowded(rng, draw_stamps(scenario, rng))
    near_ns, checked = rng.choice([None, draw_time(scenario, rng)]), rng.random() < 0.5
    with open_store(scenario, rng) as store:
        to = rng.choice(["realtime", "tai"]) if store.knows_tai() else "realtime"
        comparable = repeatable if checked else list
        check_against_single_stamps(
            store, stamps, comparable, near_ns=near_ns, to=to, checked=checked
        )


@pytest.mark.parametrize("kind", [InHistory, InSharedMemory])
def test_a_table_serves_no_stamp_that_may_lack_its_carry(kind, tmp_path):
    rng, storage = random.Random(1), kind(tmp_path)
    lines = [
        segment(2**20 + i * 50_000, MIDNIGHT_NS + i * 10**6, 20 << 48, 50_000) for i in range(30)
    ]
    storage.put(NIC._replace(may_lack_carry=True), lines)
    stamps = [rng.randrange(lines[0].first, lines[-1].end) for _ in range(5000)]
    stamps = memoryview(array("Q", [s & -(2**16) if rng.random() < 0.02 else s for s in stamps]))
    answers = check_against_single_stamps(storage.store(), stamps, checked=False)
    assert len(set(answers.bound_ns) - {phcsyncd.NO_BOUND}) > 1


def test_a_table_that_is_too_large_for_the_cache_gives_each_segments_answer(tmp_path):
    rng, storage = random.Random(1), InHistory(tmp_path)
    lines = [segment(1000, MIDNIGHT_NS, 4 << 48, 50)]
    for number in range(12_000):
        rate, span = rng.randrange(3 << 48, 5 << 48), rng.choice([1, 3, 40, 90, 400])
        lines.append(segment(lines[-1].end, lines[-1].end_ns, rate, span, bound_ns=number))
    storage.put(NIC, lines)
    drawn = [(line, rng.randrange(line.span)) for line in rng.choices(lines, k=150_000)]
    times = clock_over(storage.store()).convert_many([line.first + at for line, at in drawn])
    assert list(times.time_ns) == [line.time_ns + (at * line.rate >> 48) for line, at in drawn]
    assert list(times.bound_ns) == [line.bound_ns for line, _ in drawn]


def draw_phc(scenario, rng):
    """Return a PHC's segments for the scenario's times, with steps of either clock, and gaps."""
    time_ns = min(line.time_ns for line in scenario.segments) + rng.randint(-9, 2) * PHC_EDGE_NS
    length_ns = max(line.end_ns for line in scenario.segments) - time_ns + 9 * PHC_EDGE_NS
    position, epoch, lines, longest = 5 * 10**17, 1, [], min(length_ns // 10 + 2, 2**30)
    for _ in range(25):
        count_ns = rng.choice([1, rng.uniform(0.9999, 1.0001), rng.uniform(0.7, 1.4), 2.9, 5])
        span, size = int(rng.randint(1, longest) / count_ns) + 1, rng.randint(1, longest)
        line = segment(position, time_ns, int(count_ns * RATE_ONE), span, rng.randint(3, 99), epoch)
        position, time_ns = line.end, line.end_ns + rng.choice([0, 0, 1])
        match rng.randrange(30):
            case 0 | 1:
                line = line._replace(status=phcsyncd.Status.STEPPED, bound_ns=line.bound_ns + size)
                time_ns += rng.choice([-size, size])
            case 2:
                position, epoch = position + rng.choice([-size, size, 5]), epoch + 1
            case 3:
                position, time_ns = position + size, time_ns + size
        lines.append(line)
    return lines


def stamps_around_edges(scenario, phc, rng):
    """Return stamps from all over the scenario, and from beside each edge of either clock."""
    stamps, edges_ns = [], [ns for line in phc for ns in (line.time_ns, line.end_ns)]
    for line in scenario.segments:
        reach_ns = PHC_EDGE_NS + line.bound_ns
        times_ns = [ns + way * reach_ns for ns in edges_ns for way in (-1, 0, 1)]
        offsets = {0, line.span, *(((ns - line.time_ns) << 48) // line.rate for ns in times_ns)}
        offsets = {at + by for at in offsets if 0 <= at <= line.span for by in range(-3, 4)}
        offsets |= {rng.randrange(line.span) for _ in range(30)}
        stamps += [(line.first + at) % 2**64 for at in sorted(offsets)]
    return stamps


def without_checked_bounds(answers):
    """Return answers with only the bounds that no check of either clock can have widened."""
    return [(t.time_ns, t.status, t.epoch, t.status == 1 and t.bound_ns) for t in answers]


def put_with_live_line(folder, description, lines, rng):
    """Publish segments as a timeline, with the last one perhaps as part of a long live line."""
    bits = description.stamp_bits, description.wrap_bits
    writer = new_writer(folder, *bits, name=description.clock, is_phc=description.is_phc)
    span, growth = lines[-1].span, rng.choice([0, 2**30])
    writer.publish(update(lines[: -rng.randint(1, len(lines) // 2)], span, 2 * span, growth))


def convert_to_phc(seed, is_live):
    """Check random batches to PHC time against single stamps, and return the statuses."""
    rng = random.Random(seed)
    scenario = random_scenario(rng, longest=rng.choice([40, 10**5, 10**7]))
    phc, nic = draw_phc(scenario, rng), NIC._replace(stamp_bits=64, wrap_bits=64)
    stamps, statuses = stamps_around_edges(scenario, phc, rng), set()
    with tempfile.TemporaryDirectory() as folder:
        storage = (InSharedMemory if is_live else InHistory)(Path(folder))
        for description, lines in ((nic, scenario.segments), (PHC, phc)):
            if is_live:
                put_with_live_line(Path(folder), description, lines, rng)
            else:
                storage.put(description, lines)
        own = [line.first + rng.randrange(line.span) for line in phc for _ in range(9)]
        for name, batch in [
            ("nic", memoryview(array("Q", stamps))),
            ("nic", memoryview(array("Q", stamps[::-1]))),
            ("nic", crowded(rng, stamps)),
            ("nic.phc", crowded(rng, own)),
        ]:
            checked = rng.random() < 0.5
            comparable = without_checked_bounds if checked and is_live else list
            answers = check_against_single_stamps(
                storage.store(name), batch, comparable, to="phc", checked=checked
            )
            statuses.update(answers.status if name == "nic" else ())
    return statuses


@pytest.mark.parametrize("is_live", [True, False], ids=["shared memory", "history"])
@settings(max_examples=40)
@given(seed=SEEDS)
def test_a_batch_to_phc_time_answers_as_its_stamps_do_alone(is_live, seed):
    convert_to_phc(seed, is_live)


@pytest.mark.parametrize("count_ns", [0.34, 0.75, 1, 1.00003, 1.3, 3])
def test_every_nanosecond_of_a_phcs_segments_and_live_line_has_its_own_answer(count_ns, tmp_path):
    """A fast PHC's segments share the nanosecond where they meet. Its live line's bound grows."""
    phc = [segment(5 * 10**17, MIDNIGHT_NS, int(count_ns * RATE_ONE), 50)]
    for number in range(12):
        phc.append(segment(phc[-1].end, phc[-1].end_ns, phc[-1].rate + 999, 41 + number, number))
    nic = segment(1000, MIDNIGHT_NS, 1 << 48, phc[-1].end_ns - MIDNIGHT_NS + 50)
    new_writer(tmp_path, name="nic").publish(update([nic]))
    new_writer(tmp_path, name="nic.phc", is_phc=True).publish(update(phc, 999, 999, 2**46))
    store, stamps = InSharedMemory(tmp_path).store(), range(nic.first, nic.end)
    backwards = [*stamps[-51::-1], stamps[-1]]  # the live line's stamps would begin a table
    for order in (stamps, backwards, random.Random(1).choices(stamps, k=5000)):
        batch = memoryview(array("Q", order))
        answers = check_against_single_stamps(store, batch, to="phc", checked=False)
        assert set(answers.status) == {phcsyncd.Status.SETTLED, phcsyncd.Status.LIVE}


def test_the_random_phcs_produce_every_kind_of_answer():
    statuses = set().union(*(convert_to_phc(seed, is_live=True) for seed in range(8)))
    names = {phcsyncd.Status(status).name for status in statuses}
    assert names >= {"SETTLED", "LIVE", "STEPPED", "AMBIGUOUS", "OUT_OF_RANGE"}


def test_a_batch_in_c_answers_as_its_stamps_do_alone(tmp_path):
    """The C program compares its batch with its single conversions, and fails if they differ."""
    program = compile_c(tmp_path / "convert", ROOT / "tests/c/convert.c")
    for seed in range(60):
        rng = random.Random(seed)
        scenario = draw_scenario(rng)
        stamps = draw_stamps(scenario, rng)
        with in_shared_memory(scenario, rng) as store:
            printed = run(
                program, runtime_dir_of(store), "t", input=" ".join(map(str, stamps))
            ).stdout
            expected = repeatable(lookup.convert(store, stamps))
        assert repeatable(tuple(map(int, row.split())) for row in printed.splitlines()) == expected


def test_the_random_scenarios_produce_every_kind_of_answer():
    statuses = set()
    for seed in range(20):
        rng = random.Random(seed)
        scenario = draw_scenario(rng)
        with in_shared_memory(scenario, rng) as store:
            statuses |= set(lookup.convert(store, draw_stamps(scenario, rng)).status)
    assert statuses >= {*range(1, phcsyncd.Status.NOT_READY), phcsyncd.Status.OUT_OF_RANGE}
