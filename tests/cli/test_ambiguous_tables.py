"""Malformed and ambiguous tables, and the options that override the detected layout.

In the tables here, @ stands for the stamp to convert and % for a valid stamp in another column. In
the expected output, NEW stands for the added headings and OK for the added cells.
"""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phcsyncd
from tests.support.converting import AXIS, CONVERT, HISTORY, convert, expand_placeholders
from tests.support.harness import cli
from tests.support.histories import FIRST, T0, time_of

#: The stamp in the next column, which must never be converted.
NEIGHBOUR = FIRST + 10**9


def converted(text, *columns, **dialect):
    """Convert a table that is written with @ and %, and return the output with % put back."""
    data = expand_placeholders(text).replace("%", str(NEIGHBOUR)).encode()
    return convert(data, *columns, **dialect).decode().replace(str(NEIGHBOUR), "%")


def statuses(text, *columns, **dialect):
    """Convert a table, and return a character for each row's result.

    The characters are o for the right time, x for invalid, - for blank and ? for out of range. The
    neighbouring column's stamp must not have been converted in any row.
    """
    out = converted(text, *columns, **dialect).replace(";", ",")
    assert str(time_of(NEIGHBOUR)) not in out
    marks = {
        expand_placeholders("OK"): "o",
        ",,,invalid": "x",
        ",,,blank": "-",
        "out_of_range": "?",
    }
    return "".join(mark for line in out.splitlines() for end, mark in marks.items() if end in line)


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("retry, then ok,%,@,%,x", "x"),
        ("retry, then ok,%,@,%,", "x"),  # a blank last cell hides the surplus
        ("3,5,%,@,%,", "x"),
        ("ok,%,1,000,000,000,000,%,x", "x"),
        ("%,@,%,x", "x"),
        ("ok,@,%", "x"),
        ("ok,%,@,%", "o"),
        ("ok,%,@,%,x,, ", "o"),
        ("Total", "-"),
        ('"retry, then ok,%,@,%,x', "x"),
        ('"retry, then ok,%,@,%', "x"),
        ('ok,%,@,%,"oops\nok,%,@,%,"x"', "xo"),
        ('ok,%,@,%,"oops\nok,%,@,%,x\nok,%,@,%,"a\nb"', "xoo"),
        ('ok,%,@,%,"oops\n1,%,%,%', "xx"),
        ('ok,%,@,%,"say "hi" and\n1,2,%,4,end"', "xx"),
        ('"oops,%,@,%,x\nok,%,@,%,x\nok,%,@,%,5"', "xox"),
        ('"say "hi" now",%,@,%,x', "o"),
        ('5" disk,%,@,%,x', "o"),
        ('"a\n1,2,%,4,5\nb",%,@,%,x', "o"),
        ("   \n\t\n\xa0\n , ,,, ", ""),
    ],
)
def test_a_malformed_row_never_converts_a_neighbouring_cell(rows, expected, delimiter):
    good = "ok,%,@,%,x\n"
    text = f"note,post,ts,poll,more\n{good}{rows}\n{good}".replace(",", delimiter)
    assert statuses(text, "ts") == f"o{expected}o"


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("a,p,ts\nx,%,@,\nx,%,@,\nx,y,%,@,\n", "ts", "oox"),
        ("a,p,ts,note\nx,y,%,@,\nx,y,%,@,\nx,%,@,\n", "ts", "xxo"),
        ("a,p,ts,\nx,%,@,\nx,y,%,@\nx,%,@,my note\n", "ts", "oxo"),  # saved by a spreadsheet
        ("a,ts,\n1,@,x\n2,,y\n3,@,z\n", "ts", "o-o"),
        ("p,ts\n1,%,@\n2,%,@\n", "ts", "xx"),  # R leaves its row names without a heading
        ("a,p,ts,note\n1,%,@\n2,%,@\n", "ts", "oo"),
        ("x,y,%,@\nx,%,@\nx,%,@\n", "3", "xoo"),
        ("a,p,ts\nx,y,%,@\nx,%,@\n", "3", "xo"),
        ("x,@,%\n@,%\nx,@,%\n", "2", "oxo"),
        ("a,ts\n1,@\n2,100000000", "ts", "ox"),
        ("a,ts,b\n1,@,x\n2,100000000000", "ts", "ox"),
        ("a,ts\n1,@\n2,5\n", "ts", "o?"),
        ("@\n   \n\ufeff@\n", "1", "oo"),
        ("ts,p\n@,%\np,ts\n%,@\nts,p\n@,%\n", "ts", "oxxo"),
        ("a,ts\n1,@\na,p\n1,%\n", "ts", "oxx"),
        ("# a,ts,p\n1,@,%\n# a,p,ts\n1,%,@\n", "ts", "ox"),
        ("a,ts,p\nts,NA,NA\n1,@,%\n", "ts", "xo"),
        ("1,@\n2,@\n3,@\n", "2", "ooo"),
        ("2,@\n2,@\n", "2", "oo"),
        ("x,\n2,@\n", "2", "o"),
        ("1,2\n2,@\n", "2", "?o"),
        ("2,5\n%,@\n", "2", "?o"),
        ("0,1\n7,@\n", "1", "o"),
        ("id,1,2\n7,8,@\n", "2", "o"),
        ("id,2026\n7,@\n", "2026", "o"),
        ("a,p,ts\nx,y,%,@\n", "3", "x"),
        ("Run 7, host a\nx,@,%\n", "2", "o"),
    ],
)
def test_the_most_common_row_shape_decides_which_rows_are_invalid(text, column, expected):
    assert statuses(text, column) == expected


