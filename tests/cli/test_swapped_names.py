"""A stamp from a time when its clock's name was another device's is refused."""

import json
import pickle

import pytest

import phcsyncd
from tests.support.harness import cli, settled, wait_for
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, write
from tests.support.renames import rename_netdev

A, B = "0000:03:00.0", "0000:04:00.0"
#: How far each device's counters are ahead of A's.
AHEAD_NS = {A: 0, B: 3 * 10**6}
MOVED = f"passed from {A}/phc to {B}/phc at about 2023-11-14T22:13:30.123Z"


def record(folder, address, name, start_s):
    """Write 10 s of a device's counter and PHC, which began under the name `ethA` or `ethB`."""
    time_ns, ahead_ns = T0 + start_s * S, AHEAD_NS[address]
    first = "ethA" if address == A else "ethB"
    for about, suffix, kind, segments in (
        (NIC, "", "cycles", seconds(10, FIRST + (start_s * S + ahead_ns) // 4, time_ns)),
        (PHC, ".phc", "phc", seconds(10, time_ns + ahead_ns, time_ns, count_ns=1)),
    ):
        names = {"clock": name + suffix, "first_clock": (first + suffix) * (name != first)}
        write(folder, about._replace(identity=f"{address}/{kind}", **names), segments)


@pytest.fixture
def swapped(tmp_path):
    """Return a history in which A and B swap names at T0 + 10 s."""
    for each in ((A, "ethA", 0), (B, "ethB", 0), (A, "ethB", 10), (B, "ethA", 10)):
        record(tmp_path / "state", *each)
    return tmp_path / "state"


def test_a_name_gives_only_the_times_since_it_moved(swapped):
    opened = phcsyncd.open_history(swapped, "ethA.phc")
    old, new = T0 + 5 * S, T0 + 15 * S
    for clock in (opened, pickle.loads(pickle.dumps(opened))):
        assert clock.convert(new).time_ns == new - AHEAD_NS[B]
        for call, argument in (
            (clock.convert, old),
            (clock.convert_many, [new, old]),
            (clock.to_stamp, old),
        ):
            with pytest.raises(phcsyncd.Unavailable, match=MOVED):
                call(argument)
    with pytest.raises(phcsyncd.Unavailable, match=f"{A}/cycles"):
        phcsyncd.open_history(swapped, "ethA").convert(FIRST + S, to="phc")


@pytest.mark.parametrize("address", [A, B])
@pytest.mark.parametrize("host", ["", "node/"])
def test_an_identity_gives_all_of_its_times(swapped, caplog, address, host):
    path = f"node={swapped}" if host else swapped
    clock = pickle.loads(pickle.dumps(phcsyncd.open_history(path, f"{host}{address}/phc")))
    for stamp in (T0 + 5 * S, T0 + 15 * S):
        assert clock.convert(stamp).time_ns == stamp - AHEAD_NS[address]
    counter = phcsyncd.open_history(path, f"{host}{address}/cycles")
    assert abs(counter.convert(FIRST + S, to="phc").time_ns - (T0 + 4 * S)) <= 1
    assert not caplog.text


def test_a_plain_rename_and_a_replacement_leave_no_doubt(tmp_path):
    record(tmp_path, A, "ethA", 0)
    record(tmp_path, A, "lan", 10)
    for name in ("ethA.phc", "lan.phc"):
        assert phcsyncd.open_history(tmp_path, name).convert(T0 + S).time_ns == T0 + S
    record(tmp_path, B, "ethB", 30)
    record(tmp_path, B, "lan", 40)
    stamp = T0 + 35 * S
    assert phcsyncd.open_history(tmp_path, "lan.phc").convert(stamp).time_ns == stamp - AHEAD_NS[B]


def test_the_commands_refuse_the_name_and_take_the_identity(swapped, tmp_path):
    stamps = [T0 + 5 * S + i * 1_000_003 for i in range(9)]
    (log := tmp_path / "log.csv").write_text("a,b\n" + "".join(f"{s},{s + 77}\n" for s in stamps))
    for command in (
        ["convert", stamps[0]],
        ["convert", "--input", log, "--column", "a"],
        ["latency", log, "--start", "a", "--end", "b"],
    ):
        args = [*command, "--history", swapped, "--near", "2023-11-14T22:13:25Z", "--clock"]
        assert MOVED in cli(*args, "ethA.phc", status=1).stderr
        cli(*args, f"{A}/phc")


def test_packed_stamps_find_the_phc_beside_an_identity(swapped):
    whole_s, ns = divmod(T0 + 5 * S, S)
    options = "--history", swapped, "--clock", f"{A}/cycles", "--packed", "--json"
    [time] = json.loads(cli("convert", *options, whole_s << 32 | ns).stdout)["times"]
    assert time["time_ns"] == str(T0 + 5 * S)


def test_align_refuses_the_name_and_takes_the_identity(swapped, tmp_path):
    write(tmp_path / "peer", PHC, seconds(20, T0, count_ns=1))

    def align(label, status):
        ends = [f"{label},peer/nic.phc", f"peer/nic.phc,{label}"]
        sent = [T0 + S + i * 10_000_019 for i in range(200)]
        rows = [f"{ends[i % 2]},{ns},{ns + 5000}\n" for i, ns in enumerate(sent)]
        (table := tmp_path / "messages.csv").write_text("from,to,sent,received\n" + "".join(rows))
        where = ["--history", f"node={swapped}", "--history", f"peer={tmp_path / 'peer'}"]
        return cli("align", table, *where, "--sent", "wire", "--stamps", "ticks", status=status)

    assert f"passed from node/{A}/phc" in align("node/ethA.phc", 1).stderr
    assert "node/ethB" in align(f"node/{A}/phc", 0).stdout


def test_info_lists_former_names_and_takes_an_identity(swapped):
    assert (
        "ethB.phc was once named ethA.phc." in cli("history", "info", "--history", swapped).stdout
    )
    shown = cli("history", "info", "--json", "--history", swapped, "--clock", f"{A}/phc").stdout
    [clock] = json.loads(shown)["clocks"]
    assert (clock["segments"], clock["former_names"]) == (20, ["ethA.phc"])


def test_a_live_clock_refuses_a_stamp_from_before_a_swap(host, on_host, tmp_path):
    a, b = host.nic("eth0", A, "igb"), host.nic("eth1", B, "igb")
    b.phc.start_ns -= 99 * S - AHEAD_NS[B]
    daemon = on_host().start("eth0.phc", "eth1.phc")
    wait_for(lambda: len(list(daemon.state_dir.glob("history/eth?.phc/*"))) == 2)
    answer = settled(daemon.open("eth0.phc"), old := a.phc.truth())
    for names in (("eth0", "spare"), ("eth1", "eth0"), ("spare", "eth1")):
        rename_netdev(host, *names)

    def has_swapped():
        clocks = daemon.clocks()
        found = [clocks.get(f"eth{i}.phc", {}) for i in (1, 0)]
        wanted = [(f"{address}/phc", "tracking") for address in (A, B)]
        return [(each.get("identity"), each.get("state")) for each in found] == wanted

    wait_for(has_swapped)
    new = b.phc.truth()
    (log := tmp_path / "a.csv").write_text(f"stamp\n{old.stamp}\n")
    for what in (["--input", log], [old.stamp]):
        refused = daemon.cli("convert", "--clock", "eth0.phc", *what, status=1)
        assert f"passed from {A}/phc to {B}/phc" in refused.stderr
        unreadable = {"PHCSYNCD_STATE_DIR": str(tmp_path / "missing")}
        blind = daemon.cli("convert", "--clock", "eth0.phc", *what, status=1, more_env=unreadable)
        assert "no readable history says when" in blind.stderr
    assert (
        str(answer.time_ns) in daemon.cli("convert", "--clock", f"{A}/phc", "--input", log).stdout
    )
    typed = daemon.cli("convert", "--clock", f"{A}/phc", "--json", old.stamp)
    assert str(answer.time_ns) in typed.stdout
    daemon.cli("convert", "--clock", "eth0.phc", new.stamp)
