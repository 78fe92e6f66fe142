"""Finds how far the system clock can have been from ptp4l's PHC between two polls.

The distance need not be greatest at a poll. When phc2sys overshoots, the system clock moves away
from the PHC and turns back within the second. The PHC's timeline has recorded that, so the distance
is looked up there at many times between the polls.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import LONGEST_GAP_NS
from phcsyncd.utc.tracker import POLL_NS, UtcPoll

#: The interval between lookups, which is half the default interval between bursts.
SPACING_NS = POLL_NS // 32


class Lead(NamedTuple):
    """How far the PHC, less the UTC offset, is ahead of CLOCK_REALTIME, and that figure's bound."""

    lead_ns: int
    bound_ns: int

    @property
    def distance_ns(self) -> int:
        """The farthest that the two clocks can be apart."""
        return abs(self.lead_ns) + self.bound_ns


def peak_distance_ns(last: UtcPoll, poll: UtcPoll, lead_at: Callable[[int], Lead | None]) -> int:
    """Return the greatest distance between the two clocks from one poll to the next.

    `lead_at` gives the lead at a CLOCK_REALTIME, or None if the timeline has none for that time.
    """
    # A step brings on a poll at once, so nearly all of such an interval lies before the step.
    has_step = poll.step_ns != last.step_ns
    length_ns = poll.raw_ns - last.raw_ns if has_step else poll.realtime_ns - last.realtime_ns
    until_ns = last.realtime_ns + min(length_ns, LONGEST_GAP_NS)
    times_ns = [*range(last.realtime_ns - SPACING_NS, until_ns, SPACING_NS), until_ns]
    leads = [lead for lead in map(lead_at, times_ns) if lead]
    # After each lookup, the lead may go on changing as it did before it, until the next.
    peaks_ns = (
        max(b.distance_ns, abs(2 * b.lead_ns - a.lead_ns) + b.bound_ns) for a, b in pairwise(leads)
    )
    return max(peaks_ns, default=0)


def lead_rate_ppb(poll: UtcPoll, lead_at: Callable[[int], Lead | None]) -> int:
    """Return how fast the two clocks are moving against each other just after a poll."""
    now, soon = lead_at(poll.realtime_ns), lead_at(poll.realtime_ns + SPACING_NS)
    return -(-abs(soon.lead_ns - now.lead_ns) * NS_PER_S // SPACING_NS) if now and soon else 0
