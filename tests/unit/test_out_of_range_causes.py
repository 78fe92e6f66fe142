"""Every `out_of_range` answer names its cause, in Python, in the commands and over the socket."""

import json
import re
from array import array

import pytest

import phcsyncd
from phcsyncd.columns import Column
from phcsyncd.convert.converter import (
    BatchColumn,
    Converter,
    Findings,
    InputSettings,
    convert_columns,
)
from phcsyncd.convert.window import WindowOptions
from phcsyncd.model.segment import SEGMENT, pack_segment
from phcsyncd.reader.causes import explain_cause
from phcsyncd.reader.clock import clock_over
from phcsyncd.status import Cause
from tests.support.harness import cli, simulated
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, write
from tests.support.stores import InHistory, InSharedMemory, phc_seconds, stamp_at

SWAPPED = int.from_bytes((FIRST + 7).to_bytes(8, "big"), "little")
PACKED = T0 // S << 32 | 5
#: These span 30 s. The middle 10 s were not recorded, and only the last 10 s have a TAI offset.
SEGMENTS = seconds(10) + seconds(10, stamp_at(20 * S), T0 + 20 * S, tai_offset_s=37)


def cause_of(store, stamp, **keywords):
    """Convert a stamp that must be out of range, and return the cause that the error explains."""
    with pytest.raises(phcsyncd.NoTime, match="out_of_range") as caught:
        clock_over(store).convert(stamp, **keywords)
    [cause] = (cause for cause in Cause if explain_cause(cause, stamp) in str(caught.value))
    return cause


@pytest.mark.parametrize("bits", [48, 64])
@pytest.mark.parametrize("near", [{}, {"near_ns": T0}])
def test_the_cause_follows_from_the_stamps_value(storage, bits, near):
    storage.put(NIC._replace(stamp_bits=bits, wrap_bits=bits), SEGMENTS)
    expected = {
        0: Cause.ZERO,
        SWAPPED: Cause.SWAPPED,
        PACKED: Cause.PACKED,
        FIRST - 1: Cause.TOO_OLD,
        5: Cause.TOO_OLD,
        stamp_at(11 * S): Cause.UNWATCHED,
        stamp_at(19 * S): Cause.UNWATCHED,
        stamp_at(3600 * S): Cause.AFTER_END if isinstance(storage, InHistory) else Cause.FUTURE,
    } | ({2**48 + 1: Cause.TOO_WIDE} if bits == 48 else {})
    assert {stamp: cause_of(storage.store(), stamp, **near) for stamp in expected} == expected


def test_the_cause_follows_from_the_window_or_timescale_requested(storage):
    storage.put(
        NIC, seconds(1) + seconds(1, stamp_at(2 * 86_400 * S), T0 + 2 * 86_400 * S, tai_offset_s=37)
    )
    storage.put(PHC, phc_seconds(1, after_s=5))
    assert cause_of(storage.store(), FIRST, near_ns=T0 + S, within_ns=S - 1) == Cause.BEYOND_WITHIN
    assert cause_of(storage.store(), FIRST, near_ns=T0 - 30 * 86_400 * S) == Cause.HALF_WRAP
    assert cause_of(storage.store(), FIRST, near_ns=T0, within_ns=0, to="tai") == Cause.NO_TAI
    assert cause_of(storage.store(), FIRST, to="phc") == Cause.NO_PHC


@pytest.mark.parametrize("until_ns", [T0 - S, T0 - 300 * 86_400 * S])
def test_a_window_that_ends_before_the_stamp_is_named_as_the_cause(tmp_path, until_ns):
    write(tmp_path, NIC, seconds(10))
    clock = phcsyncd.open_history(tmp_path, "nic", since_ns=until_ns - S, until_ns=until_ns)
    with pytest.raises(phcsyncd.NoTime, match="outside the window"):
        clock.convert(FIRST)
    options = "--history", tmp_path, "--since", until_ns - S, "--until", until_ns, "--json"
    done = cli("convert", "--clock", "nic", *options, FIRST, status=3)
    assert json.loads(done.stdout)["times"][0]["cause"] == "beyond_within"


