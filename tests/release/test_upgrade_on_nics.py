"""The last release and today's code, in turn, on the same made-up devices."""

from tests.support.harness import COMMAND, check_answers, settled, wait_for


def test_every_clock_that_it_served_is_served_under_its_name(release, host, on_host):
    shared = host.shared_card(2)
    ionic = host.rdma_nic("ionic_0", "eth0", "0000:04:00.0", "ionic")
    port = host.nic("eth1", "0000:05:00.0", "ice")
    host.netdev("eth2", host.device("0000:05:00.1", "ice"), port.phc)
    second = host.phc(port.folder)
    kvm = host.phc(None, clock_name="KVM virtual PTP")
    phy = host.phc(host.device("mdio-0:00", "bcm54210e"))
    host.netdev("eth3", host.device("fd580000.ethernet", "bcmgenet"), phy)
    truths = {
        "mlx5_0.phc": shared[0].phc.truth,
        "mlx5_1.phc": shared[0].phc.truth,
        "ionic_0": lambda: ionic.counter.truth(48),
        "ionic_0.phc": ionic.phc.truth,
        "eth1.phc": port.phc.truth,
        **{f"ptp{phc.index}.phc": phc.truth for phc in (second, kvm, phy)},
    }
    daemon = on_host(command=release.command).start()
    check_answers(daemon, truths, count=3)
    then = set(daemon.clocks())
    daemon.stop()
    daemon.command = COMMAND
    check_answers(daemon.start(), truths, count=3)
    assert then <= set(daemon.clocks())


def test_a_reader_of_the_pages_41_bits_carries_on_by_the_register(release, host, on_host):
    counter = host.counter(156_250).set(start_cycles=5 << 41)
    host.rdma_nic("mlx5_0", "eth0", "0000:03:00.0", phc=host.phc(None, counter))
    daemon = on_host(command=release.command).start("mlx5_0")
    assert daemon.clocks()["mlx5_0"]["source"] == "page"
    with daemon.open("mlx5_0") as clock:
        before = counter.truth()
        first = settled(clock, before)
        daemon.stop()
        daemon.command = COMMAND
        daemon.start("mlx5_0")
        wait_for(lambda: daemon.clocks()["mlx5_0"]["source"] == "register")
        after = counter.truth()
        last = settled(clock, after)
        assert before.admits(first) and after.admits(last)
        assert (clock.convert(before.stamp), last.epoch) == (first, first.epoch)
