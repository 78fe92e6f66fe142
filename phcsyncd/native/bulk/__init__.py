"""The C extension `_loops`, which has the inner loops over users' files, and its Python types.

The loops split and write CSV and JSON Lines, index and rewrite packet captures, and do a few array
operations. They work on whole columns, which are buffers of native integers, so no Python code runs
for each row. This module gives their results names and item types. No other module imports
`_loops`, and _loops.pyi documents it.

It is separate from `_core` so that readers and samplers do not load it.
"""

import enum
from array import array
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from phcsyncd.native.bulk import _loops

#: A column of native integers.
Integers: TypeAlias = "memoryview | array[int]"

# _loops.pyi describes these.
add_bounds = _loops.add_bounds
as_packet_blocks = _loops.as_packet_blocks
count_bins = _loops.count_bins
count_delays = _loops.count_delays
count_negative = _loops.count_negative
counts_as_ns = _loops.counts_as_ns
fitting_types = _loops.fitting_types
gather_cells = _loops.gather_cells
insert_cells = _loops.insert_cells
keep_heap = _loops.keep_heap
match_addresses = _loops.match_addresses
member_spans = _loops.member_spans
overlay = _loops.overlay
place_times = _loops.place_times
read_erf_times = _loops.read_erf_times
read_stamps = _loops.read_stamps
read_texts = _loops.read_texts
replace_times = _loops.replace_times
rows_going_back = _loops.rows_going_back
rows_not_sent = _loops.rows_not_sent
set_erf_times = _loops.set_erf_times
set_packet_times = _loops.set_packet_times
split_rows = _loops.split_rows
stamps_as_ns = _loops.stamps_as_ns
subtract_times = _loops.subtract_times
validity_of_times = _loops.validity_of_times

#: For `gather_cells`: how the cells are quoted in their text.
NO_QUOTING, CSV_QUOTING, JSON_QUOTING = range(3)
#: From `match_addresses`: an address that is not in the list, and a frame too short to have one.
OTHER_ADDRESS, NO_ADDRESS = 0, 255


def view(data: bytes | bytearray | memoryview, code: Any) -> memoryview:
    """Return a view of the bytes as integers of the `struct` type `code`."""
    integers: memoryview = memoryview(data).cast(code)
    return integers


class CellStyle(enum.IntEnum):
    """How `insert_cells` writes a column. The first two are of 64-bit integers, and the rest text.

    REALS are spelled as Python prints them, and BARE_REALS without the ".0" of whole numbers.
    """

    SIGNED, UNSIGNED, VERBATIM, ESCAPED, REALS, BARE_REALS = range(6)


class JsonIndex(NamedTuple):
    """The lines in a chunk of JSON Lines. Each line that is a valid object is a row."""

    line_count: int
    #: The number of each key, in order. A key is its parent's number or -1, its name in quotes,
    #: and whether its value is an object that has members.
    keys: dict[tuple[int, bytes, int], int]
    #: A byte for each key, which is 0 if only invalid lines have it.
    is_used: bytearray
    #: The members of all the rows, for `member_spans`.
    members: bytearray
    #: For each row: a byte that is 1 if it has no members, its line's index, and the offset of its
    #: closing brace.
    is_empty: bytearray
    lines: memoryview
    ends: memoryview
    #: The indices of the lines that are neither rows nor blank.
    invalid_lines: memoryview


def index_json_lines(text: bytes) -> JsonIndex:
    """Check the syntax of a chunk of whole lines, and find the members of its objects."""
    found = _loops.index_json_lines(text)
    return JsonIndex(*found[:5], *(view(part, "I") for part in found[5:]))


class ColumnStatistics(NamedTuple):
    """A summary of the values that are present in a column. If none is, every field is 0."""

    #: How many values are present.
    present: int
    first: int
    last: int
    least: int
    most: int
    #: The largest change from one value to the next, in each direction.
    max_increase: int
    max_decrease: int


def column_statistics(column: Integers, absent: int) -> ColumnStatistics:
    """Summarise an int64 or uint64 column, ignoring the values that equal `absent`."""
    return ColumnStatistics(
        *_loops.column_statistics(column, memoryview(column).format == "q", absent)
    )


class StepSum(NamedTuple):
    """The sum of the steps between consecutive stamps. The defaults are the sum of no stamps.

    A step here is the difference of two stamps, taken the shorter way round the wrap. It is not a
    step of a clock.
    """

    #: The index of the stamp at which the sum stopped, or else the column's length.
    end: int = 0
    #: How many stamps were summed, and the last of them.
    present: int = 0
    last: int = 0
    #: In counts: the final sum, its lowest and highest values, and the longest single step.
    travel: int = 0
    least: int = 0
    most: int = 0
    longest: int = 0


