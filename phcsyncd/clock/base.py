"""What a clock offers, whether it reads shared memory or a history."""

import operator
from array import array
from typing import Any, Self

from phcsyncd import _native
from phcsyncd.answers import Time, Times, convert_batch
from phcsyncd.clock.phc import Extent, to_phc
from phcsyncd.errors import Error, NoSuchClock, NoTime, TimescaleUnavailable, Unavailable
from phcsyncd.places import PHC_SUFFIX
from phcsyncd.stamps import as_buffer, as_stamp, byte_order_hint, swapped
from phcsyncd.status import Status

TIMESCALES = ("realtime", "tai", "phc")


class Clock(_native.Reader):
    """Converts one counter's stamps. It is safe across threads and forks.

    `convert(stamp, *, near_ns=None, to="realtime")` returns a Time or raises NoTime.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._phc: Clock | None = None

    def convert_many(
        self, stamps: Any, *, near_ns: int | None = None, to: str = "realtime"
    ) -> Times:
        """Convert a uint64 buffer or an iterable. A stamp that gets no time has NO_TIME."""
        return self._convert_batch(as_buffer(stamps), self._cursor(near_ns), to)

    def close(self) -> None:
        self._store = self._phc = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<phcsyncd.Clock {self.name!r}>"

    def _convert(self, stamp: Any, *, near_ns: int | None = None, to: str = "realtime") -> Time:
        """All of `convert` that C leaves to Python."""
        value = as_stamp(stamp)
        time = self._find(value, near_ns, to)
        if time.status.has_time:
            return time
        is_swapped = (
            time.status == Status.OUT_OF_RANGE
            and self._find(swapped(value), near_ns).status.has_time
        )
        raise NoTime(time.status, stamp, byte_order_hint(value) if is_swapped else "")

    def _find(self, stamp: int, near_ns: int | None, to: str = "realtime") -> Time:
        return self._convert_batch(memoryview(array("Q", [stamp])), self._cursor(near_ns), to)[0]

    def _cursor(self, near_ns: int | None) -> "array[int]":
        """Where a search stands: near_ns, the stamp seen last, and the counter's rate."""
        if near_ns is None:
            return array("q")
        if not -(2**63) <= operator.index(near_ns) < 2**63:
            raise Error("near_ns must be nanoseconds since 1970, within 64 bits")
        return array("q", [near_ns, 0, 0])

    def _convert_batch(
        self, stamps: memoryview, cursor: "array[int]", to: str, follow: bool = False
    ) -> Times:
        """With `follow`, each stamp is sought near the one before, and the cursor moves on."""
        if to not in TIMESCALES:
            raise TimescaleUnavailable(f"unknown timescale {to!r}; choose realtime, tai or phc")
        start = cursor[:]
        times, refused = convert_batch(self._open_store(), stamps, cursor, follow, to == "tai")
        if refused and self._recover(times):
            cursor[:] = start
            times, refused = convert_batch(self._open_store(), stamps, cursor, follow, to == "tai")
        if to == "tai" and refused and not self._knows_tai():
            raise TimescaleUnavailable(
                "the kernel's TAI offset is unset, so TAI would really be UTC; have the time "
                "daemon set it (chrony: leapsectz; phc2sys: -a -r), or convert to realtime"
            )
        if to == "phc":
            self._move_to_phc(stamps, times)
        return times

    def _move_to_phc(self, stamps: memoryview, times: Times) -> None:
        if self._is_phc():
            for i, time in enumerate(times):
                if time.status.has_time:
                    times._put(i, Time(stamps[i], 0, time.status, time.epoch))
            return
        try:
            phc = self._phc = self._phc or self._open_other(self.name + PHC_SUFFIX)
        except NoSuchClock:
            raise TimescaleUnavailable(
                f"{self.name} has no PHC, which would be the clock {self.name}{PHC_SUFFIX}; "
                "convert to realtime"
            ) from None
        extents = phc._extents()
        for i, time in enumerate(times):
            times._put(i, to_phc(time, extents, phc._find))

    def _open_store(self) -> _native.Store:
        store = self._store
        if store is None:
            raise Unavailable(f"the clock {self.name} is closed; open it again")
        return store

    # What differs between shared memory and a history.

    def _recover(self, times: Times) -> bool:
        """Called when some stamps got no time. Return whether to try again."""
        raise NotImplementedError

    def _open_other(self, name: str) -> "Clock":
        raise NotImplementedError

    def _is_phc(self) -> bool:
        raise NotImplementedError

    def _knows_tai(self) -> bool:
        raise NotImplementedError

    def _rate(self) -> int:
        """A recent segment's rate, or 0."""
        raise NotImplementedError

    def _extents(self) -> list[Extent]:
        raise NotImplementedError
