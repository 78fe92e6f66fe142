"""What an output may replace, who may read it, its format and name, and a full disk or terminal."""

import bz2
import gzip
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios
from pathlib import Path

import polars as pl
import pytest

from tests.conftest import open_folder
from tests.support import utc_histories
from tests.support.captures import pcap, tshark
from tests.support.converting import CONVERT, HISTORY
from tests.support.harness import COMMAND, cli, run, settled, simulated
from tests.support.histories import FIRST, NIC, T0, S, seconds, thin_history, write, write_nic

LOG = f"stamp,note\n{FIRST},a\n"
MESSAGES = "from,to,sent,received,note\n" + "".join(
    f"a,b,{t},{t + 5001},x\nb,a,{t + 20_003},{t + 25_007},x\n" for t in range(T0, T0 + 300 * S, S)
)
ALIGN = ["align", "messages.csv", "--sent", "wire", "--stamps", "realtime"]
LATENCY = ["latency", "messages.csv", "--start", "sent", "--end", "received", "--clock", "realtime"]
CONVERT_LOG = [*CONVERT, "--input", "log.csv"]
EXPORT = ["history", "export", "--history", "state"]
CAPTURES = ["convert", "--clock", "nic.phc", "--history", "state", "--all-hardware", "--input"]
#: Each command that writes a file, up to the file's name, and a name that suits it.
WRITERS = {
    "convert": ([*CONVERT_LOG, "--output"], "out.csv"),
    "latency": ([*LATENCY, "--plot"], "out.svg"),
    "alignment": ([*ALIGN, "--output"], "out.phca"),
    "delays": ([*ALIGN, "--delays"], "out.csv"),
    "align plot": ([*ALIGN, "--plot"], "out.svg"),
    "export": ([*EXPORT, "--output"], "out.phch"),
    "history plot": (["history", "plot", "--history", "state", "--output"], "out.svg"),
}
each_writer = pytest.mark.parametrize(("command", "name"), WRITERS.values(), ids=WRITERS)
NOBODY = 65534


@pytest.fixture(autouse=True)
def inputs(monkeypatch):
    """Run each test in a folder that has a log, a table of messages and a state directory."""
    umask = os.umask(0o022)
    with open_folder() as folder:
        monkeypatch.chdir(folder)
        Path("log.csv").write_text(LOG)
        Path("messages.csv").write_text(MESSAGES)
        write_nic(folder / "state")
        yield
    os.umask(umask)


@pytest.fixture
def as_root():
    if os.geteuid():
        pytest.skip("needs root")


def mode_of(path):
    return os.stat(path).st_mode & 0o777


def is_refused(path, *arguments, status=1):
    """Run a command that must fail and leave a file as it was, and return its message."""
    before = Path(path).read_bytes()
    message = cli(*arguments, status=status).stderr
    assert Path(path).read_bytes() == before
    return message


# What an output may replace


@each_writer
@pytest.mark.parametrize("place", [shutil.copy, os.symlink, os.link])
def test_no_command_replaces_a_history_that_it_does_not_read(command, name, place):
    other = NIC._replace(clock="other", identity="another device")
    [day] = write(Path("elsewhere"), other, seconds(5)).glob("history/other/*")
    place(day, name)
    assert "overwrite" in is_refused(name, *command, name)


def test_a_history_is_known_with_a_corrupt_header_compressed_or_by_its_place():
    data = HISTORY.read_bytes()
    Path("torn.phch").write_bytes(bytes(56) + data[56:])
    Path("old.phch.gz").write_bytes(gzip.compress(data))
    utc_histories.record(Path("state"), utc_histories.steady(3))
    [day], utc = Path("state/history/nic").iterdir(), min(Path("state/utc").iterdir())
    day.write_bytes(b"")
    for path in ("torn.phch", "old.phch.gz", day, utc, shutil.copy(utc, "renamed")):
        assert "overwrite" in is_refused(path, *CONVERT_LOG, "--output", path)
    cli(*EXPORT, "--output", day.with_name("2099-01-01.phch"), status=1)
    assert os.listdir(day.parent) == [day.name]


