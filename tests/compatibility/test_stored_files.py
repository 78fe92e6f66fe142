"""Check that today's code reads the files that earlier releases stored, and answers as they did.

The files are in stored/, beside the answers that each release gave; README.md describes them.
Every question about a stamp states its window, so no test depends on today's date or on the host.
"""

import csv
import gzip
import io
import json
import re
import shutil
import struct
from pathlib import Path

import pytest

import phcsyncd
from phcsyncd import Status, Time
from tests.support.harness import cli, compile_c, run, settled, simulated
from tests.support.time_daemons import StandInChronyd

HERE = Path(__file__).parent
STORED = HERE / "stored"
RELEASES = ["1.0.0", "1.1.0"]
SECOND_NS = 10**9
#: Where the 64 bytes of the boot's identifier lie, in a timeline and in the UTC file alike.
BOOT_ID_OFFSET = 128
#: These JSON keys hold sentences for people, which a later release may word differently.
PROSE_KEYS = {"text", "notes", "scope"}

each_release = pytest.mark.parametrize("release", RELEASES)


def read_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def recorded_answers(release, source=None):
    """Return the rows of a release's answers.csv, optionally only those about one source."""
    rows = read_rows((STORED / release / "answers.csv").read_text())
    rows = [row for row in rows if source in (None, row["source"])]
    assert rows
    return rows


def recorded_time(row):
    status = Status[row["status"].upper()]
    return Time(int(row["time_ns"]), int(row["bound_ns"]), status, int(row["epoch"]))


def check_answers(rows, open_clock):
    """Ask each recorded question again. `open_clock` takes a clock's name and returns the clock."""
    for row in rows:
        with open_clock(row["clock"]) as clock:
            answer = clock.convert(int(row["stamp"]), near_ns=int(row["near_ns"]), to=row["to"])
        assert answer == recorded_time(row), row


def restricted(today, recorded):
    """Return today's JSON without the keys that the recording lacks, as objects may gain keys."""
    if isinstance(today, dict) and isinstance(recorded, dict):
        kept = (today.keys() & recorded.keys()) - PROSE_KEYS
        return {key: restricted(today[key], recorded[key]) for key in kept}
    if isinstance(today, list) and isinstance(recorded, list) and len(today) == len(recorded):
        return list(map(restricted, today, recorded))
    return today


# Histories

HISTORIES = [
    *((release, name) for release in RELEASES for name in ("state", "export.phch", "part.phch")),
    ("1.1.0", "two-hosts.phch"),
]


@pytest.mark.parametrize(("release", "source"), HISTORIES)
def test_a_history_gives_the_recorded_answers_near_a_time(release, source, caplog):
    path = STORED / release / source
    check_answers(recorded_answers(release, source), lambda name: phcsyncd.open_history(path, name))
    assert caplog.messages == []


@pytest.mark.parametrize(("release", "source"), HISTORIES)
def test_a_history_gives_the_recorded_answers_in_a_window(release, source):
    """The clock `narrow` wraps every 3.4 s, so only the window tells which wrap is meant."""
    for row in recorded_answers(release, source):
        near_ns = int(row["near_ns"])
        window = {"since_ns": near_ns - SECOND_NS, "until_ns": near_ns + SECOND_NS}
        with phcsyncd.open_history(STORED / release / source, row["clock"], **window) as clock:
            assert clock.convert(int(row["stamp"]), to=row["to"]) == recorded_time(row), row


@each_release
def test_the_command_gives_a_recorded_answer_in_a_window(release):
    row = [row for row in recorded_answers(release, "state") if row["clock"] == "narrow"][5]
    near_ns = int(row["near_ns"])
    window = "--since", near_ns - SECOND_NS, "--until", near_ns + SECOND_NS
    source = "--clock", "narrow", "--history", STORED / release / "state"
    [answer] = json.loads(cli("convert", *source, *window, "--json", row["stamp"]).stdout)["times"]
    keys = "time_ns", "bound_ns", "status", "epoch"
    assert [str(answer[key]) for key in keys] == [row[key] for key in keys]


