"""UTC periods in exports and in `history info`, and the effect of corruption on them."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.history.catalogue import History
from phcsyncd.history.utc_history import UtcWriter
from tests.support.harness import cli
from tests.support.histories import FIRST, NIC, T0, S, export_of, seconds, time_of, write, write_nic
from tests.support.utc_histories import DAY, export_with_utc, read, record, steady, utc_of

OURS, THEIRS = steady(60), steady(60, T0 + 3, boot_id="boot-b")[::2]
OTHER_NIC = NIC._replace(clock="other", boot_id="boot-b")


@pytest.fixture
def state(tmp_path):
    """Return a state directory with a NIC's history and the periods OURS."""
    return record(write_nic(tmp_path / "state"), OURS)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Return the bytes of this host's UTC day file, of its export, and of another host's export."""
    ours = record(write_nic(tmp_path_factory.mktemp("ours")), OURS)
    theirs = record(write(tmp_path_factory.mktemp("theirs"), OTHER_NIC, seconds(9)), THEIRS)
    [day] = (ours / "utc").iterdir()
    return day.read_bytes(), export_with_utc(ours), export_with_utc(theirs)


def exported(output, source, *flags):
    """Run `history export`, and return the output's path."""
    cli("history", "export", "--history", source, "--output", output, *flags)
    return output


def segments_in(path):
    """Return each readable segment in a history, paired with its description."""
    runs = History(path, lambda _: None).runs()
    return {(r.description, s) for r in runs for s in r.segments(lambda _: None)}


def test_an_export_carries_the_periods_that_touch_its_span(state, tmp_path):
    span = "--since", T0 // S + 25, "--until", T0 // S + 45
    whole = exported(tmp_path / "whole.phch", state)
    assert read(whole) == (OURS, [])
    part = exported(tmp_path / "part.phch", whole, "--clock", "nic", *span)
    assert read(part) == (OURS[2:5], [])
    stamp = FIRST + 30 * S // 4
    assert phcsyncd.open_history(part, "nic").convert(stamp).time_ns == time_of(stamp)


def test_periods_change_nothing_of_an_exports_clocks(state, tmp_path):
    def runs(data):
        (path := tmp_path / "x.phch").write_bytes(data)
        return [run._replace(offset=0) for run in History(path, pytest.fail).runs()]

    assert runs(export_with_utc(state)) == runs(export_of(state))