def test_a_malformed_row_keeps_its_bytes_and_its_extra_cells_follow_the_new_columns():
    got = converted('a,p,ts\n"x,y",z,%,@\r\n"x,y,%,@\n', "ts")
    assert got == expand_placeholders('a,p,ts,NEW\n"x,y",z,%,,,invalid,@\r\n"x,y,%,,,invalid,@\n')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,ts\n1,@,,\n2,@,,\n", "a,ts,NEW\n1,@,OK,,\n2,@,OK,,\n"),
        ('a,ts\n1,@,""\n', 'a,ts,NEW\n1,@,OK,""\n'),
        ("a,ts,b,c\n1,@\n2,@\n", "a,ts,b,c,NEW\n1,@,,,OK\n2,@,,,OK\n"),
    ],
)
def test_rows_that_are_all_padded_or_all_short_are_converted(text, expected):
    assert converted(text, "ts") == expand_placeholders(expected)


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_a_repeated_header_gets_the_new_headings(repeats):
    one, out = "a,ts\n" + "1,@\n" * repeats, "a,ts,NEW\n" + "1,@,OK\n" * repeats
    assert converted(f"{one}\ufeff{one}", "ts") == expand_placeholders(f"{out}\ufeff{out}")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("x" * 2**20 + ",%,%", "x"), ("1,%,%\n" * 40_000, "x"), ("1,%,%\n" * 20_000, "o")],
    ids=["one line", "many lines", "within the limit"],
)
def test_nothing_within_a_huge_cell_is_converted(cell, expected):
    assert statuses(f'a,p,ts\n1,%,@\n"{cell}",%,@\n2,%,@\n', "ts") == f"o{expected}o"


@pytest.mark.parametrize("last", ["x", '"x"'])
def test_a_stray_quote_costs_one_row_however_far_the_next_is(last):
    text = 'a,ts\n"oops,@\n' + f"{'x' * 200},@\n" * 6000 + f"{last},@\n"
    assert statuses(text, "ts") == "x" + "o" * 6001


NOTES = st.text('ab ,"', max_size=5)


@given(st.lists(st.tuples(NOTES, NOTES, st.booleans()), max_size=6))
def test_a_row_with_unescaped_text_gets_its_own_time_or_none(rows):
    lines = [f"{a},%,@,%,{b}" if has_all else f"{a},%,@,%" for a, b, has_all in rows]
    # With a comma too many and a cell too few, a row is as wide as a valid row.
    lines = [line for line in lines if line.count(",") != 4 or line.split(",")[2] == "@"]
    assert statuses("a,p,ts,q,b\nx,%,@,%,x\n" + "\n".join(lines) + "\n", "ts").startswith("o")


def test_columns_can_be_selected_by_name_and_by_number_together():
    assert converted("a,p,ts\n1,@,@\n", "2", "ts").endswith(expand_placeholders("\n1,@,@,OK,OK\n"))
    assert converted("a,p,ts\n1,%,@\n", "3", "ts") == expand_placeholders("a,p,ts,NEW\n1,%,@,OK\n")


@pytest.mark.parametrize(
    ("text", "column", "dialect", "expected"),
    [
        ("a:ts\nx,y:@\n", "ts", {"delimiter": ":"}, f'x,y:@:{T0}:100:settled:"{AXIS}"\n'),
        ("1,5;2,5;@\n", "3", {"delimiter": ";"}, f"1,5;2,5;@;{T0};100;settled;{AXIS}\n"),
        (
            "  a  ts\n  1   @ \n 22 x\n",
            "ts",
            {"delimiter": " "},
            f'{AXIS}\n 22 x "" "" invalid ""\n',
        ),
        ("key,ts\nts,a\n@,1\n", "ts", {"header_line": 2}, "key,ts\nts,a,NEW\n@,1,OK\n"),
        ("7,8\n1,@\n", "2", {"header_line": 1}, "8_axis\n1,@,OK\n"),
        ("x,NA\n1,@\n", "2", {"header_line": 0}, "x,NA,,,invalid\n1,@,OK\n"),
    ],
)
def test_delimiter_and_header_line_override_the_detected_layout(text, column, dialect, expected):
    assert converted(text, column, **dialect).endswith(expand_placeholders(expected))