@pytest.mark.parametrize(
    ("release", "report"),
    [
        pytest.param(release, report, id=f"{release} {' '.join(report['command'].split()[:4])}")
        for release in RELEASES
        for report in json.loads((STORED / release / "reports.json").read_text())
    ],
)
def test_a_command_reports_what_the_release_reported(release, report):
    """`history info` checks every record, so its reports also show that each file opens whole."""
    done = cli(*report["command"].split(), cwd=STORED / release, status=report["exit_status"])
    recorded = report["output"]
    assert restricted(json.loads(done.stdout), recorded) == restricted(recorded, recorded)


@pytest.mark.parametrize("source", ["state", "export.phch"])
def test_a_history_with_no_utc_part_shows_its_restart_and_is_unwatched(source):
    history = "--history", STORED / "1.0.0" / source, "--json"
    found = json.loads(cli("history", "events", *history).stdout)
    assert [event["kind"] for event in found["events"]].count("restart") == 1
    assert any("UTC" in note for note in found["notes"])
    audit = json.loads(cli("history", "audit", *history, "--limit", "1s", status=5).stdout)
    assert audit["within_ns"] == 0
    row = recorded_answers("1.0.0", source)[0]
    with phcsyncd.open_history(history[1], row["clock"]) as clock:
        [answer] = clock.convert_many([int(row["stamp"])], near_ns=int(row["near_ns"]), to="utc")
    assert answer.status == Status.UNSYNCHRONISED


