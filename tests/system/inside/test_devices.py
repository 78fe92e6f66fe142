"""Discovery, the page and ptp sources, and doctor, on the kernel's real RDMA and PTP cores."""

import json
import os
import time

import pytest

import phcsyncd
from tests.support.harness import NOBODY, bracket, cli, clock_config, run, settled, wait_for
from tests.system.inside.nics import IONIC, MLX5, READERS, adjtimex, fakephc

AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def check_conversions(daemon, name, read):
    """Take 50 stamps with `read`, and check their settled answers and bounds."""
    with daemon.open(name) as clock:
        truths = [read() for _ in range(50) if not time.sleep(0.02)]
        for truth in truths:
            answer = settled(clock, truth)
            assert truth.admits(answer), (name, truth, answer)
        assert min(clock.convert_many([t.stamp for t in truths]).bound_ns) < 100_000


def problems(**options):
    """Return the text of the problems that `doctor` reports. It must find at least one."""
    report = json.loads(cli("doctor", "--json", status=1, **options).stdout)
    return " ".join(problem["text"] for problem in report["problems"])


def test_both_nics_are_found_and_mlx5s_page_is_used_once_the_config_names_it(new_daemon):
    with fakephc("precise=1", "counter_register=0"), new_daemon("") as daemon:
        for nic in (IONIC, MLX5):
            truth = nic.phc()
            nic.phc_ctl("adj", f"{37 - (truth.stamp - truth.earliest_ns) / 1e9:.9f}")
        daemon.start()
        daemon.cli("wait", "--timeout", "60")
        check_conversions(daemon, "ionic_0", IONIC.cycles)
        assert daemon.wait_reason("mlx5_0", 'set source = "page"')["state"] == "lost"
        assert "mlx5_0 offers no counter register" in problems(env=daemon.env)
        daemon.reload(
            clock_config("ionic_0", "ionic_0") + clock_config("mlx5_0", "mlx5_0", source="page")
        )
        for name in READERS:
            daemon.wait_state(name, "tracking")
        clocks = daemon.clocks()
        assert [clocks[name]["source"] for name in READERS] == ["page", "ptp"] * 2
        assert [clocks["mlx5_0"][key] for key in ("khz", "stamp_bits", "wrap_bits")] == [
            156250,
            61,
            41,
        ]
        for name, read in READERS.items():
            check_conversions(daemon, name, read)
        for name in READERS:
            wait_for(
                lambda n=name: abs(daemon.metrics()["drift_ratio", n] - 25e-6) < 0.2e-6, "25 ppm"
            )
            assert daemon.metrics()["phc_offset_seconds", name] == pytest.approx(37, abs=0.01)
        print(
            {
                key: value
                for key, value in daemon.metrics().items()
                if key[0] in ("drift_ratio", "phc_offset_seconds")
            }
        )

        with daemon.open("mlx5_0") as clock:
            before, truth, after = MLX5.phc(), MLX5.cycles(), MLX5.phc()
            answer = settled(clock, truth)
            assert clock.convert(truth.stamp + (5 << 41)) == answer  # completions carry high bits
            on_phc = clock.convert(truth.stamp, to="phc")
            assert before.stamp - on_phc.bound_ns <= on_phc.time_ns <= after.stamp + on_phc.bound_ns
            with pytest.raises(phcsyncd.NoTime, match="out_of_range"):
                clock.convert(0x6553F100075BCD15)
            with pytest.raises(phcsyncd.TimescaleUnavailable, match="unset"):
                clock.convert(truth.stamp, to="tai")
            adjtimex(constant=37)
            tai = bracket(lambda: time.clock_gettime_ns(time.CLOCK_TAI))
            assert tai.stamp - tai.earliest_ns >= 37 * 10**9
            settled(clock, MLX5.cycles())
            assert clock.convert(truth.stamp, to="tai").time_ns == answer.time_ns + 37 * 10**9
            adjtimex(constant=0)

        packed = after.stamp // 10**9 << 32 | after.stamp % 10**9
        [row] = json.loads(
            daemon.cli("convert", "--clock", "mlx5_0", "--packed", "--json", packed).stdout
        )["times"]
        assert after.admits(phcsyncd.Time(int(row["time_ns"]), row["bound_ns"], 1, 0))

        report = json.loads(daemon.cli("doctor", "--json").stdout)
        ionic = next(device for device in report["devices"] if device["name"] == "ionic_0")
        assert (ionic["driver"], ionic["source"], ionic["timescale"][:3]) == (
            "ionic",
            "page",
            "TAI",
        )
        assert {clock["name"] for clock in report["clocks"] if clock["checked"]} >= set(READERS)
        assert IONIC.reads().precise == MLX5.reads().precise == 0  # offered, but not asked for


