"""Which source the daemon reads a NIC's cycle counter from, and what it does when that one fails.

Where the cases are independent, one host has a card for each and one daemon serves them all.
mlx4's lost carry is tested in project/test_example_receivers.py.
"""

import itertools

import pytest

from tests.support.harness import check_answers, clock_config, device_fields, notes, wait_for

ADDRESS = "0000:03:00.0"
REGISTER_FAULTS = ("register_is_stuck", "register_reads_zeros")


def test_ionics_stamps_have_48_bits_whatever_its_firmware_says(host, on_host):
    counter = host.counter(156_250).set(start_cycles=(5 << 48) + 12_345)
    folder = host.device(ADDRESS, "ionic")
    host.function("ionic_0", folder, host.phc(folder, counter), page_bits=64)
    daemon = on_host().start("ionic_0")
    assert daemon.clocks()["ionic_0"]["stamp_bits"] == 48
    check_answers(daemon, {"ionic_0": lambda: counter.truth(48)})


def test_the_register_needs_no_phc_and_gives_all_its_bits(host, on_host):
    counter = host.counter(156_250).set(start_cycles=(5 << 41) - 156_250_000)
    phc = host.phc(None, counter)
    host.function("mlx5_0", host.device(ADDRESS, "mlx5_core"), phc)
    phc.remove()
    daemon = on_host().start()
    check_answers(daemon, {"mlx5_0": counter.truth})
    clock = daemon.clocks()["mlx5_0"]
    assert (clock["source"], clock["khz"], clock["wrap_bits"]) == ("register", 156_250, 63)


def cards_whose_registers_die(host, **fields):
    """Add a card for each register fault, both failing from the start and still working.

    Return each card's NIC and the name of its fault, by the card's name.
    """
    cards = {}
    for number, (fault, is_later) in enumerate(itertools.product(REGISTER_FAULTS, [True, False])):
        name = f"mlx5_{number}"
        nic = host.rdma_nic(name, f"eth{number}", host.new_address(), **fields)
        nic.counter.set(**{fault: not is_later})
        cards[name] = nic, fault
    return cards


def test_a_dead_register_falls_back_to_the_ioctls(host, on_host):
    cards = cards_whose_registers_die(host)
    for nic, _ in cards.values():
        nic.phc.has_cycles = True
    daemon = on_host().start(*cards)
    for nic, fault in cards.values():
        nic.counter.set(**{fault: True})
    wait_for(lambda: {daemon.clocks()[n]["source"] for n in cards} == {"ptp"}, "the next source")
    check_answers(daemon, {name: nic.counter.truth for name, (nic, _) in cards.items()})


def test_a_dead_register_never_falls_back_to_the_clock_page(host, on_host):
    """The clock page does not show real-time mode, so it could give wrong times unnoticed."""
    cards = cards_whose_registers_die(host, page_less_phc_ns=300_000)
    working = [name for name, (nic, fault) in cards.items() if not getattr(nic.counter, fault)]
    daemon = on_host("holdover_seconds = 1").start(*working)
    for nic, fault in cards.values():
        nic.counter.set(**{fault: True})
    for name in cards:
        daemon.wait_reason(name, "counter register")
    tried = [(nic.function, nic.function.contexts_opened) for nic, _ in cards.values()]
    wait_for(
        lambda: all(function.contexts_opened > count + 10 for function, count in tried),
        "every source to be tried",
    )
    assert {daemon.clocks()[name]["state"] for name in cards} == {"lost"}
    for nic, fault in cards.values():
        nic.counter.set(**{fault: False})
    check_answers(daemon, {name: nic.counter.truth for name, (nic, _) in cards.items()})


def test_a_dead_register_that_the_config_names_is_reported(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS)
    daemon = on_host(clock_config("nic", "mlx5_0", source="register")).start("nic")
    nic.counter.register_is_stuck = True
    assert daemon.wait_reason("nic", "stands still")["state"] != "tracking"
    nic.counter.register_is_stuck = False
    check_answers(daemon, {"nic": nic.counter.truth})


@pytest.mark.parametrize("is_announced", [True, False], ids=["seen", "unseen"])
def test_answers_hold_in_real_time_mode_and_doctor_reports_the_pages_offset(
    host, on_host, is_announced
):
    offsets_ns = {"mlx5_0": -37 * 10**9, "mlx5_1": -300_000, "mlx5_2": -3_000, "mlx5_3": 300_000}
    config, truths = "", {}
    for number, (name, apart_ns) in enumerate(offsets_ns.items()):
        fields = {"tells_real_time": is_announced, "page_less_phc_ns": apart_ns}
        nic = host.rdma_nic(name, f"eth{number}", host.new_address(), **fields)
        config += clock_config(f"nic{number}", name)
        config += clock_config(f"paged{number}", name, source="page")
        truths |= dict.fromkeys([f"nic{number}", f"paged{number}"], nic.counter.truth)
        truths[f"nic{number}.phc"] = nic.phc.truth
    daemon = on_host(config).start()
    check_answers(daemon, truths)
    report = daemon.doctor()
    for name, apart_ns in offsets_ns.items():
        if abs(apart_ns) > 100_000:
            measured_ns = device_fields(report, "page_less_phc_ns")[name]
            assert measured_ns == pytest.approx(apart_ns, abs=20_000)
            assert "convert raw cycles" in notes(report, name)


