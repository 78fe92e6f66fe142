"""A batch must give each stamp the answer that the stamp would get alone.

A batch reuses one segment lookup for many stamps. These tests compare the two ways on random
counters with wraps, steps, resets and gaps.
"""

import random
from array import array
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import native
from phcsyncd.answers import convert_with_finder
from phcsyncd.model.gaps import Gap, GapTiming, pack_gap
from phcsyncd.model.segment import pack_segment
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
from tests.support.timelines import segment

SEEDS = st.integers(0, 2**32)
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
