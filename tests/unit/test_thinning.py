"""Thinning of old days: what is preserved, how large the files are, and that they can be read."""

import json
import random
import shutil

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.history.records import file_name
from phcsyncd.units import NS_PER_DAY as DAY
from tests.support import histories
from tests.support.event_histories import list_events, run_with_steps, save_history
from tests.support.harness import ROOT, cli
from tests.support.histories import (
    FIRST,
    NIC,
    PHC,
    T0,
    S,
    export_of,
    seconds,
    write,
    write_nic,
)
from tests.support.thinned_days import US, check_answers, names, runs_of, thin, wandering
from tests.support.world import World

MIDNIGHT = T0 // DAY * DAY
WIDE = NIC._replace(stamp_bits=64, wrap_bits=64)


@pytest.mark.parametrize("khz", [1000, 156_250, 4_000_000])
def test_a_day_fits_in_200_kb_at_any_rate_and_its_bounds_hold(tmp_path, khz):
    segments = wandering(86_000, khz, time_ns=MIDNIGHT)
    thin(write(tmp_path, WIDE._replace(khz=khz), segments))
    [path] = (tmp_path / "history/nic").iterdir()
    assert path.name == "2023.phct" and path.stat().st_size <= 200_000
    check_answers(phcsyncd.open_history(tmp_path, "nic"), segments)


def test_a_heavily_steered_day_fits_in_200_kb_with_wider_bounds(tmp_path):
    segments = wandering(8000, ppb=100_000)[:6000]
    thin(write(tmp_path, WIDE, segments))
    assert (tmp_path / "history/nic/2023.phct").stat().st_size <= 200_000
    check_answers(phcsyncd.open_history(tmp_path, "nic"), segments, 1000 * US)


def test_the_position_may_pass_2_to_the_64_within_a_long_segment(tmp_path):
    segments = wandering(100, first=2**64 - 10**10 - 7)
    thin(write(tmp_path, WIDE, segments))
    check_answers(phcsyncd.open_history(tmp_path, "nic"), segments)


def test_a_thinned_history_converts_to_stamps_tai_and_phc_time(tmp_path):
    clock = phcsyncd.open_history(thin(write_nic(tmp_path)), "nic")
    assert names(tmp_path) == names(tmp_path, "nic.phc") == ["2023.phct"]
    for stamp in (FIRST + 1, FIRST + 2**31, FIRST + 2**33 + 5, FIRST + 25 * S - 1):
        time_ns = histories.time_of(stamp)
        assert clock.to_stamp(time_ns).stamp == stamp
        for to in ("tai", "phc"):
            flags = "--clock", "nic", "--history", tmp_path, "--json", "--to", to
            [answer] = json.loads(cli("convert", *flags, stamp).stdout)["times"]
            assert abs(int(answer["time_ns"]) - time_ns - 37 * S) <= 1


def test_thinning_preserves_descriptions_epochs_statuses_flags_and_gaps(tmp_path):
    first = wandering(60)
    first[10:20] = [s._replace(synchronised=False) for s in first[10:20]]
    first[30:] = [s._replace(tai_offset_s=37) for s in first[30:]]
    first[40] = first[40]._replace(status=Status.STEPPED, bound_ns=3 * DAY + 1)
    first[50:] = [s._replace(status=Status.HOLDOVER) for s in first[50:]]
    del first[22:25]
    second = wandering(60, time_ns=T0 + 500 * S, first=2 * FIRST, epoch=2)
    rebooted = WIDE._replace(boot_id="boot-b", tick_ns=4, host="h")
    write(write(tmp_path, WIDE, first), rebooted, second)

    def metadata():
        tags = [
            (run.description, s.epoch, s.status, s.synchronised, s.tai_offset_s, s.first, s.end)
            for run in runs_of(tmp_path)
            for s in run.segments(pytest.fail)
        ]
        starts = [
            b[:-1] for a, b in zip([None, *tags], tags, strict=False) if not a or a[:-2] != b[:-2]
        ]
        return starts, [
            (run.first.time_ns, run.last.end, run.last.end_ns) for run in runs_of(tmp_path)
        ]

    before = metadata()
    thin(tmp_path)
    assert metadata() == before and names(tmp_path) == ["2023.phct"]
    clock = phcsyncd.open_history(tmp_path, "nic")
    check_answers(clock, first + second)
    assert clock.convert_many([first[21].end + 5])[0].status == Status.OUT_OF_RANGE


def test_a_thinned_run_continues_across_days_and_each_year_has_a_file(tmp_path):
    start_ns = MIDNIGHT + 44 * DAY  # 2023-12-28
    segments = wandering(7 * 24, 1000, time_ns=start_ns, length_ns=3600 * S)
    write(tmp_path, WIDE._replace(khz=1000), segments)
    for day in range(1, 7):
        thin(tmp_path, 1, start_ns + day * DAY)
    assert names(tmp_path) == ["2023.phct", "2024-01-02.phch", "2024-01-03.phch", "2024.phct"]
    assert len(runs_of(tmp_path)) == 4
    check_answers(phcsyncd.open_history(tmp_path, "nic"), segments)


def test_events_are_the_same_after_thinning(tmp_path):
    world = run_with_steps(World(), 5_000_000, -60 * S)
    world.system_ppm += 500
    world.run(3).system_ppm -= 500
    write(tmp_path, NIC._replace(khz=156_250), world.run(4).segments)
    world.forget_segments()
    world.restart()
    world.run(4).count -= 10**11
    save_history(tmp_path, world.run(4))
    before = list_events(tmp_path)
    after = list_events(thin(tmp_path))
    assert {"step", "slew", "restart", "reset"} == {event["kind"] for event in before}
    assert [event["kind"] for event in after] == [event["kind"] for event in before]
    for old, new in zip(before, after, strict=True):
        assert new == old or new["size_ns"] == pytest.approx(old["size_ns"], rel=0.01)


