"""Padded tables, dates as stamps, columns by number, and lines that only look like comments.

In the tables here, @ stands for the stamp to convert and % for a valid stamp in another column.
"""

import csv
import datetime
import io
import json
import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.errors import Error
from tests.support.converting import CONVERT, convert, expand_placeholders
from tests.support.harness import cli
from tests.support.histories import FIRST, T0, S, time_of, write_nic

NEIGHBOUR = FIRST + 10**9


def filled(text):
    return text.replace("@", str(FIRST)).replace("%", str(NEIGHBOUR))


def rows_of(text, delimiter=","):
    return list(csv.DictReader(io.StringIO(text), delimiter=delimiter))


CELLS = st.sampled_from(
    ["@", "@", "7", '"@"', '""', "x", '"a b"', 'a"b', "#", "#17", "#x", "ts", "A", "\xa0", "é"]
)


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from([" ", " ", ",", "\t"]),
    st.lists(st.integers(0, 2), min_size=3, max_size=3),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["a b ts", "ts a b", "a ts b c", "a ts"]),
    st.sampled_from(["", ".jsonl"]),
)
@example([("@", "@", "7"), ("@", "@", "@")], ",", [0, 0, 0], "\n", "a ts b c", "")
def test_the_fast_path_gives_the_general_paths_result(rows, delimiter, pads, end, header, writer):
    before, between, after = (" " * n * (delimiter == " ") for n in pads)
    lines = [before + (delimiter + between).join(row) + after for row in [header.split(), *rows]]
    table = filled(end.join([*lines, ""]))

    def result(title):
        try:
            got = convert((title + table).encode(), "ts", delimiter=delimiter, writer=writer)
        except Error as error:
            assert "is a second header" in str(error)
            return str(error)
        return got.removeprefix(title.encode())

    # C takes only rows that end as the first line does, so a title with a lone CR keeps it out.
    assert result("title" + end) == result("title\r")


def test_numpys_header_does_not_shift_the_columns():
    got = convert(filled("# ts other\n@ %\n" * 2).encode(), "ts", delimiter=" ").decode()
    assert got == filled(expand_placeholders("# ts other NEW\n@ % OK\n" * 2).replace(",", " "))


@pytest.mark.parametrize(("delimiter", "note"), [(",", ""), (" ", " x")])
def test_a_hash_that_heads_a_column_is_kept(delimiter, note):
    text = filled(f"# other ts note\n1 % @{note}\n").replace(" ", delimiter)
    assert str(T0).encode() in convert(text.encode(), "ts", delimiter=delimiter)


# Columns by number


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("%\n%\n", "2", "no column '2'"),
        ("%\n%\n", "0", "no column '0'"),
        ("%\n% @\n", "2", "no column '2'"),
        ("% @\n% @\n", "2", "--delimiter space"),
        ("0,1\n@,%\n", "1", "write 01 for the one or 02 for the other"),
        ("id,1,2\n7,,%\n8,@,%\n", "2", "write 02 for the one or 03 for the other"),
    ],
)
def test_a_number_that_selects_no_one_column_is_refused(text, column, message):
    with pytest.raises(phcsyncd.Error, match=message):
        convert(filled(text).encode(), column)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("0,1\n@,%\n", ["01"], {"0": FIRST}),
        ("0,1\n@,%\n", ["2"], {"1": NEIGHBOUR}),
        ("0,1\n@,%\n", ["0", "1"], {"0": FIRST, "1": NEIGHBOUR}),
        ("0,1\n7,@\n", ["1"], {"1": FIRST}),
        ("2026-01-31 12:00:00\na;ts\n%;@\n", ["2"], {"ts": FIRST}),
        ("a,b,ts\n#17,%,@\n", ["3"], {"ts": FIRST}),
    ],
)
def test_a_number_selects_its_own_column(text, columns, expected):
    row = json.loads(convert(filled(text).encode(), *columns, writer=".jsonl"))
    times = {key.removesuffix("_time_ns"): int(row[key]) for key in row if "_time_ns" in key}
    assert times == {name: time_of(stamp) for name, stamp in expected.items()}


# Lines that are not rows


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("#17,buy,", "blank"),
        ("# 17,buy,", "blank"),
        ("#ff0000,dark red,NA", "invalid"),
        ("#general,buy,2026-01-31T12:00:37Z", "invalid"),
        ("#big order,buy,@", "settled"),
        ("#general,buy", "blank"),
        ("#17,@", "invalid"),
        ("#17", "blank"),
        ("#N/A,,", "blank"),
        ("# a comment", None),
        ("#comment", None),
        ("#comment,,", None),
        ("#started at @, on host a", None),
        ("# first, second, third", None),
        ("# run, 2026-01-31, 7", None),
        ("########", None),
    ],
)
def test_a_line_that_begins_with_a_hash_is_a_row_unless_it_reads_as_a_comment(line, status):
    got = convert(filled(f"id,side,ts\n1,buy,@\n{line}\n2,sell,@\n").encode(), "ts").decode()
    if status:
        assert rows_of(got)[1]["ts_status"] == status
    else:
        assert got.splitlines()[2] == filled(line)


