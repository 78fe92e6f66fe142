"""Records stamps through the phases of a scenario, and checks the installed service's answers.

`checker.py` expects exact counts of events, which needs a clock whose every move the test controls.
A real driver resets and leaps as it sees fit, so this asks only that no answer is wrong and that
enough of them have a time.
"""

import contextlib
import statistics
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import phcsyncd
from tests.support.harness import Truth, settled

#: The fewest final answers with a time that each kind of stamp must have.
LEAST_ANSWERS = 100


class Entry(NamedTuple):
    """A stamp of the clock `name`, and the answer that it got at once."""

    phase: str
    kind: str
    name: str
    to: str
    truth: Truth
    fresh: phcsyncd.Time


class Ledger:
    """Converts each stamp at once, and again when it is final.

    `readers` has a function for each clock, which returns a stamp with its true time.
    """

    def __init__(self, readers):
        self._readers = readers
        self._clocks = {name: phcsyncd.open(name, wait=120) for name in readers}
        self._entries = []
        self.phase = "start"

    def add(self, kind, name, truth, to="realtime"):
        """Record a stamp of the clock `name`, unless `truth` is None."""
        if truth:
            [fresh] = self._clocks[name].convert_many([truth.stamp], to=to)
            self._entries.append(Entry(self.phase, kind, name, to, truth, fresh))

    def add_reads(self):
        """Read each clock, and record its value as a stamp of the kind "read"."""
        for name, read in self._readers.items():
            self.add("read", name, read())

    @contextlib.contextmanager
    def taking(self, take, interval_s=0.05):
        """Call `take` again and again in a thread, until the block ends."""
        is_done = threading.Event()

        def repeat():
            while not is_done.wait(interval_s):
                with contextlib.suppress(OSError):  # the device is away
                    take()

        with ThreadPoolExecutor() as pool:
            thread = pool.submit(repeat)
            try:
                yield
            finally:
                is_done.set()
            thread.result()

    @contextlib.contextmanager
    def during(self, phase, length_s):
        """Begin a phase with the block's actions, and let it run for `length_s` after them."""
        self.phase = phase
        print(f"{time.monotonic():.1f} s: {phase}")
        yield
        time.sleep(length_s)

    def wait(self, phase, length_s):
        """Run a phase that begins with no action."""
        with self.during(phase, length_s):
            pass

    def check(self, *kinds):
        """Assert that no final answer is outside its bound, and that each of `kinds` has enough.

        Fresh answers are only reported, since a reader can't know of a jump of the counter until
        the daemon has seen it.
        """
        for name, read in self._readers.items():
            settled(self._clocks[name], read())
        finals = [(entry, self._final(entry)) for entry in self._entries]
        _report("fresh", [(entry, entry.fresh) for entry in self._entries])
        _report("final", finals)
        assert not _misses(finals), _misses(finals)
        counts = Counter(entry.kind for entry, answer in finals if answer.status.has_time)
        assert all(counts[kind] >= LEAST_ANSWERS for kind in kinds), counts

    def _final(self, entry):
        clock, truth = self._clocks[entry.name], entry.truth
        return clock.convert_many([truth.stamp], near_ns=truth.earliest_ns, to=entry.to)[0]


def _misses(answers):
    """Return the pairs of entry and answer in which the answer has a time that is wrong."""
    return [(e, a) for e, a in answers if a.status.has_time and not e.truth.admits(a)]


def _report(title, answers):
    """Print the figures for pairs of entry and answer, by phase, kind and clock."""
    rows = defaultdict(list)
    for entry, answer in answers:
        rows[entry.phase, entry.kind, entry.name].append((entry, answer))
    for key, row in [*rows.items(), (["all"], answers)]:
        bounds_ns = [answer.bound_ns for _, answer in row if answer.status.has_time]
        figures = (
            f"{len(bounds_ns)} with a time, {len(_misses(row))} outside their bound",
            f"median bound {statistics.median_low(bounds_ns or [0])} ns",
            dict(Counter(answer.status.name.lower() for _, answer in row)),
        )
        print(title, *key, *figures, sep=" | ")
