"""The messages between the daemon and a sampler.

The daemon gives a sampler one `SamplerJob`, as JSON in its command-line arguments. A sampler's job
never changes: the daemon replaces the process instead. The sampler sends back a `SamplerReport` for
each clock, as a line of JSON on its standard output, whenever something changes and at least once a
second. Clocks that share a model usually share a report.
"""

import json
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.model import TrackingStats
from phcsyncd.sources.budget import RateLimit
from phcsyncd.sources.kind import ClockPlan

#: A sampler reports at least this often, so the daemon can take silence for a hang.
REPORT_INTERVAL_NS = 10**9
#: The sampler's exit status if the device has none of the job's clocks. It is not restarted.
NOTHING_TO_SAMPLE = 3
#: The signals that are blocked when a sampler starts. SIGTERM stops it. It ignores the other two,
#: which are meant for the daemon but may be sent to its whole process group.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
#: The reason shown for a clock whose model has not yet accepted a burst.
AWAITING_BURSTS = "waiting for bursts that agree with each other"
#: A report names at most this many clocks, which keeps it shorter than PIPE_BUF.
NAMES_PER_REPORT = 32
_NAMES_IN_LABEL = 4


class SamplerJob(NamedTuple):
    """The clocks that one sampler serves, and their settings."""

    runtime_dir: str
    settings: Settings
    plans: tuple[ClockPlan, ...]
    #: The highest epoch number that each clock in `plans` has used, so that none is used again.
    last_epochs: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        """The names of the first few clocks, to identify the sampler in the log."""
        names = [plan.name for plan in self.plans]
        more = len(names) - _NAMES_IN_LABEL
        return ", ".join(names[:_NAMES_IN_LABEL]) + (f" and {more} more" if more > 0 else "")

    def encode(self) -> list[str]:
        """Return the job as command-line arguments.

        Each clock has its own argument, because the kernel limits the size of a single one.
        """
        parts = [(self.runtime_dir, self.settings, self.last_epochs), *self.plans]
        return list(map(json.dumps, parts))

    @classmethod
    def decode(cls, arguments: list[str]) -> "SamplerJob":
        """Rebuild a job from the arguments that `encode` made."""
        (runtime_dir, settings, last_epochs), *fields = map(json.loads, arguments)
        plans = [ClockPlan(*plan) for plan in fields]
        plans = [plan._replace(rate_limit=RateLimit(*plan.rate_limit)) for plan in plans]
        return cls(runtime_dir, Settings(*settings), tuple(plans), tuple(last_epochs))


class SamplerReport(NamedTuple):
    """The state of some clocks, as their sampler sees it. Counts start at zero in each sampler."""

    #: The clocks that are in this state.
    names: Sequence[str] = ()
    #: The kind of source that was opened successfully, or "".
    kind: str = ""
    #: Why the clock cannot be read or its readings are rejected, or "".
    reason: str = ""
    #: True if the device turned out not to have this clock.
    is_absent: bool = False
    #: Why the latest burst gave no sample, or "". If that persists, it becomes the `reason`.
    wait_reason: str = ""
    #: The counter's rate and width, once the sampler has opened it and its timeline.
    counter: Counter | None = None
    figures: TrackingStats | None = None
    #: The number of discontinuities of each kind.
    events: Mapping[str, int] | None = None
    rejected_readings: int = 0
    #: The longest time for which the counter shows one value, as in the timeline's header.
    tick_ns: int = 0

    def encode(self) -> bytes:
        """Return the report as one line of JSON."""
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "SamplerReport":
        """Parse a line that `encode` made. Raises ValueError or TypeError for any other line."""
        names, kind, reason, is_absent, wait_reason, counter, figures, *counts = json.loads(line)
        counter, figures = counter and Counter(*counter), figures and TrackingStats(*figures)
        return cls(names, kind, reason, is_absent, wait_reason, counter, figures, *counts)