def test_rows_that_begin_with_a_hash_need_no_header():
    assert convert(filled("#a1,buy,@\n#a2,buy,@\n").encode(), "3").count(b"settled") == 2


def run_convert(text, *options, status=0):
    return cli(
        *CONVERT, "--input", "-", "--column", "ts", *options, input=filled(text), status=status
    )


def test_a_comment_with_the_tables_width_is_reported_and_others_are_not():
    assert "1 in all, first at line 3" in run_convert("a,b,ts\n1,x,@\n#big order,buy,soon\n").stderr
    assert "first at" not in run_convert("Title\n\na,b,ts\n# note\n1,x,@\n,,\n").stderr


def test_a_row_above_the_header_is_invalid_unless_the_header_line_is_given():
    text = "1,@\na,ts\n2,@\n"
    assert "line 1 is above the header" in run_convert(text, status=3).stderr
    run_convert(text, "--header-line", 2)
    run_convert("Exported,2026-01-31T12:00:37Z\na,ts\n2,@\n")


@pytest.mark.parametrize("options", [[], ["--header-line", 2]])
def test_a_change_of_format_keeps_every_row_and_counts_the_other_lines(tmp_path, options):
    text, output = "Title\na,ts,b\nx,@,y\n,,\n# note\n\nx,@,,y,,z\n", tmp_path / "out.jsonl"
    done = run_convert(text, "--output", output, *options, status=3)
    assert "left out of the new format: 3 in all, first at line 1" in done.stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    expected = [("y", "settled"), (",y,,z", "invalid")]
    assert [(row["b"], row["ts_status"]) for row in rows] == expected


def test_a_time_that_a_comma_parts_from_its_zone_is_refused_where_no_header_shows_it():
    text = "x,2023-11-14T23:14:02,250+01:00\n"
    done = cli(*CONVERT, "--input", "-", "--column", 2, input=text, status=1)
    assert "a comma parts the time" in done.stderr


def test_a_numbered_column_with_no_stamp_is_read_and_its_cells_are_explained():
    text = filled("sent slot=7, ts=@, seq=0\n")
    done = cli(*CONVERT, "--input", "-", "--column", 2, input=text, status=3)
    assert "is not a stamp" in done.stderr and "give --pattern" in done.stderr


@pytest.mark.parametrize(
    "text", ["a,ts\rx,@\r", 'a,ts\n"x\t\t",@\n', "a;ts\nx;@", "a\tts\nx,y\t@\n"]
)
@pytest.mark.parametrize(
    ("name", "header"), [("tsv", "a\tts\tts_time_ns"), ("csv", "a,ts,ts_time_ns")]
)
def test_a_stated_output_format_gets_its_own_delimiter(text, name, header):
    first = run_convert(text, "--output-format", name).stdout.splitlines()[0]
    assert header in first and ("\t" in first) == (name == "tsv")


def test_a_row_that_begins_like_prose_is_kept_if_its_stamp_is_blank():
    done = run_convert("a,ts,b\nx,@,y\n#a b,,z\n", "--output-format", "tsv", "--allow-blank")
    assert done.stdout.splitlines()[2].startswith("#a b\t\tz\t\t\tblank")


def test_joined_files_whose_other_columns_differ_cannot_change_their_format():
    text = "ts,bid,ask\n@,10,11\nts,ask,bid\n@,11,10\n"
    assert run_convert(text).stdout.count("settled") == 2
    done = run_convert(text, "--output-format", "jsonl", status=1)
    assert "line 3 is a second header, with other columns" in done.stderr


def test_the_first_name_in_numpys_header_can_be_given():
    assert run_convert("# ts,b\n@,1\n").stdout == expand_placeholders("# ts,b,NEW\n@,1,OK\n")


def test_an_empty_file_among_several_is_passed_over(tmp_path):
    (tmp_path / "a").touch(), (tmp_path / "b").write_text(filled("a,ts\n1,@\n"))
    done = cli(*CONVERT, "--column", "ts", "--input", *(tmp_path / name for name in "aba"))
    assert done.stdout == expand_placeholders("a,ts,NEW\n1,@,OK\n")


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_an_empty_file_gets_a_header_with_its_own_delimiter(tmp_path, suffix, delimiter):
    (path := tmp_path / f"a.{suffix}").touch()
    done = cli(*CONVERT, "--input", path, "--output-format", suffix)
    assert done.stdout.split(delimiter)[:2] == ["stamp", "stamp_time_ns"]


