"""Each term of the error bound, against figures worked by hand and a simulated host's true time.

phcsyncd/model/bound.py derives and names the terms. tests/project/test_mutants.py removes each term
in turn, and requires that an assertion in this file fails.
"""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd import Status
from phcsyncd.model.acceptance import PendingBurst, most_change_ppb
from phcsyncd.model.bound import ErrorBudget, Extrapolation, Interpolation, rate_change_ppb
from phcsyncd.model.burst import Burst, Counter, Pair, Reading, Settings
from phcsyncd.model.corridor import Corridor, StageCorridor
from phcsyncd.model.epoch import Epoch
from phcsyncd.model.events import Health
from phcsyncd.model.filter import Estimate, Filter
from phcsyncd.model.measurement import EpochOrigin
from phcsyncd.model.merge import segments_along
from phcsyncd.model.sample import Sample
from phcsyncd.model.segment import RATE_ONE, NewestBurst, Update
from phcsyncd.model.stages import (
    CounterEstimator,
    SteeringPredictor,
    SystemStage,
    long_chord_skew_ppb,
)
from phcsyncd.shm.writer import in_memory
from tests.support.world import CYCLES, PHC, T0, S, World

# Bursts are a second apart and a count is a nanosecond, so 1 ppb over an interval is 1 ns. With no
# other term, a bound is half a tick and 3 ns of rounding: 3.5, rounded up to 4. The tests use a
# PHC by default. A free-running counter adds the drift term, of 200 ppb a second.
FREE_RUNNING = Counter(10**6, 63, 63)
#: In place of a counter's fields, this makes a sample for which the device gave no reading.
SILENT = None


def sample(at_s, counter=(), system=(), step_ns=0, lead_ns=0):
    """Return a sample in which both stages have no offset, rate or error, except as given.

    `counter` and `system` hold the fields to set in each stage's estimate.
    """

    def estimate(fields):
        exact = {"middle_ns": 0.0, "half_width_ns": 0.0, "jitter_ns": 0.0, "skew_ppb": 0.0}
        exact["slope_in_ppb"] = 0.0
        return Estimate(at_s * S, **exact | dict(fields))

    counted = None if counter is SILENT else estimate(counter)
    return Sample(at_s * S, estimate(system), T0 + step_ns, 0, 0, True, counted, lead_ns)


def epoch_of(*samples, counter=PHC, allowance_ppb=0):
    """Return an epoch of these samples, with bursts a second apart and a holdover of 10 s."""
    newest = [each.counter for each in samples if each.counter][-1]
    estimator = CounterEstimator(EpochOrigin(counter, 0, 10**12), Filter(1.0, newest))
    return Epoch(1, estimator, list(samples), Settings(S, 10 * S, allowance_ppb))


def bounds_ns(edges):
    """Return the bound of each edge, when the edges are not merged."""
    return [segment.bound_ns for edge in edges for segment in segments_along([edge], 1)]


def settled(*samples, **options):
    """Return the settled edges from the first of the samples to the last."""
    epoch = epoch_of(*samples, **options)
    return epoch.edges(epoch.frontier, 0, len(samples) - 1, Status.SETTLED)


# Fields of an estimate, each of which brings one term into the bound.
HALF_WIDTH, RESIDUAL = {"half_width_ns": 100}, {"smoothed_ns": 30}
CHANGE_BEFORE, CHANGE_AFTER, NO_CHANGE_AFTER = (
    {"slope_change_ppb": 700},
    {"slope_out_ppb": -600},
    {"slope_out_ppb": 0},
)
NOISY_BEFORE, NOISY_AFTER = (
    {"slope_in_jitter_ppb": 900},
    NO_CHANGE_AFTER | {"slope_out_jitter_ppb": 800},
)
LOW_JITTER = {"slope_in_jitter_ppb": 100}
HALF_RATE = {"half_width_ns": 100, "rate_ppb": -5e8, "smoothed_ppb": -5e8}


