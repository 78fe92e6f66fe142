"""Shared memory and a history, holding the same segments, give the same answers."""

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.model.segment import SEGMENT, pack_segment
from phcsyncd.reader.clock import clock_over
from phcsyncd.shm.files import retire
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, write
from tests.support.stores import PHC_FIRST, InSharedMemory, phc_seconds, stamp_at
from tests.support.timelines import segment


def test_near_finds_the_wrap_on_either_side_of_a_step_back(storage):
    """The counter wraps every 17 s. After 50 s, the system clock is stepped back by 27 s."""
    after = seconds(50, stamp_at(50 * S), T0 + 23 * S)
    storage.put(NIC._replace(stamp_bits=32, wrap_bits=32), seconds(50) + after)
    clock = clock_over(storage.store())
    for second in range(100):
        stamp, true_ns = stamp_at(second * S + 400) % 2**32, T0 + second * S + 400
        true_ns -= 27 * S * (second >= 50)
        assert clock.convert(stamp, near_ns=true_ns).time_ns == true_ns, second
        assert clock.convert_many([stamp], near_ns=true_ns)[0].time_ns == true_ns, second


def test_a_stores_rate_is_that_of_its_newest_segment(storage):
    [first] = seconds(1)
    storage.put(NIC, [first, segment(first.end, first.end_ns, 5 << 48, 1000)])
    assert storage.store().rate() == 5 << 48


@pytest.mark.parametrize("near_ns", [2**63, -(2**63) - 1])
def test_a_near_beyond_64_bits_is_refused(storage, near_ns):
    storage.put(NIC, seconds(1))
    with pytest.raises(phcsyncd.Error, match="within 64 bits"):
        clock_over(storage.store()).convert_many([FIRST], near_ns=near_ns)


def test_tai_is_unavailable_only_if_its_offset_was_never_set(storage):
    storage.put(NIC, seconds(1, tai_offset_s=37))
    storage.put(PHC, phc_seconds(1))
    times = clock_over(storage.store()).convert_many([FIRST, 5], to="tai")
    assert list(times.time_ns) == [T0 + 37 * S, phcsyncd.NO_TIME]
    with pytest.raises(phcsyncd.TimescaleUnavailable, match="unset"):
        clock_over(storage.store("nic.phc")).convert(PHC_FIRST, to="tai")


def test_a_phcs_stamp_is_its_own_phc_time(storage):
    storage.put(PHC, phc_seconds(1))
    clock = clock_over(storage.store("nic.phc"))
    inside, outside = clock.convert_many([PHC_FIRST + 7, 5], to="phc")
    assert inside == phcsyncd.Time(PHC_FIRST + 7, 0, Status.SETTLED, 1)
    assert (outside.status, outside.time_ns) == (Status.OUT_OF_RANGE, phcsyncd.NO_TIME)
    assert repr(clock) == "<phcsyncd.Clock 'nic.phc'>"


