"""The daemon with cross timestamps configured, on a driver whose PRECISE ioctl is faulty."""

import contextlib

import pytest

from tests.support.harness import wait_for
from tests.system.inside.checker import AnswerChecker
from tests.system.inside.nics import IONIC, fakephc, set_parameter

CONFIG = '[[clock]]\nname = "nic"\ndevice = "ionic_0"\ncross_timestamps = true'
READERS = {"nic": IONIC.cycles, "nic.phc": IONIC.phc}
#: The daemon must soon stop calling a faulty ioctl, as a driver may log a line for each call.
MOST_FAULTY_CALLS = 10


@pytest.mark.parametrize("fault", ["precise_omits_raw=1", "precise_error_ns=300000"])
def test_a_precise_ioctl_that_is_faulty_from_the_start_is_tried_and_abandoned(new_daemon, fault):
    with (
        fakephc("precise=1", fault, nics="ionic"),
        new_daemon(CONFIG) as daemon,
        contextlib.closing(AnswerChecker(daemon.start(*READERS), READERS)) as checker,
    ):
        with checker.disturbance(touched=()):
            pass
        assert 0 < IONIC.reads().precise <= MOST_FAULTY_CALLS


def test_a_precise_ioctl_that_becomes_faulty_is_abandoned_and_answers_hold(new_daemon):
    with (
        fakephc("precise=1", nics="ionic"),
        new_daemon(CONFIG) as daemon,
        contextlib.closing(AnswerChecker(daemon.start(*READERS), READERS)) as checker,
    ):
        with checker.disturbance(touched=()):
            wait_for(lambda: IONIC.reads().precise > 2 * MOST_FAULTY_CALLS, "it to be trusted")
            set_parameter("precise_error_ns", -300_000)
            valid_calls = IONIC.reads().precise
        assert 0 < IONIC.reads().precise - valid_calls <= MOST_FAULTY_CALLS
