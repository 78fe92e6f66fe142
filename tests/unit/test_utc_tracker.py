"""The UTC tracker's bounds and periods, on a simulated host whose true error from UTC is known."""

import itertools
import random
import statistics

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.period import UNCOVERED, BoundTable
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcReading, UtcTerms
from phcsyncd.utc.tracker import UtcPoll, UtcTracker

S, MS, US = 10**9, 10**6, 10**3
CLAIM_NS = 13 * US
FOLLOWING = SyncStatus("chrony", SyncState.SYNCHRONISED, "192.0.2.7", 2)


class Host:
    """A simulated system clock and time daemon, polled by a tracker once a second.

    The time daemon claims an error of 13 µs. It updates every `interval_s`, and learns of the
    clock's true error `lag` updates late.
    """

    def __init__(self, interval_s=1, lag=4, seed=0):
        self.tracker, self.interval_s, self.lag = UtcTracker("boot"), interval_s, lag
        self.random, self.jitter_ns = random.Random(seed), 300
        self.raw_ns, self.error_ns, self.step_ns = 1000 * S, 0, 0
        self.correction_ns, self.errors_at_updates, self.seconds = 0, [], 0
        self.sync_status, self.claim_ns, self.utc_ppb = FOLLOWING, CLAIM_NS, 25_000
        self.utc_ns, self.closed = 1_800_000_000 * S, []

    def step(self, ns):
        """Step the simulated system clock."""
        self.error_ns += ns
        self.step_ns += ns

    def second(self, slew_ns=0):
        """Advance one second, poll, assert that the bounds hold, and return the poll's result."""
        self.seconds += 1
        self.raw_ns += S
        self.utc_ns += S + self.utc_ppb
        self.error_ns += slew_ns
        if self.seconds % self.interval_s == 0:
            self.errors_at_updates.append(self.error_ns)
            known_ns = ([0] * (self.lag + 1) + self.errors_at_updates[-self.lag - 1 :])[
                -self.lag - 1
            ]
            self.correction_ns = -known_ns + self.random.randint(-1, 1) * self.jitter_ns
        terms = UtcTerms(abs(self.correction_ns), self.claim_ns)
        updates = len(self.errors_at_updates)
        reading = UtcReading(self.sync_status, "", terms, 1100, self.correction_ns, updates)
        result = self.tracker.observe(
            UtcPoll(reading, self.raw_ns, self.utc_ns + self.error_ns, self.step_ns, 30)
        )
        self.closed += [result.closed] if result.closed else []
        assert result.present.bound_ns >= abs(self.error_ns)
        assert result.growing is None or result.growing.bound_ns >= abs(self.error_ns)
        return result

    def run(self, seconds, **options):
        """Advance by several seconds, and return the result of the last poll."""
        return [self.second(**options) for _ in range(seconds)][-1]


