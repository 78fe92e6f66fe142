"""Fixtures for the unit tests."""

import time

import pytest

from tests.support.stores import InHistory, InSharedMemory


@pytest.fixture(params=[InHistory, InSharedMemory])
def storage(request, tmp_path):
    """Run a test twice: with its segments stored in a history, and in shared memory."""
    return request.param(tmp_path)


@pytest.fixture
def set_zone():
    """Return a function that sets this process's time zone until the test ends."""

    def set_to(zone):
        patch.setenv("TZ", zone)
        time.tzset()

    with pytest.MonkeyPatch.context() as patch:
        yield set_to
    time.tzset()
