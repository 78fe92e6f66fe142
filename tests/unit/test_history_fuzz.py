"""Randomly corrupted histories must give each stamp its original answer, or no time.

Each case records several boots, stores them as day files or exports, and corrupts those files
before or after a reader opens them. PHCSYNCD_FUZZ_EXAMPLES sets the number of cases in the slow
test.
"""

import contextlib
import os
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import phcsyncd
from phcsyncd.model.segment import pack_segment
from phcsyncd.units import NS_PER_DAY
from tests.support.histories import NIC, PHC, T0, S, export_of, seconds, write

RECORD_BYTES = 56
COUNTS_PER_S = S // 4
MIDNIGHT = T0 + -T0 % NS_PER_DAY
EXAMPLES = int(os.environ.get("PHCSYNCD_FUZZ_EXAMPLES", 250))


class Boot(NamedTuple):
    """One epoch of the counter, which begins `pause_s` after the previous one ends."""

    pause_s: int
    #: The counter's value at its start, in seconds. Boots often repeat each other's values.
    uptime_s: int
    #: How long each run of the daemon lasts. The daemon is restarted between runs.
    runs_s: list[int]
    #: Whether the host rebooted. If not, the counter was reset within the same boot.
    is_new: bool


class Corruption(NamedTuple):
    """One change to one of the history's files."""

    kind: str
    file: int
    #: Where the change begins, as a fraction of the file's length.
    at: float
    length: int


BOOTS = st.builds(
    Boot,
    st.sampled_from([0, 3, 40, 86_400]),
    st.integers(1, 60),
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.booleans(),
)
CORRUPTIONS = st.builds(
    Corruption,
    st.sampled_from(["flip", "zero", "zero start", "noise", "cut", "empty", "splice", "move"]),
    st.integers(0, 11),
    st.integers(0, 999).map(lambda n: n / 1000),
    st.one_of(st.integers(1, 120), st.integers(1, 4000)),
)
CASES = {
    "bits": st.sampled_from([32, 33, 35, 48]),
    "boots": st.lists(BOOTS, min_size=1, max_size=4),
    "route": st.sampled_from(["days", "export", "twice", "overlapping", "folder"]),
    "corruptions": st.lists(CORRUPTIONS, min_size=1, max_size=3),
    "is_already_open": st.booleans(),
}


def record(state_dir, bits, boots):
    """Write a history that crosses midnight, and return the segments of `nic`."""
    segments, time_ns, boot_id = [], MIDNIGHT - 20 * S + 7, 0
    for epoch, boot in enumerate(boots, 1):
        time_ns, boot_id = time_ns + boot.pause_s * S, boot_id + boot.is_new
        first = boot.uptime_s * COUNTS_PER_S % 2**bits
        nic = NIC._replace(boot_id=f"boot-{boot_id}", stamp_bits=bits, wrap_bits=bits)
        for count in boot.runs_s:
            segments += (run := seconds(count, first, time_ns, epoch=epoch))
            write(state_dir, nic, run)
            phc = seconds(count, time_ns, time_ns, count_ns=1, epoch=epoch)
            write(state_dir, PHC._replace(boot_id=nic.boot_id), phc)
            first, time_ns = run[-1].end, run[-1].end_ns
    return segments


def files_by(route, state_dir, segments):
    """Return the contents by path of the day files or the exports that `route` names."""
    if route == "days":
        return {path: path.read_bytes() for path in sorted(state_dir.glob("history/nic/*"))}
    spans = [range(2**63)] * (1 + (route == "twice"))
    if route in ("overlapping", "folder"):
        third = len(segments) // 3
        spans = [range(segments[third].time_ns, 2**63), range(segments[-third - 1].end_ns)]
    (state_dir / "out").mkdir()
    return {state_dir / f"out/{i}.phch": export_of(state_dir, s) for i, s in enumerate(spans)}


def corrupted(data, corruptions):
    """Return the corrupted bytes, and the numbers of the records that are still intact."""
    left, cut_out = bytearray(data), range(0)
    for kind, _, share, length in corruptions:
        at = int(share * len(left))
        end = min(at + length, len(left))
        if kind == "flip" and left:
            left[at] ^= 1 << length % 8
        elif kind in ("zero", "zero start"):
            at *= kind == "zero"
            left[at:end] = bytes(end - at)
        elif kind == "noise":
            left[at:end] = random.Random(length).randbytes(end - at)
        elif kind in ("cut", "empty", "move"):
            del left[at if kind == "cut" else 0 :]
        elif kind == "splice":
            cut_out = range(at, end)
    intact = {
        at // RECORD_BYTES
        for at in range(0, len(data), RECORD_BYTES)
        if left[at : at + RECORD_BYTES] == data[at : at + RECORD_BYTES]
        and not (at < cut_out.stop and cut_out.start < at + RECORD_BYTES)
    }
    del left[cut_out.start : cut_out.stop]
    return bytes(left), intact


