"""The loops over users' files, in C, and their typed face. No other module imports `_loops`.

They are an extension of their own, so that readers and samplers do not load them.
"""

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
date_packets = _loops.date_packets
insert_answers = _loops.insert_answers
keep_heap = _loops.keep_heap
match_addresses = _loops.match_addresses
overlay = _loops.overlay
place_times = _loops.place_times
read_stamps = _loops.read_stamps
read_texts = _loops.read_texts
split_rows = _loops.split_rows
subtract_times = _loops.subtract_times

#: The size of answers.c's Piece: its bytes, and then their number in the last.
PIECE_BYTES = 32
#: From `match_addresses`: an address that is not in the list, and a frame too short to have one.
OTHER_ADDRESS, NO_ADDRESS = 0, 255


def view(data: bytes | bytearray | memoryview, code: Any) -> memoryview:
    """The bytes as integers of one of `struct`'s types."""
    integers: memoryview = memoryview(data).cast(code)
    return integers


class Outline(NamedTuple):
    """Of the values that a column has. With none, all are 0."""

    present: int
    first: int
    last: int
    least: int
    most: int
    #: The longest step from one value to the next, each way.
    most_rise: int
    most_fall: int


def outline(column: Integers, absent: int) -> Outline:
    """For int64 or uint64."""
    return Outline(*_loops.outline(column, memoryview(column).format == "q", absent))


class Steps(NamedTuple):
    """The sum of the steps between a column's stamps, each the shorter way round the wrap."""

    #: The index of the stamp at which the sum stopped, or else the column's length.
    end: int
    present: int
    last: int
    #: In counts: the sum at its end, at its least and at its most, and the longest single step.
    travel: int
    least: int
    most: int
    longest: int


def add_steps(
    stamps: Integers, previous: int, stamp_bits: int, wrap_bits: int, step: int, reach: int
) -> Steps:
    """Add up the steps from `previous`, or if that is 0 from the first stamp.

    The sum stops before a step that is longer than `step`, or that would take it beyond `reach`.
    Zeros, and values that are too wide, are not stamps.
    """
    return Steps(*_loops.add_steps(stamps, previous, stamp_bits, wrap_bits, step, reach))


def take(column: "Integers | bytes | bytearray", rows: Integers) -> memoryview:
    whole = memoryview(column)
    return view(_loops.take(whole, whole.itemsize, rows), whole.format)


def number_values(column: Integers) -> tuple[memoryview, memoryview]:
    """Return the different values of a uint32 column, and each row's place among them."""
    distinct, codes = _loops.number_values(column)
    return view(distinct, "I"), view(codes, "I")


def rows_above(column: Integers, limit: int) -> memoryview:
    return view(_loops.rows_above(column, limit), "I")


class Groups(NamedTuple):
    #: Each code's rows, in order, if it has any.
    rows: dict[int, memoryview]
    #: Where each row lies, were those laid end to end.
    places: memoryview


def sort_rows(codes: Integers, code_count: int) -> list[memoryview]:
    """The rows in the order of their codes, each row's place in that, and each code's end."""
    return [view(part, "I") for part in _loops.sort_rows(codes, code_count)]


def group_rows(codes: Integers, code_count: int) -> Groups:
    order, places, ends = sort_rows(codes, code_count)
    spans = enumerate(pairwise([0, *ends]))
    return Groups({code: order[a:b] for code, (a, b) in spans if a < b}, places)


class Walk(NamedTuple):
    """The whole packets that follow each other in a piece of a capture."""

    end: int
    places: memoryview
    interfaces: memoryview
    counts: memoryview
    directions: bytearray
    #: 1 for each that has an option which is not to be copied.
    uncopyable: bytearray


def walk_pcap(data: bytearray, is_big_endian: bool, units_per_s: int, link_type: int) -> Walk:
    return _as_walk(*_loops.walk_pcap(data, is_big_endian, units_per_s, link_type))


def walk_pcapng(data: bytearray, start: int, is_big_endian: bool, link_types: Integers) -> Walk:
    return _as_walk(*_loops.walk_pcapng(data, start, is_big_endian, link_types))


def _as_walk(
    end: int, places: bytearray, interfaces: bytearray, counts: bytearray, *flags: bytearray
) -> Walk:
    return Walk(end, view(places, "I"), view(interfaces, "I"), view(counts, "Q"), *flags)


class CountedRate(NamedTuple):
    """What `count_delays` must know of one epoch of a counter. It takes them as uint64."""

    wrap_mask: int = 0
    #: Both as a segment's rate. With a rate of 0, no delay is taken from the counts.
    rate: int = 0
    rate_error: int = 0
    tick_ns: int = 0
