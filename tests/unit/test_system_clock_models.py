"""The system's own clocks through slews, steps and suspends, and from histories written here."""

import json
import pickle
import random

import pytest

import phcsyncd
from phcsyncd import Status
from phcsyncd.history.records import Description
from phcsyncd.model.burst import Burst, Pair, Settings
from phcsyncd.model.segment import NO_SYSTEM_LINE
from phcsyncd.model.system_clocks import MonotonicModel, raw_burst, raw_model
from tests.support.harness import ROOT, cli
from tests.support.histories import NIC, T0, S, seconds, thin_history, write
from tests.support.utc_histories import DAY, record, steady

SETTINGS = Settings(interval_ns=S)
MONOTONIC = Description("system.monotonic", "CLOCK_MONOTONIC", "system", "boot-a", 10**6, tick_ns=1)


def burst(monotonic_ns, step_ns=T0, **fields):
    return Burst([], [Pair(monotonic_ns, monotonic_ns + step_ns)], 20, step_ns, **fields)


def settled(model, *bursts):
    for each in bursts:
        model.add(each)
    model.settle()
    return list(model.update(NO_SYSTEM_LINE).settled)


def answer(segments, stamp):
    """Return the time, bound and epoch of a stamp, or None if no segment has it."""
    for s in segments:
        if s.first <= stamp < s.end:
            return s.time_ns + (stamp - s.first) * s.rate // 2**48, s.bound_ns, s.epoch
    return None


@pytest.mark.parametrize("fields", [{"has_hidden_step": True}, {"suspended_ns": 60 * S}])
def test_the_interval_of_a_hidden_step_or_a_suspend_gets_no_time(fields):
    away_ns = fields.get("suspended_ns", 0)
    later = [burst(3 * S, T0 + away_ns, **fields), burst(4 * S, T0 + away_ns, suspended_ns=away_ns)]
    segments = settled(MonotonicModel(SETTINGS, 0, None), burst(S), burst(2 * S), *later)
    assert answer(segments, 2 * S) == (T0 + 2 * S, 0, 1)
    assert answer(segments, 2 * S + 1) is answer(segments, 3 * S - 1) is None
    assert answer(segments, 4 * S) == (T0 + away_ns + 4 * S, 0, 1 + bool(away_ns))


@pytest.mark.parametrize(
    ("away_s", "step_ns", "is_bridged"), [(20, 0, True), (20, 1, False), (400, 0, False)]
)
def test_a_restart_is_bridged_only_if_it_was_short_and_the_offset_is_unchanged(
    away_s, step_ns, is_bridged
):
    last = settled(MonotonicModel(SETTINGS, 4, None), burst(S), burst(2 * S))[-1]
    segments = settled(MonotonicModel(SETTINGS, 0, last), burst(away_s * S, T0 + step_ns))
    assert answer(segments, 10 * S) == ((T0 + 10 * S, 0, 5) if is_bridged else None)
    assert answer(segments, away_s * S) == (T0 + step_ns + away_s * S, 0, 5)