@pytest.mark.parametrize(
    ("a", "b", "options", "expected_ns"),
    [
        pytest.param({}, {}, {}, 4, id="rounding"),
        pytest.param({}, {}, {"counter": PHC._replace(tick_ns=40)}, 20 + 3, id="half a tick"),
        pytest.param({"counter": HALF_WIDTH}, {}, {}, 104, id="counter's half-width at the start"),
        pytest.param({}, {"counter": HALF_WIDTH}, {}, 104, id="counter's half-width at the end"),
        pytest.param(
            {"system": HALF_WIDTH}, {"system": HALF_WIDTH}, {}, 104, id="system's half-width"
        ),
        pytest.param({}, {"counter": RESIDUAL, "system": RESIDUAL}, {}, 64, id="residual"),
        pytest.param({}, {}, {"allowance_ppb": 1000}, 500 + 4, id="allowance"),
        pytest.param({}, {}, {"counter": FREE_RUNNING}, 200 // 8 + 4, id="drift"),
        pytest.param({}, {"counter": CHANGE_BEFORE}, {}, 704, id="counter's rate change before"),
        pytest.param({}, {"counter": CHANGE_AFTER}, {}, 604, id="counter's rate change after"),
        pytest.param(
            {}, {"system": CHANGE_BEFORE | CHANGE_AFTER}, {}, 704, id="system's rate change"
        ),
        pytest.param(
            {"counter": CHANGE_BEFORE}, {}, {}, 704, id="earlier change, with no next interval"
        ),
        pytest.param(
            {"counter": CHANGE_BEFORE},
            {"counter": NO_CHANGE_AFTER},
            {},
            4,
            id="earlier change, with a next interval",
        ),
        pytest.param(
            {},
            {"counter": CHANGE_BEFORE | LOW_JITTER},
            {"counter": FREE_RUNNING},
            729,
            id="rate change and drift",
        ),
        pytest.param(
            {"counter": NOISY_BEFORE}, {"counter": LOW_JITTER}, {}, 504, id="noisy chord before"
        ),
        pytest.param({}, {"counter": NOISY_AFTER | LOW_JITTER}, {}, 404, id="noisy chord after"),
        pytest.param({}, {"step_ns": -(10**6)}, {}, 10**6 + 4, id="step"),
        pytest.param({}, {"counter": HALF_RATE}, {}, 204, id="rate ratio"),
    ],
)
def test_each_term_adds_to_the_bound_of_a_settled_interval(a, b, options, expected_ns):
    assert bounds_ns(settled(sample(0, **a), sample(1, **b), **options)) == [expected_ns]


def test_merged_edges_add_the_distance_of_the_vertex_between_them():
    raised = {"middle_ns": 50, "smoothed_ns": 50}
    edges = settled(sample(0), sample(1, system=raised), sample(2))
    assert bounds_ns(edges) == [4, 4]
    assert [segment.bound_ns for segment in segments_along(edges, 1)] == [54]


@pytest.mark.parametrize("half_widths_ns", [(100, 0, 0), (0, 0, 100)])
def test_merged_edges_keep_the_error_of_both_outer_ends(half_widths_ns):
    edges = settled(
        *(
            sample(i, {"half_width_ns": half_width_ns})
            for i, half_width_ns in enumerate(half_widths_ns)
        )
    )
    assert [segment.bound_ns for segment in segments_along(edges, 1)] == [104]


@pytest.mark.parametrize("margins_ns", [(100, 0), (0, 100)])
def test_a_merged_vertex_takes_the_margin_of_the_edge_on_either_side(margins_ns):
    """One edge has 100 ns more margin, and the vertex is 50 ns off the merged line."""
    raised = {"middle_ns": 50, "smoothed_ns": 50}
    edges = settled(sample(0), sample(1, system=raised), sample(2))
    for edge, margin_ns in zip(edges, margins_ns, strict=True):
        edge.margin_ns += margin_ns
    assert [segment.bound_ns for segment in segments_along(edges, 1)] == [154]


def test_an_offset_and_a_rate_that_are_known_exactly_add_nothing():
    def on_line(at_s, rate_ppb=1000, **more):
        offset_ns = 5000 + 1000 * min(at_s, 2) + rate_ppb * max(at_s - 2, 0)
        rate_ppb = rate_ppb if at_s > 2 else 1000
        fields = {"middle_ns": offset_ns, "smoothed_ns": offset_ns, "smoothed_ppb": rate_ppb}
        return sample(at_s, system=fields | more).system

    assert Interpolation(on_line(0), on_line(4), True).at(S) == (6000, 0)
    assert Extrapolation(on_line(0), 1000, 0).at(S) == (6000, 200 // 2)
    # The rate falls to 0 at 2 s. At 1 s, the line before that is 500 ns above the chord.
    changed = Interpolation(on_line(0), on_line(4, 0, restarted=True), True)
    assert changed.at(S) == pytest.approx((6000, 500))


def test_the_allowance_covers_whichever_stage_went_unobserved_for_longer():
    budget = ErrorBudget(PHC, Settings(S, 10 * S, 1000))
    near, far = (Extrapolation(sample(at_s).system, 0, 0) for at_s in (3, 0))
    for stages in ((near, far), (far, near)):
        assert budget.edge_margin_ns(*stages, 3 * S, 4 * S, 0) == pytest.approx(4000 + 3.5)


def test_bounds_in_a_gap_grow_with_the_distance_from_its_ends():
    """A gap of four seconds is split into three edges, at 1 s and 3 s."""

    def gap(a=(), b=(), **options):
        return bounds_ns(settled(sample(0, a), sample(4, b), **options))

    assert gap({"half_width_ns": 100}, {"half_width_ns": 500}) == [204, 404, 504]
    assert gap(allowance_ppb=1000) == [1004, 2004, 1004]
    assert gap(counter=FREE_RUNNING) == [200 * 1 * 3 // 2 + 4, 200 * 2 * 2 // 2 + 4, 304]
    # The system clock is sampled throughout, but the counter is not.
    samples = [sample(0), *(sample(at_s, SILENT) for at_s in (1, 2, 3)), sample(4)]
    assert bounds_ns(settled(*samples, allowance_ppb=1000)) == [1004, 2004, 2004, 1004]
    # The parabola that leaves at 100 ppb and returns is 75 ns off its chord at both cuts.
    assert gap({"smoothed_ppb": 100}, {"smoothed_ppb": -100}) == [79, 79, 79]


def test_a_vertex_moved_to_keep_time_monotonic_adds_the_move_to_the_bound():
    back = {"middle_ns": -2e9, "smoothed_ns": -2e9, "half_width_ns": 20}
    [edge] = settled(sample(0, system={"half_width_ns": 10}), sample(1, system=back))
    assert edge.end.monotonic_ns == edge.start.monotonic_ns
    assert bounds_ns([edge]) == [S + 10 + 2 * 20 + 4]


def test_rate_changes_add_up_after_a_filter_restart_with_no_next_interval():
    a, b = sample(0, {"slope_change_ppb": 300}), sample(1, CHANGE_BEFORE | {"restarted": True})
    assert rate_change_ppb(a.counter, b.counter) == 300 + 700


def test_extrapolating_past_an_epochs_end_adds_skew_drift_and_allowance():
    epoch = epoch_of(
        sample(0, {"skew_ppb": 300} | HALF_WIDTH), sample(1, SILENT), allowance_ppb=1000
    )
    assert bounds_ns(epoch.extend_forward(extra_skew_ppb=70)) == [
        100 + 300 + 70 + 200 // 2 + 1000 + 4
    ]


def test_the_rate_change_at_a_new_epoch_includes_the_error_of_its_readings():
    # The middles of the two brackets are 1 s apart.
    readings = [Reading(0, 0, 100), Reading(S - 100, S + 750, S + 200)]
    bursts = [PendingBurst(sample(i), [reading]) for i, reading in enumerate(readings)]
    assert most_change_ppb(PHC, bursts, 50) == pytest.approx(700 + 50 + 150 + 1, abs=0.01)


def test_extrapolating_before_an_epochs_start_adds_skew_drift_and_allowance():
    first = sample(1, {"slope_out_ppb": 0.0, "slope_out_jitter_ppb": 200})
    earlier = sample(0, SILENT, lead_ns=99_000_000)  # with the overlap of 1 ms, a tenth of a second
    edges = epoch_of(first, allowance_ppb=1000).extend_back([earlier], 300, extra_skew_ppb=400)
    skew_ppb = 200 + 300 + 400
    assert bounds_ns(edges) == [skew_ppb + 200 // 2 + 1000 + (skew_ppb + 1000) // 10 + 1 + 4]


@pytest.mark.parametrize(
    ("b", "options", "expected_ns"),
    [
        pytest.param({}, {}, 200 // 8 + 4, id="drift"),
        pytest.param({}, {"allowance_ppb": 1000}, 529, id="allowance"),
        pytest.param({"counter": CHANGE_BEFORE}, {}, 729, id="counter's rate change"),
        pytest.param({"system": CHANGE_BEFORE}, {}, 729, id="system's rate change"),
        pytest.param({"counter": HALF_WIDTH, "system": HALF_WIDTH}, {}, 229, id="both half-widths"),
        pytest.param({"counter": HALF_RATE}, {}, 2 * (100 + 25) + 4, id="rate ratio"),
    ],
)
def test_each_term_adds_to_the_bound_of_the_newest_interval(b, options, expected_ns):
    [segment] = epoch_of(sample(0), sample(1, **b), **options).provisional(0)
    assert (segment.bound_ns, segment.status) == (expected_ns, Status.LIVE)


def test_a_provisional_interval_widens_by_a_rate_change_that_the_next_one_shows():
    epoch = epoch_of(sample(0), sample(1))
    assert [segment.bound_ns for segment in epoch.provisional(0)] == [29]
    epoch.samples[1].counter.slope_out_ppb = 700
    epoch.samples.append(sample(2, CHANGE_BEFORE))
    assert [segment.bound_ns for segment in epoch.provisional(0)] == [729, 729]


def live(*samples, age_s=1, extra_skew_ppb=0, check=None, **options):
    """Return the C reader's answer for a stamp `age_s` seconds of counts past the last sample.

    `check` asks for a checked answer. It holds the reader's own reading of the system clocks:
    CLOCK_MONOTONIC_RAW, how far CLOCK_REALTIME is ahead of its line, and the error of that pair.
    """
    epoch, writer = epoch_of(*samples, **options), in_memory(PHC, capacity=128)
    provisional, line = epoch.provisional(extra_skew_ppb), epoch.live_line(extra_skew_ppb)
    now_ns = line.start.time_ns + 8 * S
    writer.publish(
        Update([], provisional, line, NewestBurst(now_ns, epoch.newest_raw_ns, 1), 10 * S)
    )
    if check:
        raw_ns, ahead_ns, pair_ns = check
        stamp = line.start.first + age_s * S
        return writer.timeline.convert_checked_at(stamp, T0 + raw_ns + ahead_ns, raw_ns, pair_ns)
    return writer.timeline.convert_at(line.start.first + age_s * S, now_ns)


#: The slope of the live line's drift term. An answer is live for 4 s, in which drift reaches
#: 200 * 4^2 / 2 ns, and the bound follows the chord of that parabola.
DRIFT_PPB = 400


@pytest.mark.parametrize(
    ("newest", "options", "expected_ns"),
    [
        pytest.param({}, {}, DRIFT_PPB + 4, id="drift and rounding"),
        pytest.param({}, {"counter": PHC._replace(tick_ns=40)}, 423, id="half a tick"),
        pytest.param({"counter": HALF_WIDTH}, {}, 504, id="counter's half-width"),
        pytest.param(
            {"system": HALF_WIDTH | RESIDUAL}, {}, 534, id="system's half-width and residual"
        ),
        pytest.param({}, {"allowance_ppb": 1000}, 1404, id="allowance"),
        pytest.param({"counter": {"skew_ppb": 70}}, {}, 474, id="counter's skew"),
        pytest.param({"system": {"skew_ppb": 80}}, {}, 484, id="system's skew"),
        pytest.param({}, {"extra_skew_ppb": 9000}, 9404, id="extra skew"),
        pytest.param({"counter": HALF_RATE}, {}, 200 + 4 * DRIFT_PPB + 4, id="rate ratio"),
    ],
)
def test_each_term_adds_to_the_bound_one_second_along_the_live_line(newest, options, expected_ns):
    answer = live(sample(0), sample(1, **newest), **options)
    assert (answer.bound_ns, answer.status) == (expected_ns, Status.LIVE)


def after_a_quiet_burst(half_width_ns=10, ahead_ns=0, system_ahead_ns=0, last=(), **constants):
    """Return the bounds half a second before a quiet burst, and a second after it.

    The burst comes a second after the model's sample. In it, the counter and the system clock are
    ahead of their lines as given. `last` holds fields of the counter's side of the corridor, and
    `constants` fields of the corridor itself.
    """
    epoch, writer = epoch_of(sample(0), sample(1)), in_memory(PHC, capacity=128)
    provisional, line = epoch.provisional(0), epoch.live_line(0)
    writer.publish(Update([], provisional, line, NewestBurst(T0 + S, S, 1), 10 * S))
    stage = StageCorridor(1, 1000, 0, 10, *[0] * 7)
    corridor = Corridor(stage._replace(**dict(last)), stage, 9 * S, S // 2, 2 * S, 0, 0, 0)
    stamp = line.start.first + S
    reading = Reading(2 * S - half_width_ns, stamp + ahead_ns, 2 * S + half_width_ns - 1)
    pair = Pair(2 * S, T0 + 2 * S + system_ahead_ns)
    assert writer.monitor(corridor._replace(**constants)).renew([reading], [pair], 0.0)
    return [writer.timeline.convert_at(stamp + n, T0 + 3 * S).bound_ns for n in (-S // 2, S)]


# With no other term, a quiet burst's bound is the counter's half-width of 10, 1 for the system
# clock's and 3 for rounding, which is just over 14. The live line then grows by DRIFT_PPB, and by
# the 200 ppb that the rate may have drifted since the model ran.
@pytest.mark.parametrize(
    ("options", "before_ns", "after_ns"),
    [
        pytest.param({}, 0, 0, id="no other term"),
        pytest.param({"fixed_ns": 20}, 20, 20, id="fixed terms"),
        pytest.param({"margin_ppb": 500}, 500, 0, id="allowance and drift"),
        pytest.param({"half_tick_ns": 4, "last": {"usual_half_width_ns": 14}}, 4, 4, id="tick"),
        pytest.param({"half_width_ns": 40}, 30, 30 + 30, id="delay, as error and as skew"),
        pytest.param({"ahead_ns": 50}, 50 + 50, 50 + 50, id="counter's residual and chord"),
        pytest.param({"system_ahead_ns": -60}, 60 + 60, 60 + 60, id="system's residual and chord"),
        pytest.param({"last": {"error_ns": 111}}, 100 - 1, 0, id="error at the interval's start"),
        pytest.param({"last": {"chord_ppb": 70}}, 70, 0, id="change from the last chord"),
        pytest.param({"last": {"chord_change_ppb": 80}}, 80, 0, id="the change before that"),
        pytest.param({"last": {"chord_jitter_ppb": 90}}, 90, 0, id="jitter of the last chord"),
        pytest.param({"last": {"jitter_ns": 35}}, 0, 35, id="jitter of the last sample"),
    ],
)
def test_each_term_adds_to_the_bounds_round_a_quiet_burst(options, before_ns, after_ns):
    assert after_a_quiet_burst(**options) == [15 + before_ns, 15 + DRIFT_PPB + 200 + after_ns]


def test_the_system_lines_growth_is_the_allowance_plus_both_skews():
    epoch = epoch_of(sample(0), sample(1, system={"skew_ppb": 80}), allowance_ppb=1000)
    growth_ppb = epoch.live_line(extra_skew_ppb=3000).system.growth / RATE_ONE * 1e9
    assert growth_ppb == pytest.approx(1000 + 3000 + 80, abs=0.01)


def test_the_live_line_starts_with_the_error_accumulated_during_a_silence():
    samples = sample(0, {"skew_ppb": 70}), sample(1, SILENT)
    options = {"allowance_ppb": 1000, "extra_skew_ppb": 9000}
    start_ns = 70 + 200 // 2 + 1000 + 9000 + 4
    assert live(*samples, age_s=-1, **options).bound_ns == start_ns  # the provisional edge
    assert live(*samples, age_s=0, **options).bound_ns == start_ns
    assert live(*samples, **options).bound_ns == start_ns + 70 + 1000 + 9000 + 200 + DRIFT_PPB


@pytest.mark.parametrize(
    ("system", "check", "options", "more_ns"),
    [
        pytest.param({}, (2 * S, 700, 0), {}, 700, id="deviation"),
        pytest.param({}, (2 * S, -700, 0), {}, 700, id="negative deviation"),
        pytest.param({}, (2 * S, 0, 30), {}, 30, id="the pair's error"),
        pytest.param({}, (4 * S, 0, 0), {"allowance_ppb": 1000}, 2800, id="return by allowance"),
        pytest.param({}, (4 * S, 0, 0), {"extra_skew_ppb": 3000}, 6800, id="return by extra skew"),
        pytest.param({"skew_ppb": 80}, (4 * S, 0, 0), {}, 960, id="return by skew"),
        pytest.param({"rate_ppb": 500}, (2 * S, 500, 0), {}, 0, id="on a line that slopes"),
        pytest.param({}, (4 * S, 700, 0), {"age_s": -1, "allowance_ppb": 9}, 700, id="provisional"),
    ],
)
def test_each_term_of_a_check_widens_a_live_answer(system, check, options, more_ns):
    """A check 2 s after the stamp adds the growth of the live bound over those 2 s, with drift."""
    plain = live(sample(0), sample(1, system=system), **options)
    checked = live(sample(0), sample(1, system=system), check=check, **options)
    assert (checked.time_ns, checked.status) == (plain.time_ns, Status.LIVE)
    assert checked.bound_ns - plain.bound_ns == more_ns


@pytest.mark.parametrize(
    ("rates_ppb", "expected_ppb"),
    [
        pytest.param({}, 0, id="none"),
        pytest.param({93: 9000, 96: 0}, 9000, id="recent"),
        pytest.param({50: 9000, 60: 0}, 0, id="a slew that is over"),
        pytest.param({50: 9000}, 9000, id="a slew under way"),
        pytest.param({20: 9000}, 0, id="a rate that has lasted"),
        pytest.param({50: 9000, 60: 0, 70: 7000, 80: 0}, 7000, id="routine changes"),
    ],
)
def test_predicted_steering_covers_recent_routine_and_unfinished_rate_changes(
    rates_ppb, expected_ppb
):
    """`rates_ppb` maps a second to the rate from then on. The prediction is made after 100 s."""
    steering, rate_ppb = SteeringPredictor(Settings(interval_ns=S)), 0
    for at_s in range(100):
        rate_ppb = rates_ppb.get(at_s, rate_ppb)
        steering.learn(sample(at_s, {"slope_in_ppb": rate_ppb}).counter)
    assert steering.expected_ppb == 1.5 * expected_ppb


def test_in_holdover_the_reader_adds_the_drift():
    answer = live(sample(0), sample(1), age_s=5)
    # The reader rounds the age up to 5001 ms.
    assert (answer.bound_ns, answer.status) == (4 + 5 * DRIFT_PPB + 2501, Status.HOLDOVER)


def test_a_measurements_half_width_comes_from_its_narrowest_bracket_and_a_tick():
    readings = [Reading(0, 350, 700), Reading(1000, 1010, 1400), Reading(2000, 2390, 2400)]
    found = EpochOrigin(PHC._replace(tick_ns=40), 0, 0).measure(readings, 1000, 0.0, 0.0)
    assert found.width_ns == 20 + 40 + 1 and found.half_width_ns == (400 + 40 + 1) / 2


def test_extrapolating_a_reading_adds_the_rate_change_to_its_half_width():
    estimator = CounterEstimator(
        EpochOrigin(PHC, 0, 0), Filter(1.0, Estimate(0, 0.0, 0.0, 0.0, skew_ppb=30_000))
    )
    at_ns = S - S // 100
    found, miss = estimator.measure([Reading(at_ns, at_ns + 100_000, at_ns)], S)
    assert miss.change_ppb == pytest.approx(100_000 - 30_000, abs=2)
    assert found.half_width_ns == pytest.approx(1 + 1000 / 0.99 + 300, abs=0.1)


def test_a_lagging_filter_is_not_mistaken_for_a_rate_change():
    last = Estimate(0, 5000.0, 10.0, 0.0, skew_ppb=0.0)  # the filter is still at 0
    _, miss = CounterEstimator(EpochOrigin(PHC, 0, 0), Filter(1.0, last)).measure(
        [Reading(S, S + 5000, S)], S
    )
    assert miss.change_ppb == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_the_system_half_width_reaches_the_farthest_offset_that_its_pairs_allow(sign):
    system = SystemStage(Settings(), Health(), None)
    first, _ = system.observe(Burst([], [Pair(S, S)], 20, 0))
    pairs = [
        Pair(2 * S + i, 2 * S + i + offset_ns) for i, offset_ns in enumerate((0, 0, 0, 12 * sign))
    ]
    second, _ = system.observe(Burst([], pairs, 20, 0))
    assert first.system.half_width_ns == 21
    assert (second.system.middle_ns, second.system.half_width_ns) == (3 * sign, 20 - 3 + 1)


def test_skew_follows_from_the_last_chord_or_from_a_long_chord():
    old, new = Estimate(0, 0.0, 30.0, 5.0), Estimate(2 * S, 40.0, 50.0, 7.0)
    Filter(1e-9, old).add(new, variance=1e6)  # the filter stays at a rate of 0
    assert new.skew_ppb == pytest.approx(40 / 2 + (5 + 7) / 2)
    assert long_chord_skew_ppb(old, new) == pytest.approx((40 + 30 + 50) / 2 + 200 * 2 / 2)


def test_the_skew_after_a_filter_restart_includes_both_half_widths():
    estimates = [Estimate(i * S, min(i, 1) * 900.0, 500.0, 5.0) for i in range(4)]
    counter_filter = Filter(1e-9, estimates[0])
    for estimate in estimates[1:]:
        counter_filter.add(estimate, variance=1.0)
    assert [round(estimate.skew_ppb) for estimate in estimates[1:]] == [1000, 1000, 10]
    assert [estimate.slope_change_ppb for estimate in estimates[1:]] == [0, 900, 0]


FIELDS = st.fixed_dictionaries(
    {
        "middle_ns": st.floats(-5000, 5000),
        "half_width_ns": st.floats(0, 2000),
        "jitter_ns": st.floats(0, 200),
        "smoothed_ns": st.floats(-5000, 5000),
    }
)


@given(
    st.sampled_from([FREE_RUNNING, PHC]),
    st.integers(0, 10**5),
    st.lists(FIELDS, min_size=6, max_size=6),
)
def test_the_provisional_fast_path_gives_the_general_line_and_no_narrower_bound(
    counter, allowance_ppb, fields
):
    before, a, b = (sample(i, *fields[2 * i : 2 * i + 2]) for i in range(3))
    for earlier, later in ((before, a), (a, b)):
        for old, new in ((earlier.counter, later.counter), (earlier.system, later.system)):
            new.slope_in_ppb = old.slope_out_ppb = new.middle_ns - old.middle_ns
            new.slope_change_ppb = abs(new.slope_in_ppb - old.slope_in_ppb)
            new.slope_in_jitter_ppb = old.slope_out_jitter_ppb = new.jitter_ns + old.jitter_ns
            new.smoothed_ppb = new.rate_ppb = new.slope_in_ppb
    epoch = epoch_of(a, b, counter=counter, allowance_ppb=allowance_ppb)
    [provisional] = epoch.provisional(0)
    [general] = segments_along(epoch.edges(epoch.frontier, 0, 1, Status.LIVE), 1)
    assert provisional._replace(bound_ns=0) == general._replace(bound_ns=0)
    assert provisional.bound_ns >= general.bound_ns


# The bounds must hold on simulated hosts that go to the limit of each assumption. Each test also
# requires a large error, which shows that the term in question was needed.


def error_ns(world, event):
    """Assert that the answer for an event is within its bound, and return the answer's error."""
    answer = world.ask(event.stamp)
    assert event.admits(answer), answer
    return abs(answer.time_ns - event.earliest_ns)


@pytest.mark.parametrize("counter", [CYCLES, PHC], ids=["cycles", "phc"])
@pytest.mark.parametrize("ppm", [-50, 50])
def test_live_answers_hold_when_the_rate_changes_by_the_allowance(counter, ppm):
    world = World(counter, settings=Settings(allowance_ppb=50_000)).run(5)
    world.system_ppm = ppm
    world.wait(S // 5)
    assert error_ns(world, world.event()) > 9900


def test_settled_answers_hold_when_the_rate_is_steered_and_brought_back_unseen():
    world = World(settings=Settings(allowance_ppb=50_000)).run(5)
    world.system_ppm = 50
    world.wait(S // 32)
    event, world.system_ppm = world.event(), -50
    world.wait(S // 32)
    world.system_ppm = 0
    world.burst()
    assert error_ns(world.run(2), event) > 1500 and world.ask(event.stamp).status == Status.SETTLED


def test_holdover_holds_while_the_oscillator_drifts_at_its_limit():
    world = World(bracket_ns=20, settings=Settings(allowance_ppb=0)).run(8)
    for _ in range(90):
        world.ppm += Fraction(2, 100)
        world.wait(S // 10)
    assert error_ns(world, world.event()) > 8000


def test_live_answers_hold_while_a_burst_at_a_new_rate_is_pending():
    world = World(PHC, start=T0).run(3)
    world.ppm = 2000
    world.run(bursts=1).wait(S // 20)
    assert error_ns(world, world.event()) > 200_000


@pytest.mark.parametrize("late_burst", [0, 1])
def test_live_answers_hold_when_an_epochs_first_readings_are_extrapolated_far(late_burst):
    world = World(ppm=100, bracket_ns=20)
    for number in range(2):
        world.preempted_ns = S // 50 * (number == late_burst)
        world.run(bursts=1)
    world.wait(S // 20)
    assert error_ns(world, world.event()) > 1000


def test_live_answers_hold_when_the_system_clock_is_steered_as_it_recently_was():
    world = World().run(2)
    for ppm in (40, -40, 40):
        world.system_ppm = ppm
        world.run(1)
    world.system_ppm = -40
    world.wait(S // 20)
    assert error_ns(world, world.event()) > 3900


def test_live_answers_hold_when_the_phc_is_steered_as_it_recently_was():
    world = World(PHC, start=T0).run(2)
    world.ppm = 80
    world.run(1).ppm = 0
    world.wait(S // 20)
    assert error_ns(world, world.event()) > 3900
