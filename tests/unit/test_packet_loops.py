"""The C loops over packets, checked against Python's arithmetic and by fuzzing.

PHCSYNCD_FUZZ_ROUNDS sets the number of random inputs.
"""

import struct
from array import array

from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.answers import NO_TIME
from phcsyncd.formats.codec import SENT
from phcsyncd.native import bulk
from tests.support.captures import SAMPLES, pcap
from tests.support.fuzzing import exact_buffer, share_finished
from tests.support.histories import FIRST, T0
from tests.unit.test_native_loops import INT64, mutated

UINT64 = st.integers(0, 2**64 - 1) | st.integers(0, 5)


@given(st.lists(st.tuples(st.integers(0, 3), UINT64)), UINT64, UINT64)
def test_only_sent_packets_with_dates_in_the_range_are_left_out(packets, one_end, other_end):
    least, most = sorted([one_end, other_end])
    directions, dates = bytes(p[0] for p in packets), array("Q", [p[1] for p in packets])
    assert list(bulk.view(bulk.rows_not_sent(directions, dates, least, most), "I")) == [
        row
        for row, (way, date) in enumerate(packets)
        if not (way == SENT and least <= date <= most)
    ]


@given(st.lists(INT64 | st.integers(-3, 3) | st.just(NO_TIME)), UINT64)
def test_the_rows_that_go_back_are_those_that_python_finds(times, limit):
    assert list(bulk.view(bulk.rows_going_back(array("q", times), limit), "I")) == [
        row
        for row in range(1, len(times))
        if NO_TIME not in times[row - 1 : row + 1] and times[row - 1] - times[row] > limit
    ]


@given(st.lists(st.tuples(INT64, st.none() | INT64)))
def test_times_are_replaced_only_at_the_given_rows(pairs):
    new = {row: new for row, (_, new) in enumerate(pairs) if new is not None}
    old = array("q", [old for old, _ in pairs])
    got = bulk.replace_times(old, array("I", new), array("q", new.values()))
    assert list(bulk.view(got, "q")) == [new.get(row, time) for row, time in enumerate(old)]


ADDRESSES = st.lists(st.sampled_from([0, 255]), min_size=6, max_size=6).map(bytes)


@given(st.lists(ADDRESSES, unique=True), ADDRESSES, ADDRESSES)
def test_an_address_is_matched_by_all_of_its_bytes(known, destination, source):
    data = pcap([0], payloads=[(destination + source).ljust(61)])
    numbers = [known.index(a) + 1 if a in known else 0 for a in (destination, source)]
    found = bulk.match_addresses(data, False, False, array("I", [24]), b"".join(known))
    assert [column[0] for column in found] == numbers


@given(st.lists(st.binary(max_size=9), max_size=4), st.sampled_from("<>"))
def test_a_packet_block_holds_the_record_and_only_zeros_besides(payloads, order):
    records, blocks = b"", b""
    for payload in payloads:
        body = struct.pack(order + "II", len(payload), 99) + payload
        records += bytes(8) + body
        body += bytes(-len(payload) % 4)
        length = struct.pack(order + "I", len(body) + 24)
        blocks += struct.pack(order + "I4s3I", 6, length, 0, 1, 2) + body + length
    times = array("q", [2**32 + 2] * len(payloads))
    assert bulk.as_packet_blocks(records, order == ">", times) == blocks


SHORT_PACKETS = b"".join(struct.pack("<4I", 1, 2, n, n) + bytes(n) for n in (12, 8, 7, 0, 1, 11))
RECORDS = [SHORT_PACKETS, pcap([FIRST, T0])[24:] + pcap([FIRST]), pcap([T0], ">")[24:]]


def fuzz(rng):
    """Index a mutated capture, and run one loop on its packets, or on offsets of no packet."""
    is_big, is_pcapng = rng.random() < 0.3, rng.random() < 0.5
    link_type = rng.choice([1, 113, 276])
    data = mutated(rng, SAMPLES if is_pcapng else RECORDS)
    if is_pcapng:
        starts = range(0, len(data) + 1, 4)
        indexes = (bulk.walk_pcapng(data, at, is_big, array("I", [link_type])) for at in starts)
        index = max(indexes, key=lambda index: len(index.offsets))
    else:
        index = bulk.walk_pcap(data, is_big, rng.choice([10**6, 10**9]), link_type)

    def column(code, *choices):
        count = len(index.offsets) + (rng.random() < 0.03)
        return exact_buffer(bytes(array(code, rng.choices(choices, k=count))))

    near_end = (max(len(data) - back, 0) for back in range(44))
    offsets = rng.choice([index.offsets, column("I", 2**32 - 1, *near_end)])
    places = data, is_big, is_pcapng, offsets
    times, limit = column("q", 0, 1, -1, T0, NO_TIME, 2**63 - 1), rng.choice([0, T0, 2**64 - 1])
    calls = [
        lambda: bulk.read_erf_times(*places, times, limit),
        lambda: bulk.set_erf_times(*places, times),
        lambda: bulk.set_packet_times(*places, times),
        lambda: bulk.match_addresses(
            *places, exact_buffer(rng.randbytes(rng.choice([7, 1524, 1530])))
        ),
        lambda: bulk.as_packet_blocks(data, is_big, times),
        lambda: bulk.rows_not_sent(column("B", 0, 1, 2), times, rng.choice([0, T0]), limit),
        lambda: bulk.replace_times(times, column("I", 0, 1, 2, 2**32 - 1), times),
        lambda: bulk.rows_going_back(times, limit),
    ]
    rng.choice(calls)()


def test_any_packets_are_processed_or_refused_with_a_value_error():
    assert 0.5 < share_finished(fuzz) < 1