# Dates, and other ways to write a PHC's time

#: A reading of `nic.phc`, which keeps TAI, and its true time.
TIME_NS = T0 + 5 * S
PHC_NS = TIME_NS + 37 * S


def iso(time_ns, places=9, zone="Z"):
    date = datetime.datetime.fromtimestamp(time_ns // S, datetime.UTC)
    return f"{date:%Y-%m-%dT%H:%M:%S}.{time_ns % S:09}"[: 20 + places].rstrip(".") + zone


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """The arguments of a `convert` command, up to the name of its clock."""
    return "convert", "--history", write_nic(tmp_path_factory.mktemp("state")), "--clock"


def test_a_date_is_the_phcs_own_reading_and_its_last_place_widens_its_bound(on):
    cells = [iso(PHC_NS, places) for places in (9, 6, 3, 0)]
    text = "".join(f"{cell}\n" for cell in ["stamp", *cells])
    rows = rows_of(cli(*on, "nic.phc", "--input", "-", input=text).stdout)
    for row, quantum_ns in zip(rows, (1, 10**3, 10**6, S), strict=True):
        assert int(row["stamp_time_ns"]) == TIME_NS - TIME_NS % quantum_ns
        assert quantum_ns <= int(row["stamp_bound_ns"]) < 1.01 * quantum_ns + 200
    assert iso(TIME_NS) in cli(*on, "nic.phc", cells[0]).stdout


@pytest.mark.parametrize("places", [9, 3])
def test_a_date_is_no_stamp_of_a_counter(on, places):
    text = iso(PHC_NS, places)
    message = f"{text} is a time, and this clock's stamps are counts"
    assert message in cli(*on, "nic", text, status=2).stderr
    assert message in cli(*on, "nic", "--input", "-", input=text + "\n", status=3).stderr


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("D\nD\n", "stamp", "oo"),
        ("C\nC\n", "1", "oo"),
        ("x,D\ny,D\n", "2", "oo"),
        ("a,ts\nx,D\ny,D\n", "2", "oo"),
        ("a,ts,b\nx,D,D\nD,D\nx,D,D\n", "ts", "oxo"),
        ("a,ts,b\nx,D\nx,D\n", "ts", "oo"),
        ("ts\nD\nD", "ts", "oo"),
        ("ts\nD\nL", "ts", "ox"),
    ],
)
def test_tables_of_dates_get_the_usual_checks(on, text, column, expected):
    date = iso(PHC_NS + 5400 * S, zone="+01:30")
    text = text.translate({ord("D"): date, ord("C"): date.replace(".", ","), ord("L"): date[:-3]})
    options = "--input", "-", "--column", column
    done = cli(*on, "nic.phc", *options, input=text, status=3 * ("x" in expected))
    marks = {str(TIME_NS): "o", "invalid": "x"}
    lines = done.stdout.splitlines()
    assert "".join(mark for line in lines for key, mark in marks.items() if key in line) == expected


def test_a_date_with_no_zone_is_refused_on_a_host_that_is_not_on_utc(on):
    text = iso(PHC_NS, zone="")
    assert iso(TIME_NS) in cli(*on, "nic.phc", text, env=os.environ | {"TZ": "UTC"}).stdout
    done = cli(*on, "nic.phc", text, env=os.environ | {"TZ": "EST5"}, status=2)
    assert f"{text}-05:00 for its local time, or {text}Z for UTC" in done.stderr


def test_latency_subtracts_a_date_from_a_number_in_another_unit():
    text = "a,b\n" + "".join(f"{iso(T0 + n)},{T0 // 1000 + 5}\n" for n in range(3))
    options = "--start", "a", "--end", "b", "--clock", "realtime", "--unit", "us", "--json"
    figures = json.loads(cli("latency", "-", *options, input=text).stdout)
    assert figures["delay_ns"]["max"] == 5000 - T0 % 1000


def test_packed_stamps_are_unpacked_and_a_cycle_count_among_them_is_invalid(on):
    text = f"a,stamp\n1,{PHC_NS // S << 32 | PHC_NS % S}\n2,{2**32 - 1}\n3,\n"
    done = cli(*on, "nic", "--packed", "--input", "-", input=text, status=3)
    got = [(row["stamp_time_ns"], row["stamp_status"]) for row in rows_of(done.stdout)]
    assert got == [(str(TIME_NS), "settled"), ("", "invalid"), ("", "blank")]
    assert "line 3: 0xffffffff is not a packed stamp" in done.stderr
