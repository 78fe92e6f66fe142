"""Reads a clock from the daemon's shared memory.

The daemon publishes each clock's timeline as a file in its runtime directory: a ring of settled
segments, and a live line that extrapolates from the newest burst of readings. `SharedStore` maps
that file, and `open` wraps the store in a Clock. Reading takes no lock and never waits for the
daemon. When the daemon replaces the file, the store maps the new one. A name is looked up only
once: from then on the store stays with that device, whatever it is called.

The second half of the module waits for the daemon's next burst. A counter can jump backwards after
the newest burst, and until the daemon has seen the jump, a new stamp looks like an old, settled
one. A caller that can afford to wait rules this out by waiting for an accepted burst that read the
counter after the stamp was taken. A burst that shows a jump is accepted only once later bursts
confirm it, so the same wait covers the model's decision.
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
from phcsyncd.answers import BatchResult, columns_of
from phcsyncd.errors import Error, NoSuchClock, Unavailable, Unpicklable
from phcsyncd.files import is_locked
from phcsyncd.model.burst import LIVE_INTERVALS
from phcsyncd.model.gaps import EARLIEST_NS
from phcsyncd.model.segment import RATE_BITS, Segment, TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.store import RunExtent, StoreLimits
from phcsyncd.shm.layout import Snapshot, TimelineHeader, take_snapshot, take_state, unpack_header
from phcsyncd.shm.names import identity_at, parked_path
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_S
from phcsyncd.wrap import shortest_step

#: How often `open` tries again while it waits for a clock.
_OPEN_POLL_S = 0.02
#: How long to wait for the daemon to follow a rename, as in phcsync_open.
_RENAME_WAIT_S = 3.0
#: The cause and the fix for each errno with which mapping a timeline can fail.
_OPEN_HINTS = {
    errno.EACCES: "this user may not read it; check the modes of the directories above it",
    errno.EPROTO: "it is damaged, or not a timeline; restart the daemon, which will replace it",
    errno.ENODATA: "a time namespace seems to shift that clock; mount /proc, which says how far",
    errno.ESTALE: "it is from an earlier boot; start the daemon, which will replace it, or for "
    "that boot's stamps give --history (open_history)",
}
#: How often `wait_for_new_bursts` looks at the timeline.
_BURST_POLL_S = 0.004
#: How long to wait for a sampler that publishes nothing. The wait is longer if the clock's bursts
#: are far apart.
_MIN_BURST_WAIT_NS = 2 * NS_PER_S
#: After this many publications with no accepted burst, the device is taken to be giving no usable
#: readings. The model decides on a jump within three bursts, and a sampler publishes once or twice
#: for each.
_MAX_PUBLICATIONS = 8


def open(
    name: str, *, runtime_dir: locations.StrPath | None = None, wait: float | None = None
) -> Clock:
    """Open one of the daemon's clocks through shared memory, and return a Clock.

    Conversions then need no access to the device, and never wait for the daemon. The Clock keeps
    working when the daemon restarts. It stays with the device that has the name now, even if that
    is renamed or another device takes the name. If the device has only just taken the name, this
    waits up to 3 s for the daemon to follow.

    Args:
        name: The clock's name, as `phcsyncd status` shows it, or "realtime", "monotonic" or
            "monotonic_raw" for this process's readings of the system's own clocks.
        runtime_dir: The daemon's runtime directory. The default is $PHCSYNCD_RUNTIME_DIR, or else
            /run/phcsyncd.
        wait: How many seconds to wait for the clock to exist and give times, or True to wait for
            ever. By default there is no wait, and the Clock may not give times yet.

    Raises:
        NoSuchClock: The daemon has published no clock of that name.
        Unavailable: No daemon has run in the directory, the clock's file cannot be read, the
            daemon has not followed a rename, or the clock gave no time within `wait`.
    """
    runtime = locations.runtime_dir(runtime_dir)
    deadline_s = time.monotonic() + (math.inf if wait is True else wait or 0)
    while True:
        try:
            store = SharedStore(name, runtime)
            if not wait or store.is_ready():
                is_shifted = store.system_clock in locations.RECORDED_SYSTEM_CLOCKS
                return clock_over(store, system.monotonic_shift_ns() if is_shifted else 0)
            raise Unavailable(f"{name} gave no time within {wait} s; see `phcsyncd status`")
        except Error:
            if time.monotonic() >= deadline_s:
                raise
        time.sleep(_OPEN_POLL_S)


class SharedStore:
    """The Store over one clock's timeline in shared memory.

    The methods that have no docstring here are described in `Store`.
    """

    aligned = None

    def __init__(self, name: str, runtime_dir: str, *, as_filed: bool = False) -> None:
        """With `as_filed`, take the file that has the name, and never wait for a rename."""
        self.name, self.runtime_dir = name, runtime_dir
        self.finder = self._map(name)
        if not as_filed:
            self._wait_for_rename()
        #: The timeline that `is_phc` last read, and its answer. Each batch to PHC time asks.
        self._is_phc: tuple[native.Timeline | None, bool] = None, False
        self._identity = self.header().identity.decode(errors="replace")
        self.system_clock = locations.system_clock_identified(self._identity)
        self._phc: SharedStore | None = None
        #: The UTC file's inode and ctime when `_reopen_for_utc_file` last mapped it.
        self._utc_file_id = 0, 0

    def __reduce__(self) -> NoReturn:
        raise Unpicklable(
            f"the clock {self.name} is this host's shared memory, and can't be pickled; have each "
            "process call phcsyncd.open, or send a clock from open_history or open_alignment"
        )

    def header(self) -> TimelineHeader:
        return unpack_header(self.finder.header())

    def snapshot(self) -> Snapshot:
        """Return a consistent copy of the timeline's state, live line and list of runs."""
        return take_snapshot(self.finder)

    def is_ready(self) -> bool:
        """Return whether the timeline has a live line that is within the holdover limit."""
        state = self.snapshot().state
        return bool(state.ready) and abs(time.time_ns() - state.newest_ns) <= state.holdover_ns

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Map a newer file if any status is RETIRED or STALE. Return whether one was mapped."""
        statuses = get_statuses()
        return (Status.RETIRED in statuses or Status.STALE in statuses) and self._reopen()

    def find_to_utc(self, find: Callable[[native.Finder], BatchResult]) -> BatchResult:
        """Call `find` to convert a batch, then add the host's bound to UTC to each bound.

        The bounds come from the daemon's UTC file, which is mapped again if it has been replaced.
        """
        while True:
            if not (was_current := self.finder.is_utc_current()):
                self._reopen_for_utc_file()
            finder = self.finder
            line = finder.system_line()
            found = find(finder)
            finder.widen_to_utc(columns_of(found.times), line)
            # If the UTC file was retired during the conversion, convert again with the new one.
            if not was_current or finder.is_utc_current():
                return found

    def phc(self) -> "SharedStore":
        self._phc = self._phc or self._open_phc()
        return self._phc

    def present_name(self) -> str | None:
        """Return the name that the daemon serves this counter under now, or None."""
        found = self._find(self._identity, self.name)
        return found[0] if found else None

    def has_name_passed(self, name: str) -> bool:
        """Return whether a name that led to this timeline is another device's. It never blocks."""
        return native.has_name_passed(self.finder, os.fsencode(self.runtime_dir), name)

    def why_not_served(self) -> str:
        """Return the cause if the clock's name has passed to another device, and otherwise ""."""
        path = os.path.join(locations.clocks_dir(self.runtime_dir), self.name)
        if self.present_name() or not (other := identity_at(os.path.realpath(path))):
            return ""
        return (
            f"this clock is {self._identity}, which the daemon does not serve at present; the name "
            f"{self.name} has passed to {other}; open it again to use that device"
        )

    def is_phc(self) -> bool:
        if self._is_phc[0] is not (finder := self.finder):
            self._is_phc = finder, bool(unpack_header(finder.header()).is_phc)
        return self._is_phc[1]

    def bits(self) -> tuple[int, int]:
        header = self.header()
        return header.stamp_bits, header.wrap_bits

    def tick_ns(self) -> int:
        return self.header().tick_ns

    def knows_tai(self) -> bool:
        """Return False if the live line shows that the kernel's TAI offset is unset."""
        snapshot = self.snapshot()
        return not snapshot.state.ready or bool(snapshot.live.tai_offset_s)

    def tai_settings(self) -> list[TaiSetting]:
        """Return the TAI offsets of the live line, and of each run's first segment that has one."""

        def has_offset(number: int) -> bool:
            return bool((segment := self._segment(number)) and segment.tai_offset_s)

        snapshot = self.snapshot()
        firsts: list[Segment | None] = [snapshot.live]
        for run in snapshot.runs:
            # `has_offset` is False and then True along a run, so this finds the first True.
            number = bisect.bisect(range(run.end), False, run.begin, key=has_offset)
            firsts.append(self._segment(number))
        return [TaiSetting(s.time_ns, s.tai_offset_s) for s in firsts if s and s.tai_offset_s]

    def rate(self) -> int:
        snapshot = self.snapshot()
        return (self._segment(max(snapshot.state.count - 1, 0)) or snapshot.live).rate

    def extents(self) -> list[RunExtent]:
        """Return the extent of each run in the ring, newest first.

        While there is a live line, the newest run is open and ends where that line begins.
        """
        if not self.is_ready() or self.header().retired:
            self._reopen()
        snapshot = self.snapshot()
        extents: list[RunExtent] = []
        for run in snapshot.runs:
            # The writer may overwrite the ring's oldest segment at any time, but the next one lasts
            # for a while longer.
            head = self._segment(run.begin) or self._segment(run.begin + 1)
            if snapshot.state.ready and not extents:
                live = snapshot.live
                first_ns = live.time_ns - ((live.first - run.first) * live.rate >> RATE_BITS)
                first_ns = head.time_ns if head and run.begin < run.end else first_ns
                ends = run.first, first_ns, live.first, live.time_ns
                extents.append(RunExtent(*ends, live.epoch, is_open=True))
            elif head and (tail := self._segment(run.end - 1)):
                extents.append(
                    RunExtent(head.first, head.time_ns, tail.end - 1, tail.end_ns, tail.epoch)
                )
        return extents

    def limits(self) -> StoreLimits:
        """Return the default search window, which is this boot, and the holdover limit."""
        snapshot = self.snapshot()
        gaps = snapshot.gaps_before(snapshot.runs[-1]) if snapshot.runs else []
        boot_ns = max((gap.until_ns + 1 for gap in gaps if gap.is_outside), default=EARLIEST_NS)
        return StoreLimits(
            boot_ns, holdover_ns=snapshot.state.holdover_ns or StoreLimits().holdover_ns
        )

    def _segment(self, number: int) -> Segment | None:
        """Return the segment with a given sequence number, or None if the ring does not have it."""
        return next(iter(take_snapshot(self.finder, number, 1).segments), None)

    def _open_phc(self) -> "SharedStore":
        """Open the same device's PHC. If it has none, open the NAME.phc that a config gave."""
        name = self.name + locations.PHC_SUFFIX
        if counter := locations.split_identity(self._identity):
            identity = counter._replace(is_phc=True).identity
            if found := self._find(identity, name):
                store = SharedStore(found[0], self.runtime_dir, as_filed=True)
                store.finder, store._identity = found[1], identity
                return store
            folder = locations.clocks_dir(self.runtime_dir)
            is_ours = identity_at(os.path.join(folder, self.name)) == self._identity
            if not is_ours or os.path.exists(parked_path(folder, identity)):
                raise NoSuchClock(name, locations.clock_names(folder))
        return SharedStore(name, self.runtime_dir, as_filed=True)

    def _find(self, identity: str, name: str) -> tuple[str, native.Timeline] | None:
        """Return the name and the timeline of a counter, trying `name` first, or None.

        A counter that belongs to neither a device nor the system, such as a simulated one, is
        whichever such counter has the name.
        """

        def mapped(name: str) -> list[tuple[str, native.Timeline]]:
            with contextlib.suppress(OSError):
                timeline = native.Timeline(os.fsencode(self.runtime_dir), name)
                found = unpack_header(timeline.header()).identity.decode(errors="replace")
                if found == identity or not any(map(_is_lasting, (found, identity))):
                    return [(name, timeline)]
            return []

        found = mapped(identity if locations.system_clock_identified(identity) else name)
        if not found and locations.split_identity(identity):
            folder = locations.clocks_dir(self.runtime_dir)
            for other in locations.clock_names(folder):
                if identity_at(os.path.join(folder, other)) == identity:
                    found += mapped(other)
        return max(found, key=lambda each: _newest_raw_ns(each[1]), default=None)

    def _map(self, name: str) -> native.Timeline:
        """Map the file that has a name. Raises NoSuchClock or Unavailable."""
        folder = locations.clocks_dir(self.runtime_dir)
        try:
            if locations.CLOCK_NAME.fullmatch(name):
                return native.Timeline(os.fsencode(self.runtime_dir), name)
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(folder):
                raise Unavailable(
                    f"no daemon has run in {self.runtime_dir}; start `phcsyncd run` or the "
                    "service, or set PHCSYNCD_RUNTIME_DIR to its directory; for old stamps give "
                    "--history (open_history)"
                ) from None
        except OSError as error:
            reason = _OPEN_HINTS.get(error.errno or 0, error.strerror)
            raise Unavailable(f"can't open {folder}/{name}: {reason}") from None
        hint = (
            "a clock whose device has yet to be read is listed only by `phcsyncd status`, and "
            "`phcsyncd doctor` shows what `exclude` leaves out"
        )
        if locations.system_clock_named(name):
            hint = "this daemon has not published that one; start it, or restart it if it is 1.1.0"
        raise NoSuchClock(name, locations.clock_names(folder), hint)

    def _wait_for_rename(self) -> None:
        """Map the name again while it is another device's. Raises NoSuchClock or Unavailable."""
        deadline_s = time.monotonic() + _RENAME_WAIT_S
        while self.has_name_passed(self.name):
            if time.monotonic() >= deadline_s:
                self._map(self.name)  # raises NoSuchClock if the name's file has gone for good
                raise Unavailable(
                    f"the name {self.name} has passed from "
                    f"{self.header().identity.decode(errors='replace')} to a device that the "
                    "daemon does not serve under it, or is another device's in this network "
                    "namespace; check that the daemon is running, or give the device another name "
                    "with a [[clock]]; `phcsyncd doctor` shows the devices, and what `exclude` "
                    "leaves out"
                )
            time.sleep(_OPEN_POLL_S)
            # A name has no file for a moment while the daemon moves them.
            with contextlib.suppress(NoSuchClock):
                self.finder = self._map(self.name)

    def _reopen_for_utc_file(self) -> None:
        """Map the timeline again if the UTC file has been created or replaced.

        A timeline maps the UTC file only when it is opened. The new mapping is not used if its
        timeline is older than the current one.
        """
        with contextlib.suppress(OSError):
            info = os.stat(locations.utc_path(self.runtime_dir))
            if self._utc_file_id != (file_id := (info.st_ino, info.st_ctime_ns)):
                newest_raw_ns = _newest_raw_ns(self.finder)
                found = self._find(self._identity, self.name)
                if found and _newest_raw_ns(found[1]) >= newest_raw_ns:
                    self.finder, self._utc_file_id = found[1], file_id

    def _reopen(self) -> bool:
        """Switch to the counter's present file, if it is newer or this one is retired.

        Returns whether the store switched.
        """
        if not (found := self._find(self._identity, self.name)):
            return False
        _, new = found
        if not (_newest_raw_ns(new) > _newest_raw_ns(self.finder) or self.header().retired):
            return False
        self.finder = new
        return True


