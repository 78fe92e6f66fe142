"""The functions of the extension that is built from the C files in this folder.

A column is a buffer of native integers, and a new one is returned as a bytearray. Row numbers and
offsets are uint32, and a span is two offsets. An argument of the wrong size raises ValueError.
"""

from _typeshed import ReadableBuffer, WriteableBuffer

_In = ReadableBuffer
_Column = tuple[int, bool, bytes, bytes, _In, _In, _In, _In]
_JsonKeys = dict[tuple[int, bytes, int], int]
_End = tuple[_In, _In, _In]
_PacketIndex = tuple[int, bytearray, bytearray, bytearray, bytearray, bytearray]

def keep_heap() -> None:
    """Make malloc keep freed memory, in a process that is about to work through many batches."""

def split_rows(
    text: _In, delimiter: bytes, newline: bytes, width: int, columns: _In, /
) -> tuple[bytearray, dict[int, bytearray]] | None:
    """Return where each row ends, and the spans of the cells of each column in `columns`.

    Return None unless every row is one line of `width` cells, is not a comment, and ends in
    `newline`.
    """

def read_stamps(text: _In, spans: _In, /) -> tuple[bytearray, bytearray]:
    """Parse cells into a Column's values and mask.

    A cell in an unusual form is marked INVALID, though Python may still find that it is a stamp.
    """

def read_texts(text: _In, spans: _In, errors: str, /) -> list[str]:
    """Return the cells unquoted, and decoded from UTF-8 with the error handler `errors`."""

def gather_cells(
    text: _In, spans: _In, quoting: int, /
) -> tuple[bytearray, bytearray, bytearray, bool]:
    """Return the cells unquoted, as values, offsets and validity, and whether any is a JSON string.

    An empty cell is null, unless it is a JSON string.
    """

def validity_of_times(numbers: _In, firsts: _In, /) -> bytearray:
    """Return the validity of an int64 column that is null where it or `firsts` is NO_TIME."""

def fitting_types(values: _In, offsets: _In, validity: _In, types: int, /) -> int:
    """Return those bits of `types`, a CellType, in which every cell would be printed unchanged."""

def insert_cells(text: _In, cuts: _In, delimiter: bytes, columns: list[_Column], /) -> bytearray:
    """Return the text with a cell of each column inserted at each offset in `cuts`.

    A column is its CellStyle, whether a quote follows each cell, the bytes before each cell, the
    bytes for a null, and the values, offsets, validity and codes of its `Cells`. Text is quoted for
    CSV with this `delimiter`, or if that is NUL, escaped for JSON.
    """

def index_json_lines(
    text: _In, /
) -> tuple[int, _JsonKeys, bytearray, bytearray, bytearray, bytearray, bytearray, bytearray]:
    """Return the fields of a JsonIndex."""

def member_spans(
    text: _In, members: _In, rows: int, width: int, columns: _In, ranks: _In, /
) -> tuple[bytearray, bytearray]:
    """Return the spans of `width` columns of JSON values, end to end, and a byte for each span.

    `columns` and `ranks` have a uint32 and a byte for each key. A row's value comes from its key
    of the highest rank, and rank 0 is left out. The byte is 1 if the row has two different values
    of that rank. The span is then empty, as it is for a null or a missing member.
    """

def column_statistics(column: _In, is_signed: bool, absent: int, /) -> tuple[int, ...]:
    """Return the fields of ColumnStatistics."""

def overlay(under: WriteableBuffer, over: _In, /) -> None:
    """Copy each byte of `over` that is not 0 into `under`."""

def stamps_as_ns(
    column: _In, skipped: _In, unit_ns: int, is_packed: bool, /
) -> tuple[bytearray, bytearray]:
    """Unpack or scale the rows that are 0 in `skipped`. Also return a mask of INVALID rows."""

def take(column: _In, item_bytes: int, rows: _In, /) -> bytearray:
    """Return the column's items at the given rows."""

def sort_rows(codes: _In, code_count: int, /) -> tuple[bytearray, bytearray, bytearray]:
    """Return the rows stably sorted by code, each row's index among them, and each code's end."""

def number_values(column: _In, /) -> tuple[bytearray, bytearray]:
    """Return the distinct values of a uint32 column, and each row's index among them."""

def rows_above(column: _In, limit: int, /) -> bytearray:
    """Return the rows of an int64 column whose value is greater than `limit`."""