def test_answers_hold_if_the_page_and_the_phc_diverge_later(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS)
    daemon = on_host(clock_config("paged", "mlx5_0", source="page")).start("paged")
    nic.phc.start_ns += 300_000
    check_answers(daemon, {"paged": nic.counter.truth})


def test_real_time_mode_with_no_register_gives_only_phc_time(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS, tells_real_time=True, has_register=False)
    daemon = on_host().start()
    assert daemon.wait_reason("mlx5_0", "real-time mode")["state"] == "lost"
    check_answers(daemon, {"mlx5_0.phc": nic.phc.truth})


def test_mlx5_with_no_register_is_served_by_its_page_only_if_the_config_says_so(host, on_host):
    host.rdma_nic("mlx5_0", "eth0", ADDRESS, has_register=False, page_less_phc_ns=50_000)
    plain = host.rdma_nic("mlx5_1", "eth1", "0000:04:00.0", has_register=False)
    daemon = on_host().start("mlx5_0.phc", "mlx5_1.phc")
    problems = {p["subject"]: p["text"] for p in daemon.doctor(status=1)["problems"]}
    for name in ("mlx5_0", "mlx5_1"):
        clock = daemon.wait_reason(name, "no counter register")
        assert clock["state"] == "lost"
        for words in ("real-time mode", "REAL_TIME_CLOCK_ENABLE is off", 'source = "page"'):
            assert words in clock["reason"] and words in problems[name]
    named = clock_config("nic", "mlx5_1", source="page") + clock_config("auto", "mlx5_0")
    daemon.reload('exclude = ["mlx5_0"]\n' + named)
    check_answers(daemon, {"nic": plain.counter.truth}, count=5)
    assert daemon.wait_reason("auto", "no counter register")["state"] == "lost"
    assert "mlx5_1" not in [problem["subject"] for problem in daemon.doctor(status=1)["problems"]]


@pytest.mark.parametrize("driver", ["ionic", "mlx5_core"])
def test_a_page_that_is_older_than_the_sampler_gives_no_time_until_a_refresh(host, on_host, driver):
    nic = host.rdma_nic("rdma0", "eth0", ADDRESS, driver, has_register=False)
    nic.function.stop_refreshes()
    # The counter restarts where the kernel's product overflows to about the same PHC time.
    nic.counter.start_cycles -= 5 * 10**9
    daemon = on_host(clock_config("nic", "rdma0", source="page")).start("nic.phc")
    assert daemon.wait_reason("nic", "waiting for the driver to refresh")["state"] != "tracking"
    nic.function.publish_page()
    check_answers(daemon, {"nic": nic.counter.truth}, count=5)


def test_ionics_page_needs_a_refresh_after_a_firmware_reset_and_commands_wait_for_one(
    host, on_host
):
    nic = host.rdma_nic("ionic_0", "eth0", ADDRESS, "ionic")
    daemon = on_host().start("ionic_0")
    nic.function.stop_refreshes()
    nic.phc.is_busy = True
    daemon.wait_reason("ionic_0", "is busy")
    nic.counter.start_cycles -= 5 * 10**9
    nic.phc.is_busy = False
    assert daemon.wait_reason("ionic_0", "waiting for the driver to refresh")["state"] != "tracking"
    nic.function.start_refreshes()
    check_answers(daemon, {"ionic_0": nic.counter.truth}, count=5)
    assert all(clock["checked"] for clock in daemon.doctor("--daemon")["clocks"])
    trace = daemon.folder / "trace"
    done = daemon.cli("record", "--clock", "ionic_0", "--seconds", 0.1, "--output", trace)
    assert "recorded 0 " not in done.stderr


def test_a_free_running_timer_has_a_clock_of_its_own(host, on_host):
    cases = {"eth0": ("igc", 10**6), "eth1": ("tsnep", 10**6), "eth2": ("other", 250_000)}
    truths = {}
    for port, (driver, khz) in cases.items():
        fields = {"counter": host.counter(khz), "has_cycles": True, "steered_ppb": 80_000}
        nic = host.nic(port, host.new_address(), driver, **fields)
        truths |= {port: nic.counter.truth, f"{port}.phc": nic.phc.truth}
    daemon = on_host().start()
    check_answers(daemon, truths)
    sources = device_fields(daemon.doctor(), "source")
    for port, (_, khz) in cases.items():
        clock = daemon.clocks()[port]
        assert (clock["source"], sources[port]) == ("cycles", "cycles")
        assert clock["khz"] == pytest.approx(khz, rel=2e-4)


def test_mlx5_cycles_are_read_by_ioctl_where_there_is_no_register(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS, has_register=False, page_less_phc_ns=-300_000)
    nic.phc.has_cycles = True
    daemon = on_host().start()
    check_answers(daemon, {"mlx5_0": nic.counter.truth})
    assert daemon.clocks()["mlx5_0"]["source"] == "ptp"
