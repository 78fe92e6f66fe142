"""Measures when ptp4l's Sync messages arrive, and how far apart they are. It does no I/O.

The master chooses the interval between Syncs, and ptp4l does not report it. It reports only the
arrival time of the last Sync, on the clock that it steers. Polls are a second apart, so two of them
may have any number of Syncs between them. The client therefore probes now and then: it asks again
and again within one poll, until the next Sync arrives.
"""

from collections import deque
from typing import NamedTuple

from phcsyncd.units import NS_PER_S

#: The shortest interval that ptp4l accepts from a master.
SHORTEST_INTERVAL_NS = NS_PER_S >> 10
#: The longest probe. If it sees no new Sync, fewer than three can arrive in a second.
PROBE_NS = 350_000_000
#: A probe is due when the interval has not been measured for this long.
PROBE_INTERVAL_NS = 8 * NS_PER_S
#: After this long with no answer, too little is known of when the last Sync arrived.
_LONGEST_GAP_NS = 4 * NS_PER_S
#: How many measurements are kept. A lost Sync makes one of them too long.
_MEASUREMENTS = 3


class SyncInterval(NamedTuple):
    """The limits within which the interval between Syncs lies."""

    least_ns: int
    most_ns: int


class SyncWatch:
    """Follows the arrival time of the last Sync through ptp4l's successive answers."""

    def __init__(self) -> None:
        #: How many times the arrival time has changed.
        self.count = 0
        #: By CLOCK_MONOTONIC_RAW, when ptp4l last lacked the last Sync, and when it first had it.
        self.shown_between_ns = 0, 0
        #: How long the arrival time has been seen unchanged.
        self.unchanged_ns = 0
        self._master: bytes | None = None
        self._ingress_ns: int | None = None
        self._asked_ns = self._probe_due_ns = 0
        self._intervals: deque[SyncInterval] = deque(maxlen=_MEASUREMENTS)

    @property
    def interval(self) -> SyncInterval | None:
        """The interval between Syncs, or None until a new Sync has come from the present master."""
        if not self._intervals:
            return None
        most_ns = min(each.most_ns for each in self._intervals)
        return SyncInterval(min(max(each.least_ns for each in self._intervals), most_ns), most_ns)

    @property
    def is_probe_due(self) -> bool:
        """Whether the interval needs measuring, and polls alone are too far apart for that."""
        is_old = not self._intervals or self._asked_ns >= self._probe_due_ns
        return is_old and self.unchanged_ns < PROBE_NS

    def follow(self, master: bytes | None) -> None:
        """Note where the Syncs now come from, and forget what was measured of any other source."""
        if master != self._master:
            self._master = master
            self._forget()

    def observe(self, ingress_ns: int, asked_ns: int, answered_ns: int, *, is_probe: bool) -> None:
        """Record the arrival time that ptp4l gave between two readings of CLOCK_MONOTONIC_RAW."""
        if asked_ns - self._asked_ns > _LONGEST_GAP_NS:
            self._forget()
        last_ns, last_asked_ns = self._ingress_ns, self._asked_ns
        self._ingress_ns, self._asked_ns = ingress_ns, asked_ns
        if ingress_ns == last_ns:
            self.unchanged_ns = asked_ns - self.shown_between_ns[1]
            return
        # ptp4l gives 0 after it has stepped its clock or changed its master.
        if last_ns and ingress_ns > last_ns and (is_probe or self.unchanged_ns):
            self._measure(ingress_ns - last_ns, answered_ns - last_asked_ns)
        elif last_ns and (interval := self.interval):
            # Each Sync is up to an interval old. If their ages differ by much more, the interval or
            # the steered clock may have changed.
            older_ns = asked_ns - last_asked_ns - (ingress_ns - last_ns)
            if abs(older_ns) > 2 * interval.most_ns:
                self._probe_due_ns = asked_ns
        self.count += 1
        self.shown_between_ns, self.unchanged_ns = (last_asked_ns, answered_ns), 0

    def _forget(self) -> None:
        self._ingress_ns = None
        self._intervals.clear()

    def _measure(self, apart_ns: int, unwatched_ns: int) -> None:
        """Record the interval, given two Syncs that are a whole number of intervals apart.

        An interval is longer than the time for which the earlier Sync stayed the last. Any Syncs
        between the two arrived in the `unwatched_ns` between the last two answers.
        """
        apart_ns = max(apart_ns, SHORTEST_INTERVAL_NS)
        least_ns = max(self.unchanged_ns, apart_ns - unwatched_ns, SHORTEST_INTERVAL_NS)
        most_intervals = max(apart_ns // least_ns, 1)
        self._intervals.append(SyncInterval(apart_ns // most_intervals, apart_ns))
        self._probe_due_ns = self._asked_ns + PROBE_INTERVAL_NS
