"""The bound under a model of ptp4l, whose clock's true error is known.

The model has ptp4l's PI servo with its default constants for hardware stamps, and its path delay,
which is the median of ten measurements at random intervals. Its clock is the system clock.
"""

import random
import statistics
from collections import deque

import pytest

from phcsyncd.daemon.utc_phc import PhcDistance
from phcsyncd.utc import ptp4l
from phcsyncd.utc import ptp_management as sets
from phcsyncd.utc.ptp_syncs import PROBE_NS, SyncWatch
from phcsyncd.utc.reading import SyncState
from phcsyncd.utc.source import SYSTEM_CLOCK
from phcsyncd.utc.tracker import UtcPoll

S, MS, US = 10**9, 10**6, 10**3
T0 = 1_800_000_000 * S
LINK_NS, NOISE_NS = 700, 20
GRANDMASTER = bytes(range(8))


class Follower:
    """A ptp4l whose Syncs wait in a queue for `queue_ns(t)`. Times are true, and begin at 0."""

    def __init__(self, log_sync_interval, queue_ns, seed):
        self.interval_ns = round(S * 2.0**log_sync_interval)
        self._queue_ns, self._random = queue_ns, random.Random(seed)
        self.now_ns, self.error_ns = 0, 0.0
        self.ingress_ns = self.offset_ns = 0
        self.has_syncs = True
        self._ppb = self._drift_ppb = 0.0
        self._down_ns, self._delays_ns = LINK_NS, deque([LINK_NS] * 10, 10)
        self._sync_ns, self._request_ns = self._random.randrange(self.interval_ns), S

    @property
    def delay_ns(self):
        return round(statistics.median(self._delays_ns))

    @property
    def raw_ns(self):
        """CLOCK_MONOTONIC_RAW, which runs 25 ppm fast."""
        return self.now_ns + self.now_ns // 40_000

    def run_for(self, length_ns):
        until_ns = self.now_ns + length_ns
        while self.now_ns < until_ns:
            next_ns = min(self._sync_ns, self._request_ns, until_ns)
            self.error_ns -= self._ppb * (next_ns - self.now_ns) / S
            self.now_ns = next_ns
            if next_ns == self._sync_ns:
                self._sync_ns += self.interval_ns + self._random.randrange(100 * US)
                if self.has_syncs:
                    self._receive_sync()
            elif next_ns == self._request_ns:
                self._request_ns += self._random.randrange(2 * S)
                self._delays_ns.append((self._down_ns + LINK_NS - self.error_ns) / 2)

    def _receive_sync(self):
        self.ingress_ns = T0 + self.now_ns + round(self.error_ns)
        noise_ns = self._random.gauss(0, NOISE_NS)
        self._down_ns = self.error_ns + LINK_NS + self._queue_ns(self.now_ns) + noise_ns
        self.offset_ns = round(self._down_ns - self.delay_ns)
        interval_s = self.interval_ns / S
        kp = min(0.7 * interval_s**-0.3, 0.7 / interval_s)
        ki = min(0.3 * interval_s**0.4, 0.3 / interval_s)
        self._drift_ppb += ki * self.offset_ns
        self._ppb = kp * self.offset_ns + self._drift_ppb


def polls(follower, count, tmp_path):
    """Yield a reading with all its terms, once a second."""
    syncs, distance = SyncWatch(), PhcDistance(str(tmp_path), SYSTEM_CLOCK)

    def observe(is_probe):
        syncs.observe(follower.ingress_ns, follower.raw_ns, follower.raw_ns, is_probe=is_probe)

    follower.run_for(follower.interval_ns)
    for _ in range(count):
        observe(is_probe=False)
        waited_ns, seen, is_due = 0, syncs.count, syncs.is_probe_due
        while is_due and syncs.count == seen and waited_ns < PROBE_NS:
            follower.run_for(wait_ns := min(max(waited_ns, MS), PROBE_NS - waited_ns))
            waited_ns += wait_ns
            observe(is_probe=True)
        answers = ptp4l.DataSets(
            sets.ParentDataSet(6, 0x21, GRANDMASTER),
            sets.PortDataSet(bytes(10), 9, 0, 0, 0),
            sets.CurrentDataSet(1, follower.delay_ns << 16),
            sets.TimePropertiesDataSet(37, 0x3C),
            sets.TimeStatus(follower.offset_ns, follower.ingress_ns, 1, GRANDMASTER),
        )
        reading = ptp4l.interpret(answers, syncs, has_extra=False)
        if reading.steered:
            realtime_ns = T0 + follower.now_ns + round(follower.error_ns)
            poll = UtcPoll(reading, follower.raw_ns, realtime_ns, step_ns=0)
            yield distance.add_to(poll, reading.steered).reading
        follower.run_for(S + MS - waited_ns)


