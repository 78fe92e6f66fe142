"""The UTC history on disk: its writer and its reader."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import Unavailable
from phcsyncd.history.utc_history import UtcWriter, forget_utc_days
from phcsyncd.history.utc_records import FIELDS
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from tests.support.harness import ROOT, wait_for
from tests.support.histories import T0, S
from tests.support.utc_histories import (
    DAY,
    FIRST_SERVER,
    export_with_utc,
    read,
    record,
    steady,
    utc_of,
)

MIDNIGHT = T0 // DAY * DAY
TODAY = "utc/2023-11-14.phcu"
YEAR = 365 * DAY


def cut_to(period, length_ns):
    """Return the period shortened to `length_ns`."""
    return period._replace(length_ns=length_ns, until_ns=period.since_ns + length_ns)


def with_crc(body):
    """Return a record's body followed by its CRC-32."""
    return body + struct.pack("<I", zlib.crc32(body))


def documented_records(label, key=None):
    """Return the records of one label and one period, built from the layout in docs/history.md."""
    text = json.dumps(label).encode()
    key = zlib.crc32(text) if key is None else key
    parts = [text[at : at + 56] for at in range(0, len(text), 56)]
    bodies = [struct.pack("<BB5xB56sI", i, len(parts), 0x80, p, key) for i, p in enumerate(parts)]
    bodies.append(struct.pack("<5q7I", 10, 20, T0, T0 + 11, 99, 1, 2, 3, 4, 5, 1 << 26 | 3, key))
    return b"".join(map(with_crc, bodies))


LABEL = {"boot_id": "b", "source": "ptp4l", "state": 2, "reference": "gm", "stratum": 6}
LABEL |= {"watched": True}

SYNC_STATUSES = st.builds(
    SyncStatus,
    st.sampled_from(["chrony", "none"]),
    st.sampled_from(SyncState),
    st.text(max_size=60),
)


@st.composite
def period_sequences(draw):
    """Draw the periods of a few boots, which may last for days and contain steps of years."""
    periods = []
    for boot in range(draw(st.integers(1, 3))):
        raw_ns, time_ns = draw(st.integers(0, 20 * S)), T0 + draw(st.integers(-DAY, DAY))
        for _ in range(draw(st.integers(1, 8))):
            length_ns = draw(st.sampled_from([1, 10 * S, 3600 * S, 9 * DAY]))
            step_ns = draw(st.sampled_from([0, 0, 7, -S, 3 * 3600 * S, -2 * DAY, YEAR, -YEAR]))
            terms = UtcTerms(*draw(st.lists(st.integers(0, 2**26), min_size=6, max_size=6)))
            bound_ns = draw(st.sampled_from([sum(terms), 30 * YEAR + 1, NO_BOUND]))
            times = raw_ns, length_ns, time_ns, (time_ns := time_ns + length_ns + step_ns)
            rest = draw(SYNC_STATUSES), bound_ns, terms, draw(st.booleans())
            periods.append(UtcPeriod(f"boot-{boot}", *times, *rest))
            raw_ns += length_ns + draw(st.sampled_from([0, 0, 0, S]))
    return periods


def by_boot(periods):
    """Return the periods sorted by boot. The sort is stable, so each boot keeps its order."""
    return sorted(periods, key=lambda period: period.boot_id)


@settings(max_examples=60)
@given(period_sequences(), st.data())
def test_each_period_that_touches_a_span_is_read_once(periods, data):
    edges = [edge for period in periods for span in period.spans for edge in span]
    near = st.builds(int.__add__, st.sampled_from(edges), st.sampled_from([-DAY, -1, 0, 1, DAY]))
    since_ns, until_ns = sorted([data.draw(near), data.draw(near)])
    touching = [p for p in periods if any(a <= until_ns and b >= since_ns for a, b in p.spans)]
    with tempfile.TemporaryDirectory() as folder:
        state, copy = record(Path(folder, "state"), periods), Path(folder, "copy.phch")
        copy.write_bytes(export_with_utc(state))
        for paths in (state, copy, [copy, state]):
            found, warnings = read(paths)
            assert (by_boot(found), warnings) == (periods, [])
            assert by_boot(read(paths, since_ns, until_ns)[0]) == touching
            assert read(paths, boots={"boot-1"})[0] == [p for p in periods if p.boot_id == "boot-1"]
            history = utc_of(paths, warnings.append)
            assert history.span() == (min(edges), max(edges))
            assert history.boots() == {period.boot_id for period in periods}


