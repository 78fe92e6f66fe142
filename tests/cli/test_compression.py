"""Compressed inputs of several streams, as `cat`, `>>` and pbzip2 write them."""

import functools
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile
from tests.support.converting import CONVERT
from tests.support.harness import cli, run
from tests.support.histories import FIRST

LINES = [f"{FIRST + 7 * i}\n".encode() for i in range(2000)]
PARTS = b"stamp\n" + b"".join(LINES[:1000]), b"".join(LINES[1000:])
each_program = pytest.mark.parametrize("program", ["gzip", "zstd", "xz", "bzip2"])


@functools.cache
def compressed(program, data):
    return run(program, "-c", input=data, text=False).stdout


def content(data):
    return b"".join(InputFile(io.BytesIO(data), "log").chunks())


@each_program
def test_every_stream_is_read(program):
    parts = [b"", PARTS[0], b"", bytes(3 * CHUNK_BYTES), PARTS[1], b""]
    assert content(b"".join(compressed(program, part) for part in parts)) == b"".join(parts)


@each_program
@given(data=st.data())
def test_a_flipped_bit_in_a_later_stream_is_refused_or_changes_nothing(program, data):
    second = bytearray(compressed(program, PARTS[1]))
    second[data.draw(st.integers(0, len(second) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    try:
        assert content(compressed(program, PARTS[0]) + second) == b"".join(PARTS)
    except phcsyncd.Error as error:
        assert f"so {program} can't read it" in str(error)


@each_program
def test_a_later_stream_that_is_cut_anywhere_is_refused(program):
    second = compressed(program, LINES[0])
    for size in range(1, len(second)):
        with pytest.raises(phcsyncd.Error, match=r"cut short|damaged"):
            content(compressed(program, PARTS[0]) + second[:size])


@each_program
@pytest.mark.parametrize("tail", [b"\n", LINES[0], bytes(8) + LINES[0]])
def test_other_data_after_the_last_stream_is_refused(program, tail):
    data = compressed(program, PARTS[0]) + tail
    done = cli(*CONVERT, "--input", "-", input=data, text=False, status=1)
    assert f"so {program} can't read it".encode() in done.stderr


@pytest.mark.parametrize("size", [3, 4, 8, 100_000, 100_001])
def test_padding_between_streams_is_accepted_where_xz_accepts_it(size):
    data = b"".join(compressed("xz", part) + bytes(size) for part in PARTS)
    is_valid = size % 4 == 0
    run("xz", "-t", input=data, text=False, status=int(not is_valid))
    done = cli(*CONVERT, "--input", "-", input=data, text=False, status=int(not is_valid))
    assert done.stdout.count(b"settled") == len(LINES) * is_valid
