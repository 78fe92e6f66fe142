"""The exceptions that users see, and helpers for writing their messages.

Every message names the cause and the fix. The command line prints an `Error` as one line, and shows
a traceback for unexpected exceptions. The classes that `phcsyncd` does not export are subclasses of
ones that it does, and users catch them by those bases. Exceptions with their own constructor define
`__reduce__`, so that they can be pickled and returned from a worker process.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from phcsyncd.status import ADVICE, STATUS_WORDS, Status

#: The most clock names that a message lists. An alignment may have thousands.
_MOST_LISTED = 64
#: An unknown name with one of these in it was probably meant for one of the system's own clocks.
_SYSTEM_CLOCK_WORDS = ("clock_", "mono", "time", "raw", "system", "wall", "steady")


class Error(Exception):
    """The base class of phcsyncd's own exceptions."""


class OptionError(Exception):
    """A command's options are wrong, as was found only once its work had begun.

    The command reports it as a usage error. It is not an `Error`, so that code which skips one bad
    input and goes on to the next does not catch it.
    """


class Unavailable(Error):
    """The daemon, its shared memory, a history or an alignment can't be reached or read."""


class Unpicklable(Unavailable, TypeError):
    """A clock can't be pickled for another process. Catch it as Unavailable or TypeError."""


class InvalidStamp(Error, TypeError, ValueError):
    """A value that was given as a stamp has the wrong type or form, such as a float.

    It is also a TypeError and a ValueError.
    """


class InvalidTime(InvalidStamp):
    """A value that was given as a time has the wrong type or form. Catch it as InvalidStamp."""


class TimescaleUnavailable(Error):
    """The time can't be given on the timescale that was asked for."""


class NoSuchClock(Error):
    """No clock has the name that was given.

    `clock` is that name, and `known` is a sorted list of the names that exist.
    """

    def __init__(self, clock: str, known: Iterable[str] = (), _hint: str = "") -> None:
        self.clock, self.known, self._hint = clock, sorted(known), _hint
        names = printable(format_names(self.known, _MOST_LISTED))
        others = f"the clocks are {names}" if self.known else "there are none"
        if any(word in clock.lower() for word in _SYSTEM_CLOCK_WORDS):
            others += "; the system's own are realtime, monotonic and monotonic_raw"
        super().__init__(f"no clock is named {clock[:80]!r}; {others}{_hint and f'; {_hint}'}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.clock, self.known, self._hint)


class NoTime(Error):
    """A stamp could not be converted to a time.

    `stamp` is the stamp, and `status` is the `Status` that says why.
    """

    def __init__(self, status: Status, stamp: int, hint: str = "") -> None:
        self.status, self.stamp, self._hint = status, stamp, hint
        super().__init__(f"stamp {stamp} is {STATUS_WORDS[status]}: {hint or ADVICE[status]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.stamp, self._hint)


class NoStamp(NoTime):
    """A time could not be converted to a stamp. Catch it as NoTime, whose `stamp` is then 0."""

    def __init__(self, status: Status, time_ns: int, hint: str) -> None:
        super().__init__(status, 0, hint)
        self.time_ns = time_ns
        self.args = (f"time {time_ns} is {STATUS_WORDS[status]}: {hint}",)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.time_ns, self._hint)


def format_names(names: Sequence[str], most: int = 8) -> str:
    """Join up to `most` names with commas for a message, and say how many more there are."""
    more = len(names) - most
    return ", ".join(name[:200] for name in names[:most]) + f" and {more:,} more" * (more > 0)


def printable(text: str) -> str:
    """Escape the characters that could break a log line or control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
