"""The accuracy targets of the scenarios in `tracegen`, and the functions that measure them.

The simulated reads are asymmetric, which no model can detect, so the best possible RMS error is
about 10.2 ns.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from math import inf
from pathlib import Path

from tests.support.harness import COMMAND
from tests.support.traces import tracegen


@dataclass(frozen=True)
class Figures:
    """Accuracy figures, in nanoseconds unless named otherwise.

    The defaults are the targets, each an upper limit.
    """

    settled_rms: float = 12
    settled_p99: float = 22
    live_rms: float = 12
    live_p99: float = 30
    median_bound: float = 800
    recovery_s: float = 0.13
    first_settled_s: float = 3


# A scenario has no target for `live_rms` where that figure would reflect only the few events
# between a disturbance and the next burst.
TARGETS = {
    "quiet": Figures(),
    "thermal": Figures(),
    "ntp": Figures(live_rms=13.5),
    "slew": Figures(live_rms=inf),
    "step": Figures(live_rms=inf),
    "congestion": Figures(settled_rms=14, settled_p99=40, live_rms=15, live_p99=45),
    "gap": Figures(settled_rms=40, settled_p99=160, live_rms=inf, live_p99=80),
    "wrap": Figures(),
    "steered": Figures(live_rms=inf),
    "reset": Figures(recovery_s=0.4),
    "fastslew": Figures(settled_rms=inf, live_rms=inf),
    "glitch": Figures(),
    "storm": Figures(330, 700, inf, 800, 2200, inf),  # the best possible RMS here is 300 ns
}

# Runs that must keep the guarantees but have no accuracy targets. Each is the read asymmetry in
# nanoseconds, and an event's age in seconds at its second query.
HARSH = ((345, 0.3), (-345, 1.1))


def replay(
    scenario: tracegen.Scenario,
    seed: int,
    asymmetry_ns: int | None = None,
    again_s: float = tracegen.AGAIN_S,
    checked: bool = False,
) -> tracegen.Scorer:
    """Generate a scenario's trace, run `phcsyncd replay` on it, and return the answers' scorer."""
    trace = tracegen.generate(scenario, seed, asymmetry_ns=asymmetry_ns)
    queries = tracegen.ask(trace, again_s)
    with tempfile.TemporaryDirectory() as folder:
        stem, answers = Path(folder, "run"), Path(folder, "answers.csv")
        tracegen.write(trace, queries, stem, checked)
        with answers.open("w") as out:
            files = [f"{stem}.trace.csv", f"{stem}.queries.csv"]
            subprocess.run([*COMMAND, "replay", *files], stdout=out, check=True)
        return tracegen.Scorer(trace, queries, tracegen.read_answers(answers, queries))


def measure(scorer: tracegen.Scorer) -> Figures:
    """Return the figures that a replay achieved. A figure with no data is infinite."""
    report = scorer.report()
    settled, live = report["second"].get("settled", {}), report["first"].get("timed", {})
    return Figures(
        settled_rms=settled.get("rms", inf),
        settled_p99=settled.get("p99", inf),
        live_rms=live.get("rms", inf),
        live_p99=live.get("p99", inf),
        median_bound=max(settled.get("median_bound", inf), live.get("median_bound", inf)),
        recovery_s=max((inf if s is None else s for s in report["recovery_s"]), default=0),
        first_settled_s=report["first_settled_s"] or inf,
    )


def broken(scorer: tracegen.Scorer) -> list[str]:
    """Return "NAME xCOUNT" for each guarantee that some answers broke."""
    return [f"{name} x{bad.sum()}" for name, bad in scorer.violations().items() if bad.any()]
