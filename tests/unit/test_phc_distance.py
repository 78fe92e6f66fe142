"""The bound to UTC covers a system clock that leaves ptp4l's PHC and turns back between polls."""

import pytest

from phcsyncd.utc.phc_distance import Lead, peak_distance_ns
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcReading, UtcTerms
from phcsyncd.utc.tracker import UtcPoll, UtcTracker

S, MS = 10**9, 10**6
T0 = 1_700_000_000 * S
BOUND_NS, DELAY_NS = 600, 500


def bound_between_polls(lead_ns_at, step_ns=0):
    """Return the bound between polls at T0 and a second later, for a PHC that keeps UTC.

    `lead_ns_at` gives the PHC's lead at a time since T0, or None if its timeline has no answer.
    The system clock is stepped by `step_ns` just before the second poll.
    """

    def lead_at(time_ns):
        lead_ns = lead_ns_at(time_ns - T0)
        return None if lead_ns is None else Lead(lead_ns, BOUND_NS)

    def poll_at(since_ns, step_ns=0):
        lead_ns = lead_ns_at(since_ns) - step_ns
        terms = UtcTerms(delay_ns=DELAY_NS, phc_ns=abs(lead_ns) + BOUND_NS)
        reading = UtcReading(SyncStatus("ptp4l", SyncState.SYNCHRONISED), terms=terms)
        raw_ns = 100 * S + since_ns + lead_ns_at(since_ns)
        return UtcPoll(reading, raw_ns, T0 + since_ns + step_ns, step_ns, lead_ns=lead_ns)

    tracker, last, poll = UtcTracker("boot"), poll_at(0), poll_at(S, step_ns)
    tracker.observe(poll_at(-S))
    tracker.observe(last)
    poll = poll._replace(peak_phc_ns=peak_distance_ns(last, poll, lead_at))
    return tracker.observe(poll).growing.bound_ns


@pytest.mark.parametrize("step_ns", [0, 1000, -1000])
@pytest.mark.parametrize("peak_ns", [22 * MS, -22 * MS])
@pytest.mark.parametrize("turn_ms", [10, 333, 500, 870, 990])
def test_the_bound_covers_a_peak_between_two_polls(turn_ms, peak_ns, step_ns):
    def lead_ns_at(since_ns):
        return peak_ns * max(S - abs(since_ns - turn_ms * MS), 0) // S

    assert 22 * MS + DELAY_NS <= bound_between_polls(lead_ns_at, step_ns) < 23 * MS


def test_a_steady_lead_costs_nothing():
    assert bound_between_polls(lambda _: 3 * MS) == 3 * MS + BOUND_NS + DELAY_NS


def test_times_with_no_answer_are_passed_over():
    bound_ns = bound_between_polls(lambda since_ns: None if 0 < since_ns < S else 3 * MS)
    assert bound_ns == 3 * MS + BOUND_NS + DELAY_NS