@pytest.mark.parametrize(
    "parameters", [("precise=1", "khz=1000000"), ("extended=0",)], ids=["precise", "basic"]
)
def test_the_precise_and_basic_ioctls_give_valid_answers(new_daemon, parameters):
    config = '[[clock]]\nname = "nic"\ndevice = "ionic_0"\ncross_timestamps = true'
    with fakephc(*parameters), new_daemon(config) as daemon:
        IONIC.phc_ctl("freq", 40_000)  # the nominal rate must not be read off a steered page
        daemon.start("nic", "nic.phc")
        assert daemon.clocks()["nic"]["khz"] == (10**6 if "precise=1" in parameters else 156_250)
        check_conversions(daemon, "nic", IONIC.cycles)
        before = IONIC.reads().precise
        check_conversions(daemon, "nic.phc", IONIC.phc)
        assert (IONIC.reads().precise > before) == ("precise=1" in parameters)


def test_late_and_renamed_devices_are_tracked_and_one_with_no_clock_is_listed(new_daemon):
    run("modprobe", "-a", "dummy", "crc32_generic", "rdma_rxe")
    run("ip", "link", "add", "lab0", "type", "dummy")
    run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "lab0")
    daemon = new_daemon("").start("cpu")
    rxe = daemon.wait_state("rxe0", "lost")
    assert "has no clock" in rxe["reason"] and not rxe["expected"]
    with fakephc():
        daemon.wait_state("ionic_0", "tracking")
        with daemon.open("ionic_0") as clock:
            early = IONIC.cycles()
            answer = settled(clock, early)
            run("rdma", "dev", "set", "ionic_0", "name", "rocep1s0")
            daemon.wait_state("rocep1s0", "tracking")
            late = IONIC.cycles()
            assert late.admits(settled(clock, late)) and settled(clock, late).epoch == answer.epoch
        with daemon.connect() as client:
            for name in ("ionic_0", "rocep1s0"):
                assert client.convert(name, [early.stamp])[0] == answer
        daemon.stop()
    with phcsyncd.open_history(daemon.state_dir, "rocep1s0") as history:
        assert history.convert(early.stamp) == answer
        assert late.admits(history.convert(late.stamp))
    run("rdma", "link", "delete", "rxe0")


def test_no_permission_on_the_phc_is_reported_with_a_hint(new_daemon):
    with fakephc(), new_daemon("", prefix=AS_NOBODY) as daemon:
        os.chown(daemon.folder, NOBODY, NOBODY)
        os.chmod(IONIC.ptp, 0o600)
        daemon.start("cpu")
        reason = daemon.wait_state("ionic_0", "lost")["reason"]
        found = problems(user=NOBODY, group=NOBODY, extra_groups=[], env=daemon.env)
        for text in (reason, found):
            assert f"no permission to open {IONIC.ptp}" in text and "udev rule" in text
        os.chmod(IONIC.ptp, 0o644)  # reading is all that it needs
        daemon.wait_state("ionic_0", "tracking")


def test_an_ionic_kernel_without_the_page_still_gives_its_phc(new_daemon):
    with fakephc("clock_page=0"), new_daemon("") as daemon:
        daemon.start("ionic_0.phc")
        assert "Linux 7.3" in daemon.wait_state("ionic_0", "lost")["reason"]
        assert "offers no clock page for ionic_0; cycles need Linux 7.3" in problems(env=daemon.env)


def test_doctor_reports_firmware_without_timestamps():
    with fakephc("timestamping=0"):
        assert "ionic_0 has no clock: its firmware offers no timestamps; update" in problems()
