"""Fixtures for the unit tests."""

import pytest

from tests.support.stores import InHistory, InSharedMemory


@pytest.fixture(params=[InHistory, InSharedMemory])
def storage(request, tmp_path):
    """Run a test twice: with its segments stored in a history, and in shared memory."""
    return request.param(tmp_path)