def add_steps(
    stamps: Integers, previous: int, stamp_bits: int, wrap_bits: int, max_step: int, reach: int
) -> StepSum:
    """Sum the steps between stamps, starting from `previous`, or if that is 0 from the first.

    The sum stops before a step that is longer than `max_step`, or that would take it beyond
    `reach`. Zeros, and values that are too wide to be stamps, are skipped.
    """
    return StepSum(*_loops.add_steps(stamps, previous, stamp_bits, wrap_bits, max_step, reach))


def take(column: "Integers | bytes | bytearray", rows: Integers) -> memoryview:
    """Return the column's items at the given rows, with the same item type."""
    whole = memoryview(column)
    return view(_loops.take(whole, whole.itemsize, rows), whole.format)


def number_values(column: Integers) -> tuple[memoryview, memoryview]:
    """Return the distinct values of a uint32 column, and each row's index among them."""
    distinct, codes = _loops.number_values(column)
    return view(distinct, "I"), view(codes, "I")


def rows_above(column: Integers, limit: int) -> memoryview:
    """Return the rows of an int64 column whose value is greater than `limit`."""
    return view(_loops.rows_above(column, limit), "I")


class RowGroups(NamedTuple):
    """A column's rows, grouped by their codes."""

    #: The rows of each code that has any, in their original order.
    rows: dict[int, memoryview]
    #: Each row's index in the concatenation of the groups. Taking these restores the row order.
    inverse_order: memoryview


def sort_rows(codes: Integers, code_count: int) -> list[memoryview]:
    """Return the rows stably sorted by code, each row's index among them, and each code's end."""
    return [view(part, "I") for part in _loops.sort_rows(codes, code_count)]


def group_rows(codes: Integers, code_count: int) -> RowGroups:
    """Group the rows by their codes, which must be below `code_count`."""
    order, inverse_order, ends = sort_rows(codes, code_count)
    spans = enumerate(pairwise([0, *ends]))
    return RowGroups({code: order[a:b] for code, (a, b) in spans if a < b}, inverse_order)


class PacketIndex(NamedTuple):
    """The consecutive whole packets in a chunk of a capture. Each column has a row a packet."""

    #: The offset just after the last packet.
    end: int
    #: The offset of the packet's record or block.
    offsets: memoryview
    interfaces: memoryview
    #: The packet's timestamp, in its interface's units.
    counts: memoryview
    #: NO_DIRECTION, RECEIVED, SENT or FROM_ANY_DEVICE, as in formats/codec.py.
    directions: bytearray
    #: 1 if the packet has a pcapng option that must not be copied into a changed file.
    uncopyable: bytearray
    #: For pcap: the most whole seconds and the largest fraction of any timestamp.
    most_seconds: int = 0
    most_fraction: int = 0
    #: For pcap: whether a file header begins at `end`.
    is_at_header: bool = False


class PacketPlaces(NamedTuple):
    """Where some packets are in a chunk. These are the first arguments of several loops."""

    data: bytearray
    is_big_endian: bool
    is_pcapng: bool
    offsets: memoryview


def walk_pcap(
    data: bytearray, is_big_endian: bool, units_per_s: int, link_type: int
) -> PacketIndex:
    """Index the whole pcap records at the start of a chunk, up to any file header."""
    columns, findings = _loops.walk_pcap(data, is_big_endian, units_per_s, link_type)
    return _as_index(*columns, *findings)


def walk_pcapng(
    data: bytearray, start: int, is_big_endian: bool, link_types: Integers
) -> PacketIndex:
    """Index the pcapng packet blocks from `start`, up to any other or incomplete block.

    `link_types` has the link type of each interface that has been described so far.
    """
    return _as_index(*_loops.walk_pcapng(data, start, is_big_endian, link_types))


def _as_index(
    end: int, offsets: bytearray, interfaces: bytearray, counts: bytearray, *rest: Any
) -> PacketIndex:
    return PacketIndex(end, view(offsets, "I"), view(interfaces, "I"), view(counts, "Q"), *rest)


class CountedRate(NamedTuple):
    """A counter's rate in one epoch, as `count_delays` needs it. Each field is passed as uint64."""

    wrap_mask: int = 0
    #: The rate and its error bound, in the fixed-point units of a segment's rate. If the rate is 0,
    #: no delay is taken from the counts.
    rate: int = 0
    rate_error: int = 0
    #: The longest that the counter shows one value.
    tick_ns: int = 0
    #: Whether a stamp whose low 16 bits are zero may be 65,536 counts early, as on mlx4.
    may_lack_carry: bool = False
