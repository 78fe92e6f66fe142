"""Reading tables of messages into flows for `align`, and rewriting them with delay columns."""

import gzip
import io
import json
import os
import random
import struct
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from phcsyncd.align.messages import DelayColumns
from phcsyncd.align.tables import MessageFiles
from phcsyncd.answers import NO_TIME
from phcsyncd.cli import show
from phcsyncd.columns import ASSUMED, BLANK, IMPOSSIBLE, INVALID
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.tables import MAX_CLOCKS
from phcsyncd.errors import Error
from phcsyncd.formats.codec import TableRequest
from phcsyncd.formats.input_file import Dialect, InputFile
from phcsyncd.formats.registry import recognise
from phcsyncd.status import Status

NAMES = ["from", "to", "sent", "received"]
HEADER = "from,to,sent,received\n"
DELAY_COLUMN_NAMES = ["delay_ns", "delay_least_ns", "delay_most_ns", "delay_status"]
ROWS = [("b", "a", 2**64 - 1, 11), ("a", "b", 20, 21), ("a", "a", 0, 31), ("b", "a", 40, 41)]
DELAYS = [
    (-5, -(10**12), 10**12 + 7, "settled"),
    (None, None, None, "unaligned"),
    (300, None, 400, "assumed"),
    (-9, -10, -8, "impossible"),
]
STATUSES = {
    "settled": Status.SETTLED,
    "unaligned": Status.UNALIGNED,
    "assumed": ASSUMED,
    "impossible": IMPOSSIBLE,
}
SAVERS = {
    ".csv": pl.DataFrame.write_csv,
    ".tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    ".csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    ".jsonl": pl.DataFrame.write_ndjson,
    ".parquet": pl.DataFrame.write_parquet,
    ".arrow": pl.DataFrame.write_ipc,
    ".arrows": pl.DataFrame.write_ipc_stream,
}
TYPES = {"sent": pl.UInt64}
LOADERS = {
    ".csv": lambda data: pl.read_csv(data, schema_overrides=TYPES),
    ".tsv.gz": lambda data: pl.read_csv(
        gzip.decompress(data), separator="\t", schema_overrides=TYPES
    ),
    ".jsonl": lambda data: pl.DataFrame(
        list(map(json.loads, data.splitlines())), schema_overrides=TYPES
    ),
    ".parquet": pl.read_parquet,
    ".arrow": pl.read_ipc,
}


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    """Run each test in its own folder, so that messages quote short relative paths."""
    monkeypatch.chdir(tmp_path)


def save(kind, rows=ROWS, names=NAMES, stem="m"):
    """Write the rows in the format whose suffix is `kind`, and return the file's name."""
    path = Path(stem + kind)
    if kind == ".rec":
        path.write_bytes(
            b"".join(struct.pack("<4s4sQQ", a.encode(), b.encode(), *rest) for a, b, *rest in rows)
        )
    else:
        types = [pl.String, pl.String, pl.UInt64, pl.UInt64, pl.Int64]
        SAVERS[kind](pl.DataFrame(rows, dict(zip(names, types, strict=False)), orient="row"), path)
    return str(path)


def save_text(content, name="m.csv"):
    """Write the text with its line endings unchanged, and return the file's name."""
    Path(name).write_bytes(content.encode())
    return name


def open_messages(*paths, is_rewritten=True, names=NAMES):
    """Open tables of messages as `align` does. `is_rewritten` stands for `--delays`."""
    layout = ",".join(map("{}:{}".format, names, ["S4", "S4", "u8", "u8"]))
    dialect = Dialect(layout=layout if paths[0].endswith(".rec") else None)
    return MessageFiles(paths, dialect, is_rewritten, show.warn)


def read(*paths, is_rewritten=False, names=NAMES):
    """Return the flows in the tables, each row's status, and the warnings."""
    findings = Findings()
    with open_messages(*paths, is_rewritten=is_rewritten, names=names) as files:
        flows, statuses = files.read(findings, lambda name: name.endswith(".phc"))
    *warnings, count = findings.summary()
    assert count == "0 stamps"
    listed = [
        (f.sender, f.receiver, list(zip(*(c.tolist() for c in f[2:]), strict=True))) for f in flows
    ]
    return listed, statuses.tolist(), warnings


