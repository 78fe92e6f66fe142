"""Clock, the public face of a store."""

from array import array
from typing import Any, Self

from phcsyncd import native
from phcsyncd.answers import Time, Times
from phcsyncd.clock import lookup
from phcsyncd.clock.causes import Answers, Diagnosis, Question, explain
from phcsyncd.clock.store import Store
from phcsyncd.errors import NoTime, Unavailable
from phcsyncd.stamps import as_buffer, as_stamp
from phcsyncd.status import Cause, Status


class Clock(native.Reader):
    """Converts one counter's stamps. It is safe across threads and forks.

    `convert(stamp)` takes the keywords of `convert_many`, and returns a Time or raises NoTime.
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
        checked: bool = False,
    ) -> Times:
        """Convert a uint64 buffer or an iterable. A stamp that gets no time has NO_TIME."""
        times = lookup.convert(
            self._open_store(), as_buffer(stamps), near_ns, to, within_ns=within_ns, checked=checked
        )
        self._follow_store()
        return times

    def close(self) -> None:
        self._store = self._finder = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<phcsyncd.Clock {self.name!r}>"

    def _convert(
        self,
        stamp: Any,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = False,
    ) -> Time:
        """All of `convert` that C leaves to Python."""
        value, store = as_stamp(stamp), self._open_store()
        stamps = memoryview(array("Q", [value]))
        times = lookup.convert(store, stamps, near_ns, to, within_ns=within_ns, checked=checked)
        self._follow_store()
        [time] = times
        if time.status.has_time:
            return time
        if time.status != Status.OUT_OF_RANGE:
            raise NoTime(time.status, stamp)
        question = Question(near_ns, within_ns, to)
        plain = times if question.is_plain else lookup.convert(store, stamps, near_ns)
        [cause] = Diagnosis.over(store, question).causes(stamps, Answers(times, plain))
        # What no counter can show came here as 0.
        raise NoTime(
            time.status, stamp, explain(Cause(cause) if value == stamp else Cause.TOO_WIDE, value)
        )

    def _open_store(self) -> Store:
        store = self._store
        if store is None:
            raise Unavailable(f"the clock {self.name} is closed; open it again")
        return store

    def _follow_store(self) -> None:
        """C converts by our own reference to the finder, which the store may have replaced."""
        store = self._store
        if store and self._finder is not store.finder:
            self._finder = store.finder


def clock_over(store: Store) -> Clock:
    clock = Clock(store.name)
    clock._store, clock._finder = store, store.finder  # noqa: SLF001
    return clock
