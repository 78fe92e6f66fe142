"""The accuracy and bounds of `phcsyncd replay`, on simulated traces whose true time is known."""

import dataclasses

import numpy as np
import pytest

from tests.support.harness import cli
from tests.support.traces import differences, promises, recordings, targets, tracegen
from tests.support.traces.hosts import Host

SEED = 20
#: The scenarios that are not marked as slow.
QUICK = ("steered",)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in tracegen.SCENARIOS
    ],
)
def test_each_scenario_meets_its_accuracy_targets(name):
    scorer = targets.replay(tracegen.SCENARIOS[name], SEED)
    got, most = vars(targets.measure(scorer)), vars(targets.TARGETS[name])
    assert targets.broken(scorer) == []
    assert {key: value for key, value in got.items() if value > most[key]} == {}


@pytest.mark.slow
@pytest.mark.parametrize(("asymmetry_ns", "again_s"), targets.HARSH)
@pytest.mark.parametrize("name", ["congestion", "gap", "steered", "fastslew", "step"])
def test_bounds_hold_with_the_read_at_the_brackets_edge(name, asymmetry_ns, again_s):
    assert (
        targets.broken(targets.replay(tracegen.SCENARIOS[name], SEED, asymmetry_ns, again_s)) == []
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.1, 8])
@pytest.mark.parametrize("name", ["congestion", "steered"])
def test_bounds_and_accuracy_hold_with_faster_or_slower_reads(name, scale):
    def legs(*arguments):
        return [leg * scale for leg in tracegen.usual_legs(*arguments)]

    scorer = targets.replay(dataclasses.replace(tracegen.SCENARIOS[name], legs=legs), SEED)
    assert targets.broken(scorer) == []
    # The read's asymmetry of 10 ns scales too, and no estimator can see it.
    assert targets.measure(scorer).settled_rms < 14 * max(scale, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ntp", "steered"])
def test_bounds_hold_when_the_read_jumps_from_edge_to_edge(name):
    def legs(rng, starts, burst, _):
        out = 700 * (rng.uniform(size=(starts.size, 1)) < 0.5)
        return [leg + rng.gamma(2, 5, (starts.size, burst)) for leg in (out, 700 - out)]

    scenario = dataclasses.replace(tracegen.SCENARIOS[name], legs=legs)
    assert targets.broken(targets.replay(scenario, SEED)) == []


@pytest.mark.slow
@pytest.mark.parametrize("checked", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize("name", ["chrony-starting", "ptp4l-loaded", "phc2sys-vm"])
def test_answers_meet_their_targets_under_steering_recorded_from_real_daemons(name, checked):
    scorer = targets.replay(recordings.scenario(name), SEED, checked=checked)
    report = scorer.report()
    fresh, settled = report["first"]["timed"], report["second"]["settled"]
    most_outside = 0 if checked else recordings.MOST_SHARE_OUTSIDE * fresh["count"]
    assert fresh["outside_bound"] <= most_outside and settled["outside_bound"] == 0
    assert fresh["median_bound"] <= recordings.MOST_MEDIAN_BOUND_NS[name]
    assert scorer.timed[scorer.warm].all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step", "slew", "fastslew"])
def test_no_step_or_slew_puts_a_checked_answer_outside_its_bound(name):
    assert not targets.replay(tracegen.SCENARIOS[name], SEED, checked=True).outside.any()


NOISY_BUS = {
    "bus": "drifting,power,tails",
    "disturbances": "preempted,misses,step,slew,jump,stall,migration",
}
COUNTER_JUMPS = {"disturbances": "migration,stall,jump,slew,stuck,pause"}
JUMPS_AND_FAULTS = {"disturbances": COUNTER_JUMPS["disturbances"] + ",reset,step,misses,bad_burst"}
#: Hosts that are hard cases for the model: each one's seed, and the fields to override.
HARD_HOSTS = {
    "a read that moves in its bracket": (90, {}),
    "a slew between slow bursts": (704, {"bus": ""}),
    "a free-running counter's small jump": (276, {"disturbances": "jump", "steering": "none"}),
    "a change of rate in a gap": (77, {}),
    "a pending burst that is accepted": (444, {}),
    "wide brackets on a PHC": (387, {}),
    "wide brackets and late settling": (2112, {}),
    "readings extrapolated far by a wrong rate": (76, {}),
    "a read that moves twice in a row": (625, {}),
    "a jump of a few brackets": (382, {}),
    "a jump that only the next interval shows": (1079, {}),
    "readings extrapolated far just after a jump": (10516, {}),
    "a jump spread over two intervals": (3059, NOISY_BUS),
    "a pending burst after a jump in a gap": (3061, NOISY_BUS),
    "two jumps with one burst between them": (1053, COUNTER_JUMPS),
    "two jumps between slow bursts": (1049, COUNTER_JUMPS),
    "two jumps that look like a new rate": (6112, JUMPS_AND_FAULTS),
    "a jump and a bad burst that look like a new rate": (6154, JUMPS_AND_FAULTS),
    "a jump in a silence that follows a noisy chord": (31460, {}),
    "a repeated value from just before a jump back": (31441, {}),
    "a repeated value from just before a jump in a silence": (31126, {}),
    "a repeated value from half a wrap before a pause ended": (73176, {}),
    "a jump that looks like a new rate at an epoch's end": (73374, {}),
    "a small jump between readings and their sample": (73677, {}),
    "a repeated value from before the counter stood still": (84153, {}),
    "a noisy line that must reach back to a jump": (84464, {}),
    "a bad burst beside a lone one": (
        3036,
        {"disturbances": "migration,stall,jump,reset,bad_burst"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "changes"), HARD_HOSTS.values(), ids=HARD_HOSTS)
def test_the_documented_guarantees_hold_on_hard_hosts(seed, changes):
    assert promises.broken(dataclasses.replace(Host.draw(seed), **changes)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_documented_guarantees_hold_on_random_hosts(seed):
    assert promises.broken(Host.draw(seed), checked=bool(seed % 2)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_time_between_two_stamps_is_within_its_bound_on_random_hosts(seed):
    verdict = differences.judge(host := Host.draw(seed))
    assert verdict.broken == 0
    assert verdict.median_share == 1 if host.servo_hz else verdict.median_share < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step", "reset"])
def test_replay_answers_do_not_depend_on_later_samples(name, tmp_path):
    trace = tracegen.generate(tracegen.SCENARIOS[name], SEED)
    queries = tracegen.ask(trace)
    cut = int(np.searchsorted(trace.done, 303.1 * tracegen.NS))

    def answers(samples):
        tracegen.write(dataclasses.replace(trace, samples=samples), queries, tmp_path / "run")
        return cli(
            "replay", tmp_path / "run.trace.csv", tmp_path / "run.queries.csv"
        ).stdout.splitlines()[1:]

    whole, short = answers(trace.samples), answers(trace.samples[:cut])
    before = int(np.searchsorted(queries.rows[:, 0], trace.samples[cut, -1, 5]))
    assert whole[:before] == short[:before]
    assert whole[before : before + 50] != short[before : before + 50]