@given(st.lists(st.integers(0, 2**60) | st.integers(2**27 - 2, 2**27), min_size=6, max_size=6))
def test_large_terms_are_rounded_up_and_stay_within_the_bound(terms):
    period = steady(1)[0]._replace(terms=UtcTerms(*terms), bound_ns=sum(terms))
    with tempfile.TemporaryDirectory() as folder:
        [found], _ = read(record(folder, [period]))
    assert all(a <= b <= a + (a >> 25) for a, b in zip(terms, found.terms, strict=True))
    assert found.bound_ns == sum(found.terms)


def test_a_day_of_changing_status_is_under_a_megabyte_and_one_block_for_numpy(tmp_path):
    periods = steady(13_000, MIDNIGHT, length_ns=DAY // 13_000)
    assert (record(tmp_path, periods) / TODAY).stat().st_size < 10**6
    [block] = utc_of(tmp_path, pytest.fail).blocks()
    table = np.frombuffer(block.records, FIELDS)
    assert table["bound_ns"].tolist() == [period.bound_ns for period in periods]
    assert [block.labels[key].sync_status for key in table["key"]] == [
        p.sync_status for p in periods
    ]


def test_only_the_days_of_a_span_are_read(tmp_path):
    periods = steady(24 * 9, MIDNIGHT, length_ns=3600 * S)
    (record(tmp_path, periods) / "utc/2023-11-17.phcu").write_bytes(b"spoilt")
    assert read(tmp_path, MIDNIGHT + 6 * DAY + 1, MIDNIGHT + 6 * DAY + 2) == ([periods[144]], [])
    assert utc_of(tmp_path, pytest.fail).span() == (MIDNIGHT, MIDNIGHT + 9 * DAY)
    assert read(tmp_path)[1]


def test_a_history_with_no_utc_part_is_empty(tmp_path):
    for path in (tmp_path, ROOT / "tests/data/history-v1.phch"):
        history = utc_of(path, pytest.fail)
        assert (history.span(), history.boots(), list(history.periods())) == (None, set(), [])
    with pytest.raises(Unavailable, match="can't read the history in"):
        utc_of(tmp_path / "missing", pytest.fail)


def test_the_documented_format_is_read_and_unknown_records_and_keys_are_ignored(tmp_path):
    unknown_kind = with_crc(struct.pack("<7xB60x", 0x90))
    (tmp_path / "a.phcu").write_bytes(unknown_kind + documented_records(LABEL | {"rack": "h"}))
    sync_status, terms = (
        SyncStatus("ptp4l", SyncState.HOLDOVER, "gm", 6),
        UtcTerms(1, 2, 3, 4, 5, 6),
    )
    assert read(tmp_path) == ([UtcPeriod("b", 20, 10, T0, T0 + 11, sync_status, 99, terms)], [])


@pytest.mark.parametrize("name", ["utc-v1.phcu", "utc-v1.phch"])
def test_version_1_is_still_read(name):
    assert read(ROOT / "tests/data" / name) == (steady(12), [])


def test_a_newer_version_is_refused_by_name(tmp_path):
    with (record(tmp_path, steady(3)) / TODAY).open("ab") as file:
        file.write(with_crc(struct.pack("<7sBI56x", b"PHCUTC", 0x81, 2)))
    with pytest.raises(Unavailable, match=r"2023-11-14\.phcu has UTC format version 2; upgrade"):
        read(tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        documented_records(LABEL | {"state": 9}),
        documented_records(LABEL | {"watched": "no"}),
        documented_records([]),
        documented_records(LABEL)
        + documented_records(LABEL | {"boot_id": "c"}, zlib.crc32(json.dumps(LABEL).encode())),
    ],
    ids=["state", "type", "shape", "shared key"],
)
def test_a_period_with_an_invalid_or_ambiguous_label_is_not_used(tmp_path, data):
    (tmp_path / "a.phcu").write_bytes(data)
    found, [warning] = read(tmp_path)
    assert not found and "lost the record of their boot and synchronisation status" in warning


