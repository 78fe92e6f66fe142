"""`convert` with several inputs, slow pipes, several clocks, and PHC time in decimal seconds."""

import gzip
import os
import select
import struct
import subprocess

import polars as pl
import pytest

import phcsyncd
from tests.support.converting import (
    CONVERT,
    HISTORY,
    convert,
    convert_in_process,
    expand_placeholders,
)
from tests.support.harness import COMMAND, cli
from tests.support.histories import FIRST, NIC, T0, S, export_of, seconds, time_of, write

PHC_NS = T0 + 37 * S
DOTTED = f"{PHC_NS // S}.{PHC_NS % S:09}"


def saved(folder, texts):
    """Save each text under its name, compressed if that ends in .gz, and return the paths."""
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        data = expand_placeholders(text).encode()
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return [folder / name for name in texts]


def test_tables_of_one_shape_are_concatenated(tmp_path):
    texts = {
        "a.csv": "run 1\nid,ts\n1,@",
        "b.csv": "id,ts\n",
        "c.gz": "\ufeffrun 2\nid,ts\r\n2,@\r\n",
    }
    paths = saved(tmp_path, texts)
    done = cli(*CONVERT, "--column", "ts", "--input", *paths, text=False)
    assert done.stdout.decode() == expand_placeholders("run 1\nid,ts,NEW\n1,@,OK\n2,@,OK\r\n")
    inputs = [part for path in paths for part in ("--input", path)]
    convert_in_process(
        "--clock", "nic", "--column", "ts", *inputs, "--output", tmp_path / "all.parquet"
    )
    assert pl.read_parquet(tmp_path / "all.parquet")["id", "ts_time_ns"].rows() == [
        (1, T0),
        (2, T0),
    ]


@pytest.mark.parametrize("other", ["stamp,id\n@,1\n", "id;stamp\n1;@\n", '{"stamp":@}\n'])
def test_tables_of_different_shapes_are_refused_for_one_output(tmp_path, other):
    paths = saved(tmp_path, {"a": "id,stamp\n1,@\n", "b": other})
    with pytest.raises(phcsyncd.Error, match=r"/b .*but .*/a .*give a folder"):
        convert_in_process("--clock", "nic", "--input", *paths, "--output", tmp_path / "c.csv")
    assert not (tmp_path / "c.csv").exists()


def test_an_output_folder_gets_each_input_by_name_even_if_another_fails(tmp_path):
    texts = {
        "a/log.gz": "@\n",
        "b/log.gz": "5\n",
        "b/bad.csv": "x,y\n1,2\n",
        "b/l.jsonl": '{"stamp":@}',
    }
    paths = [*saved(tmp_path, texts), tmp_path / "b/r.u64"]
    paths[-1].write_bytes(struct.pack("<Q", FIRST))
    out = tmp_path / "out"
    stderr = cli(*CONVERT, "--input", *paths, "--output", out, status=1).stderr
    made = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    assert made == ["a/log.gz", "b/l.jsonl", "b/log.gz", "b/r.u64.csv"]
    assert str(T0).encode() in gzip.decompress((out / "a/log.gz").read_bytes())
    assert "bad.csv needs --column" in stderr and "b/log.gz: 1 stamps: 1 out_of_range" in stderr
    assert "overwrite" in cli(*CONVERT, "--input", *paths, "--output", tmp_path, status=1).stderr
    assert "twice" in cli(*CONVERT, "--input", paths[0], paths[0]).stderr
    assert "is a folder" in cli(*CONVERT, "--input", out, status=1).stderr


def test_a_message_names_its_file_and_several_histories_serve_one_log(tmp_path):
    later = FIRST + 200 * S // 4
    write(tmp_path / "later", NIC, seconds(5, later, T0 + 200 * S))
    paths = saved(tmp_path, {"a": f"@\n{later}\n", "b": "@\n1e9\n"})
    done = cli(*CONVERT, "--history", tmp_path / "later", "--input", *paths, status=3)
    assert f"{later},{T0 + 200 * S}," in done.stdout and f"{paths[1]}: line 2: '1e9'" in done.stderr


def test_an_input_that_cannot_be_opened_is_not_blamed_on_the_one_before(tmp_path):
    first, second = saved(tmp_path, {"first": "@\n", "second.gz": "@\n"})
    second.write_bytes(second.read_bytes()[:12])
    stderr = cli(*CONVERT, "--input", first, second, status=1).stderr
    assert f"{second} is cut short" in stderr and str(first) not in stderr


def test_a_shell_may_put_several_histories_after_one_flag(tmp_path):
    write(tmp_path, NIC, seconds(5, later := FIRST + 50 * S, T0 + 200 * S))
    (tmp_path / "later.phch").write_bytes(export_of(tmp_path))
    done = cli(*CONVERT, tmp_path / "later.phch", "--input", "-", input=f"{FIRST}\n{later}\n")
    assert done.stdout.count("settled") == 2


def pcap_parts():
    """Return a pcap's opening in pieces, a further packet, and the bytes of its converted time."""
    packet = struct.pack("<4I", *divmod(FIRST, S), 1, 1) + b"x"
    header = struct.pack("<IHH4I", 0xA1B23C4D, 2, 4, 0, 0, 9, 1)
    return (
        [header[:2], header[2:9], header[9:] + packet],
        packet,
        struct.pack("<2I", *divmod(T0, S)),
    )


