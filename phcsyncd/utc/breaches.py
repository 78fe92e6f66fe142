"""Counts breaches of the limit as they happen, by the rules of `history audit`. It does no I/O.

The audit judges whole periods, each by its worst bound. `BreachCounter` is given the same periods
while they grow. A period's bound can only rise, so once a period is a breach it stays one: all of
its length so far is counted at that poll, and no count ever has to be taken back.

A total alone is not enough for an alert. Prometheus sees an increase only between two samples, so
it misses whatever a new process counted before its first scrape. Each count is therefore also given
for the last few minutes. All times here are on CLOCK_MONOTONIC_RAW.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import LONGEST_GAP_NS, UtcPeriod

#: The window of the recent figures. Prometheus takes a series to have ended after five minutes with
#: no sample, so no usable scrape interval is longer.
RECENT_NS = 300 * NS_PER_S


class BreachCounts(NamedTuple):
    """What an audit would find since the daemon started, and in the last RECENT_NS."""

    breach_ns: int
    unwatched_ns: int
    recent_breach_ns: int
    recent_unwatched_ns: int
    #: The widest recent bound, or None if there was no bound in all that time.
    worst_bound_ns: int | None
    #: Whether the last poll is so old that the time since then is unwatched.
    is_overdue: bool


class _CountedTime:
    """The total length of some intervals, and the part of it that is recent."""

    def __init__(self) -> None:
        self.total_ns = 0
        #: No time before this is counted any more.
        self.closed_until_ns = 0
        #: The start and the end of each recent interval, oldest first.
        self._recent: deque[tuple[int, int]] = deque()

    def add(self, since_ns: int, until_ns: int) -> None:
        """Count the part of an interval that comes after everything counted so far."""
        since_ns = max(since_ns, self.closed_until_ns)
        if since_ns >= until_ns:
            return
        self.total_ns += until_ns - since_ns
        self.closed_until_ns = until_ns
        if self._recent and self._recent[-1][1] == since_ns:
            since_ns, _ = self._recent.pop()
        self._recent.append((since_ns, until_ns))
        while self._recent[0][1] <= until_ns - RECENT_NS:
            self._recent.popleft()

    def length_since_ns(self, start_ns: int) -> int:
        return sum(max(until - max(since, start_ns), 0) for since, until in self._recent)


class BreachCounter:
    """Adds up the time in breach and the unwatched time. It is not thread-safe."""

    def __init__(
        self, limit_ns: int | None, started_raw_ns: int, earlier: Iterable[UtcPeriod] = ()
    ) -> None:
        """With no limit, only time with no bound is a breach, as it would be of any limit.

        `earlier` are the last periods of the previous daemon of this boot. They count as recent,
        because nothing may have scraped them, but not in the totals, which begin at 0.
        """
        self._limit_ns, self._started_raw_ns = limit_ns, started_raw_ns
        self._breach, self._unwatched = _CountedTime(), _CountedTime()
        #: The end and the bound of each recent period that no later one equals or exceeds.
        self._peaks: deque[tuple[int, int]] = deque()
        #: The end of the last period, or 0 if there has been none.
        self._reached_ns = 0
        for period in earlier:
            self.add(period)
        self._breach.total_ns = self._unwatched.total_ns = 0

    def set_limit(self, limit_ns: int | None) -> None:
        """Judge the time from the last poll onwards by another limit."""
        if limit_ns != self._limit_ns:
            self._limit_ns, self._breach.closed_until_ns = limit_ns, self._reached_ns

    def add(self, period: UtcPeriod) -> None:
        """Count a period. One that is still growing is added again at each poll."""
        since_ns, until_ns = period.raw_ns, period.raw_ns + period.length_ns
        if self._reached_ns:
            self._unwatched.add(self._reached_ns, since_ns)  # a hole in the record, if there is one
        self._reached_ns = until_ns
        if not period.is_watched:
            self._unwatched.add(since_ns, until_ns)
            return
        if not period.has_bound or (
            self._limit_ns is not None and period.bound_ns > self._limit_ns
        ):
            self._breach.add(since_ns, until_ns)
        if period.has_bound:
            while self._peaks and self._peaks[-1][1] <= period.bound_ns:
                self._peaks.pop()
            self._peaks.append((until_ns, period.bound_ns))
            while self._peaks[0][0] <= until_ns - RECENT_NS:
                self._peaks.popleft()

    def read(self, raw_ns: int) -> BreachCounts:
        """Return the counts at the present time.

        If the polls have stopped, the time since the last one is counted here. The period that ends
        such a gap will be unwatched whatever the next poll finds, and it may never come.
        """
        polled_ns = max(self._reached_ns, self._started_raw_ns)
        if is_overdue := raw_ns - polled_ns > LONGEST_GAP_NS:
            self._unwatched.add(self._reached_ns or polled_ns, raw_ns)
        start_ns = raw_ns - RECENT_NS
        return BreachCounts(
            self._breach.total_ns,
            self._unwatched.total_ns,
            self._breach.length_since_ns(start_ns),
            self._unwatched.length_since_ns(start_ns),
            next((bound_ns for until_ns, bound_ns in self._peaks if until_ns > start_ns), None),
            is_overdue,
        )
