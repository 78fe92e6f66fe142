"""When clocks take their bursts. Those that share a beat can share their reads."""

from phcsyncd.model.burst import LEAST_INTERVAL_NS
from phcsyncd.sampler.feed import Feed

#: epoll sleeps by the steered clock, so by RAW it may wake this share of an interval early.
EARLY_DIVISOR = 64


class Beat:
    """Clocks with one pace. A clock with a stride takes every so many of their bursts."""

    def __init__(self, interval_ns: int, feeds: list[Feed]) -> None:
        # A clock page must be read before its PHC is, and a PHC's readings used while fresh.
        self._feeds = sorted(feeds, key=lambda feed: (feed.plan.phc_path, feed.plan.is_phc))
        # A PHC's clocks take the same turns, and PHCs take different ones.
        paths = dict.fromkeys(feed.plan.phc_path for feed in self._feeds)
        self._turns = {path: turn for turn, path in enumerate(paths)}
        self._has_strides = any(feed.plan.stride > 1 for feed in feeds)
        self._interval_ns = interval_ns
        self._count = self._last_raw_ns = self.next_raw_ns = 0
        self._is_for_all = True

    def take_due(self, raw_ns: int) -> list[Feed]:
        if raw_ns < self.next_raw_ns - self._interval_ns // EARLY_DIVISOR:
            return []
        # After a late start, keep the next interval long enough to measure a rate over.
        self.next_raw_ns = max(
            self.next_raw_ns + self._interval_ns, raw_ns + self._interval_ns * 3 // 4
        )
        is_for_all, self._is_for_all = self._is_for_all, False
        self._count, self._last_raw_ns = self._count + 1, raw_ns
        if is_for_all or not self._has_strides:
            return self._feeds
        return [
            feed
            for feed in self._feeds
            if (self._count + self._turns[feed.plan.phc_path]) % feed.plan.stride == 0
        ]

    def take_all(self) -> list[Feed]:
        return self._feeds

    def hasten(self, raw_ns: int) -> None:
        """Have all take a burst as soon as they may."""
        soonest_ns = max(raw_ns, self._last_raw_ns + LEAST_INTERVAL_NS)
        self.next_raw_ns, self._is_for_all = min(self.next_raw_ns, soonest_ns), True


def beats_of(feeds: list[Feed], least_interval_ns: int) -> list[Beat]:
    by_interval: dict[int, list[Feed]] = {}
    for feed in feeds:
        interval_ns = max(feed.plan.pace.interval_ns, least_interval_ns)
        by_interval.setdefault(interval_ns, []).append(feed)
    return [Beat(interval_ns, its_feeds) for interval_ns, its_feeds in by_interval.items()]
