"""The C loops that parse users' files, checked against Python's parsers and by fuzzing."""

import csv
import io
import itertools
import struct
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import BLANK, DOTTED, INVALID
from phcsyncd.formats.cells import RowSyntax, RowText
from phcsyncd.formats.fields import DELAY_COLUMNS, TIME_COLUMNS, AddedCells
from phcsyncd.native import bulk
from phcsyncd.stamps import DottedTime, parse_stamp_or_time
from tests.support.captures import SAMPLES
from tests.support.copies import PackageCopy
from tests.support.fuzzing import ROUNDS, exact_buffer, share_finished

INT64 = st.integers(-(2**63), 2**63 - 1)


@given(
    st.lists(st.sampled_from([*',,,""\n\n\r#a 1é', "\r\n", "x" * 70]), max_size=14).map("".join),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 3),
)
def test_rows_are_split_as_pythons_csv_splits_them_or_not_at_all(text, newline, width):
    text += newline
    data, columns = text.encode(), array("I", range(width))
    if found := bulk.split_rows(data, b",", newline.encode(), width, columns):
        cells = zip(*(bulk.read_texts(data, found[1][i], "strict") for i in columns), strict=True)
        rows = csv.reader(io.StringIO(text, newline=""), strict=True)
        assert list(map(list, cells)) == [row or [""] for row in rows]
    else:
        assert set(text) & set('"#\r') or {line.count(",") for line in text.split("\n")[:-1]} != {
            width - 1
        }


NUMBERS = st.integers(0, 2**65) | st.integers(2**64 - 3, 2**64 + 3) | st.integers(0, 10**12)
CELLS = (
    NUMBERS.map(str)
    | NUMBERS.map(hex)
    | NUMBERS.map(lambda ns: f"{ns // 10**9}.{ns % 10**9:09}")
    | st.text("0123456789/:.xXafg -", max_size=22)
)


@given(CELLS, st.sampled_from(["%s", " %s ", '"%s"']))
def test_a_cell_parses_to_pythons_stamp_or_is_left_for_python_to_parse(cell, form):
    data = (form % cell).encode()
    values, mask = bulk.read_stamps(data, struct.pack("2I", 0, len(data)))
    if mask == bytes([INVALID]):
        assert not (cell.isdigit() and len(cell) <= 20 and int(cell) < 2**64)
    elif mask == bytes([BLANK]):
        assert not cell.strip()
    else:
        stamp = parse_stamp_or_time(cell.strip())
        assert (values, mask) == (
            struct.pack("Q", stamp),
            bytes([DOTTED]) * isinstance(stamp, DottedTime),
        )


NUMBERS = INT64 | st.integers(-5, 2 * 10**8) | st.sampled_from([0, 1, 10**8, NO_TIME])


def insert_cells(data, cuts, addition, added, delimiter, padding=""):
    """Return rows of CSV with the added cells in them."""
    rows = RowText(data, cuts, RowSyntax(delimiter), [padding + delimiter])
    return rows.with_cells(addition.columns(list("abc")[: len(added)], added).items())


@given(
    st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS), min_size=1, max_size=6),
    st.sampled_from([TIME_COLUMNS, DELAY_COLUMNS]),
)
def test_added_cells_are_formatted_as_python_formats_them(rows, addition):
    rows = [row[: len(addition.suffixes) - 1] for row in rows]
    numbers = [array("q", column) for column in zip(*rows, strict=True)]
    added, cuts = (
        AddedCells(numbers, bytes([8]) * len(rows)),
        array("I", range(1, 2 * len(rows), 2)),
    )
    added = added._replace(axes=["a", "b;c"], axis_codes=array("I", [1] * len(rows)))
    got = insert_cells(b"a\n" * len(rows), cuts, addition, [added], ";")
    axes = [(";" if row[0] == NO_TIME else ';"b;c"') * addition.has_axis for row in rows]
    cells = [";".join("" if NO_TIME in (n, row[0]) else str(n) for n in row) for row in rows]
    assert got.decode().splitlines() == [
        f"a;{each};out_of_range{axis}" for each, axis in zip(cells, axes, strict=True)
    ]


@given(st.lists(INT64 | st.integers(-2, 2)), st.sampled_from("qQ"))
def test_column_statistics_match_those_computed_in_python(values, code):
    values = array(code, [value % 2**64 if code == "Q" else value for value in values])
    kept = [value for value in values if value != 1]
    steps = [0, *(b - a for a, b in itertools.pairwise(kept))]
    ends = (kept[0], kept[-1], min(kept), max(kept)) if kept else (0,) * 4
    assert bulk.column_statistics(values, 1) == (len(kept), *ends, max(steps), -min(steps))


TEXTS = [
    b'1,"a""b",1700000000.123456789\r\n2, 0xFF ,18446744073709551615\r\n' * 3,
    b"7\n\n88\n" * 30,
]
BOUNDARY_VALUES = [0, 1, 3, 4, 6, 31, 32, 113, 276, 19372, 2**31, 2**32 - 1]


