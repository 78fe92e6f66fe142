"""The C loops that read JSON, infer types and write rows, checked against Python and by fuzzing."""

import contextlib
import csv
import io
import json
import math
import random
import struct
from array import array

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.formats.cells import JSON_SYNTAX, Cells, CellType, RowSyntax, RowText
from phcsyncd.native import bulk
from tests.support.fuzzing import ROUNDS, exact_buffer, share_finished

TEXTS = st.text(st.sampled_from('a,"\\/\n\r\t\x00\x1f é€😀') | st.characters(codec="utf-8"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=6,
)


def types_by_python(text):
    """Return the types in which Python would print a cell again as it is."""
    types = CellType.BOOL * (text in ("true", "false"))
    with contextlib.suppress(ValueError):
        if str(number := int(text)) == text:
            types |= CellType.INT * (-(2**63) <= number < 2**63)
            types |= CellType.UINT * (0 <= number < 2**64)
            types |= CellType.BARE_REAL * (abs(number) < 10**15)
    with contextlib.suppress(ValueError):
        if math.isfinite(real := float(text)) and repr(real) == text:
            types |= CellType.REAL | CellType.BARE_REAL * (not text.endswith(".0"))
    return types


def fitting_types(text):
    cells = Cells.of([text])
    return bulk.fitting_types(exact_buffer(cells.values), cells.offsets, b"", CellType.ANY)


@given(
    st.text("0123456789.-+e ", min_size=1, max_size=24)
    | st.floats().map(repr)
    | st.integers(-2, 2)
    .flatmap(lambda n: st.sampled_from([n + 2**63, n - 2**63, n + 2**64, n]))
    .map(str)
    | st.sampled_from(
        ["true", "false", "True", "-0", "-0.0", "1.", ".5", "0.00001", "1e-05", "1e999"]
    )
)
def test_a_cell_fits_the_types_in_which_python_prints_it_unchanged(text):
    assert fitting_types(text) == types_by_python(text)


def test_long_decimals_are_reals_only_if_they_are_the_shortest_for_their_double():
    rng, counts = random.Random(1), {False: 0, True: 0}
    for _ in range(10 * ROUNDS):
        real = rng.choice([2.0 ** rng.randint(-14, 54), 10 ** rng.uniform(-4.5, 16.5)])
        real = rng.choice([real, math.nextafter(real, 0), round(real * 8) / 8])
        text = rng.choice([repr(real), f"{real:.16g}", f"{real:.17g}"])
        text = rng.choice([text, text[:-1] + rng.choice("0123456789")])
        assert fitting_types(text) == types_by_python(text), text
        counts[bool(fitting_types(text))] += 1
    assert min(counts.values()) > ROUNDS


@given(st.lists(st.floats() | st.integers(-(10**12), 10**12).map(lambda n: n / 100), min_size=1))
def test_reals_that_pyarrow_printed_are_written_as_python_prints_them(reals):
    cells = Cells.of(pa.array(reals).cast("string").to_pylist(), CellType.REAL)
    text = RowText.new(len(reals), RowSyntax(",")).with_cells([("x", cells)])
    assert text.decode().split() == list(map(repr, reals))


@given(st.lists(st.tuples(TEXTS, st.integers(0, 2**64 - 1)), min_size=1))
def test_written_rows_are_read_back_by_pythons_csv_and_json(rows):
    texts, numbers = zip(*rows, strict=True)
    unsigned = Cells(len(rows), CellType.INT, array("Q", numbers), number_code="Q")
    columns = [("t", Cells.of(texts)), ("n", unsigned)]
    text = RowText.new(len(rows), RowSyntax(",")).with_cells(columns).decode()
    assert list(csv.reader(io.StringIO(text, newline=""))) == [[t, str(n)] for t, n in rows]
    lines = RowText.new(len(rows), JSON_SYNTAX, "{", b"}\n").with_cells(columns).splitlines()
    assert list(map(json.loads, lines)) == [{"t": t or None, "n": n} for t, n in rows]


def members_of(line):
    """Return the top-level members of one line as C finds them, or None if it is not an object."""
    index = bulk.index_json_lines(exact_buffer(line))
    if not index.lines:
        return None
    ranks, count = bytes(parent < 0 for parent, _, _ in index.keys), len(index.keys)
    spans, _ = bulk.member_spans(line, index.members, 1, count, array("I", range(count)), ranks)
    offsets = bulk.view(spans, "I")
    return {
        json.loads(name, strict=False): line[offsets[2 * i] : offsets[2 * i + 1]] or b"null"
        for i, (parent, name, _) in enumerate(index.keys)
        if parent < 0
    }


@given(
    st.dictionaries(TEXTS, VALUES, max_size=4),
    st.booleans(),
    st.sampled_from([",:", (" ,\t", " : ")]),
)
def test_every_member_of_an_object_is_found_with_its_own_text(entry, is_ascii, separators):
    def dumped(value):
        return json.dumps(value, ensure_ascii=is_ascii, separators=separators).encode()

    assert members_of(dumped(entry)) == {key: dumped(value) for key, value in entry.items()}


@given(TEXTS, st.booleans())
def test_a_json_string_is_unescaped_as_python_does_it(text, is_ascii):
    data = json.dumps(text, ensure_ascii=is_ascii).encode()
    spans = struct.pack("2I", 0, len(data))
    cells = Cells.gather(exact_buffer(data), spans, bulk.JSON_QUOTING)
    assert (cells.texts(), cells.type, cells.validity) == ([text], CellType.TEXT, b"")


SAMPLES = [
    rb'{"a":-12.50e+3,"b":{"c":[1,{"d":null},"\ud83d\ude00\n"],"e":{}},"f":true, "g":"\u00e9\""}',
    b'{ "a" : 18446744073709551615 , "b" : [ NaN, -Infinity, false, 0.30000000000000004 ] }',
    b'{"":{"":{"":0}},"x":1e-05}',
]


def mutated(rng, alphabet=b'{}[]",:\\u0123456789.eE-+ \tdntfI'):
    """Return a sample line of JSON with up to two random edits."""
    data = bytearray(rng.choice(SAMPLES))
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 5, 99])] = rng.choices(alphabet, k=rng.randrange(3))
    return bytes(data)


