"""A simulated clock's PHC, which must support everything that a NIC's PHC does."""

import json
import time

import pytest

import phcsyncd
from phcsyncd.shm.files import read_header
from tests.conftest import open_folder
from tests.support.captures import pcap, tshark
from tests.support.harness import SIM, Daemon, Truth, check_answers, settled, simulated, wait_for
from tests.support.histories import S

TAI_NS = 37 * S
#: The longest name that leaves room for .phc.
LONG = "n" * 59


def config(offset_ns, name="sim"):
    """Return the config of a simulated clock whose PHC is `offset_ns` ahead of the system clock."""
    return SIM.replace('"sim"', f'"{name}"') + f"phc_offset_ns = {offset_ns}\n"


def phc_now(offset_ns=TAI_NS):
    """Return the simulated PHC's present value, with its true time."""
    now_ns = time.time_ns()
    return Truth(now_ns + offset_ns, now_ns, now_ns)


@pytest.fixture(scope="module")
def daemon():
    """Yield a daemon whose three simulated PHCs have a positive, a zero and a negative offset."""
    text = config(TAI_NS) + config(0, "zero") + config(-(10**18), LONG)
    with open_folder() as folder, Daemon(folder, text) as shared:
        shared.start().cli("wait")
        yield shared


def test_a_simulated_phc_reads_the_system_clock_plus_its_offset(daemon):
    clocks = daemon.clocks()
    assert {name: clock["is_phc"] for name, clock in clocks.items()} == {
        name + suffix: bool(suffix) for name in ("sim", "zero", LONG) for suffix in ("", ".phc")
    }
    assert {clock["state"] for clock in clocks.values()} == {"tracking"}
    assert len(daemon.samplers()) == 3
    truths = {"zero.phc": lambda: phc_now(0), f"{LONG}.phc": lambda: phc_now(-(10**18))}
    check_answers(daemon, truths | {"sim.phc": phc_now, "sim": simulated}, count=5)
    assert daemon.metrics()["phc_offset_seconds", "sim"] == pytest.approx(37, abs=1e-4)
    assert "sim.phc" in daemon.cli("status").stdout


def test_phc_time_packed_stamps_and_captures_convert_live_and_from_the_history(daemon):
    cycles, phc = simulated(), phc_now()
    last = phc_now().stamp
    kept = ["--history", daemon.state_dir]
    for name, stamp in (("sim", cycles.stamp), ("sim.phc", last)):
        command = ["convert", "--clock", name, *kept, stamp]
        wait_for(lambda c=command: daemon.cli(*c, status=None).returncode == 0, "the history")

    def convert(*arguments):
        [row] = json.loads(daemon.cli("convert", "--json", *arguments).stdout)["times"]
        return int(row["time_ns"]), row["bound_ns"]

    for where in ([], kept):
        time_ns, bound_ns = convert("--clock", "sim", *where, "--to", "phc", cycles.stamp)
        assert cycles.earliest_ns - bound_ns <= time_ns - TAI_NS <= cycles.latest_ns + bound_ns
        packed = phc.stamp // S << 32 | phc.stamp % S
        time_ns, bound_ns = convert("--clock", "sim", *where, "--packed", packed)
        assert abs(time_ns - phc.earliest_ns) <= bound_ns
        capture = ["convert", "--clock", "sim.phc", *where, "--all-hardware", "--input", "-"]
        assert tshark(daemon.cli(*capture, input=pcap([phc.stamp]), text=False).stdout) == [time_ns]


def test_doctor_and_record_read_a_simulated_phc(daemon, tmp_path):
    checks = {c["name"]: (c["checked"], c["wrong"]) for c in daemon.doctor()["clocks"]}
    assert checks["sim.phc"] == checks["zero.phc"] == (32, 0)
    record = ["record", "--clock", "sim.phc", "--seconds", "0.3", "--output", tmp_path / "trace"]
    for source in ([], ["--config", daemon.config, "--runtime-dir", tmp_path]):
        before = phc_now().stamp
        daemon.cli(*record, *source)
        value = int((tmp_path / "trace").read_text().splitlines()[-1].split(",")[2])
        assert before < value < phc_now().stamp


def test_a_reload_adds_changes_and_removes_the_phc_without_disturbing_the_counter(new_daemon):
    daemon = new_daemon().start("sim")
    counter, first = daemon.open(), simulated()
    assert list(daemon.clocks()) == ["sim"]
    taken = []
    for offset_ns in (TAI_NS, -TAI_NS):
        daemon.reload(config(offset_ns))
        daemon.wait_state("sim.phc", "tracking")
        taken.append(phc_now(offset_ns))
        header = read_header(str(daemon.runtime_dir / "clocks/v1/sim"))
        assert header.identity == b"simulated/156250/25000/48"
    phc = daemon.open("sim.phc")
    daemon.reload(SIM)
    with pytest.raises(phcsyncd.NoTime, match="retired"):
        phc.convert(taken[-1].stamp)
    daemon.wait_state("sim", "tracking")
    assert settled(counter, simulated()).epoch == settled(counter, first).epoch
    daemon.stop()
    kept = phcsyncd.open_history(daemon.state_dir, "sim.phc")
    answers = [kept.convert(truth.stamp) for truth in taken]
    assert all(map(Truth.admits, taken, answers)) and answers[0].epoch < answers[1].epoch
