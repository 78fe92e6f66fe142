"""The bound to UTC by CLOCK_REALTIME, laid out for a binary search."""

from array import array
from bisect import bisect_left, bisect_right

from phcsyncd.answers import NO_BOUND
from phcsyncd.utc.period import Period

#: Marks the time that nothing has covered. It too gives no bound, but it yields to any period.
UNCOVERED = -1


class BoundTable:
    """Row i holds from `since_ns[i]` until the next row. The last is always UNCOVERED.

    A stamp's time is all that places it, so a time that the clock showed twice has the worse bound.
    """

    def __init__(self) -> None:
        self.since_ns, self.bound_ns = array("q"), array("q")

    def __len__(self) -> int:
        return len(self.since_ns)

    def add(self, period: Period) -> None:
        """A period may be added again as it grows."""
        for since_ns, until_ns in period.spans:
            self.cover(since_ns, until_ns, period.bound_ns)

    def cover(self, since_ns: int, until_ns: int, bound_ns: int = NO_BOUND) -> None:
        if since_ns >= until_ns:
            return
        times, bounds = self.since_ns, self.bound_ns
        low, high = bisect_left(times, since_ns), bisect_right(times, until_ns)
        rows = {since_ns: bounds[low - 1] if low else UNCOVERED}
        rows.update(zip(times[low:high], bounds[low:high], strict=True))
        rows[until_ns] = bounds[high - 1] if high else UNCOVERED
        new_times, new_bounds = array("q"), array("q")
        last_ns = bounds[low - 1] if low else UNCOVERED
        for time_ns, old_ns in rows.items():
            new_ns = max(old_ns, bound_ns) if time_ns < until_ns else old_ns
            if new_ns != last_ns:
                new_times.append(time_ns)
                new_bounds.append(last_ns := new_ns)
        times[low:high], bounds[low:high] = new_times, new_bounds

    def trim(self, rows: int) -> None:
        """Keep only the latest rows."""
        del self.since_ns[:-rows], self.bound_ns[:-rows]
