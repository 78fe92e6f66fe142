"""Histories damaged at random. Every answer is the original one, or has no time."""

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

RECORD = 56
SECOND = S // 4
MIDNIGHT = T0 + -T0 % NS_PER_DAY
EXAMPLES = int(os.environ.get("PHCSYNCD_FUZZ_EXAMPLES", 250))


class Boot(NamedTuple):
    pause_s: int
    #: The counter's value at its start, in seconds. Boots often repeat each other's values.
    uptime_s: int
    #: The daemon is restarted between these.
    runs_s: list[int]
    #: Otherwise the counter is reset within one boot.
    is_new: bool


class Harm(NamedTuple):
    kind: str
    file: int
    #: A share of the file.
    at: float
    length: int


BOOTS = st.builds(
    Boot,
    st.sampled_from([0, 3, 40, 86_400]),
    st.integers(1, 60),
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.booleans(),
)
HARMS = st.builds(
    Harm,
    st.sampled_from(["flip", "zero", "zero start", "noise", "cut", "empty", "splice", "move"]),
    st.integers(0, 11),
    st.integers(0, 999).map(lambda n: n / 1000),
    st.one_of(st.integers(1, 120), st.integers(1, 4000)),
)
CASES = {
    "bits": st.sampled_from([32, 33, 35, 48]),
    "boots": st.lists(BOOTS, min_size=1, max_size=4),
    "route": st.sampled_from(["days", "export", "twice", "overlapping", "folder"]),
    "harms": st.lists(HARMS, min_size=1, max_size=3),
    "is_under_reader": st.booleans(),
}


def record(state_dir, bits, boots):
    """Write a history that crosses midnight, and return the segments of `nic`."""
    segments, time_ns, boot_id = [], MIDNIGHT - 20 * S + 7, 0
    for epoch, boot in enumerate(boots, 1):
        time_ns, boot_id = time_ns + boot.pause_s * S, boot_id + boot.is_new
        first = boot.uptime_s * SECOND % 2**bits
        nic = NIC._replace(boot_id=f"boot-{boot_id}", stamp_bits=bits, wrap_bits=bits)
        for count in boot.runs_s:
            segments += (run := seconds(count, first, time_ns, epoch=epoch))
            write(state_dir, nic, run)
            phc = seconds(count, time_ns, time_ns, count_ns=1, epoch=epoch)
            write(state_dir, PHC._replace(boot_id=nic.boot_id), phc)
            first, time_ns = run[-1].end, run[-1].end_ns
    return segments


def files_by(route, state_dir, segments):
    if route == "days":
        return {path: path.read_bytes() for path in sorted(state_dir.glob("history/nic/*"))}
    spans = [range(2**63)] * (1 + (route == "twice"))
    if route in ("overlapping", "folder"):
        third = len(segments) // 3
        spans = [range(segments[third].time_ns, 2**63), range(segments[-third - 1].end_ns)]
    (state_dir / "out").mkdir()
    return {state_dir / f"out/{i}.phch": export_of(state_dir, s) for i, s in enumerate(spans)}


def harmed(data, harms):
    """Return what is left, and the numbers of the records that were not touched."""
    left, cut_out = bytearray(data), range(0)
    for kind, _, share, length in harms:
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
    sound = {
        at // RECORD
        for at in range(0, len(data), RECORD)
        if left[at : at + RECORD] == data[at : at + RECORD]
        and not (at < cut_out.stop and cut_out.start < at + RECORD)
    }
    del left[cut_out.start : cut_out.stop]
    return bytes(left), sound


