"""`phcsyncd replay` on simulated traces whose truth is known."""

import dataclasses

import numpy as np
import pytest

from tests.harness import cli
from tests.traces import targets, tracegen

SEED = 20
QUICK = ("steered",)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in tracegen.SCENARIOS
    ],
)
def test_the_targets_are_met(name):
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
def test_hardware_with_other_latencies(name, scale):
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
@pytest.mark.parametrize("name", ["step", "reset"])
def test_replay_cannot_see_ahead(name, tmp_path):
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
