"""The rate limit on reads of a NIC, the estimate of its tick, and the timing of nearby counts."""

import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import extrapolate_reading, lies_between
from phcsyncd.sources.budget import driver_limits, plan_rate_limit
from phcsyncd.sources.phc_reader import TickEstimator

S = 10**9


@given(
    st.sampled_from(["mlx5_core", "ena", "iavf", "unheard_of", "KVM virtual PTP"]),
    st.none() | st.integers(1, 40) | st.integers(1, 100_000),
    st.none() | st.booleans(),
    st.integers(S // 128, S),
    st.integers(1, 2),
)
def test_regular_bursts_fit_the_budget(driver, budget, cross, interval_ns, counters):
    rate_limit = plan_rate_limit(driver_limits(driver), budget, cross, interval_ns, counters)
    regular = Fraction(rate_limit.reads_per_burst * counters * S, rate_limit.interval_ns)
    assert (
        regular + rate_limit.tick_reads - rate_limit.reads_per_burst <= rate_limit.budget_per_second
    )
    assert rate_limit.budget_per_second == budget or budget is None
    assert 1 <= rate_limit.reads_per_burst <= rate_limit.tick_reads <= 8
    assert interval_ns <= rate_limit.interval_ns < 2.3 * S
    assert not rate_limit.cross_timestamps or cross or (cross is None and driver.startswith("KVM"))


@given(st.sampled_from(["igb", "ena", "iavf", "unheard_of"]), st.integers(2, 21))
def test_the_bursts_of_a_nic_and_its_virtual_clocks_fit_one_budget(driver, phcs):
    limit = plan_rate_limit(driver_limits(driver), None, None, S // 16, phcs, phcs)
    regular = Fraction(limit.reads_per_burst * S, limit.interval_ns)
    assert phcs * (regular + limit.tick_reads - limit.reads_per_burst) <= limit.budget_per_second


@pytest.mark.parametrize(("driver", "reads"), [("mlx5_core", 8), ("sfc", 1), ("ena", 1)])
def test_known_drivers_allow_the_default_burst_rate(driver, reads):
    rate_limit = plan_rate_limit(driver_limits(driver), None, None, S // 16, 2 if reads == 8 else 1)
    assert (rate_limit.interval_ns, rate_limit.reads_per_burst) == (S // 16, reads)


def measure(rng, tick_ns, reads, read_ns, steer_ppb, bursts, drift_ppb=0):
    """Yield the estimated tick after each burst, for a clock that is steered between bursts."""
    tick, now_ns, value, ticks = (
        TickEstimator(),
        rng.randrange(S),
        Fraction(rng.randrange(S * S)),
        0,
    )
    for _ in range(bursts):
        step, readings = (
            tick_ns * (1 + Fraction(drift_ppb + rng.randint(-steer_ppb, steer_ppb), S)),
            [],
        )
        now_ns += S // 16 + rng.randrange(200_000)
        for _ in range(reads):
            now_ns += read_ns + rng.randrange(read_ns // 4)
            value, ticks = value + (now_ns // tick_ns - ticks) * step, now_ns // tick_ns
            readings.append(Reading(now_ns - read_ns // 2, int(value), now_ns + read_ns // 2))
        tick.learn(readings)
        yield tick.ns


@given(
    st.integers(),
    st.sampled_from([8, 40, 100, 1000, 31_250, 10**6]),
    st.integers(2, 8),
    st.sampled_from([40, 700, 5000, 50_000]),
    st.sampled_from([0, 100, 400_000]),
)
def test_a_tick_is_never_underestimated(seed, tick_ns, reads, read_ns, steer_ppb):
    for measured_ns in measure(random.Random(seed), tick_ns, reads, read_ns, steer_ppb, 30):
        assert measured_ns is None or measured_ns >= tick_ns * 0.999 - 2


@pytest.mark.parametrize("tick_ns", [100, 1000, 8000])
def test_a_steered_clocks_tick_is_estimated_from_the_scatter_of_single_readings(tick_ns):
    runs = [measure(random.Random(seed), tick_ns, 1, 700, 100, 100, 12_345) for seed in range(40)]
    measured = sorted(ns for run in runs for ns in run if ns)
    assert len(measured) > 3600
    assert tick_ns <= measured[len(measured) // 100] and measured[-1] <= 5 * tick_ns + 100


@pytest.mark.parametrize(
    ("tick_ns", "reads", "steer_ppb", "most_ns"),
    [
        (1, 8, 50_000, 8),
        (100, 8, 50_000, 104),
        (10**6, 8, 0, 10**6),
        (100, 1, 0, 100),
        (1, 1, 0, 40),
    ],
)
def test_the_tick_estimate_converges_within_forty_bursts(tick_ns, reads, steer_ppb, most_ns):
    last = sorted(list(measure(random.Random(1), tick_ns, reads, 700, steer_ppb, 40))[-9:])
    assert tick_ns - 2 <= last[4] <= most_ns


@pytest.mark.parametrize("tick_ns", [40, 100])
def test_a_tick_that_grows_is_seen_once_the_finer_advances_have_passed(tick_ns):
    """48 advances are kept, which is seven bursts of eight reads. No two reads show one value."""
    for seed in range(30):
        rng, tick = random.Random(seed), TickEstimator()
        for burst in range(1, 28 + seed):
            # The odd offset between bursts keeps the common divisor from showing the tick.
            step_ns, now_ns, readings = 1 if burst < 21 + seed else tick_ns, burst * S // 16, []
            for _ in range(8):
                now_ns += 700 + rng.randrange(200)
                readings.append(Reading(now_ns - 300, now_ns - now_ns % step_ns + burst, now_ns))
            tick.learn(readings)
            assert burst != 20 + seed or tick.ns < 10
        assert tick.ns >= tick_ns - 2


@given(
    st.integers(0, 2**41 - 1),
    st.sampled_from([78_125, 156_250, 10**6]),
    st.integers(-400_000, 400_000),
    st.integers(-(10**7), 10**7),
    st.integers(0, 2000),
)
def test_an_extrapolated_reading_brackets_the_time_of_a_nearby_count(
    start, khz, drift_ppb, later_ns, width_ns
):
    def count(at_ns):
        return (start + at_ns * khz * (S + drift_ppb) // 10**15) % 2**41

    near = Reading(S - width_ns, count(S), S)
    shown = extrapolate_reading(count(S + later_ns), near, Counter(khz, 41, 41))
    assert shown.before_ns <= S + later_ns <= shown.after_ns
    assert shown.after_ns - shown.before_ns <= width_ns + abs(later_ns) // 900 + 40


def test_a_reading_is_checked_against_its_neighbours_across_a_wrap():
    first, last = Reading(0, 2**41 - 1000, 100), Reading(2000, 1000, 2100)
    agreeing = [
        v
        for v in range(-500, 500)
        if lies_between(first, Reading(1050, v, 1050), last, 2**41 - 1, 0)
    ]
    assert (agreeing[0], agreeing[-1]) == (-50, 50)
