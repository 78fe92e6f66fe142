"""The format of the alignment file: round trips, the documented layout, and corrupt files."""

import json
import os
import random
import struct
import zlib
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.history import alignment_file
from phcsyncd.history.alignment_file import (
    AlignedClock,
    AlignedStretch,
    AlignmentFile,
    AlignmentMetadata,
    EpochExtent,
    decode_block,
)
from tests.support.alignments import (
    B_FIRST,
    UNALIGNED_REASON,
    fleet,
    saved,
    stamp_at,
    stretch,
    write,
)
from tests.support.harness import ROOT
from tests.support.histories import FIRST, T0, S

SAMPLE = ROOT / "tests/data/alignment-v1.phca"


def with_lists(clock):
    """Return the clock with each of its columns as a list, so that clocks can be compared."""
    stretches = [(*each[:2], *map(list, each[2:])) for each in clock.stretches]
    return clock._replace(stretches=stretches, extents=list(clock.extents))


def read(data):
    """Decode a file's bytes, and return its heading and all its clocks."""
    file = AlignmentFile.from_bytes("f", data)
    return file.metadata, [
        with_lists(decode_block("f", name, file.block(name))) for name in file.names
    ]


def file_of(block, **fields):
    """Return a file with one clock's block and valid checksums, built from the documented layout.

    `fields` replace entries of the index.
    """
    index = {"reference": "x", "is_realtime": True, "is_assumed": False, "aliases": {}}
    index |= {"clocks": [["x", len(block), zlib.crc32(block)]]} | fields
    text = zlib.compress(json.dumps(index).encode())
    trailer = struct.pack("<II", len(text), zlib.crc32(text))
    return b"PHCALIGN\1\0\0\0" + block + text + trailer + b"PHCALIGN"


def block_of(columns=([10, 0], [40, 1], [0, -3], [7, -2]), statuses=b"\1\4", **fields):
    """Return a clock's block of two segments, built from the documented layout.

    `fields` replace entries of the block's JSON description.
    """
    description = {
        "khz": 250_000,
        "stamp_bits": 48,
        "wrap_bits": 48,
        "counts_time": False,
        "tick_ns": 0,
    }
    description |= {"reason": "", "extents": [], "stretches": [[3, 100, T0, 2]]} | fields
    text = json.dumps(description).encode()
    words = [[2 * v if v >= 0 else -2 * v - 1 for v in column] for column in columns]
    planes = bytes(w >> 8 * place & 255 for each in words for place in range(8) for w in each)
    return zlib.compress(struct.pack("<I", len(text)) + text + planes + statuses)


@st.composite
def stretches(draw, epoch):
    """Draw a stretch whose fields range up to the limits of the format."""
    spans = draw(st.lists(st.integers(1, 2**32 - 1), min_size=1, max_size=8))
    times_ns = [draw(st.integers(-(2**61), 2**61)) for _ in spans]
    ends_ns = [
        ns + draw(st.integers(0, (n << 16) - 1)) for ns, n in zip(times_ns, spans, strict=True)
    ]
    bounds_ns = [draw(st.integers(0, 2**63 - 1)) for _ in spans]
    statuses = [draw(st.integers(1, 4)) for _ in spans]
    return AlignedStretch(
        epoch, draw(st.integers(0, 2**64)), spans, times_ns, ends_ns, bounds_ns, statuses
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text(), stretches(0), stretches(2**32 - 1))
def test_a_written_file_is_read_back_exactly(name, one, other):
    clock = AlignedClock(
        name, 156_250, 64, 41, True, 7, [one, other], [EpochExtent(0, 5, 2**64, -9)]
    )
    heading = AlignmentMetadata(name, False, True, {"\udcff\n": name})
    assert read(write([clock], *heading)) == (heading, [with_lists(clock)])


def test_a_file_built_from_the_documented_layout_is_read():
    _, [clock] = read(file_of(block_of()))
    assert clock.stretches == [
        (3, 100, [10, 10], [T0, T0 + 37], [T0 + 40, T0 + 78], [7, 5], [1, 4])
    ]


def test_the_sample_of_version_1_opens():
    alignment = phcsyncd.open_alignment(SAMPLE)
    assert alignment.reference == "a/nic" and len(alignment.clocks) == 7
    answer = alignment.clock("b").convert(stamp_at(B_FIRST, 55 * S + 8))
    assert answer == phcsyncd.Time(T0 + 55 * S + 8, 5000, 1, 1)
    with pytest.raises(phcsyncd.NoTime, match=UNALIGNED_REASON):
        alignment.clock("c/tsc").convert(5)


def test_numpy_gives_the_same_bytes_as_lists():
    clock = fleet()[0]
    [one] = clock.stretches
    arrays = AlignedStretch(
        np.uint32(1), np.uint64(one.first), *(np.array(c, np.int64) for c in one[2:])
    )
    extents = [EpochExtent(*np.array(clock.extents[0]))]
    assert write([clock._replace(stretches=[arrays], extents=extents)]) == write([clock])


