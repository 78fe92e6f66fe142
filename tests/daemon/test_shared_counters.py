"""Functions of one card that share a counter, and so a model, on emulated devices."""

import os
import shutil
import signal

import phcsyncd
from phcsyncd import Status
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.layout import take_snapshot
from tests.support.harness import check_answers, settled, wait_for


def segments(daemon, name):
    """Return the settled segments in a clock's timeline."""
    store = SharedStore(name, str(daemon.runtime_dir))
    return take_snapshot(store.finder, 0, 2**12).segments


def wait_until_alike(daemon, names):
    """Wait until the timelines hold the same segments, among them some new ones."""
    count = len(segments(daemon, names[0]))

    def are_alike():
        first, *others = (segments(daemon, name) for name in names)
        return len(first) > count + 1 and all(other == first for other in others)

    wait_for(are_alike, "timelines with the same segments")


def card_with_a_counter_each(host, count):
    """Return mlx5 functions with a PHC each, whose counters agree until a test changes one."""
    nics = [host.rdma_nic(f"mlx5_{i}", f"eth{i}", f"0000:03:00.{i}") for i in range(count)]
    first = nics[0].counter
    for nic in nics[1:]:
        nic.counter.set(start_raw_ns=first.start_raw_ns, start_cycles=first.start_cycles)
    return nics


def test_a_cards_functions_get_the_same_segments_across_a_crash_and_a_reset(host, on_host):
    first, *_ = host.shared_card(12)
    cycles, phcs = ([f"mlx5_{i}{suffix}" for i in range(12)] for suffix in ("", ".phc"))
    truths = dict.fromkeys(cycles, first.counter.truth) | dict.fromkeys(phcs, first.phc.truth)
    daemon = on_host().start(*truths)
    for names in (cycles, phcs):
        wait_until_alike(daemon, names)
    for pid in daemon.samplers():
        os.kill(pid, signal.SIGKILL)
    wait_until_alike(daemon, cycles)
    assert {segment.epoch for segment in segments(daemon, "mlx5_11")} == {1}
    first.counter.start_cycles += 10**12
    wait_for(lambda: segments(daemon, "mlx5_11")[-1].epoch > 1, "a new epoch")
    wait_until_alike(daemon, cycles)
    check_answers(daemon, dict.fromkeys(cycles, first.counter.truth), count=3)


def test_a_function_whose_counter_jumps_alone_gets_its_own_model(host, on_host):
    nics = card_with_a_counter_each(host, 7)
    truths = {f"mlx5_{i}": nic.counter.truth for i, nic in enumerate(nics)}
    daemon = on_host().start(*truths)
    wait_until_alike(daemon, list(truths))
    for i in (6, 0):
        nics[i].counter.start_cycles += nics[i].counter.khz // 10 * (i + 1)
        after = nics[i].counter.truth()
        name = f"mlx5_{i}"
        wait_for(lambda name=name: segments(daemon, name)[-1].epoch > 1, "a new epoch")
        answer = daemon.open(name).convert_many([after.stamp])[0]
        assert after.admits(answer) or answer.status == Status.AMBIGUOUS
        check_answers(daemon, truths, count=3)
    wait_until_alike(daemon, [f"mlx5_{i}" for i in range(1, 6)])
    assert {segment.epoch for segment in segments(daemon, "mlx5_3")} == {1}


def test_a_function_that_fails_for_a_while_joins_again_and_loses_nothing(host, on_host):
    nics = card_with_a_counter_each(host, 3)
    names = [f"mlx5_{i}" for i in range(3)]
    daemon = on_host().start(*names)
    for name, nic in zip(names[:2], nics, strict=False):
        wait_until_alike(daemon, names)
        nic.counter.register_reads_zeros = True
        wait_for(lambda name=name: daemon.clocks()[name]["reason"], "a reason")
        wait_until_alike(daemon, [other for other in names if other != name])
        assert daemon.clocks()["mlx5_2"]["state"] == "tracking"
        nic.counter.register_reads_zeros = False
    wait_until_alike(daemon, names)
    check_answers(daemon, dict.fromkeys(names, nics[0].counter.truth), count=3)


def test_a_function_that_is_added_later_shares_the_model(host, on_host):
    [first] = host.shared_card(1)
    daemon = on_host().start("mlx5_0")
    wait_until_alike(daemon, ["mlx5_0"])
    host.rdma_nic(
        "mlx5_1", "eth1", "0000:03:00.1", phc=first.phc, physfn=first.folder, tells_real_time=True
    )
    daemon.wait_state("mlx5_1", "tracking")
    wait_until_alike(daemon, ["mlx5_0", "mlx5_1"])


def test_each_function_numbers_the_shared_epochs_from_its_own_first(host, on_host):
    [first] = host.shared_card(1)
    daemon = on_host().start("mlx5_0")
    wait_until_alike(daemon, ["mlx5_0"])
    daemon.stop()
    # As after a reboot, only the history is left of the first epoch.
    shutil.rmtree(daemon.runtime_dir)
    host.rdma_nic(
        "mlx5_1", "eth1", "0000:03:00.1", phc=first.phc, physfn=first.folder, tells_real_time=True
    )
    for _ in range(2):
        daemon.start("mlx5_0", "mlx5_1")
        truth = first.counter.truth()
        old, new = (settled(daemon.open(name), truth) for name in ("mlx5_0", "mlx5_1"))
        daemon.stop()
        assert (old.epoch, new.epoch) == (2, 1)
        assert (old.time_ns, old.bound_ns) == (new.time_ns, new.bound_ns)
    assert phcsyncd.open_history(daemon.state_dir, "mlx5_1").convert(truth.stamp) == new
