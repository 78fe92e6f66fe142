"""Hidden steps: steps of the system clock that the bursts on either side do not show.

No clock is set here. The tests fake the kernel's notice that the clock was set.
"""

import fcntl
import io
import os
import signal
import struct
import subprocess

import pytest

import phcsyncd
from phcsyncd.daemon.sampler.steps import StepLog, StepMonitor, StepNotice
from phcsyncd.formats.trace import read_trace, write_trace
from phcsyncd.model.burst import Burst, Pair, Reading
from phcsyncd.model.events import Event
from phcsyncd.system import StepAlarm
from tests.support import histories
from tests.support.harness import COMMAND, ROOT, SIM, cli, compile_c, settled, simulated, wait_for
from tests.support.utc_scenarios import history_report
from tests.support.world import PHC, T0, S, World

TFD_IOC_SET_TICKS = 0x40085400


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    """Return an environment in which SIGUSR1 makes a process see a notice of a clock step."""
    library = tmp_path_factory.mktemp("c") / "step_alarm.so"
    return {"LD_PRELOAD": compile_c(library, ROOT / "tests/c/step_alarm.c", "-shared", "-fPIC")}


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "T"


def hide_a_step(pid, read):
    """Fake a step while the sampler is stopped, and return what `read` gives in that interval."""
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: is_stopped(pid))
        os.kill(pid, signal.SIGUSR1)
        return read()
    finally:
        os.kill(pid, signal.SIGCONT)


def test_stamps_in_a_hidden_steps_interval_get_no_time_live_or_from_the_history(
    new_daemon, preload
):
    daemon = new_daemon(SIM, env=preload).start("sim")
    before, [sampler] = simulated(), daemon.samplers()
    with daemon.open() as clock, daemon.connect() as client:
        settled(clock, before)
        inside = hide_a_step(sampler, simulated)
        assert not client.convert("sim", [inside.stamp], settle=True)[0].status.has_time
        client.now("sim")
        after = simulated()
        assert settled(clock, after).epoch == 1
        wait_for(lambda: "sim: system_step" in daemon.log_path.read_text())
        daemon.stop()
        for each in (clock, phcsyncd.open_history(daemon.state_dir, "sim")):
            for near_ns in (None, inside.earliest_ns):
                stamps = [before.stamp, inside.stamp, after.stamp]
                first, second, third = each.convert_many(stamps, near_ns=near_ns)
                assert before.admits(first) and after.admits(third) and not second.status.has_time


def test_a_restart_does_not_bridge_a_hidden_step_that_had_not_settled(host, on_host, preload):
    phc, name = host.nic("eth0", "0000:03:00.0", "ice").phc, "eth0.phc"
    host.env["LD_PRELOAD"] += f" {preload['LD_PRELOAD']}"
    daemon = on_host().start(name)
    with daemon.open(name) as clock:
        settled(clock, phc.truth())
        phc.is_removed = True
        daemon.wait_state(name, "holdover")
        [sampler] = (pid for pid in daemon.samplers() if name in arguments_of(pid))
        inside = hide_a_step(sampler, phc.truth)
        daemon.wait_state(name, "lost")
        daemon.stop(signal.SIGKILL)
        phc.is_removed = False
        daemon.start(name)
        settled(clock, phc.truth())
        assert not clock.convert_many([inside.stamp])[0].status.has_time


def arguments_of(pid):
    with open(f"/proc/{pid}/cmdline") as arguments:
        return arguments.read()


@pytest.mark.parametrize("count", [1, 2])
def test_a_step_notice_with_an_unchanged_offset_means_a_hidden_step(count):
    monitor = StepMonitor()
    assert monitor.take() is None
    fcntl.ioctl(monitor.fd, TFD_IOC_SET_TICKS, struct.pack("Q", count))
    assert monitor.take().is_hidden and monitor.take() is None


def test_the_step_alarm_counts_how_often_the_clock_was_set():
    alarm = StepAlarm()
    fcntl.ioctl(alarm.fd, TFD_IOC_SET_TICKS, struct.pack("Q", 3))
    assert alarm.count() == 3
    alarm.arm()
    assert alarm.count() == 0


