"""PTP_SYS_OFFSET_PRECISE is configured, and the driver's answers are false."""

import contextlib

import pytest

from tests.support.harness import wait_for
from tests.system.inside.nics import IONIC, fakephc, set_parameter
from tests.system.inside.scene import Scene

CONFIG = '[[clock]]\nname = "nic"\ndevice = "ionic_0"\ncross_timestamps = true'
READERS = {"nic": IONIC.cycles, "nic.phc": IONIC.phc}
#: A driver may log a line for each call.
MOST_CALLS_TO_A_LIAR = 10


@pytest.mark.parametrize("lie", ["precise_omits_raw=1", "precise_error_ns=300000"])
def test_one_that_lies_from_the_start_is_tried_and_left_alone(new_daemon, lie):
    with (
        fakephc("precise=1", lie, nics="ionic"),
        new_daemon(CONFIG) as daemon,
        contextlib.closing(Scene(daemon.start(*READERS), READERS)) as scene,
    ):
        with scene.upset(touched=()):
            pass
        assert 0 < IONIC.reads().precise <= MOST_CALLS_TO_A_LIAR


def test_one_that_begins_to_lie_spoils_no_answer(new_daemon):
    with (
        fakephc("precise=1", nics="ionic"),
        new_daemon(CONFIG) as daemon,
        contextlib.closing(Scene(daemon.start(*READERS), READERS)) as scene,
    ):
        with scene.upset(touched=()):
            wait_for(lambda: IONIC.reads().precise > 2 * MOST_CALLS_TO_A_LIAR, "it to be trusted")
            set_parameter("precise_error_ns", -300_000)
            honest_calls = IONIC.reads().precise
        assert 0 < IONIC.reads().precise - honest_calls <= MOST_CALLS_TO_A_LIAR
