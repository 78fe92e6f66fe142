"""The verbs source, with unmodified pyverbs, libibverbs and providers on an emulated kernel."""

import json
import os
import statistics
import struct
import sys
import time

import pytest

from phcsyncd import Status, Time
from phcsyncd.sources.uverbs import read_clock_info
from tests.support.harness import ROOT, Truth, cli, compile_c, run, settled, simulated, wait_for
from tests.support.hcas import verbs_config

KHZ = {"mlx4_0": 427_000, "mlx5_0": 156_250}
#: A script that prints a device's raw stamps, each between two readings of the system clock.
STAMP_READER = """
import sys, time
from pyverbs.device import Context
with Context(name=sys.argv[1]) as context:
    for i in range(10_000):
        before, (_, stamp), after = time.time_ns(), context.query_rt_values_ex(), time.time_ns()
        print(stamp, before, after)
        if i % 10 == 0:
            time.sleep(0.001)
"""


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize("device", KHZ)
def test_ten_thousand_verbs_stamps_convert_within_their_bounds(
    new_daemon, rig, device, check_every_route
):
    daemon = new_daemon(verbs_config(device), env=rig).start(device)
    assert daemon.clocks()[device]["khz"] == KHZ[device]
    # The emulated register is shared memory that each process refreshes when it reads the clock,
    # so a preempted process can put an old count back. The script therefore gets its own copy of
    # the adapter, whose counter follows the same formula.
    root = rig["FAKEHCA_ROOT"].with_name("own")
    run("cp", "-a", rig["FAKEHCA_ROOT"], root)
    lines = run(
        sys.executable, "-c", STAMP_READER, device, env=daemon.env | {"FAKEHCA_ROOT": root}
    ).stdout
    truths = [Truth(*map(int, line.split())) for line in lines.splitlines()]
    bound_ns = statistics.median(check_every_route(daemon, device, truths))
    print(f"median bound {bound_ns} ns")
    assert bound_ns < 1000


def test_discovery_takes_the_best_source_and_lists_what_it_cannot_use(new_daemon, rig):
    daemon = new_daemon("", env=rig).start(*KHZ, "cpu")
    clocks = daemon.clocks()
    assert [clocks[name]["source"] for name in KHZ] == ["verbs", "register"]
    assert "PHC was not found" in daemon.wait_state("ionic_0", "lost")["reason"]
    daemon.cli("wait")


def test_a_clock_rate_that_cannot_be_read_is_reported(new_daemon, rig):
    daemon = new_daemon(verbs_config("mlx4_0", "mlx5_0"), env=rig | {"FAKEHCA_NO_CLOCK": 1}).start()
    for name in KHZ:
        assert "can't be read through verbs" in daemon.wait_state(name, "lost")["reason"]
    wait_for(lambda: not daemon.samplers(), "the idle samplers to end")