@pytest.mark.parametrize("name", ["host.phch", "history/host/2023-11-14.phch"])
def test_an_export_can_be_repeated_as_the_history_grows_and_is_thinned(name):
    os.makedirs("history/host")
    utc_histories.record(Path("state"), utc_histories.steady(3))
    cli(*EXPORT, "--output", name)
    for day in (1, 2, 3):
        write(Path("state"), NIC, seconds(5, FIRST + day * 86_400 * S // 4, T0 + day * 86_400 * S))
    assert "215 segments and 3 UTC" in cli(*EXPORT, "--output", name).stderr
    thin_history("state", 1, T0 + 4 * 86_400 * S)
    assert list(Path("state/history/nic").glob("*.phct"))
    cli(*EXPORT, "--output", name)
    assert "5 segments" in cli(*EXPORT, "--output", name, "--since", "2023-11-17T00:00Z").stderr


def test_an_export_of_a_running_daemon_can_be_repeated(daemon):
    command = ["history", "export", "--output", Path("host.phch").absolute()]
    with daemon.open() as clock:
        for options in ([], [], ["--since", "10s ago"], []):
            settled(clock, simulated())
            daemon.cli(*command, *options)


def corrupt_one_segment():
    [day] = Path("state/history/nic").iterdir()
    data = bytearray(day.read_bytes())
    data[-500] ^= 1
    day.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: shutil.rmtree("state/history/nic"), ["--history", "a=state"]),
        (lambda: shutil.rmtree("state/utc"), ["--history", "a=state"]),
        (corrupt_one_segment, ["--history", "a=state"]),
        (int, ["--history", "a=state", "--clock", "nic.phc"]),
        (int, ["--history", "b=state"]),
    ],
    ids=["clock gone", "UTC gone", "corrupt source", "another clock", "another host"],
)
def test_an_export_does_not_replace_one_that_holds_more_than_its_source(change, options):
    utc_histories.record(Path("state"), utc_histories.steady(3))
    command = ["history", "export", "--output", "host.phch"]
    cli(*command, "--history", "a=state")
    change()
    assert "source lacks some" in is_refused("host.phch", *command, *options)


def test_an_export_of_a_corrupt_history_can_be_repeated():
    corrupt_one_segment()
    for _ in range(2):
        assert "exported 199 segments" in cli(*EXPORT, "--output", "host.phch").stderr


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_two_outputs_are_not_one_file(link):
    Path("a").write_text("earlier")
    link("a", "b")
    assert "their own" in is_refused("a", *ALIGN, "--output", "a", "--delays", "b", status=2)
    cli(*ALIGN, "--output", os.devnull, "--delays", os.devnull)


@pytest.mark.parametrize("command", [LATENCY, ALIGN])
def test_a_plot_does_not_replace_the_report(command):
    with open("out.svg", "w") as out:
        done = subprocess.run(
            [*COMMAND, *command, "--plot", "out.svg"], stdout=out, stderr=subprocess.PIPE
        )
    assert done.returncode == 2 and b"standard output and --plot" in done.stderr


def test_dev_stdout_adds_to_a_file_as_standard_output_does():
    Path("all").write_text("earlier\n")
    with open("all", "a") as out:
        subprocess.run([*COMMAND, *CONVERT_LOG, "--output", "/dev/stdout"], stdout=out, check=True)
    assert Path("all").read_text() == "earlier\n" + cli(*CONVERT_LOG).stdout


def test_two_inputs_do_not_share_an_output_in_a_folder():
    Path("x.u64").write_bytes(struct.pack("<Q", FIRST))
    Path("x.u64.csv").write_text(LOG)
    done = cli(*CONVERT, "--input", "x.u64", "x.u64.csv", "--output", "out/", status=2)
    assert "are both out/x.u64.csv" in done.stderr and not os.path.exists("out")
    assert "twice" in cli(*CONVERT_LOG, "./log.csv", "--output", "out/").stderr


def test_an_output_in_a_folder_does_not_replace_another_input_through_a_link():
    os.mkdir("out")
    os.link(shutil.copy("log.csv", "other.csv"), "out/log.csv")
    assert "overwrite" in is_refused("other.csv", *CONVERT_LOG, "other.csv", "--output", "out")


