"""One open PTP device, read once a round for all the clocks that need it."""

from collections.abc import Callable
from typing import NamedTuple

from phcsyncd.linux.ptp import PtpDevice
from phcsyncd.linux.system import raw_ns
from phcsyncd.model.burst import NS_PER_S, Reading
from phcsyncd.sources.base import Busy, NoReading, Unusable, explain
from phcsyncd.sources.budget import Budget, Pace
from phcsyncd.sources.ladder import Ladder, check_present


class _Batch(NamedTuple):
    started_raw_ns: int
    readings: list[Reading]
    failure: NoReading | None = None


class SharedPhc:
    def __init__(
        self, path: str, pace: Pace, budget: Budget, round_raw_ns: Callable[[], int]
    ) -> None:
        """`round_raw_ns` tells when this round began."""
        try:
            self.device = device = PtpDevice(path)
        except OSError as error:
            raise explain(error, path) from None
        self._pace, self._round_raw_ns = pace, round_raw_ns
        self.time, self.cycles = (Ladder(device, budget, pace, cycles) for cycles in (False, True))
        self._batches = {ladder: _Batch(-1, []) for ladder in (self.time, self.cycles)}
        self._next_tick_raw_ns = 0
        #: Why it was closed.
        self.loss: Unusable | None = None

    def read(self, ladder: Ladder, since_raw_ns: int = 0) -> list[Reading]:
        """Return this round's readings, or new ones if those began before `since_raw_ns`."""
        if self.loss:
            raise self.loss.with_traceback(None)
        round_raw_ns = self._round_raw_ns()
        for batch in self._batches.values():
            if isinstance(batch.failure, Busy) and batch.started_raw_ns >= round_raw_ns:
                raise batch.failure.with_traceback(None)
        batch = self._batches[ladder]
        if batch.started_raw_ns < max(round_raw_ns, since_raw_ns):
            batch = self._batches[ladder] = self._take(ladder)
        if batch.failure:
            raise batch.failure.with_traceback(None)
        return batch.readings

    def check(self) -> None:
        """Close it if the device has gone, or is no PTP clock."""
        try:
            if not self.loss:
                check_present(self.device)
        except Unusable as error:
            self.close(error)

    def close(self, why: Unusable) -> None:
        if not self.loss:
            self.loss = why
            self.device.close()

    def _take(self, ladder: Ladder) -> _Batch:
        now_ns, count = raw_ns(), self._pace.reads_per_burst
        if ladder is self.time and now_ns >= self._next_tick_raw_ns:
            count, self._next_tick_raw_ns = self._pace.tick_reads, now_ns + NS_PER_S
        try:
            return _Batch(now_ns, ladder.read(count))
        except NoReading as failure:
            return _Batch(now_ns, [], failure)
        except Unusable as error:
            self.close(error)
            raise
