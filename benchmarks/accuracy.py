"""Measures the model's errors on the tests' simulated traces, and the cost of running it."""

import tempfile
from pathlib import Path

from benchmarks.common import head, row, timed
from phcsyncd.daemon.replay import TracePlayer
from phcsyncd.formats.trace import read_trace
from phcsyncd.history.records import RECORD_BYTES
from phcsyncd.model.burst import Settings
from tests.support.traces import recordings, targets, tracegen

SEED = 1


def cost(trace):
    """Return the µs taken to model and publish one burst, and the segments made in a day."""
    with tempfile.TemporaryDirectory() as folder:
        tracegen.write(trace, tracegen.ask(trace), Path(folder, "run"))
        counter, *_, bursts = read_trace(Path(folder, "run.trace.csv").read_text().splitlines(), "")
    bursts = list(bursts)
    replay = TracePlayer(counter, Settings(), iter(bursts))
    burst_ns = timed(lambda: replay.ask(bursts[-1].pairs[-1][0], 1), len(bursts))
    return burst_ns / 1000, replay.writer.count * 86_400 // tracegen.DURATION_S


def main():
    """Print a table for the fixed scenarios, and one for the recorded steering of time daemons."""
    head(
        "Scenario",
        "Settled RMS",
        "p99",
        "Live p99",
        "Median bound",
        "Broken promises",
        "A burst",
        "Segments a day",
        "History a day",
    )
    for name, scenario in tracegen.SCENARIOS.items():
        scorer = targets.replay(scenario, SEED)
        got, (burst_us, segments) = targets.measure(scorer), cost(scorer.trace)
        errors = (
            f"{ns:g} ns"
            for ns in (got.settled_rms, got.settled_p99, got.live_p99, got.median_bound)
        )
        costs = f"{burst_us:.0f} µs", f"{segments:,}", f"{segments * RECORD_BYTES / 1e6:.1f} MB"
        row(name, *errors, len(targets.broken(scorer)), *costs)
    print()
    head("Steering", "Unchecked outside", "Median bound", "Checked outside", "Median bound")
    for name in recordings.NAMES:
        cells = []
        for checked in (False, True):
            scorer = targets.replay(recordings.scenario(name), SEED, checked=checked)
            fresh = scorer.report()["first"]["timed"]
            cells += [
                f"{fresh['outside_bound']} of {fresh['count']:,}",
                f"{fresh['median_bound']:g} ns",
            ]
        row(name, *cells)
