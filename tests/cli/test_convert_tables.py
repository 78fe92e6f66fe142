"""`convert --input` on CSV, TSV, JSON Lines, lists and raw stamps.

In the tables here, @ stands for a stamp, NEW for the added headings and OK for the added cells.
"""

import contextlib
import csv
import io
import json
import os
import pty
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from tests.support.converting import AXIS, CONVERT, convert, expand_placeholders
from tests.support.harness import COMMAND, cli, settled, simulated
from tests.support.histories import FIRST, time_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,ts\n1,@\n", "a,ts,NEW\n1,@,OK\n"),
        ("a,ts\r\n1,@\r\n2,@", "a,ts,NEW\r\n1,@,OK\r\n2,@,OK"),
        ("a,ts\r1,@\r", "a,ts,NEW\r1,@,OK\r"),
        ('\ufeffts,a\n@,"x,""y""\nz"\n', '\ufeffts,a,NEW\n@,"x,""y""\nz",OK\n'),
        (
            "Run 7, host a\n\na,ts\n\n1,@\n,\n# end\n",
            "Run 7, host a\n\na,ts,NEW\n\n1,@,OK\n,\n# end\n",
        ),
        ("ts\n\na,ts\n1,@\n", "ts\n\na,ts,NEW\n1,@,OK\n"),
        ("a, ts \n1, 0xE8D4A51000 \n", "a, ts ,NEW\n1, 0xE8D4A51000 ,OK\n"),
        ('a,ts\n1,="@"\n', 'a,ts,NEW\n1,="@",OK\n'),
        ("a,ts,b\n1,@\n2,@,3,4\n", "a,ts,b,NEW\n1,@,,OK\n2,@,3,,,invalid,4\n"),
        (
            "a,ts\n1,\n2,1.7E+18\n3,5\n4,@\n",
            "a,ts,NEW\n1,,,,blank\n2,1.7E+18,,,invalid\n3,5,,,out_of_range\n4,@,OK\n",
        ),
        ('a,ts\n"x,@\n2,@\n', 'a,ts,NEW\n"x,@,,,invalid\n2,@,OK\n'),
        ("a,ts\n", "a,ts,NEW\n"),
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_only_the_new_cells_change(text, expected, delimiter):
    text, expected = (
        expand_placeholders(t).replace(",", delimiter).encode() for t in (text, expected)
    )
    assert convert(text, "ts") == expected


WIDE = [f"utf-{bits}-{order}" for bits in (16, 32) for order in ("le", "be")]


