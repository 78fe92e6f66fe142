"""Extends a bound to UTC from the clock that it applies to, to the system clock at the poll.

With hardware timestamps ptp4l steers only a PHC, and ENA's error bound is its PHC's too. The
distance from that PHC to CLOCK_REALTIME comes from phcsyncd's own model of the PHC, so the program
that copies its time to the system clock need not be trusted.

ptp4l's figures are those of its last Sync message. The steered clock also shows how old that is,
and whether a queue has delayed it.
"""

from phcsyncd.daemon.utc_steered import ClockAtPoll, SteeredClockFinder
from phcsyncd.reader import lookup
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.phc_distance import Lead, peak_distance_ns
from phcsyncd.utc.ptp_queue import QueueAllowance
from phcsyncd.utc.reading import LastSync, SteeredClock
from phcsyncd.utc.tracker import UtcPoll


class PhcDistance:
    """Measures the system clock against the clock that one source steers."""

    def __init__(self, runtime_dir: str, name: str | None) -> None:
        """`name` is the config's [utc] clock, which is used if the source names no device."""
        self._finder = SteeredClockFinder(runtime_dir, name)
        self._queue = QueueAllowance()
        #: The last poll at which the distance was measured.
        self._last_measured: UtcPoll | None = None

    def add_to(self, poll: UtcPoll, steered: SteeredClock) -> UtcPoll:
        """Return the poll with its terms complete. Raises Error if the clock can't be read."""
        clocks = self._finder.find(poll, steered)
        offset_ns = steered.utc_offset_s * NS_PER_S
        last, self._last_measured = self._last_measured, poll
        if clocks[0].phc:
            leads = [Lead(c.value_ns - offset_ns - poll.realtime_ns, c.bound_ns) for c in clocks]
            peaks_ns = [_peak_ns(clock, offset_ns, last, poll) for clock in clocks if last]
            poll = _with_terms(poll, phc_ns=max(lead.distance_ns for lead in leads))._replace(
                lead_ns=leads[0].lead_ns,
                peak_phc_ns=max(peaks_ns, default=0),
                error_ns=poll.error_ns + leads[0].bound_ns,
            )
        return self._since_sync(poll, steered.sync, clocks) if steered.sync else poll

    def _since_sync(self, poll: UtcPoll, sync: LastSync, clocks: list[ClockAtPoll]) -> UtcPoll:
        """Return the poll with the drift since the last Sync, and the allowance for a queue."""
        age_ns = max(
            poll.raw_ns - sync.present_raw_ns, *(c.value_ns - sync.ingress_ns for c in clocks)
        )
        terms = poll.reading.terms
        return _with_terms(
            poll,
            dispersion_ns=terms.dispersion_ns - (-age_ns * poll.reading.growth_ppb // NS_PER_S),
            delay_ns=terms.delay_ns + self._queue.observe(poll, sync),
        )


def _peak_ns(clock: ClockAtPoll, offset_ns: int, last: UtcPoll, poll: UtcPoll) -> int:
    """Return the greatest distance between two polls from a PHC, less the UTC offset."""

    def lead_at(time_ns: int) -> Lead | None:
        assert clock.phc
        found = lookup.to_stamp(clock.phc, time_ns)
        lead = Lead(found.stamp - offset_ns - time_ns, found.bound_ns)
        return lead if found.status.has_time else None

    return peak_distance_ns(last, poll, lead_at)


def _with_terms(poll: UtcPoll, **terms_ns: int) -> UtcPoll:
    """Return the poll with some of its reading's terms replaced."""
    terms = poll.reading.terms._replace(**terms_ns)
    return poll._replace(reading=poll.reading._replace(terms=terms))