def test_phc_time_follows_a_servo_that_changes_the_rate(storage):
    """The PHC runs a quarter fast for a second, and then a fifth slow."""
    fast = segment(PHC_FIRST, T0, (4 << 48) // 5, 5 * S // 4)
    slow = segment(fast.end, T0 + S, (5 << 48) // 4, 4 * S // 5)
    storage.put(NIC, seconds(2))
    storage.put(PHC, [fast, slow])
    clock = clock_over(storage.store())
    for elapsed_ns in range(0, 2 * S, S // 10):
        in_fast_ns = min(elapsed_ns, S)
        true_ns = PHC_FIRST + in_fast_ns * 5 // 4 + (elapsed_ns - in_fast_ns) * 4 // 5
        answer = clock.convert(stamp_at(elapsed_ns), to="phc")
        assert abs(answer.time_ns - true_ns) <= 2
        # The bound is 100 ns for each of the two clocks, scaled by the fast PHC's rate of 5/4.
        assert 250 <= answer.bound_ns <= 270


def test_phc_time_is_refused_where_either_clock_has_none(storage):
    storage.put(NIC, seconds(4))
    storage.put(PHC, phc_seconds(1, after_s=1) + phc_seconds(1, after_s=3, epoch=2))
    stamps = [5, *(stamp_at(second * S + S // 2) for second in range(4))]
    times = clock_over(storage.store()).convert_many(stamps, to="phc")
    none, first_ns, second_ns = phcsyncd.NO_TIME, PHC_FIRST + 3 * S // 2, PHC_FIRST + 7 * S // 2
    assert list(times.time_ns) == [none, none, first_ns, none, second_ns]
    assert set(times.status) == {Status.OUT_OF_RANGE, Status.SETTLED}


def test_phc_time_is_ambiguous_where_the_system_clock_repeated_itself(storage):
    """After 10 s, the system clock is stepped back by 3 s. The PHC carries on."""
    storage.put(NIC, seconds(10) + seconds(10, stamp_at(10 * S), T0 + 7 * S))
    storage.put(PHC, phc_seconds(10) + seconds(10, PHC_FIRST + 10 * S, T0 + 7 * S, count_ns=1))
    elapsed_ns = range(S // 20, 20 * S, S // 10)
    clock = clock_over(storage.store())
    with pytest.raises(phcsyncd.NoTime, match="system clock was stepped; convert to realtime"):
        clock.convert(stamp_at(8 * S), to="phc")
    times = clock.convert_many(map(stamp_at, elapsed_ns), to="phc")
    for ns, answer in zip(elapsed_ns, times, strict=True):
        if 7 * S < ns < 13 * S:
            assert answer.status == Status.AMBIGUOUS
        else:
            assert answer.time_ns == PHC_FIRST + ns


def test_phc_time_is_ambiguous_while_only_the_nic_has_seen_a_step_back(storage):
    """The step is 5 s, at 10 s. The PHC's sampler knows only that it was between 10 s and 12 s."""
    stepped = phc_seconds(2, after_s=10, status=Status.STEPPED, bound_ns=5 * S + 100)
    after = seconds(8, PHC_FIRST + 12 * S, T0 + 7 * S, count_ns=1)
    storage.put(NIC, seconds(10) + seconds(10, stamp_at(10 * S), T0 + 5 * S))
    storage.put(PHC, phc_seconds(10) + stepped + after)
    stamps = [stamp_at(4 * S), stamp_at(11 * S), stamp_at(19 * S)]
    times = clock_over(storage.store()).convert_many(stamps, to="phc")
    assert list(times.status) == [Status.SETTLED, Status.AMBIGUOUS, Status.SETTLED]


def test_phc_time_is_refused_where_the_phcs_record_is_corrupt(tmp_path, caplog):
    phc = phc_seconds(3)
    write(write(tmp_path, NIC, seconds(3)), PHC, phc)
    for path in (tmp_path / "history/nic.phc").iterdir():
        path.write_bytes(path.read_bytes().replace(pack_segment(phc[1]), bytes(SEGMENT.size)))
    stamps = [stamp_at(second * S + S // 2) for second in range(3)]
    times = phcsyncd.open_history(tmp_path, "nic").convert_many(stamps, to="phc")
    assert list(times.time_ns) == [PHC_FIRST + S // 2, phcsyncd.NO_TIME, PHC_FIRST + 5 * S // 2]
    assert "damaged" in caplog.text


def test_phc_time_follows_the_phc_to_a_replacement_timeline(tmp_path):
    storage = InSharedMemory(tmp_path)
    storage.put(NIC, seconds(2))
    storage.put(PHC, phc_seconds(1))
    clock = clock_over(storage.store())
    assert clock.convert(FIRST, to="phc").time_ns == PHC_FIRST
    retire(str(tmp_path / "clocks/v1/nic.phc"))
    storage.put(PHC, phc_seconds(1, after_s=1, epoch=2))
    assert clock.convert(stamp_at(3 * S // 2), to="phc").time_ns == PHC_FIRST + 3 * S // 2
