"""Reads one clock's source, and reopens it when that fails.

A source is one way of reading a counter, such as a PTP ioctl or a mapped register. It can fail at
any time, as when a NIC is reset. `SourceHandle` catches those failures, records their cause and
retries with a growing wait, so the rest of the sampler sees only readings, or the lack of them.
"""

from phcsyncd.model.burst import Counter, Reading, as_reading
from phcsyncd.sources.base import (
    CounterSource,
    Jumped,
    MeasuresTick,
    NoClock,
    NoReading,
    Untrusted,
    Unusable,
)
from phcsyncd.sources.registry import SourceOpener
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S

#: The wait before a failed source is opened again doubles from the first value to the second.
MIN_RETRY_NS, MAX_RETRY_NS = NS_PER_S // 16, NS_PER_S


class SourceHandle:
    """One clock's source, which may be open or closed, and the cause of its latest failure."""

    def __init__(self, opener: SourceOpener) -> None:
        self.opener = opener
        self._source: CounterSource | None = None
        #: The mask for readings if the clock uses fewer bits than the source gives, or None.
        self._mask: int | None = None
        self._tick_source: MeasuresTick | None = None
        self._retry_ns, self._next_open_raw_ns = MIN_RETRY_NS, 0
        self.is_open = False
        #: Why the source failed and was closed, or "".
        self.fault = ""
        #: Why the latest attempt gave no reading although nothing has failed, or "".
        self.no_reading_reason = ""
        #: Whether the fault is that the device has no such clock.
        self.has_no_clock = False
        #: How many times the source has failed while it was being read.
        self.losses = 0

    @property
    def is_due_to_open(self) -> bool:
        """Whether the source is closed, and the wait before the next attempt is over."""
        return self._source is None and raw_ns() >= self._next_open_raw_ns

    @property
    def tick_ns(self) -> int:
        """The longest that the counter shows one value, at its nominal rate, or 0 if unknown."""
        if self._source is None:
            return 0
        counts = self._tick_source.tick_counts() if self._tick_source else 1
        return -(-counts * 10**6 // self._source.counter.khz)

    def open(self) -> Counter | None:
        """Try to open the source. Return its counter's description, or None on failure.

        After a success, the caller must call `confirm` or `fail`.
        """
        try:
            self._source, self.is_open = self.opener.open(), True
        except NoReading as error:
            self.no_reading_reason = str(error)
        except Unusable as error:
            self.fail(error)
        return self._source.counter if self._source else None

    def confirm(self, counter: Counter) -> None:
        """Put the newly opened source into use, and clear its fault.

        `counter` may be narrower than the source's own, in which case readings are masked to fit.
        """
        assert self._source is not None
        self._mask = counter.wrap_mask if counter != self._source.counter else None
        self._tick_source = self._source if isinstance(self._source, MeasuresTick) else None
        self.fault, self.has_no_clock, self._retry_ns = "", False, MIN_RETRY_NS

    def fail(self, error: Unusable) -> None:
        """Close the source, record the cause, and schedule the next attempt to open it."""
        if self._source:
            self._source.close()
        self._source, self.is_open = None, False
        self.fault, self.has_no_clock = str(error), isinstance(error, NoClock)
        self._next_open_raw_ns = raw_ns() + self._retry_ns
        self._retry_ns = min(2 * self._retry_ns, MAX_RETRY_NS)

    def read(self) -> tuple[list[Reading], bool]:
        """Return a burst's readings, if there are any, and whether the counter may have jumped."""
        readings: list[Reading] = []
        is_suspect = False
        try:
            if self._source:
                readings, self.no_reading_reason = self._source.read(), ""
        except NoReading as error:
            self.no_reading_reason, is_suspect = str(error), isinstance(error, Jumped)
        except Unusable as error:
            self.losses += 1
            self.fail(error)
            is_suspect = isinstance(error, Untrusted)
        if mask := self._mask:
            readings = [as_reading((b, value & mask, a)) for b, value, a in readings]
        return readings, is_suspect