def test_a_lost_block_of_the_disk_costs_only_its_own_periods(tmp_path):
    periods = steady(400)
    with (record(tmp_path, periods) / TODAY).open("r+b") as file:
        file.write(bytes(4096))
    found, [warning] = read(tmp_path)
    assert found == periods[-len(found) :] and len(found) > 400 - 4096 // 72
    assert "bytes 0 to 4103 are damaged" in warning


# ---- The writer ----


def test_the_growing_period_is_seen_and_counts_once(tmp_path):
    writer, periods = UtcWriter(str(tmp_path)), steady(3)
    for i, period in enumerate(periods):
        for length_ns in (0, S, 2 * S):
            writer.publish_growing(growing := cut_to(period, length_ns))
            assert read(tmp_path) == ([*periods[:i], growing], [])
        writer.publish_growing(period._replace(bound_ns=1))
        writer.append(period)
        assert read(tmp_path) == (periods[: i + 1], [])
    writer.close()
    assert os.listdir(tmp_path / "utc") == ["2023-11-14.phcu"]


def test_one_torn_slot_of_the_growing_period_is_tolerated_but_two_are_reported(tmp_path):
    writer, [period] = UtcWriter(str(tmp_path)), steady(1)
    writer.publish_growing(cut_to(period, S))
    writer.publish_growing(period)
    writer.close()
    with (tmp_path / "utc/open.phcu").open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"x" * 100, 4096 + 200)
        assert read(tmp_path) == ([cut_to(period, S)], [])
        os.pwrite(file.fileno(), b"x" * 100, 200)
    found, [warning] = read(tmp_path)
    assert not found and "open.phcu is damaged" in warning


BUSY_WRITER = """
import itertools, sys
from tests.support.utc_histories import *
writer = UtcWriter(sys.argv[1])
for i in itertools.count():
    [period] = steady(1, T0 + i * S, i * S, S)
    for length_ns in range(1, 50):
        writer.publish_growing(period._replace(length_ns=length_ns))
    writer.append(period)
"""


def test_a_writer_is_read_while_busy_and_loses_nothing_when_killed(tmp_path):
    def has_many():
        found, warnings = read(tmp_path)
        assert [period.raw_ns for period in found] == [i * S for i in range(len(found))]
        assert not warnings
        return len(found) > 500

    with subprocess.Popen([sys.executable, "-c", BUSY_WRITER, tmp_path], cwd=ROOT) as process:
        try:
            wait_for(has_many)
        finally:
            process.kill()
    left, _ = read(tmp_path)
    later = steady(1, T0 + DAY, boot_id="boot-b")
    assert read(record(tmp_path, later))[0] == left + later
    assert not (tmp_path / "utc/open.phcu").exists()


def test_the_next_writer_keeps_the_period_that_was_left_growing(tmp_path):
    first, second = steady(2)
    UtcWriter(str(tmp_path)).publish_growing(first)
    writer = UtcWriter(str(tmp_path))
    for length_ns in (1, 2, 3):
        writer.publish_growing(cut_to(second, length_ns))
    assert read(tmp_path) == ([first, cut_to(second, 3)], [])


