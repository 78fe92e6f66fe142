"""The C code's conversion of stamps to times, checked against exact Python integers.

tests/unit/test_seqlock.py runs some of these tests again under sanitizers, and selects them by
words in their names.
"""

import random
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import Status
from phcsyncd.sources.uverbs import ClockInfo
from tests.support.timelines import HOUR_NS, new_writer, segment, update

T0 = 1_700_000_000 * 10**9
RATES = st.integers(2**44, 2**60)


@contextmanager
def clock_of(published, *bits):
    """Publish an update in a temporary timeline, and yield a clock that reads it.

    `bits` are the width of a stamp and the width at which the counter wraps.
    """
    with tempfile.TemporaryDirectory() as folder:
        new_writer(Path(folder), *bits).publish(published)
        with phcsyncd.open("t", runtime_dir=folder) as clock:
            yield clock


def exact(line, position):
    """Return the exact time at a position on a segment, whose rate has 48 fractional bits."""
    return line.time_ns + (position - line.first) * line.rate // 2**48


@pytest.mark.parametrize("bits", range(16, 65))
@settings(max_examples=12)
@given(data=st.data())
def test_a_counter_of_every_width_converts_exactly_across_its_wrap(bits, data):
    spans = data.draw(
        st.lists(st.integers(1, min(2**32 - 1, 2**bits // 32)), min_size=1, max_size=24)
    )
    position = data.draw(st.integers(0, 5)) * 2**bits - data.draw(st.integers(0, sum(spans)))
    lines, time_ns = [], T0
    for span in spans:
        lines.append(
            segment(position, time_ns, data.draw(RATES), span, data.draw(st.integers(1, 2**40)))
        )
        position, time_ns = lines[-1].end, lines[-1].end_ns
    rng = random.Random(position)
    places = [
        (s, p)
        for s in lines
        for p in sorted([s.first, s.end - 1, *(rng.randrange(s.first, s.end) for _ in range(9))])
    ]
    places = [(s, p) for s, p in places if p % 2**bits]
    stamps = [p % 2**bits for _, p in places]
    expected = [phcsyncd.Time(exact(s, p), s.bound_ns, 1, 1) for s, p in places]
    with clock_of(update(lines), bits, bits) as clock:
        assert [clock.convert(stamp) for stamp in stamps] == expected
        assert list(clock.convert_many(stamps)) == expected  # in order, so the SIMD path runs
        assert list(clock.convert_many(stamps[::-1])) == expected[::-1]
        wider = [0, (lines[0].first - 1) % 2**bits, *(stamp + 2**bits for stamp in stamps)]
        assert set(clock.convert_many(wider).status) == {Status.OUT_OF_RANGE}


@given(
    st.integers(0, 2**44),
    st.integers(2**44, 2**52),
    st.integers(0, 2**40),
    st.integers(1, 2**64 - 1),
)
def test_the_live_line_is_exact_far_from_its_anchor(distance, rate, growth, first):
    published = update([segment(first - 1, T0, rate, 1)], 2**45, 2**45, growth)
    stamps = [(first + distance + i) % 2**64 or 1 for i in range(8)]
    with clock_of(published) as clock:
        answers = [clock.convert(stamp, checked=False) for stamp in stamps]
        assert list(clock.convert_many(stamps, checked=False)) == answers
    for stamp, answer in zip(stamps, answers, strict=True):
        offset = (stamp - first) % 2**64
        assert answer.time_ns == exact(published.live.start, first + offset)
        assert (answer.bound_ns, answer.status) == (100 + offset * growth // 2**48, Status.LIVE)


@given(
    st.integers(1, 2**32 - 1),
    st.integers(0, 49),
    st.integers(-(2**30), 2**30),
    st.integers(0, 2**20),
)
def test_near_picks_the_wrap_and_high_bits_are_ignored(stamp, wrap, error_ns, high):
    lines = [segment(i * 2**31, T0 + i * 2**31, 2**48, 2**31) for i in range(100)]
    with clock_of(update(lines), 61, 32) as clock:
        time_ns = T0 + wrap * 2**32 + stamp
        near_ns = max(time_ns + error_ns, T0 + stamp // 2 + 1)  # no nearer to an earlier boot
        assert clock.convert(high << 32 | stamp, near_ns=near_ns).time_ns == time_ns
        assert clock.convert(stamp).time_ns == T0 + 49 * 2**32 + stamp
        assert clock.convert_many([stamp], near_ns=T0 - 2**33)[0].status == Status.OUT_OF_RANGE


@given(st.lists(st.integers(1, 400), min_size=8, max_size=64).map(sorted))
def test_every_stamp_that_two_epochs_share_is_ambiguous_in_a_sorted_batch(stamps):
    lines = [segment(100, T0, 2**48, 100), segment(1, T0 + 999, 2**48, 300, epoch=2)]
    with clock_of(update(lines)) as clock:
        statuses = [5 if 100 <= s < 200 else 1 if s < 301 else 2 if s == 301 else 8 for s in stamps]
        assert list(clock.convert_many(stamps).status) == statuses


@given(
    st.lists(st.tuples(st.integers(0, 255), st.integers(1, 150)), min_size=1, max_size=4),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([0, 0, 0, -2 * HOUR_NS, 2 * HOUR_NS]),
)
def test_the_fast_paths_agree_with_the_full_search(epochs, reach, is_ready, age_ns):
    """A single conversion may take a fast path, and a batch always uses the full search."""
    lines = [
        segment(first + part * span, T0 + 1000 * i + part * span, 2**48, span, epoch=i)
        for i, (first, span) in enumerate(epochs, 1)
        for part in range(3)
    ]
    published = update(lines[:-1], 1, reach, provisional=[lines[-1]._replace(status=2)])
    newest = published.newest._replace(time_ns=published.newest.time_ns - age_ns)
    published = published._replace(newest=newest, live=published.live if is_ready else None)
    with clock_of(published, 8, 8) as clock:
        batch = clock.convert_many(range(258), checked=False)
        is_searched = not set(batch.status).isdisjoint(range(Status.SETTLED, Status.AMBIGUOUS + 1))
        assert is_searched == (is_ready and not age_ns)
        for stamp, expected in enumerate(batch):
            try:
                assert clock.convert(stamp, checked=False) == expected
                assert clock.convert(stamp).time_ns == expected.time_ns
            except phcsyncd.NoTime as refusal:
                assert refusal.status == expected.status
                with pytest.raises(phcsyncd.NoTime, match=expected.status.name.lower()):
                    clock.convert(stamp)


@pytest.mark.parametrize(
    ("ticks", "expected_ns"),
    [(10**7, 9_999_940), (10**10, 9_999_940_000), (6 * 10**11, 599_996_400_000)],
)
def test_a_counter_that_runs_fast_is_scaled_exactly(ticks, expected_ns):
    rate = -(-(10**9 - 6000) * 2**48 // 10**9)
    published = update([segment(0, T0, rate, 1)], 2**45, 2**45)
    with clock_of(published) as clock:
        batch = np.asarray(clock.convert_many(np.array([1 + ticks] * 5, np.uint64)).time_ns)
        assert {clock.convert(1 + ticks).time_ns, *batch.tolist()} == {T0 + expected_ns}


def test_holdover_adds_the_drift_and_ends_at_the_present():
    now_ns = time.time_ns()
    with clock_of(update([segment(0, now_ns - 8 * 10**9, 2**48, 1)], 10, 10**12)) as clock:
        answer = clock.convert(1 + 5 * 10**9, checked=False)
        assert answer.status == Status.HOLDOVER
        assert answer.bound_ns - 100 in range(2500, 2510)  # 200 ppb/s * (5 s)^2 / 2
        assert clock.convert_many([10**12 - 1])[0].status == Status.OUT_OF_RANGE


@given(
    st.integers(0, 2**41 - 1),
    st.integers(0, 2**33),
    st.sampled_from([(3435973837, 29), (2**31, 31), (53687091, 23)]),
    st.integers(0, 2**23 - 1),
)
def test_the_clock_info_page_inverts_the_kernels_timecounter(anchor, ahead, scale, frac):
    mult, shift = scale
    info = ClockInfo(0, T0, anchor, frac, mult, shift, 2**41 - 1, 0)
    assert info.cycles_at(T0 + ((ahead * mult + frac) >> shift)) == (anchor + ahead) % 2**41


def test_unpack_joins_seconds_and_nanoseconds_and_refuses_invalid_values():
    assert phcsyncd.unpack(0x6553F100075BCD15) == 1_700_000_000_123_456_789
    for bad in (0x6553F1003B9ACA00, -1, 2**64, 1.5):
        with pytest.raises(phcsyncd.InvalidStamp):
            phcsyncd.unpack(bad)
