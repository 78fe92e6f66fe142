"""Devices whose readings are false, or stop being true. mlx4's carry is in test_examples.py."""

import os
import signal

import pytest

from tests.support.harness import CPU, check_answers, clock_config, wait_for
from tests.support.nics import Request

ADDRESS = "0000:03:00.0"
#: Each call may log a line in the kernel.
MOST_CALLS_TO_A_LIAR = 3


def notes(report):
    return " ".join(note["text"] for note in report["notes"])


@pytest.mark.parametrize(
    ("driver", "lie"),
    [
        ("iwlwifi", {"precise_lacks_raw": True}),
        ("igc", {"precise_error_ns": 300_000}),
        ("igc", {"precise_error_ns": -40_000}),
    ],
)
@pytest.mark.parametrize("is_later", [False, True], ids=["from the start", "later"])
def test_a_false_precise_spoils_no_answer_and_is_left_alone(host, on_host, driver, lie, is_later):
    phc = host.nic("eth0", ADDRESS, driver, has_precise=True, **({} if is_later else lie)).phc
    daemon = on_host(clock_config("a.phc", "eth0", cross_timestamps=True)).start("a.phc")
    honest = 0
    if is_later:
        phc.wait_for_calls(2 * MOST_CALLS_TO_A_LIAR, Request.PRECISE)
        honest = len(phc.set(**lie).calls(Request.PRECISE))
    check_answers(daemon, {"a.phc": phc.truth})
    phc.wait_for_calls(16, Request.EXTENDED)
    # One more may have been under way, or hidden in a bracket that a preemption widened.
    assert 0 < len(phc.calls(Request.PRECISE)) - honest <= 2 * MOST_CALLS_TO_A_LIAR
    assert "precise method is not used" in notes(daemon.doctor())


@pytest.mark.parametrize(
    ("lie", "method"),
    [
        ({"extended_ignores_clock": True}, "extended by realtime"),  # an older ptp_vmclock
        ({"before_error_ns": -(10**9), "after_error_ns": -(10**9)}, "basic"),
        ({"before_error_ns": 300_000}, "basic"),
        ({"before_error_ns": 50_000, "after_error_ns": 50_000}, "basic"),
    ],
)
@pytest.mark.parametrize("is_later", [False, True], ids=["from the start", "later"])
def test_false_brackets_give_way_to_the_next_method(host, on_host, lie, method, is_later):
    phc = host.phc(None, clock_name="vmclock", **({} if is_later else lie))
    daemon = on_host().start("ptp0.phc")
    phc.set(**lie)
    check_answers(daemon, {"ptp0.phc": phc.truth})
    report = daemon.doctor()
    assert report["devices"][0]["method"] == method
    assert "extended method is not used" in notes(report)


def test_a_driver_known_to_shorten_its_brackets_is_read_by_the_basic_call(host, on_host):
    phc = host.phc(host.device(ADDRESS, "ptp_ocp"), read_ns=20_000, after_error_ns=-15_000)
    check_answers(on_host().start(), {"ptp0.phc": phc.truth})
    assert phc.calls(Request.EXTENDED) == []


@pytest.mark.parametrize(
    ("clock_name", "tick_ns", "fields"),
    [
        ("hyperv", 100, {"has_extended": False}),
        ("hyperv", 50_000, {}),
        ("unheard of", 50_000, {}),
        ("unheard of", 4_000_000, {"has_clock_choice": False}),
    ],
)
def test_the_tick_is_measured_and_in_the_bound(host, on_host, clock_name, tick_ns, fields):
    phc = host.phc(None, clock_name=clock_name, tick_ns=tick_ns, **fields)
    daemon = on_host().start()
    assert check_answers(daemon, {"ptp0.phc": phc.truth})["ptp0.phc"] >= tick_ns
    assert daemon.doctor()["devices"][0]["tick_ns"] >= tick_ns * 0.999 - 2


@pytest.mark.parametrize("tick_ns", [1000, 8000])
def test_a_tick_is_in_the_bound_with_one_read_a_burst(host, on_host, tick_ns):
    """The oscillator's drift leaves its values no common divisor."""
    phc = host.nic("eth0", ADDRESS, "ena", tick_ns=tick_ns).phc
    check_answers(on_host().start(), {"eth0.phc": phc.truth}, count=200)


def test_a_slow_read_is_in_the_bound(host, on_host):
    """The value is that of the read's very end, as from firmware."""
    phc = host.nic("eth0", ADDRESS, "sfc", read_ns=200_000, has_extended=False).phc
    assert check_answers(on_host().start(), {"eth0.phc": phc.truth})["eth0.phc"] >= 100_000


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