def flows_of(rows):
    """Return the flows that `read` should give for these rows."""
    flows = defaultdict(list)
    for number, (sender, receiver, sent, received) in enumerate(rows):
        flows[sender, receiver].append((number, sent, received))
    return [(*pair, flows[pair]) for pair in sorted(flows)]


def delays_of(rows):
    """Return the delays from rows of a delay, its least and most values, and a status name."""
    *numbers, words = zip(*rows, strict=True)
    columns = (np.array([NO_TIME if n is None else n for n in each], np.int64) for each in numbers)
    return DelayColumns(*columns, np.array([STATUSES[word] for word in words], np.uint8))


def rewritten(*paths, to="-", delays=DELAYS):
    """Return the bytes of the tables with delay columns added, in the format that `to` names."""
    out = io.BytesIO()
    with open_messages(*paths) as files:
        files.read(Findings(), bool)
        files.write_delays(out, to, delays_of(delays))
    return out.getvalue()


@pytest.mark.parametrize("names", [NAMES, ["From", "TO", "Sent_ns", "received_ns"]])
@pytest.mark.parametrize("kind", [*SAVERS, ".rec"])
def test_every_format_gives_the_same_flows(kind, names):
    assert read(save(kind, names=names), names=names) == (flows_of(ROWS), [0] * 4, [])


@pytest.mark.parametrize("output", LOADERS)
@pytest.mark.parametrize("kind", [".csv.gz", ".jsonl", ".parquet", ".arrows", ".rec"])
def test_every_input_format_can_be_written_in_every_output_format(kind, output):
    paths = save(kind, ROWS[:1], stem="first"), save(kind, ROWS[1:])
    frame = LOADERS[output](rewritten(*paths, to="out" + output))
    assert frame.columns == NAMES + DELAY_COLUMN_NAMES
    assert frame.rows() == [row + delay for row, delay in zip(ROWS, DELAYS, strict=True)]


def test_rewritten_rows_keep_their_bytes_and_only_data_rows_get_a_delay():
    lines = [
        ("\ufeffRun 7", ""),
        ("Received_ns;note; To;sent_ns;from", ";" + ";".join(DELAY_COLUMN_NAMES)),
        ('11;"two\r\nlines"; a ;0x10;b', ";-5;-1000000000000;1000000000007;settled"),
        ("", ""),
        (";lost;b;20;a", ";;;;unaligned"),
        ("# a comment", ""),
        ("31;é;a;0;a", ";300;;400;assumed"),
        ("41;;a;x;b", ";-9;-10;-8;impossible"),
    ]
    path = save_text("".join(f"{line}\r\n" for line, _ in lines))
    assert rewritten(path).decode() == "".join(f"{line}{new}\r\n" for line, new in lines)
    assert read(path)[:2] == (
        [("a", "a", [(2, 0, 31)]), ("b", "a", [(0, 16, 11)])],
        [0, BLANK, 0, INVALID],
    )


def test_a_line_that_is_not_a_json_object_is_warned_of_and_kept():
    row = '{"from": 1, "to": 2, "sent_ns": 3, "received_ns": 4'
    path = save_text(f'{{"run": 7}}\n{{"from\n{row}}}\n', "m.jsonl")
    flows, statuses, warnings = read(path)
    assert (flows, statuses) == ([("1", "2", [(1, 3, 4)])], [BLANK, 0])
    assert warnings[1].startswith("line 2 is not a JSON object")
    assert rewritten(path, delays=DELAYS[1:3]).decode().splitlines()[1:] == [
        '{"from',
        row + ',"delay_ns":300,"delay_least_ns":null,"delay_most_ns":400,"delay_status":"assumed"}',
    ]


