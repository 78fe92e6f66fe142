"""Every cell of a table comes out of a change of format as it went in, or the command refuses."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import struct
import uuid
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.formats.codec import TableRequest
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import recognise
from tests.support.converting import CONVERT, convert, convert_in_process
from tests.support.harness import COMMAND, run
from tests.support.histories import FIRST, T0, time_of

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".arrows")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: How to compress and decompress, without the library that the product uses.
COMPRESSIONS = {
    "": (bytes, bytes),
    ".gz": (gzip.compress, gzip.decompress),
    ".bz2": (bz2.compress, bz2.decompress),
    ".xz": (lambda data: lzma.compress(data, preset=0), lzma.decompress),
    ".zst": (
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: pa.input_stream(pa.py_buffer(data), "zstd").read(),
    ),
}


def encoded(columns, suffix, **options):
    """Return a table in a format, as Python's own modules or pyarrow write it."""
    rows = [] if isinstance(columns, pa.Table) else list(zip(*columns.values(), strict=True))
    if suffix in DELIMITERS:
        lines = [list(columns), *([as_text(cell) for cell in row] for row in rows)]
        csv.writer(text := io.StringIO(), delimiter=DELIMITERS[suffix]).writerows(lines)
        return text.getvalue().encode()
    if suffix == ".jsonl":
        return "".join(json.dumps(dict(zip(columns, r, strict=True))) + "\n" for r in rows).encode()
    table, out = pa.table(columns), io.BytesIO()
    if suffix == ".parquet":
        pq.write_table(table, out, **options)
    else:
        with (pa.ipc.new_file if suffix == ".arrow" else pa.ipc.new_stream)(
            out, table.schema
        ) as file:
            file.write_table(table)
    return out.getvalue()


def decoded(data, suffix):
    """Return a table's rows as dicts, as Python's own modules or pyarrow read them."""
    if suffix in DELIMITERS:
        text = io.StringIO(data.decode(), newline="")
        return list(csv.DictReader(text, delimiter=DELIMITERS[suffix], strict=True))
    if suffix == ".jsonl":
        return [json.loads(line, parse_constant=pytest.fail) for line in data.splitlines()]
    if suffix == ".parquet":
        return pq.read_table(io.BytesIO(data), page_checksum_verification=True).to_pylist()
    reader = pa.ipc.open_file(data) if suffix == ".arrow" else pa.ipc.open_stream(data)
    return reader.read_all().to_pylist()


def as_text(cell):
    """Return a cell as delimited text holds it."""
    return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)


def changed(columns, source, target, **options):
    """Return the rows of a table after a conversion from one format to another."""
    return decoded(convert(encoded(columns, source, **options), name=source, writer=target), target)


LOOKALIKES = ["007", "1.10", "1.1", "1e5", "+1", "-0", " 1", "1_0", "0x10", "NaN", "null", "True"]
LOOKALIKES += ["1769860800.1234562", "1769860800.1234563", str(2**64), "2026-01-31", "#1", "", "-1"]
CELLS = [
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.sampled_from(LOOKALIKES),
    st.text(st.sampled_from("a1,;\t\"'\\\n\r #=é€😀\x1b"), max_size=6),
]