def survivors(data, intact):
    """Yield each intact segment, and whether every part of its description is intact too.

    Byte 40 of a record is 0x80 in a part of a description, and less in a segment. Byte 41 numbers
    the part, and bytes 48 to 51 link a segment to its description.
    """
    parts = {}
    for number in range(len(data) // RECORD_BYTES):
        record = data[number * RECORD_BYTES :][:RECORD_BYTES]
        seen = parts.setdefault(record[48:52], {})
        if record[40] == 0x80:
            seen[record[41]] = seen.get(record[41]) or number in intact
        elif record[40] < 0x80 and number in intact:
            yield record[:48], all(seen.values())


def ask(clock, queries):
    """Return the answer to each query, which is a stamp and its `near_ns`."""
    return [clock.convert_many([stamp], near_ns=near_ns)[0] for stamp, near_ns in queries]


def save(route, files, corruptions=()):
    """Write the files, or move away those that a corruption moves.

    On every route but "days" and "folder", the exports are concatenated into one file.
    """
    for i, (path, data) in enumerate(files.items()):
        if any(
            corruption.kind == "move" and corruption.file % len(files) == i
            for corruption in corruptions
        ):
            path.rename(path.with_suffix(".moved"))
        elif route in ("days", "folder"):
            path.write_bytes(data)
        else:
            path.with_name("0.phch").write_bytes(b"".join(files.values()))
            return


def check(bits, boots, route, corruptions, is_already_open):
    """Record and corrupt a history, and assert that no answer is wrong or needlessly lost."""
    with tempfile.TemporaryDirectory() as name:
        state_dir = Path(name)
        segments = record(state_dir, bits, boots)
        files = files_by(route, state_dir, segments)
        path = state_dir if route == "days" else state_dir / "out"
        save(route, files)

        # Each segment gets three queries: with no near_ns, its own time, and a random segment's.
        rng, queries = random.Random(len(segments)), []
        for segment in segments:
            stamp = (segment.first + COUNTS_PER_S // 2) % 2**bits
            other_time_ns = rng.choice(segments).time_ns + rng.randrange(S)
            queries += [(stamp, n) for n in (None, segment.time_ns + S // 2, other_time_ns)]
        original = ask(phcsyncd.open_history(path, "nic"), queries)
        assert [a.time_ns for a in original[1::3]] == [s.time_ns + S // 2 for s in segments]

        left, found, described = {}, set(), set()
        for i, (file, data) in enumerate(files.items()):
            left[file], intact = corrupted(
                data, [h for h in corruptions if h.file % len(files) == i]
            )
            if is_already_open and left[file] != data:
                intact = set()  # the reader may treat a changed file as a different one
            for segment, has_description in survivors(data, intact):
                (described if has_description else found).add(segment)

        if is_already_open:
            clock = phcsyncd.open_history(path, "nic")
            save(route, left, corruptions if route in ("days", "folder") else ())
            described = described if route in ("days", "folder") else set()
            answers = ask(clock, queries)
        else:
            assume(is_detectable(route, files, left, segments, found | described))
            save(route, left)
            answers = [phcsyncd.Time(0, 0, phcsyncd.Status.OUT_OF_RANGE, 0)] * len(queries)
            with contextlib.suppress(phcsyncd.NoSuchClock):
                answers = ask(phcsyncd.open_history(path, "nic"), queries)
                # An export of the corrupt history must not hide the corruption.
                (state_dir / "again.phch").write_bytes(export_of(path))
                again = ask(phcsyncd.open_history(state_dir / "again.phch", "nic"), queries)
                assert wrong(queries, original, again) == []

    assert wrong(queries, original, answers) == []
    is_one_line = bits == 48 and len(boots) == 1
    for i, segment in enumerate(segments):
        if pack_segment(segment) in described:
            assert answers[3 * i + 1] == original[3 * i + 1]
            assert not (is_one_line and route == "days") or answers[3 * i] == original[3 * i]


def wrong(queries, original, answers):
    """Return the queries whose answer has a time and differs from the original answer."""
    rows = zip(queries, original, answers, strict=True)
    return [(q, then, now) for q, then, now in rows if now.status.has_time and now != then]


def is_detectable(route, files, left, segments, found):
    """Return whether a reader could detect the corruption.

    Some corruption leaves a file that the daemon could have written. docs/history.md lists those
    cases.
    """
    kept = [segment for segment in segments if pack_segment(segment) in found]
    if route in ("export", "twice"):
        return True
    if route != "days":
        return all(has_description_of_nic(files[path], data) for path, data in left.items())
    lost_bytes = [len(files[path]) - len(data) for path, data in left.items() if data]
    is_cut_cleanly = any(count and count % RECORD_BYTES == 0 for count in lost_bytes)
    return kept and kept[-1].epoch == segments[-1].epoch and not is_cut_cleanly


def has_description_of_nic(data, left):
    """Return whether a whole description of "nic" and one of its segments are still in `left`.

    An export that has lost every description of a clock shows no sign that it held the clock.
    """
    parts = {}
    for at in range(0, len(data), RECORD_BYTES):
        record = data[at : at + RECORD_BYTES]
        parts.setdefault(record[48:52], []).append(record)
    return any(
        run[0].startswith(b'{"clock":"nic",')
        and all(record in left for record in run if record[40] == 0x80)
        and any(record in left for record in run if record[40] < 0x80)
        for run in parts.values()
    )


@settings(max_examples=25)
@example(  # another export ends within the time that this one lost
    bits=32,
    boots=[Boot(0, 1, [1, 27, 25], False), Boot(0, 1, [6], False), Boot(0, 1, [1, 1, 24], False)],
    route="overlapping",
    corruptions=[Corruption("cut", 0, 0.042, 1)],
    is_already_open=False,
)
@example(  # another export has only a part of the lost epoch
    bits=32,
    boots=[Boot(0, 1, [2], False), Boot(0, 1, [1, 3], False)],
    route="overlapping",
    corruptions=[Corruption("zero start", 1, 0.246, 1)],
    is_already_open=False,
)
@given(**CASES)
def test_every_answer_is_the_original_one_or_has_no_time(
    bits, boots, route, corruptions, is_already_open
):
    check(bits, boots, route, corruptions, is_already_open)


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(**CASES)
def test_every_answer_is_the_original_one_or_has_no_time_in_many_more_histories(
    bits, boots, route, corruptions, is_already_open
):
    check(bits, boots, route, corruptions, is_already_open)