@pytest.mark.parametrize("fault", ["register_is_stuck", "register_reads_zeros"])
@pytest.mark.parametrize("is_later", [False, True], ids=["from the start", "later"])
def test_a_dead_register_gives_way_to_the_ioctls(host, on_host, fault, is_later):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS)
    nic.phc.has_cycles = True
    nic.counter.set(**{fault: not is_later})
    daemon = on_host().start("mlx5_0")
    nic.counter.set(**{fault: True})
    wait_for(lambda: daemon.clocks()["mlx5_0"]["source"] == "ptp", "the next source")
    check_answers(daemon, {"mlx5_0": nic.counter.truth})


@pytest.mark.parametrize("fault", ["register_is_stuck", "register_reads_zeros"])
@pytest.mark.parametrize("is_later", [False, True], ids=["from the start", "later"])
def test_a_dead_register_never_gives_way_to_the_page(host, on_host, fault, is_later):
    """It would hide real-time mode."""
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS, page_less_phc_ns=300_000)
    nic.counter.set(**{fault: not is_later})
    daemon = on_host("holdover_seconds = 1").start(*["mlx5_0"] * is_later)
    nic.counter.set(**{fault: True})
    daemon.wait_reason("mlx5_0", "counter register")
    tried = nic.function.contexts_opened
    wait_for(lambda: nic.function.contexts_opened > tried + 10, "every source to be tried")
    assert daemon.clocks()["mlx5_0"]["state"] == "lost"
    nic.counter.set(**{fault: False})
    check_answers(daemon, {"mlx5_0": nic.counter.truth})


def test_a_dead_register_that_the_config_names_is_reported(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS)
    daemon = on_host(clock_config("nic", "mlx5_0", source="register")).start("nic")
    nic.counter.register_is_stuck = True
    assert daemon.wait_reason("nic", "stands still")["state"] != "tracking"
    nic.counter.register_is_stuck = False
    check_answers(daemon, {"nic": nic.counter.truth})


@pytest.mark.parametrize("is_told", [True, False], ids=["seen", "unseen"])
@pytest.mark.parametrize("apart_ns", [-37 * 10**9, -300_000, -3_000, 300_000])
def test_real_time_mode(host, on_host, is_told, apart_ns):
    nic = host.rdma_nic(
        "mlx5_0", "eth0", ADDRESS, tells_real_time=is_told, page_less_phc_ns=apart_ns
    )
    config = clock_config("nic", "mlx5_0") + clock_config("paged", "mlx5_0", source="page")
    daemon = on_host(config).start()
    truths = {"nic": nic.counter.truth, "paged": nic.counter.truth, "nic.phc": nic.phc.truth}
    check_answers(daemon, truths)
    report = daemon.doctor()
    if abs(apart_ns) > 100_000:
        assert report["devices"][0]["page_less_phc_ns"] == pytest.approx(apart_ns, abs=20_000)
        assert "convert raw cycles" in notes(report)


def test_a_page_and_a_phc_that_part_later_spoil_no_answer(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS)
    daemon = on_host(clock_config("paged", "mlx5_0", source="page")).start("paged")
    nic.phc.start_ns += 300_000
    check_answers(daemon, {"paged": nic.counter.truth})


def test_real_time_mode_with_no_register_gives_only_phc_time(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS, tells_real_time=True, has_register=False)
    daemon = on_host().start()
    assert daemon.wait_reason("mlx5_0", "real-time mode")["state"] == "lost"
    check_answers(daemon, {"mlx5_0.phc": nic.phc.truth})


@pytest.mark.parametrize(("driver", "khz"), [("igc", 10**6), ("tsnep", 10**6), ("other", 250_000)])
def test_a_free_running_timer_has_a_clock_of_its_own(host, on_host, driver, khz):
    fields = {"counter": host.counter(khz), "has_cycles": True, "steered_ppb": 80_000}
    nic = host.nic("eth0", ADDRESS, driver, **fields)
    daemon = on_host().start()
    check_answers(daemon, {"eth0": nic.counter.truth, "eth0.phc": nic.phc.truth})
    clock = daemon.clocks()["eth0"]
    assert (clock["source"], clock["khz"]) == ("cycles", pytest.approx(khz, rel=2e-4))
    assert daemon.doctor()["devices"][0]["source"] == "cycles"


