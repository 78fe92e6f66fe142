"""Clock, the public class that converts one counter's stamps.

A Clock wraps a store. Its base class, in C, implements `convert` and answers the common case
without running any Python. When C has no time for a stamp, or meets arguments that it does not
handle, it calls `Clock._convert`, which can reload the store and explain the failure.
"""

from array import array
from typing import Any, Self

from phcsyncd import native
from phcsyncd.answers import Time, Times, with_index_of
from phcsyncd.errors import NoStamp, NoTime, Unavailable, Unpicklable
from phcsyncd.reader import lookup
from phcsyncd.reader.causes import ConversionRequest, ConversionResult, Diagnosis, explain_cause
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.store import FollowsDevice, Store, handovers_of
from phcsyncd.stamps import as_buffer, as_stamp
from phcsyncd.status import Cause, Status


class Clock(native.Reader):
    """Converts one counter's stamps to times, and times to stamps.

    Get a Clock from `open`, `open_history` or `Alignment.clock`. It may be shared by threads and
    used after a fork. In a `with` statement, it is closed at the end of the block.

    `convert(stamp)` converts one stamp. It takes the keywords of `convert_many`, and returns a Time
    or raises NoTime, whose message gives the cause.

    A Clock over a history or an alignment can be pickled. A Clock from `open` cannot.

    Attributes:
        name: The clock's name.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._store: Store | None = None
        #: How far this process's time namespace shifts its stamps from those in the store.
        self._shift_ns = 0

    def convert_many(
        self,
        stamps: Any,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = True,
    ) -> Times:
        """Convert a batch of stamps to times.

        Args:
            stamps: A buffer of uint64, a column of pyarrow, pandas or Polars, or an iterable of
                integers.
            near_ns: The approximate CLOCK_REALTIME of the events, which selects among the wraps of
                the counter. Without it, stamps of a counter that has wrapped must be recent.
            within_ns: How far the events may be from `near_ns`. A stamp then gets a time only if
                the counter can have shown it exactly once in that window.
            to: The timescale: "realtime", "tai", "phc" or "utc". "utc" gives CLOCK_REALTIME with a
                bound to UTC.
            checked: Whether answers that are not yet final are checked against the system clock, to
                catch a step or slew that the daemon has not seen yet.

        Returns:
            Times, with an entry for each stamp. A stamp that gets no time raises nothing: its entry
                has NO_TIME, NO_BOUND and a status that says why.

        Raises:
            InvalidStamp: `stamps` holds something other than integers.
            TimescaleUnavailable: The clock cannot give times on the timescale `to`.
            Unavailable: The clock is closed, or a stamp is from when its name was another device's.
            Error: `near_ns` or `within_ns` is invalid.
        """
        store, values = self._open_store(), self._unshifted(as_buffer(stamps))
        window = lookup.window_around(near_ns, within_ns)
        times = lookup.convert_as_named(store, values, window, to, checked)
        self._update_finders(to)
        return with_index_of(stamps, times)

    def to_stamp(self, time_ns: int, *, checked: bool = True) -> Stamp:
        """Return the first counter value at or after a time.

        Args:
            time_ns: A CLOCK_REALTIME, in nanoseconds since 1970. It may be in the future, by up to
                the daemon's holdover limit.
            checked: Whether an answer that is not yet final is checked against the system clock.

        Returns:
            A Stamp. The counter showed its value, or will, within its bound of `time_ns`.

        Raises:
            NoTime: The time has no stamp. The error's `status` and message say why.
            InvalidStamp: `time_ns` is not an integer that fits in 64 bits.
            Unavailable: The clock is closed.
        """
        time_ns, store = lookup.as_time(time_ns), self._open_store()
        found = lookup.to_stamp(store, time_ns, checked)
        self._update_finders()
        if not found.status.has_time:
            reason = store.aligned and store.aligned.reason
            why = reason or lookup.explain_no_stamp(found.status, time_ns, store.extents())
            raise NoStamp(found.status, time_ns, why)
        return found._replace(stamp=found.stamp + self._shift_ns) if self._shift_ns else found

    def close(self) -> None:
        """Release the clock's memory and files. Later conversions raise Unavailable."""
        self._store = None
        self._use(None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if (store := self._store) is None:
            raise Unpicklable(f"the clock {self.name} is closed; open it again, and pickle that")
        return clock_over, (store,)

    def __repr__(self) -> str:
        return f"<phcsyncd.Clock {self.name!r}>"

    def _convert(
        self,
        stamp: Any,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = True,
    ) -> Time:
        """Convert one stamp, or raise NoTime with the cause. This is the slow path of `convert`."""
        value, store = as_stamp(stamp), self._open_store()
        stamps = self._unshifted(memoryview(array("Q", [value])))
        window = lookup.window_around(near_ns, within_ns)
        times = lookup.convert_as_named(store, stamps, window, to, checked)
        self._update_finders(to)
        [time] = times
        if time.status.has_time:
            return time
        diagnosis = Diagnosis.over(store)
        if time.status == Status.UNALIGNED:
            raise NoTime(time.status, stamp, diagnosis.why_unaligned(value))
        if time.status == Status.AMBIGUOUS:
            if to == "phc" and lookup.convert_in_window(store, stamps, window)[0].status.has_time:
                raise NoTime(time.status, stamp, lookup.AMBIGUOUS_ON_PHC)
            choices = [
                f"near_ns={ns}" for ns in lookup.recorded_candidates(store, stamps[0], window)
            ]
            raise NoTime(time.status, stamp, lookup.explain_ambiguous(choices) if choices else "")
        if time.status in (Status.STALE, Status.RETIRED) and isinstance(store, FollowsDevice):
            raise NoTime(time.status, stamp, store.why_not_served())
        if time.status != Status.OUT_OF_RANGE:
            raise NoTime(time.status, stamp)
        realtime = times
        if to != "realtime":
            realtime = lookup.convert_in_window(store, stamps, window, checked=checked)
        [cause] = diagnosis.causes(
            stamps, ConversionResult(times, realtime), ConversionRequest(window, to)
        )
        # `as_stamp` has turned a value that does not fit in 64 unsigned bits into 0.
        raise NoTime(
            time.status,
            stamp,
            explain_cause(Cause(cause) if value == stamp else Cause.TOO_WIDE, value),
        )

    def _unshifted(self, stamps: memoryview) -> memoryview:
        """Return stamps as the daemon would have read them, outside any time namespace."""
        if not (shift_ns := self._shift_ns):
            return stamps
        return memoryview(array("Q", (stamp and (stamp - shift_ns) % 2**64 for stamp in stamps)))

    def _open_store(self) -> Store:
        """Return the store, or raise Unavailable if the clock is closed."""
        store = self._store
        if store is None:
            raise Unavailable(f"the clock {self.name} is closed; open it again")
        return store

    def _update_finders(self, to: str = "realtime") -> None:
        """Give the C base class the store's current finders.

        C keeps its own references to the finders, and a store replaces its finder when it reloads,
        so this is called after every conversion that ran in Python. C gets none if the name was
        once another device's, or if stamps are shifted, so that `_convert` gives every answer.
        """
        if (store := self._store) and not (handovers_of(store) or self._shift_ns):
            self._use(store.finder, lookup.phc_of(store).finder if to == "phc" else None)
            if self._store is None:  # another thread has closed it meanwhile
                self.close()


def clock_over(store: Store, shift_ns: int = 0) -> Clock:
    """Return a Clock that converts through `store`, for stamps that are `shift_ns` ahead of it."""
    clock = Clock(store.name)
    clock._store, clock._shift_ns = store, shift_ns  # noqa: SLF001
    clock._update_finders()  # noqa: SLF001
    return clock
