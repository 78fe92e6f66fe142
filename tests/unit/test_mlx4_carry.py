"""An mlx4 stamp whose low 16 bits are zero may be 65,536 counts early, and its bound covers that.

The counter here ticks every 4 ns, so the two readings are 262,144 ns apart.
"""

import io
import json
import random
import time

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.formats.trace import read_trace, write_trace
from phcsyncd.reader.clock import clock_over
from phcsyncd.units import NS_PER_DAY
from tests.support import alignments
from tests.support.harness import ROOT, cli, compile_c, run
from tests.support.histories import NIC, PHC, T0, S, export_of, seconds, thin_history, write
from tests.support.stores import InHistory, InSharedMemory, phc_seconds
from tests.support.timelines import new_writer, segment, update

CARRY, CARRY_NS, HALF_NS, RATE = 2**16, 2**18, 2**17, 4 << 48
MLX4 = NIC._replace(may_lack_carry=True)
#: The counter reads START at T0. It reads STAMP, which has two readings, at STAMP_NS.
START = 2**40
STAMP, STAMP_NS = START + 5000 * CARRY, T0 + 5000 * CARRY_NS
#: The time, the bound and the status of STAMP, where the segments' own bound is 100 ns.
SPANNED = STAMP_NS + HALF_NS, HALF_NS + 100, Status.SETTLED


def fields(answer):
    return answer.time_ns, answer.bound_ns, answer.status


def expected(stamp):
    """Return the fields of any stamp's answer, on an mlx4 that has `seconds(n, START)`."""
    half_ns = 0 if stamp % CARRY else HALF_NS
    return T0 + 4 * (stamp - START) + half_ns, 100 + half_ns, Status.SETTLED


def opened(storage, segments, about=MLX4):
    storage.put(about, segments)
    return clock_over(storage.store())


def split_segments(jump_ns=0, **later):
    """Return two segments that meet between STAMP's readings. `later` describes the second."""
    span = STAMP + 100 - START
    return [
        segment(START, T0, RATE, span, tai_offset_s=36),
        segment(START + span, T0 + 4 * span + jump_ns, RATE, 10**8, **later),
    ]


def mixed_stamps(is_shuffled):
    """Return ordinary stamps, among which some have two readings."""
    stamps = [STAMP + n * CARRY + d for n in range(0, 9000, 900) for d in range(-40, 40)]
    stamps += [STAMP, STAMP, STAMP + CARRY]
    return random.Random(1).sample(stamps, len(stamps)) if is_shuffled else stamps