def test_periods_are_exported_where_no_clock_has_segments(state, tmp_path):
    late = exported(tmp_path / "late.phch", state, "--clock", "nic", "--since", T0 // S + 505)
    assert read(late) == (OURS[50:], [])
    again = exported(tmp_path / "again.phch", late)
    assert again.read_bytes() == late.read_bytes()
    assert cli("history", "info", "--history", again).stdout == (
        "The bound to UTC is kept from 2023-11-14T22:21:40Z to 2023-11-14T22:23:20Z: "
        "10 periods in 2 kB.\n"
    )
    flags = "--history", late, "--output", tmp_path / "none", "--until", T0 // S
    assert "holds nothing in that span" in cli("history", "export", *flags, status=1).stderr


def test_an_export_never_replaces_a_utc_file(state):
    [day] = (state / "utc").iterdir()
    message = cli("history", "export", "--history", state, "--output", day, status=1).stderr
    assert "would overwrite" in message and read(state) == (OURS, [])


def test_hosts_keep_their_own_periods(samples, tmp_path):
    (joined := tmp_path / "joined.phch").write_bytes(samples[1] + samples[2] + samples[1])
    assert read(joined) == (OURS + THEIRS, [])
    assert read(exported(tmp_path / "both.phch", joined)) == (OURS + THEIRS, [])
    assert read(exported(tmp_path / "one.phch", joined, "--clock", "other")) == (THEIRS, [])


def test_a_period_that_was_exported_while_it_grew_counts_once(tmp_path):
    (folder := tmp_path / "exports").mkdir()
    writer = UtcWriter(str(tmp_path / "state"))
    for i, period in enumerate(OURS[:4]):
        writer.publish_growing(
            growing := period._replace(length_ns=S, until_ns=period.since_ns + S)
        )
        (folder / f"{i}.phch").write_bytes(export_with_utc(tmp_path / "state"))
        assert read(folder) == ([*OURS[:i], growing], [])
        writer.append(period)
    writer.close()
    assert read([folder, tmp_path / "state"]) == (OURS[:4], [])


def test_info_shows_span_size_and_corruption(state):
    [day] = (state / "utc").iterdir()
    data = day.read_bytes()
    day.write_bytes(data[:-100] + b"\xff" + data[-99:])
    shown = json.loads(cli("history", "info", "--json", "--history", state).stdout)
    span = {"since_ns": str(T0), "until_ns": str(T0 + 600 * S)}
    counts = {"periods": 59, "bounded_periods": 59, "boots": 1, "size_bytes": len(data)}
    assert shown["utc"] == span | counts
    assert len(shown["clocks"]) == 2 and [str(day) in text for text in shown["damage"]] == [True]
    text = cli("history", "info", "--history", state)
    assert "59 periods" in text.stdout and "damaged" in text.stderr


def test_only_the_sections_of_a_span_are_read(tmp_path):
    periods = steady(15_000, T0 // DAY * DAY, length_ns=DAY // 5000)
    data = bytearray(export_with_utc(record(write_nic(tmp_path / "state"), periods)))
    data[56 * 1000 + 3] ^= 1
    (path := tmp_path / "x.phch").write_bytes(data)
    assert len(History(path, pytest.fail).runs()) == 4
    assert read(path, periods[-1].until_ns) == (periods[-1:], [])
    found, [message] = read(path)
    assert len(found) == len(periods) - 1 and "record 1000 is damaged, at byte 56000" in message


def test_a_truncated_export_is_reported_and_the_export_after_it_is_intact(samples, tmp_path):
    _, ours, theirs = samples
    (path := tmp_path / "x.phch").write_bytes(theirs)
    their_segments, counts = segments_in(path), []
    for size in range(2 * 56, 140 * 56, 28):
        path.write_bytes(ours[:size] + theirs)
        found, damage = read(path)
        counts.append(len(found) - len(THEIRS))
        assert found == OURS[: counts[-1]] + THEIRS and damage
        assert segments_in(path) >= their_segments
    assert counts == sorted(counts) and set(counts) == set(range(len(OURS) + 1))


#: An edit to a file: a number that selects the place, the bytes to replace, and the new bytes.
EDITS = st.tuples(st.integers(0, 10**6), st.integers(0, 150), st.binary(max_size=150))


@example(False, [(5540, 141, b"")])  # three records of the first label
@given(st.booleans(), st.lists(EDITS, min_size=1, max_size=3))
def test_corruption_is_reported_loses_few_records_and_invents_none(samples, is_export, edits):
    whole = samples[1] + samples[2] if is_export else samples[0]
    truth, data = OURS + THEIRS * is_export, bytearray(whole)
    for place, size, junk in edits:
        at = place * 7919 % len(data)
        data[at : at + size] = junk if place % 2 else junk.ljust(size, b"\xaa")[:size]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.phch" if is_export else "x.phcu")
        path.write_bytes(whole)
        segments = {segment for _, segment in segments_in(path)} if is_export else set()
        path.write_bytes(data)
        found, damage = read(path)
        if is_export:
            left = {segment for _, segment in segments_in(path)}
            assert left <= segments and len(segments - left) <= 4 * len(edits)
    assert sorted(found) == [period for period in truth if period in found]
    if len(edits) == 1:  # several edits may destroy every copy of a label
        assert len(found) >= len(truth) - 4
    # Whole records that are cut out of a day's file look like a time when none was written.
    assert damage or found == truth or (len(whole) - len(data)) % 72 == 0 < len(whole) - len(data)


def test_a_file_that_is_no_history_is_refused_only_if_it_was_named(state, tmp_path):
    (tmp_path / "good.phch").write_bytes(export_with_utc(state))
    (tmp_path / "bad.phch").write_text("something else")
    found, [message] = read(tmp_path)
    assert found == OURS and "bad.phch is not a phcsyncd history" in message
    with pytest.raises(phcsyncd.Unavailable, match="not a phcsyncd history"):
        utc_of(tmp_path / "bad.phch", pytest.fail)
