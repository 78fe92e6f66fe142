"""Counts the steps and slews of the system clock that a source may have yet to notice.

A time daemon takes it that nobody else moves its clock, and learns otherwise only from its next few
samples. Until then its bound is too small by the move. We see each move at once, against
CLOCK_MONOTONIC_RAW: a step exactly, and a slew as a departure from the source's steady rate.
"""

from collections import deque
from itertools import accumulate
from typing import NamedTuple

from phcsyncd.utc.reading import PATIENCE_UPDATES, Reading

#: The steady rate is a running mean over about this long.
RATE_MEMORY_NS = 4 * 10**9


class Poll(NamedTuple):
    """A reading, and the system's clocks just after it."""

    reading: Reading
    raw_ns: int
    realtime_ns: int
    #: CLOCK_REALTIME less CLOCK_MONOTONIC.
    step_ns: int
    #: How well `steered_ns` is known.
    error_ns: int = 0
    #: The clock that the source steers, on UTC's scale, less CLOCK_REALTIME.
    lead_ns: int = 0

    @property
    def steered_ns(self) -> int:
        """The steered clock less CLOCK_MONOTONIC_RAW, and less the system clock's steps."""
        return self.realtime_ns + self.lead_ns - self.step_ns - self.raw_ns

    @property
    def utc_ns(self) -> int:
        """UTC as the source has it, likewise. Its own slews leave this on a line."""
        return self.steered_ns + self.reading.correction_ns


class UnseenMoves:
    def __init__(self, inherited_ns: int = 0) -> None:
        #: How much faster than CLOCK_MONOTONIC_RAW the source has UTC run.
        self.rate_ppb: float | None = None
        #: The sum of the moves between each two of the latest updates. The newest is first.
        self._sums_ns = deque([0], PATIENCE_UPDATES)
        #: A source may change its rate, at an update, by as much as it doubted the old one.
        self._growths_ppb = deque([0], 2)
        self._at_updates: deque[Poll] = deque(maxlen=PATIENCE_UPDATES)
        self._inherited_ns = inherited_ns
        self._updates = self._updates_astray = 0
        self._step_ns: int | None = None
        self._last_bounded: Poll | None = None

    @property
    def unseen_ns(self) -> int:
        """The source knows of the moves up to one of those updates, and we can't tell which."""
        inherited_ns = self._inherited_ns if self._updates < PATIENCE_UPDATES else 0
        return max(map(abs, accumulate(self._sums_ns))) + inherited_ns

    def forget_rate(self) -> None:
        """Call it when another source, or another clock, is to be read."""
        self.rate_ppb = self._last_bounded = None
        self._at_updates.clear()
        self._updates_astray = 0

    def observe(self, poll: Poll) -> int:
        """Return the size of the move since the last poll."""
        step_ns = 0 if self._step_ns is None else poll.step_ns - self._step_ns
        self._step_ns, slew_ns = poll.step_ns, 0
        if poll.reading.standing.state.has_bound:
            last, self._last_bounded = self._last_bounded, poll
            is_updated = last is not None and poll.reading.update_id != last.reading.update_id
            if is_updated:
                self._updates += 1
                self._sums_ns.appendleft(0)
                self._growths_ppb.appendleft(0)
                self._at_updates.append(poll)
            self._growths_ppb[0] = max(self._growths_ppb[0], poll.reading.growth_ppb)
            if last and poll.raw_ns > last.raw_ns:
                slew_ns = self._slew_ns(last, poll, is_updated)
        self._sums_ns[0] += step_ns + slew_ns
        return max(abs(step_ns), abs(step_ns + slew_ns))

    def _slew_ns(self, last: Poll, poll: Poll, is_updated: bool) -> int:
        length_ns = poll.raw_ns - last.raw_ns
        if self.rate_ppb is None:
            self.rate_ppb = _rate_ppb(last, poll) if poll.step_ns == last.step_ns else None
            return 0

        steady_ns = round(self.rate_ppb * length_ns / 1e9)
        slew_ns = poll.utc_ns - last.utc_ns - steady_ns
        if is_updated:  # which moves the correction alone, whereas another's slew moves both
            slew_ns = min(slew_ns, poll.steered_ns - last.steered_ns - steady_ns, key=abs)
        # The source's bound already grows by as much as its rate may be out.
        doubt_ns = max(self._growths_ppb) * length_ns // 10**9 + last.error_ns + poll.error_ns
        if abs(slew_ns) <= doubt_ns:
            self.rate_ppb += slew_ns * 1e9 / max(length_ns, RATE_MEMORY_NS)
            self._updates_astray = max(self._updates_astray - 1, 0)
            return 0

        self._updates_astray += is_updated
        if self._updates_astray >= PATIENCE_UPDATES:
            # The source has lived with this rate. One interval would show mostly its jitter.
            self.rate_ppb, self._updates_astray = _rate_ppb(self._at_updates[0], poll), 0
        return slew_ns


def _rate_ppb(first: Poll, last: Poll) -> float:
    return (last.utc_ns - first.utc_ns) * 1e9 / max(last.raw_ns - first.raw_ns, 1)
