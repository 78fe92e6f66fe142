"""Waits until the daemon has looked at a counter again.

A counter can jump back after the newest burst. Until the daemon has seen that, a new stamp looks
like an old, settled one. A caller that can afford to wait rules this out, by waiting for an
accepted burst that read the counter after the question was asked. A burst that shows a jump is
accepted only once others have confirmed it, so the same wait covers the model's decision.

The store in the daemon's shared memory.
"""

import bisect
import contextlib
import enum
import errno
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from phcsyncd import locations, native, system
from phcsyncd.answers import Found, columns_of
from phcsyncd.errors import Error, NoSuchClock, Unavailable, Unpicklable
from phcsyncd.files import is_locked
from phcsyncd.model.burst import LIVE_INTERVALS
from phcsyncd.model.gaps import EARLIEST_NS
from phcsyncd.model.segment import RATE_BITS, Segment, TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.store import Extent, Limits
from phcsyncd.shm.layout import Header, Snapshot, take_snapshot, unpack_header
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S
from phcsyncd.wrap import shortest_step

_POLL_S = 0.02
_CURES = {
    errno.EACCES: "this user may not read it; check the modes of the directories above it",
    errno.EPROTO: "it is damaged, or not a timeline; restart the daemon, which will replace it",
    errno.ESTALE: "it is from an earlier boot; start the daemon, which will replace it, or for "
    "that boot's stamps give --history (open_history)",
}


def open(
    name: str, *, runtime_dir: locations.StrPath | None = None, wait: float | None = None
) -> Clock:
    """Open a clock's timeline in shared memory.

    `wait` is how many seconds to wait for the clock to exist and give times; True waits for ever.
    """
    runtime = locations.runtime_dir(runtime_dir)
    deadline_s = time.monotonic() + (math.inf if wait is True else wait or 0)
    while True:
        try:
            store = SharedStore(name, runtime)
            if not wait or store.is_ready():
                return clock_over(store)
            raise Unavailable(f"{name} gave no time within {wait} s; see `phcsyncd status`")
        except Error:
            if time.monotonic() >= deadline_s:
                raise
        time.sleep(_POLL_S)


