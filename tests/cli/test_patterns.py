"""Logs of free text, read with --pattern."""

import io
import json

import pyarrow.parquet as pq
import pytest

import phcsyncd
from tests.support.converting import AXIS, CONVERT, HISTORY, convert
from tests.support.harness import cli
from tests.support.histories import FIRST, T0, S

ORDERS = r"order=(?P<order>\d+) tsc=(?P<tsc>\w+)"
ADDED = f" tsc_time_ns={T0} tsc_bound_ns=100 tsc_status=settled tsc_axis={AXIS}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_matching_line_gains_the_answers_and_keeps_its_bytes(newline, encoding):
    lines = [
        f"order=1 tsc={FIRST} café",
        "",
        "# restarted",
        f"é order=2 tsc={FIRST:#x}",
        "order=3 tsc=x",
    ]
    blank = " tsc_time_ns= tsc_bound_ns= tsc_status=invalid tsc_axis="
    expected = map(str.__add__, lines, [ADDED, "", "", ADDED, blank])
    got = convert(newline.join(lines).encode(encoding), "tsc", pattern=f"^(?:é )?{ORDERS}")
    assert got == newline.join(expected).encode(encoding)


def test_the_groups_become_the_typed_columns_of_a_table():
    data = f"order=17 tsc={FIRST}\nnoise\norder=18 tsc={FIRST} side=B\n".encode()
    got = convert(data, "TSC", pattern=ORDERS + r"( side=(?<side>.))?", writer=".parquet")
    assert pq.read_table(io.BytesIO(got)).select(range(4)).to_pydict() == {
        "order": [17, 18],
        "tsc": [FIRST, FIRST],
        "side": [None, "B"],
        "tsc_time_ns": [T0, T0],
    }


def test_a_fix_message_with_a_date_converts_on_a_phc():
    message = "8=FIX.4.4\x0135=D\x0111=A1\x0160=20231114-22:13:58.123456789\x0110=123\x01"
    got = convert(f"{message}\n".encode(), clock="nic.phc", pattern=r"\x0160=(?P<at>[^\x01]+)")
    assert got.decode().startswith(f"{message} at_time_ns={T0 + S} ")


def test_lines_that_do_not_match_are_counted(tmp_path):
    text = f"order=1 tsc={FIRST}\n" + "other\n" * 70_000
    out = tmp_path / "out.csv"
    options = "--pattern", ORDERS, "--column", "tsc", "--input", "-", "--output", out
    assert "left out: 70000 in all, first at line 2" in cli(*CONVERT, *options, input=text).stderr
    assert len(out.read_text().splitlines()) == 2


def test_a_stamp_that_the_end_of_the_file_cuts_short_is_invalid():
    got = convert(f"tsc={FIRST}\ntsc={FIRST // 10}".encode(), pattern=r"tsc=(?P<tsc>\d+)")
    assert b"tsc_status=invalid" in got.splitlines()[1]


@pytest.mark.parametrize("rest", ["", "+", "+05", "+05:3"])
def test_a_date_that_is_cut_within_its_zone_is_invalid(rest):
    text = f"at=2023-11-15T03:43:58.123456789+05:30\nat=2023-11-14T22:13:58.123456789{rest}"
    pattern = r"at=(?P<at>[\d-]+T[\d:.]+(Z|[+-]\d\d:\d\d)?)"
    first, second = convert(text.encode(), clock="nic.phc", pattern=pattern).splitlines()
    assert b"status=settled" in first and b"status=invalid" in second


def test_rotated_logs_keep_their_lines_though_one_is_empty_and_one_never_matches(tmp_path):
    texts = {"a.json": "", "b.json": "started\n", "c.json": f"order=1 tsc={FIRST}\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    start = *CONVERT, "--pattern", r"tsc=(?P<tsc>\d+)", "--input", *(tmp_path / n for n in texts)
    done = cli(*start, status=3)
    assert (
        done.stdout == f"started\norder=1 tsc={FIRST}{ADDED}\n" and "b.json: lines" in done.stderr
    )
    cli(*start, "--output", tmp_path / "out", status=3)
    assert "".join((tmp_path / "out" / name).read_text() for name in texts) == done.stdout


def test_latency_reads_both_ends_and_a_label_from_each_line():
    text = "".join(f"qp {i % 2}: post={FIRST + 7 * i} cqe={FIRST + 8 * i}\n" for i in range(1, 6))
    pattern = r"qp (?P<qp>\d): post=(?P<post>\d+) cqe=(?P<cqe>\d+)"
    ends = "--start", "post", "--end", "cqe", "--clock", "nic", "--history", HISTORY
    done = cli("latency", "-", "--pattern", pattern, *ends, "--by", "qp", "--json", input=text)
    delays_ns = json.loads(done.stdout)["delay_ns"]
    assert (delays_ns["min"], delays_ns["max"]) == (4, 20)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pattern": "tsc=("}, "is not a regular expression"),
        ({"pattern": r"tsc=(\d+)"}, "needs a named group"),
        ({"pattern": ORDERS}, "has no column 'stamp'; its columns are: order, tsc"),
        ({"pattern": "tsc=(?P<tsc>[[:digit:]]+)"}, "Possible nested set"),
        ({"pattern": r"tsc=(?P<tsc>\d+)"}, "already has a column 'tsc_time_ns'"),
        ({"pattern": ORDERS, "delimiter": ","}, "takes no other option"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(options, words):
    with pytest.raises(phcsyncd.Error, match=words):
        convert(f"order=1 tsc={FIRST}{ADDED}\n".encode(), **options)
