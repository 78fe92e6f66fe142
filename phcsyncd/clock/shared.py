"""A clock that reads the daemon's shared memory."""

import errno
import math
import os
import time

from phcsyncd import _native, places
from phcsyncd.answers import Times
from phcsyncd.clock.base import Clock
from phcsyncd.clock.phc import Extent
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.status import Status
from phcsyncd.timeline.layout import Header, Snapshot, take_snapshot, unpack_header

_POLL_S = 0.02
_CURES = {
    errno.EACCES: "this user may not read it; check the modes of the directories above it",
    errno.EPROTO: "it is damaged, or not a timeline; restart the daemon, which will replace it",
    errno.ESTALE: "it is from an earlier boot; start the daemon, which will replace it",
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
            clock = SharedClock(name, runtime)
            if not wait or clock._is_ready():
                return clock
            raise Unavailable(f"{name} gave no time within {wait} s; see `phcsyncd status`")
        except Error:
            if time.monotonic() >= deadline_s:
                raise
        time.sleep(_POLL_S)


class SharedClock(Clock):
    def __init__(self, name: str, runtime: str) -> None:
        super().__init__(name)
        self._runtime = runtime
        self._store = self._map()

    def _map(self) -> _native.Timeline:
        folder = places.clocks_dir(self._runtime)
        try:
            if places.CLOCK_NAME.fullmatch(self.name):
                return _native.Timeline(os.fsencode(self._runtime), self.name)
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(folder):
                raise Unavailable(
                    f"no daemon has run in {self._runtime}; start `phcsyncd run`, "
                    "or set PHCSYNCD_RUNTIME_DIR to its directory"
                ) from None
        except OSError as error:
            cure = _CURES.get(error.errno or 0, error.strerror)
            raise Unavailable(f"can't open {folder}/{self.name}: {cure}") from None
        raise NoSuchClock(self.name, places.clock_names(folder))

    def _timeline(self) -> _native.Timeline:
        store = self._open_store()
        assert isinstance(store, _native.Timeline)
        return store

    def _header(self) -> Header:
        return unpack_header(self._timeline().header())

    def _snapshot(self, begin: int = 0, most: int = 0) -> Snapshot:
        return take_snapshot(self._timeline(), begin, most)

    def _is_ready(self) -> bool:
        state = self._snapshot().state
        return bool(state.ready) and abs(time.time_ns() - state.newest_ns) <= state.holdover_ns

    def _recover(self, times: Times) -> bool:
        statuses = times.status.tobytes()
        return (Status.RETIRED in statuses or Status.STALE in statuses) and self._reopen()

    def _reopen(self) -> bool:
        """Move to the file that now has our name, if ours was retired or left behind."""
        old = self._timeline()
        try:
            new = self._map()
        except Error:
            return False
        is_newer = take_snapshot(new).state.newest_raw_ns > take_snapshot(old).state.newest_raw_ns
        if self._store is None or not (is_newer or unpack_header(old.header()).retired):
            return False
        self._store = new
        return True

    def _open_other(self, name: str) -> Clock:
        return SharedClock(name, self._runtime)

    def _is_phc(self) -> bool:
        return bool(self._header().is_phc)

    def _knows_tai(self) -> bool:
        snapshot = self._snapshot()
        return not snapshot.state.ready or bool(snapshot.live.tai_offset_s)

    def _rate(self) -> int:
        snapshot = self._snapshot()
        last = self._snapshot(max(snapshot.state.count - 1, 0), 1).segments
        return last[0].rate if last else snapshot.live.rate

    def _extents(self) -> list[Extent]:
        if not self._is_ready() or self._header().retired:
            self._reopen()
        snapshot = self._snapshot()
        extents: list[Extent] = []
        for run in snapshot.runs:
            # The ring's oldest segment may go at any moment, but its successor stays a while.
            heads = (
                self._snapshot(run.begin, 1).segments or self._snapshot(run.begin + 1, 1).segments
            )
            if snapshot.state.ready and not extents:
                live = snapshot.live
                first_ns = live.time_ns - (live.first - run.first)
                first_ns = heads[0].time_ns if heads and run.begin < run.end else first_ns
                extents.append(Extent(run.first, first_ns, live.first, live.time_ns, is_open=True))
            elif heads and (tails := self._snapshot(run.end - 1, 1).segments):
                extents.append(
                    Extent(heads[0].first, heads[0].time_ns, tails[0].end - 1, tails[0].end_ns)
                )
        return extents