def test_a_line_is_an_object_exactly_when_python_says_so():
    rng, valid = random.Random(2), 0
    for line in (mutated(rng) for _ in range(3 * ROUNDS)):
        try:
            is_object = isinstance(json.loads(line, strict=False), dict)
        except ValueError:
            is_object = False
        assert (members_of(line) is not None) == is_object, line
        valid += is_object
    assert ROUNDS < valid < 2 * ROUNDS


@pytest.mark.parametrize("opening", [b'{"a":', b'{"a":['])
def test_a_line_that_is_nested_without_end_is_invalid(opening):
    assert list(bulk.index_json_lines(opening * 10**6).invalid_lines) == [0]


def fuzz_cells(rng):
    """Pass mutated lines through every loop, sometimes with arguments that do not fit."""

    def spoilt(buffer):
        data = bytearray(buffer)
        if data and rng.random() < 0.03:
            data[rng.randrange(len(data))] = rng.choice([0, 1, 99, 255])
        return exact_buffer(data[: -1 if rng.random() < 0.01 else None])

    lines = (mutated(rng, range(256) if rng.random() < 0.2 else b'"\\\r\n{}1') for _ in range(3))
    text = exact_buffer(rng.choice([b"\n", b"\r\n", b"\r"]).join(lines))
    index = bulk.index_json_lines(text)
    rows, keys = len(index.lines), len(index.keys)
    columns, ranks = array("I", rng.choices([0, 1], k=keys)), rng.choices([0, 1, 1, 2], k=keys)
    spans, _ = bulk.member_spans(
        text, spoilt(index.members), rows, 2, spoilt(columns), spoilt(ranks)
    )
    if rng.random() < 0.3:
        spans = array("I", sorted(rng.choices(range(len(text) + 1), k=2 * rows))).tobytes()
    cells = Cells.gather(text, spoilt(spans[: 8 * rows]), rng.randrange(3))
    bulk.fitting_types(*map(spoilt, cells.buffers[:3]), CellType.ANY)
    bulk.validity_of_times(spoilt(spans), spoilt(spans))
    codes = rng.choice([b"", bytes(rows), bytes(4 * rows)])
    buffers = map(spoilt, [*cells.buffers[:3], codes])
    column = (
        rng.choice(list(bulk.CellStyle)),
        rng.random() < 0.5,
        b"x" * rng.randrange(40),
        b"",
        *buffers,
    )
    bulk.insert_cells(text, spoilt(bytes(index.ends)), rng.choice([b",", b"\0"]), [column] * 2)


def test_any_bytes_are_processed_or_refused_with_a_value_error():
    assert 0.1 < share_finished(fuzz_cells) < 1
