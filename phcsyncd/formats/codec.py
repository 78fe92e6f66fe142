"""The interface between file formats and the code that converts their stamps.

A format's module defines a `TableFormat`, a `CaptureFormat` or an `IntervalFormat`, and `registry`
lists it. Each has a function that recognises a file and a function that reads it.

A table is read as a series of `TableBatch`, which holds the stamps and what is needed to write the
rows again. A capture is read as a series of `PacketBatch`. The caller converts its stamps, and
passes the times to its `render`, which returns that part of the file with the times in it.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from phcsyncd.columns import Column
from phcsyncd.formats.cells import Cells, RowText
from phcsyncd.formats.fields import TIME_COLUMNS, AddedColumns
from phcsyncd.formats.input_file import InputFile
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers

#: A codec calls this with a reason and a number of stamps when part of a file is too malformed to
#: yield a row, such as a truncated last record. With no stamps, the reason is only a warning.
RejectCallback = Callable[[str, int], None]
#: Some consecutive bytes of an output file.
OutputChunk = bytes | bytearray


class TableSchema(NamedTuple):
    """The properties that tables must share to be concatenated in one output."""

    columns: tuple[str, ...]
    #: The names of the columns of stamps.
    stamps: tuple[str, ...]
    #: The format in words, for messages. It includes the encoding and the delimiter if the table is
    #: written back in its own format.
    format_description: str
    #: The type of each column, if the format has types.
    types: tuple[str, ...] = ()


class EncodedLabels(Sequence[str]):
    """A dictionary-encoded column of text, which avoids creating a string for each row."""

    def __init__(self, texts: Sequence[str], indices: Integers) -> None:
        """`indices` has a uint32 index into `texts` for each row. Every text must be used."""
        self.texts, self.indices = texts, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: Any) -> Any:
        return self.texts[self.indices[row]]


class TableBatch(NamedTuple):
    """Consecutive rows of a table, with their stamps parsed and the means to write them again."""

    #: The stamps of each requested column. A column that was requested twice appears once.
    columns: Sequence[Column]
    #: The original lines, if the request `is_rendered`.
    rows: RowText | None = None
    #: The text of each column in `TableRequest.labels`. A column may be `EncodedLabels`.
    labels: Sequence[Sequence[str]] = ()
    #: All the columns, if the request `needs_fields`: by name, or as a pyarrow.RecordBatch.
    fields: Mapping[str, Cells] = {}
    record_batch: Any = None
    #: Whether the batch holds only what precedes the rows, such as a title or a header.
    is_head: bool = False
    #: The table's schema, which is set only on the last batch before the rows.
    table_schema: TableSchema | None = None

    @property
    def length(self) -> int:
        """The number of rows."""
        return len(self.columns[0].values) if self.columns else 0


class TableRequest(NamedTuple):
    """What the caller wants a codec to read from a table, and what it will do with the rows."""

    #: The names or numbers of the columns of stamps. If empty, the format's default column is read.
    columns: Sequence[str]
    #: Whether the table will be written with added columns, which it must not already have.
    is_written: bool
    #: Whether it will be written in its own format, from `TableBatch.rows`.
    is_rendered: bool = False
    #: The columns to read as text, such as the one that names each row's clock.
    labels: Sequence[str] = ()
    #: Alternative names for `columns`. A table may use either set of names, but not both.
    other_names: Sequence[str] = ()
    addition: AddedColumns = TIME_COLUMNS
    #: Whether the output will come from a second pass over the file, so that this pass need not
    #: read the columns for `TableBatch.fields`.
    is_read_again: bool = False

    @property
    def needs_fields(self) -> bool:
        """Whether this pass writes the table in another format, and so needs every column."""
        return self.is_written and not (self.is_rendered or self.is_read_again)


class TableFormat(NamedTuple):
    """A format that holds rows, with stamps in some of their columns."""

    name: str
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, TableRequest, RejectCallback], Iterator[TableBatch]]
    is_text: bool
    #: Returns whether `TableBatch.rows` are in the right format for an output with this suffix.
    renders_as: Callable[[InputFile, str], bool] = lambda file, suffix: False
    #: For a format without `TableBatch.rows`, the suffix of its default output format.
    written_as: str = ""


#: A packet's direction, with the values of pcapng's flags.
NO_DIRECTION, RECEIVED, SENT = 0, 1, 2
#: Replaces the direction if the packet's Linux cooked header shows that it has no hardware stamp:
#: it was captured on the "any" device, or on a tunnel.
FROM_ANY_DEVICE = 3
#: The link type whose packets begin with a second stamp, which Wireshark prefers in pcap.
ERF = 197


class Packets(NamedTuple):
    """One interface's packets in a batch. They are valid until the next batch is read."""

    #: The raw timestamps.
    column: Column
    #: The direction of each packet, one byte for each.
    directions: bytes | bytearray
    places: bulk.PacketPlaces
    #: The packets' positions among all those of the batch, or None if there are no others.
    rows: "Integers | None" = None