# Who may read an output


@each_writer
def test_private_inputs_give_a_private_output_even_in_place_of_a_public_one(command, name):
    cli(*command, name)
    assert mode_of(name) == 0o644
    for path in ("log.csv", "messages.csv", *Path("state").glob("history/nic/*")):
        os.chmod(path, 0o600)
    cli(*command, name)
    assert mode_of(name) == 0o600


@pytest.mark.parametrize(
    ("modes", "groups", "expected"),
    [
        ((0o644, 0o444), (0, 7), 0o644),
        ((0o644, 0o600), (0, 0), 0o600),
        ((0o640, 0o644), (0, 7), 0o640),
        ((0o640, 0o640), (0, 7), 0o600),
        ((0o604, 0o644), (7, 0), 0o600),
    ],
)
def test_an_output_has_only_the_readers_of_all_its_inputs(as_root, modes, groups, expected):
    paths = "log.csv", shutil.copy("log.csv", "other.csv")
    for path, mode, group in zip(paths, modes, groups, strict=True):
        os.chmod(path, mode)
        os.chown(path, -1, group)
    cli(*CONVERT, "--input", *paths, "--output", "out.csv")
    assert mode_of("out.csv") == expected


def test_new_folders_are_private_if_an_input_is_and_each_output_follows_its_own_input():
    shutil.copy("log.csv", "public.csv")
    os.chmod("log.csv", 0o600)
    cli(*CONVERT_LOG, "public.csv", "--output", "a/b/")
    made = "a", "a/b", "a/b/log.csv", "a/b/public.csv"
    assert list(map(mode_of, made)) == [0o700, 0o700, 0o600, 0o644]


def test_standard_input_limits_the_readers_only_if_it_is_a_file():
    os.chmod("log.csv", 0o600)
    with open("log.csv") as log:
        cli(*CONVERT, "--input", "-", "--output", "redirected", stdin=log)
    cli(*CONVERT, "--input", "-", "--output", "piped", input=LOG)
    assert (mode_of("redirected"), mode_of("piped")) == (0o600, 0o644)


def test_an_acl_is_kept_and_its_mask_is_not_taken_for_the_groups_bits():
    # This is user::rw-, user:nobody:r--, group::---, mask::r-- and other::---, which shows as 0640.
    entries = (1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    Path("kept.csv").touch()
    for path in ("log.csv", "kept.csv"):
        os.setxattr(path, "system.posix_acl_access", acl)
    for path in ("new.csv", "kept.csv"):
        cli(*CONVERT_LOG, "--output", path)
    assert mode_of("new.csv") == 0o600
    assert os.getxattr("kept.csv", "system.posix_acl_access") == acl


def test_a_replaced_file_keeps_its_owner_and_group_or_is_left_alone(as_root):
    Path("out.csv").touch(0o640)
    os.chown("out.csv", NOBODY, 7)
    command = [*CONVERT_LOG, "--output", "out.csv"]
    done = run("setpriv", "--bounding-set=-chown", *COMMAND, *command, status=1)
    assert "keep its owner" in done.stderr and not os.path.getsize("out.csv")
    cli(*command)
    info = os.stat("out.csv")
    assert (info.st_uid, info.st_gid, mode_of("out.csv")) == (NOBODY, 7, 0o640) and info.st_size


# Formats and names


def test_a_folder_of_rotated_captures_becomes_pcapng():
    names = {"cap.pcap": "cap", "cap.pcap0": "cap.0", "cap.pcap1": "cap.1", "cap1.pcap": "cap1"}
    for i, name in enumerate(names):
        Path(name).write_bytes(pcap([T0 + 38 * S + i]))
    cli(*CAPTURES, *names, "--output", "out/", "--output-format", "pcapng")
    for i, stem in enumerate(names.values()):
        data = Path(f"out/{stem}.pcapng").read_bytes()
        assert data.startswith(b"\n\r\r\n") and tshark(data) == [T0 + S + i]


def test_a_folder_of_rotated_logs_becomes_parquet():
    names = {
        "log.csv": "log",
        "log.csv.1.gz": "log.1",
        "log.csv.gz.2": "log.2",
        "log.CSV-20270104": "log.20270104",
        "app.log.3": "app.3",
        "host.example": "host.example",
    }
    for name in names:
        data = f"stamp,name\n{FIRST},{name}\n".encode()
        Path(name).write_bytes(gzip.compress(data) if ".gz" in name else data)
    cli(*CONVERT, "--input", *names, "--output", "out", "--output-format", "parquet")
    for name, stem in names.items():
        table = pl.read_parquet(f"out/{stem}.parquet")
        assert table["name", "stamp_time_ns"].rows() == [(name, T0)]
    cli(*CONVERT, "--input", *names, "--output", "same")
    assert b"settled" in gzip.decompress(Path("same/log.csv.gz.2").read_bytes())


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("csv", pl.read_csv),
        ("CSV.bz2", lambda data: pl.read_csv(bz2.decompress(data))),
        ("jsonl", pl.read_ndjson),
        ("parquet", pl.read_parquet),
        ("arrow", pl.read_ipc),
        ("arrows", pl.read_ipc_stream),
    ],
)
@pytest.mark.parametrize("text", [LOG.replace(",", "\t"), f'{{"stamp":{FIRST},"note":"a"}}\n'])
def test_a_pipe_gets_the_format_that_is_named_whatever_the_inputs_name(name, read, text):
    Path("log.csv").write_text(text)
    table = read(cli(*CONVERT_LOG, "--output-format", name, text=False).stdout)
    assert (table["note"][0], int(table["stamp_time_ns"][0])) == ("a", T0)


