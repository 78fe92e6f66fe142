"""What a file format is. Its file defines one of the three kinds here, for `registry`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.columns import Column
from phcsyncd.formats.input_file import InputFile

#: Is told why, and how many, when stamps can't even be found.
Reject = Callable[[str, int], None]


class Batch(NamedTuple):
    """Some rows of a table."""

    #: One for each column asked for, but none twice.
    columns: Sequence[Column]
    #: Takes each column's answers, and returns the rows with them added.
    render: Callable[[Sequence[Times]], bytes]


class Wanted(NamedTuple):
    """What is asked of a table."""

    #: With none, the format's default.
    columns: Sequence[str]
    #: It is to be written out again, so it must not have the new columns yet.
    is_rendered: bool


class TableFormat(NamedTuple):
    name: str
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, Wanted, Reject], Iterator[Batch]]
    is_text: bool


class Interface:
    """One of a capture's interfaces. Another section's, of the same number, is another."""

    def __init__(
        self,
        number: int,
        name: str,
        link_type: int,
        units_per_s: int,
        offset_s: int = 0,
        is_sole: bool = False,
    ) -> None:
        self.number, self.name, self.link_type = number, name, link_type
        #: The format can have no other, so its times can't be left as they were.
        self.is_sole = is_sole
        self._units_per_s, self._offset_ns = units_per_s, offset_s * 10**9
        self.counts_ns = (units_per_s, offset_s) == (10**9, 0)

    def as_ns(self, count: int) -> int:
        """The file's own reading of a count; 0 if that is not a time."""
        time_ns = count * 10**9 // self._units_per_s + self._offset_ns
        return time_ns if 0 <= time_ns < 2**64 else 0


#: Which way a packet went, numbered as in pcapng's flags.
NO_DIRECTION, RECEIVED, SENT = 0, 1, 2


class Dates(NamedTuple):
    """The new times of some packets."""

    times_ns: Sequence[int]
    #: Says why, where the time is NO_TIME.
    statuses: bytes


class Packets(NamedTuple):
    """Some blocks of a capture."""

    #: Each interface's counts. An interface first comes, with none, where it is declared.
    columns: Mapping[Interface, Column]
    #: Returns the blocks with their new times. An interface with no answers keeps its own times.
    #: Use it up before asking for more packets.
    render: Callable[[Mapping[Interface, Dates]], Iterable[bytes | bytearray]]
    #: A byte for each of an interface's packets. It may be empty if all would be NO_DIRECTION.
    directions: Callable[[Interface], bytes] = lambda interface: b""


class CaptureFormat(NamedTuple):
    name: str
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, Reject], Iterator[Packets]]
    is_text: bool = False


class IntervalFormat(NamedTuple):
    """A log that holds no stamps, only the time between events."""

    name: str
    recognises: Callable[[InputFile], bool]
    #: Takes the names of two events, and yields the nanoseconds from one to the other.
    read: Callable[[InputFile, str, str, Reject], Iterator[int]]
    #: Why it can't be converted, and what to do instead.
    no_wall_time: str
    is_text: bool = True


Format = TableFormat | CaptureFormat | IntervalFormat
