"""The models of CLOCK_MONOTONIC and CLOCK_REALTIME, whose mappings need no estimate.

CLOCK_MONOTONIC is slewed together with CLOCK_REALTIME, so the two differ by an offset that only a
step changes, and that every burst reads exactly. CLOCK_REALTIME maps to itself. Both models produce
an ordinary `Update`, so the usual timelines, histories and readers serve them.

CLOCK_MONOTONIC_RAW does need an estimate, because the system clock is slewed against it. It is a
counter like any other, which an ordinary `Model` follows.
"""

from phcsyncd.model.burst import Burst, Counter, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.epoch import REACH_MARGIN_NS
from phcsyncd.model.model import MAX_GAP_NS, Model
from phcsyncd.model.segment import (
    MAX_SPAN,
    NO_SYSTEM_LINE,
    RATE_BITS,
    LiveLine,
    NewestBurst,
    Segment,
    SystemLine,
    Update,
)
from phcsyncd.status import Status

#: Each of the system's clocks, as a counter of nanoseconds.
NANOSECONDS = Counter(khz=10**6, stamp_bits=64, wrap_bits=64)
#: CLOCK_BOOTTIME must gain this much on CLOCK_MONOTONIC to show a suspend, and not noise.
_LEAST_SUSPEND_NS = 1_000_000
#: RAW's bursts are far apart, so its bounds are microseconds wide. Merging may add this much to
#: them, which saves most of its segments.
_RAW_TOLERANCE_NS = 300


def raw_model(settings: Settings, last_epoch: int, checkpoint: Checkpoint | None) -> Model:
    """Return a model of CLOCK_MONOTONIC_RAW. Give it the results of `raw_burst`."""
    return Model(
        NANOSECONDS, settings, last_epoch, checkpoint, least_tolerance_ns=_RAW_TOLERANCE_NS
    )


def raw_burst(burst: Burst) -> Burst:
    """Return a burst with readings of CLOCK_MONOTONIC_RAW, each of which is its own bracket."""
    return burst._replace(readings=[Reading(ns, ns, ns) for ns, _ in burst.pairs])


def realtime_update(burst: Burst, system: SystemLine, settings: Settings) -> Update:
    """Return CLOCK_REALTIME's update, which has only a live line. See `RealtimeWriter`.

    The line tells readers which stamps are in the future, and lets their check find a step that the
    bound to UTC does not include yet. No slew can make the answer itself wrong.
    """
    now_ns = _realtime_ns(burst)
    start = _line(burst, now_ns, epoch=1)._replace(time_ns=now_ns, tai_offset_s=0)
    return _update([], [], start, burst, system._replace(growth=0), settings)


class MonotonicModel:
    """Maps CLOCK_MONOTONIC to CLOCK_REALTIME.

    The mapping is exact, except between two bursts that have a step between them. Nothing shows on
    which side of the step a stamp of that interval lies, so it is `stepped`, with a bound that
    covers both. It gets no time if its steps are not all known.
    """

    def __init__(self, settings: Settings, last_epoch: int, last: Segment | None) -> None:
        """Continue from the `last` settled segment of this boot, or begin after `last_epoch`."""
        self._settings, self._last = settings, last
        self._epoch = last.epoch if last else last_epoch + 1
        self._newest: Burst | None = None
        #: The line from the first position that has not settled.
        self._open: Segment | None = None
        self._settled: list[Segment] = []

    def add(self, burst: Burst) -> None:
        """Extend the mapping up to a burst."""
        before, position = self._newest, _monotonic_ns(burst)
        if before and before.step_ns == burst.step_ns and not burst.has_hidden_step:
            self._newest = burst
            return
        if before is None and self._last and self._may_bridge(self._last, burst):
            self._newest, self._open = burst, _line(burst, self._last.end, self._epoch)
            self.settle()
            return
        self.settle()
        if burst.suspended_ns - (before.suspended_ns if before else 0) > _LEAST_SUSPEND_NS:
            # The clock stood still, so a difference of two stamps is no longer the time between.
            self._epoch += bool(before or self._last)
        elif before and self._open and not burst.has_hidden_step:
            stepped = self._open._replace(bound_ns=abs(burst.step_ns - before.step_ns))
            self._settled += _segments(stepped, position, Status.STEPPED)
        # The new offset settles at once, so that a successor does not bridge over the break.
        self._newest, self._open = burst, _line(burst, position, self._epoch)
        self.settle()

    def settle(self) -> None:
        """Settle every position up to and including the newest burst's."""
        if self._open and self._newest:
            end = _monotonic_ns(self._newest) + 1
            self._settled += _segments(self._open, end, Status.SETTLED)
            self._open = _line(self._newest, end, self._epoch)

    def update(self, system: SystemLine) -> Update:
        """Return the newly settled segments, the provisional ones and the live line."""
        assert self._open and self._newest
        settled, self._settled = self._settled, []
        start = _line(self._newest, _monotonic_ns(self._newest) + 1, self._epoch)
        provisional = _segments(self._open, start.first, Status.LIVE)
        return _update(settled, provisional, start, self._newest, system, self._settings)

    def _may_bridge(self, last: Segment, burst: Burst) -> bool:
        """Return whether the daemon was away only briefly, and the offset is as it left it."""
        is_same = last.status == Status.SETTLED and last.time_ns - last.first == burst.step_ns
        longest_ns = max(MAX_GAP_NS, self._settings.holdover_ns)
        return is_same and 0 <= _monotonic_ns(burst) - last.end <= longest_ns


def _realtime_ns(burst: Burst) -> int:
    """Return CLOCK_REALTIME at the instant of a burst's sample."""
    return burst.pairs[len(burst.pairs) // 2][1]


def _monotonic_ns(burst: Burst) -> int:
    return _realtime_ns(burst) - burst.step_ns


def _line(burst: Burst, first: int, epoch: int) -> Segment:
    """Return an exact line of CLOCK_MONOTONIC from a position, with a burst's offset."""
    time_ns, tags = first + burst.step_ns, (burst.synchronised, burst.tai_offset_s)
    return Segment(first, time_ns, 1 << RATE_BITS, 0, 0, epoch, Status.LIVE, *tags, drift_ppb=0)


def _segments(line: Segment, end: int, status: Status) -> list[Segment]:
    """Return the segments that cover a line up to the position `end`."""
    offset_ns = line.time_ns - line.first
    return [
        line._replace(first=at, time_ns=at + offset_ns, span=min(end - at, MAX_SPAN), status=status)
        for at in range(line.first, end, MAX_SPAN)
    ]


def _update(
    settled: list[Segment],
    provisional: list[Segment],
    start: Segment,
    burst: Burst,
    system: SystemLine,
    settings: Settings,
) -> Update:
    """Return an update whose live line begins at `start`. With no `system` line, it has none."""
    offset = start.time_ns - _realtime_ns(burst)
    newest = NewestBurst(_realtime_ns(burst), burst.raw_ns, start.first - offset)
    if system == NO_SYSTEM_LINE:
        return Update(settled, (), None, newest, settings.holdover_ns)
    reach = settings.holdover_ns + REACH_MARGIN_NS
    live = LiveLine(start, 0, min(settings.live_ns, reach), reach, system)
    return Update(settled, provisional, live, newest, settings.holdover_ns)