@pytest.mark.parametrize("kind", [".csv", ".parquet"])
def test_flows_and_delays_keep_their_rows_across_many_batches(kind):
    rng, names = random.Random(1), [f"h{n}" for n in range(MAX_CLOCKS)]
    rows = [(rng.choice(names), names[n * n % 7], 10**12 + n, n) for n in range(70_000)]
    path = save(kind, rows)
    assert read(path)[0] == flows_of(rows)
    delays = [(n, n - 1, n + 1, "settled") for n in range(len(rows))]
    frame = LOADERS[kind](rewritten(path, to="out" + kind, delays=delays))
    assert frame["delay_ns"].to_list() == frame["received"].to_list() == list(range(len(rows)))


def test_files_of_different_formats_can_be_read_together_but_not_rewritten():
    paths = (
        save(".parquet", ROWS[:2]),
        save_text(HEADER),
        save(".jsonl", [*ROWS[2:], ("a", "", 1, 2)]),
    )
    assert read(*paths) == (flows_of(ROWS), [0] * 4 + [BLANK], ["m.jsonl: line 3: 'to' is blank"])
    with pytest.raises(Error, match=r"m\.csv is delimited text, but m\.parquet .* out --delays"):
        read(*paths, is_rewritten=True)


@pytest.mark.parametrize("writer", [pq.write_table, feather.write_feather])
@pytest.mark.parametrize(
    ("labels", "first", "second"),
    [
        (pa.array([7, None, 10, 7], pa.int16()), "7", "10"),
        (pa.array([7.0, None, 10.0, 7.0]), "7", "10"),
        (pa.array([" é", "", "b", "e\u0301 "], pa.large_string()), "é", "b"),
        (pa.array(["a", None, "b", "a"], pa.string_view()), "a", "b"),
        (pa.DictionaryArray.from_arrays([9, None, 4, 9], list(map(str, range(9000)))), "9", "4"),
    ],
)
def test_clock_names_are_read_from_every_arrow_column_type(writer, labels, first, second):
    writer(pa.table([labels, ["z"] * 4, [1, 2, 3, 4], [5, 6, 7, 8]], NAMES), "m")
    flows = sorted([(first, "z", [(0, 1, 5), (3, 4, 8)]), (second, "z", [(2, 3, 7)])])
    assert read("m") == (flows, [0, BLANK, 0, 0], ["row 2: 'from' is blank"])


def test_warnings_list_invalid_rows_before_blank_ones():
    rows = "a,b,1,\n" * 9 + "a,b,x,\n,b,1,2\nA,b,1,2,3\na,B,1,2\n"
    flows, statuses, warnings = read(save_text(HEADER + rows))
    assert (flows, statuses) == (
        [("a", "B", [(12, 1, 2)])],
        [BLANK] * 9 + [INVALID, BLANK, INVALID, 0],
    )
    assert [line.split(":")[0] for line in warnings[:2]] == ["line 11", "line 13"]
    assert warnings[2:] == [
        *(f"line {n}: 'received' is blank" for n in (2, 3, 4)),
        "'b' and 'B' are two clocks; if they are one, spell them alike",
    ]


def test_clock_names_in_an_invalid_row_are_ignored():
    pq.write_table(pa.table([["a", "A", "a"], ["b"] * 3, [1, -1, 3], [4, 5, 6]], NAMES), "m")
    flows, statuses, warnings = read("m")
    assert (flows, statuses) == ([("a", "b", [(0, 1, 4), (2, 3, 6)])], [0, INVALID, 0])
    assert warnings == ["row 2: -1 is negative; store stamps as unsigned"]


def test_only_a_clock_that_counts_time_accepts_stamps_written_as_times():
    time = "1700000000.000000001"
    flows, statuses, warnings = read(
        save_text(f"{HEADER}a.phc,b,{time},5\nb,a.phc,{time},{time}\n")
    )
    assert (flows, statuses) == ([("a.phc", "b", [(0, 1700000000000000001, 5)])], [0, INVALID])
    assert [line.split(":")[0] for line in warnings] == ["line 3"]


def test_a_second_header_that_swaps_from_and_to_is_not_taken_for_the_first():
    flows, statuses, warnings = read(
        save_text(f"{HEADER}a,b,1,2\nto,from,sent,received\na,b,3,4\n")
    )
    assert (flows, statuses[-1]) == ([("a", "b", [(0, 1, 2)])], INVALID)
    assert "line 3 is a second header" in warnings[-1]


