"""Discovery and planning, over a sysfs tree of plain files and links."""

import shutil

import pytest

from phcsyncd.daemon.config.planner import Planner
from phcsyncd.daemon.config.schema import ClockConfig, Config
from phcsyncd.sources.discovery import discover

A, B = "0000:03:00.0", "0000:04:00.0"


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Lays out sysfs anew from (address, driver, RDMA name, netdev, PTP name) for each function."""
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "sys"))

    def lay_out(*functions):
        shutil.rmtree(tmp_path / "sys", ignore_errors=True)
        for number, (address, driver, rdma, netdev, ptp) in enumerate(functions):
            function = tmp_path / "sys/devices" / address
            (function / "net" / netdev).mkdir(parents=True)
            (function / "ptp" / ptp).mkdir(parents=True)
            (function / "driver").symlink_to(f"../../drivers/{driver}")
            for kind, name in (
                ("infiniband", rdma),
                ("ptp", ptp),
                ("infiniband_verbs", rdma and f"uverbs{number}"),
            ):
                if name:
                    (entry := tmp_path / "sys/class" / kind / name).mkdir(parents=True)
                    (entry / "device").symlink_to(function)
                    (entry / "ibdev").write_text(rdma)
        return discover()

    return lay_out


def identities(planner, devices, *clocks):
    config = Config(clock=[ClockConfig(**clock) for clock in clocks])
    return {name: planned.identity for name, planned in planner.plan(config, devices).items()}


def test_names_and_a_driver_that_the_name_belies(found):
    devices = found(
        (A, "ionic", "mlx5_0", "eth0", "ptp1"),
        (B, "ice", "", "eth1", "ptp0"),
        ("kvm", "kvm", "", "", "ptp2"),
    )
    assert (devices[0].driver, devices[0].uverbs_path, devices[0].ptp_path) == (
        "ionic",
        "/dev/infiniband/uverbs0",
        "/dev/ptp1",
    )
    assert list(identities(Planner(), devices)) == [
        "mlx5_0",
        "mlx5_0.phc",
        "eth1.phc",
        "ptp2.phc",
        "cpu",
    ]


@pytest.mark.parametrize("device", ["mlx5_0", "eth0", A, "03:00.0", "/dev/ptp0"])
def test_a_configured_clock_follows_its_device_when_names_and_numbers_swap(found, device):
    planner, clock = Planner(), {"name": "nic", "device": device}
    expected = {"nic": f"{A}/cycles", "nic.phc": f"{A}/phc"}
    before = found(
        (A, "mlx5_core", "mlx5_0", "eth0", "ptp0"), (B, "mlx5_core", "mlx5_1", "eth1", "ptp1")
    )
    assert identities(planner, before, clock) == expected
    after = found(
        (A, "mlx5_core", "rocep3s0", "eth1", "ptp1"), (B, "mlx5_core", "mlx5_0", "eth0", "ptp0")
    )
    assert identities(planner, after, clock) == expected


def test_clocks_outlast_a_firmware_reset_and_an_unplug(found):
    planner = Planner()
    first = identities(planner, found((A, "ionic", "ionic_0", "eth0", "ptp0")))
    assert (
        identities(planner, found((A, "ionic", "", "eth0", "ptp0")))
        == identities(planner, found())
        == first
    )


def test_a_strange_device_name_stays_a_plain_file_name(found):
    names = identities(Planner(), found((A, "x", '..a b"\x1b', "eth0", "")))
    assert list(names) == ["a_b__", "cpu"]
