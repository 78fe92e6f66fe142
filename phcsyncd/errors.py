"""The errors that users see. Each message names the cause and the cure."""

from collections.abc import Iterable, Sequence
from typing import Any

from phcsyncd.status import ADVICE, STATUS_WORDS, Status

#: An alignment may have thousands of clocks.
_MOST_LISTED = 64


class Error(Exception):
    """The base of every error that phcsyncd raises."""


class OptionError(Exception):
    """A command's options are wrong, as was found only once its work had begun.

    The command reports it as a usage error. It is not an `Error`, so that code which skips one bad
    input and goes on to the next does not catch it.
    """


class Unavailable(Error):
    """The daemon, a timeline, a history or an alignment can't be reached or read."""


class Unpicklable(Unavailable, TypeError):
    """A clock can't be sent to another process. Users know it by its bases."""


class InvalidStamp(Error, TypeError, ValueError):
    """What was given as a stamp is not one."""


class InvalidTime(InvalidStamp):
    """What was given as a time is not one. Users know it by its base."""


class TimescaleUnavailable(Error):
    """The time can't be given on the timescale that was asked for."""


class NoSuchClock(Error):
    """No clock has that name. `known` lists those that exist."""

    def __init__(self, clock: str, known: Iterable[str] = (), _hint: str = "") -> None:
        self.clock, self.known, self._hint = clock, sorted(known), _hint
        names = printable(listed(self.known, _MOST_LISTED))
        others = f"the clocks are {names}" if self.known else "there are none"
        super().__init__(f"no clock is named {clock[:80]!r}; {others}{_hint and f'; {_hint}'}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.clock, self.known, self._hint)


class NoTime(Error):
    """A stamp got no time. `status` says why."""

    def __init__(self, status: Status, stamp: int, hint: str = "") -> None:
        self.status, self.stamp, self._hint = status, stamp, hint
        super().__init__(f"stamp {stamp} is {STATUS_WORDS[status]}: {hint or ADVICE[status]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.stamp, self._hint)


class NoStamp(NoTime):
    """A time got no stamp. Users know it by its base, whose `stamp` is then 0."""

    def __init__(self, status: Status, time_ns: int, hint: str) -> None:
        super().__init__(status, 0, hint)
        self.time_ns = time_ns
        self.args = (f"time {time_ns} is {STATUS_WORDS[status]}: {hint}",)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.time_ns, self._hint)


def listed(names: Sequence[str], most: int = 8) -> str:
    more = len(names) - most
    return ", ".join(name[:200] for name in names[:most]) + f" and {more:,} more" * (more > 0)


def printable(text: str) -> str:
    """Escape what could break a log line or drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
