"""The daemon on PHCs whose readings are false, coarse or slow.

Where the cases are independent, one host has a card for each and one daemon serves them all.
"""

import pytest

from tests.support.harness import check_answers, clock_config, device_fields, notes
from tests.support.nics import Request

ADDRESS = "0000:03:00.0"
#: A method that gives false readings is tried only this often, as each call may log a kernel error.
MOST_FALSE_CALLS = 3


from_the_start_or_later = pytest.mark.parametrize(
    "is_later", [False, True], ids=["from the start", "later"]
)


@from_the_start_or_later
def test_a_faulty_precise_ioctl_is_abandoned_and_answers_hold(host, on_host, is_later):
    cases = {
        "eth0": ("iwlwifi", {"precise_lacks_raw": True}),
        "eth1": ("igc", {"precise_error_ns": 300_000}),
        "eth2": ("igc", {"precise_error_ns": -40_000}),
    }
    phcs, valid_calls = {}, dict.fromkeys(cases, 0)
    for port, (driver, fault) in cases.items():
        phcs[port] = host.nic(port, host.new_address(), driver, has_precise=True).phc
        phcs[port].set(**({} if is_later else fault))
    config = "".join(clock_config(f"{port}.phc", port, cross_timestamps=True) for port in cases)
    daemon = on_host(config).start(*(f"{port}.phc" for port in cases))
    for port, (_, fault) in cases.items() if is_later else ():
        phcs[port].wait_for_calls(2 * MOST_FALSE_CALLS, Request.PRECISE)
        valid_calls[port] = len(phcs[port].set(**fault).calls(Request.PRECISE))
    check_answers(daemon, {f"{port}.phc": phc.truth for port, phc in phcs.items()})
    for port, phc in phcs.items():
        phc.wait_for_calls(16, Request.EXTENDED)
        # One more may have been under way, or hidden in a bracket that a preemption widened.
        false_calls = len(phc.calls(Request.PRECISE)) - valid_calls[port]
        assert 0 < false_calls <= 2 * MOST_FALSE_CALLS, port
    report = daemon.doctor()
    assert [port for port in cases if "precise method is not used" not in notes(report, port)] == []


@from_the_start_or_later
def test_false_brackets_cause_a_fallback_to_the_next_ioctl(host, on_host, is_later):
    cases = {
        "ptp0": ({"extended_ignores_clock": True}, "extended by realtime"),  # an older ptp_vmclock
        "ptp1": ({"before_error_ns": -(10**9), "after_error_ns": -(10**9)}, "basic"),
        "ptp2": ({"before_error_ns": 300_000}, "basic"),
        "ptp3": ({"before_error_ns": 50_000, "after_error_ns": 50_000}, "basic"),
    }
    phcs = {
        name: host.phc(None, clock_name="vmclock", **({} if is_later else fault))
        for name, (fault, _) in cases.items()
    }
    daemon = on_host().start(*(f"{name}.phc" for name in cases))
    for name, (fault, _) in cases.items():
        phcs[name].set(**fault)
    check_answers(daemon, {f"{name}.phc": phc.truth for name, phc in phcs.items()})
    report = daemon.doctor()
    for name, (_, method) in cases.items():
        assert device_fields(report, "method")[name] == method, name
        assert "extended method is not used" in notes(report, name)


def test_a_driver_known_to_shorten_its_brackets_is_read_by_the_basic_call(host, on_host):
    phc = host.phc(host.device(ADDRESS, "ptp_ocp"), read_ns=20_000, after_error_ns=-15_000)
    check_answers(on_host().start(), {"ptp0.phc": phc.truth})
    assert phc.calls(Request.EXTENDED) == []


def test_the_tick_is_measured_and_in_the_bound(host, on_host):
    phcs = [
        host.phc(None, clock_name="hyperv", tick_ns=100, has_extended=False),
        host.phc(None, clock_name="hyperv", tick_ns=50_000),
        host.phc(None, clock_name="unheard of", tick_ns=50_000),
        host.phc(None, clock_name="unheard of", tick_ns=4_000_000, has_clock_choice=False),
    ]
    daemon = on_host().start()
    bounds_ns = check_answers(daemon, {f"ptp{phc.index}.phc": phc.truth for phc in phcs})
    measured_ns = device_fields(daemon.doctor(), "tick_ns")
    for phc in phcs:
        assert bounds_ns[f"ptp{phc.index}.phc"] >= phc.tick_ns
        assert measured_ns[f"ptp{phc.index}"] >= phc.tick_ns * 0.999 - 2


def test_a_tick_is_in_the_bound_with_one_read_a_burst(host, on_host):
    """Because the oscillator drifts, the values have no common divisor that would show the tick."""
    truths = {
        f"{port}.phc": host.nic(port, host.new_address(), "ena", tick_ns=tick_ns).phc.truth
        for port, tick_ns in (("eth0", 1000), ("eth1", 8000))
    }
    check_answers(on_host().start(), truths, count=200)


def test_a_slow_read_is_in_the_bound(host, on_host):
    """The device latches its value at the very end of the read, as firmware may."""
    phc = host.nic("eth0", ADDRESS, "sfc", read_ns=200_000, has_extended=False).phc
    assert check_answers(on_host().start(), {"eth0.phc": phc.truth})["eth0.phc"] >= 100_000