def test_header_line_finds_a_header_after_a_long_preamble():
    title = "a title, of some length\n" * 30_000
    got = converted(title + "a,ts\n1,@\n", "ts", header_line=30_001)
    assert got == title + expand_placeholders("a,ts,NEW\n1,@,OK\n")


@pytest.mark.parametrize(
    ("text", "columns", "dialect", "message"),
    [
        ("ts, ts\n@,@\n", ["ts"], {}, "2 columns named"),
        ("a,ts\n1,@\n", ["9", "ts"], {}, "no column '9'; its columns are: a, ts"),
        ("a:ts\n1:@\n", ["ts"], {}, "give --delimiter or --header-line"),
        ("a,ts\n1,@\n", ["ts"], {"header_line": 3}, "has 2 lines"),
        ("a,ts\n1,@\n", ["ts"], {"header_line": 2}, "no column 'ts'"),
        ("a,ts\n1,@\n", ["ts"], {"header_line": 0}, "no column 'ts'"),
        ('{"ts":@}\n', ["ts"], {"delimiter": ","}, "only for CSV"),
        ('[\n  {"ts": @},\n  {"ts": @}\n]\n', ["ts"], {}, "one JSON array"),
        ("[\n  @,\n  @\n]\n", [], {}, "one JSON array"),
        ('{\n  "ts": @\n}\n', ["ts"], {}, "one whole object on each line"),
    ],
)
def test_a_refusal_names_its_cause(text, columns, dialect, message):
    with pytest.raises(phcsyncd.Error, match=message):
        converted(text, *columns, **dialect)


@pytest.mark.parametrize("encoding", ["UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"])
def test_utf_16_or_32_with_no_bom_is_refused_with_the_cause(encoding):
    with pytest.raises(phcsyncd.Error, match="UTF-16 or UTF-32 with no BOM"):
        convert(expand_placeholders("stamp\n@\n").encode(encoding))


def test_a_duplicate_json_key_with_different_values_is_invalid():
    text = '{"ts":@,"ts":7}\n{"ts":@,"ts":@,"a":1,"a":2}\n \xa0\n\ufeff{"ts":@,"b":{}}\n'
    first, second, spaces, third = converted(text, "ts").replace("\ufeff", "").splitlines()
    got = [json.loads(line)["ts_time_ns"] for line in (first, second, third)]
    assert (got, spaces) == ([None, str(T0), str(T0)], " \xa0")
    assert '"invalid"' in converted('{"a":{"ts":@},"a":{"ts":%}}\n', "a.ts")


def test_convert_and_latency_take_the_layout_options_and_explain_a_bad_row():
    text = expand_placeholders(f"a:post:cqe\nx:@:{FIRST + 1}\nx:y:@:{FIRST + 1}\n")
    options = ["--delimiter", ":", "--header-line", 1]
    done = cli(*CONVERT, "--input", "-", "--column", "cqe", *options, input=text, status=3)
    rows = csv.DictReader(io.StringIO(done.stdout), delimiter=":")
    assert [row["cqe_time_ns"] for row in rows] == [str(T0 + 4), ""]
    assert "line 3: it has 4 cells, not 3" in done.stderr

    latency = ["latency", "-", "--start", "post", "--end", "cqe", "--json", "--clock", "nic"]
    text = text.replace(":", "\t")
    done = cli(*latency, "--history", HISTORY, "--delimiter", "tab", input=text, status=3)
    figures = json.loads(done.stdout)
    assert (figures["rows"], figures["skipped"], figures["delay_ns"]["max"]) == (1, 1, 4)
    assert "line 3: it has 4 cells, not 3" in done.stderr


def test_a_wr_log_line_cut_short_in_its_last_number_is_skipped():
    line = (
        "0001: nsec 0 qid 7 opcode 0 wrid 0x1 host_wr_delta nsec 9000 post_sge_ts 0x3e8 "
        "cqe_sge_ts 0x5dc poll_sge_ts 0xbb8 post_poll_delta_ns 8000 cqe_poll_delta_ns 6000"
    )
    command = ["latency", "-", "--start", "post", "--end", "cqe", "--json"]
    done = cli(*command, input=f"\ufeff{line}\n  \n{line[:-1]}", status=3)
    assert json.loads(done.stdout)["delay_ns"]["max"] == 2000 and "line 3" in done.stderr
