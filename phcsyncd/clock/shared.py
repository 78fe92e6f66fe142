"""The store in the daemon's shared memory."""

import bisect
import contextlib
import errno
import math
import os
import time
from collections.abc import Callable
from typing import NoReturn

from phcsyncd import native, places
from phcsyncd.answers import Found, columns_of
from phcsyncd.clock.reader import Clock, clock_over
from phcsyncd.clock.store import Extent, Limits
from phcsyncd.errors import Error, NoSuchClock, Unavailable, Unpicklable
from phcsyncd.model.gaps import EARLIEST_NS
from phcsyncd.model.segment import RATE_BITS, Segment, TaiSetting
from phcsyncd.status import Status
from phcsyncd.timeline.layout import Header, Snapshot, take_snapshot, unpack_header

_POLL_S = 0.02
_CURES = {
    errno.EACCES: "this user may not read it; check the modes of the directories above it",
    errno.EPROTO: "it is damaged, or not a timeline; restart the daemon, which will replace it",
    errno.ESTALE: "it is from an earlier boot; start the daemon, which will replace it, or for "
    "that boot's stamps give --history (open_history)",
}


def open(
    name: str, *, runtime_dir: places.StrPath | None = None, wait: float | None = None
) -> Clock:
    """Open a clock's timeline in shared memory.

    `wait` is how many seconds to wait for the clock to exist and give times; True waits for ever.
    """
    runtime = places.runtime_dir(runtime_dir)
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
        self._phc = self._phc or SharedStore(self.name + places.PHC_SUFFIX, self.runtime_dir)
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
        folder = places.clocks_dir(self.runtime_dir)
        try:
            if places.CLOCK_NAME.fullmatch(self.name):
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
        raise NoSuchClock(self.name, places.clock_names(folder), hint)

    def _follow_utc_file(self) -> None:
        """A timeline maps the UTC file as it is opened, so open it again if that file is new."""
        with contextlib.suppress(OSError, Error):
            about = os.stat(places.utc_path(self.runtime_dir))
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
