"""The load that the daemon puts on a device, as counted by the emulated device itself."""

import itertools
import json

import pytest

from tests.support.harness import check_answers, clock_config, device_fields, raw_ns, wait_for
from tests.support.nics import READS, Request, S, busiest_second

ADDRESS = "0000:03:00.0"


def test_no_second_exceeds_a_drivers_budget(host, on_host):
    # For each driver: its budget of reads a second, and the most reads in one call.
    cases = {"ena": (20, 1), "iavf": (8, 1), "sfc": (20, 4), "unheard_of": (20, 4), "ice": (300, 8)}
    phcs = {d: host.nic(d, host.new_address(), d, ration=125 * (d == "ena")).phc for d in cases}
    daemon = on_host().start()
    check_answers(daemon, {f"{driver}.phc": phc.truth for driver, phc in phcs.items()})
    later_ns = raw_ns() + 2 * S
    wait_for(lambda: all(phc.calls(*READS, since_ns=later_ns) for phc in phcs.values()), "reads")
    daemon.stop()
    for driver, (budget, most_a_call) in cases.items():
        phc = phcs[driver]
        assert 0 < busiest_second(phc.calls()) <= budget, driver
        assert max(call.reads for call in phc.calls()) == most_a_call, driver
        assert [call for call in phc.calls(*READS) if call.reads and call.error] == [], driver


def test_the_strictest_budget_among_a_phcs_names_holds_for_all(host, on_host):
    config, truths, phcs = "", {}, {}
    for budget in (2, 5, 50):
        port, address = f"eth{budget}", host.new_address()
        phcs[budget] = phc = host.nic(port, address, "ice").phc
        config += clock_config(f"a{budget}.phc", port)
        config += clock_config(f"b{budget}.phc", address, reads_per_second=99)
        config += clock_config(f"c{budget}.phc", phc.path, reads_per_second=budget)
        truths |= {f"{letter}{budget}.phc": phc.truth for letter in "abc"}
    daemon = on_host(config).start()
    check_answers(daemon, truths)
    daemon.stop()
    for budget, phc in phcs.items():
        assert busiest_second(phc.calls()) <= budget


def test_a_page_and_its_phc_clock_share_one_budget(host, on_host):
    nic = host.rdma_nic("ionic_0", "eth0", ADDRESS, "ionic")
    daemon = on_host(clock_config("nic", "ionic_0", reads_per_second=16)).start()
    check_answers(daemon, {"nic": lambda: nic.counter.truth(48), "nic.phc": nic.phc.truth})
    assert busiest_second(nic.phc.calls()) <= 16


def test_a_burst_ends_at_ebusy_and_the_clock_reports_a_busy_device(host, on_host):
    phc = host.nic("eth0", ADDRESS, "ice", has_precise=True).phc
    daemon = on_host(clock_config("a.phc", "eth0", cross_timestamps=True)).start("a.phc")
    phc.is_busy = True
    assert daemon.wait_reason("a.phc", "is busy")["state"] != "tracking"
    calls = phc.wait_for_calls(8)
    assert {(call.request, call.reads) for call in calls} == {(Request.EXTENDED, 1)}
    # Bursts are 62 ms apart, and a late one is followed no sooner than 46 ms after it began.
    assert calls[-1].raw_ns - calls[0].raw_ns > (len(calls) - 2) * 46_000_000
    phc.is_busy = False
    check_answers(daemon, {"a.phc": phc.truth})


