"""Converting stamps with the clocks of an alignment file in Python, and pickling those clocks."""

import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd import NO_TIME, Status
from phcsyncd.history.alignment_file import AlignedClock, AlignedStretch, EpochExtent
from phcsyncd.reader import lookup
from phcsyncd.reader.alignment import AlignedStores
from tests.support.alignments import (
    B_AHEAD_NS,
    B_FIRST,
    PHC_FIRST,
    UNALIGNED_REASON,
    W_FIRST,
    W_WRAP,
    counters,
    fleet,
    saved,
    stamp_at,
    stretch,
)
from tests.support.harness import run
from tests.support.histories import FIRST, T0, S


@pytest.fixture
def alignment(tmp_path):
    """Open the sample fleet's alignment, in which "b" is an alias of "b/nic"."""
    return phcsyncd.open_alignment(saved(tmp_path, aliases={"b": "b/nic"}))


def single_clock(folder, *stretches, bits=64, extents=()):
    """Save an alignment of one 250 MHz clock with these stretches, and open that clock."""
    clock = AlignedClock("x", 250_000, bits, bits, stretches=stretches, extents=extents)
    return phcsyncd.open_alignment(saved(folder, [clock])).clock("x")


def refusal(clock, stamp, **keywords):
    """Return the status and message with which a stamp is refused. A batch must refuse it too."""
    with pytest.raises(phcsyncd.NoTime) as caught:
        clock.convert(stamp, **keywords)
    assert clock.convert_many([stamp], **keywords)[0].status == caught.value.status
    return caught.value.status, str(caught.value)


def test_every_clock_converts_to_the_references_time_and_back(alignment):
    assert (alignment.reference, alignment.clocks) == ("a/nic", [c.name for c in fleet()])
    assert repr(alignment) == "<phcsyncd.Alignment of 7 clocks to 'a/nic'>"
    after_ns = 12 * S + 400
    for name, stamp, bound_ns in [
        ("a/nic", stamp_at(FIRST, after_ns), 600),
        ("b/nic", stamp_at(B_FIRST, after_ns), 5000),
        ("b/nic.phc", PHC_FIRST + after_ns, 7000),
        ("b/realtime", T0 + B_AHEAD_NS + after_ns, 7000),
    ]:
        clock = alignment.clock(name)
        assert clock.convert(stamp) == phcsyncd.Time(T0 + after_ns, bound_ns, Status.SETTLED, 1)
        assert clock.to_stamp(T0 + after_ns) == (stamp, bound_ns, Status.SETTLED, 1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 2**32 - 1), min_size=1, max_size=200), st.integers(0, 99))
def test_a_stamps_time_is_interpolated_along_its_segment(tmp_path_factory, spans, seed):
    rng, count = random.Random(seed), len(spans)
    times_ns = list(accumulate((int(n * rng.uniform(0.3, 7)) for n in spans), initial=T0))
    one = AlignedStretch(2, FIRST, spans, times_ns[:-1], times_ns[1:], range(count), [1] * count)
    clock = single_clock(tmp_path_factory.mktemp("line"), one)
    firsts = list(accumulate(spans, initial=FIRST))
    places = [(i, n) for i in range(count) for n in (0, rng.randrange(spans[i]), spans[i] - 1)]
    rng.shuffle(places)
    answers = clock.convert_many(firsts[i] + n for i, n in places)
    for (i, n), answer in zip(places, answers, strict=True):
        scaled_error = (answer.time_ns - times_ns[i]) * spans[i] - n * (
            times_ns[i + 1] - times_ns[i]
        )
        assert abs(scaled_error) <= (spans[i] if n else 0) and answer.bound_ns == i


def test_stamps_and_times_outside_the_alignment_are_unaligned(alignment):
    clock = alignment.clock("b/nic")
    for after_ns in (-S, 0, 10 * S - 4, 40 * S, 50 * S - 4, 90 * S, 500 * S):
        for near_ns in (None, T0 + 20 * S):
            status, message = refusal(clock, stamp_at(B_FIRST, after_ns), near_ns=near_ns)
            assert status == Status.UNALIGNED and "align again" in message
        with pytest.raises(phcsyncd.NoTime, match="is unaligned: the alignment does not"):
            clock.to_stamp(T0 + after_ns)
    edges_ns = [10 * S, 40 * S - 4, 50 * S, 90 * S - 4]
    times = clock.convert_many([stamp_at(B_FIRST, ns) for ns in edges_ns] + [5])
    assert list(times.time_ns) == [T0 + ns for ns in edges_ns] + [NO_TIME]
    assert "status=unaligned" in repr(times[4]) == repr(times[-1])
    assert times.to_pandas()["status"][4] == "unaligned"


def test_a_clock_that_was_not_aligned_says_why(alignment):
    clock = alignment.clock("c/tsc")
    assert refusal(clock, 5) == (Status.UNALIGNED, f"stamp 5 is unaligned: {UNALIGNED_REASON}")
    assert refusal(clock, 0)[0] == Status.OUT_OF_RANGE
    with pytest.raises(phcsyncd.NoTime, match=UNALIGNED_REASON):
        clock.to_stamp(T0)


