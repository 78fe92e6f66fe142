"""Several paths are read as one history."""

import json
import shutil

import pytest

import phcsyncd
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import cli
from tests.support.histories import (
    FIRST,
    NIC,
    PHC,
    T0,
    S,
    as_day_file,
    export_of,
    seconds,
    time_of,
    write,
)

WHOLE = seconds(30)
STAMPS = [segment.first + 7 for segment in WHOLE]
OTHER_HOST = NIC._replace(boot_id="boot-b")


def export_to(path, description, segments):
    """Write an export of the segments at `path`, and return the path."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(export_of(write(path.with_suffix(".state"), description, segments)))
    shutil.rmtree(path.with_suffix(".state"))
    return path


@pytest.fixture
def parts(tmp_path):
    """Return an export, a folder of exports and a state directory, with overlapping segments."""
    return [
        export_to(tmp_path / "first.phch", NIC, WHOLE[:12]),
        export_to(tmp_path / "folder/second.phch", NIC, WHOLE[10:20]).parent,
        write(tmp_path / "state", NIC, WHOLE[20:]),
    ]


def info(*arguments):
    """Return the clocks that `history info` lists."""
    return json.loads(cli("history", "info", "--json", *arguments).stdout)["clocks"]


@pytest.mark.parametrize("arrange", [list, reversed, lambda paths: tuple(map(str, paths * 2))])
def test_any_mix_of_paths_in_any_order_is_one_clock(parts, arrange, caplog):
    times = phcsyncd.open_history(arrange(parts), "nic").convert_many(STAMPS)
    assert list(times.time_ns) == list(map(time_of, STAMPS))
    assert caplog.text == ""


def test_a_segment_counts_once_however_it_is_reached(parts, tmp_path):
    (tmp_path / "link").symlink_to(parts[2])
    shutil.copytree(parts[2], tmp_path / "copy")
    again = [tmp_path / "link", tmp_path / "copy", *parts[2].glob("history/*/*"), parts[0]]
    where = [word for path in parts + again for word in ("--history", path)]
    assert [clock["segments"] for clock in info(*where)] == [30]
    cli("history", "export", *where, "--output", tmp_path / "all")
    assert [clock["segments"] for clock in info("--history", tmp_path / "all")] == [30]


def test_day_files_given_one_by_one_are_one_hosts(tmp_path, caplog):
    write(tmp_path, NIC, seconds(9))
    write(tmp_path, OTHER_HOST, seconds(9, time_ns=T0 + NS_PER_DAY))  # after a reboot
    clock = phcsyncd.open_history(tmp_path.glob("history/nic/*"), "nic")
    for time_ns in (T0, T0 + NS_PER_DAY):
        assert clock.convert(FIRST, near_ns=time_ns).time_ns == time_ns
    assert caplog.text == ""


def test_the_phc_may_be_in_another_path(parts, tmp_path):
    phc = export_to(tmp_path / "phc.phch", PHC, seconds(30, T0 + 37 * S, count_ns=1))
    clock = phcsyncd.open_history([*parts, phc], "nic")
    assert clock.convert(STAMPS[25], to="phc").time_ns == time_of(STAMPS[25]) + 37 * S


@pytest.mark.parametrize("form", ["state directory", "export", "day file", "folder of hosts"])
def test_another_hosts_clock_of_that_name_is_refused(tmp_path, form):
    theirs, segments = tmp_path / "theirs", seconds(9, time_ns=T0 + 5)
    if form == "state directory":
        write(theirs, OTHER_HOST, segments)
    elif form == "export":
        export_to(theirs, OTHER_HOST, segments)
    else:
        (path := theirs / "node2/2023-11-14.phch").parent.mkdir(parents=True)
        path.write_bytes(as_day_file(tmp_path / "scratch", OTHER_HOST, segments))
        theirs = path if form == "day file" else theirs
    with pytest.raises(phcsyncd.Unavailable, match=r"2 devices.*ours.*theirs"):
        phcsyncd.open_history([write(tmp_path / "ours", NIC, seconds(9)), theirs], "nic")


def test_no_path_or_one_bad_path_is_an_error(parts, tmp_path):
    (tmp_path / "notes.txt").write_text("not a history\n" * 9)
    for paths, message in (
        ([], "list of histories is empty; give an export"),
        ([*parts, tmp_path / "missing"], "missing: No such file"),
        ([*parts, tmp_path / "notes.txt"], "notes.txt is not a phcsyncd history"),
    ):
        with pytest.raises(phcsyncd.Unavailable, match=message):
            phcsyncd.open_history(paths, "nic")


def test_each_command_takes_a_state_directory_after_its_name(parts, tmp_path):
    where = ["--state-dir", parts[2]]
    assert [clock["segments"] for clock in info(*where)] == [10]
    assert "10 segments" in cli("history", "export", *where, "--output", tmp_path / "out").stderr
    refused = cli("history", "plot", *where, "--clock", "other", status=1)
    assert "the clocks are nic" in refused.stderr