def burst(number, step_ns=0, **marks):
    """Return the numbered burst, at 16 a second, with the system clock moved by `step_ns`."""
    raw_ns = S + number * S // 16
    reading = Reading(raw_ns - 300, T0 + raw_ns - 200, raw_ns - 100)
    return Burst([reading], [Pair(raw_ns, T0 + raw_ns + step_ns)], 20, T0 + step_ns, **marks)


@pytest.mark.parametrize(
    ("seen_s", "net_s", "is_hidden"),
    [([5], 5, False), ([2, 5], 5, False), ([5, 0], 0, True), ([5, 2], 2, True), ([-1, 2], 2, True)],
)
def test_steps_that_are_each_seen_are_hidden_only_if_their_sum_understates_them(
    seen_s, net_s, is_hidden
):
    log = StepLog()
    log.mark(burst(0), None)
    for step_s in seen_s:
        log.add(StepNotice(T0 + step_s * S, False))
    assert log.mark(burst(1, net_s * S), None).has_hidden_step == is_hidden
    assert not log.mark(burst(2, net_s * S), None).has_hidden_step


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_step_notice_just_after_a_burst_counts_for_both_intervals(is_hidden):
    log, notice = StepLog(), StepNotice(T0 + S, is_hidden)
    log.mark(burst(0), None)
    assert log.mark(burst(1), notice).has_hidden_step == is_hidden
    log.add(notice)
    assert log.mark(burst(2, S), None).has_hidden_step == is_hidden


@pytest.mark.parametrize("hidden", [None, 20])
def test_a_trace_keeps_its_hidden_steps(tmp_path, hidden):
    trace, queries = tmp_path / "trace", tmp_path / "queries"
    with trace.open("w") as out:
        write_trace(out, PHC, 16, [burst(i, has_hidden_step=i == hidden) for i in range(48)])
    assert f"# version={2 if hidden else 1}\n" in trace.read_text()
    stamps = [T0 + S + (2 * i - 1) * S // 32 for i in (19, 20, 21)]
    queries.write_text("asked_raw_ns,stamp\n" + "".join(f"{4 * S},{stamp}\n" for stamp in stamps))
    answers = cli("replay", trace, queries).stdout.splitlines()[1:]
    assert [line.endswith("settled") for line in answers] == [True, not hidden, True]


def test_a_step_that_is_undone_within_a_bursts_rows_is_hidden():
    out = io.StringIO()
    write_trace(out, PHC, 16, [burst(0), burst(1, S), burst(1)])
    lines = [f"1{line[1:]}" if line[0] == "2" else line for line in out.getvalue().splitlines()]
    assert [each.has_hidden_step for each in read_trace(lines, "t").bursts] == [False, True]


def test_history_events_gives_the_sum_of_the_steps_in_a_hole(tmp_path):
    world = World(PHC, start=T0).run(3)
    for net_ns in (3 * S, -2 * S):
        world.step_ns += net_ns
        world.wait(S // 16)
        world.burst(has_hidden_step=True)
        world.run(4)
    found = history_report("events", histories.write(tmp_path, histories.PHC, world.segments))[
        "events"
    ]
    assert [event["kind"] for event in found] == ["step", "step"]
    assert [event["size_ns"] for event in found] == pytest.approx([3 * S, -2 * S], abs=1000)


def test_a_step_notice_that_marks_two_intervals_is_one_event():
    world = World(PHC, start=T0).run(3)
    world.step_ns += 3 * S
    for _ in range(2):
        world.wait(S // 16)
        world.burst(has_hidden_step=True)
    assert world.model.health.events[Event.SYSTEM_STEP] == 1


def test_record_notes_a_hidden_step(tmp_path, preload):
    config, trace = tmp_path / "config", tmp_path / "trace"
    config.write_text(SIM)
    command = [*COMMAND, "record", "--clock", "sim", "--config", config, "--output", trace]
    with subprocess.Popen([*command, "--seconds", "1"], env=os.environ | preload) as process:
        wait_for(lambda: catches(process.pid, signal.SIGUSR1))
        process.send_signal(signal.SIGUSR1)
    assert any(
        each.has_hidden_step for each in read_trace(trace.read_text().split("\n"), "t").bursts
    )


def catches(pid, number):
    """Return whether the process has installed a handler for the signal."""
    with open(f"/proc/{pid}/status") as status:
        [mask] = (line.split()[1] for line in status if line.startswith("SigCgt"))
    return int(mask, 16) >> number - 1 & 1