def test_only_a_stamp_with_zero_low_bits_is_widened(storage):
    clock = opened(storage, seconds(5, START))
    near = {"near_ns": STAMP_NS}
    assert fields(clock.convert(STAMP)) == SPANNED
    for options in ({}, {"checked": False}, near, near | {"within_ns": S}):
        for stamp in (STAMP - 1, STAMP, STAMP + 1, STAMP + CARRY // 2):
            assert fields(clock.convert(stamp, **options)) == expected(stamp)
    assert clock.to_stamp(STAMP_NS)[:2] == (STAMP, 100)


def test_another_driver_is_not_widened(storage):
    assert fields(opened(storage, seconds(5, START), NIC).convert(STAMP))[:2] == (STAMP_NS, 100)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_batch_does_not_answer_from_a_neighbours_line(storage, is_shuffled):
    clock, stamps = opened(storage, seconds(5, START)), mixed_stamps(is_shuffled)
    for options in ({}, {"near_ns": T0 + 3 * S}):
        assert list(map(fields, clock.convert_many(stamps, **options))) == [*map(expected, stamps)]
    among_zeros = clock.convert_many([each for stamp in stamps for each in (stamp, 0)])
    assert list(map(fields, among_zeros))[::2] == [*map(expected, stamps)]
    assert set(among_zeros.status[1::2]) == {Status.OUT_OF_RANGE}


def test_the_c_reader_gives_the_same_answers(tmp_path):
    InSharedMemory(tmp_path).put(MLX4, seconds(5, START))
    program = compile_c(tmp_path / "convert", ROOT / "tests/c/convert.c")
    stamps = mixed_stamps(False) + mixed_stamps(True)
    lines = run(program, tmp_path, "nic", input=" ".join(map(str, stamps))).stdout.splitlines()
    assert [tuple(map(int, line.split()[:3])) for line in lines] == [*map(expected, stamps)]


def test_other_timescales_cover_both_readings(storage):
    storage.put(PHC, phc_seconds(5))
    clock = opened(storage, seconds(5, START, tai_offset_s=37))
    for to in ("tai", "phc"):
        plain_ns = clock.convert(STAMP + 1, to=to).time_ns - 4
        for got in (clock.convert(STAMP, to=to), clock.convert_many([STAMP - 1, STAMP], to=to)[1]):
            assert got.time_ns == plain_ns + HALF_NS and HALF_NS < got.bound_ns < CARRY_NS


@pytest.mark.parametrize("near_ns", [STAMP_NS, STAMP_NS + CARRY_NS])
def test_one_reading_in_the_window_is_enough(storage, near_ns):
    clock = opened(storage, seconds(5, START))
    assert fields(clock.convert(STAMP, near_ns=near_ns, within_ns=1000)) == SPANNED
    [outside] = clock.convert_many([STAMP], near_ns=near_ns + S, within_ns=1000)
    assert outside.status == Status.OUT_OF_RANGE


def test_the_carried_reading_wraps_at_48_bits(storage):
    clock = opened(storage, seconds(5, 2**48 - 5000 * CARRY))
    last, zero, first = clock.convert_many([2**48 - CARRY, 0, CARRY])
    assert last.time_ns - last.bound_ns == STAMP_NS - CARRY_NS - 100
    assert 0 <= last.time_ns + last.bound_ns - (STAMP_NS + 100) <= 4
    assert fields(first) == (STAMP_NS + CARRY_NS + HALF_NS, *SPANNED[1:])
    assert zero.status == clock.convert_many([2**48])[0].status == Status.OUT_OF_RANGE


@pytest.mark.parametrize("jump_ns", [0, 5 * 10**6, -5 * 10**6])
def test_each_reading_has_its_own_segment(storage, jump_ns):
    got = opened(storage, split_segments(jump_ns, bound_ns=900, status=4)).convert(STAMP)
    carried_ns = STAMP_NS + CARRY_NS + jump_ns
    assert got.time_ns - got.bound_ns == min(STAMP_NS - 100, carried_ns - 900)
    assert got.time_ns + got.bound_ns == max(STAMP_NS + 100, carried_ns + 900)
    assert got.status == Status.STEPPED


def test_tai_holds_across_a_leap_second(storage):
    got = opened(storage, split_segments(-S, tai_offset_s=37)).convert(STAMP, to="tai")
    assert abs(got.time_ns - (STAMP_NS + 36 * S + HALF_NS)) + HALF_NS <= got.bound_ns


def test_readings_in_two_epochs_get_no_time(storage):
    clock = opened(storage, split_segments(epoch=2))
    for options in ({}, {"near_ns": STAMP_NS}):
        assert not clock.convert_many([STAMP], **options)[0].status.has_time
    assert clock.convert(STAMP + CARRY, near_ns=STAMP_NS).epoch == 2


@pytest.mark.parametrize("kept", [0, 1])
def test_an_unrecorded_reading_leaves_no_time(storage, kept):
    clock = opened(storage, [split_segments()[kept]])
    with pytest.raises(phcsyncd.NoTime):
        clock.convert(STAMP)
    assert not clock.convert_many([STAMP], near_ns=STAMP_NS)[0].status.has_time


def test_the_readings_may_be_in_two_days_files(tmp_path):
    midnight_ns = 20_000 * 86_400 * S
    shift_ns = midnight_ns - STAMP_NS - 400
    segments = [each._replace(time_ns=each.time_ns + shift_ns) for each in split_segments()]
    got = opened(InHistory(tmp_path), segments).convert(STAMP)
    assert len(list((tmp_path / "history/nic").iterdir())) == 2
    assert fields(got) == (SPANNED[0] + shift_ns, *SPANNED[1:])


def test_an_answer_settles_only_when_both_readings_have(tmp_path):
    writer = new_writer(tmp_path, 48, 48, may_lack_carry=True)
    earlier, later = split_segments(500)
    writer.publish(update([earlier], live_span=10**8, reach=10**8))
    clock = phcsyncd.open("t", runtime_dir=tmp_path)
    assert fields(clock.convert(STAMP, checked=False)) == (*SPANNED[:2], Status.LIVE)
    assert clock.convert(STAMP).status == Status.LIVE
    writer.publish(update([later]))
    assert fields(clock.convert(STAMP)) == (SPANNED[0] + 250, SPANNED[1] + 250, Status.SETTLED)


def test_a_fresh_stamp_is_answered_and_a_future_one_is_not(tmp_path):
    writer = new_writer(tmp_path, 48, 48, may_lack_carry=True)
    published = update([segment(START, T0, RATE, 10**8)], live_span=10**9, reach=10**9)
    writer.publish(published)
    system = published.live.system

    def asked_at(now_ns):
        return writer.timeline.convert_checked_at(STAMP, now_ns, now_ns - system[0] + 1, 2)

    now_ns = time.time_ns()
    live = published.live.start._replace(first=STAMP - 10**6, time_ns=now_ns - 4 * 10**6)
    settled = segment(START + 10**8, live.time_ns - 4 * (live.first - START - 10**8), RATE, 1)
    settled = settled._replace(span=live.first - settled.first)
    writer.publish(published._replace(settled=[settled], live=published.live._replace(start=live)))
    fresh = asked_at(now_ns + 1000)
    assert (fresh.time_ns, fresh.status) == (now_ns + HALF_NS, Status.LIVE)
    assert HALF_NS < fresh.bound_ns < HALF_NS + 1000
    assert asked_at(now_ns - 10_000).status == Status.OUT_OF_RANGE


def test_an_adopted_timeline_gains_the_flag_and_keeps_its_readers(tmp_path):
    new_writer(tmp_path, 48, 48).publish(update(seconds(5, START)))
    clock = phcsyncd.open("t", runtime_dir=tmp_path)
    assert clock.convert(STAMP).bound_ns == 100
    new_writer(tmp_path, 48, 48, may_lack_carry=True)
    assert fields(clock.convert(STAMP)) == SPANNED


@pytest.mark.parametrize(
    ("about", "half_ns"),
    [
        (MLX4, HALF_NS),
        # These three have no key for it, as in a history from 1.1.0: mlx4, mlx5 and ionic.
        (NIC._replace(source="verbs"), HALF_NS),
        (NIC._replace(source="verbs", stamp_bits=63, wrap_bits=63), 0),
        (NIC._replace(source="page"), 0),
    ],
)
def test_exported_and_thinned_histories_keep_the_rule(tmp_path, about, half_ns):
    state = write(tmp_path / "state", about, seconds(5, START))
    for day in (1, 2, 3):
        later = seconds(1, 7, T0 + day * NS_PER_DAY, epoch=1 + day)
        write(state, about._replace(boot_id=f"boot-{day}"), later)
    (tmp_path / "export.phch").write_bytes(export_of(state))
    thin_history(state, 1, T0 + 3 * NS_PER_DAY)
    assert list(state.glob("history/nic/*.phct"))
    for path in (tmp_path / "export.phch", state):
        got = phcsyncd.open_history(path, "nic").convert(STAMP, near_ns=T0)
        assert got.time_ns == pytest.approx(STAMP_NS + half_ns, abs=2)
        assert got.bound_ns == pytest.approx(100 + half_ns, abs=10)


def test_a_card_that_replaced_an_mlx4_is_not_widened(tmp_path):
    write(tmp_path, MLX4, seconds(5, START))
    write(tmp_path, NIC._replace(boot_id="boot-b"), seconds(5, 2 * START, T0 + 60 * S, epoch=2))
    clock = phcsyncd.open_history(tmp_path, "nic")
    assert fields(clock.convert(STAMP, near_ns=T0)) == SPANNED
    assert clock.convert(STAMP + START, near_ns=T0 + 60 * S).bound_ns == 100


def test_an_alignment_covers_both_readings(tmp_path):
    stretches = [alignments.stretch(START, range(5), bound_ns=100)]
    mlx4 = alignments.fleet()[0]._replace(stretches=stretches, may_lack_carry=True)
    mlx4 = mlx4._replace(extents=[mlx4.extents[0]._replace(first=START)])
    clock = phcsyncd.open_alignment(alignments.saved(tmp_path, [mlx4])).clock("a/nic")
    stamps = mixed_stamps(False)
    assert list(map(fields, clock.convert_many(stamps))) == [*map(expected, stamps)]


def converted(tmp_path, stamps, *options):
    """Return the time and the bound that `convert` gives each stamp of a table."""
    history = ["--clock", "nic", "--history", write(tmp_path, MLX4, seconds(5, START))]
    table = "".join(f"{cell}\n" for cell in ["cqe", *stamps])
    done = cli("convert", *history, "--input", "-", "--column", "cqe", *options, input=table)
    return [tuple(map(int, row.split(",")[1:3])) for row in done.stdout.splitlines()[1:]]


def test_convert_covers_both_readings(tmp_path):
    stamps = mixed_stamps(False)[:-3]
    assert converted(tmp_path, stamps) == [expected(stamp)[:2] for stamp in stamps]


@pytest.mark.parametrize("options", [(), ("--resolution", "4us")])
def test_rounded_stamps_may_each_lack_a_carry(tmp_path, options):
    stamps = [STAMP + n * CARRY for n in range(100)]
    answers = converted(tmp_path, [stamp // 1000 * 1000 for stamp in stamps], *options)
    for n, (time_ns, bound_ns) in enumerate(answers):
        assert STAMP_NS + (n + 1) * CARRY_NS - time_ns <= bound_ns < 2 * CARRY_NS


@pytest.mark.parametrize(
    ("start", "end", "least_ns", "most_ns"),
    [
        (STAMP - 1001, STAMP, 4004, 4004 + CARRY_NS),
        (STAMP, STAMP + 100_001, 400_004 - CARRY_NS, 400_004),
        (STAMP, STAMP + 2 * CARRY, CARRY_NS, 3 * CARRY_NS),
        (STAMP + 1, STAMP + 1001, 4000, 4000),
    ],
)
def test_a_delay_from_counts_covers_both_readings(storage, start, end, least_ns, most_ns):
    """The times' own bounds are a millisecond, so only the counts can give such a narrow one."""
    storage.put(MLX4, seconds(5, START, bound_ns=10**6))
    where = "--history" if isinstance(storage, InHistory) else "--runtime-dir"
    options = ["--start", "a", "--end", "b", "--clock", "nic", where, storage.folder, "--json"]
    options += ["--since", T0 + S, "--until", T0 + 4 * S]
    report = json.loads(cli("latency", "-", *options, input=f"a,b\n{start},{end}\n").stdout)
    assert report["delay_ns"]["max"] == (least_ns + most_ns) // 2
    assert 0 < report["bound_ns"]["max"] - (most_ns - least_ns) // 2 < 1000


@pytest.mark.parametrize("may_lack_carry", [False, True])
def test_a_trace_says_whether_its_stamps_may_lack_a_carry(may_lack_carry):
    with (ROOT / "tests/compatibility/stored/1.1.0/trace.csv").open() as lines:
        stored = read_trace(lines, "trace")
        counter, text = stored.counter._replace(may_lack_carry=may_lack_carry), io.StringIO()
        write_trace(text, counter, 16, list(stored.bursts))
    assert read_trace(text.getvalue().splitlines(), "trace").counter == counter
