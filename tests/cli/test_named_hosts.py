"""Histories of several named hosts, opened together and addressed as HOST/CLOCK."""

import json
import os
import pickle
import shutil
import sys

import pytest

import phcsyncd
from phcsyncd.history.catalogue import History, bare_paths
from tests.support.captures import pcap, without_conversion_marks
from tests.support.harness import COMMAND, ROOT, SIM, cli, run, simulated, wait_for
from tests.support.histories import FIRST, NIC, PHC, T0, S, as_day_file, export_of, seconds, write
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.utc_histories import DAY, record, steady

RELEASED = ROOT / "tests/data/history-v1.phch"
#: For each host: how many ns after T0 its counter showed FIRST, and its bound to UTC in ns.
HOSTS = {"a": (0, 10**4), "b": (7, 10**5), "c": (19, 10**6)}
SEGMENT_BOUND_NS = 100


def write_host(state_dir, host, later_ns=0, utc_ns=0, boot_id="boot-a"):
    """Write a host's history of a counter and its PHC, and a UTC history if `utc_ns` is given."""
    about = {"host": host, "boot_id": boot_id}
    write(state_dir, NIC._replace(**about), seconds(30, FIRST, T0 + later_ns, tai_offset_s=37))
    phc = seconds(30, T0 + 37 * S, T0 + later_ns, count_ns=1, tai_offset_s=37)
    write(state_dir, PHC._replace(**about), phc)
    periods = [p._replace(bound_ns=utc_ns) for p in steady(5, T0 - 10 * S, boot_id=boot_id)]
    return record(state_dir, periods, host) if utc_ns else state_dir


def history(command, *paths, flags=(), **options):
    """Run a `history` subcommand on the paths."""
    return cli("history", command, *(f"--history={path}" for path in paths), *flags, **options)


def export(output, *paths, flags=()):
    """Export the paths to `output`, and return `output`."""
    history("export", *paths, flags=["--output", output, *flags])
    return output


def history_json(command, *paths, flags=(), **options):
    """Run a `history` subcommand on the paths, and return its JSON output."""
    return json.loads(history(command, *paths, flags=["--json", *flags], **options).stdout)


def hosts_in(*paths):
    """Return the names of each host's clocks."""
    return History(paths, pytest.fail).clocks_by_host()


def first_ns(paths, name, **options):
    """Return the time of the stamp FIRST on the named clock."""
    return phcsyncd.open_history(paths, name).convert(FIRST, **options).time_ns