def test_mlx5s_cycles_by_ioctl_where_there_is_no_register(host, on_host):
    nic = host.rdma_nic("mlx5_0", "eth0", ADDRESS, has_register=False, page_less_phc_ns=-300_000)
    nic.phc.has_cycles = True
    daemon = on_host().start()
    check_answers(daemon, {"mlx5_0": nic.counter.truth})
    assert daemon.clocks()["mlx5_0"]["source"] == "ptp"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 has a TSC")
def test_a_tsc_that_the_kernel_gives_up_gives_no_time(host, on_host):
    daemon = on_host(CPU).start("cpu")
    with daemon.connect() as client:
        before = client.now("cpu")
        khz = daemon.clocks()["cpu"]["khz"]
        host.set_clocksources("hpet")
        assert daemon.wait_reason("cpu", "TSC unstable")["state"] != "tracking"
        assert not client.now("cpu").time.status.has_time
        [later] = client.convert("cpu", [before.stamp + 3000 * khz])
    assert not later.status.has_time


def test_a_clock_that_is_not_tracking_always_says_why(host, on_host):
    host.nic("still", "0000:04:00.0", "igb", tick_ns=2**62)
    busy, gone = (host.nic(n, f"0000:0{i}:00.0", "igb").phc for i, n in ((5, "busy"), (6, "gone")))
    busy.is_busy = True
    names = "still", "busy", "gone", "absent"
    daemon = on_host("".join(clock_config(f"{name}.phc", name) for name in names)).start()

    def has_reached(states):
        clocks = daemon.clocks().values()
        assert [c for c in clocks if (c["state"] == "tracking") == bool(c["reason"])] == []
        return [clock["state"] for clock in clocks] == states

    wait_for(lambda: has_reached(["lost", "lost", "tracking", "lost"]))
    gone.remove()
    wait_for(lambda: has_reached(["lost", "lost", "holdover", "lost"]))
    for name, words in zip(names, ["stands still", "is busy", "no PHC", "no device"], strict=True):
        daemon.wait_reason(f"{name}.phc", words)


@pytest.mark.parametrize("fault", ["is_busy", "is_removed"])
def test_a_clock_on_its_way_back_blames_neither_the_cpu_nor_its_readings(host, on_host, fault):
    phc = host.nic("eth0", "0000:04:00.0", "igb").phc
    daemon = on_host("holdover_seconds = 1\n" + clock_config("a.phc", "eth0")).start("a.phc")
    phc.set(**{fault: True})
    daemon.wait_reason("a.phc", "waiting for it")
    daemon.wait_state("a.phc", "lost")
    phc.set(**{fault: False, "start_ns": phc.start_ns + 10**9})  # so its first bursts are doubted
    reasons = set()

    def is_tracking():
        [clock] = daemon.clocks().values()
        reasons.add(clock["reason"] or "")
        return clock["state"] == "tracking"

    wait_for(is_tracking)
    assert [reason for reason in reasons if reason and "waiting for" not in reason] == []


def test_a_sampler_that_gets_no_cpu_is_said_to_be_late(host, on_host):
    host.nic("eth0", "0000:04:00.0", "igb")
    daemon = on_host(clock_config("a.phc", "eth0")).start("a.phc")
    [sampler] = daemon.samplers()

    def reason_while_stopped():
        daemon.wait_state("a.phc", "tracking")
        os.kill(sampler, signal.SIGSTOP)
        try:
            return daemon.wait_state("a.phc", "holdover")["reason"]
        finally:
            os.kill(sampler, signal.SIGCONT)

    # If it is stopped just after a doubted burst, that is the reason.
    wait_for(lambda: "late with its bursts" in reason_while_stopped())


def test_each_command_says_why_a_clock_was_never_read(host, on_host, tmp_path):
    host.nic("eth0", ADDRESS, "igb")
    cause = "no device is called eth9 (found: eth0)"
    daemon = on_host(clock_config("good", "eth0") + clock_config("typo", "eth9")).start("good")
    daemon.wait_reason("typo", cause)
    (tmp_path / "log.csv").write_text("stamp\n123\n")
    for arguments, status, words in [
        (["now"], 3, f"no burst came, so 0 is no reading; typo is lost: {cause}"),
        (["convert", "123"], 3, f"typo is lost: {cause}"),
        (["wait", "--timeout", "0"], 1, f"typo is lost: {cause}"),
        (["record", "--seconds", "1", "--output", tmp_path / "trace"], 1, f"{cause}; correct"),
        (["convert", "--input", tmp_path / "log.csv"], 1, "shown only by `phcsyncd status`"),
    ]:
        assert words in daemon.cli(*arguments, "--clock", "typo", status=status).stderr
