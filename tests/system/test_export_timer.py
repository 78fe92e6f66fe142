"""Runs the example timer for daily exports in a container, under each Debian's systemd."""

import pytest

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("suite", ["bookworm", "trixie"], ids=["252", "257"])
def test_the_export_timer_under_systemd(lab, suite):
    lab.container(suite, "test_export_timer.py")
