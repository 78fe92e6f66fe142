"""A clock that is not tracking gives the reason, in the daemon's list and in each command."""

import os
import signal

import pytest

from tests.support.harness import CPU, clock_config, wait_for

ADDRESS = "0000:03:00.0"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 has a TSC")
def test_a_tsc_that_the_kernel_marks_unstable_gives_no_time(host, on_host):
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
def test_a_recovering_clock_gives_only_waiting_as_its_reason(host, on_host, fault):
    phc = host.nic("eth0", "0000:04:00.0", "igb").phc
    daemon = on_host("holdover_seconds = 1\n" + clock_config("a.phc", "eth0")).start("a.phc")
    phc.set(**{fault: True})
    daemon.wait_reason("a.phc", "waiting for it")
    daemon.wait_state("a.phc", "lost")
    phc.set(**{fault: False, "start_ns": phc.start_ns + 10**9})  # its first bursts are suspect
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

    # A sampler that is stopped just after a suspect burst gives that as the reason, so retry.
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
        (["convert", "--input", tmp_path / "log.csv"], 1, "listed only by `phcsyncd status`"),
    ]:
        assert words in daemon.cli(*arguments, "--clock", "typo", status=status).stderr
