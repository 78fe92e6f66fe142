"""Keeps one clock's source open, takes its readings, and knows why there are none.

Makes one burst: the counter's readings, then the system clocks.
"""

from collections.abc import Sequence

from phcsyncd.model.burst import Burst, Counter, Reading, as_pair
from phcsyncd.native import read_system
from phcsyncd.sources.base import (
    Jumped,
    MeasuresTick,
    NoClock,
    NoReading,
    Source,
    Untrusted,
    Unusable,
)
from phcsyncd.sources.registry import Opener
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S

PAIRS_PER_BURST = 4


def burst_of(
    readings: Sequence[Reading],
    jumped: bool = False,
    synchronised: bool = False,
    pairs: int = PAIRS_PER_BURST,
) -> Burst:
    """Call it as soon as the readings are taken."""
    taken, pair_ns, step_ns, tai_offset_s, suspended_ns = read_system(pairs)
    return Burst(
        readings,
        [*map(as_pair, taken)],
        pair_ns,
        step_ns,
        tai_offset_s,
        suspended_ns,
        synchronised,
        jumped,
    )


#: Waits between tries to open a source double, up to the second of these.
FIRST_RETRY_NS, LAST_RETRY_NS = NS_PER_S // 16, NS_PER_S


class Supply:
    def __init__(self, opener: Opener) -> None:
        self.opener = opener
        self._source: Source | None = None
        self._mask: int | None = None
        self._ticking: MeasuresTick | None = None
        self._retry_ns, self._retry_raw_ns = FIRST_RETRY_NS, 0
        self.is_open = False
        #: Why the source is closed, or "".
        self.fault = ""
        #: Why the last try gave nothing, though nothing has failed, or "".
        self.silence = ""
        #: Whether the fault is that the device has no such clock.
        self.has_no_clock = False
        self.losses = 0

    @property
    def is_due_to_open(self) -> bool:
        return self._source is None and raw_ns() >= self._retry_raw_ns

    @property
    def tick_ns(self) -> int:
        """The longest that the counter shows one value at its nominal rate, or 0 if unknown."""
        if self._source is None:
            return 0
        counts = self._ticking.tick_counts() if self._ticking else 1
        return -(-counts * 10**6 // self._source.counter.khz)

    def open(self) -> Counter | None:
        """Return the source's counter, if that works."""
        try:
            self._source, self.is_open = self.opener.open(), True
        except NoReading as error:
            self.silence = str(error)
        except Unusable as error:
            self.fail(error)
        return self._source.counter if self._source else None

    def confirm(self, counter: Counter) -> None:
        """The source that was opened is in use, as this counter, which may be narrower."""
        assert self._source is not None
        self._mask = counter.wrap_mask if counter != self._source.counter else None
        self._ticking = self._source if isinstance(self._source, MeasuresTick) else None
        self.fault, self.has_no_clock, self._retry_ns = "", False, FIRST_RETRY_NS

    def fail(self, error: Unusable) -> None:
        if self._source:
            self._source.close()
        self._source, self.is_open = None, False
        self.fault, self.has_no_clock = str(error), isinstance(error, NoClock)
        self._retry_raw_ns = raw_ns() + self._retry_ns
        self._retry_ns = min(2 * self._retry_ns, LAST_RETRY_NS)

    def take_burst(self, synchronised: bool) -> Burst:
        """With no readings, it has the system clocks alone."""
        readings: list[Reading] = []
        is_in_doubt = False
        try:
            if self._source:
                readings, self.silence = self._source.read(), ""
        except NoReading as error:
            self.silence, is_in_doubt = str(error), isinstance(error, Jumped)
        except Unusable as error:
            self.losses += 1
            self.fail(error)
            is_in_doubt = isinstance(error, Untrusted)
        if mask := self._mask:
            readings = [Reading(before, value & mask, after) for before, value, after in readings]
        return burst_of(readings, is_in_doubt, synchronised)
