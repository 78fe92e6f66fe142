"""Replays recorded bursts, to answer queries as a running daemon would have.

The bursts go through the daemon's own pipeline and reader, in memory and on the
trace's own time. `phcsyncd replay` and the accuracy benchmarks are built on this.
"""

import struct
from collections.abc import Iterator

from phcsyncd.daemon.sampler.pipeline import Pipeline
from phcsyncd.errors import Error
from phcsyncd.model.burst import Burst, Counter, Pair, Settings
from phcsyncd.model.model import Model
from phcsyncd.native import Time
from phcsyncd.shm.writer import in_memory


class TracePlayer:
    """Plays a trace's bursts into a model, as far as each query's time.

    Each answer uses only the bursts that had ended when it was asked for. Queries must come in
    order of time.
    """

    def __init__(self, counter: Counter, settings: Settings, bursts: Iterator[Burst]) -> None:
        self.model = Model(counter, settings)
        self.writer = in_memory(counter)
        self._pipeline = Pipeline(self.model, self.writer)
        self._bursts = bursts
        self._next_burst = next(bursts, None)
        self._asked_ns = 0
        self._realtime_offset_ns = 0

    def ask(self, asked_raw_ns: int, stamp: int) -> Time:
        """Return the unchecked answer for a stamp at the CLOCK_MONOTONIC_RAW time `asked_raw_ns`.

        The query's CLOCK_REALTIME is estimated from the offset between the two system clocks in the
        latest burst.
        """
        self._play_until(asked_raw_ns)
        return self.writer.timeline.convert_at(stamp, asked_raw_ns + self._realtime_offset_ns)

    def ask_checked(self, asked: Pair, pair_ns: int, stamp: int) -> Time:
        """Return the checked answer for a stamp, given the system clocks that the reader saw.

        The two readings in `asked` are simultaneous to within `pair_ns`.
        """
        self._play_until(asked.raw_ns)
        timeline = self.writer.timeline
        return timeline.convert_checked_at(stamp, asked.realtime_ns, asked.raw_ns, pair_ns)

    def _play_until(self, asked_raw_ns: int) -> None:
        """Process every burst and model deadline up to a time. Raises Error if time goes back."""
        if asked_raw_ns < self._asked_ns:
            raise Error(f"the query at {asked_raw_ns} is out of order; sort them by asked_raw_ns")
        self._asked_ns = asked_raw_ns
        try:
            while (burst := self._next_burst) and burst.pairs[-1][0] <= asked_raw_ns:
                self._play(burst)
                self._next_burst = next(self._bursts, None)
            self._run_timer(asked_raw_ns)
        except struct.error:  # A time or a rate does not fit its field in a segment.
            raise Error(
                "the trace's clocks jump by an impossible amount; if the file was cut short, "
                "remove its last line"
            ) from None

    def _play(self, burst: Burst) -> None:
        """Publish what a burst shows. Raises Error if the counter's nominal rate is wrong."""
        raw_ns, realtime_ns = burst.pairs[-1]
        self._run_timer(raw_ns)
        self._realtime_offset_ns = realtime_ns - raw_ns
        if not self._pipeline.renew(burst):
            self._pipeline.add(burst)
        if self.model.has_wrong_rate:
            raise Error(self.model.health.fault)

    def _run_timer(self, raw_ns: int) -> None:
        """Advance the model through each of its deadlines up to `raw_ns`, as a sampler does."""
        while self._pipeline.deadline_raw_ns <= raw_ns:
            self._pipeline.advance(self._pipeline.deadline_raw_ns)
