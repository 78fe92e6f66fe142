"""The counter of breaches, against the audit of the same periods."""

import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.answers import NO_BOUND
from phcsyncd.reports.audit import audit
from phcsyncd.utc.breaches import BreachCounter
from phcsyncd.utc.reading import NO_SOURCE, UtcReading, UtcTerms, no_bound
from phcsyncd.utc.tracker import UtcPoll, UtcTracker
from tests.support.utc_histories import record, utc_of
from tests.support.utc_scenarios import GOOD, HOLDOVER, LOCAL, T0, UNKNOWN, US, S, UtcHistoryBuilder

LIMIT_NS = 100 * US
READINGS = st.one_of(
    st.builds(
        lambda status, bound_ns: UtcReading(status, terms=UtcTerms(delay_ns=bound_ns)),
        st.sampled_from([GOOD, GOOD, HOLDOVER]),
        st.sampled_from([20 * US, 60 * US, LIMIT_NS, LIMIT_NS + 1, 900 * US]),
    ),
    st.sampled_from([UtcReading(LOCAL), UtcReading(UNKNOWN), no_bound(NO_SOURCE, "")]),
)
#: A reading, how many polls give it, and the time before each of them.
RUNS = st.tuples(READINGS, st.integers(1, 8), st.sampled_from([S, S, S, 3 * S, 10 * S, 11 * S]))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(RUNS, min_size=3, max_size=8), st.sampled_from([LIMIT_NS, None]))
def test_the_totals_never_fall_and_end_as_the_audit_does(runs, limit_ns):
    raw_ns, tracker, periods, totals = 1000 * S, UtcTracker("boot"), {}, []
    counter = BreachCounter(limit_ns, raw_ns + runs[0][2])
    for reading, count, interval_ns in runs:
        for _ in range(count):
            raw_ns += interval_ns
            totals.append(counter.read(raw_ns)[:2])  # a scrape just before the poll
            if period := tracker.observe(UtcPoll(reading, raw_ns, T0 + raw_ns, 0)).growing:
                counter.add(period)
                periods[period.raw_ns] = period
    counts = counter.read(raw_ns)
    for column in zip(*totals, counts[:2], strict=True):
        assert list(column) == sorted(column)
    with tempfile.TemporaryDirectory() as folder:
        history = utc_of(record(folder, periods.values()), print)
        whole, recent = (
            audit(history, limit_ns or NO_BOUND, since_ns, None, True)
            for since_ns in (None, max(T0 + raw_ns - 300 * S, T0 + min(periods)))
        )
    assert (counts.breach_ns, counts.unwatched_ns) == (whole.breach_ns, whole.unwatched_ns)
    assert counts.recent_breach_ns == recent.breach_ns
    assert counts.recent_unwatched_ns == recent.unwatched_ns
    assert counts.worst_bound_ns == (recent.worst and recent.worst.bound_ns)


def growing(seconds, bound_ns):
    return UtcHistoryBuilder().add(seconds * S, bound_ns=bound_ns).periods[0]


def test_a_new_limit_applies_only_from_the_last_poll():
    counter = BreachCounter(LIMIT_NS, 1000 * S)
    counter.add(growing(4, 60 * US))
    counter.set_limit(50 * US)
    counter.add(growing(7, 60 * US))
    assert counter.read(1007 * S).breach_ns == 3 * S
    counter.set_limit(None)
    counter.add(growing(10, 60 * US))
    assert counter.read(1010 * S).breach_ns == 3 * S


def test_a_reload_with_the_same_limit_does_not_split_a_period():
    counter = BreachCounter(LIMIT_NS, 1000 * S)
    counter.add(growing(4, 60 * US))
    counter.set_limit(LIMIT_NS)
    counter.add(growing(5, 110 * US))
    assert counter.read(1005 * S).breach_ns == 5 * S


def test_an_earlier_daemons_breach_is_recent_but_not_in_the_total():
    history = UtcHistoryBuilder().run(40, bound_ns=900 * US).run(10)
    counter = BreachCounter(LIMIT_NS, 1053 * S, history.periods)
    counter.add(history.skip(3 * S).add(S).periods[-1])
    assert counter.read(1054 * S) == (0, 3 * S, 40 * S, 3 * S, 900 * US, False)


def test_a_first_poll_that_never_ends_is_unwatched():
    counter = BreachCounter(None, 1000 * S)
    assert counter.read(1010 * S) == (0, 0, 0, 0, None, False)
    assert counter.read(1400 * S) == (0, 400 * S, 0, 300 * S, None, True)