@pytest.mark.parametrize(
    ("name", "path", "start"),
    [
        ("parquet", "out.pq", b"PAR1"),
        ("parquet", "out.dat", b"PAR1"),
        ("csv", "out.csv.gz", b"\x1f\x8b"),
        ("csv.gz", "out", b"\x1f\x8b"),
        ("parquet", "out.csv", None),
        ("csv", "out.xlsx", None),
        ("csv.gz", "out.csv", None),
        ("csv.gz", "out.zst", None),
        ("csv.lz4", "out", None),
        ("gz", "out", None),
    ],
)
def test_a_format_must_exist_and_agree_with_the_outputs_name(name, path, start):
    cli(*CONVERT_LOG, "--output-format", name, "--output", path, status=0 if start else 2)
    assert Path(path).read_bytes().startswith(start) if start else not os.path.exists(path)


def test_a_format_that_the_input_cannot_have_is_refused():
    Path("a.csv").write_bytes(pcap([T0 + 38 * S]))
    cli(*CAPTURES, "a.csv", "--output", "ng.pcapng")
    Path("table.pcap").write_text(LOG)
    for path, name in (("a.csv", "csv"), ("ng.pcapng", "pcap"), ("table.pcap", "pcap")):
        command = CONVERT_LOG[:-1] if path == "table.pcap" else CAPTURES
        done = cli(*command, path, "--output-format", name, status=1)
        assert "--output-format" in done.stderr and not done.stdout


@pytest.mark.parametrize("writer", ["convert", "alignment", "delays", "export"])
def test_plain_bytes_are_never_written_under_a_compressed_name(writer):
    command, name = WRITERS[writer]
    suffixes = [".lz4", ".zip", ".br", ".7z", ".lzma", ".Z", ".tgz", ".tar.gz", ".gz.xz", ".lz4.1"]
    for suffix in suffixes + [".gz", ".zst"] * (name != "out.csv"):
        assert name + suffix in cli(*command, name + suffix, status=1).stderr
    assert not list(Path().glob("out*"))


def test_record_follows_the_same_rules(daemon):
    command = ["record", "--clock", "sim", "--seconds", 0.1, "--output"]
    assert "compressed" in daemon.cli(*command, Path("t.csv.gz").absolute(), status=1).stderr
    history = Path(shutil.copy(HISTORY, "t.csv")).absolute()
    assert "overwrite" in daemon.cli(*command, history, status=1).stderr


# Terminals


def on_terminal(*arguments, status=0):
    """Run a command whose standard output is a terminal, and return the bytes that it got."""
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # the command has closed its end
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == status
    return shown


