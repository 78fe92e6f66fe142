"""Conversion between table formats and compressions, checked against other tools."""

import gzip
import json
import struct
import subprocess
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import phcsyncd
from tests.support.converting import AXIS, CONVERT, convert, convert_in_process, expand_placeholders
from tests.support.harness import COMMAND, cli, need, run
from tests.support.histories import FIRST, T0, S, time_of

COUNT = 40_000  # more than a batch of any format
STAMPS = [FIRST + 12_347 * i if i % 1000 != 7 else None for i in range(COUNT)]
TIMES = [stamp and time_of(stamp) for stamp in STAMPS]
LOG = pl.DataFrame({"id": range(COUNT), "stamp": STAMPS, "who": ['a,"b"', "é"] * (COUNT // 2)})
LAYOUT = "id:u4,_:V4,stamp:>u8,who:S8"
PROGRAMS = {".gz": "gzip", ".zst": "zstd", ".xz": "xz"}


def write_records(path):
    """Write LOG as binary records in LAYOUT."""
    rows = [(i, b"", stamp or 0, who.encode()) for i, stamp, who in LOG.rows()]
    np.array(rows, [("id", "u4"), ("_", "V4"), ("stamp", ">u8"), ("who", "S8")]).tofile(path)


WRITE = {
    ".csv": LOG.write_csv,
    ".tsv": lambda path: LOG.write_csv(path, separator="\t"),
    ".jsonl": LOG.write_ndjson,
    ".parquet": lambda path: LOG.write_parquet(path, row_group_size=9000),
    ".arrow": lambda path: LOG.write_ipc(path, compression="zstd"),
    ".arrows": LOG.write_ipc_stream,
    ".rec": write_records,
}
READ = {
    ".csv": pl.read_csv,
    ".tsv": lambda path: pl.read_csv(path, separator="\t"),
    ".jsonl": lambda path: pl.read_ndjson(path).cast({"stamp_time_ns": pl.Int64}),
    ".parquet": pl.read_parquet,
    ".arrow": pl.read_ipc,
    ".arrows": pl.read_ipc_stream,
}


def converted(source, target):
    """Convert `source` to `target` in this process, and return `target`."""
    is_records = ".rec" in source.suffixes
    options = ["--layout", LAYOUT] if is_records else ["--allow-blank"]
    convert_in_process(
        "--clock", "nic", "--input", source, "--output", target, *options, status=3 * is_records
    )
    return target


def check(frame):
    """Assert that a frame is LOG with the right four columns added."""
    assert frame.columns == [
        *LOG.columns,
        "stamp_time_ns",
        "stamp_bound_ns",
        "stamp_status",
        "stamp_axis",
    ]
    assert frame["stamp_axis"].to_list() == [time_ns and AXIS for time_ns in TIMES]
    assert frame["stamp_time_ns"].to_list() == TIMES
    assert frame["stamp_bound_ns"].to_list() == [time_ns and 100 for time_ns in TIMES]
    assert [word == "settled" for word in frame["stamp_status"]] == list(map(bool, TIMES))
    assert frame.select("id", "who").rows() == LOG.select("id", "who").rows()
    assert [stamp or None for stamp in frame["stamp"]] == STAMPS


@pytest.mark.parametrize("source", WRITE)
def test_every_format_converts_into_every_other(tmp_path, source):
    WRITE[source](path := tmp_path / f"in{source}")
    for target, read in READ.items():
        check(read(converted(path, tmp_path / f"out{target}")))


@pytest.mark.parametrize(("suffix", "program"), PROGRAMS.items())
@pytest.mark.parametrize("kind", [".csv", ".parquet", ".arrows", ".rec"])
def test_compressed_inputs_and_outputs_convert(tmp_path, kind, suffix, program):
    need(program)
    WRITE[kind](path := tmp_path / f"in{kind}")
    run(program, "-1", path)
    plain = tmp_path / f"out{kind.replace('rec', 'csv')}"
    run(program, "-d", converted(tmp_path / f"in{kind}{suffix}", f"{plain}{suffix}"))
    check(READ[plain.suffix](plain))


def test_other_tools_read_every_nanosecond_of_our_outputs(tmp_path):
    LOG.write_csv(source := tmp_path / "in.csv")
    csv, parquet, arrow = (
        str(converted(source, tmp_path / f"o.{x}")) for x in ("csv", "parquet", "arrow")
    )
    for table in (pq.read_table(parquet), pa.ipc.open_file(arrow).read_all(), pa.csv.read_csv(csv)):
        assert table["stamp_time_ns"].to_pylist() == TIMES
    frames = (
        pd.read_parquet(parquet),
        pd.read_feather(arrow),
        pd.read_csv(csv, dtype_backend="numpy_nullable"),
    )
    for frame in frames:
        assert [None if ns is pd.NA else ns for ns in frame["stamp_time_ns"]] == TIMES
        assert frame["stamp"].dtype.kind in "iu"
    for path in (csv, parquet, converted(source, tmp_path / "o.csv.zst")):
        assert duckdb.sql(f"select stamp_time_ns from '{path}'").fetchall() == [(t,) for t in TIMES]


def test_a_pipe_may_hold_any_format_and_standard_output_gets_csv(tmp_path):
    for kind in (".parquet", ".arrow", ".arrows"):
        WRITE[kind](path := tmp_path / f"in{kind}")
        data = gzip.compress(path.read_bytes(), 1)
        done = cli(*CONVERT, "--input", "-", "--allow-blank", input=data, text=False)
        check(pl.read_csv(done.stdout))


def test_text_gets_the_types_that_all_its_rows_fit(tmp_path):
    usual = {"int": "1", "late": "2", "real": "3", "zip": "4", "big": "5", "exact": "6.5", "": ""}
    last = ["-7", "n/a", "0.25", "007", str(2**64 - 1), "1700000000.123456789", ""]
    rows = [[*usual, "stamp"], *[[*usual.values(), FIRST]] * 30_000, [*last, FIRST]]
    (tmp_path / "a.csv").write_text("title\n" + "".join(f"{';'.join(map(str, r))}\n" for r in rows))
    table = pq.read_table(converted(tmp_path / "a.csv", tmp_path / "a.parquet"))
    assert table.slice(30_000).to_pylist() == [
        dict(zip(usual, [-7, "n/a", 0.25, "007", 2**64 - 1, last[5]], strict=False))
        | {"column_7": None, "stamp": FIRST}
        | {
            "stamp_time_ns": T0,
            "stamp_bound_ns": 100,
            "stamp_status": "settled",
            "stamp_axis": AXIS,
        }
    ]


def test_nested_and_late_json_keys_become_columns():
    text = '{"cqe":{"ts":@}}\nnonsense\n{"cqe":{"ts":"@"},"x":[1.10,{"a":null}],"ok":true}\n'
    got = convert(expand_placeholders(text).encode(), "cqe.ts", writer=".csv").decode()
    header = "cqe.ts,x,ok," + expand_placeholders("NEW").replace("ts_", "cqe.ts_")
    assert got == expand_placeholders(f'{header}\n@,,,OK\n@,"[1.10,{{""a"":null}}]",true,OK\n')


def test_other_arrow_types_are_kept_or_written_as_text(tmp_path):
    table = pa.table({
        "stamp": pa.array([FIRST, -5, None]),
        "when": pa.array([T0, 0, None], pa.timestamp("ns")),
        "raw": [b"\xff", b"", None],
        "nested": [[1], [], None],
        "real": [float("nan"), 0.5, None],
        "kind": pa.array(["x", "y", None]).dictionary_encode(),
    }).replace_schema_metadata({"mine": "kept"})  # fmt: skip
    pq.write_table(table, source := tmp_path / "a.parquet", row_group_size=1)
    for suffix in ("pq", "jsonl", "feather"):
        convert_in_process(
            "--clock", "nic", "--input", source, "--output", tmp_path / f"b.{suffix}", status=3
        )
    same = pq.read_table(tmp_path / "b.pq")
    assert same.schema.types[:6] == pq.read_schema(source).types
    assert same.schema.metadata[b"mine"] == b"kept"
    assert same["stamp_status"].to_pylist() == ["settled", "invalid", "blank"]
    assert pl.read_ipc(tmp_path / "b.feather")["kind"].to_list() == ["x", "y", None]
    first = json.loads((tmp_path / "b.jsonl").read_text().splitlines()[0])
    assert list(first.values())[:6] == [
        FIRST,
        "2023-11-14 22:13:20.123456789",
        "ff",
        [1],
        None,
        "x",
    ]


def test_tables_of_one_shape_from_different_tools_are_concatenated(tmp_path):
    """pandas and Polars use different Arrow types for text and for dictionaries."""
    words = [f"q{i}" for i in range(300)]
    few = pd.DataFrame({"stamp": FIRST, "q": pd.Categorical(words[:3]), "who": "me"})
    few.to_parquet(tmp_path / "a", index=False)
    many = pl.DataFrame({"q": words}).select(stamp=pl.lit(FIRST, pl.Int64), q="q", who=pl.lit("me"))
    many.cast({"q": pl.Categorical}).write_ipc(tmp_path / "b")
    many.write_ipc_stream(tmp_path / "c")
    for order in ("abc", "bca", "cab"):
        expected = [word for name in order for word in (words[:3] if name == "a" else words)]
        for suffix, read in READ.items():
            out, inputs = tmp_path / f"out{suffix}", [tmp_path / name for name in order]
            convert_in_process("--clock", "nic", "--input", *inputs, "--output", out)
            assert read(out)["q", "stamp_time_ns"].rows() == [(word, T0) for word in expected]
    many.cast({"stamp": pl.UInt64}).write_parquet(tmp_path / "d")
    with pytest.raises(phcsyncd.Error, match=r"'stamp' as uint64, but .* 'stamp' as int64"):
        convert_in_process(
            "--clock", "nic", "--input", tmp_path / "a", tmp_path / "d", "--output", out
        )


@pytest.mark.parametrize("columns", [[0, 1], pd.MultiIndex.from_tuples(["ab", "cd"]), ["x", "y"]])
def test_pandas_reads_back_what_it_wrote_with_any_columns_and_index(tmp_path, columns):
    pd.DataFrame([[5, FIRST]], ["row"], columns).to_parquet(source := tmp_path / "a.parquet")
    convert_in_process(
        "--clock", "nic", "--input", source, "--column", 2, "--output", tmp_path / "b.parquet"
    )
    assert list(pd.read_parquet(tmp_path / "b.parquet").loc["row"]) == [
        5,
        FIRST,
        T0,
        100,
        "settled",
        AXIS,
    ]


def test_an_unsupported_output_extension_gets_a_note(tmp_path, capsys):
    LOG[:5].write_parquet(tmp_path / "a")
    LOG[:5].write_csv(tmp_path / "b")
    for source, target, kind in (
        ("a", "c.txt", "parquet"),
        ("b", "c.xlsx", "csv"),
        ("b", "c.txt", ""),
    ):
        converted(tmp_path / source, tmp_path / target)
        assert (f"the output is {kind}" in capsys.readouterr().err) == bool(kind)


PHC_NS = T0 + 38 * S


@pytest.mark.parametrize(
    "column",
    [
        pa.array([PHC_NS], pa.uint64()),
        pa.array([PHC_NS], pa.timestamp("ns", "UTC")),
        pa.array([hex(PHC_NS)]),
        pa.array([str(PHC_NS)]).dictionary_encode(),
        pa.array([Decimal(PHC_NS).scaleb(-9)]),
        pa.array([Decimal(PHC_NS)]),
    ],
    ids=lambda column: str(column.type),
)
def test_every_exact_arrow_type_can_hold_stamps(tmp_path, column):
    pq.write_table(pa.table({"ts": column}), tmp_path / "a")
    assert (
        f",{T0 + S},100,settled,{AXIS}"
        in convert((tmp_path / "a").read_bytes(), clock="nic.phc", writer=".csv").decode()
    )


@pytest.mark.parametrize(("unit", "unit_ns"), [("ms", 10**6), ("us", 1000)])
def test_a_coarse_timestamp_gets_a_bound_that_covers_its_unit(tmp_path, unit, unit_ns):
    column = pa.array([PHC_NS // unit_ns], pa.timestamp(unit, "Asia/Tokyo"))
    pq.write_table(pa.table({"ts": column}), tmp_path / "a")
    [row] = pl.read_csv(
        convert((tmp_path / "a").read_bytes(), clock="nic.phc", writer=".csv")
    ).rows()
    assert row[1] == T0 + S - PHC_NS % unit_ns and unit_ns + 100 <= row[2] < 1.2 * unit_ns


def test_a_column_that_has_lost_digits_is_refused(tmp_path):
    pq.write_table(pa.table({"ts": pa.array([FIRST], pa.float64())}), tmp_path / "a")
    with pytest.raises(phcsyncd.Error, match="can't hold every stamp exactly"):
        convert((tmp_path / "a").read_bytes())


@pytest.mark.parametrize(
    "kind", [".parquet", ".arrow", ".arrows", ".csv.gz", ".csv.zst", ".csv.xz"]
)
def test_a_file_that_is_cut_short_gets_a_message_and_leaves_no_output(tmp_path, kind):
    LOG.write_csv(tmp_path / "a.csv")
    data = converted(tmp_path / "a.csv", tmp_path / f"b{kind}").read_bytes()
    (tmp_path / "c").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(phcsyncd.Error, match="cut short"):
        convert_in_process(
            "--clock",
            "nic",
            "--input",
            tmp_path / "c",
            "--column",
            "id",
            "--output",
            tmp_path / "d",
        )
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("head", "filler", "words"),
    [
        (b"stamp\n", b"1", "line of over 16 MiB"),
        (b'{"stamp": "', "é".encode(), "line of over 16 MiB"),
        (struct.pack("<IHH8I", 0xA1B23C4D, 2, 4, 0, 0, 0, 1, 0, 0, 2**31, 0), b"\0", "128 MiB"),
    ],
    ids=["csv", "jsonl", "pcap"],
)
def test_an_endless_compressed_line_or_packet_is_refused(head, filler, words):
    """The input never ends, so the test finishes only if the command stops reading."""
    command, member = [*COMMAND, *map(str, CONVERT), "--input", "-"], gzip.compress(filler * 2**20)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(gzip.compress(head))
        with pytest.raises(BrokenPipeError):
            while True:
                process.stdin.write(member)
        assert process.wait() == 1 and words in process.stderr.read().decode()


def test_parquet_with_rows_that_decompress_beyond_the_limit_is_refused(tmp_path):
    text = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * (17 << 20)])
    table = pa.table({"stamp": [FIRST] * 1000, "text": text})
    pq.write_table(table, tmp_path / "a", store_schema=False, dictionary_pagesize_limit=1 << 25)
    with pytest.raises(phcsyncd.Error, match="rows of over 16 MiB"):
        convert((tmp_path / "a").read_bytes())


def test_raw_stamps_that_begin_as_gzip_does_are_stamps():
    stamp = (FIRST >> 16) + 1 << 16 | 0x8B1F
    assert f",{time_of(stamp)}," in convert(struct.pack("<Q", stamp), name="a.u64").decode()


TYPES = st.sampled_from(["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f8"])
FIELDS = st.lists(st.tuples(st.sampled_from(["", "<", ">"]), TYPES).map("".join), max_size=5)


@given(FIELDS, st.randoms())
def test_a_layout_means_what_it_means_to_numpy(types, rng):
    kinds = [*((f"f{i}", kind) for i, kind in enumerate(types)), ("stamp", "u8")]
    records = np.frombuffer(bytearray(rng.randbytes(3 * np.dtype(kinds).itemsize)), kinds)
    records["stamp"] = FIRST
    got = convert(records.tobytes(), layout=", ".join(map(":".join, kinds))).decode()
    assert got.splitlines()[1:] == [
        expand_placeholders(",".join(map(str, [*row, "OK"]))) for row in records.tolist()
    ]


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("rx:u64", "sizes are in bytes"),
        ("u8", "NAME:TYPE"),
        ("a:u8,a:u8", "name of its own"),
        ("stamp:u8,b:S99999999", "up to 1 MiB"),
        ("stamp:f8", "no integer"),
        ("rx:u8,tx:u8", "its columns are: rx, tx"),
    ],
)
def test_a_bad_layout_gets_a_clear_message(layout, words):
    with pytest.raises(phcsyncd.Error, match=words):
        convert(bytes(64), layout=layout)