def utc_ns(paths, name):
    """Return the host's share of the bound to UTC of the stamp FIRST."""
    return phcsyncd.open_history(paths, name).convert(FIRST, to="utc").bound_ns - SEGMENT_BOUND_NS


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Return a folder with three hosts' histories, in each form in which users may hold them.

    The hosts share a boot id, a device identity and a clock name, so only their names differ.
    """
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "exports").mkdir()
    parts = [
        export(folder / f"exports/{host}.phch", write_host(folder / "states" / host, host, *about))
        for host, about in HOSTS.items()
    ]
    (folder / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    export(folder / "one export", folder / "states")
    return folder


@pytest.mark.parametrize("form", ["states", "exports", "joined", "one export"])
def test_each_host_has_its_own_times_and_bounds(fleet, form):
    assert hosts_in(fleet / form) == {key: ["nic", "nic.phc"] for key in HOSTS}
    for host, (later_ns, bound_ns) in HOSTS.items():
        name = f"{host}/nic"
        assert first_ns(fleet / form, name) == T0 + later_ns
        assert first_ns(fleet / form, name, to="tai") == T0 + later_ns + 37 * S
        assert first_ns(fleet / form, name, to="phc") == T0 + 37 * S
        assert utc_ns(fleet / form, name) == bound_ns
    with pytest.raises(phcsyncd.Unavailable, match="say which: a/nic, b/nic, c/nic"):
        phcsyncd.open_history(fleet / form, "nic")


@pytest.mark.parametrize("name", ["d/nic", "a/cpu", "a/", "a/b/nic", "/nic", "cpu"])
def test_an_unknown_name_is_refused_with_the_choices(fleet, name):
    with pytest.raises(phcsyncd.NoSuchClock, match=r"the clocks are a/nic, a/nic\.phc"):
        phcsyncd.open_history(fleet / "exports", name)


def test_a_host_with_no_bound_to_utc_borrows_none(fleet, tmp_path):
    paths = [fleet / "exports", write_host(tmp_path / "d", "d")]
    with pytest.raises(phcsyncd.NoTime, match="unsynchronised"):
        utc_ns(paths, "d/nic")


def test_tables_and_captures_accept_host_slash_clock(fleet, tmp_path):
    where, table = ["--history", fleet / "exports"], tmp_path / "in.csv"
    table.write_text(f"who,tx,rx\nb/nic,{FIRST},{FIRST}\nc/nic,{FIRST},{FIRST}\n")
    flags = "--input", table, "--clock", "tx=a/nic", "--column", "rx", "--clock-column", "who"
    rows = [line.split(",") for line in cli("convert", *where, *flags).stdout.splitlines()]
    assert [row[rows[0].index("tx_time_ns")] for row in rows[1:]] == [str(T0)] * 2
    assert [row[rows[0].index("rx_time_ns")] for row in rows[1:]] == [str(T0 + 7), str(T0 + 19)]

    ends = "--start", "tx", "--start-clock", "a/nic", "--end", "rx", "--end-clock", "c/nic"
    assert "different hosts" in cli("latency", table, *where, *ends, status=1).stderr
    assert "19 ns" in cli("latency", table, *where, *ends, "--to", "utc").stdout

    (tmp_path / "in.pcap").write_bytes(pcap([T0 + 37 * S]))
    flags = "--clock", "b/nic.phc", "--all-hardware", "--input", tmp_path / "in.pcap"
    assert without_conversion_marks(cli("convert", *where, *flags, text=False).stdout) == pcap(
        [T0 + 7]
    )


def test_stamp_and_time_arguments_accept_host_slash_clock(fleet, tmp_path):
    # Another host has a PHC of that name, and no cycles.
    write(tmp_path, PHC._replace(host="d"), seconds(9, T0 + 37 * S, count_ns=1))
    where = "--json", "--history", fleet / "states/b", "--history", tmp_path
    whole, part = divmod(T0 + 37 * S, S)
    for name in ("b/nic", "nic"):
        done = cli("convert", *where, "--clock", name, "--packed", whole << 32 | part)
        assert json.loads(done.stdout)["times"][0]["time_ns"] == str(T0 + 7)
    done = cli("stamp", *where, "--clock", "b/nic", T0 + 7 + 400)
    assert json.loads(done.stdout)["stamps"][0]["stamp"] == str(FIRST + 100)


def test_the_commands_show_each_host_apart(fleet, tmp_path):
    path = fleet / "one export"
    info = history_json("info", path)
    assert [(c["host"], c["clock"], c["segments"]) for c in info["clocks"]] == [
        (host, clock, 30) for host in HOSTS for clock in ("nic", "nic.phc")
    ]
    assert [host["utc"]["periods"] for host in info["hosts"]] == [5, 5, 5]
    assert "b/nic.phc" in history("info", path).stdout
    assert "Host b: " in " ".join(
        history_json("events", path, flags=["--until", T0 + DAY])["notes"]
    )
    assert "say which" in history("events", path, flags=["--clock", "nic"], status=1).stderr
    history("plot", path, flags=["--output", tmp_path / "plot.svg"])
    assert all(f"{host}/nic" in (tmp_path / "plot.svg").read_text() for host in HOSTS)

    limit = ["--limit", "500us", "--until", T0 + 30 * S]
    audit = history_json("audit", path, flags=limit, status=4)
    assert [(h["host"], h["verdict"], h["worst"]["bound_ns"]) for h in audit["hosts"]] == [
        ("a", "within", 10**4),
        ("b", "within", 10**5),
        ("c", "breach", 10**6),
    ]
    assert "Of 3 hosts, 1 had a breach" in history("audit", path, flags=limit, status=4).stdout
    assert history_json("audit", path, flags=[*limit, "--clock", "b/nic"])["host"] == "b"

    part = export(tmp_path / "part", path, flags=["--clock", "b/nic", "--clock", "c/"])
    assert hosts_in(part) == {"b": ["nic"], "c": ["nic", "nic.phc"]}
    assert [host["host"] for host in history_json("info", part)["hosts"]] == ["b", "c"]


def test_a_host_with_only_a_utc_history_stays_a_separate_host(fleet, tmp_path):
    record(tmp_path / "d", [p._replace(bound_ns=10**7) for p in steady(5, T0 - 10 * S)], "d")
    both = export(tmp_path / "both", fleet / "states/a", tmp_path / "d")
    assert utc_ns(both, "nic") == 10**4
    audit = history_json(
        "audit", both, flags=["--limit", "1s", "--clock", "d/", "--until", T0 + 30 * S]
    )
    assert (audit["host"], audit["worst"]["bound_ns"]) == ("d", 10**7)


def test_a_history_from_1_0_0_gets_its_host_from_host_equals_path(fleet, tmp_path):
    assert hosts_in(RELEASED) == {"": ["nic", "nic.phc"]}
    with pytest.raises(phcsyncd.NoSuchClock, match="HOST=PATH"):
        phcsyncd.open_history(RELEASED, "old/nic")
    with pytest.raises(phcsyncd.Unavailable, match=r"b/nic; or give .*v1.phch.*HOST=PATH"):
        phcsyncd.open_history([RELEASED, fleet / "states/b"], "nic")
    assert first_ns([f"old={RELEASED}", fleet / "states"], "old/nic") == T0
    assert list(hosts_in(export(tmp_path / "named", f"old={RELEASED}"))) == ["old"]


def test_a_given_host_overrides_the_recorded_one_and_takes_its_utc_along(fleet, tmp_path):
    paths = [fleet / "exports", f"zürich={fleet}/exports/b.phch"]
    for each in (paths, [export(tmp_path / "again", *paths)]):
        assert list(hosts_in(*each)) == ["a", "c", "zürich"]
        assert utc_ns(each, "zu\u0308rich/nic") == 10**5
        with pytest.raises(phcsyncd.NoSuchClock):
            phcsyncd.open_history(each, "b/nic")


def test_a_path_with_an_equals_sign_stays_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_host(tmp_path / "date=2026", "a")
    write_host(tmp_path / "2026", "b")
    assert list(hosts_in("date=2026/")) == ["a"] and list(hosts_in("x=date=2026")) == ["x"]
    assert bare_paths(["date=2026", "x=2026", "y=date=2026"]) == ["date=2026", "2026"]


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["a=missing"], "a=missing: neither"),
        (["a="], "neither"),
        ([f"={RELEASED}"], "can't be the HOST"),
        ([f"a b={RELEASED}"], "can't be the HOST"),
        ([f"{'a' * 254}={RELEASED}"], "253 bytes"),
        ([f"a={RELEASED}", f"b={RELEASED}"], "both as a's and as b's"),
    ],
)
def test_a_mistake_in_host_equals_path_gets_a_clear_message(paths, words):
    with pytest.raises(phcsyncd.Unavailable, match=words):
        phcsyncd.open_history(paths, "nic")


def test_no_output_overwrites_a_history_that_is_given_a_host(tmp_path):
    path, table = shutil.copy(RELEASED, tmp_path / "old.svg"), tmp_path / "in.csv"
    table.write_text(f"stamp,end\n{FIRST},{FIRST}\n")
    for command in (
        ["history", "export", "--output"],
        ["history", "plot", "--output"],
        ["convert", "--clock", "nic", "--input", table, "--output"],
        ["latency", table, "--clock", "nic", "--start", "stamp", "--end", "end", "--plot"],
    ):
        assert "would overwrite" in cli(*command, path, "--history", f"a={path}", status=1).stderr
    assert path.read_bytes() == RELEASED.read_bytes()


def write_day(state_dir, host, day, boot_id="boot-a", epoch=1):
    """Write nine seconds of a host's history, `day` days after T0."""
    segments = seconds(9, FIRST + day * DAY // 4, T0 + day * DAY, epoch=epoch)
    return write(state_dir, NIC._replace(host=host, boot_id=boot_id), segments)


def days_of(paths, name, count):
    """Convert a stamp from each of the first `count` days, and return the days that have a time."""
    stamps = [FIRST + day * DAY // 4 for day in range(count)]
    clock = phcsyncd.open_history(paths, name)
    times = [clock.convert_many([s], near_ns=T0 + day * DAY)[0] for day, s in enumerate(stamps)]
    return [(time.time_ns - T0) / DAY for time in times if time.status.has_time]


def test_a_state_directory_is_one_host_by_its_newest_name(tmp_path):
    state = tmp_path / "state"
    record(write_day(state, "", 0), steady(3, T0 - 10 * S), "old")
    for day, host in enumerate(["old", "new", ""], 1):
        write_day(state, host, day)
    for path in (state, export(tmp_path / "export", state)):
        assert hosts_in(path) == {"new": ["nic"]}
        for name in ("nic", "old/nic", "new/nic"):
            assert days_of(path, name, 4) == [0, 1, 2, 3]
        assert utc_ns(path, "new/nic") == 9001


def test_a_former_name_of_two_hosts_is_refused_unless_a_host_has_it_now(tmp_path, caplog):
    for host in "ab":
        write_day(write_day(tmp_path / host, "image", 0, host), host, 1, host)
    with pytest.raises(phcsyncd.Unavailable, match="once named image; give one of a/nic, b/nic"):
        phcsyncd.open_history(tmp_path, "image/nic")
    write_day(tmp_path / "c", "image", 2, "c")
    assert days_of(tmp_path, "image/nic", 3) == [2]
    assert "image was once the name of a, b" in caplog.text


@pytest.mark.parametrize("before", ["", "old"])
def test_an_older_export_joins_the_host_whose_boot_it_is_from(tmp_path, before):
    """The first export shares no boot with the renamed host's, so the second must link them."""
    (folder := tmp_path / "exports").mkdir()
    states = [
        write_day(tmp_path / "0", before, 0, "first"),
        write_day(write_day(tmp_path / "1", before, 1, "first"), before, 2, "second", 2),
        write_day(write_day(tmp_path / "2", before, 3, "second", 2), "new", 4, "second", 2),
        write_day(tmp_path / "other", "other", 0, "its own"),
    ]
    for state in states:
        (folder / f"{state.name}.phch").write_bytes(export_of(state))
    assert list(hosts_in(folder)) == ["new", "other"]
    assert days_of(folder, "new/nic", 5) == [0, 1, 2, 3, 4]


def test_a_hostless_export_joins_the_daemon_of_its_boot_that_shares_its_segments(fleet, tmp_path):
    for name, segments in {
        "b's": seconds(40, FIRST, T0 + 7, tai_offset_s=37),
        "anyone's": seconds(9, FIRST + DAY // 4, T0 + DAY),
    }.items():
        (tmp_path / f"{name}.phch").write_bytes(as_day_file(tmp_path / "x" / name, NIC, segments))
    paths = [*tmp_path.glob("*.phch"), fleet / "exports"]
    late = [FIRST + 35 * S // 4, FIRST + DAY // 4]
    found = {
        h: list(phcsyncd.open_history(paths, f"{h}/nic").convert_many(late).time_ns) for h in "ab"
    }
    assert found == {"a": [phcsyncd.NO_TIME] * 2, "b": [T0 + 35 * S + 7, phcsyncd.NO_TIME]}


def test_another_boots_hostless_export_serves_only_a_bare_name(tmp_path, caplog):
    paths = [write_day(tmp_path / "0", "", 0, "first"), write_day(tmp_path / "1", "a", 1, epoch=2)]
    assert days_of(paths, "a/nic", 2) == [1] and not caplog.text
    assert days_of(paths, "nic", 2) == [0, 1] and "taken for one host's" in caplog.text


@pytest.mark.parametrize(("clock", "boot_id"), [("nic", "boot-a"), ("nic", "b"), ("other", "b")])
def test_two_machines_of_one_name_are_refused_until_they_are_given_their_own(
    tmp_path, clock, boot_id
):
    a, about = write_host(tmp_path / "a", "localhost"), NIC._replace(clock=clock, boot_id=boot_id)
    b = write(tmp_path / "b", about._replace(host="localhost"), seconds(9, FIRST, T0 + 5))
    for name in ("nic", "localhost/nic"):
        with pytest.raises(phcsyncd.Unavailable, match=r"a/history.*b/history.*HOST=PATH"):
            phcsyncd.open_history([a, b], name)
    assert first_ns([a, f"b={b}"], f"b/{clock}") == T0 + 5


def test_a_truncated_export_is_ambiguous_even_beside_another_hosts_whole_export(tmp_path):
    """The epoch that was cut off may have shown any stamp."""
    for host in "ab":
        write_day(write_day(tmp_path / host, host, 0, host), host, 1, host + "2", epoch=2)
    whole, cut = export_of(tmp_path / "a"), export_of(tmp_path / "b")
    (tmp_path / "a.phch").write_bytes(whole)
    (tmp_path / "b.phch").write_bytes(cut[: len(cut) // 2 // 56 * 56])
    paths = list(tmp_path.glob("*.phch"))
    assert first_ns(paths, "a/nic") == T0
    with pytest.raises(phcsyncd.NoTime, match="ambiguous"):
        first_ns(paths, "b/nic")


def test_a_thousand_hosts_open_within_1024_descriptors(tmp_path):
    count = 1000
    for i in range(count):
        for day in (0, 1):
            segments = seconds(2, FIRST + day * DAY // 4, T0 + day * DAY + i)
            write(tmp_path / f"states/{i}", NIC._replace(host=f"n{i}"), segments)
    (tmp_path / "in.csv").write_text(
        "who,stamp\n" + "".join(f"n{i}/nic,{FIRST}\n" for i in range(count))
    )
    flags = (
        "--history",
        tmp_path / "states",
        "--input",
        tmp_path / "in.csv",
        "--clock-column",
        "who",
    )
    done = run("prlimit", "--nofile=1024", *COMMAND, "convert", *flags)
    assert [int(row.split(",")[2]) for row in done.stdout.split()[1:]] == list(
        range(T0, T0 + count)
    )


def test_a_pickled_clock_opens_again_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_host(tmp_path / "state", "a", 7, 10**4)
    pickled = pickle.dumps(phcsyncd.open_history("x=state", "x/nic"))
    program = (
        "import pickle, sys;"
        f"time = pickle.load(sys.stdin.buffer).convert({FIRST}, to='utc');"
        "print(time.time_ns, time.bound_ns)"
    )
    done = run(sys.executable, "-c", program, input=pickled, text=False, cwd=ROOT)
    assert done.stdout.split() == [b"%d" % (T0 + 7), b"%d" % (10**4 + SEGMENT_BOUND_NS)]
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(phcsyncd.Unavailable, match=f"{tmp_path}/state"):
        pickle.loads(pickled)


def test_unpickling_reads_again_only_what_has_changed(tmp_path, caplog):
    """The empty file is reported each time the history is read, so the warnings count the reads."""
    (write_day(tmp_path, "a", 0) / "history/nic/empty.phch").touch()
    pickled = pickle.dumps(phcsyncd.open_history(tmp_path, "nic"))
    caplog.clear()

    def has_time(stamp, **options):
        [time] = pickle.loads(pickled).convert_many([stamp], **options)
        return time.status.has_time

    later = FIRST + DAY // 4
    assert has_time(FIRST) and not has_time(later) and not has_time(FIRST, to="utc")
    assert caplog.text.count("is empty") == 1
    write_day(tmp_path, "a", 1)
    assert has_time(later) and not has_time(FIRST, to="utc")
    record(tmp_path, steady(3, T0 - 10 * S), "a")
    assert has_time(FIRST, to="utc")


def test_three_real_daemons_on_one_machine_keep_separate_histories(new_daemon, tmp_path):
    """The daemons share a boot id, a clock name and an identity. One is renamed while it runs."""
    extras_ns = {"a": 10**9, "b": 2 * 10**9, "c": 3 * 10**9}
    with StandInChronyd() as chronyd:
        configs = {h: SIM + utc_config(chronyd.port, extra_ns=ns) for h, ns in extras_ns.items()}
        daemons = {
            "a": new_daemon('host = "a"\n' + configs["a"], env={"PHCSYNCD_HOST": "overridden"}),
            "b": new_daemon(configs["b"], env={"PHCSYNCD_HOST": "b"}),
            "c": new_daemon(configs["c"]),
        }
        for daemon in daemons.values():
            daemon.start("sim").wait_utc("synchronised")
        states = [daemon.state_dir for daemon in daemons.values()]
        wait_for(lambda: os.uname().nodename in History(states[2], print).hosts, "its hostname")
        daemons["c"].reload('host = "c"\n' + configs["c"])
        truth = simulated()

        def is_recorded(host):
            if host not in History(states, print).clocks_by_host():
                return False
            clock = phcsyncd.open_history(states, f"{host}/sim")
            return clock.convert_many([truth.stamp], to="utc")[0].status.has_time

        for host in daemons:
            wait_for(lambda host=host: is_recorded(host), f"{host}'s history")
        for daemon in daemons.values():
            daemon.stop()
    for paths in (states, [export(tmp_path / "all", *states)]):
        assert hosts_in(*paths) == {key: ["sim"] for key in "abc"}
        for host, extra_ns in extras_ns.items():
            clock = phcsyncd.open_history(paths, f"{host}/sim")
            assert truth.admits(clock.convert(truth.stamp))
            assert extra_ns < clock.convert(truth.stamp, to="utc").bound_ns < extra_ns + S // 2
    assert [history_json("info", state / "utc")["hosts"][0]["host"] for state in states[:2]] == [
        "a",
        "b",
    ]
