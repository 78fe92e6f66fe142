"""The notes and problems that `doctor` reports on emulated hosts."""

import pytest

from tests.support.harness import clock_config, raw_ns, wait_for
from tests.support.nics import READS, S

A, B = "0000:03:00.0", "0000:03:00.1"


def test_the_reported_read_rate_matches_the_daemons_reads(host, on_host):
    budgets = {"ena": 20, "sfc": 20, "ice": 300}
    phcs = {driver: host.nic(driver, host.new_address(), driver).phc for driver in budgets}
    daemon = on_host().start(*(f"{driver}.phc" for driver in budgets))
    devices = {device["name"]: device for device in daemon.doctor("--daemon")["devices"]}
    since_ns = raw_ns()
    # The rate is taken from a count of calls, as a busy machine makes fewer in a second.
    wait_for(lambda: all(len(phc.calls(*READS, since_ns=since_ns)) >= 48 for phc in phcs.values()))
    for driver, budget in budgets.items():
        device, calls = devices[driver], phcs[driver].calls(*READS, since_ns=since_ns)
        assert (device["method"], device["budget_per_second"]) == ("extended", budget)
        assert sum(call.reads for call in calls) * 16 / len(calls) == pytest.approx(
            device["reads_per_second"], rel=0.15
        )
        assert calls[-1].raw_ns - calls[0].raw_ns > (len(calls) - 2) * S // 16
    text = daemon.cli("doctor").stdout
    assert [text.count(f"a second, of a budget of {budget}") for budget in (20, 300)] == [2, 1]


def test_a_page_that_agrees_with_its_phc_gets_no_note(host, on_host):
    host.rdma_nic("mlx5_0", "eth0", A)
    report = on_host().doctor()
    [device] = report["devices"]
    assert (device["source"], device["routes_agree"]) == ("register", True)
    assert abs(device["page_less_phc_ns"]) < 20_000
    assert "mlx5_0" not in [note["subject"] for note in report["notes"]]


@pytest.mark.parametrize("is_one_clock", [False, True])
def test_a_bond_gets_a_note_only_if_its_ports_have_different_clocks(host, on_host, is_one_clock):
    first = host.rdma_nic("mlx5_bond_0", "eth0", A).phc
    folder = host.device(B, "mlx5_core")
    host.netdev("eth1", folder, first if is_one_clock else host.phc(folder))
    host.bond("bond0", "eth0", "eth1", phc=first)
    texts = [note["text"] for note in on_host().doctor()["notes"] if note["subject"] == "bond0"]
    assert len(texts) == (not is_one_clock)
    assert all("(eth0.phc)" in text and "(eth1.phc)" in text for text in texts)


def test_an_exclude_pattern_that_matches_nothing_gets_a_note(host, on_host):
    host.nic("eth0", A, "igb")
    host.nic("eth1", B, "igb")
    daemon = on_host('exclude = ["eth1", "ETH0"]')
    texts = [note["text"] for note in daemon.doctor("--config", daemon.config)["notes"]]
    assert [text for text in texts if "exclude" in text] == [
        "`exclude` has ETH0, which matches no device here",
        "`exclude` leaves out eth1",
    ]


@pytest.mark.parametrize("device", ["eth9", "0000:09:00.0"])
def test_a_configured_device_that_is_missing_is_one_problem(host, on_host, device):
    host.nic("eth0", A, "igb")
    daemon = on_host(clock_config("good", "eth0") + clock_config("typo", device))
    cause = f"no device is called {device} (found: eth0)"
    [problem] = daemon.doctor("--config", daemon.config, status=1)["problems"]
    assert problem["subject"] == "typo" and f"{cause}; correct `device`" in problem["text"]
    daemon.start("good").wait_reason("typo", cause)
    [problem] = daemon.doctor(status=1)["problems"]
    assert problem["subject"] == "typo" and cause in problem["text"]


def test_a_stopped_daemon_is_a_problem_only_with_the_daemon_option(host, on_host):
    host.nic("eth0", A, "igb")
    daemon = on_host()
    assert daemon.cli("doctor").stdout.splitlines()[-1].endswith("answers were not checked.")
    assert [p["subject"] for p in daemon.doctor("--daemon", status=1)["problems"]] == ["daemon"]
    daemon.start("eth0.phc", "cpu")
    assert daemon.cli("doctor", "--daemon").stdout.splitlines()[-1] == "No problems found."


def test_following_the_hint_for_a_wrong_rate_fixes_the_problem(host, on_host):
    host.nic("eth0", A, "e1000e", counter=host.counter(drift_ppb=600_000_000))
    daemon = on_host()
    [problem] = daemon.doctor(status=1)["problems"]
    assert "set `khz` in a [[clock]] named eth0.phc" in problem["text"]
    daemon.config.write_text(clock_config("eth0.phc", "eth0", khz=1_600_000))
    daemon.doctor("--config", daemon.config)
    daemon.start("eth0.phc").doctor("--daemon")


def test_following_the_hint_for_a_missing_phc_fixes_the_problem(host, on_host):
    phc = host.phc(None, host.counter(156_250))
    host.function("ionic_0", host.device(A, "ionic"), phc)
    daemon = on_host()
    [problem] = daemon.doctor(status=1)["problems"]
    assert "set `ptp`" in problem["text"]
    daemon.config.write_text(clock_config("nic", "ionic_0", ptp=phc.path))
    daemon.start("nic", "nic.phc").doctor("--daemon")


def test_keys_that_may_not_do_what_was_meant_are_noted(host, on_host):
    host.nic("eth0", "0000:03:00.0", "igb")
    host.nic("eth1", "0000:04:00.0", "igb", has_precise=True)
    host.nic("eth2", "0000:05:00.0", "igb", has_precise=True)
    config = clock_config("a.phc", "eth0", ptp="/dev/ptp2", cross_timestamps=True)
    config += clock_config(
        "b.phc", "eth1", ptp="/dev/ptp1", cross_timestamps=True, reads_per_second=2
    )
    report = on_host(config).start("a.phc", "b.phc").doctor()
    notes = {note["subject"]: note["text"] for note in report["notes"]}
    assert "the kernel gives /dev/ptp0 as eth0's PHC" in notes["a.phc"]
    assert "`cross_timestamps` has no effect" in notes["b.phc"]
