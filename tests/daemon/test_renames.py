"""A clock stays with its device, in shared memory and in the history, while names change."""

import concurrent.futures
import contextlib
import errno
import json
import pickle
import shutil
import signal
import subprocess

import pytest

import phcsyncd
from phcsyncd import Status, native
from phcsyncd.history import records
from phcsyncd.shm.layout import take_snapshot
from tests.support.harness import ROOT, clock_config, compile_c, settled, wait_for
from tests.support.renames import rebind, rename_function, rename_netdev, unbind

A, B = "0000:03:00.0", "0000:04:00.0"


def two_nics(host):
    """Add eth0 and eth1. Their PHCs are 3 ms apart, so each has a time for the other's stamps."""
    a, b = host.nic("eth0", A, "igb"), host.nic("eth1", B, "igb")
    b.phc.start_ns -= 99 * 10**9 - 3 * 10**6
    return a, b


@contextlib.contextmanager
def suspended(daemon):
    """Make the daemon find all of the block's changes at once."""
    daemon.process.send_signal(signal.SIGSTOP)
    yield
    daemon.process.send_signal(signal.SIGCONT)


def wait_names(daemon, **addresses):
    """Wait until the PHC of each of these interfaces is tracking, at the given address."""

    def are_served():
        clocks = daemon.clocks()
        found = [clocks.get(f"{name}.phc", {}) for name in addresses]
        wanted = [(f"{address}/phc", "tracking") for address in addresses.values()]
        return [(each.get("identity"), each.get("state")) for each in found] == wanted

    wait_for(are_served, f"the names {addresses}")


def check_now(clock, counter):
    """Assert that a clock converts a new stamp of this counter rightly, and return its truth."""
    truth = counter.truth()
    assert truth.admits(settled(clock, truth))
    return truth


def check_history(daemon, names):
    """Assert that no segment is stored twice, and that the reports show just these devices."""
    files = [path.read_bytes() for path in daemon.state_dir.glob("history/*.phc/*.phch")]
    found = [data[at : at + 56] for data in files for at in range(0, len(data), 56)]
    segments = [record[:48] for record in found if records.is_segment(record)]
    assert len(segments) == len(set(segments))
    clocks = json.loads(daemon.cli("history", "info", "--json").stdout)["clocks"]
    phcs = [clock for clock in clocks if clock["clock"].endswith(".phc")]
    assert {clock["clock"]: clock["identity"] for clock in phcs} == {
        f"{name}.phc": f"{address}/phc" for name, address in names.items()
    }
    assert sum(clock["segments"] for clock in phcs) == len(segments)


def clock_events(daemon):
    """Return the kind and the clock of each event that is not the whole host's."""
    events = json.loads(daemon.cli("history", "events", "--json").stdout)["events"]
    return [(each["kind"], each["clock"]) for each in events if each["clock"] not in (None, "cpu")]


CHANGES = {
    "chain": ([("eth0", "lan0"), ("eth1", "eth0")], "lan0"),
    "swap": ([("eth0", "spare"), ("eth1", "eth0"), ("spare", "eth1")], "eth1"),
}