def test_a_malformed_stamp_is_refused_with_its_specific_cause(alignment):
    a, b, phc = map(alignment.clock, ("a/nic", "b/nic", "b/nic.phc"))
    swapped = int.from_bytes(stamp_at(B_FIRST, 20 * S).to_bytes(8, "little"), "big")
    seconds, nanoseconds = divmod(PHC_FIRST + S, S)
    for (status, message), expected, cause in [
        (refusal(a, 0), Status.OUT_OF_RANGE, "it is zero"),
        (refusal(a, 2**48 + FIRST), Status.OUT_OF_RANGE, "too wide"),
        (refusal(a, FIRST, near_ns=T0 + S, within_ns=5), Status.OUT_OF_RANGE, "--within"),
        (refusal(b, swapped), Status.UNALIGNED, "be64toh"),
        (refusal(phc, seconds << 32 | nanoseconds), Status.UNALIGNED, "--packed"),
    ]:
        assert status == expected and cause in message


def test_a_wrap_is_chosen_by_near_whether_it_is_aligned_or_not(alignment):
    clock = alignment.clock("w")
    for after_ns in range(S // 2, 100 * S, S):
        stamp = stamp_at(W_FIRST, after_ns, W_WRAP)
        assert refusal(clock, stamp)[0] == Status.AMBIGUOUS
        for off_ns in (-8 * S, 0, 8 * S):
            [answer] = clock.convert_many([stamp], near_ns=T0 + after_ns + off_ns)
            is_aligned = 20 * S <= after_ns < 60 * S
            expected = (
                (T0 + after_ns, Status.SETTLED) if is_aligned else (NO_TIME, Status.UNALIGNED)
            )
            assert (answer.time_ns, answer.status) == expected


@pytest.mark.parametrize(
    ("bits", "extent"),
    [(32, EpochExtent(1, 1000, 25 * S, T0)), (64, EpochExtent(0, 1000, 25 * S, T0 - 500 * S))],
    ids=["wrap", "boot"],
)
def test_a_value_that_also_came_outside_the_alignment_is_ambiguous(tmp_path, bits, extent):
    aligned, stamp = stretch(1000, range(2, 5)), stamp_at(1000, 3 * S)
    assert single_clock(tmp_path, aligned, bits=bits).convert(stamp).time_ns == T0 + 3 * S
    clock = single_clock(tmp_path, aligned, bits=bits, extents=[extent])
    assert refusal(clock, stamp)[0] == Status.AMBIGUOUS
    assert clock.convert(stamp, near_ns=T0).time_ns == T0 + 3 * S
    other_ns = T0 + 20 * S if bits == 32 else T0 - 490 * S
    assert refusal(clock, stamp, near_ns=other_ns)[0] == Status.UNALIGNED


def test_near_finds_the_wrap_on_either_side_of_the_references_step_back(tmp_path):
    times_ns = [T0 + (second - 27 * (second >= 50)) * S for second in range(100)]
    ends_ns = [time_ns + S for time_ns in times_ns]
    one = AlignedStretch(1, W_FIRST, [S // 4] * 100, times_ns, ends_ns, [9] * 100, [1] * 100)
    clock = single_clock(tmp_path, one, bits=32)
    for second, time_ns in enumerate(times_ns):
        stamp = stamp_at(W_FIRST, second * S + 400, W_WRAP)
        assert clock.convert(stamp, near_ns=time_ns).time_ns == time_ns + 400, second


def test_near_chooses_the_wrap_in_a_segment_of_zero_duration(tmp_path):
    spans, times_ns = [3 * S, 1, 3 * S], [T0, T0 + S, T0 + S, T0 + 2 * S]
    one = AlignedStretch(1, 5, spans, times_ns[:-1], times_ns[1:], [9] * 3, [1, 4, 1])
    answer = single_clock(tmp_path, one, bits=40).convert(5 + 3 * S, near_ns=T0 + 100 * S)
    assert answer == phcsyncd.Time(T0 + S, 9, Status.STEPPED, 1)


def test_a_clock_is_found_by_alias_or_by_an_unambiguous_part_of_its_name(alignment, tmp_path):
    names = {"a": "a/nic", "b": "b/nic", "nic.phc": "b/nic.phc", "tsc": "c/tsc", "c": "c/tsc"}
    assert {name: alignment.clock(name).name for name in names} == names
    with pytest.raises(phcsyncd.Unavailable, match=r"say which: a/nic, b/nic, w/nic$"):
        alignment.clock("nic")
    with pytest.raises(phcsyncd.NoSuchClock, match="the clocks are a/nic, a/realtime"):
        alignment.clock("d/nic")
    with pytest.raises(phcsyncd.Unavailable, match=r"say which: b/nic, b/nic\.phc$"):
        phcsyncd.open_alignment(saved(tmp_path)).clock("b")
    odd = [AlignedClock(name, 10**6) for name in ("x", "h/x", "caf\xe9 =1")]
    alignment = phcsyncd.open_alignment(saved(tmp_path, odd))
    assert [alignment.clock(name).name for name in ("x", "cafe\u0301 =1")] == ["x", "caf\xe9 =1"]


@pytest.mark.parametrize("to", ["tai", "phc", "utc"])
def test_an_aligned_clock_refuses_other_timescales(alignment, tmp_path, to):
    for name, stamp in (("a/nic", FIRST), ("b/nic.phc", PHC_FIRST)):
        with pytest.raises(phcsyncd.TimescaleUnavailable, match=f"host of a/nic.*as {to}"):
            alignment.clock(name).convert(stamp, to=to)
    with pytest.raises(phcsyncd.TimescaleUnavailable, match="left's own counter"):
        phcsyncd.open_alignment(counters(tmp_path)).clock("left").convert_many([], to=to)


def test_an_aligned_store_offers_no_tai_phc_or_utc(tmp_path):
    stores = AlignedStores.open(saved(tmp_path), print)
    store = stores.store("b/nic")
    assert stores.has_dates and stores.store("b/nic.phc").is_phc()
    assert (store.knows_tai(), store.tai_settings(), store.tick_ns()) == (False, [], 0)
    with pytest.raises(phcsyncd.TimescaleUnavailable):
        lookup.phc_of(store)
    with pytest.raises(phcsyncd.TimescaleUnavailable):
        store.find_to_utc(print)


def test_assumed_bounds_are_warned_of_once(tmp_path, caplog):
    phcsyncd.open_alignment(counters(tmp_path)).clock("left")
    assert not caplog.records
    alignment = phcsyncd.open_alignment(counters(tmp_path, is_assumed=True))
    assert [alignment.clock(name).convert(6 * S).time_ns for name in alignment.clocks] == [6 * S, S]
    [record] = caplog.records
    assert record.name == "phcsyncd" and "only assumed" in record.message


def test_opening_thousands_of_clocks_uses_no_more_descriptors(tmp_path):
    clocks = [AlignedClock(f"h{i}/nic", 10**6, stretches=[stretch(i, [1])]) for i in range(2000)]
    alignment = phcsyncd.open_alignment(saved(tmp_path, clocks))
    held = len(os.listdir("/proc/self/fd"))
    opened = [alignment.clock(f"h{i}") for i in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= held
    assert {clock.convert(stamp_at(i, S)).time_ns for i, clock in enumerate(opened)} == {T0 + S}
    with pytest.raises(phcsyncd.NoSuchClock, match=r"and 1,936 more$"):
        alignment.clock("h")


def test_threads_sharing_a_clock_get_correct_times(alignment):
    clock = alignment.clock("a/nic")

    def is_right(seed):
        offsets_ns = random.Random(seed).sample(range(0, 100 * S, 4), 5000)
        times = clock.convert_many([stamp_at(FIRST, ns) for ns in offsets_ns])
        return list(times.time_ns) == [T0 + ns for ns in offsets_ns]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(8)))


def test_pickles_work_with_no_file_and_no_numpy(alignment, tmp_path):
    data = pickle.dumps((alignment.clock("b"), alignment))
    assert len(pickle.dumps(alignment.clock("b"))) < 1000
    (tmp_path / "run.phca").unlink()
    program = f"""
import pickle, sys
clock, alignment = pickle.load(sys.stdin.buffer)
print(clock.convert({stamp_at(B_FIRST, 20 * S)}).time_ns)
print(alignment.clock("a").convert({FIRST}).time_ns)
assert "numpy" not in sys.modules
"""
    printed = run(sys.executable, "-c", program, input=data, text=False).stdout
    assert list(map(int, printed.split())) == [T0 + 20 * S, T0]


@pytest.mark.parametrize("count", [0, 3, 300_000])
def test_answers_survive_pickling(alignment, count):
    clock = alignment.clock("a/nic")
    stamps = pandas.Series(range(FIRST - 1, FIRST - 1 + count), range(7, 7 + count), "uint64")
    times = clock.convert_many(stamps)
    assert pickle.loads(pickle.dumps(times)).to_pandas().equals(times.to_pandas())
    for answer in (clock.convert(FIRST), clock.to_stamp(T0)):
        assert pickle.loads(pickle.dumps(answer)) == answer


def test_a_live_or_a_closed_clock_is_not_pickled(alignment, daemon):
    with pytest.raises(phcsyncd.Unavailable, match=r"each process call phcsyncd\.open"):
        pickle.dumps(phcsyncd.open("cpu", runtime_dir=daemon.runtime_dir))
    with alignment.clock("a") as clock:
        pass
    with pytest.raises(TypeError, match="closed; open it again"):
        pickle.dumps(clock)