@st.composite
def tables(draw):
    length = draw(st.integers(1, 5))
    names = draw(
        st.lists(st.sampled_from(["a", "b.c", "é", 'x"y', "d,e", "A"]), unique=True, max_size=4)
    )
    columns = {
        name: draw(
            st.lists(st.none() | draw(st.sampled_from(CELLS)), min_size=length, max_size=length)
        )
        for name in names
    }
    return columns | {"stamp": [FIRST + 1_000_003 * i + i * i for i in range(length)]}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_random_tables_keep_every_cell_through_every_format_and_compression(
    tmp_path, source, target
):
    """Each pair of formats meets each of the 25 pairs of compressions, with a different table."""
    compressions, outcomes = itertools.cycle(itertools.product(COMPRESSIONS, repeat=2)), []

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(tables())
    def check(columns):
        packed, packing = next(compressions)
        path, out = tmp_path / f"in{source}{packed}", tmp_path / f"out{target}{packing}"
        path.write_bytes(COMPRESSIONS[packed][0](encoded(columns, source)))
        try:
            convert_in_process("--clock", "nic", "--input", path, "--output", out)
        except phcsyncd.Error as error:
            assert "formula" in str(error) and "=" in str(columns)
            return
        rows = decoded(COMPRESSIONS[packing][1](out.read_bytes()), target)
        assert [int(row["stamp_time_ns"]) for row in rows] == list(map(time_of, columns["stamp"]))
        # Delimited text has no types, and only one kind of blank.
        form = as_text if {source, target} & set(DELIMITERS) else repr
        for name, cells in columns.items():
            assert [form(row[name]) for row in rows] == list(map(form, cells))
        outcomes.append((packed, packing))

    check()
    assert len(set(outcomes)) > 20


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "-2", ""], "int64"),
        (["1", str(2**63)], "uint64"),
        (["-1", str(2**63)], "string"),
        (
            ["3.0", "0.25", "1e-05", "12345678901.5", "0.30000000000000004", "-0.0", "0.0", ""],
            "double",
        ),
        (["3", "0.25", "123456789012345"], "double"),
        (["3", "3.0"], "string"),
        (["0.5", str(2**53 + 1)], "string"),
        (["1.1", "1.10"], "string"),
        (["1769860800.1234562", "1769860800.1234563"], "string"),
        (["true", "false"], "bool"),
        (["", ""], "string"),
    ],
)
def test_text_gets_a_type_only_if_it_comes_back_as_the_same_text(cells, kind):
    data = encoded({"stamp": [FIRST] * len(cells), "x": cells}, ".csv")
    table = pq.read_table(io.BytesIO(convert(data, writer=".parquet")), columns=["stamp", "x"])
    assert str(table["x"].type) == kind
    assert [row["x"] for row in changed(table, ".parquet", ".csv")] == cells


def test_json_strings_stay_text_and_values_keep_their_spelling():
    line = '{"stamp":"%d","id":"17","v":1.10,"e":{},"l":[1.0, "é"],"s":"\\ud800","m":%s}\n'
    data = (line % (FIRST, 1) + line % (FIRST, '"x"')).encode()
    first = decoded(convert(data, writer=".parquet"), ".parquet")[0]
    assert list(first.values())[:7] == [FIRST, "17", "1.10", "{}", '[1.0, "é"]', "\\ud800", "1"]


@pytest.mark.parametrize(
    ("members", "writer", "words"),
    [
        ('"a.b":"x","a":{"b":"y"}', ".csv", "line 2 of file has two values for the column 'a.b'"),
        ('"k":1,"\\u006b":2', ".parquet", "two values for the column 'k'"),
        ('"stamp_status":1', "", "already has a column 'stamp_status'"),
        ('"stamp_axis":1', ".csv", "already has a column 'stamp_axis'"),
        (f'"{"k" * 1025}":{{"a":1}}', ".csv", "a name of over 1024 characters"),
        (",".join(f'"k{i}":1' for i in range(4096)), ".csv", "over 4096 columns"),
    ],
    ids=range(6),
)
def test_json_keys_that_cannot_all_be_kept_are_refused(members, writer, words):
    with pytest.raises(phcsyncd.Error, match=words):
        convert(f'{{"stamp":{FIRST}}}\n{{"stamp":{FIRST},{members}}}\n'.encode(), writer=writer)


def test_the_keys_of_an_invalid_line_are_not_columns():
    data = f'{{"stamp_status":1,"x":\n{{"stamp":{FIRST}}}\n'.encode()
    assert convert(data, writer=".csv").startswith(b"stamp,stamp_time_ns,")


def test_sparse_json_keys_keep_their_rows():
    rows = [{"stamp": FIRST + i, f"k{i % 700}": i} for i in range(4000)]
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    got = decoded(convert(data, writer=".csv"), ".csv")
    assert [{k: int(v) for k, v in list(row.items())[:701] if v} for row in got] == rows


