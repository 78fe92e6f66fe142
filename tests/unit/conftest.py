"""Fixtures for the unit tests."""

import pytest

from tests.support.stores import InHistory, InSharedMemory


@pytest.fixture(params=[InHistory, InSharedMemory])
def kept(request, tmp_path):
    """Runs a test twice: with its segments in a history, and in shared memory."""
    return request.param(tmp_path)
