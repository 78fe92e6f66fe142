"""The writer of the UTC file in shared memory, and the state that a restarted daemon inherits."""

import os
import time

import pytest

from phcsyncd.answers import NO_BOUND
from phcsyncd.shm import utc
from phcsyncd.shm.seqlock import RETIRED_OFFSET
from phcsyncd.shm.utc import UtcFile, read_present
from phcsyncd.utc.period import UNCOVERED, PresentBound
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from tests.support.timelines import new_writer, segment, update

SYNC_STATUS = SyncStatus("chrony", SyncState.HOLDOVER, "192.0.2.1", 3)
PRESENT = PresentBound(
    SYNC_STATUS, 5, 10**18, -7, -12_000, 21, 1048, UtcTerms(1, 2, 3, 4, 5, 6), "5 µs"
)


def rows(file):
    """Return the file's table as pairs of a start time and a bound."""
    return list(zip(file.table.since_ns, file.table.bound_ns, strict=True))


def published(folder):
    """Return a new UTC file in which one span and `PRESENT` have been published."""
    file = UtcFile(folder)
    file.table.cover(100, 200, 30)
    file.publish(PRESENT)
    return file


def is_retired(reader):
    """Return whether the retired flag is set in the file that `reader` has open."""
    return any(os.pread(reader.fileno(), 8, RETIRED_OFFSET))


def test_the_next_daemon_reuses_the_file_and_inherits_its_state(tmp_path):
    assert read_present(tmp_path) is None
    first = UtcFile(tmp_path)
    assert (first.inherited, read_present(tmp_path), rows(first)) == (None, None, [])
    first.close()
    inode = (tmp_path / "utc/v1").stat().st_ino
    published(tmp_path).close()
    second = UtcFile(tmp_path)
    assert second.inherited == read_present(tmp_path) == PRESENT
    assert rows(second) == [(100, 30), (200, UNCOVERED)]
    assert (tmp_path / "utc/v1").stat().st_ino == inode
    second.close()


def test_only_the_latest_rows_are_kept(tmp_path):
    file = UtcFile(tmp_path)
    for i in range(utc.MAX_ROWS + 10):
        file.table.cover(i, i + 1, i)
    file.publish(PRESENT)
    file.close()
    file = UtcFile(tmp_path)
    assert (len(file.table), rows(file)[0]) == (utc.MAX_ROWS, (11, 11))
    file.close()


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 4096)])
def test_a_lost_file_is_made_again(tmp_path, lose):
    file = published(tmp_path)
    with open(tmp_path / "utc/v1", "rb") as reader:
        assert not file.is_lost
        lose(tmp_path / "utc/v1")
        assert file.is_lost
        file.repair()
        assert is_retired(reader)
    assert not file.is_lost
    assert read_present(tmp_path) == PRESENT
    file.close()


@pytest.mark.parametrize(
    "offset",
    [0, 8, 23, 128, utc.STATE_OFFSET + 55, utc.STATE_OFFSET + 1287],
    ids=["magic", "version", "state_offset", "boot_id", "row_count", "a row"],
)
def test_a_corrupt_file_or_one_from_another_boot_is_replaced(tmp_path, offset):
    published(tmp_path).close()
    with open(tmp_path / "utc/v1", "r+b") as reader:
        os.pwrite(reader.fileno(), b"\x7f", offset)
        file = UtcFile(tmp_path)
        assert (file.inherited, rows(file), is_retired(reader)) == (None, [], True)
    file.close()


def test_times_published_before_the_utc_file_existed_have_no_bound(tmp_path):
    newest = update([segment(1, time.time_ns(), 2**48, 10)])
    new_writer(tmp_path).publish(newest)
    file = UtcFile(tmp_path)
    assert rows(file) == [(0, NO_BOUND), (newest.newest[0], UNCOVERED)]
    file.close()


def test_a_reason_is_escaped_and_truncated_at_a_character_boundary(tmp_path):
    file = UtcFile(tmp_path)
    file.publish(PRESENT._replace(reason="\x1b[2J" + "µ" * 2000))
    assert read_present(tmp_path).reason == "\\x1b[2J" + "µ" * 510
    file.close()