@pytest.mark.parametrize(
    ("change", "is_stopped"),
    [
        ("chain", False),
        ("swap", True),
        pytest.param("chain", True, marks=pytest.mark.slow),
        pytest.param("swap", False, marks=pytest.mark.slow),
    ],
)
def test_open_clocks_stay_with_their_devices(host, on_host, change, is_stopped):
    (a, b), (renames, name_of_a) = two_nics(host), CHANGES[change]
    daemon = on_host().start("eth0.phc", "eth1.phc")
    clocks = {a.phc.slot: daemon.open("eth0.phc"), b.phc.slot: daemon.open("eth1.phc")}
    # This is a bare phcsync_clock, which never opens its name again.
    in_c = native.Timeline(bytes(daemon.runtime_dir), "eth0.phc")
    old = {slot: check_now(clocks[slot], nic.phc) for slot, nic in enumerate((a, b))}
    answers = {slot: settled(clocks[slot], old[slot]) for slot in old}
    wait_for(lambda: list(daemon.state_dir.glob("history/eth0.phc/*")))
    pickled = pickle.dumps(phcsyncd.open_history(daemon.state_dir, "eth0.phc"))
    if is_stopped:
        daemon.stop()
    with contextlib.nullcontext() if is_stopped else suspended(daemon):
        for names in renames:
            rename_netdev(host, *names)
    if is_stopped:
        daemon.start()
    wait_names(daemon, **{name_of_a: A, "eth0": B})

    new = {}
    for slot, (nic, name) in enumerate([(a, name_of_a), (b, "eth0")]):
        for clock in (clocks[slot], daemon.open(f"{name}.phc")):
            new[slot] = check_now(clock, nic.phc)
            assert clock.convert(old[slot].stamp) == answers[slot]
            assert clock.convert(new[slot].stamp).epoch == answers[slot].epoch
    assert new[0].admits(in_c.convert_at(new[0].stamp, take_snapshot(in_c).state.newest_ns))
    with daemon.connect() as client:
        assert client.convert(f"{A}/phc", [old[0].stamp])[0] == answers[0]
        assert client.convert("eth0.phc", [old[1].stamp])[0] == answers[1]
    assert daemon.metrics()["clock_info", "eth0.phc", f"{B}/phc"] == 1

    # A reader that must open its file again still finds its own device.
    shutil.rmtree(daemon.runtime_dir / "clocks")
    wait_for(lambda: daemon.log.count("has been put back") == 3)
    check_now(clocks[0], a.phc)

    daemon.stop()
    for slot, (name, address) in enumerate([(name_of_a, A), ("eth0", B)]):
        by_identity = phcsyncd.open_history(daemon.state_dir, f"{address}/phc")
        assert by_identity.convert(old[slot].stamp) == answers[slot]
        history = phcsyncd.open_history(daemon.state_dir, f"{name}.phc")
        assert new[slot].admits(history.convert(new[slot].stamp))
        if name in ("eth0", "eth1"):
            # The name was the other NIC's when the old stamp was taken.
            with pytest.raises(phcsyncd.Unavailable, match="may mean either device"):
                history.convert(old[slot].stamp)
        else:
            assert history.convert(old[slot].stamp) == answers[slot]
    assert pickle.loads(pickled).convert(old[0].stamp) == answers[0]
    check_history(daemon, {name_of_a: A, "eth0": B})
    assert {kind for kind, _ in clock_events(daemon)} <= {"gap"}


def test_a_removed_device_keeps_its_readers_when_another_takes_its_name(host, on_host):
    a = host.nic("eth0", A, "igb")
    daemon = on_host("holdover_seconds = 1\n").start("eth0.phc")
    clock = daemon.open("eth0.phc")
    answer = settled(clock, old := a.phc.truth())
    with suspended(daemon):
        unbind(host, a, "eth0")
        b = host.nic("eth0", B, "igb")
    wait_names(daemon, eth0=B)
    theirs = check_now(daemon.open("eth0.phc"), b.phc)
    wait_for(lambda: clock.convert_many([theirs.stamp])[0].status == Status.STALE)
    with pytest.raises(phcsyncd.NoTime, match=f"this clock is {A}/phc.*passed to {B}/phc"):
        clock.convert(theirs.stamp)

    a = rebind(host, a, "eth1")
    wait_names(daemon, eth1=A)
    assert settled(clock, check_now(clock, a.phc)).epoch == answer.epoch + 1
    assert daemon.open("eth1.phc").convert(old.stamp, near_ns=old.earliest_ns) == answer
    daemon.stop()
    assert phcsyncd.open_history(daemon.state_dir, "eth0.phc").convert(theirs.stamp).epoch == 1
    check_history(daemon, {"eth0": B, "eth1": A})


def test_a_name_that_is_held_during_a_rebind_leaves_no_copies_and_no_events(host, on_host):
    nic = host.nic("enp3s0", A, "igb")
    daemon = on_host().start("enp3s0.phc")
    clock = daemon.open("enp3s0.phc")
    truths = [check_now(clock, nic.phc)]
    unbind(host, nic, "enp3s0")
    nic = rebind(host, nic, "eth0")
    wait_names(daemon, eth0=A)
    truths.append(check_now(clock, nic.phc))
    rename_netdev(host, "eth0", "enp3s0")
    wait_names(daemon, enp3s0=A)
    truths.append(check_now(daemon.open("eth0.phc"), nic.phc))

    # The old name stops leading to this clock once any other device has it.
    host.netdev("eth0", host.device(B, "virtio-pci"), None)
    wait_for(lambda: not (daemon.runtime_dir / "clocks/v1/eth0.phc").is_symlink())
    daemon.stop()
    history = phcsyncd.open_history(daemon.state_dir, "enp3s0.phc")
    assert all(t.admits(history.convert(t.stamp, near_ns=t.earliest_ns)) for t in truths)
    check_history(daemon, {"enp3s0": A})
    events = [event for event in clock_events(daemon) if event != ("gap", "enp3s0.phc")]
    assert events == [("phc_step", "enp3s0.phc")]


