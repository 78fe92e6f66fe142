# Columns are buffers of native integers. Rows and offsets are uint32, and a span is two offsets.

from _typeshed import ReadableBuffer, WriteableBuffer

_In = ReadableBuffer
_End = tuple[_In, _In, _In]
_Walk = tuple[int, bytearray, bytearray, bytearray, bytearray, bytearray]

# For a process that is about to work through many batches.
def keep_heap() -> None: ...

# Where each row ends, and the spans of each column asked for. None unless every row is one line
# of `width` cells, is no comment, and ends in `newline`.
def split_rows(
    text: _In, delimiter: bytes, newline: bytes, width: int, columns: _In, /
) -> tuple[bytearray, dict[int, bytearray]] | None: ...

# A Column's values and mask. A cell that is not plainly a stamp is INVALID, and may yet be one.
def read_stamps(text: _In, spans: _In, /) -> tuple[bytearray, bytearray]: ...
def read_texts(text: _In, spans: _In, errors: str, /) -> list[str]: ...

# The text, with the padding and a row's answers at each cut. The answers' columns lie end to end.
# If there are axes' cells, each status is followed by one: the first if its answer is blank.
def insert_answers(
    text: _In,
    cuts: _In,
    padding: _In,
    delimiter: bytes,
    blank: _In,
    endings: _In,
    numbers: _In,
    status: _In,
    axis_text: _In,
    axis_ends: _In,
    axis_codes: _In,
    /,
) -> bytearray: ...
def outline(column: _In, is_signed: bool, absent: int, /) -> tuple[int, ...]: ...

# Copies each byte that is not 0.
def overlay(under: WriteableBuffer, over: _In, /) -> None: ...
def take(column: _In, item_bytes: int, rows: _In, /) -> bytearray: ...

# The rows by their codes, each row's place among those, and where each code's rows end.
def sort_rows(codes: _In, code_count: int, /) -> tuple[bytearray, bytearray, bytearray]: ...

# The different values of a uint32 column, and each row's place among them.
def number_values(column: _In, /) -> tuple[bytearray, bytearray]: ...
def rows_above(column: _In, limit: int, /) -> bytearray: ...

# Adds to each bin's count, and returns how many lie below the first.
def count_bins(column: _In, low: int, width: int, counts: WriteableBuffer, /) -> int: ...
def walk_pcap(data: _In, is_big_endian: bool, units_per_s: int, link_type: int, /) -> _Walk: ...
def walk_pcapng(data: _In, start: int, is_big_endian: bool, link_types: _In, /) -> _Walk: ...

# Looks for each Ethernet frame's destination and source among some 6-byte addresses. A frame gets
# one byte for each: the address's number, from 1, or else OTHER_ADDRESS or NO_ADDRESS.
def match_addresses(
    data: _In, is_big_endian: bool, is_pcapng: bool, places: _In, addresses: _In, /
) -> tuple[bytearray, bytearray]: ...

# A time that the format can't hold, and NO_TIME, are written as 1970.
def date_packets(
    data: WriteableBuffer, is_big_endian: bool, is_pcapng: bool, places: _In, times_ns: _In, /
) -> None: ...

# 0 for what is no time.
def counts_as_ns(counts: _In, units_per_s: int, offset_s: int, /) -> bytearray: ...

# pcap's records as pcapng's blocks, of interface 0.
def as_packet_blocks(data: _In, is_big_endian: bool, counts: _In, /) -> bytearray: ...

# The rows where both times are over 0, and their delays and bounds.
def subtract_times(
    start_ns: _In, end_ns: _In, bound_ns: _In, /
) -> tuple[bytearray, bytearray, bytearray]: ...
def add_bounds(start_ns: _In, end_ns: _In, /) -> bytearray: ...

# Returns the ends' times. Where a delay is better told by counts, its end is its start plus that
# delay, and its bound is replaced. An end is its stamps, times and indices into the CountedRates.
# `steps_ns` is what coarse stamps add to each bound, or empty.
def count_delays(
    bound_ns: WriteableBuffer, start: _End, end: _End, steps_ns: _In, rates: _In, /
) -> bytearray: ...

# How many are negative, and how many by more than their bound, if they have one.
def count_negative(delay_ns: _In, bound_ns: _In, /) -> tuple[int, int]: ...

# The fields of Steps.
def add_steps(
    stamps: _In, previous: int, stamp_bits: int, wrap_bits: int, step: int, reach: int, /
) -> tuple[int, int, int, int, int, int, int]: ...

# Copies each time but NO_TIME to its row, which with no `rows` is `begin` plus its index. Returns
# the index of the last, or -1.
def place_times(by_row: WriteableBuffer, begin: int, rows: _In | None, times: _In, /) -> int: ...
