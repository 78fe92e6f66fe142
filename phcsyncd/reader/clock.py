"""Clock, the public face of a store."""

from array import array
from typing import Any, Self

from phcsyncd import native
from phcsyncd.answers import Time, Times, indexed_as
from phcsyncd.errors import NoStamp, NoTime, Unavailable, Unpicklable
from phcsyncd.reader import lookup
from phcsyncd.reader import lookup as inverse
from phcsyncd.reader import lookup as windows
from phcsyncd.reader.causes import Answers, Diagnosis, Question, explain
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.store import Store
from phcsyncd.stamps import as_buffer, as_stamp
from phcsyncd.status import Cause, Status


class Clock(native.Reader):
    """Converts one counter's stamps. It is safe across threads and forks.

    `convert(stamp)` takes the keywords of `convert_many`, and returns a Time or raises NoTime.
    Answers that are not yet final are checked against the system clock, unless `checked` is False.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._store: Store | None = None

    def convert_many(
        self,
        stamps: Any,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = True,
    ) -> Times:
        """Convert a uint64 buffer or an iterable. A stamp that gets no time has NO_TIME."""
        times = lookup.convert(
            self._open_store(), as_buffer(stamps), near_ns, to, within_ns=within_ns, checked=checked
        )
        self._follow_store(to)
        return indexed_as(stamps, times)

    def to_stamp(self, time_ns: int, *, checked: bool = True) -> Stamp:
        """Return the first stamp at or after a CLOCK_REALTIME, or raise NoTime.

        The time may be still to come, by up to the holdover limit.
        """
        time_ns, store = inverse.as_time(time_ns), self._open_store()
        found = inverse.to_stamp(store, time_ns, checked)
        self._follow_store()
        if not found.status.has_time:
            reason = store.aligned and store.aligned.reason
            why = reason or inverse.explain(found.status, time_ns, store.extents())
            raise NoStamp(found.status, time_ns, why)
        return found

    def close(self) -> None:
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
        """All of `convert` that C leaves to Python."""
        value, store = as_stamp(stamp), self._open_store()
        stamps = memoryview(array("Q", [value]))
        window = windows.around(near_ns, within_ns)
        times = lookup.convert_in(store, stamps, window, to, checked)
        self._follow_store(to)
        [time] = times
        if time.status.has_time:
            return time
        diagnosis = Diagnosis.over(store)
        if time.status == Status.UNALIGNED:
            raise NoTime(time.status, stamp, diagnosis.why_unaligned(value))
        if time.status == Status.AMBIGUOUS:
            choices = [f"near_ns={ns}" for ns in windows.recorded_moments(store, value, window)]
            raise NoTime(time.status, stamp, windows.offer(choices) if choices else "")
        if time.status != Status.OUT_OF_RANGE:
            raise NoTime(time.status, stamp)
        plain = times
        if to != "realtime":
            plain = lookup.convert_in(store, stamps, window, checked=checked)
        [cause] = diagnosis.causes(stamps, Answers(times, plain), Question(window, to))
        # What no counter can show came here as 0.
        raise NoTime(
            time.status, stamp, explain(Cause(cause) if value == stamp else Cause.TOO_WIDE, value)
        )

    def _open_store(self) -> Store:
        store = self._store
        if store is None:
            raise Unavailable(f"the clock {self.name} is closed; open it again")
        return store

    def _follow_store(self, to: str = "realtime") -> None:
        """C converts by our own references to finders, which the stores may have replaced."""
        if store := self._store:
            self._use(store.finder, lookup.phc_of(store).finder if to == "phc" else None)
            if self._store is None:  # another thread has closed it meanwhile
                self.close()


def clock_over(store: Store) -> Clock:
    clock = Clock(store.name)
    clock._store = store  # noqa: SLF001
    clock._follow_store()  # noqa: SLF001
    return clock