def test_missing_pyverbs_is_reported_with_a_hint(new_daemon, rig, tmp_path):
    """The daemon runs in a real venv that has every installed package except pyverbs."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    [packages] = (tmp_path / "venv/lib").glob("*/site-packages")
    for folder in filter(None, [ROOT, *(p for p in sys.path if p.endswith("-packages"))]):
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            if (
                not name.startswith(("pyverbs", "__editable__"))
                and not name.endswith(".pth")
                and not (packages / name).exists()
            ):
                (packages / name).symlink_to(os.path.join(folder, name))
    command = [tmp_path / "venv/bin/python", "-P", "-m", "phcsyncd"]
    daemon = new_daemon("", env=rig, command=command).start("cpu", "mlx5_0")
    reason = daemon.wait_state("mlx4_0", "lost")["reason"]
    for text in (reason, run(*command, "doctor", env=daemon.env, status=1).stdout):
        assert "pyverbs can't be imported" in text and "python3-pyverbs" in text
    assert daemon.clocks()["mlx5_0"]["source"] == "register"
    assert daemon.log.count("mlx4_0: lost") == 1


def test_a_rate_in_the_wrong_unit_is_refused_with_both_numbers(new_daemon, rig):
    daemon = new_daemon(verbs_config("mlx5_0") + "khz = 156", env=rig).start()
    reason = daemon.wait_state("mlx5_0", "lost")["reason"]
    assert "runs at 1562" in reason and "given as 156 kHz" in reason
    with daemon.connect() as client:
        assert (
            client.convert("mlx5_0", [simulated(156_250, 0, 63).stamp])[0].status
            == Status.NOT_READY
        )


def test_doctor_describes_devices_and_checks_answers(new_daemon, rig):
    daemon = new_daemon(verbs_config("mlx5_0"), env=rig).start("mlx5_0")
    report = json.loads(daemon.cli("doctor", "--json", status=1).stdout)
    mlx5 = next(device for device in report["devices"] if device["name"] == "mlx5_0")
    assert (mlx5["driver"], mlx5["source"], mlx5["stamp_bits"]) == ("mlx5_core", "verbs", 63)
    assert {"clock page", "counter register"} <= set(mlx5["capabilities"])
    assert [(clock["checked"], clock["wrong"]) for clock in report["clocks"]] == [(32, 0)]
    assert [problem["subject"] for problem in report["problems"]] == ["ionic_0"]


def test_a_busy_clock_page_is_reported_and_read_once_it_is_free(rig, tmp_path):
    """The page's sequence number is held odd, in a copy of the adapter that nothing refreshes."""
    run("cp", "-a", rig["FAKEHCA_ROOT"], tmp_path / "still")
    env = os.environ | rig | {"FAKEHCA_ROOT": tmp_path / "still"}

    def ionic(sign):
        with open(tmp_path / "still/dev/infiniband/uverbs2", "r+b") as node:
            node.seek(5 * 4096)
            node.write(struct.pack("=I", sign))
        return cli("doctor", env=env, status=1).stdout

    assert "clock page is busy" in ionic(7)
    assert "clock page is busy" not in ionic(8)


def test_the_page_is_not_read_while_its_sequence_is_odd():
    page = bytearray(struct.pack("=I4xQQQIIQQ", 7, 10**18, 5, 0, 2**31, 31, 2**41 - 1, 0))
    assert read_clock_info(page) is None
    page[0] = 8
    assert read_clock_info(page).cycles_at(10**18 + 100) == 105


@pytest.mark.alone
@pytest.mark.parametrize("language", ["c", "python"])
def test_the_example_receivers_print_times_within_their_bounds(new_daemon, rig, tmp_path, language):
    daemon = new_daemon(verbs_config("mlx4_0"), env=rig).start("mlx4_0")
    command = [sys.executable, ROOT / "examples/receiver.py"]
    if language == "c":
        command = [compile_c(tmp_path / "receiver", ROOT / "examples/receiver.c", "-libverbs")]
    lines = run(*command, "mlx4_0", 300, env=daemon.env).stdout.splitlines()
    ended_ns = time.time_ns()
    log = (rig["FAKEHCA_ROOT"] / "completions").read_text().splitlines()
    assert len(lines) == 300
    for line, entry in zip(lines, log, strict=False):
        truth, got = Truth(*map(int, entry.split())), dict(f.split("=") for f in line.split())
        time_ns, bound_ns, delay_ns = (int(got[key]) for key in ("time_ns", "bound_ns", "delay_ns"))
        assert int(got["stamp"]) == truth.stamp
        assert truth.admits(Time(time_ns, bound_ns, Status[got["status"].upper()], 0))
        assert truth.latest_ns <= time_ns + delay_ns <= ended_ns
    with daemon.open("mlx4_0") as clock:
        assert truth.admits(settled(clock, truth))
    assert (
        "does not stamp"
        in run(*command, "mlx4_0", env=daemon.env | {"FAKEHCA_NO_STAMPS": "1"}, status=1).stderr
    )