def test_nested_values_are_valid_json_with_every_digit(tmp_path):
    nan, times = float("nan"), pa.list_(pa.timestamp("ns"))
    table = pa.table({
        "stamp": [FIRST, FIRST],
        "hops": pa.array([[T0, None], None], times),
        "never": pa.array([[2**63 - 1], []], pa.list_(pa.timestamp("us"))),
        "top": [nan, 3.0],
        "deep": [{"r": [1.5, nan], "d": Decimal("1.10"), "b": b"\xff", "s": 'a"\n'}, None],
        "map": pa.array([None, [("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "id": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
    })  # fmt: skip
    (path := tmp_path / "a.parquet").write_bytes(encoded(table, ".parquet"))
    # A new process has loaded neither NumPy nor pandas, and pyarrow must manage without them.
    done = run(*COMMAND, *CONVERT, "--input", path, "--output", out := tmp_path / "b.jsonl")
    first, second = (list(row.values())[1:7] for row in decoded(out.read_bytes(), ".jsonl"))
    assert str(2**63 - 1) in first.pop(1)[0]
    deep = {"r": [1.5, None], "d": "1.10", "b": "ff", "s": 'a"\n'}
    assert first == [
        ["2023-11-14 22:13:20.123456789", None],
        None,
        deep,
        None,
        str(uuid.UUID(int=1)),
    ]
    assert repr(second) == repr([None, [], 3.0, None, [{"key": "k", "value": 1}], None])
    assert "those in 'top' became null" in done.stderr and "those in 'deep'" in done.stderr
    assert "times in 'never' that are no dates" in done.stderr
    assert changed(table, ".parquet", ".csv")[0]["top"] == "nan"


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
@pytest.mark.parametrize("lengths", [(100, 100), (100, 5000), (50_000, 1)], ids=str)
def test_joined_files_are_refused(suffix, lengths):
    parts = [encoded({"stamp": range(FIRST, FIRST + n)}, suffix) for n in lengths]
    with pytest.raises(phcsyncd.Error, match="is several files joined"):
        convert(b"".join(parts))


def test_our_parquet_has_page_checksums_and_a_page_that_fails_one_is_refused():
    real = random.Random(1).random()
    data = convert(encoded({"stamp": [FIRST], "x": [real]}, ".csv"), writer=".parquet")
    at = data.index(struct.pack("<d", real))
    with pytest.raises(phcsyncd.Error, match="checksum"):
        convert(data[:at] + bytes(8) + data[at + 8 :], "stamp_bound_ns", writer=".csv")


def test_parquet_text_that_is_not_utf8_is_refused():
    text = pa.array([b"\xff"]).view(pa.string())
    with pytest.raises(phcsyncd.Error, match="UTF8"):
        changed({"stamp": [FIRST], "x": text}, ".parquet", ".jsonl")


def test_encoded_and_extension_columns_are_printed_as_their_values():
    tensor = pa.fixed_shape_tensor(pa.int8(), [2])
    columns = {
        "stamp": [FIRST] * 2,
        "runs": pa.RunEndEncodedArray.from_arrays([1, 2], pa.array([5, None])),
        "pair": pa.ExtensionArray.from_storage(
            tensor, pa.array([[1, 2], None], tensor.storage_type)
        ),
    }
    rows = changed(columns, ".arrows", ".jsonl")
    assert [(row["runs"], row["pair"]) for row in rows] == [(5, [1, 2]), (None, None)]


def test_an_empty_string_among_stamps_stays_one():
    rows = changed({"stamp": [str(FIRST), ""]}, ".jsonl", ".parquet")
    assert [(row["stamp"], row["stamp_time_ns"]) for row in rows] == [(str(FIRST), T0), ("", None)]


def test_a_dotted_name_may_stand_beside_a_struct_in_parquet():
    [row] = changed({"stamp": [FIRST], "a.b": [1], "a": [{"b": "s"}]}, ".parquet", ".parquet")
    assert (row["a.b"], row["a"]) == (1, {"b": "s"})


def test_long_cells_in_different_rows_are_not_taken_for_one_long_row():
    columns = {f"c{i}": ["x" * 900_000 * (row == i) for row in range(20)] for i in range(20)}
    rows = changed({"stamp": [FIRST] * 20, **columns}, ".parquet", ".jsonl")
    assert {name: [row[name] for row in rows] for name in columns} == columns


def test_a_large_dictionary_is_not_repeated_in_each_row_group():
    words = pa.array(f"{i:040}" for i in range(300_000))
    data = encoded({"stamp": [FIRST] * len(words), "x": words.dictionary_encode()}, ".arrows")
    got = convert(data, writer=".arrows")
    assert pa.ipc.open_stream(got).read_all()["x"].to_pylist() == words.to_pylist()
    assert len(got) < 2 * len(data)


def test_a_type_that_pyarrow_cannot_print_is_refused():
    interval = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    with pytest.raises(phcsyncd.Error, match="the column 'x' can't be written as text"):
        changed({"stamp": [FIRST], "x": interval}, ".arrows", ".csv")


def swelling_files():
    """Yield small files whose 2,048 rows share a cell of 100 kB, after four short rows."""
    notes = pa.DictionaryArray.from_arrays([0] * 4 + [1] * 2044, ["ok", "x" * 100_000])
    for column in (notes, pa.ListArray.from_arrays(range(2049), notes)):
        table = {"stamp": [FIRST] * 2048, "note": column}
        yield encoded(table, ".parquet", store_schema=False)
        yield encoded(table, ".parquet")
        yield encoded(table, ".arrow")
    after_empty = pa.ListArray.from_arrays([0] * 2 + list(range(1, 2048)), notes)
    yield encoded({"stamp": [FIRST] * 2048, "note": after_empty}, ".parquet", store_schema=False)
    runs = pa.RunEndEncodedArray.from_arrays([2048], ["x" * 100_000])
    yield encoded({"stamp": [FIRST] * 2048, "note": runs}, ".arrows")
    views = pl.DataFrame({"stamp": FIRST, "note": notes.dictionary})[notes.indices.to_pylist()]
    yield views.write_ipc(None).getvalue()


def test_a_small_file_that_swells_is_read_in_small_batches():
    for data in swelling_files():
        file, request = InputFile(io.BytesIO(data), "a"), TableRequest([], is_written=True)
        lengths = [batch.length for batch in recognise(file).read(file, request, pytest.fail)]
        assert len(data) < 300_000 and sum(lengths) == 2048 and max(lengths) < 50


@pytest.mark.parametrize(
    "cell", ["=1+1", "=A1", "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", '+HYPERLINK("x")']
)
def test_text_that_a_spreadsheet_would_run_is_not_written_as_csv(cell):
    for columns in ({"x": [None, cell]}, {cell: [1, 2]}):
        with pytest.raises(phcsyncd.Error, match="would run as a formula"):
            changed({"stamp": [FIRST] * 2, **columns}, ".jsonl", ".csv")


def test_text_that_only_begins_like_a_formula_is_written_as_csv():
    cells = [
        "-1.50",
        "=== start ===",
        "=> next",
        "@home",
        "- a (b)",
        "+44 20",
        "a=f(x)",
        '="12"',
        "=",
    ]
    rows = changed({"stamp": [FIRST] * len(cells), "x": cells}, ".parquet", ".csv")
    assert [row["x"] for row in rows] == cells


def test_a_records_bytes_stay_text_in_csv_and_unchanged_elsewhere():
    cells = [b"=1+1", b"\x1b[2J", b"-1.5", b"a-b", b"\xc2\x9b"]
    data = b"".join(struct.pack("<Q4s", FIRST, cell) for cell in cells)
    as_csv, as_json = (
        [row["s"] for row in decoded(convert(data, layout="stamp:u8,s:S4", writer=writer), writer)]
        for writer in (".csv", ".jsonl")
    )
    assert as_csv == ["\\x3d1+1", "\\x1b[2J", "-1.5", "a-b", "\\x9b"]
    assert as_json == [cell.decode() for cell in cells]
