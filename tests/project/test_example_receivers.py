"""The example receivers, on mlx4 stamps that may lack their carry."""

import statistics
import sys

import pytest

import phcsyncd
from phcsyncd import Status, Time
from tests.support.harness import ROOT, Truth, compile_c, run

CARRY, CARRY_NS = 2**16, 2**16 * 10**6 // 427_000
COUNT = 60
CONFIG = '[[clock]]\nname = "hca"\ndevice = "mlx4_0"\n'


def receive(command, daemon, root, carry):
    """Run a receiver on a new copy of the adapter, and return each stamp's truth and answer."""
    run("cp", "-a", daemon.env["FAKEHCA_ROOT"], root)
    own = {"FAKEHCA_ROOT": root, "SYSFS_PATH": root / "sys", "FAKEHCA_CARRY": carry}
    lines = run(*command, "mlx4_0", COUNT, "hca", env=daemon.env | own).stdout.splitlines()
    log = (root / "completions").read_text().splitlines()[:COUNT]
    pairs = []
    for line, entry in zip(lines, log, strict=True):
        truth, got = Truth(*map(int, entry.split())), dict(f.split("=") for f in line.split())
        assert int(got["stamp"]) == truth.stamp
        status = Status[got["status"].upper()]
        pairs.append((truth, Time(int(got["time_ns"]), int(got["bound_ns"]), status, 0)))
    return pairs


def median_bound_ns(pairs, at_carry):
    """Return the median bound of the stamps whose low 16 bits are zero, or of the other stamps."""
    return statistics.median(
        t.bound_ns for truth, t in pairs if (truth.stamp % CARRY == 0) == at_carry
    )


@pytest.mark.alone
@pytest.mark.parametrize("language", ["c", "python"])
def test_answers_hold_whether_or_not_mlx4_carries(new_daemon, rig, tmp_path, language):
    daemon = new_daemon(CONFIG, env=rig).start("hca")
    command = [sys.executable, ROOT / "examples/receiver.py"]
    if language == "c":
        command = [compile_c(tmp_path / "receiver", ROOT / "examples/receiver.c", "-libverbs")]
    for carry in ("late", "prompt"):
        pairs = receive(command, daemon, tmp_path / carry, carry)
        assert all(truth.admits(answer) for truth, answer in pairs)
        assert median_bound_ns(pairs, False) < CARRY_NS // 2
        assert CARRY_NS // 2 <= median_bound_ns(pairs, True) < CARRY_NS

        # The socket gives the same stamps, once they have settled, bounds that hold too.
        truths = [truth for truth, _ in pairs]
        with daemon.connect() as client:
            answers = client.convert("hca", [truth.stamp for truth in truths], settle=True)
        assert all(map(Truth.admits, truths, answers))

    # The history gives the settled answers again.
    daemon.stop()
    history = phcsyncd.open_history(daemon.state_dir, "hca")
    assert list(history.convert_many([truth.stamp for truth in truths])) == list(answers)


@pytest.mark.alone
def test_another_drivers_stamps_are_taken_as_they_are(new_daemon, rig, tmp_path):
    """The device's name is no guide. That the answers miss shows that the rig loses the carry."""
    link = rig["FAKEHCA_ROOT"] / "sys/class/infiniband/mlx4_0/device/driver"
    link.unlink()
    link.symlink_to("../../../bus/pci/drivers/other")
    daemon = new_daemon(CONFIG, env=rig).start("hca")
    command = [sys.executable, ROOT / "examples/receiver.py"]
    pairs = receive(command, daemon, tmp_path / "other", "late")
    assert median_bound_ns(pairs, True) < CARRY_NS // 2
    early_ns = [truth.latest_ns - t.time_ns for truth, t in pairs if truth.stamp % CARRY == 0]
    assert statistics.median(early_ns) > CARRY_NS // 2
