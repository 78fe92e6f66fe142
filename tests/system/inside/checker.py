"""Checks a daemon's answers against true times, before, during and after a disturbance."""

import contextlib
import threading
from collections import Counter

from phcsyncd import Status
from tests.support.harness import FINAL, raw_ns, settled, wait_for

#: The kinds of event that a test must expect explicitly. Slews and steering are not among them.
DISCONTINUITIES = {
    "system_step",
    "leap_second",
    "phc_step",
    "counter_reset",
    "wrap",
    "device_lost",
    "suspend",
}


class AnswerChecker:
    """Keeps taking stamps of every clock in a thread, and converts each at once.

    `readers` has a function for each clock, which returns a stamp with its true time.
    """

    def __init__(self, daemon, readers):
        self.daemon, self._readers = daemon, readers
        self.clocks = {name: daemon.open(name) for name in readers}
        self.finals = []
        self._taken, self._lock = [], threading.Lock()
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._take)
        self._thread.start()

    def _take(self):
        while not self._is_done.wait(0.03):
            for name, read in self._readers.items():
                with contextlib.suppress(OSError, StopIteration):  # the device is busy or gone
                    truth = read()
                    [answer] = self.clocks[name].convert_many([truth.stamp])
                    # A bracket with a step back in it says nothing.
                    if truth.latest_ns >= truth.earliest_ns:
                        with self._lock:
                            self._taken.append((name, raw_ns(), truth, answer))

    def close(self):
        self._is_done.set()
        self._thread.join()

    def wait_until_settled(self):
        """Wait until a stamp taken now has settled, on every clock."""
        for name, read in self._readers.items():
            self.daemon.wait_state(name, "tracking")
            wait_for(lambda n=name, r=read: self._gives_time(n, r()), f"{name} to give a time")
        for name, truth in [(name, read()) for name, read in self._readers.items()]:
            assert truth.admits(settled(self.clocks[name], truth))

    def _gives_time(self, name, truth):
        return truth.admits(
            self.clocks[name].convert_many([truth.stamp], near_ns=truth.earliest_ns)[0]
        )

    def counts(self):
        """Return the daemon's counts of events, by clock and kind."""
        metrics = self.daemon.metrics().items()
        return Counter({key[1:]: n for key, n in metrics if key[0] == "discontinuities_total"})

    @contextlib.contextmanager
    def disturbance(self, touched, discontinuities=(), at_least=(), any_discontinuities=False):
        """Check every answer given around the disturbance that the `with` block causes.

        `touched` names the clocks that it affects. `discontinuities` has the exact counts that the
        daemon must report, by clock and kind; `any_discontinuities` exempts the touched clocks from
        that. Each event in `at_least` must be counted once or more.
        """
        self.wait_until_settled()
        before, begun_ns = self.counts(), raw_ns()
        yield
        self.wait_until_settled()
        ended_ns = raw_ns()
        with self._lock:
            taken, self._taken = self._taken, []
        self.wait_until_settled()
        counted = self.counts() - before
        print(dict(counted), self._check_answers(taken, touched, range(begun_ns, ended_ns)))
        assert all(counted[key] for key in at_least), counted
        found = {key: n for key, n in counted.items() if key[1] in DISCONTINUITIES}
        assert {
            k: n for k, n in found.items() if not (any_discontinuities and k[0] in touched)
        } == dict(discontinuities)

    def _check_answers(self, taken, touched, unsure_ns):
        """Check each stamp's first and present answers, and return the counts of their statuses."""
        statuses = Counter()
        for name, when_ns, truth, first in taken:
            clock = self.clocks[name]
            # A reader cannot detect a jump of the counter until the daemon has seen it.
            if name not in touched or when_ns not in unsure_ns:
                assert truth.admits(first) or first.status == Status.AMBIGUOUS, (name, truth, first)
            [alone] = clock.convert_many([truth.stamp])
            [near] = clock.convert_many([truth.stamp], near_ns=truth.earliest_ns)
            for answer in (alone, near):
                assert truth.admits(answer) or (
                    not answer.status.has_time and (name in touched or answer is alone)
                ), (name, truth, answer)
            statuses[near.status.name] += 1
            if near.status in FINAL:
                self.finals.append((name, truth, near))
        assert statuses["SETTLED"] > 20
        return dict(statuses)
