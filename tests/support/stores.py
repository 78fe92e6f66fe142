"""Stores segments in shared memory or in a history, so that one test can run against both.

The two classes have the same methods: `put` stores a clock's segments, and `store` opens them.
"""

import pytest

from phcsyncd.history.catalogue import History
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from tests.support.histories import FIRST, T0, S, seconds, write
from tests.support.timelines import new_writer, update

PHC_FIRST = 5 * 10**17


class InHistory:
    """Stores segments in a history. Any warning from the reader fails the test."""

    def __init__(self, folder):
        self.folder = folder

    def put(self, about, segments):
        write(self.folder, about, segments)

    def store(self, name="nic"):
        return HistoryStore(History(self.folder, pytest.fail), name, pytest.fail)


class InSharedMemory:
    """Stores segments in timeline files, as a running daemon would publish them."""

    def __init__(self, folder):
        self.folder = folder

    def put(self, about, segments):
        bits = about.stamp_bits, about.wrap_bits
        writer = new_writer(
            self.folder,
            *bits,
            name=about.clock,
            is_phc=about.is_phc,
            may_lack_carry=about.may_lack_carry,
        )
        writer.publish(update(segments))

    def store(self, name="nic"):
        return SharedStore(name, str(self.folder))


def phc_seconds(count, after_s=0, **fields):
    """Return `count` one-second segments of a PHC, starting `after_s` seconds after T0."""
    return seconds(count, PHC_FIRST + after_s * S, T0 + after_s * S, count_ns=1, **fields)


def stamp_at(elapsed_ns):
    """Return the stamp of the default `nic` at `elapsed_ns` after T0."""
    return FIRST + elapsed_ns // 4