class SharedStore:
    aligned = None

    def __init__(self, name: str, runtime_dir: str) -> None:
        self.name, self.runtime_dir = name, runtime_dir
        self.finder = self._map()
        self._phc: SharedStore | None = None
        #: The UTC file's inode and its time of change, when it was last mapped for its own sake.
        self._utc_seen = 0, 0

    def __reduce__(self) -> NoReturn:
        raise Unpicklable(
            f"the clock {self.name} is this host's shared memory, and can't be pickled; have each "
            "process call phcsyncd.open, or send a clock from open_history or open_alignment"
        )

    def header(self) -> Header:
        return unpack_header(self.finder.header())

    def snapshot(self) -> Snapshot:
        return take_snapshot(self.finder)

    def is_ready(self) -> bool:
        state = self.snapshot().state
        return bool(state.ready) and abs(time.time_ns() - state.newest_ns) <= state.holdover_ns

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        statuses = get_statuses()
        return (Status.RETIRED in statuses or Status.STALE in statuses) and self._reopen()

    def find_to_utc(self, find: Callable[[native.Finder], Found]) -> Found:
        while True:
            if not (was_kept_up := self.finder.is_utc_kept_up()):
                self._follow_utc_file()
            finder = self.finder
            line = finder.system_line()
            found = find(finder)
            finder.widen_to_utc(columns_of(found.times), line)
            if not was_kept_up or finder.is_utc_kept_up():  # or it may have been retired meanwhile
                return found

    def phc(self) -> "SharedStore":
        self._phc = self._phc or SharedStore(self.name + locations.PHC_SUFFIX, self.runtime_dir)
        return self._phc

    def is_phc(self) -> bool:
        return bool(self.header().is_phc)

    def bits(self) -> tuple[int, int]:
        header = self.header()
        return header.stamp_bits, header.wrap_bits

    def tick_ns(self) -> int:
        return self.header().tick_ns

    def knows_tai(self) -> bool:
        snapshot = self.snapshot()
        return not snapshot.state.ready or bool(snapshot.live.tai_offset_s)

    def tai_settings(self) -> list[TaiSetting]:
        def has_offset(number: int) -> bool:
            return bool((segment := self._segment(number)) and segment.tai_offset_s)

        snapshot = self.snapshot()
        firsts: list[Segment | None] = [snapshot.live]
        for run in snapshot.runs:
            number = bisect.bisect(range(run.end), False, run.begin, key=has_offset)
            firsts.append(self._segment(number))
        return [TaiSetting(s.time_ns, s.tai_offset_s) for s in firsts if s and s.tai_offset_s]

    def rate(self) -> int:
        snapshot = self.snapshot()
        return (self._segment(max(snapshot.state.count - 1, 0)) or snapshot.live).rate

    def extents(self) -> list[Extent]:
        if not self.is_ready() or self.header().retired:
            self._reopen()
        snapshot = self.snapshot()
        extents: list[Extent] = []
        for run in snapshot.runs:
            # The ring's oldest segment may go at any moment, but its successor stays a while.
            head = self._segment(run.begin) or self._segment(run.begin + 1)
            if snapshot.state.ready and not extents:
                live = snapshot.live
                first_ns = live.time_ns - ((live.first - run.first) * live.rate >> RATE_BITS)
                first_ns = head.time_ns if head and run.begin < run.end else first_ns
                ends = run.first, first_ns, live.first, live.time_ns
                extents.append(Extent(*ends, live.epoch, is_open=True))
            elif head and (tail := self._segment(run.end - 1)):
                extents.append(
                    Extent(head.first, head.time_ns, tail.end - 1, tail.end_ns, tail.epoch)
                )
        return extents

    def limits(self) -> Limits:
        """Its own window is this boot."""
        snapshot = self.snapshot()
        gaps = snapshot.gaps_before(snapshot.runs[-1]) if snapshot.runs else []
        boot_ns = max((gap.until_ns + 1 for gap in gaps if gap.is_outside), default=EARLIEST_NS)
        return Limits(boot_ns, holdover_ns=snapshot.state.holdover_ns or Limits().holdover_ns)

    def _segment(self, number: int) -> Segment | None:
        return next(iter(take_snapshot(self.finder, number, 1).segments), None)

    def _map(self) -> native.Timeline:
        folder = locations.clocks_dir(self.runtime_dir)
        try:
            if locations.CLOCK_NAME.fullmatch(self.name):
                return native.Timeline(os.fsencode(self.runtime_dir), self.name)
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(folder):
                raise Unavailable(
                    f"no daemon has run in {self.runtime_dir}; start `phcsyncd run` or the "
                    "service, or set PHCSYNCD_RUNTIME_DIR to its directory; for old stamps give "
                    "--history (open_history)"
                ) from None
        except OSError as error:
            cure = _CURES.get(error.errno or 0, error.strerror)
            raise Unavailable(f"can't open {folder}/{self.name}: {cure}") from None
        hint = "one whose device has yet to be read is shown only by `phcsyncd status`, with why"
        raise NoSuchClock(self.name, locations.clock_names(folder), hint)

    def _follow_utc_file(self) -> None:
        """A timeline maps the UTC file as it is opened, so open it again if that file is new."""
        with contextlib.suppress(OSError, Error):
            about = os.stat(locations.utc_path(self.runtime_dir))
            if self._utc_seen != (seen := (about.st_ino, about.st_ctime_ns)):
                ours_ns, new = self.snapshot().state.newest_raw_ns, self._map()
                if take_snapshot(new).state.newest_raw_ns >= ours_ns:
                    self.finder, self._utc_seen = new, seen

    def _reopen(self) -> bool:
        """Move to the file that now has our name, if ours was retired or left behind."""
        try:
            new = self._map()
        except Error:
            return False
        is_newer = take_snapshot(new).state.newest_raw_ns > self.snapshot().state.newest_raw_ns
        if not (is_newer or self.header().retired):
            return False
        self.finder = new
        return True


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
        counts = shortest_step(live.first - state.newest_stamp, wrap)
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
        path = os.path.join(locations.clocks_dir(store.runtime_dir), store.name)
        while (outcome := wait.outcome(is_sampled=is_locked(path))) is None:
            time.sleep(POLL_S)
        outcomes.append(outcome)
    return outcomes