def test_precise_is_called_only_where_safe_or_asked_for(host, on_host):
    # Each case is a driver, the config's `cross_timestamps`, and whether PRECISE must be called.
    cases = [
        *((driver, None, False) for driver in ("igc", "e1000e", "ice", "mlx5_core", "iwlwifi")),
        ("igc", True, True),
        ("KVM virtual PTP", None, True),
        ("vmclock", None, True),
        ("KVM virtual PTP", False, False),
    ]
    config, phcs = "", {}
    for number, (driver, configured, _) in enumerate(cases):
        is_virtual = driver in ("KVM virtual PTP", "vmclock")
        parent = None if is_virtual else host.device(host.new_address(), driver)
        phcs[f"ptp{number}"] = phc = host.phc(parent, clock_name=driver, has_precise=True)
        keys = {} if configured is None else {"cross_timestamps": configured}
        config += clock_config(f"ptp{number}.phc", phc.path, **keys)
    daemon = on_host(config).start()
    check_answers(daemon, {f"{name}.phc": phc.truth for name, phc in phcs.items()})
    methods, trace = device_fields(daemon.doctor(), "method"), daemon.folder / "trace"
    for (name, phc), case in zip(phcs.items(), cases, strict=True):
        daemon.cli("record", "--clock", f"{name}.phc", "--seconds", 0.2, "--output", trace)
        assert bool(phc.calls(Request.PRECISE, Request.PRECISE_CYCLES)) == case[-1], case
        assert methods[name] == ("precise" if case[-1] else "extended"), case


def test_a_cards_functions_share_a_process_and_each_burst_of_their_phc(host, on_host):
    nics, other = host.shared_card(12), host.nic("eth9", "0000:04:00.0", "ice")
    phc, names = nics[0].phc, [f"mlx5_{i}" for i in range(12)]
    daemon = on_host().start()
    truths = dict.fromkeys(names, nics[0].counter.truth)
    check_answers(daemon, truths | {f"{name}.phc": phc.truth for name in names}, count=5)
    check_answers(daemon, {"eth9.phc": other.phc.truth}, count=5)
    assert len(daemon.samplers()) == 3  # with the other card's, and the CPU's
    calls = phc.wait_for_calls(16, *READS)
    assert len({call.pid for call in calls}) == 1
    assert calls[-1].raw_ns - calls[0].raw_ns > (len(calls) - 2) * 46_000_000
    assert len(phc.calls(Request.OPEN)) == 1


@pytest.mark.parametrize("pattern", ["enp3s0v[12]", "mlx5_[12]", "0000:03:00.[12]", "03:00.[12]"])
def test_an_excluded_device_is_never_opened(host, on_host, pattern):
    nics = host.shared_card(3)
    apart = host.nic("eth9", "0000:04:00.0", "igc", has_cycles=True)
    daemon = on_host(f"exclude = {json.dumps([pattern, 'eth9'])}").start("mlx5_0", "mlx5_0.phc")
    assert list(daemon.clocks()) == ["mlx5_0", "mlx5_0.phc", "cpu"]
    notes = daemon.doctor()["notes"]
    assert "`exclude` leaves out mlx5_1, mlx5_2, eth9" in [note["text"] for note in notes]
    assert [nic.function.contexts_opened > 0 for nic in nics] == [True, False, False]
    assert apart.phc.calls() == []


def test_a_reload_excludes_a_device_and_its_reads_end(host, on_host):
    kept, left = (host.nic(f"eth{i}", f"0000:0{i + 3}:00.0", "ice").phc for i in range(2))
    daemon = on_host().start("eth0.phc", "eth1.phc")
    daemon.reload('exclude = ["eth1"]')
    since_ns = raw_ns()
    kept.wait_for_calls(8)
    assert left.calls(since_ns=since_ns) == []
    assert "eth1.phc" not in daemon.clocks()


def test_record_keeps_to_the_daemons_budget(host, on_host):
    phc = host.nic("eth0", ADDRESS, "ice").phc
    daemon = on_host(clock_config("a.phc", "eth0", reads_per_second=10)).start("a.phc")
    daemon.cli("record", "--clock", "a.phc", "--seconds", 1.5, "--output", daemon.folder / "trace")
    daemon.doctor()
    by_process = itertools.groupby(sorted(phc.calls(*READS)), key=lambda call: call.pid)
    busiest = [busiest_second(calls) for _, calls in by_process]
    assert len(busiest) == 3 and max(busiest) <= 10