@pytest.mark.parametrize(
    "arguments",
    [
        [*CONVERT_LOG, "--output-format", "parquet"],
        [*CONVERT_LOG, "--output-format", "csv.gz"],
        [*CONVERT_LOG, "--output-format", "arrows", "--output", "/dev/stdout"],
        [*CAPTURES, "a.pcap", "--output", "/dev/stdout"],
        [*EXPORT, "--output", "-"],
        [*ALIGN, "--output", "/dev/stdout"],
    ],
)
def test_binary_output_never_goes_to_a_terminal(arguments):
    Path("a.pcap").write_bytes(pcap([T0 + 38 * S]))
    assert on_terminal(*arguments, status=2) == b""


CELL, ESCAPED = '"\x1b[2J\x07\x9b\té\rz"', '"\\x1b[2J\\x07\\x9b\té\\rz"'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_terminal_gets_control_characters_escaped_and_a_pipe_gets_the_bytes(encoding):
    Path("log.csv").write_bytes(f"stamp,note\r\n{FIRST},{CELL}\r\n".encode(encoding))
    piped = cli(*CONVERT_LOG, text=False).stdout.decode(encoding)
    assert CELL in piped
    assert on_terminal(*CONVERT_LOG).decode("utf-8-sig") == piped.replace(CELL, ESCAPED)


def test_delays_and_labels_reach_a_terminal_as_text():
    Path("messages.csv").write_bytes(MESSAGES.encode().replace(b",x", b",\x1b]0;\x9b"))
    assert on_terminal(*ALIGN, "--delays", "-").count(b",\\x1b]0;\\x9b,") == 600
    assert on_terminal(*LATENCY, "--by", "note", "--worst", "2").count(b"\\x1b]0;") == 3


# Full disks


def with_a_full_disk(*arguments, is_filled=False, **options):
    """Run a command for which the folder `full` has room for 4 kB, and return its message."""
    os.mkdir("full")
    filling = "echo > full/filling && " * is_filled
    script = f'mount -t tmpfs -o size=4k none full && {filling} exec "$@"'
    done = run("unshare", "-m", "sh", "-c", script, "sh", *COMMAND, *arguments, status=1, **options)
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("flag", ["--output", "--delays", "--plot"])
def test_align_names_the_output_whose_disk_is_full_and_writes_no_other(as_root, flag):
    paths = {"--output": "out.phca", "--delays": "out.csv", "--plot": "out.png"}
    paths[flag] = f"full/{paths[flag]}"
    options = [part for pair in paths.items() for part in pair]
    message = with_a_full_disk(*ALIGN, *options, is_filled=True)
    assert f"phcsyncd: {paths[flag]}: No space" in message and not list(Path().glob("out*"))


@pytest.mark.parametrize(
    "arguments",
    [
        [*CONVERT, "--input", "log.parquet.bz2", "--output", "out.csv"],
        ["align", "-", *ALIGN[2:], "--delays", "out.csv"],
    ],
)
def test_a_full_tmpdir_is_not_blamed_on_the_output(as_root, arguments):
    pl.DataFrame({"stamp": range(FIRST, FIRST + 9999)}).write_parquet("p", compression="snappy")
    Path("log.parquet.bz2").write_bytes(bz2.compress(Path("p").read_bytes()))
    message = with_a_full_disk(*arguments, input=MESSAGES, env=os.environ | {"TMPDIR": "full"})
    assert "No space left on device; set TMPDIR" in message and "out.csv" not in message


def test_piped_output_waits_in_order_in_memory_and_then_in_tmpdir():
    script = (
        "import resource\n"
        "from phcsyncd.convert.outputs import buffer_while\n"
        "chunks = [bytes([i]) * 400_000 for i in range(9)]\n"
        "waits = iter([1, 0, 1, 1, 1, 1, 0, 1, 1])\n"
        "assert b''.join(buffer_while(waits.__next__, chunks)) == b''.join(chunks)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "list(buffer_while(lambda: True, chunks))\n"
    )
    assert "File too large; set TMPDIR" in run(sys.executable, "-c", script, status=1).stderr