def test_rdma_devices_keep_their_counters_and_their_phcs(host, on_host):
    a, b = host.rdma_nic("mlx5_0", "eth0", A), host.rdma_nic("mlx5_1", "eth1", B)
    daemon = on_host().start("mlx5_0", "mlx5_1", "mlx5_0.phc")
    clock = daemon.open("mlx5_0")
    rename_function(host, a.function, "first")
    wait_names(daemon, first=A)
    with suspended(daemon):
        rename_function(host, a.function, "second")
        rename_function(host, b.function, "first")
    wait_names(daemon, second=A, first=B)
    before = a.phc.truth()
    truth, after = a.counter.truth(), a.phc.truth()
    settled(daemon.open("second.phc"), after)
    for reader in (clock, daemon.open("mlx5_0"), daemon.open("second")):
        assert truth.admits(settled(reader, truth))
        time = reader.convert(truth.stamp, to="phc")
        assert before.stamp - time.bound_ns <= time.time_ns <= after.stamp + time.bound_ns
    daemon.stop()
    assert phcsyncd.open_history(daemon.state_dir, "second").convert(truth.stamp, to="phc") == time


@pytest.mark.slow
def test_a_configured_clock_does_not_take_its_readers_to_another_device(host, on_host):
    a, b = two_nics(host)
    daemon = on_host("holdover_seconds = 1\n" + clock_config("nic", "eth0")).start("nic")
    clock = daemon.open("nic")
    daemon.stop()
    for names in CHANGES["swap"][0]:
        rename_netdev(host, *names)
    daemon.start("nic")
    theirs = check_now(daemon.open("nic"), b.phc)
    wait_for(lambda: clock.convert_many([theirs.stamp])[0].status == Status.STALE)
    daemon.reload(clock_config("nic", "eth0") + clock_config("other", "eth1"))
    daemon.wait_state("other", "tracking")
    check_now(clock, a.phc)


@pytest.mark.slow
def test_epoch_numbers_follow_a_device_that_has_another_name_after_a_reboot(host, on_host):
    a, b = two_nics(host)
    daemon = on_host("holdover_seconds = 1\n").start("eth0.phc", "eth1.phc")
    clock = daemon.open("eth0.phc")
    check_now(clock, a.phc)
    a.phc.start_ns += 10**12
    wait_for(lambda: daemon.clocks()["eth0.phc"]["epoch"] == 2)
    check_now(clock, a.phc)
    daemon.stop()
    shutil.rmtree(daemon.runtime_dir)
    for names in CHANGES["swap"][0]:
        rename_netdev(host, *names)
    clocks = daemon.start("eth0.phc", "eth1.phc").clocks()
    assert (clocks["eth1.phc"]["epoch"], clocks["eth0.phc"]["epoch"]) == (3, 2)
    wait_for(lambda: clock.convert_many([a.phc.truth().stamp])[0].status.has_time)
    check_now(daemon.open("eth0.phc"), b.phc)
    check_now(clock, a.phc)


@pytest.mark.slow
def test_a_functions_clock_stays_with_its_port_when_two_ports_swap_names(host, on_host):
    folder = host.device(A, "cpsw")
    first, second = host.phc(folder), host.phc(folder)
    host.netdev("eth0", folder, first, ifindex=2)
    host.netdev("eth1", folder, second, ifindex=3)
    daemon = on_host().start("eth0.phc", "eth1.phc")
    clock = daemon.open("eth0.phc")
    with suspended(daemon):
        for names in CHANGES["swap"][0]:
            rename_netdev(host, *names)
    wait_names(daemon, eth1=A)
    daemon.wait_state("eth0.phc", "tracking")
    assert settled(clock, check_now(clock, first)).epoch == 1
    check_now(daemon.open("eth0.phc"), second)