def mutated(rng, samples):
    """Return one of the samples with up to three random edits, and perhaps truncated."""
    data = bytearray(rng.choice(samples))
    for _ in range(rng.randrange(4)):
        at, word = (
            rng.randrange(len(data) + 1),
            struct.pack(rng.choice("<>") + "I", rng.choice(BOUNDARY_VALUES)),
        )
        new = rng.choice([word, rng.randbytes(rng.randrange(9)), bytes([rng.choice(b'",\r\n.x#')])])
        data[at : at + rng.choice([len(new), 0, 7])] = new
    return exact_buffer(data[: rng.choice([None, None, rng.randrange(len(data) + 1)])])


def fuzz_text(rng):
    """Run the loops for delimited text on one mutated sample."""
    data, width = mutated(rng, TEXTS), rng.choice([1, 3, 3, 4])
    found = bulk.split_rows(
        data, b",", rng.choice([b"\n", b"\r\n"]), width, array("I", range(width))
    )
    random_offsets = array("I", sorted(rng.randrange(len(data) + 2) for _ in range(2)))
    for spans in [*(found[1].values() if found else ()), random_offsets]:
        bulk.read_stamps(data, exact_buffer(bytes(spans)))
        bulk.read_texts(data, spans, "surrogateescape")
    cuts = bulk.view(found[0], "I") if found else random_offsets
    numbers = [rng.randbytes(8 * len(cuts)) for _ in range(rng.randint(1, 3))]
    codes = array("I", rng.choices([0, 1, 2, 2**32 - 1], [50, 50, 1, 1], k=len(cuts)))
    added = [
        AddedCells(
            numbers,
            bytes(rng.choices([1, 2, 255, 99], [9, 9, 9, 1], k=len(cuts))),
            ["", "x" * 99],
            codes,
        )
    ] * rng.randint(1, 3)
    insert_cells(
        data,
        cuts,
        rng.choice([TIME_COLUMNS, DELAY_COLUMNS]),
        added,
        rng.choice(", "),
        "," * rng.randrange(3),
    )


def fuzz_packets(rng):
    """Run the loops for pcap and pcapng on mutated captures."""
    is_big, link_type = rng.random() < 0.3, rng.choice([1, 113, 276])
    data = mutated(rng, [sample[24:] for sample in SAMPLES[::2]])
    walk = bulk.walk_pcap(data, is_big, 10**9, link_type)
    bulk.as_packet_blocks(data, is_big, walk.counts)
    bulk.match_addresses(data, is_big, rng.random() < 0.5, walk.offsets, data[: rng.randrange(20)])
    times_ns = bulk.counts_as_ns(
        walk.counts, rng.choice([1, 7, 2**64 - 1]), rng.randint(-(2**63), 2**63 - 1)
    )
    bulk.set_packet_times(data, is_big, False, walk.offsets, times_ns)
    data = mutated(rng, SAMPLES)
    for start in range(0, len(data), 4):
        walk = bulk.walk_pcapng(data, start, is_big, array("I", [link_type]))
        bulk.set_packet_times(data, is_big, True, walk.offsets, walk.counts)
    bulk.as_packet_blocks(data, is_big, bytes(8 * rng.randrange(4)))


def fuzz_columns(rng):
    """Run one of the column loops on extreme values, sometimes with columns of unequal length."""
    count = rng.randrange(6)

    def column(code, choices=(0, 1, 2, 5, 2**63 - 1, 2**63, 2**64 - 1)):
        length = count + (rng.random() < 0.02)
        return array(
            code, [rng.choice(choices) % 256 ** array(code).itemsize for _ in range(length)]
        )

    def end():
        return column("Q"), column("Q"), column("I", [0, 0, 0, 1])

    calls = [
        lambda: bulk.count_delays(column("Q"), end(), end(), column("Q"), column("Q")),
        lambda: bulk.number_values(column("I")),
        lambda: bulk.subtract_times(
            column("Q"), column("Q"), bulk.add_bounds(column("Q"), column("Q"))
        ),
        lambda: bulk.count_negative(column("Q"), column("Q")),
        lambda: bulk.count_bins(
            column("Q"), rng.choice([-(2**63), 0, 2**63 - 1]), rng.choice([0, 1, 3]), column("Q")
        ),
        lambda: bulk.take(column(rng.choice("BIQ")), column("I")),
        lambda: bulk.group_rows(column("I", range(4)), rng.randrange(5)),
        lambda: bulk.overlay(column("B"), column("Q")),
        lambda: bulk.rows_above(column("Q"), 1),
        lambda: bulk.column_statistics(column("Q"), 0),
    ]
    rng.choice(calls)()


@pytest.mark.parametrize("fuzz", [fuzz_text, fuzz_packets, fuzz_columns])
def test_any_bytes_are_processed_or_refused_with_a_value_error(fuzz):
    assert 0.1 < share_finished(fuzz) < 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_bulk_loops_are_clean_under_sanitizers(tmp_path):
    copy = PackageCopy(tmp_path)
    copy.sanitize("bulk/_loops")
    copy.env |= {"PHCSYNCD_FUZZ_ROUNDS": str(10 * ROUNDS)}
    chosen = "(_loops.py and not sanitizers) or any_damage or any_bytes or new_cells or pythons_csv"
    files = [
        *(f"tests/unit/test_{kind}_loops.py" for kind in ("native", "text", "cell", "packet")),
        "tests/cli/test_captures.py",
        "tests/cli/test_convert_tables.py",
    ]
    copy.python("-m", "pytest", "-q", "-k", chosen, *files)
