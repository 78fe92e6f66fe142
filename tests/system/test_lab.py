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
        "test_unit_on_nic.py",
        "test_utc.py",
        "test_utc_unit.py",
    )


def test_nics_on_linux_6_1(lab):
    lab.guest("amd64", "test_devices.py", "test_disturbances.py")


@pytest.mark.parametrize("suite", ["bookworm", "trixie"], ids=["252", "257"])
def test_units_under_systemd(lab, suite):
    lab.container(suite, "test_units.py")
