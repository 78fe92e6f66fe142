"""The bound from systemd-timesyncd's exchanges, on a simulated host whose true time is known.

The host follows the rules of timesyncd's timesyncd-manager.c and of the kernel's ntp.c.
"""

import math
import random
from statistics import median

import pytest

from phcsyncd.system import Timex
from phcsyncd.utc.reading import SyncState
from phcsyncd.utc.timesyncd import Clocks, Estimator, parse
from phcsyncd.utc.tracker import UtcPoll, UtcTracker
from tests.support.utc_clients import SECOND, assert_consistent, assert_no_bound

MS = 10**6
EPOCH_NS = 1_800_000_000 * SECOND
#: The least one-way delay, the mean of the queues that add to it, and the server's stated error.
LAN, INTERNET = (100_000, 50_000, 50_000), (8 * MS, 3 * MS, 2 * MS)


class Host:
    """An oscillator, the kernel's PLL and timesyncd. All its times are counted from the boot."""

    def __init__(self, seed, path, error_ppm, offset_ns=0, longest_s=2048):
        self.rng, self.path, self.error_ppm = random.Random(seed), path, error_ppm
        self.longest_s, self.is_answering, self.server_error_ns = longest_s, True, 0
        self.raw_ns = self.monotonic_ns = self.utc_ns = 10 * SECOND
        self.step_ns, self._suspended_ns = offset_ns, 0
        self._frequency = self._pending_ns = self._slew = self._adjusted_ns = self._jitter_ns = 0
        self._is_synchronised = self._is_nano = self._is_resync = False
        self._poll_s = self._slew_poll_s = 32
        self._due_ns = self.raw_ns + round(self.rng.uniform(2, 3) * SECOND)
        self._samples, self.exchanges = [(0, 0)] * 8, 0
        self._message = (0, 0, 0, 0, 0, 0, 0, bytes(4), 0, 0, 0, 0, False, 0, 0)

    @property
    def error_ns(self):
        return self.monotonic_ns + self.step_ns - self.utc_ns

    def run(self, length_ns):
        until_ns = self.raw_ns + length_ns
        while self._due_ns < until_ns:
            self._pass(self._due_ns - self.raw_ns)
            self._exchange()
        self._pass(until_ns - self.raw_ns)

    def step(self, by_ns):
        """Step the clock as another program would, at which timesyncd asks its server."""
        self.step_ns += by_ns
        self._pending_ns, self._slew, self._is_synchronised = 0, 0, False
        self._is_resync, self._due_ns = True, self.raw_ns + 50_000

    def suspend(self, length_ns):
        self.utc_ns += length_ns
        self._suspended_ns += length_ns
        self.step(length_ns)

    def _pass(self, length_ns):
        while length_ns > 0:
            part_ns = min(length_ns, SECOND - self.raw_ns % SECOND)
            # The temperature swings the oscillator by 10 ppm in an hour.
            error_ppm = self.error_ppm + 5 * math.sin(self.raw_ns / (1100 * SECOND))
            self.raw_ns, length_ns = self.raw_ns + part_ns, length_ns - part_ns
            self.utc_ns += round(part_ns / (1 + error_ppm / 1e6))
            self.monotonic_ns += round(part_ns * (1 + self._frequency + self._slew))
            if self.raw_ns % SECOND == 0:
                self._slew = self._pending_ns * 4 / self._slew_poll_s / SECOND
                self._pending_ns -= self._slew * SECOND

    def _exchange(self):
        if not self.is_answering:
            self._due_ns = self.raw_ns + 30 * SECOND
            return
        least_ns, queue_ns, stated_ns = self.path
        origin_ns = self.monotonic_ns + self.step_ns
        self._pass(least_ns // 10 + round(self.rng.expovariate(1 / queue_ns)))
        server_ns = self.utc_ns + self.rng.randint(-stated_ns, stated_ns) + self.server_error_ns
        self._pass(2 * least_ns + round(self.rng.expovariate(1 / queue_ns)))
        destination_ns = self.monotonic_ns + self.step_ns
        offset_ns = server_ns - (origin_ns + destination_ns) // 2
        is_spike = self._is_spike(offset_ns, destination_ns - origin_ns)
        if self._is_resync or (not is_spike and abs(offset_ns) > 200 * MS):
            self._poll_s, self._is_resync = 32, False
        elif abs(offset_ns) < 50 * MS:
            self._poll_s = min(2 * self._poll_s, self.longest_s)
        elif is_spike or abs(offset_ns) > 150 * MS:
            self._poll_s = max(self._poll_s // 2, 32)
        if not is_spike:
            self._adjust(offset_ns)
        stamps = [(EPOCH_NS + t) // 1000 for t in (origin_ns, server_ns, server_ns, destination_ns)]
        header = 0, 4, 4, 2, -23, 0, stated_ns // 1000, b"TEST"
        self._message = (*header, *stamps, is_spike, self.exchanges, int(self._jitter_ns / 1000))
        self._due_ns = self.raw_ns + self._poll_s * SECOND + self.rng.randrange(250 * MS)

    def _is_spike(self, offset_ns, delay_ns):
        self.exchanges += 1
        if self.exchanges == 1:
            return False
        previous_ns, jitter_ns = self._samples[-1][0], self._jitter_ns
        self._samples = [*self._samples[1:], (offset_ns, delay_ns)]
        best_ns, least_ns = min((s for s in self._samples if s[1]), key=lambda s: s[1])
        self._jitter_ns = math.sqrt(sum((s[0] - best_ns) ** 2 for s in self._samples) / 7)
        if self._is_resync or abs(offset_ns) > delay_ns or self.exchanges < 4:
            return False
        return abs(offset_ns) > least_ns or abs(offset_ns - previous_ns) > 3 * jitter_ns

    def _adjust(self, offset_ns):
        if abs(offset_ns) >= 400 * MS:
            self.step_ns += offset_ns
            self._pending_ns = self._slew = 0
        else:
            passed_s = (self.raw_ns - self._adjusted_ns) / SECOND if self._is_nano else 0
            change = offset_ns * min(passed_s, self._poll_s / 2) / self._poll_s**2
            change += offset_ns / (4 * passed_s) if passed_s > 2048 else 0
            self._frequency = max(-5e-4, min(self._frequency + change / SECOND, 5e-4))
            self._pending_ns, self._slew_poll_s = offset_ns, self._poll_s
        self._adjusted_ns, self._is_synchronised, self._is_nano = self.raw_ns, True, True

    def ask(self, estimator):
        properties = {
            "NTPMessage": ("(uuuuittayttttbtt)", self._message),
            "ServerAddress": ("(iay)", (2, bytes([192, 0, 2, 7]))),
            "PollIntervalUSec": ("t", self._poll_s * 10**6),
            "PollIntervalMinUSec": ("t", 32 * 10**6),
        }
        now = Clocks(
            self.raw_ns, self.monotonic_ns, self.step_ns + EPOCH_NS, 30, self._suspended_ns
        )
        timex = Timex(self._frequency * 1e9, 0, self._is_synchronised, 0, 0, self._is_nano)
        return estimator.observe(parse(properties), now, now, timex), now


class Watcher:
    """Polls a host once a second as the daemon does, and checks every bound against the truth."""

    def __init__(self, host):
        self.host, self._estimator, self._tracker = host, Estimator(), UtcTracker("boot")

    def watch(self, seconds):
        """Return the bounds at that many polls. `reading` is then the last."""
        bounds_ns = []
        for _ in range(seconds):
            self.host.run(SECOND)
            self.reading, now = self.host.ask(self._estimator)
            assert_consistent(self.reading)
            poll = UtcPoll(self.reading, now.raw_ns, now.realtime_ns, now.step_ns, now.error_ns)
            present = self._tracker.observe(poll).present
            if present.sync_status.state.has_bound:
                # The terms must hold by themselves, with no help from the tracker's.
                assert abs(self.host.error_ns) <= sum(self.reading.terms), self.reading
                bounds_ns.append(present.bound_ns)
        return bounds_ns


@pytest.mark.parametrize("path", [LAN, INTERNET], ids=["LAN", "internet"])
@pytest.mark.parametrize(
    ("error_ppm", "offset_ns"), [(20, 0), (-120, 390 * MS), (450, -3 * SECOND), (-40, 10**15)]
)
def test_the_bound_holds_from_the_boot(path, error_ppm, offset_ns):
    bounds_ns = Watcher(Host(error_ppm, path, error_ppm, offset_ns)).watch(4500)
    assert len(bounds_ns) > 4490


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_holds_through_steps_outages_and_restarts(seed):
    rng = random.Random(seed)
    host = Host(seed, rng.choice([LAN, INTERNET]), rng.uniform(-300, 300), longest_s=256)
    watcher, bounds_ns = Watcher(host), []
    for _ in range(30):
        host.run(rng.randrange(SECOND))
        if rng.random() < 0.4:
            host.step(rng.choice([-1, 1]) * round(10 ** rng.uniform(5, 10)))
        if rng.random() < 0.3:
            host.run(rng.randrange(300 * SECOND))
            watcher = Watcher(host)
        host.is_answering = rng.random() < 0.7
        bounds_ns += watcher.watch(rng.choice([1, 3, 40, 200]))
    assert len(bounds_ns) > 300


@pytest.mark.parametrize(
    ("path", "first_ns", "later_ns"), [(LAN, 100 * MS, 40 * MS), (INTERNET, 300 * MS, 80 * MS)]
)
def test_an_exchange_from_half_an_hour_before_the_start_gives_a_bound(path, first_ns, later_ns):
    host = Host(1, path, error_ppm=35)
    while host.exchanges < 30:
        host.run(SECOND)
    host.run(1800 * SECOND)
    watcher = Watcher(host)
    [bound_ns] = watcher.watch(1)
    assert bound_ns < first_ns and median(watcher.watch(7000)[2500:]) < later_ns


def test_frequent_exchanges_give_a_few_milliseconds_even_soon_after_a_step():
    watcher = Watcher(host := Host(1, LAN, error_ppm=35, longest_s=64))
    watcher.watch(2000)
    worst_ns = max(watcher.watch(500))
    host.step(5 * SECOND)
    assert max(worst_ns, *watcher.watch(100)[12:]) < 3 * MS


def test_a_lost_server_gives_holdover_until_it_answers_again():
    watcher = Watcher(host := Host(1, LAN, error_ppm=35, longest_s=64))
    watcher.watch(300)
    host.is_answering = False
    assert len(watcher.watch(8 * 64 + 2)) == 8 * 64 + 2
    assert watcher.reading.sync_status.state == SyncState.HOLDOVER
    host.is_answering = True
    watcher.watch(32)
    assert watcher.reading.sync_status.state == SyncState.SYNCHRONISED


def test_a_step_before_the_start_that_no_exchange_followed_gives_no_bound():
    host = Host(1, LAN, error_ppm=35)
    host.run(500 * SECOND)
    host.is_answering = False
    host.step(20 * MS)
    watcher = Watcher(host)
    assert watcher.watch(60) == []
    assert_no_bound(watcher.reading, "may have been stepped")


def test_a_server_that_was_wrong_is_forgotten_once_another_contradicts_it():
    host, estimator = Host(1, LAN, error_ppm=35, longest_s=64), Estimator()
    for host.server_error_ns, seconds in ((300 * MS, 500), (0, 64)):
        for _ in range(seconds):
            host.run(SECOND)
            host.ask(estimator)
    for _ in range(2000):
        host.run(SECOND)
        assert abs(host.error_ns) <= (bound_ns := sum(host.ask(estimator)[0].terms))
    assert bound_ns < 5 * MS


def test_a_suspension_ends_the_bound():
    host, estimator = Host(1, LAN, error_ppm=35), Estimator()
    for _ in range(10):
        host.run(SECOND)
        reading, _ = host.ask(estimator)
    assert reading.sync_status.state.has_bound
    host.suspend(60 * SECOND)
    assert_no_bound(host.ask(estimator)[0], "may have been stepped")
