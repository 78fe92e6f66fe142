"""The accuracy targets, in ns. The traces' read asymmetry makes about 10.2 a perfect RMS."""

import subprocess
import tempfile
from dataclasses import dataclass
from math import inf
from pathlib import Path

from tests.support.harness import COMMAND
from tests.support.traces import tracegen


@dataclass(frozen=True)
class Figures:
    """The defaults are the targets: the most that each figure may be."""

    settled_rms: float = 12
    settled_p99: float = 22
    live_rms: float = 12
    live_p99: float = 30
    median_bound: float = 800
    recovery_s: float = 0.13
    first_settled_s: float = 3


# Where live_rms is free, it would only count the few events between an upset and the next burst.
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
    "storm": Figures(330, 700, inf, 800, 2200, inf),  # 300 ns is a perfect RMS here
}

# Runs in which only the promises count: (asymmetry in ns, age at the second asking in s).
HARSH = ((345, 0.3), (-345, 1.1))


def replay(
    scenario: tracegen.Scenario,
    seed: int,
    asymmetry_ns: int | None = None,
    again_s: float = tracegen.AGAIN_S,
    checked: bool = False,
) -> tracegen.Scorer:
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
    return [f"{name} x{bad.sum()}" for name, bad in scorer.violations().items() if bad.any()]