@pytest.mark.parametrize("attribute", ["dev_port", "ifindex"])
def test_a_functions_further_ports_keep_their_clocks_when_they_swap_names(host, on_host, attribute):
    folder = host.device(A, "cpsw")
    phcs = {name: host.phc(folder) for name in ("eth", "eth0", "eth1")}
    for number, (name, phc) in enumerate(phcs.items()):
        host.netdev(name, folder, phc, **{"dev_port": 0} | {attribute: number})
    daemon = on_host().start("eth0.phc", "eth1.phc")
    clock, identity = daemon.open("eth0.phc"), daemon.clocks()["eth0.phc"]["identity"]
    with suspended(daemon):
        for names in CHANGES["swap"][0]:
            rename_netdev(host, *names)
    wait_names(daemon, eth1=identity.removesuffix("/phc"))
    assert settled(clock, check_now(clock, phcs["eth0"])).epoch == 1


def test_a_vlan_that_moves_to_another_nic_does_not_take_its_readers_along(host, on_host):
    a, b = two_nics(host)
    host.netdev("market", None, a.phc)
    daemon = on_host(clock_config("feed.phc", "market")).start("feed.phc")
    clock = daemon.open("feed.phc")
    check_now(clock, a.phc)
    with suspended(daemon):
        host.unlist("net", "market")
        host.netdev("market", None, b.phc)
    wait_names(daemon, feed=B)
    truth = check_now(daemon.open("feed.phc"), b.phc)
    assert not truth.admits(clock.convert_many([truth.stamp])[0])


@pytest.mark.slow
def test_a_c_reader_reopens_its_own_device_or_none(host, on_host, tmp_path):
    a, _ = two_nics(host)
    daemon = on_host().start("eth0.phc", "eth1.phc")
    command = [compile_c(tmp_path / "reopen", ROOT / "tests/c/reopen.c"), daemon.runtime_dir]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "eth0.phc"], **pipes) as reader:

        def convert(truth):
            print(truth.stamp, file=reader.stdin, flush=True)
            error, *answer = map(int, reader.stdout.readline().split())
            return error, phcsyncd.Time(*answer)

        assert reader.stdout.readline() == "open\n"
        with suspended(daemon):
            for names in CHANGES["swap"][0]:
                rename_netdev(host, *names)
        wait_names(daemon, eth0=B, eth1=A)
        daemon.reload(f'exclude = ["{A}"]')
        error, answer = convert(a.phc.truth())
        assert (error, answer.status) == (-errno.ENODEV, Status.RETIRED)
        daemon.reload("")
        wait_names(daemon, eth1=A)
        error, answer = convert(truth := check_now(daemon.open("eth1.phc"), a.phc))
        assert error == 0 and truth.admits(answer)


@pytest.fixture
def open_both(host, tmp_path, monkeypatch):
    """A function that opens a name in Python and in C at once, both seeing the host's sysfs.

    It returns futures of the Clock, and of C's answer for a stamp, which is None if C can't open.
    """
    monkeypatch.setenv("SYSFS_PATH", str(host.sys))
    program = compile_c(tmp_path / "reopen", ROOT / "tests/c/reopen.c")

    def in_c(daemon, name, stamp):
        command = [program, daemon.runtime_dir, name]
        done = subprocess.run(command, input=str(stamp), capture_output=True, text=True, timeout=60)
        if done.returncode:
            assert done.returncode == errno.EAGAIN
            return None
        return phcsyncd.Time(*map(int, done.stdout.split()[2:]))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield lambda daemon, name, truth: (
            pool.submit(daemon.open, name),
            pool.submit(in_c, daemon, name, truth.stamp),
        )


def swap(host):
    for names in CHANGES["swap"][0]:
        rename_netdev(host, *names)


def test_a_name_that_is_opened_before_the_daemon_follows_gives_its_new_device(
    host, on_host, open_both
):
    _, b = two_nics(host)
    daemon = on_host().start("eth0.phc", "eth1.phc")
    truth = check_now(daemon.open("eth1.phc"), b.phc)
    with daemon.connect() as client:
        with suspended(daemon):
            swap(host)
            in_python, in_c = open_both(daemon, "eth0.phc", truth)
            assert not concurrent.futures.wait([in_python, in_c], timeout=0.3).done
        [answer] = client.convert("eth0.phc", [truth.stamp])
        assert answer.status == Status.NOT_READY or truth.admits(answer)
    check_now(in_python.result(), b.phc)
    assert truth.admits(in_c.result())
    wait_for(lambda: f"eth1.phc ({B}/phc) is renamed to eth0.phc" in daemon.log)
    daemon.reload(f'exclude = ["{B}"]')
    wait_for(lambda: f"eth0.phc ({B}/phc) is removed" in daemon.log)
    with pytest.raises(phcsyncd.NoSuchClock, match=r"doctor.*exclude"):
        daemon.open("eth0.phc")


