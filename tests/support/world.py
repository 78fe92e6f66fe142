"""Simulates a host and a counter in exact arithmetic, to drive the real model and reader.

No real clock is read, so a test does not wait for simulated time, and every run is the same.
"""

import functools
import random
from fractions import Fraction

from phcsyncd.daemon.sampler.pipeline import Pipeline
from phcsyncd.model.burst import Burst, Counter, Pair, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.model import Model
from phcsyncd.shm.writer import in_memory
from tests.support.harness import Truth

S = 10**9
T0 = 1_700_000_000 * S
CYCLES = Counter(156_250, 48, 48)
PHC = Counter(10**6, 63, 63, is_phc=True)


@functools.lru_cache(64)
def _counts_per_ns(khz, ppm):
    return Fraction(khz, 10**6) * (1 + Fraction(ppm) / 10**6)


class World:
    """A simulated host whose bursts feed a `Pipeline`, which publishes to an in-memory timeline.

    A test disturbs the host by setting attributes between calls of `run`: `ppm` and `system_ppm`
    are the rate errors of the counter and the system clock against CLOCK_MONOTONIC_RAW, `step_ns`
    is CLOCK_REALTIME minus CLOCK_MONOTONIC, and `is_silent` makes bursts have no readings. `run`
    records events with their true times, and `wrong` checks the answers for them.

    Each read of the counter takes about `bracket_ns`, and latches the counter when the fraction
    `read_at` of that time has passed.
    """

    def __init__(
        self, counter=CYCLES, start=10**12, ppm=0, bracket_ns=200, read_at=0.5, settings=None
    ):
        self.counter, self.settings = counter, settings or Settings()
        self.bracket_ns, self.read_at = bracket_ns, read_at
        self.raw_ns, self.step_ns, self.tai_offset_s, self.suspended_ns = (
            1000 * S,
            T0 - 1000 * S,
            0,
            0,
        )
        self.count, self.monotonic_ns = Fraction(start), Fraction(self.raw_ns)
        self.ppm, self.system_ppm = ppm, 0
        self.is_silent = self.has_jumped = False
        #: A function that is applied to each burst's readings, with which a test can corrupt them.
        self.spoil = lambda readings: readings
        self.writer = in_memory(counter)
        self.pipeline = Pipeline(Model(counter, self.settings), self.writer)
        #: How many bursts have been quiet, so that they did not wake the model.
        self.quiet_bursts = 0
        #: The delay between a burst's counter readings and its readings of the system clocks.
        self.preempted_ns = 0
        self.rng = random.Random(1)
        self.events = []
        #: The number of the first settled segment that `segments` lists.
        self._first_segment = 0
        self._events_before_first_burst = None

    @property
    def model(self):
        """The model, once it has had every burst."""
        self.pipeline.flush()
        return self.pipeline.model

    @property
    def segments(self):
        """The segments that have settled."""
        return self.writer.segments_from(self._first_segment)

    def forget_segments(self):
        """Leave the segments so far out of `segments`."""
        self._first_segment = self.writer.count

    def wait(self, ns):
        """Advance every clock by `ns` of CLOCK_MONOTONIC_RAW."""
        self.raw_ns += ns
        self.count += ns * _counts_per_ns(self.counter.khz, self.ppm)
        self.monotonic_ns += ns * _counts_per_ns(10**6, self.system_ppm)

    def event(self):
        """Return the counter's current stamp with its true time."""
        time_ns = int(self.monotonic_ns) + self.step_ns
        return Truth(int(self.count) & self.counter.wrap_mask, time_ns, time_ns + 1)

    def burst(self, **flags):
        """Take a burst of four readings, add it to the model, and publish the result.

        `flags` are further fields of the `Burst`.
        """
        if self._events_before_first_burst is None:
            self._events_before_first_burst = self.events[:]
        readings, pairs = [], []
        for _ in range(4):
            before_ns, out_ns = self.raw_ns, round(self.bracket_ns * self.read_at)
            self.wait(out_ns + self.rng.randrange(4))
            stamp = self.event().stamp
            self.wait(self.bracket_ns - out_ns + self.rng.randrange(4))
            readings.append(Reading(before_ns, stamp, self.raw_ns))
            pairs.append(Pair(self.raw_ns + self.rng.randint(-5, 5), self.event().earliest_ns))
        if self.preempted_ns:
            self.wait(self.preempted_ns)
            pairs = [Pair(self.raw_ns, self.event().earliest_ns)]
        readings = [] if self.is_silent else self.spoil(readings)
        clocks = self.step_ns, self.tai_offset_s, self.suspended_ns
        burst = Burst(readings, pairs, 20, *clocks, jumped=self.has_jumped, **flags)
        if self.pipeline.renew(burst):
            self.quiet_bursts += 1
        else:
            self.pipeline.add(burst)

    def run(self, seconds=0, bursts=0):
        """Simulate sampling for `seconds`, or for a number of `bursts`, and return self.

        Each sampling interval has an event in its middle, and ends with a burst.
        """
        for _ in range(bursts or round(seconds * S / self.settings.interval_ns)):
            self.wait(self.settings.interval_ns // 2)
            self.events.append(self.event())
            self.wait(self.settings.interval_ns // 2)
            self.burst()
        return self

    def restart(self):
        """Replace the model with one restored from the published checkpoint, as after SIGKILL."""
        checkpoint = Checkpoint.decode(self.writer.read_checkpoint() or b"")
        model = Model(self.counter, self.settings, self.writer.last_epoch, checkpoint)
        self.pipeline = Pipeline(model, self.writer)

    def ask(self, stamp):
        """Return the unchecked answer that a reader would get for a stamp now."""
        return self.writer.timeline.convert_at(stamp, self.event().earliest_ns)

    def ask_checked(self, stamp):
        """Return the checked answer that a reader would get for a stamp now."""
        timeline = self.writer.timeline
        return timeline.convert_checked_at(stamp, self.event().earliest_ns, self.raw_ns, 1)

    def wrong(self, unanswered=()):
        """Return (index, event, answer) for each event so far whose answer misses its true time.

        An answer with no time also counts as wrong, unless the event's index is in `unanswered` or
        the event came before the first burst.
        """
        answers = [(number, e, self.ask(e.stamp)) for number, e in enumerate(self.events)]
        return [
            (number, event, answer)
            for number, event, answer in answers
            if not event.admits(answer)
            and (
                answer.status.has_time
                or not (number in unanswered or event in self._events_before_first_burst)
            )
        ]