@given(
    interval_s=st.sampled_from([1, 4, 16]),
    lag=st.integers(0, 6),
    disturbances=st.lists(
        st.tuples(st.booleans(), st.integers(20 * US, 10 * S), st.booleans(), st.integers(1, 6)),
        max_size=6,
    ),
)
# The examples cover an update that cancels a slew in progress, two slews that look like a new
# rate, and successive moves in opposite directions.
@example(1, 2, [(False, 464_051, False, 5), (False, 1_452_098, False, 4)])
@example(1, 6, [(False, 46_816, False, 6), (False, 2_786_910, False, 6)])
@example(
    4, 2, [(False, 2_057_233, True, 5), (False, 2_584_342, False, 2), (False, 2_367_138, True, 4)]
)
@example(
    4,
    0,
    [
        (False, 20_000, False, 1),
        (False, 1_201_501, True, 2),
        (False, 20_000, False, 3),
        (False, 819_981, True, 2),
    ],
)
def test_the_bound_holds_through_steps_and_slews_that_the_source_sees_late(
    interval_s, lag, disturbances
):
    host = Host(interval_s, lag)
    host.run(20)
    for is_step, size_ns, is_back, seconds in disturbances:
        size_ns = -size_ns if is_back else size_ns
        host.step(size_ns * is_step)
        host.run(seconds, slew_ns=0 if is_step else size_ns // 20 + 20 * US)
        host.run(10 * interval_s * is_back + 1)
    # Slews may be mistaken for a new rate. The tracker then needs 8 updates to adopt that rate, 8
    # to return to the true rate, and 8 for the unseen term to expire.
    assert host.run((24 + lag) * interval_s).present.terms.unseen_ns == 0


@pytest.mark.parametrize("interval_s", [1, 64])
def test_a_quiet_host_keeps_the_sources_own_figure_in_periods_of_ten_seconds(interval_s):
    host = Host(interval_s)
    bounds_ns = [host.second().present.bound_ns for _ in range(1000)]
    assert statistics.median(bounds_ns) < CLAIM_NS + 400
    assert {period.length_ns for period in host.closed} == {10 * S}
    assert max(period.bound_ns for period in host.closed) < CLAIM_NS + 2 * US
    assert host.second().present.rate_ppb == pytest.approx(25_000, abs=200)


def test_a_step_counts_for_eight_updates_and_has_a_period_of_its_own():
    host = Host(lag=0)
    host.run(25)
    host.step(-5 * MS)
    unseen_ns = [host.second().present.terms.unseen_ns for _ in range(10)]
    assert unseen_ns == [5 * MS] * 8 + [0] * 2
    [stepped] = [p for p in host.closed if p.until_ns - p.since_ns < p.length_ns - MS]
    assert stepped.length_ns == S
    assert max(p.bound_ns for p in host.closed if p.raw_ns < stepped.raw_ns) < 2 * CLAIM_NS


def test_the_sources_own_slew_is_not_counted():
    host = Host(interval_s=1000)
    host.error_ns, host.correction_ns = 5 * MS, -5 * MS
    host.run(10)
    for _ in range(5):
        host.correction_ns += MS
        assert host.second(slew_ns=-MS).present.terms.unseen_ns == 0


@pytest.mark.parametrize("was_used", [True, False], ids=["used before", "new"])
@pytest.mark.parametrize("is_step", [True, False], ids=["step", "slew"])
def test_one_sources_updates_do_not_clear_a_move_that_another_has_not_seen(was_used, is_step):
    """chronyd is in holdover throughout, and for a time a source that measures the move is used."""
    tracker, held = UtcTracker("boot"), FOLLOWING._replace(state=SyncState.HOLDOVER)
    for second in range(40):
        error_ns = 50 * MS * (second >= 10)
        clocks = (1000 + second) * S, (1_800_000_000 + second) * S + error_ns, error_ns * is_step
        poll = UtcPoll(UtcReading(held, "", UtcTerms(0, CLAIM_NS), 1100), *clocks)
        if 5 * was_used <= second < 39:
            terms = UtcTerms(0, CLAIM_NS, 0, error_ns)
            reading = UtcReading(FOLLOWING._replace(source="ena"), "", terms, 1100, 0, second)
            poll = UtcPoll(reading, *clocks, lead_ns=-error_ns, passed_over=(poll,))
        present = tracker.observe(poll).present
        assert present.bound_ns >= error_ns
        assert second != 38 or present.terms.unseen_ns == 0


def test_a_lasting_change_of_rate_is_adopted():
    host = Host()
    host.run(20)
    host.utc_ppb += 40_000
    assert host.run(3).present.terms.unseen_ns >= 100 * US
    assert host.run(20).present.terms.unseen_ns == 0


@given(seed=st.integers(0, 999), jitter_ns=st.integers(0, 8 * US), by_ppb=st.integers(0, 10**6))
@settings(max_examples=30)
def test_the_rate_is_found_again_after_a_change_despite_a_jittery_source(seed, jitter_ns, by_ppb):
    host = Host(seed=seed)
    host.jitter_ns = jitter_ns
    host.run(20)
    host.utc_ppb += by_ppb
    host.run(90)
    assert statistics.median(host.second().present.terms.unseen_ns for _ in range(50)) == 0


@pytest.mark.parametrize("state", [SyncState.LOCAL, SyncState.UNKNOWN])
def test_the_intervals_on_both_sides_of_a_poll_with_no_bound_have_none(state):
    host = Host()
    host.run(5)
    host.sync_status = FOLLOWING._replace(state=state)
    host.step(3 * MS)
    assert host.run(3).present.bound_ns == NO_BOUND
    host.sync_status = FOLLOWING
    assert host.second().present.terms.unseen_ns >= 3 * MS
    host.run(20)
    assert sum(p.length_ns for p in host.closed if p.bound_ns == NO_BOUND) == 4 * S
    for earlier, later in itertools.pairwise(host.closed):
        assert (earlier.raw_ns + earlier.length_ns, earlier.until_ns) == later[1:4:2]


@pytest.mark.parametrize("when", ["before", "between"])
def test_a_restart_forgets_no_step_and_its_gap_is_unwatched(when):
    host = Host(interval_s=16)
    host.run(40)
    host.step(4 * MS * (when == "before"))
    host.tracker = UtcTracker("boot", host.second().present)
    host.step(4 * MS * (when == "between"))
    gap = host.second().growing
    assert (gap.is_watched, gap.bound_ns) == (False, NO_BOUND)
    assert host.run(200).present.terms.unseen_ns == 0


def test_the_time_that_the_daemon_was_stalled_is_unwatched():
    host = Host()
    host.run(5)
    host.raw_ns, host.utc_ns = host.raw_ns + 60 * S, host.utc_ns + 60 * (S + host.utc_ppb)
    assert not host.second().growing.is_watched
    assert host.second().growing.bound_ns < 2 * CLAIM_NS


def test_a_fluctuating_bound_adds_few_periods_to_the_history():
    host = Host()
    for second in range(8640):
        host.claim_ns = CLAIM_NS * 100 ** (second // 3 % 2)
        host.second()
    assert len(host.closed) < 1.4 * 864


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(0, 4)), max_size=12))
def test_the_table_gives_each_time_the_worst_bound_that_covers_it(spans):
    table = BoundTable()
    for span in spans:
        table.cover(*span)
    for time_ns in range(-1, 32):
        rows = [b for at, b in zip(table.since_ns, table.bound_ns, strict=True) if at <= time_ns]
        covering = [bound for since, until, bound in spans if since <= time_ns < until]
        assert [UNCOVERED, *rows][-1] == max(covering, default=UNCOVERED)
