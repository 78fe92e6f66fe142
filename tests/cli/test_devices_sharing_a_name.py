"""Histories of two devices that share a clock name are never mixed."""

import json

import pytest

import phcsyncd
from phcsyncd.units import NS_PER_DAY
from tests.support.harness import cli
from tests.support.histories import FIRST, NIC, PHC, T0, S, as_day_file, export_of, seconds, write

CPU = NIC._replace(identity="cpu", source="cpu")
OTHER_BOOT = NIC._replace(boot_id="boot-b")
#: Two hosts' clock descriptions, and how many ns after the first history the second one begins.
FLEETS = {
    "other cards": (NIC, OTHER_BOOT._replace(identity="0000:04:00.0/cycles"), 5),
    "other cards, later": (NIC, NIC._replace(identity="0000:04:00.0/cycles"), 1000 * S),
    "one address": (NIC, OTHER_BOOT, 5),
    "one address, later": (NIC, OTHER_BOOT, 1000 * S),
    "cpu": (CPU, CPU._replace(boot_id="boot-b"), 5),
    "two daemons in one boot": (NIC, NIC, 5),
}


def exported(folder, description, segments):
    """Write a history of the segments in `folder`, and return the bytes of its export."""
    return export_of(write(folder, description, segments))


def gather(tmp_path, parts, is_joined):
    """Return a new folder that holds each part as a file, or all parts concatenated in one."""
    (fleet := tmp_path / "fleet").mkdir()
    for i, data in enumerate([b"".join(parts)] if is_joined else parts):
        (fleet / f"{i}.phch").write_bytes(data)
    return fleet


@pytest.mark.parametrize("make", [exported, as_day_file])
@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("fleet", FLEETS)
def test_a_name_that_two_hosts_have_is_refused_with_the_choices(tmp_path, fleet, is_joined, make):
    a, b, later_ns = FLEETS[fleet]
    parts = (
        make(tmp_path / "a", a, seconds(9)),
        make(tmp_path / "b", b, seconds(9, FIRST, T0 + later_ns)),
    )
    second = f"0.phch from byte {len(parts[0])}" if is_joined else "1.phch"
    with pytest.raises(phcsyncd.Unavailable, match=f"2 devices.*0.phch.*{second}.*by itself"):
        phcsyncd.open_history(gather(tmp_path, parts, is_joined), "nic")


@pytest.mark.parametrize("lost_bytes", [56, 9 * 56])
def test_corruption_where_two_files_were_joined_does_not_merge_their_hosts(tmp_path, lost_bytes):
    a = as_day_file(tmp_path / "a", NIC, seconds(9))
    b = as_day_file(tmp_path / "b", OTHER_BOOT, seconds(9, FIRST, T0 + 5))
    fleet = gather(tmp_path, [a, bytes(lost_bytes), b[lost_bytes:]], is_joined=True)
    with pytest.raises((phcsyncd.Unavailable, phcsyncd.NoTime)):
        phcsyncd.open_history(fleet, "nic").convert(FIRST, near_ns=T0 + 5)


@pytest.mark.slow
def test_info_and_plot_keep_the_devices_apart_and_export_refuses_them(tmp_path):
    parts = [exported(tmp_path / d.boot_id, d, seconds(9)) for d in (NIC, OTHER_BOOT)]
    where = ["--history", gather(tmp_path, parts, is_joined=False)]
    for which in ([], ["--clock", "nic"]):
        clocks = json.loads(cli("history", "info", "--json", *where, *which).stdout)["clocks"]
        assert [(c["boot_ids"], c["segments"]) for c in clocks] == [
            (["boot-a"], 9),
            (["boot-b"], 9),
        ]
        refused = cli("history", "export", *where, *which, "--output", tmp_path / "out", status=1)
        assert "2 devices are named nic" in refused.stderr
    cli("history", "plot", *where, "--output", tmp_path / "plot.svg")
    assert all(f"{i}.phch" in (tmp_path / "plot.svg").read_text() for i in (0, 1))


@pytest.mark.parametrize("is_joined", [False, True])
def test_one_hosts_exports_from_two_boots_are_one_clock(tmp_path, caplog, is_joined):
    later = seconds(9, FIRST, T0 + NS_PER_DAY, epoch=2)
    parts = exported(tmp_path / "a", NIC, seconds(9)), exported(tmp_path / "b", OTHER_BOOT, later)
    clock = phcsyncd.open_history(gather(tmp_path, parts, is_joined), "nic")
    for time_ns in (T0, T0 + NS_PER_DAY):
        assert clock.convert(FIRST, near_ns=time_ns + S).time_ns == time_ns
    assert "taken for one host's" in caplog.text


def test_another_hosts_card_at_the_same_address_is_no_rename(tmp_path):
    theirs = exported(
        tmp_path / "b", OTHER_BOOT._replace(clock="mlx5_0"), seconds(99, FIRST, T0 + 5)
    )
    fleet = gather(tmp_path, [exported(tmp_path / "a", NIC, seconds(9)), theirs], is_joined=False)
    (tmp_path / "both").write_bytes(export_of(fleet))
    for path in (fleet, tmp_path / "both"):
        times = phcsyncd.open_history(path, "nic").convert_many([FIRST, FIRST + 10 * S])
        assert list(times.time_ns) == [T0, phcsyncd.NO_TIME]


def test_another_hosts_phc_is_not_used_for_phc_time(tmp_path):
    theirs = exported(tmp_path / "b", PHC._replace(boot_id="boot-b"), seconds(9, T0, count_ns=1))
    fleet = gather(tmp_path, [exported(tmp_path / "a", NIC, seconds(9)), theirs], is_joined=False)
    with pytest.raises(phcsyncd.TimescaleUnavailable, match="no PHC"):
        phcsyncd.open_history(fleet, "nic").convert(FIRST, to="phc")


def test_a_replaced_cards_run_that_lost_its_description_gives_no_time(tmp_path):
    old = NIC._replace(identity="0000:04:00.0/cycles")
    write(tmp_path, old, seconds(9, time_ns=T0 - 2 * NS_PER_DAY))
    write(tmp_path, old, seconds(9, FIRST + 9 * S, T0 - NS_PER_DAY, epoch=2))
    write(tmp_path, OTHER_BOOT, seconds(9, epoch=3))
    path = sorted((tmp_path / "history/nic").iterdir())[1]
    path.write_bytes(bytes(9 * 56) + path.read_bytes()[9 * 56 :])
    times = phcsyncd.open_history(tmp_path, "nic").convert_many([FIRST, FIRST + 9 * S], near_ns=T0)
    assert list(times.time_ns) == [T0, phcsyncd.NO_TIME]
    with pytest.raises(phcsyncd.NoTime):
        phcsyncd.open_history(tmp_path, "nic").convert(FIRST + 9 * S, near_ns=T0 - NS_PER_DAY)


@pytest.mark.parametrize("names", [("a/2023-11-14", "b/2023-11-14"), ("2023-11-14", "2023-11-15")])
def test_exports_that_are_named_like_day_files_are_kept_apart_too(tmp_path, names):
    for name, about in zip(names, (NIC, OTHER_BOOT), strict=True):
        path = tmp_path / "fleet" / f"{name}.phch"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(exported(tmp_path / about.boot_id, about, seconds(9)))
    with pytest.raises(phcsyncd.Unavailable, match="2 devices"):
        phcsyncd.open_history(tmp_path / "fleet", "nic")