class CaptureInterface:
    """A network interface that a capture declares, with the unit and offset of its timestamps.

    Instances are compared by identity, because each section of a pcapng file numbers its interfaces
    from 0 again.
    """

    def __init__(
        self,
        number: int,
        name: str,
        link_type: int,
        units_per_s: int,
        offset_s: int = 0,
        is_only_interface: bool = False,
        comments: Sequence[str] = (),
    ) -> None:
        self.number, self.name, self.link_type = number, name, link_type
        #: `is_only_interface` is true for classic pcap, whose one interface must have a clock.
        self.is_only_interface, self.comments = is_only_interface, comments
        self._units_per_s, self._offset_s, self._packet_count = units_per_s, offset_s, 0
        #: The most that the file's timestamp unit can have truncated from a time.
        self.truncation_ns = -(-(10**9) // units_per_s) if units_per_s < 10**9 else 0

    def as_ns(self, count: int) -> int:
        """Return a raw timestamp in nanoseconds, or 0 if that does not fit in a uint64."""
        time_ns = count * 10**9 // self._units_per_s + self._offset_s * 10**9
        return time_ns if 0 <= time_ns < 2**64 else 0

    def column(self, counts: Integers) -> Column:
        """Return the raw timestamps of the next packets, which messages number from 1."""
        number, first = self.number, self._packet_count + 1
        self._packet_count += len(counts)
        return Column(counts, lambda i: f"interface {number}, packet {first + i}")

    def all_as_ns(self, counts: Integers) -> Integers:
        """Apply `as_ns` to an array of raw timestamps, in C where the unit allows."""
        if (self._units_per_s, self._offset_s) == (10**9, 0):
            return counts
        if self._units_per_s >= 2**64:
            return array("Q", map(self.as_ns, counts))
        return bulk.view(bulk.counts_as_ns(counts, self._units_per_s, self._offset_s), "Q")

    def set_times(self, packets: Packets, times_ns: Integers) -> None:
        """Overwrite the packets' timestamps, in nanoseconds. NO_TIME becomes 1970."""
        bulk.set_packet_times(*packets.places, times_ns)
        if self.link_type == ERF:
            bulk.set_erf_times(*packets.places, times_ns)


class PacketTimes(NamedTuple):
    """The converted times of one interface's packets in a batch."""

    times_ns: Integers
    #: The row and the status of each packet whose time is NO_TIME. It can be iterated once.
    untimed: Iterable[tuple[int, int]]


class PacketBatch(NamedTuple):
    """Consecutive blocks of a capture, with the packets among them."""

    #: Each interface's packets. An interface first appears, with None, in the batch declaring it.
    packets: Mapping[CaptureInterface, Packets | None]
    #: Returns the blocks with their new times. An interface that is missing from the argument keeps
    #: its own times. Consume the result before reading the next batch, which may reuse the buffer.
    render: Callable[[Mapping[CaptureInterface, PacketTimes]], Iterable[OutputChunk]]
    #: Whether a later packet may yet show that these timestamps are not in the declared unit.
    is_provisional: bool = False
    #: Why the timestamps can be read only as ticks, or "" if they can also be read as times.
    why_not_times: str = ""


class CaptureComments(NamedTuple):
    """The comments that record a conversion in the output capture. An empty one is not written.

    `convert.captures.CaptureConverter.convert` supplies the texts and the functions.
    """

    #: The comment on the first section header.
    opening: str = ""
    #: Returns a declared interface's comment, which is empty if the interface keeps its times.
    on_interface: Callable[[CaptureInterface], str] = lambda interface: ""
    #: Returns the final comment. It is called after the last packet is rendered.
    closing: Callable[[], str] = str
    #: Classic pcap has no comments, so it gets this number in its header's unused `sigfigs` word.
    marker: int = 0
    #: Returns the comments that are equivalent to the `sigfigs` word of a classic pcap input.
    comments_of_marker: Callable[[int], Sequence[str]] = lambda marker: ()
    #: Tells the user of something that the output lacks, and that is not a packet.
    warn: Callable[[str], None] = lambda text: None


class CaptureFormat(NamedTuple):
    """A format that holds packets, whose timestamps are replaced by the converted times."""

    name: str
    recognises: Callable[[InputFile], bool]
    #: The second argument is the output's suffix, which can select the output format.
    read: Callable[[InputFile, str, CaptureComments, RejectCallback], Iterator[PacketBatch]]
    is_text: bool = False


class IntervalFormat(NamedTuple):
    """A log that holds no stamps, only the time between events."""

    name: str
    recognises: Callable[[InputFile], bool]
    #: Takes the names of two events, and yields the nanoseconds from one to the other.
    read: Callable[[InputFile, str, str, RejectCallback], Iterator[int]]
    #: The error message for `convert`: why the log gives no wall time, and what to do instead.
    no_wall_time: str
    is_text: bool = True


Format = TableFormat | CaptureFormat | IntervalFormat