def test_a_name_is_refused_if_the_daemon_does_not_follow(host, on_host, open_both):
    a, b = host.rdma_nic("mlx5_0", "lan0", A), host.rdma_nic("mlx5_1", "lan1", B)
    folder = host.device("0000:05:00.0", "cpsw")
    for number, name in enumerate(("eth", "eth0", "eth1")):
        host.netdev(name, folder, host.phc(folder), dev_port=number)
    daemon = on_host().start("mlx5_0", "eth0.phc", "eth1.phc")
    daemon.open("eth0.phc").close()
    daemon.stop()
    rename_function(host, a.function, "spare")
    rename_function(host, b.function, "mlx5_0")
    swap(host)
    attempts = [open_both(daemon, name, b.counter.truth()) for name in ("mlx5_0", "eth0.phc")]
    for attempt in attempts:
        check_refused(*attempt)


def test_the_socket_gives_no_time_for_a_name_that_has_passed(host, on_host):
    a = host.nic("eth0", A, "igb")
    daemon = on_host().start("eth0.phc")
    answer = settled(daemon.open("eth0.phc"), truth := a.phc.truth())
    # This device has no clock, so the daemon never moves the file.
    unbind(host, a, "eth0")
    host.netdev("eth0", host.device(B, "virtio-pci"), None)
    with daemon.connect() as client:
        assert client.convert("eth0.phc", [truth.stamp])[0].status == Status.NOT_READY
        assert client.convert(f"{A}/phc", [truth.stamp], near_ns=answer.time_ns)[0] == answer
    for method, more in [("Now", {}), ("ToStamp", {"times_ns": [str(answer.time_ns)]})]:
        assert "not_ready" in json.dumps(daemon.call(method, clock="eth0.phc", **more))


def test_a_name_that_the_config_chose_is_accepted(host, on_host, open_both):
    _, b = two_nics(host)
    daemon = on_host(clock_config("eth0.phc", "eth1")).start("eth0.phc")
    in_python, in_c = open_both(daemon, "eth0.phc", truth := b.phc.truth())
    check_now(in_python.result(), b.phc)
    assert truth.admits(in_c.result())
    with daemon.connect() as client:
        assert truth.admits(client.convert("eth0.phc", [truth.stamp])[0])


def check_refused(in_python, in_c):
    with pytest.raises(phcsyncd.Unavailable, match="has passed from"):
        in_python.result()
    assert in_c.result() is None


@pytest.mark.parametrize("config", ["", clock_config("eth1.phc", "eth1")], ids=["found", "listed"])
def test_a_name_that_is_another_nics_in_the_readers_namespace_is_refused(
    host, on_host, open_both, tmp_path, monkeypatch, config
):
    _, b = two_nics(host)
    daemon = on_host(config).start("eth1.phc")
    (entry := tmp_path / "other/class/net/eth1").mkdir(parents=True)
    (entry / "device").symlink_to("../../../0000:09:00.2")
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "other"))
    check_refused(*open_both(daemon, "eth1.phc", truth := b.phc.truth()))
    with daemon.connect() as client:
        assert truth.admits(client.convert("eth1.phc", [truth.stamp])[0])


def test_a_first_ports_name_is_refused_when_another_port_has_it(host, on_host, open_both):
    folder = host.device("0000:05:00.0", "cpsw")
    phcs = [host.phc(folder) for _ in range(2)]
    for number, phc in enumerate(phcs):
        host.netdev(f"eth{number}", folder, phc, dev_port=number)
    daemon = on_host().start("eth0.phc", "eth1.phc")
    assert daemon.clocks()["eth0.phc"]["identity"] == "0000:05:00.0/phc"
    check_now(daemon.open("eth0.phc"), phcs[0])
    daemon.stop()
    swap(host)
    check_refused(*open_both(daemon, "eth0.phc", phcs[1].truth()))
