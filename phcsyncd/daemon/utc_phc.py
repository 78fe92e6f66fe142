"""Extends a bound to UTC from the clock that it applies to, to the system clock at the poll.

With hardware timestamps ptp4l steers only a PHC, and ENA's error bound is its PHC's too. The
distance from that PHC to CLOCK_REALTIME comes from phcsyncd's own model of the PHC, so the program
that copies its time to the system clock need not be trusted.

ptp4l's figures are those of its last Sync message. The steered clock also shows how old that is,
and whether a queue has delayed it.
"""

from functools import partial

from phcsyncd.daemon.utc_steered import ClockAtPoll, SteeredClockFinder
from phcsyncd.reader import lookup
from phcsyncd.reader.shared import SharedStore
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.phc_distance import Lead, lead_rate_ppb, peak_distance_ns
from phcsyncd.utc.ptp_queue import QueueAllowance
from phcsyncd.utc.reading import LastSync, SteeredClock, drift_ns
from phcsyncd.utc.tracker import UtcPoll


class PhcDistance:
    """Measures the system clock against the clock that one source steers."""

    def __init__(self, runtime_dir: str, name: str | None) -> None:
        """`name` is the config's [utc] clock, which is used if the source names no device."""
        self._finder = SteeredClockFinder(runtime_dir, name)
        self._queue = QueueAllowance()
        #: The last poll at which the distance was measured.
        self._last_measured: UtcPoll | None = None
        self._has_rate = False

    def add_to(self, poll: UtcPoll, steered: SteeredClock) -> UtcPoll:
        """Return the poll with its terms complete. Raises Error if the clock can't be read."""
        clocks = self._finder.find(poll, steered)
        offset_ns = steered.utc_offset_s * NS_PER_S
        last, self._last_measured = self._last_measured, poll
        leads_at = [partial(_lead_at, clock.phc, offset_ns) for clock in clocks if clock.phc]
        if leads_at:
            leads = [Lead(c.value_ns - offset_ns - poll.realtime_ns, c.bound_ns) for c in clocks]
            peaks_ns = [peak_distance_ns(last, poll, lead_at) for lead_at in leads_at if last]
            poll = poll.with_terms(phc_ns=max(lead.distance_ns for lead in leads))._replace(
                lead_ns=leads[0].lead_ns,
                peak_phc_ns=max(peaks_ns, default=0),
                error_ns=poll.error_ns + leads[0].bound_ns,
            )
        if steered.sync:
            poll = self._since_sync(poll, steered.sync, clocks)
        # Readers count the system clock's departure from the steered clock's rate. Until two polls
        # with no step between them have given that rate, the bound must grow by it instead.
        self._has_rate |= last is not None and last.step_ns == poll.step_ns
        if leads_at and not self._has_rate:
            drift_ppb = max(lead_rate_ppb(poll, lead_at) for lead_at in leads_at)
            growth_ppb = min(poll.reading.growth_ppb + drift_ppb, NS_PER_S - 1)
            poll = poll._replace(reading=poll.reading._replace(growth_ppb=growth_ppb))
        return poll

    def _since_sync(self, poll: UtcPoll, sync: LastSync, clocks: list[ClockAtPoll]) -> UtcPoll:
        """Return the poll with the drift since the last Sync, and the allowance for a queue."""
        age_ns = max(
            poll.raw_ns - sync.present_raw_ns, *(c.value_ns - sync.ingress_ns for c in clocks)
        )
        terms = poll.reading.terms
        return poll.with_terms(
            dispersion_ns=terms.dispersion_ns + drift_ns(poll.reading.growth_ppb, age_ns),
            delay_ns=terms.delay_ns + self._queue.observe(poll, sync),
        )


def _lead_at(phc: SharedStore, offset_ns: int, time_ns: int) -> Lead | None:
    """Return how far a PHC, less the UTC offset, is ahead of a CLOCK_REALTIME, if that is known."""
    found = lookup.to_stamp(phc, time_ns)
    lead = Lead(found.stamp - offset_ns - time_ns, found.bound_ns)
    return lead if found.status.has_time else None
