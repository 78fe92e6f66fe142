"""Runs the tests from `inside`. Each test here boots one guest or container."""

import pytest

pytestmark = pytest.mark.timeout(1800)


def test_nics_on_linux_6_12(lab):
    lab.guest(
        "6.12-amd64",
        "test_devices.py",
        "test_real_time.py",
        "test_precise.py",
        "test_read_budget.py",
        "test_disturbances.py",
        "test_checked.py",
        "test_own_clocks.py",
        "test_unit_on_nic.py",
        "test_utc.py",
        "test_utc_servers.py",
        "test_utc_unit.py",
    )


def test_timesyncd(lab):
    lab.add_timesyncd()
    lab.guest("6.12-amd64", "test_timesyncd.py")


def test_nics_on_linux_6_1(lab):
    lab.guest("amd64", "test_devices.py", "test_disturbances.py")


@pytest.mark.parametrize("suite", ["bookworm", "trixie"], ids=["252", "257"])
def test_units_under_systemd(lab, suite):
    lab.container(suite, "test_units.py")


def test_igb_briefly(lab):
    lab.drivers_guest("6.12-amd64", "test_drivers.py::test_igb_briefly", tree="bookworm")


def test_ptp4l_briefly(lab):
    lab.drivers_guest("6.12-amd64", "test_ptp4l.py::test_gptp_briefly")


@pytest.mark.release
def test_ptp4l_through_disturbances(lab):
    lab.drivers_guest("6.12-amd64", "test_ptp4l.py::test_through_disturbances")


@pytest.mark.release
@pytest.mark.parametrize(
    ("test", "kernel", "tree"),
    [
        ("test_igb", "6.12-amd64", "trixie"),
        ("test_igb", "newest", "trixie"),
        ("test_igb", "6.12-arm64", "arm64"),
        ("test_e1000e", "6.12-amd64", "trixie"),
        ("test_utc_while_ptp4l_steps_a_phc", "6.12-amd64", "trixie"),
        ("test_utc_while_ptp4l_steers_a_virtual_clock", "6.12-amd64", "trixie"),
        ("test_ptp_mock_and_a_virtual_clock_with_a_bound_socket", "6.12-netdevsim", "trixie"),
        ("test_a_nic_takes_the_name_that_another_has_left", "6.12-amd64", "trixie"),
        ("test_virtual_clocks_share_their_nics_budget_and_exclusion", "6.12-amd64", "trixie"),
    ],
)
def test_real_drivers(lab, test, kernel, tree):
    lab.drivers_guest(kernel, f"test_drivers.py::{test}", tree=tree)
