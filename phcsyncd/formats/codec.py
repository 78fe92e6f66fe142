"""What a file format is. Its file defines one of the three kinds here, for `registry`."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

from phcsyncd.columns import Column
from phcsyncd.formats.fields import TIMES, Added, Addition, Field
from phcsyncd.formats.input_file import InputFile
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: Is told why, and how many, when stamps can't even be found.
Reject = Callable[[str, int], None]
#: Of an output.
Piece = bytes | bytearray


class Shape(NamedTuple):
    """What tables must share to follow each other in one output."""

    columns: tuple[str, ...]
    #: The names of those that are converted.
    stamps: tuple[str, ...]
    #: Its kind of format, and if it is to be rendered, its encoding and delimiter.
    spelling: str
    #: Its columns', if its format has them.
    types: tuple[str, ...] = ()


class Coded(Sequence[str]):
    """A column of text, with no string for each row."""

    def __init__(self, texts: Sequence[str], indices: Integers) -> None:
        """Each of the texts is some row's. The indices are uint32."""
        self.texts, self.indices = texts, indices

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return [self.texts[i] for i in self.indices[row]]
        return self.texts[self.indices[row]]


class Batch(NamedTuple):
    """Some rows of a table."""

    #: One for each column asked for, but none twice.
    columns: Sequence[Column]
    #: Takes the cells of each of the Addition's stems, and
    #: returns the rows as they came, with them added.
    render: Callable[[Sequence[Added]], Piece] | None = None
    #: The cells of each of Wanted.labels, which may be Coded.
    labels: Sequence[Sequence[str]] = ()
    #: Every column, to be written in another format.
    fields: Callable[[], list[Field]] | None = None
    #: The same, if they came as a pyarrow.RecordBatch.
    record_batch: Any = None
    #: It has no rows, only a title or a header.
    is_head: bool = False
    #: The last batch of the head has it.
    shape: Shape | None = None

    @property
    def length(self) -> int:
        return len(self.columns[0].values) if self.columns else 0


class Wanted(NamedTuple):
    """What is asked of a table."""

    #: With none, the format's default.
    columns: Sequence[str]
    #: It is to be written out again, so it must not have the new columns yet.
    is_written: bool
    #: That is to be by `Batch.render`.
    is_rendered: bool = False
    #: Columns to be read as text.
    labels: Sequence[str] = ()
    #: Other names for `columns`. A table has one set or the other.
    other_names: Sequence[str] = ()
    addition: Addition = TIMES
    #: It is written only from a later reading, so this one needs no `Batch.fields`.
    is_read_again: bool = False


class TableFormat(NamedTuple):
    name: str
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, Wanted, Reject], Iterator[Batch]]
    is_text: bool
    #: Whether what it renders is what an output with a writer's suffix should hold.
    renders_as: Callable[[InputFile, str], bool] = lambda file, suffix: False
    #: If it does not render, the suffix of the format that it is written in by default.
    written_as: str = ""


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
        comments: Sequence[str] = (),
    ) -> None:
        self.number, self.name, self.link_type = number, name, link_type
        #: The format can have no other, so its times can't be left as they were.
        self.is_sole, self.comments = is_sole, comments
        self._units_per_s, self._offset_s = units_per_s, offset_s
        #: How much of a time the file may have cut off.
        self.lost_ns = -(-(10**9) // units_per_s) if units_per_s < 10**9 else 0

    def as_ns(self, count: int) -> int:
        """The file's own reading of a count; 0 if that is not a time."""
        time_ns = count * 10**9 // self._units_per_s + self._offset_s * 10**9
        return time_ns if 0 <= time_ns < 2**64 else 0

    def all_as_ns(self, counts: Integers) -> Integers:
        if (self._units_per_s, self._offset_s) == (10**9, 0):
            return counts
        if self._units_per_s >= 2**64:
            return array("Q", map(self.as_ns, counts))
        return bulk.view(bulk.counts_as_ns(counts, self._units_per_s, self._offset_s), "Q")


#: Which way a packet went, numbered as in pcapng's flags.
NO_DIRECTION, RECEIVED, SENT = 0, 1, 2
#: In place of a direction: the packet's cooked header shows that it has no hardware stamp.
FROM_ANY_DEVICE = 3

#: `bulk.match_addresses` for some packets. It takes the addresses, laid end to end.
MatchAddresses = Callable[[bytes], tuple[bytearray, bytearray]]


class Dates(NamedTuple):
    """The new times of some packets."""

    times_ns: Integers
    #: Says why, where the time is NO_TIME.
    statuses: bytes


class Packets(NamedTuple):
    """Some blocks of a capture."""

    #: Each interface's counts. An interface first comes, with none, where it is declared.
    columns: Mapping[Interface, Column]
    #: Returns the blocks with their new times. An interface with no answers keeps its own times.
    #: Use it up before asking for more packets.
    render: Callable[[Mapping[Interface, Dates]], Iterable[Piece]]
    #: A byte for each of an interface's packets.
    directions: Mapping[Interface, bytes] = {}
    #: Looks at an interface's packets as Ethernet frames. Use it before asking for more packets.
    match_addresses: Mapping[Interface, MatchAddresses] = {}
    #: Where each interface's packets come among all of these, in a format that has several.
    rows: Mapping[Interface, memoryview] = {}


class Remarks(NamedTuple):
    """Comments on a conversion, for a format that has a place for them. "" is none."""

    opening: str = ""
    #: Is asked once the interface has been declared.
    on_interface: Callable[[Interface], str] = lambda interface: ""
    #: Is asked after the last packet.
    closing: Callable[[], str] = str
    #: Classic pcap has no comments, so it gets this number in its header's unused `sigfigs` word.
    mark: int = 0
    #: Turns the word that an input has there into the comments that it stands for.
    comments_of_mark: Callable[[int], Sequence[str]] = lambda mark: ()


class CaptureFormat(NamedTuple):
    name: str
    recognises: Callable[[InputFile], bool]
    #: It is also given the output's suffix.
    read: Callable[[InputFile, str, Remarks, Reject], Iterator[Packets]]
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
