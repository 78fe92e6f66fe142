"""Allows for a queue on the Sync path that ptp4l's path delay does not show yet. It does no I/O.

A Sync takes between nothing and twice the mean path delay to arrive. So the master's time is within
one path delay of the steered clock less its offset, provided that the delay is up to date. But
ptp4l reports a median of its last ten measurements. When a queue forms, the servo takes the late
Syncs for an offset and slows the clock at once, and the offset is gone before the median moves.

Three signs show such a queue, and the largest counts until the delay has had time to catch up:

- A recent offset. A poll sees only the last of several Syncs, so it may miss most of that.
- The latest time that the master can have, by ptp4l's figures, falls behind its steady course
  against CLOCK_MONOTONIC_RAW. It falls by the length of the queue, whatever the servo does, and
  comes back as the delay catches up.
- The delay is rising. If the queue is still growing, the delay lags by no more than it has risen.
"""

from collections import deque
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from phcsyncd.utc.reading import LastSync
from phcsyncd.utc.tracker import POLL_NS, UtcPoll

#: The steady course is measured over this many times the window in which a queue counts. A queue
#: then disturbs too few of the polls to move their median rate.
_COURSE_WINDOWS = 4


class _Point(NamedTuple):
    """What one poll showed of a new Sync."""

    raw_ns: int
    #: The latest time that the master can have had at the poll, less CLOCK_MONOTONIC_RAW.
    latest_ns: int
    offset_ns: int
    delay_ns: int


class QueueAllowance:
    """Finds how much to add to ptp4l's path delay at each poll."""

    def __init__(self) -> None:
        self._points: deque[_Point] = deque()
        self._ingress_ns = self._allowance_ns = 0

    def observe(self, poll: UtcPoll, sync: LastSync) -> int:
        """Return the allowance at a poll, which must have its `lead_ns`. A new Sync changes it."""
        if sync.ingress_ns != self._ingress_ns:
            delay_ns = poll.reading.terms.delay_ns
            latest_ns = poll.realtime_ns + poll.lead_ns - sync.offset_ns + delay_ns - poll.raw_ns
            self._points.append(_Point(poll.raw_ns, latest_ns, sync.offset_ns, delay_ns))
            # The window must reach back to a poll from before the queue.
            self._allowance_ns = self._allowance_over(sync.delay_lag_ns + 2 * POLL_NS)
            self._ingress_ns = sync.ingress_ns
        return self._allowance_ns

    def _allowance_over(self, window_ns: int) -> int:
        """Return the allowance at the newest point, for a queue that formed within the window."""
        now = self._points[-1]
        while now.raw_ns - self._points[0].raw_ns > _COURSE_WINDOWS * window_ns:
            self._points.popleft()
        rates = [
            (b.latest_ns - a.latest_ns) / max(b.raw_ns - a.raw_ns, 1)
            for a, b in pairwise(self._points)
        ]
        rate = median_high(rates or [0.0])
        recent = [point for point in self._points if now.raw_ns - point.raw_ns <= window_ns]
        expected_ns = max(p.latest_ns + round(rate * (now.raw_ns - p.raw_ns)) for p in recent)
        risen_ns = now.delay_ns - min(point.delay_ns for point in recent)
        queue_ns = max(expected_ns - now.latest_ns, 2 * risen_ns)
        # The part of a queue that is still an offset has not moved the clock yet.
        error_ns = max(queue_ns - now.offset_ns, *(abs(point.offset_ns) for point in recent))
        return error_ns - abs(now.offset_ns)