def _is_lasting(identity: str) -> bool:
    """Return whether a clock with this identity stays with it, whatever its name comes to mean."""
    return bool(locations.split_identity(identity) or locations.system_clock_identified(identity))


def _newest_raw_ns(timeline: native.Timeline) -> int:
    return take_state(timeline).newest_raw_ns


class BurstWaitOutcome(enum.Enum):
    """How a wait for a new burst ended."""

    #: A burst that read the counter after the wait began has been accepted.
    CONFIRMED = enum.auto()
    #: No burst is coming, because the daemon is stopped or the clock is lost.
    NOT_SAMPLED = enum.auto()
    #: The counter may have jumped, and the model has not decided. No answer should be given.
    SUSPECT = enum.auto()


class BurstWait:
    """A non-blocking wait for a burst that reads the counter after this object is created.

    The caller polls `outcome`, so both blocking code and the daemon's event loop can use it.
    """

    def __init__(self, timeline: native.Timeline) -> None:
        self._timeline = timeline
        self._start_raw_ns = system.host_raw_ns()
        self._header = unpack_header(timeline.header())
        snapshot = take_snapshot(timeline)
        live_ns = snapshot.state.live_span * snapshot.live.rate >> RATE_BITS
        # Allow one burst interval for the next burst, and then the intervals that the model needs
        # to decide on a jump.
        timeout_ns = max(_MIN_BURST_WAIT_NS, live_ns + live_ns // LIVE_INTERVALS)
        self._deadline_raw_ns = system.raw_ns() + timeout_ns

    def outcome(self, is_sampled: bool = True) -> BurstWaitOutcome | None:
        """Return how the wait ended, or None if the caller should keep waiting.

        Pass False for `is_sampled` if the caller knows that no burst can come.
        """
        header, snapshot = unpack_header(self._timeline.header()), take_snapshot(self._timeline)
        if snapshot.state.ready and self._counter_read_raw_ns(snapshot) > self._start_raw_ns:
            return BurstWaitOutcome.CONFIRMED
        if header.retired or not snapshot.state.newest_raw_ns:
            return BurstWaitOutcome.NOT_SAMPLED
        if (
            is_sampled
            and header.sequence - self._header.sequence < _MAX_PUBLICATIONS
            and system.raw_ns() < self._deadline_raw_ns
            and not _is_stale(snapshot)
        ):
            return None
        return BurstWaitOutcome.SUSPECT if is_suspect(snapshot) else BurstWaitOutcome.NOT_SAMPLED

    def _counter_read_raw_ns(self, snapshot: Snapshot) -> int:
        """Return when the newest accepted burst read the counter, or a slightly earlier time.

        A burst is dated by the system clocks, which it reads last. A sampler that was preempted may
        have read the counter long before that, so the time that the counter has run since the
        reading is subtracted.
        """
        state, live, wrap = snapshot.state, snapshot.live, 1 << self._header.wrap_bits
        counts = shortest_step(live.first - state.newest_stamp, wrap)
        return state.newest_raw_ns - (max(counts, 0) * live.rate >> RATE_BITS)


def wait_for_new_bursts(stores: Iterable[SharedStore]) -> list[BurstWaitOutcome]:
    """Block until each clock has a new accepted burst or cannot get one. Return the outcomes.

    After a confirmed wait, no stamp taken before the call can be mistaken for an older one. The
    wait uses only shared memory, and usually takes less than one burst interval.
    """
    outcomes = []
    for store, wait in [(store, BurstWait(store.finder)) for store in stores]:
        # A sampler holds a lock on its timeline for as long as it runs.
        name = store.present_name()
        path = name and os.path.join(locations.clocks_dir(store.runtime_dir), name)
        while (outcome := wait.outcome(is_sampled=bool(path and is_locked(path)))) is None:
            time.sleep(_BURST_POLL_S)
        outcomes.append(outcome)
    return outcomes


def is_suspect(snapshot: Snapshot) -> bool:
    """Return whether the model suspects a jump: it has a recent burst, but no live line."""
    return not snapshot.state.ready and not _is_stale(snapshot)


def _is_stale(snapshot: Snapshot) -> bool:
    """Return whether the newest burst is further from the present than the holdover limit."""
    return abs(time.time_ns() - snapshot.state.newest_ns) > snapshot.state.holdover_ns