def test_routine_steering_gives_no_events_after_thinning(tmp_path):
    segments = wandering(600, ppb=20_000)
    segments[300:] = wandering(300, ppb=1, time_ns=segments[299].end_ns, first=segments[299].end)
    write(tmp_path, NIC, segments)
    assert list_events(thin(tmp_path)) == []


@pytest.mark.parametrize("span_s", [(0, 600), (100, 333), (0, 77), (421, 600)])
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_copy_at_full_detail_is_preferred_and_counts_once(tmp_path, span_s, is_joined, caplog):
    segments, state_dir = wandering(600, ppb=100), tmp_path / "state"
    span_ns = range(*(T0 + n * S for n in span_s))
    detail = export_of(write(state_dir, NIC, segments), span_ns)
    (tmp_path / "detail.phch").write_bytes(detail)
    paths = [thin(state_dir), tmp_path / "detail.phch"]
    if is_joined:
        (tmp_path / "joined.phch").write_bytes(export_of(state_dir) + detail)
        paths = [tmp_path / "joined.phch"]
    (again := tmp_path / "again.phch").write_bytes(export_of(paths))
    for history in (paths, [again], [again, *paths]):
        clock = phcsyncd.open_history(history, "nic")
        check_answers(clock, segments)
        for old in segments[::7]:
            answer = clock.convert(old.first + 10**8)
            assert old.time_ns not in span_ns or answer.bound_ns == old.bound_ns
            assert abs(clock.to_stamp(answer.time_ns).stamp - old.first - 10**8) <= 1
    assert list_events(again) == [] and not caplog.messages


def test_the_commands_of_history_read_thinned_days(tmp_path):
    where = "--history", thin(write_nic(tmp_path / "state"))
    info = json.loads(cli("history", "info", *where, "--json").stdout)["clocks"][0]
    assert (info["since_ns"], info["until_ns"]) == (str(T0), str(T0 + 100 * S))
    assert (info["segments"], info["thinned_segments"], info["events"]) == (1, 1, {})
    inside = "--since", T0 + 10 * S, "--until", T0 + 20 * S
    cli("history", "plot", *where, *inside, "--output", tmp_path / "a.svg")
    cli("history", "export", *where, *inside, "--output", tmp_path / "a.phch")
    clock = phcsyncd.open_history(tmp_path / "a.phch", "nic")
    assert clock.convert(FIRST + 4 * S).time_ns == histories.time_of(FIRST + 4 * S)


def test_only_files_with_long_segments_have_version_2(tmp_path):
    write(thin(write(tmp_path, PHC, seconds(9, count_ns=1))), NIC, seconds(9, time_ns=T0 + 2 * DAY))
    files = (tmp_path / "history/nic.phc/2023.phct").read_bytes(), export_of(tmp_path)
    assert [data[8] for data in files] == [2, 2]
    assert export_of(tmp_path, range(T0 + DAY, 2**63))[8] == 1


def test_a_day_that_1_0_0_wrote_is_thinned(tmp_path):
    run = runs_of(ROOT / "tests/data/history-v1.phch")[0]
    stored = (ROOT / "tests/data/history-v1.phch").read_bytes()[: run.offset + run.length * 56]
    (folder := tmp_path / "history" / run.description.clock).mkdir(parents=True)
    (folder / file_name(run.days.start)).write_bytes(stored)
    thin(tmp_path, now_ns=run.last.time_ns + DAY)
    assert [path.suffix for path in folder.iterdir()] == [".phct"]
    clock = phcsyncd.open_history(tmp_path, run.description.clock)
    check_answers(clock, list(run.segments(pytest.fail)))


def test_a_corrupt_thinned_file_never_gives_another_boots_time(tmp_path):
    """Every boot has the same stamps, so only `near_ns` can choose one, whatever was lost."""
    boots = [wandering(60, ppb=2000, time_ns=T0 + n * DAY, epoch=n + 1) for n in range(3)]
    for number, segments in enumerate(boots):
        write(tmp_path, NIC._replace(boot_id=f"boot-{number}"), segments)
    path = thin(tmp_path, 1) / "history/nic/2023.phct"
    whole, rng, answered = path.read_bytes(), random.Random(1), 0
    for _ in range(200):
        start = rng.randrange(len(whole))
        stop = min(start + rng.choice([1, 56, 500, 3000]), len(whole))
        filler = rng.choice([bytes(stop - start), rng.randbytes(stop - start), None])
        path.write_bytes(whole[:start] + (b"" if filler is None else filler + whole[stop:]))
        clock = phcsyncd.open_history(tmp_path, "nic")
        for old in (s for segments in boots for s in segments[::9]):
            assert not clock.convert_many([old.first])[0].status.has_time
            [answer] = clock.convert_many([old.first], near_ns=old.time_ns)
            if answer.status.has_time:
                assert abs(answer.time_ns - old.time_ns) <= answer.bound_ns
                answered += 1
    assert answered > 500


def test_a_copied_state_directory_may_have_both_forms_of_a_day(tmp_path):
    segments = wandering(300)
    shutil.copytree(write(tmp_path / "a", NIC, segments), tmp_path / "b")
    shutil.copytree(thin(tmp_path / "a"), tmp_path / "b", dirs_exist_ok=True)
    check_answers(phcsyncd.open_history(tmp_path / "b", "nic"), segments, most_wider_ns=1)
    year = "history/nic/2023.phct"
    assert (thin(tmp_path / "b") / year).read_bytes() == (tmp_path / "a" / year).read_bytes()
    assert names(tmp_path / "b") == ["2023.phct"]