def test_a_segment_takes_under_six_bytes():
    rng, count = random.Random(1), 3000
    durations_ns = [rng.randrange(10**6, S // 2) for _ in range(count)]
    ppbs = accumulate(rng.gauss(0, 5) for _ in range(count))
    spans = [int(ns / 6.4 * (1 + ppb / S)) for ns, ppb in zip(durations_ns, ppbs, strict=True)]
    times_ns = list(accumulate(durations_ns, initial=T0))
    bounds_ns = list(accumulate((rng.randrange(-50, 51) for _ in range(count - 1)), initial=9000))
    one = AlignedStretch(1, FIRST, spans, times_ns[:-1], times_ns[1:], bounds_ns, [1] * count)
    assert len(write([AlignedClock("x", 156_250, stretches=[one])])) < 6 * count


def test_every_truncation_and_every_changed_byte_is_detected():
    data = write(fleet()[2:3])
    for at in range(len(data)):
        for corrupt in (data[:at], data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]):
            with pytest.raises(phcsyncd.Unavailable, match="phcsyncd"):
                read(corrupt)


def test_a_corrupt_block_makes_only_its_own_clock_unavailable(tmp_path):
    path = saved(tmp_path)
    path.write_bytes(path.read_bytes()[:20] + b"oops" + path.read_bytes()[24:])
    alignment = phcsyncd.open_alignment(path)
    assert alignment.clock("b/nic").convert(stamp_at(B_FIRST, 20 * S)).time_ns == T0 + 20 * S
    with pytest.raises(phcsyncd.Unavailable, match="corrupt at the clock a/nic"):
        alignment.clock("a/nic")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"from,to,sent,received\n", "is not an alignment"),
        ((ROOT / "tests/data/history-v1.phch").read_bytes(), "is a history, for --history"),
        (b"PHCALIGN\2\0\0\0", "version 2.*upgrade phcsyncd"),
        (2 * file_of(block_of()), "size is not what its index says"),
        (file_of(block_of())[:-16] + b"\xff" * 8 + b"PHCALIGN", "size is impossible"),
        (file_of(b"x", clocks=[["x", 2**70, 0]]), "size is not what"),
        (file_of(b"x", clocks=7), "index is malformed"),
        (file_of(b"x", aliases=[]), "index is malformed"),
        (file_of(b"x", is_realtime="no"), "index is malformed"),
        (file_of(b"x"), "impossible|decompressed"),
        (file_of(block_of(stretches=[[1, 1, T0, 2**60]])), "count of segments"),
        (file_of(block_of(stretches=[[1, 1, 2**63, 2]])), "not a clock's"),
        (file_of(block_of(stretches=[[1, 1.5, T0, 2]])), "stretch is impossible"),
        (file_of(block_of(stretches=[[1, 9, T0, 1], [1, 1, T0, 1]])), "not a clock's|span"),
        (file_of(block_of(extents=[[1, 1, -1, T0]])), "extent is impossible"),
        (file_of(block_of(khz=0)), "rate or its width"),
        (file_of(block_of(wrap_bits=10**9)), "rate or its width"),
        (file_of(block_of(statuses=b"\1\5")), "status has no time"),
        (file_of(block_of(([2**32, 0], [1, 0], [0, 0], [0, 0]))), "span is impossible"),
        (file_of(block_of(([1, 0], [-1, 0], [0, 0], [0, 0]))), "rate is impossible"),
        (file_of(block_of(([1, 0], [1, 0], [0, 0], [0, -1]))), "bound is negative"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_refused_with_its_cause(data, message):
    with pytest.raises(phcsyncd.Unavailable, match=message):
        read(data)


def test_an_index_that_decompresses_beyond_the_limit_is_refused():
    with pytest.raises(phcsyncd.Unavailable, match="size is impossible"):
        read(file_of(b"x", padding=" " * alignment_file.MAX_TEXT_BYTES))


def test_overlapping_stretches_are_not_written():
    overlapping = [stretch(FIRST, range(5)), stretch(FIRST, range(4, 9))]
    with pytest.raises(phcsyncd.Error, match="of x can't be written, as its stretches overlap"):
        write([AlignedClock("x", 250_000, stretches=overlapping)])


def test_a_pipe_is_read_and_a_missing_file_a_folder_or_a_device_is_refused(tmp_path):
    out, into = os.pipe()
    os.write(into, write(fleet()))
    os.close(into)
    assert phcsyncd.open_alignment(f"/dev/fd/{out}").clock("a").convert(FIRST).time_ns == T0
    os.close(out)
    for path, message in [
        (tmp_path / "no", "No such"),
        (tmp_path, "directory"),
        ("/dev/zero", "not an"),
    ]:
        with pytest.raises(phcsyncd.Unavailable, match=message):
            phcsyncd.open_alignment(path)


def test_an_open_alignment_survives_removal_of_its_file_and_detects_overwriting(tmp_path):
    alignment = phcsyncd.open_alignment(path := saved(tmp_path))
    path.write_bytes(write(fleet()[1:]))
    with pytest.raises(phcsyncd.Unavailable, match="checksum"):
        alignment.clock("a/nic")
    alignment = phcsyncd.open_alignment(path)
    path.unlink()
    assert alignment.clock("a/realtime").convert(T0 + 5).time_ns == T0 + 5