ROW, ANSWER = b"1,%d\n" % FIRST, b"%d" % T0
SLOW = {
    "csv": ([b"Run 7\n", b"\nid,st", b"amp\n", ROW], ROW, ANSWER),
    "list": ([ROW[2:]], ROW[2:], ANSWER),
    "jsonl": ([b"\n \n\n\n", b'{"stamp":%d}\n' % FIRST], b'{"stamp":%d}\n' % FIRST, ANSWER),
    "pcap": pcap_parts(),
}


@pytest.mark.parametrize(("opening", "row", "answer"), SLOW.values(), ids=SLOW)
def test_a_slow_pipe_gets_each_row_before_it_sends_the_next(opening, row, answer):
    command = [*COMMAND, *map(str, CONVERT), "--input", "-"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        seen = b""
        for count, parts in enumerate([opening, [row], [row[:5], row[5:]]], 1):
            for part in parts:
                process.stdin.write(part)
                select.select([process.stdout], [], [], 0.3)  # so that each part is read separately
            while seen.count(answer) < count:
                assert select.select([process.stdout], [], [], 60)[0], seen
                more = os.read(process.stdout.fileno(), 4096)
                assert more
                seen += more
    assert process.returncode == 0


def run_convert(text, *options, status=0):
    """Convert a table from standard input, and return the output's lines and standard error."""
    done = cli(
        "convert",
        "--history",
        HISTORY,
        "--input",
        "-",
        *options,
        input=expand_placeholders(text),
        status=status,
    )
    return done.stdout.splitlines(), done.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--clock", "stamp=nic", "--clock", "wire=nic.phc"],
        ["--clock", "nic", "--clock", "WIRE=nic.phc"],
        ["--column", "stamp", "--column", "Wire", "--clock", "wire=nic.phc", "--clock", "nic"],
    ],
)
def test_each_column_can_have_its_own_clock(options):
    lines, _ = run_convert(f"stamp,wire\n@,{DOTTED}\n", *options)
    assert lines[1] == expand_placeholders(f"@,{DOTTED},OK,OK") and lines[0].endswith("wire_axis")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--column", "a", "--clock", "b=nic"], 2, "--clock a=NAME"),
        (["--clock", "a=nic", "--clock", "a=nic.phc"], 2, "COLUMN=NAME"),
        (["--clock", "a=nic", "--clock", "1=nic.phc"], 1, "asked for twice"),
        (["--clock", "nic", "--clock-column", "b"], 2, "not both"),
        (["--column", "a", "--clock-column", "c"], 1, "no column 'c'"),
        ([], 2, "give --clock"),
    ],
)
def test_contradictory_or_incomplete_clock_options_are_refused(options, status, words):
    assert words in run_convert("a,b\n@,@\n", *options, status=status)[1]


def test_each_row_can_name_its_own_clock():
    rows = [("nic", FIRST + i) if i % 3 else (" nic.phc", PHC_NS + 4 * i) for i in range(60_000)]
    text = "port,stamp,own\n" + "".join(f"{port},{stamp},@\n" for port, stamp in rows)
    text += f"eth9,@,@\n,@,@\n,,@\nnic,{DOTTED},@\n"
    lines, stderr = run_convert(text, "--clock-column", "port", "--clock", "own=nic", status=3)
    cells = [line.split(",")[3:] for line in lines[1:]]
    assert [int(row[0]) for row in cells[:-4]] == [time_of(FIRST + i) for i in range(60_000)]
    assert [row[2] for row in cells[-4:]] == ["invalid", "invalid", "blank", "invalid"]
    assert {row[4] for row in cells} == {str(T0)}
    assert "line 60002: no clock is named 'eth9'; the clocks are nic, nic.phc" in stderr


def test_a_clock_column_with_too_many_different_names_is_refused():
    text = "port,stamp\n" + "".join(f"{i},@\n" for i in range(5000))
    assert "over 4096 different" in run_convert(text, "--clock-column", "port", status=1)[1]


def test_only_blank_cells_are_allowed_by_allow_blank():
    assert "--allow-blank" in run_convert("a,stamp\n1,\n", "--clock", "nic", status=3)[1]
    lines, _ = run_convert("a,stamp\n1,\n2,@\n", "--clock", "nic", "--allow-blank")
    assert lines[1:] == ["1,,,,blank,", expand_placeholders("2,@,OK")]
    run_convert("a,stamp\n1,\n2,0\n", "--clock", "nic", "--allow-blank", status=3)


@pytest.mark.parametrize("form", ["a,ts\n1,%s\n", 'a,ts\n# slow\n1," %s"\n', "%s\n", '{"ts":%s}\n'])
def test_phc_time_has_a_dot_and_up_to_nine_digits(form):
    def status(cell, clock):
        return convert((form % cell).encode(), "ts", clock=clock).decode()

    assert str(T0) in status(DOTTED, "nic.phc")
    assert "1700000001500000000" in status("1700000038.5", "nic.phc")
    assert "invalid" in status("1000.5", "nic")
    for cell in (DOTTED + "0", f"-{DOTTED}", "99999999999.000000000"):
        assert "invalid" in status(cell, "nic.phc")
    assert "invalid" in status(f"{FIRST // S}.000000000", "nic")


def test_decimal_seconds_on_the_command_line_are_accepted_only_for_a_phc():
    on = "convert", "--history", HISTORY, "--json", "--clock"
    assert str(T0) in cli(*on, "nic.phc", DOTTED).stdout
    for more in (["nic"], ["nic.phc", "--packed"]):
        assert "is a time" in cli(*on, *more, DOTTED, status=2).stderr