def test_an_earlier_boots_stamp_is_old_and_not_in_the_future_if_near_says_so(tmp_path):
    storage = InSharedMemory(tmp_path)
    storage.put(NIC, SEGMENTS)
    assert cause_of(storage.store(), stamp_at(3600 * S), near_ns=T0 - 600 * S) == Cause.TOO_OLD


@pytest.mark.parametrize("near", [{}, {"near_ns": T0}])
def test_a_corrupt_record_is_named_as_the_cause(tmp_path, near):
    segments = seconds(3)
    for path in (write(tmp_path, NIC, segments) / "history/nic").iterdir():
        path.write_bytes(path.read_bytes().replace(pack_segment(segments[1]), bytes(SEGMENT.size)))
    with pytest.raises(phcsyncd.NoTime, match="record in the history is damaged"):
        phcsyncd.open_history(tmp_path, "nic").convert(stamp_at(3 * S // 2), **near)


def test_a_files_summary_counts_each_cause_and_gives_its_first_line(tmp_path):
    stamps = [FIRST, 0, "", 5, stamp_at(15 * S), 6, SWAPPED, stamp_at(31 * S), 2**50, 7, "x"]
    text = "id,stamp\n" + "".join(f"1,{stamp}\n" for stamp in stamps)
    convert = [
        "convert",
        "--clock",
        "nic",
        "--history",
        write(tmp_path, NIC, SEGMENTS),
        "--input",
        "-",
    ]
    stderr = cli(*convert, input=text, status=3).stderr
    assert re.findall(r"(\d+) out_of_range, first at line (\d+): (\w+ \w+ \w+)", stderr) == [
        ("1", "3", "it is zero"),
        ("1", "10", "it is too"),
        ("1", "8", "with its byte"),
        ("3", "5", "it is older"),
        ("1", "9", "it is after"),
        ("1", "6", "it is from"),
    ]
    assert "11 stamps: 1 settled, 8 out_of_range, 1 blank, 1 invalid" in stderr


def test_a_log_followed_over_many_wraps_keeps_its_causes_apart(tmp_path):
    """The counter wraps every 17 s, so each refused value was also recorded in another wrap."""
    storage, whole, findings = InHistory(tmp_path), seconds(100), Findings()
    storage.put(NIC._replace(stamp_bits=32, wrap_bits=32), whole[:40] + whole[65:])
    settings = InputSettings(WindowOptions(T0, until_ns=T0 + 150 * S))
    converter, log = Converter(storage.store(), settings), settings.new_log()
    for start in range(0, 150, 30):
        stamps = array("Q", (stamp_at(s * S + 400) % 2**32 for s in range(start, start + 30)))
        column = Column(stamps, lambda row, start=start: str(start + row))
        findings.merge(convert_columns(log, [BatchColumn(converter, column)])[1])
    log.finish()
    assert findings.summary()[:2] == [
        f"50 out_of_range, first at 100: {explain_cause(Cause.AFTER_END, 0)}",
        f"25 out_of_range, first at 40: {explain_cause(Cause.UNWATCHED, 0)}",
    ]


def test_the_daemon_gives_the_same_causes_with_or_without_shared_memory(daemon, tmp_path):
    now = simulated().stamp
    stamps = [0, 2**50, (now + 10**12) % 2**48, (now - 10**11) % 2**48]
    (tmp_path / "phcsyncd.sock").symlink_to(daemon.runtime_dir / "phcsyncd.sock")
    for folder in (daemon.runtime_dir, tmp_path):
        done = cli(
            "convert", "--clock", "sim", "--json", "--runtime-dir", folder, *stamps, status=3
        )
        rows = json.loads(done.stdout)["times"]
        assert [row["cause"] for row in rows] == ["zero", "too_wide", "future", "too_old"]
        assert done.stderr.splitlines() == [
            f"phcsyncd: {row['stamp']} is {row['status']}: {row['advice']}" for row in rows
        ]
