"""Remembers how hard a clock has lately been steered, as the next change is likely to be alike.

It expects the largest of three:

    recent    Any change in the last few seconds.
    habit     The third largest in the last minute. One slew is two changes, and says little.
    undoing   How far the rate is from where it was before that minute's changes. A slew will end.
"""

from collections import deque
from dataclasses import dataclass

from phcsyncd.model.burst import NS_PER_S, Settings
from phcsyncd.model.filter import Estimate

RECENT_NS, MEMORY_NS = 8 * NS_PER_S, 64 * NS_PER_S
HABIT_CHANGES = 3
#: The next change may be this many times one that is remembered.
HEADROOM = 1.5
#: One change shows in this many chords, as it may come anywhere in an interval.
CHORDS_PER_CHANGE = 3
#: Changes this close are kept as one, so that a fast servo leaves no long list.
LEAST_APART_NS = NS_PER_S // 2


@dataclass(slots=True)
class _Change:
    raw_ns: int
    size_ppb: float
    before: Estimate


class Steering:
    def __init__(self, settings: Settings) -> None:
        #: The configured allowance covers changes this small in both stages at once.
        self._least_ppb = settings.allowance_ppb / HEADROOM / 2
        self._apart_ns = max(CHORDS_PER_CHANGE * settings.interval_ns, LEAST_APART_NS)
        self._estimates: deque[Estimate] = deque(maxlen=CHORDS_PER_CHANGE)
        self._changes: deque[_Change] = deque()
        #: How large a change to allow for.
        self.expected_ppb = 0.0

    def learn(self, new: Estimate) -> None:
        changes, estimates = self._changes, self._estimates
        if new.slope_in_ppb is None:  # an epoch's first
            return
        estimates.append(new)
        size_ppb = _change_ppb(estimates[0], new)
        if size_ppb > self._least_ppb:
            if changes and new.raw_ns - changes[-1].raw_ns < self._apart_ns:
                changes[-1].size_ppb = max(changes[-1].size_ppb, size_ppb)
            else:
                changes.append(_Change(new.raw_ns, size_ppb, estimates[0]))
        if changes:
            self._recall(new)

    def _recall(self, new: Estimate) -> None:
        changes = self._changes
        while changes and new.raw_ns - changes[0].raw_ns > MEMORY_NS:
            changes.popleft()
        sizes_ppb = sorted((change.size_ppb for change in changes), reverse=True)
        recent_ppb = [c.size_ppb for c in changes if new.raw_ns - c.raw_ns < RECENT_NS]
        habit_ppb = sizes_ppb[HABIT_CHANGES - 1 : HABIT_CHANGES]
        undoing_ppb = _change_ppb(changes[0].before, new) if changes else 0.0
        self.expected_ppb = HEADROOM * max(*recent_ppb, *habit_ppb, undoing_ppb, 0.0)


def _change_ppb(old: Estimate, new: Estimate) -> float:
    """Between two chords, less what jitter can explain."""
    assert old.slope_in_ppb is not None and new.slope_in_ppb is not None
    jitter_ppb = old.slope_in_jitter_ppb + new.slope_in_jitter_ppb
    return abs(new.slope_in_ppb - old.slope_in_ppb) - jitter_ppb
