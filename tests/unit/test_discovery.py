"""Discovery of devices and the planning of their clocks, on a fake sysfs tree."""

import shutil

import pytest

from phcsyncd.daemon.config.planner import Planner
from phcsyncd.daemon.config.schema import ClockConfig, Config
from phcsyncd.sources.discovery import discover

A, B = "0000:03:00.0", "0000:04:00.0"


@pytest.fixture
def discover_in(tmp_path, monkeypatch):
    """Return a function that rebuilds the fake sysfs tree and returns the devices found in it.

    Each argument describes one PCI function: its address, driver, RDMA name, netdev and PTP name.
    """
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
    """Plan the configured clocks on these devices, and return each clock's identity by name."""
    config = Config(clock=[ClockConfig(**clock) for clock in clocks])
    return {name: planned.identity for name, planned in planner.plan(config, devices).items()}


def test_clocks_are_named_after_their_devices_and_the_driver_comes_from_sysfs(discover_in):
    devices = discover_in(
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
def test_a_configured_clock_follows_its_device_when_names_and_numbers_swap(discover_in, device):
    planner, clock = Planner(), {"name": "nic", "device": device}
    expected = {"nic": f"{A}/cycles", "nic.phc": f"{A}/phc"}
    before = discover_in(
        (A, "mlx5_core", "mlx5_0", "eth0", "ptp0"), (B, "mlx5_core", "mlx5_1", "eth1", "ptp1")
    )
    assert identities(planner, before, clock) == expected
    after = discover_in(
        (A, "mlx5_core", "rocep3s0", "eth1", "ptp1"), (B, "mlx5_core", "mlx5_0", "eth0", "ptp0")
    )
    assert identities(planner, after, clock) == expected


def test_planned_clocks_survive_a_firmware_reset_and_an_unplug(discover_in):
    planner = Planner()
    first = identities(planner, discover_in((A, "ionic", "ionic_0", "eth0", "ptp0")))
    assert (
        identities(planner, discover_in((A, "ionic", "", "eth0", "ptp0")))
        == identities(planner, discover_in())
        == first
    )


def test_unsafe_characters_in_a_device_name_are_replaced_in_the_clock_name(discover_in):
    names = identities(Planner(), discover_in((A, "x", '..a b"\x1b', "eth0", "")))
    assert list(names) == ["a_b__", "cpu"]