@pytest.mark.parametrize("kind", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("from to sent received sent_ns", "both 'sent' and 'sent_ns'; rename"),
        ("from to sent received_ns x", "both 'sent' and 'received_ns'; rename"),
        ("from to sent_ns rx x", "no column 'received_ns'; its columns are: from, .* align needs"),
        ("from to tx rx x", "no column .*'sent'.* align needs"),
        ("src to sent received x", "no column 'from'.* align needs"),
        ("from to sent received delay_most_ns", "already has a column 'delay_most_ns'; --delays"),
    ],
)
def test_missing_or_conflicting_columns_are_refused(kind, names, message):
    with pytest.raises(Error, match=message):
        read(save(kind, [("a", "b", 1, 2, 3)], names.split()), is_rewritten=True)


def test_a_table_with_delay_columns_can_be_read_if_it_is_not_rewritten():
    assert read(save_text(rewritten(save(".csv")).decode(), "out.csv"))[0] == flows_of(ROWS)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.csv", b"", "m.csv is empty; align needs"),
        ("m.csv", HEADER.encode(), "m.csv has no rows"),
        ("m.jsonl", b"", "m.jsonl has no rows"),
        ("m.u64", bytes(32), "raw stamps.* give --layout"),
        ("m", struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 99, 1), "is a capture.* in a table"),
        ("m", b"0000: nsec 1 qid 2\n", "is a wr_log.* in a table"),
        ("m", HEADER.encode() + b"".join(b"%d,0,1,2\n" % n for n in range(4097)), "over 4096"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_a_table_of_messages_is_refused(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(Error, match=message):
        read(name)


@pytest.mark.parametrize("kind", [".csv.gz", ".parquet"])
def test_a_table_from_a_pipe_is_rewritten_like_one_from_a_file(kind):
    os.mkfifo("pipe")
    data = Path(path := save(kind)).read_bytes()
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    assert rewritten("pipe") == rewritten(path)


def test_standard_input_is_read_from_its_current_offset(monkeypatch):
    with open(save_text("skipped,\0\n" + Path(path := save(".csv")).read_text(), "in")) as stdin:
        stdin.buffer.readline()
        monkeypatch.setattr("sys.stdin", stdin)
        assert rewritten("-") == rewritten(path)


@pytest.mark.parametrize("rows", [ROWS[::-1], ROWS * 2, None])
def test_a_file_that_changed_after_it_was_read_is_not_rewritten(rows):
    out, before = io.BytesIO(), os.stat(path := save(".csv"))
    with open_messages(path) as files:
        files.read(Findings(), bool)
        if rows is None:
            os.unlink(path)
        # A ctime may be as coarse as a kernel tick, so rewrite the file until its ctime changes.
        while rows and os.stat(path).st_ctime_ns == before.st_ctime_ns:
            os.utime(save(".csv", rows), ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(Error, match=r"m\.csv has changed"):
            files.write_delays(out, "-", delays_of(DELAYS))
    assert not out.getvalue()


@pytest.mark.parametrize("kind", [".parquet", ".arrow"])
def test_progress_is_reported_for_formats_that_are_read_from_their_footer(kind):
    stamps = np.random.default_rng(1).integers(2**62, size=200_000)
    SAVERS[kind](pl.DataFrame({"stamp": stamps}), path := Path("m" + kind))
    counts = []
    with path.open("rb") as stored:
        file = InputFile(stored, path.name, counts.append)
        batches = recognise(file).read(file, TableRequest([], False), print)
        assert sum(batch.length for batch in batches) == len(stamps)
    assert 0.9 < sum(counts) / path.stat().st_size < 1.3


def test_a_large_dictionary_does_not_make_the_batches_small():
    labels = pa.array([f"host-{n}/mlx5_0" for n in range(MAX_CLOCKS)] * 4).dictionary_encode()
    pq.write_table(pa.table({"stamp": range(len(labels)), "clock": labels}), "m")
    with open("m", "rb") as stored:
        file = InputFile(stored, "m")
        batches = recognise(file).read(file, TableRequest([], True), print)
        assert [batch.length for batch in batches] == [0, len(labels)]
