"""Waits until the daemon has looked at a counter again.

A counter can jump back after the newest burst. Until the daemon has seen that, a new stamp looks
like an old, settled one. A caller that can afford to wait rules this out, by waiting for an
accepted burst that read the counter after the question was asked. A burst that shows a jump is
accepted only once others have confirmed it, so the same wait covers the model's decision.
"""

import enum
import os
import time
from collections.abc import Iterable

from phcsyncd import native, places
from phcsyncd.clock.shared import SharedStore
from phcsyncd.linux import system
from phcsyncd.linux.files import is_locked
from phcsyncd.model.burst import LIVE_INTERVALS, NS_PER_S
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.timeline.layout import Snapshot, take_snapshot, unpack_header

POLL_S = 0.004
#: The longest wait for a sampler that publishes nothing, unless its bursts are far apart.
LEAST_PATIENCE_NS = 2 * NS_PER_S
#: The model decides on a jump within three bursts, and a sampler publishes once or twice for each.
#: After this many publications with no accepted burst, the device is not giving any.
MOST_PUBLICATIONS = 8


class Outcome(enum.Enum):
    #: A burst that began after the question has been accepted.
    CONFIRMED = enum.auto()
    #: No burst is coming, because the daemon is stopped or the clock is lost.
    UNWATCHED = enum.auto()
    #: The counter may have jumped, and the model has not decided. No answer should be given.
    SUSPECT = enum.auto()


class BurstWait:
    """The wait for one question, which is asked when this is made. It does not block."""

    def __init__(self, timeline: native.Timeline) -> None:
        self._timeline = timeline
        self._asked_raw_ns = system.host_raw_ns()
        self._header = unpack_header(timeline.header())
        snapshot = take_snapshot(timeline)
        live_ns = snapshot.state.live_span * snapshot.live.rate >> RATE_BITS
        # One interval until the next burst, and as many as it takes to decide on a jump.
        patience_ns = max(LEAST_PATIENCE_NS, live_ns + live_ns // LIVE_INTERVALS)
        self._deadline_raw_ns = system.raw_ns() + patience_ns

    def outcome(self, is_sampled: bool = True) -> Outcome | None:
        """Return None while it is worth waiting. `is_sampled` is false if no burst can come."""
        header, snapshot = unpack_header(self._timeline.header()), take_snapshot(self._timeline)
        if snapshot.state.ready and self._read_raw_ns(snapshot) > self._asked_raw_ns:
            return Outcome.CONFIRMED
        if header.retired or not snapshot.state.newest_raw_ns:
            return Outcome.UNWATCHED
        if (
            is_sampled
            and header.sequence - self._header.sequence < MOST_PUBLICATIONS
            and system.raw_ns() < self._deadline_raw_ns
            and not _is_stale(snapshot)
        ):
            return None
        return Outcome.SUSPECT if is_suspect(snapshot) else Outcome.UNWATCHED

    def _read_raw_ns(self, snapshot: Snapshot) -> int:
        """When the newest accepted burst read the counter, or a little earlier.

        A burst is dated by the system clocks, which it reads last. A sampler that was preempted
        may have read the counter long before them.
        """
        state, live, wrap = snapshot.state, snapshot.live, 1 << self._header.wrap_bits
        counts = (live.first - state.newest_stamp + wrap // 2) % wrap - wrap // 2
        return state.newest_raw_ns - (max(counts, 0) * live.rate >> RATE_BITS)


def is_suspect(snapshot: Snapshot) -> bool:
    """Whether the model has withdrawn the line of a counter that it was following just now."""
    return not snapshot.state.ready and not _is_stale(snapshot)


def _is_stale(snapshot: Snapshot) -> bool:
    return abs(time.time_ns() - snapshot.state.newest_ns) > snapshot.state.holdover_ns


def wait_for_new_bursts(stores: Iterable[SharedStore]) -> list[Outcome]:
    """Block until each clock's timeline can tell every stamp so far from an earlier one.

    This needs only the shared memory, and usually takes under one burst interval.
    """
    outcomes = []
    for store, wait in [(store, BurstWait(store.finder)) for store in stores]:
        # A sampler holds a lock on its timeline for as long as it runs.
        path = os.path.join(places.clocks_dir(store.runtime_dir), store.name)
        while (outcome := wait.outcome(is_sampled=is_locked(path))) is None:
            time.sleep(POLL_S)
        outcomes.append(outcome)
    return outcomes