QUEUES = {
    "100us": lambda t: 100 * US * (t > 20.3 * S),
    "8us": lambda t: 8 * US * (t > 20.3 * S),
    "passing": lambda t: 100 * US * (20.3 * S < t < 45 * S),
    "growing": lambda t: max(t - 20 * S, 0) // 200_000,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize("log_sync_interval", [1, 0, -3, -6])
def test_a_queue_on_the_sync_path_stays_within_the_bound(log_sync_interval, queue, seed, tmp_path):
    follower = Follower(log_sync_interval, QUEUES[queue], seed)
    count = beyond_ptp4ls = 0
    for reading in polls(follower, 70, tmp_path):
        assert abs(follower.error_ns) <= sum(reading.terms), follower.now_ns
        beyond_ptp4ls += abs(follower.error_ns) > abs(follower.offset_ns) + follower.delay_ns
        count += 1
    assert count >= 65 and beyond_ptp4ls


@pytest.mark.parametrize("queue", ["100us", "passing"])
def test_the_allowance_for_a_queue_ends(queue, tmp_path):
    follower = Follower(-3, QUEUES[queue], seed=0)
    *_, last = polls(follower, 100, tmp_path)
    assert last.terms.delay_ns < QUEUES[queue](100 * S) / 2 + LINK_NS + US


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("log_sync_interval", range(-7, 5))
def test_any_sync_interval_is_measured(log_sync_interval, seed, tmp_path):
    """The servo may remove an offset in one interval, and holdover begins after eight."""
    follower = Follower(log_sync_interval, lambda _: 0, seed)
    readings = polls(follower, 40 + 12 * follower.interval_ns // S, tmp_path)
    for _ in range(20):
        reading = next(readings)
        assert reading.sync_status.state == SyncState.SYNCHRONISED
        slew_ppb = abs(follower.offset_ns) * S / follower.interval_ns
        assert 0.9 * slew_ppb <= reading.growth_ppb - 15_000 <= 3 * slew_ppb + 1
        assert reading.terms.delay_ns < LINK_NS + US

    follower.has_syncs, last_ns = False, follower.ingress_ns - T0
    held = next(each for each in readings if each.sync_status.state == SyncState.HOLDOVER)
    age_ns = follower.now_ns - last_ns
    assert 8 * follower.interval_ns < age_ns < 17 * follower.interval_ns + 3 * S
    assert held.terms.dispersion_ns >= 15 * age_ns // 10**6


@pytest.mark.parametrize(("first", "then"), [(-3, 1), (1, -3), (0, -6)])
def test_a_change_of_the_masters_interval_is_followed(first, then, tmp_path):
    follower = Follower(first, lambda _: 0, seed=0)
    for count, reading in enumerate(polls(follower, 50, tmp_path)):
        if count == 20:
            follower.interval_ns = round(S * 2.0**then)
        elif count > 30:
            assert reading.sync_status.state == SyncState.SYNCHRONISED
            slew_ppb = abs(follower.offset_ns) * S / follower.interval_ns
            assert reading.growth_ppb - 15_000 >= 0.9 * slew_ppb
    assert count > 40


def test_nothing_is_known_of_a_sync_that_arrived_while_ptp4l_was_not_asked():
    syncs = SyncWatch()
    for raw_ns in (S, S + MS):
        syncs.observe(T0 + raw_ns, raw_ns, raw_ns, is_probe=True)
    assert syncs.interval
    syncs.observe(T0 + 30 * S, 60 * S, 60 * S, is_probe=False)
    assert syncs.interval is None and syncs.is_probe_due