def test_a_torn_tail_costs_one_period(tmp_path):
    periods = steady(20)
    path = record(tmp_path, periods[:10]) / TODAY
    os.truncate(path, path.stat().st_size - 5)
    found, [warning] = read(record(tmp_path, periods[10:]))
    assert found == periods[:9] + periods[10:] and "damaged" in warning


@pytest.mark.parametrize("written", [0, 5])
def test_a_full_disk_leaves_no_damage(tmp_path, written):
    writer, periods = UtcWriter(str(tmp_path)), steady(8)
    for period in periods[:written]:
        writer.append(period)
    room = (tmp_path / TODAY).stat().st_size + 30 if written else 30
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.append(periods[written])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(tmp_path) == (periods[:written], [])
    for period in periods[written:]:
        writer.append(period)
    writer.close()
    assert read(tmp_path) == (periods, [])


def replace_by_another(path):
    """Replace a day file with one that another boot wrote."""
    other = record(path.parent.parent / "other", steady(4, boot_id="other")) / TODAY
    other.rename(path)


@pytest.mark.parametrize(
    "lose",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: shutil.rmtree(path.parent.parent),
        replace_by_another,
    ],
    ids=["removed", "emptied", "written over", "folder removed", "replaced"],
)
def test_the_writer_begins_again_when_its_file_is_lost(tmp_path, lose):
    writer, periods = UtcWriter(str(tmp_path / "state")), steady(9)
    for i, period in enumerate(periods):
        if i == 4:
            lose(tmp_path / "state" / TODAY)
        writer.publish_growing(period)
        writer.append(period)
    writer.close()
    assert read(tmp_path / "state", boots={"boot-a"})[0] == periods[4:]


def test_any_user_may_read_the_files(tmp_path):
    mask = os.umask(0o077)
    try:
        UtcWriter(str(record(tmp_path, steady(1)))).publish_growing(steady(2)[1])
    finally:
        os.umask(mask)
    modes = [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o755, 0o644, 0o644]


def test_a_file_removed_while_the_history_is_open_is_named_in_a_warning(tmp_path):
    periods, warnings = steady(20, MIDNIGHT, length_ns=DAY), []
    history = utc_of(record(tmp_path, periods), warnings.append)
    assert history.boots() == {"boot-a"}
    (tmp_path / TODAY).unlink()
    assert list(history.periods()) == periods[1:]
    assert len(warnings) == 1 and "2023-11-14.phcu was moved" in warnings[0]


def test_old_days_expire_and_a_long_period_only_by_its_end(tmp_path):
    stops = [steady(1, MIDNIGHT - 9 * DAY, 0, n * DAY, f"stop-{n}")[0] for n in (3, 16)]
    stops[0] = stops[0]._replace(since_ns=MIDNIGHT - 10 * DAY)
    days = steady(10, MIDNIGHT, length_ns=DAY)
    state_dir = str(record(tmp_path, stops + days))
    (tmp_path / "utc/notes.txt").touch()
    forget_utc_days(state_dir, None, MIDNIGHT + 20 * YEAR)
    assert len(read(tmp_path)[0]) == 12
    forget_utc_days(state_dir, 3, MIDNIGHT + 9 * DAY)
    assert read(tmp_path) == ([stops[1], *days[6:]], [])
    forget_utc_days(state_dir, 0, MIDNIGHT + 9 * DAY)
    assert sorted(os.listdir(tmp_path / "utc")) == ["2023-11-23.phcu", "notes.txt"]


def test_a_clock_that_is_years_ahead_expires_nothing(tmp_path):
    days = steady(6, MIDNIGHT, length_ns=DAY)
    ahead = UtcPeriod("boot-b", 0, S, T0 + 20 * YEAR, T0 + 20 * YEAR + S, FIRST_SERVER)
    state_dir = str(record(tmp_path, [*days, ahead]))
    for now_ns in (ahead.until_ns, ahead.until_ns, 0, days[-1].since_ns):
        forget_utc_days(state_dir, 5, now_ns)
    assert read(tmp_path) == ([*days, ahead], [])
