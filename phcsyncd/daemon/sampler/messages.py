"""What the daemon and a sampler tell each other, as JSON: a job one way, reports the other."""

import json
import signal
from collections.abc import Mapping
from typing import NamedTuple

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.model import Figures
from phcsyncd.sources.budget import Pace
from phcsyncd.sources.kind import ClockPlan

#: A sampler reports at least this often. Silence means that it hangs.
REPORT_INTERVAL_NS = 10**9
#: Its exit status when the device has none of the clocks, so that it is not worth restarting.
NOTHING_TO_SAMPLE = 3
#: It is started with these blocked. SIGTERM stops it, and the others are meant for the daemon.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
AWAITING_BURSTS = "waiting for bursts that agree with each other"
_NAMES_IN_LABEL = 4


class Job(NamedTuple):
    """One card's clocks."""

    runtime_dir: str
    settings: Settings
    plans: tuple[ClockPlan, ...]
    #: For each, the last epoch that it is known to have had, so that no number is used again.
    last_epochs: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        names = [plan.name for plan in self.plans]
        more = len(names) - _NAMES_IN_LABEL
        return ", ".join(names[:_NAMES_IN_LABEL]) + (f" and {more} more" if more > 0 else "")

    def encode(self) -> list[str]:
        """As arguments: one for each clock, as the kernel limits the size of any one."""
        parts = [(self.runtime_dir, self.settings, self.last_epochs), *self.plans]
        return list(map(json.dumps, parts))

    @classmethod
    def decode(cls, arguments: list[str]) -> "Job":
        (runtime_dir, settings, last_epochs), *fields = map(json.loads, arguments)
        plans = [ClockPlan(*plan) for plan in fields]
        plans = [plan._replace(pace=Pace(*plan.pace)) for plan in plans]
        return cls(runtime_dir, Settings(*settings), tuple(plans), tuple(last_epochs))


class Report(NamedTuple):
    """One clock, as its sampler sees it. Counts run from the sampler's start."""

    name: str
    #: The kind of source that has worked, or "".
    kind: str = ""
    #: Why it can't be read or believed, or "".
    reason: str = ""
    #: The device does not have this clock.
    is_absent: bool = False
    #: Why its last burst gave no sample, or "". It is the reason if that goes on.
    delay: str = ""
    counter: Counter | None = None
    figures: Figures | None = None
    events: Mapping[str, int] | None = None
    rejected_readings: int = 0
    #: As in its timeline's header.
    tick_ns: int = 0

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Report":
        name, kind, reason, is_absent, delay, counter, figures, *counts = json.loads(line)
        counter, figures = counter and Counter(*counter), figures and Figures(*figures)
        return cls(name, kind, reason, is_absent, delay, counter, figures, *counts)