def count_bins(column: _In, low: int, width: int, counts: WriteableBuffer, /) -> int:
    """Add an int64 column to a histogram that starts at `low`. Return how many are below that."""

def walk_pcap(
    data: _In, is_big_endian: bool, units_per_s: int, link_type: int, /
) -> tuple[_PacketIndex, tuple[int, int, bool]]:
    """Return the fields of a PacketIndex that both formats have, and those that only pcap has."""

def walk_pcapng(data: _In, start: int, is_big_endian: bool, link_types: _In, /) -> _PacketIndex:
    """Return the fields of a PacketIndex, for pcapng."""

def match_addresses(
    data: _In, is_big_endian: bool, is_pcapng: bool, offsets: _In, addresses: _In, /
) -> tuple[bytearray, bytearray]:
    """Look up each Ethernet frame's destination and source among some 6-byte addresses.

    Return a column for each, with a byte a frame: the address's number from 1, or else
    OTHER_ADDRESS or NO_ADDRESS.
    """

def read_erf_times(
    data: _In, is_big_endian: bool, is_pcapng: bool, offsets: _In, times_ns: _In, limit_ns: int, /
) -> tuple[bytearray, int]:
    """Return the time in each packet's ERF header, or its row of `times_ns` if that has none.

    Also return the first row whose two times are over `limit_ns` apart, or -1. A 0 is no time.
    """

def rows_not_sent(directions: _In, dates_ns: _In, least_ns: int, most_ns: int, /) -> bytearray:
    """Return the rows of all packets but the sent ones that are dated from least to most."""

def replace_times(times_ns: _In, rows: _In, new_ns: _In, /) -> bytearray:
    """Return a copy of `times_ns` that has the values of `new_ns` at the given rows."""

def rows_going_back(times_ns: _In, limit_ns: int, /) -> bytearray:
    """Return the rows whose time is over `limit_ns` before the previous row's, if both have one."""

def set_erf_times(
    data: WriteableBuffer, is_big_endian: bool, is_pcapng: bool, offsets: _In, times_ns: _In, /
) -> None:
    """As `set_packet_times`, for the stamps in the packets' ERF headers."""

def set_packet_times(
    data: WriteableBuffer, is_big_endian: bool, is_pcapng: bool, offsets: _In, times_ns: _In, /
) -> None:
    """Overwrite the packets' times. NO_TIME, or a time that the format can't hold, becomes 1970."""

def counts_as_ns(counts: _In, units_per_s: int, offset_s: int, /) -> bytearray:
    """Return packets' timestamps in nanoseconds, with 0 for any that does not fit in a uint64."""

def as_packet_blocks(data: _In, is_big_endian: bool, times_ns: _In, /) -> bytearray:
    """Return pcap records as pcapng packet blocks of interface 0, with these times."""

def subtract_times(
    start_ns: _In, end_ns: _In, bound_ns: _In, /
) -> tuple[bytearray, bytearray, bytearray]:
    """Return the rows in which both times are positive, and those rows' delays and bounds."""

def add_bounds(start_ns: _In, end_ns: _In, /) -> bytearray:
    """Return the sum of two columns of bounds, saturating at the largest int64."""

def count_delays(
    bound_ns: WriteableBuffer, start: _End, end: _End, steps_ns: _In, rates: _In, /
) -> bytearray:
    """Take each delay from the stamps' counts where that is better, and return the end times.

    In such a row the end time becomes the start plus that delay, and `bound_ns` is replaced.
    `start` and `end` each hold stamps, times, and indices into `rates`, an array of CountedRate.
    `steps_ns` is what the stamps' coarse resolution adds to each bound, or is empty.
    """

def count_negative(delay_ns: _In, bound_ns: _In, /) -> tuple[int, int]:
    """Return how many delays are negative, and how many by more than their bound, if any."""

def add_steps(
    stamps: _In, previous: int, stamp_bits: int, wrap_bits: int, max_step: int, reach: int, /
) -> tuple[int, int, int, int, int, int, int]:
    """Return the fields of StepSum."""

def place_times(by_row: WriteableBuffer, begin: int, rows: _In | None, times: _In, /) -> int:
    """Copy each time but NO_TIME to its row of `by_row`. Return the last one's index, or -1.

    If `rows` is None, a time's row is `begin` plus its index.
    """