def survivors(data, sound):
    """The sound segments, each with whether every part of its description is sound too."""
    parts = {}
    for number in range(len(data) // RECORD):
        record = data[number * RECORD :][:RECORD]
        seen = parts.setdefault(record[48:52], {})
        if record[40] == 0x80:
            seen[record[41]] = seen.get(record[41]) or number in sound
        elif record[40] < 0x80 and number in sound:
            yield record[:48], all(seen.values())


def ask(clock, questions):
    return [clock.convert_many([stamp], near_ns=near_ns)[0] for stamp, near_ns in questions]


def save(route, files, harms=()):
    for i, (path, data) in enumerate(files.items()):
        if any(harm.kind == "move" and harm.file % len(files) == i for harm in harms):
            path.rename(path.with_suffix(".moved"))
        elif route in ("days", "folder"):
            path.write_bytes(data)
        else:
            path.with_name("0.phch").write_bytes(b"".join(files.values()))
            return


def check(bits, boots, route, harms, is_under_reader):
    with tempfile.TemporaryDirectory() as name:
        state_dir = Path(name)
        segments = record(state_dir, bits, boots)
        files = files_by(route, state_dir, segments)
        path = state_dir if route == "days" else state_dir / "out"
        save(route, files)

        # Three for each segment: with no near_ns, with the true time, and with another's.
        rng, questions = random.Random(len(segments)), []
        for segment in segments:
            stamp = (segment.first + SECOND // 2) % 2**bits
            elsewhen_ns = rng.choice(segments).time_ns + rng.randrange(S)
            questions += [(stamp, n) for n in (None, segment.time_ns + S // 2, elsewhen_ns)]
        original = ask(phcsyncd.open_history(path, "nic"), questions)
        assert [a.time_ns for a in original[1::3]] == [s.time_ns + S // 2 for s in segments]

        left, found, described = {}, set(), set()
        for i, (file, data) in enumerate(files.items()):
            left[file], sound = harmed(data, [h for h in harms if h.file % len(files) == i])
            if is_under_reader and left[file] != data:
                sound = set()  # the reader may no longer know it for the same file
            for segment, has_description in survivors(data, sound):
                (described if has_description else found).add(segment)

        if is_under_reader:
            clock = phcsyncd.open_history(path, "nic")
            save(route, left, harms if route in ("days", "folder") else ())
            described = described if route in ("days", "folder") else set()
            answers = ask(clock, questions)
        else:
            assume(can_be_seen(route, files, left, segments, found | described))
            save(route, left)
            answers = [phcsyncd.Time(0, 0, phcsyncd.Status.OUT_OF_RANGE, 0)] * len(questions)
            with contextlib.suppress(phcsyncd.NoSuchClock):
                answers = ask(phcsyncd.open_history(path, "nic"), questions)
                # An export of it must not hide the damage.
                (state_dir / "again.phch").write_bytes(export_of(path))
                again = ask(phcsyncd.open_history(state_dir / "again.phch", "nic"), questions)
                assert wrong(questions, original, again) == []

    assert wrong(questions, original, answers) == []
    is_one_line = bits == 48 and len(boots) == 1
    for i, segment in enumerate(segments):
        if pack_segment(segment) in described:
            assert answers[3 * i + 1] == original[3 * i + 1]
            assert not (is_one_line and route == "days") or answers[3 * i] == original[3 * i]


def wrong(questions, original, answers):
    rows = zip(questions, original, answers, strict=True)
    return [(q, then, now) for q, then, now in rows if now.status.has_time and now != then]


def can_be_seen(route, files, left, segments, found):
    """Some damage leaves a file that might have been written so. docs/history.md lists it."""
    kept = [segment for segment in segments if pack_segment(segment) in found]
    if route in ("export", "twice"):
        return True
    if route != "days":
        return all(has_description_of_nic(files[path], data) for path, data in left.items())
    lost_bytes = [len(files[path]) - len(data) for path, data in left.items() if data]
    is_cut_cleanly = any(count and count % RECORD == 0 for count in lost_bytes)
    return kept and kept[-1].epoch == segments[-1].epoch and not is_cut_cleanly


def has_description_of_nic(data, left):
    """An export that has lost every description of a clock does not know that it had the clock."""
    parts = {}
    for at in range(0, len(data), RECORD):
        record = data[at : at + RECORD]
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
    harms=[Harm("cut", 0, 0.042, 1)],
    is_under_reader=False,
)
@example(  # another export has only a part of the lost epoch
    bits=32,
    boots=[Boot(0, 1, [2], False), Boot(0, 1, [1, 3], False)],
    route="overlapping",
    harms=[Harm("zero start", 1, 0.246, 1)],
    is_under_reader=False,
)
@given(**CASES)
def test_every_answer_is_the_original_one_or_has_no_time(
    bits, boots, route, harms, is_under_reader
):
    check(bits, boots, route, harms, is_under_reader)


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(**CASES)
def test_the_same_of_many_more_histories(bits, boots, route, harms, is_under_reader):
    check(bits, boots, route, harms, is_under_reader)