@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "cp1252"), ("", "utf-8"), *(("\ufeff", e) for e in ["utf-8", *WIDE])]
)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Größe;€ Ä\né;\xa0@\n",
            "Größe;€ Ä;€ Ä_time_ns;€ Ä_bound_ns;€ Ä_status;€ Ä_axis\né;\xa0@;OK\n",
        ),
        ('{"é":1,"€ Ä":@}\r', '{"é":1,"€ Ä":@,"\\u20ac \\u00e4_time_ns":"1700000000123456789"'),
    ],
    ids=["csv", "jsonl"],
)
def test_a_file_keeps_its_encoding_and_its_names_are_found(bom, encoding, text, expected):
    expected = expand_placeholders(expected).replace(",100,settled,", ";100;settled;")
    got = convert((bom + expand_placeholders(text)).encode(encoding), "€ ä")
    assert got.startswith((bom + expected).encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_no_break_space_is_stripped_but_a_letter_that_ends_in_its_byte_is_not(encoding):
    """In UTF-8, both à and the no-break space end in the byte 0xA0."""
    got = convert(expand_placeholders("voilà\xa0\n\xa0@\n").encode(encoding)).decode(encoding)
    assert got == expand_placeholders("voilà\xa0,NEW\n\xa0@,OK\n").replace("ts_", "voilà_")


def test_undecodable_bytes_are_kept_and_affect_no_other_row():
    rows = expand_placeholders("x,@\n").encode() * 30_000  # more than is read at once
    tail = b"\xe9\x81,%d\xa0\n\xff\xfe\xe9,%d\n\xc3" % (FIRST, FIRST)
    got = convert("é,größe\n".encode() + b"\xe9" + rows + tail, "GRÖSSE")
    ok = expand_placeholders("OK").encode()
    assert got.count(ok) == 30_002
    assert got.endswith(b"\xa0,%s\n\xff\xfe\xe9,%d,%s\n\xc3,,,,blank," % (ok, FIRST, ok))


def test_utf_16_with_a_lone_surrogate_or_an_odd_byte_converts():
    def saved(text):
        return expand_placeholders(f"\ufeffa,{text}\n").encode("utf-16-le", "surrogatepass")

    assert convert(saved("ts\n\ud800,@") + b"\n", "ts") == saved("ts,NEW\n\ud800,@,OK")
    assert convert(b"\xff\xfe").decode("utf-16").startswith("stamp,")
    with pytest.raises(phcsyncd.Error, match="not valid utf-32-be"):
        convert("\ufeffts\n".encode("utf-32-be") + b"\x7f\x7f\x7f\x7f", "ts")


def test_lists_raw_stamps_and_numbered_columns_convert():
    expected = expand_placeholders("stamp,NEW\n@,OK\n@,OK\n").replace("ts_", "stamp_").encode()
    assert convert(expand_placeholders("@\n@\n").encode()) == expected
    assert convert(struct.pack("<2Q", FIRST, FIRST), name="a.u64") == expected
    assert (
        convert(expand_placeholders("x,@\n").encode(), "2")
        == expand_placeholders("x,@,OK\n").encode()
    )


def test_an_extra_comma_in_a_one_column_table_makes_the_row_invalid():
    got = convert(expand_placeholders("ts\n@\n@,5\n").encode(), "ts")
    assert got == expand_placeholders("ts,NEW\n@,OK\n@,,,invalid,5\n").encode()


def test_json_lines_keep_their_text_and_get_a_status_for_each_key():
    text = expand_placeholders(
        '{"ts": @, "x": 1.10}\n\n{"cqe":{"ts":"@"},"ts":null}\nnonsense\n{"ts":1.7e18}\r\n{}'
    )
    lines = convert(text.encode(), "ts", "cqe.ts").decode().split("\n")
    assert lines[0].startswith(expand_placeholders('{"ts": @, "x": 1.10,')) and lines[1::2][:2] == [
        "",
        "nonsense",
    ]
    records = [json.loads(lines[i], parse_int=float) for i in (0, 2, 4, 5)]
    assert [r["ts_status"] for r in records] == ["settled", "blank", "invalid", "blank"]
    assert records[0]["ts_time_ns"] == records[1]["cqe.ts_time_ns"] == "1700000000123456789"


CELLS = st.text(
    st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from(',"\n\r;'), max_size=6
)


@given(
    st.lists(st.tuples(CELLS, st.integers(FIRST, FIRST + 10**10), CELLS), max_size=8),
    st.sampled_from([1, 1, 1, 4000]),
)
def test_whatever_pythons_csv_writes_comes_back_with_its_times(rows, repeats):
    text = io.StringIO()
    csv.writer(text).writerows([("a", "ts", "b"), *rows * repeats])
    got = list(
        csv.reader(io.StringIO(convert(text.getvalue().encode(), "ts").decode(), newline=""))
    )
    assert (
        got[1:]
        == [[a, str(s), b, str(time_of(s)), "100", "settled", AXIS] for a, s, b in rows] * repeats
    )


PIECES = st.sampled_from(
    [
        b"ts",
        b",",
        b";",
        b'"',
        b"\n",
        b"\r",
        b"{",
        b"}",
        b":",
        b'"ts"',
        b"#",
        b"1",
        b"0x",
        b"\xff\xfe",
        b"\xe9",
        b"9" * 5000,
    ]
)


@pytest.mark.slow
@settings(max_examples=1500)
@given(
    st.lists(PIECES | st.binary(max_size=3), max_size=25).map(b"".join),
    st.sampled_from([(), ("ts",), ("1", "2")]),
)
def test_any_bytes_give_output_or_a_clear_error(data, columns):
    with contextlib.suppress(phcsyncd.Error):
        assert len(convert(data, *columns)) >= len(data) - 3  # less a character that was cut short


@given(st.lists(PIECES | st.binary(max_size=3), max_size=25).map(b"".join))
def test_later_garbage_never_costs_an_earlier_row_its_time(data):
    head, converted = (
        expand_placeholders("a,ts\n1,@\n").encode(),
        expand_placeholders("a,ts,NEW\n1,@,OK\n").encode(),
    )
    assert convert(head + data.replace(b"\0", b""), "ts").startswith(converted)


def test_convert_counts_stamps_by_status_and_explains_bad_cells(tmp_path):
    (tmp_path / "in.csv").write_text(expand_placeholders("post,cqe\n@,@\n1.7E+18,\n"))
    files = ["--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv"]
    done = cli(*CONVERT, *files, "--column", "post", "--column", "cqe", status=3)
    assert "line 3: '1.7E+18' is not a stamp" in done.stderr and "rounded" in done.stderr
    assert done.stderr.endswith("4 stamps: 2 settled, 1 blank, 1 invalid\n") and done.stdout == ""
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == expand_placeholders("@,@,OK,OK")
    assert "post, cqe" in cli(*CONVERT, *files, "--column", "poll", status=1).stderr
    assert (
        "already has"
        in cli(*CONVERT, "--input", tmp_path / "out.csv", "--column", "cqe", status=1).stderr
    )


def test_raw_stamps_get_a_byte_order_hint_and_packed_stamps_are_validated():
    data = struct.pack(">Q", FIRST)
    assert (
        b"byte order"
        in cli(*CONVERT, "--input", "-", "--format", "u64", input=data, text=False, status=3).stderr
    )
    assert (
        b"settled"
        in cli(*CONVERT, "--input", "-", "--format", "u64be", input=data, text=False).stdout
    )
    rows = cli(
        *CONVERT,
        "--input",
        "-",
        "--packed",
        input="0x6553f125075bcd15\n0x6553f125ffffffff\n",
        status=3,
    ).stdout
    assert rows.splitlines()[1:] == [
        expand_placeholders("0x6553f125075bcd15,OK"),
        "0x6553f125ffffffff,,,invalid,",
    ]


def test_convert_never_overwrites_its_input(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(expand_placeholders("@\n"))
    os.link(source, tmp_path / "alias")
    assert (
        "overwrite"
        in cli(*CONVERT, "--input", source, "--output", tmp_path / "alias", status=1).stderr
    )
    assert source.read_text() == expand_placeholders("@\n")


def test_a_terminal_gets_a_progress_bar_and_the_live_daemon_serves_files(daemon, tmp_path):
    truth = simulated()
    answer = settled(daemon.open(), truth)
    (tmp_path / "in").write_text(f"{truth.stamp}\n")
    ours, theirs = pty.openpty()
    command = [*COMMAND, "convert", "--clock", "sim", "--input", tmp_path / "in"]
    out = subprocess.check_output(
        command, stderr=theirs, env=daemon.env | {"TERM": "xterm"}, text=True
    )
    assert f",{answer.time_ns},{answer.bound_ns},settled" in out and b"100%" in os.read(ours, 65536)
