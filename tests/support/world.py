"""A host and a counter in exact arithmetic, driving the real model, timeline and reader."""

import random
from fractions import Fraction

from phcsyncd.model.burst import Burst, Counter, Pair, Reading, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.model import Model
from phcsyncd.shm.writer import in_memory
from tests.support.harness import Truth

S = 10**9
T0 = 1_700_000_000 * S
CYCLES = Counter(156_250, 48, 48)
PHC = Counter(10**6, 63, 63, is_phc=True)


class World:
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
        #: Applied to each burst's readings, to spoil them.
        self.spoil = lambda readings: readings
        self.model, self.writer = Model(counter, self.settings), in_memory(counter)
        #: How long after its readings a burst's pairs are read.
        self.preempted_ns = 0
        self.rng = random.Random(1)
        self.events, self.segments = [], []
        self._unwatched = None

    def wait(self, ns):
        self.raw_ns += ns
        self.count += Fraction(ns * self.counter.khz, 10**6) * (1 + Fraction(self.ppm) / 10**6)
        self.monotonic_ns += ns * (1 + Fraction(self.system_ppm) / 10**6)

    def event(self):
        time_ns = int(self.monotonic_ns) + self.step_ns
        return Truth(int(self.count) & self.counter.wrap_mask, time_ns, time_ns + 1)

    def burst(self, **marks):
        if self._unwatched is None:
            self._unwatched = self.events[:]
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
        self.model.add(Burst(readings, pairs, 20, *clocks, jumped=self.has_jumped, **marks))
        update = self.model.update()
        self.segments += update.settled
        checkpoint = self.model.checkpoint() if update.settled else None
        self.writer.publish(update, checkpoint.encode() if checkpoint else b"")

    def run(self, seconds=0, bursts=0):
        """Each interval begins with a wait, has an event in its middle, and ends with a burst."""
        for _ in range(bursts or round(seconds * S / self.settings.interval_ns)):
            self.wait(self.settings.interval_ns // 2)
            self.events.append(self.event())
            self.wait(self.settings.interval_ns // 2)
            self.burst()
        return self

    def restart(self):
        """As after SIGKILL: only what was published is left."""
        checkpoint = Checkpoint.decode(self.writer.read_checkpoint() or b"")
        self.model = Model(self.counter, self.settings, self.writer.last_epoch, checkpoint)

    def ask(self, stamp):
        return self.writer.timeline.convert_at(stamp, self.event().earliest_ns)

    def ask_checked(self, stamp):
        timeline = self.writer.timeline
        return timeline.convert_checked_at(stamp, self.event().earliest_ns, self.raw_ns, 1)

    def wrong(self, unanswered=()):
        """Every event so far that does not get its true time. A refusal is wrong too.

        `unanswered` numbers the events that may be refused. Those before the first burst may be.
        """
        answers = [(number, e, self.ask(e.stamp)) for number, e in enumerate(self.events)]
        return [
            (number, event, answer)
            for number, event, answer in answers
            if not event.admits(answer)
            and (answer.status.has_time or not (number in unanswered or event in self._unwatched))
        ]