@each_release
def test_the_daemon_starts_on_an_old_config_and_state_directory_and_keeps_it(release, new_daemon):
    old = STORED / release
    with StandInChronyd() as chronyd:
        config = (old / "phcsyncd.toml").read_text()
        daemon = new_daemon(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{chronyd.port}", config))
        shutil.copytree(old / "state", daemon.state_dir)
        with daemon.start("sim", "narrow").open() as clock:
            answer = settled(clock, fresh := simulated())
        assert daemon.stop() == 0

    # On the day on which the files were made, the daemon appends to them.
    day_files = list((old / "state").rglob("????-??-??.phc?"))
    assert day_files
    for path in day_files:
        kept = daemon.state_dir / path.relative_to(old / "state")
        assert kept.read_bytes().startswith(path.read_bytes())
    rows = recorded_answers(release, "state")
    check_answers(rows, lambda name: phcsyncd.open_history(daemon.state_dir, name))
    with phcsyncd.open_history(daemon.state_dir, "sim") as clock:
        assert clock.convert(fresh.stamp, near_ns=fresh.earliest_ns) == answer
    assert json.loads(daemon.cli("history", "info", "--json").stdout)["damage"] == []


@each_release
def test_the_example_config_of_a_release_is_accepted(release):
    cli("check-config", STORED / release / "example.toml")


# Shared memory


def unpack_shared_memory(release, runtime_dir):
    """Unpack a release's runtime directory.

    A reader refuses the files of another boot, so they are given this boot's identifier.
    No other byte is changed.
    """
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    packed_dir = STORED / release / "run"
    for packed in packed_dir.rglob("*.gz"):
        data = bytearray(gzip.decompress(packed.read_bytes()))
        struct.pack_into("64s", data, BOOT_ID_OFFSET, boot_id)
        path = runtime_dir / packed.relative_to(packed_dir).with_suffix("")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


@each_release
def test_shared_memory_gives_the_recorded_answers_in_python(release, tmp_path):
    unpack_shared_memory(release, tmp_path)
    rows = recorded_answers(release, "run")
    check_answers(rows, lambda name: phcsyncd.open(name, runtime_dir=tmp_path))


@pytest.fixture(scope="module")
def c_reader(tmp_path_factory):
    return compile_c(tmp_path_factory.mktemp("c") / "reader", HERE / "reader.c", "-O0")


@each_release
@pytest.mark.parametrize("name", ["sim", "narrow"])
def test_shared_memory_gives_the_recorded_answers_in_c(release, name, c_reader, tmp_path):
    unpack_shared_memory(release, tmp_path)
    rows = recorded_answers(release, "run")
    rows = [row for row in rows if (row["clock"], row["to"]) == (name, "realtime")]
    questions = "".join(f"{row['stamp']} {row['near_ns']}\n" for row in rows)
    lines = run(c_reader, tmp_path, name, input=questions).stdout.splitlines()
    assert rows
    assert [Time(*map(int, line.split())) for line in lines] == list(map(recorded_time, rows))


# Alignments, traces, tables and captures


def test_an_alignment_gives_the_recorded_answers():
    alignment = phcsyncd.open_alignment(STORED / "1.1.0/alignment.phca")
    check_answers(recorded_answers("1.1.0", "alignment.phca"), alignment.clock)


@each_release
def test_a_trace_replays_to_the_recorded_times_within_the_bounds(release):
    """A replay runs today's model, which may improve, so the answers need not be identical."""
    recorded = read_rows((STORED / release / "replayed.csv").read_text())
    today = read_rows(cli("replay", "trace.csv", "queries.csv", cwd=STORED / release).stdout)
    assert {"live", "settled"} <= {row["status"] for row in today}
    for old, new in zip(recorded, today, strict=True):
        assert (old["asked_raw_ns"], old["stamp"]) == (new["asked_raw_ns"], new["stamp"])
        assert bool(old["time_ns"]) == bool(new["time_ns"])
        if old["time_ns"]:
            distance_ns = abs(int(old["time_ns"]) - int(new["time_ns"]))
            assert distance_ns <= int(old["bound_ns"]) + int(new["bound_ns"])


def stated_source(release):
    """Return the options that convert a release's table or capture, in a window that holds it."""
    times_ns = [int(row["near_ns"]) for row in recorded_answers(release)]
    window = "--since", min(times_ns) - SECOND_NS, "--until", max(times_ns) + SECOND_NS
    return "--clock", "sim", "--history", STORED / release / "export.phch", *window


@each_release
def test_a_table_converts_to_the_recorded_cells(release):
    table = "--input", STORED / release / "table.csv", "--column", "post", "--column", "cqe"
    today = read_rows(cli("convert", *stated_source(release), *table).stdout)
    recorded = read_rows((STORED / release / "table-converted.csv").read_text())
    assert restricted(today, recorded) == recorded


def test_latency_refuses_an_old_converted_table_but_takes_its_raw_columns():
    """The table has no `X_axis` columns, so nothing shows that its times are on one axis."""
    ends = STORED / "1.1.0/table-converted.csv", "--start", "post", "--end", "cqe", "--json"
    assert "--clock" in cli("latency", *ends, status=1).stderr
    report = json.loads(cli("latency", *ends, *stated_source("1.1.0")).stdout)
    assert (report["rows"], report["skipped"]) == (11, 0)


@each_release
def test_a_capture_converts_to_the_recorded_packets(release, tmp_path):
    files = "--input", STORED / release / "capture.pcap", "--output", tmp_path / "today.pcap"
    cli("convert", *stated_source(release), "--all-hardware", *files)
    today = (tmp_path / "today.pcap").read_bytes()
    recorded = (STORED / release / "capture-converted.pcap").read_bytes()
    # Bytes 12 to 15 are the header's `sigfigs` word, where today's code marks a converted file.
    assert today[:12] + today[16:] == recorded[:12] + recorded[16:]


def test_an_old_converted_pcapng_is_not_converted_again(tmp_path):
    files = "--input", STORED / "1.1.0/capture-converted.pcapng", "--output", tmp_path / "a.pcapng"
    done = cli("convert", *stated_source("1.1.0"), "--all-hardware", *files, status=1)
    assert "converted" in done.stderr.replace("capture-converted", "")