@pytest.mark.parametrize("seed", range(5))
def test_raw_holds_its_bounds_through_slews_at_the_daemons_pace(seed):
    """The slews are chronyd's: up to 83,333 ppm, each for a second or more."""
    rng, slews = random.Random(seed), []
    for start_s in range(10, 200, 13):
        rate = rng.choice([-1, 1]) * rng.choice([0.083_333, 500e-6, 20e-6])
        slews.append((start_s * S + rng.randrange(S), rng.randrange(S, 4 * S), rate))

    def realtime_ns(raw_ns):
        slewed = (rate * min(max(raw_ns - since, 0), length) for since, length, rate in slews)
        return T0 + raw_ns + raw_ns // 10**5 + round(sum(slewed))

    model, segments, raw_ns = raw_model(SETTINGS, 0, None), [], S
    for number in range(220):
        raw_ns += rng.choice([S // 8, S, S, S, S * 3 // 2])
        pairs = [
            Pair(ns, realtime_ns(ns) + rng.randrange(-15, 16))
            for ns in range(raw_ns, raw_ns + 800, 200)
        ]
        model.add(raw_burst(Burst([], pairs, 20, T0)), is_quiet=number % 4 > 0)
        segments += model.update().settled
    bounds_ns = []
    for stamp in range(4 * S, raw_ns - 8 * S, 37_000_001):
        time_ns, bound_ns, _ = answer(segments, stamp)
        assert abs(time_ns - realtime_ns(stamp)) <= bound_ns
        bounds_ns.append(bound_ns)
    assert min(bounds_ns) < 5000


def test_a_time_that_two_boots_showed_has_the_worse_bound_and_each_host_has_its_own(tmp_path):
    for host, extra_ns in (("a", 0), ("b", 500)):
        first = [p._replace(bound_ns=10_000 + extra_ns) for p in steady(4)]
        second = [p._replace(bound_ns=70_000) for p in steady(4, T0 + 30 * S, boot_id="boot-b")]
        record(tmp_path / host, first + second, host)
    for host, bound_ns in (("a", 10_000), ("b", 10_500)):
        clock = pickle.loads(pickle.dumps(phcsyncd.open_history(tmp_path, f"{host}/realtime")))
        stamps = [T0 + 5 * S, T0 + 35 * S, T0 + 65 * S, T0 + 75 * S]
        times = clock.convert_many(stamps, to="utc")
        assert list(times.time_ns)[:3] == stamps[:3]
        assert list(times.bound_ns)[:3] == [bound_ns, 70_000, 70_000]
        assert times[3].status == Status.UNSYNCHRONISED
    with pytest.raises(phcsyncd.Unavailable, match="say which: a/realtime"):
        phcsyncd.open_history(tmp_path, "realtime")


def test_a_history_from_1_1_0_bounds_realtime_and_says_why_it_has_no_monotonic():
    for path in ("state", "export.phch"):
        path = ROOT / "tests/compatibility/stored/1.1.0" / path
        info = json.loads(cli("history", "info", "--json", "--history", path).stdout)["utc"]
        stamps = range(int(info["since_ns"]), int(info["until_ns"]), S // 2)
        times = phcsyncd.open_history(path, "realtime").convert_many(stamps, to="utc")
        bounded = [(t.time_ns, s) for t, s in zip(times, stamps, strict=True) if t.status.has_time]
        assert bounded and all(time_ns == stamp for time_ns, stamp in bounded)
        with pytest.raises(phcsyncd.Unavailable, match=r"1\.1\.0 did not keep"):
            phcsyncd.open_history(path, "monotonic")


def test_thinned_days_and_an_export_of_one_boot_answer_and_know_their_rivals(tmp_path):
    state, stamp = tmp_path / "state", 150 * S
    for day in range(3):
        about = MONOTONIC._replace(boot_id=f"boot-{day}")
        write(state, about, seconds(200, 100 * S, T0 + day * DAY, 1, epoch=day + 1, bound_ns=0))
    write(state, NIC._replace(boot_id="boot-0"), seconds(5))
    thin_history(state, 1, T0 + 2 * DAY)
    assert list(state.glob("history/system.monotonic/*.phct"))
    span = "--since", f"@{T0 // S}", "--until", f"@{T0 // S + 100}"
    cli("history", "export", "--history", state, "--output", tmp_path / "first.phch", *span)
    for path in (state, tmp_path / "first.phch"):
        clock = phcsyncd.open_history(path, "monotonic")
        assert clock.convert_many([stamp])[0].status == Status.AMBIGUOUS
        found = clock.convert(stamp, near_ns=T0)
        assert abs(found.time_ns - (T0 + 50 * S)) <= found.bound_ns < 10


def test_microseconds_that_look_like_nanoseconds_from_just_after_the_boot_need_a_unit(tmp_path):
    write(tmp_path, MONOTONIC, seconds(2000, S, T0, 1))
    convert = "convert", "--history", tmp_path, "--clock", "monotonic", "--json", 1_500_000_001
    assert "give --unit us, or --unit ns" in cli(*convert, status=2).stderr
    for unit, time_ns in (("us", T0 + 1499 * S + 1000), ("ns", T0 + S // 2 + 1)):
        assert json.loads(cli(*convert, "--unit", unit).stdout)["times"][0]["time_ns"] == str(
            time_ns
        )


def test_a_delay_between_two_monotonic_stamps_ignores_a_step(tmp_path):
    write(tmp_path, MONOTONIC, seconds(5, 100 * S, T0, 1) + seconds(5, 105 * S, T0 + 9 * S, 1))
    (log := tmp_path / "log.csv").write_text(f"a,b\n{104 * S + 1},{106 * S + 4}\n")
    options = "--start", "a", "--end", "b", "--clock", "monotonic", "--history", tmp_path, "--json"
    assert json.loads(cli("latency", log, *options).stdout)["delay_ns"]["max"] == 2 * S + 3
